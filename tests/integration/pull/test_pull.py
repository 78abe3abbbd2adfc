"""The `pull` and `verify` commands."""

import os
import shutil
import stat
import zipfile
from pathlib import Path

import pytest
from support import (
    IS_EXHAUSTIVE,
    MB,
    append_text,
    corrupt_file,
    hash_files,
    make_run,
    make_torch_file,
    run_cli,
    run_cli_json,
    write_files,
)

from artsync._errors import ArtsyncError, CorruptArchiveError, RefusedError, UsageError


def write_foreign_zip(path, members):
    """Write `members`, which are (name, text) pairs, with setuid modes. The text "-> TARGET" is a symlink."""
    path.parent.mkdir(exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members:
            info = zipfile.ZipInfo(name)
            file_type = stat.S_IFLNK if content.startswith("-> ") else stat.S_IFREG
            info.external_attr = (file_type | 0o4755) << 16
            archive.writestr(info, content.removeprefix("-> "))


def test_default_output_directory_is_archive_basename(local_client):
    run = make_run()
    local_client.push(run, name="day/first.zip")

    assert local_client.pull("day/first.zip", None).dir == Path("first")
    assert hash_files("first") == hash_files(run)
    result = local_client.push("first")
    assert result.action == "unchanged"
    assert result.name == "day/first.zip"


def test_missing_archive_or_invalid_name_is_error(client):
    client.push(make_run())

    with pytest.raises(ArtsyncError, match=r"no archive typo\.zip"):
        client.pull("typo", None)
    with pytest.raises(UsageError):
        client.pull("../run", None)
    assert not Path("typo").exists()


def test_overwriting_different_file_requires_force(local_client):
    run = make_run()
    local_client.push(run)
    write_files("existing", {"train.log": "local", "extra": "1"})

    with pytest.raises(RefusedError, match=r"(?s)--force.*train\.log"):
        local_client.pull("run", "existing")
    assert sorted(os.listdir("existing")) == ["extra", "train.log"]

    local_client.pull("run", "existing", force=True)
    assert hash_files("existing").items() > hash_files(run).items()


def test_pull_into_modified_run_restores_missing_files(local_client):
    run = make_run()
    local_client.push(run)
    local_client.clean(run, keep_last=1)
    append_text(run / "train.log", "more")

    with pytest.raises(RefusedError, match="other files were restored"):
        local_client.pull("run", run)

    assert (run / "ckpt-1.pt").exists()
    assert local_client.push(run).action == "updated"
    assert local_client.list_archives() == ["run.zip"]


def test_corrupt_member_is_reported_and_not_written(local_client, local_destination):
    run = make_run()
    local_client.push(run)
    archive_path = local_destination / "run.zip"
    corrupt_file(archive_path, archive_path.read_bytes().index(b"run/ckpt-2.pt") + 500)
    expected = hash_files(run)
    del expected["ckpt-2.pt"]

    with pytest.raises(CorruptArchiveError, match=r"ckpt-2\.pt"):
        local_client.pull("run", "restored")
    assert hash_files("restored") == expected


def test_interrupted_download_resumes(drive_client, drive):
    run = make_run(steps=(1,), size=20 * MB)
    drive_client.push(run)
    drive.set_faults({"on": "download", "do": "cut", "skip": 1, "times": 5})

    assert drive_client.restore_hashes() == hash_files(run)
    assert drive.stats["bytes_down"] < 23 * MB


PATH_TRAVERSAL_MEMBERS = {
    "parent_prefix": [("a", "1"), ("../outside/x", "1")],
    "nested_parent": [("a", "1"), ("b/../../outside/x", "1")],
    "through_symlink": [("link", "-> ../outside"), ("link/x", "1")],
    "metadata_symlink": [("a", "1"), (".artsync", "-> ../outside")],
}


@pytest.mark.parametrize("members", PATH_TRAVERSAL_MEMBERS.values(), ids=PATH_TRAVERSAL_MEMBERS)
def test_path_traversal_is_refused(local_client, local_destination, members):
    os.mkdir("outside")
    write_foreign_zip(local_destination / "unsafe.zip", members)

    with pytest.raises(RefusedError, match="lead out"):
        local_client.pull("unsafe", "restored")
    assert os.listdir("outside") == []
    assert not os.path.exists("restored")


def test_absolute_paths_and_setuid_bits_are_sanitized(local_client, local_destination):
    members = [("a", "1"), (f"{Path.cwd()}/x", "1"), (".artsync/record.json", "{}")]
    write_foreign_zip(local_destination / "unsafe.zip", members)

    local_client.pull("unsafe", "restored")

    assert not Path("x").exists()
    assert stat.S_IMODE(os.stat("restored/a").st_mode) == 0o755


@pytest.mark.parametrize("link_path", ["sub", "sub/a", ".artsync"])
def test_pull_does_not_write_through_existing_symlink(local_client, link_path):
    local_client.push(write_files("run", {"sub/a": "archived"}))
    outside_directory = write_files("outside", {"a": "untouched"}).absolute()
    link_target = outside_directory / "a" if link_path == "sub/a" else outside_directory
    Path("restored", link_path).parent.mkdir(parents=True)
    Path("restored", link_path).symlink_to(link_target)

    local_client.pull("run", "restored", force=True)

    assert os.listdir(outside_directory) == ["a"]
    assert (outside_directory / "a").read_text() == "untouched"
    assert hash_files("restored") == hash_files("run")


def test_insufficient_disk_space_is_refused_before_writing(local_client, monkeypatch):
    local_client.push(make_run())
    usage = shutil.disk_usage(".")._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)

    with pytest.raises(RefusedError, match="not enough disk space"):
        local_client.pull("run", "restored")
    assert not Path("restored").exists()


def test_only_selects_globs_directories_and_literal_names(local_client):
    local_client.push(write_files(make_run(), {"sub/a.yaml": "1", "sub/b": "2", "x[1]": "3"}))

    local_client.pull("run", "*.yaml", only=["*.yaml"])
    assert hash_files("*.yaml").keys() == {"config.yaml", "sub/a.yaml"}
    local_client.pull("run", "sub", only=["sub", "x[1]"])
    assert hash_files("sub").keys() == {"sub/a.yaml", "sub/b", "x[1]"}
    with pytest.raises(ArtsyncError, match="matches"):
        local_client.pull("run", "unmatched", only=["*.typo"])


def test_checkpoint_pull_downloads_only_that_checkpoint(drive_client, drive):
    checkpoint_bytes = (10 if IS_EXHAUSTIVE else 4) * MB
    drive_client.push(make_run(steps=range(10), size=checkpoint_bytes))

    assert drive_client.pull("run", "restored", checkpoint=4).checkpoint == Path("restored/ckpt-4.pt")
    assert hash_files("restored").keys() == {"ckpt-4.pt"}
    assert drive.stats["bytes_down"] < checkpoint_bytes + 0.3 * MB
    with pytest.raises(ArtsyncError, match="best_metric"):
        drive_client.pull("run", "restored", checkpoint="best")


def test_generated_pointer_file_names_pulled_checkpoint_and_is_not_pushed(local_client, sample_runs):
    run = sample_runs / "tf1-saver/checkpoints/flow-a"
    local_client.push(run)

    local_client.pull("flow-a", "restored", checkpoint="100")

    assert Path("restored/checkpoint").read_text().startswith('model_checkpoint_path: "model.ckpt-100"')
    assert local_client.push("restored").action == "unchanged"
    local_client.push(write_files("restored", {"notes": "1"}))
    local_client.pull("flow-a", "restored")
    assert hash_files("restored").items() > hash_files(run).items()


def test_symlinked_checkpoint_is_pulled_with_its_target(local_client):
    run = write_files("run", {"epoch=1-step=5.ckpt": make_torch_file(1), "epoch=2-step=9.ckpt": make_torch_file(2)})
    (run / "last.ckpt").symlink_to("epoch=2-step=9.ckpt")
    local_client.push(run)

    result = local_client.pull("run", "restored", checkpoint="latest")

    assert result.checkpoint.read_bytes() == make_torch_file(2)


@pytest.mark.alternate_encryption
def test_push_after_checkpoint_pull_preserves_other_files(client, switch_home):
    run = make_run()
    client.push(run)
    original_hashes = hash_files(run)
    switch_home()
    client.pull("run", "resumed", checkpoint="latest")

    client.push(write_files("resumed", {"ckpt-4.pt": make_torch_file(4), "second.log": "1"}))
    assert client.restore_hashes() == original_hashes | hash_files("resumed")
    assert client.list_archives() == ["run.zip"]

    client.push(write_files("resumed", {"train.log": "a new log"}))
    dated_copy = client.list_dated_copies()[0]
    assert client.restore_hashes(dated_copy)["train.log"] == original_hashes["train.log"]


def test_checkpoint_pull_includes_companion_files_of_its_step(local_client):
    templates = ["models/model_{:03}.pt", "models/meta_{:03}.json", "states/{}.state"]
    for step in (3, 30):
        write_files("run", {template.format(step): make_torch_file(step) for template in templates})
    local_client.push("run")

    local_client.pull("run", "restored", checkpoint="models/model_003.pt")

    assert hash_files("restored").keys() == {template.format(3) for template in templates}


def test_verify_reports_modified_file_corrupt_member_and_missing_archive(local_client, local_destination, switch_home):
    run = make_run()
    local_client.push(run)
    assert [result["ok"] for result in run_cli_json("verify", "run", run, "--deep")] == [True, True]

    corrupt_file(run / "train.log", 0)
    assert "train.log differs" in run_cli("verify", run, status=1).stderr

    corrupt_file(local_destination / "run.zip", 1000)
    switch_home()
    assert "ckpt-1.pt is damaged" in run_cli("verify", status=1).stderr
    assert "no archive" in run_cli("verify", "typo", status=1).stderr


def test_verify_on_drive_downloads_content_only_with_deep(drive_client, drive):
    drive_client.push(make_run(size=MB))
    corrupt_file(drive.get_blob_path("artsync/run.zip"), 1000)

    assert run_cli_json("verify")[0]["deep"] is False
    assert drive.stats["bytes_down"] < MB
    assert "ckpt-1.pt is damaged" in run_cli("verify", "--deep", status=1).stderr

    drive.update_file("artsync/run.zip", drive.get_blob_path("artsync/run.zip").read_bytes())
    assert "replaced or damaged" in run_cli("verify", "run", status=1).stderr


def test_verify_accepts_local_archive_updated_by_another_machine(local_client, switch_home, monkeypatch):
    run = make_run()
    local_client.push(run)
    first_home = os.environ["HOME"]
    switch_home()
    local_client.push(write_files(run, {"notes": "1"}))
    monkeypatch.setenv("HOME", first_home)

    assert run_cli_json("verify", "run")[0]["ok"]
