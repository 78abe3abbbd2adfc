"""A run's exclude patterns: from the config, the command line and its ignore file, read as their author meant them."""

import glob
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from artsync._disk import decode_text, format_decode_error
from artsync._errors import UsageError
from artsync._tree import iterate_parents
from artsync._workspace.glob_patterns import (
    ANY_DEPTH,
    GlobPattern,
    PatternSet,
    has_wildcard,
    match_segment,
    parse_pattern,
    parse_patterns,
    split_path,
)

IGNORE_FILE = ".artsyncignore"
MAX_IGNORE_FILE_BYTES = 2**20

_FILE_SYSTEM_ROOT = Path("/")
_QUOTES = "\"'`\N{LEFT DOUBLE QUOTATION MARK}\N{RIGHT DOUBLE QUOTATION MARK}"
_QUOTES += "\N{LEFT SINGLE QUOTATION MARK}\N{RIGHT SINGLE QUOTATION MARK}"
_FOREIGN_SYNTAX = re.compile(rf"[\s,;|\\{{{_QUOTES}]")
_TRAILING_COMMENT = re.compile(r"\s(#|;|//).*")
_BRACES = re.compile(r"([^{}\s]*)\{([^{}]+)\}([^{}\s]*)")


def load_patterns(root: Path, configured: Iterable[str]) -> PatternSet:
    """Return the patterns of the run at `root`: those that are `configured`, then those of its ignore file."""
    return PatternSet(_PathResolver(root).resolve_patterns(parse_patterns((*configured, *_read_ignore_file(root)))))


def load_exclusion_predicate(root: Path, configured: Iterable[str]) -> Callable[[str], bool]:
    """Return a test of whether the patterns of the run at `root` exclude a relative file path, or a directory above it.

    `configured` is as for `load_patterns`.
    """
    patterns = load_patterns(root, configured)

    def is_excluded(path: str) -> bool:
        is_in_excluded_directory = any(patterns.is_match(parent, is_directory=True) for parent in iterate_parents(path))
        return is_in_excluded_directory or patterns.is_match(path, is_directory=False)

    return is_excluded


def is_explicitly_included(patterns: PatternSet, path: str) -> bool:
    """Return whether a negated one of `patterns` asks for the file at `path`, or for a directory above it."""
    if matches := patterns.find_matches(path, is_directory=False):
        return matches[-1].is_negated
    for parent in iterate_parents(path):
        matches = patterns.find_matches(parent, is_directory=True)
        # After `*`, the purpose of `!code/` is only to undo that exclusion.
        if matches and all(pattern.is_negated for pattern in matches):
            return any(not has_wildcard(pattern.segments[-1]) for pattern in matches)
    return False


def find_corrections(
    root: Path, patterns: PatternSet, included: Mapping[str, bool], omitted: Mapping[str, bool]
) -> dict[str, list[str]]:
    """Map the text of each of `patterns` that matches nothing to its evident reading, if that would have an effect.

    `included` and `omitted` are the paths that a scan of `root` kept and left out, each with whether it is a directory.
    """
    readings = {pattern.text: _list_evident_reading(pattern.text) for pattern in patterns.patterns}
    readings = {text: reading for text, reading in readings.items() if reading}
    if not readings:
        return {}
    resolver = _PathResolver(root)
    alternative_patterns = []
    for text, reading in readings.items():
        for pattern in resolver.resolve_patterns(parse_patterns(reading)):
            alternative_patterns.append(replace(pattern, text=text))
    alternatives = PatternSet(alternative_patterns)
    effective_texts: set[str] = set()
    for paths, is_negated in ((included, False), (omitted, True)):
        for path, is_directory in paths.items():
            matches = alternatives.find_matches(path, is_directory)
            effective_texts.update(pattern.text for pattern in matches if pattern.is_negated == is_negated)
    if effective_texts:
        for path, is_directory in (*included.items(), *omitted.items()):
            effective_texts.difference_update(pattern.text for pattern in patterns.find_matches(path, is_directory))
    return {text: reading for text, reading in readings.items() if text in effective_texts}


def apply_corrections(root: Path, patterns: PatternSet, corrections: Mapping[str, Sequence[str]]) -> PatternSet:
    """Return `patterns` of the run at `root`, with those that are in `corrections` replaced."""
    resolver = _PathResolver(root)
    corrected: list[GlobPattern] = []
    for pattern in patterns.patterns:
        if pattern.text in corrections:
            corrected += resolver.resolve_patterns(parse_patterns(corrections[pattern.text]))
        else:
            corrected.append(pattern)
    return PatternSet(corrected)


def format_correction(text: str, reading: Sequence[str]) -> str:
    """Format the error for the pattern `text`, whose evident `reading` is other patterns."""
    fix = " and ".join(map(shlex.quote, reading))
    if len(reading) > 1:
        fix += f", each with its own --exclude, between commas in `exclude`, or on its own line in {IGNORE_FILE}"
    return f"The exclude pattern `{text}` matches nothing as it is written. Write it as {fix}"


def _read_ignore_file(root: Path) -> list[str]:
    path = root / IGNORE_FILE
    if not os.path.lexists(path):
        return []
    if not os.path.isfile(path):
        raise UsageError(f"{path} is not a regular file, or is a broken link. Replace it or remove it.")
    try:
        with path.open("rb") as file:
            content = file.read(MAX_IGNORE_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
    if len(content) > MAX_IGNORE_FILE_BYTES:
        raise UsageError(f"{path} is over the limit of 1 MiB. Write patterns such as *.tmp in it, not every name.")
    try:
        text = decode_text(content)
    except UnicodeDecodeError as error:
        raise UsageError(format_decode_error(path, error)) from None
    if "\0" in text:  # As after PowerShell's `>>` has appended UTF-16 to UTF-8.
        raise UsageError(f"{path} contains NUL characters. Save it as UTF-8.")
    return text.replace("\N{BYTE ORDER MARK}", "").splitlines()


def _list_evident_reading(text: str) -> list[str]:
    """List the patterns that `text` stands for if it has another tool's separators, quotes, braces or comments."""
    if not _FOREIGN_SYNTAX.search(text):
        return []
    body = _TRAILING_COMMENT.sub("", text).strip()
    body = re.sub(r"\\(?![ #!\[])", "/", body)
    if body.startswith("[") and body.endswith("]") and body[1] in _QUOTES:
        body = body[1:-1]
    if braces := _BRACES.fullmatch(body):
        return [f"{braces[1]}{choice.strip()}{braces[3]}" for choice in braces[2].split(",")]
    items = re.findall(rf"!?[{_QUOTES}][^{_QUOTES}]+[{_QUOTES}]|(?:\\ |[^\s,;|])+", body)
    reading = [re.sub(f"[{_QUOTES}]", "", item) for item in items]
    # Without its comment, quotes or backslashes, it may still be one name that contains spaces.
    if len(reading) > 1 and not any(quote in body.strip(_QUOTES) for quote in _QUOTES):
        reading.append(body.strip(_QUOTES))
    elif len(reading) == 1 and "\\ " not in body:  # Quotes may enclose a whole list.
        reading += reading[0].replace(",", " ").split()
    return [item for item in dict.fromkeys(reading) if item != text and _is_valid_pattern(item)]


def _is_valid_pattern(text: str) -> bool:
    try:
        return parse_pattern(text) is not None
    except UsageError:
        return False


class _PathResolver:
    """Rewrites a pattern that is a path from outside the run, such as `runs/a/x` or `/data/runs/a/x`, as `/x`."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._root_names = split_path(root.as_posix())
        self._working_directory = root
        with suppress(OSError):  # It may have been deleted.
            self._working_directory = Path.cwd()
        self._parents_by_name: dict[str, list[Path]] = defaultdict(list)
        for directory in (root, *root.parents):
            if directory.parent in self._working_directory.parents:
                self._parents_by_name[split_path(directory.name)[0]].append(directory.parent)
        self._real_paths: dict[str, str] = {}
        self._listings: dict[Path, set[str] | None] = {}

    def resolve_patterns(self, patterns: Iterable[GlobPattern]) -> Iterator[GlobPattern]:
        """Yield each of `patterns`, followed by its rewritten forms unless it matches a file from the run's root."""
        for pattern in patterns:
            yield pattern
            if has_wildcard(pattern.segments[0]):
                continue
            rebased = dict.fromkeys(self._list_rebased_segments(pattern))
            rebased.pop(pattern.segments, None)
            if rebased and not self._matches_from_root(pattern):
                yield from (replace(pattern, segments=segments) for segments in rebased)

    def _matches_from_root(self, pattern: GlobPattern) -> bool:
        if ".." in pattern.segments:
            return False
        encoded_pattern = "/".join(pattern.segments).encode(errors="surrogateescape")
        return any(glob.iglob(os.fsdecode(encoded_pattern), root_dir=self._root, include_hidden=True))

    def _list_rebased_segments(self, pattern: GlobPattern) -> Iterator[tuple[str, ...]]:
        segments = pattern.segments
        literal_count = next((index for index, segment in enumerate(segments[:-1]) if has_wildcard(segment)), -1)
        literal_prefix = os.fsdecode("/".join(segments[:literal_count]).encode(errors="surrogateescape"))
        for directory in self._list_base_directories(pattern):
            if not self._may_contain(directory, segments[0]):
                continue
            path = os.path.join(directory, os.path.expanduser(literal_prefix))
            if path not in self._real_paths:
                self._real_paths[path] = os.path.realpath(path)
            real_names = split_path(self._real_paths[path].rstrip("/"))
            if remainder := self._strip_root((*map(glob.escape, real_names), *segments[literal_count:])):
                yield remainder

    def _list_base_directories(self, pattern: GlobPattern) -> list[Path]:
        """List the directories that `pattern` may start from."""
        if pattern.text.removeprefix("!").startswith("/"):
            return [_FILE_SYSTEM_ROOT]
        # A configured pattern must keep its meaning after a `cd` to a subdirectory.
        return [self._working_directory, *self._parents_by_name.get(pattern.segments[0], ())]

    def _may_contain(self, directory: Path, name: str) -> bool:
        """Return whether a path from `directory` can start with `name`. It spares a long file a lookup per pattern."""
        if directory not in self._listings:
            self._listings[directory] = None
            with suppress(OSError):
                self._listings[directory] = {split_path(child)[0] for child in os.listdir(directory)}
        names = self._listings[directory]
        return names is None or name in names or name in ("..", "~")

    def _strip_root(self, segments: tuple[str, ...]) -> tuple[str, ...]:
        """Return what follows the run's root in the absolute `segments`, or nothing if they lead elsewhere."""
        for index, name in enumerate(self._root_names):
            if index < len(segments) and segments[index] == ANY_DEPTH:
                return segments[index:]
            if index >= len(segments) or not match_segment(segments[index], name):
                return ()
        return segments[len(self._root_names) :]
