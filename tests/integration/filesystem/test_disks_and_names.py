"""Sparse files, hard links, unusual names, and the files that an archive skips."""

import os
import subprocess
import sys
import unicodedata
import zipfile
from pathlib import Path

import pytest
from support import (
    MB,
    append_text,
    drop_root_capabilities,
    hash_files,
    make_random_bytes,
    make_run,
    make_torch_file,
    run_cli,
    run_cli_json,
    write_files,
)

from artsync._errors import ArtsyncError

pytestmark = pytest.mark.real_disk


def test_sparse_file_is_counted_and_restored_as_sparse(local_client):
    run = make_run()
    with open(run / "table", "wb") as file:
        file.write(b"start")
        file.seek(40 * MB)
        file.write(b"end")
    expected_hashes = hash_files(run)

    local_client.push(run)
    assert run_cli_json("status", run, "--settle", 0)["runs"][0]["freeable_bytes"] < MB
    planned_bytes = local_client.clean(run, dry_run=True).bytes_freed
    assert planned_bytes < MB
    assert local_client.clean(run).bytes_freed == planned_bytes

    local_client.pull("run", run)
    assert hash_files(run) == expected_hashes
    assert (run / "table").stat().st_blocks * 512 < MB


def test_hard_linked_file_is_freed_only_with_last_link(local_client):
    run = make_run()
    os.link(run / "ckpt-1.pt", "external-link")
    os.link(run / "ckpt-2.pt", run / "internal-link")
    local_client.push(run)
    expected_bytes = 2 * len(make_torch_file()) + len("lr: 0.1\nseed 0\n")

    assert local_client.clean(run, dry_run=True).bytes_freed == expected_bytes
    assert local_client.clean(run).bytes_freed == expected_bytes


def test_partial_pull_of_read_only_run_can_be_completed(local_client):
    run = write_files("run", {"out/ckpt-1.pt": make_torch_file(1), "out/ckpt-2.pt": make_torch_file(2), "out/log": "1"})
    subprocess.run(["chmod", "-R", "a-w", run / "out"], check=True)
    local_client.push(run)

    for flags in (["--checkpoint", "latest"], []):
        run_cli("pull", "run", "restored", *flags, preexec_fn=drop_root_capabilities)

    assert hash_files("restored") == hash_files(run)
    assert os.stat("restored/out").st_mode & 0o777 == 0o555


def test_name_with_commas_is_not_split(local_client):
    names = ["ray/t_0_batch=32,lr=0.01", "ray/t_1_batch=64,lr=0.01", "plain"]
    for name in names:
        make_run(name)
    assert [row["name"] for row in run_cli_json("resolve", ",".join(names))] == names
    local_client.push(names[0])
    assert run_cli_json("resolve", "t_0_batch=32,lr=0.01", "--pull")[0]["path"].endswith("32,lr=0.01/ckpt-3.pt")


@pytest.mark.parametrize("name", ["x" * 255, "é" * 127, "-a [1]*?,b=c: d ", "run.zip"])
def test_unusual_name_works_in_every_command(client, name):
    run = make_run(f"runs/{name}")
    archive_name = client.push(run).name
    original_hashes = hash_files(run)
    assert client.sync_actions() == {name: "unchanged"}

    client.clean(run, keep_last=1)
    client.push(write_files(run, {"ckpt-1.pt": make_torch_file(9)}))

    [dated_copy] = set(client.list_archives()) - {archive_name}
    assert client.restore_hashes(dated_copy) == original_hashes
    assert client.restore_hashes(archive_name) == original_hashes | hash_files(run)
    assert client.pull(archive_name, None).dir == Path(name)


@pytest.mark.parametrize(("pushed_form", "requested_form"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_unicode_normalization_forms_name_same_archive(client, pushed_form, requested_form):
    pushed_name = unicodedata.normalize(pushed_form, "résumé")
    requested_name = unicodedata.normalize(requested_form, "résumé")
    run = make_run(f"a/{pushed_name}")
    client.push(run)
    assert client.restore_hashes(requested_name) == hash_files(run)

    append_text(run / "train.log", "more")
    renamed_run = run.rename(f"a/{requested_name}")
    assert client.push(renamed_run).action == "updated"
    assert client.list_archives() == [f"{pushed_name}.zip"]
    assert client.push(renamed_run).action == "unchanged"


def test_fstat_ctime_may_differ_from_stat_ctime(local_destination):
    """They differ on Windows since Python 3.12."""
    script = (
        "import os, artsync\n"
        "class ShiftedStat:\n"
        "    def __init__(self, original): self.original = original\n"
        "    def __getattr__(self, name): return getattr(self.original, name) + 10**9 * (name == 'st_ctime_ns')\n"
        "original_fstat = os.fstat\n"
        "os.fstat = lambda descriptor: ShiftedStat(original_fstat(descriptor))\n"
        "print(artsync.push('runs/run').action, artsync.push('runs/run').action)"
    )
    small_files = {f"small/{index}": "1" for index in range(300)}
    write_files(make_run(), {"large": make_random_bytes(3 * MB)} | small_files)
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "created unchanged\n"


def test_skipped_files_are_reported_by_every_command(local_destination):
    run = make_run(steps=())
    scratch_directory = write_files("scratch", {"ckpt-1.pt": make_torch_file()})
    (run / "checkpoints").symlink_to(scratch_directory.absolute())

    messages = [
        run_cli_json("push", run)[0]["reason"],
        run_cli_json("push", run)[0]["reason"],
        run_cli_json("sync", "runs", "--settle", 0)[0]["reason"],
        run_cli("status", "runs").stdout,
        run_cli("verify", "run").stdout,
        run_cli("verify", run).stdout,
        run_cli("clean", run, "--all").stdout,
    ]

    for message in messages:
        assert "checkpoints links out of the run" in message
        assert "follow_symlinks" in message
    assert "excluded" in run_cli_json("push", run, "--exclude", "*.log")[0]["left_out"][-1]


def test_credential_files_are_reported_once(local_client, caplog):
    run = write_files(make_run(), {".env": "A=1", "keys/id_ed25519": "x", "keys/id_ed25519.pub": "x"})
    local_client.push(run)
    assert "credential files" in caplog.text
    assert "id_ed25519.pub" not in caplog.text

    caplog.clear()
    local_client.push(write_files(run, {"notes": "1"}))
    assert "credential files" not in caplog.text


def test_secret_included_from_outside_run_is_masked(local_client):
    write_files(".", {"private.yaml": "api_key: hunter2hunter2\nlr: 0.5"})

    local_client.push(write_files(make_run(), {"config.yaml": "_base_: ../../private.yaml"}))

    assert "hunter2" not in run_cli("cat", "run", ".artsync/config.json").stdout
    assert "hunter2" not in run_cli("compare", "--json").stdout
    assert run_cli_json("show", "run")["config"]["lr"] == 0.5
    with zipfile.ZipFile(local_client.settings["to"] / "run.zip") as archive:
        assert not any(b"hunter2" in archive.read(name) for name in archive.namelist())


def test_oversized_ignore_file_is_rejected_without_reading(local_client):
    run = write_files(make_run(), {".artsyncignore": ""})
    os.truncate(run / ".artsyncignore", 50 * 2**30)
    with pytest.raises(ArtsyncError, match="limit of 1 MiB"):
        local_client.push("runs/run")


def test_misspelled_name_suggests_nearest_archive_instead_of_full_access(drive_client):
    drive_client.push(make_run("baseline"), name="bert/baseline.zip")
    for name in ("bert/basline", "baseline"):
        with pytest.raises(ArtsyncError, match=r"Did you mean bert/baseline\?$"):
            drive_client.pull(name, None)
    with pytest.raises(ArtsyncError, match="--full-access"):
        drive_client.pull("something else", None)


def test_checkpoints_pattern_overrides_detection(local_destination):
    config = "[artsync]\ncheckpoints = state/{step}.dat, state/{step}.idx\n[watch]\nsettle = 0"
    write_files(".", {"artsync.ini": config})
    files = {f"state/{step}.{extension}": str(step) for step in (5, 10) for extension in ("dat", "idx")}
    run = write_files("run", {"DONE": ""} | files)
    run_cli("push", run)
    assert run_cli_json("clean", run, "--keep-last", 1, "--yes")[0]["removed"] == ["state/5.dat", "state/5.idx"]

    write_files(".", {"artsync.ini": "[artsync]\ncheckpoints = state/*.dat"})
    assert "{step}" in run_cli("checkpoints", run, status=2).stderr


def test_dangling_symlink_is_reported_unless_wandb_created_it(local_client):
    run = write_files(make_run(), {"wandb/run-1/logs/debug.log": "x"})
    (run / "wandb/run-1/logs/debug-core.log").symlink_to("/missing/.cache/wandb/core.log")
    assert local_client.push(run).reason == ""
    (run / "data").symlink_to("/missing/data")
    assert "to /missing/data, and only the link is packed (its target is missing" in local_client.push(run).reason
