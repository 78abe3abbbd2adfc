"""The results of operations. They are public, so fields are never renamed or removed."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from artsync._formats.schema import Key


@dataclass(frozen=True)
class PushResult:
    """The outcome of pushing one run."""

    run: str
    name: str
    action: str
    bytes_sent: int = 0
    reason: str = ""
    url: str = ""
    snapshot: bool = False
    bytes_to_send: int = 0  # In a dry run, before compression.
    dropped: tuple[str, ...] = ()  # The files that were removed from the archive.
    left_out: tuple[str, ...] = ()  # The skipped files, which the archive lacks, with the fix.


@dataclass(frozen=True)
class PullResult:
    """The outcome of a pull. `checkpoints` are the requested ones, and `checkpoint` is the last of them."""

    name: str
    dir: Path
    files: int
    bytes_written: int
    checkpoint: Path | None = None
    checkpoints: tuple[Path, ...] = ()


@dataclass(frozen=True)
class ArchiveInfo:
    """One archive. `size` counts its parts too, and `ending` is "crashed", "preempted" or empty."""

    name: str
    size: int
    modified: float
    url: str
    snapshot: bool
    layout: str
    dated_copy: bool
    ending: str


@dataclass(frozen=True)
class VersionInfo:
    """One version of an archive. `size` includes its parts, which other versions may share."""

    version: str
    time: float
    host: str | None
    step: int | None
    size: int


@dataclass
class TrackedRun:
    """The value of `track`. `checkpoint` is the one to resume from, and `result` is set by the final push."""

    dir: Path
    checkpoint: Path | None = None
    result: PushResult | None = None


@dataclass(frozen=True)
class RollbackResult:
    """The outcome of a rollback, or in a dry run its plan."""

    name: str
    dry_run: bool
    version: str  # The archive's version afterwards. In a dry run, its current version.
    checkpoint: str | None  # The checkpoint that a resume then selects.
    step: int | None
    source: str  # The earlier version or dated copy to restore from. Empty if the current version is sufficient.
    abandoned: tuple[str, ...]  # Files that are dropped or replaced.
    restored: tuple[str, ...]  # Files that are restored from `source`.
    dated_copy: str = ""  # The dated copy that holds the abandoned files.
    bytes_to_send: int = 0  # An upper bound. These bytes are downloaded first.


@dataclass(frozen=True)
class CleanDecision:
    """Whether to "keep" or "remove" one checkpoint or other file. The action applies to all of its `files`."""

    path: Annotated[str, Key("path")]
    action: Annotated[str, Key("action")]
    size: Annotated[int, Key("size")]
    reason: Annotated[str, Key("reason")]
    files: Annotated[tuple[str, ...], Key("files")]


@dataclass
class CleanResult:
    """The cleanup of one run. `unproved` gives the reason for each file that failed verification and was kept."""

    run: str
    name: str
    dry_run: bool
    plan: list[CleanDecision]
    bytes_freed: int = 0  # In a dry run, the bytes that would be freed.
    removed: list[str] = field(default_factory=list)
    unproved: dict[str, str] = field(default_factory=dict)
    undo: str = ""
    obstacle: str = ""  # In a dry run, why the deletion would currently be refused.
    left_out: list[str] = field(default_factory=list)  # The skipped files, which the archive lacks, with the fix.
