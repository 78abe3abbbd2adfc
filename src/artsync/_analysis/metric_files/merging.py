"""Merges logs that continue, duplicate or complement each other into one series for each metric.

A stream is a log's path without the components that change when a run is resumed, so the logs of one stream are
successive attempts. A segment is one metric's series in one log, or in one stream once its attempts are merged.
"""

import math
import re
from collections import defaultdict
from functools import reduce
from typing import NamedTuple

from artsync._analysis.metric_files.metric_log import LogFormat, MetricLog, MetricSeries
from artsync._analysis.paths import NaturalSortKey, get_natural_sort_key
from artsync._tables.metric_names import StepUnit, find_held_out_split, is_loss, is_metric, is_same_split

# A directory name that identifies one attempt: a version, a date or a job number.
_ATTEMPT_DIRECTORY_PATTERN = re.compile(
    r"(?i)^(?:version|run|attempt|try)?[-_]?\d+$|\d{6}|\d\d[-_:]\d\d|^checkpoint-\d+$"
)
_NUMBER_OR_EXTENSION_PATTERN = re.compile(r"[-_]*\d+|\..*")
# An earlier format wins a tie, since it has the trainer's own names and precision.
_FORMAT_PRECEDENCE: tuple[LogFormat, ...] = ("trainer_state", "csv", "json", "mlflow", "tensorboard")
_MTIME_TOLERANCE_NS = 600 * 10**9


class _Segment(NamedTuple):
    log: MetricLog
    name: str  # As the log spells it.
    series: MetricSeries


def merge_logs(logs: list[MetricLog]) -> dict[str, MetricSeries]:
    """Merge `logs` into one series for each metric name."""
    trainer_state_names: set[str] = set()
    for log in logs:
        if log.format == "trainer_state":
            trainer_state_names.update(log.series)

    segments_by_metric: dict[str, list[_Segment]] = defaultdict(list)
    for log in sorted(logs, key=_get_chronological_key):
        start_step = _find_start_step(log)
        for logged_name, series in log.series.items():
            if not is_metric(logged_name) or not series.values:
                continue
            series.log_start_step = start_step
            # Hugging Face sends its `loss` to TensorBoard as `train/loss`, and `eval_loss` as `eval/loss`.
            unprefixed_name = logged_name.removeprefix("train/")
            name = unprefixed_name if unprefixed_name in trainer_state_names else logged_name
            segments_by_metric[name.replace("/", "_")].append(_Segment(log, name, series))

    series_by_name = {}
    for segments in segments_by_metric.values():
        series_by_name.update(_merge_metric(segments))
    return series_by_name


def select_current_series(series_by_name: dict[str, MetricSeries]) -> dict[str, MetricSeries]:
    """Return `series_by_name` without the series that a rollback has left ahead of the training loss."""
    current_steps: dict[StepUnit, float] = {}
    for name, series in series_by_name.items():
        is_training_loss = is_loss(name) and not find_held_out_split(name)
        if is_training_loss and series.is_rolled_back():
            current_steps[series.unit] = series.steps[-1]
    current_series = {}
    for name, series in series_by_name.items():
        is_ahead = series.steps[-1] > current_steps.get(series.unit, math.inf)  # False for a NaN step.
        if not is_ahead:
            current_series[name] = series
    return current_series


def _find_start_step(log: MetricLog) -> float:
    first_steps = [series.steps[0] for series in log.series.values() if series.steps]
    return min((step for step in first_steps if step >= 0), default=0)


def _merge_metric(segments: list[_Segment]) -> dict[str, MetricSeries]:
    """Merge the `segments` of one metric name.

    If that name is logged for different data, as in Keras's `train/` and `validation/`, each further series gets its
    split or its stream as a prefix.
    """
    name = min(segments, key=_get_format_rank).name
    segments_by_split = _group_by_split(name, segments)
    series_by_name: dict[str, MetricSeries] = {}
    for split in sorted(segments_by_split):
        for stream, series in _merge_split(segments_by_split[split]):
            if not series_by_name:
                prefix = ""
            elif split and f"{split}/{name}" not in series_by_name:
                prefix = split
            else:
                prefix = stream
            series_by_name[f"{prefix}/{name}" if prefix else name] = series
    return series_by_name


def _group_by_split(name: str, segments: list[_Segment]) -> dict[str, list[_Segment]]:
    """Group `segments` by the split in their paths, unless their metric's `name` already has one."""
    if find_held_out_split(name):
        return {"": segments}
    segments_by_split: dict[str, list[_Segment]] = defaultdict(list)
    for segment in segments:
        split = find_held_out_split(_get_stream(segment.log))
        for known_split in segments_by_split:
            if is_same_split(known_split, split):
                split = known_split
                break
        segments_by_split[split].append(segment)
    return segments_by_split


def _merge_split(segments: list[_Segment]) -> list[tuple[str, MetricSeries]]:
    """Return the stream and series of each distinct measurement in `segments`.

    They come from the format with the most progress, since the other formats duplicate it.
    """
    stream_segments = _merge_attempts(segments)
    leading_segment = reduce(_select_most_advanced, stream_segments)
    # Within a directory, a final result or a copy duplicates the log.
    segments_by_directory: dict[str, list[_Segment]] = defaultdict(list)
    for segment in stream_segments:
        if segment.log.format != leading_segment.log.format:
            continue
        stream = _get_stream(segment.log)
        if segment.log.format == "tensorboard":
            segments_by_directory[stream].append(segment)
        elif len(segment.series.values) > 1:
            segments_by_directory[stream.rpartition("/")[0]].append(segment)
    if len(segments_by_directory) <= 1:
        return [("", _prepend_earlier_steps(leading_segment.series, stream_segments))]
    distinct_segments = [reduce(_select_most_advanced, duplicates) for duplicates in segments_by_directory.values()]
    return [(_get_stream(segment.log), segment.series) for segment in distinct_segments]


def _merge_attempts(segments: list[_Segment]) -> list[_Segment]:
    """Merge the chronological `segments` into one for each stream, sorted by format precedence and then depth."""
    attempts_by_stream: dict[tuple[int, int, str], list[_Segment]] = defaultdict(list)
    for segment in segments:
        stream = _get_stream(segment.log)
        attempts_by_stream[_get_format_rank(segment), stream.count("/"), stream].append(segment)
    return [reduce(_append_attempt, attempts_by_stream[key]) for key in sorted(attempts_by_stream)]


def _append_attempt(earlier: _Segment, later: _Segment) -> _Segment:
    """Append `later` to `earlier`. A restart that made less progress is dropped, unless either ends in NaN."""
    if earlier.series.unit != later.series.unit:
        return _select_most_advanced(earlier, later)
    is_restart = later.series.steps[0] <= earlier.series.steps[0]
    has_less_progress = later.series.steps[-1] < earlier.series.steps[-1]
    are_both_finite = math.isfinite(earlier.series.values[-1] + later.series.values[-1])
    if is_restart and has_less_progress and are_both_finite:
        return earlier
    return later._replace(series=earlier.series.concatenate_series(later.series))


def _select_most_advanced(first: _Segment, second: _Segment) -> _Segment:
    """Select `first` or `second` by steps; if their units differ, by modification time; failing both, by length."""
    have_steps = all(segment.series.unit and len(segment.series.values) > 1 for segment in (first, second))
    if have_steps:
        if _supersedes_diverged(second.series, first.series):
            return second
        if _supersedes_diverged(first.series, second.series):
            return first
        if first.series.unit == second.series.unit:
            return max(first, second, key=_get_progress)
        if abs(first.log.mtime_ns - second.log.mtime_ns) > _MTIME_TOLERANCE_NS:
            return max(first, second, key=lambda segment: segment.log.mtime_ns)
    return max(first, second, key=lambda segment: len(segment.series.values))


def _supersedes_diverged(series: MetricSeries, other_series: MetricSeries) -> bool:
    """Return whether `other_series` ends in a non-finite value, and `series` continues after a rollback."""
    return not math.isfinite(other_series.values[-1]) and series.is_rolled_back()


def _get_progress(segment: _Segment) -> tuple[float, float, int]:
    finite_steps = segment.series.select_finite().steps
    last_finite_step = finite_steps[-1] if finite_steps else -1
    return last_finite_step, segment.series.steps[-1], len(segment.series.values)


def _prepend_earlier_steps(series: MetricSeries, segments: list[_Segment]) -> MetricSeries:
    """Prepend to `series` the steps before its first, from `segments`: a resumed run may have overwritten its log."""
    first_step = series.steps[0]
    longest_prefix = MetricSeries()
    for segment in segments:
        if segment.series is series or segment.series.unit != series.unit:
            continue
        prefix = segment.series.select_points([step < first_step for step in segment.series.steps])
        if len(prefix.steps) > len(longest_prefix.steps):
            longest_prefix = prefix
    return longest_prefix.concatenate_series(series) if longest_prefix.steps else series


def _get_format_rank(segment: _Segment) -> int:
    return _FORMAT_PRECEDENCE.index(segment.log.format)


def _get_stream(log: MetricLog) -> str:
    if log.format == "mlflow":
        return "mlflow"
    *directories, file_name = log.path.split("/")
    components = [directory for directory in directories if not _ATTEMPT_DIRECTORY_PATTERN.search(directory)]
    if log.format != "tensorboard":
        components.append(_NUMBER_OR_EXTENSION_PATTERN.sub("", file_name))
    return "/".join(components)


def _get_chronological_key(log: MetricLog) -> tuple[NaturalSortKey, NaturalSortKey]:
    # The modification time is not used, since copying a file changes it.
    path_stem = log.path.replace("offline-", "").rpartition(".")[0]
    return get_natural_sort_key(log.start_time), get_natural_sort_key(path_stem)
