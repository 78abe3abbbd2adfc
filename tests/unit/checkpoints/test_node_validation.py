"""A validation error in another node's file of a shared name counts for the checkpoint that has that name."""

import copy

import pytest
from checkpoint_fixtures import writers
from checkpoint_fixtures.trees import scan_tree

from artsync._checkpoints import find_checkpoints
from artsync._tree import Entry


@pytest.mark.parametrize("has_entry", [False, True])
@pytest.mark.parametrize("error", ["has weights that are NaN", "fails its own checksums"])
@pytest.mark.parametrize("template", ["model_{}.pt", "step_{}/model.pt"])
def test_error_in_node_file_invalidates_checkpoint(tmp_path, template, error, has_entry):
    for step in (100, 200):
        writers.write_torch(tmp_path / template.format(step))
    tree = scan_tree(tmp_path)
    assert find_checkpoints(tree).latest.step == 200
    path = template.format(200)
    expected_results = copy.deepcopy(tree.probe_results[path])
    node_path = f".artsync/collected/.nodes/1/{path}"
    tree.probe_results[node_path] = {"flaw": error}
    if has_entry:
        tree.entries = {**tree.entries, node_path: Entry(node_path, "file", 100)}

    catalog = find_checkpoints(tree)

    assert catalog.latest.step == 100
    assert {checkpoint.step: checkpoint.validation_error for checkpoint in catalog.checkpoints} == {100: "", 200: error}
    assert tree.probe_results[path] == expected_results
