"""The contract of every store. `make test-live` runs these tests against real Google Drive or a real bucket."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from unicodedata import normalize

import pytest
from fake_drive import FOLDER_MIME_TYPE, SHARED_DRIVE_URL
from store_helpers import make_random_bytes, make_upload, open_store, read_object

from artsync._clock import Clock
from artsync._errors import ConflictError
from artsync._state import StateCache
from artsync._storage.base import ObjectKind, UploadRequest, find_objects, stat_object
from artsync._storage.encrypted import wrap_with_encryption
from artsync._storage.prefetch import Prefetcher

pytestmark = pytest.mark.real_https

LIVE_CREDENTIALS = None
if os.environ.get("ARTSYNC_LIVE_CREDENTIALS"):
    LIVE_CREDENTIALS = Path(os.path.abspath(os.environ["ARTSYNC_LIVE_CREDENTIALS"]))
LIVE_TO = os.environ.get("ARTSYNC_LIVE_TO", "drive:artsync-contract-test")
IS_LIVE = LIVE_CREDENTIALS or LIVE_TO.startswith("s3://")
LIVE_CASE = pytest.param(
    "live", marks=[pytest.mark.live, pytest.mark.skipif(not IS_LIVE, reason="live tests are opt-in")]
)


def make_local_opener(request):
    return lambda machine, **options: open_store("./nas", machine, **options)


def make_drive_opener(destination_template, request):
    folder = request.getfixturevalue("drive").create_file("results", mimeType=FOLDER_MIME_TYPE)
    destination = destination_template.format(**folder)
    return lambda machine, **options: open_store(destination, machine, **options)


def make_bucket_opener(request):
    destination = request.getfixturevalue("bucket")
    return lambda machine, **options: open_store(destination, machine, **options)


def make_encrypted_opener(make_inner_opener, request):
    open_inner_store = make_inner_opener(request)
    key_file = request.getfixturevalue("key_file")

    def open_encrypted_store(machine, **options):
        return wrap_with_encryption(open_inner_store(machine, **options), StateCache(Path.home() / machine), key_file)

    return open_encrypted_store


def make_live_opener(request):
    return lambda machine, **options: open_store(LIVE_TO, machine, LIVE_CREDENTIALS, **options | {"clock": Clock()})


# Every test runs on each of these stores.
STORES = {"local": make_local_opener, "my drive": partial(make_drive_opener, "drive:a/b"), "bucket": make_bucket_opener}
# These run only in the tests that are marked `all_store_variants`.
VARIANTS = {
    "folder url": partial(make_drive_opener, "https://drive.google.com/drive/u/0/folders/{id}?usp=sharing"),
    "shared drive": partial(make_drive_opener, SHARED_DRIVE_URL),
    **{f"encrypted {name}": partial(make_encrypted_opener, make_opener) for name, make_opener in STORES.items()},
}
all_store_variants = pytest.mark.parametrize("open_machine_store", [*STORES, *VARIANTS, LIVE_CASE], indirect=True)


@pytest.fixture(params=[*STORES, LIVE_CASE])
def open_machine_store(request):
    """Return a function that opens the same destination with the state of the given machine name."""
    return {**STORES, **VARIANTS, "live": make_live_opener}[request.param](request)


@pytest.fixture
def store(open_machine_store):
    return open_machine_store("first")


@pytest.fixture
def consistent_search(request):
    if "live" in request.keywords:
        pytest.skip("live search lags")


@pytest.fixture
def name():
    return f"{os.urandom(4).hex()}/run.zip"  # Live runs share one Drive.


@pytest.mark.parametrize("size", [1, 2**18, 2**18 + 1, 2**23, 2**23 + 2**22])
def test_written_object_is_found_and_read_back(store, name, size):
    content = make_random_bytes(size)
    assert store.stat(name) is None
    written_object = store.write(make_upload(name, content))
    object_info = store.stat(name)
    assert object_info.id == written_object.id
    assert store.get_content_size(object_info) == size
    assert store.get_checksum(object_info, fresh=True) == object_info.verified_checksum
    assert store.get_checksum(written_object) == object_info.verified_checksum
    assert read_object(store, object_info) == content
    start = size // 3
    end = size // 2 + 1
    assert b"".join(store.read(object_info, start, end)) == content[start:end]


@all_store_variants
def test_update_preserves_the_url(store, name):
    first_version = store.write(make_upload(name, b"one"))
    second_version = store.write(
        make_upload(name, make_random_bytes(2**21), replaced_object=first_version, protect_previous=True)
    )
    assert second_version.url == first_version.url
    assert read_object(store, store.stat(name)) == make_random_bytes(2**21)


def test_failed_stream_or_before_commit_hook_changes_nothing(store, name):
    def generate_failing_stream():
        yield make_random_bytes(2**23)
        raise ConflictError("stream failed")

    def reject_commit(md5):
        raise ConflictError("commit rejected")

    first_version = store.write(make_upload(name, b"good"))
    for operation in (
        UploadRequest(name, generate_failing_stream, first_version),
        make_upload(name, b"bad", replaced_object=first_version, before_commit=reject_commit),
        UploadRequest(name + "2", generate_failing_stream),
    ):
        with pytest.raises(ConflictError):
            store.write(operation)
    assert read_object(store, store.stat(name)) == b"good"
    assert store.stat(name + "2") is None


@all_store_variants
def test_copy_is_unaffected_by_an_update_and_has_its_own_metadata(store, name):
    first_version = store.write(make_upload(name, b"one", metadata={"a": "1"}))
    store.copy(first_version, name + ".copy", {"b": "2"})
    store.write(make_upload(name, b"two", replaced_object=store.stat(name)))
    copy = store.stat(name + ".copy")
    assert read_object(store, copy) == b"one"
    assert copy.metadata == {"b": "2"}


def test_copy_of_a_replaced_version_conflicts(store, name):
    first_version = store.write(make_upload(name, b"one"))
    store.write(make_upload(name, b"two", replaced_object=first_version))
    with pytest.raises(ConflictError):
        store.copy(first_version, name + ".copy", {})
    assert store.stat(name + ".copy") is None


def test_snapshot_flag_changes_without_an_upload(store, name):
    store.write(make_upload(name, b"one", is_snapshot=True))
    assert store.stat(name).is_snapshot
    store.mark_verified(store.stat(name), is_snapshot=False)
    assert not store.stat(name).is_snapshot


def test_special_characters_in_names_round_trip(store, name):
    suffixes = ("it's", 'a "b"', "back\\slash\\", "' or name != '", "実験 №1", "%41&x=1")
    object_names = [name + suffix for suffix in suffixes]
    for object_name in object_names:
        store.write(make_upload(object_name, object_name.encode()))
    for object_name in object_names:
        assert read_object(store, store.stat(object_name)).decode() == object_name


def test_maximum_length_names_are_supported(store, name, consistent_search):
    stems = [f"{name}/{stem}" for stem in ("x" * 255, "験" * 85, "%FF" * 255)]
    for stem in stems:
        store.copy(store.write(make_upload(f"{stem}.zip", b"head")), f"{stem}.20260101T000000Z.zip", {"a": "1"})
        store.write(make_upload(f"{stem}.parts-1/1.zip", b"part"))
    suffixes = (".20260101T000000Z.zip", ".zip")
    listing = store.list_objects(name, skip_folder=lambda folder: folder.endswith(".parts-1") and len(folder) > 85)
    assert [object_info.name for object_info in listing] == sorted(
        stem + suffix for stem in stems for suffix in suffixes
    )
    assert [read_object(store, *store.list_objects(f"{stem}.parts-1")) for stem in stems] == [b"part"] * 3


@pytest.mark.parametrize(("stored_form", "requested_form"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_unicode_normalization_forms_resolve_to_the_same_object(
    open_machine_store, consistent_search, stored_form, requested_form
):
    stored_name, requested_name = (normalize(form, "été/résumé.zip") for form in (stored_form, requested_form))
    open_machine_store("mac").write(make_upload(stored_name, b"one"))
    store = open_machine_store("linux")
    assert (
        store.stat(requested_name).name
        == find_objects(store, [requested_name, "x"])[requested_name].name
        == stored_name
    )
    store.write(make_upload(requested_name, b"two", replaced_object=store.stat(requested_name)))
    sibling = store.write(make_upload(normalize(requested_form, "été/b.zip"), b"b"))
    assert sibling.name == normalize(stored_form, "été/b.zip")
    assert [object_info.name for object_info in store.list_objects(normalize(requested_form, "été"))] == [
        sibling.name,
        stored_name,
    ]
    assert read_object(store, store.stat(stored_name)) == b"two"


@pytest.mark.parametrize("permanently", [False, True])
def test_removal_is_idempotent_and_discards_metadata(store, name, permanently):
    object_info = store.write(make_upload(name, b"one", metadata={"a": "1"}, is_snapshot=True))
    for _ in range(2):
        store.remove(object_info, permanently=permanently)
    assert store.stat(name) is stat_object(store, name, object_info.id) is None
    moved_object = store.tombstones.find_moved(name, object_info.id)
    if store.capabilities.has_trash and not permanently:
        assert moved_object.is_trashed
        assert moved_object.metadata == {"a": "1"}
    else:
        assert moved_object is None
    recreated_object = store.write(make_upload(name, b"one"))
    assert recreated_object.metadata == {}
    assert recreated_object.is_snapshot is False


def test_removed_object_cannot_be_read_updated_or_replaced(store, name):
    object_info = store.write(make_upload(name, b"one"))
    store.remove(object_info, permanently=True)
    for operation in (
        lambda: read_object(store, object_info),
        lambda: store.update_metadata(object_info, {"a": "1"}),
        lambda: store.write(make_upload(name, b"two", replaced_object=object_info)),
    ):
        with pytest.raises(ConflictError):
            operation()


CHANGES = {
    "content": lambda store, object_info: store.write(
        make_upload(object_info.name, b"concurrent", replaced_object=object_info)
    ),
    "metadata": lambda store, object_info: store.update_metadata(object_info, {"kept": "1"}),
    "name": lambda store, object_info: store.rename(object_info, f"{object_info.name}.concurrent"),
    "folder": lambda store, object_info: store.rename(object_info, f"{object_info.name}.concurrent/run.zip"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_stale_version_cannot_be_replaced_renamed_or_removed(open_machine_store, store, name, change):
    stale_version = store.write(make_upload(name, b"one"))
    other_store = open_machine_store("second")
    concurrent_version = CHANGES[change](other_store, stale_version)
    for operation in (
        lambda: store.write(make_upload(name, b"stale", replaced_object=stale_version)),
        lambda: store.rename(stale_version, f"{name}.stale"),
        lambda: store.remove(stale_version, permanently=False, metadata={"removed": "1"}),
        lambda: store.remove(stale_version, permanently=True),
    ):
        with pytest.raises(ConflictError):
            operation()
    current_version = other_store.stat(concurrent_version.name)
    assert current_version == concurrent_version
    assert current_version.metadata == concurrent_version.metadata
    assert store.stat(f"{name}.stale") is None


@pytest.mark.parametrize("change", ["content", "metadata"])
def test_exactly_one_of_a_concurrent_removal_and_change_succeeds(open_machine_store, store, name, change):
    def remove_object():
        removing_store.remove(first_version, permanently=True)
        return True

    first_version = store.write(make_upload(name, b"one"))
    removing_store = open_machine_store("a", clock=Clock())
    changing_store = open_machine_store("b", clock=Clock())
    is_removed, changed_object = run_concurrently(remove_object, lambda: CHANGES[change](changing_store, first_version))
    assert bool(is_removed) != bool(changed_object)
    assert (stat_object(store, name, first_version.id) is None) == bool(is_removed)


def test_move_to_trash_applies_metadata_changes(store, name):
    object_info = store.write(make_upload(name, b"one", metadata={"a": "1", "b": "2"}))
    assert store.health.get_remove_error(object_info) == ""
    assert store.stat(name) == object_info
    store.remove(object_info, permanently=False, metadata={"a": None, "c": "3"})
    moved_object = store.tombstones.find_moved(name, object_info.id)
    if store.capabilities.has_trash:
        assert moved_object.metadata == {"b": "2", "c": "3"}
    else:
        assert moved_object is None


def test_listed_revisions_can_be_read_copied_and_removed(store, name):
    head = None
    checksums = {}
    for content in (b"1", b"22", b"333"):
        head = store.write(make_upload(name, content, replaced_object=head))
        checksums[content] = store.get_checksum(head)

    # A store may retain fewer revisions, or none.
    for revision, content in zip(store.revisions.list_revisions(head), (b"22", b"1"), strict=False):
        assert revision.revision_id
        assert not revision.is_retained
        assert revision.size == len(content)
        assert store.get_checksum(revision) == checksums[content]
        copy = store.copy(revision, f"{name}.{revision.size}", {})
        assert read_object(store, copy) == content
        assert read_object(store, revision) == content

    for revision in store.revisions.list_revisions(head):
        store.remove(revision, permanently=True)
    assert store.revisions.list_revisions(head) == []
    assert read_object(store, store.stat(name)) == b"333"


def test_fallback_copy_persists_after_the_original_is_removed(store, name):
    first_version = store.write(make_upload(name, b"one"))
    fallback_copy = store.copy(first_version, f"{name}.fallback", {})
    second_version = store.write(
        make_upload(name, b"two", replaced_object=first_version, protect_previous=True, fallback_copy=fallback_copy)
    )
    store.remove(store.write(make_upload(name, b"three", replaced_object=second_version)), permanently=True)
    assert read_object(store, store.stat(fallback_copy.name)) == b"one"


def test_existing_name_is_not_overwritten(store, name):
    store.write(make_upload(name, b"one"))
    source_object = store.write(make_upload(name + "2", b"two"))
    for operation in (
        lambda: store.write(make_upload(name, b"new")),
        lambda: store.copy(source_object, name, {}),
        lambda: store.rename(source_object, name),
    ):
        with pytest.raises(ConflictError, match="already exists"):
            operation()
    assert read_object(store, store.stat(name)) == b"one"


@all_store_variants
def test_list_objects_and_find_objects_agree(store, consistent_search):
    names = sorted(["top.zip", "my.artsync-run.zip", ".artsync-x/a.zip", *(f"day{day}/run.zip" for day in range(5))])
    for name in names:
        store.write(make_upload(name, b"x", metadata={"a": "1"}, is_snapshot=True))
    assert [object_info.name for object_info in store.list_objects()] == names
    assert [object_info.name for object_info in store.list_objects("day1")] == ["day1/run.zip"]
    assert len(store.list_objects(skip_folder=lambda folder: folder.startswith("day"))) == 3
    assert store.list_objects("absent") == []
    for requested_names in (names, names[:2], names[:1]):
        objects_by_name = find_objects(store, requested_names)
        assert objects_by_name.keys() == set(requested_names)
        assert all(object_info.metadata == {"a": "1"} for object_info in objects_by_name.values())
    assert "absent.zip" not in find_objects(store, [*names, "absent.zip"])


@pytest.mark.parametrize("size", [10, 5 * 2**20])
def test_metadata_is_visible_to_other_machines_and_replaced_by_each_write(
    open_machine_store, store, name, consistent_search, size
):
    content = make_random_bytes(size)
    first_version = store.write(make_upload(name, content, metadata={"a": "1", "b": "2"}))
    assert first_version.metadata == {"a": "1", "b": "2"}

    store.update_metadata(first_version, {"a": None, "c": "3"})
    updated_version = open_machine_store("second").stat(name)
    assert updated_version == replace(first_version, verified_checksum=updated_version.verified_checksum)
    assert updated_version.metadata == {"b": "2", "c": "3"}

    rewritten_version = store.write(make_upload(name, content, replaced_object=updated_version, metadata={"b": "4"}))
    assert rewritten_version.metadata == store.stat(name).metadata == {"b": "4"}

    new_content = make_random_bytes(size, 1)
    second_version = store.write(make_upload(name, new_content, replaced_object=rewritten_version, metadata={"d": "5"}))
    assert second_version.metadata == store.stat(name).metadata == {"d": "5"}

    third_version = store.write(make_upload(name, content, replaced_object=second_version))
    assert third_version.metadata == store.stat(name).metadata == {}


def test_maximum_size_metadata_can_be_replaced(store, name):
    object_info = None
    for version in "abc":
        metadata = {f"{version * 18}{index:02}": version * 80 for index in range(20)}
        object_info = store.write(
            make_upload(name, version.encode() * 5 * 2**20, replaced_object=object_info, metadata=metadata)
        )
        assert object_info.metadata == store.stat(name).metadata == metadata


def test_metadata_update_during_a_write_makes_the_write_conflict(open_machine_store, store, name):
    def generate_blocks():
        yield b"two"
        open_machine_store("second").update_metadata(first_version, {"a": "1"})

    first_version = store.write(make_upload(name, b"one"))
    with pytest.raises(ConflictError):
        store.write(UploadRequest(name, generate_blocks, first_version, metadata={"b": "2"}))
    current_version = store.stat(name)
    assert read_object(store, current_version) == b"one"
    assert current_version.metadata == {"a": "1"}
    assert current_version.modified_time == first_version.modified_time


def test_metadata_update_of_a_replaced_version_conflicts(store, name):
    first_version = store.write(make_upload(name, b"one"))
    second_version = store.write(make_upload(name, b"two", replaced_object=first_version))
    with pytest.raises(ConflictError):
        store.update_metadata(first_version, {"a": "1"})
    assert store.stat(name) == second_version
    assert store.stat(name).metadata == {}


def run_concurrently(*actions):
    """Start `actions` simultaneously, and return the result of each, or None where it raised ConflictError."""
    barrier = threading.Barrier(len(actions))

    def run_action(action):
        barrier.wait()
        try:
            return action()
        except ConflictError:
            return None

    with ThreadPoolExecutor(len(actions)) as pool:
        return list(pool.map(run_action, actions))


def test_concurrent_updates_of_different_metadata_keys_are_all_applied(open_machine_store, store, name):
    first_version = store.write(make_upload(name, b"one"))
    updates = [partial(open_machine_store(key).update_metadata, first_version, {key: "1"}) for key in "abcd"]
    run_concurrently(*updates)
    assert store.stat(name).metadata == dict.fromkeys("abcd", "1")


def test_exactly_one_of_two_writes_and_a_metadata_update_succeeds(open_machine_store, store, name):
    first_version = store.write(make_upload(name, b"one"))
    stores = {machine: open_machine_store(machine, clock=Clock()) for machine in "abc"}
    outcomes = run_concurrently(
        lambda: stores["a"].write(make_upload(name, b"from a", replaced_object=first_version, metadata={"by": "a"})),
        lambda: stores["b"].write(make_upload(name, b"from b", replaced_object=first_version, metadata={"by": "b"})),
        lambda: stores["c"].update_metadata(first_version, {"by": "c"}),
    )
    [committed_version] = filter(None, outcomes)
    assert store.stat(name).etag == committed_version.etag
    assert store.stat(name).metadata == committed_version.metadata


@all_store_variants
def test_renames_preserve_metadata_and_are_found_by_find_moved(open_machine_store, store, name):
    first_version = store.write(make_upload(name, b"one", metadata={"a": "1"}, is_snapshot=True))
    renamed_object = store.rename(store.rename(first_version, f"{name}.moved/b.zip"), f"{name}.c")
    assert renamed_object == replace(first_version, name=f"{name}.c", url=renamed_object.url) == store.stat(f"{name}.c")
    assert store.stat(name, first_version.id) is None
    moved_object = open_machine_store("second").tombstones.find_moved(name, first_version.id)
    assert moved_object.name == renamed_object.name
    assert moved_object.metadata == {"a": "1"}
    assert read_object(store, moved_object) == b"one"


@pytest.mark.parametrize("permanently", [False, True])
def test_folder_is_renamed_with_its_objects_and_removed_only_when_empty(store, name, permanently):
    store.write(make_upload(f"{name}.parts/1.zip", b"one", metadata={"a": "1"}))
    folder = f"{name}.elsewhere/new"
    store.folders.rename_folder(f"{name}.parts", folder)
    store.folders.remove_empty_folder(folder, permanently=permanently)
    part = store.stat(f"{folder}/1.zip")
    assert read_object(store, part) == b"one"
    assert part.metadata == {"a": "1"}
    assert store.stat(f"{name}.parts/1.zip") is None
    store.remove(part, permanently=permanently)
    store.folders.remove_empty_folder(folder, permanently=permanently)
    store.write(make_upload(f"{name}.parts/2.zip", b"two"))
    store.folders.rename_folder(f"{name}.parts", folder)  # The name is available again.
    assert read_object(store, store.stat(f"{folder}/2.zip")) == b"two"


def test_concurrent_writes_into_a_new_folder_all_succeed(store, name, consistent_search):
    uploads = [make_upload(f"{name}/{index:02}", make_random_bytes(10**5, index)) for index in range(20)]
    parts = run_concurrently(*(partial(store.write, upload) for upload in uploads))
    assert store.list_objects(name) == parts
    assert [stat_object(store, part.name, part.id) for part in parts] == parts


@pytest.mark.parametrize("is_prefetched", [False, True])
def test_upload_stream_can_read_from_its_store_with_one_connection(open_machine_store, name, is_prefetched):
    store = open_machine_store("first", transfers=1)
    content = make_random_bytes(2**20) * 24
    full_range = (store.write(make_upload(name, content)), 0, len(content))

    def generate_blocks():
        with Prefetcher(store, [full_range] if is_prefetched else []) as prefetcher:
            yield from prefetcher.read(*full_range)

    assert read_object(store, store.write(UploadRequest(name + "2", generate_blocks))) == content


def test_prefetcher_returns_correct_bytes_for_unplanned_and_out_of_order_reads(store, name):
    contents = [make_random_bytes(size, size) for size in (9 * 10**6, 10, 5 * 10**6)]
    objects = [store.write(make_upload(f"{name}{index}", content)) for index, content in enumerate(contents)]
    large_object, small_object, medium_object = objects
    plan = [
        (large_object, 5, large_object.size),
        (small_object, 0, 0),
        (small_object, 0, 10),
        (large_object, 0, 7),
        (large_object, 0, large_object.size),
        (medium_object, 1, medium_object.size),
    ]
    with Prefetcher(store, plan) as prefetcher:
        assert b"".join(prefetcher.read(*plan[0])) == contents[0][5:]
        assert b"".join(prefetcher.read(*plan[1])) == b""
        assert b"".join(prefetcher.read(medium_object, 3, 9)) == contents[2][3:9]
        remaining_blocks = prefetcher.read(*plan[4])
        first_block = next(remaining_blocks)
        assert b"".join(prefetcher.read(*plan[5])) == contents[2][1:]
        assert first_block + b"".join(remaining_blocks) == contents[0]
        assert b"".join(prefetcher.read(*plan[2])) == contents[1]


def test_prefetch_error_is_raised_only_by_the_affected_read(store, name):
    plan = [(store.write(make_upload(f"{name}{index}", b"abc")), 0, 3) for index in range(3)]
    store.remove(plan[1][0], permanently=True)
    with Prefetcher(store, plan) as prefetcher:
        assert list(prefetcher.read(*plan[0])) == [b"abc"]
        with pytest.raises(ConflictError):
            list(prefetcher.read(*plan[1]))
        assert list(prefetcher.read(*plan[2])) == [b"abc"]


@all_store_variants
@pytest.mark.parametrize("kind", [ObjectKind.PART, ObjectKind.MD5_PART])
def test_every_lookup_returns_the_stated_kind_and_the_same_checksum(store, name, consistent_search, kind):
    def get_kind(object_name):
        return kind if object_name == part.name else ObjectKind.HEAD

    part = store.write(make_upload(f"{name}/1.zip", b"part", kind=kind))
    checksum = store.get_checksum(part)
    store.get_checksum(store.stat(part.name))  # A checksum that is cached for another kind must not be reused.
    infos = [
        part,
        store.stat(part.name, kind=kind),
        stat_object(store, part.name, part.id, get_kind),
        *find_objects(store, [part.name], get_kind).values(),
        *store.list_objects(name, get_kind=get_kind),
    ]
    assert [(info.kind, store.get_checksum(info)) for info in infos] == [(kind, checksum)] * 5
