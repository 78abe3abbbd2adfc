"""Loads and saves run states and indexes. Reads take no lock; writes go through a transaction, which holds one."""

import json
import os
import shutil
import socket
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from artsync._destination import escape_surrogates, is_same_name, remove_zip_suffix
from artsync._disk import remove_temporary_files, try_remove_file, write_atomically
from artsync._errors import RefusedError
from artsync._limits import read_state_file
from artsync._locking import acquire_lock
from artsync._permissions import ALL_USERS, ReaderSet, get_readers, limit_readers_by_modes, restrict_readers
from artsync._state import StateCache, StateEntry
from artsync._tree import METADATA_DIRECTORY, Entry
from artsync._workspace.hard_links import SCRATCH_DIRECTORY
from artsync._workspace.index_file import read_index, write_index
from artsync._workspace.run_state import RUN_STATE_FORMAT, RunState, TrackingRef, decode_run_state, encode_run_state
from artsync._workspace.version import IndexEntry, compute_short_id

RUN_STATE_FILE = f"{METADATA_DIRECTORY}/record.json"
QUARANTINE_DIRECTORY = f"{METADATA_DIRECTORY}/set-aside"
# A checkpoint directory is renamed to this path before its files are deleted.
DELETION_DIRECTORY = f"{METADATA_DIRECTORY}/removing"
_CACHE_KIND = "records"


class _DirectoryId(NamedTuple):
    inode: int
    device: int


class RunStateStore:
    """The run states on this machine. `state` has a copy of each, for runs that are read-only, purged or cleaned."""

    def __init__(self, state: StateCache) -> None:
        self._state = state

    def load_state(self, root: Path) -> RunState:
        """Return the state of the run at `root`, or an empty one if it is missing or corrupt."""
        document: StateEntry = {}
        with suppress(OSError, ValueError, TypeError):
            document = dict(read_state_file(root / RUN_STATE_FILE))
        cached_document = self._state.get(_CACHE_KIND, str(root))
        if cached_document.get("only_copy"):
            is_same_directory = cached_document["inode"] == _get_directory_id(root).inode
            if is_same_directory and cached_document["saved_at"] > document.get("saved_at", 0):
                document = cached_document
        elif not document and os.path.isdir(root / METADATA_DIRECTORY):  # A purge deletes files and leaves directories.
            document = cached_document
        with suppress(LookupError, TypeError, ValueError):
            if document["format"] > RUN_STATE_FORMAT:
                raise RefusedError(
                    f"The record in {root / METADATA_DIRECTORY} was written by a newer artsync. Upgrade this one."
                )
            return _decode_for_directory(root, document)
        return RunState()

    def load_index(
        self, root: Path, ref: TrackingRef, archived_entries: Mapping[str, Entry]
    ) -> dict[str, IndexEntry] | None:
        """Return the index of the run at `root` for `ref`, if it has one. `archived_entries` is as for `read_index`."""
        for directory in _get_index_directories(root, self._state):
            rows = read_index(directory / _get_index_file_name(ref), archived_entries)
            if rows is not None:
                return rows
        return None

    def load_known_runs(self) -> dict[Path, RunState]:
        """Return the state directory's copies of all run states, whether or not their runs still exist."""
        states_by_root = {}
        for document in self._state.list_entries(_CACHE_KIND):
            with suppress(LookupError, TypeError, ValueError):
                states_by_root[Path(document["path"])] = decode_run_state(document)
        return states_by_root

    @contextmanager
    def begin_transaction(
        self, root: Path, timeout_seconds: float, *, dry_run: bool = False
    ) -> Iterator[RunStateTransaction]:
        """Lock the run at `root` within `timeout_seconds`. With `dry_run`, take no lock and keep changes in memory."""
        if dry_run:
            yield RunStateTransaction(root, self.load_state(root), self._state, dry_run)
            return
        with self._lock_run(root, timeout_seconds):
            # A killed process may have left these.
            delete_scratch_directory(root, SCRATCH_DIRECTORY)
            delete_scratch_directory(root, DELETION_DIRECTORY)
            yield RunStateTransaction(root, self.load_state(root), self._state, dry_run)

    def _lock_run(self, root: Path, timeout_seconds: float) -> AbstractContextManager[None]:
        with suppress(OSError):
            directory = create_metadata_directory(root, self._state)
            lock_path = directory / "lock"
            # Another user's lock file can still be locked, though nothing can be written beside it.
            if os.access(directory, os.W_OK) or os.access(lock_path, os.R_OK):
                return acquire_lock(lock_path, str(root), timeout_seconds)
        return self._state.lock(str(root), str(root), timeout_seconds)


class RunStateTransaction:
    """Write access to the state and indexes of the run at `root`, while its lock is held."""

    def __init__(self, root: Path, run_state: RunState, state: StateCache, dry_run: bool) -> None:
        self.root = root
        self.run_state = run_state
        self.dry_run = dry_run
        self._state = state
        self._readers: ReaderSet | None = None

    def limit_readers(self, entries: Iterable[Entry], readers: ReaderSet = ALL_USERS) -> None:
        """Limit the run state and indexes to `readers` who can also read `entries`, whose digests they contain."""
        metadata_directory = self.root / METADATA_DIRECTORY
        with suppress(OSError):
            self._readers = limit_readers_by_modes(readers & get_readers(self.root), entries)
            if self.dry_run or os.path.islink(metadata_directory):
                return
            for path in (self.root / RUN_STATE_FILE, *metadata_directory.glob("index-*")):
                if not path.is_symlink():
                    restrict_readers(path, self._readers)

    def save_state(self, run_state: RunState) -> bool:
        """Save `run_state`, delete the indexes that it does not use, and return whether it could be written."""
        if run_state.legacy_offloaded_files and all(map(self._has_index, run_state.tracking_refs)):
            run_state = replace(run_state, legacy_offloaded_files={}, legacy_removing_paths=())
        is_unchanged = run_state == self.run_state
        self.run_state = run_state
        if self.dry_run or (is_unchanged and os.path.exists(self.root / RUN_STATE_FILE)):
            return True

        directory_id = _get_directory_id(self.root)
        document = encode_run_state(run_state) | {
            "saved_at": time.time(),
            "host": socket.gethostname(),
            "path": str(self.root),
            "inode": directory_id.inode,
            "device": directory_id.device,
        }
        # Until the first upload ends there is nothing to lose, and an fsync would delay that upload.
        needs_fsync = bool(run_state.tracking_refs)
        try:
            remove_temporary_files(create_metadata_directory(self.root, self._state))
            write_atomically(
                self.root / RUN_STATE_FILE, json.dumps(document).encode(), mode=self._get_mode(), sync=needs_fsync
            )
        except OSError:
            if not self._state.put(_CACHE_KIND, str(self.root), document | {"only_copy": True}):
                return False
        else:
            self._state.put(_CACHE_KIND, str(self.root), document)
        self._remove_unused_indexes((*run_state.tracking_refs, *run_state.unconfirmed_refs))
        return True

    def save_index(self, ref: TrackingRef, iterate_rows: Callable[[], Iterable[tuple[str, IndexEntry]]]) -> None:
        """Write the rows from `iterate_rows` as the index for `ref`. Call it before saving a run state with `ref`.

        If the run cannot be written to, the state directory is used. If that fails too, no index is written.
        """
        if self.dry_run:
            return
        fallback_directory, metadata_directory = _get_index_directories(self.root, self._state)
        file_name = _get_index_file_name(ref)
        try:
            create_metadata_directory(self.root, self._state)
            write_index(metadata_directory / file_name, iterate_rows(), self._get_mode())
            try_remove_file(fallback_directory / file_name)
        except OSError:
            with suppress(OSError):
                self._state.create_directory("indexes")
                fallback_directory.mkdir(exist_ok=True)
                write_index(fallback_directory / file_name, iterate_rows())

    def delete_state_files(self) -> None:
        """Delete the indexes and the run's state file. The state directory keeps its copy, for `status`."""
        self._remove_unused_indexes(())
        try_remove_file(self.root / RUN_STATE_FILE)

    def _get_mode(self) -> int:
        """Return the mode for the state file and indexes. Without `limit_readers`, they keep the state file's."""
        state_file = self.root / RUN_STATE_FILE
        readers = self._readers or get_readers(state_file if os.path.exists(state_file) else self.root)
        return 0o666 & readers.get_mask(self.root / METADATA_DIRECTORY)

    def _has_index(self, ref: TrackingRef) -> bool:
        directories = _get_index_directories(self.root, self._state)
        return any(os.path.exists(directory / _get_index_file_name(ref)) for directory in directories)

    def _remove_unused_indexes(self, refs: Iterable[TrackingRef]) -> None:
        """Delete every index file but those of `refs`."""
        used_names = set(map(_get_index_file_name, refs))
        for directory in _get_index_directories(self.root, self._state):
            with suppress(OSError):
                if directory.is_symlink():
                    continue
                for name in os.listdir(directory):
                    if name.startswith("index-") and name not in used_names:
                        os.unlink(directory / name)


def create_metadata_directory(root: Path, state: StateCache) -> Path:
    """Return `.artsync` in `root`, creating it if needed. A new one invalidates the run state cached in `state`."""
    directory = root / METADATA_DIRECTORY
    if directory.is_symlink():
        raise NotADirectoryError(directory)
    with suppress(FileExistsError):
        directory.mkdir()
        if not state.get(_CACHE_KIND, str(root)).get("only_copy"):
            state.delete(_CACHE_KIND, str(root))  # It belongs to an earlier run at this path.
    return directory


def delete_scratch_directory(root: Path, directory: str) -> None:
    """Delete `directory`, a path in `.artsync` relative to `root`, unless `.artsync` is a symbolic link."""
    if not os.path.islink(root / METADATA_DIRECTORY):
        shutil.rmtree(root / directory, ignore_errors=True)


def _get_index_directories(root: Path, state: StateCache) -> tuple[Path, Path]:
    """Return the fallback directory for indexes in `state`, which takes precedence, and the usual one in `root`."""
    return state.directory / "indexes" / compute_short_id(str(root)), root / METADATA_DIRECTORY


def _get_index_file_name(ref: TrackingRef) -> str:
    return f"index-{ref.index_key}.jsonl"


def _get_directory_id(directory: Path) -> _DirectoryId:
    try:
        stat_result = directory.stat()
    except OSError:
        return _DirectoryId(0, 0)
    return _DirectoryId(stat_result.st_ino, stat_result.st_dev)


def _decode_for_directory(root: Path, document: StateEntry) -> RunState:
    """Decode `document` as the state of `root`, which may not be the directory where it was saved.

    A moved directory keeps its state. A copied one is a fork, and has no archive name of its own yet.
    """
    original_root = Path(document["path"])
    run_state = decode_run_state(document)
    directory_id = _get_directory_id(root)
    is_same_host = document["host"] == socket.gethostname()
    is_same_device = document["device"] == directory_id.device
    is_same_inode = document["inode"] == directory_id.inode
    has_original = _get_directory_id(original_root).inode == document["inode"]
    if original_root == root or (is_same_inode and (not has_original or original_root.samefile(root))):
        return run_state

    fork_refs = tuple(replace(ref, is_fork=True, pushed_from="") for ref in run_state.tracking_refs)
    if has_original or not is_same_host:
        # The original remains responsible for its offloaded files. The copy can only push to an archive of its name.
        directory_name = escape_surrogates(root.name)
        fork_refs = tuple(
            ref for ref in fork_refs if is_same_name(remove_zip_suffix(ref.name).rpartition("/")[2], directory_name)
        )
        return RunState(
            tracking_refs=fork_refs,
            legacy_offloaded_files=run_state.legacy_offloaded_files if fork_refs else {},
            generated_pointers=run_state.generated_pointers,
            lineage=run_state.lineage,
        )
    # The original no longer exists. Across devices that is how a move looks; on one device, this is a copy.
    name = "" if is_same_device else run_state.name
    return replace(run_state, name=name, tracking_refs=fork_refs, unconfirmed_refs=(), pending_uploads=())
