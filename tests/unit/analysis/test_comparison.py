"""Comparison of runs: the sort_key order, the JSON and the table."""

import json

import pytest
from rich.cells import cell_len

from artsync._analysis.comparison import ComparisonRow, build_comparison_json, format_comparison_table
from artsync._errors import UsageError
from artsync._tables.metric_names import infer_direction


def make_row(name, curves, config=(), step=10):
    metrics = {
        metric_name: {"last": curve[-1], "min": min(curve), "max": max(curve), "curve": curve}
        for metric_name, curve in curves.items()
    }
    return ComparisonRow(name, "finished", {"step": step, "metrics": metrics}, dict(config))


ROWS = [
    make_row("run10", {}, {"opt.lr": 0.3, "seed": 1}, step=None),
    make_row("run2", {"val_loss": [3, 2], "acc": [0.1, 0.9], "kl": [1]}, {"opt.lr": 0.1, "seed": 1}, step=30),
    make_row("run3", {"val/loss": [4, 1, 5], "acc": [0.2, 0.5], "kl": [2]}, {"opt.lr": 0.02, "seed": 1.0, "amp": True}),
]


@pytest.mark.parametrize(
    ("sort_key", "expected_names"),
    [
        (None, "run10 run2 run3"),
        ("val_loss", "run3 run2 run10"),
        ("acc", "run2 run3 run10"),
        ("acc:min", "run2 run3 run10"),
        ("kl:max", "run3 run2 run10"),
        ("step:max", "run2 run3 run10"),
        ("name", "run2 run3 run10"),
        ("opt.lr", "run3 run2 run10"),
        ("lr:max", "run10 run2 run3"),
    ],
)
def test_json_and_table_rows_are_ordered_by_the_sort_key(sort_key, expected_names):
    assert [row["name"] for row in build_comparison_json(ROWS, sort_key)] == expected_names.split()
    assert [line.split()[0] for line in format_comparison_table(ROWS, sort_key, None)[1:]] == expected_names.split()


def test_json_has_the_best_value_of_the_sort_metric_and_only_differing_settings():
    assert build_comparison_json(ROWS, "val_loss:min")[0] == {
        "name": "run3",
        "outcome": "finished",
        "diverged": False,
        "step": 10,
        "steps": {"val/loss": None, "acc": None, "kl": None},
        "metrics": {"val/loss": 1, "acc": 0.5, "kl": 2},
        "config": {"opt.lr": 0.02, "amp": True},
    }


def test_json_omits_equal_nans_encodes_infinity_and_redacts_secrets():
    rows = [
        make_row("0", {}, {"same": float("nan"), "clip": 1, "api_key": "0"}),
        make_row("1", {}, {"same": float("nan"), "clip": float("inf"), "api_key": "1"}),
        make_row("no-config", {}),
    ]
    serialized = json.dumps(build_comparison_json(rows), allow_nan=False)
    configs = [row["config"] for row in json.loads(serialized)]
    assert configs == [{"clip": 1, "api_key": "***"}, {"clip": "Infinity", "api_key": "***"}, {}]


def test_sort_prefers_a_config_value_to_a_metric_of_the_same_name():
    rows = [make_row(str(rate), {"learning_rate": [rate, 0]}, {"learning_rate": rate}) for rate in (2, 1)]
    assert [row["name"] for row in build_comparison_json(rows, "learning_rate")] == ["1", "2"]
    header = format_comparison_table(rows, "learning_rate", None)[0]
    assert header.split()[3:] == ["learning_rate", "learning_rate:last"]


@pytest.mark.parametrize(
    ("sort_key", "expected_message"),
    [("kl", "kl:min or kl:max"), ("val_los", "nearest are: val_loss"), ("acc:up", "acc:min or"), ("zzz", "Try: val")],
)
def test_invalid_sort_key_error_suggests_a_fix(sort_key, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        build_comparison_json(ROWS, sort_key)


def test_direction_is_inferred_only_from_unambiguous_names():
    for name in ("train/box_loss", "valLoss", "top1_error", "dice_loss"):
        assert infer_direction(name) == "min"
    for name in ("metrics/mAP50-95(B)", "val_acc1", "eval_f1", "mIoU"):
        assert infer_direction(name) == "max"
    for name in ("score", "loss_scale", "dice_loss_acc", "accum_steps", "neg_loss"):
        assert infer_direction(name) is None


WIDE_ROWS = [
    make_row(
        f"sweep/実験-{'long-' * 9}{index}\x1b[2J\n",
        {"val_loss": [5, 4, index, 3], **{f"metric_{number}": [number] for number in range(9)}},
        {"lr": index / 10, "note": f"\t{'x' * 50}{index}"},
    )
    for index in range(3)
]


@pytest.mark.parametrize("width", [10, 30, 50, 80, 120])
def test_table_fits_the_width_and_counts_omitted_columns(width):
    lines = format_comparison_table(WIDE_ROWS, "val_loss", width)
    assert max(map(cell_len, lines)) <= width
    assert all(line.isprintable() for line in lines)
    assert "…" in lines[1]
    if width >= 30:
        assert lines[-1].startswith(f"{16 - len(lines[0].split())} more columns left out")
    if width >= 80:
        assert "█▇▁▅" in lines[1]
        assert "lr" in lines[0].split()


def test_table_without_a_width_is_not_truncated():
    lines = format_comparison_table(WIDE_ROWS, "val_loss", None)
    assert len(lines) == 4
    assert len(lines[0].split()) == 15
    assert lines[1].startswith(f"sweep/実験-{'long-' * 9}0\\x1b[2J\\n ")
    assert lines[1].endswith(f"\\t{'x' * 50}0")


def test_partial_summary_is_flagged_in_json_and_table():
    rows = [ComparisonRow("big", "running", {"step": 5, "metrics": {}, "partial": True})]
    assert build_comparison_json(rows, None)[0]["partial"]
    assert format_comparison_table(rows, None, 80)[1:] == [
        "big   running    5*",
        "* A limit left some of its metrics unread.",
    ]


def test_empty_input_gives_empty_output():
    assert build_comparison_json([], "loss") == format_comparison_table([], "loss", 80) == []
