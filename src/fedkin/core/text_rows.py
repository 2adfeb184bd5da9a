"""Texts as a tensor: each is its UTF-8 bytes, and then zeros up to one length for all.

So the form that sites agree on owes nothing to a tokenizer, and tells no text's length.
"""

import hashlib
import unicodedata
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

LONGEST = 16_384
"""The bytes of a text that count: about 2,700 words of English."""
SHAPE = (LONGEST, 1)
"""That of one text. No vector, image or signal has it."""
BYTES_A_TOKEN = 3.5
"""A usual figure, for foreseeing an encoder's work."""
BRIEF_BYTES, BRIEF_WORDS = 24, 3


def are_texts(shape: Sequence[int]) -> bool:
    return tuple(shape) == SHAPE


def as_rows(texts: Sequence[str]) -> Tensor:
    rows = np.zeros((len(texts), LONGEST), np.uint8)
    for row, text in zip(rows, texts, strict=True):
        raw = kept(text).encode()
        row[: len(raw)] = np.frombuffer(raw, np.uint8)
    return torch.from_numpy(rows)[..., None]


def as_texts(rows: Tensor) -> list[str]:
    """The inverse of `as_rows`. Floats run from 0 to 1, as they do for any model's bytes."""
    rows = rows if rows.dtype == torch.uint8 else (255 * rows).round().to(torch.uint8)
    return [row.tobytes().rstrip(b"\0").decode(errors="ignore") for row in rows.cpu().numpy()]


def kept(text: str) -> str:
    """Returns the part of a text that counts, which is the same however its file was saved."""
    plain = text.replace("\0", "").replace("\r\n", "\n").replace("\r", "\n").strip()
    return unicodedata.normalize("NFC", plain).encode()[:LONGEST].decode(errors="ignore").rstrip()


def recurs_by_chance(text: str) -> bool:
    """Tells the likes of "chest pain", which many records have though none is a copy."""
    return len(text.encode()) < BRIEF_BYTES and len(text.split()) <= BRIEF_WORDS


def digest_of(text: str) -> bytes:
    """Copies share it, also in another case or spacing, which an encoder may not tell apart."""
    plain = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return hashlib.sha256(plain.encode()).digest()[:16]
