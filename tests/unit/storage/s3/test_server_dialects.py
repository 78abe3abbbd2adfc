"""Servers differ in the syntax of If-Match, and a bucket policy may require server-side encryption."""

import re

import pytest
from buckets.gateway import make_error_response
from store_helpers import make_upload, open_store, read_object
from support import hash_files, make_run
from users import User

from artsync._errors import ArtsyncError, UsageError
from artsync._repository.object_kinds import get_object_kind
from artsync._storage.base import CorruptUploadError

SSE_HEADER = "x-amz-server-side-encryption"
KEY_ID_HEADER = "x-amz-server-side-encryption-aws-kms-key-id"
PART_NAME = "run.parts-0123abcd/1.zip"


def exercise_store(store):
    first_version = store.write(make_upload("run.zip", b"one"))
    second_version = store.write(
        make_upload("run.zip", b"two", replaced_object=store.update_metadata(first_version, {"a": "1"}))
    )
    part = store.write(make_upload(PART_NAME, b"part"))
    copy = store.copy(second_version, "copy.zip", {})
    renamed = store.rename(second_version, "new.zip")
    assert [read_object(store, object_info) for object_info in (part, copy, renamed)] == [b"part", b"two", b"two"]
    assert store.get_checksum(store.stat(PART_NAME, kind=part.kind), fresh=True) == store.get_checksum(part)
    for object_info in store.list_objects(get_kind=get_object_kind):
        store.remove(object_info, permanently=True)
    assert store.list_objects() == []


@pytest.mark.parametrize(
    ("requires_quotes", "rejection"),
    [
        (False, make_error_response(412, "PreconditionFailed")),
        (False, make_error_response(400, "InvalidArgument")),
        (True, make_error_response(400, "InvalidArgument")),
    ],
)
def test_if_match_is_sent_in_the_form_that_the_server_accepts(gateway, bucket, requires_quotes, rejection):
    def intercept_request(request):
        if condition := request.headers.get("if-match"):
            if condition.startswith('"') != requires_quotes:
                return rejection
            request.headers["if-match"] = '"' + condition.strip('"') + '"'
        return None

    gateway.intercept = intercept_request
    open_store(bucket).health.check_writable()
    exercise_store(open_store(bucket))  # It takes the form from the cache.
    assert "copy.zip" not in gateway.list_objects()


def require_encryption(gateway, algorithm, key_id=None):
    """Return a gateway interceptor for a bucket policy that requires `algorithm`. Under KMS, no ETag is an MD5."""

    def intercept_request(request):
        actual = request.headers.pop(SSE_HEADER, None), request.headers.pop(KEY_ID_HEADER, None)
        if request.is_object_creation and actual != (algorithm, key_id):
            return make_error_response(403, "AccessDenied")
        if not request.is_object_creation and actual != (None, None):
            return make_error_response(400, "InvalidArgument")
        if algorithm != "aws:kms":
            return None
        if "if-match" in request.headers:
            request.headers["if-match"] = request.headers["if-match"].replace("kms", "")
        if request.is_completion:
            request.body = request.body.replace(b"kms", b"")
        status, headers, body = gateway.forward(request)
        if "etag" in headers:
            headers["etag"] = '"kms' + headers["etag"].lstrip('"')
        if b"<ETag>" in body:
            body = re.sub(rb'<ETag>(&#34;|&quot;|")?', rb"\g<0>kms", body)
            headers.pop("content-length", None)
        return status, headers | {SSE_HEADER: algorithm}, body

    return intercept_request


@pytest.mark.default_cases("aws:kms-alias/lab")
@pytest.mark.parametrize(("algorithm", "key_id"), [("AES256", None), ("aws:kms", None), ("aws:kms", "alias/lab")])
def test_every_write_requests_encryption(gateway, bucket, algorithm, key_id):
    gateway.intercept = require_encryption(gateway, algorithm, key_id)
    store = open_store(bucket, sse=algorithm, sse_key_id=key_id or "")
    store.tombstones.add_tombstone("0123abcd")
    assert store.tombstones.list_tombstones() == {"0123abcd"}
    exercise_store(store)


def test_access_denied_error_names_the_encryption_config_keys(gateway, bucket):
    gateway.intercept = require_encryption(gateway, "aws:kms", "alias/lab")
    run = make_run()
    assert re.search(r"s3_sse\s.*s3_sse_key_id", User(bucket)("push", run, status=1).output, re.DOTALL)
    user = User(bucket, layout="parts", s3_sse="aws:kms", s3_sse_key_id="alias/lab")
    user("push", run)
    user("verify", run)
    assert user.restore_hashes("run") == hash_files(run)


def test_invalid_encryption_setting_is_named(gateway, bucket):
    with pytest.raises(UsageError, match="s3_sse_key_id requires s3_sse = aws:kms"):
        open_store(bucket, sse="AES256", sse_key_id="alias/lab")
    gateway.intercept = lambda request: (
        make_error_response(400, "KMS.NotFoundException") if request.is_object_creation else None
    )
    with pytest.raises(ArtsyncError, match="s3_sse_key_id = alias/typo"):
        open_store(bucket, sse_key_id="alias/typo").write(make_upload("run.zip", b"one"))


@pytest.mark.parametrize("name", ["run.zip", PART_NAME])
def test_under_kms_an_upload_is_read_back_if_the_server_ignores_content_md5(gateway, bucket, name):
    apply_policy = require_encryption(gateway, "aws:kms")

    def intercept_request(request):
        request.headers.pop("content-md5", None)
        request.body = request.body.replace(b"weights", b"wEights")
        return apply_policy(request)

    gateway.intercept = intercept_request
    store = open_store(bucket, sse="aws:kms")
    assert read_object(store, store.write(make_upload(name.replace(".zip", "0.zip"), b"intact"))) == b"intact"
    with pytest.raises(CorruptUploadError):
        store.write(make_upload(name, b"weights"))
    corrupt_object = store.stat(name)
    assert not corrupt_object or corrupt_object.verified_checksum != store.get_checksum(corrupt_object)
