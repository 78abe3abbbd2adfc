"""The conversion between JSON objects and classes that declare their keys."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import pytest

from artsync._formats.schema import Key, SchemaError, decode_cached, decode_object, encode_object


class Member(NamedTuple):
    file_path: Annotated[str, Key("path")]


@dataclass(frozen=True)
class Bundle:
    size_bytes: Annotated[int, Key("size")] = 0
    members: Annotated[tuple[Member, ...], Key("files", optional=True)] = ()
    is_referenced: Annotated[bool, Key("pinned", optional=True)] = False


def test_the_declared_keys_are_stored_and_unknown_ones_are_ignored():
    bundle = Bundle(3, (Member("caf\udce9"),), True)
    document = {"size": 3, "files": [{"path": "caf\udce9"}], "pinned": True}
    assert encode_object(bundle) == document
    assert decode_object(Bundle, document | {"future": 1, "size_bytes": 4}) == bundle


def test_only_optional_keys_are_omitted_or_defaulted():
    assert encode_object(Bundle(), omit_defaults=True) == {"size": 0}
    assert decode_object(Bundle, {"size": 0}) == Bundle()


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({}, "size is missing"),
        ([], "expected an object"),
        ({"size": "3"}, "size: Expected `int`"),
        ({"size": 3, "files": "a"}, "files: expected an array"),
        ({"size": 3, "files": [{"path": 1}]}, "files: path: Expected `str`"),
    ],
)
def test_a_mismatch_names_its_key_or_is_a_cache_miss(document, message):
    with pytest.raises(SchemaError, match=message):
        decode_object(Bundle, document)
    assert decode_cached(Bundle, document) is None


def test_a_field_without_a_key_is_refused():
    @dataclass
    class Undeclared:
        size: int

    with pytest.raises(NotImplementedError, match=r"Undeclared\.size"):
        encode_object(Undeclared(1))
