"""Temporary files and locks, in a hidden directory next to the archives that exists only while it is in use.

Listing that directory finds everything that a killed process left, regardless of the number of archives.
"""

import errno
import os
import time
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import BinaryIO
lazy import fcntl

from artsync._clock import Clock
from artsync._disk import fsync_directory, try_remove_file
from artsync._errors import LockTimeoutError
from artsync._locking import LEASE_SECONDS, LEASE_SUFFIX, acquire_lock
from artsync._permissions import ReaderSet, restrict_readers
from artsync._storage.local.paths import TEMPORARY_DIRECTORY, hash_name
from artsync._storage.normalization import normalize_name

_LOCK_TIMEOUT_SECONDS = 120
_LOCK_SUFFIX = ".lock"
_MAX_IDLE_SECONDS = 86400


def lock_archive(archive_path: Path, clock: Clock) -> AbstractContextManager[None]:
    """Lock `archive_path` against other threads, processes and machines. Stopping `clock` cancels the wait."""
    clock.check_cancelled()
    lock_path = _get_temporary_path(archive_path, _LOCK_SUFFIX)
    return acquire_lock(
        lock_path, str(archive_path), _LOCK_TIMEOUT_SECONDS, is_temporary=True, on_wait=clock.check_cancelled
    )


def remove_abandoned_files(archive_path: Path) -> None:
    """Remove the temporary files and locks that killed processes left next to `archive_path`, which must be locked."""
    lock_path = _get_temporary_path(archive_path, _LOCK_SUFFIX)
    for path in lock_path.parent.iterdir():
        with suppress(OSError):
            belongs_to_archive = path.stem == lock_path.stem
            if belongs_to_archive or _is_lock_file(path) or path.stat().st_mtime < time.time() - _MAX_IDLE_SECONDS:
                _remove_unless_in_use(path)


def create_temporary_file(archive_path: Path, readers: ReaderSet) -> tuple[Path, BinaryIO]:
    """Create a temporary file for `archive_path`, which must be locked, and restrict it to `readers`.

    Other processes see the file as in use until it is closed.
    """
    path = _get_temporary_path(archive_path, f".{os.urandom(4).hex()}")
    mode = 0o666 & readers.get_mask(path.parent)
    file = open(path, "x+b", opener=lambda name, flags: os.open(name, flags, mode))  # noqa: SIM115
    restrict_readers(path, readers)  # Some mounts choose the group themselves.
    with suppress(OSError):
        _flock_file(file)
    return path, file


def write_sidecar(archive_path: Path, sidecar_path: Path, content: bytes, readers: ReaderSet) -> None:
    """Write `content` to `sidecar_path` atomically and durably, for `readers` regardless of the umask.

    `archive_path` must be locked.
    """
    temporary_path, file = create_temporary_file(archive_path, readers)
    try:
        with file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        with suppress(OSError):  # exFAT has no modes.
            inherited_mode = (archive_path.parent.stat().st_mode & 0o666) | 0o644
            temporary_path.chmod(inherited_mode & readers.get_mask(temporary_path.parent))
        os.replace(temporary_path, sidecar_path)
    finally:
        try_remove_file(temporary_path)
    fsync_directory(archive_path.parent)


def remove_temporary_file(path: Path) -> None:
    """Remove `path`, and its directory if that is then empty."""
    try_remove_file(path)
    with suppress(OSError):
        path.parent.rmdir()


def clear_temporary_directory(parent_directory: Path) -> None:
    """Remove the temporary directory in `parent_directory`, except for files that are in use."""
    temporary_directory = parent_directory / TEMPORARY_DIRECTORY
    with suppress(OSError):
        for path in temporary_directory.iterdir():
            _remove_unless_in_use(path)
        temporary_directory.rmdir()


def _get_temporary_path(archive_path: Path, suffix: str) -> Path:
    return archive_path.parent / TEMPORARY_DIRECTORY / f"{hash_name(normalize_name(archive_path.name))}{suffix}"


def _is_lock_file(path: Path) -> bool:
    return path.suffix in (_LOCK_SUFFIX, LEASE_SUFFIX)


def _flock_file(file: BinaryIO, *, shared: bool = False) -> None:
    """Lock `file` without waiting. Raises BlockingIOError if it is locked, and OSError if the mount has no locks."""
    try:
        mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    except ImportError as error:  # Raised by the lazy import on Windows.
        raise OSError(errno.ENOSYS, "this platform has no flock") from error
    fcntl.flock(file, mode | fcntl.LOCK_NB)


def _is_file_in_use(path: Path) -> bool:
    """Return whether a writer has `path` open. Without `flock`, a recent modification serves as its lease."""
    try:
        with path.open("rb") as file:  # Another user's file cannot be opened for writing.
            _flock_file(file, shared=True)
    except BlockingIOError:
        return True
    except OSError:
        return abs(time.time() - path.stat().st_mtime) < LEASE_SECONDS
    return False


def _remove_unless_in_use(path: Path) -> None:
    with suppress(OSError, LockTimeoutError):
        if _is_lock_file(path):
            # Only its holder may remove a lock file, so acquire it. The release removes it.
            lock_path = path.with_name(path.name.removesuffix(LEASE_SUFFIX))
            with acquire_lock(lock_path, str(path), 0, is_temporary=True):
                pass
        elif not _is_file_in_use(path):
            path.unlink()
