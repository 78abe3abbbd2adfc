"""The setup commands, usage errors and terminal output."""

import json
import os
import pty
import re
import signal
import stat
import subprocess
from contextlib import suppress

import pytest
import requests
from click.testing import CliRunner
from support import ARTSYNC_COMMAND, MB, PROJECT_DIRECTORY, make_run, run_cli, run_cli_json, wait_until, write_files

from artsync import __version__
from artsync._cli import cli
from artsync._config.credentials import get_token_file

pytestmark = pytest.mark.real_https


@pytest.mark.parametrize("redirect_method", ["local_browser", "pasted_url"])
@pytest.mark.parametrize("has_full_access", [False, True])
def test_login_stores_private_working_token(drive, spawn_cli, monkeypatch, redirect_method, has_full_access):
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS")
    flags = ["--full-access"] if has_full_access else []
    process = spawn_cli("login", "--client-secret", drive.write_client_secret(), *flags, stdin=subprocess.PIPE)
    url_match = wait_until(lambda: re.search(r"https://accounts\S+\n", process.read_output()))
    authorization_url = url_match[0].strip()
    assert ("drive.file" in authorization_url) == (not has_full_access)
    assert "code_challenge" in authorization_url

    response = requests.get(authorization_url, allow_redirects=redirect_method == "local_browser")
    if redirect_method == "pasted_url":
        process.stdin.write(f"http://127.0.0.1:1/?code=x&state=wrong\n {response.headers['Location']} \n".encode())
        process.stdin.flush()

    assert process.wait() == 0
    token_file = get_token_file()
    assert stat.S_IMODE(token_file.stat().st_mode) == 0o600
    assert json.loads(token_file.read_text())["refresh_token"] not in process.read_output()
    assert all(check["ok"] for check in run_cli_json("doctor"))
    assert drive.stats["chunk"] == 1
    assert drive.list_paths() == []


def test_login_explains_how_to_create_oauth_client(drive):
    assert "Desktop app" in run_cli("login", status=2).stderr
    assert "Desktop app" in run_cli("login", "--client-secret", drive.directory / "user.json", status=2).stderr


def test_push_authenticates_once_and_reports_revoked_token_for_each_run(drive):
    runs = [make_run(f"runs/{name}") for name in "ab"]
    drive.api.revoked = True
    results = run_cli_json("push", *runs, status=3)
    assert [result["action"] for result in results] == ["failed", "failed"]
    assert all("artsync login" in result["reason"] for result in results)

    os.mkdir("empty")
    assert "is empty" in run_cli("push", "empty", status=1).stderr  # The directory's own error takes precedence.

    drive.api.revoked = False
    drive.stats.clear()
    assert [result["action"] for result in run_cli_json("push", *runs)] == ["created", "created"]
    assert drive.stats["token"] == 1
    assert drive.list_paths(folders=True) == ["artsync"]


def test_doctor_detects_exhausted_quota_by_uploading(drive):
    drive.settings.quota_bytes = 1
    assert "Drive is full" in run_cli("doctor", status=1).stderr


def test_missing_credentials_error_lists_every_source():
    stderr = run_cli("push", make_run(), status=3).stderr
    for source in ("artsync login", "token.json", "gcloud", "GOOGLE_APPLICATION_CREDENTIALS"):
        assert source in stderr


@pytest.mark.parametrize(
    "content",
    [
        None,
        "{",
        "[]",
        "{}",
        '{"installed": {}}',
        '{"type": "service_account", "private_key": "x", "client_email": "a", "token_uri": "b"}',
    ],
)
def test_invalid_credentials_error_names_file(drive, monkeypatch, content):
    if content:
        write_files(".", {"key.json": content})
    monkeypatch.setenv("ARTSYNC_CREDENTIALS", "key.json")
    assert "key.json" in run_cli("push", make_run(), status=2).stderr


def test_init_writes_config_and_does_not_overwrite_it():
    run_cli("init", "--to", "my nas")
    run_cli("push", make_run())
    assert os.listdir("my nas") == ["run.zip"]
    assert "exists" in run_cli("init", status=1).stderr


@pytest.mark.parametrize("command_name", cli.list_commands(None))
def test_each_command_has_example_and_documented_flags(command_name):
    help_text = CliRunner().invoke(cli, [command_name, "--help"], terminal_width=78).output
    usage, _, examples = help_text.partition("Example")
    reference = (PROJECT_DIRECTORY / "docs/commands.md").read_text()

    assert f"artsync {command_name}" in examples
    assert max(map(len, help_text.splitlines())) <= 80
    assert [flag for flag in re.findall(r"--[a-z-]+", usage) if flag not in reference] == []


def test_version_and_shell_completion_are_printed():
    assert run_cli("--version").stdout == f"artsync {__version__}\n"
    variables = {"_ARTSYNC_COMPLETE": "bash_complete", "COMP_WORDS": "artsync clean --k", "COMP_CWORD": "2"}
    assert "--keep-last" in run_cli(env=os.environ | variables).stdout


@pytest.mark.parametrize(
    "arguments",
    [
        ["push", ""],
        ["run", "a", "true", "-v"],
        ["--to", "nas", "ls"],
        ["push", "a", "b", "--name", "x"],
        ["push", "a", "--name", "../x"],
        ["sync", ".", "--idle", "soon"],
        ["ls", "--to", "s3:x"],
    ],
)
def test_usage_error_exits_with_2_and_empty_stdout(arguments):
    assert run_cli(*arguments, status=2).stdout == ""


def test_control_characters_in_names_are_escaped(local_destination):
    name = "a\x1b[2J\nb"
    run = write_files(name, {name: "1", "config.yaml": 'k: "\\e[2J"'})
    for arguments in (["push", run], ["ls"], ["ls", f"{name}.zip"], ["status", "."], ["show", run]):
        stdout = run_cli(*arguments).stdout
        assert "\x1b" not in stdout
        assert "\\x1b[2J" in stdout
    assert run_cli_json("ls")[0]["name"] == f"{name}.zip"


def test_progress_bar_is_shown_on_terminal(local_destination, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    master_fd, slave_fd = pty.openpty()
    command = [*ARTSYNC_COMMAND, "push", make_run(size=MB), "--limit-rate", "3M", "--json"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=slave_fd)
    os.close(slave_fd)
    terminal_output = b""
    with suppress(OSError):
        while block := os.read(master_fd, 9999):
            terminal_output += block
    os.close(master_fd)
    stdout, _ = process.communicate()

    assert re.search(rb"B of 3\.0 MB, [\d.]+ .B/s, \ds left", terminal_output)
    assert json.loads(stdout)[0]["url"] == (local_destination / "run.zip").as_uri()


def count_nonempty_files(directory):
    return sum(path.is_file() and path.stat().st_size > 0 for path in directory.rglob("*"))


@pytest.mark.parametrize("run_count", [1, 2])
def test_sigint_removes_partial_uploads(local_destination, spawn_cli, run_count):
    runs = [make_run(f"run{index}", size=8 * MB) for index in range(run_count)]
    # A file stays empty until its write buffer (128 KiB) is full. This rate fills it quickly, yet a run takes a minute.
    process = spawn_cli("push", *runs, "--limit-rate", "400k")
    wait_until(lambda: count_nonempty_files(local_destination) == run_count)

    process.send_signal(signal.SIGINT)

    assert process.wait() == 130
    assert os.listdir(local_destination) == []


def test_status_without_root_lists_pushed_runs(local_destination):
    run = make_run()
    run_cli("push", run)

    [row] = run_cli_json("status", "--settle", 0)["runs"]

    assert row["run"] == str(run.absolute())
    assert row["state"] == "pushed"
    assert row["freeable_bytes"] == row["size"]
    assert "marker DONE" in row["reason"]
