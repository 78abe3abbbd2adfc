"""Parses metrics in JSON: final results, a history as lists, Hugging Face's trainer state, and JSON Lines."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice
from typing import Any

from artsync._analysis.metric_files.metric_log import MAX_SERIES, MetricLog
from artsync._analysis.metric_files.row_detection import (
    METRIC_NAME_COLUMNS,
    SAMPLE_COLUMN_PATTERN,
    get_split_prefix,
    is_time_series,
)
from artsync._limits import LimitExceededError, parse_json
from artsync._tables.metric_names import MAX_NAME_LENGTH, StepUnit, find_counters, is_counter

CHARACTER_COSTS = {"{": 80, "[": 14, ",": 14, "\n": 2}

_MAX_DEPTH = 4
_MAX_INTEGER = 1e300  # A larger one might overflow a float.
_PROBE_LINES = 10
_MAX_SAMPLED_RECORDS = 100  # To detect whether records are a time series.
_MAX_SAMPLED_KEYS = 100
_CONFIG_KEYS = {"config", "cfg", "args", "params", "hparams", "hyperparameters", "configs", "settings", "_wandb"}
# These keys are not made part of the names of the metrics under them.
_CONTAINER_KEYS = {"metrics", "results", "history", "log_history", "logs", "log", "summary", "scores"}
_QUOTED_NUMBER_PATTERN = re.compile(r"-?\d{1,20}(?:\.\d+)?(?:[eE][-+]?\d+)?|(?i:nan|-?inf(?:inity)?)")
_FLAT_OBJECT_PATTERN = re.compile(r"\{[^{}]*\}")

type _Record = dict[str, Any]

_find_counters_cached = lru_cache(maxsize=256)(find_counters)


def has_counter(prefix_text: str) -> bool:
    """Return whether a file that starts with `prefix_text` is in JSON Lines format, with a step or an epoch."""
    return any(map(_has_counter_key, _parse_objects(prefix_text.splitlines()[:_PROBE_LINES])))


def parse_log(text: str, log: MetricLog) -> None:
    """Add the metrics in `text`, which is one JSON document or JSON Lines, to `log`."""
    try:
        document = parse_json(text)
    except ValueError as error:
        _parse_separate_records(text, log)
        if isinstance(error, LimitExceededError) and not log.series:
            log.warning = f"no metrics were read, since {error}"
        return
    if isinstance(document, list):
        _add_records(document, log)
    elif isinstance(document, dict):
        _add_record(document, log, prefix="", depth=0, is_single_step=False)


def parse_trainer_state(text: str, log: MetricLog) -> None:
    """Add the history in `text`, a trainer_state.json, to `log`. If it is truncated, add its complete records."""
    with suppress(ValueError):
        match parse_json(text):
            case {"log_history": list(history)} as state:
                _add_records([*history, {"step": state.get("global_step")}], log)
                return
    _add_records(filter(_has_counter_key, _recover_records(text)), log)


def _parse_separate_records(text: str, log: MetricLog) -> None:
    """Add the records in `text`, which is JSON Lines or a truncated document, to `log`."""
    lines = text.splitlines()
    if any(_parse_objects(lines[:_PROBE_LINES])):
        _add_records(_parse_objects(lines), log)
        return
    _add_records(_recover_records(text), log)
    if not log.counters:  # Without steps, the recovered objects may be anything.
        log.series.clear()


def _recover_records(text: str) -> Iterator[_Record]:
    """Yield the complete innermost objects of the truncated document `text`."""
    return _parse_objects(match[0] for match in _FLAT_OBJECT_PATTERN.finditer(text))


def _parse_objects(fragments: Iterable[str]) -> Iterator[_Record]:
    """Yield the JSON object that each of `fragments` starts with, if any."""
    decode_prefix = json.JSONDecoder().raw_decode
    for fragment in map(str.lstrip, fragments):
        if fragment.startswith("{"):
            try:
                yield decode_prefix(fragment)[0]
            except ValueError, RecursionError:
                continue


def _has_counter_key(record: _Record) -> bool:
    return any(map(is_counter, record))


def _add_records(items: Iterable[Any], log: MetricLog, prefix: str = "", depth: int = 0) -> None:
    """Add the objects among `items` to `log`, if they are a time series."""
    records = (item for item in items if isinstance(item, dict))
    sampled_records = list(islice(records, _MAX_SAMPLED_RECORDS))
    sampled_keys = dict.fromkeys(chain.from_iterable(sampled_records))
    columns = {}
    for key in islice(sampled_keys, _MAX_SAMPLED_KEYS):
        columns[key] = [str(record.get(key, "")) for record in sampled_records]
    if is_time_series(columns):
        for record in chain(sampled_records, records):
            _add_record(record, log, prefix, depth, is_single_step=True)


def _add_record(record: _Record, log: MetricLog, prefix: str, depth: int, is_single_step: bool) -> None:
    """Add the numbers in `record`, which is nested at `depth`, to `log`, with `prefix` before their names.

    If `is_single_step`, a list in `record` is a vector, such as a score for each class, and not a history.
    """
    if "value" in record:
        _pivot_record(record)
    counter_keys = _find_counters_cached(tuple(record))
    record_counters = {}
    for unit, key in counter_keys.items():
        step = _parse_number(record[key])
        if step is not None:
            record_counters[unit] = step
    counters = log.counters
    counters.update(record_counters)
    name_prefix = prefix + get_split_prefix(record.get("mode") or record.get("split") or record.get("phase"))

    for key, value in record.items():
        if is_counter(key):
            continue
        number = value if type(value) is float else _parse_number(value)
        if number is not None:
            if type(value) is str and SAMPLE_COLUMN_PATTERN.fullmatch(key):  # An identifier made of digits.
                continue
            name = name_prefix + key
            series = log.series.get(name) or log.get_or_create_series(name, _select_unit(log))
            series.append_point(counters.get(series.unit, math.nan), number)
            continue
        if depth >= _MAX_DEPTH or not isinstance(value, dict | list) or key in _CONFIG_KEYS:
            continue
        nested_prefix = prefix if key in _CONTAINER_KEYS else f"{prefix}{key}/"
        if len(nested_prefix) > MAX_NAME_LENGTH + 1:
            log.is_truncated = True
            continue
        items = _as_list(value)
        if items is None:
            if "_type" not in value:  # That key identifies W&B's tables and images.
                belongs_to_step = bool(record_counters) and key not in _CONTAINER_KEYS
                _add_record(dict(value), log, nested_prefix, depth + 1, is_single_step or belongs_to_step)
        elif items and not is_single_step:
            is_history = _matches_step_count(items, record_counters)
            if isinstance(items[0], dict) and (is_history or _has_counter_key(items[0])):
                _add_records(items, log, nested_prefix, depth + 1)
            elif is_history and nested_prefix:
                counter_values = {unit: record[counter_key] for unit, counter_key in counter_keys.items()}
                _add_history(nested_prefix.removesuffix("/"), items, counter_values, log)


def _pivot_record(record: _Record) -> None:
    """Convert `record` in place from `{"name": "loss", "value": 1}` to `{"loss": 1}`."""
    for name_key in METRIC_NAME_COLUMNS:
        if name_key in record:
            value = record.pop("value")
            record[str(record.pop(name_key))] = value
            return


def _select_unit(log: MetricLog) -> StepUnit:
    if "step" in log.counters:
        return "step"
    return next(iter(log.counters), "")


def _matches_step_count(items: list[Any], record_counters: dict[StepUnit, float]) -> bool:
    """Return whether `items` has one item for each step, from 0 or 1, or `record_counters` has no step to compare."""
    return not record_counters or any(len(items) - step in (0, 1) for step in record_counters.values())


def _add_history(name: str, items: list[Any], counter_values: dict[StepUnit, Any], log: MetricLog) -> None:
    """Add `items` to `log` as the series `name`. Its steps are the first list in `counter_values` of equal length."""
    if len(log.series) >= MAX_SERIES and name not in log.series:
        log.is_truncated = True
        return
    unit: StepUnit = ""
    steps: list[Any] = [None] * len(items)
    for counter_unit, counter_value in counter_values.items():
        counter_items = _as_list(counter_value)
        if counter_items and len(counter_items) == len(items):
            unit = counter_unit
            steps = counter_items
            break
    for step, value in zip(map(_parse_number, steps), map(_parse_number, items), strict=True):
        if value is not None:
            log.get_or_create_series(name, unit).append_point(math.nan if step is None else step, value)


def _as_list(value: Any) -> list[Any] | None:
    """Return the items of `value` if it is a list, or an object with numeric keys as pandas writes a column."""
    if isinstance(value, dict) and value and all(map(str.isdecimal, value)):
        return list(value.values())
    return value if isinstance(value, list) else None


def _parse_number(value: Any) -> float | None:
    value_type = type(value)  # Unlike `isinstance`, this tells booleans from integers.
    if value_type is float or (value_type is int and abs(value) < _MAX_INTEGER):
        return float(value)
    if value_type is str and _QUOTED_NUMBER_PATTERN.fullmatch(value):
        return float(value)
    return None
