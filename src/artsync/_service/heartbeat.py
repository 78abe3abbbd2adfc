"""Reports that a daemon is alive: to systemd, and through the state directory to `status`."""

import os
import socket
from collections.abc import Container
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from artsync._config.model import DEFAULT_DESTINATION
from artsync._context import Context
from artsync._destination import parse_destination
from artsync._locking import get_pid_namespace
from artsync._workspace.discovery import RunRoot
from artsync._workspace.run_lease import is_lease_active

# The settings that `status` needs to evaluate a run as its daemon does.
_PUBLISHED_SETTINGS = ("markers", "settle", "idle", "exclude", "follow_symlinks")
_MAX_INTERVAL_SECONDS = 30
_HEARTBEATS_PER_WATCHDOG_TIMEOUT = 3
# Below 1, so that a loop that wakes once in each interval never skips a heartbeat.
_EARLY_SEND_FACTOR = 0.9
# One iteration of the daemon's loop may spend minutes on a large scan or on retries.
_HEARTBEAT_TTL_SECONDS = 900


class Heartbeat:
    """Registers this process as the daemon for `root_names`, from `__enter__` to `__exit__`."""

    def __init__(self, context: Context, root_names: list[str]) -> None:
        self.interval_seconds = _get_interval_seconds()
        self._context = context
        self._state_key = f"{get_pid_namespace()} {os.getpid()}"
        self._description = {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "roots": root_names,
            "since": context.clock.now(),
        }
        self._settings = {name: getattr(context.config, name) for name in _PUBLISHED_SETTINGS}
        self._settings["to"] = context.destination
        self._next_send_time = 0.0

    def __enter__(self) -> Self:
        self.send_if_due()
        notify_systemd("READY=1")
        return self

    def __exit__(self, *_: object) -> None:
        notify_systemd("STOPPING=1")
        self._context.state.delete("daemons", self._state_key)

    def send_if_due(self) -> None:
        """Send a heartbeat if the interval has passed. The daemon's own loop calls this, so that a hang is detected."""
        clock = self._context.clock
        if clock.monotonic() < self._next_send_time:
            return
        self._next_send_time = clock.monotonic() + self.interval_seconds * _EARLY_SEND_FACTOR
        document = {
            "about": self._description,
            "settings": self._settings,
            "until": clock.now() + _HEARTBEAT_TTL_SECONDS,
            "space": get_pid_namespace(),
            "pids": [os.getpid()],
        }
        self._context.state.put("daemons", self._state_key, document)
        notify_systemd("WATCHDOG=1")


def list_live_daemons(context: Context) -> list[dict[str, Any]]:
    """Return the description of each live daemon in the state directory of `context`."""
    return [heartbeat["about"] for heartbeat in _read_live_heartbeats(context)]


def list_watched_roots(context: Context, overridden_settings: Container[str]) -> list[tuple[RunRoot, Context]]:
    """Return each live daemon's roots, each with a `context` that has its settings except `overridden_settings`."""
    watched_roots = []
    for heartbeat in _read_live_heartbeats(context):
        settings: dict[str, Any] = {}
        for name, value in heartbeat.get("settings", {}).items():
            if name in _PUBLISHED_SETTINGS and name not in overridden_settings:
                settings[name] = tuple(value) if isinstance(value, list) else value
            elif name == "to" and context.config.to is DEFAULT_DESTINATION:
                settings[name] = parse_destination(value, Path())
        daemon_context = replace(context, config=replace(context.config, **settings))
        for root_name in heartbeat["about"]["roots"]:
            watched_roots.append((RunRoot.parse(root_name), daemon_context))
    return watched_roots


def notify_systemd(message: str) -> None:
    """Send `message` with the sd_notify protocol, if systemd has provided a socket."""
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    if address.startswith("@"):  # The abstract namespace.
        address = "\0" + address[1:]
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.setblocking(False)
        sender.sendto(message.encode(), address)


def _get_interval_seconds() -> float:
    watchdog_microseconds = os.environ.get("WATCHDOG_USEC", "")
    if not watchdog_microseconds.isdecimal() or not int(watchdog_microseconds):
        return _MAX_INTERVAL_SECONDS
    watchdog_seconds = int(watchdog_microseconds) / 1e6
    return min(_MAX_INTERVAL_SECONDS, watchdog_seconds / _HEARTBEATS_PER_WATCHDOG_TIMEOUT)


def _read_live_heartbeats(context: Context) -> list[dict[str, Any]]:
    return [
        heartbeat
        for heartbeat in context.state.list_entries("daemons")
        if is_lease_active(heartbeat, context.clock.now())
    ]
