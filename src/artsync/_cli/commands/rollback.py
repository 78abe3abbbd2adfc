"""`artsync rollback`: makes an earlier checkpoint or version the state of a run."""

from dataclasses import asdict

import click

from artsync._cli import options
from artsync._cli.command import define_command
from artsync._cli.output import print_json, print_wrapped
from artsync._cli.session import Session
from artsync._errors import format_list
from artsync._results import RollbackResult
from artsync._units import format_size
lazy from artsync._commands.rollback import roll_back_archive

_MAX_LISTED_PATHS = 50


@define_command(
    "rollback",
    click.argument("name"),
    click.option("--checkpoint", metavar="WHICH", help="Go back to this checkpoint: a step, best, or its path."),
    options.at,
    options.yes,
    options.dry_run,
    *options.DOWNLOAD_OPTIONS,
    examples=["artsync rollback run1 --checkpoint 800", "artsync rollback run1 --at 3h --yes"],
)
def rollback_command(
    session: Session, name: str, checkpoint: str | None, at: str | None, yes: bool, dry_run: bool
) -> int:
    """Make a checkpoint, or an earlier version, the run's state.

    What that abandons goes to a dated copy. The next resume, on any machine, goes on from there.
    """
    result = roll_back_archive(session.context, name, checkpoint, at, dry_run=dry_run or not yes)
    if session.is_json:
        print_json(asdict(result))
    elif result.dry_run or not session.is_quiet:
        _print_result(result)
    return 0


def _print_result(result: RollbackResult) -> None:
    checkpoint = result.checkpoint or "no checkpoint"
    if not result.abandoned and not result.restored:
        print_wrapped(f"{result.name} is there already: a resume gets {checkpoint}.")
        return
    if result.abandoned:
        print_wrapped(f"Abandon:{format_list(result.abandoned, _MAX_LISTED_PATHS)}")
    if result.restored:
        print_wrapped(f"Restore from {result.source}:{format_list(result.restored, _MAX_LISTED_PATHS)}")
    if result.dry_run:
        effects = "keep a dated copy" if result.abandoned else "abandon nothing"
        if result.bytes_to_send:
            effects += f", and download and send up to {format_size(result.bytes_to_send)}"
        print_wrapped(f"{result.name}: a resume would get {checkpoint}. This would {effects}. Add --yes to do it.")
    else:
        copy_note = f" What it abandoned is in {result.dated_copy}." if result.dated_copy else ""
        print_wrapped(f"{result.name}: a resume now gets {checkpoint}.{copy_note}")
