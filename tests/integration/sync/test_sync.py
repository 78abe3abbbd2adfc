"""Completion detection, and a single sync pass over many runs."""

import io
import json
import math
import os
import shutil
import time
from contextlib import nullcontext
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families
from support import (
    MB,
    append_text,
    hash_files,
    make_random_bytes,
    make_run,
    make_torch_file,
    run_cli,
    run_cli_json,
    write_files,
)

from artsync._config.model import SnapshotSchedule
from artsync._state import StateCache
from artsync._sync.scanner import Scanner
from artsync._workspace import run_lease
from artsync._workspace.completion_markers import has_wandb_exit_record


def get_completion_status(client, run):
    scanner = Scanner(client.create_context())
    return scanner.get_completion_status(scanner.scan_workspace(Path(run)))


@pytest.mark.parametrize("marker", ["DONE", ".done", "_SUCCESS"])
def test_marker_finishes_run_after_settle_time(local_client, marker):
    local_client.settings["settle"] = 5
    run = write_files("run", {"log": "1", marker: ""})
    assert not get_completion_status(local_client, run).is_finished
    local_client.clock.offset_seconds += 5
    assert marker in get_completion_status(local_client, run).reason
    assert get_completion_status(local_client, run).is_finished


def test_marker_older_than_other_files_is_ignored(local_client):
    run = make_run()
    marker_time = time.time() - 1000
    os.utime(run / "DONE", (marker_time, marker_time))
    assert not get_completion_status(local_client, run).is_finished


def test_idle_run_is_finished_unless_open_for_writing(local_client):
    run = write_files("run", {"log": "1"})
    os.utime(run / "log", (0, 0))  # Like a copy that preserves timestamps.
    assert not get_completion_status(local_client, run).is_finished
    local_client.clock.offset_seconds += 901
    with open(run / "log"):
        assert get_completion_status(local_client, run).is_finished
    with open(run / "log", "a"):
        assert "open for writing" in get_completion_status(local_client, run).reason
    local_client.settings["idle"] = math.inf
    assert not get_completion_status(local_client, run).is_finished


def test_future_timestamps_do_not_prevent_completion(local_client):
    run = write_files("run", {"log": "1"})
    os.utime(run / "log", (7e9, 7e9))
    local_client.clock.offset_seconds = -86400  # Puts the ctime in the future too.
    assert not get_completion_status(local_client, run).is_finished
    local_client.clock.offset_seconds += 901
    assert get_completion_status(local_client, run).is_finished


def test_framework_completion_records_are_detected(local_client, sample_runs):
    expectations = json.loads((sample_runs / "expected.json").read_text())["runs"]
    for name, expected in expectations.items():
        status = get_completion_status(local_client, sample_runs / name)
        assert status.is_finished == bool(expected["finish_signal"]), name

    [wandb_log] = sample_runs.glob("wandb/wandb/offline-*/*.wandb")
    os.truncate(wandb_log, wandb_log.stat().st_size - 1)
    os.truncate(sample_runs / "tf1-saver/log/ex/flow-a/model.ckpt-150.index", 100)
    assert not get_completion_status(local_client, sample_runs / "wandb").is_finished
    assert not get_completion_status(local_client, sample_runs / "tf1-saver/log/ex/flow-a").is_finished


@given(st.binary(max_size=300))
def test_wandb_log_parser_accepts_arbitrary_bytes(content):
    assert has_wandb_exit_record(io.BytesIO(content), len(content)) in (True, False)


def test_run_is_pushed_after_lease_expires(local_client):
    run_lease.renew_lease(make_run().absolute(), StateCache(Path("their-state")), time.time(), [os.getpid()])
    assert local_client.sync_actions() == {"run": "waiting"}
    local_client.clock.offset_seconds += run_lease.LEASE_DURATION_SECONDS
    assert local_client.sync_actions() == {"run": "created"}


def test_separate_log_and_checkpoint_directories_share_archive(local_destination, sample_runs):
    """UnFlow uses this layout."""
    os.mkdir("src")
    shutil.copytree(sample_runs / "tf1-saver/log", "log")
    shutil.copytree(sample_runs / "tf1-saver/checkpoints", "log/checkpoints")
    config = "[dirs]\nlog = ../log\ncheckpoints = ../log/checkpoints\n[artsync]\nworkdir = src\n"
    write_files(".", {"config.ini": config})

    run_cli("sync", "--idle", 0, "--settle", 0)
    assert run_cli_json("checkpoints", "flow-a")["latest"] == "model.ckpt-150"
    assert run_cli_json("checkpoints", "flow-b")["latest"] == ".artsync/checkpoints/model.ckpt-100"

    shutil.rmtree("log")
    checkpoint_prefix = run_cli("resolve", "flow-b", "--pull").stdout.strip()
    assert Path(f"{checkpoint_prefix}.index").is_relative_to(Path.cwd() / "log/ex/flow-b")
    assert run_cli_json("push", "log/ex/flow-b")[0]["action"] == "unchanged"


def test_write_in_checkpoint_directory_counts_as_activity(local_client):
    local_client.settings |= {
        "source_files": {"dirs.checkpoints": Path("c.ini").absolute()},
        "dirs": {"checkpoints": str(Path("ck").absolute())},
        "settle": 5,
    }
    run = make_run()
    time.sleep(0.05)
    write_files("ck/run", {"ckpt-9.pt": make_torch_file()})
    local_client.clock.now = lambda: (run / "DONE").stat().st_ctime + 5.01
    assert not get_completion_status(local_client, run).is_finished


def test_sync_reports_action_for_each_run(local_destination):
    make_run("runs/finished")
    write_files("runs/live", {"log": "1"})
    os.mkdir("runs/empty")
    Path("runs/latest").symlink_to("finished")

    results = run_cli_json("sync", "runs", "absent", "--settle", 0, status=1)
    actions = {Path(result["run"]).name: result["action"] for result in results}
    assert actions == {"finished": "created", "live": "waiting", "empty": "waiting", "absent": "failed"}
    assert all(result.keys() >= {"run", "name", "action", "bytes_sent", "reason"} for result in results)

    append_text("runs/finished/train.log", "more")
    quiet_result = run_cli("sync", "runs", "-q", "--settle", 0)
    assert quiet_result.stdout + quiet_result.stderr == ""


def test_push_and_sync_derive_same_names_under_pattern(local_destination):
    write_files(".", {"artsync.ini": "[watch]\nruns = outputs/*/*\nsettle = 0"})
    assert run_cli_json("push", make_run("outputs/2026-12-25/11-38-41"))[0]["name"] == "2026-12-25/11-38-41.zip"
    make_run("outputs/2026-12-26/11-38-41")
    assert [row["action"] for row in run_cli_json("sync")] == ["unchanged", "created"]
    assert [row["name"] for row in run_cli_json("ls")] == ["2026-12-25/11-38-41.zip", "2026-12-26/11-38-41.zip"]


@pytest.mark.parametrize("has_mount_point", [False, True])
def test_unmounted_destination_is_reported_and_not_recreated(
    local_client, local_destination, switch_home, has_mount_point
):
    make_run()
    local_client.sync()
    local_destination.rename(local_destination.with_name("unmounted"))
    if has_mount_point:
        local_destination.mkdir()
    for _ in range(2):
        assert "has gone" in local_client.sync()["run"].reason
        switch_home()
    assert not list(local_destination.glob("*"))


def test_concurrent_syncs_create_no_duplicates(drive, spawn_cli):
    drive.settings.latency_ms = 30
    drive.settings.list_lag_seconds = 600
    for index in range(6):
        make_run(f"out/day{index % 2}/run{index}")

    processes = [spawn_cli("sync", "out/*/*", "--settle", 0) for _ in range(3)]

    assert [process.wait() for process in processes] == [0, 0, 0]
    assert len(drive.list_paths()) == 6
    assert drive.stats["start"] == 6
    assert drive.list_paths(folders=True) == ["artsync", "artsync/day0", "artsync/day1"]


@pytest.mark.parametrize("pattern", ["out/day0/*", "out/*/*"])
def test_unchanged_runs_cost_three_requests_and_no_reads(drive_client, drive, monkeypatch, pattern):
    for index in range(20):
        make_run(f"out/day{index % 5}/run{index}")
    drive_client.sync(pattern)
    drive.stats.clear()
    opened_paths = []
    original_open = os.open

    def record_open(path, *arguments, **options):
        opened_paths.append(path)
        return original_open(path, *arguments, **options)

    monkeypatch.setattr(os, "open", record_open)
    assert set(drive_client.sync_actions(pattern).values()) == {"unchanged"}
    assert drive.stats["requests"] == 3
    assert opened_paths == []


def test_rate_limit_is_shared_between_runs(local_client):
    for seed in range(4):
        write_files(f"runs/{seed}", {"DONE": "", "data": make_random_bytes(MB, seed)})
    local_client.settings["limit_rate"] = 10_007
    local_client.sync()
    assert local_client.clock.offset_seconds >= 4 * MB / 10_007 * 0.98


def test_low_rate_limit_reduces_chunk_size(drive_client, drive):
    drive_client.settings["limit_rate"] = 50_021
    drive_client.push(write_files("run", {"data": make_random_bytes(5 * MB)}))
    assert drive.stats["chunk"] >= 5


@pytest.mark.alternate_encryption
def test_periodic_snapshots_follow_rotation_until_run_is_idle(client):
    client.settings["snapshot_every"] = SnapshotSchedule(60)
    files = {
        "log": "1",
        "ckpt-1.pt": make_torch_file(1),
        "ckpt-2.pt": make_torch_file(2)[:900],
        "state.ckpt": make_random_bytes(99),
    }
    run = write_files("runs/run", files)
    assert client.sync()["run"].snapshot
    assert client.restore_hashes().keys() == {"log", "ckpt-1.pt", "state.ckpt"}
    for step in (2, 3, 4):
        write_files(run, {f"ckpt-{step}.pt": make_torch_file(step)})
        (run / f"ckpt-{step - 1}.pt").unlink()
        assert client.sync_actions() == {"run": "waiting"}
        client.clock.offset_seconds += 61
        assert client.sync_actions() == {"run": "updated"}
    assert client.restore_hashes() == hash_files(run)
    assert client.list_archives() == ["run.zip"]
    assert "(snapshot)" in run_cli("ls").stdout
    client.clock.offset_seconds += 900
    assert client.sync_actions() == {"run": "unchanged"}
    assert "(snapshot)" not in run_cli("ls").stdout


def test_rotation_during_upload_does_not_starve_snapshot(local_client):
    files = {f"ckpt-{step}.pt": make_torch_file(step, 2 * MB) for step in (1, 2)}
    run = write_files("run", {"a": make_random_bytes(20 * MB)} | files)
    expected_hashes = hash_files(run)

    def delete_checkpoints(sent_bytes, total_bytes):
        for path in run.glob("*.pt"):
            path.unlink()

    local_client.progress = lambda label: nullcontext(delete_checkpoints)
    assert local_client.push(run, snapshot=True).action == "created"
    assert local_client.restore_hashes() == expected_hashes
    assert local_client.clock.sleep_durations == []


def test_snapshot_skips_files_that_keep_changing(local_client):
    def rewrite_state_files():
        write_files("run", {f"state{index}": os.urandom(2 * MB) for index in range(4)})

    def rewrite_before_upload(label):
        rewrite_state_files()
        return nullcontext(lambda sent_bytes, total_bytes: None)

    run = write_files("run", {"ckpt-1.pt": make_torch_file(1)})
    rewrite_state_files()
    local_client.progress = rewrite_before_upload
    assert local_client.push(run, snapshot=True).action == "created"
    assert local_client.restore_hashes().keys() == {"ckpt-1.pt"}


def test_hooks_require_explicit_config_and_run_once_for_each_event(local_destination):
    hook = 'printf "%s|%s|%s\\n" "$ARTSYNC_EVENT" "$ARTSYNC_NAME" "$ARTSYNC_ACTION" >> events; echo noise'
    config = f"[artsync]\non_success = {hook}\non_failure = {hook}\n[watch]\nruns = a/*, b/*\nsettle = 0"
    write_files(".", {"artsync.ini": config})
    name = "$(touch oops)'\""
    make_run(f"a/{name}")
    os.mkdir("b")
    assert "--config" in run_cli("sync", "--dry-run").stderr
    assert run_cli_json("sync", "--config", "artsync.ini")[0]["action"] == "created"
    make_run(f"b/{name}", seed=1)
    for _ in range(2):
        run_cli("sync", "--config", "artsync.ini", status=1)
    assert "holds another run" in run_cli("status", status=1).stdout
    assert Path("events").read_text().splitlines() == [f"success|{name}.zip|created", f"failure|{name}.zip|refused"]
    assert not Path("oops").exists()
    run_cli("push", f"b/{name}", "--name", "other")
    run_cli("status")


def test_failure_hook_runs_once_for_each_outage(drive, drive_client):
    drive_client.settings["on_failure"] = "echo x >> events"
    for index in range(3):
        make_run(f"runs/{index}")
    for is_revoked in (True, True, False, True):
        drive.api.revoked = is_revoked
        assert set(drive_client.sync_actions().values()) == {"failed" if is_revoked else "created"}
    assert Path("events").read_text() == "x\nx\n"
    assert run_cli("sync", "runs", "--settle", 0, status=3).stderr.count("invalid_grant") == 1


def test_hook_is_killed_after_timeout(local_client, caplog):
    local_client.settings |= {"on_success": "sleep 600", "hook_timeout": 0.1}
    make_run()
    assert local_client.sync_actions() == {"run": "created"}
    assert "hook_timeout" in caplog.text


def test_metrics_file_has_counters_and_timestamps(local_client):
    local_client.settings["metrics_file"] = Path("metrics/artsync.prom")
    write_files("runs/live", {"log": "1"})
    make_run()
    bytes_sent = local_client.sync()["run"].bytes_sent
    shutil.rmtree("runs/run/.artsync")
    write_files("runs/run", {".artsync": "not a directory"})

    local_client.sync()

    families = text_string_to_metric_families(Path("metrics/artsync.prom").read_text())
    values = {sample.name.removeprefix("artsync_"): sample.value for family in families for sample in family.samples}
    assert values["runs_waiting"] == 1
    assert values["runs_failing"] == 1
    assert values["bytes_sent_total"] == bytes_sent
    assert 0 < values["last_success_timestamp_seconds"] < values["last_pass_timestamp_seconds"]


def test_run_directory_is_rejected_as_sync_root(local_destination):
    run = write_files(make_run(), {"train/DONE": ""})
    assert "looks like a run" in run_cli("sync", run, status=2).stderr
    assert [row["name"] for row in run_cli_json("status", run)["runs"]] == ["run.zip"]
    assert [row["name"] for row in run_cli_json("sync", f"{run}/*")] == ["train.zip"]


def test_locked_run_is_reported_as_busy(local_client):
    run = make_run().absolute()
    with local_client.create_context().run_states.begin_transaction(run, 0):
        assert run_cli_json("sync", "runs", "--settle", 0)[0]["action"] == "busy"
        assert run_cli_json("push", run, "--wait", 0, status=1)[0]["action"] == "busy"


def test_snapshot_skips_temporary_files_and_incomplete_checkpoints(local_client, sample_runs):
    files = {"model.pt.tmp": "1", "checkpoint-25/.tmpAb3x": "1", "log.partition": "1"}
    run = write_files(sample_runs / "hf-trainer", files)
    (run / "checkpoint-20/trainer_state.json").unlink()

    local_client.push(run, snapshot=True)
    local_client.pull("hf-trainer", "restored")

    names = sorted(name for name in os.listdir("restored") if name.startswith(("checkpoint", "log")))
    assert names == ["checkpoint-10", "checkpoint-15", "log.partition"]
    assert not Path("restored/model.pt.tmp").exists()


def test_settle_time_is_capped_by_idle_time(local_client):
    local_client.settings |= {"settle": 5, "idle": 0}
    assert get_completion_status(local_client, make_run()).is_finished
