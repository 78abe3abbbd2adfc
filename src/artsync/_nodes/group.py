"""Membership: which attempt of each node's trainer may write the run.

Shards fit together only if one job saved them all. The nodes of a job share no id, so a node that registers an index
which is already taken shows that a new job has begun. That ends the membership of every node that has sent
checkpoints, so that its incomplete checkpoints can never be completed. No later checkpoint can therefore become
complete while the other nodes arrive, and all of them resume from the same one.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Annotated, Any

from artsync._errors import CorruptArchiveError, RefusedError
from artsync._formats.schema import Key, decode_object, encode_object
from artsync._workspace.run_state import NodeRegistration

FORMAT = 1
# A node that has no checkpoint this long after the others have one is taken to save none.
NO_CHECKPOINT_TIMEOUT_SECONDS = 60
MAX_MERGED_VERSION_IDS = 64


class SaveStatus(Enum):
    """Whether a node's trainer saves checkpoints. The values are stored."""

    UNKNOWN = "unknown"
    # It had none at a time when other nodes had some.
    NOT_YET = "not yet"
    # As when only rank 0 saves.
    NEVER = "never"
    SAVES = "some"


class NodeStage(Enum):
    """The kind of a node's last push. The values are stored."""

    TRAINING = "training"
    # Not a snapshot, but with no sign that training has ended.
    PUSHED = "pushed"
    FINISHED = "finished"


class MembershipStatus(Enum):
    """The relation of a directory's registration to the group in an archive."""

    MEMBER = auto()
    JOINING = auto()
    NEW_JOB = auto()
    # It was a member of an earlier job.
    SUPERSEDED = auto()
    OTHER_RUN = auto()


@dataclass(frozen=True)
class NodeMember:
    """The state of one node in the current job."""

    attempt_id: Annotated[str, Key("start")]
    save_status: Annotated[SaveStatus, Key("saves")] = SaveStatus.UNKNOWN
    # When `save_status` became NOT_YET, by the node's own clock.
    waiting_since: Annotated[float, Key("since")] = 0
    stage: Annotated[NodeStage, Key("stage")] = NodeStage.TRAINING
    # The attempt may belong to this job or to the previous one.
    is_unconfirmed: Annotated[bool, Key("in_doubt")] = False

    def apply_report(self, stage: NodeStage, now: float, *, has_saved: bool, any_node_has_saved: bool) -> NodeMember:
        """Return the state after a push in `stage` at time `now`, given which nodes have saved a checkpoint."""
        member = replace(self, stage=stage, is_unconfirmed=False)
        if has_saved or self.save_status is SaveStatus.SAVES:
            return replace(member, save_status=SaveStatus.SAVES)
        if stage is NodeStage.FINISHED:
            return replace(member, save_status=SaveStatus.NEVER)
        if self.save_status is SaveStatus.UNKNOWN and any_node_has_saved:
            return replace(member, save_status=SaveStatus.NOT_YET, waiting_since=now)
        if self.save_status is SaveStatus.NOT_YET and now - self.waiting_since >= NO_CHECKPOINT_TIMEOUT_SECONDS:
            return replace(member, save_status=SaveStatus.NEVER)
        return member


@dataclass(frozen=True)
class NodeGroup:
    """The nodes of the current job. An archive that a single machine wrote has an empty group."""

    node_count: int = 0
    # By node index.
    members: Mapping[int, NodeMember] = field(default_factory=dict)
    # Stored paths of earlier jobs' incomplete shards, which history retains until this job has a checkpoint.
    abandoned_paths: tuple[str, ...] = ()
    # The versions of duplicate heads that have been merged into this one.
    merged_version_ids: tuple[str, ...] = ()

    @property
    def have_all_reported(self) -> bool:
        """Until every node has said whether it saves, a checkpoint that looks complete may lack one's files."""
        return sum(member.save_status is not SaveStatus.UNKNOWN for member in self.members.values()) == self.node_count

    def is_member(self, node_index: int, attempt_id: str) -> bool:
        """Return whether `attempt_id` is the current attempt of the node `node_index`."""
        return node_index in self.members and self.members[node_index].attempt_id == attempt_id

    def have_all_reached(self, *stages: NodeStage) -> bool:
        """Return whether every node is in one of `stages`."""
        return sum(member.stage in stages for member in self.members.values()) == self.node_count

    def is_same_job(self, other: NodeGroup) -> bool:
        """Return whether `other` agrees with this group on the node count and on every node that both have."""
        if self.node_count != other.node_count:
            return False
        shared_indexes = self.members.keys() & other.members.keys()
        return all(self.is_member(index, other.members[index].attempt_id) for index in shared_indexes)

    def with_member(self, node_index: int, member: NodeMember) -> NodeGroup:
        """Return the group with `member` as the node `node_index`."""
        return replace(self, members={**self.members, node_index: member})

    def with_duplicate(self, other: NodeGroup, version_id: str) -> NodeGroup:
        """Return the group with the members of `other`, the group in the duplicate head `version_id`."""
        version_ids = (*self.merged_version_ids, version_id)[-MAX_MERGED_VERSION_IDS:]
        return replace(self, members={**self.members, **other.members}, merged_version_ids=version_ids)


def encode_group(group: NodeGroup) -> dict[str, Any]:
    """Return `group` as the manifest's `nodes` value."""
    return {
        "format": FORMAT,
        "seats": {str(index): encode_object(member) for index, member in sorted(group.members.items())},
        "count": group.node_count,
        "all_heard": group.have_all_reported,
        "abandoned": group.abandoned_paths,
        "twins": group.merged_version_ids,
    }


def decode_group(document: Mapping[str, Any], archive_name: str) -> NodeGroup:
    """Parse `document`, the `nodes` value in the manifest of `archive_name`."""
    if not document:
        return NodeGroup()
    try:
        if document["format"] > FORMAT:
            raise RefusedError(f"The nodes of {archive_name} run a newer artsync. Upgrade this one.")
        return NodeGroup(
            node_count=int(document["count"]),
            members={int(index): decode_object(NodeMember, member) for index, member in document["seats"].items()},
            abandoned_paths=tuple(map(str, document["abandoned"])),
            merged_version_ids=tuple(map(str, document["twins"])),
        )
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise CorruptArchiveError(
            f"{archive_name} is damaged: its list of nodes cannot be read ({error!r:.80})."
        ) from None


def check_membership(group: NodeGroup, registration: NodeRegistration, *, is_same_run: bool) -> MembershipStatus:
    """Return the status of `registration` in `group`.

    `is_same_run` says that the directory has pushed to this run, or was restored from it.
    """
    has_same_node_count = group.node_count == registration.node_count
    if has_same_node_count and group.is_member(registration.node_index, registration.attempt_id):
        return MembershipStatus.MEMBER
    if is_same_run and registration.is_member:
        return MembershipStatus.SUPERSEDED
    member = group.members.get(registration.node_index)
    if has_same_node_count and (not member or (is_same_run and member.is_unconfirmed)):
        return MembershipStatus.JOINING
    return MembershipStatus.NEW_JOB if is_same_run else MembershipStatus.OTHER_RUN


def add_member(group: NodeGroup, registration: NodeRegistration, status: MembershipStatus) -> NodeGroup:
    """Return `group` with `registration` as a member. Any `status` but MEMBER or JOINING begins a new job."""
    if status is MembershipStatus.MEMBER:
        return group
    if status is not MembershipStatus.JOINING:
        unconfirmed_members = {}
        for index, member in group.members.items():
            if group.node_count == registration.node_count and member.save_status is not SaveStatus.SAVES:
                unconfirmed_members[index] = NodeMember(member.attempt_id, is_unconfirmed=True)
        group = replace(group, node_count=registration.node_count, members=unconfirmed_members)
    return group.with_member(registration.node_index, NodeMember(registration.attempt_id))
