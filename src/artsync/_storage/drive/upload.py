"""Drive's resumable upload protocol, for a replayable stream of unknown length.

Every request stalls the link for a round trip, so a chunk has all the bytes that are buffered. Before it is sent, MD5s
of the stream's prefixes are saved. After a kill or an error, the stream is replayed and compared with them.

The saved session has the keys "key", "started", "url", "marks" (the prefix MD5s) and, after an error, "failures".
"""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass

from artsync._disk import BlockStream
from artsync._errors import ArtsyncError, AuthenticationRequiredError, ConflictError
from artsync._state import StateCache, StateEntry
from artsync._storage.base import UploadRequest
from artsync._storage.drive.client import UPLOAD_TIMEOUT_FACTOR, DriveClient, Resource, parse_response
from artsync._storage.drive.errors import Backoff, DriveTransientError, NoResponseError, RequestRejectedError
from artsync._storage.drive.lease import FileLease
from artsync._storage.drive.properties import (
    FALLBACK_COPY_NAME,
    SNAPSHOT_NAME,
    VERIFIED_NAME,
    PropertyChanges,
    scope_keys,
)
from artsync._storage.drive.transport import StreamingBody
from artsync._storage.drive.upload_buffer import MAX_BUFFER_BYTES, MAX_BUFFER_COUNT, MIN_BUFFER_BYTES, UploadBuffer
from artsync._storage.rate_limiter import throttle_block
from artsync._storage.transfer_limits import ConnectionLimiter

# Every chunk but the last is a multiple of this.
CHUNK_ALIGNMENT_BYTES = 2**18
# The most that Google advises for an upload in one request.
MAX_SINGLE_REQUEST_BYTES = 5_000_000
# The most upload time that a kill or an error can cost.
_MAX_CHUNK_SECONDS = 20
_MIN_CHUNK_BYTES = MIN_BUFFER_BYTES // 2
# The limit before the link's speed is known.
_MAX_FIRST_CHUNK_BYTES = 64 * CHUNK_ALIGNMENT_BYTES
# An update ends with a short chunk, so that the last checks run just before the old content is replaced.
_MAX_LAST_UPDATE_CHUNK_BYTES = 4 * CHUNK_ALIGNMENT_BYTES

_MAX_SESSION_STARTS = 4
# A session is not resumed after this many consecutive pushes have failed without progress.
_MAX_FAILED_PUSHES = 2
# A session that has sent fewer bytes than this is abandoned after _EARLY_RESTART_ATTEMPTS failed status queries.
_EARLY_RESTART_THRESHOLD_BYTES = 256 * 2**20
_EARLY_RESTART_ATTEMPTS = 3
# Drive keeps a session for a week.
_MAX_SESSION_AGE_SECONDS = 6 * 86400
# A part that takes longer to generate is waiting for a disk or a download, not for the CPU.
_STREAM_LOCK_TIMEOUT_SECONDS = 0.25
_STATE_KIND = "uploads"

# Further uploads wait for a slot, and use no memory meanwhile.
_buffer_slots = threading.Semaphore(MAX_BUFFER_COUNT)
_stream_lock = threading.Lock()

log = logging.getLogger(__name__)

# The count of bytes that Drive has stored, or the file once the upload is complete.
_UploadStatus = int | Resource
# Takes the content's MD5 and the content, and creates the file.
SingleRequestUploader = Callable[[str, StreamingBody], Resource]


class _RestartUploadError(Exception):
    """The upload needs a new session."""


class _SessionStuckError(_RestartUploadError):
    """Drive does not report the session's status. That may be an outage, so it stays saved until a new one starts."""


def is_large_part(upload: UploadRequest) -> bool:
    """Return whether `upload` is a part whose session starts at once, even if it might compress into one request."""
    return upload.is_batched and upload.estimated_bytes > MIN_BUFFER_BYTES


def _serialize_stream(stream: BlockStream) -> BlockStream:
    """Generate one small part at a time. Each is sent only when complete, so interleaving would delay them all."""
    has_lock = _stream_lock.acquire(timeout=_STREAM_LOCK_TIMEOUT_SECONDS)
    try:
        yield from stream
    finally:
        if has_lock:
            _stream_lock.release()


def _build_fallback_changes(upload: UploadRequest) -> PropertyChanges:
    """Return the properties that let any client fall back on the verified content that `upload` replaces."""
    replaced = upload.replaced_object
    if not replaced or replaced.etag != replaced.verified_checksum:
        return {}
    values = {VERIFIED_NAME: replaced.etag}
    if upload.fallback_copy:
        values[FALLBACK_COPY_NAME] = upload.fallback_copy.id
    if replaced.is_snapshot:
        values[SNAPSHOT_NAME] = "1"
    return scope_keys(replaced.etag, values)


@dataclass
class ResumableUploader:
    """Sends the content of one upload."""

    client: DriveClient
    state: StateCache
    upload: UploadRequest
    connections: ConnectionLimiter
    limit_rate: int
    get_file_id: Callable[[], str]
    # Takes the content's MD5, or "" if that is not known yet, and returns the session's URL.
    start_session: Callable[[str], str]
    # Takes the content's size so far, and raises if it exceeds the quota.
    check_size: Callable[[int], None]
    # Set for an update.
    lease: FileLease | None = None
    # Set for a new file that may be small.
    upload_in_single_request: SingleRequestUploader | None = None

    def __post_init__(self) -> None:
        self._clock = self.client.clock
        self._backoff = Backoff(self._clock)
        self._session: StateEntry = {}
        # The chunk size that the link's speed allows.
        self._target_chunk_bytes = _MAX_FIRST_CHUNK_BYTES
        if self.limit_rate:
            self._target_chunk_bytes = min(_MAX_FIRST_CHUNK_BYTES, self.limit_rate * _MAX_CHUNK_SECONDS)
        # Halved after each failed chunk.
        self._max_chunk_bytes = MAX_BUFFER_BYTES
        # The stream's MD5, once its last chunk may have been sent.
        self._committing_md5 = ""
        self._was_session_stuck = False
        self._was_last_chunk_rejected = False

    def send_content(self) -> tuple[Resource, str]:
        """Upload the stream, and return the file as Drive reports it and the MD5 of the bytes sent."""
        with _buffer_slots:
            try:
                file, md5 = self._send_with_restarts()
            except ArtsyncError as error:
                if self._was_last_chunk_rejected and not isinstance(error, AuthenticationRequiredError):
                    self._session["failures"] = self._session.get("failures", 0) + 1
                    self._save_session()
                raise
            self._delete_saved_session()
            return file, md5

    def _send_with_restarts(self) -> tuple[Resource, str]:
        start_count = 0
        while True:
            stream = self.upload.open_stream()
            if self.upload_in_single_request and self.upload.is_batched:
                stream = _serialize_stream(stream)
            try:
                with closing(UploadBuffer(stream, max(self.upload.max_buffered_bytes, MIN_BUFFER_BYTES))) as buffer:
                    if file := self._send_buffer(buffer):
                        return file, buffer.get_md5()
            except _RestartUploadError as error:
                self._abandon_session(error)
                if file := self._find_committed_file():
                    return file, self._committing_md5
                start_count += 1
                if start_count >= _MAX_SESSION_STARTS:
                    message = f"The upload of {self.upload.name} failed {start_count} times: {error}"
                    raise ArtsyncError(message) from None
                reason = str(error)
                if isinstance(error, _SessionStuckError):
                    # A stuck session repeats its old error, such as "Drive is full", which may no longer be true.
                    reason = "Drive does not say how far it had got."
                log.info("Starting the upload of %s again: %s", self.upload.name, reason)
            buffer.join_thread()  # Two streams must not share open files.

    def _abandon_session(self, error: _RestartUploadError) -> None:
        self._session = {}
        self._was_last_chunk_rejected = False
        if isinstance(error, _SessionStuckError):
            self._was_session_stuck = True
            self._backoff.reset()
        else:
            self._delete_saved_session()

    def _find_committed_file(self) -> Resource | None:
        """Return the file if the last chunk was stored although its request failed."""
        if not self._committing_md5:
            return None
        file = self.client.get_file_or_none(self.get_file_id())
        if file and file.get("md5Checksum") == self._committing_md5:
            return file
        return None

    def _build_session_key(self) -> str:
        replaced = self.upload.replaced_object
        replaced_content = (replaced.id, replaced.etag) if replaced else None
        key = f"{self.upload.resume_key}:{self.upload.is_snapshot}:{replaced_content}"
        if self.upload.metadata:
            key += f":{sorted(self.upload.metadata.items())}"
        return key

    def _load_saved_session(self) -> StateEntry:
        """Return the saved session if it can be resumed, or else an empty one."""
        session = self.state.get(_STATE_KIND, self.get_file_id())
        if self._was_session_stuck or session.get("key") != self._build_session_key():
            return {}
        if self._clock.now() - session["started"] >= _MAX_SESSION_AGE_SECONDS:
            return {}
        if session.get("failures", 0) >= _MAX_FAILED_PUSHES:
            return {}
        return session

    def _save_session(self) -> None:
        self.state.put(_STATE_KIND, self.get_file_id(), self._session)

    def _delete_saved_session(self) -> None:
        self.state.delete(_STATE_KIND, self.get_file_id())

    def _send_buffer(self, buffer: UploadBuffer) -> Resource | None:
        """Return the complete file, or None if Drive needs bytes that `buffer` has evicted."""
        if not self._session:
            self._session = self._load_saved_session()
        if self._session:
            return self._send_chunks(buffer, self._resume_session(buffer))
        if self.upload_in_single_request and not self._committing_md5:
            # Drive discards an incomplete alignment unit, so a file of that size gains nothing from a session.
            max_bytes = (
                min(MAX_SINGLE_REQUEST_BYTES, self._target_chunk_bytes)
                if self.upload.is_batched
                else CHUNK_ALIGNMENT_BYTES
            )
            if buffer.wait_past(max_bytes).size_bytes <= max_bytes:
                return self._send_single_request(buffer, self.upload_in_single_request)
        self._open_session(buffer)
        return self._send_chunks(buffer, 0)

    def _send_single_request(self, buffer: UploadBuffer, create_file: SingleRequestUploader) -> Resource:
        """Save a round trip with a request that cannot be resumed. After an error, the upload uses a session."""
        md5 = buffer.get_md5()
        self.upload.before_commit(md5)
        self._committing_md5 = md5
        try:
            return create_file(md5, self._build_body(buffer, 0, buffer.end_offset, is_last=True))
        except DriveTransientError as error:
            self._backoff.wait_or_raise(error)
            raise _RestartUploadError(error) from None
        except RequestRejectedError as error:
            raise _RestartUploadError(error) from None

    def _open_session(self, buffer: UploadBuffer) -> None:
        md5 = ""
        if not is_large_part(self.upload) and buffer.wait_past(_MIN_CHUNK_BYTES).is_complete:
            md5 = buffer.get_md5()
        url = self.start_session(md5)
        self._session = {"key": self._build_session_key(), "started": self._clock.now(), "url": url, "marks": {}}

    def _resume_session(self, buffer: UploadBuffer) -> _UploadStatus:
        status = self._query_status()
        offset = status if isinstance(status, int) else int(status.get("size", 0))
        is_same_stream = offset == 0 or buffer.skip_to(offset, self._session["marks"])
        if isinstance(status, int):
            if not is_same_stream:
                raise _RestartUploadError("the run is not as it was.")
            log.debug("Resuming %s at byte %d", self.upload.name, offset)
        elif is_same_stream and buffer.wait_past(offset).is_complete:
            self.upload.before_commit(buffer.get_md5())
        else:
            self._delete_saved_session()
            raise ConflictError(f"An earlier upload of {self.upload.name} has only now been completed. Try again.")
        return status

    def _send_chunks(self, buffer: UploadBuffer, status: _UploadStatus) -> Resource | None:
        max_stored_bytes = 0
        while isinstance(status, int):
            offset = status
            if offset < buffer.start_offset:
                return None
            buffer.release_before(offset)
            try:
                status = self._send_chunk(buffer, offset)
                if status == offset:
                    message = "Drive kept nothing of a chunk"
                    raise DriveTransientError(message, ArtsyncError(f"{message}, again and again. Try later."))
            except DriveTransientError as error:
                # From now on, chunks are smaller and stay in the buffer until Drive confirms them.
                self._max_chunk_bytes = max(self._max_chunk_bytes // 2, MIN_BUFFER_BYTES)
                buffer.release_before(offset)
                self._backoff.wait_or_raise(error)
                status = self._query_status()
            if isinstance(status, int) and status > max(offset, max_stored_bytes):
                max_stored_bytes = status
                self._session.pop("failures", None)
                self._backoff.reset()
        return status

    def _send_chunk(self, buffer: UploadBuffer, start: int) -> _UploadStatus:
        end, is_last = self._choose_chunk_end(buffer, start)
        if is_last and (committed_file := self._prepare_commit(buffer.get_md5())):
            return committed_file
        saved_md5s = {offset: md5 for offset, md5 in self._session["marks"].items() if int(offset) >= start}
        self._session["marks"] = saved_md5s | buffer.get_prefix_md5s(start, end)
        self._save_session()

        byte_range = f"{start}-{end - 1}" if end > start else "*"
        total_size = end if is_last else "*"
        with self.connections.acquire_connection():
            start_time = self._clock.monotonic()
            self._was_last_chunk_rejected = False
            try:
                status = self._put_range(f"{byte_range}/{total_size}", self._build_body(buffer, start, end, is_last))
            except (DriveTransientError, ArtsyncError) as error:
                self._was_last_chunk_rejected = not isinstance(error, NoResponseError)
                raise
        bytes_per_second = (end - start) / max(self._clock.monotonic() - start_time, 1e-3)
        if self.limit_rate:
            bytes_per_second = min(bytes_per_second, self.limit_rate)
        self._target_chunk_bytes = int(bytes_per_second * _MAX_CHUNK_SECONDS)
        return status

    def _choose_chunk_end(self, buffer: UploadBuffer, start: int) -> tuple[int, bool]:
        """Wait for enough bytes after `start`, and return the chunk's end and whether it is the last."""
        max_bytes = max(_align_down(min(self._target_chunk_bytes, self._max_chunk_bytes)), CHUNK_ALIGNMENT_BYTES)
        progress = buffer.wait_past(start + min(max_bytes, _MIN_CHUNK_BYTES))
        self.check_size(progress.size_bytes)
        available_bytes = progress.size_bytes - start
        max_last_bytes = min(max_bytes, _MAX_LAST_UPDATE_CHUNK_BYTES) if self.upload.replaced_object else max_bytes
        if progress.is_complete and available_bytes <= max_last_bytes:
            return progress.size_bytes, True
        # At least one byte remains for the last chunk.
        return start + min(max_bytes, _align_down(available_bytes - 1)), False

    def _prepare_commit(self, md5: str) -> Resource | None:
        """Run the checks before the last chunk. Returns the file if an earlier attempt has committed `md5`."""
        if self.lease:
            scoped_values = {SNAPSHOT_NAME: "1"} if self.upload.is_snapshot else {}
            scoped_values.update(self.upload.metadata)
            fallback_changes = _build_fallback_changes(self.upload)
            may_be_committed = bool(self._committing_md5)
            if file := self.lease.acquire_for_upload(md5, scoped_values, fallback_changes, may_be_committed):
                return file
        self.upload.before_commit(md5)
        self._committing_md5 = md5
        return None

    def _build_body(self, buffer: UploadBuffer, start: int, end: int, is_last: bool) -> StreamingBody:
        def iterate_blocks() -> Iterator[memoryview]:
            offset = start
            for segment in buffer.read_range(start, end):
                for block in throttle_block(segment, self.limit_rate, self._clock):
                    if is_last and self.lease and offset + len(block) == end:
                        self.lease.check_not_expired()
                    yield block
                    offset += len(block)
                    self.upload.on_progress(offset, len(block))
                has_chunk_failed = self._max_chunk_bytes != MAX_BUFFER_BYTES
                if not has_chunk_failed:
                    buffer.release_before(offset, evict_lazily=True)

        return StreamingBody(iterate_blocks(), end - start)

    def _query_status(self) -> _UploadStatus:
        """Return the session's status, or raise _SessionStuckError if a new session is more likely to succeed.

        A session that met a full Drive or a 503 can repeat that error for its whole week, while new sessions work.
        """
        sent_bytes = max(map(int, self._session["marks"]), default=0)
        is_restart_cheap = sent_bytes < _EARLY_RESTART_THRESHOLD_BYTES
        attempt_count = 0
        while True:
            attempt_count += 1
            try:
                return self._put_range("*/*", None)
            except NoResponseError as error:
                self._backoff.wait_or_raise(error)
            except DriveTransientError as error:
                is_restart_due = is_restart_cheap and attempt_count >= _EARLY_RESTART_ATTEMPTS
                if is_restart_due and self._may_restart(error.final_error):
                    raise _SessionStuckError(error) from None
                try:
                    self._backoff.wait_or_raise(error)
                except ArtsyncError as final_error:
                    if self._may_restart(final_error):
                        raise _SessionStuckError(error) from None
                    raise
            except ArtsyncError as error:
                if self._may_restart(error):
                    raise _SessionStuckError(error) from None
                raise

    def _may_restart(self, error: ArtsyncError) -> bool:
        return not self._was_session_stuck and not isinstance(error, AuthenticationRequiredError)

    def _put_range(self, content_range: str, body: StreamingBody | None) -> _UploadStatus:
        headers = {"Content-Range": f"bytes {content_range}"}
        try:
            response = self.client.transport.send_request(
                "PUT", self._session["url"], body or b"", headers, timeout_factor=UPLOAD_TIMEOUT_FACTOR
            )
        except RequestRejectedError as error:
            raise _RestartUploadError(error) from None
        if response.status_code != 308:
            return parse_response(response.content)
        self._session["url"] = response.headers.get("Location", self._session["url"])
        if "Range" not in response.headers:
            return 0
        last_stored_offset = int(response.headers["Range"].rpartition("-")[2])
        return last_stored_offset + 1


def _align_down(size_bytes: int) -> int:
    return size_bytes // CHUNK_ALIGNMENT_BYTES * CHUNK_ALIGNMENT_BYTES
