"""The options and arguments that several commands share. Each is a click decorator."""

import signal
from collections.abc import Callable
from typing import Any

import click

from artsync._config import values
from artsync._config.node import parse_node
from artsync._units import parse_duration, parse_duration_with_unit

type Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

_SETTLE_HELP = "Quiet time after a sign of the end (5s)."
_IDLE_HELP = "Quiet time that ends a run (15m), or never."


class _NonEmptyPath(click.Path):
    """A name or path that completes like a directory. An unset shell variable must not mean the working directory."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not value:
            self.fail("it is empty. Is a shell variable unset?", param, ctx)
        return value


def _create_option(flag: str, metavar: str, parse_value: Callable[[str], Any], help_text: str) -> Decorator:
    """Return the option `flag`, whose value is converted by `parse_value`. A ValueError becomes a usage error."""

    def convert_value(_context: click.Context, _parameter: click.Parameter, text: str | None) -> Any:
        if text is None:
            return None
        try:
            return parse_value(text)
        except ValueError as error:
            raise click.BadParameter(f"{error}, not {text!r}.") from None

    return click.option(flag, metavar=metavar, callback=convert_value, help=help_text)


def _parse_signal(text: str) -> int:
    try:
        if text.isdecimal():
            return signal.Signals(int(text))
        return signal.Signals["SIG" + text.upper().removeprefix("SIG")]
    except KeyError, ValueError:
        raise ValueError("write a signal's name, such as USR1 or SIGINT") from None


DIRECTORY = _NonEmptyPath(file_okay=False)

roots_argument = click.argument("roots", metavar="[ROOT]...", nargs=-1, type=DIRECTORY)
names_argument = click.argument("names", metavar="NAME...", nargs=-1, required=True)
target_argument = click.argument("target", metavar="DIR|NAME", type=DIRECTORY)
command_argument = click.argument(
    "command", metavar="-- COMMAND...", nargs=-1, required=True, type=click.Path(readable=False)
)

allow_flagged = click.option(
    "--allow-flagged", is_flag=True, default=None, help="Download what Drive flags as malware."
)
archive_keep = _create_option(
    "--archive-keep", "WHICH", values.parse_archive_keep, "Checkpoints to keep archived: trainer, all or N."
)
archive_name = click.option("--name", metavar="NAME", help="The archive's name. The directory remembers it.")
at = click.option("--at", metavar="WHEN", help="An earlier version: its id in `log`, a time, or an age such as 3h.")
best_metric = _create_option("--best-metric", "KEY:min|max", values.parse_metric, "Choose the best by this metric.")
dry_run = click.option("--dry-run", is_flag=True, help="Say what would be done, and do nothing.")
every = _create_option("--every", "TIME", values.parse_interval, "Time between polls of the archive (30s).")
exclude = click.option("--exclude", metavar="GLOB", multiple=True, help="Leave out what matches, as in .gitignore.")
idle = _create_option("--idle", "TIME", values.parse_idle, _IDLE_HELP)
idle_with_unit = _create_option("--idle", "TIME", values.parse_idle_with_unit, _IDLE_HELP)
keep_last = _create_option(
    "--keep-last", "N", values.parse_count, "Keep N checkpoints on disk, once the others are safe."
)
layout = _create_option("--layout", "whole|parts", values.parse_layout, "One zip, or only what changed.")
limit_rate = _create_option("--limit-rate", "RATE", values.parse_rate, "Bytes a second, such as 20M.")
node = _create_option("--node", "I/N|auto", parse_node, "This is machine I of N that write one run to their own disks.")
rescan = _create_option("--rescan", "TIME", values.parse_interval, "Time between full scans (60s).")
settle = _create_option("--settle", "TIME", parse_duration, _SETTLE_HELP)
settle_with_unit = _create_option("--settle", "TIME", parse_duration_with_unit, _SETTLE_HELP)
snapshot_every = _create_option(
    "--snapshot-every", "WHEN", values.parse_schedule, "Also push unfinished runs: 20m, checkpoint, or both."
)
stop_signal = _create_option(
    "--stop-signal", "NAME", _parse_signal, "What the trainer gets for a SIGTERM, such as USR1."
)
transfers = _create_option("--transfers", "N", values.parse_transfers, "Connections to move data on (8).")
wait = _create_option("--wait", "TIME", parse_duration, "How long to wait for another artsync (30s).")
yes = click.option("-y", "--yes", is_flag=True, help="Do it. Without this, only the plan is printed.")

UPLOAD_OPTIONS = (exclude, layout, archive_keep, limit_rate, transfers)
DOWNLOAD_OPTIONS = (limit_rate, transfers, allow_flagged)
SYNC_OPTIONS = (*UPLOAD_OPTIONS, settle, idle, snapshot_every)
COMMON_OPTIONS = (
    click.option("--to", type=DIRECTORY, metavar="DEST", help="drive:PATH, a Drive URL, s3://BUCKET, or a folder."),
    click.option("--config", type=click.Path(readable=False), metavar="FILE", help="The config file to use."),
    click.option("--json", is_flag=True, help="Print the results as JSON."),
    click.option("-q", "--quiet", is_flag=True, help="Report only warnings and errors."),
    click.option("-v", "--verbose", is_flag=True, help="Report more."),
)
