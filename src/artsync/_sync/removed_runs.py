"""Remembers which runs the user has removed with `rm`, to tell a removed archive from a lost one."""

from contextlib import suppress

from artsync._context import Context
from artsync._errors import ArtsyncError
from artsync._repository import object_metadata
from artsync._repository.object_kinds import find_moved_head
from artsync._repository.removal import compute_tombstone
from artsync._storage.base import ObjectInfo
from artsync._workspace.run_state import TrackingRef

STATE_NAMESPACE = "removed"


def was_removed(context: Context, ref: TrackingRef, *, check_destination: bool) -> bool:
    """Return whether `artsync rm` removed the archive of `ref`, under any name.

    Without `check_destination`, only this machine's removals count. With it, any machine's do, and an archive that
    went to the trash counts only while it is there, since it may have been restored and lost since.
    """
    removal = context.state.get(STATE_NAMESPACE, _get_state_key(ref.destination, ref.run_id))
    if not check_destination or (removal and not removal.get("to_trash")):
        return bool(removal)
    store = context.get_store(ref.destination)
    if store.tombstones.list_tombstones() & {compute_tombstone(ref.run_id), compute_tombstone(ref.version_id)}:
        return True
    head = find_moved_head(store, ref.name, ref.object_id) if ref.object_id else None
    return bool(head and head.is_trashed and object_metadata.decode_metadata(head).is_removed)


def record_removal(context: Context, run_id: str, *, to_trash: bool) -> None:
    """Record in this machine's state that the run `run_id` was removed, and whether `to_trash`."""
    key = _get_state_key(context.destination, run_id)
    context.state.put(STATE_NAMESPACE, key, {"run": run_id, "to_trash": to_trash})


def delete_removal_record(context: Context, run_id: str) -> None:
    """Delete this machine's record that the run `run_id` was removed."""
    context.state.delete(STATE_NAMESPACE, _get_state_key(context.destination, run_id))


def clear_removal(context: Context, ref: TrackingRef, head: ObjectInfo) -> ObjectInfo:
    """Clear the records of a removal of `ref`'s archive, since `head` is back from the trash, and return the head."""
    if context.store.get_checksum(head) == ref.checksum:
        delete_removal_record(context, ref.run_id)
    if object_metadata.decode_metadata(head).is_removed:
        with suppress(ArtsyncError):
            return context.store.update_metadata(head, object_metadata.encode_changes(is_removed=False))
    return head


def _get_state_key(destination: str, run_id: str) -> str:
    return f"{destination} {run_id}"
