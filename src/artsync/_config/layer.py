"""Reads and validates one config file."""

import difflib
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from artsync._config import values
from artsync._config.ini import Section, parse_ini
from artsync._config.model import CollectRule
from artsync._disk import decode_text, format_decode_error
from artsync._errors import UsageError, format_list

MAX_CONFIG_BYTES = 2**20
_SETTINGS_SECTIONS = ("artsync", "watch", "clean")
_EMPTY_VALUES = ("", '""', "''")
_MAX_REPORTED_ERRORS = 50
_MIN_SECTION_SIMILARITY = 0.8


@dataclass
class ConfigLayer:
    """What one file sets. A key that is absent or empty is left to the layers below."""

    path: Path
    settings: dict[str, Any] = field(default_factory=dict)
    dirs: dict[str, str] = field(default_factory=dict)
    collect_rules: dict[str, CollectRule] = field(default_factory=dict)


class _LineError(NamedTuple):
    line_number: int
    message: str


def read_layer(path: Path) -> ConfigLayer:
    """Read the config file at `path`. Raises UsageError, with every invalid line."""
    sections = read_sections(path)
    has_artsync_section = any(section.name.lower() == "artsync" for section in sections)
    layer = ConfigLayer(path)
    errors: list[_LineError] = []
    for section in sections:
        section_name = section.name.lower()
        if section_name in _SETTINGS_SECTIONS:
            errors += _parse_section(section, section_name, path.parent, layer.settings)
        elif section_name == "dirs":  # The trainer's own section, which has other keys too.
            section.settings = [
                setting for setting in section.settings if setting.key in values.PARSERS_BY_SECTION["dirs"]
            ]
            errors += _parse_section(section, "dirs", path.parent, layer.dirs)
        elif section_name.partition(" ")[0] == "collect":
            errors += _parse_collect_section(section, layer)
        else:
            errors += _find_misplaced_settings(section, has_artsync_section)
    if errors:
        lines = []
        for error in sorted(errors):
            message = values.SECRET_KEY_PATTERN.sub("(a secret key)", error.message)
            lines.append(f"{path}:{error.line_number}: {message}")
        raise UsageError("The config file has errors:" + format_list(lines, max_count=_MAX_REPORTED_ERRORS))
    return layer


def read_sections(path: Path) -> list[Section]:
    """Read the INI sections of the file at `path`, without validating their keys. Raises UsageError."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read the config file {path}: {error.strerror}. `artsync init` writes one.") from None
    format_error = UsageError(f"{path} is not a config file, which is text of at most 1 MiB. Check the path.")
    if len(content) > MAX_CONFIG_BYTES:
        raise format_error
    try:
        text = decode_text(content)
    except UnicodeDecodeError as error:
        raise UsageError(format_decode_error(path, error)) from None
    if "\0" in text:
        raise format_error
    return parse_ini(text)


def _parse_section(
    section: Section, section_type: str, base_directory: Path, parsed_values: dict[str, Any]
) -> list[_LineError]:
    """Add the valid settings of `section` to `parsed_values`, and return an error for each of the others."""
    parsers = values.PARSERS_BY_SECTION[section_type]
    errors = []
    for setting in section.settings:
        key = setting.key
        message = ""
        if not key:
            message = f"'{setting.value}' is neither `key = value` nor a [section]"
        elif key not in parsers:
            message = f"unknown key '{key}' in [{section.name}]; {_suggest_key(key, section_type)}"
        elif setting.value not in _EMPTY_VALUES:
            try:
                value = parsers[key](setting.value, base_directory)
                if parsed_values.setdefault(key, value) != value:
                    raise ValueError("this key is set twice; keep one")
            except UnicodeEncodeError as error:
                message = (
                    f"{key}: the locale's encoding, {error.encoding}, cannot represent this path; set LC_ALL=C.UTF-8"
                )
            except ValueError as error:
                message = f"{key} = {setting.value}: {error}"
        if message:
            errors.append(_LineError(setting.line_number, message))
    return errors


def _parse_collect_section(section: Section, layer: ConfigLayer) -> list[_LineError]:
    """Add the rule that `section` defines to `layer`, and return its errors."""
    rule_name = section.name.partition(" ")[2]
    rule_values: dict[str, Any] = {}
    errors = _parse_section(section, "collect", layer.path.parent, rule_values)
    has_valid_name = re.fullmatch(r"\w[\w .-]*", rule_name) and rule_name not in layer.collect_rules
    if has_valid_name and rule_values.keys() == {"from", "match"}:
        layer.collect_rules[rule_name] = CollectRule(rule_name, rule_values["from"], rule_values["match"])
    else:
        message = "a rule takes its own name, as in [collect slurm], `from` and `match`"
        errors.append(_LineError(section.line_number, message))
    return errors


def _suggest_key(unknown_key: str, section_type: str) -> str:
    sections_by_key: dict[str, str] = {}
    for section_name in (*_SETTINGS_SECTIONS, section_type):
        sections_by_key |= dict.fromkeys(values.PARSERS_BY_SECTION[section_name], section_name)
    matches = difflib.get_close_matches(unknown_key, sections_by_key, n=1)
    if not matches:
        return "the keys are " + ", ".join(values.PARSERS_BY_SECTION[section_type])
    suggestion = matches[0]
    if sections_by_key[suggestion] == section_type:
        return f"did you mean '{suggestion}'?"
    return f"did you mean '{suggestion}' in [{sections_by_key[suggestion]}]?"


def _find_misplaced_settings(section: Section, has_artsync_section: bool) -> list[_LineError]:
    """Find artsync's settings where they would be ignored: before any header, or under a misspelled one."""
    keys = {setting.key for setting in section.settings}
    matches = difflib.get_close_matches(section.name.lower(), _SETTINGS_SECTIONS, n=1, cutoff=_MIN_SECTION_SIMILARITY)
    if matches and keys & values.PARSERS_BY_SECTION[matches[0]].keys():
        return [_LineError(section.line_number, f"unknown section [{section.name}]; did you mean [{matches[0]}]?")]
    if section.name:
        return []
    errors = []
    for setting in section.settings:
        is_known_key = any(
            setting.key in values.PARSERS_BY_SECTION[section_name] for section_name in _SETTINGS_SECTIONS
        )
        if is_known_key or not has_artsync_section:
            message = f"'{setting.key or setting.value}' is in no section; start one with a line such as [artsync]"
            errors.append(_LineError(setting.line_number, message))
    return errors
