"""Arithmetic on extents: the byte ranges of zip members that a file consists of."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from artsync._zip.manifest import Extent, FileLocation

# An append uploads an extent again, unless it is this many times as large as all that follows it, or is large.
_MIN_KEPT_EXTENT_RATIO = 3
_LARGE_EXTENT_BYTES = 32 * 2**20


def get_file_extents(path: str, location: FileLocation, size_bytes: int) -> tuple[Extent, ...]:
    """Return the extents of the file `path` at `location`. An unchunked file has one, of `size_bytes`."""
    return location.extents or (Extent(location.part, location.path or path, 0, size_bytes),)


def merge_adjacent_extents(extents: Iterable[Extent]) -> tuple[Extent, ...]:
    """Return `extents` with each run of contiguous ranges of one member merged."""
    merged: list[Extent] = []
    for extent in extents:
        if merged:
            last = merged[-1]
            if last.part == extent.part and last.member == extent.member and last.start + last.size == extent.start:
                merged[-1] = last._replace(size=last.size + extent.size)
                continue
        merged.append(extent)
    return tuple(merged)


def slice_extents(extents: Iterable[Extent], offset: int, size_bytes: int) -> Iterator[Extent]:
    """Yield the ranges of a file's `extents` that hold `size_bytes` from `offset`."""
    file_offset = 0
    for extent in extents:
        start = max(offset - file_offset, 0)
        end = min(offset + size_bytes - file_offset, extent.size)
        if start < end:
            yield extent._replace(start=extent.start + start, size=end - start)
        file_offset += extent.size


def select_extents_kept_on_append(extents: Sequence[Extent], appended_bytes: int) -> Sequence[Extent]:
    """Return the leading `extents` that stay in place when a file grows by `appended_bytes`.

    The others are uploaded again with the new bytes, so that a log has few extents.
    """
    kept_extents = list(extents)
    tail_bytes = appended_bytes
    while kept_extents and kept_extents[-1].size < min(_MIN_KEPT_EXTENT_RATIO * tail_bytes, _LARGE_EXTENT_BYTES):
        tail_bytes += kept_extents.pop().size
    return kept_extents


def get_used_ranges(extents: Iterable[Extent]) -> dict[int, list[Extent]]:
    """Map each part number to the union of `extents` in it, as sorted and disjoint ranges."""
    ranges_by_part: dict[int, list[Extent]] = defaultdict(list)
    for extent in sorted(set(extents)):
        ranges = ranges_by_part[extent.part]
        last = ranges[-1] if ranges else None
        if last and last.member == extent.member and extent.start <= last.start + last.size:
            ranges[-1] = last._replace(size=max(last.size, extent.start + extent.size - last.start))
        else:
            ranges.append(extent)
    return dict(ranges_by_part)


class ExtentRelocation:
    """Translates the extents of bytes that have been stored again elsewhere."""

    def __init__(self, old_extents: Iterable[Extent], new_extents: Sequence[Extent]) -> None:
        """`old_extents` and `new_extents` must hold the same bytes when each is concatenated."""
        self._new_extents = new_extents
        # For each part number and member: its old extents, each with its offset in the concatenation.
        self._old_extents: dict[tuple[int, str], list[tuple[Extent, int]]] = defaultdict(list)
        offset = 0
        for extent in old_extents:
            self._old_extents[extent.part, extent.member].append((extent, offset))
            offset += extent.size

    def translate_extent(self, extent: Extent) -> Iterable[Extent]:
        """Return the new ranges that hold `extent`, or `extent` itself if it has not moved."""
        for old_extent, offset in self._old_extents.get((extent.part, extent.member), ()):
            if old_extent.start <= extent.start and extent.start + extent.size <= old_extent.start + old_extent.size:
                return slice_extents(self._new_extents, offset + extent.start - old_extent.start, extent.size)
        return [extent]
