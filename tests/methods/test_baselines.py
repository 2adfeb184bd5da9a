import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import fedkin
from helpers import (
    SMALL_BYOL,
    SMALL_SPECTRAL,
    as_module,
    assert_same,
    finish,
    pooled_data,
    schedule,
    simulate,
    site_data,
    toy_federation,
)


def descend(module, x, y, rates):
    for lr in rates:
        module.zero_grad()
        cross_entropy(module(x), y).backward()
        torch.optim.SGD(module.parameters(), lr).step()
    return module


def test_one_full_batch_step_at_three_sites_is_one_step_on_the_pooled_data():
    sites = toy_federation([3, 10, 25])
    simulation = simulate(fedkin.FedAvg(local_steps=1, batch_size=100, lr=0.3), sites)
    pooled = descend(as_module(simulation), *pooled_data(sites), [0.3])
    simulation.step()
    assert_same(simulation.state.model, pooled, tolerance=1e-12)


def test_local_trains_each_site_on_its_own_data_with_cosine_decay():
    sites = toy_federation([7, 12])
    simulation = simulate(fedkin.Local(local_steps=1, lr=0.4), sites, rounds=3)
    finish(simulation)
    for site in range(2):
        alone = descend(as_module(simulation), *site_data(sites, site), [0.4, 0.3, 0.1])
        assert_same(simulation.trained().network(site), alone)
    assert "model" not in simulation.bytes_sent


def test_central_takes_all_the_sites_steps_on_all_their_data():
    sites = toy_federation([3, 10, 25])
    simulation = simulate(fedkin.Central(local_steps=2, batch_size=100, lr=0.1), sites)
    pooled = descend(as_module(simulation), *pooled_data(sites), [0.1] * 6)
    simulation.step()
    assert_same(simulation.trained().weights, pooled)


def test_central_sees_as_many_views_as_the_federation():
    views = []
    for kind in (fedkin.Central, fedkin.FedSC):
        method = kind(objective=SMALL_SPECTRAL, batch_size=4, local_steps=3)
        simulation = simulate(method, toy_federation([9] * 4), participation=0.5)
        simulation.step()
        views.append(simulation.sites.loader.views_trained)
    assert views == [2 * 3 * 4 * 2] * 2


@pytest.mark.parametrize(("statistics", "means"), [("averaged", [3]), ("local", [0, 4])])
def test_batch_norm_statistics_are_averaged_or_kept(statistics, means):
    sites = toy_federation([10, 30], shape=(1,), test=0)
    sites.inputs[:, 0] = torch.tensor([-1.0, 1] * 5 + [3.0, 5] * 15)
    method = fedkin.FedAvg(statistics=statistics, local_steps=1, batch_size=30)
    simulation = simulate(method, sites, nn.BatchNorm1d(1, momentum=1))
    simulation.step()
    buffers = simulation.trained().weights.buffers
    assert buffers["encoder.running_mean"].flatten().tolist() == pytest.approx(means)
    assert buffers["encoder.num_batches_tracked"].dtype == torch.int64


def test_a_byol_target_starts_from_the_first_model_received_and_outlasts_absence():
    objective = SMALL_BYOL.model_copy(update={"target_decay": 1.0})
    simulation = simulate(fedkin.FedAvg(objective=objective), toy_federation([8, 8]), rounds=5)
    schedule(simulation, [[0], [1], [1], [1], [0]])
    sent = []
    for _ in range(5):
        sent.append(simulation.state.model.part("encoder", "projector").flat()[0])
        simulation.step()
    assert torch.equal(simulation.sites.private.table["target"].flat(), torch.stack(sent[:2]))
