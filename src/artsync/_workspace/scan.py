"""Lists a run's files. Only a small file that is new or changed is read, to tell whether it is a credential file."""

import hashlib
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import BinaryIO

from artsync._disk import READ_FLAGS
from artsync._errors import ArtsyncError, translate_os_errors
from artsync._tree import (
    METADATA_DIRECTORY,
    Entry,
    EntryKind,
    Tree,
    add_parent_directories,
    is_local_state_path,
    is_metadata_path,
    iterate_parents,
)
from artsync._workspace import exclude_patterns
from artsync._workspace.credential_scan import CredentialScanner
from artsync._workspace.glob_patterns import PatternSet

# A file counts as sparse if this much of it is not allocated.
_SPARSE_THRESHOLD_BYTES = 2**16
_STAT_BLOCK_BYTES = 512
_KINDS_BY_FILE_TYPE: dict[int, EntryKind] = {stat.S_IFREG: "file", stat.S_IFDIR: "dir", stat.S_IFLNK: "link"}

# A device and an inode.
FileId = tuple[int, int]

# Cached so that entries with the same permissions share one int object.
_get_permission_bits = cache(stat.S_IMODE)


@dataclass(frozen=True)
class ScanRules:
    """What a scan omits, and whether it follows symbolic links."""

    # With None, the run's own ignore file is disregarded too.
    exclude: tuple[str, ...] | None = None
    follow_symlinks: bool = False
    # artsync's own credentials, state and archives, which are omitted under any name.
    forbidden_ids: frozenset[FileId] = frozenset()
    # With None, credential files are listed like any other.
    credential_scanner: CredentialScanner | None = None


@dataclass
class Scan:
    """The files of the run at `root` at one time."""

    root: Path
    root_mtime_ns: int
    entries: dict[str, Entry] = field(default_factory=dict)
    # An excluded directory is listed without its contents.
    excluded_paths: set[str] = field(default_factory=set)
    # The reason, by path, for each file that cannot be archived.
    skip_reasons: dict[str, str] = field(default_factory=dict)
    # Subdirectories that have a metadata directory of their own.
    nested_runs: list[str] = field(default_factory=list)
    patterns: PatternSet = field(default_factory=PatternSet)
    # One message for each pattern that was applied in its evident reading.
    pattern_errors: list[str] = field(default_factory=list)
    # Omitted from `entries`. Each has its path on disk.
    credential_files: dict[str, str] = field(default_factory=dict)

    @cached_property
    def files(self) -> list[Entry]:
        """Return the entries of regular files and symbolic links."""
        return [entry for entry in self.entries.values() if entry.kind != "dir"]

    @cached_property
    def size_bytes(self) -> int:
        """Return the total size of the files, in bytes."""
        return sum(entry.size for entry in self.files)

    @cached_property
    def newest_ctime_ns(self) -> int:
        """Return the latest ctime of any file, or 0."""
        return max((entry.ctime_ns for entry in self.files), default=0)

    @cached_property
    def fingerprint(self) -> str:
        """Return a hash that changes with any write to the run."""
        return compute_fingerprint(self.entries.values())

    @cached_property
    def directory_signature(self) -> str:
        """Return a hash of the directories' mtimes, which change when a name in them is added or removed."""
        mtimes_ns = [self.root_mtime_ns]
        for entry in self.entries.values():
            if entry.kind == "dir" and not is_metadata_path(entry.path):
                mtimes_ns.append(entry.mtime_ns)
        return hashlib.sha256(repr(mtimes_ns).encode()).hexdigest()[:16]

    def get_tree(self) -> Tree:
        """Return a tree of `entries` that reads from the disk."""
        return Tree(self.entries, lambda path: open_file(self.root / path), str(self.root))


def scan_directory(root: Path, rules: ScanRules) -> Scan:
    """List the run at `root` under `rules`. Raises if anything cannot be listed, since a gap would go unnoticed."""
    require_directory(root)
    patterns = PatternSet() if rules.exclude is None else exclude_patterns.load_patterns(root, rules.exclude)
    result = _walk_run(root, rules, patterns)
    if not patterns.patterns:
        return result
    included = {path: entry.kind == "dir" for path, entry in result.entries.items()}
    omitted = {path: os.path.isdir(root / path) for path in (*result.excluded_paths, *result.credential_files)}
    if corrections := exclude_patterns.find_corrections(root, patterns, included, omitted):
        result = _walk_run(root, rules, exclude_patterns.apply_corrections(root, patterns, corrections))
        for text, reading in corrections.items():
            result.pattern_errors.append(exclude_patterns.format_correction(text, reading))
    return result


def scan_paths(root: Path, paths: Iterable[str]) -> dict[str, Entry]:
    """Return the entries of those `paths` below `root`, and of their parent directories, that exist.

    No link is followed. A FIFO, socket or device is reported as a link.
    """
    if not os.path.isdir(root):
        return {}
    paths_with_parents: set[str] = set()
    for path in paths:
        paths_with_parents.update((path, *iterate_parents(path)))
    entries: dict[str, Entry] = {}
    for path in sorted(paths_with_parents):
        parent = path.rpartition("/")[0]
        if parent and (parent not in entries or entries[parent].kind != "dir"):
            continue
        absolute_path = f"{root}/{path}"
        with suppress(OSError, ValueError):
            stat_result = os.lstat(absolute_path)
            target = os.readlink(absolute_path) if stat.S_ISLNK(stat_result.st_mode) else ""
            kind = _KINDS_BY_FILE_TYPE.get(stat.S_IFMT(stat_result.st_mode), "link")
            entries[path] = create_entry(path, stat_result, kind, target)
    return entries


def has_changed(previous_scan: Scan) -> bool:
    """Return whether anything has been written, added or removed since `previous_scan`, which followed no link."""
    try:
        for entry in previous_scan.entries.values():
            stat_result = os.lstat(f"{previous_scan.root}/{entry.path}")
            if entry.kind == "dir" and METADATA_DIRECTORY in entry.path:
                continue  # Its times are synthetic, or change when the run state is saved.
            if stat_result.st_mtime_ns != entry.mtime_ns or stat_result.st_ctime_ns != entry.ctime_ns:
                return True
        return previous_scan.root.stat().st_mtime_ns != previous_scan.root_mtime_ns
    except OSError:
        return True


def select_credential_files(
    rules: ScanRules, patterns: PatternSet, cache_key: str, files: Iterable[tuple[Entry, str]]
) -> dict[str, str]:
    """Return those of `files`, as entries and paths on disk, that `rules` leave out and `patterns` do not include."""
    if not rules.credential_scanner:
        return {}
    regular_files = ((entry, source) for entry, source in files if entry.kind == "file")
    sources = rules.credential_scanner.find_credential_files(cache_key, regular_files)
    return {path: sources[path] for path in sources if not exclude_patterns.is_explicitly_included(patterns, path)}


def compute_fingerprint(entries: Iterable[Entry]) -> str:
    """Hash the paths and metadata of `entries`. Any write changes the result, since no program can restore a ctime."""
    hasher = hashlib.sha256()
    for entry in entries:
        metadata = () if entry.kind == "dir" else (entry.size, entry.mtime_ns, entry.ctime_ns, entry.target)
        hasher.update(ascii((entry.path, metadata)).encode())
    return hasher.hexdigest()[:32]


def create_entry(path: str, stat_result: os.stat_result, kind: EntryKind = "file", target: str = "") -> Entry:
    """Create the entry of `kind` for `path` from `stat_result`. `target` is that of a symbolic link."""
    size = stat_result.st_size if kind == "file" else 0
    allocated_bytes = get_allocated_bytes(stat_result)
    is_sparse = size - allocated_bytes >= _SPARSE_THRESHOLD_BYTES
    return Entry(
        path,
        kind,
        size,
        stat_result.st_mtime_ns,
        _get_permission_bits(stat_result.st_mode),
        target,
        "",
        stat_result.st_ctime_ns,
        stat_result.st_ino,
        allocated_bytes if is_sparse else None,
    )


def get_allocated_bytes(stat_result: os.stat_result) -> int:
    """Return the size in `stat_result` without the holes of a sparse file."""
    block_count = getattr(stat_result, "st_blocks", stat_result.st_size)
    return min(stat_result.st_size, block_count * _STAT_BLOCK_BYTES)


def open_file(path: str | Path) -> BinaryIO:
    """Open `path` for reading, without blocking if it is a FIFO."""
    return open(path, "rb", opener=lambda name, _: os.open(name, READ_FLAGS))


def get_file_ids(paths: Iterable[Path]) -> frozenset[FileId]:
    """Return the device and inode of each of `paths` that exists."""
    stat_results = [path.stat() for path in paths if os.path.exists(path)]
    return frozenset((stat_result.st_dev, stat_result.st_ino) for stat_result in stat_results)


def resolve_path(path: str | os.PathLike[str]) -> Path:
    """Return `path` as an absolute path, with `~` expanded and symbolic links resolved."""
    return Path(os.path.realpath(os.path.expanduser(path)))


def require_directory(root: Path) -> None:
    """Raise ArtsyncError unless `root` is a directory."""
    if not os.path.isdir(root):
        problem = "is not a directory" if os.path.lexists(root) else "does not exist"
        raise ArtsyncError(f"{root} {problem}. Give the path of a run's directory.")


def _walk_run(root: Path, rules: ScanRules, patterns: PatternSet) -> Scan:
    with translate_os_errors(f"read {root}"):
        result = Scan(root, root.stat().st_mtime_ns, patterns=patterns)
    entries = {}
    link_targets = {}
    # Each directory's path prefix, with the real directories that led to it, for detecting cycles.
    pending_directories: list[tuple[str, tuple[Path, ...]]] = [("", (root,))]
    while pending_directories:
        prefix, ancestors = pending_directories.pop()
        for name, stat_result, target in _iterate_children(os.path.join(root, prefix)):
            path = sys.intern(prefix + name)
            child_ancestors = ancestors
            if target and rules.follow_symlinks and (real_path := _resolve_link(root, path, target, ancestors)):
                stat_result = real_path.stat()
                target = ""
                child_ancestors = (*ancestors, real_path, (root / prefix).resolve())
                link_targets[path] = str(real_path)
            if is_local_state_path(path):
                continue
            kind = _KINDS_BY_FILE_TYPE.get(stat.S_IFMT(stat_result.st_mode))
            if name == METADATA_DIRECTORY and kind == "dir":
                if prefix:
                    result.nested_runs.append(prefix.rstrip("/"))
                # It may belong to another user, such as a container's root.
                if os.access(root / path, os.R_OK | os.X_OK):
                    pending_directories.append((path + "/", child_ancestors))
            elif patterns.is_match(path, is_directory=kind == "dir"):
                result.excluded_paths.add(path)
            elif (stat_result.st_dev, stat_result.st_ino) in rules.forbidden_ids:
                result.skip_reasons[path] = "artsync's own credentials, state and archives are never packed"
            elif kind is None:
                result.skip_reasons[path] = "it is a FIFO, socket or device"
            elif path == METADATA_DIRECTORY:
                raise ArtsyncError(f"{root / path} is not a directory, and artsync needs that name. Rename it.")
            else:
                entries[path] = create_entry(path, stat_result, kind, target)
                if kind == "dir":
                    pending_directories.append((path + "/", child_ancestors))

    files = ((entry, link_targets.get(path) or f"{root}/{path}") for path, entry in entries.items())
    result.credential_files = select_credential_files(rules, patterns, str(root), files)
    for path in result.credential_files:
        del entries[path]
    add_parent_directories(entries)
    result.entries = {path: entries[path] for path in sorted(entries)}
    return result


def _iterate_children(directory: str) -> Iterator[tuple[str, os.stat_result, str]]:
    """Yield the name, `lstat` result and link target (or "") of each child of `directory`."""
    with translate_os_errors(f"read {directory}", "Check its permissions, or leave it out with --exclude."):
        try:
            listing = os.scandir(directory)
        except FileNotFoundError, NotADirectoryError:
            return
        with listing:
            for child in listing:
                try:
                    stat_result = os.lstat(child.path)
                    target = os.readlink(child.path) if stat.S_ISLNK(stat_result.st_mode) else ""
                except FileNotFoundError:  # The trainer has deleted it since the listing.
                    continue
                yield child.name, stat_result, target


def _resolve_link(root: Path, path: str, target: str, ancestors: tuple[Path, ...]) -> Path | None:
    """Resolve the link at `path`, unless it is broken, forms a cycle, or is relative and stays inside `root`."""
    real_path = Path(os.path.realpath(root / path))
    if not os.path.exists(real_path):
        return None
    if real_path.is_relative_to(root) and not os.path.isabs(target):
        return None
    enclosing_directories = (*ancestors, (root / path).parent.resolve())
    if any(directory.is_relative_to(real_path) for directory in enclosing_directories):
        return None
    return real_path
