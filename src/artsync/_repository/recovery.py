"""Finishes the operations that a killed process left incomplete: moves, dated copies, removals and uploads."""

import os
import posixpath
from collections.abc import Iterable, Mapping, Set
from contextlib import suppress
from dataclasses import replace

from artsync._clock import Clock
from artsync._destination import get_parts_folder
from artsync._errors import ArtsyncError, ConflictError, RefusedError
from artsync._repository import object_metadata, removal
from artsync._repository.archive import Archive, ArchiveRole
from artsync._repository.dated_copy import finish_dated_copy
from artsync._repository.garbage_collection import collect_garbage, delete_parts, find_orphaned_parts
from artsync._repository.manifest_codec import parse_parts_key
from artsync._repository.object_kinds import get_object_kind
from artsync._repository.part_finder import PartFinder, stat_part
from artsync._repository.part_index import Part, PartIndex, get_base_names
from artsync._repository.references import (
    ReferencingHeads,
    find_reachable_heads,
    find_referencing_heads,
    register_with_primary_head,
)
from artsync._repository.version_update import CommitOptions, VersionUpdate
from artsync._storage.base import ObjectRef, Store
from artsync._workspace.run_state import PendingUpload

_PARTS_KEY_BYTES = 4
_SALT_BYTES = 16


def recover_pending_operations(archive: Archive, *, is_being_replaced: bool) -> ReferencingHeads | None:
    """Finish the move, the dated copy and the removals of copies that the metadata of `archive` announces.

    A dated copy needs free space, and its parts are safe while the head announces it, so it is finished only if that
    head `is_being_replaced`. After a removal, returns the other heads that have the same parts key.
    """
    finish_move(archive)
    if is_being_replaced:
        finish_dated_copy(archive)
    if archive.metadata.stale_references_token is None:
        return None
    return _finish_removals(archive)


def prepare_base_index(archive: Archive, update: VersionUpdate, options: CommitOptions) -> tuple[PartIndex, list[Part]]:
    """Recover `archive`, which `update` is about to replace with `options`, and delete the parts that it has given up.

    Returns the part index to build on, and the orphans that the commit may mark for deletion.
    """
    register_with_primary_head(archive)
    other_heads = recover_pending_operations(archive, is_being_replaced=True)

    index = archive.part_index
    # A change to a whole zip abandons the parts key, so no push can resume an upload under it.
    candidates = find_orphaned_parts(
        archive, any_age=update.layout != "parts", own_folder_only=not options.full_compaction
    )
    # Format 2 does not list the parts that its dated copies need.
    has_unlisted_references = not index.time and (archive.get_version().dated_copies or index.external_references)
    # The heads must be read after the candidates were listed, or one of them could have come to need a candidate.
    if candidates or options.full_compaction or (has_unlisted_references and archive.role is ArchiveRole.PRIMARY):
        other_heads = _finish_removals(archive)
    orphaned_parts = []
    if other_heads:
        required_names = other_heads.required_part_names
        if other_heads.is_complete:
            orphaned_parts = [part for part in candidates if part.base_name not in required_names]
        if archive.role is ArchiveRole.PRIMARY or options.full_compaction:
            index = other_heads.update_references(index)
        unrequired_parts = tuple(part for part in index.pending_deletion if part.base_name not in required_names)
        index = replace(index, pending_deletion=unrequired_parts)
    return _finish_deletions(archive, index, is_collected=options.is_collected), orphaned_parts


def finish_move(archive: Archive) -> None:
    """Rename the parts folder of `archive` to follow its head. Until then, the head finds it under either name."""
    source_folder_hash = archive.metadata.moved_folder_hash
    if not source_folder_hash or not archive.has_assigned_name:
        return
    index = archive.manifest_part_index
    parts = (*index.current_parts, *index.retained_parts, *index.pending_deletion)
    if archive.store.capabilities.is_eventually_consistent:
        part_infos = [archive.find_any_part(parts)]
    else:  # A bucket moves the parts individually, so a kill may have left some behind.
        finder = PartFinder(archive.store, archive.clock, archive.name, parts)
        part_infos = list(finder.find_parts(range(len(parts))).values())
    folders = {(posixpath.dirname(info.name), parse_parts_key(info.name)) for info in part_infos if info}
    for folder, parts_key in folders:
        expected_folder = get_parts_folder(archive.name, parts_key)
        if folder != expected_folder and object_metadata.hash_name(folder) == source_folder_hash:
            with suppress(ConflictError):
                # The name includes the parts key, so an existing folder is from an interrupted rename.
                archive.store.folders.rename_folder(folder, expected_folder, get_kind=get_object_kind, may_resume=True)
            archive.reset_part_finder()


def create_pending_upload(archive_name: str) -> PendingUpload:
    """Return an empty pending upload for `archive_name`, with a random parts key and salt."""
    return PendingUpload("", archive_name, _generate_parts_key(), _generate_salt(), is_new_key=True)


def recover_pending_upload(
    store: Store, clock: Clock, upload: PendingUpload, archive: Archive | None, parts_key: str
) -> PendingUpload:
    """Return `upload` with only the parts that its directory may still use or delete.

    `archive` is what the name holds now, and `parts_key` is its key, if it has one. The killed push may have committed
    its head, which may have been renamed or removed since.
    """
    listed_names: set[str] = set()
    is_key_reusable = upload.is_new_key
    is_index_authoritative = False
    if archive:
        index = archive.part_index
        listed_names = index.listed_names
        if any(parse_parts_key(part.name) == upload.parts_key for part in index.pending_deletion):
            is_key_reusable = False
        has_same_key = archive.parts_key == upload.parts_key
        is_index_authoritative = (
            has_same_key and archive.role is ArchiveRole.PRIMARY and bool(archive.manifest_part_index.time)
        )
    part_ids = _exclude_parts(upload.part_ids, listed_names)

    # The ids are recorded just before a head lists the parts. Without any, no head can have been committed.
    if any(part_ids.values()) and not is_index_authoritative:
        heads = _find_heads_with_key(store, clock, upload.parts_key, archive)
        used_names: set[str] = set()
        for head in heads or ():
            used_names |= get_base_names(head.part_index.live_parts)
        part_ids = {} if heads is None else _exclude_parts(part_ids, used_names)
        committed_refs = [ObjectRef(name, part_id) for name, part_id in part_ids.items() if part_id]
        if heads != [] or not all(stat_part(store, upload.name, ref) for ref in committed_refs):
            is_key_reusable = False
        if used_names - listed_names:
            upload = replace(upload, salt=_generate_salt())

    if parts_key:
        return replace(upload, part_ids=part_ids, parts_key=parts_key, is_new_key=False)
    new_key = upload.parts_key if is_key_reusable else _generate_parts_key()
    return replace(upload, part_ids=part_ids, parts_key=new_key, is_new_key=True)


def delete_unused_uploads(
    store: Store, clock: Clock, upload: PendingUpload, index: PartIndex, started_names: Iterable[str]
) -> None:
    """Delete the parts of `upload` that `index` does not list, and abort any unfinished upload of `started_names`.

    No head has ever listed those parts, so no other writer can rely on them.
    """
    listed_names = index.listed_names
    unused_parts = [Part(name, part_id, 0) for name, part_id in _exclude_parts(upload.part_ids, listed_names).items()]
    delete_parts(store, clock, upload.name, unused_parts, in_any_folder=True)
    for name in started_names:
        with suppress(ArtsyncError):
            store.abort_upload(name, kind=get_object_kind(name))
    if not store.capabilities.is_eventually_consistent:  # Otherwise a folder that looks empty may not be.
        for folder in _get_folders(unused_parts) - _get_folders(index.live_parts):
            with suppress(ArtsyncError):
                store.folders.remove_empty_folder(folder)


def _finish_removals(archive: Archive) -> ReferencingHeads:
    """Return the other heads with the parts key of `archive`, after trying to finish their committed removals."""
    other_heads = find_referencing_heads(archive)
    for head in other_heads.removed_heads:
        with suppress(ArtsyncError):
            removal.finish_removal(head.store, head.clock, head.object_info, head)
    return other_heads


def _finish_deletions(archive: Archive, index: PartIndex, *, is_collected: bool) -> PartIndex:
    """Delete the parts pending deletion in `index` that `archive` has committed, and return `index` without them.

    `is_collected` says that those which the manifest lists are already deleted.
    """
    committed_names = get_base_names(archive.part_index.pending_deletion)
    undeleted_names = committed_names
    if is_collected:
        undeleted_names = committed_names - get_base_names(archive.manifest_part_index.pending_deletion)
    deletable_parts = tuple(part for part in index.pending_deletion if part.base_name in undeleted_names)
    deletable_index = replace(archive.part_index, pending_deletion=deletable_parts)
    result = collect_garbage(archive.store, archive.clock, archive.name, deletable_index)
    uncommitted_parts = [part for part in index.pending_deletion if part.base_name not in committed_names]
    return replace(index, pending_deletion=(*result.remaining_parts, *uncommitted_parts))


def _find_heads_with_key(store: Store, clock: Clock, parts_key: str, archive: Archive | None) -> list[Archive] | None:
    """Return every head that has `parts_key`, or None if one of them cannot be read."""
    try:
        dated_copies = [ObjectRef(*dated_copy) for dated_copy in archive.get_version().dated_copies] if archive else []
        heads = find_reachable_heads(store, clock, parts_key, dated_copies, excluded_name="")
        return [head for head in heads if head.parts_key == parts_key]
    except RefusedError:
        return None


def _exclude_parts(part_ids: Mapping[str, str], base_names: Set[str]) -> dict[str, str]:
    return {name: part_id for name, part_id in part_ids.items() if posixpath.basename(name) not in base_names}


def _get_folders(parts: Iterable[Part]) -> set[str]:
    return {part.name.rpartition("/")[0] for part in parts}


def _generate_parts_key() -> str:
    return os.urandom(_PARTS_KEY_BYTES).hex()


def _generate_salt() -> str:
    return os.urandom(_SALT_BYTES).hex()
