"""Prepares a version in the whole layout: one self-contained zip, which every change uploads again.

The zip is never on disk. The store pulls it from a stream that reads each file from the directory or, if it is carried
over, from an archive. Before the last byte replaces the old zip, the transaction calls `finalize`, which can abort.
"""

import math

from artsync._clock import Clock
from artsync._repository import object_metadata
from artsync._repository.manifest_codec import add_part_index, build_manifest
from artsync._repository.part_index import PartIndex
from artsync._repository.replayable_zip import ReplayableZipStream
from artsync._repository.version_update import CommitOptions, PreparedHead, VersionUpdate, WrittenVersion
from artsync._storage.base import UploadRequest
from artsync._tree import Entry
from artsync._workspace.version import compute_short_id

# With many small files, the entries take memory too, and generating the zip is about as slow as uploading it.
_SMALL_FILES_BUFFER_BYTES = 20 * 2**20
_MANY_FILES_THRESHOLD = 50_000
_SMALL_FILE_THRESHOLD_BYTES = 2**16


def prepare_whole_zip(clock: Clock, update: VersionUpdate, options: CommitOptions, index: PartIndex) -> PreparedHead:
    """Return the head that holds all of `update` in one zip, written with `options`.

    `index` lists the parts left over from a time in the parts layout, if any.
    """
    version = update.version
    entries = [version.entries[path] for path in sorted(version.entries)]
    manifest = add_part_index(build_manifest(version, update.probe_results, update.get_samples()), index)
    zip_stream = ReplayableZipStream(update, options, clock, entries, manifest)

    def finalize(checksum: str) -> WrittenVersion:
        update.check_unmodified(zip_stream.written_entries.values())
        return WrittenVersion(checksum, zip_stream.written_entries, [])

    def report_progress(position: int, sent_bytes: int) -> None:
        options.on_sent(sent_bytes)
        options.report_progress(position, zip_stream.estimate_size())

    upload = UploadRequest(
        version.name,
        zip_stream.generate_blocks,
        resume_key=compute_short_id(version.id, options.compress),  # The same after a kill, so that the upload resumes.
        is_snapshot=update.is_snapshot,
        readers=update.readers,
        estimated_bytes=zip_stream.max_size,
        protect_previous=bool(update.archived_sources),  # The old zip may hold the only copy of a carried file.
        on_progress=report_progress,
        metadata=object_metadata.build_head_metadata(version, index).encode(),
        max_buffered_bytes=_get_buffer_limit(entries),
    )
    return PreparedHead(upload, index, finalize)


def _get_buffer_limit(entries: list[Entry]) -> float:
    """Return how many bytes of the zip of `entries` may be generated ahead of the upload."""
    if len(entries) < _MANY_FILES_THRESHOLD:
        return math.inf
    are_small = sum(entry.size for entry in entries) < _SMALL_FILE_THRESHOLD_BYTES * len(entries)
    return _SMALL_FILES_BUFFER_BYTES if are_small else math.inf
