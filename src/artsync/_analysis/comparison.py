"""Formats a comparison of runs, with one row for each: as JSON data, or as a text table."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any, Literal, NamedTuple

from artsync._analysis.columns import (
    Column,
    escape_unprintable,
    format_columns,
    format_sparkline,
    get_total_width,
    make_column,
    truncate_middle,
)
from artsync._analysis.metrics import MetricSummary
from artsync._analysis.ranking import ComparisonRow, SortOrder, find_differing_settings, resolve_sort_order, sort_rows
from artsync._tables.metric_names import get_priority_key

__all__ = ["ComparisonRow", "build_comparison_json", "format_comparison_table"]

_MISSING_CELL = "-"
_PARTIAL_MARKER = "*"
_SPARKLINE_LENGTH = 12
_MAX_CELL_WIDTH = 20
_MAX_SORT_CELL_WIDTH = 28
_MIN_NAME_WIDTH = 12
_RESERVED_NAME_PERCENT = 30  # Of the table's width. Optional columns cannot displace that much of a long name.
_PRIORITY_SETTING_COUNT = 3
# Output paths and run names differ in every sweep, and add no information.
_IDENTIFIER_KEY_SUFFIXES = ("_dir", "_path", "run_name", "exp_name", "run_id", "timestamp")

type _Statistic = Literal["last", "min", "max"]


class _MetricPoint(NamedTuple):
    value: float
    step: int | None
    unit: str


class _TableColumns(NamedTuple):
    """The columns of a table, in the order in which they are printed."""

    name: Column
    outcome: Column
    step: Column
    sort_columns: list[Column]  # None, a setting, or a metric followed by its sparkline.
    metrics: list[Column]
    settings: list[Column]

    def list_all(self) -> list[Column]:
        return [self.name, self.outcome, self.step, *self.sort_columns, *self.metrics, *self.settings]


def build_comparison_json(rows: Sequence[ComparisonRow], sort: str | None = None) -> list[dict[str, Any]]:
    """Return JSON data for each of `rows`, sorted by `sort`. Raises UsageError if `sort` is invalid.

    The sort metric has its best value, and each other metric its last.
    """
    order = resolve_sort_order(rows, sort) if sort and rows else None
    rows = sort_rows(rows, order)
    settings_by_row = find_differing_settings(rows)
    return [_build_json_row(row, settings, order) for row, settings in zip(rows, settings_by_row, strict=True)]


def format_comparison_table(
    rows: Sequence[ComparisonRow], sort: str | None = None, max_width: int | None = None
) -> list[str]:
    """Format `rows`, sorted by `sort`, as lines of at most `max_width`. With None, no text is truncated or omitted."""
    if not rows:
        return []
    order = resolve_sort_order(rows, sort) if sort else None
    rows = sort_rows(rows, order)
    columns = _build_columns(rows, order)
    footnotes = []
    if any(map(_is_partial, rows)):
        footnotes.append(f"{_PARTIAL_MARKER} A limit left some of its metrics unread.")
    if max_width is None:
        without_sparkline = columns._replace(sort_columns=columns.sort_columns[:1])
        return format_columns(without_sparkline.list_all()) + footnotes

    if get_total_width(columns.list_all()) > max_width:
        columns = columns._replace(name=_build_short_name_column(rows))
    visible_columns = _fit_columns(columns, max_width)
    if omitted_count := len(columns.list_all()) - len(visible_columns):
        footnotes.append(_format_omission_note(omitted_count, max_width))
    lines = format_columns(visible_columns) + footnotes
    return [truncate_middle(escape_unprintable(line), max(max_width, 1)) for line in lines]


def _build_json_row(row: ComparisonRow, settings: dict[str, Any], order: SortOrder | None) -> dict[str, Any]:
    metrics = row.summary["metrics"]
    points = {name: _get_point(metric, "last") for name, metric in metrics.items()}
    if order and (sort_metric_name := order.find_metric_name(row)):
        points[sort_metric_name] = _get_point(metrics[sort_metric_name], order.direction)
    step_unit = _get_step_unit(row)
    json_row: dict[str, Any] = {
        "name": row.name,
        "outcome": row.outcome,
        "diverged": row.has_diverged,
        "step": row.summary["step"],
        "metrics": {name: point.value for name, point in points.items()},
        "steps": {name: point.step if point.unit == step_unit else None for name, point in points.items()},
        "config": settings,
    }
    for key, value in row.summary.items():
        if key in ("partial", "unread"):
            json_row[key] = value
    return json_row


def _build_columns(rows: Sequence[ComparisonRow], order: SortOrder | None) -> _TableColumns:
    settings_by_row = find_differing_settings(rows)
    return _TableColumns(
        name=make_column("name", [row.name for row in rows]),
        outcome=make_column("outcome", [_format_outcome(row) for row in rows]),
        step=make_column("step", [_format_step(row) for row in rows], is_numeric=True),
        sort_columns=_build_sort_columns(rows, settings_by_row, order),
        metrics=_build_metric_columns(rows, order),
        settings=_build_setting_columns(settings_by_row, order),
    )


def _build_short_name_column(rows: Sequence[ComparisonRow]) -> Column:
    """Build the names of `rows` without a common `.zip`, and with their common directory moved to the heading."""
    names = [row.name for row in rows]
    if all(name.endswith(".zip") for name in names):
        names = [name.removesuffix(".zip") for name in names]
    common_directory = _find_common_directory(names)
    column = make_column("name", [name.removeprefix(common_directory) for name in names])
    max_heading_width = max(column.width, _MIN_NAME_WIDTH)
    heading = common_directory
    if len(heading) > max_heading_width:
        heading = f"…/{common_directory.split('/')[-2]}/"
    heading = truncate_middle(escape_unprintable(heading), max_heading_width)
    return replace(column, cells=(heading or "name", *column.cells[1:]))


def _find_common_directory(names: list[str]) -> str:
    """Return the directory that contains all `names`, with a trailing slash, or an empty string."""
    parent_components = [name.rstrip("/").split("/")[:-1] for name in names]
    common_directory = ""
    for components in zip(*parent_components, strict=False):
        if len(set(components)) > 1:
            break
        common_directory += f"{components[0]}/"
    return common_directory


def _fit_columns(columns: _TableColumns, max_width: int) -> list[Column]:
    """Select and truncate `columns` to fit `max_width`. The name gets the width that the others leave."""
    fixed_columns = _select_fixed_columns(columns, max_width)
    metrics = [column.truncate_cells(_MAX_CELL_WIDTH) for column in columns.metrics]
    settings = [column.truncate_cells(_MAX_CELL_WIDTH) for column in columns.settings]

    # Next to the sort column, the settings that explain it matter more than other metrics. The rest alternate.
    has_sort_column = len(fixed_columns) > 2
    priority_count = _PRIORITY_SETTING_COUNT if has_sort_column else 0
    candidates = settings[:priority_count]
    for column_pair in zip_longest(metrics, settings[priority_count:]):
        candidates += filter(None, column_pair)

    reserved_name = columns.name.truncate_cells(max(max_width * _RESERVED_NAME_PERCENT // 100, _MIN_NAME_WIDTH))
    selected_columns: list[Column] = []
    for candidate in candidates:
        if get_total_width([reserved_name, *fixed_columns, *selected_columns, candidate]) <= max_width:
            selected_columns.append(candidate)

    other_columns = fixed_columns + [column for column in (*metrics, *settings) if column in selected_columns]
    other_width = get_total_width([columns.name, *other_columns]) - columns.name.width
    return [columns.name.truncate_cells(max(max_width - other_width, 1)), *other_columns]


def _select_fixed_columns(columns: _TableColumns, max_width: int) -> list[Column]:
    """Return the outcome, step and sort columns. Until they fit, drop the sparkline, the step and the outcome."""
    outcome = columns.outcome.truncate_cells(_MAX_CELL_WIDTH)
    sort_columns = [column.truncate_cells(_MAX_SORT_CELL_WIDTH) for column in columns.sort_columns]
    shortest_name = columns.name.truncate_cells(_MIN_NAME_WIDTH)
    fixed_columns = [outcome, columns.step, *sort_columns]
    for droppable_column in (*sort_columns[1:], columns.step, outcome):
        if get_total_width([shortest_name, *fixed_columns]) > max_width:
            fixed_columns.remove(droppable_column)
    return fixed_columns


def _build_sort_columns(
    rows: Sequence[ComparisonRow], settings_by_row: list[dict[str, Any]], order: SortOrder | None
) -> list[Column]:
    if order is None or order.key_type == "row":
        return []
    if order.key_type == "config":
        if any(order.key in settings for settings in settings_by_row):
            return [_build_setting_column(order.key, settings_by_row)]
        return []
    value_cells = []
    sparklines = []
    for row in rows:
        metric = order.find_metric(row)
        value_cells.append(_format_metric(row, metric, order.direction))
        sparklines.append(
            format_sparkline(metric["curve"], _SPARKLINE_LENGTH, metric[order.direction]) if metric else ""
        )
    value_column = make_column(f"{order.key}:{order.direction}", value_cells, is_numeric=True)
    return [value_column, make_column("curve", sparklines)]


def _build_metric_columns(rows: Sequence[ComparisonRow], order: SortOrder | None) -> list[Column]:
    """Build a column for each metric of `rows`, except the one that `order` sorts by."""
    cells_by_row = []
    for row in rows:
        sort_metric_name = order.find_metric_name(row) if order else None
        cells = {}
        for name, metric in row.summary["metrics"].items():
            if name != sort_metric_name:
                cells[name] = _format_metric(row, metric, "last")
        cells_by_row.append(cells)

    def is_rare(name: str) -> bool:
        return sum(name in cells for cells in cells_by_row) < len(rows) / 2

    names = {name for cells in cells_by_row for name in cells}
    columns = []
    for name in sorted(names, key=lambda name: (is_rare(name), get_priority_key(name))):
        is_also_setting = any(name in row.config for row in rows)
        heading = f"{name}:last" if is_also_setting else name
        column_cells = [cells.get(name, _MISSING_CELL) for cells in cells_by_row]
        columns.append(make_column(heading, column_cells, is_numeric=True))
    return columns


def _build_setting_columns(settings_by_row: list[dict[str, Any]], order: SortOrder | None) -> list[Column]:
    """Build a column for each key in `settings_by_row`, except the one that `order` sorts by."""
    keys = dict.fromkeys(key for settings in settings_by_row for key in settings)
    if order and order.key_type == "config":
        keys.pop(order.key, None)

    def get_sort_key(key: str) -> tuple[bool, int]:
        is_identifier = key == "name" or key.lower().endswith(_IDENTIFIER_KEY_SUFFIXES)
        missing_count = sum(key not in settings for settings in settings_by_row if settings)
        return is_identifier, missing_count

    return [_build_setting_column(key, settings_by_row) for key in sorted(keys, key=get_sort_key)]


def _build_setting_column(key: str, settings_by_row: list[dict[str, Any]]) -> Column:
    is_numeric = all(type(settings[key]) in (int, float) for settings in settings_by_row if key in settings)
    cells = [str(settings.get(key, _MISSING_CELL)) for settings in settings_by_row]
    return make_column(key, cells, is_numeric=is_numeric)


def _format_omission_note(omitted_count: int, max_width: int) -> str:
    noun = "columns" if omitted_count > 1 else "column"
    short_note = f"{omitted_count} more {noun} left out"
    full_note = f"{short_note}; --json has them all."
    return full_note if len(full_note) <= max_width else short_note


def _format_outcome(row: ComparisonRow) -> str:
    if not row.has_diverged:
        return row.outcome or _MISSING_CELL
    if row.outcome == "finished":
        return "diverged"
    return f"{row.outcome.partition(' (')[0]}, diverged"


def _format_step(row: ComparisonRow) -> str:
    step = row.summary["step"]
    text = _MISSING_CELL if step is None else str(step)
    return text + _PARTIAL_MARKER if _is_partial(row) else text


def _format_metric(row: ComparisonRow, metric: MetricSummary | None, statistic: _Statistic) -> str:
    """Format the `statistic` of `metric`, followed by `@STEP` if it is not from the current step of `row`."""
    if not metric:
        return _MISSING_CELL
    point = _get_point(metric, statistic)
    is_large_count = 10**5 <= abs(point.value) < 10**10  # The general format would give it an exponent.
    text = f"{point.value:.0f}" if is_large_count else f"{point.value:.5g}"
    current_step = row.summary["step"]
    if point.step is None:
        is_earlier_value = current_step is not None and point.value != metric["last"]
        return f"{text}@?" if is_earlier_value else text
    if point.unit != _get_step_unit(row):
        return f"{text}@ep{point.step}"
    if point.step != current_step:
        return f"{text}@{point.step}"
    return text


def _get_point(metric: MetricSummary, statistic: _Statistic) -> _MetricPoint:
    value = metric[statistic]
    if "steps" not in metric:
        return _MetricPoint(value, None, "")
    index = -1 if value == metric["last"] else metric["curve"].index(value)
    return _MetricPoint(value, metric["steps"][index], metric["unit"])


def _get_step_unit(row: ComparisonRow) -> str:
    """Return the unit of the `step` in the summary of `row`."""
    has_steps = any(metric.get("unit") == "step" for metric in row.summary["metrics"].values())
    return "step" if has_steps else "epoch"


def _is_partial(row: ComparisonRow) -> bool:
    return bool(row.summary.get("partial"))
