"""Finds the files that belong to a run and are stored outside its directory, such as a scheduler's logs."""

import fnmatch
import glob
import os
import re
import stat
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from artsync._tree import COLLECTED_DIRECTORY, METADATA_DIRECTORY, Entry
from artsync._workspace.scan import FileId, create_entry

_NAME_PLACEHOLDER = "{name}"


@dataclass
class ExternalFileCollector:
    """Applies [collect] rules. It lists each directory once for all runs, so create a new one for each pass."""

    # Files and directories that are never collected, under any name.
    forbidden_ids: frozenset[FileId]
    _listings: dict[Path, list[str]] = field(default_factory=dict)

    def collect_files(
        self, rule_name: str, directories: tuple[Path, ...], patterns: tuple[str, ...], run_root: Path
    ) -> dict[Entry, Path]:
        """Return the files that match `patterns` for the run at `run_root`, in the first of `directories` with any.

        Each key is an entry with its archive path, below `rule_name`. Each value is the file's path on disk.
        """
        escaped_name = glob.escape(run_root.name)
        expressions = [fnmatch.translate(pattern.replace(_NAME_PLACEHOLDER, escaped_name)) for pattern in patterns]
        match_path = re.compile(f"(?s:.*/)?(?:{'|'.join(expressions)})").match
        # A substring test rejects most paths faster than the regular expression.
        required_text = run_root.name if all(_NAME_PLACEHOLDER in pattern for pattern in patterns) else ""
        for directory in directories:
            sources = {}
            for path in self._list_files(directory):
                if required_text not in path or not match_path(path):
                    continue
                source = directory / path
                if Path(os.path.realpath(source)).is_relative_to(run_root):
                    continue
                with suppress(OSError):
                    stat_result = source.stat()
                    if stat.S_ISREG(stat_result.st_mode) and not self._is_forbidden(stat_result):
                        sources[create_entry(f"{COLLECTED_DIRECTORY}/{rule_name}/{path}", stat_result)] = source
            if sources:
                return sources
        return {}

    def _list_files(self, directory: Path) -> list[str]:
        """Return the sorted relative paths of the files below `directory`."""
        if directory not in self._listings:
            paths = []
            for parent, subdirectories, names in os.walk(directory):
                with suppress(OSError):
                    stat_result = os.stat(parent)
                    if os.path.basename(parent) == METADATA_DIRECTORY or self._is_forbidden(stat_result):
                        subdirectories.clear()
                        continue
                    paths += [Path(parent, name).relative_to(directory).as_posix() for name in names]
            self._listings[directory] = sorted(paths)
        return self._listings[directory]

    def _is_forbidden(self, stat_result: os.stat_result) -> bool:
        return (stat_result.st_dev, stat_result.st_ino) in self.forbidden_ids
