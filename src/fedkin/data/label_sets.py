"""Examples with several labels: their names, their principal ones, and the agreed order."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from fedkin.core.text import some
from fedkin.data.names import name_key, spellings, tidy, value_key
from fedkin.errors import InputError
from fedkin.tasks.labels import JOINER, NO_LABELS, label_names

Floats = NDArray[np.float64]
Rows = NDArray[np.int64]

MOST_LABELS = 200
NONE_APPLIES = frozenset(
    {NO_LABELS, "none", "nothing", "no label", "no labels", "no finding", "no findings"}
)


def label_sets(cells: Sequence[str]) -> tuple[list[str], list[list[int]]]:
    """Returns the labels that some cells name, and each cell's among them.

    >>> label_sets(["Mass | edema", "mass", "No Finding"])
    (['edema', 'mass'], [[1, 0], [1], []])
    """
    named = [[tidy(part) for part in cell.split(JOINER)] for cell in cells]
    named = [[n for n in own if n and name_key(n) not in NONE_APPLIES] for own in named]
    found = spellings(Counter(name for own in named for name in own), value_key)
    names, places = [own[0] for own in found.values()], {key: at for at, key in enumerate(found)}
    for name in names:
        parts = {value_key(part) for part in re.split("[;,]", name)}
        if len(parts) > 1 and (parts <= found.keys() or name.startswith("[")):
            raise InputError(
                f"The label '{name[:100]}' looks like several. Join labels by {JOINER} alone, or "
                "give this one another name in data.recode."
            )
    refuse_too_many_labels(names)
    return names, [[places[value_key(name)] for name in own] for own in named]


def refuse_too_many_labels(names: Sequence[str]) -> None:
    if len(names) > MOST_LABELS:
        raise InputError(
            f"There are {len(names):,} labels, and the limit is {MOST_LABELS}. Check that a cell's "
            f"labels are joined by {JOINER}, or keep the commonest."
        )


def require_label_names(names: Sequence[str]) -> None:
    """Refuses names, as of columns, that an answer could not join and be read back."""
    refuse_too_many_labels(names)
    if bad := [n for n in names if JOINER in n or not tidy(n) or name_key(n) in NONE_APPLIES]:
        raise InputError(
            f"{some(bad)} cannot name a label. {JOINER} joins labels, and a word such as 'none' "
            "says that none applies. Leave it out, or give it another name."
        )
    if twice := [key for key, count in Counter(map(value_key, names)).items() if count > 1]:
        raise InputError(f"The label {some(twice)} is listed twice.")


def principals(
    targets: Floats, classes: Sequence[str], contents: Callable[[Rows], list[bytes]]
) -> Rows:
    """Returns each example's class: one of its labels, or 0 for none.

    Of several, it is the one whose name has the least hash with the example's content. So it owes
    nothing to any other record, and copies at two sites have the same.
    """
    applies = np.pad(targets == 1, ((0, 0), (1, 0)))
    chosen, several = applies.argmax(1), np.flatnonzero(applies.sum(1) > 1)
    keys = [value_key(name).encode() for name in classes]
    for row, content in zip(several, contents(several) if len(several) else (), strict=True):
        own = np.flatnonzero(applies[row])
        chosen[row] = min((hashlib.sha256(content + keys[at]).digest(), at) for at in own)[1]
    return chosen


def in_order_of(agreed: Sequence[str], targets: Floats, classes: Sequence[str]) -> Floats:
    """Returns the targets of the agreed labels. One that ``classes`` lack is unknown."""
    own = {value_key(name): at for at, name in enumerate(label_names(classes))}
    padded = np.pad(targets, ((0, 0), (0, 1)), constant_values=np.nan)
    return padded[:, [own.get(value_key(name), -1) for name in label_names(agreed)]]
