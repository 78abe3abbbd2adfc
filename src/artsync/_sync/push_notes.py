"""The notes in the result of a push, which say what its plan leaves out, drops and carries over."""

import logging
from collections import defaultdict

from artsync._errors import format_list
from artsync._planning.push_plan import DropReason
from artsync._sync.push_input import PlannedPush
from artsync._tree import is_metadata_path
from artsync._units import format_count, format_names, format_size

MAX_PATHS_IN_NOTE = 8
MAX_PATHS_IN_LOG = 10_000
# A whole zip that sends this much again, and at least a third of its size, gets advice to use parts.
RESENT_BYTES_THRESHOLD = 10 * 10**6

log = logging.getLogger(__name__)


def report_plan(push: PlannedPush) -> list[str]:
    """Log the warnings about `push`, and return its notes."""
    push_input = push.input
    local = push_input.local
    notes = []
    for path in push_input.half_overwritten_paths:
        notes.append(f"{path} is incomplete on disk, so its archived version is kept")
        if not local.options.snapshot:
            advice = "Pull that with --force, or rename this one to have it pushed."
            log.warning("%s: %s. %s", local.workspace.root, notes[-1], advice)
    notes += push_input.scope.report_checkpoints(push_input.diff, push.merged)
    if push_input.target.name == local.workspace.run_state.conflict_copy_name:
        notes.append("it is a conflict copy, kept apart from the run's archive")
    abandoned_paths = {file.path for file in push_input.diff.lineage.abandoned_files}
    if skipped_paths := sorted(push_input.resolution.skipped_paths & abandoned_paths):
        notes.append(f"left out {format_names(skipped_paths)}, which the run's lineage has abandoned")
    return notes + _report_drops(push)


def describe_upload(push: PlannedPush) -> list[str]:
    """Return the notes on `push` that apply only after it has been uploaded."""
    notes = []
    if archive_only_paths := _list_archive_only_paths(push):
        notes.append(f"kept {format_count(len(archive_only_paths), 'file')} that only the archive holds")
    if repaired_paths := sorted(
        push.input.diff.version.damaged_paths - push.plan.lost_paths - push.plan.dropped.keys()
    ):
        notes.append(f"repaired {format_names(repaired_paths)}")
    previous = push.input.previous
    if push.layout == "whole" and push.input.local.context.config.layout is None and previous and previous.manifest:
        sent_bytes = push.estimate_upload_bytes()
        resent_bytes = sent_bytes - push.estimate_upload_bytes("parts")
        if resent_bytes >= max(RESENT_BYTES_THRESHOLD, sent_bytes // 3):
            notes.append(
                f"{format_size(resent_bytes)} of it was there already, and --layout parts sends only what changed"
            )
    return notes


def _report_drops(push: PlannedPush) -> list[str]:
    """Every file that the user's request drops is named. The trainer's rotation is routine."""
    dry_run = push.input.local.options.dry_run
    dropped = {**push.plan.dropped, **dict.fromkeys(push.input.pruned_offloaded_files, DropReason.PRUNED)}
    paths_by_reason = defaultdict(list)
    for path, reason in dropped.items():
        paths_by_reason[reason].append(path)

    verb = "would drop" if dry_run else "dropped"
    notes = []
    for reason, paths in paths_by_reason.items():
        notes.append(f"{verb} {format_names(paths, MAX_PATHS_IN_NOTE)} ({reason.value})")
        if len(paths) > MAX_PATHS_IN_NOTE and reason not in (DropReason.ROTATED, DropReason.TRANSIENT):
            log.info(
                "%s: %s as %s:%s",
                push.input.target.name,
                verb,
                reason.value,
                format_list(paths, max_count=MAX_PATHS_IN_LOG),
            )
    if DropReason.PRUNED in paths_by_reason and (spared_paths := sorted(_list_archive_only_paths(push))):
        notes.append(
            f"only what is lost {'would be' if dry_run else 'was'} given up, and not {format_names(spared_paths)}"
        )
    return notes


def _list_archive_only_paths(push: PlannedPush) -> list[str]:
    diff = push.input.diff
    return [
        path
        for path in push.plan.carried_paths - diff.peer_paths
        if path not in diff.local_entries and not is_metadata_path(path)
    ]
