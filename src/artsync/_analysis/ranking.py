"""Sorts and filters runs by a metric or a setting, and finds the settings in which they differ."""

import difflib
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal

from artsync._analysis.masking import mask_secret_values
from artsync._analysis.metrics import MetricSummary, RunSummary
from artsync._analysis.paths import get_natural_sort_key
from artsync._errors import UsageError
from artsync._tables.metric_names import Direction, get_priority_key, infer_direction, normalize_metric_name

_MISSING_SETTING = object()
_CANONICAL_KEYWORDS = {
    **dict.fromkeys(("true", "yes", "on"), "true"),
    **dict.fromkeys(("false", "no", "off"), "false"),
    **dict.fromkeys(("none", "null"), "none"),
}
_LIST_TOKEN_PATTERN = re.compile(r"[][]|[^][(),\s][^][(),]*")
_MAX_SUGGESTIONS = 6
_MAX_EXAMPLES = 8

type _NameMatcher = Callable[[str, str], bool]  # Takes a metric's or setting's name, and the key that the user gave.


@dataclass(frozen=True)
class ComparisonRow:
    """One run in a comparison."""

    name: str
    outcome: str
    summary: RunSummary
    config: Mapping[str, Any] = field(default_factory=dict)  # Flat, as in `RunConfig.values`.

    @property
    def has_diverged(self) -> bool:
        """Return whether the loss has diverged. Once a run has ended, a single final NaN counts."""
        has_ended = self.outcome.startswith(("finished", "crashed"))
        return bool(self.summary.get("diverged") or (has_ended and self.summary.get("ends_in_nan")))


@dataclass(frozen=True)
class SortOrder:
    """A resolved `--sort` argument."""

    key: str
    key_type: Literal["metric", "config", "row"]
    direction: Direction

    def find_metric_name(self, row: ComparisonRow) -> str | None:
        """Return the name under which `row` has the sort metric: one logger's `val/loss` is another's `val_loss`."""
        if self.key_type != "metric":
            return None
        if self.key in row.summary["metrics"]:
            return self.key
        for name in row.summary["metrics"]:
            if normalize_metric_name(name) == normalize_metric_name(self.key):
                return name
        return None

    def find_metric(self, row: ComparisonRow) -> MetricSummary | None:
        """Return the sort metric of `row`, or None if it has none."""
        name = self.find_metric_name(row)
        return None if name is None else row.summary["metrics"][name]

    def get_value(self, row: ComparisonRow) -> Any:
        """Return the value by which `row` is sorted, or None if it has none."""
        if self.key_type == "metric":
            metric = self.find_metric(row)
            return metric[self.direction] if metric else None
        if self.key_type == "config":
            return row.config.get(self.key)
        return {"step": row.summary["step"], "name": row.name, "outcome": row.outcome}[self.key]


def resolve_sort_order(rows: Sequence[ComparisonRow], sort: str) -> SortOrder:
    """Resolve `sort`, which is `KEY[:min|max]`, against the metrics and settings of `rows`. Raises UsageError."""
    key, requested_direction = _parse_sort_argument(sort)
    if key in ("name", "outcome", "step"):
        return SortOrder(key, "row", requested_direction or "min")
    metric_names = sorted({name for row in rows for name in row.summary["metrics"]}, key=get_priority_key)
    setting_names = _list_setting_names(rows)
    for is_match in _NAME_MATCHERS:
        metric_name = _find_unique_match(metric_names, key, is_match)
        setting_name = _find_unique_match(setting_names, key, is_match)
        # A learning rate is both a setting and a metric. The setting is what distinguishes runs.
        if metric_name and (infer_direction(metric_name) or not setting_name):
            sort_direction = requested_direction or infer_direction(metric_name)
            if not sort_direction:
                raise UsageError(
                    f"Is a low or a high {metric_name} better? Give --sort {metric_name}:min or {metric_name}:max."
                )
            return SortOrder(metric_name, "metric", sort_direction)
        if setting_name:
            return SortOrder(setting_name, "config", requested_direction or "min")
    raise _make_unknown_key_error(key, metric_names, setting_names)


def sort_rows(rows: Sequence[ComparisonRow], order: SortOrder | None) -> list[ComparisonRow]:
    """Sort `rows` stably by `order`: the best first, then runs that lack the key, then runs that diverged."""
    if order:
        rows = _sort_by_value(rows, order)
    return sorted(rows, key=lambda row: row.has_diverged)


def filter_rows(rows: Sequence[ComparisonRow], conditions: Sequence[tuple[str, str]]) -> list[ComparisonRow]:
    """Return the `rows` that meet each `(key, value)` of `conditions`. Raises UsageError for an unknown key."""
    if not rows:
        return []
    setting_names = _list_setting_names(rows)
    matching_rows = list(rows)
    for key, value_text in conditions:
        name = _resolve_setting_name(setting_names, key)
        expected_value = _normalize_value(value_text)
        matching_rows = [
            row for row in matching_rows if name in row.config and _normalize_value(row.config[name]) == expected_value
        ]
    return matching_rows


def find_differing_settings(rows: Sequence[ComparisonRow]) -> list[dict[str, Any]]:
    """Return, for each of `rows`, the settings on which the runs differ, as JSON data with secrets masked."""
    # A run with no config at all would make every key differ.
    compared_configs = [row.config for row in rows if row.config]
    if len(compared_configs) <= 1:
        compared_configs = [row.config for row in rows]
    differing_keys = []
    for key in dict.fromkeys(key for config in compared_configs for key in config):
        if not _are_all_equal([config.get(key, _MISSING_SETTING) for config in compared_configs]):
            differing_keys.append(key)
    settings_by_row = []
    for row in rows:
        settings = mask_secret_values({key: row.config[key] for key in differing_keys if key in row.config})
        settings_by_row.append(json.loads(json.dumps(settings, default=str), parse_constant=str))
    return settings_by_row


def _parse_sort_argument(sort: str) -> tuple[str, Direction | None]:
    key, separator, suffix = sort.rpartition(":")
    if separator and suffix.lower() == "min":
        return key, "min"
    if separator and suffix.lower() == "max":
        return key, "max"
    return sort, None


def _list_setting_names(rows: Sequence[ComparisonRow]) -> list[str]:
    return sorted({name for row in rows for name in row.config})


def _resolve_setting_name(setting_names: list[str], key: str) -> str:
    for is_match in _NAME_MATCHERS:
        if setting_name := _find_unique_match(setting_names, key, is_match):
            return setting_name
    suggestions = _format_suggestions(key, setting_names, setting_names[:_MAX_EXAMPLES])
    raise UsageError(f"No single setting of these runs is named {key!r}. {suggestions}.")


def _normalize_value(value: Any) -> object:
    """Normalize `value`, so that it equals each way to type it: `1e-3` for 0.001, `true` for True, `[1,2]`."""
    text = str(value).strip().strip("'\"")
    if text.startswith(("[", "(")) and text.endswith(("]", ")")):
        return [_normalize_value(token) for token in _LIST_TOKEN_PATTERN.findall(text[1:-1])]
    with suppress(ArithmeticError):
        number = Decimal(text)
        if number.is_finite():
            return number
    return _CANONICAL_KEYWORDS.get(text.lower(), text)


def _sort_by_value(rows: Sequence[ComparisonRow], order: SortOrder) -> list[ComparisonRow]:
    keyed_rows = []
    rows_without_value = []
    for row in rows:
        if sort_key := _make_sort_key(order.get_value(row)):
            keyed_rows.append((sort_key, row))
        else:
            rows_without_value.append(row)
    keyed_rows.sort(key=lambda keyed_row: keyed_row[0], reverse=order.direction == "max")
    return [row for _, row in keyed_rows] + rows_without_value


def _make_sort_key(value: Any) -> tuple[int, Any] | None:
    """Return a key for `value` that puts numbers before text, or None if it is None or NaN."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, int | float):
        return 0, value
    return 1, get_natural_sort_key(str(value))


def _are_all_equal(values: list[Any]) -> bool:
    """Return whether all `values` are equal, where True differs from 1 and NaN equals NaN."""
    first_value = values[0]
    for value in values:
        is_equal = value == first_value and isinstance(value, bool) == isinstance(first_value, bool)
        if not is_equal and repr(value) != repr(first_value):
            return False
    return True


def _is_normalized_match(name: str, key: str) -> bool:
    return bool(normalize_metric_name(key)) and normalize_metric_name(name) == normalize_metric_name(key)


def _is_suffix_match(name: str, key: str) -> bool:
    return name.lower().endswith((f".{key.lower()}", f"/{key.lower()}"))


_NAME_MATCHERS: tuple[_NameMatcher, ...] = (str.__eq__, _is_normalized_match, _is_suffix_match)  # Strictest first.


def _find_unique_match(names: Iterable[str], key: str, is_match: _NameMatcher) -> str | None:
    """Return the first of `names` that matches `key`, provided that all matches normalize to the same name."""
    matches = [name for name in names if is_match(name, key)]
    return matches[0] if len(set(map(normalize_metric_name, matches))) == 1 else None


def _make_unknown_key_error(key: str, metric_names: list[str], setting_names: list[str]) -> UsageError:
    builtin_names = ["name", "step"]
    known_names = [*builtin_names, *metric_names, *setting_names]
    name, separator, _ = key.rpartition(":")
    if separator and name in known_names:
        return UsageError(f"--sort {key} has no such direction. Give {name}:min or {name}:max.")
    examples = [*metric_names[: _MAX_EXAMPLES - len(builtin_names)], *builtin_names]
    suggestions = _format_suggestions(key, known_names, examples)
    return UsageError(f"No single metric or setting of these runs is named {key!r}. {suggestions}.")


def _format_suggestions(key: str, known_names: list[str], examples: list[str]) -> str:
    """Format a sentence that lists the `known_names` that resemble `key`, or else `examples`."""
    suggestions = difflib.get_close_matches(key, known_names)
    if normalized_key := normalize_metric_name(key):
        suggestions += [name for name in known_names if normalized_key in normalize_metric_name(name)]
    if suggestions:
        unique_suggestions = list(dict.fromkeys(suggestions))
        return f"The nearest are: {', '.join(unique_suggestions[:_MAX_SUGGESTIONS])}"
    if examples:
        return f"Try: {', '.join(examples)}"
    return "None of them has a config"
