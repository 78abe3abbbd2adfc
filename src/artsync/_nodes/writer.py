"""The `WriterScope` of one node: the common push sees the node's own file at each path, and this maps it back."""

import logging
import math
from collections.abc import Iterable, Mapping, Set
from dataclasses import replace
from typing import Any

from artsync import _checkpoints as checkpoints
from artsync._checkpoints import Checkpoint, CheckpointCatalog, is_weights_file
from artsync._nodes.completeness import (
    MIXED_STEPS_REASON,
    CompletenessReport,
    check_completeness,
    find_closed_paths,
    group_by_checkpoint,
    is_from_current_job,
    remove_abandoned_files,
)
from artsync._nodes.files import (
    RELATIVE_TARGET_TOPIC,
    NodeFile,
    NodeFiles,
    add_files,
    assign_stored_paths,
    group_by_path,
    remove_files,
)
from artsync._nodes.group import MembershipStatus, NodeStage, SaveStatus, add_member
from artsync._nodes.projection import (
    compute_saves_signature,
    find_writer_checkpoints,
    get_complete_steps,
    is_superseded,
    project_archive,
    restrict_catalog,
    select_visible_files,
)
from artsync._nodes.registration import save_registration
from artsync._nodes.shared_run import (
    NODE_LAYOUT,
    SharedRun,
    SharedRunChange,
    list_empty_directories,
    update_probe_results,
)
from artsync._planning.diff import WorkspaceDiff
from artsync._planning.divergence import Divergence
from artsync._planning.identity import IdentityEvidence, RunIdentity, identify_run
from artsync._planning.lineage import MergeResolution
from artsync._planning.push_plan import Overlay, PushPlan
from artsync._planning.retention import MergedRun
from artsync._repository import object_metadata
from artsync._repository.archive import Archive
from artsync._repository.version_update import VersionUpdate
from artsync._sync.diff import add_exclusions, compute_diff
from artsync._sync.links import get_relative_target
from artsync._sync.local_run import LocalRun
from artsync._sync.resolved_archive import ResolvedArchive
from artsync._tree import NODE_FILES_DIRECTORY, RESOLVED_CONFIG_PATH, Entry, Tree, get_node_file_path, is_metadata_path
from artsync._units import format_names
from artsync._workspace.lineage import CheckpointLineage, decode_lineage
from artsync._workspace.run_state import NodeRegistration
from artsync._workspace.run_state_store import RunStateTransaction
from artsync._workspace.version import compute_short_id, compute_stat_signature

log = logging.getLogger(__name__)


class NodeWriter:
    """One of several writers of an archive. An instance serves one attempt of one push."""

    is_exclusive = False

    def __init__(
        self,
        local: LocalRun,
        target: ResolvedArchive,
        run: SharedRun,
        registration: NodeRegistration,
        status: MembershipStatus,
    ) -> None:
        """Project `run`, the content of `target`, for the node of `registration`, whose membership is `status`."""
        self._local = local
        self._run = run
        self._registration = registration
        self._group = add_member(run.group, registration, status)
        self._files = remove_abandoned_files(run.files, self._group, run.find_checkpoints)
        self._catalog = run.find_checkpoints(self._files)

        index = local.get_index(target) if run.archive else None
        self._visible_files = select_visible_files(self._files, registration.node_index, local.digests, index or {})
        self.target = project_archive(target, self._visible_files, registration.node_index) if run.archive else target
        compared_target = self.target if run.archive else ResolvedArchive(target.name)
        diff = compute_diff(local.workspace.run_state, compared_target, local.digests, index)
        self._diff = replace(add_exclusions(diff, local.workspace.scan), lineage=CheckpointLineage())

        self._skipped_paths = self._find_skipped_paths()
        self._new_files = self._collect_new_files()
        self._truncated_paths = checkpoints.find_truncated_files(
            local.digests.reader.get_tree(), self._new_files.keys()
        )
        self._closed_paths = find_closed_paths(self._catalog, self._files, self._group) & self._new_files.keys()
        self._local_catalog = self._find_writer_checkpoints(self._new_files.values())
        # `merge_changes` and `map_update` set these.
        self._report = CompletenessReport(self._files, self._catalog, {})
        self._merged_files: dict[str, NodeFile] = {}
        self._merged_tree = run.build_tree({})
        self._stored_paths: dict[str, str] = {}

    def find_restart(self) -> tuple[Checkpoint, Checkpoint] | None:
        """Return a new local checkpoint and the run's latest, if the node has nothing as far on as that latest."""
        latest = self._catalog.latest
        if not latest or latest.step is None:
            return None
        sent_paths = self._new_files.keys() - self._truncated_paths - self._closed_paths
        earlier_saves = []
        for checkpoint in self._local_catalog.checkpoints:
            if checkpoint.series != latest.series or self._diff.local_entries.keys().isdisjoint(checkpoint.files):
                continue
            if (checkpoint.step or 0) >= latest.step:
                return None
            if checkpoint.format != "unknown" and not sent_paths.isdisjoint(checkpoint.files):
                earlier_saves.append(checkpoint)
        return (earlier_saves[0], latest) if earlier_saves else None

    def compute_diff(self) -> WorkspaceDiff:
        """Return the diff of the directory against this node's view of the archive."""
        local_entries = {
            path: entry for path, entry in self._diff.local_entries.items() if path not in self._skipped_paths
        }
        return replace(
            self._diff,
            local_catalog=restrict_catalog(self._local_catalog, local_entries),
            archived_catalog=self._find_writer_checkpoints(()),
        )

    def identify_run(self, diff: WorkspaceDiff, evidence: IdentityEvidence) -> RunIdentity:
        """Return the identity of an admitted node. `diff` and `evidence` can make it a fork, but never another run."""
        if not self._run.archive:
            return RunIdentity.UNRELATED
        if not self.target.ref:
            return RunIdentity.FORK if evidence.is_fork else RunIdentity.SAME
        identity = identify_run(diff, replace(evidence, has_same_run_id=True))
        return RunIdentity.SAME if identity is RunIdentity.SAME else RunIdentity.FORK

    def find_deferred_paths(self, diff: WorkspaceDiff) -> set[str]:
        """Return the truncated files in `diff`, and the node's other new files of the same checkpoints."""
        paths = set(self._truncated_paths)
        for checkpoint in diff.local_catalog.checkpoints:
            if not self._truncated_paths.isdisjoint(checkpoint.files):
                paths.update(path for path in checkpoint.files if path in self._new_files)
        return paths

    def resolve_divergence(self, diff: WorkspaceDiff, deferred_paths: Set[str]) -> MergeResolution:
        """Return a resolution that keeps the archive's lineage: the membership check has excluded every other job."""
        skipped_paths = self._skipped_paths | self._closed_paths
        # A pointer to a save that is not sent would name the earlier job's checkpoint of the same step.
        latest = diff.local_catalog.latest
        if latest and not self._closed_paths.isdisjoint(latest.files):
            skipped_paths |= diff.local_catalog.pointers & self._new_files.keys()
        return MergeResolution(
            divergence=Divergence.NONE,
            archived_lineage=decode_lineage(self._run.version.lineage),
            local_lineage=decode_lineage(self._local.workspace.run_state.lineage),
            skipped_paths=skipped_paths,
        )

    def merge_changes(
        self,
        diff: WorkspaceDiff,
        overlay: Overlay,
        offloaded_sources: Mapping[str, Archive],
        lineage: CheckpointLineage,
    ) -> tuple[Tree, MergedRun]:
        """Apply `overlay` to the files of all nodes, and check the completeness of the result."""
        self._merged_files = self._map_overlay(overlay, offloaded_sources)
        replaced_files = [file for file in self._visible_files.values() if self._is_own(file)]
        files = add_files(remove_files(self._files, replaced_files), self._merged_files.values())
        self._run.build_entries(files)  # Refuses a path that is a file on one node and a directory on another.
        self._report_save_status(files)
        self._report = check_completeness(files, self._group, self._run.find_checkpoints)

        writer_files = {file.key: file for file in self._merged_files.values()}
        merged = MergedRun(
            catalog=self._report.catalog,
            writer_catalog=find_writer_checkpoints(
                self._run, self._report.catalog, writer_files, self._registration.node_index, frozenset()
            ),
            rotated_paths={file.path for file in self._report.files.values() if file.is_rotated},
            preserved_paths=self._find_preserved_paths(),
        )
        self._merged_tree = replace(self._run.build_tree(writer_files), entries=overlay.entries)
        return self._merged_tree, merged

    def select_layout(self) -> str:
        """Return the only layout that several nodes can share."""
        return NODE_LAYOUT

    def requires_commit(self, plan: PushPlan) -> bool:
        """Return whether `plan` changes a file, a file's flags, the group or the outcome."""
        archive = self._run.archive
        if not archive or self.target.needs_repair or archive.object_info.revision_id:
            return True
        change = self._apply_plan(plan)
        before = (self._run.files, self._run.group, self._run.version.outcome)
        return bool(change.directories) or (change.files, change.group, change.outcome) != before

    def map_update(self, update: VersionUpdate, plan: PushPlan) -> VersionUpdate:
        """Return `update`, which carries out `plan` in this node's view, with the stored paths of all nodes' files."""
        for path, file in self._merged_files.items():
            update_probe_results(file, self._merged_tree.probe_results.get(path, {}))
        change = self._apply_plan(plan)
        config_entry = update.version.entries.get(RESOLVED_CONFIG_PATH)
        if config_entry and not config_entry.digest and self._registration.node_index == 0:
            change = replace(change, files=add_files(change.files, [self._create_file(config_entry)]))

        reader = self._local.digests.reader
        for stored_path, file in assign_stored_paths(change.files).items():
            if not file.source and file.is_complete is not None:
                reader.fixed_size_paths.add(stored_path)
            visible_file = self._merged_files.get(file.path)
            if self._is_own(file) or (visible_file and visible_file.key == file.key):
                self._stored_paths[file.path] = stored_path
        # A file has had its second stored path in each version in which a lower node had the same path.
        redacted_paths = {get_node_file_path(self._registration.node_index, path) for path in update.redacted_paths}
        run = self._run
        if not run.archive:
            run = replace(run, version=replace(run.version, run_id=self._create_run_id()))
        return run.map_update(replace(update, redacted_paths={*update.redacted_paths, *redacted_paths}), change)

    def project_entries(self, stored_entries: Mapping[str, Entry]) -> Mapping[str, Entry]:
        """Return this node's view of `stored_entries`, the entries that the mapped update has written."""
        entries = {}
        for path, stored_path in self._stored_paths.items():
            entries[path] = stored_entries[stored_path]._replace(path=path)
        return entries

    def record_attempt(self, transaction: RunStateTransaction) -> None:
        """Store the attempt id before a head names it, so that a killed push is still a member."""
        if not self.target.head:
            self._registration = replace(
                self._registration, is_archive_unlisted=self._local.context.store.capabilities.is_eventually_consistent
            )
        save_registration(self._local.context, transaction, self._registration)

    def record_success(self, transaction: RunStateTransaction) -> None:
        """Store in `transaction` that the archive names this attempt."""
        save_status = self._group.members[self._registration.node_index].save_status
        has_reported = save_status in (SaveStatus.SAVES, SaveStatus.NEVER)
        registration = replace(self._registration, is_member=True, is_fresh_start=False, has_reported=has_reported)
        save_registration(self._local.context, transaction, registration)

    def compute_checkpoint_signature(self, diff: WorkspaceDiff, unsent_paths: Set[str]) -> str:
        """Return a hash of the node's checkpoint files."""
        return compute_saves_signature(self._local.context, self._local.workspace)

    def report_checkpoints(self, diff: WorkspaceDiff, merged: MergedRun) -> list[str]:
        """Warn about checkpoints that cannot become complete, and return a note on the last that waits for a node."""
        root = self._local.workspace.root
        notes = []
        for path, reason in self._report.incomplete_reasons.items():
            if reason != MIXED_STEPS_REASON:
                notes.append(f"{path} {reason}")
            elif not self._report.catalog.latest:
                log.warning(
                    "%s cannot be resumed: %s %s. Have the trainer put the step in its name.",
                    self.target.name,
                    path,
                    reason,
                )
        # During a snapshot, an incomplete save is normal.
        if not self._local.options.snapshot and (truncated_paths := sorted(self.find_deferred_paths(diff))):
            log.warning("%s: %s is left out, because its save is incomplete.", root, format_names(truncated_paths))
        if closed_paths := sorted(self._closed_paths):
            log.warning(
                "%s: %s is left out, because an earlier job has completed that step.", root, format_names(closed_paths)
            )
        return notes[-1:]

    def _create_run_id(self) -> str:
        """The id is the same after a kill. It differs from the last run's, whose nodes would count as superseded."""
        name = self.target.name
        ref = self._local.workspace.run_state.get_tracking_ref(self._local.context.destination, name)
        return compute_short_id(name, self._registration.attempt_id, self.target.version.id, ref and ref.version_id)

    def _is_own(self, file: NodeFile) -> bool:
        return file.node_index == self._registration.node_index

    def _create_file(self, entry: Entry) -> NodeFile:
        registration = self._registration
        probe_results = self._local.digests.reader.probe_results.setdefault(entry.path, {})
        if entry.kind == "link" and (target := get_relative_target(entry, str(self._local.workspace.root))):
            probe_results[RELATIVE_TARGET_TOPIC] = target
        return NodeFile(
            entry,
            registration.node_index,
            registration.node_count,
            registration.attempt_id,
            probe_results=probe_results,
        )

    def _is_untouched(self, path: str) -> bool:
        row = self._diff.index.get(path)
        return bool(row and row.stat_signature == compute_stat_signature(self._diff.local_entries[path]))

    def _find_skipped_paths(self) -> set[str]:
        """Return the local paths that are not this node's work, and that it must never send."""
        diff = self._diff
        paths = set()
        for path in diff.local_entries:
            is_pulled_metadata = f"{path}/".startswith(f"{NODE_FILES_DIRECTORY}/") or path == RESOLVED_CONFIG_PATH
            # Sending a shard again that the run has dropped would recreate a fraction of its checkpoint.
            is_dropped = path in diff.outdated_paths and path not in diff.version.entries and self._is_untouched(path)
            if is_pulled_metadata or is_dropped:
                paths.add(path)
        return paths

    def _collect_new_files(self) -> dict[str, NodeFile]:
        diff = self._diff
        files = {}
        for path, entry in diff.local_entries.items():
            is_outdated = path in diff.outdated_paths and path in diff.version.entries
            if entry.kind != "dir" and not diff.is_synced(path) and not is_outdated and path not in self._skipped_paths:
                files[path] = self._create_file(entry)
        return files

    def _find_writer_checkpoints(self, new_files: Iterable[NodeFile]) -> CheckpointCatalog:
        new_files_by_path = {file.path: file for file in new_files}
        files_by_path = self._visible_files | new_files_by_path
        truncated_paths = self._truncated_paths & new_files_by_path.keys()
        files = {file.key: file for file in files_by_path.values()}
        return find_writer_checkpoints(self._run, self._catalog, files, self._registration.node_index, truncated_paths)

    def _map_overlay(self, overlay: Overlay, offloaded_sources: Mapping[str, Archive]) -> dict[str, NodeFile]:
        """Return the file at each path of `overlay`, with the node that it belongs to."""
        files = {}
        for path, entry in overlay.entries.items():
            if entry.kind == "dir":
                continue
            if source := offloaded_sources.get(path) if path in overlay.carried_paths else None:
                file = replace(self._create_file(entry), source=source, source_path=path, probe_results={})
                update_probe_results(file, source.get_tree().probe_results.get(path, {}))
            elif path in overlay.carried_paths:
                file = self._visible_files[path]
            elif path in self._new_files:
                file = self._new_files[path]
            else:
                file = self._map_synced_file(self._visible_files[path])
            files[path] = file
        return files

    def _map_synced_file(self, file: NodeFile) -> NodeFile:
        """`file` is archived, and the disk has the same content."""
        if file.is_damaged:
            return replace(file, is_damaged=False, source=None)
        is_from_earlier_attempt = self._is_own(file) and not is_from_current_job(file, self._group)
        if is_from_earlier_attempt and not (
            file.is_complete or is_metadata_path(file.path) or self._is_untouched(file.path)
        ):
            # The new job has saved it again, bit for bit.
            registration = self._registration
            return replace(
                file, node_count=registration.node_count, attempt_id=registration.attempt_id, is_complete=None
            )
        return file

    def _report_save_status(self, files: NodeFiles) -> None:
        node_index = self._registration.node_index
        saving_nodes = set()
        for checkpoint_files in group_by_checkpoint(self._run.find_checkpoints(files), files).values():
            saving_nodes |= {file.node_index for file in checkpoint_files if is_from_current_job(file, self._group)}
        member = self._group.members[node_index].apply_report(
            self._get_stage(),
            self._local.context.clock.now(),
            has_saved=node_index in saving_nodes or any(is_weights_file(path) for path in self._new_files),
            any_node_has_saved=bool(saving_nodes),
        )
        self._group = self._group.with_member(node_index, member)

    def _get_stage(self) -> NodeStage:
        local = self._local
        outcome = local.workspace.outcome
        if local.options.snapshot:
            return NodeStage.TRAINING
        if (local.has_end_signal or outcome) and not object_metadata.get_failure_kind(outcome):
            return NodeStage.FINISHED
        return NodeStage.PUSHED

    def _find_preserved_paths(self) -> set[str]:
        """Return the files of the checkpoints that must not be freed because of another node."""
        catalog = self._report.catalog
        complete_steps = get_complete_steps(catalog)
        paths: set[str] = set()
        for checkpoint, files in group_by_checkpoint(catalog, self._report.files).items():
            can_be_freed = self._group.have_all_reported and is_superseded(checkpoint, complete_steps)
            if not can_be_freed or any(self._must_stay(file) for file in files):
                paths.update(checkpoint.files)
        return paths

    def _must_stay(self, file: NodeFile) -> bool:
        config = self._local.context.config
        # An unsent file would be sent again by the next push, with nothing left to say that it was rotated.
        if isinstance(config.archive_keep, str) and (file.is_only_copy or not file.source):
            return True
        if not (config.keep_last or config.cleans_live_runs):
            return False
        # `clean` deletes only what the archive holds, so a file that is still on a node's disk must stay archived.
        if self._is_own(file):
            return file.path in self._diff.local_entries
        return is_from_current_job(file, self._group) and not (file.is_only_copy or file.is_rotated)

    def _apply_plan(self, plan: PushPlan) -> SharedRunChange:
        """Apply the flags and the drops of `plan` to the merged files of all nodes."""
        files = self._report.files
        flagged_files = []
        dropped_files = []
        for path, merged_file in self._merged_files.items():
            if not (file := files.get(merged_file.key)):
                continue
            if path in plan.entries:
                is_rotated = file.is_rotated or path in plan.rotation.pending_paths
                flagged_files.append(replace(file, is_only_copy=path in plan.only_copy_paths, is_rotated=is_rotated))
            elif self._is_own(file):
                dropped_files.append(file)
        files_by_path = group_by_path(files)
        for checkpoint in plan.freed_checkpoints:
            dropped_files += [file for path in checkpoint.files for file in files_by_path.get(path, ())]
        files = remove_files(add_files(files, flagged_files), dropped_files)

        freed_paths = plan.freed_paths | {path for checkpoint in plan.freed_checkpoints for path in checkpoint.files}
        return SharedRunChange(
            files=files,
            group=self._group,
            catalog=self._run.find_checkpoints(files) if dropped_files else self._report.catalog,
            outcome=self._select_outcome(),
            directories=self._list_new_empty_directories(),
            freed_files=tuple(file for file in dropped_files if file.source and file.path in freed_paths),
        )

    def _list_new_empty_directories(self) -> tuple[Entry, ...]:
        """A numbered one is about to receive a checkpoint, and would mislead a trainer that resumes."""
        directories = []
        for entry in list_empty_directories(self._diff.local_entries):
            is_numbered = any(character.isdecimal() for character in entry.path)
            if not is_numbered and not is_metadata_path(entry.path) and entry.path not in self._run.version.entries:
                directories.append(entry)
        return tuple(directories)

    def _select_outcome(self) -> Mapping[str, Any] | None:
        """A job has crashed if any of its nodes has. The outcome of an earlier job no longer counts."""
        local_outcome = self._local.workspace.outcome
        archived_outcome = self._run.version.outcome
        start_time = local_outcome.get("started", 0) if local_outcome else self._local.options.training_since
        is_same_job = any(
            self._group.is_member(index, member.attempt_id) for index, member in self._run.group.members.items()
        )
        outcomes = [local_outcome] if local_outcome else []
        if archived_outcome and is_same_job and not archived_outcome.get("ended", 0) < start_time < math.inf:
            outcomes.insert(0, dict(archived_outcome))
        return max(
            outcomes,
            key=lambda outcome: (bool(object_metadata.get_failure_kind(outcome)), outcome.get("ended", 0)),
            default=None,
        )
