"""Supervises one run while its trainer is alive: holds its lease, takes snapshots, cleans, and pushes at the end."""

import logging
import os
import shutil
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

from artsync._checkpoints import CheckpointCatalog, find_checkpoints_with_missing_ranks
from artsync._clock import Clock
from artsync._commands.clean.policy import CleanOutcome, clean_live_run
from artsync._commands.resume import check_node_can_start, find_run_archive, record_training_session, resume_run
from artsync._commands.start_from import delete_parent_checkpoint, fetch_parent_checkpoint
from artsync._concurrency import start_periodic_task
from artsync._context import Context, create_null_progress
from artsync._destination import DriveDestination
from artsync._errors import ArtsyncError, wrap_unexpected_error
from artsync._nodes.registration import get_node
from artsync._service.duplicates import separate_new_archive
from artsync._service.linger import OutputSample
from artsync._service.preflight import check_before_training
from artsync._service.provenance import collect_provenance
from artsync._service.push_executor import PushOutcome, try_push_run
from artsync._service.reporter import Reporter
from artsync._service.scheduler import DiskSpaceMonitor, ScanThrottle, SnapshotScheduler
from artsync._sync.archive_resolver import ArchiveResolver, IdentityError
from artsync._sync.local_run import PushOptions
from artsync._sync.missing_shards import format_missing_shards_advice
from artsync._sync.scanner import Scanner, Workspace
from artsync._tree import iterate_parents
from artsync._workspace import run_lease
from artsync._workspace.cleanup_plan import find_checkpoints_beyond_last
from artsync._workspace.launch_records import LaunchRecord
from artsync._workspace.run_state import RunState
from artsync._workspace.run_state_store import RUN_STATE_FILE
from artsync._workspace.scan import resolve_path, scan_directory
from artsync._workspace.transient_files import is_temporary_path

# A daemon may hold the run's lock for a whole snapshot.
_LOCK_TIMEOUT_SECONDS = 3600
_FIRST_SNAPSHOT_DELAY_SECONDS = 0.5
_POLL_INTERVAL_SECONDS = 1
# The health check is throttled this many times as much as the snapshot scans.
_HEALTH_CHECK_THROTTLE_FACTOR = 2
_NO_CHECKPOINT_WARNING_SECONDS = 3600
_MIN_ANNOUNCE_INTERVAL_SECONDS = 15
_MAX_ANNOUNCE_INTERVAL_SECONDS = 600
# The free space that a trainer needs at its start, as a multiple of the largest checkpoint.
_MIN_FREE_CHECKPOINT_COUNT = 3

log = logging.getLogger(__name__)


class Supervisor:
    """Supervises the run at `path`, whose archive `resolver` names. It holds the lease from `__enter__` to `__exit__`.

    Call `prepare_run`, `begin_training` and `end_training` in that order, and `push_final_state` after `__exit__`.
    No error in a background thread reaches the trainer.
    """

    def __init__(self, context: Context, path: Path, resolver: ArchiveResolver) -> None:
        self._context = context
        self._resolver = resolver
        self._display_path = path
        # A trainer in this process may change the working directory.
        self._absolute_path = Path(os.path.abspath(os.path.expanduser(path)))
        self._resolved_path = resolve_path(path)
        self._push_options = PushOptions(resolver.explicit_name, unattended=True, resolver=resolver)
        self._start_time = time.time()

        # The first is this process.
        self._lease_pids = [os.getpid()]
        self._lease_clock = Clock()
        self._metadata_lock = threading.Lock()
        self._launch_record: LaunchRecord | None = None
        self._initial_run_state = RunState()

        # Stopping this context's clock stops the background tasks and their transfers.
        self._background_context = replace(context, clock=Clock(), create_progress=create_null_progress)
        # The context whose `snapshot_every` is in effect.
        self._schedule_context = self._background_context
        self._scheduler = SnapshotScheduler()
        self._snapshot_throttle = ScanThrottle()
        self._health_check_throttle = ScanThrottle()
        self._disk_monitor = DiskSpaceMonitor()

        self._has_parent_checkpoint = False
        self._has_removed_checkpoints = False
        # The path of the first checkpoint that was seen without other ranks' shards.
        self._first_partial_checkpoint = ""
        self._last_warning = ""

    def __enter__(self) -> Self:
        self.renew_lease()
        self._lease_thread = start_periodic_task(
            self._lease_clock, self.renew_lease, run_lease.LEASE_RENEWAL_INTERVAL_SECONDS
        )
        return self

    def __exit__(self, *_: object) -> None:
        if os.getpid() != self._lease_pids[0]:  # A forked worker is exiting, not the trainer.
            return
        self._background_context.clock.stop_event.set()
        self._lease_clock.stop_event.set()
        self._lease_thread.join()
        run_lease.release_lease(self._resolved_path, self._context.state)

    def renew_lease(self) -> float:
        """Renew the lease and restore the run's metadata. Return the seconds until the next renewal."""
        run_lease.renew_lease(self._resolved_path, self._context.state, time.time(), self._lease_pids)
        self._persist_metadata()
        return run_lease.LEASE_RENEWAL_INTERVAL_SECONDS

    def add_lease_holder(self, pid: int) -> None:
        """Add the process `pid` to the lease."""
        self._lease_pids.append(pid)
        # Nothing is written into the run now, since that could fail a script that begins with `rm -r DIR`.
        run_lease.renew_lease(
            self._resolved_path, self._context.state, time.time(), self._lease_pids, write_to_run=False
        )

    def prepare_run(self, command: Sequence[str], resume: bool, start_from: str | None) -> Path | None:
        """Prepare the directory for `command`, and return the checkpoint that the trainer is to load, if any.

        With `resume`, the run is restored first. If it has no checkpoint, the one that `start_from` names is fetched.
        """
        context = self._context
        node = context.config.node
        checkpoint = None
        started_from = None
        if resume:
            checkpoint = self._restore_run()
        else:
            self._resolve_archive_name()
            if node:
                check_node_can_start(context, self._display_path, node, self._resolver)
        if start_from and not checkpoint:
            checkpoint, started_from = fetch_parent_checkpoint(context, self._resolved_path, start_from)
            self._has_parent_checkpoint = True
        self._free_disk_space(may_push=True)
        if resume:
            self._initial_run_state = context.run_states.load_state(self._resolved_path)
        if not node or node.node_index == 0:  # The first node records the launch for the whole job.
            provenance = collect_provenance(context.config.provenance, command)
            self._launch_record = LaunchRecord(self._resolved_path, provenance, started_from)
        return checkpoint

    def begin_training(self) -> None:
        """Check the destination, clear the previous trainer's outcome, and start the background tasks."""
        check_before_training(self._context, self._absolute_path, self._resolver)
        context = self._context
        config = context.config
        lease_start_time = self._start_time
        self._start_time = time.time()
        self._scheduler = SnapshotScheduler(last_attempt_time=self._start_time)
        training_since = self._start_time
        if os.path.exists(self._resolved_path / RUN_STATE_FILE):
            with suppress(ArtsyncError), context.run_states.begin_transaction(self._resolved_path, 0) as transaction:
                transaction.save_state(replace(transaction.run_state, outcome=None))
                # After a resume, everything in the archive belongs to this training's own past.
                if transaction.run_state.pull_time >= lease_start_time:
                    training_since = 0
        self._push_options = replace(self._push_options, training_since=training_since)

        if (config.keep_last or config.min_free) and not config.while_running:
            log.info("[clean] does not apply while this run trains. For that, give --keep-last, or set while_running.")
        if config.snapshot_schedule:
            self._start_background_task(self._push_snapshot_if_due, _FIRST_SNAPSHOT_DELAY_SECONDS)
        if config.snapshot_schedule and config.node:
            self._start_background_task(self._announce_node, _MIN_ANNOUNCE_INTERVAL_SECONDS)
        if (
            config.snapshot_schedule.on_each_checkpoint
        ):  # In its own thread, since a slow upload blocks the snapshot thread.
            self._start_background_task(self._check_run_health, _POLL_INTERVAL_SECONDS)

    def sample_output(self) -> OutputSample:
        """Return the run's size, and a signature of its checkpoints and temporary files."""
        run = self._scan_run()
        if not run:
            return OutputSample()
        scans = [run.scan, run.external_scan] if run.external_scan else [run.scan]
        checkpoint_stats = []
        temporary_file_stats = []
        for directory_scan in scans:
            for checkpoint in self._background_context.find_checkpoints(
                directory_scan.get_tree(), is_active=True
            ).checkpoints:
                checkpoint_stats.append((checkpoint.path, checkpoint.size, checkpoint.mtime_ns))
            for entry in directory_scan.files:
                if is_temporary_path(entry.path):
                    temporary_file_stats.append((entry.size, entry.mtime_ns))
        size_bytes = sum(directory_scan.size_bytes for directory_scan in scans)
        return OutputSample((checkpoint_stats, temporary_file_stats), size_bytes)

    def enable_checkpoint_snapshots(self) -> None:
        """Push each checkpoint from now on, since SIGKILL may arrive before the final push."""
        config = self._context.config
        schedule = config.snapshot_schedule._replace(on_each_checkpoint=True)
        self._schedule_context = replace(self._background_context, config=replace(config, snapshot_every=schedule))
        if not config.snapshot_schedule.on_each_checkpoint:
            self._start_background_task(self._push_snapshot_if_due, 0)

    def end_training(self, exit_status: int, is_preempted: bool) -> None:
        """Record the trainer's `exit_status`, and whether it `is_preempted`.

        A snapshot in progress is stopped. The final push resumes its upload, newest checkpoint first.
        """
        context = self._context
        self._background_context.clock.stop_event.set()
        self._persist_metadata()
        if (
            self._has_parent_checkpoint
            and (run := self._scan_run())
            and context.find_checkpoints(run.scan.get_tree()).latest
        ):
            delete_parent_checkpoint(self._resolved_path)
        if exit_status and not is_preempted and self._has_removed_checkpoints:
            log.warning(
                "Older checkpoints were removed while the trainer ran. If it failed to delete one of them itself, "
                "turn its own rotation off, or keep at least as many as it does."
            )
        record_training_session(context, self._resolved_path, start_next=False)
        outcome = {"status": exit_status, "started": self._start_time, "ended": time.time(), "preempted": is_preempted}
        with suppress(OSError, ArtsyncError):  # The final push meets the same error, and reports it.
            if os.listdir(self._resolved_path):
                with context.run_states.begin_transaction(self._resolved_path, _LOCK_TIMEOUT_SECONDS) as transaction:
                    newest_ctime_ns = scan_directory(self._resolved_path, context.build_scan_rules()).newest_ctime_ns
                    transaction.save_state(
                        replace(transaction.run_state, outcome=outcome, outcome_ctime_ns=newest_ctime_ns)
                    )

    def push_final_state(self, is_preempted: bool) -> PushOutcome:
        """Push the run, as a snapshot if it `is_preempted`. A run that has finished is then cleaned."""
        context = self._context
        path = self._display_path if resolve_path(self._display_path) == self._resolved_path else self._absolute_path
        options = replace(
            self._push_options, snapshot=is_preempted, from_trainer=True, lock_timeout_seconds=_LOCK_TIMEOUT_SECONDS
        )
        is_on_drive = isinstance(context.config.to, DriveDestination)
        if is_on_drive and self._resolver.expects_new_archive:
            context.disconnect()  # The store has cached that it found no folder, which another run may have made.
        outcome = try_push_run(context, path, options)
        if outcome.error:
            return outcome
        if is_on_drive and self._resolver.expects_new_archive and not context.config.node:
            outcome = self._separate_new_archive(outcome)
        if not is_preempted and self._remove_old_checkpoints(context):
            # This records that the cleaned run needs no push. With archive_keep = N, it also drops what was removed.
            second_outcome = try_push_run(context, path, options)
            if second_outcome.error:
                return second_outcome
        return outcome

    def _restore_run(self) -> Path | None:
        context = self._context
        self._free_disk_space(may_push=False)  # The download needs space too.
        checkpoint = resume_run(context, self._display_path, self._resolver)
        if checkpoint:
            delete_parent_checkpoint(self._resolved_path)
            record_training_session(context, self._resolved_path, start_next=not get_node(context, self._resolved_path))
        return checkpoint

    def _resolve_archive_name(self) -> None:
        """Resolve the archive's name before a start with no resume. During an outage, the first push does that."""
        try:
            self._resolver.resolve_name(replace(self._context, clock=Clock(retry_enabled=False)))
        except IdentityError as error:
            error.args = (f"The trainer was not started. {error}",)
            raise
        except ArtsyncError as error:
            log.debug("The archive name of %s is not resolved yet: %s", self._display_path, error)

    def _persist_metadata(self) -> None:
        """Write the run state, the launch record and the archive's name, if the directory lacks them."""
        with self._metadata_lock, suppress(OSError, ArtsyncError):  # A full or read-only disk must not fail the run.
            self._restore_run_state()
            if self._launch_record:
                self._launch_record.ensure_written(self._context.state)
            self._store_archive_name()

    def _restore_run_state(self) -> None:
        """Rewrite the run state if a script's `rm -r DIR` has deleted it. Without it, every push would be refused."""
        directory = self._resolved_path
        if (
            self._initial_run_state.tracking_refs
            and not os.path.exists(directory / RUN_STATE_FILE)
            and os.listdir(directory)
        ):
            with self._context.run_states.begin_transaction(directory, 0) as transaction:
                transaction.save_state(
                    transaction.run_state if transaction.run_state.tracking_refs else self._initial_run_state
                )

    def _store_archive_name(self) -> None:
        """Store the resolved name in the run state, unless the directory is empty: a trainer may require that."""
        run_state = self._context.run_states.load_state(self._resolved_path)
        if self._context.config.node or self._resolver.apply_name(run_state) == run_state:
            return
        if os.listdir(self._resolved_path):
            with self._context.run_states.begin_transaction(self._resolved_path, 0) as transaction:
                transaction.save_state(self._resolver.apply_name(transaction.run_state))

    def _free_disk_space(self, *, may_push: bool) -> None:
        """Clean before the trainer starts. With `may_push`, push first if it might otherwise soon fill the disk."""
        context = self._context
        run = self._scan_run() if context.config.cleans_live_runs else None
        if not run:
            return
        catalog = context.find_checkpoints(run.scan.get_tree(), is_active=True)
        if not find_checkpoints_beyond_last(run.scan.entries, catalog, context.config.keep_last or 1):
            return
        has_crashed = bool(run.outcome and run.outcome.get("status") and not run.outcome.get("preempted"))
        required_bytes = _MIN_FREE_CHECKPOINT_COUNT * max(checkpoint.size for checkpoint in catalog.checkpoints)
        is_low_on_space = shutil.disk_usage(self._resolved_path).free < required_bytes
        if not is_low_on_space:  # Retries would delay a trainer that can start anyway.
            context = replace(context, clock=Clock(retry_enabled=False))
        if may_push and (is_low_on_space or has_crashed):
            log.info("Pushing %s first, to free disk space for the trainer.", self._display_path)
            outcome = try_push_run(context, self._absolute_path, replace(self._push_options, snapshot=True))
            if outcome.error:
                log.warning("No disk space could be freed in %s. %s", self._display_path, outcome.error)
        self._run_cleanup(context)

    def _separate_new_archive(self, outcome: PushOutcome) -> PushOutcome:
        """Return `outcome`, with the name that the archive has once no other run's file shares it."""
        try:
            new_name = separate_new_archive(self._context, self._resolver, self._resolved_path, _LOCK_TIMEOUT_SECONDS)
        except ArtsyncError as error:
            log.warning("%s is stored, but was not checked for a duplicate name. %s", outcome.result.name, error)
            return outcome
        return outcome._replace(result=replace(outcome.result, name=new_name or outcome.result.name))

    def _scan_run(self) -> Workspace | None:
        """Return the scanned run, or None if it is empty or unreadable. The final push reports the latter."""
        try:
            run = Scanner(self._background_context).scan_workspace(self._absolute_path)
        except ArtsyncError:
            return None
        return run if run.scan.files else None

    def _start_background_task(self, task: Callable[[], float], initial_delay_seconds: float) -> None:
        """Run `task` periodically until training ends. It returns the seconds until its next call."""

        def run_task() -> float:
            try:
                return task()
            except Exception as error:
                self._warn_once(f"Snapshots of {self._display_path} are failing. {wrap_unexpected_error(error)}")
                return run_lease.LEASE_RENEWAL_INTERVAL_SECONDS

        start_periodic_task(self._background_context.clock, run_task, initial_delay_seconds)

    def _push_snapshot(self) -> PushOutcome:
        options = replace(self._push_options, snapshot=True, lock_timeout_seconds=0)
        return try_push_run(self._background_context, self._absolute_path, options)

    def _push_snapshot_if_due(self) -> float:
        context = self._background_context
        scan_start_time = time.monotonic()
        self._persist_metadata()
        if run := self._scan_run():
            delay_seconds = self._scheduler.compute_delay_seconds(self._schedule_context, run)
        else:
            delay_seconds = min(
                context.config.snapshot_schedule.interval_seconds or _POLL_INTERVAL_SECONDS, _POLL_INTERVAL_SECONDS
            )
        if delay_seconds > 0:
            return max(delay_seconds, self._snapshot_throttle.compute_delay_seconds(time.monotonic() - scan_start_time))

        outcome = self._push_snapshot()
        self._scheduler.record_attempt(time.time(), has_failed=bool(outcome.error))
        if not outcome.error:
            if outcome.result.bytes_sent:
                log.info("Pushed a snapshot of %s", self._display_path)
            self._remove_old_checkpoints(context)
        elif outcome.result.action != "busy":
            log.warning("The snapshot of %s failed. %s", self._display_path, outcome.error)
            context.disconnect()
        return 0

    def _announce_node(self) -> float:
        """Push once even if this node saves nothing, or the other nodes' checkpoints would wait for it."""
        context = self._background_context
        registration = context.run_states.load_state(self._resolved_path).node_registration
        is_announced = registration and registration.has_reported
        if not is_announced and find_run_archive(context, self._absolute_path, self._resolver):
            self._resolved_path.mkdir(parents=True, exist_ok=True)
            self._push_snapshot()
        training_seconds = time.time() - self._start_time
        return min(max(training_seconds / 2, _MIN_ANNOUNCE_INTERVAL_SECONDS), _MAX_ANNOUNCE_INTERVAL_SECONDS)

    def _check_run_health(self) -> float:
        """Warn if the disk is filling, or if no complete checkpoint appears."""
        context = self._background_context
        scan_start_time = time.monotonic()
        if run := self._scan_run():
            self._disk_monitor.warn_if_low(context, run)
            if not context.config.node:  # On a single node of several, no checkpoint needs to be complete.
                catalog = context.find_checkpoints(run.scan.get_tree(), is_active=True)
                self._warn_about_missing_shards(catalog)
                self._warn_if_no_checkpoint(catalog)
        throttle_seconds = self._health_check_throttle.compute_delay_seconds(time.monotonic() - scan_start_time)
        return max(_POLL_INTERVAL_SECONDS, throttle_seconds * _HEALTH_CHECK_THROTTLE_FACTOR)

    def _warn_about_missing_shards(self, catalog: CheckpointCatalog) -> None:
        """Warn once a second checkpoint lacks other ranks' shards. The first may still have been in progress."""
        partial_paths = [checkpoint.path for checkpoint in find_checkpoints_with_missing_ranks(catalog)]
        if not partial_paths:
            if catalog.latest:
                self._first_partial_checkpoint = ""
        elif self._first_partial_checkpoint in ("", partial_paths[-1]):
            self._first_partial_checkpoint = partial_paths[0]
        else:
            self._warn_once(f"{self._display_path}: {format_missing_shards_advice([self._first_partial_checkpoint])}")

    def _warn_if_no_checkpoint(self, catalog: CheckpointCatalog) -> None:
        is_overdue = time.time() - self._start_time > _NO_CHECKPOINT_WARNING_SECONDS
        if is_overdue and not catalog.latest and not self._context.config.snapshot_schedule.interval_seconds:
            self._warn_once(
                f"No checkpoint has been seen in {self._display_path}, so nothing is pushed. "
                "Add a time to snapshot_every."
            )

    def _run_cleanup(self, context: Context) -> CleanOutcome | None:
        """Clean the run as the config of `context` specifies, and report and log the result."""
        cleanup = clean_live_run(context, self._absolute_path)
        if cleanup:
            Reporter(context).report_cleanup(cleanup.path, cleanup.error)
            if cleanup.summary:
                log.info("%s: %s", self._display_path, cleanup.summary)
        return cleanup

    def _remove_old_checkpoints(self, context: Context) -> bool:
        """Clean the run after a push, warn of what prevents that, and return whether anything was removed."""
        cleanup = self._run_cleanup(context)
        if cleanup and cleanup.error:
            self._warn_once(f"{self._display_path} is not being cleaned. {cleanup.error}")
        has_removed = bool(cleanup and cleanup.summary)
        if has_removed:
            self._has_removed_checkpoints = True
        if context.config.cleans_live_runs and context.config.follow_symlinks:
            self._warn_about_symlinked_checkpoints(context)
        return has_removed

    def _warn_about_symlinked_checkpoints(self, context: Context) -> None:
        run = self._scan_run()
        if not run:
            return
        catalog = context.find_checkpoints(run.scan.get_tree(), is_active=True)
        for checkpoint in find_checkpoints_beyond_last(run.scan.entries, catalog, context.config.keep_last or 1):
            for parent_path in iterate_parents(checkpoint.path):
                if os.path.islink(self._resolved_path / parent_path):
                    self._warn_once(
                        f"Older checkpoints stay in {self._display_path / parent_path}, as a cleanup follows no link. "
                        "Have the trainer rotate them, or put the whole run on that disk."
                    )
                    return

    def _warn_once(self, message: str) -> None:
        if message != self._last_warning:
            log.warning("%s", message)
        self._last_warning = message
