import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from fedkin.metrics.anomalies import AnomalyMetrics

METRICS = AnomalyMetrics()


def site(rng, good, defects, shift=1.0):
    targets = np.r_[np.zeros(good), np.ones(defects)]
    scores = (0.3 * (rng.normal(size=len(targets)) + shift * targets) + 0.6).round(2)  # with ties
    return torch.tensor(scores)[:, None], torch.tensor(targets)


def total(*sites):
    sums = [METRICS.sums(*own) for own in sites]
    return {name: sum(own[name] for own in sums) for name in sums[0]}


def test_the_auc_weighs_each_sites_by_its_pairs_and_alarms_are_above_one():
    rng = np.random.default_rng(0)
    sites = [site(rng, 30, 5), site(rng, 10, 12), site(rng, 7, 0)]
    scores = METRICS.summary(total(*sites))
    aucs = [roc_auc_score(targets, outputs[:, 0]) for outputs, targets in sites[:2]]
    assert scores["auc"] == pytest.approx(np.average(aucs, weights=[150, 120]))
    outputs, targets = (torch.cat(each).flatten().numpy() for each in zip(*sites, strict=True))
    assert scores["false_alarms"] == pytest.approx(100 * (outputs[targets == 0] > 1).mean())
    assert scores["detected"] == pytest.approx(100 * (outputs[targets == 1] > 1).mean())


@pytest.mark.parametrize(
    ("good", "defects", "shift", "truth"), [(30, 10, 1, 0.7602), (20, 4, 3, 0.9831)]
)
def test_intervals_hold_the_true_auc_and_the_true_gain(good, defects, shift, truth):
    rng, held = np.random.default_rng(0), []
    for _ in range(300):
        (outputs, targets), (other, _) = (site(rng, good, defects, shift) for _ in range(2))
        sums = total((outputs, targets))
        low, high = METRICS.summary(sums)["auc_interval"]
        least, most = METRICS.gain(METRICS.gaps(outputs, other, targets), sums)["gain_interval"]
        held.append([low <= truth <= high, least <= 0 <= most])
    assert (np.mean(held, 0) >= 0.91).all()
    assert shift > 1 or (np.mean(held, 0) <= 0.99).all()


def test_without_defects_no_figure_claims_that_any_are_found():
    scores = METRICS.summary(total(site(np.random.default_rng(0), 40, 0)))
    assert scores["auc"] is scores["detected"] is None
    assert "nothing shows how many would be found" in METRICS.sentences(scores)[0]
