"""The `trim` command: deletes an archive's history and old checkpoints, to free space at the destination."""

import logging
from collections.abc import Sequence, Set
from contextlib import nullcontext
from dataclasses import replace

from artsync._checkpoints import CheckpointCatalog
from artsync._commands.archive_selection import (
    LOCK_TIMEOUT_SECONDS,
    RemovalResult,
    check_modifiable,
    resolve_single_archive,
)
from artsync._commands.only_copies import find_only_copies
from artsync._commands.rewrite import rewrite_archive
from artsync._context import Context
from artsync._errors import CorruptArchiveError, RefusedError, UsageError, format_list
from artsync._planning.diff import WorkspaceDiff
from artsync._planning.push_plan import PushPlan, PushPolicy, overlay_changes, plan_push
from artsync._planning.retention import MergedRun
from artsync._planning.versions import create_next_version
from artsync._repository.archive import Archive, ArchiveRole
from artsync._repository.garbage_collection import find_orphaned_parts
from artsync._repository.maintenance import run_maintenance
from artsync._repository.part_finder import PartFinder
from artsync._repository.part_index import RetentionPolicy, get_base_names
from artsync._repository.references import find_referencing_heads
from artsync._storage.base import ObjectInfo
from artsync._units import format_count, format_names, format_size
from artsync._workspace.cleanup_plan import plan_keep_last
from artsync._workspace.version import Author, Version
from artsync._zip.extract import check_restorable

log = logging.getLogger(__name__)


def trim_archive(context: Context, argument: str, keep_last: int | None, *, dry_run: bool) -> RemovalResult:
    """Delete the history of the archive that `argument` names, and all but `keep_last` checkpoints of each series.

    With no `keep_last`, every checkpoint stays. `dry_run` only plans.
    """
    if keep_last is not None and keep_last < 1:
        raise UsageError("--keep-last must be 1 or more. To remove the whole archive, use `artsync rm`.")
    name = resolve_single_archive(context, argument).name
    with nullcontext() if dry_run else context.lock_archive(name, LOCK_TIMEOUT_SECONDS):
        head = resolve_single_archive(context, name)  # A push may have held the lock.
        archive = context.repository.open_archive(head)
        check_modifiable(context, argument, head, archive)
        check_restorable(name, archive.entries)
        if archive.role is ArchiveRole.DATED_COPY:
            raise RefusedError(f"{name} is a dated copy, which is never changed. `artsync rm` removes it whole.")

        version = _load_version(archive)
        catalog = context.find_checkpoints(archive.get_tree())
        plan = _plan_trim(version, catalog, keep_last)
        for warning in catalog.warnings:
            log.warning("%s: %s", name, warning)
        _check_remaining_checkpoints(archive, catalog, plan, bypass_cache=not dry_run)
        decisions = plan_keep_last(archive.get_tree(), catalog, keep_last) if keep_last else []
        result = RemovalResult(name, dry_run, decisions)
        result.only_copies = find_only_copies(context, archive, plan.dropped)
        retained_revisions = [
            revision for revision in context.store.revisions.list_revisions(head) if revision.is_retained
        ]
        needs_commit = _estimate_freed_space(result, archive, plan, retained_revisions)
        if dry_run:
            return result

        # These two steps come first because they need no free space, which the commit may.
        for revision in retained_revisions:
            context.store.remove(revision, permanently=True)
        run_maintenance(archive, RetentionPolicy())
        if plan.dropped or needs_commit:
            next_version = create_next_version(replace(version, name=archive.name), plan.entries, plan.only_copy_paths)
            file_sources = dict.fromkeys(plan.carried_paths, archive)
            committed = rewrite_archive(context, archive, next_version, file_sources, catalog, full_compaction=True)
            if not archive.parts_key:
                revision_bytes = sum(revision.size for revision in retained_revisions)
                result.bytes_freed = max(archive.size - committed.size, 0) + revision_bytes
        return result


def _load_version(archive: Archive) -> Version:
    """Return the current version of `archive`, with its only copies and its known damage."""
    version = archive.get_version()
    only_copy_paths = version.only_copy_paths
    if version.author is not Author.ARTSYNC:
        only_copy_paths = set(version.file_paths)  # Without file flags, any file may be an only copy.
    return replace(version, only_copy_paths=only_copy_paths, damaged_paths=archive.find_damaged_paths())


def _plan_trim(version: Version, catalog: CheckpointCatalog, keep_last: int | None) -> PushPlan:
    """Plan a push from an empty directory with `archive_keep` set to `keep_last`, which has the same effect."""
    diff = WorkspaceDiff(version, {}, archived_catalog=catalog)
    policy = PushPolicy(archive_keep=keep_last or "all")
    return plan_push(diff, overlay_changes(diff, policy), MergedRun(catalog, catalog), policy)


def _check_remaining_checkpoints(
    archive: Archive, catalog: CheckpointCatalog, plan: PushPlan, *, bypass_cache: bool
) -> None:
    """Raise an error if `plan` keeps a damaged checkpoint. The older ones may then be all that the run has."""
    if not plan.dropped:
        return
    remaining_paths: set[str] = set()
    for checkpoint in catalog.checkpoints:
        remaining_paths.update(path for path in (*checkpoint.files, *checkpoint.dependencies) if path in plan.entries)
    lost_paths = archive.find_damaged_paths(remaining_paths, fresh=bypass_cache) | (
        plan.lost_paths - archive.locations.keys()
    )
    if lost_paths:
        raise CorruptArchiveError(
            f"{archive.name} is not trimmed, as files that would stay are damaged or gone. Push the run again, with "
            f"--prune if it lacks them too:{format_list(sorted(lost_paths))}"
        )


def _estimate_freed_space(
    result: RemovalResult, archive: Archive, plan: PushPlan, revisions: Sequence[ObjectInfo]
) -> bool:
    """Add to `result` the space that `plan` and the deletion of history and `revisions` would free.

    Returns whether freeing it takes a commit, even if no file is dropped.
    """
    references = find_referencing_heads(archive)
    referenced_names = references.required_part_names
    part_index = archive.part_index

    dropped_paths = [path for path in plan.dropped if archive.entries[path].kind == "file"]
    shared_paths = {path for path in dropped_paths if referenced_names & get_base_names(archive.get_file_parts(path))}
    remaining_paths = {path for path in archive.locations if path in plan.entries} | shared_paths
    result.bytes_freed += archive.estimate_stored_bytes(
        {*remaining_paths, *dropped_paths}
    ) - archive.estimate_stored_bytes(remaining_paths)
    result.bytes_freed += sum(
        archive.head.get_compressed_size(path) for path in dropped_paths if path not in archive.locations
    )
    if shared_paths:
        head_names = format_names([head.name for head in references.heads])
        result.notes.append(f"{format_count(len(shared_paths), 'file')} will still use space, for {head_names}")

    noncurrent_parts = part_index.live_parts[len(part_index.current_parts) :]
    history_parts = [part for part in noncurrent_parts if part.base_name not in referenced_names]
    version_count = len(part_index.history) + len(revisions)
    if version_count:
        size_bytes = sum(part.size for part in history_parts) + sum(revision.size for revision in revisions)
        result.bytes_freed += size_bytes
        result.notes.append(
            f"its history of {format_count(version_count, 'earlier version')} ({format_size(size_bytes)}) will go"
        )

    unused_sizes = _list_unused_part_sizes(archive, referenced_names)
    if not references.is_complete:
        unused_sizes = []  # An unknown head may reference them.
    if unused_sizes:
        size_bytes = sum(unused_sizes)
        result.bytes_freed += size_bytes
        result.notes.append(
            f"no archive needs {format_count(len(unused_sizes), 'part')} ({format_size(size_bytes)}), which will go"
        )

    if not archive.parts_key:
        if dropped_paths:
            result.notes.append("what stays of a whole zip is downloaded and sent again")
        return False
    return bool(unused_sizes) or any(part.is_referenced for part in history_parts)


def _list_unused_part_sizes(archive: Archive, referenced_names: Set[str]) -> list[int]:
    """List the size of each existing part that no version of `archive` uses, and that is not in `referenced_names`."""
    part_index = archive.part_index
    indexed_parts = [
        part for part in (*part_index.retained_parts, *part_index.pending_deletion) if part not in part_index.live_parts
    ]
    finder = PartFinder(archive.store, archive.clock, archive.name, indexed_parts)
    objects_by_index = finder.find_parts(range(len(indexed_parts)))
    existing_parts = [indexed_parts[index] for index, info in objects_by_index.items() if info]
    return [
        part.size for part in (*existing_parts, *find_orphaned_parts(archive)) if part.base_name not in referenced_names
    ]
