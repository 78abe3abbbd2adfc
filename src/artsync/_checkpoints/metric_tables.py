"""Reads metrics from tables: all those of Keras's and Lightning's CSV loggers, and `best_metric` from any table."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import IO, TypedDict
from zlib import crc32

from artsync._checkpoints.discovery_context import Candidate, DiscoveryContext
from artsync._checkpoints.names import normalize_metric_name
from artsync._disk import decode_log
from artsync._limits import MAX_TABLE_ROWS, LimitExceededError, check_limit, parse_json
from artsync._tables import csv_table
from artsync._tables.cells import parse_numbers, remove_period_separators
from artsync._tree import iterate_parents

COUNTER_BY_FORMAT = {"keras": "epoch", "lightning": "step"}  # The column that numbers the rows of each one's logger.

_LOG_NAME = re.compile(r"(?i)(?:.*[-_.])?(?:history|log|logs|metrics|training|results)(?:[-_.].*)?\.csv|training\.log")
_TABLE_NAME = re.compile(r"(?i).*(?:history|log|metric|train|result|progress|eval|val|stat|score).*\.(?:csv|tsv|jsonl)")
_STEP_COLUMNS = ("step", "globalstep", "steps", "iteration", "iter")
_COUNTER_COLUMNS_BY_UNIT = {"epoch": ("epoch",), "step": _STEP_COLUMNS, "": (*_STEP_COLUMNS, "epoch")}
_MAX_TABLE_BYTES = 32 * 2**20
_MAX_TABLES_PER_DIRECTORY = 16
_MAX_METRIC_COLUMNS = 16
_MAX_COLUMN_NAME_LENGTH = 60
_MAX_RANKED_ROWS = 10

type _Point = tuple[str, float | None, float]  # A counter column, its value in a row, and the metric in that row.


class LogSummary(TypedDict):
    """The best rows of a CSV logger's file. Archives store it, so the keys must not change."""

    counter: str  # "step" for Lightning's CSVLogger, "epoch" for Keras's.
    ranks: dict[str, dict[str, list[int]]]  # By metric and mode, the counter values of the best rows.


@dataclass
class LoggerFiles:
    """The files of Keras's or Lightning's CSV logger that belong to one checkpoint directory."""

    summaries: list[LogSummary] = field(default_factory=list)
    unparsed_paths: list[str] = field(default_factory=list)  # Files that exceed a limit on parsing.


@dataclass
class MetricColumn:
    """One metric's values for the checkpoints of a series."""

    # Each way to match rows to checkpoints. There are two if the table may count from 0 and the names from 1.
    alignments: list[dict[Candidate, float]] = field(default_factory=list)
    unparsed_paths: list[str] = field(default_factory=list)  # Tables that may have the metric, but exceed a limit.


def find_logger_files(context: DiscoveryContext, checkpoint_directory: str) -> LoggerFiles:
    """Summarize the CSV logs in `checkpoint_directory`, or else in its parent."""
    logger_files = LoggerFiles()
    for directory in (checkpoint_directory, checkpoint_directory.rpartition("/")[0]):
        for path in _list_matching_paths(context, directory, _LOG_NAME):
            if summary := context.get_probe_result(path, "csv-log", read_log_summary):
                logger_files.summaries.append(summary)
            if context.exceeds_limit(path):
                logger_files.unparsed_paths.append(path)
        if logger_files.summaries:
            break
    return logger_files


def rank_candidates(summaries: list[LogSummary], series: list[Candidate]) -> dict[str, dict[str, Candidate]]:
    """Return the best of `series` by metric and mode, if `summaries` is a single log from the same framework."""
    checkpoint_format = series[0].format
    if len(summaries) != 1 or summaries[0]["counter"] != COUNTER_BY_FORMAT.get(checkpoint_format):
        return {}
    # Both loggers count from 0. Keras numbers its files from 1, and Lightning saves after the step that it logged.
    candidates_by_counter = {}
    for candidate in series:
        if checkpoint_format == "keras":
            if candidate.name.step is not None and candidate.name.unit != "step":
                candidates_by_counter[candidate.name.step - 1] = candidate
        elif "step" in candidate.recorded_counters:
            candidates_by_counter[candidate.recorded_counters["step"] - 1] = candidate
    if -1 in candidates_by_counter:
        return {}

    rankings: dict[str, dict[str, Candidate]] = {}
    for metric, counters_by_mode in summaries[0]["ranks"].items():
        rankings[metric] = {}
        for mode, counters in counters_by_mode.items():
            saved_counters = [counter for counter in counters if counter in candidates_by_counter]
            if saved_counters:
                rankings[metric][mode] = candidates_by_counter[saved_counters[0]]
    return rankings


def find_metric_column(context: DiscoveryContext, series: list[Candidate], metric: str) -> MetricColumn:
    """Return the values of `metric` for `series`, from the nearest table that has rows for its steps."""
    column = MetricColumn()
    candidates_by_step = {str(member.name.step): member for member in series if member.name.step is not None}
    if not candidates_by_step:
        return column
    steps = sorted(candidates_by_step)
    counter_columns = _COUNTER_COLUMNS_BY_UNIT[series[0].name.unit]
    probe = partial(_read_metric_column, metric=metric, counter_columns=counter_columns, steps=steps)
    query = {"metric": metric, "counters": counter_columns, "wanted": steps}  # Hashed into a stored key.
    topic = f"column {crc32(repr(query).encode())}"

    for directory in (series[0].directory, *iterate_parents(series[0].directory), ""):
        paths = _list_matching_paths(context, directory, _TABLE_NAME)
        tables = []
        for path in paths[:_MAX_TABLES_PER_DIRECTORY]:
            if alignments := context.get_probe_result(path, topic, probe):
                tables.append(alignments)
        column.unparsed_paths += filter(context.exceeds_limit, paths)
        if tables:
            fullest_table = max(tables, key=lambda alignments: len(alignments[0]))
            for alignment in fullest_table:
                column.alignments.append({candidates_by_step[step]: value for step, value in alignment.items()})
            break
    return column


def read_log_summary(file: IO[bytes], size: int) -> LogSummary | None:
    """Summarize the `size` bytes of `file`, or return None unless a CSV logger wrote them in one unbroken run."""
    table = _parse_table(_read_table_text(file, size))
    if table is None:
        return None
    counter_column = "step" if "step" in table.names else "epoch"
    metrics = _select_metric_columns(table.names)
    values_by_metric: dict[str, dict[int, float]] = defaultdict(dict)
    previous_counter = -1
    for columns in csv_table.iterate_batches(table, len(table.names)):
        try:
            counters = [int(cell) for cell in columns[counter_column]]
        except KeyError, ValueError:
            return None
        for counter in counters:
            if counter_column == "epoch":
                is_in_sequence = counter == previous_counter + 1
            else:
                is_in_sequence = previous_counter <= counter < 2**63
            if not is_in_sequence:
                return None
            previous_counter = counter
        for metric in metrics:
            for row_index, value in _parse_finite_cells(columns.get(metric, ()), table.delimiter).items():
                values_by_metric[metric][counters[row_index]] = value

    rankings = {}
    for metric, values in values_by_metric.items():
        rankings[metric] = {
            "min": sorted(values, key=values.__getitem__)[:_MAX_RANKED_ROWS],
            "max": sorted(values, key=values.__getitem__, reverse=True)[:_MAX_RANKED_ROWS],
        }
    return LogSummary(counter=counter_column, ranks=rankings) if rankings else None


def _select_metric_columns(column_names: list[str]) -> list[str]:
    metrics = [name for name in column_names if name not in ("step", "epoch") and len(name) <= _MAX_COLUMN_NAME_LENGTH]
    metrics.sort(key=lambda name: not name.startswith("val"))
    return metrics[:_MAX_METRIC_COLUMNS]


def _read_metric_column(
    file: IO[bytes], size: int, metric: str, counter_columns: tuple[str, ...], steps: list[str]
) -> list[dict[str, float]]:
    """Return the values of `metric` at `steps`, for each alignment with `counter_columns` that matches the most."""
    values_by_column: dict[str, dict[float | None, float]] = {name: {} for name in counter_columns}
    text = _read_table_text(file, size)
    read_points = _read_json_points if text.startswith("{") else _read_csv_points
    # Of two rows for one step the later counts, since a resumed trainer logs and saves that step again.
    for counter_column, counter, value in read_points(text, metric, counter_columns):
        values_by_column[counter_column][counter] = value

    alignments = []
    for values in values_by_column.values():
        offsets = (0, 1) if 0 in values else (0,)
        for offset in offsets:
            alignments.append({step: values[int(step) - offset] for step in steps if int(step) - offset in values})
    max_match_count = max(map(len, alignments))
    return [alignment for alignment in alignments if alignment and len(alignment) == max_match_count]


def _read_csv_points(text: str, metric: str, counter_columns: tuple[str, ...]) -> Iterator[_Point]:
    """Yield each value of `metric` in the table `text`, once for each of `counter_columns` that it has."""
    table = _parse_table(text)
    if table is None or metric not in map(normalize_metric_name, table.names):
        return
    for columns in csv_table.iterate_batches(table, len(table.names)):
        cells_by_name = {normalize_metric_name(name): cells for name, cells in columns.items()}
        values = _parse_finite_cells(cells_by_name.get(metric, ()), table.delimiter)
        for name in cells_by_name.keys() & counter_columns:
            counter_cells = cells_by_name[name]
            if table.delimiter != ",":
                counter_cells = remove_period_separators(counter_cells)
            counters = _parse_finite_cells(counter_cells, table.delimiter)
            for row_index, value in values.items():
                yield name, counters.get(row_index), value


def _read_json_points(text: str, metric: str, counter_columns: tuple[str, ...]) -> Iterator[_Point]:
    """Yield each value of `metric` in the JSON Lines `text`, once for each of `counter_columns` that it has."""
    for line in filter(str.strip, text.split("\n")):
        try:
            record = parse_json(line)
        except LimitExceededError:
            raise
        except ValueError:
            return  # The last line may be partly written.
        if not isinstance(record, dict):
            return
        numbers = {normalize_metric_name(name): _parse_finite_number(str(value)) for name, value in record.items()}
        if (value := numbers.get(metric)) is not None:
            for name in numbers.keys() & counter_columns:
                yield name, numbers[name], value


def _parse_table(text: str) -> csv_table.CsvTable | None:
    """Return the table in `text`, or None if it has no header. Raises LimitExceededError."""
    table = csv_table.read_table(text)
    if table:
        check_limit(len(table.lines), MAX_TABLE_ROWS, "rows")
        # A short row is padded to the header's width. A cell that is really in the file takes at least a byte.
        check_limit(len(table.lines) * (len(table.names) - 1), _MAX_TABLE_BYTES, "cells")
    return table


def _parse_finite_cells(cells: Sequence[str], delimiter: str) -> dict[int, float]:
    """Return the finite numbers among `cells`, by row index."""
    numbers, selectors = parse_numbers(cells, delimiter)
    row_indexes = compress(range(len(cells)), selectors)
    return {index: number for index, number in zip(row_indexes, numbers, strict=True) if math.isfinite(number)}


def _read_table_text(file: IO[bytes], size: int) -> str:
    """Read the `size` bytes of `file`. Raises LimitExceededError."""
    check_limit(size, _MAX_TABLE_BYTES, "bytes of table")
    text = decode_log(file.read(size))
    check_limit(max(text.count("\n"), text.count("\r")), MAX_TABLE_ROWS, "rows")
    return text


def _list_matching_paths(context: DiscoveryContext, directory: str, name_pattern: re.Pattern[str]) -> list[str]:
    return sorted(entry.path for name, entry in context.get_children(directory).items() if name_pattern.fullmatch(name))


def _parse_finite_number(text: str | None) -> float | None:
    try:
        value = float(text or "")
    except ValueError:
        return None
    return value if math.isfinite(value) else None
