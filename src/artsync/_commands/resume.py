"""`run --resume`: prepares a directory so that its trainer continues from the run's latest checkpoint."""

import logging
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from artsync._commands.describe import load_local_catalog
from artsync._commands.pull import pull_archive
from artsync._config.node import Node
from artsync._context import Context
from artsync._errors import ArtsyncError, RefusedError, UnavailableError, UsageError, WrongKeyError
from artsync._nodes.registration import get_node
from artsync._results import PullResult
from artsync._storage.base import ObjectInfo
from artsync._sync.archive_resolver import ArchiveResolver, IdentityError
from artsync._sync.pull_input import PullOptions
from artsync._sync.resolved_archive import check_destination, find_renamed_archive
from artsync._sync.scanner import Scanner
from artsync._sync.selection import PullSelection
from artsync._tree import Tree
from artsync._units import format_count, format_size
from artsync._workspace.lineage import TrainingSession, decode_lineage, get_save_times
from artsync._workspace.scan import ScanRules, resolve_path, scan_directory
lazy from artsync._commands import node_pull
lazy from artsync._nodes import duplicates

NOT_STARTED = "The trainer was not started"
# A snapshot may be in progress.
LOCK_TIMEOUT_SECONDS = 3600

log = logging.getLogger(__name__)


def resume_run(context: Context, path: Path, resolver: ArchiveResolver | None = None) -> Path | None:
    """Pull what the directory `path` lacks, and return its latest checkpoint, or None if the run has none.

    `resolver` chooses the archive of a directory that has no tracking ref.
    """
    if get_node(context, resolve_path(path)):
        return _resume_node(context, path, resolver)
    result = _pull_if_reachable(context, path, resolver)
    if os.path.isdir(path) and (latest := load_local_catalog(context, path).latest):
        return Path(os.path.abspath(path), latest.path)
    if result and result.checkpoint:
        raise RefusedError(f"{NOT_STARTED}: {result.checkpoint} is in {result.name}, and was not restored completely.")
    if result:
        log.warning(
            "%s has no complete checkpoint of a known kind, so the trainer is given none. If the run has saved one, "
            "`artsync checkpoints %s` shows what is recognised, and `checkpoints` in the config adds a pattern.",
            result.name,
            path,
        )
    return None


def check_node_can_start(context: Context, path: Path, node: Node, resolver: ArchiveResolver) -> None:
    """Raise RefusedError if the archive of `path` would refuse the pushes of a new, unresumed trainer as `node`."""
    if node_pull.is_unregistered(context, resolve_path(path), node):
        with suppress(UnavailableError):
            node_pull.check_can_join(context, find_run_archive(context, path, resolver), node)


def record_training_session(context: Context, root: Path, *, start_next: bool) -> None:
    """End the training session of `root`, and record the checkpoints that it saved.

    With `start_next`, a new session begins from the latest checkpoint. What its trainer saves then counts as later
    than that, whatever its name.
    """
    if not start_next and not context.run_states.load_state(root).lineage:
        return
    with (
        suppress(OSError, ArtsyncError),
        context.run_states.begin_transaction(root, LOCK_TIMEOUT_SECONDS) as transaction,
    ):
        tree = _scan_tree(context, root)
        catalog = context.find_checkpoints(tree)
        lineage = decode_lineage(transaction.run_state.lineage).with_session_checkpoints(catalog, tree.entries)
        session = None
        if start_next and catalog.latest:
            session = TrainingSession(
                catalog.latest.path, catalog.latest.mtime_ns, get_save_times(catalog.checkpoints, tree.entries)
            )
        transaction.save_state(
            replace(transaction.run_state, lineage=replace(lineage, training_session=session).encode())
        )


def find_run_archive(context: Context, path: Path, resolver: ArchiveResolver | None = None) -> ObjectInfo | None:
    """Return the head of the archive of `path`: the one that `resolver` chooses, or that its run state names."""
    run_state = context.run_states.load_state(resolve_path(path))
    name = resolver.resolve_name(context) if resolver else Scanner(context).get_archive_name(path, run_state)
    ref = run_state.get_tracking_ref(context.destination, name)
    check_destination(context, ref, unattended=True)
    destination = context.config.to
    if isinstance(destination, Path) and not os.path.isdir(destination.parent):
        raise UnavailableError(
            f"The destination {destination} is missing, with the folder above it. Mount its disk, or make it."
        )
    # An archive that has appeared under the name since the resolver's search is another run's.
    if resolver and resolver.expects_new_archive and not ref and not context.config.node:
        return None
    head = context.store.stat(name, ref.object_id if ref else "")
    if not ref:
        return head
    if resolver and head and head.duplicate_ids and not run_state.node_registration:
        with context.run_states.begin_transaction(resolve_path(path), LOCK_TIMEOUT_SECONDS) as transaction:
            if new_name := resolver.separate_duplicate(context, transaction, head):
                return context.store.stat(new_name, ref.object_id)
    return head or find_renamed_archive(context.repository, ref)


def _pull_if_reachable(context: Context, path: Path, resolver: ArchiveResolver | None) -> PullResult | None:
    """Return None if there is no archive, or if it cannot be read and the run can continue without it."""
    head = None
    try:
        head = find_run_archive(context, path, resolver)
        if not head:
            return None
        result = pull_archive(
            context, head, path, PullOptions(PullSelection(resume=True), is_same_run=resolver is not None)
        )
    except IdentityError as error:
        error.args = (f"{NOT_STARTED}. {error}",)
        raise
    except ArtsyncError as error:
        if isinstance(error, UsageError | WrongKeyError) or (head and isinstance(error, RefusedError)):
            raise
        latest = context.find_checkpoints(_scan_tree(context, path)).latest if os.path.isdir(path) else None
        if not latest or (head and _may_have_advanced(context, path, head)):
            reason = f"{head.name} could not be restored" if head else f"it is not known whether {path} has a past"
            error.args = (f"{NOT_STARTED}, as {reason}. {error}",)
            raise
        caveat = f"though {head.name} could not be read" if head else "which may not be the run's latest checkpoint"
        log.warning("Training goes on from %s, %s. %s", path / latest.path, caveat, error)
        return None
    _log_restored_files(result)
    return result


def _resume_node(context: Context, path: Path, resolver: ArchiveResolver | None) -> Path | None:
    """A node never falls back on its local checkpoint, which the other nodes may lack."""
    # Without `--node`, a directory that was one of several nodes continues as the only one.
    node = context.config.node or Node(0, 1)
    try:
        head = find_run_archive(context, path, resolver)
        if not head:
            node_pull.start_node_from_nothing(context, resolve_path(path), node)
            return None
        head = duplicates.merge_duplicate_heads(context, head)
        result = node_pull.resume_node(context, head, path, node, force=False, join_job=True)
    except ArtsyncError as error:
        error.args = (f"{NOT_STARTED}. {error}",)
        raise
    _log_restored_files(result)
    return Path(os.path.abspath(result.checkpoint)) if result.checkpoint else None


def _log_restored_files(result: PullResult) -> None:
    if result.files:
        log.info(
            "Restored %s (%s) from %s.",
            format_count(result.files, "file"),
            format_size(result.bytes_written),
            result.name,
        )


def _scan_tree(context: Context, path: Path) -> Tree:
    return scan_directory(resolve_path(path), ScanRules(follow_symlinks=context.config.follow_symlinks)).get_tree()


def _may_have_advanced(context: Context, path: Path, head: ObjectInfo) -> bool:
    """Return whether the archive `head` may hold more than the directory `path` last pushed or pulled."""
    ref = context.run_states.load_state(resolve_path(path)).get_tracking_ref(context.destination, head.name)
    return not ref or not ref.seen_ctime_ns or ref.checksum != head.verified_checksum
