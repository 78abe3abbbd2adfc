"""The latest checkpoint is the last valid one in the run's lineage. Conflicting evidence produces a warning."""

import json
import math
import random
import struct
import zipfile

import pytest
from checkpoint_fixtures import writers
from checkpoint_fixtures.layouts import get_removed_files
from checkpoint_fixtures.trees import build_catalog, fail_on_open, scan_tree

from artsync._checkpoints import extend_lineage, find_checkpoints, is_behind
from artsync._checkpoints.discovery_context import DiscoveryContext
from artsync._checkpoints.validation import get_validation_error
from artsync._tree import Tree

NAN_BYTES = {"F32": struct.pack("<f", math.nan), "F16": struct.pack("<e", math.nan), "BF16": b"\xc0\x7f"}
STORAGE_BY_DTYPE = {"F32": "Float", "F16": "Half", "BF16": "BFloat16", "I32": "Int"}


def write_checkpoint(run, name, mtime, **state):
    return writers.set_mtime(writers.write_torch(run / name, **state), mtime)


def record_attempt(run, lineage, *saves):
    """Return `lineage` as stored after a trainer resumes `run` from its latest checkpoint and writes `saves`."""
    previous_catalog = find_checkpoints(scan_tree(run), lineage=lineage)
    for name, mtime in saves:
        write_checkpoint(run, name, mtime)
    new_checkpoints = set(find_checkpoints(scan_tree(run)).checkpoints) - set(previous_catalog.checkpoints)
    return json.loads(json.dumps(extend_lineage(lineage, previous_catalog.latest, new_checkpoints)))


@pytest.fixture
def run(tmp_path):
    for step in (200, 400, 600):
        write_checkpoint(tmp_path, f"model_{step}.pt", 1000 + step)
    return tmp_path


@pytest.mark.parametrize("mtime", [5000, 10])
def test_latest_follows_lineage_when_trainer_restarts_step_count(run, mtime):
    lineage = record_attempt(run, [], ("model_200.pt", mtime))
    catalog = find_checkpoints(scan_tree(run), lineage=lineage)
    assert [checkpoint.step for checkpoint in catalog.checkpoints] == [400, 600, 200]
    (warning,) = catalog.warnings
    assert warning.startswith("model_200.pt is taken")
    assert "`pull --checkpoint model_600.pt`" in warning
    assert "model_200.pt" not in get_removed_files(scan_tree(run), catalog)
    lineage = record_attempt(run, lineage, ("model_100.pt", mtime - 5))
    (run / "model_600.pt").unlink()
    assert find_checkpoints(scan_tree(run), lineage=lineage).latest.step == 100
    writers.truncate_file(run / "model_100.pt")
    assert find_checkpoints(scan_tree(run), lineage=lineage).latest.step == 200


@pytest.mark.parametrize("name", ["model_200.pt", "model_600.pt"])
def test_overwriting_checkpoint_invalidates_lineage_entry(run, name):
    lineage = record_attempt(run, [], ("model_200.pt", 5000))
    write_checkpoint(run, name, 6000)
    assert find_checkpoints(scan_tree(run), lineage=lineage).latest.step == 600


@pytest.mark.parametrize("name", ["model_0.pt", "best.pt", "init.pt"])
def test_initial_and_best_checkpoints_do_not_advance_lineage(run, name):
    lineage = record_attempt(run, [], (name, 5000))
    assert find_checkpoints(scan_tree(run), lineage=lineage).latest.step == 600


def test_normal_resume_does_not_warn(run):
    lineage = record_attempt(run, [], ("model_800.pt", 5000), ("last.pt", 5000))
    assert find_checkpoints(scan_tree(run), lineage=lineage).warnings == ()


def test_step_in_name_overrides_mtime_with_warning(run):
    write_checkpoint(run, "model_200.pt", 5000)
    catalog = build_catalog(run)
    assert catalog.latest.step == 600
    assert "model_200.pt is passed over, though it was written later" in catalog.warnings[0]


def test_recorded_progress_overrides_name_with_warning(tmp_path):
    write_checkpoint(tmp_path, "model_600.pt", 1000, global_step=600)
    write_checkpoint(tmp_path, "model_200.pt", 1000, global_step=800)
    catalog = build_catalog(tmp_path)
    assert catalog.latest.step == 200
    assert catalog.latest.progress == 800
    assert "model_600.pt is passed over, though it has a higher number" in catalog.warnings[0]


def test_epoch_takes_precedence_over_step_within_epoch(tmp_path):
    write_checkpoint(tmp_path, "epoch2_step900.pt", 1000, step=900)
    write_checkpoint(tmp_path, "epoch3_step100.pt", 1000, step=100)
    assert build_catalog(tmp_path).latest.path == "epoch3_step100.pt"


def test_results_added_to_earlier_step_do_not_warn(tmp_path):
    write_checkpoint(tmp_path, "step_1/model.pt", 1000)
    write_checkpoint(tmp_path, "step_2/model.pt", 2000)
    writers.write_file(tmp_path / "step_1/eval_results.json", "{}")
    assert build_catalog(tmp_path).warnings == ()


def test_directory_progress_comes_from_its_files(tmp_path):
    writers.write_huggingface(tmp_path / "hf", 30)
    writers.write_safetensors(tmp_path / "own/last/model.safetensors")
    writers.write_torch_data(tmp_path / "own/last/state.pt", {"step": 7})
    writers.write_torch_data(tmp_path / "own/last/dataloader.pt", {"step": 2})
    assert [build_catalog(tmp_path / run).latest.progress for run in ("hf", "own")] == [30, 7]


@pytest.mark.parametrize(
    ("first_spec", "second_spec", "expected_behind"),
    [
        (("last.pt", {"step": 10}), ("last.pt", {"step": 1000}), True),
        (("last.pt", {"epoch": 1, "step": 90}), ("last.pt", {"epoch": 2, "step": 5}), True),
        (("model_9.pt", {}), ("model_10.pt", {}), True),
        (("last.pt", {"step": 20}), ("model_500.pt", {}), True),
        (("last.pt", {"epoch": 4}), ("epoch_5.pt", {}), False),
        (("last.pt", {"epoch": 3}), ("last.pt", {"step": 1000}), False),
        (("epoch_3.pt", {}), ("step_1000.pt", {}), False),
    ],
)
def test_is_behind_compares_only_compatible_counters(tmp_path, first_spec, second_spec, expected_behind):
    first_name, first_state = first_spec
    second_name, second_state = second_spec
    write_checkpoint(tmp_path / "a", first_name, 1, **first_state)
    write_checkpoint(tmp_path / "b", second_name, 1, **second_state)
    first = build_catalog(tmp_path / "a").latest
    second = build_catalog(tmp_path / "b").latest
    assert is_behind(first, second) == expected_behind
    assert is_behind(second, first) is False


def write_tensors(path, tensors):
    """Write `tensors`, which maps each name to its dtype and bytes, in the format of the suffix of `path`."""
    if path.suffix == ".safetensors":
        header = {}
        data = b""
        for name, (dtype, values) in tensors.items():
            header[name] = {"dtype": dtype, "data_offsets": [len(data), len(data + values)]}
            data += values
        header_bytes = json.dumps(header).encode()
        return writers.write_file(path, struct.pack("<Q", len(header_bytes)) + header_bytes + data)
    entry = "V{}\nctorch._utils\n_rebuild_tensor_v2\n((Vstorage\nctorch\n{}Storage\nV{}\nVcpu\nI9\ntQtRs"
    with zipfile.ZipFile(path, "w") as archive:
        entries = (
            entry.format(name, STORAGE_BY_DTYPE[dtype], key) for key, (name, (dtype, _)) in enumerate(tensors.items())
        )
        archive.writestr("a/data.pkl", "}" + "".join(entries) + ".")
        for key, (_, values) in enumerate(tensors.values()):
            archive.writestr(f"a/data/{key}", values)
    return path


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
@pytest.mark.parametrize("dtype", NAN_BYTES)
def test_checkpoint_with_nan_weights_is_skipped(tmp_path, suffix, dtype):
    valid_tensors = {
        "mask": ("F32", struct.pack("<f", -math.inf) * 64),
        "running_loss": ("F32", NAN_BYTES["F32"] * 64),
        "ids.weight": ("I32", b"\xff" * 256),
        "frozen.weight": (dtype, random.Random(0).randbytes(256)),
    }
    for step in (1, 2, 3, 4):
        head_tensors = {"head.weight": (dtype, NAN_BYTES[dtype] * 64 if step > 2 else bytes(256))}
        writers.set_mtime(write_tensors(tmp_path / f"model_{step}{suffix}", valid_tensors | head_tensors), 1000)
    tree = scan_tree(tmp_path)
    catalog = build_catalog(tmp_path)
    assert catalog.latest.step == 2
    assert catalog.warnings == (f"model_4{suffix} has weights that are NaN. The latest valid one is model_2{suffix}",)
    assert [bool(checkpoint.validation_error) for checkpoint in catalog.checkpoints] == [False, False, True, True]
    assert get_removed_files(tree, catalog) == {f"model_1{suffix}", f"model_3{suffix}"}


def test_only_checkpoint_is_latest_despite_nan_weights(tmp_path):
    write_tensors(tmp_path / "last.pt", {"layer.weight": ("F32", NAN_BYTES["F32"] * 64)})
    assert build_catalog(tmp_path).latest.validation_error == "has weights that are NaN"


def write_corrupt_checkpoint(path):
    payload = b"\1" * 4096
    corrupt_payload = b"\1" * 2048 + bytes(2048)
    content = writers.write_torch(path, payload).read_bytes()
    path.write_bytes(content.replace(payload, corrupt_payload))


@pytest.mark.parametrize("name", ["model_{}.pt", "step_{}/model.pt"])
def test_checkpoint_with_crc_mismatch_is_incomplete(tmp_path, name):
    writers.write_torch(tmp_path / name.format(1))
    write_corrupt_checkpoint(tmp_path / name.format(2))
    write_corrupt_checkpoint(tmp_path / "best.pt")
    catalog = build_catalog(tmp_path)
    assert [checkpoint.step for checkpoint in catalog.checkpoints if checkpoint.complete] == [1]
    assert catalog.best is None


def test_zip_without_checksums_is_valid(tmp_path):
    data = writers.write_torch(tmp_path / "last.pt").read_bytes()
    for member in zipfile.ZipFile(tmp_path / "last.pt").infolist():
        data = data.replace(struct.pack("<I", member.CRC), bytes(4))
    writers.write_file(tmp_path / "last.pt", data)
    assert build_catalog(tmp_path).latest.validation_error == ""


def test_only_latest_local_checkpoint_is_validated(run):
    tree = scan_tree(run)
    find_checkpoints(tree)
    assert [path for path, probe_results in tree.probe_results.items() if "flaw" in probe_results] == ["model_600.pt"]
    entries = {path: entry._replace(digest="0" * 64) for path, entry in tree.entries.items()}
    archived_tree = Tree(entries, fail_on_open, probe_results=tree.probe_results)
    assert [
        get_validation_error(DiscoveryContext(archived_tree), checkpoint.path, checkpoint.files)
        for checkpoint in find_checkpoints(archived_tree).checkpoints
    ] == ["", "", ""]
