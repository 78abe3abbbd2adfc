"""Runs the stages of checkpoint discovery over a tree, and builds the catalog."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

from artsync._checkpoints import (
    assembly,
    best,
    completeness,
    dependencies,
    directory_names,
    latest,
    links,
    pointers,
    sidecars,
    validation,
    vocabulary,
)
from artsync._checkpoints.discovery_context import (
    Candidate,
    DirectoryListing,
    DiscoveryContext,
    format_limit_warnings,
    group_by,
)
from artsync._checkpoints.formats import directories, files, mxnet, tensorflow
from artsync._checkpoints.lineage import LineageAttempts, assign_attempt_numbers
from artsync._checkpoints.model import Checkpoint, CheckpointCatalog
from artsync._checkpoints.patterns import apply_patterns
from artsync._tree import Entry, Tree

# The most specific reader comes first. Each removes the entries that it claims from the listing.
_READERS = (
    directories.find_huggingface_candidates,
    tensorflow.find_candidates,
    directories.find_candidates,
    mxnet.find_candidates,
    files.find_candidates,
)


@dataclass
class _Selection:
    """The latest and the best candidate, with the intermediate results that later stages use."""

    latest: Candidate | None
    best: best.BestSelection
    newest_by_directory: dict[str, Candidate]
    pointer_targets: dict[Candidate, str]  # Each candidate that a pointer file names, and that file's path.


def find_checkpoints(
    tree: Tree, best_metric: tuple[str, str] | None = None, patterns: Sequence[str] = (), lineage: LineageAttempts = ()
) -> CheckpointCatalog:
    """Return the catalog of all checkpoints in `tree`.

    `best_metric`, such as `("val_loss", "min")`, is for runs that record no best checkpoint. `patterns`, such as
    `saves/*_{step}.dat`, override the heuristics. `lineage` comes from `extend_lineage`.
    """
    context = DiscoveryContext(tree)
    unclaimed_listings = _find_components(context)
    apply_patterns(context, patterns)

    assembly.assemble_steps(context)
    listings_by_save_directory = group_by(
        unclaimed_listings, lambda listing: directory_names.get_save_directory(context, listing.path)
    )
    sidecars.attach_sidecars(context, listings_by_save_directory)
    pointers.read_pointers(context)
    irreplaceable_reasons = completeness.mark_incomplete(context)
    link_targets, best_link_targets = links.resolve_links(context)

    candidates = list(context.candidates.values())
    selection = _select_valid(context, lineage, best_link_targets, best_metric)
    if selection.latest:
        _check_alternatives(context, selection.latest, selection.pointer_targets.get(selection.latest, ""))
    for candidate in candidates:
        if candidate.validation_error == validation.NAN_ERROR:
            candidate.is_complete = True  # It was marked incomplete only to exclude it from the selection.
    if not selection.latest:  # With no valid checkpoint, a diverged one is still the run's state.
        selection.newest_by_directory = latest.find_newest_by_directory(candidates)
        selection.latest = latest.select_latest(selection.newest_by_directory)
    all_series = latest.split_into_series(candidates)
    _warn_about_invalid(context, all_series, selection.latest)
    dependencies.add_dependencies(context, list(selection.newest_by_directory.values()), listings_by_save_directory)

    # If a checkpoint has several reasons to be kept, the last one is shown.
    keep_reasons = {}
    for series in all_series:
        for candidate in latest.find_out_of_order(series):
            keep_reasons[candidate] = "it may be newer than the higher steps"
    keep_reasons |= irreplaceable_reasons
    keep_reasons |= selection.best.keep_reasons
    for candidate, link_path in link_targets.items():
        keep_reasons[candidate] = f"{link_path} links to it"
    for candidate, pointer_path in selection.pointer_targets.items():
        keep_reasons[candidate] = f"{pointer_path} names it"
    keep_reasons |= {candidate: candidate.ambiguity for candidate in candidates if candidate.ambiguity}
    keep_reasons |= _handle_exceeded_limits(context)
    return _build_catalog(context, all_series, selection, keep_reasons, best_metric)


def _find_components(context: DiscoveryContext) -> list[DirectoryListing]:
    """Run the readers on each directory from the top down, and return the listings with unclaimed files."""
    unclaimed_listings = []
    pending_directories = [""]
    while pending_directories:
        listing = context.list_directory(pending_directories.pop())
        listing.files = {name: entry for name, entry in listing.files.items() if not _is_alias(context, name, entry)}
        if pointers.MEGATRON_TRACKER in listing.files and pointers.MEGATRON_TRAIN_STATE in listing.files:
            del listing.files[pointers.MEGATRON_TRAIN_STATE]
            context.pointers[listing.join(pointers.MEGATRON_TRAIN_STATE)] = []
        if listing.files or listing.directories:
            for reader in _READERS:
                reader(context, listing)
        if listing.files:
            unclaimed_listings.append(listing)
        context.component_directories.update(directory_names.find_component_directories(context, listing))
        for name, entry in listing.directories.items():
            if name not in vocabulary.IGNORED_DIRECTORIES:
                pending_directories.append(entry.path)
    if not context.candidates:
        for listing in unclaimed_listings:
            files.find_candidates(context, listing, is_fallback=True)
    return unclaimed_listings


def _is_alias(context: DiscoveryContext, name: str, entry: Entry) -> bool:
    """Return whether `entry` only refers to a file: macOS's `._model.pt`, a link, or a `latest.ckpt` with a step."""
    if entry.kind == "link":
        return name.startswith("._") or links.is_link_to_weights(context, entry.path)
    if name.endswith(".ckpt") and pointers.is_pointer_name(name):
        return pointers.read_pointer_text(context, entry.path).isdecimal()
    return name.startswith("._")


def _select_valid(
    context: DiscoveryContext,
    lineage: LineageAttempts,
    best_link_targets: list[Candidate],
    best_metric: tuple[str, str] | None,
) -> _Selection:
    """Select the latest and the best candidate, and repeat until both pass validation."""
    candidates = list(context.candidates.values())
    for candidate in candidates:
        _validate_candidate(context, candidate, may_read=False)
    while True:
        assign_attempt_numbers(candidates, lineage)
        pointer_targets = latest.mark_pointer_targets(context)
        newest_by_directory = latest.find_newest_by_directory(candidates)
        latest_candidate = latest.select_latest(newest_by_directory)
        best_selection = best.select_best(
            context, newest_by_directory, latest_candidate, best_link_targets, best_metric
        )
        if latest_candidate and not _validate_candidate(context, latest_candidate):
            _validate_series(context, latest_candidate.series)
        elif not best_selection.candidate or _validate_candidate(context, best_selection.candidate):
            return _Selection(latest_candidate, best_selection, newest_by_directory, pointer_targets)


def _validate_candidate(context: DiscoveryContext, candidate: Candidate, *, may_read: bool = True) -> bool:
    """Return whether `candidate` has no validation error. With one, mark it incomplete, so that it is not selected."""
    target = candidate.alias_of or candidate
    if candidate.is_complete and (
        error := validation.get_validation_error(context, target.path, target.files, may_read=may_read)
    ):
        for invalid_candidate in (candidate, target):
            invalid_candidate.validation_error = error
            invalid_candidate.is_complete = False
    return not candidate.validation_error


def _validate_series(context: DiscoveryContext, series_key: str) -> None:
    """Validate a series from its newest step back to a valid one, since a run may have diverged long ago."""
    members = [candidate for candidate in context.candidates.values() if candidate.series == series_key]
    (series,) = latest.split_into_series(members)
    for candidate in reversed(series):
        if candidate.is_complete and _validate_candidate(context, candidate):
            break


def _check_alternatives(context: DiscoveryContext, latest_candidate: Candidate, pointer_path: str) -> None:
    """Validate the steps ahead of `latest_candidate`, and warn if weaker evidence favors another checkpoint."""
    candidates = list(context.candidates.values())
    for candidate in candidates:  # A resume may fall back on a step that a pointer has skipped.
        if candidate.series == latest_candidate.series and latest_candidate.progress.is_behind(candidate.progress):
            _validate_candidate(context, candidate)
    if warning := latest.describe_conflicting_evidence(latest_candidate, candidates, pointer_path):
        context.add_warning(warning)


def _warn_about_invalid(
    context: DiscoveryContext, all_series: list[list[Candidate]], latest_candidate: Candidate | None
) -> None:
    """Warn about the newest invalid checkpoint of each of `all_series`."""
    for series in all_series:
        invalid_candidates = [candidate for candidate in series if candidate.validation_error]
        if not invalid_candidates:
            continue
        message = f"{invalid_candidates[-1].path} {invalid_candidates[-1].validation_error}"
        if latest_candidate and not latest_candidate.validation_error:
            message += f". The latest valid one is {latest_candidate.path}"
        context.add_warning(message)


def _handle_exceeded_limits(context: DiscoveryContext) -> dict[Candidate, str]:
    """Warn about the files that exceed a limit on parsing, and return a reason to keep each candidate with one."""
    keep_reasons = {}
    for candidate in context.candidates.values():
        if any(map(context.exceeds_limit, (*candidate.files, *candidate.dependencies))):
            keep_reasons[candidate] = "one of its files exceeds a limit on parsing"
            if not candidate.is_complete and not candidate.validation_error:
                candidate.format = "unknown"  # It may be complete, so a snapshot must not skip it.
    for warning in format_limit_warnings(context.tree):
        context.add_warning(warning)
    return keep_reasons


def _build_catalog(
    context: DiscoveryContext,
    all_series: list[list[Candidate]],
    selection: _Selection,
    keep_reasons: dict[Candidate, str],
    best_metric: tuple[str, str] | None,
) -> CheckpointCatalog:
    best_candidate = selection.best.candidate
    checkpoints = {}
    for candidate in heapq.merge(*all_series, key=lambda candidate: candidate.mtime_ns):
        checkpoints[candidate] = _build_checkpoint(context.tree, candidate, selection.best.metric)
    reasons_by_path = {}
    for candidate, reason in keep_reasons.items():
        if candidate not in (selection.latest, best_candidate):
            reasons_by_path[candidate.path] = reason
    return CheckpointCatalog(
        checkpoints=tuple(checkpoints.values()),
        latest=checkpoints[selection.latest] if selection.latest else None,
        best=checkpoints[best_candidate] if best_candidate else None,
        keep_reasons=reasons_by_path,
        pointers=frozenset(context.pointers),
        warnings=tuple(context.warnings),
        best_metric=selection.best.metric,
        unmatched_metric=best_metric[0] if best_metric and not best_candidate else None,
    )


def _build_checkpoint(tree: Tree, candidate: Candidate, metric: str | None) -> Checkpoint:
    dependency_paths = set(candidate.dependencies)
    for path in candidate.dependencies:
        dependency_paths.update(tree.resolve_links(path))
    dependency_paths.difference_update(candidate.files, [candidate.path])
    return Checkpoint(
        path=candidate.path,
        step=candidate.name.step,
        complete=candidate.is_complete,
        files=tuple(sorted(candidate.files)),
        format=candidate.format,
        # A file that may not be a checkpoint must not be rotated out by the next one with its name pattern.
        series=f"alone:{candidate.path}" if candidate.ambiguity else candidate.series,
        dependencies=tuple(sorted(dependency_paths)),
        size=sum(tree.entries[path].size for path in candidate.files),
        mtime_ns=candidate.mtime_ns,
        score=best.get_score(candidate.alias_of or candidate, metric or ""),
        pointers=tuple(sorted(set(candidate.pointers))),
        training_progress=candidate.progress,
        validation_error=candidate.validation_error,
    )
