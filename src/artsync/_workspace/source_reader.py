"""Reads a run's files as they were when it was scanned, and detects when a writer has made that impossible."""

import hashlib
import heapq
import io
import os
import shutil
import stat
import time
import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from artsync._disk import BLOCK_BYTES, READ_FLAGS, prefetch_ranges, read_blocks, release_page_cache
from artsync._errors import ConflictError, translate_os_errors
from artsync._permissions import make_private_directory
from artsync._tree import Entry, ProbeResults, Tree
from artsync._workspace.hard_links import SCRATCH_DIRECTORY, HardLinks
from artsync._workspace.scan import create_entry, open_file
from artsync._zip.digest import DIGEST_LEAF_BYTES, compute_digest

# Only the most recently changed files are captured. Any log that is being written is among them.
_MAX_CAPTURED_FILES = 256
_MAX_CAPTURED_BYTES = 16 * BLOCK_BYTES
_MAX_CAPTURE_ATTEMPTS = 3
_MAX_OPEN_FILES = 128
_CHECK_INTERVAL_BLOCKS = 32
_CHECK_INTERVAL_BYTES = 8 * DIGEST_LEAF_BYTES
_CACHE_RELEASE_BYTES = 32 * DIGEST_LEAF_BYTES
_FINE_TIMESTAMP_RESOLUTION_SECONDS = 0.02
_COARSE_TIMESTAMP_RESOLUTION_SECONDS = 2.0

# Manifests and parts store values that depend on these three, so they cannot change.
_SAMPLE_BYTES = 4096
_SAMPLE_COUNT = 8
_CRC_SAMPLE_BYTES = 1024


class FileModifiedError(ConflictError):
    """The file with the archive path `path` was modified, other than by appending, while it was being read."""

    def __init__(self, path: str, source_path: str) -> None:
        super().__init__(f"{source_path} changed while it was being read. Push again when it is not being written.")
        self.path = path


class SourceReader:
    """Reads the files `entries` of the run at `root`. `external_sources` locates those that are outside it.

    The trainer of a live run may delete checkpoints during the read, so its files are read through hard links.
    """

    def __init__(
        self, root: Path, entries: Mapping[str, Entry], external_sources: Mapping[str, Path], *, is_live: bool = False
    ) -> None:
        self.root = root
        self.entries = dict(entries)
        self.external_sources = dict(external_sources)
        self.hard_links = HardLinks(root, is_live)
        # Scanned entries, each with the entry that replaces it in the run's fingerprint.
        self.updated_entries: dict[Entry, Entry] = {}
        self.probe_results: ProbeResults = {}
        # A checkpoint that grows is still being written, whereas the start of a log stays valid.
        self.fixed_size_paths: set[str] = set()
        # Private copies, which no trainer writes to, by the path of the file that they replace.
        self.substitute_paths: dict[str, Path] = {}
        self._buffers: dict[str, bytes] = {}
        self._boundary_samples: dict[str, bytes] = {}
        self._open_files: dict[str, BinaryIO] = {}
        self._appended_paths: set[str] = set()
        self._has_scratch_files = False

    def get_tree(self) -> Tree:
        """Return a tree of `entries` that reads through this reader."""
        return Tree(self.entries, self.open_file, str(self.root), self.probe_results)

    def add_generated_file(self, path: str, content: bytes, mtime_ns: int) -> None:
        """Add a file at `path` that exists only in memory, with `content` and the modification time `mtime_ns`."""
        self.entries[path] = Entry(path, "file", len(content), mtime_ns)
        self._buffers[path] = content

    def add_alias(self, path: str, alias_path: str) -> None:
        """Make the file at `path` readable as `alias_path` too."""
        self.external_sources[alias_path] = Path(self._get_source_path(path))
        self.entries[alias_path] = self.entries[path]._replace(path=alias_path)
        if path in self._buffers:
            self._buffers[alias_path] = self._buffers[path]
        if path in self._boundary_samples:
            self._boundary_samples[alias_path] = self._boundary_samples[path]

    def create_scratch_path(self) -> Path:
        """Return an unused path for a temporary file. `close` deletes it, or after a kill, the run's next lock."""
        directory = self.root / SCRATCH_DIRECTORY
        make_private_directory(directory)
        self._has_scratch_files = True
        return directory / os.urandom(8).hex()

    def substitute_file(self, path: str, copy_path: Path, *, is_exact: bool) -> None:
        """Read `copy_path` in place of the file at `path`. `is_exact` says that the two have the same bytes."""
        scanned_entry = self.entries[path]
        self.substitute_paths[path] = copy_path
        self.entries[path] = create_entry(path, copy_path.stat())._replace(mode=scanned_entry.mode)
        if not is_exact:
            # The run must not count as unchanged, so that a later push uploads the file's own bytes.
            self.updated_entries[scanned_entry] = scanned_entry._replace(mtime_ns=0)

    def capture_active_files(self, is_stable: Callable[[Entry], bool] = lambda entry: False) -> None:
        """Capture the newest files, except those for which `is_stable` is true: buffer small ones, sample the rest."""
        files = (entry for entry in self.entries.values() if entry.kind == "file")
        newest_files = heapq.nlargest(_MAX_CAPTURED_FILES, files, key=lambda entry: entry.ctime_ns)
        active_files = [entry for entry in newest_files if not is_stable(entry)]
        if active_files:
            wait_for_timestamp_tick(active_files[0].ctime_ns)
        remaining_bytes = _MAX_CAPTURED_BYTES
        for entry in sorted(active_files, key=lambda entry: entry.size):
            # The upload reports a file that cannot be read.
            with suppress(OSError), self.open_file(entry.path) as file:
                remaining_bytes -= self._capture_file(entry.path, file, min(remaining_bytes, BLOCK_BYTES))

    def retain_files(self, paths: Iterable[str], essential_paths: Container[str] = ()) -> None:
        """Keep `paths` readable after the trainer has deleted them.

        On a file system without hard links, those that are in `essential_paths` are opened now instead.
        """
        if not self.hard_links.is_enabled:
            return
        for path in paths:
            entry = self.entries[path]
            if entry.kind != "file" or path in self._buffers:
                continue
            source_path = self._get_source_path(path)
            is_linked = self.hard_links.add_link(entry, source_path)
            if not is_linked and path in essential_paths and len(self._open_files) < _MAX_OPEN_FILES:
                with suppress(OSError):
                    self._open_files[path] = open_file(source_path)

    def close(self) -> None:
        """Release the open files, links and temporary files. Linking changes a ctime, so this updates `entries`."""
        while self._open_files:
            _, file = self._open_files.popitem()
            file.close()
        for path, entry in self.hard_links.remove_links(self.entries.values()).items():
            self.updated_entries[self.entries[path]] = entry
            self.entries[path] = entry
        if self._has_scratch_files:
            shutil.rmtree(self.root / SCRATCH_DIRECTORY, ignore_errors=True)

    def get_updated_entry(self, scanned_entry: Entry) -> Entry:
        """Return `scanned_entry` with the changes that this reader has made to its timestamps."""
        if not self.updated_entries:
            return scanned_entry
        return self.updated_entries.get(scanned_entry, scanned_entry)

    def open_file(self, path: str) -> BinaryIO:
        """Open the file at `path`, with no check for modification. Raises OSError."""
        if path in self._buffers:
            return io.BytesIO(self._buffers[path])
        if path in self._open_files:
            return open(os.dup(self._open_files[path].fileno()), "rb")
        return open_file(self._get_readable_path(path))

    @contextmanager
    def open_source(self, path: str) -> Iterator[BinaryIO]:
        """Open the file at `path`, and translate OS errors. Raises FileModifiedError if it no longer exists."""
        source_path = self._get_source_path(path)
        with translate_os_errors(f"read {source_path}", "Check its permissions, or leave it out with --exclude."):
            entry = self.entries[path]
            if entry.size > BLOCK_BYTES and path not in self._buffers:
                self.hard_links.add_link(entry, source_path, skip_shared=True)
            try:
                file = self.open_file(path)
            except FileNotFoundError, NotADirectoryError, IsADirectoryError:
                raise FileModifiedError(path, source_path) from None
            with file:
                yield file

    def has_vanished(self, path: str) -> bool:
        """Return whether the file at `path` has been deleted and can no longer be read."""
        if path in self._buffers or path in self._open_files:
            return False
        return not os.path.lexists(self._get_readable_path(path))

    def compute_sample_hash(self, path: str, size: int) -> str:
        """Hash evenly spaced ranges of the first `size` bytes of `path`. Different hashes imply different files."""
        last_offset = max(size - _SAMPLE_BYTES, 0)
        offsets = [last_offset * index // (_SAMPLE_COUNT - 1) for index in range(_SAMPLE_COUNT)]
        samples = self._read_at_offsets(path, offsets, min(size, _SAMPLE_BYTES))
        return hashlib.sha256(b"".join(samples)).hexdigest()[:16]

    def compute_sample_crcs(self, path: str, offsets: Sequence[int]) -> dict[int, int]:
        """Map each of `offsets` to the CRC-32 of a short range that starts there in the file at `path`."""
        samples = self._read_at_offsets(path, offsets, _CRC_SAMPLE_BYTES)
        return dict(zip(offsets, map(zlib.crc32, samples), strict=True))

    def read_current_blocks(self, path: str, size: int) -> Iterator[bytes]:
        """Yield at most the first `size` bytes of the file at `path`, with no check for modification."""
        with self.open_source(path) as file:
            yield from read_blocks(file, size)

    def read_scanned_blocks(self, path: str) -> Iterator[bytes]:
        """Yield the bytes that the file at `path` had when it was scanned, or raise FileModifiedError."""
        if path in self._buffers:
            yield self._buffers[path]
            return
        entry = self.entries[path]
        if entry.size < BLOCK_BYTES and (content := self._read_small_file(entry)) is not None:
            yield content
            return
        remaining_bytes = entry.size
        with self.open_source(path) as file:
            for block_count, block in enumerate(read_blocks(file, entry.size), 1):
                if block_count % _CHECK_INTERVAL_BLOCKS == 0:
                    self._check_unmodified(entry, file)
                remaining_bytes -= len(block)
                yield block
            self._check_unmodified(entry, file)
        if remaining_bytes:
            raise FileModifiedError(path, self._get_source_path(path))

    def read_scanned_ranges(self, path: str, ranges: Iterable[tuple[int, int]]) -> Iterator[tuple[int, bytes]]:
        """Yield the scanned bytes of `path` in `ranges`, each a start and a size, or raise FileModifiedError.

        Each block is yielded with its offset, and lies within one leaf of the digest.
        """
        entry = self.entries[path]
        is_on_disk = path not in self._buffers
        with self.open_source(path) as file:
            for start, size in ranges:
                offset = start
                end = start + size
                while offset < end:
                    block_size = min(DIGEST_LEAF_BYTES - offset % DIGEST_LEAF_BYTES, end - offset)
                    block = _read_range(file, offset, block_size)
                    if len(block) != block_size:
                        raise FileModifiedError(path, self._get_source_path(path))
                    yield offset, block
                    offset += block_size
                    if is_on_disk and offset % _CHECK_INTERVAL_BYTES == 0:
                        self._check_unmodified(entry, file)
                        release_start = max(start, offset - _CACHE_RELEASE_BYTES)
                        release_page_cache(file, release_start, offset - release_start)
                if is_on_disk and size >= DIGEST_LEAF_BYTES:
                    release_page_cache(file, start, size)
            if is_on_disk:
                self._check_unmodified(entry, file)

    def check_not_overwritten(self, packed_entries: Iterable[Entry], *, check_all: bool) -> None:
        """Raise FileModifiedError if the bytes that were read for `packed_entries` have been overwritten since.

        Call it just before an upload is completed. Files that grew during the read are always checked. With
        `check_all` the others are too, which detects a writer that paused while its file was read.
        """
        for packed_entry in packed_entries:
            path = packed_entry.path
            entry = self.entries[path]
            is_buffered = path in self._buffers
            is_fixed_size = path in self.fixed_size_paths
            needs_check = path in self._appended_paths or (check_all and (is_fixed_size or not is_buffered))
            if entry.kind != "file" or not needs_check:
                continue
            # A file that was deleted or replaced after it was read to its end is not a problem.
            try:
                stat_result = os.stat(self._get_source_path(path))
            except OSError:
                continue
            if stat_result.st_ino != entry.inode or self._matches_scan(entry, stat_result):
                continue
            blocks = () if is_buffered else self.read_current_blocks(path, entry.size)
            is_overwritten = compute_digest(blocks, packed_entry.digest) != packed_entry.digest
            if is_overwritten or (is_fixed_size and stat_result.st_size != entry.size):
                raise FileModifiedError(path, self._get_source_path(path))

    def find_modified_paths(self) -> set[str]:
        """Return the paths of the files that can no longer be read as they were scanned."""
        modified_paths = set()
        for path, entry in self.entries.items():
            if entry.kind != "file" or path in self._buffers:
                continue
            try:
                with suppress(OSError), self.open_file(path) as file:
                    self._check_unmodified(entry, file)
            except FileModifiedError:
                modified_paths.add(path)
        return modified_paths

    def _capture_file(self, path: str, file: BinaryIO, max_buffer_bytes: int) -> int:
        """Buffer or sample `file` in its current state, which may be newer than the scan. Return the bytes used."""
        for _ in range(_MAX_CAPTURE_ATTEMPTS):
            entry = self._stat_open_file(path, file)
            fits_in_buffer = entry.size <= max_buffer_bytes
            read_content = _read_prefix if fits_in_buffer else _read_boundaries
            content = read_content(file, entry.size)
            if entry != self.entries[path]:
                wait_for_timestamp_tick(entry.ctime_ns)
            later_entry = self._stat_open_file(path, file)
            if read_content(file, entry.size) != content:
                continue
            if _get_stat_key(later_entry) == _get_stat_key(entry) or later_entry.size > entry.size:
                self.entries[path] = entry
                if fits_in_buffer:
                    self._buffers[path] = content
                else:
                    self._boundary_samples[path] = content
                return len(content)
        return 0

    def _stat_open_file(self, path: str, file: BinaryIO) -> Entry:
        # The ctime is read first, so that a write between the two calls makes the signature stale and not current.
        ctime_ns = self._read_ctime(path)
        entry = create_entry(path, os.fstat(file.fileno()))
        return entry._replace(ctime_ns=ctime_ns or entry.ctime_ns)

    def _read_at_offsets(self, path: str, offsets: Sequence[int], length: int) -> list[bytes]:
        with self.open_source(path) as file:
            prefetch_ranges(file, offsets, length)
            return [_read_range(file, offset, length) for offset in offsets]

    def _read_small_file(self, entry: Entry) -> bytes | None:
        """Read `entry` in the fewest system calls. Return None if it has changed or cannot be read."""
        try:
            descriptor = os.open(self._get_readable_path(entry.path), READ_FLAGS)
            try:
                content = os.read(descriptor, entry.size)
                stat_result = os.fstat(descriptor)
            finally:
                os.close(descriptor)
        except OSError:
            return None
        if self._matches_scan(entry, stat_result) and len(content) == entry.size:
            return content
        return None

    def _check_unmodified(self, entry: Entry, file: BinaryIO) -> None:
        """Raise FileModifiedError unless `file` still matches `entry`, or has only been appended to."""
        stat_result = os.fstat(file.fileno())
        if self._matches_scan(entry, stat_result):
            return
        path = entry.path
        position = file.tell()
        has_grown = stat_result.st_ino == entry.inode and stat_result.st_size > entry.size
        may_be_appended = has_grown and path not in self.fixed_size_paths
        if not may_be_appended or self._boundary_samples.get(path) != _read_boundaries(file, entry.size):
            raise FileModifiedError(path, self._get_source_path(path))
        file.seek(position)
        self._appended_paths.add(path)

    def _matches_scan(self, entry: Entry, stat_result: os.stat_result) -> bool:
        if stat_result.st_size != entry.size or stat_result.st_mtime_ns != entry.mtime_ns:
            return False
        if self.hard_links.get_link_path(entry):
            # Linking changed the ctime, and so would the trainer's deletion of the original name.
            return True
        if stat_result.st_ino != entry.inode:
            return False
        if stat_result.st_ctime_ns == entry.ctime_ns or stat_result.st_nlink == 0:
            return True
        return self._read_ctime(entry.path) == entry.ctime_ns

    def _read_ctime(self, path: str) -> int | None:
        """Return the ctime of `path` as a scan reads it. On Windows, an open file reports a different one."""
        source_path = self._get_source_path(path)
        try:
            stat_result = os.lstat(source_path)
            if stat.S_ISLNK(stat_result.st_mode):
                stat_result = os.stat(source_path)
        except OSError:
            return None
        return stat_result.st_ctime_ns

    def _get_readable_path(self, path: str) -> str:
        return self.hard_links.get_link_path(self.entries[path]) or self._get_source_path(path)

    def _get_source_path(self, path: str) -> str:
        return str(self.substitute_paths.get(path) or self.external_sources.get(path) or f"{self.root}/{path}")


def wait_for_timestamp_tick(ctime_ns: int) -> None:
    """Sleep until the file system's clock has passed `ctime_ns`, so that any further write changes the ctime."""
    has_fraction = ctime_ns % 10**9 != 0
    tick_seconds = _FINE_TIMESTAMP_RESOLUTION_SECONDS if has_fraction else _COARSE_TIMESTAMP_RESOLUTION_SECONDS
    remaining_seconds = ctime_ns / 1e9 + tick_seconds - time.time()
    time.sleep(min(max(remaining_seconds, 0), tick_seconds))


def _get_stat_key(entry: Entry) -> tuple[int, ...]:
    return entry.inode, entry.size, entry.mtime_ns, entry.ctime_ns


def _read_range(file: BinaryIO, start: int, size: int) -> bytes:
    # `pread` bypasses the file object's buffer, which would hide a change.
    if hasattr(os, "pread") and not isinstance(file, io.BytesIO):
        return os.pread(file.fileno(), size, start)
    file.seek(start)
    return file.read(size)


def _read_prefix(file: BinaryIO, size: int) -> bytes:
    return _read_range(file, 0, size)


def _read_boundaries(file: BinaryIO, size: int) -> bytes:
    """Read the start and the end of the first `size` bytes of `file`."""
    length = min(size, _SAMPLE_BYTES)
    return _read_range(file, 0, length) + _read_range(file, size - length, length)
