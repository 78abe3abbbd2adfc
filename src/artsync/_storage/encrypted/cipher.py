"""Writes content to a store as age files, and reads ranges of their plaintext."""

import hashlib
import logging
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from artsync._disk import BlockStream, try_remove_file
from artsync._errors import ArtsyncError, CorruptArchiveError, WrongKeyError
from artsync._state import StateCache
from artsync._storage.base import ObjectInfo, Store, UploadRequest
from artsync._storage.encrypted import age
from artsync._storage.encrypted.keys import KeyRing
from artsync._storage.encrypted.session import (
    EncryptionSession,
    FileKeyInvalidatedError,
    JournalWriteError,
    remove_expired_journals,
)

_TYPICAL_HEADER_BYTES = 2**12  # A post-quantum recipient takes 1.5 kB.
_MAX_HEADER_BYTES = 2**20
_MAX_CACHED_PAYLOADS = 256
_MAX_RESTARTS = 3
_JOURNAL_DIRECTORY = "sealed-uploads"

log = logging.getLogger(__name__)


class StoreCipher:
    """Encrypts and decrypts the objects of `store` with `keys`. All names include the `.age` suffix."""

    def __init__(self, store: Store, keys: KeyRing, state: StateCache) -> None:
        self._store = store
        self._keys = keys
        self._state = state
        self._cached_payloads: dict[ObjectInfo, age.AgePayload] = {}
        self._lock = threading.Lock()
        remove_expired_journals(state.directory / _JOURNAL_DIRECTORY)

    def get_plaintext_size(self, info: ObjectInfo) -> int:
        """Return the plaintext size of `info` in bytes. Every use of an object starts here, so no cache is used."""
        with self._translate_errors(info):
            return self._read_header(info).get_plaintext_size(info.size)

    def read(self, info: ObjectInfo, start: int, end: int) -> BlockStream:
        """Yield the plaintext of `info` from `start` up to `end`."""
        with self._translate_errors(info):
            payload = self._cached_payloads.get(info) or self._read_header(info)
            if end > payload.get_plaintext_size(info.size):
                raise ValueError(f"end={end} exceeds the plaintext size of {info.name}")
            if start >= end:
                return
            ciphertext_start, ciphertext_end = payload.get_ciphertext_range(info.size, start, end)
            with closing(self._store.read(info, ciphertext_start, ciphertext_end)) as ciphertext:
                yield from payload.decrypt_range(info.size, start, end, ciphertext)

    def write(self, upload: UploadRequest) -> ObjectInfo:
        """Encrypt and store `upload`, restarting with a new file key whenever the current one is unsafe."""
        with suppress(OSError):
            self._state.create_directory(_JOURNAL_DIRECTORY)
        journal_path: Path | None = self._get_journal_path(upload.name)
        for _ in range(_MAX_RESTARTS):
            try:
                return self._write_once(upload, journal_path)
            except FileKeyInvalidatedError as error:
                log.debug("Restarting the upload with a new file key: %s", error)
                if isinstance(error, JournalWriteError):
                    journal_path = None
        return self._write_once(upload, journal_path)

    def delete_journal(self, name: str) -> None:
        """Delete the journal of any interrupted upload to `name`."""
        try_remove_file(self._get_journal_path(name))

    def _write_once(self, upload: UploadRequest, journal_path: Path | None) -> ObjectInfo:
        with closing(EncryptionSession(self._keys, upload.name, upload.resume_key, journal_path)) as session:
            # The caller's key may be a hash of the plaintext, and a store may reveal the key to the destination.
            resume_key = hashlib.sha256(session.header).hexdigest()[:32]
            encrypted_upload = replace(
                upload, open_stream=partial(session.encrypt_stream, upload.open_stream), resume_key=resume_key
            )
            try:
                info = self._store.write(encrypted_upload)
            except FileKeyInvalidatedError:
                self.delete_journal(upload.name)
                raise
        self.delete_journal(upload.name)
        return info

    def _get_journal_path(self, name: str) -> Path:
        filename = hashlib.sha256(ascii((self._store.display_name, name)).encode()).hexdigest()
        return self._state.directory / _JOURNAL_DIRECTORY / filename

    def _read_header(self, info: ObjectInfo) -> age.AgePayload:
        """Download and decrypt the header of `info`, and cache the result."""
        file_prefix = b""
        for max_bytes in (_TYPICAL_HEADER_BYTES, _MAX_HEADER_BYTES):
            end = min(max_bytes, info.size)
            if end > len(file_prefix) and not age.has_complete_header(file_prefix):
                file_prefix += b"".join(self._store.read(info, len(file_prefix), end))
        payload = age.parse_header(file_prefix, self._keys.identities)
        with self._lock:
            self._cached_payloads[info] = payload
            if len(self._cached_payloads) > _MAX_CACHED_PAYLOADS:
                oldest_info = next(iter(self._cached_payloads))
                del self._cached_payloads[oldest_info]
        return payload

    @contextmanager
    def _translate_errors(self, info: ObjectInfo) -> Iterator[None]:
        try:
            yield
        except age.CorruptAgeFileError as error:
            raise CorruptArchiveError(f"{info.name} is damaged: {error}.") from None
        except age.UnsupportedAgeFormatError:
            raise ArtsyncError(
                f"{info.name} is encrypted in a form that artsync does not read: with --armor, or in a later version "
                "of age. Decrypt it with `age -d`."
            ) from None
        except age.NoMatchingIdentityError:
            raise WrongKeyError(
                f"The key in {self._keys.key_file} is the wrong key for {info.name}, which was encrypted with another. "
                "Set key_file or ARTSYNC_KEY_FILE to that key, or to a recovery key."
            ) from None
