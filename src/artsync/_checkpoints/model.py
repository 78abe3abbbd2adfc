"""The result of checkpoint discovery: checkpoints, their training progress, and the catalog of a run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class Pointer(NamedTuple):
    """A file that tells a trainer which checkpoint to resume from, with the `text` that selects one."""

    path: str
    text: str
    is_absolute: bool = False  # If true, `text` is relative to the run, and is written after the run's own path.


class TrainingProgress(NamedTuple):
    """The training progress at a checkpoint, by each available measure. It is stored as a list, in this order."""

    recorded: tuple[int | None, int | None] = (None, None)  # The epoch and the step stored in the checkpoint.
    named: tuple[int | None, int | None] = (None, None)  # The epoch and the step in its name.
    order: tuple[int, ...] = ()  # All the numbers in its name that may count progress.
    unit: str = ""  # "step", "epoch", or empty if the name has no unit.
    directory: str = ""  # The directory that the checkpoint was saved to.
    saved_ns: int = 0  # The time of the save if the recorded step is a global one, else 0.

    def compare_progress(self, other: TrainingProgress) -> int | None:
        """Return a positive number if this is ahead of `other`, a negative one if behind, or None if incomparable."""
        recorded_difference = self.compare_recorded_progress(other)
        named_difference = self.compare_named_progress(other)
        if recorded_difference or named_difference is None:
            return recorded_difference
        return named_difference

    def is_behind(self, other: TrainingProgress) -> bool:
        """Return whether this is behind `other`. With no measure in common, compare a record with a name."""
        difference = self.compare_progress(other)
        if difference is not None:
            return difference < 0
        difference = _compare_counters(self.recorded, other.named) or _compare_counters(self.named, other.recorded)
        # A name may count from 1 where a record counts from 0.
        return difference is not None and difference < -1

    def compare_recorded_progress(self, other: TrainingProgress) -> int | None:
        """Compare with `other` as `compare_progress` does, by the recorded epoch and step alone."""
        difference = _compare_counters(self.recorded, other.recorded)
        step_difference = _compare_counters(self.recorded[1:], other.recorded[1:])
        has_global_steps = self.saved_ns and other.saved_ns
        if has_global_steps and difference and step_difference and difference * step_difference < 0:
            # The epoch and the global step disagree, so one of them was reset. Only the time shows which.
            return self.saved_ns - other.saved_ns or difference
        return difference

    def compare_named_progress(self, other: TrainingProgress) -> int | None:
        """Compare with `other` as `compare_progress` does, by the numbers in the names alone."""
        if self.order and self.unit == other.unit and len(self.order) == len(other.order):
            return _compare_counters(self.order, other.order)
        # `model_500` beside `step_400` counts steps too. Beside `epoch_4`, it may count either.
        if self.unit == other.unit or self.directory == other.directory:
            return _compare_counters(self.named, other.named)
        return _compare_counters(self.named[:1], other.named[:1])


def _compare_counters(first: Sequence[int | None], second: Sequence[int | None]) -> int | None:
    """Return the first nonzero difference, else 0, or None if no counter is set in both `first` and `second`."""
    difference = None
    for first_value, second_value in zip(first, second, strict=True):
        if first_value is not None and second_value is not None:
            difference = first_value - second_value
            if difference:
                break
    return difference


@dataclass(frozen=True)
class Checkpoint:
    """One saved training state. Paths are relative to the run."""

    path: str  # What the framework's loader is given: a file, a directory or a prefix.
    step: int | None  # The number in its name.
    complete: bool
    files: tuple[str, ...]  # Its own files and links, sorted. No other checkpoint lists them.
    format: str  # "unknown" if the format is not recognized, so that completeness cannot be checked.
    series: str = ""  # Equal for checkpoints that a trainer writes one after another under one name pattern.
    dependencies: tuple[str, ...] = ()  # The other files that a resume requires: shared files, and its links' targets.
    size: int = 0
    mtime_ns: int = 0  # Of its newest file.
    score: float | None = None  # Its value of the catalog's `best_metric`.
    pointers: tuple[Pointer, ...] = ()
    training_progress: TrainingProgress = field(default_factory=TrainingProgress)
    validation_error: str = ""  # Empty if none is known. Only those that would be the latest or the best are validated.

    @property
    def progress(self) -> int | None:
        """The step recorded in the checkpoint, or else the epoch."""
        epoch, step = self.training_progress.recorded
        return epoch if step is None else step


def is_behind(checkpoint: Checkpoint, other: Checkpoint) -> bool:
    """Return whether `checkpoint` has less training progress than `other`."""
    return checkpoint.training_progress.is_behind(other.training_progress)


@dataclass(frozen=True)
class CheckpointCatalog:
    """A run's checkpoints, oldest first. `latest` and `best` are complete, and valid if any checkpoint is."""

    checkpoints: tuple[Checkpoint, ...] = ()
    latest: Checkpoint | None = None
    best: Checkpoint | None = None
    keep_reasons: dict[str, str] = field(default_factory=dict)  # Others that a cleanup must keep: path to reason.
    pointers: frozenset[str] = frozenset()  # Files that only name checkpoints.
    warnings: tuple[str, ...] = ()
    best_metric: str | None = None  # The metric that selected `best`.
    unmatched_metric: str | None = None  # The configured metric, if there is no `best`.
