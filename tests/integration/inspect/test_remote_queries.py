"""Queries over many archives: compare, ls, cat, checkpoints, and pulls of a folder or of row file."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from metric_logs import EVENT_FILE_NAME, encode_event, encode_simple_value, scan_tree
from support import (
    DATA_DIRECTORY,
    MB,
    InProcessClient,
    hash_files,
    make_run,
    make_torch_file,
    run_cli,
    run_cli_json,
    write_files,
)
from terminal import run_in_terminal

from artsync._analysis.comparison import ComparisonRow, build_comparison_json, format_comparison_table
from artsync._commands.compare import collect_compared_runs
from artsync._commands.describe import explain_best_mismatch, load_local_catalog, read_archived_file
from artsync._commands.listing import get_archive_info, resolve_archive_or_folder
from artsync._commands.status import get_run_statuses
from artsync._errors import ArtsyncError, NoSuchArchive
from artsync._sync.summary import build_summary


def push_sweep(client, run_count=12, size=2000):
    """Push `run_count` runs. Run i has its best loss, i / 10, in the middle; the last losses sort in reverse."""
    for index in range(run_count):
        learning_rate = f"0.{index + 1:02}"
        run = make_run(f"runs/lr={learning_rate},batch_size=128", index, steps=[1], size=size)
        log = f"step,val_loss,accuracy\n10,5,0.1\n20,{index / 10},0.2\n30,{4 - index / 10},0.3\n"
        write_files(run, {"config.yaml": f"lr: {learning_rate}\nmodel: resnet\n", "metrics.csv": log, "DONE": ""})
        client.push(run, name=f"sweep/{run.name}.zip")


def compare_runs(client, *targets, sort=None):
    """Return the JSON rows that compare `targets`, ordered by the metric `sort`."""
    runs, errors = collect_compared_runs(client.create_context(), [str(target) for target in targets])
    assert not errors
    return build_comparison_json([run.row for run in runs], sort)


@pytest.mark.parametrize("layout", ["whole", "parts"])
@pytest.mark.default_cases("parts")
def test_compare_makes_few_requests_and_downloads_no_checkpoint(drive_client, drive, switch_home, layout):
    drive_client.settings["layout"] = layout
    push_sweep(drive_client, size=MB)
    expected = [(index / 10, {"lr": (index + 1) / 100}) for index in range(12)]
    for targets in (["sweep"], [], drive_client.list_archives()):
        switch_home()
        drive.stats.clear()

        rows = compare_runs(drive_client, *targets, sort="val_loss:min")

        assert drive.stats["requests"] <= 30
        assert drive.stats["bytes_down"] < 12 * MB / 5
        assert [(row["metrics"]["val_loss"], row["config"]) for row in rows] == expected


@pytest.mark.alternate_encryption
def test_directory_and_archive_produce_equal_rows(client):
    push_sweep(client, 2)

    local_rows = [row | {"name": ""} for row in compare_runs(client, "runs")]
    archived_rows = [row | {"name": ""} for row in compare_runs(client, "sweep")]

    assert local_rows == archived_rows
    assert local_rows[1]["step"] == 30
    assert local_rows[1]["metrics"] == {"val_loss": 3.9, "accuracy": 0.3}


def test_framework_metrics_are_equal_on_disk_and_in_archive(local_client, sample_runs):
    names = ["hf-trainer", "keras", "lightning/lightning_logs/version_0", "tf1-saver/log/ex/flow-a", "tf2-manager"]
    for name in names:
        [local_row] = compare_runs(local_client, sample_runs / name)
        archive_name = local_client.push(sample_runs / name).name
        [archived_row] = compare_runs(local_client, archive_name)
        assert local_row["metrics"], name
        assert local_row["step"] == archived_row["step"]
        assert local_row["metrics"] == archived_row["metrics"]


def test_wandb_summary_and_json_results_are_read(local_client):
    write_files("runs/a", {"wandb/run-20260101_000000-abc/files/wandb-summary.json": '{"loss": 0.5, "_step": 7}'})
    write_files("runs/b", {"results.json": '{"loss": 0.25}'})
    names = [local_client.push(f"runs/{name}").name for name in "ab"]
    assert [row["metrics"] for row in compare_runs(local_client, *names, sort="loss")] == [
        {"loss": 0.25},
        {"loss": 0.5},
    ]


def test_archives_without_summary_are_read_by_range(drive_client, drive):
    folder = drive.create_file("artsync", mimeType="application/vnd.google-apps.folder")
    drive.create_file("released.zip", (DATA_DIRECTORY / "format-1/archive.zip").read_bytes(), folder)
    with zipfile.ZipFile("plain.zip", "w") as archive:
        archive.writestr("plain/config.yaml", "base: 1\nlr: 0.5\n")
        archive.writestr("plain/metrics.csv", "step,loss\n1,3\n2,2\n")
        archive.writestr("plain/ckpt-1.pt", make_torch_file(size=8 * MB))
    drive.create_file("plain.zip", Path("plain.zip").read_bytes(), folder)

    plain_row, released_row = compare_runs(drive_client)

    assert plain_row["metrics"] == {"loss": 2}
    assert plain_row["config"] == {"lr": 0.5}
    assert released_row["config"] == {"lr": 0.1}
    assert drive.stats["bytes_down"] < MB


def test_outcome_is_reported_by_compare_and_ls(local_client, local_destination):
    run_cli("run", make_run("crashed"), "--", sys.executable, "-c", "exit(3)", status=3)
    local_client.push(make_run("finished"))
    local_client.push(write_files("live", {"train.log": "1"}), snapshot=True)
    local_client.push(make_run("elsewhere/finished", seed=1), force=True)
    write_files(local_destination, {"corrupt.zip": "no zip"})

    result = run_cli("compare", "--json", status=1)

    assert "corrupt.zip" in result.stderr
    rows = json.loads(result.stdout)
    for row in rows:
        assert list(row) == ["name", "outcome", "diverged", "step", "metrics", "steps", "config"]
        assert row["outcome"].keys() == {"state", "status", "started", "ended", "preempted"}
    assert [(row["name"], row["outcome"]["state"], row["outcome"]["status"]) for row in rows] == [
        ("crashed.zip", "crashed", 3),
        ("finished.zip", "finished", None),
        ("live.zip", "running", None),
    ]
    assert compare_runs(local_client, "crashed")[0]["outcome"] == "crashed (3)"
    listing = run_cli("ls").stdout
    assert re.findall(r"\((.*)\)", listing) == ["crashed", "dated copy", "snapshot"]
    assert re.search(r"Total: 5 archives, .*\nDisk: .* used\.\n\Z", listing)


def test_terminal_table_fits_80_columns_with_curves_and_short_names(local_client, monkeypatch):
    monkeypatch.delenv("COLUMNS", raising=False)
    push_sweep(local_client, 3)

    lines = run_in_terminal(80, "compare", "sweep", "--sort", "val_loss:min").splitlines()
    assert max(map(len, lines)) <= 80
    assert lines[0].split()[:5] == ["sweep/", "outcome", "step", "val_loss:min", "curve"]
    assert lines[1].split()[:5] == ["lr=0.01,batch_size=128", "finished", "30", "0@20", "█▁▇"]

    runs, _ = collect_compared_runs(local_client.create_context(), ["sweep"])
    piped_lines = format_comparison_table([run.row for run in runs])
    assert piped_lines[1].startswith("sweep/lr=0.01,batch_size=128.zip ")


def test_diverged_runs_are_marked_and_sort_last(local_client):
    for name, losses in {"a": "1 0.1 nan nan", "b": "1 0.2 0.2 inf", "c": "1 nan 0.5 0.4", "d": "1 1 0.3 nan"}.items():
        log = "step,loss\n" + "".join(f"{step},{loss}\n" for step, loss in enumerate(losses.split(), 1))
        local_client.push(write_files(f"runs/{name}", {"metrics.csv": log}), snapshot=name == "d")

    rows = run_cli_json("compare", "--sort", "loss")

    assert [(row["name"], row["diverged"], row["step"], row["steps"]) for row in rows] == [
        ("d.zip", False, 4, {"loss": 3}),
        ("c.zip", False, 4, {"loss": 4}),
        ("a.zip", True, 4, {"loss": 2}),
        ("b.zip", True, 4, {"loss": 3}),
    ]
    assert run_cli("compare").stdout.splitlines()[3].split() == ["a.zip", "diverged", "4", "0.1@2"]


def test_where_matches_equivalent_value_spellings(local_destination):
    configs = {
        "a/config.yaml": "opt: {lr: 0.001}\namp: true\nsizes: [64, 32]\nclip: null\nnet: a=b\nseed: 1\n",
        "b/config.yaml": "opt: {lr: 1e-3}\namp: false\nsizes: [64]\nclip: 1.0\nnet: vit\nseed: 2\n",
        "c/config.yaml": "opt: {lr: 0.1}\namp: 1\n",
    }
    write_files("runs", configs)
    expected_names = {"lr=1e-3": "ab", "opt.lr=.0010": "ab", "lr=1e-3 seed=2": "b", "amp=True": "a", "clip=1": "b"}
    expected_names |= {"sizes=[64,32]": "a", "clip=None": "a", "net=a=b": "a", "net==vit": "b", "seed=3": ""}

    for conditions, names in expected_names.items():
        flags = []
        for condition in conditions.split():
            flags += ["--where", condition]
        assert run_cli("compare", "runs", "--names", *flags).stdout == "".join(f"runs/{name}\n" for name in names)
    assert [row["config"]["seed"] for row in run_cli_json("compare", "runs", "--where", "lr=0.001")] == [1, 2]
    assert "No run has those" in run_cli("compare", "runs", "--where", "seed=3").stderr
    assert "nearest are: seed" in run_cli("compare", "runs", "--where", "sead=1", status=2).stderr
    for invalid_condition in ("seed", "=1", "seed!=1", "seed>=1"):
        assert "KEY=VALUE" in run_cli("compare", "runs", "--where", invalid_condition, status=2).stderr


def test_sorted_names_round_trip_through_xargs(local_client):
    names = ["my run", "it's", "lr=0.1,b"]
    for loss, name in enumerate(names):
        local_client.push(write_files(f"runs/{name}", {"metrics.csv": f"step,loss\n1,{loss}\n"}))

    listing = run_cli("compare", "--sort", "loss", "--names").stdout
    arguments = subprocess.check_output(["xargs", "printf", r"%s\n"], input=listing, text=True).splitlines()

    assert arguments == [f"{name}.zip" for name in names]
    assert run_cli_json("compare", "--sort", "loss", "--names") == arguments


@pytest.mark.parametrize("layout", ["whole", "parts"])
def test_archive_keeps_best_value_after_log_is_truncated(local_client, layout):
    local_client.settings["layout"] = layout

    def push_and_get_best(log_rows, run="runs/a", **options):
        log = "step,loss,val_loss\n" + "".join(f"{log_row}\n" for log_row in log_rows.split())
        local_client.push(write_files(run, {"metrics.csv": log}), **options)
        [row] = run_cli_json("compare", "a", "--sort", "val_loss")
        return row["metrics"]["val_loss"], row["steps"]["val_loss"]

    write_files("runs/a", {"config.yaml": "lr: 1\n"})
    assert push_and_get_best("10,1,0.9 20,1,0.3 30,1,0.8") == (0.3, 20)
    assert push_and_get_best("") == (0.3, 20)
    assert push_and_get_best("35,1,") == (0.3, 20)
    assert push_and_get_best("35,1, 40,1,0.7") == (0.3, 20)
    assert run_cli_json("compare", "runs/a", "--sort", "val_loss")[0]["metrics"]["val_loss"] == 0.7
    assert push_and_get_best("35,1, 40,1,0.7 50,1,0.1") == (0.1, 50)
    assert push_and_get_best("45,1, 60,1,0.6") == (0.3, 20)
    assert push_and_get_best("15,1, 25,1,0.5") == (0.5, 25)
    assert push_and_get_best("90,1,2", "elsewhere/a", force=True) == (2, 90)


def test_repeated_summary_merges_keep_minimum_and_bounded_curve():
    minimum_loss = 0.123456789
    summary = None
    for first_step in range(0, 3000, 100):
        log = "step,loss\n"
        for step in range(first_step, first_step + 100):
            log += f"{step},{minimum_loss if step == 42 else 1 + step % 7}\n"
        run = write_files("run", {"log.csv": log})
        summary = build_summary(scan_tree(run), summary)

    loss = summary["metrics"]["loss"]
    assert loss["min"] == minimum_loss
    assert loss["steps"][loss["curve"].index(minimum_loss)] == 42
    assert loss["steps"][-1] == 2999
    assert len(loss["curve"]) <= 24


def test_summary_from_0_2_0_is_shown_and_replaced():
    old_summary = {"step": 30, "metrics": {"loss": {"last": 2, "min": 1, "max": 3, "curve": [3, 1, 2]}}}
    lines = format_comparison_table([ComparisonRow("a", "finished", old_summary)], "loss")
    assert lines[1].split() == ["a", "finished", "30", "1@?"]

    run = write_files("run", {"log.csv": "step,loss\n20,5\n"})
    new_summary = build_summary(scan_tree(run), old_summary)
    assert new_summary["metrics"]["loss"]["min"] == 5


def test_directory_with_own_metric_log_is_a_single_run(local_client):
    event = encode_event(7, encode_simple_value("loss", 0.5))
    write_files("run", {"log.txt": '{"epoch": 1, "acc": 0.75}\n', f"task/{EVENT_FILE_NAME}": event})
    [row] = compare_runs(local_client, "run")
    assert row["name"] == "run"
    assert row["metrics"] == {"acc": 0.75, "loss": 0.5}
    assert run_cli("compare", "run").stdout.splitlines()[1].split()[-3:] == ["7", "0.75@ep1", "0.5"]

    push_sweep(local_client, 2)
    write_files("runs", {"results.csv": "lr,epochs,acc\n1,5,0.1\n2,5,0.2\n", "log.txt": "started 2 jobs\n"})
    assert len(compare_runs(local_client, "runs")) == 2


@pytest.mark.parametrize(
    ("case", "expected_metrics"),
    [
        ("list-in-table-cell", {"episode_reward_mean": 4.5}),
        ("list-in-json-record", {"train_loss": 1}),
        ("events-stop-early", {"train_loss": 0.125}),
        ("log-above-events-folder", {"train_loss": 0.25, "val_acc": 0.75, "loss": 0.5}),
        ("mlflow-store", {"val_loss": 0.5}),
    ],
)
def test_ambiguous_logs_produce_expected_metrics(local_client, case, expected_metrics):
    """The answers are model-labelled."""
    shutil.copytree(DATA_DIRECTORY / "logs" / case, "run")
    for event_file in Path("run").glob("events*"):
        os.utime(event_file, (1e9, 1e9))
    archive_name = local_client.push("run").name

    rows = compare_runs(local_client, "run", archive_name)

    assert [row["metrics"] for row in rows] == [expected_metrics] * 2


def test_mlflow_file_store_is_read(local_client):
    write_files("mlruns/0", {"meta.yaml": "name: Default\n", "tags/note": "x"})
    for name, rate in (("abc", "0.01"), ("def", "0.1")):
        files = {"meta.yaml": "status: 3\n", "params/lr": rate, "metrics/val/loss": f"17 0.75 0\n18 {rate} 5\n19 0."}
        local_client.push(write_files(f"mlruns/0/{name}", files))
    expected = [(5, {"val/loss": rate}, {"lr": rate}) for rate in (0.01, 0.1)]

    for targets in (["mlruns"], ["mlruns/0"], []):
        rows = compare_runs(local_client, *targets)
        assert [(row["step"], row["metrics"], row["config"]) for row in rows] == expected


def test_unreadable_metrics_are_reported(local_client):
    local_client.push(write_files("runs/a", {"metrics.csv": "\1\2", "wandb/offline-run-1/run-1.wandb": "binary"}))
    local_client.push(write_files("runs/b", {"train.log": "loss 0.5"}))
    stderr = run_cli("compare").stderr
    assert "a.zip: no metrics could be read from metrics.csv, wandb/offline-run-1/run-1.wandb" in stderr
    assert "No metrics were found in b.zip" in stderr
    assert run_cli_json("compare", "a")[0]["unread"][0] == "metrics.csv"


def test_pull_of_root_restores_every_archive(drive_client):
    assert "no archive" in run_cli("pull", "/", status=1).stderr
    runs = {name: make_run(f"runs/{name}", seed) for seed, name in enumerate(("a", "sweep/deep/b"))}
    for name, run in runs.items():
        drive_client.push(run, name=f"{name}.zip")
    assert [row["dir"] for row in run_cli_json("pull", "/")] == list(runs)
    run_cli("pull", "/", "all")
    for name, run in runs.items():
        assert hash_files(name) == hash_files(f"all/{name}") == hash_files(run)


def make_hydra_sweep():
    for index in range(2):
        write_files(f"multirun/2026-01-01/10-00-00/{index}", {".hydra/config.yaml": f"lr: {index}\n", "DONE": ""})
    return write_files("multirun/2026-01-01/10-00-00", {"multirun.yaml": "hydra: {}\n"})


def test_compare_finds_runs_in_nested_directories(local_client):
    make_hydra_sweep()
    assert [row["config"] for row in compare_runs(local_client, "multirun")] == [{"lr": 0}, {"lr": 1}]


def test_compare_of_directory_includes_every_run(local_client, sample_runs):
    expected_names = sorted(str(path) for path in sample_runs.iterdir() if path.is_dir())
    assert [row["name"] for row in compare_runs(local_client, sample_runs)] == expected_names

    single_run = sample_runs / "tf2-manager"
    assert [row["name"] for row in compare_runs(local_client, single_run)] == [str(single_run)]


@pytest.mark.alternate_encryption
def test_trailing_slash_selects_folder_over_archive(client):
    push_sweep(client, 2, size=200_000)
    client.push(make_run(), name="sweep.zip")
    context = client.create_context()

    assert resolve_archive_or_folder(context, "sweep").name == "sweep.zip"
    sizes = [get_archive_info(head).size for head in resolve_archive_or_folder(context, "sweep/")]
    assert sizes == [pytest.approx(205_000, 0.03)] * 2
    with pytest.raises(NoSuchArchive):
        resolve_archive_or_folder(context, "swee/")


def test_ls_ends_with_total_and_quota(drive_client, drive):
    push_sweep(drive_client, 1)
    drive.create_file("old", b"x" * MB, trashed=True)
    *_, total_line, quota_line = run_cli("ls", "sweep").stdout.splitlines()
    assert total_line.startswith("Total: 1 archive, ")
    assert re.fullmatch(r"Drive: 1\.0 MB of .* used, 1\.0 MB of it in the trash\.", quota_line)


def test_pull_of_folder_restores_other_runs_if_one_fails(drive_client):
    drive_client.settings["layout"] = "parts"
    runs = {name: make_run(f"runs/{name}", seed) for seed, name in enumerate(("a", "deep/b", "c"))}
    for name, run in runs.items():
        drive_client.push(run, name=f"sweep/{name}.zip")
    drive_client.push(make_run("new", 9), name="sweep/a.zip", force=True)
    write_files("sweep/c", {"train.log": "local content"})

    results = run_cli_json("pull", "sweep", status=1)

    assert [result["dir"] for result in results] == ["sweep/a", "sweep/deep/b"]
    assert hash_files("sweep/a") == hash_files("new")
    assert hash_files("sweep/deep/b") == hash_files(runs["deep/b"])
    assert sorted(os.listdir("sweep")) == ["a", "c", "deep"]
    assert os.listdir("sweep/c") == ["train.log"]
    push_result = drive_client.push("sweep/deep/b")
    assert push_result.name == "sweep/deep/b.zip"
    assert push_result.action == "unchanged"


def test_partial_pull_registers_no_run_and_detached_pull_starts_new_run(client, switch_home):
    run = make_run(size=200_000)
    client.push(run)
    switch_home()
    context = client.create_context()
    assert b"".join(read_archived_file(context, "run", "./ckpt-2.pt")) == (run / "ckpt-2.pt").read_bytes()
    with pytest.raises(ArtsyncError, match=r"Did you mean config\.yaml"):
        read_archived_file(context, "run", "config.yml")

    client.pull("run", "partial", only=["config.yaml"])
    client.pull("run", "tuned", detach=True)

    assert get_run_statuses(client.create_context(), [], []) == []
    assert client.push(write_files("tuned", {"train.log": "new run"})).name == "tuned.zip"
    assert client.restore_hashes() == hash_files(run)


def test_cat_escapes_control_characters_only_on_terminal(local_client):
    local_client.push(write_files("run", {"table.tsv": "a\tb\x1b[2J\n"}))
    assert run_cli("cat", "run", "table.tsv").stdout == "a\tb\x1b[2J\n"
    assert run_in_terminal(80, "cat", "run", "table.tsv") == "a\tb\\x1b[2J\n"


def test_checkpoints_shows_best_metric_and_warns_of_absent_metric(local_client):
    names = ["epoch=1-val_loss=0.20-acc=0.5.ckpt", "epoch=2-val_loss=0.30-acc=0.9.ckpt"]
    local_client.push(write_files("runs/run", {name: make_torch_file(seed) for seed, name in enumerate(names)}))

    result = run_cli("checkpoints", "run", "--best-metric", "val_loss:min")

    header, first_row, _ = result.stdout.splitlines()
    assert header.split()[2] == "val_loss"
    assert first_row.split()[-3:] == ["0.2", names[0], "best"]
    assert result.stderr == ""
    assert "did not choose the best" in run_cli("checkpoints", "run", "--best-metric", "f1:max").stderr


@pytest.mark.parametrize(
    ("metric", "is_applied"), [(("eval_loss", "min"), True), (("eval_loss", "max"), False), (("f1", "max"), False)]
)
def test_best_metric_overridden_by_trainer_record_is_explained(sample_runs, metric, is_applied):
    catalog = load_local_catalog(InProcessClient(best_metric=metric).create_context(), sample_runs / "hf-trainer")
    expected = "" if is_applied else "the run has named its own best, by eval_loss"
    assert explain_best_mismatch(catalog, metric) == expected


def test_sync_suggests_pattern_for_nested_hydra_runs(local_client, caplog):
    make_hydra_sweep()
    local_client.settings["idle"] = 0
    local_client.sync("multirun")
    [pattern] = re.findall(r"give the ROOT '(.*)'", caplog.text)

    names = sorted(result.name for result in local_client.sync(pattern).values())

    assert names == ["2026-01-01/10-00-00/0.zip", "2026-01-01/10-00-00/1.zip"]


def test_name_collision_in_sync_suggests_working_pattern(local_client):
    for seed, project in enumerate("ab"):
        make_run(f"logs/{project}/version_0", seed)
    local_client.sync("logs/a")
    reason = local_client.sync("logs/b")["version_0"].reason
    assert "--" not in reason
    (pattern,) = re.findall(r"'(.*)'", reason)
    local_client.sync(pattern)
    assert local_client.restore_hashes("b/version_0") == hash_files("logs/b/version_0")


def test_doctor_notes_that_no_runs_are_configured(local_destination):
    lines = run_cli("doctor").stdout.splitlines()
    [runs_line] = [line for line in lines if line.split()[1] == "runs"]
    assert runs_line.startswith("note")
    assert "need a ROOT" in runs_line
    assert len(runs_line) <= 80


def test_clean_output_has_no_urls_and_fits_80_columns(local_client):
    run = make_run("runs/a-sweep-with-batch=32", steps=range(1, 6))
    local_client.push(run)

    output = run_in_terminal(80, "clean", str(run), "--keep-last", "1", "--yes", "--settle", "0")

    *lines, restore_command = output.splitlines()
    assert restore_command.startswith("  artsync pull ")
    assert len(lines) == 7
    assert "://" not in "".join(lines)
    assert max(map(len, lines)) <= 80


def test_error_wraps_between_archive_names(local_client):
    push_sweep(local_client, 3)
    output = run_in_terminal(80, "cat", "sweep/lr=0.04,batch_size=128", "DONE")
    assert output.count("batch_size=128") == 4
    assert max(map(len, output.splitlines())) <= 80
