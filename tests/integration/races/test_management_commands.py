"""Specific interleavings of `rm`, `trim`, `mv` or a change of layout with a command on another machine."""

from pathlib import Path

import pytest
from concurrency import DAY_SECONDS, InProcessUser, is_interleaving_point, is_visible_write, is_write_request
from fake_drive.direct import bypass_http
from fake_drive.errors import ApiError
from support import hash_files, make_run, make_torch_file, write_files

ROLLBACK_ARGUMENTS = ("rollback", "run", "--checkpoint", 2, "--yes")


@pytest.fixture
def drive_url(drive, monkeypatch, advance_clock):
    bypass_http(drive, monkeypatch)
    return "drive:artsync"


def restore_hashes(destination, name="run"):
    """Pull the archive `name` from `destination` as a new user, and return its file hashes."""
    user = InProcessUser(destination)
    user("pull", name, user.home / "pulled")
    return hash_files(user.home / "pulled")


def match_request(method, url_fragment=""):
    """Return an audit event predicate for write requests with `method` and `url_fragment`."""

    def is_matching_request(event, arguments):
        if not is_write_request(event, arguments):
            return False
        request_line = arguments[1].partition(b"\r\n")[0].decode()
        return request_line.startswith(method) and url_fragment in request_line

    return is_matching_request


def get_head_id(drive):
    return drive.get_file("artsync/run.zip")["id"]


def list_part_paths(drive):
    return [path for path in drive.list_paths() if ".parts-" in path]


def list_dated_copies(user):
    return [archive["name"] for archive in user("ls", "--json").json if archive["name"].startswith("run.2")]


def push_new_run(user, *flags):
    """Create a run, push it as `user` with `flags`, and return its path."""
    run = make_run()
    user("push", run, *flags)
    return run


def make_run_with_dated_copy(user):
    """Return a run, and the name of a dated copy that has the only copy of its first ckpt-1.pt."""
    run = push_new_run(user, "--layout", "parts")
    user("clean", run, "--keep-last", 2, "--yes")
    write_files(run, {"ckpt-1.pt": make_torch_file(99), "DONE": ""})
    user("push", run)
    [dated_copy] = list_dated_copies(user)
    return run, dated_copy


def create_orphaned_part(user, run, is_head_update):
    """Add ckpt-4.pt to `run`, and kill its push at the first request that matches `is_head_update`."""
    write_files(run, {"ckpt-4.pt": make_torch_file(4), "DONE": ""})
    user.start("push", run, step=0, is_step=is_head_update).kill()


@pytest.mark.parametrize("layout", ["whole", "parts"])
@pytest.mark.parametrize("concurrent_command", ["clean", "push"])
def test_retried_delete_loses_nothing_written_concurrently(drive_url, drive, monkeypatch, layout, concurrent_command):
    first_user = InProcessUser(drive_url)
    second_user = InProcessUser(drive_url, layout=layout)
    run = push_new_run(second_user)
    head_id = get_head_id(drive)
    original_handle = drive.api.handle
    failed_requests = []

    def fail_first_delete(request):
        if request.method == "DELETE" and head_id in request.path and not failed_requests:
            failed_requests.append(request)
            raise ApiError(503, "backendError", "")
        return original_handle(request)

    monkeypatch.setattr(drive.api, "handle", fail_first_delete)
    removal = first_user.start("rm", "run", "--permanent", "--yes", step=1, is_step=match_request("DELETE", head_id))
    assert failed_requests
    assert removal.result is None

    if concurrent_command == "push":
        write_files(run, {"notes": "new", "DONE": ""})
    expected_hashes = hash_files(run)
    flags = ["--all", "--yes"] if concurrent_command == "clean" else []
    result = second_user(concurrent_command, run, *flags, status=None)
    assert 0 in (removal.finish().status, result.status)
    if result.status == 0:
        assert restore_hashes(drive_url) == expected_hashes
    else:
        assert hash_files(run) == expected_hashes


@pytest.mark.parametrize("suspended_command", ["push", "trim"])
def test_orphaned_part_is_either_reused_or_deleted(drive_url, drive, advance_clock, suspended_command):
    first_user = InProcessUser(drive_url, layout="parts")
    second_user = InProcessUser(drive_url)
    run = push_new_run(first_user)
    is_head_update = match_request("PATCH", get_head_id(drive))
    create_orphaned_part(first_user, run, is_head_update)
    [orphan_path] = [path for path in list_part_paths(drive) if "ckpt-4" in path]
    advance_clock(8 * DAY_SECONDS)

    if suspended_command == "push":
        process = first_user.start("push", run, step=0, is_step=is_head_update)
        second_user("trim", "run", "--yes")
        assert orphan_path not in drive.list_paths()
        expected_status = 0
    else:
        process = second_user.start("trim", "run", "--yes", step=0, is_step=is_head_update)
        first_user("push", run)
        expected_status = 1
    assert process.result is None
    assert process.finish().status == expected_status
    assert (orphan_path in drive.list_paths()) == (suspended_command == "trim")
    assert restore_hashes(drive_url) == hash_files(run)


@pytest.mark.parametrize("store", ["local", "drive"])
@pytest.mark.parametrize(
    ("arguments", "final_name", "expected_stems"),
    [(("push", "runs/run", "--layout", "whole"), "run", []), (("mv", "run", "new"), "new", ["new"])],
    ids=["whole", "mv"],
)
def test_another_machine_completes_command_killed_after_head_update(
    request, advance_clock, store, arguments, final_name, expected_stems
):
    drive = request.getfixturevalue("drive") if store == "drive" else None
    destination = request.getfixturevalue("drive_url") if drive else Path("nas").absolute()
    first_user = InProcessUser(destination)
    run = push_new_run(first_user, "--layout", "parts")
    parts_folder_id = drive.get_file(list_part_paths(drive)[0])["parents"][0] if drive else None

    def list_parts_folder_stems():
        paths = drive.list_paths(folders=True) if drive else destination.iterdir()
        names = [Path(path).name for path in paths]
        return [name.partition(".")[0] for name in names if ".parts-" in name]

    def is_write_to_parts(event, event_arguments):
        if not drive:
            return is_visible_write(event, event_arguments) and ".parts-" in str(event_arguments[0])
        predicates = (match_request("DELETE"), match_request("PATCH", parts_folder_id))
        return any(is_match(event, event_arguments) for is_match in predicates)

    process = first_user.start(*arguments, step=0, is_step=is_write_to_parts)
    assert process.kill().status < 0
    assert list_parts_folder_stems() == ["run"]

    second_user = InProcessUser(destination)
    second_user("pull", final_name, "second-run")
    assert "unchanged" in second_user("push", "second-run").output
    assert list_parts_folder_stems() == expected_stems
    assert restore_hashes(destination, final_name) == hash_files(run)


@pytest.mark.parametrize("loss", ["deleted", "trashed"])
@pytest.mark.parametrize("rm_machine", ["same", "other"])
def test_loss_after_undone_rm_is_reported(drive_url, drive, rm_machine, loss):
    user = InProcessUser(drive_url)
    run = push_new_run(user)
    user("clean", run, "--keep-last", 1, "--yes")
    head = drive.get_file("artsync/run.zip")
    removing_user = user if rm_machine == "same" else InProcessUser(drive_url)
    removing_user("rm", "run", "--yes")
    head["trashed"] = False

    if loss == "deleted":
        drive.store.delete(head["id"])
    else:
        user("push", run)  # The head keeps the metadata of `rm` until a machine sees that it was restored.
        head["trashed"] = True
    output = user("push", run, status=1).output
    assert "ckpt-1.pt" in output
    assert "--prune" in output


@pytest.mark.parametrize("step", [0, 1])
def test_rm_of_dated_copy_keeps_orphaned_part_that_push_reuses(drive_url, drive, advance_clock, step):
    first_user = InProcessUser(drive_url)
    second_user = InProcessUser(drive_url)
    run, dated_copy = make_run_with_dated_copy(first_user)
    is_head_update = match_request("PATCH", get_head_id(drive))
    create_orphaned_part(first_user, run, is_head_update)
    advance_clock(8 * DAY_SECONDS)

    push = first_user.start("push", run, step=0, is_step=is_head_update)
    removal = second_user.start("rm", dated_copy, "--permanent", "--yes", step=step, is_step=is_head_update)
    assert push.finish().status == 0
    assert removal.finish().status == 0
    assert restore_hashes(drive_url) == hash_files(run)


def test_rm_of_dated_copy_finds_concurrently_renamed_head(advance_clock):
    destination = Path("nas").absolute()
    first_user = InProcessUser(destination)
    second_user = InProcessUser(destination)
    run, dated_copy = make_run_with_dated_copy(first_user)
    write_files(destination, {"a/b.txt": ""})

    def is_subdirectory_listing(event, arguments):
        """Match a listing after the removal is committed. The top-level names have been read by then."""
        is_listing = event == "os.scandir" and str(arguments[0]).endswith("/nas/a")
        return is_listing and any(b"permanent" in path.read_bytes() for path in destination.glob(".*.labels"))

    removal = second_user.start("rm", dated_copy, "--permanent", "--yes", step=0, is_step=is_subdirectory_listing)
    assert removal.result is None
    first_user("mv", "run", "new")
    assert removal.finish().status == 0
    assert restore_hashes(destination, "new") == hash_files(run)


def test_rm_of_dated_copy_warns_if_head_cannot_release_its_parts(drive_url, drive):
    user = InProcessUser(drive_url, history="no")
    _, dated_copy = make_run_with_dated_copy(user)
    head_id = get_head_id(drive)
    drive.set_faults({"on": "write", "path": head_id, "do": "error", "status": 403, "reason": "forbidden", "times": 99})

    stderr = user("rm", dated_copy, "--permanent", "--yes").stderr
    assert stderr.count("until you `artsync trim` it") == 1
    assert list_dated_copies(user) == []


def test_next_push_completes_killed_rm_of_dated_copy(drive_url, drive):
    user = InProcessUser(drive_url)
    run, dated_copy = make_run_with_dated_copy(user)
    copy_path = f"artsync/{dated_copy}"
    copy_file = drive.get_file(copy_path)
    for step in range(9):
        removing_user = InProcessUser(drive_url)
        removing_user.start("rm", dated_copy, "--permanent", "--yes", step=step, is_step=is_write_request).kill()
        is_removal_committed = any(value.startswith("permanent ") for value in copy_file["properties"].values())
        if is_removal_committed:
            break
    assert is_removal_committed
    assert copy_path in drive.list_paths()

    write_files(run, {"notes": "", "DONE": ""})
    user("push", run)
    assert copy_path not in drive.list_paths()


def test_rollback_does_not_reuse_dated_copy_that_is_being_removed(drive_url, drive):
    user = InProcessUser(drive_url)
    run = push_new_run(user, "--layout", "whole")
    user.start(*ROLLBACK_ARGUMENTS, step=0, is_step=match_request("PATCH", "/upload/")).kill()
    [dated_copy] = list_dated_copies(user)

    removal = InProcessUser(drive_url).start("rm", dated_copy, "--permanent", "--yes", step=2, is_step=is_write_request)
    user(*ROLLBACK_ARGUMENTS)
    assert removal.finish().status == 0
    assert [restore_hashes(drive_url, name) for name in list_dated_copies(user)] == [hash_files(run)]


def test_rm_keeps_parts_of_dated_copy_hidden_by_search_lag(drive_url, drive):
    user = InProcessUser(drive_url)
    run = push_new_run(user, "--layout", "parts")
    drive.store.indexed_at = dict.fromkeys(drive.store.indexed_at, -DAY_SECONDS)
    drive.settings.list_lag_seconds = 3600
    user.start(*ROLLBACK_ARGUMENTS, step=1, is_step=match_request("PATCH", get_head_id(drive))).kill()

    InProcessUser(drive_url)("rm", "run", "--permanent", "--yes")
    drive.settings.list_lag_seconds = 0
    assert [restore_hashes(drive_url, name) for name in list_dated_copies(user)] == [hash_files(run)]


def test_dated_copy_created_during_rm_is_complete(advance_clock):
    destination = Path("nas").absolute()
    first_user = InProcessUser(destination)
    second_user = InProcessUser(destination)
    run = push_new_run(first_user, "--layout", "parts")
    rollback = first_user.start(*ROLLBACK_ARGUMENTS, step=1, is_step=is_interleaving_point)
    assert list_dated_copies(second_user) == []

    def is_tombstone_write(event, arguments):
        """Match the write that follows the deletion of the parts and precedes that of the head."""
        return event == "os.rename" and str(arguments[1]).endswith(".removed")

    removal = second_user.start("rm", "run", "--permanent", "--yes", step=0, is_step=is_tombstone_write)
    assert removal.result is None
    assert rollback.finish().status == 1
    assert removal.finish().status == 0
    assert [restore_hashes(destination, name) for name in list_dated_copies(first_user)] == [hash_files(run)]


def test_rm_does_not_delete_archive_renamed_concurrently(drive_url):
    user = InProcessUser(drive_url)
    run = push_new_run(user, "--layout", "parts")
    removal = InProcessUser(drive_url).start("rm", "run", "--permanent", "--yes", step=1, is_step=is_write_request)

    user("mv", "run", "new")
    assert removal.finish().status == 1
    assert restore_hashes(drive_url, "new") == hash_files(run)
