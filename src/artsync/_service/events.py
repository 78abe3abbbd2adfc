"""File system events. They only make the daemon scan a run sooner, so losing any or all of them loses no data."""

import logging
import math
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from watchdog import events
from watchdog.observers import Observer
from watchdog.observers.api import BaseObserver

from artsync._tree import METADATA_DIRECTORY
from artsync._workspace.discovery import RunRoot

_NAME_EVENT_TYPES: list[type[events.FileSystemEvent]] = [
    events.FileCreatedEvent,
    events.DirCreatedEvent,
    events.FileMovedEvent,
    events.DirMovedEvent,
    events.FileDeletedEvent,
    events.DirDeletedEvent,
]
# Reads are not monitored. Neither, on Linux, are single writes: a log would send a thousand a second.
_WRITE_EVENT_TYPE = events.FileClosedEvent if sys.platform == "linux" else events.FileModifiedEvent
# Before version 7, watchdog never frees its record of a rename.
_MAX_EVENTS_PER_OBSERVER = 50_000
# At a higher rate, events would queue without bound and take a core from the trainer.
_STORM_EVENT_COUNT = 1000
_STORM_WINDOW_SECONDS = 3
_WRITE_EVENT_SUSPENSION_SECONDS = 600

log = logging.getLogger(__name__)


class FileEventMonitor(events.FileSystemEventHandler):
    """Calls `on_change` with the path of a run below `roots`, or with None if the set of runs may have changed.

    In an event storm it stops for `storm_pause_seconds`, and then ignores writes for a while: the usual cause is a
    log that is reopened for each line.
    """

    def __init__(
        self, roots: Sequence[RunRoot], on_change: Callable[[Path | None], None], storm_pause_seconds: float
    ) -> None:
        self._roots = roots
        self._on_change = on_change
        self._storm_pause_seconds = storm_pause_seconds
        self._observer: BaseObserver | None = None
        self._watched_inodes: dict[Path, int] | None = None
        self._includes_writes = True
        self._event_count = 0
        self._window_start_time = 0.0
        self._pause_end_time = -math.inf
        self._has_warned = False
        # A cache with one entry, since consecutive events are usually in one directory.
        self._last_directory = ""
        self._last_run: Path | None = None

    def restart_if_needed(self) -> bool:
        """Start a new observer if a root or the observer's state has changed. Return whether events may be lost."""
        if time.monotonic() < self._pause_end_time:
            return False
        root_inodes = {}
        for root in self._roots:
            with suppress(OSError):
                root_inodes[root.directory] = root.directory.stat().st_ino
        includes_writes = time.monotonic() > self._pause_end_time + _WRITE_EVENT_SUSPENSION_SECONDS
        is_unchanged = root_inodes == self._watched_inodes and includes_writes == self._includes_writes
        if is_unchanged and not self._has_dead_emitter() and self._event_count < _MAX_EVENTS_PER_OBSERVER:
            return False
        self.stop()
        self._start_observer(root_inodes, includes_writes)
        return True

    def stop(self) -> None:
        """Stop the observer, if there is one."""
        observer = self._observer
        self._observer = None
        if observer:
            with suppress(OSError, RuntimeError):
                observer.stop()

    def dispatch(self, event: events.FileSystemEvent) -> None:
        self._count_event()
        for event_path in (event.src_path, event.dest_path):
            path = os.fsdecode(event_path)
            if not path or f"{os.sep}{METADATA_DIRECTORY}{os.sep}" in path + os.sep:
                continue
            run_path = self._find_run(path if event.is_directory else os.path.dirname(path))
            if run_path or event.is_directory:
                self._on_change(run_path)

    def _has_dead_emitter(self) -> bool:
        observer = self._observer
        return observer is not None and not all(emitter.is_alive() for emitter in list(observer.emitters))

    def _start_observer(self, root_inodes: dict[Path, int], includes_writes: bool) -> None:
        self._watched_inodes = root_inodes
        self._includes_writes = includes_writes
        self._observer = Observer()
        self._event_count = 0
        self._window_start_time = time.monotonic()
        event_types = list(_NAME_EVENT_TYPES)
        if includes_writes:
            event_types.append(_WRITE_EVENT_TYPE)
        try:
            for directory in root_inodes:
                self._observer.schedule(self, str(directory), recursive=True, event_filter=event_types)
            self._observer.start()
        except OSError as error:
            self.stop()
            if not self._has_warned:
                log.warning(
                    "File events are off (%s), so runs are noticed only at each rescan. "
                    "On Linux, raise fs.inotify.max_user_watches and max_user_instances with sysctl.",
                    error.strerror or error,
                )
            self._has_warned = True

    def _count_event(self) -> None:
        """Count one event, and pause if it completes a storm."""
        self._event_count += 1
        if self._event_count % _STORM_EVENT_COUNT:
            return
        now = time.monotonic()
        is_storm = now - self._window_start_time < _STORM_WINDOW_SECONDS
        self._window_start_time = now
        if is_storm:
            self._pause_end_time = now + self._storm_pause_seconds
            self._watched_inodes = None
            self.stop()

    def _find_run(self, directory: str) -> Path | None:
        if directory != self._last_directory:
            candidates = (root.find_enclosing_run(Path(directory)) for root in self._roots)
            self._last_run = next(filter(None, candidates), None)
            self._last_directory = directory
        return self._last_run
