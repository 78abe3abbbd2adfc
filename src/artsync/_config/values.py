"""Parses the value of each key. A parser raises ValueError, with the fix as its message."""

import configparser
import glob
import math
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from artsync._config.ini import split_list, strip_quotes
from artsync._config.model import Percentage, SnapshotSchedule
from artsync._destination import parse_destination
from artsync._units import parse_duration, parse_duration_with_unit, parse_retention_period, parse_size
lazy from artsync._checkpoints import check_pattern

type Parser = Callable[[str, Path], Any]  # Takes the text, and the directory where relative paths start.

NONE_KEYWORD = "none"
SECRET_KEY_PATTERN = re.compile(r"AGE-SECRET-KEY-\w[\w-]{30,}", re.IGNORECASE)
_DISABLED_KEYWORDS = ("never", "off", "no", NONE_KEYWORD)
_MIN_BYTES_PER_SECOND = 1000
_MIN_HISTORY_BYTES = 1000
_MAX_TRANSFERS = 32


class UnsetVariableError(ValueError):
    """A value refers to an environment variable that is unset or empty."""


def expand_variables(text: str) -> str:
    """Expand `$NAME`, `${NAME}` and a leading `~` in `text`. Raises UnsetVariableError."""

    def get_variable(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        if not os.environ.get(name):
            raise UnsetVariableError(f"${name} is not set; set it, or write the value out")
        return os.environ[name]

    expanded_text = re.sub(r"\$(?:([A-Za-z_]\w*)|\{(\w+)\})", get_variable, text)
    return os.path.expanduser(expanded_text)


def parse_credentials(text: str, base_directory: Path) -> str:
    """Parse `text` as `adc`, or as a path from `base_directory`."""
    if text.lower() == "adc":
        return "adc"
    return str(_parse_path(os.path.expanduser(text), base_directory))


def parse_key_file(text: str, base_directory: Path) -> Path | None:
    """Parse `text` as a path from `base_directory`. Return None for `none`, which turns encryption off."""
    if SECRET_KEY_PATTERN.search(text):
        raise ValueError("this takes the path of a file; put the key in one that only you can read")
    if text.lower() == NONE_KEYWORD:
        return None
    return _parse_path(os.path.expanduser(text), base_directory)


def parse_metric(text: str) -> tuple[str, str]:
    """Parse `text`, such as `val_loss:min`, into the metric's name and direction."""
    name, _, direction = text.rpartition(":")
    name = name.strip()
    direction = direction.strip().lower()
    if not name or direction not in ("min", "max"):
        raise ValueError("write the metric and its direction, such as val_loss:min or accuracy:max")
    return name, direction


def parse_rate(text: str) -> int:
    """Parse `text` as bytes per second. Zero means unlimited."""
    if text.lower() in _DISABLED_KEYWORDS:
        return 0
    rate = parse_size(text)
    if 0 < rate < _MIN_BYTES_PER_SECOND:
        raise ValueError("this is in bytes a second; add a unit, as in 20M")
    return rate


def parse_idle(text: str) -> float:
    """Parse `text` as seconds, which are infinite for `never`."""
    if text.lower() in _DISABLED_KEYWORDS:
        return math.inf
    return parse_duration(text)


def parse_idle_with_unit(text: str) -> float:
    """Parse `text` as `parse_idle` does, for a command that deletes, so a bare number is an error."""
    if text.lower() in _DISABLED_KEYWORDS:
        return math.inf
    return parse_duration_with_unit(text)


def parse_interval(text: str) -> float:
    """Parse `text` as a positive number of seconds."""
    seconds = parse_duration(text)
    if seconds <= 0:
        raise ValueError("write a duration above zero, such as 60s")
    return seconds


def parse_count(text: str) -> int:
    """Parse `text` as a positive integer."""
    if not text.isdecimal() or int(text) < 1:
        raise ValueError("write a whole number, 1 or more")
    return int(text)


def parse_transfers(text: str) -> int:
    """Parse `text` as a number of connections."""
    if not text.isdecimal() or not 1 <= int(text) <= _MAX_TRANSFERS:
        raise ValueError(f"write a whole number from 1 to {_MAX_TRANSFERS}")
    return int(text)


def parse_layout(text: str) -> str:
    """Parse `text` as `whole` or `parts`."""
    if text.lower() not in ("whole", "parts"):
        raise ValueError("write whole or parts")
    return text.lower()


def parse_archive_keep(text: str) -> int | str:
    """Parse `text` as `trainer`, `all` or a number of checkpoints."""
    if text.lower() in ("trainer", "all"):
        return text.lower()
    if not text.isdecimal() or int(text) < 1:
        raise ValueError("write trainer, all, or a number of checkpoints")
    return int(text)


def parse_schedule(text: str) -> SnapshotSchedule:
    """Parse `text` as an interval, `checkpoint`, or both."""
    items = split_list(text)
    each_checkpoint = False
    intervals = []
    for item in items:
        if item.lower() in ("checkpoint", "checkpoints"):
            each_checkpoint = True
        elif item.lower() not in _DISABLED_KEYWORDS:
            intervals.append(item)
    if items and not intervals:
        return SnapshotSchedule(None, each_checkpoint)
    if len(intervals) == 1:
        with suppress(ValueError):
            return SnapshotSchedule(parse_interval(intervals[0]), each_checkpoint)
    raise ValueError("write a duration above zero such as 20m, or checkpoint, or both with a comma")


def _scalar_parser(parse: Parser) -> Parser:
    """Wrap `parse` for a key that takes one value, which it receives unquoted and expanded."""

    def parse_scalar(text: str, base_directory: Path) -> Any:
        if "\n" in text:
            raise ValueError("this takes one value; remove the indent from the line after it")
        return parse(expand_variables(strip_quotes(text)), base_directory)

    return parse_scalar


def _text_parser(parse: Callable[[str], Any]) -> Parser:
    """Wrap `parse` for a key that takes one value, which is not a path."""
    return _scalar_parser(lambda text, _base_directory: parse(text))


def _optional_parser(parse: Callable[[str], Any]) -> Parser:
    """Wrap `parse` for a key that takes one value, or a keyword that disables it."""

    def parse_optional(text: str) -> Any:
        if text.lower() in _DISABLED_KEYWORDS:
            return None
        return parse(text)

    return _text_parser(parse_optional)


def _parse_path(text: str, base_directory: Path) -> Path:
    path = base_directory / text
    if ".." in Path(text).parts:  # After `cd` through a symbolic link, `..` must not depend on the path that was typed.
        path = Path(os.path.realpath(base_directory), text)
    return Path(os.path.abspath(path))


def _parse_endpoint(text: str) -> str:
    if text.lower() == NONE_KEYWORD:
        return ""
    if not re.fullmatch(r"https?://[^\s/@]+(/\S*)?", text):
        raise ValueError("write the server's URL, such as https://s3.example.org:9000")
    return text.rstrip("/")


def _parse_s3_sse(text: str) -> str:
    """Return the `x-amz-server-side-encryption` value that `text` names, in the case that S3 requires."""
    for algorithm in ("AES256", "aws:kms"):
        if text.lower() == algorithm.lower():
            return algorithm
    raise ValueError("write AES256 or aws:kms")


def _parse_boolean(text: str) -> bool:
    if text.lower() not in configparser.ConfigParser.BOOLEAN_STATES:
        raise ValueError("write yes or no")
    return configparser.ConfigParser.BOOLEAN_STATES[text.lower()]


def _parse_compression(text: str) -> bool:
    if text.lower() not in ("fast", "none"):
        raise ValueError("write fast or none")
    return text.lower() == "fast"


def _parse_provenance(text: str) -> str:
    if text.lower() in _DISABLED_KEYWORDS:
        return "no"
    if text.lower() not in ("commit", "full"):
        raise ValueError("write commit, full or no")
    return text.lower()


def _parse_history(text: str) -> float:
    if text.lower() in ("no", "off", "none", "false"):
        return 0
    if not re.search(r"\d", text):  # `never` could also mean that history never expires.
        raise ValueError("write how long to keep earlier versions, such as 30d, or no")
    return parse_retention_period(text)


def _parse_history_size(text: str) -> int | Percentage:
    if percentage := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)\s*%", text):
        return Percentage(float(percentage[1]))
    with suppress(ValueError):
        size_bytes = parse_size(text)
        if size_bytes == 0 or size_bytes >= _MIN_HISTORY_BYTES:
            return size_bytes
    raise ValueError("write a size such as 20GB, or a share of the archive's own such as 100%")


def _parse_schedule_setting(text: str, _base_directory: Path) -> SnapshotSchedule:
    return parse_schedule(expand_variables(text))


def _parse_command(text: str, _base_directory: Path) -> str:
    return strip_quotes(text)  # The shell expands its variables.


def _parse_list(text: str, _base_directory: Path) -> tuple[str, ...]:
    if re.search(r"\n(\w+ +=|\[(artsync|watch|clean|dirs|collect .*)\]$)", text, re.MULTILINE):
        raise ValueError("an indented line continues this list; remove the indent from the setting after it")
    for line in text.splitlines()[1:]:
        key, separator, _ = line.partition("=")
        if separator and any(key in section_keys for section_keys in PARSERS_BY_SECTION.values()):
            raise ValueError(f"an indented line continues this list; remove the indent from '{key}'")
    return split_list(text)


def _parse_recipients(text: str, base_directory: Path) -> tuple[str, ...]:
    if strip_quotes(text).lower() == NONE_KEYWORD:
        return ()
    recipients = []
    for item in _parse_list(text, base_directory):
        recipients += expand_variables(item).replace(",", " ").split()
    return tuple(recipients)


def _parse_checkpoint_patterns(text: str, base_directory: Path) -> tuple[str, ...]:
    return tuple(check_pattern(item) for item in _parse_list(text, base_directory))


def _parse_run_patterns(text: str, base_directory: Path) -> tuple[str, ...]:
    escaped_directory = glob.escape(str(base_directory))
    return tuple(os.path.join(escaped_directory, expand_variables(item)) for item in _parse_list(text, base_directory))


def _parse_directories(text: str, base_directory: Path) -> tuple[Path, ...]:
    """Parse `text` as a list of paths from `base_directory`, skipping each one that has an unset variable."""
    directories = []
    for item in _parse_list(text, base_directory):
        with suppress(UnsetVariableError):
            directories.append(_parse_path(expand_variables(item), base_directory))
    return tuple(directories)


PARSERS_BY_SECTION: dict[str, dict[str, Parser]] = {
    "artsync": {
        "to": _scalar_parser(parse_destination),
        "credentials": _scalar_parser(parse_credentials),
        "s3_endpoint": _text_parser(_parse_endpoint),
        "s3_profile": _text_parser(str),
        "s3_sse": _text_parser(_parse_s3_sse),
        "s3_sse_key_id": _text_parser(str),
        "key_file": _scalar_parser(parse_key_file),
        "recipients": _parse_recipients,
        "exclude": _parse_list,
        "limit_rate": _text_parser(parse_rate),
        "transfers": _text_parser(parse_transfers),
        "layout": _text_parser(parse_layout),
        "archive_keep": _text_parser(parse_archive_keep),
        "history": _text_parser(_parse_history),
        "history_size": _text_parser(_parse_history_size),
        "checkpoints": _parse_checkpoint_patterns,
        "compression": _text_parser(_parse_compression),
        "follow_symlinks": _text_parser(_parse_boolean),
        "best_metric": _text_parser(parse_metric),
        "keep_replaced": _text_parser(_parse_boolean),
        "workdir": _scalar_parser(_parse_path),
        "on_success": _parse_command,
        "on_failure": _parse_command,
        "hook_timeout": _text_parser(parse_interval),
        "linger": _text_parser(parse_interval),
        "provenance": _text_parser(_parse_provenance),
    },
    "watch": {
        "runs": _parse_run_patterns,
        "markers": _parse_list,
        "settle": _text_parser(parse_duration),
        "idle": _text_parser(parse_idle),
        "rescan": _text_parser(parse_interval),
        "snapshot_every": _parse_schedule_setting,
        "metrics_file": _scalar_parser(_parse_path),
    },
    "clean": {
        "keep_last": _optional_parser(parse_count),
        "min_free": _optional_parser(parse_size),
        "min_age": _text_parser(parse_duration_with_unit),
        "while_running": _text_parser(_parse_boolean),
    },
    "collect": {"from": _parse_directories, "match": _parse_list},
    "dirs": {"log": _text_parser(str), "checkpoints": _text_parser(str)},
}
