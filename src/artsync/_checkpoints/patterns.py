"""Applies the user's checkpoint patterns, such as `saves/*_{step}.dat`, which override the heuristics."""

import re
from collections.abc import Sequence

from artsync._checkpoints import assembly
from artsync._checkpoints.discovery_context import Candidate, DiscoveryContext, group_by
from artsync._checkpoints.formats import directories, files
from artsync._tree import METADATA_DIRECTORY, PAIRED_CHECKPOINTS_DIRECTORY, iterate_parents

_STEP_FIELD = "{step}"


def check_pattern(text: str) -> str:
    """Return the pattern `text` in normalized form. Raises ValueError, with the fix, if it is invalid."""
    pattern = text.strip().removeprefix("./").rstrip("/")
    literal_text = pattern.replace(_STEP_FIELD, "")
    if _STEP_FIELD not in pattern:
        problem = "has no {step}. Put that where the number is, as in saves/model_{step}.pt"
    elif pattern.startswith(("/", "~")) or {"", ".", ".."} & set(pattern.split("/")):
        problem = "is not a plain path inside the run. Start from the run's directory, as in saves/model_{step}.pt"
    elif "{" in literal_text or "}" in literal_text:
        problem = "has a field other than {step}. Write * for any other part that varies"
    elif "**" in literal_text:
        problem = "has **. Write one * for each directory, as in */saves/model_{step}.pt"
    elif _STEP_FIELD * 2 in pattern:
        problem = "has {step} twice in a row. Write it once"
    else:
        return pattern
    raise ValueError(f"'{text}' {problem}.")


def apply_patterns(context: DiscoveryContext, patterns: Sequence[str]) -> None:
    """Make one candidate of each step's matches of `patterns`, replacing those in `context` that overlap them."""
    steps_by_path = _match_patterns(context, [_compile_pattern(check_pattern(pattern)) for pattern in patterns])
    if not steps_by_path:
        return
    steps_by_component = _reconcile_candidates(context, steps_by_path)
    claimed_paths: set[str] = set()
    for component in steps_by_component:
        claimed_paths.update(component.files, [component.path])
    for path in steps_by_path.keys() - claimed_paths:
        if context.tree.entries[path].kind == "dir":
            component = directories.add_candidate(context, path)
        else:
            component = files.add_candidate(context, path)
        steps_by_component[component] = steps_by_path[path]

    components = sorted(steps_by_component, key=lambda member: (assembly.get_component_priority(member), member.path))
    for component in components:
        if not component.is_directory and component.files == component.unchecked_files:
            # The format is not recognized, but the user has declared that the file is a checkpoint.
            component.format = "binary"
            component.is_complete = context.get_size(component.path) > 0 or not component.suffix

    groups = group_by(
        components, lambda member: (member.path.startswith(PAIRED_CHECKPOINTS_DIRECTORY), steps_by_component[member])
    )
    for (is_external, step), (main_component, *other_components) in groups.items():
        main_component.name.step = step
        main_component.name.order = (step,)
        main_component.name.date = ""
        main_component.series = _STEP_FIELD + PAIRED_CHECKPOINTS_DIRECTORY if is_external else _STEP_FIELD
        main_component.ambiguity = ""
        main_component.is_declared = True
        for component in other_components:
            context.merge_component(main_component, component)


def _compile_pattern(pattern: str) -> re.Pattern[str]:
    prefix, *remaining_parts = [re.escape(part).replace(r"\*", "[^/]*?") for part in pattern.split(_STEP_FIELD)]
    step_group = r"(?P<step>\d{1,18})"
    # Next to a `*`, the step must still be a complete run of digits.
    if prefix.endswith("*?"):
        step_group = rf"(?<!\d){step_group}"
    if remaining_parts[0].startswith("["):
        step_group = rf"{step_group}(?!\d)"
    return re.compile(prefix + step_group + "(?P=step)".join(remaining_parts))


def _match_patterns(context: DiscoveryContext, patterns: list[re.Pattern[str]]) -> dict[str, int]:
    """Return the step of each outermost path that matches. The first of `patterns` takes precedence."""
    steps_by_path = {}
    for pattern in reversed(patterns):
        for path, entry in context.tree.entries.items():
            relative_path = path.removeprefix(f"{PAIRED_CHECKPOINTS_DIRECTORY}/")
            if entry.kind == "link" or relative_path.startswith(METADATA_DIRECTORY):
                continue
            if match := pattern.fullmatch(relative_path):
                steps_by_path[path] = int(match["step"])
    return {
        path: step for path, step in steps_by_path.items() if steps_by_path.keys().isdisjoint(iterate_parents(path))
    }


def _reconcile_candidates(context: DiscoveryContext, steps_by_path: dict[str, int]) -> dict[Candidate, int]:
    """Return the step of each candidate that agrees with `steps_by_path`, and delete those that conflict with it."""
    ancestor_directories: set[str] = set()
    for path in steps_by_path:
        ancestor_directories.update(iterate_parents(path))
    steps_by_candidate = {}
    for candidate in list(context.candidates.values()):
        steps = {_get_matched_step(path, steps_by_path) for path in candidate.files or [candidate.path]}
        if steps == {None}:
            continue
        # A reader knows more about its format than a pattern does, such as TensorFlow's prefix.
        are_files_matched = all(path in steps_by_path for path in candidate.files)
        is_match = candidate.path in steps_by_path or (are_files_matched and candidate.path not in ancestor_directories)
        if is_match and len(steps) == 1 and (step := steps.pop()) is not None:
            steps_by_candidate[candidate] = step
        else:
            del context.candidates[candidate.path]
    return steps_by_candidate


def _get_matched_step(path: str, steps_by_path: dict[str, int]) -> int | None:
    for enclosing_path in (path, *iterate_parents(path)):
        if enclosing_path in steps_by_path:
            return steps_by_path[enclosing_path]
    return None
