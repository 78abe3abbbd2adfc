"""Deletes verified files. Each is checked for changes once more, just before it is deleted."""

import os
import shutil
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from artsync._commands.clean.verification import has_archived_content
from artsync._errors import ArtsyncError, RefusedError, translate_os_errors
from artsync._permissions import OWNER_ONLY, restrict_readers
from artsync._results import CleanDecision, CleanResult
from artsync._sync.scanner import Workspace
from artsync._tree import METADATA_DIRECTORY, Entry, iterate_parents
from artsync._workspace.run_state_store import DELETION_DIRECTORY, QUARANTINE_DIRECTORY, RUN_STATE_FILE
from artsync._workspace.scan import FileId, get_allocated_bytes, resolve_path
from artsync._workspace.source_reader import SourceReader


def measure_freeable_bytes(root: Path, paths: Iterable[str]) -> int:
    """Return the space that deleting `paths` in `root` would free.

    Holes use no space, and a file with several hard links counts only if all of them are in `paths`.
    """
    total_bytes = 0
    link_counts = Counter[FileId]()
    for path in paths:
        with suppress(OSError):
            stat_result = os.lstat(f"{root}/{path}")
            if stat_result.st_nlink > 1:
                file_id = (stat_result.st_dev, stat_result.st_ino)
                link_counts[file_id] += 1
                if link_counts[file_id] != stat_result.st_nlink:
                    continue
            total_bytes += get_allocated_bytes(stat_result)
    return total_bytes


def delete_files(
    run: Workspace,
    reader: SourceReader,
    archived_entries: Mapping[str, Entry],
    removals: list[CleanDecision],
    result: CleanResult,
    *,
    atomically: bool,
) -> None:
    """Delete the files of `removals` from `run` if they still match `reader` or `archived_entries`. Update `result`.

    `atomically` is for a live run, whose trainer could mistake a half-deleted directory for its newest checkpoint.
    """
    root = run.root

    @lru_cache(maxsize=1)
    def is_real_directory(directory: str) -> bool:
        return resolve_path(root / directory) == root / directory

    for decision in removals:
        # The trainer may have rotated some away since they were verified.
        existing_paths = [path for path in decision.files if os.path.lexists(f"{root}/{path}")]
        try:
            for path in existing_paths:
                is_inside_run = is_real_directory(path.rpartition("/")[0])
                if not is_inside_run or not _is_unchanged(root, reader.entries[path], archived_entries):
                    raise RefusedError("it has just changed")
            freed_bytes = measure_freeable_bytes(root, existing_paths)
            is_removed = atomically and _remove_atomically(root, decision)
            if not is_removed:
                for path in existing_paths:
                    with translate_os_errors(f"remove {root}/{path}"), suppress(FileNotFoundError):
                        os.unlink(f"{root}/{path}")
            result.bytes_freed += freed_bytes
        except ArtsyncError as error:
            result.unproved |= {path: str(error) for path in decision.files if os.path.lexists(root / path)}
        result.removed += [path for path in existing_paths if path not in result.unproved]


def remove_empty_directories(run: Workspace, removals: list[CleanDecision], *, is_whole_run: bool) -> None:
    """Remove the empty directories of the checkpoints in `removals`, or with `is_whole_run`, all of those in `run`."""
    checkpoint_directories = set() if is_whole_run else _get_checkpoint_directories(removals)
    for path, entry in reversed(run.scan.entries.items()):
        if entry.kind != "dir":
            continue
        if not is_whole_run and checkpoint_directories.isdisjoint((path, *iterate_parents(path))):
            continue
        if is_whole_run and path in run.scan.nested_runs:
            _remove_metadata_directory(run.root / path)
        with suppress(OSError):
            (run.root / path).rmdir()


def has_only_metadata(root: Path, result: CleanResult) -> bool:
    """Return whether only the run state is left in `root`. Add anything else that was to be removed to `result`."""
    kept_names = {decision.path.partition("/")[0] for decision in result.plan if decision.action == "keep"}
    with translate_os_errors(f"read {root}"):
        unexpected_names = sorted(set(os.listdir(root)) - kept_names - {METADATA_DIRECTORY})
    if not result.unproved:
        result.unproved = dict.fromkeys(unexpected_names, "it is not in the archive")
    if os.path.lexists(root / QUARANTINE_DIRECTORY):
        result.unproved[QUARANTINE_DIRECTORY] = (
            "it holds files that a resume moved to quarantine, and that no archive has"
        )
    return not result.unproved and not kept_names


def remove_run_directory(root: Path) -> None:
    """Remove `root`, which has only its metadata directory, unless it is a mount point or is in use again."""
    if os.path.lexists(root / RUN_STATE_FILE) and os.access(root / METADATA_DIRECTORY, os.W_OK):
        return  # A pull has begun since the lock was released.
    _remove_metadata_directory(root)
    with translate_os_errors(f"remove {root}"):
        if not os.path.ismount(root):
            root.rmdir()


def _get_checkpoint_directories(removals: list[CleanDecision]) -> set[str]:
    """Return the checkpoints' own directories, without their parents: the trainer will save into those again."""
    directories = set()
    parent_directories: set[str] = set()
    for decision in removals:
        directories.add(decision.path)
        if len(decision.files) > 1:
            directories.update(path.rpartition("/")[0] for path in decision.files)
        parent_directories.update(iterate_parents(decision.path))
    return directories - parent_directories


def _remove_metadata_directory(root: Path) -> None:
    with suppress(OSError):
        if os.listdir(root) == [METADATA_DIRECTORY] and not os.path.lexists(root / QUARANTINE_DIRECTORY):
            shutil.rmtree(root / METADATA_DIRECTORY, ignore_errors=True)


def _is_unchanged(root: Path, entry: Entry, archived_entries: Mapping[str, Entry]) -> bool:
    with translate_os_errors(f"remove {root}/{entry.path}"):
        stat_result = os.lstat(f"{root}/{entry.path}")
    if stat_result.st_ino != entry.inode or stat_result.st_mtime_ns != entry.mtime_ns:
        return False
    if entry.kind == "file" and stat_result.st_size != entry.size:
        return False
    if stat_result.st_ctime_ns == entry.ctime_ns:
        return True
    # Deleting another hard link to the file also changes its ctime, so the content is verified again.
    if entry.path not in archived_entries:
        return False
    return has_archived_content(SourceReader(root, {entry.path: entry}, {}), archived_entries[entry.path])


def _remove_atomically(root: Path, decision: CleanDecision) -> bool:
    """Rename the checkpoint directory of `decision` and then delete it. Return False if that is not possible."""
    directory = root / decision.path
    if directory.is_symlink() or not directory.is_dir():
        return False
    contained_paths = set()
    for path in directory.rglob("*"):
        if path.is_symlink() or not path.is_dir():
            contained_paths.add(path.relative_to(root).as_posix())
    if contained_paths != set(decision.files):
        return False
    temporary_path = root / DELETION_DIRECTORY
    try:
        os.rename(directory, temporary_path)
    except OSError:
        return False
    restrict_readers(temporary_path, OWNER_ONLY)  # Its former parent may have been private.
    shutil.rmtree(temporary_path, ignore_errors=True)
    return True
