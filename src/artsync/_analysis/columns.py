"""Formats columns of text for a terminal. All widths are in terminal cells."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rich.cells import cell_len

_COLUMN_SEPARATOR = "  "
_ELLIPSIS = "…"
_SPARKLINE_BARS = "▁▂▃▄▅▆▇█"
# Control characters, bidirectional formatting characters, and the surrogates that stand for invalid UTF-8.
_UNPRINTABLE_PATTERN = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True, eq=False)
class Column:
    """One column of a table. Columns are compared by identity, since two may have the same content."""

    cells: tuple[str, ...]  # The first is the heading.
    is_numeric: bool = False

    @property
    def width(self) -> int:
        """Return the width of the widest cell."""
        return max(map(cell_len, self.cells))

    def truncate_cells(self, max_width: int) -> Column:
        """Return a copy in which no cell is wider than `max_width`."""
        return replace(self, cells=tuple(truncate_middle(cell, max_width) for cell in self.cells))


def make_column(heading: str, cells: list[str], *, is_numeric: bool = False) -> Column:
    """Make a column of `heading` and `cells`, both escaped. It is right-aligned if `is_numeric`."""
    return Column(tuple(map(escape_unprintable, (heading, *cells))), is_numeric)


def escape_unprintable(text: str) -> str:
    """Replace each character of `text` that a terminal would not print literally by its escape sequence."""
    return _UNPRINTABLE_PATTERN.sub(lambda match: ascii(match[0])[1:-1].replace("\\udc", "\\x"), text)


def truncate_middle(text: str, max_width: int) -> str:
    """Shorten `text` to `max_width`. The middle is removed, since the names in a sweep differ at their end."""
    if cell_len(text) <= max_width:
        return text
    available_width = max_width - len(_ELLIPSIS)
    prefix = _take_prefix(text, available_width // 3)
    suffix = _take_prefix(text[::-1], available_width - cell_len(prefix))[::-1]
    return prefix + _ELLIPSIS + suffix


def get_total_width(columns: Sequence[Column]) -> int:
    """Return the width of a table of `columns`, including the separators."""
    return sum(column.width for column in columns) + len(_COLUMN_SEPARATOR) * (len(columns) - 1)


def format_columns(columns: Sequence[Column]) -> list[str]:
    """Align `columns` side by side, and return the lines."""
    padded_columns = [_pad_cells(column) for column in columns]
    return [_COLUMN_SEPARATOR.join(cells).rstrip() for cells in zip(*padded_columns, strict=True)]


def format_sparkline(curve: list[float], max_length: int, best_value: float) -> str:
    """Draw `curve` in at most `max_length` bars, scaled to its own range. Its ends and `best_value` are included."""
    if not curve:
        return ""
    if len(curve) > max_length:
        curve = _downsample_curve(curve, max_length, best_value)
    # The values are halved, so that their difference cannot overflow.
    minimum = min(curve) / 2
    maximum = max(curve) / 2
    bars = []
    for value in curve:
        height = (value / 2 - minimum) / (maximum - minimum) if maximum > minimum else 0.5
        bars.append(_SPARKLINE_BARS[round(height * (len(_SPARKLINE_BARS) - 1))])
    return "".join(bars)


def _downsample_curve(curve: list[float], point_count: int, best_value: float) -> list[float]:
    stride = (len(curve) - 1) / (point_count - 1)
    indexes = [round(sample_index * stride) for sample_index in range(point_count)]
    best_index = min(range(len(curve)), key=lambda index: abs(curve[index] - best_value))
    if best_index not in indexes:
        nearest_interior_sample = min(max(round(best_index / stride), 1), point_count - 2)
        indexes[nearest_interior_sample] = best_index
    return [curve[index] for index in indexes]


def _pad_cells(column: Column) -> list[str]:
    width = column.width
    padded_cells = []
    for cell in column.cells:
        padding = " " * (width - cell_len(cell))
        padded_cells.append(padding + cell if column.is_numeric else cell + padding)
    return padded_cells


def _take_prefix(text: str, max_width: int) -> str:
    prefix = text[: max(max_width, 0)]
    while prefix and cell_len(prefix) > max_width:
        prefix = prefix[:-1]
    return prefix
