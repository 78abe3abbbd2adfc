"""A strict fake of Google Drive, on loopback.

It is an HTTPS proxy that answers for Google's hosts itself and forwards nothing, so clients run unchanged, with
their real URLs, given only `env`. It follows Google's documentation, and has not been compared with live Drive.

A fault is a dict. `on` names the kinds of request: token, list, get, write, start, chunk, probe, download. `do` is
error (with status, reason, message, retry_after, plain), cut, lose-reply, keep-less, corrupt, stall or close.
`before` and `after` are called around the request. `skip` lets some requests pass first; `times` is 1 by default.
`path` limits it to requests whose path has this text. With `sticky`, the upload that was hit always repeats it.
An upload in one request counts as a start and as a chunk.
"""

import json
import ssl
import threading
from functools import cache

import trustme
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from .api import REFRESH_TOKEN, DriveApi
from .server import HOSTS, DriveServer
from .store import FOLDER_MIME_TYPE, SHARED_DRIVE_ID, SHORTCUT_MIME_TYPE, Blob, DriveState

__all__ = ["FOLDER_MIME_TYPE", "SHARED_DRIVE_ID", "SHARED_DRIVE_URL", "FakeDrive"]

SHARED_DRIVE_URL = f"https://drive.google.com/drive/folders/{SHARED_DRIVE_ID}"
_ALL_DRIVES = {"supportsAllDrives": "true"}
_CLIENT = {"client_id": "id", "client_secret": "secret", "token_uri": "https://oauth2.googleapis.com/token"}


@cache
def _create_tls_context():
    authority = trustme.CA()
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(*HOSTS).configure_cert(tls)
    tls.maximum_version = ssl.TLSVersion.TLSv1_2  # With this curve, a handshake costs half as much.
    tls.set_ecdh_curve("prime256v1")
    return authority, tls


class FakeDrive:
    """The server and its state, kept in `directory`. `settings` are fields of DriveSettings."""

    def __init__(self, directory, **settings):
        self.directory = directory
        (directory / "blobs").mkdir(parents=True)
        self.store = DriveState(directory / "blobs")
        self.api = DriveApi(self.store)
        self.settings = self.store.settings
        vars(self.settings).update(settings)
        authority, tls = _create_tls_context()
        authority.cert_pem.write_to_path(directory / "ca.pem")
        self.server = DriveServer(self.api, tls)
        self.stats = self.server.stats
        user = self._write_json("user.json", {"type": "authorized_user", "refresh_token": REFRESH_TOKEN, **_CLIENT})
        self.env = {
            **dict.fromkeys(("HTTPS_PROXY", "https_proxy"), f"http://127.0.0.1:{self.server.server_port}"),
            **dict.fromkeys(("NO_PROXY", "no_proxy"), "127.0.0.1,localhost"),
            **dict.fromkeys(("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"), str(directory / "ca.pem")),
            "GOOGLE_APPLICATION_CREDENTIALS": str(user),
        }

    def __enter__(self):
        threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.server.shutdown()
        self.server.socket.close()

    def set_faults(self, *faults):
        """Replace the pending faults with `faults`."""
        self.server.faults = list(faults)

    def switch_client(self):
        """From now on, answer as to the other of two OAuth clients. Each sees only its own appProperties."""
        with self.api.lock:
            self.store.switch_client()

    def list_revisions(self, path):
        """Return the revisions of the file at `path`, oldest first."""
        return self.store.revisions[self.get_file(path)["id"]]

    def expire_revisions(self):
        """Delete the replaced revisions that are not pinned, as Drive does after thirty days."""
        with self.api.lock:
            for file_id in self.store.revisions:
                self.store.purge_revisions(file_id, keep=0)

    def write_client_secret(self):
        """Write an OAuth client file, and return its path."""
        consent = {"auth_uri": "https://accounts.google.com/o/oauth2/auth", "redirect_uris": ["http://localhost"]}
        return self._write_json("client-secret.json", {"installed": _CLIENT | consent})

    def write_service_account(self):
        """Write a service account's key file, and return its path."""
        key_format = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        key = rsa.generate_private_key(65537, 2048).private_bytes(*key_format).decode()
        account = {"client_email": "robot@example.com", "private_key": key, "token_uri": _CLIENT["token_uri"]}
        return self._write_json("robot.json", {"type": "service_account", **account})

    def list_paths(self, *, folders=False):
        """Return the sorted paths of the untrashed files, or of the `folders`. A duplicate is listed twice."""
        return sorted(
            self.store.get_path(file)
            for file in self._list_untrashed_files()
            if (file["mimeType"] == FOLDER_MIME_TYPE) == folders
        )

    def get_file(self, path):
        """Return the metadata of the oldest file at `path`."""
        return next(file for file in self._list_untrashed_files() if self.store.get_path(file) == path)

    def get_blob_path(self, path):
        """Return the local file that holds the content of `path`."""
        return self.store.blobs[self.get_file(path)["headRevisionId"]].path

    def create_file(self, name, content=None, parent=None, **metadata):
        """Create the file `name` in the folder `parent`, as another program would."""
        metadata |= {"name": name, "parents": [parent["id"] if parent else "root"]}
        with self.api.lock:
            return self.store.write(None, metadata, _ALL_DRIVES, self._create_blob(content))

    def create_shortcut(self, name, target, parent=None):
        """Create the shortcut `name` to `target` in the folder `parent`."""
        details = {"targetId": target["id"], "targetMimeType": target["mimeType"]}
        return self.create_file(name, parent=parent, mimeType=SHORTCUT_MIME_TYPE, shortcutDetails=details)

    def update_file(self, path, content=None, **metadata):
        """Update the `content` or the `metadata` of the file at `path`, as another program would."""
        with self.api.lock:
            return self.store.write(self.get_file(path)["id"], metadata, _ALL_DRIVES, self._create_blob(content))

    def _list_untrashed_files(self):
        files = list(self.store.files.values())
        return [file for file in files if "parents" in file and not self.store.render_file(file)["trashed"]]

    def _create_blob(self, content):
        if content is None:
            return None
        blob = Blob(self.store.directory)
        blob.append(content)
        return blob

    def _write_json(self, name, content):
        (self.directory / name).write_text(json.dumps(content))
        return self.directory / name
