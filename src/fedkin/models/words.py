"""A text's words as a row of numbers, by the hashing trick (Weinberger et al., ICML 2009).

An export ships a copy of this file, so it imports only numpy and the standard library.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

WIDTH = 4096
LEAD, LEADING_WORDS = 4.0, 10
"""The first word weighs that much more than 1, and the one at that place half as much more."""
PAIR = 0.6
"""The weight of a pair of words, against that of a word."""
INVISIBLE = dict.fromkeys([0xAD, 0x200C, 0x200D, 0xFE0E, 0xFE0F])
"""The soft hyphen, the joiners and an emoji's styles, which change only how a word is drawn."""
UNSPACED = re.compile(
    "["
    "\u0e00-\u109f"  # Thai, Lao, Tibetan and Myanmar
    "\u1780-\u17ff"  # Khmer
    "\u3005-\u3007\u3040-\u31ff"  # kana and Bopomofo
    "\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # Han
    "\uac00-\ud7a3"  # Hangul, which joins particles to its words
    "]"
)
"""The scripts in which spaces do not mark off words."""


def hashed_words(texts: Sequence[str]) -> NDArray[np.float32]:
    """Returns a row of length 1 for each text, or of zeros if it has no words: [texts, WIDTH].

    Each of its `weighted_words` is added, with a sign, to the column that its hash picks. No other
    text has a say in a row.
    """
    rows = np.zeros((len(texts), WIDTH), np.float32)
    for row, text in zip(rows, texts, strict=True):
        for word, weight in weighted_words(text).items():
            digest = blake2b(word.encode(), digest_size=8).digest()
            column, is_negative = divmod(int.from_bytes(digest, "little"), 2)
            row[column % WIDTH] += -weight if is_negative else weight
        row /= np.linalg.norm(row) or 1
    return rows


def weighted_words(text: str) -> dict[str, float]:
    """Returns each word and each pair of neighbours once, weighted by where it first stands.

    A title or a first sentence says most of what kind of text follows. Rare words get no more
    weight than common ones: they tell the topic, which the sentence vector has already.
    """
    weights: dict[str, float] = {}
    words = list(words_of(text))
    for place, word in enumerate(words):
        weight = 1 + LEAD * LEADING_WORDS / (LEADING_WORDS + place)
        weights.setdefault(word, weight)
        if place:
            weights.setdefault(f"{words[place - 1]} {word}", PAIR * weight)
    return weights


def words_of(text: str) -> Iterator[str]:
    """Yields the runs of letters, marks and digits, and each sign, such as ? or an emoji.

    In a script without spaces, each character counts as a word.
    """
    folded = unicodedata.normalize("NFKC", text).casefold()
    for kind, run in groupby(folded.translate(INVISIBLE), _kind):
        if kind == "joined":
            yield "".join(run)
        elif kind == "single":
            yield from run


def _kind(character: str) -> str:
    # To `re`, a mark is no part of a word, which would break Devanagari at every vowel.
    category = unicodedata.category(character)[0]
    if category in "LMN" and not UNSPACED.match(character):
        return "joined"
    return "gap" if category in "ZC" else "single"
