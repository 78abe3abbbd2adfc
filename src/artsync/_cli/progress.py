"""Displays the progress of transfers: a bar on a terminal, and a periodic log line elsewhere."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

lazy from rich.console import Console
lazy from rich.progress import BarColumn, Progress, TextColumn

from artsync._cli.output import escape_unprintable, terminal
from artsync._units import format_duration, format_size
lazy from artsync._context import ProgressCallback

_LOG_INTERVAL_SECONDS = 30
_REDRAW_INTERVAL_SECONDS = 0.2
_MAX_LABEL_LENGTH = 20

log = logging.getLogger(__name__)


class _RateEstimator:
    """Estimates a transfer's rate. Rich's estimator resets whenever the total changes, which it does constantly."""

    def __init__(self, interval_seconds: float) -> None:
        self._interval_seconds = interval_seconds
        self._start_time: float | None = None
        self._start_bytes = 0.0  # A resumed upload does not start at zero.
        self._last_report_time = time.monotonic()

    def format_if_due(self, done_bytes: float, total_bytes: float) -> str | None:
        """Return `done_bytes` of `total_bytes` with the rate and remaining time, at most once in each interval."""
        now = time.monotonic()
        if self._start_time is None or done_bytes < self._start_bytes:
            self._start_time = now
            self._start_bytes = done_bytes
        if now - self._last_report_time < self._interval_seconds:
            return None
        if done_bytes == self._start_bytes or now == self._start_time:
            return None
        self._last_report_time = now
        bytes_per_second = (done_bytes - self._start_bytes) / (now - self._start_time)
        remaining_time = format_duration((total_bytes - done_bytes) / bytes_per_second)
        total_size = format_size(max(total_bytes, done_bytes))
        return f"{format_size(done_bytes)} of {total_size}, {format_size(bytes_per_second)}/s, {remaining_time} left"


@contextmanager
def log_progress(label: str) -> Iterator[ProgressCallback]:
    """Yield a progress callback that periodically logs a line starting with `label`."""
    estimator = _RateEstimator(_LOG_INTERVAL_SECONDS)

    def update_progress(done_bytes: float, total_bytes: float) -> None:
        if text := estimator.format_if_due(done_bytes, total_bytes):
            log.info("%s: %s", label, text)

    yield update_progress


@contextmanager
def show_progress_bar(label: str) -> Iterator[ProgressCallback]:
    """Yield a progress callback that draws a bar named `label`. Concurrent transfers share one display."""
    with terminal.lock:
        display = terminal.progress_display or _start_display()
        terminal.progress_display = display
        task_id = display.add_task(_truncate_label(escape_unprintable(label)), total=None, text="")
    estimator = _RateEstimator(_REDRAW_INTERVAL_SECONDS)

    def update_progress(done_bytes: float, total_bytes: float) -> None:
        if text := estimator.format_if_due(done_bytes, total_bytes):
            display.update(task_id, completed=done_bytes, total=total_bytes, text=text)

    try:
        yield update_progress
    finally:
        with terminal.lock:
            display.remove_task(task_id)
            if not display.task_ids:
                display.stop()
                terminal.progress_display = None


def _truncate_label(label: str) -> str:
    """Keep the end of `label`, since that is where the names of a sweep differ."""
    if len(label) <= _MAX_LABEL_LENGTH:
        return label
    return "…" + label[1 - _MAX_LABEL_LENGTH :]


def _start_display() -> Progress:
    display = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=None),
        TextColumn("{task.fields[text]}"),
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        refresh_per_second=1 / _REDRAW_INTERVAL_SECONDS,
    )
    display.start()
    return display
