"""The command line: the only package that prints, and where exceptions become exit statuses."""

import gc
import io
import logging
import os
import sys
from importlib import import_module
from itertools import chain
from typing import NoReturn

import click

from artsync._cli.logs import install_log_handler
from artsync._cli.output import INTERRUPTED_EXIT_STATUS, wrap_for_terminal
from artsync._errors import OperationCancelled, wrap_unexpected_error
from artsync._version import __version__

# The command NAME is `NAME_command` in the module `commands/NAME.py`.
_COMMANDS_BY_HELP_SECTION = {
    "Back up": ("push", "sync", "watch", "run", "step"),
    "Restore": ("pull", "resolve", "cat", "follow", "rollback"),
    "Look": ("status", "ls", "log", "checkpoints", "show", "compare", "verify"),
    "Free space and tidy": ("clean", "trim", "rm", "mv", "copy"),
    "Set up": ("login", "init", "keygen", "doctor", "service"),
}
_COMMAND_NAMES = tuple(chain.from_iterable(_COMMANDS_BY_HELP_SECTION.values()))
_COMMAND_SYNONYMS = {"restore": "pull", "download": "pull", "upload": "push", "backup": "push", "list": "ls"}
# High enough that a long summary is wrapped. click's default would truncate it.
_MAX_SUMMARY_LENGTH = 200
# More objects than the imports allocate. Neither imports nor scans create many reference cycles.
_GC_THRESHOLD = 150_000

log = logging.getLogger(__name__)


class _LazyGroup(click.Group):
    """A group that imports a command's module only when the command is run or described."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args and not ctx.resilient_parsing:
            first_argument = args[0]
            if first_argument.startswith("-") and first_argument not in ("--version", *ctx.help_option_names):
                ctx.fail(f"Options such as {first_argument} go after the command, as in: artsync push DIR --to DEST")
            if first_argument in _COMMAND_SYNONYMS:
                ctx.fail(f"No such command '{first_argument}'. Did you mean '{_COMMAND_SYNONYMS[first_argument]}'?")
        return super().parse_args(ctx, args)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMAND_NAMES)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        return _import_command(name) if name in _COMMAND_NAMES else None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        try:
            return super().resolve_command(ctx, args)
        except click.NoSuchCommand:
            # click suggests similar names from `self.commands`, which is empty here.
            raise click.NoSuchCommand(args[0], possibilities=_COMMAND_NAMES, ctx=ctx) from None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        name_width = max(map(len, _COMMAND_NAMES))
        for section, names in _COMMANDS_BY_HELP_SECTION.items():
            rows = []
            for name in names:
                summary = _import_command(name).get_short_help_str(limit=_MAX_SUMMARY_LENGTH)
                rows.append((name.ljust(name_width), summary))
            with formatter.section(section):
                formatter.write_dl(rows)


def _import_command(name: str) -> click.Command:
    module = import_module(f"{__name__}.commands.{name}")
    command: click.Command = getattr(module, f"{name}_command")
    return command


@click.group(
    cls=_LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="\b\nExamples:\n  artsync push logs/ex/run1 --to ~/backup\n  artsync watch logs/ex\n\n"
    "Options go after the command. `artsync COMMAND --help` lists them.",
)
@click.version_option(__version__, message="artsync %(version)s")
def cli() -> None:
    """Keep ML experiment directories safe on Google Drive."""


def main() -> NoReturn:
    """Run the command in `sys.argv`, and exit with its status."""
    gc.set_threshold(_GC_THRESHOLD)
    install_log_handler()
    try:
        exit_status = cli.main(prog_name="artsync", standalone_mode=False) or 0
        sys.stdout.flush()
    except click.ClickException as error:
        message = io.StringIO()
        error.show(message)
        click.echo(wrap_for_terminal(message.getvalue()), err=True, nl=False)
        exit_status = error.exit_code
    except click.Abort, KeyboardInterrupt, OperationCancelled:
        log.error("Interrupted. Run the same command again to go on.")
        exit_status = INTERRUPTED_EXIT_STATUS
    except BrokenPipeError:  # As in `artsync ls | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        exit_status = 1
    except Exception as error:
        artsync_error = wrap_unexpected_error(error)
        log.error("%s", artsync_error)
        exit_status = artsync_error.exit_status
    gc.freeze()  # Skips the garbage collection at interpreter exit.
    sys.exit(exit_status)
