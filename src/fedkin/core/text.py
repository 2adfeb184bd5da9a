"""The one place where the bytes of a user's file become text, and where it is fit for messages."""

from collections.abc import Iterable
from datetime import timedelta

import chardet

# A table has few letters to judge by, so every rare encoding among these takes files from a
# common one. Thai is left out since chardet takes a table of digits with one accent for it.
GUESSED = (
    *("ascii", "utf-8", "utf-8-sig"),
    *("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1252", "iso8859-1", "iso8859-15", "mac-roman", "cp850"),
    *("cp1250", "iso8859-2", "cp852", "cp1254", "iso8859-9", "cp1257"),
    *("cp1251", "koi8-r", "koi8-u", "cp866", "iso8859-5", "mac-cyrillic"),
    *("cp1253", "iso8859-7", "cp1255", "cp1256"),
    *("cp932", "shift_jis_2004", "euc_jis_2004", "iso2022_jp_2"),
    *("gb18030", "big5hkscs", "cp949", "euc_kr"),
)


def encoding_of(raw: bytes) -> str:
    """Returns the likeliest encoding, judged by every byte: the first accent may come late."""
    found = chardet.detect(raw, max_bytes=len(raw) + 1, include_encodings=GUESSED)
    return found["encoding"] or "utf-8"


def decode(raw: bytes, encoding: str | None = None) -> str:
    """The text, in the stated encoding or else the likeliest. Raises UnicodeDecodeError."""
    return raw.decode(encoding or encoding_of(raw))


def printable(text: str) -> str:
    """Replaces line breaks and a terminal's control codes by spaces."""
    return "".join(character if character.isprintable() else " " for character in text)


def some(names: Iterable[object], most: int = 5) -> str:
    """Lists the first few names, for a message."""
    listed = [f"'{name}'" for name in names]
    more = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + more


def in_words(seconds: float) -> str:
    """Rounded as an estimate should be."""
    for unit, name in ((timedelta(days=1), "days"), (timedelta(hours=1), "hours")):
        if seconds >= 2 * unit.total_seconds():
            return f"{seconds / unit.total_seconds():.0f} {name}"
    return f"{seconds / 60:.0f} minutes" if seconds >= 120 else f"{max(2, seconds):.0f} seconds"
