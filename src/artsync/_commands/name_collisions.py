"""Detects two runs with one archive name in a dry run, where the first creates no archive for the second to find."""

from dataclasses import replace
from pathlib import Path

from artsync._context import Context
from artsync._errors import RefusedError
from artsync._results import PushResult
from artsync._sync.local_run import PushOptions
from artsync._sync.writer_scope import format_name_collision_advice
from artsync._workspace.file_comparer import FileComparer
from artsync._workspace.scan import resolve_path, scan_directory
from artsync._workspace.source_reader import SourceReader


class NameCollisionChecker:
    """Remembers which directory would have created each archive."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._creator_by_name: dict[str, Path] = {}

    def check_result(self, result: PushResult, options: PushOptions) -> PushResult:
        """Return the dry run's `result` as a real push with `options` would have it, or raise its refusal."""
        if result.action != "created":
            return result
        root = resolve_path(result.run)
        creator = self._creator_by_name.setdefault(result.name, root)
        if creator == root:
            return result
        if self._have_same_files(creator, root):
            return replace(result, action="unchanged", reason=f"dry run; it is a copy of {creator}", bytes_to_send=0)
        if options.force:
            reason = f"{result.reason}; it would replace the archive of {creator}"
            return replace(result, action="updated", reason=reason)
        advice = format_name_collision_advice(self._context, options, root, creator)
        raise RefusedError(f"{result.name} would hold another run, from {creator}. {advice}")

    def _have_same_files(self, first_root: Path, second_root: Path) -> bool:
        first_scan = scan_directory(first_root, self._context.build_scan_rules())
        second_scan = scan_directory(second_root, self._context.build_scan_rules())
        first_listing = [(entry.path, entry.size, entry.target) for entry in first_scan.files]
        second_listing = [(entry.path, entry.size, entry.target) for entry in second_scan.files]
        if first_listing != second_listing:
            return False
        first_digests = FileComparer(SourceReader(first_root, first_scan.entries, {}))
        second_digests = FileComparer(SourceReader(second_root, second_scan.entries, {}))
        paths = (entry.path for entry in first_scan.files if entry.kind == "file")
        return all(first_digests.compute_digest(path) == second_digests.compute_digest(path) for path in paths)
