"""Matches paths against patterns in .gitignore syntax, in polynomial time and in either Unicode normalization form.

A pattern is matched one path segment at a time. One regular expression for a whole pattern backtracks exponentially.
"""

import fnmatch
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from artsync._errors import UsageError

ANY_DEPTH = "**"
MAX_PATTERN_LENGTH = 4096
MAX_WILDCARD_CHARACTERS = 50_000  # The total length of the segments that have to be compiled.

_WILDCARD = re.compile(r"[*?[]")
_ESCAPE_OR_NEGATED_CLASS = re.compile(r"\\(.)|\[\^", re.DOTALL)
_POSIX_CLASSES = {"digit": "0-9", "lower": "a-z", "upper": "A-Z", "alpha": "A-Za-z", "alnum": "A-Za-z0-9"}


@dataclass(frozen=True)
class GlobPattern:
    """One parsed line of a .gitignore file."""

    text: str  # As it was written.
    segments: tuple[str, ...]  # In `fnmatch` syntax, from the run's root. ANY_DEPTH is zero or more directories.
    is_negated: bool = False
    is_directory_only: bool = False


def split_path(path: str) -> tuple[str, ...]:
    """Split the POSIX `path` into segments in Unicode normalization form C."""
    # In an ASCII locale, the bytes of a UTF-8 name arrive as surrogates.
    text = path.encode(errors="surrogateescape").decode(errors="surrogateescape")
    return tuple(unicodedata.normalize("NFC", text).split("/"))


def parse_pattern(text: str) -> GlobPattern | None:
    """Parse `text`, one line of a .gitignore file. Return None for a blank line or a comment."""
    body = text.lstrip() if text.endswith("\\ ") else text.strip()
    if not body or body.startswith("#"):
        return None
    if len(body) > MAX_PATTERN_LENGTH:
        raise UsageError(f"The pattern '{body[:40]}...' is over the limit of {MAX_PATTERN_LENGTH:,} characters.")
    if body == "!" or (len(body) - len(body.rstrip("\\"))) % 2:
        raise UsageError(f"The pattern '{body}' is incomplete. Write patterns as in a .gitignore file.")
    is_negated = body.startswith("!")
    body = body.removeprefix("!")
    segments = [_convert_to_fnmatch(segment) for segment in split_path(body) if segment not in ("", ".")]
    if not segments:
        return None
    if "/" not in body.rstrip("/"):
        segments.insert(0, ANY_DEPTH)
    if segments[-1] == ANY_DEPTH:  # `data/**` matches the contents of `data`, and not `data` itself.
        segments.append("*")
    return GlobPattern(text.strip(), tuple(segments), is_negated, is_directory_only=body.endswith("/"))


def has_wildcard(segment: str) -> bool:
    """Return whether `segment` of a pattern can match more than one name."""
    return bool(_WILDCARD.search(segment))


def match_segment(segment: str, name: str) -> bool:
    """Return whether `segment` of a pattern matches `name`, one segment of a path."""
    return segment == name or (has_wildcard(segment) and fnmatch.fnmatchcase(name, segment))


class PatternSet:
    """Patterns in order of increasing precedence, indexed by their last segment."""

    def __init__(self, patterns: Iterable[GlobPattern] = ()) -> None:
        self.patterns = tuple(patterns)
        wildcards = {segment for pattern in self.patterns for segment in pattern.segments if has_wildcard(segment)}
        if sum(map(len, wildcards)) > MAX_WILDCARD_CHARACTERS:
            raise UsageError(
                f"The patterns with wildcards are over the limit of {MAX_WILDCARD_CHARACTERS:,} characters in total. "
                "Use fewer and more general ones."
            )
        self._indexes_by_name: dict[str, list[int]] = defaultdict(list)
        for index, pattern in enumerate(self.patterns):
            self._indexes_by_name[pattern.segments[-1]].append(index)
        self._wildcard_names = [
            (_compile_segment(name).match, indexes)
            for name, indexes in self._indexes_by_name.items()
            if name in wildcards
        ]

    def find_matches(self, path: str, is_directory: bool) -> list[GlobPattern]:
        """Return the patterns that match `path` itself, in order. `is_directory` is its file type."""
        if not self.patterns:
            return []
        names = split_path(path)
        indexes = set(self._indexes_by_name.get(names[-1], ()))
        for match_name, wildcard_indexes in self._wildcard_names:
            if match_name(names[-1]):
                indexes.update(wildcard_indexes)
        candidates = (self.patterns[index] for index in sorted(indexes))
        return [
            pattern
            for pattern in candidates
            if (is_directory or not pattern.is_directory_only) and _match_segments(pattern.segments[:-1], names[:-1])
        ]

    def is_match(self, path: str, is_directory: bool) -> bool:
        """Return whether the last pattern that matches `path` is not negated. `is_directory` is its file type."""
        matches = self.find_matches(path, is_directory)
        return bool(matches) and not matches[-1].is_negated


def parse_patterns(lines: Iterable[str]) -> Iterator[GlobPattern]:
    """Parse `lines`, and skip the blank ones and the comments."""
    return filter(None, map(parse_pattern, lines))


def _convert_to_fnmatch(segment: str) -> str:
    """Rewrite the backslash escapes and character classes in `segment` that `fnmatch` spells differently."""

    def convert_match(match: re.Match[str]) -> str:
        if match[1] is None:
            return "[!"
        return f"[{match[1]}]" if has_wildcard(match[1]) else match[1]

    if "[:" in segment:
        for name, characters in _POSIX_CLASSES.items():
            segment = segment.replace(f"[:{name}:]", characters)
    return _ESCAPE_OR_NEGATED_CLASS.sub(convert_match, segment)


@lru_cache(maxsize=2**14)
def _compile_segment(segment: str) -> re.Pattern[str]:
    return re.compile(fnmatch.translate(segment))  # It uses atomic groups, so `*` does not backtrack.


def _match_segments(segments: Sequence[str], names: Sequence[str]) -> bool:
    """Return whether `segments` match all of `names`. Only the last ANY_DEPTH is ever retried."""
    segment_index = 0
    name_index = 0
    retry: tuple[int, int] | None = None
    while name_index < len(names):
        segment = segments[segment_index] if segment_index < len(segments) else None
        if segment == ANY_DEPTH:
            segment_index += 1
            if segment_index == len(segments):
                return True
            retry = (segment_index, name_index)
        elif segment is not None and match_segment(segment, names[name_index]):
            segment_index += 1
            name_index += 1
        elif retry:
            retry = (retry[0], retry[1] + 1)
            segment_index, name_index = retry
        else:
            return False
    return all(segment == ANY_DEPTH for segment in segments[segment_index:])
