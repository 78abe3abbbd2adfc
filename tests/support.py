"""An in-process client, test data, and helpers that run or kill the command line."""

import ctypes
import hashlib
import io
import itertools
import json
import os
import random
import resource
import signal
import stat
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from contextlib import suppress
from pathlib import Path

from blake3 import blake3
from fork_server import ForkedProcess, can_fork, install_kill_hook

from artsync._clock import Clock
from artsync._commands.clean.cleaner import clean_run
from artsync._commands.clean.preconditions import CleanOptions
from artsync._commands.node_pull import pull_as_node
from artsync._commands.pull import get_default_directory
from artsync._commands.push import Push
from artsync._config import Config
from artsync._context import Context, create_null_progress
from artsync._service.sync import sync_once
from artsync._storage.encrypted import age
from artsync._storage.encrypted.keys import load_keys
from artsync._sync.local_run import PushOptions
from artsync._sync.pull_input import PullOptions
from artsync._sync.scanner import Scanner
from artsync._sync.selection import PullSelection
from artsync._workspace.discovery import RunRoot

MB = 10**6
DATA_DIRECTORY = Path(__file__).parent / "data"
PROJECT_DIRECTORY = Path(__file__).parent.parent
IS_EXHAUSTIVE = "ARTSYNC_EVERY_STEP" in os.environ  # `make test-all` sets it, to run every kill step and every pairing.
USE_LONG_HISTORIES = IS_EXHAUSTIVE or "HISTORIES" in os.environ
ARTSYNC_COMMAND = [sys.executable, "-m", "artsync"]

_POLL_INTERVAL_SECONDS = 0.02
_PR_CAPBSET_DROP = 24
_CAP_DAC_OVERRIDE = 1
_CAP_DAC_READ_SEARCH = 2


class FakeClock(Clock):
    """Real time plus `offset_seconds`. A sleep adds to the offset and returns at once."""

    def __init__(self):
        super().__init__()
        self.offset_seconds = 0.0
        self.sleep_durations = []

    def now(self):
        return time.time() + self.offset_seconds

    def monotonic(self):
        return time.monotonic() + self.offset_seconds

    def sleep(self, seconds):
        self.check_cancelled()
        self.sleep_durations.append(seconds)
        self.offset_seconds += seconds


def get_key_file():
    """Return the path of this test's encryption key, or None if it runs without encryption."""
    path = os.environ.get("ARTSYNC_KEY_FILE")
    return Path(path) if path else None


def get_stored_name(name):
    """Return the file name that the object `name` has at the destination."""
    return f"{name}.age" if get_key_file() else name


def decrypt_if_encrypted(content):
    """Return the plaintext of a stored object's `content`."""
    key_path = get_key_file()
    if not key_path:
        return content
    payload = age.parse_header(content, load_keys(key_path).identities)
    plaintext_size = payload.get_plaintext_size(len(content))
    return b"".join(payload.decrypt_range(len(content), 0, plaintext_size, [content[payload.start_offset :]]))


class InProcessClient:
    """Runs artsync in this process, with a FakeClock. Each call has a new Context, as a command does."""

    def __init__(self, **settings):
        self.settings = {"settle": 0, "key_file": get_key_file()} | settings
        self.clock = FakeClock()
        self.progress = create_null_progress

    def create_context(self):
        """Return a new Context for the current `settings`."""
        return Context(Config(**self.settings), clock=self.clock, create_progress=self.progress)

    def push(self, run, **options):
        """Push the directory `run`. `options` are fields of PushOptions."""
        context = self.create_context()
        return Push(context, Scanner(context), Path(run), PushOptions(**options)).run()

    def pull(self, name, output_directory, only=(), checkpoint=None, resume=False, **options):
        """Pull the archive `name` to `output_directory`. `options` are fields of PullOptions."""
        checkpoints = [] if checkpoint is None else [str(checkpoint)]
        pull_options = PullOptions(PullSelection(only, checkpoints, resume), **options)
        directory = Path(output_directory or get_default_directory(name))
        context = self.create_context()
        return pull_as_node(context, context.repository.require_archive(name), directory, pull_options)

    def restore_hashes(self, name="run"):
        """Pull the archive `name` to a new directory, and return the hashes of its files."""
        directory = Path(f"restored-{os.urandom(4).hex()}")
        self.pull(name, directory, detach=True)
        return hash_files(directory)

    def clean(self, run, keep_last=None, **options):
        """Clean the directory `run`. `keep_last` and `options` are fields of CleanOptions."""
        return clean_run(self.create_context(), Path(run), CleanOptions(keep_last, **options))

    def sync(self, root="runs", dry_run=False):
        """Sync `root` once, and return the results by directory name. `clean_results` gets those of [clean]."""
        outcomes, self.clean_results = sync_once(
            self.create_context(), [RunRoot.parse(str(root))], dry_run, lambda outcome: None
        )
        return {Path(outcome.result.run).name: outcome.result for outcome in outcomes}

    def sync_actions(self, root="runs"):
        """Sync `root` once, and return the actions by directory name."""
        return {name: result.action for name, result in self.sync(root).items()}

    def list_archives(self):
        """Return the names of all archives at the destination."""
        return [archive.name for archive in self.create_context().repository.list_archives()]

    def list_dated_copies(self, stem="run"):
        """Return the names of the dated copies of the archive `stem`."""
        return [name for name in self.list_archives() if name.startswith(f"{stem}.2")]


def make_random_bytes(size, seed=0):
    """Return `size` incompressible bytes that depend only on `seed`."""
    if size >= 4 * MB:  # BLAKE3 is much faster, but smaller sizes must match what toy_trainer.py saves.
        return blake3(repr(seed).encode()).digest(size)
    return random.Random(seed).randbytes(size)


def make_torch_file(seed=0, size=2000):
    """Return a complete file in the format of torch.save, with `size` bytes of tensor data from `seed`."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo("archive/data.pkl"), b"\x80\x02}q\x00.")
        archive.writestr(zipfile.ZipInfo("archive/data/0"), make_random_bytes(size, seed))
    return buffer.getvalue()


def write_files(root, files):
    """Write `files`, which maps relative paths to text or bytes, under `root`. Return `root` as a Path."""
    for name, content in files.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(root)


def make_run(root="runs/run", seed=0, steps=(1, 2, 3), size=2000):
    """Write a finished run at `root`, with a checkpoint of about `size` bytes for each of `steps`."""
    files = {"config.yaml": "lr: 0.1\n", "train.log": f"seed {seed}\n"}
    for step in steps:
        files[f"ckpt-{step}.pt"] = make_torch_file(seed * 1000 + step, size)
    files["DONE"] = ""
    return write_files(root, files)


def append_text(path, text):
    """Append `text` to the file at `path`."""
    with open(path, "a") as file:
        file.write(text)


def corrupt_file(path, offset=-200):
    """Flip one bit at `offset` in the file at `path`, and restore its timestamps."""
    original_stat = path.stat()
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))


def _walk_tree(root):
    for directory, directory_names, file_names in os.walk(root):
        directory_names[:] = [name for name in directory_names if name != ".artsync"]
        for name in directory_names + file_names:
            path = Path(directory, name)
            yield os.path.relpath(path, root), path


def hash_files(root):
    """Return the hash of each file and the target of each symlink under `root`, by relative path."""
    hashes = {}
    for name, path in _walk_tree(root):
        if path.is_symlink():
            hashes[name] = f"-> {os.readlink(path)}"
        elif path.is_file():
            with path.open("rb") as file:
                hashes[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return hashes


def snapshot_tree(root):
    """Return the hashes under `root`, and the mode and mtime of every entry, directories included."""
    metadata = {}
    for name, path in _walk_tree(root):
        stat_result = path.lstat()
        metadata[name] = (stat.filemode(stat_result.st_mode), stat_result.st_mtime_ns)
    return hash_files(root), metadata


def _run_forked(arguments, input_text, popen_options):
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        process = ForkedProcess(arguments, stdout, stderr, stdin=subprocess.PIPE, **popen_options)
        try:
            process.communicate(input_text.encode())
        finally:
            process.kill()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(arguments, process.returncode, stdout.read(), stderr.read())


def run_cli(*arguments, status=0, input="", new_interpreter=False, **popen_options):
    """Run artsync with `arguments`, assert that it exits with `status`, and return the CompletedProcess.

    It runs in a fork, unless `new_interpreter` is set or a fork does not support `popen_options`.
    """
    if can_fork(popen_options) and not new_interpreter:
        result = _run_forked(arguments, input, popen_options)
    else:
        command = [*ARTSYNC_COMMAND, *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, input=input, **popen_options)
    assert "Traceback" not in result.stderr, result.stderr
    assert "Unexpected error" not in result.stderr, result.stderr
    assert result.returncode == status, result.stderr
    return result


def run_cli_json(*arguments, **options):
    """Run artsync with `arguments` and --json, and return the parsed output. `options` are those of `run_cli`."""
    return json.loads(run_cli(*arguments, "--json", **options).stdout)


def wait_until(condition, timeout_seconds=60):
    """Poll `condition` until its value is true, and return that. `timeout_seconds` only ends a failed test."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout_seconds} seconds"
        time.sleep(_POLL_INTERVAL_SECONDS)
    return value


def _are_other_threads_sleeping():
    for task in Path("/proc/self/task").glob("*"):
        with suppress(OSError):  # The thread has exited.
            if int(task.name) != threading.get_native_id() and ") S " not in (task / "stat").read_text():
                return False
    return True


def wait_until_fork_is_safe():
    """Wait until all other threads sleep. A fork would deadlock on an OpenSSL lock that one of them holds."""
    # The first check releases the GIL, which wakes the threads that waited only for that.
    wait_until(lambda: _are_other_threads_sleeping() and _are_other_threads_sleeping())


def iterate_kill_steps(stride):
    """Count from 0 in steps of `stride`, or in steps of 1 under `make test-all`."""
    return itertools.count(0, 1 if IS_EXHAUSTIVE else stride)


def run_and_kill_at(step, action):
    """Run `action` in a fork that is killed before write number `step`. Return False if it succeeded before that."""
    wait_until_fork_is_safe()
    pid = os.fork()
    if pid == 0:
        exit_status = 1
        try:
            install_kill_hook(step)
            action()
            exit_status = 0
        finally:
            os._exit(exit_status)
    _, wait_status = os.waitpid(pid, 0)
    exit_status = os.waitstatus_to_exitcode(wait_status)
    assert exit_status in (0, -signal.SIGKILL)
    return exit_status != 0


def drop_root_capabilities():
    """Make file permissions apply to root too. Use it as a `preexec_fn`."""
    if os.geteuid() == 0:
        for capability in (_CAP_DAC_OVERRIDE, _CAP_DAC_READ_SEARCH):
            assert ctypes.CDLL(None).prctl(_PR_CAPBSET_DROP, capability, 0, 0, 0) == 0


def simulate_full_disk():
    """Prevent every file from growing. Use it as a `preexec_fn`."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
