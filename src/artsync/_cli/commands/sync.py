"""`artsync sync`: pushes the finished runs below the roots, once."""

from collections import Counter

from artsync._cli import options
from artsync._cli.command import define_command
from artsync._cli.output import format_action_counts
from artsync._cli.push_report import PushReport
from artsync._cli.session import Session
lazy from artsync._service.sync import sync_once


@define_command(
    "sync",
    options.roots_argument,
    options.dry_run,
    *options.SYNC_OPTIONS,
    examples=["artsync sync logs/ex", "artsync sync -q 'outputs/*/*'"],
)
def sync_command(session: Session, roots: tuple[str, ...], dry_run: bool) -> int:
    """Push the finished runs that are new or changed, once.

    ROOT is a directory whose subdirectories are runs, or a quoted pattern that matches runs. With -q nothing is
    printed when all is well, which suits cron.
    """
    context = session.context
    report = PushReport(session, is_explicit=False)
    outcomes, cleanup_outcomes = sync_once(context, context.resolve_roots(roots), dry_run, report.print_outcome)
    for outcome in outcomes:
        if cleanup_outcome := cleanup_outcomes.get(outcome.result.run):
            report.print_outcome(cleanup_outcome)
            outcome = outcome.append_reason(cleanup_outcome.result.reason)._replace(error=cleanup_outcome.error)
        report.outcomes.append(outcome)

    action_counts = Counter(outcome.result.action for outcome in outcomes)
    summary = format_action_counts(action_counts) or "No runs: a ROOT is the directory above them"
    if "waiting" in action_counts:
        summary += " (`artsync status` says why)"
    session.print_info(f"Dry run: {summary}." if dry_run else f"{summary}.")
    return report.finish_report()
