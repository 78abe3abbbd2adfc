"""Detects a push that would replace the last valid checkpoint, the best one, or finished results with worse ones."""

import math
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

from artsync._checkpoints import Checkpoint, CheckpointCatalog, is_behind
from artsync._planning.diff import WorkspaceDiff
from artsync._planning.identity import are_all_files_replaced
from artsync._planning.push_plan import DropReason, PushPlan
from artsync._tree import is_metadata_path

LOG_SUFFIXES = (".log", ".out", ".txt", ".csv", ".tsv", ".jsonl")
# The summary rounds the values of a curve.
CURVE_RELATIVE_TOLERANCE = 1e-4


class Regression(NamedTuple):
    """A change for the worse."""

    reason: str
    # The archived files that a dated copy must hold.
    paths: Set[str]
    # The checkpoint to roll back to, if there is one.
    checkpoint: Checkpoint | None = None


@dataclass(frozen=True)
class RunHealth:
    """The checkpoints and metrics of a run, either before or after a push."""

    catalog: CheckpointCatalog
    # By checkpoint path. Each message completes a sentence that starts with that path.
    validation_errors: Mapping[str, str]
    summary: Mapping[str, Any]

    @property
    def valid_checkpoints(self) -> list[Checkpoint]:
        """The complete checkpoints with no validation error. The latest comes last."""
        checkpoints = []
        for checkpoint in self.catalog.checkpoints:
            if checkpoint.complete and checkpoint.path not in self.validation_errors:
                checkpoints.append(checkpoint)
        return sorted(checkpoints, key=lambda checkpoint: checkpoint == self.catalog.latest)


@dataclass(frozen=True)
class RegressionEvidence:
    """A planned push, with what was read from the files that it adds and overwrites."""

    diff: WorkspaceDiff
    plan: PushPlan
    before: RunHealth
    after: RunHealth
    # Files overwritten with bytes that are impossible for their file type.
    garbled_paths: Set[str] = frozenset()
    # Nothing has been pushed since the trainer was resumed.
    is_just_resumed: bool = False
    # The run is finished, and was finished at the last push.
    is_finished: bool = False


def is_new_checkpoint(diff: WorkspaceDiff, plan: PushPlan, checkpoint: Checkpoint) -> bool:
    """Return whether `plan` sends a file of `checkpoint` that the archive in `diff` lacks."""
    for path in checkpoint.files:
        if path in plan.entries and path not in plan.carried_paths and not diff.is_synced(path):
            return True
    return False


def detect_regression(evidence: RegressionEvidence) -> Regression | None:
    """Return the first regression in `evidence`, with the paths of all of them, or None if there is none."""
    regressions = _find_checkpoint_regressions(evidence)
    if result_regression := _find_result_regression(evidence):
        regressions.append(result_regression)
    if not regressions:
        return None
    paths = {path for regression in regressions for path in regression.paths}
    return regressions[0]._replace(paths=paths)


def find_first_invalid_checkpoint(evidence: RegressionEvidence) -> Regression | None:
    """Return the run's first invalid checkpoint, if `evidence` adds it. It loses nothing yet, and needs a warning."""
    errors = evidence.after.validation_errors
    valid_checkpoints = evidence.after.valid_checkpoints
    if evidence.before.validation_errors or not valid_checkpoints:
        return None
    for checkpoint in _list_new_checkpoints(evidence):
        if checkpoint.path in errors:
            return Regression(f"{checkpoint.path} {errors[checkpoint.path]}", frozenset(), valid_checkpoints[-1])
    return None


def _list_new_checkpoints(evidence: RegressionEvidence) -> list[Checkpoint]:
    checkpoints = evidence.after.catalog.checkpoints
    return [checkpoint for checkpoint in checkpoints if is_new_checkpoint(evidence.diff, evidence.plan, checkpoint)]


def _find_checkpoint_regressions(evidence: RegressionEvidence) -> list[Regression]:
    valid_checkpoints = evidence.before.valid_checkpoints
    regressions = []
    for checkpoint in reversed(valid_checkpoints):
        if checkpoint not in (valid_checkpoints[-1], evidence.before.catalog.best):
            continue
        if reason := _explain_checkpoint_regression(evidence, checkpoint):
            regressions.append(Regression(reason, set(checkpoint.files), checkpoint))
    return regressions


def _explain_checkpoint_regression(evidence: RegressionEvidence, archived: Checkpoint) -> str:
    """Return "" if `archived` stays, or if a valid checkpoint that is not known to be behind it succeeds it."""
    destroyed_paths = _list_destroyed_paths(evidence, archived)
    # The archive never frees its latest checkpoint, but the run has lost it all the same if the trainer deleted it.
    if not destroyed_paths and not _was_deleted_locally(evidence, archived):
        return ""

    valid_successors = []
    last_error = ""
    for successor in _find_successors(evidence, archived):
        if error := successor.validation_error or evidence.after.validation_errors.get(successor.path):
            last_error = f"{successor.path} {error}"
        elif successor.complete:
            valid_successors.append(successor)
    if any(not is_behind(successor, archived) for successor in valid_successors):
        return ""
    if last_error:
        return last_error
    if not valid_successors or not destroyed_paths:
        return ""
    if any(evidence.plan.dropped.get(path) is DropReason.PRUNED for path in destroyed_paths):
        return ""
    successor = valid_successors[-1]
    reference = "before" if successor.path == archived.path else archived.path
    return f"{successor.path} has less progress than {reference}"


def _list_destroyed_paths(evidence: RegressionEvidence, checkpoint: Checkpoint) -> list[str]:
    """Return the files of `checkpoint` whose content the next version has under no name."""
    plan = evidence.plan
    replaced_paths = [path for path in checkpoint.files if path in plan.overwritten_paths or path in plan.dropped]
    if not replaced_paths:
        return []
    remaining_digests = {entry.digest for entry in plan.entries.values()}
    destroyed_paths = []
    for path in replaced_paths:
        entry = evidence.diff.version.entries[path]
        if entry.kind == "file" and entry.digest not in remaining_digests:
            destroyed_paths.append(path)
    return destroyed_paths


def _was_deleted_locally(evidence: RegressionEvidence, checkpoint: Checkpoint) -> bool:
    diff = evidence.diff
    for path in checkpoint.files:
        if not diff.is_synced(path) and path not in evidence.plan.overwritten_paths and diff.was_present(path):
            return True
    return False


def _find_successors(evidence: RegressionEvidence, archived: Checkpoint) -> list[Checkpoint]:
    """Return what replaces `archived`: a save under its name, or else every new or later checkpoint."""
    for local in evidence.diff.local_catalog.checkpoints:
        if local.validation_error and local.path == archived.path:
            return [local]
    new_checkpoints = _list_new_checkpoints(evidence)
    if same_name := [checkpoint for checkpoint in new_checkpoints if checkpoint.path == archived.path]:
        return same_name
    successors = []
    for checkpoint in evidence.after.catalog.checkpoints:
        if evidence.plan.entries.keys().isdisjoint(checkpoint.files):
            continue
        if checkpoint in new_checkpoints or is_behind(archived, checkpoint):
            successors.append(checkpoint)
    return successors


def _find_result_regression(evidence: RegressionEvidence) -> Regression | None:
    overwritten_paths = {path for path in evidence.plan.overwritten_paths if not is_metadata_path(path)}
    if not overwritten_paths:
        return None
    if evidence.garbled_paths:
        return Regression(f"{min(evidence.garbled_paths)} looks like garbage", evidence.garbled_paths)

    saved_checkpoints = [checkpoint for checkpoint in _list_new_checkpoints(evidence) if checkpoint.complete]
    if evidence.is_finished and not saved_checkpoints:
        has_lost_metrics = evidence.before.summary.get("metrics") and not evidence.after.summary.get("metrics")
        if has_lost_metrics or _has_newly_truncated_checkpoint(evidence):
            return Regression(f"{min(overwritten_paths)} looks like garbage", overwritten_paths)
    was_emptied = evidence.diff.synced_ctime_ns and are_all_files_replaced(evidence.diff)
    if was_emptied and _has_restarted(evidence, saved_checkpoints):
        return Regression("the directory was emptied, and the run restarted", overwritten_paths)
    return None


def _has_newly_truncated_checkpoint(evidence: RegressionEvidence) -> bool:
    diff = evidence.diff
    for checkpoint in evidence.before.valid_checkpoints:
        for path in checkpoint.files:
            is_deferred = path in diff.changes and path in evidence.plan.carried_paths
            if is_deferred and diff.local_entries[path].ctime_ns > diff.synced_ctime_ns:
                return True
    return False


def _has_restarted(evidence: RegressionEvidence, saved_checkpoints: list[Checkpoint]) -> bool:
    """Some trainers replace every file at each save, so replaced files alone do not show a restart."""
    diff = evidence.diff
    before = evidence.before
    after = evidence.after
    if any(path not in diff.local_entries for path in evidence.plan.only_copy_paths - diff.version.only_copy_paths):
        return True
    if _have_different_first_values(before.summary.get("metrics", {}), after.summary.get("metrics", {})):
        return True

    archived_latest = before.catalog.latest
    if (
        archived_latest
        and saved_checkpoints
        and saved_checkpoints[-1].training_progress.compare_progress(archived_latest.training_progress)
    ):
        return is_behind(saved_checkpoints[-1], archived_latest)
    step_before = before.summary.get("step")
    step_after = after.summary.get("step")
    if step_before is not None and step_after is not None and step_before != step_after:
        return bool(step_after < step_before)
    for path in evidence.plan.overwritten_paths:
        if not path.endswith(LOG_SUFFIXES):
            continue
        if evidence.is_just_resumed or diff.local_entries[path].size < diff.version.entries[path].size:
            return True
    return False


def _have_different_first_values(metrics_before: Mapping[str, Any], metrics_after: Mapping[str, Any]) -> bool:
    """Return whether a metric starts at the same step as before, with a different value."""
    for name, before in metrics_before.items():
        after = metrics_after.get(name, {})
        if len(before.get("steps", ())) < 2 or not before["unit"] or "steps" not in after:
            continue
        if before["steps"][0] != after["steps"][0]:
            continue
        if not math.isclose(before["curve"][0], after["curve"][0], rel_tol=CURVE_RELATIVE_TOLERANCE):
            return True
    return False
