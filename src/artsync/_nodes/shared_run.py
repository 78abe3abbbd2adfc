"""One version of a run with several nodes, and its mapping to and from the stored paths of an archive."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import IO, Any

from artsync._checkpoints import NODE_TOPIC, CheckpointCatalog
from artsync._context import Context
from artsync._errors import ConflictError, RefusedError, format_list
from artsync._nodes.completeness import check_completeness, group_by_checkpoint, is_from_current_job
from artsync._nodes.files import NodeFile, NodeFiles, assign_stored_paths, read_node_files
from artsync._nodes.group import NodeGroup, NodeStage, decode_group, encode_group
from artsync._planning.versions import create_next_version
from artsync._repository.archive import Archive, ArchiveRole
from artsync._repository.node_view import NodeView
from artsync._repository.transaction import Transaction
from artsync._repository.version_update import CommitOptions, VersionUpdate
from artsync._storage.base import ObjectInfo
from artsync._sync.summary import build_summary
from artsync._tree import Entry, Tree, add_parent_directories, iterate_parents, split_node_file_path
from artsync._workspace.source_reader import SourceReader
from artsync._workspace.version import DatedCopy, Version, compute_short_id

# Several nodes cannot share a whole zip, since each would have to send it again.
NODE_LAYOUT = "parts"


@dataclass(frozen=True)
class SharedRunChange:
    """The state of a shared run in its next version."""

    files: NodeFiles
    group: NodeGroup
    catalog: CheckpointCatalog
    outcome: Mapping[str, Any] | None
    # Empty directories to add.
    directories: tuple[Entry, ...] = ()
    # Archived files that history need not retain.
    freed_files: tuple[NodeFile, ...] = ()


@dataclass(frozen=True)
class SharedRun:
    """The files of all nodes in one version of an archive. With no `archive`, the run is new."""

    context: Context
    name: str
    archive: Archive | None = None
    version: Version = field(default_factory=Version)
    files: NodeFiles = field(default_factory=dict)
    group: NodeGroup = field(default_factory=NodeGroup)
    # Reads the files that have no source archive.
    reader: SourceReader | None = None

    def build_tree(self, files: NodeFiles) -> Tree:
        """Return the tree that a plain reader of an archive with `files` sees: the lowest node's file at each path."""
        stored_files = assign_stored_paths(files)
        entries = {path: file.entry for path, file in stored_files.items() if path == file.path}
        add_parent_directories(entries)

        def open_file(path: str) -> IO[bytes]:
            file = stored_files[path]
            if file.source:
                return file.source.open_file(file.source_path)
            assert self.reader
            return self.reader.open_file(path)

        root = str(self.reader.root) if self.reader else self.version.origin.get("path", "")
        probe_results = {path: file.encode_probe_results() for path, file in stored_files.items()}
        # A checkpoint is unusable if any node's file at one of its paths is damaged, not only the lowest node's.
        for path in {file.path for file in files.values() if file.is_damaged}:
            probe_results[path] = replace(stored_files[path], is_damaged=True).encode_probe_results()
        return Tree(entries, open_file, root, probe_results, self.version.lineage)

    def find_checkpoints(self, files: NodeFiles) -> CheckpointCatalog:
        """Return the checkpoints in `files`. New probe results are added to the files, so each is probed once."""
        tree = self.build_tree(files)
        catalog = self.context.find_checkpoints(tree)
        for stored_path, file in assign_stored_paths(files).items():
            update_probe_results(file, tree.probe_results[stored_path])
        return catalog

    def map_update(self, update: VersionUpdate, change: SharedRunChange) -> VersionUpdate:
        """Return `update`, which describes one writer's view, with the stored paths and metadata of `change`."""
        stored_files = assign_stored_paths(change.files)
        group, expired_paths = self._track_abandoned_files(change)
        probe_results = {}
        for path, file in stored_files.items():
            if results := file.encode_probe_results():
                probe_results[path] = results
        nodes = encode_group(group)
        entries = self.build_entries(change.files, change.directories)
        only_copy_paths = {path for path, file in stored_files.items() if file.is_only_copy}
        updated_parent = replace(
            self.version,
            run_id=self.version.run_id or compute_short_id(self.name, nodes),
            name=self.name,
            origin=update.version.origin,
            outcome=change.outcome,
            dated_copies=update.version.dated_copies,
            summary=build_summary(self.build_tree(change.files), self.version.summary),
            skipped_files=update.version.skipped_files or self.version.skipped_files,
            nodes=nodes,
        )
        version = create_next_version(updated_parent, entries, only_copy_paths)
        return replace(
            update,
            version=replace(version, id=compute_short_id(version.id, nodes, probe_results)),
            catalog=change.catalog,
            probe_results=probe_results,
            previous=self.archive,
            archived_sources=self._map_sources(stored_files),
            damaged_paths={file.source_path for file in self.files.values() if file.is_damaged},
            optional_paths=frozenset(),
            is_snapshot=not group.have_all_reached(NodeStage.PUSHED, NodeStage.FINISHED),
            dropped_paths={file.source_path for file in change.freed_files} | expired_paths,
        )

    def build_entries(self, files: NodeFiles, new_directories: Iterable[Entry] = ()) -> dict[str, Entry]:
        """Return the stored entries for `files` and `new_directories`. A directory goes with the last of its files."""
        file_entries = {path: file.entry._replace(path=path) for path, file in assign_stored_paths(files).items()}
        if clashes := sorted(
            {parent for path in file_entries for parent in iterate_parents(path) if parent in file_entries}
        ):
            raise RefusedError(
                f"These are files on one node and directories on another. Rename or exclude them:{format_list(clashes)}"
            )
        entries = {}
        for directory in (*list_empty_directories(self.version.entries), *new_directories):
            if file_entries.keys().isdisjoint(iterate_parents(directory.path)):
                entries[directory.path] = directory
        entries |= file_entries

        known_entries = {**self.version.entries, **(self.reader.entries if self.reader else {})}
        for parent in {parent for path in entries for parent in iterate_parents(path)} - entries.keys():
            if parent in known_entries and known_entries[parent].kind == "dir":
                entries[parent] = known_entries[parent]
        add_parent_directories(entries)
        return dict(sorted(entries.items()))

    def _track_abandoned_files(self, change: SharedRunChange) -> tuple[NodeGroup, set[str]]:
        """Return the group with its abandoned paths, and those that history no longer needs to retain.

        History retains an earlier job's incomplete shards until this job has a complete checkpoint. In a run with no
        complete checkpoint they may be all that there is, so they are not listed, and expire as any history does.
        """
        group = change.group
        latest = change.catalog.latest
        if not latest:
            return group, set()
        abandoned_paths = set(group.abandoned_paths)
        for key, file in self.files.items():
            if key not in change.files and file.is_complete is False and not is_from_current_job(file, group):
                abandoned_paths.add(file.source_path)
        latest_files = group_by_checkpoint(change.catalog, change.files).get(latest, ())
        if latest_files and all(is_from_current_job(file, group) for file in latest_files):
            # A path that this job has saved again is freed when that checkpoint is.
            return replace(group, abandoned_paths=()), abandoned_paths - self.version.entries.keys()
        return replace(group, abandoned_paths=tuple(sorted(abandoned_paths))), set()

    def _map_sources(self, stored_files: Mapping[str, NodeFile]) -> dict[str, Archive]:
        """A file's stored path changes when a lower node turns out to have the same path."""
        sources: dict[str, Archive] = {}
        moved_paths: dict[Archive, dict[str, str]] = defaultdict(dict)
        for stored_path, file in stored_files.items():
            if file.source and file.source_path == stored_path:
                sources[stored_path] = file.source
            elif file.source:
                moved_paths[file.source][stored_path] = file.source_path
            elif self.reader and split_node_file_path(stored_path):
                self.reader.add_alias(file.path, stored_path)
        for source, source_paths in moved_paths.items():
            sources |= dict.fromkeys(source_paths, NodeView(source, source_paths))
        return sources


def read_shared_run(context: Context, archive: Archive, version: Version | None = None) -> SharedRun:
    """Return the run in `archive`. Pass its `version` if the damaged files in that are known already."""
    if not archive.manifest_version or archive.role is ArchiveRole.DATED_COPY:
        kind = "a dated copy" if archive.manifest_version else "from another tool or another release"
        raise RefusedError(
            f"{archive.name} is {kind}. Pull it, and push it without --node or under another name, first."
        )
    version = version or replace(archive.get_version(), damaged_paths=archive.find_damaged_paths())
    files = read_node_files(archive, version)
    return SharedRun(context, archive.name, archive, version, files, decode_group(version.nodes, archive.name))


def commit_shared_run(
    run: SharedRun,
    files: NodeFiles,
    group: NodeGroup,
    outcome: Mapping[str, Any] | None,
    dated_copies: Iterable[DatedCopy] = (),
) -> None:
    """Commit a version of `run` with `group` and `outcome`, whose `files` are all at the destination already.

    `dated_copies` are added to the ones that the version lists. Raises ConflictError if another writer got in first.
    """
    context = run.context
    archive = run.archive
    assert archive
    report = check_completeness(files, group, run.find_checkpoints)
    with context.create_progress(run.name) as report_progress:
        update = VersionUpdate(
            version=replace(run.version, dated_copies=tuple(dict.fromkeys((*run.version.dated_copies, *dated_copies)))),
            top_directory=archive.head.top_directory,
            catalog=report.catalog,
            probe_results={},
            layout=NODE_LAYOUT,
            previous=archive,
            archived_sources={},
        )
        options = CommitOptions(
            compress=context.config.compression,
            retention=context.history_policy,
            state=context.state,
            report_progress=report_progress,
        )
        update = run.map_update(update, SharedRunChange(report.files, group, report.catalog, outcome))
        Transaction(context.repository, _find_current_head(context, archive), archive).commit(update, options)


def update_probe_results(file: NodeFile, probe_results: Mapping[str, Any]) -> None:
    """Add `probe_results` to those of `file`, except for the sender, which `file` holds in its own fields."""
    file.probe_results.update({topic: result for topic, result in probe_results.items() if topic != NODE_TOPIC})


def list_empty_directories(entries: Mapping[str, Entry]) -> list[Entry]:
    """Return the directories in `entries` that contain no other entry."""
    parent_paths = {parent for path in entries for parent in iterate_parents(path)}
    return [entry for entry in entries.values() if entry.kind == "dir" and entry.path not in parent_paths]


def _find_current_head(context: Context, archive: Archive) -> ObjectInfo:
    """`archive` is an earlier revision if the last upload arrived damaged; the commit then replaces that upload."""
    if not archive.object_info.revision_id:
        return archive.object_info
    head = context.store.stat(archive.name, archive.object_info.id)
    if not head or head.verified_checksum != archive.checksum:
        raise ConflictError(f"{archive.name} was changed by another writer meanwhile. Try again.")
    return head
