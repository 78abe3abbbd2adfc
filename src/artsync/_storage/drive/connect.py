"""Opens the Drive store, and signs in while Google's API client is imported."""

from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from artsync._clock import Clock
from artsync._concurrency import run_in_background
from artsync._destination import DriveDestination
from artsync._state import StateCache
from artsync._storage.drive.auth import GoogleIdentity, load_identity
from artsync._storage.drive.errors import Backoff
from artsync._storage.drive.transport import Transport
lazy from artsync._storage.drive.client import DriveClient
lazy from artsync._storage.drive.store import DriveStore


def connect_drive(
    destination: DriveDestination,
    credentials_path: Path | None,
    state: StateCache,
    clock: Clock,
    limit_rate: int,
    transfers: int = 8,
    allow_flagged: bool = False,
    find_credentials: Callable[[], Path | None] | None = None,
) -> Future[DriveStore]:
    """Return a future of the store for `destination`, which resolves after the sign-in with `credentials_path`.

    If Google rejects the credentials later, the file that `find_credentials` returns is read: by default, the same one.
    """

    def reload_identity() -> GoogleIdentity:
        return load_identity(find_credentials() if find_credentials else credentials_path)

    transport = Transport(load_identity(credentials_path), clock, reload_identity=reload_identity)

    def sign_in() -> None:
        Backoff(clock).call_with_retries(lambda: transport.authorize_headers({}))

    sign_in_future = run_in_background(sign_in)
    # This line triggers the lazy imports, which overlap with the sign-in.
    store = DriveStore(DriveClient(transport), destination, state, limit_rate, transfers, allow_flagged)

    def wait_for_sign_in() -> DriveStore:
        sign_in_future.result()
        return store

    return run_in_background(wait_for_sign_in)
