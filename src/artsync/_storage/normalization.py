"""Unicode normalization of names. macOS returns `é` as two code points (NFD), and a keyboard produces one (NFC)."""

from unicodedata import normalize


def normalize_name(name: str) -> str:
    """Return the NFC form of `name`, in which names are compared."""
    return normalize("NFC", name)


def get_normalization_forms(name: str) -> list[str]:
    """Return `name`, followed by those of its NFC and NFD forms that differ from it."""
    return list(dict.fromkeys((name, normalize("NFC", name), normalize("NFD", name))))
