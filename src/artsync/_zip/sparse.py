"""Writes a file with holes where its content has runs of zeros."""

from collections.abc import Iterable, Iterator
from typing import BinaryIO

from artsync._disk import BLOCK_BYTES, release_page_cache

# The smallest hole on most file systems. With larger holes only, a restored file could need more space than its source.
_PAGE_BYTES = 4096
_ZERO_PAGE = bytes(_PAGE_BYTES)
_WRITE_BACK_INTERVAL_BYTES = 8 * BLOCK_BYTES


def write_sparse_file(file: BinaryIO, blocks: Iterable[bytes], start_offset: int = 0) -> None:
    """Append `blocks` to `file`, which must be positioned at its end, `start_offset`.

    Write-back starts as the data arrives, so that a later fsync has little to wait for.
    """
    block_offset = start_offset
    file_position = start_offset
    dirty_bytes = 0
    for block in blocks:
        view = memoryview(block)
        for start, end in _find_data_ranges(block, block_offset):
            if block_offset + start != file_position:
                file.seek(block_offset + start)
            file.write(view[start:end])
            file_position = block_offset + end
            dirty_bytes += end - start
        block_offset += len(block)
        if dirty_bytes >= _WRITE_BACK_INTERVAL_BYTES:
            release_page_cache(file)
            dirty_bytes = 0
    if file_position < block_offset:
        file.truncate(block_offset)  # The file ends in a hole.
    file.flush()
    release_page_cache(file)


def _find_data_ranges(block: bytes, block_offset: int) -> Iterator[tuple[int, int]]:
    """Yield the ranges of `block` to write: all but its intersections with the file's pages that are entirely zero."""
    second_page_start = _PAGE_BYTES - block_offset % _PAGE_BYTES
    # Only a page that starts with a zero needs a full comparison.
    first_bytes = block[:1] + block[second_page_start::_PAGE_BYTES]
    data_start = 0
    page_index = -1
    while (page_index := first_bytes.find(0, page_index + 1)) >= 0:
        page_start = max(second_page_start + (page_index - 1) * _PAGE_BYTES, 0)
        page_end = min(second_page_start + page_index * _PAGE_BYTES, len(block))
        if block.startswith(_ZERO_PAGE[: page_end - page_start], page_start):
            if data_start < page_start:
                yield data_start, page_start
            data_start = page_end
    if data_start < len(block):
        yield data_start, len(block)
