"""A directory's registration as one node of a run: its node index and the id of its trainer's attempt."""

import os
from dataclasses import replace
from pathlib import Path

from artsync._config.node import Node
from artsync._context import Context
from artsync._formats.schema import decode_cached, encode_object
from artsync._workspace.run_state import NodeRegistration, RunState
from artsync._workspace.run_state_store import RUN_STATE_FILE, RunStateTransaction

STATE_NAMESPACE = "claims"


def get_node(context: Context, root: Path) -> Node | None:
    """Return the node that `--node` gives in `context`, or else the one that the directory `root` remembers.

    A push without the flag would otherwise take the other nodes' files for a conflict.
    """
    if context.config.node:
        return context.config.node
    registration = context.run_states.load_state(root).node_registration
    return Node(registration.node_index, registration.node_count) if registration else None


def create_registration(node: Node) -> NodeRegistration:
    """Return a registration of `node` with a new attempt id."""
    return NodeRegistration(node.node_index, node.node_count, os.urandom(6).hex())


def load_registration(context: Context, root: Path, run_state: RunState, node: Node) -> NodeRegistration | None:
    """Return the registration of `root` as `node`: a deferred one, or else the one in `run_state`."""
    return (
        decode_cached(NodeRegistration, context.state.get(STATE_NAMESPACE, _get_state_key(root, node)))
        or run_state.node_registration
    )


def defer_registration(context: Context, root: Path, registration: NodeRegistration) -> None:
    """Store `registration` outside `root`, because a trainer may require an empty directory."""
    key = _get_state_key(root, Node(registration.node_index, registration.node_count))
    context.state.put(STATE_NAMESPACE, key, encode_object(registration))


def save_registration(context: Context, transaction: RunStateTransaction, registration: NodeRegistration) -> None:
    """Store `registration` in the run state of `transaction`, in place of a deferred one."""
    is_saved = transaction.save_state(replace(transaction.run_state, node_registration=registration))
    if is_saved and not transaction.dry_run:
        key = _get_state_key(transaction.root, Node(registration.node_index, registration.node_count))
        context.state.delete(STATE_NAMESPACE, key)


def discard_foreign_run_state(transaction: RunStateTransaction, node: Node) -> None:
    """Reset the run state of `transaction` if it belongs to another node than `node`.

    Nodes that share a home directory and use the same path can find each other's fallback copy there.
    """
    registration = transaction.run_state.node_registration
    if (
        registration
        and registration.node_index != node.node_index
        and not os.path.exists(transaction.root / RUN_STATE_FILE)
    ):
        transaction.run_state = RunState()


def _get_state_key(root: Path, node: Node) -> str:
    return f"{node} {root}"
