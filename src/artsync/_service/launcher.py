"""`run` and `step`: start a trainer, forward signals to it, and push its run however it ends."""

import logging
import os
import signal
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from artsync._context import Context
from artsync._disk import try_remove_file
from artsync._service.child_process import ChildProcess, CommandStartError
from artsync._service.linger import wait_for_descendants
from artsync._service.placeholder import CHECKPOINT_VARIABLE, PLACEHOLDER, fill_placeholder, remove_placeholder
from artsync._service.push_executor import PushOutcome
from artsync._service.supervisor import Supervisor
from artsync._sync.archive_identity import parse_archive_name
from artsync._sync.archive_resolver import ArchiveResolver

# Names a file that `step` creates if it is told to stop.
_STOP_MARKER_VARIABLE = "ARTSYNC_STOP_NOTE"

log = logging.getLogger(__name__)


def run_trainer(
    context: Context,
    path: Path,
    command: Sequence[str],
    on_outcome: Callable[[PushOutcome], None],
    *,
    name: str | None = None,
    resume: bool = False,
    start_from: str | None = None,
    stop_signal: int = signal.SIGTERM,
) -> int:
    """Run `command`, push the run at `path`, and pass the outcome to `on_outcome`. Return the command's exit status.

    `name`, `resume`, `start_from` and `stop_signal` are the options of `artsync run`.
    """
    environment = dict(os.environ)
    resolver = ArchiveResolver(path, command, parse_archive_name(name), is_resuming=resume)
    with Supervisor(context, path, resolver) as supervisor, ExitStack() as cleanup:
        checkpoint = supervisor.prepare_run(command, resume, start_from)
        if resume:
            command = _pass_checkpoint(command, environment, checkpoint, cleanup)
        elif any(PLACEHOLDER in argument for argument in command):
            log.warning("%s is passed on as it is. To have it filled in, add --resume.", PLACEHOLDER)
        stop_marker = _choose_stop_marker_path(context)
        environment[_STOP_MARKER_VARIABLE] = str(stop_marker)
        supervisor.renew_lease()
        supervisor.begin_training()
        try:
            with ChildProcess(command, environment, stop_signal) as child:
                supervisor.add_lease_holder(child.pid)
                exit_status = child.wait()
                wait_for_descendants(
                    child, context.config.linger, supervisor.sample_output, supervisor.enable_checkpoint_snapshots
                )
        except CommandStartError as error:
            log.error("%s", error)
            return error.exit_status
        signal.signal(signal.SIGINT, signal.default_int_handler)
        is_preempted = child.was_stopped or os.path.exists(stop_marker)
        try_remove_file(stop_marker)
        supervisor.end_training(exit_status, is_preempted)
    on_outcome(supervisor.push_final_state(is_preempted))
    return exit_status


def run_step(command: Sequence[str], linger_seconds: float) -> int:
    """Run `command` as a task of a launcher such as srun, whose signals the enclosing `run` does not receive.

    Returns its exit status, once its descendants have exited or been idle for `linger_seconds`.
    """
    with ChildProcess(command, os.environ) as child:
        exit_status = child.wait()
        wait_for_descendants(child, linger_seconds)
    stop_marker = os.environ.get(_STOP_MARKER_VARIABLE)
    if child.was_stopped and stop_marker:
        with suppress(OSError):  # This node may not share the state directory. The first task's node does.
            Path(stop_marker).touch()
    return exit_status


def _choose_stop_marker_path(context: Context) -> Path:
    with suppress(OSError):
        context.state.create_directory("stops")
    return context.state.directory.absolute() / "stops" / os.urandom(8).hex()


def _pass_checkpoint(
    command: Sequence[str], environment: dict[str, str], checkpoint: Path | None, cleanup: ExitStack
) -> list[str]:
    """Set or unset `checkpoint` in `environment`, and return `command` with its placeholders filled or removed."""
    if checkpoint:
        log.info("Resuming from %s", checkpoint)
        environment[CHECKPOINT_VARIABLE] = str(checkpoint)
        return fill_placeholder(command, str(checkpoint), cleanup)
    log.info("There is no checkpoint to resume from.")
    environment.pop(CHECKPOINT_VARIABLE, None)
    return remove_placeholder(command)
