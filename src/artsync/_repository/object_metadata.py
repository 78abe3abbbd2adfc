"""The object metadata of a head: what `ls` shows, and the changes that need no upload. The keys are stored."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from artsync._destination import parse_dated_name
from artsync._formats.schema import Key, get_schema
from artsync._repository.part_index import PartIndex
from artsync._storage.base import ObjectInfo, ObjectMetadata
from artsync._workspace.version import Version, compute_short_id

# File flags. Each is the prefix of several keys.
ONLY_COPY_FLAG = "kept"
DAMAGED_FLAG = "damaged"
_MANUAL_COPY_PREFIX = "shared"
_MANUAL_COPY_SUFFIX_LENGTH = 6
_REMOVAL_MODE_TRASH = "trash"
_REMOVAL_MODE_PERMANENT = "permanent"

type _Value = str | int | bool | None
# The items whose keys share a prefix, by their full keys. Each writer adds keys of its own, so none undoes another's.
type _KeyGroup = Mapping[str, str]


@dataclass(frozen=True, kw_only=True)
class ArchiveMetadata:
    """The object metadata of a head. A field is None, False or empty if its key is absent."""

    # `crashed` or `preempted`.
    failure_kind: Annotated[str | None, Key("outcome")] = None
    # A hash of the archive's assigned name, if its manifest or the form of that name suggests another.
    name_hash: Annotated[str | None, Key("name")] = None
    only_copy_ranges: Annotated[_KeyGroup, Key(ONLY_COPY_FLAG)] = frozendict()
    damaged_ranges: Annotated[_KeyGroup, Key(DAMAGED_FLAG)] = frozendict()
    # This and `oldest_version_time` tell a pass, which opens no archive, that it may have parts to delete.
    has_pending_deletion: Annotated[bool, Key("condemned")] = False
    parts_key: Annotated[str | None, Key("parts")] = None
    # The total size of the head's live parts.
    parts_size_bytes: Annotated[int | None, Key("size")] = None
    # When the oldest version in the history was replaced.
    oldest_version_time: Annotated[int | None, Key("oldest")] = None
    # `copy` wrote this content, so it is no newer than its source.
    is_mirror: Annotated[bool, Key("mirrored")] = False

    # These amend the part index until the next commit stores them. They need no free space, so work on a full Drive.
    # On a dated copy: the id of its primary head, which lists the other copies.
    primary_head_id: Annotated[str | None, Key("copy_of")] = None
    # The timestamp in the name of a dated copy of this version.
    dated_copy_time: Annotated[str | None, Key("copied")] = None
    # That copy's id, once it exists.
    dated_copy_id: Annotated[str | None, Key("copy_id")] = None
    # The ids of the manual copies that are in use.
    manual_copy_ids: Annotated[_KeyGroup, Key(_MANUAL_COPY_PREFIX)] = frozendict()
    # A head that this one keeps parts for is being removed, or has been. The value is random.
    stale_references_token: Annotated[str | None, Key("repin")] = None
    # History up to this generation is pending deletion.
    expired_generation: Annotated[int | None, Key("expired")] = None

    # A hash of the name of the parts folder that `mv` has started to rename.
    moved_folder_hash: Annotated[str | None, Key("moved_from")] = None
    # `rm` has started, which blocks `clean`. It may still be aborted.
    is_removal_prepared: Annotated[bool, Key("removing")] = False
    # The removal is committed, and any machine may finish it. See `encode_committed_removal`.
    committed_removal: Annotated[str | None, Key("doomed")] = None
    # On a file in the trash: `rm` put it there.
    is_removed: Annotated[bool, Key("removed")] = False

    @property
    def may_have_garbage(self) -> bool:
        """Whether maintenance may have parts to delete or move."""
        has_unfinished_operation = self.moved_folder_hash is not None or self.stale_references_token is not None
        return self.has_pending_deletion or has_unfinished_operation

    @property
    def is_removal_permanent(self) -> bool:
        """Whether the committed removal bypasses the trash."""
        return (self.committed_removal or "").startswith(_REMOVAL_MODE_PERMANENT)

    def encode(self) -> dict[str, str]:
        """Return the object metadata for a new head."""
        metadata: dict[str, str] = {}
        for field in get_schema(ArchiveMetadata):
            value = getattr(self, field.attribute)
            if field.annotation is _KeyGroup:
                metadata |= value
            elif (text := _encode_value(value)) is not None:
                metadata[field.key.name] = text
        return metadata


def decode_metadata(head_info: ObjectInfo) -> ArchiveMetadata:
    """Return the metadata of `head_info`. Unknown keys are ignored, and a malformed integer counts as absent."""
    metadata = head_info.metadata
    values: dict[str, Any] = {}
    for field in get_schema(ArchiveMetadata):
        text = metadata.get(field.key.name)
        if field.annotation is _KeyGroup:
            values[field.attribute] = select_by_prefix(metadata, field.key.name)
        elif text is None:
            continue
        elif field.annotation is bool:
            values[field.attribute] = True
        elif field.annotation == int | None:
            values[field.attribute] = int(text) if text.isdecimal() else None
        else:
            values[field.attribute] = text
    return ArchiveMetadata(**values)


def encode_changes(**values: _Value) -> dict[str, str | None]:
    """Return the changes that set the fields of ArchiveMetadata in `values`. None or False deletes a field's key.

    Other keys, including those of a newer release, are unaffected.
    """
    keys = {field.attribute: field.key.name for field in get_schema(ArchiveMetadata)}
    return {keys[attribute]: _encode_value(value) for attribute, value in values.items()}


def apply_changes(metadata: ObjectMetadata, changes: Mapping[str, str | None]) -> dict[str, str]:
    """Return `metadata` with `changes`, in which a value of None deletes its key."""
    return {key: value for key, value in {**metadata, **changes}.items() if value is not None}


def encode_manual_copy(head_id: str) -> dict[str, str]:
    """Return the change that registers the manual copy `head_id` with its primary head."""
    return {f"{_MANUAL_COPY_PREFIX}_{hash_name(head_id)[:_MANUAL_COPY_SUFFIX_LENGTH]}": head_id}


def encode_committed_removal(head_name: str, *, permanently: bool) -> dict[str, str | None]:
    """Return the change that commits the removal of `head_name`, either `permanently` or to the trash.

    It includes a hash of the name, because on Drive a change of metadata succeeds even after a concurrent `mv`.
    """
    mode = _REMOVAL_MODE_PERMANENT if permanently else _REMOVAL_MODE_TRASH
    return encode_changes(committed_removal=f"{mode} {hash_name(head_name)}")


def select_by_prefix(metadata: ObjectMetadata, prefix: str) -> dict[str, str]:
    """Return the items of `metadata` whose key is `prefix`, or starts with `prefix` and an underscore."""
    return {key: value for key, value in metadata.items() if key.partition("_")[0] == prefix}


def hash_name(name: str) -> str:
    """Return the short hash that represents `name` in object metadata."""
    return compute_short_id(name)


def is_removal_committed(head_info: ObjectInfo) -> bool:
    """Return whether the removal of `head_info`, under its current name, is committed."""
    _, _, name_hash = (decode_metadata(head_info).committed_removal or "").partition(" ")
    return name_hash == hash_name(head_info.name)


def is_removal_started(head_info: ObjectInfo) -> bool:
    """Return whether the removal of `head_info` is prepared or committed."""
    return decode_metadata(head_info).is_removal_prepared or is_removal_committed(head_info)


def has_dated_copy_name(head_info: ObjectInfo) -> bool:
    """Return whether `head_info` is named like a dated copy, and is not a run called `exp.20260101T120000Z`."""
    return bool(parse_dated_name(head_info.name)) and decode_metadata(head_info).name_hash != hash_name(head_info.name)


def get_failure_kind(outcome: Mapping[str, Any] | None) -> str:
    """Return `preempted` or `crashed` if the command under `artsync run` had that `outcome`, or an empty string."""
    if not outcome:
        return ""
    if outcome.get("preempted"):
        return "preempted"
    return "crashed" if outcome.get("status") else ""


def get_oldest_version_time(index: PartIndex) -> int | None:
    """Return when the oldest version in the history of `index` was replaced, or None if it has no history."""
    return int(index.history[-1].replaced_time) if index.history else None


def build_head_metadata(version: Version, index: PartIndex) -> ArchiveMetadata:
    """Return the metadata for a new head that has `version` and `index`."""
    only_resembles_dated_copy = parse_dated_name(version.name) and "side_of" not in version.lineage
    return ArchiveMetadata(
        failure_kind=get_failure_kind(version.outcome) or None,
        name_hash=hash_name(version.name) if only_resembles_dated_copy else None,
        has_pending_deletion=bool(index.pending_deletion),
        parts_key=index.parts_key or None,
        parts_size_bytes=index.size if index.parts_key else None,
        oldest_version_time=get_oldest_version_time(index) if index.parts_key else None,
    )


def _encode_value(value: _Value) -> str | None:
    if isinstance(value, bool):
        return "1" if value else None
    return None if value is None else str(value)
