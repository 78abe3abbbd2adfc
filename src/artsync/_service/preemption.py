"""Distinguishes a trainer that was told to stop from one that has finished. Both may exit with status 0."""

import os
import signal
import socket
import time
from collections.abc import Iterator, Set
from contextlib import contextmanager, suppress

from artsync._concurrency import start_daemon_thread

_STOP_SIGNAL_NAMES = ("SIGTERM", "SIGINT", "SIGQUIT", "SIGHUP", "SIGUSR1", "SIGUSR2")
STOP_SIGNALS = tuple(getattr(signal, name) for name in _STOP_SIGNAL_NAMES if hasattr(signal, name))
# A shell adds this to the number of the signal that killed a command.
SIGNAL_EXIT_STATUS_BASE = 128

# A trainer that runs for longer after a signal has only saved a checkpoint, and was not stopped.
_MAX_SHUTDOWN_SECONDS = 1800
_STOP_LISTENING_BYTE = b"\0"

_own_wakeup_descriptors: set[int] = set()


class ReceivedSignals:
    """The signals that have been received, each with its latest time."""

    def __init__(self) -> None:
        self._signal_times: dict[int, float] = {}

    def add(self, signal_number: int) -> None:
        """Record that `signal_number` has just been received."""
        self._signal_times[signal_number] = time.monotonic()

    def is_active(self, signal_number: int) -> bool:
        """Return whether `signal_number` was received recently enough to explain an exit. SIGTERM never expires."""
        if signal_number not in self._signal_times:
            return False
        age_seconds = time.monotonic() - self._signal_times[signal_number]
        return signal_number == signal.SIGTERM or age_seconds < _MAX_SHUTDOWN_SECONDS

    def indicates_preemption(self) -> bool:
        """Return whether any stop signal is active."""
        return any(map(self.is_active, STOP_SIGNALS))


@contextmanager
def monitor_signals(received_signals: ReceivedSignals) -> Iterator[None]:
    """Add this process's signals to `received_signals`, even if the trainer installs handlers, as Hugging Face's does.

    Python writes each signal's number to a single wakeup descriptor. If an event loop owns it, nothing is recorded.
    """
    reader, writer = socket.socketpair()

    def read_signals() -> None:
        while (data := reader.recv(1)) not in (_STOP_LISTENING_BYTE, b""):
            received_signals.add(data[0])

    with reader, writer:
        writer.setblocking(False)
        _own_wakeup_descriptors.add(writer.fileno())
        with suppress(ValueError):  # Raised outside the main thread.
            previous_descriptor = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
            if previous_descriptor != -1:
                signal.set_wakeup_fd(previous_descriptor)
        listener = start_daemon_thread(read_signals)
        try:
            yield
        finally:
            _release_wakeup_descriptors({writer.fileno()})
            if listener.is_alive():  # The thread does not exist in a forked worker.
                writer.setblocking(True)
                writer.send(_STOP_LISTENING_BYTE)
                listener.join()


def _release_wakeup_descriptors(descriptors: Set[int]) -> None:
    """Unset the wakeup descriptor if it is one of `descriptors`."""
    if not descriptors:
        return
    with suppress(ValueError):
        current_descriptor = signal.set_wakeup_fd(-1)
        if current_descriptor not in descriptors:
            signal.set_wakeup_fd(current_descriptor)
    _own_wakeup_descriptors.difference_update(descriptors)


if hasattr(os, "register_at_fork"):  # A data loader ends its workers with SIGTERM, which is not a preemption.
    os.register_at_fork(after_in_child=lambda: _release_wakeup_descriptors(frozenset(_own_wakeup_descriptors)))
