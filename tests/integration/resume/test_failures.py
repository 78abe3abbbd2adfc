"""Failures around a resume, including checkpoints that are directories or have pointer files."""

import math
from contextlib import nullcontext
from pathlib import Path

import pytest
from checkpoint_fixtures import writers
from checkpoint_fixtures.shards import write_shards
from integration.resume.helpers import RUN_A, RUN_B, RUN_C, push_snapshot, resume_into, roll_back
from scenarios import delete_part_of_file, find_lost_paths, make_safetensors_file
from support import MB, append_text, corrupt_file, hash_files, make_random_bytes, run_cli, write_files
from trainers import remove_paths, train_step

from artsync._errors import CorruptArchiveError
from artsync._service.tracking import track_run


def save_checkpoint(run, name, step, size=99):
    """Save the checkpoint `name` in `run`, with `size` bytes of weights, and log `step`."""
    writers.write_torch(run / name, make_random_bytes(size, step), step=step)
    append_text(run / "train.log", f"{step}\n")


def test_job_behind_maximum_progress_does_not_undo_rollback(local_client):
    for save_number in (1, 2):
        train_step("megatron", RUN_A, save_number)
    push_snapshot(local_client, RUN_A)
    resume_into(local_client, RUN_B)
    train_step("megatron", RUN_B, 9, job=1)
    push_snapshot(local_client, RUN_B)
    roll_back(local_client, 100)

    train_step("megatron", RUN_A, 3)
    push_snapshot(local_client, RUN_A)
    assert resume_into(local_client, RUN_C) == "iter_0000100"
    assert resume_into(local_client, RUN_A) == "iter_0000100"


def test_step_saved_again_after_rollback_includes_unchanged_files(local_client):
    for step in (100, 200, 300):
        writers.write_huggingface(RUN_A, step, make_random_bytes(100, step))
    local_client.push(RUN_A)
    roll_back(local_client, 100)

    checkpoint = writers.write_huggingface(RUN_A, 200, make_random_bytes(100))
    expected_hashes = hash_files(checkpoint)
    local_client.push(RUN_A)
    assert resume_into(local_client, RUN_B) == "checkpoint-200"
    assert hash_files(RUN_B / "checkpoint-200") == expected_hashes


def test_last_valid_checkpoint_is_restored_after_rotation(local_client, caplog):
    write_files(RUN_A, {"ckpt-1.safetensors": make_safetensors_file(1), "config.yaml": "a: 1"})
    push_snapshot(local_client, RUN_A)
    write_files(RUN_A, {"ckpt-2.safetensors": make_safetensors_file(math.nan)})
    (RUN_A / "ckpt-1.safetensors").unlink()
    push_snapshot(local_client, RUN_A)

    for run in (RUN_A, RUN_B):
        caplog.clear()
        assert resume_into(local_client, run) == "ckpt-1.safetensors"
        assert "ckpt-2.safetensors has weights that are NaN" in caplog.text


def test_checkpoint_directory_with_corrupt_optimizer_is_skipped(local_client):
    writers.write_huggingface(RUN_A, 100)
    local_client.push(RUN_A)
    optimizer_path = writers.write_huggingface(RUN_A, 200) / "optimizer.pt"
    tensor_bytes = make_random_bytes(999)
    writers.write_torch_data(optimizer_path, {"param_groups": []}, tensor_bytes)
    optimizer_path.write_bytes(optimizer_path.read_bytes().replace(tensor_bytes, bytes(999)))
    remove_paths(RUN_A / "checkpoint-100")
    local_client.push(RUN_A)

    assert resume_into(local_client, RUN_A) == "checkpoint-100"
    assert resume_into(local_client, RUN_B) == "checkpoint-100"


@pytest.mark.parametrize(
    ("push", "rank_count"), [(lambda client, run: client.push(run), 2), (push_snapshot, 4)], ids=["pushed", "skipped"]
)
def test_complete_checkpoint_replaces_all_files_of_incomplete_save(local_client, push, rank_count):
    train_step("milestones_stay", RUN_A, 3)
    incomplete_checkpoint = writers.write_distributed(RUN_A / "step-400", ranks=rank_count)
    write_files(incomplete_checkpoint, {".incomplete": ""})
    push(local_client, RUN_A)
    assert resume_into(local_client, RUN_B) == "step-300"

    complete_checkpoint = writers.write_distributed(RUN_B / "step-400", make_random_bytes(100))
    expected_hashes = hash_files(complete_checkpoint)
    local_client.push(RUN_B)
    assert resume_into(local_client, RUN_A) == "step-400"
    assert hash_files(RUN_A / "step-400") == expected_hashes


def test_resume_fails_if_local_checkpoint_is_quarantined_and_archived_checkpoint_is_lost(
    local_client, local_destination
):
    local_client.settings["layout"] = "parts"
    for save_number in (1, 2):
        train_step("megatron", RUN_A, save_number)
    push_snapshot(local_client, RUN_A)
    resume_into(local_client, RUN_B)
    roll_back(local_client, 100)
    next(local_destination.glob("*.parts-*/*iter_0000100*")).unlink()

    with pytest.raises(CorruptArchiveError, match="not started"):
        resume_into(local_client, RUN_B)


def test_trainer_that_recreates_run_directory_causes_dated_copy(local_client):
    for save_number in (1, 2, 3):
        train_step("hugging_face", RUN_A, save_number)
    local_client.push(RUN_A)
    train_step("hugging_face", RUN_C, 1, job=1)

    script = f"rm -r {RUN_B} && cp -r {RUN_C} {RUN_B}"
    process = run_cli("run", RUN_B, "--name", "run", "--resume", "--", "sh", "-c", script)
    assert "artsync rollback" in process.stderr
    assert len(local_client.list_dated_copies()) == 1
    assert find_lost_paths(local_client, hash_files(RUN_A)) == []
    assert resume_into(local_client, Path("d/run")) == "checkpoint-100"


def test_pointer_to_quarantined_checkpoint_is_replaced(local_client):
    train_step("megatron", RUN_A, 1)
    push_snapshot(local_client, RUN_A)
    resume_into(local_client, RUN_B)
    train_step("megatron", RUN_A, 2)
    train_step("megatron", RUN_B, 3)
    push_snapshot(local_client, RUN_A)
    roll_back(local_client, 100)

    assert resume_into(local_client, RUN_B) == "iter_0000100"
    assert (RUN_B / "latest_checkpointed_iteration.txt").read_text() == "100"


def test_two_jobs_resumed_from_same_rollback_are_not_merged(local_client):
    train_step("keras", RUN_A, 1)
    push_snapshot(local_client, RUN_A)
    resume_into(local_client, RUN_B)
    train_step("keras", RUN_A, 9)
    push_snapshot(local_client, RUN_A)
    roll_back(local_client, 1)
    resume_into(local_client, RUN_A)

    for run, save_number in ((RUN_A, 2), (RUN_B, 3)):
        train_step("keras", run, save_number)
        push_snapshot(local_client, run)
    assert local_client.restore_hashes() == hash_files(RUN_B)
    assert find_lost_paths(local_client, hash_files(RUN_A)) == []


def test_nan_warning_of_conflicting_job_gives_working_pull_command(local_client, caplog):
    write_files(RUN_A, {"ckpt-1.safetensors": make_safetensors_file(1)})
    push_snapshot(local_client, RUN_A)
    resume_into(local_client, RUN_B)
    for run, step, value in ((RUN_B, 9, 9), (RUN_A, 2, 2), (RUN_A, 3, math.nan)):
        write_files(run, {f"ckpt-{step}.safetensors": make_safetensors_file(value), "note.txt": str(step)})
        push_snapshot(local_client, run)

    [conflict_copy] = local_client.list_dated_copies()
    assert f"`artsync pull {conflict_copy.removesuffix('.zip')} --checkpoint 2`" in caplog.text
    result = local_client.pull(conflict_copy, RUN_C, checkpoint=2)
    assert result.checkpoint.read_bytes() == make_safetensors_file(2)


def test_pointer_does_not_name_checkpoint_skipped_by_resume(local_client):
    writers.write_deepspeed(RUN_A, 1)
    incomplete_checkpoint = writers.write_deepspeed(RUN_A, 2)
    writers.truncate_file(incomplete_checkpoint / "mp_rank_00_model_states.pt")
    local_client.push(RUN_A)

    assert resume_into(local_client, RUN_B) == "global_step1"
    assert (RUN_B / "latest").read_text() == "global_step1"


@pytest.mark.parametrize("framework", ["DeepSpeed", "Megatron"])
def test_first_checkpoint_with_fewer_ranks_is_pushed_and_resumed(local_client, caplog, framework):
    write_shards(RUN_A, framework, 100, ranks=4)
    push_snapshot(local_client, RUN_A)
    for run, step in ((RUN_B, 200), (RUN_C, 300)):
        assert resume_into(local_client, run).endswith(str(step - 100))
        write_shards(run, framework, step, ranks=2)
        push_snapshot(local_client, run)

    assert resume_into(local_client, RUN_A).endswith("300")
    assert local_client.list_archives() == ["run.zip"]
    assert caplog.messages == []


@pytest.mark.parametrize(("template", "slot_count"), [("ckpt_{}.pt", 2), ("checkpoint-{}/model.pt", 3)])
def test_round_robin_checkpoint_names_cause_no_dated_copy(local_client, template, slot_count):
    for step, run in enumerate([RUN_A, RUN_A, RUN_A, RUN_B, RUN_C, RUN_C, RUN_C, RUN_A], start=1):
        if step > 1:
            previous_path = Path(template.format((step - 1) % slot_count))
            assert resume_into(local_client, run) == previous_path.parts[0]
        save_checkpoint(run, template.format(step % slot_count), step * 100)
        push_snapshot(local_client, run)
    assert local_client.list_archives() == ["run.zip"]


def test_checkpoint_overwritten_without_progress_is_not_lost(local_client):
    for step in (1, 2):
        save_checkpoint(RUN_A, f"ckpt-{step}.pt", step)
        push_snapshot(local_client, RUN_A)
    resume_into(local_client, RUN_B)

    save_checkpoint(RUN_B, "ckpt-1.pt", 1, size=100)
    push_snapshot(local_client, RUN_B)
    assert find_lost_paths(local_client, {"ckpt-1.pt": hash_files(RUN_A)["ckpt-1.pt"]}) == []


@pytest.mark.parametrize("is_oldest_lost", [False, True])
def test_training_past_lost_latest_checkpoint_drops_only_that_checkpoint(
    local_client, local_destination, is_oldest_lost
):
    local_client.settings |= {"layout": "parts", "provenance": "no"}
    for step in (1, 2, 3):
        save_checkpoint(RUN_A, f"ckpt-{step}.pt", step, 2 * MB)
        push_snapshot(local_client, RUN_A)
    delete_part_of_file(local_destination, "ckpt-3.pt")
    expectation = nullcontext()
    if is_oldest_lost:
        delete_part_of_file(local_destination, "ckpt-1.pt")
        expectation = pytest.raises(CorruptArchiveError, match=r"ckpt-1\.pt$")

    with expectation:
        with track_run(local_client.create_context(), RUN_B, True, name="run") as tracked_run:
            save_checkpoint(RUN_B, "ckpt-4.pt", 4)
        assert tracked_run.result.dropped == ("ckpt-3.pt",)
    assert resume_into(local_client, RUN_C) == "ckpt-4.pt"


def test_whole_zip_with_corrupt_latest_checkpoint_accepts_next_push(local_client, local_destination):
    save_checkpoint(RUN_A, "ckpt-1.pt", 1)
    save_checkpoint(RUN_A, "ckpt-2.pt", 2, 10**5)
    local_client.push(RUN_A)
    archive_path = local_destination / "run.zip"
    corrupt_file(archive_path, archive_path.read_bytes().index(b"ckpt-2.pt") + 5000)
    save_checkpoint(RUN_C, "ckpt-3.pt", 3)

    run_cli("run", RUN_B, "--name", "run", "--resume", "--", "cp", RUN_C / "ckpt-3.pt", RUN_B)
    assert local_client.restore_hashes().keys() == {"ckpt-1.pt", "ckpt-3.pt", "train.log"}


def test_checkpoint_is_restored_through_dangling_symlink(local_client):
    local_client.settings["follow_symlinks"] = True
    first_link = RUN_A / "last.pt"
    second_link = RUN_B / "last.pt"
    for run in (RUN_A, RUN_B):
        run.mkdir(parents=True)
        (run / "last.pt").symlink_to(run.with_name("scratch.pt").absolute())
    save_checkpoint(RUN_A, "last.pt", 1)
    push_snapshot(local_client, RUN_A)
    assert resume_into(local_client, RUN_B) == "last.pt"
    assert second_link.read_bytes() == first_link.read_bytes()

    save_checkpoint(RUN_B, "last.pt", 2)
    push_snapshot(local_client, RUN_B)
    RUN_A.with_name("scratch.pt").unlink()
    assert resume_into(local_client, RUN_A) == "last.pt"
    assert first_link.read_bytes() == second_link.read_bytes()
    assert first_link.is_symlink()
    assert second_link.is_symlink()
    assert local_client.list_archives() == ["run.zip"]


def test_checkpoints_behind_symlink_are_reported_as_not_cleaned(local_client, caplog):
    local_client.settings |= {"follow_symlinks": True, "keep_last": 1, "while_running": True, "provenance": "no"}
    scratch_directory = write_files("scratch", {"note.txt": ""}).absolute()
    write_files(RUN_A, {"config.yaml": "a: 1"})
    (RUN_A / "saves").symlink_to(scratch_directory)

    with track_run(local_client.create_context(), RUN_A, False, None):
        for step in (1, 2):
            save_checkpoint(RUN_A, f"saves/ckpt-{step}.pt", step)
    assert "Older checkpoints stay in a/run/saves" in caplog.text
