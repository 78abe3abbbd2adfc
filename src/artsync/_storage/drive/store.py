"""Implements the store protocol on Google Drive."""

import threading
from collections.abc import Mapping, Sequence
from functools import partial

from artsync._concurrency import map_in_parallel, run_in_background
from artsync._destination import DriveDestination
from artsync._disk import BlockStream
from artsync._errors import ConflictError
from artsync._state import StateCache
from artsync._storage.base import (
    Capabilities,
    FileModes,
    Folders,
    Health,
    KindResolver,
    NameFilter,
    ObjectInfo,
    ObjectKind,
    ObjectMetadata,
    ObjectRef,
    Revisions,
    Tombstones,
    UploadRequest,
    assign_kind,
    create_name_conflict_error,
    get_head_kind,
    match_all,
    match_none,
)
from artsync._storage.drive import revisions
from artsync._storage.drive.catalog import DriveCatalog
from artsync._storage.drive.client import DriveClient, Resource, SkipRetryCheck, always_retry
from artsync._storage.drive.download import Downloader
from artsync._storage.drive.errors import NARROW_SCOPE_ADVICE
from artsync._storage.drive.folder_operations import DriveFolders
from artsync._storage.drive.folders import FolderResolver
from artsync._storage.drive.health import DriveHealth
from artsync._storage.drive.properties import SAFETY_COPY_KEY, build_object_info, get_property_values
from artsync._storage.drive.removal import remove_if_unchanged, remove_without_lease
from artsync._storage.drive.tombstones import DriveTombstones
from artsync._storage.drive.writer import DriveWriter
from artsync._storage.prefetch import Prefetcher
from artsync._storage.transfer_limits import get_connection_limiter

_MAX_CONCURRENT_LOOKUPS = 16


class DriveStore:
    """The store for the Drive folder `destination`. An object's etag and checksum are both its MD5."""

    def __init__(
        self,
        client: DriveClient,
        destination: DriveDestination,
        state: StateCache,
        limit_rate: int = 0,
        transfers: int = 8,
        allow_flagged: bool = False,
    ) -> None:
        self.display_name = str(destination)
        self.max_transfers = transfers
        self._client = client
        self._destination = destination
        self._pinned_revision_ids: set[str] = set()
        self._pin_lock = threading.Lock()
        self._folders = FolderResolver(client, destination, state)
        self._catalog = DriveCatalog(client, destination, self._folders)
        self._folder_operations = DriveFolders(client, destination, self._folders, self._catalog)
        self.capabilities = Capabilities(
            usage_heading="Drive",
            visibility_hint="" if client.transport.identity.has_full_access else NARROW_SCOPE_ADVICE,
            has_trash=True,
            metadata_survives_renames=True,
            is_eventually_consistent=True,
        )
        self.folders: Folders = self._folder_operations
        self.health: Health = DriveHealth(client, destination, self._folders)
        self.revisions: Revisions = revisions.DriveRevisions(client)
        self.tombstones: Tombstones = DriveTombstones(client, destination, self._folders, self._catalog)
        self.file_modes: FileModes | None = None
        shared_connections = get_connection_limiter(transfers)
        self._downloader = Downloader(client, shared_connections, limit_rate, allow_flagged)
        self._writer = DriveWriter(
            client, state, self._folders, self._catalog, shared_connections, limit_rate, self.display_name
        )

    def prepare_for_write(self) -> None:
        """Fetch what every first write needs: unused file ids, and the destination's folder."""
        run_in_background(self._client.prefetch_ids)
        self._folders.resolve_path(self._destination.path)

    def list_objects(
        self, folder: str = "", skip_folder: NameFilter = match_none, *, get_kind: KindResolver = get_head_kind
    ) -> list[ObjectInfo]:
        return [assign_kind(info, get_kind(info.name)) for info in self._catalog.list_objects(folder, skip_folder)]

    def stat_many(
        self, refs: Sequence[ObjectRef], *, fresh: bool, get_kind: KindResolver = get_head_kind
    ) -> list[ObjectInfo | None]:
        if fresh:
            infos = map_in_parallel(
                lambda ref: self._catalog.find_by_id(ref.name, ref.id),
                refs,
                self._client.clock,
                _MAX_CONCURRENT_LOOKUPS,
            )
        else:
            objects_by_name = self._catalog.search_names([ref.name for ref in refs])
            infos = [objects_by_name.get(ref.name) for ref in refs]
        return [assign_kind(info, get_kind(info.name)) if info else None for info in infos]

    def stat(self, name: str, known_id: str = "", *, kind: ObjectKind = ObjectKind.HEAD) -> ObjectInfo | None:
        if not known_id:  # A name that is new to the caller is usually written next.
            run_in_background(self._client.prefetch_ids)
        info = self._catalog.find_by_name(name, known_id)
        return assign_kind(info, kind) if info else None

    def get_content_size(self, info: ObjectInfo) -> int:
        return info.size

    def get_checksum(self, info: ObjectInfo, *, fresh: bool = False) -> str:
        if info.revision_id or (info.etag and not fresh):
            return info.etag
        file = self._writer.wait_for_checksum(self._fetch_existing_file(info))
        return str(file["md5Checksum"])

    def read(self, info: ObjectInfo, start: int, end: int) -> BlockStream:
        if revisions.is_drive_revision(info):
            with self._pin_lock:  # Several threads may read ranges of one revision.
                if info.revision_id not in self._pinned_revision_ids:
                    revisions.pin_for_read(self._client, info)
                    self._pinned_revision_ids.add(info.revision_id)
        return self._downloader.read_range(info, start, end)

    def write(self, upload: UploadRequest) -> ObjectInfo:
        replaced = upload.replaced_object
        if not replaced:
            run_in_background(self._client.prefetch_ids)
            return assign_kind(self._writer.create_file(upload), upload.kind)
        if upload.protect_previous and not upload.fallback_copy and replaced.etag == replaced.verified_checksum:
            revisions.protect_current_content(self._client, replaced, partial(self._ensure_safety_copy, replaced))
        return self._writer.update_file(upload, replaced)

    def copy(
        self, info: ObjectInfo, name: str, metadata: ObjectMetadata, *, kind: ObjectKind = ObjectKind.HEAD
    ) -> ObjectInfo:
        expected_md5 = self.get_checksum(info)
        # Drive copies only a file's current content.
        if not revisions.is_drive_revision(info):
            server_copy = self._writer.copy_on_server(info, expected_md5, name, metadata)
            if server_copy:
                return assign_kind(server_copy, kind)

        def download_source() -> BlockStream:
            with Prefetcher(self, [(info, 0, info.size)]) as prefetcher:
                yield from prefetcher.read(info, 0, info.size)

        def check_md5(actual_md5: str) -> None:
            if actual_md5 != expected_md5:
                raise ConflictError(f"{info.name} changed, or was corrupted, while it was being copied. Try again.")

        upload = UploadRequest(
            name,
            download_source,
            resume_key=expected_md5,
            is_snapshot=info.is_snapshot,
            before_commit=check_md5,
            metadata=metadata,
            kind=kind,
        )
        return self.write(upload)

    def update_metadata(self, info: ObjectInfo, changes: Mapping[str, str | None]) -> ObjectInfo:
        with self._writer.create_lease(info) as lease:
            return build_object_info(info.name, lease.update_labels(changes), info.has_duplicates)

    def mark_verified(self, info: ObjectInfo, is_snapshot: bool) -> None:
        with self._writer.create_lease(info) as lease:
            lease.acquire_local_lock()
            file = self._client.get_file_or_none(info.id)
            if file and file.get("md5Checksum") == self.get_checksum(info):
                self._writer.mark_verified(file, is_snapshot, lease.property_key)

    def rename(self, info: ObjectInfo, name: str) -> ObjectInfo:
        if self.stat(name):
            raise create_name_conflict_error(name, self.display_name)
        folder, base_name, parent_ids = self._folder_operations.prepare_move(
            self._fetch_existing_file(info), info.name, name
        )

        def move_file(file: Resource, should_skip_retry: SkipRetryCheck) -> Resource:
            return self._client.move_file(file, base_name, parent_ids, should_skip_retry)

        def is_moved(file: Resource) -> bool:
            return self._catalog.has_name(file, name)

        def undo_move(file_before: Resource) -> None:
            current_file = self._fetch_existing_file(info)
            self._client.move_file(current_file, file_before["name"], file_before["parents"], always_retry)

        with self._writer.create_lease(info) as lease:
            file = lease.execute_if_unchanged(move_file, is_moved, undo_move)
            self._folders.id_cache.record_file(folder.id, file)
            lease.release()
        return assign_kind(build_object_info(self._catalog.build_name(folder, file), file), info.kind)

    def remove(
        self,
        info: ObjectInfo,
        *,
        permanently: bool,
        metadata: Mapping[str, str | None] | None = None,
        is_owner: NameFilter = match_all,
    ) -> None:
        if info.revision_id:
            revisions.delete_earlier_content(self._client, info)
            return
        path, base_name = self._catalog.split_name(info.name)
        if info.kind.is_part and not metadata:
            remove_without_lease(self._client, info.id, info.name, permanently=permanently)
        else:
            with self._writer.create_lease(info) as lease:
                file = remove_if_unchanged(self._client, lease, info, metadata or {}, permanently=permanently)
            for copy_id in get_property_values(file, SAFETY_COPY_KEY):
                description = f"The safety copy of {info.name}"
                remove_without_lease(self._client, copy_id, description, permanently=permanently)
        if permanently:
            for folder in self._folders.get_cached_folders(path):
                self._folders.id_cache.remove_entry(folder.id, base_name, info.id)

    def abort_upload(self, name: str, *, kind: ObjectKind = ObjectKind.HEAD) -> None:
        """Do nothing, since an upload session cannot be cancelled. It expires after a week."""

    def _fetch_existing_file(self, info: ObjectInfo) -> Resource:
        file = self._client.get_file_or_none(info.id)
        if not file:
            raise ConflictError(f"{info.name} was removed from Drive meanwhile. Try again.")
        return file

    def _ensure_safety_copy(self, source: ObjectInfo, name: str) -> ObjectInfo:
        # A killed push may have left one.
        if existing_copy := self.stat(name):
            if existing_copy.etag == source.etag:
                return existing_copy
            self.remove(existing_copy, permanently=True)
        return self.copy(source, name, {})
