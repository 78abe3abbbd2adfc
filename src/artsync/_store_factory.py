"""Opens a destination's store. Imports are lazy, so that a command can start this before it loads the rest."""

from concurrent.futures import Future, wait
from pathlib import Path

from artsync._clock import Clock
from artsync._concurrency import run_in_background
from artsync._config import Config
from artsync._config.credentials import select_credential_file
from artsync._destination import DriveDestination, S3Destination
from artsync._state import StateCache
lazy from artsync._storage.base import Store
lazy from artsync._storage.drive.connect import connect_drive
lazy from artsync._storage.drive.store import DriveStore
lazy from artsync._storage.local import LocalStore
lazy from artsync._storage.s3 import open_bucket


def open_store(
    destination: Path | S3Destination | DriveDestination, config: Config, state: StateCache, clock: Clock
) -> Store:
    """Return the store for `destination`, with the transfer limits and credentials in `config`."""
    if isinstance(destination, Path):
        return LocalStore(destination, state, clock, config.limit_rate, config.transfers)
    if isinstance(destination, S3Destination):
        return open_bucket(
            destination,
            state,
            clock,
            config.limit_rate,
            config.transfers,
            config.s3_endpoint,
            config.s3_profile,
            config.s3_sse,
            config.s3_sse_key_id,
        )
    return _open_drive_store(destination, config, state, clock).result()


def open_store_in_background(config: Config, state: StateCache, clock: Clock) -> Future[Store] | None:
    """Start Drive's first round trips in the background, or return None if `config.to` is not on Drive.

    An error is held in the future until the caller needs the store.
    """
    destination = config.to
    if not isinstance(destination, DriveDestination):
        return None
    import_future = run_in_background(lambda: _open_drive_store(destination, config, state, clock))
    # The caller's own imports would delay those of Google's libraries, which take half a second.
    wait([import_future])

    def prepare_store() -> Store:
        sign_in_future = import_future.result()
        store = sign_in_future.result()
        store.prepare_for_write()
        return store

    return run_in_background(prepare_store)


def _open_drive_store(
    destination: DriveDestination, config: Config, state: StateCache, clock: Clock
) -> Future[DriveStore]:
    def find_credentials() -> Path | None:
        return select_credential_file(config.credentials)

    # Before `connect_drive` is imported, so that missing credentials are reported without that delay.
    credentials_path = find_credentials()
    return connect_drive(
        destination,
        credentials_path,
        state,
        clock,
        config.limit_rate,
        config.transfers,
        config.allow_flagged,
        find_credentials,
    )
