"""Extraction of entries to a disk, including a file system that cannot represent all of them."""

import errno
import os
import resource
import stat
import traceback
import unicodedata
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import hash_files, make_random_bytes, write_files

from artsync._errors import ArtsyncError, CorruptArchiveError, RefusedError
from artsync._tree import Entry, add_parent_directories
from artsync._zip import output_directories
from artsync._zip.extract import Extractor, check_restorable, compute_required_bytes
from artsync._zip.sparse import write_sparse_file

pytestmark = pytest.mark.real_disk

MIB = 2**20
NOBODY_UID = 65534
COLLIDING_PATHS = [
    ("README", "readme"),
    ("caf\xe9", "cafe\u0301"),
    ("out/a", "OUT"),
    ("Logs/a", "logs/a"),
    ("D/e/a", "d/e/a"),
]


def create_extractor():
    os.makedirs("output", exist_ok=True)
    return Extractor(Path("output"), lambda size: None)


def extract_files(files, *extra_entries, add_parents=True):
    """Extract `files` and `extra_entries` to "output", and return the reason for each path that failed."""
    entries = {path: Entry(path, "file", len(content)) for path, content in files.items()}
    entries.update({entry.path: entry for entry in extra_entries})
    if add_parents:
        add_parent_directories(entries)
    contents = ((entries[path], iter([content])) for path, content in files.items())
    extractor = create_extractor()
    extractor.extract_entries(contents, sorted(entries.values()), {})
    return extractor.unrestorable_reasons


def read_output_files():
    paths = [path for path in Path("output").rglob("*") if path.is_file()]
    return {str(path.relative_to("output")): path.read_bytes() for path in paths}


def get_mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def run_in_fork(action):
    """Run `action`, which changes the process irreversibly, in a fork. Assert that it succeeds."""
    pid = os.fork()
    if pid == 0:
        try:
            action()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0


@pytest.fixture
def limited_file_system(monkeypatch):
    """Simulate exFAT's restrictions under "output", and ignore Unicode normalization as macOS does."""
    original_listdir = os.listdir

    def normalize_name(name):
        return unicodedata.normalize("NFC", name).lower()

    def resolve_path(path):
        if not isinstance(path, str) or not path.startswith("output/"):
            return path
        resolved_path = "output"
        for name in filter(None, path.split("/")[1:]):
            if ":" in name:
                raise OSError(errno.EINVAL, "Invalid argument")
            existing_names = original_listdir(resolved_path) if os.access(f"{resolved_path}/", os.F_OK) else []
            matches = (existing for existing in existing_names if normalize_name(existing) == normalize_name(name))
            resolved_path += "/" + next(matches, name)
        return resolved_path

    def call_with_resolved_paths(function, *paths, **options):
        return function(*map(resolve_path, paths), **options)

    def raise_permission_error(*arguments):
        raise OSError(errno.EPERM, "Operation not permitted")

    for name in ("lstat", "stat", "mkdir", "replace", "unlink", "listdir", "utime"):
        monkeypatch.setattr(os, name, partial(call_with_resolved_paths, getattr(os, name)))
    monkeypatch.setattr(os, "symlink", raise_permission_error)
    monkeypatch.setattr(os, "chmod", raise_permission_error)


def test_unsupported_paths_are_reported_and_other_files_are_extracted(limited_file_system):
    long_name = "x" * 256
    files = {"a": b"1", "12:30.log": b"2", "at 12:30/b": b"3", long_name: b"4", "\ud800": b"5", "z": b"6"}
    reasons = extract_files(files, Entry("last", "link", target="a"))
    assert read_output_files() == {"a": b"1", "z": b"6"}
    assert reasons.keys() == {"12:30.log", "at 12:30", "at 12:30/b", long_name, "\ud800", "last"}
    assert "too long" in reasons[long_name]
    assert "directory" in reasons["at 12:30/b"]
    assert "allow" in reasons["12:30.log"]
    assert "link to a" in reasons["last"]


@pytest.mark.parametrize(("first_path", "second_path"), COLLIDING_PATHS)
def test_name_collision_overwrites_no_file(limited_file_system, first_path, second_path):
    assert second_path in extract_files({first_path: b"first", second_path: b"second"})
    assert read_output_files() == {first_path: b"first"}


@pytest.mark.parametrize(("first_path", "second_path"), COLLIDING_PATHS + [pair[::-1] for pair in COLLIDING_PATHS])
def test_name_collision_overwrites_no_file_of_an_earlier_pull(limited_file_system, first_path, second_path):
    extract_files({first_path: b"first"})
    assert second_path in extract_files({second_path: b"second"})
    assert read_output_files() == {first_path: b"first"}
    assert second_path in extract_files({second_path: b"second", first_path: b"forced"})
    assert read_output_files() == {first_path: b"forced"}


def test_colliding_directories_are_merged(limited_file_system):
    assert extract_files({"Logs/a": b"1", "logs/b": b"2"}).keys() == {"logs"}
    assert read_output_files() == {"Logs/a": b"1", "Logs/b": b"2"}


def test_name_collision_cannot_write_to_the_metadata_directory(limited_file_system):
    assert ".ARTSYNC/record.json" in extract_files({".ARTSYNC/record.json": b"{}"})
    assert read_output_files() == {}


def test_case_sensitive_file_system_has_no_collisions():
    write_files("probe", {"a": ""})
    if Path("probe/A").exists():
        pytest.skip("the file system is case-insensitive")
    files = {path: path.encode() for pair in COLLIDING_PATHS for path in pair}
    assert extract_files(files) == {}
    assert read_output_files() == files


def test_names_that_are_invalid_on_windows_are_skipped(monkeypatch):
    monkeypatch.setattr(output_directories, "_ON_WINDOWS", True)
    invalid_names = ["a:b", "..\\up", "dot.", "space ", "nul", "AUX.txt", "C:/x"]
    files = dict.fromkeys([*invalid_names, "auxiliary.txt"], b"")
    assert extract_files(files, add_parents=False).keys() == set(invalid_names)
    assert read_output_files() == {"auxiliary.txt": b""}


def test_directory_is_never_replaced_by_a_file():
    write_files("output", {"a/existing": "1"})
    assert extract_files({"a": b"2", "b": b"3"}) == {"a": "a directory has its name"}
    assert read_output_files() == {"a/existing": b"1", "b": b"3"}


def test_file_above_the_size_limit_does_not_affect_other_files():
    def extract_with_size_limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB))
        assert extract_files({"large": make_random_bytes(2 * MIB), "small": b"1"}).keys() == {"large"}

    run_in_fork(extract_with_size_limit)
    assert read_output_files() == {"small": b"1"}


def test_corrupt_and_missing_files_are_reported():
    def generate_corrupt_blocks():
        yield b"half"
        raise CorruptArchiveError

    write_files("output", {"corrupt": "existing"})
    entries = [Entry(name, "file", 1) for name in ("corrupt", "valid", "missing", "generated")]
    contents = [(entries[0], generate_corrupt_blocks()), (entries[1], iter([b"1"]))]
    extractor = create_extractor()
    extractor.extract_entries(contents, entries, {"generated": b"2"})
    assert extractor.corrupt_paths == ["corrupt", "missing"]
    assert read_output_files() == {"corrupt": b"existing", "valid": b"1", "generated": b"2"}


def test_second_pull_adds_files_to_read_only_directories():
    def extract_as_unprivileged_user():
        os.chdir("public")
        if os.geteuid() == 0:
            os.setuid(NOBODY_UID)
        read_only_entries = [Entry(path, "dir", mode=0o555) for path in ("ckpt", "ckpt/1", "ckpt/2")]
        extract_files({"ckpt/1/a": b"1"}, *read_only_entries[:2])
        for path in ("output/.artsync", "output"):
            os.chmod(path, 0o555)
        extract_files({"ckpt/1/b": b"2", "ckpt/2/a": b"3", "log": b"4"}, read_only_entries[2], add_parents=False)

    os.mkdir("public")
    os.chmod("public", 0o777)
    run_in_fork(extract_as_unprivileged_user)
    assert hash_files("public/output").keys() == {"ckpt/1/a", "ckpt/1/b", "ckpt/2/a", "log"}
    for path in ("", "ckpt", "ckpt/1", "ckpt/2"):
        assert get_mode(f"public/output/{path}") == 0o555


def test_failed_extraction_restores_directory_modes_and_deletes_temporary_files():
    def generate_interrupted_blocks():
        yield b"half"
        raise ArtsyncError("interrupted")

    extract_files({}, Entry("old", "dir", mode=0o555))
    entries = [Entry("new", "dir", mode=0o700), Entry("old/a", "file", 9)]
    with pytest.raises(ArtsyncError, match="interrupted"):
        create_extractor().extract_entries([(entries[1], generate_interrupted_blocks())], entries, {})
    assert get_mode("output/old") == 0o555
    assert get_mode("output/new") == 0o700
    assert read_output_files() == {}


def test_zero_ranges_are_written_as_holes():
    with open("probe", "wb") as probe:
        probe.truncate(MIB)
    if os.stat("probe").st_blocks:
        pytest.skip("the file system does not support sparse files")
    content = b"".join(bytes(MIB - 4096) + make_random_bytes(4096, seed) for seed in range(8)) + bytes(MIB)
    blocks = (content[offset : offset + 77_777] for offset in range(0, len(content), 77_777))
    with open("file", "wb") as file:
        write_sparse_file(file, blocks)
    assert Path("file").read_bytes() == content
    assert os.stat("file").st_blocks * 512 < MIB


RUN_LENGTHS = st.sampled_from([0, 1, 4095, 4096, 4097, 8192]) | st.integers(0, 20_000)
BYTE_RUNS = st.lists(st.tuples(st.sampled_from([b"\0", b"x"]), RUN_LENGTHS), max_size=4)


@given(st.lists(BYTE_RUNS, max_size=4))
def test_sparse_write_preserves_content(encoded_blocks):
    blocks = [b"".join(byte * length for byte, length in byte_runs) for byte_runs in encoded_blocks]
    with open("file", "wb") as file:
        write_sparse_file(file, blocks)
    assert Path("file").read_bytes() == b"".join(blocks)


def test_required_bytes_exclude_holes():
    entries = [Entry("a", "file", 5), Entry("b", "file", MIB, allocated_bytes=4096), Entry("c", "dir")]
    assert compute_required_bytes(entries) == 4101


@pytest.mark.parametrize("path", ["../a", "/a", "a//b", "link/a", "a\0"])
def test_path_traversal_is_rejected(path):
    entries = {path: Entry(path, "file"), "link": Entry("link", "link", target="..")}
    with pytest.raises(RefusedError, match="lead out"):
        check_restorable("run.zip", entries)
