"""Reads the training settings of a Hugging Face run, whose config.json describes only the model."""

import io
from typing import NamedTuple

from artsync._analysis.config_files.includes import FileReader
from artsync._analysis.config_files.values import Settings, flatten_settings, to_json_data
from artsync._analysis.masking import mask_secret_values
from artsync._analysis.paths import TRAINER_STATE_FILE, group_by_output_directory
from artsync._checkpoints.formats.huggingface import parse_state
from artsync._disk import format_decode_error
from artsync._limits import LimitExceededError
from artsync._tree import Tree, is_metadata_path
lazy from artsync._analysis.config_files.pickle_settings import parse_pickled_settings

ARGUMENTS_FILE = "training_args.bin"
TRAINER_FILES = (ARGUMENTS_FILE, TRAINER_STATE_FILE)
MODEL_CONFIG_FILES = ("config.json", "adapter_config.json")

_STATE_SETTING_KEYS = (
    "train_batch_size",
    "num_train_epochs",
    "max_steps",
    "logging_steps",
    "eval_steps",
    "save_steps",
    "trial_params",
)
_MAX_OPTIONAL_STATE_BYTES = 4 * 2**20
_MAX_COPIES = 3  # The newest may be incomplete.


class TrainingSettings(NamedTuple):
    """The flat settings from a trainer's files."""

    values: Settings
    errors: list[str]  # A message for each copy that could not be read.
    warnings: list[str]  # Those of `errors` that an incomplete write does not explain.


def find_trainer_files(tree: Tree) -> dict[str, list[str]]:
    """Map the name of each trainer file in `tree` to the paths of its copies, in the order in which to try them.

    They are from the trainer whose output directory is the root, or else from the only trainer.
    """
    paths = []
    for path in tree.entries:
        if path.endswith(TRAINER_FILES) and path.rpartition("/")[2] in TRAINER_FILES and not is_metadata_path(path):
            paths.append(path)
    paths_by_directory = group_by_output_directory(paths)
    if len(paths_by_directory) == 1:
        (trainer_paths,) = paths_by_directory.values()
    else:
        trainer_paths = paths_by_directory.get("", [])

    argument_paths = [path for path in trainer_paths if path.endswith(ARGUMENTS_FILE)]
    state_paths = [path for path in trainer_paths if path.endswith(TRAINER_STATE_FILE)]
    if argument_paths:  # The state then adds too little to justify parsing a long history.
        state_paths = [path for path in state_paths if tree.entries[path].size <= _MAX_OPTIONAL_STATE_BYTES]
    copies_by_name = {ARGUMENTS_FILE: argument_paths, TRAINER_STATE_FILE: state_paths}
    return {name: copies[:_MAX_COPIES] for name, copies in copies_by_name.items() if copies}


def read_training_settings(trainer_files: dict[str, list[str]], read_file: FileReader) -> TrainingSettings:
    """Read the first valid copy of each of `trainer_files` with `read_file`. An earlier file's keys take precedence."""
    training = TrainingSettings({}, [], [])
    for name, paths in trainer_files.items():
        parse_content = parse_arguments if name == ARGUMENTS_FILE else _parse_state_settings
        for path in paths:
            try:
                settings = parse_content(read_file(path) or b"")
            except UnicodeDecodeError as error:
                message = format_decode_error(path, error)
                training.errors.append(message)
                training.warnings.append(message)
            except ValueError as error:
                message = f"Cannot read the training settings in {path}: {error}."
                training.errors.append(message)
                if isinstance(error, LimitExceededError):
                    training.warnings.append(message)
            else:
                for key, value in settings.items():
                    training.values.setdefault(key, value)
                break
    return training


def parse_arguments(content: bytes) -> Settings:
    """Parse the `content` of a training_args.bin as flat settings. Raises ValueError.

    Secrets are masked, since the pickle can contain a `hub_token` without its owner's knowledge.
    """
    return mask_secret_values(flatten_settings(parse_pickled_settings(content)))


def add_training_settings(config: Settings, training_settings: Settings) -> Settings:
    """Return `config` with `training_settings` added. A key whose values conflict is added as `training_args.KEY`."""
    combined_settings = dict(config)
    for key, value in training_settings.items():
        if key in config and config[key] != value:
            combined_settings[f"training_args.{key}"] = value
        else:
            combined_settings[key] = value
    return combined_settings


def _parse_state_settings(content: bytes) -> Settings:
    state = parse_state(io.BytesIO(content), len(content))
    if not isinstance(state, dict):
        raise ValueError("it should hold a JSON object")
    settings = {key: state[key] for key in _STATE_SETTING_KEYS if state.get(key) is not None}
    return flatten_settings(to_json_data(settings))
