"""What the stages of `model.tune_blocks` will take, from timing a little of each."""

from dataclasses import replace

import numpy as np
import torch

from fedkin.config.schema import MAP
from fedkin.core import Key, Weights
from fedkin.data import SiteRows
from fedkin.models.adapted import adapted
from fedkin.models.trained import Standardize, Trained
from fedkin.models.tuned import Tuned
from fedkin.runs.features import Features
from fedkin.runs.plan import RunPlan
from fedkin.runs.stage_plan import StagePlan
from fedkin.simulation.stage import Simulation
from fedkin.site.activations import Activations

TRIAL_STEPS = 4


def tuned_encoder(plan: RunPlan) -> Trained:
    """Returns an encoder like the one that tuning will leave."""
    assert plan.encoders
    adapter = plan.encoder_stage(MAP, plan.encoders).network.get_submodule("encoder")
    return adapted(plan.encoders, Trained(adapter, Weights.of(adapter), Standardize.nothing()))


def tuning_seconds(plan: RunPlan) -> dict[str, float]:
    """For "embed", and for each stage that trains the blocks."""
    stages = (plan.encoder_stage(n, plan.encoders) for n in plan.config.encoder_stages if n != MAP)
    training = {stage.name: _training_seconds(plan, stage) for stage in stages}
    return {"embed": _embedding_seconds(plan)} | training


def activation_bytes(plan: RunPlan) -> int:
    """What the activations take in the cache, and again in memory."""
    assert isinstance(plan.encoder, Tuned)
    tokens, width = plan.encoder.tuned.shape
    return (
        len(plan.federation.rows("train")) * (1 + _views_and_patches(plan)[0]) * tokens * width * 2
    )


def _embedding_seconds(plan: RunPlan) -> float:
    """Counts what is not in the cache. The tuned blocks' own features never are."""
    assert plan.encoders
    config, inputs, train = plan.config, plan.federation.inputs, plan.federation.rows("train")
    whole = Features(plan.encoders.module(), plan.metadata.precision)

    def missing(features: Features, views: int) -> int:
        augments = [None, *[config.augment] * views]
        return sum(features.count_missing(inputs, train, a, at) for at, a in enumerate(augments))

    trunk, published = (each.seconds_an_example(inputs) for each in (whole.trunk, whole.published))
    last_blocks = max(0.0, published - trunk)
    held_out = sum(len(site.validation) + len(site.test) for site in plan.federation.sites)
    return (
        trunk * missing(whole.trunk, _views_and_patches(plan)[0])
        + published * missing(whole.published, 1)
        + last_blocks * 2 * len(train)
        + (published + last_blocks) * held_out
    )


def _training_seconds(plan: RunPlan, stage: StagePlan) -> float:
    """Times a short round at the largest site, on made-up activations."""
    assert isinstance(plan.encoder, Tuned)
    method, federation = stage.method, plan.federation
    by_site = [s.labeled if method.objective.uses_labels else s.train for s in federation.sites]
    rows = max(by_site, key=len)
    made_up = Key("estimate").generator().standard_normal((8, 1, *stage.inputs.shape), np.float32)
    activations = Activations(
        torch.from_numpy(made_up).half(),
        torch.arange(len(federation.inputs)) % len(made_up),
        plan.encoder.tuned.leading,
        _views_and_patches(plan)[1],
    )
    steps = min(TRIAL_STEPS, method.workload(len(rows))[0])
    trial = Simulation(
        method.model_copy(update={"local_steps": steps, "local_epochs": None}),
        stage.network,
        replace(federation, sites=(SiteRows("trial", rows, rows, rows[:0], rows[:0]),)),
        rounds=stage.rounds,
        runtime=stage.runtime,
        standardize=Standardize.nothing(),
        activations=activations,
    )
    trial.step()
    in_a_round = sum(method.workload(len(own))[0] for own in by_site if len(own))
    return trial.train_seconds / steps * in_a_round * stage.participation * stage.rounds


def _views_and_patches(plan: RunPlan) -> tuple[int, int]:
    model = plan.config.model
    assert model and model.tune_views and model.tune_patches
    return model.tune_views, model.tune_patches
