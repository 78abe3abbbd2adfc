"""The safety rules of a single machine also hold for a run with several nodes."""

import math
import os
import shutil
import sqlite3
import struct
from contextlib import closing
from pathlib import Path

import pytest
from nodes import SHARD_SIZE_BYTES, SHARED_PATH, SimulatedNode, create_nodes, hash_shards, save_and_push, select_shards
from support import InProcessClient, hash_files, make_torch_file, wait_until, write_files

import artsync
from artsync._config.node import Node


def make_safetensors(value, step=None):
    """Return a safetensors file with one parameter of 256 equal floats."""
    metadata = f'"__metadata__":{{"global_step":"{step}"}},' if step else ""
    header = f'{{{metadata}"layer.weight":{{"dtype":"F32","shape":[256],"data_offsets":[0,1024]}}}}'.encode()
    return struct.pack("<Q", len(header)) + header + struct.pack("<256f", *[value] * 256)


def list_dated_copies(node):
    return [name for name in node.user.list_archives() if name != "run"]


def read_as_node(node, archive_name, path):
    directory = Path(f"restored-{os.urandom(4).hex()}").absolute()
    node("pull", archive_name, directory, "--detach")
    return (directory / path).read_bytes()


def test_saving_over_a_cleaned_checkpoint_keeps_a_dated_copy(local_destination):
    nodes = create_nodes(local_destination, 2, shard_path=SHARED_PATH)
    save_and_push(nodes, 1, 2, keep=None)
    node = nodes[1]
    original = (node.run / "ckpt_1.pt").read_bytes()
    node.user("clean", node.run, "--keep-last", "1", "--force", "--yes")
    write_files(node.run, {"ckpt_1.pt": make_torch_file(999, SHARD_SIZE_BYTES)})

    assert "only copy" in node.push().output
    (dated_copy,) = list_dated_copies(node)
    assert read_as_node(node, dated_copy, "ckpt_1.pt") == original


@pytest.mark.parametrize("invalid_index", [0, 1])
def test_nan_in_one_nodes_file_does_not_free_the_valid_checkpoint(local_destination, invalid_index):
    nodes = create_nodes(local_destination, 2)
    output = ""
    for step in (1, 2, 3):
        for node in nodes:
            is_invalid = step > 1 and node.index == invalid_index
            shutil.rmtree(node.run / f"step_{step - 1}", ignore_errors=True)
            content = make_safetensors(math.nan if is_invalid else step * 10 + node.index)
            write_files(node.run, {f"step_{step}/model.safetensors": content})
            output += node.push().output

    assert "NaN" in output
    for node in create_nodes(local_destination, 2, job=1):
        assert node.resume() == "step_1"
        assert (node.run / "step_1/model.safetensors").read_bytes() == make_safetensors(10 + node.index)


@pytest.mark.parametrize(
    ("replacement", "log_row", "expected_warning"),
    [
        (make_safetensors(math.nan, step=200), "200,0.5\n", "NaN"),
        (make_safetensors(2.0, step=200), "200,nan\n210,nan\n220,nan\n", "NaN"),
        (make_safetensors(2.0, step=10), "", "less progress"),
    ],
    ids=["nan-weights", "nan-loss", "restart"],
)
def test_a_regression_in_an_overwritten_checkpoint_keeps_a_dated_copy(
    local_destination, replacement, log_row, expected_warning
):
    saver, idle = create_nodes(local_destination, 2)
    original = make_safetensors(1.0, step=100)
    log = "step,loss\n50,1.0\n100,0.9\n"
    write_files(saver.run, {"last.safetensors": original, "metrics.csv": log})
    write_files(idle.run, {"train.log": "started\n"})
    saver.push()
    idle.push()
    write_files(saver.run, {"last.safetensors": replacement, "metrics.csv": log + log_row})

    assert expected_warning in saver.push().output
    (dated_copy,) = list_dated_copies(saver)
    assert read_as_node(saver, dated_copy, "last.safetensors") == original


@pytest.mark.parametrize("push_order", [(0, 1), (1, 0)])
def test_a_nan_loss_keeps_a_dated_copy_of_the_rotated_checkpoint(local_destination, push_order):
    nodes = create_nodes(local_destination, 2)
    log = "step,loss\n1,0.5\n"
    for step, rows in ((1, ""), (2, "2,nan\n3,nan\n4,nan\n5,nan\n")):
        write_files(nodes[0].run, {"metrics.csv": log + rows})
        for index in push_order:
            nodes[index].save(step, keep=1).push()

    (dated_copy,) = list_dated_copies(nodes[0])
    assert select_shards(nodes[0].user.restore_hashes(dated_copy)).items() >= hash_shards(0, 1, 2).items()


def test_undo_advice_names_no_version_that_may_mix_steps(local_destination):
    nodes = create_nodes(local_destination, 2)
    for values in ((1.0, 2.0), (3.0, math.nan)):
        for node, value in zip(nodes, values, strict=True):
            write_files(node.run, {f"last_rank{node.index}.safetensors": make_safetensors(value)})
            output = node.push().output
    assert "before any node saved over" in output


def test_a_resume_does_not_apply_a_stale_sqlite_journal(local_destination):
    node = SimulatedNode(local_destination, 0, 1).save(1)
    with closing(sqlite3.connect(node.run / "trials.db")) as database:
        database.executescript("PRAGMA journal_mode=WAL; CREATE TABLE trials (id); INSERT INTO trials VALUES (1);")
        stale_journal = (node.run / "trials.db-wal").read_bytes()
        database.executescript("INSERT INTO trials VALUES (2); INSERT INTO trials VALUES (3);")
    node.push()

    replacement = SimulatedNode(local_destination, 0, 1)
    write_files(replacement.run, {"trials.db-wal": stale_journal})
    replacement("pull", "run", replacement.run, "--resume")
    with closing(sqlite3.connect(replacement.run / "trials.db")) as database:
        assert database.execute("SELECT id FROM trials").fetchall() == [(1,), (2,), (3,)]


def test_an_excluded_file_leaves_the_archive_for_that_node_only(local_destination):
    nodes = create_nodes(local_destination, 2)
    for node in nodes:
        write_files(node.save(1).run, {"scratch.txt": f"node {node.index}", f"cache-{node.index}.txt": "cache"})
        node.push()
    nodes[1].push("--exclude", "*.txt")

    listing = nodes[0].user("ls", "run").output
    assert "cache-0.txt" in listing
    assert "cache-1.txt" not in listing
    assert read_as_node(nodes[1], "run", "scratch.txt") == b"node 0"


def test_a_resume_at_a_new_path_repairs_absolute_links(local_destination):
    linking_node, last_node = create_nodes(local_destination, 2)
    linking_node.save(1)
    (linking_node.run / "latest").symlink_to(linking_node.run / "step_1")
    linking_node.push()
    last_node.save(1).push()
    shutil.rmtree(linking_node.run)

    replacement = SimulatedNode(local_destination, 0, 2)
    assert replacement.resume() in ("step_1", "latest")
    assert (replacement.run / "latest").resolve() == replacement.run / "step_1"


def test_a_resume_checks_the_free_space_first(local_destination, monkeypatch):
    SimulatedNode(local_destination, 0, 1).save(1).push()
    usage = shutil.disk_usage(local_destination)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=SHARD_SIZE_BYTES // 2))
    with pytest.raises(artsync.ArtsyncError, match="not enough disk space"):
        InProcessClient(to=local_destination, node=Node(0, 1)).pull("run", "small/run", resume=True)
    assert not os.path.exists("small")


@pytest.mark.default_cases("True")
@pytest.mark.parametrize("has_new_job_begun", [True, False])
def test_a_replacement_nodes_duplicate_does_not_drop_its_earlier_shards(drive, has_new_job_begun):
    first_job = create_nodes("drive:artsync", 2)
    save_and_push(first_job, 1)
    if has_new_job_begun:
        assert SimulatedNode("drive:artsync", 0, 2, job=1).resume() == "step_1"

    # The search no longer shows the archive, so the replacement of node 1 creates a duplicate.
    drive.settings.list_lag_seconds = 3600
    replacement = SimulatedNode("drive:artsync", 1, 2, job=1)
    write_files(replacement.run, {"replacement.log": "started\n"})
    push = replacement.start_push()
    wait_until(lambda: "Waiting until" in push.output)
    drive.settings.list_lag_seconds = 0
    assert push.wait().status == 0

    restored = first_job[0].user.restore_hashes("run")
    assert "replacement.log" in restored
    assert select_shards(restored) == hash_shards(0, 1, 2)
    assert first_job[0].get_completeness() == {1: True}


def test_keep_last_cleans_a_node_whose_trainer_does_not_rotate(local_destination):
    nodes = create_nodes(local_destination, 2, extra_config="[clean]\nkeep_last = 2\n")
    for step in range(1, 7):
        nodes[0].save(step, keep=2).push()
        nodes[1].save(step, keep=None).push()
        for node in nodes:
            node.user("clean", node.run, "--keep-last", "2", "--force", "--yes")
    assert sorted(select_shards(hash_files(nodes[1].run))) == [nodes[1].get_shard_path(5), nodes[1].get_shard_path(6)]
    assert all(nodes[0].get_completeness().values())
