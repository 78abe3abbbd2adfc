"""Runs that are still training: snapshots, cleaning, preemption, and the output of `status`."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import MB, append_text, make_run, make_torch_file, run_cli, run_cli_json, wait_until, write_files
from toy_trainer import rotate_checkpoints, save_checkpoint
from training import finish_training, list_archived_steps, list_local_steps, start_training, take_step

from artsync._commands.status import get_run_statuses
from artsync._config.model import SnapshotSchedule
from artsync._context import create_null_progress
from artsync._service.scheduler import ScanThrottle
from artsync._workspace.discovery import RunRoot

RUN = "runs/run"
SNAPSHOT_EACH_CHECKPOINT = {"snapshot_every": SnapshotSchedule(on_each_checkpoint=True)}
CLEAN_WHILE_RUNNING = {"keep_last": 2, "while_running": True}


def get_run_status(client):
    [run] = get_run_statuses(client.create_context(), [RunRoot.parse("runs")])
    return run


def list_open_files(directory):
    """Return the paths under `directory` that this process has open."""
    paths = [os.path.realpath(f"/proc/self/fd/{descriptor}") for descriptor in os.listdir("/proc/self/fd")]
    return [path for path in paths if path.startswith(os.path.abspath(directory))]


def test_keep_last_bounds_local_checkpoints_and_archives_all(drive_client, drive, spawn_cli):
    trainer = start_training(spawn_cli, RUN, ["--keep-last", 2], ["--size", MB, "--folders"])
    for step in range(1, 5):
        take_step(trainer, step)
        wait_until(lambda step=step: step in list_archived_steps(drive_client) and len(list_local_steps()) <= 2)
    finish_training(trainer)
    assert list_local_steps() == [3, 4]
    assert list_archived_steps(drive_client) == [1, 2, 3, 4]
    assert drive.stats["bytes_up"] < 4.2 * MB


def test_single_slow_scan_does_not_delay_next_scan():
    throttle = ScanThrottle()
    delays = [throttle.compute_delay_seconds(scan_seconds) for scan_seconds in (2, 0.01, 2, 2)]
    assert delays == [0, 0.2, 0.2, 40]


def test_only_new_complete_checkpoint_triggers_snapshot(local_client):
    local_client.settings |= SNAPSHOT_EACH_CHECKPOINT
    write_files(RUN, {"train.log": "1", "ckpt-1.pt": make_torch_file()[:99]})
    assert local_client.sync_actions() == {"run": "waiting"}
    save_checkpoint(RUN, 1)
    assert local_client.sync_actions() == {"run": "created"}
    append_text(f"{RUN}/train.log", "2")
    assert local_client.sync_actions() == {"run": "waiting"}
    local_client.settings["snapshot_every"] = SnapshotSchedule(600, on_each_checkpoint=True)
    local_client.clock.offset_seconds = 601
    assert local_client.sync_actions() == {"run": "updated"}
    assert [(row["layout"], row["snapshot"]) for row in run_cli_json("ls")] == [("parts", True)]


@pytest.mark.parametrize("rotates_after_sync", [False, True], ids=["rotation-first", "snapshot-first"])
@pytest.mark.parametrize(
    ("archive_keep", "expected_steps"), [("trainer", [4, 5]), ("all", [1, 2, 3, 4, 5]), (3, [3, 4, 5])]
)
def test_archive_keep_selects_archived_steps(local_client, archive_keep, expected_steps, rotates_after_sync):
    local_client.settings |= SNAPSHOT_EACH_CHECKPOINT | {"archive_keep": archive_keep}
    for step in range(1, 6):
        save_checkpoint(RUN, step, keep_count=None if rotates_after_sync else 2)
        local_client.sync()
        rotate_checkpoints(RUN, 2)
    local_client.sync()
    assert local_client.list_archives() == ["run.zip"]
    assert list_archived_steps(local_client) == expected_steps


def test_clean_keeps_latest_best_and_incomplete_checkpoints(client):
    client.settings |= CLEAN_WHILE_RUNNING | {"keep_last": 1}
    for step in (1, 2, 3, 4):
        save_checkpoint(RUN, step)
    write_files(RUN, {"ckpt-5.pt": make_torch_file()[:99]})
    os.symlink("ckpt-1.pt", f"{RUN}/best.pt")
    client.sync()
    assert list_local_steps() == [1, 4, 5]
    assert list_archived_steps(client) == [1, 2, 3, 4]


def test_unarchived_checkpoints_are_not_cleaned(drive_client, drive):
    drive_client.settings |= CLEAN_WHILE_RUNNING
    save_checkpoint(RUN, 1)
    drive_client.sync()
    for step in (2, 3, 4):
        save_checkpoint(RUN, step)
    drive.set_faults(
        {"on": "start,write", "do": "error", "status": 403, "reason": "storageQuotaExceeded", "times": 999}
    )
    assert drive_client.sync_actions() == {"run": "failed"}
    assert {2, 3, 4} <= set(list_local_steps())


def test_min_free_keeps_only_latest_checkpoint(local_client):
    local_client.settings |= {"min_free": 10**18, "while_running": True}
    for step in (1, 2, 3):
        save_checkpoint(RUN, step)
    local_client.sync()
    assert list_local_steps() == [3]
    assert list_archived_steps(local_client) == [1, 2, 3]


def test_clean_policy_without_while_running_is_reported(local_client):
    local_client.settings |= SNAPSHOT_EACH_CHECKPOINT | {"keep_last": 1}
    for step in (1, 2):
        save_checkpoint(RUN, step)
    local_client.sync()
    assert list_local_steps() == [1, 2]
    assert "while_running" in local_client.sync()["run"].reason
    assert "while_running" in get_run_status(local_client).reason


def test_upload_backlog_with_low_disk_space_logs_warning(local_client, monkeypatch, caplog):
    local_client.settings |= CLEAN_WHILE_RUNNING
    for step in (1, 2, 3):
        save_checkpoint(RUN, step, size=MB)
    local_client.sync(dry_run=True)
    assert "falling behind" not in caplog.text
    usage = shutil.disk_usage(".")._replace(free=5 * MB + MB // 2)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    local_client.sync(dry_run=True)
    assert "3 checkpoints not yet pushed" in caplog.text
    assert "hold 5 more" in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
@pytest.mark.parametrize("layout", ["whole", "parts"])
@pytest.mark.default_cases("parts")
def test_snapshot_holds_no_trainer_path_open(drive_client, drive, layout):
    """On NFS, an open path would leave a `.nfs` file, and the trainer's `rmtree` would fail."""
    drive_client.settings["layout"] = layout
    open_paths = []
    save_checkpoint(RUN, 1, size=40 * MB, as_directory=True)

    def rotate_checkpoint():
        open_paths.extend(list_open_files(f"{RUN}/ckpt-1"))
        save_checkpoint(RUN, 2, keep_count=1, as_directory=True)

    drive.set_faults({"on": "chunk", "before": rotate_checkpoint})
    drive_client.push(RUN, snapshot=True)
    assert open_paths == []
    assert list_archived_steps(drive_client) == [1]
    assert not os.path.exists(f"{RUN}/.artsync/reading")


@pytest.mark.parametrize(
    ("layout", "is_preempted", "expected_versions"),
    [("parts", False, [[2, 6]]), ("parts", True, [[6], [2, 6]]), ("whole", True, [[6], [2, 6]])],
)
def test_resume_checkpoints_are_uploaded_before_backlog(local_client, layout, is_preempted, expected_versions):
    for step in range(1, 7):
        save_checkpoint(RUN, step, size=100_000)
    os.symlink("ckpt-2.pt", f"{RUN}/best.pt")
    steps_before_uploads = []

    def record_archived_steps(name):
        steps_before_uploads.append(list_archived_steps(local_client))
        return create_null_progress(name)

    local_client.settings["layout"] = layout
    local_client.progress = record_archived_steps
    local_client.push(RUN, snapshot=True, from_trainer=is_preempted)
    assert steps_before_uploads == [[], *expected_versions]
    assert list_archived_steps(local_client) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(("layout", "size"), [("parts", 10), ("whole", 10), ("whole", 2 * MB)])
def test_log_append_during_snapshot_causes_no_warning(local_client, caplog, layout, size):
    local_client.settings["layout"] = layout
    save_checkpoint(RUN, 1)
    write_files(RUN, {"train.log": "." * size})
    local_client.push(RUN, snapshot=True)

    def append_to_log(name):
        append_text(f"{RUN}/train.log", "more")
        return create_null_progress(name)

    local_client.progress = append_to_log
    local_client.push(save_checkpoint(RUN, 2), snapshot=True)
    assert list_archived_steps(local_client) == [1, 2]
    assert caplog.text == ""


def test_short_grace_period_archives_newest_checkpoint(drive_client, drive, spawn_cli):
    trainer = start_training(spawn_cli, RUN, ["--layout", "parts"], ["--size", MB])
    for step in (1, 2, 3):
        take_step(trainer, step)

    def kill_during_second_checkpoint():
        if drive.stats["bytes_up"] > 1.5 * MB:
            trainer.kill()

    drive.set_faults({"on": "chunk", "after": kill_during_second_checkpoint, "times": 999})
    trainer.terminate()
    assert trainer.wait() == -signal.SIGKILL
    assert list_archived_steps(drive_client) == [4]


def test_trainer_failure_on_cleaned_checkpoint_is_explained(local_client, spawn_cli):
    save_checkpoint(RUN, 1)
    save_checkpoint(RUN, 2)
    script = f"while test -e {RUN}/ckpt-1.pt; do sleep 0.05; done; read _; rm {RUN}/ckpt-1.pt"
    wrapper = spawn_cli("run", RUN, "--keep-last", 1, "--", "sh", "-c", script, stdin=subprocess.PIPE)
    wait_until(lambda: "removed ckpt-1.pt" in wrapper.read_output())
    wrapper.stdin.close()
    assert wrapper.wait() == 1
    assert "its own rotation" in wrapper.read_output()


def test_preempted_run_is_unfinished_despite_exit_status_0(local_client, spawn_cli):
    trainer = start_training(spawn_cli, RUN, [])
    trainer.terminate()
    assert trainer.wait() == 0
    assert [(row["snapshot"], row["ending"]) for row in run_cli_json("ls")] == [(True, "preempted")]
    status = get_run_status(local_client)
    assert not status.is_finished
    assert "preempted" in status.reason

    finish_training(start_training(spawn_cli, RUN, ["--resume"]))
    assert [(row["snapshot"], row["ending"]) for row in run_cli_json("ls")] == [(False, "")]
    assert get_run_status(local_client).is_finished


@pytest.mark.parametrize(("step", "is_finished"), [(120, False), (10000, True)])
def test_hugging_face_stop_flag_alone_does_not_finish_run(local_client, step, is_finished):
    control = {"TrainerControl": {"args": {"should_training_stop": True}}}
    state = json.dumps({"global_step": step, "max_steps": 10000, "stateful_callbacks": control})
    write_files(f"{RUN}/checkpoint-{step}", {"pytorch_model.bin": make_torch_file(), "trainer_state.json": state})
    assert get_run_status(local_client).is_finished == is_finished


def test_stop_signal_replaces_sigterm(local_destination, spawn_cli):
    script = f"trap 'echo USR2 > {RUN}/received_signal; exit' USR2; mkdir -p {RUN}; while :; do sleep 0.05; done"
    wrapper = spawn_cli("run", RUN, "--stop-signal", "USR2", "--", "sh", "-c", script)
    wait_until(Path(RUN).exists)
    wrapper.send_signal(signal.SIGTERM)
    wrapper.wait()
    assert run_cli("cat", "run", "received_signal").stdout == "USR2\n"


def test_watch_snapshots_cleans_and_pushes_on_exit(local_client, spawn_cli):
    write_files(".", {"c.ini": "[clean]\nkeep_last = 1\nwhile_running = yes", f"{RUN}/train.log": "1"})
    daemon = spawn_cli("watch", "runs", "--config", "c.ini", "--snapshot-every", "checkpoint", "--push-on-exit")
    for step in (1, 2):
        save_checkpoint(RUN, step)
        wait_until(lambda step=step: step in list_archived_steps(local_client) and list_local_steps() == [step])
    append_text(f"{RUN}/train.log", "2")
    daemon.terminate()
    assert daemon.wait() == 0
    assert run_cli("cat", "run", "train.log").stdout == "12"
    assert [row["snapshot"] for row in run_cli_json("ls")] == [True]


def test_status_uses_settings_of_running_daemon(tmp_path, spawn_cli):
    write_files(RUN, {"train.log": "1", "scratch.tmp2": "1"})
    daemon = spawn_cli("watch", "runs", "--to", tmp_path / "nas", "--idle", "0.2", "--exclude", "scratch*")
    wait_until(lambda: "created run.zip" in daemon.read_output())
    for roots in ([], ["runs"], [RUN]):
        rows = run_cli_json("status", *roots)["runs"]
        assert [(row["state"], row["finished"]) for row in rows] == [("pushed", True)]
    daemon.terminate()


@pytest.mark.parametrize("pull_options", [{}, {"resume": True}, {"checkpoint": "latest"}])
@pytest.mark.parametrize("snapshot", [False, True])
def test_pulled_run_inherits_completion_status_of_archive(local_client, snapshot, pull_options):
    os.unlink(make_run("elsewhere/run") / "DONE")
    local_client.push("elsewhere/run", snapshot=snapshot)
    local_client.pull("run", RUN, **pull_options)
    assert get_run_status(local_client).is_finished == (not snapshot)
    save_checkpoint(RUN, 4)
    assert not get_run_status(local_client).is_finished


def test_run_locked_for_hours_is_reported_as_failed(local_client):
    with local_client.create_context().run_states.begin_transaction(make_run().absolute(), 0):
        assert "run: busy" in run_cli("sync", "runs", "--settle", 0).stdout
        local_client.clock.offset_seconds = 7 * 3600
        assert local_client.sync_actions() == {"run": "failed"}
        assert "has been locked for" in get_run_status(local_client).last_error
    assert local_client.sync_actions() == {"run": "created"}
    assert get_run_status(local_client).state == "pushed"


def test_watch_reports_locked_run_and_pushes_after_release(local_client, spawn_cli):
    with local_client.create_context().run_states.begin_transaction(make_run().absolute(), 0):
        daemon = spawn_cli("watch", "runs", "--settle", 0, "--rescan", 0.3)
        wait_until(lambda: "run: busy" in daemon.read_output())
    wait_until(lambda: "created run.zip" in daemon.read_output())
