"""A write-ahead log that makes each change to a file atomic across machines, without locks or leases.

A change is committed by a conditional write of the file's sidecar record. If the object must change too, the record
holds the change as pending. Any machine that finds a pending change completes it first, so a killed process blocks
nobody. Completion is idempotent: an upload can be completed only once, and a deletion specifies the ETag to delete.

Rolling back a pending write is the exception. An abort can return while another machine's CompleteMultipartUpload is in
flight, so the record is rolled back only after the upload has left the listing and the object is seen to be unchanged.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from artsync._errors import ArtsyncError, ConflictError, InsufficientSpaceError, LockTimeoutError, UnavailableError
from artsync._retry import RetryPolicy, retry_on_conflict
from artsync._state import StateCache
from artsync._storage.base import (
    ObjectKind,
)
from artsync._storage.s3.capabilities import S3Capabilities
from artsync._storage.s3.client import S3Client
from artsync._storage.s3.encryption import is_kms_encrypted
from artsync._storage.s3.errors import AccessDeniedError, ChecksumMismatchError
from artsync._storage.s3.keys import get_record_key
from artsync._storage.s3.records import KeyState, PendingDelete, PendingWrite, S3Object, SidecarRecord, decode_record
from artsync._storage.s3.storage_classes import parse_cold_storage

# Keys in an object's S3 user metadata.
TOKEN_METADATA_KEY = "artsync-token"
MD5_METADATA_KEY = "artsync-md5"

_CACHE_NAMESPACE = "s3-records"
_MAX_HISTORY_LENGTH = 16  # Of a record's completed tokens, and of its moved keys.
_POLL_INTERVAL_SECONDS = 0.05
_MAX_POLL_INTERVAL_SECONDS = 2
# The writer of a pending change gets this many polls to complete it, and more for a large upload.
_MIN_GRACE_POLLS = 6
_UPLOAD_PARTS_PER_GRACE_POLL = 5
_COMPLETION_TIMEOUT_SECONDS = 60  # For another request to complete an upload, before a writer aborts it.
_ABORT_TIMEOUT_SECONDS = 600  # For an aborted upload to leave the listing.


class _UnresolvedWriteError(Exception):
    """A reader could not complete a pending write, and may not abort it."""


class _RecordChangedError(ConflictError):
    """Another writer changed a record between its lookup and its conditional write."""


class IntentLog:
    """Reads and changes objects together with their sidecar records. Records are cached in `state`.

    Each `kind` parameter is that of the object at `key`. A move keeps the kind.
    """

    def __init__(self, client: S3Client, capabilities: S3Capabilities, state: StateCache) -> None:
        self._client = client
        self._capabilities = capabilities
        self._state = state

    def get_cached_record(self, key: str, listed_etag: str) -> tuple[SidecarRecord, str]:
        """Return the record of `key` and its ETag. It is downloaded only if the cached ETag is not `listed_etag`."""
        cache_entry = self._state.get(_CACHE_NAMESPACE, self._client.get_cache_key(key))
        if cache_entry.get("etag") == listed_etag:
            with suppress(ArtsyncError):
                return decode_record(cache_entry["record"].encode(), key), listed_etag
        record, record_etag = self._fetch_record(key)
        self._cache_record(key, record, record_etag)
        return record, record_etag

    def evict_record(self, key: str) -> None:
        """Remove the record of `key` from the cache."""
        self._state.delete(_CACHE_NAMESPACE, self._client.get_cache_key(key))

    def look_up(self, key: str, kind: ObjectKind) -> KeyState:
        """Return the state of `key` for a reader, which completes a pending change if it can, but never aborts one."""
        try:
            if kind.is_part:
                s3_object = self._head_object(key)
                if s3_object and s3_object.md5:
                    return KeyState(key, kind, s3_object)
            return self.resolve_pending(key, kind, can_abort=False)
        except AccessDeniedError, _UnresolvedWriteError:
            return self._fetch_state(key, kind)  # The change stays pending, and the reader sees its progress so far.

    def resolve_pending(self, key: str, kind: ObjectKind, *, can_abort: bool = True) -> KeyState:
        """Return the state of `key` once it has no pending change. `can_abort` allows rolling back a stuck write.

        The writer of a pending change is probably still running, so it gets a grace period first.
        """
        poll_count = 0
        while True:
            key_state = self._fetch_state(key, kind)
            if not key_state.record.has_pending_change:
                return key_state
            poll_count += 1
            if poll_count <= _count_grace_polls(key_state.record):
                self._client.clock.sleep(_POLL_INTERVAL_SECONDS)
            else:
                self._complete_change(key_state, can_abort)

    def update_record(
        self, key: str, kind: ObjectKind, build_record: Callable[[KeyState], SidecarRecord | None]
    ) -> KeyState:
        """Replace the record of `key` with the result of `build_record`, unless that is None.

        `build_record` is called again if another writer changes the record first.
        """
        self._capabilities.get_server_capabilities()

        def try_update_record() -> KeyState:
            key_state = self.resolve_pending(key, kind)
            record = build_record(key_state)
            if record is None:
                return key_state
            saved_state = self._save_record(key_state, record)
            if not saved_state:
                url = self._client.format_url(key)
                raise _RecordChangedError(f"{url} was changed by someone else meanwhile. Try again.")
            return saved_state

        # A ConflictError from `build_record` is final, since only the caller can plan its change again.
        policy = RetryPolicy(self._client.clock, retried_errors=(_RecordChangedError,))
        return retry_on_conflict(try_update_record, policy)

    def commit_write(
        self, key: str, kind: ObjectKind, token: str, plan_write: Callable[[KeyState], PendingWrite]
    ) -> KeyState:
        """Log and complete the write with `token` to `key`. `plan_write` builds it from the state, or raises."""

        def build_record(key_state: KeyState) -> SidecarRecord | None:
            if token in key_state.record.completed_tokens:
                return None
            return replace(key_state.record, pending_write=plan_write(key_state))

        return self._complete_own_write(self.update_record(key, kind, build_record), token)

    def commit_delete(self, key: str, kind: ObjectKind, token: str, should_delete: Callable[[KeyState], bool]) -> None:
        """Log and complete the deletion with `token` of `key`, if `should_delete` accepts the current state."""

        def build_record(key_state: KeyState) -> SidecarRecord | None:
            if token in key_state.record.completed_tokens or not should_delete(key_state) or not key_state.file:
                return None
            return replace(
                key_state.record, pending_delete=PendingDelete(token, key_state.object_etag, key_state.file.id)
            )

        try:
            self._complete_change(self.update_record(key, kind, build_record))
        except InsufficientSpaceError:
            # Deletion must work in a full bucket. Skipping the log is safe, as no other writer can save a record.
            key_state = self._fetch_state(key, kind)
            if should_delete(key_state):
                self.delete_object(key, key_state.object_etag, allow_unconditional=kind.is_part)

    def commit_move(
        self, target: KeyState, write: PendingWrite, check_source: Callable[[KeyState], object]
    ) -> KeyState:
        """Complete `write` to the unused key in `target`, and delete its source unless `check_source` raises.

        The move is logged at the source first. The conditional write of the target's record then commits both sides.
        """

        def build_source_record(source: KeyState) -> SidecarRecord:
            check_source(source)
            deletion = PendingDelete(write.token, source.object_etag, write.file.id, target.key, target.record_etag)
            return replace(source.record, pending_delete=deletion)

        prepared_source = self.update_record(write.source_key, target.kind, build_source_record)
        new_target = self._save_record(target, replace(target.record, pending_write=write))
        if not new_target:
            self._complete_change(prepared_source)
            new_target = self.resolve_pending(target.key, target.kind)
        return self._complete_own_write(new_target, write.token)

    def delete_object(self, key: str, etag: str, *, allow_unconditional: bool) -> None:
        """Delete the object at `key` if it has `etag`.

        On a server without conditional deletes, the object is replaced with an empty one instead, unless
        `allow_unconditional` is set. That is safe for a part, whose name is never reused.
        """
        server = self._capabilities.get_server_capabilities()
        if server.has_conditional_delete:
            self._client.try_request("delete_object", Key=key, **server.build_condition(etag))
        elif allow_unconditional:
            self._client.try_request("delete_object", Key=key)
        elif self._capabilities.can_delete():
            # A delayed unconditional deletion could remove the next file with this name.
            self._client.put_object(key, b"", **server.build_condition(etag))
        else:
            url = self._client.format_url(key)
            raise AccessDeniedError(f"The key may not delete {url}. It needs s3:DeleteObject.")

    def _complete_own_write(self, key_state: KeyState, token: str) -> KeyState:
        """Complete any change in `key_state`, and raise ConflictError unless the write with `token` took effect."""
        if key_state.record.has_pending_change:
            key_state = self._complete_change(key_state) or self.resolve_pending(key_state.key, key_state.kind)
        if token not in key_state.record.completed_tokens:
            url = self._client.format_url(key_state.key)
            raise ConflictError(f"{url} was changed by someone else meanwhile. Try again.")
        return key_state

    def _complete_change(self, key_state: KeyState, can_abort: bool = True) -> KeyState | None:
        """Complete the pending change in `key_state`. Return the new state, or None if that needs another lookup."""
        write = key_state.record.pending_write
        if write:
            return self._complete_write(key_state, write, can_abort)
        deletion = key_state.record.pending_delete
        if deletion and deletion.target_key:
            self._resolve_move(key_state, deletion, can_abort)
        elif deletion:
            self._complete_delete(key_state, deletion)
        return None

    def _complete_write(self, key_state: KeyState, write: PendingWrite, can_abort: bool) -> KeyState | None:
        key = key_state.key
        record = replace(key_state.record, pending_write=None)
        rejection = self._try_complete_upload(key, write)
        s3_object = self._head_object(key)
        if not s3_object or s3_object.token != write.token:
            if not can_abort:
                raise _UnresolvedWriteError
            if rejection or not self._wait_for_completion(key_state, write):
                self._abort_upload(key, write)
            s3_object = self._head_object(key)  # Only now can the upload no longer change the object.

        if not s3_object or s3_object.token != write.token:
            rolled_back_state = self._save_record(replace(key_state, s3_object=s3_object), record)
            if rejection:
                raise rejection
            return rolled_back_state
        if s3_object.size != write.file.size:
            self._save_record(key_state, record)
            url = self._client.format_url(key)
            raise ChecksumMismatchError(f"{url} has another size than the parts that were sent. Push again.")

        # Delete the source before clearing the pending write, which is the only evidence that the move is committed.
        if write.source_key:
            source = self._fetch_state(write.source_key, key_state.kind)
            deletion = source.record.pending_delete
            if deletion and deletion.token == write.token:
                self._complete_delete(source, deletion)
        file = replace(write.file, object_etag=s3_object.etag)
        record = replace(record, file=file, completed_tokens=_append_token(record, write.token))
        return self._save_record(replace(key_state, s3_object=s3_object), record)

    def _try_complete_upload(self, key: str, write: PendingWrite) -> ArtsyncError | None:
        """Complete the upload of `write`. A rejection is returned, because the write must be rolled back first."""
        condition = self._capabilities.get_server_capabilities().build_condition(write.replaced_etag)
        try:
            self._client.complete_upload(key, write.upload_id, write.part_etags, **condition)
        except UnavailableError:
            raise
        except ArtsyncError as rejection:
            return rejection
        return None

    def _wait_for_completion(self, key_state: KeyState, write: PendingWrite) -> bool:
        """Return whether another request completes `write`, or another machine resolves `key_state`, in time."""

        def is_resolved() -> bool:
            current_state = self._fetch_state(key_state.key, key_state.kind)
            return current_state.has_object_from(write.token) or current_state.record_etag != key_state.record_etag

        return self._wait_until(is_resolved, _COMPLETION_TIMEOUT_SECONDS)

    def _abort_upload(self, key: str, write: PendingWrite) -> None:
        """Abort the upload of `write` to `key`, and return when no request in flight can complete it."""

        def is_unlisted() -> bool:
            return all(upload["UploadId"] != write.upload_id for upload in self._client.list_uploads(key))

        self._client.try_request("abort_multipart_upload", Key=key, UploadId=write.upload_id)
        if not self._wait_until(is_unlisted, _ABORT_TIMEOUT_SECONDS):
            raise LockTimeoutError(
                f"An upload to {self._client.format_url(key)} is still in progress {_ABORT_TIMEOUT_SECONDS} s after it "
                "was aborted, so the archive was not changed. Try again later."
            )

    def _wait_until(self, predicate: Callable[[], bool], timeout_seconds: float) -> bool:
        clock = self._client.clock
        deadline = clock.monotonic() + timeout_seconds
        interval_seconds = _POLL_INTERVAL_SECONDS
        while not predicate():
            if clock.monotonic() >= deadline:
                return False
            clock.sleep(interval_seconds)
            interval_seconds = min(2 * interval_seconds, _MAX_POLL_INTERVAL_SECONDS)
        return True

    def _resolve_move(self, source: KeyState, deletion: PendingDelete, can_abort: bool) -> None:
        """Complete the move in `deletion` if the target's record has committed it, and roll it back otherwise."""
        target = self._fetch_state(deletion.target_key, source.kind)
        write = target.record.pending_write
        if write and write.token == deletion.token:
            self._complete_change(target, can_abort)
            return
        # Rewriting the target's record changes its ETag, so that the move can no longer be committed.
        if target.record_etag == deletion.target_record_etag and not self._save_record(target, target.record):
            return
        self._save_record(source, replace(source.record, pending_delete=None))

    def _complete_delete(self, key_state: KeyState, deletion: PendingDelete) -> None:
        key = key_state.key
        record = replace(key_state.record, pending_delete=None)
        try:
            self.delete_object(key, deletion.object_etag, allow_unconditional=key_state.kind.is_part)
        except AccessDeniedError:  # If the deletion stayed pending, it would block every push to this name.
            self._save_record(key_state, record)
            raise
        moves = list(record.moved_keys.items())
        if deletion.target_key:
            moves.append((deletion.file_id, deletion.target_key))
        # The record stays if it points to moved files, or if its deletion could remove that of a later file.
        has_conditional_delete = self._capabilities.get_server_capabilities().has_conditional_delete
        if not key_state.kind.is_part and (moves or not has_conditional_delete):
            completed_tokens = _append_token(record, deletion.token)
            moved_keys = dict(moves[-_MAX_HISTORY_LENGTH:])
            self._save_record(key_state, SidecarRecord(completed_tokens=completed_tokens, moved_keys=moved_keys))
        else:
            self.delete_object(get_record_key(key), key_state.record_etag, allow_unconditional=True)

    def _save_record(self, key_state: KeyState, record: SidecarRecord) -> KeyState | None:
        """Write `record` and return the new state, or return None if the record has changed since `key_state`."""
        record_key = get_record_key(key_state.key)
        content = record.encode()
        condition = self._capabilities.get_server_capabilities().build_condition(key_state.record_etag)
        response = self._client.put_object(record_key, content, **condition)
        if response:
            self._cache_record(key_state.key, record, response["ETag"])
            return replace(key_state, record=record, record_etag=response["ETag"])
        # An earlier attempt may have succeeded, with its response lost.
        stored_content, stored_etag = self._client.get_object(record_key) or (b"", "")
        if stored_content != content:
            return None
        return replace(key_state, record=record, record_etag=stored_etag)

    def _cache_record(self, key: str, record: SidecarRecord, record_etag: str) -> None:
        if record.file and not record.has_pending_change:
            cache_entry = {"etag": record_etag, "record": record.encode().decode()}
            self._state.put(_CACHE_NAMESPACE, self._client.get_cache_key(key), cache_entry)

    def _fetch_state(self, key: str, kind: ObjectKind) -> KeyState:
        """Return a consistent view of the record and the object of `key`."""
        record, record_etag = self._fetch_record(key)
        while True:
            key_state = KeyState(key, kind, self._head_object(key), record, record_etag)
            if record.has_pending_change or key_state.matches_record:
                return key_state
            # Either a change happened between the two requests, or another program wrote the object.
            record, record_etag = self._fetch_record(key)
            if record_etag == key_state.record_etag:
                return key_state

    def _fetch_record(self, key: str) -> tuple[SidecarRecord, str]:
        record_key = get_record_key(key)
        result = self._client.get_object(record_key)
        if result is None:
            return SidecarRecord(), ""
        content, record_etag = result
        return decode_record(content, self._client.format_url(record_key)), record_etag

    def _head_object(self, key: str) -> S3Object | None:
        response = self._client.try_request("head_object", Key=key)
        if not response:
            return None
        user_metadata = {name.lower(): value for name, value in response["Metadata"].items()}
        md5 = user_metadata.get(MD5_METADATA_KEY, "")
        # Metadata can outlive an edit by another program. The ETag reveals that, except with KMS, where it is no MD5.
        if response["ETag"].strip('"') != md5 and not is_kms_encrypted(response):
            md5 = ""
        return S3Object(
            etag=response["ETag"],
            size=response["ContentLength"],
            modified_time=response["LastModified"].timestamp(),
            token=user_metadata.get(TOKEN_METADATA_KEY, ""),
            md5=md5,
            cold_storage=parse_cold_storage(response),
        )


def _count_grace_polls(record: SidecarRecord) -> int:
    part_count = len(record.pending_write.part_etags) if record.pending_write else 0
    return _MIN_GRACE_POLLS + part_count // _UPLOAD_PARTS_PER_GRACE_POLL


def _append_token(record: SidecarRecord, token: str) -> list[str]:
    return [*record.completed_tokens, token][-_MAX_HISTORY_LENGTH:]
