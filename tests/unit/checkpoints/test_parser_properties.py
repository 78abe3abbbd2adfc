"""Property tests of the checkpoint parsers."""

import io
import json
import pickle

import pytest
from checkpoint_fixtures import writers
from hypothesis import given, settings
from hypothesis import strategies as st
from support import IS_EXHAUSTIVE

from artsync._checkpoints import find_checkpoints, metric_tables, names, pickles, probes, weights
from artsync._checkpoints.formats import distributed, huggingface, mxnet, orbax, tensorflow
from artsync._tree import Entry, Tree, iterate_parents

seeded_settings = settings(derandomize=True, database=None, deadline=None, max_examples=150 if IS_EXHAUSTIVE else 50)

PROBES = (
    weights.probe_file,
    tensorflow.read_index,
    tensorflow.read_state,
    huggingface.read_state,
    orbax.read_commit,
    orbax.read_metrics,
    distributed.read_shard_count,
    distributed.is_shard_complete,
    mxnet.probe_params_file,
    metric_tables.read_log_summary,
    probes.read_single_line,
)


@pytest.fixture(scope="module")
def valid_files(tmp_path_factory):
    run = tmp_path_factory.mktemp("valid")
    writers.write_lightning(run / "a", 1, {"loss": "a"})
    writers.write_legacy_torch(run / "b")
    writers.write_safetensors(run / "c")
    writers.write_hdf5(run / "d")
    writers.write_tensorflow(run / "e")
    writers.write_tensorflow_state(run, "e")
    writers.write_mxnet(run / "f", 1)
    writers.write_trainer_state(run, 1, loss=0.5)
    writers.write_file(run / "log", "epoch,loss\n0,0.5\n1,nan\n")
    return [path.read_bytes() for path in sorted(run.iterdir())]


@seeded_settings
@given(st.integers(0), st.lists(st.tuples(st.integers(0, 999), st.binary(min_size=1, max_size=4)), max_size=4))
def test_probes_return_small_json_results_for_corrupt_files(valid_files, file_index, patches):
    data = bytearray(valid_files[file_index % len(valid_files)])
    for offset, patch in patches:
        start = offset % len(data)
        data[start : start + len(patch)] = patch
    for probe in PROBES:
        result = probe(io.BytesIO(data), len(data))
        serialized = json.dumps(result, allow_nan=False)
        assert json.loads(serialized) == result
        assert len(serialized) < 4096


@pytest.mark.parametrize(
    "writer",
    [
        writers.write_torch,
        writers.write_legacy_torch,
        writers.write_safetensors,
        writers.write_keras,
        writers.write_hdf5,
    ],
)
def test_truncated_file_is_incomplete(tmp_path, writer):
    data = writer(tmp_path / "file").read_bytes()
    complete_sizes = [
        size for size in range(len(data) + 1) if weights.probe_file(io.BytesIO(data[:size]), size)["whole"]
    ]
    assert complete_sizes == [len(data)]


@seeded_settings
@given(
    st.recursive(
        st.integers() | st.text() | st.floats(allow_nan=False),
        lambda inner: st.dictionaries(st.text(), inner, max_size=4) | st.tuples(inner, inner),
        max_leaves=8,
    ),
    st.integers(2, 5),
)
def test_outline_keeps_plain_values(value, protocol):
    assert pickles.read_outline(io.BytesIO(pickle.dumps(value, protocol))).value == value


def test_outline_does_not_execute_pickle(tmp_path):
    pickles.read_outline(io.BytesIO(b"cos\nmkdir\n(V%s\ntR." % bytes(tmp_path / "made")))
    assert not (tmp_path / "made").exists()


@seeded_settings
@given(st.text(min_size=1, max_size=40))
def test_state_file_round_trip(name):
    content = tensorflow.format_state_file(name)
    assert tensorflow.read_state(io.BytesIO(content), len(content)) == [name]


@seeded_settings
@given(st.sampled_from(["model_{}", "resnet50-epoch={}-loss=0.5", "step{}_seed3"]), st.integers(0, 10**7))
def test_step_is_found_and_masked(template, step):
    name = names.parse_name(template.format(step))
    assert name.step == step
    assert name.pattern == names.parse_name(template.format(1)).pattern


_NAME_TOKENS = ["checkpoint", "model", "epoch", "best", "last", "G", "optim", "1", "20", "0.5", "²", "-", "_", "=", "/"]
_SUFFIXES = [".pt", ".ckpt", ".index", ".distcp", ".params", "_model_states.pt", "/trainer_state.json", "/latest", ""]


@seeded_settings
@given(
    st.lists(st.tuples(st.lists(st.sampled_from(_NAME_TOKENS), min_size=1), st.sampled_from(_SUFFIXES), st.booleans()))
)
def test_arbitrary_paths_produce_consistent_catalog(valid_files, files):
    paths = {}
    for tokens, suffix, is_link in files:
        segments = ("".join(tokens) + suffix).split("/")
        path = "/".join(filter(None, segments)) or "x"
        paths[path] = is_link
    entries = {
        path: Entry(path, "link", target=min(paths)) if is_link else Entry(path, "file", len(valid_files[0]))
        for path, is_link in paths.items()
    }
    entries |= {directory: Entry(directory, "dir") for path in paths for directory in iterate_parents(path)}
    catalog = find_checkpoints(Tree(entries, lambda path: io.BytesIO(valid_files[0])))
    checkpoint_files = [file for checkpoint in catalog.checkpoints for file in checkpoint.files]
    assert len(checkpoint_files) == len(set(checkpoint_files))
    assert set(checkpoint_files) <= entries.keys()
    assert all(checkpoint.complete for checkpoint in (catalog.latest, catalog.best) if checkpoint)
