"""Parses a zip's central directory as it is downloaded, and stores it compactly."""

import struct
import sys
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import NamedTuple

from artsync._errors import CorruptArchiveError
from artsync._zip.headers import (
    CENTRAL_HEADER,
    CENTRAL_SIGNATURE,
    END_RECORD,
    END_SIGNATURE,
    MAX_UINT32,
    ZIP64_END_RECORD,
    ZIP64_END_SIGNATURE,
    ZIP64_FIELD_TAG,
    ZIP64_LOCATOR,
    ZIP64_LOCATOR_SIGNATURE,
)
from artsync._zip.manifest import MAX_ENTRIES, MAX_METADATA_BYTES, check_zip_limit

_MAX_ZIP_VERSION = 63
_MAX_MEMBERS = MAX_ENTRIES + 1  # The manifest is a member too.
_EXTRA_FIELD_HEADER = struct.Struct("<HH")
_MEMBER_ROW = struct.Struct("<QQQIHH")  # A MemberInfo without its `end_offset`.
_SHARED_FIELD_COUNT = 6  # CentralRecord and MemberInfo start with the same fields.


class CentralDirectoryBounds(NamedTuple):
    """The byte range of the central directory."""

    start: int
    end: int
    offset_shift: int  # To add to each stored offset if data precedes the zip, as in a self-extracting archive.


class MemberInfo(NamedTuple):
    """The fields that are needed to read a member."""

    offset: int
    compressed_size: int
    size: int
    crc: int
    method: int
    flags: int
    end_offset: int  # Where the next member starts.


class CentralRecord(NamedTuple):
    """One member's record in the central directory."""

    offset: int
    compressed_size: int
    size: int
    crc: int
    method: int
    flags: int
    name: bytes
    extra_fields: dict[int, bytes]  # By tag.
    host_system: int
    attributes: int
    dos_time: int

    def to_member_info(self, end_offset: int) -> MemberInfo:
        """Return the MemberInfo of this member, which ends at `end_offset`."""
        return MemberInfo._make((*self[:_SHARED_FIELD_COUNT], end_offset))


def find_central_directory(tail: bytes, tail_offset: int) -> CentralDirectoryBounds:
    """Parse the end records in `tail`, the bytes of the zip from `tail_offset` on.

    The limits are checked here, so that an oversized central directory is never downloaded.
    """
    search_end = max(len(tail) - END_RECORD.size + len(END_SIGNATURE), 0)
    end_position = tail.rfind(END_SIGNATURE, 0, search_end)
    if end_position < 0:
        raise CorruptArchiveError("it has no end record")
    member_count, size, stored_offset = END_RECORD.unpack_from(tail, end_position)[4:7]

    locator_position = end_position - ZIP64_LOCATOR.size
    zip64_position = locator_position - ZIP64_END_RECORD.size
    if (
        zip64_position >= 0
        and tail.startswith(ZIP64_END_SIGNATURE, zip64_position)
        and tail.startswith(ZIP64_LOCATOR_SIGNATURE, locator_position)
    ):
        _, disk_number, _, disk_count = ZIP64_LOCATOR.unpack_from(tail, locator_position)
        if disk_number or disk_count > 1:
            raise CorruptArchiveError("it is one volume of a split zip")
        member_count, size, stored_offset = ZIP64_END_RECORD.unpack_from(tail, zip64_position)[7:10]
        end_position = zip64_position

    check_zip_limit("an index", member_count, _MAX_MEMBERS, "entries")
    check_zip_limit("an index", size, MAX_METADATA_BYTES, "bytes")
    start = tail_offset + end_position - size
    if start < 0:
        raise CorruptArchiveError("its index starts before the file does")
    return CentralDirectoryBounds(start, start + size, start - stored_offset)


def parse_records(blocks: Iterable[bytes | memoryview], bounds: CentralDirectoryBounds) -> Iterator[CentralRecord]:
    """Yield the records in `blocks`, which are bytes of the central directory at `bounds`."""
    buffer = b""
    for block in blocks:
        buffer += block
        position = 0
        while (name_start := position + CENTRAL_HEADER.size) <= len(buffer):
            fields = CENTRAL_HEADER.unpack_from(buffer, position)
            signature, made_by, version, flags, method, dos_time, crc, compressed_size, size = fields[:9]
            name_length, extra_length, comment_length, _, _, attributes, offset = fields[9:]
            if signature != CENTRAL_SIGNATURE or version & 0xFF > _MAX_ZIP_VERSION:
                raise CorruptArchiveError("its index cannot be read")
            extra_start = name_start + name_length
            record_end = extra_start + extra_length + comment_length
            if record_end > len(buffer):
                break
            name = buffer[name_start:extra_start]
            extra_fields = _parse_extra_fields(buffer[extra_start : extra_start + extra_length])
            if ZIP64_FIELD_TAG in extra_fields:
                zip64_field = extra_fields[ZIP64_FIELD_TAG]
                size, compressed_size, offset = _resolve_zip64_values((size, compressed_size, offset), zip64_field)
            offset += bounds.offset_shift
            if not 0 <= offset < bounds.start:
                raise CorruptArchiveError("its members overlap")
            host_system = made_by >> 8
            yield CentralRecord(
                offset, compressed_size, size, crc, method, flags, name, extra_fields, host_system, attributes, dos_time
            )
            position = record_end
        buffer = buffer[position:]
    if buffer:
        raise CorruptArchiveError("its index is truncated")


class CentralDirectory:
    """The members in `named_records` by index, in about 50 bytes each besides the names.

    The last member ends at `end_offset`.
    """

    def __init__(self, named_records: Iterable[tuple[str, CentralRecord]], end_offset: int) -> None:
        self.names: list[str] = []
        self._rows = bytearray()
        offsets = array("Q")
        for name, record in named_records:
            self.names.append(sys.intern(name))  # The manifest and a scan hold the same strings.
            self._rows += _MEMBER_ROW.pack(*record[:_SHARED_FIELD_COUNT])
            offsets.append(record.offset)
            check_zip_limit("an index", len(offsets), _MAX_MEMBERS, "entries")
        self._end_offsets = _compute_end_offsets(offsets, end_offset)

    def __getitem__(self, index: int) -> MemberInfo:
        row = _MEMBER_ROW.unpack_from(self._rows, index * _MEMBER_ROW.size)
        return MemberInfo._make((*row, self._end_offsets[index]))


class NameIndex:
    """Maps each of `names` to its index, in a fifth of the memory of a dict. For duplicates, the last one counts."""

    def __init__(self, names: list[str]) -> None:
        self._sorted_names = sorted(names)
        self._indexes = array("I", [0]) * len(names)
        for index, name in enumerate(names):
            self._indexes[bisect_left(self._sorted_names, name)] = index

    def get(self, name: str) -> int | None:
        """Return the index of `name`, or None if it is absent."""
        position = bisect_left(self._sorted_names, name)
        if position < len(self._sorted_names) and self._sorted_names[position] == name:
            return self._indexes[position]
        return None


def _parse_extra_fields(extra: bytes) -> dict[int, bytes]:
    fields = {}
    position = 0
    while (value_start := position + _EXTRA_FIELD_HEADER.size) <= len(extra):
        tag, length = _EXTRA_FIELD_HEADER.unpack_from(extra, position)
        position = value_start + length
        if position > len(extra):
            raise CorruptArchiveError("a field of its index is truncated")
        fields[tag] = extra[value_start:position]
    return fields


def _resolve_zip64_values(values: Iterable[int], zip64_field: bytes) -> Iterator[int]:
    """Yield `values`, with each 32-bit placeholder replaced by the next 64-bit value in `zip64_field`."""
    for value in values:
        if value == MAX_UINT32:
            if len(zip64_field) < 8:
                raise CorruptArchiveError("a field of its index is truncated")
            value = int.from_bytes(zip64_field[:8], "little")
            zip64_field = zip64_field[8:]
        yield value


def _compute_end_offsets(offsets: array[int], end_offset: int) -> array[int]:
    """Return the start of the member after each of `offsets`. To save memory, `offsets` may be modified and reused."""
    if all(first < second for first, second in pairwise(offsets)):
        offsets.append(end_offset)
        del offsets[0]
        return offsets
    next_offsets = dict(pairwise(chain(sorted(offsets), [end_offset])))
    if len(next_offsets) < len(offsets):
        raise CorruptArchiveError("its members overlap")
    return array("Q", (next_offsets[offset] for offset in offsets))
