"""Parses destinations, and validates and builds the names of the archives in them."""

import os
import re
import shlex
import time
import unicodedata
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs, urlsplit

from artsync._errors import UsageError

PART_NAME_MARKER = "p"  # Precedes the last ten digits in the name of a part of format 3 or later.

_DRIVE_SCHEME = "drive:"
_S3_SCHEME = "s3://"
_ZIP_SUFFIX = ".zip"
_MAX_PARTS_STEM_CHARACTERS = 60  # Each takes up to four bytes.


class DriveDestination(NamedTuple):
    """A destination in Google Drive: the folder names in `path`, below the folder `root_id`."""

    root_id: str  # A folder's id, or "root" for My Drive.
    path: tuple[str, ...] = ()
    resource_key: str = ""

    def __str__(self) -> str:
        if self.root_id == "root":
            return _DRIVE_SCHEME + "/".join(self.path)
        return f"https://drive.google.com/drive/folders/{self.root_id}"


class S3Destination(NamedTuple):
    """A destination in S3: the keys below `prefix` in the bucket `name`."""

    name: str
    prefix: str = ""

    def __str__(self) -> str:
        return f"{_S3_SCHEME}{self.name}/{self.prefix}".rstrip("/")


Destination = DriveDestination | S3Destination | Path


def parse_destination(text: str, base_directory: Path) -> Destination:
    """Parse `text`, in which a local path is relative to `base_directory`.

    Raises ValueError for what looks like a mistyped remote destination, instead of taking it for a local path.
    """
    lowercase_text = text.lower()
    if lowercase_text.startswith(_DRIVE_SCHEME):
        return _parse_drive_path(text[len(_DRIVE_SCHEME) :])
    if lowercase_text.startswith(_S3_SCHEME):
        return _parse_bucket(text[len(_S3_SCHEME) :].strip())
    if re.match(r"(https?://)?drive\.google\.com/", text, re.IGNORECASE):
        return _parse_drive_url(text)
    has_windows_drive = bool(os.path.splitdrive(text)[0])
    has_unknown_scheme = re.match(r"[\w@.+-]+:", text) and not has_windows_drive
    if lowercase_text in ("", "drive") or has_unknown_scheme:
        raise ValueError(
            "write drive:PATH, the URL of a Drive folder, s3://BUCKET/PREFIX, or a local folder such as ./backup"
        )
    return Path(os.path.realpath(base_directory / os.path.expanduser(text)))


def parse_destination_argument(text: str, source: str) -> Destination:
    """Parse `text`, the value of the flag or environment variable `source`. Raises UsageError."""
    try:
        return parse_destination(text, Path.cwd())
    except ValueError as error:
        raise UsageError(f"{source} '{text}' is not a destination: {error}.") from None


def _parse_drive_path(text: str) -> DriveDestination:
    components = tuple(filter(None, escape_surrogates(text.strip()).split("/")))
    if "." in components or ".." in components or text.startswith(("//", "http:", "https:")):
        raise ValueError("write a Drive path as drive:FOLDER/SUBFOLDER, or give the folder's URL alone")
    return DriveDestination("root", components)


def _parse_bucket(text: str) -> S3Destination:
    name, *components = escape_surrogates(text).split("/")
    is_valid_name = re.fullmatch(r"[A-Za-z0-9][\w.-]*", name, re.ASCII)
    if not is_valid_name or "." in components or ".." in components or "\\" in text:
        raise ValueError("write s3://BUCKET, or s3://BUCKET/PREFIX for a folder in it; a server goes in s3_endpoint")
    return S3Destination(name, "/".join(filter(None, components)))


def _parse_drive_url(text: str) -> DriveDestination:
    url = urlsplit(text if "://" in text else f"https://{text}")
    query = {key: values[0] for key, values in parse_qs(url.query).items()}
    if url.path.rstrip("/").endswith("/my-drive"):
        folder_id = "root"
    elif match := re.search(r"/folders/([^/]+)/?$", url.path):
        folder_id = match[1]
    else:
        folder_id = query.get("id", "")
    resource_key = query.get("resourcekey", "")
    if not re.fullmatch(r"[\w-]+", folder_id, re.ASCII) or not re.fullmatch(r"[\w-]*", resource_key, re.ASCII):
        raise ValueError("this is no folder's URL; open the folder in Drive and copy the address, with /folders/ in it")
    return DriveDestination(folder_id, (), resource_key)


def escape_surrogates(name: str) -> str:
    """Return `name` with each byte that is not UTF-8 written as %XX. Drive and some zip readers require UTF-8."""
    if name.isascii():
        return name
    return re.sub("[\ud800-\udfff]", lambda match: f"%{ord(match[0]) & 0xFF:02X}", name)


def validate_archive_name(name: str) -> str:
    """Return the archive name `name` in its stored form. Raises UsageError if it could escape the destination."""
    if is_escaped_name(name):
        name = name.removeprefix("./")
    has_invalid_component = any(component in ("", ".", "..") for component in name.split("/"))
    has_windows_separator = os.sep != "/" and (os.sep in name or ":" in name)
    if has_invalid_component or has_windows_separator or "\0" in name:
        raise UsageError(f"'{name}' cannot name an archive. Use a name such as run1 or project/run1.")
    return escape_surrogates(name)


def escape_name(name: str) -> str:
    """Return `name` as an argument that no command takes for an option or a home directory: `-O2` gives `./-O2`."""
    return f"./{name}" if name.startswith(("-", "~")) else name


def is_escaped_name(argument: str) -> bool:
    """Return whether `argument` has the prefix that `escape_name` adds."""
    return argument.startswith(("./-", "./~"))


def quote_argument(name: str | os.PathLike[str]) -> str:
    """Return the archive name or path `name` as one shell word, for a command that a message suggests."""
    return shlex.quote(escape_name(os.fspath(name)))


def add_zip_suffix(name: str) -> str:
    """Validate the archive name `name`, and add `.zip` unless it has that suffix in any letter case."""
    name = validate_archive_name(name)
    return name if name.lower().endswith(_ZIP_SUFFIX) else name + _ZIP_SUFFIX


def remove_zip_suffix(name: str) -> str:
    """Return `name` without its `.zip` suffix, in any letter case."""
    return name[: -len(_ZIP_SUFFIX)] if name.lower().endswith(_ZIP_SUFFIX) else name


def is_same_name(first: str, second: str) -> bool:
    """Return whether `first` and `second` are equal in NFC. macOS stores é as two code points; keyboards type one."""
    return unicodedata.normalize("NFC", first) == unicodedata.normalize("NFC", second)


def format_dated_name(name: str, timestamp: int) -> str:
    """Return the name of the dated copy of the archive `name` for the Unix time `timestamp`."""
    utc_time = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(timestamp))
    return f"{name.removesuffix(_ZIP_SUFFIX)}.{utc_time}{_ZIP_SUFFIX}"


def parse_dated_name(name: str) -> str | None:
    """Return the original archive's name, without `.zip`, if `name` has the form of a dated copy's. Otherwise None."""
    match = re.fullmatch(r"(.+)\.\d{8}T\d{6}Z\.zip", name, re.DOTALL)
    return match[1] if match else None


def get_parts_folder(name: str, key: str) -> str:
    """Return the folder for the parts of the head `name`. `key` keeps it unique, even after archives are renamed."""
    parent, separator, base_name = remove_zip_suffix(name).rpartition("/")
    return f"{parent}{separator}{base_name[:_MAX_PARTS_STEM_CHARACTERS]}.parts-{key}"


def is_parts_folder(name: str) -> bool:
    """Return whether `name` has the form that `get_parts_folder` returns."""
    return bool(re.search(r"\.parts-[0-9a-f]{8}$", name))
