"""Errors that a user can act on. Each message names the subject, the cause and the fix."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from errno import EACCES, EDQUOT, ENOSPC, EPERM, EROFS


class ArtsyncError(Exception):
    """An operation failed or was refused."""

    exit_status = 1


class UsageError(ArtsyncError):
    """The command line or the config is invalid."""

    exit_status = 2


class RefusedError(ArtsyncError):
    """The operation was not performed, because it could lose data."""


class PlaintextRefusedError(RefusedError):
    """No key is set, and there is evidence that a new archive should be encrypted."""


class LockTimeoutError(ArtsyncError):
    """Another artsync process held a lock for the whole timeout."""


class ConflictError(ArtsyncError):
    """A file or an archive was modified concurrently. A retry may succeed."""


class CorruptArchiveError(ArtsyncError):
    """An archive is malformed, incomplete, or does not match its checksums."""


class WrongKeyError(ArtsyncError):
    """An archive is encrypted, and no available key decrypts it. This is no evidence of corruption."""


class InsufficientSpaceError(ArtsyncError):
    """A disk or a quota is full."""


class NoSuchArchive(ArtsyncError):
    """The destination responded, and has no archive of that name."""


class UnavailableError(ArtsyncError):
    """The whole destination is unusable, so other runs need not try it before `retry_after_seconds`."""

    def __init__(self, message: str, retry_after_seconds: float = 0) -> None:
        super().__init__(message)
        self.retry_after_seconds = retry_after_seconds


class AuthenticationRequiredError(UnavailableError):
    """The destination's credentials are missing, expired or revoked."""

    exit_status = 3


class OperationCancelled(BaseException):
    """The process was asked to stop. Like KeyboardInterrupt, it is not caught by `except Exception`."""


_PERMISSION_ADVICE = "Check its permissions."
_SPACE_ADVICE = "Free some space there."
_ADVICE_BY_ERRNO: dict[int | None, str] = {
    EACCES: _PERMISSION_ADVICE,
    EPERM: _PERMISSION_ADVICE,
    ENOSPC: _SPACE_ADVICE,
    EDQUOT: _SPACE_ADVICE,
    EROFS: "Mount it for writing, or use another directory.",
}


@contextmanager
def translate_os_errors(action: str, advice: str = "") -> Iterator[None]:
    """Raise an OSError again as an ArtsyncError: "Cannot <action>: <cause>. <advice>".

    The default `advice` depends on the errno.
    """
    try:
        yield
    except OSError as error:
        message = f"Cannot {action}: {error.strerror or error}."
        if suggestion := advice or _ADVICE_BY_ERRNO.get(error.errno):
            message += f" {suggestion}"
        error_class = InsufficientSpaceError if error.errno in (ENOSPC, EDQUOT) else ArtsyncError
        raise error_class(message) from error


def wrap_unexpected_error(error: Exception) -> ArtsyncError:
    """Wrap an unexpected `error`, so that even a bug is reported clearly and fails only the affected run."""
    if isinstance(error, ArtsyncError):
        return error
    logging.getLogger(__name__).debug("Unexpected error", exc_info=error)
    return ArtsyncError(f"Unexpected error: {error!r}. Run again with -v, and report it with that output.")


def format_list(items: Iterable[str], max_count: int = 20) -> str:
    """Format the first `max_count` of `items` as indented lines, to append to a message."""
    lines = list(items)
    if len(lines) > max_count:
        lines[max_count:] = [f"and {len(lines) - max_count} more"]
    return "".join(f"\n  {line}" for line in lines)
