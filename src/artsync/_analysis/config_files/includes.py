"""Loads a config together with the files that it includes, as its trainer would."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

from artsync._analysis.config_files import hydra
from artsync._analysis.config_files.syntax import parse_config_text
from artsync._analysis.config_files.values import (
    REPLACE_DIRECTIVES,
    IncludePath,
    Settings,
    flatten_settings,
    merge_settings,
    to_json_data,
)
from artsync._analysis.masking import mask_all_values
from artsync._checkpoints.probes import MAX_PATH_LENGTH
from artsync._destination import quote_argument
from artsync._disk import decode_text, format_decode_error
from artsync._errors import ArtsyncError, format_list
from artsync._limits import MAX_CONFIG_BYTES, MAX_INCLUDES, ExpansionCounter, LimitExceededError
lazy from artsync._analysis.config_files.python_source import parse_python_config

_MAX_LOOKUPS = 10 * MAX_INCLUDES  # Of includes, whether they are found or not.
_MAX_REPORTED_LINES = 10
_MAX_REPORTED_PATHS = 5

# `_base_` is always an include. `base` is one only if its value names config files.
_RESERVED_INCLUDE_KEY_PATTERN = re.compile(r"(?i)_+(?:base(?:_config)?|includes?|extends?)_+")
_POSSIBLE_INCLUDE_KEY_PATTERN = re.compile(
    r"(?i)[_$]*"
    r"(?:(?:base|parent|default)s?(?:_?(?:config|cfg|yaml)s?)?|includes?|imports?|extends?|inherits?)"
    r"(?:_(?:from|files?|paths?))?_*"
)
_CONFIG_EXTENSIONS = (".yaml", ".yml", ".toml", ".ini")
_SCRIPTS_DIRECTORY = "tools"  # OpenPCDet and its forks train in this directory, and write their runs beside it.

type FileReader = Callable[[str], bytes | None]  # Returns None if the path is not a file.
type _IncludeStack = tuple[str, ...]  # The root config, and then each include that leads to the current file.


class _RejectedFileError(ArtsyncError):
    """A file exceeds a limit, or is not valid text."""


class IncludeResolver:
    """Resolves one config. Its limits apply to that config and all of its includes together."""

    def __init__(self, read_file: FileReader, workdir: Path | None, is_private: Callable[[str, bytes], bool]) -> None:
        """Read files with `read_file`, and search for includes in `workdir` too.

        The values of a file for which `is_private(path, content)` are masked as they are loaded, so that nothing can
        be computed from them.
        """
        self.errors: list[str] = []  # Non-fatal: what could not be read or resolved.
        self.warnings: list[str] = []  # Those of `errors` that report a limit or invalid text.
        self.has_private_values = False
        self._read_file = read_file
        self._workdir = workdir
        self._is_private = is_private
        self._parse_counter = ExpansionCounter()
        self._copy_counter = ExpansionCounter()
        self._merge_counter = ExpansionCounter()
        self._contents_by_path: dict[str, bytes | None] = {}
        self._file_count = 0
        self._total_bytes = 0
        self._lookup_count = 0

    def resolve_config(self, path: str) -> Settings:
        """Load the config at `path` with its includes, as `{"a.b.c": value}`. Raises ArtsyncError."""
        try:
            return flatten_settings(self._load_settings(path, ()))
        except RecursionError:
            raise ArtsyncError(f"{path} is nested too deeply, with its includes. Flatten it.") from None
        except LimitExceededError as error:
            raise ArtsyncError(f"Cannot read the config {path}: {error}. Open it in an editor.") from None

    def _merge_settings(self, base: Settings, overrides: Settings) -> Settings:
        return merge_settings(base, overrides, self._merge_counter)

    def _check_limits(self, root_path: str) -> None:
        has_too_many_includes = self._file_count > MAX_INCLUDES or self._lookup_count > _MAX_LOOKUPS
        if has_too_many_includes or self._total_bytes > MAX_CONFIG_BYTES:
            limit = f"1 MiB or {MAX_INCLUDES} includes"
            raise _RejectedFileError(f"{root_path} is over the limit of {limit}. Open it in an editor.")

    def _record_error(self, error: ArtsyncError) -> None:
        message = str(error)
        if len(self.errors) < MAX_INCLUDES and message not in self.errors:
            self.errors.append(message)
            if isinstance(error, _RejectedFileError):
                self.warnings.append(message)

    def _read_cached(self, path: str) -> bytes | None:
        if path not in self._contents_by_path:
            self._contents_by_path[path] = None if "\0" in path else self._read_file(path)
        return self._contents_by_path[path]

    def _load_settings(self, path: str, stack: _IncludeStack) -> Settings:
        document = self._load_document(path, stack)
        if not isinstance(document, dict | None):
            raise ArtsyncError(f"Cannot read the config {path}: it should hold `key: value` pairs. Correct it.")
        return document or {}

    def _load_document(self, path: str, parent_stack: _IncludeStack) -> Any:
        stack = (*parent_stack, path)
        if path in parent_stack:
            raise ArtsyncError("These configs include each other. Remove one include:" + format_list(stack))
        content = self._read_cached(path)
        if content is None:
            raise ArtsyncError(f"{path} is not a file. Give a run's directory, or a config file.")
        self._file_count += 1
        self._total_bytes += len(content)
        self._check_limits(stack[0])
        if self._is_private(path, content):
            return self._parse_private_file(content, stack)
        return self._parse_file(content, stack)

    def _parse_private_file(self, content: bytes, stack: _IncludeStack) -> Any:
        """Parse `content` with each value masked. A parser's messages may quote the file, so they are discarded."""
        self.has_private_values = True
        previous_errors = list(self.errors)
        previous_warnings = list(self.warnings)
        try:
            return mask_all_values(self._parse_file(content, stack))
        except ArtsyncError:
            raise _RejectedFileError(
                f"Cannot read the config {stack[-1]}, which is excluded or holds credentials. "
                f"`artsync show {quote_argument(stack[-1])}` gives the cause."
            ) from None
        finally:
            self.errors = previous_errors
            self.warnings = previous_warnings

    def _parse_file(self, content: bytes, stack: _IncludeStack) -> Any:
        path = stack[-1]
        try:
            text = decode_text(content)
            if path.lower().endswith(".py"):
                return self._parse_python_file(text, stack)
            document = to_json_data(parse_config_text(text, path, self._parse_counter), self._copy_counter)
        except UnicodeDecodeError as error:
            raise _RejectedFileError(format_decode_error(path, error)) from None
        except LimitExceededError as error:
            raise _RejectedFileError(f"Cannot read the config {path}: {error}. Open it in an editor.") from None
        except ValueError as error:
            raise ArtsyncError(f"Cannot read the config {path}: {error}. Correct it.") from None
        if isinstance(document, dict) and _has_hydra_defaults(document, path):
            return self._compose_hydra_config(document, stack)
        return self._expand_includes(document, stack)

    def _parse_python_file(self, text: str, stack: _IncludeStack) -> Settings:
        def load_base_files(paths: Any) -> Settings:
            return self._load_includes("_base_", paths, stack)

        settings, unevaluated_lines = parse_python_config(text, load_base_files, self._parse_counter)
        json_settings: Settings = to_json_data(settings, self._copy_counter)
        if unevaluated_lines:
            self.errors.append(
                f"{stack[-1]} has code that artsync does not run, on {_format_line_numbers(unevaluated_lines)}. "
                "What that computes is shown as its source text, or not at all."
            )
        return json_settings

    def _expand_includes(self, value: Any, stack: _IncludeStack) -> Any:
        """Return `value` with each include, at any depth, replaced by its file's content."""
        if isinstance(value, IncludePath):
            try:
                return self._load_document(self._locate_include(value, stack), stack)
            except ArtsyncError as error:
                self._record_error(error)
                return str(value)
        if isinstance(value, list):
            return [self._expand_includes(item, stack) for item in value]
        if not isinstance(value, dict):
            return value
        included_settings: Settings = {}
        own_settings: Settings = {}
        for key, item in value.items():
            if not _is_include(key, item, stack[-1]):
                own_settings[key] = self._expand_includes(item, stack)
                continue
            try:
                included_settings = self._merge_settings(included_settings, self._load_includes(key, item, stack))
            except ArtsyncError as error:
                if _RESERVED_INCLUDE_KEY_PATTERN.fullmatch(key):
                    raise
                # It may be an ordinary setting, or part of a dump that already contains the included values.
                self._record_error(error)
                own_settings[key] = item
        return self._merge_settings(included_settings, own_settings)

    def _load_includes(self, key: str, includes: Any, stack: _IncludeStack) -> Settings:
        """Load and merge `includes`, which is the value of the include key `key`."""
        settings: Settings = {}
        for include in _list_includes(includes):
            if isinstance(include, dict):  # Point-BERT dumps an include's content in place of its path.
                included_settings = self._expand_includes(include, stack)
            elif isinstance(include, str) and "\0" not in include:
                included_settings = self._load_settings(self._locate_include(include, stack), stack)
            else:
                raise ArtsyncError(f"{stack[-1]}: `{key}` takes a path or a list of paths, not {include!r:.60}.")
            settings = self._merge_settings(settings, included_settings)
        return settings

    def _compose_hydra_config(self, document: Settings, stack: _IncludeStack) -> Settings:
        entries = document["defaults"]
        own_settings = self._expand_includes({key: item for key, item in document.items() if key != "defaults"}, stack)
        ordered_entries = entries if hydra.SELF_ENTRY in entries else [*entries, hydra.SELF_ENTRY]
        settings: Settings = {}
        unresolved_entries = []
        for entry in ordered_entries:
            layer = own_settings if entry == hydra.SELF_ENTRY else self._load_hydra_entry(entry, stack)
            if layer is None:
                unresolved_entries.append(entry)
            settings = self._merge_settings(settings, layer or {})
        if not unresolved_entries:
            return settings
        self.errors.append(
            f"{stack[-1]} has `defaults` that could not be resolved. If they are Hydra's, "
            f"the run's .hydra/config.yaml has the result:{format_list(map(str, unresolved_entries))}"
        )
        return {"defaults": entries} | settings

    def _load_hydra_entry(self, entry: Any, stack: _IncludeStack) -> Settings | None:
        """Load the files that the `defaults` item `entry` selects. Return None if it cannot be resolved."""
        includes = hydra.parse_defaults_entry(entry)
        if includes is None:
            return None
        settings: Settings = {}
        for include in includes:
            self._check_limits(stack[0])
            path = os.path.normpath(os.path.join(os.path.dirname(stack[-1]), include.path))
            content = self._read_cached(path)
            if content is not None and path not in stack:
                layer = hydra.nest_in_package(self._load_settings(path, stack), include, decode_text(content))
                settings = self._merge_settings(settings, layer)
            elif not include.is_optional:
                return None
        return settings

    def _locate_include(self, include: str, stack: _IncludeStack) -> str:
        """Return the path of the file that `include` refers to. Raises ArtsyncError if there is none."""
        self._check_limits(stack[0])
        including_path = stack[-1]
        include_path = os.path.expanduser(include.replace("\\", "/").replace("\0", ""))
        if len(include_path) > MAX_PATH_LENGTH:
            raise ArtsyncError(f"{including_path} includes a path of over {MAX_PATH_LENGTH} characters. Correct it.")
        self._lookup_count += 1
        directories = self._list_search_directories(stack, starts_in_parent=include_path.startswith(".."))
        candidates = dict.fromkeys(os.path.normpath(os.path.join(directory, include_path)) for directory in directories)
        # The including file is tried last: a copied config.yaml may include a file of that name in the project.
        for candidate in sorted(candidates, key=lambda path: path == including_path):
            if self._read_cached(candidate) is not None:
                return candidate
        raise ArtsyncError(
            f"{including_path} includes {include}, which is missing. "
            "Set workdir under [artsync] to the directory that the trainer runs in. "
            f"Looked for:{format_list(list(candidates), _MAX_REPORTED_PATHS)}"
        )

    def _list_search_directories(self, stack: _IncludeStack, *, starts_in_parent: bool) -> list[str]:
        """List the current file's directory, and then the trainer's possible working directories, likeliest first."""
        directories = [os.path.dirname(stack[-1])]
        if self._workdir:
            directories.append(str(self._workdir))
        inferred_directories: list[str] = []
        if not starts_in_parent:  # From an ancestor, `../base.yaml` could match an unrelated file.
            for path in (stack[0], stack[-1]):
                inferred_directories += map(str, PurePath(path).parents)
        if os.path.isabs(stack[0]):
            with suppress(OSError):  # The working directory may have been deleted.
                inferred_directories.append(os.getcwd())
        directories += inferred_directories
        if not starts_in_parent:
            directories += [os.path.join(directory, _SCRIPTS_DIRECTORY) for directory in inferred_directories]
        return directories


def has_unresolved_includes(flat_settings: Settings, source_path: str) -> bool:
    """Return whether `flat_settings`, from the file `source_path`, still has an include or a replace directive."""
    for key, value in flat_settings.items():
        name = key.rpartition(".")[2]
        if name in REPLACE_DIRECTIVES or _is_include(name, value, source_path):
            return True
    return False


def _is_include(key: str, value: Any, including_path: str) -> bool:
    if not _POSSIBLE_INCLUDE_KEY_PATTERN.fullmatch(key):
        return False
    if _RESERVED_INCLUDE_KEY_PATTERN.fullmatch(key):
        return True
    own_extension = os.path.splitext(including_path)[1].lower() or ".yaml"
    extensions = (*_CONFIG_EXTENSIONS, own_extension)
    paths = _list_includes(value)
    return bool(paths) and all(isinstance(path, str) and path.lower().endswith(extensions) for path in paths)


def _list_includes(value: Any) -> list[Any]:
    """Return the non-empty items of `value`, which is one include or a list of them."""
    items = value if isinstance(value, list) else [value]
    return [item for item in items if item]


def _has_hydra_defaults(document: Settings, path: str) -> bool:
    entries = document.get("defaults")
    return hydra.is_defaults_list(entries) and not _is_include("defaults", entries, path)


def _format_line_numbers(line_numbers: list[int]) -> str:
    noun = "lines" if len(line_numbers) > 1 else "line"
    text = f"{noun} {', '.join(map(str, line_numbers[:_MAX_REPORTED_LINES]))}"
    if len(line_numbers) > _MAX_REPORTED_LINES:
        text += f" and {len(line_numbers) - _MAX_REPORTED_LINES} more"
    return text
