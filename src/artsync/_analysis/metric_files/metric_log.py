"""The parsed content of a metric log: one time series for each metric."""

import math
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Literal

from artsync._tables.metric_names import MAX_NAME_LENGTH, StepUnit

type LogFormat = Literal["trainer_state", "csv", "json", "mlflow", "tensorboard"]

MAX_SERIES = 1000


@dataclass
class MetricSeries:
    """One metric's values, including NaN, each with its step."""

    unit: StepUnit = ""  # If it is empty, the steps are NaN.
    steps: array[float] = field(default_factory=lambda: array("d"))
    values: array[float] = field(default_factory=lambda: array("d"))
    log_start_step: float = math.inf  # The first step of any metric in the logs that this series comes from.

    def append_point(self, step: float, value: float) -> None:
        """Append `value` at `step`."""
        self.steps.append(step)
        self.values.append(value)

    def append_points(self, steps: Iterable[float], values: Iterable[float]) -> None:
        """Append each of `values` at the corresponding one of `steps`."""
        self.steps.extend(steps)
        self.values.extend(values)

    def select_points(self, selectors: Sequence[bool]) -> MetricSeries:
        """Return a copy with only the points for which `selectors` is true."""
        steps = array("d", compress(self.steps, selectors))
        values = array("d", compress(self.values, selectors))
        return replace(self, steps=steps, values=values)

    def select_finite(self) -> MetricSeries:
        """Return the series without its NaN and infinite values."""
        if math.isfinite(sum(self.values)):
            return self
        return self.select_points(list(map(math.isfinite, self.values)))

    def concatenate_series(self, later_series: MetricSeries) -> MetricSeries:
        """Return the points of this series, followed by those of `later_series`."""
        return MetricSeries(
            unit=later_series.unit,
            steps=self.steps + later_series.steps,
            values=self.values + later_series.values,
            log_start_step=min(self.log_start_step, later_series.log_start_step),
        )

    def is_rolled_back(self) -> bool:
        """Return whether the series is repeating earlier steps, with a finite last value."""
        return self.steps[-1] < max(self.steps) and math.isfinite(self.values[-1])


@dataclass
class MetricLog:
    """The series of one file. A parser fills it in place, so that it keeps what was read before an error."""

    path: str
    format: LogFormat
    mtime_ns: int = 0
    series: dict[str, MetricSeries] = field(default_factory=dict)
    counters: dict[StepUnit, float] = field(default_factory=dict)  # The most recently parsed step and epoch.
    start_time: str = ""  # From the file's content or name, if either has one.
    is_truncated: bool = False
    warning: str = ""  # Why some of the file could not be read as it was written.

    def get_or_create_series(self, name: str, unit: StepUnit) -> MetricSeries:
        """Return the series `name`, which is created with `unit`. Beyond the limits, return one that is discarded."""
        if "\N{REPLACEMENT CHARACTER}" in name:
            self.warning = "a metric's name is not valid UTF-8, and is shown with `?`. Save the file as UTF-8"
            name = name.replace("\N{REPLACEMENT CHARACTER}", "?")
        if name not in self.series:
            if len(self.series) >= MAX_SERIES or len(name) > MAX_NAME_LENGTH:
                self.is_truncated = True
                return MetricSeries()
            self.series[name] = MetricSeries(unit)
        return self.series[name]
