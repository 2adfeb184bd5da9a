"""A number's size never matters, and its intervals hold at each site."""

import csv
import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import fedkin
from fedkin.methods.sums.tables.intervals import reach

QUICK = {"personalize.own_boosting": False, "personalize.trees": 4}
METHODS = {
    "default": QUICK,
    "exact": QUICK | {"privacy.exact": True},
    "glm": {"personalize.method": "glm"},
    "boosting": {"personalize.method": "boosting", "personalize.trees": 8, "personalize.lr": 0.5},
}


def measured(count, rng, noise=1.0):
    frame = pd.DataFrame(rng.normal(size=(count, 2)).round(2), columns=["a", "b"])
    # Multiples of 1/256 survive any offset here.
    level = 2 * frame.a - frame.b + rng.normal(0, noise, count)
    return frame.assign(level=(256 * level).round() / 256)


def trained(folder, sites, method):
    (folder / "sites").mkdir(parents=True)
    for number, frame in enumerate(sites):
        frame.to_csv(folder / f"sites/site-{number}.csv", index=False)
    config = fedkin.init(folder / "sites", folder / "job.toml", label="level", task="number")
    settings = METHODS[method] | {"report.html": False}
    return fedkin.run(config, folder / "run", overrides=settings, progress=False)


def predicted(folder, frame, site="site-0"):
    frame.drop(columns="level").to_csv(folder / "new.csv", index=False)
    rows = fedkin.predict(folder / "run", folder / "new.csv", site=site, progress=False)
    return pd.DataFrame(rows)[["value", "low", "high"]]


@pytest.mark.mostly_slow(every=4)
@pytest.mark.parametrize("method", METHODS)
def test_neither_the_unit_nor_the_offset_matters(tmp_path, method):
    rng, found = np.random.default_rng(0), []
    *sites, new = (measured(150, rng) for _ in range(4))
    for number, (offset, unit) in enumerate([(0, 1), (1.7e9, 1), (0, 1e-12), (3e13, 1e12)]):
        folder = tmp_path / str(number)
        moved = [site.assign(level=offset + unit * site.level) for site in sites]
        report = trained(folder, moved, method).report
        assert report["secure_sums"]
        scores = report["personalize"]
        errors = np.array([scores["rmse"], *scores["rmse_interval"], scores["alone"]]) / unit
        found.append((errors, (predicted(folder, new) - offset) / unit))
        if method == "default":  # its noise falls otherwise, but the shared model is as good
            assert scores["shared_scores"]["rmse"] < 1.5 * unit
    for errors, answers in found[1:]:
        np.testing.assert_allclose(errors, found[0][0], rtol=0.04 if method == "default" else 1e-3)
        assert (answers - found[0][1]).abs().mean().max() < (0.2 if method == "default" else 1e-3)


def test_an_export_keeps_the_digits(tmp_path):
    rng = np.random.default_rng(0)
    sites = [measured(60, rng).eval("level = level + 1.7e9") for _ in range(3)]
    result = trained(tmp_path, sites, "exact")
    assert result.report["personalize"]["rmse"] < 1.2
    ours = predicted(tmp_path, sites[0])
    fedkin.export(tmp_path / "run", tmp_path / "exported", site="site-0")
    script = [sys.executable, tmp_path / "exported/predict.py", tmp_path / "new.csv"]
    printed = subprocess.run(script, capture_output=True, text=True, check=True).stdout
    theirs = pd.DataFrame(csv.DictReader(io.StringIO(printed)))[list(ours)].astype(float)
    np.testing.assert_allclose(theirs, ours, rtol=0, atol=1e-3)


@pytest.mark.parametrize("method", METHODS)
def test_each_sites_intervals_hold_its_own_values(tmp_path, method):
    rng, noises = np.random.default_rng(0), [1, 1, 5]
    trained(tmp_path, [measured(600, rng, noise) for noise in noises], method)
    for site in (0, 2):
        new = measured(3000, rng, noises[site])
        answers = predicted(tmp_path, new, f"site-{site}")
        assert 0.85 < new.level.between(answers.low, answers.high).mean() < 0.95


@pytest.mark.parametrize("method", METHODS)
def test_skewed_costs_are_never_negative_and_miss_evenly(tmp_path, method):
    rng = np.random.default_rng(0)
    *sites, new = (
        measured(count, rng, 1.5).eval("level = 100 * exp(level / 2)")
        for count in (300, 300, 4, 3000)
    )
    trained(tmp_path, sites, method)
    assert (predicted(tmp_path, new, "site-2") >= 0).all(axis=None)
    answers = predicted(tmp_path, new)
    assert (answers >= 0).all(axis=None)
    assert 0.02 < (new.level < answers.low).mean() < 0.08
    assert 0.02 < (new.level > answers.high).mean() < 0.08


@pytest.mark.parametrize("count", [4, 10, 25, 100])
@pytest.mark.parametrize("noise", [0.2, 1, 5])
def test_a_small_site_borrows_no_more_than_its_errors_allow(count, noise):
    from scipy.stats import norm

    errors = np.random.default_rng(0).normal(0, noise, (300, count))
    ends = np.array([reach(own, count, shared=1.0) for own in errors])
    assert 0.86 < np.diff(norm.cdf(ends / noise)).mean() < 0.97
