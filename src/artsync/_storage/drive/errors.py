"""Classifies Drive's error responses as transient or permanent, and defines the retry policy."""

import json
import logging
import random
from collections.abc import Callable
from contextlib import suppress

from artsync._clock import Clock
from artsync._errors import ArtsyncError, AuthenticationRequiredError, InsufficientSpaceError, UnavailableError

MAX_ATTEMPTS = 8
RETRY_TIMEOUT_SECONDS = 300
_MAX_ATTEMPTS_WITHOUT_RETRY = 2
_DAILY_LIMIT_PAUSE_SECONDS = 3600
_MAX_QUOTED_BODY_BYTES = 200

SERVICE_ACCOUNT_ADVICE = (
    "A service account has no storage of its own, so it cannot create files in My Drive. "
    "Give `--to` the URL of a shared drive that it is a member of, or sign in as yourself with `artsync login`."
)
NARROW_SCOPE_ADVICE = (
    "With the default drive.file scope, artsync sees only what it created itself; "
    "for anything else, run `artsync login --full-access`."
)
# The daily upload limit has the same reason code, and the same message in lower case.
_WRITE_RATE_MESSAGE = "User Rate Limit Exceeded"
_PERMISSION_REASONS = ("insufficientFilePermissions", "domainPolicy", "forbidden")

log = logging.getLogger(__name__)


class RequestRejectedError(ArtsyncError):
    """Drive rejected a request with the HTTP `status`, and would reject a retry."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class DrivePermissionError(ArtsyncError):
    """The user's role does not permit the request."""


class MembershipRequiredError(DrivePermissionError):
    """The user has access to a folder of a shared drive, but is not a member of the drive."""


class DriveFullError(InsufficientSpaceError):
    """The storage quota is exhausted."""

    def __init__(self, detail: str) -> None:
        super().__init__(
            f"Google Drive is full (storage quota exceeded): {detail} Free space there, and empty its trash."
        )


class FlaggedFileError(ArtsyncError):
    """Drive has classified the file as malware."""


class DriveTransientError(Exception):
    """A failure that a retry may resolve. `final_error` is raised when the retries are exhausted."""

    def __init__(self, cause: str, final_error: ArtsyncError, retry_after_seconds: float = 0) -> None:
        super().__init__(cause)
        self.final_error = final_error
        self.retry_after_seconds = retry_after_seconds


class DriveRateLimitError(DriveTransientError):
    """The request rate is too high."""


class NoResponseError(DriveTransientError):
    """No response arrived, so the request may or may not have taken effect."""


def classify_error_response(status: int, body: bytes, retry_after: str, has_narrow_scope: bool) -> Exception:
    """Return the exception for a response with this `status`, `body` and `retry_after` header.

    `has_narrow_scope` adds the advice that the drive.file scope may hide a file.
    """
    reason, message = _parse_error_body(body)
    summary = f"Drive answered {status} {reason}".rstrip()
    if message not in ("", reason):
        summary += f" ({message})"
    delay_seconds = float(retry_after) if retry_after.isdecimal() else 0

    if status == 401:
        return DriveTransientError(
            summary, AuthenticationRequiredError(f"{summary}, even with a new token. Run `artsync login`.")
        )
    if status >= 500 or status == 408:
        final_error = ArtsyncError(f"{summary}, again and again. Try later; the upload will resume.")
        return DriveTransientError(summary, final_error, delay_seconds)
    if reason in ("dailyLimitExceeded", "downloadQuotaExceeded"):
        return UnavailableError(
            f"{summary}: a daily limit is used up. Wait: it lifts within 24 hours.", _DAILY_LIMIT_PAUSE_SECONDS
        )
    if reason == "userRateLimitExceeded" and not message.startswith(_WRITE_RATE_MESSAGE):
        final_error = UnavailableError(
            f"{summary}. A rate limit that lasts is usually the daily cap of 750 GB. Wait: it lifts within 24 hours.",
            _DAILY_LIMIT_PAUSE_SECONDS,
        )
        return DriveRateLimitError(summary, final_error, delay_seconds)
    if status == 429 or reason in ("rateLimitExceeded", "userRateLimitExceeded") or (status == 403 and not reason):
        final_error = UnavailableError(f"{summary}, again and again. Try later, or from fewer machines.", delay_seconds)
        return DriveRateLimitError(summary, final_error, delay_seconds)
    if reason in ("storageQuotaExceeded", "quotaExceeded"):
        if "Service Account" in message:
            return UnavailableError(SERVICE_ACCOUNT_ADVICE)
        return DriveFullError(f"{summary}.")
    return _classify_access_error(status, reason, summary, has_narrow_scope)


def _parse_error_body(body: bytes) -> tuple[str, str]:
    """Return the reason code and the message. If `body` is not Drive's JSON, its first bytes are the message."""
    reason = ""
    message = " ".join(body[:_MAX_QUOTED_BODY_BYTES].decode(errors="replace").split())
    with suppress(ValueError, LookupError, TypeError):
        error = json.loads(body)["error"]
        message = str(error["message"])
        reason = str(error["errors"][0]["reason"])
    return reason, message


def _classify_access_error(status: int, reason: str, summary: str, has_narrow_scope: bool) -> ArtsyncError:
    if reason == "accessNotConfigured":
        return UnavailableError(
            f"The Google Drive API is switched off in your Cloud project: {summary}. "
            "Enable it at https://console.cloud.google.com/apis/library/drive.googleapis.com."
        )
    if reason == "insufficientPermissions":
        return AuthenticationRequiredError(
            f"These credentials have no permission for Drive: {summary}. Run `artsync login`."
        )
    if status == 404 or reason == "appNotAuthorizedToFile":
        message = f"{summary}. Check that it exists and is shared with you."
        if has_narrow_scope:
            message += f" {NARROW_SCOPE_ADVICE}"
        return RequestRejectedError(status, message)
    if reason == "cannotDownloadAbusiveFile":
        return FlaggedFileError(
            f"Drive has flagged this file as malware or spam: {summary}. Pickled checkpoints can set that off. If you "
            "trust it, add `--allow-flagged`, which works for its owner and for a manager of its shared drive."
        )
    if reason == "teamDriveMembershipRequired":
        return MembershipRequiredError(
            f"No permission: {summary}. Ask a manager of the shared drive to make you a member."
        )
    if reason in _PERMISSION_REASONS:
        return DrivePermissionError(
            f"No permission: {summary}. Ask the folder's owner for edit access, or choose another `--to`."
        )
    return RequestRejectedError(status, f"{summary}. `artsync doctor` checks the set-up.")


class Backoff:
    """Exponential backoff over the failures since the last progress."""

    def __init__(self, clock: Clock, max_attempts: int = MAX_ATTEMPTS) -> None:
        self._clock = clock
        self._max_attempts = max_attempts
        self._failure_count = 0
        self._first_failure_time = 0.0

    def reset(self) -> None:
        """Reset the failure count, after progress."""
        self._failure_count = 0

    def wait_or_raise(self, error: DriveTransientError) -> None:
        """Count `error` and sleep until the next attempt, or raise its `final_error` if none remains."""
        if not self._failure_count:
            self._first_failure_time = self._clock.monotonic()
        self._failure_count += 1
        delay_seconds = 2.0 ** (self._failure_count - 2) * random.uniform(1, 1.25)
        delay_seconds = max(delay_seconds, error.retry_after_seconds)
        max_attempts = self._max_attempts
        if not self._clock.retry_enabled:
            max_attempts = min(max_attempts, _MAX_ATTEMPTS_WITHOUT_RETRY)
        total_seconds = self._clock.monotonic() + delay_seconds - self._first_failure_time
        if self._failure_count >= max_attempts or total_seconds > RETRY_TIMEOUT_SECONDS:
            raise error.final_error from None
        log.info("%s. Trying again in %.0f s.", error, max(delay_seconds, 1))
        self._clock.sleep(delay_seconds)

    def call_with_retries[T](self, operation: Callable[[], T]) -> T:
        """Return the result of `operation`, which is retried after each DriveTransientError."""
        while True:
            try:
                return operation()
            except DriveTransientError as error:
                self.wait_or_raise(error)
