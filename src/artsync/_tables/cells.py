"""Parses the numbers in a CSV column, in the formats that loggers and spreadsheets write."""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress

NUMBER_PATTERN = re.compile(r"[-+]?(?:[.,]?\d[\d.,]*(?:e[-+]?\d+)?|nan|inf(?:inity)?)", re.IGNORECASE)

# The repr of a tensor, a NumPy scalar or a list that contains one value.
_SCALAR_REPR_PATTERN = re.compile(
    r"(?:[\w.]*(?:[tT]ensor|array|float\d+)\()?\[*(?P<value>[^\s,()\[\]]+)\]*(?:(?:, ?\w+=.*)?\))?"
)
_SPACE_OR_APOSTROPHE_SEPARATOR_PATTERN = re.compile(r"(?<=\d)[ '\N{RIGHT SINGLE QUOTATION MARK}](?=\d{3}(?!\d))")
_COMMA_GROUPED_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2}(?:,\d{3})+")
_PERIOD_GROUPED_PATTERN = re.compile(r"[1-9]\d{0,2}(?:\.\d{3})+")


def parse_numbers(cells: Sequence[str], delimiter: str) -> tuple[list[float], Sequence[object]]:
    """Parse the `cells` that consist of a number, from a file that uses `delimiter`.

    Return the numbers, and a selector for each cell that is truthy if the cell is one of them.
    """
    if "_" not in "".join(cells):  # `float` would accept 20260101_1200.
        with suppress(ValueError):
            return list(map(float, filter(None, cells))), cells
    literals_by_cell = {cell: _extract_number_literal(cell) for cell in set(cells)}
    has_decimal_commas = _has_decimal_commas(list(literals_by_cell.values()), delimiter)
    numbers_by_cell = {}
    for cell, literal in literals_by_cell.items():
        with suppress(ValueError):
            if has_decimal_commas and "," in literal:
                numbers_by_cell[cell] = float(literal.replace(".", "").replace(",", "."))
            else:
                numbers_by_cell[cell] = float(literal.replace(",", ""))
    numbers = [numbers_by_cell[cell] for cell in cells if cell in numbers_by_cell]
    return numbers, [cell in numbers_by_cell for cell in cells]


def remove_period_separators(cells: Sequence[str]) -> Sequence[str]:
    """Remove the periods from `cells` if they separate thousands, as in a spreadsheet's steps `500` and `1.000`."""
    if "." not in "".join(cells):
        return cells
    are_all_grouped = all(_PERIOD_GROUPED_PATTERN.fullmatch(cell) for cell in cells if "." in cell)
    if are_all_grouped and any(map(str.isdigit, cells)):
        return [cell.replace(".", "") for cell in cells]
    return cells


def _has_decimal_commas(literals: list[str], delimiter: str) -> bool:
    """Return whether commas in `literals` are decimal. `1,234` is 1234, unless `delimiter` or another cell says so."""
    ambiguous_literals = [literal for literal in literals if literal.rfind(",") > literal.rfind(".")]
    if not ambiguous_literals:
        return False
    return delimiter == ";" or not all(map(_COMMA_GROUPED_PATTERN.fullmatch, ambiguous_literals))


def _extract_number_literal(cell: str) -> str:
    """Return the number in `cell` without quotes, `%` or a `tensor()` wrapper, or an empty string if it has none."""
    if NUMBER_PATTERN.fullmatch(cell):
        return cell
    text = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-")
    text = text.strip().strip("'").rstrip("% ")
    if match := _SCALAR_REPR_PATTERN.fullmatch(text):
        text = match["value"]
    text = _SPACE_OR_APOSTROPHE_SEPARATOR_PATTERN.sub("", text)
    return text if NUMBER_PATTERN.fullmatch(text) else ""
