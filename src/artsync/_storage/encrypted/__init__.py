"""Client-side age encryption, as a wrapper around any store."""

from collections.abc import Sequence
from pathlib import Path

from artsync._errors import UsageError
from artsync._state import StateCache
from artsync._storage.base import Store
from artsync._storage.encrypted.store import EncryptingStore

# These import `cryptography`, which is slow, and is needed only with a key.
lazy from artsync._storage.encrypted.cipher import StoreCipher
lazy from artsync._storage.encrypted.keys import load_keys


def wrap_with_encryption(
    store: Store, state: StateCache, key_file: Path | None, recipients: Sequence[str] = ()
) -> Store:
    """Wrap `store` so that it encrypts to the keys in `key_file` and to `recipients`, with upload journals in `state`.

    Without `key_file`, the wrapper writes plaintext, and still recognizes encrypted archives.
    """
    if key_file:
        return EncryptingStore(store, StoreCipher(store, load_keys(key_file, recipients), state))
    if recipients:
        raise UsageError(
            "`recipients` is set without a key of this machine's own, which a push needs to read the archive. "
            "Make one with `artsync keygen FILE`, and name it with key_file or ARTSYNC_KEY_FILE."
        )
    return EncryptingStore(store, None)
