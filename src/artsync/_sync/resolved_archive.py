"""Finds a directory's archive at the destination, under whichever name it now has, and opens it."""

import logging
from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace

from artsync._context import Context
from artsync._errors import ConflictError, RefusedError, UnavailableError
from artsync._repository import object_metadata
from artsync._repository.archive import Archive, ArchiveRole
from artsync._repository.maintenance import has_expired_history
from artsync._repository.object_kinds import find_moved_head
from artsync._repository.repository import Repository
from artsync._storage.base import ObjectInfo
from artsync._workspace.run_state import RunState, TrackingRef
from artsync._workspace.run_state_store import RunStateTransaction
from artsync._workspace.version import Version

# A role that may not delete parts would otherwise get a warning at every pass.
GARBAGE_COLLECTION_RETRY_SECONDS = 86400

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ResolvedArchive:
    """An archive name, what the destination holds under it, and the directory's tracking ref for that."""

    name: str
    # The object that has the name.
    head: ObjectInfo | None = None
    # Its last version that opens.
    archive: Archive | None = None
    version: Version = field(default_factory=Version)
    # Set only if `version` is the ref's version or descends from it.
    ref: TrackingRef | None = None
    # The run state has the archive's run id.
    is_same_run: bool = False
    # The head's checksum is known to be that of an intact archive.
    is_verified: bool = False
    needs_repair: bool = False
    # The head is this directory's own upload, which arrived damaged.
    is_own_failed_upload: bool = False
    # The paths at which a node sees another node's file.
    peer_paths: Set[str] = frozenset()


def check_destination(context: Context, ref: TrackingRef | None, unattended: bool) -> None:
    """Detect a destination that `ref` or this machine has used and that is now missing, as an unmounted NAS is.

    If `unattended`, this raises UnavailableError. Otherwise it warns, and the push creates the destination again.
    """
    store = context.store
    if not store.health.is_missing(ref.object_id if ref else None):
        return
    if unattended:
        raise UnavailableError(
            f"The destination {store.display_name} was used before and has gone. "
            "Mount its disk, or start it anew with `artsync push`."
        )
    log.warning("The destination %s was used before and has gone. It is started anew.", store.display_name)


def find_archive(
    context: Context, transaction: RunStateTransaction, name: str, *, follow_rename: bool = True
) -> ObjectInfo | None:
    """Return the head of the archive `name` of the directory in `transaction`.

    With `follow_rename`, an archive that has been renamed is found too, and the run state takes its new name.
    """
    run_state = transaction.run_state
    destination = context.destination
    ref = run_state.get_tracking_ref(destination, name) or run_state.get_unconfirmed_ref(destination, name)
    head = context.store.stat(name, ref.object_id if ref else "")
    if not ref or not follow_rename or (head and context.store.get_checksum(head) == ref.checksum):
        return head
    renamed_head = find_renamed_archive(context.repository, ref)
    if not renamed_head or (head and holds_run(context.repository, head, ref)):
        return head
    log.info("%s is now called %s at %s.", name, renamed_head.name, context.store.display_name)
    transaction.save_state(
        replace(run_state.with_renamed_archive(destination, name, renamed_head.name), followed_name=renamed_head.name)
    )
    return renamed_head


def find_renamed_archive(repository: Repository, ref: TrackingRef) -> ObjectInfo | None:
    """Return the head of `ref`'s archive in `repository` if it has been renamed, or else None."""
    head = find_moved_head(repository.store, ref.name, ref.object_id) if ref.object_id else None
    if not head or head.is_trashed or head.name == ref.name or object_metadata.has_dated_copy_name(head):
        return None
    if holds_run(repository, head, ref):
        return head
    # Several runs have had this name, as with `version_0`, and a local object's id changes with its content.
    for candidate in repository.list_archives():
        if candidate.name == ref.name or not candidate.name.lower().endswith(".zip"):
            continue
        archive = repository.open_if_zip(candidate)
        if (
            archive
            and archive.has_assigned_name
            and archive.manifest_version
            and archive.manifest_version.run_id == ref.run_id
        ):
            return archive.object_info
    return None


def holds_run(repository: Repository, head: ObjectInfo, ref: TrackingRef) -> bool:
    """Return whether `head` in `repository` holds the run that `ref` tracks, even if it is being removed."""
    archive = repository.open_if_zip(replace(head, metadata={}))
    return bool(archive and (archive.checksum == ref.checksum or archive.get_version().run_id == ref.run_id))


def is_dated_copy(context: Context, run_state: RunState, archive: Archive) -> bool:
    """Return whether `archive` is a dated copy, which no directory may push to.

    A format 1 archive that `run_state`'s directory pushed under such a `--name` only looks like one.
    """
    ref = run_state.get_tracking_ref(context.destination, archive.name)
    return archive.role is ArchiveRole.DATED_COPY and not (ref and ref.pushed_from)


def is_up_to_date(
    context: Context, ref: TrackingRef, fingerprint: str, head: ObjectInfo, parts: Mapping[str, ObjectInfo]
) -> bool:
    """Return whether neither side has changed since `ref` was written. No file is opened.

    `fingerprint` is the directory's. `head` and `parts`, by name, are as the destination lists them now.
    """
    config = context.config
    if ref.cache.fingerprint != fingerprint or config.layout not in (None, ref.layout):
        return False
    if isinstance(config.archive_keep, int) and config.archive_keep != ref.archive_keep:
        return False
    if object_metadata.decode_metadata(head).damaged_ranges or _needs_maintenance(context, ref, head):
        return False
    if any(name not in parts or parts[name].etag != etag for name, etag in ref.cache.part_etags.items()):
        return False
    return context.store.get_checksum(head) == ref.checksum


def resolve_archive(
    context: Context, run_state: RunState, name: str, head: ObjectInfo | None, *, dry_run: bool
) -> ResolvedArchive:
    """Open `head`, the object called `name`, for a push from the directory of `run_state`.

    With no `head`, this checks that the archive may be created. A `dry_run` does not look for an earlier revision.
    """
    if not head:
        # A conflict copy belongs to an archive that exists already.
        if name != run_state.conflict_copy_name:
            context.check_can_create_archive()
        return ResolvedArchive(name)
    target = _open_head(context, run_state, head)
    if not target.needs_repair or dry_run:
        return target
    was_attempted = target.is_own_failed_upload or run_state.get_unconfirmed_ref(context.destination, head.name)
    if not was_attempted and not target.is_same_run and run_state.get_tracking_ref(context.destination, head.name):
        return target
    # Drive reports a checksum only after it has replaced the content, so an upload that arrives damaged is the head.
    if revision := context.repository.find_verified_revision(head):
        earlier_target = _open_head(context, run_state, revision)
        return replace(earlier_target, head=head, needs_repair=True, is_own_failed_upload=target.is_own_failed_upload)
    return target


def find_tracking_ref(run_state: RunState, destination: str, archive: Archive, version: Version) -> TrackingRef | None:
    """Return the tracking ref in `run_state` that `version` of `archive`, at `destination`, equals or descends from.

    A ref to another destination or name serves too, because one location can have two names, such as a URL and a path.
    """
    candidates = (
        run_state.get_unconfirmed_ref(destination, archive.name),
        run_state.get_tracking_ref(destination, archive.name),
    )
    own_refs = [ref for ref in candidates if ref]
    for ref in (*own_refs, *reversed(run_state.tracking_refs)):
        if ref.checksum == archive.checksum:
            return ref
        # An upload that never landed is no ancestor, however many versions have followed.
        if ref in run_state.unconfirmed_refs and ref.version_id not in (version.id, *version.ancestors):
            continue
        generation = ref.generation if ref in own_refs else version.generation
        if ref.run_id == version.run_id and version.is_descendant_of(ref.version_id, generation):
            return ref
    return None


def _needs_maintenance(context: Context, ref: TrackingRef, head: ObjectInfo) -> bool:
    now = context.clock.now()
    metadata = object_metadata.decode_metadata(head)
    is_retry_due = now - ref.cache.garbage_collection_time > GARBAGE_COLLECTION_RETRY_SECONDS
    if metadata.may_have_garbage and not ref.cache.is_garbage_collected and is_retry_due:
        return True
    if object_metadata.is_removal_committed(head) or metadata.is_removed:
        return True
    return has_expired_history(head, context.history_policy, now)


def _open_head(context: Context, run_state: RunState, head: ObjectInfo) -> ResolvedArchive:
    checksum = context.store.get_checksum(head)
    matching_refs = [ref for ref in (*run_state.tracking_refs, *run_state.unconfirmed_refs) if ref.checksum == checksum]
    was_verified_here = any(ref.is_verified for ref in matching_refs)
    is_own_failed_upload = checksum == run_state.rejected_checksum
    archive = context.repository.open_if_zip(head)
    if not archive:
        if was_verified_here:
            raise ConflictError(f"{head.name} is intact, but its index was not downloaded correctly. Try again.")
        return ResolvedArchive(head.name, head, needs_repair=True, is_own_failed_upload=is_own_failed_upload)
    if archive.head.has_newer_format:
        raise RefusedError(f"{head.name} was written by a newer artsync. Upgrade this one, or use --name.")

    version = archive.get_version()
    ref = find_tracking_ref(run_state, context.destination, archive, version)
    damaged_paths = archive.find_damaged_paths()
    needs_repair = is_own_failed_upload
    # At another destination, the same version has another checksum.
    if ref and ref.destination == context.destination and ref.version_id == version.id and ref.checksum != checksum:
        needs_repair = True
    is_verified = was_verified_here or head.verified_checksum == checksum
    if not is_verified and not matching_refs and archive.manifest:
        damaged_in_head = set(archive.head.find_corrupt_files())
        damaged_paths = damaged_paths | damaged_in_head
        needs_repair = needs_repair or bool(damaged_in_head)
        is_verified = not needs_repair
    return ResolvedArchive(
        name=head.name,
        head=head,
        archive=archive,
        version=replace(version, damaged_paths=damaged_paths),
        ref=ref,
        is_same_run=bool(ref) or any(other.run_id == version.run_id for other in run_state.tracking_refs),
        is_verified=is_verified,
        needs_repair=needs_repair,
        is_own_failed_upload=is_own_failed_upload,
    )
