"""Derives the next version of an archive from the current one."""

import hashlib
from collections.abc import Mapping, Set
from dataclasses import replace

from artsync._tree import Entry
from artsync._workspace.version import MAX_ANCESTORS, Author, Version, compute_short_id


def create_next_version(parent: Version, entries: Mapping[str, Entry], only_copy_paths: Set[str]) -> Version:
    """Return the successor of `parent` with `entries` and `only_copy_paths`. It inherits the other metadata.

    The id depends only on the arguments, so a killed upload of the same files can be resumed.
    """
    version = replace(
        parent, entries=entries, only_copy_paths=only_copy_paths, damaged_paths=frozenset(), author=Author.ARTSYNC
    )
    files_hash = hashlib.sha256()
    for entry in entries.values():
        if entry.kind != "dir":
            # The ctime is left out, because artsync's own hard links change it.
            signature = (entry.path, entry.size, entry.mtime_ns, entry.mode, entry.path in only_copy_paths)
            files_hash.update(ascii(signature).encode())
    id_inputs: list[object] = [
        version.run_id,
        parent.id,
        version.name,
        version.origin.get("path"),
        version.outcome,
        tuple((dated_copy.name, dated_copy.id) for dated_copy in version.dated_copies),
    ]
    if version.lineage:
        id_inputs.append(version.lineage)
    ancestors = (parent.id, *parent.ancestors)[:MAX_ANCESTORS] if parent.id else ()
    version_id = compute_short_id(*id_inputs, files_hash.digest())
    return replace(version, id=version_id, generation=parent.generation + 1, ancestors=ancestors)
