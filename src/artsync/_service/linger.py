"""Waits for the processes that outlive a command, such as a trainer whose shell has died, unless they are idle."""

import logging
import os
import time
from collections.abc import Callable
from typing import NamedTuple

from psutil import Process

from artsync._errors import format_list
from artsync._service.child_process import ChildProcess
from artsync._service.process_tree import format_process, get_cpu_seconds, is_alive
from artsync._units import format_duration

_POLL_INTERVAL_SECONDS = 0.05
_SAMPLE_INTERVAL_SECONDS = 1
_LOG_DELAY_SECONDS = 2
# Between two samples, either counts as activity: this fraction of a core, or this growth of the run.
_ACTIVE_CPU_THRESHOLD = 0.25
_ACTIVE_GROWTH_THRESHOLD_BYTES = 2**20
# Multiples of `linger`: for processes that are active but save nothing, and for idle ones after a stop signal.
_SAVE_TIMEOUT_FACTOR = 60
_STOPPED_IDLE_TIMEOUT_FACTOR = 4

log = logging.getLogger(__name__)


class OutputSample(NamedTuple):
    """The state of a run directory at one time."""

    # Changes whenever a checkpoint is written to.
    checkpoint_signature: object = None
    size_bytes: int = 0


class _ActivityTracker:
    """Records when a set of processes last saved a checkpoint, and when it was last active."""

    def __init__(self, processes: list[Process], sample_output: Callable[[], OutputSample], now: float) -> None:
        self.last_sample_time = now
        self.last_save_time = now
        self.last_activity_time = now
        self._sample_output = sample_output
        self._output = sample_output()
        self._cpu_seconds = {process: get_cpu_seconds(process) for process in processes}

    def take_sample(self, processes: list[Process], now: float) -> None:
        """Compare the output and the CPU time of `processes` at `now` with the previous sample."""
        output = self._sample_output()
        cpu_seconds = {process: get_cpu_seconds(process) for process in processes}
        added_cpu_seconds = sum(cpu_seconds[process] - self._cpu_seconds.get(process, 0) for process in processes)
        cpu_load = added_cpu_seconds / (now - self.last_sample_time)
        added_bytes = output.size_bytes - self._output.size_bytes
        has_saved = output.checkpoint_signature != self._output.checkpoint_signature
        if has_saved:
            self.last_save_time = now
        if has_saved or cpu_load > _ACTIVE_CPU_THRESHOLD or added_bytes > _ACTIVE_GROWTH_THRESHOLD_BYTES:
            self.last_activity_time = now
        self.last_sample_time = now
        self._output = output
        self._cpu_seconds = cpu_seconds


def wait_for_descendants(
    child: ChildProcess,
    linger_seconds: float,
    sample_output: Callable[[], OutputSample] = OutputSample,
    on_slow_shutdown: Callable[[], None] | None = None,
) -> None:
    """Wait until the descendants of `child` have exited or been idle for `linger_seconds`, or for a second Ctrl-C.

    A change in the result of `sample_output` counts as activity. `on_slow_shutdown` is called once if the wait is
    prolonged after a stop signal.
    """
    processes = child.list_processes()
    if not processes:
        return
    start_time = time.monotonic()
    activity = _ActivityTracker(processes, sample_output, start_time)
    has_logged = False
    max_interrupt_count = max(child.interrupt_count, 1)
    while child.interrupt_count <= max_interrupt_count:
        child.poll_events(_POLL_INTERVAL_SECONDS)
        if not any(map(is_alive, processes)):
            processes = child.list_processes()
            if not processes:
                return
        now = time.monotonic()
        if now - activity.last_sample_time < min(_SAMPLE_INTERVAL_SECONDS, linger_seconds):
            continue
        processes = child.list_processes()
        activity.take_sample(processes, now)
        idle_timeout_seconds = _get_idle_timeout_seconds(child, linger_seconds)
        save_timeout_seconds = max(linger_seconds * _SAVE_TIMEOUT_FACTOR, idle_timeout_seconds)
        if now - activity.last_activity_time >= idle_timeout_seconds:
            break
        if now - activity.last_save_time >= save_timeout_seconds:
            break
        if now - start_time >= _LOG_DELAY_SECONDS and not has_logged:
            process_list = format_list(map(format_process, processes))
            log.info("The command has ended. Waiting for what it left running:%s", process_list)
            has_logged = True
        if has_logged and child.was_stopped and on_slow_shutdown:
            on_slow_shutdown()
            on_slow_shutdown = None
    if processes:
        log.warning(
            "These still run, and have saved nothing for %s. The last push does not wait for them; to wait longer, "
            "raise linger in the config:%s",
            format_duration(time.monotonic() - activity.last_save_time),
            format_list(map(format_process, processes)),
        )


def _get_idle_timeout_seconds(child: ChildProcess, linger_seconds: float) -> float:
    """Return how long the processes that outlive `child` may be idle. It is at least `linger_seconds`.

    One that survives a scheduler's stop signal is probably saving, and looks idle while it waits for a GPU or a peer.
    """
    if not child.was_stopped or child.interrupt_count:
        return linger_seconds
    timeout_seconds = linger_seconds * _STOPPED_IDLE_TIMEOUT_FACTOR
    torchrun_timeout = os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "")
    if torchrun_timeout.isdecimal():
        return max(timeout_seconds, int(torchrun_timeout))
    return timeout_seconds
