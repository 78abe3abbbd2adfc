"""Parses one config file in the format that its extension implies, without resolving its includes."""

import os
import re
from typing import Any
lazy import tomllib

from artsync._analysis.config_files.ini import parse_ini
from artsync._analysis.config_files.scalars import parse_float
from artsync._limits import MAX_DEPTH, MAX_VALUES, ExpansionCounter, LimitExceededError, parse_json
lazy from artsync._analysis.config_files.safe_yaml import load_yaml

_WANDB_METADATA_KEYS = ("wandb_version", "_wandb")
# tomllib's time for each key grows with the square of its number of components.
_DEEP_TOML_KEY_PATTERN = re.compile(
    rf"""^[ \t\[]*+(?:(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){{{MAX_DEPTH}}}""", re.MULTILINE
)


def parse_config_text(text: str, path: str, counter: ExpansionCounter) -> Any:
    """Parse `text` by the extension of `path`, or else as YAML. `counter` limits its expansion. Raises ValueError."""
    extension = os.path.splitext(path)[1].lower()
    if extension in (".ini", ".cfg"):
        return parse_ini(text, path, counter)
    if extension == ".toml":
        if _DEEP_TOML_KEY_PATTERN.search(text):
            raise LimitExceededError(f"a key exceeds the limit of {MAX_DEPTH} levels")
        return tomllib.loads(text, parse_float=parse_float)
    if extension == ".json" and text.lstrip().startswith(("{", "[", "/")):  # Swin writes YAML with this extension.
        return parse_json(text, MAX_VALUES, parse_float)
    return _unwrap_wandb_values(load_yaml(text, counter), path)


def _unwrap_wandb_values(document: Any, path: str) -> Any:
    """If Weights & Biases wrote `document` to `path`, drop its metadata and convert `lr: {value: 1}` to `lr: 1`."""
    if not isinstance(document, dict):
        return document
    settings = {key: item for key, item in document.items() if key not in _WANDB_METADATA_KEYS}
    is_wandb_file = len(settings) < len(document) or os.path.basename(os.path.dirname(path)) == "files"
    if is_wandb_file and all(map(_is_wandb_wrapper, settings.values())):
        return {key: item["value"] for key, item in settings.items()}
    return document


def _is_wandb_wrapper(item: Any) -> bool:
    return isinstance(item, dict) and item.keys() - {"desc"} == {"value"}
