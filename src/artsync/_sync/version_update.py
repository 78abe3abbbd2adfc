"""Turns a push plan into the input of a commit: the next version's metadata, and the source of each file's bytes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from artsync._destination import parse_dated_name
from artsync._errors import RefusedError
from artsync._planning.push_plan import DropReason
from artsync._planning.versions import create_next_version
from artsync._repository.archive import Archive
from artsync._repository.version_update import CommitOptions, VersionUpdate
from artsync._sync import skipped_files
from artsync._sync.dated_copies import DatedCopyResult
from artsync._sync.origin import decode_origin, encode_origin, inherit_origin
from artsync._sync.push_input import PlannedPush, PushInput
from artsync._sync.removed_runs import was_removed
from artsync._sync.source_files import add_resolved_config
from artsync._sync.summary import build_summary
from artsync._sync.writer_scope import build_merged_tree
from artsync._tree import RESOLVED_CONFIG_PATH, Entry, add_parent_directories
from artsync._workspace.lineage import CheckpointLineage
from artsync._workspace.scan import compute_fingerprint
from artsync._workspace.version import Version, compute_short_id
from artsync._zip.manifest import MAX_ENTRIES


def build_version_update(push: PlannedPush, dated_copies: DatedCopyResult) -> VersionUpdate:
    """Return the update that carries out `push`, after its `dated_copies` have been made."""
    push_input = push.input
    local = push_input.local
    context = local.context
    target = push_input.target
    previous = push_input.previous

    entries = dict(push.plan.entries)
    sources = dict(push.sources)
    if config_entry := add_resolved_config(context, local.scanner, local.digests.reader, previous):
        entries[RESOLVED_CONFIG_PATH] = config_entry
        sources.pop(RESOLVED_CONFIG_PATH, None)
        add_parent_directories(entries)
    if len(entries) > MAX_ENTRIES:
        root = local.workspace.root
        raise RefusedError(
            f"{root} has over {MAX_ENTRIES:,} files. Exclude some, or push its subdirectories one by one."
        )
    required_paths = _hold_checkpoint_files(push, entries, sources)
    optional_paths: set[str] = set()
    if local.options.snapshot:
        optional_paths = entries.keys() - target.version.entries.keys() - required_paths - sources.keys()

    parent = push_input.diff.version if previous else Version(generation=target.version.generation)
    reuses_parts = previous and previous.manifest and push.layout == "parts"
    update = VersionUpdate(
        version=_build_version(push, parent, entries, sources, dated_copies),
        top_directory=previous.head.top_directory if previous and reuses_parts else local.workspace.root.name,
        catalog=push.merged.catalog,
        probe_results=push.tree.probe_results,
        layout=push.layout,
        previous=previous,
        archived_sources=sources,
        local_files=local.digests,
        damaged_paths=parent.damaged_paths,
        optional_paths=optional_paths,
        is_snapshot=local.options.snapshot,
        dropped_paths=push.plan.freed_paths,
        pruned_paths=push.plan.get_dropped_paths(DropReason.PRUNED),
        redacted_paths=push.plan.get_dropped_paths(DropReason.CREDENTIAL),
    )
    return push_input.scope.map_update(update, push.plan)


def build_commit_options(push: PlannedPush) -> CommitOptions:
    """Return the options for the commit of `push`. The caller adds the callbacks and the pending upload."""
    context = push.input.local.context
    ref = push.input.target.ref
    is_collected = False
    if ref and push.input.previous:
        is_synced_with_parent = (ref.destination, ref.version_id) == (context.destination, push.input.diff.version.id)
        is_collected = is_synced_with_parent and ref.cache.is_garbage_collected
    return CommitOptions(
        compress=context.config.compression,
        retention=context.history_policy,
        is_collected=is_collected,
        state=context.state,
    )


def _hold_checkpoint_files(push: PlannedPush, entries: Mapping[str, Entry], sources: Mapping[str, Archive]) -> set[str]:
    """Protect the checkpoint files that will be read from rotation, and return the paths that a snapshot needs."""
    catalog = push.merged.catalog
    reader = push.input.local.digests.reader
    checkpoint_paths = {path for checkpoint in catalog.checkpoints for path in checkpoint.files if path in entries}
    vital_paths: set[str] = set()
    for checkpoint in (catalog.latest, catalog.best):
        if checkpoint:
            vital_paths.update((*checkpoint.files, *checkpoint.dependencies))
    unread_paths = checkpoint_paths - sources.keys()
    if push.layout == "parts" and push.input.previous:
        unread_paths = {path for path in unread_paths if not entries[path].digest}
    reader.fixed_size_paths = checkpoint_paths
    reader.retain_files(unread_paths, vital_paths)
    return checkpoint_paths | vital_paths


def _build_version(
    push: PlannedPush,
    parent: Version,
    entries: Mapping[str, Entry],
    sources: Mapping[str, Archive],
    dated_copies: DatedCopyResult,
) -> Version:
    local = push.input.local
    target = push.input.target
    resolver = local.options.resolver
    origin = resolver.origin if resolver else inherit_origin(local.workspace.root, decode_origin(parent.origin))
    copies_by_name = {
        dated_copy.name: dated_copy for dated_copy in (*target.version.dated_copies, *dated_copies.copies)
    }
    tree = build_merged_tree(entries, local.digests.reader, sources)
    updated_parent = replace(
        parent,
        run_id=parent.run_id or _create_run_id(push.input),
        name=target.name,
        origin=encode_origin(origin),
        outcome=_select_outcome(push.input, parent),
        dated_copies=tuple(copies_by_name.values()),
        summary=build_summary(tree, parent.summary, push.metrics),
        skipped_files=skipped_files.describe_skipped_files(local.workspace.scan),
        lineage=_build_lineage(push, dated_copies).encode(),
    )
    return create_next_version(updated_parent, entries, push.plan.only_copy_paths)


def _build_lineage(push: PlannedPush, dated_copies: DatedCopyResult) -> CheckpointLineage:
    target = push.input.target
    lineage = push.input.resolution.archived_lineage.without_restored_files(push.plan.entries)
    for dated_copy in dated_copies.overtaken_copies:
        lineage = lineage.with_displaced_version(target.version.id, dated_copy)
    if target.name == push.input.local.workspace.run_state.conflict_copy_name:
        lineage = replace(lineage, conflict_copy_of=parse_dated_name(target.name) or "")
    return lineage


def _create_run_id(push_input: PushInput) -> str:
    """The id is the same after a kill. It differs from a removed archive's, or a loss could pass for that `rm`."""
    context = push_input.local.context
    workspace = push_input.local.workspace
    target = push_input.target
    ref = workspace.run_state.get_tracking_ref(context.destination, target.name)
    removed_run_id = ref.run_id if ref and was_removed(context, ref, check_destination=True) else ""
    seed = target.version.id or compute_fingerprint(
        entry._replace(ctime_ns=0) for entry in workspace.scan.entries.values()
    )
    return compute_short_id(str(workspace.root), target.name, removed_run_id, seed)


def _select_outcome(push_input: PushInput, parent: Version) -> Mapping[str, Any] | None:
    """The outcome of an earlier launch no longer counts once training has continued."""
    options = push_input.local.options
    local_outcome = push_input.local.workspace.outcome
    if options.snapshot and not options.from_trainer:
        return local_outcome if local_outcome == parent.outcome else None
    outcomes = [outcome for outcome in (local_outcome, parent.outcome) if outcome]
    return max(outcomes, key=lambda outcome: outcome.get("ended", 0), default=None)
