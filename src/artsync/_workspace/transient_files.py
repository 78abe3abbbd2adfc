"""Recognizes temporary files, lock files and SQLite journals by their names."""

import re
from collections.abc import Container

from artsync._tree import Entry

# It must not match permanent files such as `weights.part1` or `notes.temperature`.
_TEMPORARY_PATH = re.compile(
    r"\.(tmp|temp|tempstate)([.-]?[0-9a-f]{4,}|[.-]\d+)?$"
    r"|\.(part|partial|sw[op])$"
    r"|(^|/)\.(tmp|nfs|fuse_hidden)\w+$"
    r"|\d_temp/part-\d"
    r"|\.orbax-checkpoint-tmp[-\d]*(/|$)"
    r"|(^|/)tmp-checkpoint-\d+(/|$)"
)
_LOCK_PATH = re.compile(r"\.(lock|lck|pid)$|(^|/)(lock|pid)$", re.IGNORECASE)
# Larger files with such names, like `uv.lock` and `poetry.lock`, are content.
_MAX_LOCK_FILE_BYTES = 256
_JOURNAL_PATH = re.compile(r"(.+)-(wal|shm|journal)", re.DOTALL)
_DATABASE_SUFFIXES = (".db", ".sqlite", ".sqlite3")


def is_temporary_path(path: str) -> bool:
    """Return whether `path` has a name that programs give to a file while they write it."""
    return bool(_TEMPORARY_PATH.search(path))


def get_database_path(path: str, existing_paths: Container[str]) -> str | None:
    """Return the database whose SQLite journal is `path`, if it is in `existing_paths` or has a database's suffix."""
    match = _JOURNAL_PATH.fullmatch(path)
    if not match:
        return None
    database_path = match[1]
    if database_path in existing_paths or database_path.endswith(_DATABASE_SUFFIXES):
        return database_path
    return None


def get_journal_paths(database_path: str) -> tuple[str, ...]:
    """Return the paths that the journals of a SQLite database at `database_path` would have."""
    return f"{database_path}-wal", f"{database_path}-shm", f"{database_path}-journal"


def is_transient_file(entry: Entry, existing_paths: Container[str]) -> bool:
    """Return whether `entry` is a lock, temporary file or journal. `existing_paths` are the files of its run."""
    is_lock = entry.size <= _MAX_LOCK_FILE_BYTES and _LOCK_PATH.search(entry.path)
    return bool(is_lock or is_temporary_path(entry.path) or get_database_path(entry.path, existing_paths))
