"""Creates a dated copy of what a push is about to replace, where its plan requires one."""

import logging
from dataclasses import dataclass, replace

from artsync._destination import parse_dated_name, quote_argument, remove_zip_suffix
from artsync._errors import format_list
from artsync._planning.divergence import Divergence
from artsync._planning.identity import RunIdentity
from artsync._planning.regression import Regression, detect_regression, find_first_invalid_checkpoint
from artsync._repository.transaction import Transaction
from artsync._storage.base import ObjectInfo
from artsync._sync.push_input import PlannedPush
from artsync._sync.validation import collect_regression_evidence
from artsync._tree import is_metadata_path
from artsync._workspace.version import Author, DatedCopy

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DatedCopyResult:
    """The dated copies that precede one push."""

    copies: tuple[DatedCopy, ...] = ()
    notes: tuple[str, ...] = ()
    # Those of `copies` that hold the work of another job, which this one has overtaken.
    overtaken_copies: tuple[DatedCopy, ...] = ()
    # A dated copy holds everything that was archived, so a fork needs no further ones.
    holds_all_files: bool = False


def create_dated_copies(push: PlannedPush) -> DatedCopyResult:
    """Copy what `push` would destroy and must not. In a dry run, the result only has the notes."""
    target = push.input.target
    if not target.head:
        return DatedCopyResult()
    damaged_head = DatedCopyResult()
    if (
        target.needs_repair
        and not target.is_own_failed_upload
        and target.archive
        and target.archive.object_info.revision_id
    ):
        damaged_head = _create_dated_copy(push, "it is damaged", of_corrupt_head=True)
    if push.input.identity is RunIdentity.UNRELATED or target.version.author is Author.OTHER_TOOL:
        result = _preserve_other_run(push, target.head)
    else:
        result = _preserve_endangered_files(push)
    return replace(result, copies=damaged_head.copies + result.copies, notes=damaged_head.notes + result.notes)


def _preserve_endangered_files(push: PlannedPush) -> DatedCopyResult:
    target = push.input.target
    version = target.version
    reasons = push.plan.dated_copy_reasons
    evidence = collect_regression_evidence(push)
    regression = detect_regression(evidence)
    if not regression and (first_invalid := find_first_invalid_checkpoint(evidence)):
        log.warning("%s: %s. %s", target.name, first_invalid.reason, _format_undo_advice(push, first_invalid))
    if not reasons and not regression:
        return DatedCopyResult()

    is_fork = push.input.identity is RunIdentity.FORK
    paths = set(version.file_paths if is_fork else reasons)
    if regression:
        paths |= regression.paths
    paths = {path for path in paths - version.damaged_paths if version.entries[path].kind != "dir"}
    # An overtaken job's next push replaces its copy, so that copy preserves nothing.
    temporary_copies = {dated_copy for _, dated_copy in push.input.resolution.archived_lineage.displaced_versions}
    permanent_copies = tuple(dated_copy for dated_copy in version.dated_copies if dated_copy not in temporary_copies)
    repository = push.input.local.context.repository
    if copy_names := repository.find_copies_holding(replace(version, dated_copies=permanent_copies), paths):
        return DatedCopyResult(notes=(f"what this replaces is in {', '.join(copy_names)}",), holds_all_files=is_fork)

    divergence = push.input.resolution.divergence
    if divergence in (Divergence.LOCAL_ROLLBACK, Divergence.LOCAL_AHEAD):
        reason = f"this directory {divergence.value}"
        advice = _format_undo_advice(push)
    elif regression:
        reason = regression.reason
        advice = _format_undo_advice(push, regression)
    else:
        reason = next(iter(reasons.values()))
        advice = ""
    result = _create_dated_copy(push, reason, advice)
    overtaken_copies = result.copies if divergence is Divergence.LOCAL_AHEAD else ()
    return replace(result, holds_all_files=is_fork, overtaken_copies=overtaken_copies)


def _preserve_other_run(push: PlannedPush, head: ObjectInfo) -> DatedCopyResult:
    local = push.input.local
    target = push.input.target
    version = target.version
    if target.archive:
        head = target.archive.object_info
    elif target.is_own_failed_upload:
        return DatedCopyResult()

    if not target.archive:
        reason = "it is damaged, or no zip"
    elif version.author is Author.OTHER_TOOL:
        reason = "another tool wrote it"
    elif target.is_same_run:
        reason = "the directory was emptied and used again"
    else:
        reason = "it holds another run"
    has_offloaded_files = target.is_same_run and (
        version.only_copy_paths or (target.ref and target.ref.offloaded_bytes)
    )
    if local.context.config.keep_replaced or has_offloaded_files:
        advice = _format_undo_advice(push) if target.is_same_run else ""
        return replace(_create_dated_copy(push, reason, advice), holds_all_files=True)

    lost_paths = format_list(path for path in version.file_paths if not is_metadata_path(path))
    verb = "would be" if local.options.dry_run else "is"
    log.warning("%s %s replaced, though %s. With keep_replaced off, these go:%s", head.name, verb, reason, lost_paths)
    return DatedCopyResult(notes=(f"with keep_replaced off, the earlier archive {verb} given up",))


def _create_dated_copy(
    push: PlannedPush, reason: str, advice: str = "", *, of_corrupt_head: bool = False
) -> DatedCopyResult:
    local = push.input.local
    if local.options.dry_run:
        return DatedCopyResult(notes=(f"a dated copy would be kept, as {reason}",))
    target = push.input.target
    assert target.head
    transaction = Transaction(local.context.repository, target.head, target.archive)
    dated_copy = transaction.create_dated_copy(of_corrupt_head=of_corrupt_head)
    log.warning(
        "Kept the earlier %s as %s, as %s.%s", target.head.name, dated_copy.name, reason, advice and f" {advice}"
    )
    return DatedCopyResult((dated_copy,), (f"the earlier archive is kept as {dated_copy.name}",))


def _format_undo_advice(push: PlannedPush, regression: Regression | None = None) -> str:
    target = push.input.target
    name = quote_argument(remove_zip_suffix(target.name))
    # A conflict copy cannot be rolled back.
    command = f"artsync {'pull' if parse_dated_name(target.name) else 'rollback'} {name}"
    if regression and (checkpoint := regression.checkpoint):
        step = checkpoint.progress if checkpoint.step is None else checkpoint.step
        if step is not None:
            return f"To go back, use `{command} --checkpoint {step}`."
        # The replaced version may already have another node's file of the later step.
        if not push.input.scope.is_exclusive:
            return (
                f"To go back, find the last version before any node saved over {checkpoint.path} with "
                f"`artsync log {name}`, and use `{command} --at VERSION`."
            )
    return f"To go back, use `{command} --at {target.version.id}`."
