"""Writes content to Drive: uploads or copies it, compares its checksum, and marks it as verified."""

import logging
from dataclasses import replace
from functools import cache

from artsync._errors import ArtsyncError, AuthenticationRequiredError, ConflictError
from artsync._state import StateCache
from artsync._storage.base import (
    CorruptUploadError,
    ObjectInfo,
    ObjectMetadata,
    UploadRequest,
    create_name_conflict_error,
)
from artsync._storage.drive import properties
from artsync._storage.drive.catalog import DriveCatalog
from artsync._storage.drive.client import ZIP_MIME_TYPE, DriveClient, Resource
from artsync._storage.drive.errors import Backoff, DriveFullError, DriveTransientError, RequestRejectedError
from artsync._storage.drive.folders import DriveFolderInfo, FolderResolver
from artsync._storage.drive.lease import FileLease
from artsync._storage.drive.properties import (
    INITIAL_SCOPE,
    PRIVATE,
    PUBLIC,
    SNAPSHOT_NAME,
    PropertyChanges,
    build_object_info,
    build_verification_changes,
    get_verification_state,
    scope_keys,
    update_properties,
)
from artsync._storage.drive.quota import QuotaMonitor
from artsync._storage.drive.removal import remove_without_lease
from artsync._storage.drive.revisions import delete_obsolete_protection
from artsync._storage.drive.transport import StreamingBody
from artsync._storage.drive.upload import ResumableUploader, is_large_part
from artsync._storage.transfer_limits import ConnectionLimiter

log = logging.getLogger(__name__)


class DriveWriter:
    """Creates, updates and copies files. Error messages name the destination by `destination_label`."""

    def __init__(
        self,
        client: DriveClient,
        state: StateCache,
        folders: FolderResolver,
        catalog: DriveCatalog,
        connections: ConnectionLimiter,
        limit_rate: int,
        destination_label: str,
    ) -> None:
        self._client = client
        self._state = state
        self._folders = folders
        self._catalog = catalog
        self._connections = connections
        self._limit_rate = limit_rate
        self._destination_label = destination_label
        self._quota_monitor = QuotaMonitor(client)

    def create_lease(self, expected: ObjectInfo) -> FileLease:
        """Return a lease, not yet acquired, on the file that must still match `expected`."""
        return FileLease(self._client, self._state, expected, self._catalog.has_name)

    def create_file(self, upload: UploadRequest) -> ObjectInfo:
        """Store `upload` as a new file, after creating its folder if that is missing."""
        path, base_name = self._catalog.split_name(upload.name)

        # These two run at their first use, so that the stream is generated during their requests.
        @cache
        def get_folder() -> DriveFolderInfo:
            return self._folders.ensure_folder(path)

        @cache
        def get_file_id() -> str:
            return self._reserve_id(get_folder(), upload.name)

        def build_metadata(md5: str) -> Resource:
            # Marking `md5` now saves a request. The mark has no effect unless Drive's own checksum equals it.
            public_properties = _drop_deletions(build_verification_changes(md5, upload.is_snapshot))
            public_properties |= scope_keys(md5 or INITIAL_SCOPE, upload.metadata)
            return {
                "id": get_file_id(),
                "name": base_name,
                "parents": [get_folder().id],
                "mimeType": ZIP_MIME_TYPE,
                PUBLIC: public_properties,
            }

        def upload_in_single_request(md5: str, content: StreamingBody) -> Resource:
            return self._client.upload_in_single_request(
                build_metadata(md5), content, self._connections.acquire_connection()
            )

        def start_session(md5: str) -> str:
            metadata = build_metadata(md5)
            try:
                return self._client.start_upload_session(None, metadata)
            except RequestRejectedError as error:
                if error.status == 400:
                    # The reserved id may have expired: its lifetime is not documented.
                    self._folders.id_cache.remove_entry(get_folder().id, base_name, get_file_id())
                raise self._translate_start_error(upload, error, conflict_statuses=(400, 404, 409)) from None

        uploader = ResumableUploader(
            self._client,
            self._state,
            upload,
            self._connections,
            self._limit_rate,
            get_file_id=get_file_id,
            start_session=start_session,
            check_size=self._quota_monitor.create_size_check(lambda: not get_folder().drive_id, replaced_bytes=0),
            upload_in_single_request=None if is_large_part(upload) else upload_in_single_request,
        )
        file, md5 = uploader.send_content()
        self._folders.id_cache.record_file(get_folder().id, file)
        name = self._catalog.build_name(get_folder(), file)
        if superseded := self._find_superseded_upload(upload, name, file, md5):
            return superseded
        file = self._verify_content(upload.name, file, md5)
        if upload.should_mark_verified:
            file = self.mark_verified(file, upload.is_snapshot)
        return build_object_info(name, file)

    def update_file(self, upload: UploadRequest, replaced: ObjectInfo) -> ObjectInfo:
        """Store `upload` as the new content of `replaced`, or raise ConflictError if that file has changed."""

        def start_session(md5: str) -> str:
            try:
                return self._client.start_upload_session(replaced.id, {})
            except RequestRejectedError as error:
                raise self._translate_start_error(upload, error, conflict_statuses=(404, 409)) from None

        def uses_own_quota() -> bool:
            file = self._client.get_file(replaced.id)
            return not file.get("driveId") and bool(file.get("ownedByMe", True))

        with self.create_lease(replaced) as lease:
            uploader = ResumableUploader(
                self._client,
                self._state,
                upload,
                self._connections,
                self._limit_rate,
                get_file_id=lambda: replaced.id,
                start_session=start_session,
                check_size=self._quota_monitor.create_size_check(uses_own_quota, replaced.size),
                lease=lease,
            )
            file, md5 = uploader.send_content()
            if superseded := self._find_superseded_upload(upload, replaced.name, file, md5):
                return superseded
            file = self._verify_content(upload.name, file, md5)
            lease.acquire_local_lock()
            lease.stop_renewal()
            # The labels of a different content were stored with the lease.
            labels = upload.metadata if md5 == replaced.etag else None
            file = self.mark_verified(file, upload.is_snapshot, lease.property_key, labels)
            return build_object_info(replaced.name, file)

    def copy_on_server(self, source: ObjectInfo, md5: str, name: str, labels: ObjectMetadata) -> ObjectInfo | None:
        """Copy `source` to `name` with `labels`. Returns None unless Drive makes a copy with the checksum `md5`."""
        path, base_name = self._catalog.split_name(name)
        folder = self._folders.ensure_folder(path)
        file_id = self._reserve_id(folder, name)
        public_changes = build_verification_changes(source.verified_checksum, source.is_snapshot)
        public_changes |= scope_keys(md5, {SNAPSHOT_NAME: "1" if source.is_snapshot else None, **labels})

        # Drive may copy the source's properties. Deleting the known ones in the same request saves a second one.
        inherited_keys = [key for key in scope_keys(md5, source.metadata) if key not in public_changes]
        free_count = properties.MAX_PROPERTIES - len(public_changes)
        protection_deletions = dict.fromkeys((properties.PINNED_REVISION_KEY, properties.SAFETY_COPY_KEY))
        metadata = {
            "id": file_id,
            "name": base_name,
            "parents": [folder.id],
            PUBLIC: public_changes | dict.fromkeys(inherited_keys[:free_count]),
            PRIVATE: properties.LEGACY_VERIFICATION_DELETIONS | protection_deletions,
        }
        file = self._request_copy(source, metadata)
        if not file:
            return None
        if self.wait_for_checksum(file)["md5Checksum"] != md5:
            # The source was replaced, or the copy is corrupt.
            remove_without_lease(self._client, file_id, name, permanently=True)
            self._folders.id_cache.remove_entry(folder.id, file["name"], file_id)
            return None
        self._folders.id_cache.record_file(folder.id, file)
        file = self._verify_content(name, file, md5)

        inherited_deletions = dict.fromkeys(
            key for key in file.get(PUBLIC, {}) if key.startswith(properties.KEY_PREFIX)
        )
        _, private_deletions = properties.build_label_changes(file, labels)
        file = update_properties(self._client, file, inherited_deletions | public_changes, private_deletions)
        return build_object_info(self._catalog.build_name(folder, file), file)

    def mark_verified(
        self, file: Resource, is_snapshot: bool, lease_key: str = "", labels: ObjectMetadata | None = None
    ) -> Resource:
        """Mark the content of `file` as verified and store `is_snapshot`, and return the file with that content.

        The same request deletes the labels of the replaced content and the lease `lease_key`. If `labels` is given,
        they replace the content's labels.
        """
        md5 = file["md5Checksum"]
        if labels is None:
            labels = properties.get_labels(file, md5)
        public_label_changes, private_label_changes = properties.build_label_changes(file, labels)
        public_deletions, private_deletions = _build_replaced_content_deletions(file, lease_key)
        protection_deletions = delete_obsolete_protection(self._client, file)

        # Deletions come first, because the changes may need several requests.
        public_changes = public_deletions | protection_deletions | public_label_changes
        public_changes |= build_verification_changes(md5, is_snapshot)
        public_changes |= scope_keys(INITIAL_SCOPE, {SNAPSHOT_NAME: None})
        if lease_key:
            public_changes[lease_key] = None
        private_changes = private_label_changes | private_deletions | protection_deletions
        private_changes |= properties.LEGACY_VERIFICATION_DELETIONS
        current_file = update_properties(self._client, file, public_changes, private_changes)
        if current_file.get("md5Checksum") == md5:
            return current_file

        # Another machine has replaced the content. If it has verified its own, this request left stale values.
        if get_verification_state(current_file).verified_md5 == current_file.get("md5Checksum"):
            update_properties(self._client, current_file, properties.build_content_deletions(current_file, md5), {})
        return file | {
            PUBLIC: _drop_deletions(file.get(PUBLIC, {}) | public_changes),
            PRIVATE: _drop_deletions(file.get(PRIVATE, {}) | private_changes),
        }

    def wait_for_checksum(self, file: Resource) -> Resource:
        """Return `file` with its MD5, polling until Drive has computed it."""
        backoff = Backoff(self._client.clock)
        while not file.get("md5Checksum"):
            message = f"Drive reports no checksum for {file['name']}"
            final_error = ArtsyncError(f"{message}, so it cannot be verified. Try later.")
            backoff.wait_or_raise(DriveTransientError(message, final_error))
            file = self._client.get_file(file["id"])
        return file

    def _reserve_id(self, folder: DriveFolderInfo, name: str) -> str:
        _, base_name = self._catalog.split_name(name)
        file_id = self._folders.id_cache.reserve_id(folder.id, base_name)
        if not file_id:
            raise create_name_conflict_error(name, self._destination_label)
        return file_id

    def _request_copy(self, source: ObjectInfo, metadata: Resource) -> Resource | None:
        try:
            return self._client.copy_file(source.id, metadata)
        except AuthenticationRequiredError, DriveFullError:  # An upload would fail too, and only after its last byte.
            raise
        except ArtsyncError as error:
            log.info("Drive did not copy %s, so it is downloaded and uploaded instead: %s", source.name, error)
            # The copy may exist although its request failed.
            return self._client.get_file_or_none(metadata["id"])

    def _translate_start_error(
        self, upload: UploadRequest, error: RequestRejectedError, conflict_statuses: tuple[int, ...]
    ) -> ArtsyncError:
        """Return a ConflictError, which the caller may retry, if `error` has one of the `conflict_statuses`."""
        if error.status not in conflict_statuses:
            return error
        self._folders.invalidate_cache()
        return ConflictError(f"Cannot start the upload of {upload.name}: {error}")

    def _find_superseded_upload(self, upload: UploadRequest, name: str, file: Resource, md5: str) -> ObjectInfo | None:
        """Return the uploaded content if the last chunk's response was lost and another machine has replaced it."""
        if file.get("md5Checksum", md5) == md5:
            return None
        earlier_revisions = self._client.list_revisions(file["id"])[:-1]
        for revision in reversed(earlier_revisions):
            if revision.get("md5Checksum") == md5:
                info = build_object_info(name, file | revision | {"id": file["id"]})
                return replace(info, verified_checksum=md5, is_snapshot=upload.is_snapshot, metadata=upload.metadata)
            if upload.replaced_object and revision.get("md5Checksum") == upload.replaced_object.etag:
                return None
        if get_verification_state(file).verified_md5 == file["md5Checksum"]:
            raise ConflictError(f"{name} was changed on Drive just as it was written. Try again.")
        return None

    def _verify_content(self, name: str, file: Resource, expected_md5: str) -> Resource:
        file = self.wait_for_checksum(file)
        if file["md5Checksum"] != expected_md5:
            raise CorruptUploadError(f"{name} at {self._destination_label}", file["md5Checksum"])
        if file["trashed"]:
            self._folders.invalidate_cache()
            raise ConflictError(f"{name}, or its folder, was put in Drive's trash during the push. Try again.")
        return file


def _build_replaced_content_deletions(file: Resource, lease_key: str) -> tuple[PropertyChanges, PropertyChanges]:
    """Return the public and private changes that delete the values of the earlier contents of `file`."""
    md5 = file["md5Checksum"]
    has_other_lease = any(key != lease_key for key in properties.get_leases(file))
    if not has_other_lease:
        return properties.build_stale_deletions(file, PUBLIC, md5), properties.build_stale_deletions(file, PRIVATE, md5)
    # The other writer has staged labels for its content, so only those of the last verified content are deleted.
    verified_md5 = get_verification_state(file).verified_md5
    if verified_md5 in ("", md5):
        return {}, {}
    return properties.build_content_deletions(file, verified_md5), {}


def _drop_deletions(changes: PropertyChanges) -> PropertyChanges:
    return {key: value for key, value in changes.items() if value is not None}
