"""Derives names and entries from the central directory of a zip with no manifest, such as one from `zip -r`."""

import os
import stat
import sys
import time
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from artsync._errors import CorruptArchiveError
from artsync._tree import Entry
from artsync._zip.central_directory import CentralDirectory, CentralRecord, MemberInfo
from artsync._zip.digest import format_crc_digest
from artsync._zip.headers import DOS_DIRECTORY_ATTRIBUTE, TIMESTAMP_FIELD_TAG, UTF8_FLAG

_UNIX_HOST_SYSTEMS = (3, 19)  # 19 is macOS.
_UNICODE_PATH_FIELD_TAG = 0x7075
_MAX_LINK_TARGET_BYTES = 4096


def decode_member_name(record: CentralRecord) -> str:
    """Return the name in `record`, with forward slashes."""
    name = _decode_unicode_path_field(record) or _decode_name_field(record)
    if record.host_system in _UNIX_HOST_SYSTEMS:
        return name
    return name.replace("\\", "/")


class MemberAttributes:
    """The type, mode and mtime of each member, in the order of the central directory."""

    def __init__(self) -> None:
        self._modes = array("H")
        self._mtimes_seconds = array("q")

    def collect_records(self, records: Iterable[CentralRecord]) -> Iterator[tuple[str, CentralRecord]]:
        """Store the attributes of each of `records`, and yield it with its decoded name."""
        for record in records:
            name = decode_member_name(record)
            self._modes.append(_get_mode(name, record))
            self._mtimes_seconds.append(_get_mtime_seconds(record))
            yield name, record

    def find_common_directories(self, central_directory: CentralDirectory) -> list[str]:
        """Return the leading directory names that all members of `central_directory` share."""
        common_names = None
        for index, components in _split_names(central_directory):
            directory_names = components if stat.S_ISDIR(self._modes[index]) else components[:-1]
            if common_names is None:
                common_names = directory_names
            while common_names != directory_names[: len(common_names)]:
                common_names.pop()
        return common_names or []

    def build_entries(
        self, central_directory: CentralDirectory, strip_count: int, read_link: Callable[[MemberInfo], bytes]
    ) -> Iterator[tuple[int, Entry]]:
        """Yield the index and entry of each member of `central_directory`, without `strip_count` leading directories.

        `read_link` returns the content of a link's member, which is its target.
        """
        for index, components in _split_names(central_directory):
            path = sys.intern("/".join(components[strip_count:]))
            if not path:
                continue
            mode = self._modes[index]
            mtime_ns = self._mtimes_seconds[index] * 10**9
            member = central_directory[index]
            if stat.S_ISDIR(mode):
                yield index, Entry(path, "dir", 0, mtime_ns, stat.S_IMODE(mode) or 0o755)
            elif stat.S_ISLNK(mode):
                if member.size > _MAX_LINK_TARGET_BYTES:
                    raise CorruptArchiveError(f"the link {path} is too long")
                yield index, Entry(path, "link", 0, mtime_ns, 0o777, os.fsdecode(read_link(member)))
            else:
                permissions = stat.S_IMODE(mode) or 0o644
                digest = format_crc_digest(member.crc)
                yield index, Entry(path, "file", member.size, mtime_ns, permissions, digest=digest)


def _decode_unicode_path_field(record: CentralRecord) -> str:
    """Decode WinZip's alternative name. It has the CRC of the main name, which reveals a rename by an older tool."""
    field = record.extra_fields.get(_UNICODE_PATH_FIELD_TAG)
    if not field:
        return ""
    expected_prefix = b"\1" + zlib.crc32(record.name).to_bytes(4, "little")
    if field.startswith(expected_prefix):
        with suppress(UnicodeDecodeError):
            return field.removeprefix(expected_prefix).decode()
    return ""


def _decode_name_field(record: CentralRecord) -> str:
    # Many tools write UTF-8 without setting the flag, and a name in a code page is rarely valid UTF-8 by chance.
    try:
        return record.name.decode()
    except UnicodeDecodeError:
        if os.name == "posix" and (record.host_system in _UNIX_HOST_SYSTEMS or record.flags & UTF8_FLAG):
            return os.fsdecode(record.name)  # `zip` writes the file system's own bytes.
        return record.name.decode("cp437")


def _split_names(central_directory: CentralDirectory) -> Iterator[tuple[int, list[str]]]:
    for index, name in enumerate(central_directory.names):
        components = [component for component in name.split("/") if component not in ("", ".")]
        if components and components[0] != "__MACOSX":
            yield index, components


def _get_mode(name: str, record: CentralRecord) -> int:
    unix_mode = record.attributes >> 16 if record.host_system in _UNIX_HOST_SYSTEMS else 0
    has_directory_attribute = stat.S_ISDIR(unix_mode) or record.attributes & DOS_DIRECTORY_ATTRIBUTE
    # Some tools mark a directory by its attributes alone. A member with content is a file, whatever its attributes.
    if name.endswith("/") or (has_directory_attribute and not record.size):
        file_type = stat.S_IFDIR
    elif stat.S_ISLNK(unix_mode):
        file_type = stat.S_IFLNK
    else:
        file_type = stat.S_IFREG
    return file_type | stat.S_IMODE(unix_mode)


def _get_mtime_seconds(record: CentralRecord) -> int:
    # The field has a flags byte, whose lowest bit says that a 32-bit mtime follows.
    field = record.extra_fields.get(TIMESTAMP_FIELD_TAG, b"")
    if len(field) >= 5 and field[0] & 1:
        return int.from_bytes(field[1:5], "little", signed=True)
    dos_time = record.dos_time
    year = 1980 + (dos_time >> 25)
    month = dos_time >> 21 & 15
    day = dos_time >> 16 & 31
    hour = dos_time >> 11 & 31
    minute = dos_time >> 5 & 63
    second = (dos_time & 31) * 2
    return int(time.mktime((year, month, day, hour, minute, second, 0, 0, -1)))
