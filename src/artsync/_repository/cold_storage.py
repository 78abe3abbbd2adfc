"""Finds the objects of an archive that are in cold storage."""

from collections.abc import Iterable
from itertools import chain

from artsync._repository.archive import Archive
from artsync._storage.base import ObjectInfo


def find_cold_objects(archive: Archive, paths: Iterable[str]) -> dict[str, list[ObjectInfo]]:
    """Map each of `paths` that needs an object in cold storage to those objects: the head of `archive`, or parts.

    Call it after a fresh lookup of the parts, such as `find_paths_in_lost_parts(fresh=True)`, whose results it reuses.
    """
    part_numbers_by_path = {
        path: archive.locations[path].part_numbers if path in archive.locations else () for path in paths
    }
    part_infos = archive.part_finder.find_parts(chain.from_iterable(part_numbers_by_path.values()))
    cold_objects = {}
    for path, part_numbers in part_numbers_by_path.items():
        required_objects = [archive.object_info, *(part_infos[part_number] for part_number in part_numbers)]
        if matches := [info for info in required_objects if info and info.cold_storage]:
            cold_objects[path] = matches
    return cold_objects


def describe_cold_object(object_info: ObjectInfo) -> str:
    """Return a clause that names the tier of `object_info`, which is in cold storage, and the action to take."""
    assert object_info.cold_storage
    subject = f"{object_info.url} is in cold storage ({object_info.cold_storage.tier})"
    if object_info.cold_storage.is_restored:
        return f"{subject}, and its restored copy is temporary; copy it to an online storage class to keep it readable"
    if object_info.cold_storage.is_restoring:
        return f"{subject} and is being restored; try again when the restore has finished"
    return f"{subject}; restore it with `aws s3api restore-object`"
