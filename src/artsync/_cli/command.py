"""Builds a click command from a function: adds the common options, and sets up logging and SIGTERM."""

import functools
import os
import signal
from collections.abc import Callable
from typing import Any, NoReturn

import click

from artsync._cli.logs import configure_logging
from artsync._cli.options import COMMON_OPTIONS, Decorator
from artsync._cli.session import Session
from artsync._errors import OperationCancelled

# Options that replace the `Config` field of the same name. They are not passed to the command's function.
_CONFIG_OPTION_NAMES = (
    "limit_rate",
    "transfers",
    "layout",
    "archive_keep",
    "allow_flagged",
    "best_metric",
    "settle",
    "idle",
    "rescan",
    "snapshot_every",
    "node",
)


class WrapperCommand(click.Command):
    """A command that runs another. It requires `--`, or it would consume the other's own -v or --config."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not ctx.resilient_parsing and {"--", *ctx.help_option_names}.isdisjoint(args):
            first_example = str(self.epilog).splitlines()[2].strip()
            ctx.fail(f"Put -- before the command, as in: {first_example}")
        return super().parse_args(ctx, args)


def define_command(
    name: str, *parameters: Decorator, examples: list[str], command_class: type[click.Command] = click.Command
) -> Callable[[Callable[..., int]], click.Command]:
    """Return a decorator that creates the command `name`, a `command_class` with `parameters` and `examples`.

    The decorated function receives a `Session` and its own parameters, and returns the exit status. Its docstring is
    the command's help text.
    """

    def decorate_function(function: Callable[..., int]) -> click.Command:
        @functools.wraps(function)
        def invoke_function(**arguments: Any) -> int:
            session = _extract_session(arguments)
            has_timestamps = name == "watch" and "JOURNAL_STREAM" not in os.environ  # journald adds its own.
            configure_logging(is_quiet=session.is_quiet, is_verbose=session.is_verbose, has_timestamps=has_timestamps)
            signal.signal(signal.SIGTERM, _raise_stopped)
            return function(session, **arguments)

        callback: Callable[..., Any] = invoke_function
        for add_parameter in reversed((*parameters, *COMMON_OPTIONS)):
            callback = add_parameter(callback)
        return click.command(name, command_class, epilog=_format_examples(examples))(callback)

    return decorate_function


def _extract_session(arguments: dict[str, Any]) -> Session:
    """Remove the common options and the config overrides from `arguments`, and return them as a session."""
    overrides = {}
    for option_name in _CONFIG_OPTION_NAMES:
        value = arguments.pop(option_name, None)
        if value is not None:
            overrides[option_name] = value
    if "node" in overrides and overrides.get("layout") == "whole":
        raise click.UsageError("With --node each machine sends its share in parts. Leave out --layout.")
    return Session(
        config_file=arguments.pop("config"),
        destination=arguments.pop("to"),
        is_json=arguments.pop("json"),
        is_quiet=arguments.pop("quiet"),
        is_verbose=arguments.pop("verbose"),
        exclude_patterns=arguments.pop("exclude", ()),
        config_overrides=overrides,
    )


def _format_examples(examples: list[str]) -> str:
    heading = "Examples:" if len(examples) > 1 else "Example:"
    indented_lines = [f"  {line}" for line in examples]
    return "\n".join(["\b", heading, *indented_lines])  # click does not rewrap a paragraph that starts with \b.


def _raise_stopped(*_: object) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A second SIGTERM must not interrupt the shutdown.
    raise OperationCancelled
