"""`artsync.track`: the equivalent of `artsync run` inside the trainer's own process."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Self

from artsync._commands.resume import resume_run
from artsync._commands.start_from import fetch_parent_checkpoint
from artsync._context import Context
from artsync._results import TrackedRun
from artsync._service.preemption import SIGNAL_EXIT_STATUS_BASE, ReceivedSignals, monitor_signals
from artsync._service.supervisor import Supervisor
from artsync._sync.archive_identity import parse_archive_name
from artsync._sync.archive_resolver import ArchiveResolver
from artsync._workspace.scan import resolve_path

# torchrun's variable comes first: under `srun torchrun`, all the ranks of a node share one SLURM_PROCID.
_GLOBAL_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "JAX_PROCESS_ID", "SLURM_PROCID")
_LOCAL_RANK_VARIABLES = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
_RANK_ARGUMENT_PREFIXES = ("--local-rank=", "--local_rank=")
_SIGTERM_EXIT_STATUS = SIGNAL_EXIT_STATUS_BASE + signal.SIGTERM

log = logging.getLogger(__name__)


@contextmanager
def track_run(
    context: Context, path: Path, resume: bool, start_from: str | None = None, name: str | None = None
) -> Iterator[TrackedRun]:
    """Supervise the block that writes to `path`, and push the run when it ends. Only the primary rank pushes.

    `resume`, `start_from` and `name` have the meaning of the options of `artsync run`.
    """
    # The interpreter's path differs between machines, and torch.distributed.launch gives each rank its own argument.
    arguments = [argument for argument in sys.orig_argv[1:] if not argument.startswith(_RANK_ARGUMENT_PREFIXES)]
    resolver = ArchiveResolver(path, arguments, parse_archive_name(name), is_resuming=resume)
    if not _is_primary_rank(context):
        # This rank may have its own disk. On a shared one, the rank that comes second finds the files in place.
        with _suppress_warnings():
            checkpoint = resume_run(context, path, resolver) if resume else None
            if start_from and not checkpoint:
                checkpoint = fetch_parent_checkpoint(context, resolve_path(path), start_from).path
        yield TrackedRun(path, checkpoint)
        return

    trainer_pid = os.getpid()
    trainer_error = None
    received_signals = ReceivedSignals()
    supervisor = Supervisor(context, path, resolver)
    with _SigtermHandler() as sigterm_handler:
        with supervisor:
            checkpoint = supervisor.prepare_run([sys.executable, *sys.orig_argv[1:]], resume, start_from)
            run = TrackedRun(path, checkpoint)
            supervisor.begin_training()
            with monitor_signals(received_signals):
                try:
                    yield run
                except BaseException as error:
                    if os.getpid() != trainer_pid:  # A forked worker is exiting, not the trainer.
                        raise
                    trainer_error = error
                sigterm_handler.is_deferring = True
            is_preempted = _is_stop_request(trainer_error) or received_signals.indicates_preemption()
            supervisor.end_training(_get_exit_status(trainer_error), is_preempted)
        outcome = supervisor.push_final_state(is_preempted)
    run.result = outcome.result

    if not trainer_error and sigterm_handler.has_received_signal:
        trainer_error = SystemExit(_SIGTERM_EXIT_STATUS)
    if trainer_error:
        if outcome.error:
            log.error("%s was not pushed. %s", path, outcome.error)
        raise trainer_error
    if outcome.error:
        raise outcome.error


def _is_primary_rank(context: Context) -> bool:
    """Return whether this is the job's first rank or, if `context` configures a node, the node's first rank."""
    if context.config.node:
        return _is_rank_zero(*_LOCAL_RANK_VARIABLES)
    # Lightning's own launcher sets only LOCAL_RANK and NODE_RANK.
    return _is_rank_zero(*_GLOBAL_RANK_VARIABLES) and _is_rank_zero("LOCAL_RANK") and _is_rank_zero("NODE_RANK")


def _is_rank_zero(*variable_names: str) -> bool:
    """Return whether the first of `variable_names` that is set means rank 0 or no rank. True if none is set."""
    for variable_name in variable_names:
        if variable_name in os.environ:
            return os.environ[variable_name] in ("", "0", "-1")
    return True


def _get_exit_status(error: BaseException | None) -> int:
    """Return the status with which the process would exit if `error` were not caught."""
    if isinstance(error, KeyboardInterrupt):
        return SIGNAL_EXIT_STATUS_BASE + signal.SIGINT
    if isinstance(error, SystemExit):
        return error.code if isinstance(error.code, int) else int(error.code is not None)
    return int(error is not None)


def _is_stop_request(error: BaseException | None) -> bool:
    if isinstance(error, SystemExit):
        # On SIGTERM, Lightning raises its own subclass of SystemExit, with no code.
        return error.code == _SIGTERM_EXIT_STATUS or type(error) is not SystemExit
    return isinstance(error, KeyboardInterrupt)


class _SigtermHandler:
    """Raises SystemExit on SIGTERM, whose default action would skip the push. A trainer's own handler is kept."""

    def __init__(self) -> None:
        # While this is set, the signal is only recorded, so that it cannot interrupt the final push.
        self.is_deferring = False
        self.has_received_signal = False
        self._trainer_pid = os.getpid()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._handle_signal)
        return self

    def __exit__(self, *_: object) -> None:
        if signal.getsignal(signal.SIGTERM) == self._handle_signal:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _handle_signal(self, signal_number: int, _frame: FrameType | None) -> None:
        if os.getpid() != self._trainer_pid:  # A forked worker gets the default action.
            signal.signal(signal_number, signal.SIG_DFL)
            signal.raise_signal(signal_number)
        is_repeated = self.has_received_signal
        self.has_received_signal = True
        if not self.is_deferring and not is_repeated:
            raise SystemExit(_SIGTERM_EXIT_STATUS)


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    logger = logging.getLogger("artsync")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(previous_level)
