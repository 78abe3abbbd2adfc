"""An archive with its files under other paths, as one of several nodes sees it."""

from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import replace

from artsync._repository.archive import Archive, FileContents
from artsync._tree import NODE_FILES_DIRECTORY, Entry, Tree, add_parent_directories, split_node_file_path


class NodeView(Archive):
    """An opened archive that shows only some of its files, each under a path of the caller's choice."""

    def __init__(self, archive: Archive, stored_paths: Mapping[str, str]) -> None:
        """Show `archive` with the keys of `stored_paths` as paths. Each value is the path in `archive`."""
        vars(self).update(vars(archive))
        self._archive = archive
        self._stored_paths = stored_paths
        self._visible_paths = {stored_path: path for path, stored_path in stored_paths.items()}
        self.entries = {path: entry._replace(path=path) for path, entry in self._map_keys(archive.entries).items()}
        add_parent_directories(self.entries)
        self.locations = self._map_keys(archive.locations)
        self.samples = self._map_keys(archive.samples)
        if archive.manifest and archive.manifest_version:
            only_copy_paths = {path for path in stored_paths if stored_paths[path] in archive.manifest.only_copy_paths}
            probe_results = self._map_keys(archive.manifest.probe_results)
            self.manifest = replace(
                archive.manifest, entries=self.entries, only_copy_paths=only_copy_paths, probe_results=probe_results
            )
            self.manifest_version = replace(
                archive.manifest_version, entries=self.entries, only_copy_paths=only_copy_paths
            )

    @property
    def unprojected(self) -> Archive:
        return self._archive

    @property
    def paths(self) -> list[str]:
        # File flags are stored by position, so a hidden file keeps its position, under a path that no file can have.
        return [self._visible_paths.get(path, f"/{path}") for path in self._archive.paths]

    def get_tree(self) -> Tree:
        tree = self._archive.get_tree()
        return replace(
            tree, entries=self.entries, open=self.open_file, probe_results=self._map_keys(tree.probe_results)
        )

    def read_files(self, paths: Iterable[str]) -> FileContents:
        stored_paths = [self._stored_paths[path] for path in paths if path in self._stored_paths]
        with closing(self._archive.read_files(stored_paths)) as members:
            for entry, blocks in members:
                yield self.entries[self._visible_paths[entry.path]], blocks

    def _map_keys[T](self, values: Mapping[str, T]) -> dict[str, T]:
        return {path: values[stored_path] for path, stored_path in self._stored_paths.items() if stored_path in values}


def view_as_node(archive: Archive, node_index: int) -> NodeView:
    """Return `archive` with the file of the node `node_index` at each path where that node has one."""
    stored_paths = {path: path for path in archive.entries if not f"{path}/".startswith(f"{NODE_FILES_DIRECTORY}/")}
    for stored_path in archive.entries:
        location = split_node_file_path(stored_path)
        if location and location[0] == node_index:
            stored_paths[location[1]] = stored_path
    return NodeView(archive, stored_paths)


def find_orphaned_node_files(entries: Mapping[str, Entry]) -> list[str]:
    """Return the higher nodes' files in `entries` whose plain path is gone. `trim` and `rollback` drop by that path."""
    orphaned_paths = []
    for stored_path, entry in entries.items():
        location = split_node_file_path(stored_path)
        if location and entry.kind != "dir" and location[1] not in entries:
            orphaned_paths.append(stored_path)
    return orphaned_paths
