"""`artsync doctor`: checks the config, the credentials and the destination."""

import logging
from dataclasses import replace

from artsync._cli.command import define_command
from artsync._cli.output import print_json
from artsync._cli.session import Session
from artsync._clock import Clock
lazy from artsync._commands.doctor import run_checks

log = logging.getLogger(__name__)


@define_command("doctor", examples=["artsync doctor", "artsync doctor --to /mnt/nas/runs"])
def doctor_command(session: Session) -> int:
    """Check the whole set-up, with a small real upload."""
    no_retry_context = replace(session.context, clock=Clock(retry_enabled=False))
    documents = []
    exit_status = 0
    for check_name, detail, error, is_note in run_checks(no_retry_context):
        documents.append({"check": check_name, "ok": not error, "detail": detail})
        if error:
            exit_status = max(exit_status, error.exit_status)
            log.error("%s: %s", check_name, detail)
        else:
            label = "note" if is_note else "ok"
            session.print_info(f"{label:4} {check_name:8} {detail}")
    if session.is_json:
        print_json(documents)
    return exit_status
