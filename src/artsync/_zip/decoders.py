"""Decompresses a zip member block by block, so that memory use does not depend on the compression ratio."""

import struct
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from itertools import chain
from typing import Any, NamedTuple

from artsync._disk import BLOCK_BYTES
from artsync._errors import ArtsyncError, CorruptArchiveError
from artsync._zip.central_directory import MemberInfo
from artsync._zip.codec import zlib_backend
from artsync._zip.headers import ENCRYPTED_FLAG, LOCAL_HEADER, LOCAL_SIGNATURE, METHOD_DEFLATED, METHOD_STORED
from artsync._zip.ranges import BlockCursor, regroup_blocks

# The Deflate64 decoder has no output limit. This much input expands to at most 15 MB.
_DEFLATE64_INPUT_BYTES = 512
_LZMA_HEADER = struct.Struct("<4xBI")
_MIN_LZMA_DICTIONARY_BYTES = 4096
_MAX_LZMA_DICTIONARY_BYTES = 256 * BLOCK_BYTES  # That of 7-Zip's highest level.
_DECODE_ERROR_MESSAGE = "compressed data cannot be read"


def get_unsupported_reason(member: MemberInfo) -> str:
    """Return why `member` cannot be decompressed, or an empty string if it can."""
    if member.flags & ENCRYPTED_FLAG:
        return "is encrypted"
    if member.method not in _METHODS:
        return f"is packed by method {member.method}, which artsync cannot read"
    if module_name := _METHODS[member.method].module_name:
        try:
            import_module(module_name)
        except ImportError:
            return f"needs the Python module {module_name}, which is not installed"
    return ""


def decompress_member(cursor: BlockCursor, member: MemberInfo) -> Iterator[bytes]:
    """Yield the content of `member`, read from `cursor`.

    Raises CorruptArchiveError, at the latest after the last block, if it does not match the central directory.
    """
    _skip_local_header(cursor, member)
    compressed_blocks = map(bytes, cursor.read_views(member.compressed_size))
    crc = 0
    size_bytes = 0
    for block in _METHODS[member.method].decode(compressed_blocks, member):
        crc = zlib_backend.crc32(block, crc)
        size_bytes += len(block)
        if size_bytes > member.size:
            break
        yield block
    if crc != member.crc or size_bytes != member.size:
        raise CorruptArchiveError("a checksum is wrong")


def _skip_local_header(cursor: BlockCursor, member: MemberInfo) -> None:
    cursor.skip_to(member.offset)
    header = cursor.read(LOCAL_HEADER.size)
    if len(header) < LOCAL_HEADER.size or not header.startswith(LOCAL_SIGNATURE):
        raise CorruptArchiveError("a header is wrong")
    name_length, extra_length = LOCAL_HEADER.unpack(header)[-2:]
    data_offset = cursor.position + name_length + extra_length
    if data_offset + member.compressed_size > member.end_offset:
        raise CorruptArchiveError("a length is wrong")
    cursor.skip_to(data_offset)


def _decode_stored(inputs: Iterator[bytes], member: MemberInfo) -> Iterator[bytes]:
    return inputs


def _decode_deflate(inputs: Iterator[bytes], member: MemberInfo) -> Iterator[bytes]:
    decompressor = zlib_backend.decompressobj(-zlib.MAX_WBITS)
    try:
        for compressed in inputs:
            while not decompressor.eof:
                block = decompressor.decompress(compressed, BLOCK_BYTES)
                compressed = decompressor.unconsumed_tail
                if not block and not compressed:
                    break
                yield block
    except zlib_backend.error:
        raise CorruptArchiveError(_DECODE_ERROR_MESSAGE) from None


def _decode_deflate64(inputs: Iterator[bytes], member: MemberInfo) -> Iterator[bytes]:
    return regroup_blocks(_run_inflate64(inputs, member), exact_size=BLOCK_BYTES)


def _run_inflate64(inputs: Iterator[bytes], member: MemberInfo) -> Iterator[bytes]:
    decompressor = _import_decoder_module(member).Inflater()
    # inflate64 1.0 leaks a reference to each input object, so one buffer is reused.
    input_buffer = bytearray(_DEFLATE64_INPUT_BYTES)
    try:
        for compressed in regroup_blocks(inputs, exact_size=_DEFLATE64_INPUT_BYTES):
            input_buffer[:] = compressed.ljust(_DEFLATE64_INPUT_BYTES, b"\0")
            if not decompressor.eof:
                yield decompressor.inflate(input_buffer)
    except ValueError:
        raise CorruptArchiveError(_DECODE_ERROR_MESSAGE) from None


def _decode_bzip2(inputs: Iterator[bytes], member: MemberInfo) -> Iterator[bytes]:
    return _run_decompressor(inputs, member.size, _import_decoder_module(member).BZ2Decompressor, OSError)


def _decode_lzma(inputs: Iterator[bytes], member: MemberInfo) -> Iterator[bytes]:
    lzma = _import_decoder_module(member)
    prefix = b""
    while len(prefix) < _LZMA_HEADER.size:
        compressed = next(inputs, None)
        if compressed is None:
            raise CorruptArchiveError(_DECODE_ERROR_MESSAGE)
        prefix += compressed
    properties, dictionary_bytes = _LZMA_HEADER.unpack_from(prefix)
    dictionary_bytes = min(dictionary_bytes, member.size)
    if dictionary_bytes > _MAX_LZMA_DICTIONARY_BYTES:
        raise ArtsyncError(
            f"A file in this zip takes {dictionary_bytes // BLOCK_BYTES} MiB of memory to unpack. Use an unzip program."
        )
    lzma_filter = {
        "id": lzma.FILTER_LZMA1,
        # The properties byte is (pb * 5 + lp) * 9 + lc.
        "lc": properties % 9,
        "lp": properties // 9 % 5,
        "pb": properties // 45,
        "dict_size": max(dictionary_bytes, _MIN_LZMA_DICTIONARY_BYTES),
    }
    create_decompressor = partial(lzma.LZMADecompressor, lzma.FORMAT_RAW, filters=[lzma_filter])
    remaining_inputs = chain([prefix[_LZMA_HEADER.size :]], inputs)
    return _run_decompressor(remaining_inputs, member.size, create_decompressor, lzma.LZMAError)


def _decode_xz(inputs: Iterator[bytes], member: MemberInfo) -> Iterator[bytes]:
    lzma = _import_decoder_module(member)
    create_decompressor = partial(lzma.LZMADecompressor, lzma.FORMAT_XZ, _MAX_LZMA_DICTIONARY_BYTES + BLOCK_BYTES)
    return _run_decompressor(inputs, member.size, create_decompressor, lzma.LZMAError)


def _decode_zstd(inputs: Iterator[bytes], member: MemberInfo) -> Iterator[bytes]:
    zstd = _import_decoder_module(member)
    return _run_decompressor(inputs, member.size, zstd.ZstdDecompressor, zstd.ZstdError)


def _run_decompressor(
    inputs: Iterator[bytes], size_bytes: int, create_decompressor: Callable[[], Any], error_class: type[Exception]
) -> Iterator[bytes]:
    """Drive a decompressor that has the interface of `bz2.BZ2Decompressor`.

    It stops after `size_bytes` of output, because an LZMA stream need not have an end marker.
    """
    remaining_bytes = size_bytes
    decompressor = None
    for compressed in inputs:
        while remaining_bytes:
            try:
                if decompressor is None:
                    decompressor = create_decompressor()
                block = decompressor.decompress(compressed, min(remaining_bytes, BLOCK_BYTES))
            except error_class:
                raise CorruptArchiveError(_DECODE_ERROR_MESSAGE) from None
            remaining_bytes -= len(block)
            compressed = b""
            yield block
            if decompressor.eof:
                # Multithreaded compressors concatenate several streams.
                compressed = decompressor.unused_data
                decompressor = None
                if not compressed:
                    break
            elif not block:
                break


class _CompressionMethod(NamedTuple):
    decode: Callable[[Iterator[bytes], MemberInfo], Iterator[bytes]]
    module_name: str = ""  # Imported only when a zip needs it: Python can be built without bz2 or lzma.


# By the method's number in the zip specification.
_METHODS = {
    METHOD_STORED: _CompressionMethod(_decode_stored),
    METHOD_DEFLATED: _CompressionMethod(_decode_deflate),
    9: _CompressionMethod(_decode_deflate64, "inflate64"),
    12: _CompressionMethod(_decode_bzip2, "bz2"),
    14: _CompressionMethod(_decode_lzma, "lzma"),
    93: _CompressionMethod(_decode_zstd, "compression.zstd"),
    95: _CompressionMethod(_decode_xz, "lzma"),
}


def _import_decoder_module(member: MemberInfo) -> Any:
    return import_module(_METHODS[member.method].module_name)
