"""Earlier releases, extracted from this repository's git history, share a destination with the current code."""

import json
import shutil
import subprocess
import zipfile
from functools import cache
from pathlib import Path

import pytest
from scenarios import make_pushed_run
from support import PROJECT_DIRECTORY, hash_files, make_torch_file, write_files
from users import User

RELEASE_COMMITS = {"0.1.0": "500e4f4", "0.2.0": "6509436"}
CHECKPOINT_BYTES = 300_000
MAX_HEAD_BYTES = 20_000


@pytest.fixture(scope="session")
def get_release_source(tmp_path_factory):
    """Return a function that returns the `src` directory of a release."""

    @cache
    def extract_release(release):
        directory = tmp_path_factory.getbasetemp() / release
        archive_path = f"{directory}.zip"
        command = ["git", "-C", PROJECT_DIRECTORY, "archive", "-o", archive_path, RELEASE_COMMITS[release], "src"]
        if not shutil.which("git") or subprocess.run(command, capture_output=True).returncode != 0:
            pytest.skip(f"release {release} is not in the git history of this checkout")
        shutil.unpack_archive(archive_path, directory)
        return directory / "src"

    return extract_release


@pytest.fixture(params=["local_destination", "drive"])
def destination(request):
    fixture_value = request.getfixturevalue(request.param)
    return "drive:artsync" if request.param == "drive" else fixture_value


def push_run(user, run):
    """Push `run` as `user`, and return the JSON result."""
    [result] = user("push", run, "--json").json
    return result


@pytest.mark.default_cases("drive")
def test_format_2_archive_is_upgraded_without_uploading_parts_or_breaking_dated_copy(destination, get_release_source):
    old_user = User(destination, source=get_release_source("0.2.0"), layout="parts")
    new_user = User(destination)
    run, first_hashes = make_pushed_run(old_user, size=CHECKPOINT_BYTES)
    old_user("clean", run, "--keep-last", 2, "--yes")
    write_files(run, {"ckpt-1.pt": make_torch_file(99, CHECKPOINT_BYTES)})
    old_user.push(run)
    [dated_copy] = set(new_user.list_archives()) - {"run"}
    second_hashes = hash_files(run)
    assert push_run(new_user, run)["action"] == "unchanged"
    assert old_user.restore_hashes("run") == second_hashes

    (run / "ckpt-2.pt").unlink()
    del second_hashes["ckpt-2.pt"]
    write_files(run, {"ckpt-4.pt": make_torch_file(4, CHECKPOINT_BYTES)})
    assert push_run(new_user, run)["bytes_sent"] < CHECKPOINT_BYTES + MAX_HEAD_BYTES
    oldest_version_id = new_user("log", "run", "--json").json[-1]["version"]
    new_user("pull", "run", "oldest", "--at", oldest_version_id)
    assert hash_files("oldest").items() >= second_hashes.items()

    new_user("trim", "run", "--keep-last", 1, "--yes")
    assert new_user.restore_hashes(dated_copy) == first_hashes
    assert old_user.restore_hashes(dated_copy) == first_hashes
    old_user("rm", dated_copy, "--permanent", "--yes", status=1)
    new_user("rm", dated_copy, "--permanent", "--yes")
    new_user("verify", "--deep")


@pytest.mark.parametrize("release", RELEASE_COMMITS)
def test_earlier_release_refuses_format_3_without_side_effects(local_destination, get_release_source, release):
    old_user = User(local_destination, source=get_release_source(release))
    new_user = User(local_destination, layout="parts")
    run, _ = make_pushed_run(old_user, size=CHECKPOINT_BYTES)
    write_files(run, {"notes": "new"})
    assert push_run(new_user, run)["bytes_sent"] < MAX_HEAD_BYTES
    with zipfile.ZipFile(local_destination / "run.zip") as head:
        assert json.loads(head.read("run/.artsync/manifest.json"))["format"] == 3
    destination_hashes = hash_files(local_destination)
    write_files(run, {"DONE": ""})
    run_hashes = hash_files(run)
    write_files(run, {"more": "x"})

    refused_commands = [("push", run), ("clean", run, "--all", "--yes", "--force"), ("pull", "run", "restored")]
    if release == "0.2.0":
        refused_commands += [
            ("trim", "run", "--keep-last", 1, "--yes"),
            ("rm", "run", "--permanent", "--yes"),
            ("run", run, "--resume", "--", "touch", "started"),
            ("run", "other/run", "--resume", "--", "touch", "started"),
        ]
    for arguments in refused_commands:
        old_user(*arguments, status=1)
    assert hash_files(local_destination) == destination_hashes
    assert not Path("started").exists()
    assert not Path("restored").exists()
    assert hash_files(run).items() >= run_hashes.items()


@pytest.mark.parametrize("release", RELEASE_COMMITS)
@pytest.mark.default_cases("local_destination-0.1.0", "drive-0.2.0")
def test_earlier_release_restores_whole_zip(destination, get_release_source, release):
    old_user = User(destination, source=get_release_source(release))
    new_user = User(destination)
    run, _ = make_pushed_run(old_user)
    assert push_run(new_user, run)["action"] == "unchanged"

    write_files(run, {"ckpt-4.pt": make_torch_file(4)})
    new_user("push", run, "--layout", "parts")
    new_user("push", run, "--layout", "whole")
    assert old_user.restore_hashes("run") == hash_files(run)


def test_first_release_refuses_directory_that_current_release_pushed(local_destination, get_release_source):
    old_user = User(local_destination, source=get_release_source("0.1.0"))
    run, _ = make_pushed_run(User(local_destination))
    destination_hashes = hash_files(local_destination)

    write_files(run, {"ckpt-4.pt": make_torch_file(4)})
    old_user("push", run, status=1)
    assert hash_files(local_destination) == destination_hashes
