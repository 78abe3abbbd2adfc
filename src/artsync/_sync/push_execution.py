"""Executes a push plan, once its dated copies exist.

The order is fixed: upload, record the index and an unconfirmed tracking ref just before the commit point, verify the
checksum, and confirm the tracking ref.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from artsync._errors import ArtsyncError, CorruptArchiveError
from artsync._planning.identity import RunIdentity
from artsync._planning.push_plan import REQUESTED_DROP_REASONS, outlives_source
from artsync._repository import object_metadata
from artsync._repository.archive import Archive
from artsync._repository.maintenance import run_maintenance
from artsync._repository.part_index import Part
from artsync._repository.transaction import Transaction
from artsync._repository.version_update import WrittenVersion
from artsync._storage.base import CorruptUploadError, ObjectInfo
from artsync._sync import skipped_files
from artsync._sync.archived_credentials import warn_about_remaining_credentials
from artsync._sync.dated_copies import DatedCopyResult
from artsync._sync.missing_index import find_flags_to_store
from artsync._sync.push_input import PlannedPush
from artsync._sync.removed_runs import delete_removal_record
from artsync._sync.sync_index import SyncResult, record_sync
from artsync._sync.version_update import build_commit_options, build_version_update
from artsync._tree import Entry, is_metadata_path
from artsync._workspace.run_state import PendingUpload, RunState, SyncCache, TrackingRef
from artsync._workspace.run_state_store import RunStateTransaction
from artsync._workspace.scan import compute_fingerprint
from artsync._workspace.version import PRESENT_STATES, LocalState, Version

log = logging.getLogger(__name__)


def execute_push(
    push: PlannedPush, dated_copies: DatedCopyResult, transaction: RunStateTransaction, on_sent: Callable[[int], None]
) -> ObjectInfo:
    """Commit `push`, whose `dated_copies` exist, record it in `transaction`, and return the new head.

    `on_sent` receives the size of each chunk that is uploaded.
    """
    local = push.input.local
    context = local.context
    scope = push.input.scope
    target = push.input.target
    update = build_version_update(push, dated_copies)
    version = update.version
    added_paths = version.entries.keys() - target.version.entries.keys()
    skipped_files.warn_before_upload(context, local.workspace, version.entries, added_paths)
    warn_about_remaining_credentials(local.workspace.scan, version, update.redacted_paths)
    if push.input.is_directory_reused:
        transaction.save_state(_reset_run_state(push, transaction.run_state))
    scope.record_attempt(transaction)

    def build_ref(written: WrittenVersion) -> TrackingRef:
        ref = _build_tracking_ref(push, version, written.checksum, written.entries, written.parts)
        return replace(ref, is_fork=ref.is_fork and not dated_copies.holds_all_files)

    def record_attempt(written: WrittenVersion) -> None:
        ref = replace(build_ref(written), object_id=target.head.id if target.head else "")
        record_sync(transaction, ref, _describe_sync(push, scope.project_entries(written.entries), was_uploaded=True))
        run_state = transaction.run_state.with_unconfirmed_ref(ref)
        transaction.save_state(replace(run_state, name=local.options.name or run_state.name))

    def record_pending_upload(pending_upload: PendingUpload) -> None:
        transaction.save_state(
            transaction.run_state.with_pending_upload(replace(pending_upload, destination=context.destination))
        )

    with context.create_progress(version.name) as report_progress:
        options = replace(
            build_commit_options(push),
            pending_upload=transaction.run_state.get_pending_upload(context.destination, target.name),
            before_commit=record_attempt,
            save_pending_upload=record_pending_upload,
            on_sent=on_sent,
            report_progress=report_progress,
        )
        archive_transaction = Transaction(context.repository, target.head, target.archive)
        try:
            head, written, undeleted = archive_transaction.commit(update, options)
        except CorruptUploadError as error:
            transaction.save_state(replace(transaction.run_state, rejected_checksum=error.stored_checksum))
            raise
        except CorruptArchiveError:
            _flag_unreadable_files(push)
            raise

    reader = local.digests.reader
    reader.close()
    ref = build_ref(written)
    ref = replace(
        ref,
        object_id=head.id,
        url=head.url,
        cache=replace(ref.cache, is_garbage_collected=not undeleted.remaining_parts),
    )
    # Removing the reader's hard links has changed ctimes since the index was written.
    if reader.updated_entries:
        record_sync(transaction, ref, _describe_sync(push, scope.project_entries(written.entries), was_uploaded=True))
    _record_success(push, transaction, ref)
    delete_removal_record(context, version.run_id)
    return head


def confirm_unchanged(push: PlannedPush, transaction: RunStateTransaction) -> None:
    """For a `push` that needs no commit, flag its new only copies, maintain the archive, and update `transaction`."""
    local = push.input.local
    context = local.context
    target = push.input.target
    version = target.version
    archive = _get_stored_archive(push)
    assert archive
    warn_about_remaining_credentials(local.workspace.scan, version, removed_paths=())
    if push.input.scope.is_exclusive:
        _update_file_flags(push)
    head = archive.object_info
    is_snapshot = head.is_snapshot and (local.options.snapshot or not push.input.scope.is_exclusive)
    if target.is_verified and (head.verified_checksum, head.is_snapshot) != (archive.checksum, is_snapshot):
        context.store.mark_verified(head, is_snapshot)
    undeleted = run_maintenance(
        archive, context.history_policy, transaction.run_state.get_pending_upload(context.destination, target.name)
    )
    local.digests.reader.close()

    found_parts = archive.part_finder.find_parts(range(len(archive.parts))).values()
    ref = _build_tracking_ref(push, version, archive.checksum, version.entries, [])
    cache = replace(
        ref.cache,
        part_etags={part.name: part.etag for part in found_parts if part},
        is_archive_partial=any(path not in version.entries for path in push.input.diff.outdated_paths),
        is_garbage_collected=not undeleted.remaining_parts,
    )
    ref = replace(
        ref,
        object_id=head.id,
        url=head.url,
        sync_time=head.modified_time,
        is_verified=target.is_verified,
        is_snapshot=is_snapshot,
        cache=cache,
    )
    if previous_ref := target.ref:
        sync_time = previous_ref.sync_time if previous_ref.version_id == version.id else ref.sync_time
        ref = replace(
            ref,
            sync_time=sync_time,
            pushed_from=previous_ref.pushed_from,
            is_cleanup_pending=previous_ref.is_cleanup_pending,
        )
    if push.input.identity is not RunIdentity.SAME:
        # These files may be the start of a new run, so they must not later pass for survivors of the old one.
        ref = replace(ref, seen_ctime_ns=push.input.diff.synced_ctime_ns, cache=replace(cache, directory_signature=""))
    record_sync(transaction, ref, _describe_sync(push, version.entries, was_uploaded=False))
    _record_success(push, transaction, ref)


def _get_stored_archive(push: PlannedPush) -> Archive | None:
    archive = push.input.target.archive
    return archive.unprojected if archive else None


def _update_file_flags(push: PlannedPush) -> None:
    archive = push.input.previous
    assert archive
    diff = push.input.diff
    repository = push.input.local.context.repository
    unflagged_paths = (push.plan.only_copy_paths - diff.version.only_copy_paths) | find_flags_to_store(
        push.input.target, diff
    )
    if unflagged_paths:
        repository.flag_files(archive, object_metadata.ONLY_COPY_FLAG, unflagged_paths)
    if not push.plan.lost_paths:
        repository.flag_files(archive, object_metadata.DAMAGED_FLAG, set(), clear_others=True)


def _flag_unreadable_files(push: PlannedPush) -> None:
    """Flag the carried files that failed the commit, so that the `--prune` which the error advises drops only those."""
    archive = push.input.previous
    if not archive:
        return
    with suppress(ArtsyncError):
        if paths := archive.find_unreadable_paths(path for path, source in push.sources.items() if source is archive):
            push.input.local.context.repository.flag_files(archive, object_metadata.DAMAGED_FLAG, set(paths))


def _describe_sync(push: PlannedPush, archived_entries: Mapping[str, Entry], *, was_uploaded: bool) -> SyncResult:
    """Return the state after `push`, once the archive holds `archived_entries`."""
    plan = push.plan
    diff = push.input.diff
    local_entries = push.input.local.digests.reader.entries
    synced_paths = set()
    unresolved_paths = set()
    states = {}
    for path in archived_entries:
        is_local = path in local_entries
        if is_local and path not in plan.carried_paths and (was_uploaded or path not in diff.changes):
            synced_paths.add(path)
            # An interrupted cleanup still has this file to delete.
            if not was_uploaded and diff.get_indexed_state(path) is LocalState.REMOVING:
                states[path] = LocalState.REMOVING
        elif is_local or path in diff.excluded_paths or path in plan.awaited_paths or outlives_source(path):
            unresolved_paths.add(path)
        elif path in plan.rotation.undecided_paths:
            states[path] = LocalState.MAYBE_ROTATED

    pruned_files = {}
    for path, row in diff.index.items():
        if path in archived_entries or path in local_entries:
            continue
        if plan.dropped.get(path) in REQUESTED_DROP_REASONS or row.state not in PRESENT_STATES:
            pruned_files[path] = row.content_id
    pruned_files |= push.input.pruned_offloaded_files
    return SyncResult(
        archived_entries,
        local_entries,
        diff.index,
        synced_paths,
        unresolved_paths,
        states,
        diff.peer_paths,
        pruned_files,
    )


def _build_tracking_ref(
    push: PlannedPush, version: Version, checksum: str, archived_entries: Mapping[str, Entry], parts: Sequence[Part]
) -> TrackingRef:
    push_input = push.input
    local = push_input.local
    context = local.context
    workspace = local.workspace
    reader = local.digests.reader
    resolution = push_input.resolution
    previous_ref = push_input.target.ref

    scanned_entries = [reader.get_updated_entry(entry) for entry in workspace.scan.entries.values()]
    unsent_paths = push.withheld_paths - resolution.skipped_paths
    needs_another_push = push.plan.lost_paths or unsent_paths - workspace.run_state.generated_pointers.keys()
    followed_rollback = previous_ref.rollback_version if previous_ref else ""
    if resolution.follows_rollback:
        followed_rollback = resolution.archived_lineage.rollback_version
    absent_entries = [entry for path, entry in archived_entries.items() if path not in reader.entries]
    return TrackingRef(
        destination=context.destination,
        name=push_input.target.name,
        checksum=checksum,
        sync_time=context.clock.now(),
        run_id=version.run_id,
        version_id=version.id,
        generation=version.generation,
        rollback_version=followed_rollback,
        is_fork=push_input.identity is RunIdentity.FORK,
        is_verified=True,
        is_snapshot=local.options.snapshot,
        layout=push.layout,
        archive_keep=context.config.archive_keep,
        offloaded_bytes=sum(entry.size for entry in absent_entries if not is_metadata_path(entry.path)),
        seen_ctime_ns=max((entry.ctime_ns for entry in scanned_entries if entry.kind != "dir"), default=0),
        cache=SyncCache(
            fingerprint=""
            if needs_another_push
            else compute_fingerprint(scanned_entries) + workspace.external_fingerprint,
            checkpoint_signature=push_input.scope.compute_checkpoint_signature(push_input.diff, unsent_paths),
            directory_signature=workspace.scan.directory_signature,
            part_etags={part.name: part.etag for part in parts},
            garbage_collection_time=context.clock.now(),
        ),
    )


def _reset_run_state(push: PlannedPush, run_state: RunState) -> RunState:
    """The tracking ref of the archive that is being replaced stays, so that a retry may still replace it."""
    ref = push.input.target.ref
    return RunState(
        run_state.name,
        resolved_name=run_state.resolved_name,
        tracking_refs=(ref,) if ref else (),
        pending_uploads=run_state.pending_uploads,
        outcome=push.input.local.workspace.outcome,
        outcome_ctime_ns=run_state.outcome_ctime_ns,
    )


def _record_success(push: PlannedPush, transaction: RunStateTransaction, ref: TrackingRef) -> None:
    local = push.input.local
    run_state = transaction.run_state
    previous_ref = push.input.target.ref
    had_other_name = previous_ref and previous_ref.destination == ref.destination and previous_ref.name != ref.name
    if previous_ref and had_other_name and not local.context.store.stat(previous_ref.name):
        run_state = run_state.with_renamed_archive(ref.destination, previous_ref.name, ref.name)
    if pending_upload := run_state.get_pending_upload(ref.destination, ref.name):
        run_state = run_state.without_pending_upload(pending_upload)
    run_state = replace(
        run_state.with_tracking_ref(ref),
        name=local.options.name or run_state.name,
        lineage=push.input.resolution.local_lineage.encode(),
        generated_pointers={
            path: digest for path, digest in run_state.generated_pointers.items() if path in push.withheld_paths
        },
        is_inspection_only=False,
    )
    if not transaction.save_state(run_state):
        log.warning("Cannot write the record of %s. The next push will have to read the whole run.", transaction.root)
    push.input.scope.record_success(transaction)
