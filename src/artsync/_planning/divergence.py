"""Decides how the checkpoint history of a directory relates to that of its archive."""

from collections.abc import Callable, Set
from enum import Enum

from artsync._checkpoints import Checkpoint, TrainingProgress, is_behind
from artsync._planning.diff import WorkspaceDiff
from artsync._workspace.version import LocalState


class Divergence(Enum):
    """Each value completes a sentence that starts with the directory's name."""

    NONE = "is on the run's lineage"
    # The user deleted later checkpoints and trained on from an earlier one.
    LOCAL_ROLLBACK = "has gone back to an earlier step"
    FOLLOWS_ROLLBACK = "continues from a rollback that it did not pull"
    LOCAL_AHEAD = "is a conflicting job with more progress"
    LOCAL_BEHIND = "is a conflicting job"


def classify_divergence(
    diff: WorkspaceDiff, conflicting_paths: Set[str], get_logged_lead: Callable[[], int]
) -> Divergence:
    """Return how the directory in `diff` has diverged, given the `conflicting_paths` that both sides changed.

    `get_logged_lead` returns by how many steps the local logs are ahead of the archived ones. It parses the logs, so
    it is called only when the checkpoints do not decide.
    """
    new_checkpoints = diff.new_local_checkpoints
    if diff.missed_rollback_progress is not None and new_checkpoints:
        return _classify_after_rollback(diff, new_checkpoints, diff.missed_rollback_progress)
    if not conflicting_paths:
        return Divergence.LOCAL_ROLLBACK if find_rolled_back_checkpoints(diff) else Divergence.NONE
    if diff.missed_rollback_progress is not None:
        return Divergence.LOCAL_BEHIND

    archived_latest = diff.archived_catalog.latest
    lacked_latest = archived_latest and diff.get_indexed_state(archived_latest.files[0]) is LocalState.ABSENT
    if not diff.new_remote_checkpoints and not lacked_latest:
        is_ahead = bool(new_checkpoints) or get_logged_lead() >= 0
    else:
        lead = _get_checkpoint_lead(diff, new_checkpoints)
        if lead is None:
            lead = get_logged_lead()
        is_ahead = lead > 0
    return Divergence.LOCAL_AHEAD if is_ahead else Divergence.LOCAL_BEHIND


def find_rolled_back_checkpoints(diff: WorkspaceDiff) -> list[Checkpoint]:
    """Return the archived checkpoints in `diff` that a manual rollback has abandoned, or none if there was none."""
    archived_by_path = {checkpoint.path: checkpoint for checkpoint in diff.archived_catalog.checkpoints}
    deleted_checkpoints = []
    for checkpoint in diff.archived_catalog.checkpoints:
        if diff.local_entries.keys().isdisjoint(checkpoint.files):
            deleted_checkpoints.append(checkpoint)
    if not deleted_checkpoints or not diff.is_tracking or diff.new_remote_checkpoints:
        return []

    for saved in diff.new_local_checkpoints:
        replaced = archived_by_path.get(saved.path)
        has_less_progress = saved.step is None and replaced is not None and is_behind(saved, replaced)
        later_checkpoints = [checkpoint for checkpoint in deleted_checkpoints if is_behind(saved, checkpoint)]
        for later in later_checkpoints:
            is_comparable = has_less_progress or later.series == saved.series
            if is_comparable and _was_given_up(diff, later) and _is_ahead_of_disk(diff, later, saved.series):
                return later_checkpoints
    return []


def find_replaced_lost_checkpoints(diff: WorkspaceDiff) -> list[Checkpoint]:
    """Return the damaged checkpoints in `diff` whose steps the trainer has repeated, from an earlier checkpoint."""
    damaged_paths = diff.version.damaged_paths
    latest = diff.local_catalog.latest
    if not damaged_paths or not diff.lineage.attempts or not diff.is_tracking or not latest or latest.validation_error:
        return []
    attempt = diff.lineage.attempts[-1]
    archived_by_path = {checkpoint.path: checkpoint for checkpoint in diff.archived_catalog.checkpoints}
    resumed_from = archived_by_path.get(attempt["given"])
    if not resumed_from or latest.path not in attempt["saves"] or latest not in diff.new_local_checkpoints:
        return []

    replaced = []
    for checkpoint in diff.archived_catalog.checkpoints:
        if damaged_paths.isdisjoint(checkpoint.files) or not diff.version.only_copy_paths.isdisjoint(checkpoint.files):
            continue
        if not is_behind(resumed_from, checkpoint) or is_behind(latest, checkpoint):
            continue
        if all(_was_never_restored(diff, path) for path in checkpoint.files):
            replaced.append(checkpoint)
    return replaced


def _classify_after_rollback(
    diff: WorkspaceDiff, new_checkpoints: list[Checkpoint], progress: TrainingProgress
) -> Divergence:
    if not _has_gone_back(diff, new_checkpoints, progress):
        return Divergence.LOCAL_BEHIND
    lead = _get_checkpoint_lead(diff, new_checkpoints)
    if lead is None or lead <= 0:
        return Divergence.LOCAL_BEHIND
    for checkpoint in diff.new_remote_checkpoints:
        if diff.local_entries.keys().isdisjoint(checkpoint.files):
            return Divergence.LOCAL_AHEAD
    return Divergence.FOLLOWS_ROLLBACK


def _has_gone_back(diff: WorkspaceDiff, new_checkpoints: list[Checkpoint], rollback_progress: TrainingProgress) -> bool:
    """Return whether the trainer has repeated a step since the rollback.

    A trainer that was never stopped must not undo a rollback. It continues from its own position, which may be short
    of `rollback_progress`, so that limit applies only if the directory's last checkpoint is still on the lineage.
    """
    local_progress = diff.lineage.max_progress
    limit = rollback_progress if local_progress == TrainingProgress() else local_progress
    for checkpoint in diff.archived_catalog.checkpoints:
        is_indexed = all(diff.get_indexed_state(path) for path in checkpoint.files)
        if is_indexed and checkpoint.training_progress.compare_progress(local_progress) == 0:
            limit = rollback_progress
    for checkpoint in new_checkpoints:
        lead = checkpoint.training_progress.compare_progress(limit)
        if lead is not None and lead <= 0:
            return True
    return False


def _get_checkpoint_lead(diff: WorkspaceDiff, new_checkpoints: list[Checkpoint]) -> int | None:
    """Compare the local latest checkpoint with the archived one. Only a new and valid checkpoint can lead."""
    local_latest = diff.local_catalog.latest
    archived_latest = diff.archived_catalog.latest
    if not local_latest or local_latest.validation_error or local_latest not in new_checkpoints:
        return -1
    if not archived_latest or archived_latest.validation_error:
        return 1
    return local_latest.training_progress.compare_progress(archived_latest.training_progress)


def _was_given_up(diff: WorkspaceDiff, checkpoint: Checkpoint) -> bool:
    """A directory that never had `checkpoint` has not given it up, unless it is damaged and could not be pulled."""
    if not checkpoint.complete:
        return False
    if not diff.version.damaged_paths.isdisjoint(checkpoint.files):
        return True
    return all(diff.was_present(path) or path in diff.version.only_copy_paths for path in checkpoint.files)


def _is_ahead_of_disk(diff: WorkspaceDiff, archived: Checkpoint, other_series: str) -> bool:
    for local in diff.local_catalog.checkpoints:
        if local.complete and local.series in (archived.series, other_series) and not is_behind(local, archived):
            return False
    return True


def _was_never_restored(diff: WorkspaceDiff, path: str) -> bool:
    return diff.get_indexed_state(path) is LocalState.ABSENT and path not in diff.local_entries
