"""Boosting against its own pooled fit, a plain walk through its trees, and scikit-learn."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score

import fedkin
from cohorts import FEATURES, cohort, fit


def shared_trees(result):
    tensors = dict(result._run.shared.weights.items())
    return [tensors[f"head.trees.{part}"][0, 0] for part in ("columns", "masks", "leaves")]


@pytest.mark.parametrize("target", ["binary", "grades", "number"])
def test_ten_sites_grow_the_trees_of_their_pooled_rows(tmp_path, target):
    frame, method = cohort([60] * 10, bend=1, gaps=0.1), fedkin.Boosting(trees=8, depth=3)
    apart = shared_trees(fit(method, tmp_path / "ten", frame, target))
    pooled = shared_trees(fit(method, tmp_path / "one", frame.assign(site=0), target))
    assert apart[1].count_nonzero() > 30
    torch.testing.assert_close(apart, pooled, rtol=0, atol=0)


@pytest.mark.slow
def test_it_ranks_as_well_as_scikit_learns(tmp_path):
    frame, new = (cohort([400] * 10, seed, bend=1.5, gaps=0.1) for seed in (0, 1))
    fit(fedkin.Boosting(), tmp_path / "sites", frame, "binary", out=tmp_path / "run")
    new[FEATURES].to_csv(tmp_path / "new.csv", index=False)
    rows = fedkin.predict(tmp_path / "run", tmp_path / "new.csv", site="site-0", probabilities=True)
    ours = roc_auc_score(new.ill == "yes", [row["probability:yes"] for row in rows])

    model = HistGradientBoostingClassifier(max_depth=5, l2_regularization=3, early_stopping=False)
    model.fit(pd.get_dummies(frame[FEATURES]), frame.ill)
    theirs = roc_auc_score(new.ill, model.predict_proba(pd.get_dummies(new[FEATURES]))[:, 1])
    assert theirs > 0.8 and ours > theirs - 0.01


def test_one_split_has_the_textbooks_leaves(tmp_path):
    frame = cohort([200, 200])
    method = fedkin.Boosting(trees=1, depth=1, lr=0.5, penalty=2)
    result = fit(method, tmp_path / "sites", frame, "number", ["ward"])
    errors = frame.pressure - frame.pressure.mean()
    sides = errors.groupby(frame.ward == "west")
    expected = sorted(0.5 * sides.sum() / (sides.count() + 2))
    leaves = shared_trees(result)[2].flatten() * errors.abs().mean()  # the unit of the fit
    np.testing.assert_allclose(sorted(leaves), expected, rtol=1e-3)


def test_empty_cells_go_to_the_side_that_suits_them(tmp_path):
    frame = cohort([300, 300])
    frame["ill"] = np.where(frame.dose < 60, "yes", "no")
    frame.loc[(frame.ill == "yes") & (frame.noise > 0), "dose"] = np.nan
    method = fedkin.Boosting(trees=1, depth=1, lr=1)
    result = fit(method, tmp_path / "sites", frame, "binary", ["dose"], test=0.3)
    assert result.report["personalize"]["accuracy"] > 96


def test_a_site_that_differs_adapts_the_leaves_and_noise_has_no_importance(tmp_path):
    frame = cohort([500, 500, 300])
    frame.loc[frame.site == 2, "pressure"] = 240 - frame.pressure
    method = fedkin.Boosting(trees=40, depth=3)
    result = fit(
        method, tmp_path / "sites", frame, "number", test=0.3, real={"site-2": ["pressure"]}
    )
    scores = result.report["personalize"]
    assert scores["sites"]["site-2"]["rmse"] < 13  # the noise is 8, and the shared trees give 18
    assert next(iter(scores["importance"])) == "age" and scores["importance"]["noise"] < 3
