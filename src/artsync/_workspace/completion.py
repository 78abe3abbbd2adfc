"""Decides whether a run has finished, from its lease, end signals, idle time and open files."""

import math
import os
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

lazy import psutil

from artsync._clock import Clock
from artsync._state import StateCache
from artsync._tree import is_local_state_path
from artsync._units import format_duration
from artsync._workspace.completion_markers import find_completion_markers
from artsync._workspace.run_lease import LEASE_DURATION_SECONDS, has_active_lease
from artsync._workspace.scan import Scan

# How long a script may go on writing after its end signal. A later write means that the run was resumed.
_MAX_SHUTDOWN_SECONDS = 900
_MAX_CLOCK_SKEW_SECONDS = 1


class CompletionStatus(NamedTuple):
    """Whether a run has finished, and the reason."""

    is_finished: bool
    reason: str
    # Seconds since the last change.
    idle_seconds: float = 0
    # Seconds until the run counts as finished, if nothing changes.
    remaining_seconds: float = math.inf
    # `artsync run` has a lease on it.
    is_leased: bool = False
    # A marker, an exit status or a framework's record says that it has ended.
    has_end_signal: bool = False


class _EndSignal(NamedTuple):
    description: str
    time: float


@dataclass
class CompletionDetector:
    """Detects finished runs. It lists the machine's open files once, so create a new one for each pass."""

    marker_names: tuple[str, ...]
    # Seconds without a change after which a run with an end signal has finished.
    settle_seconds: float
    # Seconds without a change after which a run with no end signal has finished.
    idle_timeout_seconds: float
    state: StateCache
    clock: Clock

    def get_status(
        self, scan: Scan, paired_scan: Scan | None, outcome: dict[str, Any] | None, *, check_open_files: bool = True
    ) -> CompletionStatus:
        """Return the status of the run in `scan`, whose command ended with `outcome`.

        Changes in `paired_scan`, the run's second directory, count too. `check_open_files` enables the search for a
        process that is still writing.
        """
        now = self.clock.now()
        for root in (scan.root, *(scan.root / path for path in scan.nested_runs)):
            if has_active_lease(root, self.state, now):
                subject = "it" if root == scan.root else root
                return CompletionStatus(
                    False, f"`artsync run` holds {subject}", remaining_seconds=LEASE_DURATION_SECONDS, is_leased=True
                )
        if not scan.files:
            return CompletionStatus(False, "it has no files")

        scans = [scan, paired_scan] if paired_scan else [scan]
        idle_seconds = max(now - self._get_last_change_time(scans, now), 0)
        is_idle = idle_seconds >= self.idle_timeout_seconds
        # Open files are checked before the frameworks' records, so that no file of an idle run has to be read.
        writer_description = self.describe_active_writer(scans) if is_idle and check_open_files else None
        signals = self._iterate_end_signals(scan, outcome, read_frameworks=not is_idle or bool(writer_description))

        last_write_time = _get_last_write_time(scans)
        max_shutdown_seconds = max(min(self.idle_timeout_seconds, _MAX_SHUTDOWN_SECONDS), self.settle_seconds)
        for signal in signals:
            if last_write_time - signal.time > max_shutdown_seconds:
                continue
            settle_seconds = (
                self.settle_seconds if writer_description else min(self.settle_seconds, self.idle_timeout_seconds)
            )
            remaining_seconds = settle_seconds - idle_seconds
            if remaining_seconds <= 0:
                return CompletionStatus(True, signal.description, idle_seconds, has_end_signal=True)
            reason = f"{signal.description}, and it is settling"
            return CompletionStatus(False, reason, idle_seconds, remaining_seconds, has_end_signal=True)

        if not is_idle:
            cause = "it was preempted" if outcome and outcome.get("preempted") else "no sign of an end"
            reason = f"{cause}; changed {format_duration(idle_seconds)} ago"
            return CompletionStatus(False, reason, idle_seconds, self.idle_timeout_seconds - idle_seconds)
        if writer_description:
            return CompletionStatus(False, writer_description, idle_seconds)
        return CompletionStatus(True, f"nothing has changed for {format_duration(idle_seconds)}", idle_seconds)

    def describe_active_writer(self, scans: list[Scan]) -> str | None:
        """Describe a local process that has a file below the root of one of `scans` open for writing, if any has."""
        for scan in scans:
            prefix = os.path.join(scan.root, "")
            open_files = self._files_open_for_writing
            index = bisect_left(open_files, (prefix, 0))
            if index < len(open_files):
                path, pid = open_files[index]
                if path.startswith(prefix):
                    return f"process {pid} has {path.removeprefix(prefix)} open for writing"
        return None

    @cached_property
    def _files_open_for_writing(self) -> list[tuple[str, int]]:
        """Return sorted pairs of a path and a process id."""
        # Only Linux reports the mode. Elsewhere, a reader such as TensorBoard would be mistaken for a trainer.
        if not psutil.LINUX:
            return []
        open_files = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError, LookupError):
                for file in process.open_files():
                    if file.mode != "r" and not is_local_state_path(file.path):
                        open_files.append((file.path, process.pid))
        return sorted(open_files)

    def _iterate_end_signals(
        self, scan: Scan, outcome: dict[str, Any] | None, *, read_frameworks: bool
    ) -> Iterator[_EndSignal]:
        for marker_name in self.marker_names:
            with suppress(OSError):
                stat_result = os.lstat(Path(scan.root, marker_name))
                write_time = _get_write_time(stat_result.st_mtime_ns, stat_result.st_ctime_ns)
                yield _EndSignal(f"it has the marker {marker_name}", write_time)

        # A preempted trainer may exit with status 0, and have W&B or MLflow record an end.
        preemption_time = -math.inf
        if outcome and outcome.get("preempted"):
            preemption_time = outcome["ended"]
        elif outcome and outcome.get("status") == 0:
            yield _EndSignal("its command exited with status 0", outcome["ended"])

        if read_frameworks:
            for marker in find_completion_markers(scan.get_tree()):
                entry = scan.entries[marker.path]
                write_time = _get_write_time(entry.mtime_ns, entry.ctime_ns)
                if write_time > preemption_time + self.settle_seconds:
                    yield _EndSignal(marker.description, write_time)

    def _get_last_change_time(self, scans: list[Scan], now: float) -> float:
        """Return when a file in `scans` last changed. It uses ctimes, which a copy cannot preserve."""
        now_ns = now * 1e9
        newest_ns = 0
        for scan in scans:
            for entry in scan.files:
                newest_ns = max(newest_ns, entry.ctime_ns, entry.mtime_ns if entry.mtime_ns < now_ns else 0)
        change_time = newest_ns / 1e9
        if change_time < now - self.idle_timeout_seconds:
            return change_time

        # A file server's clock may be ahead. Then the change is dated from when it was first seen.
        cache_key = str(scans[0].root)
        fingerprint = "".join(scan.fingerprint for scan in scans)
        first_seen = self.state.get("first-seen", cache_key)
        if first_seen.get("fingerprint") == fingerprint:
            return min(change_time, float(first_seen["time"]))
        if change_time > now + _MAX_CLOCK_SKEW_SECONDS:
            self.state.put("first-seen", cache_key, {"fingerprint": fingerprint, "time": now})
        return min(change_time, now)


def _get_last_write_time(scans: list[Scan]) -> float:
    """Return when a regular file in `scans` was last written. Links are ignored, since a copy resets their times."""
    last_write_time = 0.0
    for scan in scans:
        for entry in scan.files:
            if entry.kind == "file":
                last_write_time = max(last_write_time, _get_write_time(entry.mtime_ns, entry.ctime_ns))
    return last_write_time


def _get_write_time(mtime_ns: int, ctime_ns: int) -> float:
    return min(mtime_ns, ctime_ns) / 1e9
