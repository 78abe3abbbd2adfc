"""Several machines with their own disks write one run, and resume it together."""

import os
import shlex
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest
from nodes import (
    ECHO_CHECKPOINT_COMMAND,
    ECHO_COMMAND,
    RANKED_PATH,
    SHARD_SIZE_BYTES,
    SHARED_PATH,
    TRAINER_MARKER,
    SimulatedNode,
    create_nodes,
    hash_shards,
    make_shard,
    push_concurrently,
    save_and_push,
    select_shards,
)
from scenarios import list_dated_copies
from support import ARTSYNC_COMMAND, PROJECT_DIRECTORY, hash_files, make_torch_file, wait_until, write_files
from users import User

import artsync
from artsync._config.node import Node, parse_node


@pytest.fixture(params=["drive", "bucket", "local_destination"])
def destination(request):
    """Return a destination on each kind of store."""
    fixture_value = request.getfixturevalue(request.param)
    return "drive:artsync" if request.param == "drive" else fixture_value


def hash_local_shards(run):
    return select_shards(hash_files(run))


def hash_archived_shards(node, archive_name="run"):
    return select_shards(node.user.restore_hashes(archive_name))


def delete_part(destination, shard_path):
    """Delete the part that holds `shard_path` at the local `destination`."""
    for part_path in destination.glob("run.parts-*/*.zip"):
        if "version" not in part_path.name and f"run/{shard_path}" in zipfile.ZipFile(part_path).namelist():
            part_path.unlink()


@pytest.mark.default_cases("bucket")
def test_two_new_nodes_resume_from_last_step_that_three_nodes_completed(destination):
    first_job = create_nodes(destination, 3)
    push_concurrently([node.save(1) for node in first_job])
    save_and_push(first_job[:2], 2, 3)
    assert first_job[0].user.list_archives() == ["run"]
    assert first_job[0].get_completeness() == {1: True, 2: False, 3: False}

    second_job = create_nodes(destination, 2, job=1)
    for node in second_job:
        expected_log = (first_job[node.index].run / "train.log").read_text()
        assert node.resume() == "step_1"
        assert hash_local_shards(node.run) == hash_shards(job=0, step=1, count=3)
        assert (node.run / "train.log").read_text() == expected_log

    save_and_push(second_job, 2, 3)
    expected_hashes = hash_shards(job=1, step=2, count=2) | hash_shards(job=1, step=3, count=2)
    assert hash_archived_shards(second_job[0]) == expected_hashes
    second_job[1].user("verify", "run")


@pytest.mark.default_cases("3")
@pytest.mark.parametrize("node_count", [3, 16])
def test_many_nodes_push_concurrently_to_bucket(bucket, gateway, node_count):
    nodes = create_nodes(bucket, node_count)
    save_and_push(nodes, 1)
    initial_request_count = len(gateway.requests)
    save_and_push(nodes, 2)
    sequential_request_count = len(gateway.requests) - initial_request_count
    push_concurrently([node.save(3) for node in nodes])
    concurrent_request_count = len(gateway.requests) - initial_request_count - sequential_request_count
    print(f"Requests: {sequential_request_count} sequentially, and {concurrent_request_count} concurrently.")

    assert sequential_request_count <= node_count * (40 + node_count)
    replacement = SimulatedNode(bucket, node_count - 1, node_count, job=1)
    assert replacement.resume() == "step_3"
    assert hash_local_shards(replacement.run) == hash_shards(job=0, step=3, count=node_count)


def test_old_checkpoints_are_freed_once_all_nodes_have_sent_later_ones(local_destination):
    first_job = create_nodes(local_destination, 3)
    save_and_push(first_job, 1)
    save_and_push(first_job[1:], 2, 3)
    second_job = create_nodes(local_destination, 2, job=1)
    for node in second_job:
        node("pull", "run", node.run, "--resume")

    save_and_push(second_job[:1], 2, 3, 4)
    assert second_job[0].get_completeness() == {1: True, 2: False, 3: False, 4: False}

    save_and_push(second_job[1:], 2, 3, 4)
    shard_parts = [path for path in local_destination.rglob("*.zip") if path.stat().st_size > SHARD_SIZE_BYTES]
    assert second_job[0].get_completeness() == {3: True, 4: True}
    assert len(shard_parts) == 4


def test_shards_of_two_jobs_do_not_form_checkpoint(local_destination):
    first_job = create_nodes(local_destination, 2)
    second_job = create_nodes(local_destination, 2, job=1)
    save_and_push(first_job, 1)
    save_and_push(first_job[:1], 2)
    assert second_job[1].resume() == "step_1"
    save_and_push(second_job[1:], 2)

    assert "Another job has taken over" in first_job[1].save(2).push(status=1).output
    assert second_job[0].resume() == "step_1"

    save_and_push(second_job[:1], 2)
    expected_hashes = hash_shards(job=0, step=1, count=2) | hash_shards(job=1, step=2, count=2)
    assert hash_archived_shards(second_job[0]) == expected_hashes


def test_partially_started_job_does_not_split_next_job(local_destination):
    save_and_push(create_nodes(local_destination, 2), 1)
    SimulatedNode(local_destination, 0, 2, job=1).resume()

    third_job = create_nodes(local_destination, 2, job=2)
    assert [node.resume() for node in reversed(third_job)] == ["step_1", "step_1"]
    save_and_push(third_job, 2)
    assert third_job[0].get_completeness() == {1: True, 2: True}


def test_resume_quarantines_checkpoints_after_last_complete_one(local_destination):
    nodes = create_nodes(local_destination, 2)
    leading_node = nodes[0]
    save_and_push(nodes, 1)
    save_and_push([leading_node], 2)
    leading_node.save(3)
    write_files(leading_node.run, {"latest": "step_3"})
    leading_node.push()

    assert [node.resume() for node in nodes] == ["step_1", "step_1"]
    assert hash_local_shards(leading_node.run) == hash_shards(job=0, step=1, count=2)
    assert not list(leading_node.run.glob("step_[23]"))
    assert (leading_node.run / "latest").read_text() == "step_1"
    assert len(list(leading_node.run.glob(".artsync/set-aside/*/step_[23]/model_rank0.pt"))) == 2

    save_and_push(nodes, 2)  # The new job saves identical bytes.
    assert leading_node.get_completeness()[2]


@pytest.mark.parametrize("shard_path", [RANKED_PATH, SHARED_PATH])
def test_clean_keeps_last_complete_checkpoint_and_all_later_ones(local_destination, shard_path):
    nodes = create_nodes(local_destination, 2, shard_path=shard_path)
    for node in nodes:
        node.save(1, 2, keep=None).push()
    leading_node = nodes[1]
    leading_node.save(3, 4, keep=None).push()

    leading_node.user("clean", leading_node.run, "--keep-last", "1", "--force", "--yes")

    assert sorted(hash_local_shards(leading_node.run)) == [leading_node.get_shard_path(step) for step in (2, 3, 4)]
    leading_node.push()
    assert leading_node.get_completeness() == {1: True, 2: True, 3: False, 4: False}


def test_each_node_restores_its_own_file_at_shared_path(local_destination):
    nodes = create_nodes(local_destination, 3, shard_path=SHARED_PATH)
    for node in reversed(nodes):
        node.save(1)
        write_files(node.run, {f"only-{node.index}.txt": "content"})
        node.push()

    default_hashes = nodes[0].user.restore_hashes("run")
    nodes[2]("pull", "run", "restored")

    node_hashes = hash_files("restored")
    assert default_hashes.items() >= hash_files(nodes[0].run).items()
    assert node_hashes.items() >= hash_files(nodes[2].run).items()
    assert node_hashes.keys() > {"only-0.txt", "only-1.txt", "only-2.txt"}


def test_rollback_removes_files_of_all_nodes_and_ends_job(local_destination):
    nodes = create_nodes(local_destination, 2, shard_path=SHARED_PATH)
    save_and_push(nodes, 1, 2)

    nodes[0].user("rollback", "run", "--checkpoint", "1", "--yes")

    assert "ckpt_2" not in nodes[0].user("ls", "run").output
    assert "rolled back" in nodes[1].save(3).push(status=1).output
    assert [node.resume() for node in nodes] == ["ckpt_1.pt", "ckpt_1.pt"]
    save_and_push(nodes, 2)
    assert nodes[0].get_completeness() == {1: True, 2: True}


def test_node_without_checkpoints_does_not_block_rotation(local_destination):
    saving_node, idle_node = create_nodes(local_destination, 2, shard_path=SHARED_PATH)
    save_and_push([saving_node], 1, 2, 3)
    # Until the other node has reported, it may have shards of step 1.
    assert saving_node.get_completeness() == {1: True, 2: True, 3: True}

    idle_node("run", idle_node.run, "--", *ECHO_COMMAND)
    save_and_push([saving_node], 4)

    assert saving_node.get_completeness() == {3: True, 4: True}
    assert SimulatedNode(local_destination, 1, 2).resume() == "ckpt_4.pt"


def test_truncated_shard_is_not_sent(local_destination):
    nodes = create_nodes(local_destination, 2, shard_path=SHARED_PATH)
    save_and_push(nodes, 1)
    save_and_push(nodes[:1], 2)
    write_files(nodes[1].run, {"ckpt_2.pt": make_torch_file(2, SHARD_SIZE_BYTES)[:-100]})

    assert "ckpt_2.pt is left out" in nodes[1].push().output
    assert nodes[0].get_completeness() == {1: True, 2: False}


def test_resume_skips_checkpoint_with_lost_shard_and_push_repairs_it(local_destination):
    nodes = create_nodes(local_destination, 2)
    save_and_push(nodes, 1, 2)
    delete_part(local_destination, "step_2/model_rank1.pt")

    replacement = SimulatedNode(local_destination, 0, 2)
    process = replacement("pull", "run", replacement.run, "--resume", "--json")
    assert process.json["checkpoint"].endswith("step_1")
    assert "step_2 is damaged or gone" in process.output

    nodes[1].push()
    expected_hashes = hash_shards(job=0, step=1, count=2) | hash_shards(job=0, step=2, count=2)
    assert hash_archived_shards(nodes[0]) == expected_hashes


def test_resume_refuses_lost_only_checkpoint_until_push_repairs_it(local_destination):
    nodes = create_nodes(local_destination, 2)
    save_and_push(nodes, 1)
    delete_part(local_destination, "step_1/model_rank1.pt")

    output = nodes[0]("run", nodes[0].run, "--resume", "--", *ECHO_CHECKPOINT_COMMAND, status=1).output
    assert "damaged or gone" in output
    assert TRAINER_MARKER not in output

    nodes[1].push()
    assert nodes[0].resume() == "step_1"


def test_unsent_shards_of_two_jobs_do_not_form_earlier_checkpoint(local_destination):
    first_job = create_nodes(local_destination, 2)
    second_job = create_nodes(local_destination, 2, job=1)
    save_and_push(first_job, 1)
    first_job[0].save(2)
    for node in second_job:
        node.resume()
    second_job[1].save(2)
    third_job = create_nodes(local_destination, 2, job=2)
    for node in third_job:
        node.resume()
    save_and_push(third_job, 3)

    mixed_nodes = [first_job[0], second_job[1]]
    assert [node.resume() for node in mixed_nodes] == ["step_3", "step_3"]
    for node in mixed_nodes:
        node.push()

    assert 2 not in mixed_nodes[0].get_completeness()
    for node in mixed_nodes:
        assert list(node.run.glob(f".artsync/set-aside/*/{node.get_shard_path(2)}"))


def test_resume_refuses_overwritten_shards_without_step(local_destination):
    nodes = create_nodes(local_destination, 2, shard_path="last/model_rank{node}.pt")
    save_and_push(nodes, 1, keep=None)
    assert "put the step in its name" in nodes[0].save(2, keep=None).push().output

    replacement = SimulatedNode(local_destination, 0, 2)
    output = replacement("run", replacement.run, "--resume", "--", *ECHO_CHECKPOINT_COMMAND, status=1).output
    assert "no complete checkpoint" in output
    assert TRAINER_MARKER not in output


def test_unrelated_run_with_same_name_needs_force_and_keeps_dated_copy(local_destination):
    save_and_push(create_nodes(local_destination, 2), 5)
    unrelated_nodes = create_nodes(local_destination, 2, job=1)
    first_node = unrelated_nodes[0]
    assert TRAINER_MARKER not in first_node("run", first_node.run, "--", *ECHO_COMMAND, status=1).output
    assert "holds another run" in first_node.save(1).push(status=1).output

    for node in unrelated_nodes:
        node.save(1).push("--force")

    (dated_copy,) = list_dated_copies(first_node.user)
    assert hash_archived_shards(first_node) == hash_shards(job=1, step=1, count=2)
    assert hash_archived_shards(first_node, dated_copy) == hash_shards(job=0, step=5, count=2)


def test_directory_keeps_its_node_without_flag_or_run_state(local_destination):
    nodes = create_nodes(local_destination, 2)
    save_and_push(nodes, 1)

    nodes[1].save(2)
    nodes[1].user("push", nodes[1].run)
    shutil.rmtree(nodes[0].run / ".artsync")
    save_and_push(nodes[:1], 2)

    assert nodes[0].get_completeness() == {1: True, 2: True}
    assert nodes[0].user.list_archives() == ["run"]
    assert "is node 1/2" in nodes[1].user("push", nodes[1].run, "--node", "0/2", status=1).output


def test_run_resumes_from_one_machine_to_two_nodes_and_back(local_destination):
    first_machine = SimulatedNode(local_destination, 0, 1).save(1)
    first_machine.user("push", first_machine.run)

    nodes = create_nodes(local_destination, 2, job=1)
    assert [node.resume() for node in nodes] == ["step_1", "step_1"]
    save_and_push(nodes, 2)
    save_and_push(nodes[1:], 3)

    last_user = User(local_destination)
    run = last_user.home / "run"
    process = last_user("run", run, "--resume", "--", *ECHO_CHECKPOINT_COMMAND)
    assert "step_2" in process.stdout_path.read_text()
    assert hash_local_shards(run) == hash_shards(job=1, step=2, count=2)


def test_duplicate_heads_from_drive_listing_lag_are_merged(drive):
    drive.settings.list_lag_seconds = 3600
    nodes = create_nodes("drive:artsync", 3)
    pushes = [node.save(1).start_push() for node in nodes]
    wait_until(lambda: all("Waiting until" in push.output for push in pushes))
    for push in pushes[1:]:
        push.process.kill()
    drive.settings.list_lag_seconds = 0

    assert pushes[0].wait().status == 0
    assert hash_archived_shards(nodes[0]) == hash_shards(job=0, step=1, count=3)

    save_and_push(nodes, 2)
    assert "duplicate files" not in nodes[1].user("ls").output
    assert nodes[1].user.list_archives() == ["run"]
    assert nodes[2].get_completeness() == {1: True, 2: True}


def test_track_pushes_from_first_rank_of_each_node(local_destination, monkeypatch):
    monkeypatch.setenv("GROUP_WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "0")
    for node_index in (0, 1):
        monkeypatch.setenv("GROUP_RANK", str(node_index))
        monkeypatch.setenv("RANK", str(node_index * 2))
        with artsync.track(f"{node_index}/run", node="auto", resume=True) as run:
            assert run.checkpoint is None
            write_files(run.dir, {f"step_1/model_rank{node_index}.pt": make_shard(job=0, step=1, index=node_index)})

    for local_rank in ("1", "0"):
        monkeypatch.setenv("LOCAL_RANK", local_rank)
        with artsync.track("new/run", name="run", node="1/2", resume=True) as run:
            assert run.checkpoint == Path("new/run/step_1").absolute()
    assert hash_local_shards("new/run") == hash_shards(job=0, step=1, count=2)


def test_push_without_node_flag_warns_about_missing_shards(local_user):
    write_files("run", {f"checkpoint-{step}/model-00001-of-00002.pt": make_torch_file(step) for step in (1, 2)})

    output = local_user("push", "run").output

    assert "checkpoint-2" in output
    assert "--node" in output
    assert "has no complete checkpoint" in local_user("pull", "run", "restored").output


@pytest.mark.parametrize(
    "environment",
    [
        {"SLURM_NODEID": "1", "SLURM_JOB_NUM_NODES": "4", "SLURM_STEP_NUM_NODES": "3"},
        {"GROUP_RANK": "1", "GROUP_WORLD_SIZE": "3", "SLURM_NODEID": "0", "SLURM_NNODES": "3"},
        {"JOB_COMPLETION_INDEX": "1", "NNODES": "3"},
        {"PET_NODE_RANK": "1", "PET_NNODES": "3"},
    ],
)
def test_auto_reads_launcher_environment(monkeypatch, environment):
    monkeypatch.setattr(os, "environ", environment)
    assert parse_node("auto") == Node(1, 3)


@pytest.mark.parametrize("text", ["2/2", "1", "-1/2", "auto"])
def test_invalid_node_is_rejected(monkeypatch, text):
    monkeypatch.setattr(os, "environ", {"JOB_COMPLETION_INDEX": "1"})
    with pytest.raises(ValueError, match="I/N"):
        parse_node(text)


def test_slurm_recipe_resumes_every_node(local_destination, monkeypatch):
    Path("model.pt").write_bytes(make_torch_file())
    scripts = {
        "artsync": f'exec {shlex.join(ARTSYNC_COMMAND)} "$@"',
        "scontrol": "echo first; echo second",
        "srun": 'for n in 0 1; do HOME=$PWD/$JOB$n LOCAL_DISK=$JOB$n SLURM_NODEID=$n "$@" || exit; done',
        "torchrun": 'echo "$2 ${8##*/}"; mkdir -p "$7/step_$JOB"; cp model.pt "$7/step_$JOB/model_rank${2#*=}.pt"',
    }
    bin_directory = write_files("bin", {name: f"#!/bin/sh\n{script}\n" for name, script in scripts.items()})
    for script_path in bin_directory.iterdir():
        script_path.chmod(0o755)
    monkeypatch.setenv("PATH", f"{bin_directory.absolute()}:{os.environ['PATH']}")
    environment = os.environ | {
        "SLURM_JOB_NAME": "run",
        "SLURM_JOB_NUM_NODES": "2",
        "SLURM_JOB_NODELIST": "node[0-1]",
        "USER": "user",
    }
    command = ["bash", PROJECT_DIRECTORY / "deploy/slurm-nodes.sh", "train.py", "{run}", "{checkpoint}"]

    subprocess.check_output(command, env=environment | {"JOB": "1"})
    output = subprocess.check_output(command, env=environment | {"JOB": "2"}, text=True)

    assert "--node-rank=0 step_1" in output
    assert "--node-rank=1 step_1" in output
