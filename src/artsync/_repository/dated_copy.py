"""Copies a head to a timestamped name within its store. Commands call `Transaction.create_dated_copy`."""

from dataclasses import replace

from artsync._destination import format_dated_name
from artsync._repository import object_metadata
from artsync._repository.archive import Archive
from artsync._storage.base import ObjectInfo, Store
from artsync._workspace.version import DatedCopy


def write_dated_copy(store: Store, head_info: ObjectInfo, archive: Archive | None) -> DatedCopy:
    """Copy `head_info` to a timestamped name, unless that copy exists. `archive` is that head, if it can be opened.

    A head in parts announces the copy first, so that no commit deletes the parts that the copy needs.
    """
    name, copy_info = _choose_dated_name(store, head_info, archive)
    metadata = object_metadata.ArchiveMetadata(failure_kind=object_metadata.decode_metadata(head_info).failure_kind)
    if archive and store.capabilities.metadata_survives_renames:  # A user may rename it to the archive's name.
        all_files_range = f"0-{len(archive.entries):x}"
        metadata = replace(metadata, only_copy_ranges={f"{object_metadata.ONLY_COPY_FLAG}_all": all_files_range})
    if archive and archive.parts_key:
        metadata = replace(
            metadata,
            parts_key=archive.parts_key,
            parts_size_bytes=archive.size - head_info.size,
            primary_head_id=head_info.id,
        )
        _, timestamp, _ = name.rsplit(".", 2)
        copy_id = copy_info.id if copy_info else None
        archive.update_metadata(object_metadata.encode_changes(dated_copy_time=timestamp, dated_copy_id=copy_id))
    if not copy_info:
        copy_info = store.copy(head_info, name, metadata.encode())
    if archive and archive.parts_key:
        archive.update_metadata(object_metadata.encode_changes(dated_copy_id=copy_info.id))
    return DatedCopy(copy_info.name, copy_info.id)


def finish_dated_copy(archive: Archive) -> None:
    """Finish a dated copy that `archive` has announced without an id.

    It may be in progress, or not yet visible to a search, so its parts must stay.
    """
    metadata = archive.metadata
    if metadata.dated_copy_time is not None and metadata.dated_copy_id is None:
        write_dated_copy(archive.store, archive.object_info, archive)


def _choose_dated_name(store: Store, head_info: ObjectInfo, archive: Archive | None) -> tuple[str, ObjectInfo | None]:
    """Return the name for a dated copy of `head_info`, and the identical copy that already has it, if any."""
    checksum = store.get_checksum(head_info)
    copy_ids = archive.get_version().dated_copy_ids if archive else {}
    announced_id = object_metadata.decode_metadata(head_info).dated_copy_id or ""
    timestamp = int(head_info.modified_time)
    while True:
        name = format_dated_name(head_info.name, timestamp)
        copy_info = store.stat(name, copy_ids.get(name) or announced_id)
        if not copy_info or (
            store.get_checksum(copy_info) == checksum and not object_metadata.is_removal_started(copy_info)
        ):
            return name, copy_info
        timestamp += 1  # Two versions may date from the same second.
