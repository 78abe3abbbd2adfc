"""Encodes TensorBoard event files, and scans a run for the metric parsers."""

import struct
from pathlib import Path

from artsync._workspace.scan import ScanRules, scan_directory

EVENT_FILE_NAME = "events.out.tfevents.1700000000.host"


def scan_tree(run):
    """Return the Tree of the directory `run`."""
    return scan_directory(Path(run).absolute(), ScanRules()).get_tree()


def encode_varint(number):
    """Encode `number` as a protobuf varint."""
    if number < 128:
        return bytes([number])
    return bytes([number & 127 | 128]) + encode_varint(number >> 7)


def encode_field(field_number, content):
    """Encode `content` as the length-delimited protobuf field `field_number`."""
    return bytes([field_number << 3 | 2]) + encode_varint(len(content)) + content


def encode_simple_value(tag, value):
    """Encode a Summary.Value named `tag`, with `value` as its simple_value."""
    return encode_field(1, encode_field(1, tag.encode()) + b"\x15" + struct.pack("<f", value))


def encode_tensor_value(tag, tensor, plugin_name=b"scalars"):
    """Encode a Summary.Value named `tag`, with the serialized `tensor`, for the plugin `plugin_name`."""
    metadata = encode_field(9, encode_field(1, encode_field(1, plugin_name)))
    return encode_field(1, encode_field(1, tag.encode()) + encode_field(8, tensor) + metadata)


def encode_event(step, *values):
    """Encode a TFRecord, with zero checksums, of an Event that has the encoded `values` at `step`."""
    body = b"\x09" + bytes(8) + b"\x10" + encode_varint(step) + encode_field(5, b"".join(values))
    return struct.pack("<QI", len(body), 0) + body + bytes(4)
