"""Encodes the zip format's records, so that streaming readers and seeking readers see the same archive."""

import stat
import struct
import time
from dataclasses import dataclass
from functools import lru_cache

from artsync._tree import Entry

LOCAL_HEADER = struct.Struct("<4sHHHIIIIHH")
CENTRAL_HEADER = struct.Struct("<4sHHHHIIIIHHHHHII")
END_RECORD = struct.Struct("<4sHHHHIIH")
ZIP64_END_RECORD = struct.Struct("<4sQHHIIQQQQ")
ZIP64_LOCATOR = struct.Struct("<4sIQI")

LOCAL_SIGNATURE = b"PK\3\4"
CENTRAL_SIGNATURE = b"PK\1\2"
END_SIGNATURE = b"PK\5\6"
ZIP64_END_SIGNATURE = b"PK\6\6"
ZIP64_LOCATOR_SIGNATURE = b"PK\6\7"
_DESCRIPTOR_SIGNATURE = b"PK\7\x08"

METHOD_STORED = 0
METHOD_DEFLATED = 8

ENCRYPTED_FLAG = 0x1
_DESCRIPTOR_FLAG = 0x8
UTF8_FLAG = 0x800

ZIP64_FIELD_TAG = 0x1
TIMESTAMP_FIELD_TAG = 0x5455
DOS_DIRECTORY_ATTRIBUTE = 0x10

MAX_UINT32 = 0xFFFFFFFF
_MAX_UINT16 = 0xFFFF

_BASE_VERSION = 20
_ZIP64_VERSION = 45
_VERSION_MADE_BY = 3 << 8 | _ZIP64_VERSION  # 3 is Unix.
_ZIP64_END_BODY_BYTES = 44
_FILE_TYPE_BITS = {"file": stat.S_IFREG, "dir": stat.S_IFDIR, "link": stat.S_IFLNK}
_MIN_DOS_TIMESTAMP = 315532800  # The start of 1980.
_MAX_DOS_TIMESTAMP = 4354819198  # The end of 2107.


@dataclass(slots=True)
class MemberHeader:
    """The header fields of a member that is being written."""

    name: bytes
    entry: Entry
    method: int = METHOD_STORED
    has_descriptor: bool = False  # The CRC and sizes follow the data.
    is_zip64: bool = False  # Java infers this from the data, so it is set only if the sizes need 64 bits.
    crc: int = 0
    size: int = 0
    compressed_size: int = 0
    offset: int = 0

    def encode_local_header(self) -> bytes:
        """Return the header that precedes the member's data."""
        dos_time, extra = _encode_timestamp(self.entry.mtime_ns // 10**9)
        version = _ZIP64_VERSION if self.is_zip64 else _BASE_VERSION
        flags = UTF8_FLAG
        crc_and_sizes = (self.crc, self.compressed_size, self.size)
        if self.has_descriptor:
            flags |= _DESCRIPTOR_FLAG
            crc_and_sizes = (0, 0, 0)
            if self.is_zip64:
                crc_and_sizes = (0, MAX_UINT32, MAX_UINT32)
                extra += struct.pack("<HHQQ", ZIP64_FIELD_TAG, 16, 0, 0)
        fixed_fields = LOCAL_HEADER.pack(
            LOCAL_SIGNATURE, version, flags, self.method, dos_time, *crc_and_sizes, len(self.name), len(extra)
        )
        return fixed_fields + self.name + extra

    def encode_descriptor(self) -> bytes:
        """Return the data descriptor, which follows the data of a streamed member."""
        layout = "<4sIQQ" if self.is_zip64 else "<4sIII"
        return struct.pack(layout, _DESCRIPTOR_SIGNATURE, self.crc, self.compressed_size, self.size)

    def encode_central_record(self) -> bytes:
        """Return the member's record in the central directory."""
        dos_time, extra = _encode_timestamp(self.entry.mtime_ns // 10**9)
        version = _BASE_VERSION
        size = self.size
        compressed_size = self.compressed_size
        offset = self.offset
        if self.is_zip64 or size >= MAX_UINT32 or compressed_size >= MAX_UINT32 or offset >= MAX_UINT32:
            extra += struct.pack("<HHQQQ", ZIP64_FIELD_TAG, 24, size, compressed_size, offset)
            version = _ZIP64_VERSION
            size = compressed_size = offset = MAX_UINT32
        flags = UTF8_FLAG | _DESCRIPTOR_FLAG if self.has_descriptor else UTF8_FLAG
        attributes = (_FILE_TYPE_BITS[self.entry.kind] | self.entry.mode) << 16
        if self.entry.kind == "dir":
            attributes |= DOS_DIRECTORY_ATTRIBUTE
        fixed_fields = CENTRAL_HEADER.pack(
            CENTRAL_SIGNATURE,
            _VERSION_MADE_BY,
            version,
            flags,
            self.method,
            dos_time,
            self.crc,
            compressed_size,
            size,
            len(self.name),
            len(extra),
            0,  # Comment length.
            0,  # Disk number.
            0,  # Internal attributes.
            attributes,
            offset,
        )
        return fixed_fields + self.name + extra


def encode_end_records(member_count: int, offset: int, size: int) -> bytes:
    """Return the records that end a zip whose central directory has `member_count`, `offset` and `size`."""
    zip64_records = b""
    if member_count >= _MAX_UINT16 or max(offset, size) >= MAX_UINT32:
        versions = (_VERSION_MADE_BY, _ZIP64_VERSION)
        zip64_records = ZIP64_END_RECORD.pack(
            ZIP64_END_SIGNATURE, _ZIP64_END_BODY_BYTES, *versions, 0, 0, member_count, member_count, size, offset
        )
        zip64_records += ZIP64_LOCATOR.pack(ZIP64_LOCATOR_SIGNATURE, 0, offset + size, 1)
    capped_count = min(member_count, _MAX_UINT16)
    end_record = END_RECORD.pack(
        END_SIGNATURE, 0, 0, capped_count, capped_count, min(size, MAX_UINT32), min(offset, MAX_UINT32), 0
    )
    return zip64_records + end_record


@lru_cache(maxsize=16)
def _encode_timestamp(timestamp: int) -> tuple[int, bytes]:
    """Return the DOS time and the extra field. Both are in UTC, so that the bytes do not depend on the time zone."""
    year, month, day, hour, minute, second, *_ = time.gmtime(
        min(max(timestamp, _MIN_DOS_TIMESTAMP), _MAX_DOS_TIMESTAMP)
    )
    dos_time = (year - 1980) << 25 | month << 21 | day << 16 | hour << 11 | minute << 5 | second // 2
    if not 0 <= timestamp < 2**31:
        return dos_time, b""
    return dos_time, struct.pack("<HHBi", TIMESTAMP_FIELD_TAG, 5, 1, timestamp)
