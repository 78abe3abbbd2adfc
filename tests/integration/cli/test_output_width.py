"""The output of commands on a terminal with 80 columns."""

import io
import os
import sys

from support import make_run, run_cli, write_files
from terminal import run_in_terminal

from artsync._analysis.comparison import ComparisonRow, format_comparison_table
from artsync._cli.output import print_line
from artsync._cli.progress import show_progress_bar

SWEEP_PATTERN = "multirun/*/*/*"


def make_sweep_run():
    return write_files("multirun/2026-01-01/10-00-00/lr=0,batch_size=128", {"DONE": "", "log": "x"})


def test_progress_bar_does_not_replace_standard_streams(monkeypatch):
    """Python crashes if sys.stdout is swapped back while another thread prints."""

    class FakeTerminal(io.StringIO):
        def isatty(self):
            return True

    terminal = FakeTerminal()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stdout", terminal)
    monkeypatch.setattr(sys, "stderr", terminal)
    with show_progress_bar("run1.zip"):
        assert sys.stdout is sys.stderr is terminal
        print_line("[bold]run2[/bold]: created")
    assert "[bold]run2[/bold]: created\n" in terminal.getvalue()


def test_results_wrap_at_word_boundaries_and_urls_fit(drive):
    run = make_sweep_run()
    (run / "checkpoints").symlink_to("/scratch/checkpoints")
    for arguments in (["sync", SWEEP_PATTERN, "--settle", "0s"], ["status", SWEEP_PATTERN], ["verify"]):
        output = run_in_terminal(80, *arguments)
        visible_lines = [line.rpartition("\x1b[2K")[2] for line in output.split("\n")]
        wrapped_lines = [line for line in visible_lines if "\x1b" not in line and os.getcwd() not in line]
        assert "follow_symlinks" in "".join(visible_lines)
        assert max(map(len, wrapped_lines)) <= 80


def test_wide_table_prints_common_directory_once(local_destination):
    directory = "lightning_logs/a-long-name-for-the-experiment/version_0/checkpoints/"
    make_run(f"run/{directory}")

    lines = run_in_terminal(80, "checkpoints", "run").splitlines()

    assert lines[0] == f"In {directory}:"
    assert lines[-1].split()[-2:] == ["ckpt-3.pt", "latest"]


def test_status_of_run_uses_name_derived_from_pattern(local_destination):
    run = make_sweep_run()
    run_cli("sync", SWEEP_PATTERN, "--settle", "0s")
    assert ": pushed (" in run_cli("status", run, "--settle", "0s").stdout


def test_run_cleaned_at_exit_has_status_pushed(local_destination):
    run = make_run()
    for path in run.iterdir():
        os.utime(path, (1e9, 1e9))  # Recent checkpoints are left to the trainer's own rotation.
    assert "removed ckpt-1.pt" in run_cli("run", run, "--keep-last", "1", "--", "true").stderr
    assert ": pushed (" in run_cli("status", run, "--settle", "0s").stdout


def test_sorted_comparison_shows_common_prefix_and_settings():
    metric = {"last": 0.123456, "min": 0.1, "max": 2, "curve": [2.0] * 11 + [0.1]}
    summary = {"step": 1900, "metrics": dict.fromkeys(("val_loss", "val_acc"), metric)}
    rows = [
        ComparisonRow(f"2026-01-01/10-00-00/{index}.zip", "finished", summary, {"batch": index, "optimizer.lr": index})
        for index in range(2)
    ]

    headings = format_comparison_table(rows, "val_loss", 80)[0].split()

    assert headings[0] == "…/10-00-00/"
    assert headings[-2:] == ["batch", "optimizer.lr"]
