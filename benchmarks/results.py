"""The results of a benchmark, and how they are printed."""

from collections import Counter
from dataclasses import dataclass


@dataclass(frozen=True)
class Measurement:
    """The cost of one process."""

    seconds: float
    peak_mib: float
    cpu_seconds: float
    traffic: Counter[str]  # "bytes_up", "bytes_down" and, for Drive, "requests".
    link_mbps: float  # Megabytes a second, or 0 if the link is not shaped.

    @property
    def megabytes(self) -> float:
        """The traffic in both directions."""
        return (self.traffic["bytes_up"] + self.traffic["bytes_down"]) / 1e6

    @property
    def metrics(self) -> dict[str, float]:
        """The figures by name, as in `Summary.metrics`."""
        return {"time": self.seconds, "CPU": self.cpu_seconds, "traffic": self.megabytes, "memory": self.peak_mib}

    def __str__(self) -> str:
        text = f"{self.seconds:6.2f} s {self.cpu_seconds:5.1f} CPU s {self.megabytes:9.3f} MB {self.peak_mib:4.0f} MiB"
        if "requests" in self.traffic:
            text += f" {self.traffic['requests']:5} requests"
        if self.link_mbps:
            utilization = self.megabytes / self.link_mbps / self.seconds
            text += f", link busy {utilization:.1%}"
        return text


@dataclass(frozen=True)
class Summary:
    """A result that is derived from measurements, or is not the cost of one process."""

    text: str
    metrics: dict[str, float]  # The figures in `text` by name. The first one orders the rounds.

    def __str__(self) -> str:
        return self.text


type Result = Measurement | Summary


def select_median(results: list[Result]) -> Result:
    """Return the round in `results` whose first metric is the median."""
    ordered = sorted(results, key=lambda result: next(iter(result.metrics.values())))
    return ordered[len(ordered) // 2]


def format_ratios(results: list[Result], baseline_results: list[Result]) -> str:
    """Format each metric of the median of `results` as a multiple of that of `baseline_results`."""
    baseline_metrics = select_median(baseline_results).metrics
    ratios = []
    for name, value in select_median(results).metrics.items():
        baseline_value = baseline_metrics[name]
        if baseline_value:
            ratios.append(f"{name} {value / baseline_value:.2f}x")
        elif value:
            ratios.append(f"{name} up from 0")
    return ", ".join(ratios)


def print_row(label: str, text: str) -> None:
    """Print `label` and `text` in two columns."""
    print(f"  {label:52} {text}", flush=True)


def print_median(label: str, results: list[Result]) -> None:
    """Print the median of `results` under `label`, with the range of their times if there are several."""
    text = str(select_median(results))
    durations = [result.metrics["time"] for result in results if "time" in result.metrics]
    if len(durations) > 1:
        text += f" ({min(durations):.2f} to {max(durations):.2f} s)"
    print_row(label, text)
