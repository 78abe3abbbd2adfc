"""The summary of a run's metrics and config. A push stores it, so that `compare` needs only the manifest."""

import json
import logging
import math
from array import array
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from artsync._analysis import run_config
from artsync._analysis.masking import mask_secret_values
from artsync._analysis.metric_files import mlflow
from artsync._analysis.metric_files.metric_log import MetricSeries
from artsync._analysis.metrics import MAX_CURVE_POINTS, MetricSummary, RunSummary, summarize_run, summarize_series
from artsync._checkpoints import format_limit_warnings
from artsync._errors import ArtsyncError
from artsync._tree import RESOLVED_CONFIG_PATH, Tree

# A longer config is not copied into the summary, and is read from the archive when it is needed.
MAX_CONFIG_BYTES = 2**16
# How many of a curve's points represent the steps that its log no longer holds.
EARLIER_POINT_COUNT = 8

log = logging.getLogger(__name__)


def build_summary(tree: Tree, previous: Mapping[str, Any] | None, metrics: RunSummary | None = None) -> dict[str, Any]:
    """Return the summary of `tree` for the manifest, with every secret in its config masked.

    `previous` is the summary of the version that this one continues, or None for a new run. `metrics` is the result
    of parsing the tree's logs, if the caller has it. A warning names each file that exceeds a parsing limit.
    """
    for warning in format_limit_warnings(tree):
        log.warning("%s: %s.", tree.root, warning)
    previous_metrics = previous.get("metrics", {}) if previous else {}
    summary: dict[str, Any] = dict(merge_earlier_metrics(metrics or summarize_run(tree), previous_metrics))
    if not _has_small_config(tree):
        return summary
    try:
        if config := run_config.load_tree_config(tree):
            # The round trip turns values that JSON lacks, such as dates and NaN, into strings.
            summary["config"] = json.loads(
                json.dumps(mask_secret_values(config.values), default=str), parse_constant=str
            )
    except (ArtsyncError, OSError) as error:
        log.warning("The run's config is not in the archive's summary. %s", error)
    return summary


def merge_earlier_metrics(summary: RunSummary, previous_metrics: Mapping[str, MetricSummary]) -> RunSummary:
    """Return `summary` with the steps of `previous_metrics` that precede its logs, as after a resume with a new log."""
    previous_curves = {name: metric for name, metric in previous_metrics.items() if "steps" in metric}
    metrics = dict(summary["metrics"])
    restart_steps_by_unit = defaultdict(list)
    for name, previous in previous_curves.items():
        current = summary["metrics"].get(name)
        if not current or "steps" not in current or current["unit"] != previous["unit"]:
            continue
        if current["since"] > previous["steps"][0]:
            restart_steps_by_unit[current["unit"]].append(current["since"])
            earlier_points = _downsample(previous, EARLIER_POINT_COUNT, current["since"])
            later_points = _downsample(current, MAX_CURVE_POINTS - EARLIER_POINT_COUNT)
            metrics[name] = summarize_series(earlier_points.concatenate_series(later_points), MAX_CURVE_POINTS)

    # The new log may not have reached a metric's first row yet, or may still be empty.
    default_restart_step = 0 if summary["metrics"] else math.inf
    for name, previous in previous_curves.items():
        restart_step = min(restart_steps_by_unit[previous["unit"]], default=default_restart_step)
        if name not in metrics and previous["steps"][0] < restart_step:
            metrics[name] = summarize_series(_downsample(previous, MAX_CURVE_POINTS, restart_step), MAX_CURVE_POINTS)
    return {**summary, "metrics": metrics}


def _has_small_config(tree: Tree) -> bool:
    if entry := tree.entries.get(RESOLVED_CONFIG_PATH):
        return entry.size <= MAX_CONFIG_BYTES
    return bool(mlflow.find_value_files(tree, "params"))


def _downsample(metric: MetricSummary, max_points: int, end_step: float = math.inf) -> MetricSeries:
    points = _convert_to_series(metric).select_points([step < end_step for step in metric["steps"]])
    return _convert_to_series(summarize_series(points, max_points))


def _convert_to_series(metric: MetricSummary) -> MetricSeries:
    return MetricSeries(metric["unit"], array("d", metric["steps"]), array("d", metric["curve"]))
