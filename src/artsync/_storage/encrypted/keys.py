"""Parses and generates age key files and public keys. No error message includes a secret."""

import os
import stat
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from artsync._disk import decode_text, format_decode_error, fsync_directory, try_remove_file
from artsync._errors import RefusedError, UsageError, translate_os_errors
from artsync._storage.encrypted import hybrid
from artsync._storage.encrypted.age import Identity, Recipient
from artsync._storage.encrypted.bech32 import decode_bech32, encode_bech32

_SECRET_PREFIX = "age-secret-key-"
_PUBLIC_PREFIX = "age"
_HYBRID_SECRET_PREFIX = "age-secret-key-pq-"
_HYBRID_PUBLIC_PREFIX = "age1pq"
_KEY_BYTES = 32
_MAX_KEY_FILE_BYTES = 2**20


class KeyRing(NamedTuple):
    """The identities from a key file, and all the recipients that uploads are encrypted to."""

    key_file: Path
    identities: list[Identity]
    recipients: list[Recipient]  # The identities' public keys come first.


class _CachedKeyFile(NamedTuple):
    content: bytes
    stat_signature: tuple[int, ...] | None  # None for a pipe, which cannot be read again.


_key_file_cache: dict[str, _CachedKeyFile] = {}
_key_file_lock = threading.Lock()


def load_keys(key_file: Path, recipients: Sequence[str] = ()) -> KeyRing:
    """Parse the identities in `key_file`, and the further public keys in `recipients`. Raises UsageError."""
    try:
        text = decode_text(_read_key_file(key_file))
    except OSError as error:
        raise UsageError(
            f"Cannot read the key file {key_file}: {error.strerror}. Copy your key there, or correct key_file or "
            "ARTSYNC_KEY_FILE. `artsync keygen` makes a new key, which opens no earlier archive."
        ) from None
    except UnicodeDecodeError as error:
        raise UsageError(format_decode_error(key_file, error)) from None
    identities = []
    for line_number, raw_line in enumerate(text.splitlines(), 1):
        line = raw_line.strip()
        if line and not line.startswith("#"):
            identities.append(_parse_identity(line, f"Line {line_number} of {key_file}"))
    if not identities:
        raise UsageError(f"The key file {key_file} holds no key. Name a file from `artsync keygen` or `age-keygen`.")
    public_keys = [identity.public_key() for identity in identities]
    for key_number, recipient in enumerate(recipients, 1):
        public_keys.append(_parse_recipient(recipient, f"Key {key_number} of `recipients`"))
    if len({isinstance(key, hybrid.HybridRecipient) for key in public_keys}) > 1:
        raise UsageError(
            f"The keys in {key_file} and `recipients` mix post-quantum (age1pq1...) and X25519 keys. age does not "
            "support that, as the X25519 key would undo the post-quantum protection. Use one type for all: "
            "`age-keygen -pq` makes a post-quantum key, and `artsync keygen` an X25519 key."
        )
    unique_keys = {key.public_bytes_raw(): key for key in public_keys}
    return KeyRing(key_file, identities, list(unique_keys.values()))


def generate_key(key_file: Path) -> str:
    """Write a new X25519 identity to `key_file` as `age-keygen` does, and return its public key."""
    identity = X25519PrivateKey.generate()
    public_key = format_recipient(identity.public_key())
    secret_key = encode_bech32(_SECRET_PREFIX, identity.private_bytes_raw()).upper()
    created_at = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    text = f"# created: {created_at}\n# public key: {public_key}\n{secret_key}\n"
    with translate_os_errors(f"write {key_file}"):
        key_file.parent.mkdir(0o700, parents=True, exist_ok=True)
        try:
            descriptor = os.open(key_file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        except FileExistsError:
            raise RefusedError(
                f"{key_file} exists already, and archives may depend on it. Name another file."
            ) from None
        try:
            with open(descriptor, "wb") as stream:
                stream.write(text.encode())
                stream.flush()
                os.fsync(descriptor)
        except BaseException:
            try_remove_file(key_file)
            raise
    fsync_directory(key_file.parent)
    return public_key


def format_recipient(recipient: Recipient) -> str:
    """Format `recipient` as `age1...` or `age1pq1...`."""
    prefix = _HYBRID_PUBLIC_PREFIX if isinstance(recipient, hybrid.HybridRecipient) else _PUBLIC_PREFIX
    return encode_bech32(prefix, recipient.public_bytes_raw())


def _read_key_file(key_file: Path) -> bytes:
    """Read `key_file` once for each process, since it may be a pipe or be deleted later.

    Only a regular file that has been modified is read again, so that a long-lived process sees a corrected key.
    """
    path = os.path.abspath(key_file)
    with _key_file_lock:
        stat_signature = _get_stat_signature(path)
        cached = _key_file_cache.get(path)
        if cached and (cached.stat_signature is None or stat_signature in (None, cached.stat_signature)):
            return cached.content
        with open(path, "rb") as stream:
            content = stream.read(_MAX_KEY_FILE_BYTES)
        _key_file_cache[path] = _CachedKeyFile(content, stat_signature)
        return content


def _get_stat_signature(path: str) -> tuple[int, ...] | None:
    """Return a value that changes with the content of `path`, or None if that is not a regular file."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _parse_recipient(text: str, location: str) -> Recipient:
    recipient: Recipient
    prefix = text.lower().rpartition("1")[0]
    try:
        if prefix == _HYBRID_PUBLIC_PREFIX:
            recipient = hybrid.HybridRecipient.from_public_bytes(decode_bech32(prefix, text, hybrid.PUBLIC_KEY_BYTES))
            x25519_key = recipient.x25519_key
        else:
            x25519_key = X25519PublicKey.from_public_bytes(decode_bech32(_PUBLIC_PREFIX, text, _KEY_BYTES))
            recipient = x25519_key
        X25519PrivateKey.generate().exchange(x25519_key)  # Rejects a low-order key, under which anyone could decrypt.
    except ValueError:
        raise UsageError(
            f"{location} is no public key that artsync supports, or is mistyped. Use an X25519 key (age1...) from "
            "`artsync keygen`, or a post-quantum key (age1pq1...) from `age-keygen -pq`. SSH, plugin and hardware "
            "(age1tag1...) recipients are not supported."
        ) from None
    return recipient


def _parse_identity(line: str, location: str) -> Identity:
    try:
        if line.lower().startswith(_HYBRID_SECRET_PREFIX):
            return hybrid.HybridIdentity(decode_bech32(_HYBRID_SECRET_PREFIX, line, _KEY_BYTES))
        return X25519PrivateKey.from_private_bytes(decode_bech32(_SECRET_PREFIX, line, _KEY_BYTES))
    except ValueError:
        raise UsageError(
            f"{location} is no secret key, or is mistyped. Name a file from `artsync keygen` or `age-keygen`. Public "
            "keys go under `recipients`. SSH and plugin keys are not supported, nor a file with a passphrase."
        ) from None
