"""An attack on whole private runs finds no more than their epsilon, unless the noise is too low.

Two versions of a site differ in one planted record's label. The attacker sees the server's model,
and guesses the version from its answer on that record. By Kairouz, Oh and Viswanath (2015), the
rates of the two kinds of error bound epsilon from below.
"""

import math

import numpy as np
import pytest
import torch
from scipy.stats import binomtest

import fedkin
from fedkin.privacy import budget

EPSILON, DELTA, RUNS, FEATURES = 1.0, 1e-5, 100, 4


def sites_with(planted_label):
    """The other records have nothing in the last feature, and the planted one nothing else."""
    rng = np.random.default_rng(0)
    inputs = np.pad(rng.normal(size=(3, 8, FEATURES - 1)), ((0, 0), (0, 0), (0, 1)))
    labels = np.tile([0, 1], (3, 4))
    inputs[0, 0], labels[0, 0] = np.eye(FEATURES)[-1], planted_label
    data = {f"s{n}": fedkin.Dataset.from_arrays(inputs[n].astype("f"), labels[n]) for n in range(3)}
    return fedkin.load_sites(data, test=0, by_record=True, schema={"classes": [0, 1]})


def evidence(sites, seed, secure):
    privacy = fedkin.Privacy(epsilon=EPSILON, delta=DELTA, scope="all", secure=secure)
    settings = {"model": "linear", "rounds": 1, "privacy": privacy, "seed": seed, "progress": False}
    shared = fedkin.train(fedkin.DPLinear(exchanges=2), sites, **settings)._run.shared
    weight = shared.weights.params["head.weight"][0]
    return float(weight[1, -1] - weight[0, -1])


def epsilon_found(secure):
    """A lower bound that holds with 95% confidence."""
    wrong = 0
    for label, sites in enumerate(map(sites_with, (0, 1))):
        seeds = range(label * RUNS, (label + 1) * RUNS)
        wrong += sum((evidence(sites, seed, secure) > 0) != label for seed in seeds)
    error = binomtest(wrong, 2 * RUNS).proportion_ci(0.9).high
    return math.log((1 - DELTA - error) / error)


@pytest.fixture(autouse=True)
def without_the_sites_own_fits(monkeypatch):
    """They never leave a site, and would take most of the time."""
    monkeypatch.setattr(fedkin.DPLinear, "personal", lambda self, site, model: model)
    monkeypatch.setattr(fedkin.DPLinear, "alone", lambda self, site, model: model.map(torch.clone))


@pytest.mark.slow
def test_it_finds_no_more_than_the_claim():
    found = epsilon_found(secure=True)
    print(f"Found {found:.2f}")
    assert found <= EPSILON


@pytest.mark.slow
def test_it_finds_more_with_a_tenth_of_the_noise(monkeypatch):
    noise = budget.gaussian
    monkeypatch.setattr(budget, "gaussian", lambda *arguments: noise(*arguments) / 10)
    found = epsilon_found(secure=True)
    print(f"Found {found:.2f}")
    assert found > EPSILON
