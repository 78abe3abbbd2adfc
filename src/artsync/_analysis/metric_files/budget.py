"""Limits the work that is spent on parsing one run's logs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from artsync._disk import decode_log
from artsync._tree import Entry, Tree

_RESERVED_BYTES_PER_FILE = 2**15
_CODE_UNIT_BYTES = 4  # A multiple of this is a code unit boundary in every Unicode encoding.


@dataclass
class ReadBudget:
    """The remaining work, in bytes of a typical log. A time limit would make summaries nondeterministic."""

    remaining_bytes: int
    is_truncated: bool = False  # Some data was skipped.

    @contextmanager
    def allocate_share(self, pending_file_count: int) -> Iterator[ReadBudget]:
        """Yield a budget for one file that leaves a reserve for `pending_file_count` others, and charge its use."""
        unreserved_bytes = self.remaining_bytes - pending_file_count * _RESERVED_BYTES_PER_FILE
        allocated_bytes = max(unreserved_bytes, self.remaining_bytes // 2, 0)
        file_budget = ReadBudget(allocated_bytes)
        yield file_budget
        self.remaining_bytes -= allocated_bytes - file_budget.remaining_bytes
        self.is_truncated |= file_budget.is_truncated


def has_fast_seek(entry: Entry) -> bool:
    """Return whether `entry` is on disk. An archived file is compressed, so seeking costs as much as reading."""
    return not entry.digest


def read_text(tree: Tree, entry: Entry, budget: ReadBudget, character_costs: Mapping[str, int]) -> str:
    """Read `entry` from `tree`, and charge `budget`. If that is too small, return only the first and last lines.

    `character_costs` gives the cost in bytes of each character that makes parsing slow.
    """
    if entry.size <= budget.remaining_bytes:
        with tree.open(entry.path) as file:
            text = decode_log(file.read(entry.size))
    else:
        # The result is partial in any case, so a fraction of the budget is enough.
        budget.is_truncated = True
        text = _read_head_and_tail(tree, entry, _align_to_code_unit(budget.remaining_bytes // 8))
    parsing_cost = sum(text.count(character) * cost for character, cost in character_costs.items())
    cost_bytes = max(len(text), parsing_cost)
    if cost_bytes > budget.remaining_bytes:
        budget.is_truncated = True
        kept_length = len(text) * budget.remaining_bytes // cost_bytes // 4  # At each end.
        text = _join_complete_lines(text[:kept_length], text[len(text) - kept_length :])
        cost_bytes = budget.remaining_bytes // 2
    budget.remaining_bytes -= cost_bytes
    return text


def _read_head_and_tail(tree: Tree, entry: Entry, length_bytes: int) -> str:
    """Read the complete lines in the first `length_bytes` of `entry` and, if it can seek, in the last."""
    tail_text = ""
    with tree.open(entry.path) as file:
        head = file.read(length_bytes)
        if has_fast_seek(entry):
            file.seek(_align_to_code_unit(entry.size - length_bytes))
            tail = file.read(length_bytes + _CODE_UNIT_BYTES - 1)
            # Only the first bytes of a file identify its encoding.
            tail_text = decode_log(head[:_CODE_UNIT_BYTES] + tail)[_CODE_UNIT_BYTES:]
    return _join_complete_lines(decode_log(head), tail_text)


def _align_to_code_unit(offset: int) -> int:
    return offset - offset % _CODE_UNIT_BYTES


def _join_complete_lines(head_text: str, tail_text: str) -> str:
    return head_text.rpartition("\n")[0] + "\n" + tail_text.partition("\n")[2]
