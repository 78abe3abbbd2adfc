"""Finds stored chunks by digest. Each part has tables of its chunks, which the state caches to save a request."""

import heapq
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial

from artsync._concurrency import map_in_parallel
from artsync._repository.archive import Archive
from artsync._repository.chunked_file import WeakHash
from artsync._repository.chunker import MIN_SHARED_CHUNK_BYTES
from artsync._repository.part_index import Part
from artsync._state import StateCache
from artsync._storage.base import ColdStorageError
from artsync._tree import Entry
from artsync._zip.manifest import Chunk, Extent

type ChunkTables = Mapping[str, Sequence[Chunk]]  # The chunks of each member of a part.

_MAX_CACHED_CHUNKS = 50_000
_MAX_SOURCE_FILES = 2
_SIZE_BUCKET_COUNT = 64  # Sizes that differ by less than this fraction rank equally.
_DIGITS_PATTERN = re.compile(r"\d+")


def select_likely_sources(entry: Entry, archived_entries: Iterable[Entry]) -> list[str]:
    """Return the paths of `archived_entries` most likely to share chunks with `entry`: itself, then earlier saves."""

    def get_distance(candidate: Entry) -> tuple[object, ...]:
        has_other_path = candidate.path != entry.path
        has_other_name = candidate.path.rpartition("/")[2] != entry.path.rpartition("/")[2]
        has_other_pattern = _DIGITS_PATTERN.sub("", candidate.path) != _DIGITS_PATTERN.sub("", entry.path)
        size_difference = abs(candidate.size - entry.size) * _SIZE_BUCKET_COUNT // entry.size
        return has_other_path, has_other_name, has_other_pattern, size_difference, -candidate.mtime_ns

    return [source.path for source in heapq.nsmallest(_MAX_SOURCE_FILES, archived_entries, key=get_distance)]


class ChunkIndex:
    """The stored chunks that the next version can refer to."""

    def __init__(self, state: StateCache | None, parts_key: str) -> None:
        """Create an empty index, which caches its tables in `state` under `parts_key`."""
        self._state = state
        self._parts_key = parts_key
        self.extents_by_digest: dict[str, Extent] = {}
        self.weak_hashes: set[WeakHash] = set()
        self._tables_by_part: dict[str, ChunkTables] = {}

    def add_part(self, part_number: int, part: Part, chunk_tables: ChunkTables) -> None:
        """Add the `chunk_tables` of `part`, which has `part_number` in the next version."""
        shareable_tables = {}
        for member, chunks in chunk_tables.items():
            shareable_tables[member] = [chunk for chunk in chunks if chunk.size >= MIN_SHARED_CHUNK_BYTES]
            for chunk in shareable_tables[member]:
                self.extents_by_digest.setdefault(chunk.digest, Extent(part_number, member, chunk.start, chunk.size))
                self.weak_hashes.add(chunk.weak_hash)
        self._tables_by_part[_get_cache_key(part)] = shareable_tables

    def load_parts(self, archive: Archive, part_numbers: Iterable[int]) -> None:
        """Add the parts of `archive` with `part_numbers`, except those that are lost or in cold storage."""
        cache_keys = {number: _get_cache_key(archive.parts[number]) for number in part_numbers}
        new_numbers = {number for number, cache_key in cache_keys.items() if cache_key not in self._tables_by_part}
        # A new file that shared chunks with a part in cold storage would need a restore too.
        part_infos = archive.part_finder.find_parts(new_numbers)
        online_numbers = {number for number, info in part_infos.items() if not (info and info.cold_storage)}
        usable_numbers = sorted(online_numbers - archive.part_finder.find_lost_parts(online_numbers))

        uncached_numbers = [number for number in usable_numbers if cache_keys[number] not in self._cached_tables]
        results = map_in_parallel(
            partial(_read_tables, archive), uncached_numbers, archive.clock, archive.store.max_transfers
        )
        downloaded_tables = dict(zip(uncached_numbers, results, strict=True))
        for part_number in usable_numbers:
            if part_number in downloaded_tables:
                chunk_tables = downloaded_tables[part_number]
            else:
                chunk_tables = self._cached_tables[cache_keys[part_number]]
            self.add_part(part_number, archive.parts[part_number], chunk_tables)

    def save_cache(self, parts: Iterable[Part]) -> None:
        """Cache the tables of the newest `parts`, up to _MAX_CACHED_CHUNKS."""
        if not self._state or not any(self._tables_by_part.values()):
            return
        current_keys = set(map(_get_cache_key, parts))
        chunk_count = 0
        cache = {}
        for cache_key, chunk_tables in (*reversed(self._tables_by_part.items()), *self._cached_tables.items()):
            if cache_key in current_keys and cache_key not in cache:
                chunk_count += sum(map(len, chunk_tables.values()))
                if chunk_count > _MAX_CACHED_CHUNKS:
                    break
                cache[cache_key] = chunk_tables
        self._state.put("pieces", self._parts_key, cache)

    @cached_property
    def _cached_tables(self) -> dict[str, ChunkTables]:
        if not self._state:
            return {}
        tables_by_part: dict[str, ChunkTables] = {}
        try:
            for cache_key, tables in self._state.get("pieces", self._parts_key).items():
                tables_by_part[cache_key] = {member: [Chunk(*row) for row in rows] for member, rows in tables.items()}
        except AttributeError, TypeError:  # A malformed cache is a miss.
            return {}
        return tables_by_part


def _read_tables(archive: Archive, part_number: int) -> ChunkTables:
    with suppress(ColdStorageError):  # A listing does not show the archive tiers of Intelligent-Tiering.
        return archive.read_chunk_tables(part_number)
    return {}


def _get_cache_key(part: Part) -> str:
    return f"{part.base_name} {part.checksum}"
