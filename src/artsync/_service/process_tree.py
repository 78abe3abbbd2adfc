"""Finds the processes that a command has started, and decides which of them must be sent a signal."""

import ctypes
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
from psutil import Process

_MARKER_VARIABLE = "ARTSYNC_PARENT"
_SHELL_NAMES = ("sh", "bash", "dash", "ash", "zsh", "ksh", "mksh", "csh", "tcsh", "fish")
_PR_SET_CHILD_SUBREAPER = 36


class DescendantTracker:
    """Tracks a command's processes. Create it before the command, and add `marker_variables` to its environment."""

    def __init__(self) -> None:
        self.marker_variables = {_MARKER_VARIABLE: os.urandom(8).hex()}
        # Linux reparents orphans to a subreaper. Elsewhere they are identified by the marker.
        self._is_subreaper = (
            sys.platform == "linux" and ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
        )
        # Such as the `tee` of a script that started artsync with `exec`.
        self._preexisting_processes = set(Process().children(recursive=True))
        self._previous_zombies: set[Process] = set()

    def list_roots(self, excluded_pids: set[int]) -> list[Process]:
        """Return the command's own process and its orphans, if they are alive and not in `excluded_pids`."""
        roots = []
        for child in Process().children():
            if child.pid not in excluded_pids and child not in self._preexisting_processes and not self._is_hook(child):
                roots.append(child)
        if not self._is_subreaper:
            roots.extend(self._find_marked_orphans(roots))
        return list(filter(is_alive, roots))

    def list_all(self, excluded_pids: set[int]) -> list[Process]:
        """Return the result of `list_roots` for `excluded_pids`, with all their live descendants."""
        processes = []
        for root in self.list_roots(excluded_pids):
            processes.append(root)
            processes.extend(_list_children(root, recursive=True))
        return processes

    def reap_orphans(self, excluded_pids: set[int]) -> None:
        """Reap the zombie children, except `excluded_pids`, that no `Popen` has waited for since the previous call."""
        if not self._is_subreaper:
            return
        with suppress(OSError):
            if os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                zombies = {
                    child for child in Process().children() if child.pid not in excluded_pids and not is_alive(child)
                }
                for zombie in zombies & self._previous_zombies:
                    os.waitpid(zombie.pid, os.WNOHANG)
                self._previous_zombies = zombies

    def _find_marked_orphans(self, roots: list[Process]) -> set[Process]:
        marked_processes = {
            process for process in psutil.process_iter() if self._has_marker(_read_environment(process))
        }
        orphans = marked_processes - set(roots)
        for process in (*roots, *marked_processes):
            orphans.difference_update(_list_children(process, recursive=True))
        return orphans

    def _is_hook(self, process: Process) -> bool:
        environment = _read_environment(process)
        return "ARTSYNC_EVENT" in environment and not self._has_marker(environment)

    def _has_marker(self, environment: dict[str, str]) -> bool:
        return environment.get(_MARKER_VARIABLE) == self.marker_variables[_MARKER_VARIABLE]


def route_signal(
    process: Process, signal_number: int, all_processes: list[Process]
) -> Iterator[tuple[Process, list[Process]]]:
    """Yield `process` and its descendants, each with those of `all_processes` that forward `signal_number` to it.

    A process with no forwarder must be sent the signal directly. A program that handles the signal is responsible for
    its children: torchrun forwards it, and a trainer needs its data loaders until it has saved. A shell's trap cannot
    run during a foreground command, so a shell is responsible only for background jobs.
    """
    is_shell = _is_shell(process)
    children = _list_children(process)
    handles_signal = _is_in_signal_masks(process, signal_number, ("SigCgt", "SigBlk"), default=not is_shell)
    if not handles_signal and (writers := _find_stdin_writers(process, all_processes)):
        yield process, writers  # Without its `tee`, a trainer dies at the next line that it prints.
        return
    yield process, []
    for child in children:
        if handles_signal and (not is_shell or _is_background_job(child)):
            yield child, [process]
        else:
            yield from route_signal(child, signal_number, all_processes)


def is_alive(process: Process) -> bool:
    """Return whether `process` is running and is not a zombie."""
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def get_cpu_seconds(process: Process) -> float:
    """Return the user and system time of `process` and its reaped children, or 0 if it has exited."""
    with suppress(psutil.Error):
        times = process.cpu_times()
        return times.user + times.system + times.children_user + times.children_system
    return 0


def format_process(process: Process) -> str:
    """Return the name and id of `process`, for a message."""
    with suppress(psutil.Error):
        return f"{process.name()} (process {process.pid})"
    return f"process {process.pid}"


def _list_children(process: Process, recursive: bool = False) -> list[Process]:
    with suppress(psutil.Error):
        return list(filter(is_alive, process.children(recursive)))
    return []


def _read_environment(process: Process) -> dict[str, str]:
    with suppress(psutil.Error, OSError):
        return process.environ()
    return {}


def _is_shell(process: Process) -> bool:
    with suppress(psutil.Error):
        return process.name() in _SHELL_NAMES or os.path.basename(process.exe()) in _SHELL_NAMES
    return False


def _is_in_signal_masks(process: Process, signal_number: int, mask_names: tuple[str, ...], *, default: bool) -> bool:
    """Return whether one of the masks `mask_names` of `process` has `signal_number`. Without /proc, `default`."""
    try:
        status_lines = Path(f"/proc/{process.pid}/status").read_bytes().splitlines()
    except OSError:
        return default
    signal_bit = 1 << (signal_number - 1)
    for line in status_lines:
        field_name, _, value = line.partition(b":")
        if os.fsdecode(field_name) in mask_names and int(value, 16) & signal_bit:
            return True
    return False


def _is_background_job(process: Process) -> bool:
    """A script starts background jobs with SIGQUIT ignored. That proves nothing if they inherited it from artsync."""
    if signal.getsignal(signal.SIGQUIT) == signal.SIG_IGN:
        return False
    return _is_in_signal_masks(process, signal.SIGQUIT, ("SigIgn",), default=False)


def _find_stdin_writers(process: Process, all_processes: list[Process]) -> list[Process]:
    """Return those of `all_processes` whose standard output or error is piped to the standard input of `process`."""
    stdin_target = _read_descriptor_target(process, 0)
    if not stdin_target.startswith("pipe:"):
        return []
    writers = []
    for candidate in all_processes:
        output_targets = (_read_descriptor_target(candidate, 1), _read_descriptor_target(candidate, 2))
        if candidate != process and stdin_target in output_targets:
            writers.append(candidate)
    return writers


def _read_descriptor_target(process: Process, descriptor: int) -> str:
    with suppress(OSError):
        return os.readlink(f"/proc/{process.pid}/fd/{descriptor}")
    return ""
