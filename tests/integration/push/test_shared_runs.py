"""Machines and forks that push to one archive preserve each other's files."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from scenarios import continue_training, find_lost_paths, make_offloaded_run, make_pushed_run, save_and_push
from support import InProcessClient, append_text, hash_files, make_run, make_torch_file, write_files

pytestmark = pytest.mark.single_pairing


def test_hosts_with_shared_run_and_home_use_one_archive(client, monkeypatch):
    run, _ = make_pushed_run(client)
    monkeypatch.setattr("socket.gethostname", lambda: "other-node")

    assert client.push(run).action == "unchanged"
    assert client.push(write_files(run, {"ckpt-3.pt": make_torch_file(9)})).action == "updated"
    assert client.list_archives() == ["run.zip"]


@pytest.mark.parametrize("is_cleaned", [True, False])
def test_fine_tuning_pulled_run_under_new_name_preserves_both_runs(first_user, second_user, is_cleaned):
    base_run = continue_training(make_run("old/base"), {"best.pt": make_torch_file(7)})
    first_user("push", base_run)
    base_hashes = hash_files(base_run)
    if is_cleaned:
        first_user("clean", base_run, "--all", "--yes")
    else:
        shutil.rmtree(base_run)

    second_user("pull", "base", "runs/tuned")
    tuned_run = continue_training("runs/tuned", {"best.pt": make_torch_file(8)})
    second_user("sync", "runs")

    assert first_user.can_restore(base_hashes)
    assert first_user.can_restore(hash_files(tuned_run))


def test_rotation_on_second_machine_retains_offloaded_checkpoint(first_user, second_user):
    _, original_hashes = make_offloaded_run(first_user)
    other_run = Path("b/run")
    second_user("pull", "run", other_run)
    continue_training(other_run, {"ckpt-4.pt": make_torch_file(4)})
    (other_run / "ckpt-1.pt").unlink()

    second_user("push", other_run)

    assert first_user.restore_hashes("run") == original_hashes | hash_files(other_run)
    assert first_user.list_archives() == ["run"]


def test_exclude_on_second_machine_retains_offloaded_checkpoints(first_user, create_user):
    run, original_hashes = make_pushed_run(first_user)
    first_user("clean", run, "--all", "--yes")
    second_user = create_user(exclude="*.pt")
    second_user("pull", "run", "b/run")

    second_user("sync", "b")
    assert first_user.restore_hashes("run") == original_hashes
    second_user("push", write_files("b/run", {"notes": ""}))
    assert first_user.restore_hashes("run") == original_hashes | hash_files("b/run")


def test_only_copy_flag_set_during_concurrent_upload_is_respected(first_user):
    run, original_hashes = make_pushed_run(first_user)
    clean_results = []

    @contextmanager
    def clean_before_upload(label):
        if not clean_results:
            clean_results.append(first_user("clean", run, "--keep-last", 1, "--yes"))
        yield lambda transferred_bytes, total_bytes: None

    second_client = InProcessClient(**first_user.settings)
    if isinstance(first_user.destination, Path):
        second_client.settings["to"] = first_user.destination
    other_run = Path("b/run")
    second_client.pull("run", other_run)
    second_client.progress = clean_before_upload

    save_and_push(second_client, other_run, 4, deleted_step=1)

    assert first_user.restore_hashes("run") == original_hashes | hash_files(other_run)


def test_file_added_by_second_machine_merges_with_ongoing_training(first_user, second_user):
    run, _ = make_pushed_run(first_user)
    laptop_run = Path("laptop/run")
    second_user("pull", "run", laptop_run, "--checkpoint", "latest")

    second_user("push", write_files(laptop_run, {"eval.json": "{}"}))
    for step in (4, 5):
        append_text(run / "train.log", f"{step}\n")
        first_user("push", write_files(run, {f"ckpt-{step}.pt": make_torch_file(step)}))
    second_user("push", write_files(laptop_run, {"eval.json": "[]"}))

    assert first_user.restore_hashes("run") == hash_files(run) | {"eval.json": hash_files(laptop_run)["eval.json"]}
    assert first_user.list_archives() == ["run"]


def test_conflicting_write_requires_force_and_preserves_both_versions(first_user, second_user):
    run, _ = make_pushed_run(first_user)
    other_run = Path("b/run")
    second_user("pull", "run", other_run)
    second_user("push", write_files(other_run, {"ckpt-3.pt": make_torch_file(30)}))
    write_files(run, {"ckpt-3.pt": make_torch_file(31)})

    assert "ckpt-3.pt" in first_user("push", run, status=1).output
    assert first_user.restore_hashes("run") == hash_files(other_run)

    first_user("push", run, "--force")
    assert first_user.restore_hashes("run") == hash_files(run)
    assert first_user.can_restore(hash_files(other_run))


def test_archive_keep_in_fork_preserves_original_files(local_client):
    run, original_hashes = make_pushed_run(local_client)
    local_client.clean(run)
    local_client.pull("run", "tuned", checkpoint="latest")
    local_client.settings["archive_keep"] = 1

    save_and_push(local_client, Path("tuned"), 4)

    assert find_lost_paths(local_client, original_hashes) == []


def test_prune_in_fork_preserves_original_files(layout_client):
    run, original_hashes = make_pushed_run(layout_client)
    layout_client.clean(run)
    layout_client.pull("run", "tuned", checkpoint=3)

    layout_client.push("tuned", prune=True)

    assert layout_client.restore_hashes() == hash_files("tuned")
    assert find_lost_paths(layout_client, original_hashes) == []
