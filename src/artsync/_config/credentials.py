"""Finds Google credentials."""

import os
from pathlib import Path

from artsync._config.discovery import get_user_config_directory
from artsync._errors import AuthenticationRequiredError, format_list

_MACHINE_IDENTITY = "adc"


def get_token_file() -> Path:
    """Return the path of the token that `artsync login` saves."""
    return get_user_config_directory() / "token.json"


def list_credential_files(configured_credentials: str) -> list[Path]:
    """List every file that may hold credentials, in order of preference, starting with `configured_credentials`."""
    paths = []
    if configured_credentials and configured_credentials != _MACHINE_IDENTITY:
        paths.append(Path(configured_credentials))
    paths.append(get_token_file())
    if application_credentials := os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
        paths.append(Path(application_credentials))
    paths.append(_get_gcloud_file())
    return paths


def select_credential_file(configured_credentials: str) -> Path | None:
    """Return the file to sign in with, or None if `configured_credentials` selects the machine's own identity.

    A file that was named explicitly is returned even if it does not exist, so that opening it reports the error.
    """
    if configured_credentials == _MACHINE_IDENTITY:
        return None
    default_files = (get_token_file(), _get_gcloud_file())
    for path in list_credential_files(configured_credentials):
        if path not in default_files or os.path.exists(path):
            return path
    searched_locations = (
        "ARTSYNC_CREDENTIALS",
        "the config's `credentials`",
        str(get_token_file()),
        "GOOGLE_APPLICATION_CREDENTIALS",
        str(_get_gcloud_file()),
    )
    raise AuthenticationRequiredError(
        "Not signed in to Google Drive. Run `artsync login --client-secret FILE`, or use a local folder with "
        "`--to FOLDER`. Credentials were looked for in:" + format_list(searched_locations)
    )


def _get_gcloud_file() -> Path:
    if configured_directory := os.environ.get("CLOUDSDK_CONFIG"):
        directory = Path(configured_directory)
    elif os.name == "nt":
        directory = Path(os.environ["APPDATA"], "gcloud")
    else:
        directory = Path(os.path.expanduser("~/.config"), "gcloud")
    return directory / "application_default_credentials.json"
