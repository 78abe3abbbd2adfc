"""The input of a commit: the version to write, the source of each of its files, and the options."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple

from artsync._checkpoints import CheckpointCatalog
from artsync._disk import BLOCK_BYTES
from artsync._permissions import ALL_USERS, ReaderSet
from artsync._repository.archive import Archive
from artsync._repository.part_index import Part, PartIndex, RetentionPolicy
from artsync._state import StateCache
from artsync._storage.base import UploadRequest
from artsync._tree import Entry, ProbeResults
from artsync._workspace.file_comparer import FileComparer
from artsync._workspace.run_state import PendingUpload
from artsync._workspace.version import Version
from artsync._zip.manifest import CHUNK_MEMBER_PREFIX
from artsync._zip.writer import ZipMember

_MIN_SAMPLED_FILE_BYTES = BLOCK_BYTES


class WrittenVersion(NamedTuple):
    """What a commit has uploaded."""

    checksum: str  # Of the head.
    entries: Mapping[str, Entry]  # Every file has its digest.
    parts: list[Part]


class PreparedHead(NamedTuple):
    """A head that is ready for the transaction to write. Every part that it lists is at the destination."""

    upload: UploadRequest  # The transaction sets `replaced_object` and `before_commit`.
    part_index: PartIndex
    # Receives the head's checksum just before the commit point. If it raises, the old head stays.
    finalize: Callable[[str], WrittenVersion]


@dataclass(frozen=True)
class CommitOptions:
    """How a commit stores a version, and how it reports to its caller. None of this changes the version's files."""

    compress: bool = True
    full_compaction: bool = False  # Repack as much as possible: space matters more than traffic.
    retention: RetentionPolicy = field(default_factory=RetentionPolicy)  # Limits the history.
    is_collected: bool = False  # Every part that the old head had pending deletion is known to be deleted.
    state: StateCache | None = None  # Caches chunk tables and verified checksums.
    pending_upload: PendingUpload | None = None  # The parts that an earlier attempt started to upload.
    save_pending_upload: Callable[[PendingUpload], None] = lambda pending_upload: None
    # Called just before the commit point. If it raises, the old head stays.
    before_commit: Callable[[WrittenVersion], None] = lambda written: None
    on_sent: Callable[[int], None] = lambda sent_bytes: None
    report_progress: Callable[[float, float], None] = lambda done_bytes, total_bytes: None


@dataclass(frozen=True)
class VersionUpdate:
    """A version that is about to be written, and the source of each of its files."""

    version: Version
    top_directory: str  # The top-level directory inside the zip.
    catalog: CheckpointCatalog
    probe_results: ProbeResults
    layout: str  # Either `parts` or `whole`.
    previous: Archive | None  # The same run's last version, whose parts may be reused.
    archived_sources: Mapping[str, Archive]  # For each file that is not read from disk, the archive that holds it.
    local_files: FileComparer | None = None  # Provides every file that is not carried over.
    damaged_paths: Set[str] = frozenset()  # The files that are damaged in `previous`.
    optional_paths: Set[str] = frozenset()  # A snapshot omits these files if the trainer deletes them first.
    is_snapshot: bool = False
    readers: ReaderSet = ALL_USERS  # Who may read the objects that the commit writes.
    dropped_paths: Set[str] = frozenset()  # Files that are deleted permanently. History keeps all other replaced files.
    pruned_paths: Set[str] = frozenset()  # The dropped files that a user pruned.
    redacted_paths: Set[str] = frozenset()  # Credential files, whose bytes are also removed from parts and history.
    _sample_cache: dict[str, str] = field(default_factory=dict)

    @property
    def step(self) -> int | None:
        """The training step of the version: that of its latest checkpoint, or else of its summary."""
        candidates = []
        if latest := self.catalog.latest:
            candidates += [latest.step, latest.progress]
        if self.version.summary:
            candidates.append(self.version.summary.get("step"))
        return next((step for step in candidates if isinstance(step, int)), None)

    def get_sample(self, entry: Entry) -> str:
        """Return the weak hash of `entry`, or an empty string if that would need a download."""
        if entry.path not in self._sample_cache:
            self._sample_cache[entry.path] = self._compute_sample(entry)
        return self._sample_cache[entry.path]

    def get_samples(self) -> dict[str, str]:
        """Return the weak hash of each large file, for the manifest."""
        samples = {}
        for entry in self.version.entries.values():
            if entry.size >= _MIN_SAMPLED_FILE_BYTES and (sample := self.get_sample(entry)):
                samples[entry.path] = sample
        return samples

    def is_on_disk(self, path: str) -> bool:
        """Return whether `path` is read from disk."""
        return bool(self.local_files) and path not in self.archived_sources and not self._has_vanished(path)

    def read_members(self, entries: Iterable[Entry]) -> Iterator[ZipMember]:
        """Yield each of `entries` with its content. Carried files come last, and vanished files are omitted."""
        paths_by_source = defaultdict(list)
        for entry in entries:
            if entry.kind != "file":
                yield entry, ()
            elif entry.path in self.archived_sources:
                paths_by_source[self.archived_sources[entry.path]].append(entry.path)
            elif self.local_files and not self._has_vanished(entry.path):
                yield entry, self.local_files.reader.read_scanned_blocks(entry.path)
        for source, paths in paths_by_source.items():
            with closing(source.read_files(paths)) as members:
                yield from members

    def check_unmodified(self, written_entries: Iterable[Entry]) -> None:
        """Raise FileModifiedError if one of `written_entries` has been rewritten on disk since it was read."""
        if self.local_files:
            files = (
                entry
                for entry in written_entries
                if entry.kind == "file" and not entry.path.startswith(CHUNK_MEMBER_PREFIX)
            )
            local_files = (entry for entry in files if entry.path not in self.archived_sources)
            self.local_files.reader.check_not_overwritten(local_files, check_all=not self.is_snapshot)

    def _compute_sample(self, entry: Entry) -> str:
        if source := self.archived_sources.get(entry.path):
            return source.samples.get(entry.path, "")
        if self.previous and entry.path in self.previous.samples:
            previous_entry = self.previous.entries.get(entry.path)
            if previous_entry and previous_entry.digest == entry.digest:
                return self.previous.samples[entry.path]
        if not self.local_files or self._has_vanished(entry.path):
            return ""
        return self.local_files.reader.compute_sample_hash(entry.path, entry.size)

    def _has_vanished(self, path: str) -> bool:
        return bool(self.local_files and path in self.optional_paths and self.local_files.reader.has_vanished(path))
