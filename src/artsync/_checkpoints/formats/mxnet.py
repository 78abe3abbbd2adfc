"""MXNet: `prefix-0010.params` for each epoch, and one `prefix-symbol.json` that they all depend on."""

import re
import struct
from typing import IO, Literal

from artsync._checkpoints import names, probes
from artsync._checkpoints.discovery_context import Candidate, DirectoryListing, DiscoveryContext

_MAGIC = struct.pack("<Q", 0x112)
_INTEGER_BYTES = 8
_HEADER_BYTES = 3 * _INTEGER_BYTES  # The magic number, a reserved field and the number of arrays.
_MAX_NAME_LIST_BYTES = 2**20
_MAX_CHECKED_NAME_BYTES = 64
_MAX_SEARCH_ATTEMPTS = 512


def find_candidates(context: DiscoveryContext, listing: DirectoryListing) -> None:
    """Claim the MXNet parameter files in `listing`, and add them to `context`."""
    for file_name in [name for name in listing.files if name.endswith(".params")]:
        path = listing.join(file_name)
        stem = file_name.removesuffix(".params")
        numbered_match = re.fullmatch(r"(.+)-(\d{4,18})", stem)
        prefix = numbered_match[1] if numbered_match else stem
        symbol_path = listing.join(f"{prefix}-symbol.json")
        has_symbol = symbol_path in context.tree.entries
        status = context.get_probe_result(path, "mxnet-params", probe_params_file)
        if status == "foreign" and not has_symbol:
            continue
        del listing.files[file_name]
        name = names.parse_prefix(stem) if numbered_match and has_symbol else names.parse_name(stem)
        candidate = Candidate(path, "mxnet", name, [path], status in ("whole", "foreign"), listing.path, ".params")
        if has_symbol:
            candidate.dependencies.append(symbol_path)
            candidate.is_complete &= bool(context.get_probe_result(symbol_path, "json", _is_json_object))
        context.add_candidate(candidate)


def probe_params_file(file: IO[bytes], size: int) -> Literal["whole", "cut", "foreign"]:
    """Return whether `file`, of `size` bytes, is complete, truncated or in another format. The result is stored.

    It is complete if it ends with the full list of array names, which starts with the number of arrays.
    """
    header = file.read(_HEADER_BYTES)
    if len(header) < _HEADER_BYTES:
        return "cut"
    if not header.startswith(_MAGIC):
        return "foreign"
    encoded_array_count = header[-_INTEGER_BYTES:]
    tail = probes.read_tail(file, size, min(_MAX_NAME_LIST_BYTES, size - _HEADER_BYTES))
    offset = len(tail)
    for _ in range(_MAX_SEARCH_ATTEMPTS):
        offset = tail.rfind(encoded_array_count, 0, offset)
        if offset < 0:
            break
        if _find_name_list_end(tail, offset) == len(tail):
            return "whole"
    return "cut"


def _is_json_object(file: IO[bytes], size: int) -> bool:
    return probes.read_json_object(file, size) is not None


def _find_name_list_end(data: bytes, start_offset: int) -> int | None:
    offset = start_offset + _INTEGER_BYTES
    name_count = int.from_bytes(data[start_offset:offset], "little")
    for _ in range(name_count):
        length = int.from_bytes(data[offset : offset + _INTEGER_BYTES], "little")
        offset += _INTEGER_BYTES
        name_start = data[offset : offset + min(length, _MAX_CHECKED_NAME_BYTES)]
        if not 0 < length <= len(data) - offset or b"\0" in name_start:
            return None
        offset += length
    return offset
