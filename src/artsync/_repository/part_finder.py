"""Finds a head's parts at the destination, and checks that they match its part index."""

import posixpath
from collections.abc import Iterable, Sequence
from functools import cached_property

from artsync._clock import Clock
from artsync._concurrency import map_in_parallel
from artsync._destination import get_parts_folder, is_parts_folder, is_same_name, parse_dated_name
from artsync._repository.manifest_codec import parse_parts_key
from artsync._repository.object_kinds import get_object_kind
from artsync._repository.part_index import Part
from artsync._storage.base import ObjectInfo, ObjectRef, Store, find_objects, stat_object

_MAX_CONCURRENT_LOOKUPS = 16
_MIN_PARTS_FOR_LISTING = 3


class PartFinder:
    """Looks up parts by their position in a list, and caches the results."""

    def __init__(self, store: Store, clock: Clock, head_name: str, parts: Sequence[Part]) -> None:
        """Look in `store` for `parts`, which belong to the head `head_name`."""
        self._store = store
        self._clock = clock
        self._head_name = head_name
        self._parts = parts
        self._cache: dict[int, ObjectInfo | None] = {}

    def find_parts(
        self, part_numbers: Iterable[int], *, fresh: bool = False, low_latency: bool = False
    ) -> dict[int, ObjectInfo | None]:
        """Map each of `part_numbers` to its object, or to None if it is missing.

        `fresh` looks up each part by id, since a listing may be minutes out of date. A listing also takes two
        consecutive round trips, so for a few parts, `low_latency` spends a request on each to take only one.
        """
        part_numbers = sorted(set(part_numbers))
        pending_numbers = [number for number in part_numbers if fresh or number not in self._cache]
        is_by_id = fresh or (low_latency and len(pending_numbers) <= _MAX_CONCURRENT_LOOKUPS)
        if not is_by_id:
            self._cache_from_listing(pending_numbers)
            pending_numbers = [number for number in pending_numbers if number not in self._cache]
        pending_parts = [self._parts[number] for number in pending_numbers]
        part_infos = map_in_parallel(self._find_part, pending_parts, self._clock, _MAX_CONCURRENT_LOOKUPS)
        self._cache.update(zip(pending_numbers, part_infos, strict=True))
        return {number: self._cache[number] for number in part_numbers}

    def get_etags_by_name(self) -> dict[str, str]:
        """Map each part's last known name to the etag that the head has for it, without any lookup."""
        etags = {}
        for part_number, part in enumerate(self._parts):
            part_info = self._cache.get(part_number)
            etags[part_info.name if part_info else part.name] = part.etag
        return etags

    def find_lost_parts(self, part_numbers: Iterable[int], *, fresh: bool = False) -> set[int]:
        """Return the `part_numbers` that are missing, trashed or replaced. `fresh` bypasses listings and caches."""
        part_infos = self.find_parts(part_numbers, fresh=fresh)

        def is_lost(part_number: int) -> bool:
            part = self._parts[part_number]
            part_info = part_infos[part_number]
            if not part_info or part_info.size != part.size:
                return True
            if not fresh and part_info.etag == part.etag:
                return False
            return self._store.get_checksum(part_info, fresh=fresh) != part.checksum

        results = map_in_parallel(is_lost, list(part_infos), self._clock, self._store.max_transfers if fresh else 1)
        return {number for number, is_part_lost in zip(part_infos, results, strict=True) if is_part_lost}

    def _cache_from_listing(self, part_numbers: list[int]) -> None:
        """Cache the `part_numbers` that a listing shows unchanged, if a listing is cheaper than lookups."""
        candidates = {
            number: _get_candidate_names(self._head_name, self._parts[number].name) for number in part_numbers
        }
        is_ambiguous = any(len(names) > 1 for names in candidates.values())
        if len(part_numbers) < _MIN_PARTS_FOR_LISTING and not is_ambiguous:
            return
        listing = find_objects(self._store, [name for names in candidates.values() for name in names], get_object_kind)
        for part_number, names in candidates.items():
            for name in names:
                part_info = listing.get(name)
                if part_info and part_info.etag == self._parts[part_number].etag and not part_info.has_duplicates:
                    self._cache[part_number] = part_info

    def _find_part(self, part: Part) -> ObjectInfo | None:
        if part_info := stat_part(self._store, self._head_name, ObjectRef(part.name, part.id)):
            return part_info
        if listed_info := self._parts_in_any_folder.get(part.base_name):
            return stat_object(self._store, listed_info.name, listed_info.id, get_object_kind)
        return None

    @cached_property
    def _parts_in_any_folder(self) -> dict[str, ObjectInfo]:
        part_infos = list_parts_with_key(self._store, parse_parts_key(self._parts[0].name))
        return {posixpath.basename(part_info.name): part_info for part_info in part_infos}


def stat_part(store: Store, head_name: str, part: ObjectRef) -> ObjectInfo | None:
    """Look up `part` of the head `head_name` in `store`.

    A head can list the id of any file, so the base name must match too.
    """
    for name in _get_candidate_names(head_name, part.name):
        part_info = stat_object(store, name, part.id, get_object_kind)
        if part_info and posixpath.basename(part_info.name) == posixpath.basename(part.name):
            return part_info
    return None


def remove_part(store: Store, part_info: ObjectInfo, *, permanently: bool) -> None:
    """Delete `part_info` from `store`, or trash it unless `permanently`.

    Raises ConflictError if a write in flight replaces the head that owns its folder.
    """
    store.remove(part_info, permanently=permanently, is_owner=lambda name: is_in_own_folder(name, part_info.name))


def is_in_own_folder(head_name: str, part_name: str) -> bool:
    """Return whether `part_name` is in the parts folder that is named after `head_name`.

    A head can list any archive's key and parts, so only the folder's name shows who owns them.
    """
    return is_same_name(posixpath.dirname(part_name), get_parts_folder(head_name, parse_parts_key(part_name)))


def list_parts_with_key(store: Store, parts_key: str) -> list[ObjectInfo]:
    """List the parts in every folder of `store` that has `parts_key`."""
    suffix = f".parts-{parts_key}"
    object_infos = store.list_objects(
        skip_folder=lambda folder: is_parts_folder(folder) and not folder.endswith(suffix), get_kind=get_object_kind
    )
    return [object_info for object_info in object_infos if parse_parts_key(object_info.name) == parts_key]


def _get_candidate_names(head_name: str, part_name: str) -> list[str]:
    """Return the names that `part_name` may have now. The head may have been renamed, with or without its folder."""
    listed_folder, base_name = posixpath.split(part_name)
    folder_named_after_head = get_parts_folder(parse_dated_name(head_name) or head_name, parse_parts_key(part_name))
    folder_beside_head = posixpath.join(posixpath.dirname(head_name), posixpath.basename(listed_folder))
    folders = dict.fromkeys((folder_named_after_head, listed_folder, folder_beside_head))
    return [f"{folder}/{base_name}" for folder in folders]
