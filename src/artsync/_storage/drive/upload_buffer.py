"""Buffers a stream ahead of its upload, within the upload's share of memory."""

import hashlib
import mmap
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

from artsync._concurrency import start_daemon_thread
from artsync._disk import BLOCK_BYTES, BlockStream
from artsync._storage.transfer_limits import (
    MAX_SHARED_UPLOAD_BUFFER_BYTES,
    MAX_UPLOAD_BUFFER_BYTES,
    MIB,
    POLL_INTERVAL_SECONDS,
    allocate_buffer,
    upload_budget,
)

# The range of one upload's share of memory.
MIN_BUFFER_BYTES = 8 * MIB
MAX_BUFFER_BYTES = MAX_UPLOAD_BUFFER_BYTES
MAX_BUFFER_COUNT = MAX_SHARED_UPLOAD_BUFFER_BYTES // MIN_BUFFER_BYTES - 1
_MAX_SEGMENT_BYTES = 2 * BLOCK_BYTES


class BufferProgress(NamedTuple):
    """How many bytes the stream has produced, and whether it has ended."""

    size_bytes: int
    is_complete: bool


class _Segment(NamedTuple):
    start: int
    end: int
    content: mmap.mmap
    # The MD5 of the stream from its first byte up to `end`.
    prefix_md5: str


class UploadBuffer:
    """Reads `stream` in a thread, and holds its bytes from `start_offset` up to `end_offset`: about `max_bytes`."""

    def __init__(self, stream: BlockStream, max_bytes: float = MAX_BUFFER_BYTES) -> None:
        self.start_offset = 0
        self.end_offset = 0
        self._max_bytes = max_bytes
        self._md5 = hashlib.md5(usedforsecurity=False)
        self._segments: deque[_Segment] = deque()
        # The bytes before this offset may be evicted.
        self._released_offset = 0
        self._is_complete = False
        self._is_closed = False
        self._error: BaseException | None = None
        self._condition = threading.Condition()
        upload_budget.register_owner(self)
        self._thread = start_daemon_thread(self._read_stream, stream)

    def get_md5(self) -> str:
        """Return the MD5 of the stream so far."""
        return self._md5.hexdigest()

    def wait_past(self, offset: int) -> BufferProgress:
        """Wait until the stream has passed `offset` or has ended. Raises the stream's error."""
        with self._condition:
            self._condition.wait_for(lambda: self.end_offset > offset or self._is_complete or self._error)
            if self._error:
                raise self._error
            return BufferProgress(self.end_offset, self._is_complete)

    def get_prefix_md5s(self, start: int, end: int) -> dict[str, str]:
        """Return MD5s, by decimal offset, that verify a replayed stream up to any offset from `start` to `end`."""
        return {str(segment.end): segment.prefix_md5 for segment in self._get_segments(start, end)}

    def skip_to(self, offset: int, expected_md5s: dict[str, str]) -> bool:
        """Discard the bytes before `offset`, and return whether they match `expected_md5s`, from `get_prefix_md5s`."""
        skipped_bytes = 0
        while True:
            progress = self.wait_past(skipped_bytes)
            if progress.size_bytes >= offset or progress.is_complete:
                break
            skipped_bytes = progress.size_bytes
            self.release_before(skipped_bytes)
        actual_md5s = self.get_prefix_md5s(offset, offset)
        is_match = any(expected_md5s.get(prefix_end) == md5 for prefix_end, md5 in actual_md5s.items())
        self.release_before(offset)
        return is_match

    def read_range(self, start: int, end: int) -> Iterator[memoryview]:
        """Yield the buffered bytes from `start` up to `end`."""
        segments = deque(self._get_segments(start, end))
        while segments:
            # Removed from the deque, so that its memory can be freed once it is sent.
            segment = segments.popleft()
            yield memoryview(segment.content)[max(start - segment.start, 0) : end - segment.start]

    def release_before(self, offset: int, *, evict_lazily: bool = False) -> None:
        """Evict the bytes before `offset`: now, or with `evict_lazily` only when newer bytes need the memory."""
        with self._condition:
            self._released_offset = offset
            if not evict_lazily:
                while self._evict_segment():
                    pass
            self._condition.notify_all()

    def close(self) -> None:
        """Free the memory, and tell the thread to stop."""
        with self._condition:
            self._is_closed = True
            self._segments.clear()
            upload_budget.unregister_owner(self)
            self._condition.notify_all()

    def join_thread(self) -> None:
        """Wait, after `close`, until the thread has closed the stream."""
        self._thread.join()

    def _get_segments(self, start: int, end: int) -> list[_Segment]:
        with self._condition:
            return [segment for segment in self._segments if segment.end >= start and segment.start < end]

    def _evict_segment(self) -> bool:
        """Evict the oldest segment if it is released, and return whether it was."""
        if not self._segments or self._segments[0].end > self._released_offset:
            return False
        segment = self._segments.popleft()
        self.start_offset = segment.end
        upload_budget.release_bytes(self, len(segment.content))
        return True

    def _reserve_memory(self, size_bytes: int) -> bool:
        """Wait until `size_bytes` are reserved. Returns False if the buffer was closed first."""
        while not self._is_closed:
            is_below_limit = self.end_offset - self.start_offset < self._max_bytes
            if is_below_limit and upload_budget.reserve_bytes(self, size_bytes, force=not self._segments):
                return True
            if not self._evict_segment():
                self._condition.wait(POLL_INTERVAL_SECONDS)
        return False

    def _append_segment(self, data: memoryview) -> bool:
        """Append a copy of `data`. Returns False if the buffer is closed."""
        with self._condition:
            if not self._reserve_memory(len(data)):
                return False
        self._md5.update(data)
        content = allocate_buffer(len(data))
        content.write(data)
        with self._condition:
            start = self.end_offset
            self.end_offset += len(content)
            self._segments.append(_Segment(start, self.end_offset, content, self.get_md5()))
            self._condition.notify_all()
        return True

    def _read_stream(self, stream: BlockStream) -> None:
        stream_error = None
        try:
            with closing(stream):
                for block in stream:
                    view = memoryview(block)
                    for offset in range(0, len(view), _MAX_SEGMENT_BYTES):
                        if not self._append_segment(view[offset : offset + _MAX_SEGMENT_BYTES]):
                            return
        except BaseException as error:
            stream_error = error
        with self._condition:
            self._error = stream_error
            self._is_complete = stream_error is None
            self._condition.notify_all()
