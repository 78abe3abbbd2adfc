"""Looks up and locks the files of a local store, together with their sidecars."""

import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from artsync._clock import Clock
from artsync._disk import fsync_directory
from artsync._errors import ConflictError, translate_os_errors
from artsync._permissions import OWNER_ONLY, ReaderSet, get_readers, restrict_readers
from artsync._storage.base import (
    ObjectInfo,
    ObjectKind,
    ObjectMetadata,
)
from artsync._storage.local import paths, sidecars
from artsync._storage.local.checksums import ChecksumCache, compute_etag
from artsync._storage.local.temporary_files import lock_archive, remove_abandoned_files

# Each entry has the mount point and the inode that a store's root had at its last write.
ROOTS_CACHE_NAMESPACE = "folders"


class LocalCatalog:
    """Maps object names to the files below `root`."""

    def __init__(self, root: Path, checksums: ChecksumCache, clock: Clock) -> None:
        self.root = root
        self._checksums = checksums
        self._clock = clock

    def get_path(self, name: str) -> Path:
        """Return the path for `name`, which need not exist."""
        return paths.get_path(self.root, name)

    def get_root_id(self) -> str:
        """Return the inode of the root directory."""
        with translate_os_errors(f"look up {self.root}"):
            return str(self.root.stat().st_ino)

    def find_file(self, name: str) -> ObjectInfo | None:
        """Return the file `name` in any normalization form, or None if it does not exist."""
        if name.isascii():
            return self.stat_file(name)
        with translate_os_errors(f"look up {self.get_path(name)}"):
            for stored_name in paths.iterate_stored_names(self.root, name):
                info = self.stat_file(stored_name)
                if info:
                    return info
        return None

    def stat_file(self, name: str, *, for_listing: bool = False) -> ObjectInfo | None:
        """Return the file with exactly `name`. With `for_listing`, another user's private file has no metadata."""
        path = self.get_path(name)
        with translate_os_errors(f"look up {path}"):
            try:
                status = path.stat()
                # Repeat if the file is replaced meanwhile, since the metadata might belong to the new content.
                while True:
                    if not stat.S_ISREG(status.st_mode):
                        return None
                    etag = compute_etag(status)
                    is_readable = not for_listing or _is_readable(path)
                    metadata: ObjectMetadata = sidecars.load_metadata(path) if is_readable else {}
                    readers = get_readers(path)
                    status = path.stat()
                    if compute_etag(status) == etag:
                        break
            except FileNotFoundError, NotADirectoryError:
                return None
        return ObjectInfo(
            name=name,
            id=f"{self.get_root_id()}:{status.st_ino}",
            size=status.st_size,
            modified_time=status.st_mtime,
            url=path.as_uri(),
            etag=etag,
            verified_checksum=self._checksums.get_verified_checksum(path, status.st_ino),
            is_snapshot=sidecars.is_snapshot(path),
            metadata=metadata,
            readers=readers,
            is_readable=is_readable,
        )

    def check_unchanged(self, info: ObjectInfo, *, compare_metadata: bool = False) -> ObjectInfo:
        """Return the current state of `info`, or raise ConflictError if its content has changed.

        With `compare_metadata`, its metadata must be unchanged too.
        """
        current = self.stat_file(info.name)
        if not current or current.etag != info.etag or (compare_metadata and current.metadata != info.metadata):
            raise ConflictError(f"{self.get_path(info.name)} was changed by someone else meanwhile. Try again.")
        return current

    @contextmanager
    def lock_names(self, *names: str) -> Iterator[Path]:
        """Lock `names`, remove their abandoned temporary files, and yield the path of the first."""
        with ExitStack() as stack:
            for path in sorted({self.get_path(name) for name in names}):  # A fixed order prevents deadlock.
                path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(lock_archive(path, self._clock))
                remove_abandoned_files(path)
            yield self.get_path(names[0])

    def remove_abandoned_files(self, name: str) -> None:
        """Remove the temporary files that killed processes left next to `name`. A failure is ignored."""
        with suppress(OSError), self.lock_names(name):
            pass  # Acquiring the lock removes them.

    def remove_leftover_files(self, name: str) -> None:
        """Call `remove_abandoned_files` if `name` has a temporary directory next to it, so that none is created."""
        if os.path.isdir(self.get_path(name).parent / paths.TEMPORARY_DIRECTORY):
            self.remove_abandoned_files(name)

    def restrict_readers(self, path: Path, kind: ObjectKind, readers: ReaderSet) -> None:
        """Limit the file at `path` and its sidecars to `readers`, and its directory if `kind` is a part."""
        if kind.is_part:  # The names of parts include the paths of the run's files.
            restrict_readers(path.parent, readers)
        restrict_readers(paths.get_sidecar_path(path, paths.METADATA_EXTENSION), readers)
        restrict_readers(paths.get_sidecar_path(path, paths.MOVES_EXTENSION), readers)
        restrict_readers(path, readers)

    def delete_attributes(self, path: Path) -> None:
        """Delete the metadata, snapshot marker and cached checksum of `path`, which has been removed or renamed."""
        fsync_directory(path.parent)  # After a power failure, the file must not reappear without its metadata.
        sidecars.save_metadata(path, [], OWNER_ONLY)
        sidecars.set_snapshot_marker(path, False)
        self._checksums.delete_entry(path)

    def sync_parent_directories(self, path: Path) -> None:
        """Flush each ancestor of `path` up to the parent of the root, since any of their entries may be new."""
        ancestor_count = len(path.parts) - len(self.root.parts) + 1
        for directory in path.parents[:ancestor_count]:
            fsync_directory(directory)


def _is_readable(path: Path) -> bool:
    if not os.access(path, os.R_OK):
        return False
    metadata_path = paths.get_sidecar_path(path, paths.METADATA_EXTENSION)
    return os.access(metadata_path, os.R_OK) or not os.path.exists(metadata_path)
