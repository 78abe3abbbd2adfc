"""Selects, by path alone, the files of a run that may contain metrics."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from artsync._analysis.metric_files import mlflow
from artsync._analysis.metric_files.metric_log import LogFormat
from artsync._analysis.paths import TRAINER_STATE_FILE, NaturalSortKey, get_natural_sort_key, group_by_output_directory
from artsync._tree import Entry, Tree

_MAX_FILES_BY_FORMAT: dict[LogFormat, int] = {"csv": 24, "json": 24, "mlflow": 200, "tensorboard": 200}
_MAX_ARCHIVED_FILES = 24  # Each costs a request.
_MAX_TRAINERS = 4
_MAX_LOGS_PER_DIRECTORY = 32  # A directory with more CSV and JSON files than this is a dataset.
_MAX_CHECKED_DATASET_NAMES = 999
_MAX_CANDIDATES = 5000  # Applies to directories and to files.

_LOG_EXTENSIONS = (".csv", ".tsv", ".json", ".jsonl", ".ndjson")
_FORMATS_BY_TEXT_LOG_NAME: dict[str, LogFormat] = {
    "log.txt": "json",
    "stats.txt": "json",
    "training.log": "csv",
    "progress.txt": "csv",
}
_CANDIDATE_SUFFIXES = (*_LOG_EXTENSIONS, *map(str.upper, _LOG_EXTENSIONS), *_FORMATS_BY_TEXT_LOG_NAME)
_STANDARD_LOG_NAME_PATTERN = re.compile(
    r"(?:(?:all|train|training|eval|test|val|final|wandb)[-_])?"
    r"(?:metrics|results?|history|log|progress|scalars|summary)\.\w+"
)
_LOG_WORD_PATTERN = re.compile(
    r"metric|result|history|progress|scalar|summary|score|perf|loss|accuracy|curve|report|"
    r"(?<![a-z])(?:logs?|stats?|eval|evaluation|training)(?![a-z])"
)
_NON_LOG_WORD_PATTERN = re.compile(
    r"config|args|param|predict(?!_results)|preds|sample|token|vocab|meta|index|annot|dataset"
)
_IGNORED_DIRECTORY_PATTERN = re.compile(
    r"(?:^|/)(?:\.[^/]*|(?:tmp-)?checkpoint-\d+|node_modules|site-packages|venv|files/(?:media|code))(?:/|$)"
)
_DATA_DIRECTORY_PATTERN = re.compile(r"(?i)(?:^|/)(?:data|datasets?|annotations|samples|predictions|cache)(?:/|$)")


class LogFile(NamedTuple):
    """A file that may contain metrics."""

    entry: Entry
    format: LogFormat
    has_log_name: bool = True  # Otherwise it is a log only if its first lines have a step or an epoch.


@dataclass
class LogSelection:
    """The files to read."""

    # Smallest first, so that one huge file cannot use up the read budget of the others.
    log_files: list[LogFile] = field(default_factory=list)
    # For each Hugging Face trainer, the paths of the copies of its state.
    trainer_states: list[list[str]] = field(default_factory=list)
    is_truncated: bool = False  # A limit excluded a probable log.


def select_log_files(tree: Tree) -> LogSelection:
    """Select the files in `tree` that are most likely to contain metrics, up to the limits."""
    candidate_paths = [path for path in tree.entries if path.endswith(_CANDIDATE_SUFFIXES) or "tfevents" in path]
    names_by_directory: dict[str, list[str]] = defaultdict(list)
    state_paths = []
    for path in candidate_paths:
        directory, _, name = path.rpartition("/")
        if name != TRAINER_STATE_FILE:
            names_by_directory[directory].append(name)
        elif tree.entries[path].kind == "file":
            state_paths.append(path)

    selection = LogSelection()
    _select_trainer_states(state_paths, selection)
    candidates = _find_candidates(tree, names_by_directory, selection)
    _select_within_limits(candidates, selection)
    selection.log_files.sort(key=lambda log_file: (log_file.entry.size, log_file.entry.path))
    return selection


def _select_trainer_states(state_paths: list[str], selection: LogSelection) -> None:
    paths_by_directory = group_by_output_directory(state_paths)
    directories = [directory for directory in paths_by_directory if not _IGNORED_DIRECTORY_PATTERN.search(directory)]
    directories.sort(key=_get_depth)
    selection.trainer_states = [paths_by_directory[directory] for directory in directories[:_MAX_TRAINERS]]
    if len(directories) > _MAX_TRAINERS:
        selection.is_truncated = True


def _get_depth(directory: str) -> int:
    return directory.count("/") + 1 if directory else 0


def _find_candidates(tree: Tree, names_by_directory: dict[str, list[str]], selection: LogSelection) -> list[LogFile]:
    """Find MLflow's metrics and the logs in `names_by_directory`, shallowest first. A limit marks `selection`."""
    candidates = [LogFile(tree.entries[path], "mlflow") for path in mlflow.find_value_files(tree, "metrics")]
    directories = sorted(names_by_directory)
    directories.sort(key=_get_depth)
    if len(directories) > _MAX_CANDIDATES:
        selection.is_truncated = True
    for directory in directories[:_MAX_CANDIDATES]:
        if len(candidates) > _MAX_CANDIDATES:
            selection.is_truncated = True
            break
        if not _IGNORED_DIRECTORY_PATTERN.search(directory):
            candidates += _find_directory_candidates(tree, directory, names_by_directory[directory], selection)
    return candidates


def _find_directory_candidates(tree: Tree, directory: str, names: list[str], selection: LogSelection) -> list[LogFile]:
    event_names = sorted(name for name in names if "tfevents" in name)
    text_names = [name for name in names if "tfevents" not in name]
    if len(text_names) > _MAX_LOGS_PER_DIRECTORY:
        for name in text_names[:_MAX_CHECKED_DATASET_NAMES]:
            if _is_log_name(name) and not _STANDARD_LOG_NAME_PATTERN.fullmatch(name):
                selection.is_truncated = True
                break
        text_names = list(filter(_STANDARD_LOG_NAME_PATTERN.fullmatch, text_names))
    candidates = []
    for name in (*event_names[-_MAX_CANDIDATES:], *text_names):
        entry = tree.entries[f"{directory}/{name}" if directory else name]
        if entry.kind != "file" or not entry.size:
            continue
        if log_file := _classify_file(entry, directory, name.lower()):
            candidates.append(log_file)
    return candidates


def _classify_file(entry: Entry, directory: str, name: str) -> LogFile | None:
    """Classify `entry` by its `directory` and lowercase `name`. Return None if it is not a log."""
    if "tfevents" in name:
        if name.endswith((".profile-empty", ".sagemaker-uploaded")):
            return None
        return LogFile(entry, "tensorboard")
    for suffix, log_format in _FORMATS_BY_TEXT_LOG_NAME.items():
        if name.endswith(suffix):
            return LogFile(entry, log_format, has_log_name=False)
    has_log_name = _is_log_name(name)
    if not has_log_name and _is_data_file(directory, name):
        return None
    return LogFile(entry, "csv" if name.endswith((".csv", ".tsv")) else "json", has_log_name)


def _is_log_name(name: str) -> bool:
    return bool(_LOG_WORD_PATTERN.search(name)) and not _NON_LOG_WORD_PATTERN.search(name)


def _is_data_file(directory: str, name: str) -> bool:
    return bool(
        name.endswith(".json") or _NON_LOG_WORD_PATTERN.search(name) or _DATA_DIRECTORY_PATTERN.search(directory)
    )


def _select_within_limits(candidates: list[LogFile], selection: LogSelection) -> None:
    """Add the most probable `candidates` to `selection`. Among equals the newest win, as they have the last values."""
    newest_first = sorted(candidates, key=_get_recency_key, reverse=True)
    remaining_by_format = dict(_MAX_FILES_BY_FORMAT)
    archived_count = 0
    for log_file in sorted(newest_first, key=_get_probability_rank):
        if remaining_by_format[log_file.format] and archived_count < _MAX_ARCHIVED_FILES:
            selection.log_files.append(log_file)
            remaining_by_format[log_file.format] -= 1
            if log_file.entry.digest:  # Only an archive's entries have one.
                archived_count += 1
        elif log_file.has_log_name:
            selection.is_truncated = True


def _get_recency_key(log_file: LogFile) -> NaturalSortKey:
    path = log_file.entry.path
    return get_natural_sort_key(path.rpartition("/")[2] + path)


def _get_probability_rank(log_file: LogFile) -> tuple[bool, bool, int]:
    path = log_file.entry.path
    name = path.rpartition("/")[2]
    has_standard_name = log_file.format == "tensorboard" or _STANDARD_LOG_NAME_PATTERN.fullmatch(name)
    return not log_file.has_log_name, not has_standard_name, path.count("/")
