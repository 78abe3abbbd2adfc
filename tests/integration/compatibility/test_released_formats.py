"""What a release stored must open in every later release. The files under data/format-* are never regenerated."""

import json
import os
import shutil
from pathlib import Path

import pytest
from scenarios import OLD_CHECKPOINTS
from support import DATA_DIRECTORY, hash_files, make_torch_file, run_cli, run_cli_json, write_files

from artsync._state import StateCache
from artsync._storage.drive.auth import load_identity
from artsync._workspace.run_state_store import RunStateStore

FORMAT_1_DIRECTORY = DATA_DIRECTORY / "format-1"
FORMAT_2_DIRECTORY = DATA_DIRECTORY / "format-2"
FORMAT_3_DIRECTORY = DATA_DIRECTORY / "format-3"
FORMAT_1_HASHES = json.loads((FORMAT_1_DIRECTORY / "expected.json").read_text())
FORMAT_2_HASHES_BY_ARCHIVE = json.loads((FORMAT_2_DIRECTORY / "expected.json").read_text())
FORMAT_2_DATED_COPY = min(FORMAT_2_HASHES_BY_ARCHIVE)


@pytest.fixture
def format_1_destination(local_destination):
    local_destination.mkdir()
    shutil.copy(FORMAT_1_DIRECTORY / "archive.zip", local_destination / "given.zip")
    return local_destination


@pytest.fixture
def format_2_destination(local_destination):
    """Return a destination with an archive in parts and a dated copy.

    last.pt is a copy of ckpt-4.pt. The manifest flags ckpt-1.pt as an only copy, and the object metadata flags
    ckpt-2.pt and ckpt-3.pt.
    """
    return shutil.copytree(FORMAT_2_DIRECTORY / "destination", local_destination)


def assert_metadata_is_restored(directory):
    stat_result = os.stat(f"{directory}/train.log")
    assert stat_result.st_mtime_ns == 10**18 + 1
    assert stat_result.st_mode & 0o777 == 0o640
    assert os.listdir(f"{directory}/empty") == []


def restore_all_archives(client):
    return {name: client.restore_hashes(name) for name in client.list_archives()}


def test_format_1_archive_is_restored_completely(local_client, format_1_destination):
    local_client.pull("given", "restored")
    assert hash_files("restored") == FORMAT_1_HASHES
    assert_metadata_is_restored("restored")
    assert run_cli_json("checkpoints", "given")["latest"] == "ckpt-3.pt"

    summary = run_cli_json("show", "given")
    assert summary["config"] == {"base": 1, "lr": 0.1}
    assert summary["archive"]["outcome"]["status"] == 0
    assert summary["archive"]["origin"] == {"host": "host", "path": "/runs/run"}


def test_format_1_record_protects_offloaded_files(local_client, format_1_destination):
    local_client.pull("given", "run")
    run = Path("run").absolute()
    for name in OLD_CHECKPOINTS:
        (run / name).unlink()
    record_text = (FORMAT_1_DIRECTORY / "record.json").read_text()
    record_text = record_text.replace("/runs/run", str(run)).replace("/nas", str(format_1_destination))
    write_files(run, {".artsync/record.json": record_text})
    run_state = RunStateStore(StateCache()).load_state(run)
    assert run_state.legacy_offloaded_files.keys() == {"ckpt-1.pt", "ckpt-2.pt"}

    write_files(run, {"ckpt-4.pt": (run / "ckpt-3.pt").read_bytes()})
    result = local_client.push(run)
    assert result.action == "updated"
    assert result.name == "given.zip"
    assert local_client.list_archives() == ["given.zip"]
    assert local_client.restore_hashes("given") == FORMAT_1_HASHES | hash_files(run)


def test_format_2_archives_are_restored_completely(local_client, format_2_destination):
    assert restore_all_archives(local_client) == FORMAT_2_HASHES_BY_ARCHIVE
    local_client.pull("run", "restored")
    assert_metadata_is_restored("restored")
    run_cli("verify", "run", FORMAT_2_DATED_COPY, "--deep")


def test_update_of_format_2_archive_keeps_only_copies_and_dated_copy(local_client, format_2_destination):
    run = Path("run")
    local_client.pull("run", run)
    (run / "latest").unlink()
    (run / "latest").symlink_to("last.pt")
    for step in (1, 2, 3, 4):
        (run / f"ckpt-{step}.pt").unlink()
        write_files(run, {f"ckpt-{step + 4}.pt": make_torch_file(step), "last.pt": make_torch_file(step)})
        result = local_client.push(run)
        assert result.action == "updated"
        assert result.bytes_sent < 10_000

    original_hashes = FORMAT_2_HASHES_BY_ARCHIVE["run.zip"]
    only_copy_hashes = {path: original_hashes[path] for path in ("ckpt-1.pt", "ckpt-2.pt", "ckpt-3.pt")}
    expected_hashes = FORMAT_2_HASHES_BY_ARCHIVE | {"run.zip": hash_files(run) | only_copy_hashes}
    assert restore_all_archives(local_client) == expected_hashes
    assert list(format_2_destination.glob("*/*ckpt-4.pt*")) == []


def test_token_of_first_release_loads():
    identity = load_identity(FORMAT_1_DIRECTORY / "token.json")
    assert identity.credentials.refresh_token == "not-a-real-token"
    assert identity.has_full_access is False


def test_format_3_chunks_history_and_encrypted_archive_are_restored(local_client, local_destination):
    shutil.copytree(FORMAT_3_DIRECTORY / "destination", local_destination)
    expected = json.loads((FORMAT_3_DIRECTORY / "expected.json").read_text())
    for version_id, expected_hashes in expected["versions"].items():
        run_cli("pull", "run", version_id, "--at", version_id)
        assert hash_files(version_id) == expected_hashes

    local_client.settings["key_file"] = Path(shutil.copy(FORMAT_3_DIRECTORY / "key.txt", "key.txt"))
    assert local_client.restore_hashes("secret") == expected["secret"]
