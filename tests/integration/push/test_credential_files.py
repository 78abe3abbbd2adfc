"""Credential files stay out of unencrypted archives and their history. All secrets in this module are fake."""

import io
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support import hash_files, make_random_bytes, make_run, run_cli, run_cli_json, write_files
from users import User

from artsync._workspace import credential_scan

SECRET = "MADEUPSECRET" * 4
PRIVATE_KEY = f"-----BEGIN OPENSSH PRIVATE KEY-----\n{SECRET}\n-----END OPENSSH PRIVATE KEY-----\n"
CREDENTIAL_FILES = {".env": f"TOKEN={SECRET}\n", "keys/deploy": PRIVATE_KEY}


def contains_secret(content):
    if not zipfile.is_zipfile(io.BytesIO(content)):
        return SECRET.encode() in content
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return any(SECRET.encode() in archive.read(name) for name in archive.namelist())


def find_leaks(directory):
    return [path for path in Path(directory).rglob("*") if path.is_file() and contains_secret(path.read_bytes())]


def list_versions():
    return [version["version"] for version in run_cli_json("log", "run")]


def test_credential_files_are_skipped_and_reported_and_similar_names_are_archived(layout_client, local_destination):
    ordinary_files = {"answers.key": "1 a\n", "venv/.env/pyvenv.cfg": "home = /usr\n", ".env.example": "A=\n"}
    run = write_files(make_run(), ordinary_files)
    expected = hash_files(run)
    result = layout_client.push(write_files(run, CREDENTIAL_FILES))
    assert [message.partition(" ")[0] for message in result.left_out] == list(CREDENTIAL_FILES)
    assert layout_client.restore_hashes() == expected
    assert find_leaks(local_destination) == []
    run_cli("verify", run)


@pytest.mark.parametrize(
    ("ignore_text", "expected"),
    [("!.env\n", {".env"}), ("!keys/\n", {"keys/deploy"}), ("/*\n!/keys/\n!*.pt\n", set())],
)
def test_negated_pattern_includes_a_credential_file(local_client, ignore_text, expected):
    local_client.push(write_files(make_run(), CREDENTIAL_FILES | {".artsyncignore": ignore_text}))
    assert local_client.restore_hashes().keys() & CREDENTIAL_FILES.keys() == expected


def test_encrypted_archive_includes_credential_files(local_client, key_file):
    local_client.settings["key_file"] = key_file
    run = write_files(make_run(), CREDENTIAL_FILES)
    assert not local_client.push(run).left_out
    assert local_client.restore_hashes() == hash_files(run)


def test_collected_file_and_followed_symlink_are_skipped(local_destination):
    write_files("outside", {"run.txt": PRIVATE_KEY, "run.log": "step 1\n", ".netrc": SECRET})
    (make_run() / "settings").symlink_to(Path("outside/.netrc").absolute())
    collect_rule = f"[collect logs]\nfrom = {Path('outside').absolute()}\nmatch = {{name}}.*\n"
    user = User(local_destination, collect_rule, follow_symlinks="yes")
    skipped_files = user("push", "runs/run", "--json").json[0]["left_out"]
    assert [message.partition(" ")[0] for message in skipped_files] == [".artsync/collected/logs/run.txt", "settings"]
    assert user("cat", "run", ".artsync/collected/logs/run.log").output == "step 1\n"
    assert not find_leaks(local_destination)


def test_provenance_diff_omits_a_credential_file_under_any_name(local_destination):
    committed_key = PRIVATE_KEY.replace(SECRET, "QUJD\n" * 20)
    modified_key = PRIVATE_KEY.replace(SECRET, "QUJD\n" * 10 + f"{SECRET}\n" + "QUJD\n" * 10)
    write_files(".", {"deploy": committed_key, "removed": PRIVATE_KEY, "train.py": "lr = 1\n"})
    git_command = ["git", "-c", "user.name=user", "-c", "user.email=user@example.com"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]):
        subprocess.run([*git_command, *arguments], check=True)
    write_files(".", {"deploy": modified_key, "train.py": "lr = 2\n"})
    os.remove("removed")
    user = User(local_destination, provenance="full")
    user("run", make_run(), "--", sys.executable, "-c", "")
    output = user("show", "run", "--json").output
    assert output.count("Left out, as it may hold secrets") == 2
    assert "lr = 2" in output
    assert find_leaks(local_destination) == []


def test_only_new_and_modified_files_are_read(local_client, monkeypatch):
    run = write_files(make_run(), CREDENTIAL_FILES | {"notes": "x" * len(PRIVATE_KEY)})
    local_client.push(run)
    classified_paths = []
    classify_file = credential_scan.classify_file

    def record_call(entry, source):
        classified_paths.append(entry.path)
        return classify_file(entry, source)

    monkeypatch.setattr(credential_scan, "classify_file", record_call)
    assert local_client.push(run).action == "unchanged"
    assert classified_paths == []
    assert len(local_client.push(write_files(run, {"notes": PRIVATE_KEY})).left_out) == 3
    assert classified_paths == ["notes"]


@pytest.mark.parametrize("exclude", [(), (".env", "keys/")])
def test_archived_credential_file_is_removed_from_archive_and_history(layout_client, local_destination, exclude):
    layout_client.settings["exclude"] = ("!.env", "!deploy")
    run = write_files(make_run(), CREDENTIAL_FILES | {"result.txt": "1"})
    layout_client.push(run)
    layout_client.push(write_files(run, {".env": f"TOKEN={SECRET}2\n", "result.txt": "2"}))
    assert find_leaks(local_destination)
    layout_client.settings["exclude"] = exclude
    assert set(layout_client.push(run).dropped) == CREDENTIAL_FILES.keys()
    assert find_leaks(local_destination) == []
    assert layout_client.list_archives() == ["run.zip"]
    if layout_client.settings["layout"] == "parts":
        contents = [run_cli("cat", "run", "result.txt", "--at", version).stdout for version in list_versions()]
        assert contents == ["2", "2", "1"]
    run_cli("verify", "run", "--deep")


@pytest.mark.parametrize("first_layout", ["whole", "parts"])
def test_part_with_a_credential_file_is_repacked_and_its_other_files_stay_in_history(
    local_client, local_destination, first_layout
):
    local_client.settings |= {"exclude": ("!.env",), "layout": first_layout}
    run = write_files(make_run(), {".env": f"TOKEN={SECRET}\n{'#' * 200_000}", "a.bin": make_random_bytes(300_000, 1)})
    local_client.push(write_files(run, {"b.bin": make_random_bytes(900_000, 2)}))
    expected = hash_files(run)
    local_client.settings["layout"] = "parts"
    local_client.push(write_files(run, {"result.txt": "1"}))
    first_version = list_versions()[0]
    local_client.push(write_files(run, {"a.bin": make_random_bytes(300_000, 3)}))
    local_client.settings["exclude"] = ()
    local_client.push(run)
    assert not find_leaks(local_destination)
    run_cli("pull", "run", "earlier", "--at", first_version)
    del expected[".env"]
    assert hash_files("earlier").items() >= expected.items()
    run_cli("verify", run, "--deep")


@pytest.mark.parametrize("layout", ["whole", "parts"])
def test_drive_revisions_with_a_credential_file_are_deleted(drive_client, layout):
    drive_client.settings |= {"exclude": ("!.env",), "layout": layout}
    run = make_run()
    drive_client.push(run)
    for index in range(2):
        drive_client.push(write_files(run, {".env": f"TOKEN={SECRET}{index}\n"}))
    drive_client.settings["exclude"] = ()
    drive_client.push(run)
    store = drive_client.create_context().store
    assert len(store.revisions.list_revisions(store.stat("run.zip"))) == (1 if layout == "whole" else 0)
    for version in list_versions():
        run_cli("cat", "run", ".env", "--at", version, status=1)


def test_pulled_credential_file_is_removed_from_archive_by_next_push(layout_client, local_destination):
    layout_client.settings["exclude"] = ("!.env",)
    layout_client.push(write_files(make_run(), CREDENTIAL_FILES))
    layout_client.settings["exclude"] = ()
    layout_client.pull("run", "other/run")
    assert layout_client.push("other/run").dropped == (".env",)
    assert not find_leaks(local_destination)


def test_only_copy_of_a_credential_file_stays_archived(local_client, caplog):
    local_client.settings["exclude"] = ("!.env",)
    run = write_files(make_run(), {".env": "A=b\n"})
    local_client.push(run)
    os.remove(run / ".env")
    local_client.push(run)
    local_client.settings["exclude"] = ()
    local_client.push(write_files(run, {".env": "A=c\n", "result.txt": "1"}))
    assert run_cli("cat", "run", ".env").stdout == "A=b\n"
    assert "may be the only one" in caplog.text


def test_each_node_skips_its_credential_files_and_removes_them_from_archive(local_destination):
    users = [User(local_destination) for _ in range(2)]
    for exclude, has_leaks in (("!.env", True), ("*.tmp", False)):
        for index, user in enumerate(users):
            run = user.home / "run"
            if not run.exists():
                write_files(run, {".env": f"TOKEN={SECRET}{index}\n", "deploy": PRIVATE_KEY, f"rank{index}.log": "1"})
            result = user("push", run, "--node", f"{index}/2", "--json", exclude=exclude).json[0]
            assert result["left_out"][-1].startswith("deploy is a credential file")
        assert bool(find_leaks(local_destination)) == has_leaks
    assert users[0].restore_hashes("run").keys() == {"rank0.log", "rank1.log"}


@pytest.mark.parametrize("is_archived", [False, True])
def test_clean_all_leaves_credential_files_on_disk_and_succeeds(local_client, is_archived):
    local_client.settings["exclude"] = ("!.env", "!deploy") if is_archived else ()
    run = write_files(make_run(), CREDENTIAL_FILES)
    local_client.push(run)
    expected = hash_files(run)
    assert "is a credential file" in run_cli("clean", run, "--all", "--yes", "--settle", 0).stdout
    assert hash_files(run).keys() == CREDENTIAL_FILES.keys()
    run_cli("sync", "runs", "--settle", 0)
    run_cli("pull", "run", run)
    assert hash_files(run) == expected
