"""Stage two: a model for each site, always measured against training alone."""

from dataclasses import dataclass, replace
from statistics import fmean

import torch
from torch import nn

from fedkin.config.stage import Personalize
from fedkin.core import Method, Weights
from fedkin.core.state import Values, digest, pack
from fedkin.data import Federation
from fedkin.data.federation import Part
from fedkin.engine import Holdings, Runtime, Simulation
from fedkin.evaluate.encoders import embed
from fedkin.evaluate.sites import SiteScores, Tally
from fedkin.models.trained import Standardize, Trained
from fedkin.stages.runner import Runner, section_for


@dataclass(frozen=True)
class Task:
    """What the sites learn from, and the network that they start with."""

    federation: Federation
    network: nn.Sequential
    standardize: Standardize | None = None
    on_features: bool = False


def embedded(federation: Federation, encoders: Trained, features: int) -> Federation:
    """Each site embeds, once, the examples that this stage will read."""
    inputs = torch.zeros(len(federation.inputs), features, dtype=encoders.standardize.mean.dtype)
    shared = encoders.module() if encoders.is_shared else None
    for number, site in enumerate(federation.sites):
        encoder = encoders.module(number) if shared is None else shared
        for rows in filter(len, (site.labeled, site.validation, site.test)):
            inputs[torch.from_numpy(rows)] = embed(encoder, federation.inputs, rows)
    return replace(federation, inputs=inputs)


def personalize(runner: Runner, stage: Personalize, task: Task) -> tuple[Trained, Values]:
    """The sites' models, and their section of the results."""

    def prepare(method: Method) -> Simulation:
        return Simulation(
            method,
            task.network,
            Holdings.of(task.federation, labeled=True),
            rounds=stage.rounds,
            participation=stage.participation,
            runtime=runner.config.runtime,
            standardize=task.standardize,
            one_scale=task.on_features,
        )

    def train(name: str, simulation: Simulation) -> tuple[Tally, Tally]:
        def tally(part: Part) -> Tally:
            if not len(task.federation.rows(part)):
                return Tally(*[[0] * len(task.federation)] * 2)
            return SiteScores(simulation.method).tally(
                simulation.state, simulation.all_sites(), part
            )

        def curve_point() -> Values:
            return {
                "accuracy": tally("test").pooled,
                "validation_accuracy": tally("validation").pooled,
            }

        runner.run_rounds(name, simulation, curve_point)
        return tally("test"), tally("validation")

    simulation = prepare(stage.method)
    runner.warn_of_left_out("personalization", simulation)
    test, validation = alone, alone_validation = train("personalize", simulation)
    if stage.alone() is not stage.method:
        baseline = prepare(stage.alone())
        name = _name_of(baseline, task, runner.config.runtime)
        if name not in runner.known:
            runner.known[name] = train("alone", baseline)
        alone, alone_validation = runner.known[name]
    else:
        runner.known[_name_of(simulation, task, runner.config.runtime)] = test, validation

    summary = stage.method.summary(simulation.state)
    by_site = summary.pop("sites", {})
    accuracies, alone_accuracies = test.by_site, alone.by_site
    sites = {
        site.name: {
            "accuracy": accuracies[number],
            "alone": alone_accuracies[number],
            **{
                name: None if site.name in simulation.left_out else values[number]
                for name, values in by_site.items()
            },
            "train": len(site.labeled),
            "test": len(site.test),
        }
        for number, site in enumerate(task.federation.sites)
    }
    scored = [accuracy for accuracy in accuracies if accuracy is not None]
    return simulation.trained(), section_for(simulation) | summary | {
        "accuracy": test.pooled,
        "alone": alone.pooled,
        "validation_accuracy": validation.pooled,
        "validation_alone": alone_validation.pooled,
        "mean_site_accuracy": fmean(scored) if scored else None,
        "worst_site_accuracy": min(scored, default=None),
        "sites": sites,
    }


def _name_of(simulation: Simulation, task: Task, runtime: Runtime) -> str:
    """A digest of all that a simulation's scores depend on."""
    scaling = dict(simulation.host.feed.standardize.named_buffers())
    settings = [each.model_dump(mode="json") for each in (simulation.method, runtime)]
    length = [simulation.rounds, simulation.participation]
    return digest(
        pack({"first": Weights.of(task.network)} | scaling)[0],
        [task.federation.digest(), str(task.network), *settings, *length],
    )
