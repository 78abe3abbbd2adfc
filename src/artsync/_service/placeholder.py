"""Replaces `{checkpoint}` in a command so that no interpreter reads the path as code, or removes it."""

import logging
import os
import re
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from artsync._errors import UsageError, translate_os_errors

PLACEHOLDER = "{checkpoint}"
CHECKPOINT_VARIABLE = "ARTSYNC_CHECKPOINT"

_SPECIAL_CHARACTER = re.compile(r"[^\w@%+=:,./-]")
_SCRIPT_OPTION = re.compile(r"-[A-Za-z]*c|--command|--wrap")
_POSIX_SHELLS = ("sh", "bash", "dash", "ash", "ksh", "mksh", "zsh")
_SHELL_TOKEN = re.compile(r"""'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^'"\\]+""", re.DOTALL)
# Syntax that nests or changes quoting, and commands that parse their arguments once more.
_COMPLEX_SCRIPT = re.compile(r"[`#\\]|<<|\$[({\['\"]|\(\(|\b(?:eval|trap|su|xargs|watch|parallel|\w*sh)\b|\s-\w*c\b")
# A word with its quotes, or an operator. A backslash before a line break only separates words.
_SHELL_WORD_OR_OPERATOR = re.compile(
    r"""\\\n|(?P<word>(?:'[^']*'|"(?:\\.|[^"\\])*"|\\[^\n]|[^\s'"\\;&|()<>])+)"""
    r"""|(?P<redirection>[<>]+[&|]?|&>+)|(?P<separator>[;&|()\n])""",
    re.DOTALL,
)
# Syntax within which that pattern would find the wrong word boundaries.
_NESTED_SHELL_SYNTAX = re.compile(r"`|(?<![^\s;&|()])#|<<|\$['(]|\(\(")
# A word that may precede a command's name: a keyword or an assignment.
_COMMAND_PREFIX = re.compile(r"if|then|elif|else|while|until|do|time|!|\{|\w+=.*", re.DOTALL)
# Without its argument, each of these does something else: `cd` goes home, and `[ -e ]` is true.
_ARGUMENT_DEPENDENT_COMMANDS = ("[", "[[", "test", "cd", "pushd", "export", "declare", "set", "case", "for")
# The start of an option with its value, of a Hydra override, or of a JSON object.
_SETTING_PREFIX = re.compile(r'(?:-+\w|\+*[a-z])[\w.@/-]*=|\{\s*"')

log = logging.getLogger(__name__)


def fill_placeholder(command: Sequence[str], checkpoint: str, cleanup: ExitStack) -> list[str]:
    """Return `command` with PLACEHOLDER standing for `checkpoint`. It must run with $ARTSYNC_CHECKPOINT set.

    A path with special characters is inserted only into an argument that is plain data. A simple shell script gets a
    reference to that variable. Other text gets a symlink with a harmless name, which lasts until `cleanup` closes.
    """
    get_alias = cache(lambda: _create_alias(Path(checkpoint), cleanup))
    filled_command = []
    for index, argument in enumerate(command):
        preceding = command[:index]
        if (
            PLACEHOLDER not in argument
            or not _SPECIAL_CHARACTER.search(checkpoint)
            or _is_plain_data(argument, preceding)
        ):
            filled_command.append(argument.replace(PLACEHOLDER, checkpoint))
        elif _is_simple_shell_script(argument, preceding):
            filled_command.append(_SHELL_TOKEN.sub(_substitute_variable, argument))
        else:
            filled_command.append(argument.replace(PLACEHOLDER, get_alias()))
    return filled_command


def remove_placeholder(command: Sequence[str]) -> list[str]:
    """Return `command` without the arguments that contain PLACEHOLDER, for a start with no checkpoint.

    A shell's `-c` script is kept, and loses only those of its own arguments. Raises UsageError for any other code, and
    for a script in which PLACEHOLDER is not in a command's argument.
    """
    remaining_command = [command[0]]
    for index, argument in enumerate(command[1:], start=1):
        preceding = command[:index]
        if PLACEHOLDER not in argument:
            remaining_command.append(argument)
        elif _is_code(argument, preceding):
            remaining_command.append(_remove_from_script(argument, preceding))
        else:
            _warn_if_option_loses_value(preceding[-1], argument)
    return remaining_command


def _is_code(argument: str, preceding: Sequence[str]) -> bool:
    """Return whether `argument`, after `preceding`, is a script or a command line and not a single value."""
    if not _has_special_characters(argument):
        return False
    if _SCRIPT_OPTION.fullmatch(preceding[-1]) or _SCRIPT_OPTION.fullmatch(argument.partition("=")[0]):
        return True
    return bool(re.search(r"[\s;]", argument)) and not _SETTING_PREFIX.match(argument)


def _remove_from_script(script: str, preceding: Sequence[str]) -> str:
    has_posix_shell = any(os.path.basename(argument) in _POSIX_SHELLS for argument in preceding)
    if not has_posix_shell or not _SCRIPT_OPTION.fullmatch(preceding[-1]) or _NESTED_SHELL_SYNTAX.search(script):
        raise _create_removal_error(script)
    command_words: list[str] = []
    is_redirection_target = False

    def filter_token(match: re.Match[str]) -> str:
        nonlocal is_redirection_target
        word = match["word"]
        if match["separator"]:
            command_words.clear()
        elif match["redirection"]:
            is_redirection_target = True
        elif word and PLACEHOLDER in word:
            unquoted_word = re.sub("['\"]", "", word)
            is_argument = command_words and not is_redirection_target
            if (
                not is_argument
                or command_words[0] in _ARGUMENT_DEPENDENT_COMMANDS
                or _has_special_characters(unquoted_word)
            ):
                raise _create_removal_error(script)
            _warn_if_option_loses_value(command_words[-1], unquoted_word)
            return ""
        elif word and is_redirection_target:
            is_redirection_target = False
        elif word and (command_words or not _COMMAND_PREFIX.fullmatch(word)):
            command_words.append(word)
        return match[0]

    return _SHELL_WORD_OR_OPERATOR.sub(filter_token, script)


def _create_removal_error(script: str) -> UsageError:
    return UsageError(
        f"The trainer was not started: there is no checkpoint yet, and {PLACEHOLDER} cannot be removed from "
        f"{script!r}. Read ${CHECKPOINT_VARIABLE} instead, which is unset until there is one. In a shell "
        "script, write:\n"
        f'  ${{{CHECKPOINT_VARIABLE}:+--resume-from="${CHECKPOINT_VARIABLE}"}}'
    )


def _warn_if_option_loses_value(option: str, value: str) -> None:
    if value == PLACEHOLDER and option.startswith("--") and "=" not in option:
        log.warning("%s is left with no value. To have it dropped too, write %s=%s.", option, option, PLACEHOLDER)


def _is_plain_data(argument: str, preceding: Sequence[str]) -> bool:
    """Return whether `argument`, after `preceding`, is a path or an option such as `--from={checkpoint}`."""
    if _has_special_characters(argument) or _SCRIPT_OPTION.fullmatch(argument.partition("=")[0]):
        return False
    if any(os.path.basename(preceding_argument) in ("ssh", "watch", "parallel") for preceding_argument in preceding):
        return False  # These join their arguments into a script.
    return not (preceding and _SCRIPT_OPTION.fullmatch(preceding[-1]) and _has_shell(preceding))


def _is_simple_shell_script(argument: str, preceding: Sequence[str]) -> bool:
    """Return whether `argument` is a POSIX shell's `-c` script that has each PLACEHOLDER in a single word."""
    if len(preceding) != 2 or os.path.basename(preceding[0]) not in _POSIX_SHELLS:
        return False
    if not _SCRIPT_OPTION.fullmatch(preceding[1]) or _COMPLEX_SCRIPT.search(argument) or f"${PLACEHOLDER}" in argument:
        return False
    quoted_texts = [
        token[1:-1] for token in _SHELL_TOKEN.findall(argument) if token[0] in "'\"" and PLACEHOLDER in token
    ]
    return not any(map(_has_special_characters, quoted_texts))


def _has_shell(arguments: Sequence[str]) -> bool:
    return any(re.fullmatch(r"[a-z]*sh|su|flock|script|sbatch", os.path.basename(argument)) for argument in arguments)


def _has_special_characters(text: str) -> bool:
    return bool(_SPECIAL_CHARACTER.search(text.replace(PLACEHOLDER, "")))


def _substitute_variable(match: re.Match[str]) -> str:
    token = match[0]
    quote = token[0] if token[0] in "'\"" else ""
    return token.replace(PLACEHOLDER, f'{quote}"${CHECKPOINT_VARIABLE}"{quote}')


def _create_alias(checkpoint: Path, cleanup: ExitStack) -> str:
    """Return a path to `checkpoint` that has no special characters, and keeps as many of its last names as it can."""
    target = next(path for path in (checkpoint, *checkpoint.parents) if _SPECIAL_CHARACTER.search(path.name))
    parent = "/tmp" if os.name == "posix" and _SPECIAL_CHARACTER.search(tempfile.gettempdir()) else None
    with translate_os_errors(f"create a temporary link to {target}"):
        directory = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="artsync-", dir=parent))
        link = Path(directory, _SPECIAL_CHARACTER.sub("_", target.name))
        link.symlink_to(target)
    return str(link / checkpoint.relative_to(target))
