"""Executes pushes, several at a time, and reports each outcome. `artsync push` needs no more of this package."""

import logging
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from artsync._commands.name_collisions import NameCollisionChecker
from artsync._commands.push import Push
from artsync._concurrency import WorkerPool
from artsync._context import Context
from artsync._errors import (
    ArtsyncError,
    LockTimeoutError,
    OperationCancelled,
    RefusedError,
    UnavailableError,
    translate_os_errors,
    wrap_unexpected_error,
)
from artsync._repository.permissions import restrict_to_directory
from artsync._results import PushResult
from artsync._service.reporter import SUCCESS_ACTIONS, Reporter, clear_cleanup_error
from artsync._sync.local_run import PushOptions
from artsync._sync.scanner import Scanner
from artsync._units import format_duration
from artsync._workspace.run_state import TrackingRef
from artsync._workspace.scan import resolve_path

MAX_CONCURRENT_PUSHES = 4
# A run that every sync has found locked for longer than this is reported as failed.
_MAX_LOCKED_SECONDS = 6 * 3600

log = logging.getLogger(__name__)


class PushOutcome(NamedTuple):
    """The result of examining or pushing one run, with the error if it failed."""

    result: PushResult
    error: ArtsyncError | None = None
    # The time after which another scan may find more to do.
    recheck_seconds: float = math.inf

    def append_reason(self, reason: str) -> PushOutcome:
        """Return a copy whose result's reason ends with `reason`."""
        combined_reason = "; ".join(filter(None, (self.result.reason, reason)))
        return self._replace(result=replace(self.result, reason=combined_reason))


@dataclass
class PushTask:
    """A queued push. The fields after `options` are set only by a sync, from its scan of the run."""

    path: Path
    scanner: Scanner
    options: PushOptions
    name: str = ""
    tracking_ref: TrackingRef | None = None
    # When the run was last modified or pulled.
    change_time: float = 0
    scan_time: float = 0
    directory_mtime_ns: int = 0
    skipped_files: tuple[str, ...] = ()


class PushExecutor:
    """Executes tasks, and calls `on_outcome` exactly once for each, from any thread."""

    def __init__(
        self, context: Context, on_outcome: Callable[[PushOutcome], None], *, is_dry_run: bool = False
    ) -> None:
        self.reporter = Reporter(context, is_dry_run)
        # While this is set, every push fails with it immediately.
        self.outage: UnavailableError | None = None
        self._context = context
        self._on_outcome = on_outcome
        self._is_dry_run = is_dry_run
        self._collision_checker = NameCollisionChecker(context)
        self._outage_lock = threading.Lock()
        self._locks_by_name: dict[str, threading.Lock] = defaultdict(threading.Lock)

    def execute_tasks(self, tasks: list[PushTask]) -> None:
        """Execute `tasks` in worker threads, and wait for them."""
        with WorkerPool(self._context.clock, MAX_CONCURRENT_PUSHES) as workers:
            for task in tasks:
                workers.submit(partial(self.execute_task, task))
        if self._context.clock.stop_event.is_set():
            raise OperationCancelled

    def execute_task(self, task: PushTask) -> None:
        """Execute `task` in the calling thread. An error becomes its outcome, and is not raised."""
        push = Push(self._context, task.scanner, task.path, task.options, task.name)
        try:
            result = self._run_push(push, task)
            self.reporter.record_lock_state(task.path, is_locked=False)
            recheck_seconds = self._context.config.settle if result.action == "waiting" else math.inf
            outcome = PushOutcome(result, recheck_seconds=recheck_seconds)
        except Exception as error:
            reported_error = self._classify_error(task, wrap_unexpected_error(error))
            outcome = create_failure_outcome(task.path, push.name, reported_error, push.bytes_sent)
        if task.options.snapshot:
            try:
                with translate_os_errors(f"finish the snapshot of {task.path}"):
                    outcome = self._finish_snapshot(outcome, task.path)
            except Exception as error:  # Without an outcome, `watch` would wait for this run indefinitely.
                outcome = create_failure_outcome(task.path, push.name, wrap_unexpected_error(error), push.bytes_sent)
        self._publish_outcome(outcome, task)

    def _run_push(self, push: Push, task: PushTask) -> PushResult:
        # Runs with the same name are serialized, so that the second fails with an error that names the collision.
        with self._locks_by_name[task.name or resolve_path(task.path).name]:
            if self.outage:
                push.name = push.name or task.options.name or f"{resolve_path(task.path).name}.zip"
                raise self.outage
            with translate_os_errors(f"push {task.path}"):
                result = push.run()
                if self._is_dry_run:
                    return self._collision_checker.check_result(result, task.options)
                if result.action == "unchanged":
                    restrict_to_directory(self._context.repository, result.name, resolve_path(task.path))
                return result

    def _classify_error(self, task: PushTask, error: ArtsyncError) -> ArtsyncError:
        """Return the error to report in place of `error`, and record an outage or a locked run."""
        if isinstance(error, UnavailableError):  # Concurrent pushes that meet the same outage share one exception.
            with self._outage_lock:
                self.outage = self.outage or error
                return self.outage
        is_locked = isinstance(error, LockTimeoutError) and task.options.unattended
        locked_seconds = self.reporter.record_lock_state(task.path, is_locked=is_locked)
        if locked_seconds > _MAX_LOCKED_SECONDS:
            return ArtsyncError(
                f"{task.path} has been locked for {format_duration(locked_seconds)}. Is another artsync process stuck?"
            )
        return error

    def _finish_snapshot(self, outcome: PushOutcome, path: Path) -> PushOutcome:
        """Mark `outcome` as a snapshot's, and request a scan of `path` to learn when it is next due or has finished."""
        return PushOutcome(replace(outcome.result, snapshot=True), outcome.error, recheck_seconds=0)

    def _publish_outcome(self, outcome: PushOutcome, task: PushTask | None = None) -> None:
        try:
            with translate_os_errors(f"report the push of {outcome.result.run}"):
                self.reporter.report_push(outcome.result, outcome.error)
                # An unattended push is followed by the cleanup itself. Clearing its error would repeat the hook.
                is_manual = task is not None and not task.options.unattended and not self._is_dry_run
                if is_manual and outcome.result.action in SUCCESS_ACTIONS:
                    clear_cleanup_error(self._context, resolve_path(outcome.result.run))
        except Exception as error:  # It would end a worker thread, or the daemon.
            log.error("%s", wrap_unexpected_error(error))
        finally:
            self._on_outcome(outcome)


def push_runs(
    context: Context, paths: Sequence[Path], options: PushOptions, on_outcome: Callable[[PushOutcome], None]
) -> None:
    """Push each distinct directory among `paths` with `options`, and call `on_outcome` as each push ends."""
    executor = PushExecutor(context, on_outcome, is_dry_run=options.dry_run)
    scanner = Scanner(context)
    paths_by_resolved_path = {resolve_path(path): path for path in paths}
    tasks = [PushTask(path, scanner, options) for path in paths_by_resolved_path.values()]
    if len(tasks) == 1:
        executor.execute_task(tasks[0])
    else:
        executor.execute_tasks(tasks)


def try_push_run(context: Context, path: Path, options: PushOptions) -> PushOutcome:
    """Push the run at `path` with `options`, and return the outcome, which holds any error."""
    outcomes: list[PushOutcome] = []
    push_runs(context, [path], options, outcomes.append)
    return outcomes[0]


def push_run(context: Context, path: Path, options: PushOptions) -> PushResult:
    """Push the run at `path` with `options`, waiting for its lock without a timeout. Raise if the push fails."""
    outcome = try_push_run(context, path, replace(options, lock_timeout_seconds=math.inf))
    if outcome.error:
        raise outcome.error
    return outcome.result


def create_failure_outcome(path: Path, name: str, error: ArtsyncError, bytes_sent: int = 0) -> PushOutcome:
    """Return the outcome of a push of `path` to the archive `name` that failed with `error` after `bytes_sent`."""
    if isinstance(error, LockTimeoutError):
        action = "busy"
    elif isinstance(error, RefusedError):
        action = "refused"
    else:
        action = "failed"
    return PushOutcome(PushResult(str(path), name, action, bytes_sent, str(error)), error)
