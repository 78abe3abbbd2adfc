"""Real trainers, stopped and then resumed on a new machine, end with the weights of a run that was never stopped."""

import functools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import ARTSYNC_COMMAND, run_cli, run_cli_json, wait_until
from training import RESUME_FLAGS, list_archived_steps

RUN_DIRECTORY = "logs/ex/run1"
TRAINERS = {
    "hugging-face": ["train_hugging_face.py"],
    "hugging-face-that-saves-on-sigterm": ["train_hugging_face.py", "--save-on-sigterm"],
    "lightning": ["train_lightning.py"],
    "lightning-top-k": ["train_lightning.py", "--top-k"],
}
LAUNCH_SCRIPT = """
"$PYTHON" -m torch.distributed.run --nproc-per-node "$RANKS" \\
    --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 "$@"
echo "The job has ended."
"""


@pytest.fixture(autouse=True)
def offline_environment(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "OMP_NUM_THREADS"):
        monkeypatch.setenv(name, "1")


@pytest.fixture(scope="module")
def get_reference_weights():
    """Return a function that gives a program's final weights. Script flags affect saving only, not training."""

    @functools.cache
    def train_to_completion(*program):
        subprocess.run([*program, "unbroken"], check=True, capture_output=True, env=os.environ | {"RANKS": "1"})
        return torch.load("unbroken/weights.bin")

    return lambda program: train_to_completion(*program)


@pytest.fixture
def start_process():
    """Return a function that starts a command in a new process group, which is killed at teardown."""
    processes = []

    def start_process(command, **options):
        processes.append(subprocess.Popen(command, start_new_session=True, **options))
        return processes[-1]

    yield start_process
    for process in processes:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def build_python_command(script):
    return [sys.executable, str(Path(__file__).with_name(script))]


def start_and_pause(start_process, command, step, **environment):
    process = start_process(command, env=os.environ | {"PAUSE_AT": str(step)} | environment)
    wait_until(lambda: os.path.exists("paused") or process.poll() is not None, timeout_seconds=150)
    assert process.poll() is None
    return process


def switch_to_new_machine(new_home, tmp_path, *, same_path=False):
    new_home()
    new_directory = Path.cwd() if same_path else tmp_path / "elsewhere"
    Path.cwd().rename(tmp_path / "first-machine")
    new_directory.mkdir()
    os.chdir(new_directory)


def assert_final_weights(machine, weights):
    machine.pull("run1", "restored")
    for directory in (RUN_DIRECTORY, "restored"):
        torch.testing.assert_close(torch.load(f"{directory}/weights.bin"), weights, rtol=0, atol=0)


@pytest.mark.parametrize("stop_method", ["run-SIGTERM", "run-SIGKILL", "track-SIGTERM"])
@pytest.mark.parametrize("trainer", TRAINERS)
def test_resumed_run_matches_uninterrupted_run(
    drive_client, start_process, switch_home, tmp_path, get_reference_weights, trainer, stop_method
):
    script, *flags = TRAINERS[trainer]
    signal_number = signal.Signals[stop_method.partition("-")[2]]
    program = build_python_command(script)
    if stop_method.startswith("run"):
        command = [
            *ARTSYNC_COMMAND,
            "run",
            RUN_DIRECTORY,
            *RESUME_FLAGS,
            "--",
            *program,
            RUN_DIRECTORY,
            *flags,
            "--resume-from={checkpoint}",
        ]
    else:
        command = [*build_python_command("tracked.py"), program[1], RUN_DIRECTORY, *flags]

    first_attempt = start_and_pause(start_process, command, 45)
    if signal_number == signal.SIGKILL:
        wait_until(lambda: 40 in list_archived_steps(drive_client, "run1"))
        os.killpg(first_attempt.pid, signal_number)
    else:
        first_attempt.send_signal(signal_number)
    first_attempt.wait()
    assert not os.path.exists(f"{RUN_DIRECTORY}/weights.bin")
    [archive] = run_cli_json("ls")
    assert archive["snapshot"] is True
    assert archive["ending"] == ("preempted" if signal_number == signal.SIGTERM else "")
    newest_step = max(list_archived_steps(drive_client, "run1"))
    if "--save-on-sigterm" in flags and signal_number == signal.SIGTERM:
        assert newest_step >= 45
    else:
        assert newest_step == 40

    # At the same path, Lightning goes on to rotate checkpoints that the resume has left in the archive.
    switch_to_new_machine(switch_home, tmp_path, same_path=signal_number == signal.SIGKILL)
    result = subprocess.run(command, check=True, capture_output=True, text=True)
    assert "Resuming from" in result.stderr
    assert [(archive["name"], archive["snapshot"]) for archive in run_cli_json("ls")] == [("run1.zip", False)]
    assert_final_weights(drive_client, get_reference_weights(program))


def test_torchrun_in_shell_script_resumes_on_fewer_ranks(
    drive_client, start_process, switch_home, tmp_path, monkeypatch, get_reference_weights
):
    monkeypatch.setenv("PYTHON", sys.executable)
    (tmp_path / "launch.sh").write_text(LAUNCH_SCRIPT)
    program = ["sh", str(tmp_path / "launch.sh"), build_python_command("train_distributed.py")[1]]
    command = [
        *ARTSYNC_COMMAND,
        "run",
        RUN_DIRECTORY,
        *RESUME_FLAGS,
        "--",
        *program,
        RUN_DIRECTORY,
        "--resume-from={checkpoint}",
    ]

    first_attempt = start_and_pause(start_process, command, 45, RANKS="3")
    first_attempt.terminate()
    first_attempt.wait()
    assert [archive["ending"] for archive in run_cli_json("ls")] == ["preempted"]
    assert max(list_archived_steps(drive_client, "run1")) == 46

    switch_to_new_machine(switch_home, tmp_path)
    second_attempt = subprocess.run(
        command, check=True, capture_output=True, text=True, env=os.environ | {"RANKS": "2"}
    )
    assert second_attempt.stdout.count("training from step 46") == 2
    assert [len(list(Path(RUN_DIRECTORY).glob(f"checkpoints/step-{step}/*.distcp"))) for step in (50, 60)] == [2, 2]
    assert drive_client.list_archives() == ["run1.zip"]
    assert list_archived_steps(drive_client, "run1")[-2:] == [50, 60]
    assert_final_weights(drive_client, get_reference_weights(program))


@pytest.mark.parametrize(("factor", "resume_location"), [("100", "here"), ("nan", "elsewhere")])
def test_rolled_back_run_matches_uninterrupted_run(
    drive_client, start_process, switch_home, tmp_path, get_reference_weights, factor, resume_location
):
    program = build_python_command("train_hugging_face.py")
    command = [
        *ARTSYNC_COMMAND,
        "run",
        RUN_DIRECTORY,
        *RESUME_FLAGS[:3],
        "--",
        *program,
        RUN_DIRECTORY,
        "--resume-from={checkpoint}",
    ]
    first_attempt = start_and_pause(start_process, [*command, f"--spoil-by={factor}"], 45)
    first_attempt.terminate()
    first_attempt.wait()
    assert list_archived_steps(drive_client, "run1") == [10, 30, 40]

    rollback_result = run_cli_json("rollback", "run1", "--checkpoint", 30, "--yes")
    if resume_location == "elsewhere":
        switch_to_new_machine(switch_home, tmp_path)
    result = subprocess.run(command, check=True, capture_output=True, text=True)
    assert "checkpoint-30\n" in result.stderr
    assert drive_client.list_dated_copies("run1") == [rollback_result["dated_copy"]]
    assert "checkpoint-40" in run_cli("checkpoints", rollback_result["dated_copy"]).stdout
    assert_final_weights(drive_client, get_reference_weights(program))
