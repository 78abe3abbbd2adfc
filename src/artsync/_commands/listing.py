"""The `ls` command: lists the archives at a destination."""

from collections.abc import Iterable, Mapping

from artsync._commands.archive_reader import read_with_retry
from artsync._context import Context
from artsync._destination import validate_archive_name
from artsync._repository import object_metadata
from artsync._results import ArchiveInfo
from artsync._storage.base import ObjectInfo
from artsync._tree import Entry


def resolve_archive_or_folder(context: Context, name: str) -> ObjectInfo | list[ObjectInfo]:
    """Return the head of the archive `name`, or the heads in the folder `name`. Raises NoSuchArchive.

    If both exist, the archive takes precedence, unless `name` ends in a slash.
    """
    repository = context.repository
    is_folder_preferred = name.endswith("/")
    if not is_folder_preferred and (head := repository.find_archive(name)):
        return head
    if heads := repository.list_archives(validate_archive_name(name.rstrip("/"))):
        return heads
    if is_folder_preferred and (head := repository.find_archive(name)):
        return head
    raise repository.build_not_found_error(name)


def list_archived_entries(context: Context, head: ObjectInfo, at: str | None) -> Mapping[str, Entry]:
    """Return the entries, by path, of the version `at` of the archive at `head`."""

    def read_entries(current_head: ObjectInfo) -> Mapping[str, Entry]:
        if at is None:
            return context.repository.open_archive(current_head).entries
        return context.repository.open_version(current_head, at).entries

    return read_with_retry(context, head, read_entries)


def select_run_archives(objects: Iterable[ObjectInfo]) -> list[ObjectInfo]:
    """Return those of `objects` that are archives of runs, without dated copies and unrelated files."""
    heads = [info for info in objects if info.verified_checksum or info.name.lower().endswith(".zip")]
    return [head for head in heads if not object_metadata.has_dated_copy_name(head)]


def get_archive_info(head: ObjectInfo) -> ArchiveInfo:
    """Summarize the archive at `head` from its object metadata, without reading it."""
    metadata = object_metadata.decode_metadata(head)
    return ArchiveInfo(
        head.name,
        head.size + (metadata.parts_size_bytes or 0),
        head.modified_time,
        head.url,
        head.is_snapshot,
        "whole" if metadata.parts_key is None else "parts",
        object_metadata.has_dated_copy_name(head),
        metadata.failure_kind or "",
    )
