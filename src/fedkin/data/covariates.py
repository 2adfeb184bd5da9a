"""The columns that a site uses beside its images or texts, as features."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedkin.data.findings import Finding
from fedkin.data.readers.tables.columns import Columns


@dataclass(frozen=True, eq=False)
class Covariates:
    """One site's covariates, encoded by its own training rows. No site function reads them."""

    columns: Columns
    """There are none at a site that has no value in any."""
    features: Tensor
    rows: NDArray[np.int64]
    """The example that each row of the features belongs to."""
    notes: list[str]
    findings: list[Finding]

    def at(self, rows: NDArray[np.int64]) -> Tensor:
        order = self.rows.argsort()
        return self.features[torch.from_numpy(order[self.rows[order].searchsorted(rows)])]
