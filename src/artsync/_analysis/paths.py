"""Looks up files in a tree, and sorts paths in the order in which a trainer writes them."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable

from artsync._tree import Entry, Tree

TRAINER_STATE_FILE = "trainer_state.json"
_CHECKPOINT_FILE_PATTERN = re.compile(r"(?:(?P<directory>.*)/)?checkpoint-(?P<step>\d{1,18})/[^/]+")

type NaturalSortKey = list[tuple[int, str]]


def resolve_file(tree: Tree, path: str) -> Entry | None:
    """Return the regular file in `tree` that `path` resolves to, or None if there is none."""
    link_chain = tree.resolve_links(path)
    if not link_chain:
        return None
    entry = tree.entries[link_chain[-1]]
    return entry if entry.kind == "file" else None


def get_natural_sort_key(text: str) -> NaturalSortKey:
    """Return a sort key for `text` that puts `version_9` before `version_10`."""
    sort_key = []
    for index, segment in enumerate(re.split(r"([0-9]+)", text)):
        is_number = index % 2 == 1
        sort_key.append((len(segment) if is_number else 0, segment))
    return sort_key


def parse_checkpoint_step(path: str) -> int | None:
    """Return N if `path` is directly in a Hugging Face `checkpoint-N` directory, and otherwise None."""
    match = _CHECKPOINT_FILE_PATTERN.fullmatch(path)
    return int(match["step"]) if match else None


def group_by_output_directory(paths: Iterable[str]) -> dict[str, list[str]]:
    """Group `paths`, which are copies of Hugging Face files, by their trainer's output directory.

    In each group, the output directory's own copy comes first, and then those in checkpoints, newest first.
    """
    copies_by_directory: dict[str, list[tuple[float, str]]] = defaultdict(list)
    for path in paths:
        if match := _CHECKPOINT_FILE_PATTERN.fullmatch(path):
            copies_by_directory[match["directory"] or ""].append((int(match["step"]), path))
        else:
            copies_by_directory[path.rpartition("/")[0]].append((math.inf, path))
    groups = {}
    for directory, copies in sorted(copies_by_directory.items()):
        groups[directory] = [path for _, path in sorted(copies, reverse=True)]
    return groups
