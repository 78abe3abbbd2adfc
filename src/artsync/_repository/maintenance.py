"""Maintains an archive that needs no new version: finishes pending operations, expires history and deletes parts."""

from dataclasses import replace

from artsync._repository import object_metadata
from artsync._repository.archive import Archive, ArchiveRole
from artsync._repository.garbage_collection import DeletionResult, collect_garbage, expire_history
from artsync._repository.part_index import RetentionPolicy, find_expired_generation
from artsync._repository.recovery import delete_unused_uploads, recover_pending_operations, recover_pending_upload
from artsync._storage.base import ObjectInfo
from artsync._workspace.run_state import PendingUpload


def run_maintenance(
    archive: Archive, policy: RetentionPolicy, pending_upload: PendingUpload | None = None
) -> DeletionResult:
    """Finish the pending operations on `archive`, which needs no new version, and expire its history by `policy`.

    The parts of `pending_upload` are deleted.
    """
    if archive.role is ArchiveRole.DATED_COPY:
        return DeletionResult()
    other_heads = recover_pending_operations(archive, is_being_replaced=False)
    if pending_upload:
        abort_pending_upload(archive, pending_upload)
    expired_generation = find_expired_generation(archive.part_index, policy, archive.clock.now())
    if expired_generation or has_expired_history(archive.object_info, policy, archive.clock.now()):
        expire_history(archive, expired_generation)
    index = archive.part_index
    if (
        other_heads and archive.role is ArchiveRole.PRIMARY
    ):  # A removed copy has left the parts that this head needed at the time.
        index = replace(index, pending_deletion=other_heads.update_references(index).pending_deletion)
    result = collect_garbage(archive.store, archive.clock, archive.name, index)
    result.log_warning(archive.name)
    return result


def abort_pending_upload(archive: Archive, pending_upload: PendingUpload) -> None:
    """Delete the parts of `pending_upload`, which were for a version of `archive` that will not be committed."""
    unused_upload = recover_pending_upload(archive.store, archive.clock, pending_upload, archive, archive.parts_key)
    delete_unused_uploads(archive.store, archive.clock, unused_upload, archive.part_index, pending_upload.part_ids)


def has_expired_history(head_info: ObjectInfo, policy: RetentionPolicy, now: float) -> bool:
    """Return whether the metadata of `head_info` shows history that is too old for `policy` at `now`."""
    oldest_time = object_metadata.decode_metadata(head_info).oldest_version_time
    if oldest_time is None:
        return False
    return not policy.max_age_seconds or now - oldest_time > policy.max_age_seconds
