"""Applies the [clean] policy to runs that a sync pass has just found to be archived."""

import logging
import os
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from artsync._commands.clean.cleaner import clean_run, create_unverified_error
from artsync._commands.clean.preconditions import CleanOptions
from artsync._context import Context
from artsync._disk import find_existing_ancestor
from artsync._errors import ArtsyncError, LockTimeoutError, translate_os_errors, wrap_unexpected_error
from artsync._units import format_count, format_names, format_size

# A run with this file is never cleaned automatically.
KEEP_FILE = ".artsync-keep"

log = logging.getLogger(__name__)


class ArchivedRun(NamedTuple):
    """A run whose archive is up to date. Instances sort from oldest to newest."""

    # When it was last changed or pulled.
    change_time: float
    fingerprint: str


class CleanOutcome(NamedTuple):
    """The outcome of the policy for the run at `path`. `summary` is empty if nothing was removed."""

    path: Path
    summary: str
    error: ArtsyncError | None = None


def apply_clean_policy(
    context: Context, archived_runs: Mapping[Path, ArchivedRun], dry_run: bool
) -> Iterator[CleanOutcome]:
    """Apply `keep_last`, then `min_free`, to the `archived_runs` older than `min_age`. `dry_run` only plans."""
    cleaner = _PolicyCleaner(context, archived_runs, dry_run)
    if context.config.keep_last:
        yield from cleaner.apply_keep_last(context.config.keep_last)
    if context.config.min_free:
        for paths in _group_by_device(archived_runs):
            try:
                with translate_os_errors(f"measure the free space of {paths[0].parent}"):
                    yield from cleaner.apply_min_free(paths)
            except ArtsyncError as error:
                yield CleanOutcome(paths[0], "", error)


def clean_live_run(context: Context, path: Path) -> CleanOutcome | None:
    """Clean the live run at `path` after a snapshot. Checkpoints that are not archived yet stay until the next one."""
    config = context.config
    if not config.cleans_live_runs or os.path.lexists(path / KEEP_FILE):
        return None
    try:
        with translate_os_errors(f"clean {path}"):
            is_disk_low = config.min_free and _get_space_deficit(context, path) > 0
            keep_last = 1 if is_disk_low else config.keep_last
            if not keep_last:
                return None
            result = clean_run(context, path, CleanOptions(keep_last, live=True, lock_timeout_seconds=0))
    except LockTimeoutError:
        return None
    except Exception as error:
        return CleanOutcome(path, "", wrap_unexpected_error(error))

    removed_paths = []
    for decision in result.plan:
        if decision.action == "remove" and decision.files[0] in result.removed:
            removed_paths.append(decision.path)
    if not removed_paths:
        return CleanOutcome(path, "")
    return CleanOutcome(path, f"removed {format_names(removed_paths)} and freed {format_size(result.bytes_freed)}")


class _PolicyCleaner:
    """One pass of the policy over `archived_runs`."""

    def __init__(self, context: Context, archived_runs: Mapping[Path, ArchivedRun], dry_run: bool) -> None:
        self._context = context
        self._archived_runs = archived_runs
        self._dry_run = dry_run
        now = context.clock.now()
        self._eligible_paths = {
            path for path, run in archived_runs.items() if now - run.change_time >= context.config.min_age
        }
        # In a dry run, the bytes that each run's cleanup would free.
        self._planned_bytes: dict[Path, int] = defaultdict(int)

    def apply_keep_last(self, keep_last: int) -> Iterator[CleanOutcome]:
        """Remove all but `keep_last` checkpoints from each eligible run."""
        state = self._context.state
        for path in self._select_eligible(self._archived_runs):
            cache_entry = {"fingerprint": self._archived_runs[path].fingerprint, "keep_last": keep_last}
            if state.get("trimmed", str(path)) == cache_entry:
                continue
            if outcome := self._clean_directory(path, keep_last):
                if not outcome.error and not outcome.summary:
                    state.put("trimmed", str(path), cache_entry)  # So that later passes do not read its checkpoints.
                yield outcome

    def apply_min_free(self, paths: list[Path]) -> Iterator[CleanOutcome]:
        """Remove whole runs among `paths`, which are on one device, until it has `min_free` bytes free."""
        context = self._context
        for path in self._select_eligible(paths):
            if _get_space_deficit(context, path) <= self._sum_planned_bytes(paths):
                break
            if outcome := self._clean_directory(path, None):
                yield outcome
        deficit_bytes = _get_space_deficit(context, paths[0]) - self._sum_planned_bytes(paths)
        if deficit_bytes > 0:
            hint = " Runs that are still training are cleaned only with while_running."
            log.warning(
                "The disk of %s is %s short of min_free, and no other run there may be cleaned yet.%s",
                paths[0].parent,
                format_size(deficit_bytes),
                "" if context.config.while_running else hint,
            )

    def _select_eligible(self, paths: Iterable[Path]) -> list[Path]:
        """Return those of `paths` that are older than `min_age`, oldest first."""
        return sorted((path for path in paths if path in self._eligible_paths), key=self._archived_runs.__getitem__)

    def _sum_planned_bytes(self, paths: list[Path]) -> int:
        return sum(self._planned_bytes[path] for path in paths) if self._dry_run else 0

    def _clean_directory(self, path: Path, keep_last: int | None) -> CleanOutcome | None:
        """Clean the run at `path`, or return None if it is protected, gone or busy."""
        if os.path.lexists(path / KEEP_FILE) or not os.path.isdir(path):
            return None
        options = CleanOptions(
            keep_last, self._dry_run, lock_timeout_seconds=0, min_age_seconds=self._context.config.min_age
        )
        try:
            with translate_os_errors(f"clean {path}"):
                result = clean_run(self._context, path, options)
        except LockTimeoutError:
            return None
        except Exception as error:
            return CleanOutcome(path, "", wrap_unexpected_error(error))

        freed_size = format_size(result.bytes_freed)
        if not self._dry_run:
            summary = f"freed {freed_size}; to undo: {result.undo}" if result.removed else ""
            return CleanOutcome(path, summary, create_unverified_error(result))
        self._planned_bytes[path] = result.bytes_freed
        removed_paths = [decision.path for decision in result.plan if decision.action == "remove"]
        if not removed_paths:
            return CleanOutcome(path, "")
        subject = "the whole run"
        if keep_last:
            subject = f"{format_count(len(removed_paths), 'checkpoint')} ({', '.join(removed_paths)})"
        return CleanOutcome(path, f"would remove {subject} and free {freed_size}")


def _get_space_deficit(context: Context, path: Path) -> int:
    """Return how many bytes the disk of `path` is short of `min_free`. It is negative if there is more."""
    return (context.config.min_free or 0) - shutil.disk_usage(find_existing_ancestor(path)).free


def _group_by_device(paths: Iterable[Path]) -> list[list[Path]]:
    paths_by_device = defaultdict(list)
    for path in paths:
        with suppress(OSError):
            device = path.stat().st_dev
            paths_by_device[device].append(path)
    return list(paths_by_device.values())
