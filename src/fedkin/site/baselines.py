"""The models that sites fit by themselves, to measure their federated ones against."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from fedkin.core import PerSite, Weights
from fedkin.core.calls import Call
from fedkin.core.state import Values, digest, pack
from fedkin.data.modalities import modality_for
from fedkin.methods import Local
from fedkin.models.trained import Standardize, Trained, trainable_weights
from fedkin.privacy.gate import Gate, Shapes, check_reply
from fedkin.runs.plan import RunPlan
from fedkin.runs.processes import from_everywhere, stacked
from fedkin.runs.recorder import Recorder
from fedkin.runs.stage_plan import StagePlan
from fedkin.site import predictions
from fedkin.site.runtime import SiteRuntime
from fedkin.site.stage_data import StageData


class TrainingAlone:
    """The rounds of `Local` that sites run by themselves. No server asks, and nothing leaves.

    Args:
        schedule: The rounds that each site takes part in, [sites, rounds]. They are those of the
            federated method, so that both do the same work.
    """

    def __init__(self, runtime: SiteRuntime, schedule: Tensor) -> None:
        self.runtime = runtime
        self.stage = runtime.stage
        self.round = 0
        self.train_seconds = 0.0
        self._schedule = schedule
        self._first = trainable_weights(runtime.network.module)

    def step(self) -> Values:
        """Runs the next round, and returns its mean loss."""
        started = time.perf_counter()
        runtime, method = self.runtime, self.stage.method
        assert isinstance(method, Local)
        self.round += 1
        drawn = self._schedule[:, self.round - 1].nonzero().flatten().tolist()
        members = [site for site in drawn if runtime.workloads[site][0]]
        call = Call("alone", self.round, method.train)
        parts = from_everywhere(runtime.run(call, members), runtime.processes, runtime.device)
        _, losses = stacked(parts, members)
        self.train_seconds += time.perf_counter() - started
        if not members:
            return {}
        check_reply(call, [runtime.names[site] for site in members], losses, runtime.gate.shapes)
        sizes = torch.tensor([len(runtime.loader.data.train[site]) for site in members])
        return {"loss": float((losses["loss"].cpu() * sizes).sum() / sizes.sum())}

    def curve_point(self) -> Values:
        return predictions.curve_point(self.runtime, self._first, self.round)

    def models(self) -> Trained:
        return self.runtime.personal_models(self._first, self.round)

    def snapshot(self) -> Values:
        progress = {"round": self.round, "train_seconds": self.train_seconds}
        return progress | self.runtime.snapshot()

    def restore(self, snapshot: Values) -> None:
        self.round = snapshot["round"]
        self.train_seconds = snapshot["train_seconds"]
        self.runtime.restore(snapshot)


@dataclass(frozen=True)
class Baselines:
    """This trains each site alone on what a stage reads. Nothing leaves."""

    plan: RunPlan
    recorder: Recorder
    setup: Mapping[str, Values]
    source: str
    """A digest of the sites' data and of their encoder."""

    def trained(self, runtime: SiteRuntime, title: str) -> Trained:
        """Returns each site's model. ``title`` names the training in the run folder."""
        stage, settings = runtime.stage, self.plan.config.personalize
        assert settings
        if stage.method.trains_alone:
            return _by_the_method(runtime)
        baseline = settings.model_copy(update={"method": stage.method}).alone()
        plan = replace(stage, method=baseline, network=stage.untrained or stage.network)
        title = f"{stage.called}-{title}" if stage.called else title
        name, known = self._name_of(plan, runtime, title), self.recorder.known
        if name not in known:
            own = private_runtime(plan, runtime.loader.data, runtime.loader.standardize)
            schedule = self.setup["personalized"]["schedule"]
            is_for_all = isinstance(schedule, PerSite)  # a real site gets only its own row
            training = TrainingAlone(own, schedule.values if is_for_all else schedule)
            curve = training.curve_point if title == "alone" else dict
            self.recorder.run_rounds(title, training, curve)
            known[name] = training.models()
        return known[name]

    def _name_of(self, alone: StagePlan, runtime: SiteRuntime, title: str) -> str:
        """A digest of all that training alone depends on, so that a comparison does it once."""
        scaling = dict(runtime.loader.standardize.named_buffers())
        settings = [each.model_dump(mode="json") for each in (alone.method, alone.runtime)]
        about = [
            self.source,
            repr(type(alone.method.objective)),
            str(alone.network),
            alone.rounds,
            alone.participation,
            title,
        ]
        return digest(pack({"first": Weights.of(alone.network)} | scaling)[0], about + settings)


class Thumbnail(nn.Module):
    """This stands in for the encoder of a site that has none: its examples, with images small."""

    def forward(self, inputs: Tensor) -> Tensor:
        return modality_for(inputs).points(inputs).to(inputs.dtype)

    @classmethod
    def encoder(cls) -> Trained:
        return Trained(cls(), Weights({}), Standardize.nothing())


def private_runtime(stage: StagePlan, data: StageData, scaling: Standardize) -> SiteRuntime:
    """Returns a runtime that no server reaches."""
    gate = Gate({}, None, Shapes(trainable_weights(stage.network), stage.inputs))
    runtime = SiteRuntime(stage, data, gate)
    runtime.scale_by(scaling)
    return runtime


def scaled_by_each_site(data: StageData) -> StageData:
    """Centres and scales each site's features by its own training examples."""
    features = data.inputs.clone()
    for site, rows in enumerate(data.train):
        if len(rows):
            own = torch.from_numpy(np.concatenate(data.parts_of(site)))
            variance, mean = torch.var_mean(data.inputs[torch.from_numpy(rows)], 0, correction=0)
            features[own] = (data.inputs[own] - mean) / (float(variance.mean().sqrt()) or 1)
    return replace(data, inputs=features)


def _by_the_method(runtime: SiteRuntime) -> Trained:
    """The models of a method that has its own way of training alone."""
    stage = runtime.stage
    first = trainable_weights(stage.untrained or stage.network)

    def fitted(site: int) -> Weights:
        batch = runtime.batch_of([site], stage.rounds)
        return stage.method.alone(batch, first.clone()) if batch.can_train else first

    parts = (([site], {"model": fitted(site)}) for site in runtime.private.rows)
    return runtime.as_trained(runtime.gathered(parts, len(runtime.names))["model"])
