"""Drop-in replacements for the helper module that trainers such as UnFlow carry.

They need no TensorFlow, and no `gdrive` or `zip` program.
"""

import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from artsync._analysis.config_files.ini import parse_ini
from artsync._analysis.config_files.scalars import parse_scalar
from artsync._commands.describe import load_local_catalog
from artsync._config import Config, load_config
from artsync._context import Context
from artsync._destination import quote_argument, validate_archive_name
from artsync._disk import decode_text, format_decode_error
from artsync._errors import ArtsyncError, format_list, translate_os_errors
from artsync._limits import MAX_CONFIG_BYTES, ExpansionCounter, check_limit
from artsync._results import PushResult
from artsync._service.push_executor import push_run
from artsync._sync.local_run import PushOptions

__all__ = ["config_dict", "convert_input_strings", "tryremove", "upload_gdrive"]

_TRAINER_CONFIG_PATH = "../config.ini"
_GROUPED_INTEGER_PATTERN = re.compile(r"[-+]?[1-9][0-9]{0,2}(?:_[0-9]{3}){0,20}")


@dataclass
class _CheckpointState:
    """The fields of TensorFlow's CheckpointState that trainers use."""

    model_checkpoint_path: str
    all_model_checkpoint_paths: list[str]


def upload_gdrive(upload_dir: str | os.PathLike[str], gdrive_filename: str) -> PushResult:
    """Push `upload_dir` to the configured destination, as exactly `gdrive_filename`. Raises ArtsyncError."""
    context = Context(load_config(extra_project_files=[_TRAINER_CONFIG_PATH]))
    options = PushOptions(validate_archive_name(gdrive_filename))
    return push_run(context, Path(upload_dir), options)


def config_dict(config_path: str | os.PathLike[str] = _TRAINER_CONFIG_PATH) -> dict[str, dict[str, Any]]:
    """Read the INI file at `config_path` as `{section: {key: value}}`. Raises ArtsyncError.

    Each value is an int, else a float, else an INI boolean, else the string.
    """
    with (
        translate_os_errors(
            f"read the config {os.path.abspath(config_path)}", "Check the path and the working directory."
        ),
        open(config_path, "rb") as file,
    ):
        content = file.read(MAX_CONFIG_BYTES + 1)
    try:
        check_limit(len(content), MAX_CONFIG_BYTES, "bytes")
        return parse_ini(decode_text(content), os.fspath(config_path), ExpansionCounter(), _parse_setting)
    except UnicodeDecodeError as error:
        raise ArtsyncError(format_decode_error(os.fspath(config_path), error)) from None
    except ValueError as error:
        raise ArtsyncError(f"Cannot read the config {os.fspath(config_path)}: {error}. Correct it.") from None


def _parse_setting(text: str) -> Any:
    """Convert `text` for a trainer, which computes with `100_000` and `inf` too."""
    if _GROUPED_INTEGER_PATTERN.fullmatch(text):
        return int(text)
    if text in ("inf", "-inf"):
        return float(text)
    return parse_scalar(text)


def convert_input_strings(config_dct: dict[str, Any], dirs: Mapping[str, Any]) -> None:
    """Convert the manual decay settings of `config_dct` to lists, and its `finetune` to checkpoint states, in place.

    The experiments in `finetune` are searched under the `checkpoints` and `log` entries of `dirs`.
    """
    if "manual_decay_iters" in config_dct and "manual_decay_lrs" in config_dct:
        try:
            iteration_counts = [int(item) for item in _split_list(config_dct["manual_decay_iters"])]
            learning_rates = [float(item) for item in _split_list(config_dct["manual_decay_lrs"])]
        except ValueError as error:
            raise ArtsyncError(f"manual_decay_iters and manual_decay_lrs take lists of numbers: {error}.") from None
        config_dct["manual_decay_iters"] = iteration_counts
        config_dct["manual_decay_lrs"] = learning_rates
        config_dct["num_iters"] = sum(iteration_counts)
    if "finetune" in config_dct:
        states = []
        for item in _split_list(config_dct["finetune"]):
            is_converted = isinstance(item, _CheckpointState)
            states.append(item if is_converted else _find_checkpoint_state(item, dirs))
        config_dct["finetune"] = states


def tryremove(name: str | os.PathLike[str], file: bool = False) -> None:
    """Remove the directory tree `name`, or with `file` the file `name`. An OSError is ignored."""
    with suppress(OSError):
        if file:
            os.remove(name)
        else:
            shutil.rmtree(name)


def _split_list(value: Any) -> list[Any]:
    """Split `value` at commas. It may also be a single number, or a list from an earlier conversion."""
    if isinstance(value, list):
        return value
    return [item.strip() for item in str(value).split(",") if item.strip()]


def _find_checkpoint_state(experiment_name: str, dirs: Mapping[str, Any]) -> _CheckpointState:
    directories = []
    if "checkpoints" in dirs:
        directories.append(os.path.join(str(dirs["checkpoints"]), experiment_name))
    if "log" in dirs:
        directories.append(os.path.join(str(dirs["log"]), "ex", experiment_name))
    for directory in filter(os.path.isdir, directories):
        catalog = load_local_catalog(Context(Config()), directory)
        if catalog.latest:
            complete_checkpoints = [checkpoint for checkpoint in catalog.checkpoints if checkpoint.complete]
            paths = [os.path.join(directory, checkpoint.path) for checkpoint in complete_checkpoints]
            return _CheckpointState(os.path.join(directory, catalog.latest.path), paths)
    raise ArtsyncError(
        f"The experiment '{experiment_name}' in finetune has no complete checkpoint. "
        f"Check its name, or fetch it with `artsync resolve {quote_argument(experiment_name)} --pull`. "
        f"Looked in:{format_list(directories)}"
    )
