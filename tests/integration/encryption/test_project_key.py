"""A run below a project file that sets a key is never archived plain, whatever the working directory."""

from pathlib import Path

import pytest
from support import make_run, run_cli, write_files

import artsync
from artsync._errors import PlaintextRefusedError


@pytest.fixture(autouse=True)
def project(sandbox, key_file, local_destination):
    write_files("project", {"artsync.ini": f"[artsync]\nkey_file = {key_file}\n"})
    make_run("project/runs/run")
    local_destination.mkdir()


def list_archives(destination):
    return sorted(path.name for path in destination.glob("*.zip*"))


@pytest.mark.parametrize("arguments", [("push", "project/runs/run"), ("sync", "project/runs"), ("push", "link")])
def test_command_from_above_the_project_is_refused(local_destination, arguments):
    write_files(".", {"artsync.ini": "[watch]\nsettle = 0\n"})
    Path("link").symlink_to("project/runs/run")
    result = run_cli(*arguments, status=1)
    assert "--config" in result.stderr
    assert "`cd" in result.stderr
    assert list_archives(local_destination) == []


def test_run_refuses_before_training():
    result = run_cli("run", "project/runs/new", "--", "touch", "started", status=1)
    assert "The trainer was not started" in result.stderr
    assert not Path("started").exists()


def test_python_api_refuses(local_destination):
    with pytest.raises(PlaintextRefusedError):
        artsync.push("project/runs/run")
    with pytest.raises(PlaintextRefusedError), artsync.track("project/runs/new"):
        pytest.fail("Training has started.")
    assert list_archives(local_destination) == []


def test_existing_plain_archive_is_not_updated():
    artsync.push("project/runs/run", config=write_files(".", {"plain.ini": "[artsync]\n"}) / "plain.ini")
    write_files("project/runs/run", {"notes.txt": "new"})
    with pytest.raises(PlaintextRefusedError):
        artsync.push("project/runs/run")


def test_named_project_file_encrypts(local_destination):
    artsync.push("project/runs/run", config="project/artsync.ini")
    assert list_archives(local_destination) == ["run.zip.age"]


@pytest.mark.parametrize("directory", [".", "project/runs"])
def test_key_file_none_permits_a_plain_archive(local_destination, directory):
    write_files(directory, {"artsync.ini": "[artsync]\nkey_file = none\n"})
    artsync.push("project/runs/run")
    assert list_archives(local_destination) == ["run.zip"]
