"""Commits a new version of an archive. A push, a node's push, `trim`, `rollback` and `copy` all end here.

A commit has five steps:

1. Finish the operations that other processes left incomplete (`recovery`).
2. In the parts layout, upload the new parts, and copy the old head beside them as history (`parts`).
3. Compute the next part index, which is a pure function (`part_index`).
4. Replace the head, unless another writer has changed it (`Transaction._write_head`). This is the commit point.
5. Delete the parts that the new head marks for deletion (`garbage_collection`).

A kill before step 4 leaves the old version intact. After it, any machine can do step 5. A whole zip has no step 2:
its files are read and uploaded during step 4, from the stream that `whole_zip` prepares. For `copy`,
`Transaction.import_parts` takes the parts and their index from another destination (`importer`).
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Set
from concurrent.futures import wait
from dataclasses import replace
from typing import NamedTuple

from artsync._errors import InsufficientSpaceError
from artsync._repository.archive import Archive
from artsync._repository.dated_copy import write_dated_copy
from artsync._repository.garbage_collection import DeletionResult, collect_garbage, expire_history
from artsync._repository.importer import ArchiveImporter
from artsync._repository.part_index import (
    Part,
    PartIndex,
    PartIndexChange,
    RetentionPolicy,
    apply_commit,
    get_base_names,
)
from artsync._repository.parts import PartsWriter
from artsync._repository.permissions import add_readers, restrict_archive
from artsync._repository.recovery import (
    create_pending_upload,
    delete_unused_uploads,
    prepare_base_index,
    recover_pending_operations,
    recover_pending_upload,
)
from artsync._repository.redaction import delete_revisions, redact_history
from artsync._repository.repository import Repository
from artsync._repository.version_update import CommitOptions, PreparedHead, VersionUpdate, WrittenVersion
from artsync._repository.whole_zip import prepare_whole_zip
from artsync._storage.base import ObjectInfo
from artsync._tree import Entry, iterate_parents
from artsync._units import format_size
from artsync._workspace.run_state import PendingUpload
from artsync._workspace.version import DatedCopy, Version

# Every later head repeats these lists, so their lengths are limited.
_MAX_HISTORY_PATHS_PER_PART = 8
_MAX_PRUNED_PATHS = 1000
_DEFAULT_OPTIONS = CommitOptions()

log = logging.getLogger(__name__)


class CommitResult(NamedTuple):
    """The new head, what was written for it, and the parts that could not be deleted afterwards."""

    object_info: ObjectInfo
    written: WrittenVersion
    deletion_result: DeletionResult


class Transaction:
    """Replaces the head under one name, on condition that no other writer changes it first."""

    def __init__(self, repository: Repository, head_info: ObjectInfo | None, archive: Archive | None) -> None:
        """Begin to replace `head_info` in `repository`. It is None if the name is unused.

        `archive` is that head, whichever run it belongs to. If the head is corrupt, `archive` is its last valid
        revision, or None.
        """
        self._repository = repository
        self._head_info = head_info
        self._archive = archive.unprojected if archive else None

    def create_dated_copy(self, *, of_corrupt_head: bool = False) -> DatedCopy:
        """Keep the archive under a dated name. `of_corrupt_head` copies the head, and not its last valid revision."""
        store = self._repository.store
        if self._archive and not of_corrupt_head:
            return write_dated_copy(store, self._archive.object_info, self._archive)
        assert self._head_info
        return write_dated_copy(store, self._head_info, None)

    def import_parts(self, source: Archive, version: Version, importer: ArchiveImporter) -> PreparedHead:
        """Copy any parts of `source` from another destination with `importer`. Return the head for `version`."""
        if self._archive:
            recover_pending_operations(self._archive, is_being_replaced=True)
        return importer.import_archive(source, version, self._archive)

    def commit(self, update: VersionUpdate | PreparedHead, options: CommitOptions = _DEFAULT_OPTIONS) -> CommitResult:
        """Write `update` as the new head with `options`, and delete the parts that it no longer needs.

        Raises ConflictError if another writer has changed the head. If the destination is too full for a VersionUpdate
        and deleting the archive's history may help, does so and tries again.
        """
        store = self._repository.store
        if isinstance(update, PreparedHead):
            head_info, written = self._write_head(update, options.before_commit)
            return CommitResult(head_info, written, self._collect_garbage(head_info, update.part_index))

        update = add_readers(update, store.capabilities.directory)
        if update.previous:
            restrict_archive(update.previous, update.readers, update.version.dated_copies)
        archive = self._archive
        writer = _VersionWriter(self._repository, update, options, archive)
        try:
            return self._commit_version(writer, update, options)
        except InsufficientSpaceError:
            if not archive or not _can_history_free_enough(archive, writer.estimate_unfinished_bytes()):
                raise
        freed_bytes = expire_history(archive, archive.part_index.history[0].generation)
        log.warning(
            "%s is short of space, so the history of %s is deleted (%s).",
            store.display_name,
            archive.name,
            format_size(freed_bytes),
        )
        options = replace(options, pending_upload=writer.pending_upload)
        return self._commit_version(_VersionWriter(self._repository, update, options, archive), update, options)

    def _commit_version(self, writer: _VersionWriter, update: VersionUpdate, options: CommitOptions) -> CommitResult:
        """Do the five steps once for `update`, whose parts `writer` uploads."""
        base_index = PartIndex()
        orphaned_parts: list[Part] = []
        if self._archive:
            base_index, orphaned_parts = prepare_base_index(self._archive, update, options)
        head = writer.prepare_head(base_index, orphaned_parts)
        head_info, written = self._write_head(head, options.before_commit)

        if update.redacted_paths:
            store = self._repository.store
            is_history = update.layout != "parts"
            delete_revisions(store, self._repository.clock, head_info, update.redacted_paths, is_history=is_history)
        in_any_folder = options.full_compaction and bool(base_index.parts_key)
        deletion_result = self._collect_garbage(head_info, head.part_index, in_any_folder=in_any_folder)
        writer.clean_up(head.part_index)
        return CommitResult(head_info, written, deletion_result)

    def _write_head(
        self, head: PreparedHead, before_commit: Callable[[WrittenVersion], None]
    ) -> tuple[ObjectInfo, WrittenVersion]:
        """Do step 4. No other function writes the head of an archive."""
        expected_info = self._head_info
        # A dated copy, or recovery, may have changed the head's metadata since the transaction began.
        if self._archive and not self._archive.object_info.revision_id:
            expected_info = self._archive.object_info
        written: WrittenVersion | None = None

        def finalize(checksum: str) -> None:
            nonlocal written
            written = head.finalize(checksum)
            before_commit(written)

        upload = replace(head.upload, replaced_object=expected_info, before_commit=finalize)
        head_info = self._repository.store.write(upload)
        assert written
        return head_info, written

    def _collect_garbage(
        self, head_info: ObjectInfo, index: PartIndex, *, in_any_folder: bool = False
    ) -> DeletionResult:
        """Do step 5 for the committed head `head_info`, whose part index is `index`."""
        repository = self._repository
        result = collect_garbage(repository.store, repository.clock, head_info.name, index, in_any_folder=in_any_folder)
        result.log_warning(head_info.name)
        return result


class _VersionWriter:
    """Does steps 2 and 3 for one attempt. `pending_upload` names the parts that it has started, for the next one."""

    def __init__(
        self, repository: Repository, update: VersionUpdate, options: CommitOptions, replaced: Archive | None
    ) -> None:
        self._store = repository.store
        self._clock = repository.clock
        self._update = update
        self._options = options
        self._replaced = replaced
        self._parts_writer: PartsWriter | None = None
        self.pending_upload = options.pending_upload or create_pending_upload(update.version.name)

    def prepare_head(self, base_index: PartIndex, orphaned_parts: list[Part]) -> PreparedHead:
        """Upload any new parts, and return the head that follows `base_index` and gives up `orphaned_parts`."""
        self.pending_upload = recover_pending_upload(
            self._store, self._clock, self.pending_upload, self._replaced, base_index.parts_key
        )
        update = self._update
        options = replace(self._options, save_pending_upload=self._save_pending_upload)
        if update.layout != "parts":
            return prepare_whole_zip(self._clock, update, options, _build_whole_zip_index(base_index, orphaned_parts))
        writer = PartsWriter(self._store, self._clock, update, options, self.pending_upload, base_index)
        self._parts_writer = writer
        return writer.prepare_head(self._write_parts(writer, base_index, orphaned_parts))

    def clean_up(self, index: PartIndex) -> None:
        """Delete what this attempt and earlier ones uploaded, if the committed `index` does not list it."""
        if self._parts_writer:
            self._parts_writer.discard_verified_checksums()
        earlier_upload = self._options.pending_upload
        started_names = earlier_upload.part_ids if earlier_upload else ()
        delete_unused_uploads(self._store, self._clock, self.pending_upload, index, started_names)

    def estimate_unfinished_bytes(self) -> float:
        """Estimate the space that the unfinished uploads of parts need."""
        return self._parts_writer.estimate_unfinished_bytes() if self._parts_writer else 0

    def _write_parts(self, writer: PartsWriter, base_index: PartIndex, orphaned_parts: list[Part]) -> PartIndex:
        """Do steps 2 and 3 with `writer`, and return the part index that follows `base_index`."""
        update = self._update
        retention = self._options.retention
        previous = update.previous
        head_copy = None
        if previous and previous.parts_key and retention.max_age_seconds:
            head_copy = writer.start_head_copy(previous)
        try:
            parts = writer.write_parts()
        except Exception:
            if head_copy:  # Otherwise it would still be writing during the next attempt.
                wait([head_copy])
            raise
        head_part = head_copy.result() if head_copy else None

        change = PartIndexChange(parts, self._clock.now(), update.step, orphaned_parts=orphaned_parts)
        if previous and head_part:
            change = replace(change, previous_version=(previous.get_history_entry(), head_part))
            change = _add_dropped_files(change, update, previous, writer)
        index = apply_commit(replace(base_index, parts_key=self.pending_upload.parts_key), change, retention)
        if update.redacted_paths and previous:
            current_digests = {writer.entries[path].digest for path in writer.paths_in_parts}
            index = redact_history(index, update.redacted_paths, previous, current_digests, writer.write_earlier_head)
        return index

    def _save_pending_upload(self, pending_upload: PendingUpload) -> None:
        self.pending_upload = pending_upload
        self._options.save_pending_upload(pending_upload)


def _build_whole_zip_index(base_index: PartIndex, orphaned_parts: list[Part]) -> PartIndex:
    """Return the part index of a whole zip, which only marks the parts of `base_index` for deletion."""
    index = apply_commit(base_index, PartIndexChange([], 0, orphaned_parts=orphaned_parts), RetentionPolicy())
    # From now on, the referenced parts belong to the dated copies alone.
    return replace(index, parts_key="", retained_parts=())


def _add_dropped_files(
    change: PartIndexChange, update: VersionUpdate, previous: Archive, writer: PartsWriter
) -> PartIndexChange:
    """Return `change` with the files of `previous` that history keeps, and those that `update` drops permanently."""
    # `redact_history` first saves the other files in the parts of the redacted ones.
    dropped_paths = update.dropped_paths - update.redacted_paths
    # Content is dropped under all its paths, as `last.pt` is with the checkpoint that it was a copy of.
    dropped_digests = {previous.entries[path].digest for path in dropped_paths if path in previous.entries}
    current_digests = {entry.digest for entry in writer.entries.values()}
    appended_file_parts = writer.get_appended_file_parts()
    paths_by_part = defaultdict(list)
    freed_names: set[str] = set()
    for path in previous.locations:
        digest = previous.entries[path].digest
        if digest in dropped_digests or path in update.damaged_paths:
            freed_names |= get_base_names(previous.get_file_parts(path))
        elif path in appended_file_parts:  # History reads its earlier states as prefixes of the new content.
            freed_names |= appended_file_parts[path]
        elif digest not in current_digests:
            for part in previous.get_file_parts(path):
                paths_by_part[part.base_name].append(path)

    history_paths = {}
    for part_name, paths in paths_by_part.items():
        history_paths[part_name] = tuple(paths) if len(paths) <= _MAX_HISTORY_PATHS_PER_PART else ()
    pruned_paths = _summarize_pruned_paths(update.pruned_paths, writer.entries)
    return replace(
        change,
        history_paths_by_part=history_paths,
        freed_part_names=freed_names,
        dropped_paths=dropped_paths,
        pruned_paths=pruned_paths,
    )


def _summarize_pruned_paths(paths: Set[str], entries: Mapping[str, Entry]) -> set[str]:
    """Return the `paths` that are not in `entries`. If they are many, a dropped directory stands for its files."""
    pruned_paths = set(paths - entries.keys())
    if len(pruned_paths) <= _MAX_PRUNED_PATHS:
        return pruned_paths
    outermost_paths = set()
    for path in pruned_paths:
        candidates = reversed([path, *iterate_parents(path)])
        outermost_paths.add(next(candidate for candidate in candidates if candidate not in entries))
    return outermost_paths


def _can_history_free_enough(archive: Archive, required_bytes: float) -> bool:
    """Return whether deleting the history of `archive` may leave `required_bytes` free."""
    index = archive.part_index
    if not index.history or archive.object_info.revision_id:
        return False
    quota = archive.store.health.get_quota()
    if not quota or not quota.limit_bytes:
        return True
    history_bytes = index.size - sum(part.size for part in archive.parts)
    return required_bytes <= quota.limit_bytes - quota.used_bytes + history_bytes
