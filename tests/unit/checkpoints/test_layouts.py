"""Run directories of many trainers, both finished and interrupted at an arbitrary write."""

import random
import re

import pytest
from checkpoint_fixtures.layouts import LAYOUTS, build_contents, build_tree, find_layout_errors, get_removed_files
from checkpoint_fixtures.more_layouts import MORE_LAYOUTS
from checkpoint_fixtures.sourced_layouts import MISDETECTED_LAYOUT_NAMES, SOURCED_LAYOUTS
from checkpoint_fixtures.trees import build_archived_tree
from support import IS_EXHAUSTIVE

from artsync._checkpoints import find_checkpoints

_MAX_SAMPLED_STATES = 20 if IS_EXHAUSTIVE else 3

parametrize_layouts = pytest.mark.parametrize(
    "layout", LAYOUTS + MORE_LAYOUTS + SOURCED_LAYOUTS, ids=lambda layout: layout["name"]
)


@parametrize_layouts
def test_latest_pull_and_cleanup_match_layout(layout):
    tree = build_tree(build_contents(layout))
    if layout["name"] in MISDETECTED_LAYOUT_NAMES:
        assert find_layout_errors(layout, tree).keys() == {"wrong latest", "not pulled"}
    else:
        assert find_layout_errors(layout, tree) == {}
    assert find_checkpoints(tree) == find_checkpoints(build_archived_tree(tree))


def generate_interrupted_states(contents, seed):
    """Yield the states of writing `contents`: after each file, and at an offset within it that `seed` selects."""
    rng = random.Random(seed)
    paths = list(contents)
    for index, path in enumerate(paths):
        written_files = {earlier_path: contents[earlier_path] for earlier_path in paths[:index]}
        content = contents[path]
        if isinstance(content, bytes) and len(content) > 1024:
            yield written_files | {path: content[: rng.randrange(len(content))]}
        yield written_files | {path: content}


def assert_cleanup_keeps_complete_step(contents, saves, seed):
    large_files_by_save = [{path for path in save if len(contents[path]) > 1024} for save in saves]
    states = list(generate_interrupted_states(contents, seed))
    for state in random.Random(seed).sample(states, min(len(states), _MAX_SAMPLED_STATES)):
        complete_saves = [
            save for save in large_files_by_save if save and all(state.get(path) == contents[path] for path in save)
        ]
        tree = build_tree(state)
        removed_files = get_removed_files(tree, find_checkpoints(tree))
        assert not complete_saves or any(removed_files.isdisjoint(save) for save in complete_saves), list(state)[-1]
        assert all(save <= removed_files or removed_files.isdisjoint(save) for save in complete_saves), list(state)[-1]


@parametrize_layouts
def test_cleanup_keeps_complete_step_after_interrupted_save(layout):
    contents = build_contents(layout)
    symlink_targets = [[target] for target in contents.values() if isinstance(target, str) and target in contents]
    path_patterns = {re.sub(r"\d+", "", path) for old in layout["old"] for path in old}
    newest_files = [path for path in layout["needed"] if re.sub(r"\d+", "", path) in path_patterns]
    saves = layout.get("saves", [*layout["old"], *symlink_targets, newest_files or layout["needed"]])
    assert_cleanup_keeps_complete_step(contents, saves, layout["name"])


_STEP_FORMATS = ["{}", "{:06}", "step{}", "iter_{}", "epoch-{}"]
_PATH_TEMPLATES = [
    "{component}_{step}",
    "{step}_{component}",
    "ckpt_{step}/{component}",
    "{component}/model_{step}",
    "saves/x_{component}-{step}",
]
_COMPONENT_SETS = [
    ("model", "optimizer"),
    ("G", "D", "optim"),
    ("actor", "critic"),
    ("rank0", "rank1", "rank2"),
    ("net", "ema"),
]


@pytest.mark.parametrize("seed", range(60))
def test_cleanup_keeps_complete_step_in_generated_layouts(seed):
    rng = random.Random(seed)
    path_template = rng.choice(_PATH_TEMPLATES)
    step_format = rng.choice(_STEP_FORMATS)
    components = list(rng.choice(_COMPONENT_SETS))
    suffix, kind = rng.choice([(".pt", "torch"), (".safetensors", "safetensors"), (".ckpt", "torch")])
    saves = []
    for step in (100, 200, 300, 400):
        rng.shuffle(components)
        saves.append(
            [
                path_template.format(component=component, step=step_format.format(step)) + suffix
                for component in components
            ]
        )
    contents = build_contents({"files": [(path, kind) for save in saves for path in save]})
    assert_cleanup_keeps_complete_step(contents, saves, seed)
    tree = build_tree(contents)
    assert get_removed_files(tree, find_checkpoints(tree)) == {path for save in saves[:-1] for path in save}
