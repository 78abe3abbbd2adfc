"""The format of `.artsync/config.json`, in which an archive stores its run's resolved config."""

import json
from dataclasses import dataclass, field
from typing import Annotated, Any

from artsync._analysis.config_files.includes import has_unresolved_includes
from artsync._formats.schema import Key, encode_object
from artsync._limits import MAX_VALUES, parse_json

_FORMAT_VERSION = 1
_MAX_STORED_VALUES = 3 * MAX_VALUES  # The config, the training arguments and the trainer's state.


@dataclass(frozen=True)
class StoredConfig:
    """A config with its includes resolved and its keys flattened."""

    source: Annotated[str, Key("source")]  # The root config file, relative to the run.
    source_sha256: Annotated[str, Key("sha256")]
    settings: Annotated[dict[str, Any], Key("config")]
    errors: Annotated[list[str], Key("unread", optional=True)] = field(default_factory=list)
    # From Hugging Face's trainer files, which change independently of the root config.
    training_settings: Annotated[dict[str, Any], Key("training", optional=True)] = field(default_factory=dict)
    training_errors: Annotated[list[str], Key("training_unread", optional=True)] = field(default_factory=list)
    is_masked: Annotated[bool, Key("masked", optional=True)] = False  # 0.1.0 stored secrets unmasked.


def encode_config(config: StoredConfig) -> bytes:
    """Serialize `config` as JSON."""
    fields = encode_object(config, omit_defaults=True)
    return json.dumps({"format": _FORMAT_VERSION} | fields, indent=1).encode()


def decode_config(content: bytes | None) -> StoredConfig | None:
    """Parse `content`. Return None if it is absent, corrupt or in a later format."""
    try:
        document = parse_json(content or b"", _MAX_STORED_VALUES)
        return _decode_document(document) if document["format"] == _FORMAT_VERSION else None
    except ValueError, LookupError, TypeError, AttributeError:
        return None


def _decode_document(document: dict[str, Any]) -> StoredConfig:
    source = str(document["source"])
    settings = dict(document["config"])
    errors = list(map(str, document.get("unread", [])))
    is_masked = bool(document.get("masked"))
    if not is_masked and has_unresolved_includes(settings, source):  # 0.1.0 resolved only `_base_`.
        errors = [f"artsync 0.1.0 stored {source} with includes unresolved. Push it again from its project."]
    return StoredConfig(
        source=source,
        source_sha256=document["sha256"],
        settings=settings,
        errors=errors,
        training_settings=dict(document.get("training", {})),
        training_errors=list(map(str, document.get("training_unread", []))),
        is_masked=is_masked,
    )
