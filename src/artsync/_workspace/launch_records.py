"""The provenance of each launch of a run. Each has its own file, so that two machines never write the same one.

The files are stored among the collected files, which every release uploads and carries over, under a name that no
[collect] rule can have.
"""

import json
import logging
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from artsync._disk import try_remove_file, write_atomically
from artsync._errors import ArtsyncError, ConflictError
from artsync._limits import parse_json
from artsync._state import StateCache
from artsync._tree import COLLECTED_DIRECTORY, METADATA_DIRECTORY, Tree
from artsync._workspace.run_state_store import create_metadata_directory

LAUNCH_RECORD_DIRECTORY = f"{COLLECTED_DIRECTORY}/.starts"
LAUNCH_RECORD_FORMAT = 1
_MAX_RECORD_BYTES = 8 * 2**20
_REQUIRED_PROVENANCE_KEYS = ("host", "commit", "branch", "dirty", "command")

log = logging.getLogger(__name__)


class LaunchHistory(NamedTuple):
    """What the launch records of one run contain."""

    # One JSON object for each launch, oldest first.
    provenance: list[dict[str, Any]]
    # The archive and checkpoint that `--start-from` last named.
    started_from: dict[str, Any] | None


class LaunchRecord:
    """The record of one launch of the run at `root`. Create it just before the trainer starts."""

    def __init__(self, root: Path, provenance: dict[str, Any] | None, started_from: dict[str, Any] | None) -> None:
        earlier_paths = []
        if not os.path.islink(root / METADATA_DIRECTORY):
            earlier_paths = sorted((root / LAUNCH_RECORD_DIRECTORY).glob("[0-9]*.json"))
        if not _has_run_files(root):
            # They belong to an earlier run, since `rm -r run/*` does not match hidden directories.
            for path in earlier_paths:
                try_remove_file(path)
        sequence_number = time.time_ns() // 10**6
        with suppress(IndexError, ValueError):  # The previous machine's clock may have been ahead.
            sequence_number = max(sequence_number, int(earlier_paths[-1].name.partition("-")[0]) + 1)

        self._root = root
        self._path = root / LAUNCH_RECORD_DIRECTORY / f"{sequence_number:014d}-{os.urandom(3).hex()}.json"
        self._content = b""
        if provenance or started_from:
            document = {"format": LAUNCH_RECORD_FORMAT, "provenance": provenance, "started_from": started_from}
            self._content = json.dumps(document, indent=2).encode()

    def ensure_written(self, state: StateCache) -> None:
        """Write the record if it is missing and the run has files. `state` is the machine's state directory.

        Call it periodically, since a trainer may require an empty directory, or empty it itself.
        """
        if not self._content or os.path.exists(self._path) or not _has_run_files(self._root):
            return
        metadata_directory = create_metadata_directory(self._root, state)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        # The temporary file is written where no scan lists it.
        temporary_path = metadata_directory / "start.json"
        write_atomically(temporary_path, self._content, mode=0o666)
        os.replace(temporary_path, self._path)


def read_launch_history(tree: Tree) -> LaunchHistory:
    """Read the launch records in `tree`. One that cannot be read is skipped, with a warning."""
    provenance = []
    started_from = None
    record_paths = [path for path in tree.entries if path.startswith(f"{LAUNCH_RECORD_DIRECTORY}/")]
    for path in sorted(record_paths):
        try:
            with tree.open(path) as file:
                document = parse_json(file.read(_MAX_RECORD_BYTES))
            if document["format"] > LAUNCH_RECORD_FORMAT:
                raise ValueError("a newer artsync wrote it")
            if launch := document["provenance"]:
                required_values = {key: launch[key] for key in _REQUIRED_PROVENANCE_KEYS}
                provenance.append({"time": float(launch["time"])} | required_values | launch)
            if parent := document["started_from"]:
                started_from = {"name": parent["name"], "checkpoint": parent["checkpoint"]}
        except ConflictError:  # The archive was replaced, so the caller reads it again.
            raise
        except (ArtsyncError, OSError, ValueError, LookupError, TypeError) as error:
            log.warning("One start of this run is left out, as %s cannot be read: %s", path, error)
    return LaunchHistory(provenance, started_from)


def _has_run_files(root: Path) -> bool:
    """Return whether `root` has any file outside its metadata directories."""
    for _, subdirectories, file_names in os.walk(root):
        if file_names:
            return True
        subdirectories[:] = [name for name in subdirectories if name != METADATA_DIRECTORY]
    return False
