"""Symbolic links on a resume: those to the run's own files, and those that a push follows out of the run."""

import os
import posixpath
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from pathlib import Path

from artsync._tree import Entry, Tree, is_metadata_path
from artsync._workspace.scan import resolve_path


def make_links_relative(archived: Tree, paths: Set[str], root: Path) -> dict[str, Entry]:
    """Return relative replacements, by path, for the absolute links among `paths` that point into the run.

    Restored into `root`, they would otherwise point to where the `archived` run used to be.
    """
    if not archived.root or archived.root == str(root):
        return {}
    links = {}
    for path in paths:
        entry = archived.entries[path]
        if entry.kind == "link" and (target := get_relative_target(entry, archived.root)):
            links[path] = entry._replace(target=target)
    return links


def get_relative_target(link: Entry, root: str) -> str | None:
    """Return the relative form of the target of `link`, if that is an absolute path below `root`, its run."""
    if not f"{link.target}/".startswith(f"{root}/"):
        return None
    return posixpath.relpath(link.target, posixpath.dirname(f"{root}/{link.path}"))


def find_link_targets(root: Path, archived: Mapping[str, Entry]) -> dict[str, Path]:
    """Return the target, by path, of each link out of `root` that a restore of `archived` can write through."""
    targets = {}
    for entry, target in _iterate_external_links(root, archived):
        is_usable = target.is_dir() if entry.kind == "dir" else target.is_file() or _can_create(target)
        if is_usable:
            targets[entry.path] = target
    return targets


def create_missing_link_targets(root: Path, archived: Mapping[str, Entry]) -> None:
    """Create the directories that links in `root` point to, where `archived` has a directory at the link's path.

    A scratch directory may have been purged, or be new on this machine. Its parent must exist.
    """
    for entry, target in _iterate_external_links(root, archived):
        if entry.kind == "dir":
            with suppress(OSError):
                target.mkdir()


def find_dangling_file_links(root: Path, archived: Mapping[str, Entry]) -> set[str]:
    """Return the links in `root` that stand for a file in `archived` and whose target is missing."""
    links = _iterate_external_links(root, archived)
    return {entry.path for entry, target in links if entry.kind == "file" and _can_create(target)}


def _can_create(path: Path) -> bool:
    return not os.path.lexists(path) and os.path.isdir(path.parent)


def _iterate_external_links(root: Path, archived: Mapping[str, Entry]) -> Iterator[tuple[Entry, Path]]:
    for path, entry in archived.items():
        if entry.kind == "link" or is_metadata_path(path) or not os.path.islink(root / path):
            continue
        target = resolve_path(root / path)
        if not target.is_relative_to(root) and not root.is_relative_to(target):
            yield entry, target
