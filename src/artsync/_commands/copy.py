"""Copies archives from one destination to another, with their history and dated copies."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from artsync._commands.archive_selection import LOCK_TIMEOUT_SECONDS, expand_archive_patterns
from artsync._commands.listing import resolve_archive_or_folder
from artsync._context import Context
from artsync._destination import parse_dated_name, remove_zip_suffix
from artsync._errors import ArtsyncError, ConflictError, RefusedError, UnavailableError, UsageError
from artsync._formats.schema import Key
from artsync._permissions import ALL_USERS
from artsync._repository import object_metadata
from artsync._repository.archive import Archive, ArchiveRole
from artsync._repository.garbage_collection import collect_garbage
from artsync._repository.importer import ArchiveImporter
from artsync._repository.object_copier import ObjectCopier
from artsync._repository.permissions import get_archive_readers, restrict_archive
from artsync._repository.references import register_with_primary_head
from artsync._repository.repository import Repository
from artsync._repository.transaction import Transaction
from artsync._retry import RetryPolicy, retry_on_conflict
from artsync._storage.base import ObjectInfo
from artsync._workspace.version import DatedCopy, Version, get_content_id

_MAX_RETRIES = 2


@dataclass
class CopyResult:
    """The result of copying one archive or dated copy."""

    name: Annotated[str, Key("name")]
    action: Annotated[str, Key("action")] = "unchanged"  # Or created, updated, refused or failed.
    bytes_sent: Annotated[int, Key("bytes_sent")] = 0
    reason: Annotated[str, Key("reason")] = ""


def copy_archives(source: Context, target: Context, patterns: Sequence[str]) -> Iterator[CopyResult]:
    """Copy the archives that match `patterns` (by default, all) from `source` to `target`, and yield each result.

    A failure of one archive does not stop the others.
    """
    if source.destination == target.destination:
        raise UsageError(f"--from and --to are both {source.destination}. Give two destinations.")
    all_infos = source.repository.list_archives()
    copied_names: set[str] = set()
    # Dated copies come last, since most are copied with their archive.
    for head_info in sorted(_select_zips(source, patterns, all_infos), key=object_metadata.has_dated_copy_name):
        if head_info.name in copied_names:
            continue
        dated_names = [
            info.name for info in all_infos if parse_dated_name(info.name) == remove_zip_suffix(head_info.name)
        ]
        for result in _copy_with_retries(source.repository, target, head_info, dated_names):
            copied_names.add(result.name)
            yield result


def _select_zips(source: Context, patterns: Sequence[str], all_infos: list[ObjectInfo]) -> list[ObjectInfo]:
    """Return the archives that `patterns` name, each once. No pattern, or `/`, selects from `all_infos`."""
    selected_infos: list[ObjectInfo] = []
    for name in expand_archive_patterns(source, [pattern for pattern in patterns if pattern != "/"]):
        match = resolve_archive_or_folder(source, name)
        selected_infos += match if isinstance(match, list) else [match]
    if not patterns or "/" in patterns:
        selected_infos = all_infos
    zips_by_name = {
        info.name: info for info in selected_infos if info.verified_checksum or info.name.lower().endswith(".zip")
    }
    return list(zips_by_name.values())


def _copy_with_retries(
    source: Repository, target: Context, head_info: ObjectInfo, dated_names: list[str]
) -> list[CopyResult]:
    """Copy `head_info` and `dated_names`. If a push changes it meanwhile, copy the new version, reusing parts."""
    results: dict[str, CopyResult] = {}

    def copy_current_version() -> None:
        with (
            target.lock_archive(head_info.name, LOCK_TIMEOUT_SECONDS),
            target.create_progress(head_info.name) as report_progress,
        ):
            archive = source.open_last_valid(head_info)
            _ArchiveGroupCopier(source, target, archive, results, report_progress).copy_group(dated_names)

    def reload_after_conflict(error: ArtsyncError) -> bool:
        """Return whether another writer caused `error`. If so, the next attempt reads the source's current head."""
        nonlocal head_info
        if isinstance(error, UnavailableError):
            return False
        current_info = source.store.stat(head_info.name, head_info.id)
        if not current_info or (current_info.etag == head_info.etag and not isinstance(error, ConflictError)):
            return False
        head_info = current_info
        return True

    policy = RetryPolicy(target.clock, reload_after_conflict, _MAX_RETRIES, retried_errors=(ArtsyncError,))
    try:
        retry_on_conflict(copy_current_version, policy)
    except UnavailableError:
        raise
    except ArtsyncError as error:
        result = results.setdefault(head_info.name, CopyResult(head_info.name))
        result.action = "refused" if isinstance(error, RefusedError) else "failed"
        result.reason = str(error)
    return list(results.values())


class _ArchiveGroupCopier:
    """Copies one archive and its dated copies. Parts precede the head that lists them, and the primary head is last.

    In each method, `archive` is at the source, and `existing` is what has the same name at the target.
    """

    _importer: ArchiveImporter  # `copy_group` creates it, once the readers are known.

    def __init__(
        self,
        source: Repository,
        target: Context,
        primary: Archive,
        results: dict[str, CopyResult],
        report_progress: Callable[[float, float], None],
    ) -> None:
        self._source = source
        self._target = target
        self._primary = primary
        self._results = results
        self._report_progress = report_progress
        self._current_name = primary.name
        self._total_bytes = 0

    def copy_group(self, dated_names: list[str]) -> None:
        """Copy the primary archive, the dated copies that it lists, and those called `dated_names`."""
        primary = self._primary
        store = self._target.store
        existing = self._open_existing(primary)  # First, because a refusal must leave nothing behind.
        dated_copies = [] if primary.role is ArchiveRole.DATED_COPY else self._open_dated_copies(dated_names)
        readers = ALL_USERS
        if store.capabilities.directory:
            for archive in (primary, *dated_copies):  # They share parts.
                readers &= get_archive_readers(archive)
        if existing:
            restrict_archive(existing, readers)
        copier = ObjectCopier(store, self._target.clock, self._count_sent_bytes, readers)
        self._importer = ArchiveImporter(primary, copier)
        self._total_bytes = primary.size + sum(dated_copy.object_info.size for dated_copy in dated_copies)

        for dated_copy in dated_copies:
            self._copy_archive(dated_copy, self._open_existing(dated_copy))
        # The dated copies may have changed the metadata of `existing`.
        current_existing = self._open_existing(primary) if existing else None
        target_head = self._copy_archive(primary, current_existing) or existing
        assert target_head
        if primary.role is not ArchiveRole.DATED_COPY:
            self._importer.link_dated_copies(target_head.object_info.id)

    def _open_dated_copies(self, dated_names: list[str]) -> list[Archive]:
        copy_infos = {}
        for dated_copy in (*self._primary.get_version().dated_copies, *(DatedCopy(name, "") for name in dated_names)):
            if copy_info := self._source.store.stat(*dated_copy):
                copy_infos[copy_info.name] = copy_info
        return [self._source.open_archive(copy_info) for copy_info in copy_infos.values()]

    def _open_existing(self, archive: Archive) -> Archive | None:
        """Open what has the name of `archive` at the target. Raises RefusedError if `archive` must not replace it."""
        store = self._target.store
        self._results.setdefault(archive.name, CopyResult(archive.name))
        if archive.head.has_newer_format:
            raise RefusedError(f"{archive.name} was written by a newer artsync. Upgrade this one.")
        existing_info = store.stat(archive.name)
        if not existing_info:
            self._target.check_can_create_archive()
            return None
        if reason := store.health.get_replace_error(existing_info):
            raise RefusedError(reason)
        existing = self._target.repository.open_last_valid(existing_info)
        if reason := _get_refusal_reason(archive.get_version(), existing):
            raise RefusedError(
                f"{archive.name} at {store.display_name} {reason}, so it stays. Move it away with `artsync mv` first."
            )
        return existing

    def _copy_archive(self, archive: Archive, existing: Archive | None) -> Archive | None:
        """Write `archive` over `existing` and return the result, or return None if `existing` is up to date."""
        repository = self._target.repository
        version = archive.get_version()
        self._current_name = archive.name
        if existing and _is_same_version(version, existing.get_version()) and not _is_damaged(existing):
            repository.flag_files(
                existing, object_metadata.ONLY_COPY_FLAG, version.only_copy_paths & existing.entries.keys()
            )
            collect_garbage(existing.store, existing.clock, existing.name, existing.part_index).log_warning(
                existing.name
            )
            if existing.role is ArchiveRole.DATED_COPY and existing.parts_key:
                self._importer.target_copies.append(existing)
            return None

        head_info = None
        if existing:
            head_info = existing.object_info
            if head_info.revision_id:
                head_info = repository.store.stat(existing.name)
        transaction = Transaction(repository, head_info, existing)
        if existing:
            version = _preserve_only_copies(transaction, version, existing)
        result = transaction.commit(transaction.import_parts(archive, version, self._importer))
        self._results[archive.name].action = "updated" if existing else "created"
        written = repository.open_archive(result.object_info)
        if written.role is ArchiveRole.DATED_COPY and written.parts_key:
            self._importer.target_copies.append(written)
            register_with_primary_head(written)
        return written

    def _count_sent_bytes(self, sent_bytes: int) -> None:
        self._results[self._current_name].bytes_sent += sent_bytes
        self._report_progress(sum(result.bytes_sent for result in self._results.values()), self._total_bytes)


def _preserve_only_copies(transaction: Transaction, version: Version, existing: Archive) -> Version:
    """Return `version` with the only copies of `existing`, which someone may have cleaned against.

    Those that `version` also has keep their flag. If it lacks one, `existing` gets a dated copy in `transaction`.
    """
    existing_version = existing.get_version()
    new_contents = _get_contents(version)
    old_contents = _get_contents(existing_version)
    only_copy_paths = {path for path in existing_version.only_copy_paths if path in old_contents}
    unchanged_paths = {path for path in only_copy_paths if new_contents.get(path) == old_contents[path]}
    if unchanged_paths != only_copy_paths:
        dated_copy = transaction.create_dated_copy()
        version = replace(version, dated_copies=(*version.dated_copies, dated_copy))
    return replace(version, only_copy_paths={*version.only_copy_paths, *unchanged_paths})


def _get_refusal_reason(version: Version, existing: Archive) -> str:
    """Return why `version` must not replace `existing`, or an empty string if it may."""
    existing_version = existing.get_version()
    if _is_same_version(version, existing_version):
        return ""
    if version.run_id != existing_version.run_id:
        return "holds another run"
    if existing_version.id in version.ancestors:
        return ""
    # A version lists only its recent ancestors. Beyond those, it must be known that nobody has pushed to the target.
    is_mirror = existing.metadata.is_mirror
    if is_mirror and version.is_descendant_of(existing_version.id, existing_version.generation):
        return ""
    return "has versions that the source lacks"


def _is_same_version(version: Version, other: Version) -> bool:
    if version.id == other.id:
        return True
    # The id of a zip that artsync did not number is its checksum, which differs between stores.
    return not version.generation and not other.generation and _get_contents(version) == _get_contents(other)


def _get_contents(version: Version) -> dict[str, str]:
    return {path: get_content_id(version.entries[path]) for path in version.file_paths}


def _is_damaged(archive: Archive) -> bool:
    return bool(archive.object_info.revision_id or archive.find_damaged_paths())
