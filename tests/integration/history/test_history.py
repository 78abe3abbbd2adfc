"""What an archive's history contains, how it is read, and which limits apply to it."""

import os
import random
import shutil
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import pytest
from concurrency import DAY_SECONDS
from fake_drive import SHARED_DRIVE_URL
from scenarios import make_pushed_run
from support import (
    MB,
    InProcessClient,
    append_text,
    hash_files,
    make_random_bytes,
    make_run,
    make_torch_file,
    run_cli,
    run_cli_json,
    write_files,
)

import artsync
from artsync._commands.trim import trim_archive
from artsync._destination import parse_destination
from artsync._errors import ArtsyncError, UsageError
from artsync._repository.part_index import (
    HistoryEntry,
    Part,
    PartIndex,
    PartIndexChange,
    RetentionPolicy,
    apply_commit,
    get_base_names,
)
from artsync._storage.base import CorruptUploadError

CHECKPOINT_BYTES = 100_000
MAX_OVERHEAD_BYTES = 30_000  # For heads and small files.
HOUR_SECONDS = 3600


@pytest.fixture(params=["local_client", "drive_client"])
def parts_client(request):
    client = request.getfixturevalue(request.param)
    client.settings["layout"] = "parts"
    return client


@pytest.fixture
def local_parts_client(local_client):
    local_client.settings["layout"] = "parts"
    return local_client


def get_used_bytes(client):
    store = client.create_context().store
    if store.capabilities.has_trash:
        return store.health.get_quota().used_bytes
    return sum(object_info.size for object_info in store.list_objects())


def push_versions(client, seeds, size=CHECKPOINT_BYTES):
    """Overwrite last.pt and push once for each of `seeds`. Return the file hashes of each version."""
    version_hashes = []
    for seed in seeds:
        run = write_files("runs/run", {"last.pt": make_torch_file(seed, size), "config.yaml": f"seed: {seed}\n"})
        client.push(run)
        version_hashes.append(hash_files(run))
    return version_hashes


def list_version_ids():
    """Return the version ids of the archive `run`, newest first."""
    return [entry.version for entry in artsync.log("run")]


def restore_version(client, at):
    """Pull the version that `at` selects to a new directory, and return its file hashes."""
    output_directory = Path(f"version-{os.urandom(4).hex()}")
    client.pull("run", output_directory, at=at)
    return hash_files(output_directory)


def commit_generation(index, generation, parts, now, policy, head_bytes):
    """Return `index` after the commit of `parts` as `generation`. The replaced head has `head_bytes`."""
    previous_version = None
    if generation > 1:
        previous_entry = HistoryEntry(str(generation - 1), generation - 1)
        previous_head = Part(f"p/{generation - 1:06}-version", "", head_bytes)
        previous_version = (previous_entry, previous_head)
    return apply_commit(index, PartIndexChange(parts, now, previous_version=previous_version), policy)


@pytest.mark.parametrize(
    ("fixture_name", "layout"), [("local_client", "parts"), ("drive_client", "parts"), ("drive_client", "whole")]
)
@pytest.mark.alternate_encryption
@pytest.mark.default_cases("local_client-parts", "drive_client-whole")
def test_each_version_is_restored_on_another_machine(request, switch_home, fixture_name, layout):
    client = request.getfixturevalue(fixture_name)
    client.settings["layout"] = layout
    version_hashes = push_versions(client, range(3))
    switch_home()

    entries = run_cli_json("log", "run")
    for entry, expected_hashes in zip(entries, reversed(version_hashes), strict=True):
        assert list(entry) == ["version", "time", "host", "step", "size"]
        assert CHECKPOINT_BYTES < entry["size"] < CHECKPOINT_BYTES + MAX_OVERHEAD_BYTES
        output_directory = Path(f"restored-{entry['version']}")
        run_cli("pull", "run", output_directory, "--at", entry["version"])
        assert hash_files(output_directory) == expected_hashes
        assert restore_version(client, repr(entry["time"])) == expected_hashes
        assert not (output_directory / ".artsync/record.json").exists()

    oldest_id = entries[-1]["version"]
    assert run_cli("cat", "run", "config.yaml", "--at", oldest_id).stdout == "seed: 0\n"
    assert run_cli_json("show", "run", "--at", oldest_id)["config"] == {"seed": 0}
    assert run_cli_json("checkpoints", "run", "--at", oldest_id)["latest"] == "last.pt"
    assert "last.pt" in [file["path"] for file in run_cli_json("ls", "run", "--at", oldest_id)]

    assert get_used_bytes(client) > 3 * CHECKPOINT_BYTES
    assert "history of 2 earlier versions" in run_cli("trim", "run", "--yes").stdout
    assert get_used_bytes(client) < CHECKPOINT_BYTES + MAX_OVERHEAD_BYTES
    assert client.restore_hashes() == version_hashes[-1]


def test_unread_drive_revisions_use_no_quota(drive_client):
    push_versions(drive_client, range(3))
    assert len(list_version_ids()) == 3
    assert get_used_bytes(drive_client) < CHECKPOINT_BYTES + MAX_OVERHEAD_BYTES


def test_version_is_selected_by_age_time_or_id_prefix(local_parts_client):
    client = local_parts_client
    version_hashes = []
    for offset_hours in (-5, -3, -1):
        client.clock.offset_seconds = offset_hours * HOUR_SECONDS
        version_hashes += push_versions(client, [offset_hours])
    client.clock.offset_seconds = 0

    assert [restore_version(client, age) for age in ("4h", "2h ago", "30m")] == version_hashes
    assert restore_version(client, list_version_ids()[1][:8]) == version_hashes[1]
    log_columns = run_cli("log", "runs/run").stdout.splitlines()[2].split()
    assert restore_version(client, " ".join(log_columns[1:3])) == version_hashes[1]
    artsync.pull("run", "by-datetime", at=datetime.fromtimestamp(client.clock.now() - 4 * HOUR_SECONDS))
    assert hash_files("by-datetime") == version_hashes[0]

    with pytest.raises(ArtsyncError, match="no version that old"):
        restore_version(client, "1d")
    for invalid_value in ("300", "yesterday", "", "abcdef12"):
        with pytest.raises(UsageError, match="--at takes"):
            restore_version(client, invalid_value)


def test_history_respects_size_limit_and_keeps_previous_version(parts_client):
    parts_client.settings["history_size"] = 2 * CHECKPOINT_BYTES + MAX_OVERHEAD_BYTES
    version_hashes = push_versions(parts_client, range(7))

    assert 3 * CHECKPOINT_BYTES < get_used_bytes(parts_client) < 3 * CHECKPOINT_BYTES + MAX_OVERHEAD_BYTES
    restored_hashes = [restore_version(parts_client, version_id) for version_id in list_version_ids()]
    assert restored_hashes == [version_hashes[6], version_hashes[5], version_hashes[0]]


def test_default_history_size_is_archive_size_with_minimum_of_64_mb():
    policy = InProcessClient().create_context().history_policy

    def count_stored_versions(push_count, size_bytes):
        index = PartIndex()
        for generation in range(1, push_count + 1):
            parts = [Part(f"p/{generation:06}-last.pt", "", size_bytes + generation % 2 * 500)]
            index = commit_generation(index, generation, parts, generation, policy, head_bytes=3000)
        return round(index.size / size_bytes)

    assert count_stored_versions(7, 30 * MB) == 3
    assert count_stored_versions(7, 1000 * MB) == 2
    assert count_stored_versions(8, 1000 * MB) == 2


@pytest.mark.parametrize("seed", range(2))
def test_eviction_spreads_versions_over_period_and_deletes_only_unreferenced_parts(seed):
    generator = random.Random(seed)
    max_history_bytes = 400
    policy = RetentionPolicy(30 * DAY_SECONDS, max_history_bytes)
    index = PartIndex()
    required_names = {}
    now = 0
    for generation in range(1, 300):
        now += generator.uniform(1, 5) * HOUR_SECONDS
        parts = [part for part in index.current_parts if generator.random() < 0.5]
        parts.append(Part(f"p/{generation:06}-a", "", 10))
        required_names[generation] = get_base_names(parts)
        index = replace(index, pending_deletion=())
        index = commit_generation(index, generation, parts, now, policy, head_bytes=1)

        live_names = get_base_names(index.live_parts)
        for entry in index.history:
            assert required_names[entry.generation] | {entry.head_part_name} <= live_names
        assert live_names.isdisjoint(get_base_names(index.pending_deletion))
        assert index.size - sum(part.size for part in parts) <= max_history_bytes
        if generation > 1:
            assert index.history[0].generation == generation - 1

    ages_in_days = [(now - entry.replaced_time) / DAY_SECONDS for entry in index.history]
    assert max(ages_in_days) <= 30
    for min_age, max_age in ((0, 1), (1, 4), (4, 30)):
        assert any(min_age <= age < max_age for age in ages_in_days)


def test_push_deletes_history_if_quota_is_insufficient(drive_client, drive, caplog):
    drive_client.settings["layout"] = "parts"
    drive.settings.quota_bytes = 7 * CHECKPOINT_BYTES // 3
    version_hashes = push_versions(drive_client, range(7))
    assert "short of space, so the history of run.zip is deleted" in caplog.text
    restored_hashes = [restore_version(drive_client, version_id) for version_id in list_version_ids()]
    assert restored_hashes == [version_hashes[6], version_hashes[5]]

    with pytest.raises(ArtsyncError, match="full"):
        push_versions(drive_client, [7], 3 * CHECKPOINT_BYTES)
    assert len(list_version_ids()) == 2


def test_disabled_history_stores_only_current_version(parts_client):
    parts_client.settings["history"] = 0
    push_versions(parts_client, range(3))
    assert len(list_version_ids()) == 1
    assert len(parts_client.create_context().store.list_objects()) == 2


def test_rotated_checkpoint_is_freed_immediately_under_all_names(local_parts_client, caplog):
    for step in (1, 2, 3):
        content = make_torch_file(step, CHECKPOINT_BYTES)
        run = write_files("runs/run", {f"ckpt-{step}.pt": content, "last.pt": content})
        append_text(run / "train.log", f"{step}\n")
        (run / f"ckpt-{step - 1}.pt").unlink(missing_ok=True)
        local_parts_client.push(run)
        assert get_used_bytes(local_parts_client) < CHECKPOINT_BYTES + MAX_OVERHEAD_BYTES

    assert restore_version(local_parts_client, list_version_ids()[-1]).keys() == {"train.log"}
    assert "have been freed since:\n  ckpt-1.pt\n  last.pt" in caplog.text


def test_history_keeps_excluded_files_and_drops_pruned_files(local_parts_client):
    client = local_parts_client
    extra_files = {
        "dump.bin": make_random_bytes(5 * MB),
        "data/keys.txt": "secret",
        "cache.bin": make_random_bytes(5 * MB, 1),
    }
    run = write_files(make_run(steps=[1]), extra_files)
    client.push(run)
    original_hashes = hash_files(run)
    client.settings["exclude"] = ("cache.bin",)
    write_files(run, {"dump.bin": make_random_bytes(5 * MB, 2)})
    client.push(run)
    assert restore_version(client, list_version_ids()[-1]) == original_hashes

    (run / "dump.bin").unlink()
    shutil.rmtree(run / "data")
    client.push(run, prune=True)
    assert get_used_bytes(client) < 5 * MB + MAX_OVERHEAD_BYTES
    expected_paths = original_hashes.keys() - {"dump.bin", "data/keys.txt"}
    assert restore_version(client, list_version_ids()[-1]).keys() == expected_paths


@pytest.mark.parametrize("is_offloaded", [False, True])
def test_sync_expires_history_of_unchanged_runs(drive_client, drive, is_offloaded):
    drive_client.settings["layout"] = "parts"
    run = write_files("runs/run", {"DONE": ""})
    version_hashes = push_versions(drive_client, range(3))
    if is_offloaded:
        drive_client.clean(run)

    drive_client.clock.offset_seconds = 29 * DAY_SECONDS
    drive.stats.clear()
    drive_client.sync()
    assert drive.stats["requests"] <= 6
    assert len(list_version_ids()) == 3

    drive_client.clock.offset_seconds = 31 * DAY_SECONDS
    drive_client.sync()
    assert len(list_version_ids()) == 1
    assert get_used_bytes(drive_client) < CHECKPOINT_BYTES + MAX_OVERHEAD_BYTES
    assert drive_client.restore_hashes() == version_hashes[-1]
    assert artsync.archives()[0].size == get_used_bytes(drive_client)

    drive.stats.clear()
    drive_client.sync()
    assert drive.stats["requests"] <= 6


@pytest.mark.parametrize("history_seconds", [0, DAY_SECONDS])
def test_previous_head_is_restored_if_upload_is_corrupt_and_revision_updates_are_refused(
    drive_client, drive, switch_home, history_seconds
):
    drive_client.settings |= {"layout": "parts", "history": history_seconds}
    run, original_hashes = make_pushed_run(drive_client)
    refusal = {"do": "error", "status": 403, "reason": "insufficientFilePermissions"}
    drive.set_faults({"on": "write", "path": "/revisions/", "times": 99} | refusal, {"on": "chunk", "do": "corrupt"})
    write_files(run, {"notes": "new"})
    with pytest.raises(CorruptUploadError):
        drive_client.push(run)

    switch_home()
    assert drive_client.restore_hashes() == original_hashes
    assert drive_client.push(run).action == "updated"
    assert drive_client.restore_hashes() == hash_files(run)


def test_role_without_delete_permission_can_push_and_clean(drive, caplog):
    client = InProcessClient(to=parse_destination(SHARED_DRIVE_URL, Path()), layout="parts")
    drive.settings.role = "writer"
    run, _ = make_pushed_run(client, size=CHECKPOINT_BYTES)
    for step in (4, 5):
        (run / f"ckpt-{step - 3}.pt").unlink()
        write_files(run, {f"ckpt-{step}.pt": make_torch_file(step, CHECKPOINT_BYTES), "DONE": ""})
        caplog.clear()
        assert client.push(run).action == "updated"
    [warning] = caplog.messages
    assert "no longer needs 2 parts (20" in warning
    assert client.clean(run, keep_last=1).removed == ["ckpt-3.pt", "ckpt-4.pt"]
    assert client.sync_actions() == {"run": "unchanged"}
    assert caplog.messages == [warning]

    drive.settings.role = "organizer"
    trim_archive(client.create_context(), "run", None, dry_run=False)
    objects = client.create_context().store.list_objects()
    assert [object_info.name.count("-ckpt-") for object_info in objects] == [1, 1, 1, 0]


def test_small_checkpoints_share_part_to_stay_below_drive_write_rate_limit(drive_client, drive):
    drive_client.settings["layout"] = "parts"
    drive.settings.writes_per_second = 3
    drive.api.monotonic = drive_client.clock.monotonic
    _, original_hashes = make_pushed_run(drive_client, steps=range(200), size=3000)

    assert len(drive.list_paths()) == 2
    assert drive.api.rejected_write_count == 0
    assert drive_client.restore_hashes() == original_hashes


def test_commands_accept_multiple_names_and_patterns(local_parts_client, local_destination):
    for name in ("sweep/a1", "sweep/a2", "sweep/b[1]", "sweep/b1", "sweep/deeper/a3"):
        local_parts_client.push(make_run(f"runs/{name}", steps=(1, 2)), name=f"{name}.zip")
    shutil.copy(local_destination / "sweep/a1.zip", local_destination / "sweep/a1.20260101T000000Z.zip")

    def list_affected_names(*arguments):
        return [result["name"] for result in run_cli_json(*arguments)]

    assert list_affected_names("verify", "sweep/a*", "sweep/b1") == ["sweep/a1.zip", "sweep/a2.zip", "sweep/b1.zip"]
    trimmed_names = list_affected_names("trim", "sweep/b[1]", "sweep/a[2]", "--keep-last", 1, "--yes")
    assert trimmed_names == ["sweep/b[1].zip", "sweep/a2.zip"]
    assert list_affected_names("rm", "sweep/a1.*", "--permanent", "--yes") == ["sweep/a1.20260101T000000Z.zip"]
    assert "Write old/" in run_cli("mv", "sweep/a*", "old", status=2).stderr
    moved_names = list_affected_names("mv", "sweep/a?", "sweep/b1", "old/")
    assert moved_names == ["sweep/a1.zip", "sweep/a2.zip", "sweep/b1.zip"]
    assert "no archive" in run_cli("rm", "none*", status=1).stderr
    run_cli("rm", "old/*", "--permanent", "--yes")
    assert local_parts_client.list_archives() == ["sweep/b[1].zip", "sweep/deeper/a3.zip"]


def test_pruning_directory_keeps_its_excluded_files_in_history(local_parts_client):
    run = write_files(make_run(steps=[1]), {"data/excluded": "1", "data/pruned": "2"})
    local_parts_client.push(run)
    local_parts_client.settings["exclude"] = ("excluded",)
    local_parts_client.push(run)
    shutil.rmtree(run / "data")
    local_parts_client.push(run, prune=True)

    oldest_hashes = restore_version(local_parts_client, list_version_ids()[-1])
    assert [path for path in oldest_hashes if "data" in path] == ["data/excluded"]
