"""The schema of `.artsync/record.json`: which archives a directory tracks, and its state at the last sync with each."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from artsync._destination import is_same_name
from artsync._formats.legacy import upgrade_run_state
from artsync._formats.schema import INLINE, Key, decode_object, encode_object
from artsync._workspace.version import compute_short_id

# 0.1.0 refuses this format. It reads no index, so it would take offloaded checkpoints for rotated ones.
RUN_STATE_FORMAT = 2


@dataclass(frozen=True)
class SyncCache:
    """Values that let a command skip work. Without them the run is compared again, and nothing is lost."""

    # The run's fingerprint at a time when it needed no push.
    fingerprint: Annotated[str, Key("fingerprint")] = ""
    # At that time the archive lacked files on disk, which another writer had dropped from it.
    is_archive_partial: Annotated[bool, Key("partial", optional=True)] = False
    # The fingerprint is that of a finished run that had just been restored.
    is_fully_restored: Annotated[bool, Key("pulled_whole", optional=True)] = False
    # A hash of the complete checkpoints that were on disk.
    checkpoint_signature: Annotated[str, Key("checkpoints", optional=True)] = ""
    # A hash of the directories' mtimes, which change when a name in them is added or removed.
    directory_signature: Annotated[str, Key("folders")] = ""
    # The etag of each part, by its name at the destination.
    part_etags: Annotated[Mapping[str, str], Key("parts", optional=True)] = field(default_factory=dict)
    # All parts that this version lists as pending deletion are known to be deleted.
    is_garbage_collected: Annotated[bool, Key("collected", optional=True)] = False
    # When this directory last attempted to delete them.
    garbage_collection_time: Annotated[float, Key("collected_at", optional=True)] = 0


@dataclass(frozen=True)
class TrackingRef:
    """The version of one archive that this directory last pushed or pulled, like a remote-tracking ref in git."""

    destination: Annotated[str, Key("destination")]
    name: Annotated[str, Key("name")]
    checksum: Annotated[str, Key("checksum")]
    # The head's object id.
    object_id: Annotated[str, Key("id")] = ""
    url: Annotated[str, Key("url")] = ""
    sync_time: Annotated[float, Key("time")] = 0
    run_id: Annotated[str, Key("run", optional=True)] = ""
    version_id: Annotated[str, Key("version", optional=True)] = ""
    generation: Annotated[int, Key("generation", optional=True)] = 0
    is_fork: Annotated[bool, Key("fork", optional=True)] = False
    # Identifies the last rollback that the directory has followed.
    rollback_version: Annotated[str, Key("turn", optional=True)] = ""
    # The checksum is known to be that of a valid archive.
    is_verified: Annotated[bool, Key("verified")] = False
    is_snapshot: Annotated[bool, Key("snapshot")] = False
    layout: Annotated[str, Key("layout", optional=True)] = "whole"
    archive_keep: Annotated[int | str, Key("archive_keep", optional=True)] = "trainer"
    # The size of the files that only the archive has.
    offloaded_bytes: Annotated[int, Key("away_bytes", optional=True)] = 0
    # A file whose ctime is no later than this was already on disk at that sync.
    seen_ctime_ns: Annotated[int, Key("seen_ctime_ns")] = 0
    # The directory's path, if 0.1.0 wrote this ref after a push.
    pushed_from: Annotated[str, Key("pushed_from", optional=True)] = ""
    # A cleanup has begun, and the index lists the files that it is deleting.
    is_cleanup_pending: Annotated[bool, Key("cleaning", optional=True)] = False
    cache: Annotated[SyncCache, INLINE] = field(default_factory=SyncCache)

    @property
    def index_key(self) -> str:
        """Return the key of this ref's index. Files may be offloaded to only one of two destinations of a version."""
        return compute_short_id(self.destination, self.version_id)


@dataclass(frozen=True)
class PendingUpload:
    """The parts that a push has begun to write. If it is killed, the next push reuses or deletes them."""

    destination: Annotated[str, Key("destination")]
    name: Annotated[str, Key("name")]
    # Identifies the folder of the parts.
    parts_key: Annotated[str, Key("key")]
    # Prevents any other push from giving a part the same name.
    salt: Annotated[str, Key("salt")]
    # Each part's object id by its name, set just before a head that references them is written.
    part_ids: Annotated[Mapping[str, str], Key("parts")] = field(default_factory=dict)
    # This push generated the key, so no archive uses it yet.
    is_new_key: Annotated[bool, Key("made_key", optional=True)] = False


@dataclass(frozen=True)
class NodeRegistration:
    """A directory's membership in the group of nodes that write its run."""

    node_index: Annotated[int, Key("node")]
    node_count: Annotated[int, Key("of")]
    # A fencing token that distinguishes this job's shards from those of any other.
    attempt_id: Annotated[str, Key("start")]
    # A head has listed this node as a member.
    is_member: Annotated[bool, Key("seated")] = False
    # A resume found no archive.
    is_fresh_start: Annotated[bool, Key("from_nothing")] = False
    # This node created the archive, which a search may not return yet.
    is_archive_unlisted: Annotated[bool, Key("unlisted")] = False
    # The archive records whether this node saves checkpoints.
    has_reported: Annotated[bool, Key("heard")] = False


@dataclass(frozen=True)
class RunState:
    """The sync metadata of one run directory."""

    # The archive name, if --name, a pull or a rename has set it.
    name: Annotated[str, Key("name")] = ""
    # The name that `run` or `track` chose. It applies until the directory is renamed.
    resolved_name: Annotated[str, Key("resolved_name", optional=True)] = ""
    # The name that its archive was renamed to. It applies to this run, and not to the next one at this path.
    followed_name: Annotated[str, Key("followed", optional=True)] = ""
    # The dated name that it pushes to while it is a conflicting job.
    conflict_copy_name: Annotated[str, Key("side", optional=True)] = ""
    # The encoded `CheckpointLineage` of the files on disk.
    lineage: Annotated[Mapping[str, Any], Key("line", optional=True)] = field(default_factory=dict)
    node_registration: Annotated[NodeRegistration | None, Key("claim", optional=True)] = None
    # The most recent is last.
    tracking_refs: Annotated[tuple[TrackingRef, ...], Key("links")] = ()
    # Uploads whose result is unknown. Each becomes a tracking ref if it turns out to have been committed.
    unconfirmed_refs: Annotated[tuple[TrackingRef, ...], Key("attempts", optional=True)] = ()
    pending_uploads: Annotated[tuple[PendingUpload, ...], Key("drafts", optional=True)] = ()
    # The checksum of an upload that arrived corrupt.
    rejected_checksum: Annotated[str, Key("rejected")] = ""
    # The digest, by path, of each pointer file that a partial pull generated.
    generated_pointers: Annotated[Mapping[str, str], Key("stand_ins")] = field(default_factory=dict)
    # "latest" and "best", if a partial pull did not restore those checkpoints.
    unrestored_checkpoints: Annotated[tuple[str, ...], Key("left_behind")] = ()
    pull_time: Annotated[float, Key("pulled_at")] = 0
    # Only `pull --only` has been used here, so `status` does not list the directory.
    is_inspection_only: Annotated[bool, Key("only_looked", optional=True)] = False
    # How the command under `artsync run` ended.
    outcome: Annotated[dict[str, Any] | None, Key("outcome")] = None
    # The newest ctime at that time. If no file is as old any more, the outcome is that of an earlier run.
    outcome_ctime_ns: Annotated[int, Key("outcome_ctime_ns")] = 0
    # 0.1.0 wrote these two for all archives together. They apply to each ref that has no index yet.
    legacy_offloaded_files: Annotated[Mapping[str, tuple[int, str]], Key("offloaded")] = field(default_factory=dict)
    legacy_removing_paths: Annotated[tuple[str, ...], Key("removing")] = ()

    def get_tracking_ref(self, destination: str, name: str | None = None) -> TrackingRef | None:
        """Return the ref for the archive `name` at `destination`, or with no `name`, the latest but a conflict copy."""
        refs = self.tracking_refs if name else self._get_primary_refs()
        return _find_latest(refs, destination, name)

    def get_unconfirmed_ref(self, destination: str, name: str) -> TrackingRef | None:
        """Return the unconfirmed ref for the archive `name` at `destination`, if there is one."""
        return _find_latest(self.unconfirmed_refs, destination, name)

    def get_pending_upload(self, destination: str, name: str) -> PendingUpload | None:
        """Return the pending upload to the archive `name` at `destination`, if there is one."""
        return _find_latest(self.pending_uploads, destination, name)

    def with_tracking_ref(self, ref: TrackingRef) -> RunState:
        """Return this state with `ref` in place of its archive's ref and unconfirmed ref."""
        refs = (*_exclude_archive(self.tracking_refs, ref), ref)
        return replace(
            self,
            tracking_refs=refs,
            unconfirmed_refs=_exclude_archive(self.unconfirmed_refs, ref),
            rejected_checksum="",
        )

    def without_conflict_copy(self) -> RunState:
        """Return this state without its conflict copy."""
        return replace(self, conflict_copy_name="", tracking_refs=self._get_primary_refs())

    def with_unconfirmed_ref(self, ref: TrackingRef) -> RunState:
        """Return this state with `ref` as the unconfirmed ref of its archive."""
        return replace(self, unconfirmed_refs=(*_exclude_archive(self.unconfirmed_refs, ref), ref))

    def with_pending_upload(self, upload: PendingUpload) -> RunState:
        """Return this state with `upload` as the pending upload to its archive."""
        return replace(self, pending_uploads=(*_exclude_archive(self.pending_uploads, upload), upload))

    def without_pending_upload(self, upload: PendingUpload) -> RunState:
        """Return this state with no pending upload to the archive of `upload`."""
        return replace(self, pending_uploads=_exclude_archive(self.pending_uploads, upload))

    def with_renamed_archive(self, destination: str, old_name: str, new_name: str) -> RunState:
        """Return this state after the archive `old_name` at `destination` has been renamed to `new_name`."""
        refs = []
        for ref in _rename_archive(self.tracking_refs, destination, old_name, new_name):
            # Maintenance must run again, since the folder of parts may not have been renamed yet.
            refs.append(replace(ref, cache=replace(ref.cache, is_garbage_collected=False, garbage_collection_time=0)))
        return replace(
            self,
            name=new_name,
            tracking_refs=tuple(refs),
            unconfirmed_refs=_rename_archive(self.unconfirmed_refs, destination, old_name, new_name),
            pending_uploads=_rename_archive(self.pending_uploads, destination, old_name, new_name),
        )

    def _get_primary_refs(self) -> tuple[TrackingRef, ...]:
        return tuple(ref for ref in self.tracking_refs if ref.name != self.conflict_copy_name)


def encode_run_state(run_state: RunState) -> dict[str, Any]:
    """Return `run_state` as the JSON object of `record.json`."""
    return {"format": RUN_STATE_FORMAT, **encode_object(run_state)}


def decode_run_state(document: dict[str, Any]) -> RunState:
    """Build a run state from any release's `document`. Raises LookupError, TypeError or ValueError if it is corrupt."""
    return decode_object(RunState, upgrade_run_state(document))


def _refers_to(ref: TrackingRef | PendingUpload, destination: str, name: str) -> bool:
    return ref.destination == destination and is_same_name(ref.name, name)


def _find_latest[Ref: (TrackingRef, PendingUpload)](
    refs: tuple[Ref, ...], destination: str, name: str | None
) -> Ref | None:
    for ref in reversed(refs):
        if ref.destination == destination and (name is None or is_same_name(ref.name, name)):
            return ref
    return None


def _exclude_archive[Ref: (TrackingRef, PendingUpload)](
    refs: tuple[Ref, ...], excluded: TrackingRef | PendingUpload
) -> tuple[Ref, ...]:
    """Return those of `refs` that refer to a different archive than `excluded` does."""
    return tuple(ref for ref in refs if not _refers_to(ref, excluded.destination, excluded.name))


def _rename_archive[Ref: (TrackingRef, PendingUpload)](
    refs: tuple[Ref, ...], destination: str, old_name: str, new_name: str
) -> tuple[Ref, ...]:
    """Return `refs` with those for `old_name` renamed and last. They replace any for `new_name`."""
    renamed_refs = [replace(ref, name=new_name) for ref in refs if _refers_to(ref, destination, old_name)]
    if not renamed_refs:
        return refs
    other_refs = []
    for ref in refs:
        if not _refers_to(ref, destination, old_name) and not _refers_to(ref, destination, new_name):
            other_refs.append(ref)
    return tuple(other_refs + renamed_refs)
