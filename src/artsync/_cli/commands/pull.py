"""`artsync pull`: restores an archive, or each archive in a folder."""

import logging
import os
from dataclasses import asdict
from pathlib import Path

import click

from artsync._cli import options
from artsync._cli.command import define_command
from artsync._cli.output import print_json
from artsync._cli.session import Session
from artsync._errors import ArtsyncError, NoSuchArchive, UnavailableError
from artsync._results import PullResult
from artsync._units import format_count, format_size
lazy from artsync._commands.listing import resolve_archive_or_folder, select_run_archives
lazy from artsync._commands.node_pull import pull_as_node
lazy from artsync._commands.pull import get_default_directory, get_relative_directory
lazy from artsync._storage.base import ObjectInfo
lazy from artsync._sync.pull_input import PullOptions
lazy from artsync._sync.selection import PullSelection

log = logging.getLogger(__name__)


def _complete_checkpoint(_context: click.Context, _parameter: click.Parameter, prefix: str) -> list[str]:
    return [keyword for keyword in ("latest", "best") if keyword.startswith(prefix)]


@define_command(
    "pull",
    click.argument("name", metavar="NAME|FOLDER"),
    click.argument("directory", metavar="[DIR]", required=False, type=options.DIRECTORY),
    click.option("--resume", is_flag=True, help="Restore all but the older checkpoints."),
    click.option(
        "--checkpoint",
        metavar="WHICH",
        multiple=True,
        shell_complete=_complete_checkpoint,
        help="Restore this checkpoint: latest, best or a step. May be repeated.",
    ),
    click.option("--weights-only", is_flag=True, help="With --checkpoint: no optimizer, scheduler or RNG files."),
    click.option(
        "--only",
        metavar="GLOB",
        multiple=True,
        help="Restore only what matches, as in .gitignore. With --checkpoint, both are restored; "
        "to get less of a checkpoint, use --weights-only.",
    ),
    options.at,
    click.option("--detach", is_flag=True, help="Do not make DIR the archive's directory."),
    click.option("--force", is_flag=True, help="Overwrite files that differ."),
    options.node,
    *options.DOWNLOAD_OPTIONS,
    examples=["artsync pull run1", "artsync pull run1 logs/ex/run1 --resume", "artsync pull sweep --checkpoint best"],
)
def pull_command(
    session: Session,
    name: str,
    directory: str | None,
    resume: bool,
    checkpoint: tuple[str, ...],
    weights_only: bool,
    only: tuple[str, ...],
    at: str | None,
    detach: bool,
    force: bool,
) -> int:
    """Restore an archive, a part of it, or a folder of them.

    DIR becomes the run's directory. By default it is the last part of NAME, here. Every file is checked.
    The FOLDER / is the whole destination.
    """
    context = session.context
    pull_options = PullOptions(PullSelection(only, checkpoint, resume, weights_only), force, detach, at)
    source = context.repository.list_archives() if name == "/" else resolve_archive_or_folder(context, name)
    output_directory = Path(os.path.expanduser(directory or get_default_directory(name)))
    if isinstance(source, list):
        return _pull_folder(session, name, source, output_directory, pull_options)
    result = pull_as_node(context, source, output_directory, pull_options)
    _print_result(session, result)
    if session.is_json:
        print_json(asdict(result))
    return 0


def _pull_folder(
    session: Session, folder_name: str, heads: list[ObjectInfo], output_directory: Path, pull_options: PullOptions
) -> int:
    """Restore each run among `heads` below `output_directory`. Only an outage stops the remaining ones."""
    context = session.context
    run_heads = select_run_archives(heads)
    if not run_heads:
        raise NoSuchArchive(
            f"There is no archive in {folder_name} at {context.store.display_name}. `artsync ls` lists what is there."
        )
    results = []
    for head in run_heads:
        try:
            run_directory = output_directory / get_relative_directory(folder_name, head)
            result = pull_as_node(context, head, run_directory, pull_options)
        except UnavailableError:
            raise
        except ArtsyncError as error:
            log.error("%s", error)
            continue
        results.append(result)
        _print_result(session, result)
    if session.is_json:
        print_json([asdict(result) for result in results])
    return int(len(results) < len(run_heads))


def _print_result(session: Session, result: PullResult) -> None:
    if result.files:
        amount = f"{format_count(result.files, 'file')} ({format_size(result.bytes_written)})"
        session.print_info(f"{result.dir}: restored {amount} from {result.name}")
    else:
        session.print_info(f"{result.dir}: nothing to restore from {result.name}; it is all there")
    for path in dict.fromkeys(result.checkpoints):
        session.print_info(f"  {path}")
