"""The `copy` command: what it transfers, what it skips, and what it refuses to replace."""

import os
import shutil
import zipfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
from support import (
    DATA_DIRECTORY,
    InProcessClient,
    corrupt_file,
    hash_files,
    iterate_kill_steps,
    make_run,
    make_torch_file,
    run_and_kill_at,
    run_cli,
    run_cli_json,
    write_files,
)

import artsync
from artsync._commands.copy import copy_archives
from artsync._commands.remove import remove_archive
from artsync._commands.trim import trim_archive
from artsync._commands.verify import verify_archive
from artsync._destination import parse_destination
from artsync._repository.archive import ArchiveRole

CHECKPOINT_BYTES = 200_000
MAX_HEAD_BYTES = 20_000


@dataclass
class ArchiveSummary:
    """The properties of an archive that a copy must preserve."""

    run_id: str
    version_id: str
    origin: object
    only_copy_paths: set[str] | None
    is_dated_copy: bool
    version_hashes: list[dict[str, str]]  # The current version is first.


def create_client(destination, **settings):
    return InProcessClient(to=parse_destination(str(destination), Path.cwd()), **settings)


def run_copy(source, target, *names):
    """Copy the archives `names`, or all archives, and return the results by name."""
    results = copy_archives(source.create_context(), target.create_context(), names)
    return {result.name: result for result in results}


def copy_and_get_actions(source, target):
    return {name: result.action for name, result in run_copy(source, target).items()}


def make_run_with_history(client):
    """Push a run that has only copies, a dated copy and earlier versions, and return its path."""
    run = make_run(size=CHECKPOINT_BYTES)
    client.push(run)
    client.clean(run, keep_last=1)
    write_files(run, {"ckpt-1.pt": make_torch_file(99, CHECKPOINT_BYTES)})
    os.utime(run / "ckpt-1.pt", (10**9, 10**9))
    client.push(run)
    for seed in (1, 2):
        client.push(write_files(run, {"samples.bin": make_torch_file(seed, 2 * CHECKPOINT_BYTES)}))
    return run


def summarize_archives(client):
    """Verify each archive at the destination of `client`, and return its ArchiveSummary by name."""
    repository = client.create_context().repository
    summaries = {}
    for object_info in repository.list_archives():
        archive = repository.open_archive(object_info)
        version_hashes = []
        for history_entry in (archive.get_history_entry(), *archive.part_index.history):
            output_directory = Path(f"version-{os.urandom(4).hex()}")
            client.pull(object_info.name, output_directory, at=history_entry.version_id)
            version_hashes.append(hash_files(output_directory))
        assert verify_archive(client.create_context(), object_info, deep=False).problems == []
        version = archive.get_version()
        summaries[object_info.name] = ArchiveSummary(
            run_id=version.run_id,
            version_id=version.id,
            origin=version.origin,
            only_copy_paths=None if archive.role is ArchiveRole.DATED_COPY else version.only_copy_paths,
            is_dated_copy=archive.role is ArchiveRole.DATED_COPY,
            version_hashes=version_hashes,
        )
    return summaries


def count_objects(client):
    return len(client.create_context().store.list_objects())


@pytest.mark.parametrize("layout", ["whole", "parts"])
@pytest.mark.default_cases("parts")
def test_copy_from_drive_through_s3_to_local_store_preserves_archives(drive, bucket, layout):
    drive_client = InProcessClient(layout=layout)
    s3_client = create_client(bucket)
    local_client = create_client("nas")
    run = make_run_with_history(drive_client)
    expected = summarize_archives(drive_client)
    assert len(expected) == 2
    assert "ckpt-2.pt" in expected["run.zip"].only_copy_paths

    for source, target in ((drive_client, s3_client), (s3_client, local_client)):
        assert set(copy_and_get_actions(source, target).values()) == {"created"}
        assert summarize_archives(target) == expected
        repeated_results = run_copy(source, target).values()
        assert {(result.action, result.bytes_sent) for result in repeated_results} == {("unchanged", 0)}

    assert local_client.push(run).action == "unchanged"
    trim_archive(local_client.create_context(), "run", 1, dry_run=False)
    [dated_copy] = local_client.list_dated_copies()
    assert local_client.restore_hashes(dated_copy) == expected[dated_copy].version_hashes[0]
    for name in local_client.list_archives():
        remove_archive(local_client.create_context(), name, permanently=True, dry_run=False)
    assert count_objects(local_client) == 0


def test_incremental_copy_uploads_new_parts_and_deletes_unreferenced_parts(drive):
    source = create_client("nas", layout="parts")
    target = InProcessClient()
    run = make_run(size=CHECKPOINT_BYTES)
    source.push(run)
    run_copy(source, target)
    (run / "ckpt-1.pt").unlink()
    source.push(write_files(run, {"ckpt-4.pt": make_torch_file(4, CHECKPOINT_BYTES)}))

    result = run_copy(source, target, "run")["run.zip"]

    assert CHECKPOINT_BYTES < result.bytes_sent < CHECKPOINT_BYTES + MAX_HEAD_BYTES
    assert summarize_archives(target) == summarize_archives(source)
    assert drive.store.get_used_bytes() < 3 * CHECKPOINT_BYTES + MAX_HEAD_BYTES


@pytest.mark.parametrize("layout", ["whole", "parts"])
def test_copy_preserves_newer_unrelated_and_offloaded_target_archives(layout):
    source = create_client("source", layout=layout)
    target = create_client("target", layout=layout)
    for name in ("ahead", "unrelated", "cleaned"):
        source.push(make_run(f"runs/{name}"))
    target.push(make_run("others/unrelated", seed=5))
    run_copy(source, target, "ahead", "cl*")
    for name in ("ahead", "cleaned"):
        target.pull(name, f"pulled/{name}")
    target.push(write_files("pulled/ahead", {"notes": "new"}))
    offloaded_hashes = hash_files("pulled/cleaned")
    target.clean("pulled/cleaned")
    source.push(write_files("runs/cleaned", {"config.yaml": "lr: 2\n"}))
    hashes_before = {name: target.restore_hashes(name) for name in ("ahead", "unrelated")}

    results = run_cli_json("copy", "--from", "source", "--to", "target", status=1)

    assert [result["action"] for result in results] == ["refused", "updated", "refused"]
    assert {name: target.restore_hashes(name) for name in hashes_before} == hashes_before
    [dated_copy] = target.list_dated_copies("cleaned")
    assert target.restore_hashes(dated_copy) == offloaded_hashes
    assert "two destinations" in run_cli("copy", "--from", "source", "--to", "source", status=2).stderr


@pytest.mark.parametrize(("layout", "pattern"), [("whole", "run.zip"), ("parts", "*ckpt-1*")], ids=["whole", "parts"])
def test_corrupt_source_archive_is_not_copied(layout, pattern):
    source = create_client("source", layout=layout)
    source.push(make_run(size=CHECKPOINT_BYTES))
    corrupt_file(next(Path("source").rglob(pattern)), 5000)

    assert copy_and_get_actions(source, create_client("target")) == {"run.zip": "failed"}
    assert not Path("target/run.zip").exists()


def test_killed_copy_reuses_transferred_objects():
    source = create_client("source", layout="parts")
    make_run_with_history(source)
    expected = summarize_archives(source)
    retry_sizes = []
    for step in iterate_kill_steps(23):
        target = create_client(f"target-{step}")
        was_killed = run_and_kill_at(step, partial(run_copy, source, target))
        retry_results = run_copy(source, target).values()
        retry_sizes.append(sum(result.bytes_sent for result in retry_results))
        assert summarize_archives(target) == expected
        assert count_objects(target) == count_objects(source)
        if not was_killed:
            break

    assert retry_sizes[-1] == 0
    assert any(0 < size < retry_sizes[0] - CHECKPOINT_BYTES for size in retry_sizes)


@pytest.mark.parametrize("layout", ["whole", "parts"])
def test_copy_with_key_encrypts_target(key_file, layout):
    plaintext_source = create_client("source", layout=layout)
    make_run_with_history(plaintext_source)
    source = create_client("source", key_file=key_file)
    target = create_client("target", key_file=key_file)

    run_copy(source, target)

    assert summarize_archives(target) == summarize_archives(plaintext_source)
    stored_names = [path.name for path in Path("target").rglob("[!.]*") if path.is_file()]
    for name in stored_names:
        assert name.endswith(".zip.age")
        assert "ckpt" not in name
    assert copy_and_get_actions(target, source)["run.zip"] == "refused"


def test_released_formats_and_foreign_zips_are_copied():
    shutil.copytree(DATA_DIRECTORY / "format-2/destination", "source")
    shutil.copy(DATA_DIRECTORY / "format-1/archive.zip", "source/released.zip")
    with zipfile.ZipFile("source/third-party.zip", "w") as foreign_zip:
        foreign_zip.writestr("third-party/notes.txt", "hello")
    source = create_client("source")
    target = create_client("target")

    assert set(copy_and_get_actions(source, target).values()) == {"created"}
    assert set(copy_and_get_actions(source, target).values()) == {"unchanged"}
    assert summarize_archives(target) == summarize_archives(source)
    assert [archive.dated_copy for archive in artsync.archives("target")] == [False, True, False, False]
