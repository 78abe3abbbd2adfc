"""A head's index of every object that belongs to it, and the pure functions that mark objects for deletion."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, NamedTuple

from artsync._config.model import Percentage
from artsync._formats.schema import Key
from artsync._storage.base import ObjectRef
from artsync._tree import iterate_parents

_MIN_HISTORY_BYTES = 64 * 10**6
# A limit of 100% must hold the previous version, even if that compressed slightly worse.
_HISTORY_SIZE_TOLERANCE = 1.01
# Each version costs a row in every head, and an object at the destination.
_MAX_HISTORY_VERSIONS = 64
_MIN_AGE_SECONDS = 1e-3


@dataclass(frozen=True)
class Part:
    """An immutable object in the parts folder: a zip of files, or an earlier head."""

    # The name at the destination when it was last seen. The base name starts with the generation that first used it.
    name: Annotated[str, Key("name")]
    id: Annotated[str, Key("id")]
    size: Annotated[int, Key("size")]
    checksum: Annotated[str, Key("checksum", optional=True)] = ""
    # The store's etag, with which a local store can tell that the part is unchanged without reading it.
    etag: Annotated[str, Key("version", optional=True)] = ""
    # The total size of its files, including those that the head no longer uses.
    content_bytes: Annotated[int, Key("content", optional=True)] = 0
    # The paths that it holds and the head does not take from it. A directory ends in a slash.
    stale_paths: Annotated[tuple[str, ...], Key("stale", optional=True)] = ()
    # Whether another head, such as a dated copy, may need it.
    is_referenced: Annotated[bool, Key("pinned", optional=True)] = False
    # For a retained part: the last generation that history reads from it, or 0 for none.
    last_generation: Annotated[int, Key("until", optional=True)] = 0
    # For a retained part: the files that it is retained for, if they are few.
    history_paths: Annotated[tuple[str, ...], Key("paths", optional=True)] = ()

    @cached_property
    def base_name(self) -> str:
        """The name without the folder. It identifies the part, since the folder may be renamed."""
        return self.name.rpartition("/")[2]

    @cached_property
    def first_generation(self) -> int:
        """The generation that first used the part."""
        return int(self.base_name.partition("-")[0])


@dataclass(frozen=True)
class HistoryEntry:
    """A version of an archive, as `log` lists it."""

    version_id: Annotated[str, Key("version")]
    generation: Annotated[int, Key("generation", optional=True)] = 0
    time: Annotated[float, Key("time", optional=True)] = 0
    host: Annotated[str | None, Key("host", optional=True)] = None
    step: Annotated[int | None, Key("step", optional=True)] = None
    size: Annotated[int, Key("size", optional=True)] = 0
    # When the next version was committed. The entry's age counts from then.
    replaced_time: Annotated[float, Key("replaced", optional=True)] = 0
    # The base name of the part that holds this version's head.
    head_part_name: Annotated[str, Key("head", optional=True)] = ""


class RetentionPolicy(NamedTuple):
    """The limits on the age and size of history. The default keeps none."""

    max_age_seconds: float = 0
    history_size: int | Percentage = 0

    def get_max_history_bytes(self, current_bytes: int) -> float:
        """Return the size limit for the history of an archive whose current parts total `current_bytes`."""
        if isinstance(self.history_size, Percentage):
            return max(self.history_size.scale_size(current_bytes) * _HISTORY_SIZE_TOLERANCE, _MIN_HISTORY_BYTES)
        return self.history_size


@dataclass(frozen=True)
class PartIndex:
    """A head's lists of its current, retained and deletable parts, with the history that uses them."""

    parts_key: str = ""  # Identifies the parts folder. Empty for a whole zip.
    current_parts: tuple[Part, ...] = ()
    retained_parts: tuple[Part, ...] = ()  # Needed only by history or by another head.
    pending_deletion: tuple[Part, ...] = ()  # Listed until they are known to be deleted.
    history: tuple[HistoryEntry, ...] = ()  # Newest first.
    external_references: tuple[ObjectRef, ...] = ()  # The other heads for which referenced parts are kept.
    # Each path that a user pruned, with the generation that pruned it. Earlier versions hide it.
    pruned_paths: Mapping[str, int] = field(default_factory=dict)
    time: float = 0  # Of the current version. 0 in format 2.
    step: int | None = None  # Of the current version.

    @property
    def live_parts(self) -> list[Part]:
        """The parts that the archive's own versions need. A writer may refer to no other part, referenced or not."""
        return [*self.current_parts, *_select_required_parts(self.retained_parts, self.history)]

    @property
    def listed_names(self) -> set[str]:
        """The base names of all listed parts, including those pending deletion."""
        return get_base_names((*self.current_parts, *self.retained_parts, *self.pending_deletion))

    @property
    def size(self) -> int:
        """The total size of the live parts."""
        return sum(part.size for part in self.live_parts)

    def is_pruned(self, path: str, generation: int) -> bool:
        """Return whether `path`, or a parent of it, was pruned after `generation`."""
        return any(self.pruned_paths.get(candidate, 0) > generation for candidate in (path, *iterate_parents(path)))


@dataclass(frozen=True)
class PartIndexChange:
    """The effect of one commit on the part index."""

    parts: Sequence[Part]  # All that the new version uses.
    time: float
    step: int | None = None
    # The version that is replaced, with the part that holds its head. None ends the history.
    previous_version: tuple[HistoryEntry, Part] | None = None
    # For each part's base name, the files that history needs from it.
    history_paths_by_part: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    freed_part_names: Set[str] = frozenset()  # The base names of the parts that held permanently dropped files.
    dropped_paths: Set[str] = frozenset()  # The permanently dropped files.
    pruned_paths: Set[str] = frozenset()  # The dropped files, or their directories, that a user pruned.
    orphaned_parts: Sequence[Part] = ()


def get_base_names(parts: Iterable[Part]) -> set[str]:
    """Return the base names of `parts`."""
    return {part.base_name for part in parts}


def apply_commit(index: PartIndex, change: PartIndexChange, policy: RetentionPolicy) -> PartIndex:
    """Return the part index that follows `index` when `change` is committed, with history limited by `policy`."""
    previous_generation = change.previous_version[0].generation if change.previous_version else 0
    retained_parts = [_retain_part(part, change, previous_generation) for part in index.current_parts]
    for part in index.retained_parts:
        if part.history_paths and change.dropped_paths >= set(part.history_paths):
            part = replace(part, last_generation=0)
        retained_parts.append(part)

    history: tuple[HistoryEntry, ...] = ()
    if change.previous_version:
        entry, head_part = change.previous_version
        history = (replace(entry, replaced_time=change.time, head_part_name=head_part.base_name), *index.history)
        retained_parts.append(replace(head_part, last_generation=previous_generation))

    referenced_names = get_base_names(
        part for part in (*index.current_parts, *index.retained_parts) if part.is_referenced
    )
    current_parts = [
        replace(part, is_referenced=part.base_name in referenced_names, last_generation=0, history_paths=())
        for part in change.parts
    ]
    current_names = get_base_names(current_parts)
    newly_pruned = dict.fromkeys(sorted(change.pruned_paths), previous_generation + 1)
    next_index = replace(
        index,
        current_parts=tuple(current_parts),
        retained_parts=tuple(part for part in retained_parts if part.base_name not in current_names),
        pending_deletion=(*index.pending_deletion, *change.orphaned_parts),
        history=history,
        pruned_paths={**index.pruned_paths, **newly_pruned},
        time=change.time,
        step=change.step,
    )
    next_index = drop_history(next_index, find_expired_generation(next_index, policy, change.time))
    return _apply_history_limits(next_index, policy, change.time)


def find_expired_generation(index: PartIndex, policy: RetentionPolicy, now: float) -> int:
    """Return the newest generation in the history of `index` that is too old for `policy` at `now`, or 0."""
    expired_entries = (
        entry
        for entry in index.history
        if not policy.max_age_seconds or now - entry.replaced_time > policy.max_age_seconds
    )
    return max((entry.generation for entry in expired_entries), default=0)


def drop_history(index: PartIndex, generation: int) -> PartIndex:
    """Return `index` without its history up to and including `generation`."""
    history = tuple(entry for entry in index.history if entry.generation > generation)
    return _mark_unreferenced_parts(replace(index, history=history))


def add_references(index: PartIndex, heads: Iterable[ObjectRef], parts: Iterable[Part]) -> PartIndex:
    """Return `index` with additional external references from `heads`, which need `parts`."""
    heads_by_name = {head.name or head.id: head for head in (*index.external_references, *heads)}
    index = replace(index, external_references=tuple(heads_by_name.values()))
    return _flag_referenced_parts(index, get_base_names(parts), keep_existing=True)


def replace_references(
    index: PartIndex, heads: Iterable[ObjectRef], required_names: Set[str], extra_parts: Iterable[Part]
) -> PartIndex:
    """Return `index` with external references from exactly `heads`, which need exactly `required_names`.

    `extra_parts` belong to the archive. Those that `index` does not list are added to it.
    """
    listed_names = index.listed_names
    unlisted_parts = {}
    for part in extra_parts:
        if part.base_name not in listed_names:
            unlisted_parts[part.base_name] = replace(part, stale_paths=(), last_generation=0)
    index = replace(
        index, external_references=tuple(heads), retained_parts=(*index.retained_parts, *unlisted_parts.values())
    )
    return _mark_unreferenced_parts(_flag_referenced_parts(index, required_names, keep_existing=False))


def _retain_part(part: Part, change: PartIndexChange, generation: int) -> Part:
    """Return the current `part` as a retained part that history reads up to `generation`, unless `change` frees it."""
    history_paths = change.history_paths_by_part.get(part.base_name)
    is_freed = history_paths is None and part.base_name in change.freed_part_names
    return replace(
        part, stale_paths=(), last_generation=0 if is_freed else generation, history_paths=history_paths or ()
    )


def _flag_referenced_parts(index: PartIndex, names: Set[str], *, keep_existing: bool) -> PartIndex:
    def flag_part(part: Part) -> Part:
        return replace(part, is_referenced=part.base_name in names or (keep_existing and part.is_referenced))

    return replace(
        index,
        current_parts=tuple(map(flag_part, index.current_parts)),
        retained_parts=tuple(map(flag_part, index.retained_parts)),
    )


def _select_required_parts(retained_parts: Iterable[Part], history: Sequence[HistoryEntry]) -> list[Part]:
    """Return the `retained_parts` whose range of generations includes a version in `history`."""
    generations = sorted(entry.generation for entry in history)
    required_parts = []
    for part in retained_parts:
        position = bisect_right(generations, part.last_generation)
        if position and generations[position - 1] >= part.first_generation:
            required_parts.append(part)
    return required_parts


def _mark_unreferenced_parts(index: PartIndex) -> PartIndex:
    """Move the retained parts of `index` that no version or other head needs to the list pending deletion."""
    referenced_parts = [part for part in index.retained_parts if part.is_referenced]
    required_names = get_base_names((*index.live_parts, *referenced_parts))
    candidates = {
        part.base_name: Part(part.name, part.id, part.size) for part in (*index.pending_deletion, *index.retained_parts)
    }
    pruned_paths = {}
    if index.history:
        oldest_generation = min(entry.generation for entry in index.history)
        for path, generation in index.pruned_paths.items():
            if generation > oldest_generation:
                pruned_paths[path] = generation
    return replace(
        index,
        retained_parts=tuple(part for part in index.retained_parts if part.base_name in required_names),
        pending_deletion=tuple(part for name, part in candidates.items() if name not in required_names),
        pruned_paths=pruned_paths,
    )


def _apply_history_limits(index: PartIndex, policy: RetentionPolicy, now: float) -> PartIndex:
    """Evict history entries until `index` is within _MAX_HISTORY_VERSIONS and the size limit of `policy`."""
    max_bytes = policy.get_max_history_bytes(sum(part.size for part in index.current_parts))
    history_only_parts = [part for part in index.retained_parts if not part.is_referenced]

    def is_within_limits(history: Sequence[HistoryEntry]) -> bool:
        if len(history) > _MAX_HISTORY_VERSIONS:
            return False
        return sum(part.size for part in _select_required_parts(history_only_parts, history)) <= max_bytes

    history = list(index.history)
    evicted_entries = []
    while not is_within_limits(history):
        evicted_entries.append(history.pop(_select_eviction_index(history, now)))
    # Versions share parts, so an eviction may have freed almost nothing. Restore each entry that still fits.
    for entry in reversed(evicted_entries):
        if is_within_limits([*history, entry]):
            history.append(entry)
    history.sort(key=lambda entry: entry.generation, reverse=True)
    return _mark_unreferenced_parts(replace(index, history=tuple(history)))


def _select_eviction_index(history: Sequence[HistoryEntry], now: float) -> int:
    """Return the index of the entry in `history` whose eviction leaves the smallest gap relative to its age.

    The oldest entry is evicted second to last, and the newest last.
    """

    def get_relative_gap(index: int) -> float:
        gap_seconds = history[index - 1].replaced_time - history[index + 1].replaced_time
        age_seconds = now - history[index].replaced_time
        return gap_seconds / max(age_seconds, _MIN_AGE_SECONDS)

    return min(range(1, len(history) - 1), key=get_relative_gap, default=len(history) - 1)
