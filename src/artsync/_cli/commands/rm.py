"""`artsync rm`: removes archives."""

import click

from artsync._cli import options
from artsync._cli.command import define_command
from artsync._cli.removal_report import run_removals
from artsync._cli.session import Session
from artsync._units import format_size
lazy from artsync._commands.archive_selection import RemovalResult
lazy from artsync._commands.remove import remove_archive

_TRASH_NOTE = "The trash uses quota until it is emptied; --permanent frees it at once."


@define_command(
    "rm",
    options.names_argument,
    click.option("--permanent", is_flag=True, help="Delete for good, rather than to Drive's trash."),
    options.yes,
    options.dry_run,
    examples=["artsync rm run1", "artsync rm run1.20261225T113841Z --permanent --yes"],
)
def rm_command(session: Session, names: tuple[str, ...], permanent: bool, yes: bool, dry_run: bool) -> int:
    """Remove archives.

    They go to Drive's trash, where they use quota until it is emptied. A local folder has none, and needs --permanent.
    A NAME may be a quoted pattern.
    """
    is_dry_run = dry_run or not yes

    def apply_removal(name: str) -> RemovalResult:
        return remove_archive(session.context, name, permanently=permanent, dry_run=is_dry_run)

    def format_summary(removal: RemovalResult) -> str:
        size = format_size(removal.bytes_freed)
        if session.context.store.capabilities.has_trash and not permanent:
            if removal.dry_run:
                return f"this would move {size} to the trash. Add --yes to do it.\n  {_TRASH_NOTE}"
            return f"moved {size} to the trash.\n  {_TRASH_NOTE}"
        if removal.dry_run:
            flags = "--yes" if permanent else "--permanent (a folder has no trash) and --yes"
            return f"this would free {size}, for good. Add {flags} to do it."
        return f"freed {size}."

    return run_removals(session, names, is_dry_run, apply_removal, format_summary)
