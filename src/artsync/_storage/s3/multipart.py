"""Tracks unfinished multipart uploads. The server bills their upload parts, and object listings do not show them."""

import logging
import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Annotated, Any

from artsync._errors import ArtsyncError, LockTimeoutError, UnavailableError
from artsync._formats.schema import Key, decode_cached, encode_object
from artsync._state import StateCache
from artsync._storage.base import (
    ObjectKind,
)
from artsync._storage.s3.client import S3Client, S3Response
from artsync._storage.s3.intent_log import TOKEN_METADATA_KEY, IntentLog
from artsync._storage.s3.keys import RESERVED_PREFIX, hash_text
from artsync._storage.s3.records import generate_token

_UPLOADS_NAMESPACE = "s3-uploads"
_SWEEPS_NAMESPACE = "s3-sweeps"
_SWEEP_INTERVAL_SECONDS = 86400
_MAX_IDLE_SECONDS = 7 * 86400
_ARTSYNC_KEY_PATTERN = re.compile(rf"\.zip(\.age)?\Z|(^|/){re.escape(RESERVED_PREFIX)}")

log = logging.getLogger(__name__)


@dataclass
class MultipartUpload:
    """The progress of a multipart upload, which is saved locally so that it can be resumed."""

    key: Annotated[str, Key("key")]
    # Only an upload with the same non-empty value resumes this one.
    resume_key: Annotated[str, Key("purpose")]
    token: Annotated[str, Key("token")]
    upload_id: Annotated[str, Key("id")]
    # Maps the number of each uploaded part to its checksum and its ETag.
    uploaded_parts: Annotated[dict[str, list[str]], Key("sent")] = field(default_factory=dict)
    # False if another writer owns the saved progress for this key.
    is_persistent: Annotated[bool, Key("is_noted")] = True

    @property
    def request_parameters(self) -> dict[str, Any]:
        """The boto3 parameters that identify the upload."""
        return {"Key": self.key, "UploadId": self.upload_id}


class MultipartTracker:
    """Creates, resumes and aborts the multipart uploads below `prefix`, and saves their progress in `state`."""

    def __init__(self, client: S3Client, intent_log: IntentLog, prefix: str, state: StateCache) -> None:
        self._client = client
        self._intent_log = intent_log
        self._prefix = prefix
        self._state = state
        self._lock = threading.Lock()

    @contextmanager
    def open_upload(self, key: str, kind: ObjectKind, resume_key: str = "") -> Iterator[MultipartUpload]:
        """Resume the upload to `key`, of `kind`, that has `resume_key`, or create one.

        The upload is kept if the context is interrupted or the server is unavailable, and aborted on any other error.
        """
        with self._lock_saved_upload(key) as (is_lock_held, multipart):
            if multipart and not self._can_resume(multipart, kind, resume_key):
                self._discard_upload(multipart, kind)
                multipart = None
            if not multipart:
                multipart = self._create_upload(key, resume_key, is_persistent=is_lock_held)
            try:
                yield multipart
            except UnavailableError:
                raise
            except Exception:
                with suppress(ArtsyncError):
                    self._discard_upload(multipart, kind)
                raise
            self._delete_progress(multipart)

    def record_part(self, multipart: MultipartUpload, part_number: int, checksum: str, etag: str) -> None:
        """Record that part `part_number` of `multipart` has been uploaded with `checksum` and `etag`."""
        with self._lock:
            multipart.uploaded_parts[str(part_number)] = [checksum, etag]
            self._save_progress(multipart)

    def invalidate_part(self, multipart: MultipartUpload, part_number: int) -> None:
        """Record that part `part_number` of `multipart` must be uploaded again."""
        with self._lock:
            if multipart.uploaded_parts.pop(str(part_number), None):
                self._save_progress(multipart)

    def abort_interrupted_upload(self, key: str, kind: ObjectKind) -> None:
        """Abort the saved upload to `key`, of `kind`, unless its writer is still running."""
        if not self._state.get(_UPLOADS_NAMESPACE, self._client.get_cache_key(key)):
            return
        with self._lock_saved_upload(key) as (_, multipart):
            if multipart:
                self._discard_upload(multipart, kind)

    def get_staging_prefix(self, upload_id: str) -> str:
        """Return the key prefix of the temporary objects from which the parts of `upload_id` are copied."""
        return f"{self._prefix}{RESERVED_PREFIX}staging-{hash_text(upload_id)}-"

    def abort_stale_uploads(self) -> None:
        """Abort uploads that have been idle for a week, since their machine may never return. Runs once a day."""
        now = self._client.clock.now()
        cache_key = self._client.get_cache_key(self._prefix)
        with self._lock:
            last_sweep_time = self._state.get(_SWEEPS_NAMESPACE, cache_key).get("time", 0)
            if abs(now - last_sweep_time) < _SWEEP_INTERVAL_SECONDS:
                return
            self._state.put(_SWEEPS_NAMESPACE, cache_key, {"time": now})
        try:
            # Finish the listing first, because an abort could invalidate a page marker.
            for listed_upload in list(self._client.list_uploads(self._prefix)):
                if _ARTSYNC_KEY_PATTERN.search(listed_upload["Key"]) and self._is_stale(listed_upload, now):
                    self._abort_upload(listed_upload["Key"], listed_upload["UploadId"])
        except ArtsyncError as error:
            log.warning("Abandoned uploads may still use space. %s", error)

    def _is_stale(self, listed_upload: S3Response, now: float) -> bool:
        """Return whether `listed_upload` has a timestamp, and all its timestamps are _MAX_IDLE_SECONDS before `now`."""
        cutoff_time = now - _MAX_IDLE_SECONDS
        timestamps: list[float] = []
        if "Initiated" in listed_upload:
            timestamps.append(listed_upload["Initiated"].timestamp())
        parameters = {"Key": listed_upload["Key"], "UploadId": listed_upload["UploadId"]}
        while max(timestamps, default=0) < cutoff_time:
            page = self._client.try_request("list_parts", **parameters)
            if not page:
                break
            timestamps += [upload_part["LastModified"].timestamp() for upload_part in page.get("Parts", [])]
            if not page.get("IsTruncated"):
                break
            parameters["PartNumberMarker"] = page["NextPartNumberMarker"]
        return max(timestamps, default=now) < cutoff_time

    @contextmanager
    def _lock_saved_upload(self, key: str) -> Iterator[tuple[bool, MultipartUpload | None]]:
        """Yield whether the lock for `key` was acquired, and if so, any upload that an interrupted writer saved."""
        cache_key = self._client.get_cache_key(key)
        with ExitStack() as stack:
            try:
                stack.enter_context(self._state.lock(f"{_UPLOADS_NAMESPACE} {cache_key}", key, 0))
            except LockTimeoutError:
                is_lock_held = False
                cache_entry = {}
            else:
                is_lock_held = True
                cache_entry = self._state.get(_UPLOADS_NAMESPACE, cache_key)
            yield is_lock_held, decode_cached(MultipartUpload, cache_entry)

    def _create_upload(self, key: str, resume_key: str, is_persistent: bool) -> MultipartUpload:
        token = generate_token()
        response = self._client.request("create_multipart_upload", Key=key, Metadata={TOKEN_METADATA_KEY: token})
        multipart = MultipartUpload(key, resume_key, token, response["UploadId"], is_persistent=is_persistent)
        with self._lock:
            self._save_progress(multipart)
        return multipart

    def _can_resume(self, multipart: MultipartUpload, kind: ObjectKind, resume_key: str) -> bool:
        if not resume_key or multipart.resume_key != resume_key:
            return False
        self._intent_log.resolve_pending(multipart.key, kind)
        response = self._client.try_request("list_parts", **multipart.request_parameters, MaxParts=1)
        return bool(response and response.get("Parts"))

    def _discard_upload(self, multipart: MultipartUpload, kind: ObjectKind) -> None:
        # The write may already be in the intent log, and another machine may be completing it.
        self._intent_log.resolve_pending(multipart.key, kind)
        self._abort_upload(multipart.key, multipart.upload_id)
        self._delete_progress(multipart)

    def _abort_upload(self, key: str, upload_id: str) -> None:
        self._client.try_request("abort_multipart_upload", Key=key, UploadId=upload_id)
        for staging_object in self._client.list_objects(self.get_staging_prefix(upload_id)):
            self._client.try_request("delete_object", Key=staging_object["Key"])

    def _save_progress(self, multipart: MultipartUpload) -> None:
        if multipart.is_persistent:
            self._state.put(_UPLOADS_NAMESPACE, self._client.get_cache_key(multipart.key), encode_object(multipart))

    def _delete_progress(self, multipart: MultipartUpload) -> None:
        if multipart.is_persistent:
            self._state.delete(_UPLOADS_NAMESPACE, self._client.get_cache_key(multipart.key))
