"""Interprets the entries of a Hydra `defaults` list."""

import re
from typing import Any, NamedTuple

from artsync._analysis.config_files.values import Settings

SELF_ENTRY = "_self_"
_PACKAGE_DIRECTIVE_PATTERN = re.compile(r"\A(?:\s*#.*\n)*?\s*#\s*@package\s+(\S+)")
_MAX_HEADER_LENGTH = 500


class HydraInclude(NamedTuple):
    """A file that an entry of `defaults` selects."""

    path: str
    package: str  # The dotted section into which the file's keys go.
    is_optional: bool = False


def is_defaults_list(value: Any) -> bool:
    """Return whether `value` is a non-empty list of names and single-key mappings."""
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(entry, str) or (isinstance(entry, dict) and len(entry) == 1) for entry in value)


def parse_defaults_entry(entry: str | Settings) -> list[HydraInclude] | None:
    """Return the files that `entry` selects.

    Return None if only Hydra can resolve it: an override, a group from the search path, or an interpolation.
    """
    if isinstance(entry, str):
        name, _, package = entry.partition("@")
        if not _is_static_relative_path(name):
            return None
        return [HydraInclude(_add_yaml_extension(name), package or name.rpartition("/")[0])]

    ((key, options),) = entry.items()
    keyword, _, group_and_package = key.rpartition(" ")
    group, _, package = group_and_package.partition("@")
    if options is None or group.lstrip("/").startswith("hydra/"):  # Hydra's own settings are not the run's.
        return []
    if not isinstance(options, list):
        options = [options]
    names = [f"{group}/{option}" for option in options]
    if keyword not in ("", "optional") or not all(map(_is_static_relative_path, names)):
        return None
    return [HydraInclude(_add_yaml_extension(name), package or group, keyword == "optional") for name in names]


def nest_in_package(settings: Settings, include: HydraInclude, file_text: str) -> Settings:
    """Nest `settings` under the package that the header of `file_text` declares, or else under that of `include`."""
    package = include.package
    directive = _PACKAGE_DIRECTIVE_PATTERN.match(file_text[:_MAX_HEADER_LENGTH])
    if directive and directive[1] != "_group_":
        package = directive[1]
    for section_name in reversed(re.split(r"[./]", package)):
        if section_name not in ("", "_global_", "_here_"):
            settings = {section_name: settings}
    return settings


def _is_static_relative_path(path: str) -> bool:
    return not path.startswith("/") and not re.search(r"\$\{|\?\?\?|\x00", path)


def _add_yaml_extension(name: str) -> str:
    return name if name.endswith((".yaml", ".yml")) else f"{name}.yaml"
