"""Handling of Drive's errors, limits and eventual consistency."""

import logging
import shutil
import stat
from functools import partial
from pathlib import Path

import pytest
from fake_drive import FOLDER_MIME_TYPE, SHARED_DRIVE_URL
from support import MB, InProcessClient, append_text, hash_files, make_random_bytes, make_run, wait_until, write_files

from artsync._destination import DriveDestination, parse_destination
from artsync._errors import ArtsyncError, AuthenticationRequiredError, RefusedError, UnavailableError
from artsync._state import StateCache
from artsync._storage.base import UploadRequest
from artsync._storage.drive.auth import load_identity
from artsync._storage.drive.client import DriveClient
from artsync._storage.drive.store import DriveStore
from artsync._storage.drive.transport import Transport
from artsync._storage.drive.upload_buffer import MAX_BUFFER_BYTES
from artsync._storage.transfer_limits import MIB

pytestmark = pytest.mark.real_https

TRANSIENT_FAULTS = {
    "500": {"do": "error", "status": 500},
    "plain 503": {"do": "error", "status": 503, "plain": True},
    "403 rate": {"do": "error", "status": 403, "reason": "userRateLimitExceeded"},
    "429": {"do": "error", "status": 429, "reason": "rateLimitExceeded"},
    "401": {"do": "error", "status": 401, "reason": "authError"},
    "cut": {"do": "cut"},
    "lost reply": {"do": "lose-reply"},
    "closed when idle": {"do": "close"},
}


def make_large_run(size=14 * MB):
    return make_run(steps=(1,), size=size)


@pytest.mark.parametrize("fault", TRANSIENT_FAULTS)
def test_transient_fault_on_any_request_type_is_retried(drive_client, drive, fault):
    """Each request type fails twice, in a create, an update with a carried-over file, a pull and a dated copy."""
    request_types = ["list", "get", "write", "start", "chunk", "probe", "download"]
    if fault not in ("401", "403 rate"):
        request_types.append("token")

    def inject_faults():
        drive.set_faults(
            *({"on": request_type, "times": 2} | TRANSIENT_FAULTS[fault] for request_type in request_types)
        )

    # Only a dropped connection depends on the number of bytes in flight.
    run = make_large_run() if fault == "cut" else make_large_run(5 * MB)
    inject_faults()
    assert drive_client.push(run).action == "created"

    original_hashes = hash_files(run)
    (run / "ckpt-1.pt").unlink()
    write_files(run, {"notes": "1"})
    inject_faults()
    assert drive_client.push(run).action == "updated"

    inject_faults()
    assert drive_client.restore_hashes() == original_hashes | hash_files(run)

    shutil.rmtree(run)
    inject_faults()
    drive_client.push(make_run(seed=1))
    assert len(drive.list_paths()) == 2
    assert drive.list_paths(folders=True) == ["artsync"]


@pytest.mark.parametrize("skip", [0, 1])
@pytest.mark.parametrize("fault_name", ["keep-less", "lose-reply", "expire-token", "expire-upload", "lose-and-expire"])
@pytest.mark.default_cases("keep-less-0", "lose-reply-1", "expire-token-0", "expire-upload-1", "lose-and-expire-1")
def test_upload_recovers_from_a_fault_at_any_chunk(drive_client, drive, fault_name, skip):
    chunk_faults = {
        "keep-less": {"do": "keep-less"},
        "lose-reply": {"do": "lose-reply"},
        "expire-token": {"before": drive.api.tokens.clear},
        "expire-upload": {"before": drive.store.uploads.clear},
        "lose-and-expire": {"do": "lose-reply"},
    }
    run = make_large_run(9 * MB)
    for expected_action in ("created", "updated"):
        append_text(run / "train.log", "more")
        drive.stats.clear()
        faults = [{"on": "chunk", "skip": skip} | chunk_faults[fault_name]]
        if fault_name == "lose-and-expire":
            faults.append({"on": "probe", "before": drive.store.uploads.clear})
        drive.set_faults(*faults)
        assert drive_client.push(run).action == expected_action
        assert drive.stats["faults"]
        assert drive_client.restore_hashes() == hash_files(run)
        assert drive.list_paths() == ["artsync/run.zip"]


def test_fault_after_sent_bytes_were_evicted_replays_the_stream(drive_client, drive):
    block = make_random_bytes(MIB)
    block_counts = []  # One count for each time that the stream is generated.

    def generate_blocks():
        block_counts.append(0)
        for index in range(300):
            block_counts[-1] += 1
            yield bytes([index % 256]) + block

    # The second chunk fills the buffer, so the stream can only advance by evicting the bytes that were sent.
    drive.set_faults(
        {"on": "chunk", "after": lambda: wait_until(lambda: block_counts[0] > MAX_BUFFER_BYTES // MIB)},
        {"on": "chunk", "do": "keep-less"},
    )
    object_info = drive_client.create_context().store.write(UploadRequest("large", generate_blocks))
    assert object_info.size == 300 * (MIB + 1)
    assert len(block_counts) == 2
    assert drive.stats["start"] == 1


def test_read_ahead_is_limited_to_max_buffered_bytes(drive_client):
    sent_bytes = 0
    read_ahead_sizes = []

    def record_progress(position, size):
        nonlocal sent_bytes
        sent_bytes = position

    def generate_blocks():
        for index in range(40):
            read_ahead_sizes.append(index * MIB - sent_bytes)
            yield bytes([index]) * MIB

    upload = UploadRequest("a", generate_blocks, on_progress=record_progress, max_buffered_bytes=8 * MIB)
    assert drive_client.create_context().store.write(upload).size == 40 * MIB
    assert max(read_ahead_sizes) <= 8 * MIB


def test_stalled_request_times_out_and_is_retried(drive, drive_client):
    transport = Transport(load_identity(drive.directory / "user.json"), drive_client.clock, timeout_seconds=0.5)
    store = DriveStore(DriveClient(transport), DriveDestination("root"), StateCache())
    drive.set_faults({"on": "list", "do": "stall"}, {"on": "chunk", "do": "stall"})
    assert store.stat("a") is None
    assert store.write(UploadRequest("a", lambda: (block for block in [bytes(MB)]))).size == MB
    assert drive.stats["faults"] == 2


def test_retries_are_bounded_and_respect_retry_after(drive_client, drive):
    drive.set_faults({"on": "chunk", "do": "error", "status": 503, "times": 99})
    with pytest.raises(ArtsyncError, match="503"):
        run = make_large_run(MB)
        drive_client.push(run)
    assert drive.stats["chunk"] == 8
    drive.set_faults({"on": "chunk", "do": "error", "status": 429, "retry_after": 200, "times": 99})
    with pytest.raises(UnavailableError, match="429"):
        drive_client.push(run)
    assert drive_client.clock.sleep_durations[-1] == 200
    assert drive.stats["chunk"] == 10


def test_upload_url_is_not_logged_and_is_stored_privately(drive_client, drive, caplog):
    caplog.set_level(logging.DEBUG, "artsync")
    drive.set_faults({"on": "chunk,probe", "do": "lose-reply", "times": 99})
    with pytest.raises(UnavailableError, match="Cannot reach") as raised:
        drive_client.push(make_large_run())
    assert "upload_id" not in caplog.text + str(raised.value)
    [session_path] = Path.home().rglob("uploads/*.json")
    assert stat.S_IMODE(session_path.stat().st_mode) == 0o600


def test_search_lag_creates_no_duplicates(drive_client, drive, switch_home):
    drive.settings.list_lag_seconds = 600
    run = make_run()
    drive_client.push(run, name="a/run.zip")
    drive_client.push(make_run("other"), name="a/other.zip")
    assert drive_client.restore_hashes("a/run") == hash_files(run)
    switch_home()
    append_text(run / "train.log", "more")
    assert drive_client.push(run).action == "updated"
    drive_client.push(make_run("third"), name="a/third.zip")
    assert drive.list_paths(folders=True) == ["artsync", "artsync/a"]
    assert len(drive.list_paths()) == 3


def test_sync_tolerates_short_pages_empty_pages_and_missing_sha256(drive_client, drive):
    vars(drive.settings).update(page_cap=2, empty_first_page=True, sha256=False)
    for index in range(5):
        make_run(f"runs/{index}")
    assert set(drive_client.sync_actions().values()) == {"created"}
    assert set(drive_client.sync_actions().values()) == {"unchanged"}
    assert len(drive_client.list_archives()) == 5


def test_items_with_the_same_name_and_another_mime_type_are_not_modified(drive_client, drive):
    drive.create_file("artsync", b"a file, not the folder")
    folder = drive.create_file("artsync", mimeType=FOLDER_MIME_TYPE)
    kinds = ("folder", "shortcut", "document")
    contentless_items = [
        drive.create_file("run.zip", parent=folder, mimeType=f"application/vnd.google-apps.{kind}") for kind in kinds
    ]
    run = make_run()
    assert drive_client.push(run).action == "created"
    assert drive_client.restore_hashes() == hash_files(run)
    assert not any("md5Checksum" in item for item in contentless_items)


@pytest.mark.parametrize("path", ["artsync/run.zip", "artsync"])
def test_trashed_archive_is_created_again(drive_client, drive, path):
    drive_client.push(make_run())
    drive.update_file(path, trashed=True)
    assert drive_client.sync_actions() == {"run": "created"}
    assert drive.list_paths() == ["artsync/run.zip"]


def test_folder_trashed_during_an_upload_is_created_again(drive_client, drive):
    drive.set_faults({"on": "chunk", "before": lambda: drive.update_file("artsync", trashed=True)})
    assert drive_client.push(make_run()).action == "created"
    assert drive.list_paths() == ["artsync/run.zip"]


def test_duplicate_names_warn_on_pull_and_block_clean(drive_client, drive, caplog):
    run = make_run()
    drive_client.push(run)
    duplicate_folder = drive.create_file("artsync", mimeType=FOLDER_MIME_TYPE)
    drive.create_file("run.zip", b"newer", duplicate_folder)
    drive.create_file("other.zip", drive.get_blob_path("artsync/run.zip").read_bytes(), duplicate_folder)
    assert drive_client.restore_hashes() == drive_client.restore_hashes("other") == hash_files(run)
    assert "duplicate folders" in caplog.text
    assert "duplicate files" in caplog.text
    assert "only if this warning persists" in caplog.text
    with pytest.raises(RefusedError, match="duplicate"):
        drive_client.clean(run)


@pytest.mark.parametrize(
    ("reason", "fix"),
    [
        ("storageQuotaExceeded", "Free space"),
        ("accessNotConfigured", "Enable it"),
        ("insufficientFilePermissions", "edit access"),
        ("insufficientPermissions", "artsync login"),
        ("dailyLimitExceeded", "24 hours"),
    ],
)
@pytest.mark.parametrize("request_type", ["start", "chunk"])
def test_permanent_error_is_not_retried_and_names_the_fix(drive_client, drive, reason, fix, request_type):
    drive.set_faults({"on": request_type, "do": "error", "status": 403, "reason": reason})
    with pytest.raises(ArtsyncError, match=f"{reason}.*{fix}"):
        drive_client.push(make_large_run(MB) if request_type == "chunk" else make_run())
    assert drive_client.clock.sleep_durations == []


def test_upload_above_the_quota_is_aborted_early(drive_client, drive):
    vars(drive.settings).update(quota_bytes=MB, mbps=40)
    with pytest.raises(ArtsyncError, match="Drive is full"):
        drive_client.push(make_large_run(40 * MB))
    assert drive.stats["bytes_up"] < 20 * MB


def test_revoked_token_requires_a_login_without_retries(drive_client, drive):
    drive.api.revoked = True
    with pytest.raises(AuthenticationRequiredError, match=r"invalid_grant.*artsync login.*7 days"):
        drive_client.push(make_run())
    assert drive.stats["token"] == 1


def test_daily_upload_quota_sets_retry_after(drive_client, drive):
    drive.set_faults({"on": "start", "do": "error", "status": 403, "reason": "userRateLimitExceeded", "times": 99})
    with pytest.raises(UnavailableError, match="750 GB") as raised:
        drive_client.push(make_run())
    assert raised.value.retry_after_seconds == 3600


@pytest.mark.parametrize("discard_state", [False, True])
def test_checksum_mismatch_fails_and_the_next_push_repairs_it(drive_client, drive, switch_home, discard_state):
    drive.set_faults({"on": "chunk", "do": "corrupt"})
    with pytest.raises(ArtsyncError, match="checksum"):
        run = make_run()
        drive_client.push(run)
    if discard_state:
        switch_home()
        shutil.rmtree(run / ".artsync")
    assert drive_client.push(run).action == "updated"
    assert drive_client.restore_hashes() == hash_files(run)
    assert drive.list_paths() == ["artsync/run.zip"]


def test_offloaded_files_survive_corrupt_updates(drive_client, drive, switch_home):
    run = make_run()
    drive_client.push(run)
    expected_hashes = hash_files(run)
    drive_client.clean(run, keep_last=1)
    write_files(run, {"notes": "1"})
    for _ in range(2):
        drive.set_faults({"on": "chunk", "do": "corrupt"})
        with pytest.raises(ArtsyncError, match="checksum"):
            drive_client.push(run)
        switch_home()
        assert drive_client.restore_hashes() == expected_hashes
    revisions = drive.store.revisions[drive.get_file("artsync/run.zip")["id"]]
    assert revisions[0]["keepForever"]
    drive_client.push(run)
    assert drive_client.restore_hashes() == expected_hashes | hash_files(run)
    assert drive.list_paths() == ["artsync/run.zip"]
    assert not any(revision["keepForever"] for revision in revisions)


def test_revision_pinned_by_the_user_stays_pinned(drive_client, drive):
    run = make_run()
    drive_client.push(run)
    revisions = drive.store.revisions[drive.get_file("artsync/run.zip")["id"]]
    revisions[0]["keepForever"] = True
    (run / "ckpt-1.pt").unlink()
    drive_client.push(write_files(run, {"notes": "1"}))
    assert [revision["keepForever"] for revision in revisions] == [True, False]


def test_archive_replaced_during_an_upload_is_not_overwritten(drive_client, drive):
    run = make_large_run()
    drive_client.push(run)
    append_text(run / "train.log", "more")
    drive.set_faults({"on": "chunk", "after": lambda: drive.update_file("artsync/run.zip", b"concurrent")})
    with pytest.raises(RefusedError, match="replaced"):
        drive_client.push(run)
    assert drive.get_blob_path("artsync/run.zip").read_bytes() == b"concurrent"


def test_404_under_the_file_scope_suggests_full_access(drive):
    folder = drive.create_file("hidden", mimeType=FOLDER_MIME_TYPE)
    drive.store.hidden_ids.add(folder["id"])
    with pytest.raises(UnavailableError, match="--full-access"):
        InProcessClient(to=DriveDestination(folder["id"])).push(make_run())


def test_service_account_can_push_only_to_a_shared_drive(drive):
    credentials_path = str(drive.write_service_account())
    run = make_run()
    for destination in (
        DriveDestination("root", ("artsync",)),
        DriveDestination(drive.create_file("shared", mimeType=FOLDER_MIME_TYPE)["id"]),
    ):
        with pytest.raises(UnavailableError, match=r"no storage.*shared drive"):
            InProcessClient(credentials=credentials_path, to=destination).push(run)
    assert (
        InProcessClient(credentials=credentials_path, to=parse_destination(SHARED_DRIVE_URL, Path())).push(run).action
        == "created"
    )


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "HTTPLIB2_CA_CERTS"])
def test_each_ca_variable_is_honoured(drive_client, drive, monkeypatch, variable):
    monkeypatch.delenv("SSL_CERT_FILE")
    monkeypatch.delenv("REQUESTS_CA_BUNDLE")
    with pytest.raises(UnavailableError, match="not trusted"):
        drive_client.list_archives()
    monkeypatch.setenv(variable, str(drive.directory / "ca.pem"))
    assert drive_client.list_archives() == []


def test_netrc_file_does_not_replace_the_token(drive_client):
    write_files(Path.home(), {".netrc": "default login me password secret"})
    assert drive_client.list_archives() == []


def test_index_corrupted_in_transit_loses_no_files(drive_client, drive):
    run = make_run()
    drive_client.push(run)
    original_hashes = hash_files(run)
    blob_path = drive.get_blob_path("artsync/run.zip")
    valid_content = blob_path.read_bytes()
    (run / "ckpt-3.pt").unlink()
    drive.set_faults(
        {"on": "download", "before": partial(blob_path.write_bytes, bytes(len(valid_content)))},
        {"on": "download", "before": partial(blob_path.write_bytes, valid_content)},
    )
    drive_client.push(write_files(run, {"notes": "1"}))
    assert drive_client.restore_hashes() == original_hashes | hash_files(run)
    assert drive.list_paths() == ["artsync/run.zip"]
