"""Locks between threads, processes and machines. No lock outlives its holder.

A kernel lock is used where the file system supports one. Elsewhere, as on Lustre without `flock` and on Windows, the
holder periodically renews a lease. Neither the content nor the existence of the lock file has any meaning.
"""

import errno
import hashlib
import logging
import os
import random
import socket
import sys
import threading
import time
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
lazy import fcntl

lazy import psutil

from artsync._errors import LockTimeoutError

LEASE_SECONDS = 45.0
LEASE_SUFFIX = ".leases"

_REMOVED_FILE_ERRNOS = (errno.ENOENT, errno.ESTALE)
_UNSUPPORTED_ERRNOS = (errno.ENOTSUP, errno.ENOSYS, errno.EPERM)
_RENEWALS_PER_LEASE = 9
_POLL_INTERVAL_SECONDS = 0.05
_WAIT_MESSAGE_DELAY_SECONDS = 2
_MAX_OPEN_ATTEMPTS = 10

_WaitForRetry = Callable[[], None]  # Sleeps for one poll interval, or raises LockTimeoutError.

_registry_lock = threading.RLock()  # Guards the two sets.
_locked_paths: set[str] = set()
_open_descriptors: set[int] = set()

log = logging.getLogger(__name__)


@contextmanager
def acquire_lock(
    path: Path,
    description: str,
    timeout_seconds: float,
    *,
    is_temporary: bool = False,
    on_wait: Callable[[], None] = lambda: None,
) -> Iterator[None]:
    """Hold the lock at `path`, which child processes do not inherit.

    Raises LockTimeoutError after `timeout_seconds`; `description` names the locked resource in messages.
    With `is_temporary`, the release removes the lock's files, and their directory once it is empty, and a lock file
    that cannot be created raises OSError. `on_wait` is called between attempts, and may raise to cancel the wait.
    """
    started_at = time.monotonic()
    holder_pid = os.getpid()
    has_logged_wait = False

    def wait_for_retry() -> None:
        nonlocal has_logged_wait
        on_wait()
        waited_seconds = time.monotonic() - started_at
        if waited_seconds >= timeout_seconds:
            raise LockTimeoutError(f"Another artsync process is working on {description}. Try again when it is done.")
        if waited_seconds >= _WAIT_MESSAGE_DELAY_SECONDS and not has_logged_wait:
            log.info("Waiting for another artsync process, which is working on %s.", description)
            has_logged_wait = True
        time.sleep(_POLL_INTERVAL_SECONDS)

    cleanup = ExitStack()
    try:
        _acquire_thread_lock(path, wait_for_retry, cleanup)
        if is_temporary:
            _acquire_temporary_lock(path, wait_for_retry, cleanup)
        else:
            try:
                _acquire_process_lock(path, wait_for_retry, cleanup)
            except OSError as error:
                # A backup is needed most when the disk is full, so a lock that cannot be created does not prevent one.
                log.debug("Cannot lock %s: %s", path, error)
        yield
    finally:
        if os.getpid() == holder_pid:  # A forked child that exits through here must not release its parent's lock.
            cleanup.close()


def get_pid_namespace() -> str:
    """Return an id of this host and PID namespace. Containers may share a host name but not their process ids."""
    with suppress(OSError):
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()


def _acquire_thread_lock(path: Path, wait_for_retry: _WaitForRetry, cleanup: ExitStack) -> None:
    """A POSIX lock belongs to the whole process, and a second thread would release it just by closing the file."""
    real_path = os.path.realpath(path)
    while True:
        with _registry_lock:
            if real_path not in _locked_paths:
                _locked_paths.add(real_path)
                cleanup.callback(_locked_paths.discard, real_path)
                return
        wait_for_retry()


def _acquire_temporary_lock(path: Path, wait_for_retry: _WaitForRetry, cleanup: ExitStack) -> None:
    """Lock `path` until `cleanup` closes, and retry when another holder's release removes its files meanwhile."""
    cleanup.callback(_call_ignoring_os_errors, path.parent.rmdir)
    cleanup.callback(_call_ignoring_os_errors, _get_lease_directory(path).rmdir)
    while True:
        with ExitStack() as attempt:
            try:
                _acquire_process_lock(path, wait_for_retry, attempt, retryable_errnos=_REMOVED_FILE_ERRNOS)
            except OSError as error:
                if error.errno in _REMOVED_FILE_ERRNOS and path.parent.parent.is_dir():
                    wait_for_retry()
                    continue
                if error.errno not in _UNSUPPORTED_ERRNOS:
                    raise
                _warn_of_missing_locks(path.parent.parent)
            cleanup.enter_context(attempt.pop_all())
        # Callbacks run in reverse, so this precedes the unlock and cannot remove the next holder's file.
        cleanup.callback(_call_ignoring_os_errors, path.unlink)
        return


@cache
def _warn_of_missing_locks(directory: Path) -> None:
    log.warning("%s supports neither file locks nor file times. Write each archive from one process only.", directory)


def _get_lease_directory(path: Path) -> Path:
    return path.with_name(path.name + LEASE_SUFFIX)


def _acquire_process_lock(
    path: Path, wait_for_retry: _WaitForRetry, cleanup: ExitStack, retryable_errnos: Container[int | None] = ()
) -> None:
    lease_directory = _get_lease_directory(path)
    try:
        is_exclusive = _acquire_kernel_lock(path, wait_for_retry, cleanup)
    except (OSError, ImportError) as error:
        if isinstance(error, OSError) and error.errno in retryable_errnos:
            raise  # Kernel locks may work here, and a lease would not wait for the holder of one.
        log.debug("Using a lease for %s: %s", path, error)
        is_exclusive = False
    if is_exclusive:
        while _list_active_leases(lease_directory):  # Another node may have mounted this file system without locks.
            wait_for_retry()
    else:
        _acquire_lease(lease_directory, wait_for_retry, cleanup)


def _acquire_kernel_lock(path: Path, wait_for_retry: _WaitForRetry, cleanup: ExitStack) -> bool:
    """Return whether the lock is exclusive.

    On NFS that requires write access to the file. Without it the lock is shared, which still excludes the owner.
    """
    non_blocking_flag = fcntl.LOCK_NB  # On Windows this raises ImportError, before any file is created.
    for _ in range(_MAX_OPEN_ATTEMPTS):
        with ExitStack() as attempt:
            descriptor, is_writable = _open_lock_file(path, attempt)
            lock_type = fcntl.LOCK_EX if is_writable else fcntl.LOCK_SH
            try:
                _poll_lock(fcntl.flock, descriptor, lock_type | non_blocking_flag, wait_for_retry)
                # Closing is not enough while a child that is about to exec still has the descriptor.
                attempt.callback(_call_ignoring_os_errors, fcntl.flock, descriptor, fcntl.LOCK_UN)
            except OSError:
                _poll_lock(fcntl.lockf, descriptor, lock_type | non_blocking_flag, wait_for_retry)
            with suppress(OSError):  # The last holder may have removed the file, and another process recreated it.
                if os.path.samestat(os.fstat(descriptor), path.stat()):
                    cleanup.enter_context(attempt.pop_all())
                    return is_writable
    raise OSError(errno.ESTALE, "the lock file is repeatedly replaced")


def _poll_lock(
    lock_function: Callable[[int, int], object], descriptor: int, operation: int, wait_for_retry: _WaitForRetry
) -> None:
    while True:
        try:
            lock_function(descriptor, operation)
            return
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.EACCES):
                raise
        wait_for_retry()


def _open_lock_file(path: Path, cleanup: ExitStack) -> tuple[int, bool]:
    """Return the descriptor, and whether it is open for writing."""
    _create_shared_directory(path.parent)
    flags = os.O_NOFOLLOW | os.O_NONBLOCK
    is_writable = True
    with _registry_lock:  # No fork may happen between opening the file and registering it.
        try:
            descriptor = os.open(path, flags | os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
            with suppress(OSError):  # Every user who may write in the directory may lock, whatever the umask.
                os.fchmod(descriptor, path.parent.stat().st_mode & 0o666)
        except FileExistsError:
            try:
                descriptor = os.open(path, flags | os.O_RDWR)
            except PermissionError:
                descriptor = os.open(path, flags | os.O_RDONLY)
                is_writable = False
        _open_descriptors.add(descriptor)
        cleanup.callback(_close_descriptor, descriptor)
    return descriptor, is_writable


def _create_shared_directory(directory: Path) -> None:
    """Give it its parent's mode. A missing parent is not created: it may be a run that `clean --all` just removed."""
    with suppress(FileExistsError):
        directory.mkdir()
        _call_ignoring_os_errors(directory.chmod, directory.parent.stat().st_mode & 0o3777)


def _close_descriptor(descriptor: int) -> None:
    with _registry_lock, suppress(OSError):
        _open_descriptors.discard(descriptor)
        os.close(descriptor)


def _acquire_lease(lease_directory: Path, wait_for_retry: _WaitForRetry, cleanup: ExitStack) -> None:
    """Each contender creates its own file, and holds the lock if it then sees no other.

    With one shared file, two contenders that found it expired could each remove the other's new one.
    """
    lease_path = lease_directory / f"{_hash_pid_namespace()}-{os.getpid()}-{os.urandom(4).hex()}"
    cleanup.callback(_call_ignoring_os_errors, lease_path.unlink)
    while True:
        while _list_active_leases(lease_directory):
            wait_for_retry()
        _create_shared_directory(lease_directory.parent)
        _create_shared_directory(lease_directory)
        lease_path.touch()
        _renew_lease(lease_path)
        if _list_active_leases(lease_directory) == [lease_path]:
            break
        lease_path.unlink(missing_ok=True)
        time.sleep(random.uniform(0, _POLL_INTERVAL_SECONDS))  # Both may have backed off. Jitter breaks the tie.

    release_event = threading.Event()

    def renew_until_released() -> None:
        while not release_event.wait(LEASE_SECONDS / _RENEWALS_PER_LEASE):
            _call_ignoring_os_errors(_renew_lease, lease_path)

    cleanup.callback(release_event.set)
    threading.Thread(target=renew_until_released, daemon=True).start()


def _renew_lease(lease_path: Path) -> None:
    """Set the mtime from the local clock, since the file server's may differ from that of every node."""
    now = time.time()
    os.utime(lease_path, (now, now))
    if abs(lease_path.stat().st_mtime - now) >= LEASE_SECONDS:
        raise OSError(errno.ENOTSUP, "the file system does not keep file times")


def _list_active_leases(lease_directory: Path) -> list[Path]:
    """Also remove the leases that have expired, or whose holder is dead."""
    active_paths = []
    with suppress(FileNotFoundError):
        for lease_path in lease_directory.iterdir():
            with suppress(FileNotFoundError):
                # An mtime far in the future comes from a wrong clock, and must not block until then.
                age_seconds = abs(time.time() - lease_path.stat().st_mtime)
                if age_seconds < LEASE_SECONDS and not _is_holder_dead(lease_path):
                    active_paths.append(lease_path)
                else:
                    _call_ignoring_os_errors(lease_path.unlink)
    return active_paths


def _is_holder_dead(lease_path: Path) -> bool:
    """Return False if that is unknown, as for a holder in another PID namespace."""
    namespace_hash, _, suffix = lease_path.name.partition("-")
    if namespace_hash != _hash_pid_namespace():
        return False
    try:
        holder_pid = int(suffix.partition("-")[0])
        return psutil.Process(holder_pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
    except psutil.Error, ValueError:
        return False


def _hash_pid_namespace() -> str:
    return hashlib.sha256(os.fsencode(get_pid_namespace())).hexdigest()[:16]


def _call_ignoring_os_errors(function: Callable[..., object], *arguments: object) -> None:
    with suppress(OSError):
        function(*arguments)


def _close_inherited_locks() -> None:
    """Without this, a DataLoader worker would keep the `flock` of a trainer that was killed."""
    for descriptor in list(_open_descriptors):
        _close_descriptor(descriptor)
    _locked_paths.clear()
    _registry_lock.release()


if sys.platform != "win32":
    os.register_at_fork(
        before=_registry_lock.acquire, after_in_parent=_registry_lock.release, after_in_child=_close_inherited_locks
    )
