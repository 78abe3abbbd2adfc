"""The cost of encryption."""

import subprocess
from dataclasses import replace

from benchmarks import workloads
from benchmarks.harness import Sandbox, build_rclone_variables, open_sandbox
from benchmarks.rounds import ROUND_COUNT, Rows, run_scenario
from benchmarks.tools import ARTSYNC, RCLONE, Tool, create_rclone_tool

_ARTSYNC_ENCRYPTED = replace(ARTSYNC, name="artsync with a key")
_RCLONE_CRYPT = create_rclone_tool("rclone crypt", "secret:run")


def benchmark_encryption() -> None:
    """Transfer 622 MB of real weights, encrypted and not; the median of ROUNDS."""
    run_scenario(_measure_round_trip, [_ARTSYNC_ENCRYPTED, ARTSYNC, RCLONE, _RCLONE_CRYPT], ROUND_COUNT)


def _measure_round_trip(tool: Tool) -> Rows:
    with open_sandbox(tool) as sandbox:
        if tool.name == _ARTSYNC_ENCRYPTED.name:
            _configure_artsync_key(sandbox)
        elif tool.name == _RCLONE_CRYPT.name:
            _configure_rclone_crypt(sandbox)
        run = workloads.prepare_weights()
        yield "push", sandbox.measure_push(run)
        yield "pull", sandbox.measure_pull(run)


def _configure_artsync_key(sandbox: Sandbox) -> None:
    key_path = str(sandbox.directory / "key.txt")
    sandbox.environment["ARTSYNC_KEY_FILE"] = key_path
    command = [sandbox.tool.artsync_executable, "keygen", key_path]
    subprocess.run(command, env=sandbox.environment, capture_output=True, check=True)


def _configure_rclone_crypt(sandbox: Sandbox) -> None:
    password = subprocess.check_output(["rclone", "obscure", "bench"], env=sandbox.environment, text=True).strip()
    sandbox.environment |= build_rclone_variables("secret", type="crypt", remote="fake:crypt", password=password)
