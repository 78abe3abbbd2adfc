"""Parses the scalars in TensorBoard's event files, which contain protocol buffers in length-prefixed records."""

import io
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import IO

from artsync._analysis.metric_files.budget import ReadBudget, has_fast_seek
from artsync._analysis.metric_files.metric_log import MetricLog
from artsync._checkpoints.probes import read_varint
from artsync._tree import Entry, Tree

_HEADER_BYTES = 12  # The record's length, and a checksum of that.
_CHECKSUM_BYTES = 4
_MAX_SCALAR_BYTES = 4096  # A longer value is an image, a histogram or similar.
_MAX_FIELDS_PER_EVENT = 100_000
_RECORD_SEARCH_BYTES = 2**20

# What each operation is charged to the read budget.
_SEEK_COST_BYTES = 2048
_FIELD_COST_BYTES = 70
_FAST_PATH_COST_BYTES = 48

_RECORD_START_PATTERN = re.compile(rb"(?s)[^\0].\0{6}.{4}\x09")
# An event with one float. After its time come three groups: its step, a prefix that identifies the tag, and the value.
_SINGLE_FLOAT_EVENT_PATTERN = re.compile(
    rb"(?s)\x09.{8}(?:\x10([\x80-\xff]{0,9}[\0-\x7f]))?"
    rb"(\x2a.\x0a.\x0a.[^\0-\x1f]+(?:\x15|.\x08\x01(?:\x12\0)?[\x22\x2a]\x04))(.{4})"
)
_FLOAT32 = struct.Struct("<f")
_UINT64 = struct.Struct("<Q")

_WIRE_TYPE_VARINT = 0
_WIRE_TYPE_FIXED64 = 1
_WIRE_TYPE_LENGTH_DELIMITED = 2

# Field numbers, from TensorFlow's event.proto, summary.proto and tensor.proto.
_EVENT_STEP = 2
_EVENT_SUMMARY = 5
_SUMMARY_VALUE = 1
_VALUE_TAG = 1
_VALUE_SIMPLE_VALUE = 2
_VALUE_TENSOR = 8
_VALUE_METADATA = 9
_METADATA_PLUGIN_DATA = 1
_PLUGIN_DATA_NAME = 1
_TENSOR_DTYPE = 1
_TENSOR_CONTENT = 4
_TENSOR_FLOAT_VALUES = 5
_TENSOR_DOUBLE_VALUES = 6
_TENSOR_INT_VALUES = 7
_TENSOR_INT64_VALUES = 10
_TENSOR_HALF_VALUES = 13

_DTYPE_BFLOAT16 = 14
_STRUCT_FORMATS_BY_DTYPE = {1: "<f", 2: "<d", 3: "<i", 9: "<q", _DTYPE_BFLOAT16: "<f", 19: "<e"}

type _Message = dict[int, bytes | int]  # By field number.


def read_events(tree: Tree, entry: Entry, budget: ReadBudget, log: MetricLog) -> None:
    """Add the scalars of `entry` in `tree` to `log`.

    If `budget` is too small for the file, read its start and, if it can seek, its end.
    """
    name_fields = entry.path.rpartition("tfevents")[2].split(".")  # As in `events.out.tfevents.TIME.HOST`.
    log.start_time = name_fields[1] if len(name_fields) > 1 else ""
    with tree.open(entry.path) as file:
        reader = _EventReader(file, entry, log)
        initial_budget_bytes = budget.remaining_bytes
        head_cost = reader.read_records(initial_budget_bytes // 4)
        budget.remaining_bytes -= head_cost
        # Continue only if, at the cost per byte so far, the whole file fits the budget.
        if reader.has_more_records and head_cost * entry.size <= initial_budget_bytes * file.tell():
            budget.remaining_bytes -= reader.read_records(budget.remaining_bytes)
        if reader.has_more_records and has_fast_seek(entry):
            max_tail_cost = initial_budget_bytes // 8
            tail_offset = entry.size - max_tail_cost // 8
            if file.tell() < tail_offset:
                budget.is_truncated = True
                reader.seek_to_record(tail_offset)
            budget.remaining_bytes -= reader.read_records(max_tail_cost)
        if reader.has_more_records:
            budget.is_truncated = True


class _EventReader:
    """Reads one event file. It caches the bytes that precede each tag's value, so most events need no decoding."""

    def __init__(self, file: IO[bytes], entry: Entry, log: MetricLog) -> None:
        self._file = file
        self._entry = entry
        self._log = log
        self._appenders_by_prefix: dict[bytes, Callable[[float, float], None]] = {}  # For events with one value.
        self._tags_by_prefix: dict[bytes, str] = {}  # For each value of an event with several.
        self._field_count = 0  # In the current event.
        self.has_more_records = False  # The last `read_records` stopped at its cost limit.

    def seek_to_record(self, min_offset: int) -> None:
        """Seek to the first record at or after `min_offset`, or to the end if none is near."""
        self._file.seek(min_offset)
        match = _RECORD_START_PATTERN.search(self._file.read(_RECORD_SEARCH_BYTES))
        self._file.seek(min_offset + match.start() if match else self._entry.size)

    def read_records(self, max_cost: int) -> int:
        """Read until the end of the file, a corrupt record or `max_cost`. Return the cost."""
        # This loop runs for each logged value, so it avoids attribute lookups.
        read_bytes = self._file.read
        match_single_float = _SINGLE_FLOAT_EVENT_PATTERN.match
        appenders_by_prefix = self._appenders_by_prefix
        file_size = self._entry.size
        can_seek = has_fast_seek(self._entry)
        next_offset = self._file.tell()
        cost = 0
        self.has_more_records = False
        with suppress(ValueError, struct.error):
            while next_offset < file_size:
                if cost >= max_cost:
                    self.has_more_records = True
                    break
                length = _UINT64.unpack_from(read_bytes(_HEADER_BYTES))[0]
                next_offset += _HEADER_BYTES + length + _CHECKSUM_BYTES
                if not length or next_offset > file_size:
                    break

                if length > _MAX_SCALAR_BYTES:  # Parsed from the file, so that its large values can be skipped.
                    cost += _SEEK_COST_BYTES if can_seek else length
                    if cost > max_cost and not can_seek:
                        self.has_more_records = True
                        break
                    self._read_event(self._file, next_offset - _CHECKSUM_BYTES)
                    cost += self._field_count * _FIELD_COST_BYTES
                    self._file.seek(next_offset)
                    continue

                record = read_bytes(length + _CHECKSUM_BYTES)
                match = match_single_float(record)
                if match:
                    encoded_step, prefix, encoded_value = match.groups()
                    if append_point := appenders_by_prefix.get(prefix):
                        append_point(_decode_step(encoded_step), _FLOAT32.unpack(encoded_value)[0])
                        cost += _FAST_PATH_COST_BYTES
                        continue

                tags = self._read_event(io.BytesIO(record), length)
                cost += length + self._field_count * _FIELD_COST_BYTES
                if match and len(tags) == 1 and _has_single_value(prefix):
                    appenders_by_prefix[prefix] = self._log.get_or_create_series(tags[0], "step").append_point
        return cost

    def _read_event(self, stream: IO[bytes], end_offset: int) -> list[str]:
        """Add the scalars of the event in `stream`, up to `end_offset`, to the log. Return their tags."""
        self._field_count = 0
        step = 0
        tags = []
        for field_number, content in self._iterate_fields(stream, end_offset):
            if field_number == _EVENT_STEP and isinstance(content, int):
                step = content
            elif field_number == _EVENT_SUMMARY and isinstance(content, range):
                tags += self._read_summary(stream, content.stop, step)
        return tags

    def _read_summary(self, stream: IO[bytes], end_offset: int, step: int) -> list[str]:
        tags = []
        for field_number, content in self._iterate_fields(stream, end_offset):
            if field_number != _SUMMARY_VALUE or not isinstance(content, range) or len(content) > _MAX_SCALAR_BYTES:
                continue
            if scalar := self._parse_scalar(stream.read(len(content))):
                tag, value = scalar
                self._log.get_or_create_series(tag, "step").append_point(step, value)
                tags.append(tag)
        return tags

    def _parse_scalar(self, content: bytes) -> tuple[str, float] | None:
        """Return the tag and number of the `Summary.Value` message in `content`, or None if it is not a scalar."""
        prefix = content[: -_FLOAT32.size]
        if cached_tag := self._tags_by_prefix.get(prefix):
            return cached_tag, _FLOAT32.unpack(content[-_FLOAT32.size :])[0]
        message = self._parse_message(content)
        encoded_tag = message.get(_VALUE_TAG)
        if not isinstance(encoded_tag, bytes):
            return None
        tag = encoded_tag.decode(errors="replace")

        simple_value = message.get(_VALUE_SIMPLE_VALUE)
        if isinstance(simple_value, bytes) and len(simple_value) == _FLOAT32.size:
            if list(message) == [_VALUE_TAG, _VALUE_SIMPLE_VALUE]:
                self._tags_by_prefix[prefix] = tag
            return tag, _FLOAT32.unpack(simple_value)[0]

        metadata = self._parse_message(message.get(_VALUE_METADATA))
        plugin_data = self._parse_message(metadata.get(_METADATA_PLUGIN_DATA))
        if plugin_data.get(_PLUGIN_DATA_NAME, b"scalars") != b"scalars":
            return None
        value = _decode_scalar_tensor(self._parse_message(message.get(_VALUE_TENSOR)))
        return None if value is None else (tag, value)

    def _parse_message(self, content: bytes | int | None) -> _Message:
        if not isinstance(content, bytes):
            return {}
        stream = io.BytesIO(content)
        message: _Message = {}
        for field_number, value in self._iterate_fields(stream, len(content)):
            message[field_number] = stream.read(len(value)) if isinstance(value, range) else value
        return message

    def _iterate_fields(self, stream: IO[bytes], end_offset: int) -> Iterator[tuple[int, int | range]]:
        """Yield each field's number, with its varint or else its byte range, at whose start `stream` then is."""
        while stream.tell() < end_offset:
            self._field_count += 1
            field_number, wire_type = divmod(read_varint(stream), 8)
            if not field_number or self._field_count > _MAX_FIELDS_PER_EVENT:
                raise ValueError("the record is not an event")
            if wire_type == _WIRE_TYPE_VARINT:
                yield field_number, read_varint(stream)
                continue
            if wire_type == _WIRE_TYPE_LENGTH_DELIMITED:
                length = read_varint(stream)
            elif wire_type == _WIRE_TYPE_FIXED64:
                length = 8
            else:
                length = 4
            start_offset = stream.tell()
            if start_offset + length > end_offset:
                raise ValueError("a field is longer than its message")
            yield field_number, range(start_offset, start_offset + length)
            stream.seek(start_offset + length)


@lru_cache(maxsize=1)  # The events of one step are consecutive.
def _decode_step(encoded_step: bytes | None) -> int:
    step = 0
    for byte in reversed(encoded_step or b""):
        step = step << 7 | byte & 0x7F
    return step


def _has_single_value(prefix: bytes) -> bool:
    """Return whether the summary that starts with `prefix` consists of its first value and that one's 2-byte header."""
    summary_length = prefix[1]
    first_value_length = prefix[3]
    return summary_length == first_value_length + 2


def _decode_scalar_tensor(tensor: _Message) -> float | None:
    """Return the element of `tensor`, or None unless it has exactly one, of a numeric type."""
    dtype = tensor.get(_TENSOR_DTYPE)
    if not isinstance(dtype, int) or dtype not in _STRUCT_FORMATS_BY_DTYPE:
        return None
    content = tensor.get(_TENSOR_CONTENT) or tensor.get(_TENSOR_FLOAT_VALUES) or tensor.get(_TENSOR_DOUBLE_VALUES)
    half_values = tensor.get(_TENSOR_HALF_VALUES)
    if isinstance(half_values, bytes):  # The 16 bits of each are encoded as an integer.
        bits = _decode_single_varint(half_values)
        content = None if bits is None else struct.pack("<H", bits)
    if isinstance(content, bytes):
        if dtype == _DTYPE_BFLOAT16:
            content = bytes(2) + content  # It is the upper half of a float32.
        struct_format = _STRUCT_FORMATS_BY_DTYPE[dtype]
        if len(content) != struct.calcsize(struct_format):
            return None
        return float(struct.unpack(struct_format, content)[0])

    integer_values = tensor.get(_TENSOR_INT_VALUES) or tensor.get(_TENSOR_INT64_VALUES)
    integer = _decode_single_varint(integer_values) if isinstance(integer_values, bytes) else None
    if integer is None:
        return None
    return float(integer - 2**64 if integer >= 2**63 else integer)  # Two's complement.


def _decode_single_varint(packed_values: bytes) -> int | None:
    """Return the varint in `packed_values`, or None if there are several."""
    stream = io.BytesIO(packed_values)
    value = read_varint(stream)
    return None if stream.read() else value
