"""Parses and formats sizes, durations and counts."""

import re
from collections.abc import Sequence
from datetime import datetime

_NUMBER = r"(\d{1,15}(?:\.\d*)?|\.\d+)"
_SECONDS_PER_UNIT = {
    "ms": 0.001,
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), 86400.0),
    **dict.fromkeys(("w", "week", "weeks"), 604800.0),
}
_SIZE_PREFIXES = "kmgt"
_DAYS_PER_MONTH = 30


def parse_duration(text: str) -> float:
    """Return the seconds in `text`, such as `90`, `90s`, `15 min` or `1h30m`. Raises ValueError."""
    _reject_minutes_or_months(text, "M")
    text = text.strip().lower()
    if re.fullmatch(_NUMBER, text):
        return float(text)
    syntax_error = ValueError("write a duration such as 90s, 15m, 2h or 30d")
    term_pattern = rf"{_NUMBER}\s*([a-z]+)\s*"
    if not re.fullmatch(f"(?:{term_pattern})+", text):
        raise syntax_error
    seconds = 0.0
    for number, unit in re.findall(term_pattern, text):
        if unit not in _SECONDS_PER_UNIT:
            raise syntax_error
        seconds += float(number) * _SECONDS_PER_UNIT[unit]
    return seconds


def parse_duration_with_unit(text: str) -> float:
    """Return the seconds in `text`, a duration that governs deletion. Only zero may lack a unit."""
    seconds = parse_duration(text)
    number = text.strip()
    if seconds and re.fullmatch(_NUMBER, number):
        raise ValueError(f"this duration governs deletion and needs a unit; write {number}d, {number}h or {number}s")
    return seconds


def parse_retention_period(text: str) -> float:
    """Return the seconds in `text`, a period that is usually days or months long, so that `6m` is ambiguous too."""
    _reject_minutes_or_months(text, "m")
    return parse_duration_with_unit(text)


def _reject_minutes_or_months(text: str, ambiguous_unit: str) -> None:
    match = re.fullmatch(rf"{_NUMBER}\s*{ambiguous_unit}", text.strip())
    if match and float(match[1]):
        day_count = float(match[1]) * _DAYS_PER_MONTH
        raise ValueError(f"the unit {ambiguous_unit} may mean minutes or months; write {match[1]}min or {day_count:g}d")


def parse_size(text: str) -> int:
    """Return the bytes in `text`, such as `500`, `20M` or `2GiB`. Only units with an `i` are powers of 1024."""
    match = re.fullmatch(rf"{_NUMBER}\s*(?:([{_SIZE_PREFIXES}])(i?))?b?(?:/s)?", text.strip().lower())
    if not match:
        raise ValueError("write a number of bytes such as 500K, 20M or 1.5GB")
    number, prefix, binary_marker = match.groups()
    if not prefix:
        return round(float(number))
    base = 1024 if binary_marker else 1000
    exponent = _SIZE_PREFIXES.index(prefix) + 1
    return round(float(number) * float(base**exponent))


def format_size(size: float) -> str:
    """Format `size`, in bytes, with a decimal unit."""
    if size < 999.95:
        return f"{size:.0f} B"
    for unit in ("kB", "MB", "GB"):
        size /= 1000
        if size < 999.95:
            return f"{size:.1f} {unit}"
    return f"{size / 1000:.1f} TB"


def format_duration(seconds: float) -> str:
    """Format `seconds` in the largest unit that fits at least twice."""
    for unit in ("d", "h", "m"):
        unit_seconds = _SECONDS_PER_UNIT[unit]
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"


def format_time(timestamp: float) -> str:
    """Format the Unix `timestamp` in local time, to the minute."""
    return datetime.fromtimestamp(timestamp).strftime("%Y-%m-%d %H:%M")


def format_count(number: int, noun: str) -> str:
    """Format `number` with the singular or plural of `noun`."""
    suffix = "" if number == 1 else "s"
    return f"{number:,} {noun}{suffix}"


def format_names(names: Sequence[str], max_count: int = 5) -> str:
    """Format the first `max_count` of `names` for one line, with the number that is omitted."""
    text = ", ".join(names[:max_count])
    if len(names) > max_count:
        text += f" and {len(names) - max_count:,} more"
    return text
