"""Selects the local files that a push defers. Their archived versions stay as they are."""

import posixpath
from collections.abc import Iterable, Set

from artsync._checkpoints import Checkpoint, CheckpointCatalog, is_save_marker
from artsync._planning.diff import WorkspaceDiff
from artsync._tree import iterate_parents
from artsync._workspace.transient_files import is_temporary_path

# Outside checkpoints, a file up to this size is sent together with the urgent ones.
MAX_URGENT_FILE_BYTES = 16 * 2**20


def list_incomplete_checkpoints(catalog: CheckpointCatalog) -> list[Checkpoint]:
    """Return the checkpoints in `catalog` that are known to be incomplete. One of an unknown format may be complete."""
    return [checkpoint for checkpoint in catalog.checkpoints if _is_known_incomplete(checkpoint)]


def find_save_markers(checkpoints: Iterable[Checkpoint], paths: Iterable[str]) -> set[str]:
    """Return those `paths` that mark one of `checkpoints` as being saved."""
    markers = [path for path in paths if is_save_marker(path)]
    if not markers:
        return set()
    prefixes: list[str] = []
    for checkpoint in checkpoints:
        for stem in (checkpoint.path, posixpath.splitext(checkpoint.path)[0]):
            prefixes.extend(stem + separator for separator in "/.-_")
    return {path for path in markers if path.startswith(tuple(prefixes))}


def find_half_overwritten_checkpoints(diff: WorkspaceDiff) -> list[Checkpoint]:
    """Return the checkpoints in `diff` that are complete in the archive and partly overwritten on disk."""
    rewritten_paths = set()
    for path in diff.changes:
        # A directory or link that replaces a file is not an interrupted save.
        if diff.local_entries[path].kind in ("file", diff.version.entries[path].kind):
            rewritten_paths.add(path)
    rewritten_paths -= diff.abandoned_paths
    for checkpoint in diff.local_catalog.checkpoints:
        if checkpoint.complete:
            rewritten_paths.difference_update(checkpoint.files)

    checkpoints = []
    for checkpoint in diff.archived_catalog.checkpoints:
        if checkpoint.complete and not rewritten_paths.isdisjoint(checkpoint.files):
            checkpoints.append(checkpoint)
    return checkpoints


def find_paths_being_written(diff: WorkspaceDiff, unstable_paths: Set[str]) -> set[str]:
    """Return what a snapshot of `diff` defers: temporary files, incomplete checkpoints and `unstable_paths`."""
    paths = set(unstable_paths)
    paths.update(path for path in diff.local_entries if is_temporary_path(path))
    for checkpoint in diff.local_catalog.checkpoints:
        if _is_known_incomplete(checkpoint) or not unstable_paths.isdisjoint(checkpoint.files):
            paths.update((checkpoint.path, *checkpoint.files))
    return _add_descendants(diff, paths)


def find_less_urgent_paths(diff: WorkspaceDiff, *, latest_only: bool) -> set[str]:
    """Return the paths in `diff` that can wait until the latest and the best checkpoint are archived.

    The result is empty if both are archived already. They are sent together, because a trainer that resumes without
    its best checkpoint ends with a different model. With `latest_only`, for a deadline, the best waits too.
    """
    catalog = diff.local_catalog
    urgent_checkpoints = []
    for checkpoint in (catalog.latest, catalog.best):
        if checkpoint and _has_unsent_file(diff, checkpoint):
            urgent_checkpoints.append(checkpoint)
    if not urgent_checkpoints:
        return set()
    if latest_only:
        urgent_checkpoints = urgent_checkpoints[:1]

    urgent_paths: set[str] = set()
    for checkpoint in urgent_checkpoints:
        urgent_paths.update((checkpoint.path, *checkpoint.files, *checkpoint.dependencies))
    paths: set[str] = set()
    for checkpoint in catalog.checkpoints:
        if urgent_paths.isdisjoint(checkpoint.files) and _has_unsent_file(diff, checkpoint):
            paths.update((checkpoint.path, *checkpoint.files))
    for path, entry in diff.local_entries.items():
        if entry.size > MAX_URGENT_FILE_BYTES and not diff.is_synced(path):
            paths.add(path)
    return _add_descendants(diff, paths) - urgent_paths


def _is_known_incomplete(checkpoint: Checkpoint) -> bool:
    return not checkpoint.complete and checkpoint.format != "unknown"


def _has_unsent_file(diff: WorkspaceDiff, checkpoint: Checkpoint) -> bool:
    return not all(diff.is_synced(path) for path in checkpoint.files)


def _add_descendants(diff: WorkspaceDiff, paths: Set[str]) -> set[str]:
    """Even an empty checkpoint directory would stop a trainer that resumes from the highest number."""
    if not paths:
        return set()
    return {path for path in diff.local_entries if not paths.isdisjoint((path, *iterate_parents(path)))}
