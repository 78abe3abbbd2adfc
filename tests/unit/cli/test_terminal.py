"""Command-line output on a terminal."""

import re
import sys

import pytest
from support import make_run, run_cli
from terminal import open_terminal, run_in_terminal

from artsync._cli import cli
from artsync._cli.output import wrap_for_terminal


def test_help_lists_each_command_once_in_groups():
    text = run_cli("--help").stdout
    assert re.findall(r"(?m)^(\w.*):$", text) == [
        "Options",
        "Back up",
        "Restore",
        "Look",
        "Free space and tidy",
        "Set up",
    ]
    assert sorted(re.findall(r"(?m)^  ([a-z]+)  ", text)) == sorted(cli.list_commands(None))
    assert max(map(len, text.splitlines())) <= 80


@pytest.mark.parametrize("arguments", [["login"], ["sync", "--idle", "very soon indeed, if you would be so kind"]])
def test_errors_wrap_at_word_boundaries_only_on_a_terminal(arguments):
    terminal_output = run_in_terminal(60, *arguments)
    piped_output = run_cli(*arguments, status=2).stderr
    assert terminal_output.split() == piped_output.split()
    assert max(map(len, terminal_output.splitlines())) <= 60
    assert max(map(len, piped_output.splitlines())) > 60


@pytest.mark.parametrize(
    "lines",
    [
        ["Not signed in. Run", "`artsync login --rclone my drive`.", "Then go on."],
        ["Look at", "https://example.com/a-long/path-name", "for more."],
        ["Cannot read", "/data/my long runs/one:", "it's gone, and it's", "not coming back."],
        ["Copy /data/one to", "/data/two or", "/data/three."],
        ["There is no remote", "'my lab drive'."],
        ["実験 実験 実験 実験", "実験"],
    ],
)
def test_wrapping_does_not_split_commands_urls_or_paths(monkeypatch, lines):
    indented_line = "  a listed name with many spaces"
    master_fd, slave_fd = open_terminal(20)
    with open(master_fd), open(slave_fd, "w") as terminal:
        monkeypatch.setattr(sys, "stderr", terminal)
        wrapped_text = wrap_for_terminal(" ".join(lines) + f"\n{indented_line}")
    assert wrapped_text.split("\n") == [*lines, indented_line]


def test_progress_bar_truncates_a_long_name_with_an_ellipsis(local_destination):
    assert "…" in run_in_terminal(80, "push", make_run("a-sweep-with-batch=32-and-lr=0.01"))


def test_init_explains_the_layouts():
    assert "`layout = parts`" in "".join(run_cli("init").stdout.splitlines()[-3:])
