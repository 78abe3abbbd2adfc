"""The mapping between object names and S3 keys, and the keys that artsync reserves."""

import hashlib
import re

RESERVED_PREFIX = ".artsync/"
# A rarely used quotation mark. It precedes an escaped code point, or the slash that splits a long path segment.
_ESCAPE = "\u201b"
_UNSAFE_CHARACTER_PATTERN = re.compile(rf"[\x00-\x1f\x7f\\\ufffe\uffff{_ESCAPE}]|^\.(?=artsync\Z)")
_ESCAPE_SEQUENCE_PATTERN = re.compile(rf"{_ESCAPE}((?!d[89a-f])[0-9a-f]{{4}})")  # Excludes surrogates.
_INVALID_SEGMENTS = frozenset({"", ".", ".."})
# Servers that store objects as files inherit the file system's limit on a name.
_MAX_SEGMENT_BYTES = 255
_SPLIT_SEGMENT_BYTES = 240


def encode_key(name: str) -> str:
    """Return the key for `name`, relative to the store's prefix."""
    segments = []
    for segment in name.split("/"):
        escaped_segment = _UNSAFE_CHARACTER_PATTERN.sub(_escape_character, segment)
        segments.append(_split_long_segment(escaped_segment))
    return "/".join(segments)


def decode_key(key: str) -> str:
    """Return the name that `encode_key` maps to `key`, or an empty string if there is none."""
    escaped_name = key.replace(f"{_ESCAPE}/", "")
    name = _ESCAPE_SEQUENCE_PATTERN.sub(_unescape_character, escaped_name)
    if encode_key(name) != key or not _INVALID_SEGMENTS.isdisjoint(name.split("/")):
        return ""
    return name


def get_record_key(key: str) -> str:
    """Return the key of the sidecar record for `key`.

    It is in the same folder, so that one listing returns both, and any folder prefix covers both or neither.
    """
    folder, separator, base_name = key.rpartition("/")
    return f"{folder}{separator}{RESERVED_PREFIX}{hash_text(base_name)}.json"


def hash_text(text: str) -> str:
    """Return a 24-digit hash of `text`. Stored keys and ids depend on its value."""
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _escape_character(match: re.Match[str]) -> str:
    return f"{_ESCAPE}{ord(match[0]):04x}"


def _unescape_character(match: re.Match[str]) -> str:
    return chr(int(match[1], 16))


def _split_long_segment(segment: str) -> str:
    encoded_segment = segment.encode()
    if len(encoded_segment) <= _MAX_SEGMENT_BYTES:
        return segment
    prefix = encoded_segment[:_SPLIT_SEGMENT_BYTES].decode(errors="ignore")
    return f"{prefix}{_ESCAPE}/{_split_long_segment(segment[len(prefix) :])}"
