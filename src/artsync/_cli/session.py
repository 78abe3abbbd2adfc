"""The options that all commands accept, and the context that is built from them."""

import sys
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from artsync._cli.output import print_wrapped
from artsync._cli.progress import log_progress, show_progress_bar
from artsync._clock import Clock
from artsync._config import load_config
lazy from artsync._context import Context
lazy from artsync._state import StateCache
lazy from artsync._store_factory import open_store_in_background


@dataclass
class Session:
    """One invocation of a command."""

    config_file: str | None
    destination: str | None
    is_json: bool
    is_quiet: bool
    is_verbose: bool
    exclude_patterns: tuple[str, ...]
    # Values from the command line, by the name of the `Config` field that they replace.
    config_overrides: dict[str, Any]

    @cached_property
    def context(self) -> Context:
        """The context, which is created at first use."""
        return self.create_context()

    def create_context(self, *, connect_early: bool = False) -> Context:
        """Load the config and return a context. With `connect_early`, Drive's sign-in overlaps the later imports."""
        config = load_config(self.config_file, self.destination)
        config = replace(config, exclude=config.exclude + self.exclude_patterns, **self.config_overrides)
        state = StateCache()
        clock = Clock()
        pending_store = open_store_in_background(config, state, clock) if connect_early else None
        progress = show_progress_bar if sys.stderr.isatty() and not self.is_quiet else log_progress
        return Context(config, state, clock, progress, store_future=pending_store)

    def enable_live_cleanup(self, keep_last: int | None) -> None:
        """Apply `--keep-last`, if it was given as `keep_last`. Call this before the first use of `context`."""
        if keep_last:
            self.config_overrides.update(keep_last=keep_last, while_running=True)

    def print_info(self, line: str) -> None:
        """Print `line`, which reports a success, unless `--quiet` or `--json` was given."""
        if not self.is_quiet and not self.is_json:
            print_wrapped(line)
