"""Extracts the metric series from a CSV log."""

import math
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, compress, repeat, zip_longest

from artsync._analysis.metric_files.metric_log import MAX_SERIES, MetricLog
from artsync._analysis.metric_files.row_detection import (
    METRIC_NAME_COLUMNS,
    SPLIT_COLUMNS,
    get_split_prefix,
    is_time_series,
)
from artsync._limits import MAX_TABLE_CELLS
from artsync._tables.cells import parse_numbers
from artsync._tables.csv_table import (
    BATCH_ROWS,
    Columns,
    CsvTable,
    has_counter,
    iterate_batches,
    parse_steps,
    read_table,
)
from artsync._tables.metric_names import find_counters, is_metric, normalize_metric_name

__all__ = ["CHARACTER_COSTS", "has_counter", "parse_log"]

CHARACTER_COSTS = {"\n": 16, ",": 6, ";": 30, "\t": 5, "|": 5, '"': 8}


def parse_log(text: str, log: MetricLog) -> None:
    """Add the metrics in the table `text` to `log`, if its rows are a time series."""
    table = read_table(text)
    if table is None:
        return
    if len(table.names) > MAX_SERIES:
        log.is_truncated = True
    table = table._replace(names=_rename_value_column(table.names, log.path))

    unit, counter_name = next(iter(find_counters(table.names).items()), ("", ""))
    all_steps: list[float] = []
    for batch_index, columns in enumerate(_iterate_limited_batches(table, log)):
        if batch_index == 0 and not is_time_series(columns):
            return
        counter_cells = columns.get(counter_name, ()) if counter_name else ()
        previous_step = all_steps[-1] if all_steps else math.nan
        steps = parse_steps(counter_cells, table.delimiter, previous_step)
        all_steps += steps
        for name, cells in _iterate_metric_columns(columns):
            values, selectors = parse_numbers(cells, table.delimiter)
            if values:
                value_steps = compress(chain(steps, repeat(math.nan)), selectors)
                log.get_or_create_series(name, unit).append_points(value_steps, values)

    if _is_descending(all_steps):  # The table has been sorted with the newest row first.
        for series in log.series.values():
            series.steps.reverse()
            series.values.reverse()


def _rename_value_column(names: list[str], path: str) -> list[str]:
    """Return `names` with a `value` column named after the file at `path`, as a TensorBoard export requires."""
    normalized_names = list(map(normalize_metric_name, names))
    if "value" not in normalized_names or not set(normalized_names).isdisjoint(METRIC_NAME_COLUMNS):
        return names
    file_stem = path.rpartition("/")[2].rpartition(".")[0]
    new_names = list(names)
    new_names[normalized_names.index("value")] = file_stem.rpartition("-tag-")[2]
    return new_names


def _iterate_limited_batches(table: CsvTable, log: MetricLog) -> Iterator[Columns]:
    """Yield the columns of each batch of `table`. At MAX_TABLE_CELLS, stop and mark `log` as truncated."""
    column_count = min(len(table.names), MAX_SERIES)  # Short rows count fully, since they are padded.
    for batch_index, columns in enumerate(iterate_batches(table, MAX_SERIES)):
        if (batch_index * BATCH_ROWS + 1) * column_count > MAX_TABLE_CELLS:
            log.is_truncated = True
            return
        yield columns


def _is_descending(steps: list[float]) -> bool:
    return bool(steps) and steps[0] > steps[-1] and all(map(operator.ge, steps, steps[1:], strict=False))


def _iterate_metric_columns(columns: Columns) -> Iterator[tuple[str, Sequence[str]]]:
    """Yield the name and cells of each metric. A name or split column divides one of `columns` into several."""
    normalized_columns = {normalize_metric_name(name): cells for name, cells in columns.items()}
    name_cells = _get_first_column(normalized_columns, METRIC_NAME_COLUMNS)
    split_prefixes = list(map(get_split_prefix, _get_first_column(normalized_columns, SPLIT_COLUMNS)))
    for column_name, cells in columns.items():
        if not is_metric(column_name):
            continue
        if name_cells and normalize_metric_name(column_name) == "value":
            prefixed_names = zip_longest(split_prefixes, name_cells, fillvalue="")
            yield from _pivot_column([prefix + name.strip() for prefix, name in prefixed_names], cells)
        elif split_prefixes:
            yield from _pivot_column([prefix + column_name for prefix in split_prefixes], cells)
        else:
            yield column_name, cells


def _get_first_column(columns: Columns, candidate_names: Sequence[str]) -> Sequence[str]:
    for name in candidate_names:
        if name in columns:
            return columns[name]
    return ()


def _pivot_column(metric_names: list[str], cells: Sequence[str]) -> Iterator[tuple[str, Sequence[str]]]:
    """Distribute `cells` by each row's entry in `metric_names`. A metric's cells in other rows are empty."""
    cells_by_metric: dict[str, list[str]] = defaultdict(lambda: [""] * len(cells))
    for row_index, name in enumerate(metric_names):
        cells_by_metric[name][row_index] = cells[row_index]
    yield from cells_by_metric.items()
