"""Queries about one run, which give the same answers from its directory and from its archive."""

import difflib
import logging
import os
import posixpath
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from artsync._analysis import run_config
from artsync._analysis.masking import mask_secret_values
from artsync._checkpoints import CheckpointCatalog
from artsync._commands.archive_reader import read_with_retry
from artsync._context import Context
from artsync._destination import is_escaped_name, quote_argument
from artsync._disk import BlockStream
from artsync._errors import ArtsyncError, AuthenticationRequiredError, NoSuchArchive
from artsync._formats.schema import Key
from artsync._repository import history
from artsync._repository.archive import Archive
from artsync._results import VersionInfo
from artsync._storage.base import ObjectInfo
from artsync._tables.metric_names import normalize_metric_name
from artsync._tree import Tree
from artsync._workspace.exclude_patterns import load_exclusion_predicate
from artsync._workspace.launch_records import read_launch_history
from artsync._workspace.scan import ScanRules, require_directory, resolve_path, scan_directory

_MAX_SUGGESTION_CANDIDATES = 5000

log = logging.getLogger(__name__)


@dataclass
class RunDescription:
    """A run's config, archive and launch history."""

    # The config file, if the run has one.
    source: Annotated[str | None, Key("source")]
    config: Annotated[dict[str, Any], Key("config")]
    archive: Annotated[dict[str, Any] | None, Key("archive")]
    provenance: Annotated[list[dict[str, Any]], Key("provenance")] = field(default_factory=list)
    started_from: Annotated[dict[str, Any] | None, Key("started_from")] = None


def is_local_target(target: str) -> bool:
    """Return whether `target` is a directory, and not an archive's name. Raises if it is a path to no directory."""
    has_path_prefix = target.startswith(("./", "../", "~")) and not is_escaped_name(target)
    if has_path_prefix or os.path.isabs(target):
        require_directory(resolve_path(target))
    return os.path.isdir(os.path.expanduser(target))


def locate_target(context: Context, target: str) -> ObjectInfo:
    """Return the head of the archive named `target`, which is known not to be a directory."""
    try:
        return context.repository.require_archive(target)
    except (NoSuchArchive, AuthenticationRequiredError) as error:
        raise type(error)(f"{target} is not a directory here. {error}") from None


def read_target[T](context: Context, target: str, at: str | None, read: Callable[[Archive], T]) -> T:
    """Call `read` with the version `at` of the archive named `target`, or of that of the directory `target`."""
    if is_local_target(target):
        root = resolve_path(target)
        ref = context.run_states.load_state(root).get_tracking_ref(context.destination)
        head = context.repository.require_archive(ref.name if ref else root.name)
    else:
        head = locate_target(context, target)
    return _read_version(context, head, at, read)


def list_archived_versions(context: Context, target: str) -> list[VersionInfo]:
    """List the versions of the archive of `target`, newest first."""
    return read_target(context, target, None, lambda archive: _list_versions(context, archive))


def _list_versions(context: Context, archive: Archive) -> list[VersionInfo]:
    current, *earlier = history.list_versions(archive)
    if current.step is None and archive.manifest and (latest := context.find_checkpoints(archive.get_tree()).latest):
        current = replace(current, step=latest.progress if latest.step is None else latest.step)
    return [
        VersionInfo(entry.version_id, entry.time, entry.host, entry.step, entry.size) for entry in (current, *earlier)
    ]


def load_local_catalog(context: Context, directory: str | os.PathLike[str]) -> CheckpointCatalog:
    """Return the checkpoints in `directory`, and log the catalog's warnings."""
    rules = ScanRules(follow_symlinks=context.config.follow_symlinks)
    return _build_catalog_with_warnings(context, scan_directory(resolve_path(directory), rules).get_tree(), directory)


def load_archived_catalog(context: Context, name: str, at: str | None = None) -> CheckpointCatalog:
    """Return the checkpoints in the version `at` of the archive `name`, and log the catalog's warnings."""
    return read_target(
        context, name, at, lambda archive: _build_catalog_with_warnings(context, archive.get_tree(), name)
    )


def explain_best_mismatch(catalog: CheckpointCatalog, metric: tuple[str, str]) -> str:
    """Return why the best checkpoint of `catalog` is not the best by `metric` (a name and a direction), or ""."""
    best = catalog.best
    if not best:
        return "no value of it can be matched to a checkpoint" if catalog.checkpoints else ""
    metric_name, direction = metric
    select_extreme = min if direction == "min" else max
    complete_checkpoints = [checkpoint for checkpoint in catalog.checkpoints if checkpoint.complete]
    scores = [checkpoint.score for checkpoint in complete_checkpoints if checkpoint.score is not None]
    is_extreme = best.score is None or best.score == select_extreme(scores)
    if is_extreme and normalize_metric_name(catalog.best_metric or "") == normalize_metric_name(metric_name):
        return ""
    if catalog.best_metric:
        return f"the run has named its own best, by {catalog.best_metric}"
    return "the run has named its own best"


def describe_local(context: Context, target: str | os.PathLike[str], *, mask_secrets: bool = False) -> RunDescription:
    """Describe `target`, a run's directory or a config file. `mask_secrets` is for a description that is displayed."""
    path = Path(os.path.abspath(os.path.expanduser(target)))
    is_directory = os.path.isdir(path)
    root = resolve_path(path if is_directory else path.parent)
    read_file = run_config.make_disk_reader()
    is_excluded = load_exclusion_predicate(root, context.config.exclude) if mask_secrets else None
    if not is_directory:
        config = run_config.load_config_file(str(path), read_file, context.config.workdir, is_excluded)
        return _build_description(config, None, mask_secrets=mask_secrets)

    run_state = context.run_states.load_state(root)
    ref = run_state.get_tracking_ref(context.destination) or next(reversed(run_state.tracking_refs), None)
    archive_info = None
    if ref:
        archive_info = {
            "name": ref.name,
            "destination": ref.destination,
            "url": ref.url,
            "time": ref.sync_time,
            "snapshot": ref.is_snapshot,
            "origin": None,
            "outcome": run_state.outcome,
        }
    tree = scan_directory(root, ScanRules()).get_tree()
    resolved_config = run_config.load_tree_config(tree, read_file, context.config.workdir, is_excluded)
    description = _build_description(resolved_config, archive_info, mask_secrets=mask_secrets)
    launches = read_launch_history(tree)
    return replace(description, provenance=launches.provenance, started_from=launches.started_from)


def describe_archive(context: Context, target: str, at: str | None = None) -> RunDescription:
    """Describe the version `at` of the archive of `target`, with secrets masked."""
    return read_target(context, target, at, lambda archive: _describe_opened_archive(context, archive))


def _describe_opened_archive(context: Context, archive: Archive) -> RunDescription:
    manifest = archive.manifest
    archive_info = {
        "name": archive.name,
        "destination": context.destination,
        "url": (archive.current_archive or archive).object_info.url,
        "time": archive.get_history_entry().time if archive.current_archive else archive.object_info.modified_time,
        "snapshot": archive.object_info.is_snapshot,
        "origin": {key: manifest.origin[key] for key in ("host", "path")} if manifest else None,
        "outcome": manifest.outcome if manifest else None,
    }
    tree = archive.get_tree()
    launches = read_launch_history(tree)
    description = _build_description(run_config.load_tree_config(tree), archive_info, mask_secrets=True)
    return replace(description, provenance=launches.provenance, started_from=launches.started_from)


def read_archived_file(context: Context, name: str, path: str, at: str | None = None) -> BlockStream:
    """Stream the file at `path`, following links, from the version `at` of the archive `name`.

    The read starts again if a push replaces the archive before the first block is available.
    """

    def read_first_block(archive: Archive) -> BlockStream:
        blocks = _open_file(archive, name, path)
        return _prepend_block(next(filter(None, blocks), b""), blocks)

    return _read_version(context, context.repository.require_archive(name), at, read_first_block)


def _prepend_block(first_block: bytes, blocks: BlockStream) -> BlockStream:
    with closing(blocks):
        yield first_block
        yield from blocks


def _open_file(archive: Archive, name: str, path: str) -> BlockStream:
    link_chain = archive.get_tree().resolve_links(posixpath.normpath(path))
    if link_chain and archive.entries[link_chain[-1]].kind == "file":
        return archive.read_file(link_chain[-1])

    advice = f"`artsync ls {quote_argument(name)}` lists its files."
    if not link_chain:
        candidates = list(islice(archive.entries, _MAX_SUGGESTION_CANDIDATES))
        suggestions = difflib.get_close_matches(path, candidates, 1)
        if suggestions and suggestions != [path]:
            advice = f"Did you mean {suggestions[0]}?"
    raise ArtsyncError(f"{archive.name} has no file '{path}'. {advice}")


def create_missing_config_error(target: object) -> ArtsyncError:
    """Create the error for the run `target`, which has no config file."""
    return ArtsyncError(f"{target} has no saved config. Looked for: {', '.join(run_config.CONFIG_FILE_PATTERNS)}.")


def _read_version[T](context: Context, head: ObjectInfo, at: str | None, read: Callable[[Archive], T]) -> T:
    return read_with_retry(context, head, lambda current_head: read(context.repository.open_version(current_head, at)))


def _build_catalog_with_warnings(context: Context, tree: Tree, run_label: object) -> CheckpointCatalog:
    catalog = context.find_checkpoints(tree)
    for warning in catalog.warnings:
        log.warning("%s: %s", run_label, warning)
    return catalog


def _build_description(
    config: run_config.RunConfig | None, archive_info: dict[str, Any] | None, *, mask_secrets: bool
) -> RunDescription:
    if config is None:
        return RunDescription(None, {}, archive_info)
    for message in config.errors:
        log.warning("%s", message)
    values = mask_secret_values(config.values) if mask_secrets else config.values
    return RunDescription(config.source, values, archive_info)
