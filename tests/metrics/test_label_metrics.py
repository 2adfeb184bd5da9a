import numpy as np
import pytest
import scipy
import torch
from sklearn.metrics import log_loss, roc_auc_score

from fedkin.metrics.labels import LabelMetrics
from fedkin.tasks import TASKS

METRICS = LabelMetrics(("a", "b", "c"))


def drawn(rng, rows, share=0.3, apart=1.2):
    """The labels go together, and so do their errors."""
    targets = (rng.random((rows, 1)) + 0.2 * rng.random((rows, 3)) < share + 0.1).astype(float)
    noise = 0.8 * rng.normal(size=(rows, 1)) + 0.6 * rng.normal(size=(rows, 3))
    return torch.tensor(apart * targets + noise), torch.tensor(targets)


def added(sites):
    each = [METRICS.sums(*site) for site in sites]
    return {name: sum(own[name] for own in each) for name in each[0]}


def test_one_site_agrees_with_scikit_learn():
    outputs, targets = drawn(np.random.default_rng(0), 200)
    outputs, targets[::3, 1] = outputs.round(decimals=1), torch.nan
    scores = METRICS.summary(METRICS.sums(outputs, targets))
    known = ~targets.isnan()
    aucs = [roc_auc_score(targets[own, at], outputs[own, at]) for at, own in enumerate(known.T)]
    assert [own["auc"] for own in scores["labels"].values()] == pytest.approx(aucs)
    assert scores["auc"] == pytest.approx(np.mean(aucs))
    assert scores["log_loss"] == pytest.approx(log_loss(targets[known], outputs[known].sigmoid()))


def test_sites_add_their_pairs_and_an_unranked_label_is_left_out():
    rng = np.random.default_rng(1)
    sites = [drawn(rng, 50), drawn(rng, 90)]
    sites[0][1][:, 1:], sites[1][1][:, 2] = torch.nan, 0
    scores = METRICS.summary(added(sites))
    pairs = [float(t[:, 0].sum() * (1 - t[:, 0]).sum()) for _, t in sites]
    first = np.average([roc_auc_score(t[:, 0], o[:, 0]) for o, t in sites], weights=pairs)
    second = roc_auc_score(sites[1][1][:, 1], sites[1][0][:, 1])
    assert scores["auc"] == pytest.approx((first + second) / 2)
    assert "leaves out 'c'" in METRICS.sentences(scores)[1]
    assert METRICS.are_possible(added(sites))
    assert METRICS.summary(METRICS.sums(*METRICS.nothing()))["auc"] is None


@pytest.mark.parametrize(("rows", "share", "apart"), [(100, 0.3, 1.2), (15, 0.12, 2.0)])
def test_the_intervals_cover_the_truth(rows, share, apart):
    rng, truth = np.random.default_rng(2), scipy.special.ndtr(apart / 2**0.5)
    covered = []
    for _ in range(200):
        sites = [drawn(rng, rows, share, apart) for _ in range(2)]
        sums = added(sites)
        gaps = sum(METRICS.gaps(o, drawn(rng, rows, apart=0)[0], t) for o, t in sites)
        if auc := METRICS.summary(sums)["auc_interval"]:
            gain = METRICS.gain(gaps, sums)["gain_interval"]
            covered.append([auc[0] <= truth <= auc[1], gain[0] <= truth - 0.5 <= gain[1]])
    assert (np.mean(covered, 0) >= 0.91).all()
    assert rows < 100 or (np.mean(covered, 0) <= 0.99).all()


def test_the_loss_and_its_derivatives_agree_with_autograd():
    scores, targets = drawn(np.random.default_rng(3), 6)
    targets[1, 2] = torch.nan
    known = ~targets.isnan()

    def loss(at):
        terms = at[known], targets[known]
        return torch.nn.functional.binary_cross_entropy_with_logits(*terms, reduction="sum")

    found = TASKS["labels"].expand(scores.numpy(), targets.numpy())
    direction = torch.randn(6, 3, dtype=torch.float64)
    product = torch.autograd.functional.hvp(loss, scores, direction)[1]
    assert found.loss == pytest.approx(float(loss(scores)))
    np.testing.assert_allclose(found.gradient, torch.func.grad(loss)(scores))
    np.testing.assert_allclose(found.hessian_times(direction.numpy()[..., None])[..., 0], product)


def test_a_group_has_a_label_that_any_of_its_examples_has():
    task, nan = TASKS["labels"], torch.nan
    targets = task.target_of_group(torch.tensor([[0, nan, nan], [1, 0, nan]]))
    np.testing.assert_array_equal(targets, [1, 0, nan])
    assert task.of_group(torch.tensor([[-3.0, 1.0], [2.0, -4.0]])).tolist() == [2, 1]
