"""The recipes learn on real data. Full-length figures are in docs/papers."""

import math

import pytest
import torch

import fedkin
from fedkin import recipes
from fedkin.config import read_config
from fedkin.simulation.sources import federation_of
from helpers import matrix_share, needs_data, simulate, toy_federation, views_for

SHAPES = {"mnist": (1, 28, 28), "fashion-mnist": (1, 28, 28), "digits-shifted": (1, 16, 16)}


PRIVATE = [name for name in recipes.names() if "\nepsilon = " in recipes.text(name)]


@pytest.mark.parametrize("name", PRIVATE)
def test_the_papers_private_settings_stay_within_their_budget(name):
    config = read_config(name, {})
    records = {"svhn": 10_000, "cifar10": 5000, "cifar100": 2500}[config.data.source]
    protection = config.pretrain.method.protection(config.pretrain.rounds)
    budget = matrix_share(config.privacy, protection.bound, records, len(protection.rounds))
    assert budget.releases == len(protection.rounds) == (100 if "svhn" in name else 50)
    spent = budget.epsilon(budget.releases, config.privacy.delta)
    assert config.privacy.epsilon / 2 < spent <= config.privacy.epsilon


@pytest.mark.parametrize("name", recipes.names())
def test_every_recipe_takes_a_step_at_batch_4(name):
    config = read_config(name, {})
    stage = config.pretrain or config.personalize
    shape = SHAPES.get(config.data.source, (3, 32, 32))
    shape = (shape[0], config.data.size, config.data.size) if config.data.size else shape
    short = {"batch_size": 4, "local_steps": 1, "local_epochs": None, "share_views": 1}
    method = stage.method.model_copy(
        update={k: v for k, v in short.items() if hasattr(stage.method, k)}
    )
    sites, augment = toy_federation([4], shape), views_for(config.augment, shape)
    simulation = simulate(
        method, sites, config.model.build(shape), precision="float32", augment=augment, rounds=1
    )
    start = simulation.trained().weights.flat()
    assert math.isfinite(simulation.step()["loss"])
    assert not torch.equal(simulation.trained().weights.flat(), start)

    classes = 100 if config.data.source == "cifar100" else 10
    data = fedkin.Dataset.from_arrays(torch.zeros(60_000, 1), torch.arange(60_000) % classes)
    divided = federation_of(data, config.split, seed=0)
    assert len(divided.labels.unique()) == classes


def test_a_file_extends_a_recipe(tmp_path):
    (tmp_path / "own.toml").write_text(
        'extends = "cgpfl-mnist"\n[personalize.cgpfl]\nlocal_epochs = 2'
    )
    config = read_config(tmp_path / "own.toml", {})
    assert (config.data.source, config.split.sites) == ("mnist", 40)
    assert (config.personalize.method.local_epochs, config.personalize.method.pull) == (2, 12)


@needs_data("fashion-mnist")
@pytest.mark.slow
def test_cgpfl_paper_finds_the_ring_and_reaches_its_accuracy():
    scores = fedkin.run("cgpfl-paper", progress=False).report["personalize"]
    contexts = [site["context"] for site in scores["sites"].values()]
    assert contexts == list(range(10)) * 4
    assert scores["accuracy"] >= 94.2


@needs_data("fashion-mnist")
@pytest.mark.slow
def test_with_15_labels_a_site_cgpfl_beats_training_alone():
    overrides = {"split.labels_per_site": 15, "personalize.rounds": 60}
    scores = fedkin.run("cgpfl-paper", overrides=overrides, progress=False).report["personalize"]
    assert scores["accuracy"] >= max(87, scores["alone"] + 3)


@needs_data("mnist")
@pytest.mark.parametrize(("method", "gain"), [("fedsc", 8), ("fedema", 3)])
@pytest.mark.slow
def test_a_short_fedsc_mnist_learns_without_collapse(method, gain):
    overrides = {"pretrain.method": method, "pretrain.rounds": 40, "split.examples": 5000}
    report = fedkin.run("fedsc-mnist", overrides=overrides, progress=False).report
    assert report["pretrain"]["few_shot"] >= report["pretrain"]["untrained"]["few_shot"] + gain
    assert report["warnings"] == []


@pytest.mark.slow
def test_the_demo_shows_both_stages_paying_off():
    report = fedkin.run("demo", progress=False).report
    assert report["pretrain"]["few_shot"] >= report["pretrain"]["untrained"]["few_shot"] + 5
    assert report["personalize"]["accuracy"] >= report["personalize"]["alone"] + 5
    assert report["warnings"] == []
