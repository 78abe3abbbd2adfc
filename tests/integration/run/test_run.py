"""`artsync run`, around real processes."""

import os
import pty
import signal
import sys
from pathlib import Path

import pytest
from support import ARTSYNC_COMMAND, make_torch_file, run_cli, run_cli_json, wait_until, write_files

SIGNAL_SAVING_TRAINER = """
import os, signal, sys, time
def record_signal(signal_number, frame):
    with open("run/signals", "a") as file:
        file.write(f"{signal_number}\\n")
    time.sleep(0.3)
    sys.exit(7)
os.makedirs("run", exist_ok=True)
for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
    signal.signal(signal_number, record_signal)
open("run/ready", "w").close()
time.sleep(150)
"""


@pytest.mark.parametrize(("exit_command", "status"), [("exit 0", 0), ("exit 5", 5), ("kill -9 $$", 137)])
def test_run_is_pushed_for_any_exit_status(local_client, exit_command, status):
    script = f"test ! -e runs/run && mkdir -p runs/run && cat > runs/run/input && echo out && {exit_command}"

    result = run_cli("run", "runs/run", "--", "sh", "-c", script, input="typed", status=status)

    assert result.stdout.startswith("out\n")
    assert Path("runs/run/input").read_text() == "typed"
    assert run_cli_json("show", "run")["archive"]["outcome"]["status"] == status
    assert local_client.sync_actions() == {"run": "waiting" if status else "unchanged"}


def test_outcome_does_not_apply_to_next_run_in_directory(local_client):
    write_files("runs/run", {"log": "1"})
    run_cli("run", "runs/run", "--", "true")
    os.unlink("runs/run/log")
    write_files("runs/run", {"other.log": "1"})
    assert local_client.sync_actions() == {"run": "waiting"}


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_forwarded_signal_lets_trainer_save(local_client, spawn_cli, signal_number):
    wrapper = spawn_cli("run", "run", "--", sys.executable, "-c", SIGNAL_SAVING_TRAINER)
    wait_until(Path("run/ready").exists)
    write_files("run", {"DONE": ""})
    assert "holds it" in local_client.sync(".")["run"].reason
    wrapper.send_signal(signal_number)
    assert wrapper.wait() == 7
    assert "signals" in local_client.restore_hashes()
    assert local_client.sync_actions(".")["run"] == "unchanged"


def test_terminal_sigint_is_delivered_once(local_client):
    child_pid, terminal_fd = pty.fork()
    if not child_pid:
        os.execv(
            sys.executable, [*ARTSYNC_COMMAND, "run", "run", "-q", "--", sys.executable, "-c", SIGNAL_SAVING_TRAINER]
        )
    wait_until(Path("run/ready").exists)
    os.write(terminal_fd, b"\x03")
    _, wait_status = os.waitpid(child_pid, 0)
    assert os.waitstatus_to_exitcode(wait_status) == 7
    assert Path("run/signals").read_text() == "2\n"


def test_unavailable_destination_does_not_stop_training(drive, spawn_cli):
    drive.api.revoked = True
    wrapper = spawn_cli(
        "run", "run", "--", "sh", "-c", "mkdir run; touch run/a; until test -e proceed; do sleep 0.05; done"
    )
    wait_until(lambda: "Training goes on" in wrapper.read_output())
    write_files(".", {"proceed": ""})
    assert wrapper.wait() == 1


def test_snapshots_are_pushed_until_command_exits(local_destination, spawn_cli):
    script = "mkdir run; touch run/a; until test -e proceed; do sleep 0.05; done"
    wrapper = spawn_cli("run", "run", "--snapshot-every", "0.2", "--", "sh", "-c", script)
    wait_until((local_destination / "run.zip").exists)
    assert run_cli_json("ls")[0]["snapshot"]
    write_files(".", {"proceed": ""})
    assert wrapper.wait() == 0
    assert run_cli_json("ls")[0]["snapshot"] is False


def test_missing_command_and_missing_directory_are_errors(local_destination):
    assert "Cannot run" in run_cli("run", "run", "--", "no-such-trainer", status=127).stderr
    assert "does not exist" in run_cli("run", "run", "--", "true", status=1).stderr
    assert not os.path.exists("run")


@pytest.mark.parametrize("was_pushed", [True, False])
def test_checkpoints_are_cleaned_before_trainer_starts(local_destination, was_pushed):
    run = write_files("run", {f"ckpt-{step}.pt": make_torch_file(step) for step in (1, 2, 3)})
    for path in run.iterdir():
        os.utime(path, (1e9, 1e9))
    write_files(".", {"regular-file": ""})
    flags = [] if was_pushed else ["--to", "regular-file/nas"]
    run_cli("run", run, *flags, "--", "false", status=1)

    run_cli("run", run, "--resume", "--keep-last", "1", "--", "sh", "-c", "ls run > listing")
    assert Path("listing").read_text() == "ckpt-3.pt\n"
    assert len(run_cli_json("checkpoints", "run.zip")["checkpoints"]) == 3
