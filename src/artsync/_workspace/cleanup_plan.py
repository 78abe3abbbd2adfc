"""Decides which files a cleanup keeps and which it removes, with a reason for each. Nothing here does I/O."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NoReturn

from artsync._checkpoints import Checkpoint, CheckpointCatalog
from artsync._results import CleanDecision
from artsync._tree import Entry, Tree


def plan_full_cleanup(tree: Tree, catalog: CheckpointCatalog) -> list[CleanDecision]:
    """Plan the removal of all of `tree`: one decision for each checkpoint in `catalog`, and for each other file."""
    reason = "the whole run goes"
    plan = []
    checkpoint_files: set[str] = set()
    for checkpoint in catalog.checkpoints:
        plan.append(CleanDecision(checkpoint.path, "remove", checkpoint.size, reason, checkpoint.files))
        checkpoint_files.update(checkpoint.files)
    for entry in tree.entries.values():
        if entry.kind != "dir" and entry.path not in checkpoint_files:
            plan.append(CleanDecision(entry.path, "remove", entry.size, reason, (entry.path,)))
    return plan


def plan_keep_last(
    tree: Tree, catalog: CheckpointCatalog, keep_count: int, interrupted_paths: Collection[str] = ()
) -> list[CleanDecision]:
    """Plan to keep the last `keep_count` checkpoints of each series in `catalog`, whose files are in `tree`.

    `interrupted_paths` are the files that an interrupted cleanup had begun to delete.
    """
    keep_reasons = _get_keep_reasons(catalog, keep_count, interrupted_paths)
    keep_reasons = _get_dependency_reasons(tree, catalog, keep_reasons.keys()) | keep_reasons
    removal_reason = f"not in the last {keep_count}"
    if catalog.unmatched_metric:
        removal_reason += f"; the best by {catalog.unmatched_metric} cannot be told"

    plan = []
    checkpoint_files: set[str] = set()
    for checkpoint in catalog.checkpoints:
        action = "keep" if checkpoint.path in keep_reasons else "remove"
        reason = keep_reasons.get(checkpoint.path, removal_reason)
        plan.append(CleanDecision(checkpoint.path, action, checkpoint.size, reason, checkpoint.files))
        checkpoint_files.update(checkpoint.files)
    for path in interrupted_paths:
        if path in tree.entries and path not in checkpoint_files:
            plan.append(CleanDecision(path, "remove", tree.entries[path].size, "left by an interrupted clean", (path,)))
    return plan


def find_checkpoints_beyond_last(
    entries: Mapping[str, Entry], catalog: CheckpointCatalog, keep_count: int
) -> list[Checkpoint]:
    """Return the checkpoints in `catalog`, with files `entries`, that `--keep-last keep_count` would remove."""
    plan = plan_keep_last(Tree(entries, _reject_open), catalog, keep_count)
    removed_paths = {decision.path for decision in plan if decision.action == "remove"}
    return [checkpoint for checkpoint in catalog.checkpoints if checkpoint.path in removed_paths]


def _get_keep_reasons(
    catalog: CheckpointCatalog, keep_count: int, interrupted_paths: Collection[str]
) -> dict[str, str]:
    """Map the path of each checkpoint that is kept for its own sake to the reason."""
    reasons = dict(catalog.keep_reasons)
    if catalog.best:
        reasons[catalog.best.path] = "the best"
    if catalog.latest:
        reasons[catalog.latest.path] = "the latest and the best" if catalog.latest == catalog.best else "the latest"

    checkpoints_by_series = defaultdict(list)
    for checkpoint in catalog.checkpoints:
        if checkpoint.complete and checkpoint.step is not None:
            # Invalid checkpoints are counted separately, so that they do not displace valid ones.
            checkpoints_by_series[checkpoint.series, checkpoint.validation_error].append(checkpoint)
        elif not set(checkpoint.files).issubset(interrupted_paths):
            reasons.setdefault(checkpoint.path, "it has no step" if checkpoint.complete else "it is incomplete")
    for checkpoints in checkpoints_by_series.values():
        reasons = _get_recency_reasons(checkpoints, keep_count) | reasons
    return reasons


def _get_recency_reasons(checkpoints: list[Checkpoint], keep_count: int) -> dict[str, str]:
    """Keep the last `keep_count` of `checkpoints` by lineage, by step and by time. A restart makes these differ."""
    sorted_by_step = sorted(checkpoints, key=lambda checkpoint: checkpoint.step or 0)
    sorted_by_time = sorted(sorted_by_step, key=lambda checkpoint: checkpoint.mtime_ns)
    reasons = {}
    for checkpoint in (*sorted_by_step[-keep_count:], *sorted_by_time[-keep_count:]):
        reasons[checkpoint.path] = "the order is in doubt"
    for checkpoint in checkpoints[-keep_count:]:
        reasons[checkpoint.path] = f"in the last {keep_count}"
    return reasons


def _get_dependency_reasons(tree: Tree, catalog: CheckpointCatalog, kept_paths: Collection[str]) -> dict[str, str]:
    """Map each checkpoint that a link in `tree`, or a checkpoint in `kept_paths`, depends on to the reason."""
    link_targets = set()
    for path, entry in tree.entries.items():
        if entry.kind == "link" and (link_chain := tree.resolve_links(path)):
            link_targets.add(link_chain[-1])
    dependency_paths: set[str] = set()
    for checkpoint in catalog.checkpoints:
        if checkpoint.path in kept_paths:
            dependency_paths.update(checkpoint.dependencies)

    reasons: dict[str, str] = {}
    for checkpoint in catalog.checkpoints:
        if checkpoint.path in link_targets or not link_targets.isdisjoint(checkpoint.files):
            reasons.setdefault(checkpoint.path, "a link leads to it")
        elif not dependency_paths.isdisjoint(checkpoint.files):
            reasons.setdefault(checkpoint.path, "another checkpoint needs it")
    return reasons


def _reject_open(path: str) -> NoReturn:
    raise AssertionError(f"Planning must not read {path}")
