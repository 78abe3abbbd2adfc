"""Helpers for the tests that use a store by itself."""

import os
import time
from pathlib import Path

from blake3 import blake3

from artsync._clock import Clock
from artsync._destination import S3Destination, parse_destination
from artsync._repository.object_kinds import get_object_kind
from artsync._state import StateCache
from artsync._storage.base import UploadRequest
from artsync._storage.drive.connect import connect_drive
from artsync._storage.local import LocalStore
from artsync._storage.s3 import open_bucket

CHUNK_BYTES = 300_000


class NoWaitClock(Clock):
    """A clock whose sleeps return at once. Each calls `on_sleep`, which simulates concurrent activity."""

    def __init__(self, on_sleep=lambda: None):
        super().__init__()
        self.slept_seconds = 0.0
        self.on_sleep = on_sleep

    def now(self):
        return time.time() + self.slept_seconds

    def monotonic(self):
        return time.monotonic() + self.slept_seconds

    def sleep(self, seconds):
        self.slept_seconds += seconds
        self.on_sleep()


def open_store(to="drive:a", machine="here", credentials=None, clock=None, limit_rate=0, **options):
    """Open the store of the destination `to`. Each value of `machine` has separate state."""
    destination = parse_destination(to, Path.cwd())
    state = StateCache(Path.home() / machine)
    clock = clock or NoWaitClock()
    if isinstance(destination, Path):
        return LocalStore(destination, state, clock, limit_rate, **options)
    if isinstance(destination, S3Destination):
        return open_bucket(destination, state, clock, limit_rate, **options)
    credentials = credentials or Path(os.environ["GOOGLE_APPLICATION_CREDENTIALS"])
    return connect_drive(destination, credentials, state, clock, limit_rate, **options).result()


def make_random_bytes(size, seed=0):
    """Return `size` incompressible bytes that depend only on `seed`."""
    return blake3(repr(seed).encode()).digest(size)


def make_upload(name, content, **options):
    """Return an upload of `content` under `name`. Its default kind is the one that the repository would state."""

    def iterate_chunks():
        for offset in range(0, len(content), CHUNK_BYTES):
            yield content[offset : offset + CHUNK_BYTES]

    options.setdefault("kind", get_object_kind(name))
    return UploadRequest(name, iterate_chunks, **options)


def read_object(store, object_info):
    """Return the whole content of `object_info` in `store`."""
    return b"".join(store.read(object_info, 0, store.get_content_size(object_info)))
