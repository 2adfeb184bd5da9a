import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import nn

import fedkin
from fedkin.core import Key
from fedkin.privacy.account import Account, Asked, DurableGaussianMechanism, GaussianMechanism
from fedkin.privacy.budget import gaussian
from helpers import matrix_share, seeded, simulate, toy_federation

MU = 3.0
WILD = [0.0, 1.0, -50.0, 1e19, -3e38, math.inf, -math.inf, math.nan]


@pytest.mark.parametrize(
    ("mu", "records", "sigma", "releases", "delta", "epsilon", "papers"),
    [
        (2, 10_000, 0.0034, 100, 1e-2, 1.8114, 1.9582),
        (4, 5000, 0.01, 50, 1e-2, 1.7193, 1.8768),
        (4, 5000, 0.0051, 50, 1e-4, 6.5551, 5.3757),
        (5, 2500, 0.0075, 50, 1e-2, 9.0477, 7.5004),
        (5, 2500, 0.04, 50, 1e-4, 1.6981, 1.5799),
        (4, 5000, 0.02, 100, 1e-5, 2.2884, 1.9994),
    ],
)
def test_epsilon_at_known_settings(mu, records, sigma, releases, delta, epsilon, papers):
    budget = matrix_share(fedkin.Privacy(sigma=sigma, delta=delta), mu, records, releases)
    assert budget.epsilon(releases, delta) == pytest.approx(epsilon, abs=1e-4)
    assert budget.as_in_the_paper(releases, delta)["paper_epsilon"] == pytest.approx(
        papers, abs=1e-4
    )


@given(
    st.floats(0.01, 50),
    st.sampled_from([1e-2, 1e-5, 1e-9]),
    st.integers(2, 10**6),
    st.integers(1, 500),
)
def test_a_calibrated_sigma_meets_the_closed_form_and_spends_the_whole_budget(
    epsilon, delta, records, releases
):
    budget = matrix_share(fedkin.Privacy(epsilon=epsilon, delta=delta), MU, records, releases)
    g = math.sqrt(2) * MU / records * math.sqrt(releases) / budget.sigma
    exact = stats.norm.cdf(g / 2 - epsilon / g) - math.exp(epsilon) * stats.norm.cdf(
        -g / 2 - epsilon / g
    )
    assert exact == pytest.approx(delta, rel=1e-4)
    assert (
        budget.releases == releases
        and 0.9999 * epsilon < budget.epsilon(releases, delta) <= epsilon
    )


def shared_matrix(sites, encoder, by_group=False, **settings):
    objective = fedkin.Spectral(embedding=4, hidden=0, max_squared_norm=MU)
    method = fedkin.FedSC(objective=objective, **settings)
    simulation = simulate(method, sites, encoder, precision="float32")
    if by_group:
        simulation.sites.loader.data = replace(simulation.sites.loader.data, weighs_groups=True)
    return simulation.selected([0], 1).ask(method.share, model=simulation.state.model).matrix[0]


@given(
    record=st.lists(st.sampled_from(WILD), min_size=6, max_size=6),
    size=st.integers(2, 12),
    batch_norm=st.booleans(),
    limit=st.sampled_from(["all", 3]),
    views=st.integers(1, 3),
    by_group=st.booleans(),
)
def test_replacing_one_unit_never_moves_the_matrix_by_more_than_the_sensitivity(
    record, size, batch_norm, limit, views, by_group
):
    groups = np.arange(size).repeat(np.arange(size) % 3 + 1 if by_group else 1)
    sites = toy_federation([len(groups)], test=0)
    sites = replace(sites, inputs=20 * sites.inputs, groups=groups)
    encoder = seeded(
        lambda: nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5) if batch_norm else nn.Identity())
    )
    settings = {"share_records": limit, "share_views": views, "by_group": by_group}
    bound = math.sqrt(2) * MU / (size if limit == "all" else min(limit, size))
    before = shared_matrix(sites, encoder, **settings)
    for unit in (0, size - 1):
        inputs = sites.inputs.clone()
        inputs[groups == unit] = torch.tensor(record, dtype=torch.float64)
        after = shared_matrix(replace(sites, inputs=inputs), encoder, **settings)
        assert (after - before).norm() <= bound * (1 + 1e-5)


@pytest.mark.parametrize("by_group", [False, True])
def test_orthogonal_embeddings_reach_the_bound(by_group):
    sites = toy_federation([10], shape=(4,), test=0)
    sites = replace(sites, groups=np.array([0] * 6 + [1, 2, 3, 4]) if by_group else np.arange(10))
    method = fedkin.FedSC(objective=fedkin.Spectral(embedding=4, hidden=0))
    projector = simulate(method, sites, nn.Identity()).state.model.params["projector.0.weight"][0]
    matrices = []
    for direction in torch.eye(4).double()[:2]:
        sites.inputs[sites.groups == 0] = torch.linalg.solve(projector, 1e5 * direction)
        matrices.append(shared_matrix(sites, nn.Identity(), by_group))
    bound = math.sqrt(2) * MU / (5 if by_group else 10)
    assert 0.999 * bound < (matrices[0] - matrices[1]).norm() <= bound * (1 + 1e-5)


@pytest.mark.parametrize("kind", ["simulated", "real"])
def test_the_noise_that_leaves_has_the_stated_variance(tmp_path, kind):
    sites, method = (
        toy_federation([9]),
        fedkin.FedSC(objective=fedkin.Spectral(embedding=300, hidden=0)),
    )
    budget = matrix_share(fedkin.Privacy(epsilon=3), 10, 9, releases=20)
    guard = (
        GaussianMechanism(budget, Key(0))
        if kind == "simulated"
        else DurableGaussianMechanism(budget, tmp_path, "test")
    )
    account = Account(fedkin.Privacy(epsilon=3), [guard])
    private, exact = simulate(method, sites, rounds=20, accounts={"s0": account}), []
    release = guard.release
    guard.release = lambda request, matrix, _: exact.append(matrix) or release(request, matrix)
    noisy = [
        private.selected([0], round).ask(method.share, model=private.state.model).matrix[0]
        for round in range(1, 21)
    ]
    noise = (torch.stack(noisy) - torch.stack(exact)) / account.spent()["sigma"]
    torch.testing.assert_close(noise, noise.mT)
    above = noise[:, *torch.triu_indices(300, 300, 1)]
    # A real site's secret is not seeded, so each margin is over 6 standard errors.
    assert noise.diagonal(dim1=1, dim2=2).var() == pytest.approx(1, abs=0.12)
    assert above.var() == pytest.approx(0.5, abs=0.006) and abs(above.mean()) < 0.006
    assert (above.corrcoef() - torch.eye(20)).abs().max() < 0.04


def test_the_stream_is_normal_and_depends_on_both_secret_and_nonce():
    draws = [
        gaussian(bytes([key] * 32), nonce, (50_000,))
        for key, nonce in ((1, "a"), (2, "a"), (1, "b"))
    ]
    assert all(stats.kstest(each, "norm").pvalue > 0.01 for each in draws)
    assert (torch.stack(draws).corrcoef() - torch.eye(3)).abs().max() < 0.02


def test_a_real_site_repeats_its_bytes_for_a_repeated_request_and_counts_any_other(tmp_path):
    budget, matrix = matrix_share(fedkin.Privacy(epsilon=1), MU, 100, releases=2), torch.eye(3)

    def site(folder="a", purpose="run"):  # as after a restart
        return DurableGaussianMechanism(budget, tmp_path / folder, purpose)

    first = site().release(Asked(lambda: "one"), matrix)
    assert (
        torch.equal(first, site().release(Asked(lambda: "one"), 2 * matrix))
        and site().releases == 1
    )
    assert not torch.equal(first, site().release(Asked(lambda: "two"), matrix))
    assert Account(fedkin.Privacy(epsilon=1), [site()]).spent()["epsilon"] == pytest.approx(1)
    assert site().allows(Asked(lambda: "one")) and not site().allows(Asked(lambda: "three"))
    assert not torch.equal(site("b").release(Asked(lambda: "one"), matrix), first)
    assert (tmp_path / "a/secret").stat().st_mode & 0o077 == 0
    with pytest.raises(fedkin.InputError, match="privacy costs add up"):
        site(purpose="another run")
