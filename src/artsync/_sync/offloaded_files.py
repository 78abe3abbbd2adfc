"""Finds the offloaded files that an archive lacks in the run's other archives, as for a push under a new name."""

import logging
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from artsync._context import Context
from artsync._destination import parse_dated_name
from artsync._errors import ArtsyncError, UnavailableError, format_list
from artsync._repository.archive import Archive
from artsync._repository.node_view import view_as_node
from artsync._sync.local_run import LocalRun
from artsync._sync.removed_runs import was_removed
from artsync._sync.resolved_archive import ResolvedArchive, find_renamed_archive
from artsync._tree import Entry, is_metadata_path, iterate_parents
from artsync._workspace.run_state import RunState, TrackingRef
from artsync._workspace.version import LocalState, SyncIndex, Version, get_content_id

OFFLOADED_STATES = (LocalState.ABSENT, LocalState.REMOVING)
ABSENT_STATES = (*OFFLOADED_STATES, LocalState.MAYBE_ROTATED)

log = logging.getLogger(__name__)


class OffloadedFiles(NamedTuple):
    """Files that a directory no longer has, and last saw in the archive of one tracking ref."""

    ref: TrackingRef
    # By path.
    contents: dict[str, str]


def find_offloaded_files(
    run_state: RunState, indexes: Mapping[str, SyncIndex], target: ResolvedArchive, local_entries: Mapping[str, Entry]
) -> list[OffloadedFiles]:
    """Return what the other `indexes` of `run_state` list as absent, and neither `target` nor `local_entries` has.

    A file that `target` once held and has dropped is not included: the user or the run gave it up.
    """
    target_index = indexes.get(target.ref.index_key, {}) if target.ref else {}

    def is_required(path: str, content: str) -> bool:
        if path in local_entries or is_metadata_path(path):
            return False
        if any(parent in local_entries and local_entries[parent].kind != "dir" for parent in iterate_parents(path)):
            return False
        row = target_index.get(path)
        if row and row.content_id == content:
            return False
        archived = target.version.entries.get(path)
        # The target may hold only the content from before the file was rewritten and offloaded.
        return not archived or bool(
            row and row.content_id == get_content_id(archived) and row.state is LocalState.PRESENT
        )

    groups = []
    for ref in reversed(run_state.tracking_refs):
        if ref == target.ref:
            continue
        if (index := indexes.get(ref.index_key)) is not None:
            absent_files = {path: row.content_id for path, row in index.items() if row.state in ABSENT_STATES}
        else:
            absent_files = {path: digest for path, (_, digest) in run_state.legacy_offloaded_files.items() if digest}
        if contents := {path: content for path, content in absent_files.items() if is_required(path, content)}:
            groups.append(OffloadedFiles(ref, contents))
    return groups


def find_paths_offloaded_elsewhere(
    run_state: RunState, indexes: Mapping[str, SyncIndex], target: ResolvedArchive
) -> set[str]:
    """Return the files that `indexes` show as offloaded to an archive of `run_state` other than `target`.

    Their absence is not the trainer's rotation.
    """
    paths: set[str] = set()
    for ref in run_state.tracking_refs:
        if ref != target.ref:
            index = indexes.get(ref.index_key, {})
            paths.update(path for path, row in index.items() if row.state in OFFLOADED_STATES)
    return paths


def find_offloaded_sources(local: LocalRun, groups: list[OffloadedFiles], version: Version) -> dict[str, Archive]:
    """Return the archive that holds each file in `groups`, unless `version` has a newer file at that path.

    Raises ArtsyncError if a file that was offloaded from `local` is in no archive, and nobody gave it up.
    """
    context = local.context
    sources: dict[str, Archive] = {}
    missing_paths: set[str] = set()
    removed_paths_by_archive: dict[str, set[str]] = {}
    try:
        for group in groups:
            unfound_paths = _add_sources(local, group, sources)
            if unfound_paths and was_removed(context, group.ref, check_destination=True):
                removed_paths_by_archive[group.ref.name] = unfound_paths
            else:
                missing_paths |= unfound_paths
    except UnavailableError as error:
        if all(group.ref.destination == context.destination for group in groups):
            raise
        # It may be the other destination that is down, which must not stop the pushes of other runs.
        raise ArtsyncError(f"The run's offloaded files cannot be reached. {error}") from None

    for name, paths in removed_paths_by_archive.items():
        if lost_paths := sorted(paths - sources.keys()):
            log.warning(
                "`artsync rm` removed %s. The run goes on without what only that held:%s", name, format_list(lost_paths)
            )
    if lost_paths := sorted(missing_paths - sources.keys()):
        locations = " or ".join(f"{group.ref.name} at {group.ref.destination}" for group in groups)
        problem = f"Files that were offloaded from {local.workspace.root} are no longer in {locations}"
        # A node cannot push with --prune.
        is_node = bool(local.workspace.run_state.node_registration)
        if not (is_node and local.options.force):
            raise ArtsyncError(
                f"{problem}. Restore that archive (look in the trash), or push with "
                f"{'--force' if is_node else '--prune'} to give them up:{format_list(lost_paths)}"
            )
        log.warning("%s. The run goes on without them:%s", problem, format_list(lost_paths))
    newer_sources = {}
    for path, source in sources.items():
        if path not in version.entries or source.entries[path].mtime_ns > version.entries[path].mtime_ns:
            newer_sources[path] = source
    return newer_sources


def open_tracked_archive(context: Context, ref: TrackingRef) -> Archive | None:
    """Open the archive that `ref` tracks, under its current name. Returns None if it no longer exists."""
    repository = context.get_repository(ref.destination)
    archive = repository.open_if_zip(repository.store.stat(ref.name, ref.object_id))
    if archive and (archive.checksum == ref.checksum or archive.get_version().run_id == ref.run_id):
        return archive
    return repository.open_if_zip(find_renamed_archive(repository, ref))


def was_run_replaced(context: Context, ref: TrackingRef) -> bool:
    """Return whether a dated copy has the run of `ref`, for which `open_tracked_archive` found nothing in `context`."""
    return any(archive.get_version().run_id == ref.run_id for archive, _ in _iterate_candidate_archives(context, ref))


def _add_sources(local: LocalRun, group: OffloadedFiles, sources: dict[str, Archive]) -> set[str]:
    """Add to `sources` an archive for each file in `group`, and return the paths that have none."""
    unfound_paths = group.contents.keys() - sources.keys()
    if not unfound_paths:
        return unfound_paths
    registration = local.workspace.run_state.node_registration
    for stored_archive, is_descendant in _iterate_candidate_archives(local.context, group.ref):
        archive = view_as_node(stored_archive, registration.node_index) if registration else stored_archive
        for path in unfound_paths & archive.entries.keys():
            if is_descendant or get_content_id(archive.entries[path]) == group.contents[path]:
                sources[path] = archive
        # What a later version of the same archive lacks was dropped on purpose.
        unfound_paths = set() if is_descendant else unfound_paths - sources.keys()
        if not unfound_paths:
            break
    return unfound_paths


def _iterate_candidate_archives(context: Context, ref: TrackingRef) -> Iterator[tuple[Archive, bool]]:
    """Yield the archive of `ref` and then its dated copies, each with whether it descends from the ref's version."""
    if archive := open_tracked_archive(context, ref):
        version = archive.get_version()
        yield archive, version.run_id == ref.run_id and version.is_descendant_of(ref.version_id, ref.generation)

    repository = context.get_repository(ref.destination)
    candidates = []
    if head := repository.open_if_zip(repository.store.stat(ref.name)):
        candidates = [
            repository.store.stat(dated_copy.name, dated_copy.id) for dated_copy in head.get_version().dated_copies
        ]
    # A head of format 1 does not list its dated copies.
    if not repository.store.health.is_missing(ref.object_id):
        for candidate in repository.list_archives(ref.name.rpartition("/")[0]):
            if parse_dated_name(candidate.name) == ref.name.removesuffix(".zip"):
                candidates.append(candidate)
    candidates_by_name = {candidate.name: candidate for candidate in candidates if candidate}
    for candidate in reversed(candidates_by_name.values()):
        if archive := repository.open_if_zip(candidate):
            yield archive, False
