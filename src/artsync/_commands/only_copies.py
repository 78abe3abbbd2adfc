"""Finds the archived files of which this machine knows no copy on disk, so that a deletion can warn of them."""

import os
from collections.abc import Iterable
from pathlib import Path

from artsync._context import Context
from artsync._repository.archive import Archive
from artsync._tree import Entry, is_metadata_path


def find_only_copies(context: Context, archive: Archive, paths: Iterable[str]) -> list[str]:
    """Return those `paths` of `archive` that no local directory of its run has with the same size and mtime."""
    run_id = archive.get_version().run_id
    roots = set()
    for root, run_state in context.run_states.load_known_runs().items():
        if any(ref.run_id == run_id for ref in run_state.tracking_refs):
            roots.add(root)
    if archive.manifest:
        roots.add(Path(archive.manifest.origin["path"]))

    only_copy_paths = []
    for path in paths:
        entry = archive.entries[path]
        if (
            entry.kind == "file"
            and not is_metadata_path(path)
            and not any(_has_local_copy(root, entry) for root in roots)
        ):
            only_copy_paths.append(path)
    return sorted(only_copy_paths)


def _has_local_copy(root: Path, entry: Entry) -> bool:
    try:
        stat_result = os.stat(root / entry.path)
    except OSError, ValueError:
        return False
    return stat_result.st_size == entry.size and stat_result.st_mtime_ns == entry.mtime_ns
