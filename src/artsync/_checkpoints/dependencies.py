"""Finds the files that a resume requires besides the checkpoint's own. A file that may be required is included."""

import posixpath
import re

from artsync._checkpoints import assembly, directory_names, latest, names, pointers, sidecars, vocabulary, weights
from artsync._checkpoints.discovery_context import Candidate, DirectoryListing, DiscoveryContext
from artsync._checkpoints.model import Checkpoint
from artsync._tree import DEFAULT_MARKERS

# `dataset_stats.pkl` normalizes the inputs, and `history.json` gives the epoch to resume from.
_STATE_WORDS = vocabulary.STATE | {"last", "latest", "meta", "metadata", "stats", "statistics"}
_NON_STATE_WORDS = (sidecars.NON_STATE_WORDS - {"stats", "history"}) | {"best"}
_RESUME_POSITION_WORDS = vocabulary.PROGRESS | vocabulary.CHECKPOINT  # `iter.txt`
_LOG_WORDS = vocabulary.REPORTS | {"tfevents"}
_TRAINING_ONLY_WORDS = vocabulary.STATE - {"state", "states", "normalizer", "vecnormalize", "rms"}
_STEP_COUNTER = re.compile(r"\d\d|(?<![-_a-z])\d|(?:epoch|step|iter)[-_]?\d")  # Not the rank in `rng_state_1`.
_NUMBERED_OR_TEXT = re.compile(r"\d|\.(?:ya?ml|txt|toml|cfg|ini)$")  # `vars_1.npy`, `config.yaml`
_REPLAY_DIRECTORY = re.compile(r"dataset|episodes|replay|(?:replay_)?buffers?")
_MAX_RANK_SAVE_SPREAD_NS = 60 * 10**9
_MAX_SHARED_FILES = 64  # More unnumbered files than this in one save directory are data.


def add_dependencies(
    context: DiscoveryContext, newest_candidates: list[Candidate], unclaimed_listings: dict[str, list[DirectoryListing]]
) -> None:
    """Give each of `newest_candidates` the nearby files that may be part of its state.

    Those are the files named as state, such as `optimizer.pt`, and the files written since the previous save, such as
    `checkpoint_tracker.json`. `unclaimed_listings` has the files that no reader claimed, by save directory.
    """

    def get_save_directory(candidate: Candidate) -> str:
        return directory_names.get_save_directory(context, candidate.directory)

    candidates_by_save_directory = latest.group_sorted(context.candidates.values(), get_save_directory)
    for save_directory, heads in latest.group_sorted(newest_candidates, get_save_directory).items():
        siblings = candidates_by_save_directory[save_directory]
        parent_candidates = []
        if save_directory:
            parent_directory = directory_names.get_save_directory(context, posixpath.dirname(save_directory))
            parent_candidates = candidates_by_save_directory.get(parent_directory, [])
        state_paths, possible_paths = _find_shared_files(context, unclaimed_listings.get(save_directory, []), heads)
        for series in latest.group_by_series(siblings).values():
            if _may_be_numbered_by_rank(series):
                for candidate in series:
                    state_paths += candidate.files

        for head in heads:
            step = head.alias_of or head
            if step.format == "huggingface":
                continue  # `checkpoint-500/` holds everything, and `model.safetensors` beside it is an export.
            head.dependencies += _find_recent_files(context, step, siblings, parent_candidates, possible_paths)
            head.dependencies += state_paths
            head.dependencies += _find_state_in_subdirectories(context, step)
            train_state_path = posixpath.join(step.directory, pointers.MEGATRON_TRAIN_STATE)
            if train_state_path in context.pointers:
                head.dependencies.append(train_state_path)


def list_inference_files(checkpoint: Checkpoint) -> list[str]:
    """Return the paths of `checkpoint` without training-only files: `optimizer.pt`, but not `model_optim_rng.pt`."""
    paths = [*checkpoint.files, *checkpoint.dependencies]
    if any(re.search(r"zero_pp_rank_\w+_model_states", path) for path in paths):
        return paths  # ZeRO-3 keeps the weights in the optimizer's files.
    return [path for path in paths if path == checkpoint.path or not _is_training_only(path, checkpoint.path)]


def _is_training_only(path: str, checkpoint_path: str) -> bool:
    if path.endswith(weights.STATE_SUFFIXES):
        return True
    if path.startswith(f"{checkpoint_path}/"):
        words = names.split_words(path[len(checkpoint_path) :])
    else:
        directory, file_name = posixpath.split(path)
        words = names.split_words(file_name) | directory_names.get_component_words(directory)
        words -= names.split_words(posixpath.basename(checkpoint_path))
    return bool(words & _TRAINING_ONLY_WORDS) and not words & {"model", "config"}


def _find_recent_files(
    context: DiscoveryContext,
    step: Candidate,
    siblings: list[Candidate],
    parent_candidates: list[Candidate],
    possible_paths: list[str],
) -> list[str]:
    """Return the other models and `possible_paths` written since the save before `step`, and the last optimizer."""
    earlier_steps = [other for other in siblings if other.series == step.series and other.name.order < step.name.order]
    previous_saves = earlier_steps
    if not step.name.order:  # The save before `last.pt` is the second newest `epoch_N.pt`.
        previous_saves = [other for other in siblings if other.name.order][:-1]
    previous_save_ns = max((other.mtime_ns for other in previous_saves), default=0)

    nearby_candidates = list(siblings)
    if previous_save_ns:  # `checkpoints/state.pt` belongs with `checkpoints/agents/epoch_5.pt`.
        nearby_candidates += [other for other in parent_candidates if not other.name.order]
    paths = []
    for other in nearby_candidates:
        if other.mtime_ns >= previous_save_ns and _may_be_loaded_with(other, step):
            paths += other.files
    # If `optim_1.pt` is the only optimizer beside `model_1.pt` to `model_3.pt`, step 3 depends on step 1.
    if not _has_training_state(step):
        for other in reversed(earlier_steps):
            if other.is_complete and _has_training_state(other):
                paths += other.files
                break

    # With no earlier save to compare with, last week's `train.bin` must still be excluded.
    threshold_ns = previous_save_ns or step.mtime_ns - assembly.MAX_SAVE_DURATION_NS
    paths += [path for path in possible_paths if context.tree.entries[path].mtime_ns > threshold_ns]
    return paths


def _find_shared_files(
    context: DiscoveryContext, listings: list[DirectoryListing], heads: list[Candidate]
) -> tuple[list[str], list[str]]:
    """Return the files in `listings` that are named as state, and those that may be state, such as `records.jsonl`."""
    state_paths = []
    possible_paths = []
    head_numbers = {_get_last_number(head.path) for head in heads}
    for directory, file_name in sidecars.list_unclaimed_files(context, listings):
        path = posixpath.join(directory, file_name)
        words = names.split_words(file_name) | directory_names.get_component_words(directory)
        if _STEP_COUNTER.search(directory_names.remove_ranks(file_name)):
            # `entities.v50.h5` belongs with `model.v50.h5`.
            if _get_last_number(file_name) in head_numbers and not words & _LOG_WORDS and not file_name.endswith("tmp"):
                possible_paths.append(path)
        elif words & _NON_STATE_WORDS or file_name in DEFAULT_MARKERS or path in context.pointers:
            continue  # A completion marker restored with one checkpoint would make it look like a finished run.
        elif words & _STATE_WORDS or file_name.endswith(weights.STATE_SUFFIXES):
            state_paths.append(path)
        elif not words & vocabulary.DATA:
            is_resume_input = file_name.endswith(weights.SUFFIXES) or words & _RESUME_POSITION_WORDS
            if is_resume_input or not _NUMBERED_OR_TEXT.search(file_name):
                possible_paths.append(path)
    if len(state_paths) > _MAX_SHARED_FILES:
        state_paths = []
    if len(possible_paths) > _MAX_SHARED_FILES:
        possible_paths = []
    return state_paths, possible_paths


def _find_state_in_subdirectories(context: DiscoveryContext, step: Candidate) -> list[str]:
    """Return `Hopper-v4/vecnormalize.pkl` for `Hopper-v4.zip`, and the replay data in `checkpoints/replay/`."""
    paths = []
    if not step.is_directory:
        stem_path, _ = weights.split_suffix(step.path)
        for name, entry in context.get_children(stem_path).items():
            if entry.kind == "file" and names.split_words(name) & _STATE_WORDS:
                paths.append(entry.path)
    if directory_names.classify_directory(step.directory) == "checkpoints":
        for name, entry in context.get_children(step.directory).items():
            if entry.kind == "dir" and _REPLAY_DIRECTORY.fullmatch(name):
                paths += context.list_files(entry.path)
    return paths if len(paths) <= vocabulary.MAX_CHECKPOINT_FILES else []


def _may_be_numbered_by_rank(series: list[Candidate]) -> bool:
    """Return whether `series` is like `env_0.ckpt` to `env_3.ckpt` written at once: four ranks, not four epochs."""
    name = series[0].name
    if series[0].is_declared or name.unit or name.has_any_word(vocabulary.MODEL):
        return False
    if not 1 < len(series) <= _MAX_SHARED_FILES:
        return False
    counts_from_zero = all(candidate.name.order == (index,) for index, candidate in enumerate(series))
    times_ns = [candidate.mtime_ns for candidate in series]
    return counts_from_zero and max(times_ns) - min(times_ns) < _MAX_RANK_SAVE_SPREAD_NS


def _get_last_number(path: str) -> str | None:
    stem, _ = weights.split_suffix(posixpath.basename(path))
    numbers = re.findall(r"\d+", stem)
    return numbers[-1] if numbers else None


def _may_be_loaded_with(other: Candidate, step: Candidate) -> bool:
    """Return whether a resume from `step` may load `other`: `checkpoint.pth` with `4epoch.pth`, or a critic."""
    name = other.name
    if other.alias_of or not other.is_complete or name.is_best or name.version != step.name.version:
        return False
    if name.order:
        # In `model_500_0` and `model_500_1`, the second number may be a rank.
        is_ambiguous = not name.unit and "#" not in name.pattern
        is_same_step = name.step == step.name.step
        return is_ambiguous and is_same_step and names.mask_numbers(other.path) == names.mask_numbers(step.path)
    return name.date in ("", step.name.date) and not other.progress.is_behind(step.progress)


def _has_training_state(candidate: Candidate) -> bool:
    members = (candidate, *candidate.components)
    return any(member.has_state or member.name.has_any_word(vocabulary.STATE) for member in members)
