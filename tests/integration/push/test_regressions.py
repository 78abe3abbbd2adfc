"""A push that replaces valid data with worse data creates one dated copy first. Normal training creates none."""

import json
import math
from pathlib import Path

import pytest
from checkpoint_fixtures import writers
from scenarios import delete_part_of_file, delete_visible_files, find_lost_paths, make_safetensors_file
from support import append_text, corrupt_file, hash_files, make_random_bytes, make_run, make_torch_file, write_files

from artsync._errors import CorruptArchiveError

RUN = Path("runs/run")
TRAINING_OPTIONS = {"snapshot": True, "training_since": 0}


def save_checkpoint(name, step):
    writers.write_torch(RUN / name, make_random_bytes(500, step), step=step)


def log_loss(step, loss):
    path = RUN / "metrics.csv"
    if not path.exists():
        write_files(RUN, {path.name: "step,loss\n"})
    append_text(path, f"{step},{loss}\n")


def assert_one_regression(client, caplog, valid_hashes):
    """Assert that there is one dated copy, that it was reported once, and that `valid_hashes` can be restored."""
    assert len(client.list_dated_copies()) == 1
    assert find_lost_paths(client, valid_hashes) == []
    assert caplog.text.count("Kept the earlier") == 1
    assert "artsync rollback" in caplog.text


@pytest.mark.also_as_node
def test_nan_weights_are_regression(client, caplog):
    files = {"last.safetensors": make_safetensors_file(1), "best.safetensors": make_safetensors_file(2)}
    client.push(write_files(RUN, files | {"config.yaml": "a: 1"}))
    valid_hashes = hash_files(RUN)

    for element_count in (4096, 4097, 4098):
        client.push(write_files(RUN, {"last.safetensors": make_safetensors_file(math.nan, element_count)}))
    client.push(write_files(RUN, {"best.safetensors": make_safetensors_file(math.nan)}))

    assert_one_regression(client, caplog, valid_hashes)
    assert client.restore_hashes() == hash_files(RUN)


@pytest.mark.parametrize("nan_source", ["weights", "loss"])
@pytest.mark.also_as_node
def test_later_rotation_of_last_valid_checkpoint_is_regression(client, caplog, nan_source):
    for step in range(1, 7):
        values = {"weights": step, "loss": 1}
        if step > 2:
            values[nan_source] = math.nan
        for row_index in range(3):
            log_loss(10 * step + row_index, values["loss"])
        write_files(RUN, {f"ckpt-{step}.safetensors": make_safetensors_file(values["weights"])})
        (RUN / f"ckpt-{step - 3}.safetensors").unlink(missing_ok=True)
        client.push(RUN, **TRAINING_OPTIONS)
        if step == 2:
            valid_hashes = {"ckpt-2.safetensors": hash_files(RUN)["ckpt-2.safetensors"]}

    assert_one_regression(client, caplog, valid_hashes)


@pytest.mark.also_as_node
def test_trainer_exit_at_first_nan_loss_is_regression(client, caplog):
    log_loss(1, 1)
    log_loss(2, 1)
    client.push(write_files(RUN, {"last.pt": make_torch_file(1)}), **TRAINING_OPTIONS)
    valid_hashes = hash_files(RUN)

    log_loss(3, math.nan)
    client.push(write_files(RUN, {"last.pt": make_torch_file(2)}), from_trainer=True, training_since=0)

    assert_one_regression(client, caplog, valid_hashes)


@pytest.mark.also_as_node
def test_restart_from_step_zero_is_regression(client, caplog):
    save_checkpoint("last.pt", 1000)
    save_checkpoint("best.pt", 700)
    client.push(RUN, **TRAINING_OPTIONS)
    valid_hashes = hash_files(RUN)

    for name, step in (("last.pt", 10), ("best.pt", 20), ("last.pt", 30), ("best.pt", 30)):
        save_checkpoint(name, step)
        client.push(RUN, **TRAINING_OPTIONS)

    assert_one_regression(client, caplog, valid_hashes)


@pytest.mark.also_as_node
def test_second_regression_creates_second_dated_copy(layout_client):
    for step in (1000, 10, 2000, 20):
        save_checkpoint("last.pt", step)
        layout_client.push(RUN)

    assert len(layout_client.list_dated_copies()) == 2


@pytest.mark.parametrize("has_push_before_save", [True, False], ids=["push_before_save", "push_after_save"])
@pytest.mark.also_as_node
def test_restart_in_emptied_directory_is_regression(client, caplog, has_push_before_save):
    write_files(RUN, {"last.pt": make_torch_file(1), "best.pt": make_torch_file(2)})
    write_files(RUN, {"train.log": "one\ntwo\nthree\n", "config.yaml": "a: 1"})
    client.push(RUN, **TRAINING_OPTIONS)
    valid_hashes = hash_files(RUN)

    delete_visible_files(RUN)
    write_files(RUN, {"train.log": "uno\n", "config.yaml": "a: 1"})
    if has_push_before_save:
        client.push(RUN, **TRAINING_OPTIONS)
    for seed in (3, 5):
        append_text(RUN / "train.log", "más\n")
        write_files(RUN, {"last.pt": make_torch_file(seed), "best.pt": make_torch_file(seed + 1)})
        client.push(RUN, **TRAINING_OPTIONS)

    assert_one_regression(client, caplog, valid_hashes)


@pytest.mark.parametrize("log_name", ["metrics.csv", "train.log"])
@pytest.mark.also_as_node
def test_restart_that_passed_archived_step_is_regression(layout_client, caplog, log_name):
    write_files(RUN, {"best.pt": make_torch_file(1), log_name: "step,loss\n1,0.5\n2,0.4\n"})
    layout_client.push(RUN, **TRAINING_OPTIONS)
    valid_hashes = hash_files(RUN)
    layout_client.pull("run", RUN, resume=True)

    delete_visible_files(RUN)
    write_files(RUN, {"best.pt": make_torch_file(2), log_name: "step,loss\n1,0.6\n2,0.5\n3,0.4\n"})
    layout_client.push(RUN, **TRAINING_OPTIONS)

    assert_one_regression(layout_client, caplog, valid_hashes)


@pytest.mark.parametrize(
    "make_content", [make_random_bytes, bytes, lambda size: b"?" * size], ids=["random", "zeros", "text"]
)
@pytest.mark.parametrize("pattern", ["*.*", "*.csv"])
@pytest.mark.also_as_node
def test_corrupting_finished_run_is_regression(client, caplog, make_content, pattern):
    log_loss(1, 0.5)
    log_loss(2, 0.25)
    client.push(make_run())
    valid_hashes = hash_files(RUN)

    for path in RUN.glob(pattern):
        if path.is_file():
            path.write_bytes(make_content(path.stat().st_size))
    assert client.sync_actions() == {"run": "updated"}
    client.push(write_files(RUN, {"notes.txt": "what happened?"}))

    assert_one_regression(client, caplog, valid_hashes)


@pytest.mark.parametrize("name", ["ckpt-2.pt", "ckpt-1.pt"])
@pytest.mark.also_as_node
def test_checkpoint_with_crc_mismatch_is_regression(client, caplog, name):
    write_files(RUN, {"ckpt-1.pt": make_torch_file(1), "config.yaml": "a: 1"})
    client.push(RUN, **TRAINING_OPTIONS)
    valid_hashes = hash_files(RUN)

    (RUN / "ckpt-1.pt").unlink()
    zeroed_checkpoint = make_torch_file(2).replace(make_random_bytes(2000, 2), bytes(2000))
    write_files(RUN, {name: zeroed_checkpoint})
    for step in (1, 2):
        log_loss(step, 1)
        client.push(RUN)

    assert_one_regression(client, caplog, valid_hashes)
    assert client.pull("run", "resumed", resume=True).checkpoint.read_bytes() == make_torch_file(1)


@pytest.mark.parametrize("push_options", [{}, TRAINING_OPTIONS], ids=["manual_push", "snapshot"])
@pytest.mark.also_as_node
def test_normal_training_creates_no_dated_copy(client, caplog, push_options):
    write_files(RUN, {"config.yaml": "a: 1", "metrics.csv": "step,loss,val_loss\n"})
    for step in range(1, 7):
        loss = math.nan if step == 3 else 1 / step
        validation_loss = math.nan if step < 5 else 1
        append_text(RUN / "metrics.csv", f"{step},{loss},{validation_loss}\n")
        save_checkpoint("last.pt", step)
        save_checkpoint("best.pt", step - step % 2)
        save_checkpoint(f"ckpt-{step}.pt", step)
        mask = make_safetensors_file(-math.inf, 100 + step)
        write_files(RUN, {"mask.safetensors": mask, "status.json": json.dumps({"step": step})})
        (RUN / f"ckpt-{step - 2}.pt").unlink(missing_ok=True)
        client.push(RUN, **push_options)

    assert client.list_archives() == ["run.zip"]
    assert "rollback" not in caplog.text


@pytest.mark.parametrize("name_template", ["last.pt", "epoch={}-step={}.pt"])
@pytest.mark.parametrize("counters", [[(4, 900), (5, 1000), (0, 1100)], [(4, 900), (5, 1000), (6, 100)]], ids=str)
@pytest.mark.also_as_node
def test_reset_of_one_counter_is_not_regression(local_client, name_template, counters):
    for index, (epoch, step) in enumerate(counters):
        for old_checkpoint in sorted(RUN.glob("*.pt"))[:-1]:
            old_checkpoint.unlink()
        latest_checkpoint = RUN / name_template.format(epoch, step)
        writers.write_torch(latest_checkpoint, epoch=epoch, global_step=step)
        writers.set_mtime(latest_checkpoint, 1e9 + index)
        local_client.push(RUN, **TRAINING_OPTIONS)

    assert local_client.list_archives() == ["run.zip"]
    assert local_client.pull("run", "resumed", resume=True).checkpoint.name == latest_checkpoint.name


@pytest.mark.also_as_node
def test_later_step_of_earlier_epoch_is_regression(local_client):
    for epoch, step in ((5, 100), (0, 300)):
        writers.write_torch(RUN / "last.pt", epoch=epoch, step=step)
        local_client.push(RUN, **TRAINING_OPTIONS)

    assert len(local_client.list_dated_copies()) == 1


@pytest.mark.parametrize(
    ("archive_keep", "expected_checkpoints"),
    [(1, {"ckpt-2.pt"}), (None, {"ckpt-1.pt", "ckpt-2.pt"})],
    ids=["archive_keep", "prune"],
)
def test_valid_checkpoints_are_retained_when_latest_is_lost(
    local_client, local_destination, switch_home, archive_keep, expected_checkpoints
):
    local_client.settings["layout"] = "parts"
    for step in (1, 2, 3):
        write_files(RUN, {f"ckpt-{step}.pt": make_torch_file(step, 2 * 10**6), "train.log": "started"})
        local_client.push(RUN)
    delete_part_of_file(local_destination, "ckpt-3.pt")
    switch_home()
    local_client.pull("run", "new/run", only=["train.log"])
    if archive_keep:
        local_client.settings["archive_keep"] = archive_keep
        with pytest.raises(CorruptArchiveError, match="--prune"):
            local_client.push("new/run")

    assert local_client.push("new/run", prune=True).dropped == ("ckpt-3.pt",)
    assert local_client.restore_hashes().keys() == {"train.log", *expected_checkpoints}


def test_prune_drops_only_damaged_member_of_whole_zip(drive_client, drive):
    drive_client.push(make_run(size=10**5))
    drive_client.clean(RUN, keep_last=1, dry_run=False)
    [archive_path] = drive.list_paths()
    blob_path = drive.get_blob_path(archive_path)
    corrupt_file(blob_path, blob_path.read_bytes().index(b"ckpt-2.pt") + 5000)
    write_files(RUN, {"notes.txt": "new"})

    with pytest.raises(CorruptArchiveError, match="--prune"):
        drive_client.push(RUN)
    assert drive_client.push(RUN, prune=True).dropped == ("ckpt-2.pt",)
    assert {"ckpt-1.pt", "ckpt-3.pt"} <= drive_client.restore_hashes().keys()
