"""What trim, rm and mv delete and keep, and how run directories are pushed afterwards."""

import itertools
import math
import os
import shutil
import zipfile
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import pytest
from concurrency import DAY_SECONDS
from scenarios import OLD_CHECKPOINTS, delete_visible_files, make_pushed_run
from support import (
    DATA_DIRECTORY,
    IS_EXHAUSTIVE,
    InProcessClient,
    append_text,
    hash_files,
    iterate_kill_steps,
    make_run,
    make_torch_file,
    run_and_kill_at,
    run_cli,
    run_cli_json,
    simulate_full_disk,
    write_files,
)

from artsync._commands.move import move_archive
from artsync._commands.remove import remove_archive
from artsync._commands.status import get_run_statuses
from artsync._commands.trim import trim_archive
from artsync._errors import ArtsyncError, ConflictError, CorruptArchiveError, NoSuchArchive, RefusedError, UsageError

CHECKPOINT_BYTES = 200_000  # Much larger than a head.
MAX_BYTES_AFTER_COMMAND = {"trim": 1.1 * CHECKPOINT_BYTES, "rm": 1, "mv": 3.1 * CHECKPOINT_BYTES}


@pytest.fixture(params=["local_client", "drive_client"])
def parts_client(request):
    client = request.getfixturevalue(request.param)
    client.settings["layout"] = "parts"
    return client


def run_trim(client, name="run", keep_last=1, dry_run=False):
    return trim_archive(client.create_context(), name, keep_last, dry_run=dry_run)


def run_rm(client, name="run", permanently=True, dry_run=False):
    return remove_archive(client.create_context(), name, permanently=permanently, dry_run=dry_run)


def run_mv(client, name="run", new_name="new/name"):
    return move_archive(client.create_context(), name, new_name)


COMMANDS = {"trim": run_trim, "rm": run_rm, "mv": run_mv}


def get_object_sizes(client):
    """Return the size of each object at the destination by name, including parts."""
    return {object_info.name: object_info.size for object_info in client.create_context().store.list_objects()}


def get_stored_bytes(client):
    return sum(get_object_sizes(client).values())


def get_quota(client):
    return client.create_context().store.health.get_quota()


def list_archived_checkpoints(client):
    return sorted(path for path in client.restore_hashes() if path.startswith("ckpt-"))


def list_run_states(client):
    return [status.state for status in get_run_statuses(client.create_context(), [], [])]


def omit_old_checkpoints(hashes):
    return {path: digest for path, digest in hashes.items() if path not in OLD_CHECKPOINTS}


def make_cleaned_run(client, root="runs/run", seed=0, size=CHECKPOINT_BYTES):
    """Create a run whose archive has the only copy of ckpt-1.pt. Return its path and its original hashes."""
    run, original_hashes = make_pushed_run(client, root, seed=seed, size=size)
    client.clean(run, keep_last=2)
    return run, original_hashes


def make_run_with_dated_copy(client):
    """Return a run, and the name and hashes of a dated copy that differs from its archive only in ckpt-1.pt."""
    run, original_hashes = make_cleaned_run(client)
    write_files(run, {"ckpt-1.pt": make_torch_file(99, CHECKPOINT_BYTES)})
    os.utime(run / "ckpt-1.pt", (10**9, 10**9))
    client.push(run)
    [dated_copy] = client.list_dated_copies()
    return run, dated_copy, original_hashes


@contextmanager
def hide_from_search(drive, name):
    file_id = drive.get_file(f"artsync/{name}")["id"]
    drive.store.indexed_at[file_id] = math.inf
    yield
    drive.store.indexed_at[file_id] = 0


def modify_run(run):
    """Append to the log of `run`, and mark it as finished again."""
    append_text(run / "train.log", "more\n")
    write_files(run, {"DONE": ""})


def assert_archive_is_intact(client, original_hashes, command, ignored_name=""):
    """Assert that a killed `command` left one archive with `original_hashes`, and return the archive names.

    Only `rm` may leave no archive, and only `trim` may leave fewer files.
    """
    names = [name for name in client.list_archives() if name != ignored_name]
    if command == "rm" and not names:
        return names
    assert len(names) == 1
    allowed_hashes = [original_hashes]
    if command == "trim":
        allowed_hashes.append(omit_old_checkpoints(original_hashes))
    assert client.restore_hashes(names[0]) in allowed_hashes
    return names


@pytest.mark.alternate_encryption
def test_trim_frees_planned_bytes_and_sync_does_not_undo_it(client):
    run, original_hashes = make_cleaned_run(client)
    original_sizes = get_object_sizes(client)
    dry_run_result = run_trim(client, dry_run=True)
    removed_paths = [decision.path for decision in dry_run_result.plan if decision.action == "remove"]
    assert removed_paths == ["ckpt-1.pt", "ckpt-2.pt"]
    assert dry_run_result.only_copies == ["ckpt-1.pt"]
    assert get_object_sizes(client) == original_sizes

    result = run_trim(client)
    expected_bytes = pytest.approx(2 * CHECKPOINT_BYTES, rel=0.02)
    assert dry_run_result.bytes_freed == expected_bytes
    assert result.bytes_freed == expected_bytes
    assert sum(original_sizes.values()) - get_stored_bytes(client) == expected_bytes
    assert client.restore_hashes() == omit_old_checkpoints(original_hashes)
    for _ in range(2):
        assert client.sync_actions() == {"run": "unchanged"}

    modify_run(run)
    assert client.sync_actions() == {"run": "updated"}
    assert list_archived_checkpoints(client) == ["ckpt-2.pt", "ckpt-3.pt"]
    assert client.list_dated_copies() == []


@pytest.mark.parametrize("layout", ["whole", "parts"])
def test_trim_frees_drive_quota(drive_client, drive, layout):
    drive_client.settings["layout"] = layout
    make_cleaned_run(drive_client)
    drive.stats.clear()

    run_trim(drive_client)
    assert get_quota(drive_client).used_bytes < 1.1 * CHECKPOINT_BYTES
    if layout == "parts":
        assert drive.stats["bytes_up"] < CHECKPOINT_BYTES / 4


def test_trim_keeps_only_copy_flags_of_remaining_files(local_client):
    run, _ = make_pushed_run(local_client)
    local_client.clean(run)
    run_trim(local_client, keep_last=2)

    context = local_client.create_context()
    archive = context.repository.open_archive(context.store.stat("run.zip"))
    assert "ckpt-2.pt" in archive.get_version().only_copy_paths


@pytest.mark.alternate_encryption
def test_trim_keeps_parts_of_dated_copy_until_it_is_removed(client):
    _, dated_copy, original_hashes = make_run_with_dated_copy(client)
    with pytest.raises(RefusedError, match="dated copy"):
        run_trim(client, dated_copy)
    run_trim(client)
    assert client.restore_hashes(dated_copy) == original_hashes

    run_rm(client, dated_copy)
    assert list_archived_checkpoints(client) == ["ckpt-3.pt"]
    assert get_stored_bytes(client) < 1.1 * CHECKPOINT_BYTES


def test_parts_shared_by_removed_copy_and_history_are_deleted_on_expiry(parts_client):
    run, dated_copy, _ = make_run_with_dated_copy(parts_client)
    run_rm(parts_client, dated_copy)
    assert get_stored_bytes(parts_client) > 4 * CHECKPOINT_BYTES

    parts_client.clock.offset_seconds = 31 * DAY_SECONDS
    parts_client.push(run)
    assert get_stored_bytes(parts_client) < 3.1 * CHECKPOINT_BYTES
    assert list_archived_checkpoints(parts_client) == ["ckpt-1.pt", "ckpt-2.pt", "ckpt-3.pt"]


def test_trashed_dated_copy_is_restorable_after_unchanged_push(drive_client, drive):
    drive_client.settings |= {"layout": "parts", "history": 0}
    _, dated_copy, original_hashes = make_run_with_dated_copy(drive_client)
    run_rm(drive_client, dated_copy, permanently=False)
    drive_client.pull("run", Path("other/run"))
    drive_client.push(Path("other/run"))

    for file in drive.store.files.values():
        file["trashed"] = False
    assert drive_client.restore_hashes(dated_copy) == original_hashes


@pytest.mark.parametrize("run_command", [run_trim, run_rm])
def test_manually_copied_head_keeps_its_parts(local_client, local_destination, run_command):
    local_client.settings["layout"] = "parts"
    run, _ = make_pushed_run(local_client, size=CHECKPOINT_BYTES)
    shutil.copy(local_destination / "run.zip", local_destination / "manual copy.zip")

    run_command(local_client)
    assert local_client.restore_hashes("manual copy") == hash_files(run)


def test_removing_manual_copy_does_not_mark_run_as_removed(local_client, local_destination):
    run, _ = make_cleaned_run(local_client)
    shutil.copy(local_destination / "run.zip", local_destination / "manual copy.zip")
    run_rm(local_client, "manual copy")
    (local_destination / "run.zip").unlink()

    with pytest.raises(ArtsyncError, match="--prune"):
        local_client.push(run)


def test_directory_keeps_using_second_archive_after_first_is_removed(local_client):
    run, _ = make_pushed_run(local_client)
    local_client.push(run, name="second.zip")
    run_rm(local_client)
    assert local_client.sync_actions() == {"run": "unchanged"}


def test_trim_is_refused_if_remaining_checkpoint_is_lost(parts_client):
    make_pushed_run(parts_client, size=CHECKPOINT_BYTES)
    store = parts_client.create_context().store
    latest_part = next(object_info for object_info in store.list_objects() if "ckpt-3" in object_info.name)
    store.remove(latest_part, permanently=True)
    original_sizes = get_object_sizes(parts_client)

    with pytest.raises(CorruptArchiveError, match=r"ckpt-3\.pt"):
        run_trim(parts_client)
    assert get_object_sizes(parts_client) == original_sizes


def test_format_1_archive_can_be_trimmed_and_updated(local_client, local_destination):
    write_files(local_destination, {"run.zip": (DATA_DIRECTORY / "format-1/archive.zip").read_bytes()})
    run = Path("runs/run")
    local_client.pull("run", run)
    run_trim(local_client)
    assert local_client.restore_hashes().keys() == hash_files(run).keys() - OLD_CHECKPOINTS

    modify_run(run)
    assert local_client.push(run).action == "updated"


def test_trim_deletes_orphaned_parts_only_after_seven_days(local_client, local_destination):
    local_client.settings["layout"] = "parts"
    make_pushed_run(local_client, steps=[1], size=CHECKPOINT_BYTES)
    [parts_directory] = local_destination.glob("run.parts-*")
    write_files(parts_directory, {"000002-ckpt-2.pt-0123456789.zip": make_torch_file(), "notes.txt": "not a part"})
    assert run_trim(local_client).bytes_freed == 0

    local_client.clock.offset_seconds += 8 * DAY_SECONDS
    assert run_trim(local_client).bytes_freed == len(make_torch_file())
    run_rm(local_client)
    assert os.listdir(parts_directory) == ["notes.txt"]


@pytest.mark.alternate_encryption
def test_rm_frees_planned_bytes_and_sync_waits_for_change(client):
    run, _ = make_cleaned_run(client)
    original_sizes = get_object_sizes(client)
    dry_run_result = run_rm(client, dry_run=True)
    assert dry_run_result.only_copies == ["ckpt-1.pt"]
    assert dry_run_result.bytes_freed == sum(original_sizes.values())
    assert get_object_sizes(client) == original_sizes

    run_rm(client)
    assert client.sync_actions() == {"run": "waiting"}
    assert list_run_states(client) == ["removed"]
    assert get_object_sizes(client) == {}
    with pytest.raises(NoSuchArchive):
        run_rm(client)

    modify_run(run)
    assert client.sync_actions() == {"run": "created"}
    assert list_run_states(client) == ["pushed"]
    assert client.restore_hashes() == hash_files(run)


@pytest.mark.parametrize("is_renamed", [False, True])
def test_push_after_rm_on_another_machine_reports_dropped_files(parts_client, switch_home, caplog, is_renamed):
    run, _ = make_cleaned_run(parts_client, size=2000)
    switch_home()
    name = "run"
    if is_renamed:
        name = run_mv(parts_client, "run", "old/renamed").new_name
    run_rm(parts_client, name)
    switch_home()

    result = parts_client.push(run)
    assert result.action == "created"
    assert result.dropped == ("ckpt-1.pt",)
    assert "`artsync rm` removed run.zip" in caplog.text
    assert "ckpt-1.pt" in caplog.text


def test_loss_of_recreated_archive_is_not_attributed_to_earlier_rm(local_client, local_destination):
    run, _ = make_pushed_run(local_client)
    run_rm(local_client)
    local_client.push(run)
    local_client.clean(run, keep_last=1)
    (local_destination / "run.zip").unlink()

    with pytest.raises(ArtsyncError, match="--prune"):
        local_client.push(run)


def test_sync_does_not_recreate_renamed_and_removed_archive(local_client):
    make_pushed_run(local_client)
    new_name = run_mv(local_client, "run", "renamed").new_name
    run_rm(local_client, new_name)

    assert local_client.sync_actions() == {"run": "waiting"}
    assert local_client.list_archives() == []


def test_rm_uses_drive_trash_and_can_be_undone(drive_client, drive):
    drive_client.settings["layout"] = "parts"
    run, original_hashes = make_cleaned_run(drive_client)
    files = [drive.get_file(path) for path in drive.list_paths() + drive.list_paths(folders=True)]
    assert "trash uses quota" in run_cli("rm", "run", "--yes").stdout
    assert drive.list_paths() == []
    assert get_quota(drive_client).trash_bytes > 3 * CHECKPOINT_BYTES

    for file in files:
        file["trashed"] = False
    assert drive_client.push(run).action == "unchanged"
    assert list_run_states(drive_client) == ["pushed"]
    assert drive_client.restore_hashes() == original_hashes


def test_failed_rm_does_not_mark_run_as_removed(drive_client, drive):
    make_pushed_run(drive_client)
    drive.set_faults(
        {"on": "write", "do": "error", "status": 403, "reason": "insufficientFilePermissions", "times": 99}
    )
    with pytest.raises(ArtsyncError):
        run_rm(drive_client)

    drive.set_faults()
    assert list_run_states(drive_client) == ["pushed"]


def test_cli_prints_plans_and_local_destination_requires_permanent_flag(local_client):
    make_cleaned_run(local_client)
    assert "ckpt-1.pt  only copy" in run_cli("trim", "run", "--keep-last", 1).stdout
    plan_text = run_cli("rm", "run").stdout
    assert "only copy of 1 file, which no run here has:\n  ckpt-1.pt" in plan_text
    assert "Add --permanent" in plan_text
    assert "--permanent" in run_cli("rm", "run", "--yes", status=1).stderr
    run_cli("rm", "run", "../run", "--yes", "--permanent", status=2)
    assert len(list_archived_checkpoints(local_client)) == 3

    failed_result, result = run_cli_json("rm", "other", "run", "--yes", "--permanent", status=1)
    assert "no archive other.zip" in failed_result["error"]
    assert result["error"] is None
    assert result["dry_run"] is False
    assert result["only_copies"] == ["ckpt-1.pt"]
    assert local_client.list_archives() == []


@pytest.mark.parametrize("removed_first", ["head", "copy"])
def test_rm_keeps_parts_of_other_heads_despite_search_lag(drive_client, drive, switch_home, removed_first):
    drive_client.settings["layout"] = "parts"
    run, dated_copy, original_hashes = make_run_with_dated_copy(drive_client)
    if removed_first == "head":
        removed_name = "run"
        remaining_name = dated_copy
        expected_hashes = original_hashes
    else:
        removed_name = dated_copy
        remaining_name = "run.zip"
        expected_hashes = hash_files(run)
    switch_home()

    with hide_from_search(drive, remaining_name):
        run_rm(drive_client, removed_name)
    assert drive_client.restore_hashes(remaining_name) == expected_hashes

    run_rm(drive_client, remaining_name)
    assert drive.list_paths() == []
    assert drive.list_paths(folders=True) == ["artsync"]


def test_rm_finds_other_dated_copies_through_archive_that_reused_name(drive_client, drive, switch_home):
    drive_client.settings["layout"] = "parts"
    run, first_copy, _ = make_run_with_dated_copy(drive_client)
    expected_hashes = hash_files(run)
    shutil.rmtree(run)
    make_pushed_run(drive_client, seed=1)
    [second_copy] = set(drive_client.list_dated_copies()) - {first_copy}
    switch_home()

    with hide_from_search(drive, second_copy):
        run_rm(drive_client, first_copy)
    assert drive_client.restore_hashes(second_copy) == expected_hashes


def test_foreign_files_require_exact_name(local_client, local_destination):
    run, original_hashes = make_pushed_run(local_client)
    write_files(local_destination, {"run": "not an archive"})
    with zipfile.ZipFile(local_destination / "foreign.zip", "w") as archive:
        for path in sorted(run.glob("[!.]*")):
            archive.write(path, f"foreign/{path.name}")
    original_sizes = get_object_sizes(local_client)
    for run_command, name in itertools.product((run_trim, run_rm), ("foreign", "run")):
        with pytest.raises((RefusedError, CorruptArchiveError)):
            run_command(local_client, name)
    assert get_object_sizes(local_client) == original_sizes

    run_trim(local_client, "foreign.zip")
    assert local_client.restore_hashes("foreign").keys() == original_hashes.keys() - OLD_CHECKPOINTS
    assert local_client.push(make_run("runs/foreign")).action == "updated"
    assert run_mv(local_client, "run", "notes.txt").new_name == "notes.txt"
    run_rm(local_client, "notes.txt")
    assert "notes.txt" not in get_object_sizes(local_client)


def test_archive_overwritten_by_another_tool_is_foreign(drive_client, drive):
    make_pushed_run(drive_client)
    drive.update_file("artsync/run.zip", make_torch_file())
    with pytest.raises(RefusedError, match="exactly"):
        run_rm(drive_client)


def test_folder_or_part_is_refused_as_archive_name(parts_client):
    parts_client.push(make_run(size=CHECKPOINT_BYTES), name="sweep.zip")
    parts_client.push(make_run("runs/trial"), name="sweep/trial.zip")
    original_sizes = get_object_sizes(parts_client)
    part_name = next(name for name in original_sizes if ".parts-" in name)

    commands = (run_trim, run_rm, partial(run_mv, new_name="new"))
    for run_command, name in itertools.product(commands, ("sweep/", part_name)):
        with pytest.raises(RefusedError, match=r"is a folder|part of one"):
            run_command(parts_client, name)
    assert get_object_sizes(parts_client) == original_sizes


@pytest.mark.parametrize(
    "run_command",
    [partial(trim_archive, keep_last=1), partial(remove_archive, permanently=True)],
    ids=["trim", "rm"],
)
@pytest.mark.parametrize("concurrent_command", ["push", "clean"])
def test_concurrent_change_after_planning_causes_conflict(
    drive_client, drive, switch_home, run_command, concurrent_command
):
    drive_client.settings["layout"] = "parts"
    run, _ = make_pushed_run(drive_client, size=CHECKPOINT_BYTES)
    context = drive_client.create_context()
    other_client = InProcessClient()
    switch_home()
    if concurrent_command == "push":
        write_files(run, {"results.json": "{}"})
    expected_hashes = hash_files(run)
    drive.set_faults({"on": "write,start", "before": lambda: getattr(other_client, concurrent_command)(run)})

    with pytest.raises(ConflictError):
        run_command(context, "run", dry_run=False)
    assert drive_client.restore_hashes() == expected_hashes


@pytest.mark.alternate_encryption
def test_mv_uploads_nothing_and_directory_follows_new_name(client, switch_home, request):
    run, original_hashes = make_cleaned_run(client)
    original_info = client.create_context().store.stat("run.zip")
    new_name = 'a b/it\'s "é" 100% *\\.zip'
    drive = None if "to" in client.settings else request.getfixturevalue("drive")
    if drive:
        drive.stats.clear()

    result = run_mv(client, "run", new_name)
    assert result.new_name == new_name
    assert client.create_context().store.stat(new_name).id == original_info.id
    assert client.list_archives() == [new_name]
    if drive:
        assert result.url == original_info.url
        assert drive.stats["chunk"] == 0
        assert drive.stats["start"] == 0
    assert all(name.startswith("a b/") for name in get_object_sizes(client))

    switch_home()
    other_run = make_run("other/run", seed=1)
    assert client.push(other_run).action == "created"
    assert client.sync_actions() == {"run": "unchanged"}
    modify_run(run)
    assert client.push(run).name == new_name
    assert client.restore_hashes(new_name) == original_hashes | hash_files(run)
    assert client.restore_hashes() == hash_files(other_run)
    assert client.list_archives() == [new_name, "run.zip"]


def test_directories_follow_their_archives_moved_from_same_name(parts_client):
    runs = {}
    for seed, name in enumerate(("first", "second")):
        runs[name], _ = make_cleaned_run(parts_client, f"{name}/version_0", seed, size=2000)
        run_mv(parts_client, "version_0", name)
    run_trim(parts_client, "first", keep_last=2)

    for name, run in runs.items():
        modify_run(run)
        assert parts_client.push(run).name == f"{name}.zip"
    assert parts_client.list_archives() == ["first.zip", "second.zip"]


@pytest.mark.parametrize("is_pushed_after_mv", [False, True])
def test_new_run_in_emptied_directory_does_not_modify_renamed_archive(local_client, is_pushed_after_mv):
    run, original_hashes = make_cleaned_run(local_client, size=2000)
    run_mv(local_client, "run", "baseline")
    if is_pushed_after_mv:
        local_client.push(run)
    delete_visible_files(run)
    make_run(seed=1)

    assert local_client.push(run, dry_run=True).name == "run.zip"
    assert local_client.sync_actions() == {"run": "created"}
    assert local_client.list_archives() == ["baseline.zip", "run.zip"]
    assert local_client.restore_hashes("baseline") == original_hashes
    assert local_client.restore_hashes() == hash_files(run)


def test_mv_refuses_existing_and_reserved_names(parts_client):
    for name in ("first", "second"):
        make_pushed_run(parts_client, name)
    original_sizes = get_object_sizes(parts_client)

    for new_name in ("second", "first.zip"):
        with pytest.raises(RefusedError, match="already"):
            run_mv(parts_client, "first", new_name)
    for new_name in ("second.20260101T000000Z", "second.parts-0123abcd/first", ".artsync-drafts/", "../first", ""):
        with pytest.raises(UsageError):
            run_mv(parts_client, "first", new_name)
    assert get_object_sizes(parts_client) == original_sizes


def test_dated_copy_stays_intact_when_it_or_its_archive_is_moved(parts_client):
    run, dated_copy, original_hashes = make_run_with_dated_copy(parts_client)
    run_mv(parts_client, "run", "finished/")
    assert parts_client.restore_hashes(dated_copy) == original_hashes

    moved_copy = run_mv(parts_client, dated_copy, "old/").new_name
    run_mv(parts_client, moved_copy, "first attempt")
    run_trim(parts_client, "finished/run")
    modify_run(run)
    assert parts_client.push(run).name == "finished/run.zip"
    run_rm(parts_client, "finished/run")
    assert parts_client.restore_hashes("first attempt") == original_hashes

    run_rm(parts_client, "first attempt")
    assert get_object_sizes(parts_client) == {}


def test_manually_renamed_archive_can_be_trimmed_and_removed(local_client, local_destination):
    local_client.settings["layout"] = "parts"
    run, _ = make_cleaned_run(local_client)
    os.rename(local_destination / "run.zip", local_destination / "new name.zip")
    run_trim(local_client, "new name")
    assert get_stored_bytes(local_client) < 1.1 * CHECKPOINT_BYTES

    run_rm(local_client, "new name")
    assert get_object_sizes(local_client) == {}
    assert local_client.sync_actions() == {"run": "waiting"}
    assert local_client.push(run).action == "created"


@pytest.mark.parametrize("command", COMMANDS)
def test_killed_command_leaves_intact_archives_and_retry_completes_it(local_destination, command):
    """Each kill step gets its own copy of a destination with an archive in parts and a dated copy."""
    run_command = COMMANDS[command]
    template_destination = local_destination / "template"
    template_client = InProcessClient(to=template_destination, layout="parts", history=0)
    run, dated_copy, original_hashes = make_run_with_dated_copy(template_client)

    for step in iterate_kill_steps(4):
        client = InProcessClient(to=shutil.copytree(template_destination, local_destination / str(step)))
        if not run_and_kill_at(step, partial(run_command, client)):
            break
        names = assert_archive_is_intact(client, hash_files(run), command, ignored_name=dated_copy)
        try:
            run_command(client)
        except NoSuchArchive:
            assert "run.zip" not in names
        assert client.restore_hashes(dated_copy) == original_hashes
        run_rm(client, dated_copy)
        assert get_stored_bytes(client) < MAX_BYTES_AFTER_COMMAND[command]
    assert step > 0


@pytest.mark.parametrize(
    ("command", "layout"), [("trim", "whole"), ("trim", "parts"), ("rm", "parts"), ("mv", "parts")]
)
@pytest.mark.default_cases("trim-whole", "rm-parts", "mv-parts")
def test_repeatedly_killed_command_completes_on_drive(drive_client, command, layout):
    drive_client.settings["layout"] = layout
    run, original_hashes = make_cleaned_run(drive_client)

    def run_command():
        with suppress(NoSuchArchive):
            COMMANDS[command](drive_client)

    for step in itertools.count(0, 2 if IS_EXHAUSTIVE else 3):
        if not run_and_kill_at(step, run_command):
            break
        assert_archive_is_intact(drive_client, original_hashes, command)
    assert step > 0
    assert get_stored_bytes(drive_client) < MAX_BYTES_AFTER_COMMAND[command]

    modify_run(run)
    expected_name = "new/name.zip" if command == "mv" else "run.zip"
    assert drive_client.push(run).name == expected_name


def test_rm_succeeds_on_full_disk(local_client):
    local_client.settings["layout"] = "parts"
    _, dated_copy, _ = make_run_with_dated_copy(local_client)
    run_cli("rm", "run", dated_copy, "--permanent", "--yes", preexec_fn=simulate_full_disk)
    assert get_object_sizes(local_client) == {}


def test_exceeded_quota_fails_trim_without_loss_and_allows_rm(drive_client, drive):
    _, original_hashes = make_cleaned_run(drive_client)
    drive.settings.quota_bytes = CHECKPOINT_BYTES // 2
    with pytest.raises(ArtsyncError, match=r"(?i)full|quota|room"):
        run_trim(drive_client)
    assert drive_client.restore_hashes() == original_hashes

    run_rm(drive_client)
    assert get_quota(drive_client).used_bytes == 0


def test_push_follows_concurrent_mv(drive_client, drive, switch_home):
    drive_client.settings["layout"] = "parts"
    run, original_hashes = make_cleaned_run(drive_client)
    write_files(run, {"ckpt-4.pt": make_torch_file(4, CHECKPOINT_BYTES)})
    other_context = drive_client.create_context()
    switch_home()
    drive.set_faults({"on": "start", "before": lambda: move_archive(other_context, "run", "new/name")})

    drive_client.push(run)
    assert drive_client.list_archives() == ["new/name.zip"]
    assert drive_client.restore_hashes("new/name") == original_hashes | hash_files(run)
    assert drive_client.push(run).name == "new/name.zip"
    run_rm(drive_client, "new/name")
    assert drive.list_paths() == []


def test_retry_of_interrupted_rm_keeps_parts_of_renamed_archive(local_destination):
    run = make_run(size=CHECKPOINT_BYTES)
    was_removal_prepared = False
    for step in itertools.count():
        client = InProcessClient(to=local_destination / str(step), layout="parts")
        shutil.rmtree(run / ".artsync", ignore_errors=True)
        client.push(run)
        run_and_kill_at(step, partial(run_rm, client))
        if not client.list_archives():
            break
        was_removal_prepared |= "removing" in client.create_context().store.stat("run.zip").metadata

        run_mv(client, "run", "new name")
        with pytest.raises(NoSuchArchive):
            run_rm(client)
        assert client.restore_hashes("new name") == hash_files(run)
        assert list_run_states(client) == ["pushed"]
    assert was_removal_prepared
