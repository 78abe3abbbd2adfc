"""Computes the checksums of stored files, and caches each one for as long as its file is unchanged."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from blake3 import blake3

from artsync._clock import Clock
from artsync._disk import read_blocks
from artsync._state import StateCache
from artsync._storage.base import ObjectKind

# An entry has the keys "stamp" (the stat signature), "md5" (the checksum, whichever its algorithm) and "vouched" (the
# verified checksum, by inode).
_CACHE_NAMESPACE = "checksums"
_MD5_DIGITS = 32


class ChecksumCache:
    """The checksums of local files, cached in `state`. Stopping `clock` cancels a computation."""

    def __init__(self, state: StateCache, clock: Clock) -> None:
        self._state = state
        self._clock = clock

    def get_checksum(self, path: Path, kind: ObjectKind, *, fresh: bool) -> str:
        """Return the checksum of `path` as a `kind`. It is computed if the file has changed or `fresh` is set."""
        cache_entry = self._load_entry(path)
        stat_signature = _get_stat_signature(path.stat())
        use_md5 = uses_md5(kind)
        is_cached_md5 = len(cache_entry.get("md5", "")) == _MD5_DIGITS
        if fresh or cache_entry.get("stamp") != stat_signature or is_cached_md5 != use_md5:
            with path.open("rb") as file:
                checksum = self.compute_checksum(file, use_md5=use_md5)
            cache_entry = cache_entry | {"stamp": stat_signature, "md5": checksum}
            self._state.put(_CACHE_NAMESPACE, str(path), cache_entry)
        return str(cache_entry["md5"])

    def compute_checksum(self, file: BinaryIO, *, use_md5: bool = False) -> str:
        """Return the BLAKE3 of `file`, or its MD5 if `use_md5` is set."""
        hasher = hashlib.md5(usedforsecurity=False) if use_md5 else blake3()
        for block in read_blocks(file, os.fstat(file.fileno()).st_size):
            self._clock.check_cancelled()
            hasher.update(block)
        return hasher.hexdigest()

    def get_verified_checksum(self, path: Path, inode: int) -> str:
        """Return the checksum that this machine verified for `path` with `inode`, or an empty string.

        A push from another machine creates a new inode, for which this machine has no entry.
        """
        checksums_by_inode = self._load_entry(path).get("vouched", {})
        return str(checksums_by_inode.get(str(inode), ""))

    def get_last_inode(self, path: Path) -> str:
        """Return the inode that `path` had when its checksum was cached, or an empty string."""
        stat_signature = self._load_entry(path).get("stamp", [""])
        return str(stat_signature[-1])

    def record_verified(self, path: Path, etag: str, checksum: str) -> None:
        """Cache `checksum` as verified for `path`, unless another write has replaced the content with `etag`."""
        with suppress(OSError):
            status = path.stat()
            if compute_etag(status) != etag:
                return
            cache_entry = {
                "stamp": _get_stat_signature(status),
                "md5": checksum,
                "vouched": {str(status.st_ino): checksum},
            }
            self._state.put(_CACHE_NAMESPACE, str(path), cache_entry)

    def move_entry(self, source: Path, target: Path, source_status: os.stat_result) -> None:
        """Transfer the entry of `source` to `target` after a rename. `source_status` is from before the rename."""
        cache_entry = self._load_entry(source)
        if not cache_entry:
            return
        if cache_entry.get("stamp") == _get_stat_signature(source_status):
            # A rename changes the ctime but not the content, so a valid entry stays valid.
            cache_entry = cache_entry | {"stamp": _get_stat_signature(target.stat())}
        self._state.put(_CACHE_NAMESPACE, str(target), cache_entry)
        self.delete_entry(source)

    def delete_entry(self, path: Path) -> None:
        """Remove `path` from the cache."""
        self._state.delete(_CACHE_NAMESPACE, str(path))

    def _load_entry(self, path: Path) -> dict[str, Any]:
        return self._state.get(_CACHE_NAMESPACE, str(path))


def uses_md5(kind: ObjectKind) -> bool:
    """Return whether the checksum of an object of `kind` is an MD5 rather than a BLAKE3.

    BLAKE3 is several times as fast, but run states and heads from 0.2.0 hold MD5s for everything except newer parts.
    """
    return kind is not ObjectKind.PART


def compute_etag(status: os.stat_result) -> str:
    """Return the `ObjectInfo.etag` of a file with `status`."""
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ino}"


def _get_stat_signature(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
