"""The only writer of a directory's index, which is the merge base of its next push or pull."""

from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, field

from artsync._tree import Entry
from artsync._workspace.run_state import TrackingRef
from artsync._workspace.run_state_store import RunStateTransaction
from artsync._workspace.version import IndexEntry, LocalState, SyncIndex, compute_stat_signature, get_content_id


@dataclass(frozen=True)
class SyncResult:
    """The state of a directory and its archive after a push or a pull."""

    archived_entries: Mapping[str, Entry]
    local_entries: Mapping[str, Entry]
    previous_index: SyncIndex
    # Paths with the same content on both sides.
    synced_paths: Set[str] = frozenset()
    # Archived paths that the operation has not reconciled. They keep their previous rows.
    unresolved_paths: Set[str] = frozenset()
    # States that replace the default, which is PRESENT for a synced path and ABSENT for an absent one.
    states: Mapping[str, LocalState] = field(default_factory=dict)
    # Other nodes' files. One that this directory never had gets no row, since it was not offloaded from here.
    peer_paths: Set[str] = frozenset()
    # The content, by path, of files that the user gave up. No push imports them from another archive.
    pruned_files: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class CleanupProgress:
    """A step of a cleanup. It changes the local state of indexed files, and adds or removes no row."""

    previous_index: SyncIndex
    paths: Set[str]
    # The new state of `paths`. Any other file that was being deleted becomes absent.
    state: LocalState


def record_sync(transaction: RunStateTransaction, ref: TrackingRef, result: SyncResult | CleanupProgress) -> None:
    """Write the index that follows from `result`, for the tracking ref `ref`, in the run state of `transaction`."""

    def iterate_rows() -> Iterator[tuple[str, IndexEntry]]:
        if isinstance(result, CleanupProgress):
            return _iterate_cleanup_rows(result)
        return _iterate_sync_rows(result)

    transaction.save_index(ref, iterate_rows)


def _iterate_cleanup_rows(progress: CleanupProgress) -> Iterator[tuple[str, IndexEntry]]:
    for path, row in progress.previous_index.items():
        if path in progress.paths:
            yield path, row._replace(state=progress.state)
        elif row.state is LocalState.REMOVING:
            yield path, row._replace(state=LocalState.ABSENT)
        else:
            yield path, row


def _iterate_sync_rows(result: SyncResult) -> Iterator[tuple[str, IndexEntry]]:
    previous_index = result.previous_index
    for path, entry in result.archived_entries.items():
        if entry.kind == "dir":
            continue
        if path in result.synced_paths:
            signature = compute_stat_signature(result.local_entries[path])
            yield path, IndexEntry(get_content_id(entry), result.states.get(path, LocalState.PRESENT), signature)
        elif path in result.unresolved_paths and path in previous_index:
            row = previous_index[path]
            yield path, row._replace(state=result.states.get(path, row.state))
        elif path in previous_index or path not in result.peer_paths:
            yield path, IndexEntry(get_content_id(entry), result.states.get(path, LocalState.ABSENT))
    for path, row in previous_index.items():
        if path in result.local_entries and path not in result.archived_entries:
            yield path, row
    for path, content in result.pruned_files.items():
        yield path, IndexEntry(content, LocalState.PRUNED)
