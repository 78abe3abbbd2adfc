"""Fault handling and request counts of the Drive store and the local store."""

import errno
import fcntl
import hashlib
import os
import shutil
import stat
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from unicodedata import normalize

import pytest
from fake_drive import FOLDER_MIME_TYPE, SHARED_DRIVE_ID, SHARED_DRIVE_URL
from store_helpers import NoWaitClock, make_random_bytes, make_upload, open_store, read_object
from support import wait_until

from artsync._errors import ArtsyncError, ConflictError, UnavailableError
from artsync._repository.object_kinds import find_moved_head
from artsync._storage.base import CorruptUploadError, UploadRequest, find_objects, stat_object
from artsync._storage.drive.upload import CHUNK_ALIGNMENT_BYTES, MAX_SINGLE_REQUEST_BYTES
from artsync._storage.drive.upload_buffer import MIN_BUFFER_BYTES, UploadBuffer
from artsync._storage.prefetch import Prefetcher
from artsync._storage.transfer_limits import MAX_SHARED_UPLOAD_BUFFER_BYTES

pytestmark = [pytest.mark.real_https, pytest.mark.real_disk]

METADATA = {"kept": "1"}
LOCAL_ROOT = Path("nas")
RESUMABLE_CONTENT = bytes(CHUNK_ALIGNMENT_BYTES + 1)  # A shorter new file is uploaded in one request.


class SimulatedKill(BaseException):
    """Bypasses every `except Exception` handler, as a real kill does."""


def simulate_kill(*arguments):
    raise SimulatedKill


def make_error_fault(request_type, status, reason="backendError", **options):
    return {"on": request_type, "do": "error", "status": status, "reason": reason, **options}


def get_folder_url(folder):
    return f"https://drive.google.com/drive/folders/{folder['id']}"


def count_requests(drive, action):
    drive.stats.clear()
    action()
    return drive.stats["requests"]


def list_public_keys(drive, path="a/run.zip"):
    """Return the metadata keys in the public Drive properties of `path`, without their prefixes."""
    properties = drive.get_file(path).get("properties", {})
    return sorted(key.rpartition("_")[2] for key in properties if key.islower() and "_" in key)


@pytest.fixture
def store(drive):
    return open_store()


@pytest.fixture
def first_version(store):
    return store.write(make_upload("run.zip", b"one", metadata=METADATA))


@pytest.fixture
def local_store():
    return open_store("./nas")


def test_metadata_and_leases_need_no_extra_requests(drive, store, first_version):
    assert count_requests(drive, lambda: store.write(make_upload("new.zip", b"new", metadata=METADATA))) == 1
    assert (
        count_requests(drive, lambda: store.write(make_upload("long.zip", RESUMABLE_CONTENT, metadata=METADATA))) == 2
    )
    assert (
        count_requests(
            drive,
            lambda: store.write(make_upload("run.zip", b"two", replaced_object=first_version, metadata={"b": "2"})),
        )
        == 4
    )
    second_version = store.stat("run.zip")
    assert count_requests(drive, lambda: store.update_metadata(second_version, METADATA)) == 1
    assert list_public_keys(drive) == ["b", "kept"]


@pytest.mark.parametrize("is_update", [False, True])
def test_metadata_is_committed_with_the_content_even_if_later_requests_fail(drive, store, is_update):
    old_version = store.write(make_upload("run.zip", b"one", metadata={"old": "1"})) if is_update else None
    store.write(make_upload("other.zip", b"creates the folder"))
    # The content exceeds the buffer, so its MD5 is unknown when the upload starts.
    content = make_random_bytes(MIN_BUFFER_BYTES * 3 // 2)
    upload = make_upload(
        "run.zip", content, replaced_object=old_version, metadata=METADATA, max_buffered_bytes=MIN_BUFFER_BYTES
    )
    drive.set_faults(make_error_fault("write", 500, skip=int(is_update), times=99))
    with pytest.raises(ArtsyncError, match="500"):
        store.write(upload)

    drive.set_faults()
    other_store = open_store(machine="second")
    object_info = other_store.stat("run.zip")
    assert object_info.metadata == METADATA
    next_version = other_store.write(make_upload("run.zip", b"next", replaced_object=object_info, metadata={"b": "2"}))
    assert next_version.metadata == {"b": "2"}
    assert list_public_keys(drive) == ["b"]


def test_externally_replaced_content_has_no_metadata(drive, store, first_version):
    drive.update_file("a/run.zip", b"external")
    assert store.stat("run.zip").metadata == {}


def test_metadata_update_waits_for_the_lease_of_a_write(drive, store, first_version):
    lease_held = threading.Event()
    updater_waiting = threading.Event()

    def hold_lease(md5):
        lease_held.set()
        updater_waiting.wait()

    def complete_write():
        updater_waiting.set()
        write_future.result()

    upload = make_upload("run.zip", b"two", replaced_object=first_version, before_commit=hold_lease)
    with ThreadPoolExecutor() as pool:
        write_future = pool.submit(store.write, upload)
        lease_held.wait()
        other_store = open_store(machine="second", clock=NoWaitClock(complete_write))
        with pytest.raises(ConflictError):
            other_store.update_metadata(first_version, {"b": "2"})
    assert store.stat("run.zip") == write_future.result()


@pytest.mark.parametrize(("machine", "expects_wait"), [("here", False), ("second", True)])
@pytest.mark.parametrize("action", ["write", "update_metadata"])
def test_lease_of_a_killed_writer_delays_only_other_machines_until_it_expires(
    drive, store, first_version, machine, expects_wait, action
):
    with pytest.raises(SimulatedKill):
        store.write(make_upload("run.zip", b"lost", replaced_object=first_version, before_commit=simulate_kill))
    clock = NoWaitClock()
    other_store = open_store(machine=machine, clock=clock)
    if action == "write":
        other_store.write(make_upload("run.zip", b"two", replaced_object=first_version, metadata=METADATA))
    else:
        other_store.update_metadata(first_version, {})
    assert (clock.slept_seconds >= 5) == expects_wait
    assert clock.slept_seconds < 13
    assert list_public_keys(drive) == ["kept"]


def test_failed_upload_releases_its_lease(drive, store, first_version):
    drive.set_faults(make_error_fault("chunk", 403, "storageQuotaExceeded"))
    with pytest.raises(ArtsyncError, match="full"):
        store.write(make_upload("run.zip", b"two", replaced_object=first_version))
    assert list_public_keys(drive) == ["kept"]
    assert store.stat("run.zip") == first_version


def test_writer_revalidates_after_its_lease_expires(drive, first_version):
    clock = NoWaitClock()
    other_store = open_store(machine="second")

    def update_after_expiry(md5):
        clock.sleep(60)
        other_store.update_metadata(first_version, {"b": "2"})

    with pytest.raises(ConflictError):
        open_store(clock=clock).write(
            make_upload("run.zip", b"two", replaced_object=first_version, before_commit=update_after_expiry)
        )
    assert read_object(other_store, first_version) == b"one"
    assert other_store.stat("run.zip").metadata == METADATA | {"b": "2"}


def test_metadata_of_killed_writers_does_not_exhaust_the_property_limit(drive, store, first_version):
    metadata = {f"k{index}": "1" for index in range(20)}
    for attempt in range(3):
        content = b"lost %d" % attempt
        upload = make_upload(
            "run.zip", content, replaced_object=first_version, metadata=metadata, before_commit=simulate_kill
        )
        with pytest.raises(SimulatedKill):
            store.write(upload)
    changes = {f"j{index}": "1" for index in range(19)}
    assert len(open_store(machine="second").update_metadata(first_version, changes).metadata) == 20


@pytest.mark.parametrize("may_pin", [True, False])
def test_corrupt_update_retains_the_previous_revision_and_its_metadata(drive, store, first_version, may_pin):
    drive.settings.may_pin = may_pin
    for content in (b"two", b"three"):
        drive.set_faults({"on": "chunk", "do": "corrupt"})
        with pytest.raises(CorruptUploadError):
            store.write(make_upload("run.zip", content, replaced_object=store.stat("run.zip"), protect_previous=True))
    other_store = open_store(machine="second")
    [corrupt_version] = other_store.list_objects()
    _, previous_revision = other_store.revisions.list_revisions(corrupt_version)
    assert corrupt_version.metadata == {}
    assert previous_revision.metadata == METADATA
    assert read_object(other_store, previous_revision) == b"one"
    assert read_object(other_store, other_store.copy(previous_revision, "copy.zip", METADATA)) == b"one"
    other_store.write(make_upload("run.zip", b"good", replaced_object=corrupt_version))
    assert drive.store.get_used_bytes() == len(b"one" + b"good")
    assert list_public_keys(drive) == []


@pytest.mark.parametrize(("status", "reason"), [(503, "backendError"), (429, ""), (403, "userRateLimitExceeded")])
def test_persistently_failing_upload_session_is_replaced(drive, store, status, reason):
    drive.set_faults(make_error_fault("chunk", status, reason, sticky=True))
    assert read_object(store, store.write(make_upload("run.zip", RESUMABLE_CONTENT))) == RESUMABLE_CONTENT
    assert drive.stats["start"] == 2
    assert drive.list_paths() == ["a/run.zip"]


@pytest.mark.parametrize(
    ("fault", "expected_chunk_count"),
    [
        ({"do": "close"}, 1),
        ({"do": "lose-reply"}, 1),
        ({"do": "cut"}, 2),
        (make_error_fault("start", 400, "badContent"), 2),
    ],
)
def test_single_request_upload_creates_one_file_despite_a_fault(drive, store, fault, expected_chunk_count):
    content = b"\r\n--\r\n\r\n" + make_random_bytes(CHUNK_ALIGNMENT_BYTES - 9) + b"\r"
    drive.set_faults({"on": "start"} | fault)
    written_object = store.write(make_upload("run.zip", content, metadata=METADATA))
    assert read_object(store, written_object) == content
    assert written_object.verified_checksum == written_object.etag
    assert written_object.metadata == METADATA
    assert drive.stats["chunk"] == expected_chunk_count
    assert drive.list_paths() == ["a/run.zip"]


@pytest.mark.parametrize(
    ("size", "limit_rate", "faults", "expected_session_count"),
    [
        (MAX_SINGLE_REQUEST_BYTES, 0, [], 0),
        (MAX_SINGLE_REQUEST_BYTES + 1, 0, [], 1),
        (CHUNK_ALIGNMENT_BYTES * 2, CHUNK_ALIGNMENT_BYTES // 20, [], 1),
        (CHUNK_ALIGNMENT_BYTES * 5, 0, ["cut"], 1),
    ],
    ids=["small", "too large", "rate limited", "disconnected"],
)
def test_small_part_uses_a_resumable_session_only_when_required(
    drive, size, limit_rate, faults, expected_session_count
):
    store = open_store(limit_rate=limit_rate)
    content = make_random_bytes(size)
    drive.set_faults(*({"on": "start", "do": fault} for fault in faults))
    written_object = store.write(make_upload("part.zip", content, is_batched=True, should_mark_verified=False))
    assert len(drive.store.uploads) == expected_session_count
    assert drive.get_blob_path("a/part.zip").read_bytes() == content
    assert written_object.etag == hashlib.md5(content).hexdigest()
    assert drive.list_paths() == ["a/part.zip"]


@pytest.mark.parametrize("size", [9, MAX_SINGLE_REQUEST_BYTES + 1, MIN_BUFFER_BYTES + 1])
def test_retried_part_uses_the_folder_id_reserved_by_the_failed_attempt(drive, store, size):
    part = make_upload(
        "part.zip", make_random_bytes(size), estimated_bytes=size, is_batched=True, should_mark_verified=False
    )
    drive.set_faults(make_error_fault("write", 403, "forbidden", times=2))
    with pytest.raises(ArtsyncError, match="forbidden"):
        store.write(part)
    assert drive.list_paths() == []
    drive.set_faults()
    written_object = open_store().write(part)
    assert drive.list_paths() == ["a/part.zip"]
    assert read_object(store, written_object) == make_random_bytes(size)


def test_stalled_small_part_does_not_block_other_part_streams(drive, store):
    def generate_stalled_blocks():
        write_future = pool.submit(store.write, make_upload("other.zip", b"other", is_batched=True))
        yield write_future.result(timeout=60).name.encode()

    with ThreadPoolExecutor() as pool:
        assert (
            read_object(store, store.write(UploadRequest("part.zip", generate_stalled_blocks, is_batched=True)))
            == b"other.zip"
        )


def test_session_of_a_large_part_opens_before_its_stream_yields(drive, store):
    def generate_blocks():
        wait_until(lambda: drive.stats["start"])
        yield b"late"

    written_object = store.write(
        UploadRequest(
            "part.zip",
            generate_blocks,
            estimated_bytes=MIN_BUFFER_BYTES + 1,
            is_batched=True,
            should_mark_verified=False,
        )
    )
    assert read_object(store, written_object) == b"late"


def test_upload_session_is_discarded_after_a_quota_error(drive, store):
    drive.set_faults(make_error_fault("chunk", 403, "storageQuotaExceeded", sticky=True))
    with pytest.raises(ArtsyncError, match="full"):
        store.write(make_upload("run.zip", RESUMABLE_CONTENT))
    assert open_store().write(make_upload("run.zip", RESUMABLE_CONTENT)).size == len(RESUMABLE_CONTENT)


def test_upload_with_repeated_chunk_errors_is_resumed_only_once(drive, store):
    drive.set_faults(make_error_fault("chunk", 403, "forbidden", times=2))
    for _ in range(2):
        with pytest.raises(ArtsyncError, match="forbidden"):
            store.write(make_upload("run.zip", RESUMABLE_CONTENT))
    assert drive.stats["start"] == 1
    store.write(make_upload("run.zip", RESUMABLE_CONTENT))
    assert drive.stats["start"] == 2


def test_upload_session_is_resumed_after_an_outage(drive, store):
    content = make_random_bytes(2**20) * 17
    drive.set_faults(make_error_fault("chunk,probe,start", 503, skip=2, times=99))
    with pytest.raises(ArtsyncError, match="503"):
        store.write(make_upload("run.zip", content))
    drive.set_faults()
    store.write(make_upload("run.zip", content))
    assert len(drive.store.uploads) == 1


def test_resumed_upload_can_skip_more_bytes_than_its_buffer_holds():
    block = bytes(2**20)
    buffer_filled = threading.Event()

    def generate_blocks():
        for number in range(30):
            if number == MAX_SHARED_UPLOAD_BUFFER_BYTES // 8 // len(block):
                buffer_filled.set()
            yield block

    with ExitStack() as buffers:
        for _ in range(7):
            buffers.enter_context(closing(UploadBuffer(block for block in [b"idle"])))
        buffer = buffers.enter_context(closing(UploadBuffer(generate_blocks())))
        buffer_filled.wait()
        assert buffer.skip_to(25 * 2**20, {str(25 * 2**20): hashlib.md5(block * 25).hexdigest()})


@pytest.mark.parametrize("fault", [make_error_fault("write", 500), make_error_fault("write", 403, "cannotCopyFile")])
def test_failed_server_side_copy_falls_back_to_an_upload(drive, store, first_version, fault):
    drive.set_faults(fault | {"path": "/copy", "times": 99})
    copy = store.copy(first_version, "copy.zip", {"b": "2"})
    assert read_object(store, copy) == b"one"
    assert copy.metadata == {"b": "2"}
    assert drive.list_paths() == ["a/copy.zip", "a/run.zip"]


def test_copy_above_the_quota_does_not_fall_back_to_an_upload(drive, store, first_version):
    drive.settings.quota_bytes = first_version.size
    with pytest.raises(ArtsyncError, match="full"):
        store.copy(first_version, "copy.zip", {})
    assert drive.stats["download"] == 0


def test_shared_drive_folder_is_usable_without_drive_membership(drive, caplog):
    vars(drive.settings).update(member=False, role="fileOrganizer")
    destination = get_folder_url(drive.create_file("lab", parent={"id": SHARED_DRIVE_ID}, mimeType=FOLDER_MIME_TYPE))
    written_object = open_store(destination).write(make_upload("x/run.zip", b"one"))
    other_store = open_store(destination, "second")
    assert other_store.list_objects() == [written_object]
    assert other_store.health.get_quota() is None
    other_store.remove(written_object, permanently=True)
    assert drive.list_paths() == []
    assert "trash" in caplog.text


def test_quota_usage_includes_the_trash(drive, store, first_version):
    store.remove(first_version, permanently=False)
    assert store.health.get_quota() == (3, drive.settings.quota_bytes, 3)


def test_shortcuts_to_folders_are_followed(drive):
    lab_folder = drive.create_file("lab", parent={"id": SHARED_DRIVE_ID}, mimeType=FOLDER_MIME_TYPE)
    nested_folder = drive.create_file("deep", parent={"id": SHARED_DRIVE_ID}, mimeType=FOLDER_MIME_TYPE)
    shortcut = drive.create_shortcut("Lab", lab_folder)
    drive.create_shortcut("sub", nested_folder, lab_folder)
    drive.create_shortcut("cycle", lab_folder, nested_folder)
    names = [f"sub/{index}/run.zip" for index in range(4)]
    store = open_store("drive:Lab")

    objects = [store.write(make_upload(name, b"one")) for name in names]

    assert drive.list_paths(folders=True) == ["Drive/deep", *(f"Drive/deep/{index}" for index in range(4)), "Drive/lab"]
    assert open_store(get_folder_url(shortcut), "second").list_objects() == objects
    assert list(find_objects(open_store("drive:Lab", "second"), names).values()) == objects
    assert stat_object(open_store("drive:Lab", "second"), names[0], objects[0].id) == objects[0]


def test_dangling_shortcut_fails_without_creating_a_folder(drive):
    drive.create_shortcut("Lab", drive.create_file("real", mimeType=FOLDER_MIME_TYPE, trashed=True))
    with pytest.raises(UnavailableError, match="shortcut"):
        open_store("drive:Lab").write(make_upload("run.zip", b"one"))
    assert drive.list_paths(folders=True) == []


def test_reading_a_flagged_file_requires_allow_flagged(drive, store, first_version):
    drive.settings.is_flagged = True
    with pytest.raises(ArtsyncError, match=r"run\.zip.*--allow-flagged"):
        read_object(store, first_version)
    assert read_object(open_store(allow_flagged=True), first_version) == b"one"


def test_exact_match_takes_precedence_among_normalization_forms(drive, store, local_store):
    names = [normalize(form, "é.zip") for form in ("NFC", "NFD")]
    folder = drive.create_file("a", mimeType=FOLDER_MIME_TYPE)
    LOCAL_ROOT.mkdir()
    for name in names:
        drive.create_file(name, name.encode(), folder)
        (LOCAL_ROOT / name).write_text(name)
    for tested_store in (store, local_store):
        assert [read_object(tested_store, tested_store.stat(name)).decode() for name in names] == names
        assert [object_info.name for object_info in find_objects(tested_store, names).values()] == names


def test_renames_and_copies_are_found_despite_search_lag(drive):
    drive.settings.list_lag_seconds = 600
    part = open_store().write(make_upload("run.parts/1.zip", b"part"))
    head = open_store().rename(open_store().write(make_upload("run.zip", b"head")), "x/new.zip")
    copy = open_store().copy(head, "copy.zip", {})
    open_store().folders.rename_folder("run.parts", "x/new.parts")
    open_store().write(make_upload("x/new.parts/2.zip", b"part"))
    objects = [open_store().stat(name) for name in ("x/new.zip", "copy.zip", "run.zip", "run.parts/1.zip")]
    assert objects == [head, copy, None, None]
    other_store = open_store(machine="second")
    assert stat_object(other_store, "run.parts/1.zip", part.id) == replace(part, name="x/new.parts/1.zip")
    other_store.write(make_upload("x/new.parts/3.zip", b"part"))
    assert drive.list_paths(folders=True) == ["a", "a/x", "a/x/new.parts"]


def test_external_rename_is_found_only_within_the_destination(drive, store, first_version):
    drive.update_file("a/run.zip", name="best.zip")
    assert store.tombstones.find_moved("run.zip", first_version.id).name == "best.zip"
    assert store.stat("run.zip", first_version.id) is None
    drive.get_file("a/best.zip")["parents"] = [drive.create_file("elsewhere", mimeType=FOLDER_MIME_TYPE)["id"]]
    assert store.tombstones.find_moved("run.zip", first_version.id) is None


def test_copied_destination_resolves_names_to_its_own_files(drive, store, first_version):
    copy = drive.create_file("run.zip", b"one", drive.create_file("b", mimeType=FOLDER_MIME_TYPE))
    for known_id in (first_version.id, "unknown"):
        assert stat_object(open_store("drive:b"), "run.zip", known_id).id == copy["id"]
    assert stat_object(open_store(SHARED_DRIVE_URL), "run.zip", first_version.id) is None


def test_find_objects_over_400_folders_takes_three_requests(drive, store):
    root_folder = drive.create_file("a", mimeType=FOLDER_MIME_TYPE)
    properties = {"appProperties": {"artsync": "1"}}
    names = []
    for index in range(400):
        drive.create_file(f"run{index}.zip", b"head", root_folder, **properties)
        part_folder = drive.create_file(f"run{index}.parts", None, root_folder, mimeType=FOLDER_MIME_TYPE, **properties)
        drive.create_file("1.zip", b"part", part_folder, **properties)
        names += [f"run{index}.zip", f"run{index}.parts/1.zip"]
    drive.stats.clear()
    assert list(find_objects(store, names)) == names
    assert drive.stats["requests"] == 3
    assert count_requests(drive, lambda: find_objects(store, ["run1.zip", "run2.zip"])) == 1


def test_find_objects_does_not_return_a_stale_listing(store, first_version):
    store.list_objects()
    second_version = store.write(make_upload("run.zip", b"two", replaced_object=first_version))
    assert find_objects(store, ["run.zip"]) == {"run.zip": second_version}


def test_transfers_limits_concurrent_connections(drive):
    active_transfers = []
    concurrency_samples = []

    def start_transfer():
        active_transfers.append(None)
        concurrency_samples.append(len(active_transfers))
        threading.Event().wait(0.02)  # Lets other transfers overlap with this one.

    store = open_store(transfers=2)
    plan = [(store.write(make_upload(f"old{index}", b"old")), 0, 3) for index in range(6)]
    drive.set_faults({"on": "chunk,download", "times": 99, "before": start_transfer, "after": active_transfers.pop})
    with ThreadPoolExecutor(6) as pool, Prefetcher(store, plan) as prefetcher:
        written_objects = pool.map(store.write, [make_upload(f"new{index}", b"new") for index in range(6)])
        assert [list(prefetcher.read(*byte_range)) for byte_range in plan] == [[b"old"]] * 6
    assert len(list(written_objects)) == 6
    assert max(concurrency_samples) <= 2


@pytest.mark.parametrize(("range_count", "has_readahead"), [(1, False), (2, True)])
def test_prefetcher_starts_no_thread_for_one_small_range_or_a_local_disk(
    local_store, monkeypatch, range_count, has_readahead
):
    monkeypatch.setattr(local_store.health, "has_readahead", lambda: has_readahead)
    full_range = (local_store.write(make_upload("run.zip", b"one")), 0, 3)
    initial_threads = set(threading.enumerate())
    with Prefetcher(local_store, [full_range] * range_count) as prefetcher:
        assert set(threading.enumerate()) <= initial_threads
        assert list(prefetcher.read(*full_range)) == [b"one"]


@pytest.mark.parametrize("directory", ["/dev", "missing"])
def test_path_outside_a_local_disk_has_no_readahead(directory):
    assert not open_store(directory).health.has_readahead()


def test_sidecar_exists_only_while_it_has_metadata(local_store):
    first_version = local_store.write(make_upload("run.zip", b"one"))
    assert os.listdir(LOCAL_ROOT) == ["run.zip"]
    local_store.update_metadata(local_store.update_metadata(first_version, METADATA), {"kept": None})
    assert os.listdir(LOCAL_ROOT) == ["run.zip"]
    local_store.remove(
        local_store.write(make_upload("x" * 300, b"two", metadata=METADATA, is_snapshot=True)), permanently=True
    )
    assert os.listdir(LOCAL_ROOT) == ["run.zip"]


@pytest.mark.parametrize(("copy", "corrupt_offset"), [(shutil.copy, 5000), (shutil.copy2, 9990)])
def test_metadata_survives_a_directory_copy_and_a_bit_flip(local_store, copy, corrupt_offset):
    local_store.write(make_upload("run.zip", make_random_bytes(10000), metadata=METADATA))
    path = shutil.copytree(LOCAL_ROOT, Path("disk"), copy_function=copy) / "run.zip"
    original_stat = path.stat()
    content = bytearray(path.read_bytes())
    content[corrupt_offset] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert open_store("./disk").stat("run.zip").metadata == METADATA
    path.write_bytes(make_random_bytes(10000, 1))
    os.utime(path, (0, 0))
    assert open_store("./disk").stat("run.zip").metadata == {}


@pytest.mark.parametrize("content", [b"", b"[]", b'{"format": 2, "contents": []}'])
def test_unreadable_sidecar_is_an_error(local_store, content):
    first_version = local_store.write(make_upload("run.zip", b"one", metadata=METADATA))
    next(LOCAL_ROOT.glob(".*.labels")).write_bytes(content)
    for operation in (
        lambda: local_store.stat("run.zip"),
        lambda: local_store.write(make_upload("run.zip", b"two", replaced_object=first_version)),
    ):
        with pytest.raises(ArtsyncError, match="which files only"):
            operation()


def test_sidecar_inherits_the_directory_permissions(local_store):
    LOCAL_ROOT.mkdir()
    LOCAL_ROOT.chmod(0o777)
    umask = os.umask(0o077)
    try:
        local_store.write(make_upload("run.zip", b"one", metadata=METADATA))
    finally:
        os.umask(umask)
    assert stat.S_IMODE(next(LOCAL_ROOT.glob(".*.labels")).stat().st_mode) == 0o666


def test_write_killed_at_any_step_keeps_content_and_metadata_consistent(local_store):
    for step in range(100):
        first_version = local_store.write(
            make_upload("run.zip", b"one", replaced_object=local_store.stat("run.zip"), metadata={"of": "one"})
        )
        assert len(os.listdir(LOCAL_ROOT)) == 2
        if (pid := os.fork()) == 0:
            try:
                exit_at_file_operation(step)
                local_store.write(make_upload("run.zip", b"two", replaced_object=first_version, metadata={"of": "two"}))
            finally:
                os._exit(0)
        was_killed = os.waitpid(pid, 0)[1]
        current_version = local_store.stat("run.zip")
        assert current_version.metadata == {"of": read_object(local_store, current_version).decode()}
        if not was_killed:
            break
    assert step > 3
    assert current_version.metadata == {"of": "two"}


def exit_at_file_operation(step):
    """Make this process exit just before its rename or deletion number `step`."""
    operation_count = 0

    def count_operation(event, arguments):
        nonlocal operation_count
        if event in ("os.rename", "os.remove", "os.rmdir"):
            operation_count += 1
            if operation_count > step:
                os._exit(1)

    sys.addaudithook(count_operation)


@pytest.mark.parametrize("has_locks", [True, False])
def test_slower_of_two_overlapping_local_writes_conflicts(local_store, monkeypatch, has_locks):
    def raise_unsupported(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def generate_blocks_with_concurrent_write():
        yield b"slow"
        open_store("./nas", "second").write(make_upload("run.zip", b"fast", replaced_object=first_version))

    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", raise_unsupported)
    first_version = local_store.write(make_upload("run.zip", b"one"))
    with pytest.raises(ConflictError):
        local_store.write(UploadRequest("run.zip", generate_blocks_with_concurrent_write, first_version))
    assert {path.name: path.read_bytes() for path in LOCAL_ROOT.iterdir()} == {"run.zip": b"fast"}


def test_find_moved_follows_a_manual_rename_but_ignores_a_dated_copy(local_store):
    first_version = local_store.write(make_upload("run.zip", b"one"))
    local_store.copy(first_version, "run.20260101T000000Z.zip", {})
    (LOCAL_ROOT / "old").mkdir()
    (LOCAL_ROOT / "run.zip").rename(LOCAL_ROOT / "old/best.zip")
    assert find_moved_head(open_store("./nas", "second"), "run.zip", first_version.id).name == "old/best.zip"
    (LOCAL_ROOT / "old/best.zip").unlink()
    assert find_moved_head(local_store, "run.zip", first_version.id) is None


def test_metadata_update_does_not_recreate_an_unmounted_directory(local_store):
    first_version = local_store.write(make_upload("x/run.zip", b"one"))
    LOCAL_ROOT.rename("unmounted")
    with pytest.raises(ConflictError):
        local_store.update_metadata(first_version, METADATA)
    assert not LOCAL_ROOT.exists()


def test_empty_mount_point_is_detected_with_either_id_format(local_store):
    object_ids = [local_store.write(make_upload("run.zip", b"one")).id, str(LOCAL_ROOT.stat().st_ino)]
    (LOCAL_ROOT / "run.zip").unlink()
    stateless_store = open_store("./nas", "second")
    assert [stateless_store.health.is_missing(object_id) for object_id in object_ids] == [False, False]
    LOCAL_ROOT.rename("unmounted")
    LOCAL_ROOT.mkdir()
    assert [stateless_store.health.is_missing(object_id) for object_id in object_ids] == [True, True]
