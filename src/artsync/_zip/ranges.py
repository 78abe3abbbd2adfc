"""Adapters for content that arrives in blocks, and can be fetched only by range or from its start."""

import io
import os
from collections.abc import Callable, Generator, Iterable
from typing import Any

from artsync._disk import BlockStream
from artsync._errors import CorruptArchiveError

ReadRange = Callable[[int, int], BlockStream]  # Takes a start offset and an exclusive end offset.

_READ_BUFFER_BYTES = 2**17


class BlockCursor:
    """Reads forward through `blocks`, which start at the offset `position`.

    If the stream raises CorruptArchiveError, the next `skip_to` continues with `reopen(position)`.
    """

    def __init__(
        self, blocks: BlockStream, position: int = 0, reopen: Callable[[int], BlockStream] | None = None
    ) -> None:
        self.position = position
        self._blocks = blocks
        self._buffer = memoryview(b"")
        self._reopen = reopen
        self._has_failed = False

    def fill_buffer(self) -> bool:
        """Fetch a block if the buffer is empty. Return False at the end of the stream."""
        while not self._buffer:
            try:
                self._buffer = memoryview(next(self._blocks))
            except StopIteration:
                return False
            except CorruptArchiveError:
                self._has_failed = True
                raise
        return True

    def read_views(self, size: int) -> Generator[memoryview]:
        """Yield the next `size` bytes without copying them, or fewer at the end of the stream."""
        remaining_bytes = size
        while remaining_bytes > 0 and self.fill_buffer():
            view = self._buffer[:remaining_bytes]
            self._buffer = self._buffer[remaining_bytes:]
            self.position += len(view)
            remaining_bytes -= len(view)
            yield view

    def read(self, size: int) -> bytes:
        """Return the next `size` bytes, or fewer at the end of the stream."""
        return b"".join(self.read_views(size))

    def skip_to(self, position: int) -> None:
        """Discard the bytes before the offset `position`."""
        try:
            for _ in self.read_views(position - self.position):
                pass
        except CorruptArchiveError:
            if not self._reopen:
                raise
        if self._has_failed and self._reopen:
            self._blocks = self._reopen(position)
            self.position = position
            self._has_failed = False

    def close(self) -> None:
        """Close the underlying stream."""
        self._blocks.close()


class _RewindableStream(io.RawIOBase):
    """A seekable file over a forward-only stream. A read at an earlier position reopens the stream."""

    def __init__(self, size: int, open_stream: Callable[[], BlockStream]) -> None:
        self._size = size
        self._open_stream = open_stream
        self._cursor = BlockCursor(open_stream())
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        position = origins[whence] + offset
        if position < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def readall(self) -> bytes:
        return self.read(max(self._size - self._position, 0)) or b""

    def readinto(self, buffer: Any) -> int:
        length = min(len(buffer), self._size - self._position)
        if length <= 0:
            return 0
        if self._position < self._cursor.position:
            self._cursor.close()
            self._cursor = BlockCursor(self._open_stream())
        self._cursor.skip_to(self._position)
        content = self._cursor.read(length)
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)

    def close(self) -> None:
        self._cursor.close()
        super().close()


def open_seekable_stream(size: int, open_stream: Callable[[], BlockStream]) -> io.BufferedReader:
    """Return a seekable file of `size` bytes. It calls `open_stream` again whenever it must read backwards."""
    return io.BufferedReader(_RewindableStream(size, open_stream), _READ_BUFFER_BYTES)


def regroup_blocks(buffers: Iterable[bytes], *, min_size: int = 0, exact_size: int = 0) -> Generator[bytes]:
    """Regroup `buffers` into blocks of at least `min_size`, or of `exact_size`. The last block may be shorter."""
    pending: list[bytes | memoryview] = []
    pending_bytes = 0
    for buffer in buffers:
        remainder: bytes | memoryview = buffer
        while exact_size and pending_bytes + len(remainder) > exact_size:
            view = memoryview(remainder)
            split_offset = exact_size - pending_bytes
            yield b"".join([*pending, view[:split_offset]])
            remainder = view[split_offset:]
            pending = []
            pending_bytes = 0
        pending.append(remainder)
        pending_bytes += len(remainder)
        if pending_bytes >= (exact_size or min_size):
            yield b"".join(pending)
            pending = []
            pending_bytes = 0
    if pending_bytes:
        yield b"".join(pending)
