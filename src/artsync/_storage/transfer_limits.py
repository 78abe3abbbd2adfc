"""Process-wide limits on the connections and the buffer memory that transfers use."""

import mmap
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

MIB = 2**20
# How often a blocked transfer checks whether another one has released memory.
POLL_INTERVAL_SECONDS = 0.05
MAX_UPLOAD_BUFFER_BYTES = 136 * MIB
# Concurrent uploads get less in total, since each stream also has its own thread and compressor.
MAX_SHARED_UPLOAD_BUFFER_BYTES = 80 * MIB
MAX_DOWNLOAD_BUFFER_BYTES = 64 * MIB
# Keeps the whole process under 256 MiB.
_MAX_TOTAL_BUFFER_BYTES = 152 * MIB


def allocate_buffer(size_bytes: int) -> mmap.mmap:
    """Allocate `size_bytes` that return to the OS when freed. malloc would keep a heap for each thread."""
    populate_flag = getattr(mmap, "MAP_POPULATE", 0)
    if populate_flag:  # Cheaper than one fault for each page.
        return mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | populate_flag)
    return mmap.mmap(-1, size_bytes, access=mmap.ACCESS_COPY)


class ConnectionLimiter:
    """Limits the number of concurrent connections, and grants them in FIFO order.

    A holder must block only on the network. An upload that carries over archived files waits for a download, so with
    one connection, a download that held it until its bytes were consumed would deadlock.
    """

    def __init__(self, max_connections: int) -> None:
        self._max_connections = max_connections
        self._holding_thread_ids: set[int] = set()
        self._waiting_thread_ids: deque[int] = deque()
        self._condition = threading.Condition()

    def has_waiters(self) -> bool:
        """Return whether any thread is waiting for a connection."""
        return bool(self._waiting_thread_ids)

    def is_held_by_current_thread(self) -> bool:
        """Return whether the current thread holds a connection."""
        return threading.get_ident() in self._holding_thread_ids

    @contextmanager
    def acquire_connection(self) -> Iterator[None]:
        """Wait for a connection, and hold it for the duration of the context."""
        thread_id = threading.get_ident()

        def can_acquire() -> bool:
            return self._waiting_thread_ids[0] == thread_id and len(self._holding_thread_ids) < self._max_connections

        with self._condition:
            self._waiting_thread_ids.append(thread_id)
            try:
                self._condition.wait_for(can_acquire)
                self._holding_thread_ids.add(thread_id)
            finally:
                self._waiting_thread_ids.remove(thread_id)
                self._condition.notify_all()
        try:
            yield
        finally:
            with self._condition:
                self._holding_thread_ids.remove(thread_id)
                self._condition.notify_all()


@cache
def get_connection_limiter(max_connections: int) -> ConnectionLimiter:
    """Return the process-wide limiter for `max_connections`."""
    return ConnectionLimiter(max_connections)


class MemoryBudget:
    """Divides the buffer memory of one direction (upload or download) equally among its transfers.

    The two directions also share _MAX_TOTAL_BUFFER_BYTES, which is less than the sum of their limits.
    """

    _lock = threading.RLock()
    _total_used_bytes = 0

    def __init__(self, max_bytes: int, max_shared_bytes: int, guaranteed_bytes: int) -> None:
        """Allow a single transfer `max_bytes`, and concurrent transfers `max_shared_bytes` in total.

        `guaranteed_bytes` are available regardless of what the other direction uses.
        """
        self._max_bytes = max_bytes
        self._max_shared_bytes = max_shared_bytes
        self._guaranteed_bytes = guaranteed_bytes
        self._bytes_by_owner: dict[object, int] = {}
        self._used_bytes = 0

    def register_owner(self, owner: object) -> None:
        """Add `owner` to the transfers that share the budget."""
        with self._lock:
            self._bytes_by_owner[owner] = 0

    def unregister_owner(self, owner: object) -> None:
        """Remove `owner`, and release all its memory."""
        with self._lock:
            self.release_bytes(owner, self._bytes_by_owner.get(owner, 0))
            self._bytes_by_owner.pop(owner, None)

    def reserve_bytes(self, owner: object, size_bytes: int, *, force: bool = False) -> bool:
        """Reserve `size_bytes` for `owner` if the limits allow it, and return whether they did.

        `force` ignores the limits. It is for the minimum that a transfer needs to make progress.
        """
        with self._lock:
            if not force and not self._is_within_limits(owner, size_bytes):
                return False
            self._add_usage(owner, size_bytes)
            return True

    def release_bytes(self, owner: object, size_bytes: int) -> None:
        """Release `size_bytes` that `owner` has reserved."""
        with self._lock:
            self._add_usage(owner, -size_bytes)

    def _is_within_limits(self, owner: object, size_bytes: int) -> bool:
        used_bytes = self._used_bytes + size_bytes
        total_used_bytes = MemoryBudget._total_used_bytes + size_bytes
        exceeds_limit = used_bytes > self._max_bytes or total_used_bytes > _MAX_TOTAL_BUFFER_BYTES
        if exceeds_limit and used_bytes > self._guaranteed_bytes:
            return False
        owner_count = len(self._bytes_by_owner)
        max_owner_bytes = self._max_bytes if owner_count == 1 else self._max_shared_bytes // owner_count
        return self._bytes_by_owner[owner] + size_bytes <= max_owner_bytes

    def _add_usage(self, owner: object, size_bytes: int) -> None:
        if owner in self._bytes_by_owner:
            self._bytes_by_owner[owner] += size_bytes
            self._used_bytes += size_bytes
            MemoryBudget._total_used_bytes += size_bytes


upload_budget = MemoryBudget(MAX_UPLOAD_BUFFER_BYTES, MAX_SHARED_UPLOAD_BUFFER_BYTES, guaranteed_bytes=80 * MIB)
download_budget = MemoryBudget(MAX_DOWNLOAD_BUFFER_BYTES, MAX_DOWNLOAD_BUFFER_BYTES, guaranteed_bytes=24 * MIB)
