"""Caches the results of probing a live run's checkpoint files, so that each file is opened once."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from artsync._tree import Entry, Tree

_MAX_CACHED_RUNS = 64
# A file that is newer than this might be written again with no change to its size or mtime.
_MIN_FILE_AGE_NS = 2 * 10**9


class _CachedProbe(NamedTuple):
    stat_key: tuple[int, ...]
    results: dict[str, Any]


class ProbeCache:
    """An in-memory cache of probe results for the most recently used runs."""

    def __init__(self) -> None:
        self._probes_by_root: dict[str, dict[str, _CachedProbe]] = {}

    @contextmanager
    def cache_results(self, tree: Tree) -> Iterator[None]:
        """Add the cached results for unchanged files to `tree` on entry, and cache its results on exit."""
        max_mtime_ns = time.time_ns() - _MIN_FILE_AGE_NS
        for path, probe in self._probes_by_root.pop(tree.root, {}).items():
            if path in tree.entries and _get_stat_key(tree.entries[path]) == probe.stat_key:
                tree.probe_results[path] = probe.results | tree.probe_results.get(path, {})
        yield
        probes = {}
        for path, results in tree.probe_results.items():
            entry = tree.entries.get(path)
            if entry and entry.mtime_ns < max_mtime_ns:
                probes[path] = _CachedProbe(_get_stat_key(entry), results)
        self._probes_by_root[tree.root] = probes
        for evicted_root in list(self._probes_by_root)[:-_MAX_CACHED_RUNS]:
            self._probes_by_root.pop(evicted_root, None)


def _get_stat_key(entry: Entry) -> tuple[int, ...]:
    return entry.inode, entry.size, entry.mtime_ns
