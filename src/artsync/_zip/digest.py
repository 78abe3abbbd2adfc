"""Digests of file content. A digest is a hexadecimal string whose prefix identifies its algorithm."""

import hashlib
import threading
from collections import defaultdict
from collections.abc import Iterable

from blake3 import blake3

from artsync._zip.codec import count_blocks, zlib_backend

SHA256_PREFIX = ""
BLAKE3_PREFIX = "b3:"
CRC32_PREFIX = "crc32:"  # Another tool's zip has no other checksum.

# A file's BLAKE3 digest is the hash of the hashes of its leaves, so that any thread can hash any leaf.
DIGEST_LEAF_BYTES = 2**20


def get_digest_prefix(digest: str) -> str:
    """Return the prefix that identifies the algorithm of `digest`."""
    if digest.startswith(BLAKE3_PREFIX):
        return BLAKE3_PREFIX
    if digest.startswith(CRC32_PREFIX):
        return CRC32_PREFIX
    return SHA256_PREFIX


class ContentHasher:
    """Computes a digest incrementally. `algorithm` is a prefix, or any digest that has that prefix."""

    def __init__(self, algorithm: str = SHA256_PREFIX) -> None:
        self._prefix = get_digest_prefix(algorithm)
        self._hash = blake3() if self._prefix == BLAKE3_PREFIX else hashlib.sha256()
        self._leaf_hashes: list[bytes] = []
        self._leaf_offset = 0
        self._crc = 0

    def update(self, block: bytes | memoryview) -> None:
        """Append `block` to the hashed content."""
        if self._prefix == SHA256_PREFIX:
            self._hash.update(block)
        elif self._prefix == CRC32_PREFIX:
            self._crc = zlib_backend.crc32(block, self._crc)
        else:
            self._update_leaves(memoryview(block))

    def get_digest(self) -> str:
        """Return the digest of the content so far, with its prefix."""
        if self._prefix == SHA256_PREFIX:
            return self._hash.hexdigest()
        if self._prefix == CRC32_PREFIX:
            return format_crc_digest(self._crc)
        if self._leaf_offset:
            return _compute_root_digest([*self._leaf_hashes, self._hash.digest()])
        return _compute_root_digest(self._leaf_hashes)

    def _update_leaves(self, remaining: memoryview) -> None:
        while remaining:
            fragment = remaining[: DIGEST_LEAF_BYTES - self._leaf_offset]
            remaining = remaining[len(fragment) :]
            self._hash.update(fragment)
            self._leaf_offset += len(fragment)
            if self._leaf_offset == DIGEST_LEAF_BYTES:
                self._leaf_hashes.append(self._hash.digest())
                self._hash = blake3()
                self._leaf_offset = 0


class UnorderedHasher:
    """Computes the BLAKE3 digest of a file whose blocks arrive in any order, from any thread, and possibly twice."""

    def __init__(self, size_bytes: int) -> None:
        self._size_bytes = size_bytes
        self._lock = threading.Lock()
        self._leaf_hashes: dict[int, bytes] = {}
        self._fragments_by_leaf: dict[int, dict[int, bytes]] = defaultdict(dict)

    def add_block(self, start: int, block: bytes) -> None:
        """Hash `block`, at the offset `start`. It must be within one leaf, and overlap no block but its duplicate."""
        leaf_index = start // DIGEST_LEAF_BYTES
        leaf_size = min(DIGEST_LEAF_BYTES, self._size_bytes - leaf_index * DIGEST_LEAF_BYTES)
        if len(block) < leaf_size:
            with self._lock:
                fragments = self._fragments_by_leaf[leaf_index]
                fragments[start] = block
                if sum(map(len, fragments.values())) < leaf_size:
                    return
                del self._fragments_by_leaf[leaf_index]
            block = b"".join(fragments[offset] for offset in sorted(fragments))
        self._leaf_hashes[leaf_index] = blake3(block).digest()

    def get_digest(self) -> str:
        """Return the digest, with its prefix. Every byte of the file must have been added."""
        leaf_count = count_blocks(self._size_bytes, DIGEST_LEAF_BYTES)
        return _compute_root_digest([self._leaf_hashes[index] for index in range(leaf_count)])


def format_crc_digest(crc: int) -> str:
    """Format the CRC-32 `crc` as a digest."""
    return f"{CRC32_PREFIX}{crc:08x}"


def compute_digest(blocks: Iterable[bytes | memoryview], algorithm: str = SHA256_PREFIX) -> str:
    """Return the digest of `blocks`. `algorithm` is a prefix, or any digest that has that prefix."""
    hasher = ContentHasher(algorithm)
    for block in blocks:
        hasher.update(block)
    return hasher.get_digest()


def _compute_root_digest(leaf_hashes: list[bytes]) -> str:
    return BLAKE3_PREFIX + blake3(b"".join(leaf_hashes), derive_key_context="artsync file").hexdigest()
