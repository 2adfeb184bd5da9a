"""What a site's covariates change in its model's outputs, and the file that keeps it."""

import copy
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedkin.core.state import Values, under
from fedkin.core.text import some
from fedkin.data.readers.covariates import from_values
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.tables.columns import Columns
from fedkin.errors import InputError
from fedkin.store.values import read_values, write_values
from fedkin.tasks.number import ANSWERS, restored

COVARIATES = "covariates.safetensors"


class Correction(nn.Module):
    """Takes a model's outputs and the features of the `columns`, and gives corrected outputs.

    Its tensors are those of a `Fit`. For classes, ``is_own`` marks those that the site's labels
    tell about. For a number, it has the arguments of `restored`.
    """

    kept: Tensor
    effects: Tensor
    shift: Tensor
    is_own: Tensor
    reach: Tensor
    scale: Tensor
    is_never_negative: Tensor

    def __init__(self, columns: Columns, **tensors: Tensor) -> None:
        super().__init__()
        self.columns = columns
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def forward(self, outputs: Tensor, features: Tensor) -> Tensor:
        given = outputs.to(self.kept)
        scores = in_scale(given, self.scale) if hasattr(self, "scale") else given
        moved = self.kept * scores + features.to(given) @ self.effects + self.shift
        if hasattr(self, "scale"):
            moved = restored(moved, self.reach, self.scale, self.is_never_negative)
        elif hasattr(self, "is_own"):  # those classes only share their probability out anew
            before, after = (
                each.masked_fill(~self.is_own, -math.inf).logsumexp(1, keepdim=True)
                for each in (scores, moved)
            )
            moved = torch.where(self.is_own, moved - after + before, scores)
        return moved.to(outputs)


class WithCovariates(nn.Module):
    """A site's whole model. Its covariates are a DataFrame, or a dict with a list for each."""

    def __init__(self, model: nn.Module, correction: Correction, settings: ReadOptions) -> None:
        super().__init__()
        self.model = model
        self.correction = copy.deepcopy(correction).float()  # not every GPU has float64
        self._settings = settings

    def forward(self, inputs: Tensor, covariates: Any = None) -> Tensor:
        columns = self.correction.columns
        if covariates is None:
            raise InputError(
                f"This model also reads {some(columns.names)}. Pass them after the inputs, as a "
                "DataFrame or as a dict with a list for each."
            )
        features = from_values(covariates, columns, self._settings)
        if len(features) != len(inputs):
            raise InputError(f"There are {len(inputs)} inputs, but covariates of {len(features)}.")
        return self.correction(self.model(inputs), features)


def in_scale(outputs: Tensor, scale: Tensor) -> Tensor:
    """Returns the values among a number's outputs, as the scores that `restored` takes."""
    rest = outputs[:, 4:5] if outputs.shape[1] == len(ANSWERS["value"]) else 0
    return (outputs[:, :1] - scale[0] + rest - scale[1]) / scale[2]


def write_corrections(folder: Path, by_site: Mapping[str, Correction]) -> None:
    values: Values = {"sites": list(by_site)}
    for number, own in enumerate(by_site.values()):
        stored = own.state_dict() | {"columns": own.columns.columns}
        values |= {f"{number}/{name}": value for name, value in stored.items()}
    write_values(folder / COVARIATES, values)


def read_corrections(folder: Path) -> dict[str, Correction]:
    """Reads what `write_corrections` stored. A site that uses no covariate has no entry."""
    values = read_values(folder / COVARIATES)
    stored = {site: under(f"{at}/", values) for at, site in enumerate(values["sites"])}
    return {site: Correction(Columns(own.pop("columns")), **own) for site, own in stored.items()}
