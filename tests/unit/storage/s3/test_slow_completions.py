"""A CompleteMultipartUpload that is still in flight is neither aborted by a reader nor undone by a writer."""

import pytest
from buckets.gateway import make_error_response
from store_helpers import NoWaitClock, make_upload, open_store, read_object

from artsync._errors import ConflictError, LockTimeoutError, UnavailableError


class SlowCompletion:
    """Leaves a write of run.zip in flight. As on AWS, an abort succeeds without stopping it."""

    def __init__(self, gateway, bucket):
        self.gateway = gateway
        store = open_store(bucket)
        self.old_version = store.write(make_upload("run.zip", b"one", metadata={"kept": "old"}))
        gateway.intercept = lambda request: make_error_response(503, "SlowDown") if request.is_completion else None
        with pytest.raises(UnavailableError):
            store.write(make_upload("run.zip", b"two", replaced_object=self.old_version, metadata={"kept": "new"}))
        self.held_request = [request for request in gateway.requests if request.is_completion][-1]
        gateway.requests.clear()
        gateway.intercept = self.intercept_request

    def intercept_request(self, request):
        if request.is_abort:
            return 204, {}, b""
        return make_error_response(404, "NoSuchUpload") if request.is_completion else None

    def finish_write(self):
        assert self.gateway.forward(self.held_request)[0] == 200
        self.gateway.intercept = lambda request: None

    def count_aborts(self):
        return sum(request.is_abort for request in self.gateway.requests)


@pytest.fixture
def completion(gateway, bucket):
    return SlowCompletion(gateway, bucket)


def test_reader_sees_the_old_version_and_aborts_nothing(bucket, completion):
    reader = open_store(bucket, "reader")
    assert reader.list_objects() == [reader.stat("run.zip")] == [completion.old_version]
    assert completion.count_aborts() == 0
    completion.finish_write()
    new_version = reader.stat("run.zip")
    assert read_object(reader, new_version) == b"two"
    assert new_version.metadata == {"kept": "new"}


@pytest.mark.parametrize(("duration_seconds", "abort_count"), [(25, 0), (100, 1)])
def test_writer_waits_for_the_outcome(bucket, completion, duration_seconds, abort_count):
    def finish_when_due():
        if clock.slept_seconds >= duration_seconds:
            completion.finish_write()

    clock = NoWaitClock(on_sleep=finish_when_due)
    writer = open_store(bucket, "writer", clock=clock)
    with pytest.raises(ConflictError):
        writer.update_metadata(completion.old_version, {"kept": "cleaned"})
    assert writer.stat("run.zip").metadata == {"kept": "new"}
    assert completion.count_aborts() == abort_count


def test_writer_changes_nothing_while_the_aborted_upload_is_listed(bucket, completion):
    def advance_clock():
        clock.slept_seconds += 100

    clock = NoWaitClock(on_sleep=advance_clock)
    writer = open_store(bucket, "writer", clock=clock)
    with pytest.raises(LockTimeoutError, match="still in progress"):
        writer.update_metadata(completion.old_version, {"kept": "cleaned"})
    completion.finish_write()
    assert writer.stat("run.zip").metadata == {"kept": "new"}


def test_part_that_the_write_in_flight_may_need_is_not_deleted(bucket, completion):
    def finish_when_due():
        if clock.slept_seconds >= 25:
            completion.finish_write()

    clock = NoWaitClock(on_sleep=finish_when_due)
    writer = open_store(bucket, "writer", clock=clock)
    part = writer.write(make_upload("run.parts-0123abcd/1.zip", b"part"))
    assert writer.stat("run.zip") == completion.old_version
    with pytest.raises(ConflictError, match="in flight"):
        writer.remove(part, permanently=True)
    assert read_object(writer, writer.stat(part.name)) == b"part"
    assert read_object(writer, writer.stat("run.zip")) == b"two"
    writer.remove(part, permanently=True)
    assert writer.stat(part.name) is None


def test_writer_rolls_back_a_write_whose_upload_no_longer_exists(gateway, bucket, completion):
    [pending] = gateway.s3.list_multipart_uploads(Bucket=gateway.bucket, Prefix=f"{gateway.prefix}/")["Uploads"]
    gateway.s3.abort_multipart_upload(**gateway.get_object_arguments("run.zip"), UploadId=pending["UploadId"])
    writer = open_store(bucket, "writer")
    assert writer.update_metadata(completion.old_version, {"kept": "cleaned"}).metadata == {"kept": "cleaned"}


def test_uploads_are_listed_from_every_page(gateway, bucket):
    def limit_page_size(request):
        if request.is_upload_listing:
            request.path += "&max-uploads=2"

    for index in range(5):
        object_arguments = gateway.get_object_arguments(f"abandoned-{index}.zip")
        upload_id = gateway.s3.create_multipart_upload(**object_arguments)["UploadId"]
        gateway.s3.upload_part(**object_arguments, UploadId=upload_id, PartNumber=1, Body=b"x")
    gateway.intercept = limit_page_size
    clock = NoWaitClock()
    clock.slept_seconds = 8 * 86400
    open_store(bucket, clock=clock).write(make_upload("run.zip", b"x"))
    assert gateway.list_uploads() == []
    assert sum(request.is_upload_listing for request in gateway.requests) >= 3
