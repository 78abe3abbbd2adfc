"""Decides which files share a part. A part is deleted as a unit, so files with the same lifetime are grouped."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Protocol

from artsync._checkpoints import CheckpointCatalog
from artsync._tree import RESOLVED_CONFIG_PATH, Entry

_KIB = 2**10
_MIB = 2**20

MAX_HEAD_BYTES = 256 * _KIB  # Every push uploads the head.
LARGE_FILE_BYTES = 4 * _MIB  # From this size, a file gets its own part.
_MAX_BUNDLE_BYTES = 32 * _MIB
_ENTRY_OVERHEAD_BYTES = 150

# Drive allows three writes a second, however small they are.
_TINY_PART_BYTES = 64 * _KIB
_MAX_TINY_PARTS = 16

_MIN_REPACK_WASTE_BYTES = 256 * _KIB
_MIN_COMPACTION_WASTE_BYTES = 64 * _KIB
_COMPACTION_WASTE_DIVISOR = 50  # A full compaction tolerates 2% of a part as waste.
_ARCHIVE_WASTE_DIVISOR = 8  # Parts of chunks may waste an eighth of the archive's used bytes.


class _Sized(Protocol):
    @property
    def size(self) -> int: ...


class FileGrouping(NamedTuple):
    """The files for the head, and for each new part."""

    head_entries: list[Entry]
    part_groups: list[list[Entry]]  # The newest checkpoint's come first.


def group_files(files: Iterable[Entry], catalog: CheckpointCatalog) -> FileGrouping:
    """Group `files` by their checkpoint in `catalog`. A large file is alone, and a few small ones go in the head."""
    checkpoints = sorted(catalog.checkpoints, key=lambda item: (item is not catalog.latest, -item.mtime_ns))
    rank_by_path = {path: rank for rank, checkpoint in enumerate(checkpoints) for path in checkpoint.files}
    other_rank = len(checkpoints)  # For files outside every checkpoint.

    groups = []
    small_files_by_rank = defaultdict(list)
    for entry in sorted(files):
        if entry.size >= LARGE_FILE_BYTES:
            groups.append([entry])
        else:
            small_files_by_rank[rank_by_path.get(entry.path, other_rank)].append(entry)
    head_entries, small_files_by_rank[other_rank] = _select_head_files(small_files_by_rank[other_rank])

    tiny_ranks = []
    for rank, entries in small_files_by_rank.items():
        if rank != other_rank and sum(entry.size for entry in entries) < _TINY_PART_BYTES:
            tiny_ranks.append(rank)
    if len(tiny_ranks) > _MAX_TINY_PARTS:
        merged_entries = []
        for rank in sorted(tiny_ranks):
            merged_entries += small_files_by_rank.pop(rank)
        small_files_by_rank[min(tiny_ranks)] = merged_entries

    for entries in small_files_by_rank.values():
        groups += split_into_bundles(entries)
    groups.sort(key=lambda group: (rank_by_path.get(group[0].path, other_rank), -group[0].size))
    return FileGrouping(head_entries, groups)


def split_into_bundles[T: _Sized](items: Iterable[T]) -> Iterator[list[T]]:
    """Yield consecutive `items` in lists of at most _MAX_BUNDLE_BYTES. A larger item is alone."""
    bundle: list[T] = []
    bundle_bytes = 0
    for item in items:
        if bundle and bundle_bytes + item.size > _MAX_BUNDLE_BYTES:
            yield bundle
            bundle = []
            bundle_bytes = 0
        bundle.append(item)
        bundle_bytes += item.size
    if bundle:
        yield bundle


def needs_repacking(content_bytes: int, used_bytes: int, *, full_compaction: bool) -> bool:
    """Return whether to upload a part's `used_bytes` again in order to free the rest of its `content_bytes`."""
    wasted_bytes = content_bytes - used_bytes
    if full_compaction:
        return wasted_bytes > max(content_bytes // _COMPACTION_WASTE_DIVISOR, _MIN_COMPACTION_WASTE_BYTES)
    return wasted_bytes > max(used_bytes, _MIN_REPACK_WASTE_BYTES)


def select_parts_to_repack(
    usage_by_part: Mapping[int, tuple[int, int]], total_used_bytes: int, *, full_compaction: bool
) -> Iterator[int]:
    """Yield the numbers of the parts of chunks to repack. `usage_by_part` has each one's content and used bytes.

    Without `full_compaction`, frozen tensors are uploaded again only while the waste is large for `total_used_bytes`.
    """

    def get_utilization(part_number: int) -> float:
        content_bytes, used_bytes = usage_by_part[part_number]
        return used_bytes / max(content_bytes, 1)

    wasted_bytes = sum(content_bytes - used_bytes for content_bytes, used_bytes in usage_by_part.values())
    max_wasted_bytes = max(total_used_bytes // _ARCHIVE_WASTE_DIVISOR, LARGE_FILE_BYTES)
    for part_number in sorted(usage_by_part, key=get_utilization):
        content_bytes, used_bytes = usage_by_part[part_number]
        is_over_limit = full_compaction or wasted_bytes > max_wasted_bytes
        if is_over_limit and needs_repacking(content_bytes, used_bytes, full_compaction=full_compaction):
            wasted_bytes -= content_bytes - used_bytes
            yield part_number


def _select_head_files(files: list[Entry]) -> tuple[list[Entry], list[Entry]]:
    """Split `files` into those for the head and the rest.

    The head takes the most recently modified, which are likely to change again. On overflow it is filled only halfway.
    """
    total_bytes = sum(entry.size + _ENTRY_OVERHEAD_BYTES for entry in files)
    free_bytes = MAX_HEAD_BYTES if total_bytes <= MAX_HEAD_BYTES else MAX_HEAD_BYTES // 2
    head_paths = set()
    for entry in sorted(files, key=lambda entry: (entry.path != RESOLVED_CONFIG_PATH, -entry.mtime_ns)):
        required_bytes = entry.size + _ENTRY_OVERHEAD_BYTES
        if required_bytes <= free_bytes:
            free_bytes -= required_bytes
            head_paths.add(entry.path)
    head_entries = [entry for entry in files if entry.path in head_paths]
    other_entries = [entry for entry in files if entry.path not in head_paths]
    return head_entries, other_entries
