"""Finds the credential files among files on disk, and caches the results so that an unchanged file is read once."""

import base64
import hashlib
import os
from array import array
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from artsync._credential_files import MAX_CREDENTIAL_BYTES, is_credential_file, is_credential_path
from artsync._disk import READ_FLAGS
from artsync._state import StateCache
from artsync._tree import Entry
from artsync._version import __version__

_CACHE_KIND = "credential-scan"


@dataclass(frozen=True)
class CredentialScanner:
    """Classifies files, with a cache in `state`."""

    state: StateCache

    def find_credential_files(self, cache_key: str, files: Iterable[tuple[Entry, str]]) -> dict[str, str]:
        """Return the credential files among `files`, each an entry with its path on disk, as a map of the two paths.

        The results replace those that were cached under `cache_key`.
        """
        cached_ordinary, cached_credential = self._load_signatures(cache_key)
        ordinary_signatures = array("Q")
        credential_signatures = array("Q")
        credential_files = {}
        is_cache_stale = False
        for entry, source in files:
            signature = _compute_signature(entry)
            is_credential: bool | None = signature in cached_credential
            if not is_credential and signature not in cached_ordinary:
                is_credential = classify_file(entry, source)
                is_cache_stale |= entry.size <= MAX_CREDENTIAL_BYTES
            if is_credential:
                credential_files[entry.path] = source
                credential_signatures.append(signature)
            elif is_credential is not None:
                ordinary_signatures.append(signature)
        if is_cache_stale:
            document = {
                "ordinary": base64.b64encode(ordinary_signatures).decode(),
                "credential": base64.b64encode(credential_signatures).decode(),
            }
            self.state.put(_CACHE_KIND, cache_key, document | {"release": __version__})
        return credential_files

    def drop_cache(self, cache_key: str) -> None:
        """Delete the results that are cached under `cache_key`."""
        self.state.delete(_CACHE_KIND, cache_key)

    def _load_signatures(self, cache_key: str) -> tuple[set[int], set[int]]:
        """Return the signatures of the ordinary files and of the credential files that are cached under `cache_key`."""
        document = self.state.get(_CACHE_KIND, cache_key)
        if document.get("release") == __version__:  # Another release may have other rules.
            with suppress(LookupError, TypeError, ValueError):
                ordinary_signatures = array("Q", base64.b64decode(document["ordinary"]))
                credential_signatures = array("Q", base64.b64decode(document["credential"]))
                return set(ordinary_signatures), set(credential_signatures)
        return set(), set()


def classify_file(entry: Entry, source: str) -> bool | None:
    """Return whether `entry`, at the path `source` on disk, is a credential file, or None if it cannot be read."""
    if entry.size > MAX_CREDENTIAL_BYTES:
        return is_credential_path(entry.path) or is_credential_path(source)
    is_alias = not source.endswith(entry.path)  # As for a followed link or a collected file.
    if is_alias and is_credential_path(source):
        return True
    try:
        descriptor = os.open(source, READ_FLAGS)
        try:
            content = os.read(descriptor, entry.size)
        finally:
            os.close(descriptor)
    except OSError:  # A push cannot read it either, and reports that.
        return None
    return is_credential_file(entry.path, content)


def _compute_signature(entry: Entry) -> int:
    """Hash the path and metadata of `entry`. Every write changes its ctime."""
    fields = f"{entry.size} {entry.mtime_ns} {entry.ctime_ns} {entry.inode} {entry.path}"
    return int.from_bytes(hashlib.blake2b(fields.encode(errors="surrogatepass"), digest_size=8).digest())
