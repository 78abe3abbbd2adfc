"""Detects whether CSV rows or JSON records are a time series, or results for classes, folds or samples."""

import re
from collections.abc import Mapping, Sequence

from artsync._tables.metric_names import find_counters, infer_direction, is_metric, normalize_metric_name

METRIC_NAME_COLUMNS = ("metric", "tag", "name", "key", "metricname")
SPLIT_COLUMNS = ("mode", "split", "phase")
SAMPLE_COLUMN_PATTERN = re.compile(
    r"(?i)(?:.*[ _])?(?:id|idx|image|img|file|filename|path|text|label|prediction|prompt|question)"
)

_HELD_OUT_SPLITS = ("val", "valid", "validation", "eval", "test")
_DURATION_COLUMNS = ("epochs", "steps", "iterations")  # If their values repeat, they may be a setting of a sweep.
_CATEGORY_COLUMN_PATTERN = re.compile(
    r"(?:class|category|label|model|method|fold|seed|task|dataset|trial|subject)(?:name|id)?"
)
_PROGRESS_COLUMN_PATTERN = re.compile(
    r"(?i)step|iter|epoch|episode|update|generation|batch(?!.?size)|elapsed|^itr?$|^ep$"
)


def is_time_series(columns: Mapping[str, Sequence[str]]) -> bool:
    """Return whether the rows of `columns` are successive steps. Other rows are unordered, so none is the last."""
    varying_names = [name for name, cells in columns.items() if len(set(cells) - {""}) > 1]
    has_categories = any(_CATEGORY_COLUMN_PATTERN.fullmatch(normalize_metric_name(name)) for name in varying_names)
    if counter_name := next(iter(find_counters(columns).values()), ""):
        counter_cells = columns[counter_name]
        if len(set(counter_cells)) == len(counter_cells):
            return True
        if normalize_metric_name(counter_name) not in _DURATION_COLUMNS:
            return not has_categories
    first_name = next(iter(columns), "")
    if has_categories or any(map(SAMPLE_COLUMN_PATTERN.fullmatch, [first_name, *varying_names])):
        return False
    if "value" in map(normalize_metric_name, columns):
        return True
    # The first varying column identifies the rows. Pandas writes its index as a column with no name.
    for name in varying_names:
        if is_metric(name) and name not in SPLIT_COLUMNS:
            return bool(infer_direction(name) or _PROGRESS_COLUMN_PATTERN.search(name))
        if not name and not all(map(str.isdecimal, columns[name])):
            return False
    return True


def get_split_prefix(split: object) -> str:
    """Return the prefix of the metric names in a row whose split column is `split`. Training data has none."""
    return f"{split}/" if split in _HELD_OUT_SPLITS else ""
