"""Killed processes, and files that change during an upload."""

import itertools
import os
import shutil
import signal
import threading
from functools import partial
from pathlib import Path

import pytest
from support import (
    IS_EXHAUSTIVE,
    MB,
    append_text,
    corrupt_file,
    hash_files,
    iterate_kill_steps,
    make_random_bytes,
    make_run,
    make_torch_file,
    run_and_kill_at,
    write_files,
)

from artsync._errors import ConflictError
from artsync._workspace.scan import ScanRules, scan_directory
from artsync._workspace.source_reader import FileModifiedError, SourceReader


def check_each_kill_step(client, prepare_run, run_command, check_recovery):
    """Kill `run_command` on a new run at each step. `check_recovery` gets the hashes that `prepare_run` returned."""
    stride = 5 if client.settings.get("layout") == "parts" else 3
    for step in iterate_kill_steps(stride):
        run = make_run(f"runs/run{step}", steps=(1, 2, 3))
        original_hashes = prepare_run(run)
        was_killed = run_and_kill_at(step, partial(run_command, run))
        check_recovery(run, original_hashes)
        if not was_killed:
            break
    assert step > 3

    archive_names = client.list_archives()
    assert len(set(archive_names)) == len(archive_names)
    assert [path for path in Path("..").glob("nas/**/.*") if path.suffix != ".labels"] == []
    assert list(Path().rglob("partial")) == []
    assert list(Path().rglob("*.tmp")) == []


def kill_push_after(uploaded_bytes, drive, spawn_cli):
    process = spawn_cli("push", "runs/run")
    drive.server.transfer_trigger = (uploaded_bytes, process.kill)
    assert process.wait() == -signal.SIGKILL


@pytest.mark.default_cases("drive_client-whole")
def test_first_push_recovers_from_kill_at_any_step(client, request):
    def push_run(run):
        return client.push(run, name=f"{run.name}/a.zip")

    def check_recovery(run, original_hashes):
        assert push_run(run).action in ("created", "unchanged")
        assert client.restore_hashes(f"{run.name}/a") == original_hashes

    check_each_kill_step(client, hash_files, push_run, check_recovery)

    assert all(name.endswith("/a.zip") for name in client.list_archives())
    if "drive" in request.fixturenames:
        drive_folders = request.getfixturevalue("drive").list_paths(folders=True)
        assert len(drive_folders) == len(set(drive_folders))


@pytest.mark.default_cases("local_client-whole")
def test_update_with_offloaded_files_recovers_from_kill_at_any_step(client):
    def prepare_run(run):
        client.push(run)
        original_hashes = hash_files(run)
        client.clean(run, keep_last=1)
        return original_hashes

    def push_update(run):
        client.push(write_files(run, {"notes": "first"}))

    def check_recovery(run, original_hashes):
        assert client.restore_hashes(run.name).items() >= original_hashes.items()
        client.push(write_files(run, {"notes": "second"}))
        assert client.restore_hashes(run.name) == original_hashes | hash_files(run)
        assert client.list_dated_copies(run.name) == []

    check_each_kill_step(client, prepare_run, push_update, check_recovery)


@pytest.mark.default_cases("drive_client-parts")
def test_push_to_reused_name_recovers_from_kill_at_any_step(client):
    def prepare_run(run):
        client.push(run)
        original_hashes = hash_files(run)
        shutil.rmtree(run)
        make_run(run, seed=1)
        return original_hashes

    def check_recovery(run, original_hashes):
        archived_hashes = client.restore_hashes(run.name)
        if archived_hashes != original_hashes:
            assert archived_hashes == hash_files(run)
            assert client.list_dated_copies(run.name)
        client.push(run)
        assert client.restore_hashes(run.name) == hash_files(run)
        assert [client.restore_hashes(name) for name in client.list_dated_copies(run.name)] == [original_hashes]

    check_each_kill_step(client, prepare_run, client.push, check_recovery)


def test_pull_recovers_from_kill_at_any_step(local_client):
    def prepare_run(run):
        local_client.push(run)
        original_hashes = hash_files(run)
        shutil.rmtree(run)
        return original_hashes

    def pull_run(run):
        local_client.pull(run.name, run)

    def check_recovery(run, original_hashes):
        assert hash_files(run).items() <= original_hashes.items()
        if hash_files(run):
            assert local_client.push(run).action == "unchanged"
        pull_run(run)
        assert hash_files(run) == original_hashes

    check_each_kill_step(local_client, prepare_run, pull_run, check_recovery)


@pytest.mark.parametrize("keep_last", [1, None])
def test_clean_recovers_from_kill_at_any_step(local_client, keep_last):
    def prepare_run(run):
        local_client.push(run)
        return hash_files(run)

    def clean_run(run):
        return local_client.clean(run, keep_last)

    def check_recovery(run, original_hashes):
        if hash_files(run):
            assert local_client.push(run).action == "unchanged"
        if run.exists():
            assert not clean_run(run).unproved
        expected_paths = original_hashes.keys() - {"ckpt-1.pt", "ckpt-2.pt"} if keep_last else set()
        assert hash_files(run).keys() == expected_paths
        assert local_client.restore_hashes(run.name) == original_hashes

    check_each_kill_step(local_client, prepare_run, clean_run, check_recovery)


def test_killed_upload_resumes_from_confirmed_offset(drive_client, drive, spawn_cli):
    file_mb = 100 if IS_EXHAUSTIVE else 10
    block = make_random_bytes(MB)
    run = write_files("runs/run", {f"part{index}": block * file_mb for index in range(4)})
    kill_push_after(2.8 * file_mb * MB, drive, spawn_cli)

    assert drive_client.push(run).action == "created"
    assert drive.stats["bytes_up"] < (4 * file_mb + 5) * MB
    assert drive.stats["start"] == 1
    assert drive_client.push(run).action == "unchanged"


def test_upload_restarts_if_file_changed_after_kill(drive_client, drive, spawn_cli):
    run = make_run(steps=(1,), size=30 * MB)
    kill_push_after(15 * MB, drive, spawn_cli)
    corrupt_file(run / "ckpt-1.pt", 1000)

    drive_client.push(run)

    assert drive_client.restore_hashes() == hash_files(run)
    assert drive.stats["start"] == 2


def test_upload_restarts_if_replayed_stream_differs(drive_client, drive, spawn_cli, monkeypatch):
    run = write_files("runs/run", {"a": b"text" * MB, "b": make_random_bytes(30 * MB)})
    kill_push_after(15 * MB, drive, spawn_cli)
    # Another compressor produces other bytes, as after an upgrade.
    monkeypatch.setattr("artsync._zip.codec.zlib_backend", pytest.importorskip("zlib"))

    drive_client.push(run)

    assert drive_client.restore_hashes() == hash_files(run)
    assert drive.stats["start"] == 2


def test_continuously_rewritten_checkpoint_does_not_replace_archive(drive_client, drive):
    run = make_run(steps=(1,), size=12 * MB)
    drive_client.push(run)
    original_hashes = hash_files(run)
    seeds = itertools.count(1)

    def rewrite_checkpoint():
        write_files(run, {"ckpt-1.pt": make_torch_file(next(seeds), 12 * MB)})

    append_text(run / "train.log", "more")
    drive.set_faults({"on": "chunk", "times": 99, "after": rewrite_checkpoint})

    with pytest.raises(ConflictError, match=r"ckpt-1\.pt changed"):
        drive_client.push(run)
    assert drive_client.restore_hashes() == original_hashes
    assert drive_client.clock.sleep_durations == [1, 3]


@pytest.mark.parametrize("log_bytes", [10, 3 * MB])
def test_growing_log_is_archived_as_prefix_without_retry(client, log_bytes):
    run = write_files("run", {"a": make_random_bytes(10 * MB), "z.log": "x" * log_bytes})
    stop_event = threading.Event()

    def append_log_lines():
        while not stop_event.wait(0.001):
            append_text(run / "z.log", f"{os.urandom(8).hex()}\n")

    writer_thread = threading.Thread(target=append_log_lines)
    writer_thread.start()
    try:
        assert client.push(run).action == "created"
    finally:
        stop_event.set()
        writer_thread.join()

    client.pull("run", "restored")
    assert (run / "z.log").read_text().startswith(Path("restored/z.log").read_text())
    assert client.clock.sleep_durations == []


@pytest.mark.parametrize("timing", ["before_read", "during_read"])
@pytest.mark.parametrize("new_size", [2 * MB, 3 * MB, 4 * MB])
def test_reader_detects_rewrite_of_any_size(timing, new_size):
    root = write_files("run", {"state": make_random_bytes(3 * MB)}).absolute()
    reader = SourceReader(root, scan_directory(root, ScanRules()).entries, {})
    reader.capture_active_files()
    blocks = reader.read_scanned_blocks("state")
    if timing == "during_read":
        next(blocks)

    write_files(root, {"state": make_random_bytes(new_size, 1)})

    with pytest.raises(FileModifiedError):
        list(blocks)
