"""`follow`: runs a command on each checkpoint of an archive, in order, as they arrive."""

import json
import logging
import os
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated, NamedTuple

from artsync._checkpoints import CheckpointCatalog
from artsync._commands.pull import pull_archive
from artsync._context import Context
from artsync._destination import add_zip_suffix
from artsync._disk import write_atomically
from artsync._errors import (
    ArtsyncError,
    AuthenticationRequiredError,
    ConflictError,
    CorruptArchiveError,
    OperationCancelled,
    UnavailableError,
    translate_os_errors,
)
from artsync._formats.schema import Key
from artsync._limits import read_state_file
from artsync._locking import acquire_lock
from artsync._permissions import restrict_readers
from artsync._repository.permissions import get_directory_readers
from artsync._service.child_process import POLL_INTERVAL_SECONDS, ChildProcess
from artsync._service.linger import wait_for_descendants
from artsync._service.placeholder import CHECKPOINT_VARIABLE, fill_placeholder
from artsync._storage.base import ObjectInfo
from artsync._sync.pull_input import PullOptions
from artsync._sync.selection import PullSelection
from artsync._tree import METADATA_DIRECTORY, Tree
from artsync._workspace.version import compute_short_id

_STATE_FORMAT_VERSION = 1

log = logging.getLogger(__name__)


class FollowResult(NamedTuple):
    """The result of processing one checkpoint."""

    checkpoint: Annotated[str, Key("checkpoint")]
    step: Annotated[int | None, Key("step")]
    action: Annotated[str, Key("action")]  # "done", "failed" or "missed".
    exit_status: Annotated[int | None, Key("status")] = None  # The command's, if it ran.


class _CheckpointVersion(NamedTuple):
    """Stored as a JSON array, so the order of the fields is fixed."""

    path: str
    step: int | None
    content_hash: str  # `last.pt` counts as a new checkpoint each time that this changes.


class Follower:
    """Downloads each checkpoint of the archive `name` into `directory`, runs `command`, and calls `on_result`."""

    def __init__(
        self,
        context: Context,
        name: str,
        directory: Path,
        command: Sequence[str],
        poll_interval_seconds: float,
        on_result: Callable[[FollowResult], None],
    ) -> None:
        self._context = context
        self._name = name
        self._directory = directory
        self._command = command
        self._poll_interval_seconds = poll_interval_seconds
        self._on_result = on_result

        # Nothing outside this directory is written or deleted, so `directory` may be the run's own.
        archive_key = compute_short_id(context.destination, add_zip_suffix(name.rstrip("/")))
        self._state_directory = directory.absolute() / METADATA_DIRECTORY / f"follow-{archive_key}"
        self._state_file = self._state_directory / "handled.json"
        self._download_directory = self._state_directory / "checkpoint"

        self._processed_checkpoints: list[_CheckpointVersion] = []
        self._pending_checkpoints: list[_CheckpointVersion] = []  # The archive may no longer have them.
        self._archived_checkpoints: list[_CheckpointVersion] = []
        self._head: ObjectInfo | None = None
        self._last_message = ""

    def run(self) -> None:
        """Process checkpoints until the run has ended and none is pending."""
        with translate_os_errors(f"make the directory {self._directory}"):
            self._state_directory.mkdir(parents=True, exist_ok=True)
        with acquire_lock(self._state_directory / "lock", f"{self._name} in {self._directory}", 0):
            self._load_state()
            while not self._process_pending_checkpoints():
                self._context.clock.sleep(self._poll_interval_seconds)
        if not self._processed_checkpoints:
            log.warning("%s has ended with no complete checkpoint of a known kind.", self._name)
        shutil.rmtree(self._download_directory, ignore_errors=True)

    def _process_pending_checkpoints(self) -> bool:
        """Process checkpoints until none is pending or a transient error occurs. Return whether the run has ended."""
        try:
            self._poll_archive()
            while self._head and self._pending_checkpoints:
                self._process_checkpoint(self._head, self._pending_checkpoints[0])
                self._poll_archive()
        except AuthenticationRequiredError:
            raise
        except (UnavailableError, ConflictError) as error:
            self._log_once(logging.WARNING, f"{error} It is tried again.")
            self._context.disconnect()
            return False
        if not self._head:
            self._context.disconnect()  # A store caches which folders do not exist.
            self._log_once(logging.INFO, f"Waiting for {self._name} to appear at {self._context.destination}.")
            return False
        return not self._head.is_snapshot

    def _process_checkpoint(self, head: ObjectInfo, checkpoint: _CheckpointVersion) -> None:
        if checkpoint not in self._archived_checkpoints:
            log.warning("%s of %s rotated away before its turn came.", checkpoint.path, self._name)
            self._record_result(checkpoint, "missed")
            return
        self._warn_about_step_gap(checkpoint)
        options = PullOptions(PullSelection(checkpoints=[f"{checkpoint.path}/"]), force=True, detach=True)
        try:
            local_path = pull_archive(self._context, head, self._download_directory, options).checkpoint
        except UnavailableError, ConflictError:
            raise
        except ArtsyncError as error:
            self._poll_archive()
            if checkpoint not in self._archived_checkpoints:  # The next call records it as missed.
                return
            if not isinstance(error, CorruptArchiveError):  # Such as a full disk, which would fail all the others too.
                raise
            log.error("%s", error)
            self._record_result(checkpoint, "failed")
            return
        exit_status = self._run_command(str(local_path))
        if exit_status:
            log.error("The command failed on %s, with status %d.", checkpoint.path, exit_status)
        self._record_result(checkpoint, "failed" if exit_status else "done", exit_status)

    def _poll_archive(self) -> None:
        """Look up the head, and queue the new checkpoints if it has changed."""
        context = self._context
        previous_head = self._head
        if previous_head:
            head = context.store.stat(previous_head.name, previous_head.id)
        else:
            head = context.repository.find_archive(self._name)
        if head and (not previous_head or head.etag != previous_head.etag):
            archive = context.repository.open_last_valid(head)
            restrict_readers(self._state_directory, get_directory_readers(archive))
            tree = archive.get_tree()
            self._archived_checkpoints = _list_complete_checkpoints(tree, context.find_checkpoints(tree))
            known_checkpoints = self._processed_checkpoints + self._pending_checkpoints
            if new_checkpoints := _select_new_checkpoints(self._archived_checkpoints, known_checkpoints):
                self._pending_checkpoints += new_checkpoints
                self._save_state()
        self._head = head

    def _run_command(self, checkpoint_path: str) -> int:
        with ExitStack() as cleanup:
            command = fill_placeholder(self._command, checkpoint_path, cleanup)
            child = cleanup.enter_context(ChildProcess(command, os.environ | {CHECKPOINT_VARIABLE: checkpoint_path}))
            next_poll_time = time.monotonic() + self._poll_interval_seconds
            while child.exit_status is None:
                child.poll_events(min(self._poll_interval_seconds, POLL_INTERVAL_SECONDS))
                # Polling continues, to detect checkpoints that are saved and rotated away meanwhile.
                if time.monotonic() >= next_poll_time and not child.was_stopped:
                    with suppress(ArtsyncError):
                        self._poll_archive()
                    next_poll_time = time.monotonic() + self._poll_interval_seconds
            wait_for_descendants(child, self._context.config.linger)
        child.restore_signal_handlers()
        if child.received_signals.indicates_preemption():
            raise OperationCancelled
        return child.wait()

    def _record_result(self, checkpoint: _CheckpointVersion, action: str, exit_status: int | None = None) -> None:
        self._pending_checkpoints.remove(checkpoint)
        self._processed_checkpoints.append(checkpoint)
        self._save_state()
        shutil.rmtree(self._download_directory, ignore_errors=True)
        self._on_result(FollowResult(checkpoint.path, checkpoint.step, action, exit_status))

    def _warn_about_step_gap(self, checkpoint: _CheckpointVersion) -> None:
        """Warn if the step interval has doubled, the only sign of a checkpoint that rotated away between two polls."""
        steps = [processed.step for processed in self._processed_checkpoints if processed.step is not None]
        if checkpoint.step is None or len(steps) < 2:
            return
        previous_interval = steps[-1] - steps[-2]
        if previous_interval > 0 and checkpoint.step - steps[-1] >= 2 * previous_interval:
            gap = f"between steps {steps[-1]} and {checkpoint.step}"
            self._log_once(
                logging.WARNING, f"Any checkpoints of {self._name} {gap} rotated away before they were seen."
            )

    def _log_once(self, level: int, message: str) -> None:
        if message != self._last_message:
            log.log(level, "%s", message)
        self._last_message = message

    def _load_state(self) -> None:
        try:
            document = read_state_file(self._state_file)
            if document["format"] > _STATE_FORMAT_VERSION:
                raise ValueError("a newer artsync wrote it")
            self._processed_checkpoints = [_CheckpointVersion(*row) for row in document["handled"]]
            self._pending_checkpoints = [_CheckpointVersion(*row) for row in document["waiting"]]
        except FileNotFoundError:
            return
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise ArtsyncError(f"Cannot read {self._state_file}: {error}. Delete it to begin again.") from None

    def _save_state(self) -> None:
        document = {
            "format": _STATE_FORMAT_VERSION,
            "handled": self._processed_checkpoints,
            "waiting": self._pending_checkpoints,
        }
        with translate_os_errors(f"write {self._state_file}"):
            write_atomically(self._state_file, json.dumps(document).encode())


def _list_complete_checkpoints(tree: Tree, catalog: CheckpointCatalog) -> list[_CheckpointVersion]:
    versions = []
    for checkpoint in catalog.checkpoints:
        if not checkpoint.complete:
            continue
        resolved_paths: set[str] = set()
        for path in checkpoint.files:
            resolved_paths.update(tree.resolve_links(path)[-1:])  # The end of a chain of symlinks.
        digests = sorted(tree.entries[path].digest for path in resolved_paths if tree.entries[path].kind == "file")
        if digests:
            versions.append(_CheckpointVersion(checkpoint.path, checkpoint.step, compute_short_id(digests)))
    return versions


def _select_new_checkpoints(
    archived_checkpoints: list[_CheckpointVersion], known_checkpoints: list[_CheckpointVersion]
) -> list[_CheckpointVersion]:
    """Return the `archived_checkpoints` that are not known. `best.pt` or `last.pt` is not new if it is a copy."""
    known_versions = set(known_checkpoints)
    known_hashes = {checkpoint.content_hash for checkpoint in known_checkpoints}
    known_hashes.update(checkpoint.content_hash for checkpoint in archived_checkpoints if checkpoint.step is not None)
    new_checkpoints = []
    for checkpoint in archived_checkpoints:
        is_copy = checkpoint.step is None and checkpoint.content_hash in known_hashes
        if checkpoint not in known_versions and not is_copy:
            new_checkpoints.append(checkpoint)
            known_hashes.add(checkpoint.content_hash)
    return new_checkpoints
