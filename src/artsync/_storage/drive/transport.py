"""Sends authorized HTTP requests to Google, without retries.

This replaces the client library's httplib2, which bypasses proxies, retries requests implicitly and is not thread-safe.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import requests
from google.auth.exceptions import GoogleAuthError, RefreshError, TransportError
from google.auth.transport.requests import Request
from requests.adapters import HTTPAdapter
from urllib3.connection import HTTPConnection

from artsync._clock import Clock
from artsync._errors import ArtsyncError, AuthenticationRequiredError, UnavailableError
from artsync._storage.drive.auth import GoogleIdentity
from artsync._storage.drive.errors import DriveTransientError, NoResponseError, classify_error_response
from artsync._version import __version__

# Limits the time without data, not the duration of a transfer.
SOCKET_TIMEOUT_SECONDS = 30.0
# A connection beyond this count is closed after its request, which costs the next request a handshake.
_MAX_IDLE_CONNECTIONS = 64
_CA_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE", "HTTPLIB2_CA_CERTS", "SSL_CERT_DIR")


def get_ca_bundle() -> str | bool:
    """Return the `verify` argument for requests: the CA path in the environment, or True for the default bundle."""
    for variable in _CA_VARIABLES:
        if path := os.environ.get(variable):
            if not os.path.exists(path):
                raise UnavailableError(f"{variable} names {path}, which does not exist. Correct it, or unset it.")
            return path
    return True


@contextmanager
def translate_network_errors() -> Iterator[None]:
    """Convert a network error to NoResponseError, or to a permanent error if the certificate is not trusted."""
    try:
        yield
    except (requests.RequestException, TransportError) as error:
        # The outer exceptions quote the URL, which may be a secret upload URL.
        cause = _find_root_cause(error)
        if "CERTIFICATE_VERIFY_FAILED" in str(cause):
            raise UnavailableError(
                "Google's certificate is not trusted. Check this machine's clock. "
                "Behind a proxy that inspects traffic, set SSL_CERT_FILE to its CA bundle."
            ) from None
        detail = type(cause).__name__ if "upload_id" in str(cause) else str(cause)
        message = f"Cannot reach Google Drive: {detail}"
        raise NoResponseError(message, UnavailableError(f"{message}. Check the network and HTTPS_PROXY.")) from None


def _find_root_cause(error: BaseException) -> BaseException:
    while True:
        cause = error.__cause__ or error.__context__
        # A DriveTransientError in the chain belongs to an earlier attempt.
        if cause is None or isinstance(cause, DriveTransientError):
            return error
        error = cause


@dataclass
class StreamingBody:
    """A request body with a known length, which requests streams without chunked encoding."""

    blocks: Iterator[bytes | memoryview]
    size_bytes: int

    def __len__(self) -> int:
        return self.size_bytes

    def __iter__(self) -> Iterator[bytes | memoryview]:
        return self.blocks


class _NoDelayAdapter(HTTPAdapter):
    def proxy_manager_for(self, proxy: str, **options: Any) -> Any:
        # Through a proxy, urllib3 enables Nagle's algorithm, which adds 40 ms to a request with a body.
        return super().proxy_manager_for(proxy, socket_options=HTTPConnection.default_socket_options, **options)


class Transport:
    """A thread-safe HTTP session that adds and refreshes the access token of `identity`.

    If Google rejects the credentials, `reload_identity` is called to pick up a newer login.
    """

    def __init__(
        self,
        identity: GoogleIdentity,
        clock: Clock,
        timeout_seconds: float = SOCKET_TIMEOUT_SECONDS,
        reload_identity: Callable[[], GoogleIdentity] | None = None,
    ) -> None:
        self.identity = identity
        self.clock = clock
        self.default_headers = {"User-Agent": f"artsync/{__version__} (gzip)"}
        self._timeout_seconds = timeout_seconds
        self._reload_identity = reload_identity
        self._ca_bundle = get_ca_bundle()
        self._session = requests.Session()
        # Without this, a default entry in ~/.netrc would replace the token.
        self._session.auth = lambda request: request
        self._session.mount("https://", _NoDelayAdapter(pool_maxsize=_MAX_IDLE_CONNECTIONS))
        self._token_request = Request(self._session)
        self._token_lock = threading.Lock()
        self._rejected_token: str | None = None

    def send_request(
        self,
        method: str,
        url: str,
        body: Any,
        headers: dict[str, str],
        *,
        stream: bool = False,
        timeout_factor: float = 1,
    ) -> requests.Response:
        """Send one request to `url`, and return a response with a status below 400 or raise the classified error.

        `stream` defers the download of the response body. `timeout_factor` multiplies the socket timeout.
        """
        self.clock.check_cancelled()
        headers = self.default_headers | headers
        token = self.authorize_headers(headers)
        with translate_network_errors():
            response = self._session.request(
                method,
                url,
                data=body,
                headers=headers,
                stream=stream,
                timeout=self._timeout_seconds * timeout_factor,
                allow_redirects=stream,  # In an upload, 308 means "resume incomplete".
                verify=self._ca_bundle,
            )
            if response.status_code < 400:
                return response
            if response.status_code == 401:
                self._rejected_token = token
            retry_after = response.headers.get("Retry-After", "")
            has_narrow_scope = not self.identity.has_full_access
            error = classify_error_response(response.status_code, response.content, retry_after, has_narrow_scope)
        if isinstance(error, AuthenticationRequiredError):
            # The token lacks the scope, which a new login may have granted.
            with self._token_lock:
                if self.identity.credentials.token != token or self._replace_identity():
                    raise DriveTransientError("Drive rejected the previous sign-in", error)
        raise error

    def authorize_headers(self, headers: dict[str, str]) -> str | None:
        """Add a valid access token to `headers`, and return that token."""
        with self._token_lock:
            credentials = self.identity.credentials
            if not credentials.valid or credentials.token == self._rejected_token:
                try:
                    self._refresh_token()
                except AuthenticationRequiredError:
                    if not self._replace_identity():
                        raise
                    self._refresh_token()
            self.identity.credentials.apply(headers)
            return self.identity.credentials.token

    def _replace_identity(self) -> bool:
        """Load the credentials again after a rejection, and return whether they may differ from the rejected ones."""
        if not self._reload_identity:
            return False
        try:
            identity = self._reload_identity()
        except ArtsyncError:  # The file is missing or partly written. The rejection is the error to report.
            return False
        if identity.file_digest and identity.file_digest == self.identity.file_digest:
            return False
        # The ids of folders that a search does not show yet are cached under the previous key.
        self.identity = identity._replace(account_key=self.identity.account_key)
        return True

    def _refresh_token(self) -> None:
        try:
            with translate_network_errors():
                self.identity.credentials.refresh(self._send_token_request)
        except GoogleAuthError as error:
            detail = error.args[0]
            if isinstance(error, RefreshError) and error.retryable:
                raise DriveTransientError(str(detail), UnavailableError(f"Google gives no token: {detail}.")) from None
            if self.identity.is_service_account:
                advice = "Check this machine's clock, or make a new key."
            else:
                advice = (
                    'Run `artsync login`. If this happens every 7 days, your OAuth app is in "Testing": fill in its '
                    'Branding page, then press "Publish app" at https://console.cloud.google.com/auth/audience'
                )
            raise AuthenticationRequiredError(
                f"Google no longer accepts the sign-in from {self.identity.source} ({detail}). {advice}"
            ) from None
        self._rejected_token = None

    def _send_token_request(self, *args: Any, **options: Any) -> Any:
        options |= {"timeout": self._timeout_seconds, "verify": self._ca_bundle}
        response = self._token_request(*args, **options)
        # Raised here, before google-auth starts its own retries.
        if response.status >= 500 or response.status == 429:
            retry_after = response.headers.get("Retry-After", "")
            raise classify_error_response(response.status, response.data, retry_after, has_narrow_scope=False)
        return response
