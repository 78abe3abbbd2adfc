"""Removes an archive. Object metadata commits the removal, and the head is deleted last, so any machine can finish."""

import logging
import os
import posixpath
from contextlib import suppress
from typing import NamedTuple

from artsync._clock import Clock
from artsync._destination import get_parts_folder
from artsync._errors import ArtsyncError, ConflictError, CorruptArchiveError
from artsync._repository import object_metadata
from artsync._repository.archive import Archive, ArchiveRole
from artsync._repository.garbage_collection import delete_parts, find_orphaned_parts
from artsync._repository.manifest_codec import parse_parts_key
from artsync._repository.object_kinds import get_object_kind
from artsync._repository.part_finder import PartFinder, is_in_own_folder
from artsync._repository.part_index import Part
from artsync._repository.references import (
    REFERENCE_LIST_NAME,
    ReferencingHeads,
    find_referencing_heads,
    write_reference_list,
)
from artsync._retry import RetryPolicy, retry_on_conflict
from artsync._storage.base import ObjectInfo, Store, stat_object
from artsync._workspace.version import compute_short_id

# A head may be restored from the trash, and must then be usable.
_TRASHED_METADATA = object_metadata.encode_changes(is_removal_prepared=False, committed_removal=None, is_removed=True)
_TOMBSTONE_LENGTH = 8

log = logging.getLogger(__name__)


class HeadRemovalPlan(NamedTuple):
    """The parts that are deleted with a head, and the other heads that have its parts key."""

    parts: list[Part]
    other_heads: ReferencingHeads


def plan_head_removal(archive: Archive | None) -> HeadRemovalPlan:
    """Return the existing parts of `archive` that no other head needs. None stands for an unreadable head."""
    if not archive:
        return HeadRemovalPlan([], ReferencingHeads([], []))
    other_heads = find_referencing_heads(archive)
    if not other_heads.is_complete:
        return HeadRemovalPlan([], other_heads)

    index = archive.part_index
    candidates = [*index.current_parts, *index.retained_parts, *index.pending_deletion]
    # A push may still reuse an orphan, and only a change to that push's own head can prevent that.
    if archive.role is ArchiveRole.PRIMARY or not other_heads.heads:
        candidates += find_orphaned_parts(archive, any_age=True, own_folder_only=bool(other_heads.heads))
    required_names = other_heads.required_part_names
    candidates = [part for part in candidates if part.base_name not in required_names]

    finder = PartFinder(archive.store, archive.clock, archive.name, candidates)
    parts = []
    for part_info in finder.find_parts(range(len(candidates))).values():
        if part_info and _owns_part(archive, part_info.name):
            parts.append(Part(part_info.name, part_info.id, part_info.size))
    return HeadRemovalPlan(parts, other_heads)


def remove_head(
    store: Store, clock: Clock, head_info: ObjectInfo, archive: Archive | None, *, permanently: bool
) -> None:
    """Remove `head_info` from `store`, with the parts of `archive`, which is that head if it can be opened.

    Without `permanently`, they go to the trash. Raises ConflictError if anyone has pushed to it, cleaned against it or
    copied it since `head_info` was looked up.
    """
    if not object_metadata.is_removal_committed(head_info):
        try:
            prepared_info = store.update_metadata(head_info, object_metadata.encode_changes(is_removal_prepared=True))
        except ConflictError:
            raise
        except ArtsyncError:  # A full disk has no space for metadata, so there the head must be deleted first.
            plan = plan_head_removal(archive)
            store.remove(head_info, permanently=permanently, metadata=_TRASHED_METADATA)
            _remove_parts(archive, plan, permanently=permanently)
            _notify_primary_heads(store, plan.other_heads)
            return
        _abort_if_changed(store, head_info, prepared_info)
        if (
            archive and archive.role is not ArchiveRole.PRIMARY
        ):  # Otherwise, after a kill, no push would know to finish the removal.
            _notify_primary_heads(store, find_referencing_heads(archive), logging.DEBUG)

    changes = object_metadata.encode_committed_removal(head_info.name, permanently=permanently)
    head_info = store.update_metadata(head_info, changes)
    if archive:
        archive.object_info = head_info  # Its metadata may have gained references since the caller made its plan.
    plan = plan_head_removal(archive)
    _notify_primary_heads(store, plan.other_heads)
    _execute_removal(store, clock, head_info, archive, plan)


def finish_removal(store: Store, clock: Clock, head_info: ObjectInfo, archive: Archive | None = None) -> None:
    """Finish another machine's committed removal of `head_info`. Pass `archive` if that head is already open.

    This changes no other head, so it cannot make the caller's own commit fail.
    """
    if not archive:
        with suppress(CorruptArchiveError):
            archive = Archive(store, clock, head_info)
    _execute_removal(store, clock, head_info, archive, plan_head_removal(archive))


def is_run_archive(archive: Archive) -> bool:
    """Return whether `archive` is its run's own archive, rather than a dated or manual copy."""
    if archive.role is ArchiveRole.DATED_COPY:
        return False
    if archive.has_assigned_name:
        return True
    with suppress(CorruptArchiveError):
        version = archive.get_version()
        if original_info := archive.store.stat(version.name):
            original = Archive(archive.store, archive.clock, original_info)
            return original.get_version().run_id != version.run_id
    return True


def compute_tombstone(run_or_version_id: str) -> str:
    """Return the token that records the removal of `run_or_version_id` at a destination."""
    return compute_short_id(run_or_version_id)[:_TOMBSTONE_LENGTH]


def _owns_part(archive: Archive, part_name: str) -> bool:
    if is_in_own_folder(archive.name, part_name):
        return True
    return bool(archive.parts_key) and parse_parts_key(part_name) == archive.parts_key


def _abort_if_changed(store: Store, head_info: ObjectInfo, prepared_info: ObjectInfo) -> None:
    """Abort the removal if `prepared_info` differs from `head_info` by more than the key that prepared it."""
    abort_changes = object_metadata.encode_changes(is_removal_prepared=False)
    expected_metadata = object_metadata.apply_changes(head_info.metadata, abort_changes)
    actual_metadata = object_metadata.apply_changes(prepared_info.metadata, abort_changes)
    if actual_metadata != expected_metadata or prepared_info.name != head_info.name:
        store.update_metadata(prepared_info, abort_changes)
        raise ConflictError(
            f"{head_info.name} was changed by someone else meanwhile, so it stays. Look at the plan again."
        )


def _execute_removal(
    store: Store, clock: Clock, head_info: ObjectInfo, archive: Archive | None, plan: HeadRemovalPlan
) -> None:
    permanently = object_metadata.decode_metadata(head_info).is_removal_permanent
    _remove_parts(archive, plan, permanently=permanently)
    is_retry = False

    def remove_committed_head() -> None:
        nonlocal is_retry
        current_info = stat_object(store, head_info.name, head_info.id) if is_retry else head_info
        is_retry = True
        if current_info and current_info.etag == head_info.etag and object_metadata.is_removal_committed(current_info):
            store.remove(current_info, permanently=permanently, metadata=_TRASHED_METADATA)

    # A `clean` that the removal blocked may have changed the metadata.
    retry_on_conflict(remove_committed_head, RetryPolicy(clock))


def _remove_parts(archive: Archive | None, plan: HeadRemovalPlan, *, permanently: bool) -> None:
    if not archive or not archive.manifest:
        return
    other_heads = plan.other_heads
    if not other_heads.is_complete:
        log.warning("The parts of %s stay, as no list was found of who else needs them.", archive.name)
    result = delete_parts(
        archive.store, archive.clock, archive.name, plan.parts, in_any_folder=True, permanently=permanently
    )
    if result.remaining_parts:
        raise ArtsyncError(f"{archive.name} is partly removed. Run `artsync rm` again to finish. {result.reason}")
    with suppress(ArtsyncError):  # Without the list, the other heads' parts stay when those heads are removed.
        write_reference_list(archive, other_heads)
    if (
        other_heads.is_complete
        and not other_heads.heads
        and (archive.parts_key or not archive.part_index.external_references)
    ):
        _remove_parts_folders(archive, plan.parts, permanently=permanently)
    if permanently:  # A trashed archive is evidence of its own removal, and may be restored.
        _write_tombstone(archive)


def _remove_parts_folders(archive: Archive, deleted_parts: list[Part], *, permanently: bool) -> None:
    store = archive.store
    folders = {posixpath.dirname(part.name) for part in deleted_parts}
    if archive.parts_key:
        folders.add(get_parts_folder(archive.name, archive.parts_key))
    for folder in folders:
        if store.capabilities.is_eventually_consistent:
            list_name = f"{folder}/{REFERENCE_LIST_NAME}"
            if list_info := store.stat(list_name, kind=get_object_kind(list_name)):
                store.remove(list_info, permanently=permanently)
        store.folders.remove_empty_folder(folder, permanently=permanently)


def _notify_primary_heads(store: Store, other_heads: ReferencingHeads, log_level: int = logging.WARNING) -> None:
    """Tell each primary head among `other_heads` to recompute its external references."""
    for head in other_heads.heads:
        if head.role is not ArchiveRole.PRIMARY:
            continue
        try:
            # The value is new each time, so that no commit which began earlier can drop the key.
            changes = object_metadata.encode_changes(stale_references_token=os.urandom(4).hex())
            store.update_metadata(head.object_info, changes)
        except ArtsyncError as error:
            message = "%s may keep parts of the removed copy until you `artsync trim` it. %s"
            log.log(log_level, message, head.name, error)


def _write_tombstone(archive: Archive) -> None:
    """Record for other machines that `archive` was removed on purpose."""
    version = archive.get_version()
    removed_id = ""
    if is_run_archive(archive):
        removed_id = version.run_id
    elif archive.role is ArchiveRole.DATED_COPY:  # It has the run's id too, but is all that remains of one version.
        removed_id = version.id
    if not removed_id:
        return
    try:
        archive.store.tombstones.add_tombstone(compute_tombstone(removed_id))
    except ArtsyncError as error:
        log.warning("Other machines cannot tell that %s was removed, and may need --prune. %s", archive.name, error)
