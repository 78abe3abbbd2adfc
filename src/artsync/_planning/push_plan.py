"""The push planner: which files the next version of an archive holds, and what that would destroy.

Archived bytes are dropped in only two cases: the user asked for it, or the directory that continues the run has moved
past a file that is not an only copy. Every other file is carried over, or requires a dated copy first.

Planning has two steps, because the second needs the checkpoints that are found in the result of the first:
`overlay_changes` applies the local changes to the archive, and `plan_push` decides what is dropped from that.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from enum import Enum

from artsync._checkpoints import Checkpoint
from artsync._planning.deferral import find_save_markers, list_incomplete_checkpoints
from artsync._planning.diff import WorkspaceDiff
from artsync._planning.retention import (
    Deletions,
    MergedRun,
    Rotation,
    classify_deletions,
    find_excess_checkpoints,
    is_being_saved_again,
)
from artsync._tree import (
    COLLECTED_DIRECTORY,
    RESOLVED_CONFIG_PATH,
    Entry,
    add_parent_directories,
    is_metadata_path,
    iterate_parents,
)
from artsync._workspace.file_comparer import ChangeType
from artsync._workspace.lineage import exclude_files
from artsync._workspace.transient_files import get_database_path, is_transient_file
from artsync._workspace.version import LocalState

# Write permissions are ignored: making a finished run read-only is no reason to upload it again.
SIGNIFICANT_MODE_BITS = 0o555


class DropReason(Enum):
    """Why a file leaves the archive. The values are shown to the user."""

    PRUNED = "no longer on disk"
    BEYOND_ARCHIVE_KEEP = "beyond archive_keep"
    EXCLUDED = "excluded"
    CREDENTIAL = "a credential file, deleted from the history too"
    ROTATED = "rotated away by the trainer"
    TRANSIENT = "temporary"
    ABANDONED = "not on the lineage that the run now follows"
    DISPLACED = "displaced by another kind of file"


REQUESTED_DROP_REASONS = (DropReason.PRUNED, DropReason.BEYOND_ARCHIVE_KEEP)
# History retains the files that are dropped for these reasons. All other dropped files are freed at once.
RETAINED_DROP_REASONS = (DropReason.EXCLUDED, DropReason.DISPLACED, DropReason.ABANDONED)


@dataclass(frozen=True)
class PushPolicy:
    """The settings and circumstances of one push."""

    prune: bool = False
    # The directory may not be the archive's own, so it destroys nothing without a dated copy.
    is_fork: bool = False
    archive_keep: int | str = "trainer"
    # `clean` deletes only what the archive holds, so `archive_keep` must wait for it.
    is_awaiting_clean: bool = False
    is_live: bool = False
    is_after_snapshot: bool = False
    # A trainer is known to be running, so it may be between deleting and saving a checkpoint.
    may_be_saving: bool = False
    # Local files that this push does not send.
    withheld_paths: Set[str] = frozenset()
    # Local files that are sent along with another change, and are no reason to push by themselves.
    incidental_paths: Set[str] = frozenset()
    # Offloaded files that come from the run's other archives.
    imported_entries: Mapping[str, Entry] = field(default_factory=dict)
    # All files that were offloaded to the run's other archives.
    offloaded_paths: Set[str] = frozenset()
    # Archived files that are neither on disk nor on the directory's lineage.
    abandoned_paths: Set[str] = frozenset()
    # Archived files that cannot be read back, and so do not count towards `archive_keep`.
    damaged_paths: Set[str] = frozenset()
    # Archived credential files that the disk can replace.
    credential_paths: Set[str] = frozenset()


@dataclass(frozen=True)
class Overlay:
    """The archive with the local changes applied, before anything is dropped."""

    entries: Mapping[str, Entry]
    # The entries that come from an archive. All others come from the disk.
    carried_paths: Set[str]


@dataclass(frozen=True)
class PushPlan:
    """The next version of an archive, and the consequences of writing it."""

    # A file with new content has no digest yet.
    entries: Mapping[str, Entry]
    # Files and links that come from an archive. All others come from the disk.
    carried_paths: Set[str]
    only_copy_paths: Set[str]
    dropped: Mapping[str, DropReason]
    # The checkpoints that are dropped as rotated or as beyond `archive_keep`.
    freed_checkpoints: Sequence[Checkpoint]
    # Archived files whose bytes are replaced, and not only appended to.
    overwritten_paths: Set[str]
    # The archived files that require a dated copy first, each with the reason.
    dated_copy_reasons: Mapping[str, str]
    # Files that both this directory and another writer have changed.
    conflicting_paths: Set[str]
    # Files that are to be carried over, and are damaged.
    lost_paths: Set[str]
    rotation: Rotation
    # Deleted files that the trainer is expected to save again.
    awaited_paths: Set[str]
    has_changes: bool

    @property
    def freed_paths(self) -> set[str]:
        """The dropped files that history does not retain."""
        return {path for path, reason in self.dropped.items() if reason not in RETAINED_DROP_REASONS}

    def get_dropped_paths(self, reason: DropReason) -> set[str]:
        """Return the files that are dropped for `reason`."""
        return {path for path, drop_reason in self.dropped.items() if drop_reason is reason}

    def iterate_new_files(self) -> Iterator[Entry]:
        """Yield the files whose content must be uploaded."""
        return (entry for entry in self.entries.values() if entry.kind == "file" and not entry.digest)


def overlay_changes(diff: WorkspaceDiff, policy: PushPolicy) -> Overlay:
    """Apply the local changes in `diff` to its archive, except for those that `policy` withholds."""
    archived = diff.version.entries
    entries = _select_local_entries(diff, policy)
    carried_paths = set()
    for path in (*archived, *policy.imported_entries):
        if path not in entries and not _has_file_as_parent(path, entries):
            carried_paths.add(path)
    carried_paths -= _find_stale_save_markers(diff, policy)
    if policy.abandoned_paths:
        carried_paths &= exclude_files(archived, policy.abandoned_paths).keys() | policy.imported_entries.keys()
    for path in sorted(carried_paths):
        entries[path] = policy.imported_entries.get(path) or archived[path]
    add_parent_directories(entries)
    return Overlay(entries, carried_paths)


def plan_push(diff: WorkspaceDiff, overlay: Overlay, merged: MergedRun, policy: PushPolicy) -> PushPlan:
    """Decide under `policy` what the archive in `diff` becomes. `merged` describes the checkpoints in `overlay`."""
    version = diff.version
    absent_paths = _find_absent_paths(diff, overlay)
    # A file that the directory never had, such as all but one checkpoint on a laptop, has not been deleted from it.
    deleted_paths = {
        path for path in absent_paths - diff.excluded_paths - version.only_copy_paths if diff.was_present(path)
    }

    deletions = Deletions(
        paths=deleted_paths - policy.offloaded_paths,
        local_paths=overlay.entries.keys() - overlay.carried_paths,
        is_after_snapshot=policy.is_after_snapshot,
        is_live=policy.is_live,
    )
    rotation = classify_deletions(diff, merged, deletions)
    rotated_checkpoints = rotation.freed_checkpoints if policy.archive_keep == "trainer" else []
    excess_checkpoints = _select_excess_checkpoints(diff, overlay, merged, policy)
    freed_checkpoints = [*rotated_checkpoints, *excess_checkpoints]
    dropped = _select_drops(diff, overlay, policy, absent_paths, rotated_checkpoints, excess_checkpoints)
    entries = _apply_drops(diff, overlay, policy, dropped, freed_checkpoints)

    carried_paths = {path for path in overlay.carried_paths if path in entries and entries[path].kind != "dir"}
    imported_paths = carried_paths & policy.imported_entries.keys()
    overwritten_paths = _find_overwritten_paths(diff, overlay, entries)
    destroyed_paths = overwritten_paths | (imported_paths & version.entries.keys())

    purged_paths = (deleted_paths & carried_paths) - rotation.undecided_paths
    purged_paths = {path for path in purged_paths if _holds_results(diff, path)}
    awaited_paths = purged_paths - policy.offloaded_paths
    if not policy.may_be_saving or not is_being_saved_again(diff, awaited_paths):
        awaited_paths = set()
    only_copy_paths = {*version.only_copy_paths, *(purged_paths - awaited_paths), *policy.imported_entries}

    return PushPlan(
        entries=entries,
        carried_paths=carried_paths,
        only_copy_paths=(only_copy_paths & entries.keys()) - overwritten_paths,
        dropped=dropped,
        freed_checkpoints=freed_checkpoints,
        overwritten_paths=overwritten_paths,
        dated_copy_reasons=_find_dated_copy_reasons(diff, policy, destroyed_paths, dropped),
        conflicting_paths={
            path for path in overwritten_paths if not diff.get_indexed_state(path) and not is_metadata_path(path)
        },
        lost_paths=(carried_paths & version.damaged_paths) - policy.imported_entries.keys(),
        rotation=rotation,
        awaited_paths=awaited_paths,
        has_changes=bool(dropped or imported_paths) or _has_local_changes(diff, overlay, policy, entries),
    )


def outlives_source(path: str) -> bool:
    """Return whether the archived file `path` is one that artsync adds, and that need not exist in the directory."""
    return path == RESOLVED_CONFIG_PATH or path.startswith(COLLECTED_DIRECTORY)


def _select_local_entries(diff: WorkspaceDiff, policy: PushPolicy) -> dict[str, Entry]:
    """Return the entries that come from the disk. Those with archived content get its digest."""
    archived = diff.version.entries
    # Where an archived file stays, nothing may be added below its name: such a zip could not be restored.
    blocking_paths = {path for path in diff.changes if path in policy.withheld_paths and archived[path].kind != "dir"}
    entries = {}
    for path, entry in diff.local_entries.items():
        if path in policy.withheld_paths or (path in diff.outdated_paths and path in archived):
            continue
        if blocking_paths and not blocking_paths.isdisjoint(iterate_parents(path)):
            continue
        archived_entry = archived.get(path)
        if not archived_entry or path in diff.changes or path in diff.version.damaged_paths:
            entries[path] = entry
        elif (archived_entry.mtime_ns, archived_entry.mode) == (entry.mtime_ns, entry.mode):
            entries[path] = archived_entry
        else:
            entries[path] = entry._replace(digest=archived_entry.digest)
    return entries


def _has_file_as_parent(path: str, entries: Mapping[str, Entry]) -> bool:
    return any(parent in entries and entries[parent].kind != "dir" for parent in iterate_parents(path))


def _find_stale_save_markers(diff: WorkspaceDiff, policy: PushPolicy) -> set[str]:
    """An archived marker of a save in progress would make the completed checkpoint look incomplete."""
    completed_checkpoints = []
    for checkpoint in diff.local_catalog.checkpoints:
        if checkpoint.complete and policy.withheld_paths.isdisjoint(checkpoint.files):
            completed_checkpoints.append(checkpoint)
    archived = diff.version.entries
    absent_files = (path for path in archived if path not in diff.local_entries and archived[path].kind == "file")
    return find_save_markers(completed_checkpoints, absent_files)


def _find_absent_paths(diff: WorkspaceDiff, overlay: Overlay) -> set[str]:
    """Return the archived files and links that are carried over because the directory lacks them."""
    paths = set()
    for path in overlay.carried_paths:
        entry = diff.version.entries.get(path)
        if entry and entry.kind != "dir" and path not in diff.local_entries and not outlives_source(path):
            paths.add(path)
    return paths


def _select_excess_checkpoints(
    diff: WorkspaceDiff, overlay: Overlay, merged: MergedRun, policy: PushPolicy
) -> list[Checkpoint]:
    if isinstance(policy.archive_keep, str):
        return []
    lost_paths = policy.damaged_paths & overlay.carried_paths
    excess = find_excess_checkpoints(overlay.entries, merged, policy.archive_keep, lost_paths)
    if policy.is_awaiting_clean:
        return [checkpoint for checkpoint in excess if diff.local_entries.keys().isdisjoint(checkpoint.files)]
    return excess


def _select_drops(
    diff: WorkspaceDiff,
    overlay: Overlay,
    policy: PushPolicy,
    absent_paths: Set[str],
    rotated_checkpoints: Sequence[Checkpoint],
    excess_checkpoints: Sequence[Checkpoint],
) -> dict[str, DropReason]:
    """Return the archived files that leave the archive. Where several reasons apply, the one added last is given."""
    archived = diff.version.entries
    dropped: dict[str, DropReason] = {}

    def drop(paths: Iterable[str], reason: DropReason) -> None:
        dropped.update(dict.fromkeys(sorted(path for path in paths if path in archived), reason))

    for checkpoint in rotated_checkpoints:
        drop(checkpoint.files, DropReason.ROTATED)
    for path in sorted(absent_paths - diff.peer_paths):
        if reason := _explain_absence(diff, policy, path):
            dropped[path] = reason
    if policy.prune:
        # Once a file is damaged, the others that only the archive holds may be all that the run has left.
        drop((absent_paths & diff.version.damaged_paths) or absent_paths, DropReason.PRUNED)
    for checkpoint in excess_checkpoints:
        drop(checkpoint.files, DropReason.BEYOND_ARCHIVE_KEEP)
    drop(_iterate_displaced_paths(archived, overlay.entries), DropReason.DISPLACED)
    drop(_find_stale_save_markers(diff, policy), DropReason.TRANSIENT)
    drop(policy.abandoned_paths, DropReason.PRUNED if policy.prune else DropReason.ABANDONED)
    drop(policy.credential_paths - diff.version.only_copy_paths, DropReason.CREDENTIAL)
    return dropped


def _explain_absence(diff: WorkspaceDiff, policy: PushPolicy, path: str) -> DropReason | None:
    """Return why the archived file `path`, which the directory lacks, is not needed; or None if it may be."""
    archived = diff.version.entries
    was_present = diff.was_present(path)
    if path in diff.excluded_paths and was_present and path not in diff.version.only_copy_paths:
        return DropReason.EXCLUDED
    if database := get_database_path(path, archived):
        # A journal goes with its database: it corrupts a newer one, and the archived one lacks rows without it.
        is_unsent = database not in diff.local_entries or database in diff.outdated_paths
        if database in archived and (is_unsent or database in policy.withheld_paths):
            return None
        return DropReason.TRANSIENT if was_present or database in diff.changes else None
    return DropReason.TRANSIENT if was_present and is_transient_file(archived[path], archived) else None


def _iterate_displaced_paths(archived: Mapping[str, Entry], entries: Mapping[str, Entry]) -> Iterator[str]:
    for path, entry in archived.items():
        if entry.kind == "dir":
            continue
        if path not in entries or (entry.kind == "file" and entries[path].kind != "file"):
            yield path


def _apply_drops(
    diff: WorkspaceDiff,
    overlay: Overlay,
    policy: PushPolicy,
    dropped: Mapping[str, DropReason],
    freed_checkpoints: Sequence[Checkpoint],
) -> Mapping[str, Entry]:
    """Return the entries that remain. A directory goes with the last of its files, unless it is still on disk."""
    # At a displaced path, the overlay already has the new entry.
    removed_paths = {path for path, reason in dropped.items() if reason is not DropReason.DISPLACED}
    removed_paths.update(path for checkpoint in freed_checkpoints for path in checkpoint.files)
    affected_directories = {parent for path in removed_paths for parent in iterate_parents(path)}
    checkpoint_paths = {checkpoint.path for checkpoint in freed_checkpoints}
    for path, entry in overlay.entries.items():
        if entry.kind != "dir":
            continue
        is_unwanted = (policy.prune and not is_metadata_path(path)) or path in diff.excluded_paths
        is_obsolete = path in overlay.carried_paths and (is_unwanted or path in affected_directories)
        if is_obsolete or not checkpoint_paths.isdisjoint((path, *iterate_parents(path))):
            removed_paths.add(path)
    if not removed_paths:
        return overlay.entries

    entries = {path: entry for path, entry in overlay.entries.items() if path not in removed_paths}
    for path in list(entries):
        for parent in iterate_parents(path):
            if parent in removed_paths:
                entries[parent] = overlay.entries[parent]
    return entries


def _find_overwritten_paths(diff: WorkspaceDiff, overlay: Overlay, entries: Mapping[str, Entry]) -> set[str]:
    paths = set()
    for path, change in diff.changes.items():
        if (
            change is not ChangeType.MODIFIED
            or path == RESOLVED_CONFIG_PATH
            or diff.version.entries[path].kind == "dir"
        ):
            continue
        if path in entries and path not in overlay.carried_paths:
            paths.add(path)
    return paths


def _holds_results(diff: WorkspaceDiff, path: str) -> bool:
    """Trainers delete and recreate their links, pointers and locks, which hold no results."""
    archived = diff.version.entries
    if archived[path].kind != "file" or path in diff.archived_catalog.pointers:
        return False
    return not is_transient_file(archived[path], archived)


def _find_dated_copy_reasons(
    diff: WorkspaceDiff, policy: PushPolicy, overwritten_paths: Set[str], dropped: Mapping[str, DropReason]
) -> dict[str, str]:
    """Return the reason, by path, for each overwritten or dropped file that the directory has not moved past."""
    harmless_reasons = [DropReason.TRANSIENT, DropReason.CREDENTIAL]
    # In a fork, `--prune` is meant for the fork's own files, and not for those of the run that it came from.
    if not policy.is_fork:
        harmless_reasons += REQUESTED_DROP_REASONS
    destroyed_paths = {
        *overwritten_paths,
        *(path for path, reason in dropped.items() if reason not in harmless_reasons),
    }
    unrestored_paths = _find_paths_skipped_by_resume(diff)

    reasons = {}
    for path in sorted(destroyed_paths - diff.version.damaged_paths):
        state = diff.get_indexed_state(path)
        if dropped.get(path) is DropReason.ABANDONED:
            reasons[path] = f"{path} is {DropReason.ABANDONED.value}"
        elif path in diff.version.only_copy_paths or dropped.get(path) is DropReason.DISPLACED:
            reasons[path] = f"it may have the only copy of the earlier {path}"
        elif state and path in unrestored_paths and not policy.is_fork:
            continue
        elif state is not LocalState.PRESENT and path in overwritten_paths and _holds_results(diff, path):
            provenance = "that this directory did not have" if state else "that another directory pushed"
            reasons[path] = f"it has a {path} {provenance}"
        elif policy.is_fork:
            reasons[path] = f"this directory may be a copy or a new run, and changes {path}"
    return reasons


def _find_paths_skipped_by_resume(diff: WorkspaceDiff) -> set[str]:
    """Return the files that a resume does not restore, and that its trainer may rightly save over.

    Those are incomplete checkpoints, and older ones whose name is reused in turn, as `ckpt_0` is after `ckpt_1`.
    """
    catalog = diff.archived_catalog
    paths = {path for checkpoint in list_incomplete_checkpoints(catalog) for path in checkpoint.files}
    if not catalog.latest:
        return paths
    advanced_names = set()
    for local in diff.local_catalog.checkpoints:
        if (
            local.complete
            and not local.validation_error
            and (local.training_progress.compare_recorded_progress(catalog.latest.training_progress) or 0) > 0
        ):
            advanced_names.add(local.path)
    for archived in catalog.checkpoints:
        if archived.path in advanced_names and archived not in (catalog.latest, catalog.best):
            paths.update(archived.files)
    return paths


def _has_local_changes(diff: WorkspaceDiff, overlay: Overlay, policy: PushPolicy, entries: Mapping[str, Entry]) -> bool:
    """Deleted files alone are no reason to upload, and neither are new mtimes."""
    for path, entry in entries.items():
        if path in overlay.carried_paths or path in policy.incidental_paths or path == RESOLVED_CONFIG_PATH:
            continue
        archived = diff.version.entries.get(path)
        if not archived:
            if entry.kind != "dir" or not is_metadata_path(path):
                return True
        elif (
            path in diff.changes
            or path in diff.version.damaged_paths
            or (entry.kind == "file" and (archived.mode ^ entry.mode) & SIGNIFICANT_MODE_BITS)
        ):
            return True
    return False
