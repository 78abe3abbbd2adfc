"""Compares files on disk with archived ones, reading as little as possible."""

from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto

from artsync._tree import Entry
from artsync._workspace.source_reader import SourceReader
from artsync._workspace.version import SyncIndex, compute_stat_signature
from artsync._zip.digest import compute_digest, get_digest_prefix


class ChangeType(Enum):
    """How a path on disk differs from its archived version."""

    NONE = auto()
    # The local file starts with the archived bytes, as a log does.
    APPENDED = auto()
    MODIFIED = auto()
    DELETED = auto()


class FileComparer:
    """Compares the files of `reader` by digest.

    A file is read only if none of `indexes` has its stat signature, and neither its size nor its sample decides.
    """

    def __init__(self, reader: SourceReader, indexes: Sequence[SyncIndex] = ()) -> None:
        self.reader = reader
        self._indexes = indexes
        # By path, size and digest algorithm.
        self._computed_digests: dict[tuple[str, int, str], str] = {}

    def get_indexed_content_id(self, entry: Entry) -> str | None:
        """Return the content id that an index has for the local `entry`, if the file has not changed since."""
        for index in self._indexes:
            row = index.get(entry.path)
            if row and row.stat_signature and row.stat_signature == compute_stat_signature(entry):
                return row.content_id
        return None

    def compute_digest(self, path: str, size: int | None = None, reference: str = "") -> str:
        """Return the digest of the file at `path`, or of its first `size` bytes, in the algorithm of `reference`."""
        entry = self.reader.entries[path]
        algorithm = get_digest_prefix(reference)
        if size is None:
            size = entry.size
        if size == entry.size:
            indexed_digest = self.get_indexed_content_id(entry)
            if indexed_digest and get_digest_prefix(indexed_digest) == algorithm:
                return indexed_digest
        cache_key = (path, size, algorithm)
        if cache_key not in self._computed_digests:
            self._computed_digests[cache_key] = compute_digest(self.reader.read_current_blocks(path, size), reference)
        return self._computed_digests[cache_key]

    def has_content(self, path: str, content_id: str) -> bool:
        """Return whether the file or link at `path` has `content_id`."""
        entry = self.reader.entries[path]
        if entry.kind != "file" or content_id.startswith("-> "):
            return content_id == f"-> {entry.target}"
        return self.compute_digest(path, reference=content_id) == content_id

    def compare_file(self, archived: Entry, sample_hash: str | None = None) -> ChangeType:
        """Return how the local file differs from `archived`, whose stored `sample_hash` can avoid a full read."""
        local = self.reader.entries.get(archived.path)
        if local is None:
            return ChangeType.DELETED
        if local.kind != archived.kind or local.target != archived.target or local.size < archived.size:
            return ChangeType.MODIFIED
        if local.kind == "file":
            must_read = local.size > archived.size or not self.get_indexed_content_id(local)
            if sample_hash and must_read and self.reader.compute_sample_hash(local.path, archived.size) != sample_hash:
                return ChangeType.MODIFIED
            if self.compute_digest(local.path, archived.size, archived.digest) != archived.digest:
                return ChangeType.MODIFIED
        return ChangeType.NONE if local.size == archived.size else ChangeType.APPENDED

    def find_changed_files(
        self, archived_entries: Iterable[Entry], sample_hashes: Mapping[str, str]
    ) -> dict[str, ChangeType]:
        """Return which `archived_entries` are appended to or modified on disk. `sample_hashes` is by path."""
        changes: dict[str, ChangeType] = {}
        for entry in archived_entries:
            change = self.compare_file(entry, sample_hashes.get(entry.path))
            if change in (ChangeType.APPENDED, ChangeType.MODIFIED):
                changes[entry.path] = change
        return changes
