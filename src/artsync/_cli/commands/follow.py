"""`artsync follow`: runs a command on each new checkpoint of an archive."""

import os
from collections import Counter
from pathlib import Path

import click

from artsync._cli import options
from artsync._cli.command import WrapperCommand, define_command
from artsync._cli.output import format_action_counts, print_json
from artsync._cli.session import Session
from artsync._destination import validate_archive_name
from artsync._errors import UsageError
from artsync._formats.schema import encode_object
lazy from artsync._commands.pull import get_default_directory
lazy from artsync._service.follow import Follower, FollowResult

_DEFAULT_POLL_INTERVAL_SECONDS = 30


class _FollowCommand(WrapperCommand):
    """Hides the arguments after `--` from click, which would parse the first as an omitted DIR."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if "--" in args:
            command_index = args.index("--") + 1
            ctx.meta["command"] = tuple(args[command_index:])
            args = args[:command_index]
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "-- COMMAND..."]


@define_command(
    "follow",
    click.argument("name", metavar="NAME"),
    click.argument("directory", metavar="[DIR]", required=False, type=options.DIRECTORY),
    options.every,
    *options.DOWNLOAD_OPTIONS,
    examples=["artsync follow run1 -- python eval.py {checkpoint}"],
    command_class=_FollowCommand,
)
def follow_command(session: Session, name: str, directory: str | None, every: float | None) -> int:
    """Run a command on each new checkpoint of an archive.

    Each is fetched into DIR, given as {checkpoint} and $ARTSYNC_CHECKPOINT, and freed. It ends after the run has,
    with status 1 if the command ever failed. Started again with the same DIR, it repeats none.
    """
    command = click.get_current_context().meta["command"]
    if not command:
        raise UsageError("Give the command after --, as in: artsync follow run1 -- python eval.py {checkpoint}")
    action_counts = Counter[str]()

    def print_result(result: FollowResult) -> None:
        action_counts[result.action] += 1
        if session.is_json:
            print_json(encode_object(result), single_line=True)
        elif result.action == "done":
            session.print_info(f"{result.checkpoint}: done")

    if not directory:
        archive_name = validate_archive_name(name.rstrip("/"))
        directory = f"{get_default_directory(archive_name)}-follow"
    download_directory = Path(os.path.expanduser(directory))
    poll_interval_seconds = every or _DEFAULT_POLL_INTERVAL_SECONDS
    Follower(session.context, name, download_directory, command, poll_interval_seconds, print_result).run()
    session.print_info(f"{name} has ended: {format_action_counts(action_counts) or 'nothing new'}.")
    return int("failed" in action_counts)
