"""The one retry loop for optimistic concurrency: read, plan and commit again after another writer got in first."""

import logging
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from artsync._clock import Clock
from artsync._errors import ArtsyncError, ConflictError

MIN_ATTEMPT_SECONDS = 0.05
# A longer attempt was uploading, and its parts are reused by the next one.
MAX_ATTEMPT_SECONDS = 5
MIN_BACKOFF_SLOTS = 8

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RetryPolicy:
    """When and how often `retry_on_conflict` repeats an operation."""

    clock: Clock
    # Called after each failure. True means that another writer has made progress, so a retry can succeed.
    is_lost_race: Callable[[ArtsyncError], bool] = lambda error: True
    max_lost_races: int = 100
    # One delay in seconds for each permitted retry after a failure that is not a lost race.
    stall_delays: Sequence[float] = ()
    # How many writers are expected to compete.
    writer_count: int = 1
    retried_errors: tuple[type[ArtsyncError], ...] = (ConflictError,)


def retry_on_conflict[T](operation: Callable[[], T], policy: RetryPolicy) -> T:
    """Call `operation` until it returns, or until `policy` permits no more retries; then raise its last error."""
    stall_delays = list(policy.stall_delays)
    lost_race_count = 0
    while True:
        start_time = policy.clock.monotonic()
        try:
            return operation()
        except policy.retried_errors as error:
            attempt_seconds = policy.clock.monotonic() - start_time
            if lost_race_count < policy.max_lost_races and policy.is_lost_race(error):
                lost_race_count += 1
                delay = _choose_backoff_delay(attempt_seconds, lost_race_count, policy.writer_count)
                log.debug("Trying again in %.1f s: %s", delay, error)
            elif stall_delays:
                delay = stall_delays.pop(0)
                log.info("Trying again in %.0f s: %s", delay, error)
            else:
                raise
        policy.clock.sleep(delay)


def _choose_backoff_delay(attempt_seconds: float, lost_race_count: int, writer_count: int) -> float:
    """Only one commit succeeds in the time of one attempt, so competing writers spread over several such slots."""
    slot_seconds = min(max(attempt_seconds, MIN_ATTEMPT_SECONDS), MAX_ATTEMPT_SECONDS)
    slot_count = min(4**lost_race_count, max(2 * writer_count, MIN_BACKOFF_SLOTS))
    return random.uniform(0, slot_seconds * slot_count)
