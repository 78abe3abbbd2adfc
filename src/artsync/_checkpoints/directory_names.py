"""Infers from a directory's name what the files in it are."""

import re
from functools import lru_cache
from posixpath import basename
from typing import Literal

from artsync._checkpoints import names, vocabulary
from artsync._checkpoints.discovery_context import DirectoryListing, DiscoveryContext
from artsync._tree import iterate_parents

type DirectoryPurpose = Literal["checkpoints", "data", "reports", ""]

_RANK = re.compile(r"(?:(?:[mtpd]p[-_]?)?rank|[mtpd]p|shard)[-_]?\d+(?:[-_]\d+)*")
_DATA_LOADER_STATE = re.compile(r"(?:data(?:set|loader)?|sampler)_state\D*\d")
_CONFIG_OR_LOG = re.compile(r"config|args|hparams|tfevents|^log|\.(?:log|csv|ya?ml)$")
_COMPONENT_WORDS = vocabulary.COMPONENT | vocabulary.GENERIC | (vocabulary.STATE - {"random"}) | {"lr", "saved", "meta"}
_RUN_WORDS = vocabulary.RUN_SETTING | vocabulary.ARCHITECTURE | vocabulary.LABELS
# Trainers put entire runs under `outputs` and `results`.
_DATA_WORDS = (vocabulary.NEVER_WEIGHTS | vocabulary.DATA) - {"outputs", "results", "random"}
_REPORT_WORDS = vocabulary.REPORTS - {"outputs", "log", "logs"}


def classify_directory(directory: str) -> DirectoryPurpose:
    """Return the purpose that the name of `directory` or its nearest informative ancestor shows, or an empty string."""
    for path in (directory, *iterate_parents(directory)):
        words = names.split_masked_words(path.rpartition("/")[2])
        if words & vocabulary.MODEL:
            if path != directory:
                return ""
            return "reports" if words & vocabulary.REPORTS else "checkpoints"
        if words & _DATA_WORDS:
            return "data"
    return "reports" if names.split_words(directory.rpartition("/")[2]) & _REPORT_WORDS else ""


@lru_cache(maxsize=4096)
def strip_component_directories(directory: str) -> str:
    """Remove the trailing segments of `directory` that name a component: `_actor`, `mp_rank_00`, `training_states`."""
    parent_directory, _, name = directory.rpartition("/")
    base_name = remove_ranks(name)
    is_component = base_name.endswith(("_state", "_states")) or names.split_words(base_name) <= _COMPONENT_WORDS
    if name and is_component and base_name.isascii() and not re.search(r"\d", base_name):
        return strip_component_directories(parent_directory)
    return directory


def get_save_directory(context: DiscoveryContext, directory: str) -> str:
    """Return the directory that the trainer was told to save to: `out` if `directory` is `out/_actor`."""
    if directory in context.component_directories:
        directory = directory.rpartition("/")[0]
    return strip_component_directories(directory)


def get_component_words(directory: str) -> frozenset[str]:
    """Return the words of `directory` below its save directory: `actor` for `out/_actor/mp_rank_00`."""
    return names.split_words(directory[len(strip_component_directories(directory)) :])


def find_component_directories(context: DiscoveryContext, listing: DirectoryListing) -> list[str]:
    """Return the directories in `listing` that hold one component of each step, although their names do not say so.

    `Cam/500.pth` is a component if there is an `Optimizer/500.pth`. So is `rollout/dataset_state_dict_500.pt`, if
    `rollout/` holds nothing but such state.
    """
    paths = [entry.path for entry in listing.directories.values()]
    optimizer_file_names = set()
    for path in paths:
        if "optim" in basename(path).lower() and strip_component_directories(path) != path:
            optimizer_file_names = {name for name in context.get_children(path) if re.search(r"\d", name)}
            break
    component_directories = []
    for path in paths:
        children = context.get_children(path)
        has_only_loader_state = bool(children) and all(map(_DATA_LOADER_STATE.search, children))
        if has_only_loader_state or not optimizer_file_names.isdisjoint(children):
            component_directories.append(path)
    return component_directories


def is_independent_directory(context: DiscoveryContext, directory: str) -> bool:
    """Return whether `directory` is named for a setting (`seed1`, `vit`, `42`, `best`), or has a config or log."""
    name = basename(directory)
    words = names.split_words(name)
    if not words or words & _RUN_WORDS or re.search(r"\d{3}|[=.]", name):
        return True
    return any(map(_CONFIG_OR_LOG.search, context.get_children(directory)))


def remove_ranks(path: str) -> str:
    """Remove rank and shard numbers, such as `mp_rank_00`, from `path`."""
    return _RANK.sub("", path)
