"""Classifies a file as a credential file: one whose whole purpose is to hold a secret.

A false positive drops a file from a backup. So a log, a config or source code that only contains a secret is not one.
"""

import json
import re
from collections.abc import Iterable, Iterator

MAX_CREDENTIAL_BYTES = 2**16  # A larger file is classified by its name alone.

_CREDENTIAL_NAME = re.compile(
    r"\.env|\.envrc|\.flaskenv|[._]netrc|\.pgpass|\.pypirc|\.git-credentials|\.s3cfg|\.passwd-s3fs|\.vault-token"
    r"|id_(rsa|dsa|ecdsa|ed25519)(_sk)?|kaggle\.json|rclone\.conf|\.?secrets?\.(ya?ml|json|toml|env)|\.secrets"
    r"|(client_secret.*|\.?credentials|application_default_credentials|service[-_]account([-_]key)?)\.json"
)
_CREDENTIAL_PATHS = (
    "/.aws/credentials",
    "/.kube/config",
    "/.docker/config.json",
    "/huggingface/token",
    "/.huggingface/token",
    "/huggingface/stored_tokens",
    "/gcloud/credentials.db",
    "/gcloud/access_tokens.db",
)
_ENV_NAME = re.compile(r".+\.env|\.env(rc)?[._-].+")
_TEMPLATE_NAME = re.compile(r"(^|[._-])(example|sample|template|tmpl|dist|defaults?)($|[._-])")
_NUMERIC_VALUE = re.compile(r"[-+\d.,e]{0,12}|true|false", re.IGNORECASE)
_SOURCE_AND_LOG_SUFFIXES = (".py", ".ipynb", ".js", ".ts", ".go", ".rs", ".md", ".rst", ".log", ".out", ".err")

_PRIVATE_KEY_HEADER = re.compile(r"^ *-{4,5} ?BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY( BLOCK)? ?-{4,5}", re.MULTILINE)
_PEM_FIRST_LINES = ("-----BEGIN ", "---- BEGIN ", "Bag Attributes", "Certificate:", "Private-Key:", "subject=")
_PEM_LINE = re.compile(r"-----.+-----|[A-Za-z0-9+/=]{16,}")
# After the outer SEQUENCE: PKCS #8 with RSA, EC or Edwards keys; PKCS #1; SEC 1; PKCS #12.
_DER_PRIVATE_KEY = re.compile(
    rb"\x30(\x82..|\x81.|[\x20-\x80])\x02\x01"
    rb"([\x00\x01]\x30.\x06.(\x2a\x86\x48|\x2b\x65)|\x00\x02(\x82..|\x81.)\x00|\x01\x04[\x20\x30\x42]"
    rb"|\x03\x30(\x82..|\x80)\x06\x09\x2a\x86\x48)",
    re.DOTALL,
)
_FIRST_LINE = re.compile(
    r"AGE-SECRET-KEY-\S+$|AGE-PLUGIN-\S+$|PuTTY-User-Key-File-\d|(User name,)?Access key ID,Secret access key"
)
_NETRC = re.compile(r"(machine\s+\S+|default)\s+((login|account|port)\s+\S+\s+){0,3}password\s+\S")
_PREFIXED_TOKEN = re.compile(
    r"(hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[abps]-|pypi-|wandb_v1_|ya29\.|AIza)[\w.-]{20,}"
    r"|https?://[^\s/:@]+:[^\s/@]+@[^\s/]+/?"
)
_TOKEN_FILE_NAME = re.compile(
    r"((.*[._-])?(token|api[_-]?key|secret|password)|\.?(wandb|openai|hf|secret|master|private)[._-]key)(\.txt)?"
)
_TOKEN_VALUE = re.compile(r"[\w.+/=~-]{16,}", re.ASCII)

_TOOL_CONFIG_NAMES = (".gitconfig", ".gitmodules", ".npmrc", ".condarc", ".boto", "pip.conf", "pip.ini")
_PRIVATE_CONFIG_NAMES = ("config", "config.worktree", "config.local", "fetch_head")
_PRIVATE_CONFIG_DIRECTORY = re.compile(r"\.git/|/\.dvc/")
_TOOL_CONFIG_SECRET = re.compile(
    r"://[^\s/:@]*:[^\s/@$][^\s/@]*@|https?://(gh[pousr]_|github_pat_|glpat-|hf_|[\w-]{20})[\w-]*@"
    r"|extraheader *= *\"?authorization|(_auth|token|password|secret_access_key) *= *[^\s$]",
    re.IGNORECASE,
)

_ASSIGNMENT = re.compile(r"(?:export +|set +|\$env:)?([A-Za-z_][\w.-]*) *[=:] *(.*)")
# Both match a field name in lower case, without separators.
_SECRET_FIELD = re.compile(
    r"(secret|password|passwd|passphrase|(api|access|secret|private|account|kaggle|wandb|openai)key"
    r"|(access|refresh|id|auth|api|session|bearer|hf|hub|huggingface|github|gh|gitlab|slack|bot)token)$"
)
_COMPANION_FIELD = re.compile(
    r"((key|client|project|tenant|account|user|app|subscription)id|user|username|login|email|account|host|region"
    r"|endpoint|(endpoint|base|auth|token|cert|redirect|tracking)ur[il]s?|domain|scopes?|tokentype|entity"
    r"|expiry|expiration|expires|expires(in|at|on)|expirydate)$|^(type|version|output|provider|token|port|url)$"
)
_PLACEHOLDER_VALUE = re.compile(r"$|[$<{\[]|(null|none|true|false|\?+|\*+|\.+)$|your|os\.", re.IGNORECASE)
_JSON_KEYWORDS = ("token", "secret", "key", "passw", '"auths"', '"kty"')


def is_credential_path(path: str) -> bool:
    """Return whether the relative POSIX `path` names a credential file, whatever the file contains."""
    lower_path = "/" + path.lower()
    name = lower_path.rpartition("/")[2]
    return bool(_CREDENTIAL_NAME.fullmatch(name)) or lower_path.endswith(_CREDENTIAL_PATHS)


def is_credential_file(path: str, content: bytes) -> bool:
    """Return whether the regular file at the relative POSIX `path`, whose bytes are `content`, is a credential file.

    `content` is ignored if it is longer than MAX_CREDENTIAL_BYTES, so a caller need read only one byte more than that.
    """
    if is_credential_path(path):
        return True
    if len(content) > MAX_CREDENTIAL_BYTES:
        return False
    if _DER_PRIVATE_KEY.match(content):
        return True
    encoding = json.detect_encoding(content)
    if encoding == "utf-8" and b"\0" in content:
        return False
    text = content.decode(encoding, "replace").strip()
    if not text or "\0" in text:
        return False
    lower_path = "/" + path.lower()
    name = lower_path.rpartition("/")[2]
    if name in _TOOL_CONFIG_NAMES or (name in _PRIVATE_CONFIG_NAMES and _PRIVATE_CONFIG_DIRECTORY.search(lower_path)):
        return bool(_TOOL_CONFIG_SECRET.search(text))
    if _is_private_key(name, text):
        return True
    if ("env" in name or text[0] != "{") and _TEMPLATE_NAME.search(name):
        return False
    if ".env" in name and _ENV_NAME.fullmatch(name) and not name.endswith((".yml", ".yaml", *_SOURCE_AND_LOG_SUFFIXES)):
        return not _has_only_numeric_settings(text)
    if name.endswith(_SOURCE_AND_LOG_SUFFIXES):
        return False
    if text.startswith("{"):
        return _is_credential_json(name, text)
    return _is_credential_text(name, text)


def _iterate_lines(text: str) -> Iterator[str]:
    """Yield the stripped lines of `text`, without blank lines and comments."""
    for line in text.splitlines():
        stripped = line.strip()
        if stripped and not stripped.startswith(("#", ";")) and stripped != "---":
            yield stripped


def _iterate_assignments(text: str) -> Iterator[tuple[str, str]]:
    """Yield the name and value on each line of env, INI or YAML `text`. Any other line has an empty name."""
    for line in _iterate_lines(text):
        if assignment := _ASSIGNMENT.fullmatch(line):
            yield assignment[1], assignment[2].strip("\"'")
        elif not (line.startswith("[") and line.endswith("]")):
            yield "", line


def _normalize_field_name(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")


def _has_only_numeric_settings(text: str) -> bool:
    """Return whether the env file `text` has only values such as `LR=0.1`, which are hyperparameters."""
    for name, value in _iterate_assignments(text):
        if not _NUMERIC_VALUE.fullmatch(value) or re.search(r"key$|token$|secret|pass|pin$|pwd?$", name.lower()):
            return False
    return True


def _is_private_key(name: str, text: str) -> bool:
    """Return whether `text`, in a file called `name`, is a PEM private key, alone or with certificates and notes."""
    if "PRIVATE KEY" not in text or not _PRIVATE_KEY_HEADER.search(text):
        return False
    lines = list(_iterate_lines(text))
    if lines[0].startswith(_PEM_FIRST_LINES):
        return True
    if name.endswith((".yml", ".yaml", ".toml", ".ini", *_SOURCE_AND_LOG_SUFFIXES)):
        return False
    pem_line_count = sum(1 for line in lines if _PEM_LINE.fullmatch(line))
    return pem_line_count > len(lines) / 2


def _is_credential_text(name: str, text: str) -> bool:
    """Return whether `text`, in a file called `name`, is a bare token, an identity, a netrc or a list of secrets."""
    first_line = next(_iterate_lines(text), "")
    if _FIRST_LINE.match(first_line) or _PREFIXED_TOKEN.fullmatch(text):
        return True
    if _TOKEN_VALUE.fullmatch(text) and _TOKEN_FILE_NAME.fullmatch(name):
        return True
    if first_line.startswith(("machine", "default")) and _NETRC.match(" ".join(_iterate_lines(text))):
        return True
    if not _ASSIGNMENT.match(first_line) and not first_line.startswith("["):
        return False
    if "\nkind: Config" in text and "\nusers:" in text:
        return "client-key-data:" in text or " token:" in text
    return _has_only_credential_fields(_iterate_assignments(text))


def _is_credential_json(name: str, text: str) -> bool:
    """Return whether `text`, in a file called `name`, is a JSON key, token or login."""
    lower_text = text.lower()
    if not any(keyword in lower_text for keyword in _JSON_KEYWORDS):
        return False
    try:
        document = json.loads(text, strict=False)
    except ValueError, RecursionError:
        return False
    if len(document) == 1:
        # OAuth clients are wrapped in "installed" or "web", AWS sessions in "Credentials", and Docker's in "auths".
        wrapper, inner = next(iter(document.items()))
        if isinstance(inner, dict) and wrapper == "auths":
            return bool(inner)
        if isinstance(inner, dict) and wrapper in ("installed", "web", "Credentials"):
            document = inner
    # A tokenizer's vocabulary has the same keys, with numbers as values.
    strings = {key: value for key, value in document.items() if isinstance(value, str) and value}
    if strings.get("type") in ("service_account", "authorized_user"):
        return "private_key" in strings or "refresh_token" in strings
    if "kty" in strings:
        return "d" in strings or "k" in strings
    if document.keys() == strings.keys() == {"username", "key"}:
        return True
    if "refresh_token" in strings and not strings.keys().isdisjoint(("access_token", "token_uri", "token_type")):
        return True
    if _TOKEN_FILE_NAME.fullmatch(name.removesuffix(".json")) and _TOKEN_VALUE.fullmatch(strings.get("token", "")):
        return True
    return _has_only_credential_fields((key, strings.get(key, "")) for key in document)


def _has_only_credential_fields(fields: Iterable[tuple[str, str]]) -> bool:
    """Return whether `fields`, as names and values, has a secret, and otherwise only what says where it is used."""
    has_secret = False
    for name, value in fields:
        normalized_name = _normalize_field_name(name)
        if _SECRET_FIELD.search(normalized_name) or (name and _PREFIXED_TOKEN.fullmatch(value)):
            has_secret = has_secret or not _PLACEHOLDER_VALUE.match(value)
        elif not _COMPANION_FIELD.search(normalized_name):
            return False
    return has_secret
