"""A file that is deleted locally stays in the archive, unless it was rotated, pruned or excluded."""

import shutil
from pathlib import Path

import pytest
from scenarios import (
    OLD_CHECKPOINTS,
    delete_visible_files,
    find_lost_paths,
    make_offloaded_run,
    make_pushed_run,
    save_and_push,
)
from support import hash_files, make_run, make_torch_file, write_files

from artsync._errors import RefusedError

pytestmark = pytest.mark.single_pairing


def list_archived_checkpoints(client):
    return {path for path in client.restore_hashes() if path.endswith(".pt")}


@pytest.mark.parametrize("metadata_paths", [[], [".artsync/record.json"]], ids=["with_record", "without_record"])
@pytest.mark.also_as_node
def test_purged_files_stay_archived_after_updates(client, client_node, metadata_paths):
    run, original_hashes = make_pushed_run(client)
    for path in ("ckpt-1.pt", "ckpt-3.pt", "train.log", *metadata_paths):
        (run / path).unlink()

    assert client.push(run).action == ("updated" if client_node else "unchanged")  # A node reports its deletions.
    assert client.push(write_files(run, {"notes": "1"})).action == "updated"
    assert client.push(write_files(run, {"notes": "2"})).action == "updated"
    assert client.restore_hashes() == original_hashes | hash_files(run)
    assert client.list_archives() == ["run.zip"]


@pytest.mark.also_as_node
def test_new_run_in_emptied_directory_loses_no_file(client):
    run, original_hashes = make_pushed_run(client)
    delete_visible_files(run)

    client.push(make_run(run, seed=1))

    assert not find_lost_paths(client, original_hashes)


def test_new_file_after_total_purge_creates_dated_copy(client):
    run, original_hashes = make_pushed_run(client)
    delete_visible_files(run)
    with pytest.raises(RefusedError, match="empty"):
        client.push(run)

    client.push(write_files(run, {"notes": "1"}))

    assert [client.restore_hashes(name) for name in client.list_dated_copies()] == [original_hashes]


def test_prune_and_exclude_drop_files(client):
    run, _ = make_pushed_run(client)
    (run / "ckpt-1.pt").unlink()
    client.settings["exclude"] = ("ckpt-[12].pt",)

    client.push(run)
    assert list_archived_checkpoints(client) == {"ckpt-1.pt", "ckpt-3.pt"}
    client.push(run, prune=True)
    assert list_archived_checkpoints(client) == {"ckpt-3.pt"}


@pytest.mark.also_as_node
def test_rotation_drops_checkpoints_except_best_and_offloaded(client):
    run = write_files(make_run(steps=(1, 2, 3, 4)), {"best-2.pt": make_torch_file(5)})
    client.push(run)
    client.clean(run, keep_last=3)
    for name in ("ckpt-2.pt", "ckpt-3.pt", "best-2.pt"):
        (run / name).unlink()

    client.push(write_files(run, {"ckpt-5.pt": make_torch_file(6)}))

    assert list_archived_checkpoints(client) == {"ckpt-1.pt", "best-2.pt", "ckpt-4.pt", "ckpt-5.pt"}


@pytest.mark.also_as_node
def test_incomplete_or_earlier_checkpoint_does_not_count_as_rotation(client):
    run, _ = make_pushed_run(client, steps=(5, 6))
    (run / "ckpt-5.pt").unlink()

    client.push(write_files(run, {"ckpt-7.pt": make_torch_file(7)[:900], "ckpt-1.pt": make_torch_file(1)}))

    assert "ckpt-5.pt" in client.restore_hashes()


@pytest.mark.also_as_node
def test_directory_replaced_by_symlink_creates_dated_copy(local_client):
    run = write_files(make_run(), {"out/a": "1"})
    local_client.push(run)
    original_hashes = hash_files(run)
    (run / "out").rename("moved")
    (run / "out").symlink_to(Path("moved").absolute())

    local_client.push(run)

    assert [local_client.restore_hashes(name) for name in local_client.list_dated_copies()] == [original_hashes]


@pytest.mark.also_as_node
def test_files_behind_dangling_followed_symlink_stay_archived(local_client):
    local_client.settings["follow_symlinks"] = True
    run = make_run()
    target = write_files("scratch", {"weights": "1"}).absolute()
    (run / "data").symlink_to(target)
    local_client.push(run)
    shutil.rmtree(target)

    local_client.push(write_files(run, {"notes": "1"}))

    assert "data/weights" in local_client.restore_hashes()
    assert local_client.list_archives() == ["run.zip"]


@pytest.mark.parametrize("new_files", [{"notes": ""}, {}], ids=["with_new_file", "purge_only"])
@pytest.mark.also_as_node
def test_restart_with_same_names_after_purge_loses_no_file(first_user, new_files):
    def make_checkpoints(seed):
        return {f"checkpoints/step-{step}.pt": make_torch_file(seed + step) for step in (1, 2, 3)}

    run = write_files("runs/run", {"train.log": "1\n", **make_checkpoints(0)})
    first_user("push", run)
    original_hashes = hash_files(run)
    shutil.rmtree(run / "checkpoints")
    first_user("push", write_files(run, new_files))

    first_user("push", write_files(run, make_checkpoints(10)))

    assert first_user.can_restore(original_hashes)
    assert first_user.restore_hashes("run") == hash_files(run)


@pytest.mark.parametrize(
    ("prepare_run", "flags", "settings"),
    [(make_offloaded_run, ["--prune"], {}), (make_pushed_run, [], {"exclude": ", ".join(OLD_CHECKPOINTS)})],
    ids=["prune", "exclude"],
)
def test_dry_run_and_push_list_dropped_files(local_user, prepare_run, flags, settings):
    run, original_hashes = prepare_run(local_user)

    dry_run_output = local_user("push", run, *flags, "--dry-run", **settings).output
    assert " kB" in dry_run_output
    assert local_user.restore_hashes("run") == original_hashes

    push_output = local_user("push", run, *flags, **settings).output
    for name in OLD_CHECKPOINTS:
        assert name in dry_run_output
        assert name in push_output
    assert local_user.restore_hashes("run").keys() == original_hashes.keys() - set(OLD_CHECKPOINTS)


@pytest.mark.parametrize("selection", [{"checkpoint": 1}, {"only": ["config.yaml"]}], ids=["checkpoint", "only"])
@pytest.mark.also_as_node
def test_retraining_after_purge_and_partial_pull_loses_no_file(local_client, selection):
    run, original_hashes = make_pushed_run(local_client)
    delete_visible_files(run)
    local_client.pull("run", run, **selection)
    write_files(run, {"ckpt-2.pt": make_torch_file(92), "ckpt-3.pt": make_torch_file(93), "train.log": "again\n"})

    local_client.push(run)

    assert find_lost_paths(local_client, original_hashes) == []


@pytest.mark.also_as_node
def test_gradual_purge_between_pushes_loses_no_file(local_client):
    run = make_run()
    (run / "DONE").unlink()
    local_client.push(run)
    original_hashes = hash_files(run)

    for step in (1, 2):
        (run / f"ckpt-{step}.pt").unlink()
        local_client.push(run)
    save_and_push(local_client, run, 4)

    assert find_lost_paths(local_client, original_hashes) == []


@pytest.mark.parametrize(("deleted_names", "dated_copy_count"), [(["best.pt"], 0), (["best.pt", "last.pt"], 1)])
@pytest.mark.also_as_node
def test_snapshot_between_delete_and_save_creates_dated_copy_only_if_no_checkpoint_remains(
    local_client, deleted_names, dated_copy_count
):
    files = {"config.yaml": "lr: 0.1\n", "last.pt": make_torch_file(1), "best.pt": make_torch_file(2)}
    run = write_files("runs/run", files)
    local_client.push(run, snapshot=True)
    for name in deleted_names:
        (run / name).unlink()

    local_client.push(write_files(run, {"train.log": "saving\n"}), snapshot=True, training_since=0)
    local_client.push(write_files(run, {"best.pt": make_torch_file(4)}), snapshot=True, training_since=0)

    assert len(local_client.list_dated_copies()) == dated_copy_count


@pytest.mark.also_as_node
def test_result_directory_with_temp_suffix_is_not_transient(local_client):
    run = write_files(make_run(), {"samples_0.7_temp/out.txt": "text"})
    local_client.push(run)
    original_hashes = hash_files(run)
    shutil.rmtree(run / "samples_0.7_temp")

    local_client.push(run)

    assert find_lost_paths(local_client, original_hashes) == []


@pytest.mark.also_as_node
def test_purge_detected_by_resume_protects_files_from_rotation(local_client):
    run, original_hashes = make_pushed_run(local_client)
    for path in run.glob("*.pt"):
        path.unlink()
    local_client.pull("run", run, resume=True)
    local_client.pull("run", "b/run")

    save_and_push(local_client, Path("b/run"), 4, deleted_step=1)

    assert find_lost_paths(local_client, original_hashes) == []


@pytest.mark.parametrize(
    "optimizer_content", [make_torch_file(3), b"torn"], ids=["complete_optimizer", "incomplete_optimizer"]
)
@pytest.mark.also_as_node
def test_checkpoint_file_replaced_by_directory_loses_no_file(local_client, optimizer_content):
    header = b'{"w":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'
    model = len(header).to_bytes(8, "little") + header + b"x"
    checkpoint = write_files("run/checkpoint-1", {"model.safetensors": model, "optimizer.pt": make_torch_file(3)})
    local_client.push("run")
    original_hashes = hash_files("run")
    (checkpoint / "model.safetensors").unlink()
    write_files(checkpoint, {"model.safetensors/shard": "x", "optimizer.pt": optimizer_content})

    local_client.push(write_files("run", {"notes": ""}))

    assert "notes" in local_client.restore_hashes()
    assert find_lost_paths(local_client, original_hashes) == []
