"""The state of one discovery pass over a tree: directory listings, probe results and checkpoint candidates."""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import IO, Any, NotRequired, TypedDict

from artsync._checkpoints.model import Pointer, TrainingProgress
from artsync._checkpoints.names import ParsedName
from artsync._limits import MAX_OPERATIONS, OPERATIONS_UNIT, LimitExceededError, ParsingBudget
from artsync._tree import (
    METADATA_DIRECTORY,
    PAIRED_CHECKPOINTS_DIRECTORY,
    Entry,
    Tree,
    iterate_parents,
    split_node_file_path,
)

LIMIT_TOPIC = "limit"  # Recorded for each file that was too large or too deep to parse: which limit it exceeds.

_SHA256_DIGITS = 64
_MAX_LIMIT_WARNINGS = 5
_MIN_OPERATIONS = MAX_OPERATIONS // 32


def format_limit_warnings(tree: Tree) -> list[str]:
    """Format a warning for each of the first few files in `tree` that were found to exceed a limit on parsing."""
    paths = sorted(
        path for path, results in tree.probe_results.items() if LIMIT_TOPIC in results and path in tree.entries
    )
    warnings = []
    for path in paths[:_MAX_LIMIT_WARNINGS]:
        warnings.append(
            f"{path} was not parsed, since {tree.probe_results[path][LIMIT_TOPIC]}. It is archived all the same"
        )
    if len(paths) > _MAX_LIMIT_WARNINGS:
        warnings.append(f"{len(paths) - _MAX_LIMIT_WARNINGS} more files exceed a limit on parsing")
    return warnings


def group_by[T, K](items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """Group `items` by `key`, keeping their order."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


class WeightsInfo(TypedDict):
    """The result of probing one weights file. Archives store it, so the keys must not change."""

    kind: str  # The format, or empty if it is not recognized.
    whole: bool  # Whether the file is complete.
    model: NotRequired[bool]  # True if it has a model's parameters, False if it is clearly something else.
    limit: NotRequired[str]  # The limit on parsing that it exceeds.
    progress: NotRequired[dict[str, int]]  # By unit: "step", "epoch" or "global".
    metrics: NotRequired[dict[str, float]]
    bests: NotRequired[list[list[str]]]  # Lightning only: each callback's monitored metric and best path.
    ranked: NotRequired[list[list[Any]]]  # Lightning only: the metric, file name and value that each ranked last.


@dataclass(eq=False)
class Candidate:
    """A file, prefix or directory that a reader found. Merged with its step's other components, it is a checkpoint."""

    path: str
    format: str
    name: ParsedName
    files: list[str]
    is_complete: bool
    directory: str  # The directory that the trainer writes this series to.
    suffix: str = ""  # A slash for a directory.
    series: str = ""
    components: list[Candidate] = field(default_factory=list)  # The candidates that were merged into this one.
    has_model: bool = True
    has_state: bool = False  # It also holds training state, such as the optimizer.
    is_committed: bool = False  # Its format marks the end of a save, so it need not be compared with other steps.
    rank_count: int = 0  # How many processes wrote it, or 0 if unknown.
    unchecked_files: list[str] = field(default_factory=list)  # Their bytes do not show whether they are complete.
    pointers: list[Pointer] = field(default_factory=list)
    dependencies: list[str] = field(default_factory=list)
    recorded_counters: dict[str, int] = field(default_factory=dict)  # The progress stored inside it, by unit.
    scores: dict[str, float] = field(default_factory=dict)  # Metrics that the trainer may be ranking by.
    logged_metrics: dict[str, float] = field(default_factory=dict)  # Other metrics at its step.
    best_records: list[list[str]] = field(default_factory=list)  # Metric and path, as recorded when it was saved.
    ambiguity: str = ""  # The reason that it may not be a training checkpoint.
    is_declared: bool = False  # One of the user's patterns matches it.
    is_pointer_target: bool = False  # The run itself names it as the latest.
    attempt_number: int = 0  # Higher if the lineage shows that it was saved after a later start of the trainer.
    validation_error: str = ""
    alias_of: Candidate | None = None
    mtime_ns: int = 0
    saved_ns: int = 0  # The mtime of its largest file, since results may be added to a directory much later.
    main_size_bytes: int = 0  # Of the file at `path`, without the other components.

    def __post_init__(self) -> None:
        self.series = self.series or posixpath.join(self.directory, self.name.pattern) + self.suffix
        self.scores = {**self.name.metrics, **self.scores}

    @property
    def is_directory(self) -> bool:
        """Whether `path` is a directory."""
        return self.suffix == "/"

    @property
    def progress(self) -> TrainingProgress:
        """The training progress of this candidate, or of its target if it is an alias."""
        target = self.alias_of or self
        name = target.name
        epoch = target.recorded_counters.get("epoch")
        step = target.recorded_counters.get("step")
        if epoch is None and name.unit == "step" and step == name.step:
            epoch = name.epoch  # The step in `epoch3_step100` may count from the start of the epoch.
        named_step = None if name.unit == "epoch" else name.step
        saved_ns = target.saved_ns if "global" in target.recorded_counters else 0
        return TrainingProgress(
            (epoch, step), (name.epoch, named_step), name.order, name.unit, target.directory, saved_ns
        )


@dataclass
class DirectoryListing:
    """The entries of one directory, by name, that no reader has claimed yet."""

    path: str
    files: dict[str, Entry] = field(default_factory=dict)  # Includes links.
    directories: dict[str, Entry] = field(default_factory=dict)

    def join(self, name: str) -> str:
        """Return the path of the entry `name` in this directory."""
        return f"{self.path}/{name}" if self.path else name


class DiscoveryContext:
    """The state of one discovery pass over `tree`."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.candidates: dict[str, Candidate] = {}
        self.pointers: dict[str, list[str]] = {}  # Each pointer file, and the paths that it names, newest first.
        self.component_directories: set[str] = set()  # Directories that each hold one component of every step.
        self.links: list[Entry] = []
        self.warnings: dict[str, None] = {}  # An ordered set.
        self.max_operations = MAX_OPERATIONS  # For decoding the next file.
        # By topic, so that long training logs cannot use up the budget for weights.
        self._budgets: dict[str, ParsingBudget] = defaultdict(ParsingBudget)
        self._component_owners: dict[str, Candidate] = {}  # By the path of each merged component.
        self._children: dict[str, dict[str, Entry]] = defaultdict(dict)
        for path, entry in tree.entries.items():
            if path.startswith(METADATA_DIRECTORY + "/") and not f"{path}/".startswith(
                PAIRED_CHECKPOINTS_DIRECTORY + "/"
            ):
                continue
            directory, _, name = path.rpartition("/")
            self._children[directory][name] = entry
            if entry.kind == "link":
                self.links.append(entry)
        self.links.sort()

    def get_children(self, directory: str) -> dict[str, Entry]:
        """Return the entries in `directory`, by name."""
        return self._children.get(directory, {})

    def list_directory(self, path: str) -> DirectoryListing:
        """Return a new listing of the directory at `path`, sorted by name."""
        listing = DirectoryListing(path)
        for name, entry in sorted(self.get_children(path).items()):
            if entry.kind == "dir":
                listing.directories[name] = entry
            else:
                listing.files[name] = entry
        return listing

    def list_files(self, directory: str) -> list[str]:
        """Return the sorted paths of the files and links under `directory`, at any depth."""
        paths = []
        pending_directories = [directory]
        while pending_directories:
            for entry in self.get_children(pending_directories.pop()).values():
                if entry.kind == "dir":
                    pending_directories.append(entry.path)
                else:
                    paths.append(entry.path)
        return sorted(paths)

    def get_regular_file(self, path: str) -> Entry | None:
        """Return the file at `path`, or the file in the run that a link at `path` resolves to."""
        entry = self.tree.entries.get(path)
        if entry and entry.kind == "link" and (link_chain := self.tree.resolve_links(path)):
            entry = self.tree.entries[link_chain[-1]]
        return entry if entry and entry.kind == "file" else None

    def get_size(self, path: str) -> int:
        """Return the size in bytes of the regular file that `path` resolves to, or 0 if there is none."""
        entry = self.get_regular_file(path)
        return entry.size if entry else 0

    def get_probe_result[T](self, path: str, topic: str, probe: Callable[[IO[bytes], int], T]) -> T | None:
        """Return the result of `probe` for `path`, cached under `topic`, or None if the file cannot be read."""
        entry = self.get_regular_file(path)
        if entry is None:
            return None
        try:
            with self._budgets[topic].meter_file(entry.size):
                return self.tree.get_probe_result(entry.path, topic, probe)
        except LimitExceededError as error:
            self.tree.probe_results.setdefault(entry.path, {})[topic] = None
            self.record_limit(path, str(error))
            return None
        except OSError as error:
            self.add_warning(f"{path} cannot be read ({error.strerror or error}), so it counts as incomplete")
            return None

    def get_cached_result(self, path: str, topic: str) -> Any:
        """Return the probe result already recorded for `path` under `topic`, or None."""
        entry = self.get_regular_file(path)
        if entry is None:
            return None
        return self.tree.probe_results.get(entry.path, {}).get(topic)

    def get_node_results(self, path: str, topic: str) -> list[Any]:
        """Return the results under `topic` for the other nodes' files that have the name `path`."""
        entry = self.get_regular_file(path)
        if entry is None:
            return []
        return [self.tree.probe_results[node_path].get(topic) for node_path in self._node_paths.get(entry.path, ())]

    @cached_property
    def _node_paths(self) -> dict[str, list[str]]:
        """The paths under which other nodes' files have probe results, by the path that each has on its node."""
        node_paths = defaultdict(list)
        for stored_path in self.tree.probe_results:
            if node_file := split_node_file_path(stored_path):
                _, path = node_file
                node_paths[path].append(stored_path)
        return node_paths

    def is_archived_without_result(self, path: str, topic: str) -> bool:
        """Return whether `path` is in an archive whose manifest has no result under `topic`.

        A zip from another tool has no manifest, and so no SHA-256 digests.
        """
        entry = self.get_regular_file(path)
        if entry is None or len(entry.digest) < _SHA256_DIGITS:
            return False
        return topic not in self.tree.probe_results.get(entry.path, ())

    def exceeds_limit(self, path: str) -> bool:
        """Return whether the file at `path` has been found to exceed a limit on parsing."""
        return bool(self.get_cached_result(path, LIMIT_TOPIC))

    def record_limit(self, path: str, reason: str) -> None:
        """Record that the file at `path` exceeds the limit that `reason` describes.

        Each file that uses up `max_operations` halves it, so that many such files cost little more than one.
        """
        entry = self.get_regular_file(path)
        if entry and not self.exceeds_limit(path):
            self.tree.probe_results.setdefault(entry.path, {})[LIMIT_TOPIC] = reason
            if reason.endswith(OPERATIONS_UNIT):
                self.max_operations = max(self.max_operations // 2, _MIN_OPERATIONS)

    def add_warning(self, message: str) -> None:
        """Add `message` to the catalog's warnings, unless it is already there."""
        self.warnings[message] = None

    def warn_if_malformed(self, path: str) -> None:
        """Warn that the commit record at `path` could not be parsed, unless it is missing or exceeds a limit."""
        if path in self.tree.entries and not self.exceeds_limit(path):
            self.add_warning(f"{path} is truncated or malformed, so its checkpoint counts as incomplete")

    def add_candidate(self, candidate: Candidate) -> Candidate:
        """Set the times and size of `candidate`, register it, and return it."""
        paths = candidate.files or [candidate.path]
        entries = [self.get_regular_file(path) or self.tree.entries[path] for path in paths]
        candidate.mtime_ns = max(entry.mtime_ns for entry in entries)
        _, candidate.saved_ns = max((entry.size, entry.mtime_ns) for entry in entries)
        candidate.main_size_bytes = self.get_size(candidate.path)
        self.candidates[candidate.path] = candidate
        return candidate

    def merge_component(self, owner: Candidate, component: Candidate) -> None:
        """Make `component` a part of `owner`, and no longer a candidate of its own."""
        del self.candidates[component.path]
        self._component_owners[component.path] = owner
        owner.components.append(component)
        owner.files += component.files
        owner.dependencies += component.dependencies
        owner.pointers += component.pointers
        owner.unchecked_files += component.unchecked_files
        owner.is_complete &= component.is_complete
        owner.recorded_counters = owner.recorded_counters or component.recorded_counters
        owner.has_model |= component.has_model
        owner.mtime_ns = max(owner.mtime_ns, component.mtime_ns)

    def get_candidate(self, path: str) -> Candidate | None:
        """Return the candidate at `path`, or the one that has a component at `path`."""
        return self.candidates.get(path) or self._component_owners.get(path)

    def add_pointer(self, pointer_path: str, targets: Iterable[str]) -> None:
        """Record that the file at `pointer_path` names `targets`: the latest checkpoint, then any earlier ones."""
        self.pointers[pointer_path] = [target for target in targets if target]
        if not self.pointers[pointer_path]:
            self.add_warning(f"{pointer_path} is empty or malformed, so it is ignored")

    def resolve_recorded_path(self, recorded_path: str, directory: str) -> Candidate | None:
        """Return the candidate that a file in `directory` means by `recorded_path`, even if the run has moved."""
        for path in self._generate_possible_paths(recorded_path.replace("\\", "/"), directory):
            if candidate := self.get_candidate(path):
                return candidate
        return None

    def _generate_possible_paths(self, recorded_path: str, directory: str) -> Iterator[str]:
        if not recorded_path.startswith("/"):
            yield posixpath.normpath(posixpath.join(directory, recorded_path))
        segments = posixpath.normpath(recorded_path).split("/")
        if segments[0] == ".." and segments[-2:-1] != [posixpath.basename(directory or self.tree.root)]:
            return  # It refers to a sibling, not to this directory by way of the trainer's working directory.
        yield posixpath.join(directory, segments[-1])

        base_directories = [directory]
        # A pointer in an external checkpoint directory must not resolve to the run's own files.
        if not f"{directory}/".startswith(PAIRED_CHECKPOINTS_DIRECTORY + "/"):
            base_directories += [*iterate_parents(directory), ""]
        for start_index in range(len(segments) - 1):
            for base_directory in base_directories:
                yield posixpath.join(base_directory, *segments[start_index:])
