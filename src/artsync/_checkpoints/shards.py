"""Checks a checkpoint's files individually, for runs in which other nodes hold the remaining shards."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from artsync._checkpoints import validation, weights
from artsync._checkpoints.discovery_context import DiscoveryContext
from artsync._checkpoints.formats import directory_contents, distributed
from artsync._checkpoints.model import Checkpoint, CheckpointCatalog
from artsync._tree import Tree

# The topic recorded for each file that a node has pushed. Its key "whole" applies to all nodes' files together.
NODE_TOPIC = "node"

_RANK = re.compile(
    r"(?<![a-z])(?:rank|shard|part|[mtpd]p|node|worker|proc(?:ess)?|host|rng_state|random_states)[-_]?(\d{1,9})"
    r"|__(\d{1,9})_\d+\.distcp$"
)
_SHARD_OF_TOTAL = re.compile(r"\d[-_]of[-_]\d")
_WEIGHTS_SUFFIXES = (*weights.SUFFIXES, *weights.STATE_SUFFIXES, ".distcp")


class NodeReport(NamedTuple):
    """What the nodes have recorded about one checkpoint."""

    is_complete: bool | None  # None if they have not decided.
    node_count: int  # 0 if no node has pushed any of its files.


def is_weights_file(path: str) -> bool:
    """Return whether `path` has the suffix of weights or of training state."""
    return path.endswith(_WEIGHTS_SUFFIXES)


def has_rank_numbers(paths: Iterable[str]) -> bool:
    """Return whether any of `paths` contains a rank number."""
    return any(map(_RANK.search, paths))


def is_sharded(paths: Iterable[str]) -> bool:
    """Return whether any of `paths` contains a rank number or a shard number."""
    return any(_RANK.search(path) or _SHARD_OF_TOTAL.search(path) for path in paths)


def get_recorded_counters(probe_results: Mapping[str, Any]) -> tuple[tuple[str, int], ...]:
    """Return the sorted units and values of the progress counters in one file's `probe_results`."""
    counters = probe_results.get(weights.TOPIC, {}).get("progress", {})
    return tuple(sorted(counters.items()))


def get_node_report(tree: Tree, paths: Iterable[str]) -> NodeReport:
    """Return what the nodes have recorded in `tree` about the checkpoint whose files are `paths`."""
    records = []
    for path in paths:
        record = tree.probe_results.get(path, {}).get(NODE_TOPIC)
        records.append(record if isinstance(record, dict) else {})
    node_count = max((record["of"] for record in records if isinstance(record.get("of"), int)), default=0)
    if any(record.get("whole") is False or record.get("lost") for record in records):
        return NodeReport(False, node_count)
    if node_count and all(record.get("whole") for record in records):
        return NodeReport(True, node_count)
    return NodeReport(None, node_count)


def find_truncated_files(tree: Tree, paths: Iterable[str]) -> set[str]:
    """Return those of `paths` that are still being written.

    The probe results, including validation errors, are kept in `tree`, since an archived file is never opened.
    """
    context = DiscoveryContext(tree)
    return {path for path in paths if tree.entries[path].kind == "file" and _is_truncated(context, path)}


def _is_truncated(context: DiscoveryContext, path: str) -> bool:
    if path.endswith(".distcp"):
        if not context.get_size(path):
            return False
        return not context.get_probe_result(path, distributed.SHARD_TOPIC, distributed.is_shard_complete)
    if path.endswith(".metadata"):
        return context.get_probe_result(path, distributed.METADATA_TOPIC, distributed.read_shard_count) is None
    if not is_weights_file(path):
        return directory_contents.is_save_marker(path)
    info = weights.get_weights_info(context, path)
    if info["whole"]:
        validation.get_validation_error(context, path, [path])  # Records the result in the tree.
    return not context.get_size(path) or bool(info["kind"] and not info["whole"])


def find_checkpoints_with_missing_ranks(catalog: CheckpointCatalog) -> list[Checkpoint]:
    """Return the checkpoints in `catalog`, after the last complete one, that have only some ranks' shards.

    A single one after a complete checkpoint is just an interrupted save, and is not returned.
    """
    partial_checkpoints: list[Checkpoint] = []
    has_complete_checkpoint = False
    for checkpoint in catalog.checkpoints:
        is_partial = not checkpoint.complete or _lacks_rank_zero(checkpoint)
        if (
            is_partial
            and is_sharded(checkpoint.files)
            and checkpoint.format != "unknown"
            and not checkpoint.validation_error
        ):
            partial_checkpoints.append(checkpoint)
        elif checkpoint.complete:
            partial_checkpoints = []
            has_complete_checkpoint = True
    if has_complete_checkpoint and len(partial_checkpoints) == 1:
        return []
    return partial_checkpoints


def _lacks_rank_zero(checkpoint: Checkpoint) -> bool:
    ranks = set()
    for path in checkpoint.files:
        if match := _RANK.search(path):
            ranks.add(int(match[1] or match[2]))
    return min(ranks, default=0) > 0 and all("rank" in path or "distcp" in path for path in checkpoint.files)
