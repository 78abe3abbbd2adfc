"""Build trainers' run directories in memory from small files, and check the checkpoints that artsync detects.

A layout has its `files` in saving order, the acceptable answers for `latest`, the files `needed` to resume from it,
and those `removable` by `--keep-last 1`, grouped by checkpoint in `old`. `holds` gives numbers inside a torch file.
The answers are model-labelled.
"""

import gzip
import io
import json
import pickle
import posixpath
import random
import re
import struct
import zipfile
from functools import lru_cache
from pathlib import Path

from artsync._checkpoints import build_pointer_files, find_checkpoints
from artsync._tree import Entry, Tree, add_parent_directories
from artsync._workspace.cleanup_plan import plan_keep_last

LAYOUTS = json.loads(gzip.decompress((Path(__file__).parents[1] / "data" / "layouts.json.gz").read_bytes()))

_NON_WEIGHTS_PATTERN = re.compile(
    r"^(rng|random|sched|scaler|data\.|metadata|extra_state|custom|recipe|train\.)|processor"
)
_OPTIMIZER_PATTERN = re.compile(r"^opt|_optim(_states)?\.|\.state$")


def _build_zip(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data)
    return buffer.getvalue()


def _build_file_content(path, kind, paths, extra_state):
    directory, name = posixpath.split(path)
    if _NON_WEIGHTS_PATTERN.search(name):
        key = "value"
    elif _OPTIMIZER_PATTERN.search(name):
        key = "param_groups"
    else:
        key = "layer.weight"
    random_bytes = random.Random(path).randbytes(2048)
    match kind:
        case "torch":
            return _build_zip(
                {"archive/data.pkl": pickle.dumps({key: [], **extra_state}, 2), "archive/data/0": random_bytes}
            )
        case "safetensors":
            header = json.dumps({key: {"dtype": "U8", "shape": [2048], "data_offsets": [0, 2048]}}).encode()
            return struct.pack("<Q", len(header)) + header + random_bytes
        case "pickle" if name == ".metadata":
            sibling_names = [posixpath.basename(other) for other in paths if posixpath.dirname(other) == directory]
            return pickle.dumps(sibling_names, 4)
        case "pickle":
            return pickle.dumps({"w": random_bytes}, 4)
        case "npz":
            return _build_zip({"w.npy": random_bytes})
        case "zip":
            return _build_zip({"data": "{}", "policy.pth": random_bytes})
        case "hdf5":
            return b"\x89HDF\r\n\x1a\n\2\x08\x08\0" + struct.pack("<4Q", 0, 0, 44 + len(random_bytes), 0) + random_bytes
        case "json":
            return b"{}\n"
        case "bytes":
            return b"\1\2" + random_bytes
    return kind.removeprefix("text:").encode()


def build_contents(layout):
    """Map each path of `layout`, in write order, to the file's bytes or the symlink's target."""
    paths = [path for path, _ in layout["files"]]
    state_by_path = layout.get("holds", {})
    contents = {}
    for path, kind in layout["files"]:
        if kind.startswith("link:"):
            contents[path] = kind.removeprefix("link:")
        else:
            contents[path] = _build_file_content(path, kind, paths, state_by_path.get(path, {}))
    return contents


@lru_cache(maxsize=1024)
def _run_probe(probe, content):
    return probe(io.BytesIO(content), len(content))


class _CachingTree(Tree):
    """The states of one run share most of their files, so the same bytes are probed only once."""

    def get_probe_result(self, path, probe_name, probe):
        return super().get_probe_result(path, probe_name, lambda file, size: _run_probe(probe, file.read()))


def build_tree(contents):
    """Build a tree from `contents`, with modification times one second apart."""
    entries = {}
    for index, (path, content) in enumerate(contents.items()):
        mtime_ns = index * 10**9
        if isinstance(content, str):
            entries[path] = Entry(path, "link", 0, mtime_ns, target=content)
        else:
            entries[path] = Entry(path, "file", len(content), mtime_ns)
    add_parent_directories(entries)
    return _CachingTree(entries, lambda path: io.BytesIO(contents[path]), "/run")


def get_removed_files(tree, catalog):
    """Return the files that `--keep-last 1` would remove from `tree`, given its `catalog`."""
    removed_files = set()
    for decision in plan_keep_last(tree, catalog, 1):
        if decision.action == "remove":
            removed_files.update(decision.files)
    return removed_files


def find_layout_errors(layout, tree):
    """Compare the latest checkpoint, its pull and the cleanup of `tree` with `layout`. Return paths by error kind."""
    catalog = find_checkpoints(tree)
    latest = catalog.latest
    removed_files = get_removed_files(tree, catalog)
    latest_path = None
    pulled_files = set()
    if latest:
        latest_path = latest.path
        pulled_files = {*latest.files, *latest.dependencies, *build_pointer_files(tree, latest)}
    binary_files = {path for path, kind in layout["files"] if not kind.startswith(("json", "text:", "link:"))}
    leftover_files = []
    for old_files in layout["old"]:
        if removed_files & set(old_files):
            leftover_files += [file for file in old_files if file in binary_files - removed_files]
    errors = {
        "wrongly removed": sorted(removed_files - set(layout["removable"])),
        "half removed": leftover_files,
        "wrong latest": [] if latest_path in layout["latest"] else [latest_path],
        "not pulled": sorted(set(layout["needed"]) - pulled_files),
    }
    return {error_kind: paths for error_kind, paths in errors.items() if paths}
