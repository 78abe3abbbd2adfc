"""Lists a file's earlier contents, and keeps the current one readable in case the next upload is corrupted.

Drive serves an old revision only if it is pinned ("Keep forever"). If a pin is rejected, a hidden safety copy is made
instead. Each pin is recorded in a property before it is made, to distinguish it from a pin that the user made.
"""

import base64
import hashlib
import logging
from collections.abc import Callable
from dataclasses import replace

from artsync._errors import ArtsyncError, ConflictError, RefusedError
from artsync._storage.base import ObjectInfo
from artsync._storage.drive import properties
from artsync._storage.drive.client import DriveClient, Resource
from artsync._storage.drive.errors import DrivePermissionError, RequestRejectedError
from artsync._storage.drive.properties import (
    PINNED_REVISION_KEY,
    PUBLIC,
    SAFETY_COPY_KEY,
    PropertyChanges,
    get_property_values,
    update_properties,
)
from artsync._storage.drive.removal import remove_without_lease

# The `revision` of an earlier content that is a separate file. The object's `id` is then that file's.
_SEPARATE_FILE_REVISION = "file"

# These properties list the revisions that were pinned for a read, as short hashes: one would hold only two ids.
_READ_PIN_KEYS = ("artsync_read0", "artsync_read1")
_HASH_LENGTH = 4
_HASHES_PER_PROPERTY = 27
_MAX_READ_PINS = _HASHES_PER_PROPERTY * len(_READ_PIN_KEYS)

log = logging.getLogger(__name__)


class DriveRevisions:
    """The Revisions of the files that `client` can access."""

    def __init__(self, client: DriveClient) -> None:
        self._client = client

    def list_revisions(self, info: ObjectInfo) -> list[ObjectInfo]:
        return list_earlier_contents(self._client, info)


def is_drive_revision(info: ObjectInfo) -> bool:
    """Return whether `info` is an old revision, and not the current content of some file."""
    return info.revision_id not in ("", _SEPARATE_FILE_REVISION)


def protect_current_content(
    client: DriveClient, info: ObjectInfo, create_safety_copy: Callable[[str], ObjectInfo]
) -> None:
    """Keep `info` readable after it is replaced: pin its revision, or else call `create_safety_copy` with a name."""
    file = client.get_file_or_none(info.id)
    if not file or file.get("md5Checksum") != info.etag:
        return  # The write will report the conflict.
    if _find_copy(client, get_property_values(file, SAFETY_COPY_KEY), info.etag):
        return
    try:
        revisions = client.list_revisions(info.id)
        revision = [revision for revision in revisions if revision.get("md5Checksum") == info.etag][-1]
        _record_and_pin(client, file, revision, {PINNED_REVISION_KEY: revision["id"]})
    except (RequestRejectedError, DrivePermissionError, IndexError) as error:
        log.debug("Cannot pin a revision of %s: %s", info.name, error)
        safety_copy = create_safety_copy(_build_safety_copy_name(info))
        deletions = delete_obsolete_protection(client, file)
        update_properties(client, file, deletions | {SAFETY_COPY_KEY: safety_copy.id}, deletions)


def list_earlier_contents(client: DriveClient, info: ObjectInfo) -> list[ObjectInfo]:
    """Return the contents that preceded `info`, newest first."""
    file = client.get_file_or_none(info.id)
    if not file:
        return []
    revisions = _list_earlier_revisions(client, info)
    contents = []
    for revision in revisions:
        content = _build_earlier_content(info, file, revision)
        contents.append(replace(content, revision_id=revision["id"], is_retained=_is_pinned_by_artsync(file, revision)))
    if info.verified_checksum in ("", info.etag):
        return contents

    # The current content is not verified. Unless the last verified one is pinned, a copy of it takes its position.
    verified_index = _find_index_by_md5(revisions, info.verified_checksum)
    if verified_index is not None and revisions[verified_index].get("keepForever"):
        return contents
    verified_copy = _find_verified_copy(client, info, file)
    if not verified_copy:
        return contents
    if verified_index is None:
        return [verified_copy, *contents]
    contents[verified_index] = replace(verified_copy, modified_time=contents[verified_index].modified_time)
    return contents


def pin_for_read(client: DriveClient, info: ObjectInfo) -> None:
    """Pin the revision `info`, so that Drive serves it."""
    file = client.get_file_or_none(info.id)
    revisions_by_id = _fetch_revisions_by_id(client, info)
    revision = revisions_by_id.get(info.revision_id)
    if not file or not revision:
        raise ConflictError(f"Drive no longer has that version of {info.name}.")
    if revision.get("keepForever"):
        return
    requirement = f"Drive lets an earlier version of {info.name} be read only once it is pinned"
    recorded_hashes = _get_read_pin_hashes(file)
    hashes = []
    for revision_id in revisions_by_id:
        revision_hash = _hash_revision_id(revision_id)
        if revision_id == info.revision_id or revision_hash in recorded_hashes:
            hashes.append(revision_hash)

    is_last_verified = properties.get_verification_state(file).verified_md5 == info.etag
    changes: PropertyChanges
    if is_last_verified and file.get("md5Checksum") != info.etag:
        # It substitutes for a corrupt content, so the pin lasts only until the file is repaired.
        changes = {PINNED_REVISION_KEY: info.revision_id}
    elif len(hashes) <= _MAX_READ_PINS:
        changes = _encode_read_pin_hashes(hashes)
    else:
        raise RefusedError(
            f"{requirement}, and {len(hashes) - 1} are pinned already. Release them with `artsync trim`."
        )
    try:
        _record_and_pin(client, file, revision, changes)
    except (RequestRejectedError, DrivePermissionError) as error:
        advice = "Its owner can choose Keep forever, under Manage versions."
        raise RefusedError(f"{requirement}, and that was refused. {advice} ({error})") from None


def delete_earlier_content(client: DriveClient, info: ObjectInfo) -> None:
    """Delete the revision or safety copy `info`. A revision that the user pinned stays, as does a fallback copy."""
    if info.revision_id == _SEPARATE_FILE_REVISION:
        if info.is_retained:
            remove_without_lease(client, info.id, f"The safety copy of {info.name}", permanently=True)
        return
    file = client.get_file_or_none(info.id)
    revision = _fetch_revisions_by_id(client, info).get(info.revision_id)
    if not file or not revision:
        return
    if revision.get("keepForever") and not _is_pinned_by_artsync(file, revision):
        return
    client.delete_revision(info.id, info.revision_id)
    deleted_hash = _hash_revision_id(info.revision_id)
    remaining_hashes = [revision_hash for revision_hash in _get_read_pin_hashes(file) if revision_hash != deleted_hash]
    update_properties(client, file, _encode_read_pin_hashes(remaining_hashes), {})


def delete_obsolete_protection(client: DriveClient, file: Resource) -> PropertyChanges:
    """Delete the pins and safety copies that protect an earlier content of `file`, because they use quota.

    Returns the changes that delete the properties that recorded them.
    """
    deletions = PropertyChanges()
    try:
        pinned_ids = get_property_values(file, PINNED_REVISION_KEY)
        if pinned_ids and file.get("headRevisionId") not in pinned_ids:
            for revision_id in pinned_ids:
                client.delete_revision(file["id"], revision_id)  # Drive cannot unpin a revision.
            deletions[PINNED_REVISION_KEY] = None
    except ArtsyncError as error:
        log.warning("An old version of %s stays on Drive, under Manage versions: %s", file["name"], error)
    try:
        copy_ids = get_property_values(file, SAFETY_COPY_KEY)
        if copy_ids and not _find_copy(client, copy_ids, file["md5Checksum"]):
            for copy_id in copy_ids:
                remove_without_lease(client, copy_id, f"The safety copy of {file['name']}", permanently=True)
            deletions[SAFETY_COPY_KEY] = None
    except ArtsyncError as error:
        log.warning("A safety copy of %s stays beside it on Drive: %s", file["name"], error)
    return deletions


def _build_safety_copy_name(info: ObjectInfo) -> str:
    folder_name, separator, _ = info.name.rpartition("/")
    digest = hashlib.sha256(f"{info.id}/{info.etag}".encode()).hexdigest()[:16]
    return f"{folder_name}{separator}.artsync-{digest}.safety"


def _build_earlier_content(info: ObjectInfo, file: Resource, source: Resource) -> ObjectInfo:
    """Return `info` with the content of `source`, a revision or a copy. Only the last verified content has labels."""
    md5 = source["md5Checksum"]
    modified_time = properties.parse_timestamp(source["modifiedTime"])
    content = replace(info, etag=md5, size=int(source["size"]), modified_time=modified_time)
    if md5 == info.verified_checksum:
        return replace(content, metadata=properties.get_labels(file, md5))
    return replace(content, verified_checksum="", is_snapshot=False, metadata={})


def _list_earlier_revisions(client: DriveClient, info: ObjectInfo) -> list[Resource]:
    """Return the revisions before the content of `info`, newest first."""
    try:
        revisions = [revision for revision in reversed(client.list_revisions(info.id)) if "md5Checksum" in revision]
    except (RequestRejectedError, DrivePermissionError) as error:  # Only a file's editors see its revisions.
        log.debug("Cannot list the revisions of %s: %s", info.name, error)
        return []
    current_index = _find_index_by_md5(revisions, info.etag) or 0
    return revisions[current_index + 1 :]


def _find_index_by_md5(revisions: list[Resource], md5: str) -> int | None:
    for index, revision in enumerate(revisions):
        if revision["md5Checksum"] == md5:
            return index
    return None


def _find_verified_copy(client: DriveClient, info: ObjectInfo, file: Resource) -> ObjectInfo | None:
    """Return a safety copy or fallback copy that has the last verified content of `file`."""
    safety_copy_ids = get_property_values(file, SAFETY_COPY_KEY)
    candidate_ids = set(safety_copy_ids)
    if fallback_id := properties.get_scoped_values(file, info.verified_checksum).get(properties.FALLBACK_COPY_NAME):
        candidate_ids.add(fallback_id)
    copy = _find_copy(client, candidate_ids, info.verified_checksum)
    if not copy:
        return None
    content = _build_earlier_content(info, file, copy)
    return replace(
        content, id=copy["id"], revision_id=_SEPARATE_FILE_REVISION, is_retained=copy["id"] in safety_copy_ids
    )


def _find_copy(client: DriveClient, file_ids: set[str], md5: str) -> Resource | None:
    for file_id in sorted(file_ids):
        copy = client.get_file_or_none(file_id)
        if copy and not copy["trashed"] and copy.get("md5Checksum") == md5:
            return copy
    return None


def _fetch_revisions_by_id(client: DriveClient, info: ObjectInfo) -> dict[str, Resource]:
    try:
        return {revision["id"]: revision for revision in client.list_revisions(info.id)}
    except RequestRejectedError as error:
        if error.status != 404:
            raise
        return {}


def _record_and_pin(client: DriveClient, file: Resource, revision: Resource, changes: PropertyChanges) -> None:
    """Apply `changes`, which record the pin, and then pin `revision`. A rejected pin reverts them."""
    if revision.get("keepForever"):
        return
    updated_file = update_properties(client, file, changes, {})
    try:
        client.pin_revision(file["id"], revision["id"])
    except RequestRejectedError, DrivePermissionError:
        previous_values = {key: file.get(PUBLIC, {}).get(key) for key in changes}
        update_properties(client, updated_file, previous_values, {})
        raise


def _is_pinned_by_artsync(file: Resource, revision: Resource) -> bool:
    if not revision.get("keepForever"):
        return False
    if revision["id"] in get_property_values(file, PINNED_REVISION_KEY):
        return True
    return _hash_revision_id(revision["id"]) in _get_read_pin_hashes(file)


def _hash_revision_id(revision_id: str) -> str:
    digest = hashlib.sha256(revision_id.encode()).digest()
    return base64.urlsafe_b64encode(digest).decode()[:_HASH_LENGTH]


def _get_read_pin_hashes(file: Resource) -> list[str]:
    text = "".join(file.get(PUBLIC, {}).get(key, "") for key in _READ_PIN_KEYS)
    return [text[offset : offset + _HASH_LENGTH] for offset in range(0, len(text), _HASH_LENGTH)]


def _encode_read_pin_hashes(hashes: list[str]) -> PropertyChanges:
    changes = PropertyChanges()
    for index, key in enumerate(_READ_PIN_KEYS):
        start = index * _HASHES_PER_PROPERTY
        changes[key] = "".join(hashes[start : start + _HASHES_PER_PROPERTY]) or None
    return changes
