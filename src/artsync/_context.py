"""The config, caches and connections that all operations share."""

import glob
import math
import os
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import InitVar, dataclass, field
from pathlib import Path

from artsync import _checkpoints as checkpoints
from artsync._clock import Clock
from artsync._config import Config
from artsync._config.credentials import list_credential_files
from artsync._config.load import find_project_file_with_key
from artsync._destination import is_parts_folder, parse_destination, quote_argument
from artsync._errors import PlaintextRefusedError, UsageError, format_list
from artsync._repository.part_index import RetentionPolicy
from artsync._repository.repository import Repository
from artsync._state import StateCache
from artsync._storage.base import Store
from artsync._storage.encrypted import wrap_with_encryption
from artsync._storage.encrypted.store import find_encrypted_archive
from artsync._store_factory import open_store
from artsync._tree import Tree
from artsync._workspace.credential_scan import CredentialScanner
from artsync._workspace.discovery import RunRoot
from artsync._workspace.lineage import build_lineage_catalog, decode_lineage
from artsync._workspace.probe_cache import ProbeCache
from artsync._workspace.run_detection import is_run_directory
from artsync._workspace.run_state_store import RunStateStore
from artsync._workspace.scan import ScanRules, get_file_ids

ProgressCallback = Callable[[float, float], None]  # Takes the completed bytes and the estimated total.
ProgressFactory = Callable[[str], AbstractContextManager[ProgressCallback]]  # Takes the label of a transfer.

_PLAINTEXT_CHECK_TTL_SECONDS = 5  # A `sync` of many new runs lists the destination once.


def create_null_progress(label: str) -> AbstractContextManager[ProgressCallback]:
    """Return a progress context that ignores `label` and all updates."""
    return nullcontext(lambda completed_bytes, total_bytes: None)


@dataclass
class Context:
    """The environment of an operation. Stores are opened on first use, and then reused."""

    config: Config
    state: StateCache = field(default_factory=StateCache)
    clock: Clock = field(default_factory=Clock)
    create_progress: ProgressFactory = create_null_progress
    probe_cache: ProbeCache = field(default_factory=ProbeCache)
    store_future: InitVar[Future[Store] | None] = None  # The destination's store, if a thread is already opening it.

    def __post_init__(self, store_future: Future[Store] | None) -> None:
        self.run_states = RunStateStore(self.state)
        self.destination = str(self.config.to)
        self._stores: dict[str, Store] = {}
        self._store_future = store_future
        self._stores_lock = threading.Lock()
        self._plaintext_check_lock = threading.Lock()
        self._plaintext_checked_at = -math.inf

    @property
    def store(self) -> Store:
        """The store of the configured destination."""
        return self.get_store(self.destination)

    @property
    def repository(self) -> Repository:
        """The repository of the configured destination."""
        return self.get_repository(self.destination)

    @property
    def internal_directories(self) -> list[Path]:
        """The local directories in which artsync itself stores files."""
        directories = [self.state.directory]
        if isinstance(self.config.to, Path):
            directories.append(self.config.to)
        return directories

    @property
    def history_policy(self) -> RetentionPolicy:
        """The configured limits on an archive's history."""
        return RetentionPolicy(self.config.history, self.config.history_size)

    def get_repository(self, destination: str) -> Repository:
        """Return the repository at `destination`."""
        return Repository(self.get_store(destination), self.clock)

    def find_checkpoints(self, tree: Tree, *, is_active: bool = False) -> checkpoints.CheckpointCatalog:
        """Return the checkpoints in `tree`, on the run's lineage.

        With `is_active`, probe results are cached: the run is polled, and its trainer may be deleting any opened file.
        """
        stored_lineage = tree.lineage
        if stored_lineage is None and tree.root:
            stored_lineage = self.run_states.load_state(Path(tree.root)).lineage
        with self.probe_cache.cache_results(tree) if is_active else nullcontext():
            return build_lineage_catalog(
                decode_lineage(stored_lineage or {}), tree, self.config.best_metric, self.config.checkpoints
            )

    def get_store(self, destination: str) -> Store:
        """Return the store at `destination`, with the configured encryption."""
        with self._stores_lock:
            if destination not in self._stores:
                store = self._open_plain_store(destination)
                store = wrap_with_encryption(store, self.state, self.config.key_file, self.config.recipients)
                self._stores[destination] = store
            return self._stores[destination]

    def check_project_key(self, run_directory: Path) -> None:
        """Raise PlaintextRefusedError if `run_directory` would be archived plain, although its project sets a key."""
        config = self.config
        if config.key_file or config.allows_plaintext or config.named_file:
            return
        project_file = find_project_file_with_key(run_directory)
        # `check_can_create_archive` handles the files that were found and ignored.
        if project_file and project_file not in config.ignored_files:
            raise PlaintextRefusedError(
                f"{project_file} may set key_file for {run_directory}, but this command has no key, so the run is not "
                f"archived. Add `--config {quote_argument(str(project_file))}`, or "
                f"`cd {quote_argument(str(project_file.parent))}` first. For a plain archive, set `key_file = none`."
            )

    def check_can_create_archive(self) -> None:
        """Raise PlaintextRefusedError if a new archive would be plain, although a key seems to be intended."""
        if self.config.key_file or self.config.allows_plaintext:
            return
        advice = (
            "Name the key file with key_file under [artsync], or with ARTSYNC_KEY_FILE. "
            "To create a plain archive, set `key_file = none`."
        )
        if ignored_files := self.config.ignored_files_with_key:
            raise PlaintextRefusedError(
                f"{ignored_files[-1]} may set key_file, but is ignored because another user owns it, so no new archive "
                f"is created without a key. {advice}"
            )
        with self._plaintext_check_lock:
            if time.monotonic() - self._plaintext_checked_at < _PLAINTEXT_CHECK_TTL_SECONDS:
                return
            if encrypted_name := find_encrypted_archive(self.store, skip_folder=is_parts_folder):
                raise PlaintextRefusedError(
                    f"{self.store.display_name} has encrypted archives, such as {encrypted_name}, and no key "
                    "is set, so a new "
                    f"archive would be plain. {advice}"
                )
            self._plaintext_checked_at = time.monotonic()

    def disconnect(self) -> None:
        """Discard the open stores, so that the next use reads the credentials again."""
        self._stores = {}
        self._store_future = None

    def lock_archive(self, name: str, timeout_seconds: float) -> AbstractContextManager[None]:
        """Return the lock that serializes pushes and cleanups of the archive `name`, with `timeout_seconds`."""
        return self.state.lock(f"{self.destination}/{name}", name, timeout_seconds)

    def build_scan_rules(self) -> ScanRules:
        """Return the configured scan rules, which also exclude artsync's own credentials, key and directories."""
        with suppress(OSError):
            self.state.create_directory()  # It must exist to be identified by its inode.
        private_paths = [*list_credential_files(self.config.credentials), *self.internal_directories]
        credential_scanner = None
        if self.config.key_file:
            private_paths.append(self.config.key_file)
        else:
            credential_scanner = CredentialScanner(self.state)
        return ScanRules(
            self.config.exclude, self.config.follow_symlinks, get_file_ids(private_paths), credential_scanner
        )

    def get_configured_roots(self) -> list[RunRoot]:
        """Return the roots in the `runs` setting, or else the trainer's log directory, if one is configured."""
        if self.config.runs:
            return [RunRoot.parse(pattern) for pattern in self.config.runs]
        log_directory = self.config.resolve_trainer_directories().log
        if not log_directory:
            return []
        return [RunRoot.parse(os.path.join(glob.escape(str(log_directory)), "ex", "*"))]

    def resolve_roots(self, arguments: Iterable[str]) -> list[RunRoot]:
        """Parse the ROOT `arguments`, or return the configured roots if there are none. Raises UsageError."""
        roots = []
        for argument in arguments:
            if self.is_run_directory(argument):
                pattern = os.path.join(argument, "*")
                raise UsageError(
                    f"{argument} looks like a run, and a ROOT is the directory above the runs. "
                    f"Use `artsync push {quote_argument(argument)}`, or give that directory. "
                    f"If its subdirectories really are runs, write {quote_argument(pattern)} in quotes."
                )
            roots.append(RunRoot.parse(argument))
        if not roots:
            roots = self.get_configured_roots()
        if not roots:
            message = "Say where the runs are: give a directory such as logs/ex, or set runs under [watch]."
            if self.config.searched_locations:
                message += f" No config file was found in:{format_list(self.config.searched_locations)}"
            raise UsageError(message)
        return roots

    def is_run_directory(self, directory: str) -> bool:
        """Return whether `directory` is a run, as opposed to a directory of runs."""
        return is_run_directory(directory, self.config.markers)

    def _open_plain_store(self, destination: str) -> Store:
        if destination != self.destination:
            return open_store(parse_destination(destination, Path()), self.config, self.state, self.clock)
        store_future = self._store_future
        self._store_future = None
        if store_future:
            return store_future.result()
        return open_store(self.config.to, self.config, self.state, self.clock)
