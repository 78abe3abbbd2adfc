"""Turns compression off while the CPU, and not the network, limits an upload."""

import threading
import time
from collections.abc import Callable, Iterable

from artsync._disk import BlockStream
from artsync._zip.codec import is_highly_compressible

_WARM_UP_BYTES = 16 * 2**20
# For all streams together. It is long enough for each stream to fill its upload buffer for a new part.
_MAX_SLACK_SECONDS = 10.0
# A cold disk delays the first blocks, which predicts nothing about the rest.
_INITIAL_SLACK_SECONDS = 1.0


class AdaptiveCompression:
    """Decides for all streams of a push: they compress while they wait longer for the network than it waits for them.

    It measures wall-clock time with `get_time`, so cores that a trainer occupies count as unavailable.
    """

    def __init__(self, get_time: Callable[[], float] = time.monotonic) -> None:
        self._get_time = get_time
        self._lock = threading.Lock()
        self._produced_bytes = 0
        self._sent_bytes = 0
        self._slack_seconds = _INITIAL_SLACK_SECONDS  # Time spent by the consumers, minus that of the producers.

    def record_sent_bytes(self, size_bytes: int) -> None:
        """Record that `size_bytes` more have been uploaded."""
        with self._lock:
            self._sent_bytes += size_bytes

    def measure_stream(self, blocks: Iterable[bytes]) -> BlockStream:
        """Yield `blocks`, and measure the time to produce each against the time to consume it."""
        requested_at = self._get_time()
        for block in blocks:
            produced_at = self._get_time()
            production_seconds = produced_at - requested_at
            yield block
            requested_at = self._get_time()
            consumption_seconds = requested_at - produced_at
            self._record_block(len(block), consumption_seconds - production_seconds)

    def should_compress(self, block: bytes) -> bool:
        """Return whether to compress `block`. Highly compressible data is always compressed."""
        return self._slack_seconds >= 0 or is_highly_compressible(block)

    def _record_block(self, size_bytes: int, slack_seconds: float) -> None:
        with self._lock:
            self._produced_bytes += size_bytes
            # At first the streams only fill their upload buffers, and the network is not waiting for them.
            is_warmed_up = self._sent_bytes >= max(_WARM_UP_BYTES, self._produced_bytes * 2 / 3)
            if slack_seconds > 0 or is_warmed_up:
                total_seconds = self._slack_seconds + slack_seconds
                self._slack_seconds = min(max(total_seconds, -_MAX_SLACK_SECONDS), _MAX_SLACK_SECONDS)


class CompressionDecisions:
    """Remembers the decisions of `policy` for one stream, so that a replay of the stream has the same bytes."""

    def __init__(self, policy: AdaptiveCompression) -> None:
        self.policy = policy
        self._decisions: dict[tuple[bytes, int], bool] = {}

    def should_compress(self, member_name: bytes, offset: int, block: bytes) -> bool:
        """Return whether to compress `block`, which `member_name` and `offset` identify."""
        key = (member_name, offset)
        if key not in self._decisions:
            self._decisions[key] = self.policy.should_compress(block)
        return self._decisions[key]
