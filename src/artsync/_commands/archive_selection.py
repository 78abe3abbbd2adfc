"""Resolves the archive names that a user gives. A command that deletes must affect only what was named."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from typing import Annotated

from artsync._commands.listing import resolve_archive_or_folder
from artsync._context import Context
from artsync._destination import add_zip_suffix, is_parts_folder, remove_zip_suffix
from artsync._errors import RefusedError, format_list
from artsync._formats.schema import Key
from artsync._repository import object_metadata
from artsync._repository.archive import Archive
from artsync._results import CleanDecision
from artsync._storage.base import ObjectInfo

LOCK_TIMEOUT_SECONDS = 30

_WILDCARD = re.compile(r"[*?\[]")
_TIMESTAMP_SUFFIX_PATTERN = re.compile(r"\.[\d*][\d*?TZ]*$")


@dataclass
class RemovalResult:
    """The result of `rm` or `trim` for one archive."""

    name: Annotated[str, Key("name")]
    dry_run: Annotated[bool, Key("dry_run")]
    plan: Annotated[list[CleanDecision], Key("plan")] = field(default_factory=list)
    # At the destination. In a dry run, what would be freed.
    bytes_freed: Annotated[int, Key("bytes_freed")] = 0
    only_copies: Annotated[list[str], Key("only_copies")] = field(default_factory=list)
    notes: Annotated[list[str], Key("notes")] = field(default_factory=list)


def is_reserved_name(name: str) -> bool:
    """Return whether `name` is that of a part, or of one of the hidden files beside the archives."""
    return any(is_parts_folder(segment) or segment.startswith(".artsync-") for segment in name.split("/"))


def expand_archive_patterns(context: Context, arguments: Sequence[str]) -> list[str]:
    """Return `arguments` with each glob pattern replaced by the archive names that it matches, if it matches any.

    A pattern matches dated copies only if it ends in a pattern for their timestamp.
    """
    list_heads = cache(context.repository.list_archives)
    names = []
    for argument in arguments:
        matched_names = []
        if _is_pattern(context, argument):
            matched_names = [head.name for head in list_heads() if _matches_pattern(argument, head)]
        names += matched_names or [argument]
    return list(dict.fromkeys(names))


def resolve_single_archive(context: Context, argument: str) -> ObjectInfo:
    """Return the head that `argument` names. Raises NoSuchArchive, or RefusedError unless it is one archive."""
    if is_reserved_name(argument):
        raise RefusedError(f"{argument} is no archive, but a part of one, which needs it. Name the archive itself.")
    resolved = resolve_archive_or_folder(context, argument)
    if isinstance(resolved, list):
        names = format_list(head.name for head in resolved)
        raise RefusedError(f"{argument} is a folder. Name the archives in it that you mean:{names}")
    if resolved.has_duplicates:
        raise RefusedError(f"Two files are called {resolved.name}. Rename one of them at the destination first.")
    return resolved


def check_modifiable(context: Context, argument: str, head: ObjectInfo, archive: Archive | None) -> None:
    """Raise RefusedError unless `head`, opened as `archive`, may be changed by a user who named it as `argument`.

    A file that artsync did not write must be named exactly and unambiguously.
    """
    if archive and archive.head.has_newer_format:
        raise RefusedError(f"{head.name} was written by a newer artsync. Upgrade this one.")
    if archive and archive.manifest:
        return
    if head.verified_checksum and head.verified_checksum == context.store.get_checksum(head):
        return
    if argument != head.name:
        raise RefusedError(
            f"artsync did not make {head.name}, or it is damaged. If you mean that file, give its name exactly, "
            "with .zip."
        )
    archive_name = add_zip_suffix(argument)
    if argument != archive_name and context.store.stat(archive_name):
        raise RefusedError(
            f"There are both {archive_name} and {argument}, which artsync did not make. Give {archive_name} if you "
            "mean the archive. If you mean the other, rename it first with `artsync mv`."
        )


def _is_pattern(context: Context, argument: str) -> bool:
    """Return whether `argument` has wildcards, and is not a folder, a local path or an archive's literal name."""
    if not _WILDCARD.search(argument) or argument.endswith("/") or argument.startswith(("/", ".", "~")):
        return False
    return not context.repository.find_archive(argument)


def _matches_pattern(pattern: str, head: ObjectInfo) -> bool:
    """Return whether `pattern` matches the name of `head`. As in a shell, `*` does not match a slash."""
    name_segments = remove_zip_suffix(head.name).split("/")
    pattern_segments = remove_zip_suffix(pattern).split("/")
    if object_metadata.has_dated_copy_name(head) and not _TIMESTAMP_SUFFIX_PATTERN.search(pattern_segments[-1]):
        return False
    if not head.name.endswith(".zip") or len(name_segments) != len(pattern_segments):
        return False
    return all(map(fnmatchcase, name_segments, pattern_segments, strict=True))
