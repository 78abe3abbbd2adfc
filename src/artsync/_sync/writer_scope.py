"""The part of a push that depends on how many machines write the run, and its implementation for a single one."""

import logging
import os
from collections.abc import Mapping, Set
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from artsync._checkpoints import find_checkpoints_with_missing_ranks
from artsync._context import Context
from artsync._destination import quote_argument
from artsync._errors import RefusedError
from artsync._planning.diff import WorkspaceDiff
from artsync._planning.divergence import classify_divergence
from artsync._planning.identity import IdentityEvidence, RunIdentity, identify_run
from artsync._planning.lineage import MergeResolution, resolve_divergence
from artsync._planning.push_plan import Overlay, PushPlan
from artsync._planning.retention import MergedRun
from artsync._repository.archive import Archive
from artsync._repository.version_update import VersionUpdate
from artsync._sync.diff import (
    add_checkpoints,
    add_exclusions,
    compute_checkpoint_signature,
    compute_diff,
    get_logged_lead,
)
from artsync._sync.local_run import LocalRun, PushOptions
from artsync._sync.missing_shards import format_missing_shards_advice
from artsync._sync.resolved_archive import ResolvedArchive, is_dated_copy
from artsync._tree import Entry, Tree
from artsync._workspace.lineage import CheckpointLineage
from artsync._workspace.run_state_store import RunStateTransaction
from artsync._workspace.source_reader import SourceReader
from artsync._workspace.version import Author

log = logging.getLogger(__name__)


class WriterScope(Protocol):
    """One writer's view of an archive, for one attempt of a push. The methods are listed in the order of their use.

    A push plans in this view, so that every safety rule holds for a `SingleWriter` and for a node alike.
    """

    # The archive, with the paths that this writer sees.
    target: ResolvedArchive
    # No other machine adds files to the same run.
    is_exclusive: bool

    def compute_diff(self) -> WorkspaceDiff:
        """Return the diff of the directory against `target`, with the checkpoints of both."""

    def identify_run(self, diff: WorkspaceDiff, evidence: IdentityEvidence) -> RunIdentity:
        """Return whether the directory is the archived run. Raises RefusedError if it may not replace another run."""

    def find_deferred_paths(self, diff: WorkspaceDiff) -> set[str]:
        """Return the local files in `diff` that are not ready to be sent, beyond those that every push defers."""

    def resolve_divergence(self, diff: WorkspaceDiff, deferred_paths: Set[str]) -> MergeResolution:
        """Return how the two histories in `diff` are combined. A change at one of `deferred_paths` is no conflict."""

    def merge_changes(
        self,
        diff: WorkspaceDiff,
        overlay: Overlay,
        offloaded_sources: Mapping[str, Archive],
        lineage: CheckpointLineage,
    ) -> tuple[Tree, MergedRun]:
        """Return a tree that reads `overlay`, and the run's checkpoints with it, in the order that `lineage` gives."""

    def select_layout(self) -> str:
        """Return the layout of the next version."""

    def report_checkpoints(self, diff: WorkspaceDiff, merged: MergedRun) -> list[str]:
        """Warn about checkpoints in `diff` or `merged` that lack shards, and return notes for the push's result."""

    def requires_commit(self, plan: PushPlan) -> bool:
        """Return whether `plan` needs a new version of an archive that exists."""

    def map_update(self, update: VersionUpdate, plan: PushPlan) -> VersionUpdate:
        """Return `update`, which carries out `plan` in this view, as an update of the stored archive."""

    def project_entries(self, stored_entries: Mapping[str, Entry]) -> Mapping[str, Entry]:
        """Return this writer's view of `stored_entries`, which the mapped update has written."""

    def record_attempt(self, transaction: RunStateTransaction) -> None:
        """Store in `transaction` what must survive a kill during the commit."""

    def record_success(self, transaction: RunStateTransaction) -> None:
        """Store in `transaction` what follows from a successful push."""

    def compute_checkpoint_signature(self, diff: WorkspaceDiff, unsent_paths: Set[str]) -> str:
        """Return the hash that tells the snapshot scheduler whether `diff` has had a new checkpoint since."""


class SingleWriter:
    """The `WriterScope` of a directory that holds a whole run. It sees the archive as it is stored."""

    is_exclusive = True

    def __init__(self, local: LocalRun, target: ResolvedArchive) -> None:
        self._local = local
        self.target = target

    def compute_diff(self) -> WorkspaceDiff:
        local = self._local
        diff = compute_diff(local.workspace.run_state, self.target, local.digests, local.get_index(self.target))
        diff = add_exclusions(diff, local.workspace.scan)
        return add_checkpoints(local.context, diff, self.target, local.digests, is_live=local.is_live)

    def identify_run(self, diff: WorkspaceDiff, evidence: IdentityEvidence) -> RunIdentity:
        identity = identify_run(diff, evidence) if self.target.archive else RunIdentity.UNRELATED
        if identity is RunIdentity.UNRELATED:
            self._check_may_replace()
        return identity

    def find_deferred_paths(self, diff: WorkspaceDiff) -> set[str]:
        return set()

    def resolve_divergence(self, diff: WorkspaceDiff, deferred_paths: Set[str]) -> MergeResolution:
        local = self._local
        conflicting_paths = diff.conflicting_paths - deferred_paths
        divergence = classify_divergence(diff, conflicting_paths, lambda: get_logged_lead(self.target, local.digests))
        has_conflict_copy = bool(local.workspace.run_state.conflict_copy_name)
        return resolve_divergence(diff, divergence, force=local.options.force, has_conflict_copy=has_conflict_copy)

    def merge_changes(
        self,
        diff: WorkspaceDiff,
        overlay: Overlay,
        offloaded_sources: Mapping[str, Archive],
        lineage: CheckpointLineage,
    ) -> tuple[Tree, MergedRun]:
        sources = {path: offloaded_sources.get(path) or self.target.archive for path in overlay.carried_paths}
        tree = replace(
            build_merged_tree(overlay.entries, self._local.digests.reader, sources), lineage=lineage.encode()
        )
        if overlay.carried_paths or overlay.entries.keys() != diff.local_entries.keys():
            catalog = self._local.context.find_checkpoints(tree)
        else:
            catalog = diff.local_catalog
        return tree, MergedRun(catalog, writer_catalog=catalog)

    def select_layout(self) -> str:
        config = self._local.context.config
        archive = self.target.archive
        if config.layout:
            return config.layout
        if archive and archive.manifest:
            return archive.layout
        return "parts" if config.snapshot_schedule.on_each_checkpoint else "whole"

    def report_checkpoints(self, diff: WorkspaceDiff, merged: MergedRun) -> list[str]:
        options = self._local.options
        incomplete = find_checkpoints_with_missing_ranks(diff.local_catalog if options.snapshot else merged.catalog)
        # During a periodic snapshot, a single such checkpoint is probably still being saved.
        if incomplete and (options.from_trainer or not options.snapshot or len(incomplete) > 1):
            advice = format_missing_shards_advice([checkpoint.path for checkpoint in incomplete])
            log.warning("%s: %s", self._local.workspace.root, advice)
        return []

    def requires_commit(self, plan: PushPlan) -> bool:
        target = self.target
        if plan.has_changes or target.needs_repair or target.version.author is Author.OTHER_TOOL:
            return True
        outcome = self._local.workspace.outcome
        if outcome and outcome.get("ended", 0) > (target.version.outcome or {}).get("ended", 0):
            return True
        return not target.archive or self.select_layout() != target.archive.layout

    def map_update(self, update: VersionUpdate, plan: PushPlan) -> VersionUpdate:
        return update

    def project_entries(self, stored_entries: Mapping[str, Entry]) -> Mapping[str, Entry]:
        return stored_entries

    def record_attempt(self, transaction: RunStateTransaction) -> None:
        pass

    def record_success(self, transaction: RunStateTransaction) -> None:
        pass

    def compute_checkpoint_signature(self, diff: WorkspaceDiff, unsent_paths: Set[str]) -> str:
        return compute_checkpoint_signature(diff.local_catalog, unsent_paths)

    def _check_may_replace(self) -> None:
        local = self._local
        context = local.context
        target = self.target
        root = local.workspace.root
        run_state = local.workspace.run_state
        check_not_dated_copy(local, target)
        was_attempted = target.is_own_failed_upload or run_state.get_unconfirmed_ref(context.destination, target.name)
        is_own_failed_upload = not target.archive and was_attempted
        if not target.head or target.is_same_run or is_own_failed_upload or local.options.force:
            return
        origin = target.version.origin
        if run_state.get_tracking_ref(context.destination, target.name):
            conflict = "was replaced or damaged since this directory last pushed it"
        elif origin.get("path") and origin["path"] != str(root):
            conflict = f"holds another run, from {origin['host']}:{origin['path']}"
        else:
            # The path was reused for a new run, or another tool wrote the zip. A dated copy preserves it.
            return
        advice = format_name_collision_advice(context, local.options, root, Path(origin.get("path", root)))
        raise RefusedError(f"{target.name} at {context.store.display_name} {conflict}. {advice}")


def check_not_dated_copy(local: LocalRun, target: ResolvedArchive) -> None:
    """Raise RefusedError if `target`, which `local` is about to write, is a dated copy."""
    root = local.workspace.root
    if target.archive and is_dated_copy(local.context, local.workspace.run_state, target.archive):
        raise RefusedError(
            f"{target.name} is a dated copy, which is never updated. Rename {root}, "
            f"or give it an archive of its own with `artsync push {quote_argument(root)} --name NAME`."
        )


def format_name_collision_advice(context: Context, options: PushOptions, root: Path, other_root: Path) -> str:
    """Return the fix for a push of `root` with `options` whose archive name belongs to the run at `other_root`."""
    if not options.unattended:
        dated_copy = " and keep a dated copy" if context.config.keep_replaced else ""
        return f"Push with --name to choose another name, or with --force to replace it{dated_copy}."
    if other_root.is_absolute() and root != other_root and len(root.parts) == len(other_root.parts):
        common_parent = Path(os.path.commonpath([root, other_root]))
        if len(common_parent.parts) > 1:
            pattern = common_parent.joinpath(*["*"] * (len(root.parts) - len(common_parent.parts)))
            return f"Under a quoted pattern such as '{pattern}', archives are named with their parent directories."
    command = f"artsync push {quote_argument(root)} --name NAME"
    return f"Rename the directory, or choose a name that it remembers with `{command}`."


def build_merged_tree(
    entries: Mapping[str, Entry], reader: SourceReader, sources: Mapping[str, Archive | None]
) -> Tree:
    """Return a tree of `entries` that reads each path from its archive in `sources`, or else through `reader`."""
    probe_results = {path: results for path, results in reader.probe_results.items() if path not in sources}
    for path, source in sources.items():
        if source and source.manifest and path in source.manifest.probe_results:
            probe_results[path] = source.manifest.probe_results[path]
    return Tree(entries, lambda path: (sources.get(path) or reader).open_file(path), str(reader.root), probe_results)
