"""Parses CSV tables, as loggers write them and as spreadsheets save them."""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice, repeat, zip_longest
from typing import NamedTuple

from artsync._tables.cells import NUMBER_PATTERN, parse_numbers, remove_period_separators
from artsync._tables.metric_names import MAX_NAME_LENGTH, infer_direction, is_counter

_DELIMITERS = ",;\t|"
_MAX_HEADER_SEARCH_LINES = 30
_MAX_SCORED_NAMES = 50
BATCH_ROWS = 2000  # Converting a column at a time is several times as fast as converting a cell at a time.
_TRUNCATION_SAMPLE_LINES = 6
# A short last cell implies truncation only after cells of at least the first length, and only below the second.
_MIN_PRECISE_CELL_LENGTH = 6
_MIN_TRUSTED_CELL_LENGTH = 8

type Columns = Mapping[str, Sequence[str]]  # Each column's cells, by its name.


class CsvTable(NamedTuple):
    """A table's header, and its rows as unparsed lines."""

    names: list[str]
    delimiter: str
    lines: list[str]


class _Header(NamedTuple):
    line_index: int
    delimiter: str
    names: list[str]


def read_table(text: str) -> CsvTable | None:
    """Return the table in `text`, without a partly written last row, or None if it has no header."""
    lines = text.replace("\0", "").splitlines()
    header = _find_header(lines)
    if header is None:
        return None
    data_lines = lines[header.line_index + 1 :]
    has_final_newline = text.endswith(("\n", "\r"))
    if data_lines and not has_final_newline and _is_last_row_truncated(data_lines, header):
        data_lines.pop()
    return CsvTable(header.names, header.delimiter, data_lines)


def iterate_batches(table: CsvTable, max_columns: int) -> Iterator[Columns]:
    """Yield the first `max_columns` columns of each BATCH_ROWS rows of `table`. Short rows are padded."""
    for start_index in range(0, len(table.lines), BATCH_ROWS):
        cell_columns = _parse_columns(table.lines[start_index : start_index + BATCH_ROWS], table, max_columns)
        columns: dict[str, Sequence[str]] = {}
        for name, cells in zip(table.names, cell_columns, strict=False):
            columns.setdefault(name, cells)
        yield columns


def has_counter(prefix_text: str) -> bool:
    """Return whether a file that starts with `prefix_text` is a table with a step or epoch column."""
    header = _find_header(prefix_text.splitlines())
    return header is not None and _has_counter_column(header.names)


def parse_steps(cells: Sequence[str], delimiter: str, previous_step: float) -> list[float]:
    """Parse the counter column `cells`. A row with no step inherits the one before, initially `previous_step`."""
    if delimiter != ",":
        cells = remove_period_separators(cells)
    explicit_steps, selectors = parse_numbers(cells, delimiter)
    if len(explicit_steps) == len(cells):
        return explicit_steps
    remaining_steps = iter(explicit_steps)
    steps = []
    for has_step in selectors:
        if has_step:
            previous_step = next(remaining_steps)
        steps.append(previous_step)
    return steps


def _parse_columns(lines: list[str], table: CsvTable, max_columns: int) -> list[Sequence[str]]:
    """Parse `lines` into the cells of each column of `table`, up to `max_columns`."""
    row_width = len(table.names)
    column_count = min(row_width, max_columns)
    text = table.delimiter.join(lines)
    is_plain = '"' not in text and "#" not in text
    if is_plain and set(map(str.count, lines, repeat(table.delimiter))) == {row_width - 1}:
        cells = text.split(table.delimiter)  # The usual case, in which this is much faster than the csv module.
        return [cells[column_index::row_width] for column_index in range(column_count)]
    padded_columns = zip_longest(*_parse_rows(lines, table.delimiter), fillvalue="")
    return list(islice(padded_columns, column_count))


def _parse_rows(lines: list[str], delimiter: str) -> Iterator[list[str]]:
    with suppress(csv.Error):  # The rows before a malformed one are still used.
        for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True):
            if row and not row[0].startswith("#"):
                yield row


def _find_header(lines: list[str]) -> _Header | None:
    """Find the header among the `lines` before the first numeric row. Titles may precede it, and units follow it."""
    candidates: list[_Header] = []
    for line_index, line in enumerate(lines[:_MAX_HEADER_SEARCH_LINES]):
        delimiter = max(_DELIMITERS, key=line.count)
        cells = next(_parse_rows([line.lstrip("# ")], delimiter), [])
        names = [cell.strip()[: MAX_NAME_LENGTH + 1] for cell in cells]
        is_numeric_row = any(map(NUMBER_PATTERN.fullmatch, names))
        if is_numeric_row and candidates:
            break
        if not is_numeric_row and any(names):
            candidates.append(_Header(line_index, delimiter, names))
    return max(reversed(candidates), key=_score_header, default=None)  # The last one wins a tie.


def _score_header(header: _Header) -> tuple[bool, int, bool]:
    name_count = sum(map(bool, header.names))
    has_known_metric = any(map(infer_direction, header.names[:_MAX_SCORED_NAMES]))
    return _has_counter_column(header.names), name_count, has_known_metric


def _has_counter_column(names: list[str]) -> bool:
    return len(names) > 1 and any(map(is_counter, names))


def _is_last_row_truncated(lines: list[str], header: _Header) -> bool:
    """Return whether the last of `lines`, which has no newline, is still being written.

    Editors omit the final newline too. But `0.4172`, truncated to `0.`, must not become the best loss.
    """
    rows = list(_parse_rows(lines[-_TRUNCATION_SAMPLE_LINES:], header.delimiter))
    if not rows or len(rows[-1]) < len(header.names):
        return True
    *previous_rows, last_row = rows
    last_cell = last_row[-1].strip()
    previous_cells = [row[-1].strip() for row in previous_rows if len(row) == len(last_row) and row[-1]]
    if not last_cell or not previous_cells:
        return last_cell.endswith(".")
    has_fraction = re.search(r"[.,]\d", last_cell)
    if not has_fraction and all("." in cell for cell in previous_cells):
        return True
    min_previous_length = min(map(len, previous_cells))
    if len(previous_cells) < 2 or min_previous_length < _MIN_PRECISE_CELL_LENGTH:
        return False
    return len(last_cell) < min(min_previous_length, _MIN_TRUSTED_CELL_LENGTH)
