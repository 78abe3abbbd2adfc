"""The three-way diff of a directory, its index from the last sync, and one version of its archive."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field

from artsync._checkpoints import Checkpoint, CheckpointCatalog, TrainingProgress
from artsync._tree import Entry, is_metadata_path
from artsync._workspace.file_comparer import ChangeType
from artsync._workspace.lineage import CheckpointLineage
from artsync._workspace.version import PRESENT_STATES, LocalState, SyncIndex, Version, get_content_id


@dataclass(frozen=True)
class WorkspaceDiff:
    """The input of every planner.

    A run can have millions of files, so the diff stores only the paths that differ, and derives the rest on request.
    """

    version: Version
    local_entries: Mapping[str, Entry]
    # Paths that both sides have with different content: APPENDED or MODIFIED.
    changes: Mapping[str, ChangeType] = field(default_factory=dict)
    # The merge base.
    index: SyncIndex = field(default_factory=dict)
    # Local files that still match the index, while the archive has changed or dropped them.
    outdated_paths: Set[str] = frozenset()
    # Archived paths that exist on disk and match an exclude rule.
    excluded_paths: Set[str] = frozenset()
    # Archived paths at which this writer sees another node's file.
    peer_paths: Set[str] = frozenset()
    local_catalog: CheckpointCatalog = field(default_factory=CheckpointCatalog)
    archived_catalog: CheckpointCatalog = field(default_factory=CheckpointCatalog)
    # The directory's own lineage, which lists the abandoned files that are still on disk.
    lineage: CheckpointLineage = field(default_factory=CheckpointLineage)
    # A file with no later ctime has been on disk since the last sync. 0 if there was no sync.
    synced_ctime_ns: int = 0
    # The directory has a tracking ref for this archive, and is not a fork of it.
    is_tracking: bool = False
    # The run's progress before a rollback that the directory has not followed.
    missed_rollback_progress: TrainingProgress | None = None

    @property
    def abandoned_paths(self) -> set[str]:
        """Local files that a rollback has removed from the lineage."""
        return {file.path for file in self.lineage.abandoned_files if not file.is_recoverable}

    @property
    def new_local_checkpoints(self) -> list[Checkpoint]:
        """Complete checkpoints that were saved in this directory since the last sync."""
        checkpoints = []
        for checkpoint in self.local_catalog.checkpoints:
            if checkpoint.complete and any(self._is_new_local_file(path, checkpoint) for path in checkpoint.files):
                checkpoints.append(checkpoint)
        return checkpoints

    @property
    def new_remote_checkpoints(self) -> list[Checkpoint]:
        """Checkpoints that other writers have pushed since the last sync."""
        checkpoints = []
        for checkpoint in self.archived_catalog.checkpoints:
            if any(self._is_remote_change(path) for path in checkpoint.files):
                checkpoints.append(checkpoint)
        return checkpoints

    @property
    def conflicting_paths(self) -> set[str]:
        """Files that both this directory and another writer have modified since the last sync."""
        paths = set()
        for path, change in self.changes.items():
            if change is not ChangeType.MODIFIED or self.version.entries[path].kind == "dir" or is_metadata_path(path):
                continue
            if self._is_remote_change(path):
                paths.add(path)
        return paths - self.outdated_paths - self.abandoned_paths

    def get_change(self, path: str) -> ChangeType:
        """Return how the local file differs from the archived file at `path`, which must be in the archive."""
        if path not in self.local_entries:
            return ChangeType.DELETED
        return self.changes.get(path, ChangeType.NONE)

    def is_synced(self, path: str) -> bool:
        """Return whether both sides have `path`, with the same content."""
        return path in self.version.entries and self.get_change(path) is ChangeType.NONE

    def get_indexed_state(self, path: str) -> LocalState | None:
        """Return the local state of the archived file `path` at the last sync.

        The result is None if another writer has added or changed the file since then.
        """
        row = self.index.get(path)
        if row and row.content_id == get_content_id(self.version.entries[path]):
            return row.state
        return None

    def was_present(self, path: str) -> bool:
        """Return whether the archived content of `path` was on this disk at the last sync."""
        return self.get_indexed_state(path) in PRESENT_STATES

    def _is_new_local_file(self, path: str, checkpoint: Checkpoint) -> bool:
        if self.is_synced(path) or path in self.outdated_paths:
            return False
        # A resume advances `synced_ctime_ns` past every file on disk, pushed or not, so progress is compared too.
        return self.local_entries[path].ctime_ns > self.synced_ctime_ns or self.lineage.max_progress.is_behind(
            checkpoint.training_progress
        )

    def _is_remote_change(self, path: str) -> bool:
        return self.get_indexed_state(path) is None and self.get_change(path) is not ChangeType.NONE
