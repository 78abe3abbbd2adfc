"""Large files in parts, compared with rclone and restic: the traffic of a change in one, and transfer speed."""

import os
import random
import shutil
import subprocess
import time
import zipfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import workloads
from benchmarks.harness import FAST_LINK, UNSHAPED_LINK, Sandbox, measure_round_trip, open_sandbox
from benchmarks.restore import measure_restore_script, verify_restored_files
from benchmarks.results import Measurement, Summary
from benchmarks.rounds import ROUND_COUNT, Rows, run_scenario
from benchmarks.tools import ARTSYNC_PARTS, RCLONE, RESTIC, Command, Tool, list_artsync_tools

_TOOLS = [*list_artsync_tools("parts"), RCLONE, RESTIC]
_SAVE_COUNT = 3
_INITIAL_LOG_LINE_COUNT = 500_000
_APPENDED_LOG_LINE_COUNT = 1000
_LOG_LINE_BYTES = 100
_MEASURED_APPEND_COUNT = 10
_TOTAL_APPEND_COUNT = 60
_POLL_INTERVAL_SECONDS = 0.05
_DISABLE_SHA_VARIABLES = {"OPENSSL_ia32cap": ":~0x20000000", "GODEBUG": "cpu.sha=off"}


def _measure_updates(sandbox: Sandbox, write_step: Callable[[Path, int], None], update_count: int) -> list[Measurement]:
    """Push after each call of `write_step`, and return the `update_count` pushes that follow the first."""
    run = sandbox.directory / "run"
    run.mkdir()
    pushes = []
    for step in range(update_count + 1):
        write_step(run, step)
        pushes.append(sandbox.measure_push(run))
    return pushes[1:]


def _summarize_traffic(pushes: list[Measurement], changed_bytes: int) -> Summary:
    megabytes = sum(push.megabytes for push in pushes)
    amplification = megabytes * 1e6 / changed_bytes
    request_count = max(push.traffic["requests"] for push in pushes)
    text = f"{megabytes:9.3f} MB, {amplification:6.2f} times the change, at most {request_count} requests a push"
    return Summary(text, {"traffic": megabytes, "requests": request_count})


def _summarize_head(sandbox: Sandbox) -> Summary:
    size_bytes = sandbox.drive.get_blob_path("artsync/run.zip").stat().st_size
    return Summary(f"{size_bytes / 1000:.1f} KB", {"size": size_bytes})


def _measure_restores(sandbox: Sandbox) -> Rows:
    """Restore the sandbox's run with `pull` and with RESTORE.txt, and verify both."""
    run = sandbox.directory / "run"
    yield "pull", sandbox.measure_pull(run)
    verify_restored_files(run, sandbox.output_directory)
    yield from measure_restore_script(sandbox, run)


def benchmark_fine_tune() -> None:
    """Push three more saves of SmolLM2-135M, whose last two layers train. The trainer keeps one checkpoint."""
    run_scenario(partial(_measure_fine_tune, workloads.Model()), _TOOLS)


def _measure_fine_tune(model: workloads.Model, tool: Tool) -> Rows:
    trained_names = [name for name in model.tensors if name.startswith(("model.layers.28.", "model.layers.29."))]

    def write_step(run: Path, step: int) -> None:
        model.write_safetensors(run / f"checkpoint-{step + 1}/model.safetensors", trained_names, step)
        shutil.rmtree(run / f"checkpoint-{step}", ignore_errors=True)

    with open_sandbox(tool, UNSHAPED_LINK) as sandbox:
        pushes = _measure_updates(sandbox, write_step, _SAVE_COUNT)
        yield "pushes", _summarize_traffic(pushes, _SAVE_COUNT * model.get_size_bytes(trained_names))
        used_bytes = sandbox.drive.store.get_used_bytes()
        amplification = used_bytes / model.get_size_bytes(model.tensors)
        text = f"{used_bytes / 1e6:9.3f} MB, {amplification:6.2f} times one checkpoint"
        yield "storage", Summary(text, {"size": used_bytes})
        if tool.name == ARTSYNC_PARTS.name:
            yield "head", _summarize_head(sandbox)
            yield from _measure_restores(sandbox)


def benchmark_shifted_tensors() -> None:
    """Push a second save of the weights as a torch file. Every tensor has shifted, and every twentieth has changed."""
    run_scenario(partial(_measure_shifted_tensors, workloads.Model()), _TOOLS)


def _measure_shifted_tensors(model: workloads.Model, tool: Tool) -> Rows:
    trained_names = list(model.tensors)[19::20]

    def write_step(run: Path, step: int) -> None:
        # The member names and the pickle grow with `step`, which shifts the offset of every tensor.
        prefix = f"ckpt-{1000**step}"
        with zipfile.ZipFile(run / f"ckpt-{step + 1}.pt", "w") as archive:
            archive.writestr(f"{prefix}/data.pkl", workloads.EMPTY_DICT_PICKLE + b" " * 777 * step)
            for index, tensor in enumerate(model.generate_tensors(trained_names, step)):
                archive.writestr(f"{prefix}/data/{index}", tensor)

    with open_sandbox(tool, UNSHAPED_LINK) as sandbox:
        pushes = _measure_updates(sandbox, write_step, update_count=1)
        yield "push", _summarize_traffic(pushes, model.get_size_bytes(trained_names))
        if tool.name == ARTSYNC_PARTS.name:
            yield "head", _summarize_head(sandbox)
            yield from _measure_restores(sandbox)


def benchmark_log_appends() -> None:
    """Push ten appends of 1,000 lines to a 50 MB log. artsync then pushes fifty more, and pulls."""
    run_scenario(_measure_log_appends, _TOOLS)


def _measure_log_appends(tool: Tool) -> Rows:
    with open_sandbox(tool, UNSHAPED_LINK) as sandbox:
        pushes = _measure_updates(sandbox, _append_log_lines, _MEASURED_APPEND_COUNT)
        changed_bytes = _MEASURED_APPEND_COUNT * _APPENDED_LOG_LINE_COUNT * _LOG_LINE_BYTES
        yield "pushes", _summarize_traffic(pushes, changed_bytes)
        if tool.name != ARTSYNC_PARTS.name:
            return
        run = sandbox.directory / "run"
        for step in range(_MEASURED_APPEND_COUNT + 1, _TOTAL_APPEND_COUNT + 1):
            _append_log_lines(run, step)
            sandbox.measure_push(run)
        sizes = {path: sandbox.drive.get_blob_path(path).stat().st_size for path in sandbox.drive.list_paths()}
        used_bytes = sum(sizes.values())
        old_head_bytes = sum(size for path, size in sizes.items() if "-version-" in path)
        text = f"{used_bytes / 1e6:9.3f} MB, of which {old_head_bytes / 1e6:.3f} are old heads"
        yield "storage", Summary(text, {"size": used_bytes})
        yield from _measure_restores(sandbox)


def _append_log_lines(run: Path, step: int) -> None:
    """Write the initial log of `run` if `step` is 0, and otherwise one append."""
    generator = random.Random(step)
    end_index = _INITIAL_LOG_LINE_COUNT + _APPENDED_LOG_LINE_COUNT * step
    start_index = end_index - _APPENDED_LOG_LINE_COUNT if step else 0
    with open(run / "train.log", "a") as file:
        for index in range(start_index, end_index):
            loss = generator.random()
            norm = generator.random() * 9
            speed = generator.randrange(10**5)
            line = f"step {index:7} | loss {loss:.6f} | grad_norm {norm:.6f} | {speed:5} tokens/s | lr 3.0e-04"
            file.write(line.ljust(_LOG_LINE_BYTES - 1) + "\n")


def benchmark_full_fine_tune() -> None:
    """Push three more saves of SmolLM2-135M that share nothing, at 40 MB/s."""
    run_scenario(partial(_measure_full_fine_tune, workloads.Model()), _TOOLS)


def _measure_full_fine_tune(model: workloads.Model, tool: Tool) -> Rows:
    def write_step(run: Path, step: int) -> None:
        model.write_safetensors(run / f"checkpoint-{step + 1}/model.safetensors", model.tensors, step)

    with open_sandbox(tool, {"mbps": 40, "latency_ms": 0}) as sandbox:
        pushes = _measure_updates(sandbox, write_step, _SAVE_COUNT)
        cpu_seconds = sum(push.cpu_seconds for push in pushes)
        gigabytes = _SAVE_COUNT * model.get_size_bytes(model.tensors) / 1e9
        yield "pushes", Summary(f"{cpu_seconds / gigabytes:.2f} CPU s a GB", {"CPU": cpu_seconds})
        if tool.artsync_executable:
            yield "head", _summarize_head(sandbox)


def benchmark_one_file() -> None:
    """Transfer the 622 MB of weights as one file, at 60 MB/s and 15 for each connection; the peers run once."""
    peers = [replace(tool, is_slow=True) for tool in _TOOLS if tool is not ARTSYNC_PARTS]
    scenario = partial(measure_round_trip, prepare_run=workloads.prepare_one_file, link=FAST_LINK)
    run_scenario(scenario, [ARTSYNC_PARTS, *peers], ROUND_COUNT)


def benchmark_one_large_file() -> None:
    """Transfer ten times the weights as one file, and restore it with RESTORE.txt; once."""
    run_scenario(_measure_one_large_file, [ARTSYNC_PARTS])


def _measure_one_large_file(tool: Tool) -> Rows:
    with open_sandbox(tool, FAST_LINK) as sandbox:
        run = workloads.prepare_one_file(copy_count=10)
        yield "push", sandbox.measure_push(run)
        yield "pull", sandbox.measure_pull(run)
        shutil.rmtree(sandbox.output_directory)
        yield from measure_restore_script(sandbox, run)


def benchmark_local_destination() -> None:
    """Transfer the weights as one file to a local folder and back. If the CPU has SHA instructions, also without."""
    tools = [
        *list_artsync_tools("parts"),
        *list_artsync_tools("whole"),
        _create_local_rclone_tool("rclone", 'rclone copy "$0" "$1"'),
        _create_local_rclone_tool("rclone, then sync", 'rclone copy "$0" "$1" && sync'),
        RESTIC,
    ]
    run_scenario(_measure_local_round_trip, tools, ROUND_COUNT)
    if _has_sha_instructions():
        masked_tools = [
            replace(tool, name=f"{tool.name}, no SHA", environment=_DISABLE_SHA_VARIABLES) for tool in tools
        ]
        run_scenario(_measure_local_round_trip, masked_tools, ROUND_COUNT)


def _create_local_rclone_tool(name: str, script: str) -> Tool:
    return Tool(
        name,
        required_programs=("rclone",),
        build_push_command=lambda run: ["sh", "-c", script, run, "nas"],
        build_pull_command=lambda _run, output_directory: ["sh", "-c", script, "nas", output_directory],
    )


def _has_sha_instructions() -> bool:
    cpu_info_path = Path("/proc/cpuinfo")
    return cpu_info_path.exists() and "sha_ni" in cpu_info_path.read_text()


def _measure_local_round_trip(tool: Tool) -> Rows:
    with open_sandbox(tool, UNSHAPED_LINK, is_local=True) as sandbox:
        run = workloads.prepare_one_file()
        gigabytes = (run / "weights.dat").stat().st_size / 1e9
        for label, measure_transfer in (("push", sandbox.measure_push), ("pull", sandbox.measure_pull)):
            _evict_from_page_cache(run)
            _evict_from_page_cache(sandbox.directory / "nas")
            transfer = measure_transfer(run)
            cpu_cost = transfer.cpu_seconds / gigabytes
            text = f"{transfer.seconds:6.2f} s {cpu_cost:5.2f} CPU s a GB {transfer.peak_mib:4.0f} MiB"
            yield label, Summary(text, transfer.metrics)


def _evict_from_page_cache(directory: Path) -> None:
    """Flush and evict `directory`, so that every tool reads from the disk and none pays for another's writes."""
    os.sync()
    if not hasattr(os, "posix_fadvise"):
        return
    for path in directory.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def benchmark_recovery() -> None:
    """Resume a push and a pull of the weights as one file after a kill half way, then push after a part is lost."""
    run_scenario(_measure_recovery, [ARTSYNC_PARTS])


def _measure_recovery(tool: Tool) -> Rows:
    with open_sandbox(tool, FAST_LINK) as sandbox:
        run = workloads.prepare_one_file()
        half_size_bytes = (run / "weights.dat").stat().st_size // 2
        transfers = [
            ("push", tool.build_push_command(run), "bytes_up"),
            ("pull", tool.build_pull_command(run, sandbox.output_directory.name), "bytes_down"),
        ]
        for label, command, direction in transfers:
            _kill_after_traffic(sandbox, command, direction, half_size_bytes)
            killed_at_megabytes = sandbox.drive.stats[direction] / 1e6
            transfer = sandbox.measure_command(*command)
            text = f"{transfer}, killed at {killed_at_megabytes:.0f} MB"
            yield f"{label}, after a kill", Summary(text, transfer.metrics)
        verify_restored_files(run, sandbox.output_directory)

        part_path = next(path for path in sandbox.drive.list_paths() if ".parts-" in path)
        sandbox.drive.update_file(part_path, trashed=True)
        yield "push, after a part is lost", sandbox.measure_push(run)


def _kill_after_traffic(sandbox: Sandbox, command: Command, direction: str, threshold_bytes: int) -> None:
    with subprocess.Popen(command, env=sandbox.environment, cwd=sandbox.directory) as process:
        while process.poll() is None and sandbox.drive.stats[direction] < threshold_bytes:
            time.sleep(_POLL_INTERVAL_SECONDS)
        process.kill()
