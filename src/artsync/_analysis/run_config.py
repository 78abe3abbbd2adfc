"""Loads the config that a trainer saved in its run, with includes resolved and keys flattened."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from artsync._analysis.config_files import huggingface, stored_config
from artsync._analysis.config_files.includes import FileReader, IncludeResolver
from artsync._analysis.config_files.run_files import (
    CONFIG_GLOBS,
    MAX_READ_BYTES,
    STANDARD_CONFIG_PATHS,
    ExcludePredicate,
    RunConfigFiles,
    is_private_file,
)
from artsync._analysis.config_files.scalars import parse_scalar
from artsync._analysis.config_files.stored_config import StoredConfig
from artsync._analysis.masking import MASK, mask_secret_values
from artsync._analysis.metric_files import mlflow
from artsync._credential_files import is_credential_file
from artsync._disk import decode_text, format_decode_error
from artsync._errors import ArtsyncError, translate_os_errors
from artsync._limits import MAX_CONFIG_BYTES
from artsync._tree import RESOLVED_CONFIG_PATH, Tree

__all__ = [
    "CONFIG_FILE_PATTERNS",
    "ExcludePredicate",
    "FileReader",
    "RunConfig",
    "build_stored_config",
    "load_config_file",
    "load_tree_config",
    "make_disk_reader",
]

CONFIG_FILE_PATTERNS = (*STANDARD_CONFIG_PATHS, *CONFIG_GLOBS, *huggingface.TRAINER_FILES)

log = logging.getLogger(__name__)

type _ArchivedConfigReader = Callable[[], bytes | None]  # Returns the archive's current `.artsync/config.json`.


@dataclass(frozen=True)
class RunConfig:
    """A run's settings, and the file that they come from."""

    source: str
    values: dict[str, Any]  # Flat, as `{"a.b.c": value}`.
    errors: tuple[str, ...] = ()  # A message for each file or entry that could not be read.


def load_tree_config(
    tree: Tree,
    read_external: FileReader | None = None,
    workdir: Path | None = None,
    is_excluded: ExcludePredicate | None = None,
) -> RunConfig | None:
    """Load the config of the run in `tree`, or return None if it has none. Raises ArtsyncError if it is invalid.

    `read_external` reads by absolute path, and is None for an archive. Includes are searched in `workdir` too.
    With `is_excluded`, the values from excluded files and credential files are masked.
    """
    files = RunConfigFiles(tree, read_external, is_excluded)
    if not files.source:
        return _load_mlflow_parameters(files)
    config, _ = _resolve_source(files, workdir, read_archived_config=lambda: None)
    if files.is_on_disk or not config.training_settings:  # An archive's stored settings save fetching the files.
        config, _ = _refresh_training_settings(files, config)
    values = huggingface.add_training_settings(config.settings, config.training_settings)
    return RunConfig(files.source, values, (*config.errors, *config.training_errors))


def load_config_file(
    path: str, read_file: FileReader, workdir: Path | None = None, is_excluded: ExcludePredicate | None = None
) -> RunConfig:
    """Load the config file at `path` with `read_file`, searching `workdir` too for includes. Raises ArtsyncError.

    With `is_excluded`, the values that it includes from excluded files and credential files are masked.
    """
    path = os.path.abspath(path)
    file_name = os.path.basename(path)
    if path.endswith(huggingface.ARGUMENTS_FILE) and (content := read_file(path)) is not None:
        try:
            return RunConfig(file_name, huggingface.parse_arguments(content))
        except ValueError as error:
            raise ArtsyncError(f"Cannot read the training settings in {path}: {error}. Try another copy.") from None

    def is_private(included_path: str, content: bytes) -> bool:
        if is_excluded is None or included_path == path:
            return False
        return is_private_file(included_path, content, os.path.dirname(path), is_excluded)

    resolver = IncludeResolver(read_file, workdir, is_private)
    values = resolver.resolve_config(path)
    return RunConfig(file_name, values, tuple(resolver.errors))


def build_stored_config(
    tree: Tree,
    read_external: FileReader | None,
    workdir: Path | None,
    read_archived_config: _ArchivedConfigReader,
    is_excluded: ExcludePredicate = lambda path: False,
) -> tuple[bytes, int] | None:
    """Return the content and mtime_ns of the `.artsync/config.json` to archive for `tree`, or None if it needs none.

    Each version of the root config is resolved once, since its includes keep changing after the run: the result of
    `read_archived_config` is reused if it matches. `read_external` and `workdir` are as in `load_tree_config`.
    Values from credential files, and from files that `tree` lacks or `is_excluded` matches, are masked.
    Raises ArtsyncError if the config is invalid.
    """
    files = RunConfigFiles(tree, read_external, is_excluded)
    if not files.source:
        return _mask_excluded_source(files, read_archived_config)
    config, include_warnings = _resolve_source(files, workdir, read_archived_config)
    config, training_warnings = _refresh_training_settings(files, config)
    for warning in include_warnings + training_warnings:
        log.warning("%s", warning)
    if not config.is_masked:
        config = replace(config, settings=mask_secret_values(config.settings, files.has_setting_line), is_masked=True)
    return stored_config.encode_config(config), tree.entries[files.source].mtime_ns


def make_disk_reader(is_refused: Callable[[str], bool] = lambda path: False) -> FileReader:
    """Return a function that reads files from disk, and treats a path for which `is_refused` as missing."""

    def read_file(path: str) -> bytes | None:
        if not os.path.isfile(path) or is_refused(path):
            return None
        with translate_os_errors(f"read {path}"), open(path, "rb") as file:
            return file.read(MAX_READ_BYTES)

    return read_file


def _resolve_source(
    files: RunConfigFiles, workdir: Path | None, read_archived_config: _ArchivedConfigReader
) -> tuple[StoredConfig, list[str]]:
    """Return the resolved root config of `files`, and any warnings.

    A stored config of the same root file is preferred, unless it has errors and a new resolution has none.
    """
    previous_config = _decode_if_current(files, files.read_tree_file(RESOLVED_CONFIG_PATH))
    if previous_config is None:
        previous_config = _decode_if_current(files, read_archived_config())
    if previous_config and not previous_config.errors and not files.is_excluded:
        return previous_config, []

    resolver = IncludeResolver(files.read_file, workdir if files.is_on_disk else None, files.is_private)
    settings = {}
    has_failed = False
    if not files.source.endswith(huggingface.TRAINER_FILES):
        try:
            settings = resolver.resolve_config(files.get_full_path(files.source))
        except ArtsyncError:
            if previous_config is None:
                raise
            # It is now unknown which stored values came from a private file. Empty `settings` masks them all.
            has_failed = True

    if previous_config and (has_failed or resolver.errors or not previous_config.errors):
        if resolver.has_private_values:
            return _mask_private_values(previous_config, settings), []
        return previous_config, []
    return StoredConfig(files.source, files.compute_source_sha256() or "", settings, resolver.errors), resolver.warnings


def _decode_if_current(files: RunConfigFiles, content: bytes | None) -> StoredConfig | None:
    """Decode the stored config `content`, if it was resolved from the current root config of `files`."""
    config = stored_config.decode_config(content)
    if config is None or config.source != files.source:
        return None
    source_sha256 = files.compute_source_sha256()
    # A link that leads out of an archive has no content to compare.
    return config if source_sha256 in (config.source_sha256, None) else None


def _refresh_training_settings(files: RunConfigFiles, config: StoredConfig) -> tuple[StoredConfig, list[str]]:
    """Return `config` with the settings of the Hugging Face trainer in `files`, if it has one, and any warnings."""
    if not files.trainer_files:
        return config, []
    training = huggingface.read_training_settings(files.trainer_files, files.read_tree_file)
    return replace(config, training_settings=training.values, training_errors=training.errors), training.warnings


def _mask_private_values(config: StoredConfig, current_settings: dict[str, Any]) -> StoredConfig:
    """Mask the values of `config` that `current_settings` masks or lacks: a file may have been excluded since."""
    settings = dict(config.settings)
    for key in settings:
        current_value = current_settings.get(key, MASK)
        if MASK in str(current_value):
            settings[key] = current_value
    return replace(config, settings=settings)


def _mask_excluded_source(
    files: RunConfigFiles, read_archived_config: _ArchivedConfigReader
) -> tuple[bytes, int] | None:
    """Return the stored config with every value masked, and its mtime_ns, if its root file has been excluded since.

    The archive's stored config would otherwise outlive its root file.
    """
    config = stored_config.decode_config(files.read_tree_file(RESOLVED_CONFIG_PATH)) or stored_config.decode_config(
        read_archived_config()
    )
    if config is None:
        return None
    source_path = files.get_full_path(config.source)
    if not (files.is_omitted(source_path) and os.path.isfile(source_path)):
        return None
    masked_config = StoredConfig(
        config.source, config.source_sha256, dict.fromkeys(config.settings, MASK), is_masked=True
    )
    return stored_config.encode_config(masked_config), os.stat(source_path).st_mtime_ns


def _load_mlflow_parameters(files: RunConfigFiles) -> RunConfig | None:
    """Load MLflow's parameters from `files`. Return None if there are none, or if several runs define one name."""
    names_by_path = mlflow.find_value_files(files.tree, "params")
    values = {}
    total_bytes = 0
    for path, name in sorted(names_by_path.items()):
        content = files.read_tree_file(path) or b""
        total_bytes += len(content)
        if total_bytes > MAX_CONFIG_BYTES:
            raise ArtsyncError(f"With {files.get_full_path(path)}, MLflow's parameters are over the limit of 1 MiB.")
        try:
            values[name] = MASK if is_credential_file(path, content) else parse_scalar(decode_text(content))
        except UnicodeDecodeError as error:
            raise ArtsyncError(format_decode_error(files.get_full_path(path), error)) from None
    if not values or len(values) < len(names_by_path):
        return None
    return RunConfig("params", values)
