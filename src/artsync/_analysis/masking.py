"""Masks keys, tokens and passwords in a config's values."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from artsync._analysis.config_files.values import REPLACE_DIRECTIVES

MASK = "***"

_MAX_KEY_LENGTH = 200  # Only the end of a longer key is examined.
_MIN_RANDOM_KEY_LENGTH = 16
_WORD_PATTERN = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_WORDS = (
    r"secrets?|passwords?|passwd|passphrase|pwd|credentials?|creds|authorization|apikeys?|webhook|cookies?|dsn"
)
# The words that make a following `key` or `token` a secret.
_SECRET_QUALIFIERS = (
    "api|access|auth|secret|private|account|license|licence|ssh|signing|encryption|subscription|app|client|master|"
    "service|sas|wandb|hf|hub|huggingface|openai|anthropic|comet|neptune|clearml|aws|azure|gcp|google|kaggle|github"
)
_SECRET_NAME_PATTERN = re.compile(
    rf"(?:{_SECRET_WORDS})(?: (?:url|id|key|value|str|string))?$"
    rf"|\b(?:{_SECRET_QUALIFIERS}) ?(?:keys?|tokens?)(?: id)?$|\b(?:auth|bearer|pat|pw|connection string)$"
    r"|\b(?:db|smtp|mail|email|user|admin|proxy|ftp) pass$|^pass$"
)
_SECRET_SECTION_PATTERN = re.compile(r"\b(?:secrets?|credentials?|passwords|api keys|api tokens)\b")
# A tokenizer's tokens, and the dictionary keys of a batch.
_NON_SECRET_NAME_PATTERN = re.compile(
    r"\b(?:bos|eos|eot|eod|pad|padding|unk|sep|cls|class|mask|start|end|stop|special|image|video|audio|blank|prefix|"
    r"placeholder|initializer|instance|per|max|min|num) token$"
    r"|\b(?:sort|input|output|label|image|text|target|metric|monitor|data|stage|cond|conditioning|cache) key$"
)
_KEY_OR_TOKEN_PATTERN = re.compile(r"\b(?:key|token)$")
_SPECIAL_TOKEN_PATTERN = re.compile(r"<.*>|\[.*\]|\W*")
_INTERPOLATION_PATTERN = re.compile(r"\$\{[^{},]*\}")
_SECRET_VALUE_PATTERN = re.compile(
    r"(?<=://)[^/\s@:]*:[^/\s]+(?=@)"
    r"|(?<![A-Za-z0-9])(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,}|github_pat_\w{20,}|glpat-[\w-]{16,}"
    r"|xox[a-z]-[\w-]{10,}|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{30,}|ya29\.[\w.-]{20,})"
    r"|(?<![\w-])eyJ[\w-]{10,}\.[\w.-]{20,}"
    r"|(?<=Bearer )\S+|(?<=hooks\.slack\.com/)\S+|-----BEGIN [A-Z ]*PRIVATE KEY-----[\s\S]*"
)
# `name=value` in a URL, a command line or a list of environment variables.
_ASSIGNMENT_PATTERN = re.compile(r"(?<![\w-])(?P<name>[\w-]{1,60})=(?P<value>[^\s&;]+)")


def mask_secret_values(
    values: dict[str, Any], is_archived: Callable[[str, str], bool] = lambda name, text: False
) -> dict[str, Any]:
    """Return a copy of `values` with each secret replaced by MASK.

    A secret is left as it is if `is_archived(name, text)`: the archive then contains it in another file anyway.
    """

    def mask_value(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: mask_value(f"{key[-_MAX_KEY_LENGTH:]}.{name}", item) for name, item in value.items()}
        if isinstance(value, list):
            return [mask_value(key, item) for item in value]
        if isinstance(value, bool | float | None):
            return value
        if _is_secret(key, value):
            name = key[-_MAX_KEY_LENGTH:].rpartition(".")[2]
            return value if is_archived(name, str(value)) else MASK
        if isinstance(value, str):
            masked_text = _mask_embedded_secrets(value)
            if masked_text != value and not is_archived("", value):
                return masked_text
        return value

    return {key: mask_value(key, value) for key, value in values.items()}


def mask_all_values(value: Any) -> Any:
    """Replace each scalar and list in `value` by MASK. A key with no value may itself be a secret, and is dropped."""
    if not isinstance(value, dict):
        return None if value is None else MASK
    masked_section = {}
    for key, item in value.items():
        if item is not None:
            masked_section[key] = bool(item) if key in REPLACE_DIRECTIVES else mask_all_values(item)
    return masked_section


def _mask_embedded_secrets(text: str) -> str:
    return _SECRET_VALUE_PATTERN.sub(MASK, _ASSIGNMENT_PATTERN.sub(_mask_assignment, text))


def _mask_assignment(assignment: re.Match[str]) -> str:
    if _is_secret(assignment["name"], assignment["value"]):
        return f"{assignment['name']}={MASK}"
    return assignment[0]


@lru_cache(maxsize=1)  # The items of a list share their key.
def _classify_key(key: str) -> tuple[str, str, bool]:
    """Return the words of the section of `key`, the words of its name, and whether those imply a secret."""
    section, _, name = key.rpartition(".")
    section_words = " ".join(_WORD_PATTERN.findall(section)).lower()
    name_words = " ".join(_WORD_PATTERN.findall(name)).lower()
    is_secret_key = bool(_SECRET_NAME_PATTERN.search(name_words) or _SECRET_SECTION_PATTERN.search(section_words))
    return section_words, name_words, is_secret_key


def _is_secret(key: str, value: str | int) -> bool:
    if value == "":
        return False
    if isinstance(value, str) and _INTERPOLATION_PATTERN.fullmatch(value):  # Only a reference to the secret.
        return False
    section_words, name_words, is_secret_key = _classify_key(key[-_MAX_KEY_LENGTH:])
    if is_secret_key:
        return True
    if not isinstance(value, str):
        return False
    if _NON_SECRET_NAME_PATTERN.search(name_words) or not _KEY_OR_TOKEN_PATTERN.search(name_words):
        return False
    if name_words.endswith("token"):
        return not _SPECIAL_TOKEN_PATTERN.fullmatch(value)
    # An unqualified `key` is more often a dictionary key than an API key.
    is_random = len(value) >= _MIN_RANDOM_KEY_LENGTH and bool(re.search(r"\d", value))
    return is_random or bool(_SECRET_NAME_PATTERN.search(f"{section_words} {name_words}"))
