"""Keeps ML experiment directories safe on Google Drive.

The names in `__all__` and the module `artsync.compat` are public. Everything else may change.
"""

from artsync._api import (
    Checkpoint,
    archives,
    best_checkpoint,
    clean,
    find_checkpoints,
    latest_checkpoint,
    load_run_config,
    log,
    pull,
    push,
    resolve,
    rollback,
    track,
)
from artsync._errors import ArtsyncError, NoSuchArchive
from artsync._results import ArchiveInfo, CleanResult, PullResult, PushResult, RollbackResult, TrackedRun, VersionInfo
from artsync._version import __version__

__all__ = [
    "ArchiveInfo",
    "ArtsyncError",
    "Checkpoint",
    "CleanResult",
    "NoSuchArchive",
    "PullResult",
    "PushResult",
    "RollbackResult",
    "TrackedRun",
    "VersionInfo",
    "__version__",
    "archives",
    "best_checkpoint",
    "clean",
    "find_checkpoints",
    "latest_checkpoint",
    "load_run_config",
    "log",
    "pull",
    "push",
    "resolve",
    "rollback",
    "track",
]
