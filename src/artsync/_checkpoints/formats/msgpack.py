"""MessagePack, as Flax writes it: nested maps whose arrays are values of a stated length."""

import re
from typing import IO

from artsync._checkpoints.discovery_context import WeightsInfo
from artsync._limits import OPERATIONS_UNIT, LimitExceededError, charge_operations

FILE_START = re.compile(rb"(?:[\x81-\x8f]|\xde..)[\xa1-\xbf]\w", re.DOTALL)  # A map whose first key is a string.

_PAYLOAD_BYTES_BY_TYPE = {
    0xCA: 4,
    0xCB: 8,  # float
    0xCC: 1,
    0xCD: 2,
    0xCE: 4,
    0xCF: 8,  # uint
    0xD0: 1,
    0xD1: 2,
    0xD2: 4,
    0xD3: 8,  # int
    0xD4: 2,
    0xD5: 3,
    0xD6: 5,
    0xD7: 9,
    0xD8: 17,  # fixext
}
_LENGTH_BYTES_BY_TYPE = {0xC4: 1, 0xC5: 2, 0xC6: 4, 0xC7: 1, 0xC8: 2, 0xC9: 4, 0xD9: 1, 0xDA: 2, 0xDB: 4}
_EXTENSION_TYPES = (0xC7, 0xC8, 0xC9)  # These have one more byte, for the extension's own type.
# For arrays and maps: the width of the count field, and the number of values in each item.
_CONTAINER_LAYOUTS = {0xDC: (2, 1), 0xDD: (4, 1), 0xDE: (2, 2), 0xDF: (4, 2)}


def probe_file(file: IO[bytes], size: int, max_values: int) -> WeightsInfo:
    """Describe `file`, which is complete if its `size` covers all its values. At most `max_values` are visited."""
    pending_count = 1
    offset = 0
    for _ in range(max_values):
        if not pending_count or offset >= size:
            return WeightsInfo(kind="msgpack", whole=not pending_count and offset <= size)
        charge_operations(1)
        file.seek(offset)
        length, child_count = _read_value_header(file)
        pending_count += child_count - 1
        offset += length
    raise LimitExceededError(f"it exceeds the limit of {max_values:,} {OPERATIONS_UNIT}")


def _read_value_header(file: IO[bytes]) -> tuple[int, int]:
    """Return the length in bytes of the next value in `file` without its children, and the number of its children."""
    type_byte = int.from_bytes(file.read(1), "big")
    if 0x80 <= type_byte < 0x90:  # fixmap
        return 1, 2 * (type_byte & 0x0F)
    if 0x90 <= type_byte < 0xA0:  # fixarray
        return 1, type_byte & 0x0F
    if 0xA0 <= type_byte < 0xC0:  # fixstr
        return 1 + (type_byte & 0x1F), 0
    if type_byte in _LENGTH_BYTES_BY_TYPE:
        width = _LENGTH_BYTES_BY_TYPE[type_byte]
        header_bytes = 2 + width if type_byte in _EXTENSION_TYPES else 1 + width
        return header_bytes + int.from_bytes(file.read(width), "big"), 0
    if type_byte in _CONTAINER_LAYOUTS:
        width, values_per_item = _CONTAINER_LAYOUTS[type_byte]
        return 1 + width, int.from_bytes(file.read(width), "big") * values_per_item
    return 1 + _PAYLOAD_BYTES_BY_TYPE.get(type_byte, 0), 0
