"""Runs the user's hooks. Details are passed only in the environment, so the shell never parses a name."""

import logging
import os
import signal
import subprocess
import time
from contextlib import suppress
from typing import Literal

from artsync._config.discovery import PROJECT_DIRECTORY_VARIABLE
from artsync._context import Context

_STDERR_DESCRIPTOR = 2
_MAX_VARIABLE_LENGTH = 8000
_POLL_INTERVAL_SECONDS = 0.2

log = logging.getLogger(__name__)


def run_hook(context: Context, event: Literal["success", "failure"], details: dict[str, object]) -> None:
    """Run the hook that `context` configures for `event`, with each of `details` in an ARTSYNC_* variable.

    A hook that fails is logged as a warning, and never fails the push.
    """
    config = context.config
    command = config.on_success if event == "success" else config.on_failure
    if not command:
        return
    source_file = config.source_files.get(f"on_{event}")
    try:
        process = subprocess.Popen(
            command,
            shell=True,
            cwd=source_file.parent if source_file else None,
            env=_build_environment(context, {"event": event, "destination": context.destination, **details}),
            stdin=subprocess.DEVNULL,
            stdout=_STDERR_DESCRIPTOR,  # Standard output is reserved for results.
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        log.warning("Cannot start the on_%s hook: %s.", event, error)
        return
    deadline = time.monotonic() + config.hook_timeout
    try:
        while process.poll() is None and time.monotonic() < deadline:
            context.clock.check_cancelled()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_POLL_INTERVAL_SECONDS)
    finally:
        if process.poll() is None:
            log.warning("The on_%s hook was stopped before its end. hook_timeout sets its time limit.", event)
            _kill_process_group(process)
        elif process.returncode:
            log.warning("The on_%s hook failed with status %d.", event, process.returncode)


def _build_environment(context: Context, details: dict[str, object]) -> dict[str, str]:
    environment = dict(os.environ)
    for key, value in details.items():
        environment[f"ARTSYNC_{key.upper()}"] = str(value)[:_MAX_VARIABLE_LENGTH]
    # The hook runs in another directory, and an artsync that it starts must find the same config layers.
    if project_directory := context.config.project_directory:
        environment[PROJECT_DIRECTORY_VARIABLE] = str(project_directory)
    return environment


def _kill_process_group(process: subprocess.Popen[bytes]) -> None:
    with suppress(OSError):
        if hasattr(os, "killpg"):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
    process.wait()
