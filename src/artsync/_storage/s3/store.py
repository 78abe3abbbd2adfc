"""The Store implementation for S3: plain objects below a prefix, each with a sidecar record."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from artsync._disk import BlockStream
from artsync._errors import ArtsyncError, ConflictError
from artsync._state import StateCache
from artsync._storage.base import (
    Capabilities,
    FileModes,
    Folders,
    Health,
    KindResolver,
    NameFilter,
    NoRevisions,
    ObjectInfo,
    ObjectKind,
    ObjectMetadata,
    ObjectRef,
    Revisions,
    Tombstones,
    UploadRequest,
    apply_metadata_changes,
    create_name_conflict_error,
    get_head_kind,
    match_all,
    match_none,
)
from artsync._storage.rate_limiter import throttle_blocks
from artsync._storage.s3.buffers import compute_checksum
from artsync._storage.s3.capabilities import S3Capabilities
from artsync._storage.s3.catalog import S3Catalog
from artsync._storage.s3.client import S3Client
from artsync._storage.s3.folders import S3Folders
from artsync._storage.s3.health import S3Health
from artsync._storage.s3.intent_log import IntentLog
from artsync._storage.s3.multipart import MultipartTracker
from artsync._storage.s3.records import FileAttributes, KeyState, SidecarRecord, create_verified_file, generate_token
from artsync._storage.s3.tombstones import S3Tombstones
from artsync._storage.s3.writer import S3Writer

_CHECKSUMS_NAMESPACE = "s3-checksums"


class S3Store:
    """A Store below `folder` in the bucket of `client`. It has no trash and no revisions."""

    def __init__(self, client: S3Client, folder: str, state: StateCache, limit_rate: int, transfers: int) -> None:
        prefix = f"{folder}/" if folder else ""
        capabilities = S3Capabilities(client, prefix, state)
        self.display_name = client.format_url(folder)
        self.max_transfers = transfers
        self._client = client
        self._state = state
        self._clock = client.clock
        self._limit_rate = limit_rate
        self._intent_log = IntentLog(client, capabilities, state)
        self._catalog = S3Catalog(client, self._intent_log, prefix)
        self._tracker = MultipartTracker(client, self._intent_log, prefix, state)
        self._writer = S3Writer(
            client, capabilities, self._intent_log, self._catalog, self._tracker, transfers, limit_rate
        )
        self.capabilities = Capabilities(usage_heading="Bucket")
        self.folders: Folders = S3Folders(self, self._catalog, self._clock)
        self.health: Health = S3Health(client, capabilities, prefix)
        self.revisions: Revisions = NoRevisions()
        self.tombstones: Tombstones = S3Tombstones(client, self._intent_log, self._catalog, prefix)
        self.file_modes: FileModes | None = None

    def list_objects(
        self, folder: str = "", skip_folder: NameFilter = match_none, *, get_kind: KindResolver = get_head_kind
    ) -> list[ObjectInfo]:
        key_states = self._catalog.list_states(folder.rstrip("/"), skip_folder, get_kind)
        infos = [self._catalog.build_object_info(key_state) for key_state in key_states]
        return sorted(infos, key=lambda info: info.name)

    def stat(self, name: str, known_id: str = "", *, kind: ObjectKind = ObjectKind.HEAD) -> ObjectInfo | None:
        key_state = self._catalog.find_state(name, kind)
        return self._catalog.build_object_info(key_state) if key_state else None

    def stat_many(
        self, refs: Sequence[ObjectRef], *, fresh: bool, get_kind: KindResolver = get_head_kind
    ) -> list[ObjectInfo | None]:
        names = [ref.name for ref in refs]
        find_states = self._catalog.find_states if fresh else self._catalog.find_states_batched
        key_states = find_states(names, get_kind)
        return [self._catalog.build_object_info(key_state) if key_state else None for key_state in key_states]

    def get_content_size(self, info: ObjectInfo) -> int:
        return info.size

    def get_checksum(self, info: ObjectInfo, *, fresh: bool = False) -> str:
        if not fresh and info.verified_checksum == info.etag:
            return info.verified_checksum
        key_state, file = self._catalog.get_state(info, fresh=fresh)
        if not file.checksum and not fresh:  # A listing does not include a small part's checksum.
            key_state, file = self._catalog.get_state(info, fresh=True)
        if file.checksum:
            return file.checksum

        # Another program wrote the object, so its ETag may not be an MD5. An equal ETag still implies equal bytes.
        cache_key = f"{self._client.get_cache_key(key_state.key)} {file.size} {file.object_etag}"
        if not fresh:
            cache_entry = self._state.get(_CHECKSUMS_NAMESPACE, cache_key)
            if cache_entry:
                return str(cache_entry["checksum"])
        checksum = compute_checksum(self.read(info, 0, info.size))
        self._state.put(_CHECKSUMS_NAMESPACE, cache_key, {"checksum": checksum})
        return checksum

    def read(self, info: ObjectInfo, start: int, end: int) -> BlockStream:
        key_state, file = self._catalog.get_state(info)
        blocks = self._client.read_range(key_state.key, file.object_etag, start, end)
        yield from throttle_blocks(blocks, self._limit_rate, self._clock)

    def write(self, upload: UploadRequest) -> ObjectInfo:
        return self._catalog.build_object_info(self._writer.upload_object(upload))

    def copy(
        self, info: ObjectInfo, name: str, metadata: ObjectMetadata, *, kind: ObjectKind = ObjectKind.HEAD
    ) -> ObjectInfo:
        checksum = self.get_checksum(info)
        file = create_verified_file(
            generate_token(), info.size, self._clock.now(), checksum, info.is_snapshot, metadata
        )
        source, _ = self._catalog.get_state(info)
        target = self._check_name_unused(name, kind)
        return self._catalog.build_object_info(self._writer.copy_object(source, target, file))

    def update_metadata(self, info: ObjectInfo, changes: Mapping[str, str | None]) -> ObjectInfo:
        def apply_changes(file: FileAttributes) -> FileAttributes:
            return replace(file, metadata=apply_metadata_changes(file.metadata, changes))

        if info.kind.is_part:
            raise ArtsyncError(f"{info.url} is a part of an archive, and takes no metadata. Name the archive instead.")
        return self._catalog.build_object_info(self._update_file(info, apply_changes))

    def mark_verified(self, info: ObjectInfo, is_snapshot: bool) -> None:
        with suppress(ConflictError):
            checksum = self.get_checksum(info)
            self._update_file(
                info, lambda file: replace(file, checksum=checksum, verified_checksum=checksum, is_snapshot=is_snapshot)
            )

    def rename(self, info: ObjectInfo, name: str) -> ObjectInfo:
        target = self._check_name_unused(name, info.kind)
        reason = self.health.get_remove_error(info)
        if reason:
            raise ArtsyncError(f"{info.url} cannot be renamed: {reason}.")
        source, file = self._catalog.get_state(info, fresh=True)
        check_source = partial(self._catalog.check_unchanged, info)
        return self._catalog.build_object_info(self._writer.move_object(source, file, target, check_source))

    def remove(
        self,
        info: ObjectInfo,
        *,
        permanently: bool,
        metadata: Mapping[str, str | None] | None = None,
        is_owner: NameFilter = match_all,
    ) -> None:
        def should_delete(key_state: KeyState) -> bool:
            """Return whether the file still exists. Raises ConflictError if it has been changed or renamed."""
            if not key_state.file:
                was_moved = info.id in key_state.record.moved_keys and self.tombstones.find_moved(info.name, info.id)
                if not was_moved:
                    return False
            self._catalog.check_unchanged(info, key_state)
            return True

        key = self._catalog.get_key(info.name)
        if info.kind.is_part:
            self._catalog.check_heads_unchanged(is_owner)
        if info.kind.is_part and self._is_small_part(info):
            self._intent_log.delete_object(key, info.etag, allow_unconditional=True)
        else:
            self._intent_log.commit_delete(key, info.kind, generate_token(), should_delete)
        self._catalog.evict_key(key)

    def abort_upload(self, name: str, *, kind: ObjectKind = ObjectKind.HEAD) -> None:
        self._tracker.abort_interrupted_upload(self._catalog.get_key(name), kind)

    def _update_file(self, info: ObjectInfo, transform: Callable[[FileAttributes], FileAttributes]) -> KeyState:
        """Apply `transform` to the recorded attributes of `info`, whose content must be unchanged."""

        def build_record(key_state: KeyState) -> SidecarRecord | None:
            file = transform(self._catalog.check_unchanged(info, key_state, compare_metadata=False))
            if file == key_state.record.file:
                return None
            return replace(key_state.record, file=file)

        return self._intent_log.update_record(self._catalog.get_key(info.name), info.kind, build_record)

    def _check_name_unused(self, name: str, kind: ObjectKind) -> KeyState:
        """Return the state of the key for `name`, or raise ConflictError if it has a file."""
        key_state = self._intent_log.resolve_pending(self._catalog.resolve_new_key(name, kind), kind)
        if key_state.file:
            raise create_name_conflict_error(name, self.display_name)
        return key_state

    def _is_small_part(self, info: ObjectInfo) -> bool:
        """Return whether the part `info` was written in one request, without a sidecar record."""
        try:
            key_state, _ = self._catalog.get_state(info)
        except ConflictError:
            return False
        return bool(key_state.s3_object and key_state.s3_object.md5)
