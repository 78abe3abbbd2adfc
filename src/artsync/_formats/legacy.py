"""Converts the JSON documents of earlier releases to the current schemas, as they are read."""

from collections.abc import Callable, Mapping
from typing import Any

# A version that has no id of its own is identified by this many digits of its zip's checksum.
CHECKSUM_ID_LENGTH = 16


def upgrade_run_state(document: dict[str, Any]) -> dict[str, Any]:
    """Return the run state `document`, which any release may have written, with the current keys."""
    unconfirmed_refs = list(document.get("attempts", ()))
    if document.get("pending"):  # 0.1.0 stored its one unconfirmed upload as a nested run state.
        unconfirmed_refs += document["pending"]["links"][-1:]
    return document | {
        "links": [_upgrade_tracking_ref(ref, document) for ref in document["links"]],
        "attempts": [_upgrade_tracking_ref(ref, document) for ref in unconfirmed_refs],
    }


def upgrade_format_2_manifest(document: Mapping[str, Any], is_part_name: Callable[[str], bool]) -> Mapping[str, Any]:
    """Return the format 2 manifest `document` with the part index keys of format 3.

    A released object becomes pending deletion only if `is_part_name` accepts its name.
    """
    if "parts" not in document:
        return document
    parts = [{**row, "checksum": row["md5"], "pinned": bool(row["shared"])} for row in document["parts"]]
    pending_deletion = []
    for name, part_id in dict(document.get("released", {})).items():
        if is_part_name(name):
            pending_deletion.append({"name": name, "id": part_id, "size": 0})
    return {**document, "parts": parts, "condemned": pending_deletion}


def _upgrade_tracking_ref(ref: dict[str, Any], run_state: dict[str, Any]) -> dict[str, Any]:
    """Add the keys that 0.1.0 did not write to `ref`. That release had no ids, so they derive from the checksum."""
    ref = dict(ref)
    if ref.get("version"):
        return ref
    is_inherited = bool(ref.get("inherited"))
    was_pushed = run_state["pulled_at"] <= ref["time"] and not is_inherited
    checksum_id = ref["checksum"][:CHECKSUM_ID_LENGTH]
    return ref | {
        "run": checksum_id,
        "version": checksum_id,
        "fork": is_inherited,
        "away_bytes": sum(size for size, _ in dict(run_state["offloaded"]).values()),
        "pushed_from": run_state["path"] if was_pushed else "",
    }
