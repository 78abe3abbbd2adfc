"""Multipart uploads use equal parts, resume, and leave no incomplete upload. Small objects take few requests."""

import re
import threading

import pytest
from buckets.gateway import make_error_response
from store_helpers import NoWaitClock, make_random_bytes, make_upload, open_store, read_object

from artsync._errors import ArtsyncError, ConflictError, UnavailableError
from artsync._storage.base import ObjectKind, find_objects
from artsync._storage.s3 import upload as uploads
from artsync._storage.s3 import writer
from artsync._storage.transfer_limits import MIB

CONTENT = make_random_bytes(MIB + 1) * 17  # Two full upload parts and a short one.


def list_uploaded_parts(gateway):
    """Return the number and size of each upload part that `gateway` received, in order of number."""
    parts = []
    for request in gateway.requests:
        if request.is_part_upload:
            part_number = int(re.search(r"partNumber=(\d+)", request.path)[1])
            parts.append((part_number, len(request.body)))
    return sorted(parts)


def interrupt_upload(gateway, store, upload):
    """Make `upload` fail after its parts are sent, when it writes its record. Then reset `gateway`."""
    gateway.intercept = lambda request: make_error_response(503, "SlowDown") if request.is_record_write else None
    with pytest.raises(UnavailableError):
        store.write(upload)
    gateway.intercept = lambda request: None
    gateway.requests = []


@pytest.fixture
def store(gateway, bucket):
    return open_store(bucket, transfers=1)


def test_equal_parts_are_uploaded_concurrently(gateway, bucket):
    barrier = threading.Barrier(3, timeout=60)

    def wait_for_all_parts(request):
        if request.is_part_upload:
            barrier.wait()

    gateway.intercept = wait_for_all_parts
    open_store(bucket).write(make_upload("run.zip", CONTENT))
    assert list_uploaded_parts(gateway) == [(1, 8 * MIB), (2, 8 * MIB), (3, len(CONTENT) - 16 * MIB)]
    assert gateway.s3.get_object(**gateway.get_object_arguments("run.zip"))["Body"].read() == CONTENT


@pytest.mark.parametrize(
    ("second_content", "resume_key", "expected_part_numbers"),
    [(CONTENT, "k", [3]), (b"!" + CONTENT[1:], "k", [1, 3]), (CONTENT[:9], "other", [1])],
    ids=["same", "changed", "another"],
)
def test_resumed_upload_sends_only_missing_or_changed_parts(
    gateway, bucket, store, second_content, resume_key, expected_part_numbers
):
    interrupt_upload(gateway, store, make_upload("run.zip", CONTENT[: 16 * MIB], resume_key="k"))
    written_object = open_store(bucket).write(make_upload("run.zip", second_content, resume_key=resume_key))
    assert [number for number, _ in list_uploaded_parts(gateway)] == expected_part_numbers
    assert read_object(store, written_object) == second_content
    assert gateway.list_uploads() == []


def test_upload_aborted_by_the_server_is_restarted(gateway, store):
    interrupt_upload(gateway, store, make_upload("run.zip", b"one", resume_key="k"))
    [pending_upload] = gateway.s3.list_multipart_uploads(Bucket=gateway.bucket, Prefix=gateway.prefix + "/")["Uploads"]
    gateway.s3.abort_multipart_upload(**gateway.get_object_arguments("run.zip"), UploadId=pending_upload["UploadId"])
    assert read_object(store, store.write(make_upload("run.zip", b"one", resume_key="k"))) == b"one"


def test_abandoned_uploads_are_aborted_by_their_machine_or_after_a_week_by_any(gateway, bucket, store):
    def write_from_another_machine(days_later):
        clock = NoWaitClock()
        clock.slept_seconds = days_later * 86400
        open_store(bucket, f"m{days_later}", clock=clock).write(make_upload(f"{days_later}.zip", b"x"))

    for name in ("a.zip", "b.zip"):
        interrupt_upload(gateway, store, make_upload(name, b"one", resume_key="k"))
    gateway.s3.create_multipart_upload(**gateway.get_object_arguments("external.tar"))
    store.abort_upload("a.zip")
    write_from_another_machine(6)
    assert sorted(gateway.list_uploads()) == ["b.zip", "external.tar"]
    write_from_another_machine(8)
    assert gateway.list_uploads() == ["external.tar"]


@pytest.mark.parametrize("size", [0, 10**9, 80 * 10**9, 200 * 10**9, 320 * 10**9, 5 * 2**40])
def test_multipart_layout_respects_s3_and_memory_limits(size):
    layout = uploads.choose_layout(size)
    assert 5 * MIB <= layout.buffer_bytes <= 32 * MIB
    assert size / 10_000 <= layout.buffer_bytes * layout.buffers_per_part <= 5 * 2**30


def test_checksum_is_independent_of_the_upload_method(gateway, store, monkeypatch):
    monkeypatch.setattr(writer, "COPY_PART_BYTES", 6 * MIB)
    written_object = store.write(make_upload("a.zip", CONTENT, estimated_bytes=100 * 10**9))
    assert list_uploaded_parts(gateway)[0] == (1, 16 * MIB)
    gateway.s3.put_object(**gateway.get_object_arguments("external.zip"), Body=CONTENT)
    copy = store.copy(written_object, "b.zip", {})
    external_object = store.stat("external.zip")
    assert (
        store.get_checksum(written_object)
        == store.get_checksum(copy, fresh=True)
        == store.get_checksum(external_object)
    )
    assert read_object(store, copy) == CONTENT
    assert external_object.verified_checksum == ""


def test_parts_larger_than_a_buffer_are_assembled_on_the_server(gateway, bucket, store, monkeypatch):
    monkeypatch.setattr(uploads, "BUFFERS_PER_LARGE_PART", 2)
    upload = make_upload("run.zip", CONTENT, resume_key="k", estimated_bytes=10**12)
    interrupt_upload(gateway, store, upload)
    written_object = open_store(bucket).write(upload)
    assert list_uploaded_parts(gateway) == []
    assert read_object(store, written_object) == CONTENT
    assert gateway.list_uploads() == []
    assert len(gateway.list_objects()) == 2


def test_stream_above_the_part_count_limit_is_resent_in_larger_parts(gateway, store, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_UPLOAD_PARTS", 2)
    monkeypatch.setattr(uploads, "BUFFERS_PER_LARGE_PART", 2)
    assert read_object(store, store.write(make_upload("run.zip", CONTENT))) == CONTENT
    assert gateway.list_uploads() == []


@pytest.mark.parametrize("server_checks", [True, False])
@pytest.mark.parametrize("name", ["run.zip", "run.parts-0123abcd/1.zip"])
def test_upload_corrupted_in_transit_is_never_marked_verified(gateway, store, name, server_checks):
    def corrupt_request(request):
        if not server_checks:
            request.headers.pop("content-md5", None)
        request.body = request.body.replace(b"weights", b"wEights")

    gateway.intercept = corrupt_request
    with pytest.raises(ArtsyncError, match="damaged"):
        store.write(make_upload(name, b"weights"))
    object_info = store.stat(name)
    assert object_info is None or not object_info.verified_checksum


def test_interrupted_download_resumes_from_its_offset(gateway, store):
    def truncate_response(request):
        status, headers, body = gateway.forward(request)
        return status, headers, body[: 3 * MIB // 2]

    written_object = store.write(make_upload("run.zip", CONTENT[: 3 * MIB]))
    gateway.intercept = truncate_response
    assert read_object(store, written_object) == CONTENT[: 3 * MIB]


def test_externally_replaced_object_inherits_no_metadata(gateway, store):
    original_object = store.write(make_upload("run.zip", b"original", metadata={"a": "1"}, is_snapshot=True))
    gateway.s3.put_object(**gateway.get_object_arguments("run.zip"), Body=b"external")
    external_object = store.stat("run.zip")
    assert store.list_objects() == [external_object]
    assert external_object.metadata == {}
    assert external_object.is_snapshot is False
    assert external_object.verified_checksum == original_object.verified_checksum != store.get_checksum(external_object)
    for operation in (
        lambda: read_object(store, original_object),
        lambda: store.write(make_upload("run.zip", b"new", replaced_object=original_object)),
    ):
        with pytest.raises(ConflictError):
            operation()
    store.mark_verified(store.update_metadata(external_object, {"b": "2"}), is_snapshot=False)
    current_object = store.stat("run.zip")
    assert current_object.etag == external_object.etag
    assert current_object.metadata == {"b": "2"}
    assert current_object.verified_checksum == store.get_checksum(external_object)


def test_small_part_takes_one_request_to_write_stat_or_remove(gateway, store):
    store.write(make_upload("run.parts-0123abcd/1.zip", b"first"))
    gateway.requests.clear()
    part = store.write(make_upload("run.parts-0123abcd/2.zip", b"part"))
    assert store.get_checksum(store.stat(part.name, kind=part.kind)) == store.get_checksum(part)
    store.remove(part, permanently=True)
    assert [request.method for request in gateway.requests] == ["PUT", "HEAD", "DELETE"]


def test_unchanged_objects_need_no_requests_beyond_the_listing(gateway, bucket, store):
    names = [f"day{index % 2}/{index}.zip" for index in range(6)]
    for name in names:
        store.write(make_upload(name, b"x", metadata={"a": "1"}))
    open_store(bucket, "second").update_metadata(store.stat(names[0]), {"a": "2"})
    for expected_request_count in (3, 2):
        gateway.requests.clear()
        reopened_store = open_store(bucket)
        objects = find_objects(reopened_store, names).values()
        assert all(reopened_store.get_checksum(object_info) for object_info in objects)
        assert [object_info.metadata["a"] for object_info in objects] == list("211111")
        assert len(gateway.requests) == expected_request_count


def test_object_kind_determines_the_storage_method_regardless_of_name(gateway, store):
    head = store.write(make_upload("run.parts-0123abcd/1.zip", b"head", kind=ObjectKind.HEAD))
    assert store.update_metadata(head, {"a": "1"}).metadata == {"a": "1"}
    gateway.requests.clear()
    store.write(make_upload("run.zip", b"part", kind=ObjectKind.PART))
    store.remove(store.stat("run.zip", kind=ObjectKind.PART), permanently=True)
    assert [request.method for request in gateway.requests] == ["PUT", "HEAD", "DELETE"]
