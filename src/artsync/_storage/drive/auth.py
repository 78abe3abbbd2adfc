"""Loads Google credentials from a credentials file."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import google.auth
from google.auth.credentials import Credentials
from google.auth.exceptions import GoogleAuthError
from google.oauth2 import credentials as user_credentials
from google.oauth2 import service_account

from artsync._destination import quote_argument
from artsync._disk import decode_text, format_decode_error
from artsync._errors import AuthenticationRequiredError, UsageError

FULL_SCOPE = "https://www.googleapis.com/auth/drive"
FILE_SCOPE = f"{FULL_SCOPE}.file"
TOKEN_FORMAT = 1
CREATE_CLIENT_ADVICE = (
    'Create an OAuth client of the type "Desktop app" at https://console.cloud.google.com/auth/clients, download its '
    "JSON, and run `artsync login --client-secret FILE`. docs/drive-setup.md has each step."
)
_SIGN_IN_ADVICE = "Run `artsync login`, or name a token or service-account file."
_MAX_JSON_BYTES = 2**20
# A saved access token may be stale, and saved scopes would be requested again at each refresh.
_IGNORED_TOKEN_KEYS = ("token", "expiry", "scopes")


class GoogleIdentity(NamedTuple):
    """The account that signs requests."""

    credentials: Credentials
    # The origin of the credentials, for error messages.
    source: str
    # Distinguishes accounts, and reveals no secret.
    account_key: str
    is_service_account: bool = False
    has_full_access: bool = False
    # A hash of the credentials file's content. Empty for the machine's own identity.
    file_digest: str = ""


def read_json_object(path: Path, description: str, advice: str) -> dict[str, Any]:
    """Return the JSON object at `path`. An error names the file by `description` and ends with `advice`."""
    try:
        with path.open("rb") as file:
            content = json.loads(decode_text(file.read(_MAX_JSON_BYTES)))
    except OSError as error:
        raise UsageError(f"Cannot read the {description} {path}: {error.strerror}. {advice}") from None
    except UnicodeDecodeError as error:
        raise UsageError(f"The {description} {format_decode_error(path, error)} {advice}") from None
    except ValueError, RecursionError:
        content = None
    if not isinstance(content, dict):
        raise UsageError(f"The {description} {path} is not a JSON object. {advice}")
    return content


def load_identity(path: Path | None) -> GoogleIdentity:
    """Return the identity in the credentials file at `path`.

    If `path` is None, return the machine's own identity. Only then may the metadata server be contacted.
    """
    if path is None:
        try:
            credentials, _ = google.auth.default(scopes=[FULL_SCOPE])
        except GoogleAuthError as error:
            raise AuthenticationRequiredError(
                f"`credentials = adc` found no identity: {error} Or run `artsync login`."
            ) from None
        return GoogleIdentity(credentials, "this machine", "adc", has_full_access=True)
    content = read_json_object(path, "credentials file", _SIGN_IN_ADVICE)
    file_digest = hashlib.sha256(ascii(content).encode()).hexdigest()
    return parse_identity(content, path)._replace(file_digest=file_digest)


def parse_identity(content: dict[str, Any], path: Path) -> GoogleIdentity:
    """Return the identity in `content`, the JSON of the credentials file at `path`."""
    if "installed" in content or "web" in content:
        raise UsageError(
            f"{path} is an OAuth client, not credentials. Run `artsync login --client-secret {quote_argument(path)}`."
        )
    if content.get("format", TOKEN_FORMAT) != TOKEN_FORMAT:
        raise UsageError(f"{path} was written by a newer artsync. Upgrade, or run `artsync login` again.")
    credentials_type = content.get("type", "authorized_user")
    account = (content.get("refresh_token"), content.get("client_email"))
    account_key = hashlib.sha256(repr(account).encode()).hexdigest()[:16]
    try:
        if credentials_type == "service_account":
            credentials = service_account.Credentials.from_service_account_info(content, scopes=[FULL_SCOPE])
            return GoogleIdentity(credentials, str(path), account_key, is_service_account=True, has_full_access=True)
        if credentials_type == "authorized_user":
            user_info = {key: value for key, value in content.items() if key not in _IGNORED_TOKEN_KEYS}
            credentials = user_credentials.Credentials.from_authorized_user_info(user_info)
            has_full_access = FULL_SCOPE in content.get("scopes", ())
            return GoogleIdentity(credentials, str(path), account_key, has_full_access=has_full_access)
    except ValueError, TypeError, AttributeError, GoogleAuthError:
        if credentials_type == "service_account":
            required_keys = "client_email, token_uri and private_key"
        else:
            required_keys = "client_id, client_secret and refresh_token"
        raise UsageError(f"The credentials file {path} lacks a valid {required_keys}. {_SIGN_IN_ADVICE}") from None
    raise UsageError(
        f"{path} holds credentials of the type '{credentials_type}'. To use those, set `credentials = adc`."
    )
