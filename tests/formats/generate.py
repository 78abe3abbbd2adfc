"""Runs a released artsync through the scenarios, and packs all that it stored as a fixture in data/releases.

    PYTHONPATH=tests:tests/formats/startup python -m formats.generate 0.3.0 drive

Run it once for each store after a release. An existing fixture is never regenerated.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
from contextlib import ExitStack
from pathlib import Path

from buckets.server import S3Server
from fake_drive import FakeDrive
from fake_drive.api import REFRESH_TOKEN
from support import DATA_DIRECTORY, PROJECT_DIRECTORY, hash_files, write_files
from users import User

from formats import snapshots
from formats.scenarios import SCENARIOS

COMMITS = {"0.1.0": "500e4f4", "0.2.0": "6509436", "0.3.0": "40d382e"}
LAB_DIRECTORY = Path("/tmp/lab")  # Stored paths start with this.


class Session:
    """One release's command line, on one store."""

    def __init__(self, release, store, root_url, source):
        self.release, self.store = release, store
        self.destination = f"{root_url}/plain"
        self.encrypted_destination = f"{root_url}/encrypted"
        self.user = User(self.destination, source=source)

    def run(self, *arguments, status=0, kill_after=None, **settings):
        """With `kill_after`, the command must die after a write that matches it: see startup/sitecustomize.py."""
        os.environ["KILL_AFTER_WRITE"] = kill_after or ""
        return self.user(*arguments, status=-signal.SIGKILL if kill_after else status, **settings)

    def list_archives(self, **settings):
        return [archive["name"] for archive in self.run("ls", "--json", **settings).json]


def extract_release(release, directory):
    archive = directory / "release.zip"
    subprocess.run(["git", "-C", PROJECT_DIRECTORY, "archive", "-o", archive, COMMITS[release], "src"], check=True)
    shutil.unpack_archive(archive, directory)
    return directory / "src"


def restore_archives(session, **settings):
    """Return the files that the release itself restores from each archive."""
    restored = {}
    for name in session.list_archives(**settings):
        output_directory = Path("../restored", name)
        if name != "doomed.zip":
            session.run("pull", name, output_directory, **settings)
            restored[name] = hash_files(output_directory)
    return restored


def restore_history(session):
    """Return the files that the release itself restores from each earlier version of `parts`."""
    restored = {}
    for entry in session.run("log", "parts", "--json").json[1:]:
        output_directory = Path("../restored", entry["version"])
        session.run("pull", "parts", output_directory, "--at", entry["version"], status=None)
        restored[entry["version"]] = hash_files(output_directory)
    return restored


def write_token(session):
    token = json.dumps({"refresh_token": REFRESH_TOKEN})
    remote = f"[lab]\ntype = drive\nclient_id = id\nclient_secret = secret\ntoken = {token}\n"
    write_files(session.user.home, {".config/rclone/rclone.conf": remote})
    session.run("login", "--rclone", "lab")
    shutil.copy(session.user.home / ".config/artsync/token.json", "token.json")


def pack_fixture(directory, output_path):
    def remove_owner(member):
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    output_path.parent.mkdir(exist_ok=True)
    with tarfile.open(output_path, "x:xz") as archive:
        archive.add(directory, ".", filter=remove_owner)


def generate_fixture(release, store, stack):
    base = LAB_DIRECTORY / f"{release}-{store}"
    work_directory, fixture_directory = base / "work", base / "fixture"
    work_directory.mkdir(parents=True)
    os.chdir(work_directory)
    os.environ["HOME"] = str(base / "home")
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    if store == "drive":
        drive = stack.enter_context(FakeDrive(base / "drive"))
        os.environ.update(drive.env, PLAIN_DRIVE=drive.env["HTTPS_PROXY"])
        root_url = "drive:lab"
    elif store == "s3":
        os.environ.update(stack.enter_context(S3Server()).env)
        root_url = f"s3://{S3Server.bucket}/lab"
    else:
        (base / "store").mkdir()
        root_url = str(base / "store")
    session = Session(release, store, root_url, extract_release(release, base))
    for run_scenario, since, stores in SCENARIOS:
        if release >= since and store in stores:
            run_scenario(session)
    if store == "drive" and release >= "0.3.0":
        write_token(session)

    # A pull may change labels, so the state is saved before the expected files are restored.
    shutil.copytree(work_directory, fixture_directory / "work", symlinks=True)
    shutil.copytree(session.user.home / ".local/state/artsync", fixture_directory / "state")
    (fixture_directory / "state/spare").unlink(missing_ok=True)  # Random bytes with which 0.1.0 reserved disk space.
    if store == "drive":
        snapshots.save_drive(drive, fixture_directory / "store")
    elif store == "s3":
        snapshots.save_bucket(root_url, fixture_directory / "store")
    else:
        shutil.copytree(root_url, fixture_directory / "store")
    expected = {"root_url": root_url, "work_directory": str(work_directory), "encrypted": {}, "history": {}}
    expected["plain"] = restore_archives(session)
    if release >= "0.3.0":
        key_file = work_directory / "key.txt"
        expected["encrypted"] = restore_archives(session, to=session.encrypted_destination, key_file=key_file)
        expected["history"] = restore_history(session)
    (fixture_directory / "expected.json").write_text(json.dumps(expected, indent=1))
    pack_fixture(fixture_directory, DATA_DIRECTORY / "releases" / f"{release}-{store}.tar.xz")
    shutil.rmtree(base)


if __name__ == "__main__":
    assert socket.gethostname() == "node1", "PYTHONPATH must include tests/formats/startup"
    with ExitStack() as exit_stack:
        generate_fixture(*sys.argv[1:], exit_stack)
