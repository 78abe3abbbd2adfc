"""The `mv` command: renames an archive in place. Directories that track it follow at their next push."""

import posixpath
from contextlib import ExitStack
from typing import Annotated, NamedTuple

from artsync._commands.archive_selection import LOCK_TIMEOUT_SECONDS, is_reserved_name, resolve_single_archive
from artsync._context import Context
from artsync._destination import add_zip_suffix, is_same_name, parse_dated_name, validate_archive_name
from artsync._errors import RefusedError, UsageError
from artsync._formats.schema import Key
from artsync._repository import object_metadata
from artsync._repository.archive import ArchiveRole
from artsync._repository.rename import rename_archive
from artsync._storage.base import ObjectInfo


class MoveResult(NamedTuple):
    """The result of `mv`."""

    name: Annotated[str, Key("name")]
    new_name: Annotated[str, Key("new_name")]
    url: Annotated[str, Key("url")]


def move_archive(context: Context, source: str, target: str) -> MoveResult:
    """Rename the archive `source` to `target`, or move it into the folder `target` if that ends in a slash.

    The intent is written to the object metadata, and the head is renamed first. After a kill, the next push from any
    machine moves the parts.
    """
    store = context.store
    head = resolve_single_archive(context, source)
    new_name = _resolve_new_name(head, target)
    with ExitStack() as locks:
        for name in sorted({head.name, new_name}):
            locks.enter_context(context.lock_archive(name, LOCK_TIMEOUT_SECONDS))
        if is_same_name(new_name, head.name) or store.stat(new_name):
            raise RefusedError(
                f"There is already a file called {new_name} at {store.display_name}. Choose another name, or remove it."
            )
        head = resolve_single_archive(context, head.name)  # A push may have held the lock.
        archive = context.repository.open_if_zip(head)
        if archive and archive.role is ArchiveRole.DATED_COPY:
            # Under its new name it can be pushed to, and its files may still be only copies.
            context.repository.flag_files(
                archive, object_metadata.ONLY_COPY_FLAG, set(archive.get_version().file_paths)
            )
        renamed_head = rename_archive(archive, new_name) if archive else store.rename(head, new_name)
        assert renamed_head
    return MoveResult(head.name, renamed_head.name, renamed_head.url)


def _resolve_new_name(head: ObjectInfo, target: str) -> str:
    base_name = posixpath.basename(head.name)
    if target.endswith("/"):
        new_name = validate_archive_name(target + base_name)
    elif head.verified_checksum or base_name.lower().endswith(".zip"):
        new_name = add_zip_suffix(target)
    else:
        new_name = validate_archive_name(target)
    is_new_dated_name = parse_dated_name(new_name) and posixpath.basename(new_name) != base_name
    if is_reserved_name(new_name) or is_new_dated_name:
        raise UsageError(
            f"{new_name} looks like one of artsync's own names, for a dated copy or for parts. Choose another."
        )
    return new_name
