"""Builds a small summary of the metrics that a run has logged."""

import json
import logging
import math
import posixpath
from contextlib import suppress
from typing import NotRequired, TypedDict

from artsync._analysis.divergence import MIN_DIVERGED_VALUES, count_trailing_non_finite_losses
from artsync._analysis.metric_files import csv_logs, json_logs, mlflow, tensorboard
from artsync._analysis.metric_files.budget import ReadBudget, read_text
from artsync._analysis.metric_files.merging import merge_logs, select_current_series
from artsync._analysis.metric_files.metric_log import MetricLog, MetricSeries
from artsync._analysis.metric_files.selection import LogFile, LogSelection, select_log_files
from artsync._analysis.paths import parse_checkpoint_step
from artsync._disk import decode_log
from artsync._errors import CorruptArchiveError
from artsync._tables.metric_names import StepUnit, get_priority_key
from artsync._tree import Tree

MAX_CURVE_POINTS = 24
READ_BUDGET_BYTES = 36 * 2**20  # About one second of parsing.

_MAX_METRICS_JSON_BYTES = 35_000
_PROBE_BYTES = 2**13
_MAX_STATE_COPIES = 3  # The newest may be incomplete.
_MAX_TOTAL_SERIES = 3000
_MAX_UNREAD_PATHS = 3
# A connection error is not among these: it says nothing about the file, and must propagate.
_INVALID_FILE_ERRORS = (OSError, CorruptArchiveError, ValueError, RecursionError)
_UNSUPPORTED_LOG_SUFFIXES = (".wandb", "mlflow.db")

logger = logging.getLogger(__name__)


class MetricSummary(TypedDict):
    """The summary of one metric. Manifests store these keys."""

    last: float
    min: float
    max: float
    curve: list[float]  # Includes `last`, `min` and `max`.
    # These are absent if the log has no steps, and in summaries that 0.2.0 stored.
    steps: NotRequired[list[int]]  # One for each point of `curve`.
    unit: NotRequired[StepUnit]
    since: NotRequired[int]  # The first step of the metric's log.


class RunSummary(TypedDict):
    """The summary of a run's metrics. Manifests store these keys. Each flag is either true or absent."""

    step: int | None
    metrics: dict[str, MetricSummary]
    partial: NotRequired[bool]  # A limit excluded some data.
    diverged: NotRequired[bool]  # A loss ends with at least MIN_DIVERGED_VALUES non-finite values.
    ends_in_nan: NotRequired[bool]  # A loss ends with fewer non-finite values than that.
    unread: NotRequired[list[str]]  # The logs that could not be read. If the run has no metrics, any of its logs.


def summarize_run(tree: Tree) -> RunSummary:
    """Summarize the metric logs in `tree` as deterministic JSON data.

    Unreadable logs are skipped, and no checkpoint weights are opened.
    """
    selection = select_log_files(tree)
    budget = ReadBudget(READ_BUDGET_BYTES, is_truncated=selection.is_truncated)
    logs, unread_paths = _read_logs(tree, selection, budget)
    for log in logs:
        if log.warning:
            logger.warning("%s: %s.", posixpath.join(tree.root, log.path), log.warning)

    series_by_name = merge_logs(logs)
    current_series = select_current_series(series_by_name)
    metrics, exceeds_size_limit = _summarize_metrics(series_by_name)
    summary = RunSummary(step=_find_current_step(current_series, logs), metrics=metrics)
    if budget.is_truncated or exceeds_size_limit or any(log.is_truncated for log in logs):
        summary["partial"] = True

    values_by_metric = {name: series.values for name, series in current_series.items()}
    non_finite_count = count_trailing_non_finite_losses(values_by_metric)
    if non_finite_count >= MIN_DIVERGED_VALUES:
        summary["diverged"] = True
    elif non_finite_count:
        summary["ends_in_nan"] = True

    if not series_by_name:
        unread_paths = _list_log_paths(tree, selection)
    if unread_paths:
        summary["unread"] = unread_paths[:_MAX_UNREAD_PATHS]
    return summary


def summarize_series(series: MetricSeries, max_points: int) -> MetricSummary:
    """Summarize `series`, whose values are finite, with a curve of at most `max_points` points.

    The extremes are added to the evenly spaced samples, since runs are ranked by them.
    """
    values = series.values
    minimum = min(values)
    maximum = max(values)
    last_index = len(values) - 1
    exact_indexes = {values.index(minimum), values.index(maximum), last_index}
    sample_count = len(values) if len(values) <= max_points else max_points - 2
    interval_count = max(sample_count - 1, 1)
    sample_indexes = {round(sample * last_index / interval_count) for sample in range(sample_count)}
    indexes = sorted(exact_indexes | sample_indexes)

    curve = []
    for index in indexes:
        if index in exact_indexes:
            curve.append(values[index])
        else:
            rounded_value = float(f"{values[index]:.6g}")
            curve.append(min(max(rounded_value, minimum), maximum))

    metric = MetricSummary(last=values[-1], min=minimum, max=maximum, curve=curve)
    if all(_is_valid_step(series.steps[index]) for index in indexes):
        metric["steps"] = [int(series.steps[index]) for index in indexes]
        metric["unit"] = series.unit
        metric["since"] = int(min(series.log_start_step, series.steps[0]))
    return metric


def _read_logs(tree: Tree, selection: LogSelection, budget: ReadBudget) -> tuple[list[MetricLog], list[str]]:
    """Read the files of `selection` within `budget`. Return their logs, and the paths of those that failed."""
    logs = []
    for state_paths in selection.trainer_states:
        with budget.allocate_share(len(selection.log_files)) as file_budget:
            logs.append(_read_latest_trainer_state(tree, state_paths, file_budget))
    unread_paths = []
    for file_number, log_file in enumerate(selection.log_files, 1):
        series_count = sum(len(log.series) for log in logs)
        if budget.remaining_bytes <= 0 or series_count > _MAX_TOTAL_SERIES:
            budget.is_truncated = True
            break
        log = MetricLog(log_file.entry.path, log_file.format, log_file.entry.mtime_ns)
        logs.append(log)
        with budget.allocate_share(len(selection.log_files) - file_number) as file_budget:
            try:
                _read_log_file(tree, log_file, file_budget, log)
            except _INVALID_FILE_ERRORS:
                if log_file.has_log_name:
                    unread_paths.append(log.path)
    return logs, unread_paths


def _read_log_file(tree: Tree, log_file: LogFile, budget: ReadBudget, log: MetricLog) -> None:
    entry = log_file.entry
    if log_file.format == "tensorboard":
        tensorboard.read_events(tree, entry, budget, log)
    elif log_file.format == "mlflow":
        mlflow.parse_metric_file(read_text(tree, entry, budget, mlflow.CHARACTER_COSTS), log)
    else:
        parser = csv_logs if log_file.format == "csv" else json_logs
        if log_file.has_log_name or parser.has_counter(_read_prefix(tree, entry.path)):
            parser.parse_log(read_text(tree, entry, budget, parser.CHARACTER_COSTS), log)


def _read_prefix(tree: Tree, path: str) -> str:
    with tree.open(path) as file:
        return decode_log(file.read(_PROBE_BYTES))


def _read_latest_trainer_state(tree: Tree, state_paths: list[str], budget: ReadBudget) -> MetricLog:
    """Read the copy among `state_paths` that has the highest step.

    Each copy has the full history, and the one in the output directory is stale once training resumes.
    """
    latest_log = MetricLog(state_paths[0], "trainer_state")
    for path in state_paths[:_MAX_STATE_COPIES]:
        checkpoint_step = parse_checkpoint_step(path)
        if checkpoint_step is not None and checkpoint_step <= latest_log.counters.get("step", -1):
            break
        entry = tree.entries[path]
        log = MetricLog(path, "trainer_state", entry.mtime_ns)
        with suppress(*_INVALID_FILE_ERRORS):
            json_logs.parse_trainer_state(read_text(tree, entry, budget, json_logs.CHARACTER_COSTS), log)
        latest_log = max(latest_log, log, key=lambda log: (log.counters.get("step", 0), len(log.series)))
    return latest_log


def _summarize_metrics(series_by_name: dict[str, MetricSeries]) -> tuple[dict[str, MetricSummary], bool]:
    """Summarize `series_by_name` in order of priority. Return the metrics, and whether the size limit omitted any."""
    metrics: dict[str, MetricSummary] = {}
    size_bytes = 0
    for name in sorted(series_by_name, key=get_priority_key):
        finite_series = series_by_name[name].select_finite()
        if not finite_series.values:
            continue
        metric = summarize_series(finite_series, MAX_CURVE_POINTS)
        size_bytes += len(json.dumps({name: metric}))
        if size_bytes > _MAX_METRICS_JSON_BYTES:
            return metrics, True
        metrics[name] = metric
    return metrics, False


def _list_log_paths(tree: Tree, selection: LogSelection) -> list[str]:
    """List the files in `tree` whose names imply a log: those in `selection`, and those in unsupported formats."""
    paths = [log_file.entry.path for log_file in selection.log_files if log_file.has_log_name]
    paths += [state_paths[0] for state_paths in selection.trainer_states]
    paths += [path for path in tree.entries if path.endswith(_UNSUPPORTED_LOG_SUFFIXES)]
    return paths


def _find_current_step(series_by_name: dict[str, MetricSeries], logs: list[MetricLog]) -> int | None:
    """Return the latest step of `series_by_name` and `logs`, or the latest epoch if nothing counts steps."""
    steps = [log.counters.get("step", math.nan) for log in logs if log.format == "trainer_state"]
    epochs = []
    for series in series_by_name.values():
        if series.unit == "step":
            steps.append(series.steps[-1])
        else:
            epochs.append(series.steps[-1])
    for candidates in (steps, epochs):
        if valid_steps := list(filter(_is_valid_step, candidates)):
            return int(max(valid_steps))
    return None


def _is_valid_step(step: float) -> bool:
    return 0 <= step < 2**63
