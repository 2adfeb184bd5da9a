"""Running each site's models on the examples that they did not train on."""

import copy
from collections import ChainMap, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from fedkin.core import PerSite, Weights
from fedkin.core.calls import copy_for
from fedkin.core.state import Values
from fedkin.data.dataset import Rows
from fedkin.metrics.base import Metrics
from fedkin.models.patches import PATCHES, PatchHead
from fedkin.models.trained import Trained
from fedkin.scoring.sums import Predictions, SitePredictions, Source, metrics_of
from fedkin.site.runtime import SiteRuntime
from fedkin.tasks import TASKS

ON_CURVES = ("accuracy", "balanced_accuracy", "auc", "log_loss")


class Made(NamedTuple):
    """Some predictions, and their examples' rows in the federation."""

    predictions: Predictions
    rows: Rows


ByModel = dict[str, Made]


class Collected:
    """This gathers the predictions of the first ``sites`` sites, as each set of models ends."""

    def __init__(self, metrics: Metrics, sites: int) -> None:
        self._metrics = metrics
        self._parts: list[dict[tuple[str, Source], list[Made]]] = [
            defaultdict(list) for _ in range(sites)
        ]

    def add(self, source: Source, by_site: Sequence[ByModel]) -> None:
        for parts, by_model in zip(self._parts, by_site, strict=False):
            for model, made in by_model.items():
                parts[model, source].append(made)

    def repeat(self, model: str, as_model: str) -> None:
        for parts in self._parts:
            parts |= {(as_model, at[1]): own for at, own in parts.items() if at[0] == model}

    def by_site(self) -> list[SitePredictions]:
        return list(map(self._joined, self._parts))

    def _joined(self, parts: Mapping[tuple[str, Source], list[Made]]) -> SitePredictions:
        made, rows = {}, {}
        for at, own in parts.items():
            made[at] = Predictions.joined(self._metrics, (each.predictions for each in own))
            rows[at] = np.concatenate([each.rows for each in own])
        return SitePredictions(self._metrics, made, rows=rows)


def on_held_out(runtime: SiteRuntime, models: Mapping[str, Trained], part: str) -> list[ByModel]:
    """Returns what each site's models give on its "test" or "validation" examples."""

    def predicted(site: int) -> ByModel:
        weights = {name: each.weights_of(site) for name, each in models.items()}
        by_model = _predicted(runtime, site, runtime.stage.rounds, weights, part)
        own = runtime.loader.data.in_federation(rows[site])
        return {name: Made(each, own) for name, each in by_model.items()}

    rows = runtime.loader.data.held_out[part]
    return _at_each_site(runtime, lambda site: predicted(site) if len(rows[site]) else {})


def _predicted(
    runtime: SiteRuntime, site: int, round: int, weights: Mapping[str, Weights], part: str
) -> dict[str, Predictions]:
    own, data = runtime.batch_of([site], round, scoring=True), runtime.loader.data
    heads = {name: _patch_head(runtime, w) for name, w in weights.items() if data.patches}
    targets, outputs = [], []
    for batch in own.held_out(part):
        labels = batch.labels[0]
        # A federation that was made by hand may test an example without a label.
        is_missing = (labels < 0) & (not labels.is_floating_point())
        targets.append(labels.masked_fill(is_missing, runtime.stage.inputs.classes))
        each = {name: own.forward(w, batch.inputs, training=False) for name, w in weights.items()}
        for name, head in heads.items():
            each[name] = head.outputs(batch.patches[0], each[name][0])[None]
        outputs.append(list(each.values()))
    by_model = zip(weights, zip(*outputs, strict=True), strict=False)
    truth = torch.cat(targets), data.units_of(data.held_out[part][site])
    return {name: Predictions.of(torch.cat(each, 1)[0], *truth) for name, each in by_model}


def _patch_head(runtime: SiteRuntime, weights: Weights) -> PatchHead:
    head = copy.deepcopy(runtime.network.module.get_submodule(PATCHES))
    weights.inside(PATCHES).load_into(head)
    assert isinstance(head, PatchHead)
    return head.requires_grad_(False)


def out_of_fold(
    runtime: SiteRuntime, handout: Weights | PerSite, models: Sequence[str] = ("own", "alone")
) -> list[ByModel]:
    """Returns the outputs that a method's own cross-validation gave on the training examples."""

    def predicted(site: int) -> ByModel:
        own = runtime.batch_of([site], runtime.stage.rounds)
        outputs = own.can_train and runtime.stage.method.out_of_fold(own, copy_for([site], handout))
        if not outputs:
            return {}
        outputs = {name: outputs[name] for name in models}
        targets = torch.cat([batch.labels[0] for batch in own.records()])
        is_given = ~torch.stack([each.isnan().any(1) for each in outputs.values()]).any(0)
        data = runtime.loader.data
        rows = data.train[site][is_given.cpu().numpy()]
        truth = targets.cpu()[is_given.cpu()], data.units_of(rows)
        return {
            name: Made(Predictions.of(each[is_given], *truth), data.in_federation(rows))
            for name, each in outputs.items()
        }

    return _at_each_site(runtime, predicted)


def _at_each_site(runtime: SiteRuntime, work: Callable[[int], ByModel]) -> list[ByModel]:
    """Returns what ``work`` gives for each site, in whichever process runs it."""
    own: Values = {}
    for site in runtime.private.rows:
        by_model = work(site)
        own[str(site)] = list(by_model)
        for name, (predictions, rows) in by_model.items():
            own[f"{site}/{name}/rows"] = torch.from_numpy(rows)
            own |= {f"{site}/{name}/{key}": each for key, each in predictions._asdict().items()}
    found = ChainMap(*runtime.processes.exchange(own, torch.device("cpu")))

    def made(at: str) -> Made:
        predictions = Predictions(*(found[f"{at}/{key}"] for key in Predictions._fields))
        return Made(predictions, found[f"{at}/rows"].numpy())

    return [
        {name: made(f"{site}/{name}") for name in found[str(site)]}
        for site in range(len(runtime.names))
    ]


def curve_point(runtime: SiteRuntime, handout: Weights | PerSite, round: int) -> Values:
    """The pooled scores of the models that the sites would have if training ended now.

    No temperature is known yet, so the probabilities are not calibrated.
    """
    inputs = runtime.stage.inputs
    if not TASKS[inputs.task].has_classes:
        return {}
    metrics, held_out = metrics_of(inputs), runtime.loader.data.held_out
    made: dict[str, list[Predictions]] = {"test": [], "validation": []}
    for site in runtime.private.rows:
        parts = [part for part in made if len(held_out[part][site])]
        models = {"own": runtime.personal(site, handout, round)} if parts else {}
        for part in parts:
            made[part].append(_predicted(runtime, site, round, models, part)["own"])

    def pooled(part: str) -> Values:
        own = Predictions.joined(metrics, made[part])._asdict()
        everywhere = runtime.processes.exchange(own, torch.device("cpu"))
        joined = Predictions.joined(metrics, (Predictions(**each) for each in everywhere))
        return metrics.summary(joined.sums(metrics))

    test, validation = map(pooled, made)
    scores = {name: test[name] for name in ON_CURVES}
    return scores | {"validation_accuracy": validation["accuracy"]}
