"""Classifies a logged name: whether it counts progress, its data split, and whether lower or higher is better."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal

type Direction = Literal["min", "max"]
type StepUnit = Literal["step", "epoch", ""]

MAX_NAME_LENGTH = 120

# Normalized names, each list in descending order of preference.
_STEP_NAMES = (
    "globalstep",
    "trainerglobalstep",
    "trainglobalstep",
    "step",
    "steps",
    "trainstep",
    "iteration",
    "iter",
    "iterations",
    "trainingiteration",
    "timetotaltimesteps",
    "totaltimesteps",
    "timesteps",
    "numupdates",
)
_EPOCH_NAMES = ("epoch", "epochs", "trainepoch", "episode", "round")
_COUNTER_NAMES: dict[StepUnit, tuple[str, ...]] = {"step": _STEP_NAMES, "epoch": _EPOCH_NAMES}

_METADATA_NAME_PATTERN = re.compile(r"(?:wall|time)?(?:time|stamp)|date|pid|index|unnamed\d*|hpmetric|")
_WORD_PATTERN = re.compile(r"[a-z]+\d*")
_CAMEL_CASE_BOUNDARY_PATTERN = re.compile(r"(?<=[a-z]{2})(?=[A-Z][a-z])")
_MINIMIZED_WORD_PATTERN = re.compile(
    r"\w*loss(?:es)?\d*|err(?:ors?)?\d*|perplexity|ppl|[rn]?mse|mae|mape|[wc]er|fid|nll|epe|bp[bcd]|lpips"
)
_MAXIMIZED_WORD_PATTERN = re.compile(
    r"(?:acc|accuracy|map|ap|recall|precision|ndcg|rouge|bleu|top)\d*|rouge[a-z]+|f1|auc|auroc|auprc|m?iou|dice|psnr|"
    r"ssim|rewards?|rew|returns?|fitness|mrr|r2|[am]acc"
)
# With one of these, as in `loss_weight`, the other words do not determine the direction.
_AMBIGUOUS_WORDS = frozenset(
    {"weight", "scale", "coef", "std", "time", "runtime", "count", "num", "len", "gap", "neg", "negative"}
)
_SPLITS_BY_WORD = dict.fromkeys(("val", "valid", "validation", "eval", "evaluation", "dev"), "val") | {"test": "test"}
_DIAGNOSTIC_NAME_PATTERN = re.compile(
    r"(?i)runtime|per_sec|sec$|flos|time|memory|tokens|norm|(?<![a-z])lr|learning.rate"
)


@lru_cache(maxsize=4096)
def normalize_metric_name(name: str) -> str:
    """Normalize `name`, so that `val/loss`, `val-loss` and `Val_Loss` are equal."""
    return re.sub(r"[\W_]", "", name.lower())


@lru_cache(maxsize=4096)
def is_counter(name: str) -> bool:
    """Return whether `name` counts steps or epochs."""
    normalized_name = normalize_metric_name(name)
    return normalized_name in _STEP_NAMES or normalized_name in _EPOCH_NAMES


def find_counters(names: Iterable[str]) -> dict[StepUnit, str]:
    """Return the preferred counter among `names` for each unit that has one, with steps before epochs."""
    original_names = {normalize_metric_name(name): name for name in names if is_counter(name)}
    counters = {}
    for unit, known_names in _COUNTER_NAMES.items():
        for known_name in known_names:
            if known_name in original_names:
                counters[unit] = original_names[known_name]
                break
    return counters


def is_metric(name: str) -> bool:
    """Return whether `name` is a measurement, as opposed to a counter, a setting or a logger's metadata."""
    if name.startswith(("_", "config/")) or is_counter(name):
        return False
    return not _METADATA_NAME_PATTERN.fullmatch(normalize_metric_name(name))


def infer_direction(name: str) -> Direction | None:
    """Return whether the metric `name` is minimized or maximized, or None if the name is ambiguous."""
    words = _split_words(name)
    if _AMBIGUOUS_WORDS.intersection(words):
        return None
    if words and _MINIMIZED_WORD_PATTERN.fullmatch(words[-1]):  # In `dice_loss`, the first word is only a qualifier.
        return "min"
    is_minimized = any(map(_MINIMIZED_WORD_PATTERN.fullmatch, words))
    is_maximized = any(map(_MAXIMIZED_WORD_PATTERN.fullmatch, words))
    if is_minimized == is_maximized:
        return None
    return "min" if is_minimized else "max"


def is_loss(name: str) -> bool:
    """Return whether the metric `name` is a loss."""
    return infer_direction(name) == "min" and any("loss" in word or word == "nll" for word in _split_words(name))


def find_held_out_split(name: str) -> str:
    """Return the last word of the metric name or path `name` that denotes held-out data, or an empty string."""
    for word in reversed(_split_words(name)):
        if word in _SPLITS_BY_WORD:
            return word
    return ""


def is_same_split(first_word: str, second_word: str) -> bool:
    """Return whether `first_word` and `second_word` denote the same data split, as `val` and `eval` do."""
    return _SPLITS_BY_WORD.get(first_word) == _SPLITS_BY_WORD.get(second_word)


def get_priority_key(name: str) -> tuple[bool, bool, bool, int, str]:
    """Return a sort key for `name` that puts results on held-out data first, and speeds and learning rates last."""
    is_result = infer_direction(name) is not None
    is_diagnostic = not is_result and bool(_DIAGNOSTIC_NAME_PATTERN.search(name))
    return is_diagnostic, not find_held_out_split(name), not is_result, len(_split_words(name)), name


def _split_words(name: str) -> list[str]:
    return _WORD_PATTERN.findall(_CAMEL_CASE_BOUNDARY_PATTERN.sub(" ", name).lower())
