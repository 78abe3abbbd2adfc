"""Presents the age file `run1.zip.age` as `run1.zip`, so that higher layers are unaware of encryption.

Every store is wrapped, even without a key, because a name that appears unused may belong to an encrypted archive. The
plaintext and the encrypted object of one name are each other's counterpart.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from artsync._disk import BlockStream
from artsync._errors import RefusedError, WrongKeyError
from artsync._storage.base import (
    FileModes,
    Folders,
    Health,
    KindResolver,
    NameFilter,
    ObjectInfo,
    ObjectKind,
    ObjectMetadata,
    ObjectRef,
    Quota,
    Revisions,
    Store,
    Tombstones,
    UploadRequest,
    create_name_conflict_error,
    get_head_kind,
    match_all,
    match_none,
)
lazy from artsync._storage.encrypted.cipher import StoreCipher

_AGE_SUFFIX = ".age"


@dataclass(frozen=True)
class _EncryptedObjectInfo(ObjectInfo):
    """An encrypted object. Its name omits the `.age` suffix that it has at the destination."""


def find_encrypted_archive(store: Store, skip_folder: NameFilter) -> str | None:
    """Return the stored name of any encrypted archive in `store`, outside the folders that `skip_folder` accepts."""
    for name in store.folders.iterate_names(skip_folder):
        if name.endswith(_AGE_SUFFIX) and _has_zip_suffix(name.removesuffix(_AGE_SUFFIX)):
            return name
    return None


class EncryptingStore:
    """A Store that wraps `backend`.

    With a `cipher`, it encrypts every write, and still reads plaintext objects. Without one, it raises WrongKeyError
    for an encrypted object, even in `stat`, so that an encrypted archive is never mistaken for an absent one.
    """

    def __init__(self, backend: Store, cipher: StoreCipher | None) -> None:
        self.display_name = backend.display_name
        self.max_transfers = backend.max_transfers
        self.capabilities = replace(backend.capabilities, is_encrypted=cipher is not None)
        self.folders: Folders = _EncryptingFolders(backend.folders)
        self.health: Health = _EncryptingHealth(backend.health, backend.display_name, has_key=cipher is not None)
        self._names = _NameMapper(has_key=cipher is not None)
        self.revisions: Revisions = _EncryptingRevisions(backend.revisions, self._names)
        self.tombstones: Tombstones = _EncryptingTombstones(backend.tombstones, self._names)
        self.file_modes: FileModes | None = backend.file_modes
        self._backend = backend
        self._cipher = cipher
        # Names that were found unused in both forms. This saves a new archive a second lookup of its counterpart.
        self._unused_names: set[str] = set()

    def list_objects(
        self, folder: str = "", skip_folder: NameFilter = match_none, *, get_kind: KindResolver = get_head_kind
    ) -> list[ObjectInfo]:
        stored_infos = self._backend.list_objects(folder, skip_folder, get_kind=_accept_stored_names(get_kind))
        infos = [self._names.from_backend(info) for info in stored_infos]
        return sorted(infos, key=lambda info: info.name)

    def stat(self, name: str, known_id: str = "", *, kind: ObjectKind = ObjectKind.HEAD) -> ObjectInfo | None:
        for stored_name in self._names.get_stored_names(name, kind):
            stored_info = self._backend.stat(stored_name, known_id, kind=kind)
            if stored_info:
                return self._from_backend_checked(stored_info)
        self._unused_names.add(name)
        return None

    def stat_many(
        self, refs: Sequence[ObjectRef], *, fresh: bool, get_kind: KindResolver = get_head_kind
    ) -> list[ObjectInfo | None]:
        return self._stat_fresh(refs, get_kind) if fresh else self._stat_batched(refs, get_kind)

    def get_content_size(self, info: ObjectInfo) -> int:
        cipher = self._get_cipher(info)
        if cipher:
            return cipher.get_plaintext_size(_to_backend(info))
        return self._backend.get_content_size(info)

    def get_checksum(self, info: ObjectInfo, *, fresh: bool = False) -> str:
        return self._backend.get_checksum(_to_backend(info), fresh=fresh)

    def read(self, info: ObjectInfo, start: int, end: int) -> BlockStream:
        reader = self._get_cipher(info) or self._backend
        return reader.read(_to_backend(info), start, end)

    def write(self, upload: UploadRequest) -> ObjectInfo:
        if upload.replaced_object:
            self._check_encryption_matches(upload.replaced_object)
        else:
            self._check_no_counterpart(upload.name, upload.kind, is_encrypted=self._cipher is not None)
        stored_upload = replace(
            upload,
            name=self._names.get_stored_names(upload.name, upload.kind)[0],
            replaced_object=_to_backend(upload.replaced_object) if upload.replaced_object else None,
            fallback_copy=_to_backend(upload.fallback_copy) if upload.fallback_copy else None,
        )
        if self._cipher:
            return self._names.from_backend(self._cipher.write(stored_upload))
        return self._names.from_backend(self._backend.write(stored_upload))

    def copy(
        self, info: ObjectInfo, name: str, metadata: ObjectMetadata, *, kind: ObjectKind = ObjectKind.HEAD
    ) -> ObjectInfo:
        self._check_encryption_matches(info)
        self._check_no_counterpart(name, kind, is_encrypted=self._cipher is not None)
        stored_name = self._names.get_stored_names(name, kind)[0]
        return self._names.from_backend(self._backend.copy(_to_backend(info), stored_name, metadata, kind=kind))

    def update_metadata(self, info: ObjectInfo, changes: Mapping[str, str | None]) -> ObjectInfo:
        return self._names.from_backend(self._backend.update_metadata(_to_backend(info), changes))

    def mark_verified(self, info: ObjectInfo, is_snapshot: bool) -> None:
        self._backend.mark_verified(_to_backend(info), is_snapshot)

    def rename(self, info: ObjectInfo, name: str) -> ObjectInfo:
        is_encrypted = isinstance(info, _EncryptedObjectInfo)
        self._check_no_counterpart(name, info.kind, is_encrypted)
        stored_name = name + _AGE_SUFFIX if is_encrypted else name
        return self._names.from_backend(self._backend.rename(_to_backend(info), stored_name))

    def remove(
        self,
        info: ObjectInfo,
        *,
        permanently: bool,
        metadata: Mapping[str, str | None] | None = None,
        is_owner: NameFilter = match_all,
    ) -> None:
        self._backend.remove(
            _to_backend(info), permanently=permanently, metadata=metadata, is_owner=_accept_stored_names(is_owner)
        )

    def abort_upload(self, name: str, *, kind: ObjectKind = ObjectKind.HEAD) -> None:
        if self._cipher:
            self._cipher.delete_journal(name + _AGE_SUFFIX)
            self._backend.abort_upload(name + _AGE_SUFFIX, kind=kind)
        self._backend.abort_upload(name, kind=kind)

    def _stat_batched(self, refs: Sequence[ObjectRef], get_kind: KindResolver) -> list[ObjectInfo | None]:
        """Look up `refs` in one batch. With a cipher, it includes both forms, and the encrypted one has priority."""
        if not self._cipher:
            stored_infos = self._backend.stat_many(refs, fresh=False, get_kind=_accept_stored_names(get_kind))
        else:
            encrypted_refs = [ObjectRef(ref.name + _AGE_SUFFIX, ref.id) for ref in refs]
            results = self._backend.stat_many(
                [*encrypted_refs, *refs], fresh=False, get_kind=_accept_stored_names(get_kind)
            )
            pairs = zip(results[: len(refs)], results[len(refs) :], strict=True)
            stored_infos = [encrypted_info or plaintext_info for encrypted_info, plaintext_info in pairs]
        return [self._names.from_backend(info) if info else None for info in stored_infos]

    def _stat_fresh(self, refs: Sequence[ObjectRef], get_kind: KindResolver) -> list[ObjectInfo | None]:
        """Look up `refs` under their preferred stored names, and then the missing ones under their counterparts'."""
        infos: list[ObjectInfo | None] = [None] * len(refs)
        for preference in range(2):
            stored_refs: dict[int, ObjectRef] = {}
            for index, ref in enumerate(refs):
                stored_names = self._names.get_stored_names(ref.name, get_kind(ref.name))
                if infos[index] is None and preference < len(stored_names):
                    stored_refs[index] = ObjectRef(stored_names[preference], ref.id)
            if not stored_refs:
                break
            stored_infos = self._backend.stat_many(
                list(stored_refs.values()), fresh=True, get_kind=_accept_stored_names(get_kind)
            )
            for index, stored_info in zip(stored_refs, stored_infos, strict=True):
                if stored_info:
                    infos[index] = self._from_backend_checked(stored_info)
        return infos

    def _from_backend_checked(self, stored_info: ObjectInfo) -> ObjectInfo:
        """Convert `stored_info`, and raise WrongKeyError if it is encrypted and no key is set."""
        info = self._names.from_backend(stored_info)
        self._get_cipher(info)
        return info

    def _get_cipher(self, info: ObjectInfo) -> StoreCipher | None:
        """Return the cipher for `info`, or None if it is plaintext. Raises WrongKeyError if the key is missing."""
        if not isinstance(info, _EncryptedObjectInfo):
            return None
        if not self._cipher:
            raise WrongKeyError(
                f"{info.name}{_AGE_SUFFIX} at {self.display_name} is encrypted, and no key is set. Name its "
                "key file with "
                "key_file under [artsync], or with ARTSYNC_KEY_FILE."
            )
        return self._cipher

    def _check_encryption_matches(self, info: ObjectInfo) -> None:
        """Raise unless `info` is encrypted exactly if a key is set."""
        if self._get_cipher(info) is not self._cipher:
            raise RefusedError(self.health.get_replace_error(info))

    def _check_no_counterpart(self, name: str, kind: ObjectKind, is_encrypted: bool) -> None:
        if _may_have_counterpart(name, kind) and name not in self._unused_names:
            counterpart_name = name if is_encrypted else name + _AGE_SUFFIX
            if self._backend.stat(counterpart_name):
                raise create_name_conflict_error(name, self.display_name)
        self._unused_names.discard(name)


class _NameMapper:
    """Converts between the names that callers use and the stored names."""

    def __init__(self, has_key: bool) -> None:
        self._has_key = has_key

    def get_stored_names(self, name: str, kind: ObjectKind) -> tuple[str, ...]:
        """Return the names that `name`, of `kind`, may have in the backend. A new object gets the first."""
        if self._has_key:
            return (name + _AGE_SUFFIX, name)
        if _may_have_counterpart(name, kind):
            return (name, name + _AGE_SUFFIX)
        return (name,)

    def from_backend(self, stored_info: ObjectInfo) -> ObjectInfo:
        """Return `stored_info` as callers see it. This is the inverse of `_to_backend`."""
        if not stored_info.name.endswith(_AGE_SUFFIX):
            return stored_info
        name = stored_info.name.removesuffix(_AGE_SUFFIX)
        if not self._has_key and not _has_zip_suffix(name):
            return stored_info
        return replace(_EncryptedObjectInfo(**vars(stored_info)), name=name)


class _EncryptingFolders:
    """The Folders of `backend`. The names of folders are not mapped."""

    def __init__(self, backend: Folders) -> None:
        self._backend = backend

    def iterate_names(self, skip_folder: NameFilter) -> Iterable[str]:
        """Yield the names as they are stored, so that an encrypted object's name ends in `.age`."""
        return self._backend.iterate_names(skip_folder)

    def rename_folder(
        self,
        source_folder: str,
        target_folder: str,
        *,
        get_kind: KindResolver = get_head_kind,
        may_resume: bool = False,
    ) -> None:
        self._backend.rename_folder(
            source_folder, target_folder, get_kind=_accept_stored_names(get_kind), may_resume=may_resume
        )

    def remove_empty_folder(self, folder: str, *, permanently: bool = True) -> None:
        self._backend.remove_empty_folder(folder, permanently=permanently)


class _EncryptingHealth:
    """The Health of `backend`, for objects as callers see them."""

    def __init__(self, backend: Health, display_name: str, has_key: bool) -> None:
        self._backend = backend
        self._display_name = display_name
        self._has_key = has_key

    def check_writable(self) -> None:
        self._backend.check_writable()

    def get_replace_error(self, info: ObjectInfo) -> str:
        if self._has_key and not isinstance(info, _EncryptedObjectInfo):
            return (
                f"{info.name} at {self._display_name} is not encrypted, and with a key set nothing is written "
                "in the clear. "
                "Convert it with `artsync copy --from OLD --to NEW`, push under another --name, or unset the key."
            )
        return self._backend.get_replace_error(_to_backend(info))

    def is_missing(self, known_id: str | None) -> bool:
        return self._backend.is_missing(known_id)

    def is_cached(self) -> bool:
        return self._backend.is_cached()

    def has_readahead(self) -> bool:
        return self._backend.has_readahead() and not self._has_key  # Concurrent readers also decrypt in parallel.

    def get_quota(self) -> Quota | None:
        return self._backend.get_quota()

    def get_remove_error(self, info: ObjectInfo) -> str:
        return self._backend.get_remove_error(_to_backend(info))

    def get_warnings(self, probe: ObjectInfo) -> list[str]:
        return self._backend.get_warnings(_to_backend(probe))


class _EncryptingRevisions:
    """The Revisions of `backend`, under the names that callers use."""

    def __init__(self, backend: Revisions, names: _NameMapper) -> None:
        self._backend = backend
        self._names = names

    def list_revisions(self, info: ObjectInfo) -> list[ObjectInfo]:
        return [self._names.from_backend(revision) for revision in self._backend.list_revisions(_to_backend(info))]


class _EncryptingTombstones:
    """The Tombstones of `backend`, under the names that callers use."""

    def __init__(self, backend: Tombstones, names: _NameMapper) -> None:
        self._backend = backend
        self._names = names

    def add_tombstone(self, tombstone: str) -> None:
        self._backend.add_tombstone(tombstone)

    def list_tombstones(self) -> set[str]:
        return self._backend.list_tombstones()

    def find_moved(
        self, name: str, known_id: str, *, skip_folder: NameFilter = match_none, skip_object: NameFilter = match_none
    ) -> ObjectInfo | None:
        for stored_name in self._names.get_stored_names(name, ObjectKind.HEAD):
            stored_info = self._backend.find_moved(
                stored_name, known_id, skip_folder=skip_folder, skip_object=_accept_stored_names(skip_object)
            )
            if not stored_info:
                continue
            info = self._names.from_backend(stored_info)
            if info.is_trashed or info.name != name:
                return info
        return None


def _to_backend(info: ObjectInfo) -> ObjectInfo:
    """Return `info` with the name that it has in the backend."""
    if not isinstance(info, _EncryptedObjectInfo):
        return info
    return replace(ObjectInfo(**vars(info)), name=info.name + _AGE_SUFFIX)


def _has_zip_suffix(name: str) -> bool:
    return name.lower().endswith(".zip")


def _may_have_counterpart(name: str, kind: ObjectKind) -> bool:
    """A part has no counterpart, since its name is never reused. Without a key, only `.zip.age` is mapped."""
    return not kind.is_part and _has_zip_suffix(name)


def _accept_stored_names[T](function: Callable[[str], T]) -> Callable[[str], T]:
    """Adapt `function`, which takes a name as callers see it, to the backend's names."""
    return lambda stored_name: function(stored_name.removesuffix(_AGE_SUFFIX))
