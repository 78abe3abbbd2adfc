"""The Python API. The implementation is imported lazily, so that `import artsync` costs a trainer almost nothing.

Where a function takes them, `to` is the destination and `config` is the config file, as with `--to` and `--config`.
"""

import os
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from artsync._errors import UsageError
from artsync._results import ArchiveInfo, CleanResult, PullResult, PushResult, RollbackResult, TrackedRun, VersionInfo
lazy from artsync import _checkpoints
lazy from artsync._commands import resolve as resolve_operation
lazy from artsync._commands import rollback as rollback_operation
lazy from artsync._commands.clean.cleaner import create_unverified_error
lazy from artsync._commands.clean.preconditions import CleanOptions
lazy from artsync._commands.describe import (
    create_missing_config_error,
    describe_local,
    list_archived_versions,
    load_local_catalog,
)
lazy from artsync._commands.listing import get_archive_info
lazy from artsync._commands.node_pull import pull_as_node
lazy from artsync._commands.pull import get_default_directory
lazy from artsync._config import load_config, values
lazy from artsync._config.model import SnapshotSchedule
lazy from artsync._config.node import parse_node
lazy from artsync._context import Context
lazy from artsync._destination import add_zip_suffix
lazy from artsync._service.cleanup import clean_run
lazy from artsync._service.push_executor import push_run
lazy from artsync._service.tracking import track_run
lazy from artsync._sync.local_run import PushOptions
lazy from artsync._sync.pull_input import PullOptions
lazy from artsync._sync.selection import PullSelection

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Checkpoint:
    """One saved training state. It can be passed wherever a path is expected."""

    path: Path  # A file, a directory, or a TensorFlow prefix.
    step: int | None
    complete: bool
    files: tuple[Path, ...]

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)


def push(
    dir: StrPath,
    name: str | None = None,
    to: StrPath | None = None,
    config: StrPath | None = None,
    *,
    force: bool = False,
    prune: bool = False,
    snapshot: bool = False,
    layout: str | None = None,
    archive_keep: int | str | None = None,
    node: str | None = None,
) -> PushResult:
    """Upload `dir` to the archive `name`, creating or updating it. Return only once the archive is verified.

    With `snapshot`, the run is marked as still training. `force`, `prune`, `layout`, `archive_keep` and `node` are the
    options of `artsync push`.
    """
    archive_name = None if name is None else add_zip_suffix(name)
    options = PushOptions(archive_name, force, prune, snapshot=snapshot)
    context = _create_context(config, to, layout=layout, archive_keep=archive_keep, node=node)
    return push_run(context, Path(dir), options)


def pull(
    name: str,
    dir: StrPath | None = None,
    only: str | Iterable[str] | None = None,
    checkpoint: str | int | Iterable[str | int] | None = None,
    to: StrPath | None = None,
    config: StrPath | None = None,
    *,
    force: bool = False,
    resume: bool = False,
    detach: bool = False,
    weights_only: bool = False,
    at: str | float | datetime | None = None,
    node: str | None = None,
) -> PullResult:
    """Restore the archive `name` into `dir`. A file that differs is overwritten only with `force`.

    `only`, `checkpoint`, `resume` and `weights_only` select a part of it, and `at` an earlier version. They, `detach`
    and `node` are the options of `artsync pull`.
    """
    context = _create_context(config, to, node=node)
    output_directory = Path(os.path.expanduser(dir or get_default_directory(name)))
    selection = PullSelection(_convert_to_strings(only), _convert_to_strings(checkpoint), resume, weights_only)
    options = PullOptions(selection, force, detach, None if at is None else str(at))
    return pull_as_node(context, context.repository.require_archive(name), output_directory, options)


def rollback(
    name: str,
    checkpoint: str | int | None = None,
    at: str | float | datetime | None = None,
    to: StrPath | None = None,
    config: StrPath | None = None,
    *,
    dry_run: bool = False,
) -> RollbackResult:
    """Make `checkpoint`, or the version `at`, the state of the archive `name`. With `dry_run`, only plan that.

    The files that this abandons are kept in a dated copy.
    """
    checkpoint_selector = None if checkpoint is None else str(checkpoint)
    version_selector = None if at is None else str(at)
    context = _create_context(config, to)
    return rollback_operation.roll_back_archive(context, name, checkpoint_selector, version_selector, dry_run=dry_run)


def archives(to: StrPath | None = None, config: StrPath | None = None) -> list[ArchiveInfo]:
    """Return the archives at the destination `to`, sorted by name."""
    return [get_archive_info(head) for head in _create_context(config, to).repository.list_archives()]


def log(name: str, to: StrPath | None = None, config: StrPath | None = None) -> list[VersionInfo]:
    """Return the versions of the archive `name`, newest first."""
    return list_archived_versions(_create_context(config, to), name)


def track(
    dir: StrPath,
    *,
    name: str | None = None,
    resume: bool = False,
    start_from: str | None = None,
    keep_last: int | None = None,
    snapshot_every: str | float | None = None,
    archive_keep: int | str | None = None,
    layout: str | None = None,
    node: str | None = None,
    to: StrPath | None = None,
    config: StrPath | None = None,
) -> AbstractContextManager[TrackedRun]:
    """Return a context manager that does for a block of code, which writes to `dir`, what `artsync run` does.

    The keyword parameters are that command's options. Unless `snapshot_every` or the config sets a schedule, each
    checkpoint is pushed once it is complete.
    """
    if start_from is not None and not (resume and start_from):
        raise UsageError("start_from takes an archive's name, and goes with resume=True.")
    context = _create_context(
        config,
        to,
        keep_last=keep_last,
        snapshot_every=snapshot_every,
        archive_keep=archive_keep,
        layout=layout,
        node=node,
    )
    run_config = context.config
    if keep_last is not None:
        run_config = replace(run_config, while_running=True)
    if snapshot_every is None and not run_config.snapshot_every:
        run_config = replace(run_config, snapshot_every=SnapshotSchedule(on_each_checkpoint=True))
    return track_run(replace(context, config=run_config), Path(os.path.expanduser(dir)), resume, start_from, name)


def find_checkpoints(dir: StrPath) -> list[Checkpoint]:
    """Return all checkpoints of the run in `dir`, including incomplete ones, oldest first."""
    return [_convert_checkpoint(dir, checkpoint) for checkpoint in _load_catalog(dir).checkpoints]


def latest_checkpoint(dir: StrPath) -> Checkpoint | None:
    """Return the newest complete checkpoint in `dir`, or None if there is none or `dir` does not exist yet."""
    if not os.path.lexists(os.path.expanduser(dir)):
        return None
    latest = _load_catalog(dir).latest
    return _convert_checkpoint(dir, latest) if latest else None


def best_checkpoint(dir: StrPath) -> Checkpoint | None:
    """Return the best checkpoint in `dir` by the trainer's record, its name or `best_metric`, or None if unknown."""
    best = _load_catalog(dir).best
    return _convert_checkpoint(dir, best) if best else None


def resolve(name: str, best: bool = False, pull: bool = False, config: StrPath | None = None) -> Path:
    """Return the path of the latest checkpoint of the experiment `name`, or with `best` of the best one.

    With `pull`, the checkpoint is downloaded if it is not on this machine.
    """
    return resolve_operation.resolve_checkpoint(_create_context(config), name, best, pull)


def clean(
    dir: StrPath,
    keep_last: int | None = None,
    all: bool = False,
    dry_run: bool = True,
    to: StrPath | None = None,
    config: StrPath | None = None,
    *,
    force: bool = False,
) -> CleanResult:
    """Delete from `dir` the checkpoints beyond `keep_last`, or with `all` every file, if the archive holds them.

    With `dry_run`, only the plan is returned. `force` is the option of `artsync clean`. If a file cannot be verified
    against the archive, it is kept, and an error is raised after the others have been deleted.
    """
    if all == (keep_last is not None):
        raise UsageError("Give either keep_last=N or all=True.")
    result = clean_run(_create_context(config, to), Path(dir), CleanOptions(keep_last, dry_run, force))
    if error := create_unverified_error(result):
        raise error
    return result


def load_run_config(dir_or_file: StrPath) -> dict[str, Any]:
    """Return the run config saved in `dir_or_file`, with its includes resolved, as `{"a.b.c": value}`."""
    description = describe_local(_create_context(), dir_or_file)
    if not description.source:
        raise create_missing_config_error(dir_or_file)
    return description.config


def _create_context(config_file: StrPath | None = None, to: StrPath | None = None, **settings: object) -> Context:
    """Return a context in which each of `settings` that is not None is parsed as that key of the config file."""
    overrides = {}
    for key, value in settings.items():
        if value is None:
            continue
        try:
            overrides[key] = _parse_setting(key, str(value))
        except ValueError as error:
            raise UsageError(f"{key}={value!r}: {error}.") from None
    destination = None if to is None else os.fspath(to)
    return Context(replace(load_config(config_file, destination), **overrides))


def _parse_setting(key: str, text: str) -> Any:
    if key == "node":  # It is not a key of the config file.
        return parse_node(text)
    parse_value = next(parsers[key] for parsers in values.PARSERS_BY_SECTION.values() if key in parsers)
    return parse_value(text, Path.cwd())


def _convert_to_strings(value: str | int | Iterable[str | int] | None) -> list[str]:
    if value is None:
        return []
    if isinstance(value, str) or not isinstance(value, Iterable):
        return [str(value)]
    return [str(item) for item in value]


def _load_catalog(directory: StrPath) -> _checkpoints.CheckpointCatalog:
    return load_local_catalog(_create_context(), directory)


def _convert_checkpoint(directory: StrPath, checkpoint: _checkpoints.Checkpoint) -> Checkpoint:
    """Return the public form of `checkpoint`, whose paths start with `directory`."""
    run_directory = Path(os.path.expanduser(directory))
    files = tuple(run_directory / path for path in checkpoint.files)
    return Checkpoint(run_directory / checkpoint.path, checkpoint.step, checkpoint.complete, files)
