"""Selection of latest, best, series and kept checkpoints in restarted, copied or unusually named runs."""

import time

import pytest
from checkpoint_fixtures import writers
from checkpoint_fixtures.trees import build_catalog, fail_on_open, scan_tree

from artsync._checkpoints import find_checkpoints
from artsync._tree import PAIRED_CHECKPOINTS_DIRECTORY, Entry, Tree


def build_catalog_from_names(root, names, best_metric=None):
    for name in names.split():
        writers.write_torch(root / name)
    return build_catalog(writers.set_mtime(root, 1000), best_metric)


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("resnet50.pt", None),
        ("vit_b_16.pt", None),
        ("llama_7b.pt", None),
        ("model-v2.pt", None),
        ("model_fold3.pt", None),
        ("model_seed_42.pt", None),
        ("model_2024-01-05_12-30-00.pt", None),
        ("model_1704457800.pt", None),
        ("best_acc_0.93.pt", None),
        ("resnet50_epoch_7.pt", 7),
        ("resnet50_7.pt", 7),
        ("resnet_1000.pt", 1000),
        ("unet_small_30.pt", 30),
        ("model_7_seed42.pt", 7),
        ("model7.pt", 7),
        ("model.7.pt", 7),
        ("7_net_G.pth", 7),
        ("model_20k.pt", 20000),
        ("rl_model_1000_steps.pt", 1000),
        ("model_10000000.pt", 10000000),
        ("epoch=3-step=80-v1.ckpt", 80),
        ("epoch=3-val_loss=0.25.ckpt", 3),
        ("ep1-ba200-rank0.pt", 200),
        ("best_top1_acc_epoch_12.pth", 12),
        ("model_lr1e-4_bs32_e5.pt", 5),
        ("checkpoint_20240105_epoch2.pt", 2),
    ],
)
def test_step_is_parsed_from_name(tmp_path, name, step):
    assert build_catalog_from_names(tmp_path, name).latest.step == step


@pytest.mark.parametrize(
    ("names", "latest"),
    [
        ("model_9.pt model_10.pt best.pt", "model_10.pt"),
        ("model_9.pt model_final.pt", "model_final.pt"),
        ("model_9.pt best_model_12.pt", "best_model_12.pt"),
        ("last.ckpt last-v1.ckpt last-v2.ckpt", "last-v2.ckpt"),
        ("epoch2_iter900.pt epoch3_iter10.pt", "epoch3_iter10.pt"),
        ("checkpoint_2_900.pt checkpoint_3_10.pt", "checkpoint_3_10.pt"),
        ("model_2024-01-05.pt model_2024-02-01.pt", "model_2024-02-01.pt"),
        ("version_9/epoch=7.ckpt version_10/epoch=1.ckpt", "version_10/epoch=1.ckpt"),
        ("all/epoch_10.pt best/epoch_3.pt", "all/epoch_10.pt"),
        ("model_3.pt model_4.tmp.pt", "model_3.pt"),
        ("model_3.pt pretrained/model_900.pt", "model_3.pt"),
        ("model_3.pt .artsync/collected/model_900.pt", "model_3.pt"),
        (f"model_3.pt {PAIRED_CHECKPOINTS_DIRECTORY}/model_4.pt", f"{PAIRED_CHECKPOINTS_DIRECTORY}/model_4.pt"),
        (f"model_4.pt {PAIRED_CHECKPOINTS_DIRECTORY}/model_4.pt", "model_4.pt"),
        ("model_1.pt optim_1.pt model_2.pt", "model_1.pt"),
        ("model_1.pt model_2.pt ema_2.pt model_3.pt", "model_3.pt"),
        ("1_net_G_A.pth 1_net_D_A.pth latest_net_G_A.pth latest_net_D_A.pth", "latest_net_G_A.pth"),
        ("1_net_G.pth 1_net_D.pth latest_net_G.pth", "1_net_G.pth"),
        ("ckpt_1_rank0.pt ckpt_1_rank1.pt ckpt_2_rank0.pt", "ckpt_1_rank0.pt"),
    ],
)
def test_latest_is_selected_by_name(tmp_path, names, latest):
    assert build_catalog_from_names(tmp_path, names).latest.path == latest


@pytest.mark.parametrize(
    ("names", "best_metric", "best"),
    [
        ("model_1.pt model_best.pt", None, "model_best.pt"),
        ("best_epoch_3.pt best_epoch_12.pt", None, "best_epoch_12.pt"),
        ("best.ckpt best-v1.ckpt", None, "best-v1.ckpt"),
        ("best_model/model.pt step_3/model.pt", None, "best_model"),
        ("best_acc.pt best_loss.pt", None, None),
        ("best_acc.pt best_loss.pt", ("val_loss", "min"), "best_loss.pt"),
        ("best_acc_0.91.pt best_acc_0.85.pt", None, None),
        ("best_acc_0.91.pt best_acc_0.85.pt", ("acc", "max"), "best_acc_0.91.pt"),
        ("e1-val_loss=0.2.ckpt e2-val_loss=0.3.ckpt", None, None),
        ("e1-val_loss=0.2.ckpt e2-val_loss=nan.ckpt", ("val/loss", "min"), "e1-val_loss=0.2.ckpt"),
        ("e1-val_loss=0.2.ckpt e2-val_loss=0.3.ckpt", ("loss", "min"), None),
        ("e1-reward=-3.5.ckpt e2-reward=-9.0.ckpt", ("reward", "max"), "e1-reward=-3.5.ckpt"),
        ("e1-loss-0.2.pt e2-loss-0.3.pt", ("loss", "min"), "e1-loss-0.2.pt"),
        ("epoch=1-kappa=0.7.ckpt epoch=2-kappa=0.3.ckpt", ("kappa", "max"), "epoch=1-kappa=0.7.ckpt"),
    ],
)
def test_best_is_selected_by_name_and_metric(tmp_path, names, best_metric, best):
    catalog = build_catalog_from_names(tmp_path, names, best_metric)
    assert (catalog.best and catalog.best.path) == best


@pytest.mark.parametrize(
    "names",
    [
        "model_seed1_5.pt model_seed2_6.pt",
        "fold_0_epoch_5.pt fold_1_epoch_6.pt",
        "model_lr0.1_5.pt model_lr0.01_6.pt",
        "model_0.1_epoch5.pt model_0.01_epoch5.pt",
        "a/model_5.pt b/model_6.pt",
        "model_5.pt checkpoint_6.pt",
        "resnet_50.pt resnet_101.pt",
        "model_42_5.pt model_43_5.pt",
        "checkpoints/0/model.pt checkpoints/1/model.pt",
    ],
)
def test_unrelated_checkpoints_have_different_series(tmp_path, names):
    assert len({checkpoint.series for checkpoint in build_catalog_from_names(tmp_path, names).checkpoints}) == 2


@pytest.mark.parametrize(
    "name",
    [
        "data/shard_0001.pt",
        "data/0001.pt",
        "features/epoch_1.pt",
        "preds_3.h5",
        "preds_epoch_3.pt",
        "model_outputs_3.pt",
        "embeddings_step_100.pt",
        "rng_state_3.pth",
        "optimizer_3.pt",
        "tokenizer.bin",
        "graph_12.pt",
        "train_000.bin",
        "lib/site-packages/model_1.pth",
    ],
)
def test_data_files_are_not_checkpoints(tmp_path, name):
    writers.write_torch_data(tmp_path / name, {"x": 1})
    assert build_catalog(tmp_path).checkpoints == ()


def test_ambiguous_files_are_kept_and_are_not_latest(tmp_path):
    writers.write_torch(tmp_path / "model_epoch_1.pt")
    for epoch in (2, 3):
        writers.write_torch_data(tmp_path / f"attention_epoch_{epoch}.pt", {"x": 1})
    catalog = build_catalog(tmp_path)
    assert catalog.latest.step == 1
    assert len(catalog.keep_reasons) == 2


def test_metric_minimum_and_maximum_are_kept(tmp_path):
    catalog = build_catalog_from_names(tmp_path, "w.01-0.50.h5 w.02-0.90.h5 w.03-0.10.h5 w.04-0.40.h5 w.05-0.45.h5")
    assert catalog.keep_reasons.keys() == {"w.02-0.90.h5", "w.03-0.10.h5"}


@pytest.mark.parametrize("has_pointer", [False, True])
def test_restart_below_existing_steps_keeps_new_checkpoints(tmp_path, has_pointer):
    for step in (500, 600, 700):
        writers.write_tensorflow(tmp_path / f"ckpt-{step}")
    writers.set_mtime(tmp_path, 1000)
    writers.write_tensorflow(tmp_path / "ckpt-50")
    writers.write_tensorflow(tmp_path / "ckpt-100")
    if has_pointer:
        writers.write_tensorflow_state(tmp_path, "ckpt-50", "ckpt-100")
        writers.set_mtime(tmp_path, 1000)
    catalog = build_catalog(tmp_path)
    assert catalog.latest.step == (100 if has_pointer else 700)
    assert {"ckpt-50", "ckpt-100"} <= {*catalog.keep_reasons, catalog.latest.path}


def test_pointer_into_another_run_is_ignored(tmp_path):
    for run, step in (("run", 1), ("run", 2), ("other", 1)):
        writers.write_tensorflow(tmp_path / run / f"ckpt-{step}")
    writers.write_tensorflow_state(tmp_path / "run", "../other/ckpt-1")
    catalog = build_catalog(tmp_path / "run")
    assert catalog.latest.step == 2
    assert len(catalog.warnings) == 1


def test_last_checkpoint_staleness_uses_progress_then_mtime(tmp_path):
    writers.write_torch(tmp_path / "a" / "epoch_5.pt", epoch=5)
    writers.write_torch(tmp_path / "a" / "last.pt", epoch=3)
    writers.write_torch(tmp_path / "b" / "epoch_5.pt")
    writers.set_mtime(writers.write_torch(tmp_path / "b" / "last.pt"), 1000)
    writers.write_torch(tmp_path / "c" / "epoch_5.pt", epoch=5)
    writers.set_mtime(writers.write_torch(tmp_path / "c" / "last.pt", epoch=6), 1000)

    assert build_catalog(tmp_path / "a").latest.path == "epoch_5.pt"
    assert build_catalog(tmp_path / "b").latest.path == "epoch_5.pt"
    assert build_catalog(tmp_path / "c").latest.path == "last.pt"


def test_symlinks_resolve_to_latest_and_best(tmp_path):
    for step in (1, 2, 3):
        writers.write_torch(tmp_path / f"step={step}.ckpt")
    (tmp_path / "last.ckpt").symlink_to("step=3.ckpt")
    (tmp_path / "best.ckpt").symlink_to("/where/it/was/step=1.ckpt")
    catalog = build_catalog(tmp_path)
    assert catalog.latest.files == ("last.ckpt",)
    assert catalog.latest.dependencies == ("step=3.ckpt",)
    assert catalog.best.path == "step=1.ckpt"
    assert list(catalog.keep_reasons) == ["step=3.ckpt"]


def test_symlink_to_directory_is_pointer(tmp_path):
    writers.write_huggingface(tmp_path, 1)
    writers.write_huggingface(tmp_path, 2)
    (tmp_path / "latest").symlink_to("checkpoint-1")
    catalog = build_catalog(tmp_path)
    assert catalog.latest.step == 1
    assert catalog.pointers == {"latest"}


def test_each_lightning_callback_keeps_its_best(tmp_path):
    writers.write_lightning(tmp_path / "step=1.ckpt", 1)
    writers.write_lightning(tmp_path / "step=2.ckpt", 2)
    writers.write_lightning(
        tmp_path / "step=3.ckpt", 3, {None: "step=3.ckpt", "loss": "/x/step=1.ckpt", "acc": "/x/step=2.ckpt"}
    )
    assert build_catalog(tmp_path).best.step == 1
    assert list(build_catalog(tmp_path).keep_reasons) == ["step=2.ckpt"]
    assert build_catalog(tmp_path, ("acc", "max")).best.step == 2


def test_huggingface_best_is_from_the_newest_complete_state(tmp_path):
    for step, best in ((1, 1), (2, 2), (3, 2), (4, 4)):
        writers.write_huggingface(tmp_path, step, best=f"out/checkpoint-{best}")
    writers.truncate_file(tmp_path / "checkpoint-4" / "trainer_state.json")
    catalog = build_catalog(tmp_path)
    assert catalog.latest.step == 3
    assert catalog.best.step == 2
    assert len(catalog.warnings) == 1


def test_best_metric_is_read_from_logs(tmp_path):
    for step, loss in ((1, 0.5), (2, 0.1), (3, 0.3)):
        writers.write_huggingface(tmp_path / "hf", step, eval_loss=loss)
        writers.write_keras(tmp_path / "keras" / "saves" / f"epoch-{step}.keras")
    log_path = writers.write_file(tmp_path / "keras" / "history.csv", "epoch,val_loss\n0,0.5\n1,0.1\n2,0.3\n")
    assert build_catalog(tmp_path / "hf", ("eval_loss", "min")).best.step == 2
    assert build_catalog(tmp_path / "keras", ("val_loss", "min")).best.step == 2
    writers.write_file(log_path, log_path.read_text() + "0,0.9\n")
    assert build_catalog(tmp_path / "keras", ("val_loss", "min")).best is None


def test_unrelated_files_are_not_opened():
    templates = ("images/{}.png", "data/shard_{}.pt", "graphs/g{}x.pt", "scans/{}.h5")
    paths = [template.format(number) for template in templates for number in range(5000)]
    entries = {path: Entry(path, "file", 9) for path in paths}
    entries |= {name: Entry(name, "dir") for name in ("images", "data", "graphs", "scans")}
    assert find_checkpoints(Tree(entries, fail_on_open)).checkpoints == ()


def test_thousands_of_checkpoints_take_linear_time(tmp_path):
    writers.write_torch(tmp_path / "model.pt")
    sample_tree = scan_tree(tmp_path)
    find_checkpoints(sample_tree)
    paths = [f"model_{seed}_{step}.pt" for seed in (1, 2) for step in range(2000)]
    tree = Tree({path: Entry(path, "file", 9) for path in paths}, fail_on_open)
    tree.probe_results = dict.fromkeys(paths, sample_tree.probe_results["model.pt"])
    start_time = time.process_time()
    assert len(find_checkpoints(tree).checkpoints) == 4000
    assert time.process_time() - start_time < 5


def test_lightning_slurm_requeue_selects_furthest_checkpoint(tmp_path):
    checkpoint_directory = tmp_path / "lightning_logs" / "version_7" / "checkpoints"
    first_best, second_best = (
        {"loss": f"/job/lightning_logs/version_7/checkpoints/step={step}.ckpt"} for step in (2, 6)
    )
    writers.write_lightning(checkpoint_directory / "step=2.ckpt", 2, first_best)
    writers.write_lightning(tmp_path / "hpc_ckpt_1.ckpt", 3, first_best)
    writers.write_lightning(checkpoint_directory / "step=6.ckpt", 6, second_best)
    writers.write_lightning(checkpoint_directory / "last.ckpt", 6, second_best)
    catalog = build_catalog(tmp_path)
    assert catalog.latest.path == "lightning_logs/version_7/checkpoints/last.ckpt"
    assert catalog.best.step == 6
    writers.write_lightning(tmp_path / "hpc_ckpt_2.ckpt", 7, second_best)
    catalog = build_catalog(tmp_path)
    assert catalog.latest.path == "hpc_ckpt_2.ckpt"
    assert catalog.best.step == 6
    assert catalog.warnings == ()


def test_lightning_overwritten_last_is_latest(tmp_path):
    writers.set_mtime(writers.write_lightning(tmp_path / "last-v1.ckpt", 2), 1000)
    writers.write_lightning(tmp_path / "last.ckpt", 9)
    assert build_catalog(tmp_path).latest.path == "last.ckpt"


def test_newer_restart_overrides_older_last_with_more_progress(tmp_path):
    writers.set_mtime(writers.write_lightning(tmp_path / "last.ckpt", 9), 1000)
    writers.write_lightning(tmp_path / "last-v1.ckpt", 2)
    assert build_catalog(tmp_path).latest.path == "last-v1.ckpt"


def test_scores_use_best_metric(tmp_path):
    catalog = build_catalog_from_names(tmp_path, "e1-val_loss=0.2.ckpt e2-val_loss=0.3.ckpt", ("val/loss", "min"))
    assert catalog.best_metric == "val/loss"
    assert [checkpoint.score for checkpoint in catalog.checkpoints] == [0.2, 0.3]
    assert build_catalog(tmp_path).best_metric is None
