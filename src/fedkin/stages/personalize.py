"""Stage two: a model for each site, always measured against training alone."""

from collections import ChainMap
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from fedkin.config.stage import Personalize
from fedkin.core import Method, Weights
from fedkin.core.ledger import Ledger
from fedkin.core.state import Values, digest, pack
from fedkin.data import Federation
from fedkin.data.federation import Part
from fedkin.engine import Holdings, Runtime, Simulation
from fedkin.engine.world import World
from fedkin.evaluate.encoders import embed
from fedkin.evaluate.pairs import disagreements
from fedkin.evaluate.sites import SiteScores, Tally
from fedkin.models.catalog import count_features
from fedkin.models.trained import Standardize, Trained
from fedkin.stages.outcomes import Outcome, by_name, scores_section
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
    if not in_order:  # a real site without labels
        in_order = [torch.zeros(0, count_features(encoders.network(), federation.shape))]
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
    outcomes = outcomes_of(task.federation, own, alone, ledger)
    runner.record(ledger)
    summary = by_name(simulation.method.summary(simulation.state), simulation.names)
    section = section_for(simulation) | scores_section(outcomes, summary, simulation.left_out)
    return own.models, simulation.handouts(), section


def outcomes_of(
    federation: Federation, own: Scored, alone: Scored, ledger: Ledger | None
) -> dict[str, Outcome]:
    only = disagreements(federation, own.models, alone.models, ledger)
    return {
        site.name: Outcome(
            labeled=len(site.labeled),
            tested=len(site.test),
            correct=(own.test.correct[at], alone.test.correct[at]),
            only=(only[at][0], only[at][1]),
            balanced=(own.test.balanced[at], alone.test.balanced[at]),
            validated=len(site.validation),
            validation_correct=(own.validation.correct[at], alone.validation.correct[at]),
        )
        for at, site in enumerate(federation.sites)
    }


def _train(runner: Runner, name: str, simulation: Simulation, federation: Federation) -> Scored:
    def tally(part: Part) -> Tally:
        if not len(federation.rows(part)):
            return Tally.of_nothing(len(federation))
        handout = simulation.method.handout(simulation.state)
        return SiteScores(simulation.method).tally(handout, simulation.all_sites(), part)

    def curve_point() -> Values:
        return {"accuracy": tally("test").pooled, "validation_accuracy": tally("validation").pooled}

    runner.run_rounds(name, simulation, curve_point)
    scored = Scored(simulation.trained(), tally("test"), tally("validation"))
    runner.record(simulation.rules.ledger)
    return scored


def _name_of(simulation: Simulation, task: Task, runtime: Runtime) -> str:
    """A digest of all that a simulation's scores depend on."""
    scaling = dict(simulation.host.feed.standardize.named_buffers())
    settings = [each.model_dump(mode="json") for each in (simulation.method, runtime)]
    length = [simulation.rounds, simulation.participation]
    return digest(
        pack({"first": Weights.of(task.network)} | scaling)[0],
        [task.federation.digest(), str(task.network), *settings, *length],
    )
