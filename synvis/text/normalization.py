"""Removes the differences between spellings of a label that are invisible on screen."""

import re
import unicodedata

# Unicode's space separators (Zs), which include the no-break spaces.
_SPACES = re.compile(r"[ \xa0\u1680\u2000-\u200a\u202f\u205f\u3000]+")
# Soft hyphens, zero-width spaces and direction marks. Joiners are part of words and emoji.
_INVISIBLE = re.compile(r"[\xad\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]")


def normalize_label(label: str) -> str:
    """Return `label` trimmed and in NFC, with single ASCII spaces and no invisible characters."""
    if label.isascii() and "  " not in label:
        return label.strip()
    return unicodedata.normalize("NFC", _SPACES.sub(" ", _INVISIBLE.sub("", label)).strip())
