"""Shared fixtures, marks and the selection of test cases."""

import gc
import os
import socket
import subprocess
import tarfile
from pathlib import Path

import pytest
import requests
from fake_drive import FakeDrive
from fake_drive.direct import bypass_http
from fork_server import ForkedProcess, can_fork, disable_drive_tls, optimize_botocore, resolve_loopback_only, skip_fsync
from hypothesis import HealthCheck, settings
from pairings import PAIRINGS, find_deselected_items, find_encrypted_items, find_whole_layout_node_items
from support import ARTSYNC_COMMAND, DATA_DIRECTORY, IS_EXHAUSTIVE, InProcessClient
from users import User

from artsync._config.node import Node
from artsync._storage.encrypted.keys import generate_key

pytest_plugins = ["buckets", "concurrency", "tmpfs_plugin"]

MARKS = {
    "all_pairings": "runs on each store in each layout",
    "single_pairing": "is independent of the store and the layout, so it runs on one pairing",
    "default_cases(*ids)": "the only cases that `make test` runs",
    "also_as_node": "also runs with --node 0/1 on each push, pull and run",
    "alternate_encryption": "every second case runs with encryption",
    "encrypted_case": "runs with encryption",
    "real_https": "reaches the fake Drive only over HTTPS",
    "real_disk": "its tmp_path is on a disk, never on tmpfs",
}
GC_THRESHOLD = 50_000  # The same as the command line's.

settings.register_profile(
    "seeded", derandomize=True, max_examples=50, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")

_original_getaddrinfo = socket.getaddrinfo
socket.getaddrinfo = resolve_loopback_only
if not IS_EXHAUSTIVE:
    optimize_botocore()


def pytest_configure(config):
    gc.set_threshold(GC_THRESHOLD)
    for name, description in MARKS.items():
        config.addinivalue_line("markers", f"{name}: {description}")


@pytest.hookimpl(trylast=True)  # So that "node" ends the id.
def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("also_as_node"):
        metafunc.parametrize("client_node", [None, Node(0, 1)], ids=[pytest.HIDDEN_PARAM, "node"], indirect=True)


@pytest.hookimpl(trylast=True)  # After -k, so that a pairing that is selected by name does run.
def pytest_collection_modifyitems(config, items):
    redundant_items = find_whole_layout_node_items(items)
    items[:] = [item for item in items if item not in redundant_items]
    if not IS_EXHAUSTIVE:
        deselected_items = set(find_deselected_items(items))
        config.hook.pytest_deselected(items=list(deselected_items))
        items[:] = [item for item in items if item not in deselected_items]
    for item in find_encrypted_items(items):
        item.add_marker("encrypted_case")
    gc.freeze()  # Otherwise each garbage collection traverses every module and test.


def _is_network_variable(name):
    return name.upper().endswith(("_PROXY", "_CA_BUNDLE", "_CA_CERTS")) or name.startswith(("SSL_CERT", "AWS_"))


def _is_user_variable(name):
    is_desktop_variable = name in ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER", "NOTIFY_SOCKET")
    return is_desktop_variable or name.startswith(("ARTSYNC_", "XDG_", "GOOGLE_", "CLOUDSDK_"))


@pytest.fixture(autouse=True)
def sandbox(request, tmp_path, monkeypatch):
    """Give the test an empty home and working directory, no credentials, and network access to loopback only."""
    is_live = "live" in request.keywords
    for name in list(os.environ):
        if _is_user_variable(name) or (_is_network_variable(name) and not is_live):
            monkeypatch.delenv(name)

    home = tmp_path / "home"
    working_directory = tmp_path / "work"
    home.mkdir()
    working_directory.mkdir()
    if is_live:
        monkeypatch.setattr(socket, "getaddrinfo", _original_getaddrinfo)
        aws_directory = Path.home() / ".aws"
        if aws_directory.is_dir():
            (home / ".aws").symlink_to(aws_directory)
    else:
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(working_directory)
    monkeypatch.setattr(os, "fsync", skip_fsync)
    if "encrypted_case" in request.keywords:
        monkeypatch.setenv("ARTSYNC_KEY_FILE", str(request.getfixturevalue("key_file")))


@pytest.fixture
def key_file(tmp_path):
    """Return the path of a new encryption key."""
    path = tmp_path / "key.txt"
    generate_key(path)
    return path


@pytest.fixture
def drive(request, tmp_path, monkeypatch):
    """Start a FakeDrive, and route Google's URLs to it."""
    with FakeDrive(tmp_path / "drive") as fake_drive:
        for name, value in fake_drive.env.items():
            monkeypatch.setenv(name, value)
        if not IS_EXHAUSTIVE and "real_https" not in request.keywords:
            monkeypatch.setenv("PLAIN_DRIVE", fake_drive.env["HTTPS_PROXY"])
            monkeypatch.setattr(requests.Session, "request", disable_drive_tls(requests.Session.request))
            bypass_http(fake_drive, monkeypatch)
        yield fake_drive


@pytest.fixture
def client_node(request):
    """Return the Node that the test's clients and users act as, or None. The mark `also_as_node` sets it."""
    return getattr(request, "param", None)


@pytest.fixture
def drive_client(drive, client_node):
    """Return an InProcessClient whose destination is the fake Drive."""
    return InProcessClient(node=client_node)


@pytest.fixture
def local_destination(tmp_path, monkeypatch):
    """Return the path of a local destination, which is also set as ARTSYNC_TO."""
    path = tmp_path / "nas"
    monkeypatch.setenv("ARTSYNC_TO", str(path))
    return path


@pytest.fixture
def local_client(local_destination, client_node):
    """Return an InProcessClient with a local destination."""
    return InProcessClient(to=local_destination, node=client_node)


@pytest.fixture(params=PAIRINGS)
def pairing(request):
    """Return the name of a client fixture, and a layout. pairings.py selects the values that a test gets."""
    return request.param.split("-")


@pytest.fixture
def client(request, pairing, client_node):
    """Return an InProcessClient for the store and the layout of `pairing`."""
    fixture_name, layout = pairing
    paired_client = request.getfixturevalue(fixture_name)
    paired_client.settings["layout"] = layout
    return paired_client


@pytest.fixture(params=["whole", "parts"])
def layout_client(request, local_client):
    """Return an InProcessClient with a local destination, once for each layout."""
    local_client.settings["layout"] = request.param
    return local_client


@pytest.fixture
def create_user(request, pairing, tmp_path, client_node):
    """Return a function that creates another User of the destination of `pairing`."""
    fixture_name, layout = pairing
    if fixture_name == "drive_client":
        request.getfixturevalue("drive")
        destination = "drive:artsync"
    else:
        destination = tmp_path / "nas"
    return lambda **settings: User(destination, node=client_node, layout=layout, **settings)


@pytest.fixture
def first_user(create_user):
    return create_user()


@pytest.fixture
def second_user(create_user):
    return create_user()


@pytest.fixture
def local_user(tmp_path, client_node):
    """Return a User with a local destination, for tests that are independent of the store and the layout."""
    return User(tmp_path / "nas", node=client_node)


@pytest.fixture
def switch_home(tmp_path, monkeypatch):
    """Return a function that switches to an empty home directory, which discards artsync's state."""
    return lambda: monkeypatch.setenv("HOME", str(tmp_path / f"home-{os.urandom(4).hex()}"))


@pytest.fixture
def sample_runs(tmp_path):
    """Return a directory of runs that real frameworks wrote."""
    with tarfile.open(DATA_DIRECTORY / "sample-runs.tar.gz") as archive:
        archive.extractall(tmp_path, filter="tar")
    return tmp_path / "given"


@pytest.fixture
def spawn_cli(tmp_path):
    """Return a function that starts artsync in the background. `process.read_output()` returns its output so far."""
    processes = []

    def start_process(*arguments, new_interpreter=False, **popen_options):
        log_path = tmp_path / f"process-{len(processes)}.log"
        with log_path.open("w") as log_file:
            if can_fork(popen_options) and not new_interpreter:
                process = ForkedProcess(arguments, log_file, log_file, **popen_options)
            else:
                popen_options = {"stdin": subprocess.DEVNULL, "stdout": log_file, "stderr": log_file} | popen_options
                process = subprocess.Popen(
                    [*ARTSYNC_COMMAND, *map(str, arguments)], start_new_session=True, **popen_options
                )
        process.read_output = log_path.read_text
        processes.append(process)
        return process

    yield start_process
    for process in processes:
        process.kill()
        process.wait()
        assert "Traceback" not in process.read_output()
