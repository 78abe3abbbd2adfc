"""Creates files atomically: writes a temporary file, verifies it by reading it back, and then renames it."""

import hashlib
import os
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import BinaryIO

from blake3 import blake3

from artsync._clock import Clock
from artsync._concurrency import tee_blocks
from artsync._disk import BLOCK_BYTES, find_mount_point, release_page_cache
from artsync._errors import ConflictError, translate_os_errors
from artsync._permissions import ReaderSet
from artsync._state import StateCache
from artsync._storage.base import (
    CorruptUploadError,
    ObjectInfo,
    ObjectKind,
    UploadRequest,
    assign_kind,
    create_name_conflict_error,
)
from artsync._storage.local import paths, sidecars
from artsync._storage.local.catalog import ROOTS_CACHE_NAMESPACE, LocalCatalog
from artsync._storage.local.checksums import ChecksumCache, uses_md5
from artsync._storage.local.sidecars import MetadataEntry
from artsync._storage.local.temporary_files import create_temporary_file, lock_archive, remove_temporary_file
from artsync._storage.rate_limiter import throttle_block

_WRITEBACK_INTERVAL_BYTES = 4 * BLOCK_BYTES


class LocalWriter:
    """Writes the files of `catalog`, at no more than `limit_rate` bytes per second."""

    def __init__(
        self, catalog: LocalCatalog, checksums: ChecksumCache, state: StateCache, clock: Clock, limit_rate: int
    ) -> None:
        self._catalog = catalog
        self._checksums = checksums
        self._state = state
        self._clock = clock
        self._limit_rate = limit_rate
        self._root = catalog.root

    def write_file(self, upload: UploadRequest) -> ObjectInfo:
        """Create or replace the file that `upload` describes."""
        with translate_os_errors(f"write {self._catalog.get_path(upload.name)}"):
            name = self._resolve_name(upload)
            with self._catalog.lock_names(name) as path:
                temporary_path, file = create_temporary_file(path, upload.readers)
            try:
                use_md5 = uses_md5(upload.kind)
                checksum, expected_blake3 = self._write_content(file, upload, use_md5)
                if self._checksums.compute_checksum(file) != expected_blake3:
                    raise CorruptUploadError(str(path), self._checksums.compute_checksum(file, use_md5=use_md5))
                upload.before_commit(checksum)
                with lock_archive(path, self._clock):
                    entry = MetadataEntry.from_file(file, upload.metadata)
                    file.close()
                    if not temporary_path.exists():
                        raise ConflictError(f"{path} is being written by someone else too. Try again.")
                    install_file = partial(os.replace, temporary_path, path)
                    info = self.commit_file(
                        name,
                        upload.kind,
                        upload.replaced_object,
                        entry,
                        upload.is_snapshot,
                        install_file,
                        upload.readers,
                    )
            finally:
                with suppress(OSError):  # On a full disk, closing fails for the same reason as the write.
                    file.close()
                remove_temporary_file(temporary_path)
        return self.record_verified(info, checksum)

    def commit_file(
        self,
        name: str,
        kind: ObjectKind,
        expected_info: ObjectInfo | None,
        entry: MetadataEntry,
        is_snapshot: bool,
        install_file: Callable[[], None],
        readers: ReaderSet,
    ) -> ObjectInfo:
        """Call `install_file` to put new content at `name`, which must be locked, and update its sidecars.

        Raises ConflictError unless `name` matches `expected_info`, where None means that it must be unused. `kind`,
        `entry`, `is_snapshot` and `readers` describe the new content.
        """
        path = self._catalog.get_path(name)
        conflict_message = f"{path} was changed by someone else during the push. Try again."
        previous = self._catalog.find_file(name)
        if not expected_info:
            if previous:
                raise create_name_conflict_error(name, str(self._root))
        elif not previous or previous.etag != expected_info.etag or previous.metadata != expected_info.metadata:
            raise ConflictError(conflict_message)

        # While either content may be on disk, the sidecar holds the metadata of both.
        entries = [entry]
        if previous:
            entries.insert(0, MetadataEntry.from_path(path, previous.metadata))
        sidecars.save_metadata(path, entries, readers)
        if is_snapshot:
            sidecars.set_snapshot_marker(path, True)
        self._catalog.restrict_readers(path, kind, readers)
        install_file()
        self._catalog.sync_parent_directories(path)
        if previous:
            sidecars.save_metadata(path, [entry], readers)
        sidecars.set_snapshot_marker(path, is_snapshot)

        info = self._catalog.stat_file(name)
        if not info or info.size != entry.size:
            raise ConflictError(conflict_message)
        return assign_kind(info, kind)

    def record_verified(self, info: ObjectInfo, checksum: str) -> ObjectInfo:
        """Cache `checksum` as verified for `info`, record where the root is mounted, and return the updated `info`."""
        self._checksums.record_verified(self._catalog.get_path(info.name), info.etag, checksum)
        cache_entry = {"mount": str(find_mount_point(self._root)), "id": self._catalog.get_root_id()}
        self._state.put(ROOTS_CACHE_NAMESPACE, str(self._root), cache_entry)
        return replace(info, verified_checksum=checksum)

    def _resolve_name(self, upload: UploadRequest) -> str:
        """Return the name of `upload` in the normalization form that is already stored."""
        if upload.replaced_object:
            existing_info = self._catalog.find_file(upload.name)
            if existing_info:
                return existing_info.name
        return paths.resolve_new_name(self._root, upload.name)

    def _write_content(self, file: BinaryIO, upload: UploadRequest, use_md5: bool) -> tuple[str, str]:
        """Write the stream of `upload` to `file`. Return its checksum, and the BLAKE3 that verifies the file."""
        md5_hasher = hashlib.md5(usedforsecurity=False)
        blake3_hasher = blake3()
        writeback_offset = 0
        with closing(upload.open_stream()) as stream:
            blocks = (
                tee_blocks(stream, md5_hasher.update) if use_md5 else stream
            )  # MD5 is slow, so it gets its own thread.
            for block in blocks:
                blake3_hasher.update(block)
                for block_slice in throttle_block(block, self._limit_rate, self._clock):
                    file.write(block_slice)
                    upload.on_progress(file.tell(), len(block_slice))
                if file.tell() - writeback_offset > _WRITEBACK_INTERVAL_BYTES:
                    writeback_offset = file.tell()
                    release_page_cache(file)
        file.flush()
        os.fsync(file.fileno())
        release_page_cache(file)  # The verification must read the disk, not the page cache.
        blake3_digest = blake3_hasher.hexdigest()
        checksum = md5_hasher.hexdigest() if use_md5 else blake3_digest
        return checksum, blake3_digest
