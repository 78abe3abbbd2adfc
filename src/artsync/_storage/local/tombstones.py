"""Stores tombstones as the lines of one hidden file in the destination's root, and finds renamed files."""

from collections import deque

from artsync._clock import Clock
from artsync._errors import translate_os_errors
from artsync._permissions import ALL_USERS
from artsync._storage.base import NameFilter, ObjectInfo, match_none
from artsync._storage.local import paths, sidecars
from artsync._storage.local.catalog import LocalCatalog
from artsync._storage.local.checksums import ChecksumCache
from artsync._storage.local.temporary_files import lock_archive, write_sidecar

# The file is locked and named as the sidecar of this name, which does not exist itself.
_OWNER_NAME = "tombstones"
_MAX_TOMBSTONES = 10_000
_TOMBSTONE_DIGITS = 8


class LocalTombstones:
    """The Tombstones of `catalog`. Stopping `clock` cancels the wait for a lock."""

    def __init__(self, catalog: LocalCatalog, checksums: ChecksumCache, clock: Clock) -> None:
        self._root = catalog.root
        self._catalog = catalog
        self._checksums = checksums
        self._clock = clock
        self._owner_path = catalog.root / _OWNER_NAME
        self._path = paths.get_sidecar_path(self._owner_path, paths.TOMBSTONES_EXTENSION)

    def add_tombstone(self, tombstone: str) -> None:
        with translate_os_errors(f"write in {self._root}"), lock_archive(self._owner_path, self._clock):
            tombstones = list(dict.fromkeys([tombstone, *self._load_tombstones()]))
            text = "\n".join(tombstones[:_MAX_TOMBSTONES]) + "\n"
            write_sidecar(self._owner_path, self._path, text.encode(), ALL_USERS)

    def list_tombstones(self) -> set[str]:
        return {tombstone[:_TOMBSTONE_DIGITS] for tombstone in self._load_tombstones()}

    def find_moved(
        self, name: str, known_id: str, *, skip_folder: NameFilter = match_none, skip_object: NameFilter = match_none
    ) -> ObjectInfo | None:
        inode = known_id.partition(":")[2]
        if not inode:  # The ids that 0.1.0 stored have no file inode.
            inode = self._checksums.get_last_inode(self._catalog.get_path(name))
        move_targets = self._find_move_targets(name)
        for info in move_targets:
            if info.id.endswith(f":{inode}"):
                return info
        if move_targets:
            return move_targets[0]
        if not inode:
            return None
        return self._find_by_inode(inode, skip_folder, lambda candidate: candidate == name or skip_object(candidate))

    def was_renamed(self, info: ObjectInfo) -> bool:
        """Return whether a recorded rename leads from the name of `info` to a file with its content."""
        return any(target.etag == info.etag for target in self._find_move_targets(info.name))

    def _find_move_targets(self, name: str) -> list[ObjectInfo]:
        """Return the existing files that the recorded renames of `name` lead to, directly or in several steps."""
        target_names: list[str] = []
        queue = deque([name])
        while queue:
            for target_name in sidecars.load_move_targets(self._catalog.get_path(queue.popleft())):
                if target_name != name and target_name not in target_names:
                    target_names.append(target_name)
                    queue.append(target_name)
        infos = [self._catalog.find_file(target_name) for target_name in target_names]
        return [info for info in infos if info]

    def _find_by_inode(self, inode: str, skip_folder: NameFilter, skip_object: NameFilter) -> ObjectInfo | None:
        with translate_os_errors(f"list {self._root}"):
            for name, entry in paths.walk_files(self._root, "", skip_folder):
                if str(entry.inode()) == inode and not skip_object(name):
                    return self._catalog.stat_file(name)
        return None

    def _load_tombstones(self) -> list[str]:
        """Return the tombstones, newest first. A missing or unreadable file has none."""
        try:
            return self._path.read_text("ascii").split()
        except OSError, ValueError:
            return []
