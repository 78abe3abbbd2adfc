"""Reads an archive that a concurrent push may replace."""

from collections.abc import Callable

from artsync._context import Context
from artsync._errors import ConflictError, CorruptArchiveError
from artsync._retry import RetryPolicy, retry_on_conflict
from artsync._storage.base import ObjectInfo, stat_object

_MAX_RETRIES = 10


def read_with_retry[T](context: Context, head: ObjectInfo, read: Callable[[ObjectInfo], T]) -> T:
    """Return `read(head)`. If `head` is replaced meanwhile, call `read` again with its replacement.

    `read` must open the archive itself, and print nothing.
    """

    def read_current_head() -> T:
        nonlocal head
        try:
            return read(head)
        except (ConflictError, CorruptArchiveError) as error:
            # A head can also look damaged because it was replaced, or because the parts that it lists were deleted.
            current_head = stat_object(context.store, head.name, head.id)
            if isinstance(error, CorruptArchiveError) and current_head and current_head.etag == head.etag:
                raise
            head = current_head or context.repository.require_archive(head.name)
            raise ConflictError(f"{head.name} changed while it was being read. Try again.") from error

    return retry_on_conflict(read_current_head, RetryPolicy(context.clock, max_lost_races=_MAX_RETRIES))
