"""Describes the files on disk that an archive lacks, each with its fix."""

import logging
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from artsync._context import Context
from artsync._errors import UsageError, format_list
from artsync._sync.scanner import Workspace
from artsync._tree import COLLECTED_DIRECTORY, Entry
from artsync._units import format_count, format_names
from artsync._workspace.exclude_patterns import IGNORE_FILE
from artsync._workspace.run_detection import measure_nested_runs
from artsync._workspace.scan import Scan, resolve_path

MAX_NOTES = 10
MAX_CREDENTIAL_NOTES = 100
MAX_NOTES_IN_REASON = 3
# W&B links every run to its own service's log. A note about that would make cron send a mail for each run.
WANDB_SERVICE_LOG = re.compile(r"(?:^|/)wandb/[^/]+/logs/debug-core\.log$")

log = logging.getLogger(__name__)


def describe_skipped_files(scan: Scan) -> tuple[str, ...]:
    """Return a note for each kind of file that `scan` has left out."""
    notes = _describe_unintended_omissions(scan)
    if len(notes) > MAX_NOTES:
        notes[MAX_NOTES:] = [f"and {len(notes) - MAX_NOTES:,} more like these"]
    notes += format_credential_notes(scan.credential_files)
    if scan.excluded_paths:
        notes.append(f"{format_names(sorted(scan.excluded_paths))}: excluded, by exclude or {IGNORE_FILE}")
    return tuple(notes)


def format_credential_notes(paths: Collection[str]) -> list[str]:
    """Return a note for each of the credential files at `paths`, with the pattern that would include it."""
    notes = []
    for path in sorted(paths)[:MAX_CREDENTIAL_NOTES]:
        notes.append(f"{path} is a credential file (to archive it unencrypted, put !{path} in {IGNORE_FILE})")
    if len(paths) > MAX_CREDENTIAL_NOTES:
        notes.append(f"and {len(paths) - MAX_CREDENTIAL_NOTES:,} more credential files")
    return notes


def check_patterns(scan: Scan, is_training: bool) -> None:
    """Raise UsageError if a pattern of `scan` was miswritten, unless a trainer depends on this push (`is_training`).

    The scan has applied the evident reading, so such a push only warns.
    """
    if scan.pattern_errors and not is_training:
        raise UsageError(" ".join(f"{error}." for error in scan.pattern_errors[:MAX_NOTES]))


def format_reason(notes: Sequence[str]) -> list[str]:
    """Return the clause, if any, that summarizes `notes` in the `reason` of a result."""
    return [f"not in the archive: {format_names(notes, MAX_NOTES_IN_REASON)}"] if notes else []


def is_reportable_link(entry: Entry) -> bool:
    """Return whether `entry` is a link that gets a note if its target is outside the run."""
    return entry.kind == "link" and not WANDB_SERVICE_LOG.search(entry.path)


def format_link_note(link: Entry, is_dangling: bool = False) -> str:
    """Return the note for `link`, whose target is outside the run and, if `is_dangling`, missing."""
    fix = "its target is missing: put that back, and set" if is_dangling else "set"
    problem = f"{link.path} links out of the run, to {link.target}, and only the link is packed"
    return f"{problem} ({fix} follow_symlinks = yes)"


def warn_before_upload(
    context: Context, workspace: Workspace, entries: Mapping[str, Entry], added_paths: Iterable[str]
) -> None:
    """Log what `workspace` has and the next version's `entries` lack.

    Credential files are logged only for the first version, in which all entries are `added_paths`.
    """
    scan = workspace.scan
    for note in _describe_unintended_omissions(scan):
        log.warning("%s: %s.", workspace.root, note)
    for rule in context.config.collect:
        directory = f"{COLLECTED_DIRECTORY}/{rule.name}"
        if directory in entries or any(path.startswith(f"{directory}/") for path in scan.credential_files):
            continue
        sources = ", ".join(map(str, rule.directories)) or "any directory, as its variables are unset"
        log.warning("[collect %s] found no match for %s in %s.", rule.name, workspace.root.name, sources)
    if scan.credential_files and entries.keys() <= set(added_paths):
        log.warning(
            "%s has credential files, which are left out of its unencrypted archive. To include one, put !NAME in %s "
            "or in exclude:%s",
            workspace.root,
            IGNORE_FILE,
            format_list(sorted(scan.credential_files)),
        )


def format_nested_runs_hint(context: Context, workspace: Workspace) -> str:
    """Return the advice for a `workspace` that contains several runs, or "" if it does not."""
    depth, run_count = measure_nested_runs(workspace.scan, context.config.markers)
    if not run_count:
        return ""
    pattern = f"{workspace.root.parent}/*{'/*' * depth}"
    return f"it holds {format_count(run_count, 'inner run')}; for one archive each, give the ROOT '{pattern}'"


def _describe_unintended_omissions(scan: Scan) -> list[str]:
    notes = []
    for entry in scan.files:
        if not is_reportable_link(entry):
            continue
        target = resolve_path((scan.root / entry.path).parent / entry.target)
        if not target.is_relative_to(scan.root):
            notes.append(format_link_note(entry, is_dangling=not os.path.exists(target)))
    notes += scan.pattern_errors
    notes += [f"{path} is skipped, as {reason}" for path, reason in scan.skip_reasons.items()]
    return notes
