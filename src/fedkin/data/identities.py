"""Names for records that follow from their content.

A privacy bound needs one replaced record to leave the fate of every other as it was. A position
cannot give that, since one record can shift all the rest.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedkin.core.text_rows import are_texts, as_texts, digest_of, recurs_by_chance
from fedkin.data.readers.tables.grid import Rows
from fedkin.data.readers.tables.table import Table

ROWS_AT_ONCE, IMAGES_AT_ONCE = 256, 32


def content_digests(store: Tensor | Table, rows: Rows) -> list[bytes]:
    """Returns a digest of each row's values."""
    if isinstance(store, Table) and store.texts is not None:
        return list(map(digest_of, store.texts.take(rows).to_pylist()))
    if isinstance(store, Tensor) and are_texts(store.shape[1:]):
        return [digest_of(as_texts(store[row][None])[0]) for row in rows]
    if isinstance(store, Table):
        store, rows = torch.from_numpy(_as_words(store, rows)), np.arange(len(rows))
    digests, at_once = [], ROWS_AT_ONCE if store.ndim < 4 else IMAGES_AT_ONCE
    for start in range(0, len(rows), at_once):
        chunk = torch.from_numpy(rows[start : start + at_once]).to(store.device)
        digests += [_digest(row.tobytes()) for row in store[chunk].cpu().numpy()]
    return digests


def copy_names(store: Tensor, rows: Rows) -> list[bytes | None]:
    """Returns equal names for copies, and None for an example that others equal by chance."""
    names: list[bytes | None] = [*content_digests(store, rows)]
    for at, row in enumerate(rows if are_texts(store.shape[1:]) else ()):
        if recurs_by_chance(as_texts(store[row][None])[0]):
            names[at] = None
    return names


def told_apart(contents: Iterable[bytes]) -> list[bytes]:
    """Numbers the copies of each content. Copies can stand in for each other, so order is moot."""
    seen: Counter[bytes] = Counter()
    names = []
    for content in contents:
        names.append(_digest(b"%d/%b" % (seen[content], content)))
        seen[content] += 1
    return names


def unit_names(contents: Sequence[bytes], units: Rows) -> list[bytes]:
    """Names each unit, numbered from 0, after the contents of all its records."""
    members = defaultdict(list)
    for content, unit in zip(contents, units.tolist(), strict=True):
        members[unit].append(content)
    return told_apart(b"".join(sorted(members[unit])) for unit in range(len(members)))


def _as_words(table: Table, rows: Rows) -> NDArray[np.int64]:
    """One word for each cell, which is the same however the table was saved."""
    words = np.zeros((len(rows), len(table.cells)), dtype=np.int64)
    for column, key in enumerate(sorted(table.cells)):
        cells = table.cells[key]
        numbers = cells.numbers[rows]
        is_number = np.isfinite(numbers)
        words[is_number, column] = numbers[is_number].view(np.int64)
        names, codes = cells.categories(rows[~is_number])
        hashed = b"".join(_digest(name.encode())[:8] for name in (*names, ""))
        words[~is_number, column] = np.frombuffer(hashed, "<i8")[codes]
    return words


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:16]
