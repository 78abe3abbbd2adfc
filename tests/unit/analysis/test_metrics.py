"""Summaries of a run's metrics, from each log format."""

import csv
import json
import math
import os
import struct
from itertools import zip_longest
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from metric_logs import (
    EVENT_FILE_NAME,
    encode_event,
    encode_field,
    encode_simple_value,
    encode_tensor_value,
    encode_varint,
    scan_tree,
)
from support import write_files

from artsync._analysis import metrics
from artsync._analysis.metrics import summarize_run
from artsync._tree import Tree


def summarize_files(files):
    return summarize_run(scan_tree(write_files("run", files)))


def get_curves(summary):
    return {name: metric["curve"] for name, metric in summary["metrics"].items()}


def record_opens(tree, opened_paths):
    """Return a copy of `tree` that appends each path that it opens to `opened_paths`."""

    def open_file(path):
        opened_paths.append(path)
        return tree.open(path)

    return Tree(tree.entries, open_file, tree.root)


@pytest.mark.parametrize(
    ("run", "step", "name", "last", "minimum"),
    [
        ("hf-trainer", 20, "eval_loss", 4.51706, 2.20955),
        ("keras", 4, "val_loss", 2.72388, 0.51931),
        ("keras", 4, "validation/epoch_loss", 2.72388, 0.51931),
        ("lightning", 11, "val_loss", 27.174, 0.247),
        ("tf2-manager", 50, "loss", 0.0062636, 0.0062636),
        ("tf1-saver/log/ex/flow-a", 150, "eval/loss", 0.035765, 0.035765),
    ],
)
def test_logs_of_real_frameworks_are_summarized(sample_runs, run, step, name, last, minimum):
    opened_paths = []
    summary = summarize_run(record_opens(scan_tree(sample_runs / run), opened_paths))
    metric = summary["metrics"][name]
    assert summary["step"] == step
    assert metric["last"] == pytest.approx(last, rel=3e-3)
    assert metric["min"] == pytest.approx(minimum, rel=3e-3)
    assert "partial" not in summary
    assert all("tfevents" in path or path.endswith((".json", ".csv")) for path in opened_paths)


def test_hugging_face_metrics_are_deduplicated_and_read_from_the_latest_state(sample_runs):
    run = sample_runs / "hf-trainer"
    original_metrics = summarize_run(scan_tree(run))["metrics"]
    assert not [name for name in original_metrics if "/" in name]

    next(run.glob("runs/*/*")).unlink()
    stale_state = (run / "checkpoint-10/trainer_state.json").read_text()
    truncated_state = '{"global_step": 25, "log_hi'
    write_files(run, {"trainer_state.json": stale_state, "checkpoint-25/trainer_state.json": truncated_state})
    summary = summarize_run(scan_tree(run))
    assert summary["step"] == 20
    assert summary["metrics"]["eval_loss"] == original_metrics["eval_loss"]


LOGS_BY_FORMAT = {
    "lightning": ("version_0/metrics.csv", "epoch,loss,step\n0,0.5,1\n0,,1\n1,0.25,2\n1,0.75,3\n"),
    "ultralytics": ("results.csv", "   epoch,    loss\n       1,     0.5\n       2,    0.25\n       3,    0.75\n"),
    "any name": ("a.tsv", "iter\tloss\n1\t0.5\n2\t0.25\n3\t0.75"),
    "excel": ("log.csv", "sep=;\r\nMy run;\r\n\r\nstep;loss\r\n1;0,5\r\n;\r\n2;0,25\r\n3;0,75\r\n".encode("utf-16")),
    "quoted commas": ("log.csv", '"step","loss"\n"1","0,5"\n"2","0,25"\n"3","0,75"\n'),
    "numbers as text": ("log.JSONL", '{"step": 3, "loss": "0.5"}\n{"loss": "0.25"}\n{"loss": 0.75}\n'),
    "appended": ("log.csv", "step,loss\n1,0.5\nstep,loss\n2,0.25\n2,nan\n2,inf\n3,tensor(0.75)\n"),
    "newest first": ("log.csv", "step,loss\n3,0.75\n2,0.25\n1,0.5\n"),
    "truncated number": ("log.csv", "step,loss\n1,0.5000\n2,0.2500\n3,0.7500\n4,0.1"),
    "long format": ("log.csv", "step,tag,value\n1,loss,0.5\n2,loss,0.25\n3,loss,0.75\n"),
    "json lines": (
        "log.txt",
        '{"epoch": 1, "loss": 0.5}\n{"epoch": 2, "loss": 0.25}\n{"epoch": 3, "loss": 0.75}\n{"epo',
    ),
    "records": ("history.json", '[{"step": 1, "loss": 0.5}, {"step": 2, "loss": 0.25}, {"step": 3, "loss": 0.75}, {'),
    "lists": ("history.json", '{"epoch": [1, 2, 2, 3], "loss": [0.5, 0.25, NaN, 0.75], "config": {"lr": 1}}'),
    "simple values": (
        EVENT_FILE_NAME,
        b"".join(
            encode_event(step, encode_simple_value("loss", loss)) for step, loss in enumerate((0.5, 0.25, 0.75, 0), 1)
        )[:-3],
    ),
    "tensors": (
        EVENT_FILE_NAME,
        encode_event(1, encode_tensor_value("loss", b"\x08\x01\x12\0" + encode_field(4, struct.pack("<f", 0.5))))
        + encode_event(
            2,
            encode_field(1, bytes(9000)),
            encode_tensor_value("loss", b"\x08\x02" + encode_field(6, struct.pack("<d", 0.25))),
        )
        + encode_event(3, encode_tensor_value("loss", b"\x08\x01" + encode_field(5, struct.pack("<f", 0.75))))
        + encode_event(3, encode_tensor_value("bins", b"\x08\x01" + encode_field(5, bytes(4)), b"histograms")),
    ),
    "half precision": (
        EVENT_FILE_NAME,
        encode_event(1, encode_tensor_value("loss", b"\x08\x13" + encode_field(13, encode_varint(0x3800))))
        + encode_event(2, encode_tensor_value("loss", b"\x08\x13" + encode_field(4, struct.pack("<e", 0.25))))
        + encode_event(3, encode_tensor_value("loss", b"\x08\x0e" + encode_field(13, encode_varint(0x3F40)))),
    ),
}
EXPECTED_STEPS_BY_FORMAT = {"numbers as text": [3, 3, 3]}


@pytest.mark.parametrize("log_format", LOGS_BY_FORMAT)
def test_each_log_format_gives_the_same_summary(log_format):
    name, content = LOGS_BY_FORMAT[log_format]
    summary = summarize_files({name: content})
    assert list(summary) == ["step", "metrics"]
    assert summary["step"] == 3
    assert list(summary["metrics"]) == ["loss"]
    expected = {"last": 0.75, "min": 0.25, "max": 0.75, "curve": [0.5, 0.25, 0.75]}
    expected["steps"] = EXPECTED_STEPS_BY_FORMAT.get(log_format, [1, 2, 3])
    assert summary["metrics"]["loss"].items() >= expected.items()


@pytest.mark.parametrize(
    ("loss", "val_loss", "expected_flag"),
    [
        ("3 2 nan nan", "", "diverged"),
        ("4 nan 3 2 1 inf tensor(nan)", "", "diverged"),
        ("nan nan nan", "", "diverged"),
        ("3 2 0 0", "3 2 nan nan", "diverged"),
        ("3 2 nan", "", "ends_in_nan"),
        ("3 nan 2 1", "", None),
        ("3 nan nan nan 2", "", None),
        ("4 3 2 1", "nan nan nan nan", None),
        ("4 3 2 1", "4 nan nan nan", None),
        ("8 7 6 5 4 3 2 1", "nan nan 6 nan nan 3 nan nan", None),
        ("", "nan nan nan", None),
    ],
)
def test_run_is_diverged_once_its_loss_stays_nan(loss, val_loss, expected_flag):
    log = "step,loss,val_loss\n"
    for step, cells in enumerate(zip_longest(loss.split(), val_loss.split(), fillvalue="")):
        log += f"{step},{','.join(cells)}\n"
    flags = summarize_files({"log.csv": log}).keys() & {"diverged", "ends_in_nan"}
    assert flags == ({expected_flag} if expected_flag else set())


def summarize_last_values(files):
    return {name: metric["last"] for name, metric in summarize_files(files)["metrics"].items()}


def make_csv_log(steps, value):
    return "step,loss\n" + "".join(f"{step},{value}\n" for step in steps)


def make_event_log(steps, value):
    return b"".join(encode_event(step, encode_simple_value("loss", value)) for step in steps)


@pytest.mark.parametrize(
    ("cell", "number"),
    [
        *[(cell, 0.5) for cell in ("[0.5]", "tensor(0.5, device='cuda:0')", "np.float32(0.5)", " 0.5 %", "'0.5")],
        *[(cell, 1234.5) for cell in ("1 234,5", "1'234.5", "tf.Tensor(1234.5, shape=(), dtype=float32)")],
        *[(cell, None) for cell in ("[200, 150]", "[200,150]", "[200 150]", "(3, 4)", "tensor([0.1, 0.2])")],
        *[(cell, None) for cell in ("1 2", "0.5 (0.1)", "3/10", "20260101_1200", "12:30", "5 ms")],
    ],
)
def test_cell_is_parsed_only_if_it_is_exactly_one_number(cell, number):
    assert summarize_last_values({"log.csv": f'step,x\n1,"{cell}"\n'}).get("x") == number


@pytest.mark.parametrize("record_count", [1, 3])
def test_list_within_a_step_record_is_not_a_time_series(record_count):
    record = {"loss": 1, "ap": [0.1, 0.2, 0.3, 0.4], "by_class": {"0": 1, "1": 2}, "val": {"ious": [1, 2]}}
    log = "".join(json.dumps(record | {"epoch": epoch}) + "\n" for epoch in range(record_count))
    assert summarize_last_values({"log.txt": log}) == {"loss": 1}


@pytest.mark.parametrize(
    ("text", "last"),
    [
        ("class,acc cat,1 dog,2", {}),
        (",acc cat,1 dog,2", {}),
        ("threshold,acc 0.1,1 0.2,2", {}),
        ("fold,acc 0,1 1,2", {}),
        ("lr,epochs,acc 0.1,5,1 0.2,5,2", {}),
        ("epoch,class,acc 1,cat,1 1,dog,2 2,cat,3 2,dog,4", {}),
        ("model,acc resnet,1", {"acc": 1}),
        (",acc 0,1 1,2", {"acc": 2}),
        ("acc,lr 1,3 2,4", {"acc": 2, "lr": 4}),
        ("epoch,lr,acc 0,3,1 0,4,2", {"acc": 2, "lr": 4}),
        ("epoch,phase,acc 1,train,1 1,val,2 2,train,3 2,val,4", {"acc": 3, "val/acc": 4}),
    ],
)
@pytest.mark.parametrize("name", ["results.csv", "results.json"])
def test_table_has_last_values_only_if_its_rows_are_steps(name, text, last):
    rows = text.split()
    content = "\n".join(rows) + "\n" if name.endswith("csv") else json.dumps(list(csv.DictReader(rows)))
    assert summarize_last_values({name: content}) == last


@pytest.mark.parametrize(
    ("files", "step", "last", "diverged"),
    [
        ({"log.csv": make_csv_log([50, 100], 1), EVENT_FILE_NAME: make_event_log(range(20), 2)}, 100, 1, False),
        ({"log.csv": make_csv_log(range(20), 1), EVENT_FILE_NAME: make_event_log([50, 100], 2)}, 100, 2, False),
        ({"log.csv": make_csv_log(range(20), 1), "metrics.csv": make_csv_log([50, 100], 2)}, 100, 2, False),
        ({"run1/log.csv": make_csv_log(range(20), 1), "run2/log.csv": make_csv_log(range(3), 2)}, 19, 1, False),
        ({"log.csv": make_csv_log(range(20), 1), "results.json": '{"loss": 2}'}, 19, 1, False),
        ({EVENT_FILE_NAME: make_event_log(range(5), 1) + make_event_log(range(5, 20), math.nan)}, 19, 1, True),
        (
            {
                EVENT_FILE_NAME: make_event_log(range(5), 1) + make_event_log(range(5, 20), math.nan),
                "events.out.tfevents.1700000001.host": make_event_log([4, 5], 2),
            },
            5,
            2,
            False,
        ),
    ],
)
def test_log_with_the_highest_step_takes_precedence_except_after_a_rollback(files, step, last, diverged):
    summary = summarize_files(files)
    assert summary["step"] == step
    assert summary["metrics"]["loss"]["last"] == last
    assert ("diverged" in summary) == diverged


def test_rolled_back_steps_do_not_count_as_divergence():
    log = "step,loss,val_loss\n1,3,3\n2,2,2\n3,1,1\n4,nan,nan\n5,nan,nan\n"
    assert summarize_files({"log.csv": log})["diverged"]

    summary = summarize_files({"log.csv": log + "2,2,\n"})
    assert summary["step"] == 2
    assert list(summary) == ["step", "metrics"]

    history = [{"step": step, "loss": loss} for step, loss in enumerate((3, 2, 1, math.nan, math.nan), 1)]
    summary = summarize_files({"trainer_state.json": json.dumps({"log_history": history})})
    assert summary["metrics"]["loss"]["last"] == 2
    assert list(summary) == ["step", "metrics"]


def test_newer_file_takes_precedence_between_an_epoch_log_and_a_step_log():
    epoch_log = '{"epoch": 0, "loss": 2}\n{"epoch": 1, "loss": 1}\n'
    run = write_files("run", {"log.txt": epoch_log, EVENT_FILE_NAME: make_event_log(range(20), 3)})
    os.utime(run / EVENT_FILE_NAME, (1e9, 1e9))
    summary = summarize_run(scan_tree(run))
    assert summary["step"] == 1
    assert get_curves(summary) == {"loss": [2, 1]}


def test_restarted_log_takes_earlier_steps_from_another_log():
    summary = summarize_files({"log.csv": make_csv_log([3, 4], 2), EVENT_FILE_NAME: make_event_log([1, 2, 3], 1)})
    assert get_curves(summary) == {"loss": [1, 1, 2, 2]}


def test_thousands_separators_are_parsed():
    for text in ("step;loss\n500;1.234,5\n2.000;0,5\n", 'step,loss\n500,"1,234.5"\n"2,000",0.5\n'):
        summary = summarize_files({"log.csv": text})
        assert summary["step"] == 2000
        assert get_curves(summary) == {"loss": [1234.5, 0.5]}


def test_results_file_and_wandb_summary_are_merged():
    wandb = {"_step": 9, "_runtime": 5, "acc": 0.5, "_wandb": {"runtime": 5}, "t": {"_type": "table", "size": 1}}
    files = {
        "wandb/run-1/files/wandb-summary.json": json.dumps(wandb),
        "results.json": '{"test": {"f1": 1}, "ok": true}',
    }
    summary = summarize_files(files)
    assert summary["step"] == 9
    assert get_curves(summary) == {"acc": [0.5], "test/f1": [1]}


def test_resumed_logs_are_concatenated_and_data_splits_stay_separate():
    summary = summarize_files(
        {
            "version_9/metrics.csv": "step,acc\n9,9\n",
            "version_10/metrics.csv": "step,acc\n10,10\n",
            f"tb/train/{EVENT_FILE_NAME}": make_event_log([1], 1),
            f"tb/val/{EVENT_FILE_NAME}": make_event_log([1], 2),
            "tb/train/events.out.tfevents.1700000001.another": make_event_log([20], 3),
        }
    )
    assert summary["step"] == 20
    assert get_curves(summary) == {"acc": [9, 10], "loss": [1, 3], "val/loss": [2]}


def test_dataset_files_are_not_opened_in_bulk_or_parsed_as_metrics():
    files = {f"shards/{index}.{suffix}": "step,x\n1,2\n" for index in range(100) for suffix in ("csv", "jsonl")}
    files |= {
        "train.csv": "age,height\n1,2\n",
        "results.csv": "id,score\n1,2\n",
        "options.json": '{"epochs": 1, "x": 2}',
        "results.json": json.dumps([{"image_id": index, "score": 1} for index in range(3)]),
    }
    tree = scan_tree(write_files("run", files))
    opened_paths = []
    summary = summarize_run(record_opens(tree, opened_paths))
    assert summary == {"step": None, "metrics": {}, "unread": ["results.csv", "results.json"]}
    assert len(opened_paths) < 8


def make_long_log(name, step_count):
    """Return a log in the format of `name`, whose loss has its minimum at a third of `step_count`."""
    losses = {step: 1 + step for step in range(step_count)}
    losses[step_count // 3] = 0.25
    if name == EVENT_FILE_NAME:
        return b"".join(encode_event(step, encode_simple_value("loss", loss)) for step, loss in losses.items())
    if name.endswith(".csv"):
        return "step,loss\n" + "".join(f"{step},{loss}\n" for step, loss in losses.items())
    return "".join(f'{{"step": {step}, "loss": {loss}}}\n' for step, loss in losses.items())


@pytest.mark.parametrize("name", [EVENT_FILE_NAME, "log.csv", "log.jsonl"])
def test_long_log_keeps_its_minimum_and_a_log_over_the_read_budget_keeps_its_tail(name, monkeypatch):
    summary = summarize_files({name: make_long_log(name, 10_000)})
    loss = summary["metrics"]["loss"]
    assert "partial" not in summary
    assert loss["min"] == 0.25
    assert min(loss["curve"]) == 0.25
    assert len(loss["curve"]) <= 24
    assert loss["steps"][loss["curve"].index(0.25)] == 3333

    monkeypatch.setattr(metrics, "READ_BUDGET_BYTES", 50_000)
    summary = summarize_run(scan_tree("run"))
    assert summary["step"] == 9999
    assert summary["metrics"]["loss"]["last"] == 10_000
    assert summary["partial"]


def test_summary_size_is_bounded_and_result_metrics_are_retained():
    names = [*(f"layer{index}/norm" for index in range(500)), "val_loss"]
    rows = "".join(",".join([str(step), *[str(1 / step)] * len(names)]) + "\n" for step in range(1, 30))
    summary = summarize_files({"metrics.csv": ",".join(["step", *names]) + "\n" + rows})
    assert len(json.dumps(summary)) <= 36_000
    assert summary["partial"]
    assert "val_loss" in summary["metrics"]


@given(st.sampled_from(list(LOGS_BY_FORMAT.values())), st.integers(0, 200), st.binary(max_size=4), st.booleans())
def test_corrupt_log_still_gives_a_json_serializable_summary(log, offset, replacement, keep_tail):
    name, content = log
    if isinstance(content, str):
        content = content.encode()
    corrupted = content[:offset] + replacement
    if keep_tail:
        corrupted += content[offset + len(replacement) :]
    summary = summarize_files({name: corrupted})
    Path("run", name).unlink()
    assert json.loads(json.dumps(summary, allow_nan=False)) == summary


def test_file_deleted_after_the_scan_is_skipped():
    tree = scan_tree(write_files("run", {"log.csv": "step,a\n1,1\n", "results.json": '{"b": 2}'}))
    Path("run/log.csv").unlink()
    assert get_curves(summarize_run(tree)) == {"b": [2]}
