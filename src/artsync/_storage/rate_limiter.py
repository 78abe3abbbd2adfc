"""Rate limits on requests and bandwidth, shared between threads."""

import math
import threading
from collections.abc import Iterable, Iterator
from functools import cache

from artsync._clock import Clock
from artsync._disk import BlockStream

_MAX_SLICE_BYTES = 2**18
_BANDWIDTH_BURST_SECONDS = 0.05


class RateLimiter:
    """A thread-safe token bucket that holds `burst` tokens and gains `per_second` tokens each second."""

    def __init__(self, per_second: float, burst: float) -> None:
        self._tokens_per_second = per_second
        self._burst_seconds = burst / per_second
        self._empty_time = -math.inf  # The time at which the bucket's balance is zero.
        self._lock = threading.Lock()

    def acquire_tokens(self, token_count: float, clock: Clock, max_wait_seconds: float = math.inf) -> None:
        """Take `token_count` tokens, and sleep on `clock` until they are available.

        The sleep is limited to `max_wait_seconds`. Later callers wait for the remainder.
        """
        with self._lock:
            now = clock.monotonic()
            ready_time = max(self._empty_time, now - self._burst_seconds) + token_count / self._tokens_per_second
            self._empty_time = ready_time
        if ready_time > now:
            clock.sleep(min(ready_time - now, max_wait_seconds))

    def end_burst(self, clock: Clock) -> None:
        """Discard the tokens that have accumulated up to the current time of `clock`."""
        with self._lock:
            self._empty_time = max(self._empty_time, clock.monotonic())


@cache
def _get_bandwidth_limiter(bytes_per_second: int) -> RateLimiter:
    return RateLimiter(bytes_per_second, burst=bytes_per_second * _BANDWIDTH_BURST_SECONDS)


def throttle_block(block: bytes | memoryview, bytes_per_second: int, clock: Clock) -> Iterator[memoryview]:
    """Yield `block` in small slices, sleeping on `clock` as needed.

    All transfers in the process share `bytes_per_second`. Zero means no limit.
    """
    view = memoryview(block)
    slice_bytes = min(_MAX_SLICE_BYTES, bytes_per_second or _MAX_SLICE_BYTES)
    for offset in range(0, len(view), slice_bytes):
        clock.check_cancelled()
        block_slice = view[offset : offset + slice_bytes]
        if bytes_per_second:
            _get_bandwidth_limiter(bytes_per_second).acquire_tokens(len(block_slice), clock)
        yield block_slice


def wait_for_bandwidth(block: bytes | memoryview, bytes_per_second: int, clock: Clock) -> None:
    """Sleep on `clock` until `bytes_per_second` allows the transfer of `block`."""
    for _ in throttle_block(block, bytes_per_second, clock):
        pass


def throttle_blocks(blocks: Iterable[bytes], bytes_per_second: int, clock: Clock) -> BlockStream:
    """Yield `blocks` unchanged, sleeping on `clock` to stay within `bytes_per_second`."""
    for block in blocks:
        wait_for_bandwidth(block, bytes_per_second, clock)
        yield block
