"""A run's files as plain values, the same whether they are on disk, in an archive or partly in each."""

import posixpath
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import IO, Any, Literal, NamedTuple, cast

METADATA_DIRECTORY = ".artsync"
COLLECTED_DIRECTORY = f"{METADATA_DIRECTORY}/collected"
# Where several nodes have a file at one path, all but the lowest node's are stored below this, by node index.
NODE_FILES_DIRECTORY = f"{COLLECTED_DIRECTORY}/.nodes"
PAIRED_CHECKPOINTS_DIRECTORY = f"{METADATA_DIRECTORY}/checkpoints"
RESOLVED_CONFIG_PATH = f"{METADATA_DIRECTORY}/config.json"
DEFAULT_MARKERS = ("DONE", ".done", "_SUCCESS")  # Files whose presence marks a run as finished.

_MAX_LINK_HOPS = 40

EntryKind = Literal["file", "dir", "link"]
ProbeResults = dict[str, dict[str, Any]]  # By path, and then by probe name.


class Entry(NamedTuple):
    """A file, directory or link. `path` is relative to the run, with forward slashes."""

    path: str
    kind: EntryKind
    size: int = 0
    mtime_ns: int = 0
    mode: int = 0o644
    target: str = ""  # Links only.
    digest: str = ""  # Archived files only.
    ctime_ns: int = 0  # This and `inode` are set only for files on disk.
    inode: int = 0
    allocated_bytes: int | None = None  # Sparse files only: the bytes allocated on disk, which are fewer than `size`.


def is_metadata_path(path: str) -> bool:
    """Return whether `path` is the run's metadata directory or is inside it, so that the trainer did not write it."""
    return path == METADATA_DIRECTORY or path.startswith(METADATA_DIRECTORY + "/")


def is_local_state_path(path: str) -> bool:
    """Return whether `path` is a run state, lock or similar file, which is local and never archived."""
    if METADATA_DIRECTORY not in path:
        return False
    _, _, metadata_path = f"/{path}".partition(f"/{METADATA_DIRECTORY}/")
    child_name = metadata_path.partition("/")[0]
    return bool(child_name) and f"{METADATA_DIRECTORY}/{child_name}" not in (
        COLLECTED_DIRECTORY,
        PAIRED_CHECKPOINTS_DIRECTORY,
        RESOLVED_CONFIG_PATH,
    )


def get_node_file_path(node_index: int, path: str) -> str:
    """Return the stored path of the file `path` of the node `node_index`, where a lower node has that path too."""
    return f"{NODE_FILES_DIRECTORY}/{node_index}/{path}"


def split_node_file_path(stored_path: str) -> tuple[int, str] | None:
    """Return the node index and the path that `get_node_file_path` made `stored_path` from, or None if it did not."""
    if not stored_path.startswith(f"{NODE_FILES_DIRECTORY}/"):
        return None
    node_index, _, path = stored_path.removeprefix(f"{NODE_FILES_DIRECTORY}/").partition("/")
    return (int(node_index), path) if node_index.isdecimal() and path else None


def iterate_parents(path: str) -> Iterator[str]:
    """Yield the ancestors of `path`: `a/b/c` gives `a/b`, then `a`."""
    while path := path.rpartition("/")[0]:
        yield path


def add_parent_directories(entries: dict[str, Entry]) -> None:
    """Add to `entries` the directories that their paths imply."""
    for entry in list(entries.values()):
        for parent in iterate_parents(entry.path):
            if parent in entries:
                break
            entries[parent] = Entry(parent, "dir", mtime_ns=entry.mtime_ns, mode=0o755)


@dataclass
class Tree:
    """Entries by path, and a function that opens the files.

    `probe_results` caches what was parsed from each file. An archive stores them, so that its checkpoints can be
    listed and ranked without downloading any.
    """

    entries: Mapping[str, Entry]
    open: Callable[[str], IO[bytes]]
    root: str = ""  # The run's absolute path, now or when it was archived. It resolves absolute links.
    probe_results: ProbeResults = field(default_factory=dict)
    lineage: Mapping[str, Any] | None = None  # In its stored form. If None, the run state at `root` has it.

    def get_probe_result[T](self, path: str, probe_name: str, probe: Callable[[IO[bytes], int], T]) -> T:
        """Return `probe(file, size)` for `path`, cached as `probe_name`. It must be small, and round-trip in JSON."""
        if probe_name not in self.probe_results.get(path, ()):
            with self.open(path) as file:
                result = probe(file, self.entries[path].size)
            self.probe_results.setdefault(path, {})[probe_name] = result
        return cast(T, self.probe_results[path][probe_name])

    def resolve_links(self, path: str) -> list[str]:
        """Return the links that are traversed to resolve `path`, followed by the resolved path.

        The list is empty if `path` does not exist, or if a link dangles, loops or points outside the run.
        """
        link_paths: list[str] = []
        current_path = ""
        remaining_components = path.split("/")
        while remaining_components:
            current_path = posixpath.normpath(posixpath.join(current_path, remaining_components.pop(0)))
            entry = self.entries.get(current_path)
            if entry is None and current_path != ".":
                return []
            if entry is None or entry.kind != "link":
                continue
            link_paths.append(current_path)
            if len(link_paths) > _MAX_LINK_HOPS:
                return []
            target = entry.target
            if not target.startswith("/"):
                current_path = posixpath.dirname(current_path)
            elif self.root and f"{target}/".startswith(f"{self.root}/"):
                current_path = ""
                target = target[len(self.root) + 1 :]
            else:
                return []
            remaining_components = target.split("/") + remaining_components
        if current_path not in self.entries:
            return []
        return [*link_paths, current_path]
