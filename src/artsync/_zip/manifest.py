"""The manifest: a JSON member that lists an archive's entries, their locations, and the run's origin."""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from json.encoder import encode_basestring_ascii as quote_json
from typing import Any, NamedTuple

from artsync._disk import BLOCK_BYTES
from artsync._errors import CorruptArchiveError
from artsync._tree import METADATA_DIRECTORY, Entry, EntryKind, ProbeResults
from artsync._zip.codec import count_blocks
from artsync._zip.digest import BLAKE3_PREFIX, CRC32_PREFIX, SHA256_PREFIX, get_digest_prefix

LATEST_FORMAT_VERSION = 3
MANIFEST_PATH = f"{METADATA_DIRECTORY}/manifest.json"
# 0.2.0 would restore a head of a newer format as a plain zip, and start a trainer on that incomplete run. It refuses
# any zip that has a file of this name in a top-level directory.
VERSION_GUARD_MEMBER = f"needs-artsync-0.3/{METADATA_DIRECTORY}"
CHUNK_MEMBER_PREFIX = (
    f"{METADATA_DIRECTORY}/pieces/"  # The members that hold chunks of files. Their own digest is a CRC.
)
_DEFAULT_CHUNK_MEMBER = f"{CHUNK_MEMBER_PREFIX}0"

MAX_ENTRIES = 2_000_000
MAX_METADATA_BYTES = 2**29  # For the manifest, and for the zip's central directory.

_CORE_KEYS = ("format", "origin", "outcome", "entries")
_ENTRIES_OPENING = b' "entries": ['
_ENTRY_KINDS: dict[str, EntryKind] = {"file": "file", "dir": "dir", "link": "link"}
_HEX_DIGEST = re.compile("[0-9a-f]{64}")
_DIGEST_KEYS = {SHA256_PREFIX: "sha256", BLAKE3_PREFIX: "blake3", CRC32_PREFIX: "crc32"}
_PARSE_BATCH_BYTES = 2**16
_MAX_LINE_BYTES = 2**22
_MAX_INTERNED_INTEGERS = 4096
_MIN_FILE_KEY_COUNT = 6


class Extent(NamedTuple):
    """A byte range of a member of a part."""

    part: int
    member: str
    start: int
    size: int


class FileLocation(NamedTuple):
    """The location of a file that is stored in other zips: as a member of one `part`, or as `extents`."""

    part: int = -1
    path: str = ""  # Its path in the part, if that differs, as for a `last.pt` that is a copy of `epoch-9.pt`.
    extents: tuple[Extent, ...] = ()

    @property
    def part_numbers(self) -> list[int]:
        """The sorted numbers of the parts that hold the file."""
        if self.extents:
            return sorted({extent.part for extent in self.extents})
        return [self.part]

    def renumber_parts(self, new_numbers: Mapping[int, int] | Sequence[int]) -> FileLocation:
        """Return this location with each part number `n` replaced by `new_numbers[n]`."""
        if self.extents:
            return FileLocation(
                extents=tuple(extent._replace(part=new_numbers[extent.part]) for extent in self.extents)
            )
        return FileLocation(new_numbers[self.part], self.path)


class Chunk(NamedTuple):
    """A byte range of a member that another file may share, such as a tensor. It is stored as an array."""

    start: int
    size: int
    sample_crc: int  # A CRC of sampled bytes.
    digest: str = ""  # Plain BLAKE3, without leaves or a prefix.

    @property
    def weak_hash(self) -> tuple[int, int]:
        """A cheap key. Chunks whose keys differ have different content."""
        return self.size, self.sample_crc


@dataclass
class Manifest:
    """A decoded manifest. Optional attributes of entries are in separate collections, by path."""

    origin: dict[str, str]
    entries: dict[str, Entry] = field(default_factory=dict)
    member_names: dict[str, str] = field(default_factory=dict)  # The member name of each path that is not UTF-8.
    probe_results: ProbeResults = field(default_factory=dict)
    outcome: dict[str, Any] | None = None  # How the command under `artsync run` ended.
    format_version: int = 1
    extra_fields: dict[str, Any] = field(default_factory=dict)  # All other top-level keys, not validated.
    only_copy_paths: set[str] = field(default_factory=set)
    sample_digests: dict[str, str] = field(default_factory=dict)
    locations: dict[str, FileLocation] = field(default_factory=dict)
    content_generations: dict[str, int] = field(
        default_factory=dict
    )  # The generation that first held each file's content.
    append_generations: dict[str, int] = field(
        default_factory=dict
    )  # The generation since which a file was only appended to.
    sha256_digests: dict[str, str] = field(
        default_factory=dict
    )  # Format 1 needs one beside a digest of another algorithm.
    chunks: dict[str, list[Chunk]] = field(default_factory=dict)
    block_offsets: dict[str, list[int]] = field(default_factory=dict)  # The zip offsets of a member's block boundaries.

    def encode(self) -> Iterator[bytes]:
        """Yield JSON with one entry to a line. It omits the current time, so the same run gives the same bytes."""
        header = _select_extra_fields(self.extra_fields)
        header |= {"format": self.format_version, "origin": self.origin, "outcome": self.outcome}
        yield json.dumps(header, sort_keys=True).removesuffix("}").encode() + b"," + _ENTRIES_OPENING
        separator = ""
        for entry in self.entries.values():
            yield f"{separator}\n{{{self._encode_entry_fields(entry)}}}".encode()
            separator = ","
        yield b"\n]}\n"

    def _encode_entry_fields(self, entry: Entry) -> str:
        # Formatted directly, since `json.dumps` takes several times as long for each of a run's 300,000 files.
        path = entry.path
        text = f'"path": {quote_json(path)}, "type": "{entry.kind}", "mode": {entry.mode}, "mtime_ns": {entry.mtime_ns}'
        if entry.kind == "file":
            prefix = get_digest_prefix(entry.digest)
            text += f', "size": {entry.size}, "{_DIGEST_KEYS[prefix]}": {quote_json(entry.digest[len(prefix) :])}'
            if path in self.sha256_digests:
                text += f', "sha256": "{self.sha256_digests[path]}"'
        elif entry.kind == "link":
            text += f', "target": {quote_json(entry.target)}'
        if entry.allocated_bytes is not None:
            text += f', "allocated": {entry.allocated_bytes}'
        if path in self.member_names:
            text += f', "member": {quote_json(self.member_names[path])}'
        if path in self.only_copy_paths:
            text += ', "kept": true'
        if path in self.sample_digests:
            text += f', "sample": {quote_json(self.sample_digests[path])}'
        if location := self.locations.get(path):
            text += _encode_location_fields(location)
        if path in self.content_generations:
            text += f', "since": {self.content_generations[path]}'
        if path in self.append_generations:
            text += f', "grown": {self.append_generations[path]}'
        if path in self.block_offsets:
            text += f', "seeks": {_encode_compact_json(self.block_offsets[path])}'
        if self.chunks.get(path):
            text += f', "pieces": {_encode_compact_json(self.chunks[path])}'
        if path in self.probe_results:
            text += f', "facts": {json.dumps(self.probe_results[path])}'
        return text


class NewerFormatError(Exception):
    """A later release of artsync wrote the manifest."""


class ZipLimitError(Exception):
    """A zip's metadata is too large to hold in memory. The message names it and its size."""


def check_zip_limit(description: str, amount: int, limit: int, unit: str) -> None:
    """Raise ZipLimitError, with `description` and `unit` in its message, if `amount` is above `limit`."""
    if amount > limit:
        raise ZipLimitError(f"{description} of {amount:,} {unit}")


def decode_manifest(blocks: Iterable[bytes]) -> Manifest:
    """Parse the JSON in `blocks`. Raises CorruptArchiveError, NewerFormatError or ZipLimitError.

    A wrong checksum raises at the end of `blocks`, so they are exhausted before a newer format is reported too.
    """
    blocks = iter(blocks)
    try:
        return _ManifestDecoder().decode(blocks)
    except NewerFormatError:
        for _ in blocks:
            pass
        raise
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise CorruptArchiveError(f"its manifest cannot be read ({error!r:.80})") from None


class _ManifestDecoder:
    """Parses and removes batches of entry lines as the text arrives, and then parses the remaining document."""

    def __init__(self) -> None:
        self._manifest = Manifest({})
        # Equal values share one object, to save memory.
        self._interned_locations: dict[FileLocation, FileLocation] = {}
        self._interned_integers: dict[int, int] = {}

    def decode(self, blocks: Iterator[bytes]) -> Manifest:
        buffer = bytearray()
        for block in blocks:
            buffer += block
            if b"\n" in block:
                break
        entries_start = buffer.find(b"\n")
        if entries_start > 0 and _is_standard_first_line(buffer[:entries_start]):
            while self._consume_entry_lines(buffer, entries_start):
                next_block = next(blocks, None)
                if next_block is None:
                    break
                buffer += next_block
        for block in blocks:
            buffer += block
        document = json.loads(buffer)
        self._decode_header(document)
        self._add_entries(_require_type(document["entries"], list))
        return self._manifest

    def _decode_header(self, document: dict[str, Any]) -> None:
        _check_format(document["format"])
        manifest = self._manifest
        manifest.format_version = _require_type(document["format"], int)
        manifest.extra_fields = _select_extra_fields(document)
        origin = document["origin"]
        manifest.origin = {key: _require_type(origin[key], str) for key in ("host", "path")}
        for key in ("relative_path", "project_root", "command_digest"):
            if key in origin:
                manifest.origin[key] = _require_type(origin[key], str)
        manifest.outcome = document["outcome"]
        if manifest.outcome:
            _require_type(manifest.outcome, dict)

    def _consume_entry_lines(self, buffer: bytearray, entries_start: int) -> bool:
        """Return False if the lines are not complete entries, as after an editor has indented them."""
        while (batch_end := buffer.find(b",\n", entries_start + _PARSE_BATCH_BYTES)) >= 0:
            try:
                rows = json.loads(b"[" + buffer[entries_start:batch_end] + b"]")
            except ValueError:
                return False
            del buffer[entries_start : batch_end + 1]
            self._add_entries(rows)
        return len(buffer) - entries_start < _MAX_LINE_BYTES

    def _add_entries(self, rows: list[Any]) -> None:
        for index, row in enumerate(rows):
            if len(self._interned_integers) > _MAX_INTERNED_INTEGERS:
                self._interned_integers.clear()
            self._add_entry(row)
            rows[index] = None  # Frees each row once it has been converted.
        check_zip_limit("a manifest", len(self._manifest.entries), MAX_ENTRIES, "entries")

    def _add_entry(self, row: dict[str, Any]) -> None:
        manifest = self._manifest
        entry = self._decode_entry(row)
        path = entry.path
        manifest.entries[path] = entry
        if "member" in row:
            manifest.member_names[path] = _require_type(row["member"], str)
        if "facts" in row:
            manifest.probe_results[path] = _require_type(row["facts"], dict)
        if "kept" in row and _require_type(row["kept"], bool):
            manifest.only_copy_paths.add(path)
        if "sample" in row:
            manifest.sample_digests[path] = _require_type(row["sample"], str)
        if "since" in row:
            manifest.content_generations[path] = _require_type(row["since"], int)
        if "part" in row:
            location = FileLocation(_require_type(row["part"], int), sys.intern(row.get("from", "")))
            manifest.locations[path] = self._interned_locations.setdefault(location, location)
        if len(row) > _MIN_FILE_KEY_COUNT and entry.size:
            self._add_chunk_fields(path, entry.size, row)

    def _decode_entry(self, row: dict[str, Any]) -> Entry:
        path = sys.intern(row["path"])
        kind = _ENTRY_KINDS[row["type"]]
        mode = row["mode"]
        mtime_ns = row["mtime_ns"]
        size = row.get("size", 0)
        target = row.get("target", "")
        digest = row.get("sha256", "")
        if not (type(size) is type(mode) is type(mtime_ns) is int and type(target) is type(digest) is str):
            raise TypeError(path)
        if "blake3" in row and _HEX_DIGEST.fullmatch(row["blake3"]):
            digest = BLAKE3_PREFIX + row["blake3"]
        elif "crc32" in row and path.startswith(CHUNK_MEMBER_PREFIX):
            digest = CRC32_PREFIX + row["crc32"]
        elif kind == "file" and not _HEX_DIGEST.fullmatch(digest):
            raise ValueError(path)
        allocated = _require_type(row["allocated"], int) if "allocated" in row else None
        intern_integer = self._interned_integers.setdefault
        size = intern_integer(size, size)
        mode = intern_integer(mode, mode)
        mtime_ns = intern_integer(mtime_ns, mtime_ns)
        return Entry(path, kind, size, mtime_ns, mode, target, digest, 0, 0, allocated)

    def _add_chunk_fields(self, path: str, size: int, row: dict[str, Any]) -> None:
        manifest = self._manifest
        if "grown" in row:
            manifest.append_generations[path] = _require_type(row["grown"], int)
        if "extents" in row:
            extents = tuple(_decode_extent(*values) for values in row["extents"])
            if sum(extent.size for extent in extents) != size:
                raise ValueError(path)
            manifest.locations[path] = FileLocation(extents=extents)
        if "seeks" in row:
            offsets = list(map(_require_non_negative, row["seeks"]))
            if len(offsets) != count_blocks(size, BLOCK_BYTES) + 1:
                raise ValueError(path)
            if not all(0 < end - start < 2 * BLOCK_BYTES for start, end in pairwise(offsets)):
                raise ValueError(path)
            manifest.block_offsets[path] = offsets
        if "pieces" in row:
            chunks = [_decode_chunk(*values) for values in row["pieces"]]
            if any(chunk.start + chunk.size > size for chunk in chunks):
                raise ValueError(path)
            manifest.chunks[path] = chunks


def _encode_location_fields(location: FileLocation) -> str:
    if location.extents:
        return f', "extents": {_encode_compact_json(list(map(_encode_extent, location.extents)))}'
    if location.path:
        return f', "part": {location.part}, "from": {quote_json(location.path)}'
    return f', "part": {location.part}'


def _encode_extent(extent: Extent) -> tuple[int | str, ...]:
    if extent.member == _DEFAULT_CHUNK_MEMBER:
        return extent.part, extent.start, extent.size
    return extent.part, extent.start, extent.size, extent.member


def _encode_compact_json(values: Sequence[object]) -> str:
    return json.dumps(values, separators=(",", ":"))


def _decode_extent(part: object, start: object, size: object, member: str = _DEFAULT_CHUNK_MEMBER) -> Extent:
    if not size:
        raise ValueError(size)
    return Extent(
        _require_non_negative(part), sys.intern(member), _require_non_negative(start), _require_non_negative(size)
    )


def _decode_chunk(start: object, size: object, sample_crc: object, digest: object) -> Chunk:
    return Chunk(
        _require_non_negative(start),
        _require_non_negative(size),
        _require_non_negative(sample_crc),
        _require_type(digest, str),
    )


def _is_standard_first_line(line: bytearray) -> bool:
    """Return whether `line` is as artsync writes it: it has the format, and ends by opening the entries."""
    if not line.endswith(_ENTRIES_OPENING):
        return False
    try:
        _check_format(json.loads(line + b"]}")["format"])
    except ValueError, KeyError:
        return False
    return True


def _check_format(format_version: int) -> None:
    if format_version > LATEST_FORMAT_VERSION:
        raise NewerFormatError


def _select_extra_fields(document: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in document.items() if key not in _CORE_KEYS}


def _require_non_negative(value: object) -> int:
    if type(value) is not int or value < 0:
        raise TypeError(value)
    return value


def _require_type(value: Any, expected_type: type) -> Any:
    if not isinstance(value, expected_type):
        raise TypeError(value)
    return value
