"""Makes consistent copies of the SQLite databases that a live run is writing to."""

import heapq
import logging
import math
import os
import shutil
import sqlite3
import time
from collections.abc import Mapping, Set
from contextlib import closing, suppress
from pathlib import Path

from artsync._tree import Entry
from artsync._workspace.scan import open_file
from artsync._workspace.source_reader import SourceReader, wait_for_timestamp_tick
from artsync._workspace.transient_files import get_database_path, get_journal_paths

_SQLITE_HEADER = b"SQLite format 3\0"
_SQLITE_OK = 0
_SQLITE_DONE = 101
_MIN_PAGE_BYTES = 512
# Since the last write. Opening an older database would only make its run look active.
_MAX_IDLE_NS = 600 * 10**9
_MAX_CANDIDATE_FILES = 256
# Without WAL, the trainer cannot commit during one step of a backup.
_MAX_BACKUP_STEP_BYTES = 256 * 2**20
# Backup steps that meet a lock, or that restart after a commit.
_MAX_STALLED_STEPS = 5
_BUSY_TIMEOUT_SECONDS = 2

log = logging.getLogger(__name__)


def copy_databases(reader: SourceReader) -> None:
    """Replace each active database in `reader`, and its journals, with a copy. If that fails, they are read as is."""
    for path in _find_active_candidates(reader.entries):
        if path in reader.external_sources:
            continue
        source = reader.root / path
        with suppress(OSError):  # The upload reports a file that cannot be read.
            # Journals are tested first: under `track`, closing the file would drop the trainer's own locks on it.
            if _has_journal(source) or _has_sqlite_header(source):
                _substitute_copy(reader, path)


def include_database_files(paths: Set[str], entries: Mapping[str, Entry]) -> set[str]:
    """Return `paths` with each of `entries` that belongs to the same database as one of them.

    A database and its journals must be deferred together, or the archive would have them from different times.
    """
    expanded_paths = set(paths)
    for path in paths:
        database_path = get_database_path(path, entries) or path
        for related_path in (database_path, *get_journal_paths(database_path)):
            if related_path in entries:
                expanded_paths.add(related_path)
    return expanded_paths


def _find_active_candidates(entries: Mapping[str, Entry]) -> list[str]:
    """Return the paths in `entries` that have a database's size and a recent write, to the file or to its journal."""
    min_mtime_ns = time.time_ns() - _MAX_IDLE_NS
    candidates = []
    for entry in entries.values():
        if entry.mtime_ns <= min_mtime_ns or entry.path.endswith("-shm"):
            continue
        database = entries.get(get_database_path(entry.path, entries) or entry.path)
        if database and _has_database_size(database):
            candidates.append((entry.mtime_ns, database.path))
    newest_candidates = heapq.nlargest(_MAX_CANDIDATE_FILES, candidates)
    return list(dict.fromkeys(path for _, path in newest_candidates))


def _has_database_size(entry: Entry) -> bool:
    return entry.kind == "file" and entry.size > 0 and entry.size % _MIN_PAGE_BYTES == 0


def _has_sqlite_header(source: Path) -> bool:
    with open_file(source) as file:
        return file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER


def _has_journal(source: Path) -> bool:
    return any(map(os.path.lexists, get_journal_paths(str(source))))


def _substitute_copy(reader: SourceReader, path: str) -> None:
    source = reader.root / path
    try:
        copy_path = reader.create_scratch_path()
        copy_path.touch(0o600)
        is_exact = _copy_idle_database(source, copy_path)
        if not is_exact:
            _run_online_backup(source, copy_path)
    except (OSError, sqlite3.Error) as error:
        level = logging.DEBUG if "not a database" in str(error) else logging.INFO
        log.log(level, "Cannot copy %s: %s", source, error)
        return
    journals = [reader.entries.pop(name) for name in get_journal_paths(path) if name in reader.entries]
    mtime_ns = max(entry.mtime_ns for entry in (reader.entries[path], *journals) if not entry.path.endswith("-shm"))
    os.utime(copy_path, ns=(mtime_ns, mtime_ns))
    reader.substitute_file(path, copy_path, is_exact=is_exact and not journals)


def _copy_idle_database(source: Path, copy_path: Path) -> bool:
    """Copy `source` byte for byte, and return whether nothing wrote to it meanwhile.

    `clean` needs identical bytes, and an online backup has a different header.
    """
    if _has_journal(source):
        return False
    ctime_ns = os.stat(source).st_ctime_ns
    wait_for_timestamp_tick(ctime_ns)
    shutil.copyfile(source, copy_path)
    return not _has_journal(source) and os.stat(source).st_ctime_ns == ctime_ns


def _run_online_backup(source: Path, copy_path: Path) -> None:
    stalled_step_count = 0
    min_remaining_pages = math.inf

    def check_progress(result_code: int, remaining_pages: int, total_pages: int) -> None:
        nonlocal stalled_step_count, min_remaining_pages
        if result_code == _SQLITE_OK and remaining_pages < min_remaining_pages:
            min_remaining_pages = remaining_pages
        elif result_code != _SQLITE_DONE:
            stalled_step_count += 1
            if stalled_step_count > _MAX_STALLED_STEPS:
                raise sqlite3.OperationalError("it is written to without a pause")

    copy_path.write_bytes(b"")
    source_uri = f"{source.as_uri()}?mode=ro"
    with (
        closing(sqlite3.connect(source_uri, uri=True, timeout=_BUSY_TIMEOUT_SECONDS)) as source_connection,
        closing(sqlite3.connect(copy_path)) as copy_connection,
    ):
        copy_connection.executescript("pragma synchronous = off; pragma journal_mode = off")
        [page_size] = source_connection.execute("pragma page_size").fetchone()
        [journal_mode] = source_connection.execute("pragma journal_mode").fetchone()
        pages_per_step = -1 if journal_mode == "wal" else _MAX_BACKUP_STEP_BYTES // page_size
        source_connection.backup(copy_connection, pages=pages_per_step, progress=check_progress)
