"""Orbax: a directory that is built under a temporary name, and committed in its `_CHECKPOINT_METADATA`."""

from typing import IO

from artsync._checkpoints import probes
from artsync._checkpoints.discovery_context import Candidate, DiscoveryContext

METADATA_FILE = "_CHECKPOINT_METADATA"
TEMPORARY_SUFFIX = ".orbax-checkpoint-tmp"

_MARKER_SUFFIXES = (METADATA_FILE, "commit_success.txt", "/orbax.checkpoint")
_OCDBT_MAGICS = (bytes.fromhex("0cdb3a2a"), bytes.fromhex("0cdb20de"))
_OCDBT_HEADER_BYTES = 12
_JSON_TAIL_BYTES = 8


def is_orbax_directory(context: DiscoveryContext, path: str) -> bool:
    """Return whether Orbax wrote `path`. Early versions write no metadata, and count as ordinary directories."""
    return METADATA_FILE in context.get_children(path) or TEMPORARY_SUFFIX in path


def inspect_candidate(context: DiscoveryContext, candidate: Candidate) -> None:
    """Set the format, completeness and scores of the Orbax directory `candidate`."""
    candidate.format = "orbax"
    candidate.is_committed = True
    if TEMPORARY_SUFFIX in candidate.path:
        return
    metadata_path = f"{candidate.path}/{METADATA_FILE}"
    has_commit = context.get_probe_result(metadata_path, "orbax-commit", read_commit)
    if has_commit is None:
        context.warn_if_malformed(metadata_path)
    data_paths = [path for path in candidate.files if not path.endswith(_MARKER_SUFFIXES)]
    if has_commit and data_paths:
        candidate.is_complete = all(_is_file_complete(context, path) for path in data_paths)
    metrics_path = f"{candidate.path}/metrics/metrics"
    candidate.scores |= context.get_probe_result(metrics_path, "orbax-metrics", read_metrics) or {}


def read_commit(file: IO[bytes], size: int) -> bool | None:
    """Return whether the metadata `file`, of `size` bytes, records a commit, or None if it is malformed."""
    metadata = probes.read_json_object(file, size)
    if metadata is None:
        return None
    return metadata.get("commit_timestamp_nsecs") is not None


def read_metrics(file: IO[bytes], size: int) -> dict[str, float]:
    """Return the metrics in the JSON `file` of `size` bytes."""
    return probes.extract_metrics(probes.read_json_object(file, size) or {})


def _is_file_complete(context: DiscoveryContext, path: str) -> bool:
    """Check an index or metadata file. Raw array data has no length field, so it only has to be non-empty."""
    if TEMPORARY_SUFFIX in path:
        return False
    if path.endswith("/_METADATA"):
        return bool(context.get_probe_result(path, "orbax-json", _has_closing_brace))
    if path.endswith(".ocdbt") or "/d/" in path:
        if context.is_archived_without_result(path, "ocdbt"):
            return True
        return bool(context.get_probe_result(path, "ocdbt", _is_ocdbt_complete))
    return bool(context.get_size(path))


def _has_closing_brace(file: IO[bytes], size: int) -> bool:
    return probes.read_tail(file, size, min(size, _JSON_TAIL_BYTES)).rstrip().endswith(b"}")


def _is_ocdbt_complete(file: IO[bytes], size: int) -> bool:
    """Compare `size` with the length that follows the magic number of an OCDBT manifest or node."""
    header = file.read(_OCDBT_HEADER_BYTES)
    if not any(magic.startswith(header[:4]) for magic in _OCDBT_MAGICS):
        return True
    return len(header) == _OCDBT_HEADER_BYTES and int.from_bytes(header[4:], "little") <= size
