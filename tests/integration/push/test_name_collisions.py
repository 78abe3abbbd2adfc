"""An archive is preserved when its name is reused, or when two runs map to that name."""

import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from scenarios import continue_training, delete_visible_files, find_lost_paths, list_dated_copies, make_pushed_run
from support import append_text, hash_files, make_run, make_torch_file, write_files
from users import User

import artsync
from artsync._errors import ArtsyncError, RefusedError

pytestmark = [pytest.mark.single_pairing, pytest.mark.real_disk]


def restore_dated_copies(client, stem="run"):
    return [client.restore_hashes(name) for name in client.list_dated_copies(stem)]


@pytest.mark.parametrize("delete_run", [shutil.rmtree, delete_visible_files])
@pytest.mark.parametrize("steps", [(1, 2, 3), (1,), (7, 8)])
@pytest.mark.alternate_encryption
def test_reused_name_creates_dated_copy(client, delete_run, steps):
    run = make_run()
    url = client.push(run).url
    original_hashes = hash_files(run)
    delete_run(run)

    result = client.push(make_run(seed=1, steps=steps))

    [dated_copy] = client.list_dated_copies()
    assert re.fullmatch(r"run\.\d{8}T\d{6}Z\.zip", dated_copy)
    assert result.action == "updated"
    assert result.url == url
    assert dated_copy in result.reason
    assert client.restore_hashes(dated_copy) == original_hashes
    assert client.restore_hashes() == hash_files(run)


def test_new_run_first_pushed_with_only_its_config_creates_dated_copy(client):
    run, original_hashes = make_pushed_run(client)
    delete_visible_files(run)
    assert client.push(write_files(run, {"config.yaml": "lr: 0.1\n"})).action == "unchanged"

    client.push(make_run(seed=1))

    assert restore_dated_copies(client) == [original_hashes]


def test_failed_pushes_preserve_archive_and_create_one_dated_copy(drive_client, drive):
    run, original_hashes = make_pushed_run(drive_client)
    shutil.rmtree(run)
    make_run(seed=1)
    quota_fault = {"do": "error", "status": 403, "reason": "storageQuotaExceeded", "times": 9}
    for request_kinds in ("write,start", "start"):
        drive.set_faults({"on": request_kinds, **quota_fault})
        with pytest.raises(ArtsyncError, match="full"):
            drive_client.push(run)
        assert drive_client.restore_hashes() == original_hashes

    drive.set_faults()
    drive_client.push(run)

    assert len(drive_client.list_dated_copies()) == 1


def test_disabling_keep_replaced_creates_no_dated_copy(local_client):
    local_client.settings["keep_replaced"] = False
    run, _ = make_pushed_run(local_client)
    shutil.rmtree(run)

    local_client.push(make_run(seed=1))

    assert local_client.list_archives() == ["run.zip"]


def test_rewriting_every_file_in_place_creates_no_dated_copy(client):
    client.push(write_files("run", {"model": "old"}))
    client.push(write_files("run", {"model": "new"}))

    assert client.list_archives() == ["run.zip"]


def test_second_run_with_same_name_requires_force(client):
    first_run, _ = make_pushed_run(client, "a/version_0")
    second_run = make_run("b/version_0", seed=1)
    with pytest.raises(RefusedError, match=r"a/version_0.*--name.*--force"):
        client.push(second_run)

    client.push(second_run, force=True)

    assert restore_dated_copies(client, "version_0") == [hash_files(first_run)]
    with pytest.raises(RefusedError, match="replaced"):
        client.push(first_run)
    assert client.push(first_run, name="first.zip").action == "created"


@pytest.mark.parametrize("content", [b"not a zip", b""])
def test_foreign_file_gets_dated_copy_before_replacement(local_client, local_destination, content):
    write_files(local_destination, {"run.zip": content})

    assert local_client.push(make_run()).action == "updated"
    assert [(local_destination / name).read_bytes() for name in local_client.list_dated_copies()] == [content]


def test_moved_run_keeps_archive_name_and_copied_run_does_not(client):
    run = make_run()
    client.push(run, name="given.zip")
    shutil.copytree(run, "copy")
    run.rename("moved")
    append_text("moved/train.log", "more")
    shutil.copytree("moved", "second")

    result = client.push("moved")

    assert result.name == "given.zip"
    assert result.action == "updated"
    assert client.push("second").name == "second.zip"


def test_diverging_copy_of_run_creates_one_dated_copy(client):
    run, original_hashes = make_pushed_run(client)
    shutil.copytree(run, "identical/run")
    assert client.push("identical/run").action == "unchanged"
    diverged_run = shutil.copytree(run, "diverged/run")

    client.push(write_files(diverged_run, {"ckpt-3.pt": make_torch_file(9)}))
    assert restore_dated_copies(client) == [original_hashes]

    client.push(write_files(diverged_run, {"ckpt-2.pt": make_torch_file(8)}))
    assert client.restore_hashes() == hash_files(diverged_run)
    assert len(client.list_dated_copies()) == 1


@pytest.mark.skipif(not shutil.which("zip"), reason="zip is not installed")
def test_archive_from_zip_command_is_restored_and_updated(local_client, local_destination):
    run = write_files(make_run("log/ex/run"), {"sub/実験": "1"})
    (run / "link").symlink_to("train.log")
    os.mkdir("src")
    local_destination.mkdir()
    subprocess.run(["zip", "-qry", local_destination / "run.zip", "../log/ex/run"], cwd="src", check=True)
    assert local_client.restore_hashes() == hash_files(run)

    local_client.pull("run", "partial", checkpoint="latest")
    local_client.push(write_files("partial", {"notes": "1"}))

    assert local_client.restore_hashes() == hash_files(run) | hash_files("partial")
    assert len(local_client.list_dated_copies()) == 1


def test_copy_of_cleaned_run_preserves_original_archive(client):
    run = make_run()
    client.push(run, name="paper.zip")
    original_hashes = hash_files(run)
    copied_runs = [shutil.copytree(run, Path(path)) for path in ("fork", "other/paper")]
    client.clean(run)
    for copied_run in copied_runs:
        write_files(copied_run, {"ckpt-3.pt": make_torch_file(9)})
        append_text(copied_run / "train.log", "more")

    assert client.push("fork").name == "fork.zip"
    assert client.push("other/paper").action == "updated"
    assert restore_dated_copies(client, "paper") == [original_hashes]


def test_changed_file_modes_preserve_run_identity(local_client):
    local_client.settings["keep_replaced"] = False
    run, original_hashes = make_pushed_run(local_client)
    local_client.clean(run, keep_last=1)
    (run / "DONE").unlink()
    for path in run.glob("[!.]*"):
        path.chmod(0o664)

    local_client.push(write_files(run, {"train.log": "rewritten"}))

    assert local_client.restore_hashes() == original_hashes | hash_files(run)


def test_reused_subdirectory_creates_dated_copy(local_client):
    run = write_files("run", {"out/log": "old", "out/weights": "old"})
    local_client.push(run)
    original_hashes = hash_files(run)
    delete_visible_files(run / "out")

    local_client.push(write_files(run, {"out/log": "new", "out/weights": "new"}))

    assert restore_dated_copies(local_client) == [original_hashes]


def test_pulling_file_from_another_archive_keeps_archive_name(local_client):
    local_client.push(write_files("base", {"pretrained": "1"}))
    run, _ = make_pushed_run(local_client)
    with pytest.raises(RefusedError, match=r"holds the run of run\.zip"):
        local_client.pull("base", run)

    local_client.pull("base", run, only=["pretrained"])

    assert local_client.push(run).name == "run.zip"


def test_pulled_dated_copy_is_pushed_under_directory_name(local_client):
    run, _ = make_pushed_run(local_client)
    shutil.rmtree(run)
    local_client.push(make_run(seed=1))
    local_client.pull(local_client.list_dated_copies()[0], "old")

    assert local_client.push(write_files("old", {"notes": "1"})).name == "old.zip"


def test_retraining_copy_of_cleaned_run_preserves_both_runs(first_user):
    run, original_hashes = make_pushed_run(first_user, "a/exp")
    copied_run = shutil.copytree(run, "b/exp", copy_function=shutil.copy)
    first_user("sync", "a", "b", status=None)
    first_user("clean", run, "--all", "--yes")
    make_run(copied_run, seed=1)

    first_user("sync", "a", "b")

    assert first_user.can_restore(original_hashes)
    assert first_user.can_restore(hash_files(copied_run))


@pytest.mark.parametrize("has_new_name", [False, True], ids=["dated_name", "new_name"])
def test_training_on_pulled_dated_copy_modifies_no_existing_archive(first_user, has_new_name):
    run, first_hashes = make_pushed_run(first_user)
    shutil.rmtree(run)
    _, second_hashes = make_pushed_run(first_user, seed=1)
    [dated_copy] = list_dated_copies(first_user)
    pulled_run = Path("pulled", "retrained" if has_new_name else dated_copy)
    first_user("pull", dated_copy, pulled_run)
    continue_training(pulled_run, {"ckpt-1.pt": make_torch_file(99)})

    result = first_user("sync", "pulled", status=None)

    assert first_user.restore_hashes(dated_copy) == first_hashes
    assert first_user.restore_hashes("run") == second_hashes
    if has_new_name:
        assert first_user.restore_hashes("retrained") == hash_files(pulled_run)
    else:
        assert result.status == 1
        assert "is a dated copy" in result.output


def test_dry_run_detects_name_collision(local_user):
    make_run("a/exp")
    make_run("b/exp", seed=1)

    results = local_user("sync", "a", "b", "--dry-run", "--json", status=1).json

    assert sorted(result["action"] for result in results) == ["created", "refused"]
    assert local_user.list_archives() == []


@pytest.mark.parametrize("name", ["exp.20260101T120000Z", "my.artsync-test"])
def test_run_name_resembling_generated_name_is_ordinary_archive(first_user, second_user, name):
    _, original_hashes = make_pushed_run(first_user, f"runs/{name}")
    second_user("pull", name)

    second_user("push", write_files(name, {"notes": ""}))

    assert first_user.list_archives() == [name]
    assert first_user.restore_hashes(name) == original_hashes | hash_files(name)
    assert [archive.dated_copy for archive in artsync.archives(first_user.destination)] == [False]


def test_destination_matched_by_sync_pattern_is_not_treated_as_run():
    config = "idle = 0s\n[clean]\nmin_free = 1000000GB\nmin_age = 0s\n"
    user = User(Path("out/backup").absolute(), extra_config=config)
    original_hashes = hash_files(make_run("out/sweep/run"))

    for _ in range(3):
        user("sync", "out/*/*", status=None)

    assert user.list_archives() == ["sweep/run"]
    assert user.restore_hashes("sweep/run") == original_hashes


def save_atomically(run, step):
    time.sleep(0.02)  # Longer than the resolution of file timestamps.
    for name, content in (("last.pt", make_torch_file(step)), ("metrics.json", f"[{step}]")):
        write_files(run, {"saving": content})
        os.replace(run / "saving", run / name)


def test_replacing_all_files_creates_dated_copy_only_without_resume(local_client):
    first_run = Path("a/run")
    second_run = Path("b/run")
    with artsync.track(first_run, snapshot_every="1h"):
        save_atomically(first_run, 1)
        local_client.push(first_run, snapshot=True)
        save_atomically(first_run, 2)
    with artsync.track(second_run, name="run", resume=True, snapshot_every="1h"):
        save_atomically(second_run, 3)
    assert local_client.list_archives() == ["run.zip"]

    with artsync.track(second_run, snapshot_every="1h"):  # Without `resume`, this may be a new run.
        save_atomically(second_run, 4)
    assert len(local_client.list_dated_copies()) == 1


def test_detached_pull_to_original_path_starts_new_run(layout_client):
    run, original_hashes = make_pushed_run(layout_client)
    shutil.rmtree(run)
    layout_client.pull("run", run, detach=True)
    assert layout_client.push(run).action == "unchanged"

    layout_client.push(write_files(run, {"ckpt-3.pt": make_torch_file(77)}))

    assert find_lost_paths(layout_client, original_hashes) == []
