"""Decides which parts hold each file of the next version. Content is stored once, however many paths it has."""

from collections import defaultdict
from collections.abc import Container, Set
from dataclasses import replace

from artsync._repository.archive import Archive
from artsync._repository.extents import ExtentRelocation, get_file_extents, get_used_ranges, merge_adjacent_extents
from artsync._repository.grouping import MAX_HEAD_BYTES, needs_repacking, select_parts_to_repack
from artsync._repository.manifest_codec import parse_parts_key
from artsync._repository.part_index import Part, PartIndex, get_base_names
from artsync._repository.redaction import find_parts_holding
from artsync._repository.version_update import CommitOptions, VersionUpdate
from artsync._tree import Entry
from artsync._zip.digest import get_digest_prefix
from artsync._zip.manifest import Extent, FileLocation

# Sharing a checkpoint's smaller files, such as its config, would only keep an old part from being deleted.
_MIN_SHARED_FILE_BYTES = 64 * 1024
_MIN_HASHED_FILE_BYTES = 1024


class PartAllocator:
    """The parts and file locations of the next version, while they are being written.

    A file is *allocated* once it has a location. A *part number* is a position in `parts`.
    """

    def __init__(self, update: VersionUpdate, options: CommitOptions, base_index: PartIndex) -> None:
        """Allocate each file of `update` that an existing part holds. Parts that `base_index` references stay whole."""
        self._update = update
        self._options = options
        self._referenced_names = get_base_names(
            part for part in (*base_index.current_parts, *base_index.retained_parts) if part.is_referenced
        )
        self.entries = dict(update.version.entries)
        self.parts: list[Part] = []
        self.locations: dict[str, FileLocation] = {}
        self.damaged_parts: Set[int] = set()
        self._previous_locations: dict[str, FileLocation] = {}
        self._history_locations: list[
            tuple[str, FileLocation]
        ] = []  # Of an earlier version that this one rolls back to.
        self._redacted_parts: set[int] = set()  # They hold bytes that must be deleted, so they are always repacked.
        self._locations_by_digest: dict[str, FileLocation] = {}
        self._digest_kinds_by_size: dict[int, set[str]] = defaultdict(set)
        if update.previous and update.previous.manifest:
            self._reuse_previous_parts(update.previous)

    def get_unallocated_files(self, excluded_paths: Container[str] = ()) -> list[Entry]:
        """Return the files that have no location, except `excluded_paths`."""
        files = (entry for entry in self.entries.values() if entry.kind == "file")
        return [entry for entry in files if entry.path not in self.locations and entry.path not in excluded_paths]

    def exclude_likely_duplicates(self, entries: list[Entry]) -> list[Entry]:
        """Return one of `entries` for each size and weak hash. `allocate_duplicates` later hashes the others."""
        distinct_entries = []
        entries_by_size: dict[int, list[Entry]] = defaultdict(list)
        for entry in entries:
            if entry.size < _MIN_SHARED_FILE_BYTES:
                distinct_entries.append(entry)
            else:
                entries_by_size[entry.size].append(entry)
        # The numbered file is preferred, since `epoch-9.pt` never changes and `last.pt` does.
        numbered_paths: set[str] = set()
        for checkpoint in self._update.catalog.checkpoints:
            if checkpoint.step is not None:
                numbered_paths.update(checkpoint.files)
        for same_size_entries in entries_by_size.values():
            entries_by_hash: dict[str, Entry] = {}
            for entry in sorted(same_size_entries, key=lambda entry: (entry.path not in numbered_paths, entry.path)):
                content_hash = entry.digest
                if not content_hash and len(same_size_entries) > 1:
                    content_hash = self._update.get_sample(entry)
                entries_by_hash.setdefault(content_hash, entry)
            distinct_entries += entries_by_hash.values()
        return distinct_entries

    def add_part(self, part: Part, planned_entries: list[Entry], written_entries: list[Entry]) -> int:
        """Allocate `written_entries` to the new `part`, and return its number.

        One of `planned_entries` that was not written has vanished from disk, and leaves the version.
        """
        location = FileLocation(len(self.parts))
        self.parts.append(part)
        for entry in written_entries:
            self.allocate_file(entry.path, entry.digest, location)
        for entry in planned_entries:
            if entry.path not in self.locations:
                del self.entries[entry.path]
        return location.part

    def allocate_file(self, path: str, digest: str, location: FileLocation) -> None:
        """Record that `path` has `digest` and is stored at `location`."""
        entry = self.entries[path]._replace(digest=digest)
        self.entries[path] = entry
        self.locations[path] = location
        if entry.size >= _MIN_SHARED_FILE_BYTES:
            self._index_content(entry, location)

    def relocate_extents(self, relocation: ExtentRelocation, part_numbers: Set[int]) -> None:
        """Apply `relocation` to every extent that is in one of `part_numbers`."""
        for path, location in self.locations.items():
            if not location.extents or part_numbers.isdisjoint(location.part_numbers):
                continue
            extents: list[Extent] = []
            for extent in location.extents:
                if extent.part in part_numbers:
                    extents += relocation.translate_extent(extent)
                else:
                    extents.append(extent)
            self.locations[path] = FileLocation(extents=merge_adjacent_extents(extents))

    def find_ranges_to_repack(self) -> dict[int, list[Extent]]:
        """Return the used ranges of each part that provides no unchunked file and should be repacked."""
        used_ranges = get_used_ranges(extent for location in self.locations.values() for extent in location.extents)
        if not used_ranges:
            return {}
        used_bytes = self._count_used_bytes()
        parts_with_files = {location.part for location in self.locations.values()}
        usage_by_part = {}
        for part_number in used_ranges:
            if part_number not in parts_with_files and self._may_repack(part_number):
                usage_by_part[part_number] = (self.parts[part_number].content_bytes, used_bytes[part_number])
        part_numbers = [
            *select_parts_to_repack(usage_by_part, sum(used_bytes), full_compaction=self._options.full_compaction)
        ]
        part_numbers += self._redacted_parts & used_ranges.keys()
        return {part_number: used_ranges[part_number] for part_number in part_numbers}

    def allocate_duplicates(self) -> None:
        """Allocate each file whose content an allocated file has."""
        allocated_sizes = {self.entries[path].size for path in self.locations}
        for entry in self.get_unallocated_files():
            if entry.size >= _MIN_SHARED_FILE_BYTES and entry.size in allocated_sizes:
                self._allocate_if_stored(entry)

    def finalize_allocation(self) -> tuple[list[Part], dict[str, FileLocation]]:
        """Return the parts that are in use, sorted by name, and the locations renumbered to match."""
        distinct_locations = set(self.locations.values())
        used_numbers = {part_number for location in distinct_locations for part_number in location.part_numbers}
        sorted_numbers = sorted(used_numbers, key=lambda part_number: self.parts[part_number].base_name)

        stale_candidates = {part_number: set(self.parts[part_number].stale_paths) for part_number in sorted_numbers}
        for path, location in (*self._previous_locations.items(), *self._history_locations):
            if location.part in stale_candidates and not location.path and self.locations.get(path) != location:
                stale_candidates[location.part].add(path)
        parts = []
        for part_number, paths in stale_candidates.items():
            stale_paths = sorted(path for path in paths if self.locations.get(path) != FileLocation(part_number))
            parts.append(replace(self.parts[part_number], stale_paths=tuple(stale_paths)))

        new_numbers = {old_number: new_number for new_number, old_number in enumerate(sorted_numbers)}
        new_locations = {location: location.renumber_parts(new_numbers) for location in distinct_locations}
        return parts, {path: new_locations[location] for path, location in self.locations.items()}

    def _reuse_previous_parts(self, previous: Archive) -> None:
        update = self._update
        if previous.parts_key:
            self._load_parts(previous)
        else:
            self._load_whole_zip(previous)
        if update.redacted_paths:
            names = find_parts_holding(previous, update.redacted_paths)
            for part_number, part in enumerate(self.parts):
                if part_number not in self.damaged_parts and (not previous.parts_key or part.base_name in names):
                    self._redacted_parts.add(part_number)
        for path, location in self._previous_locations.items():
            previous_entry = previous.entries[path]
            if path not in update.damaged_paths:
                self._index_content(previous_entry, location)
            # A lost file that is not on disk stays listed, since its part may yet be restored from the trash.
            is_usable = path not in update.damaged_paths or update.archived_sources.get(path) is previous
            if is_usable and path in self.entries and self.entries[path].digest == previous_entry.digest:
                self.locations[path] = location
        for earlier in {source for source in update.archived_sources.values() if source.current_archive is previous}:
            self._reuse_history_parts(earlier)
        self._allocate_duplicates_of_archived_files(previous)
        self._release_sparse_parts(min_used_bytes=0 if previous.parts_key else MAX_HEAD_BYTES)

    def _load_parts(self, previous: Archive) -> None:
        """Start from the parts of `previous`, under the names that they have now."""
        part_infos = previous.part_finder.find_parts(range(len(previous.parts)))
        for part_number, part in enumerate(previous.parts):
            part_info = part_infos[part_number]
            if part_info and parse_parts_key(part_info.name) == previous.parts_key:
                part = replace(part, name=part_info.name)
            self.parts.append(part)
        self._previous_locations = dict(previous.locations)
        self.damaged_parts = previous.find_damaged_parts(self._update.damaged_paths)

    def _load_whole_zip(self, previous: Archive) -> None:
        """Start from the whole zip `previous` as part 0. It gets a name if it is copied."""
        file_paths = []
        stale_paths = []
        for path, entry in previous.entries.items():
            if entry.kind == "file":
                file_paths.append(path)
            else:
                stale_paths.append(f"{path}/" if entry.kind == "dir" else path)
        content_bytes = sum(entry.size for entry in previous.entries.values())
        self.parts.append(
            Part("", "", previous.object_info.size, previous.checksum, "", content_bytes, tuple(stale_paths))
        )
        self._previous_locations = dict.fromkeys(file_paths, FileLocation(0))
        if not self._update.damaged_paths.isdisjoint(file_paths):
            self.damaged_parts = {0}

    def _reuse_history_parts(self, earlier: Archive) -> None:
        """Allocate the files that are carried over from the earlier version `earlier`."""
        numbers_by_name = {part.base_name: part_number for part_number, part in enumerate(self.parts)}
        new_numbers = {}
        for old_number in sorted(
            {number for location in earlier.locations.values() for number in location.part_numbers}
        ):
            part = earlier.parts[old_number]
            if part.base_name not in numbers_by_name:
                numbers_by_name[part.base_name] = len(self.parts)
                self.parts.append(part)
            new_numbers[old_number] = numbers_by_name[part.base_name]
        for path, old_location in earlier.locations.items():
            location = old_location.renumber_parts(new_numbers)
            self._history_locations.append((path, location))
            if self._update.archived_sources.get(path) is earlier:
                self.locations[path] = location

    def _index_content(self, entry: Entry, location: FileLocation) -> None:
        """Let other paths with the content of `entry` share `location`."""
        if not location.extents:
            location = FileLocation(location.part, location.path or entry.path)
        self._locations_by_digest.setdefault(entry.digest, location)
        self._digest_kinds_by_size[entry.size].add(get_digest_prefix(entry.digest))

    def _allocate_duplicates_of_archived_files(self, previous: Archive) -> None:
        """Hash a new file only if a file in `previous` has its size, and no weak hash tells them apart."""
        checkpoint_paths = {path for checkpoint in self._update.catalog.checkpoints for path in checkpoint.files}
        samples_by_size: dict[int, set[str | None]] = defaultdict(set)
        for path in self._previous_locations:
            samples_by_size[previous.entries[path].size].add(previous.samples.get(path))
        for entry in self.get_unallocated_files():
            min_bytes = _MIN_SHARED_FILE_BYTES if entry.path in checkpoint_paths else _MIN_HASHED_FILE_BYTES
            samples = samples_by_size.get(entry.size)
            if entry.size < min_bytes or not samples:
                continue
            if entry.digest or None in samples or self._update.get_sample(entry) in samples:
                self._allocate_if_stored(entry)

    def _allocate_if_stored(self, entry: Entry) -> None:
        disk = self._update.local_files
        digests = []
        if not entry.digest and disk and not disk.reader.has_vanished(entry.path):
            digests = [
                disk.compute_digest(entry.path, reference=kind)
                for kind in sorted(self._digest_kinds_by_size[entry.size])
            ]
        for digest in digests or [entry.digest]:
            if location := self._locations_by_digest.get(digest):
                self.entries[entry.path] = entry._replace(digest=digest)
                self.locations[entry.path] = FileLocation(location.part) if location.path == entry.path else location

    def _count_used_bytes(self) -> list[int]:
        """Return, for each part, the bytes that at least one file uses."""
        used_bytes = [0] * len(self.parts)
        chunked_members = set()
        for location in self.locations.values():
            for extent in location.extents:
                chunked_members.add((extent.part, extent.member))
        shared_extents: list[Extent] = []
        for path, location in self.locations.items():
            if location.extents or location.path or (location.part, path) in chunked_members:
                is_second_path = location.path and self.locations.get(location.path) == FileLocation(location.part)
                if not is_second_path:
                    shared_extents += get_file_extents(path, location, self.entries[path].size)
            else:
                used_bytes[location.part] += self.entries[path].size
        for part_number, ranges in get_used_ranges(shared_extents).items():
            used_bytes[part_number] += sum(extent.size for extent in ranges)
        return used_bytes

    def _may_repack(self, part_number: int) -> bool:
        is_referenced = self.parts[part_number].base_name in self._referenced_names
        return part_number not in self.damaged_parts and not is_referenced

    def _release_sparse_parts(self, min_used_bytes: int) -> None:
        """Deallocate the unchunked files of parts that are mostly unused or redacted, to upload them again."""
        released_parts = set(self._redacted_parts)
        for part_number, used_bytes in enumerate(self._count_used_bytes()):
            content_bytes = self.parts[part_number].content_bytes
            is_sparse = needs_repacking(content_bytes, used_bytes, full_compaction=self._options.full_compaction)
            if self._may_repack(part_number) and (used_bytes < min_used_bytes or is_sparse):
                released_parts.add(part_number)
        self.locations = {
            path: location for path, location in self.locations.items() if location.part not in released_parts
        }
        self._locations_by_digest = {
            digest: location
            for digest, location in self._locations_by_digest.items()
            if location.part not in released_parts
        }
