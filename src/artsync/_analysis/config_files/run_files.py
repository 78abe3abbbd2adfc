"""Finds and reads the config files of one run, on disk or in an archive."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path

from artsync._analysis.config_files import huggingface
from artsync._analysis.config_files.includes import FileReader
from artsync._analysis.paths import get_natural_sort_key, resolve_file
from artsync._credential_files import is_credential_file
from artsync._disk import decode_log
from artsync._errors import translate_os_errors
from artsync._limits import MAX_CONFIG_BYTES
from artsync._tree import Tree, iterate_parents

# Both are in descending order of precedence.
STANDARD_CONFIG_PATHS = (
    "config.yaml",
    "config.yml",
    "config.ini",
    "hparams.yaml",
    ".hydra/config.yaml",
    "args.yaml",
    "config.json",
    "config.toml",
    "params.json",
    "params.yaml",
    "hparams.json",
    "args.json",
    "opt.yaml",
    "hyperparams.yaml",
    "adapter_config.json",
    "files/config.yaml",
    "vis_data/config.py",
    "config.py",
)
CONFIG_GLOBS = (
    "wandb/*/files/config.yaml",
    "*/vis_data/config.py",
    "version_*/hparams.yaml",
    "*/version_*/hparams.yaml",
    "*config*.yaml",
    "*config*.yml",
    "*config*.toml",
)
# Above MAX_CONFIG_BYTES, since a stored config repeats key prefixes, and a trainer state contains a log.
MAX_READ_BYTES = 32 * 2**20

_MAX_SECRET_SEARCHES = 200  # Any further secret is masked without a search.
_SHA256_HEX_LENGTH = 64

type ExcludePredicate = Callable[[str], bool]  # Returns whether an exclude pattern matches a relative POSIX path.


class RunConfigFiles:
    """The config files of the run in a tree.

    A full path is absolute for a run on disk, and relative to the run for an archive.
    """

    def __init__(self, tree: Tree, read_external: FileReader | None, is_excluded: ExcludePredicate | None) -> None:
        """Read from `tree`, and with `read_external` where a path leaves it. That is None for an archive.

        Without `is_excluded`, no file on disk is private.
        """
        self.tree = tree
        self.is_excluded = is_excluded
        self.trainer_files = huggingface.find_trainer_files(tree)
        self.source = next(filter(self._is_file_or_link, self._iterate_source_candidates()), "")  # The root config.
        self._read_external = read_external
        self._tree_contents: dict[str, bytes] = {}  # The files that `read_file` has read from the tree.
        self._secret_search_count = 0

    @property
    def is_on_disk(self) -> bool:
        """Return whether the run is a directory, as opposed to an archive."""
        return self._read_external is not None

    def get_full_path(self, relative_path: str) -> str:
        """Return the full path of `relative_path` in the run."""
        if self.is_on_disk:
            return os.path.normpath(os.path.join(self.tree.root, relative_path))
        return os.path.normpath(relative_path)

    def read_file(self, full_path: str) -> bytes | None:
        """Read `full_path` from the tree, or else from outside it. Return None if it is not a file."""
        path = full_path.removeprefix(self.tree.root + os.sep) if self.tree.root else full_path
        if path in self._tree_contents:
            return self._tree_contents[path]
        if not os.path.isabs(path):
            content = self.read_tree_file(path.replace(os.sep, "/"))
            if content is not None:
                self._tree_contents[path] = content
                return content
        if self._read_external and os.path.isabs(full_path):
            return self._read_external(full_path)
        return None

    def read_tree_file(self, relative_path: str) -> bytes | None:
        """Read up to MAX_READ_BYTES of `relative_path`. Return None if it does not resolve to a file in the tree."""
        entry = resolve_file(self.tree, relative_path)
        if entry is None:
            return None
        with translate_os_errors(f"read {self.get_full_path(relative_path)}"), self.tree.open(entry.path) as file:
            return file.read(min(entry.size, MAX_READ_BYTES))

    def compute_source_sha256(self) -> str | None:
        """Return the SHA-256 of the root config, or None if it is a link that cannot be followed."""
        entry = resolve_file(self.tree, self.source)
        if entry and not self.is_on_disk and len(entry.digest) == _SHA256_HEX_LENGTH:
            return entry.digest  # This is from the manifest, and saves a request.
        content = self.read_file(self.get_full_path(self.source))
        return None if content is None else hashlib.sha256(content).hexdigest()

    def is_private(self, full_path: str, content: bytes) -> bool:
        """Return whether the values in `content`, from the file at `full_path`, must be masked."""
        if not self.is_on_disk:
            return is_credential_file(full_path, content)
        if self.is_excluded is None:
            return False
        if self.is_omitted(full_path) or self.is_omitted(os.path.realpath(full_path)):
            return True
        return is_private_file(full_path, content, self.tree.root, self.is_excluded)

    def is_omitted(self, full_path: str) -> bool:
        """Return whether `full_path` is in the run's directory, but the tree has no entry or link for it."""
        if not Path(full_path).is_relative_to(self.tree.root):
            return False
        relative_path = Path(full_path).relative_to(self.tree.root).as_posix()
        entries = self.tree.entries
        is_behind_link = any(
            parent in entries and entries[parent].kind == "link" for parent in iterate_parents(relative_path)
        )
        return relative_path not in entries and not is_behind_link

    def has_setting_line(self, name: str, value_text: str) -> bool:
        """Return whether a line of a config file that was read from the tree has both `name` and `value_text`."""
        self._secret_search_count += 1
        if self._secret_search_count > _MAX_SECRET_SEARCHES:
            return False
        return any(name in line and value_text in line.replace(name, "", 1) for line in self._tree_config_lines)

    @cached_property
    def _tree_config_lines(self) -> list[str]:
        lines: list[str] = []
        for content in self._tree_contents.values():
            if len(content) <= MAX_CONFIG_BYTES:
                lines += filter(None, decode_log(content).splitlines())
        return lines

    def _iterate_source_candidates(self) -> Iterator[str]:
        """Yield the paths at which the root config may be, in descending order of precedence."""
        yield from STANDARD_CONFIG_PATHS
        trainer_paths = [path for copies in self.trainer_files.values() for path in copies]
        for trainer_path in trainer_paths:
            directory, separator, _ = trainer_path.rpartition("/")
            for name in huggingface.MODEL_CONFIG_FILES:
                yield directory + separator + name
        paths = [path for path in self.tree.entries if path.endswith((".yaml", ".yml", ".toml", "config.py"))]
        for glob in CONFIG_GLOBS:
            pattern = re.compile(r"(?!\.)" + re.escape(glob).replace(r"\*", "[^/]*"))
            # Newest first. W&B's directories are named `run-TIME` or `offline-run-TIME`.
            matches = sorted(
                filter(pattern.fullmatch, paths), key=lambda path: get_natural_sort_key(path.replace("offline-", ""))
            )
            yield from reversed(matches)
        yield from trainer_paths

    def _is_file_or_link(self, path: str) -> bool:
        return path in self.tree.entries and self.tree.entries[path].kind != "dir"


def is_private_file(path: str, content: bytes, root_directory: str, is_excluded: ExcludePredicate) -> bool:
    """Return whether the file at the absolute `path`, with `content`, has credentials or is excluded.

    `is_excluded` is given the path, and that of its link target, relative to `root_directory`.
    """
    for candidate_path in {path, os.path.realpath(path)}:
        relative_path = Path(os.path.relpath(candidate_path, root_directory)).as_posix()
        relative_path = re.sub(r"^(?:\.\./)+", "", relative_path)
        if is_credential_file(Path(candidate_path).as_posix(), content) or is_excluded(relative_path):
            return True
    return False
