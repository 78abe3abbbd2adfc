"""After a failure or a restart, all nodes resume from one checkpoint, and no node's pushes stay refused."""

import math
import shutil

import pytest
from nodes import RANKED_PATH, SHARED_PATH, create_nodes, make_shard, save_and_push
from scenarios import make_safetensors_file
from support import corrupt_file, write_files


def push_uncompressed_job(destination):
    """Push steps 1 and 2 from two nodes with shared file names to `destination`, and return the nodes."""
    nodes = create_nodes(destination, 2, shard_path=SHARED_PATH)
    for node in nodes:
        node.user.settings["compression"] = "none"
    save_and_push(nodes, 1, 2)
    return nodes


def corrupt_stored_content(destination, content):
    """Flip one bit of `content` in each object at `destination` that holds it."""
    sample = content[len(content) // 2 :][:64]
    paths = [path for path in destination.rglob("*") if path.is_file() and sample in path.read_bytes()]
    assert paths
    for path in paths:
        corrupt_file(path, path.read_bytes().index(sample))


def clean_and_empty(nodes):
    """Offload all but the last checkpoint of each of `nodes`, and then delete every file but the run state."""
    for node in nodes:
        node.user("clean", node.run, "--keep-last", "1", "--force", "--yes")
        for path in node.run.glob("[!.]*"):
            path.unlink()


def test_a_node_that_finds_a_corrupt_shard_does_not_fall_back_alone(local_destination, monkeypatch):
    monkeypatch.setattr("nodes.SHARD_SIZE_BYTES", 300_000)  # Too large to be stored in the head.
    push_uncompressed_job(local_destination)
    nodes = create_nodes(local_destination, 2, job=1, shard_path=SHARED_PATH)
    assert nodes[0].resume() == "ckpt_2.pt"
    corrupt_stored_content(local_destination, make_shard(0, 2, 1))

    assert nodes[1].resume(status=1) == ""
    assert [node.resume() for node in nodes] == ["ckpt_1.pt", "ckpt_1.pt"]


@pytest.mark.parametrize("shard_path", [RANKED_PATH, SHARED_PATH], ids=["ranked", "shared"])
def test_a_new_shard_does_not_complete_an_earlier_jobs_damaged_checkpoint(local_destination, monkeypatch, shard_path):
    monkeypatch.setattr("nodes.SHARD_SIZE_BYTES", 300_000)  # Too large to be stored in the head.
    save_and_push(create_nodes(local_destination, 2, shard_path=shard_path), 1, 2)
    max(local_destination.glob("*/000004-*-p*.zip"), key=lambda part: part.stat().st_size).unlink()

    nodes = create_nodes(local_destination, 2, job=1, shard_path=shard_path)
    expected_checkpoint = nodes[0].get_shard_path(1).partition("/")[0]
    assert [node.resume() for node in nodes] == [expected_checkpoint] * 2
    nodes[1].save(2).push()
    assert nodes[0].resume() == expected_checkpoint


def test_a_node_restores_the_valid_checkpoint_if_another_nodes_later_shard_has_nan(local_destination):
    nodes = create_nodes(local_destination, 2)
    for step in (1, 2):
        for node in nodes:
            shutil.rmtree(node.run / f"step_{step - 1}", ignore_errors=True)
            value = math.nan if (step, node.index) == (2, 1) else step * 10 + node.index
            write_files(node.run, {f"step_{step}/model.safetensors": make_safetensors_file(value)})
            node.push()

    for node in nodes:
        assert node.resume() == "step_1"
        assert (node.run / "step_1/model.safetensors").read_bytes() == make_safetensors_file(10 + node.index)


@pytest.mark.parametrize("arguments", [("--force",), ("--name", "second")], ids=["force", "name"])
def test_a_new_run_does_not_import_the_offloaded_shards_of_the_old_one(local_destination, arguments):
    nodes = create_nodes(local_destination, 2, shard_path=SHARED_PATH)
    save_and_push(nodes, 2, 3, keep=None)
    clean_and_empty(nodes)
    for node in nodes:
        node.job = 1
        node.save(1).push(*arguments)
    nodes[0].save(2).push()

    assert nodes[0].resume() == "ckpt_1.pt"


def test_a_node_can_give_up_offloaded_files_whose_archive_is_gone(local_destination):
    nodes = create_nodes(local_destination, 2)
    save_and_push(nodes, 1, 2, keep=None)
    for node in nodes:
        node.user("clean", node.run, "--keep-last", "1", "--force", "--yes")
    (local_destination / "run.zip").unlink()

    for node in nodes:
        assert "--force" in node.push(status=1).output
        node.push("--force")
    assert nodes[0].get_completeness() == {2: True}


def test_all_nodes_push_again_after_the_archive_is_deleted(local_destination):
    nodes = create_nodes(local_destination, 2)
    save_and_push(nodes, 1)
    (local_destination / "run.zip").unlink()

    save_and_push(nodes, 2)
    assert nodes[0].get_completeness() == {1: True, 2: True}
