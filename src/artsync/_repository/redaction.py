"""Deletes the bytes of given files from an archive's history, and keeps the rest of that history."""

import logging
from collections.abc import Callable, Iterable, Set
from dataclasses import replace
from functools import partial
from itertools import chain

from artsync._clock import Clock
from artsync._disk import BlockStream
from artsync._errors import ArtsyncError, CorruptArchiveError, RefusedError
from artsync._repository.archive import Archive
from artsync._repository.object_copier import stream_rewritten_head
from artsync._repository.part_index import Part, PartIndex, drop_history, get_base_names
from artsync._storage.base import ObjectInfo, Store

type HeadWriter = Callable[[int, Callable[[], BlockStream]], Part]  # Takes the generation and the content.

log = logging.getLogger(__name__)


def find_parts_holding(archive: Archive, paths: Set[str]) -> set[str]:
    """Return the base names of the parts of `archive` that hold any of `paths`, or an earlier content of one."""
    stale_parts = (part for part in archive.parts if not paths.isdisjoint(part.stale_paths))
    return get_base_names(chain(stale_parts, *map(archive.get_file_parts, paths)))


def redact_history(
    index: PartIndex, paths: Set[str], previous: Archive, current_digests: Set[str], write_head: HeadWriter
) -> PartIndex:
    """Return `index` with every earlier head and retained part that holds any of `paths` pending deletion.

    `write_head` stores a replacement for each such head of `previous`. It takes over the other files of the deleted
    parts, except those with `current_digests`, which history reads from the current version's parts.
    """
    retained_parts = {part.base_name: part for part in index.retained_parts}
    live_names = get_base_names(index.live_parts)
    deleted_names: set[str] = set()
    history = []
    for entry in index.history:
        old_head = retained_parts.get(entry.head_part_name)
        head_info = previous.find_any_part([old_head]) if old_head else None
        if not old_head or not head_info:
            history.append(entry)
            continue
        try:
            earlier = Archive(previous.store, previous.clock, replace(head_info, metadata={}), previous.name)
            part_names = find_parts_holding(earlier, paths)
            deleted_names |= part_names
            moved_paths = set()
            for path in earlier.locations.keys() - paths:
                file_part_names = get_base_names(earlier.get_file_parts(path))
                loses_part = not part_names.isdisjoint(file_part_names) and live_names >= file_part_names
                if loses_part and earlier.entries[path].digest not in current_digests:
                    moved_paths.add(path)
            if moved_paths or not paths.isdisjoint(earlier.entries):
                head = write_head(entry.generation, partial(_stream_redacted_head, earlier, paths, moved_paths))
                retained_parts[head.base_name] = replace(head, last_generation=old_head.last_generation)
                deleted_names.add(old_head.base_name)
                entry = replace(entry, head_part_name=head.base_name)
        except CorruptArchiveError as error:
            log.warning(
                "Version %s of %s is damaged, and leaves the history: %s", entry.version_id, previous.name, error
            )
            continue
        history.append(entry)
    for name in deleted_names & retained_parts.keys():
        retained_parts[name] = replace(retained_parts[name], last_generation=0)
    return drop_history(
        replace(index, retained_parts=tuple(retained_parts.values()), history=tuple(history)), generation=0
    )


def delete_revisions(store: Store, clock: Clock, head: ObjectInfo, paths: Set[str], *, is_history: bool) -> None:
    """Delete the revisions of `head` that `store` keeps by itself and that may hold any of `paths`.

    If they are the archive's history (`is_history`), those from before the files were added stay.
    """
    try:
        deleted_ids = set()
        for revision in store.revisions.list_revisions(head):
            if is_history and not _may_hold_paths(store, clock, revision, paths):
                break  # Drive pins a revision when it is read, so reading the rest would use up quota.
            store.remove(revision, permanently=True)
            deleted_ids.add(revision.revision_id)
        if deleted_ids and any(
            revision.revision_id in deleted_ids for revision in store.revisions.list_revisions(head)
        ):
            raise RefusedError("They are marked Keep forever.")
    except ArtsyncError as error:
        fix = "Delete them on Drive, under Manage versions."
        log.warning("Earlier revisions of %s may still hold credential files. %s %s", head.name, error, fix)


def _may_hold_paths(store: Store, clock: Clock, revision: ObjectInfo, paths: Iterable[str]) -> bool:
    try:
        entries = Archive(store, clock, revision).entries
    except CorruptArchiveError, RefusedError:
        return True
    return any(path in entries for path in paths)


def _stream_redacted_head(earlier: Archive, paths: Set[str], moved_paths: Set[str]) -> BlockStream:
    """Stream the head of `earlier` without `paths`, and with the content of `moved_paths` inside it."""
    assert earlier.manifest
    entries = {path: entry for path, entry in earlier.entries.items() if path not in paths}
    locations = {
        path: earlier.locations[path] for path in earlier.locations if path in entries and path not in moved_paths
    }
    manifest = replace(earlier.manifest, locations=locations)
    yield from stream_rewritten_head(earlier, earlier.name, manifest, entries, earlier.parts_key, earlier.parts)
