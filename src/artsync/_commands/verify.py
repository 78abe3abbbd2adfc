"""The `verify` command: checks an archive, or a run against its archive.

Damage is flagged in the archive's object metadata, where `push` and `clean` see it.
"""

import logging
import posixpath
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Annotated

from artsync._context import Context
from artsync._errors import ArtsyncError, ConflictError, CorruptArchiveError
from artsync._formats.schema import Key
from artsync._repository import object_metadata
from artsync._repository.archive import Archive
from artsync._repository.cold_storage import describe_cold_object, find_cold_objects
from artsync._retry import RetryPolicy, retry_on_conflict
from artsync._storage.base import ColdStorageError, ObjectInfo
from artsync._sync import skipped_files
from artsync._sync.resolved_archive import find_archive, find_tracking_ref
from artsync._sync.scanner import Scanner, Workspace
from artsync._tree import is_metadata_path
from artsync._workspace.cleanup_plan import find_checkpoints_beyond_last
from artsync._workspace.file_comparer import ChangeType, FileComparer
from artsync._workspace.run_state import TrackingRef
from artsync._workspace.scan import resolve_path
from artsync._workspace.source_reader import SourceReader
from artsync._workspace.version import LocalState

_MAX_RETRIES = 2

log = logging.getLogger(__name__)


@dataclass
class VerificationResult:
    """The result of `verify` for one archive."""

    name: Annotated[str, Key("name")]
    run: Annotated[str | None, Key("run")] = None
    # Every byte was read back.
    is_deep: Annotated[bool, Key("deep")] = False
    file_count: Annotated[int, Key("files")] = 0
    problems: Annotated[list[str], Key("problems")] = field(default_factory=list)
    skipped_files: Annotated[list[str], Key("left_out")] = field(default_factory=list)


def verify_archive(context: Context, head: ObjectInfo, deep: bool) -> VerificationResult:
    """Check the archive at `head`; with `deep`, read every byte. If it is pushed meanwhile, check the new version."""
    is_retry = False

    def verify_current_head() -> VerificationResult:
        nonlocal head, is_retry
        if is_retry:
            head = context.store.stat(head.name, head.id) or head
        is_retry = True
        return _verify_archive_once(context, head, deep)

    return retry_on_conflict(verify_current_head, RetryPolicy(context.clock, max_lost_races=_MAX_RETRIES))


def verify_run(context: Context, scanner: Scanner, path: Path, deep: bool) -> VerificationResult:
    """Check the archive of the run at `path`, and compare it with what `scanner` lists. `deep` reads every byte."""
    policy = RetryPolicy(context.clock, max_lost_races=_MAX_RETRIES)
    return retry_on_conflict(partial(_verify_run_once, context, scanner, path, deep), policy)


def _verify_archive_once(context: Context, head: ObjectInfo, deep: bool) -> VerificationResult:
    result = VerificationResult(head.name)
    if archive := _check_archive(context, head, head.verified_checksum, deep, result):
        result.skipped_files = (
            list(archive.manifest_version.skipped_files)
            if archive.manifest_version
            else _describe_external_links(archive)
        )
    return result


def _verify_run_once(context: Context, scanner: Scanner, path: Path, deep: bool) -> VerificationResult:
    with context.run_states.begin_transaction(resolve_path(path), 0, dry_run=True) as transaction:
        run = scanner.scan_workspace(path, transaction.run_state)
        head = find_archive(context, transaction, run.name)
    result = VerificationResult(
        head.name if head else run.name, str(path), skipped_files=list(skipped_files.describe_skipped_files(run.scan))
    )
    if not head:
        result.problems.append(f"it is not at {context.destination}; push the run")
        return result

    run_state = transaction.run_state
    checksum = context.store.get_checksum(head)
    expected_checksum = head.verified_checksum
    verified_checksums = {
        ref.checksum for ref in (*run_state.tracking_refs, *run_state.unconfirmed_refs) if ref.is_verified
    }
    if checksum and checksum in verified_checksums:
        expected_checksum = checksum
    if archive := _check_archive(context, head, expected_checksum, deep, result):
        _compare_with_archive(context, replace(run, run_state=run_state), archive, result)
    return result


def _compare_with_archive(context: Context, run: Workspace, archive: Archive, result: VerificationResult) -> None:
    """Add the differences between `run` and `archive` to `result`."""
    version = archive.get_version()
    # The first is set if the archive descends from what the directory synced, the second if it has that name.
    ref = find_tracking_ref(run.run_state, context.destination, archive, version)
    named_ref = run.run_state.get_tracking_ref(context.destination, archive.name)
    is_replaced = not ref or (ref.version_id == version.id and ref.checksum != archive.checksum)
    if named_ref and is_replaced and not result.problems:
        result.problems.append("it is not the archive that this directory pushed; it was replaced or damaged")

    excess_paths = set()
    if ref and isinstance(ref.archive_keep, int):
        excess_paths = _report_excess_checkpoints(context, run, archive, ref.archive_keep, result)
    comparer = FileComparer(SourceReader(run.root, run.scan.entries, {}))
    pointer_digests = run.run_state.generated_pointers
    for entry in run.scan.files:
        path = entry.path
        if is_metadata_path(path) or path in excess_paths:
            continue
        if path in pointer_digests and comparer.has_content(path, pointer_digests[path]):
            continue
        if path not in archive.entries:
            result.problems.append(f"{path} is not in the archive; push the run")
        elif comparer.compare_file(archive.entries[path]) is not ChangeType.NONE:
            result.problems.append(f"{path} differs from the archive; push the run, or pull the file")

    if named_ref and not ref:
        for path in _find_lost_offloaded_files(context, run, archive, named_ref):
            result.problems.append(f"{path} was offloaded, and the archive no longer has it")


def _report_excess_checkpoints(
    context: Context, run: Workspace, archive: Archive, keep_count: int, result: VerificationResult
) -> set[str]:
    """Add to `result` the checkpoints that `archive` lacks because of `archive_keep`, and return their files."""
    checkpoints = find_checkpoints_beyond_last(
        run.scan.entries, context.find_checkpoints(run.scan.get_tree()), keep_count
    )
    excess_paths: set[str] = set()
    for checkpoint in checkpoints:
        if missing_paths := [path for path in checkpoint.files if path not in archive.entries]:
            excess_paths.update(missing_paths)
            result.skipped_files.append(f"{checkpoint.path} is beyond archive_keep = {keep_count}")
    return excess_paths


def _find_lost_offloaded_files(context: Context, run: Workspace, archive: Archive, ref: TrackingRef) -> list[str]:
    """Return the paths that `run` offloaded under `ref`, and that are now neither on disk nor in `archive`."""
    index = context.run_states.load_index(run.root, ref, archive.entries) or {}
    offloaded_paths = {path for path, row in index.items() if row.state is LocalState.ABSENT}
    offloaded_paths.update(run.run_state.legacy_offloaded_files)
    return sorted(offloaded_paths - archive.entries.keys() - run.scan.entries.keys())


def _check_archive(
    context: Context, head: ObjectInfo, expected_checksum: str, deep: bool, result: VerificationResult
) -> Archive | None:
    """Return the archive at `head`, if it opens. Add its problems to `result`."""
    if _is_offline(head):
        result.problems.append(describe_cold_object(head))
        return None
    try:
        return _check_contents(context, head, expected_checksum, deep, result)
    except ColdStorageError as error:
        result.problems.append(str(error))
        return None


def _check_contents(
    context: Context, head: ObjectInfo, expected_checksum: str, deep: bool, result: VerificationResult
) -> Archive | None:
    """Like `_check_archive`, for an online `head`. Unless it has `expected_checksum`, every file in it is read."""
    is_checksum_verified = context.store.get_checksum(head, fresh=True) == expected_checksum
    if expected_checksum and not is_checksum_verified:
        result.problems.append("its checksum is not the one that artsync verified; it was replaced or damaged")
    try:
        archive = context.repository.open_archive(head)
    except CorruptArchiveError as error:
        result.problems.append(str(error))
        return None
    result.file_count = sum(
        entry.kind != "dir" and not is_metadata_path(entry.path) for entry in archive.entries.values()
    )

    lost_paths = archive.find_paths_in_lost_parts(fresh=True)
    for part_name in sorted(archive.lost_part_names):
        result.problems.append(f"its part {part_name} is missing, trashed, replaced or damaged")
    offline_paths = _report_cold_objects(archive, result)
    reads_all_files = deep or (not is_checksum_verified and not archive.locations)
    result.is_deep = reads_all_files and not offline_paths

    flagged_paths = archive.get_flagged_paths(object_metadata.DAMAGED_FLAG)
    paths_to_read = set(archive.entries if deep else flagged_paths)
    if not is_checksum_verified:
        paths_to_read |= archive.entries.keys() - archive.locations.keys()
    damaged_paths = lost_paths | set(archive.find_unreadable_paths(paths_to_read - lost_paths - offline_paths))
    result.problems += [f"{path} is damaged" for path in sorted(damaged_paths)]

    # An offline file could not be read, so it keeps its flag.
    unchecked_paths = archive.get_flagged_paths(object_metadata.DAMAGED_FLAG) & offline_paths
    try:
        context.repository.flag_files(
            archive, object_metadata.DAMAGED_FLAG, damaged_paths | unchecked_paths, clear_others=True
        )
    except ConflictError:
        raise
    except ArtsyncError as error:
        if damaged_paths:
            log.warning(
                "The damage cannot be noted at the destination, so `push` and `clean` will not know of it. %s", error
            )
    return archive


def _is_offline(info: ObjectInfo) -> bool:
    return info.cold_storage is not None and not info.cold_storage.is_restored


def _report_cold_objects(archive: Archive, result: VerificationResult) -> set[str]:
    """Add each object of `archive` that needs a restore to `result`, and return the paths that cannot be read."""
    objects_by_path = find_cold_objects(archive, archive.entries)
    objects_by_url = {info.url: info for objects in objects_by_path.values() for info in objects}
    for _, info in sorted(objects_by_url.items()):
        if _is_offline(info):
            result.problems.append(describe_cold_object(info))
        else:
            log.warning("%s.", describe_cold_object(info))
    return {path for path, objects in objects_by_path.items() if any(map(_is_offline, objects))}


def _describe_external_links(archive: Archive) -> list[str]:
    """Return a message for each link in `archive` whose target is outside the run, and so is not archived."""
    origin_path = archive.manifest.origin["path"] if archive.manifest else "/run"
    messages = []
    for link in filter(skipped_files.is_reportable_link, archive.entries.values()):
        target_path = posixpath.normpath(posixpath.join(origin_path, posixpath.dirname(link.path), link.target))
        if not f"{target_path}/".startswith(f"{origin_path}/"):
            messages.append(skipped_files.format_link_note(link))
    return messages
