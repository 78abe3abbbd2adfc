"""Config values are kept as written, and those of private files reach no derived data."""

import json
import math
import os
import zipfile
from pathlib import Path

import pytest
from support import run_cli, run_cli_json, write_files

import artsync
from artsync import compat

IDENTIFIERS = ["12e4567", "1234e56", "20270108_1200", "007", "1_000", "1:30", "0x1F", "1e999", "1e-999", "00.5"]
IDENTIFIERS += ["nan", "NaN", "inf", "Infinity", "١٢", "2027-01-08", "Müller"]
NUMBERS = {"1e-4": 1e-4, "1e5": 1e5, "-3": -3, "0": 0, "0.10": 0.1, ".5": 0.5, "1.0E+3": 1000.0, "0e0": 0.0}
SECRET = "correct-horse"


@pytest.mark.parametrize(("name", "header"), [("config.ini", "[a]\n"), ("config.yaml", "a:\n")])
def test_only_plain_numbers_are_converted(name, header):
    lines = [f"  k{index}: {text}\n" for index, text in enumerate([*IDENTIFIERS, *NUMBERS])]
    values = artsync.load_run_config(write_files("run", {name: header + "".join(lines)}))
    assert list(map(repr, values.values())) == list(map(repr, [*IDENTIFIERS, *NUMBERS.values()]))


def test_float_that_overflows_in_json_is_kept_as_written():
    assert artsync.load_run_config(write_files("run", {"config.json": '{"a": 12e4567}'})) == {"a": "12e4567"}


def test_trainer_config_keeps_identifiers_and_python_numbers():
    write_files(".", {"c.ini": "[a]\ncommit = 12e4567\nid = 20270108_1200\nsteps = 100_000\nclip = inf"})
    expected = {"commit": "12e4567", "id": "20270108_1200", "steps": 100_000, "clip": math.inf}
    assert compat.config_dict("c.ini") == {"a": expected}


@pytest.mark.parametrize("name", ["config.ini", "config.yaml", "config.json", "config.toml", "config.py"])
def test_invalid_text_is_reported_with_the_file_name(local_client, caplog, name):
    run = write_files("run", {name: "\nauthor = 'Müller'".encode("cp1252")})
    expected = f"{name} is not valid UTF-8 text (line 2). Save it as UTF-8."
    assert expected in run_cli("show", run, status=1).stderr
    assert local_client.push(run).action == "created"
    assert expected in caplog.text


def test_invalid_text_in_artsync_config_is_a_usage_error():
    write_files(".", {"artsync.ini": "[artsync]\nto = Müller".encode("cp1252")})
    assert "artsync.ini is not valid UTF-8" in run_cli("ls", status=2).stderr


@pytest.mark.parametrize(
    "content",
    [
        b"step,loss,note\n1,0.5,\xfc\n2,0.25,a\n3,0.\xc3",
        b"step,loss,\xb0C\n1,0.5,1\n2,0.25,1\n",
        "step,loss\n1,0.5\n2,0.25\n3".encode("utf-16")[:-1],
    ],
)
def test_log_with_invalid_bytes_keeps_its_metrics(content):
    output = run_cli("compare", write_files("run", {"metrics.csv": content}), "--json").stdout
    assert "0.25" in output
    assert "\\ufffd" not in output.lower()
    assert "\ufffd" not in output


def read_archives(directory):
    """Return the contents of every member of every zip in `directory`."""
    content = b""
    for path in Path(directory).glob("*.zip"):
        with zipfile.ZipFile(path) as archive:
            content += b"".join(map(archive.read, archive.namelist()))
    assert content
    return content.decode("latin-1")


PRIVATE_INCLUDES = {
    "excluded": {"run/config.yaml": "_base_: private.yaml\nlr: 1", "run/private.yaml": f"x: {SECRET}"},
    "tag": {"run/config.yaml": "x: !include private.yaml\nlr: 1", "run/private.yaml": SECRET},
    "outside": {"run/config.yaml": "_base_: ../private.yaml\nlr: 1", "private.yaml": f"x: [{SECRET}]"},
    "credential": {"run/config.yaml": "_base_: ../secrets.yaml\nlr: 1", "secrets.yaml": f"x: {SECRET}"},
    "computed": {
        "run/config.py": "_base_ = 'private.yaml'\nlr = 1\nurl = f'a/{_base_.x}'",
        "run/private.yaml": f"x: {SECRET}",
    },
    "quoted by an error": {"run/config.yaml": "x: !include private.ini\nlr: 1", "run/private.ini": SECRET},
}


@pytest.mark.parametrize("kind", PRIVATE_INCLUDES)
def test_values_of_private_files_are_not_stored_or_shown(local_destination, kind):
    write_files(".", {"artsync.ini": "[artsync]\nexclude = private.*", **PRIVATE_INCLUDES[kind]})
    run_cli("push", "run")
    assert SECRET not in read_archives(local_destination)
    for target in ("./run", "run.zip"):
        result = run_cli("show", target, "--json")
        assert json.loads(result.stdout)["config"]["lr"] == 1
        assert SECRET not in result.stdout + result.stderr


def test_link_to_an_excluded_file_is_masked(local_destination):
    write_files("run", {"config.yaml": "_base_: link.yaml", "private.yaml": f"x: {SECRET}"})
    os.symlink("private.yaml", "run/link.yaml")
    run_cli("push", "run", "--exclude", "/private.yaml")
    assert SECRET not in read_archives(local_destination)


@pytest.mark.parametrize("pattern", ["private.yaml", "*.yaml"])
def test_excluding_file_removes_its_values_from_stored_config(local_destination, pattern):
    write_files("run", {"log.txt": "1", "config.yaml": "_base_: private.yaml", "private.yaml": f"x: {SECRET}"})
    run_cli("push", "run")
    assert SECRET in read_archives(local_destination)
    run_cli("push", "run", "--exclude", pattern)
    assert SECRET not in read_archives(local_destination)


def test_show_masks_secrets_that_the_python_api_returns(local_destination):
    run = write_files("run", {"config.yaml": f"hf_token: {SECRET}\npw: {SECRET}\nlr: 1"})
    run_cli("push", run)
    for target in ("./run", "run/config.yaml", "run.zip"):
        assert run_cli_json("show", target)["config"] == {"hf_token": "***", "pw": "***", "lr": 1}
        assert SECRET not in run_cli("show", target).stdout
    assert artsync.load_run_config(run)["hf_token"] == SECRET
