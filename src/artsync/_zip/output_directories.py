"""Creates the directories of a restore, and detects names that the file system rejects or cannot distinguish."""

import errno
import os
import re
import stat
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from artsync._disk import fsync_directory
from artsync._errors import translate_os_errors
from artsync._tree import METADATA_DIRECTORY, Entry, iterate_parents

_NAME_COLLISION = "this disk cannot tell its name from another that is there, such as one that differs only in case"
_INVALID_NAME = "this disk does not allow its name"
_REASONS_BY_ERRNO = {
    # For a name such as `12:30.log`, the kernel's FAT drivers return EINVAL, and exfat-fuse returns ENOENT.
    errno.EINVAL: _INVALID_NAME,
    errno.EILSEQ: _INVALID_NAME,
    errno.ENOENT: _INVALID_NAME,
    errno.ENAMETOOLONG: "its name is too long for this disk",
    errno.EEXIST: _NAME_COLLISION,
}
# Windows reinterprets these names instead of rejecting them: `a:b` is a stream of `a`, and `a.` is `a`.
_WINDOWS_RESERVED_NAME = re.compile(r"[\\:]|[. ]\Z|\A(CON|PRN|AUX|NUL|COM[1-9]|LPT[1-9]) *(\.|\Z)", re.IGNORECASE)
_ON_WINDOWS = os.name == "nt"

# An untrusted archive must not be able to create a setuid or setgid program.
_FILE_MODE_MASK = 0o777
_DIRECTORY_MODE_MASK = 0o3777


class UnrestorableError(Exception):
    """The file system cannot hold one entry, though it may hold the others. The message gives the reason."""


@dataclass(slots=True)
class _DirectoryState:
    initial_names: frozenset[str] = frozenset()  # Its listing before the restore. Only these may be replaced.
    original_mode: int | None = None  # Set if the directory had to be made writable.
    is_merged: bool = False  # It is, or is in, a directory with another spelling: `logs/` where `Logs/` exists.
    archived_entry: Entry | None = None


class OutputDirectories:
    """The directories under `root` that a restore writes into. Create all of them before moving any file.

    Each file system has its own rules for equivalent names, so the file system itself is queried. If `readme` exists,
    but the initial listing lacks that exact name, then it is really `README`, and is not replaced.
    """

    def __init__(self, root: Path) -> None:
        self._root_prefix = os.path.join(root, "")
        with translate_os_errors(f"open the directory {root}"):
            self._states = {"": _open_existing_directory(self._root_prefix)}

    def create_directory(self, path: str) -> None:
        """Create the relative `path` and its parents. A link or file at any level is removed, never followed."""
        if path in self._states:
            return
        for directory in reversed([path, *iterate_parents(path)]):
            if directory not in self._states:
                with (
                    translate_os_errors(f"create the directory {self._root_prefix}{directory}"),
                    _translate_name_errors(),
                ):
                    self._states[directory] = self._open_or_create_directory(directory)

    def restore_directory(self, entry: Entry) -> None:
        """Create the directory `entry`. `close` sets its final mode and mtime."""
        self.create_directory(entry.path)
        state = self._states[entry.path]
        if state.is_merged:
            raise UnrestorableError(f"{_NAME_COLLISION}, so the two directories became one")
        if entry.path == METADATA_DIRECTORY:
            return
        state.archived_entry = entry
        # The mode is set before any file arrives, since a file may rely on its directory for privacy.
        with suppress(OSError):
            os.chmod(self._root_prefix + entry.path, entry.mode & _DIRECTORY_MODE_MASK | stat.S_IRWXU)

    def move_file(self, staged_path: str, path: str) -> None:
        """Rename the complete file or link at `staged_path` to the relative `path`."""
        parent, _, name = path.rpartition("/")
        self.create_directory(parent)
        with translate_os_errors(f"write {self._root_prefix}{path}"), _translate_name_errors():
            existing_mode = self._get_existing_mode(path)
            if existing_mode is not None:
                if name not in self._states[parent].initial_names:
                    raise UnrestorableError(_NAME_COLLISION)
                if stat.S_ISDIR(existing_mode):
                    raise UnrestorableError("a directory has its name")
            os.replace(staged_path, self._root_prefix + path)

    def close(self) -> None:
        """Set each directory's mode and mtime, and flush it. Children go first, while they are still accessible."""
        for path in sorted(self._states, reverse=True):
            state = self._states[path]
            absolute_path = self._root_prefix + path
            if state.archived_entry:
                set_attributes(absolute_path, state.archived_entry)
            elif state.original_mode is not None:
                with suppress(OSError):
                    os.chmod(absolute_path, state.original_mode)
            fsync_directory(Path(absolute_path))

    def _open_or_create_directory(self, path: str) -> _DirectoryState:
        parent, _, name = path.rpartition("/")
        initial_names = self._states[parent].initial_names
        absolute_path = self._root_prefix + path
        existing_mode = self._get_existing_mode(path)
        if existing_mode is not None and stat.S_ISDIR(existing_mode):
            # HFS+ lists every name in NFD, even that of a directory which an earlier pull created.
            if name in initial_names or unicodedata.normalize("NFD", name) in initial_names:
                return _open_existing_directory(absolute_path)
            if name.lower() == METADATA_DIRECTORY and name != METADATA_DIRECTORY:
                raise UnrestorableError(_NAME_COLLISION)
            return _DirectoryState(original_mode=_make_writable(absolute_path), is_merged=True)
        if existing_mode is not None:
            if name not in initial_names:
                raise UnrestorableError(_NAME_COLLISION)
            os.unlink(absolute_path)
        os.mkdir(absolute_path)
        return _DirectoryState()

    def _get_existing_mode(self, path: str) -> int | None:
        if _ON_WINDOWS and _WINDOWS_RESERVED_NAME.search(path.rpartition("/")[2]):
            raise UnrestorableError(_INVALID_NAME)
        try:
            return os.lstat(self._root_prefix + path).st_mode
        except FileNotFoundError:
            return None


def set_attributes(path: str, entry: Entry) -> None:
    """Give `path` the mtime and mode of `entry`, as far as the file system supports them."""
    with suppress(OSError, OverflowError):
        os.utime(path, ns=(entry.mtime_ns, entry.mtime_ns))
    mode_mask = _DIRECTORY_MODE_MASK if entry.kind == "dir" else _FILE_MODE_MASK
    with suppress(OSError):
        os.chmod(path, entry.mode & mode_mask)


def _open_existing_directory(directory: str) -> _DirectoryState:
    original_mode = _make_writable(directory)
    return _DirectoryState(frozenset(os.listdir(directory)), original_mode)


def _make_writable(directory: str) -> int | None:
    """Give the owner full access, which `chmod -R a-w` removes. Return the previous mode if it was changed."""
    mode = stat.S_IMODE(os.stat(directory).st_mode)
    if mode & stat.S_IRWXU != stat.S_IRWXU:
        with suppress(OSError):  # Another user owns it. The write that needs the access reports the error.
            os.chmod(directory, mode | stat.S_IRWXU)
            return mode
    return None


@contextmanager
def _translate_name_errors() -> Iterator[None]:
    try:
        yield
    except UnicodeEncodeError:
        raise UnrestorableError("its name cannot be written in this system's encoding") from None
    except OSError as error:
        if error.errno not in _REASONS_BY_ERRNO:
            raise
        raise UnrestorableError(_REASONS_BY_ERRNO[error.errno]) from None
