"""Computes a `WorkspaceDiff` by reading a directory and one version of its archive."""

import os
from collections.abc import Mapping, Set
from dataclasses import replace

from artsync._analysis.metrics import summarize_run
from artsync._checkpoints import CheckpointCatalog
from artsync._context import Context
from artsync._planning.diff import WorkspaceDiff
from artsync._sync.missing_index import find_unflagged_only_copies, reconstruct_index
from artsync._sync.resolved_archive import ResolvedArchive
from artsync._tree import is_metadata_path, iterate_parents
from artsync._workspace.file_comparer import ChangeType, FileComparer
from artsync._workspace.lineage import AbandonedFile, CheckpointLineage, decode_lineage
from artsync._workspace.run_state import RunState
from artsync._workspace.scan import Scan
from artsync._workspace.version import SyncIndex, Version, compute_short_id, get_content_id


def compute_diff(
    run_state: RunState, target: ResolvedArchive, digests: FileComparer, index: SyncIndex | None
) -> WorkspaceDiff:
    """Compare the files that `digests` reads with the archive `target`. `add_checkpoints` completes the result.

    `run_state` is the directory's, and `index` that of the target's tracking ref, or None if there is none.
    """
    version = target.version
    ref = target.ref
    changes = digests.find_changed_files(version.entries.values(), target.archive.samples if target.archive else {})
    if index is None:
        index, outdated_paths = reconstruct_index(run_state, target, digests.reader.entries, changes)
    else:
        outdated_paths = _find_outdated_paths(version, digests, changes, index)

    local_lineage = decode_lineage(run_state.lineage)
    lineage = CheckpointLineage(
        attempts=local_lineage.attempts or decode_lineage(version.lineage).attempts,
        abandoned_files=find_abandoned_files(run_state, target, digests, index),
        max_progress=local_lineage.max_progress,
        training_session=local_lineage.training_session,
    )
    return WorkspaceDiff(
        version=replace(
            version, only_copy_paths=version.only_copy_paths | find_unflagged_only_copies(run_state, target, index)
        ),
        local_entries=digests.reader.entries,
        changes=changes,
        index=index,
        outdated_paths=outdated_paths,
        peer_paths=target.peer_paths,
        lineage=lineage,
        synced_ctime_ns=ref.seen_ctime_ns if ref else 0,
        is_tracking=bool(ref and not ref.is_fork),
    )


def add_checkpoints(
    context: Context, diff: WorkspaceDiff, target: ResolvedArchive, digests: FileComparer, *, is_live: bool
) -> WorkspaceDiff:
    """Return `diff` with the checkpoints in the archive `target` and in the directory that `digests` reads.

    An unchanged file is not opened, because the archive has its probe results. With `is_live`, the results for the
    other files are cached too.
    """
    local_tree = digests.reader.get_tree()
    archived_catalog = CheckpointCatalog()
    if target.archive:
        archived_tree = target.archive.get_tree()
        archived_catalog = context.find_checkpoints(archived_tree)
        for path, probe_results in archived_tree.probe_results.items():
            if diff.is_synced(path):
                local_tree.probe_results[path] = dict(probe_results)
    if diff.lineage.abandoned_files:
        diff = _unmark_resaved_checkpoints(diff, context.find_checkpoints(replace(local_tree, lineage={})))
    local_catalog = context.find_checkpoints(replace(local_tree, lineage=diff.lineage.encode()), is_active=is_live)

    missed_progress = None
    if _has_missed_rollback(target) and (target.ref or diff.abandoned_paths):
        missed_progress = decode_lineage(target.version.lineage).max_progress
    return replace(
        diff,
        local_catalog=local_catalog,
        archived_catalog=archived_catalog,
        lineage=diff.lineage.with_session_checkpoints(local_catalog, local_tree.entries),
        missed_rollback_progress=missed_progress,
    )


def add_exclusions(diff: WorkspaceDiff, scan: Scan) -> WorkspaceDiff:
    """Return `diff` with the archived paths that exist on disk and that `scan` has left out."""
    if not scan.excluded_paths and not scan.credential_files:
        return diff
    excluded_paths = set()
    for path in diff.version.entries.keys() - diff.local_entries.keys():
        matches_rule = not scan.excluded_paths.isdisjoint((path, *iterate_parents(path)))
        if path in scan.credential_files or (matches_rule and os.path.lexists(scan.root / path)):
            excluded_paths.add(path)
    return replace(diff, excluded_paths=excluded_paths)


def get_logged_lead(target: ResolvedArchive, digests: FileComparer) -> int:
    """Return by how many steps the logs that `digests` reads are ahead of those in `target`, or 0 if unknown."""
    local_step = summarize_run(digests.reader.get_tree())["step"]
    archived_step = (target.version.summary or {}).get("step")
    if local_step is None or not isinstance(archived_step, int):
        return 0
    return local_step - archived_step


def find_abandoned_files(
    run_state: RunState, target: ResolvedArchive, digests: FileComparer, index: SyncIndex
) -> tuple[AbandonedFile, ...]:
    """Return the files on disk that the lineage in `target` or `run_state` has abandoned, with their local mtimes.

    `digests` reads the directory, and `index` is its merge base.
    """
    if not target.archive:
        return ()
    local_entries = digests.reader.entries
    archived_entries = target.version.entries
    lineage = decode_lineage(target.version.lineage)
    lineage = replace(
        lineage, abandoned_files=(*lineage.abandoned_files, *decode_lineage(run_state.lineage).abandoned_files)
    )
    has_missed_rollback = _has_missed_rollback(target)
    if has_missed_rollback:
        # What the run had rotated away before the rollback may be past the rollback's step too.
        dropped_paths = [path for path in index if path in local_entries and path not in archived_entries]
        lineage = lineage.with_abandoned_files(
            local_entries[path]._replace(digest=index[path].content_id) for path in dropped_paths
        )

    files = {}
    for file in lineage.without_restored_files(archived_entries).abandoned_files:
        entry = local_entries.get(file.path)
        if not entry or entry.kind == "dir" or entry.size != file.size:
            continue
        # After the directory has followed the rollback, the same bytes with a new mtime belong to the new lineage.
        is_old = (
            has_missed_rollback
            or entry.mtime_ns == file.mtime_ns
            or digests.get_indexed_content_id(entry) == file.content_id
        )
        if is_old and digests.has_content(file.path, file.content_id):
            files[file.path] = file._replace(mtime_ns=entry.mtime_ns)
    return tuple(files.values())


def compute_checkpoint_signature(catalog: CheckpointCatalog, ignored_paths: Set[str] = frozenset()) -> str:
    """Return a hash that changes when a checkpoint in `catalog` is completed, rewritten or deleted; "" if it has none.

    Checkpoints at `ignored_paths` do not count.
    """
    signatures = []
    for checkpoint in catalog.checkpoints:
        may_be_complete = checkpoint.complete or checkpoint.format == "unknown"
        if may_be_complete and checkpoint.path not in ignored_paths and not is_metadata_path(checkpoint.path):
            signatures.append((checkpoint.path, checkpoint.size, checkpoint.mtime_ns))
    return compute_short_id(sorted(signatures)) if signatures else ""


def _has_missed_rollback(target: ResolvedArchive) -> bool:
    followed_rollback = target.ref.rollback_version if target.ref else ""
    return decode_lineage(target.version.lineage).rollback_version not in ("", followed_rollback)


def _find_outdated_paths(
    version: Version, digests: FileComparer, changes: Mapping[str, ChangeType], index: SyncIndex
) -> set[str]:
    paths = set()
    for path, row in index.items():
        archived = version.entries.get(path)
        if archived and (path not in changes or get_content_id(archived) == row.content_id):
            continue
        local = digests.reader.entries.get(path)
        if local and local.kind != "dir" and digests.has_content(path, row.content_id):
            paths.add(path)
    return paths


def _unmark_resaved_checkpoints(diff: WorkspaceDiff, catalog: CheckpointCatalog) -> WorkspaceDiff:
    """A step that is saved again is new as a whole, even if its `config.json` equals that of the abandoned one."""
    abandoned_files = diff.lineage.abandoned_files
    rewritten_paths = {
        file.path for file in decode_lineage(diff.version.lineage).abandoned_files if not diff.is_synced(file.path)
    }
    rewritten_paths -= {file.path for file in abandoned_files}
    resaved_paths: set[str] = set()
    for checkpoint in catalog.checkpoints:
        if not rewritten_paths.isdisjoint(checkpoint.files):
            resaved_paths.update(checkpoint.files)
    abandoned_files = tuple(file for file in abandoned_files if file.path not in resaved_paths)
    return replace(diff, lineage=replace(diff.lineage, abandoned_files=abandoned_files))
