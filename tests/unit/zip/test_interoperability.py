"""The zip writer and reader, tested against independent implementations."""

import bz2
import hashlib
import io
import json
import lzma
import os
import shutil
import struct
import subprocess
import sys
import tracemalloc
import zipfile
import zlib
from compression import zstd
from contextlib import suppress

import inflate64
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DATA_DIRECTORY, IS_EXHAUSTIVE, make_random_bytes

from artsync._errors import ArtsyncError, CorruptArchiveError, RefusedError
from artsync._tree import Entry
from artsync._zip import codec
from artsync._zip.headers import CENTRAL_HEADER, END_RECORD, LOCAL_HEADER, ZIP64_END_RECORD, ZIP64_LOCATOR
from artsync._zip.manifest import FileLocation, Manifest
from artsync._zip.ranges import regroup_blocks
from artsync._zip.reader import ZipReader
from artsync._zip.writer import ZipStream

MIB = 2**20
READER_COMMANDS = {
    "unzip": 'unzip -tqq "$0"',
    "7z": '7z t "$0"',
    "bsdtar": 'cat "$0" | bsdtar -xOf - >/dev/null',
    "jar": 'cat "$0" | jar t',
}
# Each reader takes seconds for a GiB. These commands parse the central directory, and inflate no huge member.
INDEX_ONLY_COMMANDS = {
    "unzip": 'unzip -tqq "$0" "run/after*"',
    "7z": '7z t "$0" "run/after*"',
    "bsdtar": 'bsdtar -xOf "$0" "run/after*"',
    "jar": 'jar tf "$0"',
}


def make_stream(members, compress=True):
    return ZipStream("run", members, Manifest({"host": "host", "path": "/run"}), compress)


def make_zip(files, compress=True):
    members = [(Entry(path, "file", len(content)), [content]) for path, content in files.items()]
    return b"".join(make_stream(members, compress))


def make_range_reader(content, read_ranges):
    """Return a function that reads ranges of `content`, and appends each range to `read_ranges`."""

    def read_range(start, end):
        read_ranges.append((start, end))
        for offset in range(start, end, 99_999):
            yield content[offset : min(offset + 99_999, end)]

    return read_range


def open_zip(content, read_ranges=None):
    if read_ranges is None:
        read_ranges = []
    return ZipReader("run.zip", len(content), make_range_reader(content, read_ranges))


def rewrite_zip(content, transform_manifest=lambda text: text, select_names=list):
    """Copy the members of `content` that `select_names` returns, in its order, to a new zip made by zipfile."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(buffer, "w") as target:
        for name in select_names(source.namelist()):
            member_content = source.read(name)
            if name.endswith("manifest.json"):
                member_content = transform_manifest(member_content)
            target.writestr(name, member_content)
    return buffer.getvalue()


def generate_zeros(size):
    block = bytes(MIB)
    yield from (block[: min(MIB, size - offset)] for offset in range(0, size, MIB))


def generate_unusual_members():
    yield Entry("empty directory", "dir", mode=0o755), ()
    yield Entry("link", "link", target="../out", mode=0o777), ()
    for name in (os.fsdecode(b"caf\xe9"), "caf%E9", "new\nline", "a:b", "back\\slash", "実験"):
        yield Entry(name, "file", 3), [b"abc"]
    for name, mtime_ns in (("1970", 0), ("1960", -(3 * 10**17)), ("2200", 7_258_118_400 * 10**9)):
        yield Entry(name, "file", 0, mtime_ns), []
    yield Entry("random", "file", 3 * MIB + 1), [make_random_bytes(3 * MIB + 1)]


def generate_huge_members():
    sizes_gib = (2.1, 4.1) if IS_EXHAUSTIVE else (4.1,)
    for size_gib in sizes_gib:
        name = f"{size_gib} GiB"
        size_bytes = int(size_gib * 2**30)
        yield Entry(name, "file", size_bytes), generate_zeros(size_bytes)
        yield Entry(f"after {name}", "file", 2), [b"hi"]


STREAM_FACTORIES = {
    "unusual": lambda: make_stream(generate_unusual_members()),
    "uncompressed": lambda: make_stream(generate_unusual_members(), compress=False),
    "many": lambda: make_stream((Entry(f"f/{index}", "file", 1), [b"x"]) for index in range(66_000)),
    "huge": lambda: make_stream(generate_huge_members()),
}


@pytest.mark.parametrize("kind", STREAM_FACTORIES)
def test_other_zip_readers_accept_the_output(kind, subtests):
    stream = STREAM_FACTORIES[kind]()
    with open("run.zip", "wb") as file:
        file.writelines(stream)
    is_index_only = kind == "huge" and not IS_EXHAUSTIVE
    commands = INDEX_ONLY_COMMANDS if is_index_only else READER_COMMANDS
    processes = {
        name: subprocess.Popen(["sh", "-c", command, "run.zip"], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
        for name, command in commands.items()
        if shutil.which(name)
    }

    with zipfile.ZipFile("run.zip") as archive:
        if is_index_only:
            expected_sizes = {f"run/{path}": entry.size for path, entry in stream.manifest.entries.items()}
            actual_sizes = {member.filename: member.file_size for member in archive.infolist()}
            assert expected_sizes.items() <= actual_sizes.items()
            assert archive.read("run/after 4.1 GiB") == b"hi"
        else:
            assert archive.testzip() is None
        assert len(set(archive.namelist())) == len(stream.manifest.entries) + 1
    with open("run.zip", "rb") as file:
        assert open_zip(file.read()).entries.items() >= stream.manifest.entries.items()

    for name in READER_COMMANDS:
        with subtests.test(name):
            if name not in processes:
                pytest.skip(f"{name} is not installed")
            _, stderr = processes[name].communicate()
            assert processes[name].returncode == 0, stderr


def make_content(size, is_random):
    return make_random_bytes(size, size) if is_random else (b"ab" * size)[:size]


FILE_NAMES = st.text(st.characters(exclude_characters="/\0", exclude_categories=["Cs"]), min_size=1, max_size=8)
FILE_SIZES = st.sampled_from([0, 1, 65535, 65536, MIB - 1, MIB, MIB + 1, 2 * MIB]) | st.integers(0, 3000)
FILE_CONTENTS = st.builds(make_content, FILE_SIZES, st.booleans())


@settings(max_examples=40)
@given(st.dictionaries(FILE_NAMES, FILE_CONTENTS, max_size=4), st.booleans())
def test_files_round_trip_through_zipfile_and_zip_reader(files, compress):
    content = make_zip(files, compress)
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        assert {name: archive.read(f"run/{name}") for name in files} == files
    assert {entry.path: b"".join(blocks) for entry, blocks in open_zip(content).read_files(files)} == files


@settings(max_examples=300)
@given(st.data())
def test_bit_flip_never_yields_wrong_content(data):
    files = {"a": b"text " * 50, "b": make_random_bytes(100)}
    content = bytearray(make_zip(files))
    offset = data.draw(st.integers(0, len(content) - 1))
    content[offset] ^= 1 << data.draw(st.integers(0, 7))
    with suppress(ArtsyncError):
        archive = open_zip(bytes(content))
        for path in files.keys() & archive.entries.keys():
            assert b"".join(archive.read(path)) == files[path]


@given(st.lists(st.binary(max_size=20)), st.integers(1, 9))
def test_regroup_blocks_preserves_content(input_blocks, size):
    blocks = list(regroup_blocks(input_blocks, exact_size=size))
    assert b"".join(blocks) == b"".join(input_blocks)
    assert {len(block) for block in blocks[:-1]} <= {size}


def test_output_is_independent_of_thread_count_and_input_block_size(monkeypatch):
    content = make_random_bytes(MIB) + bytes(3 * MIB) + b"text" * MIB
    expected = make_zip({"a": content})
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0}, raising=False)
    assert codec.get_thread_count() == 1
    blocks = (content[offset : offset + 77777] for offset in range(0, len(content), 77777))
    assert b"".join(make_stream([(Entry("a", "file", len(content)), blocks)])) == expected


def test_zlib_backend_writes_a_valid_zip(monkeypatch):
    monkeypatch.setattr(codec, "zlib_backend", zlib)
    with zipfile.ZipFile(io.BytesIO(make_zip({"a": b"text" * MIB}))) as archive:
        assert archive.read("run/a") == b"text" * MIB


def test_incompressible_data_grows_by_less_than_a_thousandth():
    assert len(make_zip({"a": make_random_bytes(8 * MIB)})) < 8 * MIB * 1.001


@pytest.mark.parametrize(("entry_count", "index_size"), [(10**7, 100), (1, 2**30)])
def test_oversized_central_directory_is_rejected_before_it_is_read(entry_count, index_size):
    trailer = ZIP64_END_RECORD.pack(b"PK\6\6", 44, 45, 45, 0, 0, entry_count, entry_count, index_size, 0)
    trailer += ZIP64_LOCATOR.pack(b"PK\6\7", 0, 0, 1)
    trailer += END_RECORD.pack(b"PK\5\6", 0, 0, 0xFFFF, 0xFFFF, 0, 0, 0)
    with pytest.raises(RefusedError, match="limit"):
        open_zip(trailer)


def test_oversized_manifest_is_rejected_before_it_is_read():
    content = bytearray(make_zip({"a": b"x"}))
    struct.pack_into("<I", content, content.rfind(b"PK\1\2") + 24, 2**30)
    with pytest.raises(RefusedError, match="limit"):
        open_zip(bytes(content))


def test_manifest_is_plain_json():
    with zipfile.ZipFile(io.BytesIO(make_zip({"a": b""}))) as archive:
        manifest = json.loads(archive.read("run/.artsync/manifest.json"))
    assert manifest["format"] == 1
    assert manifest["origin"]["path"] == "/run"
    assert manifest["entries"][0]["sha256"].startswith("e3b0c442")


MANY_FILES = {f"samples/{index:05}.txt": b"%d" % index for index in range(3000)}


def test_every_manifest_field_round_trips():
    sparse_entry = Entry("sparse", "file", 3, 5, allocated_bytes=0)
    locations = {"one.pt": FileLocation(3), "two.pt": FileLocation(3), 'la"st é.pt': FileLocation(3, "two.pt")}
    external_entries = [Entry(path, "file", 9, digest="a" * 64) for path in locations]
    manifest = Manifest(
        {"host": "h", "path": "/p"},
        sample_digests={"sparse": "ab"},
        probe_results={"one.pt": {"t": 1}},
        format_version=2,
        extra_fields={"run": "1f", "parts": [{"n": 3}]},
        only_copy_paths={"one.pt"},
        locations=locations,
    )
    stream = ZipStream("run", [(sparse_entry, [b"abc"])], manifest, external_entries=external_entries)

    archive = open_zip(b"".join(stream))

    assert archive.manifest == stream.manifest
    hashed_entry = sparse_entry._replace(digest=hashlib.sha256(b"abc").hexdigest())
    assert list(archive.entries.values()) == [hashed_entry, *external_entries]
    assert archive.manifest.locations["one.pt"] is archive.manifest.locations["two.pt"]
    assert archive.find_corrupt_files() == []


def test_zip_with_only_a_manifest_is_valid():
    archive = open_zip(make_zip({}))
    assert archive.top_directory == "run"
    assert archive.entries == {}
    assert archive.manifest.format_version == 1


def test_file_without_member_or_location_is_rejected_by_writer_and_reader():
    with pytest.raises(ValueError, match="location"):
        list(ZipStream("run", [], Manifest({}), external_entries=[Entry("a", "file", digest="a" * 64)]))
    with pytest.raises(CorruptArchiveError, match="lacks a"):
        open_zip(rewrite_zip(make_zip({"a": b"1"}), select_names=lambda names: names[1:]))


def test_newer_format_is_read_as_a_plain_zip():
    content = rewrite_zip(make_zip({"d/a": b"1"}), lambda text: text.replace(b'"format": 1', b'"format": 4'))
    archive = open_zip(content)
    assert archive.has_newer_format
    assert archive.manifest is None
    assert b"".join(archive.read("d/a")) == b"1"


@pytest.mark.parametrize(("old", "new"), [(b'"format": 1', b'"format": 4'), (b'"mode": 420', b'"mode": 421')])
def test_corrupt_manifest_is_detected_even_if_it_parses(old, new):
    with pytest.raises(CorruptArchiveError, match="checksum"):
        open_zip(rewrite_zip(make_zip(MANY_FILES)).replace(old, new, 1))


@pytest.mark.parametrize(
    "reformat_json",
    [
        lambda text: json.dumps(json.loads(text)),
        lambda text: json.dumps(json.loads(text), indent=2, sort_keys=True),
        lambda text: text.replace(b', "type"', b',\n"type"'),
        lambda text: text.replace(b'02000.txt", ', b'02000.txt",' + b" " * 2**17 + b'"x": 1,\n'),
        lambda text: text.replace(b"\n", b"\r\n"),
    ],
)
def test_manifest_parsing_is_independent_of_json_formatting(reformat_json):
    content = make_zip(MANY_FILES)
    assert open_zip(rewrite_zip(content, reformat_json)).manifest == open_zip(content).manifest


def test_manifest_is_found_after_another_tool_modifies_the_zip():
    content = make_zip({"a": b"1", "é": b"2"})
    buffer = io.BytesIO(content)
    with zipfile.ZipFile(buffer, "a") as extended_zip:
        extended_zip.writestr("a", "outside the top directory")
    for modified_content in (rewrite_zip(content, select_names=reversed), buffer.getvalue(), b"#!/bin/sh\n" + content):
        archive = open_zip(modified_content)
        assert archive.manifest == open_zip(content).manifest
        assert archive.find_corrupt_files() == []
        assert archive.get_member_name("é") == "run/é"


def test_opening_takes_at_most_two_reads():
    for files, expected_read_count in (({"a": make_random_bytes(MIB)}, 1), (MANY_FILES, 2)):
        read_ranges = []
        assert open_zip(make_zip(files), read_ranges).entries.keys() >= files.keys()
        assert len(read_ranges) == expected_read_count


def test_member_name_and_compressed_size_match_zipfile():
    path = os.fsdecode(b"caf\xe9")
    content = make_zip({path: b"text" * 999})
    archive = open_zip(content)
    with zipfile.ZipFile(io.BytesIO(content)) as reference_zip:
        expected_size = reference_zip.getinfo(archive.get_member_name(path)).compress_size
    assert archive.get_compressed_size(path) == expected_size
    assert expected_size < 999


@given(st.lists(st.sampled_from("abcdefg"), unique=True), st.booleans())
def test_get_read_ranges_predicts_the_actual_reads(paths, skip_content):
    files = dict(zip("abcdefg", map(make_random_bytes, (9, 200_000, 0, 70_000, 9, 300_000, 9)), strict=True))
    content = make_zip(files)
    open_ranges = []
    archive = open_zip(content, open_ranges)

    read_ranges = []
    for entry, blocks in archive.read_files(paths, make_range_reader(content, read_ranges)):
        if not skip_content:
            assert b"".join(blocks) == files[entry.path]
    assert read_ranges == archive.get_read_ranges(paths)

    verification_ranges = []
    assert archive.find_corrupt_files(paths, make_range_reader(content, verification_ranges)) == []
    assert verification_ranges == archive.get_read_ranges(paths)
    assert len(open_ranges) == 1


def test_opening_allocates_under_600_bytes_per_file():
    content = make_zip({f"samples/{index:06}.txt": b"" for index in range(10_000)})
    tracemalloc.start()
    try:
        archive = open_zip(content)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes - 4 * MIB < 600 * len(archive.entries)  # The read buffers have a constant size.


def build_raw_zip(
    name=b"a", content=b"", compressed=None, *, method=0, flags=0, system=0, extra=b"", attributes=0, copies=1
):
    """Return a zip with the member `name`, and a plain member so that there is no common top directory."""
    if compressed is None:
        compressed = content
    body = bytearray()
    index = bytearray()

    def add_member(name, content, compressed, method, flags, extra, attributes):
        fields = (20, flags, method, 0, zlib.crc32(content), len(compressed), len(content), len(name))
        header = CENTRAL_HEADER.pack(b"PK\1\2", system << 8, *fields, len(extra), 0, 0, 0, attributes, len(body))
        index.extend((header + name + extra) * copies)
        body.extend(LOCAL_HEADER.pack(b"PK\3\4", *fields, 0) + name + compressed)

    add_member(b"plain", b"", b"", method=0, flags=0, extra=b"", attributes=0)
    add_member(name, content, compressed, method, flags, extra, attributes)
    return bytes(body + index + END_RECORD.pack(b"PK\5\6", 0, 0, 2, 2, len(index), len(body), 0))


def compress_deflate64(data):
    compressor = inflate64.Deflater()
    return compressor.deflate(data) + compressor.flush()


def compress_lzma(data):
    lzma_stream = lzma.compress(data, lzma.FORMAT_ALONE, preset=0)
    return b"\x09\x14\5\0" + lzma_stream[:5] + lzma_stream[13:]


def compress_zstd_frames(data):
    return zstd.compress(data[:100]) + zstd.compress(data[100:])


COMPRESSORS_BY_METHOD = {
    9: compress_deflate64,
    12: bz2.compress,
    14: compress_lzma,
    93: compress_zstd_frames,
    95: lambda data: lzma.compress(data, preset=0),
}


@pytest.mark.parametrize("method", COMPRESSORS_BY_METHOD)
def test_other_compression_methods_are_read_in_bounded_blocks(method):
    for content in (b"", make_random_bytes(150_000) + bytes(4 * MIB) + b"end"):
        compressed = COMPRESSORS_BY_METHOD[method](content)
        archive = open_zip(build_raw_zip(b"a", content, compressed, method=method))
        blocks = list(archive.read("a"))
        assert b"".join(blocks) == content
        assert max(map(len, blocks), default=0) < 2 * MIB


@pytest.mark.parametrize("method", COMPRESSORS_BY_METHOD)
def test_corruption_is_detected_with_other_compression_methods(method):
    content = make_random_bytes(300) + b"text " * 99
    compressed = COMPRESSORS_BY_METHOD[method](content)
    truncated_archive = open_zip(build_raw_zip(b"a", content, compressed[:5], method=method))
    assert truncated_archive.find_corrupt_files() == ["a"]
    for offset in range(len(compressed)):
        corrupted = bytearray(compressed)
        corrupted[offset] ^= 0x84
        archive = open_zip(build_raw_zip(b"a", content, corrupted, method=method))
        if archive.find_corrupt_files() != ["a"]:
            assert b"".join(archive.read("a")) == content


@pytest.mark.parametrize("name", ["deflate64", "bzip2", "lzma", "unicode-path-field"])
def test_zips_from_other_tools_are_readable(name):
    archive = open_zip((DATA_DIRECTORY / f"other-tools/{name}.zip").read_bytes())
    files = {path for path, entry in archive.entries.items() if entry.kind == "file"}
    assert files == {"log.txt", "отчёт.txt" if name.startswith("unicode") else "checkpoints/notes.txt"}
    assert archive.find_corrupt_files() == []


@pytest.mark.parametrize(
    ("zip_options", "reason"),
    [({"flags": 1}, "is encrypted"), ({"method": 98}, "method 98"), ({"method": 12}, "module bz2")],
)
def test_check_readable_reports_unsupported_members(zip_options, reason, monkeypatch):
    monkeypatch.setitem(sys.modules, "bz2", None)
    archive = open_zip(build_raw_zip(**zip_options))
    archive.check_readable(["plain"])
    with pytest.raises(ArtsyncError, match=f"a in run.zip .*{reason}"):
        archive.check_readable(["plain", "a"])


def make_unicode_path_field(name, header_name, version=1):
    return struct.pack("<HHBI", 0x7075, 5 + len(name), version, zlib.crc32(header_name)) + name


@pytest.mark.parametrize(
    ("name", "zip_options", "path"),
    [
        (b"?", {"extra": make_unicode_path_field("ж".encode(), b"?")}, "ж"),
        (b"d\\?", {"extra": make_unicode_path_field("d\\ж".encode(), b"d\\?")}, "d/ж"),
        (b"renamed", {"extra": make_unicode_path_field("ж".encode(), b"?")}, "renamed"),
        (b"a", {"extra": make_unicode_path_field(b"b", b"a", version=2)}, "a"),
        (b"a", {"extra": make_unicode_path_field(b"\xff", b"a")}, "a"),
        (b"a", {"extra": make_unicode_path_field(b"", b"a")}, "a"),
        ("実験".encode(), {}, "実験"),
        (b"caf\x82", {}, "café"),
        (b"caf\xe9", {"system": 3}, os.fsdecode(b"caf\xe9")),
        (b"caf\xe9", {"flags": 0x800}, os.fsdecode(b"caf\xe9")),
        (b"a\\b", {"system": 19}, "a\\b"),
    ],
)
def test_member_names_from_other_tools_are_decoded(name, zip_options, path):
    assert b"".join(open_zip(build_raw_zip(name, b"1", **zip_options)).read(path)) == b"1"


def test_empty_member_with_the_directory_attribute_is_a_directory():
    kinds = [open_zip(build_raw_zip(b"d", content, attributes=0x10)).entries["d"].kind for content in (b"", b"1")]
    assert kinds == ["dir", "file"]


@pytest.mark.parametrize(
    ("zip_options", "cause"), [({"copies": 2}, "overlap"), ({"extra": b"\1\0\x08\0"}, "truncated")]
)
def test_invalid_central_directory_is_rejected(zip_options, cause):
    with pytest.raises(CorruptArchiveError, match=cause):
        open_zip(build_raw_zip(**zip_options))


def test_deflate_output_is_identical_across_processes():
    script = """
import zlib
from artsync._zip.codec import deflate_bytes
print(zlib.crc32(b"".join(deflate_bytes(b"%d sample " % index * 30) for index in range(50_000))))
"""
    command = [sys.executable, "-c", script]
    assert subprocess.check_output(command) == subprocess.check_output(command)
