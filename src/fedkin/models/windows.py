"""A text's tokens, in as many windows as an encoder needs in order to read them all.

An export holds a copy of this file, so it imports only numpy.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def windows_of(text: str, tokenizer: Any, longest: int, prompt: str) -> list[list[int]]:
    """Returns the text's windows, each with the special tokens and the prompt.

    A text that fits gets just the tokens that the encoder's own library gives it.

    Args:
        tokenizer: One of the library `tokenizers`, which neither pads nor truncates.
    """
    if not text:
        return []
    encoding = tokenizer.encode(prompt + text)
    tokens = encoding.ids
    if len(tokens) <= longest:
        return [tokens] if tokens else []
    places = zip(encoding.sequence_ids, encoding.offsets, strict=True)
    own = [at for at, (part, (_, end)) in enumerate(places) if part == 0 and end > len(prompt)]
    before, after = tokens[: own[0]], tokens[own[-1] + 1 :]
    inner, room = tokens[own[0] : own[-1] + 1], max(1, longest - len(before) - len(after))
    return [[*before, *inner[at : at + room], *after] for at in range(0, len(inner), room)]


def padded(
    windows: list[list[int]], length: int, padding: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Returns the tokens, and a mask that is 1 where they are no padding: [windows, length]."""
    tokens = np.full((len(windows), length), padding, np.int64)
    mask = np.zeros_like(tokens)
    for at, window in enumerate(windows):
        tokens[at, : len(window)], mask[at, : len(window)] = window, 1
    return tokens, mask
