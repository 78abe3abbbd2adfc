"""Finds the other heads that need an archive's parts: its dated copies, their primary head, and manual copies.

Part indexes name those heads by id. A listing, which may be out of date, can only add to them.
"""

import json
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from artsync._clock import Clock
from artsync._destination import is_parts_folder
from artsync._disk import BlockStream
from artsync._errors import ConflictError, CorruptArchiveError, RefusedError, WrongKeyError
from artsync._limits import parse_json
from artsync._repository import object_metadata
from artsync._repository.archive import Archive, ArchiveRole
from artsync._repository.object_kinds import find_moved_head, get_object_kind
from artsync._repository.part_index import Part, PartIndex, get_base_names, replace_references
from artsync._storage.base import ObjectInfo, ObjectRef, Store, UploadRequest

REFERENCE_LIST_NAME = "pins.json"  # Written to the parts folder when the primary head is removed.
_REFERENCE_LIST_FORMAT = 1


class ReferencingHeads(NamedTuple):
    """The other heads that have an archive's parts key."""

    heads: list[Archive]
    removed_heads: list[Archive]  # Their removal is committed, so they need no parts.
    is_complete: bool = True  # If false, the list of them was not found, and nothing may be deleted.

    @property
    def required_part_names(self) -> set[str]:
        """The base names of the parts that `heads` need."""
        return {name for head in self.heads for name in get_base_names(head.part_index.live_parts)}

    def update_references(self, index: PartIndex) -> PartIndex:
        """Return `index` with external references from exactly these heads, or unchanged if some may be missing."""
        if not self.is_complete:
            return index
        dated_copy_parts: list[Part] = []
        for head in self.heads:
            if head.role is ArchiveRole.DATED_COPY:
                dated_copy_parts += head.parts
        references = [ObjectRef(head.name, head.object_info.id) for head in self.heads]
        return replace_references(index, references, self.required_part_names, dated_copy_parts)


def find_referencing_heads(archive: Archive) -> ReferencingHeads:
    """Return the other heads that have the parts key of `archive`. Raises RefusedError if one cannot be read."""
    store = archive.store
    if not archive.parts_key:
        return ReferencingHeads([], [])
    # Where a listing lags, a dated copy learns of the others only from its primary head, or the list that it left.
    primary_id = archive.metadata.primary_head_id if store.capabilities.is_eventually_consistent else None
    listed_references = _read_reference_list(archive) if primary_id else None
    references = [*_get_references(archive), *(listed_references or ())]
    reachable_heads = list(find_reachable_heads(store, archive.clock, archive.parts_key, references, archive.name))
    has_primary_head = any(head.object_info.id == primary_id and head.manifest_version for head in reachable_heads)
    is_complete = not primary_id or listed_references is not None or has_primary_head

    live_heads = []
    removed_heads = []
    for head in reachable_heads:
        if head.parts_key != archive.parts_key:
            continue
        if object_metadata.is_removal_committed(head.object_info):
            removed_heads.append(head)
        else:
            live_heads.append(head)
    return ReferencingHeads(live_heads, removed_heads, is_complete)


def find_reachable_heads(
    store: Store, clock: Clock, parts_key: str, references: Iterable[ObjectRef], excluded_name: str
) -> Iterator[Archive]:
    """Yield the heads in `store` that may have `parts_key` or are in `references`, and those that they name in turn.

    A head with another key, such as the next run under the same name, may name more. `excluded_name` is skipped.
    """
    listing = store.list_objects(skip_folder=is_parts_folder)
    pending_refs = deque(references)
    for object_info in listing:
        if object_info.is_readable and _may_have_key(object_info, parts_key):
            pending_refs.append(ObjectRef(object_info.name, object_info.id))
    seen_names = {excluded_name}
    seen_refs = set()
    while pending_refs:
        ref = pending_refs.popleft()
        if ref in seen_refs or (not ref.id and ref.name in seen_names):
            continue
        seen_refs.add(ref)
        for head_info in _resolve_reference(store, ref):
            if head_info.name in seen_names:
                continue
            seen_names.add(head_info.name)
            if head := _open_head(store, clock, head_info, parts_key):
                pending_refs += _get_references(head)
                yield head


def register_with_primary_head(archive: Archive) -> None:
    """If `archive` is a copy, register it with its primary head, which then stops deleting their shared parts.

    Call this before anything comes to rely on a manual copy.
    """
    if archive.has_assigned_name:
        return
    head_id = archive.object_info.id
    registration = object_metadata.encode_manual_copy(head_id)
    for head in find_referencing_heads(archive).heads:
        if head.role is ArchiveRole.PRIMARY and not registration.items() <= head.metadata.manual_copy_ids.items():
            archive.store.update_metadata(head.object_info, registration)


def write_reference_list(archive: Archive, other_heads: ReferencingHeads) -> None:
    """Store the list of `other_heads` before their primary head `archive` is removed, if listings may lag."""
    if not archive.store.capabilities.is_eventually_consistent or archive.metadata.primary_head_id is not None:
        return
    references = [(head.name, head.object_info.id) for head in other_heads.heads]
    content = json.dumps({"format": _REFERENCE_LIST_FORMAT, "pins": references}).encode()

    def generate_blocks() -> BlockStream:
        yield content

    for name in _get_reference_list_names(other_heads.heads):
        with suppress(ConflictError):  # Another machine is finishing the same removal.
            archive.store.write(UploadRequest(name, generate_blocks, kind=get_object_kind(name)))


def _get_reference_list_names(heads: Iterable[Archive]) -> list[str]:
    """Return the name of the reference list in each folder that holds a part of `heads`."""
    names = set()
    for head in heads:
        for part_info in head.part_finder.find_parts(range(len(head.parts))).values():
            if part_info:
                folder = part_info.name.rpartition("/")[0]
                names.add(f"{folder}/{REFERENCE_LIST_NAME}")
    return sorted(names)


def _read_reference_list(archive: Archive) -> list[ObjectRef] | None:
    store = archive.store
    for name in _get_reference_list_names([archive]):
        if not (list_info := store.stat(name, kind=get_object_kind(name))):
            continue
        with suppress(ValueError, LookupError, TypeError):
            document = parse_json(b"".join(store.read(list_info, 0, store.get_content_size(list_info))))
            if document["format"] != _REFERENCE_LIST_FORMAT:
                return None
            return [ObjectRef(str(head_name), str(head_id)) for head_name, head_id in document["pins"]]
    return None


def _get_references(head: Archive) -> list[ObjectRef]:
    return [
        *head.part_index.external_references,
        *(ObjectRef(*dated_copy) for dated_copy in head.get_version().dated_copies),
    ]


def _resolve_reference(store: Store, ref: ObjectRef) -> list[ObjectInfo]:
    """Return the objects that now have the name and the id of `ref`. Any listing can miss a concurrent rename."""
    named_info = None
    if ref.name:
        # With no encryption key, these parts are plain, and no encrypted head has plain parts.
        with suppress(WrongKeyError):
            named_info = store.stat(*ref)
    moved_info = None
    has_moved = ref.id and (not named_info or (store.capabilities.is_eventually_consistent and named_info.id != ref.id))
    if has_moved and (ref.name or store.capabilities.is_eventually_consistent):
        moved_info = find_moved_head(store, ref.name, ref.id)
    return [object_info for object_info in (named_info, moved_info) if object_info and not object_info.is_trashed]


def _open_head(store: Store, clock: Clock, head_info: ObjectInfo, parts_key: str) -> Archive | None:
    """Open `head_info`. With no readable manifest, return None, or raise RefusedError if it has `parts_key`."""
    # A destination may hold archives that other users' keys encrypt.
    with suppress(CorruptArchiveError, WrongKeyError):
        head = Archive(store, clock, head_info)
        if head.manifest:
            return head
    has_same_key = object_metadata.decode_metadata(head_info).parts_key == parts_key
    if has_same_key and not object_metadata.is_removal_committed(head_info):
        raise RefusedError(f"{head_info.name} shares these parts, and cannot be read. Repair or remove it first.")
    return None


def _may_have_key(object_info: ObjectInfo, parts_key: str) -> bool:
    stored_key = object_metadata.decode_metadata(object_info).parts_key
    if stored_key is not None:
        return stored_key == parts_key
    # A head that a user renamed or copied may have no metadata. Only a zip that artsync verified is certainly whole.
    return object_info.name.lower().endswith(".zip") and object_info.verified_checksum != object_info.etag
