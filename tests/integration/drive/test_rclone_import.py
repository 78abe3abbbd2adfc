"""Import of the credentials of an rclone remote."""

import json
import os
import re
import shutil
import stat
import subprocess
from pathlib import Path

import pytest
import requests
from fake_drive.api import REFRESH_TOKEN
from support import make_run, run_cli, run_cli_json, wait_until, write_files

from artsync._config.credentials import get_token_file
from artsync._errors import UsageError
from artsync._storage.drive.auth import FILE_SCOPE, FULL_SCOPE
from artsync._storage.drive.rclone import read_rclone_remote

pytestmark = pytest.mark.real_https

SECRET = "GOCSPX-100%hidden"
TOKEN = {"access_token": "stale", "refresh_token": REFRESH_TOKEN, "expiry": "2020-01-02T03:04:05.123456789+01:00"}
DEFAULT_CONFIG_PATH = ".config/rclone/rclone.conf"


@pytest.fixture(autouse=True)
def clear_rclone_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("RCLONE_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def signed_out_drive(drive, monkeypatch):
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS")
    return drive


def write_rclone_config(config_path=DEFAULT_CONFIG_PATH, **overrides):
    settings = {"type": "drive", "client_id": "own", "client_secret": SECRET, "token": json.dumps(TOKEN)} | overrides
    text = "[gdrive]\n" + "".join(f"{key} = {value}\n" for key, value in settings.items())
    return write_files(Path.home(), {config_path: text}) / config_path


def run_login(*arguments, status=0):
    result = run_cli("login", "-v", "--rclone", *arguments, status=status)
    assert not re.search(f"{SECRET}|{REFRESH_TOKEN}", result.stdout + result.stderr)
    return result


def test_import_saves_a_working_token_and_does_not_modify_the_rclone_config(signed_out_drive):
    original_config = write_rclone_config(team_drive="").read_bytes()
    result = run_login("gdrive:", "--json")
    assert json.loads(result.stdout) == {
        "token_file": str(get_token_file()),
        "full_access": True,
        "remote_folder": None,
    }
    assert stat.S_IMODE(get_token_file().stat().st_mode) == 0o600
    run_cli_json("push", make_run())
    assert signed_out_drive.list_paths() == ["artsync/run.zip"]
    assert (Path.home() / DEFAULT_CONFIG_PATH).read_bytes() == original_config


@pytest.mark.parametrize(
    ("overrides", "status", "expected_message"),
    [
        ({"token": '{"refresh_token": "revoked"}'}, 3, "rclone config reconnect gdrive:"),
        ({"token": "{"}, 3, "rclone config reconnect gdrive:"),
        ({"scope": "drive.readonly"}, 2, "--rclone gdrive --full-access"),
    ],
)
def test_invalid_token_does_not_replace_the_saved_token(signed_out_drive, overrides, status, expected_message):
    write_rclone_config(**overrides)
    write_files(get_token_file().parent, {"token.json": "earlier"})
    assert expected_message in run_login("gdrive", status=status).stderr
    assert get_token_file().read_text() == "earlier"


def test_full_access_starts_a_new_login_with_the_remote_oauth_client(signed_out_drive, spawn_cli):
    write_rclone_config(scope="drive.readonly")
    process = spawn_cli("login", "--rclone", "gdrive", "--full-access")
    url_match = wait_until(lambda: re.search(r"(https://accounts\S+)\n", process.read_output()))
    requests.get(url_match[1])
    assert process.wait() == 0
    assert "Test users" in process.read_output()
    saved_token = json.loads(get_token_file().read_text())
    assert saved_token["client_id"] == "own"
    assert saved_token["scopes"] == [FULL_SCOPE]


def test_import_reports_a_shared_drive_and_a_changed_oauth_client(signed_out_drive):
    write_rclone_config(scope="drive.file", team_drive="0Team")
    write_files(get_token_file().parent, {"token.json": '{"client_id": "earlier"}'})
    stderr = run_login("gdrive").stderr
    assert "\n  to = https://drive.google.com/drive/folders/0Team\n" in stderr
    assert "another OAuth client" in stderr


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"client_id": ""}, "Desktop app"),
        ({"client_id": "202264815644.apps.googleusercontent.com"}, "Desktop app"),
        ({"client_secret": ""}, "no client_secret"),
        ({"type": "s3"}, "its type is 's3'"),
        ({"type": "crypt", "remote": "lab drive:secret"}, "--rclone 'lab drive'"),
        ({"client_id": "", "service_account_file": "/keys/robot.json"}, "credentials = /keys/robot.json"),
        ({"service_account_credentials": json.dumps({"private_key": SECRET})}, "service account"),
        ({"client_id": "", "env_auth": "true"}, "credentials = adc"),
        ({"scope": f"drive\n{SECRET}"}, "rclone.conf:7 "),
    ],
)
def test_unusable_remote_is_a_usage_error_that_hides_the_secret(overrides, expected_message):
    write_rclone_config(**overrides)
    with pytest.raises(UsageError, match=re.escape(expected_message)) as raised:
        read_rclone_remote("gdrive")
    assert SECRET not in str(raised.value)


@pytest.mark.parametrize(
    ("configured_scope", "scope"),
    [
        ("", FULL_SCOPE),
        ("drive.file,drive.readonly", FILE_SCOPE),
        ("drive.appfolder, drive", FULL_SCOPE),
        ("drive.appfolder", ""),
    ],
)
def test_rclone_scopes_map_to_oauth_scopes(configured_scope, scope):
    write_rclone_config(scope=configured_scope)
    assert read_rclone_remote("gdrive").scope == scope


def test_root_folder_takes_precedence_over_the_shared_drive():
    write_rclone_config(team_drive="0Team", root_folder_id="1Folder", resource_key="0-key")
    assert read_rclone_remote("gdrive").folder_url == "https://drive.google.com/drive/folders/1Folder?resourcekey=0-key"


def test_missing_config_or_remote_error_lists_the_alternatives():
    with pytest.raises(UsageError, match=r"(?s)RCLONE_CONFIG.*/\.rclone\.conf"):
        read_rclone_remote("gdrive")
    write_rclone_config()
    with pytest.raises(UsageError, match="are:\n  gdrive"):
        read_rclone_remote("GDrive")


def test_settings_follow_rclone_precedence(monkeypatch):
    home = Path.home()
    write_files(home, {"bin/rclone": ""}).joinpath("bin/rclone").chmod(0o755)
    monkeypatch.setenv("PATH", str(home / "bin"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home / "xdg"))
    for config_path in (".rclone.conf", DEFAULT_CONFIG_PATH, "xdg/rclone/rclone.conf", "bin/rclone.conf"):
        write_rclone_config(config_path, client_id=config_path)
        assert read_rclone_remote("gdrive").client_id == config_path
    monkeypatch.setenv("RCLONE_CONFIG", str(write_rclone_config("named", client_id="named")))
    assert read_rclone_remote("gdrive").client_id == "named"
    for variable in ("RCLONE_DRIVE_CLIENT_ID", "RCLONE_CONFIG_GDRIVE_CLIENT_ID"):
        monkeypatch.setenv(variable, variable)
        assert read_rclone_remote("gdrive").client_id == variable


def test_utf16_config_with_crlf_and_indentation_is_parsed():
    path = write_rclone_config()
    path.write_bytes(path.read_text().replace("\n", "\r\n  ").encode("utf-16"))
    remote = read_rclone_remote("gdrive")
    assert remote.client_secret == SECRET
    assert remote.refresh_token == REFRESH_TOKEN


def test_encrypted_config_requires_rclone(monkeypatch):
    write_files(Path.home(), {DEFAULT_CONFIG_PATH: "# Encrypted rclone configuration File\n\nRCLONE_ENCRYPT_V0:\nAAAA"})
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UsageError, match=r"encrypted.*PATH"):
        read_rclone_remote("gdrive")


@pytest.mark.skipif(not shutil.which("rclone"), reason="rclone is not installed")
def test_encrypted_config_is_decrypted_by_rclone(signed_out_drive, monkeypatch):
    write_rclone_config()
    subprocess.run(["rclone", "config", "encryption", "set", "--password-command", "echo word"], check=True)
    assert "RCLONE_CONFIG_PASS" in run_login("gdrive", status=2).stderr
    monkeypatch.setenv("RCLONE_CONFIG_PASS", "word")
    run_login("gdrive")
    assert json.loads(get_token_file().read_text())["client_secret"] == SECRET
