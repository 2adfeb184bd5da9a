"""What a site's models give on examples that they did not train on. It stays at the site."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from fedkin.metrics.base import Metrics, Sums
from fedkin.store.values import read_values, write_values

Source = Literal["folds", "validation", "test"]
SOURCES: tuple[Source, ...] = ("folds", "validation", "test")
HELD_OUT = "held_out.safetensors"


class Predictions(NamedTuple):
    """These are one model's outputs and the true targets, as `Metrics` takes them."""

    outputs: Tensor
    targets: Tensor

    @classmethod
    def of(cls, outputs: Tensor, targets: Tensor) -> "Predictions":
        """Takes tensors of any type and device. A model that overflowed still gets a score."""
        return cls(outputs.detach().cpu().double().nan_to_num(0, 1e30, -1e30), targets.cpu())

    @classmethod
    def joined(cls, metrics: Metrics, parts: Iterable["Predictions"]) -> "Predictions":
        return cls(*map(torch.cat, zip(metrics.nothing(), *parts, strict=True)))


@dataclass(frozen=True)
class HeldOut:
    """These are a site's calibrated outputs on labeled examples that their model never saw."""

    outputs: Tensor
    labels: Tensor
    source: Source

    @property
    def probabilities(self) -> Tensor:
        return self.outputs.softmax(1)


@dataclass(frozen=True)
class SitePredictions:
    """This is all that one site's scores follow from."""

    metrics: Metrics
    made: Mapping[tuple[str, Source], Predictions] = field(default_factory=dict)
    """By the model, which is "own", "alone" or "isolated", and by the examples."""
    checks: Sums = field(default_factory=dict)
    """What the search for a given-away answer found."""
    temperature: float = 1.0

    @property
    def scored_on(self) -> Source:
        """A test set is used as it is. Without one, the scores are cross-validated."""
        return "test" if len(self.raw("own", "test").targets) else "folds"

    def raw(self, model: str, source: Source) -> Predictions:
        return self.made.get((model, source)) or Predictions(*self.metrics.nothing())

    def calibrated(self, source: Source) -> Predictions:
        """Returns the predictions of the site's own model, as `predict` would make them."""
        outputs, targets = self.raw("own", source)
        return Predictions(outputs / self.temperature, targets)

    def held_out(self) -> HeldOut | None:
        """Returns those to base a decision on. The test set comes last, as it is for scoring."""
        for source in SOURCES:
            outputs, targets = self.calibrated(source)
            if len(targets):
                return HeldOut(outputs.float(), targets, source)
        return None


def write_held_out(folder: Path, by_site: Mapping[str, HeldOut]) -> None:
    values = {
        f"{number}/{name}": value
        for number, own in enumerate(by_site.values())
        for name, value in vars(own).items()
    }
    write_values(folder / HELD_OUT, values | {"sites": list(by_site)})


def read_held_out(folder: Path) -> dict[str, HeldOut]:
    """Reads what `write_held_out` stored. A folder may have none, as a server's does not."""
    if not (folder / HELD_OUT).exists():
        return {}
    values = read_values(folder / HELD_OUT)
    return {
        site: HeldOut(*(values[f"{number}/{name}"] for name in ("outputs", "labels", "source")))
        for number, site in enumerate(values["sites"])
    }
