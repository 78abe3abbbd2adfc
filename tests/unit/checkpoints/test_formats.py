"""Behaviour common to all checkpoint formats, followed by format-specific behaviour."""

import json
import shutil
from pathlib import Path

import pytest
from checkpoint_fixtures import writers
from checkpoint_fixtures.trees import build_catalog, scan_tree

from artsync._checkpoints import build_pointer_files, find_checkpoints, find_final_trainer_state


def _write_tensorflow_checkpoint(run, step):
    prefix = writers.write_tensorflow(run / f"model.ckpt-{step}", shards=2)
    writers.write_tensorflow_state(run, prefix)
    return prefix


def _write_step_directory(run, step):
    writers.write_torch(run / f"step_{step}" / "model.pt")
    return writers.write_torch(run / f"step_{step}" / "optimizer.pt").parent


def _write_gan_checkpoint(run, step):
    writers.write_torch(run / f"D_{step}.pth")
    return writers.write_torch(run / f"G_{step}.pth")


WRITER_BY_FORMAT = {
    "tensorflow": _write_tensorflow_checkpoint,
    "torch": lambda run, step: writers.write_torch(run / f"model_{step}.pt"),
    "legacy": lambda run, step: writers.write_legacy_torch(run / f"checkpoint_{step}.pth.tar"),
    "no suffix": lambda run, step: writers.write_torch(run / f"model_20240105_123000_{step}"),
    "gan": _write_gan_checkpoint,
    "safetensors": lambda run, step: writers.write_safetensors(run / f"lora-{step}.safetensors"),
    "keras": lambda run, step: writers.write_keras(run / f"{step}.keras"),
    "hdf5": lambda run, step: writers.write_hdf5(run / f"weights.{step:02d}-0.50.hdf5"),
    "lightning": lambda run, step: writers.write_lightning(run / f"epoch=0-step={step}.ckpt", step),
    "huggingface": lambda run, step: writers.write_huggingface(run, step, shards=2),
    "distributed": lambda run, step: writers.write_distributed(run / f"step-{step}"),
    "folder": _write_step_directory,
    "mxnet": lambda run, step: writers.write_mxnet(run / "resnet-50", step),
    "orbax": writers.write_orbax,
    "deepspeed": writers.write_deepspeed,
    "megatron": writers.write_megatron,
    "detectron2": writers.write_detectron2,
    "mmengine": writers.write_mmengine,
}


@pytest.mark.parametrize("format_name", WRITER_BY_FORMAT)
def test_moved_run_with_equal_times_is_ordered_by_number(tmp_path, format_name):
    paths = [WRITER_BY_FORMAT[format_name](tmp_path / "old", step).name for step in (9, 10, 100)]
    moved_run = (tmp_path / "old").rename(tmp_path / "new")
    writers.set_mtime(moved_run, 1000)

    catalog = build_catalog(moved_run)

    assert [(checkpoint.path, checkpoint.step) for checkpoint in catalog.checkpoints] == list(
        zip(paths, (9, 10, 100), strict=True)
    )
    assert all(checkpoint.complete for checkpoint in catalog.checkpoints)
    assert len({checkpoint.series for checkpoint in catalog.checkpoints}) == 1
    assert catalog.latest.step == 100
    assert catalog.best is None
    assert catalog.warnings == ()


@pytest.mark.parametrize("format_name", WRITER_BY_FORMAT)
def test_checkpoint_with_truncated_or_missing_file_is_not_latest(tmp_path, format_name):
    for step in (9, 10, 100):
        WRITER_BY_FORMAT[format_name](tmp_path, step)
    files = build_catalog(tmp_path).latest.files
    for file in (tmp_path / name for name in files if not name.endswith(("config.json", "index.json"))):
        content = file.read_bytes()
        # Orbax's data files have no length that can be checked cheaply.
        lengths = (0,) if file.name == "0" else (0, 3, len(content) // 2, len(content) - 1)
        for length in lengths:
            writers.write_file(file, content[:length])
            catalog = build_catalog(tmp_path)
            assert catalog.latest.step == 10, (file, length)
            assert [checkpoint.complete for checkpoint in catalog.checkpoints if checkpoint.step == 100] == [False]
        file.unlink()
        if not (format_name == "huggingface" and file.name in ("optimizer.pt", "training_args.bin")):
            assert build_catalog(tmp_path).latest.step == 10, file
        writers.write_file(file, content)


@pytest.mark.parametrize("garbage", [b"", b"\xff\xfe\0\0", b"../other/model_5", b"9" * 5000])
@pytest.mark.parametrize("format_name", ["tensorflow", "deepspeed", "megatron", "detectron2", "mmengine"])
def test_corrupt_pointer_warns_and_falls_back_to_highest_step(tmp_path, format_name, garbage):
    for step in (9, 10):
        WRITER_BY_FORMAT[format_name](tmp_path, step)
    (pointer,) = build_catalog(tmp_path).pointers
    writers.write_file(tmp_path / pointer, garbage)
    catalog = build_catalog(tmp_path)
    assert catalog.latest.step == 10
    assert [pointer in warning for warning in catalog.warnings] == [True]


@pytest.mark.parametrize("format_name", ["tensorflow", "deepspeed", "megatron", "detectron2", "mmengine"])
def test_rebuilt_pointer_selects_its_checkpoint(tmp_path, format_name):
    for step in (9, 10):
        WRITER_BY_FORMAT[format_name](tmp_path / "saves", step)
    catalog = build_catalog(tmp_path)
    pointers = build_pointer_files(scan_tree(tmp_path), catalog.checkpoints[0], "/restored")
    assert pointers.keys() == catalog.pointers
    for path, content in pointers.items():
        assert content.startswith(b"/restored/saves/") == (format_name == "mmengine")
        writers.write_file(tmp_path / path, content)
    assert build_catalog(tmp_path).latest.step == 9


def test_tensorflow_state_file_escapes_special_characters(tmp_path):
    for step in (1, 2):
        writers.write_tensorflow(tmp_path / f'mo"dèle-{step}')
    first_checkpoint = build_catalog(tmp_path).checkpoints[0]
    writers.write_file(
        tmp_path / "checkpoint", build_pointer_files(scan_tree(tmp_path), first_checkpoint)["checkpoint"]
    )
    assert build_catalog(tmp_path).latest == first_checkpoint


def test_tensorflow_save_in_progress_is_listed(tmp_path):
    writers.write_tensorflow(tmp_path / "ckpt-1")
    writers.write_tensorflow(tmp_path / "ckpt-2_temp" / "part-00000-of-00001")
    writers.write_file(tmp_path / "ckpt-3.data-00000-of-00001.tempstate123", "")
    completeness_by_path = {checkpoint.path: checkpoint.complete for checkpoint in build_catalog(tmp_path).checkpoints}
    assert completeness_by_path == {"ckpt-1": True, "ckpt-2": False, "ckpt-3": False}


def test_open_hdf5_file_is_incomplete(tmp_path):
    writers.write_hdf5(tmp_path / "model.weights.h5", is_open=True)
    assert [checkpoint.complete for checkpoint in build_catalog(tmp_path).checkpoints] == [False]


def test_zip_truncated_after_nested_zip_is_incomplete(tmp_path):
    inner_zip = writers.write_torch(tmp_path / "model.pt").read_bytes()
    outer_path = writers.write_torch(tmp_path / "model.pt", inner_zip)
    writers.truncate_file(outer_path, outer_path.read_bytes().rindex(inner_zip) + len(inner_zip))
    assert build_catalog(tmp_path).latest is None


def test_uncommitted_directories_are_incomplete(tmp_path):
    writers.write_megatron(tmp_path / "a", 1)
    writers.write_megatron(tmp_path / "a", 2, write_pointer=False)
    writers.write_orbax(tmp_path / "b", 1)
    writers.write_orbax(tmp_path / "b", 2, committed=False)
    writers.write_huggingface(tmp_path / "c", 1)
    writers.write_file(writers.write_huggingface(tmp_path / "c", 2) / "checkpoint-is-incomplete.txt", "")
    assert sorted((checkpoint.step, checkpoint.complete) for checkpoint in build_catalog(tmp_path).checkpoints) == (
        [(1, True)] * 3 + [(2, False)] * 3
    )


def test_mxnet_epochs_share_their_symbol_file(tmp_path):
    writers.write_mxnet(tmp_path / "net", 1)
    assert build_catalog(tmp_path).latest.dependencies == ("net-symbol.json",)


def test_ultralytics_last_is_latest_despite_older_mtime(tmp_path):
    writers.set_mtime(writers.write_ultralytics(tmp_path, 5, is_best=True), 1000)
    catalog = build_catalog(tmp_path)
    assert catalog.latest.path == "weights/last.pt"
    assert catalog.best.path == "weights/best.pt"


def test_deepspeed_inside_another_checkpoint_is_part_of_it(tmp_path):
    writers.write_deepspeed(writers.write_huggingface(tmp_path, 5), 5)
    writers.write_deepspeed(tmp_path / "lightning" / "epoch=1-step=4.ckpt", 4)
    assert {checkpoint.path for checkpoint in build_catalog(tmp_path).checkpoints} == {
        "checkpoint-5",
        "lightning/epoch=1-step=4.ckpt",
    }


def test_checkpoint_directories_without_trainer_state_are_detected(tmp_path):
    for step in (1, 2):
        writers.write_safetensors(tmp_path / f"checkpoint-{step}" / "unet" / "diffusion_pytorch_model.safetensors")
    assert build_catalog(tmp_path).latest.path == "checkpoint-2"


def test_unreadable_file_is_incomplete(tmp_path):
    writers.write_torch(tmp_path / "model_1.pt")
    writers.write_torch(tmp_path / "model_2.pt")
    tree = scan_tree(tmp_path)
    (tmp_path / "model_2.pt").unlink()
    catalog = find_checkpoints(tree)
    assert catalog.latest.step == 1
    assert "model_2.pt cannot be read" in catalog.warnings[0]


def test_final_trainer_state_requires_max_steps_in_every_stage(tmp_path: Path):
    def find_final_state():
        return find_final_trainer_state(scan_tree(tmp_path))

    writers.write_huggingface(tmp_path / "out", 5, max_steps=10)
    assert find_final_state() is None
    writers.write_huggingface(tmp_path / "out", 10, max_steps=10)
    assert find_final_state() == "out/checkpoint-10/trainer_state.json"
    writers.write_trainer_state(tmp_path / "out", 10, max_steps=10)
    assert find_final_state() == "out/trainer_state.json"
    extended_checkpoint = writers.write_huggingface(tmp_path / "out", 15, max_steps=20)
    assert find_final_state() is None
    shutil.rmtree(extended_checkpoint)
    writers.write_huggingface(tmp_path / "stage2", 5, max_steps=10)
    assert find_final_state() is None


@pytest.mark.parametrize(("evaluations_without_improvement", "has_ended"), [(None, False), (1, False), (3, True)])
@pytest.mark.parametrize("last_log", [{}, {"train_runtime": 9.0}])
def test_stop_flag_ends_training_only_with_early_stopping(
    tmp_path, evaluations_without_improvement, has_ended, last_log
):
    callbacks = {"TrainerControl": {"args": {"should_training_stop": True}}}
    if evaluations_without_improvement is not None:
        early_stopping_state = {
            "args": {"early_stopping_patience": 3},
            "attributes": {"early_stopping_patience_counter": evaluations_without_improvement},
        }
        callbacks["EarlyStoppingCallback"] = early_stopping_state
    state = {"global_step": 120, "max_steps": 10_000, "stateful_callbacks": callbacks, "log_history": [last_log]}
    writers.write_file(writers.write_huggingface(tmp_path, 120) / "trainer_state.json", json.dumps(state))
    assert bool(find_final_trainer_state(scan_tree(tmp_path))) == has_ended
