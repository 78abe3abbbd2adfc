"""The files in deploy/, as far as they can be checked without their platforms."""

import json
import os
import plistlib
import re
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import yaml
from support import PROJECT_DIRECTORY, make_run, make_torch_file, run_cli_json, wait_until, write_files

from artsync._config import get_user_config_directory

DEPLOY_DIRECTORY = PROJECT_DIRECTORY / "deploy"
PROGRAM = Path(sys.executable).with_name("artsync")


@pytest.fixture
def archive_path(local_destination, monkeypatch):
    """Install artsync at pipx's path with a config and a finished run, and return that run's archive path."""
    (Path.home() / ".local/bin").mkdir(parents=True)
    (Path.home() / ".local/bin/artsync").symlink_to(PROGRAM)
    monkeypatch.setenv("PATH", f"{PROGRAM.parent}:{os.environ['PATH']}")
    config = f"[artsync]\nto = {local_destination}\n[watch]\nruns = {make_run().parent.absolute()}/*\nsettle = 0"
    write_files(get_user_config_directory(), {"config.ini": config})
    return local_destination / "run.zip"


def run_until(condition, command):
    """Run `command` until `condition` is true, send it SIGTERM, and return its exit status."""
    with subprocess.Popen(command) as process:
        try:
            wait_until(condition)
        finally:
            process.terminate()
    return process.returncode


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd-analyze is not installed")
def test_systemd_units_pass_verification(archive_path):
    units = [*DEPLOY_DIRECTORY.glob("*.service"), *DEPLOY_DIRECTORY.glob("*.timer")]
    environment = os.environ | {"XDG_RUNTIME_DIR": os.getcwd()}
    result = subprocess.run(["systemd-analyze", "--user", "verify", *units], env=environment, capture_output=True)
    assert result.returncode == 0
    assert [line for line in result.stderr.splitlines() if b"artsync" in line] == []


def test_cron_command_pushes_silently(archive_path):
    cron_line = (DEPLOY_DIRECTORY / "crontab").read_text().splitlines()[-1]
    script = cron_line.split(maxsplit=5)[5]
    command = ["env", "-i", f"HOME={Path.home()}", "PATH=/usr/bin:/bin", "/bin/sh", "-c", script]
    assert subprocess.check_output(command, cwd="/", stderr=subprocess.STDOUT) == b""
    assert archive_path.exists()


def test_launchd_command_pushes_and_stops_on_sigterm(archive_path):
    (Path.home() / "Library/Logs").mkdir(parents=True)
    agent = plistlib.loads((DEPLOY_DIRECTORY / "artsync.plist").read_bytes())
    assert run_until(archive_path.exists, agent["ProgramArguments"]) == 0


SRUN = """
import signal, subprocess, sys
signal.signal(signal.SIGTERM, lambda *_: task.kill())
signal.signal(signal.SIGUSR1, lambda *_: task.send_signal(signal.SIGUSR1))
task = subprocess.Popen([argument for argument in sys.argv[1:] if argument not in ("-n", "1")])
open("launched", "w").write(str(task.pid))
status = task.wait()
sys.exit(128 - status if status < 0 else status)
"""
# With "requeue" it acts as Lightning does: it saves, asks for the job to be requeued, and trains on until SIGTERM.
TRAINER = """
import os, shutil, signal, sys, time
save_signal, action, *resume = sys.argv[1:]
if resume:
    open("resumed", "w").write(resume[0].partition("=")[2])
    sys.exit()
def save_checkpoint(*_):
    shutil.copy("weights", "logs/ex/job/saving.tmp")
    os.replace("logs/ex/job/saving.tmp", "logs/ex/job/ckpt-7.pt")
    open(action, "w").close()
    if action == "exit":
        os._exit(0)
signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
signal.signal(signal.Signals[save_signal], save_checkpoint)
os.makedirs("logs/ex/job", exist_ok=True)
open("training", "w").close()
while True:
    time.sleep(0.02)
"""


@pytest.fixture
def submit_job(archive_path, monkeypatch):
    """Return a function that starts slurm.sh with TRAINER, and an `srun` that handles signals like the real one."""
    write_files(".", {"bin/srun": f"#!{sys.executable}\n{SRUN}", "train.py": TRAINER, "weights": make_torch_file()})
    os.chmod("bin/srun", 0o755)
    monkeypatch.setenv("PATH", os.path.abspath("bin"), prepend=os.pathsep)
    monkeypatch.setenv("SLURM_JOB_NAME", "job")
    jobs = []

    def start_job(launcher, *arguments):
        trainer = [*launcher, sys.executable, "train.py", *arguments, "--resume-from={checkpoint}"]
        job = subprocess.Popen(["bash", DEPLOY_DIRECTORY / "slurm.sh", *trainer], start_new_session=True)
        jobs.append(job)
        start_markers = ["training", "launched"] if launcher else ["training"]
        wait_until(lambda: all(map(os.path.exists, start_markers)) or job.poll() is not None)
        return job

    yield start_job
    for job in jobs:
        with suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
        job.wait()


def read_time_limit_signal():
    script = (DEPLOY_DIRECTORY / "slurm.sh").read_text()
    signal_name = re.search(r"(?m)^#SBATCH --signal=B:(\w+)@", script)[1]
    return signal.Signals[f"SIG{signal_name}"]


def resume_on_new_node(submit_job, switch_home):
    """Run the next job without local state, and return the content of the checkpoint that it receives."""
    shutil.rmtree("logs")
    switch_home()
    assert submit_job([], "SIGTERM", "exit").wait() == 0
    return Path(Path("resumed").read_text()).read_bytes()


@pytest.mark.parametrize(("launcher", "save_signal"), [([], "SIGTERM"), (["srun"], "SIGUSR1")])
def test_slurm_script_lets_preempted_trainer_save(submit_job, switch_home, launcher, save_signal):
    job = submit_job(launcher, save_signal, "exit")
    job.terminate()
    assert job.wait() in (0, 128 + signal.SIGTERM)
    assert [row["snapshot"] for row in run_cli_json("ls")] == [True]
    assert resume_on_new_node(submit_job, switch_home) == make_torch_file()


def test_slurm_script_supports_lightning_requeue(submit_job, switch_home):
    job = submit_job(["srun"], "SIGUSR1", "requeue")
    job.send_signal(read_time_limit_signal())
    wait_until(lambda: Path("requeue").exists() or job.poll() is not None)
    # To requeue a job, SLURM sends SIGTERM to the batch script and to each task.
    job.terminate()
    os.kill(int(Path("launched").read_text()), signal.SIGTERM)
    assert job.wait() in (0, 128 + signal.SIGTERM)
    assert [row["snapshot"] for row in run_cli_json("ls")] == [True]
    assert resume_on_new_node(submit_job, switch_home) == make_torch_file()


@pytest.mark.parametrize("recipient", ["task", "process_tree"])
def test_slurm_script_detects_preemption_that_signals_only_job_step(submit_job, switch_home, recipient):
    job = submit_job(["srun", "-n", "1"], "SIGTERM", "exit")
    task = psutil.Process(int(wait_until(Path("launched").read_text)))
    processes = [task]
    if recipient == "process_tree":
        processes += task.children(recursive=True)

    for process in processes:
        with suppress(psutil.Error):
            process.terminate()

    assert job.wait() == 0
    assert [row["ending"] for row in run_cli_json("ls")] == ["preempted"]


def test_sidecar_cleans_while_running_and_pushes_on_sigterm(archive_path):
    text = (DEPLOY_DIRECTORY / "kubernetes.yaml").read_text().replace("/runs", "runs")
    [sidecar] = yaml.safe_load(text)["spec"]["template"]["spec"]["initContainers"]
    with subprocess.Popen([PROGRAM, *sidecar["args"]]) as process:
        try:
            wait_until(lambda: archive_path.exists() or process.poll() is not None)
            write_files("runs/live", {f"ckpt-{step}.pt": make_torch_file(step) for step in (1, 2, 3)})
            wait_until(lambda: not os.path.exists("runs/live/ckpt-1.pt") or process.poll() is not None)
            write_files("runs/unfinished", {"log": "1"})
        finally:
            process.terminate()
    assert process.returncode == 0
    assert [row["path"] for row in run_cli_json("ls", "unfinished")] == ["log"]
    assert len(run_cli_json("checkpoints", "live")["checkpoints"]) == 3


def test_dockerfile_sources_install_working_program(archive_path, monkeypatch):
    dockerfile = (DEPLOY_DIRECTORY / "Dockerfile").read_text()
    monkeypatch.delenv("PYTHONPATH", raising=False)
    os.mkdir("image")
    copy_arguments = re.findall(r"(?m)^COPY (.*) \S+$", dockerfile)
    for name in " ".join(copy_arguments).split():
        source = PROJECT_DIRECTORY / name
        if source.is_dir():
            shutil.copytree(source, f"image/{name}")
        else:
            shutil.copy(source, f"image/{name}")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "venv"], check=True)
    # The dependencies come from the current environment, so that nothing is downloaded.
    site_packages = next(Path("venv").glob("lib/*/site-packages"))
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    install_command = shlex.split(re.search(r"(?m)^RUN (pip .*)", dockerfile)[1])
    assert ".[s3]" in install_command
    offline_flags = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    subprocess.run(["../venv/bin/python", "-m", *install_command, *offline_flags], cwd="image", check=True)

    subprocess.run(["venv/bin/artsync", "init", "--config", "starter.ini"], check=True)
    unit = subprocess.check_output(["venv/bin/artsync", "service", "install", "--print"], text=True)
    assert os.path.abspath("venv/bin/artsync") in unit
    entrypoint = json.loads(re.search(r"(?m)^ENTRYPOINT (.*)", dockerfile)[1])
    arguments = json.loads(re.search(r"(?m)^CMD (.*)", dockerfile)[1])
    relative_arguments = [argument.lstrip("/") for argument in arguments]
    assert run_until(archive_path.exists, [f"venv/bin/{entrypoint[0]}", *relative_arguments]) == 0
