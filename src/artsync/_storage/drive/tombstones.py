"""Stores tombstones in public properties of the destination's folder, where they need no file, quota or search.

Each property is a hash bucket of concatenated tombstones, newest first. Together they hold up to 280, and a new
tombstone evicts the oldest one from a full bucket.
"""

from artsync._destination import DriveDestination
from artsync._storage.base import NameFilter, ObjectInfo, match_none
from artsync._storage.drive.catalog import DriveCatalog
from artsync._storage.drive.client import DriveClient, Resource
from artsync._storage.drive.folders import FolderResolver
from artsync._storage.drive.properties import PUBLIC

# A folder may have 30 public properties.
_BUCKET_COUNT = 20
_TOMBSTONE_LENGTH = 8
# A key and its value may have 124 bytes in total.
_MAX_TOMBSTONES_PER_BUCKET = 14


class DriveTombstones:
    """The Tombstones of the Drive folder `destination`."""

    def __init__(
        self, client: DriveClient, destination: DriveDestination, folders: FolderResolver, catalog: DriveCatalog
    ) -> None:
        self._client = client
        self._destination = destination
        self._folders = folders
        self._catalog = catalog

    def add_tombstone(self, tombstone: str) -> None:
        folders = self._folders.resolve_path(self._destination.path)
        if folders:
            _add_to_folder(self._client, folders[0].id, tombstone)

    def list_tombstones(self) -> set[str]:
        tombstones: set[str] = set()
        for folder in self._folders.resolve_path(self._destination.path):
            tombstones |= _load_from_folder(self._client, folder.id)
        return tombstones

    def find_moved(
        self, name: str, known_id: str, *, skip_folder: NameFilter = match_none, skip_object: NameFilter = match_none
    ) -> ObjectInfo | None:
        return self._catalog.find_moved(name, known_id)


def _add_to_folder(client: DriveClient, folder_id: str, tombstone: str) -> None:
    """Add the hexadecimal `tombstone` to the folder `folder_id`."""
    key = _build_bucket_key(int(tombstone, 16) % _BUCKET_COUNT)
    stored_tombstone = tombstone[:_TOMBSTONE_LENGTH]
    old_bucket = _read_bucket(client.get_file(folder_id), key)
    if stored_tombstone in old_bucket:
        return

    def has_bucket_changed(folder: Resource) -> bool:
        return _read_bucket(folder, key) != old_bucket

    new_bucket = [stored_tombstone, *old_bucket][:_MAX_TOMBSTONES_PER_BUCKET]
    folder = client.update_file(folder_id, {PUBLIC: {key: "".join(new_bucket)}}, has_bucket_changed)
    if has_bucket_changed(folder) and stored_tombstone not in _read_bucket(folder, key):
        # Another machine changed the bucket between two attempts.
        _add_to_folder(client, folder_id, tombstone)


def _load_from_folder(client: DriveClient, folder_id: str) -> set[str]:
    """Return the tombstones of the folder `folder_id`."""
    folder = client.get_file_or_none(folder_id) or {}
    tombstones: set[str] = set()
    for bucket_index in range(_BUCKET_COUNT):
        tombstones.update(_read_bucket(folder, _build_bucket_key(bucket_index)))
    return tombstones


def _build_bucket_key(bucket_index: int) -> str:
    return f"artsync_rm{bucket_index:02}"


def _read_bucket(folder: Resource, key: str) -> list[str]:
    text = folder.get(PUBLIC, {}).get(key, "")
    return [text[offset : offset + _TOMBSTONE_LENGTH] for offset in range(0, len(text), _TOMBSTONE_LENGTH)]
