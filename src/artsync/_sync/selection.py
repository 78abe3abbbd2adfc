"""Selects the files of an archive that a pull restores."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from artsync._checkpoints import Checkpoint, CheckpointCatalog, list_inference_files
from artsync._errors import ArtsyncError, UsageError, format_list
from artsync._planning.deferral import list_incomplete_checkpoints
from artsync._tree import Entry, iterate_parents
from artsync._workspace.cleanup_plan import find_checkpoints_beyond_last
from artsync._workspace.glob_patterns import PatternSet, parse_patterns
from artsync._workspace.transient_files import get_database_path, is_temporary_path

ROLES = ("latest", "best")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PullSelection:
    """The files that the user asks for. With no field set, that is all of them."""

    # Patterns, as in `.gitignore`.
    only: Sequence[str] = ()
    # Each is "latest", "best", a step or a path.
    checkpoints: Sequence[str] = ()
    resume: bool = False
    weights_only: bool = False

    def __post_init__(self) -> None:
        if self.weights_only and (self.resume or not self.checkpoints):
            raise UsageError("--weights-only goes with --checkpoint, as in --checkpoint best, and not with --resume.")

    @property
    def is_everything(self) -> bool:
        """Whether the whole archive is selected."""
        return not (self.only or self.checkpoints or self.resume)


def select_files(
    archive_name: str,
    entries: Mapping[str, Entry],
    get_catalog: Callable[[], CheckpointCatalog],
    selection: PullSelection,
) -> tuple[set[str], list[Checkpoint]]:
    """Return the paths in `entries` that `selection` asks for, and the checkpoints that it names.

    `get_catalog` returns the checkpoints of the archive `archive_name`, and is called only if they are needed.
    """
    if selection.is_everything:
        return set(entries), []
    paths: set[str] = set()
    for pattern in selection.only:
        paths.update(_match_pattern(archive_name, entries, pattern))
    checkpoints = [_choose_checkpoint(get_catalog(), selector, archive_name) for selector in selection.checkpoints]
    if selection.resume:
        paths.update(_list_resume_paths(entries, get_catalog()))
        if latest := get_catalog().latest:
            checkpoints.append(latest)
    for checkpoint in checkpoints:
        files = (
            list_inference_files(checkpoint)
            if selection.weights_only
            else (*checkpoint.files, *checkpoint.dependencies)
        )
        paths.update(path for path in files if path in entries)

    is_automatic_choice = selection.resume or any(selector.lower() in ROLES for selector in selection.checkpoints)
    if is_automatic_choice or any(checkpoint.validation_error for checkpoint in checkpoints):
        for warning in get_catalog().warnings:
            log.warning("%s: %s", archive_name, warning)
    # A database's journal may hold all of its rows.
    paths |= {path for path in entries if get_database_path(path, entries) in paths}
    paths |= {parent for path in paths for parent in iterate_parents(path)}
    return paths, checkpoints


def _list_resume_paths(entries: Mapping[str, Entry], catalog: CheckpointCatalog) -> list[str]:
    """Skip the older checkpoints, and the incomplete ones, which would be in the way of the trainer's next save."""
    skipped_paths = {path for path, entry in entries.items() if entry.kind == "dir" and is_temporary_path(path)}
    for checkpoint in (*find_checkpoints_beyond_last(entries, catalog, 1), *list_incomplete_checkpoints(catalog)):
        skipped_paths.update((checkpoint.path, *checkpoint.files))
    return [path for path in entries if skipped_paths.isdisjoint((path, *iterate_parents(path)))]


def _match_pattern(archive_name: str, entries: Mapping[str, Entry], pattern: str) -> list[str]:
    patterns = PatternSet(parse_patterns([pattern]))
    matches = {path for path, entry in entries.items() if patterns.is_match(path, is_directory=entry.kind == "dir")}
    paths = [path for path in entries if path == pattern or not matches.isdisjoint((path, *iterate_parents(path)))]
    if not paths:
        raise ArtsyncError(f"Nothing in {archive_name} matches '{pattern}'. `artsync ls NAME` lists its files.")
    return paths


def _choose_checkpoint(catalog: CheckpointCatalog, selector: str, archive_name: str) -> Checkpoint:
    keyword = selector.strip().lower()
    complete = [checkpoint for checkpoint in catalog.checkpoints if checkpoint.complete]
    if keyword not in ROLES and not keyword.isdecimal():
        for checkpoint in complete:
            if checkpoint.path == selector.rstrip("/"):
                return checkpoint
        raise UsageError(f"--checkpoint takes latest, best, a step or a complete checkpoint's path, not '{selector}'.")
    if not complete:
        raise ArtsyncError(f"{archive_name} has no complete checkpoint. `artsync checkpoints` shows what it has.")

    complete.reverse()
    if keyword.isdecimal():
        match = next((checkpoint for checkpoint in complete if checkpoint.step == int(keyword)), None)
        problem = f"no complete checkpoint at step {keyword}. These are complete"
    else:
        match = catalog.best if keyword == "best" else catalog.latest
        problem = "no record of its best checkpoint. Set best_metric in the config, or choose one of these by its step"
    if not match:
        raise ArtsyncError(f"{archive_name} has {problem}:{format_list(checkpoint.path for checkpoint in complete)}")
    return match
