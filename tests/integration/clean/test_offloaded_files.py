"""`clean` deletes only archived files, and no later operation destroys the only copy of one."""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path
from typing import get_type_hints

import pytest
from concurrency import DAY_SECONDS
from scenarios import (
    OLD_CHECKPOINTS,
    continue_training,
    find_lost_paths,
    list_dated_copies,
    make_offloaded_run,
    make_pushed_run,
    overwrite_checkpoint_from_fork,
    save_and_push,
)
from support import (
    ARTSYNC_COMMAND,
    DATA_DIRECTORY,
    MB,
    InProcessClient,
    drop_root_capabilities,
    hash_files,
    make_run,
    make_torch_file,
    run_cli,
    wait_until,
    write_files,
)
from users import User

from artsync._errors import ArtsyncError
from artsync._locking import acquire_lock
from artsync._workspace.run_state import SyncCache

pytestmark = pytest.mark.single_pairing

RECORD_PATH = ".artsync/record.json"


def read_record(run):
    return json.loads((run / RECORD_PATH).read_text())


@pytest.mark.also_as_node
def test_overwriting_offloaded_file_creates_dated_copy(client):
    client.settings["keep_replaced"] = False
    run, original_hashes = make_pushed_run(client)
    client.clean(run, keep_last=1)

    write_files(run, {"ckpt-1.pt": make_torch_file(9)})
    client.push(run)
    assert [client.restore_hashes(name) for name in client.list_dated_copies()] == [original_hashes]
    assert client.restore_hashes() == original_hashes | hash_files(run)


def test_push_reports_lost_offloaded_files_until_pruned(client):
    run, _ = make_pushed_run(client)
    client.clean(run, keep_last=2)
    store = client.create_context().store
    store.remove(store.stat("run.zip"), permanently=False)

    with pytest.raises(ArtsyncError, match=r"(?s)--prune.*ckpt-1\.pt"):
        client.push(run)
    assert client.push(run, prune=True).action == "created"
    assert client.push(run).action == "unchanged"


@pytest.mark.also_as_node
def test_offloaded_files_are_copied_to_new_name_and_new_destination(client):
    run, original_hashes = make_pushed_run(client)
    client.clean(run, keep_last=1)
    run.rename("runs/renamed")
    client.push("runs/renamed")
    assert client.restore_hashes("renamed") == original_hashes

    second_client = InProcessClient(to=Path("second").absolute())
    second_client.push("runs/renamed")
    assert second_client.restore_hashes("renamed") == original_hashes


def test_offloaded_files_are_read_from_dated_copy(local_client):
    run, original_hashes = make_pushed_run(local_client)
    local_client.clean(run, keep_last=1)
    run.rename("runs/old")
    local_client.push(make_run(seed=1))

    local_client.push("runs/old")
    assert local_client.restore_hashes("old") == original_hashes


@pytest.mark.parametrize("change", ["prune", "rewrite"])
def test_push_to_second_destination_keeps_only_copy_flags(first_user, tmp_path, change):
    run, original_hashes = make_offloaded_run(first_user)
    if change == "rewrite":
        continue_training(run, {"ckpt-1.pt": make_torch_file(99)})
    flags = ["--prune"] if change == "prune" else []
    first_user("push", run, *flags, to=tmp_path / "second")

    continue_training(run, {"ckpt-4.pt": make_torch_file(4)})
    first_user("push", run)
    assert first_user.can_restore(original_hashes)
    assert first_user.restore_hashes("run").items() >= hash_files(run).items()


@pytest.mark.parametrize("is_same_user", [True, False], ids=["same user", "another user"])
@pytest.mark.also_as_node
def test_offloaded_files_stay_archived_after_record_is_deleted(first_user, second_user, is_same_user):
    run, original_hashes = make_offloaded_run(first_user)
    shutil.rmtree(run / ".artsync")
    continue_training(run, {"ckpt-4.pt": make_torch_file(4)})

    user = first_user if is_same_user else second_user
    user("push", run)
    assert first_user.restore_hashes("run") == original_hashes | hash_files(run)
    assert first_user.list_archives() == ["run"]


@pytest.mark.also_as_node
def test_offloaded_files_stay_archived_if_record_is_unreadable(local_user):
    run, original_hashes = make_offloaded_run(local_user)
    (run / ".artsync").chmod(0)
    continue_training(run, {"ckpt-4.pt": make_torch_file(4)})

    run_cli("push", run, "--to", local_user.destination, preexec_fn=drop_root_capabilities)
    (run / ".artsync").chmod(0o755)
    assert local_user.restore_hashes("run") == original_hashes | hash_files(run)


@pytest.mark.also_as_node
def test_pull_restores_files_cleaned_while_it_waited_for_lock(local_user):
    run, original_hashes = make_pushed_run(local_user)
    # Record the result of a clean and undo it, so that it can be replayed while the pull waits.
    shutil.copytree(run, "before")
    local_user("clean", run, "--keep-last", 1, "--yes")
    shutil.copytree(run, "after")
    shutil.copytree("before", run, dirs_exist_ok=True)

    command = [*ARTSYNC_COMMAND, "pull", "run", run, "--to", local_user.destination]
    with acquire_lock(run / ".artsync/lock", "the run", 0):
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        assert "Waiting" in process.stderr.readline()
        for name in OLD_CHECKPOINTS:
            (run / name).unlink()
        shutil.copytree("after/.artsync", run / ".artsync", dirs_exist_ok=True, ignore=shutil.ignore_patterns("lock"))
    process.communicate()
    assert process.returncode == 0
    assert hash_files(run) == original_hashes


@pytest.mark.default_cases("local_client-parts", "drive_client-whole")
@pytest.mark.also_as_node
def test_recorded_corruption_blocks_clean_until_push_repairs_it(first_user, second_user, tmp_path):
    run, original_hashes = make_pushed_run(first_user, size=2 * MB)
    tensor_bytes = make_torch_file(1, 2 * MB)[MB : MB + 32]
    object_paths = [*tmp_path.glob("drive/blobs/*"), *tmp_path.glob("nas/**/*.zip")]
    [object_path] = [path for path in object_paths if tensor_bytes in path.read_bytes()]
    object_path.write_bytes(object_path.read_bytes().replace(tensor_bytes, bytes(32)))
    assert "ckpt-1.pt" in second_user("verify", "run", "--deep", status=1).output

    assert first_user("clean", run, "--keep-last", 1, "--yes", status=None).status != 0
    assert hash_files(run)["ckpt-1.pt"] == original_hashes["ckpt-1.pt"]

    assert first_user("push", run, "--json").json[0]["action"] == "updated"
    second_user("verify", "run", "--deep")
    first_user("clean", run, "--all", "--yes")
    assert first_user.restore_hashes("run") == original_hashes


@pytest.mark.also_as_node
def test_clean_is_refused_if_nested_run_is_leased(local_user, spawn_cli):
    nested_run = make_run("sweep/trial")
    command = ["sh", "-c", "touch started; read line"]
    trainer = spawn_cli("run", nested_run, "--to", local_user.destination, "--", *command, stdin=subprocess.PIPE)
    wait_until(Path("started").exists)
    sweep = write_files("sweep", {"DONE": ""})
    local_user("push", sweep)
    original_hashes = hash_files(sweep)

    assert "holds" in local_user("clean", sweep, "--all", "--yes", status=1).output
    assert hash_files(sweep) == original_hashes
    trainer.communicate(b"\n")


def test_completion_marker_older_than_checkpoints_is_ignored(tmp_path):
    user = User(tmp_path / "nas", extra_config="idle = never\n")
    run = make_run()
    marker_mtime = time.time() - 3 * DAY_SECONDS
    os.utime(run / "DONE", (marker_mtime, marker_mtime))
    user("push", run)

    assert "not finished" in user("clean", run, "--all", "--yes", status=1).output
    assert len(hash_files(run)) == 6


@pytest.mark.also_as_node
def test_repeated_overwrites_share_single_dated_copy(first_user):
    run, original_hashes = make_offloaded_run(first_user, steps=range(1, 7))
    for step in range(1, 6):
        write_files(run, {f"ckpt-{step}.pt": make_torch_file(100 + step)})
        first_user("push", run)
    assert [first_user.restore_hashes(name) for name in list_dated_copies(first_user)] == [original_hashes]


def test_unchanged_run_of_first_release_is_not_uploaded_again(local_user):
    released_archive = (DATA_DIRECTORY / "format-1/archive.zip").read_bytes()
    write_files(local_user.destination, {"given.zip": released_archive})
    run = Path("runs/given").absolute()
    local_user("pull", "given", run, "--detach")
    record_text = (DATA_DIRECTORY / "format-1/record.json").read_text()
    record_text = record_text.replace("/runs/run", str(run)).replace("/nas", str(local_user.destination))
    write_files(run, {RECORD_PATH: record_text})
    for name in OLD_CHECKPOINTS:
        (run / name).unlink()

    [result] = local_user("push", run, "--json").json
    assert result["action"] == "unchanged"
    assert (local_user.destination / "given.zip").read_bytes() == released_archive


def test_pulling_dated_copy_into_original_directory_does_not_redirect_pushes(layout_client):
    run, original_hashes = make_pushed_run(layout_client)
    layout_client.clean(run, keep_last=1)
    dated_copy = overwrite_checkpoint_from_fork(layout_client)
    layout_client.pull(dated_copy, run)

    assert save_and_push(layout_client, run, 4).name == "run.zip"
    assert layout_client.restore_hashes(dated_copy) == original_hashes


@pytest.mark.parametrize("source", ["dated copy", "another run"])
@pytest.mark.also_as_node
def test_push_after_forced_pull_from_other_archive_loses_no_file(local_client, source):
    run, _ = make_pushed_run(local_client)
    local_client.clean(run, keep_last=1)
    make_pushed_run(local_client, "runs/other", seed=1)
    write_files(run, {"ckpt-1.pt": make_torch_file(91), "ckpt-3.pt": make_torch_file(93)})
    local_client.push(run)
    expected_hashes = hash_files(run)

    source_name = local_client.list_dated_copies()[0] if source == "dated copy" else "other"
    local_client.pull(source_name, run, only=["ckpt-3.pt"], force=True)
    local_client.push(run)
    assert not find_lost_paths(local_client, expected_hashes)


@pytest.mark.also_as_node
def test_second_destination_does_not_treat_offloaded_checkpoint_as_rotated(local_client, tmp_path):
    mirror_client = InProcessClient(to=tmp_path / "mirror")
    run, original_hashes = make_pushed_run(local_client)
    mirror_client.push(run)
    local_client.clean(run, keep_last=2)

    save_and_push(mirror_client, run, 4)
    assert not find_lost_paths(mirror_client, original_hashes)


def test_second_destination_receives_newer_version_of_offloaded_file(local_client, tmp_path):
    mirror_client = InProcessClient(to=tmp_path / "mirror")
    run, _ = make_pushed_run(mirror_client)
    write_files(run, {f"ckpt-{step}.pt": make_torch_file(90 + step) for step in (1, 2, 3)})
    local_client.push(run)
    expected_hashes = hash_files(run)
    local_client.clean(run, keep_last=1)

    mirror_client.push(run)
    assert mirror_client.restore_hashes() == expected_hashes


@pytest.mark.parametrize("first_command", ["pull", "push"])
@pytest.mark.also_as_node
def test_offloaded_files_listed_only_in_format_1_record_are_protected(local_client, first_command):
    run, original_hashes = make_pushed_run(local_client)
    record = read_record(run)
    record["offloaded"] = {"ckpt-1.pt": [(run / "ckpt-1.pt").stat().st_size, original_hashes["ckpt-1.pt"]]}
    [released_link] = json.loads((DATA_DIRECTORY / "format-1/record.json").read_text())["links"]
    identifying_keys = ("destination", "name", "checksum", "id")
    record["links"] = [released_link | {key: record["links"][0][key] for key in identifying_keys}]
    write_files(run, {RECORD_PATH: json.dumps(record)})
    (run / "ckpt-1.pt").unlink()

    if first_command == "pull":
        local_client.pull("run", run)
    else:
        local_client.push(run)
    local_client.pull("run", "b/run")
    save_and_push(local_client, Path("b/run"), 4, deleted_step=1)
    assert not find_lost_paths(local_client, original_hashes)


@pytest.mark.also_as_node
def test_offloaded_checkpoint_replaced_by_symlink_is_not_lost(local_client):
    run, original_hashes = make_pushed_run(local_client)
    local_client.clean(run, keep_last=1)
    (run / "ckpt-1.pt").symlink_to("ckpt-3.pt")

    local_client.push(run)
    assert local_client.restore_hashes()["ckpt-1.pt"] == "-> ckpt-3.pt"
    assert not find_lost_paths(local_client, original_hashes)


@pytest.mark.also_as_node
def test_record_without_sync_cache_still_protects_offloaded_files(layout_client):
    run, original_hashes = make_pushed_run(layout_client)
    layout_client.clean(run, keep_last=1)
    record = read_record(run)
    for annotation in get_type_hints(SyncCache, include_extras=True).values():
        [stored_key] = annotation.__metadata__
        del record["links"][0][stored_key.name]
    write_files(run, {RECORD_PATH: json.dumps(record)})

    assert layout_client.push(run).action == "unchanged"
    save_and_push(layout_client, run, 4)
    assert layout_client.restore_hashes() == original_hashes | hash_files(run)
