"""Lightning: a PyTorch file whose callbacks record the path of the best checkpoint."""

import math
import re
from collections.abc import Callable
from typing import Any

from artsync._checkpoints import probes

_MAX_CALLBACKS = 6
_MAX_FILE_NAME_LENGTH = 255


def is_lightning_state(state: dict[str, Any]) -> bool:
    """Return whether Lightning wrote the checkpoint dictionary `state`."""
    return "pytorch-lightning_version" in state or ("callbacks" in state and "global_step" in state)


def extract_best_records(state: dict[str, Any]) -> list[list[str]]:
    """Return each callback's metric and best path in `state`. One with no metric records its newest file as best."""
    records = []
    for callback in _get_callbacks(state):
        if best_path := probes.sanitize_text(callback.get("best_model_path")):
            metric = probes.sanitize_text(callback.get("monitor"))
            records.append([metric[: probes.MAX_METRIC_NAME_LENGTH], best_path])
    return records[:_MAX_CALLBACKS]


def extract_newest_scores(state: dict[str, Any], read_scalar: Callable[[Any], float]) -> list[list[Any]]:
    """Return the metric, file name and value of the newest entry in the top k of each callback in `state`.

    That entry is often the checkpoint itself. `read_scalar` reads the value of a tensor.
    """
    scores = []
    for callback in _get_callbacks(state):
        match callback:
            case {"monitor": str(metric), "best_k_models": dict(tensors_by_path)} if tensors_by_path:
                path, tensor = tensors_by_path.popitem()
                value = read_scalar(tensor)
                if math.isfinite(value):
                    file_name = re.split(r"[/\\]", path)[-1]
                    scores.append([metric[: probes.MAX_METRIC_NAME_LENGTH], file_name[:_MAX_FILE_NAME_LENGTH], value])
    return scores[:_MAX_CALLBACKS]


def join_split_name(directory: str, stem: str) -> tuple[str, str]:
    """Return the real `directory` and full `stem` of a file whose name has a slash from a metric such as `val/loss`."""
    while "=" in stem and not stem.startswith(("epoch=", "step=")):
        parent_directory, _, name = directory.rpartition("/")
        if "=" not in name or not name[-1].isalpha():
            break
        directory = parent_directory
        stem = f"{name}/{stem}"
    return directory, stem


def _get_callbacks(state: dict[str, Any]) -> list[dict[str, Any]]:
    callbacks = state.get("callbacks")
    if not isinstance(callbacks, dict):
        return []
    return [callback for callback in callbacks.values() if isinstance(callback, dict)]
