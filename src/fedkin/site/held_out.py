"""Gathering what each site's scores follow from: its own model's outputs, and the baselines'."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from fedkin.core import Weights
from fedkin.core.calls import SCORING
from fedkin.data import Federation
from fedkin.data.splits.inherited import PLACES, example_ids
from fedkin.methods import Local, priors
from fedkin.models.adapted import base_of
from fedkin.models.trained import Standardize, Trained
from fedkin.runs import folds
from fedkin.runs.plan import RunPlan
from fedkin.scoring.sums import SitePredictions, Source, fold_inflation, metrics_of
from fedkin.site.baselines import Baselines, Thumbnail, private_runtime, scaled_by_each_site
from fedkin.site.leakage import can_be_cross_validated, column_errors
from fedkin.site.predictions import Collected, on_held_out, out_of_fold
from fedkin.site.stage_data import StageData

if TYPE_CHECKING:
    from fedkin.site.run import SiteRun


class HeldOutPredictions:
    """This runs the sites' models, once personalization and its folds have ended."""

    def __init__(self, run: "SiteRun") -> None:
        self._run, self._plan = run, run.plan
        self._metrics = metrics_of(run.plan.inputs)
        self._found = Collected(self._metrics, len(run.federation))
        source = f"{run.federation.digest()} {run.encoders_digest}"
        self._baselines = Baselines(run.plan, run.recorder, run.setup, source)
        is_told_to_skip = SCORING in run.setup and not run.setup[SCORING].get("baselines", True)
        self._has_baselines = run.plan.config.evaluate.baselines and not is_told_to_skip
        sites = run.federation.sites
        # A baseline's covariates are weighed on its own folds.
        self._baselines_need_folds = run.plan.has_covariates or folds.are_scored(
            [len(site.labeled) for site in sites], [len(site.test) for site in sites]
        )

    def by_site(self) -> list[SitePredictions]:
        self._federated()
        if self._has_baselines and (encoder := self._own_encoder()):
            self._isolated(encoder)
        else:
            self._found.repeat("alone", "isolated")
        data = StageData.of(self._run.federation, labeled=True)
        found = enumerate(self._found.by_site())
        return [self._with_checks(own, data, site) for site, own in found]

    def _federated(self) -> None:
        run, found = self._run, self._found
        runtime = run.runtime("personalize")
        models = {"own": run.models}
        if self._has_baselines:
            models["alone"] = self._alone("personalize")
        found.add("test", on_held_out(runtime, models, "test"))
        found.add("validation", on_held_out(runtime, models, "validation"))
        if self._plan.folds and runtime.stage.method.cross_validates_itself:
            found.add("folds", out_of_fold(runtime, run.handout("personalize"), list(models)))
        for stage in run.fold_stages:
            models = {"own": run.final_models(stage)}
            if self._has_baselines and self._baselines_need_folds:
                models["alone"] = self._alone(stage)
            found.add("folds", on_held_out(run.runtime(stage), models, "test"))

    def _alone(self, stage: str) -> Trained:
        runtime = self._run.runtime(stage)
        if isinstance(runtime.stage.method, Local):
            return self._run.final_models(stage)
        return self._baselines.trained(runtime, "alone")

    def _isolated(self, encoder: Trained) -> None:
        """Trains each site alone once more, on an encoder that owes nothing to the others."""
        run, runtime = self._run, self._plan.config.runtime
        encoder = encoder.to(runtime.find_device(), runtime.dtype)
        whole = _from_the_start(self._plan).personalization(encoder, train_encoder=False)
        labeled = run.labeled_data(encoder, whole)
        labeled = scaled_by_each_site(labeled)
        stages: list[tuple[str | None, Source]] = [(None, "test")]
        stages += [(name, "folds") for name in run.fold_stages if self._baselines_need_folds]
        for called, source in stages:
            stage = replace(whole, called=called)
            own = private_runtime(stage, run.in_stage(labeled, stage), Standardize.nothing())
            models = self._baselines.trained(own, "isolated")
            self._found.add(source, on_held_out(own, {"isolated": models}, "test"))
            if self._plan.folds and stage.method.cross_validates_itself:
                by_site = out_of_fold(own, models.first().weights, ["alone"])
                self._found.add("folds", [{"isolated": e["alone"]} if e else {} for e in by_site])

    def _own_encoder(self) -> Trained | None:
        """What a site has without the others, or None if that is what the run used."""
        plan, run = self._plan, self._run
        pretrain = plan.config.pretrain
        if run.encoders is None or run.runtime("personalize").stage.has_views:
            return None
        if not run.runtime("personalize").stage.method.reads_features:
            return None
        if base := base_of(run.encoders):
            return base
        reads_patches = run.runtime("personalize").stage.inputs.grid
        if reads_patches or (pretrain and isinstance(pretrain.method, Local)):
            return None
        if pretrain and plan.inputs.is_published:
            first = run.stage_plan("pretrain").network
            return Trained(first, Weights.of(first), run.scaling("pretrain")).encoders()
        is_learnt = pretrain or (plan.is_pretrained and not plan.inputs.is_published)
        return Thumbnail.encoder() if is_learnt else None

    def _with_checks(self, own: SitePredictions, data: StageData, site: int) -> SitePredictions:
        columns = column_errors(data, data.train[site], self._plan.inputs, self._metrics)
        held = own.raw("own", "folds")
        if own.scored_on == "folds" and len(held.targets):
            labels = held.targets if self._metrics.has_temperature else 0 * held.groups
            features = self._run.runtime("personalize").stage.inputs.features
            own = replace(
                own,
                is_scored=can_be_cross_validated(labels, held.groups, self._weighs_classes_alike),
                inflation=fold_inflation(len(data.train[site]), features, self._plan.folds),
            )
        checks = {
            "columns": columns,
            "together": self._run.together.counts[site],
            "unscored": columns.new_tensor([0 if own.is_scored else len(held.targets)]),
        }
        return replace(own, checks=checks, offsets=self._offsets(data, site))

    @property
    def _weighs_classes_alike(self) -> bool:
        return self._run.runtime("personalize").stage.method.weighs_classes_alike

    def _offsets(self, data: StageData, site: int) -> Tensor | None:
        if not self._weighs_classes_alike:
            return None
        assert data.labels is not None
        counts = data.labels[data.train[site]].cpu().bincount(minlength=self._plan.inputs.classes)
        return priors.offsets(counts)


def ids_by_row(federation: Federation) -> Tensor | None:
    """Returns the examples' `example_ids`, unless the sites are not as their files were read."""
    files, ids = federation.load_info.files, np.zeros(len(federation.labels), dtype=np.int64)
    if [rows.name for _, rows in files] != federation.names:
        return None
    for site, (records, rows) in zip(federation.sites, files, strict=True):
        own = example_ids(records)
        for place in PLACES:
            if len(getattr(site, place)) != len(getattr(rows, place)):
                return None
            ids[getattr(site, place)] = own[getattr(rows, place)]
    return torch.from_numpy(ids)


def _from_the_start(plan: RunPlan) -> RunPlan:
    """Returns the plan without what a late site takes from its run, except for the method."""
    if not (plan.late and plan.config.personalize):
        return plan
    personalize = plan.config.personalize.model_copy(update={"method": plan.late.method})
    return replace(plan, late=None, config=replace(plan.config, personalize=personalize))
