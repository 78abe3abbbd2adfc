"""Prints the outcomes of `push`, `sync`, `watch` and `run`."""

import logging
import os
import threading
from dataclasses import asdict

from artsync._cli.output import format_path, format_url, print_json
from artsync._cli.session import Session
from artsync._errors import ArtsyncError, UnavailableError
from artsync._results import PushResult
from artsync._units import format_size
lazy from artsync._service.push_executor import PushOutcome

log = logging.getLogger(__name__)


class PushReport:
    """Prints push outcomes as they arrive, and derives the exit status from them.

    `is_explicit` means that the user named the runs. Otherwise, unchanged and waiting runs are printed only with
    `--verbose`, and a locked run is not a failure.
    """

    def __init__(self, session: Session, *, is_explicit: bool) -> None:
        self.outcomes: list[PushOutcome] = []
        self._session = session
        self._is_explicit = is_explicit
        self._logged_outage: ArtsyncError | None = None
        self._lock = threading.Lock()

    def add_outcome(self, outcome: PushOutcome) -> None:
        """Print `outcome`, and keep it for the JSON output and the exit status."""
        self.outcomes.append(outcome)
        self.print_outcome(outcome)

    def print_outcome(self, outcome: PushOutcome) -> None:
        """Print `outcome`. This is thread-safe, since several pushes can end at once."""
        with self._lock:
            if error := self._get_failure(outcome):
                self._log_failure(outcome.result, error)
            else:
                self._print_result(outcome.result)

    def finish_report(self) -> int:
        """Print `outcomes` as JSON if `--json` was given, and return the highest exit status among them."""
        if self._session.is_json:
            print_json([asdict(outcome.result) for outcome in self.outcomes])
        exit_status = 0
        for outcome in self.outcomes:
            if error := self._get_failure(outcome):
                exit_status = max(exit_status, error.exit_status)
        return exit_status

    def _get_failure(self, outcome: PushOutcome) -> ArtsyncError | None:
        if outcome.result.action == "busy" and not self._is_explicit:
            return None
        return outcome.error

    def _log_failure(self, result: PushResult, error: ArtsyncError) -> None:
        if error is self._logged_outage:  # An outage fails every run with the same exception.
            return
        if os.path.realpath(result.run) in str(error):
            log.error("%s", error)
        else:
            log.error("%s: %s", format_path(result.run), error)
        if isinstance(error, UnavailableError):
            self._logged_outage = error

    def _print_result(self, result: PushResult) -> None:
        session = self._session
        run_path = format_path(result.run)
        if result.name and result.action in ("waiting", "unchanged") and not (self._is_explicit or session.is_verbose):
            return
        if not result.name:  # The result of a cleanup.
            session.print_info(f"{run_path}: {result.reason}")
        elif result.action in ("waiting", "busy"):
            session.print_info(f"{run_path}: {result.action}: {result.reason}")
        else:
            session.print_info(f"{run_path}: {result.action} {result.name}{_format_details(result)}")
            if result.url:
                session.print_info(f"  {format_url(result.url)}")


def _format_details(result: PushResult) -> str:
    details = []
    if result.snapshot:
        details.append("snapshot")
    if result.bytes_sent:
        details.append(f"{format_size(result.bytes_sent)} sent")
    if result.reason:
        details.append(result.reason)
    return f" ({'; '.join(details)})" if details else ""
