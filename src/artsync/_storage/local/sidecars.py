"""The hidden files next to an archive: its metadata, its snapshot marker, and the names that it was moved to."""

import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, BinaryIO, NamedTuple

from artsync._disk import fsync_directory
from artsync._errors import ArtsyncError, translate_os_errors
from artsync._formats.schema import Key, decode_object, encode_object
from artsync._limits import read_state_file
from artsync._permissions import ReaderSet, get_readers
from artsync._storage.base import ObjectMetadata
from artsync._storage.local.paths import METADATA_EXTENSION, MOVES_EXTENSION, SNAPSHOT_EXTENSION, get_sidecar_path
from artsync._storage.local.temporary_files import write_sidecar

_FORMAT_VERSION = 1
_TAIL_BYTES = 1024  # A zip ends with the CRC of its manifest, which differs in each version.
_MAX_RECORDED_MOVES = 20
_INVALID_SEGMENTS = frozenset({"", ".", ".."})


class MetadataEntry(NamedTuple):
    """Metadata, with a fingerprint of the content that it describes. An inode would not survive an rsync."""

    size: Annotated[int, Key("size")]
    tail_hash: Annotated[str, Key("tail")]
    mtime_ns: Annotated[int, Key("mtime_ns")]
    metadata: Annotated[ObjectMetadata, Key("labels")]

    @classmethod
    def from_file(cls, file: BinaryIO, metadata: ObjectMetadata) -> MetadataEntry:
        """Create the entry that attaches `metadata` to the content of `file`."""
        status = os.fstat(file.fileno())
        file.seek(max(status.st_size - _TAIL_BYTES, 0))
        tail_hash = hashlib.sha256(file.read(_TAIL_BYTES)).hexdigest()[:32]
        return cls(status.st_size, tail_hash, status.st_mtime_ns, metadata)

    @classmethod
    def from_path(cls, path: Path, metadata: ObjectMetadata) -> MetadataEntry:
        """Create the entry that attaches `metadata` to the current content of `path`."""
        with path.open("rb") as file:
            return cls.from_file(file, metadata)


def load_metadata(archive_path: Path) -> ObjectMetadata:
    """Return the metadata that belongs to the current content of `archive_path`."""
    entries = _load_entries(archive_path)
    if not entries:
        return {}
    metadata: dict[str, str] = {}
    for entry in _select_matching_entries(entries, MetadataEntry.from_path(archive_path, {})):
        metadata.update(entry.metadata)
    return metadata


def save_metadata(archive_path: Path, entries: Sequence[MetadataEntry], readers: ReaderSet) -> None:
    """Store `entries` for `archive_path`, readable by `readers`. If none has metadata, delete the sidecar."""
    sidecar_path = get_sidecar_path(archive_path, METADATA_EXTENSION)
    if any(entry.metadata for entry in entries):
        content = _encode_document({"contents": [encode_object(entry) for entry in entries]})
        write_sidecar(archive_path, sidecar_path, content, readers)
    else:
        with suppress(FileNotFoundError):
            sidecar_path.unlink()
            fsync_directory(sidecar_path.parent)


def is_snapshot(archive_path: Path) -> bool:
    """Return whether `archive_path` has a snapshot marker."""
    return os.path.exists(get_sidecar_path(archive_path, SNAPSHOT_EXTENSION))


def set_snapshot_marker(archive_path: Path, should_exist: bool) -> None:
    """Create the snapshot marker of `archive_path` if `should_exist`, and remove it otherwise."""
    marker_path = get_sidecar_path(archive_path, SNAPSHOT_EXTENSION)
    if not should_exist:
        with suppress(OSError):
            marker_path.unlink()
    elif not os.path.exists(marker_path):  # Touching another user's marker would fail.
        marker_path.touch(0o600)


def load_move_targets(archive_path: Path) -> list[str]:
    """Return the names to which files at `archive_path` were renamed, newest first. They are only hints."""
    try:
        document = _read_document(get_sidecar_path(archive_path, MOVES_EXTENSION))
        names = [str(name) for name in document["to"]]
    except OSError, ValueError, LookupError, TypeError:
        return []
    return [name for name in names if _is_valid_name(name)]


def record_move(archive_path: Path, target_name: str) -> None:
    """Record that the file at `archive_path` is being renamed to `target_name`."""
    names = list(dict.fromkeys([target_name, *load_move_targets(archive_path)]))
    content = _encode_document({"to": names[:_MAX_RECORDED_MOVES]})
    write_sidecar(archive_path, get_sidecar_path(archive_path, MOVES_EXTENSION), content, get_readers(archive_path))


def _is_valid_name(name: str) -> bool:
    return _INVALID_SEGMENTS.isdisjoint(name.split("/")) and "\0" not in name


def _select_matching_entries(entries: list[MetadataEntry], actual: MetadataEntry) -> list[MetadataEntry]:
    """Return the `entries` that best match the fingerprint `actual`.

    Apart from the size, either the tail or the mtime suffices: a copy may change the mtime, and bit rot the tail.
    """
    size_matches = [entry for entry in entries if entry.size == actual.size]
    tail_matches = [entry for entry in size_matches if entry.tail_hash == actual.tail_hash]
    candidates = tail_matches or size_matches
    mtime_matches = [entry for entry in candidates if entry.mtime_ns == actual.mtime_ns]
    return mtime_matches or tail_matches


def _load_entries(archive_path: Path) -> list[MetadataEntry]:
    path = get_sidecar_path(archive_path, METADATA_EXTENSION)
    with translate_os_errors(f"read {path}, which says what only {archive_path.name} holds"):
        try:
            return [decode_object(MetadataEntry, entry) for entry in _read_document(path)["contents"]]
        except FileNotFoundError:
            return []
        except ValueError, LookupError, TypeError:
            raise ArtsyncError(
                f"{path} is damaged, or comes from a newer artsync. It says which files only {archive_path.name} "
                "holds. Upgrade artsync, or restore that file. Failing that, keep a copy of the archive, then remove "
                "the file."
            ) from None


def _encode_document(fields: dict[str, Any]) -> bytes:
    return json.dumps({"format": _FORMAT_VERSION, **fields}).encode()


def _read_document(path: Path) -> Any:
    document = read_state_file(path)
    if document["format"] != _FORMAT_VERSION:
        raise ValueError(f"unsupported sidecar format {document['format']!r}")
    return document
