"""From a site's held-out predictions to the sums that it releases, and from sums to scores."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from fedkin.core import Inputs
from fedkin.core.state import Values, under
from fedkin.data.dataset import Rows
from fedkin.metrics.base import Metrics, Sums
from fedkin.store.values import read_values, write_values
from fedkin.tasks import TASKS

Source = Literal["folds", "validation", "test"]
SOURCES: tuple[Source, ...] = ("folds", "validation", "test")
HELD_OUT = "held_out.safetensors"

BASELINES = {"alone": "", "isolated": "isolated_"}
"""Each with the start of the names under which results.json has the gain over it."""


class Predictions(NamedTuple):
    """These are one model's outputs and the true targets, as `Metrics` takes them."""

    outputs: Tensor
    targets: Tensor
    groups: Tensor
    """Equal numbers for examples that belong together."""

    @classmethod
    def of(cls, outputs: Tensor, targets: Tensor, groups: Tensor) -> "Predictions":
        """Takes tensors of any type and device. A model that overflowed still gets a score."""
        outputs = outputs.detach().cpu().double().nan_to_num(0, 1e30, -1e30)
        return cls(outputs, targets.cpu(), groups)

    @classmethod
    def joined(cls, metrics: Metrics, parts: Iterable["Predictions"]) -> "Predictions":
        nothing = *metrics.nothing(), torch.zeros(0).long()
        return cls(*map(torch.cat, zip(nothing, *parts, strict=True)))

    def sums(self, metrics: Metrics) -> Sums:
        return metrics.sums(self.outputs, self.targets)

    def dependence(self, metrics: Metrics, times: float = 1.0) -> Sums:
        """Returns the further sums that widen the intervals of the `sums`."""
        found = {name: times * each for name, each in metrics.dependence(*self).items()}
        return found | {"tested": torch.tensor(len(self.targets)).double()}

    def details(self, metrics: Metrics) -> Sums:
        return metrics.details(self.outputs, self.targets)


@dataclass(frozen=True)
class HeldOut:
    """These are a site's calibrated outputs on labeled examples that their model never saw."""

    outputs: Tensor
    labels: Tensor
    source: Source
    groups: Tensor | None = None
    """Equal numbers for examples that belong together, if any do."""
    offsets: Tensor | None = None
    """What the logits lack to give probabilities, if they weigh uneven classes alike."""
    ids: Tensor | None = None
    """Each one's `example_ids`, if the run read the site's files."""
    trained: Tensor | None = None
    """The ids of all examples whose labels the site's final model has seen."""


@dataclass(frozen=True)
class SitePredictions:
    """This is all that one site's scores follow from."""

    metrics: Metrics
    made: Mapping[tuple[str, Source], Predictions] = field(default_factory=dict)
    """By the model, which is "own", "alone" or "isolated", and by the examples."""
    checks: Sums = field(default_factory=dict)
    """What the search for a given-away answer found."""
    temperature: float = 1.0
    offsets: Tensor | None = None
    """As in `HeldOut`."""
    inflation: float = 1.0
    """The site's `fold_inflation`."""
    is_scored: bool = True
    """False if holding labels out takes too much from the model for a score to mean anything."""
    rows: Mapping[tuple[str, Source], Rows] = field(default_factory=dict)
    """Where the examples behind each of `made` are in the federation."""

    @property
    def scored_on(self) -> Source:
        """A test set is used as it is. Without one, the scores are cross-validated."""
        return "test" if len(self.raw("own", "test").targets) else "folds"

    def raw(self, model: str, source: Source) -> Predictions:
        return self.made.get((model, source)) or Predictions.joined(self.metrics, [])

    def calibrated(self, source: Source) -> Predictions:
        """Returns the predictions of the site's own model, as `predict` would make them."""
        own = self.raw("own", source)
        return (
            own._replace(outputs=own.outputs / self.temperature) if self.temperature != 1 else own
        )

    def scored(self, model: str) -> Predictions:
        """Returns the predictions from which a model's scores come."""
        if not self.is_scored:
            return Predictions.joined(self.metrics, [])
        return (
            self.calibrated(self.scored_on) if model == "own" else self.raw(model, self.scored_on)
        )

    def held_out(self, ids: Tensor | None, labeled: Rows) -> HeldOut | None:
        """Returns those to base a decision on. The test set comes last, as it is for scoring.

        Args:
            ids: By row of the federation.
            labeled: The rows whose labels the site trained on.
        """
        for source in SOURCES:
            outputs, targets, groups = self.calibrated(source)
            if len(targets):
                _, groups, sizes = groups.unique(return_inverse=True, return_counts=True)
                together = groups if sizes.max() > 1 else None
                named = () if ids is None else (ids[self.rows["own", source]], ids[labeled])
                return HeldOut(outputs.float(), targets, source, together, self.offsets, *named)
        return None


def fold_inflation(labels: int, features: int, folds: int) -> float:
    """Returns the variance of a cross-validated score, over that of as many new examples.

    Folds learn from each other's examples, so their errors are correlated. That fades once labels
    far outnumber features (Bates, Hastie and Tibshirani, 2023). Until then, this nears Nadeau and
    Bengio's (2003) correction.
    """
    return 1 + features / (features + labels) * folds / (folds - 1)


def write_held_out(folder: Path, by_site: Mapping[str, HeldOut]) -> None:
    values = {
        f"{number}/{name}": value
        for number, own in enumerate(by_site.values())
        for name, value in vars(own).items()
        if value is not None
    }
    write_values(folder / HELD_OUT, values | {"sites": list(by_site)})


def read_held_out(folder: Path) -> dict[str, HeldOut]:
    """Reads what `write_held_out` stored. A folder may have none, as a server's does not."""
    if not (folder / HELD_OUT).exists():
        return {}
    values = read_values(folder / HELD_OUT)
    return {site: HeldOut(**under(f"{at}/", values)) for at, site in enumerate(values["sites"])}


def metrics_of(inputs: Inputs) -> Metrics:
    return TASKS[inputs.task].metrics(inputs.class_names)


def own_sums(site: SitePredictions) -> Sums:
    """Returns the few sums that give one site's row of scores."""
    metrics, own = site.metrics.with_offsets(site.offsets), site.scored("own")
    sums: Sums = {}
    for model in ("own", *BASELINES):
        sums |= _prefixed(model, site.scored(model).sums(metrics))
    tested, is_folded = torch.tensor(len(own.targets)).double(), site.scored_on == "folds"
    for model in BASELINES:
        pair = own, site.scored(model)
        if len(own.targets) != len(pair[1].targets):  # as in a run without baselines
            pair = (Predictions.joined(metrics, []),) * 2
        sums[f"{model}_gaps"] = metrics.gaps(pair[0].outputs, pair[1].outputs, pair[0].targets)
        sums[f"{model}_pairs"] = torch.tensor(len(pair[0].targets)).double()
    return sums | {
        **_prefixed("own", own.dependence(metrics, site.inflation if is_folded else 1)),
        "tested": tested,
        "cross_validated": tested * is_folded,
    }


def all_sums(site: SitePredictions) -> Sums:
    """Returns a site's part of the total, from which the scores of all sites together follow."""
    metrics = site.metrics.with_offsets(site.offsets)
    return {
        **own_sums(site),
        **_prefixed("own", site.scored("own").details(metrics)),
        **_prefixed("validation", site.calibrated("validation").sums(metrics)),
        **_prefixed("validation_alone", site.raw("alone", "validation").sums(metrics)),
        **_prefixed("checks", site.checks),
    }


@lru_cache(maxsize=4)
def no_sums(inputs: Inputs) -> Sums:
    """Returns `all_sums` of no examples, which have the names and shapes of any."""
    lengths = {"columns": len(inputs.columns) + 1, "together": 2, "unscored": 1}
    checks = {name: torch.zeros(length, dtype=torch.float64) for name, length in lengths.items()}
    return all_sums(SitePredictions(metrics_of(inputs), checks=checks))


def flattened(sums: Sums) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in sums.values()])


def unflattened(vector: Tensor, like: Sums) -> Sums:
    pieces = vector.cpu().double().split([tensor.numel() for tensor in like.values()])
    return {name: piece.view_as(like[name]) for name, piece in zip(like, pieces, strict=True)}


def are_possible(metrics: Metrics, sums: Sums) -> bool:
    """Whether some examples could have given these sums. A faulty site may send any."""
    models = {name.partition("/")[0] for name in sums if "/" in name} - {"checks"}
    return all(
        metrics.are_possible_gaps(sums[f"{model}_gaps"], under("own/", sums)) for model in BASELINES
    ) and all(metrics.are_possible(under(f"{model}/", sums)) for model in models)


def scores_of(metrics: Metrics, sums: Sums) -> Values:
    """Returns the entries that one site's row has, as have all sites together."""
    own = under("own/", sums)
    scores = metrics.summary(own)
    for baseline, prefix in BASELINES.items():
        scores |= metrics.as_baseline(baseline, metrics.summary(under(f"{baseline}/", sums)))
        is_paired = scores[baseline] is not None and sums[f"{baseline}_pairs"] == sums["tested"]
        for name, interval in metrics.gain(sums[f"{baseline}_gaps"], own).items():
            scores[prefix + name] = interval if is_paired else None
    return scores | {"test": int(sums["tested"]), "cross_validated": int(sums["cross_validated"])}


def _prefixed(prefix: str, sums: Sums) -> Sums:
    return {f"{prefix}/{name}": tensor for name, tensor in sums.items()}
