"""Keeps the work of a conflicting job in one dated name: its conflict copy, or its overtaken head."""

import itertools
import logging
from dataclasses import replace

from artsync._checkpoints import is_behind
from artsync._destination import format_dated_name, parse_dated_name, quote_argument, remove_zip_suffix
from artsync._errors import ArtsyncError
from artsync._planning.divergence import Divergence
from artsync._repository import removal
from artsync._repository.archive import Archive
from artsync._repository.maintenance import abort_pending_upload
from artsync._sync.diff import compute_checkpoint_signature
from artsync._sync.push_input import PlannedPush, PushInput
from artsync._sync.validation import collect_validation_errors
from artsync._tree import is_metadata_path
from artsync._workspace.lineage import decode_lineage
from artsync._workspace.run_state import TrackingRef
from artsync._workspace.run_state_store import RunStateTransaction
from artsync._workspace.version import PRESENT_STATES, DatedCopy, get_content_id

log = logging.getLogger(__name__)


def choose_conflict_copy_name(transaction: RunStateTransaction, push_input: PushInput) -> str:
    """Return the name that the directory of `push_input` pushes to instead, and store it in `transaction`."""
    context = push_input.local.context
    run_state = transaction.run_state
    target = push_input.target
    if parse_dated_name(run_state.conflict_copy_name) == remove_zip_suffix(target.name):
        return run_state.conflict_copy_name
    for timestamp in itertools.count(int(context.clock.now())):
        name = format_dated_name(target.name, timestamp)
        if not context.store.stat(name, target.version.dated_copy_ids.get(name, "")):
            break
    log.warning(
        "%s has gone another way since %s last pushed or pulled it, and stays as it is. This directory's work goes to "
        "%s. To make it the run's instead, use `artsync push %s --force`.",
        target.name,
        transaction.root,
        name,
        quote_argument(transaction.root),
    )
    transaction.save_state(replace(run_state.without_conflict_copy(), conflict_copy_name=name))
    return name


def remove_superseded_copies(transaction: RunStateTransaction, push: PlannedPush, primary: PushInput) -> None:
    """After `push`, remove the dated names that held its directory's earlier work.

    `primary` is the comparison with the run's own archive. It is `push.input` unless that went to a conflict copy.
    """
    context = primary.local.context
    divergence = primary.resolution.divergence
    ref = primary.target.ref
    candidates = []
    for version_id, dated_copy in decode_lineage(primary.target.version.lineage).displaced_versions:
        if ref and version_id == ref.version_id:
            candidates.append((ref, dated_copy))
    run_state = transaction.run_state
    if push.input.target.name != primary.target.name:
        _suspend_primary_push(transaction, push, primary)
    elif divergence is Divergence.LOCAL_AHEAD and run_state.conflict_copy_name:
        if conflict_ref := run_state.get_tracking_ref(context.destination, run_state.conflict_copy_name):
            candidates.append((conflict_ref, DatedCopy(conflict_ref.name, conflict_ref.object_id)))
        transaction.save_state(run_state.without_conflict_copy())
    if divergence not in (Divergence.LOCAL_AHEAD, Divergence.LOCAL_BEHIND):
        return

    for candidate_ref, dated_copy in candidates:
        try:
            archive = context.repository.open_if_zip(context.store.stat(dated_copy.name, dated_copy.id))
            if archive and _is_superseded(archive, candidate_ref, push, primary):
                removal.remove_head(context.store, context.clock, archive.object_info, archive, permanently=True)
        except ArtsyncError as error:
            log.warning("%s holds earlier work of this directory, and could not be removed. %s", dated_copy.name, error)


def _suspend_primary_push(transaction: RunStateTransaction, push: PlannedPush, primary: PushInput) -> None:
    """Delete the directory's unfinished upload to the run's own archive, and mark no further snapshot as due."""
    destination = primary.local.context.destination
    target = primary.target
    if target.archive and (pending_upload := transaction.run_state.get_pending_upload(destination, target.name)):
        abort_pending_upload(target.archive, pending_upload)
        transaction.save_state(transaction.run_state.without_pending_upload(pending_upload))
    if ref := transaction.run_state.get_tracking_ref(destination, target.name):
        cache = replace(ref.cache, checkpoint_signature=compute_checkpoint_signature(push.input.diff.local_catalog))
        transaction.save_state(transaction.run_state.with_tracking_ref(replace(ref, cache=cache)))


def _is_superseded(archive: Archive, ref: TrackingRef, push: PlannedPush, primary: PushInput) -> bool:
    """Return whether `archive` holds only what an ordinary push from this directory would have replaced or dropped."""
    local = primary.local
    version = archive.manifest_version
    if (
        not version
        or version.id != ref.version_id
        or collect_validation_errors(push.merged.catalog, push.tree.probe_results)
    ):
        return False
    archived_catalog = local.context.find_checkpoints(archive.get_tree())
    latest = push.merged.catalog.latest
    if archived_catalog.latest and (not latest or is_behind(latest, archived_catalog.latest)):
        return False

    is_primary_push = push.input.target.name == primary.target.name
    primary_entries = push.plan.entries if is_primary_push else primary.target.version.entries
    primary_contents = {get_content_id(entry) for entry in primary_entries.values()}
    replaceable_paths = set(push.plan.entries)
    for checkpoint in archived_catalog.checkpoints:
        if checkpoint.step is not None and local.context.config.archive_keep != "all":
            replaceable_paths.update(checkpoint.files)
    index = local.indexes.get(ref.index_key, {})
    for path, entry in archive.entries.items():
        if entry.kind != "file" or is_metadata_path(path) or get_content_id(entry) in primary_contents:
            continue
        row = index.get(path)
        was_local = row and row.content_id == get_content_id(entry) and row.state in PRESENT_STATES
        if not was_local or path not in replaceable_paths or path in version.only_copy_paths:
            return False
    return True
