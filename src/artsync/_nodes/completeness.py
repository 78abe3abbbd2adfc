"""Decides whether a checkpoint is complete, given the files that all nodes have sent."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from artsync._checkpoints import Checkpoint, CheckpointCatalog, get_recorded_counters, has_rank_numbers, is_weights_file
from artsync._nodes.files import NodeFile, NodeFiles, add_files, group_by_path, remove_files
from artsync._nodes.group import NodeGroup, NodeStage, SaveStatus
from artsync._units import format_names

MIXED_STEPS_REASON = "is saved over on several nodes, and nothing shows that their files are of one step"
# A node's file count is compared with two earlier checkpoints, so that a file which only some steps have is optional.
COMPARED_CHECKPOINT_COUNT = 2

type CheckpointFinder = Callable[[NodeFiles], CheckpointCatalog]


@dataclass(frozen=True)
class CompletenessReport:
    """The result of `check_completeness`."""

    # With `is_complete` set.
    files: NodeFiles
    catalog: CheckpointCatalog
    # By checkpoint path. Each reason completes a sentence that starts with that path.
    incomplete_reasons: Mapping[str, str]


def check_completeness(files: NodeFiles, group: NodeGroup, find_checkpoints: CheckpointFinder) -> CompletenessReport:
    """Decide for each checkpoint that `find_checkpoints` finds in `files` whether all nodes of `group` have sent it.

    The decision on a checkpoint of an earlier job is final.
    """
    files = remove_abandoned_files(files, group, find_checkpoints)
    files_by_checkpoint = group_by_checkpoint(find_checkpoints(files), files)
    incomplete_reasons = _find_incomplete_checkpoints(files_by_checkpoint, group)
    for checkpoint, checkpoint_files in files_by_checkpoint.items():
        was_complete = all(file.is_complete for file in checkpoint_files)
        if checkpoint.path in incomplete_reasons:
            files = _set_completeness(files, checkpoint_files, False)
        elif not was_complete and not is_from_earlier_job(checkpoint, checkpoint_files, group):
            files = _set_completeness(files, checkpoint_files, None)

    # Where every node has sent its files, the rules for a single machine's checkpoints decide.
    for checkpoint, checkpoint_files in group_by_checkpoint(find_checkpoints(files), files).items():
        # A damaged file leaves the decision as it was, since its part may be restored from the trash.
        is_damaged = any(file.is_damaged for file in checkpoint_files)
        if not is_damaged and not is_from_earlier_job(checkpoint, checkpoint_files, group):
            files = _set_completeness(files, checkpoint_files, checkpoint.complete)
    return CompletenessReport(files, find_checkpoints(files), incomplete_reasons)


def remove_abandoned_files(files: NodeFiles, group: NodeGroup, find_checkpoints: CheckpointFinder) -> NodeFiles:
    """Return `files` without the incomplete checkpoints of jobs before `group`, which nothing can complete now."""
    if all(is_from_current_job(file, group) for file in files.values()):
        return files
    abandoned_files = []
    for checkpoint, checkpoint_files in group_by_checkpoint(find_checkpoints(files), files).items():
        abandoned_files += _list_abandoned_files(checkpoint, checkpoint_files, group)
    return remove_files(files, abandoned_files)


def group_by_checkpoint(catalog: CheckpointCatalog, files: NodeFiles) -> dict[Checkpoint, list[NodeFile]]:
    """Return all nodes' `files` for each checkpoint in `catalog`. One of an unknown format counts as ordinary files."""
    files_by_path = group_by_path(files)
    files_by_checkpoint = {}
    for checkpoint in catalog.checkpoints:
        if checkpoint.format != "unknown":
            files_by_checkpoint[checkpoint] = [
                file for path in checkpoint.files for file in files_by_path.get(path, ())
            ]
    return files_by_checkpoint


def find_closed_paths(catalog: CheckpointCatalog, files: NodeFiles, group: NodeGroup) -> set[str]:
    """Return the paths in `catalog` that the job of `group` must not write: numbered checkpoints of earlier jobs."""
    paths: set[str] = set()
    for checkpoint, checkpoint_files in group_by_checkpoint(catalog, files).items():
        is_numbered = checkpoint.step is not None
        # A damaged checkpoint is closed too: a new shard in place of the damaged one would complete it.
        was_complete = checkpoint.complete or any(file.is_complete for file in checkpoint_files)
        if is_numbered and was_complete and is_from_earlier_job(checkpoint, checkpoint_files, group):
            paths.update(checkpoint.files)
    return paths


def is_from_current_job(file: NodeFile, group: NodeGroup) -> bool:
    """Return whether a current member of `group` sent `file`."""
    return group.is_member(file.node_index, file.attempt_id)


def is_from_earlier_job(checkpoint: Checkpoint, files: Sequence[NodeFile], group: NodeGroup) -> bool:
    """Return whether a job before `group` saved `checkpoint`. Results added to its `files` later change nothing."""
    was_checked = False
    has_new_weights = False
    for file in files:
        if is_from_current_job(file, group):
            has_new_weights |= is_weights_file(file.path)
        else:
            was_checked |= file.is_complete is not None or not file.node_count
    return was_checked and (checkpoint.step is not None or not has_new_weights)


def _set_completeness(files: NodeFiles, changed: Iterable[NodeFile], is_complete: bool | None) -> NodeFiles:
    updated = [replace(file, is_complete=is_complete) for file in changed if file.is_complete is not is_complete]
    return add_files(files, updated) if updated else files


def _list_abandoned_files(checkpoint: Checkpoint, files: Sequence[NodeFile], group: NodeGroup) -> list[NodeFile]:
    earlier_files = [file for file in files if not is_from_current_job(file, group)]
    if checkpoint.step is None:
        # It may be the only `best`, so it stays. Once it is saved again, the files of removed nodes go.
        if is_from_earlier_job(checkpoint, files, group):
            return []
        return [file for file in earlier_files if file.node_index >= group.node_count]
    if any(file.is_complete or (not file.node_count and checkpoint.complete) for file in earlier_files):
        return []
    return earlier_files


def _find_incomplete_checkpoints(
    files_by_checkpoint: Mapping[Checkpoint, list[NodeFile]], group: NodeGroup
) -> dict[str, str]:
    """Return the reason, by path, for each checkpoint of the current job that lacks a node's files."""
    senders_by_series: dict[str, set[int]] = defaultdict(set)
    for checkpoint, files in files_by_checkpoint.items():
        senders_by_series[checkpoint.series].update(file.node_index for file in files)

    reasons = {}
    counts_by_series: dict[str, list[Counter[int]]] = defaultdict(list)
    for checkpoint, files in files_by_checkpoint.items():
        if is_from_earlier_job(checkpoint, files, group):
            continue
        senders = {file.node_index for file in files if is_from_current_job(file, group)}
        awaited_nodes = _get_expected_nodes(checkpoint, senders_by_series[checkpoint.series], group) - senders
        weight_counts = Counter(file.node_index for file in files if is_weights_file(file.path))
        earlier_counts = counts_by_series[checkpoint.series][-COMPARED_CHECKPOINT_COUNT:]
        counts_by_series[checkpoint.series].append(weight_counts)
        for node_index in senders:
            if weight_counts[node_index] < min((counts[node_index] for counts in earlier_counts), default=0):
                awaited_nodes.add(node_index)

        if awaited_nodes:
            reasons[checkpoint.path] = f"waits for node {format_names([str(index) for index in sorted(awaited_nodes)])}"
        elif checkpoint.step is None and not _have_same_progress(files, group):
            reasons[checkpoint.path] = MIXED_STEPS_REASON
    return reasons


def _get_expected_nodes(checkpoint: Checkpoint, series_senders: set[int], group: NodeGroup) -> set[int]:
    """Files that name ranks are expected from every node. Others only from the nodes that have saved in the series."""
    expected_nodes = set(range(group.node_count))
    if not has_rank_numbers(checkpoint.files):
        expected_nodes &= series_senders
    return expected_nodes - {index for index, member in group.members.items() if member.save_status is SaveStatus.NEVER}


def _have_same_progress(files: Sequence[NodeFile], group: NodeGroup) -> bool:
    """For a name such as `last/`, which has no step, compare the progress that the nodes' files record."""
    weight_files = [file for file in files if is_weights_file(file.path)] or files
    node_indexes = {file.node_index for file in weight_files}
    if len(node_indexes) < 2 or group.have_all_reached(NodeStage.FINISHED):
        return True
    recording_nodes = set()
    recorded_values = set()
    for file in weight_files:
        if progress := get_recorded_counters(file.probe_results):
            recording_nodes.add(file.node_index)
            recorded_values.add(progress)
    return recording_nodes == node_indexes and len(recorded_values) == 1
