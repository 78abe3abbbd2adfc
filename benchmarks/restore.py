"""Checks that what a benchmark pushed can be restored."""

import filecmp
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.harness import Sandbox
from benchmarks.results import Summary
from benchmarks.rounds import Rows
from benchmarks.tools import check_installed


def verify_restored_files(run: Path, restored_directory: Path) -> None:
    """Exit with an error unless each file of `run` has the same content in `restored_directory`."""
    for path in run.rglob("*"):
        if not path.is_file() or ".artsync" in path.parts:
            continue
        restored_path = restored_directory / path.relative_to(run)
        if not filecmp.cmp(path, restored_path, shallow=False):
            sys.exit(f"{restored_path} differs from {path}")


def measure_restore_script(sandbox: Sandbox, run: Path) -> Rows:
    """Restore `run` from the files in the Drive of `sandbox` with the head's RESTORE.txt, and verify the result."""
    if not check_installed("RESTORE.txt", "unzip"):
        return
    download_directory = sandbox.directory / "download"
    for drive_path in sandbox.drive.list_paths():
        local_path = download_directory / drive_path
        local_path.parent.mkdir(parents=True, exist_ok=True)
        os.link(sandbox.drive.get_blob_path(drive_path), local_path)

    archive_directory = download_directory / "artsync"
    script = f"unzip -p {run.name}.zip '*/.artsync/RESTORE.txt' > restore.sh && sh -e restore.sh"
    start_time = time.monotonic()
    subprocess.run(script, shell=True, cwd=archive_directory, check=True, stdout=subprocess.DEVNULL)
    seconds = time.monotonic() - start_time
    verify_restored_files(run, archive_directory / run.name)
    yield "RESTORE.txt", Summary(f"{seconds:6.2f} s, and every byte matches", {"time": seconds})
