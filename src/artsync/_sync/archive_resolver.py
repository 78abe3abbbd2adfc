"""Chooses the archive of a directory under `run` or `track`, by the rules in `archive_identity.py`."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from artsync._concurrency import map_in_parallel
from artsync._context import Context
from artsync._destination import is_same_name, quote_argument
from artsync._errors import ConflictError, CorruptArchiveError, RefusedError
from artsync._repository import object_metadata
from artsync._repository.archive import Archive
from artsync._repository.maintenance import abort_pending_upload
from artsync._repository.rename import rename_archive
from artsync._retry import RetryPolicy, retry_on_conflict
from artsync._storage.base import ObjectInfo, stat_object
from artsync._sync.archive_identity import (
    IdentityDecision,
    OriginEvidence,
    decide_identity,
    list_candidate_names,
    rank_origin,
)
from artsync._sync.origin import Origin, decode_origin, describe_origin, make_absolute
from artsync._sync.scanner import Scanner
from artsync._workspace.run_state import RunState
from artsync._workspace.run_state_store import RunStateTransaction
from artsync._workspace.scan import resolve_path

MAX_PARALLEL_LOOKUPS = 8
MAX_READ_ATTEMPTS = 6

log = logging.getLogger(__name__)


class IdentityError(RefusedError):
    """No archive can be chosen for a directory without `--name`."""


@dataclass(frozen=True)
class _Candidate:
    """An existing archive whose name the directory could have."""

    head: ObjectInfo
    archive: Archive | None  # None if it is not a readable zip.
    run_id: str
    origin: Origin
    decision: IdentityDecision


class ArchiveResolver:
    """Resolves one job's archive name. Create it before the trainer can change the working directory."""

    def __init__(
        self, directory: Path, command: Sequence[str], explicit_name: str | None, *, is_resuming: bool
    ) -> None:
        self.origin = describe_origin(directory, command)
        self.explicit_name = explicit_name
        self.has_renamed = False  # Whether this job has renamed its archive.
        self._directory = make_absolute(directory)
        self._root = resolve_path(directory)
        self._is_resuming = is_resuming
        self._resolved_name = ""
        self._has_searched = False
        self._matched_run_id: str | None = None  # Of the archive that the search has found to be this run's.

    def resolve_name(self, context: Context) -> str:
        """Return the archive's name at the destination of `context`. A resume logs another origin.

        Raises IdentityError if the evidence is undecided.
        """
        run_state = context.run_states.load_state(self._root)
        if run_state.tracking_refs:
            return self.explicit_name or Scanner(context).get_archive_name(self._directory, run_state)
        if not self._has_searched:
            match = self._resolve(context, run_state, may_refuse=True)
            if match and self._is_resuming and match.origin.path not in ("", self.origin.path):
                log.info("%s was last pushed from %s.", match.head.name, _format_origin(match.origin))
        return self._resolved_name

    @property
    def expects_new_archive(self) -> bool:
        """Whether the job found no archive of its run, and chose a name that another job may have chosen too."""
        return self._has_searched and self._matched_run_id is None and not self.explicit_name

    def apply_name(self, run_state: RunState) -> RunState:
        """Return `run_state` with the resolved name, so that other commands use the same archive."""
        if run_state.tracking_refs or run_state.unconfirmed_refs or not self._resolved_name:
            return run_state
        if self.explicit_name:
            return replace(run_state, name=self.explicit_name)
        return replace(run_state, resolved_name=self._resolved_name)

    def get_push_name(self, context: Context, transaction: RunStateTransaction) -> str:
        """Return the name for the next push, and store it in the run state of `transaction`."""
        run_state = transaction.run_state
        if not (
            self._has_searched or self.explicit_name or run_state.tracking_refs
        ):  # The destination was unreachable.
            self._resolve(context, run_state, may_refuse=False)
        transaction.save_state(self.apply_name(run_state))
        return self.explicit_name or Scanner(context).get_archive_name(self._directory, transaction.run_state)

    def separate_from(self, context: Context, transaction: RunStateTransaction, head: ObjectInfo) -> str | None:
        """Give the directory of `transaction` a longer name if a concurrent run has created `head`.

        Returns the new name, or None if the directory keeps the name of `head`.
        """
        run_state = transaction.run_state
        if run_state.tracking_refs:
            return self.separate_duplicate(context, transaction, head)
        if self.explicit_name or run_state.name:
            return None
        candidate = self._read_candidate(context, run_state, head, is_concurrent=True)
        if candidate.decision is IdentityDecision.SAME_RUN or candidate.run_id == self._matched_run_id:
            return None
        attempt = run_state.get_unconfirmed_ref(context.destination, head.name)
        if pending_upload := run_state.get_pending_upload(context.destination, head.name):
            if candidate.archive:
                abort_pending_upload(candidate.archive, pending_upload)
            run_state = run_state.without_pending_upload(pending_upload)
        self._resolved_name = self._find_free_name(context, candidate)
        attempts = tuple(other for other in run_state.unconfirmed_refs if other != attempt)
        transaction.save_state(replace(run_state, unconfirmed_refs=attempts, resolved_name=self._resolved_name))
        return self._resolved_name

    def separate_duplicate(
        self, context: Context, transaction: RunStateTransaction, head: ObjectInfo, *, even_if_oldest: bool = False
    ) -> str | None:
        """Rename the archive of `transaction` if Drive has another run's file with the name of `head`.

        The oldest file keeps the name, unless `even_if_oldest`. Returns the new name, or None.
        """
        ref = transaction.run_state.get_tracking_ref(context.destination, head.name)
        if self.explicit_name or not ref or not head.duplicate_ids:
            return None
        if head.name not in self._list_names(context, RunState()):  # The user has chosen the name.
            return None
        if ref.object_id in head.duplicate_ids:
            other_head: ObjectInfo | None = head
        elif ref.object_id == head.id and even_if_oldest:
            other_head = stat_object(context.store, head.name, head.duplicate_ids[0])
        else:
            return None
        own_head = stat_object(context.store, head.name, ref.object_id)
        if not own_head or own_head.id != ref.object_id or not other_head or other_head.id == ref.object_id:
            return None
        other = self._read_candidate(context, transaction.run_state, other_head, is_concurrent=True)
        if other.decision is IdentityDecision.SAME_RUN or other.run_id == ref.run_id:
            return None
        name = self._find_free_name(context, other)
        rename_archive(context.repository.open_archive(own_head), name)
        renamed_state = transaction.run_state.with_renamed_archive(context.destination, head.name, name)
        transaction.save_state(replace(renamed_state, name="", resolved_name=name))
        self._resolved_name = name
        self.has_renamed = True
        return name

    def _resolve(self, context: Context, run_state: RunState, *, may_refuse: bool) -> _Candidate | None:
        self._resolved_name, match = self._search(context, run_state, may_refuse=may_refuse)
        self._has_searched = True
        self._matched_run_id = match.run_id if match else None
        return match

    def _search(self, context: Context, run_state: RunState, *, may_refuse: bool) -> tuple[str, _Candidate | None]:
        """Return the directory's archive name, and that archive if it exists."""
        names = self._list_names(context, run_state)
        lookup = partial(self._find_candidates, context, run_state)
        results = map_in_parallel(lookup, names, context.clock, MAX_PARALLEL_LOOKUPS)
        candidates = [candidate for result in reversed(results) for candidate in result]  # Longest name first.
        if matches := [candidate for candidate in candidates if candidate.decision is IdentityDecision.SAME_RUN]:
            match = max(matches, key=lambda candidate: rank_origin(self.origin, candidate.origin))
            (oldest, *_) = (candidate for candidate in candidates if candidate.head.name == match.head.name)
            if match is oldest or not match.archive:
                return match.head.name, match
            # Its job was killed before Drive's search showed the older file of the same name.
            return rename_archive(match.archive, self._find_free_name(context, oldest)).name, match
        for candidate in candidates:
            if context.config.node or (may_refuse and candidate.decision is IdentityDecision.UNDECIDED):
                raise self._make_refusal(context, candidate)
        if not results[0]:
            return names[0], None
        return self._find_free_name(context, results[0][0]), None

    def _list_names(self, context: Context, run_state: RunState) -> list[str]:
        if name := self.explicit_name or run_state.name:
            return [name]
        default_name = Scanner(context).get_archive_name(self._directory, RunState())
        if context.config.node:
            return [default_name]
        named_path = self._directory
        if not is_same_name(default_name.rpartition("/")[2], f"{named_path.name}.zip"):
            named_path = self._root
        return list_candidate_names(default_name, named_path)

    def _find_candidates(self, context: Context, run_state: RunState, name: str) -> list[_Candidate]:
        """Return the archives called `name`, oldest first. Only Drive can have several."""
        head = context.store.stat(name)
        if not head or object_metadata.is_removal_committed(head):  # The first push finishes the removal.
            return []
        heads = [head]
        if not (self.explicit_name or run_state.name or context.config.node):
            duplicates = (stat_object(context.store, head.name, file_id) for file_id in head.duplicate_ids)
            heads += [duplicate for duplicate in duplicates if duplicate and duplicate.name == head.name]
        return [self._read_candidate(context, run_state, each_head) for each_head in heads]

    def _read_candidate(
        self, context: Context, run_state: RunState, head: ObjectInfo, *, is_concurrent: bool = False
    ) -> _Candidate:
        archive = _open_head(context, head)
        version = archive.get_version() if archive else None
        run_id = version.run_id if version else ""
        origin = decode_origin(version.origin if version else {})
        if any(
            attempt.run_id == run_id for attempt in run_state.unconfirmed_refs
        ):  # Its own upload landed before a kill.
            return _Candidate(head, archive, run_id, origin, IdentityDecision.SAME_RUN)
        evidence = OriginEvidence(
            local=self.origin,
            archived=origin,
            has_explicit_name=bool(self.explicit_name or run_state.name),
            is_node=bool(context.config.node),
            has_other_owner=bool(run_id and self._find_other_owner(context, origin, run_id)),
            is_concurrent=is_concurrent,
        )
        return _Candidate(head, archive, run_id, origin, decide_identity(evidence))

    def _find_other_owner(self, context: Context, origin: Origin, run_id: str) -> Path | None:
        """Return another directory in this machine's state that exists and tracks the run `run_id`."""
        node = context.config.node
        if node:  # The origin is only the node that pushed last.
            directories = list(context.run_states.load_known_runs())
        elif context.state.get("records", origin.path):
            directories = [Path(origin.path)]
        else:
            return None
        for directory in directories:
            if not os.path.isdir(directory) or resolve_path(directory) == self._root:
                continue
            run_state = context.run_states.load_state(directory)
            if node and not (run_state.node_registration and run_state.node_registration.node_index == node.node_index):
                continue
            if any(ref.run_id == run_id for ref in run_state.tracking_refs):
                return directory
        return None

    def _find_free_name(self, context: Context, other: _Candidate) -> str:
        """Return the shortest unused name for the directory, and log that `other` has taken its own."""
        for name in self._list_names(context, RunState()):
            if not is_same_name(name, other.head.name) and not context.store.stat(name):
                log.info(
                    "%s holds another run, from %s, so %s is archived as %s.",
                    other.head.name,
                    _format_origin(other.origin),
                    self._directory,
                    name,
                )
                return name
        raise IdentityError(
            f"Every archive name for {self._directory} at {context.store.display_name} holds another run. "
            "Choose one with --name NAME."
        )

    def _make_refusal(self, context: Context, candidate: _Candidate) -> IdentityError:
        name = candidate.head.name
        if owner := self._find_other_owner(context, candidate.origin, candidate.run_id):
            return IdentityError(
                f"{name} at {context.store.display_name} holds another run, in {owner}. "
                "Give every node of this run the same new --name NAME."
            )
        return IdentityError(
            f"{name} at {context.store.display_name} was pushed from {_format_origin(candidate.origin)}, and "
            "neither the path "
            f"nor the command shows that {self._directory} is the same run. "
            f"If it is, add `--name {quote_argument(name)}`. "
            "Otherwise choose a new name with --name NAME. In `track`, the parameter is name=."
        )


def _open_head(context: Context, head: ObjectInfo) -> Archive | None:
    """Open `head`, or return None if it is damaged. A head that is replaced during the read is read again."""

    def open_current_head() -> Archive | None:
        nonlocal head
        try:
            return context.repository.open_last_valid(head)
        except (ConflictError, CorruptArchiveError) as error:
            current_head = stat_object(context.store, head.name, head.id)
            if isinstance(error, CorruptArchiveError) and current_head and current_head.etag == head.etag:
                return None
            head = current_head or head
            raise ConflictError(f"{head.name} changed while its origin was being read. Try again.") from None

    return retry_on_conflict(open_current_head, RetryPolicy(context.clock, max_lost_races=MAX_READ_ATTEMPTS - 1))


def _format_origin(origin: Origin) -> str:
    return f"{origin.host}:{origin.path}"
