"""An operation takes several requests, and is atomic wherever it is interrupted or races with another."""

import itertools
import os
from contextlib import suppress

import pytest
from buckets.gateway import make_error_response
from store_helpers import make_upload, open_store, read_object
from support import IS_EXHAUSTIVE

from artsync._errors import ConflictError, UnavailableError
from artsync._repository.object_kinds import get_object_kind

INITIAL_STATE = {"run.zip": (b"one", {"a": "1"})}
CHANGES = {
    "write": (
        lambda store, old_version: store.write(make_upload(old_version.name, b"two", replaced_object=old_version)),
        {"run.zip": (b"two", {})},
    ),
    "update_metadata": (
        lambda store, old_version: store.update_metadata(old_version, {"a": "2"}),
        {"run.zip": (b"one", {"a": "2"})},
    ),
    "rename": (
        lambda store, old_version: store.rename(old_version, old_version.name.replace("run", "new")),
        {"new.zip": (b"one", {"a": "1"})},
    ),
    "remove": (lambda store, old_version: store.remove(old_version, permanently=True), {}),
}


def read_state(store, folder):
    """Return the content and metadata of each object in `folder`, by base name."""
    return {
        object_info.name.split("/")[1]: (read_object(store, object_info), object_info.metadata)
        for object_info in store.list_objects(folder)
    }


@pytest.fixture
def other_store(bucket):
    """Return the store of a machine that bypasses the gateway."""
    return open_store(bucket, "other")


@pytest.fixture
def store(other_store, gateway, bucket):
    store = open_store(bucket)
    store.health.check_writable()
    return store


def iterate_steps(change):
    """Count the steps of `change`. The default run skips an upload's first two writes, which are not yet visible."""
    return itertools.count(2 if change in ("write", "rename") and not IS_EXHAUSTIVE else 0)


class StepInterceptor:
    """A gateway interceptor that calls `action` before write number `step`, and later too if `is_persistent`."""

    def __init__(self, step, action, is_persistent=False):
        self.step = step
        self.action = action
        self.is_persistent = is_persistent
        self.request_count = 0
        self.is_triggered = False

    def __call__(self, request):
        if IS_EXHAUSTIVE or request.method not in ("GET", "HEAD"):
            self.request_count += 1
        if self.request_count > self.step and (self.is_persistent or not self.is_triggered):
            self.is_triggered = True
            return self.action(request)
        return None


@pytest.mark.parametrize("change", ["write", "rename", "remove"])
def test_interrupted_change_is_committed_or_rolled_back(store, other_store, gateway, change):
    apply_change, expected_state = CHANGES[change]
    observed_states = []
    for step in iterate_steps(change):
        old_version = other_store.write(make_upload(f"{step}/run.zip", b"one", metadata={"a": "1"}))
        gateway.intercept = StepInterceptor(
            step, lambda request: make_error_response(503, "SlowDown"), is_persistent=True
        )
        with suppress(UnavailableError):
            apply_change(store, old_version)
        observed_states.append(read_state(other_store, str(step)))
        if change == "rename" and observed_states[-1] == expected_state:
            assert other_store.tombstones.find_moved(old_version.name, old_version.id).name == f"{step}/new.zip"
        other_store.write(make_upload(old_version.name, b"next", replaced_object=other_store.stat(old_version.name)))
        if not gateway.intercept.is_triggered:
            break
    rollback_count = observed_states.count(INITIAL_STATE)
    commit_count = len(observed_states) - rollback_count
    assert observed_states == [INITIAL_STATE] * rollback_count + [expected_state] * (commit_count)
    assert rollback_count > 0
    assert commit_count > 1


@pytest.mark.parametrize("change", ["write", "rename", "remove"])
def test_change_succeeds_despite_a_lost_response(store, other_store, gateway, change):
    def lose_response(request):
        gateway.forward(request)
        return make_error_response(500, "InternalError")

    apply_change, expected_state = CHANGES[change]
    for step in iterate_steps(change):
        old_version = other_store.write(make_upload(f"{step}/run.zip", b"one", metadata={"a": "1"}))
        gateway.intercept = StepInterceptor(step, lose_response)
        apply_change(store, old_version)
        assert read_state(other_store, str(step)) == expected_state
        if not gateway.intercept.is_triggered:
            break


DEFAULT_RACES = [
    ("write", "update_metadata"),
    ("rename", "write"),
    ("rename", "remove"),
    ("remove", "update_metadata"),
    ("update_metadata", "remove"),
]


@pytest.mark.parametrize(
    ("paused_change", "concurrent_change"), [*itertools.permutations(CHANGES, 2)] if IS_EXHAUSTIVE else DEFAULT_RACES
)
def test_exactly_one_of_two_racing_changes_commits_at_every_step(
    store, other_store, gateway, paused_change, concurrent_change
):
    def try_change(change, acting_store):
        with suppress(ConflictError):
            CHANGES[change][0](acting_store, old_version)
            committed_changes.add(change)

    for step in iterate_steps(paused_change):
        old_version = other_store.write(make_upload(f"{step}/run.zip", b"one", metadata={"a": "1"}))
        committed_changes = set()
        gateway.intercept = StepInterceptor(step, lambda request: try_change(concurrent_change, other_store))
        try_change(paused_change, store)
        [committed_change] = committed_changes
        assert read_state(other_store, str(step)) == CHANGES[committed_change][1]
        if not gateway.intercept.is_triggered:
            break
    assert gateway.list_uploads() == []


def test_rename_racing_with_creation_of_its_target_loses_neither_object(store, other_store, gateway):
    def create_target(request):
        with suppress(ConflictError):
            other_store.write(make_upload(f"{step}/new.zip", b"concurrent"))

    for step in iterate_steps("rename"):
        old_version = other_store.write(make_upload(f"{step}/run.zip", b"one", metadata={"a": "1"}))
        gateway.intercept = StepInterceptor(step, create_target)
        expected = INITIAL_STATE | {"new.zip": (b"concurrent", {})}
        with suppress(ConflictError):
            store.rename(old_version, f"{step}/new.zip")
            expected = CHANGES["rename"][1]
        assert read_state(other_store, str(step)) == expected
        if not gateway.intercept.is_triggered:
            break


@pytest.mark.parametrize("ignores_conditions", [False, True])
def test_late_deletion_preserves_a_new_object_with_the_same_name(gateway, bucket, ignores_conditions):
    def intercept_request(request):
        if ignores_conditions and request.method == "DELETE":
            request.headers.pop("if-match", None)
        if request.method in ("PUT", "DELETE") and request.path.endswith("run.zip") and not has_raced:
            has_raced.append(True)
            other_store.write(make_upload("run.zip", b"next"))

    gateway.intercept = intercept_request
    has_raced = []
    store = open_store(bucket)
    other_store = open_store(bucket, "other")
    store.remove(store.write(make_upload("run.zip", b"one")), permanently=True)
    assert read_object(store, store.stat("run.zip")) == b"next"
    new_version = store.stat("run.zip")
    store.remove(new_version, permanently=True)
    assert store.list_objects() == []
    assert gateway.list_objects().get("run.zip") == (0 if ignores_conditions else None)
    assert (
        any("ignores conditions on deleting" in warning for warning in store.health.get_warnings(new_version))
        == ignores_conditions
    )


def test_every_part_exists_throughout_a_folder_rename(store, other_store, gateway):
    def record_part_names(request):
        if request.method != "GET" and request.method != "HEAD":
            observed_names.append({os.path.basename(key) for key in gateway.list_objects() if key.endswith(".zip")})

    parts = [other_store.write(make_upload(f"a.parts-0123abcd/{index}.zip", b"part %d" % index)) for index in range(2)]
    observed_names = []
    gateway.intercept = record_part_names
    store.folders.rename_folder("a.parts-0123abcd", "b.parts-0123abcd", get_kind=get_object_kind)
    assert observed_names == [{"0.zip", "1.zip"}] * len(observed_names)
    moved_parts = other_store.list_objects(get_kind=get_object_kind)
    assert [part.name for part in moved_parts] == ["b.parts-0123abcd/0.zip", "b.parts-0123abcd/1.zip"]
    assert [(part.id, part.etag, part.verified_checksum) for part in moved_parts] == [
        (part.id, part.etag, part.verified_checksum) for part in parts
    ]
    for part in moved_parts:
        other_store.remove(part, permanently=True)
    assert gateway.list_objects() == {}


def test_read_only_credentials_see_the_old_version_of_an_interrupted_write(store, other_store, gateway):
    old_version = other_store.write(make_upload("a/run.zip", b"one", metadata={"a": "1"}))
    gateway.intercept = lambda request: make_error_response(503, "SlowDown") if request.is_completion else None
    with pytest.raises(UnavailableError):
        CHANGES["write"][0](store, old_version)
    gateway.intercept = lambda request: (
        make_error_response(403, "AccessDenied") if request.method not in ("GET", "HEAD") else None
    )
    assert read_state(store, "a") == INITIAL_STATE
    assert read_state(other_store, "a") == CHANGES["write"][1]
