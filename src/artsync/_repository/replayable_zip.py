"""Generates one zip of a commit as a stream, which a store can request again to resume or retry an upload."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain

from artsync._clock import Clock
from artsync._disk import BlockStream
from artsync._errors import CorruptArchiveError
from artsync._repository.chunked_file import MemberSource
from artsync._repository.version_update import CommitOptions, VersionUpdate
from artsync._tree import Entry
from artsync._zip.adaptive_compression import CompressionDecisions
from artsync._zip.manifest import Chunk, Manifest
from artsync._zip.writer import ZipStream

_MAX_ENTRY_OVERHEAD_BYTES = 1024
_MAX_EXPANSION_DIVISOR = 1000  # Compression enlarges incompressible data by less than one part in this many.


class ReplayableZipStream:
    """A whole zip, a head or a part."""

    def __init__(
        self,
        update: VersionUpdate,
        options: CommitOptions,
        clock: Clock,
        entries: list[Entry],
        manifest: Manifest,
        member_sources: Mapping[str, MemberSource] = frozendict(),
    ) -> None:
        """Describe a zip of `entries` and `manifest`. Content comes from `member_sources`, or else from `update`."""
        self._update = update
        self._options = options
        self._clock = clock
        self._entries = entries
        self._manifest = manifest
        self._member_sources = member_sources
        self._input_bytes = 0
        self._output_bytes = 0
        self.content_bytes = sum(entry.size for entry in entries)
        # The caller may set the next three before the first stream.
        self.extra_members: list[tuple[Entry, list[bytes]]] = []
        self.external_entries: list[Entry] = []  # Listed in the manifest, and stored in parts.
        self.compression_decisions: CompressionDecisions | None = None
        # The last stream fills the next two, with digests.
        self.written_entries: dict[str, Entry] = {}
        self.chunk_tables: dict[str, list[Chunk]] = {}

    @property
    def max_size(self) -> int:
        """An upper bound on the size of the zip."""
        entry_count = len(self._entries) + len(self.external_entries) + 1
        expansion_bytes = self.content_bytes // _MAX_EXPANSION_DIVISOR
        return self.content_bytes + expansion_bytes + _MAX_ENTRY_OVERHEAD_BYTES * entry_count

    def estimate_size(self) -> float:
        """Estimate the size of the zip from the compression ratio so far."""
        if not self._input_bytes:
            return self.content_bytes
        return self._output_bytes * max(self.content_bytes / self._input_bytes, 1)

    def generate_blocks(self) -> BlockStream:
        """Yield the zip from its first byte."""
        self._input_bytes = 0
        self._output_bytes = 0
        chunk_tables: dict[str, list[Chunk]] = {path: [] for path in self._member_sources}
        self.chunk_tables = chunk_tables
        plain_members = self._update.read_members(entry for entry in self._entries if entry.path not in chunk_tables)
        chunked_members = (
            (entry, self._member_sources[entry.path].read_blocks(chunk_tables[entry.path]))
            for entry in self._entries
            if entry.path in chunk_tables
        )
        zip_stream = ZipStream(
            self._update.top_directory,
            chain(plain_members, chunked_members, self.extra_members),
            replace(self._manifest, chunks=chunk_tables),
            self._options.compress,
            self.external_entries,
            self.compression_decisions,
        )
        self.written_entries = zip_stream.manifest.entries
        try:
            for block in zip_stream:
                self._clock.check_cancelled()
                self._input_bytes = zip_stream.processed_bytes
                self._output_bytes += len(block)
                yield block
        except CorruptArchiveError as error:
            raise CorruptArchiveError(
                f"{error} It is not on disk either. Put it back, or give it up with --prune."
            ) from None
