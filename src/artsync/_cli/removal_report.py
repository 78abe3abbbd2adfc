"""Applies `trim` or `rm` to several archives, and prints each plan."""

import logging
from collections.abc import Callable

from artsync._cli.output import print_json, print_path_table, print_wrapped
from artsync._cli.session import Session
from artsync._destination import validate_archive_name
from artsync._errors import ArtsyncError, UnavailableError, UsageError, format_list
from artsync._formats.schema import encode_object
from artsync._units import format_count, format_size
lazy from artsync._commands.archive_selection import RemovalResult, expand_archive_patterns

_MAX_LISTED_PATHS = 50

log = logging.getLogger(__name__)


def run_removals(
    session: Session,
    patterns: tuple[str, ...],
    is_dry_run: bool,
    apply_removal: Callable[[str], RemovalResult],
    format_summary: Callable[[RemovalResult], str],
) -> int:
    """Call `apply_removal` with each archive name that matches `patterns`, and return the exit status.

    Each plan is printed, followed by its `format_summary`. One archive's failure does not stop the others.
    """
    for pattern in patterns:  # An invalid last pattern must fail before the first archive is removed.
        validate_archive_name(pattern.rstrip("/"))
    documents = []
    for name in expand_archive_patterns(session.context, patterns):
        try:
            removal = apply_removal(name)
        except UsageError, UnavailableError:
            raise
        except ArtsyncError as error:
            log.error("%s", error)
            documents.append(encode_object(RemovalResult(name, is_dry_run)) | {"error": str(error)})
            continue
        documents.append(encode_object(removal) | {"error": None})
        if not session.is_json and (removal.dry_run or not session.is_quiet):
            _print_removal(removal, format_summary(removal))
    if session.is_json:
        print_json(documents)
    return int(any(document["error"] for document in documents))


def _print_removal(removal: RemovalResult, summary: str) -> None:
    only_copy_paths = set(removal.only_copies)
    planned_paths: set[str] = set()
    rows = []
    for decision in removal.plan:
        planned_paths.update(decision.files)
        reason = decision.reason if only_copy_paths.isdisjoint(decision.files) else "only copy"
        rows.append((decision.action, format_size(decision.size), decision.path, reason))
    print_path_table(rows, right_aligned=[1])

    if unlisted_paths := sorted(only_copy_paths - planned_paths):
        file_count = format_count(len(unlisted_paths), "file")
        path_list = format_list(unlisted_paths, _MAX_LISTED_PATHS)
        hint = " (--json lists all)" if len(unlisted_paths) > _MAX_LISTED_PATHS else ""
        print_wrapped(f"It may hold the only copy of {file_count}, which no run here has:{path_list}{hint}")
    for note in removal.notes:
        print_wrapped(f"Note: {note}.")
    if not removal.bytes_freed and all(decision.action == "keep" for decision in removal.plan):
        summary = "nothing to remove."
    print_wrapped(f"{removal.name}: {summary}")
