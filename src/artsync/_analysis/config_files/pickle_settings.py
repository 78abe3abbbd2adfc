"""Parses the attributes of a pickled settings object from its opcodes. Nothing that it names is imported or called."""

import io
import zipfile
import zlib
from functools import partial
from typing import Any

from artsync._analysis.config_files.values import Settings, to_json_data
from artsync._checkpoints.pickles import LITERAL_OPCODES, evaluate_pickle
from artsync._limits import MAX_CONFIG_BYTES, MAX_VALUES, ExpansionCounter, LimitExceededError, check_limit

_CONSTANTS_BY_OPCODE = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_UNSUPPORTED_VALUE = "<not read>"
_MAX_NAME_LENGTH = 200
_MAX_PATH_COMPONENTS = 100
_MAX_PATH_COMPONENT_LENGTH = 1000


class _GlobalName(str):
    """The qualified name of a class or function, which is never imported."""


def parse_pickled_settings(content: bytes) -> Settings:
    """Return the public attributes in `content`, which is a pickle or a `torch.save` file. Raises ValueError."""
    try:
        check_limit(len(content), MAX_CONFIG_BYTES, "bytes")
        attributes = _parse_root_object(content)
    except LimitExceededError:
        raise
    except zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, LookupError, TypeError, OverflowError, ValueError:
        raise ValueError("it is truncated, or is not a pickle") from None
    if not isinstance(attributes, dict) or not attributes:
        raise ValueError("it holds no settings")
    # Private attributes are dropped before the copy too, so that they do not count towards its limits.
    public_attributes = {key: value for key, value in attributes.items() if not str(key).startswith("_")}
    return dict(_remove_private_keys(to_json_data(public_attributes)))


def _parse_root_object(content: bytes) -> Any:
    if content.startswith(b"PK"):
        content = _extract_pickle(content)
    evaluate_opcode = partial(_evaluate_opcode, ExpansionCounter())
    parse_next_pickle = partial(evaluate_pickle, io.BytesIO(content), evaluate_opcode, MAX_VALUES)
    first_object = parse_next_pickle()
    if not isinstance(first_object, int):
        return first_object
    # Before PyTorch 1.6, the object follows three pickles: a magic number, a version and system information.
    parse_next_pickle()
    parse_next_pickle()
    return parse_next_pickle()


def _extract_pickle(zip_content: bytes) -> bytes:
    with zipfile.ZipFile(io.BytesIO(zip_content)) as archive:
        names = [name for name in archive.namelist() if name.endswith("data.pkl")]
        if archive.getinfo(names[0]).compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("zipfile cannot limit the output of this compression method")
        with archive.open(names[0]) as member:
            return member.read(MAX_CONFIG_BYTES)


def _remove_private_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _remove_private_keys(item) for key, item in value.items() if not key.startswith("_")}
    return value


def _evaluate_opcode(counter: ExpansionCounter, opcode: str, argument: Any, operands: list[Any]) -> Any:
    """Return what `opcode`, with its inline `argument` and its stack `operands`, pushes. An object becomes a dict."""
    if opcode == "GLOBAL":
        return _GlobalName(str(argument).replace(" ", "."))
    if opcode in _CONSTANTS_BY_OPCODE:
        return _CONSTANTS_BY_OPCODE[opcode]
    if opcode in LITERAL_OPCODES:
        return argument
    match opcode, operands:
        case (("EMPTY_DICT" | "DICT" | "NEWOBJ" | "NEWOBJ_EX"), _):
            return {}
        case (("EMPTY_LIST" | "EMPTY_SET" | "LIST" | "FROZENSET"), _):
            return operands
        case "STACK_GLOBAL", [str(module), str(name)]:
            return _GlobalName(f"{module[:_MAX_NAME_LENGTH]}.{name[:_MAX_NAME_LENGTH]}")
        case (("SETITEM" | "SETITEMS"), [dict(target), *items]):
            for key, value in zip(items[::2], items[1::2], strict=True):
                if isinstance(key, str | int):
                    target[key] = value
            return target
        case (("APPEND" | "APPENDS" | "ADDITEMS"), [list(target), *items]):
            target.extend(items)
            return target
        case "BUILD", [dict(target), dict(state)]:
            counter.add(values=len(state))
            target.update(state)
            return target
        case "REDUCE", [_GlobalName() as callable_name, list(arguments)]:
            counter.add(values=len(arguments))
            result = _represent_call(callable_name, arguments)
            counter.add(characters=len(result) if isinstance(result, str) else 0)
            return result
    if "TUPLE" in opcode:
        return operands
    if opcode in ("BUILD", "DUP"):
        return operands[0]
    return _UNSUPPORTED_VALUE


def _represent_call(callable_name: str, arguments: list[Any]) -> Any:
    """Return a value for the result of `callable_name(*arguments)`. An enum, a set or a path becomes its argument."""
    if callable_name.endswith(("Dict", "dict", "_reconstructor", "Namespace")):
        return {}
    if callable_name.endswith("Path") and all(isinstance(argument, str) for argument in arguments):
        components = [argument[:_MAX_PATH_COMPONENT_LENGTH] for argument in arguments[:_MAX_PATH_COMPONENTS]]
        return "/".join(components).replace("//", "/")
    if callable_name.endswith(".getattr") and len(arguments) == 2:  # Python 3.11 pickles some enums by member name.
        return arguments[1]
    if len(arguments) == 1:
        return arguments[0]
    return f"<{callable_name[:_MAX_NAME_LENGTH]}>"
