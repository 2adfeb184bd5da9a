"""The recipes learn on real data. Full-length figures are in docs/results.md."""

import pytest

import fedkin
from helpers import needs_data


@needs_data("fashion-mnist")
def test_cgpfl_paper_finds_the_ring_and_reaches_its_accuracy():
    scores = fedkin.run("cgpfl-paper", progress=False).report["personalize"]
    contexts = [site["context"] for site in scores["sites"].values()]
    assert contexts == list(range(10)) * 4
    assert scores["accuracy"] >= 94.2


@needs_data("fashion-mnist")
def test_with_15_labels_a_site_cgpfl_beats_training_alone():
    overrides = {"split.labels_per_site": 15, "personalize.rounds": 60}
    scores = fedkin.run("cgpfl-paper", overrides=overrides, progress=False).report["personalize"]
    assert scores["accuracy"] >= max(87, scores["alone"] + 3)


@needs_data("mnist")
@pytest.mark.parametrize(("method", "gain"), [("fedsc", 8), ("fedema", 3)])
def test_a_short_fedsc_mnist_learns_without_collapse(method, gain):
    overrides = {"pretrain.method": method, "pretrain.rounds": 40, "split.examples": 5000}
    report = fedkin.run("fedsc-mnist", overrides=overrides, progress=False).report
    assert report["pretrain"]["few_shot"] >= report["pretrain"]["untrained"]["few_shot"] + gain
    assert report["warnings"] == []


def test_the_demo_shows_both_stages_paying_off():
    report = fedkin.run("demo", progress=False).report
    assert report["pretrain"]["few_shot"] >= report["pretrain"]["untrained"]["few_shot"] + 5
    assert report["personalize"]["accuracy"] >= report["personalize"]["alone"] + 5
    assert report["warnings"] == []
