"""Refusing a site that is a copy of another.

Each of the two would be scored on examples that the shared model learnt from the other.
"""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from fedkin.data.readers.locations import named_as_copies
from fedkin.data.readers.records import Records
from fedkin.errors import InputError

FEWEST_SHARED, NEARLY_ALL = 20, 0.75
"""Rows of a few categories are equal by chance, but under half are then shared and distinct."""


def refuse_a_copy(sites: Mapping[str, Records]) -> None:
    for original, copy, shared in (*_named_as_such(sites), *_nearly_equal(sites)):
        raise InputError(
            f"The site '{copy}' is a copy of '{original}', with {shared:,} of the same examples, "
            "so the scores of both would be too good. Move it out of the sites' folder."
        )


def _named_as_such(sites: Mapping[str, Records]) -> Iterator[tuple[str, str, int]]:
    """An earlier copy may lack many examples, and have other labels."""
    for original, copy in named_as_copies(sites):
        shared = len(set(_contents(sites[original])) & set(_contents(sites[copy])))
        if shared > min(len(sites[original]), len(sites[copy])) / 2:
            yield original, copy, shared


def _nearly_equal(sites: Mapping[str, Records]) -> Iterator[tuple[str, str, int]]:
    """The labels count too, since several sites may have measured the same design."""
    if not sites:
        return
    names, hashes = list(sites), [_distinct_hashes(own) for own in sites.values()]
    site = np.repeat(np.arange(len(names)), [len(own) for own in hashes])
    _, first, same = np.unique(np.concatenate(hashes), return_index=True, return_inverse=True)
    pairs = np.column_stack([site[first[same]], site])  # where each was first seen, and where it is
    for pair, shared in Counter(map(tuple, pairs[pairs[:, 0] != site].tolist())).items():
        original, copy = (names[at] for at in pair)
        if shared >= max(FEWEST_SHARED, NEARLY_ALL * max(len(sites[original]), len(sites[copy]))):
            yield original, copy, shared


def _distinct_hashes(records: Records) -> NDArray[np.int64]:
    examples = zip(_contents(records), records.labels, strict=True)
    return np.unique(np.fromiter(map(hash, examples), np.int64))


def _contents(records: Records) -> list[bytes]:
    return records.contents(np.arange(len(records)))
