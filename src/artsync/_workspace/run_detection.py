"""Distinguishes a run from a directory of runs, by the files that it contains."""

import glob
import os
import re
from collections.abc import Iterable

from artsync._workspace.run_state_store import RUN_STATE_FILE
from artsync._workspace.scan import Scan

_HYDRA_DIRECTORY = ".hydra"
_STRONG_RUN_PATTERNS = (
    RUN_STATE_FILE,
    "events.out.tfevents.*",
    "hparams.yaml",
    "trainer_state.json",
    ".hydra/config.yaml",
)
# A directory of runs may have these too.
_WEAK_RUN_PATTERNS = ("config.*", "params.json", "args.yaml", "metrics.*", "checkpoint-*/trainer_state.json")
# Subdirectories of a run that contain the same kinds of file as a run.
_RUN_COMPONENT_NAME = re.compile(r"checkpoint-\d+|train|eval|val|validation|test")


def is_run_directory(directory: str, markers: Iterable[str]) -> bool:
    """Return whether `directory` has a run's files or one of `markers`, and no subdirectory of it was ever pushed."""
    patterns = (*_STRONG_RUN_PATTERNS, *map(glob.escape, markers))
    return _has_matching_file(directory, patterns) and not _has_matching_file(directory, [f"*/{RUN_STATE_FILE}"])


def find_child_runs(directory: str, markers: Iterable[str]) -> list[str]:
    """Return the subdirectories of `directory` with a run's files or one of `markers`, unless it is a run itself."""
    if is_run_directory(directory, markers):
        return []
    patterns = (*_STRONG_RUN_PATTERNS, *_WEAK_RUN_PATTERNS, *map(glob.escape, markers))
    run_paths = []
    for name in sorted(os.listdir(directory)):
        path = os.path.join(directory, name)
        if not _RUN_COMPONENT_NAME.fullmatch(name) and _has_matching_file(path, patterns):
            run_paths.append(path)
    if len(run_paths) <= 1 and _has_matching_file(directory, _WEAK_RUN_PATTERNS):
        return []
    return run_paths


def measure_nested_runs(scan: Scan, markers: Iterable[str]) -> tuple[int, int]:
    """Return the minimum depth and the count of the directories in `scan` that are evidently runs, or (0, 0).

    The evidence is a `.hydra` directory, or one of `markers` in more than one directory.
    """
    indicator_names = {_HYDRA_DIRECTORY, *markers}
    if not indicator_names.isdisjoint(scan.entries):
        return 0, 0
    run_paths = set()
    has_hydra_run = False
    for path in scan.entries:
        parent, _, name = path.rpartition("/")
        if name in indicator_names:
            run_paths.add(parent)
            has_hydra_run |= name == _HYDRA_DIRECTORY
    if len(run_paths) <= 1 and not has_hydra_run:
        return 0, 0
    return min(path.count("/") for path in run_paths) + 1, len(run_paths)


def _has_matching_file(directory: str, patterns: Iterable[str]) -> bool:
    for pattern in patterns:
        if any(map(os.path.isfile, glob.iglob(os.path.join(glob.escape(directory), pattern)))):
            return True
    return False
