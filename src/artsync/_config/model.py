"""Every setting, with its default."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from artsync._config.node import Node
from artsync._destination import Destination, DriveDestination
from artsync._errors import UsageError, format_list
from artsync._tree import DEFAULT_MARKERS

DEFAULT_DESTINATION = DriveDestination("root", ("artsync",))


class CollectRule(NamedTuple):
    """A [collect NAME] section."""

    name: str
    directories: tuple[Path, ...]
    patterns: tuple[str, ...]


class SnapshotSchedule(NamedTuple):
    """When snapshots of an unfinished run are pushed."""

    interval_seconds: float | None = None
    on_each_checkpoint: bool = False

    def __bool__(self) -> bool:
        return bool(self.interval_seconds or self.on_each_checkpoint)


class Percentage(NamedTuple):
    """A size limit that is relative to an archive's size."""

    percent: float

    def scale_size(self, size: int) -> float:
        """Return this percentage of `size`."""
        return size * self.percent / 100


class TrainerDirectories(NamedTuple):
    """The absolute paths of the [dirs] section."""

    log: Path | None = None
    checkpoints: Path | None = None


@dataclass(frozen=True)
class Config:
    """The merged settings. A field that mirrors a config key has that key's name."""

    files: tuple[Path, ...] = ()  # The layers, in ascending order of precedence.
    source_files: dict[str, Path] = field(default_factory=dict)  # By key, the file that set it. [dirs] has `dirs.KEY`.
    named_file: Path | None = None  # From --config or ARTSYNC_CONFIG. It is then the only layer.
    project_directory: Path | None = None  # Where another process must start its search to find the same layers.
    searched_locations: tuple[str, ...] = ()  # The searched locations, if no file was found.
    untrusted_hook_files: tuple[Path, ...] = ()
    ignored_files: tuple[Path, ...] = ()  # In a parent directory, and owned by another user.
    ignored_files_with_key: tuple[Path, ...] = ()

    to: Destination = DEFAULT_DESTINATION
    credentials: str = ""  # A path, "adc", or empty.
    s3_endpoint: str = ""
    s3_profile: str = ""
    s3_sse: str = ""
    s3_sse_key_id: str = ""
    key_file: Path | None = None
    allows_plaintext: bool = False  # Set by `key_file = none`.
    recipients: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    limit_rate: int = 0
    transfers: int = 8
    layout: str | None = None
    archive_keep: int | str = "trainer"
    history: float = 30 * 86400  # Seconds, or 0 for none.
    history_size: int | Percentage = Percentage(100)  # noqa: RUF009 (It is immutable.)
    allow_flagged: bool = False
    checkpoints: tuple[str, ...] = ()
    compression: bool = True
    follow_symlinks: bool = False
    best_metric: tuple[str, str] | None = None
    keep_replaced: bool = True
    workdir: Path | None = None
    on_success: str = ""
    on_failure: str = ""
    hook_timeout: float = 60
    linger: float = 15
    provenance: str = "commit"
    node: Node | None = None  # Only a flag sets it, since machines share their config.

    runs: tuple[str, ...] = ()
    markers: tuple[str, ...] = DEFAULT_MARKERS
    settle: float = 5
    idle: float = 900  # Infinite for "never".
    rescan: float = 60
    snapshot_every: SnapshotSchedule = field(default_factory=SnapshotSchedule)
    metrics_file: Path | None = None

    keep_last: int | None = None
    min_free: int | None = None
    min_age: float = 86400
    while_running: bool = False

    collect: tuple[CollectRule, ...] = ()
    dirs: dict[str, str] = field(default_factory=dict)

    @property
    def cleans_live_runs(self) -> bool:
        """Return whether [clean] applies to a run that is still training."""
        return self.while_running and bool(self.keep_last or self.min_free)

    @property
    def snapshot_schedule(self) -> SnapshotSchedule:
        """Return the effective schedule. Only pushed files can be cleaned, so cleaning a live run implies snapshots."""
        return self.snapshot_every or SnapshotSchedule(on_each_checkpoint=self.cleans_live_runs)

    def resolve_trainer_directories(self) -> TrainerDirectories:
        """Resolve [dirs]. A trainer reads relative paths from its working directory, which may have to be inferred."""
        if not self.dirs:
            return TrainerDirectories()
        if self.workdir:
            return self._resolve_directories_from(self.workdir)
        candidates = {self._resolve_directories_from(None), self._resolve_directories_from(Path.cwd())}
        if all(os.path.isabs(path) for path in self.dirs.values()):
            return candidates.pop()
        existing_candidates = []
        for candidate in candidates:
            if any(directory and directory.is_dir() for directory in candidate):
                existing_candidates.append(candidate)
        if len(existing_candidates) == 1:
            return existing_candidates[0]
        source_file = self.source_files[f"dirs.{next(iter(self.dirs))}"]
        reason = "both of these exist" if existing_candidates else "none of these exists"
        candidate_paths = sorted(str(candidate.log or candidate.checkpoints) for candidate in candidates)
        raise UsageError(
            f"{source_file}: the paths in [dirs] are relative. Set workdir under [artsync] to the directory "
            f"that the trainer runs in, because {reason}:{format_list(candidate_paths)}"
        )

    def _resolve_directories_from(self, base_directory: Path | None) -> TrainerDirectories:
        """Resolve each path of [dirs] from `base_directory`, or with None from its own file's directory."""
        directories = {}
        for key, path in self.dirs.items():
            start_directory = base_directory or self.source_files[f"dirs.{key}"].parent
            directories[key] = Path(os.path.realpath(start_directory / path))
        return TrainerDirectories(**directories)
