"""Writes a version in the parts layout: immutable zips of file data, and then a small head that lists them."""

import itertools
import logging
import posixpath
import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from artsync._clock import Clock
from artsync._concurrency import map_in_parallel, run_in_background
from artsync._destination import PART_NAME_MARKER, get_parts_folder
from artsync._disk import BlockStream
from artsync._errors import CorruptArchiveError, InsufficientSpaceError
from artsync._formats.schema import encode_object
from artsync._repository import object_metadata, restore_script
from artsync._repository.archive import Archive
from artsync._repository.chunk_index import ChunkTables
from artsync._repository.chunked_file import ChunkBatch, MemberSource
from artsync._repository.chunker import MAX_UNSPLIT_FILE_BYTES
from artsync._repository.deduplicator import Deduplicator, PartSpec
from artsync._repository.extents import get_file_extents, get_used_ranges
from artsync._repository.grouping import group_files
from artsync._repository.manifest_codec import add_part_index, build_manifest
from artsync._repository.object_kinds import get_object_kind
from artsync._repository.part_allocator import PartAllocator
from artsync._repository.part_finder import stat_part
from artsync._repository.part_index import Part, PartIndex, get_base_names
from artsync._repository.replayable_zip import ReplayableZipStream
from artsync._repository.version_update import CommitOptions, PreparedHead, VersionUpdate, WrittenVersion
from artsync._storage.base import ObjectInfo, ObjectRef, Store, UploadRequest
from artsync._tree import Entry
from artsync._workspace.run_state import PendingUpload
from artsync._workspace.version import compute_short_id
from artsync._zip.adaptive_compression import AdaptiveCompression, CompressionDecisions
from artsync._zip.manifest import LATEST_FORMAT_VERSION, Chunk, Extent, FileLocation, Manifest

_MAX_CONCURRENT_LOOKUPS = 16
_MAX_HINT_LENGTH = 48
_NAME_HASH_LENGTH = 10

log = logging.getLogger(__name__)


class _UploadedPart(NamedTuple):
    object_info: ObjectInfo
    entries: list[Entry]
    chunk_tables: ChunkTables


class PartsWriter:
    """Writes the parts of one version: call `write_parts`, and then `prepare_head`.

    Each part's name is saved in the pending upload before its upload starts, so a later attempt can reuse or delete it.
    """

    def __init__(
        self,
        store: Store,
        clock: Clock,
        update: VersionUpdate,
        options: CommitOptions,
        pending_upload: PendingUpload,
        base_index: PartIndex,
    ) -> None:
        """Prepare to write `update` with `options` on top of `base_index`, reusing the parts of `pending_upload`."""
        self._store = store
        self._clock = clock
        self._update = update
        self._options = options
        self._pending_upload = pending_upload
        self._used_names = base_index.listed_names
        self._folder = get_parts_folder(update.version.name, pending_upload.parts_key)
        self._resumable_parts = self._find_resumable_parts()
        self._samples = update.get_samples()  # Taken now, since the files may change once their parts are written.
        self._allocator = PartAllocator(update, options, base_index)
        self._deduplicator = Deduplicator(update, options, clock, self._allocator, pending_upload.parts_key)
        self.entries = self._allocator.entries
        self._locations: dict[str, FileLocation] = {}
        self._uploaded_entries: list[Entry] = []
        self._previous_head_copy: ObjectInfo | None = None
        self._adaptive_compression = AdaptiveCompression()
        self._lock = threading.Lock()
        # Each running upload's contribution to the two totals below.
        self._progress_by_stream: dict[ReplayableZipStream, tuple[int, float]] = {}
        self._sent_bytes = 0
        self._expected_bytes = 0.0
        # The checksums of finished parts that the store has not marked as verified, until a head lists those parts.
        self._verified_checksums: list[str] = []
        if self._options.state:
            self._verified_checksums = self._options.state.get("verified", pending_upload.parts_key).get(
                "checksums", []
            )

    @property
    def paths_in_parts(self) -> list[str]:
        """The paths that `write_parts` has stored in parts, rather than left for the head."""
        return list(self._locations)

    def start_head_copy(self, previous: Archive) -> Future[Part | None]:
        """Copy the head of `previous` to a part in the background. The result is None if there is no space."""

        def copy_head() -> Part | None:
            try:
                copy_info = self._copy_to_part(previous, "version", previous.get_version().generation)
            except InsufficientSpaceError:
                log.warning("%s is short of space, so %s keeps no history.", self._store.display_name, previous.name)
                return None
            self._previous_head_copy = copy_info
            return Part(copy_info.name, copy_info.id, copy_info.size)

        return run_in_background(copy_head)

    def write_earlier_head(self, generation: int, stream: Callable[[], BlockStream]) -> Part:
        """Store `stream` as a new head for the earlier version with that `generation`."""
        candidates = self._generate_names("version", f"redacted {generation}", generation, is_head_copy=True)
        name = next(name for name, existing_info in candidates if not existing_info)
        self._record_pending_parts({name: ""})
        upload = UploadRequest(name, stream, readers=self._update.readers, kind=get_object_kind(name))
        part_info = self._store.write(upload)
        return Part(part_info.name, part_info.id, part_info.size)

    def write_parts(self) -> list[Part]:
        """Upload the content that no part holds yet, and return all parts that the version uses, old and new."""
        update = self._update
        allocator = self._allocator
        deduplicator = self._deduplicator
        if update.previous and not update.previous.parts_key and allocator.locations:
            # The old whole zip becomes the first part, so its files need no upload.
            zip_info = self._copy_to_part(update.previous, "whole", generation=0)
            allocator.parts[0] = replace(allocator.parts[0], name=zip_info.name, id=zip_info.id, etag=zip_info.etag)

        # A file that resembles another waits for a later round, in which it can refer to what this one uploads.
        head_entries: list[Entry] = []
        while unallocated := allocator.get_unallocated_files({entry.path for entry in head_entries}):
            round_entries = deduplicator.start_round(allocator.exclude_likely_duplicates(unallocated))
            head_entries, groups = group_files([*head_entries, *round_entries], update.catalog)
            self._upload_parts(list(deduplicator.plan_parts(groups)))
            self._uploaded_entries += deduplicator.finish_round()
            allocator.allocate_duplicates()
        try:
            self._upload_parts(list(deduplicator.plan_repacked_parts()))
        except CorruptArchiveError:
            log.warning("A part of %s is damaged. Run `artsync verify --deep`, and push again.", update.version.name)
        parts, self._locations = allocator.finalize_allocation()
        deduplicator.chunk_index.save_cache(parts)
        return parts

    def get_appended_file_parts(self) -> dict[str, set[str]]:
        """Map each file that was only appended to, to the base names of its old parts that held only such files."""
        previous = self._update.previous
        appended_paths = self._deduplicator.appended_paths
        if not previous or not appended_paths:
            return {}
        extents: list[Extent] = []
        for path in appended_paths:
            extents += get_file_extents(path, previous.locations[path], previous.entries[path].size)
        covered_names = set()
        for part_number, ranges in get_used_ranges(extents).items():
            part = previous.parts[part_number]
            if sum(extent.size for extent in ranges) == part.content_bytes:
                covered_names.add(part.base_name)
        return {path: covered_names & get_base_names(previous.get_file_parts(path)) for path in appended_paths}

    def prepare_head(self, index: PartIndex) -> PreparedHead:
        """Return the head that has `index`, and the files that are in no part."""
        update = self._update
        version = update.version
        parts = list(index.current_parts)
        head_entries = [self.entries[path] for path in sorted(self.entries) if path not in self._locations]
        zip_stream = self._build_head_stream(index, head_entries)
        self._expected_bytes += zip_stream.content_bytes

        def finalize(checksum: str) -> WrittenVersion:
            entries = {
                path: entry
                for path, entry in zip_stream.written_entries.items()
                if path != restore_script.RESTORE_SCRIPT_PATH
            }
            written_head_entries = [entries[entry.path] for entry in head_entries if entry.path in entries]
            update.check_unmodified([*self._uploaded_entries, *written_head_entries])
            # The ids tell a later recovery that a head may list these parts.
            new_parts = [part for part in (*parts, *index.retained_parts) if part.name in self._pending_upload.part_ids]
            self._record_pending_parts({part.name: part.id for part in new_parts})
            return WrittenVersion(checksum, entries, parts)

        previous_version = [encode_object(entry) for entry in index.history[:1]]
        upload = UploadRequest(
            version.name,
            zip_stream.generate_blocks,
            resume_key=compute_short_id(
                version.id, self._options.compress, [part.checksum for part in parts], previous_version
            ),
            is_snapshot=update.is_snapshot,
            readers=update.readers,
            estimated_bytes=zip_stream.max_size,
            protect_previous=bool(update.previous),  # The parts are useless without a readable head.
            fallback_copy=self._previous_head_copy,
            on_progress=partial(self._report_progress, zip_stream),
            metadata=object_metadata.build_head_metadata(version, index).encode(),
        )
        return PreparedHead(upload, index, finalize)

    def discard_verified_checksums(self) -> None:
        """Delete the saved checksums of the finished parts. Call it once a committed head lists those parts."""
        if self._options.state and self._verified_checksums:
            self._options.state.delete("verified", self._pending_upload.parts_key)

    def estimate_unfinished_bytes(self) -> float:
        """Estimate the space that the started and unfinished uploads need."""
        return sum(expected_bytes for _, expected_bytes in self._progress_by_stream.values())

    def _build_head_stream(self, index: PartIndex, head_entries: list[Entry]) -> ReplayableZipStream:
        update = self._update
        manifest = replace(
            add_part_index(build_manifest(update.version, update.probe_results, self._samples), index),
            locations=self._locations,
            content_generations=self._get_content_generations(),
            append_generations=self._get_append_generations(),
        )
        zip_stream = ReplayableZipStream(update, self._options, self._clock, head_entries, manifest)
        zip_stream.external_entries = [self.entries[path] for path in sorted(self._locations)]
        script_bytes = restore_script.build_restore_script(
            update.version.name,
            update.top_directory,
            index.parts_key,
            list(index.current_parts),
            self._locations,
            self.entries,
        )
        zip_stream.extra_members = [script_bytes]
        return zip_stream

    def _get_content_generations(self) -> dict[str, int]:
        """Map each file to the generation that gave it its current content."""
        generation = self._update.version.generation
        generations = {path: generation for path, entry in self.entries.items() if entry.kind == "file"}
        previous = self._update.previous
        if previous and previous.manifest:
            for path in generations:
                previous_entry = previous.entries.get(path)
                if previous_entry and previous_entry.digest == self.entries[path].digest:
                    generations[path] = previous.manifest.content_generations.get(path, generation - 1)
        return generations

    def _get_append_generations(self) -> dict[str, int]:
        """Map each file that has grown by appends to the generation since which it has had no other change."""
        previous = self._update.previous
        if not previous or not previous.manifest:
            return {}
        manifest = previous.manifest
        generations = {}
        for path, generation in manifest.append_generations.items():
            if path in self.entries and self.entries[path].digest == manifest.entries[path].digest:
                generations[path] = generation
        previous_generation = self._update.version.generation - 1
        for path in self._deduplicator.appended_paths:
            generations[path] = manifest.append_generations.get(
                path, manifest.content_generations.get(path, previous_generation)
            )
        return generations

    def _find_resumable_parts(self) -> dict[str, ObjectInfo]:
        """Return the parts that a killed push finished, by name without the generation.

        The generation has risen if another machine has pushed since.
        """
        refs = [ObjectRef(name, part_id) for name, part_id in self._pending_upload.part_ids.items()]
        stat_ref = partial(stat_part, self._store, self._update.version.name)
        resumable_parts = {}
        for part_info in map_in_parallel(stat_ref, refs, self._clock, _MAX_CONCURRENT_LOOKUPS):
            if part_info and posixpath.dirname(part_info.name) == self._folder:
                resumable_parts[_strip_generation(part_info.name)] = part_info
        return resumable_parts

    def _copy_to_part(self, source: Archive, hint: str, generation: int) -> ObjectInfo:
        """Copy the head of `source` into the parts folder, unless a killed push has done so."""
        candidates = self._generate_names(hint, source.checksum, generation, is_head_copy=True)
        while True:
            name, existing_info = next(candidates)
            if not existing_info:
                self._record_pending_parts({name: ""})
                return self._store.copy(source.object_info, name, {}, kind=get_object_kind(name))
            if self._store.get_checksum(existing_info) == source.checksum:
                return existing_info

    def _upload_parts(self, specs: list[PartSpec]) -> None:
        """Upload or reuse one part for each of `specs`, and allocate their content."""
        thread_count = self._store.max_transfers if self._resumable_parts else 1
        targets = map_in_parallel(self._reuse_or_name_part, specs, self._clock, thread_count)
        self._record_pending_parts({target: "" for target in targets if isinstance(target, str)})
        manifest = Manifest(dict(self._update.version.origin), format_version=LATEST_FORMAT_VERSION)
        zip_streams = [
            ReplayableZipStream(self._update, self._options, self._clock, spec.entries, manifest, spec.member_sources)
            for spec in specs
        ]
        self._expected_bytes += sum(zip_stream.content_bytes for zip_stream in zip_streams)

        def upload_if_new(index: int) -> _UploadedPart:
            target = targets[index]
            return self._upload_part(target, zip_streams[index]) if isinstance(target, str) else target

        uploaded_parts = map_in_parallel(upload_if_new, range(len(specs)), self._clock, self._store.max_transfers)
        for spec, uploaded_part in zip(specs, uploaded_parts, strict=True):
            self._register_part(spec, uploaded_part)

    def _upload_part(self, name: str, zip_stream: ReplayableZipStream) -> _UploadedPart:
        update = self._update
        zip_stream.compression_decisions = CompressionDecisions(self._adaptive_compression)
        upload = UploadRequest(
            name,
            zip_stream.generate_blocks,
            resume_key=compute_short_id(name, self._options.compress),
            estimated_bytes=zip_stream.max_size,
            # Otherwise the last part would take all the memory that the others free.
            max_buffered_bytes=MAX_UNSPLIT_FILE_BYTES,
            should_mark_verified=False,
            is_batched=True,
            kind=get_object_kind(name),
            readers=update.readers,
            before_commit=lambda checksum: update.check_unmodified(zip_stream.written_entries.values()),
            on_progress=partial(self._report_progress, zip_stream),
        )
        part_info = self._store.write(upload)
        with self._lock:
            self._progress_by_stream.pop(zip_stream, None)
            if self._options.state and (checksum := self._store.get_checksum(part_info)) != part_info.verified_checksum:
                self._verified_checksums.append(checksum)
                self._options.state.put(
                    "verified", self._pending_upload.parts_key, {"checksums": self._verified_checksums}
                )
        return _UploadedPart(part_info, list(zip_stream.written_entries.values()), zip_stream.chunk_tables)

    def _register_part(self, spec: PartSpec, uploaded_part: _UploadedPart) -> None:
        """Tell the allocator and the deduplicator that `uploaded_part` holds the content of `spec`."""
        part_info = uploaded_part.object_info
        checksum = self._store.get_checksum(part_info)
        content_bytes = sum(entry.size for entry in uploaded_part.entries)
        part = Part(part_info.name, part_info.id, part_info.size, checksum, part_info.etag, content_bytes)
        if spec.has_files:
            part_number = self._allocator.add_part(part, spec.entries, uploaded_part.entries)
            self._uploaded_entries += uploaded_part.entries
        else:
            part_number = self._allocator.add_part(part, [], [])
        self._deduplicator.register_part(spec, part_number, part, uploaded_part.chunk_tables)

    def _reuse_or_name_part(self, spec: PartSpec) -> str | _UploadedPart:
        """Return the part that a killed push finished for `spec`, or else the name to upload it under."""
        batches = [source for source in spec.member_sources.values() if isinstance(source, ChunkBatch)]
        files = [batch.file.entry for batch in batches] or spec.entries
        hint = files[0].path
        if len(files) > 1:
            hint = hint.rpartition("/")[0] or "files"
        # The name is the same after a kill, so that the upload resumes. It omits the ctime, which hard links change.
        signatures = [(entry.path, entry.size, entry.mtime_ns) for entry in files]
        content_id = compute_short_id(signatures, [source.signature for source in spec.member_sources.values()])
        candidates = self._generate_names(hint, content_id, self._update.version.generation)
        while True:
            name, existing_info = next(candidates)
            if not existing_info:
                return name
            if reused_part := self._reuse_part(existing_info, spec):
                return reused_part

    def _reuse_part(self, part_info: ObjectInfo, spec: PartSpec) -> _UploadedPart | None:
        """Return the killed push's `part_info` if it is intact and has the current content of `spec`."""
        try:
            part_zip = Archive(self._store, self._clock, part_info)
        except CorruptArchiveError:
            return None
        chunk_tables = part_zip.manifest.chunks if part_zip.manifest else {}
        for entry in spec.entries:
            stored_entry = part_zip.entries.get(entry.path)
            if not stored_entry:
                return None
            if spec.has_files:
                is_unchanged = self._has_digest(entry, stored_entry.digest)
            else:
                chunks = self._hash_chunks(spec.member_sources[entry.path])
                is_unchanged = bool(chunks) and chunks == chunk_tables.get(entry.path)
            if not is_unchanged:
                return None
        is_verified = part_zip.checksum in (part_info.verified_checksum, *self._verified_checksums)
        if not is_verified and part_zip.find_unreadable_paths():
            return None
        return _UploadedPart(part_info, [part_zip.entries[entry.path] for entry in spec.entries], chunk_tables)

    def _has_digest(self, entry: Entry, digest: str) -> bool:
        disk = self._update.local_files
        if entry.digest or not disk or disk.reader.has_vanished(entry.path):
            return entry.digest == digest
        return disk.has_content(entry.path, digest)

    def _hash_chunks(self, source: MemberSource) -> list[Chunk]:
        """Return the chunk table of `source`, or an empty one if it is not read from disk."""
        chunks: list[Chunk] = []
        if isinstance(source, ChunkBatch):
            for _ in source.read_blocks(chunks):
                self._clock.check_cancelled()
        return chunks

    def _generate_names(
        self, hint: str, content_id: str, generation: int, *, is_head_copy: bool = False
    ) -> Iterator[tuple[str, ObjectInfo | None]]:
        """Yield endless names that no head has listed, each with any part that a killed push finished under it."""
        if self._store.capabilities.is_encrypted:
            hint = "part"
        safe_hint = re.sub(r"[^\w.=-]+", "_", hint, flags=re.ASCII)[-_MAX_HINT_LENGTH:]
        hash_prefix = "" if is_head_copy else PART_NAME_MARKER
        for attempt in itertools.count():
            name_hash = compute_short_id(self._pending_upload.salt, content_id + "+" * attempt)[:_NAME_HASH_LENGTH]
            base_name = f"{generation:06}-{safe_hint}-{hash_prefix}{name_hash}.zip"
            if base_name not in self._used_names:
                yield f"{self._folder}/{base_name}", self._resumable_parts.get(_strip_generation(base_name))

    def _record_pending_parts(self, part_ids: dict[str, str]) -> None:
        """Add `part_ids`, by name, to the pending upload and save it."""
        with self._lock:
            if part_ids:
                self._pending_upload = replace(
                    self._pending_upload, part_ids={**self._pending_upload.part_ids, **part_ids}
                )
                self._options.save_pending_upload(self._pending_upload)

    def _report_progress(self, zip_stream: ReplayableZipStream, position: int, sent_bytes: int) -> None:
        with self._lock:
            last_position, last_estimate = self._progress_by_stream.get(zip_stream, (0, zip_stream.content_bytes))
            estimate = zip_stream.estimate_size()
            self._progress_by_stream[zip_stream] = (position, estimate)
            self._sent_bytes += position - last_position
            self._expected_bytes += estimate - last_estimate
            self._adaptive_compression.record_sent_bytes(sent_bytes)
            self._options.on_sent(sent_bytes)
            self._options.report_progress(self._sent_bytes, self._expected_bytes)


def _strip_generation(part_name: str) -> str:
    return posixpath.basename(part_name).partition("-")[2]
