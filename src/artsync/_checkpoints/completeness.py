"""Checks that a step has all its files: those that its names announce, and those that the other steps have."""

import re
from collections import Counter
from collections.abc import Set
from typing import NamedTuple

from artsync._checkpoints import directory_names, latest, names, shards, vocabulary, weights
from artsync._checkpoints.discovery_context import Candidate, DiscoveryContext

_RANDOM_ID = re.compile(r"[0-9a-f-]{16,}|(?<=/d/)\w+$")
_NUMBER = re.compile(r"(?:(?<=[-=_])-)?\d+(?:\.\d+)?(?:e-\d+)?|(?<==)(?:nan|-?inf)")
_REPORT_WORDS = vocabulary.REPORTS - {"stats"}
_POSSIBLE_STATE_WORDS = frozenset({"log", "history", "metrics"})  # In a file such as `log_alpha.pt`.
_MIN_SIZE_RATIO = 0.9  # Compression and counters make sizes differ a little from step to step.
_SIZE_COMPARISON_THRESHOLD_BYTES = 1024
_MIN_COUNTED_FILE_BYTES = 256  # Smaller files hold a few numbers, whose lengths mean nothing.


class _FileRole(NamedTuple):
    """Identifies a file across steps: `("rank#.pt", 2)` is the second one whose masked path is `rank#.pt`."""

    pattern: str
    ordinal: int


type _Inventory = dict[_FileRole, int]  # The size of each file that cannot be checked, and 0 for the others.


def mark_incomplete(context: DiscoveryContext) -> dict[Candidate, str]:
    """Mark the candidates in `context` with a missing or truncated file as incomplete.

    Return those that no later checkpoint can replace, each with the reason.
    """
    candidates = list(context.candidates.values())
    node_reports = {candidate: shards.get_node_report(context.tree, candidate.files) for candidate in candidates}
    confirmed_by_nodes = []
    numbered_candidates = []
    for candidate in candidates:
        if not candidate.is_directory or candidate.components:
            candidate.is_complete &= names.has_all_shards(candidate.files)
        if node_reports[candidate].is_complete is False:
            candidate.is_complete = False
            continue
        if candidate.is_complete and node_reports[candidate].is_complete:
            confirmed_by_nodes.append(candidate)
        if candidate.name.order or candidate.name.date:
            numbered_candidates.append(candidate)

    keep_reasons: dict[Candidate, str] = {}
    for group in _group_comparable(numbered_candidates):
        # Fewer nodes write fewer shards, so only steps with the same node count are compared.
        for steps in latest.group_sorted(group, lambda step: node_reports[step].node_count).values():
            if len(steps) > 1:
                inventories = {step: _build_inventory(context, step) for step in steps}
                _compare_steps(context, inventories)
                keep_reasons |= _find_irreplaceable(inventories)

    newest_by_directory = {}
    for candidate in sorted(numbered_candidates, key=latest.get_sort_key):
        if candidate.is_complete:
            newest_by_directory[candidate.directory] = candidate
    for candidate in candidates:
        if candidate.name.is_last and not candidate.name.order and candidate.directory in newest_by_directory:
            _compare_named_last(context, candidate, newest_by_directory[candidate.directory])

    for candidate in confirmed_by_nodes:
        candidate.is_complete = True
    return keep_reasons


def _group_comparable(candidates: list[Candidate]) -> list[list[Candidate]]:
    """Group `candidates` by series. Names such as `model_3_1000`, each a series of its own, go by their mask."""
    series_sizes = Counter(candidate.series for candidate in candidates)

    def get_group_key(candidate: Candidate) -> str:
        if series_sizes[candidate.series] > 1:
            return candidate.series
        return f"{candidate.directory}//{names.mask_numbers(candidate.series)}"

    return list(latest.group_sorted(candidates, get_group_key).values())


def _compare_steps(context: DiscoveryContext, inventories: dict[Candidate, _Inventory]) -> None:
    """Mark each step in `inventories`, oldest first, as incomplete if it has less than its neighbors."""
    steps = list(inventories)
    for index, step in enumerate(steps[1:], 1):
        inventory = inventories[step]
        # Two predecessors, so that an `ema_N.pt` saved at every tenth step is not expected at the next.
        neighbor_steps = steps[max(0, index - 2) : index] + steps[index + 1 : index + 2]
        neighbors = [inventories[neighbor] for neighbor in neighbor_steps]
        expected_roles = set(neighbors[0]).intersection(*neighbors[1:])
        if step is steps[-1]:
            # Some trainers delete `optim_8.pt` once step 9 is saved, so one predecessor is enough to expect it.
            expected_roles |= {role for role in neighbors[-1] if _is_training_state(role)}
        is_smaller = all(_get_size_ratio(inventory, neighbor) < _MIN_SIZE_RATIO for neighbor in neighbors)
        is_truncated = is_smaller and not step.rank_count

        missing_roles = expected_roles - inventory.keys()
        if missing_roles:
            previous = next((earlier for earlier in reversed(steps[:index]) if earlier.is_complete), step)
            _infer_rank_count(context, step, previous)
        is_committed = step.is_committed and not steps[index - 1].components
        if not is_committed and (is_truncated or _requires_any_role(step, missing_roles)):
            step.is_complete = False


def _find_irreplaceable(inventories: dict[Candidate, _Inventory]) -> dict[Candidate, str]:
    """Return the complete steps in `inventories`, oldest first, that the later ones cannot replace, with reasons."""
    steps = [step for step in inventories if step.is_complete]
    if len(steps) < 2:
        return {}
    keep_reasons = {}
    later_roles: set[_FileRole] = set()
    for step in reversed(steps):
        if later_roles and inventories[step].keys() - later_roles:
            keep_reasons[step] = "it has something that the later ones lack"
        later_roles.update(inventories[step])

    previous, newest = steps[-2:]
    for step in steps[:-1]:
        if step.name.order and step.series == newest.series and step.name.order == newest.name.order:
            keep_reasons[step] = "it is of the newest step"
    if not newest.is_committed and _get_size_ratio(inventories[newest], inventories[previous]) < 1:
        keep_reasons[previous] = "the next one is smaller, and may be truncated"
    return keep_reasons


def _infer_rank_count(
    context: DiscoveryContext, candidate: Candidate, previous: Candidate, *, only_inside: bool = False
) -> None:
    """Set the `rank_count` of `candidate` if it has fewer shards than `previous` because fewer ranks wrote it.

    A pointer or a commit record shows that the save has ended, but not that this disk has all its files. Sizes show
    that: fewer ranks write larger shards, whereas one node's share, or a damaged save, is smaller by a shard.
    """
    if candidate.rank_count or not _has_end_of_save_record(context, candidate):
        return
    inventory = _build_inventory(context, candidate, only_inside=only_inside, all_sizes=True)
    previous_inventory = _build_inventory(context, previous, only_inside=only_inside, all_sizes=True)
    missing_shards = {}
    for role, size in previous_inventory.items():
        if role not in inventory and _FileRole(role.pattern, 1) in inventory:
            missing_shards[role] = size
    if not missing_shards:
        return
    patterns = {role.pattern for role in missing_shards}
    sizes = [size for role, size in inventory.items() if role.pattern in patterns]
    previous_bytes = sum(size for role, size in previous_inventory.items() if role.pattern in patterns)
    if 2 * abs(previous_bytes - sum(sizes)) < min(max(sizes), sum(missing_shards.values())):
        candidate.rank_count = min(role.ordinal for role in missing_shards) - 1


def _has_end_of_save_record(context: DiscoveryContext, candidate: Candidate) -> bool:
    """Return whether `candidate` has a commit record, or is the only one of its series that a pointer names."""
    targets = set()
    for pointer_path, recorded_paths in context.pointers.items():
        if recorded_paths:
            target = context.resolve_recorded_path(recorded_paths[0], pointer_path.rpartition("/")[0])
            if target and target.series == candidate.series:
                targets.add(target)
    return targets == {candidate} or any(path.endswith(("/latest", ".metadata")) for path in candidate.files)


def _requires_any_role(candidate: Candidate, roles: Set[_FileRole]) -> bool:
    """Return whether `candidate` should have one of `roles`. An earlier save may have had more ranks than it has."""
    if not candidate.rank_count:
        return bool(roles)
    for role in roles:
        if role.ordinal == 1 or (role.ordinal <= candidate.rank_count and not role.pattern.endswith(".distcp")):
            return True
    return False


def _compare_named_last(context: DiscoveryContext, named_last: Candidate, numbered: Candidate) -> None:
    """Mark `named_last` as incomplete if it has less than `numbered`. A final model may omit the optimizer.

    For example, `latest_G` is incomplete without `latest_D` if `9_G` has a `9_D`.
    """
    is_final = "final" in named_last.name.words
    if named_last.is_directory and numbered.is_directory and not named_last.is_committed:
        roles = _build_inventory(context, named_last, only_inside=True).keys()
        expected_roles = _build_inventory(context, numbered, only_inside=True).keys()
        missing_roles = expected_roles - roles
        if is_final:
            missing_roles = {role for role in missing_roles if not _is_training_state(role)}
        _infer_rank_count(context, named_last, numbered, only_inside=True)
        if roles <= expected_roles and _requires_any_role(named_last, missing_roles):
            named_last.is_complete = False

    kinds = _list_component_kinds(named_last, only_networks=is_final)
    expected_kinds = _list_component_kinds(numbered, only_networks=is_final)
    is_in_rank_directory = named_last.directory != directory_names.remove_ranks(named_last.directory)
    is_same_series = named_last.name.is_component or is_in_rank_directory or named_last.suffix == ".pdparams"
    if is_same_series and kinds[0] in expected_kinds and Counter(expected_kinds) - Counter(kinds):
        named_last.is_complete = False


def _list_component_kinds(candidate: Candidate, *, only_networks: bool) -> list[tuple[str, frozenset[str], str]]:
    """Return the directory, component words and suffix of `candidate`, and then of each of its components."""
    members = [candidate]
    for component in candidate.components:
        if not component.suffix:
            continue
        is_state = not component.has_model and component.name.has_any_word(vocabulary.STATE)
        is_separate = component.name.is_component or component.directory != candidate.directory
        if not only_networks or (is_separate and not is_state):
            members.append(component)
    return [(member.directory, vocabulary.COMPONENT & set(member.name.words), member.suffix) for member in members]


def _get_size_ratio(inventory: _Inventory, reference: _Inventory) -> float:
    """Return the size of `inventory` relative to `reference`, over the unchecked files that both have."""
    shared_roles = [role for role, size in reference.items() if size and role in inventory]
    reference_bytes = sum(reference[role] for role in shared_roles)
    if reference_bytes <= _SIZE_COMPARISON_THRESHOLD_BYTES:
        return 1
    return sum(inventory[role] or reference[role] for role in shared_roles) / reference_bytes


def _is_training_state(role: _FileRole) -> bool:
    return bool(names.split_words(role.pattern) & vocabulary.STATE)


def _build_inventory(
    context: DiscoveryContext, candidate: Candidate, *, only_inside: bool = False, all_sizes: bool = False
) -> _Inventory:
    """List the files of `candidate` by role. With `all_sizes`, the files that were checked have their sizes too.

    Paths are relative to the save directory. With `only_inside`, they are relative to the checkpoint's own directory,
    and files outside it are omitted.
    """
    prefix = f"{candidate.path}/" if only_inside else directory_names.get_save_directory(context, candidate.directory)
    inventory: _Inventory = {}
    pattern_counts: Counter[str] = Counter()
    sized_paths = set(candidate.files if all_sizes else candidate.unchecked_files)
    for path in sorted(candidate.files):
        if _is_report(path, candidate) or (only_inside and not path.startswith(prefix)):
            continue
        pattern, random_id_count = _RANDOM_ID.subn("?", path[len(prefix) :])
        pattern = _NUMBER.sub("#", pattern).replace("rank_#_#", "rank_#")  # Megatron omits a lone pipeline stage.
        if not random_id_count:
            pattern_counts[pattern] += 1
        role = _FileRole(pattern, pattern_counts[pattern])
        inventory.setdefault(role, 0)
        if path in sized_paths:
            inventory[role] += max(context.get_size(path), _MIN_COUNTED_FILE_BYTES)
    return inventory


def _is_report(path: str, candidate: Candidate) -> bool:
    """Return whether `path` is a file such as `step_100/eval_results.json`, which only some steps get."""
    relative_path = path[len(candidate.path) :] if path.startswith(f"{candidate.path}/") else ""
    report_words = names.split_masked_words(relative_path) & _REPORT_WORDS
    if path.endswith(weights.SUFFIXES):
        return bool(report_words - _POSSIBLE_STATE_WORDS)
    return bool(report_words) or path.endswith((*vocabulary.REPORT_SUFFIXES, ".jsonl", ".DS_Store"))
