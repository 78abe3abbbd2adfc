"""Generates RESTORE.txt: the instructions in a head for restoring the run with `unzip` alone, as a shell script."""

import re
import shlex
import time
from collections.abc import Iterator, Mapping, Sequence, Set

from artsync._destination import escape_surrogates
from artsync._repository.part_index import Part
from artsync._tree import METADATA_DIRECTORY, Entry, iterate_parents
from artsync._zip.headers import MAX_UINT32
from artsync._zip.manifest import VERSION_GUARD_MEMBER, FileLocation

RESTORE_SCRIPT_PATH = f"{METADATA_DIRECTORY}/RESTORE.txt"
_INTRODUCTION = """\
# This zip is the head of a run that artsync stored in parts. It holds only the small files.
# `artsync pull` restores the whole run. To do without artsync, download the head and the folder
# whose name ends in .parts-{key} into one directory, and run these lines there, in this order.
# If the head has been renamed, use its present name.
"""
_CHUNKED_FILES_PREAMBLE = (
    "# A large file is made of ranges: the number of an unpacked member, a first byte, and a length.",
    'join_ranges() { while [ $# -gt 0 ]; do tail -c "+$2" "$pieces/$1" | head -c "$3"; shift 3; done; }',
    'pieces=./pieces.$$; mkdir "$pieces"',
)


def build_restore_script(
    head_name: str,
    top_directory: str,
    parts_key: str,
    parts: Sequence[Part],
    locations: Mapping[str, FileLocation],
    entries: Mapping[str, Entry],
) -> tuple[Entry, list[bytes]]:
    """Return the zip member that restores `entries`, at `locations` in `parts`, into `top_directory`.

    The script runs beside the head `head_name` and the folder that has `parts_key`.
    """
    generator = _ScriptGenerator(top_directory, parts_key, parts, locations, entries)
    commands = generator.generate_commands(head_name.rpartition("/")[2])
    script = _INTRODUCTION.format(key=parts_key) + "".join(f"{command}\n" for command in commands)
    content = script.encode()
    newest_mtime_ns = max((entry.mtime_ns for entry in entries.values()), default=0)
    return Entry(RESTORE_SCRIPT_PATH, "file", len(content), newest_mtime_ns), [content]


class _ScriptGenerator:
    def __init__(
        self,
        top_directory: str,
        parts_key: str,
        parts: Sequence[Part],
        locations: Mapping[str, FileLocation],
        entries: Mapping[str, Entry],
    ) -> None:
        self._top_directory = top_directory
        self._parts = parts
        self._locations = locations
        self._entries = entries
        self._part_globs = [f"./*.parts-{parts_key}/{part.base_name}" for part in parts]
        # The parts that provide an unchunked file are extracted completely.
        part_numbers = sorted({location.part for location in locations.values() if location.part >= 0})
        self._extracted_parts = {part_number: parts[part_number] for part_number in part_numbers}
        stale_paths = {path for part in self._extracted_parts.values() for path in part.stale_paths}
        self._conflicting_paths = _find_conflicting_paths(stale_paths, entries)
        # For each stale path that gets extracted, the last part that writes it.
        self._last_stale_parts: dict[str, int] = {}
        for part_number, part in self._extracted_parts.items():
            for path in part.stale_paths:
                if path not in self._conflicting_paths:
                    self._last_stale_parts[path] = part_number

    def generate_commands(self, head_base_name: str) -> Iterator[str]:
        """Yield the lines of the script for the head `head_base_name`."""
        yield from self._extract_zips(head_base_name)
        yield from self._restore_unchunked_files()
        yield from self._restore_chunked_files()
        yield from self._delete_stale_files()

    def _extract_zips(self, head_base_name: str) -> Iterator[str]:
        if any(
            part.size >= MAX_UINT32 for part in self._parts
        ):  # Fedora's unzip misjudges where a member ends past 4 GiB.
            yield "export UNZIP_DISABLE_ZIPBOMB_DETECTION=TRUE"
        for part_number, part in self._extracted_parts.items():
            command = f"unzip -o {self._part_globs[part_number]}"
            excluded_patterns = [
                self._quote_pattern(path) for path in part.stale_paths if path in self._conflicting_paths
            ]
            if excluded_patterns:
                command += f" -x {' '.join(excluded_patterns)}"
            yield command
        yield f"unzip -o {_quote_operand(_escape_wildcards(head_base_name))} -x {VERSION_GUARD_MEMBER}"

    def _restore_unchunked_files(self) -> Iterator[str]:
        """Restore the files that are stored under another path, or that a stale member has overwritten."""
        for path, location in sorted(self._locations.items()):
            if location.extents:
                continue
            source_path = location.path or path
            is_source_extracted = self._is_extracted_from(source_path, location.part)
            if is_source_extracted and source_path == path:
                continue
            target = self._quote_path(path)
            # The stale member may be read-only, or a link to a live file, as `last.pt` may once have been.
            if path in self._last_stale_parts:
                yield f"rm -f {target}"
            if is_source_extracted:
                yield f"cp -p {self._quote_path(source_path)} {target}"
            else:
                yield f"unzip -p {self._part_globs[location.part]} {self._quote_pattern(source_path)} > {target}"
                yield self._format_chmod(path)

    def _restore_chunked_files(self) -> Iterator[str]:
        """Extract each member of chunks to a numbered temporary file, which is deleted after its last use."""
        extents_by_path = {path: location.extents for path, location in self._locations.items() if location.extents}
        if not extents_by_path:
            return
        paths = sorted(extents_by_path)
        last_users = {(extent.part, extent.member): path for path in paths for extent in extents_by_path[path]}
        file_numbers: dict[tuple[int, str], int] = {}
        yield from _CHUNKED_FILES_PREAMBLE
        for path in paths:
            range_arguments = []
            finished_numbers = set()
            for extent in extents_by_path[path]:
                member_key = (extent.part, extent.member)
                if member_key not in file_numbers:
                    file_numbers[member_key] = len(file_numbers)
                    source = f"{self._part_globs[extent.part]} {self._quote_pattern(extent.member)}"
                    yield f'unzip -p {source} > "$pieces/{file_numbers[member_key]}"'
                range_arguments.append(f"{file_numbers[member_key]} {extent.start + 1} {extent.size}")
                if last_users[member_key] == path:
                    finished_numbers.add(file_numbers[member_key])
            target = self._quote_path(path)
            yield f"rm -f {target}; join_ranges {' '.join(range_arguments)} > {target}"
            yield self._format_chmod(path)
            mtime_seconds = self._entries[path].mtime_ns // 10**9
            if 0 <= mtime_seconds < 2**32:
                yield f"TZ=UTC0 touch -t {time.strftime('%Y%m%d%H%M.%S', time.gmtime(mtime_seconds))} {target}"
            if finished_numbers:
                yield f'(cd "$pieces" && rm {" ".join(map(str, sorted(finished_numbers)))})'
        yield 'rmdir "$pieces"'

    def _delete_stale_files(self) -> Iterator[str]:
        outermost_paths = set()
        for stale_path in self._last_stale_parts:
            path = stale_path.removesuffix("/")
            if path not in self._entries:
                candidates = reversed([path, *iterate_parents(path)])
                outermost_paths.add(next(candidate for candidate in candidates if candidate not in self._entries))
        for path in sorted(outermost_paths):
            yield f"rm -rf {self._quote_path(path)}"

    def _is_extracted_from(self, path: str, part_number: int) -> bool:
        """Return whether `path` holds the member of the part `part_number` after extraction, and is not overwritten."""
        if path not in self._entries:
            return self._last_stale_parts.get(path) == part_number
        is_own_member = self._locations.get(path) == FileLocation(part_number)
        return is_own_member and self._last_stale_parts.get(path, part_number) <= part_number

    def _format_chmod(self, path: str) -> str:
        return f"chmod {self._entries[path].mode & 0o777:o} {self._quote_path(path)}"

    def _quote_path(self, path: str) -> str:
        return _quote_operand(escape_surrogates(f"{self._top_directory}/{path}"))

    def _quote_pattern(self, path: str) -> str:
        return shlex.quote(_escape_wildcards(escape_surrogates(f"{self._top_directory}/{path}")))


def _find_conflicting_paths(stale_paths: Set[str], entries: Mapping[str, Entry]) -> set[str]:
    """Return the `stale_paths` at or below a path that is both a file and a directory, counting `entries`.

    unzip replaces neither with the other, and it follows links.
    """
    if not stale_paths:
        return set()
    all_paths = set(stale_paths)
    for path, entry in entries.items():
        all_paths.add(f"{path}/" if entry.kind == "dir" else path)
    directories = {parent for path in all_paths for parent in iterate_parents(path)}
    ambiguous_paths = directories & all_paths
    if not ambiguous_paths:
        return set()
    return {path for path in stale_paths if not ambiguous_paths.isdisjoint((path, *iterate_parents(path)))}


def _quote_operand(path: str) -> str:
    return shlex.quote(f"./{path}" if path.startswith("-") else path)


def _escape_wildcards(name: str) -> str:
    """Escape `name` for unzip, which treats names as patterns."""
    return re.sub(r"([*?\[])", r"[\1]", name.replace("\\", "\\\\"))
