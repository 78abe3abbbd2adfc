"""Records which code a trainer is about to run. It never fails: a value that is not available in time is null."""

import os
import re
import shutil
import socket
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

from artsync._analysis.masking import mask_secret_values
from artsync._credential_files import MAX_CREDENTIAL_BYTES, is_credential_file
from artsync._workspace.scan import open_file

_TOTAL_TIMEOUT_SECONDS = 1.5
_MAX_FILE_DIFF_LENGTH = 200_000
_MAX_TOTAL_DIFF_LENGTH = 500_000
_DIFF_COMMAND = (
    *("git", "-c", "core.quotePath=false", "diff", "--no-ext-diff", "--no-textconv", "--no-color", "--no-relative"),
    *("--src-prefix=a/", "--dst-prefix=b/", "HEAD", "--"),
)
# Directory names are enough, and reading each package's metadata takes seconds on a network disk.
_LIST_PACKAGES_SCRIPT = """
import os, sys
for directory in filter(os.path.isdir, reversed(sys.path)):
    print(*(name for name in os.listdir(directory) if name.endswith((".dist-info", ".egg-info"))), sep="\\n")
"""
_PACKAGE_NAME_AND_VERSION = re.compile(r"(?m)^([\w.]+)-([^-\n]+).*\.\w+-info$")
# `--flag value`, `name = value` or `name: value`, where the value may be quoted.
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])(?:(?P<flag>--[\w.-]{1,60})[ =]|(?P<name>[\w.-]{1,60})["'\]]{0,2}(?:: *str)? *[:=]) *"""
    r"""(?:(?P<quote>["'])(?P<quoted>[^"'\n]*)(?P=quote)|(?P<unquoted>[^\s"'=,;&-][^\s"',;&]*))"""
)


def collect_provenance(level: str, command: Sequence[str]) -> dict[str, Any] | None:
    """Return the provenance of `command` at the configured `level`, from the working directory's git repository.

    No remote is recorded, since its URL may contain a token.
    """
    if level == "no":
        return None
    deadline = time.monotonic() + _TOTAL_TIMEOUT_SECONDS
    commit = _read_output(["git", "rev-parse", "--verify", "HEAD"], deadline) or ""
    branch = _read_output(["git", "symbolic-ref", "--short", "HEAD"], deadline) or ""
    changes = _read_output(["git", "status", "--porcelain", "--untracked-files=no"], deadline) if commit else None
    provenance: dict[str, Any] = {
        "time": time.time(),
        "host": socket.gethostname(),
        "commit": commit.strip() or None,
        "branch": branch.strip() or None,
        "dirty": None if changes is None else bool(changes),
        "command": None,
    }
    if level != "full":
        return provenance

    diff = _read_output(_DIFF_COMMAND, deadline) if changes else changes
    repository_root = _read_output(["git", "rev-parse", "--show-toplevel"], deadline) if diff else None
    package_listing = _read_output([_find_interpreter(command), "-c", _LIST_PACKAGES_SCRIPT], deadline)
    if diff:
        diff = _mask_diff(diff, (repository_root or "").removesuffix("\n"))
    provenance["command"] = _mask_command(command)
    provenance["diff"] = diff
    provenance["packages"] = package_listing and dict(sorted(_PACKAGE_NAME_AND_VERSION.findall(package_listing)))
    return provenance


def _read_output(command: Sequence[str], deadline: float) -> str | None:
    """Return the standard output of `command`, or None if it fails or does not exit before `deadline`."""
    timeout_seconds = deadline - time.monotonic()
    if timeout_seconds <= 0:
        return None
    environment = os.environ | {"GIT_OPTIONAL_LOCKS": "0"}  # A git that is killed must leave no index.lock.
    try:
        output = subprocess.check_output(
            command, timeout=timeout_seconds, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=environment
        )
    except OSError, subprocess.SubprocessError:
        return None
    return os.fsdecode(output)


def _find_interpreter(command: Sequence[str]) -> str:
    """Return the Python that `command` names, or else the one that a script would find."""
    for argument in command:
        if re.fullmatch(r"python[\d.]*t?(\.exe)?", os.path.basename(argument)) and shutil.which(argument):
            return argument
    return "python" if shutil.which("python") else "python3"


def _mask_command(command: Sequence[str]) -> list[str]:
    masked_arguments = []
    for previous_argument, argument in pairwise(["", *command]):
        if assignment := re.fullmatch(r"([\w.+-]+)=(.*)", argument, re.DOTALL):
            name, value = assignment.groups()
            argument = f"{name}={_mask_value(name, value)}"
        if re.fullmatch(r"-[\w.-]+", previous_argument) and not argument.startswith("--"):
            argument = _mask_value(previous_argument, argument)
        masked_arguments.append(_mask_text(argument, is_python_source=False))
    return masked_arguments


def _is_credential_diff(file_diff: str, repository_root: str) -> bool:
    """Return whether `file_diff` changes a credential file, judged by its hunks and the file in `repository_root`."""
    header, _, hunks = file_diff.partition("\n@@")
    hunk_lines = hunks.split("\n")[1:]
    contents = []
    for change_prefix in "-+":  # The old content, and then the new.
        lines = [line[1:] for line in hunk_lines if line.startswith((" ", change_prefix))]
        contents.append(os.fsencode("\n".join(lines)))
    paths = re.findall(r'(?m)^(?:--- "?a|\+\+\+ "?b)/(.*?)"?\t?$', header)
    for path in paths:
        with suppress(OSError), open_file(os.path.join(repository_root, path)) as file:
            contents.append(file.read(MAX_CREDENTIAL_BYTES + 1))
    return any(is_credential_file(path, content) for path in paths for content in contents)


def _mask_diff(diff: str, repository_root: str) -> str:
    masked_diffs = []
    remaining_length = _MAX_TOTAL_DIFF_LENGTH
    for file_diff in filter(None, re.split(r"(?m)^(?=diff --git )", diff)):
        first_line = file_diff.partition("\n")[0]
        if _is_credential_diff(file_diff, repository_root):
            masked_diffs.append(f"# Left out, as it may hold secrets: {first_line}\n")
        elif len(file_diff) > min(remaining_length, _MAX_FILE_DIFF_LENGTH):
            masked_diffs.append(f"# Left out, as it is too long: {first_line}\n")
        else:
            masked_diffs.append(_mask_text(file_diff, is_python_source=first_line.endswith(".py")))
            remaining_length -= len(file_diff)
    return "".join(masked_diffs)


def _mask_text(text: str, is_python_source: bool) -> str:
    def mask_assignment(match: re.Match[str]) -> str:
        value_group = "quoted" if match["quote"] else "unquoted"
        if is_python_source and match["name"] and value_group == "unquoted":  # As in `token = variable`.
            return match[0]
        prefix = match.string[match.start() : match.start(value_group)]
        suffix = match.string[match.end(value_group) : match.end()]
        return prefix + _mask_value(match["flag"] or match["name"], match[value_group]) + suffix

    masked_text = _ASSIGNMENT.sub(mask_assignment, text)
    if not is_python_source:
        return _mask_value("", masked_text)
    # Source is split at each `=`, so that a value is masked only if it looks like a secret by itself.
    return "=".join(_mask_value("", fragment) for fragment in masked_text.split("="))


def _mask_value(name: str, value: str) -> str:
    return str(mask_secret_values({name: value})[name])
