"""The condition of a local directory: whether it is mounted, and how much space it has."""

import os
import shutil
import sys

lazy import psutil

from artsync._disk import find_existing_ancestor, find_mount_point
from artsync._errors import translate_os_errors
from artsync._state import StateCache
from artsync._storage.base import Health, ObjectInfo, Quota
from artsync._storage.local.catalog import ROOTS_CACHE_NAMESPACE, LocalCatalog


class LocalHealth(Health):
    """The condition of the root of `catalog`. `state` records where that was last mounted."""

    def __init__(self, catalog: LocalCatalog, state: StateCache) -> None:
        self._root = catalog.root
        self._catalog = catalog
        self._state = state

    def is_missing(self, known_id: str | None) -> bool:
        cache_entry = self._state.get(ROOTS_CACHE_NAMESPACE, str(self._root))
        if not os.path.isdir(self._root):
            return bool(known_id or cache_entry)
        # After an unmount, the path belongs to a file system that is mounted higher up.
        if len(cache_entry.get("mount", "")) > len(str(find_mount_point(self._root))):
            return True
        with translate_os_errors(f"list {self._root}"), os.scandir(self._root) as entries:
            is_empty = next(entries, None) is None
        root_id = self._catalog.get_root_id()
        expected_root_id = known_id.partition(":")[0] if known_id else root_id
        return is_empty and cache_entry.get("id", expected_root_id) != root_id

    def is_cached(self) -> bool:
        mounts = [mount for mount in psutil.disk_partitions(all=True) if self._root.is_relative_to(mount.mountpoint)]
        if not mounts:
            return False
        # Of several mounts at one path, the last is in effect.
        innermost_mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint))
        return "fuse" in innermost_mount.fstype

    def has_readahead(self) -> bool:
        """Return whether the root is on a Linux block device. A network mount needs concurrent readers instead."""
        if sys.platform != "linux":
            return False
        try:
            device = self._root.stat().st_dev
        except OSError:
            return False
        return os.path.exists(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}")

    def get_remove_error(self, info: ObjectInfo) -> str:
        directory = find_existing_ancestor(self._catalog.get_path(info.name).parent)
        if os.access(directory, os.W_OK):
            return ""
        return f"You may not remove files from {directory}. Check its permissions."

    def get_quota(self) -> Quota | None:
        try:
            usage = shutil.disk_usage(find_existing_ancestor(self._root))
        except OSError:
            return None
        if not usage.total:
            return None
        return Quota(usage.total - usage.free, usage.total, 0)
