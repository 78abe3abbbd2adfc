"""INI syntax. Unlike configparser, this keeps line numbers and accepts any content in other programs' sections."""

import re
from dataclasses import dataclass, field

# A quote counts only at the start of a word, so the apostrophe in `bob's runs` is an ordinary character.
_QUOTED = r"""(?<![^\s,=:])(?:"[^"]*"|'[^']*'|\u201c[^\u201d]*\u201d|\u2018[^\u2019]*\u2019)"""


@dataclass
class Setting:
    """One `key = value` line, with its continuation lines."""

    key: str  # Empty for a line that is not `key = value`.
    value: str
    line_number: int


@dataclass
class Section:
    """One `[name]` header, with the settings under it."""

    name: str
    line_number: int
    settings: list[Setting] = field(default_factory=list)


def parse_ini(text: str) -> list[Section]:
    """Parse `text` into its sections, in order. The first has no name, and holds the lines before any header."""
    sections = [Section("", 0)]
    setting_indent: int | None = None  # A line that is indented further continues the last value.
    for line_number, raw_line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        line = _strip_comment(raw_line).strip()
        if not line:
            continue
        indent = len(raw_line) - len(raw_line.lstrip())
        settings = sections[-1].settings
        if setting_indent is not None and indent > setting_indent:
            settings[-1].value = f"{settings[-1].value}\n{line}".lstrip()
        elif header := re.fullmatch(r"\[([^\]]+)\](?:[;#].*)?", line):
            section_name = " ".join(header[1].split())
            sections.append(Section(section_name, line_number))
            setting_indent = None
        elif assignment := re.fullmatch(r"([^=:\[]+)[=:](.*)", line):
            key = re.sub(r"[\s-]+", "_", assignment[1].strip().lower())
            settings.append(Setting(key, assignment[2].strip(), line_number))
            setting_indent = indent
        else:
            settings.append(Setting("", line, line_number))
            setting_indent = None
    return sections


def strip_quotes(value: str) -> str:
    """Return `value` without the quotes that enclose all of it, if there are any."""
    if re.fullmatch(_QUOTED, value):
        return value[1:-1]
    return value


def split_list(value: str) -> tuple[str, ...]:
    """Split `value` at commas and line breaks. Quotes protect a comma, unless they enclose the whole list."""
    if "," in value:
        value = strip_quotes(value)
    items = []
    for raw_item in re.findall(rf"(?:{_QUOTED}|[^,\n])+", value):
        if item := strip_quotes(raw_item.strip()):
            items.append(item)
    return tuple(items)


def _strip_comment(line: str) -> str:
    for match in re.finditer(rf"{_QUOTED}|(?<!\S)(?P<comment_sign>[;#])", line):
        if match["comment_sign"]:
            return line[: match.start()]
    return line
