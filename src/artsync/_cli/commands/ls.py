"""`artsync ls`: lists archives, or the files in one."""

import logging
from collections.abc import Mapping
from dataclasses import asdict

import click

from artsync._cli import options
from artsync._cli.command import define_command
from artsync._cli.output import print_json, print_json_array, print_lines, print_table
from artsync._cli.session import Session
from artsync._errors import UsageError
from artsync._results import ArchiveInfo
from artsync._units import format_count, format_size, format_time
lazy from artsync._commands.listing import get_archive_info, list_archived_entries, resolve_archive_or_folder
lazy from artsync._storage.base import ObjectInfo
lazy from artsync._tree import Entry

log = logging.getLogger(__name__)


@define_command(
    "ls",
    click.argument("name", metavar="[NAME|FOLDER]", required=False),
    options.at,
    examples=["artsync ls", "artsync ls sweep/", "artsync ls run1"],
)
def ls_command(session: Session, name: str | None, at: str | None) -> int:
    """List the archives, those in a folder, or the files in one."""
    repository = session.context.repository
    source = repository.list_archives() if name is None else resolve_archive_or_folder(session.context, name)
    if isinstance(source, list):
        if at is not None:
            raise UsageError("--at goes with one archive: artsync ls NAME --at WHEN.")
        _print_archives(session, source)
    else:
        _print_files(session, list_archived_entries(session.context, source, at))
    return 0


def _print_files(session: Session, entries: Mapping[str, Entry]) -> None:
    files = (entries[path] for path in sorted(entries) if entries[path].kind != "dir")
    if session.is_json:
        print_json_array(map(_encode_file, files))
        return
    distinct_sizes = {entry.size for entry in entries.values()}
    size_width = max((len(format_size(size)) for size in distinct_sizes), default=0)
    print_lines(_format_file(entry, size_width) for entry in files)


def _encode_file(entry: Entry) -> dict[str, object]:
    return {"path": entry.path, "size": entry.size, "modified": entry.mtime_ns / 1e9, "target": entry.target or None}


def _format_file(entry: Entry, size_width: int) -> str:
    line = f"{format_size(entry.size):>{size_width}}  {format_time(entry.mtime_ns / 1e9)}  {entry.path}"
    return f"{line} -> {entry.target}" if entry.target else line


def _print_archives(session: Session, heads: list[ObjectInfo]) -> None:
    store = session.context.store
    archives = [get_archive_info(head) for head in heads]
    if not archives:
        log.info("%s", f"There are no archives at {store.display_name}. {store.capabilities.visibility_hint}".rstrip())
    if session.is_json:
        print_json([asdict(archive) for archive in archives])
        return
    rows = [(format_size(archive.size), format_time(archive.modified), _format_name(archive)) for archive in archives]
    print_table(rows, right_aligned=[0])
    if archives:
        total_bytes = sum(archive.size for archive in archives)
        session.print_info(f"Total: {format_count(len(archives), 'archive')}, {format_size(total_bytes)}.")
    if not session.is_quiet and (quota := store.health.get_quota()):
        limit_text = f" of {format_size(quota.limit_bytes)}" if quota.limit_bytes else ""
        trash_text = f", {format_size(quota.trash_bytes)} of it in the trash" if store.capabilities.has_trash else ""
        session.print_info(
            f"{store.capabilities.usage_heading}: {format_size(quota.used_bytes)}{limit_text} used{trash_text}."
        )


def _format_name(archive: ArchiveInfo) -> str:
    text = archive.name
    if archive.dated_copy:
        text += "  (dated copy)"
    if archive.ending:
        text += f"  ({archive.ending})"
    elif archive.snapshot:
        text += "  (snapshot)"
    return text
