"""Build trees from real directories, and from stored probe results alone."""

import json
from pathlib import Path

from artsync._checkpoints import CheckpointCatalog, find_checkpoints
from artsync._tree import Tree
from artsync._workspace.scan import ScanRules, scan_directory


def scan_tree(root: Path) -> Tree:
    """Scan the directory `root` with the default rules."""
    return scan_directory(root, ScanRules()).get_tree()


def fail_on_open(path: str):
    """Fail the test, because `path` must not be opened."""
    raise AssertionError(f"{path} was opened")


def build_archived_tree(tree: Tree) -> Tree:
    """Return `tree` as an archive presents it: no files, reversed entries, and probe results read from JSON."""
    probe_results = json.loads(json.dumps(tree.probe_results, allow_nan=False))
    assert probe_results == tree.probe_results
    return Tree(dict(reversed(list(tree.entries.items()))), fail_on_open, tree.root, probe_results)


def build_catalog(root: Path, best_metric: tuple[str, str] | None = None) -> CheckpointCatalog:
    """Build the catalog of `root` with `best_metric`, and assert the invariants of every catalog."""
    tree = scan_tree(root)
    find_checkpoints(tree, best_metric)
    catalog = find_checkpoints(build_archived_tree(tree), best_metric)
    assert catalog == find_checkpoints(scan_tree(root), best_metric)
    files = [file for checkpoint in catalog.checkpoints for file in checkpoint.files]
    assert len(files) == len(set(files))
    assert all(checkpoint.complete for checkpoint in (catalog.latest, catalog.best) if checkpoint)
    return catalog
