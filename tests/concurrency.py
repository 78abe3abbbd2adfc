"""Users whose commands run in this process, share a clock that never waits, and can be suspended at any write."""

import io
import itertools
import json
import logging
import mmap
import os
import signal
import sys
import time
import traceback
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
from fork_server import preload_modules
from support import wait_until_fork_is_safe

from artsync._cli import cli
from artsync._clock import Clock
from artsync._config import Config
from artsync._context import Context
from artsync._destination import parse_destination
from artsync._errors import ArtsyncError
from artsync._state import StateCache
from artsync._storage.local import temporary_files
from artsync._storage.local.paths import TEMPORARY_DIRECTORY

DAY_SECONDS = 86400
KILLED_STATUS = -signal.SIGKILL
_DISK_WRITE_EVENTS = ("os.rename", "os.remove", "os.rmdir", "os.link")
_serial_numbers = itertools.count()
_suspended_commands = []
_preload_modules_once = cache(preload_modules)  # Otherwise each fork would import them again.


@pytest.fixture
def advance_clock(monkeypatch):
    """Return a function that advances the clock of every user. artsync's own sleeps advance it too, also in forks."""
    _preload_modules_once()
    monkeypatch.setattr("psutil.process_iter", lambda *attributes: iter(()))  # These tests start no trainer.
    shared_offset = memoryview(mmap.mmap(-1, 8)).cast("d")  # One double, in memory that forks share.

    def add_seconds(seconds):
        shared_offset[0] += seconds

    def sleep(clock, seconds):
        clock.check_cancelled()
        add_seconds(seconds)

    monkeypatch.setattr(Clock, "now", lambda clock: time.time() + shared_offset[0])
    monkeypatch.setattr(Clock, "monotonic", lambda clock: time.monotonic() + shared_offset[0])
    monkeypatch.setattr(Clock, "sleep", sleep)
    log_level = logging.getLogger("artsync").level
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    yield add_seconds
    logging.getLogger("artsync").setLevel(log_level)
    signal.signal(signal.SIGTERM, sigterm_handler)
    for command in list(_suspended_commands):
        command.kill()


@dataclass
class CommandResult:
    """The exit status and the output of a command."""

    status: int
    stdout: str = ""
    stderr: str = ""

    @property
    def output(self):
        return self.stdout + self.stderr

    @property
    def json(self):
        return json.loads(self.stdout)


class SuspendedCommand:
    """Calls `run` in a fork, which stops at audit event number `step` of those that match `is_step`.

    `result` is set at once if the command ends before that step.
    """

    def __init__(self, run, report_path, step, is_step):
        self._report_path = report_path
        self.result = None
        wait_until_fork_is_safe()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                _install_suspend_hook(step, is_step)
                report_path.write_text(json.dumps(vars(run())))
            except BaseException:
                report_path.write_text(traceback.format_exc())
            finally:
                os._exit(0)
        _, wait_status = os.waitpid(self._pid, os.WUNTRACED)
        if os.WIFSTOPPED(wait_status):
            _suspended_commands.append(self)
        else:
            self.result = self._read_report()

    def finish(self):
        """Resume the command, and return its result."""
        if not self.result:
            self._signal_and_wait(signal.SIGCONT)
            self.result = self._read_report()
        return self.result

    def kill(self):
        """Kill the command unless it has ended, and return its result."""
        if not self.result:
            self._signal_and_wait(signal.SIGKILL)
            self.result = CommandResult(KILLED_STATUS)
        return self.result

    def _signal_and_wait(self, signal_number):
        os.kill(self._pid, signal_number)
        os.waitpid(self._pid, 0)
        _suspended_commands.remove(self)

    def _read_report(self):
        text = self._report_path.read_text()
        assert text.startswith("{"), text
        return CommandResult(**json.loads(text))


def _install_suspend_hook(step, is_step):
    step_numbers = itertools.count()

    def count_step(event, arguments):
        if is_step(event, arguments) and next(step_numbers) == step:
            signal.raise_signal(signal.SIGSTOP)

    sys.addaudithook(count_step)


def is_write_request(event, arguments):
    """Return whether the audit `event` sends an HTTP request that changes the destination."""
    if event != "http.client.send" or not isinstance(arguments[1], bytes):
        return False
    data = arguments[1]
    return data.startswith((b"POST ", b"PUT ", b"PATCH ", b"DELETE ")) and not data.startswith(b"POST /token")


def is_any_write(event, arguments):
    """Return whether the audit `event` changes a directory or the destination."""
    return event in _DISK_WRITE_EVENTS or is_write_request(event, arguments)


def is_visible_write(event, arguments):
    """Return whether the audit `event` is a write request, a change under `nas`, or the deletion of ckpt-1.pt."""
    if event not in _DISK_WRITE_EVENTS:
        return is_write_request(event, arguments)
    target_index = 1 if event in ("os.rename", "os.link") else 0
    path = str(arguments[target_index])
    if "/nas/" not in path:
        return event == "os.remove" and path.endswith("ckpt-1.pt")
    return TEMPORARY_DIRECTORY not in path


def is_interleaving_point(event, arguments):
    """Return whether another user can act just before the audit `event`.

    A local destination is changed under an exclusive lock, so others can act only before that is acquired.
    """
    if event == "os.mkdir":
        return str(arguments[0]).endswith(TEMPORARY_DIRECTORY)
    is_unlocked = event not in ("os.rename", "os.link", "os.remove") or "/nas/" not in str(arguments[0])
    is_directory_move = event == "os.rename" and os.path.isdir(arguments[0])
    return (is_unlocked or is_directory_move) and is_visible_write(event, arguments)


class InProcessUser:
    """A user with a separate home, whose commands run in this process. `settings` are keys of [artsync]."""

    def __init__(self, to, **settings):
        self.home = Path.home().with_name(f"person-{next(_serial_numbers)}")
        self.home.mkdir()
        self.settings = {"to": to} | settings

    def __call__(self, *arguments, status=0, **settings):
        """Run artsync with `arguments` and further `settings`. Assert the exit `status`, unless that is None."""
        lines = "".join(f"{key} = {value}\n" for key, value in (self.settings | settings).items())
        config_path = self.home / f"{next(_serial_numbers)}.ini"
        config_path.write_text(f"[artsync]\n{lines}[watch]\nsettle = 0s\n")
        with (
            mock.patch.dict(os.environ, HOME=str(self.home), ARTSYNC_CONFIG=str(config_path)),
            _shorten_lock_timeout(),
            _capture_output() as (stdout, stderr),
        ):
            try:
                exit_status = cli.main([*map(str, arguments)], "artsync", standalone_mode=False) or 0
            except ArtsyncError as error:
                exit_status = error.exit_status
                print(error, file=stderr)
        result = CommandResult(exit_status, stdout.getvalue(), stderr.getvalue())
        assert "Unexpected error" not in result.output, result.output
        assert status in (None, exit_status), result.output
        return result

    def start(self, *arguments, step, is_step=is_any_write, **settings):
        """Run artsync with `arguments` up to event number `step` of those that match `is_step`, and suspend it."""
        report_path = self.home / f"{next(_serial_numbers)}.json"
        return SuspendedCommand(lambda: self(*arguments, status=None, **settings), report_path, step, is_step)


def create_isolated_context(to, **settings):
    """Return a Context for the destination `to`, with empty state."""
    destination = to if isinstance(to, Path) else parse_destination(to, Path())
    state = StateCache(Path.home().with_name(f"visitor-{next(_serial_numbers)}"))
    return Context(Config(to=destination, **settings), state)


def _shorten_lock_timeout():
    """Return a context that shortens the wait for a suspended command's lock, which uses the real clock."""
    if not _suspended_commands:
        return nullcontext()
    return mock.patch.object(temporary_files, "_LOCK_TIMEOUT_SECONDS", 0.02)


@contextmanager
def _capture_output():
    stdout = io.StringIO()
    stderr = io.StringIO()
    handler = logging.StreamHandler(stderr)
    logging.getLogger("artsync").addHandler(handler)
    try:
        with redirect_stdout(stdout), redirect_stderr(stderr):
            yield stdout, stderr
    finally:
        logging.getLogger("artsync").removeHandler(handler)
