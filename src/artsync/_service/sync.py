"""The sync that `sync` and `watch` share: select the runs that need a push, push them, and then clean."""

import logging
import math
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from artsync._commands.clean.policy import ArchivedRun, CleanOutcome, apply_clean_policy, clean_live_run
from artsync._commands.status import describe_deferred_cleanup
from artsync._context import Context
from artsync._errors import ArtsyncError, UnavailableError, translate_os_errors, wrap_unexpected_error
from artsync._results import PushResult
from artsync._service.maintenance import maintain_offloaded_archives
from artsync._service.push_executor import PushExecutor, PushOutcome, PushTask, create_failure_outcome
from artsync._service.reporter import SUCCESS_ACTIONS
from artsync._service.scheduler import DiskSpaceMonitor, SnapshotScheduler
from artsync._storage.base import ObjectInfo, find_objects
from artsync._sync import skipped_files
from artsync._sync.local_run import PushOptions
from artsync._sync.removed_runs import was_removed
from artsync._sync.resolved_archive import check_destination, is_up_to_date
from artsync._sync.scanner import Scanner
from artsync._workspace.discovery import RunRoot, find_runs
from artsync._workspace.scan import resolve_path

_MAINTENANCE_INTERVAL_SECONDS = 3600
# The CPU time that one sync may spend on rescanning unchanged runs, as a fraction of the `rescan` interval.
_RESCAN_BUDGET_FRACTION = 0.002
_MIN_RESCAN_BUDGET_SECONDS = 0.05

log = logging.getLogger(__name__)


class Syncer(PushExecutor):
    """Syncs runs, and calls `on_outcome` once for each run that it examines, whether or not that is pushed.

    `is_final_sync` means that the machine is about to shut down, so every changed run is pushed, finished or not.
    """

    def __init__(
        self,
        context: Context,
        on_outcome: Callable[[PushOutcome], None],
        *,
        is_dry_run: bool = False,
        is_final_sync: bool = False,
    ) -> None:
        super().__init__(context, on_outcome, is_dry_run=is_dry_run)
        # The time that the last selection spent on local disks, without the wait for the destination.
        self.last_scan_seconds = 0.0
        self._is_final_sync = is_final_sync
        self._next_maintenance_time = -math.inf
        self._disk_monitor = DiskSpaceMonitor()
        # Finished runs whose archive is current, so that they may be cleaned.
        self._archived_runs: dict[Path, ArchivedRun] = {}
        # The tasks of the runs that were unchanged at their last full scan.
        self._unchanged_tasks: dict[Path, PushTask] = {}
        # One for each run that is still training.
        self._snapshot_schedulers: dict[Path, SnapshotScheduler] = {}

    def discover_runs(self, roots: Sequence[RunRoot]) -> tuple[list[Path], list[PushOutcome]]:
        """Return the runs below `roots`, and a failure outcome for each root that cannot be listed."""
        paths, errors_by_root = find_runs(roots, reserved_directories=self._context.internal_directories)
        self._run_maintenance_if_due([root for root in roots if root not in errors_by_root])
        for root in roots:
            self.reporter.report_root(root, errors_by_root.get(root))
        self._archived_runs = _select_entries(self._archived_runs, paths)
        self._unchanged_tasks = _select_entries(self._unchanged_tasks, paths)
        self._snapshot_schedulers = _select_entries(self._snapshot_schedulers, paths)
        return paths, [create_failure_outcome(root.directory, "", error) for root, error in errors_by_root.items()]

    def select_push_tasks(
        self, paths: Iterable[Path], roots: Sequence[RunRoot], periodic_paths: Container[Path] = ()
    ) -> list[PushTask]:
        """Return a task for each of `paths`, below `roots`, that needs a push. The others get their outcome now.

        No file content is read. `periodic_paths` are due only because of the rescan timer. Those that were unchanged
        last time are fully scanned in rotation, within a CPU budget, so that many old runs cost a daemon little.
        """
        start_time = self._context.clock.monotonic()
        tasks = self._scan_runs(paths, roots, periodic_paths)
        self.last_scan_seconds = self._context.clock.monotonic() - start_time
        if not tasks:
            return []
        try:
            objects_by_name = self._stat_archives(tasks)
        except Exception as error:
            self._record_outage(error)
            return tasks  # Each fails with the outage when it is executed.
        push_tasks = []
        for task in tasks:
            head = objects_by_name.get(task.name)
            if head and _is_archive_current(self._context, task, head, objects_by_name):
                self._complete_unchanged_task(task, head)
            else:
                self._unchanged_tasks.pop(task.path, None)
                push_tasks.append(task)
        return push_tasks

    def clean_runs(self) -> dict[str, PushOutcome]:
        """Apply the [clean] policy. Return an outcome, by path, for each run with a summary or an error."""
        outcomes = {}
        for cleanup in self._run_cleanups():
            self.reporter.report_cleanup(cleanup.path, cleanup.error)
            path = str(cleanup.path)
            if cleanup.error:
                outcomes[path] = create_failure_outcome(cleanup.path, "", cleanup.error)
            elif cleanup.summary:
                outcomes[path] = PushOutcome(PushResult(path, "", "unchanged", reason=cleanup.summary))
        return outcomes

    def _run_cleanups(self) -> Iterator[CleanOutcome]:
        context = self._context
        live_paths = list(self._snapshot_schedulers)
        yield from apply_clean_policy(context, dict(self._archived_runs), self._is_dry_run)
        for path in live_paths:
            if self._is_dry_run or self.outage:
                return
            has_archive = (
                context.run_states.load_state(resolve_path(path)).get_tracking_ref(context.destination) is not None
            )
            if has_archive and (cleanup := clean_live_run(context, path)):
                yield cleanup

    def _run_maintenance_if_due(self, roots: Sequence[RunRoot]) -> None:
        now = self._context.clock.monotonic()
        if self._is_dry_run or self._is_final_sync or self.outage or now < self._next_maintenance_time:
            return
        self._next_maintenance_time = now + _MAINTENANCE_INTERVAL_SECONDS
        try:
            maintain_offloaded_archives(self._context, roots)
        except OSError as error:
            log.warning("The history of runs that are no longer on disk was not expired: %s", error)

    def _scan_runs(
        self, paths: Iterable[Path], roots: Sequence[RunRoot], periodic_paths: Container[Path]
    ) -> list[PushTask]:
        scanner = Scanner(self._context, roots)
        budget_seconds = max(self._context.config.rescan * _RESCAN_BUDGET_FRACTION, _MIN_RESCAN_BUDGET_SECONDS)
        cpu_deadline = time.thread_time() + budget_seconds
        tasks = []
        for path in sorted(paths, key=self._get_last_scan_time):
            cached_task = self._unchanged_tasks.get(path)
            is_over_budget = cached_task and path in periodic_paths and time.thread_time() > cpu_deadline
            if cached_task and is_over_budget and _has_same_directory_mtime(cached_task):
                tasks.append(cached_task)
                continue
            self._unchanged_tasks.pop(path, None)
            try:
                with translate_os_errors(f"read {path}"):
                    if task := self._scan_run(scanner, path):
                        tasks.append(task)
            except Exception as error:
                self._publish_outcome(create_failure_outcome(path, f"{path.name}.zip", wrap_unexpected_error(error)))
        return tasks

    def _get_last_scan_time(self, path: Path) -> float:
        task = self._unchanged_tasks.get(path)
        return task.scan_time if task else math.inf

    def _scan_run(self, scanner: Scanner, path: Path) -> PushTask | None:
        """Return a task if the run at `path` is finished or due for a snapshot. Otherwise publish that it waits."""
        context = self._context
        run = scanner.scan_workspace(path)
        now = context.clock.now()
        completion = scanner.get_completion_status(run)
        tracking_ref = run.run_state.get_tracking_ref(context.destination, run.name)
        is_unchanged = tracking_ref is not None and tracking_ref.cache.fingerprint == run.fingerprint
        lock_timeout_seconds = math.inf if self._is_final_sync else 0
        options = PushOptions(dry_run=self._is_dry_run, unattended=True, lock_timeout_seconds=lock_timeout_seconds)
        task = PushTask(
            path, scanner, options, run.name, tracking_ref, scan_time=now, directory_mtime_ns=run.scan.root_mtime_ns
        )
        scheduler = self._snapshot_schedulers.pop(path, None) or SnapshotScheduler()
        reason = "; ".join([completion.reason, *describe_deferred_cleanup(context, completion)])
        recheck_seconds = completion.remaining_seconds

        if tracking_ref and is_unchanged and was_removed(context, tracking_ref, check_destination=False):
            reason = "`artsync rm` removed its archive, and it has not changed since"
            recheck_seconds = math.inf
        elif completion.is_finished or (self._is_final_sync and completion.has_end_signal):
            finished_fingerprint = "" if self._is_final_sync and not is_unchanged else run.fingerprint
            task.options = replace(options, finished_fingerprint=finished_fingerprint)
            task.change_time = max(now - completion.idle_seconds, run.run_state.pull_time)
            task.skipped_files = skipped_files.describe_skipped_files(run.scan)
            return task
        elif self._is_final_sync and run.scan.files and not is_unchanged:
            task.options = replace(options, snapshot=True, from_trainer=True)
            return task
        elif context.config.snapshot_schedule and run.scan.files and not completion.has_end_signal:
            self._snapshot_schedulers[path] = scheduler
            self._disk_monitor.warn_if_low(context, run)
            snapshot_delay_seconds = scheduler.compute_delay_seconds(context, run, completion.idle_seconds)
            if snapshot_delay_seconds <= 0:
                task.options = replace(options, snapshot=True)
                return task
            recheck_seconds = min(recheck_seconds, snapshot_delay_seconds)
        result = PushResult(str(path), run.name, "waiting", reason=reason)
        self._publish_outcome(PushOutcome(result, recheck_seconds=recheck_seconds))
        return None

    def _stat_archives(self, tasks: list[PushTask]) -> Mapping[str, ObjectInfo]:
        """Return the heads and parts of the archives of `tasks` by name, from one batched request."""
        tracking_refs = [task.tracking_ref for task in tasks if task.tracking_ref]
        check_destination(self._context, tracking_refs[-1] if tracking_refs else None, unattended=True)
        names = [task.name for task in tasks]
        for tracking_ref in tracking_refs:
            names.extend(tracking_ref.cache.part_etags)
        return find_objects(self._context.store, names)

    def _record_outage(self, error: Exception) -> None:
        artsync_error = wrap_unexpected_error(error)
        self.outage = error if isinstance(error, UnavailableError) else UnavailableError(str(artsync_error))
        self.outage.exit_status = artsync_error.exit_status

    def _complete_unchanged_task(self, task: PushTask, head: ObjectInfo) -> None:
        reason = "; ".join(skipped_files.format_reason(task.skipped_files))
        result = PushResult(str(task.path), task.name, "unchanged", 0, reason, head.url, left_out=task.skipped_files)
        if self._unchanged_tasks.get(task.path) is task:  # The reporter already has this result.
            self._on_outcome(PushOutcome(result))
        else:
            self._unchanged_tasks[task.path] = task
            self._publish_outcome(PushOutcome(result), task)

    def _finish_snapshot(self, outcome: PushOutcome, path: Path) -> PushOutcome:
        """Also clean the run at `path` immediately, since its disk cannot wait for the uploads of other runs."""
        outcome = super()._finish_snapshot(outcome, path)
        scheduler = self._snapshot_schedulers.get(path)
        if not scheduler:
            return outcome
        scheduler.record_attempt(self._context.clock.now(), has_failed=bool(outcome.error))
        if outcome.result.action not in SUCCESS_ACTIONS or self._is_dry_run or self._is_final_sync:
            return outcome
        cleanup = clean_live_run(self._context, path)
        if not cleanup:
            return outcome
        self.reporter.report_cleanup(cleanup.path, cleanup.error)  # After a failure, `clean_runs` retries.
        return outcome.append_reason(cleanup.summary)

    def _publish_outcome(self, outcome: PushOutcome, task: PushTask | None = None) -> None:
        if task and task.options.finished_fingerprint and outcome.result.action in SUCCESS_ACTIONS:
            self._archived_runs[task.path] = ArchivedRun(task.change_time, task.options.finished_fingerprint)
        else:
            self._archived_runs.pop(Path(outcome.result.run), None)
        super()._publish_outcome(outcome, task)


def sync_once(
    context: Context, roots: Sequence[RunRoot], is_dry_run: bool, on_outcome: Callable[[PushOutcome], None]
) -> tuple[list[PushOutcome], dict[str, PushOutcome]]:
    """Sync the runs below `roots`, calling `on_outcome` as each ends. With `is_dry_run`, nothing is changed.

    Returns the push outcomes, sorted by path, and the outcomes of the [clean] policy, by path.
    """
    outcomes: list[PushOutcome] = []

    def collect_outcome(outcome: PushOutcome) -> None:
        outcomes.append(outcome)
        on_outcome(outcome)

    syncer = Syncer(context, collect_outcome, is_dry_run=is_dry_run)
    paths, root_failures = syncer.discover_runs(roots)
    for outcome in root_failures:
        collect_outcome(outcome)
    syncer.execute_tasks(syncer.select_push_tasks(paths, roots))
    cleanup_outcomes = syncer.clean_runs()
    waiting_count, failing_count = count_waiting_and_failing([*outcomes, *cleanup_outcomes.values()])
    syncer.reporter.report_sync(waiting_count, failing_count)
    return sorted(outcomes, key=lambda outcome: outcome.result.run), cleanup_outcomes


def run_final_sync(context: Context, roots: Sequence[RunRoot], on_outcome: Callable[[PushOutcome], None]) -> None:
    """Push every changed run below `roots`, finished or not, and call `on_outcome` for each run."""
    syncer = Syncer(context, on_outcome, is_final_sync=True)
    paths, _ = syncer.discover_runs(roots)
    syncer.execute_tasks(syncer.select_push_tasks(paths, roots))


def count_waiting_and_failing(outcomes: Iterable[PushOutcome]) -> tuple[int, int]:
    """Return how many of `outcomes` are of runs that still await their final push, and how many are failures."""
    results = [outcome.result for outcome in outcomes]
    waiting_count = sum(result.action in ("waiting", "busy") or result.snapshot for result in results)
    failing_count = sum(result.action in ("failed", "refused") for result in results)
    return waiting_count, failing_count


def _select_entries[T](entries: Mapping[Path, T], paths: Iterable[Path]) -> dict[Path, T]:
    """Return the `entries` for `paths`. Each is read once, since a worker thread may remove it."""
    return {path: entry for path in paths if (entry := entries.get(path))}


def _has_same_directory_mtime(task: PushTask) -> bool:
    try:
        return task.path.stat().st_mtime_ns == task.directory_mtime_ns
    except OSError:
        return False


def _is_archive_current(
    context: Context, task: PushTask, head: ObjectInfo, objects_by_name: Mapping[str, ObjectInfo]
) -> bool:
    tracking_ref = task.tracking_ref
    if not tracking_ref or not task.options.finished_fingerprint or head.is_snapshot or tracking_ref.is_snapshot:
        return False
    try:
        return is_up_to_date(context, tracking_ref, task.options.finished_fingerprint, head, objects_by_name)
    except ArtsyncError, OSError:  # The run's push will report it.
        return False
