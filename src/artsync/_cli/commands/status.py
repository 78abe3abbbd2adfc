"""`artsync status`: prints the state of each run from this machine's records."""

import glob
from typing import Any

from artsync._cli import options
from artsync._cli.command import define_command
from artsync._cli.output import format_path, print_json, print_wrapped
from artsync._cli.session import Session
from artsync._formats.schema import encode_object
from artsync._units import format_count, format_size, format_time
lazy from artsync._commands.status import RunStatus, get_run_statuses
lazy from artsync._context import Context
lazy from artsync._service.heartbeat import list_live_daemons, list_watched_roots
lazy from artsync._workspace.discovery import RunRoot
lazy from artsync._workspace.scan import resolve_path


@define_command(
    "status", options.roots_argument, options.exclude, options.settle, options.idle, examples=["artsync status logs/ex"]
)
def status_command(session: Session, roots: tuple[str, ...]) -> int:
    """Show each run's state, and whether a daemon is alive.

    It goes by this machine's records and asks nothing of the destination; verify does that. The exit status is 1
    if a run needs attention.
    """
    context = session.context
    parsed_roots = [_parse_root(context, argument) for argument in roots] or context.get_configured_roots()
    overridden_settings = set(session.config_overrides)
    if session.exclude_patterns:
        overridden_settings.add("exclude")
    runs = get_run_statuses(context, parsed_roots, list_watched_roots(context, overridden_settings))
    daemons = list_live_daemons(context)
    if session.is_json:
        documents = [encode_object(run) | {"needs_attention": run.needs_attention} for run in runs]
        print_json({"destination": context.destination, "daemons": daemons, "runs": documents})
    else:
        for run in runs:
            if run.needs_attention or not session.is_quiet:
                _print_run(run)
        _print_summary(session, runs, daemons)
    return int(any(run.needs_attention for run in runs))


def _parse_root(context: Context, argument: str) -> RunRoot:
    """Return the root for `argument`, which may also be a single run."""
    if not context.is_run_directory(argument):
        return RunRoot.parse(argument)
    # A run that 'outputs/*/*' pushed as day/time.zip must not be looked up as time.zip.
    run_directory = resolve_path(argument)
    tracking_ref = context.run_states.load_state(run_directory).get_tracking_ref(context.destination)
    if tracking_ref:
        components = tuple(tracking_ref.name.removesuffix(".zip").split("/"))
        if len(components) > 1 and run_directory.parts[-len(components) :] == components:
            return RunRoot(run_directory.parents[len(components) - 1], tuple(map(glob.escape, components)))
    return RunRoot.from_run_path(run_directory)


def _print_run(run: RunStatus) -> None:
    sizes = []
    if run.state != "offloaded":
        sizes.append(f"{format_size(run.size_bytes)} local")
    if run.offloaded_bytes:
        sizes.append(f"{format_size(run.offloaded_bytes)} offloaded")
    print_wrapped(f"{format_path(run.run)}: {run.state} ({', '.join(sizes)})")
    print_wrapped(f"  {'finished' if run.is_finished else 'not finished'}: {run.reason}")
    if run.last_push:
        print_wrapped(f"  last push: {format_time(run.last_push)}, to {run.destination}")
    else:
        print_wrapped("  never pushed")
    if run.last_error:
        print_wrapped(f"  last error: {run.last_error}")


def _print_summary(session: Session, runs: list[RunStatus], daemons: list[dict[str, Any]]) -> None:
    local_size = format_size(sum(run.size_bytes for run in runs))
    offloaded_size = format_size(sum(run.offloaded_bytes for run in runs))
    freeable_size = format_size(sum(run.freeable_bytes for run in runs))
    session.print_info(
        f"{format_count(len(runs), 'run')}: {local_size} local, {offloaded_size} offloaded, {freeable_size} "
        "could be freed."
    )
    for daemon in daemons:
        watched_roots = ", ".join(daemon["roots"])
        session.print_info(f"A daemon is alive: process {daemon['pid']} on {daemon['host']}, for {watched_roots}")
    if not daemons:
        session.print_info("No daemon is running.")
