"""Table tests of the push planner, which is pure and needs no disk."""

import hashlib
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import make_torch_file

from artsync import _checkpoints as checkpoints
from artsync._planning.diff import WorkspaceDiff
from artsync._planning.push_plan import DropReason, PushPolicy, overlay_changes, plan_push
from artsync._planning.retention import MergedRun
from artsync._repository.file_flags import MAX_VALUE_LENGTH, decode_path_ranges, encode_path_ranges
from artsync._tree import Entry, Tree
from artsync._workspace.file_comparer import ChangeType
from artsync._workspace.version import IndexEntry, LocalState, Version

CKPT_1, CKPT_2, CKPT_3, CKPT_4, CKPT_5 = (f"ckpt-{step}.pt" for step in range(1, 6))
ARCHIVED_FILES = {"log": b"1\n", "result": b"a", "db": b"a", "db-wal": b"a", "train.pid": b"1"}
ARCHIVED_FILES |= {name: make_torch_file(seed) for seed, name in enumerate((CKPT_1, CKPT_2, CKPT_3))}
NEW_CHECKPOINT = make_torch_file(9)
DELETED = None


def make_entries(files, *, has_digests):
    entries = {}
    for path, content in sorted(files.items()):
        digest = hashlib.sha256(content).hexdigest() if has_digests else ""
        entries[path] = Entry(path, "file", len(content), 0, 0o644, digest=digest)
    return entries


def make_catalog(entries, files):
    return checkpoints.find_checkpoints(Tree(entries, lambda path: io.BytesIO(files[path]), "/run"))


def classify_changes(local_files):
    change_types = {}
    for path, archived_content in ARCHIVED_FILES.items():
        content = local_files.get(path, archived_content)
        if content != archived_content:
            change_types[path] = ChangeType.APPENDED if content.startswith(archived_content) else ChangeType.MODIFIED
    return change_types


def compute_plan(
    changes, only_copies=(), damaged=(), never_pulled=(), pushed_by_other=(), excluded=(), **policy_fields
):
    """Plan a push of ARCHIVED_FILES with the local `changes`, and return the plan's non-empty fields.

    `pushed_by_other` lists the paths that another writer has pushed since the last sync.
    """
    local_files = {}
    for path, content in (ARCHIVED_FILES | changes).items():
        if content is not DELETED and path not in excluded:
            local_files[path] = content
    archived_entries = make_entries(ARCHIVED_FILES, has_digests=True)
    local_entries = make_entries(local_files, has_digests=False)
    index = {}
    for path, entry in archived_entries.items():
        if path not in pushed_by_other:
            index[path] = IndexEntry(entry.digest, LocalState.ABSENT if path in never_pulled else LocalState.PRESENT)
    diff = WorkspaceDiff(
        Version(archived_entries, only_copy_paths=set(only_copies), damaged_paths=set(damaged)),
        local_entries,
        changes=classify_changes(local_files),
        index=index,
        excluded_paths=set(excluded),
        local_catalog=make_catalog(local_entries, local_files),
        archived_catalog=make_catalog(archived_entries, ARCHIVED_FILES),
    )

    policy = PushPolicy(**policy_fields)
    overlay = overlay_changes(diff, policy)
    catalog = make_catalog(overlay.entries, ARCHIVED_FILES | local_files)
    plan = plan_push(diff, overlay, MergedRun(catalog, catalog), policy)

    fields = {
        "uploaded": {entry.path for entry in plan.iterate_new_files()},
        "carried": plan.carried_paths,
        "only_copies": plan.only_copy_paths,
        "dropped": plan.dropped,
        "needs_dated_copy": set(plan.dated_copy_reasons),
        "conflicting": plan.conflicting_paths,
        "lost": plan.lost_paths,
        "has_changes": plan.has_changes,
    }
    return {name: value for name, value in fields.items() if value}


def expect_commit(**fields):
    return fields | {"has_changes": True}


# Each case has the local changes, the other arguments of compute_plan, and the expected plan.
PLAN_CASES = {
    "no changes": ({}, {}, {}),
    "new file": ({"plot": b"x"}, {}, expect_commit(uploaded={"plot"})),
    "overwritten file": ({"result": b"b"}, {}, expect_commit(uploaded={"result"})),
    "overwritten only copy": (
        {"result": b"b"},
        {"only_copies": ["result"]},
        expect_commit(uploaded={"result"}, needs_dated_copy={"result"}),
    ),
    "appended only copy": (
        {"log": b"1\n2\n"},
        {"only_copies": ["log"]},
        expect_commit(uploaded={"log"}, only_copies={"log"}),
    ),
    "overwritten file that was never pulled": (
        {"result": b"b"},
        {"never_pulled": ["result"]},
        expect_commit(uploaded={"result"}, needs_dated_copy={"result"}),
    ),
    "new file in fork": ({"plot": b"x"}, {"is_fork": True}, expect_commit(uploaded={"plot"})),
    "overwritten file in fork": (
        {"result": b"b"},
        {"is_fork": True},
        expect_commit(uploaded={"result"}, needs_dated_copy={"result"}),
    ),
    "purged file becomes only copy without upload": (
        {"result": DELETED},
        {},
        {"carried": {"result"}, "only_copies": {"result"}},
    ),
    "partial pull sets no flag": ({"result": DELETED}, {"never_pulled": ["result"]}, {"carried": {"result"}}),
    "rotation": (
        {CKPT_1: DELETED, CKPT_4: NEW_CHECKPOINT},
        {},
        expect_commit(uploaded={CKPT_4}, dropped={CKPT_1: DropReason.ROTATED}),
    ),
    "rotation in fork": (
        {CKPT_1: DELETED, CKPT_4: NEW_CHECKPOINT},
        {"is_fork": True},
        expect_commit(uploaded={CKPT_4}, dropped={CKPT_1: DropReason.ROTATED}, needs_dated_copy={CKPT_1}),
    ),
    "rotation of only copy": (
        {CKPT_1: DELETED, CKPT_4: NEW_CHECKPOINT},
        {"only_copies": [CKPT_1]},
        expect_commit(uploaded={CKPT_4}, carried={CKPT_1}, only_copies={CKPT_1}),
    ),
    "rotation after snapshot": (
        {CKPT_1: DELETED},
        {"is_after_snapshot": True},
        expect_commit(dropped={CKPT_1: DropReason.ROTATED}),
    ),
    "deletion before next save of live run": ({CKPT_1: DELETED}, {"is_live": True}, {"carried": {CKPT_1}}),
    "more deletions than new checkpoints": (
        {CKPT_1: DELETED, CKPT_2: DELETED, CKPT_3: DELETED, CKPT_4: NEW_CHECKPOINT},
        {},
        expect_commit(uploaded={CKPT_4}, carried={CKPT_1, CKPT_2, CKPT_3}, only_copies={CKPT_1, CKPT_2, CKPT_3}),
    ),
    "incomplete checkpoint is not rotation": (
        {CKPT_1: DELETED, CKPT_4: NEW_CHECKPOINT[:-30]},
        {},
        expect_commit(uploaded={CKPT_4}, carried={CKPT_1}, only_copies={CKPT_1}),
    ),
    "archive_keep = all": (
        {CKPT_1: DELETED, CKPT_4: NEW_CHECKPOINT},
        {"archive_keep": "all"},
        expect_commit(uploaded={CKPT_4}, carried={CKPT_1}, only_copies={CKPT_1}),
    ),
    "archive_keep = 2 drops only copy": (
        {CKPT_1: DELETED},
        {"archive_keep": 2, "only_copies": [CKPT_1]},
        expect_commit(dropped={CKPT_1: DropReason.BEYOND_ARCHIVE_KEEP}),
    ),
    "prune drops only copy": (
        {CKPT_1: DELETED},
        {"prune": True, "only_copies": [CKPT_1]},
        expect_commit(dropped={CKPT_1: DropReason.PRUNED}),
    ),
    "excluded file": ({}, {"excluded": ["result"]}, expect_commit(dropped={"result": DropReason.EXCLUDED})),
    "excluded only copy": (
        {},
        {"excluded": ["result"], "only_copies": ["result"]},
        {"carried": {"result"}, "only_copies": {"result"}},
    ),
    "closed database": (
        {"db": b"b", "db-wal": DELETED},
        {},
        expect_commit(uploaded={"db"}, dropped={"db-wal": DropReason.TRANSIENT}),
    ),
    "purged database keeps its journal": (
        {"db": DELETED, "db-wal": DELETED},
        {},
        {"carried": {"db", "db-wal"}, "only_copies": {"db"}},
    ),
    "deleted pid file": ({"train.pid": DELETED}, {}, expect_commit(dropped={"train.pid": DropReason.TRANSIENT})),
    "file from another writer": ({"result": DELETED}, {"pushed_by_other": ["result"]}, {"carried": {"result"}}),
    "file changed by both writers": (
        {"result": b"b"},
        {"pushed_by_other": ["result"]},
        expect_commit(uploaded={"result"}, needs_dated_copy={"result"}, conflicting={"result"}),
    ),
    "damaged file with local copy": ({}, {"damaged": [CKPT_1]}, expect_commit(uploaded={CKPT_1})),
    "damaged file without local copy": (
        {CKPT_1: DELETED},
        {"damaged": [CKPT_1], "only_copies": [CKPT_1]},
        {"carried": {CKPT_1}, "only_copies": {CKPT_1}, "lost": {CKPT_1}},
    ),
}


@pytest.mark.parametrize(("changes", "options", "expected"), PLAN_CASES.values(), ids=PLAN_CASES)
def test_plan_matches_expected_fields(changes, options, expected):
    assert compute_plan(changes, **options) == expected


@given(
    changes=st.dictionaries(
        st.sampled_from([*ARCHIVED_FILES, CKPT_4, CKPT_5]), st.sampled_from([NEW_CHECKPOINT, DELETED])
    ),
    only_copies=st.sets(st.sampled_from(["result", CKPT_1, CKPT_2, CKPT_3])),
    excluded=st.sets(st.sampled_from(list(ARCHIVED_FILES)), max_size=2),
    policy_fields=st.fixed_dictionaries(dict.fromkeys(("is_fork", "is_live", "is_after_snapshot"), st.booleans())),
)
def test_only_copy_stays_flagged_or_gets_dated_copy_by_default(changes, only_copies, excluded, policy_fields):
    plan = compute_plan(changes, only_copies, excluded=excluded, **policy_fields)

    assert only_copies <= plan.get("only_copies", set()) | plan.get("needs_dated_copy", set())


@given(
    path_count=st.integers(1, 3000),
    random=st.randoms(use_true_random=True),
    flagged_fraction=st.sampled_from([0.01, 0.5, 0.99]),
    max_value_count=st.integers(1, 5),
)
def test_encoded_path_ranges_fit_limits_and_include_every_flagged_path(
    path_count, random, flagged_fraction, max_value_count
):
    paths = [f"{index:04}" for index in range(path_count)]
    flagged_paths = {path for path in paths if random.random() < flagged_fraction}

    values = encode_path_ranges(paths, flagged_paths, max_value_count)

    assert len(values) <= max_value_count
    assert all(len(value) <= MAX_VALUE_LENGTH for value in values)
    assert decode_path_ranges(paths, values) >= flagged_paths
    assert decode_path_ranges(paths, encode_path_ranges(paths, flagged_paths, 1000)) == flagged_paths
