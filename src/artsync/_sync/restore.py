"""Writes archived entries into a directory. Content that has several paths is downloaded once."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from artsync._context import Context
from artsync._disk import read_blocks
from artsync._errors import translate_os_errors
from artsync._repository.archive import Archive, FileContents
from artsync._sync.permissions import protect_directory
from artsync._tree import METADATA_DIRECTORY, Entry, iterate_parents
from artsync._workspace.scan import open_file
from artsync._zip.extract import Extractor


class RestoreFailures(NamedTuple):
    """The entries that were not restored."""

    damaged_paths: set[str]
    # The reason, by path, why the file system cannot hold an entry.
    write_errors: dict[str, str]


def restore_entries(
    context: Context,
    archive: Archive,
    root: Path,
    entries: list[Entry],
    generated_files: Mapping[str, bytes],
    read_only_directories: list[Entry],
    link_targets: Mapping[str, Path],
) -> RestoreFailures:
    """Write `entries` from `archive` into `root`, and return those that failed.

    `generated_files` has the content of the entries that are not in the archive. `read_only_directories` exist
    already, and are read-only again afterwards. `link_targets` redirects the paths at which `root` has a link.
    """
    with context.create_progress(archive.name) as report_progress, translate_os_errors(f"restore into {root}"):
        limit_mode = protect_directory(archive, root)
        entries = [limit_mode(entry) for entry in entries]
        directories = [limit_mode(entry) for entry in read_only_directories]
        files = [entry for entry in entries if entry.kind == "file" and entry.path not in generated_files]
        total_bytes = sum(entry.size for entry in files)
        restored_bytes = 0

        def count_bytes(size_bytes: int) -> None:
            nonlocal restored_bytes
            restored_bytes += size_bytes
            context.clock.check_cancelled()
            report_progress(restored_bytes, total_bytes)

        restorer = _Restorer(archive, root, link_targets, count_bytes)
        original_paths = _find_duplicates(entry for entry in files if entry.path in archive.locations)
        restorer.download(
            [entry for entry in entries if entry.path not in original_paths], generated_files, directories
        )
        directories += [entry for entry in entries if entry.kind == "dir"]
        restorer.copy([entry for entry in files if entry.path in original_paths], original_paths, directories)

    # An extraction stages its files in a metadata directory, which must not stay behind a link.
    for target in link_targets.values():
        with suppress(OSError):
            ((target if target.is_dir() else target.parent) / METADATA_DIRECTORY).rmdir()
    return restorer.failures


class _Restorer:
    """Runs one extraction for each real directory: the run's own, and the target of each followed link."""

    def __init__(
        self, archive: Archive, root: Path, link_targets: Mapping[str, Path], count_bytes: Callable[[int], None]
    ) -> None:
        self._archive = archive
        self._root = root
        self._link_targets = link_targets
        self._count_bytes = count_bytes
        self.failures = RestoreFailures(set(), {})

    def download(self, entries: list[Entry], generated_files: Mapping[str, bytes], directories: list[Entry]) -> None:
        """Write `entries` from the archive or `generated_files`, and then restore the modes of `directories`."""
        locations = self._archive.locations
        for base, group in self._group_by_base(entries).items():
            files = {
                path: entry for path, entry in group.items() if entry.kind == "file" and path not in generated_files
            }
            chunked_files = (entry for path, entry in files.items() if path in locations and locations[path].extents)
            extraction = Extractor(base, self._count_bytes, resumable_entries=chunked_files)
            with closing(self._read_archived(files, extraction)) as contents:
                self._extract(extraction, group, contents, generated_files, self._group_by_base(directories)[base])

    def copy(self, entries: list[Entry], original_paths: Mapping[str, str], directories: list[Entry]) -> None:
        """Write `entries` from the restored files at their `original_paths`, and restore the modes of `directories`."""
        for base, group in self._group_by_base(entries).items():
            failed_paths = self.failures.damaged_paths | self.failures.write_errors.keys()
            contents = self._read_restored({path: original_paths[path] for path in group}, failed_paths)
            self._extract(
                Extractor(base, self._count_bytes), group, contents, {}, self._group_by_base(directories)[base]
            )

    def _group_by_base(self, entries: list[Entry]) -> dict[Path, dict[str, Entry]]:
        """Group by real base directory. Each key is an archived path, and its entry has the path below that base."""
        groups: dict[Path, dict[str, Entry]] = defaultdict(dict)
        for entry in entries:
            link_path = self._find_link(entry.path) if self._link_targets else None
            if not link_path:
                groups[self._root][entry.path] = entry
                continue
            target = self._link_targets[link_path]
            if link_path != entry.path:
                groups[target][entry.path] = entry._replace(path=entry.path.removeprefix(f"{link_path}/"))
            elif entry.kind == "file":
                groups[target.parent][entry.path] = entry._replace(path=target.name)
        return groups

    def _find_link(self, path: str) -> str | None:
        return next((prefix for prefix in (path, *iterate_parents(path)) if prefix in self._link_targets), None)

    def _extract(
        self,
        extraction: Extractor,
        group: Mapping[str, Entry],
        contents: FileContents,
        generated_files: Mapping[str, bytes],
        directories: Mapping[str, Entry],
    ) -> None:
        members = ((group[entry.path], blocks) for entry, blocks in contents)
        generated = {group[path].path: content for path, content in generated_files.items() if path in group}
        extraction.extract_entries(members, [*group.values(), *directories.values()], generated)

        archived_paths = {entry.path: path for path, entry in group.items() if entry.path != path}
        for path in extraction.corrupt_paths:
            self.failures.damaged_paths.add(archived_paths.get(path, path))
        for path, reason in extraction.unrestorable_reasons.items():
            self.failures.write_errors[archived_paths.get(path, path)] = reason

    def _read_archived(self, files: Mapping[str, Entry], extraction: Extractor) -> FileContents:
        """A partial file is continued. If it proves wrong, as after a power cut, it is fetched from its start."""
        partial_paths = {path: entry.path for path, entry in files.items() if entry.path in extraction.resume_offsets}
        for path, local_path in partial_paths.items():
            with open(extraction.resumable_paths[local_path], "rb") as partial_file:
                remainder = self._archive.read_remainder(
                    path, read_blocks(partial_file, extraction.resume_offsets[local_path])
                )
            yield from remainder
        failed_paths = set(extraction.corrupt_paths)
        extraction.corrupt_paths = []
        paths = (path for path in files if path not in partial_paths or partial_paths[path] in failed_paths)
        yield from self._archive.read_files(paths)

    def _read_restored(self, original_paths: Mapping[str, str], failed_paths: Set[str]) -> FileContents:
        """A file whose original failed or is unreadable is downloaded."""
        archive = self._archive
        unavailable_paths = []
        for path, original_path in sorted(original_paths.items()):
            if original_path in failed_paths or not os.access(self._root / original_path, os.R_OK):
                unavailable_paths.append(path)
            else:
                yield archive.entries[path], _read_file(self._root / original_path, archive.entries[path].size)
        yield from archive.read_files(unavailable_paths)


def _read_file(path: Path, size_bytes: int) -> Iterator[bytes]:
    with open_file(path) as file:
        yield from read_blocks(file, size_bytes)


def _find_duplicates(files: Iterable[Entry]) -> dict[str, str]:
    """Map the path of each file whose content an earlier one of `files` has to that earlier path."""
    first_path_by_digest: dict[str, str] = {}
    original_paths = {}
    for entry in files:
        first_path = first_path_by_digest.setdefault(entry.digest, entry.path)
        if first_path != entry.path:
            original_paths[entry.path] = first_path
    return original_paths
