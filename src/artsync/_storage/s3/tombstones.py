"""Stores tombstones as empty objects below a reserved prefix, and follows the moves in sidecar records."""

from artsync._storage.base import NameFilter, ObjectInfo, ObjectKind, match_none
from artsync._storage.s3.catalog import S3Catalog
from artsync._storage.s3.client import S3Client
from artsync._storage.s3.intent_log import IntentLog
from artsync._storage.s3.keys import RESERVED_PREFIX


class S3Tombstones:
    """The Tombstones of the store below `prefix` in the bucket of `client`."""

    def __init__(self, client: S3Client, intent_log: IntentLog, catalog: S3Catalog, prefix: str) -> None:
        self._client = client
        self._intent_log = intent_log
        self._catalog = catalog
        self._tombstone_prefix = f"{prefix}{RESERVED_PREFIX}removed/"

    def add_tombstone(self, tombstone: str) -> None:
        self._client.put_object(self._tombstone_prefix + tombstone, b"")

    def list_tombstones(self) -> set[str]:
        listed_objects = self._client.list_objects(self._tombstone_prefix)
        return {listed_object["Key"].removeprefix(self._tombstone_prefix) for listed_object in listed_objects}

    def find_moved(
        self, name: str, known_id: str, *, skip_folder: NameFilter = match_none, skip_object: NameFilter = match_none
    ) -> ObjectInfo | None:
        original_key = self._catalog.get_key(name)
        key = original_key
        visited_keys = set()
        while True:
            visited_keys.add(key)
            key_state = self._intent_log.look_up(key, ObjectKind.HEAD)
            if key != original_key and key_state.file and key_state.file.id == known_id:
                return self._catalog.build_object_info(key_state)
            key = key_state.record.moved_keys.get(known_id, "")
            if key in visited_keys or not self._catalog.get_name(key):
                return None
