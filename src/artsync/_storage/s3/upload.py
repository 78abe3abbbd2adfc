"""Uploads a stream of unknown length as equal-sized upload parts, concurrently. The server verifies each MD5."""

import io
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from artsync._concurrency import run_in_background
from artsync._errors import ConflictError, OperationCancelled
from artsync._storage.base import CorruptUploadError, ObjectKind, UploadRequest
from artsync._storage.rate_limiter import wait_for_bandwidth
from artsync._storage.s3.buffers import CHECKSUM_BLOCK_BYTES, combine_block_md5s, compute_block_md5s, map_buffers
from artsync._storage.s3.client import S3Client, compute_md5, format_content_md5
from artsync._storage.s3.encryption import is_kms_encrypted
from artsync._storage.s3.multipart import MultipartTracker, MultipartUpload
from artsync._storage.transfer_limits import get_connection_limiter

MAX_UPLOAD_PARTS = 10_000
BUFFERS_PER_LARGE_PART = 128  # 1 GiB.
_BUFFER_SIZES = (
    CHECKSUM_BLOCK_BYTES,
    2 * CHECKSUM_BLOCK_BYTES,
    4 * CHECKSUM_BLOCK_BYTES,
)  # Too few larger buffers would fit in memory.
_SIZE_ESTIMATE_MARGIN = 1.1
_MAX_CONCURRENT_COPIES = 4
_MIN_BUFFER_COUNT = 2
_EXTRA_BUFFER_COUNT = 4  # Connections that share a link tend to finish together.


class MultipartLayout(NamedTuple):
    """The size of each buffer in bytes, and the number of buffers in an upload part."""

    buffer_bytes: int
    buffers_per_part: int = 1

    def format_resume_key(self, upload_key: str) -> str:
        """Return the value under which an upload with `upload_key` is saved. The format is that of the state cache."""
        if not upload_key:
            return ""
        return f"{upload_key} Shape(piece={self.buffer_bytes}, pieces_a_part={self.buffers_per_part})"


def choose_layout(estimated_bytes: float) -> MultipartLayout:
    """Return the layout with the smallest upload parts that keeps `estimated_bytes` within MAX_UPLOAD_PARTS."""
    for buffer_bytes in _BUFFER_SIZES:
        if estimated_bytes * _SIZE_ESTIMATE_MARGIN <= buffer_bytes * MAX_UPLOAD_PARTS:
            return MultipartLayout(buffer_bytes)
    return MultipartLayout(CHECKSUM_BLOCK_BYTES, BUFFERS_PER_LARGE_PART)


class TooManyPartsError(Exception):
    """The stream needs more than MAX_UPLOAD_PARTS upload parts in the chosen layout."""


class UploadedParts(NamedTuple):
    """One or more consecutive upload parts that the server has received."""

    size: int
    block_md5s: list[str]
    etags: list[str]

    @property
    def checksum(self) -> str:
        """The checksum of their content."""
        return combine_block_md5s(self.block_md5s)


class StreamUploader:
    """Performs one attempt at sending the stream of `upload`."""

    def __init__(
        self,
        client: S3Client,
        tracker: MultipartTracker,
        upload: UploadRequest,
        transfers: int,
        limit_rate: int,
        server_verifies_md5: bool,
    ) -> None:
        self.needs_read_back = False  # Neither the server nor an ETag has verified some of the bytes.
        self._client = client
        self._tracker = tracker
        self._upload = upload
        self._transfers = transfers
        self._limit_rate = limit_rate
        self._server_verifies_md5 = server_verifies_md5
        self._position = 0
        self._failure_event = threading.Event()
        self._progress_lock = threading.Lock()

    def send_buffer(self, operation: str, buffer: memoryview, md5: str, **parameters: Any) -> str:
        """Call `operation` with `parameters` and the body `buffer`, whose digest is `md5`. Return the ETag."""
        reported_bytes = 0

        def on_read(end_offset: int, block: memoryview) -> None:
            nonlocal reported_bytes
            if self._failure_event.is_set():
                raise OperationCancelled
            wait_for_bandwidth(block, self._limit_rate, self._client.clock)
            new_bytes = max(end_offset - reported_bytes, 0)  # A retry reads the same bytes again.
            self._report_progress(new_bytes, len(block))
            reported_bytes += new_bytes

        create_body = partial(_BufferReader, buffer, on_read)
        with get_connection_limiter(self._transfers).acquire_connection():
            response = self._client.request(operation, create_body, ContentMD5=format_content_md5(md5), **parameters)
        etag = str(response["ETag"])
        if not self._server_verifies_md5:
            if is_kms_encrypted(response):
                self.needs_read_back = True
            elif etag.strip('"') != md5:
                raise CorruptUploadError(self._client.format_url(parameters["Key"]), etag.strip('"'))
        return etag

    def send_parts(
        self, multipart: MultipartUpload, buffers: Iterator[memoryview], layout: MultipartLayout
    ) -> UploadedParts:
        """Send `buffers` as the upload parts of `multipart` in `layout`, skipping those that it already has."""
        if layout.buffers_per_part > 1:
            return self._send_large_parts(multipart, buffers, layout)
        max_buffer_count = min(
            self._transfers + _EXTRA_BUFFER_COUNT, self._upload.max_buffered_bytes / layout.buffer_bytes
        )
        max_concurrency = max(_MIN_BUFFER_COUNT, int(max_buffer_count))
        send_part = partial(self._send_part, multipart)
        return _concatenate_parts(map_buffers(send_part, buffers, max_concurrency, self._failure_event))

    def _send_part(self, multipart: MultipartUpload, part_number: int, buffer: memoryview) -> UploadedParts:
        if part_number > MAX_UPLOAD_PARTS:
            raise TooManyPartsError
        block_md5s = compute_block_md5s(buffer)
        checksum = combine_block_md5s(block_md5s)
        saved_checksum, etag = multipart.uploaded_parts.get(str(part_number), ("", ""))
        if saved_checksum == checksum:
            self._report_skipped(len(buffer))
        else:
            self._tracker.invalidate_part(multipart, part_number)
            md5 = block_md5s[0] if len(block_md5s) == 1 else compute_md5(buffer)
            etag = self.send_buffer("upload_part", buffer, md5, **multipart.request_parameters, PartNumber=part_number)
            self._tracker.record_part(multipart, part_number, checksum, etag)
        return UploadedParts(len(buffer), block_md5s, [etag])

    def _send_large_parts(
        self, multipart: MultipartUpload, buffers: Iterator[memoryview], layout: MultipartLayout
    ) -> UploadedParts:
        """Send upload parts that do not fit in memory. Each becomes a staging object, which the server then copies."""
        futures: list[Future[UploadedParts]] = []
        for part_number, first_buffer in enumerate(buffers, 1):
            part_buffers = chain([first_buffer], islice(buffers, layout.buffers_per_part - 1))
            if str(part_number) in multipart.uploaded_parts:
                future: Future[UploadedParts] = Future()
                future.set_result(self._skip_large_part(multipart, part_number, part_buffers))
                futures.append(future)
                continue
            staging_key = f"{self._tracker.get_staging_prefix(multipart.upload_id)}{part_number}"
            with self._tracker.open_upload(staging_key, ObjectKind.HEAD, "staging") as staging_upload:
                staged_parts = self.send_parts(staging_upload, part_buffers, MultipartLayout(layout.buffer_bytes))
                self._client.complete_upload(staging_key, staging_upload.upload_id, staged_parts.etags)
            copy_part = partial(self._copy_staging_object, multipart, part_number, staging_key, staged_parts)
            futures.append(run_in_background(copy_part))
            if len(futures) >= _MAX_CONCURRENT_COPIES:
                futures[-_MAX_CONCURRENT_COPIES].result()
        return _concatenate_parts(future.result() for future in futures)

    def _skip_large_part(
        self, multipart: MultipartUpload, part_number: int, buffers: Iterable[memoryview]
    ) -> UploadedParts:
        """Consume `buffers`, and check that they match the part that an earlier attempt uploaded."""
        saved_checksum, etag = multipart.uploaded_parts[str(part_number)]
        size_bytes = 0
        block_md5s = []
        for buffer in buffers:
            size_bytes += len(buffer)
            block_md5s += compute_block_md5s(buffer)
        if combine_block_md5s(block_md5s) != saved_checksum:
            raise ConflictError(f"{self._upload.name} has changed since its upload was interrupted. Try again.")
        self._report_skipped(size_bytes)
        return UploadedParts(size_bytes, block_md5s, [etag])

    def _copy_staging_object(
        self, multipart: MultipartUpload, part_number: int, staging_key: str, staged_parts: UploadedParts
    ) -> UploadedParts:
        source = {"Bucket": self._client.bucket, "Key": staging_key}
        response = self._client.request(
            "upload_part_copy", **multipart.request_parameters, PartNumber=part_number, CopySource=source
        )
        self._client.try_request("delete_object", Key=staging_key)
        etag = response["CopyPartResult"]["ETag"]
        self._tracker.record_part(multipart, part_number, staged_parts.checksum, etag)
        return staged_parts._replace(etags=[etag])

    def _report_skipped(self, size_bytes: int) -> None:
        """Account for `size_bytes` that an earlier attempt uploaded."""
        if not self._server_verifies_md5:
            self.needs_read_back = True
        self._report_progress(size_bytes, 0)

    def _report_progress(self, new_bytes: int, sent_bytes: int) -> None:
        with self._progress_lock:
            self._position += new_bytes
            self._upload.on_progress(self._position, sent_bytes)


def _concatenate_parts(results: Iterable[UploadedParts]) -> UploadedParts:
    size_bytes = 0
    block_md5s = []
    etags = []
    for result in results:
        size_bytes += result.size
        block_md5s += result.block_md5s
        etags += result.etags
    return UploadedParts(size_bytes, block_md5s, etags)


class _BufferReader(io.RawIOBase):
    """A file view of `buffer` that does not copy it. `on_read` receives each block's end offset and content."""

    def __init__(self, buffer: memoryview, on_read: Callable[[int, memoryview], None]) -> None:
        self._buffer = buffer
        self._on_read = on_read
        self._position = 0

    def read(self, size: int = -1) -> bytes:
        end = self._position + size if size >= 0 else None
        block = self._buffer[self._position : end]
        self._position += len(block)
        self._on_read(self._position, block)
        return bytes(block)

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: len(self._buffer)}
        self._position = origins[whence] + offset
        return self._position
