"""`artsync clean`: deletes local files that the archive holds."""

import logging
from dataclasses import asdict
from pathlib import Path

import click

from artsync._cli import options
from artsync._cli.command import define_command
from artsync._cli.output import print_json, print_line, print_path_table, print_wrapped
from artsync._cli.session import Session
from artsync._errors import ArtsyncError, UsageError
from artsync._results import CleanResult
from artsync._units import format_count, format_size
lazy from artsync._commands.clean.cleaner import create_unverified_error
lazy from artsync._commands.clean.preconditions import CleanOptions
lazy from artsync._service.cleanup import clean_run

_MAX_TABLE_ROWS = 50

log = logging.getLogger(__name__)


@define_command(
    "clean",
    click.argument("directories", metavar="DIR...", nargs=-1, required=True, type=options.DIRECTORY),
    click.option("--keep-last", type=int, metavar="N", help="Keep the last N checkpoints, the latest and the best."),
    click.option("--all", "remove_all", is_flag=True, help="Remove the whole run."),
    click.option("-y", "--yes", is_flag=True, help="Delete. Without this, only the plan is printed."),
    click.option("--force", is_flag=True, help="Allow an unfinished run, or a FUSE destination."),
    options.dry_run,
    options.settle_with_unit,
    options.idle_with_unit,
    examples=["artsync clean logs/ex/run1 --keep-last 2", "artsync clean logs/ex/run1 --all --yes"],
)
def clean_command(
    session: Session,
    directories: tuple[str, ...],
    keep_last: int | None,
    remove_all: bool,
    yes: bool,
    force: bool,
    dry_run: bool,
) -> int:
    """Free disk space, deleting only what the archive holds.

    Each file is compared with the archive just before it is deleted. What cannot be verified stays, and the exit
    status is 1.
    """
    if remove_all == (keep_last is not None):
        raise UsageError("Give either --keep-last N or --all.")
    context = session.context
    is_dry_run = dry_run or not yes
    exit_status = 0
    documents = []
    for directory in directories:
        try:
            result = clean_run(context, Path(directory), CleanOptions(keep_last, dry_run=is_dry_run, force=force))
            error = create_unverified_error(result)
        except UsageError:
            raise
        except ArtsyncError as clean_error:
            result = CleanResult(directory, "", is_dry_run, [])
            error = clean_error
        if error:
            log.error("%s", error)
            exit_status = max(exit_status, error.exit_status)
        if session.is_json:
            documents.append(asdict(result) | {"error": str(error) if error else None})
        elif result.name and (is_dry_run or not session.is_quiet):
            _print_plan(result, remove_all)
            _print_summary(result)
    if session.is_json:
        print_json(documents)
    return exit_status


def _print_plan(result: CleanResult, remove_all: bool) -> None:
    row_count = len(result.plan)
    if remove_all:  # The checkpoints come first in the plan, and are all printed.
        checkpoint_count = sum(decision.files != (decision.path,) for decision in result.plan)
        row_count = max(_MAX_TABLE_ROWS, checkpoint_count)
    rows = []
    for decision in result.plan[:row_count]:
        if decision.files[0] in result.unproved:
            rows.append(("stays", format_size(decision.size), decision.path, "not verified"))
        else:
            reason = "" if remove_all else decision.reason
            rows.append((decision.action, format_size(decision.size), decision.path, reason))
    if omitted_count := len(result.plan) - len(rows):
        rows.append(("", "", f"and {omitted_count:,} more", "--json lists all"))
    print_path_table(rows, right_aligned=[1])
    for note in result.left_out:
        print_wrapped(f"Not in the archive: {note}.")


def _print_summary(result: CleanResult) -> None:
    freed_size = format_size(result.bytes_freed)
    if not any(decision.action == "remove" for decision in result.plan):
        summary = "nothing to remove."
    elif result.dry_run and result.obstacle:
        summary = f"this would free {freed_size}. But as things are, it would be refused:\n  {result.obstacle}"
    elif result.dry_run:
        summary = f"this would free {freed_size}. Add --yes to do it."
    elif result.undo:
        summary = (
            f"freed {freed_size}. The {format_count(len(result.removed), 'file')} can be pulled from {result.name}:"
        )
    else:
        summary = f"freed {freed_size}."
    print_wrapped(f"{result.run}: {summary}")
    if result.undo:
        print_line(f"  {result.undo}")
