"""Resolves symbolic links: they are aliases of checkpoints, and reasons to keep their targets."""

import posixpath
from collections import defaultdict

from artsync._checkpoints import names, weights
from artsync._checkpoints.discovery_context import Candidate, DiscoveryContext


def is_link_to_weights(context: DiscoveryContext, path: str) -> bool:
    """Return whether the link at `path` resolves to a file that the readers will find under its own name."""
    link_chain = context.tree.resolve_links(path)
    return bool(link_chain) and link_chain[-1].endswith(weights.SUFFIXES)


def resolve_links(context: DiscoveryContext) -> tuple[dict[Candidate, str], list[Candidate]]:
    """Add an alias candidate to `context` for each link to a file that is named `last` or `best`.

    Return each link target with its link's path, and the targets of the other links that are named `best`.
    """
    owners_by_file: dict[str, Candidate] = {}
    for candidate in context.candidates.values():
        owners_by_file |= dict.fromkeys(candidate.files, candidate)
    link_targets: dict[Candidate, str] = {}
    best_link_targets = []
    resume_links: dict[Candidate, list[str]] = defaultdict(list)

    for link in context.links:
        directory, file_name = posixpath.split(link.path)
        stem, suffix = weights.split_suffix(file_name)
        name = names.parse_name(stem)
        link_chain = context.tree.resolve_links(link.path)
        owner = owners_by_file.get(link.path)
        is_labeled = owner is None and (name.is_last or name.is_best)
        if owner:
            owner.dependencies += link_chain

        target = None
        if link_chain:
            target = owners_by_file.get(link_chain[-1]) or context.get_candidate(link_chain[-1])
        elif is_labeled:
            # After the run is moved, an absolute link still shows which checkpoint was meant.
            target = context.resolve_recorded_path(link.target, directory)
            if target is None and suffix:
                context.add_warning(f"{link.path} leads to {link.target}, which is not in this run, so it is ignored")
        if target is None:
            continue

        if target is not owner:
            link_targets.setdefault(target, link.path)
        if link_chain and owner is None and not name.is_best and (is_labeled or directory == target.directory):
            resume_links[target].append(link.path)
        if not is_labeled:
            continue
        if link_chain and link_chain[-1] in owners_by_file:
            alias = Candidate(link.path, target.format, name, [link.path], target.is_complete, directory, suffix)
            _add_alias(context, alias, target, link_chain)
        elif name.is_last:
            context.add_pointer(link.path, [posixpath.relpath(f"/{target.path}", f"/{directory}")])
        else:
            best_link_targets.append(target)

    # Trainers resume through these links, and may have one for each rank.
    for candidate in context.candidates.values():
        for link_path in resume_links.get(candidate.alias_of or candidate, ()):
            if candidate.alias_of or link_path not in context.candidates:
                candidate.dependencies.append(link_path)
    return link_targets, best_link_targets


def _add_alias(context: DiscoveryContext, alias: Candidate, target: Candidate, link_chain: list[str]) -> None:
    alias.alias_of = target
    alias.dependencies = [*link_chain, *target.files, *target.dependencies]
    alias.recorded_counters = target.recorded_counters
    alias.best_records = target.best_records
    context.add_candidate(alias)
    alias.mtime_ns = target.mtime_ns
