"""The daemon, with the real observer on real directories. With an hourly rescan, only events can trigger a push."""

import errno
import itertools
import os
import shutil
import signal
import socket
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from support import (
    MB,
    append_text,
    make_random_bytes,
    make_run,
    make_torch_file,
    run_cli,
    run_cli_json,
    wait_until,
    write_files,
)
from watchdog.observers import Observer

from artsync._clock import Clock
from artsync._config.model import SnapshotSchedule
from artsync._errors import OperationCancelled
from artsync._service.daemon import Daemon
from artsync._service.sync import Syncer
from artsync._sync.scanner import Scanner
from artsync._workspace.discovery import RunRoot


@pytest.fixture
def start_daemon(spawn_cli):
    """Return a function that starts `artsync watch runs` with extra flags, and waits until it is run_daemon_thread."""

    def start_process(*flags):
        os.makedirs("runs", exist_ok=True)
        daemon = spawn_cli("watch", "runs", "--settle", "0.2", "--rescan", "1h", *flags)
        wait_until(lambda: "Watching" in daemon.read_output())
        return daemon

    return start_process


@contextmanager
def run_daemon_thread(client, **settings):
    """Run the daemon of `client` with `settings` on a thread, and yield the list that receives its outcomes."""
    os.makedirs("runs", exist_ok=True)
    client.settings |= {"rescan": 3600} | settings
    outcomes = []

    def run_daemon():
        with suppress(OperationCancelled):
            Daemon(client.create_context(), [RunRoot.parse("runs")], outcomes.append).run()

    thread = threading.Thread(target=run_daemon)
    thread.start()
    try:
        yield outcomes
    finally:
        client.clock.stop_event.set()
        with suppress(OSError):
            os.mkdir("runs/wake-up")
        thread.join()


def test_marker_triggers_push_and_live_run_is_skipped(drive, start_daemon):
    write_files("runs/live", {"log": "1"})
    write_files("runs/run", {"log": "1"})
    daemon = start_daemon()
    assert run_cli_json("status", "runs")["daemons"][0]["pid"] == daemon.pid

    write_files("runs/run", {"DONE": ""})
    wait_until(lambda: "created run.zip" in daemon.read_output())
    append_text("runs/run/log", "more")
    wait_until(lambda: "updated run.zip" in daemon.read_output())
    daemon.terminate()

    assert daemon.wait() == 0
    assert drive.list_paths() == ["artsync/run.zip"]
    assert run_cli_json("status", "runs")["daemons"] == []


def try_remove_root():
    """Remove `runs` and return whether that succeeded. It can fail while the daemon writes there."""
    shutil.rmtree("runs", ignore_errors=True)
    return not os.path.exists("runs")


def test_moved_run_and_recreated_root_are_detected(local_destination, start_daemon):
    start_daemon()
    make_run("elsewhere").rename("runs/moved")
    wait_until((local_destination / "moved.zip").exists)
    for name in ("second", "third"):
        wait_until(try_remove_root)
        make_run(f"runs/{name}")
        wait_until((local_destination / f"{name}.zip").exists)


def test_stalled_upload_and_failing_run_do_not_block_other_runs(drive, start_daemon):
    drive.set_faults({"on": "chunk", "do": "stall", "seconds": 150})
    write_files("runs/slow", {"DONE": "", "data": make_random_bytes(MB)})
    write_files("runs/bad", {"DONE": "", ".artsync": "not a directory"})
    daemon = start_daemon()
    wait_until(lambda: drive.stats["chunk"])
    make_run("runs/quick")
    wait_until(lambda: drive.list_paths() == ["artsync/quick.zip"])
    daemon.terminate()
    assert daemon.wait(20) == 0  # It does not wait for the stalled request.
    assert "runs/bad" in daemon.read_output()


def test_daemon_recovers_from_revoked_token(drive, start_daemon):
    drive.api.revoked = True
    make_run()
    daemon = start_daemon("--rescan", "0.2")
    wait_until(lambda: daemon.read_output().count("Pausing") >= 2)
    assert "invalid_grant" in run_cli("status", "runs", status=1).stdout
    drive.api.revoked = False
    wait_until(lambda: "created run.zip" in daemon.read_output())
    run_cli("status", "runs")


def test_daily_upload_limit_pauses_daemon(drive_client, drive):
    drive.set_faults({"on": "start", "do": "error", "status": 403, "reason": "userRateLimitExceeded", "times": 9})
    make_run()
    with run_daemon_thread(drive_client, rescan=0.05) as outcomes:
        wait_until(lambda: outcomes)
        request_count = drive.stats["request_count"]
        time.sleep(0.5)
        assert drive.stats["request_count"] == request_count
        drive_client.clock.offset_seconds += 3600
        wait_until(lambda: "created" in [outcome.result.action for outcome in outcomes])


def test_periodic_rescan_finds_runs_without_inotify(local_client, local_destination, monkeypatch, caplog):
    def raise_watch_limit_error(self):
        raise OSError(errno.ENOSPC, "inotify watch limit reached")

    monkeypatch.setattr(Observer, "start", raise_watch_limit_error)
    with run_daemon_thread(local_client, rescan=0.2):
        wait_until(lambda: "max_user_watches" in caplog.text)
        make_run()
        wait_until((local_destination / "run.zip").exists)


def test_reads_are_not_activity_and_log_writes_are_debounced(local_client, local_destination, monkeypatch):
    scanned_names = []
    scan_workspace = Scanner.scan_workspace

    def record_scan(self, path, *arguments):
        scanned_names.append(path.name)
        return scan_workspace(self, path, *arguments)

    monkeypatch.setattr(Scanner, "scan_workspace", record_scan)
    write_files("runs/read", {"events": "1"})
    write_files("runs/live", {"log": "1"})
    local_client.clock = Clock()
    with run_daemon_thread(local_client, idle=1.5, settle=1), open("runs/live/log", "a", buffering=1) as log:

        def generate_events_and_check_archive():
            log.writelines("line\n" for _ in range(50))
            assert Path("runs/read/events").read_text() == "1"
            return (local_destination / "read.zip").exists()

        wait_until(generate_events_and_check_archive)
    assert os.listdir(local_destination) == ["read.zip"]
    assert scanned_names.count("live") < 50


def test_memory_is_bounded_over_many_saves(local_destination, start_daemon):
    run = write_files("runs/run", {"state": ""})
    daemon = psutil.Process(start_daemon().pid)

    def measure_rss_after_saves(save_count):
        for index in range(save_count):
            temporary_path = f"{run}/{index}.tmp"
            os.close(os.open(temporary_path, os.O_CREAT | os.O_WRONLY))
            os.replace(temporary_path, f"{run}/state")
        return daemon.memory_info().rss

    baseline_bytes = measure_rss_after_saves(20_000)
    assert measure_rss_after_saves(80_000) - baseline_bytes < 10 * MB
    write_files(run, {"DONE": ""})
    wait_until((local_destination / "run.zip").exists)


def test_daemon_pushes_snapshots_and_cleans(local_client, local_destination):
    local_client.clock = Clock()
    write_files("runs/live", {"log": "1"})
    run = make_run()
    with run_daemon_thread(local_client, snapshot_every=SnapshotSchedule(0.3), keep_last=1, min_age=0) as outcomes:
        wait_until((local_destination / "live.zip").exists)
        append_text("runs/live/log", "more")
        wait_until(lambda: any(outcome.result.snapshot and outcome.result.action == "updated" for outcome in outcomes))
        wait_until(lambda: not (run / "ckpt-2.pt").exists())


def test_slow_destination_does_not_delay_next_snapshot(drive_client, drive):
    def advance_clock():
        drive_client.clock.offset_seconds += 100

    drive.set_faults({"on": "list", "before": advance_clock})
    write_files("runs/run", {"ckpt-1.pt": make_torch_file(1)})
    with run_daemon_thread(drive_client, snapshot_every=SnapshotSchedule(on_each_checkpoint=True)) as outcomes:
        wait_until(lambda: any(outcome.result.action == "created" for outcome in outcomes))
        write_files("runs/run", {"ckpt-2.pt": make_torch_file(2)})
        wait_until(lambda: any(outcome.result.action == "updated" for outcome in outcomes))


def test_daemon_sends_systemd_notifications(local_destination, start_daemon, monkeypatch):
    # The socket's path has a length limit, which tmp_path may exceed.
    with tempfile.TemporaryDirectory() as directory, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
        notify_socket.bind(f"{directory}/notify")
        notify_socket.settimeout(60)
        monkeypatch.setenv("NOTIFY_SOCKET", f"{directory}/notify")
        monkeypatch.setenv("WATCHDOG_USEC", "300000")
        daemon = start_daemon()
        messages = []
        while messages.count(b"WATCHDOG=1") < 3:
            messages.append(notify_socket.recv(99))
        daemon.send_signal(signal.SIGTERM)
        while messages[-1] != b"STOPPING=1":
            messages.append(notify_socket.recv(99))
    assert b"READY=1" in messages
    assert daemon.wait() == 0


def test_permanent_errors_are_reported_at_startup():
    assert "not a directory" in run_cli("watch", "typo", "--to", "nas", status=1).stderr
    assert "artsync login" in run_cli("watch", ".", status=3).stderr


def test_old_runs_are_scanned_round_robin_within_cpu_budget(local_client, monkeypatch):
    runs = [make_run(f"runs/{name}").absolute() for name in "abcd"]
    local_client.sync()
    syncer = Syncer(local_client.create_context(), lambda outcome: None)
    roots = [RunRoot.parse("runs")]
    assert syncer.select_push_tasks(runs, roots) == []

    append_text("runs/b/train.log", "in place")
    write_files("runs/c", {"new": "1"})
    os.unlink("../nas/d.zip")
    cpu_times = itertools.count(step=0.1)  # The budget then covers outcome run in each pass.
    monkeypatch.setattr(time, "thread_time", lambda: next(cpu_times))
    for expected_names in ({"c", "d"}, {"b", "c", "d"}):
        tasks = syncer.select_push_tasks(runs, roots, periodic_paths=runs)
        assert {task.path.name for task in tasks} == expected_names
