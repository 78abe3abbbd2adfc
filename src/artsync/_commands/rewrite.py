"""Commits an archive's next version from what the destination holds, with no local directory."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from artsync._checkpoints import CheckpointCatalog
from artsync._context import Context
from artsync._formats.schema import decode_cached, encode_object
from artsync._repository.archive import Archive
from artsync._repository.node_view import find_orphaned_node_files
from artsync._repository.part_index import RetentionPolicy
from artsync._repository.transaction import Transaction
from artsync._repository.version_update import CommitOptions, VersionUpdate
from artsync._tree import ProbeResults
from artsync._workspace.file_comparer import FileComparer
from artsync._workspace.lineage import exclude_files
from artsync._workspace.run_state import PendingUpload
from artsync._workspace.source_reader import SourceReader
from artsync._workspace.version import Version

_PENDING_UPLOADS_CACHE = "drafts"


def rewrite_archive(
    context: Context,
    archive: Archive,
    version: Version,
    sources: Mapping[str, Archive],
    catalog: CheckpointCatalog,
    *,
    generated_files: Mapping[str, bytes] | None = None,
    full_compaction: bool = False,
) -> Archive:
    """Commit `version`, whose checkpoints are in `catalog`, on top of `archive`, and return the result.

    Each file comes from its archive in `sources`, or is in `generated_files` and has no digest yet. `full_compaction`
    frees as much space as possible, including the history.
    """
    version = replace(version, entries=exclude_files(version.entries, find_orphaned_node_files(version.entries)))
    if not version.origin:
        version = replace(version, origin={"host": "", "path": ""})
    top_directory = (
        archive.head.top_directory if archive.manifest else archive.name.rpartition("/")[2].removesuffix(".zip")
    )
    probe_results = _collect_probe_results(sources)
    cache_key = f"{context.destination}/{archive.name}"
    interrupted_upload = decode_cached(PendingUpload, context.state.get(_PENDING_UPLOADS_CACHE, cache_key))

    def save_pending_upload(pending_upload: PendingUpload) -> None:
        context.state.put(_PENDING_UPLOADS_CACHE, cache_key, encode_object(pending_upload))

    with context.create_progress(archive.name) as report_progress:
        update = VersionUpdate(
            version=version,
            top_directory=top_directory,
            catalog=catalog,
            probe_results=probe_results,
            layout=archive.layout,
            previous=archive,
            archived_sources=sources,
            local_files=_build_memory_source(generated_files, version) if generated_files else None,
            damaged_paths=archive.find_damaged_paths(),
            is_snapshot=archive.object_info.is_snapshot,
        )
        options = CommitOptions(
            compress=context.config.compression,
            full_compaction=full_compaction,
            retention=RetentionPolicy() if full_compaction else context.history_policy,
            pending_upload=interrupted_upload,
            save_pending_upload=save_pending_upload,
            report_progress=report_progress,
        )
        result = Transaction(context.repository, archive.object_info, archive).commit(update, options)
    context.state.delete(_PENDING_UPLOADS_CACHE, cache_key)
    return context.repository.open_archive(result.object_info)


def _collect_probe_results(sources: Mapping[str, Archive]) -> ProbeResults:
    results_by_source = {source: source.get_tree().probe_results for source in set(sources.values())}
    probe_results: ProbeResults = {}
    for path, source in sources.items():
        if path in results_by_source[source]:
            probe_results[path] = results_by_source[source][path]
    return probe_results


def _build_memory_source(files: Mapping[str, bytes], version: Version) -> FileComparer:
    """Return a source that provides the content of `files`, with their entries in `version`."""
    source_reader = SourceReader(Path(), {}, {})
    for path, content in files.items():
        source_reader.add_generated_file(path, content, version.entries[path].mtime_ns)
        source_reader.entries[path] = version.entries[path]
    return FileComparer(source_reader)
