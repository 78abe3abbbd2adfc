"""Run directories and operations that the resume tests share."""

from pathlib import Path

from artsync._commands.resume import resume_run
from artsync._commands.rollback import roll_back_archive

# The same run on three machines.
RUN_A = Path("a/run")
RUN_B = Path("b/run")
RUN_C = Path("c/run")


def push_snapshot(client, run):
    """Push `run` as a snapshot of a trainer that is still running."""
    return client.push(run, snapshot=True, training_since=0)


def resume_into(client, run):
    """Prepare the directory `run` for a resume, and return the name of the checkpoint to load, or None."""
    checkpoint = resume_run(client.create_context(), Path(run))
    return checkpoint.name if checkpoint else None


def roll_back(client, checkpoint=None, at=None):
    """Roll the archive `run` back to `checkpoint`, which is a step or a selector, or to the version `at`."""
    selector = None if checkpoint is None else str(checkpoint)
    return roll_back_archive(client.create_context(), "run", selector, at, dry_run=False)
