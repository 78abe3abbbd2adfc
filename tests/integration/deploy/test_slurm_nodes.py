"""deploy/slurm-nodes.sh ends in a save and a push on every node, whichever process gets the stop signal."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from support import PROJECT_DIRECTORY, make_torch_file, run_cli_json, wait_until, write_files

# As in SLURM's src/srun/signals.c: SIGTERM kills the tasks, and SIGUSR1 is forwarded. Each task has its own session.
SRUN = """
import os, signal, subprocess, sys
def signal_tasks(signal_number):
    for task in tasks:
        if task.poll() is None:
            os.killpg(task.pid, signal_number)
signal.signal(signal.SIGTERM, lambda *_: signal_tasks(signal.SIGKILL))
signal.signal(signal.SIGUSR1, lambda *_: signal_tasks(signal.SIGUSR1))
tasks = []
for node in "01":
    variables = {"SLURM_NODEID": node, "LOCAL_DISK": f"disk{node}", "HOME": os.path.abspath(f"home{node}")}
    tasks.append(subprocess.Popen(sys.argv[1:], env=os.environ | variables, start_new_session=True))
with open("task_pids", "w") as file:
    print(*(task.pid for task in tasks), file=file)
statuses = [task.wait() for task in tasks]
sys.exit(max(128 - status if status < 0 else status for status in statuses))
"""
# It saves after SIGTERM, and a second SIGTERM or a SIGUSR1 that is not ignored kills it.
TORCHRUN = """
import os, shutil, signal, sys, time
node = os.environ["SLURM_NODEID"]
directory = sys.argv[-1] + "/step_7"
def save_and_exit(*_):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    time.sleep(1)
    os.makedirs(directory)
    shutil.copy("weights", f"{directory}/model_rank{node}.pt")
    os._exit(3)
assert int(os.environ["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"]) > 40
signal.signal(signal.SIGTERM, save_and_exit)
open(f"training{node}", "w").close()
time.sleep(120)
"""


def read_task_pids():
    return [int(field) for field in Path("task_pids").read_text().split()]


def kill_tasks():
    for pid in read_task_pids():
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)


@pytest.mark.default_cases("script and tasks")
@pytest.mark.parametrize("recipient", ["script's process group", "script and tasks"])
def test_sigterm_saves_and_pushes_on_every_node(local_destination, monkeypatch, recipient):
    programs = {"srun": SRUN, "torchrun": TORCHRUN, "scontrol": "print('first')"}
    write_files("bin", {name: f"#!{sys.executable} -S\n{source}" for name, source in programs.items()})
    for program in Path("bin").iterdir():
        program.chmod(0o755)
    Path("weights").write_bytes(make_torch_file())
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}:{Path(sys.executable).parent}", prepend=os.pathsep)
    variables = {"SLURM_JOB_NAME": "run", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_NODELIST": "both", "USER": "user"}
    command = ["bash", PROJECT_DIRECTORY / "deploy/slurm-nodes.sh", "train.py", "{run}"]
    with subprocess.Popen(command, env=os.environ | variables, start_new_session=True) as job:
        try:
            wait_until(lambda: len(list(Path().glob("training?"))) == 2 or job.poll() is not None)
            if recipient == "script and tasks":
                for pid in (job.pid, *read_task_pids()):
                    os.kill(pid, signal.SIGTERM)
            else:
                os.killpg(job.pid, signal.SIGTERM)
            assert job.wait(60) == 3
        finally:
            if job.returncode != 3:
                kill_tasks()
    [checkpoint] = run_cli_json("checkpoints", "run")["checkpoints"]
    assert checkpoint["step"] == 7
    assert checkpoint["complete"] is True


def test_orphaned_trainer_may_save_for_longer_than_linger(local_destination, spawn_cli, monkeypatch):
    write_files(".", {"train.py": TORCHRUN, "weights": make_torch_file(), "artsync.ini": "[artsync]\nlinger = 0.1s\n"})
    monkeypatch.setenv("SLURM_NODEID", "0")
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "60")
    process = spawn_cli("run", "run", "--", "sh", "-c", '"$0" -S train.py run; exit', sys.executable)
    wait_until(Path("training0").exists)
    process.terminate()
    process.wait()
    assert "step_7/model_rank0.pt" in [row["path"] for row in run_cli_json("ls", "run")]
