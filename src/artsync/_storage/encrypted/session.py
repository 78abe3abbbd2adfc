"""Encrypts an upload so that it can be resumed, without ever sending two plaintexts under one file key.

A block is sent only after its digest is on disk. When the stream is regenerated, in this process or after a kill, a
block that differs from its digest is not sent, and the upload restarts with a new file key.

A journal consists of a format line, a hash that identifies the upload, the age header, and the block digests. It holds
no secret, since the file key can be extracted from the header only with an identity.
"""

import hashlib
import os
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import BinaryIO

from artsync._disk import BlockStream, try_remove_file
from artsync._errors import ConflictError
from artsync._storage.encrypted import age
from artsync._storage.encrypted.keys import KeyRing, format_recipient

_FORMAT_LINE = b"artsync upload journal 1\n"
_CHUNKS_PER_BLOCK = 32  # 2 MiB. Each block costs an fsync, and each upload holds one block in memory.
_CHUNKS_PER_YIELD = 4  # Joining an entire block would double the memory use.
_DIGEST_BYTES = 32
_JOURNAL_TTL_SECONDS = 7 * 86400  # No destination resumes an older upload.


class FileKeyInvalidatedError(ConflictError):
    """The file key must not be used again, so the upload has to restart."""


class JournalWriteError(FileKeyInvalidatedError):
    """A digest could not be appended to the journal."""


class EncryptionSession:
    """The encryption of one upload to `name`, under one file key.

    It continues the session in `journal_path` if that has the same `upload_key` and the recipients in `keys`. Without
    `journal_path`, it cannot be resumed after a kill.
    """

    def __init__(self, keys: KeyRing, name: str, upload_key: str, journal_path: Path | None) -> None:
        public_keys = [format_recipient(recipient) for recipient in keys.recipients]
        upload_hash = hashlib.sha256(ascii((upload_key, public_keys)).encode()).digest()
        self._name = name
        self._journal_path = journal_path
        self._journal_prefix = _FORMAT_LINE + upload_hash
        self._journal_file: BinaryIO | None = None
        self._block_digests: list[bytes] = []
        self._lock = threading.Lock()
        if not self._resume_from_journal(keys):
            self.close()
            self._journal_file = None
            self.header, self._payload = age.create_header(keys.recipients)

    def encrypt_stream(self, open_plaintext: Callable[[], BlockStream]) -> BlockStream:
        """Yield the age file for the content of `open_plaintext`.

        Raises FileKeyInvalidatedError if the content differs from an earlier pass.
        """
        block_index = 0
        chunks = []
        with closing(open_plaintext()) as plaintext:
            for chunk, is_last in self._payload.encrypt_chunks(plaintext):
                chunks.append(chunk)
                if not is_last and len(chunks) < _CHUNKS_PER_BLOCK:
                    continue
                self._check_block(block_index, _compute_block_digest(chunks), is_last)
                if block_index == 0:
                    chunks.insert(0, self.header)
                while chunks:
                    yield b"".join(chunks[:_CHUNKS_PER_YIELD])
                    del chunks[:_CHUNKS_PER_YIELD]
                block_index += 1

    def close(self) -> None:
        """Close the journal file."""
        with self._lock:
            if self._journal_file:
                self._journal_file.close()

    def _check_block(self, block_index: int, digest: bytes, is_last: bool) -> None:
        """Record `digest` if the block at `block_index` is new, and raise if another digest is on record for it."""
        with self._lock:
            if block_index == len(self._block_digests):
                is_only_block = block_index == 0 and is_last  # Not worth resuming.
                if self._journal_path and not is_only_block:
                    self._append_digest(self._journal_path, digest)
                self._block_digests.append(digest)
            if self._block_digests[block_index] != digest:
                raise FileKeyInvalidatedError(
                    f"The content of {self._name} has changed since its upload began. Try again."
                )

    def _append_digest(self, journal_path: Path, digest: bytes) -> None:
        # If another process has resumed this journal, its appends change the size, which stops this process.
        digest_count = len(self._block_digests) + 1
        expected_size = len(self._journal_prefix) + len(self.header) + digest_count * _DIGEST_BYTES
        with suppress(OSError, ValueError):  # The file is closed (ValueError) if a stream outlives its upload.
            if not self._journal_file:
                try_remove_file(journal_path)
                self._journal_file = _open_for_append(journal_path, os.O_CREAT | os.O_EXCL)
                self._journal_file.write(self._journal_prefix + self.header)
            written_bytes = self._journal_file.write(digest)
            if written_bytes == _DIGEST_BYTES and self._journal_file.tell() == expected_size:
                os.fsync(self._journal_file.fileno())
                return
        raise JournalWriteError(f"Cannot record the upload of {self._name} in {journal_path.parent}. Try again.")

    def _resume_from_journal(self, keys: KeyRing) -> bool:
        """Load the header and the digests from the journal, and return whether it can be continued."""
        if not self._journal_path:
            return False
        try:
            self._journal_file = _open_for_append(self._journal_path)
            content = self._journal_file.read()
            if not content.startswith(self._journal_prefix):
                return False
            content = content.removeprefix(self._journal_prefix)
            self._payload = age.parse_header(content, keys.identities)
            os.fsync(self._journal_file.fileno())  # The process may have been killed before its last fsync.
        except OSError, age.CorruptAgeFileError, age.NoMatchingIdentityError:
            return False
        self.header = content[: self._payload.start_offset]
        for offset in range(len(self.header), len(content), _DIGEST_BYTES):
            self._block_digests.append(content[offset : offset + _DIGEST_BYTES])
        return bool(self._block_digests)


def remove_expired_journals(directory: Path) -> None:
    """Delete the journals in `directory` that are too old to be resumed."""
    cutoff_time = time.time() - _JOURNAL_TTL_SECONDS
    with suppress(OSError):
        for journal_path in directory.iterdir():
            if journal_path.stat().st_mtime < cutoff_time:
                journal_path.unlink()


def _compute_block_digest(chunks: list[bytes]) -> bytes:
    """Hash the authentication tags of `chunks`. A tag depends on its entire chunk, so the rest need not be hashed."""
    return hashlib.sha256(b"".join(chunk[-age.TAG_BYTES :] for chunk in chunks)).digest()


def _open_for_append(path: Path, extra_flags: int = 0) -> BinaryIO:
    descriptor = os.open(path, os.O_RDWR | os.O_APPEND | getattr(os, "O_BINARY", 0) | extra_flags, 0o600)
    return open(descriptor, "r+b", buffering=0)
