"""`artsync copy`: copies archives between destinations."""

import logging
from dataclasses import replace

import click

from artsync._cli import options
from artsync._cli.command import define_command
from artsync._cli.output import print_json
from artsync._cli.session import Session
from artsync._destination import parse_destination_argument
from artsync._formats.schema import encode_object
from artsync._units import format_size
lazy from artsync._commands.copy import copy_archives

log = logging.getLogger(__name__)


@define_command(
    "copy",
    click.argument("names", metavar="[NAME|FOLDER]...", nargs=-1),
    click.option(
        "--from", "source", type=options.DIRECTORY, metavar="SOURCE", required=True, help="Where they are now."
    ),
    *options.DOWNLOAD_OPTIONS,
    examples=["artsync copy --from drive:artsync --to s3://lab/runs", "artsync copy sweep/ --from /nas --to drive:old"],
)
def copy_command(session: Session, names: tuple[str, ...], source: str) -> int:
    """Copy archives to another destination, with history and dated copies.

    With no NAME, all are copied. Nothing passes through the disk, and what is there already is not sent again.
    """
    context = session.context
    source_config = replace(context.config, to=parse_destination_argument(source, "--from"))
    source_context = replace(context, config=source_config)
    results = []
    for result in copy_archives(source_context, context, names):
        results.append(result)
        if result.reason:
            log.error("%s was not copied. %s", result.name, result.reason)
        elif result.bytes_sent:
            session.print_info(f"{result.name}: {result.action} ({format_size(result.bytes_sent)} sent)")
        else:
            session.print_info(f"{result.name}: {result.action}")
    if session.is_json:
        print_json([encode_object(result) for result in results])
    if not results:
        log.warning("There are no archives at %s to copy.", source_context.destination)
    return int(any(result.reason for result in results))
