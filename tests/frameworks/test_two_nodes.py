"""A real torchrun job on two nodes, killed and resumed on two others, ends with the weights of an uninterrupted job."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from support import ARTSYNC_COMMAND, run_cli_json, wait_until
from training import RESUME_FLAGS, list_archived_steps

RUN_DIRECTORY = "logs/ex/run1"
TRAINER = [str(Path(__file__).with_name("train_on_nodes.py")), RUN_DIRECTORY]


def list_process_tree(pid):
    """List `pid` and its descendants. A group signal misses them: torchrun starts each worker in a new session."""
    table = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid="], text=True)
    rows = [tuple(map(int, row.split())) for row in table.splitlines()]
    process_ids = [pid]
    for parent in process_ids:
        process_ids += [child for child, parent_id in rows if parent_id == parent]
    return process_ids


def kill_node(node):
    if node.poll() is None:
        for pid in list_process_tree(node.pid):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    node.wait()


@pytest.fixture
def start_job(tmp_path):
    """Return a function that starts two nodes, each with its own working and home directory."""
    processes = []

    def start_job(name, wrapped=True, **variables):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        for node_rank in (0, 1):
            node_directory = tmp_path / f"{name}-{node_rank}"
            node_directory.mkdir()
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={node_rank}"]
            command = [
                *torchrun,
                "--master-addr=127.0.0.1",
                f"--master-port={port}",
                "--local-addr=127.0.0.1",
                *TRAINER,
            ]
            if wrapped:
                command = [
                    *ARTSYNC_COMMAND,
                    "run",
                    RUN_DIRECTORY,
                    "--node",
                    "auto",
                    *RESUME_FLAGS,
                    "--",
                    *command,
                    "--resume-from={checkpoint}",
                ]
            node_environment = {"HOME": str(node_directory), "SLURM_NODEID": str(node_rank), "SLURM_JOB_NUM_NODES": "2"}
            loopback_environment = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1"}
            processes.append(
                subprocess.Popen(
                    command, cwd=node_directory, env=os.environ | node_environment | loopback_environment | variables
                )
            )
        return processes[-2:]

    yield start_job
    for node in processes:
        kill_node(node)


@pytest.mark.timeout(600)
def test_killed_job_resumes_to_same_weights_as_uninterrupted_job(drive_client, start_job, tmp_path):
    assert [node.wait() for node in start_job("unbroken", wrapped=False)] == [0, 0]

    first_job = start_job("first", PAUSE_AT="25 45")
    wait_until(lambda: 20 in list_archived_steps(drive_client, "run1"), timeout_seconds=200)
    first_job[1].send_signal(signal.SIGSTOP)  # The node's trainer continues, but its uploads stop.
    for node_rank in (0, 1):
        (tmp_path / f"first-{node_rank}/go-on-25").touch()
    wait_until(lambda: "step_40" in str(run_cli_json("checkpoints", "run1")))
    for node in first_job:
        kill_node(node)
    assert max(list_archived_steps(drive_client, "run1")) == 20

    assert [node.wait() for node in start_job("second")] == [0, 0]
    assert [(archive["name"], archive["snapshot"]) for archive in run_cli_json("ls")] == [("run1.zip", False)]
    drive_client.pull("run1", "restored")
    for directory in (tmp_path / "second-0" / RUN_DIRECTORY, "restored"):
        expected = torch.load(tmp_path / "unbroken-0" / RUN_DIRECTORY / "weights.bin")
        torch.testing.assert_close(torch.load(f"{directory}/weights.bin"), expected, rtol=0, atol=0)
    log = (tmp_path / "second-1" / RUN_DIRECTORY / "train.log").read_text()
    assert "rank 0" not in log
    assert log.count("step 1 ") == 1
    assert log.count("step 21 ") == 2
    assert 60 in list_archived_steps(drive_client, "run1")
