"""Locks between real processes, on file systems with and without kernel locks."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import drop_root_capabilities, make_run, run_cli, wait_until, write_files

import artsync
from artsync._errors import LockTimeoutError
from artsync._locking import acquire_lock

pytestmark = pytest.mark.real_disk

LOCK_PATH = Path("run/.artsync/lock")
LEASE_DIRECTORY = LOCK_PATH.with_name("lock.leases")
FAILURE_TEMPLATE = """
import errno, fcntl
def raise_error(*arguments):
    raise OSError(errno.{0}, "locks are not supported")
"""
SETUP_BY_FILE_SYSTEM = {
    "flock": "",
    "POSIX locks": FAILURE_TEMPLATE.format("EOPNOTSUPP") + "fcntl.flock = raise_error",
    "no locks": FAILURE_TEMPLATE.format("ENOSYS") + "fcntl.flock = fcntl.lockf = raise_error",
    "no lock daemon": FAILURE_TEMPLATE.format("ENOLCK") + "fcntl.flock = fcntl.lockf = raise_error",
    "no fcntl": "import sys; sys.modules['fcntl'] = None",
}
PRELUDE = f"""
import os, shutil, socket, subprocess, sys, threading, time
from pathlib import Path
sys.modules["artsync"] = package = type(sys)("artsync")  # Skips the slow import of the whole package.
package.__path__ = {artsync.__path__!r}
from artsync import _locking
from artsync._errors import LockTimeoutError

def lock_run(timeout_seconds=60):
    return _locking.acquire_lock(Path({str(LOCK_PATH)!r}), "run", timeout_seconds)

def hold_until_eof():
    print("held", flush=True)
    sys.stdin.read()

def probe_lock():
    try:
        with lock_run(0):
            print("free")
    except LockTimeoutError:
        print("busy")
"""
HOLD_SCRIPT = "with lock_run(): hold_until_eof()"
PROBE_SCRIPT = "probe_lock()"
REPORT_SLEEP_SCRIPT = """
def report_sleep(seconds):
    print("waiting", flush=True)
    os.sched_yield()
time.sleep = report_sleep
"""
each_lock_type = pytest.mark.parametrize("file_system", ["flock", "POSIX locks", "no locks"])


@pytest.fixture
def file_system():
    return "no locks"


@pytest.fixture
def start_script(file_system):
    """Return a function that starts a script on `file_system`. Closing its stdin ends it and its children."""
    LOCK_PATH.parent.mkdir(parents=True)
    processes = []

    def start_process(script, file_system=file_system, **options):
        command = [sys.executable, "-c", f"{SETUP_BY_FILE_SYSTEM[file_system]}\n{PRELUDE}\n{script}"]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **options)
        processes.append(process)
        return process

    yield start_process
    for process in processes:
        process.stdin.close()
        process.kill()
        process.wait()


def read_line(process):
    return process.stdout.readline().strip()


def kill_without_reaping(process):
    """Kill `process` and leave it a zombie, as a parent that is slow to call wait() does."""
    process.kill()
    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)


def set_mtime_offset(path, offset_seconds):
    timestamp = time.time() + offset_seconds
    os.utime(path, (timestamp, timestamp))


@pytest.mark.parametrize("file_system", SETUP_BY_FILE_SYSTEM)
def test_lock_is_released_when_its_holder_is_killed(start_script):
    holder = start_script(HOLD_SCRIPT)
    assert read_line(holder) == "held"
    assert read_line(start_script(PROBE_SCRIPT)) == "busy"
    kill_without_reaping(holder)
    assert read_line(start_script(PROBE_SCRIPT)) == "free"


@each_lock_type
def test_lock_serializes_processes_and_threads(start_script):
    write_files(".", {"count": "0"})
    script = """
def increment_counter():
    for _ in range(10):
        with lock_run():
            count = int(Path("count").read_text())
            time.sleep(0.001)
            Path("count").write_text(str(count + 1))
for _ in range(2):
    threading.Thread(target=increment_counter).start()
"""
    processes = [start_script(script) for _ in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert Path("count").read_text() == "60"


@pytest.mark.parametrize("file_system", ["POSIX locks"])
def test_failed_attempt_by_another_thread_does_not_release_the_lock(start_script):
    holder = start_script("""
with lock_run():
    thread = threading.Thread(target=probe_lock)
    thread.start()
    thread.join()
    hold_until_eof()
""")
    assert read_line(holder) == "busy"
    assert read_line(holder) == "held"
    assert read_line(start_script(PROBE_SCRIPT)) == "busy"


def test_lease_from_another_node_is_renewed_and_expires(start_script):
    holder = start_script(f"socket.gethostname = lambda: 'node2'\n_locking.LEASE_SECONDS = 3\n{HOLD_SCRIPT}")
    assert read_line(holder) == "held"
    [lease_path] = LEASE_DIRECTORY.iterdir()
    initial_mtime = lease_path.stat().st_mtime
    wait_until(lambda: lease_path.stat().st_mtime > initial_mtime)

    kill_without_reaping(holder)
    assert read_line(start_script(PROBE_SCRIPT)) == "busy"
    assert read_line(start_script(PROBE_SCRIPT, "flock")) == "busy"

    set_mtime_offset(lease_path, -60)
    assert start_script(PROBE_SCRIPT).communicate()[0] == "free\n"
    assert list(LEASE_DIRECTORY.iterdir()) == []


def test_lease_with_a_future_timestamp_does_not_block(start_script):
    write_files(LEASE_DIRECTORY, {"otherhost-1-0": ""})
    set_mtime_offset(LEASE_DIRECTORY / "otherhost-1-0", 86400)
    assert read_line(start_script(PROBE_SCRIPT)) == "free"


@each_lock_type
@pytest.mark.parametrize(
    "spawn_statement",
    ["if os.fork() == 0: sys.stdin.read(); os._exit(0)", "subprocess.Popen('cat', close_fds=False)"],
    ids=["fork", "exec"],
)
def test_child_process_does_not_inherit_the_lock(start_script, spawn_statement):
    holder = start_script(f"""
with lock_run():
    {spawn_statement}
    hold_until_eof()
""")
    assert read_line(holder) == "held"
    assert read_line(start_script(PROBE_SCRIPT)) == "busy"
    kill_without_reaping(holder)
    assert read_line(start_script("with lock_run(): print('free')")) == "free"


@each_lock_type
def test_exit_of_a_forked_child_does_not_release_the_lock(start_script):
    holder = start_script("""
with lock_run():
    if os.fork() == 0:
        sys.exit()
    os.wait()
    hold_until_eof()
""")
    assert read_line(holder) == "held"
    assert read_line(start_script(PROBE_SCRIPT)) == "busy"


@each_lock_type
def test_holder_can_delete_the_run_directory(start_script):
    holder = start_script("""
with lock_run():
    hold_until_eof()
    os.rename("run", "deleted")
    shutil.rmtree("deleted")
""")
    assert read_line(holder) == "held"
    waiter = start_script(REPORT_SLEEP_SCRIPT + "with lock_run(): pass")
    assert read_line(waiter) == "waiting"
    holder.stdin.close()
    assert holder.wait() == 0
    waiter.stdout.read()
    assert waiter.wait() == 0
    assert os.listdir() == []


@pytest.mark.parametrize("file_system", ["flock", "POSIX locks"])
def test_waiter_locks_a_new_file_if_the_lock_file_was_deleted(start_script):
    holder = start_script("""
with lock_run():
    hold_until_eof()
    shutil.rmtree("run/.artsync")
""")
    assert read_line(holder) == "held"
    waiter = start_script(REPORT_SLEEP_SCRIPT + HOLD_SCRIPT)
    assert read_line(waiter) == "waiting"
    holder.stdin.close()
    assert "held\n" in waiter.stdout
    assert read_line(start_script(PROBE_SCRIPT)) == "busy"


@each_lock_type
def test_read_only_lock_file_still_provides_mutual_exclusion(start_script):
    owner = start_script(HOLD_SCRIPT)
    assert read_line(owner) == "held"
    LOCK_PATH.chmod(0o444)
    assert read_line(start_script(PROBE_SCRIPT, preexec_fn=drop_root_capabilities)) == "busy"
    kill_without_reaping(owner)
    assert read_line(start_script(HOLD_SCRIPT, preexec_fn=drop_root_capabilities)) == "held"
    assert read_line(start_script(PROBE_SCRIPT, preexec_fn=drop_root_capabilities)) == "busy"
    LOCK_PATH.chmod(0o644)
    assert read_line(start_script(PROBE_SCRIPT)) == "busy"


def test_lock_files_inherit_the_directory_permissions(start_script):
    LOCK_PATH.parent.chmod(0o775)
    assert read_line(start_script(HOLD_SCRIPT, umask=0o077)) == "held"
    modes = [path.stat().st_mode & 0o777 for path in sorted(LOCK_PATH.parent.iterdir())]
    assert modes == [0o664, 0o775]


def test_read_only_directory_does_not_block(start_script):
    LOCK_PATH.parent.chmod(0o555)
    assert read_line(start_script(PROBE_SCRIPT, preexec_fn=drop_root_capabilities)) == "free"
    assert list(LOCK_PATH.parent.iterdir()) == []


def test_lock_marker_of_the_first_release_does_not_block_a_push(local_destination, monkeypatch):
    write_files("site", {"sitecustomize.py": SETUP_BY_FILE_SYSTEM["no locks"]})
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("site"), prepend=os.pathsep)
    run = write_files(make_run(), {".artsync/lock": "4242\nnode2\n"})
    run_cli("push", run, "--wait", 0)
    assert os.listdir(local_destination) == ["run.zip"]
    assert os.listdir(run / ".artsync/lock.leases") == []


def test_timeout_error_names_the_locked_resource():
    with (
        acquire_lock(Path("lock"), "run1", 0),
        pytest.raises(LockTimeoutError, match="run1"),
        acquire_lock(Path("lock"), "run1", 0),
    ):
        pass
