"""The store for a local directory, such as a NAS mount or a second disk."""

from artsync._storage.local.store import LocalStore

__all__ = ["LocalStore"]
