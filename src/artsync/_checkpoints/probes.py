"""Parsing functions that the probes of several formats share.

A probe is a function of an open file and its size. Archives store each probe's result under its topic, so a probe
whose result changes structure needs a new topic.
"""

import math
from collections.abc import Callable, Mapping
from typing import IO, Any, NamedTuple

from artsync._disk import decode_text
from artsync._limits import (
    MAX_HEADER_BYTES,
    MAX_HEADER_VALUES,
    LimitExceededError,
    charge_operations,
    check_limit,
    parse_json,
)

JSON_BYTES_PER_OPERATION = 32
MAX_PATH_LENGTH = 1024
MAX_METRIC_NAME_LENGTH = 80
_MAX_METRICS = 24
_MAX_VARINT_BYTES = 10
_PROGRESS_KEYS_BY_UNIT = {  # In order of precedence.
    "step": ("global_step", "total_step", "step", "iteration", "iter", "iter_num", "global_steps", "steps"),
    "epoch": ("epoch",),
    "global": ("global_step", "total_step", "global_steps"),  # The others may count from the start of each epoch.
}


class Tensor(NamedTuple):
    """The location of one tensor's data in a file."""

    name: str
    dtype: str  # As safetensors names it.
    offset: int
    size: int


def read_json(file: IO[bytes], size: int) -> Any:
    """Parse the next `size` bytes of `file` as JSON, within the limits for a header. Raises ValueError."""
    check_limit(size, MAX_HEADER_BYTES, "bytes of JSON")
    charge_operations(size // JSON_BYTES_PER_OPERATION)
    return parse_json(file.read(size), MAX_HEADER_VALUES)


def read_json_object(
    file: IO[bytes], size: int, parser: Callable[[IO[bytes], int], Any] = read_json
) -> dict[str, Any] | None:
    """Return the object that `parser` reads from `size` bytes of `file`, or None. Raises LimitExceededError."""
    try:
        value = parser(file, size)
    except LimitExceededError:
        raise
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def read_single_line(file: IO[bytes], size: int) -> str | None:
    """Return the text of `file`, of `size` bytes, or None unless it is one short, printable line."""
    try:
        text = decode_text(file.read(MAX_PATH_LENGTH)).strip()
    except UnicodeDecodeError:
        return None
    return text if text and text.isprintable() and size <= MAX_PATH_LENGTH else None


def read_tail(file: IO[bytes], size: int, length: int) -> bytes:
    """Read the last `length` bytes of `file`, which has `size` bytes."""
    file.seek(max(0, size - length))
    return file.read(length)


def read_varint(stream: IO[bytes]) -> int:
    """Read a protocol buffer's variable-length integer from `stream`. Raises ValueError."""
    number = 0
    for shift in range(0, 7 * _MAX_VARINT_BYTES, 7):
        byte = stream.read(1)
        if not byte:
            break
        number |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return number
    raise ValueError("a varint is truncated")


def parse_counter(value: object) -> int | None:
    """Return `value` if it is a non-negative 64-bit integer, or else None."""
    return value if type(value) is int and 0 <= value < 2**63 else None


def extract_counters(state: Mapping[str, Any]) -> dict[str, int]:
    """Return the progress counters, by unit, among the fields of `state` and of its `meta`."""
    fields = state
    if isinstance(state.get("meta"), dict):
        fields = {**state["meta"], **state}
    counters = {}
    for unit, keys in _PROGRESS_KEYS_BY_UNIT.items():
        for key in keys:
            counter = parse_counter(fields.get(key))
            if counter is not None:
                counters[unit] = counter
                break
    return counters


def sanitize_text(value: object) -> str:
    """Return `value` if it is a short, printable string, or else an empty string."""
    return value if isinstance(value, str) and len(value) <= MAX_PATH_LENGTH and value.isprintable() else ""


def extract_metrics(values: Mapping[str, Any]) -> dict[str, float]:
    """Return the first few finite numbers among `values`."""
    metrics = {}
    for name, value in values.items():
        is_number = parse_counter(value) is not None or (isinstance(value, float) and math.isfinite(value))
        if is_number and len(name) <= MAX_METRIC_NAME_LENGTH and name.isprintable():
            metrics[name] = float(value)
            if len(metrics) == _MAX_METRICS:
                break
    return metrics
