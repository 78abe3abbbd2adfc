"""The part of a run's checkpoint lineage that its files do not show. It is stored in each version and run state."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from artsync import _checkpoints
from artsync._checkpoints import Checkpoint, CheckpointCatalog, TrainingProgress
from artsync._tree import Entry, Tree, is_metadata_path, iterate_parents
from artsync._workspace.version import DatedCopy, get_content_id

LINEAGE_FORMAT = 1
_MAX_ABANDONED_FILES = 5000
_MAX_DISPLACED_VERSIONS = 4


class AbandonedFile(NamedTuple):
    """A file that is no longer in the lineage. It is stored as an array, so the field order is fixed."""

    path: str
    size: int
    # Distinguishes it from a file that is saved again with identical bytes.
    mtime_ns: int
    content_id: str
    # It belongs to a conflicting job, which may still overtake this lineage.
    is_recoverable: bool = False


class TrainingSession(NamedTuple):
    """The start state of a trainer that is running. It is stored as an array, so the field order is fixed."""

    # The path and save time of the checkpoint that the trainer resumed from.
    start_checkpoint_path: str
    start_checkpoint_mtime_ns: int
    # The checkpoints that it did not save, as `get_save_times` returns them.
    initial_save_times: Mapping[str, int]


@dataclass(frozen=True)
class CheckpointLineage:
    """The resumes, rollbacks and conflicts that determine which checkpoints a run descends from."""

    attempts: _checkpoints.LineageAttempts = ()
    abandoned_files: tuple[AbandonedFile, ...] = ()
    # The id of the version that the last rollback reverted.
    rollback_version: str = ""
    # The progress of that version. In a run state, the directory's progress at the last sync.
    max_progress: TrainingProgress = field(default_factory=TrainingProgress)
    # The ids of versions that a conflicting job overtook, each with its dated copy.
    displaced_versions: tuple[tuple[str, DatedCopy], ...] = ()
    # The archive of which this is a conflict copy.
    conflict_copy_of: str = ""
    # Set only in a run state.
    training_session: TrainingSession | None = None

    def with_abandoned_files(self, entries: Iterable[Entry], *, is_recoverable: bool = False) -> CheckpointLineage:
        """Return this lineage with the files among `entries` abandoned. See `AbandonedFile.is_recoverable`."""
        abandoned_files = list(self.abandoned_files)
        for entry in entries:
            if entry.kind != "dir" and not is_metadata_path(entry.path):
                abandoned_files.append(
                    AbandonedFile(entry.path, entry.size, entry.mtime_ns, get_content_id(entry), is_recoverable)
                )
        distinct_files = tuple(dict.fromkeys(abandoned_files))
        return replace(self, abandoned_files=distinct_files[-_MAX_ABANDONED_FILES:])

    def with_rollback(self, version_id: str, abandoned_checkpoints: Iterable[Checkpoint]) -> CheckpointLineage:
        """Return this lineage after a rollback from `version_id`, or unchanged if `abandoned_checkpoints` is empty."""
        furthest = None
        for checkpoint in abandoned_checkpoints:
            if furthest is None or not _checkpoints.is_behind(checkpoint, furthest):
                furthest = checkpoint
        if furthest is None:
            return self
        return replace(self, rollback_version=version_id, max_progress=furthest.training_progress)

    def with_displaced_version(self, version_id: str, dated_copy: DatedCopy) -> CheckpointLineage:
        """Return this lineage after it has overtaken `version_id`, which is preserved as `dated_copy`."""
        displaced_versions = (*self.displaced_versions, (version_id, dated_copy))
        return replace(self, displaced_versions=displaced_versions[-_MAX_DISPLACED_VERSIONS:])

    def without_restored_files(self, entries: Mapping[str, Entry]) -> CheckpointLineage:
        """Return this lineage without the abandoned files that are in `entries` again, with the same content."""
        abandoned_files = []
        for file in self.abandoned_files:
            if file.path not in entries or get_content_id(entries[file.path]) != file.content_id:
                abandoned_files.append(file)
        return replace(self, abandoned_files=tuple(abandoned_files))

    def find_session_checkpoints(self, catalog: CheckpointCatalog, entries: Mapping[str, Entry]) -> list[Checkpoint]:
        """Return the checkpoints in `catalog`, with files `entries`, that the running trainer has saved."""
        if not self.training_session:
            return []
        initial_times = self.training_session.initial_save_times
        current_times = get_save_times(catalog.checkpoints, entries)
        return [
            checkpoint
            for checkpoint in catalog.checkpoints
            if initial_times.get(checkpoint.path) != current_times[checkpoint.path]
        ]

    def with_session_checkpoints(self, catalog: CheckpointCatalog, entries: Mapping[str, Entry]) -> CheckpointLineage:
        """Return this lineage extended by what the running trainer has saved in `catalog`, with files `entries`."""
        if not self.training_session:
            return self
        start_checkpoint = Checkpoint(
            self.training_session.start_checkpoint_path,
            None,
            True,
            (),
            "",
            mtime_ns=self.training_session.start_checkpoint_mtime_ns,
        )
        saved_checkpoints = self.find_session_checkpoints(catalog, entries)
        return replace(self, attempts=_checkpoints.extend_lineage(self.attempts, start_checkpoint, saved_checkpoints))

    def encode(self) -> dict[str, Any]:
        """Return the JSON object, without empty values. Named tuples become arrays, so their field order is stored."""
        values = {
            "attempts": self.attempts,
            "left": self.abandoned_files,
            "turn": self.rollback_version,
            "tip": None if self.max_progress == TrainingProgress() else self.max_progress,
            "displaced": self.displaced_versions,
            "side_of": self.conflict_copy_of,
            "watch": self.training_session,
        }
        document = {key: value for key, value in values.items() if value}
        if not document:
            return {}
        return dict(json.loads(json.dumps({"format": LINEAGE_FORMAT, **document})))


def decode_lineage(document: Mapping[str, Any]) -> CheckpointLineage:
    """Build a lineage from the JSON `document`. A lineage is only evidence, so an unreadable one counts as empty."""
    try:
        if document["format"] != LINEAGE_FORMAT:
            return CheckpointLineage()
        displaced_versions = []
        for version_id, copy_fields in document.get("displaced", ()):
            displaced_versions.append((str(version_id), DatedCopy(*map(str, copy_fields))))
        return CheckpointLineage(
            attempts=_decode_attempts(document.get("attempts", ())),
            abandoned_files=tuple(map(_decode_abandoned_file, document.get("left", ()))),
            rollback_version=str(document.get("turn", "")),
            max_progress=_decode_progress(document.get("tip", TrainingProgress())),
            displaced_versions=tuple(displaced_versions),
            conflict_copy_of=str(document.get("side_of", "")),
            training_session=_decode_training_session(document.get("watch", ("", 0, {}))),
        )
    except LookupError, TypeError, ValueError, AttributeError, OverflowError:
        return CheckpointLineage()


def get_save_times(checkpoints: Iterable[Checkpoint], entries: Mapping[str, Entry]) -> dict[str, int]:
    """Map the path of each of `checkpoints` to the mtime, in `entries`, of its largest file.

    The newest file would not do, since an evaluation may add its results to an old checkpoint.
    """
    save_times = {}
    for checkpoint in checkpoints:
        sizes_and_times = [(entries[path].size, entries[path].mtime_ns) for path in checkpoint.files]
        _, mtime_ns = max(sizes_and_times, default=(0, 0))
        save_times[checkpoint.path] = mtime_ns
    return save_times


def find_abandoned_paths(entries: Mapping[str, Entry], abandoned_files: Iterable[AbandonedFile]) -> set[str]:
    """Return the paths of those `abandoned_files` that are still in `entries`, with the same size and mtime."""
    paths = set()
    for file in abandoned_files:
        entry = entries.get(file.path)
        if entry and entry.size == file.size and entry.mtime_ns == file.mtime_ns:
            paths.add(file.path)
    return paths


def exclude_files(entries: Mapping[str, Entry], paths: Iterable[str]) -> Mapping[str, Entry]:
    """Return `entries` without the files at `paths`, and without the directories that this leaves with no file."""
    removed_paths = set(paths)
    if not removed_paths:
        return entries
    emptied_directories: set[str] = set()
    for path in removed_paths:
        emptied_directories.update(iterate_parents(path))
    for path, entry in entries.items():
        if entry.kind != "dir" and path not in removed_paths:
            emptied_directories.difference_update(iterate_parents(path))
    removed_paths |= emptied_directories
    return {path: entry for path, entry in entries.items() if removed_paths.isdisjoint((path, *iterate_parents(path)))}


def build_lineage_catalog(
    lineage: CheckpointLineage, tree: Tree, best_metric: tuple[str, str] | None, patterns: Sequence[str]
) -> CheckpointCatalog:
    """Find the checkpoints in `tree` that belong to `lineage`, in its order.

    `best_metric` and `patterns` are the user's settings for checkpoint discovery.
    """
    rolled_back_files = [file for file in lineage.abandoned_files if not file.is_recoverable]
    tree = replace(tree, entries=exclude_files(tree.entries, find_abandoned_paths(tree.entries, rolled_back_files)))
    catalog = _checkpoints.find_checkpoints(tree, best_metric, patterns, lineage.attempts)
    attempts = lineage.with_session_checkpoints(catalog, tree.entries).attempts
    if list(attempts) == list(lineage.attempts):
        return catalog
    return _checkpoints.find_checkpoints(tree, best_metric, patterns, attempts)


def _decode_attempts(documents: Iterable[Mapping[str, Any]]) -> _checkpoints.LineageAttempts:
    return [
        {
            "given": str(document["given"]),
            "given_ns": int(document["given_ns"]),
            "saves": _decode_save_times(document["saves"]),
        }
        for document in documents
        if document["saves"]
    ]


def _decode_abandoned_file(fields: Iterable[Any]) -> AbandonedFile:
    path, size, mtime_ns, content_id, may_return = fields
    return AbandonedFile(str(path), int(size), int(mtime_ns), str(content_id), bool(may_return))


def _decode_training_session(fields: Iterable[Any]) -> TrainingSession | None:
    start_path, start_mtime_ns, initial_times = fields
    if not start_path:
        return None
    return TrainingSession(start_path, start_mtime_ns, _decode_save_times(initial_times))


def _decode_progress(fields: Iterable[Any]) -> TrainingProgress:
    recorded_position, named_position, sort_key, unit, directory, *optional_fields = fields
    return TrainingProgress(
        _decode_epoch_and_step(recorded_position),
        _decode_epoch_and_step(named_position),
        tuple(map(int, sort_key)),
        str(unit),
        str(directory),
        *map(int, optional_fields),
    )


def _decode_epoch_and_step(fields: Iterable[Any]) -> tuple[int | None, int | None]:
    epoch, step = (None if value is None else int(value) for value in fields)
    return epoch, step


def _decode_save_times(document: Mapping[str, Any]) -> dict[str, int]:
    return {path: int(mtime_ns) for path, mtime_ns in document.items()}
