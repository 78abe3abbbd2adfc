"""`artsync watch`: runs the daemon in the foreground."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace

import click

from artsync._cli import options
from artsync._cli.command import define_command
from artsync._cli.output import INTERRUPTED_EXIT_STATUS, print_json
from artsync._cli.push_report import PushReport
from artsync._cli.session import Session
from artsync._clock import Clock
from artsync._config.credentials import select_credential_file
from artsync._destination import DriveDestination
from artsync._errors import OperationCancelled
lazy from artsync._context import Context
lazy from artsync._service.daemon import Daemon
lazy from artsync._service.push_executor import PushOutcome
lazy from artsync._service.sync import run_final_sync
lazy from artsync._workspace.discovery import RunRoot

log = logging.getLogger(__name__)


@define_command(
    "watch",
    options.roots_argument,
    *options.SYNC_OPTIONS,
    options.rescan,
    options.keep_last,
    click.option("--push-on-exit", is_flag=True, help="On SIGTERM, push all that has changed, finished or not."),
    examples=["artsync watch logs/ex", "artsync watch logs/ex --idle 1h --snapshot-every 30m"],
)
def watch_command(session: Session, roots: tuple[str, ...], keep_last: int | None, push_on_exit: bool) -> int:
    """Keep running, and push each run when it finishes.

    ROOT is as for sync. SIGTERM stops it cleanly. With --json, each outcome is one line of JSON.
    """
    session.enable_live_cleanup(keep_last)
    exit_status = 0
    with suppress(OperationCancelled):  # SIGTERM may arrive before the daemon has started.
        parsed_roots = session.context.resolve_roots(roots)
        _check_setup(session.context, parsed_roots)
        exit_status = _run_daemon(session, parsed_roots, push_on_exit)
    if not exit_status:
        log.info("Stopped.")
    return exit_status


def _check_setup(context: Context, roots: Sequence[RunRoot]) -> None:
    """Raise if no root exists or there are no credentials, while the user is present. Later errors are retried."""
    if not any(os.path.isdir(root.directory) for root in roots):
        roots[0].list_runs()  # Raises the error that describes the missing root.
    if isinstance(context.config.to, DriveDestination):
        select_credential_file(context.config.credentials)


def _run_daemon(session: Session, roots: Sequence[RunRoot], push_on_exit: bool) -> int:
    report = PushReport(session, is_explicit=False)
    failure_statuses: list[int] = []

    def print_outcome(outcome: PushOutcome) -> None:
        if session.is_json:
            print_json(asdict(outcome.result), single_line=True)
        report.print_outcome(outcome)

    def record_final_outcome(outcome: PushOutcome) -> None:
        if outcome.error:
            failure_statuses.append(outcome.error.exit_status)
        print_outcome(outcome)

    try:
        Daemon(session.context, roots, print_outcome).run()
    except KeyboardInterrupt:
        return INTERRUPTED_EXIT_STATUS
    except OperationCancelled:
        if push_on_exit:
            log.info("Pushing what has changed, before stopping.")
            run_final_sync(replace(session.context, clock=Clock()), roots, record_final_outcome)
    return max(failure_statuses, default=0)
