"""`pull`: restores an archive, or a selection from it, into a directory. Each attempt locks, plans and executes."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from artsync._context import Context
from artsync._destination import remove_zip_suffix, validate_archive_name
from artsync._errors import ArtsyncError, ConflictError, CorruptArchiveError, translate_os_errors
from artsync._repository import object_metadata
from artsync._repository.archive import Archive
from artsync._results import PullResult
from artsync._retry import RetryPolicy, retry_on_conflict
from artsync._storage.base import ObjectInfo
from artsync._sync.missing_shards import warn_if_all_lack_shards
from artsync._sync.pull_execution import execute_pull
from artsync._sync.pull_input import PullOptions, PullPlanner
from artsync._tree import METADATA_DIRECTORY
from artsync._workspace.run_state_store import RunStateTransaction
from artsync._workspace.scan import resolve_path

# Another rank may be downloading the same checkpoint.
LOCK_TIMEOUT_SECONDS = 24 * 3600
MAX_ATTEMPTS = 6

log = logging.getLogger(__name__)


def pull_archive(context: Context, head: ObjectInfo, directory: Path, options: PullOptions) -> PullResult:
    """Restore what `options` select from the archive `head` into `directory`.

    A live run's archive may get a new version meanwhile, and lose a part to rotation. That version is then restored.
    """
    pull = _Pull(context, head, directory, options)
    policy = RetryPolicy(
        context.clock, is_lost_race=pull.refresh_head, retried_errors=(ConflictError, CorruptArchiveError)
    )
    return retry_on_conflict(pull.attempt, policy)


def get_default_directory(name: str) -> Path:
    """Return the directory that the archive `name` is restored into when none is given."""
    base_name = name.rstrip("/").rpartition("/")[2]
    stem = remove_zip_suffix(base_name)
    return Path(stem if stem.strip(".") else base_name)


def get_relative_directory(folder: str, head: ObjectInfo) -> Path:
    """Return where the archive `head` goes, relative to the directory that its `folder` is pulled into."""
    folder_depth = len(Path(folder.strip("/")).parts)
    *subfolders, base_name = validate_archive_name(head.name).split("/")[folder_depth:]
    return Path(*subfolders, get_default_directory(base_name))


class _Pull:
    """The state that the attempts of one pull share."""

    def __init__(self, context: Context, head: ObjectInfo, directory: Path, options: PullOptions) -> None:
        self._context = context
        self._head = head
        self._directory = directory
        self._root = resolve_path(directory)
        self._options = options
        self._attempt_count = 0
        self._restored_sizes: dict[str, int] = {}

    def attempt(self) -> PullResult:
        self._attempt_count += 1
        archive = self._context.repository.open_version(self._head, self._options.at)
        self._warn_about_archive(archive)
        if os.path.isdir(self._root / METADATA_DIRECTORY):
            with self._context.run_states.begin_transaction(self._root, LOCK_TIMEOUT_SECONDS) as transaction:
                pull = self._plan(archive, transaction)
                execute_pull(pull, transaction, self._directory, self._restored_sizes)
        else:
            pull = self._pull_into_untracked_directory(archive)

        paths = tuple(self._directory / checkpoint.path for checkpoint in pull.checkpoints)
        size_bytes = sum(self._restored_sizes.values())
        file_count = len(self._restored_sizes)
        return PullResult(archive.name, self._directory, file_count, size_bytes, paths[-1] if paths else None, paths)

    def refresh_head(self, error: ArtsyncError) -> bool:
        """Look the archive up again after `error`, and return whether it has changed so that a retry can succeed."""
        old_head = self._head
        head = self._context.store.stat(old_head.name, old_head.id)
        if not head:
            return False
        # A resume flags the damage that it finds, and can then choose another checkpoint.
        has_new_flags = self._options.selection.resume and _get_damage_flags(head) != _get_damage_flags(old_head)
        if head.etag == old_head.etag and not has_new_flags:
            return False
        if self._attempt_count >= MAX_ATTEMPTS:
            raise ConflictError(
                f"{head.name} is updated faster than it can be pulled. Pull again: what has arrived stays."
            )
        if head.etag != old_head.etag:
            log.info("%s has been updated during the pull, so the new version is restored.", head.name)
        self._head = head
        return True

    def _pull_into_untracked_directory(self, archive: Archive) -> PullPlanner:
        """The lock creates the metadata directory, so a first plan is made without it: a refusal leaves no trace."""
        with self._context.run_states.begin_transaction(self._root, 0, dry_run=True) as unlocked:
            pull = self._plan(archive, unlocked)
        with translate_os_errors(f"make the directory {self._root}"):
            self._root.mkdir(parents=True, exist_ok=True)
        if pull.will_track:
            lock = self._context.run_states.begin_transaction(self._root, LOCK_TIMEOUT_SECONDS)
        else:
            lock = self._lock_without_metadata()
        with lock as transaction:
            if transaction.run_state != unlocked.run_state or not pull.is_still_valid():
                pull = self._plan(archive, transaction)
            execute_pull(pull, transaction, self._directory, self._restored_sizes)
        return pull

    def _plan(self, archive: Archive, transaction: RunStateTransaction) -> PullPlanner:
        restored_paths = set(self._restored_sizes)
        return PullPlanner(self._context, self._options, archive, self._root, transaction.run_state, restored_paths)

    @contextmanager
    def _lock_without_metadata(self) -> Iterator[RunStateTransaction]:
        with (
            self._context.state.lock(str(self._root), str(self._root), LOCK_TIMEOUT_SECONDS),
            self._context.run_states.begin_transaction(self._root, 0, dry_run=True) as transaction,
        ):
            yield transaction
        with suppress(OSError):
            (self._root / METADATA_DIRECTORY).rmdir()

    def _warn_about_archive(self, archive: Archive) -> None:
        if archive.head.has_newer_format:
            log.warning("%s was written by a newer artsync, so it is restored as a plain zip.", archive.name)
        if archive.object_info.is_snapshot and not self._options.selection.resume and not archive.current_archive:
            log.warning("%s is a snapshot of a run that had not finished.", archive.name)
        if not self._options.open_resume_scope:
            warn_if_all_lack_shards(self._context, archive)


def _get_damage_flags(head: ObjectInfo) -> dict[str, str]:
    return dict(object_metadata.decode_metadata(head).damaged_ranges)
