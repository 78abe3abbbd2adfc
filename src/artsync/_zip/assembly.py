"""Assembles a file from extents of other zips' members, and fetches only the blocks that contain them."""

from collections import OrderedDict
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

from artsync._concurrency import get_thread_pool
from artsync._disk import BLOCK_BYTES, BlockStream
from artsync._zip.codec import inflate_block, read_ahead
from artsync._zip.manifest import Extent
from artsync._zip.ranges import BlockCursor, ReadRange
from artsync._zip.reader import ZipReader

ReadPartRange = Callable[[int, int, int], BlockStream]  # Takes a part number, a start offset and an end offset.
_BlockKey = tuple[int, str, int]  # A part number, a member, and a block index in that member.

_MAX_CACHED_BLOCKS = 24
_END_OF_EXTENT = b""


@dataclass
class _BlockRequest:
    """Consecutive blocks of one member, which one request fetches."""

    part: int
    member: str
    first_index: int
    block_count: int = 1


@dataclass
class _BlockSlice:
    """A byte range of one block, to copy to the output."""

    key: _BlockKey
    start: int
    end: int
    needs_fetch: bool
    is_last_use: bool = False  # The block leaves the cache afterwards.


@dataclass
class FileAssembler:
    """Produces one file from its `extents` in `part_readers`. The caller must verify the content against its digest."""

    extents: Sequence[Extent]
    part_readers: Mapping[int, ZipReader]
    # In both lists, an Extent is a range of a member that has no block offsets, and so is decoded from its start.
    _slices: list[_BlockSlice | Extent] = field(default_factory=list)
    _requests: list[_BlockRequest | Extent] = field(default_factory=list)

    def __post_init__(self) -> None:
        """Plan the requests and the slices by simulating the LRU cache of decoded blocks."""
        cache: OrderedDict[_BlockKey, _BlockSlice] = OrderedDict()  # Each cached block's latest use.
        for extent in self.extents:
            if self._get_block_offsets(extent.part, extent.member):
                self._plan_extent(extent, cache)
            else:
                self._slices.append(extent)
                self._requests.append(extent)
        for block_slice in cache.values():
            block_slice.is_last_use = True

    def get_read_ranges(self) -> Iterator[tuple[int, int, int]]:
        """Yield the part number, start and end of each read that `read_blocks` makes, in order."""
        for request in self._requests:
            reader = self.part_readers[request.part]
            if isinstance(request, Extent):
                byte_ranges = reader.get_read_ranges([request.member])
            else:
                byte_ranges = reader.get_cursor_ranges(*self._get_byte_range(request))
            for start, end in byte_ranges:
                yield request.part, start, end

    def read_blocks(self, read_part_range: ReadPartRange) -> BlockStream:
        """Yield the file's content, and fetch from the parts with `read_part_range`."""
        cache: dict[_BlockKey, bytes] = {}
        with closing(self._fetch_blocks(read_part_range)) as fetched_blocks:
            pending_blocks = read_ahead(fetched_blocks)
            for block_slice in self._slices:
                if isinstance(block_slice, Extent):
                    while (block := _wait_for_block(next(pending_blocks))) != _END_OF_EXTENT:
                        yield block
                    continue
                if block_slice.needs_fetch:
                    cache[block_slice.key] = _wait_for_block(next(pending_blocks))
                block = cache[block_slice.key]
                if block_slice.is_last_use:
                    del cache[block_slice.key]
                yield block[block_slice.start : block_slice.end]

    def _plan_extent(self, extent: Extent, cache: OrderedDict[_BlockKey, _BlockSlice]) -> None:
        extent_end = extent.start + extent.size
        for block_index in range(extent.start // BLOCK_BYTES, (extent_end - 1) // BLOCK_BYTES + 1):
            key = (extent.part, extent.member, block_index)
            block_start = block_index * BLOCK_BYTES
            block_slice = _BlockSlice(
                key,
                start=max(extent.start - block_start, 0),
                end=min(extent_end - block_start, BLOCK_BYTES),
                needs_fetch=key not in cache,
            )
            self._slices.append(block_slice)
            if block_slice.needs_fetch:
                self._request_block(key)

            cache.pop(key, None)
            if block_slice.end == BLOCK_BYTES:
                block_slice.is_last_use = True
                continue
            cache[key] = block_slice
            if len(cache) > _MAX_CACHED_BLOCKS:
                _, evicted_slice = cache.popitem(last=False)
                evicted_slice.is_last_use = True

    def _request_block(self, key: _BlockKey) -> None:
        """Extend the last request if the block `key` directly follows it, and otherwise add a request."""
        if self._requests and isinstance(previous := self._requests[-1], _BlockRequest):
            next_key = (previous.part, previous.member, previous.first_index + previous.block_count)
            if key == next_key:
                previous.block_count += 1
                return
        self._requests.append(_BlockRequest(*key))

    def _fetch_blocks(self, read_part_range: ReadPartRange) -> Generator[Future[bytes] | bytes]:
        for request in self._requests:
            read_range = partial(read_part_range, request.part)
            if isinstance(request, Extent):
                yield from self._fetch_sequentially(request, read_range)
            else:
                yield from self._fetch_by_offsets(request, read_range)

    def _fetch_sequentially(self, extent: Extent, read_range: ReadRange) -> Generator[bytes]:
        with closing(self.part_readers[extent.part].read_files([extent.member], read_range)) as members:
            cursor = BlockCursor(block for _, content in members for block in content)
            cursor.skip_to(extent.start)
            yield from map(bytes, cursor.read_views(extent.size))
            yield _END_OF_EXTENT

    def _fetch_by_offsets(self, request: _BlockRequest, read_range: ReadRange) -> Generator[Future[bytes]]:
        reader = self.part_readers[request.part]
        offsets = self._get_block_offsets(request.part, request.member)
        member_size = reader.entries[request.member].size
        with closing(reader.open_cursor(*self._get_byte_range(request), read_range)) as cursor:
            for index in range(request.first_index, request.first_index + request.block_count):
                buffers = list(cursor.read_views(offsets[index + 1] - offsets[index]))
                size_bytes = min(member_size - index * BLOCK_BYTES, BLOCK_BYTES)
                yield get_thread_pool().submit(inflate_block, buffers, size_bytes)

    def _get_byte_range(self, request: _BlockRequest) -> tuple[int, int]:
        offsets = self._get_block_offsets(request.part, request.member)
        return offsets[request.first_index], offsets[request.first_index + request.block_count]

    def _get_block_offsets(self, part: int, member: str) -> Sequence[int]:
        manifest = self.part_readers[part].manifest
        if not manifest:
            return ()
        return manifest.block_offsets.get(member, ())


def contains_extent(reader: ZipReader, extent: Extent) -> bool:
    """Return whether the zip of `reader` itself contains all the bytes of `extent`."""
    entry = reader.entries.get(extent.member)
    if not entry or entry.kind != "file" or extent.start + extent.size > entry.size:
        return False
    return reader.manifest is not None and extent.member not in reader.manifest.locations


def _wait_for_block(block: Future[bytes] | bytes) -> bytes:
    return block if isinstance(block, bytes) else block.result()
