"""Safetensors: the length of a JSON header, the header, then the tensors at the offsets that it gives."""

from collections.abc import Iterator
from typing import IO, Any

from artsync._checkpoints import probes
from artsync._checkpoints.discovery_context import WeightsInfo
from artsync._limits import MAX_HEADER_BYTES, charge_operations, check_limit

_LENGTH_BYTES = 8
_MAX_COUNTER_DIGITS = 18
_HEADER_BYTES_PER_OPERATION = 8  # For visiting each tensor, in addition to parsing the JSON.


def has_signature(first_bytes: bytes) -> bool:
    """Return whether `first_bytes` are a header length below 4 GiB, followed by the start of a JSON object."""
    return first_bytes[4:9] == b"\0\0\0\0{"


def probe_file(file: IO[bytes], size: int) -> WeightsInfo:
    """Describe the `size` bytes of `file`. Raises LimitExceededError."""
    if _LENGTH_BYTES + int.from_bytes(file.read(_LENGTH_BYTES), "little") > size:
        return WeightsInfo(kind="safetensors", whole=False)
    file.seek(0)
    data_offset, header = _read_header(file)
    if header is None:
        return WeightsInfo(kind="safetensors", whole=False)
    end_offsets = [tensor.offset + tensor.size for tensor in _parse_tensors(data_offset, header)]
    info = WeightsInfo(kind="safetensors", whole=size == max(end_offsets, default=data_offset))
    if any(key.endswith(("weight", "bias", "kernel")) for key in header):
        info["model"] = True
    metadata = header.get("__metadata__")
    if isinstance(metadata, dict):
        integers = {}
        for key, value in metadata.items():
            text = str(value)  # The format allows only strings here.
            if text.isdecimal() and len(text) <= _MAX_COUNTER_DIGITS:
                integers[key] = int(text)
        info["progress"] = probes.extract_counters(integers)
    return info


def read_tensors(file: IO[bytes]) -> Iterator[probes.Tensor]:
    """Return the tensors that the header of `file` lists. Raises LimitExceededError."""
    data_offset, header = _read_header(file)
    return _parse_tensors(data_offset, header or {})


def _read_header(file: IO[bytes]) -> tuple[int, dict[str, Any] | None]:
    length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    check_limit(length, MAX_HEADER_BYTES, "bytes of JSON")
    charge_operations(length // _HEADER_BYTES_PER_OPERATION)
    return _LENGTH_BYTES + length, probes.read_json_object(file, length)


def _parse_tensors(data_offset: int, header: dict[str, Any]) -> Iterator[probes.Tensor]:
    for name, description in header.items():
        match description:
            case {"data_offsets": [int(start), int(end)]} if 0 <= start <= end:
                yield probes.Tensor(name, str(description.get("dtype")), data_offset + start, end - start)
