"""Attaches sidecars: files that hold no model but are saved with one, such as an optimizer or a replay buffer."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator

from artsync._checkpoints import directory_names, latest, names, vocabulary, weights
from artsync._checkpoints.discovery_context import Candidate, DirectoryListing, DiscoveryContext
from artsync._checkpoints.names import ParsedName

NON_STATE_WORDS = vocabulary.REPORTS | vocabulary.UNFINISHED

_DIGITS = re.compile(r"\d+")
_UNFINISHED_MARKER = re.compile(r"[-_.](?:unfinished|incomplete)$")
# `data_5000.pt` is the position of the data loader. `data_5.pt` may be a shard of the data.
_LOADER_POSITION_WORDS = frozenset({"data", "dataset"})
_MIN_LOADER_POSITION_STEP = 100
_SIDECAR_SUFFIXES = (".json", ".yaml", ".yml", ".toml", *weights.SUFFIXES, *weights.STATE_SUFFIXES)
_IGNORED_SUFFIXES = (*vocabulary.REPORT_SUFFIXES, ".py", ".sh")
_MAX_OWNERS = 64
_MAX_UNMATCHED_FILES = 64


class _CandidateIndex:
    """The candidates in one save directory, by the stem or the step that a sidecar may share with them."""

    def __init__(self, candidates: list[Candidate]) -> None:
        self.by_stem: dict[str, Candidate] = {}
        self._by_order: dict[tuple[int, ...], list[Candidate]] = defaultdict(list)
        self._numbers: set[int] = set()
        for candidate in candidates:
            for order in {candidate.name.order, _get_step_order(candidate.name)}:
                self._by_order[order].append(candidate)
            for component in (candidate, *candidate.components):
                stem_path, _ = weights.split_suffix(component.path)
                self.by_stem[stem_path] = candidate
                self.by_stem[component.path] = candidate
                self._numbers |= _extract_numbers(posixpath.basename(component.path))

    def match_steps(self, file_names: list[str]) -> tuple[list[str], bool]:
        """Return the `file_names` with a checkpoint's number or none, and whether they are written at no other step.

        A replay buffer's `buffer_1` to `buffer_900` include `buffer_500`, which is not the state of step 500.
        """
        numbers_by_name = {name: max(_extract_numbers(name), default=None) for name in file_names}
        matched_names = [name for name, number in numbers_by_name.items() if number is None or number in self._numbers]
        first_number = min((numbers_by_name[name] or 0 for name in matched_names), default=0)
        later_numbers = {number for number in numbers_by_name.values() if number and number > first_number}
        has_few_other_files = len(file_names) < 2 * len(matched_names) + _MAX_UNMATCHED_FILES
        return matched_names, has_few_other_files and len(later_numbers - self._numbers) <= 1

    def find_owner_by_stem(self, path: str) -> Candidate | None:
        """Return the candidate whose name `path` extends with suffixes, as `9.pdopt` and `model.npz.yml` do."""
        while True:
            path, suffix = posixpath.splitext(path)
            if not suffix:
                return None
            # A number may follow a suffix, as the rank in `model.th.1`. After a stem, as in `model.500`, it is a step.
            if path in self.by_stem and (path.endswith(weights.SUFFIXES) or not suffix[1:2].isdigit()):
                return self.by_stem[path]

    def find_owners_by_step(self, name: ParsedName, directory: str) -> list[Candidate]:
        """Return the best matches for the sidecar `name` in `directory`.

        That is `cats_5.pt` for `cats_optim_5.pt`, and both ranks for `meta_5.json`.
        """
        candidates = self._by_order.get(name.order) or self._by_order.get(_get_step_order(name), [])
        scores = {}
        for candidate in candidates[:_MAX_OWNERS]:
            if _may_own_sidecar(candidate, name, directory):
                is_same_family = candidate.name.family == name.family
                shared_word_count = len(set(candidate.name.words) & set(name.words))
                scores[candidate] = (is_same_family, shared_word_count, candidate.directory == directory)
        max_score = max(scores.values(), default=None)
        return [candidate for candidate, score in scores.items() if score == max_score]


def attach_sidecars(context: DiscoveryContext, unclaimed_listings: dict[str, list[DirectoryListing]]) -> None:
    """Give each candidate in `context` its step's sidecars: `9.pdopt` by its stem, `optim_9.pt` by its number.

    `unclaimed_listings` has the files that no reader claimed, by save directory.
    """
    undeclared = [candidate for candidate in context.candidates.values() if not candidate.is_declared]
    groups = latest.group_sorted(undeclared, lambda owner: directory_names.get_save_directory(context, owner.directory))
    for save_directory, candidates in groups.items():
        index = _CandidateIndex(candidates)
        names_by_mask: dict[tuple[str, str], list[str]] = defaultdict(list)
        for directory, file_name in list_unclaimed_files(context, unclaimed_listings.get(save_directory, [])):
            if not _attach_by_stem(context, index, posixpath.join(directory, file_name)):
                names_by_mask[directory, names.mask_numbers(file_name)].append(file_name)
        for (directory, _), file_names in names_by_mask.items():
            matched_names, is_only_at_steps = index.match_steps(file_names)
            for file_name in matched_names:
                path = posixpath.join(directory, file_name)
                _attach_by_step(context, index, path, is_only_at_steps, len(matched_names))


def list_unclaimed_files(context: DiscoveryContext, listings: list[DirectoryListing]) -> Iterator[tuple[str, str]]:
    """Yield the directory and name of each file in `listings` that a trainer may load, and that no candidate has."""
    for listing in listings:
        is_dataset = len(listing.files) > vocabulary.MAX_CHECKPOINT_FILES
        for file_name, entry in listing.files.items():
            if is_dataset and "optim" not in file_name:
                continue
            may_be_loaded = entry.kind == "file" and not file_name.endswith(_IGNORED_SUFFIXES)
            if may_be_loaded and not context.get_candidate(entry.path):
                yield listing.path, file_name


def _may_own_sidecar(candidate: Candidate, name: ParsedName, directory: str) -> bool:
    owner_name = candidate.name
    labels = name.identity & vocabulary.LABELS
    if not name.identity <= owner_name.identity or labels != owner_name.identity & vocabulary.LABELS:
        return False
    if name.unit and owner_name.unit and name.unit != owner_name.unit:
        return False
    if not name.order and not labels and (owner_name.family != name.family or candidate.directory != directory):
        return False
    return name.custom_words <= owner_name.custom_words or owner_name.custom_words <= name.custom_words


def _attach_by_stem(context: DiscoveryContext, index: _CandidateIndex, path: str) -> bool:
    """Attach the file at `path` to the candidate whose name it extends. Return whether there is such a candidate."""
    # NeMo writes `step=5-unfinished` before `step=5.ckpt`, and removes it afterwards.
    marker = _UNFINISHED_MARKER.search(path)
    if marker and (owner := index.by_stem.get(path[: marker.start()])):
        owner.is_complete = False
        _add_sidecar(context, owner, path)
        return True

    owner = index.find_owner_by_stem(path)
    if owner is None:
        return False
    added_words = names.split_words(posixpath.basename(path)) - set(owner.name.words)
    if added_words & NON_STATE_WORDS:
        return True  # A file such as `model_5.pt.tmp` belongs to no checkpoint.
    if not path.endswith(_SIDECAR_SUFFIXES) and weights.get_weights_info(context, path) == weights.TEXT_FILE_INFO:
        owner.dependencies.append(path)  # `500.hyps` holds the translations of `500.ckpt`, and must outlive it.
    else:
        _add_sidecar(context, owner, path)
    return True


def _attach_by_step(
    context: DiscoveryContext, index: _CandidateIndex, path: str, is_only_at_steps: bool, matched_count: int
) -> None:
    """Attach the file at `path`, one of `matched_count` with its name pattern, to the candidates of its step."""
    directory, file_name = posixpath.split(path)
    words = names.split_words(file_name)
    step = max(_extract_numbers(file_name), default=None)
    # `buffer/transitions_500.pkl` holds only the data since the previous save, so a later step cannot replace it.
    if not names.split_words(directory_names.remove_ranks(file_name)) & (vocabulary.DATA - _LOADER_POSITION_WORDS):
        words |= directory_names.get_component_words(directory)
    is_state = file_name.endswith(weights.STATE_SUFFIXES) or _has_state_words(words, step)
    is_binary = step is not None and not file_name.endswith(weights.TEXT_SUFFIXES) and not words & vocabulary.DATA
    if words & NON_STATE_WORDS or not (is_state or is_binary):
        return

    is_in_checkpoint_directory = (
        directory_names.classify_directory(directory) == "checkpoints" or directory in context.component_directories
    )
    is_weights_series = matched_count > 1 and file_name.endswith(weights.SUFFIXES)
    is_part_of_save = (is_in_checkpoint_directory or is_weights_series) and not words & vocabulary.METRIC
    owners = index.find_owners_by_step(names.parse_name(_get_stem(file_name)), directory)
    if len(owners) == 1 and is_only_at_steps and (is_state or is_part_of_save):
        _add_sidecar(context, owners[0], path)
    else:
        for owner in owners:
            owner.dependencies.append(path)  # A file such as `vars_5.npy` is pulled with them, and never cleaned.


def _has_state_words(words: frozenset[str], step: int | None) -> bool:
    if words & vocabulary.STATE:
        return True
    if step is None:
        return bool(words & vocabulary.LABELS and words & vocabulary.NOTES)
    return bool(words & vocabulary.NOTES or (words & _LOADER_POSITION_WORDS and step >= _MIN_LOADER_POSITION_STEP))


def _add_sidecar(context: DiscoveryContext, owner: Candidate, path: str) -> None:
    directory, file_name = posixpath.split(path)
    _, suffix = weights.split_suffix(file_name)
    sidecar = Candidate(
        path, "", names.parse_name(_get_stem(file_name)), [path], True, directory, suffix, has_model=False
    )
    sidecar.is_complete = weights.check_file(context, sidecar, path)
    context.merge_component(owner, context.add_candidate(sidecar))


def _get_stem(file_name: str) -> str:
    stem, suffix = weights.split_suffix(file_name)
    return stem if suffix else re.sub(r"\.[a-z]+$", "", file_name)


def _get_step_order(name: ParsedName) -> tuple[int, ...]:
    """Return the `order` of a name that has the step of `name` and no other number."""
    return (name.step or 0,) if name.order else ()


def _extract_numbers(text: str) -> set[int]:
    return set(map(int, _DIGITS.findall(text)))
