"""Merges nested settings, and converts them to flat keys and JSON data."""

import datetime
from typing import Any

from artsync._limits import ExpansionCounter, check_limit

_MAX_INTEGER_BITS = 4096  # Python refuses to print a much longer integer.

# A section in which one of these keys has the given value replaces the included section, and is not merged with it.
REPLACE_DIRECTIVES = {
    "_inherited_": False,
    "_delete_": True,
    "__delete__": True,
    "_replace_": True,
    "_overwrite_": True,
}

type Settings = dict[str, Any]


class IncludePath(str):
    """A path that is to be replaced by the content of its file."""


def merge_settings(base: Settings, overrides: Settings, counter: ExpansionCounter) -> Settings:
    """Merge `overrides` onto `base`. `counter` limits the work, since both may contain shared or circular sections."""
    counter.add(characters=len(base) + len(overrides))
    for directive, active_value in REPLACE_DIRECTIVES.items():
        if directive in overrides and bool(overrides[directive]) is active_value:
            return overrides
    merged = base | overrides
    for key, value in overrides.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            merged[key] = merge_settings(base[key], value, counter)
    return merged


def flatten_settings(settings: Settings) -> Settings:
    """Convert `settings` to `{"a.b.c": value}`, without replace directives. Raises LimitExceededError."""
    counter = ExpansionCounter()
    flat_settings: Settings = {}

    def add_section(section: Settings, prefix: str, depth: int) -> None:
        for key, value in section.items():
            counter.add(characters=len(prefix) + len(key), depth=depth)
            if isinstance(value, dict) and value:
                add_section(value, f"{prefix}{key}.", depth + 1)
            else:
                flat_settings[prefix + key] = value

    # The copy checks the depth again: each include is within the limit, but their nesting adds up.
    add_section(_remove_directives(to_json_data(settings)), "", 0)
    return flat_settings


def to_json_data(root: Any, counter: ExpansionCounter | None = None) -> Any:
    """Copy `root` as data that JSON can represent. Raises LimitExceededError if the copy is too large for `counter`."""
    counter = counter or ExpansionCounter()

    def copy_value(value: Any, depth: int) -> Any:
        counter.add(depth=depth)
        if isinstance(value, dict):
            return {copy_value(str(key), depth): copy_value(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [copy_value(item, depth + 1) for item in value]
        if isinstance(value, datetime.date | datetime.time):
            return value.isoformat()
        if isinstance(value, int):
            check_limit(value.bit_length(), _MAX_INTEGER_BITS, "bits in an integer")
            digit_count = value.bit_length() // 3
            counter.add(values=0, characters=digit_count)
        if isinstance(value, int | float | None):
            return value
        text = value if isinstance(value, str) else str(value)  # An IncludePath keeps its type.
        counter.add(values=0, characters=len(text))
        return text

    return copy_value(root, 0)


def _remove_directives(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _remove_directives(item) for key, item in value.items() if key not in REPLACE_DIRECTIVES}
    if isinstance(value, list):
        return [_remove_directives(item) for item in value]
    return value
