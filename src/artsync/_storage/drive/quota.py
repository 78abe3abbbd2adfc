"""Reads the storage quota, and aborts an upload that cannot fit."""

import threading
from collections.abc import Callable
from concurrent.futures import Future

from artsync._concurrency import run_in_background
from artsync._storage.base import Quota
from artsync._storage.drive.client import DriveClient
from artsync._storage.drive.errors import DriveFullError
from artsync._units import format_size

# For a smaller upload, the quota is not requested.
_CHECK_THRESHOLD_BYTES = 4 * 2**20


def fetch_quota(client: DriveClient) -> Quota | None:
    """Return the quota of the own Drive of `client`'s user, or None for a service account, which has none."""
    if client.transport.identity.is_service_account:
        return None
    storage_quota = client.get_account_info().get("storageQuota", {})
    if "usage" not in storage_quota:
        return None
    limit_bytes = int(storage_quota["limit"]) if "limit" in storage_quota else None
    return Quota(int(storage_quota["usage"]), limit_bytes, int(storage_quota.get("usageInDriveTrash", 0)))


class QuotaMonitor:
    """Detects early that an upload exceeds the quota. Drive itself reports that only after the last byte."""

    def __init__(self, client: DriveClient) -> None:
        self._client = client
        self._shared_future: Future[Quota | None] | None = None
        self._lock = threading.Lock()

    def create_size_check(self, uses_own_quota: Callable[[], bool], replaced_bytes: int) -> Callable[[int], None]:
        """Return a function that takes one upload's size so far, and raises DriveFullError if it cannot fit.

        The function never blocks. It checks only if `uses_own_quota` returns True. The upload frees `replaced_bytes`.
        """
        quota_future: Future[Quota | None] | None = None

        def fetch_applicable_quota() -> Quota | None:
            return self._fetch_shared_quota() if uses_own_quota() else None

        def check_size(size_bytes: int) -> None:
            nonlocal quota_future
            if quota_future is None and size_bytes > _CHECK_THRESHOLD_BYTES:
                quota_future = run_in_background(fetch_applicable_quota)
            if quota_future is None or not quota_future.done() or quota_future.exception():
                return
            quota = quota_future.result()
            if quota is None or quota.limit_bytes is None:
                return
            free_bytes = quota.limit_bytes - quota.used_bytes
            if size_bytes > free_bytes + replaced_bytes:
                raise DriveFullError(f"it has {format_size(max(free_bytes, 0))} left, and this archive needs more.")

        return check_size

    def _fetch_shared_quota(self) -> Quota | None:
        """Fetch the quota with one request for all uploads that start together."""
        with self._lock:
            if not self._shared_future or self._shared_future.done():
                self._shared_future = run_in_background(lambda: fetch_quota(self._client))
            future = self._shared_future
        return future.result()
