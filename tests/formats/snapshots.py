"""Saves a destination's whole state to a directory, and loads it into another destination of the same kind."""

import json
import shutil
import time
from pathlib import Path

import boto3
from fake_drive.store import Blob


def save_drive(drive, directory):
    shutil.copytree(drive.store.directory, directory / "blobs")
    blob_names = {revision_id: blob.path.name for revision_id, blob in drive.store.blobs.items()}
    state = {"files": drive.store.files, "revisions": drive.store.revisions, "blobs": blob_names}
    (directory / "drive.json").write_text(json.dumps(state, indent=1))


def load_drive(drive, directory):
    state = json.loads((directory / "drive.json").read_text())
    drive.store.files.update(state["files"])
    drive.store.revisions.update(state["revisions"])
    drive.store.indexed_at.update(dict.fromkeys(state["files"], time.monotonic()))
    for revision_id, blob_name in state["blobs"].items():
        blob = drive.store.blobs[revision_id] = Blob(drive.store.directory)
        blob.append((directory / "blobs" / blob_name).read_bytes())


def save_bucket(url, directory):
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    client = boto3.client("s3")
    objects = {}
    for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=f"{prefix}/"):
        for listed in page["Contents"]:
            response = client.get_object(Bucket=bucket, Key=listed["Key"])
            name = listed["Key"].removeprefix(f"{prefix}/")
            path = Path(directory, "objects", name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(response["Body"].read())
            objects[name] = {"etag": response["ETag"].strip('"'), "metadata": response["Metadata"]}
    (directory / "bucket.json").write_text(json.dumps({"prefix": prefix, "objects": objects}, indent=1))


def load_bucket(url, directory):
    """Records name keys and ETags, so the saved prefix and ETags in them are replaced with the new ones."""
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    client = boto3.session.Session().client("s3")
    state = json.loads((directory / "bucket.json").read_text())
    replacements = {f'"{state["prefix"]}/': f'"{prefix}/'}
    for name in sorted(state["objects"], key=lambda name: name.endswith(".json")):
        saved = state["objects"][name]
        content = Path(directory, "objects", name).read_bytes()
        if name.endswith(".json"):
            for old, new in replacements.items():
                content = content.replace(old.encode(), new.encode())
        response = client.put_object(Bucket=bucket, Key=f"{prefix}/{name}", Body=content, Metadata=saved["metadata"])
        replacements[saved["etag"]] = response["ETag"].strip('"')
