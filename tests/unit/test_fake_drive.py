"""FakeDrive rejects the requests that Drive rejects. The tests that use it depend on that strictness."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from fake_drive.api import REFRESH_TOKEN, DriveRequest

pytestmark = pytest.mark.real_https


@pytest.fixture
def send_request(drive):
    """Return a function that sends an authorized request to the fake Drive's files endpoint."""
    with requests.Session() as session:
        grant = session.post("https://oauth2.googleapis.com/token", {"refresh_token": REFRESH_TOKEN}).json()
        session.headers["Authorization"] = f"Bearer {grant['access_token']}"
        yield lambda method, path, body=None: session.request(
            method, f"https://www.googleapis.com/drive/v3/files/{path}", json=body
        )


@pytest.fixture
def file_id(drive):
    return drive.create_file("a", b"first", appProperties={"client": "first"})["id"]


@pytest.mark.parametrize(
    ("role", "can_trash", "can_delete"),
    [("organizer", True, True), ("fileOrganizer", True, False), ("writer", False, False)],
)
def test_role_permissions_match_reported_capabilities(drive, send_request, file_id, role, can_trash, can_delete):
    drive.settings.role = role
    capabilities = send_request("GET", f"{file_id}?fields=capabilities").json()["capabilities"]
    assert capabilities["canTrash"] == can_trash
    assert capabilities["canDelete"] == can_delete
    assert send_request("PATCH", file_id, {"trashed": True}).ok == can_trash
    assert send_request("DELETE", file_id).ok == can_delete


def test_app_properties_are_private_to_each_oauth_client(drive, send_request, file_id):
    drive.switch_client()
    assert send_request("GET", f"{file_id}?fields=appProperties").json() == {}
    send_request("PATCH", file_id, {"appProperties": {"client": "second"}})
    drive.switch_client()
    assert send_request("GET", f"{file_id}?fields=appProperties").json() == {"appProperties": {"client": "first"}}


def test_writes_above_the_rate_limit_are_rejected(drive, send_request, file_id):
    drive.settings.writes_per_second = 4
    for second, expected_count in enumerate([11, 4]):
        drive.api.monotonic = lambda second=second: second
        responses = [send_request("PATCH", file_id, {"starred": True}) for _ in range(12)]
        assert sum(response.ok for response in responses) == expected_count


def test_stalled_request_body_does_not_block_other_clients(drive, send_request, file_id):
    def generate_body():
        assert pool.submit(send_request, "GET", file_id).result(timeout=20).ok
        yield b'{"name": "b"}'

    headers = {"authorization": f"Bearer {next(iter(drive.api.tokens))}"}
    with ThreadPoolExecutor() as pool:
        drive.api.handle(DriveRequest("PATCH", "", f"/drive/v3/files/{file_id}", {}, headers, generate_body()))
    assert drive.list_paths() == ["b"]


def test_only_pinned_revisions_persist_are_readable_and_use_quota(drive, send_request, file_id):
    drive.update_file("a", b"second")
    drive.update_file("a", b"third")
    revision_path = f"{file_id}/revisions/{drive.list_revisions('a')[0]['id']}"
    assert send_request("GET", f"{revision_path}?alt=media").status_code == 403
    assert drive.store.get_used_bytes() == 5

    assert send_request("PATCH", revision_path, {"keepForever": True}).ok
    assert send_request("PATCH", revision_path, {"keepForever": False}).status_code == 400
    drive.expire_revisions()
    assert len(drive.list_revisions("a")) == 2
    assert send_request("GET", f"{revision_path}?alt=media").content == b"first"
    assert drive.store.get_used_bytes() == 10
