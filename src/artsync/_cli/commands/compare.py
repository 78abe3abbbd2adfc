"""`artsync compare`: prints the metrics and settings of several runs side by side."""

import logging
import os
import re
import shutil
import sys

import click

from artsync._cli import options
from artsync._cli.command import define_command
from artsync._cli.output import escape_unprintable, print_json, print_lines, replace_non_finite_numbers
from artsync._cli.session import Session
from artsync._destination import escape_name
lazy from artsync._analysis import comparison, ranking
lazy from artsync._commands.compare import collect_compared_runs, warn_about_missing_metrics

_CONDITION = re.compile(r"\s*([^=<>!\s][^=<>!]*?)\s*==?(.*)", re.DOTALL)

log = logging.getLogger(__name__)


def _parse_conditions(
    _context: click.Context, _parameter: click.Parameter, arguments: tuple[str, ...]
) -> list[tuple[str, str]]:
    conditions = []
    for argument in arguments:
        match = _CONDITION.fullmatch(argument)
        if not match:
            raise click.BadParameter(f"write KEY=VALUE, as in lr=1e-3, not '{argument}'.")
        conditions.append((match[1], match[2]))
    return conditions


@define_command(
    "compare",
    click.argument("targets", metavar="[NAME|FOLDER|DIR]...", nargs=-1, type=options.DIRECTORY),
    click.option("--sort", "sort_key", metavar="KEY[:min|max]", help="Order by each run's best value of this."),
    click.option(
        "--where",
        "conditions",
        metavar="KEY=VALUE",
        multiple=True,
        callback=_parse_conditions,
        help="Only runs with this setting. May be repeated.",
    ),
    click.option("--names", "names_only", is_flag=True, help="Print only the names, for xargs."),
    examples=[
        "artsync compare sweep --sort val_loss:min",
        "artsync compare logs/ex/run1 run2",
        "artsync compare sweep --where lr=1e-3 --names",
    ],
)
def compare_command(
    session: Session,
    targets: tuple[str, ...],
    sort_key: str | None,
    conditions: list[tuple[str, str]],
    names_only: bool,
) -> int:
    """Show runs side by side: metrics, and settings that differ.

    With no argument, every archive is compared. No checkpoint is read.
    """
    runs, errors = collect_compared_runs(session.context, targets)
    for error in errors:
        log.error("%s", error)
    rows = ranking.filter_rows([run.row for run in runs], conditions)
    if sort_key or not names_only:
        warn_about_missing_metrics(rows)

    if session.is_json and names_only:
        print_json([document["name"] for document in comparison.build_comparison_json(rows, sort_key)])
    elif session.is_json:
        outcomes_by_name = {run.row.name: run.outcome for run in runs}
        documents = []
        for document in comparison.build_comparison_json(rows, sort_key):
            documents.append(document | {"outcome": outcomes_by_name[document["name"]]})
        print_json(replace_non_finite_numbers(documents))
    elif rows and names_only:
        for document in comparison.build_comparison_json(rows, sort_key):
            click.echo(_encode_for_xargs(document["name"]))
    elif rows:
        terminal_width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
        print_lines(comparison.format_comparison_table(rows, sort_key, terminal_width))
    elif not errors:
        log.info("No run has those settings." if runs else "There are no runs to compare.")
    return int(bool(errors))


def _encode_for_xargs(name: str) -> bytes:
    """Return `name` as xargs reads one argument. Unescaped, `my run` would be the names of two other runs."""
    # Tabs, line breaks and bytes that are not UTF-8 cannot harm a terminal, so they stay as they are.
    text = re.sub(r"[^\t\n\udca0-\udcff]+", lambda match: escape_unprintable(match[0]), escape_name(name))
    return os.fsencode(re.sub(r"""[ \t\n'"\\]""", r"\\\g<0>", text))
