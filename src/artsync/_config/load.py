"""Merges the config files key by key, and overrides the result with the environment and flags."""

import functools
import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from artsync._config import values
from artsync._config.discovery import discover_config_files, has_trusted_owner, list_project_files
from artsync._config.layer import ConfigLayer, read_layer, read_sections
from artsync._config.model import CollectRule, Config
from artsync._destination import parse_destination_argument
from artsync._errors import UsageError

_HOOK_KEYS = ("on_success", "on_failure")

log = logging.getLogger(__name__)


def load_config(
    file: str | os.PathLike[str] | None = None, to: str | None = None, *, extra_project_files: Iterable[str] = ()
) -> Config:
    """Load the settings from `file` or ARTSYNC_CONFIG alone, or else from the system, user and project files.

    `to` overrides the destination. `extra_project_files` count as project files if they have an [artsync] section.
    """
    overrides = _read_overrides(to)
    named_file = file or os.environ.get("ARTSYNC_CONFIG")
    if named_file:
        path = Path(os.path.abspath(os.path.expanduser(named_file)))
        config = replace(merge_layers([read_layer(path)]), named_file=path)
    else:
        config = _load_discovered_files(extra_project_files)
    return replace(config, **overrides)


def merge_layers(layers: Sequence[ConfigLayer]) -> Config:
    """Merge `layers`, given in ascending order of precedence. `exclude` lists add up, and any other key is replaced."""
    settings: dict[str, Any] = {}
    dirs: dict[str, str] = {}
    collect_rules: dict[str, CollectRule] = {}
    source_files: dict[str, Path] = {}
    exclude_patterns: list[str] = []
    for layer in layers:
        if "key_file" in layer.settings:
            settings |= _get_key_settings(layer.settings["key_file"])
        settings |= layer.settings
        exclude_patterns += layer.settings.get("exclude", ())
        dirs |= layer.dirs
        collect_rules |= layer.collect_rules
        for key in layer.settings:
            source_files[key] = layer.path
        for key in layer.dirs:
            source_files[f"dirs.{key}"] = layer.path
    settings["exclude"] = tuple(exclude_patterns)
    return Config(
        files=tuple(layer.path for layer in layers),
        source_files=source_files,
        collect=tuple(collect_rules.values()),
        dirs=dirs,
        **settings,
    )


def find_project_file_with_key(run_directory: Path) -> Path | None:
    """Return the project file in or above `run_directory` that may set a key, unless a nearer one sets `none`."""
    run_directory = Path(os.path.abspath(os.path.expanduser(run_directory)))
    for path in reversed(list_project_files(run_directory)):
        try:
            is_enabled = _read_encryption_setting(path)
        except UsageError:
            if path.parent == run_directory:  # A damaged file in a run must not keep it from being archived.
                continue
            return path
        if is_enabled:
            return path
        if is_enabled is False and has_trusted_owner(path):
            return None
    return None


def _get_key_settings(key_file: Path | None) -> dict[str, Any]:
    """Return the settings that `key_file` implies. None stands for `none`, which also clears inherited recipients."""
    if key_file is None:
        return {"key_file": None, "allows_plaintext": True, "recipients": ()}
    return {"key_file": key_file, "allows_plaintext": False}


def _read_overrides(to: str | None) -> dict[str, Any]:
    """Read the settings that outrank every file: the environment's, and the flag `to`."""
    overrides: dict[str, Any] = {}
    if credentials := os.environ.get("ARTSYNC_CREDENTIALS"):
        overrides["credentials"] = values.parse_credentials(credentials, Path.cwd())
    if key_file := os.environ.get("ARTSYNC_KEY_FILE"):
        try:
            overrides |= _get_key_settings(values.parse_key_file(key_file, Path.cwd()))
        except ValueError as error:
            raise UsageError(f"ARTSYNC_KEY_FILE: {error}.") from None
    if to is not None:
        overrides["to"] = parse_destination_argument(to, "--to")
    elif destination := os.environ.get("ARTSYNC_TO"):
        overrides["to"] = parse_destination_argument(destination, "ARTSYNC_TO")
    return overrides


def _load_discovered_files(extra_shared_files: Iterable[str]) -> Config:
    discovered = discover_config_files(extra_shared_files)
    for path in discovered.ignored_files:
        _warn_ignored_file(path)
    layers = [read_layer(path) for path in discovered.trusted_files]
    untrusted_hook_files = []
    for path in discovered.project_files:
        layer = read_layer(path)
        if layer.settings.keys() & _HOOK_KEYS:
            untrusted_hook_files.append(path)
        for key in _HOOK_KEYS:
            layer.settings.pop(key, None)
        layers.append(layer)
    return replace(
        merge_layers(layers),
        project_directory=discovered.project_directory,
        searched_locations=() if layers else discovered.searched_locations,
        untrusted_hook_files=tuple(untrusted_hook_files),
        ignored_files=tuple(discovered.ignored_files),
        ignored_files_with_key=tuple(filter(_may_set_key, discovered.ignored_files)),
    )


@functools.cache  # Once for each process: the Python API loads the config at every call.
def _warn_ignored_file(path: Path) -> None:
    log.warning(
        "The config file %s is ignored, because another user owns it. To use it, run artsync in %s or name it with "
        "--config.",
        path,
        path.parent,
    )


def _may_set_key(path: Path) -> bool:
    """Return whether the ignored file at `path` turns encryption on. None of its values is used."""
    if not os.path.isfile(path):  # Opening a FIFO would block.
        return False
    try:
        return bool(_read_encryption_setting(path))
    except UsageError:
        return True


def _read_encryption_setting(path: Path) -> bool | None:
    """Return True if the file at `path` names a key, False for `key_file = none`, or else None. Raises UsageError."""
    is_enabled = None
    for section in read_sections(path):
        for setting in section.settings:
            value = setting.value.strip("\"'").lower()
            if section.name.lower() == "artsync" and setting.key == "key_file" and value:
                is_enabled = is_enabled or value != values.NONE_KEYWORD
    return is_enabled
