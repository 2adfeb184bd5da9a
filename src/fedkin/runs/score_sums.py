"""From a site's predictions to the sums that it releases, and from any total of them to scores."""

from functools import lru_cache

import torch
from torch import Tensor

from fedkin.core import Inputs
from fedkin.core.state import Values, under
from fedkin.metrics.base import Metrics, Sums
from fedkin.runs.predictions import SitePredictions
from fedkin.tasks import TASKS

BASELINES = ("alone", "isolated")


def metrics_of(inputs: Inputs) -> Metrics:
    return TASKS[inputs.task].metrics(inputs.class_names)


def own_sums(site: SitePredictions) -> Sums:
    """Returns the few sums that give one site's row of scores."""
    metrics, source = site.metrics, site.scored_on
    own = site.calibrated(source)
    alone = site.raw("alone", source)
    sums = _prefixed("own", metrics.sums(*own))
    for baseline in BASELINES:
        sums |= _prefixed(baseline, metrics.sums(*site.raw(baseline, source)))
    tested = torch.tensor(len(own.targets)).double()
    return sums | {
        "gaps": metrics.gaps(own.outputs, alone.outputs, own.targets),
        "tested": tested,
        "cross_validated": tested * (source == "folds"),
    }


def all_sums(site: SitePredictions) -> Sums:
    """Returns a site's part of the total, from which the scores of all sites together follow."""
    metrics = site.metrics
    return {
        **own_sums(site),
        **_prefixed("own", metrics.details(*site.calibrated(site.scored_on))),
        **_prefixed("validation", metrics.sums(*site.calibrated("validation"))),
        **_prefixed("validation_alone", metrics.sums(*site.raw("alone", "validation"))),
        **_prefixed("checks", site.checks),
    }


@lru_cache(maxsize=4)
def no_sums(inputs: Inputs) -> Sums:
    """Returns `all_sums` of no examples, which have the names and shapes of any."""
    lengths = {"columns": len(inputs.columns) + 1, "copies": 2, "lone": 1}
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
    return metrics.are_possible_gaps(sums["gaps"], under("own/", sums)) and all(
        metrics.are_possible(under(f"{model}/", sums)) for model in models
    )


def scores_of(metrics: Metrics, sums: Sums) -> Values:
    """Returns the entries that one site's row has, as have all sites together."""
    own = under("own/", sums)
    scores = metrics.summary(own)
    for baseline in BASELINES:
        scores |= metrics.as_baseline(baseline, metrics.summary(under(f"{baseline}/", sums)))
    counts = {"test": int(sums["tested"]), "cross_validated": int(sums["cross_validated"])}
    return scores | metrics.gain(sums["gaps"], own) | counts


def _prefixed(prefix: str, sums: Sums) -> Sums:
    return {f"{prefix}/{name}": tensor for name, tensor in sums.items()}
