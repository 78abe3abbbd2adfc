"""Decides which unquoted config values are numbers. An identifier that only resembles one stays text."""

import configparser
import math
import re
from typing import Any

_INTEGER_PATTERN = re.compile(r"0|-?[1-9][0-9]{0,999}")
FLOAT_PATTERN = re.compile(r"[-+]?(?:(?:0|[1-9][0-9]*+)(?:\.[0-9]*+|(?=[eE]))|\.[0-9]++)(?:[eE][-+]?[0-9]++)?\Z")
_COMMIT_HASH_PATTERN = re.compile(r"[0-9eE]{7,}")


def parse_number(text: str) -> int | float | str:
    """Return the number that `text` spells in plain decimal or scientific notation, or else `text` itself."""
    if _INTEGER_PATTERN.fullmatch(text):
        return int(text)
    if FLOAT_PATTERN.match(text) and not _COMMIT_HASH_PATTERN.fullmatch(text):
        return parse_float(text)
    return text


def parse_float(text: str) -> float | str:
    """Convert the float literal `text`, unless it would overflow or underflow."""
    number = float(text)
    mantissa = text.lower().partition("e")[0]
    if re.search("[1-9]", mantissa) and (math.isinf(number) or number == 0):
        return text
    return number


def parse_scalar(text: str) -> Any:
    """Convert `text` to a number, or else to an INI boolean, or else return it as it is."""
    value = parse_number(text)
    if isinstance(value, str):
        return configparser.ConfigParser.BOOLEAN_STATES.get(text.lower(), text)
    return value
