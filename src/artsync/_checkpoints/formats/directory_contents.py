"""Inspects the files in a checkpoint directory: whether there is a model, its format, and whether it is complete."""

import posixpath
import re

from artsync._checkpoints import directory_names, names, pointers, vocabulary, weights
from artsync._checkpoints.directory_names import DirectoryPurpose
from artsync._checkpoints.discovery_context import Candidate, DiscoveryContext, group_by
from artsync._checkpoints.formats import distributed, orbax

_DEEPSPEED_SUFFIXES = ("_model_states.pt", "_optim_states.pt")
_CHECKPOINT_SUFFIXES = (".distcp", "manifest.ocdbt", orbax.METADATA_FILE, ".data-00000-of-00001", *_DEEPSPEED_SUFFIXES)
_MODEL_WORDS = vocabulary.GENERIC | vocabulary.COMPONENT | vocabulary.NETWORKS
_PICKLED_MODEL_WORDS = vocabulary.MODEL | vocabulary.OPTIMIZER | {"agent"}
_NON_MODEL_WORDS = vocabulary.NEVER_WEIGHTS | vocabulary.OPTIMIZER
_RAW_ARRAY_WORDS = vocabulary.GENERIC | {"weight"}
_UNFINISHED_PATH = re.compile(r"(?i)(?:incomplete|unfinished)[^/]*$|\.tmp(?:/|$)|" + re.escape(orbax.TEMPORARY_SUFFIX))
_SAVE_MARKER = re.compile(
    r"(?i)(?:(?:^|/)(?:[._]|(?:checkpoint|ckpt|save)[-_](?:is[-_])?)?|(?:\d|last)[-_.])(?:incomplete|unfinished)(?:\.txt)?$"
)
_ARRAY_IN_RANK_DIRECTORY = re.compile(r"//\d+\.(?:npz|pt|bin)")
_MAX_PROBED_FILES = 3
# A first save has no other steps to be compared with. Each key identifies a trainer, and its value is a file that
# this trainer writes later.
_REQUIRED_FILE_BY_SIGNATURE = {
    re.compile(signature, re.MULTILINE): re.compile(required_file, re.MULTILINE)
    for signature, required_file in (
        (r"_optim_states\.pt$", r"_model_states\.pt$"),  # DeepSpeed
        (r"/zero_pp_rank_0_mp_rank_00_model_states\.pt$", r"_optim_states\.pt$"),  # ZeRO-3
        (r"^/optimizer\.bin\n(?:.*\n)*/(?:scheduler|sampler)\.bin$", r"^/(?:random_states|rng_state)"),  # Accelerate
        (r"^/actor/model_world_size_", r"^/data\w*\.pt$"),  # verl
        (r"^/pretrained_model/train_config\.json$", r"^/training_state/optimizer"),  # LeRobot
        (r"^/algorithm_state\.", r"^/(?:policies|learner)"),  # RLlib
    )
}


def is_save_marker(path: str) -> bool:
    """Return whether `path` only marks a save in progress, as `.incomplete` and NeMo's `step=5-unfinished` do."""
    return _SAVE_MARKER.search(path) is not None


def has_checkpoint_format(context: DiscoveryContext, directory: str) -> bool:
    """Return whether the files in `directory` identify it as one checkpoint, whatever its name."""
    if orbax.is_orbax_directory(context, directory):
        return True
    return any(name.endswith((".distcp", *_DEEPSPEED_SUFFIXES)) for name in context.get_children(directory))


def may_hold_weights(path: str) -> bool:
    """Return whether `path` has the suffix of a checkpoint's file, or no suffix."""
    return path.endswith(weights.SUFFIXES + _CHECKPOINT_SUFFIXES) or "." not in path.rpartition("/")[2]


def contains_model(
    context: DiscoveryContext,
    directory: str,
    relative_paths: list[str],
    is_named_checkpoint: bool,
    purpose: DirectoryPurpose,
) -> bool:
    """Return whether `relative_paths` in `directory`, each with a leading slash, are a model and not data or results.

    `is_named_checkpoint` is true for `checkpoint-5` and false for `epoch_5`. `purpose` is the parent directory's.
    """
    if (is_named_checkpoint or purpose == "checkpoints") and any(map(_is_raw_state, relative_paths)):
        return True
    paths_by_mask = {names.mask_numbers(path): path for path in relative_paths if may_hold_weights(path)}
    model_words = vocabulary.MODEL if purpose == "data" else _MODEL_WORDS
    undecided_paths = []
    for masked_path, path in paths_by_mask.items():
        if path.endswith(_CHECKPOINT_SUFFIXES + weights.MODEL_SUFFIXES):
            return True
        words = names.split_words(weights.split_suffix(masked_path)[0])
        if words & vocabulary.REPORTS or (words & vocabulary.NEVER_WEIGHTS and "model" not in words):
            continue
        is_data = purpose == "data" or bool(words & vocabulary.DATA)
        is_checkpoint_file = is_named_checkpoint and path.endswith(weights.SUFFIXES)
        if path.endswith(weights.TENSOR_SUFFIXES):
            if is_checkpoint_file or words & model_words:
                return True  # `checkpoint-5/any.pt`, `epoch_5/actor.pt`
            if not is_data and purpose != "reports":
                undecided_paths.append(path)
        elif not is_data and (words & _PICKLED_MODEL_WORDS or is_checkpoint_file):
            return True  # `epoch_5/model.pkl`, `checkpoint-5/any.pkl`
    probed_paths = undecided_paths[:_MAX_PROBED_FILES]
    return any(weights.get_weights_info(context, directory + path).get("model") for path in probed_paths)


def may_contain_raw_arrays(masked_paths: frozenset[str]) -> bool:
    """Return whether `masked_paths` may be a model in arrays: `/0/app_state/weight`, or only `/shard_0/0.npz`."""
    for path in masked_paths:
        if "." not in posixpath.basename(path) and names.split_words(path) & _RAW_ARRAY_WORDS:
            return True
    paths_without_ranks = map(directory_names.remove_ranks, masked_paths)
    return bool(masked_paths) and all(map(_ARRAY_IN_RANK_DIRECTORY.fullmatch, paths_without_ranks))


def inspect_candidate(context: DiscoveryContext, candidate: Candidate) -> None:
    """Set the format, contents, rank count and completeness of the directory `candidate` from its files."""
    relative_paths = [path[len(candidate.path) :] for path in candidate.files]
    paths_by_mask = group_by(candidate.files, lambda path: names.mask_numbers(path[len(candidate.path) :]))
    word_sets = []
    for masked_path, paths in paths_by_mask.items():
        if may_hold_weights(paths[0]) or _is_raw_state(paths[0]):
            word_sets.append(names.split_words(masked_path))
    candidate.format = _detect_format(context, candidate)
    candidate.has_state = any(words & vocabulary.STATE or "distcp" in words for words in word_sets)
    candidate.has_model = any(not words & _NON_MODEL_WORDS or words & {"model", "distcp"} for words in word_sets)

    if any(path.endswith("/.metadata") for path in relative_paths):
        candidate.rank_count = distributed.count_ranks(relative_paths)
    elif not any(path.endswith(_DEEPSPEED_SUFFIXES) for path in relative_paths):
        # Each of Accelerate's processes writes this file last.
        candidate.rank_count = sum(path.startswith("/random_states_") for path in relative_paths)
    are_files_complete = _check_files(context, candidate, paths_by_mask)
    candidate.is_complete = are_files_complete and _has_required_files(context, candidate.path, relative_paths)


def _check_files(context: DiscoveryContext, candidate: Candidate, paths_by_mask: dict[str, list[str]]) -> bool:
    """Return whether each file of `candidate` may be complete. All are probed, so that the results are recorded."""
    results = []
    for masked_path, paths in paths_by_mask.items():
        has_many_files = max(len(paths), len(paths_by_mask)) > vocabulary.MAX_FILES_WITHOUT_HINT
        is_data = has_many_files and not paths[0].endswith(weights.TENSOR_SUFFIXES)
        if is_data or len(paths) > vocabulary.MAX_CHECKPOINT_FILES:
            candidate.unchecked_files += paths
        elif not names.split_words(masked_path) & vocabulary.REPORTS:
            results += [weights.check_file(context, candidate, path) for path in paths]
    shard_directories = {posixpath.dirname(path) for path in candidate.files if path.endswith(".distcp")}
    results += [distributed.is_directory_complete(context, directory) for directory in sorted(shard_directories)]
    return all(results)


def _has_required_files(context: DiscoveryContext, directory: str, relative_paths: list[str]) -> bool:
    if not relative_paths or any(map(_UNFINISHED_PATH.search, relative_paths)):
        return False
    if not names.has_all_shards(relative_paths):
        return False
    path_lines = "\n".join(relative_paths)
    for signature, required_file in _REQUIRED_FILE_BY_SIGNATURE.items():
        if signature.search(path_lines) and not required_file.search(path_lines):
            return False
    for name, entry in context.get_children(directory).items():
        if "rank_" in name and entry.kind == "dir" and not context.get_children(entry.path):
            return False
    return True


def _is_raw_state(path: str) -> bool:
    """Return whether `path` names a model in an unknown format, as `model/weight/0.0` and `actor.jit` do."""
    words = names.split_masked_words(path)
    is_report = path.endswith(vocabulary.REPORT_SUFFIXES + weights.TEXT_SUFFIXES) or words & vocabulary.REPORTS
    return bool(words & _MODEL_WORDS) and not is_report


def _detect_format(context: DiscoveryContext, candidate: Candidate) -> str:
    children = context.get_children(candidate.path)
    if re.fullmatch(r"iter_\d{7,18}|release", posixpath.basename(candidate.path)):
        has_tracker = pointers.MEGATRON_TRACKER in context.get_children(candidate.directory)
        if has_tracker or any(name.startswith(("mp_rank_", "common.")) for name in children):
            return "megatron"
    if any(name.endswith(_DEEPSPEED_SUFFIXES) for name in children):
        return "deepspeed"
    if any(name.endswith(".distcp") for name in children):
        return "torch-distributed"
    return "folder"
