"""Outlines a pickle from its opcodes. Nothing that it names is imported or called."""

import pickletools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Any

from artsync._limits import MAX_OPERATIONS, OPERATIONS_UNIT, charge_operations, check_limit

_LITERAL_OPCODE_NAME = re.compile("INT|LONG[14]?$|FLOAT|STRING|UNICODE")
LITERAL_OPCODES = {opcode.name for opcode in pickletools.opcodes if _LITERAL_OPCODE_NAME.search(opcode.name)}

_OPAQUE = object()
_MAX_NAME_LENGTH = 200
_OPCODES_PER_CHARGE = 1024


@dataclass
class PickleOutline:
    """A pickle's dictionaries, tuples, strings and numbers. A class becomes its name, and other values are opaque."""

    value: Any = None
    strings: set[str] = field(default_factory=set)
    persistent_ids: list[Any] = field(default_factory=list)  # PyTorch's tensor storages.
    tensor_names: dict[str, str] = field(default_factory=dict)  # By storage key, the tensor's key in a dictionary.


def evaluate_pickle(stream: IO[bytes], evaluate_opcode: Callable[[str, Any, list[Any]], Any], max_opcodes: int) -> Any:
    """Run the stack machine of one pickle in `stream`, for at most `max_opcodes`, and return its value.

    `evaluate_opcode` computes each value from the opcode's name, its argument and its operands.
    """
    stack: list[Any] = []
    marked_stacks: list[list[Any]] = []
    memo: dict[Any, Any] = {}
    for opcode_count, (opcode, argument, _) in enumerate(pickletools.genops(stream), 1):
        check_limit(opcode_count, max_opcodes, OPERATIONS_UNIT)
        if opcode_count % _OPCODES_PER_CHARGE == 0:
            charge_operations(_OPCODES_PER_CHARGE)
        name = opcode.name
        if name.endswith("PUT") or name == "MEMOIZE":
            memo_key = len(memo) if argument is None else argument
            memo[memo_key] = stack[-1]
        elif name.endswith("GET"):
            stack.append(memo[argument])
        elif name == "MARK":
            marked_stacks.append(stack)
            stack = []
        elif name != "STOP":
            if pickletools.markobject in opcode.stack_before:
                operands = stack
                stack = marked_stacks.pop()
                if opcode.stack_before[0] is not pickletools.markobject:
                    operands.insert(0, stack.pop())
            else:
                operands = [stack.pop() for _ in opcode.stack_before]
                operands.reverse()
            stack += [evaluate_opcode(name, argument, operands)] * len(opcode.stack_after)
    return stack[-1]


def read_outline(stream: IO[bytes], max_opcodes: int = MAX_OPERATIONS) -> PickleOutline:
    """Read one pickle from `stream`. Raises ValueError if it is truncated, malformed or longer than `max_opcodes`."""
    result = PickleOutline()
    try:
        result.value = evaluate_pickle(stream, partial(_evaluate_opcode, result), max_opcodes)
    except (LookupError, OverflowError, MemoryError, DeprecationWarning) as error:
        raise ValueError("malformed pickle") from error
    return result


def _evaluate_opcode(result: PickleOutline, opcode: str, argument: Any, operands: list[Any]) -> Any:
    if opcode == "GLOBAL" or opcode in LITERAL_OPCODES:
        if isinstance(argument, str):
            result.strings.add(argument)
        return argument
    if opcode == "EMPTY_DICT":
        return {}
    if opcode == "REDUCE":
        return _evaluate_call(operands[0], operands[1])
    if opcode in ("SETITEM", "SETITEMS"):
        if isinstance(operands[0], dict):
            _set_items(result, operands[0], operands[1:])
        return operands[0]
    if opcode in ("BUILD", "DUP"):
        return operands[0]
    if "TUPLE" in opcode:
        return tuple(operands)
    if opcode == "STACK_GLOBAL" and all(isinstance(operand, str) for operand in operands):
        return " ".join(operand[:_MAX_NAME_LENGTH] for operand in operands)
    if opcode == "BINPERSID":
        result.persistent_ids.append(operands[0])
        return operands[0]
    return _OPAQUE


def _evaluate_call(function_name: Any, arguments: Any) -> Any:
    if function_name == "collections OrderedDict":
        return {}
    if function_name == "torch._utils _rebuild_tensor_v2":
        return arguments  # Its storage, offset, shape and so on.
    if function_name == "torch._utils _rebuild_parameter" and isinstance(arguments, tuple):
        return arguments[0]
    return _OPAQUE


def _set_items(result: PickleOutline, dictionary: dict[str, Any], keys_and_values: list[Any]) -> None:
    for key, value in zip(keys_and_values[::2], keys_and_values[1::2], strict=False):
        if isinstance(key, str):
            dictionary[key] = value
            match value:
                case (("storage", _, str(storage_key), *_), *_):
                    result.tensor_names[storage_key] = key[-_MAX_NAME_LENGTH:]
