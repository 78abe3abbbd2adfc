"""Reads and generates pointer files: text files that identify the newest checkpoint by its name, path or step."""

import posixpath
import re
from collections import defaultdict

from artsync._checkpoints import names, probes, vocabulary, weights
from artsync._checkpoints.discovery_context import Candidate, DiscoveryContext
from artsync._checkpoints.model import Checkpoint, Pointer
from artsync._tree import Tree

MEGATRON_TRACKER = "latest_checkpointed_iteration.txt"
MEGATRON_TRAIN_STATE = "latest_train_state.pt"  # Megatron's second tracker.

_FRAMEWORK_POINTER_NAMES = ("latest", "last_checkpoint", MEGATRON_TRACKER)
_POINTER_NAME_BY_FORMAT = {"deepspeed": "latest", "megatron": MEGATRON_TRACKER}
_POINTER_NAME = re.compile(r"(?i)[\w-]*(?:last|latest)[\w-]*(?:\.txt|\.ckpt|\.rank_\d+)?")
_POINTER_WORDS = vocabulary.LAST | vocabulary.MODEL | vocabulary.STEP | vocabulary.EPOCH
_POINTER_WORDS |= {"checkpointed", "saved", "global", "tag", "path", "rank", "txt"}
_MMENGINE_CHECKPOINT_NAME = re.compile(r"(?:best_.+_)?(?:epoch|iter)_\d+\.pth")

type _ComponentsByOwner = dict[Candidate, list[Candidate]]  # Each checkpoint's components in one directory.


def is_pointer_name(name: str) -> bool:
    """Return whether `name` is like `latest.txt` or `last_checkpoint`, and unlike `last_eval_step`."""
    if name == "checkpoint":
        return True
    if "st" not in name.lower():  # Rejects most names faster than the regular expression.
        return False
    return _POINTER_NAME.fullmatch(name) is not None and names.split_words(name) <= _POINTER_WORDS


def read_pointer_text(context: DiscoveryContext, path: str) -> str:
    """Return the single line in the pointer file at `path`, or an empty string."""
    if context.get_size(path) > probes.MAX_PATH_LENGTH:
        return ""
    return context.get_probe_result(path, "line", probes.read_single_line) or ""


def read_pointers(context: DiscoveryContext) -> None:
    """Record in `context` what each pointer file names, and give each candidate the pointers that would select it."""
    components_by_directory: dict[str, _ComponentsByOwner] = defaultdict(lambda: defaultdict(list))
    for candidate in context.candidates.values():
        for component in (candidate, *candidate.components):
            if component.format:
                components_by_directory[component.directory][candidate].append(component)

    for directory, components_by_owner in components_by_directory.items():
        children = context.get_children(directory)
        pointer_names = set()
        for name, entry in children.items():
            if entry.kind == "file" and is_pointer_name(name) and entry.path not in context.pointers:
                pointer_names.add(name)
        for owner in components_by_owner:
            expected_name = _POINTER_NAME_BY_FORMAT.get(owner.format)
            if expected_name and expected_name not in children:
                pointer_names.add(expected_name)
        for name in sorted(pointer_names):
            _read_pointer(context, posixpath.join(directory, name), components_by_owner)


def build_pointer_files(tree: Tree, checkpoint: Checkpoint, root: str = "") -> dict[str, bytes]:
    """Return the pointer files, by path, that make a trainer resume from `checkpoint` of `tree` restored in `root`."""
    contents_by_path = {}
    for pointer in checkpoint.pointers:
        text = pointer.text
        if pointer.is_absolute:
            text = posixpath.join(root or tree.root, text)
        contents_by_path[pointer.path] = text.encode(errors="surrogateescape")
    return contents_by_path


def _read_pointer(context: DiscoveryContext, path: str, components_by_owner: _ComponentsByOwner) -> None:
    file_name = posixpath.basename(path)
    text = read_pointer_text(context, path)
    target = _find_target(text, components_by_owner)
    if target is None and file_name not in _FRAMEWORK_POINTER_NAMES:
        return
    if path in context.tree.entries:
        recorded_path = posixpath.basename(target.path) if target and "/" not in text else text
        context.add_pointer(path, [recorded_path])
    elif len(components_by_owner) == 1:
        # The pointer is written last, so the very first save has not ended.
        (owner,) = components_by_owner
        has_optimizer = any("_optim_states" in owner_path for owner_path in owner.files)
        owner.is_complete &= owner.format == "deepspeed" and has_optimizer

    is_mmengine = file_name == "last_checkpoint" and _is_mmengine_pointer(text, components_by_owner)
    for owner, components in components_by_owner.items():
        component = components[0]
        if target:
            component = next((other for other in components if other.name.pattern == target.name.pattern), component)
        if file_name == "last_checkpoint" and owner.format == "torch":
            owner.format = "mmengine" if is_mmengine else "detectron2"
        if file_name == MEGATRON_TRACKER and _is_ahead_of_tracker(component, target, text):
            owner.is_complete = False

        is_expected = _POINTER_NAME_BY_FORMAT.get(component.format) == file_name
        if is_mmengine or text.startswith("/"):
            owner.pointers.append(Pointer(path, component.path, is_absolute=True))
        elif target or is_expected or file_name in ("last_checkpoint", MEGATRON_TRACKER):
            example_text = text if target else ""
            owner.pointers.append(Pointer(path, _format_pointer_text(component, example_text, file_name)))


def _find_target(text: str, components_by_owner: _ComponentsByOwner) -> Candidate | None:
    """Return the first component that the pointer `text` identifies."""
    if not text:
        return None
    target_name = posixpath.basename(text.rstrip("/"))
    for components in components_by_owner.values():
        for component in components:
            name = posixpath.basename(component.path)
            if text.isdecimal() and text != name:
                is_match = int(text) == component.name.step
            else:
                is_match = target_name in (name, weights.split_suffix(name)[0])
            if is_match:
                return component
    return None


def _is_mmengine_pointer(text: str, components_by_owner: _ComponentsByOwner) -> bool:
    """Return whether a `last_checkpoint` file with `text` is MMEngine's, rather than Detectron2's."""
    if "/" in text:
        return True
    return any(_MMENGINE_CHECKPOINT_NAME.fullmatch(posixpath.basename(owner.path)) for owner in components_by_owner)


def _is_ahead_of_tracker(component: Candidate, target: Candidate | None, text: str) -> bool:
    """Return whether `component` is a later step than Megatron's tracker has committed, with `text` for `target`."""
    if text == "release" and component.name.order:
        return True
    if target is None or not target.name.order or component.name.pattern != target.name.pattern:
        return False
    return component.name.order > target.name.order


def _format_pointer_text(component: Candidate, example_text: str, file_name: str) -> str:
    """Return the text that selects `component` in the pointer `file_name`, in the style of `example_text`."""
    if (example_text.isdecimal() or file_name == MEGATRON_TRACKER) and component.name.step is not None:
        width = len(example_text) if example_text.startswith("0") else 1
        return f"{component.name.step:0{width}}"
    name = posixpath.basename(component.path)
    if example_text and not weights.split_suffix(example_text)[1]:
        name, _ = weights.split_suffix(name)
    return posixpath.join(posixpath.dirname(example_text.rstrip("/")), name)
