"""The `compare` command: collects the metrics, config and outcome of each local or archived run."""

import io
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

from artsync._analysis import run_config
from artsync._analysis.comparison import ComparisonRow
from artsync._analysis.metric_files import mlflow
from artsync._analysis.metrics import RunSummary, summarize_run
from artsync._analysis.paths import get_natural_sort_key
from artsync._commands.archive_reader import read_with_retry
from artsync._commands.describe import is_local_target
from artsync._commands.listing import resolve_archive_or_folder, select_run_archives
from artsync._concurrency import map_in_parallel
from artsync._context import Context
from artsync._destination import add_zip_suffix
from artsync._errors import ArtsyncError, ConflictError, UnavailableError, translate_os_errors
from artsync._repository.object_metadata import get_failure_kind
from artsync._storage.base import ObjectInfo, find_objects
from artsync._sync.scanner import Scanner
from artsync._tree import Entry, Tree
from artsync._workspace.exclude_patterns import load_exclusion_predicate
from artsync._workspace.run_detection import find_child_runs, is_run_directory

_LOG_DIRECTORY_NAMES = ("log", "logs", "summaries", "tb", "tensorboard")
_DEFAULT_OUTCOME = {"status": None, "started": None, "ended": None, "preempted": False}
_MAX_NAMES_IN_WARNING = 3

log = logging.getLogger(__name__)


class ComparedRun(NamedTuple):
    """One run's row of the comparison, with its outcome as a JSON object."""

    row: ComparisonRow
    outcome: dict[str, Any]


def collect_compared_runs(context: Context, targets: Sequence[str]) -> tuple[list[ComparedRun], list[ArtsyncError]]:
    """Read the runs that `targets` name, or every archive if it is empty.

    Returns the runs that could be read, and one error for each of the others.
    """
    errors: list[ArtsyncError] = []

    def read_run(source: str | ObjectInfo) -> ComparedRun | None:
        try:
            if isinstance(source, str):
                return _read_local_run(context, source)
            return read_with_retry(context, source, lambda head: _read_archived_run(context, head))
        except UnavailableError:
            raise
        except ArtsyncError as error:
            errors.append(error)
            return None

    runs = map_in_parallel(read_run, _resolve_targets(context, targets), context.clock, context.config.transfers)
    return [run for run in runs if run], errors


def warn_about_missing_metrics(rows: Sequence[ComparisonRow]) -> None:
    """Log a warning for those of `rows` whose metric files are unreadable or absent."""
    names_without_metrics = []
    for row in rows:
        if unreadable_paths := row.summary.get("unread"):
            log.warning("%s: no metrics could be read from %s.", row.name, ", ".join(unreadable_paths))
        elif not row.summary["metrics"] and not row.has_diverged:
            names_without_metrics.append(row.name)
    if names_without_metrics:
        omitted_count = len(names_without_metrics) - _MAX_NAMES_IN_WARNING
        log.warning(
            "No metrics were found in %s%s. Logs in CSV, JSON, TensorBoard or MLflow files are read.",
            ", ".join(names_without_metrics[:_MAX_NAMES_IN_WARNING]),
            f" and {omitted_count} more" if omitted_count > 0 else "",
        )


def _resolve_targets(context: Context, targets: Sequence[str]) -> list[str | ObjectInfo]:
    """Expand `targets` to the paths of local runs and the heads of archives, without duplicates."""
    if not targets:
        return [*select_run_archives(context.repository.list_archives())]
    archive_targets = [target for target in targets if not is_local_target(target)]
    heads_by_name: Mapping[str, ObjectInfo | None] = {}
    if archive_targets:
        names = [add_zip_suffix(target) for target in archive_targets if not target.endswith("/")]
        heads_by_name = find_objects(context.store, names)

    sources: list[str | ObjectInfo] = []
    for target in targets:
        if target not in archive_targets:
            sources += _find_nested_runs(os.path.expanduser(target), context.config.markers) or [target]
            continue
        head = None if target.endswith("/") else heads_by_name.get(add_zip_suffix(target))
        resolved = head or resolve_archive_or_folder(context, target)
        if isinstance(resolved, list):
            sources += select_run_archives(resolved)
        else:
            sources.append(resolved)
    return list(dict.fromkeys(sources))


def _find_nested_runs(directory: str, markers: Sequence[str]) -> list[str]:
    """Return the runs below `directory`, or nothing if it is a run itself.

    If one subdirectory is evidently a run, all count as runs, as they do for `sync`. The search descends through
    directories that contain only directories, as in Hydra's `multirun/DAY/TIME/0`.
    """
    with translate_os_errors(f"list {directory}"), os.scandir(directory) as listing:
        children = [child for child in listing if not child.name.startswith(".")]
        children.sort(key=lambda child: get_natural_sort_key(child.name))
        if mlflow_runs := [child.path for child in children if _is_mlflow_run(child.path)]:
            return mlflow_runs
        if any(os.path.basename(run) not in _LOG_DIRECTORY_NAMES for run in find_child_runs(directory, markers)):
            if _has_training_log(directory, children):
                return []
            return [child.path for child in children if child.is_dir()]
    if is_run_directory(directory, markers) or not all(child.is_dir(follow_symlinks=False) for child in children):
        return []
    nested_runs = []
    for child in children:
        nested_runs += _find_nested_runs(child.path, markers)
    return nested_runs if len(nested_runs) > 1 else []


def _is_mlflow_run(directory: str) -> bool:
    return os.path.isfile(os.path.join(directory, mlflow.METADATA_FILE)) and os.path.isdir(
        os.path.join(directory, "metrics")
    )


def _has_training_log(directory: str, children: Sequence[os.DirEntry[str]]) -> bool:
    """Return whether one of `children` has metrics with steps. A sweep's table of results has no steps."""
    entries = {child.name: Entry(child.name, "file", child.stat().st_size) for child in children if child.is_file()}
    tree = Tree(entries, lambda name: io.FileIO(os.path.join(directory, name)))
    return any("steps" in metric for metric in summarize_run(tree)["metrics"].values())


def _read_local_run(context: Context, path: str) -> ComparedRun:
    scanner = Scanner(context)
    run = scanner.scan_workspace(Path(path))
    completion = scanner.get_completion_status(run, check_open_files=False)
    tree = run.scan.get_tree()
    is_excluded = load_exclusion_predicate(run.root, context.config.exclude)
    config = _read_config(path, tree, run_config.make_disk_reader(), context.config.workdir, is_excluded)
    # While a trainer has the lease, the outcome is that of an earlier launch.
    outcome = None if completion.is_leased else run.outcome
    is_finished = (completion.is_finished or completion.has_end_signal) and not completion.is_leased
    return _build_compared_run(path, outcome, is_finished, summarize_run(tree), config)


def _read_archived_run(context: Context, head: ObjectInfo) -> ComparedRun:
    archive = context.repository.open_archive(head)
    stored_summary = dict(archive.manifest_version.summary or {}) if archive.manifest_version else {}
    if "config" in stored_summary:
        config = stored_summary.pop("config")
    else:
        config = _read_config(head.name, archive.get_tree(), None, None)
    summary = cast(RunSummary, stored_summary) if "metrics" in stored_summary else summarize_run(archive.get_tree())
    outcome = archive.manifest.outcome if archive.manifest else None
    return _build_compared_run(head.name, outcome, not head.is_snapshot, summary, config)


def _read_config(
    run_name: str,
    tree: Tree,
    read_external_file: run_config.FileReader | None,
    working_directory: Path | None,
    is_excluded: run_config.ExcludePredicate | None = None,
) -> dict[str, Any]:
    """Return the config values in `tree`, or nothing, with a warning, if they cannot be read."""
    try:
        config = run_config.load_tree_config(tree, read_external_file, working_directory, is_excluded)
    except UnavailableError, ConflictError:
        raise
    except ArtsyncError as error:
        log.warning("%s is compared without its settings. %s", run_name, error)
        return {}
    return config.values if config else {}


def _build_compared_run(
    name: str, outcome: Mapping[str, Any] | None, is_finished: bool, summary: RunSummary, config: dict[str, Any]
) -> ComparedRun:
    state = get_failure_kind(outcome)
    if not state:
        state = "finished" if is_finished or outcome else "running"
    displayed_state = state
    if outcome and state == "crashed":
        displayed_state = f"crashed ({outcome['status']})"
    row = ComparisonRow(name, displayed_state, summary, config)
    return ComparedRun(row, {"state": state, **_DEFAULT_OUTCOME, **(outcome or {})})
