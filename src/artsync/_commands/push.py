"""`push`: sends one directory to its archive. Each attempt locks, loads, plans and executes."""

import logging
import os
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path

from artsync._context import Context
from artsync._errors import (
    ArtsyncError,
    ConflictError,
    CorruptArchiveError,
    RefusedError,
    UsageError,
    format_list,
    translate_os_errors,
)
from artsync._nodes.registration import discard_foreign_run_state, get_node
from artsync._planning.divergence import Divergence
from artsync._planning.identity import may_be_new_run
from artsync._repository import object_metadata, removal
from artsync._repository.object_kinds import get_object_kind
from artsync._results import PushResult
from artsync._retry import RetryPolicy, retry_on_conflict
from artsync._storage.base import ObjectInfo, find_objects
from artsync._sync import skipped_files
from artsync._sync.conflict_copies import choose_conflict_copy_name, remove_superseded_copies
from artsync._sync.dated_copies import create_dated_copies
from artsync._sync.local_run import LocalRun, PushOptions, open_local_run
from artsync._sync.push_checks import check_can_commit, check_conflicts, check_has_files, report_lost_files
from artsync._sync.push_execution import confirm_unchanged, execute_push
from artsync._sync.push_input import PlannedPush, PushInput, create_push_plan, create_urgent_push_plan, load_push_input
from artsync._sync.push_notes import describe_upload, report_plan
from artsync._sync.removed_runs import clear_removal, was_removed
from artsync._sync.resolved_archive import check_destination, find_archive, is_up_to_date, resolve_archive
from artsync._sync.scanner import Scanner, Workspace
from artsync._sync.writer_scope import SingleWriter
from artsync._units import format_size
from artsync._workspace.run_state import RunState
from artsync._workspace.run_state_store import RunStateTransaction
from artsync._workspace.scan import require_directory, resolve_path
from artsync._workspace.source_reader import FileModifiedError
lazy from artsync._nodes import admission, duplicates

# Delays before retrying a push that failed although no other writer made progress, as when a file was being written.
STALL_DELAYS_SECONDS = (1, 3)
# One for the latest checkpoint, and one for the best.
MAX_URGENT_COMMITS = 2
# The urgent files get a commit of their own if they are less than this fraction of the push.
URGENT_FRACTION_THRESHOLD = 0.75

log = logging.getLogger(__name__)


class Push:
    """The push of the directory `path`. `name` and `bytes_sent` stay readable after a failure."""

    def __init__(self, context: Context, scanner: Scanner, path: Path, options: PushOptions, name: str = "") -> None:
        self.name = name
        self.bytes_sent = 0
        self._context = context
        self._scanner = scanner
        self._path = path
        # `Push.run` resolves it, so that a failure is reported as this push's.
        self._root = path
        self._options = options
        self._node = context.config.node
        # Files that an attempt saw change while it read them. A snapshot defers them.
        self._unstable_paths: set[str] = set()
        self._urgent_commit_count = 0
        self._has_backlog = False
        # The head as the last attempt found or left it, and as the one before had found it.
        self._head: ObjectInfo | None = None
        self._previous_head: ObjectInfo | None = None

    def run(self) -> PushResult:
        """Push the directory. A snapshot with a backlog commits what a resume needs first, and then the rest."""
        with translate_os_errors(f"read {self._path}"):
            self._root = resolve_path(self._path)
            self._node = get_node(self._context, self._root)
        policy = RetryPolicy(
            self._context.clock,
            is_lost_race=self._is_lost_race,
            stall_delays=STALL_DELAYS_SECONDS,
            writer_count=self._node.node_count if self._node else 1,
            # A head that another node replaces while it is read looks damaged.
            retried_errors=(ConflictError, CorruptArchiveError) if self._node else (ConflictError,),
        )
        result = retry_on_conflict(self._attempt, policy)
        while self._has_backlog:
            self._urgent_commit_count += 1
            remainder = retry_on_conflict(self._attempt, policy)
            result = replace(remainder, action=result.action, dropped=result.dropped + remainder.dropped)
        if (
            self._node
            and self._head
            and duplicates.confirm_new_archive(self._context, self._root, self._head, self._options)
        ):
            # The head was merged into an older duplicate, which the directory must track from now on.
            retry_on_conflict(self._attempt, policy)
        return result

    def _is_lost_race(self, error: ArtsyncError) -> bool:
        previous_head = self._previous_head
        self._previous_head = head = self._head
        if isinstance(error, FileModifiedError):
            return False
        return head != previous_head or bool(head and previous_head and head.metadata != previous_head.metadata)

    def _attempt(self) -> PushResult:
        """Lock and scan the directory, and push it to the archive that it turns out to belong to."""
        context = self._context
        options = self._options
        self._has_backlog = False
        self.name = options.name or self._scanner.get_archive_name(
            self._path, context.run_states.load_state(self._root)
        )
        is_read_only = self._prepare_directory()
        with context.run_states.begin_transaction(
            self._root, options.lock_timeout_seconds, dry_run=is_read_only
        ) as transaction:
            workspace = self._scan(transaction)
            if options.finished_fingerprint and options.finished_fingerprint != workspace.fingerprint:
                return self._build_result(workspace, "waiting", None, ["it has just changed"])
            if options.resolver and not self._node:
                self.name = options.resolver.get_push_name(context, transaction)

            # The comparison with the run's own archive, once the push has turned to a conflict copy.
            primary = None
            while True:
                # Nodes that share a home directory upload at the same time, so they cannot lock the name.
                needs_lock = not is_read_only and not self._node
                with context.lock_archive(self.name, options.lock_timeout_seconds) if needs_lock else nullcontext():
                    outcome = self._push_to_name(transaction, workspace, primary)
                if isinstance(outcome, PushResult):
                    return outcome
                primary = outcome if self.name == transaction.run_state.conflict_copy_name else None

    def _prepare_directory(self) -> bool:
        """Check the directory against the options, and return whether nothing may be written into it."""
        context = self._context
        root = self._root
        if self._node:
            admission.prepare_node_directory(root, self._options)
        require_directory(root)
        context.check_project_key(self._path)
        if isinstance(context.config.to, Path) and context.config.to.is_relative_to(root):
            raise UsageError(f"The destination {context.destination} is inside the run {root}. Choose one outside it.")
        with translate_os_errors(f"read {root}"):
            # A trainer may require its directory to be empty.
            return self._options.dry_run or not (self._node or os.listdir(root))

    def _scan(self, transaction: RunStateTransaction) -> Workspace:
        if self._node:
            discard_foreign_run_state(transaction, self._node)
        workspace = self._scanner.scan_workspace(self._path, transaction.run_state)
        self.name = self._options.name or workspace.name
        skipped_files.check_patterns(workspace.scan, is_training=self._options.snapshot or self._options.from_trainer)
        # A node whose trainer writes nothing must still report that to the others.
        if not self._node:
            check_has_files(workspace)
        return workspace

    def _push_to_name(
        self, transaction: RunStateTransaction, workspace: Workspace, primary: PushInput | None
    ) -> PushResult | PushInput | None:
        """Push to the archive `self.name`. If the push belongs elsewhere, set that name and return no PushResult."""
        context = self._context
        options = self._options
        head = self._find_head(transaction, follow_rename=not (options.name or primary))
        resolver = None if self._node else options.resolver
        if head and resolver and (separate_name := resolver.separate_from(context, transaction, head)):
            self.name = separate_name
            return None
        if head and (reason := context.store.health.get_replace_error(head)):
            raise RefusedError(reason)

        workspace = replace(workspace, run_state=transaction.run_state)
        ref = workspace.run_state.get_tracking_ref(context.destination, self.name)
        if ref and head and not options.dry_run:
            head = clear_removal(context, ref, head)
        if head and self._confirm_from_cache(transaction, workspace, head):
            return self._build_result(workspace, "unchanged", head, [])
        if ref and not head and not was_removed(context, ref, check_destination=False):
            log.warning("%s is no longer at %s, so it is pushed again.", self.name, context.store.display_name)

        target = resolve_archive(context, workspace.run_state, self.name, head, dry_run=options.dry_run)
        local = open_local_run(context, self._scanner, options, workspace, target)
        with closing(local.digests.reader):
            scope = admission.open_node_writer(local, target, self._node) if self._node else SingleWriter(local, target)
            push_input = load_push_input(local, scope, self._unstable_paths)
            if self._redirect_new_run(transaction, push_input):
                return push_input
            push = create_push_plan(push_input)
            check_conflicts(push)
            if push_input.resolution.divergence is Divergence.LOCAL_BEHIND and not primary:
                self.name = choose_conflict_copy_name(transaction, push_input)
                return push_input
            push = self._prioritize(push)
            try:
                result = self._execute(push, transaction)
            except FileModifiedError as error:
                self._defer_unstable_files(local, error.path)
                raise
        if result.action != "waiting" and not options.dry_run:
            remove_superseded_copies(transaction, push, primary or push_input)
        return result

    def _find_head(self, transaction: RunStateTransaction, *, follow_rename: bool) -> ObjectInfo | None:
        """Look the archive up, and finish what would be in the way of a push: its removal, or a merge of duplicates."""
        context = self._context
        check_destination(
            context, transaction.run_state.get_tracking_ref(context.destination), self._options.unattended
        )
        if self._node:
            duplicates.forget_missing_folders(context, transaction.run_state.node_registration)
        head = find_archive(context, transaction, self.name, follow_rename=follow_rename)
        if head:
            self.name = head.name
        if head and not self._options.dry_run:
            if object_metadata.is_removal_committed(head):
                removal.finish_removal(context.store, context.clock, head)
                head = None
            elif self._node:
                head = duplicates.merge_duplicate_heads(context, head)
        self._head = head
        return head

    def _confirm_from_cache(self, transaction: RunStateTransaction, workspace: Workspace, head: ObjectInfo) -> bool:
        """Return whether the run state shows that neither side has changed. No file is read on either side."""
        context = self._context
        options = self._options
        run_state = workspace.run_state
        ref = run_state.get_tracking_ref(context.destination, self.name)
        # A node's push also reports its stage, which no file shows.
        if self._node or options.prune or not ref or ref.cache.fingerprint != workspace.fingerprint:
            return False
        if run_state.get_pending_upload(context.destination, self.name):
            return False
        if not options.unattended and (context.config.collect or ref.cache.is_archive_partial):
            return False
        parts_by_name = find_objects(context.store, ref.cache.part_etags, get_object_kind)
        if not is_up_to_date(context, ref, workspace.fingerprint, head, parts_by_name):
            return False

        is_snapshot = head.is_snapshot and options.snapshot
        if (
            not options.dry_run
            and ref.is_verified
            and (head.verified_checksum, head.is_snapshot) != (ref.checksum, is_snapshot)
        ):
            context.store.mark_verified(head, is_snapshot)
        run_state = run_state.with_tracking_ref(replace(ref, object_id=head.id, url=head.url, is_snapshot=is_snapshot))
        transaction.save_state(replace(run_state, name=options.name or run_state.name, is_inspection_only=False))
        return True

    def _redirect_new_run(self, transaction: RunStateTransaction, push_input: PushInput) -> bool:
        """After `mv run1 baseline` and `rm -r run1/*`, the next run there is `run1` again, and `baseline` stays."""
        run_state = transaction.run_state
        if self._node or self._options.name or self.name != run_state.followed_name:
            return False
        if not push_input.is_directory_reused and not may_be_new_run(push_input.identity, push_input.evidence):
            return False
        default_name = self._scanner.get_archive_name(self._path, RunState())
        if default_name == self.name:
            return False
        log.warning(
            "%s looks like a new run, so it goes to %s, and %s stays as it is.", self._root, default_name, self.name
        )
        transaction.save_state(RunState(outcome=run_state.outcome, outcome_ctime_ns=run_state.outcome_ctime_ns))
        self.name = default_name
        return True

    def _prioritize(self, push: PlannedPush) -> PlannedPush:
        """Return the urgent part of `push` if that is worth a commit of its own, or else all of it."""
        options = self._options
        if not options.snapshot or options.dry_run or self._urgent_commit_count >= MAX_URGENT_COMMITS:
            return push
        # A whole zip would send the newest checkpoint twice, which only a preemption's deadline justifies.
        if push.layout != "parts" and not options.from_trainer:
            return push
        urgent_push = create_urgent_push_plan(push)
        if (
            urgent_push
            and urgent_push.estimate_upload_bytes() < push.estimate_upload_bytes() * URGENT_FRACTION_THRESHOLD
        ):
            self._has_backlog = True
            return urgent_push
        return push

    def _execute(self, push: PlannedPush, transaction: RunStateTransaction) -> PushResult:
        workspace = push.input.local.workspace
        head = push.input.target.head
        previous = push.input.previous
        transaction.limit_readers(push.plan.entries.values())
        notes = report_plan(push)
        if previous and not push.input.scope.requires_commit(push.plan):
            if not self._options.dry_run:
                confirm_unchanged(push, transaction)
            report_lost_files(push, None)
            return self._build_result(workspace, "unchanged", head, notes)
        if not previous and not self._node and all(entry.kind == "dir" for entry in push.plan.entries.values()):
            return self._build_result(workspace, "waiting", None, ["its only files are being written"])

        check_can_commit(push)
        dated_copies = create_dated_copies(push)
        notes = [*dated_copies.notes, *notes]
        action = "updated" if head else "created"
        dropped_paths = (*push.plan.dropped, *push.input.pruned_offloaded_files)
        if self._options.dry_run:
            size_bytes = push.estimate_upload_bytes()
            notes.insert(0, f"dry run; would send up to {format_size(size_bytes)}")
            result = self._build_result(workspace, action, head, notes)
            return replace(result, bytes_to_send=size_bytes, dropped=dropped_paths)

        self._head = execute_push(push, dated_copies, transaction, self._count_sent_bytes)
        report_lost_files(push, self._head)
        result = self._build_result(workspace, action, self._head, notes + describe_upload(push))
        return replace(result, dropped=dropped_paths)

    def _defer_unstable_files(self, local: LocalRun, modified_path: str) -> None:
        if self._options.snapshot:
            paths = local.digests.reader.find_modified_paths() | {modified_path}
            self._unstable_paths |= paths
            log.warning("This snapshot leaves out what is being written:%s", format_list(sorted(paths)))

    def _count_sent_bytes(self, size_bytes: int) -> None:
        self.bytes_sent += size_bytes

    def _build_result(self, workspace: Workspace, action: str, head: ObjectInfo | None, notes: list[str]) -> PushResult:
        left_out = skipped_files.describe_skipped_files(workspace.scan) if action != "waiting" else ()
        is_snapshot = self._options.snapshot
        if action == "unchanged" and head:
            is_snapshot &= head.is_snapshot
        reason = "; ".join([*notes, *skipped_files.format_reason(left_out)])
        url = head.url if head else ""
        return PushResult(
            str(self._path), self.name, action, self.bytes_sent, reason, url, is_snapshot, left_out=left_out
        )
