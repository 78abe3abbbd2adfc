"""Hugging Face `Trainer`: `checkpoint-N` directories, each committed by its `trainer_state.json`."""

import re
from typing import IO, Any, TypedDict, cast

from artsync._checkpoints import probes
from artsync._checkpoints.discovery_context import Candidate, DirectoryListing, DiscoveryContext
from artsync._checkpoints.formats import directory_contents
from artsync._checkpoints.names import ParsedName
from artsync._limits import MAX_HEADER_BYTES, MAX_HEADER_VALUES, can_charge_operations, parse_json
from artsync._tree import Tree, is_metadata_path

CHECKPOINT_NAME = re.compile(r"(?:tmp-)?checkpoint-\d{1,18}")
EXPORT_NAME = re.compile(r"(?:\w+_)?model(?:-\d+-of-\d+)?\.(?:safetensors|bin|h5)")
UNNAMED_METRIC = "best_model_checkpoint"

_STATE_FILE = "trainer_state.json"
_TOPIC = "hf-state-2"
_LEGACY_TOPIC = "hf-state"
_WEIGHTS_FILE = re.compile(r"model[^/]*\.(?:bin|pt|pth|ckpt)$|\.(?:safetensors|distcp|pdparams)$|pytorch_\w+\.bin$")
_FIRST_SHARD = re.compile(r"(?P<stem>\w+)-0*1-of-\d+(?P<suffix>\.\w+)$")
_NON_METRIC_KEY = re.compile(r"^(?:step|epoch)$|runtime$|per_second$|_time$|num_tokens$")
_HISTORY_START = re.compile(rb'"log_history":\s*\[')
_RECORD_START = re.compile(rb"(?<=\},\n {4})\{|(?<=\}, )\{")
_EXCERPT_BYTES = 2**18


class TrainerState(TypedDict):
    """A summary of `trainer_state.json`. Archives store it, so the keys must not change."""

    step: int | None
    best: str  # The path of the best checkpoint.
    best_metric: str  # The metric's name, if the log shows which one has the best value.
    ended: bool
    metrics: dict[str, float]  # Those logged at `step`.


def list_checkpoint_directories(context: DiscoveryContext, listing: DirectoryListing) -> list[str]:
    """Return the `checkpoint-N` names in `listing`, if a `Trainer` wrote them. Other loops use the same names."""
    checkpoint_names = [name for name in listing.directories if CHECKPOINT_NAME.fullmatch(name)]
    file_names: set[str] = set()
    for name in checkpoint_names:
        file_names.update(context.get_children(listing.join(name)))
    if file_names & {_STATE_FILE, "training_args.bin"}:
        return checkpoint_names
    # A `Trainer` writes its arguments before the optimizer, so an optimizer without them has another source.
    has_config = file_names & {"config.json", "adapter_config.json"}
    if len(checkpoint_names) == 1 and has_config and not any("optim" in name for name in file_names):
        return checkpoint_names
    return []


def inspect_candidate(context: DiscoveryContext, candidate: Candidate) -> None:
    """Update `candidate`, after `directory_contents` has inspected it, from the files specific to a `Trainer`."""
    state = _get_state(context, f"{candidate.path}/{_STATE_FILE}")
    candidate.format = "huggingface"
    candidate.is_committed = True
    candidate.name.unit = "step"
    if state is None or not any(map(_WEIGHTS_FILE.search, candidate.files)):
        candidate.is_complete = False
    children = context.get_children(candidate.path)
    for name in children:
        shard = _FIRST_SHARD.match(name)
        if shard and f"{shard['stem']}{shard['suffix']}.index.json" not in children:
            candidate.is_complete = False
    if state:
        candidate.recorded_counters = probes.extract_counters(state)
        candidate.logged_metrics = state["metrics"]
        if state["best"]:
            candidate.best_records = [[state["best_metric"] or UNNAMED_METRIC, state["best"]]]


def parse_state(file: IO[bytes], size: int) -> Any:
    """Parse the `size` bytes of `file`, a trainer_state.json. Raises ValueError.

    Its log grows with training. Past the limit for a file or for the run, only the log's last records and the other
    keys are parsed.
    """
    if size > MAX_HEADER_BYTES or not can_charge_operations(size // probes.JSON_BYTES_PER_OPERATION):
        head = file.read(_EXCERPT_BYTES)
        tail = probes.read_tail(file, size, _EXCERPT_BYTES)
        history_start = _HISTORY_START.search(head)
        record_start = _RECORD_START.search(tail)
        if history_start and record_start:
            return parse_json(head[: history_start.end()] + tail[record_start.start() :], MAX_HEADER_VALUES)
    return probes.read_json(file, size)


def read_state(file: IO[bytes], size: int) -> TrainerState | None:
    """Summarize the `size` bytes of `file`, a trainer_state.json, or return None if they are malformed."""
    state = probes.read_json_object(file, size, parse_state)
    if state is None:
        return None
    step = probes.parse_counter(state.get("global_step"))
    records = []
    if isinstance(state.get("log_history"), list):
        records = [record for record in state["log_history"] if isinstance(record, dict)]
    metrics: dict[str, Any] = {}
    for record in records:
        if record.get("step") == step:
            metrics |= {key: value for key, value in record.items() if not _NON_METRIC_KEY.search(key)}
    return TrainerState(
        step=step,
        best=probes.sanitize_text(state.get("best_model_checkpoint")),
        best_metric=_find_metric_name(records, state.get("best_metric")),
        ended=_has_training_ended(state, records),
        metrics=probes.extract_metrics(metrics),
    )


def find_final_trainer_state(tree: Tree) -> str | None:
    """Return the path of the `trainer_state.json` in `tree` that shows that training has ended, if the newest does."""
    state_paths = [path for path in tree.entries if path.endswith(_STATE_FILE) and not is_metadata_path(path)]
    if not state_paths:
        return None
    context = DiscoveryContext(tree)
    directories = {re.sub(r"(?:^|/)(?:checkpoint-\d+/)?[^/]*$", "", path, count=1) for path in state_paths}
    final_paths = []
    for directory in sorted(directories):
        if not directory or any(map(CHECKPOINT_NAME.fullmatch, context.get_children(directory))):
            final_paths.append(_find_final_state(context, context.list_directory(directory)))
    if not final_paths or not all(final_paths):  # A run that trains in stages has ended only when every stage has.
        return None
    return max(final_paths, key=lambda path: tree.entries[path].mtime_ns)


def _get_state(context: DiscoveryContext, path: str) -> TrainerState | None:
    legacy_state = context.get_cached_result(path, _LEGACY_TOPIC)
    if legacy_state and context.is_archived_without_result(path, _TOPIC):
        # Results under the legacy topic report a preempted run as ended.
        return cast(TrainerState, legacy_state | {"best_metric": "", "ended": False})
    state = context.get_probe_result(path, _TOPIC, read_state)
    if state is None:
        context.warn_if_malformed(path)
    return state


def _find_metric_name(records: list[dict[str, Any]], best_value: object) -> str:
    """Return the only evaluation metric that has `best_value` in `records`, or an empty string."""
    if best_value is None:
        return ""
    metric_names = set()
    for record in records:
        for key, value in record.items():
            if key.startswith("eval_") and value == best_value:
                metric_names.add(key)
    if len(metric_names) != 1:
        return ""
    return probes.sanitize_text(metric_names.pop())[: probes.MAX_METRIC_NAME_LENGTH]


def _has_training_ended(state: dict[str, Any], records: list[dict[str, Any]]) -> bool:
    step = probes.parse_counter(state.get("global_step"))
    max_steps = probes.parse_counter(state.get("max_steps"))
    if step and max_steps and step >= max_steps:
        return True
    match state:
        case {"stateful_callbacks": {"TrainerControl": {"args": {"should_training_stop": True}}, **callbacks}}:
            # A preempted run sets the flag too, and then logs its summary like any other.
            return any(map(_has_stopped_early, callbacks.values()))
    return bool(records and "train_runtime" in records[-1])


def _has_stopped_early(callback: Any) -> bool:
    match callback:
        case {
            "args": {"early_stopping_patience": int(max_count)},
            "attributes": {"early_stopping_patience_counter": int(evaluation_count)},
        }:
            return evaluation_count >= max_count
        case list():
            return any(_has_stopped_early(instance) for instance in callback if isinstance(instance, dict))
    return False


def _find_final_state(context: DiscoveryContext, listing: DirectoryListing) -> str:
    """Return the path of the state file that ends training in the output directory `listing`, or an empty string."""
    names_by_step = {}
    for name in filter(CHECKPOINT_NAME.fullmatch, listing.directories):
        names_by_step[int(name.rpartition("-")[2])] = name
    newest_step = max(names_by_step, default=-1)
    state_path = listing.join(_STATE_FILE)
    state = _get_state(context, state_path)
    # A higher checkpoint, complete or not, means that training continued after this file was written.
    if state and state["ended"] and (state["step"] or 0) >= newest_step:
        return state_path
    if not names_by_step:
        return ""

    checkpoint_path = listing.join(names_by_step[newest_step])
    candidate = Candidate(checkpoint_path, "", ParsedName(), context.list_files(checkpoint_path), False, listing.path)
    directory_contents.inspect_candidate(context, candidate)
    inspect_candidate(context, candidate)
    state_path = f"{checkpoint_path}/{_STATE_FILE}"
    state = _get_state(context, state_path)
    return state_path if candidate.is_complete and state and state["ended"] else ""
