"""The Store implementation for a local directory: plain files, with hidden sidecars for their metadata."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from artsync._clock import Clock
from artsync._disk import BlockStream, read_blocks
from artsync._errors import ArtsyncError, ConflictError, translate_os_errors
from artsync._permissions import ReaderSet
from artsync._state import StateCache
from artsync._storage.base import (
    Capabilities,
    CorruptUploadError,
    FileModes,
    Folders,
    Health,
    KindResolver,
    NameFilter,
    NoRevisions,
    ObjectInfo,
    ObjectKind,
    ObjectMetadata,
    ObjectRef,
    Revisions,
    Tombstones,
    UploadRequest,
    apply_metadata_changes,
    assign_kind,
    get_head_kind,
    match_all,
    match_none,
)
from artsync._storage.local import paths, sidecars
from artsync._storage.local.catalog import LocalCatalog
from artsync._storage.local.checksums import ChecksumCache
from artsync._storage.local.folders import LocalFolders
from artsync._storage.local.health import LocalHealth
from artsync._storage.local.sidecars import MetadataEntry
from artsync._storage.local.temporary_files import lock_archive, remove_abandoned_files
from artsync._storage.local.tombstones import LocalTombstones
from artsync._storage.local.writer import LocalWriter
from artsync._storage.rate_limiter import throttle_blocks


class LocalStore:
    """A Store below the directory `root`. It has no trash and no revisions.

    An object's id is `<root inode>:<file inode>`, so it changes when the content is replaced.
    """

    def __init__(self, root: Path, state: StateCache, clock: Clock, limit_rate: int = 0, transfers: int = 8) -> None:
        self.root = root
        self.display_name = str(root)
        self.max_transfers = transfers
        self._clock = clock
        self._limit_rate = limit_rate
        self._checksums = ChecksumCache(state, clock)
        self._catalog = LocalCatalog(root, self._checksums, clock)
        self._writer = LocalWriter(self._catalog, self._checksums, state, clock, limit_rate)
        self._tombstones = LocalTombstones(self._catalog, self._checksums, clock)
        self.capabilities = Capabilities(directory=root)
        self.folders: Folders = LocalFolders(self._catalog, self._checksums)
        self.health: Health = LocalHealth(self._catalog, state)
        self.revisions: Revisions = NoRevisions()
        self.tombstones: Tombstones = self._tombstones
        self.file_modes: FileModes | None = _LocalFileModes(self._catalog)

    def list_objects(
        self, folder: str = "", skip_folder: NameFilter = match_none, *, get_kind: KindResolver = get_head_kind
    ) -> list[ObjectInfo]:
        if not folder and not os.path.isdir(self.root):
            raise ArtsyncError(
                f"The destination {self.root} is not a directory. Check its path, and that it is mounted."
            )
        names = []
        with translate_os_errors(f"list {self._catalog.get_path(folder)}"):
            for name_prefix in self._find_name_prefixes(folder):
                for name, _ in paths.walk_files(self._catalog.get_path(name_prefix), name_prefix, skip_folder):
                    names.append(name)
        infos = [self._catalog.stat_file(name, for_listing=True) for name in sorted(names)]
        return [assign_kind(info, get_kind(info.name)) for info in infos if info]

    def stat(self, name: str, known_id: str = "", *, kind: ObjectKind = ObjectKind.HEAD) -> ObjectInfo | None:
        info = self._catalog.find_file(name)
        return assign_kind(info, kind) if info else None

    def stat_many(
        self, refs: Sequence[ObjectRef], *, fresh: bool, get_kind: KindResolver = get_head_kind
    ) -> list[ObjectInfo | None]:
        infos: list[ObjectInfo | None] = []
        for ref in refs:
            try:
                infos.append(self.stat(ref.name, kind=get_kind(ref.name)))
            except ArtsyncError:
                if fresh:
                    raise
                infos.append(None)  # The error is reported later, when that run is processed.
        return infos

    def get_content_size(self, info: ObjectInfo) -> int:
        return info.size

    def get_checksum(self, info: ObjectInfo, *, fresh: bool = False) -> str:
        path = self._catalog.get_path(info.name)
        with _translate_read_errors(path):
            return self._checksums.get_checksum(path, info.kind, fresh=fresh)

    def read(self, info: ObjectInfo, start: int, end: int) -> BlockStream:
        path = self._catalog.get_path(info.name)
        with _translate_read_errors(path), path.open("rb") as file:
            status = os.fstat(file.fileno())
            is_unchanged = status.st_size == info.size and status.st_mtime == info.modified_time
            if is_unchanged:
                yield from throttle_blocks(read_blocks(file, end - start, start), self._limit_rate, self._clock)
            if not is_unchanged or file.tell() != end:
                raise ConflictError(f"{path} changed while it was being read. Try again.")

    def write(self, upload: UploadRequest) -> ObjectInfo:
        return self._writer.write_file(upload)

    def copy(
        self, info: ObjectInfo, name: str, metadata: ObjectMetadata, *, kind: ObjectKind = ObjectKind.HEAD
    ) -> ObjectInfo:
        checksum = self.get_checksum(info)
        with translate_os_errors(f"write {self._catalog.get_path(name)}"):
            target_name = paths.resolve_new_name(self.root, name)
            # Some file systems have no hard links.
            with self._catalog.lock_names(target_name, info.name) as target_path, suppress(OSError):
                return self._link_file(info, target_name, kind, metadata, checksum)

        def check_checksum(actual_checksum: str) -> None:
            if actual_checksum != checksum:
                raise CorruptUploadError(str(target_path), actual_checksum)

        upload = UploadRequest(
            name=target_name,
            open_stream=partial(self.read, info, 0, info.size),
            is_snapshot=info.is_snapshot,
            before_commit=check_checksum,
            metadata=metadata,
            readers=self._catalog.check_unchanged(info).readers,
            kind=kind,
        )
        return self.write(upload)

    def update_metadata(self, info: ObjectInfo, changes: Mapping[str, str | None]) -> ObjectInfo:
        self._catalog.check_unchanged(info)  # Otherwise the lock would create directories on an unmounted path.
        path = self._catalog.get_path(info.name)
        with translate_os_errors(f"update the metadata of {path}"), self._catalog.lock_names(info.name):
            current = self._catalog.check_unchanged(info)
            entry = MetadataEntry.from_path(path, apply_metadata_changes(current.metadata, changes))
            sidecars.save_metadata(path, [entry], current.readers)
            return self._catalog.check_unchanged(info)  # On a mount without locks, a write may have intervened.

    def mark_verified(self, info: ObjectInfo, is_snapshot: bool) -> None:
        path = self._catalog.get_path(info.name)
        with suppress(ConflictError), translate_os_errors(f"mark {path}"):
            checksum = self.get_checksum(info)
            self._catalog.check_unchanged(info)
            self._catalog.remove_abandoned_files(info.name)
            sidecars.set_snapshot_marker(path, is_snapshot)
            self._catalog.sync_parent_directories(path)
            self._writer.record_verified(info, checksum)

    def rename(self, info: ObjectInfo, name: str) -> ObjectInfo:
        self._catalog.check_unchanged(info)
        source_path = self._catalog.get_path(info.name)
        with translate_os_errors(f"rename {source_path}"):
            target_name = paths.resolve_new_name(self.root, name)
            with self._catalog.lock_names(target_name, info.name) as target_path:
                current = self._catalog.check_unchanged(info, compare_metadata=True)
                source_status = source_path.stat()

                def move_file() -> None:
                    sidecars.record_move(source_path, target_name)
                    os.rename(source_path, target_path)

                entry = MetadataEntry.from_path(source_path, current.metadata)
                moved_info = self._writer.commit_file(
                    target_name, info.kind, None, entry, current.is_snapshot, move_file, current.readers
                )
                self._checksums.move_entry(source_path, target_path, source_status)
                self._catalog.delete_attributes(source_path)
        return replace(moved_info, verified_checksum=current.verified_checksum)

    def remove(
        self,
        info: ObjectInfo,
        *,
        permanently: bool,
        metadata: Mapping[str, str | None] | None = None,
        is_owner: NameFilter = match_all,
    ) -> None:
        path = self._catalog.get_path(info.name)
        with translate_os_errors(f"remove {path}"), ExitStack() as stack:
            with suppress(OSError):  # Deletion must work on a full disk, which has no space for a lock file.
                stack.enter_context(lock_archive(path, self._clock))
                remove_abandoned_files(path)
            if path.exists() or self._tombstones.was_renamed(info):
                self._catalog.check_unchanged(info, compare_metadata=True)
                path.unlink(missing_ok=True)
            self._catalog.delete_attributes(path)
        paths.remove_empty_overflow_directories(path)

    def abort_upload(self, name: str, *, kind: ObjectKind = ObjectKind.HEAD) -> None:
        self._catalog.remove_leftover_files(name)

    def _find_name_prefixes(self, folder: str) -> list[str]:
        """Return one name prefix for each distinct directory that is a normalization form of `folder`."""
        name_prefixes = [""]
        if folder:
            name_prefixes = [f"{form}/" for form in paths.iterate_stored_names(self.root, folder.rstrip("/"))]
        prefixes_by_inode: dict[int, str] = {}  # On macOS, all forms name the same directory.
        for name_prefix in name_prefixes:
            prefixes_by_inode.setdefault(self._catalog.get_path(name_prefix).stat().st_ino, name_prefix)
        return list(prefixes_by_inode.values())

    def _link_file(
        self, info: ObjectInfo, target_name: str, kind: ObjectKind, metadata: ObjectMetadata, checksum: str
    ) -> ObjectInfo:
        """Copy `info` by a hard link, which is safe because archives are replaced and never modified in place."""
        source_path = self._catalog.get_path(info.name)
        readers = self._catalog.check_unchanged(info).readers
        entry = MetadataEntry.from_path(source_path, metadata)
        create_link = partial(os.link, source_path, self._catalog.get_path(target_name))
        linked_info = self._writer.commit_file(target_name, kind, None, entry, info.is_snapshot, create_link, readers)
        return self._writer.record_verified(linked_info, checksum)


class _LocalFileModes:
    def __init__(self, catalog: LocalCatalog) -> None:
        self._catalog = catalog

    def restrict_readers(self, info: ObjectInfo, readers: ReaderSet) -> None:
        path = Path.from_uri(info.url)  # The name lacks an encrypted file's suffix.
        self._catalog.restrict_readers(path, info.kind, readers)


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    with translate_os_errors(f"read {path}"):
        try:
            yield
        except FileNotFoundError:
            raise ConflictError(f"{path} was moved or removed while it was in use. Try again.") from None
