"""`artsync trim`: deletes the history and old checkpoints of archives."""

import click

from artsync._cli import options
from artsync._cli.command import define_command
from artsync._cli.removal_report import run_removals
from artsync._cli.session import Session
from artsync._units import format_size
lazy from artsync._commands.archive_selection import RemovalResult
lazy from artsync._commands.trim import trim_archive


@define_command(
    "trim",
    options.names_argument,
    click.option("--keep-last", type=int, metavar="N", help="Keep the last N checkpoints, the latest and the best."),
    options.yes,
    options.dry_run,
    *options.DOWNLOAD_OPTIONS,
    examples=["artsync trim run1 --keep-last 1", "artsync trim 'sweep/*' --keep-last 1 --yes"],
)
def trim_command(session: Session, names: tuple[str, ...], keep_last: int | None, yes: bool, dry_run: bool) -> int:
    """Drop archives' history and old checkpoints, and give the space back.

    They are gone for good, unless a directory or a dated copy has them. Without --keep-last, only the history goes.
    A NAME may be a quoted pattern.
    """
    is_dry_run = dry_run or not yes

    def apply_removal(name: str) -> RemovalResult:
        return trim_archive(session.context, name, keep_last, dry_run=is_dry_run)

    return run_removals(session, names, is_dry_run, apply_removal, _format_summary)


def _format_summary(removal: RemovalResult) -> str:
    size = format_size(removal.bytes_freed)
    if removal.dry_run:
        return f"this would free about {size}. Add --yes to do it."
    return f"freed about {size}."
