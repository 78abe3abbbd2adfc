"""Completeness is decided by a checkpoint's commit record first, and then by comparison with its siblings."""

import pickle

import pytest
from checkpoint_fixtures import writers
from checkpoint_fixtures.layouts import build_contents, build_tree, get_removed_files
from checkpoint_fixtures.more_layouts import expand_templates
from checkpoint_fixtures.shards import SHARD_LAYOUTS, write_shards
from checkpoint_fixtures.trees import build_catalog, scan_tree

from artsync._checkpoints import find_checkpoints, is_save_marker, list_inference_files
from artsync._workspace.cleanup_plan import plan_keep_last


def build_catalog_from_templates(templates):
    return find_checkpoints(build_tree(build_contents({"files": list(expand_templates(templates))})))


@pytest.mark.parametrize("ranks", [2, 8])
@pytest.mark.parametrize("subdirectory", ["", "model"])
def test_sharded_checkpoint_with_changed_rank_count_is_complete(tmp_path, ranks, subdirectory):
    for step, rank_count in ((100, 4), (200, 4), (300, ranks)):
        writers.write_distributed(tmp_path / f"step_{step}" / subdirectory, bytes(40_000 // rank_count), rank_count)
        for rank in range(rank_count):
            writers.write_torch_data(tmp_path / f"step_{step}/rng_state_{rank}.pt", {})
    assert build_catalog(tmp_path).latest.step == 300
    (tmp_path / "step_300/rng_state_1.pt").unlink()
    assert build_catalog(tmp_path).latest.step == (200 if ranks == 2 else 300)


@pytest.mark.parametrize("kind", SHARD_LAYOUTS)
@pytest.mark.parametrize(
    ("ranks", "local_rank_count", "has_pointer", "is_complete"),
    [(2, 2, True, True), (1, 1, True, True), (2, 2, False, False), (4, 2, True, False), (3, 2, True, False)],
    ids=["two ranks", "one rank", "not committed", "one node's share", "a share of fewer ranks"],
)
def test_fewer_shards_are_complete_only_if_committed_and_full_size(
    tmp_path, kind, ranks, local_rank_count, has_pointer, is_complete
):
    for step in (100, 200):
        write_shards(tmp_path, kind, step, 4)
    write_shards(tmp_path, kind, 300, ranks, local_rank_count, has_pointer)
    catalog = build_catalog(tmp_path)
    assert catalog.latest.step == (300 if is_complete else 200)
    assert catalog.checkpoints[-1].complete == is_complete
    assert not any("200" in path for path in get_removed_files(scan_tree(tmp_path), catalog))


def test_per_rank_metadata_is_required_for_every_rank(tmp_path):
    for rank in (0, 1):
        shard = writers.write_torch_data(tmp_path / f"step_100/__{rank}_0.distcp", 0)
        metadata_path = writers.write_file(tmp_path / f"step_100/__{rank}.metadata", pickle.dumps([shard.name]))
    assert build_catalog(tmp_path).latest.step == 100
    metadata_path.unlink()
    assert build_catalog(tmp_path).latest is None


@pytest.mark.parametrize(("size", "latest"), [(20_000, 200), (10_000, 100)], ids=["fewer", "two have not begun"])
def test_per_rank_commit_with_fewer_ranks_is_checked_by_size(tmp_path, size, latest):
    for step, ranks, shard_size in ((100, 4, 10_000), (200, 2, size)):
        for rank in range(ranks):
            shard = writers.write_torch_data(tmp_path / f"step_{step}/__{rank}_0.distcp", 0, bytes(shard_size))
            writers.write_file(shard.with_name(f"__{rank}.metadata"), pickle.dumps([shard.name]))
    assert build_catalog(tmp_path).latest.step == latest


def test_orbax_checkpoint_with_empty_file_is_complete(tmp_path):
    writers.write_file(writers.write_orbax(tmp_path, 100) / "orbax.checkpoint", "")
    assert build_catalog(tmp_path).latest.step == 100


ACCELERATE_TEMPLATE = "checkpoint_{0}/[model.safetensors,optimizer.bin:torch] checkpoint_{0}/random_states_[{1}].pkl "
STEPS_TEMPLATE = "step-[100,200]/[policy,optimizer,scheduler].pt "
ZERO_TEMPLATE = (
    "global_step5/zero_pp_rank_[0,1,2,3]_mp_rank_00_model_states.pt global_step5/bf16_zero_pp_rank_[{}]_mp_rank_00"
)


@pytest.mark.parametrize(
    ("files", "latest"),
    [
        (ACCELERATE_TEMPLATE.format(1, "0,1,2,3") + ACCELERATE_TEMPLATE.format(2, "0,1"), "checkpoint_2"),
        (STEPS_TEMPLATE + "LATEST/policy.pt", "step-200"),
        (STEPS_TEMPLATE + "LATEST/[policy,optimizer,scheduler].pt", "LATEST"),
        (STEPS_TEMPLATE + "final/policy.pt", "final"),
        (ZERO_TEMPLATE.format("0") + "_optim_states.pt", None),
        (ZERO_TEMPLATE.format("0,1,2,3") + "_optim_states.pt", "global_step5"),
        ("latest_checkpointed_iteration.txt:text:release iter_0000010/mp_rank_00/model_optim_rng.pt", None),
        ("model.pt.ep[1,1.200,1.400,2,2.200,2.1000]:torch", "model.pt.ep2.1000"),
        ("model.pt.latest:torch", "model.pt.latest"),
        ("checkpoints/run.xyz:torch", "checkpoints/run.xyz"),
    ],
)
def test_incomplete_checkpoint_is_not_latest(files, latest):
    checkpoint = build_catalog_from_templates(files).latest
    assert (checkpoint and checkpoint.path) == latest


def test_latest_is_last_step_within_last_epoch(tmp_path):
    saves = {".ep1": (1, None), ".ep1.400": (1, 400), ".ep2": (2, None), ".ep2.200": (2, 200), "": (2, 200)}
    for index, (suffix, (epoch, step)) in enumerate(saves.items()):
        state = {"epoch": epoch, "step": step, "total_step": 450 * epoch + (step or 0)}
        writers.set_mtime(writers.write_torch(tmp_path / f"model.pt{suffix}", **state), 600 * index)
    assert build_catalog(tmp_path).latest.path in ("model.pt", "model.pt.ep2.200")


def test_file_with_unknown_suffix_is_validated_by_content(tmp_path):
    writers.write_torch(tmp_path / "step_1/model.pt")
    writers.truncate_file(writers.write_torch(tmp_path / "step_1/optimizer.dat"))
    assert [checkpoint.complete for checkpoint in build_catalog(tmp_path).checkpoints] == [False]


def test_in_progress_markers_are_recognized():
    markers = [
        "step_5/.incomplete",
        "checkpoint-5/checkpoint-is-incomplete.txt",
        "step=5-last-unfinished",
        "a/INCOMPLETE",
    ]
    other_paths = ["incomplete_rows.txt", "tasks_unfinished.txt", "incomplete/a"]
    assert list(filter(is_save_marker, markers + other_paths)) == markers


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("metrics.csv", "step,val_loss\n100,0.5\n200,0.1\n300,0.3\n400,0.4\n"),
        ("progress.tsv", "epoch\titer\tval/loss\n1\t100\t0.5\n1\t150\t0.01\n2\t200\t0.1\n3\t300\t\n"),
        ("log.csv", "step,val_loss\n200,0.9\n300,0.05\n200,0.1\n300,0.3\n"),
        ("metrics.jsonl", '{"step": 200, "val_loss": 0.1}\n{"step": 300, "val_loss": 0.3}\n{"ste'),
    ],
)
def test_cleanup_keeps_best_checkpoint_from_metrics_table(tmp_path, name, table):
    for step in (100, 200, 300, 400):
        writers.write_torch(tmp_path / f"saves/model_{step}.pt")
    writers.write_file(tmp_path / name, table)
    catalog = build_catalog(tmp_path, ("val_loss", "min"))
    assert catalog.best.step == 200
    assert catalog.best.score == 0.1
    assert get_removed_files(scan_tree(tmp_path), catalog) == {"saves/model_100.pt", "saves/model_300.pt"}
    plan = plan_keep_last(scan_tree(tmp_path), build_catalog(tmp_path, ("acc", "max")), 1)
    assert plan[0].reason == "not in the last 1; the best by acc cannot be told"


def test_ambiguous_epoch_base_keeps_both_best_candidates(tmp_path):
    for epoch in (1, 2, 3, 4):
        writers.write_torch(tmp_path / f"epoch_{epoch}.pt")
    writers.write_file(tmp_path / "metrics.csv", "epoch,val_loss\n0,0.5\n1,0.1\n2,0.3\n3,0.4\n4,0.4\n")
    assert get_removed_files(scan_tree(tmp_path), build_catalog(tmp_path, ("val_loss", "min"))) == {"epoch_3.pt"}


@pytest.mark.parametrize(
    ("kept", "dropped"),
    [
        ("step_5/[model.safetensors,config.json,tokenizer.json]", "step_5/[optimizer.pt,scheduler.pt,rng_state.pth]"),
        ("opt_model_5.pt", "opt_model_5.optim:torch"),
        ("[G,D]_5.pth", "training_states/5.state:torch"),
        ("step_5/mp_rank_00/model_optim_rng.pt", ""),
        ("step_5/zero_pp_rank_0_mp_rank_00_[model,optim]_states.pt", ""),
    ],
)
def test_inference_files_exclude_training_state(kept, dropped):
    assert set(list_inference_files(build_catalog_from_templates(f"{kept} {dropped}").latest)) == {
        path for path, _ in expand_templates(kept)
    }
