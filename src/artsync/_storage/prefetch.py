"""Downloads a planned sequence of byte ranges ahead of the reader, on several connections."""

import math
import mmap
import threading
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import accumulate

from artsync._concurrency import start_daemon_thread
from artsync._disk import BLOCK_BYTES, BlockStream
from artsync._storage.base import ObjectInfo, Store
from artsync._storage.transfer_limits import (
    MAX_DOWNLOAD_BUFFER_BYTES,
    MIB,
    POLL_INTERVAL_SECONDS,
    allocate_buffer,
    download_budget,
    get_connection_limiter,
)

# An object, a start offset and an exclusive end offset.
type ObjectRange = tuple[ObjectInfo, int, int]

# A smaller request spends more time on its round trip than on its bytes.
_MIN_SEGMENT_BYTES = 2 * MIB
# Segments beyond one for each connection, so that downloads continue while the first segment is consumed.
_EXTRA_SEGMENT_COUNT = 3
_MAX_RECYCLED_BUFFERS = 2


@dataclass
class _Segment:
    """The portion of a range that one request downloads."""

    range_index: int
    start: int
    size: int
    buffer: mmap.mmap
    received_bytes: int = 0
    error: BaseException | None = None
    is_discarded: bool = False


class Prefetcher:
    """A context manager that downloads `ranges` from `store` in the background.

    The caller should read the ranges in order. It may skip or abandon any of them, and may read unplanned ranges.
    """

    def __init__(self, store: Store, ranges: Sequence[ObjectRange]) -> None:
        self._store = store
        self._ranges = [(info, start, end) for info, start, end in ranges if start < end]
        # The number of planned bytes before each range, followed by the total.
        self._cumulative_bytes = [0, *accumulate(end - start for _, start, end in self._ranges)]
        self._indexes_by_range: defaultdict[ObjectRange, deque[int]] = defaultdict(deque)
        self._segments: deque[_Segment] = deque()
        # Filling newly mapped memory costs ten times as much as filling a used buffer.
        self._recycled_buffers: deque[mmap.mmap] = deque(maxlen=_MAX_RECYCLED_BUFFERS)
        self._first_unread_index = 0
        # The range in which the next segment starts, and its offset in that range.
        self._next_range_index = 0
        self._next_offset = 0
        self._lock = threading.Lock()
        self._data_received = threading.Condition(self._lock)
        self._memory_released = threading.Condition(self._lock)

    def __enter__(self) -> Prefetcher:
        total_bytes = self._cumulative_bytes[-1]
        needs_several_requests = len(self._ranges) > 1 or total_bytes > 2 * _MIN_SEGMENT_BYTES
        if not needs_several_requests or self._store.health.has_readahead():
            return self
        for index, object_range in enumerate(self._ranges):
            self._indexes_by_range[object_range].append(index)
        download_budget.register_owner(self)
        max_segment_count = len(self._ranges) + total_bytes // _MIN_SEGMENT_BYTES
        for _ in range(min(self._store.max_transfers, max_segment_count)):
            start_daemon_thread(self._run_worker)
        return self

    def __exit__(self, *exception_info: object) -> None:
        with self._lock:
            self._first_unread_index = len(self._ranges)
            self._discard_ranges_before(len(self._ranges))
            self._recycled_buffers.clear()
            download_budget.unregister_owner(self)

    def read(self, info: ObjectInfo, start: int, end: int) -> BlockStream:
        """Yield the bytes of `info` from `start` up to `end`. Bytes that were not prefetched come from the store."""
        range_index = self._start_range((info, start, end))
        position = start
        if range_index is not None:
            try:
                while position < end and (block := self._wait_for_block(range_index, position)):
                    position += len(block)
                    yield block
            finally:
                with self._lock:
                    self._discard_ranges_before(range_index + 1)
        if position < end:
            yield from self._store.read(info, position, end)

    def _start_range(self, object_range: ObjectRange) -> int | None:
        """Skip to the next planned occurrence of `object_range`, and return its index, or None if there is none."""
        with self._lock:
            indexes = self._indexes_by_range.get(object_range)
            while indexes:
                index = indexes.popleft()
                if index >= self._first_unread_index:
                    self._first_unread_index = index + 1
                    self._discard_ranges_before(index)
                    return index
        return None

    def _wait_for_block(self, range_index: int, position: int) -> bytes:
        """Return the block at `position`, or no bytes if the range at `range_index` is no longer prefetched."""
        with self._lock:
            segment = self._wait_for_segment(range_index, position)
            if segment is None:
                return b""
            block_start = position - segment.start
            block_end = min(segment.received_bytes, block_start + BLOCK_BYTES)
            if block_end == segment.size:
                # Copy under the lock, because a worker may reuse the buffer as soon as it is released.
                block = segment.buffer[block_start:block_end]
                self._recycled_buffers.append(segment.buffer)
                self._discard_first_segment()
                return block
        return segment.buffer[block_start:block_end]

    def _wait_for_segment(self, range_index: int, position: int) -> _Segment | None:
        """Return the first segment when it has data at `position`. The caller holds the lock."""
        while self._first_unread_index == range_index + 1:
            if self._segments and self._segments[0].range_index == range_index:
                segment = self._segments[0]
                if segment.start + segment.received_bytes > position:
                    return segment
                if segment.error:
                    raise segment.error
            elif self._next_range_index > range_index:
                return None
            self._data_received.wait()
        return None  # The reader has started a later range.

    def _discard_ranges_before(self, range_index: int) -> None:
        while self._segments and self._segments[0].range_index < range_index:
            self._discard_first_segment()
        if self._next_range_index < range_index:
            self._next_range_index = range_index
            self._next_offset = 0
        self._data_received.notify_all()

    def _discard_first_segment(self) -> None:
        segment = self._segments.popleft()
        segment.is_discarded = True
        download_budget.release_bytes(self, max(segment.size, mmap.PAGESIZE))
        self._memory_released.notify()

    def _choose_segment_size(self) -> int:
        """Return the size of the next segment in bytes."""
        connection_count = self._store.max_transfers
        assigned_bytes = self._cumulative_bytes[self._next_range_index] + self._next_offset
        unassigned_bytes = self._cumulative_bytes[-1] - assigned_bytes
        target_bytes = min(
            MAX_DOWNLOAD_BUFFER_BYTES // (connection_count + _EXTRA_SEGMENT_COUNT),
            assigned_bytes // 3,  # Small at the start, so that the first bytes arrive early.
            unassigned_bytes // connection_count,  # Small at the end, so that all connections finish together.
        )
        target_bytes = max(target_bytes, _MIN_SEGMENT_BYTES)
        # Split the rest of the range equally, so that buffers can be recycled.
        remaining_range_bytes = self._cumulative_bytes[self._next_range_index + 1] - assigned_bytes
        segment_count = max(round(remaining_range_bytes / target_bytes), 1)
        return math.ceil(remaining_range_bytes / segment_count)

    def _claim_segment(self) -> _Segment | None:
        """Wait for memory, and return the next segment to download, or None at the end of the plan."""
        with self._lock:
            while self._next_range_index < len(self._ranges):
                size_bytes = self._choose_segment_size()
                if download_budget.reserve_bytes(self, max(size_bytes, mmap.PAGESIZE)):
                    return self._append_segment(size_bytes)
                if not self._segments:
                    # Other transfers hold the memory and may depend on this one, so waiting could deadlock.
                    size_bytes = min(size_bytes, _MIN_SEGMENT_BYTES // 2)
                    download_budget.reserve_bytes(self, max(size_bytes, mmap.PAGESIZE), force=True)
                    return self._append_segment(size_bytes)
                self._memory_released.wait(POLL_INTERVAL_SECONDS)
        return None

    def _append_segment(self, size_bytes: int) -> _Segment:
        _, start, end = self._ranges[self._next_range_index]
        segment = _Segment(self._next_range_index, start + self._next_offset, size_bytes, self._get_buffer(size_bytes))
        self._segments.append(segment)
        self._next_offset += size_bytes
        if start + self._next_offset == end:
            self._next_range_index += 1
            self._next_offset = 0
        return segment

    def _get_buffer(self, size_bytes: int) -> mmap.mmap:
        max_buffer_bytes = size_bytes + size_bytes // 8
        for buffer in self._recycled_buffers:
            if size_bytes <= len(buffer) <= max_buffer_bytes:
                self._recycled_buffers.remove(buffer)
                buffer.seek(0)
                return buffer
        return allocate_buffer(size_bytes)

    def _run_worker(self) -> None:
        try:
            while segment := self._claim_segment():
                self._download_segment(segment)
                del segment  # Otherwise its buffer would stay allocated while the next claim waits.
        except OSError, MemoryError:  # No buffer could be allocated, so the reader fetches the rest directly.
            with self._lock:
                self._discard_ranges_before(len(self._ranges))

    def _download_segment(self, segment: _Segment) -> None:
        info, _, _ = self._ranges[segment.range_index]
        try:
            with get_connection_limiter(self._store.max_transfers).acquire_connection():
                if segment.is_discarded:
                    return
                with closing(self._store.read(info, segment.start, segment.start + segment.size)) as blocks:
                    self._fill_segment(segment, blocks)
        except BaseException as error:
            with self._lock:
                segment.error = error
                self._data_received.notify_all()

    def _fill_segment(self, segment: _Segment, blocks: BlockStream) -> None:
        for block in blocks:
            segment.buffer.write(block)
            with self._lock:
                if segment.is_discarded:
                    return
                segment.received_bytes += len(block)
                if segment is self._segments[0]:
                    self._data_received.notify_all()
