"""The metrics of numbers and of survival, against scikit-learn and lifelines."""

import tracemalloc

import numpy as np
import pytest
import torch
from lifelines.utils import concordance_index
from sklearn.metrics import mean_absolute_error, root_mean_squared_error

from fedkin.tasks import TASKS


def total(metrics, *sites):
    each = [metrics.sums(*map(torch.tensor, site)) for site in sites]
    return metrics.summary({name: sum(own[name] for own in each) for name in each[0]})


def test_errors_add_over_sites():
    rng = np.random.default_rng(0)
    truth = rng.normal(size=3000)
    outputs = np.stack([truth + rng.normal(0, 2, 3000), np.full(3000, 2.0)], 1)
    scores = total(TASKS["number"].metrics(()), (outputs[:9], truth[:9]), (outputs[9:], truth[9:]))
    assert scores["rmse"] == pytest.approx(root_mean_squared_error(truth, outputs[:, 0]))
    assert scores["mae"] == pytest.approx(mean_absolute_error(truth, outputs[:, 0]))
    assert scores["coverage"] == pytest.approx(90, abs=1.5)
    assert scores["rmse_interval"] == pytest.approx(
        scores["rmse"] + np.array([-0.05, 0.05]), abs=0.005
    )


def test_the_c_index_is_lifelines_with_ties_in_times_and_in_risks():
    rng = np.random.default_rng(0)
    risks = rng.integers(8, size=200).astype(float)
    times, seen = np.ceil(rng.exponential(20 / (1 + risks))), rng.random(200) < 0.6
    scores = total(TASKS["survival"].metrics(()), (risks[:, None], np.stack([times, seen], 1)))
    assert scores["c_index"] == pytest.approx(concordance_index(times, -risks, seen))


def weighted_c_index(risks, targets, weights):
    times, seen = targets[:, 0], targets[:, 1] > 0
    outlasts = (times > times[:, None]) | ((times == times[:, None]) & ~seen)
    pairs = (outlasts & seen[:, None]) * weights * weights[:, None]
    return (pairs * ((risks[:, None] - risks).sign() + 1) / 2).sum() / pairs.sum()


@pytest.mark.parametrize(("count", "levels"), [(5, 3), (64, 1), (64, 10**9), (257, 7)])
def test_the_c_index_and_its_influence_are_those_of_all_pairs(count, levels):
    rng, metrics = np.random.default_rng(count), TASKS["survival"].metrics(())
    risks = torch.tensor(rng.integers(levels, size=count)).double()
    targets = torch.tensor(np.stack([rng.integers(9, size=count), rng.random(count) < 0.6], 1))
    weights = torch.ones(count).double().requires_grad_()
    expected = weighted_c_index(risks, targets, weights)
    examples = risks[:, None], targets.double()
    assert metrics.summary(metrics.sums(*examples))["c_index"] == pytest.approx(expected.item())
    torch.testing.assert_close(
        metrics.influence(*examples), *torch.autograd.grad(expected, weights)
    )


def test_the_c_index_takes_memory_in_proportion_to_the_rows():
    def peak(count):
        rng = np.random.default_rng(0)
        targets = np.stack([rng.random(count), rng.random(count) < 0.7], 1)
        tracemalloc.start()
        total(TASKS["survival"].metrics(()), (rng.random((count, 1)), targets))
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(200_000) < min(10.5 * peak(20_000), 50e6)  # their pairs would take 200 GB


@pytest.mark.parametrize("task", ["number", "survival"])
def test_no_examples_give_no_score(task):
    metrics = TASKS[task].metrics(())
    assert metrics.summary(metrics.sums(*metrics.nothing()))[metrics.main.name] is None


def test_the_interval_of_an_rmse_stays_above_0_and_holds_the_truth_with_long_tails():
    metrics, outputs = TASKS["number"].metrics(()), np.tile([0.0, 1.0], (20, 1))
    draws = np.random.default_rng(0).laplace(scale=0.5**0.5, size=(1000, 20))  # an RMSE of 1
    lows, highs = np.array([total(metrics, (outputs, own))["rmse_interval"] for own in draws]).T
    assert lows.min() > 0 and ((lows <= 1) & (highs >= 1)).mean() > 0.82
    assert total(metrics, (outputs, np.zeros(20)))["rmse_interval"] == [0, 0]
