"""Walks, renames and removes folders on Drive."""

from collections.abc import Iterator
from functools import partial

from artsync._destination import DriveDestination
from artsync._errors import ConflictError
from artsync._storage.base import (
    KindResolver,
    NameFilter,
    create_name_conflict_error,
    get_head_kind,
)
from artsync._storage.drive.catalog import DriveCatalog
from artsync._storage.drive.client import FOLDER_MIME_TYPE, ROOT_ID, DriveClient, Resource
from artsync._storage.drive.folders import DriveFolderInfo, FolderEntry, FolderResolver, has_same_location
from artsync._storage.drive.removal import remove_without_lease


class DriveFolders:
    """The Folders of the Drive folder `destination`."""

    def __init__(
        self, client: DriveClient, destination: DriveDestination, folders: FolderResolver, catalog: DriveCatalog
    ) -> None:
        self._client = client
        self._destination = destination
        self._folders = folders
        self._catalog = catalog

    def iterate_names(self, skip_folder: NameFilter) -> Iterator[str]:
        return self._catalog.iterate_names(skip_folder)

    def rename_folder(
        self,
        source_folder: str,
        target_folder: str,
        *,
        get_kind: KindResolver = get_head_kind,
        may_resume: bool = False,
    ) -> None:
        entries = self._find_current_folders(source_folder)
        if entries and self._find_current_folders(target_folder):
            raise create_name_conflict_error(target_folder, str(self._destination))
        try:
            for entry in entries:
                self._move_folder(entry.file, source_folder, target_folder)
        finally:
            self._folders.invalidate_cache()

    def remove_empty_folder(self, folder: str, *, permanently: bool = True) -> None:
        for parent, file in self._find_current_folders(folder):
            folder_info = parent.build_child(file["name"], file)
            if file["mimeType"] != FOLDER_MIME_TYPE or self._has_children(folder_info):
                continue
            is_in_use = partial(self._is_folder_in_use, folder_info)
            remove_without_lease(
                self._client, folder_info.id, folder, permanently=permanently, should_skip_retry=is_in_use
            )
            if permanently:
                self._folders.id_cache.remove_entry(parent.id, file["name"], folder_info.id, is_folder=True)
            self._folders.invalidate_cache()

    def prepare_move(self, file: Resource, old_name: str, new_name: str) -> tuple[DriveFolderInfo, str, list[str]]:
        """Create the folder of `new_name` and record the rename. Returns that folder, the base name and the parents."""
        old_path, _ = self._catalog.split_name(old_name)
        new_path, base_name = self._catalog.split_name(new_name)
        folder = self._folders.ensure_folder(new_path)
        self._folders.id_cache.record_pending_rename(folder.id, base_name, file)
        parent_ids = file.get("parents", [])
        is_same_folder = folder.id in parent_ids or (folder.id == ROOT_ID and new_path == old_path)
        if not is_same_folder:
            parent_ids = [folder.id]
        return folder, base_name, parent_ids

    def _move_folder(self, resource: Resource, old_name: str, new_name: str) -> None:
        def should_skip_retry(current_resource: Resource) -> bool:
            has_moved = not has_same_location(current_resource, resource)
            if has_moved and not self._catalog.has_name(current_resource, new_name):
                raise ConflictError(f"{old_name} was moved on Drive meanwhile, so it was left alone. Try again.")
            return has_moved

        parent, base_name, parent_ids = self.prepare_move(resource, old_name, new_name)
        moved_resource = self._client.move_file(resource, base_name, parent_ids, should_skip_retry)
        self._folders.id_cache.record_file(parent.id, moved_resource)

    def _find_current_folders(self, name: str) -> list[FolderEntry]:
        """Return the folders and shortcuts called `name`, without the search results that are out of date."""
        if not name:
            return []
        path, base_name = self._catalog.split_name(name)
        entries = []
        for parent, search_result in self._folders.find_entries(path, base_name, is_folder=True):
            file = self._client.get_file_or_none(search_result["id"])
            if file and has_same_location(file, search_result) and file["trashed"] == search_result["trashed"]:
                entries.append(FolderEntry(parent, file))
        return entries

    def _is_folder_in_use(self, folder: DriveFolderInfo, current_resource: Resource) -> bool:
        return current_resource["name"] != folder.path[-1] or self._has_children(folder)

    def _has_children(self, folder: DriveFolderInfo) -> bool:
        # A search returns files that were just removed, and omits those that were just created.
        candidate_ids = {file["id"] for file in self._folders.list_children(folder)}
        candidate_ids |= self._folders.id_cache.recent_ids_by_parent[folder.id]
        for file_id in candidate_ids:
            file = self._client.get_file_or_none(file_id)
            if file and not file["trashed"] and folder.id in file.get("parents", ()):
                return True
        return False
