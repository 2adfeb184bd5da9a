"""contribution.safetensors: how each site's labels entered the model that all sites share.

A refit starts from that shared model, and so may a child run. Unless a site knows which of its
labels are in there, it counts them twice, and scores itself on what the model has seen.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from fedkin.data import Federation
from fedkin.data.dataset import Rows
from fedkin.data.names import value_key
from fedkin.store.values import read_values, write_values

CONTRIBUTION = "contribution.safetensors"


@dataclass(frozen=True)
class Contribution:
    labels: dict[int, tuple[str, float]]
    """By `example_ids`: the class that each had, and its weight in the shared model."""

    @classmethod
    def of(
        cls, federation: Federation, ids: Rows, rows: Rows, weights: NDArray[np.float64]
    ) -> "Contribution":
        """``ids`` are by row of the federation, and ``weights`` are those of the ``rows``."""
        each = zip(_classes(federation, rows), weights.tolist(), strict=True)
        return cls(dict(zip(ids[rows].tolist(), each, strict=True)))

    def weights(self, federation: Federation, ids: Rows, rows: Rows) -> NDArray[np.float64]:
        """A label that has been corrected since has none: its example is in another's total."""
        earlier = (self.labels.get(each, ("", 0.0)) for each in ids[rows].tolist())
        pairs = zip(earlier, _classes(federation, rows), strict=True)
        return np.array([weight * (was == now) for (was, weight), now in pairs], dtype=np.float64)

    def has(self, ids: Rows) -> NDArray[np.bool_]:
        return np.isin(ids, np.fromiter(self.labels, np.int64))


def write_contributions(folder: Path, by_site: Mapping[str, Contribution]) -> None:
    labels = [each for own in by_site.values() for each in own.labels.items()]
    classes = {name: code for code, name in enumerate({own[0]: 0 for _, own in labels})}
    stored = {
        "sites": list(by_site),
        "sizes": [len(own.labels) for own in by_site.values()],
        "classes": list(classes),
        "ids": torch.tensor([each for each, _ in labels], dtype=torch.int64),
        "codes": torch.tensor([classes[name] for _, (name, _) in labels], dtype=torch.int64),
        "weights": torch.tensor([weight for _, (_, weight) in labels], dtype=torch.float64),
    }
    write_values(folder / CONTRIBUTION, stored)


def read_contributions(folder: Path) -> dict[str, Contribution]:
    """By site. It is empty for a run that stored none."""
    if not (folder / CONTRIBUTION).exists():
        return {}
    stored = read_values(folder / CONTRIBUTION)
    classes = (stored["classes"][code] for code in stored["codes"].tolist())
    values = zip(classes, stored["weights"].tolist(), strict=True)
    labels = zip(stored["ids"].tolist(), values, strict=True)
    sizes = zip(stored["sites"], stored["sizes"], strict=True)
    return {site: Contribution(dict(itertools.islice(labels, size))) for site, size in sizes}


def _classes(federation: Federation, rows: Rows) -> list[str]:
    names = [*map(value_key, federation.classes), ""]  # the last is that of an unlabeled one
    return [names[label] for label in federation.labels.numpy()[rows].tolist()]
