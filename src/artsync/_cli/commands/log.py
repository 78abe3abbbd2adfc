"""`artsync log`: lists the versions of an archive."""

from dataclasses import asdict

import click

from artsync._cli import options
from artsync._cli.command import define_command
from artsync._cli.output import print_json, print_table
from artsync._cli.session import Session
from artsync._units import format_size
lazy from artsync._commands.describe import list_archived_versions
lazy from artsync._repository.history import format_timestamp


@define_command("log", click.argument("name", type=options.DIRECTORY), examples=["artsync log run1"])
def log_command(session: Session, name: str) -> int:
    """List an archive's versions, newest first.

    `pull --at VERSION` restores one, and `rollback` makes it the run's state again.
    """
    versions = list_archived_versions(session.context, name)
    if session.is_json:
        print_json([asdict(version) for version in versions])
        return 0
    rows = []
    for version in versions:
        step = "-" if version.step is None else version.step
        rows.append(
            (version.version, format_timestamp(version.time), step, format_size(version.size), version.host or "")
        )
    print_table(rows, right_aligned=[2, 3], header=("VERSION", "TIME", "STEP", "SIZE", "HOST"))
    return 0
