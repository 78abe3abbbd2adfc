"""Checks, before a trainer starts, that the destination will accept its results."""

import logging
import os
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from artsync._clock import Clock
from artsync._commands.doctor import check_reachable
from artsync._commands.resume import find_run_archive
from artsync._concurrency import run_in_background
from artsync._context import Context
from artsync._errors import ArtsyncError, PlaintextRefusedError, wrap_unexpected_error
from artsync._storage.base import ReadOnlyDestinationError
from artsync._sync.archive_resolver import ArchiveResolver
from artsync._sync.resolved_archive import check_destination
lazy from artsync._storage.encrypted.keys import load_keys

CHECK_TIMEOUT_SECONDS = 15
_NOT_STARTED_MESSAGE = "The trainer was not started, as its results could not be pushed."

log = logging.getLogger(__name__)


def check_before_training(context: Context, run_directory: Path, resolver: ArchiveResolver) -> None:
    """Raise if the first push of `run_directory`, to the archive that `resolver` names, is certain to be refused.

    That is the case if the destination rejects writes, or if the push would create a plain archive where an encrypted
    one is intended. An outage, an expired sign-in or a full quota may end before the trainer does, so it is only
    logged. A check that exceeds CHECK_TIMEOUT_SECONDS continues in the background, and can then only log a warning.
    """
    try:
        context.check_project_key(run_directory)
    except PlaintextRefusedError as refusal:
        raise PlaintextRefusedError(f"{_NOT_STARTED_MESSAGE} {refusal}") from None
    if context.config.key_file:
        with suppress(ArtsyncError):  # Opening the store raises it again.
            load_keys(context.config.key_file)  # Caches the key before the trainer can close or drain its pipe.
    no_retry_context = replace(context, clock=Clock(retry_enabled=False))
    check = run_in_background(lambda: _check_first_push(no_retry_context, run_directory, resolver))
    wait([check], CHECK_TIMEOUT_SECONDS)
    error = check.exception() if check.done() else None
    if isinstance(error, ReadOnlyDestinationError | PlaintextRefusedError):
        raise type(error)(f"{_NOT_STARTED_MESSAGE} {error}")
    check.add_done_callback(_log_failure)


def _check_first_push(context: Context, run_directory: Path, resolver: ArchiveResolver) -> None:
    # Encryption comes first, so that a transient failure of the write probe cannot hide a missing key.
    _check_encryption(context, run_directory, resolver)
    check_destination(context, None, unattended=True)
    if isinstance(context.config.to, Path):
        _check_directory_writable(context.config.to)
    check_reachable(context)
    context.store.health.check_writable()


def _check_encryption(context: Context, run_directory: Path, resolver: ArchiveResolver) -> None:
    try:
        context.check_can_create_archive()
    except PlaintextRefusedError:
        with suppress(ArtsyncError):
            if find_run_archive(context, run_directory, resolver):  # An existing plain archive may be updated.
                return
        raise
    except ArtsyncError as error:  # The later checks report the cause, and may find that it is permanent.
        log.debug("Cannot check %s for encrypted archives: %r", context.destination, error)


def _check_directory_writable(destination: Path) -> None:
    """Check `destination` if it exists. A missing one may be on a disk that is only unmounted."""
    if os.path.exists(destination) and not (os.path.isdir(destination) and os.access(destination, os.W_OK | os.X_OK)):
        raise ReadOnlyDestinationError(
            f"The destination {destination} is not a writable directory. Check its path and permissions."
        )


def _log_failure(check: Future[None]) -> None:
    if isinstance(error := check.exception(), Exception):
        log.warning(
            "Training goes on, but as things are its results cannot be pushed. %s", wrap_unexpected_error(error)
        )
