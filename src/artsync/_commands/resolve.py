"""`resolve`: finds the latest or best checkpoint of a run by the run's name."""

import logging
import os
from contextlib import suppress
from pathlib import Path

from artsync._checkpoints import Checkpoint
from artsync._commands.describe import load_local_catalog
from artsync._commands.pull import pull_archive
from artsync._config.model import TrainerDirectories
from artsync._context import Context
from artsync._destination import validate_archive_name
from artsync._errors import ArtsyncError, NoSuchArchive, UsageError, format_list
from artsync._sync.pull_input import PullOptions
from artsync._sync.scanner import Scanner
from artsync._sync.selection import PullSelection
from artsync._workspace.discovery import RunRoot, find_runs
from artsync._workspace.scan import create_entry, resolve_path
from artsync._workspace.version import SyncIndex, compute_stat_signature

log = logging.getLogger(__name__)


def split_names(context: Context, text: str, pull: bool) -> list[str]:
    """Split `text` at its commas into run names. With `pull`, the names of archives count as existing too.

    Sweep tools make names such as `t_0_batch=32,lr=0.01`, so the longest name that exists is taken first.
    """
    fields = text.split(",")
    names = []
    while fields:
        field_count = len(fields)
        while field_count > 1 and not _run_exists(context, ",".join(fields[:field_count]).strip(), pull):
            field_count -= 1
        names.append(",".join(fields[:field_count]))
        fields = fields[field_count:]
    return names


def resolve_checkpoint(context: Context, name: str, best: bool, pull: bool) -> Path:
    """Return the path of the latest or `best` checkpoint of the run `name`. With `pull`, fetch it if need be."""
    if not os.path.isdir(name):
        name = name.strip()
    name = name.rstrip("/")
    is_path = "/" in name and os.path.isdir(os.path.expanduser(name))
    if not is_path:
        validate_archive_name(name)
    role = "best" if best else "latest"
    trainer_directories = _get_trainer_directories(context, is_optional=pull)
    run_directories = [resolve_path(name)] if is_path else _list_run_directories(context, name, trainer_directories.log)
    searched_directories = list(run_directories)
    if trainer_directories.checkpoints and not is_path:
        searched_directories.insert(0, trainer_directories.checkpoints / name)

    failures = []
    for directory in searched_directories:
        checkpoint, reason = _find_local_checkpoint(context, directory, role)
        if checkpoint:
            return _update_checkpoint(context, directory, checkpoint, role) if pull else directory / checkpoint.path
        failures.append(f"{directory}: {reason}")
    advice = "Check the name, or add --pull to fetch it"
    if pull:
        try:
            return _pull_checkpoint(context, name, run_directories, role, is_path=is_path)
        except NoSuchArchive as error:
            failures.append(str(error))
            advice = "Check the name"
    raise ArtsyncError(f"No {role} checkpoint was found for '{name}'. {advice}. Looked in:{format_list(failures)}")


def _run_exists(context: Context, name: str, check_destination: bool) -> bool:
    with suppress(ArtsyncError):
        trainer_directories = context.config.resolve_trainer_directories()
        directories = [resolve_path(name), *_list_run_directories(context, name, trainer_directories.log)]
        if trainer_directories.checkpoints:
            directories.append(trainer_directories.checkpoints / name)
        return any(map(os.path.isdir, directories)) or bool(check_destination and context.repository.find_archive(name))
    return os.path.isdir(name)


def _get_trainer_directories(context: Context, *, is_optional: bool) -> TrainerDirectories:
    try:
        return context.config.resolve_trainer_directories()
    except UsageError as error:
        if not is_optional:
            raise
        log.warning("[dirs] is not used. %s", error)
        return TrainerDirectories()


def _list_run_directories(context: Context, name: str, log_directory: Path | None) -> list[Path]:
    """Return where the run `name` may be. The last is in the working directory."""
    roots = [RunRoot.parse(pattern) for pattern in context.config.runs]
    directories = [log_directory / "ex" / name] if log_directory else []
    directories += [root.directory / name for root in roots if root.get_run_name(root.directory / name)]
    nested_runs = [run for run in find_runs(roots)[0] if run.as_posix().endswith(f"/{name}") and run not in directories]
    if len(nested_runs) > 1:
        paths = format_list(map(str, nested_runs))
        raise ArtsyncError(f"Several runs are called '{name}'. Give more of the path of one:{paths}")
    return list(dict.fromkeys([*directories, *nested_runs, Path(name.removesuffix(".zip")).absolute()]))


def _find_local_checkpoint(context: Context, directory: Path, role: str) -> tuple[Checkpoint | None, str]:
    """Return the checkpoint that has `role` in `directory`, or None and the reason."""
    if not os.path.isdir(directory):
        return None, "no such directory"
    catalog = load_local_catalog(context, directory)
    checkpoint = catalog.best if role == "best" else catalog.latest
    if checkpoint:
        run_state = context.run_states.load_state(resolve_path(directory))
        if role in run_state.unrestored_checkpoints and checkpoint.mtime_ns <= run_state.pull_time * 1e9:
            return None, f"only a part was pulled, and the {role} checkpoint is in the archive"
        return checkpoint, ""
    if not catalog.latest:
        return None, "no complete checkpoint" if catalog.checkpoints else "no checkpoint of a known format"
    if metric := context.config.best_metric:
        return None, f"no values of {metric[0]} were found"
    return None, "no best is recorded; set best_metric"


def _pull_checkpoint(context: Context, name: str, run_directories: list[Path], role: str, *, is_path: bool) -> Path:
    """Pull into the first configured directory that exists, or else into the first."""
    directory = next(filter(os.path.isdir, run_directories[:-1]), run_directories[0])
    run_state = context.run_states.load_state(resolve_path(directory))
    if os.path.isdir(directory) and (is_path or run_state.tracking_refs):
        name = Scanner(context).get_archive_name(directory, run_state)
    result = pull_archive(
        context, context.repository.require_archive(name), directory, PullOptions(PullSelection(checkpoints=[role]))
    )
    assert result.checkpoint
    return result.checkpoint


def _update_checkpoint(context: Context, directory: Path, checkpoint: Checkpoint, role: str) -> Path:
    """Pull a newer checkpoint if the run has continued elsewhere, unless `checkpoint` was saved here since the sync."""
    root = resolve_path(directory)
    local_path = directory / checkpoint.path
    run_state = context.run_states.load_state(root)
    ref = run_state.get_tracking_ref(context.destination, Scanner(context).get_archive_name(directory, run_state))
    index = context.run_states.load_index(root, ref, {}) if ref else None
    if not ref or not index or not all(_matches_index(root, path, index) for path in checkpoint.files):
        return local_path
    try:
        head = context.store.stat(ref.name, ref.object_id)
        if head and (ref.offloaded_bytes or context.store.get_checksum(head) != ref.checksum):
            options = PullOptions(PullSelection(checkpoints=[role]), catch_up=True)
            return pull_archive(context, head, directory, options).checkpoints[-1]
    except ArtsyncError as error:
        log.warning("%s may not be the run's %s checkpoint. %s", local_path, role, error)
    return local_path


def _matches_index(root: Path, path: str, index: SyncIndex) -> bool:
    if os.path.islink(root / path):
        return True
    with suppress(OSError):
        return path in index and index[path].stat_signature == compute_stat_signature(
            create_entry(path, os.stat(root / path))
        )
    return False
