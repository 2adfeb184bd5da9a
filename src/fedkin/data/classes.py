"""One list of classes from the names that sites, or files, give them."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from fedkin.core.releases import unnamed
from fedkin.core.text import some
from fedkin.data.dataset import UNLABELED, Rows, refuse_too_many_classes
from fedkin.data.names import spellings, word_code
from fedkin.data.readers.decoder import DEFAULT_DECODER, Decoder
from fedkin.errors import InputError

MOST_FRACTIONS = 50
BUCKETS = 1 << 14
"""Under noise, classes are counted by a hash of their names with this many values."""


def agree_on_classes(
    counts: Sequence[Mapping[str, int]],
    known: Sequence[str] = (),
    decoder: Decoder = DEFAULT_DECODER,
) -> tuple[tuple[str, ...], list[str]]:
    """Returns the classes, after any ``known`` ones, and notes, from each site's spellings."""
    total: Counter[str] = Counter()
    for at_site in counts:
        total.update(at_site)
    found = spellings(total, decoder.label_key)
    refuse_too_many_classes(len(found))
    if len(fractions := [k for k in found if re.fullmatch(r"-?\d*[.,]\d+", k)]) > MOST_FRACTIONS:
        raise InputError(
            f"The labels look like measurements ({some(fractions, 3)}), and not like classes. "
            'Set data.task = "number", or name another column in data.label.'
        )
    notes = [f"{some(own)} are one class." for own in found.values() if len(own) > 1]
    alike = defaultdict(list)
    for key, own in found.items():
        alike[re.sub(r"[\s.,;:_*'\"]|(?<=\w)-(?=\w)", "", key)].append(own[0])
    notes += [
        f"{some(own)} are separate classes. If they are one, spell them alike."
        for own in alike.values()
        if len(own) > 1
    ]
    taken = set(map(decoder.label_key, known))
    return (*known, *(own[0] for key, own in found.items() if key not in taken)), notes


def class_indices(
    labels: Sequence[str | None], classes: Sequence[str], decoder: Decoder = DEFAULT_DECODER
) -> Rows:
    """Numbers the labels. Those that are not among the classes get indices after the last."""
    key = decoder.label_key
    index = {key(name): number for number, name in enumerate(classes)}
    # A data set that numbers its classes may have two whose names differ only in spelling.
    numbers: dict[str | None, int] = {name: number for number, name in enumerate(classes)}
    numbers[None] = UNLABELED
    unknown: dict[str, int] = {}
    for label in sorted(map(str, set(labels) - numbers.keys())):
        known = index.get(key(label))
        if known is None:
            known = unknown.setdefault(key(label), len(classes) + len(unknown))
        numbers[label] = known
    return np.fromiter(map(numbers.__getitem__, labels), np.int64, len(labels))


def spelling_counts(labels: Sequence[str | None]) -> dict[str, int]:
    counts = Counter(labels).items()
    return dict(sorted((label, count) for label, count in counts if label is not None))


def bucket_of(key: str) -> int:
    return word_code(key) % BUCKETS


def positions_among(
    common: Sequence[str], classes: Sequence[str], decoder: Decoder = DEFAULT_DECODER
) -> tuple[int, ...]:
    """Returns each class's place among the common ones, or -1. It depends on no other class."""
    places = {decoder.label_key(name): at for at, name in reversed(list(enumerate(common)))}
    keys = map(decoder.label_key, classes)
    return tuple(places.get(key, places.get(unnamed(bucket_of(key)), -1)) for key in keys)
