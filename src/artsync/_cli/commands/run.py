"""`artsync run`: runs a trainer under a supervisor."""

import signal
from pathlib import Path

import click

from artsync._cli import options
from artsync._cli.command import WrapperCommand, define_command
from artsync._cli.push_report import PushReport
from artsync._cli.session import Session
from artsync._errors import UsageError
lazy from artsync._service.launcher import run_trainer


@define_command(
    "run",
    click.argument("directory", metavar="DIR", type=options.DIRECTORY),
    options.command_argument,
    *options.UPLOAD_OPTIONS,
    options.archive_name,
    click.option("--resume", is_flag=True, help="First restore what DIR lacks to carry on."),
    click.option("--start-from", metavar="NAME[@STEP|@best]", help="With --resume: branch off that run's checkpoint."),
    options.snapshot_every,
    options.keep_last,
    options.stop_signal,
    options.node,
    examples=[
        "artsync run logs/ex/run1 -- python train.py --out logs/ex/run1",
        "artsync run logs/ex/run1 --resume --snapshot-every checkpoint \\",
        "  --keep-last 2 -- python train.py --resume-from={checkpoint}",
    ],
    command_class=WrapperCommand,
)
def run_command(
    session: Session,
    directory: str,
    command: tuple[str, ...],
    name: str | None,
    resume: bool,
    start_from: str | None,
    keep_last: int | None,
    stop_signal: int | None,
) -> int:
    """Run a trainer, then push DIR however it ended.

    Signals go to the trainer. The exit status is the trainer's, or 1 if only the push failed. With --resume,
    {checkpoint} and $ARTSYNC_CHECKPOINT are the latest checkpoint's path; if there is none, that argument is dropped.
    """
    if start_from is not None and not (resume and start_from):
        raise UsageError("--start-from takes an archive's name, and goes with --resume.")
    session.enable_live_cleanup(keep_last)
    report = PushReport(session, is_explicit=True)
    trainer_status = run_trainer(
        session.context,
        Path(directory),
        command,
        report.add_outcome,
        name=name,
        resume=resume,
        start_from=start_from,
        stop_signal=stop_signal or signal.SIGTERM,
    )
    has_push_failed = report.finish_report() != 0
    return trainer_status or int(has_push_failed)
