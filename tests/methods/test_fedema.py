import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cosine_similarity

import fedkin
from fedkin.core import Weights
from fedkin.methods.pretrain.fedema import drift
from helpers import (
    SMALL_BYOL,
    as_module,
    assert_same,
    finish,
    flat,
    schedule,
    simulate,
    site_data,
    toy_federation,
)

SETTINGS = {"objective": SMALL_BYOL, "local_steps": 2, "lr": 0.05, "schedule": "constant"}


def train_byol(online, target, x):
    optimizer = torch.optim.SGD(online.parameters(), 0.05, momentum=0.9, weight_decay=5e-4)
    for _ in range(2):
        optimizer.zero_grad()
        (4 - 4 * cosine_similarity(online(x), target(x).detach()).mean()).backward()
        optimizer.step()
        nn.utils.vector_to_parameters(
            0.99 * flat(target) + 0.01 * flat(online[:2]), target.parameters()
        )


def layer_drift(a, b):
    pairs = zip(a[:2].parameters(), b[:2].parameters(), strict=True)
    return torch.stack([(p - q).norm() for p, q in pairs if p.ndim == 2]).mean().item()


@pytest.mark.parametrize("divergence", ["distance", "drift"])
@pytest.mark.parametrize("scale", ["auto", 0.8])
def test_it_matches_a_plain_version_of_algorithm_1(scale, divergence):
    sizes = [6, 9, 14]
    present = [[0, 1], [1, 2], [1, 2], [1, 2], [0, 1], [0, 1]]  # site 0 misses rounds 2 to 4
    sites = toy_federation(sizes)
    method = fedkin.FedEMA(scale=scale, divergence=divergence, **SETTINGS)
    simulation = schedule(simulate(method, sites, rounds=6), present)

    shared, online, target, drifts, expected_mu = as_module(simulation), {}, {}, {}, []
    scales = {} if scale == "auto" else dict.fromkeys(range(3), scale)

    def diverged(k):
        gap = (flat(shared[:2]) - flat(online[k][:2])).norm().item()
        return gap if divergence == "distance" else drifts[k]

    for last, chosen in zip([[], *present], present, strict=False):
        mus = {}
        for k in chosen:
            model = copy.deepcopy(shared)
            if k in last:
                scales.setdefault(k, 0.7 / diverged(k))
            mus[f"s{k}"] = mu = min(scales[k] * diverged(k), 1) if k in last else 0
            if k in last:
                mixed = mu * flat(online[k]) + (1 - mu) * flat(shared)
                nn.utils.vector_to_parameters(mixed, model.parameters())
            else:
                target[k] = copy.deepcopy(shared[:2])
            before = copy.deepcopy(model)
            train_byol(model, target[k], site_data(sites, k)[0])
            online[k], drifts[k] = model, layer_drift(model, before)
        mean = sum(sizes[k] * flat(online[k]) for k in chosen) / sum(sizes[k] for k in chosen)
        nn.utils.vector_to_parameters(mean, shared.parameters())
        for k in chosen if divergence == "drift" else ():  # a distance needs the next model
            scales.setdefault(k, 0.7 / diverged(k))
        expected_mu.append(pytest.approx(mus))

    lines = finish(simulation)
    assert [line["mu"] for line in lines] == expected_mu
    if scale == 0.8:  # in round 3, sites 1 and 2 both come back
        mus = lines[2]["mu"]
        assert 0.8 * lines[2]["divergence"] == pytest.approx((9 * mus["s1"] + 14 * mus["s2"]) / 23)
    assert lines[4]["mu"]["s0"] == 0 < lines[5]["mu"]["s0"]
    if scale == "auto":
        assert lines[1]["mu"]["s1"] == pytest.approx(0.7)
    torch.testing.assert_close(simulation.state.model.flat()[0], flat(shared))
    torch.testing.assert_close(simulation.sites.private.table["target"].flat()[0], flat(target[0]))


def test_with_scale_0_it_is_fedavg_with_byol():
    sites = toy_federation([6, 9, 14])
    runs = [
        simulate(m, sites) for m in (fedkin.FedEMA(scale=0, **SETTINGS), fedkin.FedAvg(**SETTINGS))
    ]
    for simulation in runs:
        finish(simulation)
    assert_same(runs[0].state.model, runs[1].state.model, tolerance=0)


def test_mu_never_passes_1():
    lines = finish(simulate(fedkin.FedEMA(scale=1e6, **SETTINGS), toy_federation([6, 9])))
    assert lines[-1]["mu"] == {"s0": 1, "s1": 1}


def test_drift_is_the_mean_over_convolutions_when_there_are_any():
    def weights(first, second, rest):
        return Weights(
            {
                "encoder.a": torch.full((1, 1, 1, 2, 2), first),
                "encoder.b": torch.full((1, 1, 1, 3, 3), second),
                "projector.weight": torch.full((1, 2, 2), rest),
            }
        )

    assert drift(weights(1.0, 2.0, 50.0), weights(0.0, 0.0, 0.0)).tolist() == [(2 + 6) / 2]
