"""Unpacks the fixtures in data/releases, and finds every stored document in them without using artsync."""

import json
import re
import tarfile
import zipfile
from collections import defaultdict

from support import DATA_DIRECTORY

FIXTURE_NAMES = sorted(path.name.removesuffix(".tar.xz") for path in (DATA_DIRECTORY / "releases").glob("*.tar.xz"))
_DRIVE_LABEL = re.compile(r"artsync_(?:[0-9a-f]{12}|first)_(.+)")
_KINDS_BY_PATTERN = {
    "work/**/.artsync/record.json": "record",
    "work/**/.artsync/hold.json": "hold",
    "work/**/.starts/*.json": "start",
    "work/followed/**/*.json": "follow",
    "work/token.json": "token",
    "store/**/.artsync-*.labels": "label file",
    "store/**/.artsync-*.moved": "move file",
    "store/objects/**/.artsync/*.json": "s3 record",
}


def unpack_fixture(name, output_directory):
    with tarfile.open(DATA_DIRECTORY / "releases" / f"{name}.tar.xz") as archive:
        archive.extractall(output_directory, filter="tar")
    return output_directory


def collect_documents(directory):
    """Return the parsed documents of the fixture unpacked in `directory`, as lists by kind."""
    documents = defaultdict(list)
    for pattern, kind in _KINDS_BY_PATTERN.items():
        documents[kind] += [json.loads(path.read_bytes()) for path in directory.glob(pattern)]
    for path in directory.glob("state/*/*.json"):
        documents[f"cache {path.parent.name}"].append(json.loads(path.read_bytes())["note"])
    for path in directory.glob("store/**/*"):
        if zipfile.is_zipfile(path):
            _collect_members(path, documents)
        elif path.is_file() and path.read_bytes().startswith(b'{"format": 1, "pins"'):
            documents["pin list"].append(json.loads(path.read_bytes()))
    for label_file in documents["label file"]:
        documents["labels"] += [content["labels"] for content in label_file["contents"]]
    documents["labels"] += [record["file"]["labels"] for record in documents["s3 record"] if record["file"]]
    if (directory / "store/drive.json").exists():
        _collect_drive_properties(json.loads((directory / "store/drive.json").read_text()), documents)
    return documents


def list_key_paths(value, prefix=""):
    """Yield the dotted path of each key in `value`. Arrays add nothing to a path."""
    if isinstance(value, dict):
        for key, child in value.items():
            yield prefix + key
            yield from list_key_paths(child, f"{prefix}{key}.")
    elif isinstance(value, list):
        for child in value:
            yield from list_key_paths(child, prefix)


def _collect_members(path, documents):
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if name.endswith("/.artsync/manifest.json"):
                documents["manifest"].append(json.loads(archive.read(name)))
                documents["manifest bytes"].append(archive.read(name))
            elif name.endswith("/.artsync/config.json"):
                documents["config"].append(json.loads(archive.read(name)))


def _collect_drive_properties(state, documents):
    for file in state["files"].values():
        properties = file.get("properties", {}) | file.get("appProperties", {})
        documents["drive properties"].append(properties)
        matches = filter(None, map(_DRIVE_LABEL.fullmatch, properties))
        documents["labels"].append({match[1]: properties[match[0]] for match in matches})
