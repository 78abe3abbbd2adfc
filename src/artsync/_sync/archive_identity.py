"""Decides whether a directory with no record is the run in an archive. Every function here is pure."""

import unicodedata
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import PurePath

from artsync._destination import add_zip_suffix, escape_surrogates, is_parts_folder, parse_dated_name, remove_zip_suffix
from artsync._errors import UsageError
from artsync._sync.origin import Origin


class IdentityDecision(Enum):
    SAME_RUN = auto()
    ANOTHER_RUN = auto()
    UNDECIDED = auto()


@dataclass(frozen=True)
class OriginEvidence:
    local: Origin
    archived: Origin
    has_explicit_name: bool = False
    is_node: bool = False
    # Another directory on this machine is bound to the archive: its origin, or the node with the same index.
    has_other_owner: bool = False
    # The archive was created after this job had looked for one, so the job has not resumed from it.
    is_concurrent: bool = False


def decide_identity(evidence: OriginEvidence) -> IdentityDecision:
    """Apply the first rule that fits `evidence`."""
    local = evidence.local
    archived = evidence.archived
    if evidence.has_explicit_name:
        return IdentityDecision.SAME_RUN
    if evidence.has_other_owner:
        return IdentityDecision.ANOTHER_RUN
    if evidence.is_node or local.path == archived.path:
        return IdentityDecision.SAME_RUN
    if not archived.path:  # Damaged, or another tool's zip. The pull or the push then compares the files.
        return IdentityDecision.SAME_RUN
    if evidence.is_concurrent:
        return IdentityDecision.ANOTHER_RUN
    if local.is_in_repository and archived.is_in_repository and local.relative_path and archived.relative_path:
        # A suffix is not enough here: `x/seed0` and `old/x/seed0` are two runs of one project.
        is_same_path = local.relative_path == archived.relative_path
        return IdentityDecision.SAME_RUN if is_same_path else IdentityDecision.ANOTHER_RUN
    if _ends_with(archived.path, local.relative_path) or _ends_with(archived.relative_path, local.relative_path):
        return IdentityDecision.SAME_RUN
    if local.relative_path and archived.relative_path:
        return IdentityDecision.ANOTHER_RUN
    if archived.command_digest and archived.command_digest == local.command_digest:
        return IdentityDecision.SAME_RUN
    if not archived.command_digest and not local.relative_path:
        return IdentityDecision.SAME_RUN
    return IdentityDecision.UNDECIDED


def rank_origin(local: Origin, archived: Origin) -> tuple[bool, int]:
    """Return a sort key for several archives that pass as the run of `local`. The closest `archived` sorts last.

    `a/x/seed0` may own `seed0.zip` while `b/x/seed0` owns `x/seed0.zip`, so the longest name is not enough.
    """
    has_equal_relative_path = bool(local.relative_path) and local.relative_path == archived.relative_path
    common_suffix_length = 0
    for local_part, archived_part in zip(
        PurePath(local.path).parts[::-1], PurePath(archived.path).parts[::-1], strict=False
    ):
        if local_part != archived_part:
            break
        common_suffix_length += 1
    return has_equal_relative_path or local.path == archived.path, common_suffix_length


def list_candidate_names(default_name: str, directory: PurePath) -> list[str]:
    """List `default_name`, then that name with each longer suffix of the absolute path `directory`."""
    names = [default_name]
    component_count = len(remove_zip_suffix(default_name).split("/"))
    for component in reversed(directory.parts[1:-component_count]):
        if _is_reserved(component):
            break
        names.append(f"{escape_surrogates(component)}/{names[-1]}")
    return names


def parse_archive_name(name: str | None) -> str | None:
    """Return the stored form of `name`, the value of `--name`. Raises UsageError if no run can be archived under it."""
    if name is None:
        return None
    if not isinstance(name, str):
        raise UsageError(f"The archive name must be a string, and {name!r} is not.")
    archive_name = add_zip_suffix(name)
    components = remove_zip_suffix(archive_name).split("/")
    if name.startswith("-"):
        reason = "it starts with '-', like an option"
    elif any(component.strip() in ("", ".", "..") for component in components):
        reason = "a component of it is blank, or only dots"
    elif any(unicodedata.category(character) == "Cc" for character in name):
        reason = "it contains a control character"
    elif parse_dated_name(archive_name) or any(map(_is_reserved, components)):
        reason = "artsync reserves that form for dated copies, parts and metadata"
    else:
        return archive_name
    raise UsageError(f"{name!r} cannot name an archive: {reason}. Use a name such as run1 or project/run1.")


def _is_reserved(component: str) -> bool:
    return component.startswith(".artsync") or is_parts_folder(component)


def _ends_with(path: str, suffix: str) -> bool:
    suffix_parts = PurePath(suffix).parts
    return bool(suffix_parts) and PurePath(path).parts[-len(suffix_parts) :] == suffix_parts
