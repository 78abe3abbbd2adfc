"""Decides which credential files that are already archived a push deletes from the archive and its history."""

import logging
import os
from collections.abc import Collection
from contextlib import suppress

from artsync._errors import format_list
from artsync._tree import Entry, iterate_parents
from artsync._workspace.credential_scan import classify_file
from artsync._workspace.scan import Scan, create_entry, open_file
from artsync._workspace.version import Version
from artsync._zip.digest import compute_digest

log = logging.getLogger(__name__)


def is_removable_credential(scan: Scan, archived: Entry, was_synced: bool) -> bool:
    """Return whether `archived` is a credential file that `scan` has left out, and that the disk can replace.

    The disk can if it has the same bytes, or if its file succeeds the archived one (`was_synced`). The caller must
    spare only copies.
    """
    source = scan.credential_files.get(archived.path)
    if archived.kind != "file" or not (source := source or _find_excluded_credential(scan, archived.path)):
        return False
    if was_synced:
        return True
    with suppress(OSError), open_file(source) as file:
        return compute_digest([file.read(archived.size + 1)], archived.digest) == archived.digest
    return False


def warn_about_remaining_credentials(scan: Scan, version: Version, removed_paths: Collection[str]) -> None:
    """Log where credential files of `scan` remain in `version` and its dated copies, once `removed_paths` have gone."""
    if remaining_paths := sorted((scan.credential_files.keys() & version.entries.keys()) - set(removed_paths)):
        log.warning(
            "%s keeps its earlier copy of these credential files, as that may be the only one. To delete it, move the "
            "file out of the run and push with --prune:%s",
            version.name,
            format_list(remaining_paths),
        )
    if removed_paths and version.dated_copies:
        log.warning(
            "Dated copies never change, so these may still hold %s. Delete them with `artsync rm`:%s",
            ", ".join(sorted(removed_paths)),
            format_list(copy.name for copy in version.dated_copies),
        )


def _find_excluded_credential(scan: Scan, path: str) -> str | None:
    """Return the path on disk of `path` if it is a credential file that a pattern has hidden from `scan`."""
    if scan.excluded_paths.isdisjoint((path, *iterate_parents(path))):
        return None
    source = f"{scan.root}/{path}"
    with suppress(OSError):
        if os.path.isfile(source) and classify_file(create_entry(path, os.stat(source)), source):
            return source
    return None
