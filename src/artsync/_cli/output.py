"""Formats and prints results. Control characters are escaped, so that no file name can act on the terminal."""

import json
import os
import posixpath
import re
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

lazy from rich.cells import cell_len
lazy from rich.progress import Progress

INTERRUPTED_EXIT_STATUS = 130

_DEFAULT_TERMINAL_WIDTH = 80
# Control characters, bytes that are not UTF-8, and bidirectional marks. A line break is allowed before an indent,
# which is how artsync's own messages continue.
_UNPRINTABLE = re.compile("\n(?!  )|[\0-\t\v-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# A token that is never wrapped: a `command`, a quoted name, a short parenthesis, a path with spaces, or else a word.
_UNBREAKABLE_TOKEN = re.compile(
    r"""[^\s`]*`[^`]*`\S*  |  \(?'[^']*'(?!\w)\S*  |  \(?"[^"]*"\S*  |  \([^()`]{1,30}\)\S*
    |  (?:\(?[/~.]|drive:) [^\s`]* (?: (?<![.,;:]) (?:\ [^\s/`]*[^\s/`.,;:]){0,2} \ (?!\w+:|\.*/|~)[^\s/`'"]+/\S* )*
    |  \S+""",
    re.VERBOSE,
)
# Separates a list item from its explanation.
_EXPLANATION_SEPARATOR = re.compile(r": |, (?:and|as) ")


class _Terminal:
    """Serializes lines from several threads, and keeps them from overwriting the progress bars.

    Rich can do that by replacing `sys.stdout`, but Python crashes if it is restored while another thread prints.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.progress_display: Progress | None = None

    def write_line(self, text: str, stream: TextIO) -> None:
        """Write `text` and a line break to `stream`, above any progress bars."""
        with self.lock:
            if self.progress_display and stream.isatty():
                self.progress_display.console.out(text, highlight=False)
            else:
                print(text, file=stream, flush=True)


terminal = _Terminal()


def escape_unprintable(value: object) -> str:
    """Return `value` as text, with backslash escapes for the characters that a terminal would interpret."""
    return _UNPRINTABLE.sub(_escape_match, str(value))


def _escape_match(match: re.Match[str]) -> str:
    escaped = ascii(match[0])[1:-1]
    return escaped.replace("\\udc", "\\x")  # A surrogate stands for a byte that is not UTF-8.


def _escape_single_line(value: object) -> str:
    return escape_unprintable(value).replace("\n", "\\n")


def format_path(path: str | Path) -> str:
    """Return `path` relative to the working directory if it is below it, or else unchanged."""
    with suppress(ValueError, OSError):
        return str(Path(path).relative_to(Path.cwd()))
    return str(path)


def format_url(url: str) -> str:
    """Return `url` for display. On a terminal, Drive's tracking parameter is removed so that it fits 80 columns."""
    return url.removesuffix("?usp=drivesdk") if sys.stdout.isatty() else url


def format_action_counts(counts: Mapping[str, int]) -> str:
    """Return `counts`, which are by action, in the form "2 created, 1 failed"."""
    return ", ".join(f"{action_count:,} {action}" for action, action_count in counts.items())


def print_line(line: object = "") -> None:
    """Print `line` without wrapping it."""
    terminal.write_line(escape_unprintable(line), sys.stdout)


def print_wrapped(text: str) -> None:
    """Print the sentences in `text`, wrapped between words. A terminal would break them inside words."""
    wrapped = wrap_for_terminal(escape_unprintable(text), sys.stdout, hanging_indent="  ")
    terminal.write_line(wrapped, sys.stdout)


def print_lines(lines: Iterable[str]) -> None:
    """Stream `lines`, which may be too many to hold in memory or to flush individually."""
    sys.stdout.writelines(_escape_single_line(line) + "\n" for line in lines)


def print_json(value: Any, *, single_line: bool = False) -> None:
    """Print `value` as JSON, indented unless `single_line` is set."""
    indent = None if single_line else 2
    terminal.write_line(json.dumps(value, indent=indent, default=str), sys.stdout)


def print_json_array(items: Iterable[Any]) -> None:
    """Stream `items` as a JSON array with one item on each line."""
    sys.stdout.write("[")
    separator = ""
    for item in items:
        sys.stdout.write(f"{separator}\n  {json.dumps(item, default=str)}")
        separator = ","
    sys.stdout.write("\n]\n")


def replace_non_finite_numbers(value: Any) -> Any:
    """Return a copy of `value` with strings in place of NaN and Infinity, which JSON cannot represent."""
    return json.loads(json.dumps(value, default=str), parse_constant=str)


def print_table(
    rows: Sequence[Sequence[object]], right_aligned: Sequence[int] = (), header: Sequence[str] = ()
) -> None:
    """Print `rows` below `header`. `right_aligned` holds column indexes.

    Cells are never truncated, so that a name can be copied.
    """
    escaped_rows = []
    for row in (header, *rows):
        if row:
            escaped_rows.append([_escape_single_line(cell) for cell in row])
    if escaped_rows:
        terminal.write_line("\n".join(_align_columns(escaped_rows, right_aligned)), sys.stdout)


def print_path_table(
    rows: Sequence[Sequence[object]], right_aligned: Sequence[int], header: Sequence[str] = ()
) -> None:
    """Print a table as `print_table` does. The second-to-last column of `rows` holds paths.

    If the table is too wide for the terminal, the paths' common directory is printed once above it.
    """
    terminal_width = _get_terminal_width(sys.stdout)
    if terminal_width and rows:
        text_rows = [list(map(str, row)) for row in (header, *rows) if row]
        is_too_wide = any(len(line) > terminal_width for line in _align_columns(text_rows, right_aligned))
        if is_too_wide:
            rows = _factor_out_common_directory(rows)
    print_table(rows, right_aligned, header)


def _factor_out_common_directory(rows: Sequence[Sequence[object]]) -> Sequence[Sequence[object]]:
    """Print the common directory of the paths in `rows`, if any, and return the rows without it."""
    directory = posixpath.commonpath([posixpath.dirname(str(row[-2])) for row in rows])
    if not directory:
        return rows
    print_line(f"In {directory}/:")
    shortened_rows = []
    for *leading_cells, path, last_cell in rows:
        shortened_rows.append((*leading_cells, str(path).removeprefix(f"{directory}/"), last_cell))
    return shortened_rows


def _align_columns(rows: list[list[str]], right_aligned: Sequence[int]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        padded_cells = []
        for index, cell in enumerate(row):
            if index in right_aligned:
                padded_cells.append(cell.rjust(widths[index]))
            else:
                padded_cells.append(cell.ljust(widths[index]))
        yield "  ".join(padded_cells).rstrip()


def wrap_for_terminal(text: str, stream: TextIO | None = None, hanging_indent: str = "") -> str:
    """Return `text`, wrapped between words if `stream` (by default standard error) is a terminal.

    Continuation lines start with `hanging_indent`.
    """
    width = _get_terminal_width(stream or sys.stderr)
    if not width:
        return text
    wrapped_lines: list[str] = []
    for line in text.split("\n"):
        wrapped_lines.extend(_wrap_line(line, width, hanging_indent))
    return "\n".join(wrapped_lines)


def _get_terminal_width(stream: TextIO) -> int | None:
    """Return the column count of `stream`, or None if it is not a terminal."""
    try:
        return os.get_terminal_size(stream.fileno()).columns or _DEFAULT_TERMINAL_WIDTH
    except OSError, ValueError, AttributeError:
        return None


def _wrap_line(line: str, width: int, hanging_indent: str) -> Iterator[str]:
    """Wrap `line` at `width`. textwrap would break a command at its spaces, and miscounts double-width characters."""
    is_list_item = line.startswith("  ")
    if is_list_item and not _EXPLANATION_SEPARATOR.search(line):  # A name or a line that the user may copy.
        yield line
        return
    continuation_indent = "    " if is_list_item else hanging_indent
    start = 0
    end = 0
    indent = ""
    for token in _UNBREAKABLE_TOKEN.finditer(line):
        if end and cell_len(indent + line[start : token.end()]) > width:
            yield indent + line[start:end]
            start = token.start()
            indent = continuation_indent
        end = token.end()
    yield indent + line[start:]
