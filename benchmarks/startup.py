"""The start-up time of artsync."""

import sys

from benchmarks import workloads
from benchmarks.harness import open_sandbox
from benchmarks.results import Summary
from benchmarks.rounds import ROUND_COUNT, Rows, run_scenario
from benchmarks.tools import ARTSYNC, Tool


def benchmark_startup() -> None:
    """Run commands that need no network; the median of ROUNDS."""
    run_scenario(_measure_startup, [ARTSYNC], ROUND_COUNT)


def _measure_startup(tool: Tool) -> Rows:
    run = workloads.prepare_weights()
    commands = {
        "import": [sys.executable, "-c", "import artsync"],
        "--help": [tool.artsync_executable, "--help"],
        "status": [tool.artsync_executable, "status", "-q", run],
        "checkpoints": [tool.artsync_executable, "checkpoints", "-q", run],
    }
    with open_sandbox(tool) as sandbox:
        for label, command in commands.items():
            seconds = sandbox.measure_command(*command).seconds
            yield label, Summary(f"{seconds:.2f} s", {"time": seconds})
