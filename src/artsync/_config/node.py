"""Parses `--node`: this machine's index among those that write one run."""

import os
import re
from typing import NamedTuple

_COUNT_VARIABLES = ("NNODES", "PET_NNODES")
_SLURM_COUNT_VARIABLES = ("SLURM_STEP_NUM_NODES", "SLURM_JOB_NUM_NODES", "SLURM_NNODES")
# Each index variable with its count variables, innermost launcher first. Kubernetes sets an index and no count.
_LAUNCHER_VARIABLES = (
    ("GROUP_RANK", ("GROUP_WORLD_SIZE",)),
    ("PET_NODE_RANK", _COUNT_VARIABLES),
    ("NODE_RANK", (*_COUNT_VARIABLES, *_SLURM_COUNT_VARIABLES)),
    ("SLURM_NODEID", _SLURM_COUNT_VARIABLES),
    ("JOB_COMPLETION_INDEX", _COUNT_VARIABLES),
)


class Node(NamedTuple):
    """A zero-based node index, and the number of nodes."""

    node_index: int
    node_count: int

    def __str__(self) -> str:
        return f"{self.node_index}/{self.node_count}"


def parse_node(text: str) -> Node:
    """Parse `text`, which is `I/N`, or `auto` for the launcher's variables. Raises ValueError."""
    message = "Write I/N, with I from 0 to N-1, as in 0/2"
    if text == "auto":
        text = _read_launcher_variables()
        message = f"The launcher's variables give {text}. {message}"
    match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", text, re.ASCII)
    if not match or int(match[1]) >= int(match[2]):
        raise ValueError(message)
    return Node(int(match[1]), int(match[2]))


def _read_launcher_variables() -> str:
    """Return `I/N` from the first launcher that has set both an index and a count."""
    for index_variable, count_variables in _LAUNCHER_VARIABLES:
        node_index = os.environ.get(index_variable)
        for count_variable in count_variables:
            node_count = os.environ.get(count_variable)
            if node_index and node_count:
                return f"{node_index}/{node_count}"
    pairs = [f"{index_variable} with {count_variables[0]}" for index_variable, count_variables in _LAUNCHER_VARIABLES]
    raise ValueError(f"None of these is set: {', '.join(pairs)}. Set one pair, or write I/N")
