"""A whole zip in a bucket of a local SeaweedFS server, compared with rclone."""

import os
import uuid
from functools import partial
from pathlib import Path

from buckets.server import S3Server

from benchmarks import workloads
from benchmarks.harness import build_base_environment, build_rclone_variables, create_home_directory, time_command
from benchmarks.relay import Relay
from benchmarks.results import Measurement
from benchmarks.rounds import ROUND_COUNT, Rows, run_scenario
from benchmarks.tools import ARTSYNC, RCLONE, Command, Tool, check_installed

_RCLONE_COPY = ["rclone", "--s3-upload-concurrency=8", "--s3-chunk-size=16M", "copy"]
_WARM_UP_FILE_COUNT = 4000


def benchmark_shaped_link() -> None:
    """Transfer 622 MB of real weights, at 40 MB/s in all and 10 for each connection; the median of ROUNDS."""
    _compare_tools(mbps=40, stream_mbps=10)


def benchmark_unshaped_link() -> None:
    """Transfer the weights with no limit and no relay, so no bytes are counted. The server shares the cores."""
    _compare_tools(mbps=0, stream_mbps=0)


def _compare_tools(mbps: int, stream_mbps: int) -> None:
    if not check_installed("all", "weed"):
        return
    with S3Server() as server, Relay(server.port, mbps, stream_mbps) as relay:
        measure_run = partial(_measure_round_trip, server, relay)
        # The server's first upload stalls, so these results are discarded.
        list(measure_run(ARTSYNC, workloads.prepare_small_files(_WARM_UP_FILE_COUNT)))
        run_scenario(lambda tool: measure_run(tool, workloads.prepare_weights()), [ARTSYNC, RCLONE], ROUND_COUNT)


def _measure_round_trip(server: S3Server, relay: Relay, tool: Tool, run: Path) -> Rows:
    environment = _build_environment(server, relay) | tool.environment
    commands = _build_commands(tool, run, f"{server.bucket}/{uuid.uuid4().hex}")
    for label, command in commands.items():
        # An empty home directory simulates a new machine, which has to probe the server's capabilities.
        with create_home_directory() as home:
            initial_traffic = relay.traffic.copy()
            seconds, peak_mib, cpu_seconds = time_command(command, home, environment | {"HOME": str(home)})
            yield label, Measurement(seconds, peak_mib, cpu_seconds, relay.traffic - initial_traffic, relay.mbps)


def _build_commands(tool: Tool, run: Path, prefix: str) -> dict[str, Command]:
    if tool.artsync_executable:
        return {
            "push": [*tool.build_push_command(run), "-q", f"--to=s3://{prefix}"],
            "pull": [*tool.build_pull_command(run, "restored"), "-q", f"--to=s3://{prefix}"],
        }
    return {
        "push": [*_RCLONE_COPY, run, f"s3:{prefix}"],
        "pull": [*_RCLONE_COPY, f"s3:{prefix}", "restored"],
    }


def _build_environment(server: S3Server, relay: Relay) -> dict[str, str]:
    environment = build_base_environment() | server.env | {"RCLONE_CONFIG": os.devnull}
    if relay.mbps:
        environment["AWS_ENDPOINT_URL"] = relay.url
    endpoint = environment["AWS_ENDPOINT_URL"]
    environment |= build_rclone_variables("s3", type="s3", provider="SeaweedFS", env_auth="true", endpoint=endpoint)
    return environment
