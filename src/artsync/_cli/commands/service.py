"""`artsync service`: runs this installation's `watch` as a user service, with the current settings."""

import glob
import logging
import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from artsync._cli import options
from artsync._cli.command import define_command
from artsync._cli.output import print_json
from artsync._cli.service_environment import AWS_SECRET_VARIABLES, get_config_variables, get_service_environment
from artsync._cli.session import Session
from artsync._config import Config
from artsync._config.credentials import select_credential_file
from artsync._config.discovery import PROJECT_DIRECTORY_VARIABLE
from artsync._destination import DriveDestination
from artsync._errors import ArtsyncError, UsageError
lazy from artsync._service.units import Invocation, get_service_manager
lazy from artsync._workspace.discovery import RunRoot

log = logging.getLogger(__name__)


@define_command(
    "install",
    options.roots_argument,
    click.option("--print", "print_only", is_flag=True, help="Show the unit, and install nothing."),
    examples=["artsync service install logs/ex", "artsync service install --print"],
)
def install_command(session: Session, roots: tuple[str, ...], print_only: bool) -> int:
    """Start `watch` now and at each login.

    ROOT is as for sync. The service uses this installation, and the config, destination and credentials that a
    command would use here. Installing again replaces it.
    """
    manager = get_service_manager()
    parsed_roots = session.context.resolve_roots(roots)  # Raises the errors that would make `watch` exit with status 2.
    _check_config(session.context.config)
    invocation = _build_invocation(session, roots)
    unit_text = manager.render(invocation)
    _warn_about_missing_prerequisites(session.context.config, parsed_roots)
    if not print_only:
        manager.install(invocation)
    if session.is_json:
        print_json(
            {
                "manager": manager.name,
                "file": manager.file,
                "command": invocation.command,
                "unit": unit_text,
                "installed": not print_only,
            }
        )
    elif print_only:
        click.echo(unit_text.encode(), nl=False)
    else:
        session.print_info(f"Wrote {manager.file}, and started:")
        session.print_info(f"  {shlex.join(invocation.command)}")
        for hint in manager.usage_hints:
            session.print_info(hint)
    return 0


@define_command("uninstall", examples=["artsync service uninstall"])
def uninstall_command(session: Session) -> int:
    """Stop the service and remove it.

    The runs, the archives, the config and the login stay.
    """
    manager = get_service_manager()
    is_installed = os.path.lexists(manager.file)
    if is_installed:
        manager.uninstall()
        session.print_info(f"Stopped the service, and removed {manager.file}.")
    else:
        session.print_info("No service is installed.")
    if session.is_json:
        print_json({"manager": manager.name, "file": manager.file, "removed": is_installed})
    return 0


@click.group(
    "service",
    commands=[install_command, uninstall_command],
    epilog="\b\nExamples:\n  artsync service install logs/ex\n  artsync service uninstall",
)
def service_command() -> None:
    """Run `watch` in the background, under systemd or launchd."""


def _check_config(config: Config) -> None:
    """Raise UsageError if `config` has a setting that could not work in a service."""
    if config.untrusted_hook_files:
        path = config.untrusted_hook_files[-1]
        raise UsageError(
            f"{path} has hooks, which the service would not run, as it is a project file. Move them to your user "
            f"config. Or read them, and add `--config {shlex.quote(str(path))}`, which makes it the only config file."
        )
    if config.key_file and os.path.exists(config.key_file) and not os.path.isfile(config.key_file):
        raise UsageError(f"The key file {config.key_file} is not a regular file, so the service could not read it.")


def _build_invocation(session: Session, roots: tuple[str, ...]) -> Invocation:
    config = session.context.config
    command = [*_get_program_command(), "watch", *map(_make_root_absolute, roots)]
    environment = get_config_variables(config) | get_service_environment()
    if config.named_file:
        command += ["--config", str(config.named_file)]
    elif config.project_directory:
        environment[PROJECT_DIRECTORY_VARIABLE] = str(config.project_directory)
    if destination := session.destination or os.environ.get("ARTSYNC_TO"):
        command += ["--to", str(config.to) if isinstance(config.to, Path) else destination]
    has_relative_directories = not config.workdir and not all(map(os.path.isabs, config.dirs.values()))
    working_directory = Path.cwd() if has_relative_directories else None
    return Invocation(command, environment, working_directory)


def _get_program_command() -> list[str]:
    """Prefer the console script, since `python -m` would also import from the working directory."""
    script = os.path.abspath(sys.argv[0])
    if os.path.basename(script) == "artsync" and os.path.isfile(script) and os.access(script, os.X_OK):
        return [script]
    return [sys.executable, "-m", "artsync"]


def _make_root_absolute(root: str) -> str:
    root = os.path.expanduser(root)
    if os.path.isdir(root):
        return str(Path(root).absolute())
    return os.path.join(glob.escape(os.getcwd()), root)


def _warn_about_missing_prerequisites(config: Config, roots: Sequence[RunRoot]) -> None:
    """Warn of missing `roots` and credentials. The service keeps restarting, so they can be provided later."""
    for root in roots:
        if not os.path.isdir(root.directory):
            log.warning("%s is not a directory. Nothing is pushed from there until it is.", root.directory)
    secret_names = [name for name in AWS_SECRET_VARIABLES if os.environ.get(name)]
    if secret_names and not isinstance(config.to, DriveDestination | Path):
        log.warning(
            "The service will not have %s, since no secret is written into its unit. Unless the same keys are in an "
            "AWS profile, nothing is pushed until you save them there with `aws configure`, or in ~/.aws/credentials.",
            ", ".join(secret_names),
        )
    if isinstance(config.to, DriveDestination):
        try:
            select_credential_file(config.credentials)
        except ArtsyncError:
            log.warning("You are not signed in to Google Drive. Nothing is pushed until you run `artsync login`.")
