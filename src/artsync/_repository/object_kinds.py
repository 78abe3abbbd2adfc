"""Tells a store what an object is. Only the repository knows the names of heads, parts and dated copies."""

import posixpath
import re

from artsync._destination import PART_NAME_MARKER, is_parts_folder, parse_dated_name
from artsync._storage.base import ObjectInfo, ObjectKind, Store

_MARKED_PART_PATTERN = re.compile(rf"\d{{6,}}-.*-{PART_NAME_MARKER}[0-9a-f]{{10}}\.zip")


def get_object_kind(name: str) -> ObjectKind:
    """Return the kind of the object `name`. Stored checksums depend on the result."""
    folder, base_name = posixpath.split(name)
    if not is_parts_folder(folder):
        return ObjectKind.HEAD
    if _MARKED_PART_PATTERN.fullmatch(base_name):
        return ObjectKind.PART
    return ObjectKind.MD5_PART


def find_moved_head(store: Store, name: str, known_id: str) -> ObjectInfo | None:
    """Find the head with `known_id` that used to be called `name` in `store`, under another name or in the trash."""
    # In a local directory, a dated copy is a hard link, as is a zip that became a part. Both share the head's id.
    return store.tombstones.find_moved(name, known_id, skip_folder=is_parts_folder, skip_object=_is_dated_name)


def _is_dated_name(name: str) -> bool:
    return parse_dated_name(name) is not None
