"""Creates objects, from a stream or by a server-side copy."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import chain
from typing import Any

from artsync._concurrency import map_in_parallel
from artsync._errors import ArtsyncError, UnavailableError
from artsync._storage.base import (
    CorruptUploadError,
    ObjectInfo,
    ObjectKind,
    UploadRequest,
    create_name_conflict_error,
)
from artsync._storage.s3.buffers import CHECKSUM_BLOCK_BYTES, compute_checksum, split_into_buffers
from artsync._storage.s3.capabilities import S3Capabilities
from artsync._storage.s3.catalog import S3Catalog
from artsync._storage.s3.client import S3Client, compute_md5
from artsync._storage.s3.errors import PreconditionFailedError
from artsync._storage.s3.intent_log import MD5_METADATA_KEY, TOKEN_METADATA_KEY, IntentLog
from artsync._storage.s3.multipart import MultipartTracker, MultipartUpload
from artsync._storage.s3.records import (
    FileAttributes,
    KeyState,
    PendingWrite,
    S3Object,
    SidecarRecord,
    create_verified_file,
    generate_token,
)
from artsync._storage.s3.upload import (
    MAX_UPLOAD_PARTS,
    MultipartLayout,
    StreamUploader,
    TooManyPartsError,
    choose_layout,
)
from artsync._storage.transfer_limits import MAX_SHARED_UPLOAD_BUFFER_BYTES, MIB

COPY_PART_BYTES = 256 * MIB

# Each stream needs memory for at least one buffer.
_stream_semaphore = threading.BoundedSemaphore(MAX_SHARED_UPLOAD_BUFFER_BYTES // CHECKSUM_BLOCK_BYTES)


class S3Writer:
    """Transfers content into a multipart upload, and commits it through the intent log."""

    def __init__(
        self,
        client: S3Client,
        capabilities: S3Capabilities,
        intent_log: IntentLog,
        catalog: S3Catalog,
        tracker: MultipartTracker,
        transfers: int,
        limit_rate: int,
    ) -> None:
        self._client = client
        self._capabilities = capabilities
        self._intent_log = intent_log
        self._catalog = catalog
        self._tracker = tracker
        self._transfers = transfers
        self._limit_rate = limit_rate

    def upload_object(self, upload: UploadRequest) -> KeyState:
        """Create or replace the object that `upload` describes."""
        self._capabilities.get_server_capabilities()
        self._tracker.abort_stale_uploads()
        if upload.replaced_object:
            key = self._catalog.get_key(upload.replaced_object.name)
        else:
            key = self._catalog.resolve_new_key(upload.name, upload.kind)
        with _stream_semaphore:
            # The retry is outside the handler, so that the traceback does not keep the first attempt's buffers.
            with suppress(TooManyPartsError):
                return self._upload_stream(upload, key, choose_layout(upload.estimated_bytes))
            return self._upload_stream(upload, key, choose_layout(math.inf))

    def copy_object(self, source: KeyState, target: KeyState, file: FileAttributes) -> KeyState:
        """Copy `source` to the unused key in `target`, with the attributes in `file`."""
        self._capabilities.get_server_capabilities()
        with self._tracker.open_upload(target.key, target.kind) as multipart:
            part_etags = self._copy_parts(source, multipart)
            write = PendingWrite(multipart.token, multipart.upload_id, part_etags, file)
            return self._commit_write(write, target.key, target.kind, None)

    def move_object(
        self, source: KeyState, file: FileAttributes, target: KeyState, check_source: Callable[[KeyState], object]
    ) -> KeyState:
        """Move `source`, which has the attributes in `file`, to `target`. `check_source` raises to prevent it."""
        self._capabilities.get_server_capabilities()
        with self._tracker.open_upload(target.key, target.kind) as multipart:
            part_etags = self._copy_parts(source, multipart)
            write = PendingWrite(multipart.token, multipart.upload_id, part_etags, file, target.object_etag, source.key)
            return _get_written_state(self._intent_log.commit_move(target, write, check_source), write)

    def _upload_stream(self, upload: UploadRequest, key: str, layout: MultipartLayout) -> KeyState:
        verifies_md5 = self._capabilities.get_server_capabilities().verifies_md5
        uploader = StreamUploader(self._client, self._tracker, upload, self._transfers, self._limit_rate, verifies_md5)
        with closing(upload.open_stream()) as stream:
            buffers = split_into_buffers(stream, layout.buffer_bytes)
            # Only this list refers to the first buffer, so that its memory can be freed once it has been sent.
            peeked_buffers = [next(buffers, memoryview(b""))]
            first_buffer_bytes = len(peeked_buffers[0])
            if not first_buffer_bytes:
                url = self._client.format_url(key)
                raise ArtsyncError(f"{url} would be empty, and in a bucket that means removed.")
            if (
                upload.kind.is_part
                and first_buffer_bytes < CHECKSUM_BLOCK_BYTES
                and not upload.metadata
                and not upload.replaced_object
            ):
                key_state = self._put_small_part(uploader, upload, key, peeked_buffers[0])
            else:
                all_buffers = chain(_drain_buffers(peeked_buffers), buffers)
                key_state = self._put_multipart(uploader, upload, key, all_buffers, layout)
        if uploader.needs_read_back:
            self._verify_by_reading(key_state)
        return key_state

    def _put_multipart(
        self,
        uploader: StreamUploader,
        upload: UploadRequest,
        key: str,
        buffers: Iterator[memoryview],
        layout: MultipartLayout,
    ) -> KeyState:
        with self._tracker.open_upload(key, upload.kind, layout.format_resume_key(upload.resume_key)) as multipart:
            uploaded_parts = uploader.send_parts(multipart, buffers, layout)
            checksum = uploaded_parts.checksum
            upload.before_commit(checksum)
            file_id = upload.replaced_object.id if upload.replaced_object else generate_token()
            now = self._client.clock.now()
            file = create_verified_file(
                file_id, uploaded_parts.size, now, checksum, upload.is_snapshot, upload.metadata
            )
            write = PendingWrite(multipart.token, multipart.upload_id, uploaded_parts.etags, file)
            return self._commit_write(write, key, upload.kind, upload.replaced_object)

    def _put_small_part(
        self, uploader: StreamUploader, upload: UploadRequest, key: str, content: memoryview
    ) -> KeyState:
        """Write a part in one request. It needs no record, as it is immutable and its checksum is known in advance."""
        md5 = compute_md5(content)
        token = generate_token()
        upload.before_commit(md5)
        user_metadata = {TOKEN_METADATA_KEY: token, MD5_METADATA_KEY: md5}
        try:
            etag = uploader.send_buffer("put_object", content, md5, Key=key, Metadata=user_metadata, IfNoneMatch="*")
        except PreconditionFailedError:
            key_state = self._intent_log.look_up(key, upload.kind)
            if key_state.has_object_from(token):  # An earlier attempt succeeded, and its response was lost.
                return key_state
            raise create_name_conflict_error(upload.name, self._client.format_url("")) from None
        return KeyState(key, upload.kind, S3Object(etag, len(content), self._client.clock.now(), token, md5))

    def _verify_by_reading(self, key_state: KeyState) -> None:
        """Read `key_state` back. If it differs from what was sent, record that and raise CorruptUploadError."""
        key = key_state.key
        file = key_state.file
        assert file
        actual_checksum = compute_checksum(self._client.read_range(key, file.object_etag, 0, file.size))
        if actual_checksum == file.checksum:
            return
        corrupt_file = replace(file, checksum=actual_checksum, content_version=actual_checksum)

        def build_record(current_state: KeyState) -> SidecarRecord | None:
            if current_state.record.file != file:
                return None
            return replace(current_state.record, file=corrupt_file)

        if key_state.kind.is_part:  # No head refers to it yet.
            self._intent_log.delete_object(key, file.object_etag, allow_unconditional=True)
        else:
            self._intent_log.update_record(key, key_state.kind, build_record)
        raise CorruptUploadError(self._client.format_url(key), actual_checksum)

    def _commit_write(
        self, write: PendingWrite, key: str, kind: ObjectKind, expected_info: ObjectInfo | None
    ) -> KeyState:
        """Commit `write` if `key` still matches `expected_info`. None means that `key` must be unused."""

        def plan_write(key_state: KeyState) -> PendingWrite:
            if expected_info:
                self._catalog.check_unchanged(expected_info, key_state)
            elif key_state.file:
                raise create_name_conflict_error(key, self._client.format_url(""))
            return replace(write, replaced_etag=key_state.object_etag)

        return _get_written_state(self._intent_log.commit_write(key, kind, write.token, plan_write), write)

    def _copy_parts(self, source: KeyState, multipart: MultipartUpload) -> list[str]:
        """Copy `source` into `multipart` on the server, and return the ETags of the upload parts."""
        assert source.s3_object
        size_bytes = source.s3_object.size
        part_bytes = max(COPY_PART_BYTES, math.ceil(size_bytes / MAX_UPLOAD_PARTS))

        def copy_part(start: int) -> str:
            parameters: dict[str, Any] = {
                **multipart.request_parameters,
                "CopySource": {"Bucket": self._client.bucket, "Key": source.key},
                "PartNumber": start // part_bytes + 1,
            }
            if size_bytes > part_bytes:
                end = min(start + part_bytes, size_bytes)
                parameters["CopySourceRange"] = f"bytes={start}-{end - 1}"
            response = self._client.request("upload_part_copy", **parameters)
            return str(response["CopyPartResult"]["ETag"])

        try:
            part_etags = map_in_parallel(
                copy_part, range(0, size_bytes, part_bytes), self._client.clock, self._transfers
            )
        except UnavailableError:
            raise
        except ArtsyncError:
            self._check_copy_source(source)  # Some servers report a deleted source as an invalid argument.
            raise
        self._check_copy_source(source)
        return part_etags

    def _check_copy_source(self, source: KeyState) -> None:
        # CopySourceIfMatch is unusable: some servers ignore it, and others reject it for every multipart object.
        if self._client.request("head_object", Key=source.key)["ETag"] != source.object_etag:
            url = self._client.format_url(source.key)
            raise PreconditionFailedError(f"{url} changed while it was being copied. Try again.")


def _drain_buffers(buffers: list[memoryview]) -> Iterator[memoryview]:
    """Remove and yield each of `buffers`, so that the list does not keep their memory."""
    while buffers:
        yield buffers.pop()


def _get_written_state(current_state: KeyState, write: PendingWrite) -> KeyState:
    """Return the state that `write` produced. If another writer has replaced it, the next lookup detects that."""
    etag = f'"{write.token}"'  # A placeholder that matches no object.
    if current_state.has_object_from(write.token):
        etag = current_state.object_etag
    file = replace(write.file, object_etag=etag)
    s3_object = S3Object(etag, file.size, file.modified_time, write.token)
    return KeyState(current_state.key, current_state.kind, s3_object, SidecarRecord(file))
