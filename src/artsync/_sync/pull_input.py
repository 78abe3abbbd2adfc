"""Loads everything that the pull planner needs, and calls it. A refused pull has changed nothing."""

import logging
import os
import shutil
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Protocol

from artsync import _checkpoints as checkpoints
from artsync._checkpoints import Checkpoint, CheckpointCatalog
from artsync._context import Context
from artsync._disk import find_existing_ancestor
from artsync._errors import RefusedError, format_list, translate_os_errors
from artsync._planning.diff import WorkspaceDiff
from artsync._planning.divergence import Divergence, classify_divergence
from artsync._planning.identity import IdentityEvidence, RunIdentity, identify_run
from artsync._planning.pull_plan import PullPlan, is_directory_ahead, plan_pull, plan_resume
from artsync._repository.archive import Archive
from artsync._repository.node_view import view_as_node
from artsync._sync.diff import add_checkpoints, compute_diff, get_logged_lead
from artsync._sync.links import create_missing_link_targets, find_dangling_file_links, make_links_relative
from artsync._sync.resolved_archive import ResolvedArchive, find_tracking_ref, is_dated_copy
from artsync._sync.selection import PullSelection, select_files
from artsync._tree import RESOLVED_CONFIG_PATH, Entry, iterate_parents
from artsync._units import format_size
from artsync._workspace.file_comparer import FileComparer
from artsync._workspace.lineage import exclude_files
from artsync._workspace.run_state import RunState
from artsync._workspace.run_state_store import RunStateTransaction
from artsync._workspace.scan import ScanRules, scan_directory, scan_paths
from artsync._workspace.source_reader import SourceReader
from artsync._workspace.transient_files import get_journal_paths
from artsync._zip.extract import check_restorable, compute_required_bytes

log = logging.getLogger(__name__)


class ResumeScope(Protocol):
    """One node's view of an archive, for a resume in which every node must get the same checkpoint."""

    # The archive, with the files that the node restores from.
    target: ResolvedArchive
    # The checkpoints that are complete across all nodes.
    catalog: CheckpointCatalog
    # The later checkpoints that would be complete if none of their files were damaged.
    damaged_checkpoints: list[Checkpoint]
    # Pointer files and links that must name the resumed checkpoint, by path.
    pointers: dict[str, bytes]
    links: dict[str, Entry]

    def find_unusable_paths(self, diff: WorkspaceDiff) -> set[str]:
        """Return the local files in `diff` that the trainer must not find."""

    def compute_checkpoint_signature(self) -> str:
        """Return the hash that tells the snapshot scheduler whether the directory has had a new checkpoint since."""

    def record_success(self, transaction: RunStateTransaction) -> None:
        """Store in `transaction` what follows from a successful resume."""


@dataclass(frozen=True)
class PullOptions:
    """What the caller asks of one pull."""

    selection: PullSelection
    force: bool = False
    detach: bool = False
    # An earlier version, which the directory never tracks.
    at: str | None = None
    # Where several nodes have a file at one path, restore this node's.
    node_index: int | None = None
    # For the resume of a node. It is called for each version of the archive that the pull tries.
    open_resume_scope: Callable[[Archive], ResumeScope] | None = None
    # Replace a file that an earlier pull wrote, and that the archive has changed since.
    catch_up: bool = False
    # The directory continues the archive's run, whatever its own name is.
    is_same_run: bool = False


class PullPlanner:
    """Compares a directory with one version of an archive, and plans a pull. The attributes are the result."""

    def __init__(
        self,
        context: Context,
        options: PullOptions,
        archive: Archive,
        root: Path,
        run_state: RunState,
        restored_paths: Set[str],
    ) -> None:
        """Plan to pull `archive` into `root`, which has `run_state`. An earlier attempt wrote `restored_paths`."""
        self.context = context
        self.options = options
        self.root = root
        self._run_state = run_state
        self._restored_paths = restored_paths
        self._is_resume = options.selection.resume
        self.scope = options.open_resume_scope(archive) if options.open_resume_scope else None
        self.target = self._open_target(archive)
        assert self.target.archive
        self.archive = self.target.archive
        check_restorable(self.archive.name, self.archive.entries)

        # The damaged checkpoints that a resume skips.
        self.skipped_checkpoints: list[Checkpoint] = list(self.scope.damaged_checkpoints) if self.scope else []
        self.selected_paths, self.checkpoints = self._select()
        # Whether the directory tracks the archive afterwards.
        self.will_track = self._check_can_track()
        # The pointer files to generate, by path.
        self.pointers = self._build_pointers()
        self.diff, self._digests = self._compute_diff()
        links: dict[str, Entry] = {}
        if self._is_resume:
            self.selected_paths |= self._find_checkpoints_replaced_elsewhere()
            while self._skip_damaged_checkpoints():
                self.pointers = self._build_pointers()
            links = make_links_relative(self.archive.get_tree(), self.selected_paths, root)
        self.plan = self._plan(links)

        if self.scope:
            links |= self.scope.links
        self.entries_to_write = []
        for path in sorted(self.plan.write_paths):
            self.entries_to_write.append(links.get(path) or self.archive.entries.get(path) or Entry(path, "file"))
        archived_files = (entry for entry in self.entries_to_write if entry.path in self.archive.entries)
        self.archive.head.check_readable(entry.path for entry in archived_files if entry.kind == "file")
        self._check_free_space()

    @cached_property
    def catalog(self) -> CheckpointCatalog:
        """The archive's checkpoints, without the skipped ones. A pull of everything never needs them."""
        if self.scope:
            return self.scope.catalog
        return self.context.find_checkpoints(replace(self.archive.get_tree(), entries=self._get_readable_entries()))

    @property
    def follows_links(self) -> bool:
        """Whether the pull writes through the directory's own symbolic links."""
        return self._is_resume and self.context.config.follow_symlinks

    def is_still_valid(self) -> bool:
        """Return whether no selected file has appeared in the directory since it was scanned."""
        present_entries = scan_paths(self.root, self.selected_paths | self.pointers.keys())
        return present_entries.keys() <= self.diff.local_entries.keys()

    def create_conflict_error(self, consequence: str) -> RefusedError:
        """Return the error for the plan's conflicts. Its message starts with `consequence`."""
        return RefusedError(
            f"{consequence}: these in {self.root} differ from {self.archive.name}. "
            "Pull into another directory, or overwrite them with "
            f"--force:{format_list(sorted(self.plan.conflicting_paths))}"
        )

    def _open_target(self, archive: Archive) -> ResolvedArchive:
        if self.scope:
            target = self.scope.target
        else:
            if self.options.node_index is not None:
                archive = view_as_node(archive, self.options.node_index)
            target = ResolvedArchive(archive.name, archive.object_info, archive, archive.get_version())
        ref = find_tracking_ref(self._run_state, self.context.destination, archive, target.version)
        is_same_run = bool(ref) or any(other.run_id == target.version.run_id for other in self._run_state.tracking_refs)
        return replace(target, ref=ref, is_same_run=is_same_run)

    def _get_skipped_paths(self) -> set[str]:
        return {path for checkpoint in self.skipped_checkpoints for path in checkpoint.files}

    def _get_readable_entries(self) -> Mapping[str, Entry]:
        return exclude_files(self.archive.entries, self._get_skipped_paths())

    def _select(self) -> tuple[set[str], list[Checkpoint]]:
        return select_files(
            self.archive.name, self._get_readable_entries(), lambda: self.catalog, self.options.selection
        )

    def _check_can_track(self) -> bool:
        """Taking files from a dated copy, or some from another run, does not make the directory that archive's."""
        options = self.options
        if options.detach or options.at is not None or is_dated_copy(self.context, self._run_state, self.archive):
            return False
        tracked_names = [ref.name for ref in self._run_state.tracking_refs]
        if self.scope or self.target.is_same_run or not tracked_names or self.target.name in tracked_names:
            return True
        if not any(self.root.glob("[!.]*")):
            return True
        replaces_run = options.selection.is_everything or self._is_resume
        if replaces_run and not options.force:
            raise RefusedError(
                f"{self.root} holds the run of {tracked_names[-1]}. "
                "Pull into another directory, or mix the two with --force."
            )
        return replaces_run

    def _build_pointers(self) -> dict[str, bytes]:
        """Return the pointers to the newest selected checkpoint, where the archived ones would not lead to it."""
        if self.scope:
            return self.scope.pointers
        if not self.checkpoints:
            return {}
        newest = self.checkpoints[-1]
        if not self._is_resume:
            newest = max(self.checkpoints, key=lambda checkpoint: checkpoint.mtime_ns)
        pointers = checkpoints.build_pointer_files(self.archive.get_tree(), newest, str(self.root))
        # The archived pointers may name a later checkpoint that a resume leaves out.
        if self.skipped_checkpoints or (self._is_resume and self._has_unusable_successor(newest)):
            return pointers
        needed_paths = [path for path in pointers if path not in self.selected_paths or self._names_old_location(path)]
        return {path: pointers[path] for path in needed_paths}

    def _has_unusable_successor(self, checkpoint: Checkpoint) -> bool:
        for other in self.catalog.checkpoints:
            if (other.validation_error or not other.complete) and checkpoints.is_behind(checkpoint, other):
                return True
        return False

    def _names_old_location(self, pointer_path: str) -> bool:
        archive = self.archive
        has_moved = not archive.manifest or archive.manifest.origin["path"] != str(self.root)
        entry = archive.entries.get(pointer_path)
        if not self._is_resume or not has_moved or not entry or entry.kind != "file":
            return False
        return b"/" in next(archive.read_file(pointer_path), b"")

    def _compute_diff(self) -> tuple[WorkspaceDiff, FileComparer]:
        context = self.context
        target = self.target
        local_entries = self._scan()
        index = context.run_states.load_index(self.root, target.ref, self.archive.entries) if target.ref else None
        digests = FileComparer(SourceReader(self.root, local_entries, {}), [index] if index else [])
        if index is None and not local_entries and not self._run_state.legacy_offloaded_files:
            return WorkspaceDiff(target.version, local_entries, peer_paths=target.peer_paths), digests
        diff = compute_diff(self._run_state, target, digests, index)
        if self._is_resume:
            diff = add_checkpoints(context, diff, target, digests, is_live=False)
        if self.scope:
            diff = replace(diff, archived_catalog=self.scope.catalog)
        return diff, digests

    def _scan(self) -> dict[str, Entry]:
        """A resume scans the whole directory. Any other pull looks only at the paths that it would write."""
        root = self.root
        if self._is_resume and os.path.isdir(root):
            if not self.follows_links:
                return scan_directory(root, ScanRules()).entries
            create_missing_link_targets(root, self.archive.entries)
            entries = scan_directory(root, ScanRules(follow_symlinks=True)).entries
            for path in find_dangling_file_links(root, self.archive.entries):
                entries.pop(path, None)
            return entries
        entries = scan_paths(root, self.selected_paths | self.pointers.keys())
        if self.options.force:
            journal_paths = {journal for path in entries for journal in get_journal_paths(path)}
            entries |= scan_paths(root, journal_paths - entries.keys())
        return entries

    def _find_checkpoints_replaced_elsewhere(self) -> set[str]:
        """An older checkpoint is restored too if a still older one has its name here, as when names are reused."""
        paths: set[str] = set()
        for checkpoint in self.diff.archived_catalog.checkpoints:
            if checkpoint.complete and not self.diff.outdated_paths.isdisjoint(checkpoint.files):
                for path in checkpoint.files:
                    paths.update((path, *iterate_parents(path)))
        return paths

    def _skip_damaged_checkpoints(self) -> bool:
        """Select again without the selected checkpoints that are damaged, and return whether there were any."""
        # A scope's catalog has no complete checkpoint with a damaged file.
        if self.scope:
            return False
        all_checkpoints = self.catalog.checkpoints
        selected = [
            checkpoint for checkpoint in all_checkpoints if not self.selected_paths.isdisjoint(checkpoint.files)
        ]
        needed_paths = [path for checkpoint in selected for path in checkpoint.files if not self.diff.is_synced(path)]
        damaged_paths = self.archive.find_damaged_paths(needed_paths) if needed_paths else set()
        damaged = [checkpoint for checkpoint in selected if not damaged_paths.isdisjoint(checkpoint.files)]
        if not damaged or not any(checkpoint.complete and checkpoint not in damaged for checkpoint in all_checkpoints):
            return False
        self.skipped_checkpoints += damaged
        del self.catalog
        self.selected_paths, self.checkpoints = self._select()
        return True

    def _plan(self, links: Mapping[str, Entry]) -> PullPlan:
        diff = self.diff
        options = self.options
        generated_paths = set()
        for path, digest in self._run_state.generated_pointers.items():
            if path in diff.local_entries and self._digests.has_content(path, digest):
                generated_paths.add(path)
        replaceable_paths = generated_paths | self._restored_paths
        selected_paths = self.selected_paths - self.pointers.keys()

        if self.scope:
            replaceable_paths |= self.scope.pointers.keys() | self.scope.links.keys()
            unusable_paths = self.scope.find_unusable_paths(diff)
            plan = plan_resume(diff, Divergence.NONE, selected_paths, replaceable_paths, unusable_paths)
            plan = _add_writes(plan, self.scope.pointers.keys() | self.scope.links.keys())
            # A node resumes from the selected checkpoint, even if its directory has a later one.
            plan = _add_writes(plan, self._find_absent_checkpoint_paths())
        elif self._is_resume and not options.force:
            divergence = self._classify_divergence(replaceable_paths)
            plan = plan_resume(diff, divergence, selected_paths, replaceable_paths, self._get_skipped_paths())
            if is_directory_ahead(diff, divergence):
                self._continue_from_directory(divergence)
                return plan
        else:
            if options.catch_up:
                replaceable_paths |= diff.outdated_paths
            self.plan = plan = plan_pull(
                diff, selected_paths, replaceable_paths | {RESOLVED_CONFIG_PATH}, options.force
            )
            # Restoring the other files would mix two runs.
            if plan.conflicting_paths and not self.target.ref:
                raise self.create_conflict_error("Nothing was restored")
        if self.scope or not options.force:
            plan = _add_writes(plan, links.keys() - diff.changes.keys())
        return _add_writes(plan, self._select_pointers_to_write(plan, generated_paths))

    def _find_absent_checkpoint_paths(self) -> set[str]:
        paths: set[str] = set()
        for checkpoint in self.checkpoints:
            for path in checkpoint.files:
                paths.update((path, *iterate_parents(path)))
        return (paths & self.selected_paths) - self.diff.local_entries.keys()

    def _classify_divergence(self, replaceable_paths: Set[str]) -> Divergence:
        diff = self.diff
        self._check_same_run()
        conflicting_paths = diff.conflicting_paths - replaceable_paths
        # Checkpoints that both sides have added conflict, although they have different names.
        if not conflicting_paths and diff.new_remote_checkpoints:
            conflicting_paths = {checkpoint.path for checkpoint in diff.new_local_checkpoints}
        return classify_divergence(diff, conflicting_paths, lambda: get_logged_lead(self.target, self._digests))

    def _check_same_run(self) -> None:
        """A job's own output file, or a config that its script has put there, is not evidence of another run."""
        diff = self.diff
        target = self.target
        has_same_path = target.version.origin.get("path") == str(self.root)
        if identify_run(diff, IdentityEvidence(target.is_same_run, has_same_path)) is not RunIdentity.UNRELATED:
            return
        foreign_paths = []
        for checkpoint in diff.local_catalog.checkpoints:
            foreign_paths += [path for path in checkpoint.files if not diff.is_synced(path)]
        foreign_paths += [
            path for path in diff.changes if diff.local_entries[path].size and path not in diff.outdated_paths
        ]
        if foreign_paths:
            raise RefusedError(
                f"{self.root} holds another run than {target.name} at {self.context.destination}, so it cannot be "
                "resumed there. Use another directory, or move this one away. "
                f"These do not match:{format_list(dict.fromkeys(foreign_paths))}"
            )

    def _continue_from_directory(self, divergence: Divergence) -> None:
        """The tracking ref stays as it is, so that the next push finds the same divergence."""
        log.warning(
            "%s %s, so the run goes on from it, and not from %s.", self.root, divergence.value, self.target.name
        )
        local_latest = self.diff.local_catalog.latest
        self.will_track = False
        self.checkpoints = [local_latest] if local_latest else []
        self.skipped_checkpoints = []

    def _select_pointers_to_write(self, plan: PullPlan, generated_paths: Set[str]) -> set[str]:
        """Return the pointers and their missing directories. A pointer that the trainer wrote here stays."""
        diff = self.diff
        stale_paths = set(generated_paths)
        if self._is_resume:
            stale_paths |= plan.quarantine_paths
        if self._is_resume or self.options.catch_up:
            stale_paths |= diff.outdated_paths
        if self.skipped_checkpoints:
            stale_paths |= (self.pointers.keys() & self.selected_paths) - diff.changes.keys()
        paths = {path for path in self.pointers if path not in diff.local_entries or path in stale_paths}
        directories = {parent for path in paths for parent in iterate_parents(path) if parent not in diff.local_entries}
        return paths | (directories & self.archive.entries.keys())

    def _check_free_space(self) -> None:
        required_bytes = compute_required_bytes(self.entries_to_write, self.root)
        directory = find_existing_ancestor(self.root)
        with translate_os_errors(f"look at {directory}"):
            usage = shutil.disk_usage(directory)
        if usage.total and required_bytes > usage.free:
            raise RefusedError(
                f"There is not enough disk space for {self.archive.name}: it needs {format_size(required_bytes)}, and "
                f"{directory} has {format_size(usage.free)} free. Free some, or restore a part with --resume, "
                "--checkpoint or --only."
            )


def _add_writes(plan: PullPlan, paths: Set[str]) -> PullPlan:
    return replace(plan, write_paths=plan.write_paths | paths)
