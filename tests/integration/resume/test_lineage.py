"""A resume restores the last checkpoint of the run's lineage, and no file of another lineage."""

import logging
import os
import shutil
from datetime import UTC, datetime
from pathlib import Path

import pytest
from checkpoint_fixtures import writers
from integration.resume.helpers import RUN_A, RUN_B, RUN_C, push_snapshot, resume_into, roll_back
from scenarios import delete_part_of_file, find_lost_paths
from support import (
    MB,
    append_text,
    corrupt_file,
    hash_files,
    make_random_bytes,
    make_torch_file,
    run_cli,
    run_cli_json,
    write_files,
)

import artsync
from artsync._commands.listing import get_archive_info
from artsync._commands.resolve import resolve_checkpoint
from artsync._service.tracking import track_run


def save_steps(run, *steps, template="ckpt-{}.pt", job=0):
    """Save and log each of `steps` in `run`, under the name `template`, with weights that depend on `job`."""
    for step in steps:
        writers.write_torch(run / template.format(step), make_random_bytes(500, step + job), step=step)
        append_text(run / "train.log", f"job {job} step {step}\n")


def snapshot_steps(client, run, *steps, **options):
    """Save `steps` in `run`, and push one snapshot. `options` are those of `save_steps`."""
    save_steps(run, *steps, **options)
    push_snapshot(client, run)


def list_steps(run):
    return sorted(int(path.stem.removeprefix("ckpt-")) for path in run.glob("ckpt-*"))


def test_rollback_command_plans_applies_and_can_be_reverted(local_destination):
    save_steps(RUN_A, 700, 800, 900, 1000)
    run_cli("push", RUN_A)
    plan_text = run_cli("rollback", "run", "--checkpoint", 800).stdout
    assert "ckpt-900.pt" in plan_text
    assert "--yes" in plan_text
    assert len(run_cli_json("ls")) == 1

    result = run_cli_json("rollback", "run", "--checkpoint", 800, "--yes")
    assert result["checkpoint"] == "ckpt-800.pt"
    assert result["abandoned"] == ["ckpt-1000.pt", "ckpt-900.pt"]
    assert {archive["name"] for archive in run_cli_json("ls")} == {"run.zip", result["dated_copy"]}
    assert "there already" in run_cli("rollback", "run", "--checkpoint", 800, "--yes").stdout
    assert "ckpt-700.pt" in run_cli("rollback", "run", "--checkpoint", 750, status=1).stderr
    assert "--at" in run_cli("rollback", "run", status=2).stderr

    assert artsync.rollback("run", 1000).source == result["dated_copy"]
    assert artsync.pull("run", RUN_B, resume=True).checkpoint.name == "ckpt-1000.pt"


def test_resume_warns_of_nan_only_until_rollback(client, caplog):
    save_steps(RUN_A, 1, 2, 3)
    write_files(RUN_A, {"metrics.csv": "step,loss\n1,0.5\n2,nan\n3,nan\n"})
    client.push(RUN_A)
    resume_into(client, RUN_B)
    assert "gone to NaN" in caplog.text

    roll_back(client, 1)
    caplog.clear()
    assert resume_into(client, RUN_C) == "ckpt-1.pt"
    assert "NaN" not in caplog.text


@pytest.mark.default_cases("local_client-whole", "drive_client-parts")
def test_stale_directories_do_not_push_abandoned_checkpoints(client):
    save_steps(RUN_A, 700, 800, 900, 1000)
    snapshot_steps(client, RUN_A, 1000, template="last.pt")
    original_hashes = hash_files(RUN_A)
    shutil.copytree(RUN_A, RUN_C, copy_function=shutil.copy)
    roll_back(client, 800)

    for run in (RUN_A, RUN_C):
        write_files(run, {f"{run.parent}.txt": "notes"})
        client.push(run)
        checkpoint_names = sorted(name for name in client.restore_hashes() if name.endswith(".pt"))
        assert checkpoint_names == ["ckpt-700.pt", "ckpt-800.pt"]
    for run in (RUN_B, RUN_C, RUN_A):
        assert resume_into(client, run) == "ckpt-800.pt"
        assert max(list_steps(run)) == 800
        assert not (run / "last.pt").exists()
    assert len(list(RUN_A.glob(".artsync/set-aside/*/*.pt"))) == 3

    snapshot_steps(client, RUN_A, 900)  # The same bytes as the abandoned ckpt-900.pt.
    assert resume_into(client, RUN_B) == "ckpt-900.pt"
    assert len(client.list_dated_copies()) == 1
    assert find_lost_paths(client, original_hashes) == []


def test_directory_that_was_outdated_before_rollback_follows_it(client):
    save_steps(RUN_A, 700, template="best.pt")
    snapshot_steps(client, RUN_A, 900)
    resume_into(client, RUN_B)
    (RUN_B / "ckpt-900.pt").unlink()
    snapshot_steps(client, RUN_B, 1000)
    roll_back(client, "best")

    write_files(RUN_A, {"notes.txt": "?"})
    client.push(RUN_A)
    write_files(RUN_A, {"ckpt-950.pt": make_torch_file()[:99]})
    assert resume_into(client, RUN_A) == "best.pt"
    assert list_steps(RUN_A) == []
    assert resume_into(client, RUN_C) == "best.pt"


def test_rollback_updates_pointer_files_and_symlinks(layout_client):
    for step in (1, 2, 3):
        writers.write_deepspeed(RUN_A, step)
    os.symlink("global_step3", RUN_A / "last")
    layout_client.push(RUN_A)
    roll_back(layout_client, 2)

    for run in (RUN_A, RUN_B):
        assert resume_into(layout_client, run) == "global_step2"
        assert (run / "latest").read_text() == "global_step2"
        assert os.readlink(run / "last") == "global_step2"
        assert not (run / "global_step3").exists()


@pytest.mark.parametrize("selector", ["step", "version"])
@pytest.mark.alternate_encryption
def test_rollback_after_regression_restores_checkpoint_from_dated_copy(client, selector):
    snapshot_steps(client, RUN_A, 1000, template="last.pt")
    original_hashes = hash_files(RUN_A)
    repository = client.create_context().repository
    version_id = repository.open_archive(repository.require_archive("run")).get_version().id
    for step in (10, 20):
        snapshot_steps(client, RUN_A, step, template="last.pt")

    result = roll_back(client, 1000) if selector == "step" else roll_back(client, at=version_id)
    assert result.step == 1000
    assert result.source == client.list_dated_copies()[0]
    for run in (RUN_A, RUN_B):
        assert resume_into(client, run) == "last.pt"
        assert hash_files(run) == original_hashes


def test_rollback_in_parts_transfers_no_weights(drive_client, drive):
    drive_client.settings["layout"] = "parts"
    writers.write_torch(RUN_A / "last.pt", make_random_bytes(2 * MB), step=1000)
    drive_client.push(RUN_A)
    original_hashes = hash_files(RUN_A)
    writers.write_torch(RUN_A / "last.pt", make_random_bytes(2 * MB, 1), step=10)
    drive_client.push(RUN_A)
    initial_stats = dict(drive.stats)

    assert roll_back(drive_client, 1000).bytes_to_send == 0
    for counter in ("bytes_up", "bytes_down"):
        assert drive.stats[counter] - initial_stats[counter] < 10**5
    assert drive_client.restore_hashes() == original_hashes


def test_running_trainer_does_not_undo_rollback(client):
    snapshot_steps(client, RUN_A, 800, 900)
    roll_back(client, 800)
    append_text(RUN_A / "train.log", "still running\n")
    push_snapshot(client, RUN_A)
    for step in (1000, 1100):
        snapshot_steps(client, RUN_A, step)

    assert len(client.list_dated_copies()) == 2
    assert find_lost_paths(client, hash_files(RUN_A)) == []
    assert resume_into(client, RUN_B) == "ckpt-800.pt"
    assert resume_into(client, RUN_A) == "ckpt-800.pt"
    assert list_steps(RUN_A) == [800]


@pytest.mark.parametrize("layout", ["whole", "parts"])
@pytest.mark.parametrize("second_command", ["push", "rollback"])
def test_dated_copies_with_same_timestamp_get_distinct_names_despite_search_lag(
    drive_client, drive, switch_home, monkeypatch, layout, second_command
):
    frozen_time = datetime.now(UTC).replace(microsecond=0)
    monkeypatch.setattr("fake_drive.store.get_timestamp", lambda: f"{frozen_time:%Y-%m-%dT%H:%M:%S}.000Z")
    monkeypatch.setattr(drive_client.clock, "now", frozen_time.timestamp)
    drive_client.settings["layout"] = layout
    snapshot_steps(drive_client, RUN_A, 700, 800, 900)
    drive.store.indexed_at = dict.fromkeys(drive.store.indexed_at, -3600)
    drive.settings.list_lag_seconds = 600

    roll_back(drive_client, 800)
    switch_home()
    if second_command == "push":
        snapshot_steps(drive_client, RUN_A, 1000)
    else:
        roll_back(drive_client, 700)

    drive.settings.list_lag_seconds = 0
    assert len(drive_client.list_dated_copies()) == 2
    assert find_lost_paths(drive_client, hash_files(RUN_A)) == []


def test_manually_restarted_trainer_follows_rollback(client):
    save_steps(RUN_A, 800, 900, 1000)
    client.push(RUN_A)
    roll_back(client, 800)
    save_steps(RUN_A, 850)
    client.push(RUN_A)

    assert resume_into(client, RUN_B) == "ckpt-850.pt"
    assert resume_into(client, RUN_A) == "ckpt-850.pt"
    assert list_steps(RUN_A) == [800, 850]


@pytest.mark.parametrize("intermediate_command", ["none", "push", "resume"])
def test_deleting_newer_checkpoints_and_retraining_is_local_rollback(client, intermediate_command):
    snapshot_steps(client, RUN_A, 700, 800, 900, 1000)
    original_hashes = hash_files(RUN_A)
    shutil.copytree(RUN_A, RUN_C)
    for step in (900, 1000):
        (RUN_A / f"ckpt-{step}.pt").unlink()
    if intermediate_command == "push":
        client.push(RUN_A)
    save_steps(RUN_A, 850)
    if intermediate_command == "resume":
        assert resume_into(client, RUN_A) == "ckpt-850.pt"
        assert list_steps(RUN_A) == [700, 800, 850]
    client.push(RUN_A)

    for run in (RUN_A, RUN_B, RUN_C):
        assert resume_into(client, run) == "ckpt-850.pt"
    assert len(client.list_dated_copies()) == 1
    assert find_lost_paths(client, original_hashes) == []
    assert list_steps(RUN_C) == [700, 800, 850]


def test_trainer_that_resets_step_counter_resumes_from_last_save(client, caplog):
    save_steps(RUN_A, 200, 400, 600)
    client.push(RUN_A)
    for run, job, expected_name in ((RUN_B, 1, "ckpt-600.pt"), (RUN_C, 2, "ckpt-200.pt")):
        with track_run(client.create_context(), run, True, name="run") as tracked_run:
            assert tracked_run.checkpoint.name == expected_name
            save_steps(run, 200, job=job)

    assert resume_into(client, RUN_A) == "ckpt-200.pt"
    assert (RUN_A / "ckpt-200.pt").read_bytes() == (RUN_C / "ckpt-200.pt").read_bytes()
    assert "ckpt-600.pt" in caplog.text


@pytest.mark.parametrize("template", ["last.pt", "ckpt-{}.pt"])
def test_superseded_job_pushes_to_single_conflict_copy(client, template):
    snapshot_steps(client, RUN_A, 10, template=template)
    resume_into(client, RUN_B)
    snapshot_steps(client, RUN_B, 500, template=template, job=1)
    for step in (20, 30, 40):
        snapshot_steps(client, RUN_A, step, template=template)

    [conflict_copy] = client.list_dated_copies()
    assert client.restore_hashes(conflict_copy) == hash_files(RUN_A)
    assert client.restore_hashes() == hash_files(RUN_B)
    assert get_archive_info(client.create_context().repository.require_archive(conflict_copy)).dated_copy

    assert resume_into(client, RUN_A) == template.format(500)
    assert hash_files(RUN_A).items() >= hash_files(RUN_B).items()
    assert not (RUN_A / "ckpt-40.pt").exists()
    snapshot_steps(client, RUN_A, 510, template=template)
    assert client.list_dated_copies() == [conflict_copy]


@pytest.mark.parametrize("template", ["last.pt", "ckpt-{}.pt"])
@pytest.mark.parametrize("steps", [(20, 25, 30, 35, 40, 45), (20, 15, 30, 25, 40, 50)], ids=["increasing", "behind"])
def test_alternating_pushes_of_two_jobs_create_at_most_one_conflict_copy(client, template, steps):
    snapshot_steps(client, RUN_A, 10, template=template)
    resume_into(client, RUN_B)
    runs = (RUN_A, RUN_B)
    for index, step in enumerate(steps):
        job = index % 2
        snapshot_steps(client, runs[job], step, template=template, job=job)
        assert len(client.list_dated_copies()) <= 1

    assert client.restore_hashes() == hash_files(RUN_B)
    assert find_lost_paths(client, hash_files(RUN_A)) == []
    assert resume_into(client, RUN_A) == template.format(steps[-1])
    assert hash_files(RUN_A).items() <= hash_files(RUN_B).items()


def test_conflicting_job_with_disjoint_changes_does_not_replace_latest_checkpoint(layout_client):
    write_files(RUN_A, {"ckpt-10.pt": make_torch_file(10)})
    push_snapshot(layout_client, RUN_A)
    resume_into(layout_client, RUN_B)
    for run, step in ((RUN_B, 500), (RUN_A, 20), (RUN_A, 30)):
        write_files(run, {f"ckpt-{step}.pt": make_torch_file(step)})
        push_snapshot(layout_client, run)
    assert resume_into(layout_client, RUN_C) == "ckpt-500.pt"


def test_directory_ahead_of_diverged_archive_resumes_from_local_files(client):
    snapshot_steps(client, RUN_A, 10)
    resume_into(client, RUN_B)
    snapshot_steps(client, RUN_B, 20, job=1)
    save_steps(RUN_A, 30)
    local_hashes = hash_files(RUN_A)

    assert resume_into(client, RUN_A) == "ckpt-30.pt"
    assert hash_files(RUN_A) == local_hashes
    push_snapshot(client, RUN_A)
    assert client.restore_hashes() == local_hashes
    assert find_lost_paths(client, hash_files(RUN_B)) == []


@pytest.mark.parametrize("part_state", ["missing", "corrupt"])
def test_unreadable_latest_checkpoint_falls_back_to_newest_valid(local_client, local_destination, caplog, part_state):
    local_client.settings["layout"] = "parts"
    save_steps(RUN_A, 700, template="best.pt")
    for step in (800, 900, 1000):
        writers.write_torch(RUN_A / f"ckpt-{step}.pt", make_random_bytes(2 * MB, step), step=step)
        push_snapshot(local_client, RUN_A)
    if part_state == "missing":
        delete_part_of_file(local_destination, "ckpt-1000.pt")
    else:
        [part] = local_destination.glob("*.parts-*/*ckpt-1000*")
        corrupt_file(part, MB)

    for _ in range(2):
        caplog.clear()
        assert resume_into(local_client, RUN_B) == "ckpt-900.pt"
        assert "ckpt-1000.pt is damaged or gone" in caplog.text
    snapshot_steps(local_client, RUN_B, 950)
    assert resume_into(local_client, RUN_C) == "ckpt-950.pt"


@pytest.mark.parametrize("template", ["last.pt", "ckpt-{}.pt"])
def test_resolve_pulls_again_after_new_checkpoint(layout_client, template):
    for step in (1, 2):
        snapshot_steps(layout_client, RUN_A, step, template=template)
        resolved_path = resolve_checkpoint(layout_client.create_context(), "run", False, True)
        assert resolved_path.read_bytes() == (RUN_A / template.format(step)).read_bytes()


def test_pull_of_earlier_checkpoint_suggests_rollback_and_start_from(local_client, caplog):
    save_steps(RUN_A, 300, 600)
    local_client.push(RUN_A)
    with caplog.at_level(logging.INFO, "artsync"):
        local_client.pull("run", "restored", checkpoint=300)

    assert "artsync rollback run" in caplog.text
    assert "--start-from" in caplog.text
    assert resume_into(local_client, Path("restored")) == "ckpt-600.pt"


@pytest.mark.parametrize("target_state", ["empty", "missing"])
def test_checkpoints_are_restored_through_directory_symlink(layout_client, target_state):
    layout_client.settings["follow_symlinks"] = True
    for run in (RUN_A, RUN_B):
        run.mkdir(parents=True)
        (run / "saves").symlink_to(run.with_name("scratch").absolute())
    RUN_A.with_name("scratch").mkdir()
    if target_state == "empty":
        RUN_B.with_name("scratch").mkdir()

    for run, step, expected_name in ((RUN_A, 1, None), (RUN_B, 2, "ckpt-1.pt"), (RUN_A, 3, "ckpt-2.pt")):
        assert resume_into(layout_client, run) == expected_name
        snapshot_steps(layout_client, run, step, template="saves/ckpt-{}.pt")
    assert (RUN_A / "saves").is_symlink()
    assert (RUN_B / "saves").is_symlink()
    assert layout_client.list_archives() == ["run.zip"]
    assert sorted(os.listdir(RUN_A.with_name("scratch"))) == ["ckpt-1.pt", "ckpt-2.pt", "ckpt-3.pt"]


def test_absolute_symlinks_resolve_inside_relocated_run(layout_client):
    save_steps(RUN_A, 1, 2)
    (RUN_A / "best.pt").symlink_to((RUN_A / "ckpt-1.pt").absolute())
    push_snapshot(layout_client, RUN_A)
    shutil.rmtree(RUN_A)

    for run, step in ((RUN_B, 3), (RUN_C, 4)):
        resume_into(layout_client, run)
        assert (run / "best.pt").resolve(strict=True) == (run / "ckpt-1.pt").absolute()
        snapshot_steps(layout_client, run, step)
    assert layout_client.list_archives() == ["run.zip"]
