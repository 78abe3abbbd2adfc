"""Resolves folder paths to ids and creates folders. Drive allows duplicate names, and its search lags."""

import logging
import threading
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import quote

from artsync._destination import DriveDestination
from artsync._errors import ArtsyncError, UnavailableError
from artsync._state import StateCache
from artsync._storage.drive.client import (
    FOLDER_MIME_TYPE,
    ROOT_ID,
    SHORTCUT_MIME_TYPE,
    DriveClient,
    Resource,
    quote_literal,
)
from artsync._storage.drive.errors import RETRY_TIMEOUT_SECONDS, SERVICE_ACCOUNT_ADVICE, RequestRejectedError
from artsync._storage.drive.id_cache import FileIdCache
from artsync._storage.drive.properties import ARTSYNC_TAG, PUBLIC
from artsync._storage.normalization import get_normalization_forms, normalize_name

# Folder names, starting below My Drive or below the folder whose URL is the destination.
FolderPath = tuple[str, ...]

# Drive's own search lags by about as much.
_CACHE_TTL_SECONDS = 300
_MAX_FOLDER_DEPTH = 100
# Above 2,048 URL characters, Google's client sends a search as a POST with a method override, which proxies may reject.
_MAX_NAME_QUERY_LENGTH = 1400

log = logging.getLogger(__name__)


class DriveFolderInfo(NamedTuple):
    """One folder on Drive. Several may have the same path."""

    id: str
    # In the Unicode normal form that Drive has.
    path: FolderPath
    # Set in a shared drive, which a shortcut may lead into.
    drive_id: str | None

    def build_child(self, name: str, resource: Resource) -> DriveFolderInfo:
        """Return the subfolder `resource`. `name` is its own name, or that of a shortcut to it."""
        return DriveFolderInfo(resource["id"], (*self.path, name), resource.get("driveId"))


class FolderEntry(NamedTuple):
    """A file, folder or shortcut, with the folder that contains it."""

    parent: DriveFolderInfo
    file: Resource


def is_binary_file(file: Resource) -> bool:
    """Return whether `file` has content, unlike a folder, a shortcut or a Google document."""
    return not file["mimeType"].startswith("application/vnd.google-apps.")


def may_be_folder(file: Resource) -> bool:
    """Return whether `file` is a folder, or a shortcut whose target may be one."""
    if file["mimeType"] == SHORTCUT_MIME_TYPE and file.get("shortcutDetails"):
        return bool(file["shortcutDetails"].get("targetMimeType", FOLDER_MIME_TYPE) == FOLDER_MIME_TYPE)
    return bool(file["mimeType"] == FOLDER_MIME_TYPE)


def get_parent_id(file: Resource) -> str:
    """Return the id of the parent of `file`, or "" if none is visible."""
    return str(file.get("parents", [""])[0])


def has_same_location(file: Resource, other_file: Resource) -> bool:
    """Return whether `file` and `other_file` have the same name and parents."""
    return file.get("name") == other_file.get("name") and file.get("parents") == other_file.get("parents")


def sort_oldest_first(files: Iterable[Resource]) -> list[Resource]:
    """Return `files` by creation time, in an order that is the same on every machine."""
    return sorted(files, key=lambda file: (file["createdTime"], file["id"]))


def is_same_path(path: FolderPath, other_path: FolderPath) -> bool:
    """Return whether `path` equals `other_path` after Unicode normalization."""
    return [normalize_name(name) for name in path] == [normalize_name(name) for name in other_path]


class _CacheEntry[T](NamedTuple):
    cached_time: float
    value: T


class FolderResolver:
    """A thread-safe cache of the folders of `destination`."""

    def __init__(self, client: DriveClient, destination: DriveDestination, state: StateCache) -> None:
        self._client = client
        self._destination = destination
        self._state = state
        self.id_cache = FileIdCache(client, state)
        # Held during requests, so that concurrent writes into a new folder create it once.
        self._lock = threading.RLock()
        self._warned_paths: set[FolderPath] = set()
        self._folders_by_path: dict[FolderPath, _CacheEntry[list[DriveFolderInfo]]] = {}
        self._folders_by_id: dict[str, _CacheEntry[DriveFolderInfo]] = {}
        # A folder's children, by folder id and then by normalized name.
        self._listings: dict[str, dict[str, list[Resource]]] = {}
        self._invalidation_time = client.clock.monotonic()
        self._resource_keys: set[str] = set()
        self._add_resource_key(destination.root_id, destination.resource_key)

    def invalidate_cache(self, max_age_seconds: float = -1) -> None:
        """Drop all listings and the folders cached over `max_age_seconds` ago, which may have been moved or trashed."""
        with self._lock:
            self._invalidation_time = self._client.clock.monotonic()
            cutoff_time = self._invalidation_time - max_age_seconds
            self._folders_by_path = {
                path: entry
                for path, entry in self._folders_by_path.items()
                if entry.cached_time > cutoff_time and entry.value
            }
            self._folders_by_id = {
                folder_id: entry for folder_id, entry in self._folders_by_id.items() if entry.cached_time > cutoff_time
            }
            self._listings = {}

    def resolve_path(self, path: FolderPath) -> list[DriveFolderInfo]:
        """Return every folder at `path`: those with its exact normal form first, then the oldest first."""
        with self._lock:
            self._expire_cache()
            if folders := self.get_cached_folders(path):
                return folders
            if path:
                # After one empty search, only the id cache can show that another process has created the folder since.
                folders = self._find_folders(path, use_search=path not in self._folders_by_path)
            else:
                folders = [self._fetch_top_folder()]
            self._cache_folders(path, folders)
            has_duplicates = len({folder.path for folder in folders}) < len(folders)
            if has_duplicates and path not in self._warned_paths:
                self._warned_paths.add(path)
                log.warning(
                    "Drive has duplicate folders named %s. All are read; new files go to the oldest.", "/".join(path)
                )
            return folders

    def get_cached_folders(self, path: FolderPath) -> list[DriveFolderInfo]:
        """Return the cached folders at `path`, without a request."""
        entry = self._folders_by_path.get(path)
        return entry.value if entry else []

    def find_entries(
        self, path: FolderPath, name: str, *, is_folder: bool = False, use_search: bool = True
    ) -> list[FolderEntry]:
        """Return the files in `path` with any normal form of `name`: exact matches first, then the oldest first.

        With `is_folder`, return folders and shortcuts instead. Without `use_search`, only the id cache is consulted.
        """
        has_expected_type = may_be_folder if is_folder else is_binary_file
        parents = self.resolve_path(path)
        entries: list[FolderEntry] = []
        if use_search:
            for parent in parents:
                files = self._search_by_name(parent, name)
                entries += [FolderEntry(parent, file) for file in files if has_expected_type(file)]
        if not entries:
            for parent in parents:
                files = self.id_cache.find_files(parent.id, name, is_folder=is_folder)
                entries += [FolderEntry(parent, file) for file in files if has_expected_type(file)]

        def get_sort_key(entry: FolderEntry) -> tuple[bool, str, str]:
            is_exact_match = entry.parent.path == path and entry.file["name"] == name
            return not is_exact_match, entry.file["createdTime"], entry.file["id"]

        return sorted(entries, key=get_sort_key)

    def list_children(self, folder: DriveFolderInfo) -> list[Resource]:
        """Return the children of `folder`, oldest first, and cache them for later lookups by name."""
        query = f"{quote_literal(folder.id)} in parents"
        files = sort_oldest_first(self._client.search_files(query, folder.drive_id))
        files_by_name = defaultdict(list)
        for file in files:
            files_by_name[normalize_name(file["name"])].append(file)
        with self._lock:
            self._listings[folder.id] = files_by_name
        return files

    def resolve_shortcut(self, file: Resource) -> Resource | None:
        """Return the target of `file` if it is a shortcut, else `file`. None if the target cannot be opened."""
        if file["mimeType"] != SHORTCUT_MIME_TYPE:
            return file
        details = file.get("shortcutDetails", {})
        self._add_resource_key(details.get("targetId", ""), details.get("targetResourceKey", ""))
        if "targetId" not in details:
            return None
        target = self._client.get_file_or_none(details["targetId"])
        if not target or target["trashed"]:
            return None
        return target

    def find_parent(self, file: Resource, depth: int = 0) -> DriveFolderInfo | None:
        """Return the folder that contains `file`, even if no search shows it yet, or None if it has no path here.

        `depth` counts the recursive calls.
        """
        parent_id = get_parent_id(file)
        with self._lock:
            self._expire_cache()
            top_folder = self.resolve_path(())[0]
            if parent_id in self._folders_by_id:
                return self._folders_by_id[parent_id].value
            parent_resource = None
            if parent_id and depth < _MAX_FOLDER_DEPTH:
                parent_resource = self._client.get_file_or_none(parent_id)
            parent = None
            if not parent_resource or not parent_resource.get("parents"):
                # My Drive has no parent, and the drive.file scope cannot see it.
                if top_folder.id == ROOT_ID and not file.get("driveId"):
                    parent = top_folder
            elif grandparent := self.find_parent(parent_resource, depth + 1):
                parent = grandparent.build_child(parent_resource["name"], parent_resource)
                if not parent_resource["trashed"]:
                    self.id_cache.record_file(grandparent.id, parent_resource)
            if parent and parent_id:
                self._folders_by_id[parent_id] = _CacheEntry(self._client.clock.monotonic(), parent)
            return parent

    def ensure_folder(self, path: FolderPath) -> DriveFolderInfo:
        """Return the folder at `path` that receives new files. It and its parents are created if they are missing."""
        if self._client.transport.identity.is_service_account and self._destination.root_id == ROOT_ID:
            raise UnavailableError(SERVICE_ACCOUNT_ADVICE)
        with self._lock:
            if folders := self.resolve_path(path):
                return folders[0]
            parent = self.ensure_folder(path[:-1])
            name = path[-1]
            lock_key = self.id_cache.build_key(parent.id, normalize_name(name), is_folder=True)
            with self._state.lock(lock_key, f"the Drive folder {name}", 2 * RETRY_TIMEOUT_SECONDS):
                while not (folders := self.resolve_path(path)):
                    if folder_id := self.id_cache.reserve_id(parent.id, name, is_folder=True):
                        self._create_folder(parent, path, folder_id)
            return folders[0]

    def _create_folder(self, parent: DriveFolderInfo, path: FolderPath, folder_id: str) -> None:
        name = path[-1]
        resource = self._client.create_file(
            {"id": folder_id, "name": name, "mimeType": FOLDER_MIME_TYPE, "parents": [parent.id], PUBLIC: ARTSYNC_TAG}
        )
        self.id_cache.record_file(parent.id, resource)
        self._cache_folders(path, [parent.build_child(name, resource)])
        self._listings[folder_id] = {}

    def _expire_cache(self) -> None:
        if self._client.clock.monotonic() - self._invalidation_time > _CACHE_TTL_SECONDS / 2:
            self.invalidate_cache(max_age_seconds=_CACHE_TTL_SECONDS / 2)

    def _cache_folders(self, path: FolderPath, folders: list[DriveFolderInfo]) -> None:
        now = self._client.clock.monotonic()
        self._folders_by_path[path] = _CacheEntry(now, folders)
        for folder in folders:
            self._folders_by_id[folder.id] = _CacheEntry(now, folder)

    def _find_folders(self, path: FolderPath, use_search: bool) -> list[DriveFolderInfo]:
        folders_by_id = {}
        has_broken_shortcut = False
        for parent, file in self.find_entries(path[:-1], path[-1], is_folder=True, use_search=use_search):
            target = self.resolve_shortcut(file)
            if target is None:
                has_broken_shortcut = True
            elif target["mimeType"] == FOLDER_MIME_TYPE:
                folders_by_id[target["id"]] = parent.build_child(file["name"], target)
        if has_broken_shortcut and not folders_by_id:
            affects_destination = len(path) <= len(self._destination.path)
            error_type = UnavailableError if affects_destination else ArtsyncError
            raise error_type(
                f"{'/'.join(path)} on Drive is a shortcut to a folder that is in the trash, or that artsync may not "
                "open. Restore that folder or ask for access to it, or remove the shortcut."
            )
        return list(folders_by_id.values())

    def _search_by_name(self, parent: DriveFolderInfo, name: str) -> list[Resource]:
        listing = self._listings.get(parent.id)
        if listing is not None:
            return listing.get(normalize_name(name), [])
        query = f"{quote_literal(parent.id)} in parents"
        name_query = " or ".join(f"name = {quote_literal(name_form)}" for name_form in get_normalization_forms(name))
        if len(quote(name_query)) <= _MAX_NAME_QUERY_LENGTH:
            query += f" and ({name_query})"
        files = self._client.search_files(query, parent.drive_id)
        # Drive's comparison ignores case.
        return [file for file in files if normalize_name(file["name"]) == normalize_name(name)]

    def _fetch_top_folder(self) -> DriveFolderInfo:
        if self._destination.root_id == ROOT_ID:
            return DriveFolderInfo(ROOT_ID, (), None)
        try:
            resource = self.resolve_shortcut(self._client.get_file(self._destination.root_id))
        except RequestRejectedError as error:
            raise UnavailableError(f"Cannot open the folder {self._destination}: {error}") from None
        if not resource or resource["mimeType"] != FOLDER_MIME_TYPE or resource["trashed"]:
            raise UnavailableError(
                f"{self._destination} is in the trash, or is not a folder. Restore it, or choose another."
            )
        return DriveFolderInfo(resource["id"], (), resource.get("driveId"))

    def _add_resource_key(self, file_id: str, resource_key: str) -> None:
        """Send `resource_key` with every request. Some folders that are shared by link open only with it."""
        if resource_key:
            self._resource_keys.add(f"{file_id}/{resource_key}")
            header_value = ",".join(sorted(self._resource_keys))
            self._client.transport.default_headers["X-Goog-Drive-Resource-Keys"] = header_value
