"""A large file while it is uploaded in chunks, and the sources of the zip members that hold chunks."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass

from blake3 import blake3

from artsync._clock import Clock
from artsync._repository.archive import Archive
from artsync._repository.chunker import MIN_SHARED_CHUNK_BYTES, split_at_fixed_offsets, split_into_chunks
from artsync._repository.extents import ExtentRelocation, merge_adjacent_extents, slice_extents
from artsync._tree import Entry
from artsync._workspace.source_reader import FileModifiedError, SourceReader
from artsync._zip.digest import BLAKE3_PREFIX, ContentHasher, UnorderedHasher, get_digest_prefix
from artsync._zip.manifest import Chunk, Extent

type WeakHash = tuple[int, int]  # A chunk's size, and the CRC of a sample of it.

_MIN_SHARED_DIVISOR = 20
_PLACEHOLDER_PART_NUMBER = -1


def meets_dedup_threshold(shared_bytes: int, total_bytes: int) -> bool:
    """Return whether `shared_bytes` is at least 5% of `total_bytes`. Below that, nothing is deduplicated."""
    return shared_bytes * _MIN_SHARED_DIVISOR >= total_bytes


class ChunkedFile:
    """A file's chunks, and where each is stored once it is. A chunk's `start` is its offset in the file."""

    def __init__(self, reader: SourceReader, clock: Clock, entry: Entry, prefix_extents: Sequence[Extent] = ()) -> None:
        """Chunk `entry`, read through `reader`, except for its start if `prefix_extents` already hold that."""
        self._reader = reader
        self._clock = clock
        self.entry = entry
        self._prefix_extents = prefix_extents
        with reader.open_source(entry.path) as file:
            if prefix_extents:
                spans = split_at_fixed_offsets(sum(extent.size for extent in prefix_extents), entry.size)
            else:
                spans = split_into_chunks(file, entry.size)
        midpoints = [offset + size // 2 for offset, size in spans if size >= MIN_SHARED_CHUNK_BYTES]
        sample_crcs = reader.compute_sample_crcs(entry.path, midpoints)
        self.chunks = [Chunk(offset, size, sample_crcs.get(offset + size // 2, 0)) for offset, size in spans]
        self._extents_by_offset: dict[int, Iterable[Extent]] = {}
        # A file keeps its kind of digest, since directories' indexes identify it by that.
        self._digest_kind = get_digest_prefix(entry.digest or BLAKE3_PREFIX)
        self._digest = ""
        self._scattered_digest = UnorderedHasher(entry.size)

    @property
    def unsent_chunks(self) -> list[Chunk]:
        """The chunks that are not stored yet."""
        return [chunk for chunk in self.chunks if chunk.start not in self._extents_by_offset]

    @property
    def unsent_bytes(self) -> int:
        """The total size of `unsent_chunks`."""
        return sum(chunk.size for chunk in self.unsent_chunks)

    @property
    def is_partly_stored(self) -> bool:
        """Whether a part already holds any range of the file."""
        return bool(self._prefix_extents or self._extents_by_offset)

    def get_weak_hashes(self) -> set[WeakHash]:
        """Return the weak hashes of the unsent chunks that are large enough to share."""
        return {chunk.weak_hash for chunk in self.unsent_chunks if chunk.size >= MIN_SHARED_CHUNK_BYTES}

    def count_matching_bytes(self, weak_hashes: Set[WeakHash]) -> int:
        """Return the total size of the unsent chunks that have one of `weak_hashes`."""
        return sum(chunk.size for chunk in self.unsent_chunks if chunk.weak_hash in weak_hashes)

    def resembles(self, weak_hashes: Set[WeakHash]) -> bool:
        """Return whether enough of the file matches `weak_hashes` for deduplication to be worthwhile."""
        return meets_dedup_threshold(self.count_matching_bytes(weak_hashes), self.entry.size)

    def reuse_stored_chunks(self, extents_by_digest: Mapping[str, Extent]) -> None:
        """Hash the file, and refer to the chunks in `extents_by_digest` if they cover enough of it."""
        self.compute_digests()
        stored_chunks = [chunk for chunk in self.unsent_chunks if chunk.digest in extents_by_digest]
        if meets_dedup_threshold(sum(chunk.size for chunk in stored_chunks), self.entry.size):
            for chunk in stored_chunks:
                self._extents_by_offset[chunk.start] = [extents_by_digest[chunk.digest]]

    def reuse_undamaged_chunks(self, old_entry: Entry, old_extents: Sequence[Extent], damaged_parts: Set[int]) -> None:
        """If the file still equals `old_entry`, refer to its `old_extents` outside `damaged_parts`."""
        self.compute_digests()
        if self._digest != old_entry.digest:
            return
        for chunk in self.chunks:
            extents = list(slice_extents(old_extents, chunk.start, chunk.size))
            if damaged_parts.isdisjoint(extent.part for extent in extents):
                self._extents_by_offset[chunk.start] = extents

    def prepare_parallel_upload(self) -> None:
        """Hash the file now, unless its kind of digest can be computed out of order during the upload."""
        if self._digest_kind != BLAKE3_PREFIX:
            self.compute_digests()

    def compute_digests(self, expected_prefix: Entry | None = None) -> None:
        """Hash the file and each chunk, once. Whatever is uploaded later must match.

        Raises FileModifiedError if the file does not start with the content of `expected_prefix`.
        """
        if self._digest:
            return
        file_digest = ContentHasher(self._digest_kind)
        prefix_digest = ContentHasher(expected_prefix.digest if expected_prefix else "")
        prefix_bytes = expected_prefix.size if expected_prefix else 0
        first_chunk_offset = self.chunks[0].start
        spans = [(0, first_chunk_offset), (first_chunk_offset, self.entry.size - first_chunk_offset)]

        def read_and_hash() -> Iterator[bytes]:
            for offset, block in self._reader.read_scanned_ranges(self.entry.path, spans):
                self._clock.check_cancelled()
                file_digest.update(block)
                if offset < prefix_bytes:
                    prefix_digest.update(memoryview(block)[: prefix_bytes - offset])
                if offset >= first_chunk_offset:
                    yield block

        chunk_table: list[Chunk] = []
        for _ in _hash_chunks(self.chunks, read_and_hash(), chunk_table):
            pass
        if expected_prefix and prefix_digest.get_digest() != expected_prefix.digest:
            raise self._build_modified_error()
        self.chunks = [chunk._replace(digest=row.digest) for chunk, row in zip(self.chunks, chunk_table, strict=True)]
        self._digest = file_digest.get_digest()

    def read_chunks(
        self, chunks: Sequence[Chunk], chunk_table: list[Chunk], *, is_complete_file: bool
    ) -> Iterator[bytes]:
        """Yield the bytes of `chunks`, and append a row for each to `chunk_table`.

        With `is_complete_file`, the zip writer hashes the file. Raises FileModifiedError if a hashed chunk has changed.
        """
        ranges = merge_adjacent_extents(Extent(0, "", chunk.start, chunk.size) for chunk in chunks)
        spans = [(extent.start, extent.size) for extent in ranges]

        def read_and_hash() -> Iterator[bytes]:
            for offset, block in self._reader.read_scanned_ranges(self.entry.path, spans):
                if not self._digest and not is_complete_file:
                    self._scattered_digest.add_block(offset, block)
                yield block

        yield from _hash_chunks(chunks, read_and_hash(), chunk_table)
        for chunk, row in zip(chunks, chunk_table, strict=True):
            if chunk.digest and chunk.digest != row.digest:
                raise self._build_modified_error()

    def record_stored_chunks(self, chunks: Sequence[Chunk], part_number: int, member: str) -> None:
        """Record that `member` of the part `part_number` is the concatenation of `chunks`."""
        member_offset = 0
        for chunk in chunks:
            self._extents_by_offset[chunk.start] = [Extent(part_number, member, member_offset, chunk.size)]
            member_offset += chunk.size

    def get_digest_and_extents(self) -> tuple[str, tuple[Extent, ...]]:
        """Return the file's digest and extents. Every chunk must be stored."""
        extents = list(self._prefix_extents)
        for chunk in self.chunks:
            extents += self._extents_by_offset[chunk.start]
        return self._digest or self._scattered_digest.get_digest(), merge_adjacent_extents(extents)

    def _build_modified_error(self) -> FileModifiedError:
        return FileModifiedError(self.entry.path, f"{self._reader.root}/{self.entry.path}")


@dataclass(frozen=True)
class ChunkBatch:
    """Chunks of one file, which become one member of a part."""

    file: ChunkedFile
    chunks: Sequence[Chunk]
    is_complete_file: bool = False

    @property
    def size(self) -> int:
        """The size of the member."""
        return sum(chunk.size for chunk in self.chunks)

    @property
    def signature(self) -> Sequence[object]:
        """Identifies the member in the hash that names its part."""
        return [(chunk.start, chunk.size) for chunk in self.chunks]

    def read_blocks(self, chunk_table: list[Chunk]) -> Iterator[bytes]:
        """Yield the member's content, and append its chunks to `chunk_table`."""
        return self.file.read_chunks(self.chunks, chunk_table, is_complete_file=self.is_complete_file)


@dataclass(frozen=True)
class RepackSource:
    """The ranges that are still used of one member of a part that is being repacked."""

    part_zip: Archive
    ranges: Sequence[Extent]

    @property
    def size(self) -> int:
        """The size of the new member."""
        return sum(extent.size for extent in self.ranges)

    @property
    def signature(self) -> Sequence[object]:
        """Identifies the member in the hash that names its part."""
        return [self.part_zip.name, *((extent.member, extent.start, extent.size) for extent in self.ranges)]

    def read_blocks(self, chunk_table: list[Chunk]) -> Iterator[bytes]:
        """Yield the new member's content, and append the chunks that it keeps to `chunk_table`."""
        member = self.ranges[0].member
        offset = 0
        for block in self.part_zip.read_file(member):  # To the end, where its digest is checked.
            for extent in self.ranges:
                start = max(extent.start - offset, 0)
                end = max(extent.start + extent.size - offset, 0)
                if used_data := block[start:end]:
                    yield used_data
            offset += len(block)
        if not self.part_zip.manifest:
            return
        relocation = ExtentRelocation(self.ranges, [Extent(_PLACEHOLDER_PART_NUMBER, "", 0, self.size)])
        for chunk in self.part_zip.manifest.chunks.get(member, ()):
            (new_extent,) = relocation.translate_extent(Extent(self.ranges[0].part, member, chunk.start, chunk.size))
            if new_extent.part == _PLACEHOLDER_PART_NUMBER:
                chunk_table.append(chunk._replace(start=new_extent.start))


type MemberSource = ChunkBatch | RepackSource


def _hash_chunks(chunks: Sequence[Chunk], blocks: Iterable[bytes], chunk_table: list[Chunk]) -> Iterator[bytes]:
    """Yield `blocks`, the bytes of `chunks`. Append each chunk to `chunk_table`, with its digest and offset in them."""
    pending_chunks = iter(chunks)
    chunk = next(pending_chunks)
    chunk_offset = 0
    digest = blake3()
    hashed_bytes = 0
    for block in blocks:
        unhashed_data = memoryview(block)
        while chunk_data := unhashed_data[: chunk.size - hashed_bytes]:
            digest.update(chunk_data)
            unhashed_data = unhashed_data[len(chunk_data) :]
            hashed_bytes += len(chunk_data)
            if hashed_bytes == chunk.size:
                chunk_table.append(chunk._replace(start=chunk_offset, digest=digest.hexdigest()))
                chunk_offset += hashed_bytes
                chunk = next(pending_chunks, chunk)
                digest = blake3()
                hashed_bytes = 0
        yield block
