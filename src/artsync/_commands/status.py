"""The `status` command: reports each run's state from local data, without contacting the destination."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from artsync._config.model import DEFAULT_DESTINATION
from artsync._context import Context
from artsync._errors import ArtsyncError
from artsync._formats.schema import Key
from artsync._sync import skipped_files
from artsync._sync.removed_runs import was_removed
from artsync._sync.scanner import Scanner, Workspace
from artsync._workspace.completion import CompletionStatus
from artsync._workspace.discovery import RunRoot, find_runs
from artsync._workspace.run_state import RunState, TrackingRef
from artsync._workspace.scan import Scan, resolve_path

# Long enough for a nightly cron job to have run.
OVERDUE_THRESHOLD_SECONDS = 2 * 86400


@dataclass
class RunStatus:
    """One row of `status`."""

    run: Annotated[str, Key("run")]
    name: Annotated[str, Key("name")]
    # One of pushed, ready, overdue, running, empty, failed, offloaded and removed.
    state: Annotated[str, Key("state")]
    reason: Annotated[str, Key("reason")]
    is_finished: Annotated[bool, Key("finished")] = False
    size_bytes: Annotated[int, Key("size")] = 0
    offloaded_bytes: Annotated[int, Key("offloaded_bytes")] = 0
    freeable_bytes: Annotated[int, Key("freeable_bytes")] = 0
    last_push: Annotated[float | None, Key("last_push")] = None
    last_error: Annotated[str | None, Key("last_error")] = None
    destination: Annotated[str | None, Key("destination")] = None
    url: Annotated[str | None, Key("url")] = None
    skipped_files: Annotated[tuple[str, ...], Key("left_out")] = ()

    @property
    def needs_attention(self) -> bool:
        """Return whether the user has to act for this run to be backed up."""
        return self.state in ("failed", "overdue")


def get_run_statuses(
    context: Context, roots: Sequence[RunRoot], watched_roots: Sequence[tuple[RunRoot, Context]] = ()
) -> list[RunStatus]:
    """Return the status of each run below `roots`, or with no roots, of each run that this machine knows.

    `watched` has the roots of running daemons. A run below one of them is evaluated with that daemon's context.
    """
    scanner = Scanner(context, roots)
    known_runs = {
        path: state for path, state in context.run_states.load_known_runs().items() if not state.is_inspection_only
    }
    paths, errors_by_root = find_runs(roots, reserved_directories=context.internal_directories)
    if not roots:
        failed_paths = [
            Path(document["run"]) for document in context.state.list_entries("trouble") if document.get("run")
        ]
        watched_paths, _ = find_runs(
            [root for root, _ in watched_roots], reserved_directories=context.internal_directories
        )
        paths = sorted(filter(os.path.isdir, {*known_runs, *failed_paths, *watched_paths}))

    run_statuses = []
    for root, error in errors_by_root.items():
        run_statuses.append(RunStatus(str(root.directory), "", "failed", "no root", last_error=str(error)))
    daemons = [(root, daemon_context, Scanner(daemon_context, [root])) for root, daemon_context in watched_roots]
    for path in paths:
        for root, daemon_context, daemon_scanner in daemons:
            if root.get_run_name(path):
                run_statuses.append(_get_run_status(daemon_context, daemon_scanner, path))
                break
        else:
            run_statuses.append(_get_run_status(context, scanner, path))
    run_statuses += _iterate_offloaded_runs(context, roots, known_runs)
    return run_statuses


def describe_deferred_cleanup(context: Context, completion: CompletionStatus) -> list[str]:
    """Return a note if the [clean] policy skips a run with the status `completion` because it is still training."""
    config = context.config
    has_clean_policy = config.keep_last or config.min_free
    has_ended = completion.is_finished or completion.has_end_signal
    if has_clean_policy and not config.while_running and not has_ended:
        return ["[clean] leaves it alone until it ends, unless while_running = yes"]
    return []


def _iterate_offloaded_runs(
    context: Context, roots: Sequence[RunRoot], known_runs: Mapping[Path, RunState]
) -> Iterator[RunStatus]:
    """Yield the status of each of `known_runs` whose directory was cleaned away, and whose archive remains."""
    for path, run_state in known_runs.items():
        is_selected = not roots or any(root.get_run_name(path) for root in roots)
        if not is_selected or not run_state.tracking_refs:
            continue
        ref = run_state.tracking_refs[-1]
        if ref.offloaded_bytes and not os.path.lexists(path) and not was_removed(context, ref, check_destination=False):
            status = RunStatus(str(path), ref.name, "offloaded", "only the archive has it", is_finished=True)
            _set_archive_fields(status, ref)
            yield status


def _get_run_status(context: Context, scanner: Scanner, path: Path) -> RunStatus:
    try:
        run = scanner.scan_workspace(path)
    except ArtsyncError as error:
        return RunStatus(str(path), f"{path.name}.zip", "failed", "it cannot be read", last_error=str(error))
    completion = scanner.get_completion_status(run)
    ref = _select_tracking_ref(context, run)
    status = RunStatus(str(path), run.name, "failed", "", completion.is_finished, run.scan.size_bytes)
    status.last_error = _get_last_error(context, path)
    if not status.last_error:
        status.state = _classify_run(context, run, ref, completion)
    if status.state == "pushed" and completion.is_finished:
        status.freeable_bytes = _measure_disk_usage(run.scan)
    status.skipped_files = skipped_files.describe_skipped_files(run.scan)
    reasons = [
        completion.reason,
        *describe_deferred_cleanup(context, completion),
        *skipped_files.format_reason(status.skipped_files),
    ]
    status.reason = "; ".join(reasons)
    if ref:
        _set_archive_fields(status, ref)
    return status


def _select_tracking_ref(context: Context, run: Workspace) -> TrackingRef | None:
    """Return the ref of `run` for the destination. If the user chose no destination, a ref for any other will do."""
    ref = run.run_state.get_tracking_ref(context.destination, run.name)
    if ref or context.config.to is not DEFAULT_DESTINATION:
        return ref
    return next((other_ref for other_ref in reversed(run.run_state.tracking_refs) if other_ref.name == run.name), None)


def _get_last_error(context: Context, path: Path) -> str | None:
    for operation in ("push", "clean"):
        if message := context.state.get("trouble", f"{operation} {resolve_path(path)}").get("error"):
            return str(message)
    return None


def _classify_run(context: Context, run: Workspace, ref: TrackingRef | None, completion: CompletionStatus) -> str:
    """Return the `RunStatus.state` of `run`, which has no recorded error."""
    if not run.scan.files:
        return "offloaded" if ref and ref.offloaded_bytes else "empty"
    if ref and ref.cache.fingerprint == run.fingerprint:
        if was_removed(context, ref, check_destination=False):
            return "removed"
        if not ref.is_snapshot:
            return "pushed"
    if not completion.is_finished:
        return "running"
    return "overdue" if completion.idle_seconds > OVERDUE_THRESHOLD_SECONDS else "ready"


def _measure_disk_usage(scan: Scan) -> int:
    """Return the allocated bytes of the files in `scan`, counting hard links to one file once."""
    sizes_by_file = {}
    for entry in scan.files:
        sizes_by_file[entry.inode or entry.path] = (
            entry.size if entry.allocated_bytes is None else entry.allocated_bytes
        )
    return sum(sizes_by_file.values())


def _set_archive_fields(status: RunStatus, ref: TrackingRef) -> None:
    status.offloaded_bytes = ref.offloaded_bytes
    status.last_push = ref.sync_time
    status.destination = ref.destination
    status.url = ref.url
