"""Builds the tree in which a given checkpoint is a run's latest. Nothing here writes to a destination."""

import io
import posixpath
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import IO, NamedTuple

from artsync._checkpoints import Checkpoint, CheckpointCatalog, build_pointer_files, is_behind
from artsync._tree import Entry, Tree, add_parent_directories
from artsync._workspace.lineage import exclude_files
from artsync._zip.digest import compute_digest

# Checkpoints whose mtimes are closer than this count as saved together.
_MTIME_TOLERANCE_NS = 2 * 10**9


class RollbackTree(NamedTuple):
    """A run's files after a rollback."""

    tree: Tree
    catalog: CheckpointCatalog
    # The content, by path, of each pointer file that was generated.
    generated_files: Mapping[str, bytes]


def build_rollback_tree(
    tree: Tree, target: Checkpoint, find_checkpoints: Callable[[Tree], CheckpointCatalog], now_ns: int
) -> RollbackTree:
    """Return `tree` without the checkpoints after `target`, and with pointer files and links that name `target`.

    Logs and all other files stay. `find_checkpoints` builds a tree's catalog. Generated files get the mtime `now_ns`.
    """
    required_paths = {*target.files, *target.dependencies}
    later_checkpoints = []
    for checkpoint in find_checkpoints(tree).checkpoints:
        if _is_later(checkpoint, target) and required_paths.isdisjoint(checkpoint.files):
            later_checkpoints.append(checkpoint)
    while True:
        new_tree, generated_files = _remove_checkpoints(tree, target, later_checkpoints, now_ns)
        catalog = find_checkpoints(new_tree)
        latest = catalog.latest
        if (
            not latest
            or latest in later_checkpoints
            or _is_equivalent(latest, target, new_tree)
            or not required_paths.isdisjoint(latest.files)
        ):
            return RollbackTree(new_tree, catalog, generated_files)
        # A checkpoint with no known progress, such as a bare `last.pt`, is later if a resume would select it.
        later_checkpoints.append(latest)


def _is_later(checkpoint: Checkpoint, target: Checkpoint) -> bool:
    if is_behind(target, checkpoint):
        return True
    if is_behind(checkpoint, target):
        return False
    if checkpoint.training_progress.compare_progress(target.training_progress) == 0:
        return bool(checkpoint.validation_error)
    return checkpoint.mtime_ns > target.mtime_ns + _MTIME_TOLERANCE_NS


def _is_equivalent(checkpoint: Checkpoint, target: Checkpoint, tree: Tree) -> bool:
    """Return whether `checkpoint` has the progress or the content of `target`, as a `last.pt` or a link may."""
    if checkpoint.path == target.path or checkpoint.training_progress.compare_progress(target.training_progress) == 0:
        return True
    return _collect_digests(checkpoint, tree) == _collect_digests(target, tree)


def _collect_digests(checkpoint: Checkpoint, tree: Tree) -> set[str]:
    paths = [path for path in (*checkpoint.files, *checkpoint.dependencies) if path in tree.entries]
    return {tree.entries[path].digest for path in paths} - {""}


def _remove_checkpoints(
    tree: Tree, target: Checkpoint, checkpoints: Sequence[Checkpoint], now_ns: int
) -> tuple[Tree, dict[str, bytes]]:
    """Return `tree` without `checkpoints`, and the content of the pointer files that now name `target`."""
    removed_paths = {path for checkpoint in checkpoints for path in checkpoint.files}
    entries = dict(exclude_files(tree.entries, removed_paths))
    _repair_links(tree, entries, target, checkpoints, now_ns)

    generated_files = {}
    if checkpoints:
        for path, content in build_pointer_files(tree, target).items():
            if path not in entries or entries[path].digest != compute_digest([content]):
                entries[path] = Entry(path, "file", len(content), now_ns)
                generated_files[path] = content
    add_parent_directories(entries)
    probe_results = {path: results for path, results in tree.probe_results.items() if path not in generated_files}

    def open_file(path: str) -> IO[bytes]:
        return io.BytesIO(generated_files[path]) if path in generated_files else tree.open(path)

    new_tree = replace(tree, entries=dict(sorted(entries.items())), open=open_file, probe_results=probe_results)
    return new_tree, generated_files


def _repair_links(
    tree: Tree, entries: dict[str, Entry], target: Checkpoint, removed_checkpoints: Sequence[Checkpoint], now_ns: int
) -> None:
    """Delete each link of `tree` that is broken in `entries`, or point it to `target` if it led into that series."""
    same_series_paths = {checkpoint.path for checkpoint in removed_checkpoints if checkpoint.series == target.series}
    for link in tree.entries.values():
        if link.kind != "link":
            continue
        link_chain = tree.resolve_links(link.path)
        if not link_chain or link_chain[-1] in entries:
            continue
        entries.pop(link.path, None)
        if link_chain[-1] in same_series_paths and "best" not in posixpath.basename(link.path).lower():
            relative_path = posixpath.relpath(f"/{target.path}", posixpath.dirname(f"/{link.path}"))
            entries[link.path] = link._replace(target=relative_path, mtime_ns=now_ns)
