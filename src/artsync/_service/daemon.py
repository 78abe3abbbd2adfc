"""The event loop of `watch`: syncs each run whenever it is due."""

import logging
import math
import os
import queue
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from artsync._concurrency import WorkerPool
from artsync._context import Context
from artsync._errors import LockTimeoutError
from artsync._service.events import FileEventMonitor
from artsync._service.heartbeat import Heartbeat, notify_systemd
from artsync._service.push_executor import MAX_CONCURRENT_PUSHES, PushOutcome
from artsync._service.scheduler import ScanThrottle
from artsync._service.sync import Syncer, count_waiting_and_failing
from artsync._units import format_duration
from artsync._workspace.discovery import RunRoot

# Between two scans of one run, however low `settle` is.
_MIN_SCAN_INTERVAL_SECONDS = 0.25
# Added to a run's delay, so that the scan falls after the awaited time.
_SCAN_DELAY_MARGIN_SECONDS = 0.01
# From a file event until the run is scanned for a new checkpoint.
_CHECKPOINT_DEBOUNCE_SECONDS = 1
_ROOT_CHECK_INTERVAL_SECONDS = 1
_MAX_CLEANUP_DELAY_SECONDS = 120
_INITIAL_BACKOFF_SECONDS = 10
_MAX_BACKOFF_RESCAN_COUNT = 15
_MAX_BACKOFF_EXPONENT = 30

log = logging.getLogger(__name__)


class Daemon:
    """Watches `roots`, and calls `on_outcome` with each outcome that is news.

    Only the loop's thread changes the schedule. Other threads queue callbacks for it. All times are readings of
    `Clock.elapsed`.
    """

    def __init__(self, context: Context, roots: Sequence[RunRoot], on_outcome: Callable[[PushOutcome], None]) -> None:
        self._context = context
        self._config = context.config
        self._clock = context.clock
        self._roots = roots
        self._on_outcome = on_outcome
        # None only wakes the loop.
        self._callbacks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._syncer = Syncer(context, lambda outcome: self._callbacks.put(partial(self._handle_outcome, outcome)))

        # One entry for each run, however many events it has had. The key None means that the set of runs changed.
        self._event_times: dict[Path | None, float] = {}
        self._due_times: dict[Path, float] = {}
        self._earliest_scan_times: dict[Path, float] = {}
        self._scan_throttles: dict[Path, ScanThrottle] = defaultdict(ScanThrottle)
        # Consecutive failures. The key None is the destination.
        self._failure_counts: Counter[Path | None] = Counter()
        self._active_runs: set[Path] = set()
        self._last_outcomes: dict[Path, PushOutcome] = {}
        self._root_failures: list[PushOutcome] = []
        self._cleanup_failures: list[PushOutcome] = []

        self._next_rescan_time = 0.0
        self._pause_end_time: float | None = None
        self._cleanup_request_time: float | None = None
        self._is_cleaning = False
        self._is_status_stale = False

    def run(self) -> None:
        """Run the loop. It ends only with an exception, such as `Stopped`."""
        storm_pause_seconds = max(self._get_debounce_seconds(), _ROOT_CHECK_INTERVAL_SECONDS)
        monitor = FileEventMonitor(self._roots, self._record_file_event, storm_pause_seconds)
        root_names = [str(root) for root in self._roots]
        try:
            monitor.restart_if_needed()
            with (
                WorkerPool(self._clock, MAX_CONCURRENT_PUSHES) as workers,
                Heartbeat(self._context, root_names) as heartbeat,
            ):
                log.info("Watching %s for %s", ", ".join(root_names), self._context.destination)
                while True:
                    self._clock.check_cancelled()
                    heartbeat.send_if_due()
                    if monitor.restart_if_needed():
                        self._next_rescan_time = 0
                    self._start_due_work(workers)
                    self._run_callbacks(min(heartbeat.interval_seconds, _ROOT_CHECK_INTERVAL_SECONDS))
                    self._publish_status()
        finally:
            monitor.stop()

    def _record_file_event(self, path: Path | None) -> None:
        is_first_event = path not in self._event_times
        # A checkpoint is due once it is complete, so later events, such as the log's, must not postpone the scan.
        if is_first_event or not self._config.snapshot_schedule.on_each_checkpoint:
            self._event_times[path] = self._clock.monotonic()
        if is_first_event:
            self._callbacks.put(None)

    def _start_due_work(self, workers: WorkerPool) -> None:
        now = self._clock.monotonic()
        if self._update_pause(now):
            return
        self._schedule_changed_runs(now)
        periodic_paths: set[Path] = set()
        if now >= self._next_rescan_time:
            periodic_paths = self._schedule_all_runs(now)
        self._start_pushes(workers, periodic_paths, now)
        self._start_cleanup_if_due(workers, now)

    def _update_pause(self, now: float) -> bool:
        """Start or end the pause that follows an outage of the destination. Return whether it is in effect."""
        outage = self._syncer.outage
        if not outage:
            return False
        if self._pause_end_time is None:
            pause_seconds = max(outage.retry_after_seconds, self._increase_backoff(None))
            self._pause_end_time = now + pause_seconds
            log.warning("Pausing for %s.", format_duration(pause_seconds))
        if now < self._pause_end_time:
            return True
        self._context.disconnect()  # The user may have logged in since.
        self._syncer.outage = None
        self._pause_end_time = None
        self._next_rescan_time = 0
        return False

    def _schedule_changed_runs(self, now: float) -> None:
        for path, event_time in list(self._event_times.items()):
            if now < event_time + self._get_debounce_seconds() or path in self._active_runs:
                continue
            del self._event_times[path]
            if path is None:
                self._next_rescan_time = 0
            elif os.path.isdir(path) and (path in self._last_outcomes or path in self._discover_runs()):
                self._due_times[path] = now

    def _schedule_all_runs(self, now: float) -> set[Path]:
        """Make every run due. Return those that were not due already."""
        self._next_rescan_time = now + self._config.rescan
        self._request_cleanup()
        paths = self._discover_runs()
        periodic_paths = set(paths) - self._due_times.keys()
        self._due_times.update(dict.fromkeys(paths, now))
        for outcome in self._root_failures:
            self._on_outcome(outcome)
        return periodic_paths

    def _discover_runs(self) -> list[Path]:
        paths, self._root_failures = self._syncer.discover_runs(self._roots)
        for deleted_path in self._last_outcomes.keys() - set(paths):
            del self._last_outcomes[deleted_path]
            self._due_times.pop(deleted_path, None)
            self._earliest_scan_times.pop(deleted_path, None)
            self._scan_throttles.pop(deleted_path, None)
            self._failure_counts.pop(deleted_path, None)
        self._is_status_stale = True
        return paths

    def _start_pushes(self, workers: WorkerPool, periodic_paths: set[Path], now: float) -> None:
        due_paths = [path for path in self._due_times if now >= self._get_next_scan_time(path)]
        if not due_paths:
            return
        for path in due_paths:
            del self._due_times[path]
        self._active_runs.update(due_paths)
        for task in self._syncer.select_push_tasks(due_paths, self._roots, periodic_paths):
            workers.submit(partial(self._syncer.execute_task, task))
        if (
            self._config.snapshot_schedule.on_each_checkpoint
        ):  # Large runs are scanned less often, to bound the CPU time.
            for path in set(due_paths) - periodic_paths:
                delay_seconds = self._scan_throttles[path].compute_delay_seconds(self._syncer.last_scan_seconds)
                self._earliest_scan_times[path] = now + min(delay_seconds, self._config.rescan)

    def _handle_outcome(self, outcome: PushOutcome) -> None:
        path = Path(outcome.result.run)
        action = outcome.result.action
        now = self._clock.monotonic()
        previous_outcome = self._last_outcomes.get(path)
        self._last_outcomes[path] = outcome
        self._active_runs.discard(path)
        self._is_status_stale = True

        delay_seconds = outcome.recheck_seconds
        if isinstance(outcome.error, LockTimeoutError):
            delay_seconds = min(self._config.rescan, _INITIAL_BACKOFF_SECONDS)
        elif outcome.error and outcome.error is not self._syncer.outage:
            delay_seconds = self._increase_backoff(path)
            self._earliest_scan_times[path] = now + delay_seconds
        elif not outcome.error and action != "waiting":
            self._failure_counts.pop(path, None)
            self._failure_counts.pop(None, None)
            if action != "unchanged":
                self._request_cleanup()
        if delay_seconds < math.inf:
            due_time = now + max(delay_seconds + _SCAN_DELAY_MARGIN_SECONDS, _MIN_SCAN_INTERVAL_SECONDS)
            self._due_times[path] = min(due_time, self._due_times.get(path, math.inf))

        is_repeated = previous_outcome is not None and previous_outcome.result.action == action
        if not (is_repeated and action in ("unchanged", "waiting", "busy")):
            self._on_outcome(outcome)

    def _request_cleanup(self) -> None:
        if self._cleanup_request_time is None and (self._config.keep_last or self._config.min_free):
            self._cleanup_request_time = self._clock.monotonic()

    def _start_cleanup_if_due(self, workers: WorkerPool, now: float) -> None:
        if self._is_cleaning or self._cleanup_request_time is None:
            return
        # A cleanup waits for the active pushes, but a filling disk cannot wait for an upload that takes hours.
        if not self._active_runs or now > self._cleanup_request_time + _MAX_CLEANUP_DELAY_SECONDS:
            self._is_cleaning = True
            self._cleanup_request_time = None
            workers.submit(self._run_cleanup)

    def _run_cleanup(self) -> None:
        """Apply the [clean] policy. This runs in a worker thread."""
        outcomes: list[PushOutcome] = []
        try:
            outcomes.extend(self._syncer.clean_runs().values())
        except Exception as error:
            log.error("Automatic cleaning failed: %r", error)
        finally:
            self._callbacks.put(partial(self._handle_cleanup_outcomes, outcomes))

    def _handle_cleanup_outcomes(self, outcomes: list[PushOutcome]) -> None:
        self._is_cleaning = False
        self._is_status_stale = True
        self._cleanup_failures = [outcome for outcome in outcomes if outcome.error]
        for outcome in outcomes:
            self._on_outcome(outcome)

    def _run_callbacks(self, max_wait_seconds: float) -> None:
        """Wait until work is due or a callback is queued, and then run all queued callbacks."""
        wait_seconds = max(self._get_wakeup_time() - self._clock.monotonic(), 0)
        with suppress(queue.Empty):
            callback = self._callbacks.get(timeout=min(wait_seconds, max_wait_seconds))
            while True:
                if callback:
                    callback()
                callback = self._callbacks.get_nowait()

    def _publish_status(self) -> None:
        if not self._is_status_stale:
            return
        self._is_status_stale = False
        outcomes = [*self._root_failures, *self._cleanup_failures]
        for path, outcome in self._last_outcomes.items():
            if outcome.error or path not in self._active_runs:
                outcomes.append(outcome)
        waiting_count, failing_count = count_waiting_and_failing(outcomes)
        waiting_count += len(self._active_runs)
        self._syncer.reporter.report_sync(waiting_count, failing_count)
        notify_systemd(f"STATUS={waiting_count} waiting, {failing_count} failing")

    def _get_wakeup_time(self) -> float:
        if self._pause_end_time is not None:
            return self._pause_end_time
        times = [self._next_rescan_time, *map(self._get_next_scan_time, self._due_times)]
        for path, event_time in list(self._event_times.items()):
            if path not in self._active_runs:
                times.append(event_time + self._get_debounce_seconds())
        return min(times)

    def _get_next_scan_time(self, path: Path) -> float:
        if path in self._active_runs:
            return math.inf
        return max(self._due_times[path], self._earliest_scan_times.get(path, 0))

    def _get_debounce_seconds(self) -> float:
        """Return the delay from a file event to the scan. A run cannot finish until it has been quiet for `settle`."""
        seconds = min(self._config.settle, self._config.idle)
        if self._config.snapshot_schedule.on_each_checkpoint:
            seconds = min(seconds, _CHECKPOINT_DEBOUNCE_SECONDS)
        return max(seconds, _MIN_SCAN_INTERVAL_SECONDS)

    def _increase_backoff(self, path: Path | None) -> float:
        """Count a failure of the run at `path`, or of the destination if None. Return the seconds until the retry."""
        exponent = min(self._failure_counts[path], _MAX_BACKOFF_EXPONENT)
        self._failure_counts[path] += 1
        initial_seconds = min(self._config.rescan, _INITIAL_BACKOFF_SECONDS)
        return min(initial_seconds * 2.0**exponent, self._config.rescan * _MAX_BACKOFF_RESCAN_COUNT)
