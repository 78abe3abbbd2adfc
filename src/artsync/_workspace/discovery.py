"""Finds the run directories below configured roots, and derives their names."""

import glob
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from artsync._destination import is_parts_folder
from artsync._errors import ArtsyncError, UsageError, translate_os_errors

_WILDCARD = re.compile(r"[*?]|\[[^\]]+\]")
_ESCAPED_WILDCARD = re.compile(r"\[([*?\[])\]")


@dataclass(frozen=True)
class RunRoot:
    """A fixed directory, and one glob pattern for each level between it and the runs."""

    directory: Path
    level_patterns: tuple[str, ...] = ("*",)

    @classmethod
    def parse(cls, text: str) -> RunRoot:
        """Parse `text`, a directory whose subdirectories are runs, or a glob pattern that matches runs."""
        text = os.path.expanduser(text)
        if os.path.isdir(text):
            return cls(Path(os.path.realpath(text)))
        segments = Path(text).parts
        if "**" in segments:
            raise UsageError(f"'{text}': with ** a run's subdirectories would be runs too. Write one * for each level.")
        literal_segments = []
        for segment in segments:
            if _WILDCARD.search(_ESCAPED_WILDCARD.sub("", segment)):
                break
            literal_segments.append(_ESCAPED_WILDCARD.sub(r"\1", segment))
        directory = Path(os.path.realpath(Path(*literal_segments)))
        return cls(directory, segments[len(literal_segments) :] or ("*",))

    @classmethod
    def from_run_path(cls, run_path: Path) -> RunRoot:
        """Create a root that matches only `run_path`."""
        return cls(run_path.parent, (glob.escape(run_path.name),))

    def __str__(self) -> str:
        return str(self.directory.joinpath(*self.level_patterns))

    def list_runs(self) -> list[Path]:
        """List the directories that match. Raises ArtsyncError if the fixed directory cannot be listed."""
        if not os.path.isdir(self.directory):
            raise ArtsyncError(
                f"The root {self.directory} is not a directory. Check its path, and that its disk is mounted."
            )
        with translate_os_errors(f"list {self.directory}"):
            os.scandir(self.directory).close()  # `glob` would treat an unreadable directory as empty.
        pattern = os.path.join(glob.escape(str(self.directory)), *self.level_patterns, "")
        return [Path(path) for path in glob.glob(pattern)]

    def find_enclosing_run(self, path: Path) -> Path | None:
        """Return the run of this root that is `path` or contains it, if there is one."""
        if not path.is_relative_to(self.directory):
            return None
        segments = path.parts[len(self.directory.parts) :][: len(self.level_patterns)]
        if len(segments) < len(self.level_patterns) or not all(
            map(fnmatchcase, segments, self.level_patterns, strict=True)
        ):
            return None
        return self.directory.joinpath(*segments)

    def get_run_name(self, run_path: Path) -> str | None:
        """Return `run_path` relative to the fixed directory, or None if it is not a run of this root."""
        if self.find_enclosing_run(run_path) != run_path:
            return None
        return run_path.relative_to(self.directory).as_posix()


def find_runs(
    roots: Iterable[RunRoot], reserved_directories: Iterable[Path] = ()
) -> tuple[list[Path], dict[RunRoot, ArtsyncError]]:
    """Return the distinct runs below `roots`, and the error for each root that could not be listed.

    `reserved_directories` hold artsync's own files, and are not searched.
    """
    reserved_paths = list(reserved_directories)
    run_paths = []
    errors_by_root = {}
    for root in roots:
        # `to = out/backup` with 'out/*/*' matches the destination's folders. `to = .` with runs/ matches real runs.
        excluded_directories = [
            directory for directory in reserved_paths if not root.directory.is_relative_to(directory)
        ]
        try:
            run_paths += [path for path in root.list_runs() if not _is_reserved_path(path, excluded_directories)]
        except ArtsyncError as error:
            errors_by_root[root] = error

    # A link such as `latest` is not a second run, so its target replaces it.
    link_paths = [path for path in run_paths if os.path.islink(path)]
    runs_by_real_path = {Path(os.path.realpath(path)): path for path in link_paths}
    for path in set(run_paths) - set(link_paths):
        runs_by_real_path[path] = path
    return sorted(runs_by_real_path.values(), key=str), errors_by_root


def _is_reserved_path(path: Path, excluded_directories: list[Path]) -> bool:
    if is_parts_folder(path.name):
        return True
    if excluded_directories and os.path.islink(path):
        path = Path(os.path.realpath(path))
    return any(path.is_relative_to(directory) for directory in excluded_directories)
