"""Path mapping: a run as the files that each node has sent. Several nodes can have a file at the same path."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from artsync._checkpoints import NODE_TOPIC
from artsync._errors import CorruptArchiveError
from artsync._repository.archive import Archive
from artsync._repository.node_view import find_orphaned_node_files
from artsync._tree import Entry, get_node_file_path, split_node_file_path
from artsync._workspace.version import Version

# A stored probe result of an absolute link into the run. The manifest's origin has only the last node's directory.
RELATIVE_TARGET_TOPIC = "relative-target"


class FileKey(NamedTuple):
    """Identifies a file in a run with several nodes."""

    # Relative to the node's directory.
    path: str
    node_index: int


@dataclass(frozen=True)
class NodeFile:
    """A file or link, with the node that sent it."""

    entry: Entry
    node_index: int = 0
    # 0 if the file was pushed without `--node`.
    node_count: int = 0
    attempt_id: str = ""
    # Whether its checkpoint is complete across all nodes. None if that has not been checked.
    is_complete: bool | None = None
    # Its node's trainer has deleted it.
    is_rotated: bool = False
    is_only_copy: bool = False
    is_damaged: bool = False
    # The archive that holds its bytes, and its path there. None if they are on this disk.
    source: Archive | None = None
    source_path: str = ""
    probe_results: dict[str, Any] = field(default_factory=dict, compare=False)

    @property
    def path(self) -> str:
        """The path in the node's directory."""
        return self.entry.path

    @property
    def key(self) -> FileKey:
        """The key in a `NodeFiles` mapping."""
        return FileKey(self.entry.path, self.node_index)

    def encode_probe_results(self) -> dict[str, Any]:
        """Return the file's probe results as the manifest stores them, with the sending node among them."""
        if not self.node_count:
            return dict(self.probe_results)
        sender = {
            "index": self.node_index,
            "of": self.node_count,
            "start": self.attempt_id,
            "whole": self.is_complete,
            "rotated": self.is_rotated,
        }
        if self.is_damaged:
            sender["lost"] = True
        return self.probe_results | {NODE_TOPIC: sender}


type NodeFiles = Mapping[FileKey, NodeFile]


def read_node_files(archive: Archive, version: Version) -> dict[FileKey, NodeFile]:
    """Return the files of `archive`, with the only-copy and damage flags of `version`."""
    stored_results = archive.get_tree().probe_results
    orphaned_paths = set(find_orphaned_node_files(archive.entries))
    damaged_paths = version.damaged_paths | _verify_recorded_damage(archive, version)
    files = {}
    for stored_path, entry in archive.entries.items():
        if entry.kind == "dir" or stored_path in orphaned_paths:
            continue
        probe_results = dict(stored_results.get(stored_path, {}))
        sender = probe_results.pop(NODE_TOPIC, None)
        file = NodeFile(
            entry,
            is_only_copy=stored_path in version.only_copy_paths,
            is_damaged=stored_path in damaged_paths,
            source=archive,
            source_path=stored_path,
            probe_results=probe_results,
        )
        if sender:
            file = _decode_sender(file, sender, archive.name)
        if location := split_node_file_path(stored_path):
            node_index, path = location
            file = replace(file, entry=entry._replace(path=path), node_index=node_index)
        files[file.key] = file
    return files


def group_by_path(files: NodeFiles) -> dict[str, list[NodeFile]]:
    """Group `files` by path. Each list is in the order of node indexes."""
    files_by_path = defaultdict(list)
    for key in sorted(files):
        files_by_path[key.path].append(files[key])
    return dict(files_by_path)


def assign_stored_paths(files: NodeFiles) -> dict[str, NodeFile]:
    """Return `files` by their paths in the archive. At each path, the lowest node's file keeps the plain name."""
    stored_files = {}
    for path, (primary, *others) in group_by_path(files).items():
        stored_files[path] = primary
        for file in others:
            stored_files[get_node_file_path(file.node_index, path)] = file
    return stored_files


def add_files(files: NodeFiles, added: Iterable[NodeFile]) -> dict[FileKey, NodeFile]:
    """Return `files` with `added`, each of which replaces the same node's file at its path."""
    return {**files, **{file.key: file for file in added}}


def remove_files(files: NodeFiles, removed: Iterable[NodeFile]) -> dict[FileKey, NodeFile]:
    """Return `files` without `removed`."""
    removed_keys = {file.key for file in removed}
    return {key: file for key, file in files.items() if key not in removed_keys}


def _verify_recorded_damage(archive: Archive, version: Version) -> set[str]:
    """Return the files that the manifest lists as damaged, `version` does not, and `archive` still cannot read.

    A commit clears the flags in the object metadata, so only the manifest remembers a corrupt file.
    """
    recorded_paths = set()
    for stored_path, probe_results in archive.get_tree().probe_results.items():
        sender = probe_results.get(NODE_TOPIC)
        if isinstance(sender, Mapping) and sender.get("lost") and stored_path in archive.entries:
            recorded_paths.add(stored_path)
    recorded_paths -= version.damaged_paths
    return set(archive.find_unreadable_paths(sorted(recorded_paths))) if recorded_paths else set()


def _decode_sender(file: NodeFile, sender: Mapping[str, Any], archive_name: str) -> NodeFile:
    try:
        return replace(
            file,
            node_index=int(sender["index"]),
            node_count=int(sender["of"]),
            attempt_id=str(sender["start"]),
            is_complete=sender["whole"],
            is_rotated=bool(sender["rotated"]),
        )
    except LookupError, TypeError, ValueError:
        message = f"{archive_name} is damaged: its manifest does not say which node sent {file.source_path}."
        raise CorruptArchiveError(message) from None
