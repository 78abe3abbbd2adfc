"""Decides, for each large file of a push, which chunks are already stored and which parts get the rest."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from artsync._clock import Clock
from artsync._concurrency import get_thread_count, map_in_parallel
from artsync._errors import CorruptArchiveError
from artsync._repository.archive import Archive
from artsync._repository.chunk_index import ChunkIndex, ChunkTables, select_likely_sources
from artsync._repository.chunked_file import (
    ChunkBatch,
    ChunkedFile,
    MemberSource,
    RepackSource,
    WeakHash,
    meets_dedup_threshold,
)
from artsync._repository.chunker import fits_in_one_part, group_chunks_by_part
from artsync._repository.extents import ExtentRelocation, get_file_extents, select_extents_kept_on_append
from artsync._repository.grouping import LARGE_FILE_BYTES, MAX_HEAD_BYTES, split_into_bundles
from artsync._repository.part_allocator import PartAllocator
from artsync._repository.part_index import Part
from artsync._repository.version_update import CommitOptions, VersionUpdate
from artsync._storage.base import ColdStorageError
from artsync._tree import Entry
from artsync._workspace.file_comparer import ChangeType
from artsync._zip.manifest import CHUNK_MEMBER_PREFIX, Extent, FileLocation

# A log's tail that has its own part is freed when it is merged. But each part costs a write.
_MAX_SEPARATE_TAILS = 8


class PartSpec(NamedTuple):
    """The members of one part to write. Those that are not in `member_sources` are plain files."""

    entries: list[Entry]
    member_sources: Mapping[str, MemberSource] = frozendict()

    @property
    def has_files(self) -> bool:
        """Whether the members are complete files, rather than batches of chunks."""
        return not self.entries[0].path.startswith(CHUNK_MEMBER_PREFIX)


class Deduplicator:
    """Plans uploads in rounds: `start_round`, `plan_parts`, `register_part` for each part, and `finish_round`."""

    def __init__(
        self, update: VersionUpdate, options: CommitOptions, clock: Clock, allocator: PartAllocator, parts_key: str
    ) -> None:
        """Deduplicate the files of `update`, and report their locations to `allocator`."""
        self._update = update
        self._clock = clock
        self._allocator = allocator
        self._previous = update.previous if update.previous and update.previous.parts_key else None
        self.chunk_index = ChunkIndex(options.state, parts_key)
        self.appended_paths: set[str] = set()
        self._chunked_files: dict[str, ChunkedFile] = {}
        self._round_files: dict[str, ChunkedFile] = {}

    def start_round(self, entries: Sequence[Entry]) -> list[Entry]:
        """Chunk the large `entries`, and return the entries to group into parts in this round.

        A file that resembles another is deferred, once, until that one is stored. Appends are planned separately.
        """
        large_entries = [
            entry for entry in entries if entry.size >= MAX_HEAD_BYTES and self._update.is_on_disk(entry.path)
        ]
        seen_paths = set(self._chunked_files)
        new_entries = [entry for entry in large_entries if entry.path not in seen_paths]
        for file in map_in_parallel(self._chunk_file, new_entries, self._clock, get_thread_count()):
            if file:
                self._chunked_files[file.entry.path] = file
        files = [self._chunked_files[entry.path] for entry in large_entries if entry.path in self._chunked_files]
        self._match_stored_chunks(files)
        self._round_files = self._select_round_files(files, seen_paths)
        excluded_paths = (self._chunked_files.keys() - self._round_files.keys()) | self.appended_paths
        return [entry for entry in entries if entry.path not in excluded_paths]

    def plan_parts(self, groups: Iterable[list[Entry]]) -> Iterator[PartSpec]:
        """Yield the parts for this round's `groups` of files, and then those for the tails of appended files."""
        total_bytes = sum(file.unsent_bytes for file in self._round_files.values())
        remaining_bytes = total_bytes

        def split_into_batches(file: ChunkedFile) -> list[ChunkBatch]:
            nonlocal remaining_bytes
            chunk_groups = group_chunks_by_part(file.unsent_chunks, total_bytes, remaining_bytes)
            batches = [ChunkBatch(file, chunks) for chunks in chunk_groups]
            remaining_bytes -= sum(batch.size for batch in batches)
            return batches

        for group in groups:
            file = self._round_files.get(group[0].path)
            if not file:
                yield PartSpec(group)
            elif fits_in_one_part(file.entry.size) and not file.is_partly_stored:
                del self._round_files[file.entry.path]
                remaining_bytes -= file.entry.size
                yield PartSpec(group, {file.entry.path: ChunkBatch(file, file.chunks, is_complete_file=True)})
            else:
                file.prepare_parallel_upload()
                for batch in split_into_batches(file):
                    yield _build_chunk_part([batch])

        tail_batches = []
        for path, file in self._round_files.items():
            if path in self.appended_paths:
                tail_batches += split_into_batches(file)
        if len(tail_batches) > _MAX_SEPARATE_TAILS:
            yield from map(_build_chunk_part, split_into_bundles(tail_batches))
        else:
            for batch in tail_batches:
                yield _build_chunk_part([batch])

    def plan_repacked_parts(self) -> Iterator[PartSpec]:
        """Yield a part with the used ranges of each old part that is mostly unused."""
        previous = self._previous
        for part_number, ranges in self._allocator.find_ranges_to_repack().items():
            if not previous or part_number >= len(previous.parts):
                continue
            part_info = previous.part_finder.find_parts([part_number])[part_number]
            if not part_info:
                continue
            with suppress(CorruptArchiveError, ColdStorageError):
                part_zip = Archive(previous.store, self._clock, part_info)
                sources = []
                for member in sorted({extent.member for extent in ranges}):
                    sources.append(RepackSource(part_zip, [extent for extent in ranges if extent.member == member]))
                yield _build_chunk_part(sources)

    def register_part(self, spec: PartSpec, part_number: int, part: Part, chunk_tables: ChunkTables) -> None:
        """Record that `spec` has been stored as `part`, which has `part_number` and `chunk_tables`."""
        self.chunk_index.add_part(part_number, part, chunk_tables)
        for member, source in spec.member_sources.items():
            if isinstance(source, ChunkBatch):
                source.file.record_stored_chunks(source.chunks, part_number, member)
            else:
                relocation = ExtentRelocation(source.ranges, [Extent(part_number, member, 0, source.size)])
                self._allocator.relocate_extents(relocation, {source.ranges[0].part})

    def finish_round(self) -> list[Entry]:
        """Allocate this round's chunked files, and return their entries with digests."""
        allocator = self._allocator
        for path, file in self._round_files.items():
            digest, extents = file.get_digest_and_extents()
            allocator.allocate_file(path, digest, FileLocation(extents=extents))
            if self._previous and path in self._update.damaged_paths and self._previous.entries[path].digest == digest:
                # This repairs the other files that shared the lost chunks, even if they are not on disk.
                relocation = ExtentRelocation(self._get_previous_extents(path), extents)
                allocator.relocate_extents(relocation, allocator.damaged_parts)
        return [allocator.entries[path] for path in self._round_files]

    def _chunk_file(self, entry: Entry) -> ChunkedFile | None:
        """Chunk `entry`, unless it is too small and is not an append."""
        disk = self._update.local_files
        assert disk
        previous = self._previous
        path = entry.path
        old_entry = previous.entries[path] if previous and path in previous.locations else None
        is_damaged = path in self._update.damaged_paths
        if old_entry and not is_damaged and self._is_appended(old_entry, entry):
            kept_extents = select_extents_kept_on_append(self._get_previous_extents(path), entry.size - old_entry.size)
            if kept_extents or entry.size >= LARGE_FILE_BYTES:
                file = ChunkedFile(disk.reader, self._clock, entry, kept_extents)
                file.compute_digests(expected_prefix=old_entry)
                self.appended_paths.add(path)
                return file
        if entry.size < LARGE_FILE_BYTES:
            return None
        file = ChunkedFile(disk.reader, self._clock, entry)
        if old_entry and is_damaged and old_entry.size == entry.size:
            old_extents = self._get_previous_extents(path)
            if len(old_extents) > 1:
                file.reuse_undamaged_chunks(old_entry, old_extents, self._allocator.damaged_parts)
        return file

    def _is_appended(self, old_entry: Entry, entry: Entry) -> bool:
        disk = self._update.local_files
        assert disk and self._previous
        if not MAX_HEAD_BYTES <= old_entry.size < entry.size:
            return False
        return disk.compare_file(old_entry, self._previous.samples.get(entry.path)) is ChangeType.APPENDED

    def _match_stored_chunks(self, files: list[ChunkedFile]) -> None:
        """Find the chunks of `files` that are already stored. A file is hashed only if its weak hashes match."""
        self._load_likely_sources([file.entry for file in files if not file.is_partly_stored])
        similar_files = []
        for file in files:
            if file.entry.path not in self.appended_paths and file.resembles(self.chunk_index.weak_hashes):
                similar_files.append(file)

        def reuse_chunks(file: ChunkedFile) -> None:
            file.reuse_stored_chunks(self.chunk_index.extents_by_digest)

        map_in_parallel(reuse_chunks, similar_files, self._clock, get_thread_count())

    def _select_round_files(self, files: list[ChunkedFile], seen_paths: set[str]) -> dict[str, ChunkedFile]:
        """Return the `files` to upload now, newest first. Those in `seen_paths` have been deferred already."""
        round_files = {}
        round_hashes: set[WeakHash] = set()
        for file in sorted(files, key=lambda file: -file.entry.mtime_ns):
            path = file.entry.path
            if path in seen_paths or path in self.appended_paths or not file.resembles(round_hashes):
                round_files[path] = file
                round_hashes |= file.get_weak_hashes()
        deferred_files = [file for file in files if file.entry.path not in round_files]
        saved_bytes = sum(file.count_matching_bytes(round_hashes) for file in deferred_files)
        if meets_dedup_threshold(saved_bytes, sum(file.unsent_bytes for file in files)):
            return round_files
        return {file.entry.path: file for file in files}  # The link idles between rounds.

    def _get_previous_extents(self, path: str) -> tuple[Extent, ...]:
        assert self._previous
        location = self._previous.locations.get(path)
        return get_file_extents(path, location, self._previous.entries[path].size) if location else ()

    def _load_likely_sources(self, entries: Iterable[Entry]) -> None:
        """Add to the chunk index the parts of the archived files that `entries` most likely share chunks with."""
        previous = self._previous
        if not previous:
            return
        archived_entries = (previous.entries[path] for path in previous.locations)
        large_entries = [entry for entry in archived_entries if entry.size >= LARGE_FILE_BYTES]
        part_numbers: set[int] = set()
        for entry in entries:
            for path in select_likely_sources(entry, large_entries):
                part_numbers.update(previous.locations[path].part_numbers)
        self.chunk_index.load_parts(previous, part_numbers - self._allocator.damaged_parts)


def _build_chunk_part(sources: Sequence[MemberSource]) -> PartSpec:
    sources_by_member = {f"{CHUNK_MEMBER_PREFIX}{index}": source for index, source in enumerate(sources)}
    entries = [Entry(member, "file", source.size) for member, source in sources_by_member.items()]
    return PartSpec(entries, sources_by_member)
