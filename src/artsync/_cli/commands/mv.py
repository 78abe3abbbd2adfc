"""`artsync mv`: renames archives."""

import logging

import click

from artsync._cli import options
from artsync._cli.command import define_command
from artsync._cli.output import format_url, print_json
from artsync._cli.session import Session
from artsync._errors import ArtsyncError, UnavailableError, UsageError
from artsync._formats.schema import encode_object
lazy from artsync._commands.archive_selection import expand_archive_patterns
lazy from artsync._commands.move import move_archive

log = logging.getLogger(__name__)


@define_command(
    "mv",
    options.names_argument,
    click.argument("new_name", metavar="NEW"),
    examples=["artsync mv version_0 bert/baseline", "artsync mv 'sweep/lr-*' old/"],
)
def mv_command(session: Session, names: tuple[str, ...], new_name: str) -> int:
    """Rename an archive. No bytes move, and its link stays.

    Directories that pushed it follow at their next push. A NEW that ends in / is a folder to move it into, and then
    there may be several names, or quoted patterns.
    """
    matched_names = expand_archive_patterns(session.context, names)
    is_single_name = len(names) == 1 and matched_names == list(names)
    if len(matched_names) > 1 and not new_name.endswith("/"):
        raise UsageError(f"Several archives can only move into a folder. Write {new_name}/ for that.")
    documents = []
    for name in matched_names:
        try:
            result = move_archive(session.context, name, new_name)
        except ArtsyncError as error:
            if is_single_name or isinstance(error, UsageError | UnavailableError):
                raise
            log.error("%s", error)
            continue
        documents.append(encode_object(result))
        session.print_info(f"{result.name} is now {result.new_name}")
        session.print_info(f"  {format_url(result.url)}")
    if session.is_json:
        print_json(documents[0] if is_single_name else documents)
    return int(len(documents) < len(matched_names))
