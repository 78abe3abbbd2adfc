"""Resolves names to keys, and looks up their state individually or from a listing."""

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from artsync._concurrency import map_in_parallel
from artsync._errors import ArtsyncError, ConflictError, UnavailableError
from artsync._storage.base import (
    KindResolver,
    NameFilter,
    ObjectInfo,
    ObjectKind,
)
from artsync._storage.normalization import get_normalization_forms
from artsync._storage.s3.client import S3Client, S3Response
from artsync._storage.s3.intent_log import IntentLog
from artsync._storage.s3.keys import decode_key, encode_key, get_record_key
from artsync._storage.s3.records import FileAttributes, KeyState, S3Object
from artsync._storage.s3.storage_classes import OFFLINE_STORAGE_CLASSES

_MAX_CONCURRENT_LOOKUPS = 16
_MIN_NAMES_FOR_LISTING = 3

# The items of ListObjectsV2 responses, by key.
type _Listing = dict[str, S3Response]


class S3Catalog:
    """Looks up the files below `prefix`, and caches the last state that was seen for each key.

    The parameters `kind` and `get_kind` are as in `Store`.
    """

    def __init__(self, client: S3Client, intent_log: IntentLog, prefix: str) -> None:
        self._client = client
        self._intent_log = intent_log
        self._prefix = prefix
        self._cached_states: dict[str, KeyState] = {}

    def get_key(self, name: str) -> str:
        """Return the full key for `name`."""
        return self._prefix + encode_key(name)

    def get_name(self, key: str) -> str:
        """Return the name for `key`, or an empty string if the key is reserved or outside the store."""
        if not key.startswith(self._prefix):
            return ""
        return decode_key(key.removeprefix(self._prefix))

    def resolve_new_key(self, name: str, kind: ObjectKind) -> str:
        """Return the key under which to create `name`, reusing the normalization form of an existing file or folder."""
        if name.isascii():
            return self.get_key(name)
        existing_state = self.find_state(name, kind)
        if existing_state:
            return existing_state.key
        return self.get_key(self._match_existing_folders(name))

    def build_object_info(self, key_state: KeyState) -> ObjectInfo:
        """Convert `key_state`, which must have a file, and cache it."""
        file = key_state.file
        assert file and key_state.s3_object
        self._cached_states[key_state.key] = key_state
        return ObjectInfo(
            name=self.get_name(key_state.key),
            id=file.id,
            size=file.size,
            modified_time=file.modified_time,
            url=self._client.format_url(key_state.key),
            etag=file.content_version,
            verified_checksum=file.verified_checksum,
            is_snapshot=file.is_snapshot,
            metadata=file.metadata,
            cold_storage=key_state.s3_object.cold_storage,
            kind=key_state.kind,
        )

    def get_state(self, info: ObjectInfo, *, fresh: bool = False) -> tuple[KeyState, FileAttributes]:
        """Return the key state and the file of `info`. `fresh` bypasses the cache.

        Raises ConflictError if a lookup shows that the content has changed.
        """
        key = self.get_key(info.name)
        key_state = None if fresh else self._cached_states.get(key)
        if not key_state or not key_state.file or key_state.file.content_version != info.etag:
            key_state = self._intent_log.look_up(key, info.kind)
            self._cached_states[key] = key_state
        if key_state.kind is not info.kind:  # Another caller's lookup filled the cache.
            key_state = replace(key_state, kind=info.kind)
        return key_state, self.check_unchanged(info, key_state, compare_metadata=False)

    def check_unchanged(
        self, info: ObjectInfo, key_state: KeyState, *, compare_metadata: bool = True
    ) -> FileAttributes:
        """Return the file in `key_state`, or raise ConflictError if its content differs from `info`.

        With `compare_metadata`, its metadata must match too.
        """
        file = key_state.file
        if not file or file.content_version != info.etag or (compare_metadata and file.metadata != info.metadata):
            url = self._client.format_url(key_state.key)
            raise ConflictError(f"{url} was changed, moved or removed by someone else. Try again.")
        return file

    def check_heads_unchanged(self, is_owner: NameFilter) -> None:
        """Wait for any write that was in flight to a head that `is_owner` accepts. Raise ConflictError if it completes.

        The caller chose a part for deletion from the previous head, and the new one may refer to it.
        """
        for cached_state in list(self._cached_states.values()):
            if not cached_state.record.pending_write or not cached_state.s3_object:
                continue
            if cached_state.kind.is_part or not is_owner(self.get_name(cached_state.key)):
                continue
            current_state = self._intent_log.resolve_pending(cached_state.key, cached_state.kind)
            if not current_state.has_object_from(cached_state.s3_object.token):
                url = self._client.format_url(cached_state.key)
                raise ConflictError(f"{url} was changed by a write that was in flight. Try again.")

    def evict_key(self, key: str) -> None:
        """Remove `key` from the in-memory and on-disk caches."""
        self._cached_states.pop(key, None)
        self._intent_log.evict_record(key)

    def find_state(self, name: str, kind: ObjectKind) -> KeyState | None:
        """Return the current state of the file `name` in any normalization form, or None if it does not exist."""
        for candidate_name in self._iterate_name_forms(name):
            key_state = self._intent_log.look_up(self.get_key(candidate_name), kind)
            if key_state.file:
                return key_state
        return None

    def find_states(self, names: Sequence[str], get_kind: KindResolver) -> list[KeyState | None]:
        """Call `find_state` concurrently for each of `names`."""
        return map_in_parallel(
            lambda name: self.find_state(name, get_kind(name)), names, self._client.clock, _MAX_CONCURRENT_LOOKUPS
        )

    def find_states_batched(self, names: Sequence[str], get_kind: KindResolver) -> list[KeyState | None]:
        """Look up `names` in one listing, unless individual lookups take fewer requests. A failed lookup gives None."""
        listing = self._list_common_folder(names)

        def try_find_state(name: str) -> KeyState | None:
            try:
                if listing is None:
                    return self.find_state(name, get_kind(name))
                return self._find_in_listing(listing, name, get_kind(name))
            except UnavailableError:
                raise
            except ArtsyncError:  # The error is reported later, when that run is processed.
                return None

        return map_in_parallel(try_find_state, names, self._client.clock, _MAX_CONCURRENT_LOOKUPS)

    def find_folder_forms(self, folder: str) -> list[str]:
        """Return the normalization forms of `folder` that contain files."""
        return [form for form in self._iterate_name_forms(folder) if self._has_files(form)]

    def list_states(self, folder: str, skip_folder: NameFilter, get_kind: KindResolver) -> list[KeyState]:
        """Return the states of the files below `folder`, omitting subfolders whose base name `skip_folder` accepts."""
        name_prefixes = [""]
        if folder:
            name_prefixes = [f"{form}/" for form in self._iterate_name_forms(folder)]
        key_states = []
        for name_prefix in name_prefixes:
            key_states += self._list_prefix(name_prefix, skip_folder, get_kind)
        return [key_state for key_state in key_states if key_state.file and self.get_name(key_state.key)]

    def iterate_names(self, skip_folder: NameFilter) -> Iterator[str]:
        """Yield the name of every object that `skip_folder` does not omit, at one request a page. No record is read."""
        for listed_object in self._client.list_objects(self._prefix):
            name = self.get_name(listed_object["Key"])
            if name and not any(map(skip_folder, name.split("/")[:-1])):
                yield name

    def _has_files(self, folder: str) -> bool:
        listed_objects = self._client.list_objects(self.get_key(f"{folder}/"))
        return any(listed_object["Size"] and self.get_name(listed_object["Key"]) for listed_object in listed_objects)

    def _list_prefix(self, name_prefix: str, skip_folder: NameFilter, get_kind: KindResolver) -> list[KeyState]:
        listed_objects = self._client.list_objects(self.get_key(name_prefix))
        listing = {listed_object["Key"]: listed_object for listed_object in listed_objects}
        kinds_by_key = {}
        for key in listing:
            name = self.get_name(key)
            subfolders = name[len(name_prefix) :].split("/")[:-1]
            if name and not any(map(skip_folder, subfolders)):
                kinds_by_key[key] = get_kind(name)

        def get_listed_state(key: str) -> KeyState:
            return self._get_listed_state(listing, key, kinds_by_key[key])

        key_states = map_in_parallel(get_listed_state, list(kinds_by_key), self._client.clock, _MAX_CONCURRENT_LOOKUPS)

        # A lookup may have completed a pending move, whose target was not in the listing yet.
        target_keys: set[str] = set()
        for key_state in key_states:
            if not key_state.file:
                target_keys.update(key_state.record.moved_keys.values())
        for key in target_keys - listing.keys():
            name = self.get_name(key)
            if name.startswith(name_prefix):
                key_states.append(self._intent_log.look_up(key, get_kind(name)))
        return key_states

    def _list_common_folder(self, names: Sequence[str]) -> _Listing | None:
        """List the folder that contains all `names`, or return None if individual lookups are cheaper."""
        if len(names) < _MIN_NAMES_FOR_LISTING:
            return None
        folders = []
        for name in names:
            folders += [posixpath.dirname(form) for form in get_normalization_forms(name)]
        common_folder = posixpath.commonpath(folders)
        name_prefix = f"{common_folder}/" if common_folder else ""
        pages = self._client.list_pages(self.get_key(name_prefix))
        max_page_count = len(names) // 2 + 1
        listing = {}
        for page in islice(pages, max_page_count):
            for listed_object in page:
                listing[listed_object["Key"]] = listed_object
        if next(pages, None) is not None:
            return None
        return listing

    def _find_in_listing(self, listing: _Listing, name: str, kind: ObjectKind) -> KeyState | None:
        for form in get_normalization_forms(name):
            key = self.get_key(form)
            if key in listing:
                key_state = self._get_listed_state(listing, key, kind)
                if key_state.file:
                    return key_state
        return None

    def _get_listed_state(self, listing: _Listing, key: str, kind: ObjectKind) -> KeyState:
        """Return the state of `key`, with further requests only if `listing` and the record cache are insufficient."""
        listed_object = listing[key]
        if kind.is_part and listed_object.get("StorageClass") in OFFLINE_STORAGE_CLASSES:
            return self._intent_log.look_up(key, kind)  # Only a HEAD shows whether it has been restored.
        s3_object = S3Object(listed_object["ETag"], listed_object["Size"], listed_object["LastModified"].timestamp())
        listed_record = listing.get(get_record_key(key))
        if not listed_record:
            return KeyState(key, kind, s3_object)
        record, record_etag = self._intent_log.get_cached_record(key, listed_record["ETag"])
        key_state = KeyState(key, kind, s3_object, record, record_etag)
        if key_state.matches_record and not record.has_pending_change:
            return key_state
        return self._intent_log.look_up(key, kind)

    def _iterate_name_forms(self, name: str) -> Iterator[str]:
        """Yield each normalization form of the base name of `name`, in each existing form of its folder."""
        folder, separator, base_name = name.rpartition("/")
        folder_forms = [folder] if folder.isascii() else self.find_folder_forms(folder)
        for folder_form in folder_forms:
            for base_form in get_normalization_forms(base_name):
                yield folder_form + separator + base_form

    def _match_existing_folders(self, name: str) -> str:
        """Return `name` with each of its existing folders in the normalization form that is stored."""
        folder, _, base_name = name.rpartition("/")
        if folder.isascii():
            return name
        folder_forms = self.find_folder_forms(folder)
        if folder_forms:
            return f"{folder_forms[0]}/{base_name}"
        return f"{self._match_existing_folders(folder)}/{base_name}"
