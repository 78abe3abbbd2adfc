"""Looks up files on Drive: by name, by id, or in bulk."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace

from artsync._concurrency import run_in_background
from artsync._destination import DriveDestination
from artsync._storage.base import (
    NameFilter,
    ObjectInfo,
)
from artsync._storage.drive.client import FOLDER_MIME_TYPE, ROOT_ID, DriveClient, Resource, quote_literal
from artsync._storage.drive.folders import (
    DriveFolderInfo,
    FolderEntry,
    FolderPath,
    FolderResolver,
    get_parent_id,
    has_same_location,
    is_binary_file,
    is_same_path,
    may_be_folder,
    sort_oldest_first,
)
from artsync._storage.drive.properties import build_object_info
from artsync._storage.normalization import normalize_name

_TAG_CONDITION = "has { key = 'artsync' and value = '1' }"
# Releases before 0.3.0 set the tag only in `appProperties`.
_TAG_QUERY = f"(properties {_TAG_CONDITION} or appProperties {_TAG_CONDITION})"
# A bulk lookup in more folders than this searches by tag instead of listing each folder.
_MAX_FOLDER_LISTINGS = 3
# More would risk a URL of over 2,048 characters, which Google's client sends as a POST with a method override.
_MAX_PARENTS_PER_SEARCH = 12
# A listing or bulk lookup resolves again each folder that was cached longer ago than this.
_MAX_FOLDER_AGE_SECONDS = 30
_SAFETY_COPY_NAME = re.compile(r"\.artsync-[0-9a-f]{16}\.safety")

log = logging.getLogger(__name__)


class DriveCatalog:
    """Maps object names, which are relative to `destination`, to Drive files."""

    def __init__(self, client: DriveClient, destination: DriveDestination, folders: FolderResolver) -> None:
        self._client = client
        self._destination = destination
        self._folders = folders
        self._warned_names: set[str] = set()

    def split_name(self, name: str) -> tuple[FolderPath, str]:
        """Return the folder path and the base name of the object `name`."""
        folder_name, _, base_name = name.rpartition("/")
        return self._build_folder_path(folder_name), base_name

    def build_name(self, parent: DriveFolderInfo, file: Resource) -> str:
        """Return the object name of `file` in `parent`."""
        relative_path = parent.path[len(self._destination.path) :]
        return "/".join((*relative_path, file["name"]))

    def has_name(self, file: Resource, name: str) -> bool:
        """Return whether `file` has the object name `name`."""
        path, base_name = self.split_name(name)
        if normalize_name(file["name"]) != normalize_name(base_name):
            return False
        if any(folder.id in file.get("parents", ()) for folder in self._folders.resolve_path(path)):
            return True
        parent = self._folders.find_parent(file)
        return parent is not None and is_same_path(parent.path, path)

    def list_objects(self, folder_name: str, should_skip: Callable[[str], bool]) -> list[ObjectInfo]:
        """Return the objects below `folder_name`, by name, except in subfolders whose name `should_skip` accepts."""
        self._folders.invalidate_cache(_MAX_FOLDER_AGE_SECONDS)

        def walk_folder(folder: DriveFolderInfo, ancestor_ids: frozenset[str]) -> Iterator[FolderEntry]:
            for file in self._folders.list_children(folder):
                if is_binary_file(file) and not _SAFETY_COPY_NAME.fullmatch(file["name"]):
                    yield FolderEntry(folder, file)
                elif not should_skip(file["name"]):
                    subfolder = self._resolve_subfolder(folder, file)
                    if subfolder and subfolder.id not in ancestor_ids:  # A shortcut may form a cycle.
                        yield from walk_folder(subfolder, ancestor_ids | {subfolder.id})

        entries: list[FolderEntry] = []
        for folder in self._folders.resolve_path(self._build_folder_path(folder_name)):
            entries += walk_folder(folder, frozenset([folder.id]))
        objects = self._index_by_name(entries)
        return [objects[name] for name in sorted(objects)]

    def iterate_names(self, skip_folder: NameFilter) -> Iterator[str]:
        """Yield the name of every file that `skip_folder` does not omit, breadth first, many folders at once."""
        pending_folders = list(self._folders.resolve_path(self._destination.path))
        visited_ids = {folder.id for folder in pending_folders}  # A shortcut may form a cycle.
        while pending_folders:
            drive_id = pending_folders[0].drive_id
            batch = [folder for folder in pending_folders if folder.drive_id == drive_id][:_MAX_PARENTS_PER_SEARCH]
            pending_folders = [folder for folder in pending_folders if folder not in batch]
            folders_by_id = {folder.id: folder for folder in batch}
            query = " or ".join(f"{quote_literal(folder_id)} in parents" for folder_id in folders_by_id)
            for file in self._client.search_files(f"({query})", drive_id):
                # ROOT_ID is searched alone, and its children have its real id as their parent.
                parent = folders_by_id.get(get_parent_id(file), batch[0])
                if is_binary_file(file):
                    yield self.build_name(parent, file)
                elif not skip_folder(file["name"]):
                    subfolder = self._resolve_subfolder(parent, file)
                    if subfolder and subfolder.id not in visited_ids:
                        visited_ids.add(subfolder.id)
                        pending_folders.append(subfolder)

    def search_names(self, names: Collection[str]) -> dict[str, ObjectInfo]:
        """Return the objects with these `names` that a few searches find. A recent one may be missing."""
        self._folders.invalidate_cache(_MAX_FOLDER_AGE_SECONDS)
        paths = {self.split_name(name)[0] for name in names}
        entries: Iterable[FolderEntry]
        if len(names) == 1:
            (only_name,) = names
            entries = self._folders.find_entries(*self.split_name(only_name))
        elif len(paths) > _MAX_FOLDER_LISTINGS:
            entries = self._search_by_tag(paths)
        else:
            entries = self._list_folders(paths)
        objects = self._index_by_name(entries)
        objects_by_normalized_name = {normalize_name(name): info for name, info in objects.items()}
        matches = {}
        for name in names:
            if info := objects.get(name) or objects_by_normalized_name.get(normalize_name(name)):
                matches[name] = info
        return matches

    def find_by_name(self, name: str, known_id: str = "") -> ObjectInfo | None:
        """Return the current object called `name`. `known_id` finds it if the search lags."""
        path, base_name = self.split_name(name)
        entries = []
        for parent, search_result in self._folders.find_entries(path, base_name):
            # A search result may be minutes out of date.
            file = self._client.get_file_or_none(search_result["id"])
            if file and not file["trashed"] and has_same_location(file, search_result):
                entries.append(FolderEntry(parent, file))
            else:
                cached_files = self._folders.id_cache.find_files(parent.id, base_name, is_folder=False)
                entries += [FolderEntry(parent, cached_file) for cached_file in cached_files]
        if known_id and all(entry.file["id"] != known_id for entry in entries):
            file = self._client.get_file_or_none(known_id)
            if file and not file["trashed"] and normalize_name(file["name"]) == normalize_name(base_name):
                known_parent = self._folders.find_parent(file)
                if known_parent and is_same_path(known_parent.path, path):
                    entries.append(FolderEntry(known_parent, file))
        objects = self._index_by_name(entries)
        if name in objects:
            return objects[name]
        # A file whose name has another normal form.
        return next(iter(objects.values()), None)

    def find_by_id(self, name: str, known_id: str) -> ObjectInfo | None:
        """Return the current object called `name`, trying `known_id` first, or else that file under its new name."""
        if not known_id:
            return self.find_by_name(name)
        file_future = run_in_background(lambda: self._client.get_file_or_none(known_id))
        # Resolving the folder concurrently saves a round trip in `_resolve_name`.
        self._folders.resolve_path(self.split_name(name)[0])
        file = file_future.result()
        if not file or file["trashed"]:
            return self.find_by_name(name)
        current_name = self._resolve_name(file)
        if not current_name:
            # In a copy of the destination, the ids are those of the original, whose files must not be deleted.
            return self.find_by_name(name)
        if normalize_name(current_name) == normalize_name(name):
            return build_object_info(current_name, file)
        return self.find_by_name(name) or build_object_info(current_name, file)

    def find_moved(self, name: str, known_id: str) -> ObjectInfo | None:
        """Return the file `known_id` if it is in the trash, or in the destination under a name other than `name`."""
        if not known_id:
            return None
        file = self._client.get_file_or_none(known_id)
        if not file:
            return None
        self._folders.invalidate_cache()
        # This caches the shortcuts on the path, which cannot be found by following parents.
        self._folders.resolve_path(self.split_name(name)[0])
        current_name = self._resolve_name(file)
        if file["trashed"]:
            return build_object_info(current_name or name, file)
        if not current_name or normalize_name(current_name) == normalize_name(name):
            return None
        if parent := self._folders.find_parent(file):
            self._folders.id_cache.record_file(parent.id, file)
        return build_object_info(current_name, file)

    def _build_folder_path(self, folder_name: str) -> FolderPath:
        components = [component for component in folder_name.split("/") if component]
        return (*self._destination.path, *components)

    def _resolve_name(self, file: Resource) -> str | None:
        """Return the object name of `file`, or None if it is outside the destination."""
        destination_path = self._destination.path
        self._folders.resolve_path(destination_path)
        parent = self._folders.find_parent(file)
        if parent and is_same_path(parent.path[: len(destination_path)], destination_path):
            return self.build_name(parent, file)
        return None

    def _resolve_subfolder(self, parent: DriveFolderInfo, file: Resource) -> DriveFolderInfo | None:
        if not may_be_folder(file):
            return None
        target = self._folders.resolve_shortcut(file)
        if target and target["mimeType"] == FOLDER_MIME_TYPE:
            return parent.build_child(file["name"], target)
        return None

    def _list_folders(self, paths: Collection[FolderPath]) -> list[FolderEntry]:
        folders = []
        for path in sorted(paths):
            folders += self._folders.resolve_path(path)
        entries = []
        for folder in folders:
            entries += [
                FolderEntry(folder, file) for file in self._folders.list_children(folder) if is_binary_file(file)
            ]
        return entries

    def _search_by_tag(self, paths: Collection[FolderPath]) -> Iterator[FolderEntry]:
        """Yield the files that artsync created in `paths`, with one search for each drive instead of each folder."""
        subfolder_names_by_path: defaultdict[str, set[str]] = defaultdict(set)
        for path in paths:
            for depth, name in enumerate(path):
                subfolder_names_by_path[normalize_name("/".join(path[:depth]))].add(normalize_name(name))
        tagged_files_by_drive: dict[str | None, defaultdict[str, list[Resource]]] = {}
        remaining_listings = _MAX_FOLDER_LISTINGS
        folders = list(self._folders.resolve_path(self._destination.path))
        for folder in folders:  # The loop appends to `folders`.
            if folder.drive_id not in tagged_files_by_drive:
                tagged_files_by_drive[folder.drive_id] = self._group_tagged_files_by_parent(folder.drive_id)
            files = tagged_files_by_drive[folder.drive_id][folder.id]
            subfolder_names = subfolder_names_by_path[normalize_name("/".join(folder.path))]
            # Folders and shortcuts that a user created have no tag, and no search result has ROOT_ID as its parent.
            missing_names = subfolder_names - {normalize_name(file["name"]) for file in files}
            if folder.id == ROOT_ID or (missing_names and remaining_listings > 0):
                files = self._folders.list_children(folder)
                remaining_listings -= 1
            for file in files:
                if is_binary_file(file):
                    yield FolderEntry(folder, file)
                elif normalize_name(file["name"]) in subfolder_names:
                    subfolder = self._resolve_subfolder(folder, file)
                    if subfolder:
                        folders.append(subfolder)

    def _group_tagged_files_by_parent(self, drive_id: str | None) -> defaultdict[str, list[Resource]]:
        files_by_parent = defaultdict(list)
        for file in self._client.search_files(_TAG_QUERY, drive_id):
            files_by_parent[get_parent_id(file)].append(file)
        return files_by_parent

    def _index_by_name(self, entries: Iterable[FolderEntry]) -> dict[str, ObjectInfo]:
        """Return the oldest file of each name in `entries`, with the ids of its duplicates."""
        files_by_name: defaultdict[str, dict[str, Resource]] = defaultdict(dict)
        for parent, file in entries:
            files_by_name[self.build_name(parent, file)][file["id"]] = file
        objects = {}
        for name, files_by_id in files_by_name.items():
            oldest_file, *duplicates = sort_oldest_first(files_by_id.values())
            info = build_object_info(name, oldest_file)
            if duplicates:
                self._warn_about_duplicates(name)
                info = replace(info, has_duplicates=True, duplicate_ids=tuple(file["id"] for file in duplicates))
            objects[name] = info
        return objects

    def _warn_about_duplicates(self, name: str) -> None:
        if name in self._warned_names:
            return
        self._warned_names.add(name)
        log.warning(
            "%s has duplicate files named %s, as happens when two machines create that name at the same time. "
            "The oldest is used. `artsync run` and `--node` resolve their own duplicates, so rename the newer "
            "files only if this warning persists after the runs' last pushes.",
            self._destination,
            name,
        )
