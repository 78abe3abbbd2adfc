"""`clean` deletes only the files that it has verified against the archive."""

import os
import shlex
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from scenarios import make_pushed_run
from support import (
    append_text,
    corrupt_file,
    hash_files,
    make_run,
    make_torch_file,
    run_cli,
    run_cli_json,
    simulate_full_disk,
    write_files,
)

from artsync._errors import ArtsyncError, RefusedError
from artsync._state import StateCache
from artsync._workspace import run_lease

PAST_MIN_AGE_SECONDS = 90_000


def push_and_clean(client, run, keep_last=1):
    """Finish, push and clean `run`, assert that its archive is complete, and return the remaining paths."""
    write_files(run, {"DONE": ""})
    client.push(run)
    original_hashes = hash_files(run)
    assert not client.clean(run, keep_last).unproved
    assert client.restore_hashes(run.name) == original_hashes
    return hash_files(run).keys() - {"DONE"}


def make_run_with_mtimes(mtimes):
    """Create a run with a checkpoint for each item of `mtimes`, which maps names to seconds."""
    run = Path("run")
    for name, mtime in mtimes.items():
        write_files(run, {name: make_torch_file(mtime)})
        os.utime(run / name, (mtime, mtime))
    return run


@pytest.mark.alternate_encryption
def test_cleaned_files_stay_archived_after_state_cache_is_lost(client, switch_home):
    run, original_hashes = make_pushed_run(client)
    assert client.clean(run, keep_last=1).removed == ["ckpt-1.pt", "ckpt-2.pt"]
    assert run_cli_json("status")["runs"][0]["state"] == "pushed"
    assert client.sync()["run"].action == "unchanged"

    switch_home()
    write_files(run, {"ckpt-4.pt": make_torch_file(4)})
    client.push(run)
    assert client.restore_hashes() == original_hashes | hash_files(run)


@pytest.mark.alternate_encryption
def test_new_run_after_clean_all_keeps_previous_run_as_dated_copy(client):
    run, original_hashes = make_pushed_run(client)
    client.clean(run)
    assert not run.exists()

    client.push(make_run(seed=1, steps=(9,)))
    assert [client.restore_hashes(name) for name in client.list_dated_copies()] == [original_hashes]
    assert client.restore_hashes() == hash_files(run)


def test_clean_only_plans_without_yes_and_prints_working_undo_command(local_client):
    run, original_hashes = make_pushed_run(local_client, "it's a run")
    [result] = run_cli_json("clean", run, "--keep-last", 2)
    assert [(row["path"], row["action"]) for row in result["plan"]] == [
        ("ckpt-1.pt", "remove"),
        ("ckpt-2.pt", "keep"),
        ("ckpt-3.pt", "keep"),
    ]
    assert result["bytes_freed"] == len(make_torch_file(1))
    assert hash_files(run) == original_hashes

    process = run_cli("clean", run, "--all", "--yes", "--settle", 0)
    for name in original_hashes:
        assert process.stdout.count(name) == 1
    assert "file://" not in process.stdout + process.stderr

    undo_command = shlex.split(process.stdout.splitlines()[-1])
    run_cli(*undo_command[1:])
    assert hash_files(run) == original_hashes


@pytest.mark.parametrize("flags", [["--keep-last", 0], [], ["--all", "--keep-last", 1]])
def test_invalid_flags_are_usage_errors(local_destination, flags):
    assert "--keep-last" in run_cli("clean", make_run(), "--yes", *flags, status=2).stderr


@pytest.mark.parametrize("failure", ["trashed", "folder trashed", "replaced", "unreachable", "trashed during download"])
def test_nothing_is_deleted_if_archive_is_unavailable(drive_client, drive, failure):
    run, original_hashes = make_pushed_run(drive_client)
    match failure:
        case "trashed":
            drive.update_file("artsync/run.zip", trashed=True)
        case "folder trashed":
            drive.update_file("artsync", trashed=True)
        case "replaced":
            drive.update_file("artsync/run.zip", b"other")
        case "unreachable":
            drive.set_faults({"on": "list,get", "do": "lose-reply", "times": 99})
        case "trashed during download":
            drive.set_faults({"on": "download", "after": lambda: drive.update_file("artsync", trashed=True)})

    with pytest.raises(ArtsyncError):
        drive_client.clean(run, force=True)
    assert hash_files(run) == original_hashes


def test_clean_is_refused_if_archive_is_missing_or_corrupt(local_client, local_destination):
    run = make_run()
    with pytest.raises(RefusedError, match="artsync push"):
        local_client.clean(run)

    local_client.push(run)
    corrupt_file(local_destination / "run.zip", 1000)
    with pytest.raises(RefusedError, match="not the archive"):
        local_client.clean(run)


def test_unverified_archive_is_read_before_deletion(local_client, local_destination, switch_home):
    local_client.push(make_run())
    local_client.pull("run", "restored")
    corrupt_file(local_destination / "run.zip", 1000)
    switch_home()
    local_client.pull("run", "restored")
    assert local_client.clean("restored").unproved == {"ckpt-1.pt": "it is damaged in the archive"}


def test_unverified_files_are_kept_and_reported(local_client):
    local_client.settings["exclude"] = ("*.tmp",)
    run = write_files(make_run(), {"a.tmp": "1"})
    local_client.push(run)
    corrupt_file(run / "ckpt-1.pt", 500)
    write_files(run, {"sub/new": "1"})

    stderr = run_cli("clean", run, "--all", "--yes", "--settle", 0, status=1).stderr
    assert hash_files(run).keys() == {"a.tmp", "ckpt-1.pt", "sub/new"}
    for name in hash_files(run):
        assert f"{name}: it" in stderr


def test_checkpoint_with_unverified_file_keeps_all_its_files(local_client, sample_runs):
    run = write_files(sample_runs / "tf2-manager", {"DONE": ""})
    local_client.push(run)
    corrupt_file(run / "ckpts/ckpt-3.data-00000-of-00001", 5)

    result = local_client.clean(run, keep_last=1)
    assert result.unproved.keys() == {"ckpts/ckpt-3.data-00000-of-00001", "ckpts/ckpt-3.index"}
    assert result.removed == ["ckpts/ckpt-4.data-00000-of-00001", "ckpts/ckpt-4.index"]


def test_nothing_is_deleted_if_only_copy_flags_cannot_be_written(drive_client, drive):
    run, original_hashes = make_pushed_run(drive_client)
    drive.set_faults({"on": "write", "do": "error", "status": 403, "reason": "insufficientFilePermissions", "times": 9})
    with pytest.raises(ArtsyncError, match="permission"):
        drive_client.clean(run)
    assert hash_files(run) == original_hashes


def test_clean_succeeds_on_full_disk(drive_client):
    run = write_files(make_run(), {f"samples/{index}.txt": str(index) for index in range(2500)})
    drive_client.push(run)
    original_hashes = hash_files(run)

    run_cli("clean", run, "--all", "--yes", "--settle", 0, preexec_fn=simulate_full_disk)
    assert not run.exists()
    assert drive_client.restore_hashes() == original_hashes


def test_active_run_and_fuse_destination_are_refused_unless_forced(local_client, local_destination, monkeypatch):
    run, _ = make_pushed_run(local_client)
    (run / "DONE").rename(run / "renamed")
    with pytest.raises(RefusedError, match="not finished"):
        local_client.clean(run, keep_last=2)

    (run / "renamed").rename(run / "DONE")
    with open(run / "train.log", "a"), pytest.raises(RefusedError, match="open for writing"):
        local_client.clean(run, keep_last=2)

    mounts = [
        SimpleNamespace(mountpoint="/", fstype="ext4"),
        SimpleNamespace(mountpoint=str(local_destination), fstype="fuse.drive"),
    ]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    with pytest.raises(RefusedError, match="FUSE"):
        local_client.clean(run, keep_last=2)

    run_lease.renew_lease(run.absolute(), StateCache(), time.time(), [os.getpid()])
    with pytest.raises(RefusedError, match="holds it"):
        local_client.clean(run, keep_last=2)

    assert local_client.clean(run, keep_last=2, force=True).removed == ["ckpt-1.pt"]


def test_run_that_changes_after_planning_is_not_cleaned(drive_client, drive):
    run, _ = make_pushed_run(drive_client)
    drive.set_faults({"on": "download", "after": lambda: append_text(run / "train.log", "resumed")})
    with pytest.raises(RefusedError, match="changed"):
        drive_client.clean(run, keep_last=1)
    assert (run / "ckpt-1.pt").exists()


def test_symlinks_are_not_followed_and_hard_links_are_deleted(local_client):
    other_run = make_run("other").absolute()
    other_hashes = hash_files(other_run)
    run = make_run()
    (run / "symlink").symlink_to(other_run)
    os.link(run / "ckpt-1.pt", run / "hard-link")
    local_client.push(run)

    assert not local_client.clean(run).unproved
    assert hash_files(other_run) == other_hashes
    assert not run.exists()


def test_checkpoints_with_equal_mtimes_are_ordered_by_step(local_client):
    run = make_run_with_mtimes({"ckpt-100.pt": 5, "ckpt-9.pt": 5, "ckpt-10.pt": 5})
    assert push_and_clean(local_client, run, keep_last=2) == {"ckpt-10.pt", "ckpt-100.pt"}


def test_restarted_run_keeps_highest_step_and_newest_checkpoint(local_client):
    run = make_run_with_mtimes({"ckpt-500.pt": 1, "ckpt-600.pt": 2, "ckpt-700.pt": 3, "ckpt-100.pt": 1000})
    assert push_and_clean(local_client, run) == {"ckpt-700.pt", "ckpt-100.pt"}


def test_truncated_checkpoint_does_not_count_toward_keep_last(local_client):
    files = {"ckpt-1.pt": make_torch_file(1), "ckpt-2.pt": make_torch_file(2), "ckpt-3.pt": make_torch_file(3)[:900]}
    run = write_files("run", files)
    assert push_and_clean(local_client, run) == {"ckpt-2.pt", "ckpt-3.pt"}


def test_best_checkpoint_is_kept_if_older_than_latest(local_client, sample_runs):
    run = sample_runs / "hf-trainer"
    expected_paths = {path for path in hash_files(run) if not path.startswith("checkpoint-10/")}
    assert push_and_clean(local_client, run) == expected_paths
    assert not (run / "checkpoint-10").exists()


def test_metric_without_direction_keeps_minimum_and_maximum(local_client, sample_runs):
    remaining_paths = push_and_clean(local_client, sample_runs / "orbax")
    assert {path[:2] for path in remaining_paths} >= {"30", "40"}


def test_shared_name_prefix_and_pointer_into_another_run_do_not_affect_deletion(local_client, sample_runs):
    other_directory = sample_runs / "tf2-manager/ckpts"
    other_hashes = hash_files(other_directory)
    files = {}
    for step in (1, 10):
        for suffix in (".index", ".data-00000-of-00001"):
            files[f"ckpt-{step}{suffix}"] = (other_directory / f"ckpt-3{suffix}").read_bytes()
    files["checkpoint"] = (
        f'model_checkpoint_path: "{other_directory}/ckpt-5"\nall_model_checkpoint_paths: "{other_directory}/ckpt-3"\n'
    )
    run = write_files("run", files)

    assert push_and_clean(local_client, run) == {"checkpoint", "ckpt-10.index", "ckpt-10.data-00000-of-00001"}
    assert hash_files(other_directory) == other_hashes


@pytest.mark.parametrize("link_name", ["last.ckpt", "favourite"])
def test_symlink_target_is_kept(local_client, link_name):
    run = write_files("run", {f"epoch={epoch}.ckpt": make_torch_file(epoch) for epoch in (1, 2, 3)})
    (run / link_name).symlink_to("epoch=1.ckpt")
    assert push_and_clean(local_client, run) == {link_name, "epoch=1.ckpt", "epoch=3.ckpt"}


def test_keep_last_is_applied_after_min_age(local_client):
    local_client.settings["keep_last"] = 1
    run = make_run()
    protected_run = write_files(make_run("runs/protected"), {".artsync-keep": ""})
    local_client.sync()
    assert (run / "ckpt-1.pt").exists()

    local_client.clock.offset_seconds += PAST_MIN_AGE_SECONDS
    local_client.sync(dry_run=True)
    assert "would remove 2 checkpoints" in local_client.clean_results[str(run.absolute())].result.reason
    assert (run / "ckpt-1.pt").exists()

    local_client.sync()
    assert not (run / "ckpt-1.pt").exists()
    assert (protected_run / "ckpt-1.pt").exists()
    assert set(local_client.sync_actions().values()) == {"unchanged"}
    assert (StateCache().directory / "removed.log").read_text().count("run.zip") == 2


def test_pull_resets_min_age(local_client):
    local_client.settings["keep_last"] = 1
    local_client.push(make_run("source/run"))
    local_client.clock.offset_seconds += PAST_MIN_AGE_SECONDS
    local_client.pull("run", "runs/run")
    local_client.sync()
    assert Path("runs/run/ckpt-1.pt").exists()


def test_min_free_removes_oldest_runs_until_enough_space_is_free(local_client, monkeypatch):
    for name in ("c", "a", "d", "b"):
        make_run(f"runs/{name}")
        time.sleep(0.02)  # Gives each run a later ctime, which cannot be set.
    write_files("runs/live", {"train.log": "1"})
    real_usage = shutil.disk_usage(".")

    def get_disk_usage(path):
        removed_run_count = 5 - len(os.listdir("runs"))
        return real_usage._replace(free=7000 * removed_run_count)

    monkeypatch.setattr(shutil, "disk_usage", get_disk_usage)
    local_client.settings |= {"min_free": 10_000, "min_age": 0}

    local_client.sync(dry_run=True)
    assert [Path(run).name for run in local_client.clean_results] == ["c", "a"]

    local_client.sync()
    assert sorted(os.listdir("runs")) == ["b", "d", "live"]
    rows = run_cli_json("status", "runs", "--settle", 0)["runs"]
    states = {Path(row["run"]).name: row["state"] for row in rows}
    assert states == {"a": "offloaded", "c": "offloaded", "b": "pushed", "d": "pushed", "live": "running"}


def test_ignore_file_is_kept_with_excluded_files(local_client):
    run = write_files(make_run(), {".artsyncignore": "secret", "secret": "1"})
    local_client.push(run)
    assert local_client.clean(run).unproved.keys() == {".artsyncignore", "secret"}
    assert hash_files(run).keys() == {".artsyncignore", "secret"}


def test_force_cleans_run_whose_log_is_growing(drive_client, drive):
    run = write_files("run", {"train.log": "1", "ckpt-1.pt": make_torch_file(1), "ckpt-2.pt": make_torch_file(2)})
    drive_client.push(run)
    drive.set_faults({"on": "download", "after": lambda: append_text(run / "train.log", "more")})
    assert drive_client.clean(run, keep_last=1, force=True).removed == ["ckpt-1.pt"]
