"""Separates runs that created the same name on Drive, which has no conditional create and whose search lags."""

from pathlib import Path

from artsync._context import Context
from artsync._nodes.duplicates import wait_until_listed
from artsync._storage.base import stat_object
from artsync._sync.archive_resolver import ArchiveResolver


def separate_new_archive(
    context: Context, resolver: ArchiveResolver, run_directory: Path, lock_timeout_seconds: float
) -> str | None:
    """Wait until the search shows the new archive of `run_directory`, and rename it while its name is a duplicate.

    A search that shows a file also shows every earlier one. Returns the name that `resolver` gave the archive, or
    None if it was not renamed. `lock_timeout_seconds` bounds the wait for the run's lock.
    """
    final_name = None
    while tracking_ref := context.run_states.load_state(run_directory).get_tracking_ref(context.destination):
        own_head = stat_object(context.store, tracking_ref.name, tracking_ref.object_id)
        if not own_head:
            break
        is_listed = wait_until_listed(context, own_head)
        listed_head = context.store.stat(tracking_ref.name, tracking_ref.object_id)
        if not listed_head:
            break
        # A renamed file keeps its creation time, so it can be older than one whose job has seen no duplicate and ended.
        with context.run_states.begin_transaction(run_directory, lock_timeout_seconds) as transaction:
            new_name = resolver.separate_duplicate(
                context, transaction, listed_head, even_if_oldest=resolver.has_renamed
            )
        final_name = new_name or final_name
        if not new_name or not is_listed:
            break
    return final_name
