"""The lineage that `run` and `track` observe: which checkpoints a trainer saved after it resumed from another."""

from collections.abc import Iterable, Sequence
from typing import TypedDict

from artsync._checkpoints.discovery_context import Candidate
from artsync._checkpoints.model import Checkpoint

_MAX_ATTEMPTS = 20
_MAX_SAVES_PER_ATTEMPT = 20
# A file system may truncate the mtime of a restored file to one of these.
_MTIME_RESOLUTIONS_NS = (1, 100, 10**3, 10**6, 10**7, 10**9, 2 * 10**9)


class Attempt(TypedDict):
    """One start of the trainer. It is stored, so the keys must not change.

    A checkpoint is identified by its path and mtime, so one that is written again counts as another.
    """

    given: str  # The path of the checkpoint that the trainer resumed from.
    given_ns: int  # Its mtime.
    saves: dict[str, int]  # The mtime of each checkpoint saved since, by path.


LineageAttempts = Sequence[
    Attempt
]  # Oldest first. It is plain JSON, and the code that stores it adds the format's version.


def extend_lineage(
    lineage: LineageAttempts, resumed_from: Checkpoint | None, saved_checkpoints: Iterable[Checkpoint]
) -> list[Attempt]:
    """Return `lineage` with the `saved_checkpoints` of a trainer that was `resumed_from` one. This is idempotent."""
    attempts = list(lineage)
    saves = {
        checkpoint.path: checkpoint.mtime_ns
        for checkpoint in saved_checkpoints
        if checkpoint.complete and checkpoint != resumed_from
    }
    if resumed_from is None or not saves:
        return attempts
    if attempts and attempts[-1]["given"] == resumed_from.path and attempts[-1]["given_ns"] == resumed_from.mtime_ns:
        saves = attempts.pop()["saves"] | saves
    newest_paths = sorted(saves, key=saves.__getitem__)[-_MAX_SAVES_PER_ATTEMPT:]
    newest_saves = {path: saves[path] for path in newest_paths}
    attempts.append(Attempt(given=resumed_from.path, given_ns=resumed_from.mtime_ns, saves=newest_saves))
    return attempts[-_MAX_ATTEMPTS:]


def assign_attempt_numbers(candidates: list[Candidate], lineage: LineageAttempts) -> None:
    """Set the `attempt_number` of `candidates` from `lineage`. One whose save was not observed goes by its mtime."""
    observed_attempts = {}
    for attempt_number, attempt in enumerate(lineage, 1):
        for candidate in candidates:
            if _was_saved_in(candidate, attempt):
                observed_attempts[candidate] = attempt_number
    for candidate in candidates:
        candidate.attempt_number = 0

    start_ns = 0  # It never decreases, although the next machine's clock may be behind.
    for attempt_number, attempt in enumerate(lineage, 1):
        start_ns = max(start_ns, attempt["given_ns"], min(attempt["saves"].values(), default=0))
        saves = [candidate for candidate, number in observed_attempts.items() if number == attempt_number]
        if not any(_advances_training(candidate, attempt["given"]) for candidate in saves):
            continue
        for candidate in candidates:
            if candidate in observed_attempts:
                is_after_start = observed_attempts[candidate] >= attempt_number
            else:
                is_after_start = candidate.mtime_ns > start_ns
            if is_after_start:
                candidate.attempt_number = attempt_number


def _was_saved_in(candidate: Candidate, attempt: Attempt) -> bool:
    observed_ns = attempt["saves"].get(candidate.path)
    if observed_ns is None:
        return False
    return any(candidate.mtime_ns == observed_ns - observed_ns % resolution for resolution in _MTIME_RESOLUTIONS_NS)


def _advances_training(candidate: Candidate, resumed_path: str) -> bool:
    """Return False for a new best, an export, or the step 0 that some trainers save at every start."""
    name = candidate.name
    if not candidate.is_complete or name.is_best or (candidate.ambiguity and not name.order):
        return False
    return bool(name.is_last or name.date or name.step or name.unit == "epoch" or candidate.path == resumed_path)
