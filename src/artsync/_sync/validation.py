"""Reads the files that a push would add and overwrite, to collect the evidence for `detect_regression`."""

from collections.abc import Iterable
from contextlib import suppress

from artsync._checkpoints import CheckpointCatalog
from artsync._errors import CorruptArchiveError
from artsync._planning.regression import RegressionEvidence, RunHealth, is_new_checkpoint
from artsync._sync.push_input import PlannedPush
from artsync._tree import ProbeResults, Tree, is_metadata_path

# A stored probe result of a checkpoint's first file, so that it stays with the checkpoint.
AFTER_NAN_TOPIC = "after-nan"
HEADER_BYTES = 512
MAX_LOCAL_FILES_CHECKED = 200
MAX_ARCHIVED_FILES_CHECKED = 3
TEXT_SUFFIXES = (
    ".json",
    ".jsonl",
    ".yaml",
    ".yml",
    ".toml",
    ".ini",
    ".cfg",
    ".csv",
    ".tsv",
    ".txt",
    ".log",
    ".md",
    ".py",
)
MAGIC_BY_SUFFIX = {".png": b"\x89PNG", ".jpg": b"\xff\xd8", ".pdf": b"%PDF", ".npy": b"\x93NUMPY", ".parquet": b"PAR1"}
# A file that starts with one of these was written on purpose, whatever its suffix: zip, gzip, UTF-16 or the above.
KNOWN_MAGICS = (b"PK\3\4", b"\x1f\x8b\x08", b"\xff\xfe", *MAGIC_BY_SUFFIX.values())
# Without the ones that a terminal's log can have.
CONTROL_CHARACTERS = bytes([*range(7), *range(14, 27), *range(28, 32)])


def collect_regression_evidence(push: PlannedPush) -> RegressionEvidence:
    """Return the evidence on `push`, which must continue an archive. Checkpoints saved after a NaN loss are flagged."""
    push_input = push.input
    diff = push_input.diff
    previous = push_input.previous
    assert previous
    archived_tree = previous.get_tree()
    errors_before = collect_validation_errors(diff.archived_catalog, archived_tree.probe_results)
    for checkpoint in diff.archived_catalog.checkpoints:
        if not diff.version.damaged_paths.isdisjoint(checkpoint.files):
            errors_before[checkpoint.path] = "is lost"

    _flag_checkpoints_after_nan(push)
    catalog = push.merged.writer_catalog
    overwritten_paths = [path for path in push.plan.overwritten_paths if not is_metadata_path(path)]
    return RegressionEvidence(
        diff=diff,
        plan=push.plan,
        before=RunHealth(diff.archived_catalog, errors_before, diff.version.summary or {}),
        after=RunHealth(catalog, collect_validation_errors(catalog, push.tree.probe_results), push.metrics),
        garbled_paths=_find_garbled_paths(overwritten_paths, archived_tree, push.tree),
        is_just_resumed=push_input.evidence.was_last_synced_by_pull and push_input.evidence.is_same_training_session,
        is_finished=not (push_input.local.is_live or previous.object_info.is_snapshot),
    )


def collect_validation_errors(catalog: CheckpointCatalog, probe_results: ProbeResults) -> dict[str, str]:
    """Return, by path, what is wrong with each checkpoint in `catalog`, given its files' `probe_results`."""
    errors = {}
    for checkpoint in catalog.checkpoints:
        if checkpoint.validation_error:
            errors[checkpoint.path] = checkpoint.validation_error
        elif any(AFTER_NAN_TOPIC in probe_results.get(path, ()) for path in checkpoint.files):
            errors[checkpoint.path] = "was saved as the loss went to NaN"
    return errors


def _flag_checkpoints_after_nan(push: PlannedPush) -> None:
    options = push.input.local.options
    has_trainer_exited = options.from_trainer and not options.snapshot
    if not push.metrics.get("diverged") and not (has_trainer_exited and push.metrics.get("ends_in_nan")):
        return
    checkpoints = push.merged.writer_catalog.checkpoints
    # Invalid weights show more exactly than the log where the divergence began.
    if any(checkpoint.validation_error for checkpoint in checkpoints):
        return
    for checkpoint in checkpoints:
        if is_new_checkpoint(push.input.diff, push.plan, checkpoint):
            path = checkpoint.files[0]
            push.tree.probe_results[path] = push.tree.probe_results.get(path, {}) | {AFTER_NAN_TOPIC: True}


def _find_garbled_paths(paths: Iterable[str], before: Tree, after: Tree) -> set[str]:
    """Return the `paths` that no longer start as their type does. A few archived versions are checked for all."""
    typed_paths = sorted(path for path in paths if path.endswith((*TEXT_SUFFIXES, *MAGIC_BY_SUFFIX)))
    garbled_paths = [path for path in typed_paths[:MAX_LOCAL_FILES_CHECKED] if _is_garbled(after, path)]
    if all(_is_garbled(before, path) for path in garbled_paths[:MAX_ARCHIVED_FILES_CHECKED]):
        return set()
    return set(garbled_paths)


def _is_garbled(tree: Tree, path: str) -> bool:
    header = b""
    if tree.entries[path].kind == "file":
        with suppress(OSError, CorruptArchiveError), tree.open(path) as file:
            header = file.read(HEADER_BYTES)
    if path.endswith(TEXT_SUFFIXES):
        return header.translate(None, CONTROL_CHARACTERS) != header and not header.startswith(KNOWN_MAGICS)
    suffix = path[path.rindex(".") :]
    return bool(header) and not header.startswith(MAGIC_BY_SUFFIX[suffix])
