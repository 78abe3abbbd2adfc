"""Detects a loss that has become NaN or infinite and has not recovered."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from statistics import median_high

from artsync._tables.metric_names import find_held_out_split, is_loss

MIN_DIVERGED_VALUES = 2  # A single non-finite loss may be transient.


def count_trailing_non_finite_losses(values_by_metric: Mapping[str, Sequence[float]]) -> int:
    """Return the most consecutive non-finite values that any loss in `values_by_metric` ends with."""
    losses = {name: values for name, values in values_by_metric.items() if values and is_loss(name)}
    has_finite_loss = any(math.isfinite(values[-1]) for values in losses.values())
    max_count = 0
    for name, values in losses.items():
        may_be_sparse = has_finite_loss or bool(find_held_out_split(name))
        max_count = max(max_count, _count_trailing_non_finite(values, may_be_sparse))
    return max_count


def _count_trailing_non_finite(values: Sequence[float], may_be_sparse: bool) -> int:
    """Count the non-finite values at the end of `values`, at the interval at which finite ones were logged.

    Some loggers fill the rows between evaluations with NaN. If there is no interval to measure and the metric
    `may_be_sparse`, all trailing values count as such padding.
    """
    trailing_count = 0
    for value in reversed(values):
        if math.isfinite(value):
            break
        trailing_count += 1
    if not trailing_count:
        return 0
    finite_indexes = [index for index, value in enumerate(values) if math.isfinite(value)]
    if len(finite_indexes) < 2:
        return 0 if may_be_sparse else trailing_count
    logging_interval = median_high(later - earlier for earlier, later in pairwise(finite_indexes))
    return trailing_count // logging_interval
