"""TensorFlow 1 and 2: a prefix shared by an index and its data shards, and a `checkpoint` state file."""

import io
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import IO

from artsync._checkpoints import names, probes
from artsync._checkpoints.discovery_context import Candidate, DirectoryListing, DiscoveryContext
from artsync._checkpoints.model import Pointer
from artsync._checkpoints.probes import read_varint
from artsync._limits import (
    MAX_HEADER_BYTES,
    MAX_OPERATIONS,
    OPERATIONS_UNIT,
    LimitExceededError,
    charge_operations,
    check_limit,
)

_STATE_FILE = "checkpoint"
_COMPONENT_NAME = re.compile(r"(.+)\.(index|meta|data-\d{5}-of-\d{5})(\.tempstate\d+|\.tmp[0-9a-f]+)?")
_STATE_LINE = re.compile(rb"""^[ \t]*(all_)?model_checkpoint_paths?\s*:\s*(["'])(.+)\2\s*$""", re.MULTILINE)
_ESCAPE_SEQUENCE = re.compile(rb"""\\(?:[0-3][0-7]{2}|x[0-9a-fA-F]{2}|[\\"'nrt])""")
_TABLE_MAGIC = bytes.fromhex("57fb808b247547db")
_FOOTER_BYTES = 48
_MAX_STATE_BYTES = 2**20
_MAX_HISTORY_PATHS = 4
_TYPICAL_FIELD_BYTES = 4
# Field numbers of `BundleEntryProto`.
_SHARD_FIELD = 3
_OFFSET_FIELD = 4
_SIZE_FIELD = 5
# Protocol buffer wire types.
_WIRE_VARINT = 0
_WIRE_LENGTH_DELIMITED = 2
_WIRE_FIXED32 = 5


def find_candidates(context: DiscoveryContext, listing: DirectoryListing) -> None:
    """Claim the TensorFlow checkpoints and the state file in `listing`, and add them to `context`."""
    if "saved_model.pb" in listing.files:
        listing.directories.pop("variables", None)  # An export, which can only be loaded in its entirety.
    names_by_prefix: dict[str, list[str]] = defaultdict(list)
    for name in listing.files:
        if (".data-" in name or ".index" in name or ".meta" in name) and (match := _COMPONENT_NAME.fullmatch(name)):
            names_by_prefix[match[1]].append(name)

    has_state_file = _STATE_FILE in listing.files
    has_checkpoint = False
    for prefix, file_names in names_by_prefix.items():
        has_data = any(".data-" in name for name in file_names)
        is_likely_checkpoint = "ckpt" in prefix or (has_state_file and f"{prefix}.index" in file_names)
        if has_data or (is_likely_checkpoint and prefix not in listing.files):
            _add_candidate(context, listing, prefix, [listing.files.pop(name).path for name in file_names])
            has_checkpoint = True
    _claim_temporary_directories(context, listing)
    if has_state_file and has_checkpoint:
        state_path = listing.files.pop(_STATE_FILE).path
        context.add_pointer(state_path, context.get_probe_result(state_path, "tf-state", read_state) or [])


def format_state_file(name: str) -> bytes:
    """Return the contents of a state file whose only checkpoint has the prefix `name`."""
    escaped_name = ""
    for byte in name.encode(errors="surrogateescape"):
        is_printable = ord(" ") <= byte <= ord("~") and byte not in b"\"'\\"
        escaped_name += chr(byte) if is_printable else f"\\{byte:03o}"
    return f'model_checkpoint_path: "{escaped_name}"\nall_model_checkpoint_paths: "{escaped_name}"\n'.encode()


def read_state(file: IO[bytes], size: int) -> list[str]:
    """Return the latest path in the state `file` of `size` bytes, followed by the few before it."""
    latest_path = None
    history_paths = []
    for match in _STATE_LINE.finditer(file.read(_MAX_STATE_BYTES)):
        history_prefix, _, path = match.groups()
        if not history_prefix:
            latest_path = path
        elif size <= _MAX_STATE_BYTES:
            history_paths.append(path)
    if latest_path is None:
        return []
    escaped_paths = [latest_path, *reversed(history_paths[-_MAX_HISTORY_PATHS:])]
    unique_paths = dict.fromkeys(_ESCAPE_SEQUENCE.sub(_decode_escape, path) for path in escaped_paths)
    return [path.decode(errors="replace")[-probes.MAX_PATH_LENGTH :] for path in unique_paths]


def read_index(file: IO[bytes], size: int, max_operations: int = MAX_OPERATIONS) -> int | None:
    """Return the total shard size that the index `file` of `size` bytes requires: 0 if unknown, None if truncated.

    Raises LimitExceededError after `max_operations`.
    """
    if probes.read_tail(file, size, len(_TABLE_MAGIC)) != _TABLE_MAGIC:
        return None
    check_limit(size, MAX_HEADER_BYTES, "bytes of index")
    table = probes.read_tail(file, size, size)
    footer = io.BytesIO(table[-_FOOTER_BYTES:])
    sizes_by_shard: dict[int, int] = defaultdict(int)
    remaining_bytes = size
    operation_count = 0
    try:
        # Skip the offset and the size of the metaindex block, which checkpoints leave empty.
        read_varint(footer)
        read_varint(footer)
        for block_handle in _read_block_values(table, footer):
            charge_operations(1)
            operation_count += 1
            check_limit(operation_count, max_operations, OPERATIONS_UNIT)
            for message in _read_block_values(table, io.BytesIO(block_handle)):
                field_count = 1 + len(message) // _TYPICAL_FIELD_BYTES
                operation_count += field_count
                check_limit(operation_count, max_operations, OPERATIONS_UNIT)
                charge_operations(field_count)
                remaining_bytes -= len(message) + 1
                if remaining_bytes < 0:
                    raise ValueError("blocks overlap")
                fields = _parse_integer_fields(message)
                shard = fields.get(_SHARD_FIELD, 0)
                end_offset = fields.get(_OFFSET_FIELD, 0) + fields.get(_SIZE_FIELD, 0)
                sizes_by_shard[shard] = max(sizes_by_shard[shard], end_offset)
    except LimitExceededError:
        raise
    except ValueError, IndexError, OverflowError:
        return 0
    return sum(sizes_by_shard.values())


def _claim_temporary_directories(context: DiscoveryContext, listing: DirectoryListing) -> None:
    """Claim each `PREFIX_temp/` directory in `listing`, where a save in progress writes its shards."""
    for name in [name for name in listing.directories if name.endswith("_temp") or "_temp_" in name]:
        paths = context.list_files(listing.join(name))
        if paths and all(path.rpartition("/")[2].startswith("part-") for path in paths):
            del listing.directories[name]
            prefix = name.rpartition("_temp")[0]
            if listing.join(prefix) not in context.candidates:
                _add_candidate(context, listing, prefix, paths)


def _add_candidate(context: DiscoveryContext, listing: DirectoryListing, prefix: str, paths: list[str]) -> None:
    prefix_path = listing.join(prefix)
    shard_paths = [path for path in paths if re.fullmatch(r"\.data-\d+-of-\d+", path[len(prefix_path) :])]
    index_probe = partial(read_index, max_operations=context.max_operations)
    required_bytes = context.get_probe_result(f"{prefix_path}.index", "tf-index", index_probe)
    candidate = Candidate(prefix_path, "tensorflow", names.parse_prefix(prefix), paths, False, listing.path, ".index")
    if shard_paths and required_bytes is not None:
        candidate.is_complete = sum(map(context.get_size, shard_paths)) >= required_bytes
    candidate.is_committed = True  # Weights load without the `.meta` file, which is written last.
    candidate.pointers.append(Pointer(listing.join(_STATE_FILE), format_state_file(prefix).decode()))
    context.add_candidate(candidate)


def _decode_escape(match: re.Match[bytes]) -> bytes:
    return match[0].decode("unicode_escape").encode("latin-1")


def _read_block_values(table: bytes, block_handle: IO[bytes]) -> Iterator[bytes]:
    """Yield the values in the block of the LevelDB `table` whose offset and size are next in `block_handle`."""
    start_offset = read_varint(block_handle)
    end_offset = start_offset + read_varint(block_handle)
    if table[end_offset] != 0:
        raise ValueError("the block is compressed")
    restart_count = int.from_bytes(table[end_offset - 4 : end_offset], "little")
    entries_end_offset = end_offset - 4 * (restart_count + 1)
    stream = io.BytesIO(table)  # This shares the bytes, where a slice would copy them.
    stream.seek(start_offset)
    while stream.tell() < entries_end_offset:
        read_varint(stream)  # The length of the prefix shared with the previous key.
        key_length = read_varint(stream)
        value_length = read_varint(stream)
        stream.seek(key_length, io.SEEK_CUR)
        yield stream.read(value_length)


def _parse_integer_fields(message: bytes) -> dict[int, int]:
    stream = io.BytesIO(message)
    fields = {}
    while stream.tell() < len(message):
        field_number, wire_type = divmod(read_varint(stream), 8)
        if wire_type == _WIRE_VARINT:
            fields[field_number] = read_varint(stream)
        elif wire_type == _WIRE_LENGTH_DELIMITED:
            stream.read(read_varint(stream))
        elif wire_type == _WIRE_FIXED32:
            stream.read(4)
        else:
            stream.read(8)
    return fields
