"""Splits a large file into chunks, and distributes the chunks over parts.

Boundaries follow the tensors, since their offsets shift between saves. Elsewhere they are at fixed intervals.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import IO

from artsync._checkpoints.formats import pytorch, safetensors
from artsync._zip.manifest import Chunk

type Span = tuple[int, int]  # An offset and a size.

_MIB = 2**20
MAX_CHUNK_BYTES = 4 * _MIB
MIN_SHARED_CHUNK_BYTES = 4096
MAX_UNSPLIT_FILE_BYTES = 64 * _MIB

_MAX_TENSORS = 4096  # Only the largest get their own chunks, since each can add two extents to every head.
_SIGNATURE_BYTES = 16

_MIN_FULL_PART_BYTES = 16 * _MIB
_MAX_PART_BYTES = 128 * _MIB
_CONNECTION_COUNT = 8
_INITIAL_SHORT_PART_COUNT = 6
_FULL_PART_COUNT = 12  # More than the connections, since some start late.
# Limits a part to this multiple of one connection's share of the remaining bytes. It is under 2, because the other
# connections' parts are half done on average.
_MAX_SHARE_FACTOR = 1.75


def split_into_chunks(file: IO[bytes], size_bytes: int) -> list[Span]:
    """Return chunks that cover all `size_bytes` of `file`. Its format only affects how well they deduplicate."""
    tensors = []
    for offset, length in _find_tensors(file):
        if MIN_SHARED_CHUNK_BYTES <= length <= size_bytes - offset:
            tensors.append((offset, length))
    tensors.sort(key=lambda span: -span[1])
    boundaries = {0, size_bytes}
    for offset, length in tensors[:_MAX_TENSORS]:
        boundaries.update((offset, offset + length))
    spans = []
    for start, end in pairwise(sorted(boundaries)):
        spans += split_at_fixed_offsets(start, end)
    return spans


def split_at_fixed_offsets(start: int, end: int) -> list[Span]:
    """Return chunks of at most MAX_CHUNK_BYTES that cover the range from `start` to `end`."""
    return [(offset, min(MAX_CHUNK_BYTES, end - offset)) for offset in range(start, end, MAX_CHUNK_BYTES)]


def fits_in_one_part(size_bytes: int) -> bool:
    """Return whether a file of `size_bytes` that shares no chunk is stored unsplit."""
    return size_bytes <= MAX_UNSPLIT_FILE_BYTES


def group_chunks_by_part(chunks: Sequence[Chunk], total_bytes: int, remaining_bytes: int) -> Iterator[list[Chunk]]:
    """Yield one file's `chunks`, grouped by part.

    `total_bytes` is the size of the upload round. `remaining_bytes` is the size of these chunks and all that follow.
    """
    pending_chunks = deque(chunks)
    pending_bytes = sum(chunk.size for chunk in chunks)
    while pending_chunks:
        part_count = math.ceil(pending_bytes / _choose_part_size(total_bytes, remaining_bytes))
        target_bytes = pending_bytes // part_count
        part_chunks = [pending_chunks.popleft()]
        part_bytes = part_chunks[0].size
        while pending_chunks and part_bytes + pending_chunks[0].size // 2 <= target_bytes:
            part_chunks.append(pending_chunks.popleft())
            part_bytes += part_chunks[-1].size
        pending_bytes -= part_bytes
        remaining_bytes -= part_bytes
        yield part_chunks


def _choose_part_size(total_bytes: int, remaining_bytes: int) -> int:
    """Return a size that gives enough parts to keep every connection busy, and no more: Drive allows 3 writes a second.

    The first parts are short. They need one request each, and fill the link while the other uploads are being opened.
    The last parts shrink with `remaining_bytes`, or the push would end with much to do on a few connections.
    """
    if fits_in_one_part(total_bytes):
        return MAX_UNSPLIT_FILE_BYTES
    if total_bytes - remaining_bytes < _INITIAL_SHORT_PART_COUNT * MAX_CHUNK_BYTES:
        return MAX_CHUNK_BYTES
    full_part_bytes = min(max(total_bytes // _FULL_PART_COUNT, _MIN_FULL_PART_BYTES), _MAX_PART_BYTES)
    max_share_bytes = int(_MAX_SHARE_FACTOR * remaining_bytes / _CONNECTION_COUNT)
    return min(full_part_bytes, max(max_share_bytes, MAX_CHUNK_BYTES))


def _find_tensors(file: IO[bytes]) -> list[Span]:
    """Return the tensors of a PyTorch or safetensors `file`. Any other file has none."""
    signature = file.read(_SIGNATURE_BYTES)
    file.seek(0)
    with suppress(*pytorch.BAD_ZIP_ERRORS):
        if signature.startswith(b"PK\3\4"):
            spans = []
            for member in pytorch.list_members(file):
                if member.compress_size >= MIN_SHARED_CHUNK_BYTES and member.header_offset >= 0:
                    spans.append((pytorch.read_data_offset(file, member), member.compress_size))
            return spans
        if safetensors.has_signature(signature):
            return [(offset, size_bytes) for _, _, offset, size_bytes in safetensors.read_tensors(file)]
    return []
