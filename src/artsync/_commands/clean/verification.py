"""Verifies that a file may be deleted: its bytes hash to the manifest's digest, and the archive is intact now."""

from pathlib import Path

from artsync._commands.clean.preconditions import CleanOptions
from artsync._context import Context
from artsync._errors import ArtsyncError, ConflictError, RefusedError
from artsync._repository.archive import Archive
from artsync._repository.cold_storage import describe_cold_object, find_cold_objects
from artsync._results import CleanDecision
from artsync._sync.resolved_archive import find_archive, find_tracking_ref
from artsync._sync.scanner import Workspace
from artsync._tree import Entry
from artsync._workspace.exclude_patterns import IGNORE_FILE
from artsync._workspace.run_state import RunState, TrackingRef
from artsync._workspace.run_state_store import RunStateTransaction
from artsync._workspace.source_reader import SourceReader
from artsync._zip.digest import compute_digest


def require_tracking_ref(context: Context, run_state: RunState, name: str, root: Path) -> None:
    """Raise RefusedError unless `run_state`, of the run at `root`, records a push to the archive `name`."""
    if run_state.get_tracking_ref(context.destination, name) or run_state.get_unconfirmed_ref(
        context.destination, name
    ):
        return
    other_destinations = [ref.destination for ref in run_state.tracking_refs if ref.name == name]
    advice = "Run `artsync push` on it first"
    if other_destinations:
        advice = f"It is at {other_destinations[-1]}; name that with --to"
    raise RefusedError(f"{root} has no record of a push to {context.destination}. {advice}.")


def open_tracked_archive(context: Context, transaction: RunStateTransaction, name: str) -> tuple[Archive, TrackingRef]:
    """Open the archive `name`, and return it with its ref in `transaction`.

    Raises RefusedError unless it is the version that the directory pushed, or a later one of the same run.
    """
    require_tracking_ref(context, transaction.run_state, name, transaction.root)
    prefix = f"Nothing was deleted from {transaction.root}: {name} at {context.destination}"
    head = find_archive(context, transaction, name)
    if not head:
        raise RefusedError(f"{prefix} is missing or in the trash. Restore it, or push the run again.")
    if head.has_duplicates:
        raise RefusedError(f"{prefix} has a duplicate of the same name. Rename or remove one of them.")
    archive = context.repository.open_if_zip(head)
    if archive:
        if not archive.manifest:
            cause = (
                "a newer artsync. Upgrade this one"
                if archive.head.has_newer_format
                else "another tool. Push the run again"
            )
            raise RefusedError(f"{prefix} was written by {cause}.")
        version = archive.get_version()
        ref = find_tracking_ref(transaction.run_state, context.destination, archive, version)
        if ref and (ref.version_id != version.id or ref.checksum == archive.checksum):
            return archive, ref
    raise RefusedError(f"{prefix} is not the archive that this run pushed. Push the run again.")


def verify_archived(
    context: Context,
    run: Workspace,
    reader: SourceReader,
    archive: Archive,
    ref: TrackingRef,
    removals: list[CleanDecision],
    options: CleanOptions,
) -> tuple[list[CleanDecision], dict[str, str]]:
    """Return the `removals` from `run` that `archive` covers, and the reason why each other file must stay.

    Files are read through `reader`. Raises ConflictError if the archive, which `ref` tracks, is replaced meanwhile.
    """
    paths = [path for decision in removals for path in decision.files]
    reader.retain_files(path for path in paths if path in archive.entries)
    pointer_paths = _find_generated_pointers(run, reader, paths)
    paths = [path for path in paths if path not in pointer_paths]
    failure_reasons = _compare_files(context, reader, archive, paths)
    matching_paths = [path for path in paths if path not in failure_reasons]

    # The files in a head with an unverified checksum have to be read back.
    is_head_verified = archive.object_info.verified_checksum == archive.checksum or (
        ref.is_verified and ref.checksum == archive.checksum
    )
    paths_to_read = [] if is_head_verified else [path for path in matching_paths if path not in archive.locations]
    _check_head_unchanged(context, archive, run.root)
    damaged_paths = archive.find_damaged_paths(matching_paths, fresh=True) | set(
        archive.find_unreadable_paths(paths_to_read)
    )
    failure_reasons |= dict.fromkeys(damaged_paths, "it is damaged in the archive")
    for path, cold_objects in find_cold_objects(archive, matching_paths).items():
        failure_reasons[path] = describe_cold_object(cold_objects[0])
        if not options.keep_last:
            raise RefusedError(f"Nothing was deleted from {run.root}: {failure_reasons[path]}.")

    verified_removals = []
    keep_reasons = {}
    for decision in removals:
        if failure_reasons.keys().isdisjoint(decision.files):
            verified_removals.append(decision)
            continue
        for path in decision.files:
            keep_reasons[path] = failure_reasons.get(path, "another file of its checkpoint has to stay")
    if not options.keep_last:
        keep_reasons |= run.scan.skip_reasons
        if keep_reasons and IGNORE_FILE in run.scan.entries:
            keep_reasons[IGNORE_FILE] = "without it, the next push would take in what it excludes"
            verified_removals = [decision for decision in verified_removals if decision.path != IGNORE_FILE]
    return verified_removals, keep_reasons


def has_archived_content(reader: SourceReader, archived: Entry) -> bool:
    """Return whether the file in `reader` equals `archived`. It is read: a deletion never trusts a stat signature."""
    local = reader.entries[archived.path]
    if (local.kind, local.size, local.target) != (archived.kind, archived.size, archived.target):
        return False
    if local.kind != "file":
        return True
    return compute_digest(reader.read_current_blocks(local.path, local.size), archived.digest) == archived.digest


def _find_generated_pointers(run: Workspace, reader: SourceReader, paths: list[str]) -> set[str]:
    """Return those of `paths` that are still as a partial pull generated them, and so need no archived copy."""
    pointer_digests = run.run_state.generated_pointers
    pointer_paths = set()
    for path in pointer_digests.keys() & set(paths):
        if has_archived_content(reader, reader.entries[path]._replace(digest=pointer_digests[path])):
            pointer_paths.add(path)
    return pointer_paths


def _compare_files(context: Context, reader: SourceReader, archive: Archive, paths: list[str]) -> dict[str, str]:
    """Map each of `paths` that does not match the manifest of `archive` to the reason."""
    failure_reasons = {}
    for path in paths:
        context.clock.check_cancelled()
        try:
            if path not in archive.entries:
                failure_reasons[path] = "it is not in the archive"
            elif not has_archived_content(reader, archive.entries[path]):
                failure_reasons[path] = "it differs from the archive"
        except ArtsyncError as error:
            failure_reasons[path] = str(error)
    return failure_reasons


def _check_head_unchanged(context: Context, archive: Archive, root: Path) -> None:
    """Raise an error if the head of `archive` has changed since it was opened. Otherwise refresh its metadata."""
    head = context.store.stat(archive.name, archive.object_info.id)
    if not head or head.has_duplicates:
        raise RefusedError(
            f"Nothing was deleted from {root}: {archive.name} has just been trashed, moved or duplicated."
        )
    if context.store.get_checksum(head, fresh=True) != archive.checksum:
        raise ConflictError(f"{archive.name} is not the archive that was checked. Push the run, and clean again.")
    archive.object_info = head
