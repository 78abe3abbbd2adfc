"""`artsync cat`: prints one archived file."""

import codecs
import sys

import click

from artsync._cli import options
from artsync._cli.command import define_command
from artsync._cli.output import escape_unprintable
from artsync._cli.session import Session
from artsync._errors import UsageError
lazy from artsync._commands.describe import read_archived_file


@define_command(
    "cat",
    click.argument("name"),
    click.argument("path"),
    options.at,
    *options.DOWNLOAD_OPTIONS,
    examples=["artsync cat run1 metrics.csv"],
)
def cat_command(session: Session, name: str, path: str, at: str | None) -> int:
    """Print one archived file.

    It is checked as it goes, so damage gives exit status 1 after the output.
    """
    if session.is_json:
        raise UsageError("cat prints the file itself, and has no JSON form.")
    blocks = read_archived_file(session.context, name, path, at)
    if sys.stdout.isatty():
        for text in codecs.iterdecode(blocks, "utf-8", "surrogateescape"):
            sys.stdout.write("\n".join(map(_escape_line, text.split("\n"))))
    else:
        sys.stdout.buffer.writelines(blocks)
    return 0


def _escape_line(line: str) -> str:
    """Escape the control characters of `line` except tabs, and drop the carriage return of a CRLF."""
    fields = line.removesuffix("\r").split("\t")
    return "\t".join(map(escape_unprintable, fields))
