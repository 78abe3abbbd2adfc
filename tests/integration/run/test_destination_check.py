"""A destination that rejects writes prevents the start of a trainer. A transient failure is only a warning."""

import threading
from pathlib import Path

import pytest
from buckets.gateway import make_error_response
from fake_drive.store import SHARED_DRIVE_ID
from support import InProcessClient, make_run, wait_until, write_files
from users import User

import artsync
from artsync._destination import parse_destination
from artsync._service import preflight
from artsync._sync.archive_resolver import ArchiveResolver

TRAINER = ("--", "touch", "started")


def reject_conditional_writes(request):
    if request.method == "PUT" and "if-none-match" in request.headers:
        return make_error_response(501, "NotImplemented")
    return None


def deny_writes(request):
    if request.method in ("GET", "HEAD"):
        return None
    return make_error_response(403, "AccessDenied")


def assert_start_is_refused(user, expected_message):
    result = user("run", "run", "--resume", *TRAINER, status=1)
    output = " ".join(result.output.split())
    assert "trainer was not started" in output
    assert expected_message in output
    assert not Path("started").exists()


@pytest.mark.parametrize(
    ("interceptor", "expected_message"),
    [(reject_conditional_writes, "conditional writes"), (deny_writes, "s3:PutObject")],
)
def test_bucket_that_rejects_writes_prevents_start(gateway, bucket, monkeypatch, interceptor, expected_message):
    user = User(bucket)
    user("push", make_run())  # Caches a successful probe.
    gateway.intercept = interceptor
    assert_start_is_refused(user, expected_message)
    monkeypatch.setenv("ARTSYNC_TO", bucket)
    with pytest.raises(artsync.ArtsyncError, match=expected_message), artsync.track("run"):
        pytest.fail("The training block was entered.")


def test_drive_folder_without_edit_access_prevents_start(drive, monkeypatch):
    render_file = drive.store.render_file
    monkeypatch.setattr(
        drive.store, "render_file", lambda file: render_file(file) | {"capabilities": {"canAddChildren": False}}
    )
    assert_start_is_refused(User(f"https://drive.google.com/drive/folders/{SHARED_DRIVE_ID}"), "edit access")


def test_local_destination_that_is_a_file_prevents_start():
    write_files(".", {"nas": "not a directory"})
    output = User(Path("nas").absolute())("run", "run", *TRAINER, status=1).output
    assert "trainer was not started" in output
    assert not Path("started").exists()


def test_outage_is_reported_and_training_starts(gateway, bucket):
    def fail_until_trainer_starts(request):
        return None if Path("started").exists() else make_error_response(503, "SlowDown")

    gateway.intercept = fail_until_trainer_starts
    user = User(bucket)
    assert "Training goes on" in user("run", make_run(), *TRAINER).output
    assert user.list_archives() == ["run"]


def test_missing_key_detected_after_timeout_is_a_warning(gateway, bucket, key_file, monkeypatch, caplog):
    client = InProcessClient(to=parse_destination(bucket, Path()))
    client.settings["key_file"] = key_file
    client.push(make_run("runs/old"))
    client.settings["key_file"] = None
    response_gate = threading.Event()

    def delay_response(request):
        response_gate.wait()

    gateway.intercept = delay_response
    monkeypatch.setattr(preflight, "CHECK_TIMEOUT_SECONDS", 0)
    run_directory = make_run("runs/new")
    resolver = ArchiveResolver(run_directory, [], None, is_resuming=False)
    try:
        preflight.check_before_training(client.create_context(), run_directory, resolver)
    finally:
        response_gate.set()
    wait_until(lambda: "Training goes on" in caplog.text)
    assert "key_file = none" in caplog.text
