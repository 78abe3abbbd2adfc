"""age's post-quantum key type, `mlkem768x25519`: HPKE with ML-KEM-768 and X25519."""

import hashlib
from dataclasses import dataclass

from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.mlkem import MLKEM768PrivateKey, MLKEM768PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

STANZA_TYPE = b"mlkem768x25519"
PUBLIC_KEY_BYTES = 1216
ENCAPSULATED_KEY_BYTES = 1120
_X25519_KEY_BYTES = 32
_MLKEM_SEED_BYTES = 64
_INFO = b"age-encryption.org/" + STANZA_TYPE
_SUITE = hpke.Suite(hpke.KEM.MLKEM768_X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.CHACHA20_POLY1305)


@dataclass(frozen=True)
class HybridRecipient:
    """A post-quantum public key."""

    mlkem_key: MLKEM768PublicKey
    x25519_key: X25519PublicKey

    @classmethod
    def from_public_bytes(cls, data: bytes) -> HybridRecipient:
        """Parse `data`, which is the ML-KEM key and then the X25519 key. Raises ValueError."""
        mlkem_key = MLKEM768PublicKey.from_public_bytes(data[:-_X25519_KEY_BYTES])
        return cls(mlkem_key, X25519PublicKey.from_public_bytes(data[-_X25519_KEY_BYTES:]))

    def public_bytes_raw(self) -> bytes:
        """Return the bytes that `from_public_bytes` parses."""
        return self.mlkem_key.public_bytes_raw() + self.x25519_key.public_bytes_raw()

    def wrap_file_key(self, file_key: bytes) -> tuple[bytes, bytes]:
        """Encrypt `file_key`, and return the stanza's encapsulated key and body."""
        public_key = hpke.MLKEM768X25519PublicKey(self.mlkem_key, self.x25519_key)
        message = _SUITE.encrypt(file_key, public_key, info=_INFO)
        return message[:ENCAPSULATED_KEY_BYTES], message[ENCAPSULATED_KEY_BYTES:]


class HybridIdentity:
    """A post-quantum private key, derived from the 32-byte `seed`."""

    def __init__(self, seed: bytes) -> None:
        expanded_seed = hashlib.shake_256(seed).digest(_MLKEM_SEED_BYTES + _X25519_KEY_BYTES)
        self._mlkem_key = MLKEM768PrivateKey.from_seed_bytes(expanded_seed[:_MLKEM_SEED_BYTES])
        self._x25519_key = X25519PrivateKey.from_private_bytes(expanded_seed[_MLKEM_SEED_BYTES:])

    def public_key(self) -> HybridRecipient:
        """Return the recipient whose files this identity decrypts."""
        return HybridRecipient(self._mlkem_key.public_key(), self._x25519_key.public_key())

    def unwrap_file_key(self, encapsulated_key: bytes, body: bytes) -> bytes:
        """Decrypt the stanza with `encapsulated_key` and `body`. Raises InvalidTag if it is for another identity."""
        private_key = hpke.MLKEM768X25519PrivateKey(self._mlkem_key, self._x25519_key)
        return _SUITE.decrypt(encapsulated_key + body, private_key, info=_INFO)
