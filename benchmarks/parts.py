"""The parts layout, compared with whole zips, rclone and restic."""

import shutil
import sys
from dataclasses import replace
from functools import partial

from benchmarks import workloads
from benchmarks.harness import FAST_LINK, UNSHAPED_LINK, measure_round_trip, open_sandbox
from benchmarks.results import Summary
from benchmarks.rounds import ROUND_COUNT, Rows, run_scenario
from benchmarks.tools import ARTSYNC_PARTS, RCLONE, RESTIC, Tool, list_artsync_tools

_CHECKPOINT_COUNT = 10
_CHECKPOINT_SIZE_BYTES = 20_000_000

# Runs artsync without its request rate limits, for a setup that would take ten minutes at the rate that Drive allows.
# The Drive client's package and its limits have different names in different releases.
_UNTHROTTLED_ARTSYNC_SCRIPT = """
import importlib, pathlib, runpy, unittest.mock
import artsync
[client_path] = pathlib.Path(artsync.__file__).parent.glob("*/drive/client.py")
client = importlib.import_module(f"artsync.{client_path.parents[1].name}.drive.client")
limit_names = ["READS_PER_SECOND", "WRITES_PER_SECOND"]
if hasattr(client, "CALLS_A_SECOND"):  # 0.3.0.
    limit_names = ["CALLS_A_SECOND", "WRITES_A_SECOND"]
with unittest.mock.patch.multiple(client, **dict.fromkeys(limit_names, 10**6)):
    runpy.run_module("artsync", run_name="__main__")
"""


def benchmark_updates() -> None:
    """Measure the traffic of later pushes, on a link that is not shaped; once."""
    artsync_tools = [*list_artsync_tools("parts"), *list_artsync_tools("whole")]
    run_scenario(_measure_checkpoint_updates, [*artsync_tools, RCLONE, RESTIC])
    # rclone is omitted: it makes a request for each of the 20,000 files, at ten a second.
    run_scenario(_measure_added_file, [*artsync_tools, RESTIC])


def _measure_checkpoint_updates(tool: Tool) -> Rows:
    with open_sandbox(tool, UNSHAPED_LINK) as sandbox:
        run = sandbox.directory / "run"
        run.mkdir()
        megabytes = 0.0
        for step in range(1, _CHECKPOINT_COUNT + 1):
            checkpoint_path = run / f"ckpt-{step}.pt"
            checkpoint_path.write_bytes(workloads.build_checkpoint(step, _CHECKPOINT_SIZE_BYTES))
            shutil.copyfile(checkpoint_path, run / "last.pt")
            megabytes += sandbox.measure_push(run).megabytes
        yield "ten 20 MB checkpoints", Summary(f"{megabytes:.3f} MB", {"traffic": megabytes})

        (run / "note").write_text("1\n")
        yield "then 2 bytes", sandbox.measure_push(run)

        if tool.artsync_executable:
            sandbox.measure_artsync("clean", run, "--keep-last=1", "--yes", "--force")
            (run / "other").write_text("2\n")
            yield "2 bytes after a clean", sandbox.measure_push(run)


def _measure_added_file(tool: Tool) -> Rows:
    with open_sandbox(tool, UNSHAPED_LINK) as sandbox:
        run = workloads.prepare_small_files(20_000)
        yield "20,000 files", sandbox.measure_push(run)
        (run / "note").write_text("1\n")
        try:
            yield "then one more", sandbox.measure_push(run)
        finally:
            (run / "note").unlink()


def benchmark_shards() -> None:
    """Transfer the weights as 8 shards, at 60 MB/s and 15 for each connection; the median of ROUNDS, once if slow."""
    slow_tools = [replace(tool, is_slow=True) for tool in [*list_artsync_tools("whole"), RESTIC]]
    scenario = partial(measure_round_trip, prepare_run=workloads.prepare_shards, link=FAST_LINK)
    run_scenario(scenario, [*list_artsync_tools("parts"), RCLONE, *slow_tools], ROUND_COUNT)


def benchmark_large_shards() -> None:
    """Transfer ten times the shards; once."""
    prepare_run = partial(workloads.prepare_shards, copy_count=10)
    run_scenario(partial(measure_round_trip, prepare_run=prepare_run, link=FAST_LINK), [ARTSYNC_PARTS])


def benchmark_many_runs() -> None:
    """Sync 1,000 unchanged runs with one part each; once."""
    run_scenario(_measure_many_runs, [ARTSYNC_PARTS])


def _measure_many_runs(tool: Tool) -> Rows:
    root = workloads.prepare_small_runs(1000, with_checkpoint=True)
    arguments = ["sync", root, "--settle=0"]
    with open_sandbox(tool, UNSHAPED_LINK) as sandbox:
        sandbox.measure_command(sys.executable, "-c", _UNTHROTTLED_ARTSYNC_SCRIPT, *arguments, "--layout=parts")
        yield "sync, nothing changed", sandbox.measure_artsync(*arguments)
