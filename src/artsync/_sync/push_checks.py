"""The conditions under which a push is refused or fails, although it could be planned."""

import logging

from artsync._destination import quote_argument
from artsync._errors import CorruptArchiveError, RefusedError, format_list
from artsync._planning.divergence import Divergence
from artsync._repository.part_index import get_base_names
from artsync._storage.base import ObjectInfo
from artsync._sync import skipped_files
from artsync._sync.push_input import PlannedPush
from artsync._sync.scanner import Workspace
from artsync._sync.writer_scope import check_not_dated_copy

log = logging.getLogger(__name__)


def check_has_files(workspace: Workspace) -> None:
    """Raise RefusedError if `workspace` has no file to push."""
    scan = workspace.scan
    if scan.files:
        return
    if scan.credential_files:
        cause = "has only credential files"
    elif scan.excluded_paths:
        cause = "has only excluded files"
    else:
        cause = "is empty"
    raise RefusedError(f"{workspace.root} {cause}, so there is nothing to push. Check the path.")


def check_conflicts(push: PlannedPush) -> None:
    """Raise RefusedError if `push` overwrites another directory's changes, and the user can still choose a side.

    A running trainer's results must be archived in any case, so those go to a conflict copy or follow a dated copy.
    """
    local = push.input.local
    options = local.options
    if not push.plan.conflicting_paths or options.force:
        return
    if options.snapshot or options.from_trainer or local.has_active_trainer:
        return
    if push.input.resolution.divergence is Divergence.FOLLOWS_ROLLBACK:
        return
    raise RefusedError(
        f"{push.input.target.name} was replaced by another directory's push, and both have changed the files below. "
        "Take theirs with `artsync pull --force`, or keep these with "
        f"`artsync push {quote_argument(local.workspace.root)} --force`, which "
        f"keeps a dated copy; --name makes a separate archive:{format_list(sorted(push.plan.conflicting_paths))}"
    )


def check_can_commit(push: PlannedPush) -> None:
    """Raise if `push` must not, or cannot, write its archive; and warn if it would create a doubtful one."""
    local = push.input.local
    previous = push.input.previous
    check_not_dated_copy(local, push.input.target)
    # A lost file in a part is reported after the upload instead, so that it does not keep new checkpoints out.
    can_carry_lost_files = push.layout == "parts" and previous and push.plan.lost_paths <= previous.locations.keys()
    if not can_carry_lost_files:
        report_lost_files(push, None)
    is_new_archive = not push.input.target.head
    if (
        is_new_archive
        and local.options.unattended
        and (hint := skipped_files.format_nested_runs_hint(local.context, local.workspace))
    ):
        log.warning("%s is archived as one run, but %s.", local.workspace.root, hint)


def report_lost_files(push: PlannedPush, new_head: ObjectInfo | None) -> None:
    """Raise CorruptArchiveError if `push` carries over unreadable files that its `new_head` has not repaired.

    A node only warns, since another node may have them.
    """
    name = push.input.target.name
    lost_paths = sorted(push.plan.lost_paths)
    if lost_paths and not push.input.scope.is_exclusive:
        log.warning("These are damaged or gone in %s. Push from a node that has them:%s", name, format_list(lost_paths))
        return
    if lost_paths and new_head:
        lost_paths = sorted(push.plan.lost_paths - _find_repaired_paths(push, new_head))
    if lost_paths:
        raise CorruptArchiveError(
            f"These files in {name} are damaged or gone, and are not on disk either. Put them back (look in "
            f"the trash), or give them up with `artsync push --prune`:{format_list(lost_paths)}"
        )


def _find_repaired_paths(push: PlannedPush, new_head: ObjectInfo) -> set[str]:
    """A lost file is repaired if it shared its lost chunks with a file that has been sent again."""
    previous = push.input.previous
    if not previous:
        return set()
    archive = push.input.local.context.repository.open_archive(new_head)
    moved_paths = set()
    for path in push.plan.lost_paths:
        if get_base_names(archive.get_file_parts(path)) != get_base_names(previous.get_file_parts(path)):
            moved_paths.add(path)
    return moved_paths.difference(archive.find_unreadable_paths(moved_paths))
