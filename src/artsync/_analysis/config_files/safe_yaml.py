"""Loads a trainer's YAML as plain data, within limits. No tag executes code."""

from typing import Any

import yaml

from artsync._analysis.config_files.scalars import FLOAT_PATTERN, parse_number
from artsync._analysis.config_files.values import IncludePath
from artsync._limits import MAX_DEPTH, ExpansionCounter, LimitExceededError

_STANDARD_TAG_PREFIX = "tag:yaml.org,2002:"
_SPECIAL_FLOATS = (".inf", "+.inf", "-.inf", ".nan")


class _LimitedLoader(yaml.SafeLoader):
    """A SafeLoader that counts each node, and each expansion of an alias."""

    def __init__(self, text: str, counter: ExpansionCounter) -> None:
        super().__init__(text)
        self._counter = counter
        self._depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias = self.check_event(yaml.AliasEvent)
        self._depth += 1
        self._counter.add(depth=self._depth)
        node = super().compose_node(parent, index)
        if is_alias:
            self._count_expansion(node, self._depth)
        self._depth -= 1
        return node

    def _count_expansion(self, node: Any, depth: int) -> None:
        """Count a copy of `node` at `depth`, as a merge key or a later traversal will produce it."""
        if node.end_mark is None:
            raise LimitExceededError(f"an alias holds itself, so it exceeds the limit of {MAX_DEPTH} levels")
        if isinstance(node, yaml.ScalarNode):
            self._counter.add(characters=len(node.value), depth=depth)
            return
        self._counter.add(depth=depth)
        for item in node.value:
            children = item if isinstance(node, yaml.MappingNode) else [item]  # A mapping's items are pairs.
            for child in children:
                self._count_expansion(child, depth + 1)


def _construct_number(loader: _LimitedLoader, node: Any) -> Any:
    """Construct `node` as a decimal number or text. YAML 1.1 would convert `007`, `1:30` and `20270108_1200`."""
    text = loader.construct_scalar(node)
    if text.lower() in _SPECIAL_FLOATS:
        return float(text.replace(".", ""))
    return parse_number(text)


def _construct_untagged(loader: _LimitedLoader, node: Any) -> Any:
    """Construct `node` as if it had no tag. An empty scalar becomes the name in its tag."""
    if isinstance(node, yaml.MappingNode):
        return loader.construct_mapping(node, deep=True)
    if isinstance(node, yaml.SequenceNode):
        return loader.construct_sequence(node, deep=True)
    return node.value or node.tag.rpartition(":")[2]


def _construct_include(loader: _LimitedLoader, node: Any) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return IncludePath(node.value)
    return _construct_untagged(loader, node)


def _construct_speechbrain_include(loader: _LimitedLoader, path: str, node: Any) -> Any:
    """Construct `!include:PATH`, whose `node` may be a mapping of overrides for the file at `path`."""
    if isinstance(node, yaml.MappingNode):
        return {"include": path} | _construct_untagged(loader, node)
    return IncludePath(path)


def _register_constructors() -> None:
    _LimitedLoader.add_constructor(None, _construct_untagged)  # For every unknown tag.
    for type_name in ("timestamp", "binary", "set", "omap", "pairs"):
        _LimitedLoader.add_constructor(_STANDARD_TAG_PREFIX + type_name, _construct_untagged)
    for type_name in ("int", "float"):
        _LimitedLoader.add_constructor(_STANDARD_TAG_PREFIX + type_name, _construct_number)
    for tag in ("!include", "!inc", "!import"):
        _LimitedLoader.add_constructor(tag, _construct_include)
    _LimitedLoader.add_multi_constructor("!include:", _construct_speechbrain_include)
    # YAML 1.1 parses 1e-3 as a string, but in a config it is meant as a number.
    _LimitedLoader.add_implicit_resolver(_STANDARD_TAG_PREFIX + "float", FLOAT_PATTERN, list("-+.0123456789"))


_register_constructors()


def load_yaml(text: str, counter: ExpansionCounter | None = None) -> Any:
    """Parse `text` within the limits of `counter`. Raises ValueError, with the line where there is one."""
    try:
        return _LimitedLoader(text, counter or ExpansionCounter()).get_single_data()
    except yaml.MarkedYAMLError as error:
        location = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise ValueError(f"{location}{error.problem}") from None
    except (yaml.YAMLError, LookupError, TypeError) as error:
        raise ValueError(" ".join(str(error).split())) from None
