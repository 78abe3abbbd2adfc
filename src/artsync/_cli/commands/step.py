"""`artsync step`: reports the preemption of a launcher's task to `artsync run`."""

from artsync._cli import options
from artsync._cli.command import WrapperCommand, define_command
from artsync._cli.session import Session
lazy from artsync._service.launcher import run_step


@define_command(
    "step", options.command_argument, examples=["srun artsync step -- python train.py"], command_class=WrapperCommand
)
def step_command(session: Session, command: tuple[str, ...]) -> int:
    """Under srun, tell `run` when its tasks are preempted.

    SLURM signals only the tasks, so the `run` above srun would take their exit for the end of training.
    """
    return run_step(command, session.context.config.linger)
