"""Block-wise deflate, with ISA-L where it is installed."""

import struct
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from artsync._concurrency import get_thread_count
from artsync._errors import CorruptArchiveError

zlib_backend: Any
try:
    from isal import isal_zlib as zlib_backend
except ImportError:
    zlib_backend = zlib

END_OF_STREAM = b"\x03\x00"  # An empty final deflate block.

# A stored (uncompressed) deflate block has a header of its type, its length, and the complement of its length.
_STORED_HEADER = struct.Struct("<BHH")
_MAX_STORED_BYTES = 0xFFFF

# ISA-L's level 0 makes model weights larger, and its higher levels gain nothing on them.
_FAST_LEVEL = 1
# About once in 10,000 calls, the output of ISA-L's levels 1 and 2 depends on memory addresses. An upload of 20,000
# small files could then never be resumed. Level 3 is deterministic, but too slow for large files.
_DETERMINISTIC_LEVEL = 3
_MAX_DETERMINISTIC_BYTES = 2**14

_PROBE_BYTES = 20_000
_HIGH_COMPRESSION_RATIO = 0.7  # Model weights compress to about 0.8 of their size.
_MIN_WINDOW_BITS = 9

_active_read_ahead_ids: set[int] = set()


def deflate_bytes(block: bytes, flush_mode: int = zlib.Z_FINISH, window_bits: int = zlib.MAX_WBITS) -> bytes:
    """Compress `block` as raw deflate data, with zlib's `flush_mode` and `window_bits`."""
    level = _DETERMINISTIC_LEVEL if len(block) <= _MAX_DETERMINISTIC_BYTES else _FAST_LEVEL
    compressor = zlib_backend.compressobj(level, zlib.DEFLATED, -window_bits)
    compressed: bytes = compressor.compress(block) + compressor.flush(flush_mode)
    return compressed


def is_highly_compressible(block: bytes) -> bool:
    """Return whether the start of `block` compresses clearly better than model weights do."""
    probe_bytes = block[:_PROBE_BYTES]
    return len(deflate_bytes(probe_bytes)) < _HIGH_COMPRESSION_RATIO * len(probe_bytes)


def deflate_block(block: bytes, compress: bool) -> bytes:
    """Encode `block` as an independent segment of a deflate stream, so that any thread can encode any block.

    The block is stored uncompressed if `compress` is false, or if compression would not make it smaller.
    """
    if compress:
        # Model weights have no repeats. With the smallest window they compress as well, for a third less CPU time.
        window_bits = zlib.MAX_WBITS if is_highly_compressible(block) else _MIN_WINDOW_BITS
        compressed = deflate_bytes(block, zlib.Z_SYNC_FLUSH, window_bits)
        if len(compressed) < get_stored_size(len(block)):
            return compressed
    view = memoryview(block)
    buffers: list[bytes | memoryview] = []
    for start in range(0, len(block), _MAX_STORED_BYTES):
        payload = view[start : start + _MAX_STORED_BYTES]
        buffers.append(_STORED_HEADER.pack(0, len(payload), ~len(payload) & 0xFFFF))
        buffers.append(payload)
    return b"".join(buffers)


def get_stored_size(size_bytes: int) -> int:
    """Return the encoded size of an uncompressed block of `size_bytes`, which is the maximum for `deflate_block`."""
    return size_bytes + _STORED_HEADER.size * count_blocks(size_bytes, _MAX_STORED_BYTES)


def count_blocks(size_bytes: int, block_size: int) -> int:
    """Return the number of blocks of `block_size` that `size_bytes` occupy. The last may be partial."""
    return (size_bytes + block_size - 1) // block_size


def inflate_block(buffers: Sequence[memoryview], size_bytes: int) -> bytes:
    """Decode `buffers`, the output of `deflate_block` for a block of `size_bytes`. No checksum is verified."""
    if sum(map(len, buffers)) == get_stored_size(size_bytes):
        return b"".join(_strip_stored_headers(buffers))
    try:
        block: bytes = zlib_backend.decompressobj(-zlib.MAX_WBITS).decompress(b"".join(buffers), size_bytes)
    except zlib_backend.error:
        raise CorruptArchiveError("compressed data cannot be read") from None
    return block


def _strip_stored_headers(buffers: Sequence[memoryview]) -> Iterator[memoryview]:
    """Yield the payloads of the stored deflate blocks in `buffers`, which may be split at any offset."""
    stride = get_stored_size(_MAX_STORED_BYTES)
    buffer_offset = 0
    for buffer in buffers:
        # The first header's position is negative if it began in an earlier buffer.
        for header_start in range(-(buffer_offset % stride), len(buffer), stride):
            payload_start = max(header_start + _STORED_HEADER.size, 0)
            yield buffer[payload_start : header_start + stride]
        buffer_offset += len(buffer)


def read_ahead[T](items: Iterator[T]) -> Iterator[T]:
    """Yield `items`, consuming them early enough to keep the thread pool busy.

    Concurrent streams divide one read-ahead depth among themselves, to bound the memory use.
    """
    pending: deque[T] = deque()
    total_depth = 2 * get_thread_count()
    _active_read_ahead_ids.add(id(pending))
    try:
        for item in items:
            pending.append(item)
            while len(pending) > max(total_depth // len(_active_read_ahead_ids), 1):
                yield pending.popleft()
    finally:
        _active_read_ahead_ids.discard(id(pending))
    while pending:
        yield pending.popleft()
