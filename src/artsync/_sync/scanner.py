"""Scans a run's directory, and gives the name of its archive."""

import json
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from artsync._context import Context
from artsync._destination import escape_surrogates
from artsync._errors import UsageError
from artsync._tree import Entry
from artsync._workspace.completion import CompletionDetector, CompletionStatus
from artsync._workspace.discovery import RunRoot
from artsync._workspace.external_files import ExternalFileCollector
from artsync._workspace.run_state import RunState
from artsync._workspace.scan import Scan, ScanRules, compute_fingerprint, resolve_path, scan_directory

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Workspace:
    """The result of one scan of a run's directory, and of what belongs to the run elsewhere."""

    # With links resolved.
    root: Path
    # The archive's.
    name: str
    run_state: RunState
    scan: Scan
    # The run's directory under the trainer's [dirs] checkpoints.
    external_scan: Scan | None
    # The source of each file that a [collect] rule with `{name}` matches.
    collected_files: dict[Entry, Path]
    # From the run state, unless that is an earlier run's.
    outcome: dict[str, Any] | None
    # A hash of the three fields above.
    external_fingerprint: str

    @property
    def fingerprint(self) -> str:
        """A hash that changes whenever the run may need a push."""
        return self.scan.fingerprint + self.external_fingerprint


class Scanner:
    """Names and scans runs. It caches directory listings between runs, so an instance serves only one pass."""

    def __init__(self, context: Context, roots: Sequence[RunRoot] = ()) -> None:
        """The configured roots, and then `roots`, give the archive names of the runs below them."""
        config = context.config
        self._context = context
        self._roots = list(roots)
        self._checkpoints_directory: Path | None = None
        try:
            self._checkpoints_directory = config.resolve_trainer_directories().checkpoints
        except UsageError as error:
            log.warning("[dirs] is not used. %s", error)
        with suppress(UsageError):
            self._roots = [*context.get_configured_roots(), *roots]
        self.rules = context.build_scan_rules()
        self.collector = ExternalFileCollector(self.rules.forbidden_ids)
        self.completion_detector = CompletionDetector(
            config.markers, config.settle, config.idle, context.state, context.clock
        )

    def get_archive_name(self, path: Path, run_state: RunState) -> str:
        """Return the name of the archive of the directory `path`, which has `run_state`."""
        destination = self._context.destination
        last_ref = run_state.get_tracking_ref(destination)
        # The name may have been given or changed at another destination. Each destination keeps the one that it has.
        if run_state.name:
            return (
                last_ref.name
                if last_ref and not run_state.get_unconfirmed_ref(destination, run_state.name)
                else run_state.name
            )
        # A run that is a link to another disk is named for the link.
        path = resolve_path(path) if path.name in ("", "..") else resolve_path(path.parent) / path.name
        name = f"{escape_surrogates(_get_naming_path(path).name)}.zip"
        if run_state.resolved_name.rpartition("/")[2] in (name, f"{escape_surrogates(path.name)}.zip"):
            return run_state.resolved_name
        for root in self._roots:
            if relative_name := root.get_run_name(resolve_path(path)) or root.get_run_name(path):
                return f"{escape_surrogates(relative_name)}.zip"
        # An earlier `sync` with a quoted pattern may have put the archive in a folder.
        return last_ref.name if last_ref and last_ref.name.endswith(f"/{name}") else name

    def scan_workspace(
        self, path: Path, run_state: RunState | None = None, rules: ScanRules | None = None
    ) -> Workspace:
        """Scan the directory `path`, with other `rules` if given. Under its lock, pass the current `run_state`."""
        root = resolve_path(path)
        run_scan = scan_directory(root, rules or self.rules)
        run_state = run_state or self._context.run_states.load_state(root)
        external_scan = self._scan_external_checkpoints(path, root)
        collected: dict[Entry, Path] = {}
        for rule in self._context.config.collect:
            if patterns := tuple(pattern for pattern in rule.patterns if "{name}" in pattern):
                collected |= self.collector.collect_files(rule.name, rule.directories, patterns, root)
        outcome = _get_current_outcome(run_state, run_scan)

        external_fingerprint = ""
        if external_scan or collected or outcome:
            description = json.dumps([external_scan and external_scan.fingerprint, outcome])
            external_fingerprint = compute_fingerprint((Entry(description, "dir"), *collected))
        name = self.get_archive_name(path, run_state)
        return Workspace(root, name, run_state, run_scan, external_scan, collected, outcome, external_fingerprint)

    def get_completion_status(self, workspace: Workspace, *, check_open_files: bool = True) -> CompletionStatus:
        """Return whether the run in `workspace` has finished. `check_open_files` also looks for writers."""
        status = self.completion_detector.get_status(
            workspace.scan, workspace.external_scan, workspace.outcome, check_open_files=check_open_files
        )
        run_state = workspace.run_state
        ref = run_state.get_tracking_ref(self._context.destination, workspace.name) or next(
            reversed(run_state.tracking_refs), None
        )
        is_pulled_finished_run = ref and ref.cache.is_fully_restored and ref.cache.fingerprint == workspace.fingerprint
        if is_pulled_finished_run and not status.is_finished and not status.is_leased:
            return CompletionStatus(
                True, "it is a finished run, as it was pulled", status.idle_seconds, has_end_signal=True
            )
        return status

    def _scan_external_checkpoints(self, path: Path, root: Path) -> Scan | None:
        if not self._checkpoints_directory:
            return None
        directory = self._checkpoints_directory / _get_naming_path(path).name
        if not os.path.isdir(directory) or resolve_path(directory).is_relative_to(root):
            return None
        return scan_directory(resolve_path(directory), self.rules)


def _get_naming_path(path: Path) -> Path:
    """A link such as `latest` is an alias of the run beside it. A link to elsewhere is the run's own name."""
    target = resolve_path(path)
    return path if os.path.islink(path) and not target.is_relative_to(resolve_path(path.parent)) else target


def _get_current_outcome(run_state: RunState, run_scan: Scan) -> dict[str, Any] | None:
    """The outcome is an earlier run's once no file is left that is as old as it. `rm -r run/*` spares dot files."""
    if not run_state.outcome:
        return None
    for entry in run_scan.files:
        if not entry.path.startswith(".") and min(entry.mtime_ns, entry.ctime_ns) <= run_state.outcome_ctime_ns:
            return run_state.outcome
    return None
