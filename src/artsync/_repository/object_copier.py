"""Copies an archive's objects to another store. Parts and whole zips keep their bytes, and heads are rewritten.

A head lists its parts by the ids and checksums of one store, which mean nothing in another.
"""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain

from artsync._clock import Clock
from artsync._concurrency import map_in_parallel
from artsync._disk import BlockStream
from artsync._errors import CorruptArchiveError
from artsync._permissions import ReaderSet
from artsync._repository import restore_script
from artsync._repository.archive import Archive
from artsync._repository.manifest_codec import add_part_index, build_manifest, encode_part_index
from artsync._repository.object_kinds import get_object_kind
from artsync._repository.part_finder import remove_part
from artsync._repository.part_index import Part, PartIndex
from artsync._storage.base import ObjectInfo, ObjectMetadata, Store, UploadRequest, stat_object
from artsync._storage.prefetch import Prefetcher
from artsync._tree import Entry
from artsync._workspace.version import Version, compute_short_id
from artsync._zip.manifest import Manifest
from artsync._zip.ranges import BlockCursor
from artsync._zip.reader import ZIP_TAIL_BYTES, ZipReader
from artsync._zip.writer import ZipStream


@dataclass
class ObjectCopier:
    """Copies objects to the target `store`, where `readers` may read them."""

    store: Store
    clock: Clock
    on_sent: Callable[[int], None]
    readers: ReaderSet
    copied_parts: dict[str, Part] = field(default_factory=dict)  # At the target, by their base names at the source.

    def copy_parts(self, source: Archive, parts: Iterable[Part], folder: str, target_parts: Sequence[Part]) -> None:
        """Copy `parts` of `source` into `folder`, unless they are there.

        `target_parts` are those that the target's head lists. Any other part in `folder` was left by a killed copy.
        """
        listed_parts = {part.base_name: part for part in target_parts}
        pending_parts = {part.base_name: part for part in parts if part.base_name not in self.copied_parts}

        def copy_part(part: Part) -> None:
            base_name = self._get_target_base_name(part)
            name = f"{folder}/{base_name}"
            part_info = self._reuse_or_delete_part(name, listed_parts.get(base_name))
            if not part_info:
                part_info = self.store.write(
                    self.build_zip_upload(source.store, _stat_source_part(source, part), name, {})
                )
            self._record_copied_part(part, part_info)

        map_in_parallel(copy_part, list(pending_parts.values()), self.clock, self.store.max_transfers)

    def copy_earlier_head(self, source: Archive, part: Part, folder: str, target_parts: Sequence[Part]) -> None:
        """Rewrite `part`, an earlier head of `source`, into `folder`. Call `copy_parts` first."""
        base_name = self._get_target_base_name(part)
        name = f"{folder}/{base_name}"
        listed_part = next((candidate for candidate in target_parts if candidate.base_name == base_name), None)
        part_info = self._reuse_or_delete_part(name, listed_part)
        if not part_info:
            earlier = Archive(source.store, self.clock, _stat_source_part(source, part))
            index = PartIndex(
                earlier.parts_key, self.translate_parts(earlier.parts, folder), time=earlier.get_history_entry().time
            )
            part_info = self.store.write(self.build_head_upload(earlier, name, earlier.get_version(), index, {}))
        self._record_copied_part(part, part_info)

    def translate_parts(self, parts: Iterable[Part], folder: str) -> tuple[Part, ...]:
        """Return the target's rows for `parts`. A deleted part, which was not copied, only gets a name in `folder`."""
        translated_parts = []
        for part in parts:
            target_part = self.copied_parts.get(part.base_name)
            if not target_part:
                target_part = Part(f"{folder}/{self._get_target_base_name(part)}", "", part.size)
            translated_parts.append(
                replace(
                    target_part,
                    content_bytes=part.content_bytes,
                    stale_paths=part.stale_paths,
                    last_generation=part.last_generation,
                    history_paths=part.history_paths,
                )
            )
        return tuple(translated_parts)

    def build_head_upload(
        self, source: Archive, name: str, version: Version, index: PartIndex, metadata: ObjectMetadata
    ) -> UploadRequest:
        """Return a request to write the head of `source` as `name`, with `version`, `index` and `metadata`."""
        assert source.manifest
        version_keys = build_manifest(version, {}, {}).extra_fields
        manifest = add_part_index(
            replace(source.manifest, extra_fields=version_keys, only_copy_paths=set(version.only_copy_paths)), index
        )
        stream = partial(
            stream_rewritten_head, source, name, manifest, source.entries, index.parts_key, index.current_parts
        )
        upload_key = compute_short_id(version.id, encode_part_index(index))
        upload = UploadRequest(
            name, stream, resume_key=upload_key, is_snapshot=source.object_info.is_snapshot, metadata=metadata
        )
        return self._add_common_arguments(upload)

    def build_zip_upload(
        self, source_store: Store, zip_info: ObjectInfo, name: str, metadata: ObjectMetadata
    ) -> UploadRequest:
        """Return a request to copy the bytes of `zip_info` in `source_store` to `name`, with `metadata`."""
        stream = partial(_stream_verified_zip, source_store, zip_info)
        upload_key = compute_short_id(source_store.display_name, zip_info.name, zip_info.etag)
        size_bytes = source_store.get_content_size(zip_info)
        upload = UploadRequest(
            name,
            stream,
            resume_key=upload_key,
            is_snapshot=zip_info.is_snapshot,
            metadata=metadata,
            estimated_bytes=size_bytes,
        )
        return self._add_common_arguments(upload)

    def _add_common_arguments(self, upload: UploadRequest) -> UploadRequest:
        def report_progress(position: int, sent_bytes: int) -> None:
            self.on_sent(sent_bytes)

        kind = get_object_kind(upload.name)
        return replace(upload, kind=kind, protect_previous=True, on_progress=report_progress, readers=self.readers)

    def _get_target_base_name(self, part: Part) -> str:
        """Return the base name of `part`, without its hint of a path if the target encrypts paths."""
        if not self.store.capabilities.is_encrypted:
            return part.base_name
        return f"{part.first_generation:06}-part-{part.base_name.rpartition('-')[2]}"

    def _reuse_or_delete_part(self, name: str, listed_part: Part | None) -> ObjectInfo | None:
        """Return the target's part `name` if it is intact. A corrupt one is deleted."""
        part_info = stat_object(self.store, name, listed_part.id if listed_part else "", get_object_kind)
        if not part_info or part_info.name != name:
            return None
        checksum = self.store.get_checksum(part_info)
        if checksum == part_info.verified_checksum or (listed_part and checksum == listed_part.checksum):
            return part_info
        with suppress(CorruptArchiveError):
            if not Archive(self.store, self.clock, part_info).head.find_corrupt_files():
                return part_info
        remove_part(self.store, part_info, permanently=True)
        return None

    def _record_copied_part(self, part: Part, part_info: ObjectInfo) -> None:
        checksum = self.store.get_checksum(part_info)
        target_part = Part(part_info.name, part_info.id, part_info.size, checksum, part_info.etag)
        self.copied_parts[part.base_name] = target_part


def stream_rewritten_head(
    source: Archive, name: str, manifest: Manifest, entries: Mapping[str, Entry], parts_key: str, parts: Sequence[Part]
) -> BlockStream:
    """Stream a head called `name` with `manifest` and `entries`, which refers to `parts` under `parts_key`.

    Each entry that has no location in `manifest` is read from `source` and stored in the head.
    """
    locations = manifest.locations
    top_directory = source.head.top_directory
    head_entries = [entry for path, entry in entries.items() if path not in locations]
    empty_members = [(entry, ()) for entry in head_entries if entry.kind != "file"]
    script_bytes = restore_script.build_restore_script(name, top_directory, parts_key, parts, locations, entries)
    with closing(source.read_files(entry.path for entry in head_entries if entry.kind == "file")) as file_members:
        members = chain(empty_members, file_members, [script_bytes])
        yield from ZipStream(top_directory, members, manifest, True, [entries[path] for path in locations])


def _stat_source_part(source: Archive, part: Part) -> ObjectInfo:
    part_info = source.find_any_part([part])
    if not part_info or (part.checksum and source.store.get_checksum(part_info) != part.checksum):
        raise CorruptArchiveError(
            f"Its part {part.name} is missing, trashed or replaced. `artsync verify` names the files."
        )
    return part_info


def _stream_verified_zip(store: Store, zip_info: ObjectInfo) -> BlockStream:
    """Yield the exact bytes of `zip_info`. Each member is verified as it passes, so damage raises before the end."""
    size_bytes = store.get_content_size(zip_info)
    body_bytes = max(size_bytes - ZIP_TAIL_BYTES, 0)
    tail = b"".join(store.read(zip_info, body_bytes, size_bytes))

    def read_index_range(start: int, end: int) -> BlockStream:
        if start < body_bytes:
            yield from store.read(zip_info, start, end)
        else:
            yield tail[start - body_bytes : end - body_bytes]

    reader = ZipReader(zip_info.name, size_bytes, read_index_range)
    locations = reader.manifest.locations if reader.manifest else {}
    file_paths = [path for path, entry in reader.entries.items() if entry.kind == "file" and path not in locations]
    raw_blocks: deque[bytes] = deque()  # Consumed by the zip reader, and not yet yielded.

    def record_blocks(blocks: BlockStream) -> BlockStream:
        with closing(blocks):
            for block in blocks:
                raw_blocks.append(block)
                yield block

    def drain_blocks() -> BlockStream:
        while raw_blocks:
            yield raw_blocks.popleft()

    with (
        Prefetcher(store, [(zip_info, 0, body_bytes)]) as prefetcher,
        closing(BlockCursor(record_blocks(prefetcher.read(zip_info, 0, body_bytes)))) as cursor,
    ):

        def read_body_range(start: int, end: int) -> BlockStream:
            cursor.skip_to(start)
            yield from map(bytes, cursor.read_views(end - start))

        remaining_body = cursor.read_views(body_bytes)
        for _, blocks in reader.read_files(file_paths, read_body_range):
            for _ in blocks:
                yield from drain_blocks()
            yield from drain_blocks()
        for _ in remaining_body:
            yield from drain_blocks()
        yield from drain_blocks()
    yield tail
