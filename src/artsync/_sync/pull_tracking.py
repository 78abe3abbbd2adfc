"""Updates a directory's run state for a pull: its tracking ref, its index and its lineage."""

import os
from collections.abc import Mapping, Set
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from artsync._checkpoints import CheckpointCatalog
from artsync._destination import escape_surrogates, is_same_name, remove_zip_suffix
from artsync._errors import ArtsyncError
from artsync._repository import object_metadata
from artsync._sync.diff import compute_checkpoint_signature, find_abandoned_files
from artsync._sync.missing_index import find_flags_to_store
from artsync._sync.pull_input import PullPlanner
from artsync._sync.sync_index import SyncResult, record_sync
from artsync._tree import Entry, is_metadata_path
from artsync._workspace.file_comparer import FileComparer
from artsync._workspace.lineage import CheckpointLineage, decode_lineage, get_save_times
from artsync._workspace.run_state import RunState, SyncCache, TrackingRef
from artsync._workspace.run_state_store import RunStateTransaction
from artsync._workspace.scan import Scan, scan_directory
from artsync._workspace.source_reader import SourceReader
from artsync._workspace.transient_files import is_transient_file
from artsync._workspace.version import LocalState, compute_stat_signature, get_content_id

# Some file systems round mtimes to two seconds.
MTIME_TOLERANCE_NS = 2 * 10**9


def begin_tracking(pull: PullPlanner, transaction: RunStateTransaction, typed_root: Path) -> None:
    """Make the directory `typed_root` of `pull` track its archive in `transaction`, with no file present yet.

    An existing tracking ref stays until `finish_tracking`, because its index still describes the local files.
    """
    target = pull.target
    if target.ref:
        _flag_only_copies(pull, find_flags_to_store(target, pull.diff))
        return
    run_state = transaction.run_state if target.is_same_run else RunState(is_inspection_only=True)
    ref = _build_tracking_ref(pull, typed_root)
    record_sync(transaction, ref, SyncResult(target.version.entries, {}, {}, peer_paths=target.peer_paths))
    transaction.save_state(replace(run_state, name=target.name).with_tracking_ref(ref))


def finish_tracking(
    pull: PullPlanner,
    transaction: RunStateTransaction,
    typed_root: Path,
    restored_paths: Set[str],
    pointer_digests: Mapping[str, str],
) -> None:
    """Record in `transaction` the state of `typed_root` after `pull`, so that a push need not read the files.

    `restored_paths` were written, among them the generated pointers, which have `pointer_digests`.
    """
    selection = pull.options.selection
    archived_entries = pull.target.version.entries
    try:
        local_scan = scan_directory(pull.root, pull.context.build_scan_rules())
    except ArtsyncError:
        local_scan = Scan(pull.root, 0)
    synced_paths = set()
    for path, entry in local_scan.entries.items():
        if path in archived_entries and path not in pointer_digests and _is_synced(pull, entry, path in restored_paths):
            synced_paths.add(path)

    absent_entries = [entry for path, entry in archived_entries.items() if path not in local_scan.entries]
    ref = _build_tracking_ref(pull, typed_root)
    ref = replace(
        ref,
        offloaded_bytes=sum(entry.size for entry in absent_entries if not is_metadata_path(entry.path)),
        seen_ctime_ns=local_scan.newest_ctime_ns,
        cache=_build_cache(pull, ref, local_scan, synced_paths | pointer_digests.keys()),
    )
    was_purged = _was_purged(pull, restored_paths)
    if was_purged:
        present_paths = [path for path in archived_entries if pull.diff.was_present(path)]
        _flag_only_copies(pull, {path for path in present_paths if not os.path.lexists(pull.root / path)})
    record_sync(transaction, ref, _describe_sync(pull, local_scan.entries, synced_paths, was_purged))

    run_state = transaction.run_state
    generated_pointers = {
        path: digest for path, digest in run_state.generated_pointers.items() if path not in restored_paths
    }
    lineage = _build_lineage(pull, run_state, local_scan, restored_paths)
    has_rolled_back_files = any(not file.is_recoverable for file in lineage.abandoned_files)
    if selection.resume or not (selection.only or has_rolled_back_files):
        ref = replace(ref, rollback_version=decode_lineage(pull.target.version.lineage).rollback_version)
    run_state = replace(
        run_state,
        name=pull.target.name,
        lineage=lineage.encode(),
        generated_pointers=generated_pointers | dict(pointer_digests),
        unrestored_checkpoints=_list_unrestored_roles(pull, local_scan) if ref.offloaded_bytes else (),
        pull_time=pull.context.clock.now(),
        is_inspection_only=run_state.is_inspection_only and bool(selection.only) and not selection.checkpoints,
    )
    # A resume ends a conflicting job. Its conflict copy stays at the destination.
    if selection.resume:
        run_state = run_state.without_conflict_copy()
    transaction.save_state(run_state.with_tracking_ref(ref))


def record_untracked_pull(pull: PullPlanner, transaction: RunStateTransaction) -> None:
    """Record in `transaction` that `pull` writes files that are not steps of the run that the directory tracks.

    An older `best.pt` from a dated copy, for example, must not replace the archived one without a dated copy.
    """
    context = pull.context
    run_state = transaction.run_state
    version = pull.target.version
    if not run_state.tracking_refs:
        # At the origin's path, a directory with no run state would pass for the one that pushed.
        if version.origin.get("path") == str(pull.root):
            context.state.put("detached", str(pull.root), {"version": version.id})
        return
    written_contents = {entry.path: get_content_id(entry) for entry in pull.entries_to_write if entry.kind != "dir"}
    if not written_contents:
        return
    refs = []
    for ref in run_state.tracking_refs:
        index = context.run_states.load_index(pull.root, ref, {})
        changes_files = index is None or any(
            path in index and index[path].content_id != content for path, content in written_contents.items()
        )
        refs.append(replace(ref, is_fork=ref.is_fork or changes_files))
    transaction.save_state(replace(run_state, tracking_refs=tuple(refs)))


def _build_tracking_ref(pull: PullPlanner, typed_root: Path) -> TrackingRef:
    archive = pull.archive
    head = archive.object_info
    version = pull.target.version
    ref = TrackingRef(
        destination=pull.context.destination,
        name=head.name,
        checksum=archive.checksum,
        object_id=head.id,
        url=head.url,
        sync_time=head.modified_time,
        run_id=version.run_id,
        version_id=version.id,
        generation=version.generation,
        rollback_version=decode_lineage(version.lineage).rollback_version,
        is_fork=not _continues_run(pull, typed_root),
        is_verified=head.verified_checksum == archive.checksum,
        is_snapshot=head.is_snapshot,
        layout=archive.layout,
        cache=SyncCache(part_etags=archive.part_finder.get_etags_by_name()),
    )
    previous_ref = pull.target.ref
    if not previous_ref:
        return ref
    was_verified = previous_ref.is_verified and previous_ref.checksum == archive.checksum
    is_fork = previous_ref.is_fork and not pull.scope
    ref = replace(
        ref,
        rollback_version=previous_ref.rollback_version,
        is_fork=is_fork,
        is_verified=ref.is_verified or was_verified,
    )
    if previous_ref.version_id == version.id:
        ref = replace(ref, sync_time=previous_ref.sync_time, pushed_from=previous_ref.pushed_from)
    return ref


def _continues_run(pull: PullPlanner, typed_root: Path) -> bool:
    """`pull base runs/tuned` starts a new run from `base`, and `pull base` continues it."""
    if pull.options.is_same_run or pull.target.version.origin.get("path") == str(pull.root):
        return True
    stem = remove_zip_suffix(pull.target.name).rpartition("/")[2]
    return any(is_same_name(escape_surrogates(path.name), stem) for path in (pull.root, typed_root))


def _build_cache(pull: PullPlanner, ref: TrackingRef, local_scan: Scan, expected_paths: Set[str]) -> SyncCache:
    """The cache says that no push is needed only if every local file is one of `expected_paths`."""
    cache = replace(ref.cache, directory_signature=local_scan.directory_signature)
    if pull.scope:
        return replace(cache, checkpoint_signature=pull.scope.compute_checkpoint_signature())
    # The next push has to delete an archived credential file.
    has_archived_credentials = not local_scan.credential_files.keys().isdisjoint(pull.archive.entries)
    if not pull.archive.manifest or has_archived_credentials:
        return cache
    if any(entry.path not in expected_paths for entry in local_scan.files):
        return cache
    selection = pull.options.selection
    catalog = (
        CheckpointCatalog()
        if selection.is_everything or selection.only
        else pull.context.find_checkpoints(local_scan.get_tree())
    )
    return replace(
        cache,
        fingerprint=local_scan.fingerprint,
        is_fully_restored=not ref.is_snapshot,
        checkpoint_signature=compute_checkpoint_signature(catalog),
    )


def _is_synced(pull: PullPlanner, entry: Entry, was_restored: bool) -> bool:
    """Return whether the local `entry`, as scanned after the pull, has the archived content."""
    diff = pull.diff
    archived = diff.version.entries[entry.path]
    if was_restored:
        has_same_mtime = entry.kind != "file" or abs(entry.mtime_ns - archived.mtime_ns) <= MTIME_TOLERANCE_NS
        return entry.size == archived.size and has_same_mtime
    if before := diff.local_entries.get(entry.path):
        return diff.is_synced(entry.path) and (
            entry.kind == "dir" or compute_stat_signature(before) == compute_stat_signature(entry)
        )
    row = diff.index.get(entry.path)
    return bool(
        row and row.content_id == get_content_id(archived) and row.stat_signature == compute_stat_signature(entry)
    )


def _was_purged(pull: PullPlanner, restored_paths: Set[str]) -> bool:
    """No trainer rotates its latest checkpoint away. Once that is restored, the older ones would pass for rotated."""
    diff = pull.diff
    deleted_paths = set()
    for path in restored_paths:
        if path in diff.version.entries and path not in diff.local_entries and diff.was_present(path):
            deleted_paths.add(path)
    latest = pull.catalog.latest if deleted_paths else None
    return bool(latest and not deleted_paths.isdisjoint(latest.files))


def _describe_sync(
    pull: PullPlanner, local_entries: Mapping[str, Entry], synced_paths: Set[str], was_purged: bool
) -> SyncResult:
    archived_entries = pull.target.version.entries
    index = pull.diff.index if pull.target.ref else {}
    unresolved_paths = set()
    states = {}
    pruned_files = {}
    for path, row in index.items():
        archived = archived_entries.get(path)
        if not archived:
            if row.state is LocalState.PRUNED and path not in local_entries:
                pruned_files[path] = row.content_id
        elif path in synced_paths:
            continue
        elif os.path.lexists(pull.root / path):
            unresolved_paths.add(path)
        elif row.content_id == get_content_id(archived) and not was_purged:
            unresolved_paths.add(path)
            # Only the archive has it now, so a file that is written at this path later is not an update of it.
            if row.state is LocalState.PRESENT:
                states[path] = LocalState.MAYBE_ROTATED
    peer_paths = pull.target.peer_paths
    return SyncResult(
        archived_entries, local_entries, index, synced_paths, unresolved_paths, states, peer_paths, pruned_files
    )


def _build_lineage(
    pull: PullPlanner, run_state: RunState, local_scan: Scan, restored_paths: Set[str]
) -> CheckpointLineage:
    diff = pull.diff
    local_lineage = decode_lineage(run_state.lineage)
    digests = FileComparer(SourceReader(pull.root, local_scan.entries, {}), [diff.index])
    abandoned_files = find_abandoned_files(run_state, pull.target, digests, diff.index)
    archived_attempts = decode_lineage(pull.target.version.lineage).attempts
    lineage = CheckpointLineage(
        archived_attempts or local_lineage.attempts, abandoned_files, training_session=local_lineage.training_session
    )

    checkpoints = pull.catalog.checkpoints if local_lineage.attempts or local_lineage.training_session else ()
    if any(not diff.get_indexed_state(path) for checkpoint in checkpoints for path in checkpoint.files):
        # The local training session says nothing about the order of another trainer's checkpoints.
        lineage = replace(lineage, training_session=None)
    elif checkpoints:
        lineage = replace(lineage, attempts=local_lineage.attempts)
        if session := local_lineage.training_session:
            restored = [checkpoint for checkpoint in checkpoints if not restored_paths.isdisjoint(checkpoint.files)]
            mtimes = {**session.initial_save_times, **get_save_times(restored, diff.version.entries)}
            lineage = replace(lineage, training_session=session._replace(initial_save_times=mtimes))
    if pull.options.selection.resume and (latest := pull.catalog.latest):
        lineage = replace(lineage, max_progress=latest.training_progress)
    return lineage


def _list_unrestored_roles(pull: PullPlanner, local_scan: Scan) -> tuple[str, ...]:
    """Return "latest" and "best" if `resolve` would take an older checkpoint on disk for that one."""
    if not pull.options.selection.checkpoints and not pull.archive.manifest:
        return ()
    local_catalog = pull.context.find_checkpoints(local_scan.get_tree())
    archived_paths = {checkpoint.path for checkpoint in pull.catalog.checkpoints}
    roles = []
    for role, local, archived in (
        ("latest", local_catalog.latest, pull.catalog.latest),
        ("best", local_catalog.best, pull.catalog.best),
    ):
        if local and archived and local.path != archived.path and local.path in archived_paths:
            roles.append(role)
    return tuple(roles)


def _flag_only_copies(pull: PullPlanner, paths: Set[str]) -> None:
    entries = pull.target.version.entries
    paths = {path for path in paths if not is_metadata_path(path) and not is_transient_file(entries[path], entries)}
    if paths:
        # A user with read-only access to the destination can still pull.
        with suppress(ArtsyncError):
            pull.context.repository.flag_files(pull.archive, object_metadata.ONLY_COPY_FLAG, paths)
