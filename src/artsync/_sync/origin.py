"""Describes where a run comes from: the evidence that a manifest stores under `origin`."""

import hashlib
import json
import os
import re
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from artsync._workspace.scan import resolve_path

# These define the stored `command_digest`, and must not change.
_SCRYPT_COST = 2**14
_SCRYPT_BLOCK_SIZE = 8
_DIGEST_BYTES = 16
_SALT_PREFIX = b"artsync command "
_DIRECTORY_PLACEHOLDER = "\0DIR"  # No argument of a process contains a NUL.
_TMPDIR_PLACEHOLDER = "\0TMPDIR"


@dataclass(frozen=True)
class Origin:
    """The directory that pushes a run. A value that is unknown is the empty string."""

    host: str
    path: str  # Absolute, with links resolved.
    relative_path: str = ""  # From the project root, if the directory is below it.
    command_digest: str = ""  # Of the command under `run` or `track`.
    # The project root is a git top level, so `relative_path` does not depend on the working directory.
    is_in_repository: bool = False


def encode_origin(origin: Origin) -> dict[str, str]:
    """Convert `origin` to the manifest's `origin` object."""
    encoded = {"host": origin.host, "path": origin.path}
    if origin.relative_path:
        encoded["relative_path"] = origin.relative_path
    if origin.is_in_repository:
        encoded["project_root"] = "git"
    if origin.command_digest:
        encoded["command_digest"] = origin.command_digest
    return encoded


def decode_origin(encoded: Mapping[str, str]) -> Origin:
    """Convert `encoded`, a manifest's `origin` object. Another tool's zip has no keys."""
    return Origin(
        host=encoded.get("host", ""),
        path=encoded.get("path", ""),
        relative_path=encoded.get("relative_path", ""),
        command_digest=encoded.get("command_digest", ""),
        is_in_repository=encoded.get("project_root") == "git",
    )


def describe_origin(directory: Path, command: Sequence[str] | None = None) -> Origin:
    """Describe `directory`, which need not exist, as seen from the working directory. `command` writes into it."""
    digest = "" if command is None else compute_command_digest(command, directory)
    project_root = _find_project_root()
    is_in_repository = project_root is not None and os.path.exists(project_root / ".git")
    return Origin(
        socket.gethostname(), str(resolve_path(directory)), _find_relative_path(directory), digest, is_in_repository
    )


def inherit_origin(directory: Path, previous: Origin) -> Origin:
    """Describe `directory` for a push that has no command, keeping what the run's `previous` origin recorded."""
    origin = replace(describe_origin(directory), command_digest=previous.command_digest)
    if origin.path == previous.path and previous.relative_path:  # A daemon has an arbitrary working directory.
        return replace(origin, relative_path=previous.relative_path, is_in_repository=previous.is_in_repository)
    return origin


def compute_command_digest(command: Sequence[str], directory: Path) -> str:
    """Hash `command`, with each spelling of `directory` replaced by a placeholder.

    An argument may be a short password, so the hash is scrypt, which makes guessing expensive.
    """
    root = resolve_path(directory)
    placeholders = {}
    if temporary_directory := _find_enclosing_tmpdir(root):
        placeholders = dict.fromkeys(_list_spellings(temporary_directory), _TMPDIR_PLACEHOLDER)
    placeholders |= dict.fromkeys(_list_spellings(directory), _DIRECTORY_PLACEHOLDER)
    arguments = list(command)
    for spelling in sorted(placeholders, key=len, reverse=True):
        whole_path = re.compile(rf"(?<![\w./\0-])(?:\./)?{re.escape(spelling)}(?![\w.-])/*")
        arguments = [whole_path.sub(placeholders[spelling] + "/", argument) for argument in arguments]
    digest = hashlib.scrypt(
        json.dumps(arguments).encode(),
        salt=_SALT_PREFIX + os.fsencode(root.name),
        n=_SCRYPT_COST,
        r=_SCRYPT_BLOCK_SIZE,
        p=1,
        dklen=_DIGEST_BYTES,
    )
    return digest.hex()


def make_absolute(path: Path) -> Path:
    """Return `path` as an absolute path, without resolving links."""
    return Path(os.path.abspath(os.path.expanduser(path)))


def _list_spellings(directory: Path) -> set[str]:
    return {str(directory), str(make_absolute(directory)), str(resolve_path(directory))} - {".", os.sep}


def _find_enclosing_tmpdir(root: Path) -> Path | None:
    value = os.environ.get("TMPDIR")
    if value and root.is_relative_to(resolve_path(value)):
        return Path(value)
    return None


def _find_project_root() -> Path | None:
    """Return the git top level, or else the working directory. None if that has been deleted."""
    try:
        working_directory = Path.cwd()
    except OSError:
        return None
    for candidate in (working_directory, *working_directory.parents):
        if os.path.exists(candidate / ".git"):  # A file, in a worktree or a submodule.
            return candidate
    return working_directory


def _find_relative_path(directory: Path) -> str:
    """Return the path of `directory` from the project root, or "" if it is not below that."""
    project_root = _find_project_root()
    if project_root is None:
        return ""
    root = resolve_path(directory)
    temporary_directory = _find_enclosing_tmpdir(root)
    if temporary_directory and project_root in resolve_path(temporary_directory).parents:
        return ""  # $TMPDIR differs for each job, even where it is below the project root.
    absolute_path = make_absolute(directory)
    if absolute_path.name != root.name and root.is_relative_to(resolve_path(absolute_path.parent)):
        absolute_path = root  # A link such as `latest` is an alias of the run beside it.
    # Links below the project root stay unresolved: `runs` often links to a scratch disk.
    for ancestor in (*reversed(absolute_path.parents), absolute_path):
        resolved_path = resolve_path(ancestor) / absolute_path.relative_to(ancestor)
        if resolve_path(ancestor).is_relative_to(project_root) and resolved_path != project_root:
            return resolved_path.relative_to(project_root).as_posix()
    return ""
