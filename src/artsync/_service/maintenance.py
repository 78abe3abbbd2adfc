"""Maintains the archives of runs that a sync no longer pushes: offloaded runs, and runs whose archive was removed."""

import logging
import os
from collections.abc import Sequence

from artsync._context import Context
from artsync._errors import ArtsyncError
from artsync._repository import object_metadata
from artsync._repository.maintenance import has_expired_history, run_maintenance
from artsync._storage.base import ObjectInfo, find_objects
from artsync._sync.removed_runs import clear_removal, was_removed
from artsync._workspace.discovery import RunRoot
from artsync._workspace.run_state import TrackingRef

log = logging.getLogger(__name__)


def maintain_offloaded_archives(context: Context, roots: Sequence[RunRoot]) -> None:
    """Expire the history of offloaded runs below `roots`, and detect archives that were restored from the trash."""
    tracking_refs = _find_inactive_refs(context, roots)
    if not tracking_refs:
        return
    try:
        heads_by_name = find_objects(context.store, [tracking_ref.name for tracking_ref in tracking_refs])
        for tracking_ref in tracking_refs:
            head = heads_by_name.get(tracking_ref.name)
            if head and not object_metadata.is_removal_committed(head):
                _maintain_archive(context, tracking_ref, head)
    except ArtsyncError as error:
        log.warning("The history of runs that are no longer on disk was not expired. %s", error)


def _find_inactive_refs(context: Context, roots: Sequence[RunRoot]) -> list[TrackingRef]:
    tracking_refs = []
    for path, run_state in context.run_states.load_known_runs().items():
        if not any(root.get_run_name(path) for root in roots):
            continue
        tracking_ref = run_state.get_tracking_ref(context.destination)
        if not tracking_ref:
            continue
        is_offloaded = tracking_ref.layout == "parts" and not os.path.lexists(path)
        if is_offloaded or was_removed(context, tracking_ref, check_destination=False):
            tracking_refs.append(tracking_ref)
    return tracking_refs


def _maintain_archive(context: Context, tracking_ref: TrackingRef, listed_head: ObjectInfo) -> None:
    is_expiry_due = has_expired_history(listed_head, context.history_policy, context.clock.now())
    if not is_expiry_due and not was_removed(context, tracking_ref, check_destination=False):
        return
    current_head = context.store.stat(listed_head.name)  # A listing may be minutes out of date.
    if not current_head:
        return
    archive = context.repository.open_archive(clear_removal(context, tracking_ref, current_head))
    if is_expiry_due and archive.get_version().run_id == tracking_ref.run_id:
        run_maintenance(archive, context.history_policy)
