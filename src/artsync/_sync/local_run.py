"""The local side of a push: its options, and the directory as it was scanned under the lock."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from artsync._context import Context
from artsync._planning.identity import IdentityEvidence
from artsync._sync.archive_resolver import ArchiveResolver
from artsync._sync.resolved_archive import ResolvedArchive
from artsync._sync.scanner import Scanner, Workspace
from artsync._sync.source_files import collect_source_files
from artsync._workspace.file_comparer import FileComparer
from artsync._workspace.version import SyncIndex


@dataclass(frozen=True)
class PushOptions:
    """What the caller asks of one push."""

    # The archive's name, exactly as it is to be stored.
    name: str | None = None
    force: bool = False
    prune: bool = False
    dry_run: bool = False
    snapshot: bool = False
    # By `sync`, `watch` or `run`, with nobody to read advice.
    unattended: bool = False
    # By `artsync run`, whose results must be archived even if another writer is in the way.
    from_trainer: bool = False
    # When the trainer that `artsync run` supervises began to write.
    training_since: float = math.inf
    lock_timeout_seconds: float = 30
    # The fingerprint of the run when it was found finished. A run that has changed since is not pushed.
    finished_fingerprint: str = ""
    # Under `run` and `track`, this chooses the archive's name and describes the origin.
    resolver: ArchiveResolver | None = None


@dataclass(frozen=True)
class LocalRun:
    """A scanned directory whose files are ready to be read consistently. Close `digests.reader` after use."""

    context: Context
    scanner: Scanner
    options: PushOptions
    workspace: Workspace
    digests: FileComparer
    # By the index keys of their tracking refs. Those of other archives give stat signatures and offloaded files.
    indexes: Mapping[str, SyncIndex]
    is_live: bool
    has_end_signal: bool
    # `artsync run` holds the lease of the directory.
    has_active_trainer: bool

    def get_index(self, target: ResolvedArchive) -> SyncIndex | None:
        """Return the merge base for `target`, or None if the directory has none."""
        return self.indexes.get(target.ref.index_key) if target.ref else None

    def collect_identity_evidence(self, target: ResolvedArchive, training_since: float = math.inf) -> IdentityEvidence:
        """Return what links the directory to `target`. `training_since` is when its trainer began to write."""
        workspace = self.workspace
        ref = target.ref
        is_detached = self.context.state.get("detached", str(workspace.root)).get("version") == target.version.id
        has_same_path = target.version.origin.get("path") == str(workspace.root)
        if not ref:
            return IdentityEvidence(target.is_same_run, has_same_path, is_fork=is_detached or target.is_same_run)
        return IdentityEvidence(
            has_same_run_id=target.is_same_run,
            has_same_path=has_same_path,
            is_fork=is_detached or ref.is_fork,
            has_same_names=workspace.scan.directory_signature == ref.cache.directory_signature,
            is_same_training_session=min(ref.sync_time, ref.seen_ctime_ns / 1e9) >= training_since,
            was_last_synced_by_pull=workspace.run_state.pull_time >= ref.sync_time,
        )


def open_local_run(
    context: Context, scanner: Scanner, options: PushOptions, workspace: Workspace, target: ResolvedArchive
) -> LocalRun:
    """Load the indexes of `workspace`, and freeze its files for a push to `target` with `options`."""
    refs = {ref.index_key: ref for ref in workspace.run_state.tracking_refs}
    if target.ref:
        refs[target.ref.index_key] = target.ref
    indexes = {}
    for key, ref in refs.items():
        if (index := context.run_states.load_index(workspace.root, ref, target.version.entries)) is not None:
            indexes[key] = index
    completion = scanner.get_completion_status(workspace, check_open_files=False)
    is_live = options.snapshot or not (completion.is_finished or completion.has_end_signal)
    digests = collect_source_files(context, scanner, workspace, list(indexes.values()), is_live and not options.dry_run)
    return LocalRun(
        context, scanner, options, workspace, digests, indexes, is_live, completion.has_end_signal, completion.is_leased
    )
