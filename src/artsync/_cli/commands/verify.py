"""`artsync verify`: checks archives, and directories against their archives."""

import logging
import os
from pathlib import Path

import click

from artsync._cli import options
from artsync._cli.command import define_command
from artsync._cli.output import print_json
from artsync._cli.session import Session
from artsync._errors import ArtsyncError, UnavailableError, UsageError, format_list
from artsync._formats.schema import encode_object
from artsync._units import format_count
lazy from artsync._commands.archive_selection import expand_archive_patterns
lazy from artsync._commands.describe import is_local_target, locate_target
lazy from artsync._commands.verify import VerificationResult, verify_archive, verify_run
lazy from artsync._context import Context
lazy from artsync._storage.base import ObjectInfo
lazy from artsync._sync.scanner import Scanner

_MAX_LISTED_PROBLEMS = 1000

log = logging.getLogger(__name__)


@define_command(
    "verify",
    click.argument("targets", metavar="[NAME|DIR]...", nargs=-1, type=options.DIRECTORY),
    click.option("--deep", is_flag=True, help="Read every byte back."),
    options.exclude,
    *options.DOWNLOAD_OPTIONS,
    examples=["artsync verify", "artsync verify logs/ex/run1 --deep"],
)
def verify_command(session: Session, targets: tuple[str, ...], deep: bool) -> int:
    """Check archives, and runs against theirs.

    With no argument, every archive at the destination is checked. For a DIR, each of its files is also compared
    with the archive. A NAME may be a quoted pattern.
    """
    context = session.context
    documents = []
    for target, head in _expand_targets(context, targets).items():
        result = _verify_target(context, target, head, deep)
        documents.append(encode_object(result) | {"ok": not result.problems})
        _print_result(session, result)
    if session.is_json:
        print_json(documents)
    if not documents:
        log.warning("There are no archives at %s to verify.", context.destination)
    return int(not all(document["ok"] for document in documents))


def _expand_targets(context: Context, targets: tuple[str, ...]) -> dict[str, ObjectInfo | None]:
    """Return each directory or archive name that `targets` select, with its head if a listing has provided it."""
    heads_by_target: dict[str, ObjectInfo | None] = {}
    if not targets:
        for head in context.repository.list_archives():
            if head.verified_checksum or head.name.endswith(".zip"):
                heads_by_target[head.name] = head
    for target in targets:
        names = [target] if os.path.isdir(target) else expand_archive_patterns(context, [target])
        heads_by_target.update(dict.fromkeys(names))
    return heads_by_target


def _verify_target(context: Context, target: str, head: ObjectInfo | None, deep: bool) -> VerificationResult:
    try:
        if not head and is_local_target(target):
            return verify_run(context, Scanner(context), Path(target), deep)
        return verify_archive(context, head or locate_target(context, target), deep)
    except UnavailableError, UsageError:
        raise
    except ArtsyncError as error:
        return VerificationResult(target, problems=[str(error)])


def _print_result(session: Session, result: VerificationResult) -> None:
    if result.problems:
        log.error("%s does not verify:%s", result.name, format_list(result.problems, _MAX_LISTED_PROBLEMS))
        return
    details = [format_count(result.file_count, "file"), "read back" if result.is_deep else "checksum matches"]
    if result.run and not result.skipped_files:
        details.append("holds all that is on disk")
    suffix = ", but it leaves out:" if result.skipped_files else ""
    session.print_info(f"{result.name}: ok ({', '.join(details)}){suffix}")
    for note in result.skipped_files:
        session.print_info(f"  {note}")
