"""`artsync checkpoints`: lists the checkpoints of a directory or an archive."""

import logging

from artsync._cli import options
from artsync._cli.command import define_command
from artsync._cli.output import print_json, print_path_table
from artsync._cli.session import Session
from artsync._units import format_size
lazy from artsync._checkpoints import CheckpointCatalog
lazy from artsync._commands.describe import (
    explain_best_mismatch,
    is_local_target,
    load_archived_catalog,
    load_local_catalog,
)
lazy from artsync._workspace.scan import resolve_path

log = logging.getLogger(__name__)


@define_command(
    "checkpoints",
    options.target_argument,
    options.best_metric,
    options.at,
    examples=["artsync checkpoints logs/ex/run1", "artsync checkpoints run1 --json"],
)
def checkpoints_command(session: Session, target: str, at: str | None) -> int:
    """List a run's checkpoints, on disk or archived.

    The latest, the best and the incomplete ones are marked. No archived checkpoint is downloaded.
    """
    context = session.context
    is_directory = at is None and is_local_target(target)
    catalog = load_local_catalog(context, target) if is_directory else load_archived_catalog(context, target, at)
    metric = session.config_overrides.get("best_metric")
    if metric and (reason := explain_best_mismatch(catalog, metric)):
        log.warning("--best-metric %s did not choose the best of %s: %s.", ":".join(metric), target, reason)
    if is_directory:
        tracking_refs = context.run_states.load_state(resolve_path(target)).tracking_refs
        if tracking_refs and tracking_refs[-1].offloaded_bytes:
            log.info("Part of this run is only in its archive: see `artsync checkpoints %s`.", tracking_refs[-1].name)

    if session.is_json:
        print_json(_encode_catalog(catalog))
    elif catalog.checkpoints:
        _print_catalog(catalog)
    else:
        log.info("%s has no checkpoints of a known format.", target)
    return 0


def _encode_catalog(catalog: CheckpointCatalog) -> dict[str, object]:
    documents = [
        {
            "path": checkpoint.path,
            "step": checkpoint.step,
            "complete": checkpoint.complete,
            "files": checkpoint.files,
            "size": checkpoint.size,
            "format": checkpoint.format,
            "score": checkpoint.score,
        }
        for checkpoint in catalog.checkpoints
    ]
    return {
        "latest": catalog.latest.path if catalog.latest else None,
        "best": catalog.best.path if catalog.best else None,
        "best_metric": catalog.best_metric,
        "checkpoints": documents,
    }


def _print_catalog(catalog: CheckpointCatalog) -> None:
    numeric_headers = ["STEP", "SIZE"]
    if catalog.best_metric:
        numeric_headers.append(catalog.best_metric)
    rows = []
    for checkpoint in catalog.checkpoints:
        row = ["-" if checkpoint.step is None else checkpoint.step, format_size(checkpoint.size)]
        if catalog.best_metric:
            row.append("-" if checkpoint.score is None else f"{checkpoint.score:.5g}")
        tags = []
        if checkpoint == catalog.latest:
            tags.append("latest")
        if checkpoint == catalog.best:
            tags.append("best")
        if not checkpoint.complete:
            tags.append("incomplete")
        rows.append([*row, checkpoint.path, ", ".join(tags)])
    print_path_table(rows, right_aligned=range(len(numeric_headers)), header=(*numeric_headers, "PATH", ""))
