"""Reads the credentials of an rclone Drive remote. No message quotes the config, because it contains secrets."""

import configparser
import json
import os
import shlex
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlencode

from artsync._disk import decode_text, format_decode_error
from artsync._errors import UsageError, format_list
from artsync._storage.drive.auth import CREATE_CLIENT_ADVICE, FILE_SCOPE, FULL_SCOPE

_RCLONE_CLIENT_ID = "202264815644.apps.googleusercontent.com"
_MAX_CONFIG_BYTES = 2**20
_CONFIG_PATH_ADVICE = "If the config is elsewhere, set RCLONE_CONFIG to the path that `rclone config file` prints."

_RemoteSettings = dict[str, str]


@dataclass(frozen=True)
class RcloneRemote:
    """The OAuth client, token and root folder of an rclone remote."""

    name: str
    client_id: str
    client_secret: str = field(repr=False)
    # Empty if the remote was never authorized.
    refresh_token: str = field(repr=False)
    # Empty if the remote's scope allows no upload to a visible folder.
    scope: str
    # Empty if the remote's root is My Drive.
    folder_url: str


def read_rclone_remote(remote_spec: str) -> RcloneRemote:
    """Return the remote in `remote_spec`, `NAME` or `NAME:PATH`. It must be a Drive with its own OAuth client."""
    name = remote_spec.partition(":")[0]
    settings = _load_settings(name)
    _check_is_drive(name, settings)
    _check_has_own_client(name, settings)
    return RcloneRemote(
        name=name,
        client_id=settings["client_id"],
        client_secret=settings["client_secret"],
        refresh_token=_parse_refresh_token(settings),
        scope=_parse_scope(settings),
        folder_url=_build_folder_url(settings),
    )


def _check_is_drive(name: str, settings: _RemoteSettings) -> None:
    remote_type = settings.get("type", "none")
    if remote_type == "drive":
        return
    wrapped_name, separator, _ = settings.get("remote", "").partition(":")
    # A comma is followed by settings, which may be secrets.
    if separator and wrapped_name and "," not in wrapped_name:
        advice = f"It wraps '{wrapped_name}': try `artsync login --rclone {shlex.quote(wrapped_name)}`."
    else:
        advice = "`rclone listremotes --long` shows which have the type 'drive'."
    raise UsageError(
        f"rclone's remote '{name}' is not a Google Drive: its type is '{remote_type.split()[0]}'. {advice}"
    )


def _check_has_own_client(name: str, settings: _RemoteSettings) -> None:
    subject = f"rclone's remote '{name}'"
    if "service_account_file" in settings or "service_account_credentials" in settings:
        key_path = settings.get("service_account_file", "FILE")
        raise UsageError(
            f"{subject} uses a service account, which needs no login. Name its key file under [artsync], as "
            f"`credentials = {key_path}`, and give --to the URL of a shared drive that it is a member of."
        )
    if settings.get("env_auth", "").lower() == "true":
        raise UsageError(f"{subject} uses this machine's identity. Set `credentials = adc` under [artsync] instead.")
    if settings.get("client_id", _RCLONE_CLIENT_ID) == _RCLONE_CLIENT_ID:
        raise UsageError(
            f"{subject} has no client_id of its own, and rclone's is not for other programs. {CREATE_CLIENT_ADVICE}"
        )
    if "client_secret" not in settings:
        raise UsageError(f"{subject} has a client_id but no client_secret. Add it with `rclone config`.")


def _parse_refresh_token(settings: _RemoteSettings) -> str:
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        refresh_token = json.loads(settings["token"])["refresh_token"]
        if isinstance(refresh_token, str):
            return refresh_token
    return ""


def _parse_scope(settings: _RemoteSettings) -> str:
    scope_names = {scope.strip().rpartition("/")[2] for scope in settings.get("scope", "drive").split(",")}
    if "drive" in scope_names:
        return FULL_SCOPE
    if "drive.file" in scope_names:
        return FILE_SCOPE
    return ""


def _build_folder_url(settings: _RemoteSettings) -> str:
    folder_id = settings.get("root_folder_id") or settings.get("team_drive")
    if folder_id in (None, "root", "appDataFolder"):
        return ""
    url = f"https://drive.google.com/drive/folders/{folder_id}"
    if "resource_key" in settings:
        url += "?" + urlencode({"resourcekey": settings["resource_key"]})
    return url


def _load_settings(name: str) -> _RemoteSettings:
    """Return the non-empty settings of the remote `name`.

    As in rclone, the remote's own environment variables override Drive's, which override the config file.
    """
    remote_variables = _read_environment(f"RCLONE_CONFIG_{name.upper()}_")
    candidate_paths = _list_config_paths()
    config_path = next((path for path in candidate_paths if os.path.exists(path)), None)
    remotes = _read_config(config_path) if config_path else {}
    if name not in remotes and "type" not in remote_variables:
        if not config_path:
            searched_paths = format_list(map(str, candidate_paths))
            raise UsageError(f"rclone has no config here. {_CONFIG_PATH_ADVICE} It was looked for in:{searched_paths}")
        message = f"{config_path} has no remote called '{name}'."
        drive_names = [remote_name for remote_name, settings in remotes.items() if settings.get("type") == "drive"]
        if drive_names:
            raise UsageError(f"{message} Its Drive remotes are:{format_list(drive_names)}")
        raise UsageError(f"{message} It has no Drive remote. {_CONFIG_PATH_ADVICE}")
    settings = remotes.get(name, {}) | _read_environment("RCLONE_DRIVE_") | remote_variables
    return {key: value.strip() for key, value in settings.items() if value.strip()}


def _read_environment(prefix: str) -> _RemoteSettings:
    return {name.removeprefix(prefix).lower(): value for name, value in os.environ.items() if name.startswith(prefix)}


def _list_config_paths() -> list[Path]:
    """Return the paths that rclone searches, in its order, which is the same on macOS as on Linux."""
    if explicit_path := os.environ.get("RCLONE_CONFIG"):
        return [Path(explicit_path)]
    paths = []
    if executable := shutil.which("rclone"):
        paths.append(Path(executable).resolve().with_name("rclone.conf"))
    if os.name == "nt" and (app_data := os.environ.get("APPDATA")):
        paths.append(Path(app_data, "rclone", "rclone.conf"))
    if config_home := os.environ.get("XDG_CONFIG_HOME"):
        paths.append(Path(config_home, "rclone", "rclone.conf"))
    home = Path(os.path.expanduser("~"))
    paths.append(home / ".config" / "rclone" / "rclone.conf")
    paths.append(home / ".rclone.conf")
    return paths


def _read_config(path: Path) -> dict[str, _RemoteSettings]:
    try:
        with path.open("rb") as file:
            text = decode_text(file.read(_MAX_CONFIG_BYTES))
    except OSError as error:
        raise UsageError(f"Cannot read rclone's config {path}: {error.strerror}. {_CONFIG_PATH_ADVICE}") from None
    except UnicodeDecodeError as error:
        raise UsageError(format_decode_error(path, error)) from None
    # configparser reads an indented line as a continuation of the previous value; rclone does not.
    lines = [line.strip() for line in text.splitlines()]
    if any(line.startswith("RCLONE_ENCRYPT_V") for line in lines):
        return _read_encrypted_config(path)
    parser = configparser.ConfigParser(
        interpolation=None, strict=False, default_section="", inline_comment_prefixes=("#", ";")
    )
    try:
        parser.read_file(lines)
    except configparser.ParsingError as error:
        line_number = error.lineno if isinstance(error, configparser.MissingSectionHeaderError) else error.errors[0][0]
        raise UsageError(
            f"{path}:{line_number} is neither a [remote] nor a `key = value` below one. Correct that line. "
            f"{_CONFIG_PATH_ADVICE}"
        ) from None
    remotes = {}
    for section in parser.sections():
        remotes[section.strip()] = {key: value.strip("\"'`") for key, value in parser[section].items()}
    return remotes


def _read_encrypted_config(path: Path) -> dict[str, _RemoteSettings]:
    """Decrypt `path` with rclone, which prompts for the password or reads RCLONE_CONFIG_PASS."""
    executable = shutil.which("rclone")
    if not executable:
        raise UsageError(f"{path} is encrypted, and only rclone can open it. Put rclone on the PATH, and try again.")
    with suppress(OSError, subprocess.CalledProcessError, ValueError):
        return dict(json.loads(subprocess.check_output([executable, "config", "dump", "--config", path])))
    raise UsageError(
        f"{path} is encrypted, and rclone could not open it. Type its password when asked, or set RCLONE_CONFIG_PASS."
    )
