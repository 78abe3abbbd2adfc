"""Keeps an archive in a local directory from being readable by more users than the files that it holds."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from artsync._destination import get_parts_folder
from artsync._errors import CorruptArchiveError
from artsync._permissions import (
    ALL_USERS,
    OWNER_ONLY,
    ReaderSet,
    get_ancestor_readers,
    get_readers,
    has_public_mode,
    limit_readers_by_modes,
)
from artsync._repository import object_metadata
from artsync._repository.archive import Archive
from artsync._repository.object_kinds import get_object_kind
from artsync._repository.repository import Repository
from artsync._repository.version_update import VersionUpdate
from artsync._tree import Entry
from artsync._workspace.source_reader import SourceReader
from artsync._workspace.version import DatedCopy


def add_readers(update: VersionUpdate, destination: Path | None) -> VersionUpdate:
    """Return `update` with the readers of its run's directory and, for a local `destination`, those of its files."""
    source_reader = None
    if update.local_files and update.local_files.reader.root.is_absolute():  # Otherwise its files exist only in memory.
        source_reader = update.local_files.reader
    version = update.version
    if source_reader:
        directory_readers = _get_readers_or_owner(source_reader.root)
        if version.nodes:  # The other nodes' directories count too.
            directory_readers &= version.directory_readers
        version = replace(version, directory_readers=directory_readers)
    if not destination:
        return replace(update, version=version)

    readers = version.directory_readers
    sources = set(update.archived_sources.values())
    if update.previous and update.layout == "parts":  # The new head shares parts and history with it.
        sources.add(update.previous)
    for source in sources:
        readers &= source.object_info.readers
    if source_reader:
        readers &= get_ancestor_readers(source_reader.root, destination)
    readers = _limit_by_entries(readers, version.entries.values(), source_reader)
    return replace(update, version=version, readers=readers)


def get_archive_readers(archive: Archive) -> ReaderSet:
    """Return who may read a copy of `archive`, with the earlier versions that it keeps."""
    readers = archive.object_info.readers & get_directory_readers(archive)
    readers = limit_readers_by_modes(readers, archive.entries.values())
    head_names = {entry.head_part_name for entry in archive.part_index.history}
    for part in archive.part_index.live_parts:
        if part.base_name in head_names and (object_info := archive.find_any_part([part])):
            with suppress(CorruptArchiveError):  # The copy itself reports that.
                earlier = Archive(archive.store, archive.clock, object_info)
                readers = limit_readers_by_modes(readers & get_directory_readers(earlier), earlier.entries.values())
    return readers


def get_directory_readers(archive: Archive) -> ReaderSet:
    """Return who could read the directory that `archive` was pushed from. It is PUBLIC if that was not recorded."""
    return archive.manifest_version.directory_readers if archive.manifest_version else ALL_USERS


def restrict_archive(archive: Archive, readers: ReaderSet, new_copies: Iterable[DatedCopy] = ()) -> None:
    """Limit `archive`, its parts, its history and its dated copies, with `new_copies`, to `readers`."""
    store = archive.store
    if not store.file_modes or archive.object_info.readers.is_within(readers):
        return
    copy_infos = []
    for dated_copy in {*archive.get_version().dated_copies, *new_copies}:
        if copy_info := store.stat(*dated_copy):
            copy_infos.append(copy_info)
    parts_keys = {
        archive.parts_key,
        *(object_metadata.decode_metadata(copy_info).parts_key or "" for copy_info in copy_infos),
    }
    part_infos = []
    for parts_key in parts_keys - {""}:
        part_infos += store.list_objects(get_parts_folder(archive.name, parts_key), get_kind=get_object_kind)
    # The head is last, so that after a kill the next push finishes the change.
    for object_info in (*part_infos, *copy_infos, archive.object_info):
        store.file_modes.restrict_readers(object_info, readers)


def restrict_to_directory(repository: Repository, name: str, root: Path) -> None:
    """Limit the archive `name` to the readers of the run's directory `root`, whose mode alone makes no new version."""
    if not (destination := repository.store.capabilities.directory):
        return
    readers = get_readers(root) & get_ancestor_readers(root, destination)
    if readers.is_public:
        return
    object_info = repository.store.stat(name)
    if object_info and not object_info.readers.is_within(readers):
        restrict_archive(repository.open_archive(object_info), readers)


def _limit_by_entries(readers: ReaderSet, entries: Iterable[Entry], source_reader: SourceReader | None) -> ReaderSet:
    """Narrow `readers` by the modes of `entries`, and by the groups of those that are in `source_reader`."""
    restricted_entries = [entry for entry in entries if not has_public_mode(entry)]
    for entry in restricted_entries:
        if source_reader and readers != OWNER_ONLY and entry.path in source_reader.entries:
            with suppress(OSError):  # It has been rotated away, or exists only in memory.
                readers &= get_readers(source_reader.external_sources.get(entry.path, source_reader.root / entry.path))
    return limit_readers_by_modes(readers, restricted_entries)


def _get_readers_or_owner(path: Path) -> ReaderSet:
    with suppress(OSError):
        return get_readers(path)
    return OWNER_ONLY
