"""Evaluates the literals and simple expressions of a Python config from its syntax tree, without executing it."""

import ast
import operator
import warnings
from collections.abc import Callable
from typing import Any

from artsync._analysis.config_files.values import Settings, merge_settings, to_json_data
from artsync._limits import ExpansionCounter

_MAX_ALLOCATED_ITEMS = 1_000_000  # Characters count too, so that `"a" * 10**9` is not evaluated.
_ITEMS_PER_COMPREHENSION_NODE = 10
_MAX_OPERAND = 10**30
_MAX_EXPONENT = 64
_CONTAINER_TYPES_BY_NAME: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("dict", "OrderedDict", "ConfigDict", "EasyDict", "edict", "Namespace", "SimpleNamespace"), dict),
    **dict.fromkeys(("list", "tuple"), list),
}
_BINARY_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}

type _IncludeLoader = Callable[[Any], Settings]  # Takes a path, or a list of paths.


class _UnsupportedCodeError(Exception):
    """The result of a statement or expression can be determined only by executing it."""


class _UnevaluatedSource(str):
    """The source text of an expression whose value is unknown, so nothing can be computed from it."""


_EVALUATION_ERRORS = (_UnsupportedCodeError, ArithmeticError, LookupError, TypeError, ValueError)


def parse_python_config(
    text: str, load_includes: _IncludeLoader, counter: ExpansionCounter
) -> tuple[Settings, list[int]]:
    """Evaluate `text` within the limits of `counter`, over the bases that `load_includes` loads.

    Return the settings, and the numbers of the lines that could not be evaluated. Raises ValueError.
    """
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Such as for "\d" in a string.
            module = ast.parse(text)
    except SyntaxError as error:
        raise ValueError(f"line {error.lineno}: {error.msg}") from None
    except MemoryError:
        raise ValueError("it is nested too deeply") from None
    evaluator = _StaticEvaluator(load_includes, counter)
    evaluator.evaluate_statements(module.body)
    own_settings = {name: value for name, value in evaluator.variables.items() if not name.startswith("__")}
    settings = merge_settings(to_json_data(evaluator.base_settings), to_json_data(own_settings), counter)
    return settings, sorted(evaluator.unevaluated_lines)


class _StaticEvaluator:
    """Evaluates the statements of one module. Classes and config objects become dicts, and tuples become lists."""

    def __init__(self, load_includes: _IncludeLoader, counter: ExpansionCounter) -> None:
        self.variables: Settings = {}
        self.base_settings: Settings = {}
        self.unevaluated_lines: set[int] = set()
        self._load_includes = load_includes
        self._counter = counter
        self._allocated_item_count = 0

    def evaluate_statements(self, statements: list[ast.stmt]) -> None:
        """Apply `statements` to the variables, and record the line of each that is unsupported."""
        for statement in statements:
            try:
                self._evaluate_statement(statement)
            except _EVALUATION_ERRORS:
                self.unevaluated_lines.add(statement.lineno)

    def _evaluate_statement(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign([ast.Name("_base_")], expression):
                paths = to_json_data(self._evaluate_expression(expression), self._counter)
                self.base_settings = self._load_includes(paths)
            case ast.Assign(targets, expression):
                value = self._evaluate_or_unparse(expression)
                for target in targets:
                    self._assign_value(target, value)
            case ast.AnnAssign(target=target, value=ast.expr() as expression):
                self._assign_value(target, self._evaluate_or_unparse(expression))
            case ast.AugAssign(target, operation, operand):
                expression = ast.copy_location(ast.BinOp(target, operation, operand), statement)
                self._assign_value(target, self._evaluate_or_unparse(expression))
            case ast.Delete(targets):
                for container, key in map(self._resolve_reference, targets):
                    del container[key]
            case ast.Expr(ast.Call(ast.Attribute(receiver, "update" | "merge")) as call):
                self._update_section(self._evaluate_expression(receiver), self._build_container(dict, call))
            case ast.Expr(ast.Call(ast.Attribute(receiver, "pop"), [key, *_])):
                del self._evaluate_expression(receiver)[self._evaluate_expression(key)]
            case ast.Expr(ast.Call(ast.Attribute(receiver, "append"), [item])):
                list.append(self._evaluate_expression(receiver), self._evaluate_or_unparse(item))
            case ast.With([ast.withitem(ast.Call(ast.Name("read_base")))], body):
                for import_statement in body:
                    self._import_base(import_statement)
            case ast.ClassDef(name=name, body=body):
                self._evaluate_class(name, body)
            case ast.Import() | ast.FunctionDef() | ast.Pass() | ast.AnnAssign() | ast.Expr(ast.Constant()):
                pass
            case ast.ImportFrom(level=0, names=aliases) if aliases[0].name != "*":
                pass
            case _:
                raise _UnsupportedCodeError

    def _evaluate_class(self, name: str, body: list[ast.stmt]) -> None:
        outer_variables = self._enter_scope()
        self.evaluate_statements(body)
        section = {}
        for key, value in self.variables.items():
            if key not in outer_variables or outer_variables[key] is not value:
                section[key] = value
        self.variables = dict(outer_variables)
        if section:
            self.variables[name] = section

    def _enter_scope(self) -> Settings:
        """Continue with a copy of the variables, and return the original."""
        outer_variables = self.variables
        self.variables = dict(self._count_items(outer_variables))
        return outer_variables

    def _import_base(self, statement: ast.stmt) -> None:
        """Apply `statement`, such as `from ..base import *`, from an mmengine `with read_base():` block."""
        if not isinstance(statement, ast.ImportFrom):
            raise _UnsupportedCodeError
        module_path = (statement.module or "").replace(".", "/")
        imported_settings = self._load_includes("../" * (statement.level - 1) + module_path + ".py")
        for alias in statement.names:
            if alias.name == "*":
                self.variables.update(imported_settings)
            else:
                self.variables[alias.asname or alias.name] = imported_settings[alias.name]

    def _update_section(self, section: Any, overrides: Settings) -> None:
        if not isinstance(section, dict):
            raise _UnsupportedCodeError
        section.update(merge_settings(section, overrides, self._counter))

    def _assign_value(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Tuple | ast.List) and isinstance(value, list):
            for element, item in zip(target.elts, value, strict=True):
                self._assign_value(element, item)
        else:
            container, key = self._resolve_reference(target)
            container[key] = value

    def _resolve_reference(self, node: ast.expr) -> tuple[Any, Any]:
        """Return the container and the key that the name, attribute or subscript `node` refers to."""
        match node:
            case ast.Name(name):
                return self.variables, name
            case ast.Attribute(receiver, name):
                return self._evaluate_expression(receiver), name
            case ast.Subscript(receiver, index):
                return self._evaluate_expression(receiver), self._evaluate_expression(index)
        raise _UnsupportedCodeError

    def _evaluate_or_unparse(self, node: ast.expr) -> Any:
        """Return the value of `node`, or else its source text."""
        try:
            return self._evaluate_expression(node)
        except _EVALUATION_ERRORS:
            self.unevaluated_lines.add(node.lineno)
            self._counter.add()
            source = _UnevaluatedSource(ast.unparse(node))
            self._counter.add(values=0, characters=len(source))
            return source

    def _evaluate_expression(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(constant):
                return constant
            case ast.Name("_base_"):
                return self.base_settings
            case ast.Name() | ast.Attribute() | ast.Subscript():
                container, key = self._resolve_reference(node)
                value = container[key]
                if not isinstance(value, _UnevaluatedSource):
                    return value
            case ast.Set([ast.Set([reference])]):  # mmengine's {{_base_.name}}.
                return self._evaluate_expression(reference)
            case ast.List(elements) | ast.Tuple(elements) | ast.Set(elements):
                return self._evaluate_elements(elements)
            case ast.ListComp(element, [ast.comprehension(target, iterable, [])]):
                return self._evaluate_comprehension(element, target, self._evaluate_expression(iterable))
            case ast.Call(ast.Name("range"), arguments):
                return list(self._count_items(range(*map(self._evaluate_expression, arguments))))
            case ast.Dict(key_nodes, value_nodes):
                return self._evaluate_dict(key_nodes, value_nodes)
            case ast.Call(ast.Name(name) | ast.Attribute(attr=name)) if name in _CONTAINER_TYPES_BY_NAME:
                return self._build_container(_CONTAINER_TYPES_BY_NAME[name], node)
            case ast.Call(ast.Name("float"), [ast.Constant(str(text))]):
                return float(text)
            case ast.UnaryOp(ast.USub(), operand):
                return -self._evaluate_expression(operand)
            case ast.BinOp(left_node, operation, right_node):
                left_operand = self._evaluate_expression(left_node)
                right_operand = self._evaluate_expression(right_node)
                return self._apply_operator(type(operation), left_operand, right_operand)
            case ast.JoinedStr(parts):
                return "".join(self._count_items(self._evaluate_expression(part)) for part in parts)
            case ast.FormattedValue(expression, -1, None):  # With no conversion and no format specification.
                value = self._evaluate_expression(expression)
                if isinstance(value, str | int | float):
                    return str(value)
        raise _UnsupportedCodeError

    def _evaluate_comprehension(self, element: ast.expr, target: ast.expr, iterable: Any) -> list[Any]:
        node_count = len(list(ast.walk(element)))
        self._count_items(iterable, _ITEMS_PER_COMPREHENSION_NODE * node_count)
        outer_variables = self._enter_scope()
        try:
            items = []
            for value in list(iterable):
                self._assign_value(target, value)
                items.append(self._evaluate_expression(element))
            return items
        finally:
            self.variables = outer_variables

    def _evaluate_elements(self, elements: list[ast.expr]) -> list[Any]:
        items: list[Any] = []
        for element in elements:
            if isinstance(element, ast.Starred):
                items.extend(self._count_items(self._evaluate_expression(element.value)))
            else:
                items.append(self._evaluate_or_unparse(element))
        return items

    def _evaluate_dict(self, key_nodes: list[ast.expr | None], value_nodes: list[ast.expr]) -> Settings:
        """Evaluate the pairs of `key_nodes` and `value_nodes`. A key of None stands for `**value`."""
        mapping: Settings = {}
        for key_node, value_node in zip(key_nodes, value_nodes, strict=True):
            if key_node is None:
                mapping.update(self._count_items(self._evaluate_expression(value_node)))
            else:
                key = self._evaluate_expression(key_node)
                mapping[key] = self._evaluate_or_unparse(value_node)
        return mapping

    def _build_container(self, container_type: Callable[..., Any], call: ast.Call) -> Any:
        """Call `container_type` with the evaluated arguments of `call`."""
        key_nodes: list[ast.expr | None] = [
            ast.Constant(keyword.arg) if keyword.arg else None for keyword in call.keywords
        ]
        keyword_arguments = self._evaluate_dict(key_nodes, [keyword.value for keyword in call.keywords])
        arguments = [self._count_items(self._evaluate_expression(argument)) for argument in call.args]
        return container_type(*arguments, **keyword_arguments)

    def _apply_operator(self, operator_type: type, left_operand: Any, right_operand: Any) -> Any:
        if isinstance(left_operand, int | float) and isinstance(right_operand, int | float):
            has_large_exponent = operator_type is ast.Pow and abs(right_operand) > _MAX_EXPONENT
            if has_large_exponent or max(abs(left_operand), abs(right_operand)) > _MAX_OPERAND:
                raise _UnsupportedCodeError
        elif operator_type is ast.Add:
            self._count_items(left_operand)
            self._count_items(right_operand)
        elif operator_type is ast.Mult and isinstance(left_operand, int):
            self._count_items(right_operand, left_operand)
        elif operator_type is ast.Mult:
            self._count_items(left_operand, operator.index(right_operand))
        else:
            raise _UnsupportedCodeError
        return _BINARY_OPERATORS[operator_type](left_operand, right_operand)

    def _count_items(self, collection: Any, copy_count: int = 1) -> Any:
        """Count `copy_count` copies of the items of `collection` towards _MAX_ALLOCATED_ITEMS, and return it."""
        item_count = self._allocated_item_count + len(collection) * max(copy_count, 0)
        if item_count > _MAX_ALLOCATED_ITEMS:
            raise _UnsupportedCodeError
        self._allocated_item_count = item_count
        return collection
