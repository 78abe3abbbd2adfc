"""Parses a trainer's INI file, with its defaults and interpolations expanded within limits."""

import configparser
import re
from collections.abc import Callable, Mapping
from typing import Any

from artsync._analysis.config_files.scalars import parse_scalar
from artsync._limits import MAX_VALUES, ExpansionCounter, check_limit

_REFERENCE_PATTERN = re.compile(r"%(?:(%)|\(([^)]++)\)s)?")
_MAX_ERROR_LENGTH = 300


def parse_ini(
    text: str, source: str, counter: ExpansionCounter, convert_value: Callable[[str], Any] = parse_scalar
) -> dict[str, dict[str, Any]]:
    """Parse `text`, from the file `source`, as `{section: {key: convert_value(value)}}`.

    `counter` limits the expansion of defaults and references. Raises ValueError.
    """
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    check_limit(text.count("\n"), MAX_VALUES, "lines")
    parser = configparser.ConfigParser(
        strict=False, allow_no_value=True, inline_comment_prefixes=(";", "#"), interpolation=None
    )
    try:
        parser.read_string(text, source)
    except (configparser.Error, AttributeError) as error:
        reason = " ".join(str(error)[:_MAX_ERROR_LENGTH].split())
        raise ValueError(f"it is not valid INI: {reason}") from None
    sections: dict[str, dict[str, Any]] = {}
    for name in parser.sections():
        section = parser[name]
        sections[name] = {}
        for key, raw_value in section.items():
            counter.add(characters=len(key) + len(raw_value or ""))
            if not raw_value:  # It is None for a key with no `=`.
                sections[name][key] = raw_value
                continue
            try:
                value = _expand_references(raw_value, section, counter, depth=1)
            except KeyError:  # An invalid reference, such as a single %, is literal text.
                value = raw_value
            sections[name][key] = convert_value(value) if value else value
    return sections


def _expand_references(text: str, section: Mapping[str, str], counter: ExpansionCounter, depth: int) -> str:
    """Expand `%(key)s` in `text` as configparser does. Raises KeyError where configparser would fail."""

    def expand_reference(match: re.Match[str]) -> str:
        if match[1]:
            return "%"
        value = section[match[2]] if match[2] else None
        if value is None or depth > configparser.MAX_INTERPOLATION_DEPTH:
            raise KeyError(match[0])
        counter.add(characters=len(value))
        return _expand_references(value, section, counter, depth + 1)

    return _REFERENCE_PATTERN.sub(expand_reference, text)
