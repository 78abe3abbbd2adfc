"""Renames an opened archive, with its parts. No bytes move."""

import math

from artsync._destination import get_parts_folder
from artsync._repository import object_metadata
from artsync._repository.archive import Archive, ArchiveRole
from artsync._repository.maintenance import run_maintenance
from artsync._repository.part_index import RetentionPolicy
from artsync._repository.recovery import finish_move
from artsync._storage.base import ObjectInfo


def rename_archive(archive: Archive, name: str) -> ObjectInfo:
    """Rename `archive` to `name`, which must be free.

    Object metadata announces the rename, and the head moves first. After a kill, the next push moves the parts.
    """
    if archive.manifest_version and archive.has_assigned_name and archive.role is not ArchiveRole.DATED_COPY:
        run_maintenance(archive, RetentionPolicy(math.inf))
        announcement = object_metadata.encode_changes(
            name_hash=object_metadata.hash_name(name), is_removal_prepared=False
        )
        if archive.parts_key:
            folder_hash = object_metadata.hash_name(get_parts_folder(archive.name, archive.parts_key))
            announcement |= object_metadata.encode_changes(moved_folder_hash=folder_hash)
        archive.update_metadata(announcement)
    renamed = archive.store.rename(archive.object_info, name)
    archive.object_info = renamed
    archive.name = renamed.name
    finish_move(archive)
    return renamed
