"""How memory and time grow with the number of files and of runs."""

import shutil
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil

from benchmarks import workloads
from benchmarks.harness import UNSHAPED_LINK, open_sandbox
from benchmarks.results import Summary
from benchmarks.rounds import Rows, run_scenario
from benchmarks.tools import ARTSYNC, Tool

_HUGE_RUN_FILE_COUNT = 300_000
_FILES_PER_DIRECTORY = 1000
_WATCH_STARTUP_SECONDS = 10
_WATCH_IDLE_SECONDS = 120  # Two rescans.
_LOG_SECONDS = 60
_LOG_LINES_PER_SECOND = 1000
_MIN_FREE_CONFIG = "[artsync]\nto = nas\n[watch]\nsettle = 0\n[clean]\nmin_free = 1000TB\nmin_age = 0\n"


def benchmark_huge_run() -> None:
    """Work on one run of 300,000 small files and a checkpoint, with a local destination; once."""
    run_scenario(_measure_huge_run, [ARTSYNC])


def _measure_huge_run(tool: Tool) -> Rows:
    with open_sandbox(tool, UNSHAPED_LINK, is_local=True) as sandbox:
        run = sandbox.directory / "run"
        _write_huge_run(run)
        yield "push", sandbox.measure_push(run)
        (run / "note").touch()
        yield "push of one more file", sandbox.measure_push(run)
        yield "ls NAME", sandbox.measure_artsync("ls", "run.zip")
        yield "pull --checkpoint", sandbox.measure_artsync("pull", "run.zip", "restored", "--checkpoint=latest")
        yield "clean --all", sandbox.measure_artsync("clean", run, "--all", "--yes", "--settle=0")


def _write_huge_run(run: Path) -> None:
    for index in range(_HUGE_RUN_FILE_COUNT):
        directory = run / f"samples/batch{index // _FILES_PER_DIRECTORY}"
        if index % _FILES_PER_DIRECTORY == 0:
            directory.mkdir(parents=True)
        (directory / f"sample_{index}.txt").write_text(str(index))
    (run / "ckpt-1.pt").write_bytes(workloads.build_checkpoint(seed=1, size_bytes=4096))
    (run / "DONE").touch()


def benchmark_min_free() -> None:
    """Run `sync` to a local destination with nothing to push, and a `min_free` that cannot be met; once."""
    for run_count in (1000, 10_000):
        run_scenario(partial(_measure_min_free, run_count=run_count), [ARTSYNC])


def _measure_min_free(tool: Tool, run_count: int) -> Rows:
    with open_sandbox(tool, UNSHAPED_LINK) as sandbox:
        root = shutil.copytree(workloads.prepare_small_runs(run_count), sandbox.directory / "runs")
        for run in root.iterdir():
            (run / ".artsync-keep").touch()
        (sandbox.directory / "artsync.ini").write_text(_MIN_FREE_CONFIG)
        yield f"{run_count:,} runs, first sync", sandbox.measure_artsync("sync", "-q", root)
        yield f"{run_count:,} runs, again", sandbox.measure_artsync("sync", "-q", root)


def benchmark_many_runs() -> None:
    """Sync and watch 1,000 runs of five small files; once."""
    run_scenario(_measure_many_runs, [ARTSYNC])


def _measure_many_runs(tool: Tool) -> Rows:
    root = workloads.prepare_small_runs(1000)
    live_run = root / "live"
    activities = {
        "watch, idle for two rescans": partial(time.sleep, _WATCH_IDLE_SECONDS),
        "watch, 1,000 lines/s": partial(_write_log_lines, live_run, should_reopen=False),
        "watch, 1,000 lines/s, reopening": partial(_write_log_lines, live_run, should_reopen=True),
    }
    with open_sandbox(tool) as sandbox:
        yield "first sync", sandbox.measure_artsync("sync", root, "--settle=0")
        yield "sync, nothing changed", sandbox.measure_artsync("sync", root)
        command = [tool.artsync_executable, "watch", "-q", root]
        with subprocess.Popen(command, env=sandbox.environment, cwd=sandbox.directory) as process:
            try:
                time.sleep(_WATCH_STARTUP_SECONDS)
                for label, run_activity in activities.items():
                    yield label, _measure_load(process.pid, run_activity)
            finally:
                process.terminate()
                shutil.rmtree(live_run, ignore_errors=True)


def _measure_load(pid: int, run_activity: Callable[[], None]) -> Summary:
    """Return the CPU use of process `pid` during `run_activity`, and its memory afterwards."""
    process = psutil.Process(pid)
    process.cpu_percent()  # Starts the interval that the next call reports.
    run_activity()
    cpu_percent = process.cpu_percent()
    memory_mib = process.memory_info().rss / 2**20
    return Summary(f"{cpu_percent:.1f}% of a core, {memory_mib:.0f} MiB", {"CPU": cpu_percent, "memory": memory_mib})


def _write_log_lines(run: Path, should_reopen: bool) -> None:
    run.mkdir(exist_ok=True)
    log_path = run / "train.log"
    start_time = time.monotonic()
    with log_path.open("a", buffering=1) as log_file:
        for line_index in range(_LOG_SECONDS * _LOG_LINES_PER_SECOND):
            due_time = start_time + line_index / _LOG_LINES_PER_SECOND
            time.sleep(max(due_time - time.monotonic(), 0))
            if should_reopen:
                with log_path.open("a") as reopened_file:
                    reopened_file.write("loss 0.1\n")
            else:
                log_file.write("loss 0.1\n")
