"""The OAuth sign-in. The redirect URL arrives from a browser on this machine, or is pasted from another machine."""

import json
import logging
import os
import queue
import shlex
import sys
import webbrowser
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from google_auth_oauthlib.flow import Flow
from oauthlib.oauth2 import OAuth2Error

from artsync._clock import Clock
from artsync._concurrency import start_daemon_thread
from artsync._disk import write_atomically
from artsync._errors import AuthenticationRequiredError, UsageError, translate_os_errors
from artsync._storage.drive.auth import (
    CREATE_CLIENT_ADVICE,
    FILE_SCOPE,
    FULL_SCOPE,
    TOKEN_FORMAT,
    parse_identity,
    read_json_object,
)
from artsync._storage.drive.errors import Backoff, DriveTransientError
from artsync._storage.drive.rclone import RcloneRemote
from artsync._storage.drive.transport import SOCKET_TIMEOUT_SECONDS, Transport, get_ca_bundle, translate_network_errors

_REDIRECT_TIMEOUT_SECONDS = 600
_SERVER_POLL_SECONDS = 0.05
_OAUTH_ENDPOINTS = {
    "auth_uri": "https://accounts.google.com/o/oauth2/auth",
    "token_uri": "https://oauth2.googleapis.com/token",
}
_USER_INFO_URL = "https://www.googleapis.com/drive/v3/about?fields=user"
TEST_USER_ADVICE = (
    'If Google says "Access blocked" or access_denied, the app is in "Testing": add your account under "Test users" '
    "at https://console.cloud.google.com/auth/audience"
)

# Has at least "client_id" and "client_secret".
OAuthClient = dict[str, Any]

log = logging.getLogger(__name__)


def log_in(
    oauth_client: OAuthClient,
    token_path: Path,
    *,
    full_access: bool,
    open_browser: bool,
    show_link: Callable[[str], None],
) -> None:
    """Sign in through `oauth_client`, and save the token at `token_path`.

    `full_access` requests the scope for all of Drive. `show_link` receives the authorization URL, which is also opened
    if `open_browser` is set.
    """
    scope = FULL_SCOPE if full_access else FILE_SCOPE
    redirect_urls: queue.Queue[str] = queue.Queue()
    with _create_redirect_server(redirect_urls) as server:
        start_daemon_thread(server.serve_forever, _SERVER_POLL_SECONDS)
        try:
            flow = Flow.from_client_config(
                {"installed": _OAUTH_ENDPOINTS | oauth_client},
                [scope],
                redirect_uri=f"http://127.0.0.1:{server.server_port}/",
                autogenerate_code_verifier=True,
            )
            # Without the consent prompt, Google may issue no refresh token.
            authorization_url, oauth_state = flow.authorization_url(prompt="consent")
            show_link(authorization_url)
            start_daemon_thread(_read_pasted_urls, redirect_urls)
            # Without a display, webbrowser would start a text browser in this terminal.
            if open_browser and _has_display():
                start_daemon_thread(webbrowser.open, authorization_url)
            authorization_code = _wait_for_code(redirect_urls, oauth_state)
        finally:
            server.shutdown()
    refresh_token = _exchange_code(flow, authorization_code, scope)
    _save_token(_build_token(oauth_client, refresh_token, scope), token_path)


def import_rclone_token(remote: RcloneRemote, token_path: Path) -> None:
    """Save the token of the rclone `remote` at `token_path`, if Drive accepts it."""
    if not remote.scope:
        raise UsageError(
            f"The scope of rclone's remote '{remote.name}' is read-only or reaches only a hidden app folder, and "
            "artsync needs `drive` or `drive.file`. "
            f"Run `artsync login --rclone {shlex.quote(remote.name)} --full-access` to sign in anew with its client."
        )
    advice = f"Run `rclone config reconnect {shlex.quote(remote.name + ':')}`, and try again."
    if not remote.refresh_token:
        raise AuthenticationRequiredError(f"rclone's remote '{remote.name}' has no refresh token. {advice}")
    token = _build_token(get_oauth_client(remote), remote.refresh_token, remote.scope)
    clock = Clock(retry_enabled=False)
    transport = Transport(parse_identity(token, token_path), clock)
    try:
        Backoff(clock).call_with_retries(lambda: transport.send_request("GET", _USER_INFO_URL, None, {}))
    except AuthenticationRequiredError as error:
        log.debug("%s", error)
        raise AuthenticationRequiredError(
            f"Google does not accept the token of rclone's remote '{remote.name}', so nothing was saved. {advice}"
        ) from None
    _save_token(token, token_path)


def get_oauth_client(remote: RcloneRemote) -> OAuthClient:
    """Return the OAuth client of the rclone `remote`."""
    return {"client_id": remote.client_id, "client_secret": remote.client_secret}


def read_oauth_client(client_secret_path: Path | None, token_path: Path) -> OAuthClient:
    """Return the OAuth client in Google's download at `client_secret_path`, or else in the token at `token_path`."""
    if client_secret_path:
        content = read_json_object(client_secret_path, "OAuth client file", CREATE_CLIENT_ADVICE)
        if content.get("type") == "service_account":
            raise UsageError(
                f"{client_secret_path} is a service account, which needs no login. Name it in `credentials`."
            )
        oauth_client = content.get("installed")
    elif token_path.exists():
        oauth_client = read_json_object(token_path, "saved token", CREATE_CLIENT_ADVICE)
    else:
        raise UsageError(
            f"The first login needs an OAuth client of your own. {CREATE_CLIENT_ADVICE} "
            "If rclone already has one, run `artsync login --rclone REMOTE` instead."
        )
    required_keys = ("client_id", "client_secret")
    if isinstance(oauth_client, dict) and all(isinstance(oauth_client.get(key), str) for key in required_keys):
        return oauth_client
    raise UsageError(f"{client_secret_path or token_path} is not a desktop OAuth client. {CREATE_CLIENT_ADVICE}")


def _has_display() -> bool:
    if sys.platform == "linux":
        return any(os.environ.get(variable) for variable in ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))
    return True


def _build_token(oauth_client: OAuthClient, refresh_token: str, scope: str) -> dict[str, Any]:
    return {
        "format": TOKEN_FORMAT,
        "type": "authorized_user",
        "scopes": [scope],
        "refresh_token": refresh_token,
        "client_id": oauth_client["client_id"],
        "client_secret": oauth_client["client_secret"],
    }


def _save_token(token: dict[str, Any], token_path: Path) -> None:
    previous_client_id = token["client_id"]
    with suppress(UsageError, KeyError):
        previous_client_id = read_json_object(token_path, "saved token", "")["client_id"]
    with translate_os_errors(f"save the token in {token_path}"):
        token_path.parent.mkdir(0o700, parents=True, exist_ok=True)
        write_atomically(token_path, json.dumps(token, indent=1).encode())
    if previous_client_id != token["client_id"] and FULL_SCOPE not in token["scopes"]:
        log.warning(
            "The last login had another OAuth client, and this one may not see the archives that it made. "
            "To reach them, run `artsync login --full-access`."
        )


def _create_redirect_server(redirect_urls: queue.Queue[str]) -> ThreadingHTTPServer:
    class RedirectHandler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response(200)
            self.send_header("Content-Type", "text/plain")
            self.end_headers()
            self.wfile.write(b"You can close this tab and go back to artsync.\n")
            if "state=" in self.path:  # Browsers also request a favicon.
                redirect_urls.put(self.path)

        def log_message(self, format: str, *args: Any) -> None:
            """Log nothing, because the URL contains the authorization code."""

    return ThreadingHTTPServer(("127.0.0.1", 0), RedirectHandler)


def _read_pasted_urls(redirect_urls: queue.Queue[str]) -> None:
    # Unbuffered: a thread that blocks inside sys.stdin's buffer aborts the interpreter at exit.
    with suppress(OSError), open(0, "rb", buffering=0, closefd=False) as stdin:
        for line in stdin:
            if line.strip():
                redirect_urls.put(line.decode(errors="replace").strip().strip("'\""))


def _wait_for_code(redirect_urls: queue.Queue[str], expected_state: str) -> str:
    while True:
        try:
            url = redirect_urls.get(timeout=_REDIRECT_TIMEOUT_SECONDS)
        except queue.Empty:
            raise AuthenticationRequiredError(
                f"No answer came from the browser in 10 minutes. Run `artsync login` again. {TEST_USER_ADVICE}"
            ) from None
        query = {}
        with suppress(ValueError):
            query = dict(parse_qsl(urlsplit(url).query))
        if query.get("state") == expected_state:
            if "code" in query:
                return query["code"]
            if "error" in query:
                raise AuthenticationRequiredError(
                    f"Google did not sign you in ({query['error']}). Run `artsync login` again, and allow it. "
                    f"{TEST_USER_ADVICE}"
                )
        log.warning("That is not the answer to this link. Paste the whole address that starts with http://127.0.0.1:")


def _exchange_code(flow: Any, authorization_code: str, scope: str) -> str:
    """Return the refresh token that Google issues for `authorization_code`."""
    # Otherwise oauthlib raises whenever Google grants more scopes than were requested.
    flow.oauth2session.scope = None
    try:
        with translate_network_errors():
            grant = flow.fetch_token(code=authorization_code, timeout=SOCKET_TIMEOUT_SECONDS, verify=get_ca_bundle())
    except DriveTransientError as error:
        raise error.final_error from None
    except OAuth2Error as error:
        raise AuthenticationRequiredError(f"Google refused the sign-in: {error}. Run `artsync login` again.") from None
    if not grant.get("refresh_token") or scope not in grant.get("scope", [scope]):
        raise AuthenticationRequiredError(
            "Google granted no lasting access to Drive. Run `artsync login` again, and tick its box."
        )
    return str(grant["refresh_token"])
