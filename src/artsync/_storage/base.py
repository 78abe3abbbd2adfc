"""The interface that every destination implements: named objects with metadata, and no backup policy."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple, Protocol

from artsync._disk import BlockStream
from artsync._errors import ArtsyncError, ConflictError, UnavailableError
from artsync._permissions import ALL_USERS, ReaderSet

# Key-value pairs on an object, visible to everyone who can read it. Replacing the content discards them.
# A key has at most 20 characters of [a-z0-9_], a value at most 80 ASCII characters, and an object at most 20 pairs.
ObjectMetadata = Mapping[str, str]


class ObjectKind(Enum):
    """How an object may change. The caller states it, and no store derives it from a name or records it."""

    # A mutable object, whose name may be reused. Every change to it is conditional.
    HEAD = auto()
    # An immutable object without metadata, whose name is never reused. A store may handle it with fewer requests.
    # In a local directory its checksum is a BLAKE3, which is several times as fast as the MD5 of the other kinds.
    PART = auto()
    # A part whose checksum must be an MD5, because it is the copy of a head or was written before format 3.
    MD5_PART = auto()

    @property
    def is_part(self) -> bool:
        """Whether objects of this kind are immutable."""
        return self is not ObjectKind.HEAD


# Returns the kind of the object with a name, for a call that concerns several objects.
type KindResolver = Callable[[str], ObjectKind]
type NameFilter = Callable[[str], bool]


def get_head_kind(name: str) -> ObjectKind:
    """Return ObjectKind.HEAD for any `name`. This is the default KindResolver."""
    return ObjectKind.HEAD


def match_all(name: str) -> bool:
    """Accept any `name`."""
    return True


def match_none(name: str) -> bool:
    """Reject any `name`."""
    return False


class ColdStorage(NamedTuple):
    """The state of an object in a storage tier that requires a restore before a read."""

    tier: str
    is_restoring: bool = False
    is_restored: bool = False  # A temporary copy is readable.


@dataclass(frozen=True)
class ObjectInfo:
    """The attributes of a stored object at the time of its lookup."""

    name: str
    id: str
    # The stored size in bytes. `Store.get_content_size` returns the number of readable bytes.
    size: int
    modified_time: float
    url: str
    # An opaque token that changes whenever the content does.
    etag: str
    # The checksum that artsync last verified under this name. The content may have changed since.
    verified_checksum: str = ""
    is_snapshot: bool = False
    # Newer objects have the same name.
    has_duplicates: bool = False
    # The ids of those objects, oldest first.
    duplicate_ids: tuple[str, ...] = field(default=(), compare=False, kw_only=True)
    # Set if this is not the current content.
    revision_id: str = ""
    # The revision counts against the quota, because artsync has read it or protected it.
    is_retained: bool = False
    # Only `Tombstones.find_moved` returns a trashed object.
    is_trashed: bool = False
    metadata: ObjectMetadata = field(default_factory=dict, compare=False)
    # Derived from the file mode, if the destination has modes.
    readers: ReaderSet = field(default=ALL_USERS, compare=False, kw_only=True)
    # False for another user's private file.
    is_readable: bool = field(default=True, compare=False, kw_only=True)
    # Only `Store.stat`, and `Store.stat_many` with `fresh`, are guaranteed to set it.
    cold_storage: ColdStorage | None = field(default=None, compare=False, repr=False, kw_only=True)
    # The kind that the caller stated when it looked up or created the object.
    kind: ObjectKind = field(default=ObjectKind.HEAD, compare=False, kw_only=True)


def assign_kind(info: ObjectInfo, kind: ObjectKind) -> ObjectInfo:
    """Return `info` with `kind`."""
    return info if info.kind is kind else replace(info, kind=kind)


class ObjectRef(NamedTuple):
    """A reference to an object. The id locates it where lookups by name are eventually consistent."""

    name: str
    id: str = ""


@dataclass(frozen=True)
class UploadRequest:
    """The arguments of `Store.write`."""

    name: str
    # Opens the content. It may be called again to rewind.
    open_stream: Callable[[], BlockStream]
    # The object to replace, or None if the name must be unused.
    replaced_object: ObjectInfo | None = None
    # An interrupted upload is resumed only by one with the same key.
    resume_key: str = ""
    is_snapshot: bool = False
    # The replaced content must stay readable if the new content arrives corrupt.
    protect_previous: bool = False
    # A copy of the replaced content that the caller keeps, so that the store does not have to make one.
    fallback_copy: ObjectInfo | None = None
    # Receives the checksum. If it raises, the destination is left unchanged.
    before_commit: Callable[[str], None] = lambda checksum: None
    # Receives the position in the stream and the number of bytes just sent.
    on_progress: Callable[[int, int], None] = lambda position, byte_count: None
    metadata: ObjectMetadata = field(default_factory=dict)
    # An approximate upper bound on the stream's length in bytes, or 0 if unknown. It only selects buffer sizes.
    estimated_bytes: int = 0
    # How many bytes of the stream may be generated ahead of the upload.
    max_buffered_bytes: float = math.inf
    # False if the caller records the checksum itself, which may save a request.
    should_mark_verified: bool = True
    # The upload is one of a batch. If it is small, saving a round trip matters more than being resumable.
    is_batched: bool = False
    # In a local directory, only these users may read the file.
    readers: ReaderSet = ALL_USERS
    kind: ObjectKind = ObjectKind.HEAD


class Quota(NamedTuple):
    """A destination's usage and capacity, in bytes."""

    used_bytes: int  # Includes the trash.
    limit_bytes: int | None
    trash_bytes: int


class CorruptUploadError(ArtsyncError):
    """The destination stored different bytes than were sent."""

    def __init__(self, location: str, stored_checksum: str) -> None:
        super().__init__(f"{location} arrived damaged: its checksum is not that of the bytes sent. Push again.")
        self.stored_checksum = stored_checksum


class ColdStorageError(ArtsyncError):
    """An object must be restored before it can be read. It is not damaged."""


class ReadOnlyDestinationError(UnavailableError):
    """The destination rejects writes, or cannot make them safely, until its configuration changes."""


def create_name_conflict_error(name: str, location: str) -> ConflictError:
    """Create the error for an attempt to create `name`, which already exists at `location`."""
    return ConflictError(
        f"{name} already exists at {location}, so it was left alone. Try again, or choose another name."
    )


def apply_metadata_changes(metadata: ObjectMetadata, changes: Mapping[str, str | None]) -> dict[str, str]:
    """Return `metadata` updated with `changes`, in which a value of None removes its key."""
    merged = {**metadata, **changes}
    return {key: value for key, value in merged.items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """The features of a destination that are known without a request."""

    # The heading under which `ls` prints the usage.
    usage_heading: str = "Disk"
    # Explains why an existing object might be invisible, if that can happen.
    visibility_hint: str = ""
    has_trash: bool = False
    # Refers to renames that a user makes without artsync.
    metadata_survives_renames: bool = False
    # A listing may omit new objects.
    is_eventually_consistent: bool = False
    # The destination's path, if it is a local directory, whose files have modes.
    directory: Path | None = None
    # The content is encrypted, so names and metadata must not reveal the paths in a run.
    is_encrypted: bool = False


class Health(Protocol):
    """The current condition of a destination. The default implementations report no problem."""

    def check_writable(self) -> None:
        """Raise ReadOnlyDestinationError if the destination rejects writes, or the error that prevents the check."""
        return

    def get_replace_error(self, info: ObjectInfo) -> str:
        """Return why `info` cannot be replaced, with the fix, or an empty string if no obstacle is known."""
        return ""

    def is_missing(self, known_id: str | None) -> bool:
        """Return whether a destination that was in use is missing, as when its disk is not mounted.

        `known_id` is the id of an object that was stored there, if the caller has one.
        """
        return False

    def is_cached(self) -> bool:
        """Return whether a verification might read only a local cache, as on a FUSE mount."""
        return False

    def has_readahead(self) -> bool:
        """Return whether one reader saturates the destination, so that prefetching would only add copies and seeks."""
        return False

    def get_quota(self) -> Quota | None:
        """Return the destination's usage and capacity, or None if they are unknown."""
        return None

    def get_remove_error(self, info: ObjectInfo) -> str:
        """Return why this user can neither delete nor trash `info`, with the fix, or else an empty string."""
        return ""

    def get_warnings(self, probe: ObjectInfo) -> list[str]:
        """Return the warnings that `doctor` prints. `probe` is a small test object, which may be modified."""
        return []


class Revisions(Protocol):
    """The previous contents of objects, which some destinations keep automatically."""

    def list_revisions(self, info: ObjectInfo) -> list[ObjectInfo]:
        """List the previous contents of `info`, newest first.

        Each has a `revision_id`, and can be read and copied. That may set `is_retained` until it is removed.
        """


class NoRevisions:
    """The Revisions of a destination that keeps none."""

    def list_revisions(self, info: ObjectInfo) -> list[ObjectInfo]:
        return []


class Tombstones(Protocol):
    """The records that a destination keeps of removals and renames."""

    def add_tombstone(self, tombstone: str) -> None:
        """Store `tombstone`, which is 8 hex digits and visible to every reader. It may evict an old one."""

    def list_tombstones(self) -> set[str]:
        """Return all stored tombstones."""

    def find_moved(
        self, name: str, known_id: str, *, skip_folder: NameFilter = match_none, skip_object: NameFilter = match_none
    ) -> ObjectInfo | None:
        """Find the object with `known_id` that used to be called `name`, under another name or in the trash.

        A store that has to search omits the folders and objects whose names `skip_folder` and `skip_object` accept.
        """


class Folders(Protocol):
    """The operations on whole folders."""

    def iterate_names(self, skip_folder: NameFilter) -> Iterable[str]:
        """Yield the name of every object, in any order and with the fewest requests.

        Folders whose base name `skip_folder` accepts are omitted. Like `Store.list_objects`, it may miss a new object.
        A nonexistent destination is empty.
        """

    def rename_folder(
        self,
        source_folder: str,
        target_folder: str,
        *,
        get_kind: KindResolver = get_head_kind,
        may_resume: bool = False,
    ) -> None:
        """Move `source_folder`, with its contents, to `target_folder`, which must be unused.

        A store that moves each object separately takes its kind from `get_kind`. With `may_resume`, it treats an
        existing `target_folder` as the result of an interrupted rename.
        """

    def remove_empty_folder(self, folder: str, *, permanently: bool = True) -> None:
        """Remove `folder` if it appears empty. Unless `permanently`, it goes to the trash if there is one."""


class FileModes(Protocol):
    """The permissions of objects that are local files."""

    def restrict_readers(self, info: ObjectInfo, readers: ReaderSet) -> None:
        """Remove the permissions that `info` grants to users outside `readers`."""


class Store(Protocol):
    """A destination. Implementations are thread-safe, and report every failure as an ArtsyncError.

    A name may include folders, as in `project/run1.zip`. Ids, etags and checksums are opaque, and are comparable only
    within one store. `write`, `update_metadata`, `rename` and `remove` are conditional: they raise ConflictError if the
    object's content, metadata or name differs from the ObjectInfo that they are given.

    A call that takes a name also takes the object's `kind`, or `get_kind` if it concerns several. Other calls use
    `ObjectInfo.kind`.
    """

    # Names the destination in messages.
    display_name: str
    # The number of concurrent reads or writes that is useful.
    max_transfers: int
    capabilities: Capabilities
    folders: Folders
    health: Health
    revisions: Revisions
    tombstones: Tombstones
    # None unless the destination is a local directory.
    file_modes: FileModes | None

    def list_objects(
        self, folder: str = "", skip_folder: NameFilter = match_none, *, get_kind: KindResolver = get_head_kind
    ) -> list[ObjectInfo]:
        """List the objects below `folder`, sorted by name, omitting subfolders whose base name `skip_folder` accepts.

        New objects may be missing from the result. A nonexistent folder is empty.
        """

    def stat(self, name: str, known_id: str = "", *, kind: ObjectKind = ObjectKind.HEAD) -> ObjectInfo | None:
        """Return the current state of the object `name`. `known_id` helps where lookups are eventually consistent."""

    def stat_many(
        self, refs: Sequence[ObjectRef], *, fresh: bool, get_kind: KindResolver = get_head_kind
    ) -> list[ObjectInfo | None]:
        """Look up each of `refs`, and return the results in the same order.

        With `fresh`, each result is current, and a moved object may be returned under its new name. Without it, the
        lookups are batched into few requests, and an object that is not found may still exist.
        """

    def get_content_size(self, info: ObjectInfo) -> int:
        """Return how many bytes `read` provides for `info`. With encryption it is less than the stored size."""

    def get_checksum(self, info: ObjectInfo, *, fresh: bool = False) -> str:
        """Return the checksum of the stored bytes of `info`, which a copy shares. `fresh` bypasses all caches."""

    def read(self, info: ObjectInfo, start: int, end: int) -> BlockStream:
        """Yield exactly the bytes of `info` from `start` up to `end`, using one connection.

        Raises ConflictError if the object no longer exists.
        """

    def write(self, upload: UploadRequest) -> ObjectInfo:
        """Create or replace an object atomically as `upload` describes, verify it, and mark it as verified.

        Raises InsufficientSpaceError if it does not fit.
        """

    def copy(
        self, info: ObjectInfo, name: str, metadata: ObjectMetadata, *, kind: ObjectKind = ObjectKind.HEAD
    ) -> ObjectInfo:
        """Create a verified copy of `info` with `metadata` under `name`, which must be unused."""

    def update_metadata(self, info: ObjectInfo, changes: Mapping[str, str | None]) -> ObjectInfo:
        """Apply `changes` durably to the metadata of `info`. A value of None removes its key.

        Only the content has to be unchanged: other keys keep their current values, which the result includes. After
        this returns, every conditional operation that is based on the previous metadata fails.
        """

    def mark_verified(self, info: ObjectInfo, is_snapshot: bool) -> None:
        """Record that `info` is verified and whether it `is_snapshot`, and release the previous content's backup."""

    def rename(self, info: ObjectInfo, name: str) -> ObjectInfo:
        """Rename `info` to `name`, which must be unused. Metadata is preserved."""

    def remove(
        self,
        info: ObjectInfo,
        *,
        permanently: bool,
        metadata: Mapping[str, str | None] | None = None,
        is_owner: NameFilter = match_all,
    ) -> None:
        """Delete `info`. It is not an error if the object no longer exists.

        Unless `permanently`, it goes to the trash if there is one, and the changes in `metadata` are applied atomically
        with the move. For a part, `is_owner` accepts the name of its head. If a write to that head was in flight at its
        last lookup and then completes, ConflictError is raised, because the new head may refer to the part.
        """

    def abort_upload(self, name: str, *, kind: ObjectKind = ObjectKind.HEAD) -> None:
        """Free the space of any interrupted write to `name`."""


def stat_object(store: Store, name: str, known_id: str, get_kind: KindResolver = get_head_kind) -> ObjectInfo | None:
    """Return the current state of the object with `name` and `known_id` in `store`, even if it has been moved.

    `get_kind` returns its kind.
    """
    return store.stat_many([ObjectRef(name, known_id)], fresh=True, get_kind=get_kind)[0]


def find_objects(store: Store, names: Iterable[str], get_kind: KindResolver = get_head_kind) -> dict[str, ObjectInfo]:
    """Look up `names` in `store` with few requests, and return the objects found, by name. It may miss some.

    `get_kind` returns their kinds.
    """
    refs = [ObjectRef(name) for name in dict.fromkeys(names)]
    if not refs:
        return {}
    infos = store.stat_many(refs, fresh=False, get_kind=get_kind)
    return {ref.name: info for ref, info in zip(refs, infos, strict=True) if info}
