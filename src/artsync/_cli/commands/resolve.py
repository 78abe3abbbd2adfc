"""`artsync resolve`: prints the checkpoint path of each named experiment."""

import os
import sys

import click

from artsync._cli import options
from artsync._cli.command import define_command
from artsync._cli.output import escape_unprintable, print_json
from artsync._cli.session import Session
lazy from artsync._commands.resolve import resolve_checkpoint, split_names


@define_command(
    "resolve",
    click.argument("names", metavar="NAME[,NAME...]", type=options.DIRECTORY),
    click.option("--best", is_flag=True, help="The best checkpoint, rather than the latest."),
    click.option("--pull", is_flag=True, help="Fetch it if it is not on this machine."),
    *options.DOWNLOAD_OPTIONS,
    examples=['python train.py --resume "$(artsync resolve run1 --pull)"'],
)
def resolve_command(session: Session, names: str, best: bool, pull: bool) -> int:
    """Print each experiment's checkpoint path, one a line.

    It looks in the trainer's [dirs], in the configured runs, and in the current directory.
    """
    context = session.context
    resolved_paths = []
    for name in split_names(context, names, pull):
        resolved_paths.append((name.strip(), resolve_checkpoint(context, name, best, pull)))
    if session.is_json:
        print_json([{"name": name, "path": path} for name, path in resolved_paths])
        return 0
    for _, path in resolved_paths:
        # A program that reads the output needs the exact bytes.
        line = escape_unprintable(path).encode() if sys.stdout.isatty() else os.fsencode(path)
        sys.stdout.buffer.write(line + b"\n")
    return 0
