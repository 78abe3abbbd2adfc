"""One node's view of a shared run: its own file at each path where it has one, and another node's elsewhere."""

from collections.abc import Mapping, Set
from dataclasses import replace

from artsync._checkpoints import Checkpoint, CheckpointCatalog, is_weights_file
from artsync._context import Context
from artsync._nodes.files import NodeFile, NodeFiles, group_by_path
from artsync._nodes.shared_run import SharedRun, list_empty_directories
from artsync._repository.node_view import NodeView
from artsync._sync.resolved_archive import ResolvedArchive
from artsync._sync.scanner import Workspace
from artsync._tree import RESOLVED_CONFIG_PATH, Entry, iterate_parents
from artsync._workspace.file_comparer import ChangeType, FileComparer
from artsync._workspace.transient_files import is_temporary_path
from artsync._workspace.version import LocalState, SyncIndex, compute_short_id, compute_stat_signature, get_content_id


def select_visible_files(
    files: NodeFiles, node_index: int, digests: FileComparer, index: SyncIndex
) -> dict[str, NodeFile]:
    """Return, by path, those of `files` that the node `node_index` compares its directory with in a push.

    `digests` reads the directory, and `index` is its merge base. Another node's file is hidden where this node has
    written a file of its own, so that the push sees an addition, and not a conflict.
    """
    visible_files = {}
    for path, candidates in group_by_path(files).items():
        if own_file := find_own_file(candidates, node_index):
            visible_files[path] = own_file
        elif path not in digests.reader.entries or path == RESOLVED_CONFIG_PATH:
            visible_files[path] = candidates[0]
        elif pulled_file := _find_pulled_file(candidates, digests, index):
            visible_files[path] = pulled_file
    return visible_files


def find_own_file(candidates: list[NodeFile], node_index: int) -> NodeFile | None:
    """Return the file among `candidates` that the node `node_index` sent."""
    return next((file for file in candidates if file.node_index == node_index), None)


def project_archive(target: ResolvedArchive, visible_files: Mapping[str, NodeFile], node_index: int) -> ResolvedArchive:
    """Return `target` with only `visible_files`, each under its path in the directory of the node `node_index`."""
    archive = target.archive
    assert archive
    directories = {entry.path for entry in list_empty_directories(archive.entries)}
    directories.update(parent for path in (*visible_files, *directories) for parent in iterate_parents(path))
    stored_paths = {path: path for path in directories if path in archive.entries}
    stored_paths |= {path: file.source_path for path, file in visible_files.items()}
    view = NodeView(archive, dict(sorted(stored_paths.items())))
    version = replace(
        target.version,
        entries=view.entries,
        only_copy_paths={path for path, file in visible_files.items() if file.is_only_copy},
        damaged_paths={path for path, file in visible_files.items() if file.is_damaged},
    )
    peer_paths = {path for path, file in visible_files.items() if file.node_index != node_index}
    return replace(target, archive=view, version=version, peer_paths=peer_paths)


def find_writer_checkpoints(
    run: SharedRun, run_catalog: CheckpointCatalog, files: NodeFiles, node_index: int, truncated_paths: Set[str]
) -> CheckpointCatalog:
    """Return the checkpoints in `files`, the view that the node `node_index` has of `run`.

    One in which the node has a file does not wait for the other nodes: it is complete unless a file is damaged or in
    `truncated_paths`. Any other is complete if it is in `run_catalog`, whose latest checkpoint stays the latest.
    """
    assumed_files = {key: replace(file, is_complete=key.path not in truncated_paths) for key, file in files.items()}
    catalog = run.find_checkpoints(assumed_files)
    unusable_paths = truncated_paths | {file.path for file in files.values() if file.is_damaged}
    own_paths = {key.path for key in files if key.node_index == node_index}
    complete_paths = {checkpoint.path for checkpoint in run_catalog.checkpoints if checkpoint.complete}

    replacements = {}
    latest = catalog.latest
    for checkpoint in catalog.checkpoints:
        is_readable = checkpoint.format != "unknown" and unusable_paths.isdisjoint(checkpoint.files)
        is_complete = checkpoint.complete or (is_readable and not checkpoint.validation_error)
        if own_paths.isdisjoint(checkpoint.files):
            is_complete = is_complete and checkpoint.path in complete_paths
        replacements[checkpoint] = replace(checkpoint, complete=is_complete)
        if run_catalog.latest and checkpoint.path == run_catalog.latest.path:
            latest = checkpoint
    return _replace_checkpoints(replace(catalog, latest=latest), replacements)


def restrict_catalog(catalog: CheckpointCatalog, entries: Mapping[str, Entry]) -> CheckpointCatalog:
    """Return `catalog` with only the files that are in `entries`, and without the checkpoints that have none."""
    replacements = {}
    for checkpoint in catalog.checkpoints:
        if paths := tuple(path for path in checkpoint.files if path in entries):
            size_bytes = sum(entries[path].size for path in paths)
            replacements[checkpoint] = replace(checkpoint, files=paths, size=size_bytes)
    return _replace_checkpoints(catalog, replacements)


def find_cleanable_checkpoints(
    catalog: CheckpointCatalog, have_all_reported: bool, entries: Mapping[str, Entry]
) -> CheckpointCatalog:
    """Return the run's `catalog` for a cleanup of one node's directory, whose files are `entries`.

    A checkpoint that waits for other nodes counts as incomplete, and so stays, until a later one is complete. Without
    `have_all_reported`, every checkpoint may be waiting.
    """
    complete_steps = get_complete_steps(catalog)
    replacements = {}
    for checkpoint in catalog.checkpoints:
        is_settled = checkpoint.complete or is_superseded(checkpoint, complete_steps)
        replacements[checkpoint] = replace(checkpoint, complete=have_all_reported and is_settled)
    return restrict_catalog(_replace_checkpoints(catalog, replacements), entries)


def get_complete_steps(catalog: CheckpointCatalog) -> dict[str, int]:
    """Return the step of the last complete and valid checkpoint of each series in `catalog`."""
    steps = {}
    for checkpoint in catalog.checkpoints:
        if checkpoint.complete and not checkpoint.validation_error:
            steps[checkpoint.series] = checkpoint.step or 0
    return steps


def is_superseded(checkpoint: Checkpoint, complete_steps: Mapping[str, int]) -> bool:
    """Return whether `complete_steps` has a later step for the series of `checkpoint`."""
    return checkpoint.step is not None and checkpoint.step < complete_steps.get(checkpoint.series, 0)


def compute_saves_signature(context: Context, workspace: Workspace) -> str:
    """Return a hash that changes with any checkpoint file in `workspace`, or "" if it has none.

    It does not depend on completeness, because no checkpoint needs to be complete on a single node.
    """
    catalog = context.find_checkpoints(workspace.scan.get_tree(), is_active=True)
    checkpoint_paths = {path for checkpoint in catalog.checkpoints for path in checkpoint.files}
    signatures = []
    for entry in workspace.scan.files:
        if (entry.path in checkpoint_paths or is_weights_file(entry.path)) and not is_temporary_path(entry.path):
            signatures.append((entry.path, entry.size, entry.mtime_ns))
    return compute_short_id(sorted(signatures)) if signatures else ""


def _find_pulled_file(candidates: list[NodeFile], digests: FileComparer, index: SyncIndex) -> NodeFile | None:
    """Return the other node's file that the local file at the same path is a copy of, if it is one."""
    path = candidates[0].path
    for file in candidates:
        if file.is_damaged and digests.compare_file(file.entry) is ChangeType.NONE:
            return file
    row = index.get(path)
    if not row or row.state is not LocalState.PRESENT:
        return None
    pulled_files = [file for file in candidates if get_content_id(file.entry) == row.content_id]
    if row.stat_signature == compute_stat_signature(digests.reader.entries[path]):
        return (pulled_files or candidates)[0]
    # The same bytes in an incomplete checkpoint are this node's contribution to it.
    for file in pulled_files:
        if file.is_complete is not False and digests.has_content(path, row.content_id):
            return file
    return None


def _replace_checkpoints(
    catalog: CheckpointCatalog, replacements: Mapping[Checkpoint, Checkpoint]
) -> CheckpointCatalog:
    return replace(
        catalog,
        checkpoints=tuple(replacements.values()),
        latest=replacements.get(catalog.latest) if catalog.latest else None,
        best=replacements.get(catalog.best) if catalog.best else None,
    )
