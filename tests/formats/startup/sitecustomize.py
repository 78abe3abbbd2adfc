"""Loaded into the released programs while fixtures are generated.

It gives them a neutral host name. If KILL_AFTER_WRITE is set, the process kills itself at its first write after one
that matches that regular expression, which leaves an operation interrupted at a known point.
"""

import os
import re
import signal
import socket
import sys

_WRITE_METHODS = (b"POST ", b"PUT ", b"PATCH ", b"DELETE ")
_has_matched = False


def _kill_after_matching_write(event, arguments):
    global _has_matched
    if event not in ("os.rename", "os.remove", "http.client.send"):
        return
    if not (pattern := os.environ.get("KILL_AFTER_WRITE")):
        return
    if event == "http.client.send":
        content = bytes(arguments[1]) if isinstance(arguments[1], bytes | bytearray | memoryview) else b""
        starts_write = content.startswith(_WRITE_METHODS)
    else:
        content = _read_file(arguments[0]) if event == "os.rename" else b""
        starts_write = True
    if _has_matched and starts_write:
        os.kill(os.getpid(), signal.SIGKILL)
    _has_matched = _has_matched or bool(re.search(pattern.encode(), content))


def _read_file(path):
    if not os.path.isfile(path):
        return b""
    with open(path, "rb") as file:
        return file.read()


socket.gethostname = lambda: "node1"
sys.addaudithook(_kill_after_matching_write)
