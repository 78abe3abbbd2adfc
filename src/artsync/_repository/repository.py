"""The archives at one destination: listing and opening them, and their file flags."""

import difflib
import logging
import os
from collections.abc import Set
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from artsync._clock import Clock
from artsync._concurrency import run_in_background
from artsync._destination import (
    add_zip_suffix,
    is_parts_folder,
    remove_zip_suffix,
    validate_archive_name,
)
from artsync._errors import (
    ArtsyncError,
    ConflictError,
    CorruptArchiveError,
    NoSuchArchive,
    RefusedError,
    UnavailableError,
)
from artsync._repository import history, object_metadata
from artsync._repository.archive import Archive
from artsync._repository.file_flags import encode_path_ranges
from artsync._storage.base import ObjectInfo, Store
from artsync._workspace.version import DatedCopy, Version, get_content_id

# The metadata values for each file flag. They are few enough for two writers to add theirs concurrently.
MAX_FLAG_VALUES = frozendict({object_metadata.ONLY_COPY_FLAG: 5, object_metadata.DAMAGED_FLAG: 2})
_MAX_SEARCHED_COPIES = 5
_MAX_SUGGESTIONS = 3

log = logging.getLogger(__name__)


@dataclass
class Repository:
    """A store, seen as a set of archives."""

    store: Store
    clock: Clock

    def list_archives(self, folder: str = "") -> list[ObjectInfo]:
        """List the objects in `folder` and below, except parts. A partly removed archive is logged and omitted."""
        head_infos = []
        for head_info in self.store.list_objects(folder, skip_folder=is_parts_folder):
            if object_metadata.is_removal_committed(head_info):
                log.warning("%s", _build_partly_removed_error(head_info))
            else:
                head_infos.append(head_info)
        return head_infos

    def find_archive(self, name: str) -> ObjectInfo | None:
        """Look up the archive that a user called `name`, with or without `.zip`."""
        name = name.rstrip("/")
        candidates = dict.fromkeys((validate_archive_name(name), add_zip_suffix(name)))
        lookups = [run_in_background(partial(self.store.stat, candidate)) for candidate in candidates]
        for lookup in lookups:
            if head_info := lookup.result():
                return head_info
        return None

    def require_archive(self, name: str) -> ObjectInfo:
        """Look up `name` as `find_archive` does, and raise NoSuchArchive if it is missing."""
        if head_info := self.find_archive(name):
            return head_info
        raise self.build_not_found_error(name)

    def build_not_found_error(self, name: str) -> NoSuchArchive:
        """Return the error for the missing archive `name`, with suggestions of similar names."""
        name = add_zip_suffix(name.rstrip("/"))
        stems = []
        with suppress(ArtsyncError):
            stems = [remove_zip_suffix(head_info.name) for head_info in self.list_archives()]
        base_name = remove_zip_suffix(name).rpartition("/")[2].casefold()
        similar_stems = [stem for stem in stems if stem.rpartition("/")[2].casefold() == base_name]
        similar_stems += difflib.get_close_matches(remove_zip_suffix(name), stems)
        suggestions = list(dict.fromkeys(similar_stems))[:_MAX_SUGGESTIONS]
        if suggestions:
            advice = f"Did you mean {' or '.join(suggestions)}?"
        else:
            advice = f"`artsync ls` lists what is there. {self.store.capabilities.visibility_hint}"
        return NoSuchArchive(f"There is no archive {name} at {self.store.display_name}. {advice.rstrip()}")

    def open_archive(self, head_info: ObjectInfo) -> Archive:
        """Open `head_info`. Raises RefusedError if its removal is committed."""
        if object_metadata.is_removal_committed(head_info):
            raise _build_partly_removed_error(head_info)
        return Archive(self.store, self.clock, head_info)

    def open_if_zip(self, head_info: ObjectInfo | None) -> Archive | None:
        """Open `head_info`, or return None if it is missing or corrupt."""
        if head_info:
            with suppress(CorruptArchiveError):
                return self.open_archive(head_info)
        return None

    def open_dated_copy(self, dated_copy: DatedCopy) -> Archive | None:
        """Open `dated_copy`, unless it is missing or corrupt, or `rm` has started: then nothing may rely on it."""
        copy_info = self.store.stat(dated_copy.name, dated_copy.id)
        if not copy_info or object_metadata.is_removal_started(copy_info):
            return None
        return self.open_if_zip(copy_info)

    def open_last_valid(self, head_info: ObjectInfo) -> Archive:
        """Open `head_info`, or its last verified revision if the last upload arrived corrupt."""
        if head_info.verified_checksum and head_info.verified_checksum != self.store.get_checksum(head_info):
            archive = self.open_if_zip(head_info)
            is_corrupt = not archive or archive.head.find_corrupt_files()
            if is_corrupt and (revision_info := self.find_verified_revision(head_info)):
                log.warning("The last upload of %s is damaged, so the one before it is used.", head_info.name)
                return self.open_archive(revision_info)
        return self.open_archive(head_info)

    def open_version(self, head_info: ObjectInfo, selector: str | None) -> Archive:
        """Open the version of `head_info` that `selector` names (an id, a time or an age), or else the current one."""
        archive = self.open_last_valid(head_info)
        return archive if selector is None else history.open_version(archive, selector)

    def find_verified_revision(self, head_info: ObjectInfo) -> ObjectInfo | None:
        """Return the earlier revision of `head_info` that has its verified checksum, if that can still be read."""
        if not head_info.verified_checksum:
            return None
        for revision_info in self.store.revisions.list_revisions(head_info):
            if self.store.get_checksum(revision_info) != head_info.verified_checksum:
                continue
            try:
                return self.open_archive(revision_info).object_info
            except UnavailableError, ConflictError:
                raise
            except ArtsyncError as error:
                log.debug("An earlier %s cannot be read: %s", head_info.name, error)
        return None

    def flag_files(self, archive: Archive, flag: str, paths: Set[str], *, clear_others: bool = False) -> None:
        """Set `flag` (ONLY_COPY_FLAG or DAMAGED_FLAG) on `paths` in `archive`, with no upload.

        `clear_others` clears it on all other files. Raises ConflictError if the archive has changed. New values get new
        keys and replace only those that were read, so two writers never undo each other's flags.
        """
        flagged_paths = archive.get_flagged_paths(flag)
        new_paths = set(paths) if clear_others else flagged_paths | paths
        if archive.manifest and flag == object_metadata.ONLY_COPY_FLAG:
            new_paths -= archive.manifest.only_copy_paths
        if new_paths == flagged_paths or (not clear_others and new_paths <= flagged_paths):
            return
        changes: dict[str, str | None] = dict.fromkeys(
            object_metadata.select_by_prefix(archive.object_info.metadata, flag)
        )
        for value in encode_path_ranges(archive.paths, new_paths, MAX_FLAG_VALUES[flag]):
            changes[f"{flag}_{os.urandom(3).hex()}"] = value
        archive.object_info = self.store.update_metadata(archive.object_info, changes)

    def find_copies_holding(self, version: Version, paths: Set[str]) -> list[str]:
        """Return the names of recent dated copies of `version` that together hold all `paths` intact, or none."""
        missing_contents = {get_content_id(version.entries[path]) for path in paths}
        copy_names = []
        for dated_copy in reversed(version.dated_copies[-_MAX_SEARCHED_COPIES:]):
            if archive := self.open_dated_copy(dated_copy):
                held_paths = {
                    path for path, entry in archive.entries.items() if get_content_id(entry) in missing_contents
                }
                if archive.object_info.verified_checksum == archive.checksum:
                    held_paths -= archive.find_damaged_paths(held_paths)
                else:
                    held_paths -= set(archive.find_unreadable_paths(held_paths))
                missing_contents -= {get_content_id(archive.entries[path]) for path in held_paths}
                if held_paths:
                    copy_names.append(dated_copy.name)
            if not missing_contents:
                return copy_names
        return []


def _build_partly_removed_error(head_info: ObjectInfo) -> RefusedError:
    return RefusedError(
        f"{head_info.name} is partly removed. `artsync rm` finishes that, and so does a push to its name."
    )
