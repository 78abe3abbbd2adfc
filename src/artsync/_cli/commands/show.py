"""`artsync show`: prints the config and provenance of a run."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from artsync._cli import options
from artsync._cli.command import define_command
from artsync._cli.output import print_json, print_line, replace_non_finite_numbers
from artsync._cli.session import Session
from artsync._formats.schema import encode_object
from artsync._units import format_time
lazy from artsync._commands.describe import (
    create_missing_config_error,
    describe_archive,
    describe_local,
    is_local_target,
)

_SHORT_COMMIT_LENGTH = 12

log = logging.getLogger(__name__)


@define_command(
    "show", options.target_argument, options.at, examples=["artsync show logs/ex/run1", "artsync show run1"]
)
def show_command(session: Session, target: str, at: str | None) -> int:
    """Print a run's config, and where its archive came from.

    Includes are resolved, and keys flattened to a.b.c.
    """
    is_config_file = os.path.isfile(target) and not target.endswith(".zip")
    if at is None and (is_config_file or is_local_target(target)):
        description = describe_local(session.context, target, mask_secrets=True)
    else:
        description = describe_archive(session.context, target, at)
    if not description.source:
        if not description.archive and not description.provenance:
            raise create_missing_config_error(target)
        log.warning("%s", create_missing_config_error(target))
    if session.is_json:
        print_json(replace_non_finite_numbers(encode_object(description)))
        return 0

    for key, value in description.config.items():
        print_line(f"{key} : {value}")
    if parent := description.started_from:
        print_line(f"# started from {parent['checkpoint']} of {parent['name']}")
    for launch in description.provenance:
        _print_launch(launch)
    if description.archive:
        _print_archive(description.archive)
    return 0


def _print_launch(launch: Mapping[str, Any]) -> None:
    details = [f"# started {format_time(launch['time'])} on {launch['host']}"]
    if launch["commit"]:
        details.append(str(launch["commit"])[:_SHORT_COMMIT_LENGTH])
    if launch["branch"]:
        details.append(str(launch["branch"]))
    if launch["dirty"]:
        details.append("with changes")
    print_line(", ".join(details))


def _print_archive(archive: Mapping[str, Any]) -> None:
    kind = "snapshot" if archive["snapshot"] else "archive"
    print_line(f"# {kind} {archive['name']} at {archive['destination']}, pushed {format_time(archive['time'])}")
    if origin := archive["origin"]:
        print_line(f"# from {origin['host']}:{origin['path']}")
    if outcome := archive["outcome"]:
        preemption_note = " after it was preempted" if outcome.get("preempted") else ""
        print_line(f"# its command exited with status {outcome.get('status')}{preemption_note}")
