"""Who may read a file, and the modes that keep what is derived from it from being readable by more users."""

import os
import stat
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from artsync._tree import Entry

_READ, _SEARCH = 0o4, 0o1
_ACCESS_ACL, _DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"


@dataclass(frozen=True, slots=True)
class ReaderSet:
    """The users who may read something besides its owner: all of them, one group, or none."""

    is_public: bool = False
    group_id: int | None = None

    def __and__(self, other: ReaderSet) -> ReaderSet:
        if self.is_public:
            return other
        if other.is_public or other == self:
            return self
        return OWNER_ONLY

    def is_within(self, other: ReaderSet) -> bool:
        """Return whether `other` includes all of these readers."""
        return self & other == self

    def get_mask(self, directory: Path) -> int:
        """Return the permission bits that a new file or directory in `directory` may have."""
        if self.is_public:
            return 0o777
        if self.group_id is not None and self.group_id == _predict_group_id(directory):
            return 0o770
        return 0o700


ALL_USERS = ReaderSet(is_public=True)
OWNER_ONLY = ReaderSet()


def get_readers(path: Path) -> ReaderSet:
    """Return who may read the file at `path`, or list and enter the directory. Raises OSError."""
    status = path.stat()
    return _get_permitted_users(path, status, _get_required_bits(stat.S_ISDIR(status.st_mode)))


def get_ancestor_readers(source: Path, destination: Path) -> ReaderSet:
    """Return who may pass through the directories above `source` that are not also above `destination`."""
    readers = ALL_USERS
    destination = destination.resolve()
    for directory in source.resolve().parents:
        if not destination.is_relative_to(directory):
            readers &= _get_permitted_users(directory, directory.stat(), _SEARCH)
    return readers


def has_public_mode(entry: Entry) -> bool:
    """Return whether the mode of `entry` lets all users read it. A link's mode means nothing."""
    required_bits = _get_required_bits(entry.kind == "dir") * 0o11
    return entry.kind == "link" or entry.mode & required_bits == required_bits


def limit_readers_by_modes(readers: ReaderSet, entries: Iterable[Entry]) -> ReaderSet:
    """Narrow `readers` by the modes of `entries`. An entry names no group, so that of `readers` is assumed."""
    for entry in entries:
        if has_public_mode(entry):
            continue
        if readers.group_id is None or not _permits_group(entry.mode, _get_required_bits(entry.kind == "dir")):
            return OWNER_ONLY
    return readers


def restrict_readers(path: Path, readers: ReaderSet) -> None:
    """Remove the permissions that `path` gives to users outside `readers`, where this user can."""
    if readers.is_public:
        return
    with suppress(OSError):  # exFAT has no modes, and only the owner may change them.
        status = path.stat()
        is_same_group = status.st_gid == readers.group_id and not _has_acl(path, _ACCESS_ACL)
        excess_bits = 0o007 if is_same_group else 0o077
        if status.st_mode & excess_bits:
            os.chmod(path, stat.S_IMODE(status.st_mode) & ~excess_bits)


def make_private_directory(path: Path) -> None:
    """Create `path` for this user alone, and its parents as usual. It is for files taken from anywhere in a run."""
    path.mkdir(0o700, parents=True, exist_ok=True)


def _get_required_bits(is_directory: bool) -> int:
    return _READ | _SEARCH if is_directory else _READ


def _permits_group(mode: int, required_bits: int) -> bool:
    return mode >> 3 & required_bits == required_bits


def _get_permitted_users(path: Path, status: os.stat_result, required_bits: int) -> ReaderSet:
    if not _permits_group(status.st_mode, required_bits):
        return OWNER_ONLY
    if status.st_mode & required_bits == required_bits:
        return ALL_USERS
    if _has_acl(path, _ACCESS_ACL):  # The group bits are then the ACL's mask, and the group itself may have no access.
        return OWNER_ONLY
    return ReaderSet(group_id=status.st_gid)


def _predict_group_id(directory: Path) -> int | None:
    """Return the one group that the group bits of a new file in `directory` will apply to, if that is certain."""
    with suppress(OSError):
        status = directory.stat()
        if _has_acl(directory, _DEFAULT_ACL):
            return None
        if sys.platform != "linux" or status.st_mode & stat.S_ISGID:
            return status.st_gid
        return os.getegid()
    return None


def _has_acl(path: Path, attribute: str) -> bool:
    with suppress(OSError):
        return sys.platform == "linux" and attribute in os.listxattr(path)
    return False
