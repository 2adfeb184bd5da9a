"""A text's tokens, in as many windows as an encoder needs in order to read them all.

An export holds a copy of this file, so it imports only numpy.
"""

from itertools import takewhile
from operator import eq
from typing import Any

import numpy as np
from numpy.typing import NDArray


def windows_of(text: str, tokenizer: Any, longest: int, prompt: str) -> list[list[int]]:
    """Returns the text's windows, each with the special tokens and the prompt.

    A text that fits gets just the tokens that the encoder's own library gives it.

    Args:
        tokenizer: One of the library `tokenizers`, which neither pads nor truncates. From version
            1 on it tells no token's place in the text, and an export may run with that.
    """
    if not text:
        return []
    tokens = tokenizer.encode(prompt + text).ids
    if len(tokens) <= longest:
        return [tokens] if tokens else []
    own = _own_tokens(text, tokenizer, prompt)
    start = next(at for at in range(len(tokens)) if tokens[at : at + len(own)] == own)
    before, after = tokens[:start], tokens[start + len(own) :]
    room = max(1, longest - len(before) - len(after))
    return [[*before, *own[at : at + room], *after] for at in range(0, len(own), room)]


def _own_tokens(text: str, tokenizer: Any, prompt: str) -> list[int]:
    """Returns the tokens that follow the prompt's. The first may take in its last space."""
    of_prompt = tokenizer.encode(prompt, add_special_tokens=False).ids
    of_both = tokenizer.encode(prompt + text, add_special_tokens=False).ids
    return of_both[len(list(takewhile(bool, map(eq, of_prompt, of_both)))) :]


def padded(
    windows: list[list[int]], length: int, padding: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Returns the tokens, and a mask that is 1 where they are no padding: [windows, length]."""
    tokens = np.full((len(windows), length), padding, np.int64)
    mask = np.zeros_like(tokens)
    for at, window in enumerate(windows):
        tokens[at, : len(window)], mask[at, : len(window)] = window, 1
    return tokens, mask
