"""`torch.distributed.checkpoint`: a directory of `.distcp` files, committed by its `.metadata`."""

import re
from collections.abc import Iterable
from typing import IO

from artsync._checkpoints import probes
from artsync._checkpoints.discovery_context import DiscoveryContext

METADATA_TOPIC = "dcp-metadata"
SHARD_TOPIC = "dcp-shard"

_MAX_METADATA_BYTES = 64 * 2**20
_ZIP_END_RECORD_BYTES = 22
_RANK_FILE = re.compile(r"__(\d{1,9})(?:_\d+\.distcp|\.metadata)$")


def is_directory_complete(context: DiscoveryContext, directory: str) -> bool:
    """Return whether `directory` has its metadata, and as many complete shards as the metadata names."""
    children = context.get_children(directory)
    shard_paths = [entry.path for name, entry in children.items() if name.endswith(".distcp")]
    metadata_names = [".metadata"]
    if ".metadata" not in children:  # With `use_collectives=False`, each rank commits its own files.
        rank_count = min(count_ranks(children), len(shard_paths) + 1)
        metadata_names = [f"__{rank}.metadata" for rank in range(rank_count)]
    shard_counts = []
    for name in metadata_names:
        shard_counts.append(context.get_probe_result(f"{directory}/{name}", METADATA_TOPIC, read_shard_count))

    results = []
    for path in shard_paths:
        # A rank with nothing to write leaves an empty file, which the metadata does not name.
        if context.get_size(path):
            is_unknown = context.is_archived_without_result(path, SHARD_TOPIC)
            results.append(is_unknown or context.get_probe_result(path, SHARD_TOPIC, is_shard_complete))
    if not shard_counts or None in shard_counts:
        return False
    expected_count = max(sum(count or 0 for count in shard_counts), 1)
    return len(results) >= expected_count and all(results)


def count_ranks(paths: Iterable[str]) -> int:
    """Return the highest rank that one of `paths` names plus one, or 0."""
    return max((int(match[1]) + 1 for path in paths if (match := _RANK_FILE.search(path))), default=0)


def read_shard_count(file: IO[bytes], size: int) -> int | None:
    """Return how many shards the metadata `file` of `size` bytes names, or None if it is truncated."""
    data = file.read(_MAX_METADATA_BYTES)
    is_truncated_pickle = data.startswith(b"\x80") and probes.read_tail(file, size, 1) != b"."
    if not data or is_truncated_pickle:
        return None
    return len(set(re.findall(rb"__\d{1,9}_\d{1,9}\.distcp", data)))


def is_shard_complete(file: IO[bytes], size: int) -> bool:
    """Return whether `file`, of `size` bytes, may be complete. Unless compressed, it is `torch.save` zips in a row."""
    if not b"PK\3\4".startswith(file.read(4)):
        return True
    return probes.read_tail(file, size, _ZIP_END_RECORD_BYTES).startswith(b"PK\5\6")
