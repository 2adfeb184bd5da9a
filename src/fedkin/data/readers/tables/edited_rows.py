"""Knowing a table's row again once one of its cells has been edited.

A row's *signature* has a digest for each column. A wide table's columns share a few digests.
"""

import hashlib
from collections.abc import Callable, Collection, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

MOST_PARTS = 16
FEWEST_ROWS = 30
"""Among fewer rows, some columns may tell all apart by luck."""
Signatures = NDArray[np.uint64]


def signatures(columns: Sequence[pa.Array], spelt: Callable[[str], str]) -> Signatures:
    """Returns one row of digests for each row of cells, which count as they are ``spelt``."""
    found = np.zeros((len(columns[0]), min(len(columns), MOST_PARTS)), dtype="<u8")
    for at, column in enumerate(columns):
        coded = column.dictionary_encode()
        cells = (f"{at}/{spelt(cell)}".encode() for cell in coded.dictionary.to_pylist())
        digests = b"".join(hashlib.sha256(cell).digest()[:8] for cell in cells)
        found[:, at % MOST_PARTS] += np.frombuffer(digests, "<u8")[coded.indices.to_numpy()]
    return found


def edited_rows(
    wanted: Collection[str],
    columns: Sequence[pa.Array],
    spelt: Callable[[str], str],
    text: int | None,
) -> dict[str, int]:
    """Finds the one row that has all of a signature, in hexadecimal, but for a single column.

    The other columns must tell all rows apart, or a deleted row could pass for one that is like it.

    Args:
        text: The column of texts, if any. An edited text is another example.
    """
    today = signatures(columns, spelt)
    wanted = [own for own in wanted if len(own) == 2 * today[0].nbytes]
    earlier = np.frombuffer(bytes.fromhex("".join(wanted)), "<u8").reshape(-1, today.shape[1])
    # Rows are often numbered anew, so such a number proves nothing.
    numbering = {at % MOST_PARTS for at, own in enumerate(columns) if _numbers_the_rows(own)}
    parts = set(range(today.shape[1])) - numbering
    distinct = len(np.unique(today[:, sorted(parts)].sum(1)))
    candidates: dict[str, set[int]] = {own: set() for own in wanted}
    for edited in range(today.shape[1]) if distinct >= FEWEST_ROWS else ():
        others = sorted(parts - {edited})
        rest = today[:, others].sum(1)
        if (text is None or edited != text % MOST_PARTS) and len(np.unique(rest)) == distinct:
            order, sought = rest.argsort(), earlier[:, others].sum(1)
            ends = (rest[order].searchsorted(sought, side) for side in ("left", "right"))
            for own, start, stop in zip(wanted, *ends, strict=True):
                candidates[own].update(order[start:stop].tolist())
    return {own: rows.pop() for own, rows in candidates.items() if len(rows) == 1}


def _numbers_the_rows(column: pa.Array) -> bool:
    try:
        numbers = np.sort(column.cast(pa.int64()).to_numpy())
    except pa.ArrowInvalid:
        return False
    return bool((np.diff(numbers) == 1).all())
