"""`artsync push`: pushes the given directories."""

from dataclasses import replace
from pathlib import Path

import click

from artsync._cli import options
from artsync._cli.command import define_command
from artsync._cli.push_report import PushReport
from artsync._cli.session import Session
from artsync._destination import add_zip_suffix
from artsync._errors import UsageError
lazy from artsync._service.push_executor import push_runs
lazy from artsync._sync.local_run import PushOptions


@define_command(
    "push",
    click.argument("directories", metavar="DIR...", nargs=-1, required=True, type=options.DIRECTORY),
    options.archive_name,
    click.option("--force", is_flag=True, help="Replace another run's archive, keeping a dated copy."),
    click.option("--prune", is_flag=True, help="Drop from the archive what is no longer on disk."),
    options.dry_run,
    options.wait,
    options.node,
    *options.UPLOAD_OPTIONS,
    examples=["artsync push logs/ex/run1", "artsync push lightning_logs/version_0 --name bert --to /mnt/nas"],
)
def push_command(
    session: Session,
    directories: tuple[str, ...],
    name: str | None,
    force: bool,
    prune: bool,
    dry_run: bool,
    wait: float | None,
) -> int:
    """Zip each directory and upload it, finished or not.

    The archive of the same name is updated, or created. An unchanged run costs no upload.
    """
    if name is not None and len(directories) > 1:
        raise UsageError("--name names one archive. Give one directory with it.")
    archive_name = None if name is None else add_zip_suffix(name)
    # This precedes the first use of the lazy imports, so that they overlap the sign-in.
    context = session.create_context(connect_early=True)
    push_options = PushOptions(archive_name, force, prune, dry_run)
    if wait is not None:
        push_options = replace(push_options, lock_timeout_seconds=wait)
    paths = [Path(directory) for directory in directories]
    report = PushReport(session, is_explicit=True)
    push_runs(context, paths, push_options, report.add_outcome)
    report.outcomes.sort(key=lambda outcome: paths.index(Path(outcome.result.run)))
    return report.finish_report()
