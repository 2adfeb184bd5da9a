"""How long a run will take, from timing a little of it."""

import time
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch

from fedkin.core import Key, Method, Weights
from fedkin.core.sum_method import SumMethod
from fedkin.core.threads import on_free_cores
from fedkin.data import Federation, SiteRows
from fedkin.data.dataset import Rows
from fedkin.data.federation import Part
from fedkin.models.adapted import adapted
from fedkin.models.trained import Standardize, Trained
from fedkin.runs import folds
from fedkin.runs.features import Features
from fedkin.runs.plan import RunPlan
from fedkin.runs.stage_plan import StagePlan
from fedkin.simulation.stage import Simulation
from fedkin.simulation.tuning_estimate import tuned_encoder, tuning_seconds
from fedkin.site.patches import Patches
from fedkin.site.stage_data import StageData

LONGEST_TRIAL_ROUND, ENOUGH_SECONDS = 3.0, 0.5


@on_free_cores()
def training_seconds(plan: RunPlan) -> dict[str, float]:
    """For "embed", "pretrain", "personalize", "folds" and "alone"; not loading or the report."""
    config, federation, seconds = plan.config, plan.federation, {}
    encoders = frozen_encoder(plan)
    if plan.features:
        seconds["embed"] = 0.0  # it is listed where it comes, and timed once its extent is known
    if config.tunes:
        seconds |= tuning_seconds(plan)
    elif config.pretrain:
        seconds["pretrain"] = _time(plan.pretraining(), federation)
    needed = with_grids = federation.rows("train")[:0]
    if own := config.personalize:
        stage = plan.personalization(encoders, bool(own.train_encoder))
        if stage.inputs.kind == "features":
            learnt_from: Part = "train" if stage.method.uses_unlabeled else "labeled"
            parts: list[Part] = [learnt_from, "validation", "test"]
            needed = np.concatenate([federation.rows(part) for part in parts])
            seconds.setdefault("embed", 0.0)
        patches = None
        if encoders and stage.inputs.grid:
            patches = _MadeUp(Features(encoders.module()), federation.inputs, (), stage.inputs.grid)
        seconds["personalize"] = _time(stage, federation, patches)
        if patches:
            with_grids = patches.embedded(StageData.of(federation, labeled=True).used)
            needed = needed if stage.method.reads_features else needed[:0]
        labeled = [len(site.labeled) for site in federation.sites]
        tested = [len(site.test) for site in federation.sites]
        if count := folds.how_many(plan, stage, labeled, tested):
            seconds["folds"] = count * seconds["personalize"]
        is_by_gradients = own.alone() is not own.method and not stage.method.trains_alone
        if config.evaluate.baselines and is_by_gradients:
            times = 1 + count * folds.are_scored(labeled, tested)
            seconds["alone"] = times * _time(replace(stage, method=own.alone()), federation)
    if encoders and "embed" in seconds and not config.tunes:
        seconds["embed"] = _embedding_seconds(plan, encoders, needed, with_grids)
    return seconds


def frozen_encoder(plan: RunPlan) -> Trained | None:
    """Returns an encoder like the one that personalization would be given, if there is one."""
    runtime = plan.config.runtime
    if plan.config.tunes:
        return tuned_encoder(plan)
    if plan.encoders and plan.features and plan.network:
        adapter = plan.network.get_submodule("encoder").to(runtime.find_device(), runtime.dtype)
        return adapted(plan.encoders, Trained(adapter, Weights.of(adapter), Standardize.nothing()))
    if plan.encoders or not plan.config.pretrain:
        return plan.encoders
    untrained = Trained(plan.encoder, Weights.of(plan.encoder), Standardize.nothing())
    return untrained.to(runtime.find_device(), runtime.dtype)


@dataclass(frozen=True)
class _MadeUp(Patches):
    """Any grids take as long to fit as the real ones. These also note which images are read."""

    reads: list[int] = field(default_factory=list)

    def of(self, rows: Rows) -> torch.Tensor:
        self.reads.extend(rows.tolist())
        return self._some[rows % len(self._some)]

    @cached_property
    def _some(self) -> torch.Tensor:
        drawn = Key("estimate").generator().standard_normal((16, *self.shape), np.float32)
        return torch.from_numpy(drawn).half()

    def embedded(self, first: Rows) -> Rows:
        """Lists an image each time that it is embedded, if memory keeps the ``first`` and more."""
        distinct = list(dict.fromkeys([*first.tolist(), *self.reads]))
        kept = set(distinct[: self._room])
        again = [row for row in self.reads if row not in kept]
        return np.array([*kept, *again, *(set(distinct) - kept - set(again))], dtype=np.int64)


def _embedding_seconds(plan: RunPlan, encoders: Trained, needed: Rows, with_grids: Rows) -> float:
    """Times one batch, and counts the images and views that are not in the cache. No grid is."""
    config, inputs, train = plan.config, plan.federation.inputs, plan.federation.rows("train")
    features = Features(encoders.module(), plan.metadata.precision)
    needed, count, views = np.setdiff1d(needed, with_grids), len(with_grids), 0
    if config.pretrain and plan.features:
        count += features.count_missing(inputs, np.union1d(needed, train), None, 0)
        for view in range(1, 1 + config.pretrain.method.feature_views):
            views += features.count_missing(inputs, train, config.augment, view)
    elif config.pretrain:  # the encoder will have changed
        count += len(needed)
    else:
        count += features.count_missing(inputs, needed, None, 0)
    work = (count, 1.0), (views, config.augment.resolution)
    return sum(n * features.seconds_an_example(inputs, side) for n, side in work if n)


def _time(stage: StagePlan, federation: Federation, patches: Patches | None = None) -> float:
    method, views = stage.method, None
    if stage.inputs.kind == "features":  # any numbers take as long as the real ones
        count = max(method.feature_views, stage.has_views)
        shape = (len(federation.inputs), 1 + count, *stage.inputs.shape)
        made_up = torch.from_numpy(Key("estimate").generator().standard_normal(shape, np.float32))
        federation = replace(federation, inputs=made_up[:, 0], public=None)
        views = made_up[:, 1:] if count else None
    part = "labeled" if method.objective.uses_labels else "train"
    by_site = [getattr(site, part) for site in federation.sites]

    def start(method: Method, federation: Federation) -> Simulation:
        return Simulation(
            method,
            stage.network,
            federation,
            rounds=stage.rounds,
            participation=stage.participation,
            runtime=stage.runtime,
            augment=stage.augment,
            standardize=Standardize.nothing(),
            on_features=stage.inputs.kind == "features",
            views=views,
            patches=patches,
        )

    def round_seconds(simulation: Simulation) -> float:
        times: list[float] = []
        while len(times) < min(3, stage.rounds) and sum(times[1:]) < ENOUGH_SECONDS:
            before = simulation.train_seconds
            simulation.step()
            times.append(simulation.train_seconds - before)
            if times[0] > LONGEST_TRIAL_ROUND:
                break
        return min(times)  # the first round has one-off work

    if isinstance(method, SumMethod):  # most of its work is the sites' fits, after the rounds
        simulation = start(method, federation)
        seconds, started = round_seconds(simulation) * stage.rounds, time.perf_counter()
        simulation.trained()
        return seconds + time.perf_counter() - started
    if stage.inputs.kind == "features":
        return round_seconds(start(method, federation)) * stage.rounds
    # One step at one site first, since a whole round of a large model can take hours.
    largest = max(by_site, key=len)[: method.batch_size]
    one_site = replace(
        federation,
        sites=(SiteRows("trial", largest, largest, largest[:0], largest[:0]),),
        public=None,
    )
    one_step = method.model_copy(update={"local_steps": 1, "local_epochs": None})
    steps = sum(method.workload(len(rows))[0] for rows in by_site if len(rows))
    steps_in_trial, trial = one_step.workload(len(largest))[0], start(one_step, one_site)
    seconds = round_seconds(trial) / steps_in_trial * steps * stage.participation
    if seconds / min(trial.sites.width, len(by_site)) < LONGEST_TRIAL_ROUND:
        seconds = round_seconds(start(method, federation))
    return seconds * stage.rounds
