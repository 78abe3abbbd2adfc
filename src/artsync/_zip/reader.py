"""Reads a zip by byte ranges, and verifies every member that it reads."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, suppress
from itertools import islice
from typing import IO

from artsync._concurrency import tee_blocks
from artsync._disk import BlockStream
from artsync._errors import ArtsyncError, CorruptArchiveError, RefusedError
from artsync._tree import Entry, ProbeResults, Tree, add_parent_directories, is_local_state_path
from artsync._zip.central_directory import (
    CentralDirectory,
    CentralDirectoryBounds,
    CentralRecord,
    MemberInfo,
    NameIndex,
    find_central_directory,
    parse_records,
)
from artsync._zip.decoders import decompress_member, get_unsupported_reason
from artsync._zip.digest import ContentHasher
from artsync._zip.foreign import MemberAttributes, decode_member_name
from artsync._zip.headers import CENTRAL_HEADER, CENTRAL_SIGNATURE
from artsync._zip.manifest import (
    CHUNK_MEMBER_PREFIX,
    MANIFEST_PATH,
    MAX_METADATA_BYTES,
    VERSION_GUARD_MEMBER,
    Manifest,
    NewerFormatError,
    ZipLimitError,
    check_zip_limit,
    decode_manifest,
)
from artsync._zip.ranges import BlockCursor, ReadRange, open_seekable_stream

ZIP_TAIL_BYTES = 2**17  # Enough for the end record, and usually for the central directory and the manifest too.
_MAX_GAP_BYTES = 2**17  # Reading through a gap of this size between two members is cheaper than another request.


class ZipReader:
    """An open zip of `size` bytes, fetched with `read_range`. `name` identifies it in messages.

    `manifest` is None for another tool's zip, and if `has_newer_format`. `top_directory` precedes each path in the
    member names. In another tool's zip it may have several components, or none.
    """

    def __init__(self, name: str, size: int, read_range: ReadRange) -> None:
        self.name = name
        self.manifest: Manifest | None = None
        self.has_newer_format = False
        self.top_directory = ""
        self.entries: dict[str, Entry] = {}
        self._read_range = read_range
        self._probe_results: ProbeResults = {}  # Used only if there is no manifest.
        self._stripped_prefix = ""  # Set if the central directory holds the names without their common prefix.
        self._tail_offset = max(size - ZIP_TAIL_BYTES, 0)
        self._tail = b"".join(read_range(self._tail_offset, size)) if size else b""
        try:
            bounds = find_central_directory(self._tail, self._tail_offset)
            if not self._load_standard_layout(bounds):
                self._load_any_layout(bounds)
            self._finalize_entries()
        except ZipLimitError as error:
            raise RefusedError(f"{name} has {error}, over artsync's limit. Use an unzip program.") from None
        except (CorruptArchiveError, ValueError) as error:
            raise CorruptArchiveError(f"{name} is damaged, or is not a zip archive: {error}.") from None

    def build_tree(self) -> Tree:
        """Return the entries as a Tree that reads from this zip."""
        if not self.manifest:
            return Tree(self.entries, self.open, probe_results=self._probe_results)
        return Tree(self.entries, self.open, self.manifest.origin["path"], self.manifest.probe_results)

    def get_member_name(self, path: str) -> str:
        """Return the full name of the member that holds `path`."""
        return self._stripped_prefix + self._central_directory.names[self._get_member_index(path)]

    def get_compressed_size(self, path: str) -> int:
        """Return the compressed size in bytes of the member that holds `path`."""
        return self._get_member(path).compressed_size

    def check_readable(self, paths: Iterable[str]) -> None:
        """Raise ArtsyncError if a member in `paths` is encrypted or has an unsupported method. Skip other paths."""
        for path in paths:
            index = self._find_member_index(path)
            if index is not None:
                self._check_member_supported(path, self._central_directory[index])

    def open(self, path: str) -> IO[bytes]:
        """Open the file at `path` for reading and seeking."""
        return open_seekable_stream(self.entries[path].size, lambda: self.read(path))

    def read(self, path: str) -> BlockStream:
        """Yield the verified content of the file at `path`."""
        with closing(self.read_files([path])) as members:
            for _, blocks in members:
                yield from blocks

    def read_files(
        self, paths: Iterable[str], read_range: ReadRange | None = None
    ) -> Generator[tuple[Entry, Iterator[bytes]]]:
        """Yield the entry and content of each of `paths`, in the zip's order. Adjacent members share a request.

        `read_range` overrides the reader's own. Corrupt content raises CorruptArchiveError at its end, and the files
        after it can still be read.
        """
        sorted_paths = self.sort_by_offset(paths)
        remaining_paths = iter(sorted_paths)
        for start, end, member_count in self._group_adjacent_members(sorted_paths):
            with closing(self.open_cursor(start, end, read_range)) as cursor:
                # The request is made even if the caller skips these files, as `get_read_ranges` promises.
                with suppress(CorruptArchiveError):  # The file that contains the corruption reports it.
                    cursor.fill_buffer()
                for path in islice(remaining_paths, member_count):
                    entry = self.entries[path]
                    yield entry, self._read_verified_content(entry, cursor)

    def get_read_ranges(self, paths: Iterable[str]) -> list[tuple[int, int]]:
        """Return the byte ranges that `read_files(paths)` requests, in order."""
        byte_ranges = []
        for start, end, _ in self._group_adjacent_members(self.sort_by_offset(paths)):
            byte_ranges += self.get_cursor_ranges(start, end)
        return byte_ranges

    def get_cursor_ranges(self, start: int, end: int) -> list[tuple[int, int]]:
        """Return the byte ranges that `open_cursor(start, end)` requests. The zip's tail is already in memory."""
        if start >= self._tail_offset:
            return []
        return [(start, min(end, self._tail_offset))]

    def open_cursor(self, start: int, end: int, read_range: ReadRange | None = None) -> BlockCursor:
        """Return a cursor over the zip's bytes from `start` to `end`. `read_range` overrides the reader's own."""

        def read_from(offset: int) -> BlockStream:
            if offset < self._tail_offset:
                yield from (read_range or self._read_range)(offset, min(end, self._tail_offset))
            if end > self._tail_offset:
                yield self._tail[max(offset - self._tail_offset, 0) : end - self._tail_offset]

        return BlockCursor(read_from(start), start, read_from)

    def sort_by_offset(self, paths: Iterable[str]) -> list[str]:
        """Return `paths` in the order of their members in the zip."""
        return sorted(paths, key=lambda path: self._get_member(path).offset)

    def find_corrupt_files(self, paths: Iterable[str] | None = None, read_range: ReadRange | None = None) -> list[str]:
        """Read `paths`, by default all that this zip itself stores, and return those that fail verification.

        `read_range` overrides the reader's own.
        """
        if paths is None:
            external_paths = self.manifest.locations if self.manifest else {}
            paths = (path for path in self.entries if path not in external_paths)
        file_paths = (path for path in paths if self.entries[path].kind == "file")
        corrupt_paths = []
        with closing(self.read_files(file_paths, read_range)) as members:
            for entry, blocks in members:
                try:
                    for _ in blocks:
                        pass
                except CorruptArchiveError:
                    corrupt_paths.append(entry.path)
        return corrupt_paths

    def _group_adjacent_members(self, sorted_paths: list[str]) -> Iterator[tuple[int, int, int]]:
        """Yield the start offset, end offset and member count of each group that one request fetches."""
        start = end = member_count = 0
        for member in map(self._get_member, sorted_paths):
            if member_count and not 0 <= member.offset - end <= _MAX_GAP_BYTES:
                yield start, end, member_count
                member_count = 0
            if not member_count:
                start = member.offset
            end = member.end_offset
            member_count += 1
        if member_count:
            yield start, end, member_count

    def _read_verified_content(self, entry: Entry, cursor: BlockCursor) -> Iterator[bytes]:
        member = self._get_member(entry.path)
        self._check_member_supported(entry.path, member)
        yield from verify_blocks(entry, decompress_member(cursor, member), ContentHasher(entry.digest), self.name)

    def _read_member(self, description: str, member: MemberInfo) -> BlockStream:
        self._check_member_supported(description, member)
        with closing(self.open_cursor(member.offset, member.end_offset)) as cursor:
            yield from decompress_member(cursor, member)

    def _read_link_target(self, member: MemberInfo) -> bytes:
        return b"".join(self._read_member("A link", member))

    def _check_member_supported(self, description: str, member: MemberInfo) -> None:
        if reason := get_unsupported_reason(member):
            raise ArtsyncError(f"{description} in {self.name} {reason}. Use an unzip program.")

    def _find_member_index(self, path: str) -> int | None:
        if not self.manifest:
            return self._name_index.get(path)
        name = self.manifest.member_names.get(path, path)
        return self._name_index.get(name if self._stripped_prefix else f"{self.top_directory}/{name}")

    def _get_member_index(self, path: str) -> int:
        index = self._find_member_index(path)
        if index is None:
            raise KeyError(path)
        return index

    def _get_member(self, path: str) -> MemberInfo:
        return self._central_directory[self._get_member_index(path)]

    def _load_standard_layout(self, bounds: CentralDirectoryBounds) -> bool:
        """Load the manifest and the central directory with one request: artsync writes the manifest as the last member.

        Return False for any other layout, and if the manifest does not decode. `_load_any_layout` then decides.
        """
        last_record = self._find_last_record(bounds)
        if not last_record:
            return False
        top_directory, _, path = decode_member_name(last_record).partition("/")
        member = last_record.to_member_info(bounds.start)
        if path != MANIFEST_PATH or get_unsupported_reason(member):
            return False
        if max(member.size, member.end_offset - member.offset) > MAX_METADATA_BYTES:
            return False

        prefix = f"{top_directory}/"
        with closing(self.open_cursor(member.offset, bounds.end)) as cursor:
            try:
                manifest = decode_manifest(decompress_member(cursor, member))
                cursor.skip_to(bounds.start)
                records = parse_records(cursor.read_views(bounds.end - bounds.start), bounds)
                central_directory = CentralDirectory(_strip_name_prefix(prefix, records), bounds.start)
            except CorruptArchiveError, NewerFormatError, _PrefixMismatchError:
                return False
        names = central_directory.names
        if not names or names[-1] != path or central_directory[len(names) - 1] != member:
            return False

        self.manifest = manifest
        self.top_directory = top_directory
        self._stripped_prefix = prefix
        self._central_directory = central_directory
        self._name_index = NameIndex(names)
        return True

    def _find_last_record(self, bounds: CentralDirectoryBounds) -> CentralRecord | None:
        start = max(bounds.start - self._tail_offset, 0)
        end = bounds.end - self._tail_offset
        position = self._tail.rfind(CENTRAL_SIGNATURE, start, max(end - CENTRAL_HEADER.size, 0))
        if position >= 0:
            with suppress(CorruptArchiveError):
                return next(parse_records([self._tail[position:end]], bounds))
        return None

    def _load_any_layout(self, bounds: CentralDirectoryBounds) -> None:
        attributes = MemberAttributes()
        with closing(self.open_cursor(bounds.start, bounds.end)) as cursor:
            records = parse_records(cursor.read_views(bounds.end - bounds.start), bounds)
            self._central_directory = CentralDirectory(attributes.collect_records(records), bounds.start)
        names = self._central_directory.names
        self._name_index = NameIndex(names)
        self.top_directory = names[0].partition("/")[0] if names else ""
        self._load_manifest()
        if not self.manifest:
            self._load_foreign_entries(attributes)

    def _load_manifest(self) -> None:
        index = self._name_index.get(f"{self.top_directory}/{MANIFEST_PATH}")
        if index is None:
            return
        member = self._central_directory[index]
        check_zip_limit("a manifest", member.size, MAX_METADATA_BYTES, "bytes")
        try:
            with closing(self._read_member("The manifest", member)) as blocks:
                self.manifest = decode_manifest(blocks)
        except NewerFormatError:
            self.has_newer_format = True

    def _load_foreign_entries(self, attributes: MemberAttributes) -> None:
        central_directory = self._central_directory
        top_components = (
            [self.top_directory] if self.has_newer_format else attributes.find_common_directories(central_directory)
        )
        self.top_directory = "/".join(top_components)
        paths = [""] * len(central_directory.names)
        for index, entry in attributes.build_entries(central_directory, len(top_components), self._read_link_target):
            self.entries[entry.path] = entry
            paths[index] = entry.path
        self._name_index = NameIndex(paths)

    def _finalize_entries(self) -> None:
        """Check that no member is missing, hide local state files, and add implied directories."""
        if self.manifest:
            self.entries = self.manifest.entries
            for path, entry in self.entries.items():
                if (
                    entry.kind == "file"
                    and path not in self.manifest.locations
                    and self._find_member_index(path) is None
                ):
                    raise CorruptArchiveError(f"it lacks {path}")
        for path in list(filter(is_local_state_path, self.entries)):
            is_chunk_member = (
                self.manifest and path in self.manifest.block_offsets and path.startswith(CHUNK_MEMBER_PREFIX)
            )
            if not is_chunk_member:
                del self.entries[path]
        add_parent_directories(self.entries)


def verify_blocks(
    entry: Entry, blocks: Iterable[bytes], hasher: ContentHasher, archive_name: str, start_offset: int = 0
) -> Iterator[bytes]:
    """Yield `blocks`, and raise CorruptArchiveError, naming `archive_name`, unless they match `entry`.

    `blocks` are the content from `start_offset` on, and `hasher` has already been given the bytes before it.
    """
    size_bytes = start_offset
    try:
        for block in tee_blocks(blocks, hasher.update):
            size_bytes += len(block)
            if size_bytes > entry.size:
                break
            yield block
        if size_bytes != entry.size or hasher.get_digest() != entry.digest:
            raise CorruptArchiveError("its checksum is wrong")
    except CorruptArchiveError as error:
        raise CorruptArchiveError(f"{entry.path} in {archive_name} is damaged: {error}.") from None


class _PrefixMismatchError(Exception):
    """A member is outside the top directory."""


def _strip_name_prefix(prefix: str, records: Iterable[CentralRecord]) -> Iterator[tuple[str, CentralRecord]]:
    for record in records:
        name = decode_member_name(record)
        if name == VERSION_GUARD_MEMBER:
            yield f"/{name}", record  # No entry's path starts with a slash.
        elif name.startswith(prefix):
            yield name[len(prefix) :], record
        else:
            raise _PrefixMismatchError
