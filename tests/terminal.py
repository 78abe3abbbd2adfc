"""Runs the command line on a pseudo-terminal."""

import fcntl
import os
import pty
import struct
import subprocess
import termios
from contextlib import suppress

from support import ARTSYNC_COMMAND

_ROW_COUNT = 24


def open_terminal(column_count):
    """Return the master and slave descriptors of a new pseudo-terminal that is `column_count` columns wide."""
    master_fd, slave_fd = pty.openpty()
    fcntl.ioctl(slave_fd, termios.TIOCSWINSZ, struct.pack("4H", _ROW_COUNT, column_count, 0, 0))
    return master_fd, slave_fd


def run_in_terminal(column_count, *arguments):
    """Run artsync with `arguments` on a terminal that is `column_count` columns wide, and return its output."""
    master_fd, slave_fd = open_terminal(column_count)
    environment = os.environ | {"TERM": "xterm"}
    output = b""
    with subprocess.Popen([*ARTSYNC_COMMAND, *arguments], stdout=slave_fd, stderr=slave_fd, env=environment):
        os.close(slave_fd)
        with suppress(OSError):  # Linux raises EIO once the slave is closed.
            while block := os.read(master_fd, 9999):
                output += block
    os.close(master_fd)
    return output.decode().replace("\r\n", "\n")
