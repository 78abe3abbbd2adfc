"""Local file I/O: atomic writes, page cache hints, and text decoding."""

import json
import os
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

# Without O_NONBLOCK, opening a FIFO that has replaced a file would block.
READ_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
BLOCK_BYTES = 2**20
BlockStream = Generator[bytes]

# The kernel evicts only complete groups of pages, so each released range overlaps the earlier ones.
_CACHE_RELEASE_WINDOW_BYTES = 8 * BLOCK_BYTES


def write_atomically(path: Path, content: bytes, *, mode: int = 0o600, sync: bool = True) -> None:
    """Replace the file at `path` with one that has `content` and `mode`. Readers never see partial content.

    With `sync`, the result also survives a power failure.
    """
    temporary_path = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        with open(temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary_path, path)
    except BaseException:
        try_remove_file(temporary_path)
        raise
    if sync:
        fsync_directory(path.parent)


def remove_temporary_files(directory: Path, min_age_seconds: float = 0) -> None:
    """Remove the files that a killed `write_atomically` left in `directory`, if older than `min_age_seconds`."""
    with suppress(OSError):
        for temporary_path in directory.glob(".*.tmp"):
            if not min_age_seconds or temporary_path.stat().st_mtime < time.time() - min_age_seconds:
                temporary_path.unlink()


def fsync_directory(path: Path) -> None:
    """Flush the directory at `path`, where that is supported. Windows and some network file systems cannot."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def try_remove_file(path: Path) -> None:
    """Remove the file at `path`, ignoring any OSError."""
    with suppress(OSError):
        path.unlink()


def read_blocks(file: BinaryIO, size: int, start: int = 0) -> Iterator[bytes]:
    """Yield up to `size` bytes of `file` from `start`, without evicting a trainer's data from the page cache."""
    position = start
    end = start + size
    file.seek(start)
    while position < end:
        block = file.read(min(BLOCK_BYTES, end - position))
        if not block:
            return
        position += len(block)
        if size >= BLOCK_BYTES:
            window_start = max(start, position - _CACHE_RELEASE_WINDOW_BYTES)
            release_page_cache(file, window_start, position - window_start)
        yield block


def release_page_cache(file: BinaryIO, start: int = 0, length: int = 0) -> None:
    """Evict `length` bytes of `file` from `start`, by default all, from the page cache.

    For dirty pages, this starts the write-back.
    """
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            os.posix_fadvise(file.fileno(), start, length, os.POSIX_FADV_DONTNEED)


def prefetch_ranges(file: BinaryIO, offsets: Iterable[int], length: int) -> None:
    """Ask the kernel to load `length` bytes of `file` at each of `offsets` concurrently, before they are read."""
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            for offset in offsets:
                os.posix_fadvise(file.fileno(), offset, length, os.POSIX_FADV_WILLNEED)


def decode_text(content: bytes) -> str:
    """Decode `content` as UTF-8, UTF-16 or UTF-32, with or without a byte-order mark. Raises UnicodeDecodeError."""
    return content.decode(json.detect_encoding(content))


def decode_log(content: bytes) -> str:
    """Decode `content` to search it for numbers and markers. It may be a byte range of a file that is being written.

    An invalid byte becomes U+FFFD, which is part of no number or marker. Text to store or show needs `decode_text`.
    """
    return content.decode(json.detect_encoding(content), "replace")


def format_decode_error(path: str | Path, error: UnicodeDecodeError) -> str:
    """Format the `error` that `decode_text` raised for the file at `path`, with its line number and the fix."""
    line_number = error.object.count(b"\n", 0, error.start) + 1
    return f"{path} is not valid {error.encoding.upper()} text (line {line_number}). Save it as UTF-8."


def find_existing_ancestor(path: Path) -> Path:
    """Return `path` if it exists, or else its closest ancestor that does."""
    return next(candidate for candidate in (path, *path.parents) if os.path.exists(candidate))


def find_mount_point(path: Path) -> Path:
    """Return the mount point that contains `path`, or `path` itself if none is found."""
    return next((candidate for candidate in (path, *path.parents) if os.path.ismount(candidate)), path)
