"""Nothing that artsync writes to a disk is readable by more users than its source."""

import os
import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import pytest
from support import drop_root_capabilities, make_run, make_torch_file, run_cli, run_cli_json, write_files

from artsync._workspace.databases import copy_databases
from artsync._workspace.scan import ScanRules, scan_directory
from artsync._workspace.source_reader import SourceReader

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to any user or group")
OTHER_ID = 12345


@pytest.fixture(autouse=True)
def default_umask():
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)


@pytest.fixture(params=["whole", "parts"])
def layout(request):
    write_files(".", {"artsync.ini": f"[artsync]\nlayout = {request.param}\n"})
    return request.param


def get_mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def list_exposed_files(directory):
    """Return the files and parts directories that others may read. The list of removed runs' ids has no source."""
    paths = [path for path in Path(directory).rglob("*") if path.is_file() or ".parts-" in path.name]
    assert paths
    return [path.name for path in paths if get_mode(path) & 0o077 and path.suffix != ".removed"]


def save_checkpoint(run, step):
    return write_files(run, {f"ckpt-{step}.pt": make_torch_file(step, 300_000)})


@pytest.mark.parametrize(("path", "mode"), [(".", 0o700), ("ckpt-1.pt", 0o600)])
def test_every_command_keeps_private_run_private(local_destination, layout, path, mode):
    def assert_private_after(*arguments):
        run_cli(*arguments)
        assert list_exposed_files(local_destination) == [], arguments

    run = make_run(size=300_000)
    (run / path).chmod(mode)
    assert_private_after("push", run)
    assert_private_after("push", save_checkpoint(run, 4))
    assert_private_after("clean", run, "--keep-last", "1")
    assert_private_after("push", save_checkpoint(run, 5))
    assert_private_after("rollback", "run", "--checkpoint", "3")
    assert_private_after("mv", "run", "moved")
    assert_private_after("trim", "moved", "--keep-last", "1", "-y")
    run_cli("copy", "--from", local_destination, "--to", "./mirror")
    assert list_exposed_files("mirror") == []


@pytest.mark.alternate_encryption
@pytest.mark.parametrize("path", [".", "config.yaml", ".."])
def test_history_becomes_private_with_run(local_destination, layout, path):
    run = make_run(size=300_000)
    run_cli("push", run)
    run_cli("push", save_checkpoint(run, 4))
    run_cli("rollback", "run", "--checkpoint", "3")
    run_cli("pull", "run", run, "--resume")
    assert {get_mode(file) for file in local_destination.rglob("*.zip*")} == {0o644}
    (run / path).chmod(0o700)
    run_cli("push", run)
    assert list_exposed_files(local_destination) == []


def test_whole_zip_becomes_readable_with_run(local_destination):
    run = make_run()
    (run / "train.log").chmod(0o600)
    run_cli("push", run)
    (run / "train.log").chmod(0o644)
    run_cli("push", run, preexec_fn=lambda: os.umask(0o002))
    assert get_mode(local_destination / "run.zip") == 0o664


@needs_root
@pytest.mark.parametrize(
    ("file_group", "destination_mode", "expected"),
    [(OTHER_ID, 0o2775, 0o640), (OTHER_ID, 0o775, 0o600), (OTHER_ID + 1, 0o2775, 0o600)],
)
def test_only_group_of_run_may_read_archive(local_destination, file_group, destination_mode, expected):
    run = make_run()
    local_destination.mkdir()
    for path, group, mode in (
        (run, OTHER_ID, 0o750),
        (run / "train.log", file_group, 0o640),
        (local_destination, OTHER_ID, destination_mode),
    ):
        os.chown(path, -1, group)
        path.chmod(mode)
    run_cli("push", run)
    assert get_mode(local_destination / "run.zip") == expected


def test_one_private_node_makes_the_archive_private(local_destination):
    for node in (0, 1):
        write_files(f"node{node}/run", {f"step_1/model_rank{node}.pt": make_torch_file(node, 300_000)})
    os.chmod("node1/run", 0o700)
    for node in (0, 1):
        run_cli("push", f"node{node}/run", "--node", f"{node}/2")
    run_cli("push", write_files("node0/run", {"train.log": "more"}), "--node", "0/2")
    assert list_exposed_files(local_destination) == []
    run_cli("pull", "run", "new/run", "--node", "1/2", "--resume")
    assert get_mode("new/run") == 0o700


def test_private_mode_round_trips_through_drive(drive, layout):
    make_run().chmod(0o700)
    run_cli("push", "runs/run")
    run_cli("pull", "run", "pulled")
    assert get_mode("pulled") == 0o700
    run_cli("pull", "run", write_files("occupied", {"notes": ""}), "--only", "train.log")
    assert get_mode("occupied") == 0o755
    assert get_mode("occupied/train.log") == 0o600
    run_cli("copy", "--from", "drive:artsync", "--to", "./mirror")
    assert list_exposed_files("mirror") == []
    run_cli("follow", "run", "eval", "--", "true")
    assert [get_mode(path) for path in Path("eval/.artsync").iterdir()] == [0o700]


def test_data_derived_from_private_file_is_private(local_destination):
    run = make_run()
    (run / "config.yaml").chmod(0o600)
    run_cli("push", run)
    run_cli("pull", "run", "pulled")
    assert os.path.exists("pulled/.artsync/config.json")
    assert set(list_exposed_files("pulled/.artsync") + list_exposed_files(run / ".artsync")) == {"lock"}  # It is empty.
    assert run_cli_json("push", "pulled")[0]["action"] == "unchanged"


def test_quarantined_files_are_private(local_destination):
    run = make_run()
    run_cli("push", run)
    run_cli("pull", "run", "other/run")
    run_cli("push", save_checkpoint("other/run", 9))
    run_cli("pull", "run", save_checkpoint(run, 4), "--resume")
    assert [get_mode(path) for path in (run / ".artsync/set-aside").iterdir()] == [0o700]


def test_database_copy_is_private():
    root = write_files("run", {".artsync/lock": ""}).absolute()
    with closing(sqlite3.connect(root / "study.db")) as database:
        database.executescript("create table trials (loss)")
    reader = SourceReader(root, scan_directory(root, ScanRules()).entries, {}, is_live=True)
    copy_databases(reader)
    copy_path = reader.substitute_paths["study.db"]
    assert get_mode(copy_path.parent) == 0o700
    assert get_mode(copy_path) == 0o600


@pytest.mark.default_cases("whole")
@needs_root
def test_unreadable_archive_does_not_affect_other_runs(local_destination, layout):
    make_run("runs/private", size=300_000).chmod(0o700)
    run_cli("push", "runs/private")
    for path in local_destination.rglob("*"):
        os.chown(path, OTHER_ID, OTHER_ID)
    run = make_run(size=300_000)
    commands = [["push", run], ["ls"], ["trim", "run", "--keep-last", "1", "-y"], ["rm", "run", "-y", "--permanent"]]
    for arguments in commands:
        run_cli(*arguments, preexec_fn=drop_root_capabilities)
    assert "Permission denied" in run_cli("pull", "private", status=1, preexec_fn=drop_root_capabilities).stderr
