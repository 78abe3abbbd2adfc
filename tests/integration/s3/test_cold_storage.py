"""An object that needs a restore is reported by verify, stops clean, and is explained by pull."""

import re
from pathlib import Path

import pytest
from buckets.gateway import make_error_response
from store_helpers import make_random_bytes, open_store
from support import hash_files, make_run, make_torch_file, write_files
from users import User

from artsync._storage.base import ColdStorage
from artsync._storage.s3.storage_classes import parse_cold_storage

DEEP_ARCHIVE = {"x-amz-storage-class": "DEEP_ARCHIVE"}
INTELLIGENT_TIERING = {"x-amz-storage-class": "INTELLIGENT_TIERING", "x-amz-archive-status": "ARCHIVE_ACCESS"}
RESTORED = DEEP_ARCHIVE | {"x-amz-restore": 'ongoing-request="false", expiry-date="Fri, 21 Dec 2040 00:00:00 GMT"'}


def move_to_cold_storage(gateway, key_pattern, tier_headers):
    """Apply `tier_headers` to the existing zips whose keys contain `key_pattern`."""
    cold_keys = tuple(key for key in gateway.list_objects() if key_pattern in key and key.endswith(".zip"))
    assert cold_keys

    def intercept_request(request):
        if "list-type=2" in request.path:
            status, headers, body = gateway.forward(request)
            for key in cold_keys:
                pattern = rb"(%s</Key>.*?<StorageClass>)\w+" % re.escape(key.encode())
                body = re.sub(pattern, rb"\g<1>" + tier_headers["x-amz-storage-class"].encode(), body)
            return status, headers | {"content-length": len(body)}, body
        if not request.path.endswith(cold_keys):
            return None
        if request.method == "GET" and tier_headers != RESTORED:
            return make_error_response(403, "InvalidObjectState")
        status, headers, body = gateway.forward(request)
        return status, headers | tier_headers, body

    gateway.intercept = intercept_request


@pytest.mark.parametrize(
    ("head_response", "expected"),
    [
        ({}, None),
        ({"StorageClass": "GLACIER_IR"}, None),
        ({"StorageClass": "INTELLIGENT_TIERING"}, None),
        ({"StorageClass": "GLACIER"}, ColdStorage("GLACIER")),
        ({"StorageClass": "GLACIER", "Restore": 'ongoing-request="true"'}, ColdStorage("GLACIER", is_restoring=True)),
        ({"ArchiveStatus": "DEEP_ARCHIVE_ACCESS"}, ColdStorage("DEEP_ARCHIVE_ACCESS")),
    ],
)
def test_only_offline_tiers_are_cold(head_response, expected):
    assert parse_cold_storage(head_response) == expected


@pytest.mark.default_cases("parts-run.zip-tier_headers1", "whole-run.zip-tier_headers2")
@pytest.mark.parametrize(
    ("layout", "key_pattern", "tier_headers"),
    [("parts", ".parts-", DEEP_ARCHIVE), ("parts", "run.zip", INTELLIGENT_TIERING), ("whole", "run.zip", DEEP_ARCHIVE)],
)
def test_cold_objects_are_reported_and_nothing_is_deleted(gateway, bucket, layout, key_pattern, tier_headers):
    user = User(bucket, layout=layout)
    run = make_run()
    expected_hashes = hash_files(run)
    user("push", run)
    expected_metadata = open_store(bucket).stat("run.zip").metadata
    move_to_cold_storage(gateway, key_pattern, tier_headers)
    for arguments in (
        ["verify", "run"],
        ["verify", run, "--deep"],
        ["clean", run, "--all", "--yes"],
        ["clean", run, "--keep-last=1", "--yes"],
        ["pull", "run", "pulled"],
    ):
        output = " ".join(user(*arguments, status=1).output.split())
        assert "cold storage" in output
        assert "restore-object" in output
        assert "damaged" not in output
    assert hash_files(run) == expected_hashes
    assert open_store(bucket).stat("run.zip").metadata == expected_metadata


@pytest.mark.parametrize("layout", ["whole", "parts"])
def test_temporarily_restored_object_is_readable_but_blocks_clean(gateway, bucket, layout):
    user = User(bucket, layout=layout)
    run = make_run()
    user("push", run)
    move_to_cold_storage(gateway, ".zip", RESTORED)
    assert "temporary" in user("verify", "run", "--deep").output
    assert "temporary" in user("clean", run, "--all", "--yes", status=1).output
    assert user.restore_hashes("run") == hash_files(run)


def test_run_with_cold_parts_can_be_pushed_and_its_newer_checkpoints_cleaned(gateway, bucket):
    user = User(bucket, layout="parts")
    run = make_run(steps=[1])
    user("push", run)
    move_to_cold_storage(gateway, ".parts-", DEEP_ARCHIVE)
    write_files(run, {"ckpt-2.pt": make_torch_file(2), "ckpt-3.pt": make_torch_file(3)})
    user("push", run)
    user("clean", run, "--keep-last=1", "--yes", status=1)
    assert sorted(path.name for path in run.glob("*.pt")) == ["ckpt-1.pt", "ckpt-3.pt"]


def test_new_file_shares_no_chunks_with_a_cold_part(gateway, bucket):
    user = User(bucket, layout="parts")
    content = make_random_bytes(6 * 2**20)
    run = write_files("run", {"data-1.bin": content})
    user("push", run)
    move_to_cold_storage(gateway, ".parts-", DEEP_ARCHIVE)
    write_files(run, {"data-2.bin": content + b"more"})
    user("push", run)
    user("pull", "run", "pulled", "--only", "data-2.bin")
    assert Path("pulled/data-2.bin").read_bytes() == content + b"more"
