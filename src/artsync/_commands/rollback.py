"""The `rollback` command: commits a version in which an earlier checkpoint or version is the run's state."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace

from artsync._checkpoints import Checkpoint, CheckpointCatalog
from artsync._commands.archive_selection import LOCK_TIMEOUT_SECONDS, check_modifiable, resolve_single_archive
from artsync._commands.rewrite import rewrite_archive
from artsync._commands.rollback_tree import RollbackTree, build_rollback_tree
from artsync._context import Context
from artsync._destination import add_zip_suffix
from artsync._errors import ArtsyncError, CorruptArchiveError, RefusedError, UsageError, format_list
from artsync._planning.versions import create_next_version
from artsync._repository import history
from artsync._repository.archive import Archive, ArchiveRole
from artsync._repository.transaction import Transaction
from artsync._results import RollbackResult
from artsync._sync.validation import collect_validation_errors
from artsync._tree import COLLECTED_DIRECTORY, Entry, Tree, add_parent_directories, is_metadata_path
from artsync._workspace.lineage import CheckpointLineage, decode_lineage
from artsync._workspace.version import Author, get_content_id
from artsync._zip.extract import check_restorable

# Of a whole zip. Drive keeps a revision that has been read, and it then uses quota.
_MAX_SEARCHED_REVISIONS = 3
_MIN_VERSION_PREFIX_LENGTH = 6

log = logging.getLogger(__name__)


def roll_back_archive(
    context: Context, argument: str, checkpoint_selector: str | None, at: str | None, *, dry_run: bool
) -> RollbackResult:
    """Roll the archive that `argument` names back to a checkpoint, to the version `at`, or to a checkpoint in it.

    `checkpoint_selector` is a step, a path, "best" or "latest". `dry_run` only plans.
    """
    if checkpoint_selector is None and at is None:
        raise UsageError("Say where to go back to, with --checkpoint STEP, --checkpoint best or --at WHEN.")
    name = resolve_single_archive(context, argument).name
    with nullcontext() if dry_run else context.lock_archive(name, LOCK_TIMEOUT_SECONDS):
        head = resolve_single_archive(context, name)  # A push may have held the lock.
        archive = context.repository.open_archive(head)
        check_modifiable(context, argument, head, archive)
        if archive.role is ArchiveRole.DATED_COPY:
            raise RefusedError(f"{name} is a dated copy, which is never changed. Name the run's own archive.")

        if at is None:
            candidates = _iterate_candidate_versions(context, archive)
        else:
            candidates = iter([_open_version(context, archive, at)])
        if checkpoint_selector is None:
            source = next(candidates)
            target = RollbackTree(source.get_tree(), context.find_checkpoints(source.get_tree()), {})
        else:
            source, checkpoint = _select_checkpoint(context, candidates, checkpoint_selector)
            now_ns = int(context.clock.now() * 10**9)
            target = build_rollback_tree(source.get_tree(), checkpoint, context.find_checkpoints, now_ns)
        return _execute_rollback(context, archive, source, target, dry_run)


def _iterate_dated_copies(context: Context, archive: Archive) -> Iterator[Archive]:
    """Open the dated copies of `archive` that still exist, newest first."""
    for dated_copy in reversed(archive.get_version().dated_copies):
        if copy_archive := context.repository.open_dated_copy(dated_copy):
            yield copy_archive


def _iterate_candidate_versions(context: Context, archive: Archive) -> Iterator[Archive]:
    """Open each version that may have a checkpoint of the run in `archive`.

    Dated copies come before history, since a regression leaves the good checkpoint in one.
    """
    yield archive
    displaced_names = {
        dated_copy.name for _, dated_copy in decode_lineage(archive.get_version().lineage).displaced_versions
    }
    for copy_archive in _iterate_dated_copies(context, archive):
        if copy_archive.name not in displaced_names:
            yield copy_archive
    history_entries = history.list_versions(archive)[1:]
    if not archive.parts_key:
        history_entries = history_entries[:_MAX_SEARCHED_REVISIONS]
    for history_entry in history_entries:
        with suppress(CorruptArchiveError, RefusedError):
            yield history.open_version(archive, history_entry.version_id, quiet=True)


def _open_version(context: Context, archive: Archive, at: str) -> Archive:
    """Open the version `at` of `archive`. A dated copy is preferred: it outlasts history, and lacks no pruned file."""
    prefix = at.strip().lower()
    if len(prefix) >= _MIN_VERSION_PREFIX_LENGTH and not archive.get_version().id.startswith(prefix):
        matching_copies = []
        for copy_archive in _iterate_dated_copies(context, archive):
            if copy_archive.get_version().id.startswith(prefix) or add_zip_suffix(at) == copy_archive.name:
                matching_copies.append(copy_archive)
        if len(matching_copies) == 1:
            return matching_copies[0]
    return history.open_version(archive, at)


def _select_checkpoint(context: Context, candidates: Iterable[Archive], selector: str) -> tuple[Archive, Checkpoint]:
    """Return the first valid checkpoint in `candidates` that matches `selector`, or else the first invalid one."""
    fallback = None
    available_labels = []
    for candidate in candidates:
        tree = candidate.get_tree()
        catalog = context.find_checkpoints(tree)
        validation_errors = collect_validation_errors(catalog, tree.probe_results)
        for checkpoint in reversed(catalog.checkpoints):
            if checkpoint.complete:
                available_labels.append(_format_checkpoint(checkpoint))
        for checkpoint in _find_matching_checkpoints(catalog, tree, selector):
            paths = [path for path in (*checkpoint.files, *checkpoint.dependencies) if path in candidate.entries]
            if candidate.find_damaged_paths(paths):
                continue
            if checkpoint.path not in validation_errors:
                return candidate, checkpoint
            if not fallback:
                fallback = (candidate, checkpoint, validation_errors[checkpoint.path])

    if fallback:
        candidate, checkpoint, validation_error = fallback
        log.warning("%s %s. No valid one was found in its place.", checkpoint.path, validation_error)
        return candidate, checkpoint
    advice = "Use --at with a version that `log` lists."
    if available_labels:
        advice = (
            f"Add --at to look into one version, or choose one of these:{format_list(dict.fromkeys(available_labels))}"
        )
    raise ArtsyncError(
        f"No complete checkpoint '{selector}' is in the archive, its dated copies or its history. {advice}"
    )


def _find_matching_checkpoints(catalog: CheckpointCatalog, tree: Tree, selector: str) -> list[Checkpoint]:
    """Return the complete matches of `selector`: `ckpt-800.pt` first, then a `best.pt` of that step, then links."""
    keyword = selector.strip().lower()
    checkpoints = [checkpoint for checkpoint in reversed(catalog.checkpoints) if checkpoint.complete]
    if not keyword.isdecimal():
        named_checkpoint = {"best": catalog.best, "latest": catalog.latest}.get(keyword)
        path = selector.rstrip("/")
        return [checkpoint for checkpoint in checkpoints if checkpoint == named_checkpoint or checkpoint.path == path]

    step = int(keyword)

    def get_sort_key(checkpoint: Checkpoint) -> tuple[bool, bool]:
        is_link = tree.entries[checkpoint.files[0]].kind == "link"
        return checkpoint.step != step, is_link

    matches = [checkpoint for checkpoint in checkpoints if step in (checkpoint.step, checkpoint.progress)]
    return sorted(matches, key=get_sort_key)


def _format_checkpoint(checkpoint: Checkpoint) -> str:
    if checkpoint.step is None and checkpoint.progress is not None:
        return f"{checkpoint.path} ({checkpoint.progress})"
    return checkpoint.path


def _execute_rollback(
    context: Context, archive: Archive, source: Archive, target: RollbackTree, dry_run: bool
) -> RollbackResult:
    """Commit `target`, which was built from the version `source`, as the next version of `archive`."""
    current_version = archive.get_version()
    source_version = source.get_version()
    # The collected files, such as the launch records, stay true after a rollback.
    collected_entries = {path: entry for path, entry in archive.entries.items() if path.startswith(COLLECTED_DIRECTORY)}
    entries = dict(target.tree.entries) | collected_entries
    add_parent_directories(entries)
    check_restorable(source.name, entries)

    abandoned_entries = _find_differing_files(archive.entries, entries)
    restored_entries = _find_differing_files(entries, archive.entries)
    has_changes = bool(abandoned_entries or restored_entries)
    archived_entries = {path: entry for path, entry in entries.items() if path not in target.generated_files}
    file_sources = _select_file_sources(archive, source, archived_entries)
    restored_paths = []
    if source is not archive:
        restored_paths = [entry.path for entry in restored_entries if entry.path not in target.generated_files]
    latest = target.catalog.latest
    result = RollbackResult(
        archive.name,
        dry_run,
        current_version.id,
        latest.path if latest else None,
        _get_step(latest) if latest else None,
        _format_source(archive, source),
        tuple(entry.path for entry in abandoned_entries),
        tuple(restored_paths),
        bytes_to_send=_count_upload_bytes(archive, entries, file_sources) if has_changes else 0,
    )
    if dry_run or not has_changes:
        return result

    dated_copies = {dated_copy.name: dated_copy for dated_copy in current_version.dated_copies}
    if abandoned_entries:
        new_copy = Transaction(context.repository, archive.object_info, archive).create_dated_copy()
        dated_copies[new_copy.name] = new_copy
        result = replace(result, dated_copy=new_copy.name)
    only_copy_paths = current_version.only_copy_paths
    if current_version.author is not Author.ARTSYNC:
        only_copy_paths = set(current_version.file_paths)  # Without file flags, any file may be an only copy.
    only_copy_paths = only_copy_paths | (source.manifest_version or source_version).only_copy_paths
    updated_parent = replace(
        current_version,
        name=archive.name,
        outcome=source_version.outcome,
        summary=source_version.summary,
        dated_copies=tuple(dated_copies.values()),
        lineage=_build_lineage(context, archive, source, abandoned_entries).without_restored_files(entries).encode(),
    )
    next_version = create_next_version(updated_parent, entries, only_copy_paths & entries.keys())
    committed = rewrite_archive(
        context, archive, next_version, file_sources, target.catalog, generated_files=target.generated_files
    )
    return replace(result, version=committed.get_version().id)


def _get_step(checkpoint: Checkpoint) -> int | None:
    return checkpoint.progress if checkpoint.step is None else checkpoint.step


def _format_source(archive: Archive, source: Archive) -> str:
    """Return the label of `source`, an earlier version or a dated copy of `archive`, or "" for `archive` itself."""
    if source is archive:
        return ""
    return f"version {source.get_version().id}" if source.current_archive else source.name


def _find_differing_files(entries: Mapping[str, Entry], other_entries: Mapping[str, Entry]) -> list[Entry]:
    """Return the run's files in `entries` that `other_entries` lacks or has with different content."""
    differing_entries = []
    for path, entry in sorted(entries.items()):
        if entry.kind == "dir" or is_metadata_path(path):
            continue
        if path not in other_entries or get_content_id(other_entries[path]) != get_content_id(entry):
            differing_entries.append(entry)
    return differing_entries


def _select_file_sources(archive: Archive, source: Archive, entries: Mapping[str, Entry]) -> dict[str, Archive]:
    """Map each file in `entries` to the version that supplies it.

    `archive` and its history are preferred, since their parts can be reused. A dated copy's are uploaded again.
    """
    candidates = [archive, source]
    version_id = source.get_version().id
    is_dated_copy = archive.parts_key and archive not in (source, source.current_archive)
    if is_dated_copy and any(
        history_entry.version_id == version_id for history_entry in history.list_versions(archive)
    ):
        with suppress(CorruptArchiveError):
            candidates.insert(1, history.open_version(archive, version_id, quiet=True))

    damaged_paths = archive.find_damaged_paths()
    file_sources = {}
    for path, entry in entries.items():
        if entry.kind != "file":
            continue
        file_sources[path] = archive
        for candidate in candidates:
            has_content = path in candidate.entries and candidate.entries[path].digest == entry.digest
            is_damaged = candidate is archive and path in damaged_paths
            if has_content and not is_damaged:
                file_sources[path] = candidate
                break
    return file_sources


def _count_upload_bytes(archive: Archive, entries: Mapping[str, Entry], file_sources: Mapping[str, Archive]) -> int:
    """Return the size of the `entries` whose `file_sources` are not parts that `archive` can reference."""
    upload_bytes = 0
    for path, file_source in file_sources.items():
        is_reused = archive.parts_key and archive in (file_source, file_source.current_archive)
        if not is_reused:
            upload_bytes += entries[path].size
    return upload_bytes


def _build_lineage(
    context: Context, archive: Archive, source: Archive, abandoned_entries: list[Entry]
) -> CheckpointLineage:
    """Return the lineage of `archive` after a rollback to `source` that drops `abandoned_entries`."""
    version = archive.get_version()
    abandoned_paths = {entry.path for entry in abandoned_entries}
    abandoned_checkpoints = []
    for checkpoint in context.find_checkpoints(archive.get_tree()).checkpoints:
        if not abandoned_paths.isdisjoint(checkpoint.files):
            abandoned_checkpoints.append(checkpoint)
    lineage = (
        decode_lineage(version.lineage)
        .with_abandoned_files(abandoned_entries)
        .with_rollback(version.id, abandoned_checkpoints)
    )
    return replace(lineage, attempts=decode_lineage(source.get_version().lineage).attempts)
