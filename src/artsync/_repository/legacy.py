"""Converts a zip that has no version of its own, because another tool or artsync 0.1.0 wrote it."""

from artsync._formats.legacy import CHECKSUM_ID_LENGTH
from artsync._workspace.version import Author, Version
from artsync._zip.reader import ZipReader


def build_unnumbered_version(reader: ZipReader, checksum: str) -> Version:
    """Describe the zip that `reader` has opened. Its `checksum` provides both the run id and the version id."""
    checksum_id = checksum[:CHECKSUM_ID_LENGTH]
    if not reader.manifest:
        return Version(reader.entries, checksum_id, checksum_id, author=Author.OTHER_TOOL)
    return Version(
        reader.entries,
        checksum_id,
        checksum_id,
        author=Author.LEGACY_ARTSYNC,
        origin=reader.manifest.origin,
        outcome=reader.manifest.outcome,
    )
