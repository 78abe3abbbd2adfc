"""The membership check of a push: whether a directory may write an archive as one of its nodes."""

from dataclasses import replace
from pathlib import Path

from artsync._checkpoints import is_weights_file
from artsync._config.node import Node
from artsync._errors import CorruptArchiveError, RefusedError, UsageError, translate_os_errors
from artsync._nodes.group import MembershipStatus, check_membership
from artsync._nodes.registration import create_registration, load_registration
from artsync._nodes.shared_run import (
    SharedRun,
    read_shared_run,
)
from artsync._nodes.writer import NodeWriter
from artsync._sync.local_run import LocalRun, PushOptions
from artsync._sync.resolved_archive import ResolvedArchive
from artsync._workspace.file_comparer import ChangeType
from artsync._workspace.lineage import decode_lineage
from artsync._workspace.run_state import NodeRegistration
from artsync._workspace.version import Version


def prepare_node_directory(root: Path, options: PushOptions) -> None:
    """Refuse `options` that a node cannot push with, and create `root` if the node's trainer has not."""
    if options.prune:
        raise UsageError("--prune does not go with --node, as a node has only its own files. Use `artsync trim`.")
    if options.from_trainer:
        with translate_os_errors(f"make the directory {root}"):
            root.mkdir(parents=True, exist_ok=True)


def open_node_writer(local: LocalRun, target: ResolvedArchive, node: Node) -> NodeWriter:
    """Check that the directory `local`, as `node`, may write the archive `target`, and return its scope."""
    context = local.context
    root = local.workspace.root
    if paired := local.workspace.external_scan:
        raise RefusedError(f"With --node, checkpoints must be in {root}, and not in {paired.root}.")
    if target.head and not target.archive:
        raise CorruptArchiveError(
            f"{target.name} at {context.store.display_name} cannot be read. Check it with `artsync verify`."
        )
    run = SharedRun(context, target.name, version=Version(generation=target.version.generation))
    new_run = replace(run, reader=local.digests.reader)
    if target.archive:
        run = read_shared_run(context, target.archive, target.version)
    run = replace(run, reader=local.digests.reader)

    # After a merge of duplicate heads, the tracking ref names a version that is no ancestor of this one.
    ref = target.ref or local.workspace.run_state.get_tracking_ref(context.destination, target.name)
    is_same_run = bool(ref and ref.run_id == run.version.run_id and not ref.is_fork)
    registration = _load_or_create_registration(local, run, node, has_tracking_ref=bool(ref))
    status = MembershipStatus.NEW_JOB
    if run.archive:
        status = check_membership(run.group, registration, is_same_run=is_same_run)
    if status is MembershipStatus.SUPERSEDED and not local.options.force:
        raise RefusedError(
            f"Another job has taken over {target.name} since {root} began, and shards of two jobs do not fit "
            "together. To continue, start every node with --resume; to keep these files, push them with --name."
        )
    if (
        ref
        and is_same_run
        and ref.rollback_version != decode_lineage(run.version.lineage).rollback_version
        and not local.options.force
    ):
        raise RefusedError(f"{target.name} has been rolled back since {root} began. Start every node with --resume.")

    may_replace = local.options.force or registration.is_fresh_start
    if status is MembershipStatus.OTHER_RUN:
        if not may_replace:
            raise RefusedError(
                f"{target.name} at {context.store.display_name} holds another run than {root}. To continue "
                "that run, start "
                "every node with --resume. Or choose another name, or push with --force, which keeps a dated copy."
            )
        return NodeWriter(local, target, new_run, registration, MembershipStatus.NEW_JOB)

    is_tracking = is_same_run or status is MembershipStatus.MEMBER
    writer = NodeWriter(local, replace(target, ref=ref if is_tracking else None), run, registration, status)
    if restart := writer.find_restart():
        if not may_replace:
            saved, latest = restart
            raise RefusedError(
                f"{root} has saved {saved.path}, and {target.name} has reached {latest.path}. To go back, use "
                "`artsync rollback` and then --resume on every node. To start again, push with --force, "
                "which keeps a dated copy."
            )
        return NodeWriter(local, target, new_run, registration, MembershipStatus.NEW_JOB)
    return writer


def _load_or_create_registration(
    local: LocalRun, run: SharedRun, node: Node, *, has_tracking_ref: bool
) -> NodeRegistration:
    root = local.workspace.root
    if registration := load_registration(local.context, root, local.workspace.run_state, node):
        registered_node = Node(registration.node_index, registration.node_count)
        if registered_node != node:
            raise RefusedError(
                f"{root} is node {registered_node} of its run, and not {node}. To start another job there, use "
                "--resume. Machines that share the directory need no --node."
            )
        return registration

    registration = create_registration(node)
    member = run.group.members.get(node.node_index)
    if not member or has_tracking_ref:
        return registration
    # The directory may have lost its run state. No other run has a checkpoint with the same bytes.
    for file in run.files.values():
        is_own_checkpoint = file.node_index == node.node_index and file.is_complete is not None
        if is_own_checkpoint and file.entry.size and is_weights_file(file.path):
            sample = file.source.samples.get(file.source_path) if file.source else None
            if local.digests.compare_file(file.entry, sample) is ChangeType.NONE:
                return replace(registration, attempt_id=member.attempt_id)
    return registration
