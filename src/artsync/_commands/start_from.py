"""`--start-from`: fetches another run's checkpoint for a new run, into a directory that no push of it reads."""

import logging
import os
import shutil
from pathlib import Path
from typing import NamedTuple

from artsync._commands.pull import pull_archive
from artsync._context import Context
from artsync._destination import validate_archive_name
from artsync._disk import find_existing_ancestor
from artsync._errors import ArtsyncError
from artsync._sync.pull_input import PullOptions
from artsync._sync.selection import PullSelection
from artsync._tree import METADATA_DIRECTORY
from artsync._workspace.run_state_store import delete_scratch_directory

# Used where the run's parent directory is not writable.
FALLBACK_DIRECTORY = f"{METADATA_DIRECTORY}/start-from"

log = logging.getLogger(__name__)


class ParentCheckpoint(NamedTuple):
    """A fetched checkpoint of another run."""

    path: Path
    # The value of that key in the launch record.
    started_from: dict[str, str]


def fetch_parent_checkpoint(context: Context, root: Path, parent: str) -> ParentCheckpoint:
    """Fetch the checkpoint `parent` for the run at `root`.

    `parent` is NAME, NAME@STEP or NAME@best. An archive whose whole name it is takes precedence.
    """
    name, _, selector = parent.rpartition("@")
    # A trainer may require its own directory to be empty.
    directory = _get_sibling_directory(root)
    if not os.access(find_existing_ancestor(root.parent), os.W_OK):
        directory = root / FALLBACK_DIRECTORY
    try:
        if head := context.repository.find_archive(parent):
            selector = "latest"
        else:
            head = context.repository.require_archive(validate_archive_name(name or parent))
        options = PullOptions(PullSelection(checkpoints=[selector]), force=True, detach=True)
        result = pull_archive(context, head, directory, options)
    except ArtsyncError as error:
        error.args = (f"The trainer was not started, as --start-from {parent} could not be fetched. {error}",)
        raise
    assert result.checkpoint
    relative_path = result.checkpoint.relative_to(directory).as_posix()
    log.info("%s has no checkpoint yet, so it starts from %s of %s.", root.name, relative_path, result.name)
    return ParentCheckpoint(result.checkpoint, {"name": result.name, "checkpoint": relative_path})


def delete_parent_checkpoint(root: Path) -> None:
    """Delete the parent checkpoint that was fetched for the run at `root`."""
    shutil.rmtree(_get_sibling_directory(root), ignore_errors=True)
    delete_scratch_directory(root, FALLBACK_DIRECTORY)


def _get_sibling_directory(root: Path) -> Path:
    return root.parent / f".{root.name}.start-from"
