"""Drive's revisions, roles, OAuth clients and write rate limit, and repeated or delayed requests."""

import threading

import pytest
from fake_drive import SHARED_DRIVE_URL
from store_helpers import NoWaitClock, make_upload, open_store, read_object

from artsync._commands.doctor import run_checks
from artsync._errors import ArtsyncError, ConflictError, RefusedError, UnavailableError
from artsync._storage.base import CorruptUploadError, find_objects

DRIVE_PATH = "a/run.zip"
PART_NAME = "run.parts-0123abcd/1.zip"
METADATA = {"kept": "1"}
SERVER_ERROR = {"do": "error", "status": 503}


@pytest.fixture
def store(drive):
    return open_store()


@pytest.fixture
def other_store(drive):
    return open_store(machine="second")


@pytest.fixture
def first_version(store):
    return store.write(make_upload("run.zip", b"one", metadata=METADATA))


def write_head(store, content, **options):
    return store.write(make_upload("run.zip", content, replaced_object=store.stat("run.zip"), **options))


def write_corrupt_head(drive, store, **options):
    drive.set_faults({"on": "chunk", "do": "corrupt"})
    with pytest.raises(CorruptUploadError):
        write_head(store, b"corrupt", **options)
    return store.stat("run.zip")


def get_pin_flags(drive):
    return [revision["keepForever"] for revision in drive.list_revisions(DRIVE_PATH)]


def count_requests(drive, operation):
    drive.stats.clear()
    operation()
    return drive.stats["requests"]


def test_revisions_are_pinned_on_read_and_retained_until_removed(drive, store, other_store, first_version):
    for content in (b"two", b"three", b"four", b"five"):
        head = write_head(store, content)
    drive.list_revisions(DRIVE_PATH)[1]["keepForever"] = True  # The user pins this revision.
    _, third_revision, second_revision, first_revision = store.revisions.list_revisions(head)
    assert get_pin_flags(drive) == [False, True, False, False, False]
    assert [read_object(store, revision) for revision in (third_revision, second_revision, first_revision)] == [
        b"three",
        b"two",
        b"one",
    ]
    drive.switch_client()
    head = write_head(other_store, b"six", protect_previous=True)
    drive.expire_revisions()
    assert [(revision.size, revision.is_retained) for revision in other_store.revisions.list_revisions(head)] == [
        (5, True),
        (3, False),
        (3, True),
    ]
    for revision in other_store.revisions.list_revisions(head):
        other_store.remove(revision, permanently=True)
    assert other_store.revisions.list_revisions(head) == [second_revision]
    assert drive.store.get_used_bytes() == len(b"two" + b"six")


def test_exceeding_the_pin_record_limit_fails_without_an_untracked_pin(drive, store, first_version):
    for number in range(55):
        drive.update_file(DRIVE_PATH, b"%d" % number)
    head = store.stat("run.zip")
    store.mark_verified(head, is_snapshot=False)
    *revisions_within_limit, excess_revision = store.revisions.list_revisions(head)
    for revision in revisions_within_limit:
        read_object(store, revision)
    with pytest.raises(RefusedError, match="artsync trim"):
        read_object(store, excess_revision)
    assert sum(revision.is_retained for revision in store.revisions.list_revisions(head)) == 54
    assert sum(get_pin_flags(drive)) == 54


def test_reading_an_unpinnable_or_deleted_revision_reports_the_cause(drive, store, first_version):
    [old_revision] = store.revisions.list_revisions(write_head(store, b"two"))
    drive.settings.may_pin = False
    with pytest.raises(RefusedError, match=r"run\.zip.*pinned.*Keep forever"):
        read_object(store, old_revision)
    drive.list_revisions(DRIVE_PATH)[0]["keepForever"] = True
    assert not store.revisions.list_revisions(store.stat("run.zip"))[0].is_retained
    drive.store.delete_revision(first_version.id, drive.list_revisions(DRIVE_PATH)[0])
    with pytest.raises(ConflictError, match="no longer"):
        read_object(store, old_revision)


def test_fallback_copy_replaces_a_denied_pin_without_extra_requests(drive, store, other_store, first_version):
    drive.settings.may_pin = False
    assert count_requests(drive, lambda: store.copy(first_version, "fallback.zip", {})) == 1
    fallback_copy = store.stat("fallback.zip")
    corrupt_head = write_corrupt_head(drive, store, fallback_copy=fallback_copy, protect_previous=True)
    drive.switch_client()
    [valid_revision] = other_store.revisions.list_revisions(other_store.stat("run.zip"))
    assert valid_revision.etag == corrupt_head.verified_checksum
    assert valid_revision.metadata == METADATA
    assert valid_revision.is_retained is False
    assert read_object(other_store, valid_revision) == b"one"
    other_store.remove(valid_revision, permanently=True)
    head = write_head(other_store, b"repaired")
    assert drive.list_paths() == ["a/fallback.zip", DRIVE_PATH]
    next_upload = make_upload(
        "run.zip",
        b"next",
        replaced_object=head,
        protect_previous=True,
        fallback_copy=other_store.copy(head, "next.zip", {}),
    )
    assert count_requests(drive, lambda: other_store.write(next_upload)) == 4


@pytest.mark.parametrize("may_pin", [True, False])
def test_second_oauth_client_pins_and_releases_revisions_like_the_first(drive, store, other_store, may_pin):
    drive.settings.may_pin = may_pin
    written_head = write_head(store, b"one", is_snapshot=True)
    drive.switch_client()
    assert other_store.stat("run.zip") == written_head
    write_corrupt_head(drive, other_store, protect_previous=True)
    drive.switch_client()
    drive.expire_revisions()
    [valid_revision] = store.revisions.list_revisions(store.stat("run.zip"))
    assert valid_revision.is_retained
    assert read_object(store, valid_revision) == b"one"
    repaired_head = write_head(store, b"repaired", is_snapshot=True)
    assert drive.store.get_used_bytes() == repaired_head.size
    drive.switch_client()
    other_store.mark_verified(other_store.stat("run.zip"), is_snapshot=False)
    drive.switch_client()
    assert store.stat("run.zip").verified_checksum == repaired_head.etag
    assert store.stat("run.zip").is_snapshot is False


def test_second_oauth_client_finds_eight_runs_in_two_requests(drive, store, other_store):
    names = [store.write(make_upload(f"day{day}/run.zip", b"one")).name for day in range(8)]
    drive.switch_client()
    assert count_requests(drive, lambda: find_objects(other_store, names)) == 2
    assert list(find_objects(other_store, names)) == names


def test_private_properties_of_old_releases_are_read_and_then_removed(drive, store):
    written_head = write_head(store, b"one", is_snapshot=True)
    assert not any(file.get("appProperties") for file in drive.store.files.values())
    # 0.3.0 pushed a snapshot, and 0.2.0 then marked it as final.
    private_properties = {"artsync_md5": written_head.etag, "artsync_shared": f"{written_head.etag} 1"}
    drive.update_file(DRIVE_PATH, appProperties=private_properties)
    assert not store.stat("run.zip").is_snapshot
    verified_md5 = drive.update_file(DRIVE_PATH, b"pushed by 0.2.0")["md5Checksum"]
    drive.update_file(DRIVE_PATH, b"corrupt", appProperties={"artsync_md5": verified_md5, "artsync_snapshot": "1"})
    corrupt_head = store.stat("run.zip")
    assert corrupt_head.verified_checksum == verified_md5
    assert corrupt_head.is_snapshot

    repaired = write_head(store, b"repaired")
    assert not drive.get_file(DRIVE_PATH).get("appProperties")
    assert store.stat("run.zip").verified_checksum == repaired.etag
    assert store.stat("run.zip").is_snapshot is False


def test_maximum_metadata_fits_together_with_all_internal_properties(drive, store, other_store):
    def make_metadata(prefix):
        return {f"{prefix}{index}": "1" for index in range(20)}

    write_head(store, b"one")
    second_head = write_head(store, b"two", metadata=make_metadata("a"), is_snapshot=True)
    [first_revision] = store.revisions.list_revisions(second_head)
    read_object(store, first_revision)
    corrupt_head = write_corrupt_head(
        drive, store, metadata=make_metadata("b"), is_snapshot=True, protect_previous=True
    )
    assert corrupt_head.is_snapshot

    drive.switch_client()
    assert other_store.revisions.list_revisions(other_store.stat("run.zip"))[0].metadata == make_metadata("a")
    head = write_head(other_store, b"three", metadata=make_metadata("c"), is_snapshot=True)
    assert head.metadata == make_metadata("c")
    drive.switch_client()
    assert store.stat("run.zip") == head


OPERATIONS = {
    "delete": lambda store, object_info: store.remove(object_info, permanently=True),
    "trash": lambda store, object_info: store.remove(object_info, permanently=False, metadata={"removed": "1"}),
    "rename": lambda store, object_info: store.rename(object_info, "new.zip"),
}


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("fault", [SERVER_ERROR, {}], ids=["repeated", "late"])
@pytest.mark.parametrize("change", ["content", "metadata"])
def test_repeated_or_late_request_preserves_a_concurrent_change(
    drive, store, other_store, first_version, operation, fault, change
):
    concurrent_versions = []

    def change_concurrently():
        if change == "content":
            concurrent_versions.append(write_head(other_store, b"two"))
        else:
            concurrent_versions.append(other_store.update_metadata(first_version, {"b": "2"}))

    drive.set_faults({"on": "write", "skip": 1, "before": change_concurrently} | fault)
    with pytest.raises(ConflictError):
        OPERATIONS[operation](store, first_version)
    current_version = other_store.stat("run.zip")
    assert drive.list_paths() == [DRIVE_PATH]
    assert current_version.etag == concurrent_versions[0].etag
    assert current_version.metadata == concurrent_versions[0].metadata


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("fault", [SERVER_ERROR, {"do": "lose-reply"}])
@pytest.mark.parametrize("step", range(3))
def test_retried_request_takes_effect_exactly_once(drive, store, first_version, operation, fault, step):
    drive.set_faults({"on": "write", "skip": step} | fault)
    OPERATIONS[operation](store, first_version)
    assert drive.list_paths() == (["a/new.zip"] if operation == "rename" else [])
    assert (first_version.id in drive.store.files) == (operation != "delete")
    assert not [key for key in drive.store.files.get(first_version.id, {}).get("properties", ()) if "lease" in key]


def test_folder_that_gains_a_file_concurrently_is_not_deleted(drive, store, other_store):
    store.remove(store.write(make_upload(PART_NAME, b"part")), permanently=True)
    drive.set_faults(
        {"on": "write", "before": lambda: other_store.write(make_upload(PART_NAME, b"concurrent"))} | SERVER_ERROR
    )
    store.folders.remove_empty_folder(PART_NAME.partition("/")[0])
    assert drive.list_paths() == [f"a/{PART_NAME}"]


@pytest.mark.parametrize(
    "fault",
    [
        {"on": "write", "skip": 1, "do": "lose-reply"},
        {"on": "write", "skip": 1} | SERVER_ERROR,
        {"on": "chunk", "do": "lose-reply"},
        {"on": "write", "skip": 1},
    ],
    ids=["verification applied", "verification failed", "chunk applied", "verification late"],
)
def test_final_requests_of_a_write_do_not_modify_the_next_version(drive, other_store, first_version, fault):
    next_versions = []

    def write_next_version():
        if not next_versions:
            next_versions.append(write_head(other_store, b"next version", metadata={"writer": "second"}))

    if "do" not in fault:
        fault = fault | {"before": write_next_version}
    drive.set_faults(dict(fault))
    store = open_store(clock=NoWaitClock(write_next_version))

    head = write_head(store, b"head", metadata={"writer": "first"}, is_snapshot=True)

    assert head.size == 4
    assert head.verified_checksum == head.etag
    assert head.metadata == {"writer": "first"}
    current_version = other_store.stat("run.zip")
    assert current_version.verified_checksum == next_versions[0].etag
    assert current_version.is_snapshot is False
    assert current_version.metadata == {"writer": "second"}


def test_stale_write_does_not_change_the_verified_checksum(drive, store, other_store, first_version):
    second_version = write_head(other_store, b"two")
    write_corrupt_head(drive, other_store)
    drive.switch_client()
    with pytest.raises(ConflictError):
        store.write(make_upload("run.zip", b"stale", replaced_object=first_version))
    assert [key for key in drive.get_file(DRIVE_PATH)["properties"] if first_version.etag[:12] in key] == []
    assert store.stat("run.zip").verified_checksum == second_version.etag


def test_id_generation_overlaps_the_lookup_of_a_new_name(drive, store):
    ids_requested = threading.Event()
    wait_results = []
    drive.set_faults(
        {"on": "get", "path": "generateIds", "before": ids_requested.set},
        {"on": "list", "before": lambda: wait_results.append(ids_requested.wait(20))},
    )
    assert store.stat("run.zip") is None
    assert wait_results == [True]


def test_part_is_deleted_in_one_request(drive, store):
    part = store.write(make_upload(PART_NAME, b"part"))
    assert count_requests(drive, lambda: store.remove(part, permanently=True)) == 1
    assert drive.store.get_used_bytes() == 0


@pytest.mark.parametrize("name", ["run.zip", PART_NAME])
def test_removal_by_a_contributor_fails_without_retries(drive, name):
    drive.settings.role = "writer"
    clock = NoWaitClock()
    store = open_store(SHARED_DRIVE_URL, clock=clock)
    object_info = store.write(make_upload(name, b"one"))
    assert "Content manager" in store.health.get_remove_error(object_info)
    for permanently in (False, True):
        with pytest.raises(ArtsyncError, match="Content manager"):
            store.remove(object_info, permanently=permanently)
    assert clock.slept_seconds == 0
    assert store.stat(name) == object_info


@pytest.mark.parametrize(
    ("role", "expected_fragments"),
    [("organizer", []), ("fileOrganizer", ["after 30 days"]), ("writer", ["cannot free"])],
)
def test_doctor_warns_if_the_role_cannot_free_storage(drive, drive_client, role, expected_fragments):
    drive.settings.role = role
    checks = list(run_checks(drive_client.create_context()))
    warnings = [check.detail for check in checks if check.name == "caution"]
    for fragment, warning in zip(expected_fragments, warnings, strict=True):
        assert fragment in warning
    assert not any(check.error for check in checks)


@pytest.mark.parametrize(("rate_limit", "max_rejected_count"), [(3, 1), (1.5, 6)])
def test_writes_are_throttled_to_the_rate_limit(drive, rate_limit, max_rejected_count):
    clock = NoWaitClock()
    store = open_store(clock=clock)
    drive.settings.writes_per_second = rate_limit
    drive.api.monotonic = lambda: clock.slept_seconds
    clock.monotonic = drive.api.monotonic
    for number in range(60):
        store.write(make_upload(f"{number}.zip", b"part"))
    assert drive.api.rejected_write_count <= max_rejected_count
    assert clock.slept_seconds < 60 / rate_limit * 1.1


def test_write_rate_limit_is_not_reported_as_the_daily_quota(drive, store):
    rate_limit_error = {"status": 403, "reason": "userRateLimitExceeded", "message": "User Rate Limit Exceeded"}
    drive.set_faults({"on": "start", "do": "error", "times": 99} | rate_limit_error)
    with pytest.raises(UnavailableError, match="fewer machines") as raised:
        store.write(make_upload("run.zip", b"one"))
    assert raised.value.retry_after_seconds == 0
    assert "750" not in str(raised.value)
