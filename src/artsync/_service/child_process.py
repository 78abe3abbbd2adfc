"""Runs a command on artsync's own terminal, and ensures that each stop signal reaches its processes exactly once."""

import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from types import FrameType
from typing import Self

import psutil
from psutil import Process

from artsync._concurrency import start_daemon_thread
from artsync._errors import ArtsyncError
from artsync._service.preemption import SIGNAL_EXIT_STATUS_BASE, STOP_SIGNALS, ReceivedSignals
from artsync._service.process_tree import DescendantTracker, is_alive, route_signal

POLL_INTERVAL_SECONDS = 0.5

# A scheduler signals a job's processes one after another, within this time.
_BROADCAST_WINDOW_SECONDS = 0.3
# A probe's death counts for this long. That covers a second Ctrl-C that arrives before the probe has been replaced.
_PROBE_RESULT_TTL_SECONDS = 1 + _BROADCAST_WINDOW_SECONDS
# For an orphan to exit by itself, in case its parent did forward the signal.
_ORPHAN_GRACE_SECONDS = 3
_NOT_EXECUTABLE_EXIT_STATUS = 126
_NOT_FOUND_EXIT_STATUS = 127


class CommandStartError(ArtsyncError):
    """`program` could not be executed. The exit status is the one that a shell would give."""

    def __init__(self, program: str, error: OSError) -> None:
        super().__init__(f"Cannot run {program}: {error.strerror}. Check the command after `--`.")
        is_missing = isinstance(error, FileNotFoundError)
        self.exit_status = _NOT_FOUND_EXIT_STATUS if is_missing else _NOT_EXECUTABLE_EXIT_STATUS


class ChildProcess:
    """Runs `command` in `environment`. From `__enter__` on, it catches stop signals, and forwards them when polled.

    A SIGTERM is forwarded as `stop_signal`.
    """

    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], stop_signal: int = signal.SIGTERM
    ) -> None:
        self.received_signals = ReceivedSignals()
        self.interrupt_count = 0
        self._command = command
        self._environment = environment
        self._stop_signal = stop_signal
        # Signal numbers, and None when the command exits.
        self._events = SimpleQueue[int | None]()
        # For a process and a signal that it was not sent: the processes that are expected to forward it.
        self._forwarders: dict[tuple[Process, int], list[Process]] = {}
        # When such a signal is sent after all, because its forwarders have exited.
        self._orphan_deadlines: dict[tuple[Process, int], float] = {}

    def __enter__(self) -> Self:
        self._descendants = DescendantTracker()
        self._previous_handlers = {}
        for signal_number in STOP_SIGNALS:
            if signal.getsignal(signal_number) != signal.SIG_IGN:  # An ignored one stays ignored, as under nohup.
                self._previous_handlers[signal_number] = signal.signal(signal_number, self._queue_signal)
        environment = {**self._environment, **self._descendants.marker_variables}
        try:
            # MPI launchers pass file descriptors to their tasks.
            self._process = subprocess.Popen(self._command, close_fds=False, env=environment)
        except OSError as error:
            self.restore_signal_handlers()
            raise CommandStartError(self._command[0], error) from None
        self.pid = self._process.pid
        self._group_probe = _SignalProbe(in_new_session=False)
        self._session_probe = _SignalProbe(in_new_session=True)
        start_daemon_thread(self._wait_for_exit)
        return self

    def __exit__(self, *_: object) -> None:
        # The handlers stay installed: between a SIGTERM and the SIGKILL, nothing may interrupt the final push.
        self._poll_probes()
        self._group_probe.stop()
        self._session_probe.stop()
        while not self._events.empty():
            if signal_number := self._events.get():
                self.received_signals.add(signal_number)

    def restore_signal_handlers(self) -> None:
        """Reinstall the handlers that `__enter__` replaced."""
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, handler)

    @property
    def exit_status(self) -> int | None:
        """The command's exit status as a shell reports it, or None while it runs."""
        return_code = self._process.returncode
        if return_code is not None and return_code < 0:
            return SIGNAL_EXIT_STATUS_BASE - return_code
        return return_code

    @property
    def was_stopped(self) -> bool:
        """Whether the command was told to stop, by a signal to artsync or by a SIGTERM that killed it."""
        was_terminated = self.exit_status == SIGNAL_EXIT_STATUS_BASE + signal.SIGTERM
        return was_terminated or self.received_signals.indicates_preemption()

    def wait(self) -> int:
        """Forward signals until the command itself exits, and return its exit status."""
        while (exit_status := self.exit_status) is None:
            self.poll_events()
        return exit_status

    def list_processes(self) -> list[Process]:
        """Return the live processes of the command, including orphans."""
        return self._descendants.list_all(self._get_probe_pids())

    def poll_events(self, timeout_seconds: float = POLL_INTERVAL_SECONDS) -> None:
        """Wait up to `timeout_seconds` for a signal or the command's exit, then forward signals and reap orphans."""
        with suppress(Empty):
            if signal_number := self._events.get(timeout=timeout_seconds):
                self._forward_signal(signal_number)
        self._poll_probes()
        self._signal_orphans()
        self._descendants.reap_orphans({self.pid, *self._get_probe_pids()})

    def _queue_signal(self, signal_number: int, _frame: FrameType | None) -> None:
        self._events.put(signal_number)

    def _wait_for_exit(self) -> None:
        self._process.wait()
        self._events.put(None)

    def _get_probe_pids(self) -> set[int]:
        return {self._group_probe.pid, self._session_probe.pid}

    def _poll_probes(self) -> None:
        for probe in (self._group_probe, self._session_probe):
            if signal_number := probe.poll_signal():
                self.received_signals.add(signal_number)

    def _forward_signal(self, signal_number: int) -> None:
        is_repeated = any(map(self.received_signals.is_active, (self._stop_signal, signal_number)))
        self.received_signals.add(signal_number)
        if signal_number == signal.SIGINT:
            self.interrupt_count += 1
        if signal_number == signal.SIGTERM and self._stop_signal != signal.SIGTERM:
            if not is_repeated:  # The SIGTERM of a requeue would make Lightning save and requeue once more.
                self._send_signal(self._descendants.list_roots(self._get_probe_pids()), self._stop_signal)
            return
        # No process may get the signal twice: a second Ctrl-C often means "do not save".
        deadline = time.monotonic() + _BROADCAST_WINDOW_SECONDS
        has_reached_group = self._group_probe.wait_for_signal(signal_number, deadline)
        has_reached_all = self._session_probe.wait_for_signal(signal_number, deadline)
        if not has_reached_all:
            roots = self._descendants.list_roots(self._get_probe_pids())
            self._send_signal(roots, signal_number, skip_own_group=has_reached_group)

    def _signal_orphans(self) -> None:
        """Send each signal whose forwarders have all exited, once the grace period has passed."""
        now = time.monotonic()
        for key, forwarders in list(self._forwarders.items()):
            if any(map(is_alive, forwarders)):
                continue
            deadline = self._orphan_deadlines.setdefault(key, now + _ORPHAN_GRACE_SECONDS)
            if deadline <= now:
                del self._forwarders[key]
                del self._orphan_deadlines[key]
                process, signal_number = key
                self._send_signal([process], signal_number)

    def _send_signal(self, roots: list[Process], signal_number: int, skip_own_group: bool = False) -> None:
        all_processes = self.list_processes()
        # All routes are computed first, since a signal changes the process tree.
        routes: list[tuple[Process, list[Process]]] = []
        for root in roots:
            routes.extend(route_signal(root, signal_number, all_processes))
        for process, forwarders in routes:
            with suppress(OSError, psutil.Error):
                if skip_own_group and os.getpgid(process.pid) == os.getpgrp():
                    continue
                if forwarders:
                    self._forwarders[process, signal_number] = forwarders
                else:
                    process.send_signal(signal_number)


class _SignalProbe:
    """An idle process whose death by a signal shows that the signal was sent to more than artsync alone.

    A terminal and `timeout` signal artsync's process group. A scheduler may signal every process, even one that is
    started `in_new_session`.
    """

    def __init__(self, *, in_new_session: bool) -> None:
        self._in_new_session = in_new_session
        self._signal_times: dict[int, float] = {}
        self._process = self._start_process()

    @property
    def pid(self) -> int:
        """The process id, or 0 if the probe could not be started."""
        return self._process.pid if self._process else 0

    def poll_signal(self) -> int | None:
        """Return the signal that has killed the probe, if any, and then start a replacement."""
        return_code = self._process.poll() if self._process else None
        if return_code is None or return_code >= 0:
            return None
        signal_number = -return_code
        self._signal_times[signal_number] = time.monotonic()
        self.stop()
        self._process = self._start_process()
        return signal_number

    def wait_for_signal(self, signal_number: int, deadline: float) -> bool:
        """Return whether the probe has just received `signal_number`, or does so before `deadline`."""
        if self._process and not self._has_recent_signal(signal_number):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(max(deadline - time.monotonic(), 0))
        self.poll_signal()
        return self._has_recent_signal(signal_number)

    def stop(self) -> None:
        """Kill and reap the process."""
        if self._process:
            self._process.kill()
            self._process.communicate()

    def _start_process(self) -> subprocess.Popen[bytes] | None:
        try:
            return subprocess.Popen(
                ["/bin/sh", "-c", "ulimit -c 0; exec cat"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={"PATH": os.pathsep.join((os.defpath, os.environ.get("PATH", "")))},
                start_new_session=self._in_new_session,
            )
        except OSError:  # Without a probe, every signal is forwarded.
            return None

    def _has_recent_signal(self, signal_number: int) -> bool:
        signal_time = self._signal_times.get(signal_number)
        return signal_time is not None and time.monotonic() - signal_time < _PROBE_RESULT_TTL_SECONDS
