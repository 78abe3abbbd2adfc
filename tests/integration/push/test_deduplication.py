"""The parts layout stores a large file as extents, so data that repeats within or between files is stored once."""

import io
import json
import os
import shutil
import struct
import subprocess
import zipfile
from contextlib import nullcontext, suppress
from functools import cache
from itertools import pairwise
from pathlib import Path

import pytest
from support import (
    MB,
    FakeClock,
    InProcessClient,
    append_text,
    corrupt_file,
    hash_files,
    make_random_bytes,
    run_cli,
    write_files,
)

from artsync._commands.trim import trim_archive
from artsync._commands.verify import verify_archive
from artsync._errors import ConflictError, OperationCancelled
from artsync._repository import chunker
from artsync._repository.part_index import Part
from artsync._repository.restore_script import build_restore_script
from artsync._storage.drive.upload import MAX_SINGLE_REQUEST_BYTES
from artsync._tree import Entry
from artsync._zip.adaptive_compression import AdaptiveCompression, CompressionDecisions
from artsync._zip.codec import deflate_block, inflate_block
from artsync._zip.digest import BLAKE3_PREFIX, DIGEST_LEAF_BYTES, UnorderedHasher, compute_digest
from artsync._zip.manifest import Chunk, FileLocation

TENSOR_BYTES = 110_000
TENSOR_COUNT = 40
MODEL_BYTES = TENSOR_BYTES * TENSOR_COUNT
MAX_METADATA_BYTES = 30_000  # An upper bound for one head plus one part's chunk table.


@pytest.fixture
def client(local_destination):
    return InProcessClient(to=local_destination, layout="parts")


@pytest.fixture
def small_parts(monkeypatch):
    """Lower the chunker's thresholds, so that a 4 MB file is split like one of several hundred MB."""
    monkeypatch.setattr(chunker, "MAX_UNSPLIT_FILE_BYTES", MODEL_BYTES // 2)
    monkeypatch.setattr(chunker, "_MIN_FULL_PART_BYTES", MODEL_BYTES // 5)
    monkeypatch.setattr(chunker, "MAX_CHUNK_BYTES", 2 * TENSOR_BYTES)


@cache
def make_frozen_tensor(index):
    return make_random_bytes(TENSOR_BYTES, index)


def make_tensors(step, trainable_indexes):
    tensors = [make_frozen_tensor(index) for index in range(TENSOR_COUNT)]
    for index in trainable_indexes:
        tensors[index] = make_random_bytes(TENSOR_BYTES, 1000 * step + index)
    return tensors


def make_safetensors_model(step, trainable_indexes=(7, 8)):
    header = {}
    for index in range(TENSOR_COUNT):
        offsets = [index * TENSOR_BYTES, (index + 1) * TENSOR_BYTES]
        header[f"{index}.weight"] = {"dtype": "U8", "shape": [TENSOR_BYTES], "data_offsets": offsets}
    header["__metadata__"] = {"note": "x" * step}
    header_bytes = json.dumps(header).encode()
    return struct.pack("<Q", len(header_bytes)) + header_bytes + b"".join(make_tensors(step, trainable_indexes))


def make_torch_model(step, trainable_indexes=(0, 20)):
    """Return a torch.save file. Its member names depend on `step`, so all bytes between the tensors change."""
    buffer = io.BytesIO()
    prefix = "ckpt" + "0" * step
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo(f"{prefix}/data.pkl"), b"\x80\x02}q\x00.")
        for index, tensor in enumerate(make_tensors(step, trainable_indexes)):
            archive.writestr(zipfile.ZipInfo(f"{prefix}/data/{index}"), tensor)
    return buffer.getvalue()


def save_checkpoint(step, extension="pt", **options):
    """Write the checkpoint of `step`, and return the run directory."""
    make_model = make_torch_model if extension == "pt" else make_safetensors_model
    return write_files("run", {f"ckpt-{step}.{extension}": make_model(step, **options)})


def open_archive(client):
    repository = client.create_context().repository
    return repository.open_archive(repository.require_archive("run"))


def get_used_bytes(destination):
    return sum(path.stat().st_size for path in destination.rglob("*.zip"))


def get_digests(client):
    return {path: entry.digest for path, entry in open_archive(client).entries.items()}


def find_problems(client, deep=False):
    return verify_archive(client.create_context(), open_archive(client).object_info, deep).problems


def restore_with_unzip(destination):
    """Run the restore script in a copy of `destination`, and return the hashes of the restored files."""
    if not shutil.which("unzip"):
        pytest.skip("unzip is not installed")
    directory = shutil.copytree(destination, f"download-{os.urandom(4).hex()}", copy_function=os.link)
    script = "unzip -p run.zip '*/.artsync/RESTORE.txt' > restore.sh && sh -e restore.sh"
    subprocess.run(script, shell=True, cwd=directory, check=True, stdin=subprocess.DEVNULL, capture_output=True)
    assert not list(Path(directory).glob("pieces*"))
    return hash_files(Path(directory, "run"))


def restore_version(client, version_id):
    output_directory = Path(f"version-{os.urandom(4).hex()}")
    client.pull("run", output_directory, at=version_id)
    return hash_files(output_directory)


def cancel_transfer_after(client, fraction):
    def report_progress(transferred_bytes, total_bytes):
        if transferred_bytes > total_bytes * fraction:
            raise OperationCancelled

    client.progress = lambda label: nullcontext(report_progress)


@pytest.mark.parametrize(("extension", "is_split"), [("safetensors", True), ("pt", False)])
def test_frozen_tensors_are_uploaded_once_and_rotation_frees_others(
    client, local_destination, switch_home, request, extension, is_split
):
    if is_split:
        request.getfixturevalue("small_parts")
    run = save_checkpoint(1, extension)
    client.push(run)
    assert len(open_archive(client).parts) == (16 if is_split else 1)

    for step in (2, 3):
        [old_checkpoint] = run.glob("ckpt-*")
        save_checkpoint(step, extension)
        old_checkpoint.unlink()
        assert 2 * TENSOR_BYTES < client.push(run).bytes_sent < 2 * TENSOR_BYTES + MAX_METADATA_BYTES
        assert get_used_bytes(local_destination) < MODEL_BYTES + 2 * TENSOR_BYTES + 3 * MAX_METADATA_BYTES
        switch_home()  # Without the cache, the chunk tables are read from the parts.

    assert client.restore_hashes() == restore_with_unzip(local_destination) == hash_files(run)
    assert find_problems(client, deep=True) == []


def test_checkpoints_and_copies_in_one_push_share_chunks(client, local_destination):
    for step in (1, 2, 3):
        run = save_checkpoint(step)
    shutil.copy(run / "ckpt-2.pt", run / "best.pt")
    expected = hash_files(run)

    assert client.push(run).bytes_sent < MODEL_BYTES + 4 * TENSOR_BYTES + 3 * MAX_METADATA_BYTES
    assert not client.clean(run, keep_last=1, force=True).unproved
    assert client.restore_hashes() == restore_with_unzip(local_destination) == expected


@pytest.mark.alternate_encryption
@pytest.mark.parametrize("step", [2, 3])
def test_shifted_tensors_use_few_requests(drive, small_parts, step):
    client = InProcessClient(layout="parts")
    run = save_checkpoint(1)
    client.push(run)
    stats_before = drive.stats.copy()

    client.push(save_checkpoint(step))

    stats = drive.stats - stats_before
    assert stats["requests"] <= 25
    assert stats["bytes_up"] + stats["bytes_down"] < 1.15 * 2 * TENSOR_BYTES
    assert client.restore_hashes() == hash_files(run)


def test_unknown_format_is_chunked_at_fixed_offsets(client):
    content = bytearray(make_random_bytes(9 * MB))
    run = write_files("run", {"table.db": content})
    client.push(run)
    content[5 * MB] ^= 1
    write_files(run, {"table.db": content})

    assert client.push(run).bytes_sent < chunker.MAX_CHUNK_BYTES + MAX_METADATA_BYTES
    assert client.restore_hashes() == hash_files(run)


@pytest.mark.parametrize("prefix", [b"PK\3\4", struct.pack("<Q", 2**31) + b"{", struct.pack("<Q", 2) + b"{]"])
def test_chunks_of_malformed_file_concatenate_to_its_content(prefix):
    model = make_torch_model(1)
    contents = [prefix + make_random_bytes(MB), prefix + model[:-3], prefix + model, make_safetensors_model(1)[:MB]]
    for content in contents:
        spans = chunker.split_into_chunks(io.BytesIO(content), len(content))
        assert b"".join(content[offset : offset + size] for offset, size in spans) == content


@pytest.mark.parametrize(
    ("total_mib", "file_count", "max_part_count"), [(64, 1, 1), (600, 1, 29), (600, 8, 33), (6000, 1, 69)]
)
def test_part_count_is_bounded_and_first_and_last_parts_are_small(total_mib, file_count, max_part_count):
    total_bytes = total_mib * 2**20
    file_bytes = total_bytes // file_count
    chunks = [Chunk(*span, 0) for span in chunker.split_at_fixed_offsets(0, file_bytes)]

    part_sizes = []
    for index in range(file_count):
        grouped_chunks = []
        for group in chunker.group_chunks_by_part(chunks, total_bytes, total_bytes - index * file_bytes):
            grouped_chunks.extend(group)
            part_sizes.append(sum(chunk.size for chunk in group))
        assert grouped_chunks == chunks

    assert len(part_sizes) <= max_part_count
    if max_part_count > 1:
        assert max(part_sizes[:6] + part_sizes[-4:]) < MAX_SINGLE_REQUEST_BYTES < min(part_sizes[6:14])


def test_digest_is_independent_of_block_order():
    content = make_random_bytes(2 * DIGEST_LEAF_BYTES + 5)
    offsets = [0, 7, DIGEST_LEAF_BYTES, DIGEST_LEAF_BYTES + 9, 2 * DIGEST_LEAF_BYTES, len(content)]
    spans = list(pairwise(offsets))
    hasher = UnorderedHasher(len(content))

    for start, end in (*spans[::-2], *spans):
        hasher.add_block(start, content[start:end])

    assert hasher.get_digest() == compute_digest([content], BLAKE3_PREFIX)
    assert hasher.get_digest() == compute_digest([content[:3], content[3:]], BLAKE3_PREFIX)
    assert hasher.get_digest() != compute_digest([content[:-1]], BLAKE3_PREFIX)


def test_mostly_unreferenced_part_is_repacked_for_offloaded_files(client, local_destination):
    client.settings["history"] = 0
    for step in (1, 2, 3):
        run = save_checkpoint(step, trainable_indexes=range(30))
        client.push(run)
    expected = hash_files(run)
    del expected["ckpt-1.pt"]
    client.clean(run, keep_last=1, force=True)

    trim_archive(client.create_context(), "run", 2, dry_run=False)

    assert get_used_bytes(local_destination) < 70 * TENSOR_BYTES + 3 * MAX_METADATA_BYTES
    assert client.restore_hashes() == expected
    save_checkpoint(4, trainable_indexes=range(39))  # One shared tensor is below the deduplication threshold.
    assert client.push(run).bytes_sent > 39 * TENSOR_BYTES
    save_checkpoint(5, trainable_indexes=range(30))
    assert client.push(run).bytes_sent < 30 * TENSOR_BYTES + MAX_METADATA_BYTES


def test_appended_log_uploads_only_new_bytes_and_history_retains_only_heads(client, local_destination):
    run = write_files("run", {"train.log": make_random_bytes(2 * MB)})
    client.push(run)
    hashes_by_version = {}
    sent_bytes = 0
    for seed in range(12):
        hashes_by_version[open_archive(client).get_version().id] = hash_files(run)
        append_text(run / "train.log", make_random_bytes(20_000, seed).hex())
        sent_bytes += client.push(run).bytes_sent
        assert len(open_archive(client).parts) <= 3

    assert sent_bytes < 12 * (4 * 20_000 + 5000)
    assert len(open_archive(client).part_index.retained_parts) == 12
    assert client.restore_hashes() == restore_with_unzip(local_destination) == hash_files(run)
    client.push(write_files(run, {"train.log": "restarted"}))
    for version_id in list(hashes_by_version)[::4]:
        assert restore_version(client, version_id) == hashes_by_version[version_id]


def test_modified_and_appended_log_is_uploaded_again(client):
    run = write_files("run", {"train.log": make_random_bytes(2 * MB)})
    client.push(run)
    corrupt_file(run / "train.log", 100_000)
    append_text(run / "train.log", "more")

    client.push(run)

    assert client.restore_hashes() == hash_files(run)


def test_appended_logs_share_one_part(client, local_destination):
    run = write_files("run", {f"rank{rank}.log": make_random_bytes(300_000, rank) for rank in range(12)})
    client.push(run)
    for _ in range(2):
        for path in run.glob("*.log"):
            append_text(path, path.name)
        assert client.push(run).bytes_sent < MAX_METADATA_BYTES

    assert len(open_archive(client).parts) == 2
    assert client.restore_hashes() == restore_with_unzip(local_destination) == hash_files(run)


def test_layout_conversions_preserve_digests(client, local_destination):
    for step in (1, 2):
        run = save_checkpoint(step)
        client.push(run)
    expected_hashes = hash_files(run)
    expected_digests = get_digests(client)
    client.clean(run, keep_last=1, force=True)

    InProcessClient(to=local_destination, layout="whole").push(run)
    with zipfile.ZipFile(local_destination / "run.zip") as archive:
        manifest = json.loads(archive.read("run/.artsync/manifest.json"))
    assert manifest["format"] == 1
    assert {entry["path"]: entry["sha256"] for entry in manifest["entries"]} == expected_hashes

    assert client.push(run).bytes_sent < MAX_METADATA_BYTES
    assert get_digests(client) == expected_digests
    assert not client.clean(run, force=True).unproved
    assert client.restore_hashes() == expected_hashes


def test_files_with_sha256_digest_are_deduplicated(client, local_destination):
    run = write_files(save_checkpoint(1), {"train.log": make_random_bytes(2 * MB)})
    InProcessClient(to=local_destination, layout="whole").push(run)
    client.push(run)
    shutil.copy(run / "ckpt-1.pt", run / "last.pt")
    append_text(run / "train.log", "more")

    assert client.push(run).bytes_sent < MAX_METADATA_BYTES
    assert client.restore_hashes() == restore_with_unzip(local_destination) == hash_files(run)


@pytest.mark.parametrize(
    "damage_part", [os.unlink, lambda path: corrupt_file(path, 100_000)], ids=["deleted", "corrupted"]
)
def test_damaged_part_fails_verify_blocks_clean_and_is_uploaded_alone(
    client, local_destination, small_parts, damage_part
):
    run = write_files(save_checkpoint(1), {"other.dat": make_random_bytes(MB), "DONE": ""})
    client.push(run)
    expected = hash_files(run)

    damage_part(local_destination / open_archive(client).get_file_parts("ckpt-1.pt")[2].name)

    assert "ckpt-1.pt is damaged" in find_problems(client)
    assert len([problem for problem in find_problems(client) if "its part" in problem]) == 1
    assert client.clean(run, force=True).unproved.keys() == {"ckpt-1.pt"}
    assert client.push(run).bytes_sent < MODEL_BYTES / 5 + TENSOR_BYTES + MAX_METADATA_BYTES
    assert find_problems(client, deep=True) == []
    assert client.restore_hashes() == expected


def test_uploading_lost_chunk_repairs_every_checkpoint_that_shares_it(client, local_destination, small_parts):
    for step in (1, 2, 3):
        run = save_checkpoint(step)
        client.push(run)
    client.clean(run, keep_last=2, force=True)
    trim_archive(client.create_context(), "run", 2, dry_run=False)
    expected = hash_files(run)
    client.clean(run, keep_last=1, force=True)
    (local_destination / open_archive(client).get_file_parts("ckpt-3.pt")[1].name).unlink()

    client.push(run)

    assert find_problems(client, deep=True) == []
    assert client.restore_hashes() == expected


def test_rollback_and_copy_reuse_chunks(client, local_destination):
    run = write_files(save_checkpoint(1), {"train.log": make_random_bytes(MB)})
    client.push(run)
    first_version_id = open_archive(client).get_version().id
    first_hashes = hash_files(run)
    for step in (2, 3):
        append_text(run / "train.log", "more")
        client.push(save_checkpoint(step))
    used_bytes = get_used_bytes(local_destination)
    latest_hashes = hash_files(run)

    target = local_destination.with_name("other")
    run_cli("copy", "run", "--from", local_destination, "--to", target)
    assert InProcessClient(to=target).restore_hashes() == restore_with_unzip(target) == latest_hashes

    run_cli("rollback", "run", "--at", first_version_id, "--yes")
    assert get_used_bytes(local_destination) < used_bytes + MAX_METADATA_BYTES
    assert client.restore_hashes() == restore_with_unzip(local_destination) == first_hashes


def test_file_overwritten_between_part_uploads_is_stored_consistently(local_destination, small_parts):
    run = save_checkpoint(1)
    client = InProcessClient(to=local_destination, layout="parts", transfers=1)
    pending_contents = [make_torch_model(1, trainable_indexes=range(TENSOR_COUNT))]

    def overwrite_checkpoint(transferred_bytes, total_bytes):
        if transferred_bytes > total_bytes / 2 and pending_contents:
            with open(run / "ckpt-1.pt", "r+b") as file:
                file.write(pending_contents.pop())

    client.progress = lambda label: nullcontext(overwrite_checkpoint)
    with suppress(ConflictError):
        client.push(run)
    client.push(run)

    assert pending_contents == []
    assert client.restore_hashes() == hash_files(run)


@pytest.mark.parametrize(("size", "is_disabled"), [(2**32 - 2, False), (2**32, True)])
def test_restore_script_disables_zip_bomb_detection_from_4_gib(size, is_disabled):
    part = Part("run.parts-0/000000-whole-0.zip", "", size)
    entries = {"a": Entry("a", "file", size)}

    _, [script] = build_restore_script("run.zip", "run", "0", [part], {"a": FileLocation(0)}, entries)

    assert (b"export UNZIP_DISABLE_ZIPBOMB_DETECTION=TRUE\nunzip" in script) == is_disabled


def test_interrupted_push_reuses_uploaded_parts(client, local_destination, small_parts):
    run = save_checkpoint(1)
    cancelled_client = InProcessClient(to=local_destination, layout="parts", transfers=1)
    cancel_transfer_after(cancelled_client, 0.7)
    with pytest.raises(OperationCancelled):
        cancelled_client.push(run)

    assert client.push(run).bytes_sent < 0.5 * MODEL_BYTES
    assert client.restore_hashes() == hash_files(run)


@pytest.mark.parametrize("is_corrupted", [False, True])
def test_interrupted_pull_resumes_from_partial_file(drive, small_parts, is_corrupted):
    client = InProcessClient(layout="parts")
    run = save_checkpoint(1)
    client.push(run)
    cancelled_client = InProcessClient()
    cancel_transfer_after(cancelled_client, 0.7)
    with pytest.raises(OperationCancelled):
        cancelled_client.pull("run", "restored")
    partial_directory = Path("restored/.artsync/partial")
    if is_corrupted:
        [partial_file] = partial_directory.iterdir()
        corrupt_file(partial_file, offset=100)
    bytes_before = drive.stats["bytes_down"]

    client.pull("run", "restored")

    if not is_corrupted:
        assert drive.stats["bytes_down"] - bytes_before < 0.6 * MODEL_BYTES
    assert hash_files("restored") == hash_files(run)
    assert not partial_directory.exists()


def generate_blocks(clock, block, block_count, seconds_per_block):
    for _ in range(block_count):
        clock.sleep(seconds_per_block)
        yield block


def test_compression_continues_while_upload_buffers_fill():
    clock = FakeClock()
    weights = make_random_bytes(DIGEST_LEAF_BYTES)
    compression = AdaptiveCompression(lambda: clock.offset_seconds)

    for _ in compression.measure_stream(generate_blocks(clock, weights, 80, 0.1)):
        compression.record_sent_bytes(DIGEST_LEAF_BYTES * 3 // 5)

    assert compression.should_compress(weights)


def test_compression_is_disabled_only_while_it_is_the_bottleneck():
    clock = FakeClock()
    weights = make_random_bytes(DIGEST_LEAF_BYTES)
    compression = AdaptiveCompression(lambda: clock.offset_seconds)
    decisions = CompressionDecisions(compression)

    def simulate_upload(compress_seconds, send_seconds):
        for _ in compression.measure_stream(generate_blocks(clock, weights, 40, compress_seconds)):
            clock.sleep(send_seconds)
            compression.record_sent_bytes(DIGEST_LEAF_BYTES)

    simulate_upload(compress_seconds=0.03, send_seconds=0)  # A slow start.
    assert compression.should_compress(weights)
    simulate_upload(compress_seconds=1, send_seconds=2)
    assert decisions.should_compress(b"a", 0, weights)
    simulate_upload(compress_seconds=2, send_seconds=1)
    assert not decisions.should_compress(b"a", 1, weights)
    assert decisions.should_compress(b"a", 2, b"loss 0.1\n" * 10_000)
    assert decisions.should_compress(b"a", 0, weights)  # A replayed block repeats its first decision.
    simulate_upload(compress_seconds=1, send_seconds=2)
    assert decisions.should_compress(b"a", 3, weights)


@pytest.mark.parametrize("slice_bytes", [3, 65_540, 70_001, 2 * DIGEST_LEAF_BYTES])
def test_block_inflates_from_slices_of_any_size(slice_bytes):
    for block in (make_random_bytes(200_000), bytes(200_000)):
        deflated = memoryview(deflate_block(block, compress=True))
        slices = [deflated[offset : offset + slice_bytes] for offset in range(0, len(deflated), slice_bytes)]
        assert inflate_block(slices, len(block)) == block
