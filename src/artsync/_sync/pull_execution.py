"""Executes a pull plan. The order is fixed: record the start, quarantine, restore, record the result, report."""

import logging
import os
import shutil
import stat
import time
from collections.abc import Set
from contextlib import suppress
from pathlib import Path

from artsync._destination import quote_argument, remove_zip_suffix
from artsync._errors import ArtsyncError, CorruptArchiveError, format_list, translate_os_errors
from artsync._permissions import make_private_directory
from artsync._repository import object_metadata
from artsync._repository.permissions import get_directory_readers
from artsync._sync.links import find_link_targets
from artsync._sync.pull_input import PullPlanner
from artsync._sync.pull_tracking import begin_tracking, finish_tracking, record_untracked_pull
from artsync._sync.restore import restore_entries
from artsync._tree import RESOLVED_CONFIG_PATH, Entry, iterate_parents
from artsync._units import format_names
from artsync._workspace.lineage import decode_lineage
from artsync._workspace.run_state_store import QUARANTINE_DIRECTORY, RunStateTransaction, delete_scratch_directory
from artsync._zip.digest import compute_digest
from artsync._zip.extract import STAGING_DIRECTORY

log = logging.getLogger(__name__)


def execute_pull(
    pull: PullPlanner, transaction: RunStateTransaction, typed_root: Path, restored_sizes: dict[str, int]
) -> None:
    """Carry out `pull`, and record it in `transaction`. `typed_root` is the directory as the user named it.

    `restored_sizes` gains the size of each restored file, by path, even if this raises.
    """
    archive = pull.archive
    plan = pull.plan
    transaction.limit_readers(archive.entries.values(), get_directory_readers(archive))
    # First, so that a push after a kill knows which files never arrived.
    if pull.will_track:
        begin_tracking(pull, transaction, typed_root)
    else:
        record_untracked_pull(pull, transaction)
    if plan.quarantine_paths:
        reason = f"The run goes on from {archive.name}. These differed from it or are not on its lineage"
        move_to_quarantine(pull.root, plan.quarantine_paths, reason)

    pointers = {path: content for path, content in pull.pointers.items() if path in plan.write_paths}
    link_targets = find_link_targets(pull.root, archive.entries) if pull.follows_links else {}
    damaged_paths, write_errors = restore_entries(
        pull.context,
        archive,
        pull.root,
        pull.entries_to_write,
        pointers,
        _list_read_only_directories(pull),
        link_targets,
    )
    # A killed pull may have left it, even after its last file.
    delete_scratch_directory(pull.root, STAGING_DIRECTORY)
    restored_paths = plan.write_paths - damaged_paths - write_errors.keys()
    for entry in pull.entries_to_write:
        if entry.kind != "dir" and entry.path in restored_paths and entry.path != RESOLVED_CONFIG_PATH:
            restored_sizes[entry.path] = entry.size
    if pull.will_track:
        pointer_digests = {path: compute_digest([content]) for path, content in pointers.items()}
        finish_tracking(pull, transaction, typed_root, restored_paths, pointer_digests)

    if damaged_paths:
        _flag_damaged_files(pull, damaged_paths)
        raise CorruptArchiveError(
            f"These files in {archive.name} are damaged or gone, and were not restored. The others were. "
            f"Push again from a good copy, or pull a dated one:{format_list(sorted(damaged_paths))}"
        )
    if write_errors:
        raise ArtsyncError(
            f"{pull.root} cannot hold these. The others were restored. Move what is in their way, pull onto "
            "another disk, or read one with `artsync cat`:"
            + format_list(f"{path}: {reason}" for path, reason in write_errors.items())
        )
    if plan.conflicting_paths:
        raise pull.create_conflict_error("The other files were restored")
    if pull.scope:
        pull.scope.record_success(transaction)
    _report_checkpoint_choice(pull)


def move_to_quarantine(root: Path, paths: Set[str], reason: str) -> None:
    """Move `paths` out of the trainer's view, into a new directory in the metadata of `root`, and log `reason`."""
    timestamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    quarantine = root / QUARANTINE_DIRECTORY / f"{timestamp}-{os.urandom(2).hex()}"
    top_level_paths = sorted(path for path in paths if paths.isdisjoint(iterate_parents(path)))
    for path in top_level_paths:
        with translate_os_errors(f"move {root / path} aside"):
            make_private_directory(quarantine)
            (quarantine / path).parent.mkdir(parents=True, exist_ok=True)
            # Not a rename, because the file may be on another disk, behind a link.
            shutil.move(root / path, quarantine / path)
    log.warning("%s, and are now in %s:%s", reason, quarantine, format_list(top_level_paths))


def _list_read_only_directories(pull: PullPlanner) -> list[Entry]:
    """Return the selected ones that exist already, as after a partial pull."""
    directories = []
    for path in pull.selected_paths - pull.plan.write_paths - pull.plan.conflicting_paths:
        entry = pull.archive.entries[path]
        if entry.kind == "dir" and not entry.mode & stat.S_IWUSR:
            directories.append(entry)
    return directories


def _flag_damaged_files(pull: PullPlanner, paths: Set[str]) -> None:
    """With the flag, the next push repairs the files, and `clean` spares their good copies."""
    if not pull.archive.current_archive:
        with suppress(ArtsyncError):
            pull.context.repository.flag_files(pull.archive, object_metadata.DAMAGED_FLAG, paths)


def _report_checkpoint_choice(pull: PullPlanner) -> None:
    name = pull.archive.name
    if pull.skipped_checkpoints:
        skipped = format_names([checkpoint.path for checkpoint in pull.skipped_checkpoints])
        resumed = pull.checkpoints[-1].path if pull.checkpoints else ""
        log.warning("%s is damaged or gone in %s, so the run goes on from %s.", skipped, name, resumed)
    if not pull.will_track:
        return
    version = pull.diff.version
    rollback_command = f"`artsync rollback {quote_argument(remove_zip_suffix(name))} --checkpoint STEP`"
    # A rollback leaves the log, and so the NaN in it, as it was.
    is_just_rolled_back = decode_lineage(version.lineage).rollback_version in version.ancestors[:1]
    if pull.options.selection.resume and (version.summary or {}).get("diverged") and not is_just_rolled_back:
        log.warning("The loss of %s has gone to NaN. To go on from before that, use %s.", name, rollback_command)
    elif pull.checkpoints and (latest := pull.catalog.latest) and latest not in pull.checkpoints:
        log.info(
            "A resume here goes on from %s, the run's latest. To go back, use %s; to branch, `run --start-from`.",
            latest.path,
            rollback_command,
        )
