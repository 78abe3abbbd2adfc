"""The age v1 file format (c2sp.org/age). It is implemented here because age libraries cannot seek or resume."""

import base64
import hmac
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from artsync._storage.encrypted import hybrid

type Identity = X25519PrivateKey | hybrid.HybridIdentity
type Recipient = X25519PublicKey | hybrid.HybridRecipient

CHUNK_BYTES = 2**16
TAG_BYTES = 16
ENCRYPTED_CHUNK_BYTES = CHUNK_BYTES + TAG_BYTES
_FILE_KEY_BYTES = 16
_DERIVED_KEY_BYTES = 32
_PAYLOAD_NONCE_BYTES = 16
_CHUNK_COUNTER_BYTES = 11
_KEY_WRAP_NONCE = bytes(12)

_VERSION = b"age-encryption.org/v1"
_VERSION_LINE = _VERSION + b"\n"
_X25519_STANZA_TYPE = b"X25519"
_MAC_PREFIX = b"---"
_STANZA_PATTERN = re.compile(rb"-> ([!-~]+(?: [!-~]+)*)\n((?:[A-Za-z0-9+/]{64}\n)*[A-Za-z0-9+/]{0,63})\n")
_MAC_LINE_PATTERN = re.compile(rb"--- ([A-Za-z0-9+/]{43})\n")
_UNSUPPORTED_FORMAT_PATTERN = re.compile(rb"\s*-----BEGIN AGE ENCRYPTED FILE-----|age-encryption\.org/(?!v1\n)v\d+\n")
# In age, a flipped bit in a stanza is indistinguishable from a stanza for another key. An extra stanza, which age
# ignores like any unknown type, holds the CRC of the preceding bytes. It only selects the error message.
_CRC_STANZA_TEMPLATE = b"-> artsync-crc32 %08x\n\n"
_CRC_STANZA_PATTERN = re.compile(rb"-> artsync-crc32 ([0-9a-f]{8})\n")

_MALFORMED_HEADER_MESSAGE = "its age header cannot be read"
_MODIFIED_HEADER_MESSAGE = "its age header was changed"


class CorruptAgeFileError(Exception):
    """The file is malformed, or fails authentication."""


class NoMatchingIdentityError(Exception):
    """The file may be valid, but none of the identities decrypts it."""


class UnsupportedAgeFormatError(NoMatchingIdentityError):
    """The file uses ASCII armor, or a later version of the format."""


class _Stanza(NamedTuple):
    stanza_type: bytes
    arguments: list[bytes]
    body: bytes


class AgePayload(NamedTuple):
    """The chunked ciphertext that follows the header: its offset in the file, and its cipher."""

    start_offset: int
    cipher: ChaCha20Poly1305

    def get_plaintext_size(self, file_size: int) -> int:
        """Return the plaintext size for a file of `file_size` bytes. Only the last chunk authenticates it."""
        full_chunk_count, remainder_bytes = divmod(file_size - self.start_offset, ENCRYPTED_CHUNK_BYTES)
        min_remainder_bytes = TAG_BYTES + 1 if full_chunk_count else TAG_BYTES  # Only the first chunk may be empty.
        if file_size < self.start_offset + TAG_BYTES or 0 < remainder_bytes < min_remainder_bytes:
            raise CorruptAgeFileError("its end is cut off, or something follows it")
        return full_chunk_count * CHUNK_BYTES + max(remainder_bytes - TAG_BYTES, 0)

    def encrypt_chunks(self, plaintext: Iterable[bytes]) -> Iterator[tuple[bytes, bool]]:
        """Yield each encrypted chunk of `plaintext`, and whether it is the last.

        One payload must never encrypt two different plaintexts, since the nonce reuse would reveal both.
        """
        for chunk_index, (chunk, is_last) in enumerate(_split_chunks(plaintext, CHUNK_BYTES)):
            yield self.cipher.encrypt(_build_nonce(chunk_index, is_last), chunk, None), is_last

    def get_ciphertext_range(self, file_size: int, start: int, end: int) -> tuple[int, int]:
        """Return the byte range, within `file_size`, of the chunks that hold the plaintext from `start` up to `end`."""
        first_index = start // CHUNK_BYTES
        end_index = (end + CHUNK_BYTES - 1) // CHUNK_BYTES
        return self.start_offset + first_index * ENCRYPTED_CHUNK_BYTES, min(
            self.start_offset + end_index * ENCRYPTED_CHUNK_BYTES, file_size
        )

    def decrypt_range(self, file_size: int, start: int, end: int, ciphertext: Iterable[bytes]) -> Iterator[bytes]:
        """Yield the plaintext from `start` up to `end`, authenticating each chunk first.

        `ciphertext` is the range that `get_ciphertext_range` returns for the same `file_size`, `start` and `end`.
        """
        last_index = (file_size - self.start_offset - 1) // ENCRYPTED_CHUNK_BYTES
        for chunk_index, (encrypted_chunk, _) in enumerate(
            _split_chunks(ciphertext, ENCRYPTED_CHUNK_BYTES), start // CHUNK_BYTES
        ):
            nonce = _build_nonce(chunk_index, is_last=chunk_index == last_index)
            try:
                chunk = self.cipher.decrypt(nonce, encrypted_chunk, None)
            except InvalidTag:
                raise CorruptAgeFileError("its encrypted bytes were changed, or cut short") from None
            chunk_offset = chunk_index * CHUNK_BYTES
            yield chunk[max(start - chunk_offset, 0) : end - chunk_offset]


def create_header(recipients: Sequence[Recipient]) -> tuple[bytes, AgePayload]:
    """Generate a file key for `recipients`. Return the bytes that precede the first chunk, and the payload."""
    file_key = os.urandom(_FILE_KEY_BYTES)
    header = _VERSION_LINE
    for recipient in recipients:
        header += _create_stanza(recipient, file_key)
    header += _CRC_STANZA_TEMPLATE % zlib.crc32(header)
    header += _MAC_PREFIX
    header += b" %s\n" % _encode_base64(_compute_mac(file_key, header))
    header += os.urandom(_PAYLOAD_NONCE_BYTES)
    return header, _create_payload(file_key, header)


def parse_header(file_prefix: bytes, identities: Sequence[Identity]) -> AgePayload:
    """Decrypt the header at the start of `file_prefix` with one of `identities`. Trailing bytes are ignored."""
    try:
        return _decrypt_header(file_prefix, identities)
    except NoMatchingIdentityError:
        crc_match = _CRC_STANZA_PATTERN.search(file_prefix)
        if crc_match and int(crc_match[1], 16) != zlib.crc32(file_prefix[: crc_match.start()]):
            raise CorruptAgeFileError(_MODIFIED_HEADER_MESSAGE) from None
        raise


def has_complete_header(file_prefix: bytes) -> bool:
    """Return whether `file_prefix` includes the entire header and the payload nonce."""
    return bool(_MAC_LINE_PATTERN.search(file_prefix[:-_PAYLOAD_NONCE_BYTES]))


def _decrypt_header(file_prefix: bytes, identities: Sequence[Identity]) -> AgePayload:
    if _UNSUPPORTED_FORMAT_PATTERN.match(file_prefix):
        raise UnsupportedAgeFormatError
    if not file_prefix.startswith(_VERSION_LINE):
        raise CorruptAgeFileError("it does not start as an age file does")
    stanzas = []
    offset = len(_VERSION_LINE)
    while stanza_match := _STANZA_PATTERN.match(file_prefix, offset):
        stanza_type, *arguments = stanza_match[1].split(b" ")
        body = _decode_base64(stanza_match[2].replace(b"\n", b""))
        stanzas.append(_Stanza(stanza_type, arguments, body))
        offset = stanza_match.end()
    mac_match = _MAC_LINE_PATTERN.match(file_prefix, offset)
    if not stanzas or not mac_match or len(file_prefix) < mac_match.end() + _PAYLOAD_NONCE_BYTES:
        raise CorruptAgeFileError(_MALFORMED_HEADER_MESSAGE)
    file_key = _unwrap_file_key(stanzas, identities)
    expected_mac = _compute_mac(file_key, file_prefix[: offset + len(_MAC_PREFIX)])
    if not hmac.compare_digest(expected_mac, _decode_base64(mac_match[1])):
        raise CorruptAgeFileError(_MODIFIED_HEADER_MESSAGE)
    return _create_payload(file_key, file_prefix[: mac_match.end() + _PAYLOAD_NONCE_BYTES])


def _create_stanza(recipient: Recipient, file_key: bytes) -> bytes:
    if isinstance(recipient, hybrid.HybridRecipient):
        stanza_type = hybrid.STANZA_TYPE
        share, body = recipient.wrap_file_key(file_key)
    else:
        stanza_type = _X25519_STANZA_TYPE
        ephemeral_key = X25519PrivateKey.generate()
        share = ephemeral_key.public_key().public_bytes_raw()
        cipher = _create_wrapping_cipher(ephemeral_key.exchange(recipient), share, recipient)
        body = cipher.encrypt(_KEY_WRAP_NONCE, file_key, None)
    return b"-> %s %s\n%s\n" % (stanza_type, _encode_base64(share), _encode_base64(body))


def _unwrap_file_key(stanzas: list[_Stanza], identities: Sequence[Identity]) -> bytes:
    for stanza in stanzas:
        if stanza.stanza_type not in (_X25519_STANZA_TYPE, hybrid.STANZA_TYPE):
            continue
        if len(stanza.arguments) != 1 or len(stanza.body) != _FILE_KEY_BYTES + TAG_BYTES:
            raise CorruptAgeFileError(_MALFORMED_HEADER_MESSAGE)
        share = _decode_base64(stanza.arguments[0])
        is_hybrid = stanza.stanza_type == hybrid.STANZA_TYPE
        if is_hybrid and len(share) != hybrid.ENCAPSULATED_KEY_BYTES:
            raise CorruptAgeFileError(_MALFORMED_HEADER_MESSAGE)
        for identity in identities:
            if isinstance(identity, hybrid.HybridIdentity) == is_hybrid:
                with suppress(InvalidTag):
                    return _decrypt_stanza(identity, share, stanza.body)
    raise NoMatchingIdentityError


def _decrypt_stanza(identity: Identity, share: bytes, body: bytes) -> bytes:
    """Return the file key. Raises InvalidTag if the stanza is for another identity."""
    try:
        if isinstance(identity, hybrid.HybridIdentity):
            return identity.unwrap_file_key(share, body)
        shared_secret = identity.exchange(X25519PublicKey.from_public_bytes(share))
    except ValueError:  # The share has the wrong length, or gives an all-zero secret.
        raise CorruptAgeFileError(_MALFORMED_HEADER_MESSAGE) from None
    cipher = _create_wrapping_cipher(shared_secret, share, identity.public_key())
    return cipher.decrypt(_KEY_WRAP_NONCE, body, None)


def _create_wrapping_cipher(shared_secret: bytes, share: bytes, recipient: X25519PublicKey) -> ChaCha20Poly1305:
    salt = share + recipient.public_bytes_raw()
    return ChaCha20Poly1305(_derive_key(shared_secret, salt, _VERSION + b"/" + _X25519_STANZA_TYPE))


def _compute_mac(file_key: bytes, header: bytes) -> bytes:
    return hmac.digest(_derive_key(file_key, b"", b"header"), header, "sha256")


def _create_payload(file_key: bytes, header: bytes) -> AgePayload:
    """Return the payload for `file_key`. `header` ends with the payload nonce."""
    payload_key = _derive_key(file_key, header[-_PAYLOAD_NONCE_BYTES:], b"payload")
    return AgePayload(len(header), ChaCha20Poly1305(payload_key))


def _derive_key(input_key: bytes, salt: bytes, info: bytes) -> bytes:
    return HKDF(SHA256(), _DERIVED_KEY_BYTES, salt, info).derive(input_key)


def _build_nonce(chunk_index: int, is_last: bool) -> bytes:
    return chunk_index.to_bytes(_CHUNK_COUNTER_BYTES, "big") + bytes([is_last])


def _encode_base64(data: bytes) -> bytes:
    return base64.b64encode(data).rstrip(b"=")


def _decode_base64(text: bytes) -> bytes:
    """Decode the unpadded `text`. age accepts only the canonical encoding."""
    padding = b"=" * (-len(text) % 4)
    with suppress(ValueError):
        data = base64.b64decode(text + padding, validate=True)
        if _encode_base64(data) == text:
            return data
    raise CorruptAgeFileError(_MALFORMED_HEADER_MESSAGE)


def _split_chunks(blocks: Iterable[bytes], chunk_bytes: int) -> Iterator[tuple[bytes | memoryview, bool]]:
    """Yield `blocks` in chunks of `chunk_bytes`, each with whether it is the last. The last may be shorter."""
    pending = bytearray()
    for block in blocks:
        remainder = memoryview(block)
        # A full chunk is yielded only when more data follows, since it might otherwise be the last.
        while len(pending) + len(remainder) > chunk_bytes:
            missing_bytes = chunk_bytes - len(pending)
            if pending:
                yield b"".join((pending, remainder[:missing_bytes])), False
                pending = bytearray()
            else:
                yield remainder[:missing_bytes], False
            remainder = remainder[missing_bytes:]
        pending += remainder
    yield bytes(pending), True
