"""Streams a zip. The same members give the same bytes, whatever the number of threads."""

import os
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from itertools import chain

from artsync._concurrency import get_thread_pool, tee_blocks
from artsync._destination import escape_surrogates
from artsync._disk import BLOCK_BYTES
from artsync._errors import RefusedError
from artsync._tree import Entry
from artsync._zip.adaptive_compression import CompressionDecisions
from artsync._zip.codec import (
    END_OF_STREAM,
    deflate_block,
    deflate_bytes,
    get_stored_size,
    read_ahead,
    zlib_backend,
)
from artsync._zip.digest import BLAKE3_PREFIX, SHA256_PREFIX, ContentHasher, format_crc_digest, get_digest_prefix
from artsync._zip.headers import MAX_UINT32, METHOD_DEFLATED, MemberHeader, encode_end_records
from artsync._zip.manifest import CHUNK_MEMBER_PREFIX, MANIFEST_PATH, MAX_METADATA_BYTES, VERSION_GUARD_MEMBER, Manifest
from artsync._zip.ranges import regroup_blocks

ZipMember = tuple[Entry, Iterable[bytes]]  # The content must have exactly the entry's size.

# Consecutive output bytes of one member. They are ready, or a thread is compressing them, or they are a function of
# the header and the output offset, which is known only once all earlier segments are complete.
_Segment = tuple[MemberHeader, bytes | Future[bytes] | Callable[[MemberHeader, int], bytes]]

_MIN_OUTPUT_BLOCK_BYTES = BLOCK_BYTES // 4


class ZipStream:
    """The bytes of a zip that has `members` under `top_directory`. It can be iterated once.

    `self.manifest` starts as a copy of `manifest` without entries, and gains each member's entry and digest as that is
    written. At the end it gains `external_entries`, which have no member: each file among them needs a digest and a
    FileLocation. With `compress`, `compression_decisions` may leave blocks uncompressed, and so affects the bytes.
    """

    def __init__(
        self,
        top_directory: str,
        members: Iterable[ZipMember],
        manifest: Manifest,
        compress: bool = True,
        external_entries: Iterable[Entry] = (),
        compression_decisions: CompressionDecisions | None = None,
    ) -> None:
        self.manifest = replace(manifest, entries={}, member_names={}, block_offsets={}, sha256_digests={})
        self.processed_bytes = 0  # The approximate uncompressed size of the output so far, to estimate the total.
        self._top_directory = escape_surrogates(top_directory)
        self._members = members
        self._compress = compress
        self._external_entries = external_entries
        self._compression_decisions = compression_decisions
        self._escaped_names: set[str] = set()

    def __iter__(self) -> Generator[bytes]:
        blocks = regroup_blocks(self._generate_output(), min_size=_MIN_OUTPUT_BLOCK_BYTES)
        if self._compression_decisions:
            return self._compression_decisions.policy.measure_stream(blocks)
        return blocks

    def _generate_output(self) -> Iterator[bytes]:
        central_directory = _CentralDirectoryBuffer()
        offset = 0
        current_header: MemberHeader | None = None
        # The manifest has the members' block offsets, so its read-ahead must not start until they are all written.
        segments = chain(read_ahead(self._generate_member_segments()), read_ahead(self._generate_manifest_segments()))
        for header, payload in segments:
            if header is not current_header:
                if current_header:
                    central_directory.add_member(current_header)
                header.offset = offset
                current_header = header
            if isinstance(payload, bytes):
                output = payload
                if not header.has_descriptor:
                    self.processed_bytes += header.size
            elif isinstance(payload, Future):
                output = payload.result()
                self.processed_bytes += BLOCK_BYTES
                self._record_block_offsets(header.entry.path, offset, offset + len(output))
            else:
                output = payload(header, offset)
            offset += len(output)
            yield output
        assert current_header
        central_directory.add_member(current_header)
        _check_metadata_size(central_directory.size_bytes)
        yield from central_directory.read_blocks()
        yield encode_end_records(central_directory.member_count, offset, central_directory.size_bytes)

    def _record_block_offsets(self, path: str, start: int, end: int) -> None:
        offsets = self.manifest.block_offsets.get(path)
        if offsets is None:
            return
        if not offsets:
            offsets.append(start)
        offsets.append(end)

    def _generate_member_segments(self) -> Iterator[_Segment]:
        for entry, content in self._members:
            header = MemberHeader(self._assign_member_name(entry), entry)
            if entry.kind != "file":
                yield header, _encode_small_member(header, os.fsencode(entry.target), compress=False)
                self.manifest.entries[entry.path] = entry
                continue

            hashers = []
            for algorithm in self._select_digest_algorithms(entry):
                hasher = ContentHasher(algorithm)
                hashers.append(hasher)
                # SHA-256 can saturate a core, so it gets its own thread. BLAKE3 is too fast to need one.
                tee = tee_blocks if algorithm == SHA256_PREFIX else _tee_blocks_inline
                content = tee(content, hasher.update)

            if entry.size <= BLOCK_BYTES and hashers:
                yield header, _encode_small_member(header, b"".join(content), self._compress)
            else:
                yield from self._generate_large_file_segments(header, content)

            digest = hashers[0].get_digest() if hashers else format_crc_digest(header.crc)
            self.manifest.entries[entry.path] = entry._replace(digest=digest)
            if len(hashers) > 1:
                self.manifest.sha256_digests[entry.path] = hashers[1].get_digest()

    def _select_digest_algorithms(self, entry: Entry) -> tuple[str, ...]:
        """Keep the algorithm of an existing digest, which sync indexes refer to. Format 1 always has a SHA-256 too."""
        if entry.path.startswith(CHUNK_MEMBER_PREFIX):
            return ()
        requires_sha256 = self.manifest.format_version == 1
        algorithm = get_digest_prefix(entry.digest)
        if algorithm == BLAKE3_PREFIX:
            return (BLAKE3_PREFIX, SHA256_PREFIX) if requires_sha256 else (BLAKE3_PREFIX,)
        has_sha256 = entry.digest and algorithm == SHA256_PREFIX
        if has_sha256 or requires_sha256 or entry.size <= BLOCK_BYTES:
            return (SHA256_PREFIX,)
        return (BLAKE3_PREFIX,)

    def _generate_manifest_segments(self) -> Iterator[_Segment]:
        for entry in self._external_entries:
            if entry.kind == "file" and not (entry.digest and entry.path in self.manifest.locations):
                raise ValueError(f"{entry.path} lacks a digest or a location, so the archive could not be opened")
            self.manifest.entries[entry.path] = entry
        entries = self.manifest.entries.values()
        latest_mtime_ns = max((entry.mtime_ns for entry in entries if entry.mtime_ns > 0), default=0)
        if self._is_head():
            header = MemberHeader(
                VERSION_GUARD_MEMBER.encode(), Entry(VERSION_GUARD_MEMBER, "file", mtime_ns=latest_mtime_ns)
            )
            yield header, _encode_small_member(header, b"", compress=False)
        name = f"{self._top_directory}/{MANIFEST_PATH}".encode()
        header = MemberHeader(name, Entry(MANIFEST_PATH, "file", mtime_ns=latest_mtime_ns))
        yield from self._generate_streamed_segments(header, self.manifest.encode(), compress=True)
        _check_metadata_size(header.size)

    def _is_head(self) -> bool:
        """Return whether this zip is the head of an archive in parts."""
        return "parts" in self.manifest.extra_fields

    def _assign_member_name(self, entry: Entry) -> bytes:
        name = escape_surrogates(entry.path)
        if "%" in name:  # An escaped name may equal a real one.
            while name in self._escaped_names:
                name += "~"
            self._escaped_names.add(name)
        if name != entry.path:
            self.manifest.member_names[entry.path] = name
        suffix = "/" if entry.kind == "dir" else ""
        return f"{self._top_directory}/{name}{suffix}".encode()

    def _generate_large_file_segments(self, header: MemberHeader, content: Iterable[bytes]) -> Iterator[_Segment]:
        entry = header.entry
        if self.manifest.format_version > 1 and not self._is_head():
            self.manifest.block_offsets[entry.path] = []
        full_block_count, last_block_bytes = divmod(entry.size, BLOCK_BYTES)
        max_compressed_size = (
            full_block_count * get_stored_size(BLOCK_BYTES) + get_stored_size(last_block_bytes) + len(END_OF_STREAM)
        )
        header.is_zip64 = max_compressed_size > MAX_UINT32
        # Just under 4 GiB, the compressed size alone decides about Zip64. Without compression it is known in advance.
        is_borderline = header.is_zip64 and entry.size <= MAX_UINT32
        yield from self._generate_streamed_segments(header, content, self._compress and not is_borderline)

    def _generate_streamed_segments(
        self, header: MemberHeader, content: Iterable[bytes], compress: bool
    ) -> Iterator[_Segment]:
        # Java's stream reader accepts a member of unknown length only as deflate, so uncompressed data uses it too.
        header.method = METHOD_DEFLATED
        header.has_descriptor = True
        yield header, header.encode_local_header()
        for block in regroup_blocks(content, exact_size=BLOCK_BYTES):
            header.crc = zlib_backend.crc32(block, header.crc)
            header.size += len(block)
            yield header, self._submit_block(header, block, compress)
        yield header, _finish_streamed_member

    def _submit_block(self, header: MemberHeader, block: bytes, compress: bool) -> Future[bytes]:
        if compress and self._compression_decisions:
            compress = self._compression_decisions.should_compress(header.name, header.size, block)
        if compress:
            return get_thread_pool().submit(deflate_block, block, compress=True)
        future: Future[bytes] = Future()
        future.set_result(deflate_block(block, compress=False))
        return future


class _CentralDirectoryBuffer:
    """Holds the central directory until the members are written. Compression saves 25 MiB for 300,000 files."""

    def __init__(self) -> None:
        self.member_count = 0
        self.size_bytes = 0
        self._compressed_blocks: list[bytes] = []
        self._pending_records = bytearray()

    def add_member(self, header: MemberHeader) -> None:
        record = header.encode_central_record()
        self._pending_records += record
        self.member_count += 1
        self.size_bytes += len(record)
        if len(self._pending_records) >= BLOCK_BYTES:
            self._compressed_blocks.append(deflate_bytes(bytes(self._pending_records)))
            self._pending_records.clear()

    def read_blocks(self) -> Iterator[bytes]:
        for block in self._compressed_blocks:
            yield zlib.decompress(block, -zlib.MAX_WBITS)
        yield bytes(self._pending_records)


def _encode_small_member(header: MemberHeader, content: bytes, compress: bool) -> bytes:
    """Complete `header` for `content`, and return the local header with the data."""
    header.crc = zlib_backend.crc32(content)
    header.size = len(content)
    if compress:
        compressed = deflate_bytes(content)
        if len(compressed) < len(content):
            header.method = METHOD_DEFLATED
            content = compressed
    header.compressed_size = len(content)
    return header.encode_local_header() + content


def _finish_streamed_member(header: MemberHeader, offset: int) -> bytes:
    """Complete `header` for a member whose blocks end at `offset`, and return the member's last bytes."""
    data_offset = header.offset + len(header.encode_local_header())
    header.compressed_size = offset + len(END_OF_STREAM) - data_offset
    return END_OF_STREAM + header.encode_descriptor()


def _check_metadata_size(size_bytes: int) -> None:
    if size_bytes > MAX_METADATA_BYTES:
        raise RefusedError(
            "The list of this run's files is over the limit of 512 MiB. Exclude some, or push it in parts."
        )


def _tee_blocks_inline(blocks: Iterable[bytes], callback: Callable[[bytes], object]) -> Iterator[bytes]:
    for block in blocks:
        callback(block)
        yield block
