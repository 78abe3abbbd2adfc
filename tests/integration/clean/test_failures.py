"""An OSError in the cleanup after a push is reported and retried, and the run is still pushed."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import append_text, make_run, make_torch_file, run_cli, run_cli_json, wait_until, write_files

# Runs the command line. While the file `stale` exists, the function in argv[1] fails for the run named `run`.
FAILING_CLI_SCRIPT = """
import errno, os, runpy, sys
from artsync._commands.clean import policy
from artsync._service import sync
module_name, function_name = sys.argv.pop(1).split(".")
module = globals()[module_name]
original_function = getattr(module, function_name)
def fail_while_stale(context, path, *arguments):
    if os.path.exists("stale") and path.name == "run":
        raise OSError(errno.ESTALE, "Stale file handle")
    return original_function(context, path, *arguments)
setattr(module, function_name, fail_while_stale)
runpy.run_module("artsync", run_name="__main__")
"""
CLEAN_RUN = "policy.clean_run"
CLEAN_LIVE_RUN = "sync.clean_live_run"


@pytest.fixture(autouse=True)
def stale_mount(local_destination):
    write_files(".", {"stale": "", "artsync.ini": "[watch]\nsettle = 0s\nrescan = 1s\n[clean]\nmin_age = 0s\n"})


def build_failing_command(function_name, *arguments):
    return [sys.executable, "-c", FAILING_CLI_SCRIPT, function_name, *arguments]


def read_last_error():
    rows = run_cli_json("status", "runs", status=1)["runs"]
    return next(row["last_error"] for row in rows if row["name"] == "run.zip")


@pytest.mark.default_cases("policy.clean_run")
@pytest.mark.parametrize("function_name", [CLEAN_RUN, CLEAN_LIVE_RUN])
def test_watch_keeps_pushing_and_cleaning_after_error(function_name):
    write_files("runs/run", {f"ckpt-{step}.pt": make_torch_file(step) for step in (1, 2)})
    append_text("artsync.ini", "[artsync]\non_failure = touch failed\n")
    flags = ["--config", "artsync.ini", "--idle", "never", "--snapshot-every", "checkpoint", "--keep-last", "1"]
    with subprocess.Popen(build_failing_command(function_name, "watch", "runs", *flags)) as daemon:
        try:
            wait_until(Path("failed").exists)
            if function_name == CLEAN_RUN:  # The next scan of the run clears an error of CLEAN_LIVE_RUN.
                assert "Stale file handle" in read_last_error()
            os.remove("stale")
            write_files("runs/run", {"ckpt-3.pt": make_torch_file(3)})
            wait_until(lambda: not os.path.exists("runs/run/ckpt-2.pt"))
            wait_until(lambda: "ckpt-3.pt" in run_cli("ls", "run", "--json").stdout)
        finally:
            daemon.terminate()


def test_sync_cleans_other_runs_and_retries_failed_run():
    for name in ("run", "second"):
        make_run(f"runs/{name}")
    append_text("artsync.ini", "keep_last = 1\n")
    assert subprocess.run(build_failing_command(CLEAN_RUN, "sync", "runs")).returncode == 1
    assert os.path.exists("runs/run/ckpt-1.pt")
    assert not os.path.exists("runs/second/ckpt-1.pt")
    assert "Stale file handle" in read_last_error()

    run_cli("sync", "runs")
    assert not os.path.exists("runs/run/ckpt-1.pt")
    run_cli("status", "runs")


def test_run_returns_trainer_status_and_retries_cleanup():
    arguments = ["run", make_run(), "--keep-last", "1", "--", "true"]
    assert subprocess.run(build_failing_command(CLEAN_RUN, *arguments)).returncode == 0
    assert "Stale file handle" in read_last_error()

    run_cli(*arguments)
    assert not os.path.exists("runs/run/ckpt-1.pt")
    run_cli("status", "runs")


@pytest.mark.parametrize(
    "arguments", [["clean", "runs/run", "--keep-last", "1", "--yes"], ["push", "runs/run"]], ids=["clean", "push"]
)
def test_manual_command_clears_error_unless_dry_run(arguments):
    make_run("runs/run")
    append_text("artsync.ini", "keep_last = 1\n")
    assert subprocess.run(build_failing_command(CLEAN_RUN, "sync", "runs")).returncode == 1

    run_cli(*arguments, "--dry-run")
    assert "Stale file handle" in read_last_error()

    run_cli(*arguments)
    assert run_cli_json("status", "runs")["runs"][0]["last_error"] is None
