"""Cleans one run, in a fixed order: verify the files, verify the archive, flag the files as only copies, delete."""

import logging
import os
import shlex
from collections.abc import Container, Mapping, Set
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from artsync._checkpoints import CheckpointCatalog
from artsync._commands.clean import deletion
from artsync._commands.clean.preconditions import CleanOptions, check_preconditions
from artsync._commands.clean.verification import open_tracked_archive, require_tracking_ref, verify_archived
from artsync._context import Context
from artsync._errors import ArtsyncError, ConflictError, RefusedError, UsageError, format_list
from artsync._nodes.projection import find_cleanable_checkpoints
from artsync._repository import object_metadata
from artsync._repository.archive import Archive
from artsync._repository.node_view import view_as_node
from artsync._repository.references import register_with_primary_head
from artsync._results import CleanDecision, CleanResult
from artsync._retry import RetryPolicy, retry_on_conflict
from artsync._sync import skipped_files
from artsync._sync.diff import compute_checkpoint_signature
from artsync._sync.removed_runs import clear_removal
from artsync._sync.scanner import Scanner, Workspace
from artsync._sync.sync_index import CleanupProgress, record_sync
from artsync._tree import Entry, is_metadata_path
from artsync._workspace.cleanup_plan import plan_full_cleanup, plan_keep_last
from artsync._workspace.completion import CompletionStatus
from artsync._workspace.credential_scan import CredentialScanner
from artsync._workspace.exclude_patterns import load_patterns
from artsync._workspace.run_state import TrackingRef
from artsync._workspace.run_state_store import RunStateTransaction
from artsync._workspace.scan import ScanRules, has_changed, require_directory, resolve_path, select_credential_files
from artsync._workspace.source_reader import SourceReader
from artsync._workspace.transient_files import is_transient_file
from artsync._workspace.version import IndexEntry, LocalState, get_content_id

# No pattern hides a file from a cleanup, and no link is followed.
_UNFILTERED_SCAN_RULES = ScanRules()
# A run that will count as finished within this time is waited for.
_MAX_SETTLE_WAIT_SECONDS = 10
_SETTLE_MARGIN_SECONDS = 0.05
# A trainer rotates within this time after a save. Some crash if their oldest checkpoint is already deleted.
_ROTATION_DELAY_SECONDS = 2
_MAX_RETRIES = 2
_MAX_LISTED_FILES = 1000

log = logging.getLogger(__name__)


def clean_run(context: Context, path: Path, options: CleanOptions) -> CleanResult:
    """Delete the files that `options` select from the run at `path`, if its archive has the same bytes."""
    if options.keep_last is not None and options.keep_last < 1:
        raise UsageError("--keep-last must be 1 or more. To remove the whole run, use --all.")
    root = resolve_path(path)
    require_directory(root)
    with context.run_states.begin_transaction(
        root, options.lock_timeout_seconds, dry_run=options.dry_run
    ) as transaction:
        cleaner = _RunCleaner(context, path, options, transaction)
        if options.dry_run:
            return cleaner.preview_cleanup()
        result = cleaner.execute_cleanup()
        if options.keep_last or not deletion.has_only_metadata(root, result):
            return result
        transaction.delete_state_files()
    # The lock is released first, since NFS cannot remove a directory that contains an open file.
    deletion.remove_run_directory(root)
    CredentialScanner(context.state).drop_cache(str(root))
    return result


def create_unverified_error(result: CleanResult) -> ArtsyncError | None:
    """Create the error that lists the files that `result` could not delete, if there are any."""
    if not result.unproved:
        return None
    file_list = format_list(
        (f"{path}: {reason}" for path, reason in result.unproved.items()), max_count=_MAX_LISTED_FILES
    )
    advice = "Push the run and clean again, or delete them yourself"
    return ArtsyncError(f"These files stay in {result.run}. {advice}:{file_list}")


class _VerifiedPlan(NamedTuple):
    """The removals whose files are in `archive`, and are flagged there as only copies."""

    archive: Archive
    ref: TrackingRef
    removals: list[CleanDecision]


@dataclass
class _RunCleaner:
    """One cleanup of the run at `path`, whose lock `transaction` holds."""

    context: Context
    path: Path
    options: CleanOptions
    transaction: RunStateTransaction

    def preview_cleanup(self) -> CleanResult:
        """Plan the cleanup without verifying files, and report the first precondition that fails."""
        run = self._scan_run()
        interrupted_paths = self._load_interrupted_paths(run)
        result, _ = self._plan_cleanup(run, interrupted_paths)
        paths = [path for decision in _select_removals(result) for path in decision.files]
        result.bytes_freed = deletion.measure_freeable_bytes(run.root, paths)
        try:
            check_preconditions(self.context, self.options, run, interrupted_paths)
            require_tracking_ref(self.context, run.run_state, run.name, run.root)
        except RefusedError as error:
            result.obstacle = str(error)
        return result

    def execute_cleanup(self) -> CleanResult:
        """Plan the cleanup, verify the files against the archive, and delete them."""
        context = self.context
        options = self.options
        run, completion = self._scan_settled_run()
        interrupted_paths = self._load_interrupted_paths(run)
        check_preconditions(context, options, run, interrupted_paths)
        result, catalog = self._plan_cleanup(run, interrupted_paths)
        if options.live and _select_removals(result) and self._wait_for_rotation(catalog):
            run = self._scan_run()
            result, catalog = self._plan_cleanup(run, interrupted_paths)
        if not _select_removals(result) and (options.keep_last or not run.scan.entries):
            return result
        if not options.keep_last and not context.config.keep_replaced:
            log.warning("With keep_replaced off, a new run called %s will replace the only copy of this one.", run.name)

        # A live run is expected to change. Each of its files is still checked just before it is deleted.
        is_training = options.live or (options.force and not completion.is_finished)
        is_live = bool(options.keep_last) and is_training
        reader = SourceReader(run.root, run.scan.entries, {}, is_live=is_live)
        with context.lock_archive(run.name, options.lock_timeout_seconds), closing(reader):
            plan = self._verify_with_retries(run, reader, result, interrupted_paths, is_live)
            reader.close()  # Its hard links would keep the space allocated.
            if plan.removals or not options.keep_last:
                self._delete_and_record(run, reader, plan, catalog, result, is_live)
        return result

    def _scan_run(self) -> Workspace:
        return Scanner(self.context).scan_workspace(self.path, self.transaction.run_state, _UNFILTERED_SCAN_RULES)

    def _scan_as_push(self) -> Workspace:
        """Scan the run with the configured rules, so that its fingerprint is the one that a push computes."""
        return Scanner(self.context).scan_workspace(self.path, self.transaction.run_state)

    def _scan_settled_run(self) -> tuple[Workspace, CompletionStatus]:
        """Scan the run. If it has ended and is about to count as finished, wait for that and scan it again."""
        run = self._scan_run()
        completion = Scanner(self.context).get_completion_status(run)
        is_settling = (
            completion.has_end_signal
            and not completion.is_finished
            and completion.remaining_seconds <= _MAX_SETTLE_WAIT_SECONDS
        )
        if is_settling and not self.options.force and not self.options.live:
            self.context.clock.sleep(completion.remaining_seconds + _SETTLE_MARGIN_SECONDS)
            run = self._scan_run()
            completion = Scanner(self.context).get_completion_status(run)
        return run, completion

    def _wait_for_rotation(self, catalog: CheckpointCatalog) -> bool:
        """Sleep if a checkpoint in `catalog` is so new that the trainer may still rotate. Return whether it slept."""
        last_save_time = max((checkpoint.mtime_ns for checkpoint in catalog.checkpoints), default=0) / 1e9
        delay_seconds = last_save_time + _ROTATION_DELAY_SECONDS - self.context.clock.now()
        if not 0 < delay_seconds <= _ROTATION_DELAY_SECONDS:
            return False
        self.context.clock.sleep(delay_seconds)
        return True

    def _load_interrupted_paths(self, run: Workspace) -> set[str]:
        """Return the files that an interrupted cleanup of `run` had begun to delete."""
        ref = run.run_state.get_tracking_ref(self.context.destination, run.name)
        if not ref or not ref.is_cleanup_pending:
            return set(run.run_state.legacy_removing_paths)
        index = self.context.run_states.load_index(run.root, ref, {}) or {}
        return {path for path, row in index.items() if row.state is LocalState.REMOVING}

    def _plan_cleanup(self, run: Workspace, interrupted_paths: Set[str]) -> tuple[CleanResult, CheckpointCatalog]:
        context = self.context
        keep_last = self.options.keep_last
        tree = run.scan.get_tree()
        registration = run.run_state.node_registration
        if keep_last and registration and registration.is_member:
            # One node's disk cannot show which checkpoints are complete across all nodes.
            archive, _ = open_tracked_archive(context, self.transaction, run.name)
            have_all_reported = bool(archive.get_version().nodes.get("all_heard", True))
            catalog = find_cleanable_checkpoints(
                context.find_checkpoints(archive.get_tree()), have_all_reported, tree.entries
            )
        else:
            catalog = context.find_checkpoints(tree, is_active=self.options.live)
        if not self.options.live:
            for warning in catalog.warnings:
                log.warning("%s: %s", run.root, warning)

        plan = (
            plan_keep_last(tree, catalog, keep_last, interrupted_paths)
            if keep_last
            else plan_full_cleanup(tree, catalog)
        )
        skipped_messages = (
            [] if context.config.follow_symlinks else list(skipped_files.describe_skipped_files(run.scan))
        )
        credential_files = self._find_credential_files(run)
        plan = _exempt_credential_files(plan, credential_files.keys(), tree.entries)
        skipped_messages += skipped_files.format_credential_notes(credential_files)
        result = CleanResult(str(self.path), run.name, self.options.dry_run, plan, left_out=skipped_messages)
        return result, catalog

    def _find_credential_files(self, run: Workspace) -> dict[str, str]:
        """Return the files of `run` that a push leaves out as credential files, or would if they were not excluded."""
        rules = self.context.build_scan_rules()
        patterns = load_patterns(run.root, self.context.config.exclude)
        files = ((entry, f"{run.root}/{entry.path}") for entry in run.scan.files)
        return select_credential_files(rules, patterns, str(run.root), files)

    def _verify_with_retries(
        self, run: Workspace, reader: SourceReader, result: CleanResult, interrupted_paths: Set[str], is_live: bool
    ) -> _VerifiedPlan:
        """Call `_verify_and_flag`, and again if another directory pushes meanwhile. Each node may do so once."""
        node_count = run.run_state.node_registration.node_count if run.run_state.node_registration else 0
        policy = RetryPolicy(self.context.clock, max_lost_races=_MAX_RETRIES + node_count)
        verify_once = partial(self._verify_and_flag, run, reader, result, interrupted_paths, is_live)
        try:
            return retry_on_conflict(verify_once, policy)
        except ConflictError as error:
            raise RefusedError(f"Nothing was deleted from {run.root}. {error}") from None

    def _verify_and_flag(
        self, run: Workspace, reader: SourceReader, result: CleanResult, interrupted_paths: Set[str], is_live: bool
    ) -> _VerifiedPlan:
        """Verify the removals in `result` against the archive, and flag their files there as only copies."""
        context = self.context
        archive, ref = open_tracked_archive(context, self.transaction, result.name)
        result.name = archive.name
        register_with_primary_head(archive)
        if registration := run.run_state.node_registration:
            archive = view_as_node(archive, registration.node_index)
        removals, keep_reasons = verify_archived(
            context, run, reader, archive, ref, _select_removals(result), self.options
        )
        result.unproved = keep_reasons

        # Reading the files may have taken hours.
        check_preconditions(context, self.options, run, interrupted_paths)
        if not is_live and has_changed(run.scan):
            raise RefusedError(f"{run.root} changed while it was being checked, so nothing was deleted. Is it running?")

        only_copy_paths = set()
        for decision in removals:
            for path in decision.files:
                if path in archive.entries and not is_transient_file(archive.entries[path], archive.entries):
                    only_copy_paths.add(path)
        context.repository.flag_files(archive, object_metadata.ONLY_COPY_FLAG, only_copy_paths)
        if object_metadata.is_removal_started(archive.object_info):
            raise RefusedError(
                f"Nothing was deleted from {run.root}: `artsync rm` has set out to remove {archive.name}. "
                "If that was not meant, push a change to it."
            )
        clear_removal(context, ref, archive.object_info)
        return _VerifiedPlan(archive, ref, removals)

    def _delete_and_record(
        self,
        run: Workspace,
        reader: SourceReader,
        plan: _VerifiedPlan,
        catalog: CheckpointCatalog,
        result: CleanResult,
        is_live: bool,
    ) -> None:
        """Delete the files in `plan`. The run state is only informative, so a disk too full for it is cleaned too."""
        keep_last = self.options.keep_last
        run_before = self._scan_as_push() if keep_last and not self.options.live else None
        planned_paths = {path for decision in plan.removals for path in decision.files}
        self._record_progress(plan, planned_paths, LocalState.REMOVING, replace(plan.ref, is_cleanup_pending=True))

        deletion.delete_files(run, reader, plan.archive.entries, plan.removals, result, atomically=is_live)
        deletion.remove_empty_directories(run, plan.removals, is_whole_run=not keep_last)
        self._log_removed_files(run, plan.archive, result)

        removed_paths = set(result.removed)
        updated_ref = _update_ref(plan, run, catalog, removed_paths)
        if run_before:
            updated_ref = self._refresh_fingerprint(updated_ref, run_before)
        self._record_progress(plan, removed_paths, LocalState.ABSENT, updated_ref)
        if removed_paths:
            result.undo = self._format_undo_command(run, plan.archive.name)

    def _log_removed_files(self, run: Workspace, archive: Archive, result: CleanResult) -> None:
        context = self.context
        fields = {"time": context.clock.now(), "name": archive.name, "destination": context.destination}
        context.state.append_to_log("removed.log", (fields | {"path": f"{run.root}/{path}"} for path in result.removed))
        for path in result.removed:
            log.debug("Removed %s; it is in %s (%s)", run.root / path, archive.name, archive.object_info.url)

    def _format_undo_command(self, run: Workspace, archive_name: str) -> str:
        arguments = ["artsync", "pull", "--to", self.context.destination]
        if registration := run.run_state.node_registration:
            arguments += ["--node", f"{registration.node_index}/{registration.node_count}"]
        if archive_name.startswith("-"):
            arguments.append("--")
        return shlex.join([*arguments, archive_name, str(run.root)])

    def _record_progress(
        self, plan: _VerifiedPlan, paths: Set[str], state: LocalState, updated_ref: TrackingRef
    ) -> None:
        """Give `paths` the local `state` in the index, and save `updated_ref`."""
        transaction = self.transaction
        run_state = transaction.run_state
        index = self.context.run_states.load_index(transaction.root, plan.ref, plan.archive.entries)
        if index is None and plan.ref.checksum == plan.archive.checksum:
            index = _reconstruct_index(transaction.root, plan.archive, run_state.legacy_offloaded_files)
        if index is not None:
            record_sync(transaction, plan.ref, CleanupProgress(index, paths, state))
        transaction.save_state(run_state.with_tracking_ref(updated_ref))

    def _refresh_fingerprint(self, ref: TrackingRef, run_before: Workspace) -> TrackingRef:
        """Return `ref` with the current fingerprint if `run_before` needed no push, and has only lost files since."""
        run_after = self._scan_as_push()
        entries_before = run_before.scan.entries
        has_only_lost_files = (
            all(entries_before.get(entry.path) == entry for entry in run_after.scan.files)
            and run_after.scan.entries.keys() <= entries_before.keys()
            and run_after.external_fingerprint == run_before.external_fingerprint
        )
        # A numeric `archive_keep` drops a checkpoint only once it is off the disk, so a push now has work to do.
        has_archive_limit = isinstance(self.context.config.archive_keep, int)
        if ref.cache.fingerprint != run_before.fingerprint or not has_only_lost_files or has_archive_limit:
            return ref
        return replace(
            ref,
            cache=replace(
                ref.cache, fingerprint=run_after.fingerprint, directory_signature=run_after.scan.directory_signature
            ),
        )


def _update_ref(
    plan: _VerifiedPlan, run: Workspace, catalog: CheckpointCatalog, removed_paths: Set[str]
) -> TrackingRef:
    """Return the ref of `plan` after `removed_paths` were deleted from `run`, whose checkpoints were `catalog`."""
    offloaded_bytes = 0
    for path, entry in plan.archive.entries.items():
        if not is_metadata_path(path) and (path in removed_paths or path not in run.scan.entries):
            offloaded_bytes += entry.size
    ref = replace(plan.ref, is_cleanup_pending=False, offloaded_bytes=offloaded_bytes)
    if ref.cache.checkpoint_signature != compute_checkpoint_signature(catalog):
        return ref
    # With the old signature, the deletion would trigger a snapshot.
    removed_checkpoint_paths = frozenset(decision.path for decision in plan.removals)
    signature = compute_checkpoint_signature(catalog, ignored_paths=removed_checkpoint_paths)
    return replace(ref, cache=replace(ref.cache, checkpoint_signature=signature))


def _exempt_credential_files(
    plan: list[CleanDecision], paths: Set[str], entries: Mapping[str, Entry]
) -> list[CleanDecision]:
    """Return `plan` with the credential files at `paths` kept, even inside a checkpoint that is removed."""
    decisions = []
    for decision in plan:
        exempt_paths = [path for path in decision.files if path in paths and decision.action == "remove"]
        other_paths = tuple(path for path in decision.files if path not in exempt_paths)
        if other_paths or not exempt_paths:
            exempt_bytes = sum(entries[path].size for path in exempt_paths)
            decisions.append(replace(decision, files=other_paths, size=decision.size - exempt_bytes))
        for path in exempt_paths:
            decisions.append(CleanDecision(path, "keep", entries[path].size, "it is a credential file", (path,)))
    return decisions


def _select_removals(result: CleanResult) -> list[CleanDecision]:
    return [decision for decision in result.plan if decision.action == "remove"]


def _reconstruct_index(root: Path, archive: Archive, offloaded_paths: Container[str]) -> dict[str, IndexEntry]:
    """Build an index from `archive` for a directory that has none, as after a push by 0.1.0."""
    index = {}
    for path, entry in archive.entries.items():
        if entry.kind != "dir":
            is_present = path not in offloaded_paths and os.path.lexists(root / path)
            index[path] = IndexEntry(get_content_id(entry), LocalState.PRESENT if is_present else LocalState.ABSENT)
    return index
