"""Decides when a live run is scanned and when its snapshot is due, and warns if its disk is filling meanwhile."""

import logging
import math
import shutil
from pathlib import Path

from artsync._context import Context
from artsync._nodes.projection import compute_saves_signature
from artsync._sync.diff import compute_checkpoint_signature
from artsync._sync.scanner import Workspace
from artsync._units import format_count, format_size
from artsync._workspace.run_state import TrackingRef

# The delay after a scan, as a multiple of the scan's duration.
_SCAN_DELAY_FACTOR = 20
_MIN_POLL_INTERVAL_SECONDS = 1
# A run is polled this many times in a period as long as it has been quiet.
_POLLS_PER_QUIET_PERIOD = 100
# Before a retry that follows a successful attempt. The first failure already doubles it.
_BASE_BACKOFF_SECONDS = 5
_MAX_BACKOFF_SECONDS = 300
_MAX_BACKOFF_EXPONENT = 10
_LOW_SPACE_THRESHOLD_CHECKPOINTS = 10

log = logging.getLogger(__name__)


class ScanThrottle:
    """Limits how often a large run is scanned."""

    def __init__(self) -> None:
        self._previous_scan_seconds = 0.0

    def compute_delay_seconds(self, scan_seconds: float) -> float:
        """Return how many seconds to wait after a scan that took `scan_seconds`.

        A single slow scan does not count, since the machine may only have been busy.
        """
        typical_scan_seconds = min(scan_seconds, self._previous_scan_seconds)
        self._previous_scan_seconds = scan_seconds
        return typical_scan_seconds * _SCAN_DELAY_FACTOR


class SnapshotScheduler:
    """Schedules the snapshots of one run. The first interval starts no earlier than `last_attempt_time`."""

    def __init__(self, last_attempt_time: float = -math.inf) -> None:
        self._last_attempt_time = last_attempt_time
        # Signatures of the run's checkpoints at the last scan, and at the last attempt.
        self._scanned_signature = ""
        self._attempted_signature = ""
        # The attempts that have not brought those checkpoints into the archive.
        self._retry_count = 0

    def compute_delay_seconds(self, context: Context, run: Workspace, quiet_seconds: float = 0) -> float:
        """Return the seconds until `run`, unmodified for `quiet_seconds`, is due for a snapshot or for another scan.

        A result of zero or less means that a snapshot is due now.
        """
        schedule = context.config.snapshot_schedule
        now = context.clock.now()
        tracking_ref = run.run_state.get_tracking_ref(context.destination, run.name)
        delays = [math.inf]
        if schedule.interval_seconds:
            delays.append(self._compute_interval_delay(run, tracking_ref, schedule.interval_seconds, now))
        if schedule.on_each_checkpoint:
            if self._detect_new_checkpoint(context, run, tracking_ref):
                delays.append(self._compute_retry_delay(now))
            # The run is also polled, since file events may not arrive, as on NFS.
            delays.append(max(_MIN_POLL_INTERVAL_SECONDS, quiet_seconds / _POLLS_PER_QUIET_PERIOD))
        return min(delays)

    def record_attempt(self, now: float, *, has_failed: bool) -> None:
        """Record that a snapshot of the last scanned state ended at `now`, and whether it `has_failed`."""
        if self._scanned_signature == self._attempted_signature:
            self._retry_count = min(self._retry_count + 1, _MAX_BACKOFF_EXPONENT)
        else:
            self._retry_count = int(has_failed)
        self._last_attempt_time = now
        self._attempted_signature = self._scanned_signature

    def _compute_interval_delay(
        self, run: Workspace, tracking_ref: TrackingRef | None, interval_seconds: float, now: float
    ) -> float:
        last_push_time = tracking_ref.sync_time if tracking_ref else -math.inf
        remaining_seconds = max(last_push_time, self._last_attempt_time) + interval_seconds - now
        if 0 < remaining_seconds <= interval_seconds:  # It exceeds the interval if the clock was set back.
            return remaining_seconds
        has_changed = not tracking_ref or tracking_ref.cache.fingerprint != run.fingerprint
        return 0 if has_changed else interval_seconds

    def _detect_new_checkpoint(self, context: Context, run: Workspace, tracking_ref: TrackingRef | None) -> bool:
        """Update the scanned signature, and return whether `run` has checkpoints that the last push did not see."""
        if context.config.node or run.run_state.node_registration:
            signature = compute_saves_signature(context, run)
        else:
            signature = compute_checkpoint_signature(context.find_checkpoints(run.scan.get_tree(), is_active=True))
        if run.external_scan and (
            not tracking_ref or not tracking_ref.cache.fingerprint.endswith(run.external_fingerprint)
        ):
            self._scanned_signature = signature + run.external_fingerprint
            return True
        self._scanned_signature = signature
        return bool(signature) and (not tracking_ref or tracking_ref.cache.checkpoint_signature != signature)

    def _compute_retry_delay(self, now: float) -> float:
        if self._scanned_signature != self._attempted_signature:
            return 0
        backoff_seconds = min(_BASE_BACKOFF_SECONDS * 2.0**self._retry_count, _MAX_BACKOFF_SECONDS)
        return self._last_attempt_time + backoff_seconds - now


class DiskSpaceMonitor:
    """Warns of low disk space while there is still time to act, and again each time that the free space halves."""

    def __init__(self) -> None:
        # By run directory, in checkpoints.
        self._warning_thresholds: dict[Path, int] = {}

    def warn_if_low(self, context: Context, run: Workspace) -> None:
        """Warn if the uploads of `run` lag behind its checkpoints, and its disk can hold few more."""
        if not context.config.snapshot_schedule.on_each_checkpoint:
            return
        catalog = context.find_checkpoints(run.scan.get_tree(), is_active=True)
        tracking_ref = run.run_state.get_tracking_ref(context.destination, run.name)
        pushed_time_ns = tracking_ref.seen_ctime_ns if tracking_ref else 0
        unpushed_checkpoints = []
        for checkpoint in catalog.checkpoints:
            if checkpoint.complete and checkpoint.mtime_ns > pushed_time_ns:
                unpushed_checkpoints.append(checkpoint)
        if len(unpushed_checkpoints) < 2:  # A single one is just being uploaded.
            self._warning_thresholds.pop(run.root, None)
            return
        try:
            free_bytes = shutil.disk_usage(run.root).free
        except OSError:
            return
        checkpoint_capacity = free_bytes // max(unpushed_checkpoints[-1].size, 1)
        if checkpoint_capacity < self._warning_thresholds.get(run.root, _LOW_SPACE_THRESHOLD_CHECKPOINTS):
            self._warning_thresholds[run.root] = (checkpoint_capacity + 1) // 2
            log.warning(
                "Uploads of %s are falling behind, and its disk is running out: %s not yet pushed, and the %s "
                "that are free hold %d more. Save less often, or free some space.",
                run.root,
                format_count(len(unpushed_checkpoints), "checkpoint"),
                format_size(free_bytes),
                checkpoint_capacity,
            )
