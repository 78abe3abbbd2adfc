"""An opened archive: its version, its part index, and the content of its files in either layout."""

from collections import defaultdict, deque
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from enum import Enum, auto
from functools import cached_property, partial
from itertools import batched
from typing import IO, NamedTuple

from artsync._clock import Clock
from artsync._concurrency import map_in_parallel
from artsync._destination import is_same_name, parse_dated_name, remove_zip_suffix
from artsync._disk import BlockStream
from artsync._errors import ConflictError, CorruptArchiveError, WrongKeyError
from artsync._formats.legacy import CHECKSUM_ID_LENGTH
from artsync._repository import object_metadata
from artsync._repository.extents import get_file_extents, get_used_ranges, slice_extents
from artsync._repository.file_flags import decode_path_ranges
from artsync._repository.legacy import build_unnumbered_version
from artsync._repository.manifest_codec import decode_part_index, decode_version
from artsync._repository.part_finder import PartFinder
from artsync._repository.part_index import HistoryEntry, Part, PartIndex, add_references, drop_history
from artsync._storage.base import ObjectInfo, ObjectRef, Store, stat_object
from artsync._storage.prefetch import Prefetcher
from artsync._tree import Entry, Tree
from artsync._workspace.version import DatedCopy, Version
from artsync._zip.assembly import FileAssembler, contains_extent
from artsync._zip.digest import ContentHasher
from artsync._zip.manifest import Chunk, Extent, FileLocation
from artsync._zip.ranges import open_seekable_stream
from artsync._zip.reader import ZipReader, verify_blocks

type FileContents = Generator[tuple[Entry, Iterator[bytes]]]
type _PathsByMember = dict[str, list[str]]

_HEAD_PART_NUMBER = -1
_MAX_OPEN_PARTS = 32  # Each keeps the end of its zip in memory.


class ArchiveRole(Enum):
    """How a head relates to the other heads that may share its parts."""

    # Its part index is certain to list every other head that needs its parts.
    PRIMARY = auto()
    # artsync kept it under a timestamped name. A run whose name merely looks like one is PRIMARY.
    DATED_COPY = auto()
    # A user copied or renamed it, or it has lost its metadata, so its part index may omit other heads.
    MANUAL_COPY = auto()


class _OpenedZip(NamedTuple):
    object_info: ObjectInfo
    reader: ZipReader


class Archive:
    """An archive whose head has been opened. A *part number* is a position in `parts`."""

    def __init__(self, store: Store, clock: Clock, object_info: ObjectInfo, name: str = "") -> None:
        """Open the head `object_info` in `store`. For an earlier version, `name` is the name of its archive.

        Raises CorruptArchiveError if the object is not a zip.
        """
        self.store = store
        self.clock = clock
        self.object_info = object_info  # Replaced whenever its metadata changes.
        self.name = name or object_info.name
        self.head = self._open_zip(object_info)
        self.entries = self.head.entries
        self.manifest = self.head.manifest
        self.locations: Mapping[str, FileLocation] = {}
        self.samples: Mapping[str, str] = {}
        # The next two are as the manifest has them, without the changes in the object metadata.
        self.manifest_version: Version | None = None
        self.manifest_part_index = PartIndex()
        if self.manifest:
            self.locations = self.manifest.locations
            self.samples = self.manifest.sample_digests
            self.manifest_version = decode_version(self.manifest, self.name)
            self.manifest_part_index = decode_part_index(self.manifest, self.head.top_directory, self.name)
        self.parts_key = self.manifest_part_index.parts_key
        self.parts = self.manifest_part_index.current_parts
        self.part_finder = PartFinder(store, clock, self.name, self.parts)
        self.lost_part_names: set[str] = set()  # Those that `find_paths_in_lost_parts` has found so far.
        self.current_archive: Archive | None = None  # For an earlier version: the archive as it is now.
        self.deleted_paths: Sequence[str] = ()  # For an earlier version: its files that have been deleted since.

    @property
    def unprojected(self) -> Archive:
        """The archive with its stored paths. It differs from this object only for a `NodeView`."""
        return self

    @property
    def layout(self) -> str:
        """Either `parts` or `whole`."""
        return "parts" if self.parts_key else "whole"

    @property
    def paths(self) -> list[str]:
        """The paths, in the order in which file flags number them."""
        return Version(self.entries).file_paths

    @property
    def size(self) -> int:
        """The size of the head and its current parts, without history."""
        return self.object_info.size + sum(part.size for part in self.parts)

    @cached_property
    def checksum(self) -> str:
        """The store's checksum of the head."""
        return self.store.get_checksum(self.object_info)

    @property
    def metadata(self) -> object_metadata.ArchiveMetadata:
        """The decoded object metadata of the head."""
        return object_metadata.decode_metadata(self.object_info)

    @property
    def has_assigned_name(self) -> bool:
        """Whether artsync gave the head its name, as opposed to a copy or a head that a user renamed."""
        if self.metadata.name_hash == object_metadata.hash_name(self.name):
            return True
        return not self.manifest_version or is_same_name(self.manifest_version.name, self.name)

    @property
    def role(self) -> ArchiveRole:
        """Whether this is a primary head, a dated copy or a manual copy."""
        if object_metadata.has_dated_copy_name(self.object_info):
            if self.manifest_version:
                was_written_under_name = self.has_assigned_name
            else:
                was_written_under_name = self.head.top_directory == remove_zip_suffix(self.name).rpartition("/")[2]
            if not was_written_under_name:
                return ArchiveRole.DATED_COPY
        if self.has_assigned_name and not self._has_lost_metadata() and self.metadata.primary_head_id is None:
            return ArchiveRole.PRIMARY
        return ArchiveRole.MANUAL_COPY

    @property
    def part_index(self) -> PartIndex:
        """The manifest's part index, with the changes that the object metadata has added since."""
        index = self.manifest_part_index
        metadata = self.metadata
        role = self.role
        if metadata.primary_head_id is not None or role is ArchiveRole.DATED_COPY:
            # The history belongs to the primary head.
            index = replace(index, retained_parts=(), pending_deletion=(), history=())
        if dated_copy := self._get_announced_copy():
            index = add_references(index, [ObjectRef(*dated_copy)], index.current_parts)
        other_heads = [ObjectRef("", head_id) for head_id in metadata.manual_copy_ids.values()]
        if role is not ArchiveRole.PRIMARY and self.manifest_version:
            other_heads.append(ObjectRef(self.manifest_version.name, metadata.primary_head_id or ""))
        if other_heads and index.parts_key:
            index = add_references(index, other_heads, (*index.current_parts, *index.retained_parts))
        return drop_history(index, metadata.expired_generation or 0)

    def get_version(self) -> Version:
        """Return the manifest's version, with the only-copy flags and the dated copy in the object metadata."""
        version = self.manifest_version or build_unnumbered_version(self.head, self.checksum)
        only_copy_paths = version.only_copy_paths | self.get_flagged_paths(object_metadata.ONLY_COPY_FLAG)
        if self._has_lost_metadata():
            only_copy_paths = set(version.file_paths)  # The flags are lost, so any file may have had one.
        dated_copies = tuple(version.dated_copies)
        if announced_copy := self._get_announced_copy():
            dated_copies += (announced_copy,)
        return replace(version, only_copy_paths=only_copy_paths, dated_copies=dated_copies)

    def get_history_entry(self) -> HistoryEntry:
        """Return the history entry for this version."""
        version = self.manifest_version or build_unnumbered_version(self.head, self.checksum)
        index = self.manifest_part_index
        # A whole zip is identified by its checksum, which is all that a list of the store's revisions shows.
        version_id = version.id if self.parts_key else self.checksum[:CHECKSUM_ID_LENGTH]
        host = version.origin.get("host") or None
        return HistoryEntry(
            version_id, version.generation, index.time or self.object_info.modified_time, host, index.step, self.size
        )

    def find_any_part(self, parts: Sequence[Part]) -> ObjectInfo | None:
        """Return the first of `parts` that exists at the destination."""
        finder = PartFinder(self.store, self.clock, self.name, parts)
        for part_number in range(len(parts)):
            if part_info := finder.find_parts([part_number], fresh=True)[part_number]:
                return part_info
        return None

    def update_metadata(self, changes: Mapping[str, str | None]) -> None:
        """Apply `changes` to the object metadata. A value of None deletes its key.

        Raises ConflictError if another writer has changed the metadata, since the caller planned without that change.
        """
        expected = object_metadata.apply_changes(self.object_info.metadata, changes)
        needs_write = self.object_info.metadata != expected and not self.object_info.revision_id
        if needs_write and self.store.update_metadata(self.object_info, changes).metadata != expected:
            raise ConflictError(f"{self.name} was changed by someone else meanwhile. Try again.")
        self.object_info = replace(self.object_info, metadata=expected)

    def reset_part_finder(self) -> None:
        """Discard the cached lookups of parts."""
        self.part_finder = PartFinder(self.store, self.clock, self.name, self.parts)

    def get_file_parts(self, path: str) -> list[Part]:
        """Return the parts that hold `path`. A file in the head has none."""
        if path not in self.locations:
            return []
        return [self.parts[part_number] for part_number in self.locations[path].part_numbers]

    def estimate_stored_bytes(self, paths: Iterable[str]) -> int:
        """Estimate the bytes that `paths` occupy in parts. Shared content counts once."""
        extents: list[Extent] = []
        for path in paths:
            if path in self.locations:
                extents += get_file_extents(path, self.locations[path], self.entries[path].size)
        stored_bytes = 0
        for part_number, ranges in get_used_ranges(extents).items():
            part = self.parts[part_number]
            used_bytes = sum(extent.size for extent in ranges)
            stored_bytes += used_bytes * part.size // max(part.content_bytes, 1)
        return stored_bytes

    def read_chunk_tables(self, part_number: int) -> Mapping[str, Sequence[Chunk]]:
        """Return the chunks of each member of the part `part_number`."""
        opened_zip = self._open_part(part_number)
        if opened_zip and opened_zip.reader.manifest:
            return opened_zip.reader.manifest.chunks
        return {}

    def find_damaged_parts(self, damaged_paths: Iterable[str]) -> set[int]:
        """Return the numbers of the damaged parts among those that hold `damaged_paths`.

        If a file's damage cannot be attributed to one part, all of its parts are included.
        """
        part_sets = [set(self.locations[path].part_numbers) for path in damaged_paths if path in self.locations]
        multipart_sets = [part_numbers for part_numbers in part_sets if len(part_numbers) > 1]
        damaged_parts = self.part_finder.find_lost_parts(set[int]().union(*multipart_sets), fresh=True)
        unexplained_sets = [part_numbers for part_numbers in multipart_sets if not part_numbers & damaged_parts]
        for part_number in sorted(set[int]().union(*unexplained_sets)):
            opened_zip = self._open_part(part_number)
            if not opened_zip or opened_zip.reader.find_corrupt_files():
                damaged_parts.add(part_number)
        unexplained_sets = [part_numbers for part_numbers in part_sets if not part_numbers & damaged_parts]
        return damaged_parts.union(*unexplained_sets)

    def get_flagged_paths(self, flag: str) -> set[str]:
        """Return the paths that have `flag` in the object metadata."""
        encoded_ranges = object_metadata.select_by_prefix(self.object_info.metadata, flag).values()
        return decode_path_ranges(self.paths, encoded_ranges) if encoded_ranges else set()

    def get_tree(self) -> Tree:
        """Return the files as a tree that the checkpoint readers can inspect."""
        return replace(
            self.head.build_tree(),
            open=self.open_file,
            lineage=self.manifest_version.lineage if self.manifest_version else {},
        )

    def open_file(self, path: str) -> IO[bytes]:
        """Open `path` as a seekable binary file."""
        return open_seekable_stream(self.entries[path].size, lambda: self.read_file(path))

    def read_file(self, path: str) -> BlockStream:
        """Yield the content of `path`."""
        with closing(self.read_files([path])) as files:
            for _, blocks in files:
                yield from blocks

    def read_files(self, paths: Iterable[str]) -> FileContents:
        """Yield the entry and content of each of `paths`, in the order that is fastest to read.

        The content of a corrupt or lost file raises CorruptArchiveError. The other files can still be read.
        """
        paths = list(paths)
        if not self.locations:
            with Prefetcher(
                self.store, [(self.object_info, *span) for span in self.head.get_read_ranges(paths)]
            ) as prefetcher:
                yield from self.head.read_files(paths, partial(prefetcher.read, self.object_info))
            return
        self.part_finder.find_parts(self._get_part_numbers(paths), low_latency=True)
        chunked_paths = [path for path in paths if path in self.locations and self.locations[path].extents]
        yield from self._read_unchunked_files(set(paths).difference(chunked_paths))
        yield from self._read_chunked_files(chunked_paths)

    def read_remainder(self, path: str, prefix: Iterable[bytes]) -> FileContents:
        """Yield the content that follows `prefix` in the chunked file `path`.

        The content raises CorruptArchiveError if the two together do not match the file's digest.
        """
        entry = self.entries[path]
        digest = ContentHasher(entry.digest)
        prefix_bytes = 0
        for block in prefix:
            digest.update(block)
            prefix_bytes += len(block)
        extents = tuple(slice_extents(self.locations[path].extents, prefix_bytes, entry.size))
        self.part_finder.find_parts((extent.part for extent in extents), low_latency=True)
        return self._assemble_files({path: extents}, {path: digest})

    def find_unreadable_paths(self, paths: Iterable[str] | None = None) -> list[str]:
        """Download `paths` (by default, all), and return those that are corrupt or lost."""
        if paths is None:
            paths = self.entries
        file_paths = [path for path in paths if self.entries[path].kind == "file"]
        unreadable_paths = []
        for entry, blocks in self.read_files(file_paths):
            try:
                for _ in blocks:
                    self.clock.check_cancelled()
            except CorruptArchiveError:
                unreadable_paths.append(entry.path)
        return sorted(unreadable_paths)

    def find_paths_in_lost_parts(self, paths: Collection[str] | None = None, *, fresh: bool = False) -> set[str]:
        """Return those of `paths` (by default, all) whose part is missing, trashed or replaced.

        `fresh` looks up each part by id. Raises ConflictError if a part is lost and a push has replaced this head,
        since that push may have deleted it.
        """
        if paths is None:
            paths = self.locations
        located_paths = [path for path in paths if path in self.locations]
        lost_numbers = self.part_finder.find_lost_parts(self._get_part_numbers(located_paths), fresh=fresh)
        if not lost_numbers:
            return set()
        if not self.object_info.revision_id and not self.current_archive:
            current_info = stat_object(self.store, self.name, self.object_info.id)
            if not current_info or current_info.etag != self.object_info.etag:
                raise ConflictError(f"{self.name} was updated while its parts were being checked. Try again.")
        self.lost_part_names |= {self.parts[part_number].name for part_number in lost_numbers}
        return {path for path in located_paths if not lost_numbers.isdisjoint(self.locations[path].part_numbers)}

    def find_damaged_paths(self, paths: Collection[str] | None = None, *, fresh: bool = False) -> set[str]:
        """Return those of `paths` (by default, all) that are in lost parts, or flagged as damaged and unreadable.

        A flag is verified because it may be coarse, or due to a bad download. `fresh` looks up each part by id.
        """
        flagged_paths = self.get_flagged_paths(object_metadata.DAMAGED_FLAG)
        if paths is not None:
            flagged_paths = flagged_paths.intersection(paths)
        lost_paths = self.find_paths_in_lost_parts(paths, fresh=fresh) | self.find_paths_in_lost_parts(
            flagged_paths, fresh=True
        )
        return lost_paths | set(self.find_unreadable_paths(flagged_paths - lost_paths))

    def _has_lost_metadata(self) -> bool:
        """Return whether the object metadata is gone, as after `cp` or `mv` in a local store.

        A head in parts is never written without metadata, so in that layout the loss is always detected.
        """
        was_renamed = not self.has_assigned_name and not self.store.capabilities.metadata_survives_renames
        return was_renamed or bool(self.parts_key and self.metadata.parts_key is None)

    def _get_announced_copy(self) -> DatedCopy | None:
        """Return the dated copy of this version that the object metadata names."""
        metadata = self.metadata
        name = f"{self.name.removesuffix('.zip')}.{metadata.dated_copy_time}.zip"
        if not parse_dated_name(name):
            return None
        return DatedCopy(name, metadata.dated_copy_id or "")

    def _get_part_numbers(self, paths: Iterable[str]) -> set[int]:
        part_numbers: set[int] = set()
        for path in paths:
            if path in self.locations:
                part_numbers.update(self.locations[path].part_numbers)
        return part_numbers

    def _open_zip(self, object_info: ObjectInfo) -> ZipReader:
        size_bytes = self.store.get_content_size(object_info)
        return ZipReader(object_info.name, size_bytes, partial(self.store.read, object_info))

    def _open_part(self, part_number: int) -> _OpenedZip | None:
        """Open the part `part_number`, or return None if it is lost or corrupt."""
        if part_number == _HEAD_PART_NUMBER:
            return _OpenedZip(self.object_info, self.head)
        try:
            part_info = self.part_finder.find_parts([part_number])[part_number]
            return _OpenedZip(part_info, self._open_zip(part_info)) if part_info else None
        except CorruptArchiveError:
            return None
        except WrongKeyError:
            if self.part_finder.find_lost_parts([part_number]):  # Another file has replaced it.
                return None
            raise

    def _read_unchunked_files(self, paths: Iterable[str]) -> FileContents:
        """Read `paths`, each of which is one member of the head or of a part."""
        members_by_part: dict[int, _PathsByMember] = defaultdict(lambda: defaultdict(list))
        for path in paths:
            if location := self.locations.get(path):
                members_by_part[location.part][location.path or path].append(path)
            else:
                members_by_part[_HEAD_PART_NUMBER][path].append(path)
        for part_numbers in batched(sorted(members_by_part), _MAX_OPEN_PARTS, strict=False):
            opened_zips = map_in_parallel(self._open_part, part_numbers, self.clock, self.store.max_transfers)
            requested_members = [members_by_part[part_number] for part_number in part_numbers]
            yield from self._read_members(zip(opened_zips, requested_members, strict=True))

    def _read_members(self, requests: Iterable[tuple[_OpenedZip | None, _PathsByMember]]) -> FileContents:
        """Read the members that `requests` names for each zip, with one prefetcher for all of them."""
        passes: list[tuple[_OpenedZip, dict[str, str]]] = []
        for opened_zip, paths_by_member in requests:
            readable_members = {}
            for member, paths in paths_by_member.items():
                if opened_zip and self._has_content(opened_zip.reader, member, paths[0]):
                    readable_members[member] = paths
                    continue
                for path in paths:
                    yield self.entries[path], self._read_lost_file(path, self.locations[path].part)
            # A member that provides several paths is read once for each.
            pass_count = max(map(len, readable_members.values()), default=0)
            for index in range(pass_count):
                assert opened_zip
                path_by_member = {
                    member: paths[index] for member, paths in readable_members.items() if index < len(paths)
                }
                passes.append((opened_zip, path_by_member))

        ranges = []
        for (object_info, reader), path_by_member in passes:
            ranges += [(object_info, start, end) for start, end in reader.get_read_ranges(path_by_member)]
        with Prefetcher(self.store, ranges) as prefetcher:
            for (object_info, reader), path_by_member in passes:
                with closing(reader.read_files(path_by_member, partial(prefetcher.read, object_info))) as members:
                    for member_entry, blocks in members:
                        yield self.entries[path_by_member[member_entry.path]], blocks

    def _read_chunked_files(self, paths: Iterable[str]) -> FileContents:
        """Read `paths`, which consist of extents, in batches that limit the number of open parts."""
        pending_paths = deque(paths)
        while pending_paths:
            extents_by_path = {}
            part_numbers: set[int] = set()
            while pending_paths and len(part_numbers) < 2 * _MAX_OPEN_PARTS:
                path = pending_paths.popleft()
                extents_by_path[path] = self.locations[path].extents
                part_numbers.update(self.locations[path].part_numbers)
            yield from self._assemble_files(extents_by_path, {})

    def _assemble_files(
        self, extents_by_path: Mapping[str, Sequence[Extent]], prefix_digests: Mapping[str, ContentHasher]
    ) -> FileContents:
        """Read each file in `extents_by_path`. `prefix_digests` has hashed whatever precedes a file's extents."""
        part_numbers = sorted({extent.part for extents in extents_by_path.values() for extent in extents})
        opened_zips = map_in_parallel(self._open_part, part_numbers, self.clock, 2 * self.store.max_transfers)
        part_infos = {}
        readers = {}
        for part_number, opened_zip in zip(part_numbers, opened_zips, strict=True):
            if opened_zip:
                part_infos[part_number] = opened_zip.object_info
                readers[part_number] = opened_zip.reader

        assemblies = {}
        for path, extents in extents_by_path.items():
            for extent in extents:
                if extent.part not in readers or not contains_extent(readers[extent.part], extent):
                    yield self.entries[path], self._read_lost_file(path, extent.part)
                    break
            else:
                assemblies[path] = FileAssembler(extents, readers)

        ranges = []
        for assembly in assemblies.values():
            ranges += [(part_infos[part_number], start, end) for part_number, start, end in assembly.get_read_ranges()]
        with Prefetcher(self.store, ranges) as prefetcher:

            def read_range(part_number: int, start: int, end: int) -> BlockStream:
                return prefetcher.read(part_infos[part_number], start, end)

            for path, assembly in assemblies.items():
                entry = self.entries[path]
                prefix_bytes = entry.size - sum(extent.size for extent in extents_by_path[path])
                with closing(assembly.read_blocks(read_range)) as blocks:
                    digest = prefix_digests.get(path) or ContentHasher(entry.digest)
                    yield entry, verify_blocks(entry, blocks, digest, self.name, prefix_bytes)

    def _has_content(self, reader: ZipReader, member: str, path: str) -> bool:
        return member in reader.entries and reader.entries[member].digest == self.entries[path].digest

    def _read_lost_file(self, path: str, part_number: int) -> Iterator[bytes]:
        """Return content that raises CorruptArchiveError when it is read."""
        yield from ()
        part = self.parts[part_number]
        raise CorruptArchiveError(
            f"{path} in {self.name} is damaged: its part {part.name} is missing, trashed or replaced."
        )
