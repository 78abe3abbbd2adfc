"""Exclude patterns match the intended files, or are a usage error."""

import os
import sys
from pathlib import Path

import pytest
from support import run_cli, write_files

from artsync._errors import UsageError
from artsync._workspace.scan import ScanRules, resolve_path, scan_directory

FILES = (
    "private.txt",
    "a.tmp",
    "logs/private.txt",
    "logs/deep/b.tmp",
    "my notes.txt",
    "cafe\u0301",
    "na\u00efve",
    "[x]",
)


@pytest.fixture
def run():
    return write_files("runs/r", dict.fromkeys(FILES, "1"))


def find_excluded_files(run, *patterns):
    result = scan_directory(resolve_path(run), ScanRules(patterns))
    return set(FILES) - result.entries.keys(), result.pattern_errors


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("private.txt", {"private.txt", "logs/private.txt"}),
        ("/private.txt", {"private.txt"}),
        ("./private.txt", {"private.txt"}),
        ("runs/r/private.txt", {"private.txt"}),
        ("./runs/*/private.txt", {"private.txt"}),
        ("../work/runs/r/private.txt", {"private.txt"}),
        ("~/../work/runs/r/private.txt", {"private.txt"}),
        ("{cwd}/runs/r/logs/deep/", {"logs/deep/b.tmp"}),
        ("latest/private.txt", {"private.txt"}),
        ("runs/**/*.tmp", {"a.tmp", "logs/deep/b.tmp"}),
        ("runs/other/private.txt", set()),
        ("*/private.txt", {"logs/private.txt"}),
        ("logs/**/[^a].tmp", {"logs/deep/b.tmp"}),
        ("private.txt/", set()),
        ("my notes.txt", {"my notes.txt"}),
        ("absent name.txt", set()),
        ("caf\u00e9", {"cafe\u0301"}),
        ("nai\u0308v?", {"na\u00efve"}),
        ("\\[x\\]", {"[x]"}),
    ],
)
def test_pattern_matches_the_expected_files(run, pattern, expected):
    os.symlink("runs/r", "latest")
    assert find_excluded_files(run, pattern.format(cwd=Path.cwd())) == (expected, [])


def test_path_from_the_project_root_matches_after_a_change_of_directory(run):
    os.chdir(run / "logs")
    assert find_excluded_files("..", "runs/r/a.tmp") == ({"a.tmp"}, [])


def test_pattern_that_matches_from_the_run_root_is_not_resolved_against_the_working_directory():
    run = write_files("logs", {"a.txt": "1", "logs/b.txt": "1"})
    assert [entry.path for entry in scan_directory(resolve_path(run), ScanRules(("logs/*",))).files] == ["a.txt"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("/private.txt *.tmp", {"private.txt", "a.tmp", "logs/deep/b.tmp"}),
        ("a.tmp,b.tmp", {"a.tmp", "logs/deep/b.tmp"}),
        ("{a,b}.tmp", {"a.tmp", "logs/deep/b.tmp"}),
        ("logs\\private.txt", {"logs/private.txt"}),
        (".\\logs\\deep\\*.tmp", {"logs/deep/b.tmp"}),
        ("'my notes.txt'", {"my notes.txt"}),
        ("my notes.txt  # personal", {"my notes.txt"}),
    ],
)
def test_malformed_pattern_is_reported_and_applied_as_intended(run, pattern, expected):
    excluded_files, errors = find_excluded_files(run, pattern)
    assert excluded_files == expected
    assert len(errors) == 1


def test_malformed_pattern_fails_push_but_only_warns_in_run(run, local_client):
    result = run_cli("push", run, "--exclude", "private.txt *.tmp", status=2)
    assert "Write it as private.txt and '*.tmp'," in result.stderr
    assert not os.path.exists(local_client.settings["to"] / "r.zip")

    result = run_cli("run", run, "--exclude", "private.txt *.tmp", "--", sys.executable, "-c", "")
    assert "matches nothing" in result.stderr
    assert local_client.restore_hashes("r").keys().isdisjoint(("private.txt", "a.tmp"))


@pytest.mark.parametrize(
    "content",
    [
        "caf\u00e9\n".encode("cp1252"),
        b"a.tmp\n" + "private.txt\n".encode("utf-16-le"),
        b"logs\\\n",
        b"*a" * 5000,
        b"".join(b"*%d*\n" % number for number in range(50_000)),
    ],
    ids=["cp1252", "mixed encodings", "trailing backslash", "long pattern", "many wildcards"],
)
def test_unusable_ignore_file_is_a_usage_error(run, content):
    (run / ".artsyncignore").write_bytes(content)
    with pytest.raises(UsageError):
        find_excluded_files(run)


@pytest.mark.parametrize("pattern", ["*a" * 30 + "b", "*a" * 30 + "*b*", "**/a/" * 30 + "b/*", "**a" * 30 + "?b"])
def test_pattern_with_many_wildcards_does_not_backtrack(pattern):
    run = write_files("run", {"a" * 100: "1", "a/" * 60 + "a": "1", ".artsyncignore": pattern})
    assert len(scan_directory(resolve_path(run), ScanRules(())).files) == 3
