"""The conditions under which a directory may not be cleaned, whatever its archive contains."""

from collections.abc import Set
from dataclasses import dataclass
from pathlib import Path

from artsync._context import Context
from artsync._errors import LockTimeoutError, RefusedError
from artsync._sync.scanner import Scanner, Workspace
from artsync._workspace.run_lease import find_leased_runs_below, has_active_lease


@dataclass(frozen=True)
class CleanOptions:
    """The parameters of one cleanup."""

    # With None, the whole run is removed.
    keep_last: int | None
    dry_run: bool = False
    force: bool = False
    # The cleanup runs alongside the trainer, so the run need not be finished.
    live: bool = False
    lock_timeout_seconds: float = 30
    # Seconds since the last change or pull. Only the automatic policy sets it.
    min_age_seconds: float = 0


def check_preconditions(context: Context, options: CleanOptions, run: Workspace, interrupted_paths: Set[str]) -> None:
    """Raise an error unless `run` may be cleaned with `options`.

    `interrupted_paths` are the files that an interrupted cleanup had begun to delete.
    """
    _check_outside_destination(context, run)
    if options.force:
        return
    if not options.live:
        _check_finished(context, options, run, interrupted_paths)
    # Only a local store is asked, since a dry run must not need credentials.
    if isinstance(context.config.to, Path) and context.store.health.is_cached():
        raise RefusedError(
            f"{context.destination} is on a FUSE mount, where a check may read only a local cache. "
            "Push with --to drive:PATH instead, or clean with --force."
        )


def _check_outside_destination(context: Context, run: Workspace) -> None:
    destination = context.config.to
    if not isinstance(destination, Path):
        return
    if destination.is_relative_to(run.root):
        raise RefusedError(f"The destination {destination} is inside the run {run.root}. Choose one outside it.")
    if run.root.is_relative_to(destination) and any(entry.path.lower().endswith(".zip") for entry in run.scan.files):
        raise RefusedError(
            f"{run.root} is inside the destination {destination}, so its zips may be archives. "
            "Use `artsync rm` for those."
        )


def _check_finished(context: Context, options: CleanOptions, run: Workspace, interrupted_paths: Set[str]) -> None:
    scanner = Scanner(context)
    now = context.clock.now()
    completion = scanner.get_completion_status(run)
    age_seconds = min(completion.idle_seconds, now - run.run_state.pull_time)
    if options.min_age_seconds and age_seconds < options.min_age_seconds:
        raise LockTimeoutError(f"{run.root} has changed within min_age.")

    leased_paths = find_leased_runs_below(run.root, context.state, now)
    leased_paths += [parent for parent in run.root.parents if has_active_lease(parent, context.state, now)]
    if leased_paths:
        # The automatic policy skips a busy run without reporting an error.
        error_class = LockTimeoutError if options.min_age_seconds else RefusedError
        raise error_class(f"`artsync run` holds {leased_paths[0]}. Wait for its end, or clean {run.root} with --force.")

    # An interrupted cleanup may have deleted the file that showed the run to be finished.
    is_resuming_cleanup = not completion.is_leased and all(entry.path in interrupted_paths for entry in run.scan.files)
    reason: str | None = completion.reason
    if completion.is_finished or is_resuming_cleanup:
        reason = scanner.completion_detector.describe_active_writer([run.scan])
    if reason:
        raise RefusedError(f"{run.root} is not finished: {reason}. Wait for its end, or clean it with --force.")
