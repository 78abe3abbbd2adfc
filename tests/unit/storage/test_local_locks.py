"""A local destination is locked whether or not its file system supports `flock`."""

import errno
import fcntl
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import make_run, run_cli

from artsync._clock import Clock
from artsync._permissions import ALL_USERS
from artsync._storage.local.temporary_files import (
    clear_temporary_directory,
    create_temporary_file,
    lock_archive,
    remove_abandoned_files,
)

DISABLE_LOCKS = """
import errno, fcntl, sys
def raise_error(*_):
    raise OSError(getattr(errno, error_name), "no locks")
if error_name := sys.argv.pop(1):
    fcntl.flock = fcntl.lockf = raise_error
"""
INCREMENT_COUNTER = """
import time
from pathlib import Path
from artsync._clock import Clock
from artsync._storage.local.temporary_files import lock_archive, remove_abandoned_files
archive = Path("nas/run.zip").absolute()
print(flush=True)
input()
for _ in range(25):
    with lock_archive(archive, Clock()):
        remove_abandoned_files(archive)
        count = int(archive.read_text())
        time.sleep(0.002)
        archive.write_text(str(count + 1))
"""
RUN_CLI = "import runpy; runpy.run_module('artsync', run_name='__main__')"


@pytest.fixture
def disabled_locks(monkeypatch):
    def raise_error(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", raise_error)
    monkeypatch.setattr(fcntl, "lockf", raise_error)


@pytest.mark.parametrize("error_name", ["", "ENOLCK", "ENOSYS"])
def test_lock_serializes_processes_and_leaves_no_files(error_name):
    os.mkdir("nas")
    Path("nas/run.zip").write_text("0")
    command = [sys.executable, "-c", DISABLE_LOCKS + INCREMENT_COUNTER, error_name]
    writers = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(3)]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        os.write(writer.stdin.fileno(), b"\n")
    for writer in writers:
        writer.communicate()
    assert Path("nas/run.zip").read_text() == "75"
    assert os.listdir("nas") == ["run.zip"]


def test_push_waits_for_the_lease(local_destination, disabled_locks):
    local_destination.mkdir()
    command = [sys.executable, "-c", DISABLE_LOCKS + RUN_CLI, "ENOLCK", "push", make_run()]
    with lock_archive(local_destination / "run.zip", Clock()):
        push = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        assert any("Waiting for another artsync process" in line for line in push.stderr)
        assert not (local_destination / "run.zip").exists()
    push.communicate()
    assert push.returncode == 0
    run_cli("verify", "run")


def test_without_flock_only_a_stale_temporary_file_is_removed(local_destination, disabled_locks):
    local_destination.mkdir()
    archive = local_destination / "run.zip"
    with lock_archive(archive, Clock()):
        temporary_path, temporary_file = create_temporary_file(archive, ALL_USERS)
        temporary_file.close()
        remove_abandoned_files(archive)
        assert temporary_path.exists()
    os.utime(temporary_path, (0, 0))
    clear_temporary_directory(local_destination)
    assert os.listdir(local_destination) == []
