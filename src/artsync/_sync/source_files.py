"""Collects the files that a push reads: the run's own, those from other directories, and the resolved config."""

import logging
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from artsync import _checkpoints as checkpoints
from artsync._analysis import run_config
from artsync._context import Context
from artsync._errors import ArtsyncError, translate_os_errors
from artsync._permissions import get_readers, has_public_mode
from artsync._repository.archive import Archive
from artsync._sync.scanner import Scanner, Workspace
from artsync._tree import PAIRED_CHECKPOINTS_DIRECTORY, RESOLVED_CONFIG_PATH, Entry, add_parent_directories
from artsync._workspace.databases import copy_databases
from artsync._workspace.exclude_patterns import load_exclusion_predicate
from artsync._workspace.file_comparer import FileComparer
from artsync._workspace.scan import get_file_ids, select_credential_files
from artsync._workspace.source_reader import SourceReader
from artsync._workspace.version import SyncIndex

log = logging.getLogger(__name__)


def collect_source_files(
    context: Context, scanner: Scanner, workspace: Workspace, indexes: Sequence[SyncIndex], is_live: bool
) -> FileComparer:
    """Return a reader of the files in `workspace`, its collected files, and its latest external checkpoint.

    `indexes` spare the hashing of unchanged files. If the run `is_live`, its databases are copied first.
    """
    external_files = _collect_by_rules(context, scanner, workspace)
    external_scan = workspace.external_scan
    external_checkpoint = _find_external_checkpoint(context, workspace)
    if external_scan and external_checkpoint:
        for path in (*external_checkpoint.files, *external_checkpoint.dependencies):
            entry = external_scan.entries[path]._replace(path=f"{PAIRED_CHECKPOINTS_DIRECTORY}/{path}")
            external_files[entry] = external_scan.root / path
    source_paths = {entry.path: source for entry, source in external_files.items()}
    reader = SourceReader(workspace.root, workspace.scan.entries, source_paths, is_live=is_live)
    reader.entries |= {entry.path: entry for entry in external_files}
    if is_live:
        copy_databases(reader)
    digests = FileComparer(reader, indexes)

    @cache
    def get_checkpoint_paths() -> set[str]:
        catalog = context.find_checkpoints(workspace.scan.get_tree(), is_active=True)
        return {path for checkpoint in catalog.checkpoints for path in checkpoint.files}

    def is_stable(entry: Entry) -> bool:
        # A live run's log may be as it was at the last push, and grow during this one.
        return bool(digests.get_indexed_content_id(entry)) and (not is_live or entry.path in get_checkpoint_paths())

    reader.capture_active_files(is_stable)
    if external_scan and external_checkpoint:
        for path, content in checkpoints.build_pointer_files(external_scan.get_tree(), external_checkpoint).items():
            reader.add_generated_file(f"{PAIRED_CHECKPOINTS_DIRECTORY}/{path}", content, external_checkpoint.mtime_ns)
    add_parent_directories(reader.entries)
    return digests


def add_resolved_config(
    context: Context, scanner: Scanner, reader: SourceReader, previous: Archive | None
) -> Entry | None:
    """Add the run's config, with its includes resolved, to `reader`, and return its entry if there is a config.

    The `previous` version's copy supplies includes that no longer exist. The entry is private if any include is.
    """
    previous_entry = previous.entries.get(RESOLVED_CONFIG_PATH) if previous else None
    are_includes_public: list[bool] = []

    def read_previous_config() -> bytes | None:
        return b"".join(previous.read_file(RESOLVED_CONFIG_PATH)) if previous and previous_entry else None

    def is_forbidden_include(path: str) -> bool:
        if get_file_ids([Path(path)]) & scanner.rules.forbidden_ids:
            return True
        with translate_os_errors(f"read {path}"):
            are_includes_public.append(get_readers(Path(path)).is_public)
        return False

    read_include = run_config.make_disk_reader(is_forbidden_include)
    is_excluded = load_exclusion_predicate(reader.root, scanner.rules.exclude or ())
    try:
        config = run_config.build_stored_config(
            reader.get_tree(), read_include, context.config.workdir, read_previous_config, is_excluded
        )
    except ArtsyncError as error:
        log.warning("The run's config is packed without its includes. %s", error)
        return None
    if not config:
        return None
    reader.add_generated_file(RESOLVED_CONFIG_PATH, *config)
    # With no include read now, any that the config has were read by an earlier push.
    if not are_includes_public and previous_entry:
        are_includes_public.append(has_public_mode(previous_entry))
    if not all(are_includes_public):
        reader.entries[RESOLVED_CONFIG_PATH] = reader.entries[RESOLVED_CONFIG_PATH]._replace(mode=0o600)
    return reader.entries[RESOLVED_CONFIG_PATH]


def _collect_by_rules(context: Context, scanner: Scanner, workspace: Workspace) -> dict[Entry, Path]:
    """Return the source path of each entry that a [collect] rule matches. Credential files are added to the scan's."""
    files: dict[Entry, Path] = {}
    for rule in context.config.collect:
        files |= scanner.collector.collect_files(rule.name, rule.directories, rule.patterns, workspace.root)
    if not files:
        return files
    candidates = ((entry, str(source)) for entry, source in files.items())
    cache_key = f"collected {workspace.root}"
    credential_files = select_credential_files(scanner.rules, workspace.scan.patterns, cache_key, candidates)
    workspace.scan.credential_files |= credential_files
    return {entry: source for entry, source in files.items() if entry.path not in credential_files}


def _find_external_checkpoint(context: Context, workspace: Workspace) -> checkpoints.Checkpoint | None:
    """Return the latest checkpoint in the trainer's [dirs] checkpoints directory, unless the run has a copy of it."""
    latest = context.find_checkpoints(workspace.external_scan.get_tree()).latest if workspace.external_scan else None
    if not latest:
        return None
    for checkpoint in context.find_checkpoints(workspace.scan.get_tree()).checkpoints:
        is_same_file = checkpoint.complete and checkpoint.path == latest.path and checkpoint.size == latest.size
        # A copy is made after its original, so an older file of the same name is from an earlier training.
        if is_same_file and checkpoint.mtime_ns >= latest.mtime_ns:
            return None
    return latest
