"""The grids of patches of a site's images, of which only a bounded number are ever kept."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from fedkin.data.dataset import Rows
from fedkin.models.patches import Span
from fedkin.runs.features import Features
from fedkin.runs.progress import FEW_IMAGES, counting

MOST_KEPT = 320 << 20  # bytes
AT_ONCE = 16


@dataclass(frozen=True)
class Patches:
    """Gives images' grids, in half precision, whether they were kept or are computed again.

    An image's grid is many times its pooled features. So none goes to disk, and memory holds
    only the first that are asked for.
    """

    features: Features
    images: Tensor
    spans: Sequence[Span]
    shape: tuple[int, ...]
    """That of one grid."""
    places: Rows | None = None
    """The image behind each row, if the stage has numbered its rows anew."""
    _kept: dict[int, Tensor] = field(default_factory=dict)

    def among(self, used: Rows) -> "Patches":
        return replace(self, places=self._images_of(used))

    def keep(self, rows: Rows) -> None:
        """Embeds as many as there is room for. Their pooled features are then in the cache."""
        missing = self._missing(rows)[: self._room]
        with counting(self.features.title, len(missing), "images") as advance:
            for start in range(0, len(missing), AT_ONCE):
                advance(len(self._computed(missing[start : start + AT_ONCE])))

    def forget(self) -> None:
        self._kept.clear()

    def of(self, rows: Rows) -> Tensor:
        """Returns [rows, *shape], on the CPU."""
        grids = self._kept | self._computed(self._missing(rows))
        found = [grids[image] for image in self._images_of(rows).tolist()]
        return torch.stack(found) if found else torch.zeros(0, *self.shape, dtype=torch.float16)

    @contextmanager
    def reading(self, rows: Rows) -> Iterator[Callable[[int], None]]:
        """Shows the progress of a pass over those rows, if it has many to embed."""
        title = self.features.title if len(self._missing(rows)) > FEW_IMAGES else None
        with counting(title, len(rows), "images") as advance:
            yield advance

    def _images_of(self, rows: Rows) -> Rows:
        return rows if self.places is None else self.places[rows]

    def _missing(self, rows: Rows) -> list[int]:
        images = dict.fromkeys(self._images_of(rows).tolist())
        return [image for image in images if image not in self._kept]

    @property
    def _room(self) -> int:
        return max(0, MOST_KEPT // (2 * int(np.prod(self.shape))) - len(self._kept))

    def _computed(self, images: list[int]) -> dict[int, Tensor]:
        if not images:
            return {}
        grids = self.features.with_grids(self.images, np.array(images), self.spans)[1]
        by_image = dict(zip(images, grids, strict=True))
        self._kept.update({image: by_image[image].clone() for image in images[: self._room]})
        return by_image
