"""Temporary hard links through which a live run's files are read.

On NFS, deleting a name that is open leaves a `.nfs` file in its directory, and the trainer's `rmtree` then fails with
"Directory not empty". Reading through a link avoids that, and keeps the bytes readable after a rotation.
"""

import os
import shutil
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from artsync._permissions import make_private_directory
from artsync._tree import METADATA_DIRECTORY, Entry

SCRATCH_DIRECTORY = f"{METADATA_DIRECTORY}/reading"

# An inode and its scanned ctime, which all names of one file share.
type _FileKey = tuple[int, int]


class _HardLink(NamedTuple):
    path: str
    source_path: str
    # The file's ctime just after the link was created.
    ctime_ns: int


class HardLinks:
    """The links of the run at `root`. The caller must hold the run's lock."""

    def __init__(self, root: Path, is_enabled: bool) -> None:
        self.is_enabled = is_enabled
        self._directory = root / SCRATCH_DIRECTORY
        self._links: dict[_FileKey, _HardLink] = {}
        self._lock = threading.Lock()

    def get_link_path(self, entry: Entry) -> str | None:
        """Return the path of the link to the file `entry`, if it has one."""
        if not self._links:
            return None
        link = self._links.get(_get_file_key(entry))
        return link.path if link else None

    def add_link(self, entry: Entry, source_path: str, *, skip_shared: bool = False) -> bool:
        """Link to `source_path` if it still matches `entry`, and return whether the file has a link now.

        `skip_shared` skips a file with other links, whose new ctime would make other runs look modified.
        """
        if not self.is_enabled:
            return False
        file_key = _get_file_key(entry)
        with self._lock, suppress(OSError, NotImplementedError):
            if file_key in self._links:
                return True
            stat_result = os.lstat(source_path)
            if not _matches_entry(stat_result, entry) or stat_result.st_ctime_ns != entry.ctime_ns:
                return False
            if skip_shared and stat_result.st_nlink > 1:
                return False
            make_private_directory(self._directory)
            link_path = f"{self._directory}/{os.urandom(8).hex()}"
            os.link(source_path, link_path)
            self._links[file_key] = _HardLink(link_path, source_path, os.lstat(source_path).st_ctime_ns)
            return True
        return False

    def remove_links(self, entries: Iterable[Entry]) -> dict[str, Entry]:
        """Remove all links. Return the linked `entries` that nothing else has changed, with their new ctimes."""
        if not self._links:
            return {}
        linked_entries = [entry for entry in entries if _get_file_key(entry) in self._links]
        entries_by_key = {_get_file_key(entry): entry for entry in linked_entries}
        ctimes_by_key = {}
        for file_key, entry in entries_by_key.items():
            link = self._links[file_key]
            with suppress(OSError):
                stat_before = os.lstat(link.source_path)
                os.unlink(link.path)
                stat_after = os.lstat(link.source_path)
                was_unchanged = _matches_entry(stat_before, entry) and stat_before.st_ctime_ns == link.ctime_ns
                if was_unchanged and _matches_entry(stat_after, entry):
                    ctimes_by_key[file_key] = stat_after.st_ctime_ns
        self._links = {}
        shutil.rmtree(self._directory, ignore_errors=True)

        updated_entries = {}
        for entry in linked_entries:
            file_key = _get_file_key(entry)
            if file_key in ctimes_by_key:
                updated_entries[entry.path] = entry._replace(ctime_ns=ctimes_by_key[file_key])
        return updated_entries


def _get_file_key(entry: Entry) -> _FileKey:
    return entry.inode, entry.ctime_ns


def _matches_entry(stat_result: os.stat_result, entry: Entry) -> bool:
    """Return whether `stat_result` has the inode, size and mtime of `entry`."""
    is_same_file = stat_result.st_ino == entry.inode
    return is_same_file and stat_result.st_size == entry.size and stat_result.st_mtime_ns == entry.mtime_ns
