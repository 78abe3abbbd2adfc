"""Selects the checkpoint that was saved last.

The evidence, strongest first: the lineage, a pointer file, the recorded progress, the number in the name, and the
modification time. Each series has a newest step, each directory a newest series, and the run a newest directory.
"""

import posixpath
import re
import shlex
from collections.abc import Callable, Iterable
from functools import cmp_to_key, reduce
from itertools import pairwise

from artsync._checkpoints import directory_names, vocabulary
from artsync._checkpoints.discovery_context import Candidate, DiscoveryContext, group_by
from artsync._checkpoints.names import mask_numbers
from artsync._tree import is_metadata_path

# A shorter interval between two files may come from a fast copy rather than from two saves.
MIN_SAVE_INTERVAL_NS = 10**9 // 2
# Times closer than this are not compared: the files of one save, or of one fast copy, are written in any order.
_TIME_TOLERANCE_NS = 2 * 10**9
# A lower step written this much later comes from a restart rather than from a slow copy.
_RESTART_THRESHOLD_NS = 60 * 10**9
# One file in these formats holds all that was trained, whatever its name.
_SELF_CONTAINED_FORMATS = ("zip", "keras", "lightning")


def get_sort_key(candidate: Candidate) -> tuple[tuple[int, ...], int, str, int, str]:
    """Return the key of `candidate` that sorts a series by name, oldest first."""
    name = candidate.name
    return name.order, name.version, name.date, candidate.mtime_ns, candidate.path


def group_sorted[K](candidates: Iterable[Candidate], key: Callable[[Candidate], K]) -> dict[K, list[Candidate]]:
    """Group `candidates` by `key`, with each group sorted by `get_sort_key`."""
    return group_by(sorted(candidates, key=get_sort_key), key)


def group_by_series(candidates: Iterable[Candidate]) -> dict[str, list[Candidate]]:
    """Group `candidates` by series, with each group sorted by `get_sort_key`."""
    return group_sorted(candidates, lambda candidate: candidate.series)


def group_by_directory(candidates: Iterable[Candidate]) -> dict[str, list[Candidate]]:
    """Group `candidates` by directory, with each group sorted by `get_sort_key`."""
    return group_sorted(candidates, lambda candidate: candidate.directory)


def split_into_series(candidates: Iterable[Candidate]) -> list[list[Candidate]]:
    """Split `candidates` into series, each in the order in which it was saved."""

    def compare_save_order(first: Candidate, second: Candidate) -> int:
        return (
            first.attempt_number - second.attempt_number
            or first.progress.compare_recorded_progress(second.progress)
            or 0
        )

    return [sorted(series, key=cmp_to_key(compare_save_order)) for series in group_by_series(candidates).values()]


def mark_pointer_targets(context: DiscoveryContext) -> dict[Candidate, str]:
    """Mark the candidates in `context` that pointer files name as the latest. Return each with its pointer's path."""
    pointer_targets = {}
    for pointer_path, recorded_paths in context.pointers.items():
        if not recorded_paths:
            continue
        directory = posixpath.dirname(pointer_path)
        targets = [context.resolve_recorded_path(path, directory) for path in recorded_paths]
        newest = targets[0]
        if newest is None or not newest.is_complete:
            problem = "is not in this run"
            if newest:
                problem = newest.validation_error or "is incomplete"
            context.add_warning(
                f"{pointer_path} names {recorded_paths[0]}, which {problem}, so the newest complete checkpoint is used"
            )
        if newest is None:
            continue  # The pointer belongs to another run, so its history does not apply to this directory either.
        for target in targets:
            if target and target.is_complete:
                target.is_pointer_target = True
                pointer_targets[target] = pointer_path
                break
    return pointer_targets


def find_newest_by_directory(candidates: Iterable[Candidate]) -> dict[str, Candidate]:
    """Return the newest complete one of `candidates` in each directory."""
    groups = group_by_directory(candidate for candidate in candidates if candidate.is_complete)
    return {directory: _select_newest_in_directory(group) for directory, group in sorted(groups.items())}


def select_latest(newest_by_directory: dict[str, Candidate]) -> Candidate | None:
    """Return the latest of the candidates in `newest_by_directory`."""
    candidates = _filter_most_certain(list(newest_by_directory.values()))
    internal_candidates = [candidate for candidate in candidates if not is_metadata_path(candidate.path)]
    # These come from a checkpoint directory outside the run.
    external_candidates = [candidate for candidate in candidates if is_metadata_path(candidate.path)]
    finalists = []
    for group in (internal_candidates, external_candidates):
        if group:
            finalists.append(_prefer_final_save(reduce(_select_newer_across_directories, group), group))
    if len(finalists) < 2:
        return finalists[0] if finalists else None

    internal, external = finalists
    difference = external.progress.compare_progress(internal.progress)
    if difference is None:
        difference = external.mtime_ns - internal.mtime_ns
    return external if difference > 0 else internal


def describe_conflicting_evidence(latest: Candidate, candidates: list[Candidate], pointer_path: str) -> str:
    """Return a warning if weaker evidence favors one of `candidates` over `latest`, or else an empty string.

    `pointer_path` is the pointer file that names `latest`, if there is one.
    """
    selected = latest.alias_of or latest
    ordered = sorted(candidates, key=lambda other: (other.series == selected.series, get_sort_key(other)), reverse=True)
    for other in ordered:
        if not other.is_complete or other.name.is_best or other.alias_of:
            continue
        is_comparable = _is_comparable(other, latest)
        if not is_comparable and other.attempt_number >= latest.attempt_number:
            continue

        # A positive value favors `latest`, and a negative value favors `other`.
        evidence = {
            "was saved after a later start of the trainer": latest.attempt_number - other.attempt_number,
            f"is named by {pointer_path}": bool(pointer_path),
            "records more progress": selected.progress.compare_recorded_progress(other.progress) or 0,
            "has a higher number": selected.progress.compare_named_progress(other.progress) or 0,
        }
        if is_comparable and other.attempt_number == latest.attempt_number:  # Both times come from one clock.
            evidence["was written later"] = int((selected.saved_ns - other.saved_ns) / _TIME_TOLERANCE_NS)
        reasons = [description for description, difference in evidence.items() if difference > 0]
        objections = [description for description, difference in evidence.items() if difference < 0]
        if not reasons:  # It was selected by its name, which a later time alone does not contradict.
            reasons = ["is named as the last"]
            objections = [description for description in objections if "later" not in description]
        if not objections:
            continue

        warning = (
            f"{latest.path} is taken for the latest, as it {reasons[0]}. "
            f"{other.path} is passed over, though it {objections[0]}. "
            f"Get that one with `pull --checkpoint {shlex.quote(other.path)}`"
        )
        if other.name.step is not None:
            warning += f", or make it the latest with `rollback --checkpoint {other.name.step}`"
        return warning
    return ""


def find_out_of_order(series: list[Candidate]) -> list[Candidate]:
    """Return the members of the sorted `series` that may be newer than its highest step, because of a restart."""
    series = [candidate for candidate in series if candidate.is_complete]
    if not series:
        return []
    highest = series[-1]
    written_later = [candidate for candidate in series if candidate.mtime_ns > highest.mtime_ns + _TIME_TOLERANCE_NS]
    for index, candidate in enumerate(series[:-1]):
        # A kill can leave a pointer one save behind, but not two.
        is_several_behind = index < len(series) - 2
        if candidate.is_pointer_target and (is_several_behind or highest.mtime_ns <= candidate.mtime_ns):
            return written_later + series[:index]
    return written_later


def _is_comparable(other: Candidate, latest: Candidate) -> bool:
    """Return whether `other` and `latest` appear to be saves of one training process."""
    selected = latest.alias_of or latest
    if other.series == selected.series:
        return True
    if other.directory == latest.directory and (other.name.is_last or latest.name.is_last):
        return True
    # The series has continued in another directory, as in a second stage of training.
    is_continuation = other.name.pattern == selected.name.pattern and other.saved_ns > selected.saved_ns
    return is_continuation and "best" not in other.directory


def _filter_most_certain(candidates: list[Candidate]) -> list[Candidate]:
    """Narrow `candidates` to the declared ones, or else the unambiguous ones, and then to the last attempt."""
    declared = [candidate for candidate in candidates if candidate.is_declared]
    unambiguous = [candidate for candidate in candidates if not candidate.ambiguity]
    candidates = declared or unambiguous or candidates
    last_attempt_number = max((candidate.attempt_number for candidate in candidates), default=0)
    return [candidate for candidate in candidates if candidate.attempt_number == last_attempt_number]


def _select_newest_in_directory(all_candidates: list[Candidate]) -> Candidate:
    candidates = _filter_most_certain(all_candidates)
    pointer_targets = []
    for candidate in all_candidates:
        if candidate.is_pointer_target and candidate.attempt_number >= candidates[0].attempt_number:
            pointer_targets.append(candidate)
    if pointer_targets:
        return reduce(_select_newer, pointer_targets)

    finalists = []
    if named_last := [candidate for candidate in candidates if candidate.name.is_last]:
        finalists.append(reduce(_select_newer_named_last, named_last))
    if heads := _find_series_heads([candidate for candidate in candidates if not candidate.name.is_last]):
        finalists.append(reduce(_select_newer, heads))
    return _prefer_final_save(reduce(_prefer_named_last, finalists), candidates)


def _find_series_heads(candidates: list[Candidate]) -> list[Candidate]:
    """Return the highest step of each series, but not `coarse_3000` if `fine_500` began a new count after it."""
    all_series = split_into_series(candidates)
    last_start_ns = max((series[0].mtime_ns for series in all_series if _is_saved_in_order(series)), default=0)
    heads = [series[-1] for series in all_series]
    return [head for head in heads if head.mtime_ns + MIN_SAVE_INTERVAL_NS > last_start_ns or head.name.is_best]


def _is_saved_in_order(series: list[Candidate]) -> bool:
    """Return whether `series` was saved one step after another, unlike the files of a fast copy."""
    times_ns = [candidate.mtime_ns for candidate in series if candidate.name.order and not candidate.name.is_best]
    return len(times_ns) > 1 and all(earlier + MIN_SAVE_INTERVAL_NS < later for earlier, later in pairwise(times_ns))


def _prefer_final_save(head: Candidate, candidates: list[Candidate]) -> Candidate:
    """Return the unnumbered save in `candidates` that follows `head` in its directory or the parent, else `head`."""
    nearby_directories = {
        directory_names.strip_component_directories(head.directory),
        directory_names.strip_component_directories(posixpath.dirname(head.directory)),
    }
    final_saves = []
    for candidate in candidates:
        if candidate.mtime_ns <= head.mtime_ns:
            continue
        is_nearby = directory_names.strip_component_directories(candidate.directory) in nearby_directories
        if is_nearby and _is_final_save(candidate, head) and not candidate.progress.is_behind(head.progress):
            final_saves.append(candidate)
    return max(final_saves, key=get_sort_key, default=head)


def _is_final_save(candidate: Candidate, numbered: Candidate) -> bool:
    """Return whether `candidate` continues the series of `numbered` under a name without a number."""
    name = candidate.name
    if name.order or not numbered.name.order:
        return False
    if candidate.suffix != numbered.suffix:
        return numbered.path.startswith(f"{candidate.path}-")  # `model.npz` after `model.npz-500`
    if not candidate.is_directory and 2 * candidate.main_size_bytes < numbered.main_size_bytes:
        return False  # `ngp.pth` beside `ngp_ep0050.pth` has only the weights, so nothing resumes from it.
    series_words = set(numbered.name.words) - vocabulary.PROGRESS - {"bak", "backup"}
    if set(name.words) == series_words and name.identity == numbered.name.identity:
        return True  # `style` after `style-000003`
    if name.words and vocabulary.CHECKPOINT.issuperset(name.words):
        return True  # `checkpoint` after any name
    # `Hopper-v4.zip` after `rl_model_1500_steps.zip`, but not `best_model.zip` or `encoder.keras`.
    is_self_contained = candidate.format == numbered.format and candidate.format in _SELF_CONTAINED_FORMATS
    return is_self_contained and not name.is_best and not name.is_component


def _select_newer_named_last(first: Candidate, second: Candidate) -> Candidate:
    """Prefer `last-v1.ckpt`, which is from a later start, unless the run has gone back to `last.ckpt`."""
    if first.name.version == second.name.version:
        return _select_newer(first, second)
    lower, higher = sorted((first, second), key=lambda candidate: candidate.name.version)
    if higher.progress.is_behind(lower.progress) and lower.mtime_ns > higher.mtime_ns:
        return lower
    return higher


def _prefer_named_last(named_last: Candidate, head: Candidate) -> Candidate:
    """Return `named_last`, unless training continued to `head` after it was written."""
    delay_ns = head.mtime_ns - named_last.mtime_ns
    if named_last.name.version > head.name.version and delay_ns <= 0:
        return named_last  # `last-v1` comes from a later start than the files with no version.
    difference = head.progress.compare_progress(named_last.progress)
    if difference is not None:
        return head if difference > 0 and delay_ns > -_RESTART_THRESHOLD_NS else named_last
    is_model = (
        head.name.has_any_word(vocabulary.TRAINED)
        and not head.name.is_best
        and directory_names.classify_directory(head.directory) != "reports"
    )
    if delay_ns > _TIME_TOLERANCE_NS and (head.name.order or is_model):
        return head
    return named_last


def _select_newer(first: Candidate, second: Candidate) -> Candidate:
    # `cycle1_epoch9` and `cycle2_epoch0` each count from the start, as two folds do.
    pattern = first.name.pattern
    are_siblings = pattern != second.name.pattern and mask_numbers(pattern) == mask_numbers(second.name.pattern)
    if are_siblings and "#" in pattern and abs(first.mtime_ns - second.mtime_ns) > _TIME_TOLERANCE_NS:
        return max(first, second, key=lambda candidate: candidate.mtime_ns)
    if difference := first.progress.compare_progress(second.progress):
        return first if difference > 0 else second
    if first.name.order and first.name.step == second.name.step and first.has_state != second.has_state:
        return first if first.has_state else second  # `step_1500/` can be resumed, and `lora_weights/001500/` cannot.

    def get_priority(candidate: Candidate) -> tuple[object, ...]:
        name = candidate.name
        is_regular = not name.is_best and "best" not in candidate.directory.rpartition("/")[2]
        date = name.date if first.name.date and second.name.date else ""
        # `manifest.pt` is written after `model.pt`, but is not the latest.
        is_model = bool(name.order or name.date) or name.has_any_word(vocabulary.TRAINED)
        return is_regular, bool(name.order), name.version, date, is_model, candidate.mtime_ns, candidate.path

    return max(first, second, key=get_priority)


def _select_newer_across_directories(first: Candidate, second: Candidate) -> Candidate:
    # `version_0` and `version_1`, or two folds, each count their steps from the start.
    if re.sub(r"\d+", "", first.directory) == re.sub(r"\d+", "", second.directory):
        if re.search(r"version_\d", first.directory) or abs(first.mtime_ns - second.mtime_ns) <= _TIME_TOLERANCE_NS:
            return max(first, second, key=_get_directory_numbers)
        return max(first, second, key=lambda candidate: candidate.mtime_ns)
    # Pointers are ignored here: each applies only to its own directory, and every TensorFlow saver writes one.
    if first.name.is_last == second.name.is_last:
        return _select_newer(first, second)
    if first.name.is_last:
        return _prefer_named_last(first, second)
    return _prefer_named_last(second, first)


def _get_directory_numbers(candidate: Candidate) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d{1,18}", candidate.directory)]
