"""The age format, key parsing, and the rule that a file key never encrypts two different contents."""

import itertools
import re
import shutil
import subprocess
from contextlib import closing, suppress
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from hypothesis import given, settings
from hypothesis import strategies as st
from support import make_random_bytes, write_files

from artsync._errors import UsageError
from artsync._storage.encrypted import age
from artsync._storage.encrypted.age import CHUNK_BYTES, ENCRYPTED_CHUNK_BYTES
from artsync._storage.encrypted.keys import KeyRing, generate_key, load_keys
from artsync._storage.encrypted.session import EncryptionSession, FileKeyInvalidatedError

LOCAL_IDENTITY, RECOVERY_IDENTITY, UNRELATED_IDENTITY = (
    X25519PrivateKey.from_private_bytes(make_random_bytes(32, seed)) for seed in range(3)
)
KEYS = KeyRing(Path("key.txt"), [LOCAL_IDENTITY], [LOCAL_IDENTITY.public_key(), RECOVERY_IDENTITY.public_key()])
CONTENT = make_random_bytes(3 * CHUNK_BYTES + 2)
requires_age = pytest.mark.skipif(not shutil.which("age"), reason="age is not installed")
BOUNDARY_OFFSETS = st.builds(
    lambda chunk_count, delta: max(chunk_count * CHUNK_BYTES + delta, 0), st.integers(0, 3), st.integers(-2, 2)
)
OFFSETS = BOUNDARY_OFFSETS | st.integers(0, len(CONTENT))


def split_blocks(content, size):
    return (content[offset : offset + size] for offset in range(0, len(content), size))


def encrypt(content, recipients=KEYS.recipients, block_size=50_000):
    header, payload = age.create_header(recipients)
    return header + b"".join(chunk for chunk, _ in payload.encrypt_chunks(split_blocks(content, block_size)))


def decrypt(ciphertext, identity=LOCAL_IDENTITY, start=0, end=None, block_size=50_000):
    payload = age.parse_header(ciphertext, [identity])
    end = payload.get_plaintext_size(len(ciphertext)) if end is None else end
    ciphertext_range = ciphertext[slice(*payload.get_ciphertext_range(len(ciphertext), start, max(end, 1)))]
    return b"".join(payload.decrypt_range(len(ciphertext), start, end, split_blocks(ciphertext_range, block_size)))


def run_age(*arguments, input):
    return subprocess.run(["age", *arguments], input=input, capture_output=True, check=True).stdout


@settings(max_examples=200)
@given(st.lists(OFFSETS, min_size=3, max_size=3), st.sampled_from([999, CHUNK_BYTES, ENCRYPTED_CHUNK_BYTES, 10**6]))
def test_range_is_decrypted_from_only_its_chunks(offsets, block_size):
    start, end, size = sorted(offsets)
    ciphertext = encrypt(CONTENT[:size], block_size=block_size)
    payload = age.parse_header(ciphertext, [UNRELATED_IDENTITY, RECOVERY_IDENTITY])
    assert payload.get_plaintext_size(len(ciphertext)) == size
    if start < end:
        assert decrypt(ciphertext, LOCAL_IDENTITY, start, end, block_size) == CONTENT[start:end]
        range_start, range_end = payload.get_ciphertext_range(len(ciphertext), start, end)
        assert range_end - range_start <= ((end - 1) // CHUNK_BYTES - start // CHUNK_BYTES + 1) * ENCRYPTED_CHUNK_BYTES


def test_any_bit_flip_is_corruption_and_a_wrong_key_is_not():
    ciphertext = encrypt(b"content", [LOCAL_IDENTITY.public_key()])
    for offset, bit in itertools.product(range(len(ciphertext)), range(8)):
        with pytest.raises(age.CorruptAgeFileError):
            decrypt(ciphertext[:offset] + bytes([ciphertext[offset] ^ 1 << bit]) + ciphertext[offset + 1 :])
    with pytest.raises(age.NoMatchingIdentityError):
        decrypt(ciphertext, UNRELATED_IDENTITY)


@settings(max_examples=300)
@given(st.integers(0, 340), st.integers(0, 70), st.binary(max_size=4) | st.sampled_from([b"\n", b"-> a\n\n", b"--- "]))
def test_modified_header_is_rejected(offset, length, inserted):
    ciphertext = encrypt(b"content")
    if (edited := ciphertext[:offset] + inserted + ciphertext[offset + length :]) != ciphertext:
        with pytest.raises((age.CorruptAgeFileError, age.NoMatchingIdentityError)):
            decrypt(edited)


@given(BOUNDARY_OFFSETS, BOUNDARY_OFFSETS, st.sampled_from([0, 15, 16, 17, 32, 48]))
def test_truncated_or_extended_file_is_corrupt(size, retained_bytes, extra_bytes):
    ciphertext = encrypt(CONTENT[:size])
    length = age.parse_header(ciphertext, [LOCAL_IDENTITY]).start_offset + retained_bytes + extra_bytes
    if length != len(ciphertext):
        with pytest.raises(age.CorruptAgeFileError):
            decrypt(ciphertext[:length].ljust(length, b"x"))


def test_reordered_chunks_are_corrupt():
    ciphertext = encrypt(CONTENT)
    offset = age.parse_header(ciphertext, [LOCAL_IDENTITY]).start_offset
    first_chunk, second_chunk, *remaining_chunks = split_blocks(ciphertext[offset:], ENCRYPTED_CHUNK_BYTES)
    with pytest.raises(age.CorruptAgeFileError):
        decrypt(b"".join([ciphertext[:offset], second_chunk, first_chunk, *remaining_chunks]), end=1)


@requires_age
@pytest.mark.parametrize("size", [0, 1, CHUNK_BYTES, CHUNK_BYTES + 1, 2 * CHUNK_BYTES])
def test_encryption_is_interoperable_with_the_age_program(size):
    public_key = generate_key(Path("key.txt"))
    keys = load_keys(Path("key.txt"))
    assert run_age("-d", "-i", "key.txt", input=encrypt(CONTENT[:size], keys.recipients)) == CONTENT[:size]
    assert decrypt(run_age("-r", public_key, input=CONTENT[:size]), *keys.identities) == CONTENT[:size]


@requires_age
@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r\n", "utf-16")])
def test_identities_from_age_keygen_are_loaded(newline, encoding):
    keygen_outputs = [subprocess.check_output(["age-keygen"], text=True, stderr=subprocess.DEVNULL) for _ in range(2)]
    Path("key.txt").write_text("# Clé\n\n".join(["", *keygen_outputs]), encoding, newline=newline)
    identities = load_keys(Path("key.txt")).identities
    for text, identity in zip(keygen_outputs, identities, strict=True):
        assert decrypt(run_age("-r", re.search(r"age1\w+", text)[0], input=b"content"), identity) == b"content"


def test_mistyped_key_is_rejected_and_not_echoed():
    public_key = generate_key(Path("key.txt"))
    secret_key = Path("key.txt").read_text().split()[-1]
    for offset in range(len(secret_key)):
        replacement = "P" if secret_key[offset] == "Q" else "Q"
        write_files(
            ".",
            {"typo.txt": f"# note\n{secret_key[:offset]}{replacement}{secret_key[offset + 1 :]}\n"},
        )
        with pytest.raises(UsageError, match=r"Line 2 of typo\.txt is no secret key") as raised:
            load_keys(Path("typo.txt"))
        assert secret_key[20:30] not in str(raised.value)
    for text in (
        public_key[:-1],
        public_key + "q",
        public_key.title(),
        secret_key,
        "ssh-ed25519",
        "age1" + "q" * 52 + "5cu47z",
    ):
        with pytest.raises(UsageError, match="Key 2 of `recipients` is no public key"):
            load_keys(Path("key.txt"), [public_key, text])


JOURNAL_BLOCK_BYTES = 32 * CHUNK_BYTES  # The journal has one digest for each block of this size.
LONG_CONTENT = make_random_bytes(CHUNK_BYTES) * 97


def encrypt_blocks(session, content, max_block_count=9):
    """Return the output of `session` for `content`, up to `max_block_count` blocks or until its key is invalidated."""
    max_bytes = len(session.header) + max_block_count * JOURNAL_BLOCK_BYTES // CHUNK_BYTES * ENCRYPTED_CHUNK_BYTES
    output = bytearray()
    with suppress(FileKeyInvalidatedError):
        for chunk in session.encrypt_stream(lambda: split_blocks(content, 10**6)):
            output += chunk
            if len(output) >= max_bytes:
                break
    return bytes(output)


def open_session(keys=KEYS, upload_key="same"):
    return closing(EncryptionSession(keys, "run.zip.age", upload_key, Path("journal")))


@pytest.mark.parametrize("is_restarted", [False, True])
@pytest.mark.parametrize(
    "make_modified_content",
    [
        pytest.param(lambda: b"x" + LONG_CONTENT[1:], id="first byte"),
        pytest.param(
            lambda: LONG_CONTENT[: 2 * JOURNAL_BLOCK_BYTES - 1] + b"x" + LONG_CONTENT[2 * JOURNAL_BLOCK_BYTES :],
            id="last byte sent",
        ),
        pytest.param(lambda: LONG_CONTENT[: 2 * JOURNAL_BLOCK_BYTES], id="truncated"),
    ],
)
def test_used_file_key_never_encrypts_different_content(make_modified_content, is_restarted):
    with open_session() as first_session:
        original_output = encrypt_blocks(first_session, LONG_CONTENT, 2)
        with open_session() as second_session:
            assert second_session.header == first_session.header
            modified_output = encrypt_blocks(second_session if is_restarted else first_session, make_modified_content())
    assert len(modified_output) < len(original_output)
    assert original_output.startswith(modified_output)


def test_file_key_is_reused_only_for_the_same_upload_and_recipients():
    with open_session() as first_session:
        partial_output = encrypt_blocks(first_session, LONG_CONTENT, 2)
    with open_session() as second_session:
        complete_output = encrypt_blocks(second_session, LONG_CONTENT)
    assert complete_output.startswith(partial_output)
    assert decrypt(complete_output) == LONG_CONTENT

    other_keys = KEYS._replace(recipients=[LOCAL_IDENTITY.public_key()])
    for session_context in (open_session(upload_key="other"), open_session(other_keys)):
        with session_context as session:
            assert session.header != first_session.header


def test_only_one_of_two_concurrent_sessions_extends_a_resumed_upload():
    with open_session() as killed_session:
        first_block = encrypt_blocks(killed_session, LONG_CONTENT, 1)
    modified_content = LONG_CONTENT[:JOURNAL_BLOCK_BYTES] + bytes(2 * JOURNAL_BLOCK_BYTES)
    with open_session() as first_session, open_session() as second_session:
        encrypt_blocks(first_session, LONG_CONTENT, 2)
        assert encrypt_blocks(second_session, modified_content) == first_block
