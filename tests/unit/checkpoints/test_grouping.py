"""Grouping of files into the checkpoint of one step, and the dependencies that resuming needs."""

import io
import pickle
import time

import pytest
from checkpoint_fixtures import writers
from checkpoint_fixtures.layouts import build_contents, build_tree, get_removed_files
from checkpoint_fixtures.more_layouts import expand_templates
from checkpoint_fixtures.trees import build_catalog, fail_on_open, scan_tree
from support import IS_EXHAUSTIVE

from artsync._checkpoints import build_pointer_files, check_pattern, find_checkpoints, find_final_trainer_state, weights
from artsync._tree import Entry, Tree, add_parent_directories


def build_tree_from_templates(templates):
    return build_tree(build_contents({"files": list(expand_templates(templates))}))


def expand_paths(templates):
    return {path for path, _ in expand_templates(templates)}


@pytest.mark.parametrize(
    ("files", "expected_removed"),
    [
        ("coarse_1.pt fine_1.pt coarse_2.pt fine_2.pt coarse_3.pt", "[coarse,fine]_1.pt"),
        ("cats_epoch_[1,2,3].pt dogs_epoch_[1,2].pt", "cats_epoch_[1,2].pt dogs_epoch_1.pt"),
        ("teacher/epoch_[1,2,3].pt student/epoch_[1,2].pt", "teacher/epoch_[1,2].pt student/epoch_1.pt"),
        ("[model,optim]_fold0_epoch[1,2].pt [model,optim]_fold1_epoch1.pt", "[model,optim]_fold0_epoch1.pt"),
        ("ckpt_1.pt ckpt_1/optimizer.pt ckpt_2.pt ckpt_2/optimizer.pt ckpt_3.pt", "ckpt_1.pt ckpt_1/optimizer.pt"),
        ("model_1.pt metrics_1.json model_1.png attention_1.pkl model_2.pt", "model_1.pt"),
        ("buffer_[1,2,3,4,5,6].npz model_[2,6].pt", "model_2.pt"),
        ("model_1.pt optim_1.pt model_[2,3,4].pt", "model_[2,3].pt"),
        ("iter_1/checkpoint-[5,10]/model.pt iter_2/checkpoint-5/model.pt", "iter_1/checkpoint-5/model.pt"),
        ("step_1/eval_results.json step_[1,2]/model.pt", "step_1/[model.pt,eval_results.json]"),
        ("bs32_epoch[10,20]/model.pt mnist_000[1,2]/model.pt [42,1234]/model.pt", ""),
        ("step_[10,20]/checkpoint_[0,1].pt", "step_10/checkpoint_[0,1].pt"),
        ("0[1,2]000/checkpoint_[0,1].pt latest:text:02000", "01000/checkpoint_[0,1].pt"),
        ("epoch_1/global_step9/model.pt epoch_2/global_step18/model.pt", "epoch_1/global_step9/model.pt"),
        ("ckpt_1/epoch_9.pt ckpt_2/epoch_5.pt epoch_[50,90]/[best,last].pt", ""),
        ("model_[1,2,3].pt last_eval_step.txt:text:1", "model_[1,2].pt"),
        ("model_[0,1,2].pkl model_predictions/epoch_[1,2].npz", ""),
        ("ckpt.pt.[0,1]:torch", ""),
        ("[10,20,42]/[model,optimizer].pt", ""),
        ("42/model_[1,2].pt 43/model_1.pt", "42/model_1.pt"),
        ("model_[100,200].stl params/[100,101]", ""),
        ("model_scores_[100,200].pkl model_[100,200].zip:npz", ""),
        ("epoch_[1,2]/predictions.pt", ""),
        ("[1,2].ckpt [1,2].hyps:text:Übung", "1.ckpt"),
        ("step_[1,2].odd:torch logits_step_[1,2].odd:torch", "step_1.odd"),
        ("eval/epoch_[1,2].pt", ""),
        ("[all,best]/epoch_1.pt [all,best]/epoch_2.pt all/epoch_3.pt", "all/epoch_[1,2].pt"),
        ("[cam,pose]/ckpt_1.pt cam/ckpt_2.pt", ""),
        ("[actor,qf1,qf2]_10.pt [actor,qf1,qf2]_20.pt actor_30.pt", "[actor,qf1,qf2]_10.pt"),
        (
            "[actor,critic_1,critic_2]_10.pt [actor,critic_1,critic_2]_20.pt actor_30.pt",
            "[actor,critic_1,critic_2]_10.pt",
        ),
        ("[cnn,lstm,reward_net]_10.pt [cnn,lstm,reward_net]_20.pt cnn_30.pt", "[cnn,lstm,reward_net]_10.pt"),
        ("cifar10_epoch[1,2].pt cifar100_epoch[1,2,3].pt", "cifar10_epoch1.pt cifar100_epoch[1,2].pt"),
        ("epoch=[1,2]-val/loss=0.5.ckpt epoch=3-val/loss=0.4.ckpt", "epoch=2-val/loss=0.5.ckpt"),
        ("step=1.ckpt step=2[-unfinished:text:,.ckpt]", ""),
        ("cats_1.pt cats_2.pt ema_2.pt cats_[3,4,5].pt ema_5.pt", "cats_[1,2,3,4].pt ema_2.pt"),
        ("cats_epoch_[1,2]/[model.pt,train.log] ckpt_[1,2]/best.pt:torch ckpt_[1,2]/last.pt", ""),
        ("000[1,2]-baseline/model.pt model_[0,1]/[model,optimizer].pt", ""),
        ("model_grads_[1,2].pt checkpoint-[1,2]/samples/model.png", ""),
        ("model_1.pt data_1.pt model_2.pt data_2.pt", "model_1.pt"),
        ("[epoch_1,step_1].pt [epoch_2,step_2].pt epoch_3.pt", "epoch_[1,2].pt step_1.pt"),
        ("step_[1,2]/[model,log_alpha].pt step_3/model.pt", "step_1/[model,log_alpha].pt"),
        (
            "[model,lr_scheduler]/step_1.pt [model,lr_scheduler]/step_2.pt model/step_3.pt",
            "[model,lr_scheduler]/step_1.pt",
        ),
        ("model/step_1.pt opt/step_1.pkl model/step_2.pt opt/step_2.pkl", "model/step_1.pt opt/step_1.pkl"),
        ("step_1.[pt,pkl] step_2.[pt,pkl]", "step_1.pt"),
        ("cats_[500,1000]/[model,optimizer].pt", ""),
        ("cats_[500,1000]/model_[1,2].pt", "cats_[500,1000]/model_1.pt"),
        ("submission_[100,200].zip", ""),
        ("step_[1,2]/shard_[0,1]/0.npz", ""),
        ("[cam,pose]/ckpt_1.pt [cam,pose]/ckpt_2.pt cam/ckpt_3.pt", "[cam,pose]/ckpt_1.pt"),
        ("seed[1,2]/ckpt_1.pt seed[1,2]/ckpt_2.pt seed1/ckpt_3.pt", "seed[1,2]/ckpt_1.pt seed1/ckpt_2.pt"),
        ("model_1.pt buffer/transitions_1.pkl model_2.pt buffer/transitions_2.pkl", "model_1.pt"),
        ("test-00000[1,2].safetensors test.safetensors", "test-000001.safetensors"),
        ("my_data_style-00000[1,2].safetensors", "my_data_style-000001.safetensors"),
    ],
)
def test_cleanup_removes_only_superseded_steps(files, expected_removed):
    tree = build_tree_from_templates(files)
    assert get_removed_files(tree, find_checkpoints(tree)) == expand_paths(expected_removed)


@pytest.mark.parametrize(
    "files",
    [
        "step_1/model_world_size_2_rank_1.pt",
        "model_1_world_size_2_rank_0.pt",
        "global_step_1/actor/[model,optim]_world_size_1_rank_0.pt",
        "global_step1/mp_rank_00_model_states.pt",
        "iter_0000001/mp_rank_00/model_optim_rng.pt",
        "checkpoint-1/[model.safetensors,optimizer.bin:torch,scheduler.bin:torch]",
        "checkpoint-1/[config.json,model.safetensors]",
        "checkpoints/000100/pretrained_model/[model.safetensors,train_config.json]",
        "step100-tmp/model.pt",
    ],
)
def test_partially_written_first_checkpoint_is_incomplete(files):
    assert [checkpoint.complete for checkpoint in find_checkpoints(build_tree_from_templates(files)).checkpoints] == [
        False
    ]


@pytest.mark.parametrize(
    ("files", "expected_dependencies"),
    [
        ("model_[1,2].pt optimizer.pt config.yaml predictions.pkl", "optimizer.pt"),
        ("model_1.pt optim_1.pt model_[2,3].pt", "[model,optim]_1.pt"),
        ("model_500_[0,1].pt model_1000_[0,1].pt", "model_1000_0.pt"),
        ("model_1.pt vars_1.npy model_2.pt vars_2.npy", "vars_2.npy"),
        ("step_[1,2]/model.pt last:link:step_2", "last"),
        ("a/model_[1,2].pt b/optimizer.pt", ""),
        ("init.pt train.bin model_[1,2].pt tracker.json", "tracker.json"),
        ("model_[1,2].pt iter.txt log.txt events.out.tfevents.17.v2 preds_2.npy", "iter.txt"),
        ("init.pt epoch_[1,2].pt head.pt last.pt", "head.pt"),
        ("Hopper-v4.zip Hopper-v4/[config.yml,vecnormalize.pkl]", "Hopper-v4/vecnormalize.pkl"),
        ("model_[1,2].pt DONE:text:", ""),
    ],
)
def test_latest_lists_its_dependencies(files, expected_dependencies):
    assert set(find_checkpoints(build_tree_from_templates(files)).latest.dependencies) == expand_paths(
        expected_dependencies
    )


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [("20", "10"), ("step_20", "step_10"), ("out/step_20", "out/step_10"), ("/old/step_20", "/new/step_10")],
)
def test_rebuilt_pointer_keeps_its_format(text, expected_text):
    tree = build_tree_from_templates(f"step_[10,20]/model.pt latest.txt:text:{text}")
    assert build_pointer_files(tree, find_checkpoints(tree).checkpoints[0], "/new") == {
        "latest.txt": expected_text.encode()
    }


@pytest.mark.parametrize(
    ("files", "latest"),
    [
        ("style-000001-state/[model,optimizer].pt style-state/[model,optimizer].pt", "style-state"),
        ("model.pt model_[1,2].pt", "model_2.pt"),
        ("model_12.pt best_epoch_10.pt", "model_12.pt"),
        ("policy_[1,2].pkl loss_epoch_3.pkl", "policy_2.pkl"),
        ("cats_[500,1000]/[model,optimizer].pt cats_1500/model.pt", "cats_1000"),
        ("ppo_cartpole.zip", "ppo_cartpole.zip"),
        ("rl_model_[500,1000]_steps.zip Hopper-v4.zip best_model.zip", "Hopper-v4.zip"),
        ("adapters.npz results.npz", "adapters.npz"),
        ("kmeans_10000.pt iteration_[500,1000].pt", "iteration_1000.pt"),
        ("step_500/[model,optimizer].pt lora/000500/lora.safetensors", "step_500"),
        ("ckpt/last.pt a.log b.log c.log eval/model.pt", "ckpt/last.pt"),
    ],
)
def test_latest_is_selected_by_name_and_write_order(files, latest):
    assert find_checkpoints(build_tree_from_templates(files)).latest.path == latest


def test_second_tracker_file_is_pointer_and_dependency():
    saves = "iter_000000[1,2]/mp_rank_00/model_optim_rng.pt"
    catalog = find_checkpoints(
        build_tree_from_templates(f"{saves} latest_checkpointed_iteration.txt:text:2 latest_train_state.pt")
    )
    assert [checkpoint.path for checkpoint in catalog.checkpoints] == ["iter_0000001", "iter_0000002"]
    assert catalog.latest.dependencies == ("latest_train_state.pt",)
    assert "latest_train_state.pt" in catalog.pointers


def test_file_containing_only_step_number_is_not_checkpoint():
    catalog = find_checkpoints(build_tree_from_templates("[10,20].ckpt latest.ckpt:text:10"))
    assert [checkpoint.path for checkpoint in catalog.checkpoints] == ["10.ckpt", "20.ckpt"]
    assert catalog.latest.step == 10


def test_saved_model_export_is_not_checkpoint(tmp_path):
    writers.write_tensorflow(tmp_path / "export" / "variables" / "variables")
    writers.write_file(tmp_path / "export" / "saved_model.pb", "1")
    assert build_catalog(tmp_path).checkpoints == ()


def test_export_beside_trainer_checkpoints_is_neither_latest_nor_removed(tmp_path):
    writers.write_huggingface(tmp_path, 5)
    for step in (100, 200):
        writers.write_safetensors(tmp_path / f"step_{step}" / "model.safetensors")
    catalog = build_catalog(tmp_path)
    assert catalog.latest.path == "checkpoint-5"
    assert get_removed_files(scan_tree(tmp_path), catalog) == set()


def test_smaller_unnumbered_file_is_not_latest():
    contents = build_contents({"files": list(expand_templates("ngp_ep000[1,2].ckpt:bytes ngp.ckpt:bytes"))})
    assert find_checkpoints(build_tree(contents)).latest.path == "ngp.ckpt"
    assert (
        find_checkpoints(build_tree(contents | {"ngp.ckpt": contents["ngp.ckpt"][:700]})).latest.path
        == "ngp_ep0002.ckpt"
    )


def test_series_name_is_stable_across_steps():
    states = ("[G,D]_1.pt", "[G,D]_[1,2].pt", "[G,D]_2.pt D_3.pt", "[G,D]_9.pt")
    assert (
        len(
            {
                checkpoint.series
                for files in states
                for checkpoint in find_checkpoints(build_tree_from_templates(files)).checkpoints
            }
        )
        == 1
    )


def test_unknown_format_completeness_uses_file_size(tmp_path):
    for step, size in ((1, 4000), (2, 4000), (3, 3990)):
        writers.write_file(tmp_path / f"checkpoint_{step}", b"\1" * size)
    assert build_catalog(tmp_path).latest.step == 3
    assert list(build_catalog(tmp_path).keep_reasons) == ["checkpoint_2"]
    writers.truncate_file(tmp_path / "checkpoint_3")
    assert build_catalog(tmp_path).latest.step == 2


def test_truncated_msgpack_file_is_incomplete():
    data = b"\x82\xa4step\xcd\x01\x00\xa6params\x81\xa6kernel\xc7\x20\x01" + bytes(32)
    complete_sizes = [
        size for size in range(len(data) + 1) if weights.probe_file(io.BytesIO(data[:size]), size)["whole"]
    ]
    assert complete_sizes == [len(data)]


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("value", [{"w": b"1" * 50}, ([1.0] * 9, "x" * 20), ["x" * 20] * 2])
def test_pickle_is_complete_only_with_last_byte(value, protocol):
    data = pickle.dumps(value, protocol)
    assert [weights.probe_file(io.BytesIO(prefix), len(prefix))["whole"] for prefix in (data, data[:-1])] == [
        True,
        False,
    ]


def test_archive_without_newer_probe_results_is_listed_without_download():
    tree = build_tree_from_templates("model_[1,2].pt optim_[1,2].pt saves/network-snapshot-00000[1,2].pkl")
    entries = {path: entry._replace(digest="0" * 64) for path, entry in tree.entries.items()}
    probe_results = {
        f"model_{step}.pt": {"weights": {"kind": "torch", "whole": step == 1, "model": True}} for step in (1, 2)
    }
    checkpoints = find_checkpoints(Tree(entries, fail_on_open, probe_results=probe_results)).checkpoints
    assert [(checkpoint.step, checkpoint.complete) for checkpoint in checkpoints] == [
        (1, True),
        (2, False),
        (1, True),
        (2, True),
    ]


def test_legacy_trainer_state_gives_best_but_no_completion():
    tree = build_tree_from_templates("checkpoint-[5,10]/[model.safetensors,trainer_state.json]")
    entries = {path: entry._replace(digest="0" * 64) for path, entry in tree.entries.items()}
    state = {"best": "out/checkpoint-5", "ended": True, "metrics": {}}
    probe_results = {f"checkpoint-{step}/trainer_state.json": {"hf-state": state | {"step": step}} for step in (5, 10)}
    archived_tree = Tree(entries, fail_on_open, probe_results=probe_results)

    catalog = find_checkpoints(archived_tree)

    assert catalog.latest.step == 10
    assert catalog.best.step == 5
    assert find_final_trainer_state(archived_tree) is None


@pytest.mark.parametrize("template", ["state_{}.npz", "episode_{}.pkl", "step_{}/obs.npz", "step_1/buffer/{}.npz"])
def test_many_data_files_need_little_time_and_few_probes(template):
    model = build_contents({"files": [("model.pt", "torch")]})["model.pt"]
    files = [*map(template.format, range(2, 25_000 if IS_EXHAUSTIVE else 8000)), "ckpt/model_1.pt", "step_1/model.pt"]
    entries = {path: Entry(path, "file", len(model)) for path in files}
    add_parent_directories(entries)
    tree = Tree(entries, lambda path: io.BytesIO(model if path.endswith(".pt") else pickle.dumps([0] * 99)))
    start_time = time.process_time()
    assert len(find_checkpoints(tree).checkpoints) <= 2
    assert time.process_time() - start_time < 5
    assert len(tree.probe_results) < 10


def test_patterns_group_files_by_step():
    tree = build_tree_from_templates("dump/r[7,8,9].dat mem/a_[7,8]/x.raw model_500.pt")
    catalog = find_checkpoints(tree, patterns=["dump/r{step}.dat", "mem/*_{step}"])
    assert catalog.latest.step == 8
    assert catalog.latest.files == ("dump/r8.dat", "mem/a_8/x.raw")
    assert get_removed_files(tree, catalog) == {"dump/r7.dat", "mem/a_7/x.raw"}


@pytest.mark.parametrize(
    ("files", "pattern", "expected_removed"),
    [
        ("model_[100,200]_[0,1].pt", "model_{step}_*.pt", "model_100_[0,1].pt"),
        ("checkpoints/[0,1]/model.pt", "checkpoints/{step}", "checkpoints/0/model.pt"),
        ("step_[1,2]/[model.pt,notes.txt]", "step_{step}/model.pt", "step_1/model.pt"),
        ("r[1,2]/checkpoint-[5,6]/model.pt", "r{step}", "r1/checkpoint-[5,6]/model.pt"),
        ("w[11,12].pt", "*{step}.pt", "w11.pt"),
    ],
)
def test_pattern_overrides_detection_rules(files, pattern, expected_removed):
    tree = build_tree_from_templates(files)
    assert get_removed_files(tree, find_checkpoints(tree, patterns=[pattern])) == expand_paths(expected_removed)


def test_pattern_preserves_format_validation_and_pointers(tmp_path):
    for step in (1, 2):
        writers.write_tensorflow(tmp_path / f"ckpt-{step}")
    writers.truncate_file(tmp_path / "ckpt-2.index")
    tree = build_tree({path.name: path.read_bytes() for path in sorted(tmp_path.glob("ckpt*"))})
    latest = find_checkpoints(tree, patterns=["ckpt-{step}.*"]).latest
    assert latest.path == "ckpt-1"
    assert list(build_pointer_files(tree, latest)) == ["checkpoint"]


@pytest.mark.parametrize(
    "text", ["model.pt", "/runs/{step}", "../{step}", "{epoch}_{step}", "**/{step}", "{step}{step}"]
)
def test_invalid_pattern_is_rejected(text):
    with pytest.raises(ValueError, match=r"\. (Put|Start|Write) "):
        check_pattern(text)


def test_pattern_is_normalized():
    assert check_pattern(" ./saves/it{step}/ ") == "saves/it{step}"
