"""Decides which files a pull writes, which it leaves, and which it moves to quarantine."""

from collections.abc import Set
from dataclasses import dataclass

from artsync._planning.deferral import (
    find_half_overwritten_checkpoints,
    find_save_markers,
    list_incomplete_checkpoints,
)
from artsync._planning.diff import WorkspaceDiff
from artsync._planning.divergence import Divergence
from artsync._tree import RESOLVED_CONFIG_PATH, iterate_parents
from artsync._workspace.file_comparer import ChangeType
from artsync._workspace.lineage import exclude_files
from artsync._workspace.transient_files import get_database_path


@dataclass(frozen=True)
class PullPlan:
    """The changes that a pull makes to a directory."""

    write_paths: Set[str]
    # Local files that differ from the archive and stay.
    conflicting_paths: Set[str] = frozenset()
    # Local files that are moved to quarantine before anything is written.
    quarantine_paths: Set[str] = frozenset()


def plan_pull(diff: WorkspaceDiff, selected_paths: Set[str], replaceable_paths: Set[str], force: bool) -> PullPlan:
    """Plan to restore `selected_paths` into the directory of `diff`.

    A local file that differs is overwritten only with `force`, or if it is one of the `replaceable_paths`, which
    artsync wrote itself.
    """
    differing_paths = {path for path in diff.changes if path in selected_paths}
    conflicting_paths = set() if force else differing_paths - replaceable_paths
    write_paths = differing_paths - conflicting_paths
    for path in selected_paths:
        if path not in diff.local_entries and conflicting_paths.isdisjoint(iterate_parents(path)):
            write_paths.add(path)
    return _match_journals_to_databases(diff, PullPlan(write_paths, conflicting_paths))


def is_directory_ahead(diff: WorkspaceDiff, divergence: Divergence) -> bool:
    """Return whether, given `divergence`, the run continues in the directory of `diff` and not in the archive."""
    return divergence not in (Divergence.NONE, Divergence.LOCAL_BEHIND) and bool(diff.new_local_checkpoints)


def plan_resume(
    diff: WorkspaceDiff,
    divergence: Divergence,
    selected_paths: Set[str],
    replaceable_paths: Set[str],
    unusable_paths: Set[str],
) -> PullPlan:
    """Plan to bring the directory of `diff` up to date with `selected_paths` from an archive of the same run.

    A file that only the directory changed stays. Where both sides changed, as when one machine was killed and another
    took over, `divergence` says which continues the lineage; if the archive does, the local work is quarantined.
    `replaceable_paths` are overwritten without that. `unusable_paths` are local files that the trainer must not find.
    """
    if is_directory_ahead(diff, divergence):
        return PullPlan(frozenset(), quarantine_paths=diff.abandoned_paths)

    off_lineage_paths = {file.path for file in diff.lineage.abandoned_files} | (
        unusable_paths & diff.local_entries.keys()
    )
    superseded_paths = {path for path in diff.changes if diff.get_indexed_state(path) is None}
    if divergence is Divergence.LOCAL_BEHIND or diff.missed_rollback_progress is not None:
        for checkpoint in (*diff.new_local_checkpoints, *list_incomplete_checkpoints(diff.local_catalog)):
            off_lineage_paths.update(checkpoint.files)
        superseded_paths |= {path for path in diff.changes if _is_pointer_or_link(diff, path)}
    else:
        superseded_paths -= {path for path, change in diff.changes.items() if change is ChangeType.APPENDED}
    for checkpoint in find_half_overwritten_checkpoints(diff):
        superseded_paths.update(path for path in checkpoint.files if path in diff.changes)

    overwritable_paths = (diff.outdated_paths | replaceable_paths | {RESOLVED_CONFIG_PATH}) & diff.changes.keys()
    quarantine_paths = (superseded_paths | off_lineage_paths) - overwritable_paths
    if off_lineage_paths:
        # Their directories go too: even an empty one stops a trainer that looks for the highest number.
        remaining_entries = exclude_files(diff.local_entries, off_lineage_paths)
        quarantine_paths |= diff.local_entries.keys() - remaining_entries.keys() - selected_paths

    rotated_paths = _find_locally_rotated_paths(diff, quarantine_paths)
    write_paths = {path for path in selected_paths if path not in diff.local_entries} - rotated_paths
    write_paths |= (overwritable_paths | quarantine_paths) & selected_paths
    quarantine_paths |= _find_leftovers_of_other_saves(diff, write_paths)
    write_paths -= _find_directories_left_empty(diff, rotated_paths, write_paths)
    return _match_journals_to_databases(diff, PullPlan(write_paths, quarantine_paths=quarantine_paths))


def _is_pointer_or_link(diff: WorkspaceDiff, path: str) -> bool:
    return path in diff.archived_catalog.pointers or diff.version.entries[path].kind == "link"


def _find_locally_rotated_paths(diff: WorkspaceDiff, quarantine_paths: Set[str]) -> set[str]:
    """Return the files of archived checkpoints that the directory had, and that its own later checkpoint supersedes."""
    latest = diff.local_catalog.latest
    if not latest or latest.validation_error or latest.step is None or not quarantine_paths.isdisjoint(latest.files):
        return set()
    paths: set[str] = set()
    for checkpoint in diff.archived_catalog.checkpoints:
        if checkpoint.series != latest.series or checkpoint.step is None or checkpoint.step >= latest.step:
            continue
        if checkpoint != diff.archived_catalog.best and all(diff.get_indexed_state(path) for path in checkpoint.files):
            paths.update(checkpoint.files)
    return paths


def _find_directories_left_empty(diff: WorkspaceDiff, skipped_paths: Set[str], write_paths: Set[str]) -> set[str]:
    directories = {parent for path in skipped_paths for parent in iterate_parents(path)}
    for path in write_paths:
        if diff.version.entries[path].kind != "dir":
            directories.difference_update(iterate_parents(path))
    return directories


def _find_leftovers_of_other_saves(diff: WorkspaceDiff, write_paths: Set[str]) -> set[str]:
    """Return what another save left under the name of a restored checkpoint: its marker, or additional shards."""
    restored_checkpoints = []
    for checkpoint in diff.archived_catalog.checkpoints:
        if checkpoint.complete and not write_paths.isdisjoint(checkpoint.files):
            restored_checkpoints.append(checkpoint)
    restored_names = {checkpoint.path for checkpoint in restored_checkpoints}
    paths = find_save_markers(restored_checkpoints, diff.local_entries)
    for local in diff.local_catalog.checkpoints:
        if local.path in restored_names and (not local.complete or not write_paths.isdisjoint(local.files)):
            paths.update(local.files)
    return paths - diff.version.entries.keys()


def _match_journals_to_databases(diff: WorkspaceDiff, plan: PullPlan) -> PullPlan:
    """SQLite applies whichever journal is beside a database, and a journal of another version loses rows."""
    archived = diff.version.entries
    unrestored_paths = diff.changes.keys() - plan.write_paths
    mismatched_journals = {path for path in plan.write_paths if get_database_path(path, archived) in unrestored_paths}
    stale_journals = set()
    for path in diff.local_entries:
        if get_database_path(path, archived) in plan.write_paths and not diff.is_synced(path):
            stale_journals.add(path)
    stale_journals -= plan.write_paths | plan.conflicting_paths
    return PullPlan(
        write_paths=(plan.write_paths - mismatched_journals) | (stale_journals & archived.keys()),
        conflicting_paths=plan.conflicting_paths,
        quarantine_paths=plan.quarantine_paths | stale_journals,
    )
