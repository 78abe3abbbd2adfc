"""Encodes a set of an archive's files as a few short metadata values, so that flagging them needs no upload.

Files are numbered in hexadecimal, in the order of their paths: `0-2,7` means the first three and the eighth.
"""

from collections.abc import Iterable, Sequence, Set
from itertools import pairwise

MAX_VALUE_LENGTH = 80
_MERGED_GAP_DIVISOR = 8  # Each attempt to shorten the encoding closes an eighth of the gaps.

type _Range = tuple[int, int]  # The first and the last index.


def encode_path_ranges(paths: Sequence[str], flagged_paths: Set[str], max_values: int) -> list[str]:
    """Encode the positions of `flagged_paths` in `paths` as at most `max_values` strings.

    If they do not fit, the narrowest gaps are flagged too. A needless flag loses no data.
    """
    ranges: list[_Range] = []
    for index, path in enumerate(paths):
        if path not in flagged_paths:
            continue
        if ranges and ranges[-1][1] == index - 1:
            ranges[-1] = (ranges[-1][0], index)
        else:
            ranges.append((index, index))
    while len(values := _format_ranges(ranges)) > max_values:
        ranges = _close_narrowest_gaps(ranges)
    return values


def decode_path_ranges(paths: Sequence[str], values: Iterable[str]) -> set[str]:
    """Return the `paths` that `values` flag. A malformed value flags every file."""
    flagged_paths: set[str] = set()
    try:
        for value in values:
            for range_text in value.split(","):
                first, _, last = range_text.partition("-")
                flagged_paths.update(paths[int(first, 16) : int(last or first, 16) + 1])
    except ValueError:
        return set(paths)
    return flagged_paths


def _close_narrowest_gaps(ranges: list[_Range]) -> list[_Range]:
    # A gap has the index of the range that follows it.
    gaps = sorted(range(1, len(ranges)), key=lambda index: ranges[index][0] - ranges[index - 1][1])
    closed_count = len(gaps) // _MERGED_GAP_DIVISOR + 1
    boundaries = [0, *sorted(gaps[closed_count:]), len(ranges)]
    return [(ranges[start][0], ranges[end - 1][1]) for start, end in pairwise(boundaries)]


def _format_ranges(ranges: list[_Range]) -> list[str]:
    values: list[str] = []
    for first, last in ranges:
        text = f"{first:x}" if first == last else f"{first:x}-{last:x}"
        if values and len(values[-1]) + len(text) < MAX_VALUE_LENGTH:
            values[-1] += f",{text}"
        else:
            values.append(text)
    return values
