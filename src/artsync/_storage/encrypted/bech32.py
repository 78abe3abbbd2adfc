"""Bech32 (BIP 173) as age uses it, without the limit of 90 characters."""

from collections.abc import Iterable

_ALPHABET = "qpzry9x8gf2tvdw0s3jn54khce6mua7l"
_GENERATOR = (0x3B6A57B2, 0x26508E6D, 0x1EA119FA, 0x3D4233DD, 0x2A1462B3)
_BITS_PER_DIGIT = 5
_CHECKSUM_DIGIT_COUNT = 6


def encode_bech32(prefix: str, data: bytes) -> str:
    """Encode `data` in lower case, after the human-readable `prefix`."""
    digit_count, padding_bits = _get_layout(len(data))
    digits = _split_digits(int.from_bytes(data) << padding_bits, digit_count)
    prefix_digits = [ord(character) >> 5 for character in prefix]
    prefix_digits += [0]
    prefix_digits += [ord(character) & 31 for character in prefix]
    checksum = _compute_polymod(prefix_digits + digits + [0] * _CHECKSUM_DIGIT_COUNT) ^ 1
    digits += _split_digits(checksum, _CHECKSUM_DIGIT_COUNT)
    return prefix + "1" + "".join(_ALPHABET[digit] for digit in digits)


def decode_bech32(prefix: str, text: str, byte_count: int) -> bytes:
    """Decode `text`, which must be `prefix` and exactly `byte_count` bytes. Raises ValueError."""
    digit_count, padding_bits = _get_layout(byte_count)
    number = 0
    for character in text.lower().removeprefix(f"{prefix}1")[:digit_count]:
        number = number << _BITS_PER_DIGIT | _ALPHABET.index(character)
    data = (number >> padding_bits).to_bytes(byte_count)
    # Data has one encoding, so this comparison checks the prefix, the length, the padding and the checksum.
    expected_text = encode_bech32(prefix, data)
    if text not in (expected_text, expected_text.upper()):
        raise ValueError("invalid Bech32")
    return data


def _get_layout(byte_count: int) -> tuple[int, int]:
    """Return the number of digits that encode `byte_count` bytes, and the number of padding bits in the last."""
    padding_bits = -byte_count * 8 % _BITS_PER_DIGIT
    return (byte_count * 8 + padding_bits) // _BITS_PER_DIGIT, padding_bits


def _split_digits(number: int, digit_count: int) -> list[int]:
    return [number >> _BITS_PER_DIGIT * index & 31 for index in reversed(range(digit_count))]


def _compute_polymod(digits: Iterable[int]) -> int:
    remainder = 1
    for digit in digits:
        high_bits = remainder >> 25
        remainder = (remainder & 0x1FFFFFF) << _BITS_PER_DIGIT ^ digit
        for bit_index, term in enumerate(_GENERATOR):
            if high_bits >> bit_index & 1:
                remainder ^= term
    return remainder
