"""Reads and writes an index file: each file's content and stat signature at the last sync with one archive.

The index is the merge base, and avoids reading unchanged files. Without it, a push reads more and keeps more.
The file is JSON Lines: a header, arrays of rows, and an empty array that marks the end.
"""

import json
import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import batched
from pathlib import Path

from artsync._disk import try_remove_file
from artsync._limits import parse_json
from artsync._tree import Entry
from artsync._workspace.version import IndexEntry, LocalState

_HEADER_LINE = b'{"format": 1}\n'
_END_LINE = b"[]\n"
_ROWS_PER_LINE = 1000


def write_index(path: Path, rows: Iterable[tuple[str, IndexEntry]], mode: int = 0o600) -> None:
    """Atomically write `rows`, each a file's path and its entry, to the file `path` with the permissions `mode`."""
    temporary_path = path.with_name(f".{path.name}.tmp")
    encoded_rows = ((row_path, row.content_id, row.state.value, row.stat_signature) for row_path, row in rows)
    try:
        try_remove_file(temporary_path)  # One that a killed process left would keep its own mode.
        with open(temporary_path, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(_HEADER_LINE)
            for batch in batched(encoded_rows, _ROWS_PER_LINE, strict=False):
                file.write(json.dumps(batch).encode() + b"\n")
            file.write(_END_LINE)
        os.replace(temporary_path, path)
    finally:
        try_remove_file(temporary_path)


def read_index(path: Path, archived_entries: Mapping[str, Entry]) -> dict[str, IndexEntry] | None:
    """Read the index file at `path`, or return None if it is missing or corrupt.

    Digests that are also in `archived_entries` share its string objects, to save memory.
    """
    rows: dict[str, IndexEntry] = {}
    states_by_value = {state.value: state for state in LocalState}
    with suppress(OSError, ValueError, LookupError, TypeError), path.open("rb") as file:
        if file.readline() != _HEADER_LINE:
            return None
        for line in file:
            if line == _END_LINE:
                return rows
            for row_path, stored_content, state_value, signature in parse_json(line):
                entry = archived_entries.get(row_path)
                content_id = entry.digest if entry and entry.digest == stored_content else str(stored_content)
                rows[sys.intern(row_path)] = IndexEntry(content_id, states_by_value[state_value], signature)
    return None
