"""The default push, compared with other ways to upload a run."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import workloads
from benchmarks.harness import SINGLE_STREAM_LINK, measure_round_trip, open_sandbox
from benchmarks.rounds import ROUND_COUNT, Rows, run_scenario
from benchmarks.tools import ARTSYNC, RCLONE, Tool

_ZIP_AND_UPLOAD = Tool(
    "zip -r, then upload",
    required_programs=("zip",),
    build_push_command=lambda run: [sys.executable, Path(__file__).with_name("zip_and_upload.py"), run],
)
_RCLONE_ARCHIVE = Tool(
    "rclone archive create",
    required_programs=("rclone",),
    build_push_command=lambda run: ["rclone", "archive", "create", run, "fake:artsync/run.zip"],
)
_RCLONE_COPY = replace(RCLONE, name="rclone copy, 128M chunks", build_pull_command=None)


def benchmark_weights() -> None:
    """Transfer 622 MB of real weights; the median of ROUNDS."""
    scenario = partial(measure_round_trip, prepare_run=workloads.prepare_weights, link=SINGLE_STREAM_LINK)
    run_scenario(scenario, [ARTSYNC, _ZIP_AND_UPLOAD, _RCLONE_ARCHIVE, _RCLONE_COPY], ROUND_COUNT)


def benchmark_large_weights() -> None:
    """Push ten times the weights; once."""
    run_scenario(_measure_large_weights, [ARTSYNC])


def _measure_large_weights(tool: Tool) -> Rows:
    with open_sandbox(tool) as sandbox:
        yield "push", sandbox.measure_push(workloads.prepare_weights(copy_count=10))


def benchmark_small_files() -> None:
    """Push files of 4 KB of random bytes; the median of ROUNDS for 20,000, and once for 200,000."""
    run_scenario(partial(_measure_small_files, file_count=20_000), [ARTSYNC, _RCLONE_ARCHIVE], ROUND_COUNT)
    run_scenario(partial(_measure_small_files, file_count=200_000), [ARTSYNC])


def _measure_small_files(tool: Tool, file_count: int) -> Rows:
    with open_sandbox(tool) as sandbox:
        yield f"push of {file_count:,}", sandbox.measure_push(workloads.prepare_small_files(file_count))
