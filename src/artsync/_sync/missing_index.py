"""Supplies the merge base and the only-copy flags where none were stored, so that the planners need no special case.

The index is missing after the loss of the run state. Format 1 had neither an index nor flags: its run state lists the
offloaded files instead.
"""

from collections.abc import Mapping, Set

from artsync._planning.diff import WorkspaceDiff
from artsync._sync.resolved_archive import ResolvedArchive
from artsync._tree import Entry, is_metadata_path
from artsync._workspace.file_comparer import ChangeType
from artsync._workspace.run_state import RunState
from artsync._workspace.transient_files import is_transient_file
from artsync._workspace.version import Author, IndexEntry, LocalState, SyncIndex, get_content_id

# The content of an index row for a file that another writer has replaced since the last sync.
UNKNOWN_CONTENT = "?"


def reconstruct_index(
    run_state: RunState, target: ResolvedArchive, local_entries: Mapping[str, Entry], changes: Mapping[str, ChangeType]
) -> tuple[SyncIndex, set[str]]:
    """Return a conservative index of `local_entries` for `target`, and the outdated paths among their `changes`.

    A modified file counts as the directory's to overwrite only where `run_state` shows that it is.
    """
    ref = target.ref
    has_same_version = bool(ref and ref.version_id == target.version.id)
    has_same_checksum = bool(ref and target.archive and ref.checksum == target.archive.checksum)
    has_archive_changed = target.is_same_run and not has_same_version and not has_same_checksum
    # A tracking ref of format 1 has no generation, and its run state lists every file that the directory lacks.
    lists_absent_files = bool(ref and ref.generation == 0)
    may_lack_files = has_archive_changed or bool(ref and ref.offloaded_bytes and not lists_absent_files)

    index = {}
    outdated_paths = set()
    for path, archived in target.version.entries.items():
        if archived.kind == "dir" or path in target.peer_paths:
            continue
        is_modified = changes.get(path) is ChangeType.MODIFIED
        if is_modified and has_archive_changed:
            if ref and local_entries[path].ctime_ns <= ref.seen_ctime_ns:
                index[path] = IndexEntry(UNKNOWN_CONTENT, LocalState.PRESENT)
                outdated_paths.add(path)
            continue
        if path in run_state.legacy_offloaded_files:
            state = LocalState.REMOVING if path in run_state.legacy_removing_paths else LocalState.ABSENT
        elif path in local_entries:
            state = LocalState.ABSENT if is_modified and not lists_absent_files else LocalState.PRESENT
        else:
            state = LocalState.ABSENT if may_lack_files else LocalState.PRESENT
        index[path] = IndexEntry(get_content_id(archived), state)
    return index, outdated_paths


def find_unflagged_only_copies(run_state: RunState, target: ResolvedArchive, index: SyncIndex) -> set[str]:
    """Return the only copies in `target` that it does not flag, according to `run_state` and `index`."""
    version = target.version
    if version.author is Author.ARTSYNC:
        return {path for path in run_state.legacy_offloaded_files if path in version.entries}
    paths = set()
    for path, entry in version.entries.items():
        if entry.kind == "file" and not is_metadata_path(path) and not is_transient_file(entry, version.entries):
            paths.add(path)
    if not _knows_only_copies(target):
        return paths
    return {path for path in paths if path in index and index[path].state is not LocalState.PRESENT}


def find_flags_to_store(target: ResolvedArchive, diff: WorkspaceDiff) -> Set[str]:
    """Return the only copies in `diff` that `target` must flag before the directory has those files again."""
    return diff.version.only_copy_paths - target.version.only_copy_paths if _knows_only_copies(target) else set()


def _knows_only_copies(target: ResolvedArchive) -> bool:
    """Where an archive has no flags, only the directory that pushed it knows which files are only copies."""
    if target.version.author is Author.ARTSYNC:
        return True
    pushed_from = target.ref.pushed_from if target.ref else ""
    return bool(pushed_from) and pushed_from == target.version.origin.get("path")
