"""The one place where the bytes of a user's file become text, and where it is made printable."""

import chardet

# Plain ASCII, such as "a+AOk-b", can be valid in these and mean something else.
ESCAPED_ASCII = ("utf-7", "hz")


def encoding_of(raw: bytes) -> str:
    """Returns the likeliest encoding, judged by every byte: the first accent may come late."""
    found = chardet.detect(raw, max_bytes=len(raw) + 1, exclude_encodings=ESCAPED_ASCII)
    return found["encoding"] or "utf-8"


def decode(raw: bytes, encoding: str | None = None) -> str:
    """The text, in the stated encoding or else the likeliest. Raises UnicodeDecodeError."""
    return raw.decode(encoding or encoding_of(raw))


def printable(text: str) -> str:
    """Replaces line breaks and a terminal's control codes by spaces."""
    return "".join(character if character.isprintable() else " " for character in text)
