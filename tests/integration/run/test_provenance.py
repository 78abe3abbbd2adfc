"""A run records the code that produced it, and the run that it was started from."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import make_run, make_torch_file, write_files
from users import User

import artsync

TRAINER_ARGUMENTS = ["--", "sh", "-c", "mkdir -p runs/run && echo step >> runs/run/log"]


def run_git(*arguments):
    identity = ["-c", "user.name=Ann", "-c", "user.email=ann@example.com"]
    return subprocess.check_output(["git", *identity, *arguments], text=True).strip()


@pytest.fixture
def commit():
    write_files(".", {"train.py": "lr = 1\n", ".env": "A=1\n", "sweep.yaml": "lr: 1\n"})
    run_git("init", "-q", "-b", "main")
    run_git("remote", "add", "origin", "https://ann:hunter2@example.com/code.git")
    run_git("add", ".")
    run_git("commit", "-q", "-m", "Begin")
    return run_git("rev-parse", "HEAD")


@pytest.mark.parametrize("layout", ["whole", "parts"])
def test_launch_records_accumulate_across_machines(local_destination, commit, layout):
    first_user = User(local_destination, layout=layout)
    first_user("run", "runs/run", "--resume", *TRAINER_ARGUMENTS)
    shutil.rmtree("runs")
    write_files(".", {"train.py": "lr = 2\n"})
    second_user = User(local_destination)
    second_user("run", "runs/run", "--resume", *TRAINER_ARGUMENTS)

    description = second_user("show", "run", "--json").json
    records = description["provenance"]
    assert [(record["commit"], record["branch"], record["dirty"], record["command"]) for record in records] == [
        (commit, "main", False, None),
        (commit, "main", True, None),
    ]
    assert list(records[0]) == ["time", "host", "commit", "branch", "dirty", "command"]
    assert description["started_from"] is None
    assert second_user("show", "runs/run", "--json").json["provenance"] == records

    second_user("clean", "runs/run", "--all", "--yes")
    assert not os.path.exists("runs/run")
    assert commit[:12] in second_user("show", "run").output


def test_full_provenance_records_command_diff_and_packages_without_secrets(local_destination, commit):
    code = 'lr = 2\nAPI_KEY = "hunter2"\nlogin(token=token)\nos.environ["HF_TOKEN"] = \'hunter2\'\n'
    write_files(".", {"train.py": code, ".env": "A=hunter2\n", "sweep.yaml": "lr: 1\nwandb:\n  api_key: hunter2\n"})
    secrets = ["--api-key", "hunter2", "--hf_token=hunter2", "db.password=a hunter2", "https://a:hunter2@b/c"]
    secrets += ["x --debug --password hunter2"]
    user = User(local_destination, provenance="full")

    user("run", "runs/run", *TRAINER_ARGUMENTS, sys.executable, "--lr", "3", *secrets)

    [record] = user("show", "run", "--json").json["provenance"]
    assert "hunter2" not in json.dumps(record)
    assert record["command"][4:8] == ["--lr", "3", "--api-key", "***"]
    assert "+lr = 2\n" in record["diff"]
    assert "+login(token=token)\n" in record["diff"]
    assert record["packages"]["pytest"] == pytest.__version__


def test_disabled_provenance_records_nothing(local_destination, commit):
    user = User(local_destination, provenance="no")
    user("run", "runs/run", *TRAINER_ARGUMENTS)
    assert user("show", "run", "--json").json["provenance"] == []
    assert "commit, full or no" in user("run", "runs/run", *TRAINER_ARGUMENTS, provenance="all", status=2).output


@pytest.mark.parametrize("git_script", ["exit 128", "exec sleep 600"])
def test_failing_or_hanging_git_does_not_stop_run(local_destination, monkeypatch, git_script):
    write_files(".", {"bin/git": f"#!/bin/sh\n{git_script}"})
    os.chmod("bin/git", 0o755)
    monkeypatch.setenv("PATH", os.path.abspath("bin"), prepend=os.pathsep)
    user = User(local_destination)

    user("run", "runs/run", *TRAINER_ARGUMENTS)

    [record] = user("show", "run", "--json").json["provenance"]
    assert record["commit"] is None
    assert record["dirty"] is None
    assert record["time"] < time.time()


def test_new_run_in_emptied_directory_has_own_launch_records(local_destination):
    user = User(local_destination)
    user("run", "runs/run", *TRAINER_ARGUMENTS)
    os.unlink("runs/run/log")
    user("run", "runs/run", "--", "touch", "runs/run/other")
    assert len(user("show", "runs/run", "--json").json["provenance"]) == 1


def start_from_parent(user, parent, command="true"):
    """Run `command` as a trainer with `--start-from parent`, and return the content of the checkpoint it receives."""
    script = f'cp "$0" received && {command}'
    user("run", "runs/tuned", "--resume", "--start-from", parent, "--", "sh", "-c", script, "{checkpoint}")
    return Path("received").read_bytes()


@pytest.mark.parametrize(
    ("parent", "checkpoint"), [("base", "ckpt-3.pt"), ("base.zip@1", "ckpt-1.pt"), ("base@best", "best.pt")]
)
def test_start_from_passes_parent_checkpoint(local_destination, parent, checkpoint):
    user = User(local_destination)
    parent_run = write_files("runs/base", {"best.pt": make_torch_file(2)})
    user("push", make_run(parent_run))

    content = start_from_parent(user, parent, "mkdir runs/tuned && touch runs/tuned/log")

    assert content == (parent_run / checkpoint).read_bytes()
    assert list(user.restore_hashes("tuned")) == ["log"]
    assert user("show", "tuned", "--json").json["started_from"] == {"name": "base.zip", "checkpoint": checkpoint}


def test_own_checkpoint_takes_precedence_over_start_from(local_destination):
    first_user = User(local_destination, provenance="no")
    first_user("push", make_run("runs/base@home"))
    write_files(".", {"own": make_torch_file(9)})
    save_command = "mkdir runs/tuned && cp own runs/tuned/ckpt-1.pt"
    assert start_from_parent(first_user, "base@home", save_command) == make_torch_file(3)
    assert sorted(os.listdir("runs")) == ["base@home", "tuned"]

    shutil.rmtree("runs")
    second_user = User(local_destination)
    assert start_from_parent(second_user, "base@home@2") == make_torch_file(9)
    description = second_user("show", "tuned", "--json").json
    assert description["started_from"] == {"name": "base@home.zip", "checkpoint": "ckpt-3.pt"}


@pytest.mark.parametrize(
    ("flags", "status", "expected_message"),
    [
        (["--start-from", "base"], 2, "--resume"),
        (["--resume", "--start-from", "bsae"], 1, "Did you mean base"),
        (["--resume", "--start-from", "base@7"], 1, "no complete checkpoint at step 7"),
    ],
)
def test_trainer_does_not_start_without_requested_checkpoint(local_destination, flags, status, expected_message):
    user = User(local_destination)
    user("push", make_run("runs/base"))

    result = user("run", "runs/tuned", *flags, "--", "touch", "started", status=status)

    assert expected_message in result.output
    assert not os.path.exists("started")
    assert os.listdir("runs") == ["base"]


def test_track_records_provenance_and_parent(local_destination, commit):
    artsync.push(make_run("runs/base"))

    with artsync.track("runs/tuned", resume=True, start_from="base@2") as run:
        assert run.checkpoint.read_bytes() == make_torch_file(2)
        assert not os.path.exists("runs/tuned")
        write_files("runs/tuned", {"ckpt-3.pt": make_torch_file(9)})

    description = User(local_destination)("show", "tuned", "--json").json
    assert description["started_from"]["checkpoint"] == "ckpt-2.pt"
    assert description["provenance"][0]["commit"] == commit
