"""`follow` runs a command once on each checkpoint, in order, and reports the checkpoints that it missed."""

import json
import os
from pathlib import Path

import pytest
from support import hash_files, make_run, make_torch_file, wait_until, write_files
from toy_trainer import save_checkpoint
from users import User

RECORD_CHECKPOINT = 'test -e "$0" && echo "${0##*/}" >> processed'


def build_follow_arguments(script=RECORD_CHECKPOINT):
    """Return the arguments that make `follow` run the shell `script` on each checkpoint."""
    return ["--every", "0.05", "--", "sh", "-c", script, "{checkpoint}"]


def list_processed_checkpoints():
    path = Path("processed")
    return path.read_text().split() if path.exists() else []


def read_follow_state(directory):
    return next(Path(directory).rglob("handled.json")).read_text()


@pytest.mark.alternate_encryption
def test_follow_waits_for_archive_and_exits_when_run_finishes(client):
    user = User(client.create_context().destination)
    follower = user.start("follow", "run", *build_follow_arguments())
    wait_until(lambda: "Waiting for run" in follower.output)

    for step in (1, 2):
        client.push(save_checkpoint("runs/run", step, as_directory=True), snapshot=True)
        wait_until(lambda step=step: len(list_processed_checkpoints()) == step)
    client.push(save_checkpoint("runs/run", 3, as_directory=True))

    assert follower.wait().status == 0
    assert list_processed_checkpoints() == ["ckpt-1", "ckpt-2", "ckpt-3"]
    assert list(Path("run-follow").rglob("*.pt")) == []


def test_follow_continues_after_failure_and_repeats_no_checkpoint(local_client, local_destination):
    local_client.push(make_run(steps=(1, 2, 10)))
    arguments = build_follow_arguments(RECORD_CHECKPOINT + '; test "${ARTSYNC_CHECKPOINT##*/}" != ckpt-2.pt')
    user = User(local_destination)

    result = user("follow", "run", "eval", "--json", *arguments, status=1)
    actions = [json.loads(line)["action"] for line in result.stdout_path.read_text().splitlines()]
    assert actions == ["done", "failed", "done"]

    local_client.push(write_files("runs/run", {"ckpt-11.pt": make_torch_file(11), "best.pt": make_torch_file(11)}))
    user("follow", "run.zip", "eval", *arguments)
    assert list_processed_checkpoints() == ["ckpt-1.pt", "ckpt-2.pt", "ckpt-10.pt", "ckpt-11.pt"]


def test_checkpoint_rotated_during_command_is_reported(local_client, local_destination):
    local_client.push(save_checkpoint("runs/run", 1), snapshot=True)
    arguments = build_follow_arguments(RECORD_CHECKPOINT + "; until test -e proceed; do sleep 0.02; done")
    follower = User(local_destination).start("follow", "run", "eval", *arguments)
    wait_until(list_processed_checkpoints)

    local_client.push(save_checkpoint("runs/run", 2, keep_count=1), snapshot=True)
    wait_until(lambda: "ckpt-2.pt" in read_follow_state("eval"))
    local_client.push(save_checkpoint("runs/run", 3, keep_count=1), prune=True)
    wait_until(lambda: "ckpt-3.pt" in read_follow_state("eval"))
    write_files(".", {"proceed": ""})

    assert follower.wait().status == 0
    assert list_processed_checkpoints() == ["ckpt-1.pt", "ckpt-3.pt"]
    assert "ckpt-2.pt of run rotated away" in follower.output


def test_overwritten_checkpoint_is_processed_and_run_directory_is_unchanged(local_client, local_destination):
    for seed in (1, 2, 2):
        run = write_files("runs/run", {"last.pt": make_torch_file(seed), "log": str(seed)})
        local_client.push(run)
        expected_hashes = hash_files(run)
        User(local_destination)("follow", "run", run, *build_follow_arguments())
        assert hash_files(run) == expected_hashes
    assert list_processed_checkpoints() == ["last.pt", "last.pt"]


def test_checkpoint_is_retried_if_command_was_interrupted_or_not_started(local_client, local_destination):
    local_client.push(make_run(steps=(1,)))
    user = User(local_destination)
    assert "Cannot run" in user("follow", "run", "--", "no-such-program", status=127).output

    follower = user.start("follow", "run", *build_follow_arguments(RECORD_CHECKPOINT + "; sleep 150"))
    wait_until(list_processed_checkpoints)
    assert "Another artsync" in user("follow", "run", *build_follow_arguments(), status=1).output
    follower.process.terminate()
    assert follower.wait().status == 130

    user("follow", "run", *build_follow_arguments())
    assert list_processed_checkpoints() == ["ckpt-1.pt", "ckpt-1.pt"]


@pytest.mark.parametrize("arguments", [["run", "true"], ["run", "--"], ["../run", "--", "true"], ["--", "true"]])
def test_usage_error_creates_no_files(local_destination, arguments):
    User(local_destination)("follow", *arguments, status=2)
    assert os.listdir() == []
