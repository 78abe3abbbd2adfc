"""An archive's earlier versions: those in its part index or, for a whole zip, the store's own revisions."""

import logging
import math
import time
from collections.abc import Sequence, Set
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from itertools import chain
from typing import NamedTuple

from artsync._destination import quote_argument
from artsync._errors import ArtsyncError, CorruptArchiveError, UsageError, format_list
from artsync._formats.legacy import CHECKSUM_ID_LENGTH
from artsync._repository.archive import Archive
from artsync._repository.extents import get_file_extents, slice_extents
from artsync._repository.part_index import HistoryEntry, get_base_names
from artsync._storage.base import ObjectInfo
from artsync._tree import Entry, is_metadata_path, iterate_parents
from artsync._units import parse_duration
from artsync._zip.manifest import FileLocation

_MIN_VERSION_PREFIX_LENGTH = 6  # Shorter text, such as `3d`, is an age.
_MIN_UNIX_TIMESTAMP = 10**9  # A smaller number may have been meant as a step.

log = logging.getLogger(__name__)


class _ListedVersion(NamedTuple):
    entry: HistoryEntry
    revision_info: ObjectInfo | None = None  # Set if the store keeps the version as a revision.


def list_versions(archive: Archive) -> list[HistoryEntry]:
    """Return the versions of `archive`, newest first, without opening an earlier one."""
    return [listed_version.entry for listed_version in _list_versions_and_revisions(archive)]


def open_version(archive: Archive, selector: str, *, quiet: bool = False) -> Archive:
    """Open the version of `archive` that `selector` names: a version id, a time or an age.

    Files that have since been deleted permanently are omitted, with a warning unless `quiet` is set.
    """
    listed_versions = _list_versions_and_revisions(archive)
    entries = [listed_version.entry for listed_version in listed_versions]
    index = select_version_index(entries, selector, archive.clock.now(), archive.name)
    if index == 0:
        return archive
    entry, revision_info = listed_versions[index]
    earlier = _open_earlier_head(archive, entry, revision_info)
    _EarlierVersionResolver(earlier, archive, entry.generation).resolve_files()
    deleted_paths = [path for path in earlier.deleted_paths if not is_metadata_path(path)]
    if deleted_paths and not quiet:
        log.warning("These files of version %s have been freed since:%s", entry.version_id, format_list(deleted_paths))
    return earlier


def select_version_index(entries: Sequence[HistoryEntry], selector: str, now: float, archive_name: str) -> int:
    """Return the index in `entries`, the history of `archive_name`, that `selector` names. Ages count from `now`."""
    text = selector.strip()
    if len(text) >= _MIN_VERSION_PREFIX_LENGTH:
        for index, entry in enumerate(entries):
            if entry.version_id.startswith(text.lower()):
                return index
    timestamp = _parse_timestamp(text, now)
    if timestamp is None:
        raise UsageError(
            f"--at takes a version that `artsync log {quote_argument(archive_name)}` lists, "
            f"a time such as '2026-12-24 18:30', or an age such as 3h, not '{selector}'."
        )
    for index, entry in enumerate(entries):
        if entry.time <= timestamp:
            if index and entry.replaced_time and entry.replaced_time <= timestamp:
                log.warning(
                    "The version of that time is no longer kept. That of %s is used.", format_timestamp(entry.time)
                )
            return index
    raise ArtsyncError(
        f"{archive_name} has no version that old: its oldest is of {format_timestamp(entries[-1].time)}. "
        "`artsync log` lists them, and `artsync ls` any dated copies."
    )


def format_timestamp(timestamp: float) -> str:
    """Format the Unix `timestamp` as local time, to the second."""
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(timestamp))


def _parse_timestamp(text: str, now: float) -> float | None:
    """Parse `text` as an age before `now`, a Unix timestamp as `log --json` prints it, or an ISO time."""
    with suppress(ValueError):
        seconds = parse_duration(text.removesuffix("ago"))
        if text[-1].isalpha():
            return now - seconds
        return seconds if seconds >= _MIN_UNIX_TIMESTAMP else None
    with suppress(ValueError, OverflowError, OSError):
        parsed_time = datetime.fromisoformat(text.upper().replace("Z", "+00:00"))
        if parsed_time.microsecond:
            return parsed_time.timestamp()
        return parsed_time.timestamp() + 0.999999  # `log` shows whole seconds, so all of that second counts.
    return None


def _list_versions_and_revisions(archive: Archive) -> list[_ListedVersion]:
    listed_versions = [_ListedVersion(entry) for entry in (archive.get_history_entry(), *archive.part_index.history)]
    if archive.parts_key:
        return listed_versions
    version_ids = {listed_version.entry.version_id for listed_version in listed_versions}
    for revision_info in archive.store.revisions.list_revisions(archive.object_info):
        version_id = archive.store.get_checksum(revision_info)[:CHECKSUM_ID_LENGTH]
        if version_id not in version_ids:
            version_ids.add(version_id)
            entry = HistoryEntry(version_id, time=revision_info.modified_time, size=revision_info.size)
            listed_versions.append(_ListedVersion(entry, revision_info))
    return listed_versions


def _open_earlier_head(archive: Archive, entry: HistoryEntry, revision_info: ObjectInfo | None = None) -> Archive:
    head_parts = [part for part in archive.part_index.retained_parts if part.base_name == entry.head_part_name]
    head_info = revision_info or archive.find_any_part(head_parts)
    if not head_info:
        raise CorruptArchiveError(
            f"Version {entry.version_id} of {archive.name} is missing or in the trash. Choose another."
        )
    return Archive(archive.store, archive.clock, replace(head_info, metadata={}), archive.name)


class _EarlierVersionResolver:
    """Points each file of an earlier version at the parts that hold it now, and removes those that none holds."""

    def __init__(self, earlier: Archive, current: Archive, generation: int) -> None:
        self._earlier = earlier
        self._current = current
        self._generation = generation
        self._index = current.part_index
        self._live_names = get_base_names(self._index.live_parts)
        self._current_paths_by_digest = {current.entries[path].digest: path for path in current.locations}
        self._parts = list(earlier.parts)
        self._part_numbers_by_source: dict[Archive, range] = {}
        self._heads_by_generation: dict[int, Archive | None] = {}

    def resolve_files(self) -> None:
        """Modify the earlier version in place."""
        earlier = self._earlier
        locations = dict(earlier.locations)
        deleted_paths = set()
        for path, entry in earlier.entries.items():
            if self._index.is_pruned(path, self._generation):
                deleted_paths.add(path)
            elif self._has_live_parts(earlier, path):
                continue
            elif location := self._find_in_current_version(entry) or self._find_as_prefix(entry):
                locations[path] = location
            else:
                deleted_paths.add(path)
        earlier.deleted_paths = sorted(path for path in deleted_paths if earlier.entries[path].kind != "dir")
        _remove_entries(earlier.entries, deleted_paths)
        earlier.locations = {path: location for path, location in locations.items() if path in earlier.entries}
        earlier.parts = tuple(self._parts)
        earlier.current_archive = self._current
        earlier.reset_part_finder()

    def _has_live_parts(self, source: Archive, path: str) -> bool:
        return self._live_names >= get_base_names(source.get_file_parts(path))

    def _find_in_current_version(self, entry: Entry) -> FileLocation | None:
        """Return where the current version stores the content of `entry`, as it does after a repack."""
        current_path = self._current_paths_by_digest.get(entry.digest)
        if not current_path:
            return None
        location = self._current.locations[current_path].renumber_parts(self._add_parts(self._current))
        member = location.path or current_path
        if location.extents or member == entry.path:
            member = ""
        return location._replace(path=member)

    def _find_as_prefix(self, entry: Entry) -> FileLocation | None:
        """Return the location of `entry` as the start of a later state that only appended to it.

        That state is in the current version, or in the last one before the file was replaced.
        """
        path = entry.path
        last_generations = set()
        for part in self._index.retained_parts:
            if path in part.history_paths and part.last_generation > self._generation:
                last_generations.add(part.last_generation)
        for source in chain([self._current], map(self._open_generation, sorted(last_generations))):
            if (
                not source
                or not source.manifest
                or source.manifest.append_generations.get(path, math.inf) > self._generation
            ):
                continue
            location = source.locations.get(path)
            if location and self._has_live_parts(source, path):
                extents = get_file_extents(path, location, source.entries[path].size)
                prefix_location = FileLocation(extents=tuple(slice_extents(extents, 0, entry.size)))
                return prefix_location.renumber_parts(self._add_parts(source))
        return None

    def _add_parts(self, source: Archive) -> range:
        """Append the parts of `source`, once, and return their new numbers."""
        if source not in self._part_numbers_by_source:
            first_number = len(self._parts)
            self._parts += source.parts
            self._part_numbers_by_source[source] = range(first_number, len(self._parts))
        return self._part_numbers_by_source[source]

    def _open_generation(self, generation: int) -> Archive | None:
        if generation not in self._heads_by_generation:
            self._heads_by_generation[generation] = None
            if entry := next((entry for entry in self._index.history if entry.generation == generation), None):
                with suppress(CorruptArchiveError):
                    self._heads_by_generation[generation] = _open_earlier_head(self._current, entry)
        return self._heads_by_generation[generation]


def _remove_entries(entries: dict[str, Entry], deleted_paths: Set[str]) -> None:
    """Remove `deleted_paths` from `entries`, with every directory that this leaves without files."""
    emptied_directories = {parent for path in deleted_paths for parent in iterate_parents(path)}
    for path, entry in entries.items():
        if entry.kind != "dir" and path not in deleted_paths:
            emptied_directories.difference_update(iterate_parents(path))
    for path in list(entries):
        if path in deleted_paths or not emptied_directories.isdisjoint((path, *iterate_parents(path))):
            del entries[path]
