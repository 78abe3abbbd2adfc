"""Runs a command against an empty fake Drive, and measures it from outside."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fake_drive import FakeDrive
from fake_drive.api import REFRESH_TOKEN

from benchmarks.results import Measurement
from benchmarks.rounds import Rows
from benchmarks.tools import Command, Tool

SCRATCH_DIRECTORY = Path(os.environ.get("BENCH_FOLDER", ".bench")).absolute()

# Settings of the fake Drive's link. Rates are megabytes a second, and 0 is unlimited.
SINGLE_STREAM_LINK = {"mbps": 40, "latency_ms": 100}  # One connection saturates it.
FAST_LINK = {"mbps": 60, "stream_mbps": 15, "latency_ms": 100}
UNSHAPED_LINK = {"mbps": 0, "latency_ms": 0}

# A child's peak memory includes that of the process that it was forked from, so a small process does the forking.
_TIMER_SCRIPT = """
import os, sys, time
output_path, *command = sys.argv[1:]
start_time = time.monotonic()
pid = os.posix_spawnp(command[0], command, os.environ)
_, status, usage = os.wait4(pid, 0)
seconds = time.monotonic() - start_time
peak_mib = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
with open(output_path, "w") as file:
    print(seconds, peak_mib, usage.ru_utime + usage.ru_stime, file=file)
sys.exit(status != 0)
"""
_EXCLUDED_VARIABLE_PREFIXES = ("ARTSYNC_", "XDG_", "RCLONE", "AWS_", "PYTHONDONTWRITEBYTECODE")


@dataclass
class Sandbox:
    """A fake Drive, a home directory, and the environment in which `tool` uses both."""

    tool: Tool
    drive: FakeDrive
    directory: Path
    environment: dict[str, str]

    def measure_command(self, *command: str | Path) -> Measurement:
        """Run `command`, and return its cost."""
        initial_stats = self.drive.stats.copy()
        seconds, peak_mib, cpu_seconds = time_command(list(command), self.directory, self.environment)
        return Measurement(seconds, peak_mib, cpu_seconds, self.drive.stats - initial_stats, self.drive.settings.mbps)

    def measure_artsync(self, *arguments: str | Path) -> Measurement:
        """Run the tool's artsync with `arguments`, and return its cost."""
        return self.measure_command(self.tool.artsync_executable, *arguments)

    def measure_push(self, run: Path) -> Measurement:
        """Push the directory `run`, and return the cost."""
        return self.measure_command(*self.tool.build_push_command(run))

    def measure_pull(self, run: Path) -> Measurement:
        """Pull `run` into `output_directory`, and return the cost."""
        return self.measure_command(*self.tool.build_pull_command(run, self.output_directory.name))

    @property
    def output_directory(self) -> Path:
        """The directory that a pull writes."""
        return self.directory / "restored"


def time_command(command: Command, directory: Path, environment: dict[str, str]) -> tuple[float, float, float]:
    """Run `command` in `directory` with `environment`, and return its seconds, peak MiB and CPU seconds."""
    output_path = directory / "timing"
    timer_command = [sys.executable, "-S", "-c", _TIMER_SCRIPT, output_path, *command]
    subprocess.run(timer_command, env=environment, cwd=directory, stdout=subprocess.DEVNULL, check=True)
    seconds, peak_mib, cpu_seconds = map(float, output_path.read_text().split())
    return seconds, peak_mib, cpu_seconds


def build_base_environment() -> dict[str, str]:
    """Return this process's environment without the variables that configure a measured tool."""
    environment = {"RCLONE_LOG_LEVEL": "ERROR"}
    for name, value in os.environ.items():
        if not name.startswith(_EXCLUDED_VARIABLE_PREFIXES):
            environment[name] = value
    return environment


def build_rclone_variables(remote_name: str, **options: str) -> dict[str, str]:
    """Return the environment variables that define the rclone remote `remote_name` with `options`."""
    return {f"RCLONE_CONFIG_{remote_name}_{key}".upper(): value for key, value in options.items()}


def _build_drive_environment(drive: FakeDrive, home: Path) -> dict[str, str]:
    token = {"access_token": "stale", "refresh_token": REFRESH_TOKEN, "expiry": "2000-01-01T00:00:00Z"}
    environment = build_base_environment() | drive.env
    environment |= build_rclone_variables(
        "fake", type="drive", client_id="id", client_secret="secret", token=json.dumps(token)
    )
    return environment | {
        "HOME": str(home),
        "RCLONE_CONFIG": str(home / "rclone.conf"),
        "RESTIC_REPOSITORY": "rclone:fake:restic",
        "RESTIC_PASSWORD": "bench",
    }


@contextmanager
def create_home_directory() -> Iterator[Path]:
    """Yield an empty temporary directory in SCRATCH_DIRECTORY."""
    SCRATCH_DIRECTORY.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=SCRATCH_DIRECTORY) as directory:
        yield Path(directory)


@contextmanager
def open_sandbox(tool: Tool, link: dict[str, int] = SINGLE_STREAM_LINK, *, is_local: bool = False) -> Iterator[Sandbox]:
    """Yield a sandbox for `tool`, with an empty home directory and an empty Drive behind `link`.

    With `is_local`, the destination is the directory `nas` in the sandbox.
    """
    with create_home_directory() as home, FakeDrive(home / "drive", **link) as drive:
        (home / "rclone.conf").touch()
        environment = _build_drive_environment(drive, home) | tool.environment
        if is_local:
            environment["ARTSYNC_TO"] = str(home / "nas")
            environment["RESTIC_REPOSITORY"] = str(home / "nas")
        sandbox = Sandbox(tool, drive, home, environment)
        if tool.setup_command:
            sandbox.measure_command(*tool.setup_command)
        yield sandbox


def measure_round_trip(tool: Tool, prepare_run: Callable[[], Path], link: dict[str, int]) -> Rows:
    """Push the run that `prepare_run` returns with `tool` over `link`, and pull it if `tool` can."""
    with open_sandbox(tool, link) as sandbox:
        run = prepare_run()
        yield "push", sandbox.measure_push(run)
        if tool.build_pull_command:
            yield "pull", sandbox.measure_pull(run)
