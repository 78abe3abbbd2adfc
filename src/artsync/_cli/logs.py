"""Writes log records to standard error."""

import logging
import sys
import time
from contextlib import suppress

from artsync._cli.output import escape_unprintable, terminal, wrap_for_terminal


class _StderrHandler(logging.Handler):
    has_timestamps = False

    def emit(self, record: logging.LogRecord) -> None:
        prefix = time.strftime("%Y-%m-%d %H:%M:%S ") if self.has_timestamps else ""
        if record.levelno >= logging.WARNING:
            prefix += f"{record.levelname.lower()}: "
        text = wrap_for_terminal(prefix + escape_unprintable(record.getMessage()))
        if record.exc_info:
            text += "\n" + logging.Formatter().formatException(record.exc_info)
        with suppress(OSError):  # A closed terminal or a full disk must not stop a push.
            terminal.write_line(text, sys.stderr)


_handler = _StderrHandler()


def install_log_handler() -> None:
    """Send artsync's log records to standard error, and make both output streams escape what they cannot encode."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    # Libraries' records are discarded, since they would quote upload URLs.
    logging.getLogger().addHandler(logging.NullHandler())
    logging.getLogger("artsync").addHandler(_handler)


def configure_logging(*, is_quiet: bool, is_verbose: bool, has_timestamps: bool) -> None:
    """Set the log level from `is_quiet` and `is_verbose`. With `has_timestamps`, each line starts with the time."""
    if is_verbose:
        level = logging.DEBUG
    elif is_quiet:
        level = logging.WARNING
    else:
        level = logging.INFO
    logging.getLogger("artsync").setLevel(level)
    _handler.has_timestamps = has_timestamps
