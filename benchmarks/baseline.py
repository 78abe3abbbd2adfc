"""artsync from the git revision in BASELINE, to measure beside the working tree."""

import compileall
import io
import os
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

from benchmarks.tools import ARTSYNC_EXECUTABLE, Tool

BASELINE_REVISION = os.environ.get("BASELINE")

_PROJECT_DIRECTORY = Path(__file__).parent.parent


def create_baseline_tool(tool: Tool) -> Tool | None:
    """Return `tool` as it runs from BASELINE_REVISION, or None if that is unset or `tool` is a peer."""
    if not BASELINE_REVISION or tool.artsync_executable != ARTSYNC_EXECUTABLE:
        return None
    # PYTHONPATH takes precedence over the installed package, also in the processes that artsync starts.
    source_directory = Path(_export_revision(BASELINE_REVISION).name, "src")
    return replace(tool, environment=tool.environment | {"PYTHONPATH": str(source_directory)})


@cache
def _export_revision(revision: str) -> tempfile.TemporaryDirectory[str]:
    """Extract `src` at `revision` into a directory that is deleted when this process exits."""
    command = ["git", "archive", "--format=tar", "--end-of-options", revision, "src/artsync"]
    process = subprocess.run(command, cwd=_PROJECT_DIRECTORY, capture_output=True)
    if process.returncode != 0:
        sys.exit(f"BASELINE={revision} must be a git revision that has src/artsync: {process.stderr.decode().strip()}")
    directory = tempfile.TemporaryDirectory(prefix="artsync-baseline-")
    with tarfile.open(fileobj=io.BytesIO(process.stdout)) as archive:
        archive.extractall(directory.name)
    # Compile both trees now, so that neither pays for it in its first round.
    compileall.compile_dir(directory.name, quiet=1)
    compileall.compile_dir(_PROJECT_DIRECTORY / "src", quiet=1)
    return directory
