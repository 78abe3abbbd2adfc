"""`service`, with stubs of systemctl and launchctl that record their calls."""

import os
import plistlib
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import PROJECT_DIRECTORY, make_run, run_cli, run_cli_json, wait_until, write_files

from artsync._service.units import Invocation, Launchd, Systemd

SPECIAL_CHARACTERS = """50% of $HOME's "runs" \\ [é]"""
needs_systemd = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd-analyze is not installed")


@pytest.fixture(autouse=True)
def list_calls(tmp_path, monkeypatch):
    """Return a function that lists the stubs' calls. A call fails if $FAIL_ON is among its arguments."""
    script = f"""#!/bin/sh
echo "$*" >> {tmp_path}/calls
case " $* " in *" ${{FAIL_ON:-nothing}} "*) echo "Failed to connect to bus" >&2; exit 1;; esac
case $1 in print) rm {tmp_path}/stopping 2>&-;; bootstrap) test ! -e {tmp_path}/stopping || exit 5;; esac
"""
    write_files(tmp_path, {"calls": "", "bin/systemctl": script, "bin/launchctl": script})
    for stub in (tmp_path / "bin").iterdir():
        stub.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    return lambda: (tmp_path / "calls").read_text().replace("--user ", "").splitlines()


def verify_unit(unit):
    """Assert that systemd-analyze accepts the text `unit`, and return its dump of the parsed unit."""
    write_files(".", {"check/artsync.service": unit})
    environment = os.environ | {"XDG_RUNTIME_DIR": os.getcwd(), "SYSTEMD_LOG_LEVEL": "debug"}
    command = ["systemd-analyze", "--user", "verify", "check/artsync.service"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0
    assert re.findall(r"artsync\.service:\d+.*", result.stderr) == []
    return result.stdout


def parse_directive(unit, key):
    """Return the arguments of all lines of `unit` that set `key`."""
    values = re.findall(f"(?m)^{key}=(.*)", unit)
    return shlex.split(" ".join(values))


@pytest.mark.skipif(sys.platform != "linux", reason="systemd is for Linux")
class TestOnLinux:
    def test_install_replace_and_uninstall(self, local_destination, list_calls):
        make_run()
        printed_unit = run_cli("service", "install", "runs", "--print").stdout
        assert list_calls() == []
        assert not Systemd().file.exists()
        assert "enable-linger" in run_cli("service", "install", "runs").stdout
        assert Systemd().file.read_text() == printed_unit
        assert list_calls() == ["show-environment", "daemon-reload", "enable --now artsync.service"]
        assert run_cli_json("service", "install", "runs")["installed"]
        assert "try-restart artsync.service" in list_calls()
        assert [run_cli_json("service", "uninstall")["removed"] for _ in range(2)] == [True, False]
        assert list_calls()[-2:] == ["disable --now artsync.service", "daemon-reload"]
        assert not Systemd().file.exists()

    def test_unit_command_pushes_from_empty_environment(self, monkeypatch):
        make_run("my [1] project/outputs/day/run")
        monkeypatch.chdir("my [1] project")
        write_files(".", {"artsync.ini": "[watch]\nsettle = 0"})
        write_files(Path.home(), {".config/artsync/config.ini": "[artsync]\nkey_file = key.txt"})
        run_cli("keygen", "~/.config/artsync/key.txt")
        monkeypatch.setenv("XDG_STATE_HOME", os.path.abspath("state"))
        unit = run_cli("service", "install", "outputs/*/*", "--to", "nas", "--print").stdout
        variables = parse_directive(unit, "Environment")
        command = parse_directive(unit, "ExecStart")
        assert command[-2:] == ["--to", os.path.abspath("nas")]
        assert f"ARTSYNC_PROJECT_DIR={os.getcwd()}" in variables
        with subprocess.Popen(["env", "-i", f"HOME={Path.home()}", *variables, *command], cwd="/") as daemon:
            wait_until(lambda: Path("nas/day/run.zip.age").exists() or daemon.poll() is not None)
            daemon.terminate()
        assert daemon.returncode == 0
        assert Path("nas/day/run.zip.age").exists()
        assert Path("state").exists()

    def test_missing_systemd_session_error_lists_alternatives(self, local_destination, monkeypatch):
        monkeypatch.setenv("FAIL_ON", "show-environment")
        stderr = run_cli("service", "install", make_run().parent, status=1).stderr
        for fragment in ("Failed to connect to bus", "enable-linger", "cron", " watch /"):
            assert fragment in stderr
        assert not Systemd().file.exists()

    def test_start_failure_refers_to_journalctl(self, local_destination, monkeypatch):
        monkeypatch.setenv("FAIL_ON", "enable")
        assert "journalctl" in run_cli("service", "install", make_run().parent, status=1).stderr


def test_install_without_runs_is_a_usage_error(list_calls):
    assert "set runs under [watch]" in run_cli("service", "install", status=2).stderr
    assert list_calls() == []


def test_missing_root_and_credentials_are_warnings():
    stderr = run_cli("service", "install", "absent", "--print").stderr
    assert "absent is not a " in stderr
    assert "artsync login" in stderr


def test_hooks_require_explicit_config(local_destination):
    write_files(".", {"artsync.ini": "[artsync]\non_success = true"})
    assert "--config" in run_cli("service", "install", ".", status=2).stderr
    assert run_cli_json("service", "install", ".", "--config", "artsync.ini")["installed"]


def test_rendered_unit_matches_deploy_file():
    deploy_unit = (PROJECT_DIRECTORY / "deploy/artsync.service").read_text()
    expected = deploy_unit.replace("%h/.local/bin/artsync watch", "/bin/artsync")
    assert Systemd().render(Invocation(["/bin/artsync"])) == expected


@needs_systemd
@pytest.mark.parametrize("directory", ["my 100% env", SPECIAL_CHARACTERS])
def test_special_characters_round_trip_through_systemd(directory):
    program = write_files(directory, {"artsync": ""}).absolute() / "artsync"
    program.chmod(0o755)
    invocation = Invocation(
        [str(program), "watch", f"/{SPECIAL_CHARACTERS}"], {"KEY": SPECIAL_CHARACTERS}, program.parent
    )

    dump = verify_unit(Systemd().render(invocation))

    assert f"Environment: KEY={SPECIAL_CHARACTERS}\n" in dump
    assert f"WorkingDirectory: {program.parent}\n" in dump
    # systemd prints the arguments with shell quoting, and expands $$ to $ only at execution.
    command_line = re.search("Command Line: (.*)", dump)[1].replace("\\$\\$", "$")
    assert shlex.split(command_line)[-3:] == invocation.command


def test_launchd_install_and_uninstall(list_calls, monkeypatch):
    monkeypatch.setenv("FAIL_ON", "bootout")
    launchd = Launchd()
    invocation = Invocation([f"/{SPECIAL_CHARACTERS}/<artsync>", "watch"], {"KEY": "a&b"})

    launchd.install(invocation)
    agent = plistlib.loads(launchd.file.read_bytes())
    assert agent["ProgramArguments"] == invocation.command
    assert agent["EnvironmentVariables"] == invocation.environment
    assert Path(agent["StandardErrorPath"]).parent.is_dir()

    launchd.uninstall()
    domain = f"gui/{os.getuid()}"
    stop_calls = [f"bootout {domain}/{agent['Label']}", f"print {domain}/{agent['Label']}"]
    assert list_calls() == [*stop_calls, f"bootstrap {domain} {launchd.file}", *stop_calls]
    assert not launchd.file.exists()


def test_launchd_install_waits_for_previous_daemon_to_stop(list_calls, tmp_path):
    write_files(tmp_path, {"stopping": ""})
    Launchd().install(Invocation(["/bin/artsync", "watch"]))
    assert [call.split()[0] for call in list_calls()] == ["bootout", "print", "print", "bootstrap"]
