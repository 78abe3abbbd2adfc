"""Caches the ids of files that artsync created or renamed, which Drive's search may not return for minutes.

An id is saved before it is used, so that neither a retried request nor a push after a kill creates a duplicate.
An entry has an "id". Its "parents" key is absent while the id is only reserved, and None during a rename.
"""

from collections import defaultdict

from artsync._state import StateCache, StateEntry
from artsync._storage.drive.client import FOLDER_MIME_TYPE, ROOT_ID, SHORTCUT_MIME_TYPE, DriveClient, Resource
from artsync._storage.normalization import get_normalization_forms

_STATE_KIND = "drive-ids"


class FileIdCache:
    """A persistent map from a parent id and a name to a file id."""

    def __init__(self, client: DriveClient, state: StateCache) -> None:
        self._client = client
        self._state = state
        # The files that this process has added to each folder.
        self.recent_ids_by_parent: defaultdict[str, set[str]] = defaultdict(set)

    def find_files(self, parent_id: str, name: str, *, is_folder: bool) -> list[Resource]:
        """Return the cached files that are in `parent_id` now, under any Unicode normal form of `name`."""
        files = []
        for name_form in get_normalization_forms(name):
            entry = self._state.get(_STATE_KIND, self.build_key(parent_id, name_form, is_folder))
            file = self._fetch_file(entry)
            if file and _is_at_location(file, parent_id, name_form, entry):
                files.append(file)
        return files

    def reserve_id(self, parent_id: str, name: str, *, is_folder: bool = False) -> str | None:
        """Return the id with which to create `name` in `parent_id`, or None if that name exists.

        An id that an earlier attempt reserved and did not use is returned again.
        """
        key = self.build_key(parent_id, name, is_folder)
        entry = self._state.get(_STATE_KIND, key)
        file = self._fetch_file(entry)
        if file and _is_at_location(file, parent_id, name, entry):
            if "parents" in entry:
                return None
            # An attempt created the file, and was killed before it recorded that.
            return str(entry["id"])
        if not entry or "parents" in entry or file:
            entry = {"id": self._client.allocate_id()}
            self._state.put(_STATE_KIND, key, entry)
        return str(entry["id"])

    def record_pending_rename(self, parent_id: str, name: str, file: Resource) -> None:
        """Record that `file` is about to become `name` in `parent_id`."""
        key = self.build_key(parent_id, name, _is_folder_or_shortcut(file))
        self._state.put(_STATE_KIND, key, {"id": file["id"], "parents": None})

    def record_file(self, parent_id: str, file: Resource) -> None:
        """Record that `file` exists in `parent_id`."""
        key = self.build_key(parent_id, file["name"], _is_folder_or_shortcut(file))
        entry = {"id": file["id"], "parents": file.get("parents")}
        self.recent_ids_by_parent[parent_id].add(file["id"])
        if self._state.get(_STATE_KIND, key) != entry:
            self._state.put(_STATE_KIND, key, entry)

    def remove_entry(self, parent_id: str, name: str, file_id: str, *, is_folder: bool = False) -> None:
        """Remove the entry for `name` in `parent_id`, if it still has `file_id`."""
        self.recent_ids_by_parent[parent_id].discard(file_id)
        key = self.build_key(parent_id, name, is_folder)
        if self._state.get(_STATE_KIND, key).get("id") == file_id:
            self._state.delete(_STATE_KIND, key)

    def build_key(self, parent_id: str, name: str, is_folder: bool) -> str:
        """Return the cache key of `name` in `parent_id`."""
        # ROOT_ID is a different folder for each account.
        account_key = self._client.transport.identity.account_key if parent_id == ROOT_ID else ""
        suffix = "/" if is_folder else ""
        return f"{account_key}{parent_id}/{name}{suffix}"

    def _fetch_file(self, entry: StateEntry) -> Resource | None:
        return self._client.get_file_or_none(entry["id"]) if entry else None


def _is_folder_or_shortcut(file: Resource) -> bool:
    return file["mimeType"] in (FOLDER_MIME_TYPE, SHORTCUT_MIME_TYPE)


def _is_at_location(file: Resource, parent_id: str, name: str, entry: StateEntry) -> bool:
    if file["name"] != name or file["trashed"]:
        return False
    parent_ids = file.get("parents", [])
    if parent_id in parent_ids:
        return True
    # Drive reports the real id in place of ROOT_ID, so compare with the parents that the file had at its creation.
    recorded_parent_ids = entry.get("parents")
    return parent_id == ROOT_ID and (not recorded_parent_ids or parent_ids == recorded_parent_ids)
