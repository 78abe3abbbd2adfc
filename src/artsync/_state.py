"""The cache that artsync keeps between commands. Losing any of it loses no data.

Each entry is a small file that is replaced atomically, which needs no database locks and so works on NFS.
"""

import hashlib
import json
import logging
import os
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import platformdirs

from artsync._disk import remove_temporary_files, try_remove_file, write_atomically
from artsync._limits import read_state_file
from artsync._locking import acquire_lock

StateEntry = dict[str, Any]

_FORMAT_VERSION = 1
_LOCKS_NAMESPACE = "locks"
_MIN_TEMPORARY_FILE_AGE_SECONDS = 3600

log = logging.getLogger(__name__)


class StateCache:
    """JSON objects by namespace and key, stored in `directory`, by default the user's state directory."""

    def __init__(self, directory: Path | None = None) -> None:
        self.directory = directory or platformdirs.user_state_path("artsync", appauthor=False)
        self._unsaved_entries: dict[Path, StateEntry] = {}  # The fallback for a disk that is full or read-only.
        self._cleaned_namespaces: set[str] = set()

    def get(self, namespace: str, key: str) -> StateEntry:
        """Return the entry `key` in `namespace`, or an empty one if it is missing or corrupt."""
        path = self._get_entry_path(namespace, key)
        return self._unsaved_entries.get(path) or _read_entry(path)

    def list_entries(self, namespace: str) -> list[StateEntry]:
        """Return the valid entries in `namespace` that are on disk."""
        entries = []
        for path in sorted((self.directory / namespace).glob("*.json")):
            if entry := _read_entry(path):
                entries.append(entry)
        return entries

    def put(self, namespace: str, key: str, entry: StateEntry) -> bool:
        """Store `entry` as `key` in `namespace`. Return False if it could be kept only in memory."""
        path = self._get_entry_path(namespace, key)
        try:
            self.create_directory(namespace)
            write_atomically(path, json.dumps({"format": _FORMAT_VERSION, "note": entry}).encode(), sync=False)
        except OSError as error:
            if not self._unsaved_entries:
                log.warning("Cannot save state in %s: %s. Continuing without it.", self.directory, error.strerror)
            self._unsaved_entries[path] = entry
            return False
        self._unsaved_entries.pop(path, None)
        return True

    def delete(self, namespace: str, key: str) -> None:
        """Delete the entry `key` in `namespace`, if it exists."""
        path = self._get_entry_path(namespace, key)
        self._unsaved_entries.pop(path, None)
        try_remove_file(path)

    def append_to_log(self, file_name: str, entries: Iterable[StateEntry]) -> None:
        """Append each of `entries` as a line of JSON to `file_name`. The log is for users: artsync never reads it."""
        with suppress(OSError), (self.directory / file_name).open("a") as file:
            file.writelines(json.dumps({"format": _FORMAT_VERSION, **entry}) + "\n" for entry in entries)

    def lock(self, key: str, description: str, timeout_seconds: float) -> AbstractContextManager[None]:
        """Return a context that holds the lock `key`. `description` and `timeout_seconds` are as for `acquire_lock`."""
        with suppress(OSError):
            self.create_directory(_LOCKS_NAMESPACE)
        return acquire_lock(
            self._get_entry_path(_LOCKS_NAMESPACE, key).with_suffix(".lock"), description, timeout_seconds
        )

    def create_directory(self, namespace: str = "") -> None:
        """Create the directory of `namespace`. If it exists, remove its stale temporary files, once per instance."""
        namespace_directory = self.directory / namespace
        if not namespace_directory.is_dir():
            self.directory.mkdir(0o700, parents=True, exist_ok=True)
            namespace_directory.mkdir(0o700, exist_ok=True)
        elif namespace not in self._cleaned_namespaces:
            self._cleaned_namespaces.add(namespace)
            remove_temporary_files(namespace_directory, _MIN_TEMPORARY_FILE_AGE_SECONDS)

    def _get_entry_path(self, namespace: str, key: str) -> Path:
        key_hash = hashlib.sha256(os.fsencode(key)).hexdigest()[:32]
        return self.directory / namespace / f"{key_hash}.json"


def _read_entry(path: Path) -> StateEntry:
    with suppress(OSError, ValueError, LookupError, TypeError):
        document = read_state_file(path)
        if document["format"] == _FORMAT_VERSION:
            return dict(document["note"])
    return {}
