"""Archives and destinations may be renamed, copied or remounted, also with other tools."""

import shutil
from pathlib import Path

import pytest
from scenarios import (
    find_lost_paths,
    make_offloaded_run,
    make_pushed_run,
    overwrite_checkpoint_from_fork,
    save_and_push,
)
from support import MB, InProcessClient, hash_files, make_torch_file, write_files

from artsync._commands.move import move_archive

pytestmark = pytest.mark.real_disk


def test_destination_is_recognized_under_new_path(local_client, local_destination):
    run, original_hashes = make_pushed_run(local_client)
    (run / "ckpt-1.pt").unlink()
    new_destination = local_destination.rename(local_destination.with_name("remounted"))
    new_client = InProcessClient(to=new_destination)

    write_files(run, {"notes": "1"})
    new_client.push(run)
    assert new_client.restore_hashes() == original_hashes | hash_files(run)
    assert new_client.list_archives() == ["run.zip"]


@pytest.mark.parametrize("flags", [(), ("--name", "new")])
def test_push_follows_manually_renamed_archive(first_user, request, flags):
    run, original_hashes = make_offloaded_run(first_user)
    if isinstance(first_user.destination, Path):
        (first_user.destination / "run.zip").rename(first_user.destination / "new.zip")
    else:
        request.getfixturevalue("drive").update_file("artsync/run.zip", name="new.zip")

    write_files(run, {"notes": ""})
    first_user("push", run, *flags)
    assert first_user.list_archives() == ["new"]
    assert first_user.restore_hashes("new") == original_hashes | hash_files(run)


def test_destination_copied_without_hidden_files_keeps_only_copies(local_client, local_destination, tmp_path):
    local_client.settings["layout"] = "parts"
    run, original_hashes = make_pushed_run(local_client)
    local_client.clean(run)
    new_destination = shutil.copytree(local_destination, tmp_path / "new", ignore=shutil.ignore_patterns(".*"))
    local_client.settings["to"] = new_destination

    local_client.pull("run", run)
    assert local_client.push(run).action == "unchanged"
    save_and_push(local_client, run, 4, deleted_step=1)
    assert not find_lost_paths(local_client, original_hashes)


def test_dated_copy_keeps_its_parts_after_being_copied_over_archive(local_client, local_destination):
    local_client.settings["layout"] = "parts"
    run, original_hashes = make_pushed_run(local_client, size=2 * MB)
    dated_copy = overwrite_checkpoint_from_fork(local_client, size=2 * MB)
    (local_destination / "run.zip").unlink()
    shutil.copy(local_destination / dated_copy, local_destination / "run.zip")

    write_files(run, {"ckpt-3.pt": make_torch_file(98, 2 * MB)})
    local_client.push(run)
    assert local_client.restore_hashes(dated_copy) == original_hashes


def test_clean_against_manually_copied_head_protects_its_parts(local_client, local_destination):
    local_client.settings["layout"] = "parts"
    run, original_hashes = make_pushed_run(local_client, size=2 * MB)
    shutil.copy(local_destination / "run.zip", local_destination / "paper.zip")
    local_client.pull("paper", "paper")
    local_client.clean("paper", force=True)

    save_and_push(local_client, run, 4, deleted_step=1, size=2 * MB)
    assert local_client.restore_hashes("paper") == original_hashes


def test_rename_does_not_affect_name_at_second_destination(local_client, tmp_path):
    mirror_client = InProcessClient(to=tmp_path / "mirror")
    run, _ = make_pushed_run(local_client)
    mirror_client.push(run)
    move_archive(local_client.create_context(), "run", "base")

    assert save_and_push(local_client, run, 4).name == "base.zip"
    assert save_and_push(mirror_client, run, 5).name == "run.zip"
    assert save_and_push(local_client, run, 6).name == "base.zip"
