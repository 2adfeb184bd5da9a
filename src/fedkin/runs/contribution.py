"""contribution.safetensors: how a real site's labels entered the model that all sites share.

A site that fits its own model again starts from that shared one. Unless it knows which of its
labels are in there, it would count them twice, and score itself on what it has seen.
"""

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

    def write(self, folder: Path) -> None:
        stored = {
            "ids": torch.tensor(list(self.labels), dtype=torch.int64),
            "classes": [name for name, _ in self.labels.values()],
            "weights": torch.tensor([own for _, own in self.labels.values()], dtype=torch.float64),
        }
        write_values(folder / CONTRIBUTION, stored)

    @classmethod
    def read(cls, folder: Path) -> "Contribution | None":
        if not (folder / CONTRIBUTION).exists():
            return None
        stored = read_values(folder / CONTRIBUTION)
        each = zip(stored["classes"], stored["weights"].tolist(), strict=True)
        return cls(dict(zip(stored["ids"].tolist(), each, strict=True)))


def _classes(federation: Federation, rows: Rows) -> list[str]:
    names = [*map(value_key, federation.classes), ""]  # the last is that of an unlabeled one
    return [names[label] for label in federation.labels.numpy()[rows].tolist()]
