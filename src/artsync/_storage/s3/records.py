"""The sidecar record: a small JSON object that is stored next to each file.

It holds what S3 does not know or cannot update conditionally: a file's id, checksum, metadata and pending changes.
"""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, NamedTuple

from artsync._errors import ArtsyncError, RefusedError
from artsync._formats.schema import Key, decode_object, encode_object
from artsync._limits import parse_json
from artsync._storage.base import (
    ColdStorage,
    ObjectKind,
)
from artsync._storage.s3.keys import hash_text

_FORMAT_VERSION = 1


class S3Object(NamedTuple):
    """An object as the server describes it. A listing provides only the first three fields."""

    etag: str
    size: int
    modified_time: float
    token: str = ""  # Identifies the change that wrote the object.
    md5: str = ""  # Set only on a small part, which therefore needs no record.
    cold_storage: ColdStorage | None = None


@dataclass(frozen=True)
class FileAttributes:
    """The attributes that artsync records for an object."""

    id: Annotated[str, Key("id")]
    size: Annotated[int, Key("size")]
    modified_time: Annotated[float, Key("modified")]
    # Becomes `ObjectInfo.etag`. Unlike the server's ETag, it survives a move.
    content_version: Annotated[str, Key("version")]
    # Empty if it can only be computed by downloading the object.
    checksum: Annotated[str, Key("checksum")] = ""
    verified_checksum: Annotated[str, Key("vouched")] = ""
    is_snapshot: Annotated[bool, Key("snapshot")] = False
    metadata: Annotated[dict[str, str], Key("labels")] = field(default_factory=dict)
    # The server's ETag of the object that these attributes describe.
    object_etag: Annotated[str, Key("etag")] = ""


@dataclass(frozen=True)
class PendingWrite:
    """A multipart upload that has all its upload parts, and only has to be completed."""

    token: Annotated[str, Key("token")]
    upload_id: Annotated[str, Key("upload")]
    part_etags: Annotated[list[str], Key("parts")]
    file: Annotated[FileAttributes, Key("file")]
    replaced_etag: Annotated[str, Key("replaces")] = ""
    # Set if the write is the target side of a move.
    source_key: Annotated[str, Key("moved_from")] = ""


@dataclass(frozen=True)
class PendingDelete:
    """A deletion that has been decided, or the source side of a move."""

    token: Annotated[str, Key("token")]
    object_etag: Annotated[str, Key("etag")]
    file_id: Annotated[str, Key("id")]
    # A move takes effect only if its writer is the next to change the record of `target_key`, whose ETag was
    # `target_record_etag`.
    target_key: Annotated[str, Key("moves_to")] = ""
    target_record_etag: Annotated[str, Key("record_there")] = ""


@dataclass(frozen=True)
class SidecarRecord:
    """The content of a sidecar record."""

    file: Annotated[FileAttributes | None, Key("file")] = None
    pending_write: Annotated[PendingWrite | None, Key("arriving")] = None
    pending_delete: Annotated[PendingDelete | None, Key("departing")] = None
    # The most recent changes. A writer finds its token here if another machine has completed its change.
    completed_tokens: Annotated[list[str], Key("done")] = field(default_factory=list)
    # Maps the id of a file that was moved away to its new key.
    moved_keys: Annotated[dict[str, str], Key("moved")] = field(default_factory=dict)

    @property
    def has_pending_change(self) -> bool:
        """Whether a write or a deletion has been decided but not completed."""
        return self.pending_write is not None or self.pending_delete is not None

    def encode(self) -> bytes:
        """Serialize the record with a random salt, so that a record's ETag never recurs."""
        return json.dumps({"format": _FORMAT_VERSION, "salt": generate_token(), **encode_object(self)}).encode()


def decode_record(content: bytes, location: str) -> SidecarRecord:
    """Parse the record in `content`. `location` names it in error messages."""
    try:
        document = parse_json(content)
        if document["format"] != _FORMAT_VERSION:
            raise RefusedError(f"{location} was written by a newer artsync. Upgrade this one.")
        return decode_object(SidecarRecord, document)
    except ValueError, LookupError, TypeError:
        raise ArtsyncError(
            f"{location} is damaged. Delete it: its archive stays, and loses only its metadata."
        ) from None


@dataclass(frozen=True)
class KeyState:
    """The object and the sidecar record of one key. Either may be absent."""

    key: str
    kind: ObjectKind
    s3_object: S3Object | None
    record: SidecarRecord = field(default_factory=SidecarRecord)
    record_etag: str = ""

    @property
    def object_etag(self) -> str:
        """The server's ETag of the object, or an empty string if there is no object."""
        return self.s3_object.etag if self.s3_object else ""

    @property
    def matches_record(self) -> bool:
        """Whether the record describes the current object, or both say that there is no file."""
        actual_etag = self.object_etag if self.file else ""
        recorded_etag = self.record.file.object_etag if self.record.file else ""
        return actual_etag == recorded_etag

    @property
    def file(self) -> FileAttributes | None:
        """The attributes of the current object, or None if there is no file.

        An empty object is not a file. It marks a folder, or replaces an object that could not be deleted safely.
        """
        s3_object = self.s3_object
        if not s3_object or not s3_object.size:
            return None
        write = self.record.pending_write
        if write and write.token == s3_object.token and write.file.size == s3_object.size:
            return replace(write.file, object_etag=s3_object.etag)
        recorded_file = self.record.file
        if recorded_file and recorded_file.object_etag == s3_object.etag:
            return recorded_file
        # The object is a small part, or another program wrote it.
        return FileAttributes(
            id=recorded_file.id if recorded_file else hash_text(self.key),
            size=s3_object.size,
            modified_time=s3_object.modified_time,
            content_version=s3_object.etag,
            checksum=s3_object.md5,
            verified_checksum=recorded_file.verified_checksum if recorded_file else s3_object.md5,
            object_etag=s3_object.etag,
        )

    def has_object_from(self, token: str) -> bool:
        """Return whether the change with `token` wrote the current object."""
        return self.s3_object is not None and self.s3_object.token == token


def create_verified_file(
    file_id: str, size: int, modified_time: float, checksum: str, is_snapshot: bool, metadata: Mapping[str, str]
) -> FileAttributes:
    """Create the attributes of a new file with `file_id`, whose `checksum` also serves as its content version."""
    return FileAttributes(
        id=file_id,
        size=size,
        modified_time=modified_time,
        content_version=checksum,
        checksum=checksum,
        verified_checksum=checksum,
        is_snapshot=is_snapshot,
        metadata=dict(metadata),
    )


def generate_token() -> str:
    """Return a random identifier for a change or a file."""
    return os.urandom(12).hex()
