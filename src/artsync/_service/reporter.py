"""Publishes outcomes for unattended use: records errors for `status`, runs the hooks, and updates the metrics."""

import logging
import re
import threading
from dataclasses import asdict
from pathlib import Path

from artsync._config import get_user_config_directory
from artsync._context import Context
from artsync._errors import ArtsyncError, UnavailableError
from artsync._results import PushResult
from artsync._service.hooks import run_hook
from artsync._service.metrics import MetricsWriter
from artsync._workspace.discovery import RunRoot
from artsync._workspace.scan import resolve_path

# After these, the archive holds the run.
SUCCESS_ACTIONS = ("created", "updated", "unchanged")

# The state directory's names for recorded errors, and for the time since which a run has been locked.
_ERROR_KIND = "trouble"
_LOCKED_KIND = "busy"
# Numbers other than an HTTP status. Sizes and ports differ between attempts that fail for the same reason.
_VARYING_NUMBER = re.compile(r"(?<!answered )\b\d[\d.,]*")

log = logging.getLogger(__name__)


class Reporter:
    """Reports outcomes for the destination of `context`. With `is_dry_run`, it records nothing and runs no hook."""

    def __init__(self, context: Context, is_dry_run: bool = False) -> None:
        self._context = context
        self._state = context.state
        self._is_dry_run = is_dry_run
        self._metrics = MetricsWriter(context)
        self._lock = threading.Lock()
        for path in context.config.untrusted_hook_files:
            log.warning(
                "The hooks in %s will not run, as it is a project file. Move them to %s, or name the file with "
                "--config, which makes it the only config file.",
                path,
                get_user_config_directory() / "config.ini",
            )

    def report_push(self, result: PushResult, error: ArtsyncError | None) -> None:
        """Report the `result` of a push, which failed if there is an `error`."""
        run_directory = resolve_path(result.run)
        if result.bytes_sent:
            self._metrics.record_upload(result.bytes_sent, is_success=not error)
        if result.action in SUCCESS_ACTIONS:
            self._clear_error(f"push {run_directory}")
        if result.action in ("created", "updated"):
            self._clear_error(self._get_destination_key())
            if not result.snapshot and not self._is_dry_run:
                run_hook(self._context, "success", asdict(result) | {"run": run_directory})
        elif error and result.action != "busy":
            is_new_error = self._record_error(f"push {run_directory}", error, run_directory)
            if isinstance(error, UnavailableError):  # An outage runs the hook once, however many runs it fails.
                is_new_error = self._record_error(self._get_destination_key(), error)
            if is_new_error:
                run_hook(self._context, "failure", asdict(result) | {"run": run_directory})

    def report_root(self, root: RunRoot, error: ArtsyncError | None) -> None:
        """Report the `error` of listing `root`, or clear an earlier one if it is None."""
        self._update_error(f"root {root}", root.directory, error)

    def report_cleanup(self, path: Path, error: ArtsyncError | None) -> None:
        """Report the `error` of an automatic cleanup of the run at `path`, or clear an earlier one if it is None."""
        self._update_error(_get_cleanup_key(resolve_path(path)), path, error)

    def report_sync(self, waiting_count: int, failing_count: int) -> None:
        """Report the end of a sync, after which `waiting_count` runs wait and `failing_count` fail."""
        if self._is_dry_run:
            return
        if not failing_count:
            self._clear_error(self._get_destination_key())
        self._metrics.write_file(waiting_count, failing_count)

    def record_lock_state(self, path: Path, *, is_locked: bool) -> float:
        """Record whether the run at `path` `is_locked` by another process. Return for how many seconds it has been."""
        if self._is_dry_run:
            return 0
        key = str(resolve_path(path))
        if not is_locked:
            self._state.delete(_LOCKED_KIND, key)
            return 0
        now = self._context.clock.now()
        locked_since = self._state.get(_LOCKED_KIND, key).get("since", now)
        self._state.put(_LOCKED_KIND, key, {"since": locked_since})
        return float(now - locked_since)

    def _get_destination_key(self) -> str:
        return f"destination {self._context.destination}"

    def _update_error(self, key: str, path: Path, error: ArtsyncError | None) -> None:
        if not error:
            self._clear_error(key)
        elif self._record_error(key, error):
            run_hook(self._context, "failure", asdict(PushResult(str(path), "", "failed", reason=str(error))))

    def _record_error(self, key: str, error: ArtsyncError, run_directory: Path | None = None) -> bool:
        """Store `error` under `key`. Return whether it is new, or differs in kind from the previous one."""
        if self._is_dry_run:
            return False
        signature = _VARYING_NUMBER.sub("", str(error))
        document = {"error": str(error), "kind": signature, "run": str(run_directory) if run_directory else None}
        with self._lock:
            previous_document = self._state.get(_ERROR_KIND, key)
            self._state.put(_ERROR_KIND, key, document)
        return previous_document.get("kind") != signature

    def _clear_error(self, key: str) -> None:
        if not self._is_dry_run:
            self._state.delete(_ERROR_KIND, key)


def clear_cleanup_error(context: Context, run_directory: Path) -> None:
    """Delete the error that an automatic cleanup of `run_directory`, a resolved path, has recorded in `context`."""
    context.state.delete(_ERROR_KIND, _get_cleanup_key(run_directory))


def _get_cleanup_key(run_directory: Path) -> str:
    return f"clean {run_directory}"
