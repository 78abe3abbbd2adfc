"""A pytest plugin that puts temporary files on tmpfs and pins each worker to its own cores.

`make test-all` disables it.
"""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from support import IS_EXHAUSTIVE

TMPFS_PATH = "/dev/shm"
MIN_FREE_BYTES = 4 * 2**30
_DISK_DIRECTORY_KEY = pytest.StashKey[str | None]()


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    if IS_EXHAUSTIVE:
        return
    if worker_input := getattr(config, "workerinput", None):
        config.stash[_DISK_DIRECTORY_KEY] = worker_input["disk_directory"]
        worker_index = int(worker_input["workerid"].removeprefix("gw"))
        _pin_to_cores(worker_index, worker_input["workercount"])
    elif "TMPDIR" not in os.environ and _is_tmpfs_usable():
        config.stash[_DISK_DIRECTORY_KEY] = tempfile.gettempdir()
        os.environ["TMPDIR"] = TMPFS_PATH
        tempfile.tempdir = TMPFS_PATH


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["disk_directory"] = node.config.stash.get(_DISK_DIRECTORY_KEY, None)


def _is_tmpfs_usable():
    """Return whether tmpfs is large enough and can execute scripts. In a container, it often is neither."""
    if not os.access(TMPFS_PATH, os.W_OK):
        return False
    is_noexec = os.statvfs(TMPFS_PATH).f_flag & os.ST_NOEXEC
    return shutil.disk_usage(TMPFS_PATH).free > MIN_FREE_BYTES and not is_noexec


def _pin_to_cores(worker_index, worker_count):
    """Restrict this worker to its share of the cores. Passing the GIL between cores costs many wakeups."""
    if hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, cores[worker_index % len(cores) :: worker_count])
        os.sched_getaffinity = lambda pid: set(cores)  # Keeps artsync's thread count unchanged.


@pytest.fixture
def tmp_path(request, tmp_path):
    """Return a directory on a disk if the test has the mark `real_disk`.

    tmpfs never reuses an inode number, and its limits differ from a disk's.
    """
    disk_directory = request.config.stash.get(_DISK_DIRECTORY_KEY, None)
    if disk_directory and "real_disk" in request.keywords:
        with tempfile.TemporaryDirectory(dir=disk_directory) as directory:
            yield Path(directory).resolve()
    else:
        yield tmp_path
