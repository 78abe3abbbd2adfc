"""Splits a stream into fixed-size buffers, computes their checksum, and processes them concurrently."""

import mmap
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial

from artsync._concurrency import run_in_background
from artsync._storage.s3.client import compute_md5
from artsync._storage.transfer_limits import MIB, upload_budget

# The size of a checksum block. Stored checksums depend on it, so it must not change.
CHECKSUM_BLOCK_BYTES = 8 * MIB


def split_into_buffers(blocks: Iterable[bytes], buffer_bytes: int) -> Iterator[memoryview]:
    """Yield the content of `blocks` in buffers of `buffer_bytes`. The last may be shorter."""
    # Mapped memory returns to the OS when freed. malloc would keep a heap for each thread.
    buffer = mmap.mmap(-1, buffer_bytes, access=mmap.ACCESS_COPY)
    for block in blocks:
        remainder = memoryview(block)
        while remainder:
            written_bytes = buffer.write(remainder[: buffer_bytes - buffer.tell()])
            remainder = remainder[written_bytes:]
            if buffer.tell() == buffer_bytes:
                yield memoryview(buffer)
                buffer = mmap.mmap(-1, buffer_bytes, access=mmap.ACCESS_COPY)
    if buffer.tell():
        yield memoryview(buffer)[: buffer.tell()]


def compute_block_md5s(buffer: memoryview) -> list[str]:
    """Return the MD5 of each checksum block in `buffer`."""
    return [
        compute_md5(buffer[offset : offset + CHECKSUM_BLOCK_BYTES])
        for offset in range(0, len(buffer), CHECKSUM_BLOCK_BYTES)
    ]


def combine_block_md5s(block_md5s: Sequence[str]) -> str:
    """Return the checksum of content with `block_md5s`: the only MD5, or else the MD5 of them all and their count.

    An upload needs the same MD5s for Content-MD5, so the checksum adds no hashing.
    """
    if len(block_md5s) == 1:
        return block_md5s[0]
    combined_md5 = compute_md5(bytes.fromhex("".join(block_md5s)))
    return f"{combined_md5}-{len(block_md5s)}"


def compute_checksum(blocks: Iterable[bytes]) -> str:
    """Return the checksum of the content in `blocks`."""
    return combine_block_md5s([compute_md5(buffer) for buffer in split_into_buffers(blocks, CHECKSUM_BLOCK_BYTES)])


def map_buffers[T](
    function: Callable[[int, memoryview], T],
    buffers: Iterable[memoryview],
    max_concurrency: int,
    failure_event: threading.Event,
) -> list[T]:
    """Call `function` with the 1-based number and the content of each of `buffers`, and return the results in order.

    The calls are limited by `max_concurrency` and by the upload memory budget. After an error, this sets
    `failure_event`, and waits for the running calls before it raises.
    """
    futures: list[Future[T]] = []
    active_futures: set[Future[T]] = set()
    budget_owner = object()
    upload_budget.register_owner(budget_owner)
    try:
        for number, buffer in enumerate(buffers, 1):
            futures.append(run_in_background(partial(function, number, buffer)))
            active_futures.add(futures[-1])
            buffer_bytes = len(buffer)
            del buffer  # Let the memory be freed as soon as the call ends.
            if number == 1:
                upload_budget.reserve_bytes(budget_owner, buffer_bytes, force=True)
            # The next buffer either gets a new reservation or inherits that of a finished call.
            can_grow = len(active_futures) < max_concurrency and not any(future.done() for future in active_futures)
            if can_grow and upload_budget.reserve_bytes(budget_owner, buffer_bytes):
                continue
            finished_future = wait(active_futures, return_when=FIRST_COMPLETED).done.pop()
            active_futures.remove(finished_future)
            finished_future.result()
        return [future.result() for future in futures]
    except BaseException as error:
        failure_event.set()
        if isinstance(error, Exception):  # KeyboardInterrupt and SystemExit must not be delayed.
            wait(active_futures)
        raise
    finally:
        upload_budget.unregister_owner(budget_owner)
