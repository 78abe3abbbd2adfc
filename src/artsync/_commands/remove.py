"""The `rm` command: plans the removal of an archive and its parts, and executes it."""

from contextlib import nullcontext, suppress
from dataclasses import replace

from artsync._commands.archive_selection import (
    LOCK_TIMEOUT_SECONDS,
    RemovalResult,
    check_modifiable,
    resolve_single_archive,
)
from artsync._commands.only_copies import find_only_copies
from artsync._context import Context
from artsync._errors import ArtsyncError, ConflictError, InsufficientSpaceError, RefusedError
from artsync._repository import object_metadata, removal
from artsync._repository.archive import Archive, ArchiveRole
from artsync._repository.dated_copy import finish_dated_copy
from artsync._results import CleanDecision
from artsync._storage.base import ObjectInfo, stat_object
from artsync._sync import removed_runs
from artsync._units import format_count, format_names


def remove_archive(context: Context, argument: str, *, permanently: bool, dry_run: bool) -> RemovalResult:
    """Move the archive that `argument` names to the trash, or delete it `permanently`. `dry_run` only plans."""
    store = context.store
    if not permanently and not store.capabilities.has_trash and not dry_run:
        raise RefusedError(
            f"{store.display_name} has no trash, so what is removed there is gone. Add --permanent if you mean that."
        )
    name = resolve_single_archive(context, argument).name
    with nullcontext() if dry_run else context.lock_archive(name, LOCK_TIMEOUT_SECONDS):
        head = resolve_single_archive(context, name)  # A push may have held the lock.
        # The archive must open even if an interrupted `rm` has already committed its removal.
        metadata = object_metadata.apply_changes(head.metadata, object_metadata.encode_changes(committed_removal=None))
        archive = context.repository.open_if_zip(replace(head, metadata=metadata))
        check_modifiable(context, argument, head, archive)
        if reason := store.health.get_remove_error(head):
            raise RefusedError(f"{name} stays. {reason}")
        if archive and not dry_run and not object_metadata.is_removal_started(head):
            with suppress(InsufficientSpaceError):
                finish_dated_copy(archive)
            head = archive.object_info

        plan = removal.plan_head_removal(archive)
        result = _describe_removal(context, head, archive, plan, dry_run)
        if plan.parts and store.capabilities.has_trash and not permanently:
            result.notes.append("to undo it, restore the archive, its folder of parts and each part from the trash")
        if not dry_run:
            _execute_removal(context, head, archive, permanently)
        return result


def _execute_removal(context: Context, head: ObjectInfo, archive: Archive | None, permanently: bool) -> None:
    run_id = ""
    if archive and removal.is_run_archive(archive):
        run_id = archive.get_version().run_id
    removal.remove_head(context.store, context.clock, head, archive, permanently=permanently)
    try:
        current_head = stat_object(context.store, head.name, head.id)
    except ArtsyncError:
        current_head = None
    if current_head and current_head.name == head.name and not head.has_duplicates:
        raise ConflictError(f"{head.name} was removed, and another machine has pushed it again meanwhile.")
    if run_id:
        removed_runs.record_removal(context, run_id, to_trash=not permanently)


def _describe_removal(
    context: Context, head: ObjectInfo, archive: Archive | None, plan: removal.HeadRemovalPlan, dry_run: bool
) -> RemovalResult:
    size_bytes = head.size + sum(part.size for part in plan.parts)
    object_names = (head.name, *(part.name for part in plan.parts))
    reason = f"with {format_count(len(plan.parts), 'part')}" if plan.parts else "the whole archive"
    decision = CleanDecision(head.name, "remove", size_bytes, reason, object_names)
    result = RemovalResult(head.name, dry_run, [decision], size_bytes)
    result.only_copies = find_only_copies(context, archive, archive.entries) if archive else [head.name]

    parts_key = object_metadata.decode_metadata(head).parts_key
    parts_folder = f"the folder whose name ends in .parts-{parts_key}"
    if not plan.other_heads.is_complete:
        result.notes.append(
            f"its head has gone and left no list of who needs its parts, so they stay, in {parts_folder}"
        )
    elif plan.other_heads.heads:
        referencing_names = [other_head.name for other_head in plan.other_heads.heads]
        result.notes.append(f"these stay, with the parts that they need: {format_names(referencing_names)}")
    elif archive and archive.get_version().dated_copies and archive.role is not ArchiveRole.DATED_COPY:
        result.notes.append("any dated copies of it stay")
    elif not archive and parts_key is not None:
        result.notes.append(f"it cannot be read, so its parts stay, in {parts_folder}")
    return result
