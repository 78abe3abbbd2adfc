"""Keeps restored files from being readable by more users than they were in their run."""

import os
import stat
from collections.abc import Callable
from pathlib import Path

from artsync._permissions import get_readers, limit_readers_by_modes, restrict_readers
from artsync._repository.archive import Archive
from artsync._repository.permissions import get_directory_readers
from artsync._tree import METADATA_DIRECTORY, RESOLVED_CONFIG_PATH, Entry


def protect_directory(stored: Archive, root: Path) -> Callable[[Entry], Entry]:
    """Prepare `root` for files of `stored`, and return the function that gives each entry the mode to restore.

    An empty `root` is limited to the readers of the run's directory. One that holds other files keeps its mode, and
    the entries directly inside it are limited instead.
    """
    readers = get_directory_readers(stored)
    if not readers.is_public and _is_unused(root):
        restrict_readers(root, readers)
    top_level_mask = 0o777 if get_readers(root).is_within(readers) else readers.get_mask(root)
    # The resolved config has values from other files of the run.
    config_mask = limit_readers_by_modes(readers, stored.entries.values()).get_mask(root / METADATA_DIRECTORY)

    def limit_mode(entry: Entry) -> Entry:
        if entry.path == RESOLVED_CONFIG_PATH:
            return entry._replace(mode=entry.mode & config_mask)
        if top_level_mask != 0o777 and "/" not in entry.path.removeprefix(f"{METADATA_DIRECTORY}/"):
            return entry._replace(mode=entry.mode & top_level_mask)
        return entry

    return limit_mode


def _is_unused(root: Path) -> bool:
    """Return whether `root` is empty apart from artsync's metadata, and is no shared directory such as /tmp."""
    return set(os.listdir(root)) <= {METADATA_DIRECTORY} and not root.stat().st_mode & stat.S_ISVTX
