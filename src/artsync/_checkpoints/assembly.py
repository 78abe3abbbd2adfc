"""Merges the components of each step into one candidate, and keeps unrelated series apart.

A component series is one name pattern at all its steps, such as `net_g_#.pth`. A checkpoint series consists of one or
more of them: `net_g_#.pth`, `net_d_#.pth` and `#.state`.
"""

import posixpath
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import pairwise

from artsync._checkpoints import directory_names, latest, vocabulary
from artsync._checkpoints.discovery_context import Candidate, DiscoveryContext, group_by

MAX_SAVE_DURATION_NS = 600 * 10**9

type _StepKey = tuple[tuple[int, ...], str, int]  # The numbers in a name, its date, and an index among equal ones.
type _ComponentSeries = dict[_StepKey, Candidate]

_DEPENDENT_WORDS = vocabulary.SECOND_NETWORK | vocabulary.STATE
_MAX_SERIES_TRIED_PER_STEP = 8


@dataclass(eq=False)
class _CheckpointSeries:
    """The component series that are saved together."""

    component_series: list[_ComponentSeries] = field(default_factory=list)  # The main one comes first.
    steps: _ComponentSeries = field(default_factory=dict)  # The main component of each step.


def assemble_steps(context: DiscoveryContext) -> None:
    """Merge the undeclared candidates of each step in `context`, and give the steps of a checkpoint series one key."""
    components = [candidate for candidate in context.candidates.values() if not candidate.is_declared]
    all_series = [_index_by_step(series) for series in latest.group_by_series(components).values()]
    context.component_directories.update(_find_interleaved_directories(context, all_series))
    for checkpoint_series in _merge_series(context, all_series):
        first_components = [_get_first(series) for series in checkpoint_series.component_series]
        series_key = first_components[0].series
        has_main_component = not all(map(_is_dependent, first_components))
        for step in checkpoint_series.steps.values():
            step.series = series_key
            # `D_6.pt` alone is half a step, if the other steps have a `G`.
            is_orphan = has_main_component and not step.has_state and all(map(_is_dependent, (step, *step.components)))
            if is_orphan or not step.has_model:
                step.is_complete = False


def get_component_priority(component: Candidate) -> tuple[object, ...]:
    """Return a sort key for `component` that puts first the one that a trainer is given to resume from."""
    words = _get_words(component)
    return (
        not component.has_model,
        bool(words & vocabulary.SECOND_NETWORK),
        not component.has_state,
        bool(words & vocabulary.STATE) and not component.has_state,
        bool(words & (vocabulary.COMPONENT - vocabulary.MAIN_NETWORK)),
        len(component.name.family.split()),
        component.name.is_component,
        "model" not in words,
        component.series,
    )


def _merge_series(context: DiscoveryContext, all_series: list[_ComponentSeries]) -> list[_CheckpointSeries]:
    """Add each of `all_series` to the checkpoint series that it belongs to, or to a new one."""

    def get_series_priority(series: _ComponentSeries) -> tuple[object, ...]:
        return bool(_get_first(series).ambiguity), get_component_priority(_get_first(series))

    merged_series = []
    owners_by_step: dict[tuple[object, _StepKey], list[_CheckpointSeries]] = defaultdict(list)
    for series in sorted(all_series, key=get_series_priority):
        first_component = _get_first(series)
        save_directory = directory_names.get_save_directory(context, first_component.directory)
        run_key = (save_directory, first_component.name.settings)
        possible_owners: dict[_CheckpointSeries, None] = {}  # An ordered set.
        for step_key in series:
            possible_owners |= dict.fromkeys(owners_by_step[run_key, step_key][-_MAX_SERIES_TRIED_PER_STEP:])
        owner = next((other for other in possible_owners if _belongs_to(context, series, other)), None)
        if owner is None:
            owner = _CheckpointSeries()
            merged_series.append(owner)

        owner.component_series.append(series)
        for step_key, component in series.items():
            if step_key in owner.steps:
                context.merge_component(owner.steps[step_key], component)
            else:
                owner.steps[step_key] = component
                owners_by_step[run_key, step_key].append(owner)
    return merged_series


def _belongs_to(context: DiscoveryContext, series: _ComponentSeries, owner: _CheckpointSeries) -> bool:
    """Return whether `series` is part of `owner`, with which it shares a save directory, settings and a step."""
    component = _get_first(series)
    main = _get_first(owner.component_series[0])
    # A file that may be no checkpoint must not be deleted with one, unless it is named as state: `opt/step_5.pkl`.
    if component.ambiguity and not main.ambiguity and not _get_words(component) & vocabulary.STATE:
        return False
    if {component.name.unit, main.name.unit} == {"epoch", "step"}:
        return False

    is_adjacent = directory_names.remove_ranks(component.directory) == directory_names.remove_ranks(main.directory)
    is_adjacent |= {component.directory, main.directory} <= context.component_directories
    has_component_path = component.name.is_component or main.name.is_component or component.directory != main.directory
    is_named_component = is_adjacent and has_component_path
    is_same_family = component.name.family == main.name.family
    if is_same_family and (is_named_component or _is_dependent(component) or _is_dependent(main)):
        return True  # `G_5` with `D_5`, or `cats_5` with `ema/cats_5`.
    if not component.name.order:  # `latest_net_F` with `latest_net_G`
        is_labeled = component.name.has_any_word(vocabulary.LABELS)
        return is_named_component and is_labeled and _are_saved_together(series, owner.steps)
    if component.format == main.format == "lightning":
        return False  # Each of Lightning's callbacks saves the entire state.
    is_name_subset = (
        component.name.custom_words <= main.name.custom_words and component.name.identity <= main.name.identity
    )
    if is_name_subset and _is_dependent(component):
        return True  # `ema_5` with `cats_5`, but not `dogs_ema_5`.
    return _are_saved_together(series, owner.steps)


def _are_saved_together(first: _ComponentSeries, second: _ComponentSeries) -> bool:
    """Return whether two series such as `coarse_#` and `fine_#` were saved at the same steps and times."""
    shared_steps = first.keys() & second.keys()
    oldest_step = min(shared_steps)
    newest_step = max(shared_steps)
    unshared_steps = [step for step in first.keys() ^ second.keys() if step > oldest_step]
    if len(unshared_steps) > 1 or any(step < newest_step for step in unshared_steps):
        return False
    if abs(first[newest_step].mtime_ns - second[newest_step].mtime_ns) > MAX_SAVE_DURATION_NS:
        return False
    for earlier, later in ((first, second), (second, first)):
        start_ns = earlier[oldest_step].mtime_ns
        end_ns = earlier[max(earlier)].mtime_ns
        spans_several_saves = end_ns > start_ns + latest.MIN_SAVE_INTERVAL_NS
        if spans_several_saves and later[oldest_step].mtime_ns > end_ns + latest.MIN_SAVE_INTERVAL_NS:
            return False  # These are consecutive runs: `dogs_1` was written after `cats_9`.
    return True


def _find_interleaved_directories(context: DiscoveryContext, all_series: list[_ComponentSeries]) -> set[str]:
    """Return sibling directories, such as `trainer-0/` and `pipeline/`, that both get each step before the next."""
    numbered_series = [series for series in all_series if _get_first(series).name.order]
    directories = {_get_first(series).directory for series in numbered_series}
    directories = {path for path in directories if not directory_names.is_independent_directory(context, path)}
    eligible_series = [series for series in numbered_series if _get_first(series).directory in directories]

    interleaved_directories = set()
    for siblings in group_by(eligible_series, lambda series: posixpath.dirname(_get_first(series).directory)).values():
        siblings.sort(key=lambda series: (max(series), _get_first(series).path))
        for first, second in pairwise(siblings):
            directory_pair = {_get_first(first).directory, _get_first(second).directory}
            if len(directory_pair) == 2 and _are_interleaved(first, second):
                interleaved_directories |= directory_pair
    return interleaved_directories


def _are_interleaved(first: _ComponentSeries, second: _ComponentSeries) -> bool:
    if first.keys().isdisjoint(second) or not _are_saved_together(first, second):
        return False
    oldest_shared_step = min(first.keys() & second.keys())
    step_times_ns = []
    for step in sorted(first.keys() | second.keys()):
        if step >= oldest_shared_step:
            step_times_ns.append([series[step].mtime_ns for series in (first, second) if step in series])
    if len(step_times_ns) < 2:
        return False
    return all(max(earlier) + latest.MIN_SAVE_INTERVAL_NS < min(later) for earlier, later in pairwise(step_times_ns))


def _index_by_step(components: list[Candidate]) -> _ComponentSeries:
    """Key `components` by step. `e3-loss=0.2` and `e3-loss=0.1` have the same number, and still get two keys."""
    series = {}
    duplicate_counts: Counter[tuple[tuple[int, ...], str]] = Counter()
    for component in sorted(components, key=lambda member: (member.name.order, member.name.date, member.path)):
        name = component.name
        series[name.order, name.date, duplicate_counts[name.order, name.date]] = component
        duplicate_counts[name.order, name.date] += 1
    return series


def _get_first(series: _ComponentSeries) -> Candidate:
    return next(iter(series.values()))


def _get_words(component: Candidate) -> frozenset[str]:
    return directory_names.get_component_words(component.directory).union(component.name.words)


def _is_dependent(component: Candidate) -> bool:
    """Return whether `component` is useless alone, as an optimizer or a critic is."""
    return not component.has_model or bool(_get_words(component) & _DEPENDENT_WORDS)
