"""Reads the records that training frameworks write when training has ended."""

import posixpath
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, NamedTuple

from artsync import _checkpoints
from artsync._disk import decode_log
from artsync._tree import Tree

_MAX_TEXT_BYTES = 2**16
_MLFLOW_END_STATES = {"3": "finished", "4": "failed", "5": "killed"}

_WANDB_BLOCK_BYTES = 32768
# The size of both the file's header and each record's header.
_WANDB_HEADER_BYTES = 7
# The type of a record that is not split across blocks.
_WANDB_FULL_RECORD_TYPE = 1
_WANDB_EXIT_FIELD_NUMBER = 18

_VARINT_WIRE_TYPE = 0
_LENGTH_DELIMITED_WIRE_TYPE = 2
_FIXED_SIZES_BY_WIRE_TYPE = {1: 8, 5: 4}


class CompletionMarker(NamedTuple):
    """A framework's record, in the file at `path`, that training has ended."""

    description: str
    path: str


def find_completion_markers(tree: Tree) -> Iterator[CompletionMarker]:
    """Yield the marker of each framework that has recorded an end in `tree`."""
    for find_marker in (_find_mlflow_marker, _find_wandb_marker, _find_hugging_face_marker, _find_unflow_marker):
        with suppress(OSError):
            if marker := find_marker(tree):
                yield marker


def has_wandb_exit_record(file: IO[bytes], size: int) -> bool:
    """Return whether the last blocks of `file`, a `.wandb` file of `size` bytes, contain an exit record.

    The file is a LevelDB log of protobuf messages.
    """
    last_block_start = size // _WANDB_BLOCK_BYTES * _WANDB_BLOCK_BYTES
    for block_start in range(max(last_block_start - _WANDB_BLOCK_BYTES, 0), size, _WANDB_BLOCK_BYTES):
        file.seek(block_start)
        block = file.read(_WANDB_BLOCK_BYTES)
        offset = _WANDB_HEADER_BYTES if block_start == 0 else 0
        while offset + _WANDB_HEADER_BYTES <= len(block):
            _, length, record_type = struct.unpack_from("<IHB", block, offset)
            message_start = offset + _WANDB_HEADER_BYTES
            offset = message_start + length
            is_complete = record_type == _WANDB_FULL_RECORD_TYPE and offset <= len(block)
            if is_complete and _WANDB_EXIT_FIELD_NUMBER in _iterate_field_numbers(block[message_start:offset]):
                return True
    return False


def _find_mlflow_marker(tree: Tree) -> CompletionMarker | None:
    metadata = dict(re.findall(r"^(\w+): *(\S+)", _read_text(tree, "meta.yaml"), re.MULTILINE))
    end_state = _MLFLOW_END_STATES.get(metadata.get("status", ""))
    if end_state and metadata.get("end_time", "").isdecimal():
        return CompletionMarker(f"MLflow recorded it as {end_state}", "meta.yaml")
    return None


def _find_wandb_marker(tree: Tree) -> CompletionMarker | None:
    logs = [entry for path, entry in tree.entries.items() if path.endswith(".wandb") and entry.kind == "file"]
    if not logs:
        return None
    # Each directory is named by its start time, and a resumed run gets a new one.
    newest_log = max(logs, key=lambda entry: (re.findall(r"\d{8}_\d{6}", entry.path)[-1:], entry.mtime_ns))
    with tree.open(newest_log.path) as file:
        if has_wandb_exit_record(file, newest_log.size):
            return CompletionMarker("W&B recorded its exit", newest_log.path)
    return None


def _find_hugging_face_marker(tree: Tree) -> CompletionMarker | None:
    path = _checkpoints.find_final_trainer_state(tree)
    return CompletionMarker("the Hugging Face trainer reached its last step", path) if path else None


def _find_unflow_marker(tree: Tree) -> CompletionMarker | None:
    """Every TensorFlow saver writes a `checkpoint` file, but only in UnFlow's log directory does it mark the end."""
    if not {"checkpoint", "train", "config.ini"} <= tree.entries.keys():
        return None
    if "[dirs]" not in _read_text(tree, "config.ini"):
        return None
    match = re.search(r'^model_checkpoint_path: "(.*)"', _read_text(tree, "checkpoint"), re.MULTILINE)
    latest = _checkpoints.find_checkpoints(tree).latest
    if match and latest and latest.path == posixpath.basename(match[1]):
        return CompletionMarker("UnFlow concluded it", "checkpoint")
    return None


def _read_text(tree: Tree, path: str) -> str:
    """Return the start of the file at `path` in `tree`, or "" if there is no such file."""
    if path not in tree.entries or tree.entries[path].kind != "file":
        return ""
    with tree.open(path) as file:
        return decode_log(file.read(_MAX_TEXT_BYTES))


def _iterate_field_numbers(message: bytes) -> Iterator[int]:
    """Yield the top-level field numbers of the protobuf `message`, up to the first malformed field."""
    offset = 0
    with suppress(LookupError):
        while offset < len(message):
            tag, offset = _read_varint(message, offset)
            field_number, wire_type = divmod(tag, 8)
            if wire_type == _VARINT_WIRE_TYPE:
                _, offset = _read_varint(message, offset)
            elif wire_type == _LENGTH_DELIMITED_WIRE_TYPE:
                length, offset = _read_varint(message, offset)
                offset += length
            else:
                offset += _FIXED_SIZES_BY_WIRE_TYPE[wire_type]
            yield field_number


def _read_varint(message: bytes, offset: int) -> tuple[int, int]:
    """Return the varint at `offset` in `message`, and the offset after it."""
    value = 0
    shift = 0
    while True:
        byte = message[offset]
        offset += 1
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return value, offset
