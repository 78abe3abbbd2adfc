"""Walks, renames and removes the directories of a local store."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from artsync._errors import translate_os_errors
from artsync._storage.base import (
    KindResolver,
    NameFilter,
    create_name_conflict_error,
    get_head_kind,
    match_none,
)
from artsync._storage.local import paths
from artsync._storage.local.catalog import LocalCatalog
from artsync._storage.local.checksums import ChecksumCache
from artsync._storage.local.temporary_files import clear_temporary_directory


class LocalFolders:
    """The Folders of `catalog`. A rename keeps the entries in `checksums` valid."""

    def __init__(self, catalog: LocalCatalog, checksums: ChecksumCache) -> None:
        self._root = catalog.root
        self._catalog = catalog
        self._checksums = checksums

    def iterate_names(self, skip_folder: NameFilter) -> Iterator[str]:
        with translate_os_errors(f"list {self._root}"):
            for name, _ in paths.walk_files(self._root, "", skip_folder):
                yield name

    def rename_folder(
        self,
        source_folder: str,
        target_folder: str,
        *,
        get_kind: KindResolver = get_head_kind,
        may_resume: bool = False,
    ) -> None:
        with translate_os_errors(f"rename {self._catalog.get_path(source_folder)}"):
            stored_name = next(paths.iterate_stored_names(self._root, source_folder), None)
            if not stored_name:
                return
            if any(paths.iterate_stored_names(self._root, target_folder)):
                raise create_name_conflict_error(target_folder, str(self._root))
            source_path = self._catalog.get_path(stored_name)
            target_path = self._catalog.get_path(paths.resolve_new_name(self._root, target_folder))
            statuses = {}
            for _, entry in paths.walk_files(source_path, "", match_none):
                statuses[Path(entry.path)] = entry.stat()
            target_path.parent.mkdir(parents=True, exist_ok=True)
            os.rename(source_path, target_path)
            for path, status in statuses.items():
                self._checksums.move_entry(path, target_path / path.relative_to(source_path), status)
        self._catalog.sync_parent_directories(target_path)
        paths.remove_empty_overflow_directories(source_path)

    def remove_empty_folder(self, folder: str, *, permanently: bool = True) -> None:
        """Remove `folder` if it contains only sidecars and abandoned temporary files."""
        if folder:
            self._remove_directories(folder)
        self._catalog.remove_leftover_files(folder)

    def _remove_directories(self, folder: str) -> None:
        with (
            translate_os_errors(f"remove {self._catalog.get_path(folder)}"),
            suppress(FileNotFoundError, NotADirectoryError),
        ):
            for stored_name in paths.iterate_stored_names(self._root, folder):
                directory = self._catalog.get_path(stored_name)
                clear_temporary_directory(directory)
                if directory.is_symlink():
                    continue
                filenames = os.listdir(directory)
                if not all(map(paths.is_sidecar, filenames)):
                    continue
                for filename in filenames:
                    (directory / filename).unlink()
                with suppress(OSError):  # Another process has just created a file in it.
                    directory.rmdir()
                paths.remove_empty_overflow_directories(directory)
