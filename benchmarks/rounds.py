"""Runs a scenario with several tools for several rounds, and prints the medians."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from benchmarks.baseline import BASELINE_REVISION, create_baseline_tool
from benchmarks.results import Result, format_ratios, print_median, print_row
from benchmarks.tools import ARTSYNC_EXECUTABLE, Tool, check_installed

ROUND_COUNT = int(os.environ.get("ROUNDS", 3))
INCLUDE_PEERS = os.environ.get("PEERS") != "0"

type Rows = Iterator[tuple[str, Result]]  # The label and the result of each step of one round.
type Scenario = Callable[[Tool], Rows]


class _Trial:
    """The rounds of one scenario with one tool, and with its baseline if it has one."""

    def __init__(self, scenario: Scenario, tool: Tool, round_count: int) -> None:
        self.round_count = 1 if tool.is_slow else round_count
        self._scenario = scenario
        self._tool = tool
        self._results: dict[str, list[Result]] = defaultdict(list)
        self._baseline_tool = create_baseline_tool(tool)
        self._baseline_results: dict[str, list[Result]] = defaultdict(list)

    def run_round(self, round_index: int) -> None:
        variants = [(self._tool, self._results)]
        if self._baseline_tool:
            variants.append((self._baseline_tool, self._baseline_results))
        # The order alternates, so that neither revision always finds the caches that the other one filled.
        if round_index % 2 == 1:
            variants.reverse()
        for tool, results in variants:
            for label, result in self._scenario(tool):
                results[label].append(result)

    def print_results(self) -> None:
        for label, results in self._results.items():
            print_median(f"{self._tool.name}: {label}", results)
            if self._baseline_tool:
                baseline_results = self._baseline_results[label]
                print_median(f"    at {BASELINE_REVISION}", baseline_results)
                print_row(f"    ratio to {BASELINE_REVISION}", format_ratios(results, baseline_results))


def run_scenario(scenario: Scenario, tools: Iterable[Tool], round_count: int = 1) -> None:
    """Run `scenario` `round_count` times with each installed tool in `tools`, and print the median of each row.

    The tools alternate within each round, because the speeds of the CPU and the disk drift.
    """
    trials = []
    for tool in tools:
        if not INCLUDE_PEERS and tool.artsync_executable != ARTSYNC_EXECUTABLE:
            continue
        if check_installed(tool.name, *tool.required_programs):
            trials.append(_Trial(scenario, tool, round_count))
    for round_index in range(round_count):
        for trial in trials:
            if round_index < trial.round_count:
                trial.run_round(round_index)
            if round_index == trial.round_count - 1:
                trial.print_results()
