"""Deletes the parts that a committed head marks for deletion, and finds orphans. Any machine may do so at any time."""

import logging
import posixpath
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from artsync._clock import Clock
from artsync._concurrency import map_in_parallel
from artsync._destination import get_parts_folder
from artsync._errors import ArtsyncError, ConflictError
from artsync._repository import object_metadata
from artsync._repository.archive import Archive
from artsync._repository.manifest_codec import parse_parts_key
from artsync._repository.object_kinds import get_object_kind
from artsync._repository.part_finder import is_in_own_folder, list_parts_with_key, remove_part, stat_part
from artsync._repository.part_index import Part, PartIndex, get_base_names
from artsync._storage.base import ObjectRef, Store
from artsync._units import format_count, format_size

# An unlisted part that is younger may belong to a push that is running or paused.
_MIN_ORPHAN_AGE_SECONDS = 7 * 86400
_OTHER_FOLDER_REASON = "They lie in a folder of another name, where only `artsync trim` deletes."

log = logging.getLogger(__name__)


class DeletionResult(NamedTuple):
    """The parts that could not be deleted, and the reason."""

    remaining_parts: tuple[Part, ...] = ()
    reason: str = ""

    def log_warning(self, archive_name: str) -> None:
        """Log a warning if any part of `archive_name` remains."""
        if self.remaining_parts:
            size_bytes = sum(part.size for part in self.remaining_parts)
            description = f"{format_count(len(self.remaining_parts), 'part')} ({format_size(size_bytes)})"
            log.warning("%s no longer needs %s, waiting to be deleted. %s", archive_name, description, self.reason)


def delete_parts(
    store: Store,
    clock: Clock,
    head_name: str,
    parts: Sequence[Part],
    *,
    in_any_folder: bool = False,
    permanently: bool = True,
) -> DeletionResult:
    """Delete `parts` of the head `head_name` from `store`. A failure is returned, never raised.

    `in_any_folder` also deletes outside the head's own parts folder. It is for a caller that knows every other head
    that might need the parts. Without `permanently`, they go to the trash.
    """
    deleted_names = set()

    def delete_part(part: Part) -> None:
        if part_info := stat_part(store, head_name, ObjectRef(part.name, part.id)):
            if not in_any_folder and not is_in_own_folder(head_name, part_info.name):
                return
            remove_part(store, part_info, permanently=permanently)
        else:  # The process that deleted it may have been killed partway.
            store.abort_upload(part.name, kind=get_object_kind(part.name))
        deleted_names.add(part.name)

    reason = _OTHER_FOLDER_REASON
    try:
        map_in_parallel(delete_part, parts, clock, store.max_transfers)
    except ArtsyncError as error:
        reason = str(error)
    return DeletionResult(tuple(part for part in parts if part.name not in deleted_names), reason)


def collect_garbage(
    store: Store, clock: Clock, head_name: str, index: PartIndex, *, in_any_folder: bool = False
) -> DeletionResult:
    """Delete the parts that `index`, of the head `head_name`, has pending deletion. See `delete_parts`.

    They bypass the trash, which counts against the quota. A parts key that the head no longer has is never used again,
    so its folder is removed too.
    """
    result = delete_parts(store, clock, head_name, index.pending_deletion, in_any_folder=in_any_folder)
    # A folder is removed with its contents, and a listing may not yet show a dated copy's parts in it.
    may_hide_parts = index.external_references and store.capabilities.is_eventually_consistent
    if not result.remaining_parts and not may_hide_parts:
        unused_keys = {parse_parts_key(part.name) for part in index.pending_deletion} - {index.parts_key}
        for parts_key in unused_keys:
            with suppress(ArtsyncError):
                store.folders.remove_empty_folder(get_parts_folder(head_name, parts_key))
    return result


def expire_history(archive: Archive, generation: int) -> int:
    """Delete the history of `archive` up to and including `generation`, and return the bytes freed.

    The change is committed in the object metadata, so it needs no free space.
    """
    previous_index = archive.part_index
    generation = max(generation, archive.metadata.expired_generation or 0)
    archive.update_metadata(object_metadata.encode_changes(expired_generation=generation, oldest_version_time=0))
    index = archive.part_index
    result = collect_garbage(archive.store, archive.clock, archive.name, index)
    oldest_time = object_metadata.get_oldest_version_time(index)
    if result.remaining_parts:  # A later pass must try again.
        oldest_time = int(archive.clock.now())
    with suppress(ConflictError):
        archive.update_metadata(
            object_metadata.encode_changes(parts_size_bytes=index.size, oldest_version_time=oldest_time)
        )
    freed_names = get_base_names(index.pending_deletion) - get_base_names(
        (*previous_index.pending_deletion, *result.remaining_parts)
    )
    return sum(part.size for part in index.pending_deletion if part.base_name in freed_names)


def find_orphaned_parts(archive: Archive, *, any_age: bool = False, own_folder_only: bool = False) -> list[Part]:
    """Return the parts that have the parts key of `archive` and are not in its part index.

    They are only candidates for deletion, since another head may need them. `any_age` includes recent uploads.
    `own_folder_only` ignores folders that have the key under another name.
    """
    parts_key = archive.parts_key
    if not parts_key:
        return []
    listed_names = archive.part_index.listed_names
    if own_folder_only:
        object_infos = archive.store.list_objects(get_parts_folder(archive.name, parts_key), get_kind=get_object_kind)
    else:
        object_infos = list_parts_with_key(archive.store, parts_key)
    orphaned_parts = []
    for object_info in object_infos:
        if parse_parts_key(object_info.name) != parts_key or posixpath.basename(object_info.name) in listed_names:
            continue
        if any_age or archive.clock.now() - object_info.modified_time > _MIN_ORPHAN_AGE_SECONDS:
            orphaned_parts.append(Part(object_info.name, object_info.id, object_info.size))
    return orphaned_parts
