"""Basic behaviour of push, on any destination."""

import json
import os
import shutil
import zipfile
from pathlib import Path

import pytest
from support import (
    InProcessClient,
    append_text,
    corrupt_file,
    drop_root_capabilities,
    hash_files,
    make_run,
    make_torch_file,
    run_cli,
    run_cli_json,
    simulate_full_disk,
    snapshot_tree,
    write_files,
)

from artsync._errors import ArtsyncError, RefusedError


@pytest.mark.alternate_encryption
def test_push_reports_created_updated_and_unchanged(client, switch_home):
    run = make_run()
    first_result = client.push(run)
    assert first_result.action == "created"
    assert first_result.name == "run.zip"

    append_text(run / "train.log", "more")
    second_result = client.push(run)
    assert second_result.action == "updated"
    assert second_result.url == first_result.url
    assert client.restore_hashes() == hash_files(run)

    assert client.push(run).action == "unchanged"
    switch_home()
    assert client.push(run).action == "unchanged"

    switch_home()
    shutil.rmtree(run / ".artsync")
    stateless_result = client.push(run)
    assert stateless_result.action == "unchanged"
    assert stateless_result.bytes_sent == 0
    assert client.list_archives() == ["run.zip"]


@pytest.mark.single_pairing
def test_sample_runs_round_trip(client, sample_runs):
    run_names = json.loads((sample_runs / "expected.json").read_text())["runs"]
    for index, name in enumerate(run_names):
        client.push(sample_runs / name, name=f"{index}.zip")
        client.pull(str(index), f"restored/{index}")
        assert snapshot_tree(f"restored/{index}") == snapshot_tree(sample_runs / name)


@pytest.mark.alternate_encryption
def test_unusual_names_symlinks_modes_and_timestamps_round_trip(client, caplog):
    files = {os.fsdecode(b"caf\xe9"): "1", "caf%E9": "2", "a\nb": "3", "c:d": "4", "old": "5", "new": "6"}
    run = write_files("run", files)
    (run / "empty/inside").mkdir(parents=True)
    symlinks = {"dangling": "missing", "loop": "loop", "parent": "..", "external": "/etc/hostname"}
    for name, target in symlinks.items():
        (run / name).symlink_to(target)
    year_2200 = 7_258_118_400
    os.utime(run / "old", (0, 0))
    os.utime(run / "new", (year_2200, year_2200))
    (run / "c:d").chmod(0o751)
    expected = snapshot_tree(run)
    os.mkfifo(run / "pipe")

    client.push(run)
    client.pull("run", "restored")

    assert snapshot_tree("restored") == expected
    assert "FIFO" in caplog.text
    assert caplog.text.count("links out of the run") == 2


def test_special_characters_in_run_names_are_escaped(drive_client, drive):
    names = ["Run", "run", "it's", 'a "b"', "back\\slash", "実験 1", "$(x)", "-rf"]
    for name in names:
        drive_client.push(write_files(f"runs/{name}", {"name": name}))

    assert drive.list_paths() == sorted(f"artsync/{name}.zip" for name in names)
    for name in names:
        assert drive_client.restore_hashes(name) == hash_files(f"runs/{name}")
    non_utf8_run = write_files(os.fsdecode(b"runs/caf\xe9"), {"a": "1"})
    assert drive_client.push(non_utf8_run).name == "caf%E9.zip"


def test_change_with_same_size_and_mtime_is_pushed(client):
    run = make_run()
    client.push(run)
    corrupt_file(run / "train.log", 0)

    assert client.push(run).action == "updated"
    assert client.restore_hashes() == hash_files(run)


def test_touch_and_chmod_cause_no_upload(client):
    run = make_run()
    client.push(run)
    for path in run.glob("*.pt"):
        os.utime(path)
        path.chmod(0o444)

    assert client.push(run).action == "unchanged"


def test_sync_recreates_deleted_archive(client):
    run = make_run()
    client.push(run)
    store = client.create_context().store
    store.remove(store.stat("run.zip"), permanently=False)

    assert client.sync_actions() == {"run": "created"}
    assert client.restore_hashes() == hash_files(run)


def test_dry_run_writes_nothing(local_client, local_destination):
    run = make_run()

    assert local_client.push(run, dry_run=True).action == "created"
    assert not local_destination.exists()
    assert not (run / ".artsync").exists()


@pytest.mark.also_as_node
def test_exclude_setting_combines_with_utf16_ignore_file(local_client):
    run = write_files("run", {"a.txt": "1", "b.tmp": "2", "keep.tmp": "3", "cache/x": "4", "sub/cache/y": "5"})
    (run / ".artsyncignore").write_text("cache/\r\n!keep.tmp\r\n", "utf-16")
    local_client.settings["exclude"] = ("*.tmp",)

    local_client.push(run)

    assert local_client.restore_hashes().keys() == {"a.txt", "keep.tmp", ".artsyncignore"}


def test_follow_symlinks_keeps_internal_cyclic_and_dangling_links(local_client):
    run = write_files("run", {"a": "1"})
    data_directory = write_files("data", {"x": "2"}).absolute()
    (run / "data").symlink_to(data_directory)
    unfollowed_links = {"internal": "a", "parent": "..", "data/self": data_directory, "loop": "loop"}
    for name, target in unfollowed_links.items():
        (run / name).symlink_to(target)
    local_client.settings["follow_symlinks"] = True

    local_client.push(run)

    restored_hashes = local_client.restore_hashes()
    assert restored_hashes["data/x"] == hash_files(data_directory)["x"]
    for name, target in unfollowed_links.items():
        assert restored_hashes[name] == f"-> {target}"


def test_own_credentials_and_state_are_not_archived(drive_client, drive, monkeypatch):
    credentials = (drive.directory / "user.json").read_text()
    run = write_files("run", {"a": "1", "config.yaml": "_base_: key.json", "key.json": credentials})
    os.link(run / "key.json", run / "other-name")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str((run / "key.json").absolute()))
    monkeypatch.setenv("XDG_STATE_HOME", str(run.absolute()))

    drive_client.push(run)

    with zipfile.ZipFile(drive.get_blob_path("artsync/run.zip")) as archive:
        assert archive.namelist() == ["run/a", "run/config.yaml", "run/.artsync/manifest.json"]


def test_missing_or_empty_directory_is_refused(local_client):
    with pytest.raises(ArtsyncError, match="does not exist"):
        local_client.push("absent")

    os.mkdir("empty")
    with pytest.raises(RefusedError, match="is empty"):
        local_client.push("empty")
    assert os.listdir("empty") == []


def test_destination_inside_run_is_usage_error():
    result = run_cli("push", make_run(), "--to", "runs/run/backup", status=2)

    assert "inside the run" in result.stderr


@pytest.mark.parametrize("path", ["train.log", "sub"])
def test_unreadable_path_fails_only_its_own_run(local_destination, path):
    unreadable_run = write_files(make_run("runs/unreadable"), {"sub/a": "1"})
    (unreadable_run / path).chmod(0)
    readable_run = make_run("runs/readable")

    results = run_cli_json("push", unreadable_run, readable_run, status=1, preexec_fn=drop_root_capabilities)

    assert [result["action"] for result in results] == ["failed", "created"]
    assert f"runs/unreadable/{path}" in results[0]["reason"]
    assert os.listdir(local_destination) == ["readable.zip"]


def test_read_only_run_is_pushed_without_metadata_directory(local_destination, switch_home):
    make_run().chmod(0o555)

    def push_run(*flags):
        return run_cli_json("push", "runs/run", *flags, preexec_fn=drop_root_capabilities)[0]

    assert push_run("--name", "custom")["action"] == "created"
    assert push_run()["action"] == "unchanged"
    assert push_run()["name"] == "custom.zip"
    switch_home()
    assert push_run("--name", "custom")["action"] == "unchanged"
    assert not Path("runs/run/.artsync").exists()


def test_push_succeeds_on_full_disk(drive):
    run = make_run()

    result = run_cli("push", run, preexec_fn=simulate_full_disk)

    assert "Cannot save state" in result.stderr
    assert InProcessClient().push(run).action == "unchanged"


@pytest.mark.parametrize("truncated_size", [0, 20])
def test_push_recovers_from_truncated_state_files(client, truncated_size):
    run = make_run()
    client.push(run)
    for path in [*Path.home().rglob("*.json"), run / ".artsync/record.json"]:
        os.truncate(path, truncated_size)

    assert client.push(run).action == "unchanged"
    append_text(run / "train.log", "more")
    assert client.push(run).action == "updated"
    assert client.list_archives() == ["run.zip"]


def test_incomplete_checkpoint_does_not_replace_complete_checkpoint(client, caplog):
    run = make_run()
    client.push(run)
    complete_hash = hash_files(run)["ckpt-3.pt"]
    write_files(run, {"ckpt-3.pt": make_torch_file(9)[:900], "notes": "new"})

    assert client.push(run).action == "updated"
    assert client.restore_hashes() == hash_files(run) | {"ckpt-3.pt": complete_hash}
    assert "incomplete on disk" in caplog.text
    assert "incomplete on disk" in client.sync()["run"].reason


def test_sync_repairs_corrupt_local_archive(local_client, local_destination):
    run = make_run()
    local_client.push(run)
    corrupt_file(local_destination / "run.zip", 1000)

    assert local_client.sync_actions() == {"run": "updated"}
    assert local_client.restore_hashes() == hash_files(run)


def test_newer_archive_or_record_format_is_refused(local_client, local_destination):
    run = make_run()
    local_client.push(run)
    with zipfile.ZipFile(local_destination / "run.zip", "w") as archive:
        archive.writestr("run/train.log", "x")
        archive.writestr("run/.artsync/manifest.json", '{"format": 9}')

    with pytest.raises(RefusedError, match="newer artsync"):
        local_client.push(run, force=True)
    with pytest.raises(RefusedError):
        local_client.clean(run)
    assert local_client.restore_hashes().keys() == {"train.log"}

    write_files(run, {".artsync/record.json": '{"format": 9}'})
    with pytest.raises(RefusedError, match="newer artsync"):
        local_client.push(run, name="other.zip")
