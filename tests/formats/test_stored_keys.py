"""Each document that a release stored survives decoding and encoding, and the fixtures hold every key."""

import annotationlib
import importlib
import json
import pkgutil
from collections import defaultdict

import pytest

import artsync
from artsync._analysis.config_files import stored_config
from artsync._formats.schema import INLINE, decode_object, encode_object, get_schema
from artsync._nodes.group import NodeMember, decode_group, encode_group
from artsync._repository import object_metadata
from artsync._repository.manifest_codec import add_part_index, build_manifest, decode_part_index, decode_version
from artsync._repository.part_index import HistoryEntry, Part
from artsync._storage.base import ObjectInfo
from artsync._storage.local.sidecars import MetadataEntry
from artsync._storage.s3 import capabilities as s3_abilities
from artsync._storage.s3 import multipart as s3_drafts
from artsync._storage.s3 import records as s3_records
from artsync._workspace.index_file import read_index, write_index
from artsync._workspace.lineage import decode_lineage
from artsync._workspace.run_state import (
    NodeRegistration,
    PendingUpload,
    RunState,
    SyncCache,
    TrackingRef,
    decode_run_state,
    encode_run_state,
)
from artsync._zip.manifest import decode_manifest
from formats.documents import FIXTURE_NAMES, collect_documents, list_key_paths, unpack_fixture

# Where the objects of each class lie: the kind of document, and the paths in it.
LOCATIONS = {
    RunState: ("record", [""]),
    TrackingRef: ("record", ["links."]),
    SyncCache: ("record", ["links."]),
    PendingUpload: ("record", ["drafts."]),
    NodeRegistration: ("record", ["claim."]),
    Part: ("manifest", ["parts.", "retired."]),
    HistoryEntry: ("manifest", ["history."]),
    NodeMember: ("manifest", ["nodes.seats.0."]),
    MetadataEntry: ("label file", ["contents."]),
    stored_config.StoredConfig: ("config", [""]),
    s3_records.SidecarRecord: ("s3 record", [""]),
    s3_records.FileAttributes: ("s3 record", ["file."]),
    s3_records.PendingWrite: ("s3 record", ["arriving."]),
    s3_records.PendingDelete: ("s3 record", ["departing."]),
    s3_drafts.MultipartUpload: ("cache s3-uploads", [""]),
    s3_abilities.ServerCapabilities: ("cache s3-servers", ["abilities."]),
}
# No release has written these yet. The next release's fixtures must, and this table is then emptied.
UNRELEASED_KEYS = {RunState: {"resolved_name"}, s3_abilities.ServerCapabilities: {"quotes_etags"}}
UNRELEASED_LABELS = set()
# The keys of the documents that are encoded by hand, with literal keys.
LITERAL_KEYS = {
    "manifest": """
        format origin.host origin.path outcome.status outcome.started outcome.ended outcome.preempted run version
        generation parent ancestors name copies.name copies.id summary.step summary.metrics summary.config left_out
        parts_key time step parts retired condemned history pins.name pins.id forgotten released parts.md5 parts.shared
        line.format line.attempts.given line.attempts.given_ns line.attempts.saves line.left line.turn line.tip
        line.displaced line.side_of nodes.format nodes.count nodes.all_heard nodes.abandoned nodes.twins
        entries.path entries.type entries.mode entries.mtime_ns entries.size entries.sha256 entries.blake3
        entries.crc32 entries.target entries.allocated entries.member entries.kept entries.sample entries.extents
        entries.part entries.from entries.since entries.grown entries.seeks entries.pieces entries.facts.node.index
        entries.facts.node.of entries.facts.node.start entries.facts.node.whole entries.facts.node.rotated
    """,
    "record": "format host path inode device saved_at line.watch pending.links links.inherited",
    "hold": "format until space pids",
    "start": "format provenance.time provenance.host provenance.commit started_from.name started_from.checkpoint",
    "follow": "format handled waiting",
    "pin list": "format pins",
    "move file": "format to",
    "token": "format type client_id client_secret refresh_token scopes",
    "drive properties": "artsync artsync_md5 artsync_snapshot artsync_shared",
}


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    return {name: unpack_fixture(name, tmp_path_factory.mktemp(name)) for name in FIXTURE_NAMES}


@pytest.fixture(scope="module")
def documents(directories):
    """The documents of all fixtures, as lists by kind."""
    merged = defaultdict(list)
    for directory in directories.values():
        for kind, kind_documents in collect_documents(directory).items():
            merged[kind] += kind_documents
    return dict(merged)


def normalize(value):
    return json.loads(json.dumps(value))


def omit_keys(document, keys):
    return {key: value for key, value in document.items() if key not in keys}


def assert_retained(stored, encoded):
    """Assert that `encoded` has each key of `stored` with the same value. It may have further keys, at any depth."""
    if isinstance(stored, dict):
        assert stored.keys() <= encoded.keys()
        for key in stored:
            assert_retained(stored[key], encoded[key])
    elif isinstance(stored, list):
        for stored_element, encoded_element in zip(stored, encoded, strict=True):
            assert_retained(stored_element, encoded_element)
    else:
        assert encoded == stored


def test_records_keep_their_keys_and_values(documents):
    for document in documents["record"]:
        encoded = normalize(encode_run_state(decode_run_state(document)))
        expected = omit_keys(document, {"format", "host", "path", "inode", "device", "saved_at", "pending"})
        if document.get("pending"):
            expected["attempts"] = document["pending"]["links"][-1:]
        # Only 0.1.0 and 0.2.0 had these keys.
        for key in expected.keys() & {"links", "attempts", "drafts"}:
            expected[key] = [omit_keys(row, {"inherited", "written_here", "copies"}) for row in expected[key]]
        assert_retained(expected, encoded)
        assert_retained(document.get("line", {}), decode_lineage(document.get("line", {})).encode())


def test_manifests_keep_their_keys_and_values(documents):
    for content in documents["manifest bytes"]:
        document = json.loads(content)
        manifest = decode_manifest([content])
        assert json.loads(b"".join(manifest.encode())) == document
        if not (version := decode_version(manifest, "run.zip")):
            continue
        assert decode_lineage(version.lineage).encode() == version.lineage
        if version.nodes:
            assert_retained(version.nodes, normalize(encode_group(decode_group(version.nodes, "run.zip"))))
        rebuilt = add_part_index(build_manifest(version, {}, {}), decode_part_index(manifest, "run", "run.zip"))
        expected = manifest.extra_fields
        if manifest.format_version == 2:
            expected = omit_keys(expected, {"parts", "released"})
            converted = [(row["checksum"], row.get("pinned", False)) for row in rebuilt.extra_fields["parts"]]
            assert converted == [(row["md5"], row["shared"]) for row in document["parts"]]
        assert_retained(expected, normalize(rebuilt.extra_fields))


def test_sidecars_configs_and_cached_notes_keep_their_keys_and_values(documents):
    for document in documents["s3 record"]:
        encoded = s3_records.decode_record(json.dumps(document).encode(), "record").encode()
        assert_retained(omit_keys(document, {"salt"}), json.loads(encoded))
    for document in documents["config"]:
        if document.get("masked"):  # Those of 0.1.0 are amended on reading.
            encoded = stored_config.encode_config(stored_config.decode_config(json.dumps(document).encode()))
            assert_retained(document, json.loads(encoded))
    objects_by_class = {
        MetadataEntry: [content for label_file in documents["label file"] for content in label_file["contents"]],
        s3_drafts.MultipartUpload: documents["cache s3-uploads"],
    }
    for schema_class, objects in objects_by_class.items():
        for document in objects:
            assert_retained(document, normalize(encode_object(decode_object(schema_class, document))))


def test_indexes_keep_their_bytes(directories, tmp_path):
    paths = [path for directory in directories.values() for path in directory.glob("work/**/index-*.jsonl")]
    assert paths
    for path in paths:
        write_index(tmp_path / "index", read_index(path, {}).items())
        assert (tmp_path / "index").read_bytes() == path.read_bytes()


@pytest.mark.parametrize("schema_class", LOCATIONS, ids=lambda schema_class: LOCATIONS[schema_class][0])
def test_a_fixture_holds_each_key_of_a_schema(documents, schema_class):
    kind, prefixes = LOCATIONS[schema_class]
    stored_paths = set(list_key_paths(documents[kind]))
    keys = [field.key for field in get_schema(schema_class) if field.key is not INLINE]
    absent = [key for key in keys if not any(prefix + key.name in stored_paths for prefix in prefixes)]
    assert {key.name for key in absent} == UNRELEASED_KEYS.get(schema_class, set())
    if not kind.startswith("cache "):  # A cached note that lacks a required key is only a cache miss.
        assert [key.name for key in absent if not key.optional] == []


def test_each_class_with_keys_is_either_located_in_the_fixtures_or_only_printed():
    printed_in = ("artsync._commands.", "artsync._results", "artsync._service.follow")
    for module_info in pkgutil.walk_packages(artsync.__path__, "artsync."):
        if module_info.name.endswith("__main__"):
            continue
        for value in vars(importlib.import_module(module_info.name)).copy().values():
            is_defined_here = isinstance(value, type) and value.__module__ == module_info.name
            if is_defined_here and "Key(name=" in str(
                annotationlib.get_annotations(value, format=annotationlib.Format.FORWARDREF)
            ):
                assert get_schema(value)  # Raises if one of its fields has no key.
                assert value in (*LOCATIONS, object_metadata.ArchiveMetadata) or value.__module__.startswith(printed_in)


@pytest.mark.parametrize("kind", LITERAL_KEYS)
def test_a_fixture_holds_each_literal_key(documents, kind):
    assert set(LITERAL_KEYS[kind].split()) - set(list_key_paths(documents[kind])) == set()


def test_object_metadata_keeps_its_keys_and_values(documents):
    assert documents["labels"]
    for document in documents["labels"]:
        metadata = {key: value for key, value in document.items() if not key.isupper()}  # Those are the store's own.
        head_info = ObjectInfo("run.zip", "", 0, 0, "", "", metadata=metadata)
        assert object_metadata.decode_metadata(head_info).encode() == metadata


def test_a_fixture_holds_each_label(documents):
    defined = {field.key.name for field in get_schema(object_metadata.ArchiveMetadata)}
    stored = set(list_key_paths(documents["labels"]))
    stored |= {key.partition("_")[0] for key in stored if key.startswith(("kept_", "damaged_", "shared_"))}
    assert defined - stored == UNRELEASED_LABELS
