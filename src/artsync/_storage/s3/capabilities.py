"""Probes which preconditions and checksums a server enforces. Some servers accept a header and ignore it."""

import os
import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated

from artsync._formats.schema import Key, decode_cached, encode_object
from artsync._state import StateCache
from artsync._storage.base import ReadOnlyDestinationError
from artsync._storage.s3.client import S3Client, compute_md5, format_content_md5
from artsync._storage.s3.errors import (
    AccessDeniedError,
    ChecksumMismatchError,
    InvalidRequestError,
    UnsupportedRequestError,
)
from artsync._storage.s3.keys import RESERVED_PREFIX

_CACHE_NAMESPACE = "s3-servers"
_CACHE_TTL_SECONDS = 30 * 86400
_MISMATCHED_ETAG = f'"{"0" * 32}"'


@dataclass(frozen=True)
class ServerCapabilities:
    """The result of probing a server with the current credentials."""

    verifies_md5: Annotated[bool, Key("checks_md5")]
    # The server enforces If-Match on DeleteObject.
    has_conditional_delete: Annotated[bool, Key("checks_deletes")]
    can_delete: Annotated[bool, Key("may_delete")]
    # False if the server accepts If-Match only with a bare ETag.
    quotes_etags: Annotated[bool, Key("quotes_etags", optional=True)] = True

    def build_condition(self, etag: str) -> dict[str, str]:
        """Return the parameters that require the object to have `etag`, or to be absent if `etag` is empty."""
        if not etag:
            return {"IfNoneMatch": "*"}
        return {"IfMatch": _format_etag(etag, self.quotes_etags)}


class S3Capabilities:
    """The capabilities of the bucket of `client`, probed below `prefix` and cached in `state`."""

    def __init__(self, client: S3Client, prefix: str, state: StateCache) -> None:
        self._client = client
        self._prefix = prefix
        self._state = state
        self._server: ServerCapabilities | None = None
        self._lock = threading.Lock()

    def get_server_capabilities(self, *, fresh: bool = False) -> ServerCapabilities:
        """Return the server's capabilities. `fresh` bypasses the caches.

        Every change calls this first, because it raises ReadOnlyDestinationError if no change would be safe.
        """
        with self._lock:
            if fresh:
                self._server = self._probe_and_cache()
            elif self._server is None:
                self._server = self._load_cached() or self._probe_and_cache()
            return self._server

    def can_delete(self) -> bool:
        """Return whether the credentials allow deletion. A cached denial is probed again."""
        return self.get_server_capabilities().can_delete or self.get_server_capabilities(fresh=True).can_delete

    def _load_cached(self) -> ServerCapabilities | None:
        cache_entry = self._state.get(_CACHE_NAMESPACE, self._client.get_cache_key(self._prefix))
        server = decode_cached(ServerCapabilities, cache_entry.get("abilities"))
        if not server or abs(self._client.clock.now() - cache_entry.get("time", 0)) > _CACHE_TTL_SECONDS:
            return None
        return server

    def _probe_and_cache(self) -> ServerCapabilities:
        cache_key = self._client.get_cache_key(self._prefix)
        self._state.delete(_CACHE_NAMESPACE, cache_key)
        server = _probe_server(self._client, self._prefix)
        document = encode_object(server)
        self._state.put(_CACHE_NAMESPACE, cache_key, {"time": self._client.clock.now(), "abilities": document})
        return server


def _probe_server(client: S3Client, prefix: str) -> ServerCapabilities:
    """Test the server of `client` on a temporary object below `prefix`."""
    key = f"{prefix}{RESERVED_PREFIX}probe-{os.urandom(8).hex()}"
    try:
        for quotes_etags in (True, False):
            etag = _probe_conditional_writes(client, key, quotes_etags)
            if etag:
                break
        else:
            raise ReadOnlyDestinationError(
                f"{client.endpoint} ignores or lacks conditional writes (If-Match), so two machines could "
                "overwrite each other's work there. artsync only reads from it. Use a server that has them."
            )
        has_conditional_delete = _probe_conditional_delete(client, key, etag, quotes_etags)
        verifies_md5 = _probe_md5_verification(client, key)
    finally:
        can_delete = _try_delete(client, key)
    return ServerCapabilities(verifies_md5, has_conditional_delete, can_delete, quotes_etags)


def _probe_conditional_writes(client: S3Client, key: str, quotes_etags: bool) -> str:
    """Return the final ETag of `key` if the server enforces conditions in this form, or else an empty string."""
    content_md5 = format_content_md5(compute_md5(b"1"))
    etag = client.request("put_object", Key=key, Body=b"1", ContentMD5=content_md5)["ETag"]
    with suppress(UnsupportedRequestError, InvalidRequestError):
        if client.put_object(key, b"2", IfNoneMatch="*"):
            return ""
        if client.put_object(key, b"3", IfMatch=_format_etag(_MISMATCHED_ETAG, quotes_etags)):
            return ""
        # The content is unchanged, so the request also succeeds if it is retried.
        response = client.put_object(key, b"1", IfMatch=_format_etag(etag, quotes_etags))
        if response:
            return str(response["ETag"])
    return ""


def _probe_conditional_delete(client: S3Client, key: str, etag: str, quotes_etags: bool) -> bool:
    """Return whether a deletion of `key` fails with a mismatched ETag and succeeds with `etag`."""
    with suppress(UnsupportedRequestError, InvalidRequestError, AccessDeniedError):
        if client.try_request("delete_object", Key=key, IfMatch=_format_etag(_MISMATCHED_ETAG, quotes_etags)):
            return False
        return bool(client.try_request("delete_object", Key=key, IfMatch=_format_etag(etag, quotes_etags)))
    return False


def _probe_md5_verification(client: S3Client, key: str) -> bool:
    """Return whether the server rejects a write to `key` with a mismatched Content-MD5."""
    try:
        client.request("put_object", Key=key, Body=b"4", ContentMD5=format_content_md5(compute_md5(b"5")))
    except ChecksumMismatchError:
        return True
    return False


def _try_delete(client: S3Client, key: str) -> bool:
    try:
        client.try_request("delete_object", Key=key)
    except AccessDeniedError:
        return False
    return True


def _format_etag(etag: str, quotes_etags: bool) -> str:
    bare_etag = etag.strip('"')
    return f'"{bare_etag}"' if quotes_etags else bare_etag
