"""Credentials that are renewed on disk are used by a running process. Expired ones give exit status 3."""

import json
import sys
from pathlib import Path

import pytest
from buckets.gateway import make_error_response
from fake_drive.api import REFRESH_TOKEN
from store_helpers import NoWaitClock, make_random_bytes, make_upload, open_store, read_object
from support import write_files
from users import User

import artsync
from artsync._errors import AuthenticationRequiredError
from artsync._storage.transfer_limits import MIB

EXPIRED_RESPONSE = make_error_response(400, "ExpiredToken")


def format_credentials(access_key):
    return f"[default]\naws_access_key_id={access_key}\naws_secret_access_key=secret\naws_session_token=token\n"


@pytest.fixture
def credentials_file(gateway, monkeypatch, tmp_path):
    path = tmp_path / "aws-credentials"
    path.write_text(format_credentials("OLD"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(path))
    return path


def expire_old_key_on_renewal(gateway, credentials_file):
    def intercept_request(request):
        is_expired = request.access_key == "OLD" and "OLD" not in credentials_file.read_text()
        return EXPIRED_RESPONSE if is_expired else None

    gateway.intercept = intercept_request


def test_run_archives_the_final_checkpoint_after_a_renewal(gateway, bucket, credentials_file):
    expire_old_key_on_renewal(gateway, credentials_file)
    user = User(bucket)
    script = f"mkdir run; echo weights > run/final.pt; sed -i.bak s/OLD/NEW/ {credentials_file}"
    user("run", "run", "--resume", "--", "sh", "-c", script)
    assert user("cat", "run", "final.pt").output == "weights\n"


def test_track_archives_the_final_checkpoint_after_a_renewal(gateway, bucket, credentials_file, monkeypatch):
    expire_old_key_on_renewal(gateway, credentials_file)
    monkeypatch.setenv("ARTSYNC_TO", bucket)
    with artsync.track("run", resume=True):
        write_files("run", {"final.pt": "weights"})
        credentials_file.write_text(format_credentials("NEW"))
    assert User(bucket)("cat", "run", "final.pt").output == "weights"


@pytest.mark.parametrize(
    "rejection",
    [EXPIRED_RESPONSE, make_error_response(403, "InvalidAccessKeyId"), make_error_response(403, "AccessDenied")],
)
def test_multipart_upload_continues_with_the_renewed_key(gateway, bucket, credentials_file, rejection):
    def intercept_request(request):
        if request.access_key == "OLD" and "partNumber=2" in request.path:
            credentials_file.write_text(format_credentials("NEW"))
            return rejection
        return None

    gateway.intercept = intercept_request
    content = make_random_bytes(8 * MIB + 100)
    store = open_store(bucket)
    assert read_object(store, store.write(make_upload("run.zip", content))) == content
    assert sum("partNumber=1" in request.path for request in gateway.requests) == 1


@pytest.mark.parametrize("interim_text", [format_credentials("OLD"), "", "[default]\naws_access_key_id=NEW\n", "[def"])
def test_late_or_partly_written_renewal_is_awaited(gateway, bucket, credentials_file, interim_text):
    clock = NoWaitClock(on_sleep=lambda: credentials_file.write_text(format_credentials("NEW")))
    store = open_store(bucket, clock=clock)
    assert store.list_objects() == []
    credentials_file.write_text(interim_text)
    gateway.intercept = lambda request: EXPIRED_RESPONSE if request.access_key == "OLD" else None
    assert store.list_objects() == []


def test_credential_process_is_run_again(gateway, bucket, credentials_file):
    def write_process_output(access_key):
        write_files(
            ".", {"keys.json": json.dumps({"Version": 1, "AccessKeyId": access_key, "SecretAccessKey": "secret"})}
        )

    credentials_file.write_text("")
    write_files(Path.home(), {".aws/config": "[default]\ncredential_process = cat keys.json\n"})
    write_process_output("OLD")
    store = open_store(bucket)
    write_process_output("NEW")
    gateway.intercept = lambda request: EXPIRED_RESPONSE if request.access_key == "OLD" else None
    assert store.list_objects() == []


@pytest.mark.parametrize("rejection", [EXPIRED_RESPONSE, make_error_response(403, "ExpiredToken")])
def test_expiry_on_a_head_request_is_named(gateway, bucket, credentials_file, rejection):
    store = open_store(bucket)
    part = store.write(make_upload("run.parts-0123abcd/1.zip", b"part"))
    gateway.intercept = lambda request: rejection
    with pytest.raises(AuthenticationRequiredError, match=r"have expired \(ExpiredToken"):
        store.stat(part.name, kind=part.kind)


def test_past_expiry_time_gives_exit_status_3(bucket, monkeypatch):
    monkeypatch.setenv("AWS_CREDENTIAL_EXPIRATION", "2020-01-01T00:00:00Z")
    write_files("run", {"final.pt": "weights"})
    for arguments in (["ls"], ["push", "run"]):
        assert "have expired" in User(bucket)(*arguments, status=3).output


def test_drive_uses_the_token_file_of_a_new_login(drive, monkeypatch):
    token_file = drive.directory / "user.json"
    store = open_store()
    first_version = store.write(make_upload("run.zip", b"one"))
    monkeypatch.setattr(sys.modules["fake_drive.api"], "REFRESH_TOKEN", "second-login")
    drive.api.tokens.clear()
    with pytest.raises(AuthenticationRequiredError, match="artsync login"):
        store.stat("run.zip")
    token_file.write_text(token_file.read_text().replace(REFRESH_TOKEN, "second-login"))
    assert read_object(store, store.write(make_upload("run.zip", b"two", replaced_object=first_version))) == b"two"


def test_track_on_drive_finds_a_new_login_in_the_config_directory(drive, monkeypatch):
    new_token = (drive.directory / "user.json").read_text().replace(REFRESH_TOKEN, "second-login")
    with artsync.track("run", resume=True):
        write_files("run", {"final.pt": "weights"})
        monkeypatch.setattr(sys.modules["fake_drive.api"], "REFRESH_TOKEN", "second-login")
        drive.api.tokens.clear()
        write_files(Path.home(), {".config/artsync/token.json": new_token})
    assert drive.list_paths() == ["artsync/run.zip"]
