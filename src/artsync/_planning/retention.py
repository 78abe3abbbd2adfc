"""Decides which checkpoints leave an archive: those that the trainer rotated away, and those beyond `archive_keep`."""

import re
from collections import defaultdict
from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace

from artsync._checkpoints import Checkpoint, CheckpointCatalog
from artsync._planning.diff import WorkspaceDiff
from artsync._tree import Entry
from artsync._workspace.cleanup_plan import find_checkpoints_beyond_last
from artsync._workspace.version import LocalState


@dataclass(frozen=True)
class MergedRun:
    """The checkpoints of a run with the local changes applied, before anything is dropped."""

    # Of the whole run. With several nodes, a checkpoint is complete once all of them have sent their files.
    catalog: CheckpointCatalog
    # As this writer sees them: a checkpoint is complete if this writer's files are.
    writer_catalog: CheckpointCatalog
    # Files whose deletion an earlier push has already attributed to rotation.
    rotated_paths: Set[str] = frozenset()
    # Files that another node still needs in the archive. Their checkpoints are not freed.
    preserved_paths: Set[str] = frozenset()


@dataclass
class Rotation:
    """The classification of the files that have been deleted since the last sync. All others were purged."""

    # Rotated away and superseded, so the archive can drop them.
    freed_checkpoints: list[Checkpoint] = field(default_factory=list)
    # Rotated away, and still needed by the run.
    pending_paths: set[str] = field(default_factory=set)
    # Not marked as only copies yet, since the next checkpoint may explain them. Includes `pending_paths`.
    undecided_paths: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Deletions:
    """What is known about the files that have been deleted since the last sync."""

    paths: Set[str]
    # The paths that the next version takes from the disk.
    local_paths: Set[str]
    # The last push was a snapshot, so the trainer may have saved before it and deleted after it.
    is_after_snapshot: bool
    is_live: bool


def classify_deletions(diff: WorkspaceDiff, merged: MergedRun, deletions: Deletions) -> Rotation:
    """Return which of `deletions` in `diff` are the trainer's rotation of the checkpoints in `merged`.

    A trainer deletes one checkpoint for each that it saves, just before or just after. A push can fall between the
    two, so one more may be deleted than was saved. A purge that deletes one file a day accumulates to more.
    """
    checkpoints_by_series = defaultdict(list)
    for checkpoint in merged.catalog.checkpoints:
        if checkpoint.step is not None:
            checkpoints_by_series[checkpoint.series].append(checkpoint)
    classifier = _SeriesClassifier(diff, merged, deletions)
    for checkpoints in checkpoints_by_series.values():
        classifier.classify_series(checkpoints)
    return classifier.rotation


def find_excess_checkpoints(
    entries: Mapping[str, Entry], merged: MergedRun, keep_count: int, lost_paths: Set[str]
) -> list[Checkpoint]:
    """Return the checkpoints of `merged`, with files `entries`, beyond the last `keep_count` of each series.

    A checkpoint with one of `lost_paths` cannot be restored, so it does not displace one that can.
    """
    catalog = merged.catalog
    excess = find_checkpoints_beyond_last(entries, catalog, keep_count)
    if lost_paths:
        readable = tuple(checkpoint for checkpoint in catalog.checkpoints if lost_paths.isdisjoint(checkpoint.files))
        readable_excess = find_checkpoints_beyond_last(entries, replace(catalog, checkpoints=readable), keep_count)
        excess = [checkpoint for checkpoint in excess if checkpoint not in readable or checkpoint in readable_excess]
    return [checkpoint for checkpoint in excess if merged.preserved_paths.isdisjoint(checkpoint.files)]


def is_being_saved_again(diff: WorkspaceDiff, deleted_paths: Set[str]) -> bool:
    """Return whether `deleted_paths` all belong to one unnumbered checkpoint in `diff`.

    Some trainers delete `best/` and then save it again.
    """
    for checkpoint in diff.archived_catalog.checkpoints:
        is_unnumbered = checkpoint.step is None or not re.search(r"\d", checkpoint.path)
        if is_unnumbered and deleted_paths <= set(checkpoint.files):
            return True
    return False


class _SeriesClassifier:
    """Accumulates a `Rotation` over the series of one run."""

    def __init__(self, diff: WorkspaceDiff, merged: MergedRun, deletions: Deletions) -> None:
        self._diff = diff
        self._merged = merged
        self._deletions = deletions
        self.rotation = Rotation()

        archived_paths = {checkpoint.path for checkpoint in diff.archived_catalog.checkpoints if checkpoint.complete}
        self._saved_checkpoints: dict[str, Checkpoint] = {}
        for checkpoint in diff.local_catalog.checkpoints:
            if checkpoint.complete and checkpoint.path not in archived_paths:
                self._saved_checkpoints[checkpoint.path] = checkpoint

        catalog = merged.catalog
        self._protected_paths = set(catalog.keep_reasons)
        for protected in (catalog.latest, catalog.best or diff.archived_catalog.best):
            if protected:
                self._protected_paths.add(protected.path)
        self._dependency_paths = {path for checkpoint in catalog.checkpoints for path in checkpoint.dependencies}

    def classify_series(self, checkpoints: list[Checkpoint]) -> None:
        """Add the deleted files of `checkpoints`, which are one series, to `rotation`."""
        affected = []
        for checkpoint in checkpoints:
            if self._was_rotated_earlier(checkpoint) or not self._deletions.paths.isdisjoint(checkpoint.files):
                affected.append(checkpoint)
        if not affected or self._is_purge(affected):
            return

        writer_step = self._get_writer_step(checkpoints[0].series)
        complete_step = max((checkpoint.step or 0 for checkpoint in checkpoints if checkpoint.complete), default=0)
        for checkpoint in affected:
            step = checkpoint.step or 0
            deleted_paths = {path for path in checkpoint.files if path in self._deletions.paths}
            is_rotated = self._was_rotated_earlier(checkpoint) or (self._is_deleted(checkpoint) and step < writer_step)
            if is_rotated and step < complete_step and self._can_free(checkpoint):
                self.rotation.freed_checkpoints.append(checkpoint)
            elif is_rotated:
                self.rotation.pending_paths |= deleted_paths
                self.rotation.undecided_paths |= deleted_paths
            elif self._deletions.is_live or self._was_undecided(checkpoint):
                self.rotation.undecided_paths |= deleted_paths

    def _is_purge(self, affected: list[Checkpoint]) -> bool:
        """Return whether more of the `affected` checkpoints are deleted than the new ones explain."""
        deleted_count = 0
        for checkpoint in affected:
            if not self._is_deleted(checkpoint) or self._was_rotated_earlier(checkpoint):
                continue
            if not (self._was_undecided(checkpoint) and self._is_protected(checkpoint)):
                deleted_count += 1
        series = affected[0].series
        saved_count = sum(checkpoint.series == series for checkpoint in self._saved_checkpoints.values())
        return deleted_count > saved_count + 1

    def _get_writer_step(self, series: str) -> int:
        """Return the highest step of `series` whose save can explain a deletion since the last sync, or 0."""
        max_step = 0
        for checkpoint in self._merged.writer_catalog.checkpoints:
            if checkpoint.series != series or not checkpoint.complete:
                continue
            if not self._deletions.local_paths >= set(checkpoint.files) - self._diff.peer_paths:
                continue
            if self._deletions.is_after_snapshot or checkpoint.path in self._saved_checkpoints:
                max_step = max(max_step, checkpoint.step or 0)
        return max_step

    def _is_deleted(self, checkpoint: Checkpoint) -> bool:
        """A writer with no file of its own in `checkpoint` can have had all the files, from a resume."""
        paths = set(checkpoint.files) - self._diff.peer_paths or set(checkpoint.files)
        return self._deletions.paths >= paths

    def _was_rotated_earlier(self, checkpoint: Checkpoint) -> bool:
        return not self._merged.rotated_paths.isdisjoint(checkpoint.files)

    def _was_undecided(self, checkpoint: Checkpoint) -> bool:
        for path in checkpoint.files:
            if path in self._deletions.paths and self._diff.get_indexed_state(path) is LocalState.MAYBE_ROTATED:
                return True
        return False

    def _is_protected(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.path in self._protected_paths or not self._dependency_paths.isdisjoint(checkpoint.files)

    def _can_free(self, checkpoint: Checkpoint) -> bool:
        return not self._is_protected(checkpoint) and self._merged.preserved_paths.isdisjoint(checkpoint.files)
