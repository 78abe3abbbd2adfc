"""Decides whether a directory is the run that an archive holds.

The run id usually decides. It does not after `rm -r run/*`, which spares the run state and its id, after the loss of
the run state, or for a zip that has no id. In those cases the files are the evidence.
"""

from dataclasses import dataclass
from enum import Enum, auto

from artsync._planning.diff import WorkspaceDiff
from artsync._tree import Entry, is_metadata_path
from artsync._workspace.file_comparer import ChangeType
from artsync._workspace.version import Author, LocalState


class RunIdentity(Enum):
    """The relation of a directory to the run in an archive."""

    SAME = auto()
    # It shares, or may share, the run's past. Its missing files are carried over, and it destroys nothing without a
    # dated copy.
    FORK = auto()
    UNRELATED = auto()


@dataclass(frozen=True)
class IdentityEvidence:
    """What links a directory to an archive, apart from the files."""

    # The run state has the archive's run id.
    has_same_run_id: bool
    # The archive was pushed from the directory's path.
    has_same_path: bool
    # The tracking ref says so, or a detached pull wrote the directory.
    is_fork: bool = False
    # No name in the directory has been added or removed since the last sync.
    has_same_names: bool = False
    # One trainer has run since before the last sync. It may replace every file, as a new run would.
    is_same_training_session: bool = False
    # The last sync was a pull.
    was_last_synced_by_pull: bool = False


def identify_run(diff: WorkspaceDiff, evidence: IdentityEvidence) -> RunIdentity:
    """Return the relation of the directory in `diff` to the archived run, given the other `evidence`."""
    if not evidence.has_same_run_id:
        identity = _identify_without_run_id(diff, evidence.has_same_path)
    elif not evidence.is_fork and (evidence.has_same_names or evidence.is_same_training_session):
        # Forks are excluded because a copy's directories may have the same mtimes as the original's.
        identity = RunIdentity.SAME
    else:
        identity = _identify_with_run_id(diff)
    if identity is RunIdentity.SAME and evidence.is_fork:
        return RunIdentity.FORK
    return identity


def may_be_new_run(identity: RunIdentity, evidence: IdentityEvidence) -> bool:
    """Return whether `identity` and `evidence` suggest a new run in a directory that held the archived run."""
    if not evidence.has_same_run_id:
        return False
    return identity is RunIdentity.UNRELATED or (identity is RunIdentity.FORK and not evidence.is_fork)


def are_all_files_replaced(diff: WorkspaceDiff) -> bool:
    """Return whether no archived file in `diff` has stayed on disk since the last sync, or been appended to."""
    files = _list_run_files(diff)
    for archived in files:
        local = diff.local_entries.get(archived.path)
        # Equal content proves nothing, since a new run writes the same config. `rm -r run/*` spares dot files.
        if local and local.ctime_ns <= diff.synced_ctime_ns and not archived.path.startswith("."):
            return False
    return not _has_change(diff, files, ChangeType.APPENDED)


def _identify_with_run_id(diff: WorkspaceDiff) -> RunIdentity:
    """Detect a directory that was emptied and reused."""
    if not are_all_files_replaced(diff):
        return RunIdentity.SAME
    files = _list_run_files(diff)
    has_rewritten_file = _has_rewritten_file(diff, files)
    if not _has_unexplained_deletion(diff, files):
        return RunIdentity.FORK if has_rewritten_file else RunIdentity.SAME
    if _has_distinctive_file(diff, files):
        return RunIdentity.FORK
    if not has_rewritten_file and _has_change(diff, files, ChangeType.NONE):
        return RunIdentity.FORK
    return RunIdentity.UNRELATED


def _identify_without_run_id(diff: WorkspaceDiff, has_same_path: bool) -> RunIdentity:
    if diff.version.author is Author.OTHER_TOOL:
        return RunIdentity.UNRELATED
    files = _list_run_files(diff)
    lacking_paths = []
    for archived in files:
        if diff.get_change(archived.path) in (ChangeType.DELETED, ChangeType.MODIFIED):
            lacking_paths.append(archived.path)
    identity_if_intact = RunIdentity.SAME if has_same_path else RunIdentity.FORK
    if not lacking_paths:
        return identity_if_intact

    shares_past = _has_distinctive_file(diff, files) or _has_change(diff, files, ChangeType.APPENDED)
    lacks_only_cleaned = all(
        path in diff.version.only_copy_paths and path not in diff.local_entries for path in lacking_paths
    )
    if shares_past and lacks_only_cleaned:
        return identity_if_intact
    if has_same_path and (shares_past or not _has_unarchived_file(diff)):
        return RunIdentity.FORK
    return RunIdentity.UNRELATED


def _list_run_files(diff: WorkspaceDiff) -> list[Entry]:
    return [
        entry for entry in diff.version.entries.values() if entry.kind != "dir" and not is_metadata_path(entry.path)
    ]


def _has_change(diff: WorkspaceDiff, files: list[Entry], change: ChangeType) -> bool:
    """Empty files do not count: any file is equal to, or an extension of, an empty one."""
    return any(archived.size and diff.get_change(archived.path) is change for archived in files)


def _has_unarchived_file(diff: WorkspaceDiff) -> bool:
    for path, entry in diff.local_entries.items():
        if entry.kind != "dir" and not is_metadata_path(path) and not diff.is_synced(path):
            return True
    return False


def _has_unexplained_deletion(diff: WorkspaceDiff, files: list[Entry]) -> bool:
    superseded_paths = _find_superseded_paths(diff)
    for archived in files:
        path = archived.path
        if path in diff.local_entries or path in diff.version.only_copy_paths or path in superseded_paths:
            continue
        if diff.get_indexed_state(path) is LocalState.PRESENT:
            return True
    return False


def _has_rewritten_file(diff: WorkspaceDiff, files: list[Entry]) -> bool:
    for archived in files:
        path = archived.path
        if archived.kind != "file" or path in diff.archived_catalog.pointers or path in diff.outdated_paths:
            continue
        rewrite = ChangeType.MODIFIED if archived.size else ChangeType.APPENDED
        if diff.get_change(path) is rewrite:
            return True
    return False


def _has_distinctive_file(diff: WorkspaceDiff, files: list[Entry]) -> bool:
    """No new run writes a file with the archived mtime, or a checkpoint with the archived bytes."""
    checkpoint_paths = {path for checkpoint in diff.archived_catalog.checkpoints for path in checkpoint.files}
    for archived in files:
        path = archived.path
        if not archived.size or not diff.is_synced(path) or path.startswith("."):
            continue
        if path in checkpoint_paths or diff.local_entries[path].mtime_ns == archived.mtime_ns:
            return True
    return False


def _find_superseded_paths(diff: WorkspaceDiff) -> set[str]:
    """Return the files of archived checkpoints whose series has a higher step on disk."""
    max_step_by_series: dict[str, int] = {}
    for checkpoint in diff.local_catalog.checkpoints:
        if (checkpoint.complete or checkpoint.validation_error) and checkpoint.step is not None:
            max_step = max_step_by_series.get(checkpoint.series, checkpoint.step)
            max_step_by_series[checkpoint.series] = max(max_step, checkpoint.step)
    paths: set[str] = set()
    for checkpoint in diff.archived_catalog.checkpoints:
        if checkpoint.step is not None and checkpoint.step < max_step_by_series.get(checkpoint.series, checkpoint.step):
            paths.update(checkpoint.files)
    return paths
