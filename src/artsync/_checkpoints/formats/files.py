"""Finds the single files that hold a model, under names that the user chose.

Files whose names differ only in digits are classified together, in three steps:

1. If the name excludes a model, as `optimizer_5.pt` and `data/0001.pt` do, the files are not opened.
2. If the bytes show parameters, such as a key `layer.weight`, the files are checkpoints.
3. Otherwise the name decides: `model_500.pkl` is a checkpoint, and `attention_epoch_5.pt` may be one.

A file classified as "maybe" is listed and can be pulled, but is never cleaned.
"""

import posixpath
import re
from dataclasses import dataclass
from typing import Literal

from artsync._checkpoints import directory_names, names, vocabulary, weights
from artsync._checkpoints.directory_names import DirectoryPurpose
from artsync._checkpoints.discovery_context import Candidate, DirectoryListing, DiscoveryContext, WeightsInfo, group_by
from artsync._checkpoints.formats import lightning

type _Classification = Literal["yes", "maybe", "no"]

# The number replaces a suffix: `checkpoint_500`, `ckpt.500`, `model.pth.tar-500`, `model.pt.ep5`.
_NUMBER_AS_SUFFIX = re.compile(
    r"[\w-]*\d[\w-]*|[\w-]+\.\d+|[\w.-]+\.(?:(?:npz|pkl|ckpt|pth?|tar)-|\w*(?:ep|iter|step)_?)\d+"
)
_PADDED_COUNTER = re.compile(r"(?<!\d)0\d{5,}\.")  # `style-000003.safetensors`
_THREE_DIGITS_IN_NAME = re.compile(r"\d{3}[^/]*$")
_EVALUATION_PATH = re.compile(r"(?:^|/)eval\w*/[^/]*$")  # `eval/latest.pth` holds scores.
_NON_MODEL_SUFFIXES = vocabulary.REPORT_SUFFIXES + weights.TEXT_SUFFIXES + weights.STATE_SUFFIXES
_FORMAT_BY_SUFFIX = {
    **dict.fromkeys((*weights.TENSOR_SUFFIXES, ".pth.tar"), "torch"),
    **dict.fromkeys((".keras", ".h5", ".hdf5", ".weights.h5"), "keras"),
    **dict.fromkeys((".pkl", ".pickle"), "pickle"),
    ".safetensors": "safetensors",
    ".pdparams": "paddle",
    ".npz": "numpy",
    ".zip": "zip",
}
_HINT_WORDS = vocabulary.TRAINED | vocabulary.LABELS | vocabulary.PROGRESS
_TRAINER_WORDS = _HINT_WORDS | vocabulary.GENERIC | vocabulary.METRIC | vocabulary.COMPONENT | {"global", "v"}
_DATA_WORDS = vocabulary.DATA | vocabulary.NEVER_WEIGHTS
_AUXILIARY_WORDS = (vocabulary.REPORTS - {"eval"}) | vocabulary.NOTES | (vocabulary.STATE - vocabulary.GENERIC)
_FULL_STATE_WORD_SETS = ({"resume"}, {"train", "state"}, {"training", "state"})
_MIN_MODEL_BYTES = 1024


@dataclass
class _FileGroup:
    """Files in one directory whose names differ only in digits."""

    file_names: list[str]
    stem: str  # Of the first file.
    suffix: str
    words: frozenset[str]
    purpose: DirectoryPurpose
    group_count: int  # How many groups the directory has.

    @property
    def file_count(self) -> int:
        """The number of files, or of groups in the directory if that is higher."""
        return max(len(self.file_names), self.group_count)

    @property
    def has_hint(self) -> bool:
        """Whether a word is usual in a checkpoint's name, such as `actor`, `best` or `epoch`."""
        return not _HINT_WORDS.isdisjoint(self.words)

    @property
    def has_known_suffix(self) -> bool:
        """Whether the name ends in a weights suffix, or in a number that replaces one."""
        return bool(self.suffix or _NUMBER_AS_SUFFIX.fullmatch(self.stem))

    @property
    def is_named_model(self) -> bool:
        """Whether the name is like `model_5.pkl`, `5.ckpt` or `train_state_5.msgpack`."""
        if self.suffix in (*weights.MODEL_SUFFIXES, ".model") or self.words & vocabulary.MODEL:
            return True
        return "state" in self.words and ("train" in self.words or self.suffix == ".msgpack")

    @property
    def is_named_data(self) -> bool:
        """Whether the path is like `latents_5.pt` or `data/5.pt`, and unlike a LoRA's `my_data_style.safetensors`."""
        is_custom_name = self.suffix == ".safetensors" and len(self.words - _DATA_WORDS - _TRAINER_WORDS) > 1
        return self.purpose == "data" or (bool(self.words & _DATA_WORDS) and not is_custom_name)


def find_candidates(context: DiscoveryContext, listing: DirectoryListing, *, is_fallback: bool = False) -> None:
    """Claim the files in `listing` that hold a model, and add them to `context`.

    `is_fallback` is for a run with no other checkpoint. Then a hint in the name is enough, with any suffix.
    """
    eligible_names = [name for name in listing.files if not name.endswith(_NON_MODEL_SUFFIXES)]
    if not eligible_names:
        return
    names_by_mask = group_by(eligible_names, names.mask_numbers)
    purpose = directory_names.classify_directory(listing.path)
    for file_names in names_by_mask.values():
        stem, suffix = weights.split_suffix(file_names[0])
        group = _FileGroup(file_names, stem, suffix, names.split_masked_words(stem), purpose, len(names_by_mask))
        if not _has_eligible_suffix(group) or not _should_probe(group):
            continue
        paths = [path for path in map(listing.join, file_names) if context.get_regular_file(path)]
        if not paths:
            continue
        classification = _classify_group(context, group, paths, is_fallback)
        if classification == "no":
            continue
        for path in paths:
            del listing.files[posixpath.basename(path)]
            candidate = add_candidate(context, path)
            is_evaluation = not group.is_named_model and _EVALUATION_PATH.search(path)
            if classification == "maybe" or is_fallback or is_evaluation:
                candidate.ambiguity = "it may not be a checkpoint"


def add_candidate(context: DiscoveryContext, path: str) -> Candidate:
    """Add the file at `path` to `context` as a model, and return its candidate."""
    save_directory, name, suffix = _parse_path(path)
    directory, file_name = posixpath.split(path)
    info = weights.get_weights_info(context, path)
    file_format = info["kind"]
    if file_format != "lightning":
        file_format = _FORMAT_BY_SUFFIX.get(suffix) or info["kind"] or "binary"
    candidate = Candidate(path, file_format, name, [path], False, save_directory, suffix)

    may_be_complete = weights.check_file(context, candidate, path)
    is_stub = context.get_size(path) <= weights.MAGIC_BYTES
    if not may_be_complete and not info["kind"] and not is_stub:
        candidate.format = "unknown"
    candidate.is_complete = may_be_complete and not is_stub and not name.has_any_word(vocabulary.UNFINISHED)
    candidate.has_state = any(words.issubset(name.words) for words in _FULL_STATE_WORD_SETS)
    candidate.best_records = info.get("bests", [])
    candidate.logged_metrics = dict(info.get("metrics", {}))
    for metric, ranked_file_name, value in info.get("ranked", ()):
        if ranked_file_name == file_name:
            candidate.logged_metrics[metric] = value

    if suffix in (".safetensors", ".bin"):  # `from_pretrained` loads these only with their index and config.
        siblings = context.get_children(directory)
        index_name = re.sub(r"-\d+-of-\d+", "", file_name) + ".index.json"
        for required_name in (index_name, "config.json", "adapter_config.json"):
            if required_name in siblings:
                candidate.dependencies.append(siblings[required_name].path)
    run_directory, directory_name = posixpath.split(save_directory)
    is_ultralytics_layout = directory_name == "weights" and "args.yaml" in context.get_children(run_directory)
    if candidate.format == "torch" and is_ultralytics_layout:
        candidate.format = "ultralytics"
        # It writes `last.pt` before the others in each epoch, so an older mtime does not make that file stale.
        candidate.is_pointer_target = file_name == "last.pt"
    return context.add_candidate(candidate)


def _has_eligible_suffix(group: _FileGroup) -> bool:
    """Return True for `latest.pyt` and `model.th.best`, and False for `model.th.1`, which is a sidecar or a shard."""
    if group.has_known_suffix:
        return True
    base_name, _, extension = group.stem.rpartition(".")
    if not base_name or group.group_count > vocabulary.MAX_FILES_WITHOUT_HINT:
        return False
    _, inner_suffix = weights.split_suffix(base_name)
    if inner_suffix and not names.split_words(extension) & (vocabulary.LABELS | vocabulary.PROGRESS):
        return False
    return group.has_hint or group.purpose == "checkpoints"


def _should_probe(group: _FileGroup) -> bool:
    is_tensor_file = group.suffix in weights.TENSOR_SUFFIXES
    if group.words & vocabulary.OPTIMIZER:
        return False
    if group.is_named_model:
        return True
    if group.is_named_data:  # `embeddings_step_100.pt` may be what was trained, and `logits_step_100.pt` is not.
        return is_tensor_file and group.has_hint and not group.words & vocabulary.NEVER_WEIGHTS
    if group.purpose == "checkpoints":
        return group.has_hint or group.file_count <= vocabulary.MAX_CHECKPOINT_FILES
    if group.file_count > vocabulary.MAX_FILES_WITHOUT_HINT:  # A thousand of `epoch_N.pt`, but not of `graph_N.pt`.
        return group.has_hint and bool(names.parse_name(group.file_names[0]).order)
    if is_tensor_file or group.has_hint or "state" in group.words:
        return True
    # `ppo_cartpole.zip` and `style-000003.pkl` have custom names, so only their bytes can identify them.
    is_custom_name = group.suffix in (".zip", ".msgpack") or bool(_PADDED_COUNTER.search(group.file_names[0]))
    return is_custom_name and not group.purpose


def _classify_group(
    context: DiscoveryContext, group: _FileGroup, paths: list[str], is_fallback: bool
) -> _Classification:
    model_flags = {info.get("model") for info in _probe_sample(context, paths)}
    if True in model_flags:
        # `model_grads_5.pt` has a model's keys, and `submission_5.zip` may be a model packaged for someone else.
        is_package = group.suffix == ".zip" and len(paths) > 1 and not group.has_hint and not group.purpose
        return "maybe" if group.words & vocabulary.NEVER_WEIGHTS or is_package else "yes"
    if False in model_flags and not group.is_named_model:  # `epoch_5.pt` is a single tensor.
        return "no"
    if is_fallback:
        return _classify_by_hint(context, group, paths)
    if group.has_known_suffix:
        return _classify_by_name(context, group, paths)
    return "no"


def _classify_by_name(context: DiscoveryContext, group: _FileGroup, paths: list[str]) -> _Classification:
    if group.is_named_data and group.suffix not in weights.MODEL_SUFFIXES:
        return "no"
    if group.file_count > vocabulary.MAX_CHECKPOINT_FILES:
        return "no"
    known_formats = {info["kind"] for info in _probe_sample(context, paths)} - {""}
    is_torch = "torch" in known_formats and group.suffix in (".bin", ".tar", "")
    if group.suffix in (*weights.GENERIC_SUFFIXES, "") and not is_torch:
        # MLflow's `params/model_1` holds one word, and Zarr's `params/100` is a chunk of an array.
        if known_formats or (_has_model_size(context, paths) and (group.words or group.suffix)):
            return _classify_generic_suffix(group, paths)
        return "no"
    if group.is_named_model or (group.has_hint and group.words <= _TRAINER_WORDS):  # `model_5.pt`, `actor_epoch_5.pt`
        return "yes"
    if group.purpose == "checkpoints":  # `checkpoints/5.pt`
        return "yes" if group.has_hint or not group.words else "maybe"
    return "maybe" if group.has_hint or group.words & vocabulary.ARCHITECTURE else "no"


def _classify_generic_suffix(group: _FileGroup, paths: list[str]) -> _Classification:
    """Classify pickles, zips and the like. Data and results use these too, so the name must be more specific."""
    if group.words & _AUXILIARY_WORDS:  # `model_scores_5.pkl`, `model_config.pkl`
        return "no"
    _, name, _ = _parse_path(paths[0])
    is_standard_name = group.words <= _TRAINER_WORDS
    if not name.order:  # `model.pkl` or `checkpoints/agent.pkl`. Ray Tune's `params.pkl` is a config.
        if not is_standard_name or group.words == {"params"} or group.suffix == ".zip":
            return "no"
        is_model = group.is_named_model or name.is_last or (group.purpose == "checkpoints" and group.has_hint)
        return "yes" if is_model else "no"
    if group.suffix == ".zip":  # Any directory may have been zipped as `model_500.zip`.
        return "maybe" if group.is_named_model else "no"
    if group.is_named_model or (is_standard_name and group.purpose == "checkpoints"):
        if name.unit or name.has_any_word(vocabulary.CHECKPOINT) or any(map(_THREE_DIGITS_IN_NAME.search, paths)):
            return "yes"
        return "maybe"  # `model_0.pkl` to `model_4.pkl` are as likely to be five folds.

    # `policy_5.pkl` and `itr_5.pkl` may be checkpoints, unlike `loss_epoch_5.pkl`, `episode_5.pkl` and `itr_5.npz`.
    if not is_standard_name or group.purpose == "reports" or group.suffix in (".npz", ".bin", ".tar"):
        return "no"
    if group.file_count > vocabulary.MAX_FILES_WITHOUT_HINT:
        return "no"
    counts_progress = name.unit and not name.has_any_word(vocabulary.METRIC | {"episode", "round"})
    return "maybe" if counts_progress or name.has_any_word(vocabulary.NETWORKS) else "no"


def _classify_by_hint(context: DiscoveryContext, group: _FileGroup, paths: list[str]) -> _Classification:
    """Accept `model_500.ubj`, `adapters.npz` or `base.msgpack` as a possible model, in a run that has no other."""
    if group.is_named_data or group.purpose == "reports" or group.words & _AUXILIARY_WORDS or group.words == {"params"}:
        return "no"
    has_model_name = group.words & vocabulary.TRAINED or group.suffix == ".msgpack"
    return "maybe" if has_model_name and _has_model_size(context, paths) else "no"


def _has_model_size(context: DiscoveryContext, paths: list[str]) -> bool:
    return any(context.get_size(path) >= _MIN_MODEL_BYTES for path in paths)


def _probe_sample(context: DiscoveryContext, paths: list[str]) -> list[WeightsInfo]:
    """Probe two files from each end of `paths`, since the newest may be partly written."""
    return [weights.get_weights_info(context, path) for path in {*paths[:2], *paths[-2:]}]


def _parse_path(path: str) -> tuple[str, names.ParsedName, str]:
    """Return the directory that `path` was saved to, its parsed name and its suffix."""
    directory, file_name = posixpath.split(path)
    stem, suffix = weights.split_suffix(file_name)
    if suffix == ".ckpt":
        directory, stem = lightning.join_split_name(directory, stem)
    return directory, names.parse_name(stem), suffix
