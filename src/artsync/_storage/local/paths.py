"""The mapping between object names and paths, and the file names that artsync reserves.

A run's name may have 255 bytes, so adding `.zip` can exceed the file system's limit. The start of such a name becomes a
directory, called an overflow directory.
"""

import hashlib
import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

from artsync._storage.normalization import get_normalization_forms

TEMPORARY_DIRECTORY = ".artsync-drafts"
METADATA_EXTENSION = "labels"
MOVES_EXTENSION = "moved"
SNAPSHOT_EXTENSION = "snapshot"
TOMBSTONES_EXTENSION = "removed"

_SIDECAR_PATTERN = re.compile(r"\.artsync-[0-9a-f]{16}\.(labels|moved|removed|snapshot|part-[0-9a-f]{8})")
_MAX_FILENAME_BYTES = 255
_OVERFLOW_PREFIX_BYTES = 230
_OVERFLOW_SEPARATOR = ".artsync-"


def hash_name(name: str) -> str:
    """Return a 16-digit hash of `name`. Stored file names depend on its value."""
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:16]


def get_sidecar_path(archive_path: Path, extension: str) -> Path:
    """Return the hidden sidecar of `archive_path` with `extension`. Its name is short however long the archive's is."""
    return archive_path.with_name(f".artsync-{hash_name(archive_path.name)}.{extension}")


def is_sidecar(filename: str) -> bool:
    """Return whether `filename` is that of a sidecar."""
    return bool(_SIDECAR_PATTERN.fullmatch(filename))


def get_path(root: Path, name: str) -> Path:
    """Return the path of `name` below `root`, with overflow directories for long segments."""
    components = []
    for segment in name.split("/"):
        remainder = segment
        while len(os.fsencode(remainder)) > _MAX_FILENAME_BYTES:
            prefix = remainder[:_OVERFLOW_PREFIX_BYTES]
            while len(os.fsencode(prefix)) > _OVERFLOW_PREFIX_BYTES:
                prefix = prefix[:-1]
            components.append(_format_overflow_name(prefix))
            remainder = remainder.removeprefix(prefix)
        components.append(remainder)
    return root.joinpath(*components)


def iterate_stored_names(root: Path, name: str) -> Iterator[str]:
    """Yield the normalization forms of `name` that exist below `root`, starting with the exact one."""
    parent, separator, base_name = name.rpartition("/")
    parent_forms = [parent] if parent.isascii() else iterate_stored_names(root, parent)
    for parent_form in parent_forms:
        for base_form in get_normalization_forms(base_name):
            candidate_name = parent_form + separator + base_form
            try:
                get_path(root, candidate_name).stat()
            except FileNotFoundError, NotADirectoryError:
                continue
            yield candidate_name


def resolve_new_name(root: Path, name: str) -> str:
    """Return `name` with each directory that exists below `root` in the normalization form that is stored."""
    parent, _, base_name = name.rpartition("/")
    if parent.isascii():
        return name
    stored_parent = next(iterate_stored_names(root, parent), None) or resolve_new_name(root, parent)
    return f"{stored_parent}/{base_name}"


def walk_files(
    top_directory: Path, name_prefix: str, skip_directory: Callable[[str], bool]
) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Yield the name and the entry of each file below `top_directory`, breadth first. Symlinks are not followed.

    Each name starts with `name_prefix`. Directories whose base name `skip_directory` accepts are omitted.
    """
    top_path = str(top_directory)
    queue = deque([(top_path, name_prefix)])
    while queue:
        directory, prefix = queue.popleft()
        try:
            with os.scandir(directory) as scan:
                entries = list(scan)
        except FileNotFoundError, NotADirectoryError:
            continue
        except PermissionError:
            if directory == top_path:
                raise
            continue  # Such as lost+found, which only root may read.
        for entry in entries:
            name = prefix + entry.name
            if not entry.is_dir(follow_symlinks=False):
                if not is_sidecar(entry.name):
                    yield name, entry
            elif overflow_prefix := _parse_overflow_name(entry.name):
                queue.append((entry.path, prefix + overflow_prefix))
            elif entry.name != TEMPORARY_DIRECTORY and not skip_directory(name.rpartition("/")[2]):
                queue.append((entry.path, f"{name}/"))


def remove_empty_overflow_directories(path: Path) -> None:
    """Remove the overflow directories that contained `path`, if they are now empty."""
    for directory in path.parents:
        if not _parse_overflow_name(directory.name):
            return
        try:
            directory.rmdir()
        except OSError:
            return


def _format_overflow_name(prefix: str) -> str:
    """Return the directory name for `prefix`. The hash distinguishes it from a user's directory."""
    return f"{prefix}{_OVERFLOW_SEPARATOR}{hash_name(prefix)[:8]}"


def _parse_overflow_name(directory_name: str) -> str:
    """Return the prefix in `directory_name`, or an empty string if it is not an overflow directory."""
    prefix = directory_name.rpartition(_OVERFLOW_SEPARATOR)[0]
    if prefix and _format_overflow_name(prefix) == directory_name:
        return prefix
    return ""
