"""NaN in a checkpoint's main weights file invalidates it whatever its tensors are named. Auxiliary state does not."""

import json
import math
import struct

import pytest
from checkpoint_fixtures import writers
from checkpoint_fixtures.trees import build_catalog

from artsync._checkpoints.validation import NAN_ERROR

VALUE_COUNT = 64


def get_validation_error(run_directory, tensors_by_file):
    for file_name, values_by_tensor in tensors_by_file.items():
        header = {}
        data = b""
        for tensor_name, value in values_by_tensor.items():
            offsets = [len(data), len(data) + 4 * VALUE_COUNT]
            header[tensor_name] = {"dtype": "F32", "shape": [VALUE_COUNT], "data_offsets": offsets}
            data += struct.pack("<f", value) * VALUE_COUNT
        header_bytes = json.dumps(header).encode()
        path = run_directory / f"checkpoints/step_100/{file_name}.safetensors"
        writers.write_file(path, struct.pack("<Q", len(header_bytes)) + header_bytes + data)
    (checkpoint,) = build_catalog(run_directory).checkpoints
    return checkpoint.validation_error


@pytest.mark.parametrize(
    "tensors_by_file",
    [
        {"model": {"W_enc": math.nan}},
        {"model": {"W_enc": math.nan, "norm.weight": 1}},
        {"encoder": {"w": math.nan}},
        {"encoder": {"theta": math.nan}, "optimizer": {"layer.weight": 1, "layer.bias": 1}},
        {"model-00001-of-00002": {"layer.weight": 1}, "model-00002-of-00002": {"table": math.nan}},
    ],
)
def test_nan_in_the_main_weights_is_reported(tmp_path, tensors_by_file):
    assert get_validation_error(tmp_path, tensors_by_file) == NAN_ERROR


@pytest.mark.parametrize("model_name", ["model", "encoder"])
@pytest.mark.parametrize("auxiliary_name", ["optimizer", "scaler", "metrics", "val_loss", "trainer_state"])
def test_nan_in_auxiliary_state_is_ignored(tmp_path, model_name, auxiliary_name):
    tensors_by_file = {model_name: {"W_enc": 1}, auxiliary_name: {"first": math.nan, "second": math.nan}}
    assert get_validation_error(tmp_path, tensors_by_file) == ""


def test_nan_in_a_metric_buffer_is_ignored(tmp_path):
    assert get_validation_error(tmp_path, {"model": {"W_enc": 1, "best_loss": math.nan}}) == ""
