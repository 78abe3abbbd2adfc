"""An unusable or unsafe bucket gives an error that names the cause and the fix."""

import os
import socket
import sys
from pathlib import Path

import pytest
from buckets.gateway import make_error_response
from buckets.server import HOST, WEED_PATH
from store_helpers import make_upload, open_store, read_object
from support import write_files

from artsync._errors import (
    ArtsyncError,
    AuthenticationRequiredError,
    InsufficientSpaceError,
    UnavailableError,
    UsageError,
)
from artsync._repository.object_kinds import get_object_kind


def test_missing_boto3_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)
    monkeypatch.delitem(sys.modules, "artsync._storage.s3.client", raising=False)
    with pytest.raises(UsageError, match=r"artsync\[s3\].*pip install"):
        open_store("s3://bucket")


def test_nonexistent_bucket_is_not_treated_as_empty(bucket):
    store = open_store("s3://no-such-bucket/runs")
    for name in ("run.zip", "run.parts-0123abcd/1.zip"):
        with pytest.raises(UnavailableError, match="no bucket no-such-bucket"):
            store.stat(name, kind=get_object_kind(name))
    with pytest.raises(UnavailableError, match="no bucket no-such-bucket"):
        store.write(make_upload("run.zip", b"one"))


@pytest.mark.skipif(not WEED_PATH, reason="moto takes any key")
@pytest.mark.parametrize("variable", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
def test_invalid_credentials_require_authentication(bucket, monkeypatch, variable):
    monkeypatch.setenv(variable, "wrong")
    for name in ("run.zip", "run.parts-0123abcd/1.zip"):
        with pytest.raises(AuthenticationRequiredError, match=r"does not accept the key.*AWS_SECRET_ACCESS_KEY"):
            open_store(bucket).stat(name, kind=get_object_kind(name))


def test_profile_credentials_require_the_correct_s3_profile(bucket, monkeypatch):
    names = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
    write_files(
        Path.home(), {".aws/credentials": "[lab]\n" + "".join(f"{name}={os.environ[name]}\n" for name in names)}
    )
    for name in names:
        monkeypatch.delenv(name)
    with pytest.raises(AuthenticationRequiredError, match=r"no key.*s3_profile"):
        open_store(bucket).list_objects()
    with pytest.raises(UsageError, match=r"lob.*s3_profile"):
        open_store(bucket, profile="lob")
    assert open_store(bucket, profile="lab").list_objects() == []


def test_unreachable_endpoint_error_names_s3_endpoint(bucket):
    with socket.socket() as unlistened_socket:
        unlistened_socket.bind((HOST, 0))
        with pytest.raises(UnavailableError, match=r"Cannot reach.*s3_endpoint"):
            open_store(bucket, endpoint=f"http://{HOST}:{unlistened_socket.getsockname()[1]}").list_objects()


@pytest.mark.parametrize(
    ("response", "expected_message"),
    [
        (make_error_response(400, "InvalidRegionName"), "another region.*AWS_REGION"),
        (
            make_error_response(400, "AuthorizationHeaderMalformed", "<Region>eu-west-1</Region>"),
            "AWS_REGION to eu-west-1",
        ),
        (make_error_response(403, "InvalidObjectState"), "run.zip is in cold storage.*restore-object"),
        (make_error_response(403, "AccessDenied"), "may not use.*s3:GetObject"),
        (make_error_response(403, "RequestTimeTooSkewed"), "clock"),
        (make_error_response(400, "ExpiredToken"), "have expired"),
    ],
)
def test_error_response_is_translated_to_a_cause_and_fix(gateway, bucket, response, expected_message):
    gateway.s3.put_object(**gateway.get_object_arguments("run.zip"), Body=b"one")
    store = open_store(bucket)
    object_info = store.stat("run.zip")
    gateway.intercept = lambda request: response
    with pytest.raises(ArtsyncError, match=expected_message):
        read_object(store, object_info)


@pytest.mark.parametrize("unsupported_feature", ["if-match", "if-none-match", "not implemented"])
def test_server_without_conditional_writes_is_read_only(gateway, bucket, unsupported_feature):
    def intercept_request(request):
        if request.method != "PUT":
            return None
        request.headers.pop(unsupported_feature, None)
        if unsupported_feature == "not implemented" and "if-none-match" in request.headers:
            return make_error_response(501, "NotImplemented")
        return None

    gateway.s3.put_object(**gateway.get_object_arguments("run.zip"), Body=b"one")
    store = open_store(bucket)
    gateway.intercept = intercept_request
    object_info = store.stat("run.zip")
    for operation in (
        lambda: store.write(make_upload("new.zip", b"two")),
        lambda: store.update_metadata(object_info, {"a": "1"}),
        lambda: store.rename(object_info, "new.zip"),
        lambda: store.remove(object_info, permanently=True),
    ):
        with pytest.raises(UnavailableError, match="conditional writes"):
            operation()
    assert read_object(store, object_info) == b"one"
    assert list(gateway.list_objects()) == ["run.zip"]


def test_credentials_without_delete_permission_can_write(gateway, bucket):
    gateway.intercept = lambda request: make_error_response(403, "AccessDenied") if request.method == "DELETE" else None
    store = open_store(bucket)
    first_version = store.write(make_upload("run.zip", b"one"))
    for operation in (
        lambda: store.remove(first_version, permanently=True),
        lambda: store.rename(first_version, "new.zip"),
    ):
        with pytest.raises(ArtsyncError, match="s3:DeleteObject"):
            operation()
    assert store.list_objects() == [first_version]
    assert read_object(store, store.write(make_upload("run.zip", b"two", replaced_object=first_version))) == b"two"


def test_html_response_is_not_treated_as_an_empty_bucket(gateway, bucket):
    store = open_store(bucket)
    gateway.intercept = lambda request: (200, {}, b"<html><p>Sign in</p></html>")
    for query in (store.list_objects, lambda: store.stat("run.zip")):
        with pytest.raises(UnavailableError, match="does not answer as an S3 server"):
            query()


def test_permanently_rejected_completion_does_not_block_later_writes(gateway, bucket):
    store = open_store(bucket)
    first_version = store.write(make_upload("run.zip", b"one"))
    gateway.intercept = lambda request: make_error_response(400, "EntityTooLarge") if request.is_completion else None
    with pytest.raises(ArtsyncError, match="EntityTooLarge"):
        store.write(make_upload("run.zip", b"two", replaced_object=first_version))
    assert store.update_metadata(first_version, {"a": "1"}) == first_version
    assert gateway.list_uploads() == []


def test_objects_can_be_deleted_from_a_full_bucket(gateway, bucket):
    store = open_store(bucket)
    first_version = store.write(make_upload("run.zip", b"one"))
    gateway.intercept = lambda request: make_error_response(400, "QuotaExceeded") if request.method == "PUT" else None
    with pytest.raises(InsufficientSpaceError, match="quota"):
        store.write(make_upload("run.zip", b"two", replaced_object=first_version))
    store.remove(first_version, permanently=True)
    assert store.list_objects() == []
