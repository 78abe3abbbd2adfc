"""Merges duplicate heads. On Drive, several nodes can each create the archive while search does not show it yet."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

from artsync._context import Context
from artsync._errors import ArtsyncError, ConflictError, CorruptArchiveError, UnavailableError
from artsync._nodes.completeness import find_closed_paths, remove_abandoned_files
from artsync._nodes.files import NodeFiles, add_files
from artsync._nodes.registration import save_registration
from artsync._nodes.shared_run import SharedRun, commit_shared_run, read_shared_run
from artsync._repository import object_metadata, removal
from artsync._repository.archive import Archive
from artsync._repository.transaction import Transaction
from artsync._retry import RetryPolicy, retry_on_conflict
from artsync._storage.base import ObjectInfo, stat_object
from artsync._sync.local_run import PushOptions
from artsync._tree import is_metadata_path
from artsync._workspace.run_state import NodeRegistration
from artsync._workspace.version import DatedCopy, get_content_id

SEARCH_TIMEOUT_SECONDS = 120
SEARCH_POLL_SECONDS = 3

log = logging.getLogger(__name__)


def merge_duplicate_heads(context: Context, head: ObjectInfo) -> ObjectInfo:
    """Merge into `head`, the oldest of its name, the duplicates that nodes created, and return it as it then is.

    Any machine may do this, and several at once.
    """
    if not head.duplicate_ids:
        return head
    # A head that is replaced while it is read looks damaged.
    policy = RetryPolicy(
        context.clock,
        is_lost_race=lambda error: isinstance(error, ConflictError),
        stall_delays=(1, 3),
        writer_count=len(head.duplicate_ids),
        retried_errors=(ConflictError, CorruptArchiveError),
    )
    for duplicate_id in head.duplicate_ids:
        retry_on_conflict(partial(_merge_duplicate, context, head, duplicate_id), policy)
    return stat_object(context.store, head.name, head.id) or head


def forget_missing_folders(context: Context, registration: NodeRegistration | None) -> None:
    """Clear the store's cache unless `registration` knows the archive, which another node may have just created."""
    is_archive_known = registration and registration.is_member and not registration.is_archive_unlisted
    if context.store.capabilities.is_eventually_consistent and not is_archive_known:
        context.disconnect()


def confirm_new_archive(context: Context, root: Path, head: ObjectInfo, options: PushOptions) -> bool:
    """If the directory `root` has created `head`, merge it with the other nodes' heads once a search shows them.

    Returns whether `head` was merged into an older one. A periodic snapshot, by `options`, does not wait for the
    search, since the next one will do as well.
    """
    registration = context.run_states.load_state(root).node_registration
    if not registration or not registration.is_archive_unlisted or options.dry_run:
        return False
    may_wait = options.from_trainer or not options.snapshot
    if not (wait_until_listed(context, head) if may_wait else is_listed(context, head)):
        return False
    oldest = context.store.stat(head.name, head.id)
    if oldest:
        merge_duplicate_heads(context, oldest)
    with context.run_states.begin_transaction(root, options.lock_timeout_seconds) as transaction:
        if registration := transaction.run_state.node_registration:
            save_registration(context, transaction, replace(registration, is_archive_unlisted=False))
    return bool(oldest and oldest.id != head.id)


def wait_until_listed(context: Context, head: ObjectInfo) -> bool:
    """Wait until a search shows `head`, and return whether it did. By then it also shows every older duplicate."""
    if is_listed(context, head):
        return True
    log.info("Waiting until Drive's search shows %s, so that other machines find it.", head.name)
    deadline = context.clock.monotonic() + SEARCH_TIMEOUT_SECONDS
    while context.clock.monotonic() <= deadline:
        context.clock.sleep(SEARCH_POLL_SECONDS)
        if is_listed(context, head):
            return True
    log.warning("%s is stored, but other machines cannot find it until Drive's search shows it.", head.name)
    return False


def is_listed(context: Context, head: ObjectInfo) -> bool:
    """Return whether a search at the destination of `context` shows the name of `head`."""
    context.disconnect()  # A store caches the folders that it has found.
    listing = context.store.list_objects(head.name.rpartition("/")[0], skip_folder=lambda folder: True)
    return any(candidate.name == head.name for candidate in listing)


def _merge_duplicate(context: Context, head: ObjectInfo, duplicate_id: str) -> None:
    oldest = stat_object(context.store, head.name, head.id)
    duplicate = stat_object(context.store, head.name, duplicate_id)
    if not oldest or not duplicate or oldest.id != head.id or duplicate.id == head.id or duplicate.name != oldest.name:
        return
    duplicate_archive = None
    if not object_metadata.is_removal_committed(duplicate):
        archive = _open_if_shared(context, oldest)
        duplicate_archive = _open_if_shared(context, duplicate) if archive else None
        if not archive or not duplicate_archive:
            return
        run = read_shared_run(context, archive)
        duplicate_run = read_shared_run(context, duplicate_archive)
        if duplicate_run.version.id not in run.group.merged_version_ids:
            _commit_merge(run, duplicate_run)
        duplicate = duplicate_archive.object_info
    try:
        removal.remove_head(context.store, context.clock, duplicate, duplicate_archive, permanently=True)
    except ConflictError, UnavailableError:
        raise
    except ArtsyncError as error:
        log.warning("A duplicate of %s has been merged into it, and could not be deleted. %s", head.name, error)


def _open_if_shared(context: Context, head: ObjectInfo) -> Archive | None:
    archive = context.repository.open_if_zip(head)
    return archive if archive and archive.get_version().nodes else None


def _commit_merge(run: SharedRun, duplicate: SharedRun) -> None:
    """Commit the union of both heads' files. A head that has a file which the union lacks becomes a dated copy."""
    group = run.group
    # Otherwise the newer head's job started from nothing, and ends the older one. Complete checkpoints stay.
    if not group.is_same_job(duplicate.group):
        group = replace(group, node_count=duplicate.group.node_count, members={})
    group = group.with_duplicate(duplicate.group, duplicate.version.id)
    files = remove_abandoned_files(run.files, group, run.find_checkpoints)
    closed_paths = find_closed_paths(run.find_checkpoints(files), files, group)
    files = add_files(files, (file for file in duplicate.files.values() if file.path not in closed_paths))

    dated_copies = [_create_dated_copy(head) for head in (run, duplicate) if _loses_content(head.files, files)]
    run = replace(run, version=replace(run.version, origin=duplicate.version.origin))
    commit_shared_run(run, files, group, duplicate.version.outcome, dated_copies)


def _loses_content(files: NodeFiles, merged_files: NodeFiles) -> bool:
    merged_contents = {get_content_id(file.entry) for file in merged_files.values()}
    return any(
        get_content_id(file.entry) not in merged_contents for file in files.values() if not is_metadata_path(file.path)
    )


def _create_dated_copy(run: SharedRun) -> DatedCopy:
    assert run.archive
    dated_copy = Transaction(run.context.repository, run.archive.object_info, run.archive).create_dated_copy()
    log.warning("Two jobs each created %s. The files that it cannot hold are in %s.", run.name, dated_copy.name)
    return dated_copy
