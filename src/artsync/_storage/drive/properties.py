"""The properties that artsync stores on a Drive file.

Everything is stored in the public `properties`, because the private `appProperties` are visible only to the OAuth
client that wrote them. The private ones hold labels that exceed the public limit during an update, and the values that
releases up to 0.3.0 wrote, which are still read.

A label's key is scoped to one content: `artsync_<first 12 digits of the MD5>_<label>`. So a label can be set before its
content arrives, it expires as soon as anything replaces that content, and a delayed request cannot change the labels of
the next content. The store's own values for one content are scoped in the same way, and have upper-case names.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

from artsync._errors import ArtsyncError
from artsync._storage.base import ObjectInfo, ObjectMetadata
from artsync._storage.drive.client import DriveClient, Resource, always_retry
from artsync._storage.drive.errors import MAX_ATTEMPTS

# A value of None deletes the property.
PropertyChanges = dict[str, str | None]

PUBLIC = "properties"
PRIVATE = "appProperties"
# Drive's limit for each visibility, and for one request.
MAX_PROPERTIES = 30

# Marks every file and folder that artsync writes, so that one search finds them.
ARTSYNC_TAG = {"artsync": "1"}
KEY_PREFIX = "artsync_"
LEASE_KEY_PREFIX = "artsync_lease_"
PINNED_REVISION_KEY = "artsync_pinned"
SAFETY_COPY_KEY = "artsync_safety"

# The names of the store's own scoped values.
VERIFIED_NAME = "VOUCHED"
SNAPSHOT_NAME = "SNAPSHOT"
FALLBACK_COPY_NAME = "SPARE"

# The scope of a large new file, whose MD5 is unknown when its upload starts. It applies until the first verification.
INITIAL_SCOPE = "first"
_SCOPE_LENGTH = 12
_SCOPED_KEY = re.compile(rf"artsync_(?P<scope>[0-9a-f]{{12}}|{INITIAL_SCOPE})_.+")

# Private properties that releases up to 0.3.0 wrote.
_LEGACY_VERIFIED_KEY = "artsync_md5"
_LEGACY_SNAPSHOT_KEY = "artsync_snapshot"
# "<MD5> <0 or 1>": what 0.3.0 last marked as verified in public through this OAuth client, and its snapshot flag. While
# that public mark remains, the private values are as recent, or an earlier release has written newer ones.
_LEGACY_PUBLISHED_KEY = "artsync_shared"
# Deletes them, once the public properties supersede them.
LEGACY_VERIFICATION_DELETIONS: PropertyChanges = dict.fromkeys(
    (_LEGACY_VERIFIED_KEY, _LEGACY_SNAPSHOT_KEY, _LEGACY_PUBLISHED_KEY)
)


class VerificationState(NamedTuple):
    """The MD5 that was last marked as verified, and whether the file's current content is a snapshot."""

    verified_md5: str
    is_snapshot: bool


def get_md5(file: Resource) -> str:
    """Return the MD5 of `file`, or "" if Drive has not computed it yet."""
    return str(file.get("md5Checksum", ""))


def scope_keys(md5: str, values: Mapping[str, str | None]) -> PropertyChanges:
    """Return `values` under the property keys of the content `md5`, which may be INITIAL_SCOPE."""
    prefix = _build_scope_prefix(md5)
    return {prefix + name: value for name, value in values.items()}


def get_scoped_values(file: Resource, md5: str) -> dict[str, str]:
    """Return the labels and the store's own values that `file` has for the content `md5`."""
    values = {}
    was_verified = _LEGACY_VERIFIED_KEY in file.get(PRIVATE, {}) or bool(list_verified_md5s(file))
    if not was_verified:
        values = _read_scope(file, PUBLIC, INITIAL_SCOPE)
    return values | _read_scope(file, PRIVATE, md5) | _read_scope(file, PUBLIC, md5)


def get_labels(file: Resource, md5: str) -> ObjectMetadata:
    """Return the labels that `file` has for the content `md5`."""
    return {name: value for name, value in get_scoped_values(file, md5).items() if not name.isupper()}


def get_leases(file: Resource) -> dict[str, str]:
    """Return the key and the current token of each lease on `file`."""
    return {key: token for key, token in file.get(PUBLIC, {}).items() if key.startswith(LEASE_KEY_PREFIX)}


def get_property_values(file: Resource, key: str) -> set[str]:
    """Return the public and the private value of `key` on `file`. Old releases wrote private ones."""
    return {file[visibility][key] for visibility in (PUBLIC, PRIVATE) if key in file.get(visibility, {})}


def list_verified_md5s(file: Resource) -> list[str]:
    """Return the MD5s that the public properties of `file` mark as verified."""
    return [value for key, value in file.get(PUBLIC, {}).items() if key == _build_scope_prefix(value) + VERIFIED_NAME]


def get_verification_state(file: Resource) -> VerificationState:
    """Return the state of `file`, from its public properties or from newer private ones of an old release."""
    md5 = get_md5(file)
    verified_md5s = list_verified_md5s(file)
    is_snapshot = SNAPSHOT_NAME in get_scoped_values(file, md5)

    legacy_properties = file.get(PRIVATE, {})
    legacy_md5 = legacy_properties.get(_LEGACY_VERIFIED_KEY, "")
    legacy_published = legacy_properties.get(_LEGACY_PUBLISHED_KEY, "")
    is_legacy_snapshot = _LEGACY_SNAPSHOT_KEY in legacy_properties

    if md5 in verified_md5s:
        if legacy_md5 == md5 and legacy_published == f"{md5} {is_snapshot:d}":
            return VerificationState(md5, is_legacy_snapshot)
        return VerificationState(md5, is_snapshot)
    legacy_published_md5 = legacy_published.partition(" ")[0]
    if legacy_md5 == md5 or not verified_md5s or legacy_published_md5 in verified_md5s:
        verified_md5 = legacy_md5
        is_snapshot = is_snapshot or is_legacy_snapshot
    else:
        verified_md5 = verified_md5s[0]
    # A corrupt content has no values under its own MD5, so it inherits the flag of the content that it replaced.
    was_snapshot = SNAPSHOT_NAME in get_scoped_values(file, verified_md5)
    return VerificationState(verified_md5, is_snapshot or was_snapshot)


def build_verification_changes(md5: str, is_snapshot: bool) -> PropertyChanges:
    """Return the public changes that mark `md5` as verified and store `is_snapshot`.

    If `md5` is empty, they describe a content that is not verified yet.
    """
    values = {VERIFIED_NAME: md5 or None, SNAPSHOT_NAME: "1" if is_snapshot else None}
    return ARTSYNC_TAG | scope_keys(md5 or INITIAL_SCOPE, values)


def build_content_deletions(file: Resource, md5: str) -> PropertyChanges:
    """Return the changes that delete the values that `file` has for the content `md5`."""
    return scope_keys(md5, dict.fromkeys(get_scoped_values(file, md5)))


def build_stale_deletions(file: Resource, visibility: str, *retained_md5s: str) -> PropertyChanges:
    """Return the changes that delete the `visibility` values of `file` for all contents except `retained_md5s`."""
    retained_scopes = {INITIAL_SCOPE, *(md5[:_SCOPE_LENGTH] for md5 in retained_md5s)}
    deletions = PropertyChanges()
    for key in file.get(visibility, {}):
        match = _SCOPED_KEY.fullmatch(key)
        if match and match["scope"] not in retained_scopes:
            deletions[key] = None
    return deletions


def build_label_changes(file: Resource, labels: ObjectMetadata) -> tuple[PropertyChanges, PropertyChanges]:
    """Return the public and private changes that leave `file` with exactly `labels`, public and scoped to its MD5."""
    md5 = file["md5Checksum"]
    public_changes = PropertyChanges()
    for name in {**get_labels(file, md5), **_read_scope(file, PUBLIC, INITIAL_SCOPE), **labels}:
        if not name.isupper():
            public_changes |= scope_keys(md5, {name: labels.get(name)})
            public_changes |= scope_keys(INITIAL_SCOPE, {name: None})
    private_changes = scope_keys(md5, dict.fromkeys(_read_scope(file, PRIVATE, md5)))
    return public_changes, private_changes


def build_object_info(name: str, file: Resource, has_duplicates: bool = False) -> ObjectInfo:
    """Return `file` as the stored object `name`."""
    md5 = get_md5(file)
    verification = get_verification_state(file)
    return ObjectInfo(
        name=name,
        id=file["id"],
        size=int(file.get("size", 0)),
        modified_time=parse_timestamp(file["modifiedTime"]),
        url=file.get("webViewLink") or f"https://drive.google.com/file/d/{file['id']}/view",
        etag=md5,
        verified_checksum=verification.verified_md5,
        is_snapshot=verification.is_snapshot,
        has_duplicates=has_duplicates,
        is_trashed=file["trashed"],
        metadata=get_labels(file, md5),
    )


def build_minimal_resource(info: ObjectInfo) -> Resource:
    """Return the fields of `info` that `patch_properties` needs."""
    modified_time = datetime.fromtimestamp(round(info.modified_time, 3), UTC).isoformat(timespec="milliseconds")
    return {"id": info.id, "md5Checksum": info.etag, "modifiedTime": modified_time.replace("+00:00", "Z")}


def parse_timestamp(text: str) -> float:
    """Return the RFC 3339 time `text` in seconds since the epoch."""
    return datetime.fromisoformat(text).timestamp()


def update_properties(
    client: DriveClient, file: Resource, public_changes: PropertyChanges, private_changes: PropertyChanges
) -> Resource:
    """Call `patch_properties` with those `public_changes` and `private_changes` that `file` does not have already."""
    public_changes = _drop_applied_changes(public_changes, file.get(PUBLIC, {}))
    private_changes = _drop_applied_changes(private_changes, file.get(PRIVATE, {}))
    if not public_changes and not private_changes:
        return file
    return patch_properties(client, file, public_changes, private_changes)


def patch_properties(
    client: DriveClient,
    file: Resource,
    public_changes: PropertyChanges,
    private_changes: PropertyChanges,
    max_attempts: int = MAX_ATTEMPTS,
) -> Resource:
    """Apply `public_changes` in order and `private_changes` to `file`, and return the current file.

    The modification time is preserved, because dated copies are named after it.
    """
    public_items = list(public_changes.items())
    while len(public_items) > MAX_PROPERTIES:
        _send_patch(client, file, {PUBLIC: dict(public_items[:MAX_PROPERTIES])}, max_attempts)
        del public_items[:MAX_PROPERTIES]
    current_file = _send_patch(client, file, {PUBLIC: dict(public_items), PRIVATE: private_changes}, max_attempts)
    if get_md5(current_file) != get_md5(file):
        # The content is newer than the modification time that the request has just restored.
        with suppress(ArtsyncError, LookupError):
            modified_time = client.list_revisions(file["id"])[-1]["modifiedTime"]
            current_file = client.update_file(file["id"], {"modifiedTime": modified_time}, always_retry, max_attempts=1)
    return current_file


def _send_patch(
    client: DriveClient, file: Resource, changes_by_visibility: dict[str, PropertyChanges], max_attempts: int
) -> Resource:
    """Send one update. It is not retried once the content has changed, or once a new value shows that it succeeded."""

    def should_skip_retry(current_file: Resource) -> bool:
        if get_md5(current_file) != get_md5(file):
            return True
        for visibility, changes in changes_by_visibility.items():
            # If the earlier properties are unknown, an equal value may predate this request.
            if visibility not in file:
                continue
            current_values = current_file.get(visibility, {})
            if any(value and current_values.get(key) == value for key, value in changes.items()):
                return True
        return False

    metadata: Resource = {visibility: changes for visibility, changes in changes_by_visibility.items() if changes}
    metadata["modifiedTime"] = file["modifiedTime"]
    return client.update_file(file["id"], metadata, should_skip_retry, max_attempts)


def _drop_applied_changes(changes: PropertyChanges, current_values: Mapping[str, str]) -> PropertyChanges:
    return {key: value for key, value in changes.items() if current_values.get(key) != value}


def _build_scope_prefix(md5: str) -> str:
    return f"{KEY_PREFIX}{md5[:_SCOPE_LENGTH]}_"


def _read_scope(file: Resource, visibility: str, md5: str) -> dict[str, str]:
    prefix = _build_scope_prefix(md5)
    return {key[len(prefix) :]: value for key, value in file.get(visibility, {}).items() if key.startswith(prefix)}
