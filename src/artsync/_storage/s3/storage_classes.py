"""Recognizes objects that must be restored before they can be read."""

import shlex
from collections.abc import Mapping
from typing import Any

from artsync._storage.base import ColdStorage

OFFLINE_STORAGE_CLASSES = ("GLACIER", "DEEP_ARCHIVE")  # GLACIER_IR is readable at once.


def parse_cold_storage(head_response: Mapping[str, Any]) -> ColdStorage | None:
    """Return the cold storage state in `head_response`, or None if the object is in an online tier."""
    tier = head_response.get("ArchiveStatus")  # Set only in the archive tiers of Intelligent-Tiering.
    if not tier and head_response.get("StorageClass") in OFFLINE_STORAGE_CLASSES:
        tier = head_response["StorageClass"]
    if not tier:
        return None
    restore_header = head_response.get("Restore", "")
    return ColdStorage(
        tier,
        is_restoring='ongoing-request="true"' in restore_header,
        is_restored='ongoing-request="false"' in restore_header,
    )


def format_restore_command(bucket: str, key: str, is_intelligent_tiering: bool) -> str:
    """Return the command that restores `key` in `bucket`. S3 rejects a duration if `is_intelligent_tiering`."""
    request = "{}" if is_intelligent_tiering else "Days=7"
    return shlex.join(
        ["aws", "s3api", "restore-object", "--bucket", bucket, f"--key={key}", "--restore-request", request]
    )
