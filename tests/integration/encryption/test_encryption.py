"""Guarantees of encryption that the tests marked `alternate_encryption` do not cover."""

import hashlib
import json
import os
import shutil
import stat
import subprocess
import zipfile
from pathlib import Path

import pytest
from buckets.gateway import make_error_response
from support import (
    MB,
    PROJECT_DIRECTORY,
    InProcessClient,
    append_text,
    corrupt_file,
    hash_files,
    make_random_bytes,
    make_run,
    make_torch_file,
    run_cli,
    run_cli_json,
    write_files,
)
from users import User

from artsync._commands.verify import verify_archive
from artsync._destination import parse_destination
from artsync._errors import ArtsyncError, CorruptArchiveError, RefusedError, WrongKeyError
from artsync._state import StateCache
from artsync._storage.encrypted.keys import generate_key
from artsync._storage.s3.buffers import CHECKSUM_BLOCK_BYTES

requires_age = pytest.mark.skipif(not shutil.which("age"), reason="age is not installed")


def make_keyed_client(client, key_file, **settings):
    """Return a client with the settings of `client`, overridden by `key_file` and `settings`."""
    return InProcessClient(**client.settings | {"key_file": key_file} | settings)


def write_key_config(key_file):
    """Write a config file that sets `key_file`, and return its path."""
    return write_files(".", {"key.ini": f"[artsync]\nkey_file = {key_file}\n"}) / "key.ini"


def list_stored_files(directory):
    return sorted(path for path in directory.rglob("*") if path.is_file() and not path.name.startswith(".artsync-"))


def list_etags(client):
    return [(object_info.name, object_info.etag) for object_info in client.create_context().store.list_objects()]


def get_file_size(path):
    return path.stat().st_size


def find_problems(client, name="run"):
    context = client.create_context()
    return verify_archive(context, context.repository.require_archive(name), deep=True).problems


def test_keygen_writes_a_private_file_without_overwriting_or_printing_the_secret():
    key_path = Path("keys/key.txt")
    result = run_cli("keygen", key_path, "-v")
    key_text = key_path.read_text()
    *_, public_key, secret_key = key_text.split()
    assert "A lost key is a lost archive" in result.stderr
    assert stat.S_IMODE(key_path.stat().st_mode) == 0o600
    assert public_key in result.stdout
    assert secret_key not in result.stdout + result.stderr

    Path("link").symlink_to("missing")
    for existing_path in (key_path, "link"):
        assert "exists already" in run_cli("keygen", existing_path, status=1).stderr
    assert key_path.read_text() == key_text
    assert not Path("missing").exists()
    assert run_cli_json("keygen", "other.txt")["public_key"] in Path("other.txt").read_text()


@pytest.mark.parametrize(
    ("line", "variable", "expected_message"),
    [
        ("key_file = absent.txt", "", "Cannot read the key file"),
        ("key_file = empty.txt", "", "holds no key"),
        ("key_file = {secret}", "", "takes the path of a file"),
        ("", "{secret}", "takes the path of a file"),
        ("recipients = {secret}", "{file}", "is no public key"),
        ("recipients = {public}", "", "without a key of this machine's own"),
    ],
)
def test_invalid_key_setting_uploads_nothing_and_prints_no_secret(
    local_destination, key_file, monkeypatch, line, variable, expected_message
):
    *_, public_key, secret_key = key_file.read_text().split()
    fields = {"public": public_key, "secret": secret_key, "file": key_file}
    write_files(".", {"artsync.ini": f"[artsync]\n{line.format(**fields)}\n", "empty.txt": ""})
    monkeypatch.setenv("ARTSYNC_KEY_FILE", variable.format(**fields))
    result = run_cli("push", make_run(), "-v", status=2)
    assert expected_message in result.stderr
    assert secret_key[20:] not in result.stderr
    assert not local_destination.exists()


def test_key_inside_a_run_is_not_archived_and_is_used_by_service_and_doctor(local_client, key_file, monkeypatch):
    run = make_run()
    key_path = key_file.rename(run / "key.txt").absolute()
    monkeypatch.setenv("ARTSYNC_KEY_FILE", "runs/run/key.txt")
    assert "key.txt" in run_cli("push", run).stderr
    assert make_keyed_client(local_client, key_path).restore_hashes().keys() == hash_files(run).keys() - {"key.txt"}
    assert str(key_path) in run_cli("service", "install", "runs", "--print").stdout
    key_path.chmod(0o644)
    rows = {row["check"]: row["detail"] for row in run_cli_json("doctor")}
    assert key_path.read_text().split()[-2] in rows["key"]
    assert "chmod 600" in rows["caution"]


@requires_age
def test_documented_commands_restore_every_object_with_a_recovery_key(layout_client, local_destination, key_file):
    keyed_client = make_keyed_client(layout_client, key_file, recipients=(generate_key(Path("key.txt")),))
    run = make_run(size=2 * MB)
    keyed_client.push(run)
    (run / "ckpt-1.pt").unlink()
    keyed_client.push(write_files(run, {"ckpt-4.pt": make_torch_file(4, 2 * MB), "train.log": "more"}))
    assert all(path.name.endswith(".zip.age") for path in list_stored_files(local_destination))
    for path in list_stored_files(local_destination):
        subprocess.run(["age", "-d", "-i", key_file, "-o", "decrypted.zip", path], check=True)
        assert zipfile.ZipFile("decrypted.zip").testzip() is None
    manual = (PROJECT_DIRECTORY / "docs/encryption.md").read_text()
    code_block = manual.partition("## Without artsync")[2].split("```")[1]
    script = code_block.removeprefix("sh").replace("run1", "run")
    shutil.copy("key.txt", local_destination)
    subprocess.run(["sh", "-ec", script], cwd=local_destination, check=True, stdout=subprocess.DEVNULL)
    assert hash_files(local_destination / "run") == keyed_client.restore_hashes()


@requires_age
def test_zip_encrypted_by_age_for_many_recipients_is_readable(local_client, local_destination, key_file):
    run = make_run(size=100_000)
    keyed_client = make_keyed_client(local_client, key_file)
    local_destination.mkdir()
    recipient_arguments = []
    for index in range(30):
        recipient_arguments += ["-r", generate_key(Path(f"{index}.txt"))]
    zip_path = shutil.make_archive("plain", "zip", run.parent, run.name)
    for name, options in (("run.zip.age", recipient_arguments), ("text.zip.age", ["--armor"])):
        subprocess.run(["age", "-e", *options, "-i", key_file, "-o", local_destination / name, zip_path], check=True)

    assert keyed_client.restore_hashes() == hash_files(run)
    assert keyed_client.restore_hashes("run.zip.age") == hash_files(run)
    assert "--armor" in run_cli("pull", "text", "--config", write_key_config(key_file), status=1).stderr


@pytest.mark.parametrize("layout", ["whole", "parts"])
def test_drive_receives_no_path_metric_or_hash_in_plaintext(drive_client, drive, key_file, layout):
    keyed_client = make_keyed_client(drive_client, key_file, layout=layout)
    files = {"subject-042/scan.bin": make_random_bytes(3 * MB), "metrics.csv": "step,dice_score\n1,0.73125\n"}
    run = write_files(make_run(size=2 * MB), files)
    keyed_client.push(run)
    keyed_client.clean(run, keep_last=1)
    keyed_client.push(write_files(run, {"train.log": "more"}))
    sensitive_strings = [
        "subject",
        "scan",
        "ckpt",
        "dice",
        "73125",
        *(digest[:10] for digest in hash_files(run).values()),
    ]
    sensitive_strings += [hashlib.md5(path.read_bytes()).hexdigest()[:10] for path in run.rglob("*") if path.is_file()]
    stored_metadata = json.dumps(list(drive.store.files.values()), default=str)
    assert "run.zip.age" in stored_metadata
    assert [text for text in sensitive_strings if text in stored_metadata] == []
    for path in drive.list_paths():
        content = drive.get_blob_path(path).read_bytes()
        assert content.startswith(b"age-encryption.org/v1\n")
        assert b"subject-042" not in content


@pytest.mark.parametrize("layout", ["whole", "parts"])
def test_small_reads_download_only_the_required_ranges(drive_client, drive, key_file, monkeypatch, layout):
    run = write_files(make_run(size=3 * MB), {"metrics.csv": "step,loss\n1,0.5\n"})
    make_keyed_client(drive_client, key_file, layout=layout).push(run)
    monkeypatch.setenv("ARTSYNC_KEY_FILE", str(key_file))
    assert run_cli("cat", "run", "config.yaml").stdout == "lr: 0.1\n"
    assert "0.5" in run_cli("compare", "run").stdout
    assert drive.stats["bytes_down"] < 0.6 * MB
    run_cli("pull", "run", "restored", "--checkpoint", 2)
    assert hash_files("restored")["ckpt-2.pt"] == hash_files(run)["ckpt-2.pt"]
    assert drive.stats["bytes_down"] < 4.5 * MB


@pytest.mark.single_pairing
def test_plain_archive_is_read_only_when_a_key_is_set(client, key_file):
    run = make_run(size=2 * MB)
    client.push(run)
    keyed_client = make_keyed_client(client, key_file)
    original_hashes = hash_files(run)
    expected_listing = client.create_context().store.list_objects()
    for options in ({}, {"dry_run": True}, {"force": True}):
        with pytest.raises(RefusedError, match="is not encrypted"):
            keyed_client.push(run, **options)
        write_files(run, {"ckpt-4.pt": make_torch_file(4, 2 * MB)})
    assert client.create_context().store.list_objects() == expected_listing
    assert keyed_client.restore_hashes() == original_hashes
    assert find_problems(keyed_client) == []


@pytest.mark.parametrize(
    ("other_key", "expected_message"), [(None, "no key is set"), ("other.txt", "is the wrong key")]
)
def test_archive_is_not_modified_without_its_key(client, key_file, switch_home, other_key, expected_message):
    keyed_client = make_keyed_client(client, key_file)
    run = make_run()
    keyed_client.push(run)
    generate_key(Path("other.txt"))
    unauthorized_client = make_keyed_client(client, Path(other_key) if other_key else None, keep_replaced=False)
    expected_listing = list_etags(keyed_client)
    append_text(run / "train.log", "more")
    for directory in (run, make_run("elsewhere/run", seed=1)):
        with pytest.raises(WrongKeyError, match=expected_message):
            unauthorized_client.push(directory, force=True)
        assert expected_message in unauthorized_client.sync(directory.parent)["run"].reason
        switch_home()
    assert list_etags(keyed_client) == expected_listing
    assert unauthorized_client.list_archives() == ["run.zip"]


def test_renamed_encrypted_archive_gets_no_plain_counterpart_under_its_old_name(client, key_file):
    run = make_run()
    make_keyed_client(client, key_file).push(run)
    run_cli("mv", "run", "baseline", "--config", write_key_config(key_file))
    with pytest.raises(WrongKeyError):
        client.push(write_files(run, {"train.log": "more"}))
    assert client.list_archives() == ["baseline.zip"]


@pytest.mark.parametrize(("other_key", "expected_message"), [("", "no key is set"), ("other.txt", "is the wrong key")])
def test_every_command_reports_the_key_error_and_no_trainer_starts(
    local_client, key_file, monkeypatch, other_key, expected_message
):
    run = make_run()
    keyed_client = make_keyed_client(local_client, key_file)
    keyed_client.push(run)
    generate_key(Path("other.txt"))
    monkeypatch.setenv("ARTSYNC_KEY_FILE", other_key)
    commands = [
        "pull run restored",
        "cat run train.log",
        "ls run",
        "show run",
        "checkpoints run",
        "compare run",
        "verify run",
        "resolve run --pull",
        f"clean {run} --all --yes",
        "trim run --keep-last 1 --yes",
        "mv run b",
        "rm run.zip --yes --permanent",
        "run new/run --resume -- touch started",
        f"run {run} --resume -- touch started",
    ]
    for command in commands:
        stderr = run_cli(*command.split(), status=1).stderr
        assert expected_message in stderr, command
        assert "damaged" not in stderr, command
        assert "no archive" not in stderr, command
    assert not Path("started").exists()
    assert keyed_client.restore_hashes() == hash_files(run)


def test_archive_under_another_key_does_not_block_push_or_rm(local_client, key_file):
    generate_key(Path("other.txt"))
    make_keyed_client(local_client, Path("other.txt")).push(make_run("runs/unrelated"))
    for other_key_file in ("none", key_file):
        options = ["--config", write_key_config(other_key_file)]
        run_cli("push", make_run(size=2 * MB), "--layout", "parts", *options)
        run_cli("rm", "run", "--yes", "--permanent", *options)
        assert [object_info.name for object_info in local_client.create_context().store.list_objects()] == [
            "unrelated.zip"
        ]


CORRUPTIONS = {
    "key": lambda path: corrupt_file(path, 40),
    "content": lambda path: corrupt_file(path, MB),
    "end": lambda path: corrupt_file(path, -5),
    "last byte": lambda path: os.truncate(path, get_file_size(path) - 1),
    "chunk boundary": lambda path: os.truncate(path, 212 + 8 * 65552),  # The header and eight encrypted chunks.
    "all": lambda path: os.truncate(path, 0),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corruption_is_reported_and_a_forced_push_repairs_it(layout_client, local_destination, key_file, corruption):
    keyed_client = make_keyed_client(layout_client, key_file)
    run = make_run(steps=(1,), size=2 * MB)
    keyed_client.push(run)
    CORRUPTIONS[corruption](max(list_stored_files(local_destination), key=get_file_size))

    with pytest.raises(CorruptArchiveError):
        keyed_client.pull("run", "restored")
    restored_hashes = hash_files("restored")
    assert restored_hashes.items() <= hash_files(run).items()
    assert "ckpt-1.pt" not in restored_hashes
    assert any("damaged" in problem for problem in find_problems(keyed_client))

    keyed_client.push(run, force=True)
    assert keyed_client.restore_hashes() == hash_files(run)


def test_bit_flip_affects_only_the_files_in_its_chunk(local_client, local_destination, key_file):
    keyed_client = make_keyed_client(local_client, key_file)
    keyed_client.push(
        run := write_files("runs/run", {f"{number:03}.bin": make_random_bytes(30_000, number) for number in range(200)})
    )
    corrupt_file(local_destination / "run.zip.age", MB)
    with pytest.raises(CorruptArchiveError):
        keyed_client.pull("run", "restored")
    assert hash_files("restored").items() <= hash_files(run).items()
    assert 196 <= len(hash_files("restored")) < 200


@pytest.mark.parametrize("uses_other_key", [False, True], ids=["same key", "other key"])
def test_substituted_part_is_reported_as_corruption(
    local_client, local_destination, key_file, tmp_path, uses_other_key
):
    def list_large_parts(directory):
        return [path for path in list_stored_files(directory) if get_file_size(path) > MB]

    keyed_client = make_keyed_client(local_client, key_file, layout="parts")
    run = make_run(steps=(1, 2), size=2 * MB)
    keyed_client.push(run)
    source_directory = local_destination
    if uses_other_key:
        source_directory = tmp_path / "other-destination"
        generate_key(Path("other.txt"))
        other_client = make_keyed_client(keyed_client, Path("other.txt"), to=source_directory)
        other_client.push(make_run("other/run", seed=1, steps=(1, 2), size=2 * MB))
    shutil.copyfile(list_large_parts(source_directory)[-1], list_large_parts(local_destination)[0])

    with pytest.raises(CorruptArchiveError):
        keyed_client.pull("run", "restored")
    assert hash_files("restored").items() < hash_files(run).items()
    assert any("damaged" in problem for problem in find_problems(keyed_client))


@pytest.mark.parametrize("layout", ["whole", "parts"])
@pytest.mark.parametrize("is_modified", [False, True], ids=["same", "changed"])
@pytest.mark.default_cases("same-parts", "changed-whole")
def test_killed_upload_resumes_only_if_the_content_is_unchanged(
    drive_client, drive, key_file, spawn_cli, layout, is_modified
):
    run = make_run(steps=(1,), size=20 * MB)
    process = spawn_cli("push", run, "--layout", layout, "--config", write_key_config(key_file))
    drive.server.transfer_trigger = (12 * MB, process.kill)
    assert process.wait() == -9
    [journal] = (StateCache().directory / "sealed-uploads").iterdir()
    journal_content = journal.read_bytes()
    assert stat.S_IMODE(journal.stat().st_mode) == 0o600
    if is_modified:
        corrupt_file(run / "ckpt-1.pt", 1000)
    keyed_client = make_keyed_client(drive_client, key_file, layout=layout)
    keyed_client.push(run)
    largest_blob = max(map(drive.get_blob_path, drive.list_paths()), key=get_file_size)
    header = largest_blob.read_bytes()[:200]
    assert (header in journal_content) == (not is_modified)
    assert (drive.stats["bytes_up"] < 22 * MB) == (not is_modified)
    assert keyed_client.restore_hashes() == hash_files(run)
    assert not journal.exists()


def test_unwritable_journal_directory_does_not_fail_a_push(local_client, key_file):
    write_files(StateCache().directory, {"sealed-uploads": "not a directory"})
    keyed_client = make_keyed_client(local_client, key_file)
    run = make_run(size=MB)
    keyed_client.push(run)
    assert keyed_client.restore_hashes() == hash_files(run)


@pytest.mark.parametrize("layout", ["whole", "parts"])
@pytest.mark.default_cases("whole")
def test_bucket_receives_no_plaintext_during_the_run_lifecycle(bucket, gateway, key_file, layout):
    user = User(bucket, layout=layout, key_file=key_file)
    run = write_files(make_run(size=MB), {"subject-042.txt": "subject-042"})
    user("push", run)
    user("push", write_files(run, {"train.log": "more"}))
    original_hashes = hash_files(run)
    user("clean", run, "--keep-last", 1, "--yes")
    user("mv", "run", "moved")
    user("verify", "moved", "--deep")
    assert user.restore_hashes("moved") == original_hashes
    assert "no key is set" in User(bucket)("push", make_run("other/moved", seed=1), status=1).output
    user("trim", "moved", "--keep-last", 1, "--yes")
    assert user.restore_hashes("moved").keys() == hash_files(run).keys()

    traffic = b"".join(repr((request.path, request.headers)).encode() + request.body for request in gateway.requests)
    sensitive_strings = ["subject", "ckpt-", *original_hashes.values()]
    assert [text for text in sensitive_strings if text[:12].encode() in traffic] == []

    user("rm", "moved", "--yes", "--permanent")
    assert [name for name in gateway.list_objects() if name.endswith((".zip", ".age"))] == []


@pytest.mark.parametrize("is_modified", [False, True], ids=["same", "changed"])
def test_resumed_s3_upload_never_reuses_a_file_key_for_different_content(bucket, gateway, key_file, is_modified):
    keyed_client = InProcessClient(to=parse_destination(bucket, Path()), key_file=key_file, layout="parts")
    run = make_run(steps=(1,), size=10 * MB)
    gateway.intercept = lambda request: make_error_response(403, "AccessDenied") if request.is_completion else None
    with pytest.raises(ArtsyncError):
        keyed_client.push(run)
    if is_modified:
        corrupt_file(run / "ckpt-1.pt", 9 * MB)
    gateway.intercept = lambda request: None
    keyed_client.push(run)
    first_part_bodies = {
        request.body
        for request in gateway.requests
        if "partNumber=1" in request.path and len(request.body) == CHECKSUM_BLOCK_BYTES
    }
    assert len(first_part_bodies) == len({body[:200] for body in first_part_bodies}) == 1 + is_modified
    assert keyed_client.restore_hashes() == hash_files(run)
