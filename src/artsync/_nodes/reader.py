"""The `ResumeScope` of one node: every node of a job resumes from the last checkpoint that all nodes completed."""

import os
import re
from collections.abc import Set
from pathlib import Path

from artsync import _checkpoints as checkpoints
from artsync._checkpoints import Checkpoint, CheckpointCatalog, is_weights_file
from artsync._config.node import Node
from artsync._context import Context
from artsync._errors import RefusedError, format_list
from artsync._nodes.completeness import MIXED_STEPS_REASON, group_by_checkpoint
from artsync._nodes.files import RELATIVE_TARGET_TOPIC, NodeFile, group_by_path
from artsync._nodes.projection import compute_saves_signature, find_own_file, project_archive, restrict_catalog
from artsync._nodes.registration import load_registration, save_registration
from artsync._nodes.shared_run import SharedRun, read_shared_run
from artsync._planning.diff import WorkspaceDiff
from artsync._repository.archive import Archive
from artsync._sync.resolved_archive import ResolvedArchive
from artsync._sync.scanner import Scanner
from artsync._tree import Entry, iterate_parents
from artsync._workspace.file_comparer import ChangeType, FileComparer
from artsync._workspace.run_state import NodeRegistration
from artsync._workspace.run_state_store import RunStateTransaction
from artsync._workspace.scan import ScanRules, scan_directory
from artsync._workspace.source_reader import SourceReader
from artsync._workspace.version import get_content_id


def check_can_resume(run: SharedRun, root: Path, node: Node, *, force: bool) -> None:
    """Raise RefusedError unless `root` can resume `run` as `node`. `force` accepts another run's directory."""
    context = run.context
    catalog = run.find_checkpoints(run.files)
    if not catalog.latest:
        if damaged_checkpoints := _find_damaged_checkpoints(run, catalog):
            raise RefusedError(
                f"These checkpoints in {run.name} are damaged or gone, and it has no other. Put their parts back "
                "(look in the trash), push from the nodes that have them, or start again with a new "
                f"--name:{format_list(checkpoint.path for checkpoint in damaged_checkpoints)}"
            )
        for checkpoint, files in group_by_checkpoint(catalog, run.files).items():
            if (
                checkpoint.step is None
                and files[0].is_complete is False
                and len({file.node_index for file in files}) > 1
            ):
                raise RefusedError(
                    f"{run.name} has no complete checkpoint: {checkpoint.path} {MIXED_STEPS_REASON}. Have the trainer "
                    "put the step in its name. `artsync pull` restores the files as they are."
                )
    if force or _is_registered(run, root, node):
        return
    saved_paths = find_saved_paths(context, root)
    if not saved_paths:
        return
    digests = FileComparer(SourceReader(root, scan_directory(root, ScanRules()).entries, {}))
    if not any(
        file.path in saved_paths and digests.compare_file(file.entry) is ChangeType.NONE for file in run.files.values()
    ):
        raise RefusedError(
            f"{root} holds another run than {run.name} at {context.destination}, so it cannot be resumed "
            "there. Use another directory, or move this one away. These do not "
            f"match:{format_list(sorted(saved_paths))}"
        )


def find_saved_paths(context: Context, root: Path) -> set[str]:
    """Return the files of the recognised checkpoints in `root`, which need not exist."""
    if not os.path.isdir(root):
        return set()
    paths: set[str] = set()
    for checkpoint in context.find_checkpoints(scan_directory(root, ScanRules()).get_tree()).checkpoints:
        if checkpoint.format != "unknown":
            paths.update(checkpoint.files)
    return paths


class NodeReader:
    """One node's resume from one version of the archive."""

    def __init__(self, context: Context, root: Path, registration: NodeRegistration, archive: Archive) -> None:
        """Project `archive` for the directory `root`, which is to become the node of `registration`."""
        self._context = context
        self._root = root
        self._registration = registration
        run = read_shared_run(context, archive)
        self._run_catalog = run.find_checkpoints(run.files)
        self._damaged_paths = {file.path for file in run.files.values() if file.is_damaged}
        target = ResolvedArchive(archive.name, archive.object_info, archive, run.version)
        self.target = project_archive(target, self._select_files(run), registration.node_index)
        assert self.target.archive
        self._view = self.target.archive
        self.catalog = restrict_catalog(self._run_catalog, self._view.entries)
        self.damaged_checkpoints = _find_damaged_checkpoints(run, self._run_catalog)
        self.pointers = self._build_pointers()
        self.links = self._build_links()

    def check_no_fallback(self, previous: NodeReader) -> None:
        """Raise RefusedError if the checkpoint that the `previous` attempt chose has turned out to be damaged.

        Other nodes may have resumed from it already, so this one must not choose another.
        """
        chosen = previous.catalog.latest
        if chosen and not self._damaged_paths.isdisjoint((*chosen.files, *chosen.dependencies)):
            raise RefusedError(
                f"{chosen.path} is damaged in {self.target.name}, and other nodes may have resumed from it. "
                "Restart every node with --resume, which then skips that checkpoint."
            )

    def find_unusable_paths(self, diff: WorkspaceDiff) -> set[str]:
        """Return the local files in `diff` that a trainer could take for the run's latest checkpoint, and are not."""
        latest = self.catalog.latest
        complete_paths = _collect_complete_paths(self._run_catalog)
        paths = {path for path in complete_paths if path in diff.changes}
        if not latest:
            paths |= diff.local_catalog.pointers
        candidate_paths = diff.local_entries.keys() - complete_paths
        for checkpoint in (*diff.local_catalog.checkpoints, *self._run_catalog.checkpoints):
            if checkpoint.format != "unknown" and _may_be_later(checkpoint, latest):
                paths |= candidate_paths & set(checkpoint.files)
        if latest and latest.step is not None:
            # One node's files of a checkpoint may be too few to be recognised.
            for path in candidate_paths:
                if any(_has_higher_number(name, latest.path) for name in (path, *iterate_parents(path))):
                    paths.add(path)
            paths |= self._find_unsent_earlier_shards(candidate_paths - diff.index.keys(), latest)
        return paths

    def record_success(self, transaction: RunStateTransaction) -> None:
        """Store the registration in `transaction`, now that the directory has no other job's files."""
        save_registration(self._context, transaction, self._registration)

    def compute_checkpoint_signature(self) -> str:
        """Return a hash of the checkpoint files that the directory now has."""
        return compute_saves_signature(self._context, Scanner(self._context).scan_workspace(self._root))

    def _find_unsent_earlier_shards(self, unsent_paths: Set[str], latest: Checkpoint) -> set[str]:
        """The new job would send these as its own, and combine them with shards that another job left elsewhere."""
        complete_names = {checkpoint.path for checkpoint in self._run_catalog.checkpoints if checkpoint.complete}
        paths = set()
        for path in unsent_paths:
            names = {path, *iterate_parents(path)} - complete_names
            if is_weights_file(path) and any(_has_higher_number(latest.path, name) for name in names):
                paths.add(path)
        return paths

    def _select_files(self, run: SharedRun) -> dict[str, NodeFile]:
        """Select the node's own files. With a checkpoint, add the others', except their logs of the same name."""
        catalog = self._run_catalog
        checkpoint_paths = {
            path for checkpoint in catalog.checkpoints for path in (*checkpoint.files, *checkpoint.dependencies)
        }
        files = {}
        for path, candidates in group_by_path(run.files).items():
            if path in catalog.pointers and not catalog.latest:
                continue
            is_shared = path in checkpoint_paths or len({get_content_id(file.entry) for file in candidates}) == 1
            if own_file := find_own_file(candidates, self._registration.node_index):
                files[path] = own_file
            elif catalog.latest and is_shared:
                files[path] = candidates[0]
        return files

    def _build_pointers(self) -> dict[str, bytes]:
        """A node's archived pointers name its own last save, which may be later than the resumed checkpoint."""
        latest = self.catalog.latest
        if not latest:
            return {}
        pointers = checkpoints.build_pointer_files(self._view.get_tree(), latest, str(self._root))
        name = os.path.basename(latest.path)
        # The checkpoint that such a pointer named may have been dropped with its job.
        for path in (self.catalog.pointers & self._view.entries.keys()) - pointers.keys():
            if self._view.entries[path].kind != "file":
                continue
            text = os.fsdecode(next(self._view.read_file(path), b"")).strip()
            for expected_text in (name, os.path.splitext(name)[0], str(latest.step)):
                if _has_higher_number(text, expected_text):
                    pointers[path] = os.fsencode(expected_text)
        return pointers

    def _build_links(self) -> dict[str, Entry]:
        latest = self.catalog.latest
        links: dict[str, Entry] = {}
        probe_results = self._view.get_tree().probe_results
        for path, entry in self._view.entries.items():
            if entry.kind != "link":
                continue
            if isinstance(target := probe_results.get(path, {}).get(RELATIVE_TARGET_TOPIC), str):
                links[path] = entry._replace(target=target)
            if not latest or "best" in os.path.basename(path):
                continue
            if _has_higher_number(os.path.basename(entry.target.rstrip("/")), os.path.basename(latest.path)):
                links[path] = entry._replace(target=os.path.relpath(latest.path, os.path.dirname(path) or "."))
        return links


def _is_registered(run: SharedRun, root: Path, node: Node) -> bool:
    context = run.context
    run_state = context.run_states.load_state(root)
    ref = run_state.get_tracking_ref(context.destination, run.name)
    if ref and ref.run_id == run.version.run_id:
        return True
    registration = load_registration(context, root, run_state, node)
    if not registration:
        return False
    return registration.is_fresh_start or run.group.is_member(registration.node_index, registration.attempt_id)


def _find_damaged_checkpoints(run: SharedRun, catalog: CheckpointCatalog) -> list[Checkpoint]:
    """Return the checkpoints of `run` that a resume could have preferred to the latest in `catalog`, but for damage."""
    latest = catalog.latest
    damaged_checkpoints = []
    for checkpoint, files in group_by_checkpoint(catalog, run.files).items():
        was_complete = all(file.is_complete is not False for file in files)
        is_earlier = latest and checkpoints.is_behind(checkpoint, latest)
        if was_complete and not checkpoint.complete and not is_earlier and any(file.is_damaged for file in files):
            damaged_checkpoints.append(checkpoint)
    return damaged_checkpoints


def _collect_complete_paths(catalog: CheckpointCatalog) -> Set[str]:
    return {path for checkpoint in catalog.checkpoints if checkpoint.complete for path in checkpoint.files}


def _may_be_later(checkpoint: Checkpoint, latest: Checkpoint | None) -> bool:
    if checkpoint.step is None:
        return False
    return not latest or (latest.step is not None and checkpoint.step >= latest.step)


def _has_higher_number(name: str, reference: str) -> bool:
    """Return whether `name` equals `reference` apart from its numbers, which are higher."""
    name_parts = re.split(r"(\d{1,18})", name)
    reference_parts = re.split(r"(\d{1,18})", reference)
    if name_parts[::2] != reference_parts[::2]:
        return False
    return [int(number) for number in name_parts[1::2]] > [int(number) for number in reference_parts[1::2]]
