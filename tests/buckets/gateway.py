"""A proxy in front of the test's S3 server, which records requests and simulates faults and other servers."""

import http.client
import os
import re
import threading
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import boto3
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from buckets.server import HOST, REGION

_UNFORWARDED_HEADERS = {
    "authorization",
    "host",
    "expect",
    "x-amz-date",
    "x-amz-content-sha256",
    "content-length",
    "x-amz-security-token",
}


@dataclass
class S3Request:
    """A request as the client sent it."""

    method: str
    path: str
    headers: dict
    body: bytes
    access_key: str = ""  # As the client signed it. The gateway signs again with the server's own key.

    @property
    def is_part_upload(self):
        return "partNumber=" in self.path and bool(self.body)

    @property
    def is_completion(self):
        return self.method == "POST" and "uploadId=" in self.path

    @property
    def is_abort(self):
        return self.method == "DELETE" and "uploadId=" in self.path

    @property
    def is_upload_listing(self):
        return self.method == "GET" and "?uploads" in self.path

    @property
    def is_object_creation(self):
        is_put_object = self.method == "PUT" and "uploadId=" not in self.path
        return is_put_object or (self.method == "POST" and "?uploads" in self.path)

    @property
    def is_record_write(self):
        return self.method == "PUT" and self.path.endswith(".json")


def make_error_response(status, code, extra_xml=""):
    """Return an S3 error response with the HTTP `status`, the error `code` and `extra_xml` in its body."""
    return status, {}, f"<Error><Code>{code}</Code><Message>No</Message>{extra_xml}</Error>".encode()


class Gateway:
    """The proxy. `intercept` may modify each request, or return a status, headers and a body in its place."""

    def __init__(self, destination):
        self.bucket, _, self.prefix = destination.removeprefix("s3://").partition("/")
        self.requests = []
        self.intercept = lambda request: None
        self._upstream = os.environ["AWS_ENDPOINT_URL"]
        self._credentials = os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
        self._server = ThreadingHTTPServer((HOST, 0), _Handler, bind_and_activate=False)
        self._server.gateway = self
        self._server.request_queue_size = 128
        self._server.handle_error = lambda *_: None  # A client that is killed disconnects in mid-request.
        self._server.server_bind()
        self._server.server_activate()
        self.url = f"http://{HOST}:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def forward(self, request):
        """Sign `request` and send it to the server. Return the status, the headers and the body."""
        signed = AWSRequest(request.method, self._upstream + request.path, request.headers, request.body)
        S3SigV4Auth(Credentials(*self._credentials), "s3", REGION).add_auth(signed)
        with closing(http.client.HTTPConnection(self._upstream.removeprefix("http://"))) as connection:
            connection.request(request.method, request.path, request.body, dict(signed.headers))
            response = connection.getresponse()
            return response.status, {name.lower(): value for name, value in response.getheaders()}, response.read()

    @cached_property
    def s3(self):
        """A boto3 client that bypasses the proxy."""
        return boto3.Session(*self._credentials, region_name=REGION).client("s3", endpoint_url=self._upstream)

    def get_object_arguments(self, name):
        """Return the Bucket and Key arguments of boto3 for the object `name`."""
        return {"Bucket": self.bucket, "Key": f"{self.prefix}/{name}"}

    def list_objects(self):
        """Return the size of each object, by its key below the prefix."""
        entries = self.s3.list_objects_v2(Bucket=self.bucket, Prefix=f"{self.prefix}/").get("Contents", [])
        return {
            entry["Key"].removeprefix(f"{self.prefix}/"): entry["Size"] for entry in entries if entry["Key"][-1] != "/"
        }

    def list_uploads(self):
        """Return the keys, below the prefix, of the unfinished multipart uploads."""
        entries = self.s3.list_multipart_uploads(Bucket=self.bucket, Prefix=f"{self.prefix}/").get("Uploads", [])
        return [entry["Key"].removeprefix(f"{self.prefix}/") for entry in entries]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def proxy_request(self):
        gateway = self.server.gateway
        size = int(self.headers.get("Content-Length", 0))
        headers = {
            name.lower(): value for name, value in self.headers.items() if name.lower() not in _UNFORWARDED_HEADERS
        }
        credential = re.search(r"Credential=([^/]+)", self.headers.get("Authorization", ""))
        request = S3Request(
            self.command, self.path, headers, self.rfile.read(size), credential[1] if credential else ""
        )
        if len(request.body) < size:
            raise ConnectionError
        gateway.requests.append(request)
        status, headers, body = gateway.intercept(request) or gateway.forward(request)
        self.send_response_only(status)
        for name, value in ({"content-length": len(body)} | headers).items():
            if name not in ("transfer-encoding", "connection"):
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
            self.close_connection = len(body) < int(headers.get("content-length", 0))

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = proxy_request

    def log_message(self, *_):
        pass
