"""Runs artsync in forks of a server process that has imported it already. Imports are most of a command's cost.

A fork of the test process could copy a lock that a thread of the fake Drive holds. This file is also the server's
program, and imports artsync only there, so that the source of any commit can be tested.
"""

import atexit
import gc
import importlib
import json
import os
import pkgutil
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

_DISK_WRITE_EVENTS = {"os.rename", "os.remove", "os.rmdir", "os.link", "os.symlink", "os.utime"}
_WRITE_METHOD_PREFIXES = (b"POS", b"PUT", b"PAT", b"DEL")
_LAZY_MODULES = ("encodings.idna", "encodings.cp437", "msgspec", "netrc", "psutil", "rich.cells", "tomllib")
_SUPPORTED_POPEN_OPTIONS = {"stdin", "env", "cwd", "bufsize"}
_INTEGER_BYTES = 10  # The width of a pid or an exit status on a job's socket.
_DESCRIPTOR_COUNT = 4  # A job's socket, stdin, stdout and stderr.
_original_getaddrinfo = socket.getaddrinfo


def install_kill_hook(step):
    """Make this process get SIGKILL just before its write number `step`, to a disk or to a server."""
    remaining_steps = step

    def count_write(event, arguments):
        nonlocal remaining_steps
        is_http_write = event == "http.client.send" and bytes(arguments[1][:3]) in _WRITE_METHOD_PREFIXES
        if is_http_write or event in _DISK_WRITE_EVENTS:
            remaining_steps -= 1
            if remaining_steps < 0:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count_write)


def resolve_loopback_only(host, *arguments, **options):
    """Replace `socket.getaddrinfo`, and reject a `host` other than loopback.

    An audit hook would slow every call of `id` and `open`.
    """
    assert host in ("127.0.0.1", "localhost", None), f"a test tried to reach {host}"
    return _original_getaddrinfo(host, *arguments, **options)


def skip_fsync(descriptor):
    """Replace `os.fsync`, and only validate `descriptor`. No test simulates a power loss."""
    os.fstat(descriptor)


def disable_drive_tls(send_request):
    """Wrap `send_request`, which is `Session.request`, to send Google's URLs by HTTP to $PLAIN_DRIVE if that is set."""

    def send_plain_request(session, method, url, **options):
        host, _, path = url.removeprefix("https://").partition("/")
        fake_drive_url = os.environ.get("PLAIN_DRIVE")
        if fake_drive_url and host.endswith(".googleapis.com"):
            session.trust_env = False  # Skips the proxy lookup.
            url = f"{fake_drive_url}/{path}"
        return send_request(session, method, url, **options)

    return send_plain_request


def optimize_botocore():
    """Cache botocore's event aliases and skip its handler validation, which are most of a new client's cost."""
    with suppress(ImportError, AttributeError):
        from botocore import hooks, session

        get_alias = cache(partial(hooks.EventAliaser._alias_event_name, hooks.EventAliaser(None)))
        hooks.EventAliaser._alias_event_name = staticmethod(get_alias)
        hooks.accepts_kwargs = callable
        session.Session()  # Fills the cache, which forks inherit.


def _get_startup_variables(environment):
    """Return the variables of `environment` that an interpreter reads only when it starts."""
    return {name: value for name, value in environment.items() if name.startswith(("PYTHON", "LANG", "LC_", "LD_"))}


_STARTUP_VARIABLES = _get_startup_variables(os.environ)


def can_fork(popen_options):
    """Return whether a ForkedProcess behaves like a new interpreter under `popen_options`."""
    if not popen_options.keys() <= _SUPPORTED_POPEN_OPTIONS:
        return False
    if popen_options.get("stdin") not in (None, subprocess.PIPE):
        return False
    return _get_startup_variables(popen_options.get("env") or os.environ) == _STARTUP_VARIABLES


class ForkedProcess:
    """An artsync process in its own session, with the interface of Popen.

    `stdout` and `stderr` are open files. `source` is the `src` directory of another commit.
    """

    def __init__(
        self, arguments, stdout, stderr, *, stdin=None, env=None, cwd=".", bufsize=-1, kill_at=None, source=None
    ):
        umask = os.umask(0o022)
        os.umask(umask)
        job = {
            "arguments": list(map(str, arguments)),
            "env": dict(env or os.environ),
            "cwd": os.path.abspath(cwd),
            "umask": umask,
            "kill_at": kill_at,
        }
        self.returncode = None
        self._wait_lock = threading.Lock()  # A thread of the fake Drive may kill the process while a test waits.
        self._socket, server_socket = socket.socketpair()
        stdin_reader, stdin_writer = os.pipe()
        if stdin:
            self.stdin = os.fdopen(stdin_writer, "wb", bufsize)
        else:
            self.stdin = None
            os.close(stdin_writer)

        descriptors = [server_socket.fileno(), stdin_reader, stdout.fileno(), stderr.fileno()]
        socket.send_fds(_start_server(source), [b"."], descriptors)
        server_socket.close()
        os.close(stdin_reader)
        self._socket.sendall(json.dumps(job).encode() + b"\n")
        self.pid = int(self._socket.recv(_INTEGER_BYTES))

    def wait(self, timeout=None):
        if not self._wait_lock.acquire(timeout=-1 if timeout is None else timeout):
            raise subprocess.TimeoutExpired("artsync", timeout)
        try:
            if self.returncode is None:
                readable_sockets, _, _ = select.select([self._socket], [], [], timeout)
                if not readable_sockets:
                    raise subprocess.TimeoutExpired("artsync", timeout)
                with self._socket:
                    self.returncode = int(self._socket.recv(_INTEGER_BYTES))
        finally:
            self._wait_lock.release()
        return self.returncode

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def communicate(self, input=b""):
        with suppress(BrokenPipeError), self.stdin:
            self.stdin.write(input)
        self.wait()

    def send_signal(self, signal_number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal_number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@cache
def _start_server(source):
    """Start the fork server for `source`, and return its socket. The server exits when that socket closes."""
    client_socket, server_socket = socket.socketpair()
    command = [sys.executable, __file__]
    if source:
        command.append(os.path.abspath(source))
    environment = _STARTUP_VARIABLES | {"HOME": os.devnull}
    with server_socket:
        server = subprocess.Popen(command, stdin=server_socket, stdout=subprocess.DEVNULL, cwd="/", env=environment)

    @atexit.register
    def stop_server():
        client_socket.shutdown(socket.SHUT_RDWR)
        server.wait()

    return client_socket


def preload_modules():
    """Import all of artsync, and load the API descriptions of its clients, so that forks inherit them."""
    import artsync

    module_names = [module.name for module in pkgutil.walk_packages(artsync.__path__, "artsync.")]
    for name in (*module_names, *_LAZY_MODULES):
        if not name.endswith("__main__"):
            with suppress(ImportError):  # The module needs an extra that is not installed.
                importlib.import_module(name)
    # The source of another commit may lack these modules and functions.
    with suppress(KeyError, AttributeError):
        for name in ("files", "revisions", "about"):
            sys.modules["artsync._storage.drive.client"]._get_collection(name)
    with suppress(KeyError, AttributeError):
        loader = sys.modules["artsync._storage.s3.client"]._get_model_loader()
        loader.load_service_model("s3", "service-2", api_version=None)
        loader.load_service_model("s3", "endpoint-rule-set-1", api_version=None)
        loader.load_data_with_path("endpoints")
    gc.freeze()


def _compile_patterns():
    """Compile the regular expressions that artsync compiles on first use, which every fork would repeat."""
    with tempfile.TemporaryDirectory() as directory, suppress(KeyError, AttributeError):
        for name in ("ckpt-1.pt", "ckpt-2.pt", "train.log"):
            Path(directory, name).write_bytes(b"PK\3\4")
        config_path = Path(directory, "a.ini")
        config_path.write_text("[artsync]\nto = drive:a\n[watch]\nsettle = 0s\n")
        sys.modules["artsync._config"].load_config(config_path)
        sys.modules["artsync"].find_checkpoints(directory)
    tempfile.tempdir = None  # Each fork reads TMPDIR from its own environment.


def _send_integer(job_socket, value):
    job_socket.sendall(b"%*d" % (_INTEGER_BYTES, value))


def _serve_jobs():
    """Fork for each job, and return the job in the child. The job's socket gets the pid, then the exit status."""
    request_socket = socket.socket(fileno=0)
    sockets_by_pid = {}

    def report_exits(*_):
        with suppress(ChildProcessError):
            while True:
                exited_pid, wait_status = os.waitpid(-1, os.WNOHANG)
                if not exited_pid:
                    return
                with sockets_by_pid.pop(exited_pid) as exited_socket, suppress(OSError):
                    _send_integer(exited_socket, os.waitstatus_to_exitcode(wait_status))

    signal.signal(signal.SIGCHLD, report_exits)
    while descriptors := socket.recv_fds(request_socket, 1, _DESCRIPTOR_COUNT)[1]:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        socket_descriptor, *stream_descriptors = descriptors
        job_socket = socket.socket(fileno=socket_descriptor)
        with job_socket.makefile("rb") as job_file:
            job = json.loads(job_file.readline())
        pid = os.fork()
        if pid == 0:
            request_socket.detach()
            for inherited_socket in (job_socket, *sockets_by_pid.values()):
                inherited_socket.close()
            for stream_number, descriptor in enumerate(stream_descriptors):
                os.dup2(descriptor, stream_number)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        else:
            sockets_by_pid[pid] = job_socket
            _send_integer(job_socket, pid)
        for descriptor in stream_descriptors:
            os.close(descriptor)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        if pid == 0:
            return job
    os._exit(0)


def _configure_process(arguments, env, cwd, umask, kill_at):
    os.setsid()
    os.chdir(cwd)
    os.umask(umask)
    os.environ.clear()
    os.environ.update(env)
    time.tzset()
    sys.argv = [os.path.join(*sys.modules["artsync"].__path__, "__main__.py"), *arguments]
    if kill_at is not None:
        install_kill_hook(kill_at)


def _run_server():
    exit_status = 1

    @atexit.register
    def exit_without_teardown():
        """Run as the last exit handler, so that a fork skips the finalization of every module."""
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(exit_status)

    sys.path[:1] = sys.argv[1:]
    os.fsync = skip_fsync
    socket.getaddrinfo = resolve_loopback_only
    # A background job inherits SIG_IGN for these two signals.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGQUIT, signal.SIG_DFL)
    sys.stdout.reconfigure(line_buffering=True)
    gc.set_threshold(50_000)  # Imports create many objects, and hardly any cycles.
    preload_modules()
    from requests import Session

    from artsync._cli import main

    Session.request = disable_drive_tls(Session.request)
    optimize_botocore()
    _compile_patterns()
    gc.freeze()

    _configure_process(**_serve_jobs())
    try:
        main()
    except SystemExit as system_exit:
        exit_status = system_exit.code or 0


if __name__ == "__main__":
    _run_server()
