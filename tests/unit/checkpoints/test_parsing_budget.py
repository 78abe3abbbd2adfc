"""The limit on parsing covers a whole run, and ordinary headers do not count towards it."""

import json
import struct
from functools import partial

import pytest
from checkpoint_fixtures import writers
from checkpoint_fixtures.layouts import get_removed_files
from checkpoint_fixtures.trees import build_catalog, scan_tree

from artsync._checkpoints import discovery_context
from artsync._limits import ParsingBudget


def encode_safetensors(tensor_count):
    description = {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]}
    header = json.dumps({f"model.layers.{index}.mlp.up_proj.weight": description for index in range(tensor_count)})
    return struct.pack("<Q", len(header)) + header.encode()


@pytest.fixture
def small_budget(monkeypatch):
    monkeypatch.setattr(discovery_context, "ParsingBudget", partial(ParsingBudget, 30_000))


@pytest.mark.parametrize("suffix", ["safetensors", "pt"])
def test_checkpoints_past_the_budget_are_reported_and_kept(tmp_path, small_budget, suffix):
    paths = [tmp_path / f"step_{step}.{suffix}" for step in range(1, 6)]
    for path in paths[:4]:
        if suffix == "pt":
            writers.write_torch(path, values=[None] * 70_000)
        else:
            writers.write_file(path, encode_safetensors(4700))
    (writers.write_torch if suffix == "pt" else writers.write_safetensors)(paths[4])

    catalog = build_catalog(tmp_path)

    assert catalog.latest.path == paths[4].name
    unparsed_names = {warning.split()[0] for warning in catalog.warnings if "was not parsed" in warning}
    assert len(unparsed_names) == 3
    assert get_removed_files(scan_tree(tmp_path), catalog) == {path.name for path in paths[:4]} - unparsed_names


def test_ordinary_headers_and_a_few_large_ones_are_parsed(tmp_path):
    ordinary_content = encode_safetensors(100)
    large_content = encode_safetensors(12_000)
    for step in range(1, 301):
        writers.write_file(tmp_path / f"step_{step}.safetensors", ordinary_content if step % 60 else large_content)

    catalog = build_catalog(tmp_path)

    assert catalog.warnings == ()
    assert sum(checkpoint.complete for checkpoint in catalog.checkpoints) == 300


def test_long_trainer_logs_past_the_budget_are_read_from_their_end(tmp_path, small_budget):
    history = [{"step": 1, "loss": 0.5, "note": "x" * 1000}] * 2400
    for step in (1, 2, 3):
        writers.write_huggingface(tmp_path, step)
        state = {"global_step": step, "log_history": history}
        writers.write_file(tmp_path / f"checkpoint-{step}/trainer_state.json", json.dumps(state))

    catalog = build_catalog(tmp_path)

    assert catalog.warnings == ()
    assert catalog.latest.path == "checkpoint-3"
