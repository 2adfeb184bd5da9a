from collections import OrderedDict
from dataclasses import replace

import pytest
import torch
from torch import nn

import fedkin
from fedkin.methods.pretrain.fedsc import loss_terms
from helpers import (
    SMALL_SPECTRAL,
    as_module,
    assert_same,
    conv_encoder,
    dense_encoder,
    finish,
    schedule,
    simulate,
    site_data,
    toy_federation,
)

PLAIN_SGD = {"momentum": 0, "weight_decay": 0, "clip_norm": 0, "schedule": "constant"}


def clipped(z, mu):
    return torch.stack([row * min(1, mu**0.5 / row.norm()) for row in z])


def second_moment(z):
    return z.T @ z / len(z)


def spectral_loss(first, second):
    both = torch.cat([first, second])
    return -(first * second).sum(1).mean() + second_moment(both).square().sum() / 2


def test_site_gradients_weighted_by_size_add_up_to_the_central_gradient():
    generator = torch.Generator().manual_seed(0)
    encoder = dense_encoder().double()
    views = [torch.randn(2, n, 6, generator=generator).double() + n / 10 for n in (3, 10, 27)]
    shares = torch.tensor([3, 10, 27]).double() / 40
    matrices = [second_moment(encoder(site).flatten(0, 1)).detach() for site in views]
    pooled = sum(q * matrix for q, matrix in zip(shares, matrices, strict=True))

    federated = sum(
        q * loss_terms(encoder(site)[None], ((pooled - q * own) / (1 - q))[None], q[None]).sum()
        for q, site, own in zip(shares, views, matrices, strict=True)
    )
    central = spectral_loss(*encoder(torch.cat(views, dim=1)))
    gradients = (torch.autograd.grad(loss, encoder.parameters()) for loss in (federated, central))
    torch.testing.assert_close(*gradients, rtol=1e-12, atol=1e-12)


def test_a_round_of_one_full_step_is_a_step_on_the_pooled_data():
    sites = toy_federation([4, 11, 30])
    objective = fedkin.Spectral(embedding=4, hidden=8, max_squared_norm=0.25)
    settings = {"objective": objective, "local_steps": 1, "lr": 0.1, **PLAIN_SGD}
    simulation = simulate(fedkin.FedSC(coefficient="share", **settings), sites)
    central = as_module(simulation)
    z = clipped(central(sites.inputs[sites.rows("train")]), 0.25)
    assert 0 < (z.norm(dim=1) > 0.4999).sum() < len(z), "the clip must bind on some and not others"
    spectral_loss(z, z).backward()
    torch.optim.SGD(central.parameters(), 0.1).step()

    simulation.step()
    assert_same(simulation.state.model, central, tolerance=1e-12)


class OneMatrix(fedkin.Spectral):
    def network(self, encoder, features, classes):
        return nn.Sequential(OrderedDict(encoder=nn.Linear(features, self.embedding, bias=False)))


@pytest.mark.slow
def test_a_linear_encoder_reaches_the_closed_form_optimum_and_fedavg_does_not():
    noise = 0.25
    sites = toy_federation([64] * 4, shape=(12,), classes=1, test=0)
    generator = torch.Generator().manual_seed(0)
    means = torch.randn(4, 12, generator=generator).repeat_interleave(64, 0)
    sites = replace(
        sites, inputs=(means + 0.3 * torch.randn(256, 12, generator=generator)).double()
    )
    moment = second_moment(sites.inputs)
    largest = torch.linalg.eigvalsh(moment)[-4:]
    optimum = -float((largest / (largest + noise)).square().sum()) / 2

    def final_loss(kind, **more):
        objective = OneMatrix(embedding=4, max_squared_norm=1e6, view_pairs=2)
        method = kind(objective=objective, local_steps=5, lr=0.005, **PLAIN_SGD, **more)
        augment = fedkin.Augment(noise=noise**0.5)
        simulation = simulate(method, sites, nn.Identity(), rounds=400, augment=augment)
        finish(simulation)
        w = simulation.state.model.params["encoder.weight"][0]
        views = w @ (moment + noise * torch.eye(12)) @ w.T
        return float(-(w @ moment @ w.T).trace() + views.square().sum() / 2)

    assert final_loss(fedkin.FedSC, coefficient="share", damping=0) == pytest.approx(
        optimum, abs=0.01
    )
    assert final_loss(fedkin.FedAvg) > optimum + 0.3


@pytest.mark.parametrize(("averaging", "damping"), [("weighted", 1), ("plain", 0)])
def test_it_matches_a_plain_version_with_absent_sites_and_a_sharing_schedule(averaging, damping):
    sizes, present = [5, 9, 20], [[0, 1], [0, 2], [1, 2], [1], [0, 2]]
    sharing = {2: [0, 1, 2], 4: [1]}  # everyone at first; then those present, every other round
    sites = toy_federation(sizes)
    method = fedkin.FedSC(
        objective=SMALL_SPECTRAL,
        share_from=2,
        share_every=2,
        local_steps=2,
        averaging=averaging,
        damping=damping,
        lr=0.05,
        **PLAIN_SGD,
    )
    simulation = schedule(simulate(method, sites, rounds=5), present)
    shared, matrices = as_module(simulation), {}
    for round, chosen in enumerate(present, 1):
        for j in sharing.get(round, []):
            matrices[j] = second_moment(clipped(shared(site_data(sites, j)[0]), 10)).detach()
        a = 1 - 0.8 * (round - 1) / 5 if matrices else 1
        states = []
        for j in chosen:
            others = sum(sizes[k] * matrices[k] for k in matrices if k != j) / (34 - sizes[j])
            own = as_module(simulation)
            own.load_state_dict(shared.state_dict())
            first = second_moment(clipped(own(site_data(sites, j)[0]), 10)).detach()
            for _ in range(2):
                own.zero_grad()
                r = second_moment(clipped(own(site_data(sites, j)[0]), 10))
                moved = others + damping * (r.detach() - first)
                (-r.trace() + a * r.square().sum() / 2 + (1 - a) * (r * moved).sum()).backward()
                torch.optim.SGD(own.parameters(), 0.05).step()
            states.append((sizes[j] if averaging == "weighted" else 1, own.state_dict()))
        total = sum(weight for weight, _ in states)
        shared.load_state_dict(
            {name: sum(w * state[name] for w, state in states) / total for name in states[0][1]}
        )

    lines = finish(simulation)
    assert_same(simulation.state.model, shared)
    assert lines[0]["cross_contrast"] == 0 < lines[-1]["cross_contrast"]
    terms = [lines[-1][term] for term in ("agreement", "own_contrast", "cross_contrast")]
    assert lines[-1]["loss"] == pytest.approx(sum(terms))


@pytest.mark.parametrize("sites", [2, 10, 50])
@pytest.mark.parametrize("coefficient", ["share", "falling"])
def test_the_default_rate_suits_any_number_of_sites(sites, coefficient):
    first, *later = losses_of(sites, coefficient=coefficient)
    assert max(later) < first and later[-1] < 0


@pytest.mark.parametrize(("coefficient", "damping"), [("falling", 0), ("share", 1), (0.1, 1)])
def test_by_default_only_the_falling_coefficient_goes_undamped(coefficient, damping):
    default = losses_of(3, coefficient=coefficient)
    assert default == losses_of(3, coefficient=coefficient, damping=damping)
    assert default != losses_of(3, coefficient=coefficient, damping=1 - damping)


def losses_of(sites, **more):
    method = fedkin.FedSC(objective=fedkin.Spectral(hidden=0), local_steps=4, share_views=1, **more)
    federation = toy_federation([32] * sites, shape=(40,), classes=10, test=0)
    augment = fedkin.Augment(noise=0.5)
    simulation = simulate(method, federation, nn.Identity(), rounds=8, augment=augment)
    return [line["loss"] for line in finish(simulation)]


def test_the_shared_matrix_is_clipped_and_computed_in_eval_mode():
    sites = toy_federation([12, 7], shape=(1, 6, 6))
    objective = fedkin.Spectral(embedding=4, hidden=8, max_squared_norm=0.01)
    simulation = simulate(fedkin.FedSC(objective=objective), sites, conv_encoder())
    z = clipped(as_module(simulation).eval()(site_data(sites, 1)[0].double() / 255), 0.01)
    simulation.step()
    torch.testing.assert_close(simulation.state.matrices[1], second_moment(z))
    assert simulation.state.matrices[1].trace() == pytest.approx(0.01)


def test_share_records_limits_what_is_behind_a_matrix():
    method = fedkin.FedSC(objective=SMALL_SPECTRAL, share_records=2)
    simulation = simulate(method, toy_federation([30, 30]))
    simulation.step()
    assert torch.linalg.matrix_rank(simulation.state.matrices).tolist() == [2, 2]


def test_with_one_site_it_is_fedavg():
    runs = [
        simulate(kind(objective=SMALL_SPECTRAL), toy_federation([20]))
        for kind in (fedkin.FedSC, fedkin.FedAvg)
    ]
    for simulation in runs:
        finish(simulation)
    assert_same(runs[0].state.model, runs[1].state.model)
