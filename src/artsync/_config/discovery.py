"""Finds the config files that apply in a directory."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import platformdirs

from artsync._config.layer import MAX_CONFIG_BYTES
from artsync._disk import decode_log
from artsync._errors import UsageError

SYSTEM_CONFIG_FILE = Path("/etc/artsync/config.ini")
PROJECT_DIRECTORY_VARIABLE = "ARTSYNC_PROJECT_DIR"
_PROJECT_FILE_NAME = "artsync.ini"
_SHARED_FILE_NAME = "config.ini"  # May belong to another program, so it counts only with an [artsync] section.
_ARTSYNC_HEADER = re.compile(r"(?:^|\r)[^\S\r\n]*\[[^\S\r\n]*artsync[^\S\r\n]*\]", re.IGNORECASE | re.MULTILINE)
_ROOT_UID = 0


@dataclass
class DiscoveredFiles:
    """Each list is in ascending order of precedence."""

    trusted_files: list[Path] = field(default_factory=list)  # The system's and the user's.
    project_files: list[Path] = field(default_factory=list)
    ignored_files: list[Path] = field(default_factory=list)  # In a parent directory, and owned by another user.
    project_directory: Path | None = None  # A search from here finds the same project files.
    searched_locations: tuple[str, ...] = ()


def get_user_config_directory() -> Path:
    """Return the directory of the user's `config.ini` and login token."""
    return platformdirs.user_config_path("artsync", appauthor=False)


def discover_config_files(extra_shared_files: Iterable[str] = ()) -> DiscoveredFiles:
    """Find the system, user and project files. Each of `extra_shared_files` counts if it has an [artsync] section."""
    start_directory = _get_start_directory()
    user_file = get_user_config_directory() / "config.ini"
    discovered = DiscoveredFiles()
    discovered.trusted_files = [path for path in (SYSTEM_CONFIG_FILE, user_file) if os.path.lexists(path)]
    discovered.searched_locations = (
        f"{start_directory / _PROJECT_FILE_NAME}, or in a parent directory",
        f"{start_directory / _SHARED_FILE_NAME} (with [artsync]), or in a parent directory",
        str(user_file),
        str(SYSTEM_CONFIG_FILE),
    )

    extra_paths = [Path(os.path.abspath(name)) for name in extra_shared_files]
    candidates = []
    for directory in _list_search_directories(start_directory):
        if directory == start_directory:
            candidates += extra_paths
        candidates += [directory / _SHARED_FILE_NAME, directory / _PROJECT_FILE_NAME]

    seen_paths = {_resolve_parent(path) for path in discovered.trusted_files}
    for path in candidates:
        if not os.path.lexists(path) or _resolve_parent(path) in seen_paths:
            continue
        seen_paths.add(_resolve_parent(path))
        if path.name != _PROJECT_FILE_NAME and not _has_artsync_section(path):
            continue
        if path.parent == start_directory or path in extra_paths or has_trusted_owner(path):
            discovered.project_files.append(path)
        else:
            discovered.ignored_files.append(path)

    # A service should outlive the subdirectory that it was installed from.
    discovered.project_directory = _select_project_directory(start_directory, discovered)
    return discovered


def list_project_files(directory: Path) -> list[Path]:
    """List the project files of any owner in the absolute `directory` and its parents, outermost first."""
    paths = []
    for search_directory in _list_search_directories(directory):
        if _has_artsync_section(search_directory / _SHARED_FILE_NAME):
            paths.append(search_directory / _SHARED_FILE_NAME)
        if os.path.isfile(search_directory / _PROJECT_FILE_NAME):
            paths.append(search_directory / _PROJECT_FILE_NAME)
    return paths


def _get_start_directory() -> Path:
    """Return ARTSYNC_PROJECT_DIR, or else the working directory as the shell spells it, with its symbolic links."""
    if configured_directory := os.environ.get(PROJECT_DIRECTORY_VARIABLE):
        directory = Path(os.path.abspath(os.path.expanduser(configured_directory)))
        if not os.path.isdir(directory):
            raise UsageError(f"{PROJECT_DIRECTORY_VARIABLE} is {directory}, which is not a directory. Check the path.")
        return directory
    physical_directory = Path.cwd()
    shell_directory = Path(os.environ.get("PWD", ""))
    is_normalized = shell_directory.is_absolute() and ".." not in shell_directory.parts
    if is_normalized and Path(os.path.realpath(shell_directory)) == physical_directory:
        return shell_directory
    return physical_directory


def _list_search_directories(start_directory: Path) -> list[Path]:
    """List `start_directory` and its parents, outermost first.

    After `cd logs`, where `logs` links to a scratch disk, the project is a parent only of the path as it was typed.
    The parents of the resolved path count too, with lower precedence.
    """
    logical_directories = [*reversed(start_directory.parents), start_directory]
    resolved_directories = [Path(os.path.realpath(directory)) for directory in logical_directories]
    physical_parents = reversed(resolved_directories[-1].parents)
    return [*(parent for parent in physical_parents if parent not in resolved_directories), *logical_directories]


def _select_project_directory(start_directory: Path, discovered: DiscoveredFiles) -> Path | None:
    """Return the outermost directory, up from `start_directory`, from which all project files are still found."""
    if discovered.ignored_files:
        return start_directory  # They would not be ignored in their own directory.
    if not discovered.project_files:
        return None
    innermost_directory = discovered.project_files[-1].parent
    if start_directory.is_relative_to(innermost_directory):
        return innermost_directory
    return start_directory


def _resolve_parent(path: Path) -> Path:
    return Path(os.path.realpath(path.parent), path.name)


def has_trusted_owner(path: Path) -> bool:
    """Return whether this user or root owns `path` and, if it is a symbolic link, its target."""
    if not hasattr(os, "geteuid"):
        return True
    trusted_uids = (os.geteuid(), _ROOT_UID)
    try:
        return path.lstat().st_uid in trusted_uids and path.stat().st_uid in trusted_uids
    except OSError:
        return True  # Reading it reports the error.


def _has_artsync_section(path: Path) -> bool:
    if not os.path.isfile(path):  # Opening a FIFO would block.
        return False
    try:
        with path.open("rb") as file:
            text = decode_log(file.read(MAX_CONFIG_BYTES))
    except OSError:
        return False
    return _ARTSYNC_HEADER.search(text) is not None
