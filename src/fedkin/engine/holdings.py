"""The data that sites can reach in one stage."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedkin.data import Federation
from fedkin.data.dataset import Rows

POOL = "all sites"


@dataclass(frozen=True)
class Holdings:
    """A store of examples, and each site's rows in it. Without labels, only training rows."""

    names: list[str]
    inputs: Tensor
    labels: Tensor | None
    train: list[Rows]
    held_out: dict[str, list[Rows]]
    public: Tensor | None = None

    @classmethod
    def of(cls, federation: Federation, labeled: bool) -> "Holdings":
        sites = federation.sites
        if not labeled:
            train = [site.train for site in sites]
            return cls(federation.names, federation.inputs, None, train, {}, federation.public)
        held_out = {"validation": [s.validation for s in sites], "test": [s.test for s in sites]}
        train = [site.labeled for site in sites]
        return cls(federation.names, federation.inputs, federation.labels, train, held_out)

    def pooled(self) -> "Holdings":
        """Moves all training data to one extra site. The others keep their held-out data."""
        nothing = self.train[0][:0]
        return replace(
            self,
            names=[*self.names, POOL],
            train=[*[nothing] * len(self.names), np.concatenate(self.train)],
            held_out={part: [*rows, nothing] for part, rows in self.held_out.items()},
        )

    def to(self, device: torch.device, dtype: torch.dtype) -> "Holdings":
        """Resident on the device. Images stay uint8."""

        def move(tensor: Tensor) -> Tensor:
            return tensor.to(device, dtype if tensor.is_floating_point() else tensor.dtype)

        return replace(
            self,
            inputs=move(self.inputs),
            labels=None if self.labels is None else move(self.labels),
            public=None if self.public is None else move(self.public),
        )
