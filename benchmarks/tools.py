"""The programs that are measured: artsync and its peers."""

import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.results import print_row

type Command = list[str | Path]

ARTSYNC_EXECUTABLE = str(Path(sys.executable).with_name("artsync"))
RELEASED_EXECUTABLE = os.environ.get("BENCH_RELEASED")  # Another release's `artsync`, to measure as a peer.


@dataclass(frozen=True)
class Tool:
    """A program, with the commands by which it pushes and pulls a run."""

    name: str
    required_programs: tuple[str, ...]
    build_push_command: Callable[[Path], Command]  # Takes the run's directory.
    build_pull_command: Callable[[Path, str], Command] | None = None  # Takes that and the output directory.
    setup_command: Command | None = None  # Runs once in each sandbox, and is not measured.
    artsync_executable: str | None = None  # None for a program other than artsync.
    environment: dict[str, str] = field(default_factory=dict)
    is_slow: bool = False  # A slow tool runs in the first round only.


def create_artsync_tool(name: str, *push_options: str, executable: str = ARTSYNC_EXECUTABLE) -> Tool:
    """Return a tool called `name` that runs `executable`, and pushes with `push_options`."""
    return Tool(
        name,
        required_programs=(executable,),
        build_push_command=lambda run: [executable, "push", run, *push_options],
        build_pull_command=lambda run, output_directory: [executable, "pull", run.name, output_directory],
        artsync_executable=executable,
    )


def create_rclone_tool(name: str, remote: str = "fake:run") -> Tool:
    """Return a tool called `name` that copies a run to `remote` and back."""
    return Tool(
        name,
        required_programs=("rclone",),
        build_push_command=lambda run: ["rclone", "copy", "--drive-chunk-size=128M", run, remote],
        build_pull_command=lambda _run, output_directory: ["rclone", "copy", remote, output_directory],
    )


ARTSYNC = create_artsync_tool("artsync")
ARTSYNC_PARTS = create_artsync_tool("artsync, parts", "--layout=parts")
ARTSYNC_WHOLE = create_artsync_tool("artsync, whole", "--layout=whole")
RCLONE = create_rclone_tool("rclone")
RESTIC = Tool(
    "restic",
    required_programs=("restic", "rclone"),
    build_push_command=lambda run: ["restic", "backup", run],
    build_pull_command=lambda _run, output_directory: ["restic", "restore", "latest", "--target", output_directory],
    setup_command=["restic", "init"],
)


def list_artsync_tools(layout: str) -> list[Tool]:
    """Return artsync with `layout`, followed by the release in BENCH_RELEASED if that is set."""
    tools = [{"parts": ARTSYNC_PARTS, "whole": ARTSYNC_WHOLE}[layout]]
    if RELEASED_EXECUTABLE:
        tools.append(create_artsync_tool(f"released, {layout}", f"--layout={layout}", executable=RELEASED_EXECUTABLE))
    return tools


def check_installed(label: str, *programs: str) -> bool:
    """Return whether all of `programs` are installed. If not, print that the row `label` is skipped."""
    for program in programs:
        if not shutil.which(program):
            print_row(label, f"skipped: {program} is not installed")
            return False
    return True
