"""A cleanup that the user has asked for, with `artsync clean` or `artsync.clean`."""

from pathlib import Path

from artsync._commands.clean import cleaner
from artsync._commands.clean.preconditions import CleanOptions
from artsync._context import Context
from artsync._results import CleanResult
from artsync._service.reporter import clear_cleanup_error
from artsync._workspace.scan import resolve_path


def clean_run(context: Context, path: Path, options: CleanOptions) -> CleanResult:
    """Clean the run at `path` with `options`. A success clears the recorded error of an automatic cleanup."""
    run_directory = resolve_path(path)  # Resolved first, since the cleanup may remove the working directory.
    result = cleaner.clean_run(context, path, options)
    if not result.dry_run and not result.unproved:
        clear_cleanup_error(context, run_directory)
    return result
