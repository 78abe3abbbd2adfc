"""An S3 server on 127.0.0.1, in a temporary directory: SeaweedFS, or moto if that is not installed."""

import hashlib
import hmac
import http.client
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import ExitStack, closing, suppress
from pathlib import Path

HOST = "127.0.0.1"
REGION = "us-east-1"
WEED_PATH = shutil.which("weed")
SERVER_DESCRIPTION = "SeaweedFS" if WEED_PATH else "moto, since SeaweedFS's weed is not on the PATH"
COMPONENTS = ("s3", "master", "volume", "filer")  # Each has an HTTP port and a gRPC port.
# moto checks a condition and then writes, so it gets one request at a time.
_MOTO_SCRIPT = """
import sys, threading
from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import run_simple

app, lock = create_backend_app("s3"), threading.Lock()

def handle_serially(*request):
    with lock:
        return app(*request)

run_simple(sys.argv[1], int(sys.argv[2]), handle_serially, threaded=True)
"""


class S3Server:
    """`with S3Server() as s3:` gives the empty bucket `s3.bucket`, and in `s3.env` what a client needs."""

    bucket = "artsync-test"

    def __init__(self, timeout: float = 60) -> None:
        self._timeout = timeout
        self._key = secrets.token_hex(10)
        self._secret = secrets.token_hex(20)

    def __enter__(self) -> S3Server:
        for _ in range(2):
            try:
                return self._start()
            except ChildProcessError as error:  # Another process can take a port between its choice and its use.
                warnings.warn(f"Trying again. {error}", stacklevel=1)
        return self._start()

    def _start(self) -> S3Server:
        with ExitStack() as stack:
            home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="s3-")))
            ports = _find_free_ports([f"{component}.port{kind}" for component in COMPONENTS for kind in ("", ".grpc")])
            self.port = ports["s3.port"]
            self._address = f"{HOST}:{self.port}"
            for component in COMPONENTS:  # No flag moves these sockets, and a killed server leaves them.
                socket_path = Path(f"/tmp/seaweedfs-{component}-grpc-{ports[f'{component}.port.grpc']}.sock")
                stack.callback(socket_path.unlink, missing_ok=True)
            with (home / "log").open("wb") as log:
                process = subprocess.Popen(
                    self._build_command(home, ports),
                    cwd=home,
                    env={"HOME": str(home), "TMPDIR": str(home), "AWS_EC2_METADATA_DISABLED": "true"},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )
            stack.callback(process.wait)
            stack.callback(process.kill)  # Its data is thrown away, so there is nothing to flush.
            deadline = time.monotonic() + self._timeout
            while not self._try_create_bucket():
                if process.poll() is not None or time.monotonic() > deadline:
                    log_tail = (home / "log").read_text(errors="replace").partition("\ngoroutine ")[0][-2000:]
                    raise ChildProcessError(f"The S3 server did not start:\n{log_tail}")
                time.sleep(0.1)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def env(self) -> dict[str, str]:
        return {
            "AWS_ENDPOINT_URL": f"http://{self._address}",
            "AWS_ACCESS_KEY_ID": self._key,
            "AWS_SECRET_ACCESS_KEY": self._secret,
            "AWS_REGION": REGION,
            "AWS_DEFAULT_REGION": REGION,  # The one that boto3 reads.
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def _build_command(self, home: Path, ports: dict[str, int]) -> list[str]:
        if not WEED_PATH:
            return [sys.executable, "-c", _MOTO_SCRIPT, HOST, str(self.port)]
        keys = {"accessKey": self._key, "secretKey": self._secret}
        identity = {"name": "test", "credentials": [keys], "actions": ["Admin"]}
        (home / "s3.json").write_text(json.dumps({"identities": [identity]}))
        return [
            os.path.abspath(WEED_PATH),
            "server",
            f"-dir={home}",
            f"-ip={HOST}",
            f"-ip.bind={HOST}",
            "-master.telemetry=false",
            "-master.peers=none",
            "-master.volumeSizeLimitMB=1024",
            "-volume.max=1000",  # Each bucket takes several.
            "-filer.localSocket=filer.sock",
            "-s3",
            "-s3.config=s3.json",
            "-s3.localSocket=s3.sock",
            "-s3.port.iceberg=0",
            *(f"-{name}={port}" for name, port in ports.items()),
        ]

    def _try_create_bucket(self) -> bool:
        """Create the bucket, and return whether it accepts writes. The server responds before it can store data."""
        probe = f"/{self.bucket}/ready"
        with suppress(OSError, http.client.HTTPException):
            return (
                self._send("PUT", f"/{self.bucket}") in (200, 409)
                and self._send("PUT", probe, bytes(4096)) == 200
                and self._send("DELETE", probe) == 204
            )
        return False

    def _send(self, method: str, path: str, body: bytes = b"") -> int:
        """Send one request, signed with Signature Version 4, and return its status."""
        now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        scope = f"{now[:8]}/{REGION}/s3/aws4_request"
        digest = hashlib.sha256(body).hexdigest()
        headers = {"host": self._address, "x-amz-content-sha256": digest, "x-amz-date": now}
        names = ";".join(headers)
        request = "\n".join(
            [method, path, "", *(f"{key}:{value}" for key, value in headers.items()), "", names, digest]
        )
        text = "\n".join(["AWS4-HMAC-SHA256", now, scope, hashlib.sha256(request.encode()).hexdigest()])
        signature = f"AWS4{self._secret}".encode()
        for step in [*scope.split("/"), text]:
            signature = hmac.digest(signature, step.encode(), "sha256")
        headers["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={self._key}/{scope}, SignedHeaders={names}, Signature={signature.hex()}"
        )
        with closing(http.client.HTTPConnection(self._address, timeout=30)) as connection:
            connection.request(method, path, body, headers)
            return connection.getresponse().status


def _find_free_ports(names: list[str]) -> dict[str, int]:
    with ExitStack() as stack:
        return {name: stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for name in names}
