"""Finds the directories that are one checkpoint each, such as `step_100/` or `best/`. Only the outermost counts."""

import posixpath
import re
from collections import defaultdict

from artsync._checkpoints import directory_names, names, pointers, vocabulary, weights
from artsync._checkpoints.directory_names import DirectoryPurpose
from artsync._checkpoints.discovery_context import Candidate, DirectoryListing, DiscoveryContext, group_by
from artsync._checkpoints.formats import directory_contents, huggingface, orbax
from artsync._checkpoints.names import ParsedName

# The words that suggest a checkpoint, as in `step_100`, `best` and `ckpt_3`.
_HINT_WORDS = vocabulary.EPOCH | vocabulary.STEP | vocabulary.LABELS | vocabulary.CHECKPOINT
_COUNTER_WORDS = vocabulary.PROGRESS | {"global"}
# A name made only of these, such as `best_model` or `epoch_3-val_loss=0.2`, has no custom word.
_STANDARD_WORDS = _HINT_WORDS | _COUNTER_WORDS | vocabulary.MODEL | vocabulary.METRIC | vocabulary.UNFINISHED
_CONTENT_WORDS = vocabulary.GENERIC | vocabulary.COMPONENT | vocabulary.UNFINISHED | {"save"}  # `model_500`
_CHECKPOINT_WORDS = vocabulary.CHECKPOINT | {"backup"}  # These identify the contents unambiguously.
_PLURAL_WORDS = frozenset({"checkpoints", "ckpts", "snapshots", "models"})
_PADDED_NUMBER = re.compile(r"(?<![\d.])0\d{3}")
_ROUND_NUMBER = re.compile(r"[1-9]\d+0(?!\d)")
_RUN_FILE = re.compile(r"events\.out\.tfevents|/(?:\.hydra|checkpoints|ckpts|wandb)/|\.log$")
# The metric `val/loss` splits a file's name into a directory and a file: `epoch=3-val/loss=0.2.ckpt`.
_SPLIT_FILE_NAME = re.compile(r"=.*(?:val|train|valid|test|eval)$")
_MAX_INSPECTED_FILES = 100
_MIN_UNLABELED_STEP = 100  # A smaller number with no unit may be a seed or a fold.
_MAX_STARTED_SAVES = 2  # `step_300/` to `step_900/` with no model in any of them hold samples or the like.


def find_candidates(context: DiscoveryContext, listing: DirectoryListing) -> None:
    """Claim the directories in `listing` that are checkpoints, and add them to `context`."""
    if not listing.directories:
        return
    names_by_mask = group_by(listing.directories, names.mask_numbers)
    pointer_paths = [entry.path for name, entry in listing.files.items() if pointers.is_pointer_name(name)]
    pointer_target_names = set()
    for path in pointer_paths[:_MAX_INSPECTED_FILES]:
        pointer_target_names.add(posixpath.basename(pointers.read_pointer_text(context, path)))

    numbered_word_sets: set[frozenset[str]] = set()
    # Numbered names come first, since `style-state` is recognized by its `style-000001-state`.
    for masked_name in sorted(names_by_mask, key=lambda masked_name: "0" not in masked_name):
        children = names_by_mask[masked_name]
        words = names.split_words(masked_name)
        is_numbered = "0" in masked_name
        # The run itself identifies these as checkpoints, by a pointer or by numbered directories of the same name.
        is_referenced = not pointer_target_names.isdisjoint(children) if is_numbered else words in numbered_word_sets
        ambiguities = {}
        if is_referenced or _should_inspect(context, listing, masked_name, children):
            ambiguities = _classify_directories(context, listing, children, is_referenced)
        if ambiguities and is_numbered and words - _COUNTER_WORDS - vocabulary.CHECKPOINT:
            numbered_word_sets.add(words - _COUNTER_WORDS)
        for child in children:
            if child in ambiguities or directory_contents.has_checkpoint_format(context, listing.join(child)):
                candidate = add_candidate(context, listing.directories.pop(child).path)
                if candidate.format == "folder":
                    candidate.ambiguity = ambiguities.get(child, "")


def find_huggingface_candidates(context: DiscoveryContext, listing: DirectoryListing) -> None:
    """Claim the checkpoints in `listing` if it is a `Trainer`'s output. Exports and copies do not rotate with them."""
    checkpoint_names = huggingface.list_checkpoint_directories(context, listing)
    if not checkpoint_names:
        return
    for name in checkpoint_names:
        huggingface.inspect_candidate(context, add_candidate(context, listing.directories.pop(name).path))
    for name in list(listing.files):
        if huggingface.EXPORT_NAME.fullmatch(name):
            del listing.files[name]
    for name, entry in list(listing.directories.items()):
        children = context.get_children(entry.path)
        has_export = any(map(huggingface.EXPORT_NAME.fullmatch, children))
        if has_export and not any(map(huggingface.CHECKPOINT_NAME.fullmatch, children)):
            candidate = add_candidate(context, listing.directories.pop(name).path)
            candidate.format = "huggingface"
            candidate.ambiguity = "it is an exported or copied model"


def add_candidate(context: DiscoveryContext, path: str) -> Candidate:
    """Add the directory at `path` to `context` as one checkpoint, and return its candidate."""
    parent_directory, _, name = path.rpartition("/")
    candidate = Candidate(
        path, "folder", _parse_entry_name(name), context.list_files(path), False, parent_directory, "/"
    )
    if orbax.is_orbax_directory(context, path):
        orbax.inspect_candidate(context, candidate)
    else:
        directory_contents.inspect_candidate(context, candidate)
    if candidate.name.has_any_word(vocabulary.UNFINISHED):
        candidate.is_complete = False
    return context.add_candidate(candidate)


def _parse_entry_name(name: str) -> ParsedName:
    stem, _ = weights.split_suffix(name.partition(orbax.TEMPORARY_SUFFIX)[0])
    return names.parse_name(stem)


def _should_inspect(
    context: DiscoveryContext, listing: DirectoryListing, masked_name: str, children: list[str]
) -> bool:
    """Return whether `children` may be checkpoints. This fast test avoids listing the files of a data set."""
    words = names.split_words(masked_name)
    if words & _HINT_WORDS or children[0].endswith(weights.SUFFIXES):
        return True
    if "0" not in masked_name:
        return False
    if words <= _CONTENT_WORDS or words & (_COUNTER_WORDS | _CHECKPOINT_WORDS) or _PADDED_NUMBER.search(children[0]):
        return True
    file_names = context.get_children(listing.join(children[0]))
    if len(children) == 1 or len(file_names) > _MAX_INSPECTED_FILES:
        return False
    # `cats_500/model.pt` may be a step, but `cats_500/model_1.pt` is in a run.
    parsed_names = [_parse_entry_name(name) for name in file_names if name.endswith(weights.SUFFIXES)]
    has_model = any(name.has_any_word(vocabulary.TRAINED) for name in parsed_names)
    return has_model and not any(name.order for name in parsed_names)


def _classify_directories(
    context: DiscoveryContext, listing: DirectoryListing, children: list[str], is_referenced: bool
) -> dict[str, str]:
    """Return the checkpoints among `children`, whose names differ only in digits, each with its ambiguity, if any."""
    if _SPLIT_FILE_NAME.search(children[-1]):
        return {}
    name = _parse_entry_name(children[-1])
    has_suffix = children[-1].endswith(weights.SUFFIXES)  # DeepSpeed under Lightning writes a directory `last.ckpt`.
    is_standard_name = has_suffix or (name.has_any_word(_HINT_WORDS) and _STANDARD_WORDS.issuperset(name.words))
    if not (is_referenced or has_suffix or _may_name_checkpoint(name, children, is_standard_name)):
        return {}

    purpose = directory_names.classify_directory(listing.path)
    paths_by_child, has_any_model = _list_possible_checkpoints(context, listing, children, purpose)
    if not paths_by_child or any(_is_run(child, paths, is_standard_name) for child, paths in paths_by_child.items()):
        return {}
    # `step_300/config.json` is a save that has only started, if `step_200/` holds a model.
    newest_key = max((len(child), child) for child in paths_by_child)
    started_saves = [child for child in children if (len(child), child) > newest_key]
    checkpoint_names = list(paths_by_child)
    if len(started_saves) <= _MAX_STARTED_SAVES:
        checkpoint_names += started_saves
    if not has_any_model:
        return dict.fromkeys(checkpoint_names, "it may not be a checkpoint")
    if is_standard_name or is_referenced:
        return dict.fromkeys(checkpoint_names, "")

    # Steps are mostly round numbers such as `1500`, unlike the seed `42` and the job `400181`.
    has_round_numbers = any(_ROUND_NUMBER.search(child) or _PADDED_NUMBER.search(child) for child in children)
    has_step_numbers = has_round_numbers or purpose == "checkpoints"
    if _CONTENT_WORDS.issuperset(name.words) and not has_step_numbers:
        sample_paths = paths_by_child[max(paths_by_child)][:_MAX_INSPECTED_FILES]
        if any(_parse_entry_name(posixpath.basename(path)).order for path in sample_paths):
            return {}  # `42/model_1.pt` and `42/model_2.pt` are the steps of seed 42.
    is_likely_step = purpose == "checkpoints" or any(map(_has_state_file, paths_by_child.values()))
    return {child: _describe_ambiguity(child, has_step_numbers, is_likely_step) for child in checkpoint_names}


def _list_possible_checkpoints(
    context: DiscoveryContext, listing: DirectoryListing, children: list[str], purpose: DirectoryPurpose
) -> tuple[dict[str, list[str]], bool]:
    """Return the relative file paths of each of `children` that may hold a model, and whether any clearly does."""
    name = _parse_entry_name(children[-1])
    is_named_checkpoint = children[-1].endswith(weights.SUFFIXES) or name.has_any_word(_CHECKPOINT_WORDS)
    allows_raw_arrays = name.unit and purpose in ("", "checkpoints")
    has_model_by_layout: dict[frozenset[str], bool] = {}  # Thousands of similar directories are inspected once.
    paths_by_child = {}
    for child in children:
        directory = listing.join(child)
        relative_paths = [path[len(directory) :] for path in context.list_files(directory)]
        layout = frozenset(map(names.mask_numbers, relative_paths))
        if layout not in has_model_by_layout:
            has_model_by_layout[layout] = directory_contents.contains_model(
                context, directory, relative_paths, is_named_checkpoint, purpose
            )
        if has_model_by_layout[layout] or (allows_raw_arrays and directory_contents.may_contain_raw_arrays(layout)):
            paths_by_child[child] = relative_paths
    return paths_by_child, any(has_model_by_layout.values())


def _has_state_file(paths: list[str]) -> bool:
    return any(names.split_words(path) & vocabulary.STATE for path in paths[:_MAX_INSPECTED_FILES])


def _may_name_checkpoint(name: ParsedName, children: list[str], is_standard_name: bool) -> bool:
    if not name.order:
        if name.date and name.has_any_word(_CHECKPOINT_WORDS):
            return True  # `CKPT+2026-03-02`
        return is_standard_name and (name.is_best or name.is_last)
    if is_standard_name or name.unit or name.has_any_word(_CHECKPOINT_WORDS):
        return True  # `step_100`, `cats_epoch_3`, `cats_ckpt_3`
    if _PADDED_NUMBER.search(children[0]):  # `020000` or `style-000003`, but not `0001-baseline`.
        return name.pattern.count("#") == 1 and not (name.words and name.pattern.startswith("#"))
    if not _CONTENT_WORDS.issuperset(name.words):  # `cats_500` beside `cats_1000`
        return name.pattern.endswith("#") and (name.step or 0) >= _MIN_UNLABELED_STEP
    is_ensemble = "model" in name.words and not any(map(_ROUND_NUMBER.search, children))  # `model_0` to `model_4`
    return "#" in name.pattern and not is_ensemble


def _describe_ambiguity(directory_name: str, has_step_numbers: bool, is_likely_step: bool) -> str:
    """Return the reason that `directory_name` may be an entire run, or an empty string."""
    name = _parse_entry_name(directory_name)
    has_only_content_words = _CONTENT_WORDS.issuperset(name.words)
    is_step_number = has_step_numbers and (name.step or 0) >= _MIN_UNLABELED_STEP
    if has_only_content_words and not is_step_number and not _PADDED_NUMBER.search(directory_name):
        return "its number may be a seed or a fold"
    if name.has_any_word(vocabulary.CHECKPOINT | {"state"}):
        return ""
    if name.unit == "step" and not name.has_any_word(vocabulary.SETTING):
        return ""
    if is_likely_step and (has_only_content_words or name.unit):
        return ""
    return "it may be a run of its own"  # `bs32_epoch10`


def _is_run(directory_name: str, relative_paths: list[str], is_standard_name: bool) -> bool:
    """Return whether a directory holds several checkpoints. `step_100` takes more evidence than `cats_epoch_10`."""
    outer_name = _parse_entry_name(directory_name)
    has_number_or_suffix = bool(outer_name.order) or directory_name.endswith(weights.SUFFIXES)
    is_checkpoint_name = is_standard_name and has_number_or_suffix and not outer_name.has_any_word(_PLURAL_WORDS)
    is_step_number = bool(  # And so not a fold or a seed.
        outer_name.unit
        or (outer_name.step or 0) >= _MIN_UNLABELED_STEP
        or (is_checkpoint_name and _PADDED_NUMBER.search(directory_name))
    )
    segments = set()  # A directory's name keeps its trailing slash.
    for path in filter(directory_contents.may_hold_weights, relative_paths):
        segments.update(re.findall("[^/]+/?", path))

    steps_by_pattern: dict[str, set[int | None]] = defaultdict(set)
    inner_names = []
    for segment in segments:
        if not names.split_masked_words(segment) & (_HINT_WORDS | vocabulary.MODEL):
            continue
        name = _parse_entry_name(segment.rstrip("/"))
        inner_names.append(name)
        if not name.order or name.step == outer_name.step:
            continue
        # Within `step_100`, the numbers in `checkpoint_0.pt` and `checkpoint_1.pt` are ranks.
        is_named_checkpoint = name.has_any_word(vocabulary.CHECKPOINT) and (segment.endswith("/") or not is_step_number)
        has_large_number = not is_checkpoint_name and (name.step or 0) >= _MIN_UNLABELED_STEP
        is_progress = name.unit or is_named_checkpoint or has_large_number
        if is_progress and (_STANDARD_WORDS | _CONTENT_WORDS).issuperset(name.words):
            steps_by_pattern[name.pattern].add(name.step)

    # One other number may be the same save in another unit, as in `epoch_3/global_step900`.
    # A Megatron export is always called `iter_0000001/`.
    has_only_step_one = all(steps == {1} for steps in steps_by_pattern.values())
    is_export = has_only_step_one and any("/iter_0000001/" in path for path in relative_paths)
    max_inner_steps = 1 if is_checkpoint_name and (is_step_number or is_export) else 0
    if any(len(steps) > max_inner_steps for steps in steps_by_pattern.values()):
        return True
    if is_checkpoint_name:  # `epoch_50/` with `best.pt` and `last.pt` is a run of 50 epochs.
        return any(name.is_best for name in inner_names) and any(name.is_last for name in inner_names)
    for name in inner_names:
        if name.is_best or name.is_last or name.metrics or (name.unit and not outer_name.order):
            return True
    return any(map(_RUN_FILE.search, relative_paths))
