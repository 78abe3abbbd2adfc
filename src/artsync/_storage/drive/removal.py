"""Trashes or deletes files, as far as the user's role allows."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from artsync._errors import ConflictError
from artsync._storage.base import ObjectInfo
from artsync._storage.drive.client import DriveClient, Resource, SkipRetryCheck, always_retry
from artsync._storage.drive.errors import DrivePermissionError, RequestRejectedError
from artsync._storage.drive.lease import FileLease, FileRemovedError
from artsync._storage.drive.properties import PUBLIC, scope_keys

REMOVAL_PERMISSION_ADVICE = (
    "Your role on Drive may neither delete nor trash files there. "
    "Ask a manager of the shared drive to make you a Content manager, or the files' owner to remove them."
)

log = logging.getLogger(__name__)


def remove_without_lease(
    client: DriveClient,
    file_id: str,
    description: str,
    *,
    permanently: bool,
    should_skip_retry: SkipRetryCheck = always_retry,
) -> None:
    """Remove the immutable file or the folder `file_id`, if it exists. Messages name it by `description`.

    It goes to the trash unless `permanently` is set and the user may delete it.
    """
    if permanently and _try_delete(client, file_id, should_skip_retry):
        return
    with _translate_removal_errors(description):
        file = client.update_file(file_id, {"trashed": True}, should_skip_retry)
        if permanently and file["trashed"]:
            _warn_only_trashed(description)


def remove_if_unchanged(
    client: DriveClient,
    lease: FileLease,
    info: ObjectInfo,
    label_changes: Mapping[str, str | None],
    *,
    permanently: bool,
) -> Resource:
    """Remove `info` under `lease`, apply `label_changes` in the same request, and return the file's last metadata.

    Even with `permanently`, the file is trashed first, because a delayed request to trash it can be undone.
    """

    def trash_file(file: Resource, should_skip_retry: SkipRetryCheck) -> Resource:
        metadata: Resource = {"trashed": True}
        if label_changes:
            metadata[PUBLIC] = scope_keys(info.etag, label_changes)
        return client.update_file(info.id, metadata, should_skip_retry)

    def is_trashed(file: Resource) -> bool:
        return bool(file["trashed"])

    def restore_file(file: Resource) -> None:
        previous_labels = scope_keys(info.etag, {name: info.metadata.get(name) for name in label_changes})
        metadata = {"trashed": False, PUBLIC: previous_labels}
        client.update_file(info.id, metadata, lambda current_file: not is_trashed(current_file))

    def raise_if_restored(current_file: Resource) -> bool:
        if not is_trashed(current_file):
            raise ConflictError(f"{info.name} was taken out of Drive's trash meanwhile, so it stays.")
        return False

    with _translate_removal_errors(info.name):
        try:
            file = lease.execute_if_unchanged(trash_file, is_trashed, restore_file, label_changes)
        except FileRemovedError as error:
            file = error.file
    if not file:
        return file
    if permanently and file.get("md5Checksum") == info.etag and _try_delete(client, info.id, raise_if_restored):
        return file
    lease.release()
    if permanently:
        _warn_only_trashed(info.name)
    return file


def _try_delete(client: DriveClient, file_id: str, should_skip_retry: SkipRetryCheck) -> bool:
    """Delete `file_id` permanently, and return False if it may still exist."""
    try:
        client.delete_file(file_id, should_skip_retry)
    except DrivePermissionError:
        return False
    except RequestRejectedError as error:
        if error.status not in (403, 404):
            raise
        # Drive also returns 404 for an existing file that the user may not delete.
        return error.status == 404 and not client.get_file_or_none(file_id)
    return True


def _warn_only_trashed(description: str) -> None:
    log.warning("%s is in Drive's trash, since only a manager of its shared drive may delete it.", description)


@contextmanager
def _translate_removal_errors(description: str) -> Iterator[None]:
    """Add advice to a permission error, and ignore a file that does not exist."""
    try:
        yield
    except DrivePermissionError:
        raise DrivePermissionError(f"No permission to remove {description}. {REMOVAL_PERMISSION_ADVICE}") from None
    except RequestRejectedError as error:
        if error.status != 404:
            raise
