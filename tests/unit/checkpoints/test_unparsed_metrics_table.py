"""If the table that may hold `best_metric` exceeds a parsing limit, every checkpoint that may be the best is kept."""

import os

import pytest
from checkpoint_fixtures import writers
from checkpoint_fixtures.layouts import get_removed_files
from checkpoint_fixtures.trees import build_catalog, scan_tree

from artsync._workspace.cleanup_plan import find_checkpoints_beyond_last

BEST_METRIC = ("val_loss", "min")
TABLE = "epoch,val_loss\n0,0.5\n1,0.1\n2,0.3\n3,0.4\n4,0.4\n"


def write_checkpoints(run_directory, suffix=".pt"):
    write_checkpoint = writers.write_keras if suffix == ".keras" else writers.write_torch
    for epoch in (1, 2, 3, 4):
        write_checkpoint(run_directory / f"saves/epoch_{epoch}{suffix}")


def write_oversized_table(path):
    os.truncate(writers.write_file(path, TABLE), 32 * 2**20 + 1)


@pytest.mark.parametrize("suffix", [".pt", ".keras"])
@pytest.mark.parametrize("limit", ["bytes", "rows"])
def test_table_over_limit_protects_every_checkpoint(tmp_path, suffix, limit):
    write_checkpoints(tmp_path, suffix)
    if limit == "bytes":
        write_oversized_table(tmp_path / "metrics.csv")
    else:
        writers.write_file(tmp_path / "metrics.csv", TABLE + "5,1\n" * 1_000_000)

    catalog = build_catalog(tmp_path, BEST_METRIC)

    assert catalog.best is None
    assert get_removed_files(scan_tree(tmp_path), catalog) == set()
    assert find_checkpoints_beyond_last(scan_tree(tmp_path).entries, catalog, 1) == []
    assert set(catalog.keep_reasons.values()) == {"it may be the best, since metrics.csv exceeds a limit on parsing"}


def test_json_line_over_depth_limit_protects_every_checkpoint(tmp_path):
    write_checkpoints(tmp_path)
    lines = ['{"epoch": 1, "val_loss": 0.5}', "[" * 200 + "]" * 200, '{"epoch": 2, "val_loss": 0.1}']
    writers.write_file(tmp_path / "metrics.jsonl", "\n".join(lines))
    assert get_removed_files(scan_tree(tmp_path), build_catalog(tmp_path, BEST_METRIC)) == set()


def test_smaller_table_does_not_replace_unparsed_table(tmp_path):
    write_checkpoints(tmp_path)
    write_oversized_table(tmp_path / "saves/metrics.csv")
    writers.write_file(tmp_path / "results.csv", "epoch,val_loss\n1,0.5\n")
    assert get_removed_files(scan_tree(tmp_path), build_catalog(tmp_path, BEST_METRIC)) == set()


def test_table_over_limit_protects_nothing_without_best_metric(tmp_path):
    write_checkpoints(tmp_path)
    write_oversized_table(tmp_path / "metrics.csv")
    assert len(get_removed_files(scan_tree(tmp_path), build_catalog(tmp_path))) == 3
