"""Resolves a divergence for a push: which files belong to another lineage, and what the lineage then is."""

from collections.abc import Iterable, Set
from dataclasses import dataclass, replace

from artsync._checkpoints import Checkpoint
from artsync._planning.diff import WorkspaceDiff
from artsync._planning.divergence import Divergence, find_replaced_lost_checkpoints, find_rolled_back_checkpoints
from artsync._workspace.lineage import CheckpointLineage, decode_lineage, exclude_files


@dataclass(frozen=True)
class MergeResolution:
    """How a push combines the two checkpoint histories."""

    divergence: Divergence
    # For the next version of the archive.
    archived_lineage: CheckpointLineage
    # For the directory's run state.
    local_lineage: CheckpointLineage
    # After the push, the directory counts as having followed the last rollback.
    follows_rollback: bool = True
    # Local files of another lineage, which are not sent.
    skipped_paths: Set[str] = frozenset()
    # Archived files of another lineage, which are dropped.
    abandoned_paths: Set[str] = frozenset()
    # Unchanged local files that the overtaken job had replaced, which are sent again.
    resent_paths: Set[str] = frozenset()


def resolve_divergence(
    diff: WorkspaceDiff, divergence: Divergence, *, force: bool, has_conflict_copy: bool
) -> MergeResolution:
    """Return the resolution of `divergence` for a push of `diff`.

    `force` makes the directory win a conflict. `has_conflict_copy` says that its earlier pushes went to one.
    """
    version = diff.version
    archived_lineage = decode_lineage(version.lineage)
    local_lineage = diff.lineage
    follows_rollback = (
        force
        or diff.missed_rollback_progress is None
        or divergence in (Divergence.FOLLOWS_ROLLBACK, Divergence.LOCAL_AHEAD)
    )
    if force and divergence in (Divergence.LOCAL_AHEAD, Divergence.LOCAL_BEHIND):
        divergence = Divergence.LOCAL_AHEAD if has_conflict_copy else Divergence.NONE

    abandoned_paths = _collect_files(find_replaced_lost_checkpoints(diff))
    resent_paths: set[str] = set()
    if divergence is Divergence.LOCAL_ROLLBACK:
        rolled_back = find_rolled_back_checkpoints(diff)
        abandoned_paths |= _collect_files(rolled_back)
        archived_lineage = archived_lineage.with_abandoned_files(
            version.entries[path] for path in sorted(abandoned_paths)
        )
        archived_lineage = archived_lineage.with_rollback(version.id, rolled_back)
    elif divergence is Divergence.LOCAL_AHEAD:
        overtaken_paths = _collect_files(diff.new_remote_checkpoints)
        abandoned_paths = overtaken_paths - diff.local_entries.keys()
        resent_paths = (overtaken_paths | diff.archived_catalog.pointers) & diff.outdated_paths
        overtaken_entries = [version.entries[path] for path in sorted(overtaken_paths)]
        archived_lineage = archived_lineage.with_abandoned_files(overtaken_entries, is_recoverable=True)
        rolled_back_files = tuple(file for file in local_lineage.abandoned_files if not file.is_recoverable)
        local_lineage = replace(local_lineage, abandoned_files=rolled_back_files)
    elif diff.archived_catalog.latest in diff.new_remote_checkpoints:
        # The local training session says nothing about the order of another trainer's checkpoints.
        local_lineage = replace(local_lineage, attempts=archived_lineage.attempts, training_session=None)

    local_latest = diff.local_catalog.latest
    if follows_rollback and local_latest and (divergence is Divergence.LOCAL_AHEAD or not has_conflict_copy):
        local_lineage = replace(local_lineage, max_progress=local_latest.training_progress)
    return MergeResolution(
        divergence=divergence,
        archived_lineage=replace(archived_lineage, attempts=local_lineage.attempts),
        local_lineage=local_lineage,
        follows_rollback=follows_rollback,
        skipped_paths=_find_skipped_paths(diff, local_lineage),
        abandoned_paths=abandoned_paths,
        resent_paths=resent_paths,
    )


def _collect_files(checkpoints: Iterable[Checkpoint]) -> set[str]:
    return {path for checkpoint in checkpoints for path in checkpoint.files}


def _find_skipped_paths(diff: WorkspaceDiff, lineage: CheckpointLineage) -> set[str]:
    """Return the abandoned files on disk, and the directories that hold nothing else."""
    if not lineage.abandoned_files:
        return set()
    remaining_entries = exclude_files(diff.local_entries, (file.path for file in lineage.abandoned_files))
    return diff.local_entries.keys() - remaining_entries.keys()
