"""The lease that `artsync run` holds on a directory while its trainer is active. It expires unless it is renewed."""

import json
import os
from contextlib import suppress
from pathlib import Path

lazy import psutil

from artsync._disk import try_remove_file, write_atomically
from artsync._limits import read_state_file
from artsync._locking import get_pid_namespace
from artsync._state import StateCache, StateEntry
from artsync._tree import METADATA_DIRECTORY
from artsync._workspace.run_state_store import create_metadata_directory

LEASE_RENEWAL_INTERVAL_SECONDS = 10
LEASE_DURATION_SECONDS = 60
_LEASE_FILE = f"{METADATA_DIRECTORY}/hold.json"
_CACHE_KIND = "holds"


def is_lease_active(lease: StateEntry, now: float) -> bool:
    """Return whether `lease`, with the keys `until`, `space` and `pids`, may still have a running owner at `now`."""
    with suppress(LookupError, TypeError):
        if now < lease["until"]:
            # Processes on another machine, or in another PID namespace, cannot be checked.
            return lease["space"] != get_pid_namespace() or any(map(psutil.pid_exists, lease["pids"]))
    return False


def renew_lease(root: Path, state: StateCache, now: float, pids: list[int], *, write_to_run: bool = True) -> None:
    """Lease the run at `root` to the processes `pids`, from `now`, in `state`.

    `write_to_run` also stores the lease in the run, for daemons that have another state directory.
    """
    lease = {"until": now + LEASE_DURATION_SECONDS, "space": get_pid_namespace(), "pids": pids}
    state.put(_CACHE_KIND, str(root), lease | {"path": str(root)})
    with suppress(OSError):
        # Trainers check whether their output directory is empty, so an empty one stays empty.
        if write_to_run and os.listdir(root):
            create_metadata_directory(root, state)
            write_atomically(root / _LEASE_FILE, json.dumps({"format": 1, **lease}).encode(), mode=0o666, sync=False)


def release_lease(root: Path, state: StateCache) -> None:
    """Delete the lease on `root` from the run and from `state`."""
    state.delete(_CACHE_KIND, str(root))
    try_remove_file(root / _LEASE_FILE)


def has_active_lease(root: Path, state: StateCache, now: float) -> bool:
    """Return whether the run at `root` has an active lease at `now`, in its directory or in `state`."""
    with suppress(OSError, ValueError):
        if is_lease_active(read_state_file(root / _LEASE_FILE), now):
            return True
    return is_lease_active(state.get(_CACHE_KIND, str(root)), now)


def find_leased_runs_below(root: Path, state: StateCache, now: float) -> list[Path]:
    """Return the runs below `root` that have an active lease in `state` at `now`."""
    leased_paths = []
    for lease in state.list_entries(_CACHE_KIND):
        if "path" in lease and is_lease_active(lease, now):
            leased_paths.append(Path(lease["path"]))
    return [path for path in leased_paths if root in path.parents]
