"""Keras: HDF5 files. A `.keras` file is a zip, and is probed like PyTorch's."""

import re
from typing import IO

from artsync._checkpoints.discovery_context import WeightsInfo

HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"

_HEADER_BYTES = 64 * 2**10
_MIN_SUPERBLOCK_BYTES = 64
# By superblock version: the offsets of the address width, the open-for-writing flags and the first address.
_OFFSETS_BY_VERSION = {0: (13, 20, 24), 1: (13, 20, 28), 2: (9, 11, 12), 3: (9, 11, 12)}


def probe_hdf5(file: IO[bytes], size: int) -> WeightsInfo:
    """Describe `file`. It is complete if its writer has closed it, and its `size` is what its superblock states."""
    header = file.read(_HEADER_BYTES)
    if len(header) < _MIN_SUPERBLOCK_BYTES or header[len(HDF5_MAGIC)] not in _OFFSETS_BY_VERSION:
        return WeightsInfo(kind="keras", whole=False)
    width_offset, flags_offset, addresses_offset = _OFFSETS_BY_VERSION[header[len(HDF5_MAGIC)]]
    address_width = header[width_offset]
    end_address_offset = addresses_offset + 2 * address_width
    end_address = int.from_bytes(header[end_address_offset : end_address_offset + address_width], "little")
    info = WeightsInfo(kind="keras", whole=header[flags_offset] == 0 and 0 < end_address <= size)
    if re.search(rb"keras_version|model_weights|layer_names|\0vars\0", header):
        info["model"] = True
    return info
