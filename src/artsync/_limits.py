"""The limits on the size, depth and expansion of all that is parsed, so that no file can stop a run's push."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

from artsync._disk import decode_text

# A config, together with its includes.
MAX_CONFIG_BYTES = 2**20
MAX_INCLUDES = 100
MAX_DEPTH = 50
MAX_VALUES = 100_000  # An alias, a default or an interpolation counts each time that it is used.
MAX_CHARACTERS = 8 * 2**20  # After expansion.

# A checkpoint's header, index or state file.
MAX_HEADER_BYTES = 16 * 2**20
MAX_HEADER_VALUES = 1_000_000
MAX_PICKLE_BYTES = 8 * 2**20
MAX_ZIP_DIRECTORY_BYTES = 8 * 2**20
MAX_OPERATIONS = 500_000  # Pickle opcodes, MessagePack values or protocol buffer fields, which Python code decodes.
OPERATIONS_UNIT = "decoding operations"

# All the headers, indexes or state files of one run. An operation takes at most about a microsecond.
MAX_RUN_OPERATIONS = 3_000_000
# What each file may use without counting towards that: enough for an ordinary header, plus an amount in proportion
# to its size, which costs no more than archiving it.
FILE_ALLOWANCE_OPERATIONS = 50_000
FILE_BYTES_PER_ALLOWED_OPERATION = 512

# A metrics table.
MAX_TABLE_ROWS = 1_000_000
MAX_TABLE_CELLS = 8_000_000

# One of artsync's own state files.
MAX_STATE_BYTES = 128 * 2**20
MAX_STATE_VALUES = 8_000_000

MAX_JSON_DEPTH = 2 * MAX_DEPTH  # A stored document may contain a config.

_NON_STRUCTURAL_BYTES = bytes(byte for byte in range(256) if byte not in b'"[]{},')
_DEPTH_INCREMENTS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")

log = logging.getLogger(__name__)


class LimitExceededError(ValueError):
    """The input may be valid, but is too large or too deep to parse. The message follows the file's name."""


def check_limit(count: int, limit: int, unit: str) -> None:
    """Raise LimitExceededError if `count` is above `limit`. `unit` names what was counted."""
    if count > limit:
        raise LimitExceededError(f"it exceeds the limit of {limit:,} {unit}")


@dataclass
class ExpansionCounter:
    """Counts what a parser produces. Once a limit is exceeded, every later `add` fails too."""

    value_count: int = 0
    character_count: int = 0

    def add(self, *, values: int = 1, characters: int = 0, depth: int = 0) -> None:
        """Count `values` and `characters` at the nesting level `depth`. Raises LimitExceededError."""
        self.value_count += values
        self.character_count += characters
        check_limit(depth, MAX_DEPTH, "levels")
        check_limit(self.value_count, MAX_VALUES, "values after expansion")
        check_limit(self.character_count, MAX_CHARACTERS, "characters after expansion")


@dataclass
class ParsingBudget:
    """The decoding operations that remain for the files of one run."""

    shared_operations: int = MAX_RUN_OPERATIONS
    file_operations: int = 0  # What remains of the current file's allowance.

    @contextmanager
    def meter_file(self, size_bytes: int) -> Iterator[None]:
        """Make `charge_operations` draw on the allowance of a file of `size_bytes`, and then on this budget."""
        self.file_operations = FILE_ALLOWANCE_OPERATIONS + size_bytes // FILE_BYTES_PER_ALLOWED_OPERATION
        token = _current_budget.set(self)
        try:
            yield
        finally:
            _current_budget.reset(token)


_current_budget: ContextVar[ParsingBudget | None] = ContextVar("parsing_budget", default=None)


def can_charge_operations(operation_count: int) -> bool:
    """Return whether `charge_operations` would accept `operation_count`."""
    budget = _current_budget.get()
    return budget is None or operation_count <= budget.file_operations + budget.shared_operations


def charge_operations(operation_count: int) -> None:
    """Deduct `operation_count` from the budget that meters the current file, if any. Raises LimitExceededError."""
    budget = _current_budget.get()
    if budget is None:
        return
    if not can_charge_operations(operation_count):
        raise LimitExceededError("the run's large headers together exceed the limit on parsing")
    allowed_count = min(operation_count, budget.file_operations)
    budget.file_operations -= allowed_count
    budget.shared_operations -= operation_count - allowed_count


def parse_json(
    content: bytes | str, max_values: int = MAX_STATE_VALUES, parse_float: Callable[[str], Any] | None = None
) -> Any:
    """Parse `content`, after checking its depth and that it has at most `max_values` values. Raises ValueError."""
    text = content if isinstance(content, str) else decode_text(content)
    unescaped = text.encode("ascii", "ignore").replace(b"\\\\", b"").replace(b'\\"', b"")
    punctuation = unescaped.translate(None, _NON_STRUCTURAL_BYTES).replace(b'""', b"")
    check_limit(punctuation.count(b'"') // 2, max_values, "values")
    structure = b"".join(punctuation.split(b'"')[::2])
    brackets = structure.translate(_DEPTH_INCREMENTS, b",")
    check_limit(structure.count(b",") + brackets.count(1), max_values, "values")
    check_limit(max(accumulate(memoryview(brackets).cast("b")), default=0), MAX_JSON_DEPTH, "levels")
    return json.loads(text, parse_float=parse_float)


def read_state_file(path: Path) -> Any:
    """Parse artsync's own JSON file at `path`. Raises OSError or ValueError, and warns if it exceeds a limit."""
    try:
        check_limit(path.stat().st_size, MAX_STATE_BYTES, "bytes")
        return parse_json(path.read_bytes())
    except LimitExceededError as error:
        _warn_once(f"{path} is damaged, and was not parsed: {error}.")
        raise


@lru_cache(maxsize=256)
def _warn_once(message: str) -> None:
    log.warning("%s", message)
