"""An in-process transport to the fake Drive. It skips the proxy, TLS and HTTP, two thirds of a push's cost."""

import io
import json
import os
from urllib.parse import parse_qsl, unquote, urlsplit

import requests

from .api import DriveRequest, DriveResponse
from .errors import ApiError
from .server import HOSTS


def bypass_http(drive, monkeypatch):
    """Pass this process's requests directly to `drive`. Forks still use HTTP, as do requests under a fault."""
    send_http_request = requests.Session.request
    test_pid = os.getpid()

    def request(session, method, url, data=None, headers=None, **options):
        if os.getpid() != test_pid or urlsplit(url).netloc not in HOSTS or _needs_http(drive):
            return send_http_request(session, method, url, data=data, headers=headers, **options)
        return _handle_request(drive, method, urlsplit(url), headers, _encode_body(data))

    monkeypatch.setattr(requests.Session, "request", request)


def _encode_body(data):
    if isinstance(data, str):
        return data.encode()
    if isinstance(data, bytes):
        return data
    return b"".join(data or ())


def _needs_http(drive):
    server = drive.server
    settings = drive.settings
    is_shaped = settings.mbps or settings.stream_mbps or settings.latency_ms
    return server.faults or server.sticky_faults or server.transfer_trigger or is_shaped


def _handle_request(drive, method, url, headers, body):
    request_headers = {name.lower(): value for name, value in headers.items()} | {"content-length": str(len(body))}
    request = DriveRequest(
        method, f"https://{url.netloc}", unquote(url.path), dict(parse_qsl(url.query)), request_headers, iter([body])
    )
    drive.server.take_fault(request)  # There is none, but this counts the request.
    drive.server.transfer("bytes_up", len(body))
    try:
        reply = drive.api.handle(request)
    except ApiError as error:
        reply = DriveResponse(error.status, error.body())
    content = (json.dumps(reply.json) if isinstance(reply.json, dict) else reply.json or "").encode()
    if reply.content:
        path, offset, length = reply.content
        with path.open("rb") as file:
            content = os.pread(file.fileno(), length, offset)
        drive.server.transfer("bytes_down", length)
    response = requests.Response()
    response.status_code = reply.status
    response.raw = io.BytesIO(content)
    response.headers.update(reply.headers)
    return response
