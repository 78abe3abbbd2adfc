"""`pull` and `run --resume` for an archive that several nodes may have written. The restore is the common one."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from artsync._commands.pull import LOCK_TIMEOUT_SECONDS, pull_archive
from artsync._config.node import Node
from artsync._context import Context
from artsync._destination import quote_argument
from artsync._errors import ArtsyncError, ConflictError, CorruptArchiveError, RefusedError, UsageError
from artsync._repository.archive import Archive
from artsync._results import PullResult
from artsync._retry import RetryPolicy, retry_on_conflict
from artsync._storage.base import ObjectInfo
from artsync._sync.pull_execution import move_to_quarantine
from artsync._sync.pull_input import PullOptions
from artsync._sync.selection import PullSelection
from artsync._tree import METADATA_DIRECTORY, iterate_parents
from artsync._workspace.run_state import NodeRegistration
from artsync._workspace.scan import resolve_path
lazy from artsync._nodes.duplicates import merge_duplicate_heads
lazy from artsync._nodes.group import MembershipStatus, SaveStatus, add_member, check_membership, decode_group
lazy from artsync._nodes.reader import NodeReader, check_can_resume, find_saved_paths
lazy from artsync._nodes.registration import (
    create_registration,
    defer_registration,
    discard_foreign_run_state,
    load_registration,
)
lazy from artsync._nodes.shared_run import SharedRun, commit_shared_run, read_shared_run

log = logging.getLogger(__name__)


def pull_as_node(context: Context, head: ObjectInfo, directory: Path, options: PullOptions) -> PullResult:
    """Pull the archive `head` into `directory` with `options`, as the node that `context` names, or as none."""
    node = context.config.node
    try:
        if head.duplicate_ids:
            head = merge_duplicate_heads(context, head)
    except ArtsyncError as error:
        log.warning("Some nodes' files may be in a duplicate of %s, and are not restored. %s", head.name, error)
    selection = options.selection
    if not node or not selection.resume:
        return pull_archive(context, head, directory, replace(options, node_index=node.node_index if node else None))
    if selection.only or selection.checkpoints or options.detach or options.at is not None:
        raise UsageError("With --node, --resume restores the run as it stands, and takes no other choice of files.")
    return resume_node(context, head, directory, node, force=options.force, join_job=False)


def resume_node(
    context: Context, head: ObjectInfo, directory: Path, node: Node, *, force: bool, join_job: bool
) -> PullResult:
    """Restore into `directory` the last checkpoint of `head` that all nodes completed, as `node` sees it.

    With `join_job`, the node first becomes a member, which ends the previous job, so that every node gets the same
    checkpoint. Without it, the node's first push does that. `force` accepts a directory that holds another run.
    """
    root = resolve_path(directory)
    registration = create_registration(node)
    readers: list[NodeReader] = []

    def prepare_resume() -> None:
        nonlocal registration
        run = _read_current_run(context, head)
        check_can_resume(run, root, node, force=force)
        if join_job:
            registration = _join_job(run, registration, context.run_states.load_state(root).node_registration)

    def open_reader(archive: Archive) -> NodeReader:
        reader = NodeReader(context, root, registration, archive)
        if readers:
            reader.check_no_fallback(readers[-1])
        readers.append(reader)
        return reader

    # The ranks of one node resume in turn, and each later one takes over the registration of the first.
    with context.state.lock(f"resume {node} {root}", str(root), LOCK_TIMEOUT_SECONDS):
        _discard_foreign_run_state(context, root, node)
        policy = RetryPolicy(
            context.clock,
            is_lost_race=lambda error: isinstance(error, ConflictError),
            stall_delays=(1, 3),
            writer_count=node.node_count,
            retried_errors=(ConflictError, CorruptArchiveError),
        )
        retry_on_conflict(prepare_resume, policy)
        options = PullOptions(PullSelection(resume=True), open_resume_scope=open_reader, is_same_run=True)
        result = pull_archive(context, _find_current_head(context, head), directory, options)
    if not result.checkpoint:
        log.warning("%s has no complete checkpoint of a known kind, so the nodes are given none.", head.name)
    return result


def start_node_from_nothing(context: Context, root: Path, node: Node) -> None:
    """Prepare `root` for `node` when the run has no archive. The other nodes start from nothing, so this one must."""
    if saved_paths := find_saved_paths(context, root):
        registration = load_registration(context, root, context.run_states.load_state(root), node)
        if not registration or not registration.is_fresh_start:
            raise RefusedError(
                f"{root} has checkpoints, and no archive says which of them all nodes have. "
                f"First run `artsync push {quote_argument(root)} --node I/N` on each node."
            )
        move_to_quarantine(root, saved_paths, "Not every node has these checkpoints, so they are not resumed")
        # Even an empty directory would stop a trainer that resumes from the highest number.
        for parent in sorted({parent for path in saved_paths for parent in iterate_parents(path)}, reverse=True):
            with suppress(OSError):
                (root / parent).rmdir()
    defer_registration(context, root, replace(create_registration(node), is_fresh_start=True))


def is_unregistered(context: Context, root: Path, node: Node) -> bool:
    """Return whether the directory `root` has never been pushed or registered as `node`, and has no checkpoint."""
    run_state = context.run_states.load_state(root)
    return not (
        run_state.tracking_refs or load_registration(context, root, run_state, node) or find_saved_paths(context, root)
    )


def check_can_join(context: Context, head: ObjectInfo | None, node: Node) -> None:
    """Raise RefusedError if the archive `head` would refuse every push of a new trainer on `node`."""
    archive = context.repository.open_if_zip(head)
    if not archive:
        return
    group = decode_group(archive.get_version().nodes, archive.name)
    if check_membership(group, create_registration(node), is_same_run=False) is MembershipStatus.OTHER_RUN:
        raise RefusedError(
            f"The trainer was not started, as {archive.name} at {context.store.display_name} holds another "
            "run. To continue "
            "that run, add --resume. Otherwise give every node the same new --name NAME."
        )


def _discard_foreign_run_state(context: Context, root: Path, node: Node) -> None:
    registration = context.run_states.load_state(root).node_registration
    if registration and registration.node_index != node.node_index:
        (root / METADATA_DIRECTORY).mkdir(parents=True, exist_ok=True)
        with context.run_states.begin_transaction(root, LOCK_TIMEOUT_SECONDS) as transaction:
            discard_foreign_run_state(transaction, node)
            transaction.save_state(transaction.run_state)


def _find_current_head(context: Context, head: ObjectInfo) -> ObjectInfo:
    if current_head := context.store.stat(head.name, head.id):
        return current_head
    raise context.repository.build_not_found_error(head.name)


def _read_current_run(context: Context, head: ObjectInfo) -> SharedRun:
    return read_shared_run(context, context.repository.open_last_valid(_find_current_head(context, head)))


def _join_job(run: SharedRun, registration: NodeRegistration, previous: NodeRegistration | None) -> NodeRegistration:
    """Make `registration` a member of the group of `run`, and return it. The directory's `previous` one may serve."""
    group = run.group
    has_checkpoints = any(member.save_status is SaveStatus.SAVES for member in group.members.values())
    is_same_node = previous and (previous.node_index, previous.node_count) == (
        registration.node_index,
        registration.node_count,
    )
    was_member = (
        previous
        and is_same_node
        and group.node_count == previous.node_count
        and group.is_member(previous.node_index, previous.attempt_id)
    )
    if previous and was_member and not has_checkpoints:
        registration = replace(registration, attempt_id=previous.attempt_id)
    status = check_membership(group, registration, is_same_run=True)
    if status is not MembershipStatus.MEMBER:
        outcome = run.version.outcome if status is MembershipStatus.JOINING else None
        commit_shared_run(run, run.files, add_member(group, registration, status), outcome)
    return replace(registration, is_member=True)
