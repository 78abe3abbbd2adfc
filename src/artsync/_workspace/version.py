"""Value types for one version of an archive, and for the index that relates a directory to it."""

import hashlib
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from artsync._permissions import ALL_USERS, ReaderSet
from artsync._tree import Entry

# How many ancestors a version lists.
MAX_ANCESTORS = 32


class Author(Enum):
    """The program that wrote a version."""

    ARTSYNC = "artsync"
    # It stored no run id, and flagged no file as an only copy.
    LEGACY_ARTSYNC = "artsync 0.1"
    OTHER_TOOL = "another tool"


class DatedCopy(NamedTuple):
    """A reference to a dated copy. It is stored as an array, so the field order is fixed."""

    name: str
    # The object id, which finds the copy before a search by name does.
    id: str


@dataclass(frozen=True)
class Version:
    """One state of an archive: its files, ancestry and metadata."""

    entries: Mapping[str, Entry] = field(default_factory=dict)
    run_id: str = ""
    id: str = ""
    generation: int = 0
    # Version ids, starting with the parent's.
    ancestors: tuple[str, ...] = ()
    # The archive's name when this version was written.
    name: str = ""
    author: Author = Author.ARTSYNC
    origin: Mapping[str, str] = field(default_factory=dict)
    # How the command under `artsync run` ended.
    outcome: Mapping[str, Any] | None = None
    # Files whose archived bytes may be the only copy.
    only_copy_paths: Set[str] = frozenset()
    # Files that are known to be unreadable.
    damaged_paths: Set[str] = frozenset()
    dated_copies: tuple[DatedCopy, ...] = ()
    summary: Mapping[str, Any] | None = None
    # Messages that name what the directory had and this version lacks, each with its fix.
    skipped_files: tuple[str, ...] = ()
    # An encoded `CheckpointLineage`.
    lineage: Mapping[str, Any] = field(default_factory=dict)
    # The encoded node group, if several machines write the run.
    nodes: Mapping[str, Any] = field(default_factory=dict)
    # The readers of the run's directory itself, which has no entry.
    directory_readers: ReaderSet = ALL_USERS

    @property
    def file_paths(self) -> list[str]:
        """Return the paths of files and links, in the order by which file flags index them."""
        return sorted(path for path, entry in self.entries.items() if entry.kind != "dir")

    @property
    def dated_copy_ids(self) -> dict[str, str]:
        """Return the object id of each dated copy, by its name."""
        return {dated_copy.name: dated_copy.id for dated_copy in self.dated_copies}

    def is_descendant_of(self, version_id: str, generation: int) -> bool:
        """Return whether this is the version `version_id`, of `generation`, or a descendant of it.

        It is false after someone has restored an older revision. A version too old to be listed counts as an ancestor.
        """
        return version_id in (self.id, *self.ancestors) or self.generation - generation > MAX_ANCESTORS


class LocalState(Enum):
    """The local state of an archived file at the last sync. The values are stored in index files."""

    PRESENT = "held"
    # Cleaned, purged, or never pulled.
    ABSENT = "away"
    # A cleanup has begun to delete it.
    REMOVING = "removing"
    # Deleted from a live run, whose next checkpoint may still show that it was rotated.
    MAYBE_ROTATED = "missing"
    # The user dropped it from this archive, so it is not imported from another.
    PRUNED = "given up"


# The states of a file that was on disk, and has not been offloaded since.
PRESENT_STATES = (LocalState.PRESENT, LocalState.MAYBE_ROTATED)


class IndexEntry(NamedTuple):
    """One row of a directory's index."""

    # As `get_content_id` returns it.
    content_id: str
    state: LocalState
    # Of the file on disk when it had this content, or 0.
    stat_signature: int = 0


SyncIndex = Mapping[str, IndexEntry]


def get_content_id(entry: Entry) -> str:
    """Return a string that identifies the content of `entry`: a file's digest, or `-> TARGET` for a link."""
    return entry.digest if entry.kind == "file" else f"-> {entry.target}"


def compute_stat_signature(entry: Entry) -> int:
    """Hash the size and times of `entry`. Any write changes the result, since no program can restore a ctime."""
    fields = b"%d %d %d" % (entry.size, entry.mtime_ns, entry.ctime_ns)
    return int.from_bytes(hashlib.blake2b(fields, digest_size=8).digest(), "big")


def compute_short_id(*values: object) -> str:
    """Hash `values` to 16 hexadecimal digits. Stored names depend on the result for strings, so it cannot change."""
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:16]
