"""Helpers for tests of runs that are still training."""

import subprocess
import sys
import time
from pathlib import Path

import toy_trainer
from support import wait_until

from artsync._errors import ConflictError

RESUME_FLAGS = ["--resume", "--snapshot-every", "checkpoint", "--keep-last", "2"]


def build_trainer_arguments(run, *flags):
    """Return the arguments that make `artsync run` start the toy trainer on `run` with `flags`."""
    return ["--", sys.executable, toy_trainer.__file__, run, *map(str, flags)]


def start_training(spawn_cli, run, artsync_flags=RESUME_FLAGS, trainer_flags=()):
    """Start `artsync run` with the toy trainer on `run`, and return the process once it can take a step."""
    process = spawn_cli(
        "run", run, *artsync_flags, *build_trainer_arguments(run, *trainer_flags), stdin=subprocess.PIPE, bufsize=0
    )
    wait_until(lambda: "training from step" in process.read_output() or process.poll() is not None)
    assert process.poll() is None, process.read_output()
    return process


def take_step(process, step):
    """Make the trainer of `process` take one step, and wait until it has saved `step`."""
    process.stdin.write(b"\n")
    wait_until(lambda: f"saved step {step}." in process.read_output())


def finish_training(process):
    """End the trainer of `process`, and assert that artsync exits with 0."""
    process.stdin.close()
    assert process.wait() == 0, process.read_output()


def list_archived_steps(client, name="run"):
    """Return the sorted steps of the complete checkpoints in the archive `name`."""
    time.sleep(0.1)  # Tests poll this function.
    context = client.create_context()
    try:
        object_info = context.repository.find_archive(name)
        if not object_info:
            return []
        tree = context.repository.open_last_valid(object_info).get_tree()
        checkpoints = context.find_checkpoints(tree).checkpoints
    except ConflictError:
        return list_archived_steps(client, name)
    steps = [checkpoint.step for checkpoint in checkpoints if checkpoint.complete]
    return sorted(step for step in steps if step is not None)


def list_local_steps(run="runs/run"):
    """Return the sorted steps of the checkpoints in the directory `run`."""
    return sorted(map(toy_trainer.parse_step, Path(run).glob("ckpt-*")))


def list_logged_steps(run):
    """Return the steps in the metrics.csv of `run`."""
    rows = Path(run, "metrics.csv").read_text().splitlines()[1:]
    return [int(row.partition(",")[0]) for row in rows]
