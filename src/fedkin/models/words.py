"""A text's words as a row of numbers, by the hashing trick (Weinberger et al., ICML 2009).

An export ships a copy of this file, so it imports only numpy and the standard library.
"""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from itertools import groupby, pairwise

import numpy as np
from numpy.typing import NDArray

WIDTH = 4096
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

    A word adds 1 + log(count), with a sign, to the column that its hash picks. No other text has a
    say in a row, so the weight of rare words is left to the heads.
    """
    rows = np.zeros((len(texts), WIDTH), np.float32)
    for row, text in zip(rows, texts, strict=True):
        for word, count in Counter(words_of(text)).items():
            digest = blake2b(word.encode(), digest_size=8).digest()
            column, is_negative = divmod(int.from_bytes(digest, "little"), 2)
            row[column % WIDTH] += (-1) ** is_negative * (1 + math.log(count))
        row /= np.linalg.norm(row) or 1
    return rows


def words_of(text: str) -> Iterator[str]:
    """Yields the runs of letters, marks and digits, and each sign, such as ? or an emoji.

    A run in a script without spaces gives its characters and their pairs.
    """
    for kind, run in groupby(unicodedata.normalize("NFKC", text).casefold(), _kind):
        characters = list(run)
        if kind == "spaced":
            yield "".join(characters)
        elif kind != "gap":
            yield from characters
        if kind == "unspaced":
            yield from map("".join, pairwise(characters))


def _kind(character: str) -> str:
    # To `re`, a mark is no part of a word, which would break Devanagari at every vowel.
    category = unicodedata.category(character)[0]
    if category in "LMN":
        return "unspaced" if UNSPACED.match(character) else "spaced"
    return "sign" if category in "PS" else "gap"
