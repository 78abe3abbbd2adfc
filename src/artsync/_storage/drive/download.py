"""Downloads byte ranges."""

import threading
from collections import deque
from contextlib import closing

from artsync._concurrency import run_in_background
from artsync._disk import BlockStream
from artsync._errors import ArtsyncError, ConflictError
from artsync._storage.base import ObjectInfo
from artsync._storage.drive.client import READ_BURST_SIZE, DriveClient
from artsync._storage.drive.errors import Backoff, DriveTransientError, FlaggedFileError, RequestRejectedError
from artsync._storage.drive.revisions import is_drive_revision
from artsync._storage.drive.transport import translate_network_errors
from artsync._storage.rate_limiter import RateLimiter, throttle_blocks
from artsync._storage.transfer_limits import MIB, POLL_INTERVAL_SECONDS, ConnectionLimiter

# Drive's quota allows a user 27.
_DOWNLOADS_PER_SECOND = 25
_BLOCK_BYTES = 2**18
# A shorter range is downloaded in full before its first block is returned.
_READ_AHEAD_THRESHOLD_BYTES = 4 * MIB
_MAX_QUEUED_BLOCKS = 32


class Downloader:
    """Reads byte ranges within the limits of `connections` and `limit_rate`."""

    def __init__(
        self, client: DriveClient, connections: ConnectionLimiter, limit_rate: int, allow_flagged: bool
    ) -> None:
        self._client = client
        self._connections = connections
        self._limit_rate = limit_rate
        self._allow_flagged = allow_flagged
        self._request_limiter = RateLimiter(_DOWNLOADS_PER_SECOND, READ_BURST_SIZE)
        self._flagged_ids: set[str] = set()

    def read_range(self, info: ObjectInfo, start: int, end: int) -> BlockStream:
        """Yield the bytes of `info` from `start` up to `end`."""
        if self._connections.is_held_by_current_thread():
            yield from self._download_with_retries(info, start, end)
        elif end - start > _READ_AHEAD_THRESHOLD_BYTES:
            yield from self._read_ahead(info, start, end)
        else:
            with self._connections.acquire_connection():
                blocks = list(self._download_with_retries(info, start, end))
            yield from blocks

    def _read_ahead(self, info: ObjectInfo, start: int, end: int) -> BlockStream:
        """Download in a thread. It gives up its connection while the queue is full and another transfer needs one."""
        queued_blocks: deque[bytes] = deque()
        condition = threading.Condition()
        cancel_event = threading.Event()

        def is_blocked() -> bool:
            return len(queued_blocks) >= _MAX_QUEUED_BLOCKS and not cancel_event.is_set()

        def enqueue_block(block: bytes) -> bool:
            """Queue `block`, and return whether to keep the connection."""
            with condition:
                queued_blocks.append(block)
                condition.notify_all()
                while is_blocked():
                    was_notified = condition.wait(POLL_INTERVAL_SECONDS)
                    if not was_notified and self._connections.has_waiters():
                        return False
            return not cancel_event.is_set()

        def download_blocks() -> None:
            offset = start
            while offset < end and not cancel_event.is_set():
                with (
                    self._connections.acquire_connection(),
                    closing(self._download_with_retries(info, offset, end)) as blocks,
                ):
                    for block in blocks:
                        offset += len(block)
                        if not enqueue_block(block):
                            break
                with condition:
                    condition.wait_for(lambda: not is_blocked())

        def notify_waiters() -> None:
            with condition:
                condition.notify_all()

        download_future = run_in_background(download_blocks)
        download_future.add_done_callback(lambda _: notify_waiters())
        try:
            while True:
                with condition:
                    condition.wait_for(lambda: queued_blocks or download_future.done())
                    if not queued_blocks:
                        download_future.result()
                        return
                    block = queued_blocks.popleft()
                    condition.notify_all()
                yield block
        finally:
            cancel_event.set()
            notify_waiters()

    def _download_with_retries(self, info: ObjectInfo, start: int, end: int) -> BlockStream:
        """Yield the range, and resume an interrupted response at the first missing byte."""
        clock = self._client.clock
        backoff = Backoff(clock)
        offset = start
        while offset < end:
            acknowledge_abuse = info.id in self._flagged_ids
            try:
                with closing(self._request_range(info, offset, end, acknowledge_abuse)) as blocks:
                    for block in throttle_blocks(blocks, self._limit_rate, clock):
                        offset += len(block)
                        backoff.reset()
                        yield block
                if offset < end:
                    final_error = ArtsyncError("Downloads keep ending early. Try later.")
                    raise DriveTransientError("The download ended early", final_error)
            except DriveTransientError as error:
                backoff.wait_or_raise(error)
            except FlaggedFileError as error:
                if acknowledge_abuse or not self._allow_flagged:
                    raise FlaggedFileError(f"Cannot download {info.name}. {error}") from None
                # The first request omits the acknowledgement, because Drive accepts it only from the owner.
                self._flagged_ids.add(info.id)
            except RequestRejectedError as error:
                if error.status in (404, 416):
                    raise _build_conflict_error(info) from None
                raise

    def _request_range(self, info: ObjectInfo, start: int, end: int, acknowledge_abuse: bool) -> BlockStream:
        revision_id = info.revision_id if is_drive_revision(info) else ""
        url = self._client.build_download_url(info.id, revision_id, acknowledge_abuse=acknowledge_abuse)
        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        self._request_limiter.acquire_tokens(1, self._client.clock)
        response = self._client.transport.send_request("GET", url, None, headers, stream=True)
        with response, translate_network_errors():
            total_size = response.headers.get("Content-Range", "").rpartition("/")[2]
            if total_size.isdecimal() and int(total_size) != info.size:
                raise _build_conflict_error(info)
            # With any other status, the server has ignored the range and sends the file from its start.
            offset = start if response.status_code == 206 else 0
            for block in response.iter_content(_BLOCK_BYTES):
                requested_bytes = block[max(start - offset, 0) : max(end - offset, 0)]
                offset += len(block)
                if requested_bytes:
                    yield requested_bytes
                if offset > end:
                    break


def _build_conflict_error(info: ObjectInfo) -> ConflictError:
    return ConflictError(f"{info.name} was replaced or removed on Drive while it was being read. Try again.")
