"""The folders of a bucket, which are only the common prefixes of its keys."""

from collections.abc import Iterator

from artsync._clock import Clock
from artsync._concurrency import map_in_parallel
from artsync._errors import ConflictError
from artsync._storage.base import (
    KindResolver,
    NameFilter,
    ObjectInfo,
    Store,
    create_name_conflict_error,
    get_head_kind,
)
from artsync._storage.s3.catalog import S3Catalog


class S3Folders:
    """The Folders of `store`. A folder is renamed one object at a time, until `clock` is stopped."""

    def __init__(self, store: Store, catalog: S3Catalog, clock: Clock) -> None:
        self._store = store
        self._catalog = catalog
        self._clock = clock

    def iterate_names(self, skip_folder: NameFilter) -> Iterator[str]:
        return self._catalog.iterate_names(skip_folder)

    def rename_folder(
        self,
        source_folder: str,
        target_folder: str,
        *,
        get_kind: KindResolver = get_head_kind,
        may_resume: bool = False,
    ) -> None:
        if not may_resume and self._catalog.find_folder_forms(target_folder):
            raise create_name_conflict_error(target_folder, self._store.display_name)
        # The stored names may use another normalization form, so the folder is removed by depth.
        source_depth = source_folder.count("/") + 1

        def move_child(info: ObjectInfo) -> None:
            relative_name = info.name.split("/", source_depth)[-1]
            try:
                self._store.rename(info, f"{target_folder}/{relative_name}")
            except ConflictError:
                if self._store.stat(info.name, kind=info.kind):  # A concurrent deletion is not an error.
                    raise

        infos = self._store.list_objects(source_folder, get_kind=get_kind)
        map_in_parallel(move_child, infos, self._clock, self._store.max_transfers)

    def remove_empty_folder(self, folder: str, *, permanently: bool = True) -> None:
        """Do nothing, since `folder` ceases to exist with its last object."""
