"""Warns about checkpoints that lack the shards of other ranks, as when `--node` was not given."""

import logging
from collections.abc import Sequence

from artsync._checkpoints import find_checkpoints_with_missing_ranks, is_sharded, is_weights_file
from artsync._context import Context
from artsync._repository.archive import Archive
from artsync._units import format_names

MAX_NAMED_CHECKPOINTS = 3

log = logging.getLogger(__name__)


def format_missing_shards_advice(paths: Sequence[str]) -> str:
    """Return the advice for the checkpoints at `paths`, oldest first, which lack shards."""
    return (
        f"Other ranks' shards are missing from {_format_newest(paths)}, so that cannot be resumed from. "
        "If other machines write those to their own disks, give each one --node I/N."
    )


def warn_if_all_lack_shards(context: Context, archive: Archive) -> None:
    """Log a warning if every checkpoint in `archive` lacks shards."""
    if not archive.manifest_version or not is_sharded(path for path in archive.entries if is_weights_file(path)):
        return
    catalog = context.find_checkpoints(archive.get_tree())
    incomplete = find_checkpoints_with_missing_ranks(catalog)
    if not incomplete or (catalog.latest and catalog.latest not in incomplete):
        return
    paths = [checkpoint.path for checkpoint in incomplete]
    reason = (
        f"Not every node has sent {_format_newest(paths)}."
        if archive.manifest_version.nodes
        else format_missing_shards_advice(paths)
    )
    log.warning("%s has no complete checkpoint. %s", archive.name, reason)


def _format_newest(paths: Sequence[str]) -> str:
    return format_names(paths[::-1], MAX_NAMED_CHECKPOINTS)
