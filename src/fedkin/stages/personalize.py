"""Stage two: a model for each site, always measured against training alone."""

from collections import ChainMap
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch
from torch import nn

from fedkin.config.stage import Personalize
from fedkin.core import Method, Weights
from fedkin.core.state import Values, digest, pack
from fedkin.data import Federation
from fedkin.data.federation import Part
from fedkin.engine import Holdings, Runtime, Simulation
from fedkin.engine.world import World
from fedkin.evaluate import intervals
from fedkin.evaluate.encoders import embed
from fedkin.evaluate.pairs import disagreements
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
    given: nn.Sequential | None = None
    """For a late site: the server's model, which the method starts from."""
    holds_server: bool = False
    """Whether that model stays as it is."""


@dataclass(frozen=True)
class Scored:
    models: Trained
    test: Tally
    validation: Tally


def embedded(federation: Federation, encoders: Trained) -> Federation:
    """Each site embeds, once, the examples that this stage will read."""
    world, shared = World.current(), encoders.module() if encoders.is_shared else None
    needed = [np.concatenate([s.labeled, s.validation, s.test]) for s in federation.sites]
    owners, own = world.assign(list(map(len, needed))), {}
    for number, site in enumerate(federation.sites):
        if len(needed[number]) and owners[number] == world.rank:
            encoder = encoders.module(number) if shared is None else shared
            # Part by part, so that no test example can change how a training one is rounded.
            parts = filter(len, (site.labeled, site.validation, site.test))
            own[str(number)] = torch.cat(
                [embed(encoder, federation.inputs, rows) for rows in parts]
            )
    features = dict(ChainMap(*world.exchange(own, torch.device("cpu"))))
    in_order = [features[number] for number in sorted(features, key=int)]
    return federation.with_features(torch.cat(in_order), np.concatenate(needed))


def personalize(runner: Runner, stage: Personalize, task: Task) -> tuple[Trained, Trained, Values]:
    """The sites' models, the server's, and their section of the results."""

    def prepare(name: str, method: Method, given: nn.Sequential | None = None) -> Simulation:
        return Simulation(
            method,
            given or task.network,
            Holdings.of(task.federation, labeled=True),
            rounds=stage.rounds,
            participation=stage.participation,
            runtime=runner.config.runtime,
            standardize=task.standardize,
            one_scale=task.on_features,
            rules=runner.rules(name),
            holds_server=given is not None and task.holds_server,
        )

    simulation = prepare("personalize", stage.method, task.given)
    runner.warn_of_left_out("personalization", simulation)
    own = alone = _train(runner, "personalize", simulation, task.federation)
    is_alone = stage.alone() is stage.method
    baseline = simulation if is_alone else prepare("alone", stage.alone())
    name = _name_of(baseline, task, runner.config.runtime)
    if not is_alone:
        alone = runner.known.get(name) or _train(runner, "alone", baseline, task.federation)
    runner.known[name] = alone

    ledger = runner.ledger("personalize")
    only = disagreements(task.federation, own.models, alone.models, ledger)
    runner.record(ledger)
    return (
        own.models,
        simulation.handouts(),
        _section(simulation, task.federation, own, alone, only),
    )


def _train(runner: Runner, name: str, simulation: Simulation, federation: Federation) -> Scored:
    def tally(part: Part) -> Tally:
        if not len(federation.rows(part)):
            return Tally.of_nothing(len(federation))
        return SiteScores(simulation.method).tally(simulation.state, simulation.all_sites(), part)

    def curve_point() -> Values:
        return {"accuracy": tally("test").pooled, "validation_accuracy": tally("validation").pooled}

    runner.run_rounds(name, simulation, curve_point)
    scored = Scored(simulation.trained(), tally("test"), tally("validation"))
    runner.record(simulation.rules.ledger)
    return scored


def _section(
    simulation: Simulation,
    federation: Federation,
    own: Scored,
    alone: Scored,
    only: list[list[int]],
) -> Values:
    summary = simulation.method.summary(simulation.state)
    by_site = summary.pop("sites", {})
    accuracies, alone_accuracies = own.test.by_site, alone.test.by_site
    sites = {}
    for number, site in enumerate(federation.sites):
        tested, has_trained = len(site.test), site.name not in simulation.left_out
        sites[site.name] = {
            "accuracy": accuracies[number],
            "alone": alone_accuracies[number],
            **{name: values[number] if has_trained else None for name, values in by_site.items()},
            "train": len(site.labeled),
            "test": tested,
            "balanced_accuracy": own.test.balanced[number] if tested else None,
            "balanced_alone": alone.test.balanced[number] if tested else None,
            "accuracy_interval": intervals.for_accuracy(own.test.correct[number], tested),
            "gain_interval": intervals.for_gain(only[number][0], only[number][1], tested),
        }
    scored, tested = [each for each in accuracies if each is not None], sum(own.test.examples)
    only_own, only_alone = map(sum, zip(*only, strict=True))
    return (
        section_for(simulation)
        | summary
        | {
            "accuracy": own.test.pooled,
            "alone": alone.test.pooled,
            "accuracy_interval": intervals.for_accuracy(sum(own.test.correct), tested),
            "gain_interval": intervals.for_gain(only_own, only_alone, tested),
            "validation_accuracy": own.validation.pooled,
            "validation_alone": alone.validation.pooled,
            "mean_site_accuracy": fmean(scored) if scored else None,
            "worst_site_accuracy": min(scored, default=None),
            "sites": sites,
        }
    )


def _name_of(simulation: Simulation, task: Task, runtime: Runtime) -> str:
    """A digest of all that a simulation's scores depend on."""
    scaling = dict(simulation.host.feed.standardize.named_buffers())
    settings = [each.model_dump(mode="json") for each in (simulation.method, runtime)]
    length = [simulation.rounds, simulation.participation]
    return digest(
        pack({"first": Weights.of(task.network)} | scaling)[0],
        [task.federation.digest(), str(task.network), *settings, *length],
    )
