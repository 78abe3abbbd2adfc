"""`best_metric` reads the same CSV dialects as `compare`."""

import pytest
from checkpoint_fixtures import writers
from checkpoint_fixtures.trees import build_catalog, scan_tree

from artsync._analysis.metrics import summarize_run

TABLES = {
    "clean": b"epoch,val_loss\n1,0.52\n2,0.13\n3,0.31\n",
    "no final newline": b"epoch,val_loss\n1,0.52\n2,0.13\n3,0.31",
    "truncated row": b"epoch,val_loss\n1,0.52\n2,0.13\n3,0.",
    "tensor repr": b"epoch,val_loss\n1,tensor(0.52)\n2,tensor(0.13)\n3,tensor(0.31)\n",
    "semicolons": b"epoch;val_loss\r\n1;0,52\r\n2;0,13\r\n3;0,31\r\n",
    "title": b"Results\nepoch,val_loss\n1,0.52\n2,0.13\n3,0.31\n",
    "utf-16": "epoch\tval_loss\r\n1\t0.52\r\n2\t0.13\r\n3\t0.31\r\n".encode("utf-16"),
}


@pytest.mark.parametrize("dialect", TABLES)
def test_best_checkpoint_has_the_value_that_compare_reads(tmp_path, dialect):
    for epoch in (1, 2, 3):
        writers.write_torch(tmp_path / f"epoch_{epoch}.pt")
    writers.write_file(tmp_path / "metrics.csv", TABLES[dialect])

    best = build_catalog(tmp_path, ("val_loss", "min")).best
    curve = summarize_run(scan_tree(tmp_path))["metrics"]["val_loss"]["curve"]

    assert best.path == "epoch_2.pt"
    assert best.score == min(curve) == 0.13
