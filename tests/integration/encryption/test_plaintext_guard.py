"""No command writes a plain archive where an encrypted one is intended."""

import hashlib
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
from support import InProcessClient, make_run, run_cli, write_files

import artsync
from artsync._config import get_user_config_directory
from artsync._destination import parse_destination
from artsync._errors import PlaintextRefusedError, UsageError
from artsync._storage.encrypted.keys import format_recipient, load_keys

MARKER = "plaintext-marker-5b1e"
TRAINER = ("--", "touch", "started")
# A test key from `age-keygen -pq`, and the digest of what `age-keygen -y` prints for it.
POST_QUANTUM_IDENTITY = "AGE-SECRET-KEY-PQ-165G8SPTS5D60PFCZTVJTWAF70H4VVXQR6M5PAZ0YKJ6XG5WKYDNQWUKX4P"
POST_QUANTUM_RECIPIENT_SHA256 = "67161d28718802bb42ad078e879494616833f12dd7660af0fa0edd491d6e0e8c"


def list_stored_files(destination):
    return sorted(path for path in destination.rglob("*") if path.is_file())


def push_encrypted(key, name="sweep/old"):
    run_cli("push", make_run("runs/old"), "--name", name, env=os.environ | {"ARTSYNC_KEY_FILE": str(key)})


@pytest.mark.parametrize("store", ["local_destination", "drive", "bucket"])
def test_new_plain_archive_is_refused_beside_an_encrypted_one(request, store, key_file):
    destination = request.getfixturevalue(store)
    client = InProcessClient() if store == "drive" else InProcessClient(to=parse_destination(str(destination), Path()))
    client.settings["layout"] = "parts"
    plain_run = make_run("runs/plain")
    client.push(plain_run, name="other/plain.zip")
    client.settings["key_file"] = key_file
    client.push(make_run("runs/old"), name="sweep/deep/old.zip")
    client.settings["key_file"] = None
    expected_listing = client.create_context().store.list_objects()
    with pytest.raises(PlaintextRefusedError, match=r"sweep/deep/old\.zip\.age.*key_file = none"):
        client.push(make_run("runs/new"))
    assert client.create_context().store.list_objects() == expected_listing
    assert client.push(write_files(plain_run, {"train.log": "more"})).action == "updated"
    client.settings["allows_plaintext"] = True
    assert client.push("runs/new").action == "created"


def test_the_search_for_encrypted_archives_covers_many_drive_folders(drive, key_file):
    client = InProcessClient(key_file=key_file)
    client.push(make_run("runs/old"), name="sweep/old.zip")
    for index in range(45):
        drive.create_file(
            f"folder-{index}", parent=drive.get_file("artsync"), mimeType="application/vnd.google-apps.folder"
        )
    client.settings["key_file"] = None
    with pytest.raises(PlaintextRefusedError, match=r"sweep/old\.zip\.age"):
        client.push(make_run("runs/new"))


def test_every_command_that_creates_an_archive_is_refused(local_destination, key_file):
    run_cli("push", make_run("runs/source"), "--to", "source")
    push_encrypted(key_file)
    expected_files = list_stored_files(local_destination)
    run = make_run("new/run")
    commands = [
        ("push", run),
        ("push", run, "--dry-run"),
        ("push", make_run("node/run"), "--node", "0/2"),
        ("sync", "new", "--settle", "0"),
        ("copy", "--from", "source"),
        ("run", run, *TRAINER),
        ("run", "absent", "--resume", *TRAINER),
    ]
    for command in commands:
        assert "key_file = none" in " ".join(run_cli(*command, status=1).stderr.split())
    with pytest.raises(PlaintextRefusedError), artsync.track(run):
        Path("started").touch()
    assert not Path("started").exists()
    assert list_stored_files(local_destination) == expected_files

    run_cli("push", run, env=os.environ | {"ARTSYNC_KEY_FILE": "none"})
    run_cli("run", run, *TRAINER)
    assert Path("started").exists()


@pytest.mark.parametrize("seed", range(5))
def test_no_command_writes_plaintext_when_any_layer_sets_a_key(tmp_path, key_file, seed):
    generator = random.Random(seed)
    project = Path.cwd()
    destination = tmp_path / "nas"
    config_files = [
        get_user_config_directory() / "config.ini",
        project / "config.ini",
        project / "artsync.ini",
        project / "a/artsync.ini",
        project / "a/config.ini",
    ]
    settings_by_file = {path: [] for path in config_files}
    settings_by_file[config_files[seed]].append(f"key_file = {os.path.relpath(key_file, config_files[seed].parent)}")
    for setting in (f"to = {destination}", "compression = none", f"layout = {('whole', 'parts')[seed % 2]}"):
        settings_by_file[generator.choice(config_files)].append(setting)
    for path, settings in settings_by_file.items():
        write_files(path.parent, {path.name: "\n".join(["[artsync]", *settings])})
    write_files(tmp_path, {"scratch/file": ""})
    write_files(project, {"a/b/c/file": ""})
    (project / "a/link").symlink_to(tmp_path / "scratch")
    directories = [project / name for name in ("a", "a/b", "a/b/c", "a/link")]
    run_cli("init", cwd=generator.choice(directories[1:]))

    commands = [
        ("push", "{run}"),
        ("push", "{run}", "--node", "0/1", "--layout", "parts"),
        ("sync", "{root}", "--settle", "0"),
        ("run", "{run}", "--resume", "--", "true"),
    ]
    generator.shuffle(commands)
    for index, command in enumerate(commands):
        run = write_files(make_run(project / f"runs{index}/run{index}"), {f"{MARKER}.txt": MARKER, "DONE": ""})
        directory = generator.choice(directories)
        arguments = [argument.format(run=run, root=run.parent) for argument in command]
        run_cli(*arguments, cwd=directory, env=os.environ | {"PWD": str(directory)})
        assert (destination / f"run{index}.zip.age").exists()
    for path in list_stored_files(destination):
        assert path.suffix != ".zip"
        assert MARKER.encode() not in bytes(path) + path.read_bytes()


def test_key_from_a_pipe_is_reused_for_every_connection(local_destination, key_file):
    script = 'ARTSYNC_KEY_FILE=<(cat "$1") "$0" -m artsync run run --resume -- sh -c "mkdir -p run; echo 1 > run/log"'
    result = subprocess.run(["bash", "-c", script, sys.executable, key_file], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "key" not in result.stderr
    assert (local_destination / "run.zip.age").exists()


def test_loaded_key_stays_usable_after_its_file_is_deleted(local_client, key_file):
    local_client.settings["key_file"] = key_file
    local_client.push(make_run())
    key_file.unlink()
    assert local_client.push(write_files("runs/run", {"train.log": "more"})).action == "updated"


def test_post_quantum_key_round_trip(local_destination):
    write_files(".", {"pq.txt": POST_QUANTUM_IDENTITY, "artsync.ini": "[artsync]\nkey_file = pq.txt"})
    run_cli("push", make_run())
    assert (local_destination / "run.zip.age").read_bytes().startswith(b"age-encryption.org/v1\n-> mlkem768x25519 ")
    assert run_cli("cat", "run", "train.log").stdout == "seed 0\n"


def test_post_quantum_recipient_matches_age_and_cannot_be_mixed_with_x25519(key_file):
    identity_file = write_files(".", {"pq.txt": POST_QUANTUM_IDENTITY}) / "pq.txt"
    recipient = format_recipient(load_keys(identity_file).recipients[0])
    assert hashlib.sha256(recipient.encode()).hexdigest() == POST_QUANTUM_RECIPIENT_SHA256
    assert len(load_keys(identity_file, [recipient]).recipients) == 1
    with pytest.raises(UsageError, match="mix post-quantum"):
        load_keys(key_file, [recipient])
    with pytest.raises(UsageError, match="mistyped"):
        load_keys(identity_file, [recipient[:-1]])
