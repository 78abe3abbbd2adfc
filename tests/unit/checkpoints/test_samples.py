"""Compare the catalogs of runs written by real frameworks with the results of those frameworks' loaders."""

import json
import tarfile
from pathlib import Path

import pytest
from checkpoint_fixtures.trees import build_catalog, scan_tree

from artsync._checkpoints import find_final_trainer_state

SAMPLES_PATH = Path(__file__).parents[2] / "data" / "sample-runs.tar.gz"
with tarfile.open(SAMPLES_PATH) as _archive:
    EXPECTED_BY_RUN = json.load(_archive.extractfile("given/expected.json"))["runs"]


@pytest.fixture(scope="module")
def samples_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("samples")
    with tarfile.open(SAMPLES_PATH) as archive:
        archive.extractall(directory, filter="tar")
    return directory / "given"


@pytest.mark.parametrize("run", EXPECTED_BY_RUN)
def test_sample_agrees_with_its_framework(samples_directory, run):
    catalog, expected = build_catalog(samples_directory / run), EXPECTED_BY_RUN[run]
    assert (catalog.latest and catalog.latest.path) == expected["latest"]
    assert (catalog.best and catalog.best.path) == (None if run == "orbax" else expected["best"])
    assert {
        checkpoint.path: (checkpoint.step, checkpoint.complete, list(checkpoint.files))
        for checkpoint in catalog.checkpoints
    } == {row["path"]: (row["step"], row["complete"], row["files"]) for row in expected["checkpoints"]}
    assert not catalog.warnings
    assert find_final_trainer_state(scan_tree(samples_directory / run)) == (
        "trainer_state.json" if run == "hf-trainer" else None
    )


def test_orbax_best_requires_metric_direction(samples_directory):
    assert build_catalog(samples_directory / "orbax").keep_reasons == {"30": "lowest loss"}
    assert build_catalog(samples_directory / "orbax", ("loss", "min")).best.path == "30"
