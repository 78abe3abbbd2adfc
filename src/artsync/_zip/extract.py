"""Writes archived entries into a directory, and never outside it."""

import errno
import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from artsync._disk import BLOCK_BYTES, try_remove_file
from artsync._errors import ArtsyncError, CorruptArchiveError, RefusedError, format_list, translate_os_errors
from artsync._permissions import OWNER_ONLY, restrict_readers
from artsync._tree import METADATA_DIRECTORY, Entry, iterate_parents
from artsync._zip.digest import compute_digest
from artsync._zip.output_directories import OutputDirectories, UnrestorableError, set_attributes
from artsync._zip.sparse import write_sparse_file

STAGING_DIRECTORY = f"{METADATA_DIRECTORY}/partial"

_MAX_BATCH_FILES = 512
_MAX_BATCH_BYTES = 64 * BLOCK_BYTES
_UNWRITABLE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)
_UNSAFE_COMPONENTS = frozenset(("", ".", ".."))


def check_restorable(archive_name: str, entries: Mapping[str, Entry]) -> None:
    """Raise RefusedError, naming `archive_name`, if a path in `entries` could escape the output directory."""
    unsafe_paths = [entry.path for entry in entries.values() if not _is_safe_entry(entry, entries)]
    if unsafe_paths:
        raise RefusedError(
            f"{archive_name} was not restored: these paths could lead out of the directory:{format_list(unsafe_paths)}"
        )


def compute_required_bytes(entries: Iterable[Entry], root: Path | None = None) -> int:
    """Return the bytes that `entries` need on a file system with sparse files.

    What an interrupted restore into `root` has already written is subtracted.
    """
    total_bytes = 0
    for entry in entries:
        if entry.allocated_bytes is not None:
            total_bytes += min(entry.allocated_bytes, entry.size)
        elif root and entry.size > BLOCK_BYTES:
            staged_bytes = _get_staged_size(_get_resumable_path(root, entry))
            total_bytes += max(entry.size - staged_bytes, 0)
        else:
            total_bytes += entry.size
    return total_bytes


class Extractor:
    """Writes files to a staging directory in `root`, verifies and flushes them, and only then renames them into place.

    Afterwards each entry is restored, or in `corrupt_paths`, or in `unrestorable_reasons`. `on_progress` receives byte
    counts. The staged file of an entry in `resumable_entries` survives an interruption. For a path in `resume_offsets`,
    the caller must supply the content from that offset.
    """

    def __init__(self, root: Path, on_progress: Callable[[int], None], resumable_entries: Iterable[Entry] = ()) -> None:
        self._root = root
        self._staging_directory = str(root / STAGING_DIRECTORY)
        self._on_progress = on_progress
        self._batch: list[tuple[str, Entry]] = []  # Staged files that are not yet flushed and renamed.
        self._batch_bytes = 0
        self.corrupt_paths: list[str] = []
        self.unrestorable_reasons: dict[str, str] = {}  # Path to the reason that the file system cannot hold it.
        self.resumable_paths = {entry.path: _get_resumable_path(root, entry) for entry in resumable_entries}
        self.resume_offsets: dict[str, int] = {}
        for path, staged_path in self.resumable_paths.items():
            if resume_offset := _get_staged_size(staged_path) // BLOCK_BYTES * BLOCK_BYTES:
                self.resume_offsets[path] = resume_offset

    def extract_entries(
        self, contents: Iterable[tuple[Entry, Iterator[bytes]]], entries: list[Entry], generated_files: dict[str, bytes]
    ) -> None:
        """Write `entries`, replacing what has exactly their names.

        Each file's content comes from `generated_files`, by path, or else from `contents`.
        """
        self._directories = OutputDirectories(self._root)
        try:
            self._create_staging_directory()
            try:
                self._create_directories(entries)
                self._write_files(contents, entries, generated_files)
                # Links come last, so that nothing is written through one, even on a case-insensitive file system.
                for entry in entries:
                    if entry.kind == "link":
                        self._create_link(entry)
            finally:
                self._clear_staging_directory()
        finally:
            self._directories.close()

    def _create_staging_directory(self) -> None:
        try:
            self._directories.create_directory(METADATA_DIRECTORY)
            self._clear_staging_directory()  # A killed restore may have left files.
            self._directories.create_directory(STAGING_DIRECTORY)
            restrict_readers(self._root / STAGING_DIRECTORY, OWNER_ONLY)
        except UnrestorableError as error:
            raise ArtsyncError(
                f"Cannot create the directory {self._staging_directory}: {error}. Use another directory."
            ) from None

    def _clear_staging_directory(self) -> None:
        """Remove all staged files except those from which a later restore can resume."""
        preserved_paths = {path for path in self.resumable_paths.values() if _get_staged_size(path) >= BLOCK_BYTES}
        if not preserved_paths:
            shutil.rmtree(self._staging_directory, ignore_errors=True)
            return
        for staged_path in Path(self._staging_directory).glob("*"):
            if str(staged_path) not in preserved_paths:
                try_remove_file(staged_path)

    def _create_directories(self, entries: list[Entry]) -> None:
        for entry in entries:
            try:
                if entry.kind == "dir":
                    self._directories.restore_directory(entry)
                else:
                    self._directories.create_directory(entry.path.rpartition("/")[0])
            except UnrestorableError as error:
                prefix = "" if entry.kind == "dir" else "as for its directory, "
                self.unrestorable_reasons[entry.path] = f"{prefix}{error}"

    def _write_files(
        self, contents: Iterable[tuple[Entry, Iterator[bytes]]], entries: list[Entry], generated_files: dict[str, bytes]
    ) -> None:
        missing_paths = {entry.path for entry in entries if entry.kind == "file" and entry.path not in generated_files}
        for entry, blocks in contents:
            missing_paths.discard(entry.path)
            self._stage_file(entry, blocks)
        self.corrupt_paths += sorted(missing_paths - self.unrestorable_reasons.keys())
        for entry in entries:
            if entry.kind != "dir" and entry.path in generated_files:
                self._stage_file(entry, [generated_files[entry.path]])
        self._commit_batch()

    def _stage_file(self, entry: Entry, blocks: Iterable[bytes]) -> None:
        if entry.path in self.unrestorable_reasons:
            self._on_progress(entry.size)
            return
        staged_path = self.resumable_paths.get(entry.path) or f"{self._staging_directory}/{len(self._batch)}"
        with translate_os_errors(f"write {self._root}{os.sep}{entry.path}"):
            is_written = self._write_staged_file(staged_path, entry, blocks)
        if not is_written:
            try_remove_file(Path(staged_path))
            return
        self._batch.append((staged_path, entry))
        self._batch_bytes += entry.size
        if len(self._batch) >= _MAX_BATCH_FILES or self._batch_bytes >= _MAX_BATCH_BYTES:
            self._commit_batch()

    def _write_staged_file(self, staged_path: str, entry: Entry, blocks: Iterable[bytes]) -> bool:
        """Return False if `entry` was recorded as corrupt or unrestorable instead."""
        try:
            with open(staged_path, "wb", opener=_open_without_truncating) as file:
                if entry.path in self.resumable_paths:
                    resume_offset = self.resume_offsets.pop(entry.path, 0)
                    file.seek(resume_offset)
                    file.truncate(resume_offset)
                    self._on_progress(resume_offset)
                write_sparse_file(file, self._report_progress(blocks), file.tell())
        except CorruptArchiveError:
            self.corrupt_paths.append(entry.path)
            return False
        except OSError as error:
            if error.errno == errno.EFBIG:  # FAT32's limit is 4 GiB.
                self.unrestorable_reasons[entry.path] = "it is larger than a file may be on this disk"
                return False
            try_remove_file(Path(staged_path))  # The disk may be full.
            raise
        return True

    def _report_progress(self, blocks: Iterable[bytes]) -> Iterator[bytes]:
        for block in blocks:
            yield block
            self._on_progress(len(block))

    def _commit_batch(self) -> None:
        # Flushing many files together costs little more than flushing one.
        for staged_path, entry in self._batch:
            with (
                translate_os_errors(f"write {self._root}{os.sep}{entry.path}"),
                open(staged_path, "r+b", buffering=0) as file,
            ):
                os.fsync(file.fileno())
        for staged_path, entry in self._batch:
            set_attributes(staged_path, entry)
            self._move_staged_file(staged_path, entry)
        self._batch = []
        self._batch_bytes = 0

    def _create_link(self, entry: Entry) -> None:
        if entry.path in self.unrestorable_reasons:
            return
        staged_path = f"{self._staging_directory}/link"
        with translate_os_errors(f"make the link {self._root / entry.path}"):
            try:
                os.symlink(entry.target, staged_path)
            except (OSError, UnicodeEncodeError) as error:
                if isinstance(error, OSError) and error.errno in _UNWRITABLE_ERRNOS:
                    raise
                # A file system without links returns EPERM, ENOSYS, EOPNOTSUPP or EIO. Windows requires a privilege.
                self.unrestorable_reasons[entry.path] = f"this disk cannot hold a link to {entry.target}"
                return
        with suppress(OSError, NotImplementedError, OverflowError):
            os.utime(staged_path, ns=(entry.mtime_ns, entry.mtime_ns), follow_symlinks=False)
        self._move_staged_file(staged_path, entry)

    def _move_staged_file(self, staged_path: str, entry: Entry) -> None:
        try:
            self._directories.move_file(staged_path, entry.path)
        except UnrestorableError as error:
            self.unrestorable_reasons[entry.path] = str(error)
            # This raises if the staged file is gone, as when the run is deleted meanwhile: the name was not the cause.
            with translate_os_errors(f"write {self._root / entry.path}"):
                os.unlink(staged_path)


def _is_safe_entry(entry: Entry, entries: Mapping[str, Entry]) -> bool:
    path = entry.path
    if not _UNSAFE_COMPONENTS.isdisjoint(path.split("/")) or "\0" in path or "\0" in entry.target:
        return False
    if path.lower() == METADATA_DIRECTORY and entry.kind != "dir":
        return False
    return all(entries[parent].kind == "dir" for parent in iterate_parents(path) if parent in entries)


def _get_resumable_path(root: Path, entry: Entry) -> str:
    """Return a staging path that is the same in every restore of this version of `entry`."""
    key = ascii((entry.path, entry.digest)).encode()
    return str(root / STAGING_DIRECTORY / compute_digest([key])[:32])


def _get_staged_size(staged_path: str) -> int:
    """Return 0 unless `staged_path` is a regular file in a real directory."""
    with suppress(OSError):
        status = os.lstat(staged_path)
        if stat.S_ISREG(status.st_mode) and not os.path.islink(os.path.dirname(staged_path)):
            return status.st_size
    return 0


def _open_without_truncating(path: str, flags: int) -> int:
    return os.open(path, flags & ~os.O_TRUNC, 0o600)
