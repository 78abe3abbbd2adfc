"""The exact keys that each command prints with --json, and that hooks and metrics use. Users' scripts read them."""

import json
import os
from pathlib import Path

import pytest
from fake_drive.api import REFRESH_TOKEN
from support import make_run, run_cli, run_cli_json, wait_until, write_files
from users import User

PUSH_KEYS = "run name action bytes_sent reason url snapshot bytes_to_send dropped left_out"
PULL_KEYS = "name dir files bytes_written checkpoint checkpoints"
PLAN_KEYS = "path action size reason files"
REMOVAL_KEYS = "name dry_run plan bytes_freed only_copies notes error"
OUTCOME_KEYS = "status started ended preempted"


def assert_keys(document, expected):
    """Assert that `document`, or each element if it is a non-empty list, has exactly the `expected` keys."""
    objects = document if isinstance(document, list) else [document]
    assert objects
    for json_object in objects:
        assert sorted(json_object) == sorted(expected.split())


@pytest.fixture
def run(local_destination):
    """A pushed run in parts, with two versions, metrics and a recorded start."""
    run = write_files(make_run(), {"metrics.csv": "step,loss\n1,0.9\n2,0.5\n"})
    run_cli("push", run, "--layout", "parts")
    assert_keys(json.loads(run_cli("run", run, "--json", "--", "true").stdout), PUSH_KEYS)
    return run


def test_keys_of_the_commands_that_transfer(run, local_destination):
    assert_keys(run_cli_json("push", run), PUSH_KEYS)
    assert_keys(run_cli_json("sync", "runs"), PUSH_KEYS)
    assert_keys(run_cli_json("pull", "run", "pulled"), PULL_KEYS)
    assert_keys(run_cli_json("pull", "/", "everything"), PULL_KEYS)
    assert_keys(run_cli_json("resolve", run), "name path")
    assert_keys(
        run_cli_json("copy", "--from", local_destination, "--to", Path("mirror").absolute()),
        "name action bytes_sent reason",
    )


def test_keys_of_the_commands_that_inspect(run):
    assert_keys(run_cli_json("ls"), "name size modified url snapshot layout dated_copy ending")
    assert_keys(run_cli_json("ls", "run"), "path size modified target")
    assert_keys(run_cli_json("log", "run"), "version time host step size")
    assert_keys(run_cli_json("verify"), "name run deep files problems left_out ok")
    catalog = run_cli_json("checkpoints", "run")
    assert_keys(catalog, "latest best best_metric checkpoints")
    assert_keys(catalog["checkpoints"], "path step complete files size format score")
    for target in (run, "run"):
        description = run_cli_json("show", target)
        assert_keys(description, "source config archive provenance started_from")
        assert_keys(description["archive"], "name destination url time snapshot origin outcome")
        assert_keys(description["archive"]["outcome"], OUTCOME_KEYS)
        assert_keys(description["provenance"], "time host commit branch dirty command")
    assert description["archive"]["origin"].keys() >= {"host", "path"}
    (row,) = run_cli_json("compare")
    assert_keys(row, "name diverged step outcome metrics steps config")
    assert_keys(row["outcome"], f"state {OUTCOME_KEYS}")
    run_cli(
        "run", "runs/branch", "--resume", "--start-from", "run", "--", "cp", "-r", make_run("staged"), "runs/branch"
    )
    assert_keys(run_cli_json("show", "branch")["started_from"], "name checkpoint")


def test_keys_of_the_commands_that_delete_or_rename(run):
    (cleaned,) = run_cli_json("clean", run, "--keep-last", 1, "--settle", "0s")
    assert_keys(cleaned, "run name dry_run plan bytes_freed removed unproved undo obstacle left_out error")
    assert_keys(cleaned["plan"], PLAN_KEYS)
    for arguments in (("trim", "run", "--keep-last", 1), ("rm", "run", "--permanent")):
        (removal,) = run_cli_json(*arguments)
        assert_keys(removal, REMOVAL_KEYS)
        assert_keys(removal["plan"], PLAN_KEYS)
    rollback_keys = "name dry_run version checkpoint step source abandoned restored dated_copy bytes_to_send"
    assert_keys(run_cli_json("rollback", "run", "--checkpoint", 2), rollback_keys)
    assert_keys(run_cli_json("mv", "run", "renamed"), "name new_name url")
    assert_keys(run_cli_json("mv", "renam*", "moved/"), "name new_name url")


def test_keys_of_follow(run):
    lines = run_cli("follow", "run", "--json", "--", "true").stdout.splitlines()
    assert_keys([json.loads(line) for line in lines], "checkpoint step action status")


def test_keys_of_watch_and_status_and_the_names_of_hook_variables_and_metrics(local_destination):
    make_run()
    variables_path, metrics_path = Path("variables").absolute(), Path("metrics.prom").absolute()
    user = User(
        local_destination, extra_config=f"metrics_file = {metrics_path}\n", on_success=f"env > {variables_path}"
    )
    daemon = user.start("watch", "runs", "--json")
    try:
        wait_until(
            lambda: daemon.stdout_path.read_text().endswith("\n") and variables_path.exists() and metrics_path.exists()
        )
        status = user("status", "--json").json
    finally:
        daemon.process.terminate()
        daemon.wait()
    assert_keys([json.loads(line) for line in daemon.stdout_path.read_text().splitlines()], PUSH_KEYS)
    assert_keys(status, "destination daemons runs")
    assert_keys(status["daemons"], "host pid roots since")
    assert_keys(
        status["runs"],
        "run name state reason finished size offloaded_bytes freeable_bytes last_push last_error destination url "
        "left_out needs_attention",
    )
    variables = {line.partition("=")[0] for line in variables_path.read_text().splitlines()}
    assert variables >= {f"ARTSYNC_{key.upper()}" for key in f"event destination {PUSH_KEYS}".split()}
    assert {line.split()[0] for line in metrics_path.read_text().splitlines() if not line.startswith("#")} == {
        "artsync_bytes_sent_total",
        "artsync_last_success_timestamp_seconds",
        "artsync_last_pass_timestamp_seconds",
        "artsync_runs_waiting",
        "artsync_runs_failing",
    }


def test_keys_of_the_commands_that_set_up(local_destination, tmp_path, monkeypatch):
    for path in write_files(
        tmp_path / "bin", dict.fromkeys(("systemctl", "launchctl", "loginctl"), "#!/bin/sh\n")
    ).iterdir():
        path.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    make_run()
    assert_keys(run_cli_json("doctor"), "check ok detail")
    assert_keys(run_cli_json("keygen", "key.txt"), "file public_key")
    assert_keys(run_cli_json("service", "install", "runs", "--print"), "manager file command unit installed")
    assert_keys(run_cli_json("service", "uninstall"), "manager file removed")
    assert_keys(run_cli_json("init"), "file")


def test_keys_of_login(drive):
    token = json.dumps({"refresh_token": REFRESH_TOKEN})
    remote = f"[lab]\ntype = drive\nclient_id = id\nclient_secret = secret\ntoken = {token}\n"
    write_files(Path.home(), {".config/rclone/rclone.conf": remote})
    assert_keys(run_cli_json("login", "--rclone", "lab"), "token_file full_access remote_folder")
