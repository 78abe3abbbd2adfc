"""Converts between JSON objects and classes whose fields declare their keys.

    @dataclass(frozen=True)
    class Part:
        size_bytes: Annotated[int, Key("size")]
        is_referenced: Annotated[bool, Key("pinned", optional=True)] = False

A key is never derived from a field's name: a field that has no `Key` is a programming error. Dataclasses and named
tuples both work, and may contain each other directly, as `X | None`, or in a list or tuple.
"""

from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, fields, is_dataclass
from enum import Enum
from functools import cache, partial
from types import NoneType
from typing import Any, NamedTuple, get_args, get_origin, get_type_hints

lazy import msgspec


@dataclass(frozen=True)
class Key:
    """The JSON key of a field. It may be `optional`, with the field's default, only if a release omits it."""

    name: str
    optional: bool = False


# For a field whose own keys are stored in the enclosing object.
INLINE = Key("")


class SchemaError(ValueError):
    """A JSON value does not match its schema."""


class SchemaField(NamedTuple):
    """One field of a class, with its JSON key and the function that decodes its value."""

    attribute: str
    key: Key
    annotation: Any
    default: Any  # MISSING if there is none.
    decode: Callable[[Any], Any]


@cache
def get_schema(schema_class: type) -> tuple[SchemaField, ...]:
    """Return the fields of `schema_class`. Raises NotImplementedError if one declares no `Key`."""
    defaults = _get_defaults(schema_class)
    schema = []
    for attribute, hint in get_type_hints(schema_class, include_extras=True).items():
        if not _declares_key(hint):
            raise NotImplementedError(f'{schema_class.__name__}.{attribute} needs Annotated[..., Key("json_key")]')
        annotation, key = get_args(hint)
        default = defaults.get(attribute, MISSING)
        schema.append(SchemaField(attribute, key, annotation, default, _build_decoder(annotation)))
    return tuple(schema)


def encode_object(instance: Any, *, omit_defaults: bool = False) -> dict[str, Any]:
    """Return `instance` as a JSON object. With `omit_defaults`, optional keys that have their default are left out."""
    document: dict[str, Any] = {}
    for field in get_schema(instance.__class__):
        value = getattr(instance, field.attribute)
        if field.key is INLINE:
            document |= encode_object(value, omit_defaults=omit_defaults)
        elif not (omit_defaults and field.key.optional and value == field.default):
            document[field.key.name] = _encode_value(value)
    return document


def decode_object[T](schema_class: type[T], document: object) -> T:
    """Build a `schema_class` from the parsed JSON `document`, ignoring unknown keys.

    Raises SchemaError if a required key is missing, or a value has the wrong type.
    """
    if not isinstance(document, Mapping):
        raise SchemaError(f"expected an object, got {document!r:.40}")
    arguments = {}
    for field in get_schema(schema_class):  # type: ignore[arg-type]
        key = field.key
        if key is INLINE:
            arguments[field.attribute] = field.decode(document)
        elif key.name in document:
            try:
                arguments[field.attribute] = field.decode(document[key.name])
            except ValueError as error:
                raise SchemaError(f"{key.name}: {error}") from None
        elif not key.optional:
            raise SchemaError(f"{key.name} is missing")
    return schema_class(**arguments)


def decode_cached[T](schema_class: type[T], document: object) -> T | None:
    """Decode a cached `document`. If it does not match `schema_class`, that is a cache miss, and gives None."""
    try:
        return decode_object(schema_class, document)
    except SchemaError:
        return None


def _declares_key(hint: object) -> bool:
    return any(isinstance(argument, Key) for argument in get_args(hint))


@cache
def _has_schema(annotation: Any) -> bool:
    if is_dataclass(annotation):
        return True
    if not isinstance(annotation, type) or not issubclass(annotation, tuple):
        return False
    # A named tuple that declares no keys is stored as an array.
    return any(map(_declares_key, get_type_hints(annotation, include_extras=True).values()))


def _get_defaults(schema_class: Any) -> dict[str, Any]:
    if not is_dataclass(schema_class):
        return dict(schema_class._field_defaults)
    defaults = {}
    for field in fields(schema_class):
        defaults[field.name] = field.default if field.default_factory is MISSING else field.default_factory()
    return defaults


def _encode_value(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    if value is None or isinstance(value, str | int | float):
        return value
    if _has_schema(value.__class__):
        return encode_object(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return [_encode_value(element) for element in value]
    return value


def _build_decoder(annotation: Any) -> Callable[[Any], Any]:
    if _has_schema(annotation):
        return partial(decode_object, annotation)
    arguments = get_args(annotation)
    if not arguments or not _has_schema(arguments[0]):
        return partial(_convert_value, annotation)
    if arguments[1:] == (NoneType,):
        return partial(_decode_nullable, arguments[0])
    return partial(_decode_array, get_origin(annotation), arguments[0])


def _decode_nullable(schema_class: type, value: object) -> Any:
    return None if value is None else decode_object(schema_class, value)


def _decode_array(container: type, schema_class: type, value: object) -> Any:
    if not isinstance(value, list | tuple):
        raise SchemaError(f"expected an array, got {value!r:.40}")
    return container(decode_object(schema_class, element) for element in value)


def _convert_value(annotation: Any, value: object) -> Any:
    if type(value) is annotation:
        return value
    return msgspec.convert(value, annotation)
