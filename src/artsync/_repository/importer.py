"""Prepares the heads that `copy` commits: copies their parts from another destination, and indexes them."""

from dataclasses import replace

from artsync._destination import get_parts_folder, parse_dated_name
from artsync._errors import RefusedError
from artsync._repository import object_metadata
from artsync._repository.archive import Archive, ArchiveRole
from artsync._repository.file_flags import encode_path_ranges
from artsync._repository.object_copier import ObjectCopier
from artsync._repository.part_index import PartIndex, PartIndexChange, RetentionPolicy, apply_commit, drop_history
from artsync._repository.references import ReferencingHeads, find_referencing_heads
from artsync._repository.repository import MAX_FLAG_VALUES
from artsync._repository.version_update import PreparedHead, WrittenVersion
from artsync._storage.base import UploadRequest
from artsync._workspace.version import Version

# A dated copy is written before its primary head. Until it has that head's id, `rm` deletes none of its parts.
_UNKNOWN_HEAD_ID = "unknown"


class ArchiveImporter:
    """Imports one archive and its dated copies, which share parts.

    In each method, `archive` is at the source, and `existing` is what has the same name at the target.
    """

    def __init__(self, primary: Archive, copier: ObjectCopier) -> None:
        """Prepare to import `primary` and its dated copies with `copier`."""
        self._primary = primary
        self._copier = copier
        # The dated copies at the target that are in parts. The caller adds each one, before it imports `primary`.
        self.target_copies: list[Archive] = []

    def import_archive(self, archive: Archive, version: Version, existing: Archive | None) -> PreparedHead:
        """Copy any parts of `archive`, and return the head with `version` that replaces `existing`."""
        if archive.parts_key:
            upload, index = self._import_parts_layout(archive, version, existing)
        else:
            upload = self._build_whole_zip_upload(archive, version, existing)
            index = PartIndex()
        parts = list(index.current_parts)
        return PreparedHead(upload, index, lambda checksum: WrittenVersion(checksum, archive.entries, parts))

    def link_dated_copies(self, primary_head_id: str) -> None:
        """Give `primary_head_id` to those of `target_copies` that were written before their primary head."""
        for target_copy in self.target_copies:
            if target_copy.metadata.primary_head_id == _UNKNOWN_HEAD_ID:
                changes = object_metadata.encode_changes(primary_head_id=primary_head_id)
                self._copier.store.update_metadata(target_copy.object_info, changes)

    def _build_whole_zip_upload(self, archive: Archive, version: Version, existing: Archive | None) -> UploadRequest:
        if existing and existing.parts_key:  # The unchanged bytes cannot list the parts that they would replace.
            raise RefusedError(
                f"{archive.name} is now one zip, and at {self._copier.store.display_name} still in parts. "
                "Remove that with `artsync rm`, or move it away, and copy again."
            )
        flagged_paths = set(version.only_copy_paths)
        if archive.manifest:
            flagged_paths -= archive.manifest.only_copy_paths
        flag = object_metadata.ONLY_COPY_FLAG
        encoded_ranges = encode_path_ranges(version.file_paths, flagged_paths, MAX_FLAG_VALUES[flag])
        metadata = object_metadata.ArchiveMetadata(
            failure_kind=archive.metadata.failure_kind,
            name_hash=archive.metadata.name_hash,
            only_copy_ranges={f"{flag}_{index}": value for index, value in enumerate(encoded_ranges)},
            is_mirror=True,
        )
        return self._copier.build_zip_upload(archive.store, archive.object_info, archive.name, metadata.encode())

    def _import_parts_layout(
        self, archive: Archive, version: Version, existing: Archive | None
    ) -> tuple[UploadRequest, PartIndex]:
        is_dated_copy = archive.role is ArchiveRole.DATED_COPY and not archive.has_assigned_name
        owner_name = archive.name
        if is_dated_copy:
            if self._primary.parts_key == archive.parts_key:
                owner_name = self._primary.name
            owner_name = parse_dated_name(owner_name) or owner_name
        else:
            version = replace(version, name=archive.name)
        index = self._copy_live_parts(archive, existing, get_parts_folder(owner_name, archive.parts_key))
        if not is_dated_copy:
            index = self._merge_target_parts(index, existing)

        metadata = replace(object_metadata.build_head_metadata(version, index), is_mirror=True)
        if is_dated_copy:
            metadata = replace(metadata, name_hash=None, primary_head_id=_UNKNOWN_HEAD_ID)
        return self._copier.build_head_upload(archive, archive.name, version, index, metadata.encode()), index

    def _copy_live_parts(self, archive: Archive, existing: Archive | None, folder: str) -> PartIndex:
        """Copy the parts and earlier heads of `archive` into `folder`, and return a part index of the copies."""
        copier = self._copier
        index = archive.part_index
        target_parts = []
        if existing:
            # History that the target has deleted is never sent to it again under the same names.
            index = drop_history(index, existing.metadata.expired_generation or 0)
            target_parts = [*existing.part_index.current_parts, *existing.part_index.retained_parts]
        live_parts = index.live_parts
        head_names = {entry.head_part_name for entry in index.history}
        data_parts = [part for part in live_parts if part.base_name not in head_names]
        copier.copy_parts(archive, data_parts, folder, target_parts)
        for part in live_parts:
            if part.base_name in head_names:
                copier.copy_earlier_head(archive, part, folder, target_parts)
        history_parts = live_parts[len(index.current_parts) :]
        return replace(
            index,
            current_parts=copier.translate_parts(index.current_parts, folder),
            retained_parts=copier.translate_parts(history_parts, folder),
            history=tuple(
                replace(entry, head_part_name=copier.copied_parts[entry.head_part_name].base_name)
                for entry in index.history
            ),
            pending_deletion=(),
            external_references=(),
            time=archive.get_history_entry().time,
        )

    def _merge_target_parts(self, index: PartIndex, existing: Archive | None) -> PartIndex:
        """Return `index` with the parts of `existing`: retained if a dated copy needs them, else pending deletion."""
        other_heads = find_referencing_heads(existing).heads if existing else []
        heads_by_name = {
            head.name: head for head in (*other_heads, *self.target_copies) if head.parts_key == index.parts_key
        }
        if existing and existing.parts_key == index.parts_key:
            old_index = existing.part_index
            listed_names = index.listed_names
            retained_parts = list(index.retained_parts)
            for part in (*old_index.current_parts, *old_index.retained_parts):
                if part.base_name not in listed_names:
                    retained_parts.append(replace(part, stale_paths=(), last_generation=0))
            index = replace(index, retained_parts=tuple(retained_parts), pending_deletion=old_index.pending_deletion)
        elif existing:
            emptied_index = apply_commit(existing.part_index, PartIndexChange([], 0), RetentionPolicy())
            index = replace(index, pending_deletion=emptied_index.pending_deletion)
        return ReferencingHeads(list(heads_by_name.values()), []).update_references(index)
