"""Converts a Version and a PartIndex to the top-level keys of a manifest, and back."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from artsync._errors import CorruptArchiveError
from artsync._formats.legacy import upgrade_format_2_manifest
from artsync._formats.schema import decode_object, encode_object
from artsync._permissions import ALL_USERS, ReaderSet
from artsync._repository.part_index import HistoryEntry, Part, PartIndex
from artsync._storage.base import ObjectRef
from artsync._tree import ProbeResults
from artsync._workspace.version import Author, DatedCopy, Version
from artsync._zip.manifest import LATEST_FORMAT_VERSION, FileLocation, Manifest

# A generation, a hint of the content, and a hash.
_PART_NAME_PATTERN = re.compile(r"(\d{6,})-[\w.=-]*-p?[0-9a-f]{10}\.zip", re.ASCII)
_PARTS_KEY_PATTERN = re.compile("[0-9a-f]{8}")


def parse_parts_key(part_name: str) -> str:
    """Return the key of the folder that `part_name` is in, or an empty string if that is not the name of a part."""
    folder, _, base_name = part_name.rpartition("/")
    _, separator, parts_key = folder.rpartition(".parts-")
    if separator and _PARTS_KEY_PATTERN.fullmatch(parts_key) and _PART_NAME_PATTERN.fullmatch(base_name):
        return parts_key
    return ""


def build_manifest(version: Version, probe_results: ProbeResults, samples: dict[str, str]) -> Manifest:
    """Return a manifest, without entries or a part index, for `version` with its `probe_results` and `samples`."""
    document: dict[str, Any] = {
        "run": version.run_id,
        "version": version.id,
        "generation": version.generation,
        "parent": next(iter(version.ancestors), None),
        "ancestors": version.ancestors[1:],
        "name": version.name,
        "copies": [{"name": dated_copy.name, "id": dated_copy.id} for dated_copy in version.dated_copies],
        "summary": version.summary,
        "left_out": version.skipped_files,
    }
    if version.lineage:
        document["line"] = version.lineage
    if version.nodes:
        document["nodes"] = version.nodes
    if not version.directory_readers.is_public:
        document["directory_readers"] = {"group_id": version.directory_readers.group_id}
    return Manifest(
        dict(version.origin),
        probe_results=probe_results,
        outcome=dict(version.outcome) if version.outcome else None,
        extra_fields=document,
        only_copy_paths=set(version.only_copy_paths),
        sample_digests=samples,
    )


def add_part_index(manifest: Manifest, index: PartIndex) -> Manifest:
    """Return `manifest` with `index`. A whole zip stays format 1: its index only lists leftover parts."""
    format_number = LATEST_FORMAT_VERSION if index.parts_key else manifest.format_version
    return replace(
        manifest, format_version=format_number, extra_fields=manifest.extra_fields | encode_part_index(index)
    )


def encode_part_index(index: PartIndex) -> dict[str, Any]:
    """Return the top-level manifest keys that store `index`."""
    optional_values = {
        "condemned": _encode_rows(index.pending_deletion),
        "pins": [{"name": head.name, "id": head.id} for head in index.external_references],
        "retired": _encode_rows(index.retained_parts),
        "history": _encode_rows(index.history),
        "forgotten": index.pruned_paths,
        "time": index.time if index.parts_key else 0,
    }
    document: dict[str, Any] = {key: value for key, value in optional_values.items() if value}
    if index.parts_key:
        document |= {"parts_key": index.parts_key, "parts": _encode_rows(index.current_parts), "step": index.step}
    return document


def decode_version(manifest: Manifest, archive_name: str) -> Version | None:
    """Return the version in `manifest`, or None if artsync 0.1.0 wrote it.

    Raises CorruptArchiveError, which names `archive_name`, if it is malformed.
    """
    document = manifest.extra_fields
    if "version" not in document:
        return None
    try:
        generation = _get_typed_value(document, "generation", int)
        if generation < 0:
            raise LookupError("generation")
        return Version(
            manifest.entries,
            _get_typed_value(document, "run", str),
            _get_typed_value(document, "version", str),
            generation,
            tuple(filter(None, (document["parent"], *document["ancestors"]))),
            _check_relative_path(document["name"]),
            Author.ARTSYNC,
            manifest.origin,
            manifest.outcome,
            manifest.only_copy_paths,
            dated_copies=tuple(map(_decode_dated_copy, document["copies"])),
            summary=document["summary"] and _get_typed_value(document, "summary", dict),
            skipped_files=tuple(map(str, document["left_out"])),
            lineage=_get_typed_value(document, "line", dict) if "line" in document else {},
            nodes=_get_typed_value(document, "nodes", dict) if "nodes" in document else {},
            directory_readers=_decode_directory_readers(document),
        )
    except (LookupError, TypeError) as error:
        raise _build_corrupt_error(archive_name, error) from None


def decode_part_index(manifest: Manifest, top_directory: str, archive_name: str) -> PartIndex:
    """Return the part index in `manifest`, of the archive `archive_name` whose members are in `top_directory`.

    A head is untrusted input. Its names determine where the next push writes, and appear in the restore script, so an
    invalid one raises CorruptArchiveError.
    """
    try:
        document: Mapping[str, Any] = manifest.extra_fields
        if manifest.format_version == 2:
            document = upgrade_format_2_manifest(document, is_part_name=lambda name: bool(parse_parts_key(name)))
        parts_key = document["parts_key"] if "parts" in document or manifest.locations else ""
        pruned_paths = dict(document.get("forgotten", {}))
        index = PartIndex(
            parts_key=parts_key,
            current_parts=tuple(map(_decode_part, document.get("parts", ()))),
            retained_parts=tuple(map(_decode_part, document.get("retired", ()))),
            pending_deletion=tuple(map(_decode_part, document.get("condemned", ()))),
            history=tuple(decode_object(HistoryEntry, row) for row in document.get("history", ())),
            external_references=tuple(map(_decode_reference, document.get("pins", ()))),
            pruned_paths={str(path): int(generation) for path, generation in pruned_paths.items()},
            time=float(document.get("time", 0)),
            step=None if document.get("step") is None else int(document["step"]),
        )
        if "parts" in document:
            if not _PARTS_KEY_PATTERN.fullmatch(parts_key):
                raise LookupError(parts_key)
            _check_relative_path(top_directory)
        for part in (*index.current_parts, *index.retained_parts):
            if parse_parts_key(part.name) != parts_key:
                raise LookupError(part.name)
        for location in set(manifest.locations.values()):
            _check_location(location, len(index.current_parts))
    except (LookupError, TypeError, ValueError) as error:
        raise _build_corrupt_error(archive_name, error) from None
    return index


def _encode_rows(rows: Iterable[Part | HistoryEntry]) -> list[dict[str, Any]]:
    return [encode_object(row, omit_defaults=True) for row in rows]


def _decode_directory_readers(document: Mapping[str, Any]) -> ReaderSet:
    if "directory_readers" not in document:
        return ALL_USERS
    return ReaderSet(group_id=_get_typed_value(document["directory_readers"], "group_id", int | None))


def _decode_dated_copy(row: Mapping[str, Any]) -> DatedCopy:
    return DatedCopy(_check_relative_path(row["name"]), _get_typed_value(row, "id", str))


def _decode_reference(row: Mapping[str, Any]) -> ObjectRef:
    name = row["name"]
    if name:  # A manual copy is known only by its id.
        _check_relative_path(name)
    return ObjectRef(name, _get_typed_value(row, "id", str))


def _decode_part(row: Mapping[str, Any]) -> Part:
    part = decode_object(Part, row)
    for path in (*part.stale_paths, *part.history_paths):
        _check_relative_path(path.removesuffix("/"))
    if not parse_parts_key(_check_relative_path(part.name)):
        raise LookupError(part.name)
    return part


def _check_location(location: FileLocation, part_count: int) -> None:
    for member in {location.path, *(extent.member for extent in location.extents)}:
        if member:
            _check_relative_path(member)
    if not all(0 <= part_number < part_count for part_number in location.part_numbers):
        raise LookupError("a part")


def _check_relative_path(path: object) -> str:
    """Return `path`. Raises LookupError unless it is a normalized path that stays inside its directory."""
    if not isinstance(path, str) or {"", ".", ".."} & set(path.split("/")) or "\0" in path:
        raise LookupError(path)
    return path


def _get_typed_value(document: Mapping[str, Any], key: str, expected_type: Any) -> Any:
    if not isinstance(document[key], expected_type):
        raise TypeError(key)
    return document[key]


def _build_corrupt_error(archive_name: str, error: Exception) -> CorruptArchiveError:
    return CorruptArchiveError(f"{archive_name} is damaged: its manifest cannot be read ({error!r:.80}).")
