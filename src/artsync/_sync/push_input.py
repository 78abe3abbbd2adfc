"""Loads everything that the push planner needs, and calls it. Nothing is changed here, on either side."""

import os
from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from functools import cached_property

from artsync._analysis.metrics import RunSummary, summarize_run
from artsync._planning.deferral import (
    find_half_overwritten_checkpoints,
    find_less_urgent_paths,
    find_paths_being_written,
)
from artsync._planning.diff import WorkspaceDiff
from artsync._planning.divergence import Divergence
from artsync._planning.identity import IdentityEvidence, RunIdentity, identify_run
from artsync._planning.lineage import MergeResolution
from artsync._planning.push_plan import PushPlan, PushPolicy, overlay_changes, plan_push
from artsync._planning.retention import MergedRun
from artsync._repository.archive import Archive
from artsync._repository.node_view import view_as_node
from artsync._sync.archived_credentials import is_removable_credential
from artsync._sync.local_run import LocalRun
from artsync._sync.offloaded_files import (
    OffloadedFiles,
    find_offloaded_files,
    find_offloaded_sources,
    find_paths_offloaded_elsewhere,
    open_tracked_archive,
    was_run_replaced,
)
from artsync._sync.resolved_archive import ResolvedArchive
from artsync._sync.writer_scope import SingleWriter, WriterScope
from artsync._tree import COLLECTED_DIRECTORY, PAIRED_CHECKPOINTS_DIRECTORY, Tree, iterate_parents
from artsync._workspace.databases import include_database_files
from artsync._workspace.version import Version


@dataclass(frozen=True)
class PushInput:
    """A directory and its archive, compared."""

    local: LocalRun
    scope: WriterScope
    # Against an empty version if the archive holds another run.
    diff: WorkspaceDiff
    evidence: IdentityEvidence
    identity: RunIdentity
    resolution: MergeResolution
    # Local files that a later push will send.
    deferred_paths: Set[str]
    # Checkpoints that are complete only in the archive.
    half_overwritten_paths: tuple[str, ...]
    # For each offloaded file that only another archive of the run holds, that archive.
    offloaded_sources: Mapping[str, Archive]
    # The content, by path, of offloaded files that `--prune` leaves behind or `rm` has removed.
    pruned_offloaded_files: Mapping[str, str]
    # The run state describes an earlier run in the same directory.
    is_directory_reused: bool

    @property
    def target(self) -> ResolvedArchive:
        """The archive, as this writer sees it."""
        return self.scope.target

    @property
    def previous(self) -> Archive | None:
        """The version that the push continues, or None if it starts a new run."""
        return None if self.identity is RunIdentity.UNRELATED else self.target.archive


@dataclass(frozen=True)
class PlannedPush:
    """A plan, with the input that it was made from."""

    input: PushInput
    plan: PushPlan
    layout: str
    # Local files that are not sent: deferred ones, and those of another lineage.
    withheld_paths: Set[str]
    # Both describe the next version before anything is dropped.
    tree: Tree
    merged: MergedRun

    @cached_property
    def sources(self) -> dict[str, Archive]:
        """The archive that each carried file comes from."""
        sources = {}
        for path in self.plan.carried_paths:
            if source := self.input.offloaded_sources.get(path) or self.input.previous:
                sources[path] = source
        return sources

    @cached_property
    def metrics(self) -> RunSummary:
        """The summary of the logs in the next version."""
        return summarize_run(replace(self.tree, entries=self.plan.entries))

    def estimate_upload_bytes(self, layout: str = "") -> int:
        """Return the bytes to send in `layout` (by default the planned one), before compression and deduplication."""
        previous = self.input.previous
        if (layout or self.layout) == "whole" or not previous or not previous.manifest:
            return sum(entry.size for entry in self.plan.entries.values())
        imported_bytes = sum(
            self.plan.entries[path].size for path in self.sources if self.sources[path] is not previous
        )
        return imported_bytes + sum(entry.size for entry in self.plan.iterate_new_files())


def load_push_input(local: LocalRun, scope: WriterScope, unstable_paths: Set[str]) -> PushInput:
    """Compare `local` with the archive of `scope`. An earlier attempt saw `unstable_paths` being written."""
    run_state = local.workspace.run_state
    target = scope.target
    diff = scope.compute_diff()
    evidence = local.collect_identity_evidence(target, local.options.training_since)
    identity = scope.identify_run(diff, evidence)

    if identity is RunIdentity.UNRELATED:
        diff = WorkspaceDiff(Version(), diff.local_entries, local_catalog=diff.local_catalog, lineage=diff.lineage)
        offloaded = find_offloaded_files(run_state, local.indexes, ResolvedArchive(target.name), diff.local_entries)
        is_directory_reused = target.is_same_run or _was_directory_reused(local, offloaded)
    else:
        offloaded = find_offloaded_files(run_state, local.indexes, target, diff.local_entries)
        # Only the first node of a new run finds the archive unrelated. The others join it with no tracking ref.
        is_joining = not scope.is_exclusive and not target.ref
        is_directory_reused = is_joining and _was_directory_reused(local, offloaded)
    if is_directory_reused or target.name == run_state.conflict_copy_name:
        offloaded = []
    offloaded_sources = {} if local.options.prune else find_offloaded_sources(local, offloaded, diff.version)
    pruned_offloaded_files = {}
    for group in offloaded:
        for path, content in group.contents.items():
            if path not in offloaded_sources and path not in diff.version.entries:
                pruned_offloaded_files[path] = content

    half_overwritten = find_half_overwritten_checkpoints(diff)
    deferred_paths = _find_placeholder_paths(local, diff) | scope.find_deferred_paths(diff)
    deferred_paths.update(path for checkpoint in half_overwritten for path in checkpoint.files)
    if local.options.snapshot:
        deferred_paths |= find_paths_being_written(diff, unstable_paths - local.digests.reader.substitute_paths.keys())
    resolution = scope.resolve_divergence(diff, deferred_paths)

    return PushInput(
        local=local,
        scope=scope,
        diff=replace(diff, outdated_paths=diff.outdated_paths - resolution.resent_paths),
        evidence=evidence,
        identity=identity,
        resolution=resolution,
        deferred_paths=deferred_paths,
        half_overwritten_paths=tuple(checkpoint.path for checkpoint in half_overwritten),
        offloaded_sources=offloaded_sources,
        pruned_offloaded_files=pruned_offloaded_files,
        is_directory_reused=is_directory_reused,
    )


def create_push_plan(push_input: PushInput) -> PlannedPush:
    """Plan to send all of `push_input` that is ready."""
    diff = push_input.diff
    scope = push_input.scope
    policy = _build_policy(push_input)
    overlay = overlay_changes(diff, policy)
    lineage = push_input.resolution.archived_lineage
    tree, merged = scope.merge_changes(diff, overlay, push_input.offloaded_sources, lineage)
    plan = plan_push(diff, overlay, merged, policy)
    return PlannedPush(push_input, plan, scope.select_layout(), policy.withheld_paths, tree, merged)


def create_urgent_push_plan(full_push: PlannedPush) -> PlannedPush | None:
    """Plan to send only the latest and best checkpoints and the small files of `full_push`, if it has more."""
    push_input = full_push.input
    # Half of a change of lineage would mix the two.
    if push_input.resolution.divergence is not Divergence.NONE or not push_input.scope.is_exclusive:
        return None
    later_paths = find_less_urgent_paths(push_input.diff, latest_only=push_input.local.options.from_trainer)
    if later_paths <= full_push.withheld_paths:
        return None
    return create_push_plan(replace(push_input, deferred_paths=push_input.deferred_paths | later_paths))


def _build_policy(push_input: PushInput) -> PushPolicy:
    local = push_input.local
    config = local.context.config
    diff = push_input.diff
    previous = push_input.previous
    withheld_paths = push_input.deferred_paths | push_input.resolution.skipped_paths
    return PushPolicy(
        prune=local.options.prune,
        is_fork=push_input.identity is RunIdentity.FORK and config.keep_replaced,
        archive_keep=config.archive_keep,
        is_awaiting_clean=bool(config.keep_last or config.cleans_live_runs),
        is_live=local.is_live,
        is_after_snapshot=bool(previous and previous.object_info.is_snapshot),
        may_be_saving=local.options.snapshot and push_input.evidence.is_same_training_session,
        withheld_paths=include_database_files(withheld_paths, diff.local_entries),
        incidental_paths=_find_incidental_paths(local, diff) if local.options.unattended else frozenset(),
        imported_entries={path: source.entries[path] for path, source in push_input.offloaded_sources.items()},
        offloaded_paths=find_paths_offloaded_elsewhere(local.workspace.run_state, local.indexes, push_input.target),
        abandoned_paths=push_input.resolution.abandoned_paths,
        damaged_paths=diff.version.damaged_paths,
        credential_paths=_find_removable_credentials(local, diff),
    )


def _find_incidental_paths(local: LocalRun, diff: WorkspaceDiff) -> set[str]:
    """Return the local files that must not make `sync` push a run that has not changed otherwise."""
    # A collect rule such as `match = *.pbtxt` also matches the files of later runs.
    named_paths = {entry.path for entry in local.workspace.collected_files}
    paths = {path for path in diff.local_entries if path.startswith(COLLECTED_DIRECTORY) and path not in named_paths}
    # `trim`, or another machine's trainer, has dropped these from the archive.
    for path in diff.outdated_paths - diff.version.entries.keys():
        paths.update((path, *iterate_parents(path)))
    return paths


def _find_removable_credentials(local: LocalRun, diff: WorkspaceDiff) -> set[str]:
    paths = set()
    for path in diff.excluded_paths - diff.peer_paths:
        if is_removable_credential(local.workspace.scan, diff.version.entries[path], diff.was_present(path)):
            paths.add(path)
    return paths


def _find_placeholder_paths(local: LocalRun, diff: WorkspaceDiff) -> set[str]:
    """Return the local files that stand in for an archived file, and are not a newer version of it."""
    workspace = local.workspace
    reader = local.digests.reader
    paths = set()
    for path, digest in workspace.run_state.generated_pointers.items():
        if path in reader.entries and local.digests.has_content(path, digest):
            paths.add(path)
    for path in diff.changes.keys() & workspace.scan.entries.keys():
        entry = reader.entries[path]
        was_followed_link = entry.kind == "link" and diff.version.entries[path].kind != "link"
        if was_followed_link and not os.path.exists(workspace.root / path):
            paths.add(path)
        # A copy that a pull has left may be older than what has been collected since.
        if (
            path.startswith((COLLECTED_DIRECTORY, PAIRED_CHECKPOINTS_DIRECTORY))
            and entry.inode
            and path not in reader.external_sources
        ):
            paths.add(path)
    return paths


def _was_directory_reused(local: LocalRun, offloaded: list[OffloadedFiles]) -> bool:
    """Return whether the directory was emptied for a new run, which must not import the old run's `offloaded` files."""
    if not offloaded:
        return False
    ref = offloaded[0].ref
    archive = open_tracked_archive(local.context, ref)
    registration = local.workspace.run_state.node_registration
    if not archive:
        return bool(registration) and was_run_replaced(local.context, ref)
    if registration:
        archive = view_as_node(archive, registration.node_index)
    target = ResolvedArchive(archive.name, archive.object_info, archive, archive.get_version(), ref, is_same_run=True)
    diff = SingleWriter(local, target).compute_diff()
    return identify_run(diff, local.collect_identity_evidence(target)) is RunIdentity.UNRELATED
