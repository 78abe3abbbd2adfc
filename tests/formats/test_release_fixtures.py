"""What each release stored opens whole, and a push on top of it loses nothing."""

import hashlib
import json
import shutil
import socket
from dataclasses import dataclass
from pathlib import Path

import pytest
from support import InProcessClient, hash_files, make_torch_file, write_files
from users import User

from artsync._destination import parse_destination
from artsync._storage.drive.auth import load_identity
from formats import snapshots
from formats.documents import FIXTURE_NAMES, unpack_fixture

CENTURY = "36500d"  # As `history`, so that a fixture's versions never expire.


@dataclass
class Fixture:
    root_url: str
    work_directory: Path
    expected: dict

    def get_settings(self, section):
        key_file = {"key_file": self.work_directory / "key.txt"} if section == "encrypted" else {}
        return {"to": f"{self.root_url}/{section}", **key_file}

    def create_user(self, section, history):
        settings = self.get_settings(section)
        destination = settings.pop("to")
        return User(destination, history=history, **settings)


@pytest.fixture(params=FIXTURE_NAMES)
def fixture(request, tmp_path):
    """A release's destination and run directories, moved to this test's store and directory."""
    directory = unpack_fixture(request.param, tmp_path / "fixture")
    expected = json.loads((directory / "expected.json").read_text())
    if request.param.endswith("drive"):
        snapshots.load_drive(request.getfixturevalue("drive"), directory / "store")
        root_url = expected["root_url"]
    elif request.param.endswith("s3"):
        root_url = request.getfixturevalue("bucket")
        snapshots.load_bucket(root_url, directory / "store")
    else:
        root_url = str(directory / "store")
    for record_path in directory.glob("work/**/.artsync/record.json"):
        relocate_record(record_path, expected["root_url"], root_url)
    for key_file in directory.glob("work/key.txt"):
        key_file.chmod(0o600)
    return Fixture(root_url, directory / "work", expected)


def get_index_name(destination, version):
    digest = hashlib.sha256(ascii((destination, version)).encode()).hexdigest()
    return f"index-{digest[:16]}.jsonl"


def relocate_record(record_path, old_url, new_url):
    """Make the record describe the directory where it now lies, and the destination at `new_url`."""
    run = record_path.parent.parent
    record = json.loads(record_path.read_text())
    record |= {"host": socket.gethostname(), "path": str(run), "inode": run.stat().st_ino, "device": run.stat().st_dev}
    pending_links = (record.get("pending") or {}).get("links", [])
    for link in (*record["links"], *record.get("attempts", []), *record.get("drafts", []), *pending_links):
        old_index = record_path.with_name(get_index_name(link["destination"], link.get("version")))
        link["destination"] = link["destination"].replace(old_url, new_url)
        if old_index.exists():
            shutil.move(old_index, old_index.with_name(get_index_name(link["destination"], link["version"])))
    record_path.write_text(json.dumps(record))


@pytest.mark.default_cases("0.1.0-folder", "0.2.0-drive")
def test_every_archive_and_version_restores_what_the_release_restored(fixture):
    for section in ("plain", "encrypted"):
        user = fixture.create_user(section, history=CENTURY)
        for name, expected_files in fixture.expected[section].items():
            user("pull", name, output_directory := Path(section, name))
            assert hash_files(output_directory) == expected_files, name
    user = fixture.create_user("plain", history=CENTURY)
    for version, expected_files in fixture.expected["history"].items():
        user("pull", "parts", version, "--at", version, status=None)  # A file that was pruned since gives status 1.
        assert hash_files(version) == expected_files, version
    catalog = user("checkpoints", "facts", "--json").json["checkpoints"]
    assert {checkpoint["path"]: checkpoint["step"] for checkpoint in catalog if checkpoint["complete"]} == {
        "deepspeed/global_step1": 1,
        "deepspeed/global_step2": 2,
        "tensorflow/model.ckpt-3": 3,
        "orbax/4": 4,
        "distributed/step-5": 5,
        "mxnet/model-0006.params": 6,
        "last.pt": None,
        "lightning/last.ckpt": None,
    }


@pytest.mark.default_cases("0.3.0-folder")
def test_a_push_from_each_run_directory_loses_no_file_and_no_dated_copy(fixture):
    """With no history, the push deletes every part that it does not know to be needed."""
    # The release was killed while it removed these.
    removed_prefixes = ("removing.", "doomed.", "repin.2")
    for section in ("plain", "encrypted"):
        if not (expected_archives := fixture.expected[section]):
            continue
        user = fixture.create_user(section, history="no")
        updated_files = {}
        for run in sorted(fixture.work_directory.glob("runs/*")):
            name = f"{run.name}.zip"
            if name in expected_archives and not name.startswith(removed_prefixes):
                (result,) = user("push", write_files(run, {"ckpt-99.pt": make_torch_file(99)}), "--json").json
                assert (result["name"], result["action"]) == (name, "updated")
                updated_files[name] = hash_files(run)
        settings = fixture.get_settings(section)
        client = InProcessClient(**settings | {"to": parse_destination(settings["to"], Path())})
        restored = {
            name: client.restore_hashes(name)
            for name in client.list_archives()
            if not name.startswith(removed_prefixes)
        }
        for name, expected_files in expected_archives.items():
            if name.startswith(removed_prefixes):
                continue
            if name not in updated_files:
                assert restored[name] == expected_files, name
                continue
            assert restored[name]["ckpt-99.pt"] == updated_files[name]["ckpt-99.pt"]
            copies = [files for copy_name, files in restored.items() if copy_name.startswith(f"{name[:-4]}.2")]
            for path, digest in expected_files.items():
                # A file that the directory has overwritten may have moved to a dated copy.
                is_overwritten = updated_files[name].get(path, digest) != digest
                holders = [restored[name], *copies] if is_overwritten else [restored[name]]
                assert digest in [files.get(path) for files in holders], (name, path)


def test_the_token_of_a_login_loads(tmp_path):
    token_path = unpack_fixture("0.3.0-drive", tmp_path / "fixture") / "work/token.json"
    assert load_identity(token_path).credentials.refresh_token == json.loads(token_path.read_text())["refresh_token"]
